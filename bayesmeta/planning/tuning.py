"""Picks the base policy that does best on this problem, by simulating each on the belief itself."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..core.objectives import Objective
from ..core.seeds import derive
from ..episodes import MAX_STEPS
from ..inference.batched.parts import Blocks
from ..inference.batched.product import ProductBeliefs
from ..inference.batched.state import State
from ..inference.batched.weighted import WeightedBeliefs
from .base_policy import BasePolicy
from .race import OVERRULE
from .rollouts import GROUPS, STEP_OVERHEAD, RolloutEstimator, error, group_size

PRECISION = 0.0002  # of the gain: a smaller lead is not worth more rollouts
COST_WEIGHT_STEPS = (1.0, 2.2, 1.7, 1.3, 0.8, 0.6, 0.45, 0.3)  # times the best cost_weight so far


def _flips_coins(root: State) -> bool:
    """Whether every computation is a few flips of one Beta coin, for which blinkered VOC is exact and quick."""
    beliefs = root.beliefs
    if not isinstance(beliefs, ProductBeliefs) or beliefs.catalogue.uniform is None or not root.mdp.static:
        return False
    part = beliefs.parts[beliefs.catalogue.uniform]
    if not isinstance(part, Blocks) or part.family.name != "beta" or part.stakes.arms is None:
        return False
    return root.mdp.problem.repeat and bool(part.readings.terms[0].max() <= 4)


def _family(root: State, objective: Objective) -> list[BasePolicy]:
    """The base policies worth trying, the default first."""
    if objective.needs_proof:
        return [BasePolicy("information"), BasePolicy()]
    if root.beliefs.logarithmic:
        return [BasePolicy("myopic"), BasePolicy("information")]
    if isinstance(root.beliefs, WeightedBeliefs) and root.beliefs.exact:
        return [BasePolicy("myopic"), BasePolicy(), BasePolicy("myopic", optimism=1.5), BasePolicy("information")]
    family = [BasePolicy(), BasePolicy("myopic"), BasePolicy(optimism=1.4)]
    if objective.price and _flips_coins(root):
        return [BasePolicy("blinkered", cost_weight=0.7), *family[:2]]
    if not root.mdp.problem.repeat or math.isinf(objective.budget):
        return family
    return family + [BasePolicy(reach=0.15)] if objective.price else [BasePolicy(reach=0.15), *family]


def _margins(leads: Tensor, errors: float) -> Tensor:
    """The mean of each row of group `leads`, plus that many of its standard errors."""
    return (leads.mean(-1) + errors * error(leads)).nan_to_num(0)


def tuned(root: State, objective: Objective, seconds: float, seed: int) -> tuple[RolloutEstimator, float]:
    """A estimator for the best base_policy that `seconds` of work can find, and its rollouts' mean length."""
    family = _family(root, objective)
    best, certify = family[0], objective.needs_proof
    horizon = int(max(256 if certify else 8, min(MAX_STEPS, seconds / (STEP_OVERHEAD + GROUPS * root.step_seconds))))
    longest = float(root.budget) / root.mdp.cheapest if root.mdp.cheapest else math.inf
    if not objective.price and horizon < longest < math.inf and root.mdp.problem.repeat:
        return RolloutEstimator(objective, best), longest
    no_macro = root.ids.new_zeros(1, 0)
    steps = RolloutEstimator(objective, best, horizon).run(root, no_macro, 1, derive(seed, "pilot")).steps
    scales = COST_WEIGHT_STEPS if objective.price and not certify else COST_WEIGHT_STEPS[:1]
    for stage, (share, largest) in enumerate(((0.2, 16), (0.4, 128), (0.4, 1_024))):
        size = group_size(share * seconds / len(family), 1, steps * (1.5 if len(scales) > 1 else 1), root)
        if (size := min(size, largest)) < 4:
            continue
        # Each gets its best cost weight. The default then keeps its place unless another is clearly ahead.
        gains: dict[BasePolicy, Tensor] = {}
        unsure = 0.0
        for base_policy in family:
            # A blinkered base_policy's cost_weight alters its ranking too, so one run can't score several.
            cost_weights = tuple(
                base_policy.cost_weight * scale
                for scale in (scales[:1] if base_policy.guide == "blinkered" else scales)
            )
            estimator = RolloutEstimator(objective, base_policy, 4 * horizon)
            groups = estimator.run(root, no_macro, size, derive(seed, stage), cost_weights).gains[0]
            winner = int(_margins(groups - groups[0], -0.5).argmax())
            gains[replace(base_policy, cost_weight=cost_weights[winner])] = groups[winner]
            unsure = max(unsure, float(_margins(groups - groups[winner], 2).max()))
        family, groups = list(gains), torch.stack(list(gains.values()))
        winner = int(_margins(groups - groups[0], -OVERRULE).argmax())
        best, hopes = family[winner], _margins(groups - groups[winner], 2).tolist()
        if not max(unsure, *hopes) > PRECISION * abs(float(groups[winner].mean())):
            break  # nothing could be better by enough to matter
        family = [base_policy for n, base_policy in enumerate(family) if not n or hopes[n] >= 0]
    return RolloutEstimator(objective, best, max(64, min(4 * horizon, int(40 * steps)))), max(1.0, steps)
