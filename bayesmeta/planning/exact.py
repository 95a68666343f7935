"""The exact planner: the Bellman recursion over every state that can be reached."""

import copy
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core.declined import Declined
from ..core.errors import LimitError
from ..core.estimates import TIE_TOLERANCE
from ..core.history import History
from ..core.objectives import Objective
from ..episodes import pick
from ..inference.batched.mdp import attempt
from ..inference.batched.state import State
from ..inference.belief import Belief
from ..policy import Policy
from .allowance import MAX_SLACK, TOO_LARGE
from .backups import Backups
from .effort import SOLVING, Effort
from .fantasies import Fantasies
from .plan import Appraisal, Plan


def plan_exactly(fantasies: Fantasies, objective: Objective, effort: Effort, seed: int) -> "Exact | Declined":
    """The `Planner` for exact beliefs with few enough outcomes and states."""
    return solved(Backups(objective), fantasies, effort)


def solved(backups: Backups, fantasies: Fantasies, effort: Effort = SOLVING) -> "Exact | Declined":
    """The solution at `fantasies`, which extends what `backups` already know."""
    states = fantasies.states
    if not states.beliefs.exact:
        return Declined("An exact solution needs a finite world, or a conjugate one with a linear utility.")
    optional = effort.exact < SOLVING.exact and not backups.certify
    if isinstance(found := backups.values(states, effort.exact, effort, optional), Declined):
        return found
    lower, upper = found
    if not lower.equal(upper):
        endless = math.isinf(backups.objective.budget)
        stake = states.evpi_bound().nan_to_num(0, 0) if endless and not backups.certify else lower.amax(-1).abs()
        # Episodes under a budget would need the exact solution at each later step.
        followed = effort.thorough and (endless or effort.sharing == 1)
        if not followed or ((upper - lower).nan_to_num(0).amax(-1) > MAX_SLACK * stake).any():
            return TOO_LARGE
    return Exact(backups, fantasies, lower, upper)


def refusal(declined: Declined) -> LimitError:
    """The error for a caller who asked for the exact solution and nothing else."""
    remedy = "Use dynamic_voc(belief, objective, method='rollout') or policies.Dynamic() instead."
    return LimitError(f"{declined.reason} {remedy}")


def optimal_values(backups: Backups, state: State) -> Tensor:
    """`[B, M]` dynamic VOC in the middle of episodes, where no other method can take over."""
    distinct, places = state.distinct()
    if isinstance(found := solved(backups, Fantasies.of(distinct)), Declined):
        raise refusal(found)
    return found.lower[places]


def best_slots(state: State, objective: Objective, values: Tensor) -> Tensor:
    """The choice that dynamic VOCs `[B, M]` call for."""
    if objective.needs_proof:
        scores, unsure = 1 / (-values).clamp(1e-300, 1e300), values.isinf().all(-1, keepdim=True)
        if (unsure & state.open).any():  # every Q is infinite, yet a proof may still be likely
            scores = torch.where(unsure, state.information() / state.actions.costs, scores)
        return pick(state, scores, must_pay=False)
    scale = objective.price * state.actions.costs + state.means.amax(-1, keepdim=True).abs() * 1e-5
    return pick(state, values * (values.abs() > TIE_TOLERANCE * scale), must_pay=objective.stops_early)


@dataclass(frozen=True, repr=False, eq=False)
class Exact(Plan):
    """Bounds `[F, M]` on dynamic VOC, which differ only if the recursion had to be cut off."""

    backups: Backups
    fantasies: Fantasies
    lower: Tensor
    upper: Tensor
    resumable = True

    def appraisal(self) -> Appraisal:
        slots = best_slots(self.fantasies.states, self.backups.objective, self.lower)
        return Appraisal(self.fantasies, self.lower[..., None], slots, self.upper)

    def begin(self, start: State) -> Policy:
        return replace(self, backups=copy.copy(self.backups))

    def choose(self, state: State, objective: Objective, seed: int) -> Tensor:
        return best_slots(state, objective, optimal_values(self.backups, state))

    def at(self, history: History, budget: float | None = None, effort: Effort = SOLVING) -> "Exact | Declined":
        """The solution after a valid transcript. By default, the budget is what its later steps have left."""

        def work() -> Exact | Declined:
            state = self.fantasies.states
            for computation, outcome in history[len(state.mdp.root.history) :]:
                slots = state.slots([computation], affordable=False)[0]
                flat = state.beliefs.layout(int(state.actions.options[0, slots])).flatten(outcome)
                state = state.updated(slots, state.budget.new_tensor([flat or [0.0]]))
            return solved(self.backups, Fantasies.of(state if budget is None else state.with_budget(budget)), effort)

        return attempt(work)

    def serves(self, belief: Belief, objective: Objective) -> bool:
        """Whether its values carry over to this belief and objective."""
        mdp = self.fantasies.states.mdp
        alike = belief.program is mdp.program and objective.same_but_for_budget(self.backups.objective)
        return alike and belief.method == "exact" and belief.history[: len(mdp.root.history)] == mdp.root.history

    def resumed(self, belief: Belief, objective: Objective, effort: Effort) -> "Exact | None":
        found = self.at(belief.history, objective.budget, effort) if self.serves(belief, objective) else None
        # Where a solution was cut off depends on what was solved before it.
        return found if isinstance(found, Exact) and found.lower.equal(found.upper) else None
