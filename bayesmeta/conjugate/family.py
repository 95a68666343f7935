"""What a conjugate family does: recognise, update and predict. See docs/extending-families.md.

A prior is split into independent *blocks*. A block has K *features*, in which utilities may be linear, and its belief
is a `state [..., S]`. Each number in an outcome is a *reading* of one block, with constants called `terms`. States,
terms and outcomes are float64 tensors with the same leading dimensions, or ones that broadcast.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import stacked
from ..program.structure.sites import PriorSite
from .blocks import Additive, Draw, Group
from .marginal import Marginal

Terms = Sequence[Tensor]

# An exact reveal agrees with what is known if it is this close, relatively: users type float32 numbers.
REVEAL_TOLERANCE = 1e-6
# The predictive quantiles that stand in for a closed form that a family lacks.
QUANTILES = 64


@dataclass(frozen=True, eq=False)
class Reading:
    """One number in an outcome, and how it depends on `block` of `family`.

    A reading that touches several blocks of a joint Gaussian has `block` -1, and `weights` on every block. Its
    `mix` of the outcome's earlier numbers is subtracted first, which takes out the noise that it shares with them.
    """

    family: "ConjugateFamily"
    block: int
    terms: tuple[Any, ...]
    weights: np.ndarray | None = None
    mix: np.ndarray | None = None

    @cached_property
    def signature(self) -> bytes:
        """Equal for readings that treat their blocks alike, whichever blocks those are."""
        parts = (*self.terms, self.weights, self.mix)
        arrays = [np.asarray(part, dtype=np.float64) for part in parts if part is not None]
        text = repr((self.family.name, [array.shape for array in arrays])).encode()
        return hashlib.blake2b(text + b"".join(a.tobytes() for a in arrays), digest_size=8).digest()


class Joint(Protocol):
    """One posterior of all the blocks of a family."""

    @property
    def states(self) -> Tensor:
        """`[blocks, S]`, while they are independent."""

    def absorbed(self, reading: Reading, outcomes: np.ndarray) -> Self | None:
        """After a reading gave each of `outcomes`; None if that is impossible."""

    def swept(self, blocks: Tensor, terms: Terms, outcomes: Tensor) -> Self | None:
        """After one reading each of some distinct blocks; None if one is impossible or needs `absorbed`."""

    def features(self, variates: Tensor | None = None) -> Tensor:
        """The features `[n, blocks, ...]` of the worlds that those variates make; without any, their mean."""


class ConjugateFamily(ABC):
    """The abstract methods give exact inference. Each of the others makes some value exact or quick."""

    name: str
    priors: tuple[type, ...]  # the distributions of its prior sites
    likelihoods: tuple[type, ...]  # the distributions of the kernel sites that it can `read`
    sites = 1  # how many prior sites make a block: families with more look at the prior first

    linear = False  # the mean of its one feature is linear in the outcomes, so n resolve n / (n + `worth`) of it
    symmetric = False  # a reading moves the mean up and down alike
    gaussian = False  # the blocks are coordinates of one `Gaussian`, which readings may tie together
    counted = False  # a reading has few outcomes, and its `evidence` adds whole numbers to the state
    coin = False  # the state is pseudo-counts of heads and tails, and a reading's first term its flips
    tabular = False  # the state is log probabilities, and a reading's terms are values and a likelihood table

    # Recognise.

    def recognise(self, sites: Sequence[PriorSite]) -> Group | None:
        """Its blocks among the sites that no other family has taken."""
        own = [site for site in sites if site.kind in self.priors]
        return Group.of(own, [self.prior(site) for site in own]) if own else None

    @abstractmethod
    def prior(self, site: PriorSite) -> np.ndarray:
        """The states `[elements, S]` of a prior site."""

    @abstractmethod
    def read(self, draw: Draw) -> tuple[Any, ...] | None:
        """The terms of a draw that depends on one of its blocks, or None if that isn't conjugate."""

    def read_values(self, group: Group, values: Mapping[int, Additive]) -> dict[int, Reading]:
        """Readings for those it knows of the numbers that are not draws, by their places in the outcome."""
        return {}

    def pooled(self, terms: Sequence[tuple[Any, ...]]) -> tuple[Any, ...] | None:
        """The terms of one reading that is worth the same as several of one block."""
        return None

    def pack(self, terms: Sequence[tuple[Any, ...]]) -> Terms:
        """The terms of several readings, as tensors with that leading dimension."""
        return [stacked(column) for column in zip(*terms, strict=True)]

    # Update.

    def start(self, prior: np.ndarray) -> Joint:
        """The posterior before any reading."""
        return Independent(self, torch.tensor(prior))

    @abstractmethod
    def allows(self, terms: Terms, outcome: Tensor) -> Tensor:
        """Whether the outcome is one that the reading can give."""

    @abstractmethod
    def updated(self, state: Tensor, terms: Terms, outcome: Tensor) -> Tensor:
        """The state after an outcome."""

    def absorbed(self, state: Tensor, terms: Terms, outcomes: Tensor) -> Tensor:
        """One state `[1, S]` after each of `outcomes [n]` of one reading."""
        for outcome in outcomes.split(1):
            state = self.updated(state, terms, outcome)
        return state

    def canonical(self, state: Tensor) -> Tensor:
        """A form of the state that is the same for the same belief."""
        return state

    # Predict.

    @abstractmethod
    def draw(self, state: Tensor, terms: Terms, uniform: Tensor) -> Tensor:
        """The predictive outcome at quantile `uniform`."""

    @abstractmethod
    def features(self, state: Tensor) -> Tensor:
        """The expected features `[..., K]`."""

    @abstractmethod
    def spread(self, state: Tensor, scores: Tensor) -> Tensor:
        """The variances `[..., G]` of the linear functions `scores [..., K, G]` of the features."""

    @abstractmethod
    def shapes(self, state: Tensor) -> Tensor:
        """The shapes `[..., V]` of the Gamma variates that make a world: infinity for a Normal one, 0 for none."""

    @abstractmethod
    def world(self, state: Tensor, variates: Tensor) -> Tensor:
        """The features, nuisances too, that `variates [..., V]` make: logs of standard Gammas, or standard Normals."""

    def sample(self, state: Tensor, rng: np.random.Generator) -> Tensor:
        """Features `[..., K]` drawn from each state on the CPU."""
        return self.world(state, standard_variates(self.shapes(state), rng))[..., : self.features(state).shape[-1]]

    def deviations(self, state: Tensor, ranks: Tensor, seed: int) -> Tensor:
        """`[B, blocks, K, N]` float32 draws of the features less their means, stratified by `ranks [blocks, N]`."""
        states = state[:, :, None].expand(-1, -1, ranks.shape[1], -1).cpu()
        draws = self.sample(states, np.random.default_rng(seed)).to(state.device).mT.float()
        return draws - draws.mean(-1, keepdim=True)

    def outcome_count(self, terms: tuple[Any, ...]) -> float:
        """How many outcomes a reading has. Exact planning needs few, and their `outcomes`."""
        return math.inf

    def outcomes(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        """The outcomes `[..., Y]` and their predictive probabilities; of endless counts, all but a negligible tail."""
        raise NotImplementedError

    def summands(self, state: Tensor, terms: Terms) -> int:
        """The most outcomes that `myopic` sums for any of these readings, for counting effort."""
        return 1 if self.overrides("myopic") else QUANTILES

    def shifts(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        """How each outcome moves the expected features `[..., Y, K]`, and its probability."""
        each, own = state[..., None, :], [term[..., None] for term in terms]
        if self.overrides("outcomes"):
            values, probs = self.outcomes(state, terms)
        else:
            probs = state.new_full((QUANTILES,), 1 / QUANTILES)
            values = self.draw(each, own, probs.cumsum(0) - probs / 2)
        after = self.features(self.updated(each.expand(*state.shape[:-1], probs.shape[-1], -1), own, values))
        return after - (probs[..., None] * after).sum(-2, keepdim=True), probs

    # Value.

    def overrides(self, method: str) -> bool:
        """Whether it has its own. The `myopic` and `information` here only guide plans, and users see samples."""
        return getattr(type(self), method) is not getattr(ConjugateFamily, method)

    def myopic(self, state: Tensor, terms: Terms, gaps: Tensor, scores: Tensor, tails: bool) -> Tensor:
        """The myopic VOC, when rivals are `gaps [..., G]` behind the leader and gain `scores [..., K, G]` on it.

        With `tails`, even a tiny value must have its digits.
        """
        shift, probs = self.shifts(state, terms)
        moves = shift @ scores if scores.shape[-1] > 1 else (shift * scores.mT).sum(-1, keepdim=True)
        return (probs * beyond(moves, gaps[..., None, :]).amax(-1)).sum(-1)

    def information(self, state: Tensor, terms: Terms) -> Tensor:
        """The mutual information of the block and the outcome, in nats."""
        return self.worth(state, terms).reciprocal().log1p() / 2

    def worth(self, state: Tensor, terms: Terms) -> Tensor:
        """How many of these readings the present knowledge is worth: 0 for a reveal."""
        shift, probs = self.shifts(state, terms)
        doubt = self.spread(state, torch.eye(shift.shape[-1]).to(state)).sum(-1)
        return (doubt / (probs * shift.square().sum(-1)).sum(-1) - 1).nan_to_num(torch.inf, torch.inf).clamp_min(0)

    def normal_approximation(self, state: Tensor, gaps: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Gaps and standard deviations of Normal rivals that would overtake by about as much."""
        return gaps, self.spread(state, scores).sqrt()

    def lowest(self, state: Tensor, scores: Tensor) -> Tensor:
        """A lower bound on `scores [..., K, G]` in any world still possible."""
        mean = (self.features(state)[..., None] * scores).sum(-2)
        return mean.masked_fill(self.spread(state, scores) > 0, -torch.inf)

    def marginal(self, state: np.ndarray) -> tuple[Marginal, float] | None:
        """For exact EVPI with one feature: the law of a variable x, and the feature's slope in x."""
        return None


def beyond(moves: Tensor, gaps: Tensor) -> Tensor:
    """max(0, moves - gaps), where a move that only closes its gap gains nothing, however it is rounded."""
    gains = moves - gaps
    return gains.mul_(gains > 1e-11 * gaps)


def standard_variates(shapes: Tensor, rng: np.random.Generator) -> Tensor:
    """A variate for each of a family's `shapes`. Gammas come as logs, which don't underflow at small shapes."""
    given, normal = shapes.numpy(), np.isinf(shapes.numpy())
    if normal.all():
        return torch.from_numpy(rng.normal(size=given.shape))
    if normal.any():
        variates = torch.from_numpy(rng.normal(size=given.shape))
        return variates.where(shapes.isinf(), standard_variates(shapes.nan_to_num(posinf=1), rng))
    with np.errstate(divide="ignore"):
        return torch.from_numpy(np.log(rng.gamma(given + 1)) - rng.exponential(size=given.shape) / given)


@dataclass(frozen=True)
class Independent:
    """The `Joint` of blocks that no reading ties together."""

    family: ConjugateFamily
    states: Tensor

    def absorbed(self, reading: Reading, outcomes: np.ndarray) -> Self | None:
        terms, seen, states = self.family.pack([reading.terms]), torch.from_numpy(outcomes), self.states.clone()
        states[reading.block] = after = self.family.absorbed(states[reading.block, None], terms, seen)[0]
        possible = self.family.allows(terms, seen).all() and not after.isneginf().all()
        return replace(self, states=states) if possible else None

    def swept(self, blocks: Tensor, terms: Terms, outcomes: Tensor) -> Self | None:
        after = self.family.updated(self.states[blocks], terms, outcomes)
        possible = self.family.allows(terms, outcomes).all() and not after.isneginf().all(-1).any()
        return replace(self, states=self.states.index_copy(0, blocks, after)) if possible else None

    def features(self, variates: Tensor | None = None) -> Tensor:
        return self.family.features(self.states)[None] if variates is None else self.family.world(self.states, variates)


FAMILIES: dict[str, ConjugateFamily] = {}
"""The families by name. Where two could take a prior site, the later one does."""


def register(family: ConjugateFamily) -> None:
    """Let problems that are made from now on use `family`, in place of any other of its name."""
    FAMILIES.pop(family.name, None)
    FAMILIES[family.name] = family
