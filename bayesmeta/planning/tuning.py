"""Picks the base policy that does best on this problem, by simulating each on the belief itself."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..core.objectives import Certificate, Objective
from ..core.seeds import derive
from ..episodes import MAX_STEPS
from ..inference.batched.state import State
from ..inference.batched.weighted import WeightedBeliefs
from .rollouts import GROUPS, Roller
from .strategy import Strategy

# Python's overhead for one step of a batch, in the units of `State.step_seconds`.
STEP_OVERHEAD = 7e-4
THRIFTS = (1.0, 0.75, 0.6, 0.45, 0.33, 0.2)
MAX_GROUP_SIZE = 1_024


def group_size(seconds: float, rows: int, steps: float, state: State) -> int:
    """The largest power of two that `rows` candidates can have in each group of rollouts; 0 if none fits."""
    each = (seconds / max(1.0, steps) - STEP_OVERHEAD) / (rows * GROUPS * state.step_seconds)
    return 0 if each < 1 else min(MAX_GROUP_SIZE, 2 ** int(math.log2(each)))


def error(groups: Tensor) -> Tensor:
    """The standard error of a mean over the last dimension, widened for having only `GROUPS` terms."""
    return (1.065 * groups.std(-1) / math.sqrt(GROUPS)).nan_to_num(0)


def _family(root: State, objective: Objective) -> list[Strategy]:
    """The strategies worth trying, the default first."""
    if isinstance(objective, Certificate):
        return [Strategy("information"), Strategy()]
    if root.beliefs.logarithmic:
        return [Strategy("myopic"), Strategy("information")]
    weighted = isinstance(root.beliefs, WeightedBeliefs)
    default = Strategy("myopic" if weighted and root.beliefs.exact else "repeats")
    family = [default, replace(default, optimism=1.4), Strategy("myopic"), Strategy(optimism=2.0)]
    if root.rules.problem.repeat and math.isfinite(objective.budget):
        family += [Strategy(reach=0.03, optimism=1.2), Strategy(reach=0.15)]
    return list(dict.fromkeys(family + [Strategy("information")] * (weighted and root.beliefs.exact)))


def tuned(root: State, objective: Objective, seconds: float, seed: int) -> tuple[Roller, float]:
    """A roller for the best strategy that `seconds` of work can find, and its rollouts' mean length."""
    family = _family(root, objective)
    horizon = int(max(8, min(MAX_STEPS, seconds / (STEP_OVERHEAD + GROUPS * root.step_seconds))))
    longest = float(root.budget) / root.rules.cheapest if root.rules.cheapest else math.inf
    if isinstance(objective, Certificate):
        horizon = max(horizon, 256)
    elif not objective.price and horizon < longest < math.inf and root.rules.problem.repeat:
        return Roller(objective, family[0]), longest
    no_script = root.ids.new_zeros(1, 0)
    steps = Roller(objective, family[0], horizon).run(root, no_script, 1, derive(seed, "pilot")).steps
    thrifts = THRIFTS if objective.price and not isinstance(objective, Certificate) else ()
    default, best = family[0], family[0]
    totals: dict[Strategy, Tensor] = {}
    for stage in range(2):
        size = group_size(seconds / 2 / len(family), 1, steps * (1.5 if thrifts else 1), root)
        if size < 4:
            break
        for strategy in family:
            gains = (
                Roller(objective, strategy, 4 * horizon)
                .run(root, no_script, size, derive(seed, stage), thrifts)
                .gains
            )
            for thrift, groups in zip(thrifts or [strategy.thrift], gains[0], strict=True):
                variant = replace(strategy, thrift=thrift)
                totals[variant] = totals.get(variant, 0) + size * groups
        # The default keeps its place unless another is ahead by more than the noise.
        leads = {
            s: totals[s] - totals[default] for s in totals if replace(s, thrift=default.thrift) in family
        }
        margins = {s: float((lead.mean() - 0.7 * error(lead)).nan_to_num(0)) for s, lead in leads.items()}
        ranked = sorted(margins, key=lambda s: (margins[s], s == default), reverse=True)
        best = ranked[0]
        family = list(dict.fromkeys([default, *(replace(s, thrift=default.thrift) for s in ranked)]))[:3]
    return Roller(objective, best, max(64, 4 * horizon)), max(1.0, steps)


def script_table(scripts: list[tuple[int, ...]], like: Tensor) -> Tensor:
    """Scripts as one padded tensor, on the device of `like`."""
    width = max(map(len, scripts))
    return torch.tensor([(*script, *[-1] * (width - len(script))) for script in scripts], device=like.device)
