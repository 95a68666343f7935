"""Distributions built from others, and those whose own support, density or sampler can't be used as it stands.

Each is replaced by a `Restated` law that says what Pyro's sampler does. An atom beside a density scores as a spike
of width exp(-ATOM), so that a mass outweighs any density in a mixture, or in another world.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import pyro.distributions as dist
import torch
from torch import distributions as td
from torch.distributions import constraints

from ..core import internals
from .distributions import (
    PENALTY,
    WRAPPERS,
    Restated,
    Unusable,
    core,
    draw,
    dtype_of,
    element_support,
    is_plain_transform,
    log_density,
    log_odds,
    log_probs,
    shape_of,
    sum_last,
)
from .promotion import across_worlds
from .supports import example, is_discrete

ATOM = 100.0
Part: TypeAlias = Callable[[str, Any], torch.Tensor]  # (a part's name, its distribution) -> its value

_GAUSSIAN_MIXTURES = (dist.MixtureOfDiagNormals, dist.MixtureOfDiagNormalsSharedCovariance, dist.GaussianScaleMixture)
_GAUSSIANS = (dist.AVFMultivariateNormal, dist.OMTMultivariateNormal)  # only their gradients differ
_TORUS = constraints.independent(constraints.interval(-math.pi, math.pi), 1)


def parts_of(law: Any) -> list[Any]:
    """The distributions whose draws a draw of `law` is made from."""
    if isinstance(law, dist.MaskedMixture):
        return [law.component0, law.component1]
    inner = (getattr(law, name, None) for name in ("base_dist", "component_distribution", "observation_dist"))
    return [part for part in inner if isinstance(part, td.Distribution)]


def has_atoms(law: Any) -> bool:
    """Whether a law that is not one of whole numbers gives some single value a positive probability."""
    law = core(law)
    return isinstance(law, Compound) and law.atoms


class Compound(Restated):
    """A `source` distribution, scored and drawn through its `parts`.

    Attributes:
        atoms: See `has_atoms`.
    """

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.parts = [restated(part, within=source) for part in parts_of(source)]
        self.atoms = any(map(has_atoms, self.parts))

    @functools.cached_property
    def support(self) -> Any:
        hull = self._hull()
        return constraints.independent(hull, len(self.event_shape) - hull.event_dim)

    def _hull(self) -> Any:
        return _hull(self.parts)

    @property
    def dtype(self) -> torch.dtype:
        return functools.reduce(torch.promote_types, map(dtype_of, self.parts))

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        expanded = copy.copy(self)
        td.Distribution.__init__(expanded, torch.Size(batch_shape), self.event_shape)
        return expanded

    def compose(self, part: Part) -> torch.Tensor:
        """A draw, made of the values that `part` gives."""
        raise NotImplementedError

    def draw(self) -> torch.Tensor:
        return self.compose(lambda _, law: draw(law))


def _hull(laws: list[Any]) -> Any:
    """One support for every element, which holds those of all `laws`."""
    supports = [element_support(law) for law in laws]
    if all(each is supports[0] for each in supports) and not _has_tensors(supports[0]):
        return supports[0]
    if any(each.event_dim for each in supports):
        raise Unusable("A mixture of vectors with different constraints has no density. Draw each part apart.")

    supports = [constraints.integer_interval(0, 1) if each is constraints.boolean else each for each in supports]

    def end(name: str, extreme: Any) -> Any:
        ends: list[Any] = [getattr(each, name, None) for each in supports]
        if any(each is None for each in ends):
            return None
        if not any(isinstance(each, torch.Tensor) for each in ends):
            return (min if extreme is torch.amin else max)(ends)
        return extreme(torch.stack([extreme(torch.as_tensor(each).double()) for each in ends]))

    low, high = end("lower_bound", torch.amin), end("upper_bound", torch.amax)
    whole = all(each.is_discrete for each in supports)
    if low is None:
        return dist.constraints.integer if whole else constraints.real
    if high is None:
        return (type(constraints.nonnegative_integer) if whole else constraints.greater_than_eq)(low)
    return (constraints.integer_interval if whole else constraints.interval)(low, high)


def _has_tensors(support: Any) -> bool:
    return any(isinstance(getattr(support, end, None), torch.Tensor) for end in ("lower_bound", "upper_bound"))


def _at(law: Any, value: torch.Tensor, soft: bool) -> torch.Tensor:
    """The log density of a part, at values that another part may have drawn. Its gradient stays finite."""
    if element_support(law) is constraints.real or isinstance(core(law), Restated) or law.event_shape:
        return log_density(law, value, soft)
    scores = log_density(law, value, soft)
    inside = (scores > PENALTY) & (scores < math.inf)
    if not anywhere(~inside):
        return scores
    outside = scores.detach().nan_to_num(-math.inf, -math.inf, -math.inf)
    return torch.where(inside, log_density(law, torch.where(inside, value, example(law).detach())), outside)


def _picked(values: torch.Tensor, index: torch.Tensor, event_dims: int) -> torch.Tensor:
    """From `values [..., K, *event]`, those at `index [...]`."""
    axis = -1 - event_dims
    index = index.long().reshape(index.shape + (1,) * -axis)
    return values.take_along_dim(index, axis).squeeze(axis)


class _ZeroInflated(Compound):
    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.atoms = not is_discrete(self.parts[0])

    def _hull(self) -> Any:
        return _hull(self.parts if self.atoms else [*self.parts, dist.Bernoulli(0.0)])

    def _gate(self) -> Any:
        given = next(name for name in vars(self.source) if name.startswith("gate"))  # the other is derived later
        return dist.Bernoulli(self.source.gate) if given == "gate" else dist.Bernoulli(logits=self.source.gate_logits)

    def score(self, value: torch.Tensor, soft: bool) -> torch.Tensor:
        (shut, open_), zero = log_odds(self._gate()), value == 0
        slab = open_ + _at(self.parts[0], value, soft)
        return torch.where(zero, _sum([shut + ATOM * self.atoms, slab]), slab)

    def compose(self, part: Part) -> torch.Tensor:
        zero = part("zero", self._gate().expand(self.batch_shape))
        return torch.where(zero == 1, 0, part("slab", self.parts[0].expand(self.batch_shape)))


def _sum(scores: list[torch.Tensor]) -> torch.Tensor:
    return _log_sum(torch.stack(torch.broadcast_tensors(*scores), -1), -1)


def _log_sum(scores: torch.Tensor, dim: int) -> torch.Tensor:
    """`logsumexp`, with a gradient of 0 and not NaN where every term is -inf."""
    total = scores.clamp(min=-1e300).logsumexp(dim)
    return torch.where(total > -1e299, total, -math.inf)


class _Atoms(Compound):
    """An `Empirical`, or a `Delta` inside a mixture."""

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.atoms = True
        if isinstance(source, dist.Empirical):
            self.values, self.logs = internals.samples(source), source.log_weights.log_softmax(-1)
        else:
            self.values, self.logs = source.v.unsqueeze(-1 - source.event_dim), torch.zeros(1)
            if anywhere(source.log_density != 0):
                raise Unusable("A Delta inside a mixture can't have a log_density. Use pyro.factor in the prior.")

    def _hull(self) -> Any:
        return constraints.real

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def score(self, value: torch.Tensor, soft: bool) -> torch.Tensor:
        if anywhere(across_worlds(self.values, torch.amax) != across_worlds(self.values, torch.amin)):
            raise Unusable(
                f"A {type(self.source).__name__} whose values move with the world has no density to compare. "
                'Return the choice as well, as in `{"exact": flag, "value": y}`, or give it a little Normal noise.'
            )
        dims = len(self.event_shape)
        same = sum_last(value.unsqueeze(-1 - dims) != self.values, dims) == 0
        return _log_sum(torch.where(same, self.logs, -math.inf), -1) + ATOM * self.event_shape.numel()

    def compose(self, part: Part) -> torch.Tensor:
        values = self.values.expand(*self.batch_shape, -1, *self.event_shape)
        if isinstance(self.source, dist.Delta):
            return values.reshape(shape_of(self))
        index = part("index", dist.Categorical(logits=self.logs).expand(self.batch_shape))
        return _picked(values, index, len(self.event_shape))


class _Mixture(Compound):
    def score(self, value: torch.Tensor, soft: bool) -> torch.Tensor:
        parts = _at(self.parts[0], value.unsqueeze(-1 - len(self.event_shape)), soft)
        return _log_sum(parts + log_probs(self.source.mixture_distribution), -1)

    def compose(self, part: Part) -> torch.Tensor:
        index = part("index", self.source.mixture_distribution.expand(self.batch_shape))
        each = self.parts[0].expand(self.batch_shape + self.parts[0].batch_shape[-1:])
        return _picked(part("components", each), index, len(self.event_shape))


class _Either(Compound):
    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.atoms |= len(set(map(is_discrete, self.parts))) > 1

    def score(self, value: torch.Tensor, soft: bool) -> torch.Tensor:
        spike = ATOM * self.event_shape.numel() * self.atoms
        first, second = (_at(part, value, soft) + spike * is_discrete(part) for part in self.parts)
        return torch.where(self.source.mask, second, first)

    def compose(self, part: Part) -> torch.Tensor:
        first, second = (part(str(number), law.expand(self.batch_shape)) for number, law in enumerate(self.parts))
        return torch.where(self.source.mask[(..., *[None] * len(self.event_shape))], second, first)


class _HiddenMarkov(Compound):
    """As in Pyro, a step is a transition and then an observation."""

    def score(self, value: torch.Tensor, soft: bool) -> torch.Tensor:
        shown = _at(self.parts[0], value.unsqueeze(-len(self.event_shape)), soft)
        steps = self.source.transition_logits + shown.unsqueeze(-2)
        while steps.shape[-3] > 1:  # pairs of steps are joined, so a long series takes few calls
            even = steps.shape[-3] // 2 * 2
            joined = _log_sum(steps[..., 0:even:2, :, :, None] + steps[..., 1:even:2, None, :, :], -2)
            steps = torch.cat([joined, steps[..., even:, :, :]], -3)
        return _log_sum(self.source.initial_logits + _log_sum(steps[..., 0, :, :], -1), -1)

    def compose(self, part: Part) -> torch.Tensor:
        source, steps = self.source, (*self.batch_shape, self.event_shape[0])
        size = source.initial_logits.shape[-1]
        states = [part("start", dist.Categorical(logits=source.initial_logits).expand(self.batch_shape))]
        for step, logits in enumerate(source.transition_logits.expand(*steps, size, size).unbind(-3)):
            states.append(part(f"state{step}", dist.Categorical(logits=_picked(logits, states[-1], 1))))
        shown = part("shown", self.parts[0].expand((*steps, size)))
        return _picked(shown, torch.stack(states[1:], -1), len(self.event_shape) - 1)


class _Folded(Compound):
    def _hull(self) -> Any:
        return constraints.nonnegative

    def score(self, value: torch.Tensor, soft: bool) -> torch.Tensor:
        above, below = (_at(self.parts[0], side, soft) for side in (value, -value))
        once = (value == 0) & (self.atoms or is_discrete(self.parts[0]))
        return torch.where(value >= 0, torch.where(once, above, _sum([above, below])), -math.inf)

    def compose(self, part: Part) -> torch.Tensor:
        return part("signed", self.parts[0].expand(self.batch_shape)).abs()


class _Resupported(Restated):
    """A distribution with a sound density and sampler, whose draws lie in another set than it declares."""

    def __init__(self, source: Any, support: Any) -> None:
        super().__init__(source)
        self._support = support

    @property
    def support(self) -> Any:
        return self._support

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        return type(self)(self.source.expand(batch_shape), self._support)

    def score(self, value: torch.Tensor, soft: bool) -> torch.Tensor:
        return log_density(self.source, value, soft)

    def draw(self) -> torch.Tensor:
        return draw(self.source)


class _WithGaps(_Resupported):
    """A Normal whose observations may be NaN where they are missing."""

    def score(self, value: torch.Tensor, soft: bool) -> torch.Tensor:
        law, seen = self.source, value.isfinite()
        gaps = (value.nan_to_num(0.0, 0.0, 0.0) - law.loc) * seen
        if not self.event_shape:
            return torch.where(seen, dist.Normal(0.0, law.scale).log_prob(gaps), 0.0)
        covariance = torch.where(seen[..., None] & seen[..., None, :], law.covariance_matrix, torch.eye(seen.shape[-1]))
        marginal = dist.MultivariateNormal(torch.zeros(self.event_shape), covariance)
        return marginal.log_prob(gaps) + (~seen).sum(-1) * math.log(2 * math.pi) / 2


def anywhere(condition: torch.Tensor) -> bool:
    """Whether `condition` holds for some element in some world. The model's own path is not steered by it."""
    with internals.modes_disabled():
        return bool(across_worlds(condition, torch.any).any())


def _rewrapped(law: Any, within: Any) -> Any:
    if isinstance(law, dist.MaskedDistribution) and within is not None:
        raise Unusable(f"A {type(within).__name__} of a masked distribution has no density. Mask the whole site.")
    inner = restated(law.base_dist, within)
    if inner is not law.base_dist:
        law = copy.copy(law)
        law.base_dist = inner
    return law


def _transformed(law: Any, within: Any) -> Any:
    if isinstance(law, dist.FoldedDistribution):
        return _Folded(law)
    if isinstance(law, dist.RelaxedBernoulliStraightThrough):
        return dist.Bernoulli(logits=law.logits)
    if isinstance(law, dist.RelaxedOneHotCategoricalStraightThrough):
        return dist.OneHotCategorical(logits=law.logits)
    if isinstance(law, td.RelaxedOneHotCategorical):
        return _Resupported(law, constraints.simplex)
    if not is_plain_transform(law):
        return law
    law = _rewrapped(law, law)
    if has_atoms(law.base_dist):
        raise Unusable("A TransformedDistribution of one with atoms has no density. Transform the slab or the draw.")
    return law


def _gaussian_mixture(law: Any, within: Any) -> Any:
    if isinstance(law, dist.GaussianScaleMixture):
        each = dist.Normal(0.0, law.component_scale[:, None] * law.coord_scale)
    else:
        shared = isinstance(law, dist.MixtureOfDiagNormalsSharedCovariance)
        each = dist.Normal(law.locs, law.coord_scale.unsqueeze(-2) if shared else law.coord_scale)
    return _Mixture(dist.MixtureSameFamily(law.categorical, each.to_event(1)))


_RULES: list[tuple[Any, Callable[[Any, Any], Any]]] = [
    (WRAPPERS, _rewrapped),
    (td.TransformedDistribution, _transformed),
    (_GAUSSIANS, lambda law, _: dist.MultivariateNormal(law.loc, scale_tril=law.scale_tril)),
    (_GAUSSIAN_MIXTURES, _gaussian_mixture),
    (dist.ZeroInflatedDistribution, lambda law, _: _ZeroInflated(law)),
    (dist.Empirical, lambda law, _: _Atoms(law)),
    (dist.Delta, lambda law, within: law if within is None else _Atoms(law)),
    (td.MixtureSameFamily, lambda law, _: _Mixture(law)),
    (dist.MaskedMixture, lambda law, _: _Either(law)),
    (dist.DiscreteHMM, lambda law, _: _HiddenMarkov(law)),
    (dist.SineSkewed, lambda law, _: _Resupported(law, _TORUS)),
    (td.GeneralizedPareto, lambda law, _: _Resupported(law, constraints.greater_than_eq(law.loc))),
    ((dist.NanMaskedNormal, dist.NanMaskedMultivariateNormal), lambda law, _: _WithGaps(law, law.support)),
]


@functools.cache
def _rule(kind: type) -> Callable[[Any, Any], Any] | None:
    for family, rule in _RULES:
        if issubclass(kind, family):
            # A user's subclass with a density of its own is taken at its word.
            own = kind.log_prob.__module__.split(".")[0] not in ("torch", "pyro")  # type: ignore[attr-defined]
            return None if own else rule
    return None


def restated(law: Any, within: Any = None) -> Any:
    """`law`, or one that draws the same values and can be relied on. It may be a part `within` another."""
    kind: Any = type(law)
    rule = _rule(kind)
    return law if rule is None else rule(law, within)
