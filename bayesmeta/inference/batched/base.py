"""What every batch of beliefs can do.

Shapes: B beliefs, D decisions, M options on offer. An *option* is a number that stands for a computation's
kernel at some history. `options` is `[B]` where each belief runs one, and `[1, M]` or `[B, M]` where each is
offered several. `outcomes` are flat vectors `[B, W]`, padded with zeros.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...core.history import History, Label
from ...core.outcomes import Layout

Uniforms = Callable[[int], Tensor]  # the random numbers `[B]` for an outcome's n-th element
Keyer = Callable[["Beliefs", Tensor | None], Tensor]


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


class Beliefs(ABC):
    """B immutable beliefs that descend from one root."""

    exact: bool
    logarithmic = False  # the loss is LogLoss, so `means` are the target's probabilities

    @property
    @abstractmethod
    def means(self) -> Tensor:
        """`[B, D]` expected utilities, up to a term that is the same for every decision."""

    @property
    @abstractmethod
    def decisions(self) -> Sequence[Label]:
        """The labels of the columns of `means`."""

    @abstractmethod
    def options(self, computations: Sequence[Label], history: History) -> list[int]:
        """The options that `computations` are at `history`."""

    @abstractmethod
    def layout(self, option: int) -> Layout: ...

    @abstractmethod
    def take(self, rows: Tensor) -> Self: ...

    @abstractmethod
    def updated(self, options: Tensor, outcomes: Tensor) -> Self: ...

    @abstractmethod
    def admits(self, options: Tensor, outcomes: Tensor) -> Tensor:
        """`[B]`, whether `updated` can be trusted with outcomes from outside the model."""

    @abstractmethod
    def drawn(self, options: Tensor, uniforms: Uniforms) -> tuple[Self, Tensor]:
        """The beliefs after outcomes drawn from their predictives, and those outcomes."""

    @abstractmethod
    def listable(self, option: int) -> bool:
        """Whether an option's outcomes are few enough to sum."""

    @abstractmethod
    def branches(self, options: Tensor) -> Branches:
        """The outcomes of options that are `listable`."""

    @abstractmethod
    def myopic(self, options: Tensor) -> Tensor:
        """`[B, M]` gross myopic VOC, over all of `decisions`."""

    @abstractmethod
    def exact_myopic(self, option: int) -> bool:
        """Whether `myopic` involves no sampling for this option."""

    @abstractmethod
    def normal_approximation(self, options: Tensor) -> NormalApproximation: ...

    @abstractmethod
    def information(self, options: Tensor) -> Tensor:
        """`[B, M]` information about the whole world, in nats."""

    @abstractmethod
    def evpi_bound(self) -> Tensor:
        """`[B]`, a cheap upper bound on the value of perfect information."""

    @abstractmethod
    def flawless(self) -> Tensor:
        """`[B, D]`, whether a decision is proved to have zero loss."""

    @abstractmethod
    def sample_utilities(self, count: int, seed: int) -> Tensor:
        """`[B, count, D]` utilities in worlds drawn from each belief, up to a term for each world."""

    @abstractmethod
    def keyer(self, options: Tensor, costs: Tensor, symmetric: bool) -> Keyer:
        """A function from beliefs and the options `[B, M]` used up to keys `[B]`, for a fixed action set `[M]`.

        Equal keys mean equal dynamic VOC. With `symmetric`, that may be up to a relabelling.
        """

    @abstractmethod
    def work(self, offered: int) -> Work:
        """The counts for one belief that is offered that many options."""

    def __len__(self) -> int:
        return len(self.means)


def padded(outcomes: Tensor, width: int) -> Tensor:
    """`outcomes [..., W]` with zeros appended, or its padding cut, to `width`."""
    extra = width - outcomes.shape[-1]
    return torch.nn.functional.pad(outcomes, (0, extra)) if extra else outcomes
