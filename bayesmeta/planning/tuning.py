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
from ..inference.batched.likelihoods import FEW_DIMENSIONS, Tables, Tabulated
from ..inference.batched.state import State
from ..voc.blinkered import on_short_lattices
from .agents import GAUSSIAN
from .base_policy import BasePolicy, delay_of
from .effort import BATCH_OVERHEAD, Effort
from .induction import chained, induced
from .one_offs import CALL
from .race import BEHIND, GROUPS, OVERRULE, margin, race
from .rollout_batch import Stops
from .rollouts import RolloutEstimator, group_size, on_particles
from .signals import tabulated_faithfully
from .simulator import BLIND, Simulator

PRECISION = 0.0002  # of the gain: a smaller lead is not worth more rollouts
COST_WEIGHTS = (1.3, 1.0, 0.8, 0.48, 0.36, 0.27, 0.18)  # tried besides each policy's own
NOISY_STAGES = ((0.6, 64), (0.0, 0), (0.4, 1_024))  # on particles, where a few rollouts tell nothing
TRIAL_STEPS, CLEARER = 8, 0.98  # agents forecast after so many steps, and a rival must cut the errors to this
# Each stage's share of the work, and the most rollouts in a group.
STAGES = ((0.2, 16), (0.4, 128), (0.4, 1_024))


def _family(root: State, objective: Objective) -> list[BasePolicy]:
    """The base policies worth trying, the default first."""
    if objective.needs_proof:
        return [BasePolicy("information"), BasePolicy()]
    if root.beliefs.scoring_rule:
        return [BasePolicy("myopic"), BasePolicy("information")]
    if not root.fixed_decisions or isinstance(root.beliefs, Tabulated) and root.beliefs.exact:
        return [BasePolicy("myopic"), BasePolicy(), BasePolicy("myopic", optimism=1.5), BasePolicy("information")]
    family = [BasePolicy(), BasePolicy("myopic"), BasePolicy(optimism=1.4)]
    if objective.price and on_short_lattices(root, 0.7 * objective.price):
        return [BasePolicy("blinkered", cost_weight=0.7), *family[:2]]
    if not root.mdp.problem.repeat or math.isinf(objective.budget):
        return family
    return family + [BasePolicy(reach=0.15)] if objective.price else [BasePolicy(reach=0.15), *family]


def _sees_further(rival: RolloutEstimator, holder: RolloutEstimator, root: State, effort: Effort, seed: int) -> bool:
    """Whether one agent forecasts the utilities better after the same results, which shows sooner than gains do."""
    rates = holder.base_policy.rates(holder.seen(root), holder.objective).masked_fill(~root.open, -1)[0]
    favourites = root.actions.labels[0, rates.topk(min(TRIAL_STEPS // 2, int(root.open.sum()))).indices]
    plan = favourites.repeat(TRIAL_STEPS)[:TRIAL_STEPS]
    size = min(32, group_size(effort.tuning / 4, rival.work(root).step, TRIAL_STEPS))
    if size < 4:
        return False
    own, held = (agent.misses(root, plan, size, derive(seed, "agents"), effort) for agent in (rival, holder))
    return bool(margin(CLEARER * held - own) > 0)


def _estimators(
    root: State,
    objective: Objective,
    effort: Effort,
    simulator: Callable[[Tables], Simulator],
    long: bool,
    seed: int,
    pending: tuple[int, ...],
) -> list[RolloutEstimator]:
    """Each base policy with each kind of agent that may suit, the default first."""
    policies = _family(root, objective)[: 2 if on_particles(root) else None]  # whose noise would hide finer points
    if root.mdp.problem.kernel_reads_history and root.fixed_decisions and root.open.any() and not objective.needs_proof:
        delay = delay_of(root, policies[0], objective)
        policies.insert(int(not delay), replace(policies[0], delay=delay or 1))
    plain = family = [RolloutEstimator(objective, policy, simulator=simulator, pending=pending) for policy in policies]
    rivals, curved = [], False
    if root.mdp.one_offs:  # only particles can take in what such a kernel shows
        return family[:1]
    if on_particles(root) and root.open.any() and not (objective.needs_proof or root.beliefs.scoring_rule):
        assert isinstance(root.beliefs, Tabulated)
        gaussian = [replace(estimator, agent=GAUSSIAN) for estimator in plain]
        if long:
            return gaussian
        tables = root.beliefs.tables
        faithful = all(tabulated_faithfully(tables, option) for option in root.actions.options[root.open].tolist())
        few = tables.unknowns <= FEW_DIMENSIONS
        # Each element of an outcome costs the weighted agent a likelihood on every particle.
        few &= all(tables.program.layout(*recipe).width <= FEW_DIMENSIONS for recipe in tables.recipes)
        if effort.thorough or not faithful or (not few and simulator(tables).missed(root) > BLIND):
            family, rivals = gaussian, plain[:2] if effort.thorough and few else []
        if rivals and _sees_further(rivals[0], family[0], root, effort, seed):
            family, rivals, curved = rivals[::-1], family[:1], True
        curved = curved or (family is gaussian and simulator(tables).missed(root) > BLIND)
    if not (effort.thorough or effort.sharing > 1):
        return family + rivals[::-1]
    if isinstance(beliefs := root.beliefs, Tabulated) and not pending:
        single = beliefs.tables.unknowns == 1  # otherwise the lead may hide much of a belief
        own = simulator(beliefs.tables).weighted(root) if single and not beliefs.exact else root
        if (single or beliefs.exact) and (grid := chained(own, objective, effort.share(0.5))):
            family = family if effort.thorough else plain  # episodes read the grid from their own particles
            gridded = [replace(agents[0], grid=grid) for agents in (family, rivals) if agents]
            return gridded + family if single else family + gridded
    # Normal steps would mislead where the model is far from Gaussian.
    if curved or not (grid := induced(family[0].foreseen(root, 1, effort), objective, effort.share(0.5))):
        return family + rivals[::-1]
    gridded = [replace(own[0], grid=grid) for own in (family, rivals) if own]
    listed = isinstance(root.beliefs, Tabulated) and root.beliefs.exact  # a few worlds are seldom near Gaussian
    return family + gridded if listed else gridded + family[: 1 + bool(rivals)] + rivals[1:]


def tuned(
    root: State,
    objective: Objective,
    effort: Effort,
    seed: int,
    simulator: Callable[[Tables], Simulator] = Simulator,
    long: bool = False,
    pending: tuple[int, ...] = (),
) -> tuple[RolloutEstimator, float]:
    """Rollouts of the best base policy and agent that the effort can find, and their mean length.

    If the horizon is `long`, only an agent that steps in blocks will do.
    """
    family, work = _estimators(root, objective, effort, simulator, long, seed, pending), effort.tuning
    steps = [estimator.work(root).step for estimator in family]
    longest = float(root.budget) / root.mdp.cheapest if root.mdp.cheapest else math.inf
    if effort.rollouts is not None:
        work = min(work, 4 * max(GROUPS, effort.rollouts) * root.open.shape[1] * root.mdp.work.step)
    # The last step is exact, so with two there is little to tune but the agent.
    work *= effort.sharing * (longest >= 3 or family[0].agent != family[-1].agent)
    fewest = 256 if objective.needs_proof or long else 8
    horizon = int(max(fewest, min(MAX_STEPS, work / (BATCH_OVERHEAD + GROUPS * steps[0]))))
    if not objective.price and horizon < longest < math.inf and root.mdp.problem.repeat and not long:
        return family[0], longest
    no_macro, priced = root.ids.new_zeros(1, 0), objective.stops_early and objective.price > 0
    pilot = replace(family[0], horizon=horizon).run(root, no_macro, 1, derive(seed, "pilot"), effort)
    for size in (2, 4, 8) if root.mdp.problem.kernel_reads_history else ():
        before, steps = steps[0], [estimator.work(root).step for estimator in family]
        if (
            steps[0] > 0.7 * before and not (root.mdp.one_offs and steps[0] < CALL)
        ) or effort.expired:  # steps get cheaper while the same kernels come up again
            break
        horizon = int(max(fewest, min(MAX_STEPS, work / (BATCH_OVERHEAD + GROUPS * steps[0]))))
        pilot = replace(family[0], horizon=horizon).run(root, no_macro, size, derive(seed, "pilot", size), effort)
    stages, noisy = STAGES, on_particles(root)
    if noisy:
        stages = NOISY_STAGES
        needs = accumulate(1.5 * pilot.steps * (BATCH_OVERHEAD + GROUPS * 16 * step) for step in steps)
        family = family[: max(1, sum(need <= stages[0][0] * work for need in needs))]
    # One run scores all of a policy's cost weights, except a blinkered one's, which alter its ranking too.
    candidates = [
        (number, weight)
        for number, own in enumerate(family)
        for weighed in [priced and own.base_policy.guide != "blinkered" and own.grid is None]
        for weight in (own.base_policy.cost_weight, *(COST_WEIGHTS if weighed else ()))
    ]
    spent, length = 0.0, pilot.steps

    def score(running: Tensor, stage: int, played: int) -> tuple[Tensor, int] | None:
        nonlocal spent, length
        weights: dict[int, list[float]] = {}
        for number, weight in compress(candidates, running[0].tolist()):
            weights.setdefault(number, []).append(weight)
        (share, largest), each = stages[stage], sum(steps[number] for number in weights) / len(weights)
        size = min(largest, group_size(share * work / len(weights), each, length * (1.5 if priced else 1)))
        gains: list[Tensor] = []
        for number, own in weights.items():
            # A low cost weight may run far longer than the pilot.
            if size < (max(8, played) if noisy else 4) or spent > work or effort.expired:
                return None
            estimator = replace(family[number], horizon=4 * horizon)
            scores = estimator.run(root, no_macro, size, derive(seed, stage), effort, Stops(own))
            gains, spent, length = [*gains, scores.gains[0]], spent + scores.work, max(length, scores.steps)
        return (torch.cat(gains), size) if scores.complete else None

    means = race(root.open.new_ones(1, len(candidates)), score, PRECISION).means[0]
    # The default stays unless clearly beaten. On particles chance alone often puts another policy a little ahead.
    others = root.open.new_tensor([noisy and number > 0 for number, _ in candidates])
    # There its own cost weights are told apart by nothing else, and one too high loses more than one too low.
    clearly = 1.6 * BEHIND if family[0].grid else BEHIND  # a grid is seldom far from the optimum
    leads = torch.where(others, margin(means - means[0], clearly), margin(means - means[0], 0.3 if noisy else OVERRULE))
    number, weight = candidates[int(leads.argmax())]
    policy, length = replace(family[number].base_policy, cost_weight=weight), max(1.0, pilot.steps)
    length = length if pilot.complete else horizon
    return replace(family[number], base_policy=policy, horizon=max(64, min(4 * horizon, int(40 * length)))), length
