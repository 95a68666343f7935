"""Picks the base policy that does best on this problem, by simulating each on the belief itself."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..core.objectives import Certificate, Objective
from ..core.seeds import derive
from ..episodes import MAX_STEPS
from ..inference.batched.parts import Blocks
from ..inference.batched.product import ProductBeliefs
from ..inference.batched.state import State
from ..inference.batched.weighted import WeightedBeliefs
from .race import OVERRULE
from .rollouts import GROUPS, STEP_OVERHEAD, Roller, error, group_size
from .strategy import Strategy

PRECISION = 0.0002  # of the gain: a smaller lead is not worth more rollouts
THRIFT_STEPS = (1.0, 2.2, 1.7, 1.3, 0.8, 0.6, 0.45, 0.3)  # times the best thrift so far


def _flips_coins(root: State) -> bool:
    """Whether every computation is a few flips of one Beta coin, for which blinkered VOC is exact and quick."""
    beliefs = root.beliefs
    if not isinstance(beliefs, ProductBeliefs) or beliefs.catalogue.uniform is None or not root.rules.static:
        return False
    part = beliefs.parts[beliefs.catalogue.uniform]
    if not isinstance(part, Blocks) or part.family.name != "beta" or part.stakes.arms is None:
        return False
    return root.rules.problem.repeat and bool(part.readings.terms[0].max() <= 4)


def _family(root: State, objective: Objective) -> list[Strategy]:
    """The strategies worth trying, the default first."""
    if isinstance(objective, Certificate):
        return [Strategy("information"), Strategy()]
    if root.beliefs.logarithmic:
        return [Strategy("myopic"), Strategy("information")]
    if isinstance(root.beliefs, WeightedBeliefs) and root.beliefs.exact:
        return [Strategy("myopic"), Strategy(), Strategy("myopic", optimism=1.5), Strategy("information")]
    family = [Strategy(), Strategy("myopic"), Strategy(optimism=1.4)]
    if objective.price and _flips_coins(root):
        return [Strategy("blinkered", thrift=0.7), *family[:2]]
    if not root.rules.problem.repeat or math.isinf(objective.budget):
        return family
    return family + [Strategy(reach=0.15)] if objective.price else [Strategy(reach=0.15), *family]


def _margins(leads: Tensor, errors: float) -> Tensor:
    """The mean of each row of group `leads`, plus that many of its standard errors."""
    return (leads.mean(-1) + errors * error(leads)).nan_to_num(0)


def tuned(root: State, objective: Objective, seconds: float, seed: int) -> tuple[Roller, float]:
    """A roller for the best strategy that `seconds` of work can find, and its rollouts' mean length."""
    family = _family(root, objective)
    best, certify = family[0], isinstance(objective, Certificate)
    horizon = int(max(256 if certify else 8, min(MAX_STEPS, seconds / (STEP_OVERHEAD + GROUPS * root.step_seconds))))
    longest = float(root.budget) / root.rules.cheapest if root.rules.cheapest else math.inf
    if not objective.price and horizon < longest < math.inf and root.rules.problem.repeat:
        return Roller(objective, best), longest
    no_script = root.ids.new_zeros(1, 0)
    steps = Roller(objective, best, horizon).run(root, no_script, 1, derive(seed, "pilot")).steps
    scales = THRIFT_STEPS if objective.price and not certify else THRIFT_STEPS[:1]
    for stage, (share, largest) in enumerate(((0.2, 16), (0.4, 128), (0.4, 1_024))):
        size = group_size(share * seconds / len(family), 1, steps * (1.5 if len(scales) > 1 else 1), root)
        if (size := min(size, largest)) < 4:
            continue
        # Every strategy gets its best thrift. The default then keeps its place unless another is clearly ahead.
        gains: dict[Strategy, Tensor] = {}
        unsure = 0.0
        for strategy in family:
            # A blinkered strategy's thrift alters its ranking too, so one run can't score several.
            thrifts = tuple(
                strategy.thrift * scale for scale in (scales[:1] if strategy.guide == "blinkered" else scales)
            )
            roller = Roller(objective, strategy, 4 * horizon)
            groups = roller.run(root, no_script, size, derive(seed, stage), thrifts).gains[0]
            winner = int(_margins(groups - groups[0], -0.5).argmax())
            gains[replace(strategy, thrift=thrifts[winner])] = groups[winner]
            unsure = max(unsure, float(_margins(groups - groups[winner], 2).max()))
        family, groups = list(gains), torch.stack(list(gains.values()))
        winner = int(_margins(groups - groups[0], -OVERRULE).argmax())
        best, hopes = family[winner], _margins(groups - groups[winner], 2).tolist()
        if not max(unsure, *hopes) > PRECISION * abs(float(groups[winner].mean())):
            break  # nothing could be better by enough to matter
        family = [strategy for n, strategy in enumerate(family) if not n or hopes[n] >= 0]
    return Roller(objective, best, max(64, min(4 * horizon, int(40 * steps)))), max(1.0, steps)
