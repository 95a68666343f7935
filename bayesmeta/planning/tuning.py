"""Picks the base policy that does best on this problem, by racing each on the belief itself."""

import math
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from ..core.objectives import Objective
from ..core.seeds import derive
from ..episodes import MAX_STEPS
from ..inference.batched.likelihoods import Tabulated
from ..inference.batched.parts import Factored
from ..inference.batched.state import State
from .base_policy import BasePolicy
from .effort import BATCH_OVERHEAD, Effort
from .race import GROUPS, margin, race
from .rollouts import RolloutEstimator, group_size

PRECISION = 0.0002  # of the gain: a smaller lead is not worth more rollouts
COST_WEIGHTS = (1.3, 1.0, 0.8, 0.48, 0.36, 0.27, 0.18)  # tried besides each policy's own
# Each stage's share of the work, and the most rollouts in a group.
STAGES = ((0.2, 16), (0.4, 128), (0.4, 1_024))


def _flips_coins(root: State) -> bool:
    """Whether every computation is a few flips of one Beta coin, for which blinkered VOC is exact and quick."""
    if not (isinstance(root.beliefs, Factored) and root.mdp.static and root.mdp.problem.repeat):
        return False
    return any(
        part.family.name == "beta" and part.stakes.arms is not None and bool(part.readings.terms[0].max() <= 4)
        for part, slots, _ in root.beliefs.single_readings(root.actions.options[0])
        if len(slots) == root.open.shape[1]
    )


def _family(root: State, objective: Objective) -> list[BasePolicy]:
    """The base policies worth trying, the default first."""
    if objective.needs_proof:
        return [BasePolicy("information"), BasePolicy()]
    if root.beliefs.logarithmic:
        return [BasePolicy("myopic"), BasePolicy("information")]
    if isinstance(root.beliefs, Tabulated) and root.beliefs.exact:
        return [BasePolicy("myopic"), BasePolicy(), BasePolicy("myopic", optimism=1.5), BasePolicy("information")]
    family = [BasePolicy(), BasePolicy("myopic"), BasePolicy(optimism=1.4)]
    if objective.price and _flips_coins(root):
        return [BasePolicy("blinkered", cost_weight=0.7), *family[:2]]
    if not root.mdp.problem.repeat or math.isinf(objective.budget):
        return family
    return family + [BasePolicy(reach=0.15)] if objective.price else [BasePolicy(reach=0.15), *family]


def tuned(root: State, objective: Objective, effort: Effort, seed: int) -> tuple[RolloutEstimator, float]:
    """Rollouts of the best base policy that the effort can find, and their mean length."""
    family, work, step = _family(root, objective), effort.tuning, root.mdp.work.step
    longest = float(root.budget) / root.mdp.cheapest if root.mdp.cheapest else math.inf
    if effort.rollouts is not None:
        work = min(work, 4 * max(GROUPS, effort.rollouts) * root.open.shape[1] * step)
    work *= effort.sharing * (longest >= 3)  # the last step is exact, so with two there is little to tune
    horizon = int(max(256 if objective.needs_proof else 8, min(MAX_STEPS, work / (BATCH_OVERHEAD + GROUPS * step))))
    if not objective.price and horizon < longest < math.inf and root.mdp.problem.repeat:
        return RolloutEstimator(objective, family[0]), longest
    no_macro, priced = root.ids.new_zeros(1, 0), objective.stops_early and objective.price > 0
    pilot = RolloutEstimator(objective, family[0], horizon).run(root, no_macro, 1, derive(seed, "pilot"), effort)
    # One run scores all of a policy's cost weights, except a blinkered one's, which alter its ranking too.
    candidates = [
        (number, weight)
        for number, policy in enumerate(family)
        for weight in (policy.cost_weight, *(COST_WEIGHTS if priced and policy.guide != "blinkered" else ()))
    ]

    spent, length = 0.0, pilot.steps

    def score(running: Tensor, stage: int, played: int) -> tuple[Tensor, int] | None:
        nonlocal spent, length
        weights: dict[int, list[float]] = {}
        for number, weight in compress(candidates, running[0].tolist()):
            weights.setdefault(number, []).append(weight)
        share, largest = STAGES[stage]
        size = min(largest, group_size(share * work / len(weights), 1, length * (1.5 if priced else 1), root))
        gains: list[Tensor] = []
        for number, own in weights.items():
            if size < 4 or spent > work or effort.expired:  # a low cost weight may run far longer than the pilot
                return None
            estimator = RolloutEstimator(objective, family[number], 4 * horizon)
            scores = estimator.run(root, no_macro, size, derive(seed, stage), effort, own)
            gains, spent, length = [*gains, scores.gains[0]], spent + scores.work, max(length, scores.steps)
        return (torch.cat(gains), size) if scores.complete else None

    means = race(root.open.new_ones(1, len(candidates)), score, PRECISION).means[0]
    number, weight = candidates[int(margin(means - means[0]).argmax())]  # the default, unless clearly beaten
    best, steps = replace(family[number], cost_weight=weight), max(1.0, pilot.steps if pilot.complete else horizon)
    return RolloutEstimator(objective, best, max(64, min(4 * horizon, int(40 * steps)))), steps
