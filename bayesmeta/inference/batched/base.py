"""What every batch of beliefs does (`BeliefBatch`), and the optional protocols that a batch may add.

A batch inherits each protocol that it follows. Callers ask for a protocol and never for a kind of batch, and `State`
makes up for most that are missing. They are abstract classes because `isinstance` is slow on a `typing.Protocol`.

Shapes: B beliefs, D decisions, M options on offer. An *option* is a number that stands for a computation's
kernel at some history. `options` is `[B]` where each belief runs one, and `[1, M]` or `[B, M]` where each is
offered several. `outcomes` are flat vectors `[B, W]`, padded with zeros.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar, cast

import torch
from torch import Tensor

from ...core.declined import Declined
from ...core.errors import InferenceError
from ...core.history import History, Label
from ...core.outcomes import Layout
from ...program.runner import Program
from ..population import Population, Posterior
from ..scoring_rules import ScoringRule

Uniforms = Callable[[int], Tensor]  # the random numbers `[B]` for an outcome's n-th element
Keyer = Callable[[Any, Tensor | None], Tensor]  # from beliefs and the options `[B, M]` used up, keys `[B]`
Able = TypeVar("Able")


class Origin(NamedTuple):
    """What a batch of one is made from. `population()` gives weighted worlds, and may take a while."""

    program: Program
    posterior: Posterior
    history: History
    population: Callable[[], Population]
    seed: int


class Work(NamedTuple):
    """The numbers that one belief holds, that updating it touches, and that choosing and taking a step touches."""

    size: int
    update: float
    step: float


class NormalApproximation(NamedTuple):
    """A Normal approximation of what repeating each option could be worth.

    Learning its signal exactly is worth the summed `excess` of `gaps` and `sds`, `[B, M, J]`. Running it n times
    scales `sds` by sqrt(n / (n + worth)); `worth` is `[B, M]`.
    """

    gaps: Tensor
    sds: Tensor
    worth: Tensor


class Branches(NamedTuple):
    """Every possible outcome of each belief's option: whose it is, what it shows and its probability."""

    parents: Tensor
    outcomes: Tensor
    probs: Tensor


class BeliefBatch(ABC):
    """B immutable beliefs that descend from one root. This much is enough for sampled rollouts."""

    exact = False  # they are the true posteriors
    # Set if the decision is a report. `means` are then the target's probabilities or moments.
    scoring_rule: ScoringRule | None = None

    @property
    @abstractmethod
    def means(self) -> Tensor:
        """`[B, D]` expected utilities, up to a term that is the same for every decision."""

    @abstractmethod
    def take(self, rows: Tensor) -> Self:
        """The beliefs in `rows`, which may repeat."""

    @abstractmethod
    def updated(self, options: Tensor, outcomes: Tensor) -> Self:
        """The beliefs after `options [B]` showed `outcomes [B, W]`."""

    @abstractmethod
    def drawn(self, options: Tensor, uniforms: Uniforms) -> tuple[Self, Tensor]:
        """The beliefs after outcomes simulated from their predictives, and those outcomes."""

    # These three say what the numbers above stand for.

    @property
    @abstractmethod
    def decisions(self) -> Sequence[Label]:
        """The labels of the columns of `means`."""

    @abstractmethod
    def options(self, computations: Sequence[Label], history: History) -> list[int] | Declined:
        """The options that `computations` are at `history`, if this representation covers them all."""

    @abstractmethod
    def layout(self, option: int) -> Layout:
        """How an option's outcomes are flattened."""

    def work(self, offered: int) -> Work:
        """The counts for one belief that is offered that many options. By default it holds only its means."""
        size = self.means.shape[1]
        return Work(size, 3 * size, 48 * offered * size)


class Listing(BeliefBatch):
    """Lists outcomes, so that planners can sum over them."""

    @abstractmethod
    def listable(self, option: int) -> bool:
        """Whether an option's outcomes are few enough to sum."""

    def nearly_listable(self, option: int) -> bool:
        """Whether they are, but for a negligible tail. If there is a tail, myopic VOC must be exact."""
        return self.listable(option)

    @abstractmethod
    def branches(self, options: Tensor) -> Branches:
        """The outcomes of options that are `nearly_listable`."""


class Keyed(BeliefBatch):
    """Tells which beliefs are alike. Without it, rows are alike only if their histories are."""

    @abstractmethod
    def keyer(self, options: Tensor, costs: Tensor, symmetric: bool) -> Keyer:
        """For a fixed action set `[M]`. Equal keys mean equal dynamic VOC; with `symmetric`, up to a relabelling."""


class KeysAhead(ABC):
    """A `Keyer` that can key children without building them."""

    @abstractmethod
    def after(self, beliefs: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The outcomes of every option, their probabilities, and the keys that they lead to: `[B, M, Y]`."""


class Lookahead(BeliefBatch):
    """Values options without building the beliefs that they lead to."""

    @abstractmethod
    def myopic(self, options: Tensor) -> Tensor:
        """`[B, M]` gross myopic VOC, over all of `decisions`."""

    @abstractmethod
    def exact_myopic(self, option: int) -> bool:
        """Whether `myopic` involves no sampling for this option."""

    @abstractmethod
    def normal_approximation(self, options: Tensor) -> NormalApproximation:
        """What repeats could be worth."""

    @abstractmethod
    def information(self, options: Tensor) -> Tensor:
        """`[B, M]` information about the whole world, in nats."""


class Restricting(BeliefBatch):
    """Looks one step ahead when only some decisions will be open."""

    @abstractmethod
    def best_after(self, options: Tensor, allowed: Tensor) -> Tensor:
        """`[B, M]`, the expected highest of `means` after each option, among the decisions `allowed [B, M, D]`."""


class Repeating(BeliefBatch):
    """Takes in many runs of an option at once, so that rollouts can step in blocks."""

    @abstractmethod
    def after(self, options: Tensor, readings: Tensor, repeats: Tensor) -> "Repeating":
        """The beliefs after `repeats [B]` runs of `options [B]`, whose mean `readings` were `[B, R]`."""

    @abstractmethod
    def worth(self, options: Tensor) -> Tensor:
        """`[B]`, how many runs of `options [B]` would double what is known of their clearest reading."""


class Bounded(BeliefBatch):
    """Knows the value of perfect information, which bounds what any computation can gain.

    These serve planning, which asks of many beliefs at once. The precise figure for one is `Belief.regret`.
    """

    @abstractmethod
    def evpi_bound(self) -> Tensor:
        """`[B]`, an upper bound that is cheap enough for every step."""

    @abstractmethod
    def evpi_upper(self, seed: int) -> float:
        """For a batch of one, a tighter bound to report, with a margin for any sampling."""

    @abstractmethod
    def sample_utilities(self, count: int, seed: int) -> Tensor:
        """`[B, count, D]` utilities in worlds drawn from each belief, up to a term for each world."""

    def regrets(self, count: int, seed: int) -> Tensor:
        """`[B, count]` unbiased estimates of the value, or `[B, 1]` if it can be summed."""
        draws = self.sample_utilities(count, seed)
        return draws.amax(-1) - draws.take_along_dim(self.means.argmax(-1)[:, None, None], -1)[..., 0]


class Possibilities(BeliefBatch):
    """Knows what is still possible. Without it, nothing is proved and every outcome is admitted."""

    @abstractmethod
    def admits(self, options: Tensor, outcomes: Tensor) -> Tensor:
        """`[B]`, whether `updated` can be trusted with outcomes from outside the model."""

    @abstractmethod
    def flawless(self) -> Tensor:
        """`[B, D]`, whether a decision is proved to have zero loss."""

    @abstractmethod
    def provable(self, options: Tensor) -> bool:
        """For an exact batch of one, False if in some world no runs of `options [M]` make a decision `flawless`."""


def required(beliefs: BeliefBatch, protocol: Callable[..., Able]) -> Able:
    """`beliefs` as a `protocol` that the caller can't do without."""
    if protocol not in type(beliefs).__mro__:
        raise InferenceError(f"This needs {protocol.__name__} beliefs, which {type(beliefs).__name__} are not.")
    return cast(Able, beliefs)


def padded(outcomes: Tensor, width: int) -> Tensor:
    """`outcomes [..., W]` with zeros appended, or its padding cut, to `width`."""
    extra = width - outcomes.shape[-1]
    return torch.nn.functional.pad(outcomes, (0, extra)) if extra else outcomes


def distinct(options: Tensor) -> list[int]:
    """The options that occur in a vector of them."""
    return options.bincount().nonzero()[:, 0].tolist()
