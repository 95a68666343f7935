"""Plays a user's own policy, a callable `(belief, objective)`, inside the batched loop."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.actions import STOP, Stop
from ..core.arguments import brief
from ..core.errors import PolicyError
from ..core.history import Label
from ..core.objectives import Objective
from ..core.streams import Seeded
from ..episodes import HALT
from ..inference.batched.state import State
from ..inference.belief import Belief
from ..policy import Policy, asked, checked_decision


class Custom(Policy):
    """Asks `function` once for each episode and step. Its beliefs do inference only if it looks at them."""

    batch_size = 64
    follows_histories = True

    def __init__(self, function: Callable[[Belief, Objective], Any], root: Belief, seeded: Seeded) -> None:
        self._function, self._root, self._seeded = function, root, seeded
        self._beliefs: dict[int, Belief] = {}
        self._decisions: dict[int, Any] = {}

    def begin(self, start: State) -> Policy:
        return Custom(self._function, self._root, self._seeded)

    def choose(self, state: State, objective: Objective, seed: int) -> Tensor:
        slots = self._seeded(lambda: self._slots(state, objective, random.Random(seed)), seed)
        return torch.tensor(slots, device=state.ids.device)

    def _slots(self, state: State, objective: Objective, rng: random.Random) -> list[int]:
        shared: dict[int, Belief] = {id(self._root.history): self._root}
        labels = state.actions.labels.expand(len(state), -1).tolist()
        rows = zip(state.ids.tolist(), state.histories, state.budget.tolist(), state.open.tolist(), labels, strict=True)
        slots = []
        for episode, history, budget, open_, numbers_ in rows:
            if id(history) not in shared:
                earlier = self._beliefs.get(episode, self._root)
                shared[id(history)] = earlier if earlier.history is history else earlier.at(history)
            belief = self._beliefs[episode] = shared[id(history)]
            playable = {state.mdp.labels[n]: slot for slot, n in enumerate(numbers_) if open_[slot]}
            slots.append(self._ask(episode, belief, objective.with_budget(budget), playable, rng))
        return slots

    def _ask(
        self, episode: int, belief: Belief, objective: Objective, playable: dict[Label, int], rng: random.Random
    ) -> int:
        answer = asked(self._function, belief, objective, bool(playable), rng)
        self._decisions.pop(episode, None)  # the question may be a repeat
        if isinstance(answer, Stop):
            self._decisions[episode] = checked_decision(belief, answer.decision)
        if answer is STOP or isinstance(answer, Stop) or not playable:
            return HALT
        if answer not in playable:
            why = f"costs more than the {objective.budget:g} left" if answer in belief.available else "is not available"
            raise PolicyError(
                f"At step {len(belief.history)} a policy chose {brief(answer)}, which {why}. It can choose among "
                f"{brief(list(playable))}, or return bm.STOP."
            )
        return playable[answer]

    def verdicts(self, state: State) -> list[Label]:
        defaults = zip(state.ids.tolist(), state.decisions(), strict=True)
        return [self._decisions.get(episode, decision) for episode, decision in defaults]
