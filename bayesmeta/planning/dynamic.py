"""The one way into planning, which `dynamic_voc`, `Dynamic`, `evaluate` and `Study` all take."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

from ..core import arguments, seeds
from ..core.actions import STOP
from ..core.declined import Declined
from ..core.estimates import Values
from ..core.objectives import Objective, check_objective
from ..inference.batched.state import State
from ..inference.belief import Belief, checked
from ..voc.myopic import affordable, myopic_voc
from .certificates import check_certifiable
from .designs import design_values
from .effort import EFFORTS, SOLVING, Effort
from .exact import plan_exactly, refusal
from .fantasies import Fantasies
from .floors import above_myopic
from .guided import among_many
from .pending import values_with_pending
from .plan import Plan, Planner
from .report import best, reported, unbounded
from .rollouts import on_particles
from .sampled import plan_by_sampling
from .shortcuts import shortcut
from .spaces import cheapest_cost, check_listed, greedy_choice, over_shortlist
from .summed import plan_by_summing

MAX_ROLLOUTS = 10_000_000
# Tried in order, each under the values of `method` beside it. The first that doesn't decline gives the plan.
PLANNERS: list[tuple[Planner, tuple[str, ...]]] = [
    (plan_exactly, ("auto", "exact")),
    (plan_by_summing, ("auto", "rollout")),
    (plan_by_sampling, ("auto", "rollout")),
]


@dataclass(eq=False)
class Planning:
    """The options of `dynamic_voc`, checked. It keeps its last plan, which only ever saves time."""

    method: str = "auto"
    effort: str | None = None
    rollouts: int | None = None
    seconds: float | None = None
    _last: Plan | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        arguments.one_of("method", self.method, sorted({name for _, names in PLANNERS for name in names}))
        if self.effort is not None:
            arguments.one_of("effort", self.effort, EFFORTS)
        if self.rollouts is not None:
            self.rollouts = arguments.count("rollouts", self.rollouts, most=MAX_ROLLOUTS)
        if self.seconds is not None:
            self.seconds = arguments.positive("seconds", self.seconds)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}

    @property
    def limits(self) -> Effort:
        """The effort that the options stand for, with its clock not yet started."""
        effort = replace(EFFORTS[self.effort or "full"], rollouts=self.rollouts)
        effort = effort if self.seconds is None else effort.within(self.seconds)
        return replace(effort, exact=SOLVING.exact, thorough=True) if self.method == "exact" else effort

    def plan(self, fantasies: Fantasies, objective: Objective, effort: Effort, seed: int) -> Plan:
        """The plan of the first planner that can serve. Any but the last may use half of the time left."""
        *preferred, last = (planner for planner, methods in PLANNERS if self.method in methods)
        for planner in preferred:
            if not isinstance(found := planner(fantasies, objective, effort.share(0.5), seed), Declined):
                return found
        if isinstance(found := last(fantasies, objective, effort, seed), Declined):
            raise refusal(found)
        return found

    def values(self, belief: Belief, objective: Objective, seed: int | None, *, choice_only: bool = False) -> Values:
        """Dynamic VOC. With `choice_only` just `best` is promised; it is the same, and may take less work."""
        return checked(self._values)(belief, objective, seed, choice_only)

    @property
    def takes_shortcuts(self) -> bool:
        """Whether the options leave a large job to an index."""
        return (self.method, self.rollouts, self.seconds) == ("auto", None, None)

    def shortcut(self, belief: Belief, objective: Objective, seed: int) -> Any:
        """The `best` of `values` if the job is so large that an index chooses it, and otherwise `Declined`."""
        if not self.takes_shortcuts:
            return Declined("The options ask for planning.")
        if not belief.problem.has_spaces and (belief.analysis.sampled or not belief.open_ended):
            choice = shortcut(belief, objective, affordable(belief, objective), seed)
            if not (isinstance(choice, Declined) and belief.open_ended):
                return choice
        return greedy_choice(belief, objective, seed, self.effort == "quick")

    def _values(self, belief: Belief, objective: Objective, seed: int | None, choice_only: bool) -> Values:
        check_objective(objective)
        chosen = not isinstance(choice := self.shortcut(belief, objective, drawn := seeds.resolve(seed)), Declined)
        if chosen and choice_only:
            return Values({}, "dynamic VOC", {}, objective, choice)
        if belief.open_ended:
            values = self._searched(belief, objective, drawn, choice)
        else:
            values = self._listed(belief, objective, drawn, choice, choice_only)
        return Values(values, values.quantity, values.costs, objective, choice) if chosen else values

    def _listed(self, belief: Belief, objective: Objective, drawn: int, choice: Any, choice_only: bool) -> Values:
        plan = lambda few, own: copy.copy(self)._planned(few, own, drawn, choice_only)
        if self.method != "exact" and belief.analysis.sampled:
            values = among_many(belief, objective, affordable(belief, objective), choice, plan, drawn, choice_only)
            if not isinstance(values, Declined):
                return values
        return self._planned(belief, objective, drawn, choice_only)

    def _searched(self, belief: Belief, objective: Objective, drawn: int, choice: Any) -> Values:
        if self.method == "exact":
            check_listed(belief, "method='exact'")
        costs = affordable(belief, objective)
        if costs and not belief.pending and self._one_step_left(belief, objective, cheapest_cost(belief, costs)):
            values = myopic_voc(belief, objective, seed=drawn)
            if isinstance(choice, Declined) or choice in values:
                return Values(values, "dynamic VOC", values.costs, objective, values.best)
        plan = lambda finite: copy.copy(self)._planned(finite, objective, drawn, False)
        return over_shortlist(belief, objective, drawn, choice, plan, self.effort == "quick")

    def _planned(self, belief: Belief, objective: Objective, drawn: int, choice_only: bool) -> Values:
        effort, costs = self.limits.started(), affordable(belief, objective)
        if not isinstance(designed := design_values(belief, objective, costs, self.method == "exact"), Declined):
            return designed

        def planned(fantasies: Fantasies, effort: Effort) -> Plan:
            return self.plan(fantasies, objective, effort, drawn)

        def report(plan: Plan) -> Values:
            if choice_only and not plan.approximates:
                return Values({}, "dynamic VOC", {}, objective, best(plan.fantasies.states, objective, plan.choices()))
            values = reported(plan.appraisal(), objective, drawn)
            hurried = not effort.thorough or self.seconds is not None
            if hurried and (values.best is not STOP or effort.expired):
                return values
            return above_myopic(values, plan.doubts(values), belief, drawn)

        def work(root: State) -> Values:
            check_certifiable(root, objective)
            if belief.pending:
                values = values_with_pending(root, belief, costs, objective, planned, effort, drawn)
            else:
                plan = planned(Fantasies.of(root, belief), effort)
                self._last = plan if plan.resumable else self._last
                values = report(plan)
            return unbounded(values) if on_particles(root) and belief.sampling(drawn).doubted() else values

        if not belief.pending:
            if not costs:
                return Values({}, "dynamic VOC", costs, objective)
            if self._one_step_left(belief, objective, min(costs.values())):
                return Values(myopic_voc(belief, objective, seed=drawn), "dynamic VOC", costs, objective)
            if self._last is not None and (plan := self._last.resumed(belief, objective, effort.share(0.5))):
                return report(plan)
        return belief.plan(objective.budget, work)

    def _one_step_left(self, belief: Belief, objective: Objective, cheapest: float) -> bool:
        """Whether to hand over to `myopic_voc`, which is the more precise there but keeps no deadline."""
        unhurried = self.method != "exact" and self.effort != "quick" and self.seconds is None
        simple = not (belief.problem.reads_history or objective.needs_proof)
        return unhurried and simple and not objective.after(cheapest).affords(cheapest)


def dynamic_voc(
    belief: Belief,
    objective: Objective,
    *,
    method: str = "auto",
    effort: str | None = None,
    rollouts: int | None = None,
    seconds: float | None = None,
    seed: int | None = None,
) -> Values:
    """R(H) - Q(c, H): what running each computation is worth, counting every later adaptive choice.

    Under a `Price` it is net of all cost, and stopping is optimal exactly when none is positive. Under
    `Certificate` it is min Q - Q, where Q is the expected cost of finishing the proof.

    Args:
        belief: Where to plan from. Values are averaged over the results of any `belief.pending`.
        objective: What to minimise, with the budget that is left.
        method: "exact" solves the Bellman recursion, and "auto" does when that is affordable. "rollout" values a
            continuation that can really be played, which is a lower bound; `upper` bounds the truth from above.
        effort: "full", the default, or "quick", which does about a fiftieth of the sampling.
        rollouts: The most rollouts for each computation, at least 32 in effect.
        seconds: A deadline. It also sets the amount of work, so a longer one gives tighter values.
        seed: Makes sampling repeatable, unless the deadline cuts it short.

    Returns:
        An `Estimate` for each affordable computation. `best` is what `policies.Dynamic` with the same options
        and seed runs: a computation, `STOP`, or `WAIT` if results are pending.

    Example:
        >>> belief = bm.infer(bm.problems.bernoulli_arms(2), [(0, 1), (0, 1)])
        >>> bm.myopic_voc(belief, bm.Price(0.001)).best
        STOP
        >>> values = bm.dynamic_voc(belief, bm.Price(0.001, budget=6))
        >>> values.best, round(values[1].value, 4)
        (0, 0.0193)
    """
    return Planning(method, effort, rollouts, seconds).values(belief, objective, seed)
