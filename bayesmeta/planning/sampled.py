"""The planner for any belief: a base policy, overruled wherever sampled rollouts show a better first step."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core.objectives import Objective
from ..core.seeds import derive
from ..episodes import HALT, pick
from ..inference.batched.state import State
from .effort import BATCH_OVERHEAD, Effort
from .fantasies import Fantasies
from .macro_actions import find_macros, may_have_macros
from .plan import Appraisal, Plan
from .race import BEHIND, GROUPS, OVERRULE, Standings, error, margin, moved_with, race
from .rollouts import NO_STEP, RolloutEstimator, group_size
from .tuning import tuned

# The shares of the work for the stages of the race, and for scoring its leaders again.
SHARES, FINAL_SHARE = (0.3, 0.15, 0.15), 0.4
# The first stage is only a look at the field, however much effort is allowed.
FIRST_GROUP_SIZE = 8
# Differences under this share of the leader's value are not worth more rollouts.
PRECISION = 0.004
# How many of the base policy's favourites are raced at the least, and with results pending at the most.
CONTENDERS, MAX_PENDING_CONTENDERS = 4, 32
# Without `thorough`, a race needs this many rollouts for each step ahead, or one step matters too little to see.
ROLLOUTS_PER_STEP = 40
# Nor is one run for a prospect under this share of what perfect information was worth at the root.
TRIFLE = 0.02


def plan_by_sampling(fantasies: Fantasies, objective: Objective, effort: Effort, seed: int) -> Plan:
    """The `Planner` that never declines."""
    root = fantasies.states.repeated(fantasies.weights.argmax()[None])
    if not root.beliefs.exact and fantasies.listed:
        scale = effort.particles
        effort = replace(effort, sampled=scale * effort.sampled, first_look=scale * effort.first_look)
    trifle = 0.0
    if not effort.thorough and root.fixed_decisions and not (root.beliefs.logarithmic or objective.needs_proof):
        utilities = root.beliefs.sample_utilities(256, 0)[0]
        trifle = TRIFLE * float((utilities.amax(-1) - utilities[:, root.leaders[0]]).mean())
    return Sampled(fantasies.thinned(seed), *tuned(root, objective, effort.share(0.25), seed), trifle, effort, seed)


@dataclass(frozen=True, repr=False, eq=False)
class Sampled(Plan):
    """Rollouts by `estimator`, which last about `steps` steps."""

    fantasies: Fantasies
    estimator: RolloutEstimator
    steps: float
    trifle: float
    effort: Effort
    seed: int

    def appraisal(self) -> Appraisal:
        states, effort = self.fantasies.states, self.effort
        slots, rates, doubtful, racing = self._prejudged(states)
        # Every fantasy races the same computations, so that their averages can be compared.
        labels = states.actions.labels.expand_as(rates)
        weighted = (self.fantasies.weights[:, None] * rates).nan_to_num(0).flatten()
        merits = rates.new_zeros(len(states.mdp.labels) + 1).index_add_(0, labels.flatten(), weighted)[labels]
        if len(states) > 1 and effort.rollouts:
            effort = replace(effort, rollouts=max(1, effort.rollouts // len(states)))
        contest = _Contest(self, states, slots, merits, doubtful, racing, effort, self.seed, valued=True)
        return Appraisal(self.fantasies, contest.values(), contest.slots)

    def choices(self) -> Tensor:
        states = self.fantasies.states
        return _Contest(self, states, *self._prejudged(states), self.effort, self.seed).slots

    def choose(self, state: State, objective: Objective, seed: int) -> Tensor:
        slots, *judged = self._prejudged(state)
        if len(rows := judged[1].nonzero()[:, 0]):
            distinct, places = state.take(rows).distinct()
            firsts = torch.full_like(distinct.ids, len(state)).scatter_reduce_(0, places, rows, "amin")
            count = min(8 * len(distinct), len(rows))  # episodes in the same state pool their effort
            effort = replace(self.effort.started(count), sampled=self.effort.sampled * count)
            effort = replace(effort, first_look=effort.first_look * len(distinct))
            rates, doubtful, racing = (column[firsts] for column in judged)
            slots[rows] = _Contest(self, distinct, slots[firsts], rates, doubtful, racing, effort, seed).slots[places]
        return slots

    def lengths(self, state: State) -> Tensor:
        """`[B]`, about how many steps a rollout takes."""
        return (state.budget / (state.mdp.cheapest or 1e-300)).clamp(1, self.steps + 1)

    def _prejudged(self, state: State) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The base policy's choices and rates, the rows that may hide a better step, and those sure to be raced."""
        policy, objective, effort = self.estimator.base_policy, self.estimator.objective, self.effort
        rates = policy.rates(state, objective)
        slots, lengths = policy.choose(state, objective, rates), self.lengths(state)
        idle, rollouts = slots == HALT, effort.sampled / (CONTENDERS * lengths * state.mdp.work.step)
        if effort.rollouts is not None:
            racing = torch.ones_like(idle)
        elif effort.thorough:
            racing = idle | (rollouts >= lengths.clamp_min(GROUPS))
        else:
            prospects = (rates * state.actions.costs).nan_to_num(0).amax(-1) * lengths
            racing = (prospects >= self.trifle) & (rollouts >= ROLLOUTS_PER_STEP * lengths)
        doubtful = (racing | (not state.mdp.static) | (idle & may_have_macros(state))) & state.open.any(-1)
        if not effort.thorough and not objective.needs_proof:  # the base policy's last step is the best one
            doubtful &= ~(state.last | ~state.open).all(-1)
        if not objective.stops_early and idle.any():  # going on is free
            slots = torch.where(idle, pick(state, rates, must_pay=False), slots)
        return slots, rates, doubtful, racing


class _Contest:
    """Races first steps in each row, and leaves the choices in `slots`.

    A row's C candidates are macro-actions: the base policy's step, its other favourites, and any that a search
    found. Only a `contested` row may overrule the base policy. With `valued` the others are scored too, which
    changes no choice for a single state.
    """

    def __init__(
        self,
        plan: Sampled,
        state: State,
        slots: Tensor,
        merits: Tensor,
        doubtful: Tensor,
        racing: Tensor,
        effort: Effort,
        seed: int,
        valued: bool = False,
    ) -> None:
        self.state, self.effort, self.seed, self.objective = state, effort, seed, plan.estimator.objective
        self.estimator, self.length, self.slots = plan.estimator, float(plan.lengths(state).max()), slots.clone()
        if not self.objective.needs_proof and doubtful.any():
            hopeless = doubtful & (state.headroom() <= self.objective.price * state.mdp.cheapest)
            doubtful = doubtful & ~hopeless
            self.slots[hopeless & self.objective.stops_early] = HALT
        count = self._fit_first_look(valued and len(state) > 1)
        self.firsts, self.macros, self.entered = self._candidates(merits, count, doubtful)
        contested = doubtful & (racing | self.entered[:, count + 1 :].any(-1))
        self.entered &= (contested | valued)[:, None]
        self.work = effort.sampled * float(self.entered.any(-1).double().mean())
        self.clock, self.complete = effort.share(1 - FINAL_SHARE), True
        standings = race(self.entered, self._stage, PRECISION, self.objective.stops_early)
        self.means = self._final(standings, contested & self.complete, valued)

    def _fit_first_look(self, pending: bool) -> int:
        """How many favourites to race. If even the fewest would take too long, this shortens the rollouts."""
        state, effort, count = self.state, self.effort, self.state.open.shape[1]
        count = min(count, CONTENDERS if not effort.thorough else MAX_PENDING_CONTENDERS if pending else count)
        if self.objective.needs_proof or (effort.rollouts and math.isinf(effort.seconds) and not pending):
            return count
        each = GROUPS * len(state) * state.mdp.work.step
        count = min(count, max(CONTENDERS, int(effort.first_look / (self.length * each))))
        horizon = max(2, int(effort.first_look / (count * each + BATCH_OVERHEAD)))
        self.estimator = replace(self.estimator, horizon=min(self.estimator.horizon, horizon))
        return count

    def _candidates(self, merits: Tensor, count: int, searched: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each one's first slot `[B, C]`, its label numbers `[B, C, L]`, and whether it is entered `[B, C]`."""
        state, labels = self.state, self.state.actions.labels.expand_as(self.state.open)
        order = merits.masked_fill(~state.open, -1).argsort(dim=-1, descending=True, stable=True)[:, :count]
        own = torch.where(self.slots == HALT, order[:, 0], self.slots)[:, None]
        singles = labels.gather(1, torch.cat([own, order], 1))
        entered = torch.cat([state.open.gather(1, own), state.open.gather(1, order) & (order != own)], 1)
        work, clock = self.effort.sampled / len(state) / (4 if self.effort.thorough else 1), self.effort.share(0.25)
        found = {
            row: find_macros(state.take(own.new_tensor([row])), self.objective, work, clock, derive(self.seed, row))
            for row in (searched & may_have_macros(state)).nonzero()[:, 0].tolist()
        }
        longest = max((len(macro) for macros in found.values() for macro in macros), default=1)
        table = own.new_full((len(state), count + 1 + max(map(len, found.values()), default=0), longest), NO_STEP)
        table[:, : count + 1, 0] = singles.masked_fill(~entered, NO_STEP)
        for row, macros in found.items():
            for column, macro in enumerate(macros, count + 1):
                table[row, column, : len(macro)] = table.new_tensor(macro)
        return state.slots_by_number().gather(1, table[..., 0].clamp_min(0)), table, table[..., 0] != NO_STEP

    def _size(self, candidates: Tensor, share: float) -> int:
        """The rollouts in each group that `share` of the effort buys each candidate; 0 if not even one."""
        afforded = group_size(self.work * share, int(candidates.sum()), self.length, self.state)
        if self.effort.rollouts is None:
            return afforded
        counted = 2 ** int(math.log2(max(1, self.effort.rollouts * share / GROUPS)))
        return counted if math.isinf(self.effort.seconds) else min(counted, afforded)

    def _score(self, candidates: Tensor, size: int, clock: Effort, name: object) -> tuple[Tensor, bool]:
        """The `candidates`' group means, and whether their rollouts ended before the deadline."""
        origins = self.state.take(candidates.nonzero()[:, 0])
        scores = self.estimator.run(origins, self.macros[candidates], size, derive(self.seed, name), clock)
        return scores.gains[:, 0], scores.complete

    def _stage(self, running: Tensor, stage: int, played: int) -> tuple[Tensor, int] | None:
        size = self._size(running, SHARES[stage])
        if played and (not size or self.clock.expired):
            return None
        if self.effort.rollouts is None:
            crowded = running.sum() > 32 * len(running)
            size = min(size, 8 * played or FIRST_GROUP_SIZE // (2 if crowded else 1))
        gains, complete = self._score(running, max(1, size), self.clock if played else self.effort, stage)
        self.complete &= complete or played > 0
        return (gains, max(1, size)) if complete or not played else None

    def _final(self, standings: Standings, contested: Tensor, valued: bool) -> Tensor:
        """Choose in the `contested` rows, and return the group means `[B, C, GROUPS]`.

        Leaders are picked by their noise as well as their merit, so an upset has to be repeated on fresh draws.
        """
        means, scores, rows = standings.means, standings.scores, torch.arange(len(contested), device=contested.device)
        # The holder is the best candidate that begins with the base policy's step, unless all those were dropped.
        own = scores.masked_fill(self.firsts != self.firsts[:, :1], -torch.inf)
        holder = torch.where(own.isfinite().any(-1) | ~contested, own.argmax(-1), scores.argmax(-1))
        rival_score, rival = scores.masked_fill(self.firsts == self.firsts[rows, holder, None], -torch.inf).max(-1)
        upset, halted = contested & (rival_score > scores[rows, holder]), self.slots == HALT
        disputed = upset.clone()
        if self.objective.stops_early:  # the race must clearly agree with the base policy about stopping
            held = means[rows, holder]
            disputed |= contested & (margin(torch.where(halted[:, None], -held, held), BEHIND) <= 0)
        finalists = torch.zeros_like(self.entered)
        finalists[rows, rival] = upset
        finalists[rows, holder] = self.entered.any(-1) if valued else disputed
        if finalists.any() and not self.effort.expired:
            size, leaders = self._size(finalists, FINAL_SHARE), means[finalists]
            if self.effort.rollouts is None:
                excess = (error(leaders) / (PRECISION * leaders.mean(-1).abs())).nan_to_num(1).clamp(1, 1e3).max()
                size = min(size, 2 ** math.ceil(math.log2(standings.played * excess**2)))
            gains, complete = self._score(finalists, max(1, size), self.effort, "final")
            if complete:
                fresh = means.index_put((finalists,), gains)
                moved = moved_with(means, means[rows, holder, None], fresh[rows, holder, None])
                means = torch.where(finalists[..., None], fresh, moved)
        rounding = 1e-12 * means.nan_to_num(0, 0, 0).abs().amax((1, 2))
        winner = torch.where(upset & (margin(means[rows, rival] - means[rows, holder]) > rounding), rival, holder)
        if self.objective.stops_early:
            errors, gains = 0.0 if self.effort.thorough else OVERRULE, means[rows, winner]
            stops = torch.where(halted, margin(gains, errors) <= rounding, margin(-gains, errors) > rounding)
            halted = torch.where(disputed, stops, halted)
        self.slots = torch.where(contested, self.firsts[rows, winner].masked_fill(halted, HALT), self.slots)
        # Of the candidates that share a first step, the race's best stands for it.
        self.ranks = standings.means.mean(-1).clamp_min(-1e300).masked_fill(finalists, torch.inf)
        return means

    def values(self) -> Tensor:
        """`[B, M, GROUPS]`, lower bounds on dynamic VOC up to their errors."""
        state, (rows, columns) = self.state, self.entered.nonzero().unbind(-1)
        groups = self.means.new_full((*state.open.shape, GROUPS), -torch.inf)
        ranks, firsts = self.ranks[rows, columns], self.firsts[rows, columns]
        places = rows * state.open.shape[1] + firsts
        tops = groups[..., 0].flatten().scatter_reduce(0, places, ranks, "amax")
        kept = ranks == tops[places]
        groups[rows[kept], firsts[kept]] = self.means[rows, columns][kept]
        if (others := state.open & tops.view_as(state.open).isneginf()).any():  # valued by their own step alone
            estimator = self.estimator if self.objective.needs_proof else replace(self.estimator, horizon=1)
            steps = state.actions.labels.expand_as(others)[others][:, None]
            origins, seed = state.take(others.nonzero()[:, 0]), derive(self.seed, "others")
            groups[others] = estimator.run(origins, steps, 1, seed, self.effort).gains[:, 0]
        # No other computation may come first by chance. Lowering a lower bound keeps it one.
        means, chosen = groups.mean(-1), self.slots.clamp_min(0)[:, None]
        stops = (self.slots == HALT)[:, None]
        top = means.gather(1, chosen).masked_fill(stops, 0)
        ceilings = (top - 1e-8 * top.abs().clamp_max(1e300)).expand_as(means).scatter(1, chosen, top)
        return groups - (means - ceilings).nan_to_num(0, 0, 0).clamp_min(0)[..., None]
