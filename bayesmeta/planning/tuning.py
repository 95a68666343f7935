"""Picks the base policy that does best on this problem, by simulating each on the belief itself."""

import math
from dataclasses import replace

from torch import Tensor

from ..core.objectives import Certificate, Objective
from ..core.seeds import derive
from ..episodes import MAX_STEPS
from ..inference.batched.parts import Blocks
from ..inference.batched.product import ProductBeliefs
from ..inference.batched.state import State
from ..inference.batched.weighted import WeightedBeliefs
from .rollouts import GROUPS, STEP_OVERHEAD, Roller, error, group_size
from .strategy import Strategy

PRECISION = 0.001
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
        gains: dict[Strategy, Tensor] = {}
        for strategy in family:
            variants = [replace(strategy, thrift=strategy.thrift * scale) for scale in scales]
            variants = variants[:1] if strategy.guide == "blinkered" else variants  # its thrift alters its ranking
            roller, thrifts = Roller(objective, strategy, 4 * horizon), tuple(v.thrift for v in variants)
            scores = roller.run(root, no_script, size, derive(seed, stage), thrifts)
            gains |= zip(variants, scores.gains[0], strict=True)
        # The incumbent keeps its place unless another is ahead by more than the noise.
        leads = {strategy: groups - gains[best] for strategy, groups in gains.items()}
        margins = {strategy: float((lead.mean() - 0.7 * error(lead)).nan_to_num(0)) for strategy, lead in leads.items()}
        ranked = sorted(margins, key=margins.__getitem__, reverse=True)
        best = ranked[0]
        doubts = {
            s: float((groups - gains[best]).mean() + 2 * error(groups - gains[best])) for s, groups in gains.items()
        }
        if not max(doubts.values()) > PRECISION * abs(float(gains[best].mean())):
            break  # nothing could be better by enough to matter
        kinds = {replace(s, thrift=1): s for s in reversed(ranked) if doubts[s] >= 0}
        family = sorted(kinds.values(), key=ranked.index)[: 3 - stage]
    return Roller(objective, best, max(64, min(4 * horizon, int(40 * steps)))), max(1.0, steps)
