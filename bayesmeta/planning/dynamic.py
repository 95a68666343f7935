"""The dynamic value of computation, by the best method that the effort allows."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..core import arguments, seeds
from ..core.errors import LimitError
from ..core.estimates import Estimate, Values
from ..core.history import Label
from ..core.objectives import Objective, check_objective
from ..inference.batched.base import Unlistable
from ..inference.batched.product import ProductBeliefs
from ..inference.batched.state import State
from ..inference.batched.weighted import WeightedBeliefs
from ..inference.belief import Belief
from ..inference.regret import expected_regret
from ..voc.myopic import affordable, myopic_voc
from .allowance import TooLarge
from .appraisal import appraised
from .backups import Backups
from .base_policy import BasePolicy
from .certificates import check_certifiable
from .race import Effort, Race
from .rollouts import GROUPS, error
from .solver import SOLVE_SECONDS, Solution, tabulated
from .summed import Favourites, Summed
from .tuning import tuned

MAX_ROLLOUTS = 10_000_000
# Default effort, in seconds of work as a formula estimates it: the same seed gives the same result anywhere.
EXACT_SECONDS = 5.0
SUMMED_SECONDS = 1.5
VALUES_SECONDS = 1.0


@dataclass(frozen=True)
class Options:
    """The options of `dynamic_voc`, checked."""

    method: str = "auto"
    rollouts: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        arguments.one_of("method", self.method, ("auto", "exact", "rollout"))
        if self.rollouts is not None:
            arguments.count("rollouts", self.rollouts, most=MAX_ROLLOUTS)
        if self.seconds is not None:
            arguments.positive("seconds", self.seconds)

    @property
    def exact_seconds(self) -> float:
        return SOLVE_SECONDS if self.method == "exact" else (self.seconds or 2 * EXACT_SECONDS) / 2

    def effort(self, default: float) -> Effort:
        return Effort(0.6 * self.seconds if self.seconds else default, self.rollouts, self.seconds and self.seconds / 2)

    def solution(self, belief: Belief, objective: Objective) -> Solution | None:
        """The exact solution, if it is called for."""
        if self.method == "exact":
            return Solution(belief, objective, self.exact_seconds)
        if self.method == "auto" and belief.method == "exact":
            with suppress(LimitError):
                return Solution(belief, objective, self.exact_seconds)
        return None

    def summed(self, root: State, objective: Objective) -> Summed | None:
        """Summed rollouts of the widest shortlist that is affordable, if any is."""
        seconds = min(SUMMED_SECONDS, (self.seconds or math.inf) / 4)
        if self.rollouts is not None:
            seconds = min(seconds, 0.05 + 16 * self.rollouts * root.open.shape[1] * root.step_seconds)
        guide: Any = "myopic" if isinstance(root.beliefs, WeightedBeliefs) else "repeats"
        base_policy = BasePolicy("information" if objective.needs_proof else guide)
        best = None
        with suppress(TooLarge, Unlistable):
            for width in (1, 2) if root.beliefs.exact else ():
                backups = Backups(objective, Favourites(objective, base_policy, width))
                if not torch.equal(*backups.values(root, seconds)):
                    break
                best = Summed(backups, base_policy, 4 * seconds)
        return best


def dynamic_voc(
    belief: Belief,
    objective: Objective,
    *,
    method: str = "auto",
    rollouts: int | None = None,
    seconds: float | None = None,
    seed: int | None = None,
) -> Values:
    """R(H) - Q(c, H): what running each computation is worth, counting every later adaptive choice.

    Under a `Price` it is net of all cost, and stopping is optimal exactly when none is positive. Under
    `Certificate` it is min Q - Q, where Q is the expected cost of finishing the proof.

    Args:
        method: "exact" solves the Bellman recursion, and "auto" does when that is affordable. "rollout" values a
            continuation that can really be played, which is a lower bound; `upper` bounds the truth from above.
        rollouts: The most rollouts for each computation, at least 32 in effect.
        seconds: Roughly the most time to take.
        seed: Makes sampling repeatable, unless `seconds` cuts it short.
    """
    check_objective(objective)
    options, costs, seed = (
        Options(method, rollouts, seconds),
        affordable(belief, objective),
        seeds.resolve(seed),
    )
    started = time.monotonic()
    if not costs:
        return Values({}, "dynamic VOC", costs, objective)
    if (solution := options.solution(belief, objective)) is not None:
        return _among(solution.voc(), costs)
    if _one_step_left(belief, objective, costs):
        return Values(myopic_voc(belief, objective, seed=seed), "dynamic VOC", costs, objective)
    if seconds is not None:
        options = replace(options, seconds=max(seconds / 2, seconds - (time.monotonic() - started)))

    def work(root: State) -> Values:
        check_certifiable(root, objective)
        found = _rollout_estimates(root, objective, options, seed)
        return tabulated(root, objective, _bounded(found, root, objective, seed))

    return _among(belief.plan(objective.budget, work), costs)


def _among(values: Values, costs: dict[Label, float]) -> Values:
    """Without the computations that are pending and run only once."""
    if len(values) == len(costs):
        return values
    return Values({computation: values[computation] for computation in costs}, values.quantity, costs, values.objective)


def _one_step_left(belief: Belief, objective: Objective, costs: dict[Label, float]) -> bool:
    if belief.problem.reads_history or objective.needs_proof:
        return False
    cheapest = min(costs.values())
    return not objective.after(cheapest).affords(cheapest)


def _rollout_estimates(root: State, objective: Objective, options: Options, seed: int) -> dict[int, Estimate]:
    if (summed := options.summed(root, objective)) is not None:
        with suppress(TooLarge, Unlistable):
            values = summed.values(root, seed)[0].tolist()
            return {slot: Estimate(values[slot]) for slot in root.open[0].nonzero()[:, 0].tolist()}
    effort = options.effort(VALUES_SECONDS * (1 if root.beliefs.exact else 3))
    tuning = min(effort.seconds, VALUES_SECONDS) / 3
    if options.rollouts is not None:
        tuning = min(tuning, 4 * max(GROUPS, options.rollouts) * root.open.shape[1] * root.step_seconds)
    short = float(root.budget) < 3 * root.mdp.cheapest  # the last step is exact, so little is left to tune
    return appraised(Race(*tuned(root, objective, 0 if short else tuning, seed), effort), root, seed)


def _perfect_information(root: State, seed: int) -> float:
    """An upper bound on its value, with a margin for any sampling."""
    beliefs, bound = root.beliefs, float(root.headroom())
    if isinstance(beliefs, ProductBeliefs):
        return min(bound, expected_regret(beliefs, seed, effort=1 / 32).upper)
    assert isinstance(beliefs, WeightedBeliefs)
    if beliefs.exact or math.isinf(bound):
        return bound
    utilities, weights = beliefs.tables.utilities, beliefs.weights[0].double()
    regrets = -(utilities @ beliefs.means[0]).log() if beliefs.logarithmic else -utilities[:, root.leaders[0]]
    islands = GROUPS * (weights * (regrets - bound)).nan_to_num(0).view(GROUPS, -1).sum(-1)
    return bound + 4 * float(error(islands))


def _bounded(found: dict[int, Estimate], root: State, objective: Objective, seed: int) -> dict[int, Estimate]:
    """The estimates with upper bounds: nothing beats perfect information for the price of this step alone."""
    costs = root.actions.costs[0].tolist()
    if objective.needs_proof:  # `tabulated` measures from the best, which min Q - Q never passes
        return {slot: replace(e, upper=max(e.value for e in found.values())) for slot, e in found.items()}
    ceiling = _perfect_information(root, seed)
    return {
        slot: replace(estimate, upper=max(ceiling - objective.price * costs[slot], estimate.value))
        for slot, estimate in found.items()
    }
