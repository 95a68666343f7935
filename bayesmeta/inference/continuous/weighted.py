"""The surrogate of any belief: weights on a few of its worlds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from ...core.history import History, Label
from ...core.outcomes import Layout
from ...core.seeds import derive, generator
from ...program.families import Family
from ...program.kernel_batch import KernelBatch
from ...program.learning.features import Features
from ...program.learning.selection import Summaries
from ...program.learning.view import WorldView
from ...program.rows import columns, distinct_rows, rounded
from ...program.runner import Program
from ...program.sweeps import Sweep, UtilitySweep, in_order
from ...program.worlds import Worlds
from ..cells import Cells, standardised
from ..population import Population
from ..tables import faithful_table, systematic
from .outcomes import Likelihoods, likelihoods
from .surrogate import LEAST_NOISE, ROUGH, Gain, Surrogate, Target, Thoroughness

WORLDS_PER_CELL = 32
ENTRIES = 2**17  # of the likelihoods that are held at once, which then stay in the cache
UNLIKELY = -200.0  # exp() of much less is slow


@dataclass(frozen=True, eq=False)
class WeightedSurrogate(Surrogate):
    program: Program
    worlds: Worlds
    row: Tensor
    effort: Thoroughness
    seed: int
    listed: bool  # the worlds come from a full list, and so are no random sample
    # Neither depends on `row`, so the beliefs that follow this one share them.
    _cells: dict[tuple[Label, int], Tensor] = field(default_factory=dict)
    _features: dict[Layout, Features] = field(default_factory=dict)

    @classmethod
    def of(cls, program: Program, population: Population, effort: Thoroughness, seed: int) -> "WeightedSurrogate":
        """Thinned to the size that `effort` allows, but with rare worlds kept rare and not left out."""
        worlds, weights = population.worlds, population.weights
        rows = weights.nonzero()[:, 0]
        if len(rows) > effort.worlds:
            chances = weights if population.exact else (weights + (weights > 0) / len(rows)) / 2
            rows, counts = systematic(chances, effort.worlds, seed).unique(return_counts=True)
            weights = (weights / chances).index_put((rows,), weights[rows] / chances[rows] * counts)
        return cls(program, worlds.take(rows), weights[rows] / weights[rows].sum(), effort, seed, population.exact)

    @cached_property
    def _sources(self) -> Tensor:
        return systematic(self.row, self.effort.draws, self.seed)

    def tabulated(self, function: Callable[[Worlds], Tensor]) -> Tensor:
        return function(self.worlds).T

    def table(self, utilities: UtilitySweep, units: Tensor) -> Tensor:
        return utilities.table(units, self.worlds)

    def expected(self, utilities: UtilitySweep, rows: Tensor, units: Tensor) -> Tensor:
        return (self.table(utilities, units.flatten(0, 1)).unflatten(0, units.shape[:2]) @ rows[..., None])[..., 0]

    def _outlooks(
        self, sweep: Sweep, units: Tensor, nodes: int, binned: bool = False
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Some rows of `units`, the chances `[m, J]` of their outcomes, and the beliefs `[m, J, N]` after those."""
        for rows, piece in sweep.pieces(units):
            if (found := sweep.parameters(piece, self.worlds)) is None:
                for row, label in zip(rows, sweep.space.labels(units[rows].detach().cpu().numpy()), strict=True):
                    yield row[None], *self._weighed(self._of_any_kernel(sweep, label, nodes))
                continue
            family, parameters = found
            width = math.prod(family.batch_shape + family.event_shape)
            size = max(1, ENTRIES // (len(self.row) * (nodes if width == 1 else self.effort.draws * width)))
            for some, own in zip(rows.split(size), parameters.split(size), strict=True):
                outcomes = likelihoods(family, own, self._sources, nodes, self.seed)
                yield some, *self._weighed(outcomes.binned() if binned else outcomes)

    def _weighed(self, found: Likelihoods) -> tuple[Tensor, Tensor]:
        joint = found.logs + self.row.log()
        top = joint.detach().amax(-1, keepdim=True).clamp_min(-1e30)
        shares = joint.sub_(top).clamp_min_(UNLIKELY).exp_()
        totals = shares.sum(-1, keepdim=True)
        chances = (totals.log() + top)[..., 0]
        if found.widths is None:
            return ((chances - chances.detach()) * (not found.follow)).softmax(1), shares / totals
        return (chances + found.widths).softmax(1), shares / totals

    def _of_any_kernel(self, sweep: Sweep, label: Label, nodes: int) -> Likelihoods:
        """One at a time, and without gradients."""
        program, worlds, history, zero = self.program, self.worlds, sweep.history, self.row.new_zeros(())
        kernel = program.kernel(label, history)
        if not kernel.layout.width:
            return Likelihoods(torch.zeros_like(self.row)[None, None], zero)
        if kernel.refusal or program.revealed(label, history).any():
            if (cells := self._cells.get((label, nodes))) is None:
                cells = self._cells[label, nodes] = self._cells_of(label, history, nodes)
            return Likelihoods((cells == cells.unique()[:, None]).double().log()[None], zero)
        table = faithful_table(program, Population(worlds, self.row, 1), label, history, self.seed, nodes)
        if table is not None:
            return Likelihoods(table.probs.T.log()[None], zero)
        outcomes = program.simulate(worlds.take(self._sources), label, history, self.seed)
        return Likelihoods(program.log_likelihood(worlds, label, history, outcomes, rough=True)[None])

    def _cells_of(self, label: Label, history: History, nodes: int) -> Tensor:
        """`[N]`: the worlds, grouped by what one run in each shows of them."""
        shown = self.program.simulate(self.worlds, label, history, self.seed)
        kernel = self.program.kernel(label, history)
        most = min(nodes, len(shown) // WORLDS_PER_CELL)
        if kernel.refusal and shown.shape[1] > 1 and len(distinct_rows(shown)[0]) > 2 * most:
            if kernel.layout not in self._features:
                self._features[kernel.layout] = Features(kernel.layout, shown)
            features, worlds = self._features[kernel.layout](shown), columns(self.worlds.theta)
            view = WorldView(worlds, features)
            shown = Summaries(features, view.targets(worlds))(features) if view.dimensions else features
            shown = shown[:, : view.dimensions]
        return _classes(shown, most) if shown.shape[1] else shown.new_zeros(len(shown), dtype=torch.long)

    def differentiable(self, sweep: Sweep, units: Tensor) -> bool:
        return all(isinstance(piece, KernelBatch) and piece.groups[0].family for _, piece in sweep.pieces(units))

    def posteriors(self, sweep: Sweep, unit: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
        _, chances, rows = next(self._outlooks(sweep, unit[None], nodes))
        return chances[0], rows[0]

    def after(self, sweep: Sweep, unit: Tensor, seed: int, level: float | None = None) -> "WeightedSurrogate":
        chances, rows = self.posteriors(sweep, unit, self.effort.nodes)
        if level is not None:
            return replace(self, row=rows[(chances.cumsum(0)[:-1] < level).sum()])
        drawn = torch.multinomial(chances, 1, generator=generator(derive(seed, "outcome"), chances.device))
        return replace(self, row=rows[drawn[0]])

    def loadings(self, table: Tensor) -> Tensor:
        return (table - (table @ self.row)[..., None]) * self.row.sqrt()

    def signals(self, sweep: Sweep, units: Tensor) -> Tensor:
        found = []
        for rows, piece in sweep.pieces(units):
            if (moments := _moments(sweep.parameters(piece, self.worlds))) is None:
                labels = sweep.space.labels(units[rows].detach().cpu().numpy())
                found += [(row[None], self._drawn(sweep, own, int(row))) for row, own in zip(rows, labels, strict=True)]
            else:
                found.append((rows, self._in_noise(*moments)))
        width = max(own.shape[1] for _, own in found)
        return in_order([(rows, torch.nn.functional.pad(own, (0, 0, 0, width - own.shape[1]))) for rows, own in found])

    def _drawn(self, sweep: Sweep, label: Label, number: int) -> Tensor:
        """`signals`, from two runs in each world."""
        seeds = (derive(self.seed, "signals", number, run) for run in range(2))
        a, b = (self.program.simulate(self.worlds, label, sweep.history, seed)[None] for seed in seeds)
        return self._in_noise((a + b) / 2, (a - b).square() / 2)

    def _in_noise(self, means: Tensor, variances: Tensor) -> Tensor:
        loadings = self.loadings(means.mT)
        noise = self.row @ variances + LEAST_NOISE * loadings.square().sum(-1) + 1e-100
        return (loadings * noise.rsqrt()[..., None]).nan_to_num(0.0, 0.0, 0.0)

    def _averaged(self, sweep: Sweep, worth: Callable[[Tensor], Tensor], perfect: Tensor | None = None) -> Gain:
        """The mean `worth` of the beliefs after an outcome. `perfect [N]` is that of knowing each world.

        Scaling by how far the outcomes miss the mean of `perfect` removes most of their noise where they tell much.
        """

        def mean(chances: Tensor, rows: Tensor) -> Tensor:
            gains = (chances * worth(rows)).sum(1)
            if perfect is None:
                return gains
            return gains * (self.row @ perfect) / (chances * (rows @ perfect)).sum(1).clamp_min(1e-300)

        binned = perfect is not None and self.effort is ROUGH  # information may lie in finer detail than any bin
        outlooks = lambda units: self._outlooks(sweep, units, self.effort.nodes, binned)
        return lambda units: in_order([(some, mean(*outlook)) for some, *outlook in outlooks(units)])

    def deciding(self, sweep: Sweep, table: Tensor) -> Gain:
        leads = table - table[(table @ self.row).argmax()]
        return self._averaged(sweep, lambda rows: (rows @ leads.T).amax(-1), leads.amax(0))

    def estimating(self, sweep: Sweep, table: Tensor) -> Gain:
        centred = table - (table @ self.row)[:, None]
        squares = centred.square().sum(0)

        def noise(rows: Tensor, means: Tensor) -> Tensor:
            """The sampling variance of `means`. Where an outcome leaves few worlds, it would pass for a gain."""
            shares = rows.square()
            total = shares.sum(-1)
            spread = shares @ squares + ((total[..., None] * means - 2 * shares @ centred.T) * means).sum(-1)
            return spread / (1 - total).clamp_min(0.1)

        def worth(rows: Tensor) -> Tensor:
            means = rows @ centred.T
            return means.square().sum(-1) - (0 if self.listed else noise(rows, means) - before)

        before = noise(self.row, centred @ self.row)
        return self._averaged(sweep, worth, squares)

    def informing(self, sweep: Sweep, target: Target | None) -> Gain:
        if target is None:
            logs = self.row.log().clamp_min(-1e30)
            return self._averaged(sweep, lambda rows: (rows * (rows.log() - logs)).sum(-1))
        classes = _classes(columns(self.program.apply(target, self.worlds)), len(self.row) // WORLDS_PER_CELL)
        halves = 2 * classes + torch.arange(len(classes), device=classes.device) % 2
        count = int(classes.max()) + 1
        summed = lambda rows: rows.new_zeros(*rows.shape[:-1], 2 * count).index_add(-1, halves, rows)
        before = summed(self.row).view(count, 2).clamp_min(1e-300)

        def divergence(rows: Tensor) -> Tensor:
            after = summed(rows).unflatten(-1, (count, 2)).clamp_min(1e-300)
            apart = (after * (after / before).log()).sum((-1, -2))
            together = (after.sum(-1) * (after.sum(-1) / before.sum(-1)).log()).sum(-1)
            return 2 * together - apart  # few worlds in a class seem to tell it apart, and half as many twice as much

        return self._averaged(sweep, divergence)


def _moments(found: tuple[Family, Tensor] | None) -> tuple[Tensor, Tensor] | None:
    """The means and variances `[m, N, R]` of a family with parameters `[m, N, P]`, if it has them."""
    if found is None:
        return None
    law, shape = found[0].law(found[1]), (*found[1].shape[:2], -1)
    try:
        means, variances = law.mean.reshape(shape), law.variance.reshape(shape)
    except NotImplementedError:
        return None
    return (means, variances) if variances.isfinite().all() else None


def _classes(values: Tensor, most: int) -> Tensor:
    """Which of its few values each row of `values` has, or else which of about `most` boxes it is in."""
    distinct, classes = distinct_rows(rounded(values))
    if len(distinct) <= 2 * max(most, 4):
        return classes
    return Cells(standardised(values), max(most, 2))(standardised(values))
