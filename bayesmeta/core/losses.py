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
    """Guess `target(theta)`, and lose 1 if the guess is wrong."""


class LogLoss(TargetLoss):
    """Report a dict of probabilities for `target(theta)`, and lose -ln of that given to the truth."""
