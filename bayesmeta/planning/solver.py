"""The exact solution of a problem's metalevel decision process."""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..core import arguments
from ..core.actions import STOP
from ..core.errors import ArgumentError, InferenceError, LimitError
from ..core.estimates import TIE_TOLERANCE, Estimate, Values
from ..core.history import History, Step
from ..core.objectives import Objective, check_objective
from ..core.problem import Problem
from ..episodes import pick
from ..inference.batched.base import Unlistable
from ..inference.batched.state import State
from ..inference.belief import Belief, infer
from ..policy import Policy
from ..program.structure.tracing import Unstructured
from .allowance import MAX_TRANSITIONS, TooLarge
from .backups import Backups
from .certificates import check_certifiable

SOLVE_SECONDS = 40.0
# A cut-off solution is kept only if it pins the gain down to this share of what is at stake.
MAX_SLACK = 0.01
_USE_ROLLOUTS = "Use dynamic_voc(belief, objective, method='rollout') or policies.Dynamic() instead."


def bounds(backups: Backups, state: State, seconds: float = SOLVE_SECONDS) -> tuple[Tensor, Tensor]:
    """`Backups.values`, raising a `LimitError` that says why if it can't be had."""
    if not state.beliefs.exact:
        raise LimitError(
            f"An exact solution needs a finite world, or a conjugate one with a linear utility. {_USE_ROLLOUTS}"
        )
    try:
        lower, upper = backups.values(state, seconds)
        slack = (upper - lower).nan_to_num(0).amax(-1)
        stake = lower.amax(-1).abs() if backups.certify else state.headroom().nan_to_num(0, 0)
        if (slack > MAX_SLACK * stake).any():
            raise TooLarge
    except Unlistable:
        raise LimitError(f"An exact solution needs finitely many outcomes to sum over. {_USE_ROLLOUTS}") from None
    except TooLarge:
        raise LimitError(
            f"The problem is too large to solve exactly: the limit is {MAX_TRANSITIONS:,} transitions, and fewer "
            f"for large beliefs or functions of the history. A smaller budget may fit. {_USE_ROLLOUTS}"
        ) from None
    return lower, upper


@contextmanager
def _beyond_the_root() -> Iterator[None]:
    """Extends a solution to states that it has not met, whose kernels may have no closed form."""
    try:
        yield
    except Unstructured as reason:
        raise LimitError(f"There is no exact solution at this history ({reason}). {_USE_ROLLOUTS}") from None


def best_slots(state: State, objective: Objective, values: Tensor) -> Tensor:
    """The choice that dynamic VOCs `[B, M]` call for."""
    if objective.needs_proof:
        scores, unsure = 1 / (-values).clamp(1e-300, 1e300), values.isinf().all(-1, keepdim=True)
        if (unsure & state.open).any():  # every Q is infinite, yet a proof may still be likely
            scores = torch.where(unsure, state.information() / state.actions.costs, scores)
        return pick(state, scores, must_pay=False)
    scale = objective.price * state.actions.costs + state.means.amax(-1, keepdim=True).abs() * 1e-5
    return pick(state, values * (values.abs() > TIE_TOLERANCE * scale), must_pay=objective.stops_early)


def _by_slot(state: State, lower: Tensor, upper: Tensor) -> dict[int, Estimate]:
    """The bounds of a single state as an estimate for each open slot, exact where they meet."""
    rows = zip(lower[0].tolist(), upper[0].tolist(), state.open[0].tolist(), strict=True)
    return {slot: Estimate(low, 0.0, high, low == high) for slot, (low, high, on) in enumerate(rows) if on}


def tabulated(state: State, objective: Objective, estimates: dict[int, Estimate], best: Any = None) -> Values:
    """Dynamic VOC by slot of a single state, as `Values`. Under `Certificate` they come as minus Q."""
    labels, costs = state.actions.labels[0].tolist(), state.actions.costs[0].tolist()
    if objective.needs_proof and estimates:
        least = max(estimate.value for estimate in estimates.values())
        estimates = {
            slot: estimate.shifted(-least if math.isfinite(least) else 0) for slot, estimate in estimates.items()
        }
        if best is None and math.isinf(least):
            slot = best_slots(state, objective, torch.full_like(state.actions.costs, least))
            best = state.mdp.labels[labels[int(slot)]]
        best = STOP if state.certified()[0] else best
    names = {slot: state.mdp.labels[labels[slot]] for slot in sorted(estimates)}
    by_name = {name: estimates[slot] for slot, name in names.items()}
    return Values(by_name, "dynamic VOC", {name: costs[slot] for slot, name in names.items()}, objective, best)


class Solution:
    """The optimal values and policy from one root history. Made by `solve`.

    Attributes:
        belief: The belief at the root.
        objective: What was minimised.
    """

    def __init__(self, belief: Belief, objective: Objective, seconds: float = SOLVE_SECONDS) -> None:
        self.belief, self.objective, self._seconds = belief, objective, seconds
        self._estimates(self.belief.history)

    @cached_property
    def _solved(self) -> tuple[State, Backups]:
        def work(root: State) -> tuple[State, Backups]:
            check_certifiable(root, self.objective)
            backups = Backups(self.objective)
            vars(self)["_root_bounds"] = bounds(backups, root, self._seconds)
            return root, backups

        return self.belief.plan(self.objective.budget, work)

    def __getstate__(self) -> dict[str, Any]:
        return {"belief": self.belief, "objective": self.objective, "_seconds": self._seconds}

    def state_at(self, history: History) -> State:
        """The state that a valid transcript leads to, with what it spent deducted."""
        state, start = self._solved[0], len(self.belief.history)
        for computation, outcome in history[start:]:
            slots = (state.actions.labels[0] == state.mdp.number(computation)).nonzero()[0]
            flat = state.beliefs.layout(int(state.actions.options[0, slots])).flatten(outcome)
            state = state.updated(slots, state.budget.new_tensor([flat or [0.0]]))
        return state

    def backups_from(self, root: State) -> Backups:
        """Backups for episodes from `root`, which know this solution if that is its own root."""
        own, backups = self._solved
        same = root.mdp.problem is own.mdp.problem and root.mdp.root.history == self.belief.history
        return copy.copy(backups) if same and type(root.beliefs) is type(own.beliefs) else Backups(self.objective)

    def _checked(self, history: Iterable[Step] | None) -> Belief:
        history, start = (
            self.belief.history if history is None else History(history),
            len(self.belief.history),
        )
        if history[:start] != self.belief.history:
            raise ArgumentError("The history must begin with the one that was solved: pass the whole transcript.")
        self.belief.problem.check_available(history, start)
        return self.belief.at(history).fitted() if len(history) > start else self.belief

    @_beyond_the_root()
    def _estimates(self, history: History) -> tuple[State, dict[int, Estimate]]:
        state = self.state_at(history)
        at_root = len(history) == len(self.belief.history)
        lower, upper = vars(self)["_root_bounds"] if at_root else bounds(self._solved[1], state)
        return state, _by_slot(state, lower, upper)

    @property
    def gain(self) -> float | None:
        """R - V: what optimal computation gains over stopping now, net of its price. None under `Certificate`."""
        if self.objective.needs_proof:
            return None
        return max([0.0, *(estimate.value for estimate in self.voc().values())])

    @property
    def slack(self) -> float:
        """How far `loss` may be above the optimum because an endless problem was cut off; otherwise 0."""
        estimates = self._estimates(self.belief.history)[1].values()
        return max((estimate.upper - estimate.value for estimate in estimates if not estimate.exact), default=0.0)

    @property
    def loss(self) -> float:
        """V: the optimal expected loss with priced cost, or the expected cost of a certificate."""
        if (gain := self.gain) is not None:
            return self.belief.risk - gain
        return 0.0 if self.belief.certifies else min((q.value for q in self.q().values()), default=math.inf)

    def voc(self, history: Iterable[Step] | None = None) -> Values:
        """Dynamic VOC after `history`, the whole transcript; by default, at the root."""
        state, estimates = self._estimates(self._checked(history).history)
        return tabulated(state, self.objective.with_budget(float(state.budget)), estimates)

    def q(self, history: Iterable[Step] | None = None) -> Values:
        """Q: the expected loss of running each computation first and then acting optimally."""
        belief = self._checked(history)
        state, estimates = self._estimates(belief.history)
        voc = tabulated(state, self.objective.with_budget(float(state.budget)), estimates)
        risk = 0.0 if self.objective.needs_proof else belief.risk
        losses = [Estimate(risk - estimate.value, exact=estimate.exact) for estimate in estimates.values()]
        return Values(dict(zip(voc, losses, strict=True)), "expected loss Q", voc.costs, voc.objective, voc.best)

    @property
    def policy(self) -> "Optimal":
        """The optimal policy."""
        return Optimal(self)

    def __repr__(self) -> str:
        return f"Solution(loss={self.loss:.6g}, gain={self.gain}, first={self.voc().best!r})"


class Planned(Policy):
    """Follows the values of some backups, extending them to any state that they have not met."""

    def __init__(self, backups: Backups) -> None:
        self._backups = backups

    def begin(self, start: State) -> Policy:
        return Planned(copy.copy(self._backups))

    def choose(self, state: State, objective: Objective, seed: int) -> Tensor:
        distinct, places = state.distinct()
        return best_slots(distinct, objective, bounds(self._backups, distinct)[0])[places]


class Optimal(Policy):
    """A solution's policy."""

    def __init__(self, solution: Solution) -> None:
        self._solution = solution

    def _shares_values_with(self, objective: Objective) -> bool:
        """Whether `objective` differs from the solved one in its budget at most."""
        own = self._solution.objective
        return (type(objective), objective.price) == (type(own), own.price)

    def serves(self, belief: Belief, objective: Objective) -> bool:
        """Whether the solution's values carry over to this belief and objective."""
        start = self._solution.belief
        alike = belief.problem is start.problem and self._shares_values_with(objective)
        return alike and belief.method == "exact" and belief.history[: len(start.history)] == start.history

    def prepared(self, root: State, objective: Objective, seed: int) -> Policy:
        backups = self._solution.backups_from(root) if self._shares_values_with(objective) else Backups(objective)
        bounds(backups, root)
        return Planned(backups)

    def choose(self, state: State, objective: Objective, seed: int) -> Tensor:
        return Planned(Backups(objective)).choose(state, objective, seed)

    def __call__(self, belief: Belief, objective: Objective, *, seed: int | None = None) -> Any:
        arguments.instance("belief", belief, Belief)
        if belief.pending or not self.serves(belief, objective):
            return super().__call__(belief, objective, seed=seed)
        return self.values(belief, objective).best

    @_beyond_the_root()
    def values(self, belief: Belief, objective: Objective, seconds: float = SOLVE_SECONDS) -> Values:
        """Dynamic VOC at a belief that the solution `serves`."""
        state = self._solution.state_at(belief.history).with_budget(objective.budget)
        return tabulated(state, objective, _by_slot(state, *bounds(self._solution._solved[1], state, seconds)))


def solve(problem: Problem, objective: Objective, history: Iterable[Step] = ()) -> Solution:
    """The exact Bellman recursion from `history`, for a problem with an exact belief and finite outcomes.

    Histories are merged where their order, or the identity of like arms, provably doesn't matter. Past the size
    limit this raises a `LimitError` that points to rollouts.
    """
    check_objective(objective)
    try:
        belief = infer(problem, history, method="exact", seed=0)
    except InferenceError as error:
        raise LimitError(f"An exact solution needs an exact belief. {_USE_ROLLOUTS} ({error})") from None
    return Solution(belief, objective)
