"""Losses on a discrete target, for problems whose decision is a report about it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .arguments import brief
from .errors import ArgumentError


@dataclass(frozen=True)
class TargetLoss:
    """A loss that depends on the world only through the discrete value `target(theta)`."""

    target: Callable[[Any], Any]

    def __post_init__(self) -> None:
        if not callable(self.target):
            raise ArgumentError(f"target must be a function of theta, not {brief(self.target)}.")


class ZeroOne(TargetLoss):
    """Guess `target(theta)`, and lose 1 if the guess is wrong.

    Args:
        target: A function of Θ with finitely many values.

    Example:
        >>> coin = lambda: pyro.sample("coin", dist.Bernoulli(0.8))
        >>> problem = bm.Problem(coin, lambda side, _: side, ["look"], loss=bm.ZeroOne(lambda side: side))
        >>> round(bm.infer(problem).risk, 4)
        0.2
    """


class LogLoss(TargetLoss):
    """Report a dict of probabilities for `target(theta)`, and lose -ln of that given to the truth.

    Args:
        target: A function of Θ with finitely many values.

    Example:
        >>> coin = lambda: pyro.sample("coin", dist.Bernoulli(0.5))
        >>> problem = bm.Problem(coin, lambda side, _: side, ["look"], loss=bm.LogLoss(lambda side: side))
        >>> round(bm.infer(problem).risk, 4)  # ln 2
        0.6931
    """
