"""The posterior at one history, inferred when it is first needed, and the worlds that it gives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from ..core import seeds
from ..core.declined import Declined
from ..core.history import History
from ..core.problem import Problem
from ..program.runner import Program
from ..program.worlds import Worlds
from .analysis import Analysis
from .batched.base import Origin
from .batched.product import ProductBeliefs
from .fixed_sample import FixedSample
from .importance import sampler_for
from .population import Parametric, Posterior, Sampler
from .simulated import SimulatedPosterior

# The draws behind a decision, where the particles at hand are too few or there are none.
SUMMARY_DRAWS = 2**15
# These see for themselves to a step that has no likelihood. Other engines need one to be learned for them.
UPDATE_ANY = (Parametric, SimulatedPosterior)


@dataclass(frozen=True)
class Settings:
    """How a belief and its descendants do inference."""

    analysis: Analysis
    method: str
    particles: int | None
    seed: int


class Fit:
    """The part of a `Belief` that makes no decisions."""

    def __init__(
        self, settings: Settings, history: History, earlier: Posterior | None = None, reason: str = ""
    ) -> None:
        vars(self).update(_settings=settings, _history=history, _earlier=(earlier, reason))

    _settings: Settings
    _history: History
    _earlier: tuple[Posterior | None, str]
    searched = False  # whether a search has used the worlds at hand

    @property
    def problem(self) -> Problem:
        """The problem that this is a belief about."""
        return self._settings.analysis.problem

    @property
    def history(self) -> History:
        """The results that it is conditioned on."""
        return self._history

    @property
    def analysis(self) -> Analysis:
        """What was learned about the model that this belief is true to."""
        return self._settings.analysis

    @property
    def options(self) -> tuple[str, int | None, int]:
        """The method, particles and seed of its inference."""
        return self._settings.method, self._settings.particles, self._settings.seed

    @property
    def self_contained(self) -> bool:
        """Whether updates need nothing that could have changed, and so stay true to that model without a check."""
        analysis = self._settings.analysis
        return analysis.closed and self._settings.method in ("auto", "exact") and not analysis.watch.reassigned

    @property
    def program(self) -> Program:
        """The problem's functions, run over many worlds at once."""
        return self._settings.analysis.program

    @property
    def posterior(self) -> Posterior:
        """What the inference engine made."""
        return self._fit[0]

    def _seed(self, purpose: str) -> int:
        return seeds.derive(self._settings.seed, purpose, len(self.history))

    @cached_property
    def _fit(self) -> tuple[Posterior, str]:
        return self._inferred() if self.self_contained else self.analysis.call(self._inferred)

    def _inferred(self) -> tuple[Posterior, str]:
        if "_same" in vars(self):
            return vars(self)["_same"]._fit
        (earlier, reason), settings = self._earlier, self._settings
        vars(self)["_earlier"] = (None, "")  # so that a long chain of updates doesn't keep every posterior
        if earlier is not None and (isinstance(earlier, UPDATE_ANY) or not self.program.simulates(self.history)):
            later = earlier.conditioned(self.history, self._seed("update"))
            if not isinstance(later, Declined):
                return later, reason
        return settings.analysis.fit(self.history, settings.method, settings.particles, self._seed("fit"))

    def worlds(self, count: int, seed: int) -> Worlds:
        """Equally weighted draws of the world."""
        if isinstance(self.posterior, Parametric):
            return self.posterior.worlds(count, seed)
        if not self.history and not self.program.conditioned:
            return self.program.sample(count, seed)
        population = self.posterior.population(self._all_worlds, seed)
        stream = seeds.generator(seed, self.program.device)
        return population.worlds.take(torch.multinomial(population.weights, count, True, generator=stream))

    @property
    def _all_worlds(self) -> int | None:
        return int(self.posterior.affordable) if isinstance(self.posterior, FixedSample) else None

    @cached_property
    def linear(self) -> ProductBeliefs | None:
        """This belief in closed form, if it is conjugate and the utility is linear."""
        return next(self.closed_forms(), None)

    @property
    def sampler(self) -> Sampler:
        """A source of worlds in which the rare ones that matter have their share."""
        return self._sampler[0]

    @cached_property
    def _sampler(self) -> tuple[Sampler, str]:
        if "_same" in vars(self):
            return vars(self)["_same"]._sampler
        if self.linear is not None and self.linear.plainly_sampled:
            return self.posterior, ""
        if isinstance(self.posterior, FixedSample):
            return self.posterior, self.posterior.shortage
        return sampler_for(self.program, self.posterior, self.history, self._seed("rare"))

    def _origin(self, size: Callable[[], int | None]) -> Origin:
        population = lambda: self._sampler[0].population(size(), self._seed("population"))
        return Origin(self.program, self.posterior, self.history, population, self._seed("tables"))

    @property
    def origin(self) -> Origin:
        """What a decision is made from."""

        def draws() -> int | None:
            more = self.posterior.exact or self._sampler[0] is not self.posterior
            return int(min(SUMMARY_DRAWS, self._sampler[0].affordable)) if more else self._all_worlds

        return self._origin(draws)

    def closed_forms(self) -> Iterator[ProductBeliefs]:
        """Fresh closed forms of this belief, the quickest first. A later one covers more kernels."""
        forms = (ProductBeliefs.of(self._origin(lambda: None), correlated) for correlated in (False, True))
        return (form for form in forms if not isinstance(form, Declined))
