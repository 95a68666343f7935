"""The default policy: follow the dynamic value of computation."""

from contextlib import suppress
from typing import Any

from torch import Tensor

from ..core import arguments
from ..core.errors import LimitError
from ..core.objectives import Objective, check_objective
from ..inference.batched.state import State
from ..inference.belief import Belief
from ..planning.backups import Backups
from ..planning.certificates import check_certifiable
from ..planning.dynamic import Options
from ..planning.race import Race
from ..planning.sampled import Sampled
from ..planning.solver import Optimal, Planned, bounds
from ..planning.tuning import tuned
from ..policy import Policy

# Default effort in estimated seconds: to pick the base policy for a whole evaluation, and for each choice in it.
SHARED_TUNING_SECONDS = 4.0
EPISODE_CHOICE_SECONDS = 0.02
# The same for a single call, which has no others to share with.
TUNING_SECONDS = 0.2
CHOICE_SECONDS = 0.2


class Dynamic(Policy):
    """Run the computation of highest dynamic VOC; under a `Price`, stop when none is positive.

    It takes the options of `dynamic_voc`. An exact solution is found once and reused across steps and episodes.
    Otherwise it picks a base policy by simulation, and overrules it wherever rollouts show a better step.
    """

    batch_size = 256

    def __init__(self, *, method: str = "auto", rollouts: int | None = None, seconds: float | None = None) -> None:
        Options(method, rollouts, seconds)
        self.method, self.rollouts, self.seconds = method, rollouts, seconds
        self._solved: Optimal | None = None

    @property
    def options(self) -> Options:
        """The options that it shares with `dynamic_voc`, checked."""
        return Options(self.method, self.rollouts, self.seconds)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_solved": None}

    def prepared(self, root: State, objective: Objective, seed: int) -> Policy:
        check_certifiable(root, objective)
        if self.method != "rollout":
            with suppress(*([LimitError] if self.method == "auto" else [])):
                backups = Backups(objective)
                lower, upper = bounds(backups, root, self.options.exact_seconds)
                if self.method == "exact" or lower.equal(upper):
                    return Planned(backups)
        return self._by_rollouts(root, objective, seed, SHARED_TUNING_SECONDS, EPISODE_CHOICE_SECONDS)

    def _by_rollouts(self, root: State, objective: Objective, seed: int, tuning: float, choice: float) -> Policy:
        tuning = min(tuning, self.seconds * tuning / TUNING_SECONDS / 4) if self.seconds else tuning
        summed = self.options.summed(root, objective)
        return summed or Sampled(Race(*tuned(root, objective, tuning, seed), self.options.effort(choice)), root)

    def choose(self, state: State, objective: Objective, seed: int) -> Tensor:
        return self.prepared(state.take(state.ids[:1] * 0), objective, seed).choose(state, objective, seed)

    def _alone(self, root: State, objective: Objective, seed: int) -> Policy:
        check_certifiable(root, objective)
        return self._by_rollouts(root, objective, seed, TUNING_SECONDS, CHOICE_SECONDS)

    def __call__(self, belief: Belief, objective: Objective, *, seed: int | None = None) -> Any:
        arguments.instance("belief", belief, Belief)
        check_objective(objective)
        if belief.pending and not belief.problem.repeat:
            return super().__call__(belief, objective, seed=seed)
        solved = self._solved
        if solved is not None and solved.serves(belief, objective):
            with suppress(LimitError):
                return solved.values(belief, objective, self.options.exact_seconds).best
        if (solution := self.options.solution(belief, objective)) is None:
            return super().__call__(belief, objective, seed=seed)
        self._solved = solution.policy
        return self._solved.values(belief, objective, self.options.exact_seconds).best
