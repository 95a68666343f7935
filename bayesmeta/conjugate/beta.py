"""A Beta(a, b) chance p, read by Binomial counts. The terms are the trials, and 1 if they count at 1 - p."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ..program.structure.sites import PriorSite
from .blocks import Draw, positive
from .counts import NODE_COST, Counts
from .discrete import MAX_WINDOW, Proportions, whole
from .family import Terms, register
from .marginal import LADDER, Marginal
from .stirling import TINY, deviance, remainder, shape_divergence


class Beta(Proportions):
    name, priors, likelihoods = "beta", (dist.Beta, dist.Uniform), (dist.Bernoulli, dist.Binomial)
    coin = linear = True

    def prior(self, site: PriorSite) -> np.ndarray:
        if site.kind is dist.Uniform:
            return np.ones_like(positive(site, site["high"] - site["low"])).repeat(2, 1)
        return positive(site, site["concentration1"], site["concentration0"])

    def read(self, draw: Draw) -> tuple[Any, ...] | None:
        trials, (offset, (slope,)) = draw.trials(), draw.linear("probs")
        return (trials, offset) if {offset, offset + slope} == {0, 1} else None

    def pooled(self, terms: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
        return sum(trials for trials, _ in terms), 0.0

    def evidence(self, state: Tensor, terms: Terms, outcome: Tensor) -> Tensor:
        trials, flipped = terms
        successes = outcome + flipped * (trials - 2 * outcome)
        return torch.stack([successes, trials - successes], -1)

    def allows(self, terms: Terms, outcome: Tensor) -> Tensor:
        return whole(outcome) & (outcome <= terms[0])

    def features(self, state: Tensor) -> Tensor:
        return state[..., :1] / (state[..., :1] + state[..., 1:])

    def spread(self, state: Tensor, scores: Tensor) -> Tensor:
        a, b = state.unbind(-1)
        return (a * b / ((a + b) ** 2 * (a + b + 1)))[..., None] * scores[..., 0, :] ** 2

    def world(self, state: Tensor, variates: Tensor) -> Tensor:
        return variates.softmax(-1)[..., :1]

    def sample(self, state: Tensor, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(rng.beta(state[..., :1].numpy(), state[..., 1:].numpy()))

    def deviations(self, state: Tensor, ranks: Tensor, seed: int) -> Tensor:
        distinct, places = np.unique(torch.view_as_complex(state.contiguous()).cpu(), return_inverse=True)
        slices = torch.stack([_slices(z.real, z.imag, ranks.shape[1]) for z in distinct.tolist()]).to(state.device)
        return slices[ranks.new_tensor(places).view(state.shape[:2])].take_along_dim(ranks[None], -1)[:, :, None]

    def outcome_count(self, terms: tuple[Any, ...]) -> float:
        return terms[0] + 1

    def _counted(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor, Tensor]:
        """The trials, and the parameters for the side that the reading counts and for the other."""
        trials, flipped = terms
        a, b = state.unbind(-1)
        if flipped.any():
            a, b = torch.where(flipped > 0, b, a), torch.where(flipped > 0, a, b)
        return trials, a, b

    def counts(self, state: Tensor, terms: Terms) -> Counts | None:
        if (terms[0] == 1).all():
            return None
        return BetaBinomial(*(x[..., None] for x in (*self._counted(state, terms), 1 - 2 * terms[1])))

    def outcomes(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        if (counts := self.counts(state, terms)) is not None:
            return counts.rule(MAX_WINDOW // NODE_COST)
        trials, a, b = self._counted(state, terms)
        return torch.stack([trials - 1, trials], -1), torch.stack([b / (a + b), a / (a + b)], -1)

    def shifts(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        a, b = state.unbind(-1)
        total = a + b
        up, down, step = a / total, b / total, 1 / (total + 1)
        return torch.stack([-up * step, down * step], -1)[..., None], torch.stack([down, up], -1)

    def worth(self, state: Tensor, terms: Terms) -> Tensor:
        return (state[..., 0] + state[..., 1]) / terms[0]

    def lowest(self, state: Tensor, scores: Tensor) -> Tensor:
        return scores[..., 0, :].clamp_max(0)

    def marginal(self, state: np.ndarray) -> tuple[Marginal, float]:
        return _Marginal(*sorted(state)), 1 if state[0] <= state[1] else -1  # floats are finer near 0 than near 1


@lru_cache(2**14)
def _slices(a: float, b: float, count: int) -> Tensor:
    """The mean of each equally likely slice, less the whole mean."""
    from scipy.special import betainc, betaincinv

    below = betainc(a + 1, b, betaincinv(a, b, np.linspace(0, 1, count + 1)))
    return torch.from_numpy(a / (a + b) * (np.diff(below) * count - 1)).float()


class _Marginal(Marginal):
    @property
    def mean(self) -> Any:
        return self.a / (self.a + self.b)

    def points(self) -> np.ndarray:
        total = self.a + self.b
        return np.append(self.mean + LADDER * math.sqrt(self.mean * self.b / (total * (total + 1))), [0, 1]).clip(0, 1)

    def far_tail(self, x: np.ndarray, high: np.ndarray) -> np.ndarray:
        from scipy.special import betainc

        return betainc(np.where(high, self.b, self.a), np.where(high, self.a, self.b), np.where(high, 1 - x, x).clip(0))

    def moment(self, x: np.ndarray) -> np.ndarray:
        at, (a, b) = torch.from_numpy(x), torch.from_numpy(np.array([self.a, self.b]))
        logs = (a * b / (2 * math.pi * (a + b) ** 3)).log() / 2 + remainder(a + b) - remainder(a) - remainder(b)
        logs = logs - deviance(a, at * (a + b)) - deviance(b, (1 - at) * (a + b))
        return ((x > 0) & (x < 1)) * logs.exp().numpy()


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


register(Beta())
