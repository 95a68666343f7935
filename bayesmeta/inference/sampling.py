"""Draws as many worlds as a value needs to reach its precision."""

import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from ..core import arguments
from ..core.errors import ArgumentError, SlowModelWarning
from ..core.history import History
from ..core.progress import Pace
from ..core.seeds import derive
from ..program.runner import Program
from ..program.simulators import SimulatedPrior
from .population import Population, Sampler
from .replicates import Replicated

PRECISION = 0.005
MAX_WORLDS, MAX_WORLDS_IN_A_LOOP = 2**19, 2**13
MAX_ENTRIES = 2**24  # of any one table
WORK = 1.6e8  # table entries in all, which take a few seconds
# A precision that was asked for may take samples this many times larger, and this many of them.
LARGER, MAX_SAMPLES = 4, 64
PATIENCE = 60  # seconds of simulation past which a sample doesn't grow, unless a precision was asked for

Results = dict[Hashable, Replicated]
Measure = Callable[[Population, Sequence[Hashable], int], Results]


def checked_precision(precision: object) -> float | None:
    """The user's `precision`, which is a share or None."""
    if precision is not None and not 0 < arguments.real("precision", precision) < 1:
        raise ArgumentError(f"precision is a share of the value, between 0 and 1, such as 0.001; not {precision!r}.")
    return None if precision is None else arguments.real("precision", precision)


@dataclass(frozen=True)
class Sampling:
    """Where a sampled value gets its worlds, and how hard it tries.

    Attributes:
        precision: The standard error that the user asked for, as a share of the highest value.
        doubt: Why no sample can bound its error, if that is so.
        leader: The column of the Bayes decision, if a closed form gives it.
        fresh: Whether a search has used the worlds at hand, which would flatter what it found.
        work: The table entries allowed in all.
        aim: The precision to reach if none was asked for.
        paces: Those of the simulators that are run in each world, by key.
    """

    program: Program
    sampler: Sampler
    history: History
    seed: int
    precision: float | None = None
    doubt: str = ""
    leader: int | None = None
    fresh: bool = False
    work: float = WORK
    aim: float = PRECISION
    paces: Mapping[Hashable, Pace] = field(default_factory=dict)

    @property
    def decisions(self) -> int:
        """How many are open, or a guess at the number of a target's classes."""
        return len(self.program.problem.decisions_at(self.history)) or 8

    def costs(self, computations: Sequence[Hashable]) -> dict[Hashable, float]:
        return {computation: self.program.problem.cost_of(computation, self.history) for computation in computations}

    def doubted(self) -> bool:
        """Whether no error can be trusted. If so it warns."""
        if self.doubt:
            warnings.warn(f"{self.doubt} Sampled values have infinite errors.", RuntimeWarning, stacklevel=2)
        return bool(self.doubt)

    def refined(self, measure: Measure, keys: Sequence[Hashable], width: float) -> Results:
        """`measure` on the worlds at hand, and again on as many as the leading values need.

        `width` is a guess at the table entries for each world and key.
        """
        program, seed = self.program, self.seed
        population = _possible(self.sampler.population(None, derive(seed, "pilot")))
        if self.fresh and not population.exact and len(population.worlds) < self.sampler.affordable:
            population = self.sampler.population(2 * len(population.worlds), derive(seed, "fresh"))
        pilot = max(1024, int(min(MAX_ENTRIES / width, 2 * self.work / width / len(keys))))
        if not population.exact and len(population.worlds) > 2 * pilot:
            population = self.sampler.population(pilot, derive(seed, "pilot"))
        looped = program.mapper.looped()
        found = measure(population, keys, derive(seed, 0))
        if self.doubted():
            return {key: result.widened(math.inf) for key, result in found.items()}
        slow = program.mapper.looped() != looped or (not population.exact and program.prior.loops)
        size, larger = len(population.worlds), LARGER if self.precision else 1
        for stage in () if population.exact else (1, 2):
            again, growth = self._imprecise(found, size)
            if not again:
                break
            widths = [found[key].width for key in again]
            wanted = min(
                max(1.3 * size * growth, 2 * size, *(found[key].least for key in again)),
                larger * min(MAX_WORLDS_IN_A_LOOP if slow else MAX_WORLDS, self.work / sum(widths)),
                larger * self.sampler.affordable * (self.work / WORK),
                larger * min(MAX_ENTRIES / max(widths), 2 * MAX_ENTRIES / program.prior.breadth),
            )
            if wanted < (1.5 if stage == 1 else 3) * size or self._too_slow(again, size, wanted):
                break
            size = int(wanted) // 1024 * 1024 or 1024
            found |= measure(self.sampler.population(size, derive(seed, "more", stage)), again, derive(seed, stage))
        found = self._pooled(measure, found, size) if self.precision else found
        return {key: _stretched(result, population.stretch) for key, result in found.items()}

    def _too_slow(self, keys: Sequence[Hashable], size: int, wanted: float) -> bool:
        """Whether simulators would take too long in `wanted` worlds. It is said aloud, as no seed repeats a clock."""
        paces, prior = [self.paces[key] for key in keys if key in self.paces], self.program.prior
        paces += [prior.pace] if isinstance(prior, SimulatedPrior) and not self.history else []
        if self.precision or (seconds := (size + wanted) * sum(pace.seconds for pace in paces)) <= PATIENCE:
            return False
        warnings.warn(
            f"These values come from {size:,} runs of a slow simulator, and their errors allow for that. A precision "
            f"of {self.aim:.1%} would take {seconds / 60:.0f} min or more. Pass `precision` to choose one.",
            SlowModelWarning,
            stacklevel=2,
        )
        return True

    def _imprecise(self, found: Results, size: float) -> tuple[list[Hashable], float]:
        """The keys that need more than `size` worlds, and by what factor the leading ones do."""
        open_ = {key: result for key, result in found.items() if 0 < result.estimate.stderr < math.inf}
        top = max(
            (abs(result.estimate.value) for result in found.values() if result.estimate.value < math.inf), default=0
        )
        wanted = (self.precision or self.aim) * top + 1e-300
        again = {key: result for key, result in open_.items() if result.estimate.stderr > wanted or result.least > size}
        leading = [result.estimate.stderr for result in again.values() if result.estimate.upper >= top / 3]
        if not leading and not any(result.least > size for result in again.values()):
            return [], 0.0
        return list(again), min(max(leading, default=0.0) / wanted, 1e3) ** 2

    def _pooled(self, measure: Measure, found: Results, size: int) -> Results:
        """Doubles the number of samples averaged, until the values are precise or their errors stop falling."""
        samples, (keys, _) = 1, self._imprecise(found, math.inf)
        while keys and samples < MAX_SAMPLES:
            seeds = [derive(self.seed, "pooled", number) for number in range(samples, 2 * samples)]
            more = [measure(_possible(self.sampler.population(size, seed)), keys, seed) for seed in seeds]
            before, samples = found, 2 * samples
            found = found | {key: _mean([found[key], _mean([each[key] for each in more])]) for key in keys}
            falling = lambda key: samples < 8 or found[key].estimate.stderr < 0.97 * before[key].estimate.stderr  # noqa: B023
            keys = [key for key in self._imprecise(found, math.inf)[0] if key in keys and falling(key)]
        return found


def _stretched(result: Replicated, stretch: float) -> Replicated:
    if stretch == 1 or len(result.values) == 1:
        return result
    return result.widened(float(result.values[1:].std().nan_to_num()) * math.sqrt(stretch**2 - 1))


def _mean(results: Sequence[Replicated]) -> Replicated:
    values = torch.stack(torch.broadcast_tensors(*(result.values for result in results))).mean(0)
    return replace(results[0], values=values, slack=sum(result.slack for result in results) / len(results))


def _possible(population: Population) -> Population:
    if not population.exact or population.weights.all():
        return population
    rows = population.weights.nonzero()[:, 0]
    return Population(population.worlds.take(rows), population.weights[rows], 1, exact=True)
