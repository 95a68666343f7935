"""The public belief: the posterior at one history."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial, wraps
from types import MappingProxyType
from typing import Any, TypeVar, cast

import torch

from ..core import arguments, seeds
from ..core.declined import Declined
from ..core.errors import HistoryError, InferenceError
from ..core.estimates import Estimate, Values
from ..core.history import History, Label, Step, label
from ..core.losses import SquaredError
from ..core.problem import Problem
from ..core.spaces import Space, excluding
from ..core.views import view
from .analysis import SAMPLERS, Analysis, ModelChanged
from .batched.base import BeliefBatch, Origin
from .batched.mdp import attempt
from .batched.product import ProductBeliefs
from .batched.state import State
from .batched.weighted import WeightedBeliefs
from .continuous.closed import restated
from .continuous.decisions import bayes_decision, regret_beyond, solved_worlds
from .continuous.narrowing import listed_parts
from .continuous.reports import Report, density_report, mean_report
from .continuous.targets import is_continuous, is_fine
from .export import to_arviz
from .fit import Fit, Settings
from .fixed_sample import FixedSample, TooFewDraws
from .risk import sampled_risk
from .sampling import Sampling

MAX_PARTICLES = 2**22
MAX_DRAWS = 10_000_000
MAX_HISTORY = 1_000_000

# Each makes a batch of one from an `Origin`, or declines. Planning uses the first that covers every kernel it meets.
REPRESENTATIONS: list[Callable[[Origin], BeliefBatch | Declined]] = [
    ProductBeliefs.of,
    partial(ProductBeliefs.of, correlated=True),
    WeightedBeliefs.of,
]

Result = TypeVar("Result")
Call = TypeVar("Call", bound=Callable[..., Any])


def checked(function: Call, exempt: Callable[["Belief"], bool] = lambda _: False) -> Call:
    """Make `function(belief, ...)` a public call, which raises if the model has changed since the belief was made."""

    @wraps(function)
    def call(belief: "Belief", *args: Any, **options: Any) -> Any:
        arguments.instance("belief", belief, Belief)
        if exempt(belief):
            return function(belief, *args, **options)
        result = belief.analysis.call(lambda: function(belief, *args, **options))
        if isinstance(result, Values):
            belief.analysis.confirm(result.best)
        return result

    return cast(Call, call)


def _checked_update(function: Call) -> Call:
    return checked(function, lambda belief: belief.self_contained)


def _checked_summary(function: Call) -> Call:
    return checked(function, lambda belief: belief.self_contained and belief.analysis.linear)


class Belief(Fit):
    """The posterior over worlds at one history. Immutable; made by `infer` and `update`.

    Attributes:
        history: The results that it is conditioned on.
        decision: The Bayes decision, which stopping now would take.
        risk: That decision's expected loss.
        available: The computations that may run next.
        method: "exact", "smc", "hmc", "nuts", "svi", "draws" or "simulation". `diagnostics` says why.

    Example:
        >>> belief = bm.infer(bm.problems.bernoulli_arms(2), [(1, 1)])
        >>> belief.decision, belief.method
        (1, 'exact')
    """

    _pending: tuple[Label, ...] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A Belief is immutable: update() returns a new one.")

    @property
    def pending(self) -> tuple[Label, ...]:
        """The computations that a study has handed out and not yet heard from."""
        return self._pending

    @cached_property
    @_checked_update
    def available(self) -> tuple[Label, ...]:
        """The computations that may run next. One that runs only once is left out while it is pending.

        Of a `Box` or a large `Product` it lists a few points, and `in` answers for all of them.
        """
        return excluding(self.problem.available(self.history), () if self.problem.repeat else self.pending)

    @property
    def method(self) -> str:
        """ "exact", "smc", "hmc", "nuts", "svi", "draws" or "simulation"; `diagnostics` says more."""
        return "exact" if self.posterior.exact else self.posterior.method

    @property
    @_checked_summary
    def diagnostics(self) -> Mapping[str, Any]:
        """The `engine` used, the `reason` for it, and that engine's own checks."""
        return MappingProxyType({**self.posterior.diagnostics, "engine": self.posterior.method, "reason": self._fit[1]})

    @cached_property
    @_checked_summary
    def decision(self) -> Any:
        """What stopping now takes: the Bayes decision, or one that is certified."""
        if self._report is not None:
            return self._report.decision
        if isinstance(self.problem.decisions, Space) and not self.certifies:
            return bayes_decision(self.origin)
        self.analysis.confirm(decision := self._summary.decisions()[0])
        return decision

    @cached_property
    @_checked_summary
    def risk(self) -> float:
        """R(H), the expected loss of the Bayes decision. Under a utility it is the value of `evpi`."""
        if self.problem.loss is None:
            return self.regret().value
        if self._report is not None:
            return self._report.risk.value
        if isinstance(self.problem.decisions, Space):
            return self.narrowed(decisions=[self.decision]).risk
        if self.linear is not None:
            return -float(self.linear.means.max())
        return sampled_risk(self.sampling(self._settings.seed), regret=False).value

    @cached_property
    @_checked_summary
    def certifies(self) -> bool:
        """Whether some decision is proved to have zero loss. Particles alone never prove it."""
        if isinstance(self.problem.decisions, Space):  # only the user's own certificate can speak for all of them
            return bool(self.problem.certificate) and self._summary.mdp.root.proof is not None
        reported = self.finely_scored or isinstance(self.problem.loss, SquaredError)
        provable = self.problem.certificate or self.posterior.exact
        return not reported and bool(provable and self._summary.certified()[0])

    @_checked_update
    def update(self, computation: Label, outcome: Any) -> "Belief":
        """The belief after `computation` showed `outcome`.

        Args:
            computation: One that is available.
            outcome: What it showed, in the form that `observe` returns.

        Returns:
            A new belief. This one is unchanged.

        Example:
            >>> bm.infer(bm.problems.bernoulli_arms(2)).update(0, 0).decision
            1
        """
        history = self.history.then(computation, outcome)
        self.problem.check_available(history, len(self.history))
        if not self.self_contained:
            self.analysis.confirm(history[-1][0])
        return self.at(history).fitted()

    @checked
    def sample(self, n: int, *, seed: int | None = None) -> Any:
        """Draw worlds from the posterior.

        Args:
            n: How many.
            seed: Makes the draws repeatable.

        Returns:
            Θ in the form that the prior returns, with a leading dimension of `n`.

        Example:
            >>> bm.infer(bm.problems.bernoulli_arms(2)).sample(5, seed=0).shape
            torch.Size([5, 2])
        """
        return self.worlds(arguments.count("n", n, most=MAX_DRAWS), seeds.resolve(seed)).theta

    @checked
    def predict(self, computation: Label, n: int, *, seed: int | None = None) -> Any:
        """Draw outcomes from the posterior predictive distribution.

        Args:
            computation: One that is available.
            n: How many outcomes.
            seed: Makes the draws repeatable.

        Returns:
            Outcomes in the form that `observe` returns, with a leading dimension of `n`.

        Example:
            >>> bm.infer(bm.problems.bernoulli_arms(2)).predict(0, 5, seed=0).shape
            torch.Size([5])
        """
        computation, seed = label(computation), seeds.resolve(seed)
        if computation not in (available := self.problem.available(self.history)):
            raise HistoryError(f"Computation {computation!r} is not available: {arguments.brief(available)} are.")
        self.analysis.confirm(computation)
        worlds = self.worlds(arguments.count("n", n, most=MAX_DRAWS), seed)
        outcomes = self.program.simulate(worlds, computation, self.history, seeds.derive(seed, "predict"))
        return self.program.layout(computation, self.history).unflatten(outcomes)

    @checked
    def to_arviz(self, *, seed: int | None = None) -> Any:
        """The posterior, posterior predictive, observed data and diagnostics, for ArviZ.

        Args:
            seed: Makes the draws repeatable.

        Returns:
            `InferenceData` under ArviZ 0.23, and a `DataTree` under 1.x.

        Example:
            >>> "chain" in bm.infer(bm.problems.bernoulli_arms(2)).to_arviz(seed=0).posterior.dims
            True
        """
        seed = self._seed("arviz") if seed is None else seeds.resolve(seed)
        return to_arviz(self.program, self.posterior, self.history, self.available, seed)

    @checked
    def __reduce__(self) -> Any:
        # Inference is repeated where it is unpickled, since what it made refers to the user's functions.
        _, method, particles, seed = vars(self._settings).values()
        fit = partial(infer, method=method, particles=particles, seed=seed, device=self.program.device)
        return fit, (self.problem, self.history)

    def __repr__(self) -> str:
        try:
            state = f"method={self.method!r}, decision={self.decision!r}, risk={self.risk:.4g}"
        except ModelChanged:
            state = "of a model that has since changed"
        return f"Belief(steps={len(self.history)}, {state})"

    # What follows serves the rest of the package.

    def fitted(self) -> "Belief":
        """This belief, with its inference done."""
        posterior = self.posterior  # a bad step must raise here and not on first use
        if isinstance(posterior, FixedSample) and posterior.shortage:
            raise TooFewDraws(posterior.shortage)
        return self

    def at(self, history: History) -> "Belief":
        """The belief at a valid `history` that extends this one's. Inference waits until it is needed."""
        source = vars(self).get("_same", self)
        return Belief(self._settings, history, *vars(source).get("_fit", source._earlier))

    def in_episode(self, history: History) -> "Belief":
        """`at`, for one of many simulated futures. If rare worlds don't matter here, none looks for them again.

        What they hold after a history is, on average over histories, what they hold now.
        """
        later = self.at(history)
        if self.program.simulates(history):  # learning anew in each would take seconds, and might be refused
            vars(later)["_fit"] = self.analysis.fit(history, *self.options[:2], later._seed("fit"), self.posterior)
        sampler, doubt = self._sampler
        if sampler is self.posterior and not doubt and not isinstance(sampler, FixedSample):
            vars(later)["_sampler"] = later.posterior, ""
        return later

    def instead(self, history: History) -> "Belief":
        """The belief at any other `history`, whose steps need not have been available. Inference waits."""
        return Belief(self._settings, history)

    def awaiting(self, pending: Iterable[Label]) -> "Belief":
        """The same belief, with `pending` computations."""
        belief = Belief(self._settings, self.history)
        vars(belief).update(_same=vars(self).get("_same", self), _pending=tuple(pending))
        return belief

    def reseeded(self, seed: int) -> "Belief":
        """The same belief, whose descendants draw other random numbers."""
        return view(self, ("_fit",), _settings=replace(self._settings, seed=seed))

    @cached_property
    def finely_scored(self) -> bool:
        """Whether the loss is `LogLoss` of a target with too many values for a table of classes."""
        program: Any = self.program
        if not is_fine(program):
            return False
        return is_continuous(program, program.problem.loss.target) or self.posterior.method != "enumeration"

    @property
    def open_ended(self) -> bool:
        """Whether its computations, its decisions or its target's values can't be listed."""
        return self.problem.has_spaces or self.finely_scored

    def narrowed(self, **changes: Any) -> "Belief":
        """The same posterior, in a view of the problem with other arguments, such as a list in place of a space."""
        program = self.program.narrowed(self.problem.narrowed(**changes))
        analysis = view(self.analysis, ("_enumerated",), problem=program.problem, program=program, closed=False)
        fit = restated(self.posterior, program), self._fit[1]
        return view(self, ("_sampler",), _settings=replace(self._settings, analysis=analysis), _fit=fit, _search=None)

    @cached_property
    def finite(self) -> "Belief":
        """This belief, narrowed without a search if it is open-ended."""
        if not self.open_ended:
            return self
        return self.narrowed(**listed_parts(self.origin, self.pending, self.finely_scored))

    def afresh(self) -> "Belief":
        """The same belief, whose sampled values leave aside the worlds that a search has used."""
        return view(self, ("_fit", "_sampler"), searched=True)

    @cached_property
    def _report(self) -> Report | None:
        loss: Any = self.problem.loss
        report = mean_report if isinstance(loss, SquaredError) else density_report if self.finely_scored else None
        return report and report(self.origin, loss.target)

    def regret(self, seed: int | None = None, precision: float | None = None) -> Estimate:
        """The value of perfect information. Without a `seed` it follows the belief's own."""
        key = (self._settings.seed if seed is None else seed, precision)
        if vars(self).get("_regret", (None,))[0] != key:
            vars(self)["_regret"] = key, self._measured_regret(*key)
        return vars(self)["_regret"][1]

    def _measured_regret(self, seed: int, precision: float | None) -> Estimate:
        if self._report is not None:
            return self._report.regret or self._report.risk
        if isinstance(self.problem.decisions, Space):
            decisions = list(dict.fromkeys([self.decision, *self.finite.problem.decisions]))
            listed = self.narrowed(decisions=decisions).regret(seed, precision)
            worlds = self.worlds(solved_worlds(self.program), seeds.derive(seed, "solved"))
            beyond = regret_beyond(self.program, self.history, worlds, decisions, seed)
            return Estimate(listed.value + beyond.value, math.hypot(listed.stderr, beyond.stderr))
        exact = None if self.linear is None else self.linear.exact_evpi()
        return exact or sampled_risk(self.sampling(seed, precision), regret=True)

    def sampling(self, seed: int, precision: float | None = None) -> Sampling:
        """How to sample values that depend on the utilities, and so on rare worlds too."""
        if isinstance(self.problem.decisions, Space):
            return self.finite.sampling(seed, precision)
        (sampler, doubt), linear = self._sampler, self.linear
        leader = None if linear is None else int(linear.means.argmax())
        return Sampling(self.program, sampler, self.history, seed, precision, doubt, leader, self.searched)

    @cached_property
    def _summary(self) -> State:
        return State.stopped(self.program, self.linear or WeightedBeliefs.of(self.origin), self.history)

    @checked
    def plan(self, budget: float, work: Callable[[State], Result]) -> Result:
        """`work(root)` on the first of `REPRESENTATIONS` that covers every kernel it meets."""
        if self.open_ended:
            return self.finite.plan(budget, work)
        origin = self._origin(lambda: self._settings.particles if self.posterior.exact else None)

        def start(beliefs: BeliefBatch) -> Result:
            return work(State.root(self.program, beliefs, self.history, budget))

        for represent in REPRESENTATIONS:
            beliefs = represent(origin)
            result = beliefs if isinstance(beliefs, Declined) else attempt(partial(start, beliefs))
            if not isinstance(result, Declined):
                return result
        raise InferenceError(f"No representation of this belief covers its kernels: {result}")


def unfitted(analysis: Analysis, history: History, options: Mapping[str, Any]) -> Belief:
    """What `infer` gives for a history that is known to be valid, with the inference left until it is needed."""
    method, particles = _checked_method(options.get("method", "auto"), options.get("particles"))
    return Belief(Settings(analysis, method, particles, seeds.resolve(options.get("seed"))), history)


def _checked_method(method: str, particles: int | None) -> tuple[str, int | None]:
    arguments.one_of("method", method, ("auto", "exact", *SAMPLERS))
    return method, None if particles is None else arguments.count("particles", particles, most=MAX_PARTICLES)


def infer(
    problem: Problem,
    history: Iterable[Step] = (),
    *,
    method: str = "auto",
    particles: int | None = None,
    seed: int | None = None,
    device: str | torch.device | None = None,
) -> Belief:
    """The posterior over worlds after `history`.

    Args:
        problem: The model.
        history: The `(computation, outcome)` pairs so far, in order.
        method: "auto" is exact where the program's structure allows, or else a sampler. "exact" raises if no
            enumeration, conjugacy or linear-Gaussian algebra applies. "smc", "hmc", "nuts" and "svi" force one.
        particles: How many worlds a sampler starts with.
        seed: Makes sampling repeatable.
        device: "cpu" (the default) or a CUDA device.

    Returns:
        The belief, from which values are computed.

    Example:
        >>> belief = bm.infer(bm.problems.bernoulli_arms(2), [(0, 0), (1, 1)])
        >>> belief.decision, belief.method
        (1, 'exact')
    """
    arguments.instance("problem", problem, Problem)
    method, particles = _checked_method(method, particles)
    history = History(history)
    arguments.count("len(history)", len(history), least=0, most=MAX_HISTORY)
    problem.check_available(history)
    analysis = Analysis.of(problem, device, history)
    belief = Belief(Settings(analysis, method, particles, seeds.resolve(seed)), history)
    return belief.fitted() if belief.self_contained else analysis.call(belief.fitted, check=False)
