"""Picks the base policy that does best on this problem, by racing each on the belief itself."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate, compress, zip_longest

import torch
from torch import Tensor

from ..core.objectives import Objective
from ..core.seeds import derive
from ..episodes import MAX_STEPS
from ..inference.batched.guesses import Guesses
from ..inference.batched.likelihoods import FEW_DIMENSIONS, Tables, Tabulated
from ..inference.batched.state import State
from ..voc.blinkered import on_short_lattices
from .agents import GAUSSIAN, IN_PARTS
from .base_policy import BasePolicy, delay_of
from .effort import BATCH_OVERHEAD, Effort
from .induction import chained, induced
from .race import BEHIND, GROUPS, OVERRULE, margin, race
from .rollout_batch import Stops
from .rollouts import RolloutEstimator, group_size, on_particles
from .routes import Routes
from .signals import tabulated_faithfully
from .simulator import BLIND, Simulator

PRECISION = 0.0002  # of the gain: a smaller lead is not worth more rollouts
COST_WEIGHTS, LEAST_WEIGHT = (1.3, 1.0, 0.8, 0.6, 0.48, 0.36, 0.27, 0.18, 0.12, 0.08), 1e-4
SHAPED_WEIGHT, MAX_SHAPED = 0.36, 64  # the last is of computations times decisions
PLAIN_DIMENSIONS = 2  # in so few, weights on particles are as good as the posterior
NOISY_STAGES = ((0.6, 64), (0.0, 0), (0.4, 1_024))  # on particles, where a few rollouts tell nothing
TRIAL_STEPS, CLEARER = 8, 0.98  # agents forecast after so many steps, and a rival must cut the errors to this
PART_WORK, PAIR_WORK = 5e6, 5e4  # of tabulating parts: for each computation, and for it with each decision
CHEAPER = 3  # an agent whose steps are so many times cheaper is kept unless another forecasts better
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


def _shapes(root: State) -> bool:
    """Whether repeats can be rated without the Normal approximation."""
    few = root.open.shape[1] * root.means.shape[1] <= MAX_SHAPED
    repeatable = root.mdp.problem.repeat and not root.mdp.problem.kernel_reads_history
    return isinstance(root.beliefs, Tabulated) and root.has_signals and repeatable and few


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


def _in_turn(*families: list[RolloutEstimator]) -> list[RolloutEstimator]:
    """The first of each, then the second, and so on, since there may be time to race only a few."""
    return [own for tier in zip_longest(*families) for own in tier if own]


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
    if not root.mdp.static and root.open.any():
        routes = Routes(BasePolicy().after_tolls)
        if routes.found(root, effort.share(0.4)) and not objective.needs_proof:
            policies = [own if own.guide == "information" else replace(own, routes=routes) for own in policies]
    if root.mdp.problem.kernel_reads_history and root.fixed_decisions and root.open.any() and not objective.needs_proof:
        delay = delay_of(root, replace(policies[0], routes=None), objective)
        policies.insert(int(not delay), replace(policies[0], delay=delay or 1))
    plain = family = [RolloutEstimator(objective, policy, simulator=simulator, pending=pending) for policy in policies]
    rivals, curved = [], False
    if _shapes(root) and not objective.needs_proof:
        shaped = replace(plain[0], base_policy=BasePolicy("shaped", cost_weight=SHAPED_WEIGHT))
        family = [shaped] if long else [shaped, *plain[1:]] if on_particles(root) else [plain[0], shaped, *plain[1:]]
    if root.mdp.one_offs:  # only particles can take in what such a kernel shows
        return family[:1]
    if on_particles(root) and root.open.any() and not (objective.needs_proof or root.beliefs.scoring_rule):
        assert isinstance(root.beliefs, Tabulated)
        gaussian = [replace(estimator, agent=GAUSSIAN) for estimator in plain]
        if long:  # one step is worth next to nothing, but several computations may bear on one lead
            hopeful = replace(gaussian[0], base_policy=replace(policies[0], optimism=1.3))
            gaussian = [hopeful, gaussian[0]] if objective.price and root.open.sum() > 1 else gaussian[:1]
        tables = root.beliefs.tables
        faithful = all(tabulated_faithfully(tables, option) for option in root.actions.options[root.open].tolist())
        few = tables.unknowns <= FEW_DIMENSIONS
        # Each element of an outcome costs the weighted agent a likelihood on every particle.
        few &= all(tables.program.layout(*recipe).width <= FEW_DIMENSIONS for recipe in tables.recipes)
        if faithful and _shapes(root) and tables.unknowns <= PLAIN_DIMENSIONS:
            rivals = gaussian[: effort.thorough]
        elif effort.thorough or long or not faithful or (not few and simulator(tables).missed(root) > BLIND):
            family, rivals = gaussian, family[:2] if few and (effort.thorough or long) else []
            if rivals and _sees_further(rivals[0], family[0], root, effort, seed):
                family, rivals, curved = rivals if _shapes(root) else rivals[::-1], family[:1], True
        curved = curved or (family is gaussian and simulator(tables).missed(root) > BLIND)
    if not (effort.thorough or effort.sharing > 1) or long:
        return _in_turn(family, rivals)
    if isinstance(beliefs := root.beliefs, Tabulated) and not pending:
        single = beliefs.tables.unknowns == 1  # otherwise the lead may hide much of a belief
        own = simulator(beliefs.tables).weighted(root) if single and not beliefs.exact else root
        if (single or beliefs.exact) and (grid := chained(own, objective, effort.share(0.5))):
            family = family if effort.thorough else plain  # episodes read the grid from their own particles
            gridded = [replace(agents[0], grid=grid) for agents in (family, rivals) if agents]
            return gridded + family if single else family + gridded
    # Normal steps would mislead where the model is far from Gaussian.
    if curved or not (grid := induced(family[0].foreseen(root, 1, effort), objective, effort.share(0.5))):
        return _in_turn(family, rivals)
    gridded = [replace(own[0], grid=grid) for own in (family, rivals) if own]
    listed = isinstance(root.beliefs, Tabulated) and root.beliefs.exact  # a few worlds are seldom near Gaussian
    return family + gridded if listed else gridded + family[: 1 + bool(rivals)] + rivals[1:]


def _with_parts(
    others: Callable[[], list[RolloutEstimator]], plain: RolloutEstimator, root: State, effort: Effort, seed: int
) -> list[RolloutEstimator]:
    """The `others`, unless the world has parts and an agent that keeps them apart sees further or costs far less."""
    objective, beliefs, count = plain.objective, root.beliefs, root.open.shape[1]
    if not (isinstance(beliefs, Tabulated) and on_particles(root) and root.mdp.static and root.has_signals):
        return others()
    affordable = count * (PART_WORK + PAIR_WORK * root.means.shape[1]) <= effort.tuning * effort.sharing
    wanted = (effort.thorough or beliefs.tables.unknowns > FEW_DIMENSIONS) and not objective.needs_proof
    if not (affordable and wanted and root.open.any() and (parts := plain.simulator(beliefs.tables).parts)):
        return others()
    family = [replace(plain, base_policy=policy, agent=IN_PARTS) for policy in _family(root, objective)[:2]]
    if parts.fits and parts.independent and parts.together:
        return family
    rivals = others()
    own, rival = family[0], replace(rivals[0], grid=None)
    if rival.agent is GAUSSIAN and not rivals[0].grid and CHEAPER * own.work(root).step < rival.work(root).step:
        ahead = not _sees_further(rival, own, root, effort, seed)
    else:  # an ensemble has the true utility, which decides better than a poor fit whatever their forecasts
        ahead = (parts.fits or not rival.missed(root)) and _sees_further(own, rival, root, effort, seed)
    return [own, rivals[0], *family[1:]] if ahead else rivals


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

    A `long` horizon is past any grid, and agents on particles step through it in blocks.
    """
    usual = partial(_estimators, root, objective, effort, simulator, long, seed, pending)
    plain = RolloutEstimator(objective, BasePolicy(), simulator=simulator, pending=pending)
    family, work = usual() if long else _with_parts(usual, plain, root, effort, seed), effort.tuning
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
    piloting = Stops(weights[0][:1] if len(weights[0]) == 1 else weights[0][-3:-2])  # one that doesn't stop at once
    pilot = replace(family[0], horizon=horizon).run(root, no_macro, 1, derive(seed, "pilot"), effort, piloting)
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
    lengths = {candidates[0]: pilot.steps if pilot.complete else horizon}
    spent, length = 0.0, pilot.steps

    def score(running: Tensor, stage: int, played: int) -> tuple[Tensor, int] | None:
        nonlocal spent, length
        tried: dict[int, list[float]] = {}
        for number, weight in compress(candidates, running[0].tolist()):
            tried.setdefault(number, []).append(weight)
        (share, largest), each = stages[stage], sum(steps[number] for number in tried) / len(tried)
        size = min(largest, group_size(share * work / len(tried), each, length))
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
    # The default stays unless clearly beaten. On particles chance alone often puts another policy a little ahead.
    others = root.open.new_tensor([noisy and number > 0 for number, _ in candidates])
    # There its own cost weights are told apart by nothing else, and one too high loses more than one too low.
    clearly = 1.6 * BEHIND if family[0].grid else BEHIND  # a grid is seldom far from the optimum
    leads = torch.where(others, margin(means - means[0], clearly), margin(means - means[0], 0.3 if noisy else OVERRULE))
    number, weight = candidates[int(leads.argmax())]
    policy, length = replace(family[number].base_policy, cost_weight=weight), max(1.0, lengths[number, weight])
    return replace(family[number], base_policy=policy, horizon=max(64, min(4 * horizon, int(40 * length)))), length
