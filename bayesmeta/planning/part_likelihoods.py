"""The likelihoods of real outcomes on the cells of a part, mostly without calling the user's kernels again."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.seeds import derive
from ..inference.batched.base import padded
from ..inference.batched.likelihoods import NEGLIGIBLE, STAND_IN_OUTCOMES
from ..inference.batched.weighted import by_option
from ..inference.tables import KernelTable, tabulate
from .parts import Part

FINER = 12  # a number is read to this many times the precision that ratings have


class Sensor(NamedTuple):
    """An option's `kernel` on K cells, for ratings. If it shows one number, `table [Y, K]` is at finer `nodes [Y]`."""

    kernel: KernelTable
    nodes: Tensor
    table: Tensor


def sensor(part: Part, option: int) -> Sensor:
    program, recipe, seed = part.tables.program, part.tables.recipes[option], derive(part.tables.seed, option)
    kernel = tabulate(program, part.population, *recipe, seed, STAND_IN_OUTCOMES)
    if kernel.layout.width != 1:
        return Sensor(kernel, kernel.probs.new_zeros(1), torch.ones_like(kernel.probs.T[:1]))
    if kernel.reveals and not program.kernel(*recipe).draws:  # each cell then shows a range, which ends where it does
        shown = program.simulate(part.tables.population.worlds, *recipe, seed)[:, 0]
        low, high = (shown[part.middles].scatter_reduce(0, part.cells, shown, end) for end in ("amin", "amax"))
        nodes = torch.cat([low, high]).unique()
        spans = high - low + 1e-6 * (nodes[-1] - nodes[0]) + 1e-300
        return Sensor(kernel, nodes, ((low <= nodes[:, None]) & (nodes[:, None] <= high)) * spans.min() / spans)
    nodes = kernel.outcomes[:, 0].unique()
    if not kernel.exact:
        finer = (nodes[:-1, None] + nodes.diff()[:, None] * torch.arange(1, FINER).to(nodes) / FINER).flatten()
        nodes = torch.cat([nodes, finer if (nodes % 1).any() else finer.round()]).unique()
    table = kernel.likelihood(nodes[:, None])
    return Sensor(kernel, nodes[table.any(1)], table[table.any(1)])


class Likelihoods:
    """Those of some `sensors`, padded to that many `cells`. One number is read as the nearest node."""

    def __init__(self, sensors: list[Sensor], cells: int) -> None:
        self.kernels, self.cells = [own.kernel for own in sensors], cells
        self.table = torch.cat([self._rough(own.table) for own in sensors])
        self.vectors = torch.tensor([own.layout.width > 1 for own in self.kernels], device=self.table.device)
        # Keys rise by sensor and then by outcome, so that two searches serve a batch with any mix of options.
        bounds = [(own.nodes[1:] + own.nodes[:-1]) / 2 for own in sensors]
        self.bounds = torch.cat(bounds).sort().values
        self.keys = torch.cat([self._keys(number, own) for number, own in enumerate(bounds)])

    def _rough(self, likelihoods: Tensor) -> Tensor:
        return padded(torch.threshold(likelihoods, NEGLIGIBLE, 0).float(), self.cells)

    def _keys(self, numbers: Tensor | int, values: Tensor) -> Tensor:
        return numbers * (len(self.bounds) + 1) + torch.searchsorted(self.bounds, values.contiguous())

    def __call__(self, numbers: Tensor, outcomes: Tensor) -> Tensor:
        """`[B, K]` for the `outcomes [B, W]` of the kernels at `numbers [B]`."""
        found = self.table[torch.searchsorted(self.keys, self._keys(numbers, outcomes[:, 0])) + numbers]
        for number, rows in by_option(numbers) if self.vectors.any() else ():
            if (width := self.kernels[number].layout.width) > 1:
                found[rows] = self._rough(self.kernels[number].likelihood(outcomes[rows, :width]))
        return found
