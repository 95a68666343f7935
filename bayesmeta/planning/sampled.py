"""The planner for any belief: a base policy, overruled wherever sampled rollouts show a better first step."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache

import torch
from torch import Tensor

from ..core.actions import STOP
from ..core.estimates import Values
from ..core.history import Label
from ..core.objectives import Objective
from ..core.seeds import derive, generator
from ..episodes import HALT, pick
from ..inference.batched.base import Origin, required
from ..inference.batched.likelihoods import Tables, Tabulated
from ..inference.batched.state import State
from ..inference.batched.weighted import WeightedBeliefs
from ..inference.belief import Belief
from ..inference.particles import equally_weighted
from ..inference.population import Population
from .contest import CONTENDERS, Hunch
from .effort import Effort
from .fantasies import DRAWN, ROLLED, Fantasies
from .horizon import is_long
from .macro_actions import may_have_macros
from .one_offs import never_recur
from .plan import Appraisal, Plan
from .race import GROUPS
from .rollouts import RolloutEstimator, on_particles
from .signals import tabulated_faithfully
from .simulator import AGENT_PARTICLES, FEW, Simulator, tell_together
from .tuning import tuned
from .twins import twins
from .valuation import Valuation

# Without `thorough`, a race needs this many rollouts for each step ahead, or one step matters too little to see.
ROLLOUTS_PER_STEP = 40
# Nor is one run for a prospect under this share of what perfect information was worth at the root.
TRIFLE = 0.02
# An agent may underrate one step by this factor.
MISJUDGED = 1.3
MAX_DOUBTS = 16  # unless the choice is to stop
# The most true worlds that are drawn, and the most numbers in them.
MAX_WORLDS, MAX_WORLD_NUMBERS = 2**18, 2**21
# Past so many listed worlds, rollouts of a problem with few decisions run on draws of them.
MAX_LISTED, MAX_LISTED_BLIND, MAX_LISTED_ANEW = 2**16, 2**10, 2**12
# Under a deadline, drawing them may take this share of the time.
DRAWING = 0.3


def plan_by_sampling(fantasies: Fantasies, objective: Objective, effort: Effort, seed: int) -> Plan:
    """The `Planner` that never declines."""
    if fantasies.deferred and is_long(fantasies.deferred.states, objective):  # blocks are drawn on particles
        fantasies = fantasies.deferred
    root, belief = fantasies.states.repeated(fantasies.weights.argmax()[None]), fantasies.belief
    fresh: dict[Tables, Population | None] = {}
    long = belief is not None and is_long(root, objective)
    simulator = lru_cache(4)(lambda tables: Simulator(tables, fresh.get(tables), long))
    listed = isinstance(root.beliefs, Tabulated) and root.beliefs.exact
    one_offs = belief is not None and not (listed or objective.needs_proof) and never_recur(belief, seed)
    if belief is not None and listed and long:
        root = _root_on(
            _islands_of(required(root.beliefs, Tabulated).tables.population, MAX_WORLDS // 8, seed),
            belief,
            objective,
            seed,
        )
        fantasies = replace(fantasies, states=root)
    elif belief is not None and listed and (drawn := _instead_of_listed(root, belief, objective, seed)):
        root, fresh[required(drawn[0].beliefs, Tabulated).tables] = drawn
        fantasies = replace(fantasies, states=root)
    elif belief is not None and (long or one_offs):
        # Blocks are drawn from tables, so the true worlds must be the particles. One-offs have time for few.
        size = max(4_096, long * _wanted_worlds(belief, root, effort, seed) // root.open.shape[1])
        root = _root_on(belief.sampling(seed).sampler.population(size, derive(seed, "worlds")), belief, objective, seed)
        root.mdp.one_offs, fantasies = one_offs, replace(fantasies, states=root)
    elif belief is not None and isinstance(root.beliefs, Tabulated) and not root.beliefs.exact:
        tables, size = root.beliefs.tables, _wanted_worlds(belief, root, effort, seed)
        if size > len(tables.weights):
            fresh[tables] = belief.sampling(seed).sampler.population(size, derive(seed, "worlds"))
    if on_particles(root):
        first_look = min(effort.first_look, effort.sampled / 2) if effort.thorough else effort.first_look
        effort = replace(effort, tuning=effort.particles * effort.tuning, first_look=first_look)
    trifle = 0.0
    if not effort.thorough and root.fixed_decisions and not (root.beliefs.scoring_rule or objective.needs_proof):
        trifle = TRIFLE * float(root.evpi(256, 0))
    estimator, steps = tuned(root, objective, effort, seed, simulator, long, fantasies.pending)
    return Sampled(fantasies.thinned(seed), estimator, steps, trifle, effort, seed)


def _instead_of_listed(root: State, belief: Belief, objective: Objective, seed: int) -> tuple[State, Population] | None:
    """A root on particles and its true worlds, if the listed worlds are too many to find a plan on.

    A thousand are too many if steps tell only together, since no rating then leads to a plan. A few thousand are if
    kernels read the history, since each new one is tabulated anew.
    """
    listed = required(root.beliefs, Tabulated).tables.population
    if root.beliefs.scoring_rule or objective.needs_proof or root.means.shape[1] > FEW:
        return None
    most = MAX_LISTED_ANEW if belief.problem.kernel_reads_history else MAX_LISTED
    if len(listed.worlds) <= most and (len(listed.worlds) <= MAX_LISTED_BLIND or not tell_together(root)):
        return None
    return _root_on(_islands_of(listed, 4_096, seed), belief, objective, seed), _islands_of(listed, MAX_WORLDS, seed)


def _islands_of(listed: Population, size: int, seed: int) -> Population:
    """At most `size` particles for listed worlds: all of them in each island, if they are few enough for an agent."""
    device, count = listed.weights.device, len(listed.worlds)
    if GROUPS * count < 2 * AGENT_PARTICLES:
        rows = torch.arange(count, device=device).repeat(GROUPS)
        return Population(listed.worlds.take(rows), listed.weights[rows] / GROUPS, GROUPS)
    rows = torch.multinomial(listed.weights, size, True, generator=generator(derive(seed, size), device))
    return equally_weighted(listed.worlds.take(rows), device)


def _root_on(particles: Population, belief: Belief, objective: Objective, seed: int) -> State:
    beliefs = WeightedBeliefs.of(Origin(belief.program, belief.posterior, belief.history, lambda: particles, seed))
    beliefs.tables.listed = lambda: None  # a grid's tables are for its own worlds
    return State.root(belief.program, beliefs, belief.history, objective.budget)


def _wanted_worlds(belief: Belief, root: State, effort: Effort, seed: int) -> int:
    """As many true worlds as the effort can both draw and use."""
    prior, share = belief.program.prior, effort.sampled / Effort.sampled
    sampler = belief.sampling(seed).sampler
    affordable = 0 if prior.loops else share * sampler.affordable / 2.5
    if effort.seconds < math.inf and sampler.affordable < affordable < math.inf:
        # Then the posterior's own error may be the greatest, so it gets what a trial shows that there is time for.
        left, trial = effort.left, int(sampler.affordable / 6)
        sampler.population(trial, seed)
        affordable = min(2.5 * affordable, DRAWING * left * trial / max(left - effort.left, 1e-9))
    most = min(share * MAX_WORLDS, 4 * MAX_WORLDS, share * MAX_WORLD_NUMBERS / max(prior.breadth, root.means.shape[1]))
    return int(min(most, affordable, 16 * (effort.rollouts or most)))


@dataclass(frozen=True, repr=False, eq=False)
class Sampled(Plan):
    """Rollouts by `estimator`, which last about `steps` steps. Episodes keep their `stages` on any grid."""

    fantasies: Fantasies
    estimator: RolloutEstimator
    steps: float
    trifle: float
    effort: Effort
    seed: int
    stages: Tensor | None = None

    def appraisal(self) -> Appraisal:
        states, effort, hunch = self.fantasies.states, self.effort, self._hunch(self.fantasies.states)
        if len(states) > 1:  # the fantasies share the rollouts, and race the same favourites so as to be averaged
            labels = states.actions.labels.expand_as(hunch.rates)
            weighted = (self.fantasies.weights[:, None] * hunch.rates).nan_to_num(0)
            hunch = hunch._replace(rates=labels.flatten().bincount(weighted.flatten())[labels])
            effort = replace(effort, rollouts=effort.rollouts and max(1, effort.rollouts // len(states)))
        contest = self._contest(states, hunch, effort, self.seed, valued=True)
        values = contest.values()
        if not self.fantasies.pending:
            return Appraisal(self.fantasies, values, contest.slots)
        waiting = contest.waiting(values)
        wasting = cache(lambda: (waiting - contest.losses[0]).mean(-1))
        return Appraisal(self.fantasies, values, contest.slots, waiting=waiting, wasting=wasting)

    def choices(self) -> Tensor:
        states = self.fantasies.states
        valued = self.effort.thorough and may_have_macros(states)  # there the values always have the last word
        contest = self._contest(states, self._hunch(states), self.effort, self.seed, valued)
        if contest.unsettled:
            contest.values()
        return contest.slots

    def _contest(self, state: State, hunch: Hunch, effort: Effort, seed: int, valued: bool = False) -> Valuation:
        alike = self.twins if state is self.fantasies.states else twins(state, None, effort, seed)
        return Valuation(self.estimator, float(self.lengths(state).max()), state, hunch, alike, effort, seed, valued)

    @cached_property
    def twins(self) -> Tensor:
        return twins(self.fantasies.states, self.fantasies.belief, self.effort, self.seed)

    @property
    def approximates(self) -> bool:  # type: ignore[override]
        state = self.fantasies.states
        tabulated = isinstance(state.beliefs, Tabulated) and not self.estimator.objective.needs_proof
        return tabulated and not state.exact_myopic(state.actions.options[0])

    def doubts(self, values: Values) -> list[list[Label]]:
        """Those whose one step the agent rates near their value, and any that it may be blind to."""
        if not self.approximates:
            return []
        state, price = self.fantasies.states, self.estimator.objective.price
        tables, slots = required(state.beliefs, Tabulated).tables, state.slots(list(values))
        rated, options = (
            self.estimator.seen(state).myopic(slots)[0].tolist(),
            state.actions.options[0, slots[0]].tolist(),
        )
        doubted, alike = {}, defaultdict(list)
        firsts = self.twins[slots[0]].tolist()
        for (computation, own), rating, option, first in zip(values.items(), rated, options, firsts, strict=True):
            gross = own.value + price * values.costs[computation]
            unseen = values.best is STOP or gross <= 3 * own.stderr
            alike[first].append(computation)
            if MISJUDGED * rating > gross - own.stderr or (unseen and not tabulated_faithfully(tables, option)):
                doubted[first] = rating - gross
        ranked = sorted(doubted, key=doubted.__getitem__, reverse=True)
        return [alike[first] for first in ranked[: None if values.best is STOP else MAX_DOUBTS]]

    def begin(self, start: State) -> "Sampled":
        return replace(self, stages=0 * start.ids) if self.estimator.grid else self

    def observe(self, ids: Tensor, labels: Tensor, outcomes: Tensor) -> None:
        if self.estimator.grid and self.stages is not None:
            self.stages[ids] = self.estimator.grid.after(self.stages[ids], labels, outcomes)

    def choose(self, state: State, objective: Objective, seed: int) -> Tensor:
        if not state.open.any():  # a belief inferred after the last step has no kernels for an agent to read
            return torch.full_like(state.ids, HALT)
        if (grid := self.estimator.grid) is None:
            return self._raced(state, seed)
        slots, foreseen = torch.full_like(state.ids, HALT), torch.zeros_like(state.ids, dtype=torch.bool)
        if self.stages is not None and state.mdp.labels == self.fantasies.states.mdp.labels:  # numbered alike
            slots, foreseen = grid.choose(state, self.stages[state.ids])
            foreseen &= (slots != HALT) | objective.stops_early
        if len(rows := (~foreseen).nonzero()[:, 0]):
            slots[rows] = replace(self, estimator=replace(self.estimator, grid=None))._raced(state.take(rows), seed)
        return slots

    def _raced(self, state: State, seed: int) -> Tensor:
        hunch = self._hunch(state)
        if len(rows := hunch.doubtful.nonzero()[:, 0]):
            distinct, places = state.take(rows).distinct()
            firsts = torch.full_like(distinct.ids, len(state)).scatter_reduce_(0, places, rows, "amin")
            count = min(8 * len(distinct), len(rows))  # episodes in the same state pool their effort
            effort = self.effort.started(count)
            effort = replace(effort, sampled=effort.sampled * count, first_look=effort.first_look * len(distinct))
            contest = self._contest(distinct, Hunch(*(column[firsts] for column in hunch)), effort, seed)
            hunch.slots[rows] = contest.slots[places]
        return hunch.slots

    def lengths(self, state: State) -> Tensor:
        """`[B]`, about how many steps a rollout takes."""
        return (state.budget / (state.mdp.cheapest or 1e-300)).clamp(1, self.steps + 1)

    def _hunch(self, state: State) -> Hunch:
        policy, objective, effort = self.estimator.base_policy, self.estimator.objective, self.effort
        rates = policy.rates(seen := self.estimator.seen(state), objective)
        if self.estimator.pending:
            later = self.estimator.foreseen(state, DRAWN if state.mdp.static else ROLLED, effort)
            places = later.slots_by_number()[:, state.actions.labels[0]]
            rates = (policy.rates(later, objective).gather(1, places.clamp_min(0)) * (places >= 0)).mean(0, True)
        slots, lengths = policy.choose(seen, objective, rates), self.lengths(state)
        if self.estimator.pending:  # whether to stop is for later
            slots = pick(state, rates, must_pay=False)
        elif (grid := self.estimator.grid) and state is self.fantasies.states:
            chosen, foreseen = grid.choose(seen, 0 * state.ids)
            slots = torch.where(foreseen, chosen, slots)
        # A quick race on particles would be lost in the noise of true utilities, so there all of them count as work.
        work = self.estimator.work(state) if effort.thorough else state.mdp.work
        idle, rollouts = slots == HALT, effort.sampled / (CONTENDERS * lengths * work.step)
        if effort.rollouts is not None:
            racing = torch.ones_like(idle)
        elif effort.thorough:
            racing = idle | (rollouts >= lengths.clamp_min(GROUPS))
        else:
            prospects = (rates * state.actions.costs).nan_to_num(0).amax(-1) * lengths
            racing = (prospects >= self.trifle) & (rollouts >= ROLLOUTS_PER_STEP * lengths)
            racing |= idle & (not state.fixed_decisions)  # no rate sees the worth of a decision not yet unlocked
        doubtful = (racing | (not state.mdp.static) | (idle & may_have_macros(state))) & state.open.any(-1)
        if not objective.needs_proof and doubtful.any():
            hopeless = doubtful & (state.evpi_bound() <= objective.price * state.mdp.cheapest)
            settled = (state.last | ~state.open).all(-1) & (not effort.thorough)  # a last step is chosen myopically
            slots, doubtful = slots.masked_fill(hopeless, HALT), doubtful & ~hopeless & ~settled
        if not objective.stops_early and (slots == HALT).any():  # going on is free
            slots = torch.where(slots == HALT, pick(state, rates, must_pay=False), slots)
        return Hunch(slots, rates, doubtful, racing)
