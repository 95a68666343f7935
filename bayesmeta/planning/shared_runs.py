"""How a weak outcome depends on the world, where it has a likelihood.

A weak step's likelihood ratios are near 1, so one sample of outcomes, reweighted, serves every world. The errors of
its means are then nearly the same in all worlds, and cancel in the differences that matter.
"""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from ..core.seeds import derive
from ..inference.batched.likelihoods import Tables
from ..inference.tables import systematic
from ..program.worlds import Worlds

MAX_WIDTH = 16  # elements of an outcome, times the values of private noise that its likelihood sums over
# The likelihoods that are worked out for all options together; and the fewest and most outcomes for one.
SCORED, FEWEST, MOST = 2**21, 2_048, 16_384
ANCHORS, ANCHORS_FOR_EACH = 96, 16  # worlds that stand for all: so many, and more for each element of the outcome
FOR_EACH_PIVOT = 6  # anchors for each outcome or world that is picked to span the others
LEAST = -12.0  # a lower log likelihood ratio counts as this
MIN_EFFECTIVE = 128  # outcomes in a typical world; a step that leaves fewer is not weak


def can_share(tables: Tables, option: int) -> bool:
    """Whether the option's likelihood is exact and quick."""
    kernel = tables.program.kernel(*tables.recipes[option])
    quick = kernel.breadth * kernel.layout.width <= MAX_WIDTH and not tables.program.loops_in(*tables.recipes[option])
    return quick and not (kernel.refusal or kernel.sampled)


def anchors_of(tables: Tables, option: int) -> Tensor:
    """The rows of a few particles that are equally likely."""
    count = ANCHORS + ANCHORS_FOR_EACH * min(MAX_WIDTH, tables.layout(option).width)
    return systematic(tables.population.weights, count, derive(tables.seed, option, "anchors"))


def sufficient(tables: Tables, option: int, anchors: Tensor, logs: Tensor) -> Callable[[Tensor], Tensor]:
    """Statistics `[B, K]` of outcomes `[B, W]` that lose next to nothing: log likelihood ratios of a few worlds.

    They are picked by `logs [S, A]`, the log likelihoods of some outcomes at the `anchors`.
    """
    logs = _ratios(logs)
    logs = logs - logs[:, :1]
    picks = _pivots((logs - logs.mean(0)).T, len(anchors) // FOR_EACH_PIVOT, 1e-4)
    worlds, width = _worlds(tables, anchors[[0, *picks]]), tables.layout(option).width
    scores = lambda shown: tables.program.log_likelihood(worlds, *tables.recipes[option], shown[:, :width])
    return lambda shown: _ratios(scores(shown)).diff()


class SharedRuns:
    """`outcomes [S, W]` of an option in a few worlds, the `anchors [A]`, and their log likelihood ratios `logs [S, A]`.

    A mean at the anchors is carried to all the particles by regression on the likelihoods of a few of the outcomes.
    So it doesn't matter how many numbers a world has, or how the kernel combines them.
    """

    def __init__(self, tables: Tables, option: int) -> None:
        self.tables, self.recipe, self.anchors = tables, tables.recipes[option], anchors_of(tables, option)
        count = min(MOST, max(FEWEST, SCORED // len(self.anchors) // len(tables.recipes)))
        worlds = _worlds(tables, self.anchors.repeat(count // len(self.anchors)))
        self.outcomes = tables.program.simulate(worlds, *self.recipe, derive(tables.seed, option, "shared"))
        self.logs = _ratios(tables.program.log_likelihood(_worlds(tables, self.anchors), *self.recipe, self.outcomes))
        self._chances = self.logs.softmax(0).T

    @property
    def overlap(self) -> bool:
        """Whether the worlds give outcomes that are enough alike to be shared."""
        return bool(self._chances.square().sum(1).median() < 1 / MIN_EFFECTIVE)

    def stakes(self, leads: Tensor) -> Tensor:
        """`[S, D]`, each outcome's chance times the mean that it gives to `leads [N, D]`."""
        own = leads[self.anchors]
        return self._chances.T @ (own - own.mean(0)) / len(own)

    def means(self, values: Tensor) -> Tensor:
        """`[N, F]`, the means on each particle of the outcomes' `values [S, F]`."""
        return self._carried(self._chances @ values)

    def variances(self, values: Tensor, means: Tensor) -> Tensor:
        own = self._chances @ values.square() - (self._chances @ values).square()
        return self._carried(own).maximum(own.amin(0).clamp_min(0) / 2)

    def _carried(self, known: Tensor) -> Tensor:
        """`[N, F]` from `known [A, F]` at the anchors. No particle is much further out than they are."""
        (basis, inverse), mean, (low, high) = self._regression, known.mean(0), known.aminmax(dim=0)
        return torch.addmm(mean, basis, inverse @ (known - mean)).clamp_(2 * low - high, 2 * high - low)

    @cached_property
    def _regression(self) -> tuple[Tensor, Tensor]:
        """A basis `[N, J]`, and its pseudo-inverse at the anchors.

        Means are linear in likelihood ratios. For an exponential family they are nearly so in far fewer logs.
        """
        picks = _pivots(self.logs - self.logs.mean(1, keepdim=True), len(self.anchors) // FOR_EACH_PIVOT, 1e-8)
        worlds = Worlds({}, self.tables.population.worlds.theta, len(self.tables.weights))
        logs = self.tables.program.log_likelihood(worlds, *self.recipe, self.outcomes[picks or [0]]).T
        logs = (logs - logs[self.anchors].amax(0)).nan_to_num_(LEAST).clamp_(LEAST, -LEAST)
        basis = torch.cat([logs, logs.clamp_max(1).exp_()], 1)
        basis -= basis[self.anchors].mean(0)
        basis /= basis[self.anchors].norm(dim=0).clamp_min(1e-9)
        return basis, torch.linalg.pinv(basis[self.anchors], atol=1e-4)


def _worlds(tables: Tables, rows: Tensor) -> Worlds:
    return Worlds({}, tables.population.worlds.theta, 0).take(rows)


def _ratios(logs: Tensor) -> Tensor:
    """Log likelihoods `[S, A]`, less the log of each outcome's mean likelihood."""
    return (logs.log_softmax(1) + math.log(logs.shape[1])).nan_to_num_(0.0).clamp_min_(LEAST)


def _pivots(rows: Tensor, most: int, tolerance: float) -> list[int]:
    """A few of `rows` that span all but a share `tolerance` of their squares, by Gram-Schmidt with pivoting."""
    left, axes, picks = rows.square().sum(1), rows[:0], list[int]()
    enough = tolerance * float(left.sum()) + 1e-24 * rows.numel()
    while len(picks) < most and left.sum() > enough:
        picks.append(int(left.argmax()))
        axis = rows[picks[-1]] - (axes @ rows[picks[-1]]) @ axes
        axes = torch.cat([axes, axis[None] / axis.norm()])
        left = left - (rows @ axes[-1]).square()
    return picks
