"""Rollouts that sum over every outcome, for exact beliefs whose outcomes are finite."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.objectives import Objective
from ..core.seeds import derive
from ..inference.batched.base import Unlistable
from ..inference.batched.state import State
from ..policy import Policy
from .allowance import TooLarge
from .backups import Backups
from .base_policy import BasePolicy
from .macro_actions import MacroAction, find_macros, may_have_macros
from .solver import best_slots

# The sum follows a computation while its rate is over this share of the price; the backups then choose the stop.
PERSISTENCE = 0.2
MACRO_SECONDS = 0.1


@dataclass(frozen=True)
class Favourites:
    """The `width` slots that a base_policy rates highest."""

    objective: Objective
    base_policy: BasePolicy
    width: int

    def __call__(self, state: State) -> Tensor:
        rates = self.base_policy.rates(state, self.objective)
        if self.objective.needs_proof:
            rates = rates + 1e-30 * state.open
        floor = 0.0 if self.objective.needs_proof else PERSISTENCE * self.objective.price
        order = rates.argsort(dim=-1, descending=True, stable=True)[:, : self.width]
        return torch.zeros_like(state.open).scatter_(1, order, True) & (rates > floor)


class Summed(Policy):
    """Picks the first step whose summed rollout is best."""

    def __init__(self, backups: Backups, base_policy: BasePolicy, seconds: float) -> None:
        self._backups, self._base_policy, self._seconds = backups, base_policy, seconds

    def begin(self, start: State) -> Policy:
        return Summed(copy.copy(self._backups), self._base_policy, self._seconds)

    def choose(self, state: State, objective: Objective, seed: int) -> Tensor:
        distinct, places = state.distinct()
        try:
            return best_slots(distinct, objective, self.values(distinct, seed))[places]
        except (TooLarge, Unlistable):  # the episodes have left the states that were affordable at the root
            return self._base_policy.choose(state, objective, self._base_policy.rates(state, objective))

    def values(self, state: State, seed: int) -> Tensor:
        """`[B, M]` lower bounds on dynamic VOC, which are the exact values of playable continuations."""
        values = self._backups.values(state, self._seconds)[0]
        if not may_have_macros(state):
            return values
        for row, single in enumerate(state.pieces(1)):
            labels = single.actions.labels[0].tolist()
            for macro in find_macros(single, self._backups.objective, MACRO_SECONDS, derive(seed, row)):
                slot = labels.index(macro[0])
                values[row, slot] = max(float(values[row, slot]), self._macroed(single, macro))
        return values

    def _macroed(self, root: State, macro: MacroAction) -> float:
        """The value of following `macro` for as long as it can be run, and the backups after that."""
        objective, certify = self._backups.objective, self._backups.objective.needs_proof
        state, probs, value = root, torch.ones_like(root.budget), 0.0
        for label in (*macro, -1):
            found, slots = ((state.actions.labels == label) & state.open).max(-1)
            found &= (len(state) < 4_096) & (~state.certified() if certify else True)
            if not found.all():
                ended = state.take((~found).nonzero()[:, 0])
                onward = self._backups.values(ended, self._seconds)[0].amax(-1)
                onward = (
                    onward.masked_fill(ended.certified(), 0)
                    if certify
                    else onward.clamp_min(0) + ended.best() - root.best()
                )
                value += float(probs[~found] @ onward)
            if not found.any():
                break
            state, probs, slots = state.take(found.nonzero()[:, 0]), probs[found], slots[found]
            value -= objective.price * float(probs @ state.at(state.actions.costs, slots))
            state, parents, chances = state.children(slots)
            probs = probs[parents] * chances
        return value
