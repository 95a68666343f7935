"""Standard errors and bias from half-samples of a population's islands."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ..core.estimates import Estimate
from .population import ISLANDS, Population


def _halves(islands: int) -> torch.Tensor:
    """Island weights: all of them, and then a balanced set of halves (rows of a Hadamard matrix)."""
    signs = torch.ones(1, 1, dtype=torch.float64)
    while len(signs) < islands:
        signs = torch.kron(signs.new_tensor([[1, 1], [1, -1]]), signs)
    return torch.cat([signs[:1], 1 + signs[1:], 1 - signs[1:]])[:, :islands]


@dataclass(frozen=True)
class Replicator:
    """Weighted sums over a population: first over all of it, and then over each half-sample."""

    population: Population

    @cached_property
    def weights(self) -> torch.Tensor:
        """`[islands, n]`."""
        return self.population.weights.view(self.population.islands, -1)

    @cached_property
    def _mixing(self) -> torch.Tensor:
        halves = _halves(self.population.islands).to(self.weights.device)
        return halves / (halves @ self.weights.sum(1))[:, None]

    def by_island(self, values: torch.Tensor) -> torch.Tensor:
        """`[N, ...]` as `[islands, n, ...]`."""
        return values.unflatten(0, self.weights.shape)

    def combined(self, sums: torch.Tensor) -> torch.Tensor:
        """Each island's weighted sums `[islands, ...]` as replicates `[R, ...]`."""
        return torch.tensordot(self._mixing, sums, 1)

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        """Replicates `[R, ...]` of the mean of `values [N, ...]`."""
        columns = self.by_island(values.reshape(len(values), -1))
        return self.combined((self.weights[:, None] @ columns).reshape(len(columns), *values.shape[1:]))

    def joint(self, probs: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        """Each island's `[islands, Y, D]` sums of `probs [N, Y]` times `table [N, D]`."""
        return self.by_island(probs).mT @ (self.weights[..., None] * self.by_island(table))

    def by_cell(self, cells: torch.Tensor, count: int, table: torch.Tensor) -> torch.Tensor:
        """`joint`, for an outcome that is the integer `cells [N]`."""
        islands = len(self.weights)
        places = (self.by_island(cells) + count * torch.arange(islands, device=cells.device)[:, None]).flatten()
        sums = table.new_zeros(islands * count, table.shape[1])
        return sums.index_add_(0, places, self.population.weights[:, None] * table).unflatten(0, (islands, count))


@dataclass(frozen=True)
class Replicated:
    """A statistic on a whole population and on its half-samples.

    Attributes:
        slack: A standard error from sources that the half-samples can't see.
        exact: The population and the sums over outcomes were both exact.
        width: Table entries that it took for each world.
        least: Worlds that it needs before it can be trusted.
        signed: Whether the truth can be negative.
    """

    values: torch.Tensor
    slack: float = 0.0
    exact: bool = False
    width: float = 1.0
    least: int = 0
    signed: bool = False

    def widened(self, error: float) -> "Replicated":
        return replace(self, slack=math.hypot(self.slack, error))

    @cached_property
    def estimate(self) -> Estimate:
        """The value less its bias, which a half-sample has twice over. That guess joins the error."""
        whole, *halves = self.values.tolist()
        if self.exact or math.isinf(whole):
            return Estimate(0.0 + (whole if self.signed else max(whole, 0.0)), exact=self.exact)  # never -0.0
        bias = sum(halves) / len(halves) - whole if halves else 0.0
        variance = sum((half - whole - bias) ** 2 for half in halves) / max(len(halves), 1)
        # A downward bias comes from a tie in the present decision, and shrinks only as the root of the size.
        value = whole - bias * (2 if bias < 0 else 1)
        variance *= (ISLANDS - 1) / (ISLANDS - 3)  # that of Student's t, as the spread is itself estimated
        return Estimate(value if self.signed else max(value, 0.0), math.sqrt(variance + bias**2 + self.slack**2))


def chosen_fairly(found: Mapping[Hashable, Replicated], costs: Mapping[Hashable, float]) -> dict[Hashable, Estimate]:
    """The estimates, where the highest of each cost also covers its luck in being picked from near equals."""
    estimates = {key: result.estimate for key, result in found.items()}
    rivals: dict[float, list[Hashable]] = {}
    for key, result in found.items():
        if len(result.values) > 1 and 0 < result.estimate.stderr < math.inf:
            rivals.setdefault(costs[key], []).append(key)
    for keys in rivals.values():
        best = max(keys, key=lambda key: estimates[key].value)
        halves = torch.stack(
            [found[key].values[1:] - found[key].values[1:].mean() + estimates[key].value for key in keys]
        )
        luck = float(halves.amax(0).mean()) - estimates[best].value
        estimates[best] = found[best].widened(1.5 * luck).estimate
    return estimates
