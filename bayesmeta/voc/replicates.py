"""Standard errors and bias from half-samples of a population's islands, and effort that adapts to them."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ..core.estimates import Estimate
from ..core.seeds import derive
from ..inference.population import ISLANDS, Population, Posterior
from ..program.runner import Program

RELATIVE_ERROR = 0.005
MAX_WORLDS, MAX_WORLDS_IN_A_LOOP = 2**19, 2**13
MAX_ENTRIES = 2**24  # of any one table
WORK = 1.6e8  # table entries in all, which take a few seconds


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
            return Estimate(whole if self.signed else max(whole, 0.0), exact=self.exact)
        bias = sum(halves) / len(halves) - whole if halves else 0.0
        variance = sum((half - whole - bias) ** 2 for half in halves) / max(len(halves), 1)
        # A downward bias comes from a tie in the present decision, and shrinks only as the root of the size.
        value = whole - bias * (2 if bias < 0 else 1)
        variance *= (ISLANDS - 1) / (ISLANDS - 3)  # that of Student's t, as the spread is itself estimated
        return Estimate(value if self.signed else max(value, 0.0), math.sqrt(variance + bias**2 + self.slack**2))


Measure = Callable[[Population, Sequence[Hashable], int], dict[Hashable, Replicated]]


def _possible(population: Population) -> Population:
    if not population.exact or population.weights.all():
        return population
    rows = population.weights.nonzero()[:, 0]
    return Population(population.worlds.take(rows), population.weights[rows], 1, exact=True)


def refined(
    program: Program,
    posterior: Posterior,
    measure: Measure,
    keys: Sequence[Hashable],
    seed: int,
    width: float,
) -> dict[Hashable, Replicated]:
    """`measure` on the worlds at hand, and again on as many as the leading values need.

    `width` is a guess at the table entries for each world and key.
    """
    population = _possible(posterior.population(None, derive(seed, "pilot")))
    pilot = max(1024, int(min(MAX_ENTRIES / width, 2 * WORK / width / len(keys))))
    if not population.exact and len(population.worlds) > 2 * pilot:
        population = posterior.population(pilot, derive(seed, "pilot"))
    looped = program.mapper.looped()
    found = measure(population, keys, derive(seed, 0))
    slow = program.mapper.looped() != looped or (not population.exact and program.prior.loops)
    for stage in range(1, 3):
        open_ = {key: result for key, result in found.items() if 0 < result.estimate.stderr < math.inf}
        if population.exact or not open_:
            break
        top = max(abs(result.estimate.value) for result in open_.values())
        wanted = RELATIVE_ERROR * top + 1e-300
        size = len(population.worlds)
        again = {k: r for k, r in open_.items() if r.estimate.stderr > wanted or r.least > size}
        leading = [r for r in again.values() if r.estimate.upper >= top / 3]
        if not leading and not any(result.least > size for result in again.values()):
            break
        needed = max((1.3 * size * min(r.estimate.stderr / wanted, 1e3) ** 2 for r in leading), default=0)
        widths = [result.width for result in again.values()]
        limits = (
            max(needed, 2 * size, *(result.least for result in again.values())),
            MAX_WORLDS_IN_A_LOOP if slow else MAX_WORLDS,
            getattr(posterior, "affordable", math.inf),
            min(MAX_ENTRIES / max(widths), 2 * MAX_ENTRIES / program.prior.breadth, WORK / sum(widths)),
        )
        if min(limits) < (1.5 if stage == 1 else 3) * size:
            break
        population = posterior.population(int(min(limits)) // 1024 * 1024 or 1024, derive(seed, "more", stage))
        found |= measure(population, list(again), derive(seed, stage))
    return found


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
