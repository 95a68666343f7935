"""What is minimised: loss within a budget, loss plus priced cost, or the cost of a proof."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from .arguments import brief, positive, real
from .errors import ArgumentError

# Sums of costs carry rounding error, so a step may overdraw by this share of its own cost.
COST_TOLERANCE = 1e-6


def fits(cost: Any, budget: Any) -> Any:
    """Whether `cost` is within `budget`, for floats or tensors; ten steps of 0.1 fit 1."""
    return cost * (1 - COST_TOLERANCE) <= budget


class Objective:
    """Counts only what is spent after the history that it is given with.

    Other code asks an objective for these rules, and never for its type.

    Attributes:
        stops_early: Stopping competes with the computations, at a value of 0. Otherwise the cheapest one runs
            even when none is worth anything.
        needs_proof: An episode ends when a decision is certified, and may not end sooner. Only cost counts.
        total_name: What `total` is, in words.
    """

    budget: float
    price: float
    stops_early: ClassVar[bool] = False
    needs_proof: ClassVar[bool] = False
    total_name: ClassVar[str] = "loss"

    def __post_init__(self) -> None:
        budget = real("budget", self.budget)
        if budget < 0:
            raise ArgumentError(f"budget must be at least 0, not {brief(self.budget)}.")
        object.__setattr__(self, "budget", budget)

    def affords(self, cost: float) -> bool:
        """Whether a computation of this cost fits the budget."""
        return bool(fits(cost, self.budget))

    def after(self, spent: float) -> Self:
        """The same objective with `spent` taken off its budget."""
        return self.with_budget(self.budget - spent)

    def with_budget(self, budget: float) -> Self:
        """The same objective with `budget` left."""
        return dataclasses.replace(self, budget=max(0.0, budget))  # type: ignore[type-var]

    def total(self, loss: Any, cost: Any, certified: Any = True) -> Any:
        """The quantity minimised, given how an episode ended."""
        return loss + self.price * cost

    def same_but_for_budget(self, other: "Objective") -> bool:
        """Whether a state has the same value under both, given the budget that it has left."""
        return (type(self), self.price) == (type(other), other.price)


@dataclass(frozen=True)
class Budget(Objective):
    """Minimise expected loss, spending at most `budget`.

    Args:
        budget: The most that computations may cost in all.

    Example:
        >>> bm.dynamic_voc(bm.infer(bm.problems.bernoulli_arms(2)), bm.Budget(0.5)).best  # a flip costs 1
        STOP
    """

    budget: float
    price: float = field(default=0.0, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if math.isinf(self.budget):
            raise ArgumentError("Budget needs a finite budget. For no cap, use Price(price).")


@dataclass(frozen=True)
class Price(Objective):
    """Minimise expected loss plus `price` times cost, spending at most `budget`.

    Args:
        price: The loss that one unit of cost is worth.
        budget: The most that computations may cost in all.

    Example:
        >>> belief = bm.infer(bm.problems.bernoulli_arms(2))
        >>> bm.myopic_voc(belief, bm.Price(0.01)).best, bm.myopic_voc(belief, bm.Price(0.1)).best
        (0, STOP)
    """

    price: float = field()
    budget: float = math.inf
    stops_early = True
    total_name = "loss + price × cost"

    def __post_init__(self) -> None:
        super().__post_init__()
        capped_and_free = real("price", self.price) == 0 and math.isfinite(self.budget)
        object.__setattr__(self, "price", 0.0 if capped_and_free else positive("price", self.price))


@dataclass(frozen=True)
class Certificate(Objective):
    """Minimise the expected cost of proving that some decision has zero loss.

    Args:
        budget: The most that computations may cost in all.

    Example:
        >>> print(round(bm.solve(bm.problems.bernoulli_tree(1), bm.Certificate()).loss, 4))  # reveals needed
        1.0
    """

    budget: float = math.inf
    price: float = field(default=1.0, init=False, repr=False)
    needs_proof = True
    total_name = "cost of a certificate"

    def total(self, loss: Any, cost: Any, certified: Any = True) -> Any:
        return cost + np.where(certified, 0.0, math.inf)


def check_objective(objective: Any) -> None:
    """Refuse anything but the three objectives."""
    if not isinstance(objective, Budget | Price | Certificate):
        raise ArgumentError(f"objective must be Budget(budget), Price(price) or Certificate(), not {brief(objective)}.")
