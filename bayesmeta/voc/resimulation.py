"""Conditional means given part of a world: hold that part, and give it the rest of other worlds."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.errors import ModelError
from ..core.history import History
from ..core.seeds import generator
from ..inference.observations import grouped
from ..inference.population import Population
from ..program.rows import columns
from ..program.runner import Program
from ..program.worlds import Worlds

BLOCK = 32  # rows that share their donors
MAX_WORLDS, MAX_WORLDS_IN_A_LOOP, MAX_NUMBERS = 2**19, 2**13, 2**24

Function = Callable[[Worlds], Tensor]


@dataclass(frozen=True)
class Resimulator:
    """For a target that shows exactly the elements `held` of the prior's sites, laid end to end."""

    program: Program
    population: Population
    history: History
    held: Tensor

    @classmethod
    def of(cls, program: Program, population: Population, history: History, target: Function) -> "Resimulator | None":
        """None unless each held element is monotone in some number of the target, and they determine it."""
        rows = torch.arange(len(population.worlds), device=program.device)
        rows = rows[:: max(1, len(rows) // 128)]
        few = population.worlds.take(rows)
        elements, shown = columns(few.sites), target(few)
        held = torch.zeros_like(elements[0], dtype=torch.bool)
        for column in shown.unbind(1):
            steps, order = column.sort()
            rises, signs = elements[order].diff(dim=0).sign(), steps.diff().sign()[:, None]
            held |= (rises == signs).all(0) | (rises == -signs).all(0)
        found = cls(program, population, history, held)
        try:
            worlds = found._scored(rows, rows.roll(len(rows) // 2))[0]
            return found if held.any() and torch.allclose(target(worlds), shown, 1e-9, 0.0) else None
        except ModelError:  # the parts of two worlds need not make a world
            return None

    @property
    def affordable(self) -> int:
        """How many worlds may be made."""
        numbers = self.program.prior.breadth + 4 * len(self.history)
        return min(MAX_WORLDS_IN_A_LOOP if self.program.loops else MAX_WORLDS, MAX_NUMBERS // numbers)

    def _scored(self, rows: Tensor, donors: Tensor) -> tuple[Worlds, Tensor]:
        """The worlds made of what is held of `rows` and the rest of `donors`, and their log posterior density."""
        program, sites = self.program, self.population.worlds.sites
        masks = self.held.split([values[0].numel() for values in sites.values()])
        mixed = {
            name: torch.where(mask.view(values.shape[1:]), values[rows], values[donors])
            for (name, values), mask in zip(sites.items(), masks, strict=True)
        }
        worlds, scores = program.prior.scored(mixed, len(rows))
        for group in grouped(program, self.history):
            kernel, (outcomes, counts) = group.kernel, group.tallied(program.device)
            scores = scores + counts @ program.log_likelihood(
                worlds, kernel.computation, kernel.history, outcomes, rough=True
            )
        return worlds, scores.nan_to_num(-math.inf, -math.inf, -math.inf)

    def means(self, table: Function, rows: Tensor, count: int, seed: int) -> Tensor:
        """The mean of `table` given what is held of each of `rows`, from `count` donors in the other half.

        Where the held part and the rest are dependent, Sinkhorn's scaling turns the joint densities of a block
        into conditional weights. A row that no donor suits gets NaN.
        """
        weights, blocks = self.population.weights, rows.view(-1, BLOCK)
        half, stream = len(weights) // 2, generator(seed, weights.device)
        donors = torch.randint(half, (len(blocks), 1, count), generator=stream, device=weights.device)
        donors = donors + half * (blocks[:, :1, None] < half)
        takers, givers = torch.broadcast_tensors(blocks[..., None], donors)
        try:
            worlds, scores = self._scored(takers.flatten(), givers.flatten())
            possible = (scores > -math.inf).nonzero()[:, 0]
            found = table(worlds.take(possible) if len(possible) else self.population.worlds.take(rows[:1]))
        except ModelError:
            return weights.new_full((len(rows), 1), math.nan)
        values = found.new_zeros(len(scores), found.shape[1]).index_copy(0, possible, found[: len(possible)])
        shares = scores.view(takers.shape).softmax(2).nan_to_num()
        for _ in range(4):
            shares = (shares * weights[donors] / (weights[takers] * shares).sum(1, True)).nan_to_num(0.0, 0.0)
            shares = (shares / shares.sum(2, True)).nan_to_num()
        shares = shares.flatten(0, 1)[..., None]
        return (shares * values.unflatten(0, (-1, count))).sum(1) / shares.sum(1)
