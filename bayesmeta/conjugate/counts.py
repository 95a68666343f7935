"""The predictive laws of counts, and sums over them whose cost doesn't grow with the counts.

Parameters end in a dimension of size 1, along which the counts go.
"""

import math
from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

from .family import beyond
from .knowledge_gradient import kinks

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

    def expected_gain(self, gaps: Tensor, slopes: Tensor, tails: bool) -> Tensor:
        """`[B, M]`, the expected maximum of zero and the lines `slopes * (count - mean) - gaps`, `[B, M, G]`."""
        gaps = gaps.expand_as(slopes)
        if (listed := self.listed(NODE_COST * NODES)) is None:
            return self._by_kinks(gaps.flatten(0, 1), slopes.flatten(0, 1)).view(gaps.shape[:2])
        moves = self.surplus(listed[0])[..., None] * slopes[:, :, None]
        values = (listed[1] * beyond(moves, gaps[:, :, None]).amax(-1)).sum(-1)
        if tails:  # redo those to which the counts left out could add a visible share
            reach = self.reach[..., 0]
            faint = (values < 1e-7 * reach * slopes.abs().amax(-1)) & (reach < self.most[..., 0])
            if len(rows := faint.flatten().nonzero()[:, 0]):
                values[faint] = self.take(rows)._by_kinks(gaps[faint], slopes[faint])
        return values

    def _by_kinks(self, gaps: Tensor, slopes: Tensor) -> Tensor:
        """The same for lines `[Q, G]`, as a tail sum for each kink."""
        rows, drops, rises = kinks(*(torch.nn.functional.pad(x, (0, 1)) for x in (gaps, slopes)))  # the leader's line
        values = gaps.new_zeros(len(gaps))
        for some in rises.nonzero()[:, 0].split(2**17 // NODES) if rises.any() else ():
            places = (drops[some] / rises[some])[:, None]
            tails = self.take(rows[some]).excess(1 - 2.0 * (places < 0), places.abs())
            values.index_add_(0, rows[some], rises[some] * tails)
        return values
