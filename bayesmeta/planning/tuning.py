"""Picks the base policy that does best on this problem, by racing each on the belief itself."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, compress

import torch
from torch import Tensor

from ..core.objectives import Objective
from ..core.seeds import derive
from ..episodes import MAX_STEPS
from ..inference.batched.guesses import Guesses
from ..inference.batched.likelihoods import Tables
from ..inference.batched.state import State
from .effort import BATCH_OVERHEAD, Effort
from .lineup import Lineup
from .race import BEHIND, GROUPS, OVERRULE, margin, race
from .rollout_batch import Stops
from .rollouts import RolloutEstimator, group_size, in_time, on_particles
from .simulator import Simulator

PRECISION = 0.0002  # of the gain: a smaller lead is not worth more rollouts
TIME_SHARE = 0.3  # of what is left before a deadline
COST_WEIGHTS, LEAST_WEIGHT = (1.3, 1.0, 0.8, 0.6, 0.48, 0.36, 0.27, 0.18, 0.12, 0.07, 0.035), 1e-4
NOISY_STAGES = ((0.6, 64), (0.0, 0), (0.4, 1_024))  # on particles, where a few rollouts tell nothing
# Each stage's share of the work, and the most rollouts in a group.
STAGES = ((0.2, 16), (0.4, 128), (0.4, 1_024))


def _cost_weights(estimator: RolloutEstimator, root: State) -> list[float]:
    """Its own, and others to try: down to well under one that stops at the root, however wrong its rates are."""
    policy, objective = estimator.base_policy, estimator.objective
    # One run scores all of a policy's cost weights, except a blinkered one's, which alter its ranking too.
    if not (objective.stops_early and objective.price) or policy.guide == "blinkered" or estimator.grid:
        return [policy.cost_weight]
    weights, first = list(COST_WEIGHTS), float(policy.rates(estimator.seen(root), objective).max()) / objective.price
    while first > LEAST_WEIGHT and weights[-1] > first / 8:
        weights.append(weights[-1] / 2)
    return list(dict.fromkeys([policy.cost_weight, *weights]))


def tuned(
    root: State,
    objective: Objective,
    effort: Effort,
    seed: int,
    simulator: Callable[[Tables], Simulator] = Simulator,
    long: bool = False,
    pending: tuple[int, ...] = (),
) -> tuple[RolloutEstimator, float]:
    """Rollouts of the best base policy and agent that the effort can find, and their mean length."""
    whole, effort = effort, effort.share(TIME_SHARE)
    family, work = Lineup(root, objective, effort, seed, simulator, long, pending).estimators(), effort.tuning
    steps = [estimator.work(root).step for estimator in family]
    longest = float(root.budget) / root.mdp.cheapest if root.mdp.cheapest else math.inf
    if effort.rollouts is not None:
        work = min(work, 4 * max(GROUPS, effort.rollouts) * root.open.shape[1] * root.mdp.work.step)
    # The last step is exact, so with two there is little to tune but the agent.
    work *= effort.sharing * (longest >= 3 or family[0].agent != family[-1].agent)
    blocks = long and on_particles(root)
    fewest = 256 if objective.needs_proof or blocks else 8
    horizon = int(max(fewest, min(MAX_STEPS, work / (BATCH_OVERHEAD + GROUPS * steps[0]))))
    repeatable = root.mdp.problem.repeat and root.mdp.static and not blocks
    if not objective.price and horizon < longest < math.inf and repeatable:
        return family[0], longest
    no_macro, weights = root.ids.new_zeros(1, 0), [_cost_weights(own, root) for own in family]
    piloting = Stops(weights[0][:1] if len(weights[0]) == 1 else weights[0][-4:-3])  # one that doesn't stop at once
    # Every later batch is sized by it, so it has time of its own.
    estimator, clock = replace(family[0], horizon=horizon), whole.share(TIME_SHARE)
    pilot = estimator.run(root, no_macro, 1, derive(seed, "pilot"), clock, piloting)
    for size in () if root.mdp.static else (4, 8, 0):
        # Steps get cheaper as the same kernels come up again.
        steps, work = [estimator.work(root).step for estimator in family], max(work - pilot.work, work / 2)
        settled, dear = Guesses.of(root.mdp).calls < steps[0] / 2, GROUPS * size * pilot.steps * steps[0] > 2 * work
        if not size or settled or dear or effort.expired:
            break
        horizon = int(max(fewest, min(MAX_STEPS, work / (BATCH_OVERHEAD + GROUPS * steps[0]))))
        estimator = replace(family[0], horizon=horizon)
        pilot = estimator.run(root, no_macro, size, derive(seed, "pilot", size), effort, piloting)
    stages, noisy = STAGES, on_particles(root)
    if noisy:
        stages = NOISY_STAGES
        needs = accumulate(1.5 * pilot.steps * (BATCH_OVERHEAD + GROUPS * 16 * step) for step in steps)
        family = family[: max(1, sum(need <= stages[0][0] * work for need in needs))]
    candidates = [(number, weight) for number in range(len(family)) for weight in weights[number]]
    lengths = {candidates[0]: pilot.steps if pilot.complete else min(horizon, longest)}
    spent, length = 0.0, pilot.steps

    def score(running: Tensor, stage: int, played: int) -> tuple[Tensor, int] | None:
        nonlocal spent, length
        tried: dict[int, list[float]] = {}
        for number, weight in compress(candidates, running[0].tolist()):
            tried.setdefault(number, []).append(weight)
        (share, largest), each = stages[stage], sum(steps[number] for number in tried) / len(tried)
        size = min(largest, group_size(share * work / len(tried), each, length))
        size = size and max(1, in_time(size, each, length, effort.share(1 / len(tried))))
        if played and size < (played if noisy else 4):
            return None
        if not (work and len(candidates) > 1 and (size or len(weights[0]) > 1)):
            return None
        size, gains = max(size, 8 if noisy else 4), list[Tensor]()
        if not root.mdp.static and GROUPS * size * length * each > 3 * work:  # the user's functions are too slow
            return None
        for number, own in tried.items():
            estimator, afforded = replace(family[number], horizon=4 * horizon), spent <= work and not effort.expired
            scores = afforded and estimator.run(root, no_macro, size, derive(seed, stage), effort, Stops(own))
            if scores and scores.complete:
                gains, spent, length = [*gains, scores.gains[0]], spent + scores.work, max(length, scores.steps)
                lengths.update(((number, weight), mean) for weight, mean in zip(own, scores.lengths, strict=True))
            elif played or not gains:
                return None
            else:  # there was time only for the others
                gains.append(gains[0].new_full((len(own), GROUPS), -1e100))
        return torch.cat(gains), size

    means = race(root.open.new_ones(1, len(candidates)), score, PRECISION).means[0]
    # The default stays unless clearly beaten. On particles its own cost weights are told apart by nothing else, and
    # one too high loses more than one too low.
    others = root.open.new_tensor([noisy and number > 0 for number, _ in candidates])
    held = margin(means - means[0], 0.3 if noisy else OVERRULE).masked_fill(others, -torch.inf).argmax()
    # There chance alone often puts another policy a little ahead, but a grid is seldom far from the optimum.
    clearly = [1.6 * BEHIND if family[0].grid else OVERRULE if family[n].grid else BEHIND for n, _ in candidates]
    errors = means.new_tensor(clearly)
    # The best of the default's weights is there partly by luck too, so a smaller lead over it will do.
    leads = margin(means - means[0], errors).minimum(margin(means - means[held], errors / 2)) * others
    number, weight = candidates[int(leads.argmax() if leads.max() > 0 else held)]
    policy, length = replace(family[number].base_policy, cost_weight=weight), max(1.0, lengths[number, weight])
    return replace(family[number], base_policy=policy, horizon=max(64, min(4 * horizon, int(40 * length)))), length
