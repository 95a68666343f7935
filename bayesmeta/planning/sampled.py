"""The planner for any belief: a base policy, overruled wherever sampled rollouts show a better first step."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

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
        trifle = TRIFLE * float(root.evpi(256, 0))
    return Sampled(fantasies.thinned(seed), *tuned(root, objective, effort.share(0.25), seed), trifle, effort, seed)


class _Hunch(NamedTuple):
    """What the base policy makes of each row, before any rollout."""

    slots: Tensor  # `[B]` its choices
    rates: Tensor  # `[B, M]`
    doubtful: Tensor  # `[B]`, whether a better step may be hiding
    racing: Tensor  # `[B]`, whether to race even if no macro-action is found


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
        states, effort, hunch = self.fantasies.states, self.effort, self._hunch(self.fantasies.states)
        if len(states) > 1:  # the fantasies share the rollouts, and race the same favourites so as to be averaged
            labels = states.actions.labels.expand_as(hunch.rates)
            weighted = (self.fantasies.weights[:, None] * hunch.rates).nan_to_num(0)
            hunch = hunch._replace(rates=labels.flatten().bincount(weighted.flatten())[labels])
            effort = replace(effort, rollouts=effort.rollouts and max(1, effort.rollouts // len(states)))
        contest = _Contest(self, states, hunch, effort, self.seed, valued=True)
        return Appraisal(self.fantasies, contest.values(), contest.slots)

    def choices(self) -> Tensor:
        return _Contest(self, self.fantasies.states, self._hunch(self.fantasies.states), self.effort, self.seed).slots

    def choose(self, state: State, objective: Objective, seed: int) -> Tensor:
        hunch = self._hunch(state)
        if len(rows := hunch.doubtful.nonzero()[:, 0]):
            distinct, places = state.take(rows).distinct()
            firsts = torch.full_like(distinct.ids, len(state)).scatter_reduce_(0, places, rows, "amin")
            count = min(8 * len(distinct), len(rows))  # episodes in the same state pool their effort
            effort = self.effort.started(count)
            effort = replace(effort, sampled=effort.sampled * count, first_look=effort.first_look * len(distinct))
            contest = _Contest(self, distinct, _Hunch(*(column[firsts] for column in hunch)), effort, seed)
            hunch.slots[rows] = contest.slots[places]
        return hunch.slots

    def lengths(self, state: State) -> Tensor:
        """`[B]`, about how many steps a rollout takes."""
        return (state.budget / (state.mdp.cheapest or 1e-300)).clamp(1, self.steps + 1)

    def _hunch(self, state: State) -> _Hunch:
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
            racing |= idle & (not state.fixed_decisions)  # no rate sees the worth of a decision not yet unlocked
        doubtful = (racing | (not state.mdp.static) | (idle & may_have_macros(state))) & state.open.any(-1)
        if not objective.needs_proof and doubtful.any():
            hopeless = doubtful & (state.evpi_bound() <= objective.price * state.mdp.cheapest)
            settled = (state.last | ~state.open).all(-1) & (not effort.thorough)  # a last step is chosen myopically
            slots, doubtful = slots.masked_fill(hopeless, HALT), doubtful & ~hopeless & ~settled
        if not objective.stops_early and (slots == HALT).any():  # going on is free
            slots = torch.where(slots == HALT, pick(state, rates, must_pay=False), slots)
        return _Hunch(slots, rates, doubtful, racing)


class _Contest:
    """Races first steps in each row, and leaves the choices in `slots`.

    A row's C candidates are macro-actions: the base policy's step, its other favourites, and any that a search
    found. Only a contested row may overrule the base policy. With `valued` the others are scored too, which
    changes no choice for a single state.
    """

    def __init__(
        self, plan: Sampled, state: State, hunch: _Hunch, effort: Effort, seed: int, valued: bool = False
    ) -> None:
        self.state, self.slots, self.effort, self.seed = state, hunch.slots, effort, seed
        self.estimator, self.length = plan.estimator, float(plan.lengths(state).max())
        self.objective = plan.estimator.objective
        count = self._fit_first_look(pending=valued and len(state) > 1)
        self.macros = self._candidates(hunch, count)
        entered = self.macros[..., 0] != NO_STEP
        contested = hunch.doubtful & (hunch.racing | entered[:, count + 1 :].any(-1))
        entered &= (contested | valued)[:, None]
        self.work = effort.sampled * float(entered.any(-1).double().mean())
        self.clock, self.complete = effort.share(1 - FINAL_SHARE), True
        standings = self._by_slot(race(entered, self._stage, PRECISION, self.objective.stops_early), entered)
        self.groups = self._final(standings, contested & self.complete, valued)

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

    def _candidates(self, hunch: _Hunch, count: int) -> Tensor:
        """`[B, C, L]` label numbers, padded with NO_STEP. The base policy's step, or its favourite, comes first."""
        state, labels = self.state, self.state.actions.labels.masked_fill(~self.state.open, NO_STEP)
        order = hunch.rates.masked_fill(~state.open, -1).argsort(dim=-1, descending=True, stable=True)[:, :count]
        own = torch.where(hunch.slots == HALT, order[:, 0], hunch.slots)[:, None]
        work, clock = self.effort.sampled / len(state) / (4 if self.effort.thorough else 1), self.effort.share(0.25)
        found = {
            row: find_macros(state.take(own.new_tensor([row])), self.objective, work, clock, derive(self.seed, row))
            for row in (hunch.doubtful & may_have_macros(state)).nonzero()[:, 0].tolist()
        }
        longest = max((len(macro) for macros in found.values() for macro in macros), default=1)
        table = own.new_full((len(state), count + 1 + max(map(len, found.values()), default=0), longest), NO_STEP)
        table[:, :1, 0] = labels.gather(1, own)
        table[:, 1 : count + 1, 0] = labels.gather(1, order).masked_fill(order == own, NO_STEP)
        for row, macros in found.items():
            for column, macro in enumerate(macros, count + 1):
                table[row, column, : len(macro)] = table.new_tensor(macro)
        return table

    def _size(self, candidates: Tensor, share: float) -> int:
        """The rollouts in each group that `share` of the effort buys each candidate; 0 if not even one."""
        afforded = group_size(self.work * share, int(candidates.sum()), self.length, self.state)
        if self.effort.rollouts is None:
            return afforded
        counted = 2 ** int(math.log2(max(1, self.effort.rollouts * share / GROUPS)))
        return counted if math.isinf(self.effort.seconds) else min(counted, afforded)

    def _score(self, candidates: Tensor, size: int, clock: Effort, draws: object) -> tuple[Tensor, bool]:
        """The `candidates`' group means on the named `draws`, and whether they ended before the deadline."""
        origins = self.state.take(candidates.nonzero()[:, 0])
        scores = self.estimator.run(origins, self.macros[candidates], max(1, size), derive(self.seed, draws), clock)
        return scores.gains[:, 0], scores.complete

    def _stage(self, running: Tensor, stage: int, played: int) -> tuple[Tensor, int] | None:
        size = self._size(running, SHARES[stage])
        if self.effort.rollouts is None:
            size = min(size, 8 * played or FIRST_GROUP_SIZE // (2 if running.sum() > 32 * len(running) else 1))
        if not played:  # there are no values without it, so it may take all the time
            gains, self.complete = self._score(running, size, self.effort, stage)
            return gains, max(1, size)
        if size and not self.clock.expired:
            gains, complete = self._score(running, size, self.clock, stage)
            return (gains, size) if complete else None
        return None

    def _by_slot(self, standings: Standings, entered: Tensor) -> Standings:
        """From here on there is one candidate for each slot: the best that begins with it, if any does."""
        firsts = self.state.slots_by_number().gather(1, self.macros[..., 0].clamp_min(0)).clamp_min(0)
        self.favourite, order = firsts[:, 0], standings.means.mean(-1).argsort(dim=-1, stable=True)
        none = torch.full_like(self.state.open, -1, dtype=torch.long)
        ranks = none.scatter_reduce(1, firsts, order.argsort(-1).masked_fill(~entered, -1), "amax")
        alive = none.scatter_reduce(1, firsts, standings.alive.long(), "amax") > 0
        self.raced, columns = ranks >= 0, order.gather(1, ranks.clamp_min(0))[..., None]
        singles = self.state.actions.labels[..., None].masked_fill(
            torch.arange(self.macros.shape[2]).to(none) > 0, NO_STEP
        )
        self.macros = torch.where(self.raced[..., None], self.macros.take_along_dim(columns, 1), singles)
        means = standings.means.take_along_dim(columns, 1).masked_fill(~self.raced[..., None], -torch.inf)
        return Standings(means, alive, standings.played)

    def _final(self, standings: Standings, contested: Tensor, valued: bool) -> Tensor:
        """Choose in the `contested` rows, and return the group means `[B, M, GROUPS]`.

        Leaders are picked by their noise as well as their merit, so an upset has to be repeated on fresh draws.
        """
        means, scores, rows = standings.means, standings.scores, torch.arange(len(contested), device=contested.device)
        # The base policy's favourite holds the lead, unless the race dropped it.
        holder = torch.where(standings.alive[rows, self.favourite] | ~contested, self.favourite, scores.argmax(-1))
        rival_score, rival = scores.scatter(1, holder[:, None], -torch.inf).max(-1)
        disputed = upset = contested & (rival_score > scores[rows, holder])
        halted = self.slots == HALT
        if self.objective.stops_early:  # the race must also agree clearly with the base policy about stopping
            agreement = torch.where(halted[:, None], -means[rows, holder], means[rows, holder])
            disputed = upset | (contested & (margin(agreement, BEHIND) <= 0))
        finalists = torch.zeros_like(self.raced)
        finalists[rows, rival] = upset
        finalists[rows, holder] = self.raced.any(-1) if valued else disputed
        if finalists.any() and not self.effort.expired:
            size, leaders = self._size(finalists, FINAL_SHARE), means[finalists]
            if self.effort.rollouts is None:  # no more than the precision needs
                excess = (error(leaders) / (PRECISION * leaders.mean(-1).abs())).nan_to_num(1).clamp(1, 1e3).max()
                size = min(size, 2 ** math.ceil(math.log2(standings.played * excess**2)))
            gains, complete = self._score(finalists, size, self.effort, "final")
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
        self.slots = torch.where(contested, winner.masked_fill(halted, HALT), self.slots)
        return means

    def values(self) -> Tensor:
        """`[B, M, GROUPS]`, lower bounds on dynamic VOC up to their errors."""
        if (others := self.state.open & ~self.raced).any():
            if not self.objective.needs_proof:  # they are valued by their own step alone
                self.estimator = replace(self.estimator, horizon=1)
            self.groups[others] = self._score(others, 1, self.effort, "others")[0]
        # No other computation may come first by chance. Lowering a lower bound keeps it one.
        means, chosen = self.groups.mean(-1), self.slots.clamp_min(0)[:, None]
        top = means.gather(1, chosen).masked_fill((self.slots == HALT)[:, None], 0)
        ceilings = (top - 1e-8 * top.abs().clamp_max(1e300)).expand_as(means).scatter(1, chosen, top)
        return self.groups - (means - ceilings).nan_to_num(0, 0, 0).clamp_min(0)[..., None]
