"""The algebra of each conjugate family, on tensors with any leading dimensions.

A block's `state` is `[..., S]`. `terms` are a reading's constants (see `program.structure.readings.Reading`), with the
same leading dimensions. Each family has K features, and a reading has Y outcomes.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .counts import NODE_COST, BetaBinomial, Counts, NegativeBinomial
from .stirling import TINY, deviance, remainder_slope

Terms = Sequence[Tensor]

# The most counts that are listed as separate outcomes.
MAX_WINDOW = 2**15
# An exact reveal agrees with what is known if it is this close, relatively: users type float32 numbers.
REVEAL_TOLERANCE = 1e-6


def stacked(arrays: Sequence[Any], fill: float = 0.0) -> Tensor:
    """Arrays stacked as float64, padded at their ends with `fill`."""
    shapes = {getattr(array, "shape", ()) for array in arrays}
    if len(shapes) == 1:
        return torch.from_numpy(np.array(arrays, dtype=np.float64))
    result = np.full((len(arrays), *np.max(list(shapes), 0)), fill, dtype=np.float64)
    for row, array in enumerate(arrays):
        result[row][tuple(map(slice, array.shape))] = array
    return torch.from_numpy(result)


class Family(ABC):
    name: str
    finite_outcomes = True

    def start(self, prior: np.ndarray) -> Tensor:
        """The states `[blocks, S]` of the prior."""
        return torch.tensor(prior)

    def pack(self, readings: Sequence[tuple[Any, ...]]) -> Terms:
        """The terms of several readings, as tensors with that leading dimension."""
        return [stacked(column) for column in zip(*readings, strict=True)]

    def updated(self, state: Tensor, terms: Terms, outcome: Tensor) -> Tensor:
        return state + self.evidence(terms, outcome)

    def canonical(self, state: Tensor) -> Tensor:
        """A form of the state that is the same for the same belief."""
        return state

    def spread(self, state: Tensor, scores: Tensor) -> Tensor:
        """The variances `[..., G]` of the linear functions `scores [..., K, G]` of the features."""
        return self.variance(state)[..., None] * scores[..., 0, :] ** 2

    def variance(self, state: Tensor) -> Tensor:
        raise TypeError("Only a block of one feature has a variance.")

    def counts(self, state: Tensor, terms: Terms) -> Counts | None:
        """The law of the outcome, if it is a count that can pass 1."""
        return None

    def draw(self, state: Tensor, terms: Terms, uniform: Tensor) -> Tensor:
        """The predictive outcome at quantile `uniform`."""
        if (counts := self.counts(state, terms)) is not None:
            return counts.quantile(uniform[..., None])[..., 0]
        values, probs = self.outcomes(state, terms)
        return values.expand_as(probs).gather(-1, quantile_index(probs, uniform)[..., None])[..., 0]

    def shifts(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        """How each outcome moves the expected features `[..., Y, K]`, and its probability. Not for `counts`."""
        raise TypeError("These outcomes can't be listed.")

    @abstractmethod
    def evidence(self, terms: Terms, outcome: Tensor) -> Tensor:
        """What an outcome adds to the state."""

    @abstractmethod
    def allows(self, terms: Terms, outcome: Tensor) -> Tensor:
        """Whether the outcome is one that the reading can give."""

    @abstractmethod
    def features(self, state: Tensor) -> Tensor:
        """The expected features `[..., K]`."""

    @abstractmethod
    def outcomes(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        """The outcomes `[..., Y]` and their predictive probabilities."""

    @abstractmethod
    def worth(self, state: Tensor, terms: Terms) -> Tensor:
        """How many of these readings the present knowledge is worth: 0 for a reveal."""

    @abstractmethod
    def lowest(self, state: Tensor, scores: Tensor) -> Tensor:
        """The least that `scores [..., K, G]` can be in any world still possible."""

    @abstractmethod
    def information(self, state: Tensor, terms: Terms) -> Tensor:
        """The mutual information of the block and the outcome, in nats."""

    @abstractmethod
    def sample(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Features `[..., K]` drawn from each state."""

    def gamma_shapes(self, state: Tensor) -> Tensor:
        """The shapes `[..., G]` of the standard Gamma variates that a draw is made from; 0 for padding."""
        return state

    def features_given(self, state: Tensor, logs: Tensor) -> Tensor:
        """The features `[..., K]` of the draw that is made from the `logs` of those variates."""
        return logs.softmax(-1)


def log_gammas(shapes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The logs of standard Gamma variates, which unlike the variates don't underflow at small shapes."""
    with np.errstate(divide="ignore"):
        return np.log(rng.gamma(shapes + 1)) - rng.exponential(size=shapes.shape) / shapes


def quantile_index(probs: Tensor, uniform: Tensor) -> Tensor:
    """The index at quantile `uniform` in (0, 1) of each row of weights; never one of weight zero."""
    totals = probs.cumsum(-1)
    return (totals < (uniform[..., None] * totals[..., -1:]).to(totals.dtype)).sum(-1)


def _count_information(counts: Counts) -> Tensor:
    values, probs = counts.rule()
    return (probs * counts.divergence(values)).sum(-1).clamp_min(0)


def _draw_information(concentrations: Tensor) -> Tensor:
    """What one draw tells of a Dirichlet simplex: the mean of ψ(a + 1) - log(a) over it, less that of the total."""
    total = concentrations.sum(-1, keepdim=True)
    shapes = torch.cat([concentrations, total], -1).clamp_min(TINY)
    signed = torch.cat([concentrations, -total], -1)
    free = (concentrations > 0).sum(-1) - 1
    return (((signed * remainder_slope(shapes)).sum(-1) + free / 2) / total[..., 0]).clamp_min(0)


def gaussian_information(signal: Tensor, noise: Tensor) -> Tensor:
    return (signal / noise).nan_to_num(0, torch.inf).log1p() / 2


def _whole(outcome: Tensor) -> Tensor:
    return (outcome >= 0) & (outcome == outcome.round())


class BetaFamily(Family):
    name = "beta"

    def evidence(self, terms: Terms, outcome: Tensor) -> Tensor:
        trials, flipped = terms
        successes = outcome + flipped * (trials - 2 * outcome)
        return torch.stack([successes, trials - successes], -1)

    def allows(self, terms: Terms, outcome: Tensor) -> Tensor:
        return _whole(outcome) & (outcome <= terms[0])

    def features(self, state: Tensor) -> Tensor:
        return state[..., :1] / (state[..., :1] + state[..., 1:])

    def variance(self, state: Tensor) -> Tensor:
        a, b = state.unbind(-1)
        return a * b / ((a + b) ** 2 * (a + b + 1))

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

    def information(self, state: Tensor, terms: Terms) -> Tensor:
        counts = self.counts(state, terms)
        return _draw_information(state) if counts is None else _count_information(counts)

    def worth(self, state: Tensor, terms: Terms) -> Tensor:
        return (state[..., 0] + state[..., 1]) / terms[0]

    def lowest(self, state: Tensor, scores: Tensor) -> Tensor:
        return scores[..., 0, :].clamp_max(0)

    def sample(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.beta(state[..., :1], state[..., 1:])

    def features_given(self, state: Tensor, logs: Tensor) -> Tensor:
        return logs.softmax(-1)[..., :1]


class GammaFamily(Family):
    name = "gamma"
    finite_outcomes = False

    def evidence(self, terms: Terms, outcome: Tensor) -> Tensor:
        return torch.stack(torch.broadcast_tensors(outcome, terms[0]), -1)

    def allows(self, terms: Terms, outcome: Tensor) -> Tensor:
        return _whole(outcome)

    def features(self, state: Tensor) -> Tensor:
        return state[..., :1] / state[..., 1:]

    def variance(self, state: Tensor) -> Tensor:
        return state[..., 0] / state[..., 1] ** 2

    def counts(self, state: Tensor, terms: Terms) -> Counts:
        exposure = terms[0][..., None]
        return NegativeBinomial(state[..., :1], exposure / state[..., 1:], exposure)

    def outcomes(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        raise TypeError("Poisson outcomes can't be listed.")

    def information(self, state: Tensor, terms: Terms) -> Tensor:
        return _count_information(self.counts(state, terms))

    def worth(self, state: Tensor, terms: Terms) -> Tensor:
        return state[..., 1] / terms[0]

    def lowest(self, state: Tensor, scores: Tensor) -> Tensor:
        return torch.where(scores[..., 0, :] < 0, -torch.inf, 0.0)

    def sample(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.gamma(state[..., :1], 1 / state[..., 1:])

    def gamma_shapes(self, state: Tensor) -> Tensor:
        return state[..., :1]

    def features_given(self, state: Tensor, logs: Tensor) -> Tensor:
        return logs.exp() / state[..., 1:]


class _Simplex(Family):
    """Families whose features are probabilities."""

    def spread(self, state: Tensor, scores: Tensor) -> Tensor:
        probs = self.features(state)[..., None]
        return (probs * (scores - (probs * scores).sum(-2, keepdim=True)) ** 2).sum(-2)

    def lowest(self, state: Tensor, scores: Tensor) -> Tensor:
        return torch.where(self.possible(state)[..., None], scores, torch.inf).amin(-2)

    def possible(self, state: Tensor) -> Tensor:
        return state > 0


class DirichletFamily(_Simplex):
    name = "dirichlet"

    def __init__(self, width: int) -> None:
        self.width = width

    def pack(self, readings: Sequence[tuple[Any, ...]]) -> Terms:
        return [stacked([coordinates for (coordinates,) in readings], fill=-1).long()]

    def evidence(self, terms: Terms, outcome: Tensor) -> Tensor:
        index = outcome.long().clamp(0, terms[0].shape[-1] - 1)[..., None]
        return (terms[0].take_along_dim(index, -1) == torch.arange(self.width, device=index.device)).double()

    def allows(self, terms: Terms, outcome: Tensor) -> Tensor:
        return _whole(outcome) & (outcome < (terms[0] >= 0).sum(-1))

    def features(self, state: Tensor) -> Tensor:
        return state / state.sum(-1, keepdim=True)

    def spread(self, state: Tensor, scores: Tensor) -> Tensor:
        return super().spread(state, scores) / (state.sum(-1, keepdim=True) + 1)

    def outcomes(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        probs = self.features(state).take_along_dim(terms[0].clamp_min(0), -1) * (terms[0] >= 0)
        return torch.arange(probs.shape[-1], device=state.device).double().expand_as(terms[0]), probs

    def worth(self, state: Tensor, terms: Terms) -> Tensor:
        return state.sum(-1)

    def shifts(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        probs, total = self.features(state), state.sum(-1)[..., None, None]
        drawn = torch.eye(self.width, dtype=state.dtype, device=state.device)
        rest = state @ (1 - drawn)  # not the total less its own, which cancels
        return (drawn * rest[..., None] - (1 - drawn) * state[..., None, :]) / (total * (total + 1)), probs

    def information(self, state: Tensor, terms: Terms) -> Tensor:
        return _draw_information(state)

    def sample(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return torch.from_numpy(log_gammas(state, rng)).softmax(-1).numpy()


class FiniteFamily(_Simplex):
    """The state is the log of unnormalised probabilities."""

    name = "finite"

    def __init__(self, width: int) -> None:
        self.width = width

    def start(self, prior: np.ndarray) -> Tensor:
        return torch.tensor(prior).log()

    def pack(self, readings: Sequence[tuple[Any, ...]]) -> Terms:
        values, tables = zip(*readings, strict=True)
        return [stacked(values, fill=1e300), stacked(tables), stacked(tables).log()]

    def _index(self, terms: Terms, outcome: Tensor) -> Tensor:
        return (terms[0] - outcome[..., None]).abs().argmin(-1, keepdim=True)

    def evidence(self, terms: Terms, outcome: Tensor) -> Tensor:
        return terms[2].take_along_dim(self._index(terms, outcome)[..., None], -2)[..., 0, :]

    def allows(self, terms: Terms, outcome: Tensor) -> Tensor:
        nearest = terms[0].take_along_dim(self._index(terms, outcome), -1)[..., 0]
        return (nearest - outcome).abs() <= REVEAL_TOLERANCE * nearest.abs() + 1e-12

    def canonical(self, state: Tensor) -> Tensor:
        return state - state.amax(-1, keepdim=True) - 1

    def possible(self, state: Tensor) -> Tensor:
        return state > -torch.inf

    def features(self, state: Tensor) -> Tensor:
        weights = (state - state.amax(-1, keepdim=True).clamp_min(-1e300)).exp()
        return weights / weights.sum(-1, keepdim=True).clamp_min(1)

    def outcomes(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        return terms[0], (terms[1] * self.features(state)[..., None, :]).sum(-1)

    def worth(self, state: Tensor, terms: Terms) -> Tensor:
        probs = self.features(state)
        joint = terms[1] * probs[..., None, :]
        squares = (probs**2).sum(-1)
        explained = ((joint**2).sum(-1) / joint.sum(-1).clamp_min(1e-300)).sum(-1) - squares
        return torch.where(explained > 1e-14, ((1 - squares) / explained - 1).clamp_min(0), torch.inf)

    def _joint(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor, Tensor]:
        """The outcomes' probabilities `[..., Y, 1]`; and with each value, their joint and their product."""
        features = self.features(state)[..., None, :]
        joint = features * terms[1]
        probs = joint.sum(-1, keepdim=True)
        return probs, joint, features * probs

    def shifts(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        probs, joint, product = self._joint(state, terms)
        lifts = joint.sub_(product)
        return lifts.mul_(lifts.abs() > product.mul_(2e-15)).div_(probs.clamp_min(1e-300)), probs[..., 0]

    def information(self, state: Tensor, terms: Terms) -> Tensor:
        _, joint, product = self._joint(state, terms)
        return deviance(joint, product).mul_((joint - product).abs_() > 2e-15 * product).sum((-2, -1))

    def sample(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        chosen = (state + rng.gumbel(size=state.shape)).argmax(-1)
        return (chosen[..., None] == np.arange(self.width)).astype(np.float64)

    def gamma_shapes(self, state: Tensor) -> Tensor:
        return self.possible(state).double()

    def features_given(self, state: Tensor, logs: Tensor) -> Tensor:
        chosen = (state - logs).nan_to_num(-torch.inf).argmax(-1)  # the Gumbel-max trick
        return torch.nn.functional.one_hot(chosen, self.width).double()


class NormalFamily(Family):
    """Independent coordinates. The state is (mean, variance); the terms are weight, offset and variance."""

    name = "normal"
    finite_outcomes = False

    def updated(self, state: Tensor, terms: Terms, outcome: Tensor) -> Tensor:
        (mean, variance), (weight, offset, noise) = state.unbind(-1), terms
        total = weight**2 * variance + noise
        share = torch.where(total > 0, variance / total, 0.0)
        left = torch.where(total > 0, share * noise, variance)
        return torch.stack([mean + share * weight * (outcome - offset - weight * mean), left], -1)

    def draw(self, state: Tensor, terms: Terms, uniform: Tensor) -> Tensor:
        (mean, variance), (weight, offset, noise) = state.unbind(-1), terms
        return offset + weight * mean + (weight**2 * variance + noise).sqrt() * torch.special.ndtri(uniform)

    def evidence(self, terms: Terms, outcome: Tensor) -> Tensor:
        raise TypeError("A reveal has no finite natural parameters; use updated().")

    def outcomes(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        raise TypeError("Normal outcomes can't be listed.")

    def allows(self, terms: Terms, outcome: Tensor) -> Tensor:
        return outcome.isfinite()

    def features(self, state: Tensor) -> Tensor:
        return state[..., :1]

    def variance(self, state: Tensor) -> Tensor:
        return state[..., 1]

    def worth(self, state: Tensor, terms: Terms) -> Tensor:
        return (terms[2] / (terms[0] ** 2 * state[..., 1])).nan_to_num(torch.inf, torch.inf)

    def lowest(self, state: Tensor, scores: Tensor) -> Tensor:
        return torch.where(self.spread(state, scores) > 0, -torch.inf, state[..., :1] * scores[..., 0, :])

    def information(self, state: Tensor, terms: Terms) -> Tensor:
        return gaussian_information(terms[0] ** 2 * state[..., 1], terms[2])

    def sample(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.normal(state[..., :1], np.sqrt(state[..., 1:]))


def family_named(name: str, width: int) -> Family:
    """The family of that name, for blocks of `width` features."""
    if name in ("dirichlet", "finite", "noise"):
        return DirichletFamily(width) if name == "dirichlet" else FiniteFamily(width)
    return {"beta": BetaFamily, "gamma": GammaFamily, "normal": NormalFamily}[name]()  # type: ignore[abstract]
