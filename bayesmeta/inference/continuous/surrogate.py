"""A stand-in for a belief that values many points of a space quickly, and the same way every time.

It only guides a search. A belief is a row of N numbers, and anything at stake is a table `[D, N]` whose product with
that row is an expectation.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...program.rows import columns
from ...program.runner import Program
from ...program.sweeps import Sweep, UtilitySweep
from ...program.worlds import Worlds

Gain = Callable[[Tensor], Tensor]  # the value `[M]` of the computations at coordinates `[M, axes]`
Target = Callable[[Any], Any]
LEAST_NOISE = 1e-9  # as a share of a reading's variance


@dataclass(frozen=True)
class Thoroughness:
    """How much work a search does.

    Attributes:
        worlds: Those that stand for the belief.
        nodes: The outcomes that stand for one number.
        draws: Those that stand for several.
        starts: How many peaks are climbed.
        rounds: The most steps of a climb.
        tolerance: A climb ends when steps gain less than this share of the value.
    """

    worlds: int
    nodes: int
    draws: int
    starts: int
    rounds: int
    tolerance: float


ROUGH = Thoroughness(worlds=640, nodes=20, draws=96, starts=5, rounds=4, tolerance=5e-3)
CAREFUL = Thoroughness(worlds=512, nodes=32, draws=128, starts=8, rounds=25, tolerance=5e-4)
FINE = Thoroughness(worlds=2048, nodes=64, draws=512, starts=3, rounds=12, tolerance=2e-4)


class Surrogate(ABC):
    """One belief.

    Attributes:
        row: `[N]`, the belief itself.
        exact: Whether its values have no sampling error.
    """

    program: Program
    row: Tensor
    exact = False

    @abstractmethod
    def tabulated(self, function: Callable[[Worlds], Tensor]) -> Tensor:
        """The table of a function that gives `[worlds, D]`."""

    def of_target(self, target: Target) -> Tensor:
        """The table of the numbers in `target(theta)`."""
        return self.tabulated(lambda worlds: columns(self.program.apply(target, worlds)))

    @abstractmethod
    def table(self, utilities: UtilitySweep, units: Tensor) -> Tensor:
        """The table of the decisions at `units [D, axes]`."""

    @abstractmethod
    def expected(self, utilities: UtilitySweep, rows: Tensor, units: Tensor) -> Tensor:
        """`[R, T]`, the expected utility of the decisions `units [R, T, axes]` under the beliefs `rows [R, N]`."""

    @abstractmethod
    def differentiable(self, sweep: Sweep, units: Tensor) -> bool:
        """Whether the values of the computations at `units [M, axes]` have gradients."""

    @abstractmethod
    def posteriors(self, sweep: Sweep, unit: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
        """The chances `[J]` of some outcomes of one computation, and the beliefs `[J, N]` after them."""

    @abstractmethod
    def after(self, sweep: Sweep, unit: Tensor, seed: int, level: float | None = None) -> "Surrogate":
        """The belief after a random outcome of one computation, or the one at that quantile `level`."""

    @abstractmethod
    def loadings(self, table: Tensor) -> Tensor:
        """`[D, F]`, whose rows have the covariances of the table's as their products."""

    @abstractmethod
    def signals(self, sweep: Sweep, units: Tensor) -> Tensor:
        """`[M, R, F]`, the `loadings` of each computation's mean outcome, in units of its noise."""

    @abstractmethod
    def deciding(self, sweep: Sweep, table: Tensor) -> Gain:
        """Myopic VOC for a choice among the table's rows."""

    @abstractmethod
    def estimating(self, sweep: Sweep, table: Tensor) -> Gain:
        """The fall in the summed variance of the table's rows."""

    @abstractmethod
    def informing(self, sweep: Sweep, target: Target | None) -> Gain:
        """Information about `target(theta)`, or about all of Θ."""
