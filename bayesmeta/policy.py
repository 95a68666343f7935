"""The base of the built-in policies, which choose for many episodes at once."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from .core import arguments, seeds
from .core.actions import STOP
from .core.history import Label
from .core.objectives import Certificate, Objective, check_objective
from .episodes import HALT
from .inference.batched.state import State
from .inference.belief import Belief


class Policy(ABC):
    """Callable as `policy(belief, objective)`, like any policy; `evaluate` uses the batched methods instead."""

    # The most episodes that one task of `evaluate` plays. Slow policies take fewer, to spread over workers.
    batch_size = 2_048
    follows_histories = False  # whether `choose` needs `state.histories`

    def prepared(self, root: State, objective: Objective, seed: int) -> "Policy":
        """The policy after any work that all episodes from `root` share."""
        return self

    def begin(self, start: State) -> "Policy":
        """The policy for one batch of episodes, with `ids` from 0; a copy, if it keeps notes on them."""
        return self

    @abstractmethod
    def choose(self, state: State, objective: Objective, seed: int) -> Tensor:
        """Each row's slot, or HALT. The budget left is in `state`; `objective` is the one at the root."""

    def observe(self, ids: Tensor, labels: Tensor, outcomes: Tensor) -> None:  # noqa: B027
        """Episodes `ids` ran the computations numbered `labels`, and saw the flat `outcomes [B, W]`."""

    def verdicts(self, state: State) -> list[Label]:
        """The decisions that stopped episodes take."""
        return state.decisions()

    def _alone(self, root: State, objective: Objective, seed: int) -> "Policy":
        """`prepared`, for a single choice."""
        return self.prepared(root, objective, seed)

    def __call__(self, belief: Belief, objective: Objective, *, seed: int | None = None) -> Any:
        arguments.instance("belief", belief, Belief)
        check_objective(objective)
        chosen_seed = seeds.resolve(seed)

        def act(root: State) -> Any:
            if isinstance(objective, Certificate) and root.certified()[0]:
                return STOP
            root = root.following_histories() if self.follows_histories else root
            policy = self._alone(root, objective, chosen_seed).begin(root)
            return action(root, int(policy.choose(root, objective, chosen_seed)))

        return belief.plan(objective.budget, act)

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({', '.join(settings)})"


def action(state: State, slot: int) -> Any:
    """The computation in a slot of a single state, or STOP."""
    return STOP if slot == HALT else state.rules.labels[int(state.menu.labels[0, slot])]
