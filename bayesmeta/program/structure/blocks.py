"""Splits a prior into independent blocks, each with a few *features* in which utilities can be linear.

| Family | Block | Features |
|---|---|---|
| normal | one standardised coordinate of the Gaussian sites | itself |
| beta, gamma | one element of a site | itself (a Uniform is rescaled to [0, 1]) |
| dirichlet | one simplex | its coordinates |
| finite | one element of a discrete site | an indicator for each value |
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .kinds import GAUSSIAN, parameters
from .probing import CHECK_ROWS, LONG_STEP, Probes
from .tracing import Unstructured

MAX_FEATURES = 5_000
_FAMILIES = {
    **dict.fromkeys(GAUSSIAN, "normal"),
    **dict.fromkeys(("Beta", "Uniform"), "beta"),
    **dict.fromkeys(("Gamma", "Exponential"), "gamma"),
    **dict.fromkeys(("Bernoulli", "Binomial", "Categorical"), "finite"),
    "Dirichlet": "dirichlet",
}


@dataclass(frozen=True)
class PriorSite:
    """A latent site: `len(prior)` blocks of `width` features each, numbered from `start`.

    `prior` has a row for each block: (mean, variance), (a, b), (shape, rate), concentrations or probabilities.
    """

    name: str
    family: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int
    prior: np.ndarray
    bounds: tuple[torch.Tensor, ...] = ()

    @property
    def simplex(self) -> bool:
        return self.family in ("dirichlet", "finite")

    @property
    def width(self) -> int:
        return self.prior.shape[1] if self.simplex else 1

    @property
    def stop(self) -> int:
        return self.start + len(self.prior) * self.width

    def values(self, features: torch.Tensor) -> torch.Tensor:
        """The site's values `[n, *shape]` from its features `[n, stop - start]`; standardised if Gaussian."""
        if self.family == "finite":
            features = features.reshape(len(features), -1, self.width).argmax(-1)
        values = features.reshape(len(features), *self.shape).to(self.dtype)
        if self.bounds:
            low, high = (bound.to(values.device) for bound in self.bounds)
            return low + (high - low) * values
        return values

    def probe_values(self, probes: Probes) -> torch.Tensor:
        """The site's value in each probe world. A simplex rests at its likeliest vertex, as a rare one may pay much."""
        features = probes.column(self.start, self.stop)
        if self.simplex:
            blocks = features.view(len(features), -1, self.width)
            blocks[:, np.arange(len(self.prior)), self.prior.argmax(1)] += 1 - blocks.sum(-1)
        return self.values(features)


def binomial_table(trials: float, probs: np.ndarray, width: int) -> np.ndarray:
    """The probabilities `[len(probs), width]` of 0, 1, ... successes."""
    if trials == 1 and width == 2:
        return np.stack([1 - probs, probs], -1)
    from scipy.stats import binom

    return binom.pmf(np.arange(width), trials, probs[:, None])


def describe(name: str, kind: str, law: Any, start: int) -> PriorSite:
    """The blocks of a latent site whose distribution is `law`."""
    if kind not in _FAMILIES:
        raise Unstructured(f"prior site {name!r} is {kind}, which has no conjugate form")
    family, count = _FAMILIES[kind], math.prod(law.batch_shape)
    shape = tuple(law.batch_shape + law.event_shape)
    given = [value.detach().double().numpy() for value in parameters(kind, law)]
    if not count or not all(np.isfinite(value).all() for value in given):
        raise Unstructured(f"prior site {name!r} is empty or has an improper parameter")
    if start + math.prod(shape) * (given[1].max() + 1 if kind == "Binomial" else 1) > MAX_FEATURES:
        raise Unstructured(f"the prior has more than {MAX_FEATURES:,} features")
    columns = [value.reshape(count, -1) for value in given]
    if family == "normal":
        prior = np.tile([0.0, 1.0], (math.prod(shape), 1))
    elif kind == "Uniform":
        prior = np.ones((count, 2)) * (columns[1] > columns[0])
    elif kind == "Exponential":
        prior = np.hstack([np.ones((count, 1)), columns[0]])
    elif kind == "Bernoulli":
        prior = binomial_table(1, columns[0][:, 0], 2)
    elif kind == "Binomial":
        width = int(columns[1].max()) + 1
        prior = np.vstack([binomial_table(n[0], p, width) for p, n in zip(*columns, strict=True)])
    else:
        prior = np.hstack(columns)
    proper = given[0] >= 0 if family == "normal" else prior >= 0 if family == "finite" else prior > 0
    if not proper.all():
        raise Unstructured(f"prior site {name!r} has an improper parameter")
    dtype = torch.long if kind == "Categorical" else torch.float64
    bounds = tuple(torch.tensor(value) for value in given) if kind == "Uniform" else ()
    return PriorSite(name, family, shape, dtype, start, prior, bounds)


@dataclass(frozen=True)
class Group:
    """All blocks of one family, padded to one width: their priors, and their feature numbers (-1 pads)."""

    prior: np.ndarray
    columns: np.ndarray


def grouped(sites: list[PriorSite]) -> dict[str, Group]:
    """The sites' blocks by family."""
    groups = {}
    for family in dict.fromkeys(site.family for site in sites):
        members = [site for site in sites if site.family == family]
        width = max(site.width for site in members)
        if width * sum(len(site.prior) for site in members) > MAX_FEATURES:
            raise Unstructured(f"the prior has more than {MAX_FEATURES:,} features")
        priors, columns = [], []
        for site in members:
            padding = ((0, 0), (0, width - site.width))
            numbers = np.arange(site.start, site.stop).reshape(-1, site.width)
            priors.append(np.pad(site.prior, padding))
            columns.append(np.pad(numbers, padding, constant_values=-1))
        groups[family] = Group(np.vstack(priors), np.vstack(columns))
    return groups


def probes_for(sites: list[PriorSite]) -> Probes:
    """Probe worlds that move each feature of `sites` in turn."""
    rng = np.random.default_rng(0)
    steps, owners, checks = [], [], []
    for site in sites:
        count, size = len(site.prior), site.stop - site.start
        steps.append(np.full(size, 1.0 if site.simplex else LONG_STEP))
        firsts = site.start + site.width * np.arange(count)
        owners.append(np.repeat(firsts, site.width) if site.family == "finite" else np.full(size, -1))
        draws = rng.random((CHECK_ROWS, count, site.width))
        if site.simplex:
            draws = draws == draws.max(-1, keepdims=True) if site.family == "finite" else draws
            draws = draws / draws.sum(-1, keepdims=True)
        checks.append(draws.reshape(CHECK_ROWS, size))
    return Probes(np.concatenate(steps), np.concatenate(owners), np.hstack(checks))
