"""One computation's kernel in one world: its draws, its likelihood and its table of outcomes.

Everything here runs inside the sandbox, and usually inside `vmap`.
"""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..core import internals
from ..core.errors import ModelError
from ..core.history import History, Label
from ..core.outcomes import Layout, Part, named_parts
from ..core.problem import Problem
from ..core.progress import Pace
from ..core.simulators import Style
from . import noise
from .batching import Guarded, UserCodeRaised, over_rows
from .compounds import has_atoms
from .derived.chains import Chains
from .derived.law import Derived
from .distributions import PENALTY, check_parameters, draw, dtype_of, shape_of, site_log_density
from .learning.likelihood import LearnedLikelihood
from .meaning import Meaning
from .plans import NoLikelihood, Plan, find_plan
from .promotion import Promotion, unwrapped
from .rows import columns
from .sites import Supply, as_tensors, in_world, run
from .supports import choices, example, is_discrete, product

# Relative and absolute differences within which a computed value matches an outcome.
TIGHT, LOOSE = (1e-11, 1e-13), (1e-6, 1e-7)
NEGLIGIBLE = -50.0
MASS_BREADTH = 4  # the probability of an interval takes about as long as this many densities


@dataclass(frozen=True)
class Scoring:
    """How to score.

    Attributes:
        strict: Refuse parameters that are out of range.
        soft: Score impossible values by `PENALTY` and their distance, instead of -inf.
        rough: Accept noisy integrals.
        tolerance: For matching computed values.
        seed: For private noise that is integrated by sampling.
    """

    strict: bool = True
    soft: bool = False
    rough: bool = False
    tolerance: tuple[float, float] = TIGHT
    seed: int = 0


class NotFinite(BaseException):
    """The outcomes can't be listed."""


class NeedsIntegral(BaseException):
    """The outcomes are these, but their probabilities take quadrature."""

    def __init__(self, outcomes: torch.Tensor) -> None:
        self.outcomes = outcomes


class Kernel:
    """`observe` for one computation after one history.

    Attributes:
        layout: The form of its outcomes, set by the first run.
        draws: Whether it has been seen to have a sample site.
        forks: Whether its control flow has been seen to depend on a draw.
        computed: Whether some part of the outcome has been seen to be computed rather than drawn.
        noisy: Whether it has been seen to have private noise that can't be summed.
        sampled: Whether such noise is beyond quadrature too.
        atoms: Whether it has been seen to return a draw that has both atoms and a density.
        breadth: About how many values of the noise scoring one outcome goes through.
        derived: Whether its outcome is a monotone map of its draws, and is scored as that.
        refusal: Why it has no likelihood, if it has none. It is then scored by the one that `learned()` gives.
        slow: Whether such a kernel is Pyro code that can't be vectorised, and so gets fewer runs.
        pace: How long a run takes, if it takes `rng`.
    """

    layout: Layout
    learned: Callable[[], LearnedLikelihood]
    style, derived, slow, _power = Style.PYRO, False, False, 1.0

    def __init__(self, problem: Problem, computation: Label, history: History) -> None:
        self.partial = False  # it failed in worlds that its history rules out, so its tables skip those
        self.problem, self.computation, self.history = problem, computation, history
        self.who = f"observe(theta, {computation!r})"
        self.draws = self.computed = self.noisy = self.sampled = self.forks = self.atoms = False
        self._split: set[str] = set()  # private sites that are drawn part by part, so that atoms are summed
        self.breadth, self.pace = 1, Pace()
        self.refusal: ModelError | None = None
        self.densities: frozenset[int] | None = None
        self.continuous: torch.Tensor | None = None

    def without_likelihood(self, why: NoLikelihood) -> None:
        """Forget what was seen of its sites, which scoring will not go through."""
        self.refusal, self.densities, self.breadth = why, None, 1
        self.draws = self.sampled = True
        self.computed = self.noisy = self.forks = self.atoms = False

    def derive(self, world: Guarded) -> None:
        """Score it by `derived_law` from now on, and no longer as one that has no likelihood."""
        law = self.derived_law(world)
        self.refusal, self.derived, self.sampled = None, True, False
        self.densities, self.atoms = law.densities, law.atoms
        self.breadth = MASS_BREADTH if any(step.lossy for chain in law.chains for step in chain.steps) else 1

    def derived_law(self, world: Guarded) -> Derived:
        """The distribution of the flat outcome, if that is made of monotone maps of draws."""
        with Chains() as chains:
            parts = named_parts(self._call(world, chains.supply, whole=True))
        law = None if chains.lost else Derived.of([chains.of(parts.get(part.name)) for part in self.layout.parts])
        if law is None:
            raise NoLikelihood(f"{self.who} is a monotone map of its draws in some worlds, but not in all.")
        return law

    def scored_by(self, likelihood: LearnedLikelihood, power: float) -> "Kernel":
        """The same kernel with another learned likelihood, raised to `power`."""
        twin = copy.copy(self)
        twin.learned, twin._power = lambda: likelihood, power
        return twin

    def parts(self, result: Any) -> list[torch.Tensor]:
        """The tensors in what `observe` returned, which must have the form of all that it has before."""
        tensors = {name: self._tensor(part) for name, part in named_parts(result).items()}
        found = Layout(tuple(Part(name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()))
        if found != (known := vars(self).setdefault("layout", found)):
            if dict(found.form) != dict(known.form):
                raise ModelError(
                    f"{self.who} returns {known} in some worlds and {found} in others. Give every outcome one form, "
                    "with a code such as -1 for 'nothing'."
                )
            wider = lambda part: replace(part, dtype=torch.promote_types(part.dtype, tensors[part.name].dtype))
            self.layout = Layout(tuple(map(wider, known.parts)))
        return [tensors[part.name] for part in known.parts]

    def _tensor(self, part: Any) -> torch.Tensor:
        if isinstance(part, Mapping):
            raise ModelError(f"{self.who} returns a dict inside a dict. Return one flat dict of tensors.")
        if isinstance(part, list | tuple) and part:
            return torch.stack([self._tensor(item) for item in part])
        return as_tensors(self.who, part)

    def _call(self, world: Guarded, supply: Supply, whole: bool = False) -> Any:
        theta, meaning = world.theta(), Meaning(self.who, supply, split=() if whole else self._split)
        kernel = lambda: self.problem.run_kernel(theta, self.computation, self.history)
        try:
            return run(self.who, meaning.around(kernel), supply)
        except UserCodeRaised as error:
            raise in_world(error, world.theta(), self.history) from error.__cause__

    def outcome(self, world: Guarded, supply: Supply) -> torch.Tensor:
        """The flat outcome `[width]` when sites take their values from `supply`."""
        return _flat(self.parts(self._call(world, supply)))

    def simulate(self, world: Guarded) -> torch.Tensor:
        """A random outcome `[width]`."""

        def supply(name: str, law: Any) -> torch.Tensor:
            check_parameters(self.who, name, law)
            self.draws = True
            return draw(law)

        return _flat(self.parts(self._call(world, supply, whole=True)))

    def plan(self, world: Guarded, fixed: dict[str, torch.Tensor]) -> Plan:
        """The role of each site in this world."""
        plan = find_plan(self.who, lambda supply: self.parts(self._call(world, supply)), fixed)
        if hidden := [name for name in plan.integrated if has_atoms(plan.laws[name])]:
            self._split.update(hidden)
            return self.plan(world, fixed)
        if plan.fork is None:
            self._note(plan.densities)
            self.atoms |= any(has_atoms(plan.laws[name]) for name in plan.returned)
            self.computed |= plan.computed
            self.noisy |= bool(plan.integrated)
            self.sampled |= bool(plan.integrated) and not plan.one_dimensional
            breadth = math.prod(map(len, plan.summed.values())) * (noise.NODES if plan.integrated else 1)
            self.breadth = max(self.breadth, breadth)
        self.forks |= plan.fork is not None
        return plan

    def _note(self, densities: frozenset[int]) -> None:
        if self.densities not in (None, densities):
            raise NoLikelihood(f"{self.who} returns a continuous draw in some cases and a discrete value in others")
        self.densities = densities

    def shortcut(self, world: Guarded) -> tuple[str, Any] | torch.Tensor | None:
        """The site and distribution of a kernel that returns its only draw; the outcome if it has no site."""
        if self.refusal:
            return None
        if self.derived:
            return "", self.derived_law(world)
        sites: list[tuple[str, Any, torch.Tensor]] = []
        escapes: list[int] = []

        def supply(name: str, law: Any) -> torch.Tensor:
            sites.append((name, law, example(law)))
            escapes.append(Promotion.escapes)
            return sites[-1][2]

        result = self._call(world, supply)
        escapes.append(Promotion.escapes)
        parts = self.parts(result)
        if not sites:
            self._note(frozenset())
            self.computed |= bool(parts)
            return _flat(parts)
        self.draws, (name, law, value) = True, sites[0]
        if len(sites) > 1 or len(parts) != 1 or parts[0] is not value or internals.version(unwrapped(value)):
            return None
        if escapes[0] != escapes[1]:  # Python looked at a tensor after the draw, and may not always return it
            return None
        self._note(frozenset(() if is_discrete(law) else range(value.numel())))
        self.atoms |= has_atoms(law)
        return name, law

    def log_likelihood(self, world: Guarded, outcomes: torch.Tensor, how: Scoring) -> torch.Tensor:
        """log p(outcome | world) for outcomes `[M, width]`, as `[M]`."""
        return self.scored(world, self.shortcut(world), outcomes, how)

    def scored(self, world: Guarded, quick: Any, outcomes: torch.Tensor, how: Scoring) -> torch.Tensor:
        """`log_likelihood`, given what `shortcut` found."""
        if self.refusal:
            theta = columns(internals.tree_map(lambda leaf: leaf[None], world.theta()))
            return self.learned_scores(theta, outcomes)[:, 0]
        if isinstance(quick, torch.Tensor):
            return matching(self.who, quick, outcomes, how)
        if quick is None:
            return self._marginal(world, outcomes, how, {})
        name, law = quick
        if how.strict:
            self._check(name, law)
        return site_log_density(law, outcomes.reshape(-1, *shape_of(law)), how.soft)

    def _check(self, name: str, law: Any) -> None:
        for site in law.sites.items() if isinstance(law, Derived) else [(name, law)]:
            check_parameters(self.who, *site)

    def learned_scores(self, worlds: torch.Tensor, outcomes: torch.Tensor) -> torch.Tensor:
        """`[M, N]` for flat worlds `[N, d]`: log likelihoods, up to a constant for each outcome."""
        return self._power * self.learned()(worlds, outcomes)

    def _marginal(
        self, world: Guarded, outcomes: torch.Tensor, how: Scoring, fixed: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        plan = self.plan(world, fixed)
        if plan.fork is not None:
            name, values = plan.fork
            possible = self._possible(world, name, values, fixed, plan)
            paths = [self._marginal(world, outcomes, how, fixed | {name: value}) for value in possible]
            return torch.stack(paths).logsumexp(0) if paths else torch.full(outcomes.shape[:1], -math.inf)

        def one_pass(number: int) -> tuple[torch.Tensor, torch.Tensor]:
            factors = plan.summed | ({"": noise.nodes(number)} if plan.integrated else {})
            rows = dict(zip(factors, product(list(factors.values())), strict=True))
            size = math.prod(map(len, factors.values()))
            body = lambda row: self._given(world, plan, outcomes, how, fixed | row)
            scores, weights = over_rows(body, (rows,), size, self.who)
            # The user's arithmetic may overflow at a node that is too far out to count.
            scores = scores.masked_fill(scores.isnan() & (weights < noise.NEGLIGIBLE)[:, None], -math.inf)
            return scores.logsumexp(0), weights.logsumexp(0)

        if not plan.integrated:
            return one_pass(0)[0]
        combinations = math.log(math.prod(map(len, plan.summed.values())))
        return noise.integrate(self.who, plan.integrated, one_pass, plan.one_dimensional, how.rough) + combinations

    def _possible(
        self, world: Guarded, name: str, values: torch.Tensor, fixed: dict[str, torch.Tensor], plan: Plan
    ) -> list[torch.Tensor]:
        """The values of a steering site, without those that no world can draw."""
        earlier = list(plan.laws)[: list(plan.laws).index(name)]
        if len(fixed) > 64:
            raise NoLikelihood(f"{self.who} draws sites in a loop with no end in sight")
        if any(site not in fixed for site in earlier):
            return list(values)
        return [v for v in values if (unwrapped(site_log_density(plan.laws[name], v)) != -math.inf).any()]

    def _given(
        self,
        world: Guarded,
        plan: Plan,
        outcomes: torch.Tensor,
        how: Scoring,
        values: dict[str, torch.Tensor],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """At one value of the noise: the weighted log likelihoods `[M]`, and the log weight of its node."""

        def joint(outcome: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            weights = [torch.zeros(())]

            def private(name: str, law: Any) -> tuple[torch.Tensor, torch.Tensor]:
                if name in values:
                    return values[name], site_log_density(law, values[name])
                if not plan.one_dimensional:
                    return draw(law), weights[0]
                value, weights[0] = noise.placed(law, values[""])
                return value, weights[0]

            return self.joint(world, plan, outcome, how, private), weights[0]

        if plan.last is not None or not plan.returned:
            return joint(outcomes)
        scores, weight = over_rows(joint, (outcomes,), len(outcomes), self.who)
        return scores, weight[0]

    def joint(self, world: Guarded, plan: Plan, outcome: torch.Tensor, how: Scoring, private: Any) -> torch.Tensor:
        """The log density of `outcome`, plus the scores that `private(name, law)` gives with its values.

        `outcome` may be many `[M, width]` if only the last site, or none, is returned.
        """

        def given(name: str, law: Any) -> tuple[torch.Tensor, torch.Tensor]:
            if name not in plan.returned:
                return private(name, law)
            value = outcome[..., plan.returned[name]]
            score = site_log_density(law, value, how.soft)
            return example(law) if name == plan.last else torch.where(score > PENALTY, value, example(law)), score

        computed, total = self._weighed(world, plan, given, how.strict)
        if plan.computed or not plan.returned:
            return total + matching(self.who, computed, outcome, how, total > PENALTY)
        return total

    def _weighed(self, world: Guarded, plan: Plan, given: Any, strict: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """The flat outcome and the sum of scores, where `given(name, law)` is each site's value and score."""
        total = torch.zeros(())

        def supply(name: str, law: Any) -> torch.Tensor:
            nonlocal total
            if name not in plan.laws:
                raise NoLikelihood(f"{self.who} reaches site {name!r} only for some values of a continuous draw")
            if strict:
                check_parameters(self.who, name, law, total > (NEGLIGIBLE if plan.integrated else -math.inf))
            value, score = given(name, law)
            total = torch.where(total == -math.inf, total, total + score)
            return value.to(dtype_of(law), copy=True)

        return self.outcome(world, supply), total

    def table(
        self, world: Guarded, limit: int, fixed: dict[str, torch.Tensor] | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The outcome `[G, width]` and log probability `[G]` of every combination of draws."""
        quick = self.shortcut(world) if fixed is None else None
        if isinstance(quick, torch.Tensor):
            return quick[None], torch.zeros(1)
        if quick is not None:
            self._check(*quick)
            options = _listed(quick[1], limit)
            return options.reshape(len(options), -1).double(), site_log_density(quick[1], options)
        held = fixed or {}
        plan = self.plan(world, held)
        if plan.fork is not None:
            name, values = plan.fork
            paths = [
                self.table(world, limit, held | {name: v}) for v in self._possible(world, name, values, held, plan)
            ]
            return torch.cat([outcomes for outcomes, _ in paths]), torch.cat([scores for _, scores in paths])
        factors = plan.summed | {name: _listed(plan.laws[name], limit) for name in plan.returned}
        size = math.prod(map(len, factors.values()))
        if plan.bounds_vary or math.prod(len(factors[name]) for name in plan.returned) > limit:
            raise NotFinite
        rows = dict(zip(factors, product(list(factors.values())), strict=True))
        if plan.integrated:
            if plan.computed or held or not plan.one_dimensional:
                raise NotFinite
            outcomes = torch.zeros(size, self.layout.width)
            for name, places in plan.returned.items():
                outcomes[:, places] = rows[name].double()
            raise NeedsIntegral(outcomes)

        def body(row: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
            given = lambda name, law: (value := (held | row)[name], site_log_density(law, value))
            return self._weighed(world, plan, given, strict=True)

        return over_rows(body, (rows,), size, self.who)


def _listed(law: Any, limit: int) -> torch.Tensor:
    options = law.listed(limit) if isinstance(law, Derived) else choices(law, limit)
    if options is None:
        raise NotFinite
    return options


def _flat(parts: list[torch.Tensor]) -> torch.Tensor:
    flat = [part.reshape(-1).double() for part in parts]
    return flat[0] if len(flat) == 1 else torch.cat(flat) if flat else torch.zeros(0)


def close(values: torch.Tensor, outcomes: torch.Tensor, tolerance: tuple[float, float]) -> torch.Tensor:
    """Where computed values match outcomes. Whole numbers that float32 can hold must be equal."""
    gap = (values - outcomes).abs()
    whole = (outcomes % 1 == 0) & (outcomes.abs() < 2**24)
    return (gap <= tolerance[0] * outcomes.abs() + tolerance[1]) & ~(whole & (gap >= 0.5))


def matching(who: str, values: torch.Tensor, outcomes: torch.Tensor, how: Scoring, matters: Any = True) -> torch.Tensor:
    """The log likelihood of an exact reveal: 0 where `outcomes` are the computed `values`."""
    values = values.detach()
    if how.strict and unwrapped(~values.isfinite() & matters).any():
        raise ModelError(f"{who} returns NaN or an infinite value in some worlds.")
    missed = PENALTY * (1 + (values - outcomes).abs().sum(-1)) if how.soft else -math.inf
    return torch.where(close(values, outcomes, how.tolerance).all(-1), 0.0, missed)
