"""Finds the *parts* of a world: small sets of its numbers, such that each computation reads only one set.

Parts only shape an agent's belief, so they need not be independent, and a number that is missed harms no value.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import torch
from torch import Tensor

from ..core.errors import LimitError, ModelError
from ..core.internals import tree_flatten, tree_unflatten
from ..inference.batched.likelihoods import FEW_DIMENSIONS, Tables
from ..inference.cells import Cells, standardised
from ..inference.population import Population
from ..program.rows import columns, distinct_rows
from ..program.worlds import Worlds

CELLS = (128, 512, 1_024)  # for a part of one number, of two, and of more
KNOTS = (0.005, 0.03, 0.12, 0.3, 0.5, 0.7, 0.88, 0.97, 0.995)  # quantiles, between which a smooth function is linear
FEW_VALUES = 64  # up to so many, each has an effect of its own
MAX_STEPS, CLEAR = 2, 16.0  # the jumps in a function of a part, and the squared z-score that shows one
# The worlds that are changed, and the sets of numbers that are tried at once: with a likelihood, and without.
PROBES, SIMULATED_PROBES = (8, 64), (32, 4)


@dataclass(frozen=True)
class Part:
    """The `options` that read some numbers, whose values on the particles are `points [N, d]`, cut into K cells."""

    tables: Tables
    options: list[int]
    points: Tensor
    rows: Tensor  # of particles that are equally likely

    @cached_property
    def _smooth(self) -> Tensor:
        return self._whitened(torch.cat([self.points, ramps(self.points, self.rows, KNOTS)], 1))

    def _whitened(self, basis: Tensor) -> Tensor:
        basis = basis - basis[self.rows].mean(0)
        basis = basis / basis[self.rows].norm(dim=0).clamp_min(1e-300)
        sizes, axes = torch.linalg.eigh(basis[self.rows].T @ basis[self.rows])
        return basis @ (axes[:, sizes > 1e-8] * sizes[sizes > 1e-8].rsqrt())

    @cached_property
    def _steps(self) -> Tensor:
        """`[N, S]`, which side each particle is on of the thresholds at which some utility jumps."""
        table, scaled = standardised(self.tables.stakes.table[self.rows]), standardised(self.points)
        bearings = (self._smooth[self.rows].T @ table).square().sum(0)
        table = table[:, bearings.topk(min(MAX_STEPS, len(bearings))).indices]
        steps = (self.points > 0).to(table)  # the jumps in a product of signs show in no one of them
        ordered, order = self.points[self.rows].sort(0)
        below = torch.arange(1, len(order) + 1).to(table)[:, None]
        edges = (below < 0.005 * len(order)) | (below > 0.995 * len(order)) | (ordered == ordered.roll(-1, 0))
        for _ in range(MAX_STEPS):
            basis = self._whitened(torch.cat([scaled, scaled.square(), steps], 1))[self.rows]
            rest = table - basis @ (basis.T @ table)
            room = below * (1 - below / len(order)) - basis[order].cumsum(0).square().sum(-1)
            gains = rest[order].cumsum(0).square().amax(-1) / room.clamp_min(1e-3)
            gain, place = gains.masked_fill(edges, 0).flatten().max(0)
            if not gain > CLEAR:
                break
            side = self.points[:, place % order.shape[1], None] > ordered.flatten()[place]
            steps = torch.cat([steps, side], 1)
        return steps

    @cached_property
    def _values(self) -> Tensor:
        return distinct_rows(self.points)[1]

    @cached_property
    def basis(self) -> Tensor:
        """`[N, F]`, functions of the part for the utilities to be regressed on: centred, and orthonormal on `rows`."""
        if self._values.max() < FEW_VALUES:
            return self._whitened(torch.nn.functional.one_hot(self._values).to(self.points))
        return self._whitened(torch.cat([self._smooth, self._steps], 1))

    @cached_property
    def cells(self) -> Tensor:
        """`[N]`, the cell of each particle."""
        if self._values.max() < (most := CELLS[min(self.points.shape[1], len(CELLS)) - 1]):
            return self._values
        scaled = standardised(self.points)
        return distinct_rows(torch.cat([Cells(scaled[self.rows], most)(scaled)[:, None], self._steps], 1))[1]

    def averaged(self, values: Tensor) -> Tensor:
        """`[K, W]`, the cells' means of `values [N, W]`."""
        sizes = self.cells.bincount()
        return values.new_zeros(len(sizes), values.shape[1]).index_add_(0, self.cells, values) / sizes[:, None]

    @cached_property
    def middles(self) -> Tensor:
        """`[K]`, the particle that is nearest to each cell's mean."""
        scaled, sizes = standardised(self.points), self.cells.bincount()
        order = (scaled - self.averaged(scaled)[self.cells]).square().sum(1).argsort(stable=True)
        return order[self.cells[order].argsort(stable=True)][sizes.cumsum(0) - sizes]

    @cached_property
    def population(self) -> Population:
        """A world for each cell."""
        particles = self.tables.population
        masses = particles.weights.new_zeros(len(self.middles)).index_add_(0, self.cells, particles.weights)
        return Population(particles.worlds.take(self.middles), masses, 1)


def ramps(points: Tensor, rows: Tensor, levels: Sequence[float]) -> Tensor:
    """`[N, J]` for `points [N, d]`: each number's distances from its quantiles in `rows`, and some products of two."""
    bends = (points - points[rows].quantile(points.new_tensor(levels), 0)[:, None]).abs()
    pairs = combinations(torch.stack([points, bends[len(levels) // 2]]).unbind(2), 2)
    return torch.cat([*((a[:, None] * b).flatten(0, 1).T for a, b in pairs), *bends], 1)


def parts_of(tables: Tables, rows: Tensor) -> list[Part]:
    """Empty unless there are several, and all are small. Options that read nothing join the first."""
    values, found, idle = columns(tables.population.worlds.theta), list[tuple[set[int], list[int]]](), list[int]()
    if values.shape[1] < 2 or len(tables.recipes) < 2:
        return []
    probe = _Probe(tables, values, rows)
    for option in range(len(tables.recipes)):
        try:
            numbers, readers = probe.read_by(option), [option]
        except (ModelError, LimitError):  # a changed world may break a constraint of the prior
            return []
        for other in [own for own in found if own[0] & numbers]:
            found.remove(other)
            numbers, readers = numbers | other[0], other[1] + readers
        if len(numbers) > FEW_DIMENSIONS:
            return []
        found, idle = ([*found, (numbers, readers)], idle) if numbers else (found, idle + readers)
    if len(found) < 2:
        return []
    found[0][1].extend(idle)
    return [Part(tables, readers, values[:, sorted(numbers)], rows) for numbers, readers in found]


def dependence(parts: list[Part]) -> float:
    """About the greatest share of the variance in one number that the other parts explain."""
    points = torch.cat([part.points[part.rows] for part in parts], 1)
    scaled, own = (
        standardised(standardised(points).clamp(-3, 3)),
        [points.new_ones(2 * p.points.shape[1:]) for p in parts],
    )
    squares = (scaled.T @ scaled / len(scaled)).square() - 2 / len(scaled)  # less what chance and copies give
    return float((squares * (1 - torch.block_diag(*own))).sum(1).max())


class _Probe:
    """Moves numbers of a few worlds to the ends of their ranges, and sees which kernels notice."""

    def __init__(self, tables: Tables, values: Tensor, rows: Tensor) -> None:
        self.tables, self.values = tables, values[rows[: SIMULATED_PROBES[0]]]
        self.ends = torch.stack(tuple(values.aminmax(dim=0))).repeat(len(self.values) // 2, 1)
        self.leaves, self.structure = tree_flatten(tables.population.worlds.theta)

    def read_by(self, option: int) -> set[int]:
        """The places of the numbers that an option reads, or else of more than a part may have."""
        count, ways = SIMULATED_PROBES if self.tables.program.kernel(*self.tables.recipes[option]).refusal else PROBES
        suspects = (self.ends[0] < self.ends[1]).nonzero()[:, 0]
        sets, found = [suspects] * bool(len(suspects)), set[int]()
        while sets and len(sets) + len(found) <= FEW_DIMENSIONS:
            pieces = [piece for own in sets for piece in own.chunk(ways)]
            noticed = [piece for piece, own in zip(pieces, self._notices(option, pieces, count), strict=True) if own]
            found |= {int(piece) for piece in noticed if len(piece) == 1}
            sets = [piece for piece in noticed if len(piece) > 1]
        return found | {int(own[0]) for own in sets}

    def _notices(self, option: int, pieces: list[Tensor], count: int) -> list[bool]:
        program, recipe, plain = self.tables.program, self.tables.recipes[option], self.values[:count]
        changed = [plain.index_copy(1, piece, self.ends[:count, piece]) for piece in pieces]
        shown = program.simulate(self._worlds(plain), *recipe, 0)
        if program.kernel(*recipe).refusal:
            return [not program.simulate(self._worlds(own), *recipe, 0).equal(shown) for own in changed]
        if not shown.shape[1]:
            return [False] * len(pieces)
        scores = program.log_likelihood(self._worlds(torch.cat([plain, *changed])), *recipe, shown)
        scores = scores.unflatten(1, (-1, count))
        return (~scores[:, 1:].isclose(scores[:, :1], 1e-10, 1e-10)).any(2).any(0).tolist()

    def _worlds(self, values: Tensor) -> Worlds:
        pieces = values.split([leaf[0].numel() for leaf in self.leaves], 1)
        leaves = [
            own.reshape(-1, *leaf.shape[1:]).to(leaf.dtype) for own, leaf in zip(pieces, self.leaves, strict=True)
        ]
        return Worlds({}, tree_unflatten(leaves, self.structure), len(values))
