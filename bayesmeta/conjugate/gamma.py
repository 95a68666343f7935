"""A Gamma(shape, rate) intensity, read by Poisson counts of a multiple of it. The term is that exposure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ..program.structure.sites import PriorSite
from .blocks import Draw, positive
from .counts import NODE_COST, Counts
from .discrete import MAX_WINDOW, Discrete, whole
from .family import Terms, register
from .marginal import LADDER, Marginal
from .stirling import TINY, deviance, remainder, shape_divergence


class Gamma(Discrete):
    name, priors, likelihoods = "gamma", (dist.Gamma, dist.Exponential), (dist.Poisson,)
    linear = True

    def prior(self, site: PriorSite) -> np.ndarray:
        return shapes_and_rates(site)

    def read(self, draw: Draw) -> tuple[Any, ...] | None:
        offset, (exposure,) = draw.linear("rate")
        return (exposure,) if offset == 0 and exposure > 0 else None

    def pooled(self, terms: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
        return (sum(exposure for (exposure,) in terms),)

    def evidence(self, state: Tensor, terms: Terms, outcome: Tensor) -> Tensor:
        return torch.stack(torch.broadcast_tensors(outcome, terms[0]), -1)

    def allows(self, terms: Terms, outcome: Tensor) -> Tensor:
        return whole(outcome)

    def features(self, state: Tensor) -> Tensor:
        return state[..., :1] / state[..., 1:]

    def spread(self, state: Tensor, scores: Tensor) -> Tensor:
        return state[..., :1] / state[..., 1:] ** 2 * scores[..., 0, :] ** 2

    def shapes(self, state: Tensor) -> Tensor:
        return state[..., :1]

    def world(self, state: Tensor, variates: Tensor) -> Tensor:
        return variates.exp() / state[..., 1:]

    def sample(self, state: Tensor, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(rng.gamma(state[..., :1].numpy())) / state[..., 1:]

    def counts(self, state: Tensor, terms: Terms) -> Counts:
        exposure = terms[0][..., None]
        return NegativeBinomial(state[..., :1], exposure / state[..., 1:], exposure)

    def outcomes(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        return self.counts(state, terms).rule(MAX_WINDOW // NODE_COST)

    def normal_approximation(self, state: Tensor, gaps: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """A rate is skewed, and close to Normal on the scale of its square root."""
        stretch = (1 + gaps / (scores[..., 0, :] * self.features(state))).nan_to_num_(1, 1, 1).clamp_min_(0).sqrt_()
        return gaps * 2 * stretch / (1 + stretch), self.spread(state, scores).sqrt() * stretch

    def worth(self, state: Tensor, terms: Terms) -> Tensor:
        return state[..., 1] / terms[0]

    def lowest(self, state: Tensor, scores: Tensor) -> Tensor:
        return torch.where(scores[..., 0, :] < 0, -torch.inf, 0.0)

    def marginal(self, state: np.ndarray) -> tuple[Marginal, float]:
        return _Marginal(state[0]), 1 / state[1]


def shapes_and_rates(site: PriorSite) -> np.ndarray:
    rates = site["rate"]
    return positive(site, np.ones_like(rates) if site.kind is dist.Exponential else site["concentration"], rates)


class _Marginal(Marginal):
    """Gamma(a, 1)."""

    @property
    def mean(self) -> Any:
        return self.a

    def points(self) -> np.ndarray:
        return np.append(self.a + LADDER * self.a**0.5, [0, 2 * self.a + 1500]).clip(0)

    def far_tail(self, x: np.ndarray, high: np.ndarray) -> np.ndarray:
        from scipy import special

        a = np.broadcast_to(self.a, x.shape)
        far, deep = np.empty_like(x), (a > 1e5) & (x > 0) & (x < a - 4 * a**0.5)
        far[high], far[~high] = special.gammaincc(a[high], x[high]), special.gammainc(a[~high], x[~high].clip(0))
        # There SciPy's series stops too soon, and the first term of Temme's expansion is enough.
        shape, short = a[deep], x[deep] / a[deep] - 1
        z = -np.sqrt(2 * shape * (short - np.log(x[deep] / shape)))
        far[deep] = special.ndtr(z) + np.exp(-z * z / 2) / math.sqrt(2 * math.pi) * (1 / z - 1 / (short * shape**0.5))
        return far

    def moment(self, x: np.ndarray) -> np.ndarray:
        a = torch.from_numpy(np.array([self.a]))
        return (x > 0) * ((a / (2 * math.pi)).log() / 2 - remainder(a) - deviance(a, torch.from_numpy(x))).exp().numpy()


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


register(Gamma())
