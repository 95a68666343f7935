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
from torch.distributions import Beta, Categorical, Dirichlet, Distribution, Gamma, Normal

Terms = Sequence[Tensor]

# Counts are summed over a window that holds all but about 1e-15 of their law. A window wider than this is
# summed at a stride, where the law is so smooth that little is lost.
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
        return self.law(state).variance

    def span(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        """The least and greatest count worth summing over; zero where the outcome is not a count."""
        return state.new_zeros(()), state.new_zeros(())

    def draw(self, state: Tensor, terms: Terms, uniform: Tensor) -> Tensor:
        """The predictive outcome at quantile `uniform`."""
        values, probs = self.outcomes(state, terms)
        return values.expand_as(probs).gather(-1, quantile_index(probs, uniform)[..., None])[..., 0]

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
    def law(self, state: Tensor) -> Distribution: ...

    @abstractmethod
    def sample(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Features `[..., K]` drawn from each state."""


def quantile_index(probs: Tensor, uniform: Tensor) -> Tensor:
    """The index at quantile `uniform` in (0, 1) of each row of weights; never one of weight zero."""
    totals = probs.cumsum(-1)
    return (totals < (uniform[..., None] * totals[..., -1:]).to(totals.dtype)).sum(-1)


def _window(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Counts `[..., Y]` from `low` to `high`, and which of them are inside that range."""
    width = min(int((high - low).max()) + 1, MAX_WINDOW)
    stride = ((high - low + 1) / width).ceil()
    counts = low[..., None] + stride[..., None] * torch.arange(width, device=low.device)
    return torch.minimum(counts, high[..., None]), counts <= high[..., None]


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

    def span(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        trials, a, b = self._counted(state, terms)
        mean = trials * a / (a + b)
        reach = 10 * (mean * b * (a + b + trials) / ((a + b) * (a + b + 1))).sqrt()
        reach = reach + 40 * (1 + trials / (a + b))
        return (mean - reach).floor().clamp_min(0), (mean + reach).ceil().minimum(trials)

    def outcomes(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        trials, a, b = self._counted(state, terms)
        if (trials == 1).all():
            values = torch.stack([trials - 1, trials], -1)
            return values, torch.stack([b / (a + b), a / (a + b)], -1)
        counts, inside = _window(*self.span(state, terms))
        rest = trials[..., None] - counts
        logs = (a[..., None] + counts).lgamma() + (b[..., None] + rest).lgamma()
        logs = logs - (counts + 1).lgamma() - (rest + 1).lgamma()
        return counts, logs.masked_fill(~inside, -torch.inf).softmax(-1)

    def worth(self, state: Tensor, terms: Terms) -> Tensor:
        return (state[..., 0] + state[..., 1]) / terms[0]

    def lowest(self, state: Tensor, scores: Tensor) -> Tensor:
        return scores[..., 0, :].clamp_max(0)

    def law(self, state: Tensor) -> Distribution:
        return Beta(state[..., 0], state[..., 1], validate_args=False)

    def sample(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.beta(state[..., :1], state[..., 1:])


class GammaFamily(Family):
    name = "gamma"
    finite_outcomes = False

    def evidence(self, terms: Terms, outcome: Tensor) -> Tensor:
        return torch.stack(torch.broadcast_tensors(outcome, terms[0]), -1)

    def allows(self, terms: Terms, outcome: Tensor) -> Tensor:
        return _whole(outcome)

    def features(self, state: Tensor) -> Tensor:
        return state[..., :1] / state[..., 1:]

    def span(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        shape, odds = state[..., 0], terms[0] / state[..., 1]
        mean, sd = shape * odds, (shape * odds * (1 + odds)).sqrt()
        return (mean - 9 * sd).floor().clamp_min(0), (mean + 9 * sd + 36 * (1 + odds)).ceil()

    def outcomes(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        shape, odds = state[..., 0], terms[0] / state[..., 1]
        counts, inside = _window(*self.span(state, terms))
        logs = (shape[..., None] + counts).lgamma() - (counts + 1).lgamma()
        logs = logs - counts * (1 / odds[..., None]).log1p()
        return counts, logs.masked_fill(~inside, -torch.inf).softmax(-1)

    def worth(self, state: Tensor, terms: Terms) -> Tensor:
        return state[..., 1] / terms[0]

    def lowest(self, state: Tensor, scores: Tensor) -> Tensor:
        return torch.where(scores[..., 0, :] < 0, -torch.inf, 0.0)

    def law(self, state: Tensor) -> Distribution:
        return Gamma(state[..., 0], state[..., 1], validate_args=False)

    def sample(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.gamma(state[..., :1], 1 / state[..., 1:])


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

    def law(self, state: Tensor) -> Distribution:
        return Dirichlet(state.clamp_min(1e-300), validate_args=False)

    def sample(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # In logs, because Gamma draws underflow to zero at small concentrations.
        with np.errstate(divide="ignore"):
            logs = np.log(rng.gamma(state + 1)) - rng.exponential(size=state.shape) / state
        return torch.from_numpy(logs).softmax(-1).numpy()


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

    def law(self, state: Tensor) -> Distribution:
        return Categorical(self.features(state), validate_args=False)

    def sample(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        chosen = (state + rng.gumbel(size=state.shape)).argmax(-1)
        return (chosen[..., None] == np.arange(self.width)).astype(np.float64)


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

    def law(self, state: Tensor) -> Distribution:
        return Normal(state[..., 0], state[..., 1].sqrt(), validate_args=False)

    def sample(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.normal(state[..., :1], np.sqrt(state[..., 1:]))


def family_named(name: str, width: int) -> Family:
    """The family of that name, for blocks of `width` features."""
    if name in ("dirichlet", "finite", "noise"):
        return DirichletFamily(width) if name == "dirichlet" else FiniteFamily(width)
    return {"beta": BetaFamily, "gamma": GammaFamily, "normal": NormalFamily}[name]()  # type: ignore[abstract]
