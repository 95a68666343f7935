"""Which base policies and agents may suit a problem, in the order in which they are to be raced."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

import torch

from ..core.objectives import Objective
from ..core.seeds import derive
from ..inference.batched.base import required
from ..inference.batched.likelihoods import FEW_DIMENSIONS, LikelihoodTable, Tables, Tabulated
from ..inference.batched.state import State
from ..inference.scoring_rules import Quadratic
from ..voc.blinkered import on_short_lattices
from .agents import GAUSSIAN, IN_PARTS, WEIGHTED
from .base_policy import BasePolicy, delay_of
from .effort import Effort
from .induction import chained, induced
from .rollouts import RolloutEstimator, on_particles
from .routes import Routes
from .signals import tabulated_faithfully
from .simulator import AGENT_PARTICLES, BLIND, Simulator
from .tallies import TallyPolicy, tallied
from .trials import Trial

SHAPED_WEIGHT, MAX_SHAPED = 0.36, 64  # the last is of computations times decisions
PLAIN_DIMENSIONS = 2  # in so few, weights on particles are as good as the posterior
PART_WORK, PAIR_WORK = 5e6, 5e4  # of tabulating parts: for each computation, and for it with each decision
THOROUGH = 0.12  # a search of tallies that neglects less than this has no rivals
SUFFICIENT = 0.97  # the share of the log likelihoods' variance that one statistic must carry
COARSE = 4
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
        if not (tallies := self._tallies()):
            return self._by_ratings()
        first = replace(self._family([BasePolicy("myopic", cost_weight=SHAPED_WEIGHT)])[0], grid=tallies)
        if self._tables.unknowns > FEW_DIMENSIONS and len(tallies.choices) > AGENT_PARTICLES:
            default, *others = self._by_ratings()  # as it may have fitted the quirks of its particles
            return [default, first, *others]
        return [first] if tallies.neglect < THOROUGH else [first, *self._by_ratings()]

    def _tallies(self) -> TallyPolicy | None:
        root, effort = self.root, self.effort
        if self.long or self.pending or self.objective.needs_proof or not (effort.thorough or effort.sharing > 1):
            return None
        if not (on_particles(root) and root.mdp.static and root.open.any()) or root.beliefs.scoring_rule:
            return None
        return tallied(self.simulator(self._tables).weighted(root), self.objective, effort.share(0.6))

    def _by_ratings(self) -> list[RolloutEstimator]:
        if not (own := self._in_parts()):
            return self._whole()
        parts = self.simulator(self._tables).parts
        assert parts is not None
        settled = self.effort.expired or parts.together or self._tables.scoring_rule  # a rival takes time to prepare
        if parts.fits and parts.independent and (settled or self._coarse):
            return own
        rivals, root = self._whole(), self.root
        rival = replace(rivals[0], grid=None)
        if rival.agent is GAUSSIAN and not rivals[0].grid and CHEAPER * own[0].work(root).step < rival.work(root).step:
            ahead = not self._trial(rival, own[0]).won
        elif parts.fits or not rival.missed(root):  # an ensemble has the true utility, which decides better
            trial, sound = self._trial(own[0], rival), parts.fits and parts.independent and not rivals[0].grid
            ahead = trial.won or (sound and rival.agent is GAUSSIAN and trial.disputed)
        else:
            ahead = False
        return [own[0], rivals[0], *own[1:]] if ahead else rivals

    @property
    def _tables(self) -> Tables:
        return required(self.root.beliefs, Tabulated).tables

    @property
    def _curved(self) -> bool:
        return self.simulator(self._tables).missed(self.root) > BLIND

    @property
    def _faithful(self) -> bool:
        options = self.root.actions.options[self.root.open].tolist()
        return all(tabulated_faithfully(self._tables, option) for option in options)

    @property
    def _coarse(self) -> bool:
        """Whether every step has so few outcomes that its exact myopic value is the better guide."""
        options = self.root.actions.options[self.root.open].tolist()
        kernels = (self._tables.likelihood(option).kernel for option in options)
        return self.root.has_signals and all(own.exact and len(own.outcomes) <= COARSE for own in kernels)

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
        family = [replace(own, agent=IN_PARTS) for own in self._family(_policies(root, self.objective)[:2])]
        return family[::-1] if self._coarse else family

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
        # Each element of an outcome costs the weighted agent a likelihood on every particle.
        few = max(tables.unknowns, *(tables.program.layout(*own).width for own in tables.recipes)) <= FEW_DIMENSIONS
        if self._faithful and tables.unknowns <= PLAIN_DIMENSIONS and (self._shapes or tables.scoring_rule):
            return weighted, gaussian[: self.effort.thorough], False
        if self._faithful and not careful and (few or not (tables.scoring_rule or self._curved)):
            return weighted, [], False
        rivals = weighted[:2] if few and careful else []
        if rivals and self._trial(rivals[0], gaussian[0]).won:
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
        if self._faithful:  # then the agent that it was found on is as good as the posterior
            gridded.sort(key=lambda own: own.agent is not WEIGHTED)
        sufficient = all(map(_exponential, map(beliefs.tables.likelihood, root.actions.options[root.open].tolist())))
        return gridded + family if single and sufficient else family[:1] + gridded + family[1:]

    def _induced(self, family: Family, rivals: Family) -> list[RolloutEstimator]:
        """With a grid that takes the lead's steps to be Normal, if there is one."""
        root, effort = self.root, self.effort
        if not (grid := induced(family[0].foreseen(root, 1, effort), self.objective, effort.share(0.5))):
            return []
        gridded = [replace(own[0], grid=grid) for own in (family, rivals) if own]
        listed = isinstance(root.beliefs, Tabulated) and root.beliefs.exact  # a few worlds are seldom near Gaussian
        return family + gridded if listed else gridded + family[: 1 + bool(rivals)] + rivals[1:]

    def _trial(self, rival: RolloutEstimator, holder: RolloutEstimator) -> Trial:
        return Trial.of(self.root, rival, holder, self.effort, derive(self.seed, "agents"))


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


def _exponential(likelihood: LikelihoodTable) -> bool:
    """Whether its log likelihoods are nearly multiples of one function, so that a lead sums up any results."""
    weights, probs = likelihood.weights.double(), likelihood.kernel.probs
    masses, logs = weights @ probs, probs.clamp_min(1e-300).log()
    logs = logs - weights @ logs
    logs = (logs - (logs @ masses)[:, None]) * weights.sqrt()[:, None] * masses.sqrt()
    sizes = torch.linalg.svdvals(logs).square()
    return bool(sizes[0] >= SUFFICIENT * sizes.sum())


def _in_turn(*families: Family) -> list[RolloutEstimator]:
    """The first of each, then the second, and so on, since there may be time to race only a few."""
    return [own for tier in zip_longest(*families) for own in tier if own]
