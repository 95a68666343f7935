"""Plans so simple that no value may be below theirs."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..core.actions import STOP
from ..core.estimates import Estimate, Values
from ..core.history import Label
from ..core.objectives import Objective
from ..core.seeds import derive
from ..inference.batched.guesses import Guesses
from ..inference.batched.state import State
from ..inference.belief import Belief
from ..inference.sampling import WORK
from ..voc.sampled import sampled_myopic
from .effort import BATCH_OVERHEAD, Effort
from .macro_actions import MacroAction
from .race import GROUPS, margin
from .rollout_batch import NO_STEP, STOP_STEP, Stops
from .rollouts import RolloutEstimator, group_size

MAX_FIXED_STEPS, REPEATED = 64, 3
# Plans that are cut short are poor floors. So they may have only so many rollouts in a group, and go so far over their
# work. Round robin, which needs the most steps, goes on for so many times longer than the rest.
FEWEST, OVERDRAFT, LONGER = 2, 1.5, 3
UNRATED = 0.6  # the share of a step's work that is left when nothing is rated
ROUGHER = 8  # a floor of myopic VOC gets this many times less work than the value itself would
GLANCE, UNDERSTATED = 128, 1.05  # a first glance gets this many times less, and may be low by this factor


def fixed_plans(
    state: State, favourites: Tensor, estimator: RolloutEstimator, work: float, effort: Effort, seed: int
) -> list[MacroAction]:
    """From a single state: round robin, repeats of the `favourites` slots and greedy selection, at best lengths.

    The base policy takes over from the two best. As it may spoil them, the very best also comes with a stop.
    """
    labels, costs = state.actions.labels[0, favourites], state.actions.costs[0, favourites]
    cycles = [labels, *labels[:REPEATED, None]] if len(labels) > 1 and state.done is None else [labels]
    if not labels.equal(declared := labels.sort().values):
        cycles.append(declared)
    mdp, step = state.mdp, estimator.work(state).step
    if not (mdp.static or mdp.kernels_read_outcomes):  # a plan's rollouts then all share their calls
        step -= Guesses.of(mdp).calls
    each = (len(cycles) + 2) * step
    most = MAX_FIXED_STEPS if state.done is None else min(MAX_FIXED_STEPS, len(labels))
    most = int(most if mdp.problem.cost_reads_history else min(most, float(state.budget / costs.min()) + 1e-6))
    length = int(min(most, OVERDRAFT * work / (BATCH_OVERHEAD + FEWEST * GROUPS * UNRATED * each)))
    settled = len(labels) == 1 and mdp.static and not estimator.objective.price  # all plans are the same
    if (longest := min(most, LONGER * length)) < 2 or settled or effort.expired or estimator.objective.needs_proof:
        return []
    macros = torch.stack([cycle.repeat(longest)[:longest] for cycle in cycles])
    macros[1:, length:] = NO_STEP
    size = min(64, max(FEWEST, group_size(min(work, effort.room / OVERDRAFT), each, longest)))
    stops = Stops(lengths=range(1, longest + 1))
    if len(labels) > 1:
        greedy = replace(estimator, horizon=length).greedy(state, min(size, 8), derive(seed, "greedy"), effort)
        macros = torch.cat([macros, labels.new_tensor([greedy + [NO_STEP] * (longest - len(greedy))])])
    scores = replace(estimator, horizon=0).run(state.take(0 * macros[:, 0]), macros, size, seed, effort, stops)
    gains, lengths = margin(scores.gains, 1.0).max(-1)
    hopes = scores.gains.take_along_dim(lengths[:, None, None], 1)[:, 0].mean(-1)  # the race will judge them
    paying = [row for row in gains.topk(min(2, len(gains))).indices.tolist() if hopes[row] > 0 and lengths[row]]
    plans = [tuple(n for n in macros[row, : lengths[row] + 1].tolist() if n != NO_STEP) for row in paying]
    return plans + [(*plan, STOP_STEP) for plan in plans[:1] if estimator.objective.price]


def above_myopic(values: Values, doubts: list[list[Label]], belief: Belief, seed: int) -> Values:
    """`values`, with each set of like `doubts` raised wherever `myopic_voc` finds more in one step and a stop."""
    assert (objective := values.objective) is not None
    floors, doubted = dict[Label, Estimate](), [alike[0] for alike in doubts]
    if doubted and values.best is not STOP:
        doubted = _within_reach(values, doubted, belief, seed)
    share = len(doubted) / max(1, len(doubts))
    for work in (share * WORK / ROUGHER, WORK):  # only a doubt about stopping is worth the full effort
        gross = sampled_myopic(replace(belief.sampling(seed), work=work), doubted) if doubted else {}
        floors |= {c: estimate.shifted(-objective.price * values.costs[c]) for c, estimate in gross.items()}
        doubted = [c for c in gross if values.best is STOP and abs(floors[c].value) < 2 * floors[c].stderr]
    raised = {
        c: replace(values[c], value=own.value, stderr=own.stderr, upper=max(own.value, values[c].upper))
        for alike in doubts
        for c in alike
        if alike[0] in floors and (own := floors[alike[0]]).value > values[c].value
    }
    return Values({**values, **raised}, values.quantity, values.costs, objective, _best(values, raised, objective))


def _within_reach(values: Values, doubted: list[Label], belief: Belief, seed: int) -> list[Label]:
    """Those whose myopic VOC, in a first glance at few worlds, is not clearly under their value."""
    assert (objective := values.objective) is not None
    gross = sampled_myopic(replace(belief.sampling(seed), work=WORK / GLANCE), doubted)
    highest = {
        c: UNDERSTATED * own.value + 3 * own.stderr - objective.price * values.costs[c] for c, own in gross.items()
    }
    return [c for c in doubted if highest[c] >= values[c].value or gross[c].value < 5 * gross[c].stderr]


def _best(values: Values, raised: Mapping[Label, Estimate], objective: Objective) -> Label:
    rival = Values(raised, values.quantity, values.costs, objective).best
    if rival is STOP or values.best is STOP:
        return values.best if rival is STOP else rival
    held = raised.get(values.best, values[values.best])
    clear = raised[rival].value - held.value > math.hypot(raised[rival].stderr, held.stderr) + 1e-12 * abs(held.value)
    return rival if clear else values.best
