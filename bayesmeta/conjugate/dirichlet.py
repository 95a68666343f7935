"""A Dirichlet simplex, read by Categorical draws. The term `[Y]` is the coordinate behind each value."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ..core.arrays import stacked
from ..program.structure.sites import PriorSite
from .blocks import Draw, positive
from .discrete import Proportions, simplex_spread, whole
from .family import Terms, register


class Dirichlet(Proportions):
    name, priors, likelihoods = "dirichlet", (dist.Dirichlet,), (dist.Categorical,)

    def prior(self, site: PriorSite) -> np.ndarray:
        return positive(site, site["concentration"])

    def read(self, draw: Draw) -> tuple[Any, ...] | None:
        probs = draw.vertices("probs")[draw.columns >= 0]
        return (probs.argmax(0),) if np.isin(probs, (0, 1)).all() and (probs.sum(0) == 1).all() else None

    def pack(self, terms: Sequence[tuple[Any, ...]]) -> Terms:
        return [stacked([coordinates for (coordinates,) in terms], fill=-1).long()]

    def evidence(self, state: Tensor, terms: Terms, outcome: Tensor) -> Tensor:
        index = outcome.long().clamp(0, terms[0].shape[-1] - 1)[..., None]
        return (terms[0].take_along_dim(index, -1) == torch.arange(state.shape[-1], device=index.device)).double()

    def allows(self, terms: Terms, outcome: Tensor) -> Tensor:
        return whole(outcome) & (outcome < (terms[0] >= 0).sum(-1))

    def features(self, state: Tensor) -> Tensor:
        return state / state.sum(-1, keepdim=True)

    def spread(self, state: Tensor, scores: Tensor) -> Tensor:
        return simplex_spread(self.features(state), scores) / (state.sum(-1, keepdim=True) + 1)

    def world(self, state: Tensor, variates: Tensor) -> Tensor:
        return variates.softmax(-1)

    def outcome_count(self, terms: tuple[Any, ...]) -> float:
        return len(terms[0])

    def outcomes(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        probs = self.features(state).take_along_dim(terms[0].clamp_min(0), -1) * (terms[0] >= 0)
        return torch.arange(probs.shape[-1], device=state.device).double().expand_as(terms[0]), probs

    def shifts(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        probs, total = self.features(state), state.sum(-1)[..., None, None]
        drawn = torch.eye(state.shape[-1], dtype=state.dtype, device=state.device)
        rest = state @ (1 - drawn)  # not the total less its own, which cancels
        return (drawn * rest[..., None] - (1 - drawn) * state[..., None, :]) / (total * (total + 1)), probs

    def worth(self, state: Tensor, terms: Terms) -> Tensor:
        return state.sum(-1)

    def lowest(self, state: Tensor, scores: Tensor) -> Tensor:
        return torch.where(state[..., None] > 0, scores, torch.inf).amin(-2)


register(Dirichlet())
