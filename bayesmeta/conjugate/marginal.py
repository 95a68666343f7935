"""The law of a block's one feature, as the quadrature for EVPI needs it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

LADDER = np.array([-40, -12, -6, -3, -1, 0, 1, 3, 6, 12, 40])  # first panels' edges, in standard deviations


@dataclass(frozen=True)
class Marginal(ABC):
    """A variable x with two parameters. For `mean`, `index` and `tails` they may be arrays."""

    a: Any = 0.0
    b: Any = 0.0

    @property
    def mean(self) -> Any:
        return 0 * self.a

    @property
    def index(self) -> Any:
        """The power at which its tails fall. At 1 or less it has no mean."""
        return math.inf

    @abstractmethod
    def points(self) -> np.ndarray:
        """x at each step of the `LADDER`, and then out to where its tails underflow or follow their `index`."""

    @abstractmethod
    def far_tail(self, x: np.ndarray, high: np.ndarray) -> np.ndarray:
        """The probability above `x` where it is `high`, and below it elsewhere."""

    @abstractmethod
    def moment(self, x: np.ndarray) -> np.ndarray:
        """E (X - mean) over X > x, which Stein's identity gives from the density at x."""

    def tails(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities below and above `x`. The one on the far side from the mean keeps its relative accuracy."""
        far = self.far_tail(x, high := x > self.mean)
        return np.where(high, 1 - far, far), np.where(high, far, 1 - far)
