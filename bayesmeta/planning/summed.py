"""The planner whose rollouts sum over every outcome, for exact beliefs whose outcomes are finite."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..core.declined import Declined
from ..core.objectives import Objective
from ..core.seeds import derive
from ..inference.batched.likelihoods import Tabulated
from ..inference.batched.state import State
from ..policy import Policy
from .backups import Backups
from .base_policy import BasePolicy
from .effort import Effort
from .exact import best_slots
from .fantasies import Fantasies
from .macro_actions import MacroAction, find_macros, may_have_macros
from .plan import Appraisal, Plan
from .race import GROUPS
from .simulator import tell_together
from .twins import twins

# The sum follows a computation while its rate is over this share of the price; the backups then choose the stop.
PERSISTENCE = 0.2
MAX_MACRO_STATES, MAX_WASTED = 4_096, 32


def plan_by_summing(fantasies: Fantasies, objective: Objective, effort: Effort, seed: int) -> Plan | Declined:
    """The `Planner` that backs up a base policy's two favourites at each state, or one if two are too many."""
    fantasies = fantasies.thinned(seed)
    root, work = fantasies.states, effort.summed
    plan: Plan | Declined = Declined("Summed rollouts need an exact belief, and episodes that end.")
    if effort.rollouts is not None:
        work = min(work, work / 30 + GROUPS * effort.rollouts * root.open.shape[1] * root.mdp.work.step)
    policy = BasePolicy.default(objective, "myopic" if isinstance(root.beliefs, Tabulated) else "repeats")
    for width in (1, 2) if root.beliefs.exact else ():
        backups = Backups(objective, partial(_favourites, policy, objective, width))
        if isinstance(found := backups.values(root, work, effort, optional=True), Declined) or not torch.equal(*found):
            break
        plan = Summed(fantasies, found[0], backups, policy, replace(effort, summed=4 * work), seed)
    blind = isinstance(plan, Summed) and effort.thorough and len(root) == 1 and not objective.needs_proof
    if blind and tell_together(root) and not find_macros(root, objective, work / 15, effort, derive(seed, 0)):
        return Declined("The steps tell only together, which no shortlist sees.")
    return plan


def _favourites(policy: BasePolicy, objective: Objective, width: int, state: State) -> Tensor:
    rates = policy.rates(state, objective)
    order = rates.masked_fill(~state.open, -1).argsort(dim=-1, descending=True, stable=True)[:, :width]
    floor = -math.inf if objective.needs_proof else PERSISTENCE * objective.price
    return torch.zeros_like(state.open).scatter_(1, order, True) & (rates > floor)


@dataclass(frozen=True, repr=False, eq=False)
class Summed(Plan):
    """`values [F, M]` are lower bounds on dynamic VOC: the exact values of continuations that can be played."""

    fantasies: Fantasies
    values: Tensor
    backups: Backups
    base_policy: BasePolicy
    effort: Effort
    seed: int

    def appraisal(self) -> Appraisal:
        states = self.fantasies.states
        alike = twins(states, self.fantasies.belief, self.effort, self.seed)
        values = self._with_macros(states, self.values.clone(), self.effort, self.seed, alike.tolist())
        # The shortlist breaks ties by order, so it may have served one twin better than another.
        alike = alike.expand_as(values)
        values = values.scatter_reduce(1, alike, values, "amax").gather(1, alike)
        return Appraisal(self.fantasies, values[..., None], best_slots(states, self.backups.objective, values))

    def begin(self, start: State) -> Policy:
        return replace(self, backups=copy.copy(self.backups))

    def choose(self, state: State, objective: Objective, seed: int) -> Tensor:
        (distinct, places), effort = state.distinct(), self.effort.started(len(state))
        if isinstance(found := self.backups.values(distinct, effort.summed, effort), Declined):
            # The episodes have left the states that were affordable at the root.
            return self.base_policy.choose(state, objective, self.base_policy.rates(state, objective))
        return best_slots(distinct, objective, self._with_macros(distinct, found[0], effort, seed))[places]

    def _with_macros(
        self, state: State, values: Tensor, effort: Effort, seed: int, alike: Sequence[int] = ()
    ) -> Tensor:
        """`values`, raised in place wherever a macro-action does better. Those to be shown come with their twins."""
        for row, single in enumerate(state.pieces(1) if may_have_macros(state) else ()):
            labels = single.actions.labels[0].tolist()
            leading: MacroAction = ()
            valued = dict[int, int]()  # a slot of each kind
            for macro in find_macros(single, self.backups.objective, effort.summed / 60, effort, derive(seed, row)):
                slot = labels.index(macro[0])
                if alike and valued.setdefault(alike[slot], slot) != slot:
                    continue
                value = self._value_of(macro, single, effort)
                leading = macro if value > values[row].max() else leading
                values[row, slot] = max(float(values[row, slot]), value)
            if leading and alike:
                self._after_waste(leading, single, values[row], effort)
        return values

    def _after_waste(self, macro: MacroAction, root: State, values: Tensor, effort: Effort) -> None:
        """Raise `values [M]` to those of running each slot for nothing, and then `macro`."""
        price, costs, top = self.backups.objective.price, root.actions.costs[0], values.max()
        behind = root.open[0] & (values < top - price * costs)
        if root.mdp.static:
            for cost in costs[behind].unique().tolist():
                if not effort.expired:
                    floor = self._value_of(macro, root.with_budget(max(0.0, float(root.budget) - cost)), effort)
                    values[behind & (costs == cost)] = values[behind & (costs == cost)].clamp_min(floor - price * cost)
            return
        for slot in behind.nonzero()[:MAX_WASTED, 0].tolist():  # a step may change what is on offer
            if not effort.expired:
                floor = self._value_of((int(root.actions.labels[0, slot]), *macro), root, effort)
                values[slot] = max(float(values[slot]), floor)

    def _value_of(self, macro: MacroAction, root: State, effort: Effort) -> float:
        """The value of following `macro` for as long as it can run, and the backups after that, if they fit."""
        objective = self.backups.objective
        state, probs, value = root, torch.ones_like(root.budget), 0.0
        for label in (*macro, -1):
            going, slots = ((state.actions.labels == label) & state.open).max(-1)
            going &= (len(state) < MAX_MACRO_STATES) & (~state.certified() if objective.needs_proof else True)
            if not going.all():
                ended = state.take((~going).nonzero()[:, 0])
                if isinstance(found := self.backups.values(ended, effort.summed, effort), Declined):
                    return -math.inf
                onward = found[0].amax(-1).maximum(ended.stop_values(objective))
                value += float(probs[~going] @ (onward + (0 if objective.needs_proof else ended.best() - root.best())))
            if not going.any():
                break
            state, probs, slots = state.take(going.nonzero()[:, 0]), probs[going], slots[going]
            if not state.listable(slots):
                return -math.inf
            value -= objective.price * float(probs @ state.at(state.actions.costs, slots))
            state, parents, chances = state.children(slots)
            probs = probs[parents] * chances
        return value
