"""Sampled dynamic VOC for every computation of one state."""

import math
from dataclasses import replace

from torch import Tensor

from ..core.estimates import Estimate
from ..core.seeds import derive
from ..inference.batched.state import State
from .macro_actions import MacroAction, find_macros
from .race import OVERRULE, PRECISION, Race, moved_with
from .rollouts import GROUPS, STEP_OVERHEAD, error

MIN_CONTENDERS = 4


def appraised(race: Race, root: State, seed: int) -> dict[int, Estimate]:
    """A lower bound on the dynamic VOC of each open slot, up to its error."""
    race, objective = race.started(), race.estimator.objective
    labels, rates = root.actions.labels[0].tolist(), race.estimator.base_policy.rates(root, objective)[0].tolist()
    singles: list[MacroAction] = [
        (labels[slot],) for slot in sorted(root.open[0].nonzero()[:, 0].tolist(), key=lambda s: -rates[s])
    ]
    race, count = _within_effort(race, root, len(singles))
    found: dict[int, Tensor] = {}
    if outsiders := singles[count:]:
        brief = replace(race, estimator=replace(race.estimator, horizon=1))
        gains = brief.score(root, root.ids.new_zeros(len(outsiders)), outsiders, 1, derive(seed, "outsiders"))
        found = {label: groups for (label,), groups in zip(outsiders, gains, strict=True)}

    macros = singles[:count] + find_macros(root, objective, race.effort.seconds / 4, seed)
    means, alive, played = race.run(root, root.ids.new_zeros(len(macros)), macros, (0.3, 0.15, 0.15), seed)
    ranked = sorted(range(len(macros)), key=lambda n: (bool(alive[n]), float(means[n].mean())), reverse=True)
    champions = {macros[n][0]: n for n in reversed(ranked)}  # each computation's best macro
    favourite = champions[macros[0][0]]  # the base policy's, which stays in unless it is clearly beaten
    finalists = sorted(champions.values(), key=lambda n: (n != favourite or not alive[n], ranked.index(n)))[:2]

    # The leaders were picked for their luck as well as their merit, so they are scored on fresh draws.
    size, leader = race.size(root, len(finalists), 0.4), means[finalists[0]]
    if race.effort.rollouts is None and leader.mean().isfinite():
        needed = played * (error(leader) / (PRECISION * leader.mean().abs() + 1e-300)).clamp(1, 1e3) ** 2
        size = min(size, 2 ** math.ceil(math.log2(needed)))
    rows, chosen = root.ids.new_zeros(len(finalists)), [macros[n] for n in finalists]
    final = race.started().score(root, rows, chosen, size, derive(seed, "final"))
    means = moved_with(means, leader, final[0])
    found |= {label: means[n] for label, n in champions.items()}
    found |= {label: groups for (label, *_), groups in zip(chosen, final, strict=True)}
    lead = final[-1] - final[0]
    winner = chosen[-1 if lead.mean() > OVERRULE * error(lead) else 0][0]
    # No other computation may come first by luck. Lowering a lower bound keeps it one.
    top = float(found[winner].mean())
    ceilings = dict.fromkeys(found, top - 1e-8 * min(abs(top), 1e300)) | {winner: top}
    return {
        labels.index(label): Estimate(min(float(groups.mean()), ceilings[label]), float(error(groups)))
        for label, groups in found.items()
    }


def _within_effort(race: Race, root: State, offered: int) -> tuple[Race, int]:
    """How many computations can be given a continuation, and the race with one short enough for them."""
    if (race.effort.rollouts and not race.effort.clock) or race.estimator.objective.needs_proof:
        return race, offered
    each, seconds = GROUPS * root.step_seconds, race.effort.seconds * (0.3 if race.effort.clock else 2)
    count = min(offered, max(MIN_CONTENDERS, int(seconds / (race.length(root) * each))))
    horizon = max(2, int(seconds / (count * each + STEP_OVERHEAD)))
    return replace(race, estimator=replace(race.estimator, horizon=min(race.estimator.horizon, horizon))), count
