"""The predictive laws of counts, and sums over them whose cost doesn't grow with the counts.

Parameters end in a dimension of size 1, along which the counts go.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .stirling import TINY, deviance, remainder, shape_divergence

# Enough for `graded` to sum a smooth term to about 1e-12.
NODES = 256
# A graded node costs about as much as this many consecutive counts.
NODE_COST = 4
# A draw is spread evenly over its node's counts, which takes finer nodes than a sum does.
DRAW_NODES = 2_048


def graded(low: Tensor, high: Tensor, nodes: int = NODES) -> tuple[Tensor, Tensor]:
    """Points and weights `[..., Y]` that sum a smooth term over the whole numbers from `low` to `high`.

    The points are the whole numbers themselves near both ends, where a term may be steep, and thin out smoothly
    between. By Poisson's summation formula the error falls exponentially with `nodes`.
    """
    steps = torch.arange(max(1, min(nodes, int((high - low).max()) + 1)), dtype=low.dtype, device=low.device)
    skipped, pace = (high - low + 1 - nodes).clamp_min(0), 20 / nodes
    z = (steps - (nodes - 1) / 2) * pace
    near = torch.special.erfc(z.abs() / math.sqrt(2)) / 2
    points = torch.where(z < 0, low + steps + skipped * near, low + skipped + steps - skipped * near)
    weights = 1 + skipped * (pace / math.sqrt(2 * math.pi)) * (z**2 / -2).exp()
    return points.minimum(high), weights * (low + steps <= high)


class Counts(ABC):
    """The law of the count that a reading shows, and what the count does to the belief."""

    @property
    @abstractmethod
    def mean(self) -> Tensor: ...

    @property
    @abstractmethod
    def most(self) -> Tensor: ...

    @property
    @abstractmethod
    def reach(self) -> Tensor:
        """The distance outward from any count within which a tail holds all but about 1e-15 of its mass."""

    @property
    @abstractmethod
    def step(self) -> Tensor:
        """How far one more count moves the posterior mean."""

    @abstractmethod
    def ratio(self, counts: Tensor) -> Tensor:
        """The probability of each count over that of the one before."""

    @abstractmethod
    def log_prob(self, counts: Tensor) -> Tensor:
        """By Bayes' rule at the posterior mean, where each density is a small deviance. Counts needn't be whole."""

    @abstractmethod
    def divergence(self, counts: Tensor) -> Tensor:
        """The divergence of the posterior from the prior."""

    def surplus(self, counts: Tensor) -> Tensor:
        """The counts less their mean."""
        return counts - self.mean

    def take(self, rows: Tensor) -> Self:
        """The laws at `rows` of the flattened batch."""
        return type(self)(*(value.reshape(-1, 1)[rows] for value in torch.broadcast_tensors(*vars(self).values())))

    def span(self) -> tuple[Tensor, Tensor]:
        """The least and greatest count that hold all but about 1e-15 of the law."""
        mean, reach = self.mean, self.reach
        return (mean - reach).floor_().clamp_min_(0), (mean + reach).ceil_().minimum(self.most)

    def listed(self, limit: int) -> tuple[Tensor, Tensor] | None:
        """Each count in the span and its probability, unless there are more than `limit`."""
        low, high = self.span()
        if (width := int((high - low).max()) + 1) > limit:
            return None
        counts = low + torch.arange(width, device=low.device)
        outside, counts = counts > high, counts.minimum(high)
        logs = self.ratio(counts).log_()
        logs[..., 0] = 0
        return counts, logs.cumsum_(-1).masked_fill_(outside, -torch.inf).softmax(-1)

    def rule(self, nodes: int = NODES) -> tuple[Tensor, Tensor]:
        """Counts, and probabilities that give the mean of any smooth function of the count."""
        if (listed := self.listed(NODE_COST * nodes)) is not None:
            return listed
        counts, weights = graded(*self.span(), nodes)
        return counts, (self.log_prob(counts) + weights.log()).softmax(-1)

    def quantile(self, uniform: Tensor) -> Tensor:
        counts, probs = self.rule(DRAW_NODES)
        totals = probs.cumsum(-1)
        level = uniform * totals[..., -1:]
        index = (totals < level).sum(-1, keepdim=True)
        own, before, after = (counts.gather(-1, (index + n).clamp(0, counts.shape[-1] - 1)) for n in (0, -1, 1))
        above = ((totals.gather(-1, index) - level) / probs.gather(-1, index)).clamp(1e-9, 1 - 1e-9)
        return (own + (0.5 - above) * (after - before) / 2).round()

    def excess(self, sides: Tensor, distances: Tensor) -> Tensor:
        """E max(0, sides * (count - mean) - distances), for sides of ±1, to about 1e-9 of itself however small."""
        edge, reach = self.mean + sides * distances.clamp_max(1e30), self.reach
        low = torch.where(sides > 0, edge, edge - reach).floor().clamp_min(0).minimum(self.most)
        high = torch.where(sides > 0, edge + reach, edge).ceil().clamp_min(0).minimum(self.most)
        counts, weights = graded(low, high)
        return (self.log_prob(counts).exp_() * weights * beyond(sides * self.surplus(counts), distances)).sum(-1)


def beyond(moves: Tensor, gaps: Tensor) -> Tensor:
    """max(0, moves - gaps), where a move that only closes its gap gains nothing, however it is rounded."""
    gains = moves - gaps
    return gains.mul_(gains > 1e-11 * gaps)


@dataclass(frozen=True)
class NegativeBinomial(Counts):
    """Poisson counts whose mean is Gamma, with that `shape` and a scale of `odds`; `exposure` times the rate."""

    shape: Tensor
    odds: Tensor
    exposure: Tensor

    @property
    def mean(self) -> Tensor:
        return self.shape * self.odds

    @property
    def most(self) -> Tensor:
        return self.odds.new_tensor([math.inf])

    @property
    def reach(self) -> Tensor:
        return 9 * (self.mean * (1 + self.odds)).sqrt() + 36 * (1 + self.odds)

    @property
    def step(self) -> Tensor:
        return self.odds / (self.exposure * (1 + self.odds))

    def ratio(self, counts: Tensor) -> Tensor:
        return (counts - 1).add_(self.shape).div_(counts).mul_(self.odds / (1 + self.odds))

    def log_prob(self, counts: Tensor) -> Tensor:
        shape, counts = self.shape, counts.clamp_min(TINY)
        total = shape + counts
        share = total / (1 + self.odds)
        logs = (shape / (2 * math.pi * counts * total)).log() / 2
        logs -= deviance(counts, share * self.odds) + deviance(shape, share)
        return logs + remainder(total) - remainder(counts) - remainder(shape)

    def divergence(self, counts: Tensor) -> Tensor:
        total = self.shape + counts
        return deviance(self.shape, total / (1 + self.odds)) + shape_divergence(total, self.shape)


@dataclass(frozen=True)
class BetaBinomial(Counts):
    """Successes in `trials` at a Beta(a, b) rate. A `sign` of -1 means that the block's own rate is 1 less that."""

    trials: Tensor
    a: Tensor
    b: Tensor
    sign: Tensor

    @property
    def mean(self) -> Tensor:
        return self.trials * self.a / (self.a + self.b)

    @property
    def most(self) -> Tensor:
        return self.trials

    @property
    def reach(self) -> Tensor:
        total = self.a + self.b
        variance = self.mean * self.b * (total + self.trials) / (total * (total + 1))
        return 10 * variance.sqrt() + 40 * (1 + self.trials / total)

    @property
    def step(self) -> Tensor:
        return self.sign / (self.a + self.b + self.trials)

    def surplus(self, counts: Tensor) -> Tensor:
        total = self.a + self.b  # a mean close to `trials` has lost the digits that matter
        return counts * (self.b / total) - (self.trials - counts) * (self.a / total)

    def ratio(self, counts: Tensor) -> Tensor:
        rest = self.trials - counts
        return (counts - 1).add_(self.a).mul_(rest + 1).div_(counts * (self.b + rest))

    def log_prob(self, counts: Tensor) -> Tensor:
        before, trials = self.a + self.b, self.trials.clamp_min(TINY)
        after = before + trials
        logs = (2 * math.pi * trials * after / before).log() / 2 + remainder(trials) + remainder(before)
        logs = logs - remainder(after)
        for shape, own in ((self.a, counts), (self.b, self.trials - counts)):
            own = own.clamp_min(TINY)
            total = shape + own
            logs = logs + (shape / (2 * math.pi * own * total)).log() / 2
            logs -= deviance(own, total * (trials / after)) + deviance(shape, total * (before / after))
            logs += remainder(total) - remainder(own) - remainder(shape)
        return logs.masked_fill(self.trials == 0, 0)

    def divergence(self, counts: Tensor) -> Tensor:
        before = self.a + self.b
        after = before + self.trials
        shapes = torch.stack([self.a, self.b])
        totals = shapes + torch.stack([counts, self.trials - counts])
        parts = deviance(shapes, totals * (before / after)) + shape_divergence(totals, shapes)
        return parts.sum(0) - shape_divergence(after, before)
