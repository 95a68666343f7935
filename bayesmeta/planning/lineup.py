"""Which base policies and agents may suit a problem, in the order in which they are to be raced."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

from ..core.objectives import Objective
from ..core.seeds import derive
from ..inference.batched.base import required
from ..inference.batched.likelihoods import FEW_DIMENSIONS, Tables, Tabulated
from ..inference.batched.state import State
from ..inference.scoring_rules import Quadratic
from ..voc.blinkered import on_short_lattices
from .agents import GAUSSIAN, IN_PARTS
from .base_policy import BasePolicy, delay_of
from .effort import Effort
from .induction import chained, induced
from .race import margin
from .rollouts import RolloutEstimator, group_size, on_particles
from .routes import Routes
from .signals import tabulated_faithfully
from .simulator import BLIND, Simulator

SHAPED_WEIGHT, MAX_SHAPED = 0.36, 64  # the last is of computations times decisions
PLAIN_DIMENSIONS = 2  # in so few, weights on particles are as good as the posterior
TRIAL_STEPS, CLEARER = 8, 0.98  # agents forecast after so many steps, and a rival must cut the errors to this
PART_WORK, PAIR_WORK = 5e6, 5e4  # of tabulating parts: for each computation, and for it with each decision
CHEAPER = 3  # an agent whose steps are so many times cheaper is kept unless another forecasts better

Family = list[RolloutEstimator]  # one agent with each of its policies, the default first


@dataclass
class Lineup:
    """For rollouts from `root`. A `long` horizon is past any grid, and agents on particles take it in blocks."""

    root: State
    objective: Objective
    effort: Effort
    seed: int
    simulator: Callable[[Tables], Simulator]
    long: bool
    pending: tuple[int, ...]

    def estimators(self) -> list[RolloutEstimator]:
        """Each base policy with each kind of agent that may suit, the default first."""
        if not (own := self._in_parts()):
            return self._whole()
        parts = self.simulator(self._tables).parts
        assert parts is not None
        if parts.fits and parts.independent and (parts.together or self._tables.scoring_rule):
            return own
        rivals, root = self._whole(), self.root
        rival = replace(rivals[0], grid=None)
        if rival.agent is GAUSSIAN and not rivals[0].grid and CHEAPER * own[0].work(root).step < rival.work(root).step:
            ahead = not self._sees_further(rival, own[0])
        else:  # an ensemble has the true utility, which decides better than a poor fit whatever their forecasts
            ahead = (parts.fits or not rival.missed(root)) and self._sees_further(own[0], rival)
        return [own[0], rivals[0], *own[1:]] if ahead else rivals

    @property
    def _tables(self) -> Tables:
        return required(self.root.beliefs, Tabulated).tables

    @property
    def _curved(self) -> bool:
        return self.simulator(self._tables).missed(self.root) > BLIND

    def _family(self, policies: list[BasePolicy]) -> Family:
        return [RolloutEstimator(self.objective, p, simulator=self.simulator, pending=self.pending) for p in policies]

    def _in_parts(self) -> Family:
        """The mean-field agent's, if the world has parts and it can afford them."""
        root, effort = self.root, self.effort
        if self.long or self.objective.needs_proof or not (on_particles(root) and root.mdp.static):
            return []
        if not (root.has_signals or isinstance(root.beliefs.scoring_rule, Quadratic)):  # sums would be poor chances
            return []
        work = root.open.shape[1] * (PART_WORK + PAIR_WORK * root.means.shape[1])
        wanted = (effort.thorough or self._tables.unknowns > FEW_DIMENSIONS) and root.open.any()
        if not (wanted and work <= effort.tuning * effort.sharing and self.simulator(self._tables).parts):
            return []
        return [replace(own, agent=IN_PARTS) for own in self._family(_policies(root, self.objective)[:2])]

    def _whole(self) -> list[RolloutEstimator]:
        """The agents that keep one belief about the whole world."""
        root, plain = self.root, self._plain
        family, rivals, curved = plain, Family(), False
        if self._shapes and not self.objective.needs_proof:
            first = self._family([BasePolicy("shaped", cost_weight=SHAPED_WEIGHT)])
            family = first if self.long else first + plain[1:] if on_particles(root) else plain[:1] + first + plain[1:]
        if root.mdp.one_offs:  # only particles can take in what such a kernel shows
            return family[:1]
        if on_particles(root) and root.open.any() and not self.objective.needs_proof:
            family, rivals, curved = self._agents(family)
        if self.long or not (self.effort.thorough or self.effort.sharing > 1):
            return _in_turn(family, rivals)
        # Normal steps would mislead where the model is far from Gaussian.
        return (
            self._chained(family, rivals) or (not curved and self._induced(family, rivals)) or _in_turn(family, rivals)
        )

    @cached_property
    def _plain(self) -> Family:
        """The base policies, with the root's own kind of belief."""
        root, objective = self.root, self.objective
        policies = _policies(root, objective)[
            : 2 if on_particles(root) else None
        ]  # whose noise would hide finer points
        if objective.needs_proof or root.mdp.static or not root.open.any():
            return self._family(policies)
        if (routes := Routes(BasePolicy().after_tolls)).found(root, self.effort.share(0.4)):
            policies = [own if own.guide == "information" else replace(own, routes=routes) for own in policies]
        if root.mdp.problem.kernel_reads_history and root.fixed_decisions:
            delay = delay_of(root, replace(policies[0], routes=None), objective)
            policies.insert(int(not delay), replace(policies[0], delay=delay or 1))
        return self._family(policies)

    @property
    def _shapes(self) -> bool:
        """Whether repeats can be rated without the Normal approximation."""
        root, problem = self.root, self.root.mdp.problem
        few, repeatable = root.open.shape[1] * root.means.shape[1] <= MAX_SHAPED, not problem.kernel_reads_history
        return isinstance(root.beliefs, Tabulated) and root.has_signals and problem.repeat and repeatable and few

    def _agents(self, weighted: Family) -> tuple[Family, Family, bool]:
        """On particles: the default agent's family, its rival's, and whether the model is far from Gaussian."""
        root, tables, careful = self.root, self._tables, self.effort.thorough or self.long
        gaussian = [replace(estimator, agent=GAUSSIAN) for estimator in self._plain][: 1 if self.long else None]
        if self.long and self.objective.price and root.open.sum() > 1 and root.has_signals:
            # One step is worth next to nothing, but several computations may bear on one lead.
            gaussian.insert(0, replace(gaussian[0], base_policy=replace(gaussian[0].base_policy, optimism=1.3)))
        faithful = all(tabulated_faithfully(tables, option) for option in root.actions.options[root.open].tolist())
        # Each element of an outcome costs the weighted agent a likelihood on every particle.
        few = max(tables.unknowns, *(tables.program.layout(*own).width for own in tables.recipes)) <= FEW_DIMENSIONS
        if faithful and tables.unknowns <= PLAIN_DIMENSIONS and (self._shapes or tables.scoring_rule):
            return weighted, gaussian[: self.effort.thorough], False
        if faithful and not careful and (few or not (tables.scoring_rule or self._curved)):
            return weighted, [], False
        rivals = weighted[:2] if few and careful else []
        if rivals and self._sees_further(rivals[0], gaussian[0]):
            return rivals if self._shapes or tables.scoring_rule else rivals[::-1], gaussian[:1], True
        return gaussian, rivals, self._curved

    def _chained(self, family: Family, rivals: Family) -> list[RolloutEstimator]:
        """With a grid that follows the lead's real steps, if there is one."""
        root, beliefs = self.root, self.root.beliefs
        if self.pending or not isinstance(beliefs, Tabulated):
            return []
        single = beliefs.tables.unknowns == 1  # otherwise the lead may hide much of a belief
        own = self.simulator(beliefs.tables).weighted(root) if single and not beliefs.exact else root
        if not (single or beliefs.exact) or not (grid := chained(own, self.objective, self.effort.share(0.5))):
            return []
        family = family if self.effort.thorough else self._plain  # episodes read the grid from their own particles
        gridded = [replace(agents[0], grid=grid) for agents in (family, rivals) if agents]
        return gridded + family if single else family + gridded

    def _induced(self, family: Family, rivals: Family) -> list[RolloutEstimator]:
        """With a grid that takes the lead's steps to be Normal, if there is one."""
        root, effort = self.root, self.effort
        if not (grid := induced(family[0].foreseen(root, 1, effort), self.objective, effort.share(0.5))):
            return []
        gridded = [replace(own[0], grid=grid) for own in (family, rivals) if own]
        listed = isinstance(root.beliefs, Tabulated) and root.beliefs.exact  # a few worlds are seldom near Gaussian
        return family + gridded if listed else gridded + family[: 1 + bool(rivals)] + rivals[1:]

    def _sees_further(self, rival: RolloutEstimator, holder: RolloutEstimator) -> bool:
        """Whether one agent forecasts the utilities better after the same results, which shows sooner than gains do."""
        root, effort = self.root, self.effort
        rates = holder.base_policy.rates(holder.seen(root), holder.objective).masked_fill(~root.open, -1)[0]
        favourites = root.actions.labels[0, rates.topk(min(TRIAL_STEPS // 2, int(root.open.sum()))).indices]
        plan = favourites.repeat(TRIAL_STEPS)[:TRIAL_STEPS]
        size = min(32, group_size(effort.tuning / 4, rival.work(root).step, TRIAL_STEPS))
        if size < 4:
            return False
        own, held = (agent.misses(root, plan, size, derive(self.seed, "agents"), effort) for agent in (rival, holder))
        return bool(margin(CLEARER * held - own) > 0)


def _policies(root: State, objective: Objective) -> list[BasePolicy]:
    """The base policies worth trying, the default first."""
    if objective.needs_proof:
        return [BasePolicy("information"), BasePolicy()]
    if root.beliefs.scoring_rule:
        return [BasePolicy("myopic", cost_weight=1.0), BasePolicy("information")]
    if not root.fixed_decisions or isinstance(root.beliefs, Tabulated) and root.beliefs.exact:
        return [BasePolicy("myopic"), BasePolicy(), BasePolicy("myopic", optimism=1.5), BasePolicy("information")]
    family = [BasePolicy(), BasePolicy("myopic"), BasePolicy(optimism=1.4)]
    if objective.price and on_short_lattices(root, 0.7 * objective.price):
        return [BasePolicy("blinkered", cost_weight=0.7), *family[:2]]
    if not root.mdp.problem.repeat or math.isinf(objective.budget):
        return family
    return family + [BasePolicy(reach=0.15)] if objective.price else [BasePolicy(reach=0.15), *family]


def _in_turn(*families: Family) -> list[RolloutEstimator]:
    """The first of each, then the second, and so on, since there may be time to race only a few."""
    return [own for tier in zip_longest(*families) for own in tier if own]
