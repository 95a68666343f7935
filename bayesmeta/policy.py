"""The base of the built-in policies, which choose for many episodes at once."""

import math
import numbers
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .core import arguments, seeds
from .core.actions import STOP, Stop
from .core.arguments import brief
from .core.errors import BayesmetaError, PolicyError
from .core.history import Label, label
from .core.losses import LogLoss, SquaredError
from .core.objectives import Objective, check_objective
from .episodes import HALT
from .inference.batched.state import State
from .inference.belief import Belief, checked
from .inference.continuous.charges import Aim
from .inference.continuous.search import search_of
from .inference.continuous.targets import checked_estimate

SHORTLIST = 8


class Policy(ABC):
    """Callable as `policy(belief, objective)`, like any policy; `evaluate` uses the batched methods instead."""

    # The most episodes that one task of `evaluate` plays. Slow policies take fewer, to spread over workers.
    batch_size = 2_048
    follows_histories = False  # whether `choose` needs `state.histories`
    batched = True  # if False, `evaluate` calls it for one belief at a time
    randomised = True  # whether it may draw its choice

    @property
    def takes_shortcuts(self) -> bool:
        """Whether a call on a large problem leaves inference undone."""
        return False

    def as_evaluated(self) -> "Policy":
        """The policy that `evaluate` plays, with any defaults that differ there filled in."""
        return self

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

    def searching(self, belief: Belief, objective: Objective, seed: int) -> Any:
        """The choice where a space or a target can't be listed: by default, among some points of high myopic VOC."""
        search = search_of(belief, seed)
        if not belief.available or not len(found := search.peaks(Aim.of(objective), False).units):
            return STOP
        narrowed = search.narrowed(search.labels(found, objective.budget), SHORTLIST)
        return self(narrowed.finite, objective, seed=seed)

    def __call__(self, belief: Belief, objective: Objective, *, seed: int | None = None) -> Any:
        arguments.instance("belief", belief, Belief)
        check_objective(objective)
        chosen_seed = seeds.resolve(seed)

        if belief.open_ended:
            return checked(self.searching)(belief, objective, chosen_seed)

        def act(root: State) -> Any:
            if objective.needs_proof and root.certified()[0]:
                return STOP
            if belief.pending and root.done is not None:  # a once-only computation can't start twice
                pending = root.done.new_tensor([computation in belief.pending for computation in root.mdp.labels])
                root = replace(root, done=root.done | pending) if len(pending) else root
            root = root.following_histories() if self.follows_histories else root
            policy = self._alone(root, objective, chosen_seed).begin(root)
            return action(root, int(chosen(policy, root, objective, chosen_seed)))

        return belief.plan(objective.budget, act)

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({', '.join(settings)})"


def chosen(policy: Policy, state: State, objective: Objective, seed: int) -> Tensor:
    """The slots that a batched policy chooses, if they can be played."""
    slots, name = policy.choose(state, objective, seed), f"{type(policy).__name__}.choose"
    if not isinstance(slots, Tensor) or slots.dtype != torch.long or slots.shape != (len(state),):
        given = f"a {slots.dtype} tensor of shape {list(slots.shape)}" if isinstance(slots, Tensor) else brief(slots)
        raise PolicyError(
            f"{name} must return a torch.int64 tensor of shape [{len(state)}], with a slot or HALT for each row, "
            f"not {given}."
        )
    slots = slots.to(state.ids.device)
    inside = slots.clamp(0, state.open.shape[1] - 1)
    playable = (slots == HALT) | (slots == inside) & state.at(state.open, inside)
    if not playable.all():
        row = int((~playable).nonzero()[0])
        raise PolicyError(
            f"{name} gave slot {int(slots[row])} to a row whose open slots are "
            f"{brief(state.open[row].nonzero()[:, 0].tolist())}. Choose where `state.open` is true, or HALT."
        )
    return slots


def action(state: State, slot: int) -> Any:
    """The computation in a slot of a single state, or STOP."""
    return STOP if slot == HALT else state.mdp.labels[int(state.actions.labels[0, slot])]


def resolved(answer: Any, rng: random.Random) -> Any:
    """A policy's answer as STOP, a `Stop` or a label, drawn from it first if it is a dict of probabilities."""
    if isinstance(answer, Mapping):
        try:
            weights = [float(weight) for weight in answer.values()]
        except (TypeError, ValueError):
            weights = [math.nan]
        if not all(weight >= 0 for weight in weights) or not math.isclose(sum(weights), 1, abs_tol=1e-5):
            raise PolicyError(f"A policy's probabilities must be at least 0 and sum to 1, not {brief(answer)}.")
        answer = rng.choices(list(answer), weights)[0]
    if not isinstance(answer, Hashable) and not hasattr(answer, "tolist") and not isinstance(answer, list):
        raise PolicyError(f"A policy returned {brief(answer)}, which is not a computation, STOP or Stop(decision).")
    return answer if answer is STOP or isinstance(answer, Stop) else label(answer)


def asked(function: Callable[..., Any], belief: Belief, objective: Objective, free: bool, rng: random.Random) -> Any:
    """The `resolved` answer of a user's function. `free` says whether any computation can run."""
    try:
        return resolved(function(belief, objective), rng)
    except (LookupError, ValueError, ArithmeticError, StopIteration) as error:
        # With nothing left to run, a policy is asked only in case it wants its own decision. One that trips over
        # the empty choice has none.
        if free or (isinstance(error, BayesmetaError) and belief.available and not isinstance(error, PolicyError)):
            raise
        return STOP


def checked_decision(belief: Belief, decision: Any) -> Any:
    """The decision in a `Stop`, which must be open at the belief's history."""
    problem = belief.problem
    if isinstance(problem.loss, SquaredError):
        return checked_estimate(belief.program, problem.loss.target, decision)
    if isinstance(problem.loss, LogLoss) and belief.finely_scored and hasattr(decision, "log_prob"):
        return decision
    if isinstance(problem.loss, LogLoss):
        values = decision.values() if isinstance(decision, Mapping) else [math.nan]
        if not all(isinstance(p, numbers.Real) and p >= 0 for p in values) or abs(sum(values) - 1) > 1e-5:  # type: ignore[operator]
            raise PolicyError(f"Under LogLoss a decision is a dict of probabilities, not {brief(decision)}.")
        return decision
    if problem.decisions is not None and label(decision) not in (open_ := problem.decisions_at(belief.history)):
        raise PolicyError(f"A policy stopped with {decision!r}, which is not among the decisions {brief(open_)}.")
    return label(decision)
