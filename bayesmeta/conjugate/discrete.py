"""What the families with discrete outcomes share."""

from abc import abstractmethod

import torch
from torch import Tensor

from ..core.arrays import quantile_index
from .counts import DRAW_NODES, NODE_COST, Counts
from .family import ConjugateFamily, Terms
from .stirling import TINY, remainder_slope

# The most counts that are listed as separate outcomes.
MAX_WINDOW = 2**15


def whole(outcome: Tensor) -> Tensor:
    return (outcome >= 0) & (outcome == outcome.round())


class Discrete(ConjugateFamily):
    """An outcome adds its `evidence` to the state. It has a few `outcomes`, or is one of the `counts`."""

    @abstractmethod
    def evidence(self, state: Tensor, terms: Terms, outcome: Tensor) -> Tensor:
        """What an outcome adds. `state` gives only the width."""

    def counts(self, state: Tensor, terms: Terms) -> Counts | None:
        """The law of the outcome, if it is a count that can pass 1."""
        return None

    def updated(self, state: Tensor, terms: Terms, outcome: Tensor) -> Tensor:
        return state + self.evidence(state, terms, outcome)

    def absorbed(self, state: Tensor, terms: Terms, outcomes: Tensor) -> Tensor:
        return state + self.evidence(state, terms, outcomes).sum(0)

    def draw(self, state: Tensor, terms: Terms, uniform: Tensor) -> Tensor:
        if (counts := self.counts(state, terms)) is not None:
            return counts.quantile(uniform[..., None])[..., 0]
        values, probs = self.outcomes(state, terms)
        return values.expand_as(probs).gather(-1, quantile_index(probs, uniform)[..., None])[..., 0]

    def summands(self, state: Tensor, terms: Terms) -> int:
        if (counts := self.counts(state, terms)) is None:
            return 1
        return min(int(2 * counts.reach.minimum(counts.most / 2).max()) + 1, NODE_COST * DRAW_NODES)

    def myopic(self, state: Tensor, terms: Terms, gaps: Tensor, scores: Tensor, tails: bool) -> Tensor:
        if (counts := self.counts(state, terms)) is None:
            return super().myopic(state, terms, gaps, scores, tails)
        return counts.expected_gain(gaps, scores[:, :, 0] * counts.step, tails)

    def information(self, state: Tensor, terms: Terms) -> Tensor:
        if (counts := self.counts(state, terms)) is not None:
            values, probs = counts.rule()
            return (probs * counts.divergence(values)).sum(-1).clamp_min(0)
        # One draw from a Dirichlet simplex: the mean of ψ(a + 1) - log(a) over it, less that of the total.
        total = state.sum(-1, keepdim=True)
        slopes = torch.cat([state, -total], -1) * remainder_slope(torch.cat([state, total], -1).clamp_min(TINY))
        return ((slopes.sum(-1) + ((state > 0).sum(-1) - 1) / 2) / total[..., 0]).clamp_min(0)


def simplex_spread(probs: Tensor, scores: Tensor) -> Tensor:
    """The variances of `scores [..., K, G]` at a vertex that is drawn with `probs [..., K]`."""
    probs = probs[..., None]
    return (probs * (scores - (probs * scores).sum(-2, keepdim=True)) ** 2).sum(-2)


class Proportions(Discrete):
    """Blocks whose features are chances, with pseudo-counts for a state."""

    counted = True

    def shapes(self, state: Tensor) -> Tensor:
        return state

    def normal_approximation(self, state: Tensor, gaps: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """A bounded, skewed quantity is close to Normal on the arcsine scale."""
        mean, sds = (self.features(state)[..., None] * scores).sum(-2), self.spread(state, scores).sqrt()
        below, above = mean - self.lowest(state, scores), -self.lowest(state, -scores) - mean
        width = below + above + 1e-300
        start, target = below / width, ((below + gaps) / width).clamp_max_(1)
        stretch = (target * (1 - target)).sqrt_()
        angles = target.sqrt_().asin_() - start.sqrt().asin_()
        return angles.mul_(stretch).mul_(2 * width), sds * stretch / (start * (1 - start)).sqrt_().add_(1e-300)
