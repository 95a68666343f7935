"""Races first steps by rollouts."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.seeds import derive
from ..episodes import HALT, net, pick
from ..inference.batched.state import State
from .effort import BATCH_OVERHEAD, Effort
from .floors import fixed_plans
from .macro_actions import MacroAction, find_macros, may_have_macros
from .race import BEHIND, GROUPS, OVERRULE, Standings, error, margin, moved_with, race
from .rollout_batch import NO_STEP
from .rollouts import MAX_GROUP_SIZE, RolloutEstimator, group_size, in_time, on_particles

# The shares of the work for the stages of the race, and for scoring its leaders again.
SHARES, FINAL_SHARE = (0.3, 0.15, 0.15), 0.4
# The first stage is only a look at the field, however much effort is allowed.
FIRST_GROUP_SIZE = 8
# Differences under this share of the leader's value are not worth more rollouts.
PRECISION = 0.004
SLIGHT = PRECISION / 4  # a step's cost, as a share of all that might be spent
# How many of the base policy's favourites are raced at the least, and with results pending at the most.
CONTENDERS, MAX_PENDING_CONTENDERS = 4, 32


class Hunch(NamedTuple):
    """What the base policy makes of each row, before any rollout."""

    slots: Tensor  # `[B]` its choices
    rates: Tensor  # `[B, M]`
    doubtful: Tensor  # `[B]`, whether a better step may be hiding
    racing: Tensor  # `[B]`, whether to race even if no macro-action is found


class Contest:
    """Races first steps in each row, and leaves the choices in `slots`.

    A row's C candidates are macro-actions: the base policy's step, its other favourites, and any that a search
    found. Only a `contested` row may overrule the base policy. With `valued` the others are scored too.
    """

    def __init__(
        self,
        estimator: RolloutEstimator,
        length: float,
        state: State,
        hunch: Hunch,
        twins: Tensor,
        effort: Effort,
        seed: int,
        valued: bool,
    ) -> None:
        self.state, self.slots, self.effort, self.seed = state, hunch.slots, effort, seed
        self.estimator, self.objective, self.length = estimator, estimator.objective, length
        self.fixed: MacroAction = ()  # the best fixed plan, if any pays
        self.spent, self.twins = 0.0, twins
        self.distinct = state.open & (self.twins == torch.arange(len(self.twins)).to(self.twins))
        count = self._fit_first_look(pending=valued and len(state) > 1)
        self.macros = self._candidates(hunch, count)
        entered = self.macros[..., 0] != NO_STEP
        contested = hunch.doubtful & (hunch.racing | entered[:, count + 1 :].any(-1))
        entered &= (contested | valued)[:, None]
        self._counted = effort.sampled * float(entered.any(-1).double().mean())
        self.clock, self.complete, self.first_size = effort.share(1 - FINAL_SHARE), True, 0
        most = CONTENDERS if self._noisy else 0
        standings = self._by_slot(race(entered, self._stage, PRECISION, self.objective.stops_early, most), entered)
        self.played = torch.where(standings.alive, standings.played, self.first_size)  # the rollouts in each group
        self.contested = contested & self.complete
        self.groups = self._final(standings, self.contested)
        stopped = (self.slots == HALT) & state.open.any(-1) & (not self.objective.needs_proof)
        if stopped.any() and state.exact_myopic(state.actions.options.flatten()):
            paying = pick(state, net(state, state.myopic(), self.objective.price), must_pay=True)
            self.slots = torch.where(stopped, paying, self.slots)

    @property
    def work(self) -> float:
        """All that it may spend, which on a slow machine is less than a deadline was expected to buy."""
        return min(self._counted, self.spent + max(1.0, self.effort.room))

    @property
    def step(self) -> float:
        """The work of one step of a rollout. It falls as the kernels that read the history become known."""
        return self.estimator.work(self.state).step

    def _fit_first_look(self, pending: bool) -> int:
        """How many favourites to race. If even the fewest would take too long, this shortens the rollouts."""
        state, effort, count = self.state, self.effort, max(1, int(self.distinct.sum(-1).max()))
        count = min(count, CONTENDERS if not effort.thorough else MAX_PENDING_CONTENDERS if pending else count)
        if self.objective.needs_proof or (effort.rollouts and math.isinf(effort.seconds) and not pending):
            return count
        each = GROUPS * len(state) * self.step
        count = min(count, max(CONTENDERS, int(effort.first_look / (self.length * each))))
        horizon = max(2, int(effort.first_look / (count * each + BATCH_OVERHEAD)))
        self.estimator = replace(self.estimator, horizon=min(self.estimator.horizon, horizon))
        return count

    def _candidates(self, hunch: Hunch, count: int) -> Tensor:
        """`[B, C, L]` label numbers, padded with NO_STEP. The base policy's step, or its favourite, comes first."""
        state, labels = self.state, self.state.actions.labels.masked_fill(~self.distinct, NO_STEP)
        order = hunch.rates.masked_fill(~self.distinct, -1).argsort(dim=-1, descending=True, stable=True)
        own, clock = (
            self.twins[torch.where(hunch.slots == HALT, order[:, 0], hunch.slots)][:, None],
            self.effort.share(0.25),
        )
        rows = (hunch.doubtful & may_have_macros(state)).nonzero()[:, 0].tolist()
        rated = hunch.rates.argsort(dim=-1, descending=True, stable=True)  # a fixed plan runs twins too
        found, order = {row: self._macros(row, rated[row], clock) for row in rows}, order[:, :count]
        longest = max((len(macro) for macros in found.values() for macro in macros), default=1)
        table = own.new_full((len(state), count + 1 + max(map(len, found.values()), default=0), longest), NO_STEP)
        table[:, :1, 0] = labels.gather(1, own)
        idle = (order == own) | self._slight.expand_as(labels).gather(1, order)
        table[:, 1 : count + 1, 0] = labels.gather(1, order).masked_fill(idle, NO_STEP)
        for row, macros in found.items():
            for column, macro in enumerate(macros, count + 1):
                table[row, column, : len(macro)] = table.new_tensor(macro)
        return table

    @property
    def _slight(self) -> Tensor:
        """`[B, M]`, the steps that cost so little that no race could tell their value from that of wasting them."""
        state, price = self.state, self.objective.price
        means = state.budget.minimum(state.evpi_bound() / price) if price else state.budget
        return (state.actions.costs <= SLIGHT * means.nan_to_num(0, 0)[:, None]) & state.mdp.static

    def _macros(self, row: int, order: Tensor, clock: Effort) -> list[MacroAction]:
        state, seed = self.state.take(order.new_tensor([row])), derive(self.seed, row)
        work = self.effort.sampled / len(self.state) / (4 if self.effort.thorough else 1)
        found = find_macros(state, self.objective, work, clock, seed, bundles=not self.estimator.agent.sees_bundles)
        if self.effort.thorough and len(self.state) == 1:
            work = min(work / 2, 16 * (self.effort.rollouts or math.inf) * len(order) * self.step + 8 * BATCH_OVERHEAD)
            plans = fixed_plans(state, order[state.open[0, order]], self.estimator, work, clock, seed)
            found, self.fixed = found + plans, next(iter(plans), ())
        return found

    def _size(self, candidates: Tensor, share: float) -> int:
        """The rollouts in each group that `share` of the effort buys each candidate; 0 if not even one."""
        afforded = group_size(self.work * share, int(candidates.sum()) * self.step, self.length)
        if self.effort.rollouts is None:  # a smaller batch would take nearly as long
            free = group_size(2 * BATCH_OVERHEAD, int(candidates.sum()) * self.step, 1) * self.effort.thorough
            return afforded or (free if share >= FINAL_SHARE or len(candidates) == candidates.sum() else 0)
        counted = 2 ** int(math.log2(max(1, self.effort.rollouts * share / GROUPS)))
        return counted if math.isinf(self.effort.seconds) else min(counted, afforded)

    def _in_time(self, candidates: Tensor, size: int, clock: Effort) -> int:
        return in_time(size, int(candidates.sum()) * self.step, self.length, clock)

    def _score(self, candidates: Tensor, size: int, draws: object) -> tuple[Tensor, bool]:
        """The `candidates`' group means on the named `draws`, and whether they ended before the deadline."""
        origins, seed = self.state.take(candidates.nonzero()[:, 0]), derive(self.seed, draws)
        scores = self.estimator.run(origins, self.macros[candidates], max(1, size), seed, self.effort)
        self.spent, self.length = self.spent + scores.work, max(self.length, scores.steps)
        return scores.gains[:, 0], scores.complete

    def _stage(self, running: Tensor, stage: int, played: int) -> tuple[Tensor, int] | None:
        size = self._size(running, SHARES[stage])
        if self.effort.rollouts is None:
            first = FIRST_GROUP_SIZE * (4 if on_particles(self.state) else 1)  # true utilities are noisier
            size = min(size, 8 * played or first // (2 if running.sum() > 32 * len(running) else 1))
        if not played:  # there are no values without it, so it may take all the time
            self.first_size = max(1, size)
            gains, self.complete = self._score(running, self.first_size, stage)
            return gains, self.first_size
        if (size := self._in_time(running, size, self.clock)) >= (3 * played if self._noisy else 1):
            gains, complete = self._score(running, size, stage)
            return (gains, size) if complete else None
        return None

    def _by_slot(self, standings: Standings, entered: Tensor) -> Standings:
        """From here on there is one candidate for each slot: the best that begins with it or its twin, if any."""
        firsts = self.twins[self.state.slots_by_number().gather(1, self.macros[..., 0].clamp_min(0)).clamp_min(0)]
        # A macro-action must be clearly better than the step alone, or chance would pick among the many.
        doubt = OVERRULE * error(standings.means - standings.means[:, :1]) * (self.macros[..., 1:] != NO_STEP).any(-1)
        merits = standings.means.mean(-1) - doubt * standings.alive[:, :1]
        self.favourite, order = firsts[:, 0], merits.argsort(dim=-1, stable=True)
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

    def _final(self, standings: Standings, contested: Tensor) -> Tensor:
        """Choose in the `contested` rows, and return the group means `[B, M, GROUPS]`.

        Leaders are picked by their noise as well as their merit, so an upset has to be repeated on fresh draws.
        """
        means, scores, rows = standings.means, standings.scores, torch.arange(len(contested), device=contested.device)
        # The base policy's favourite holds the lead, unless the race dropped it after more than a glance.
        kept = standings.alive[rows, self.favourite] | (self._noisy and self.first_size < FIRST_GROUP_SIZE)
        holder = torch.where(kept | ~contested, self.favourite, scores.argmax(-1))
        rival_score, rival = scores.scatter(1, holder[:, None], -torch.inf).max(-1)
        upset = contested & (rival_score > scores[rows, holder])
        if self._noisy and upset.any() and self._size(upset.repeat(2), SHARES[1]) < 4 * standings.played:
            # A lead that is lost in the noise now would be again.
            upset &= margin(means[rows, rival] - means[rows, holder]) > 0
        halted, unsure = self.slots == HALT, torch.zeros_like(upset)
        if self.objective.stops_early:  # the race must also agree clearly with the base policy about stopping
            agreement = torch.where(halted[:, None], -means[rows, holder], means[rows, holder])
            unsure = contested & (margin(agreement, BEHIND) <= 0)
        finalists, disputed = torch.zeros_like(self.raced), upset | unsure
        finalists[rows, rival] = upset
        finalists[rows, holder] = disputed
        self.fresh = torch.zeros_like(self.played)
        if self._noisy:  # the favourite owes nothing to its luck in the race
            alone = (self.macros[rows, self.favourite, 1:] == NO_STEP).all(-1) & ~disputed
            self.fresh[rows, self.favourite] = self.played[rows, self.favourite] * alone
        if disputed.any():
            # On a noisy problem, a near tie gets less than a doubt about stopping does.
            share = (
                FINAL_SHARE if not self._noisy else max(FINAL_SHARE, self._share_left) if unsure.any() else SHARES[1]
            )
            size = min(max(1, self._size(finalists, share)), self._needed(finalists, means, PRECISION))
            means = self._rescored(means, finalists, holder, size, self.effort.share(0.5), "final")
        rounding = 1e-12 * means.nan_to_num(0, 0, 0).abs().amax((1, 2))
        winner = torch.where(upset & (margin(means[rows, rival] - means[rows, holder]) > rounding), rival, holder)
        if self.objective.stops_early:
            errors, gains = 0.0 if self.effort.thorough else OVERRULE, means[rows, winner]
            stops = torch.where(halted, margin(gains, errors) <= rounding, margin(-gains, errors) > rounding)
            halted = torch.where(disputed, stops, halted)
        self.slots = torch.where(contested, winner.masked_fill(halted, HALT), self.slots)
        return means

    @property
    def _noisy(self) -> bool:
        """Whether values get all the work that the race left, and a little more."""
        return self.effort.thorough and self.effort.rollouts is None and may_have_macros(self.state)

    @property
    def _share_left(self) -> float:
        return (1.0 if self.effort.seconds < math.inf else 1.1) - self.spent / self.work

    def _needed(self, candidates: Tensor, means: Tensor, precision: float) -> int:
        """The rollouts in each group that would give them errors of that share of the highest value."""
        if self.effort.rollouts is not None:
            return MAX_GROUP_SIZE
        excess = error(means) / (precision * means.mean(-1).amax(-1, keepdim=True).abs())
        needed = (self.played * excess.nan_to_num(1).clamp(1, 1e3).square())[candidates].max().clamp_min(1)
        return 2 ** math.ceil(math.log2(needed))

    def _rescored(
        self, means: Tensor, candidates: Tensor, leaders: Tensor, size: int, clock: Effort, draws: object
    ) -> Tensor:
        """`means`, with the `candidates`' from draws that played no part in picking them. The rest follow `leaders`."""
        if not (size := self._in_time(candidates, size, clock)):
            return means
        gains, complete = self._score(candidates, size, draws)
        if not complete:
            return means
        earlier, leaders = self.fresh[candidates][:, None], leaders[:, None, None]
        pooled = torch.where(earlier > 0, (earlier * means[candidates] + size * gains) / (earlier + size), gains)
        self.fresh[candidates] += size
        self.played[candidates] = self.fresh[candidates]
        # Each is set beside its leader on the draws that they share.
        latest, pooled = (means.index_put((candidates,), own) for own in (gains, pooled))
        before, now, after = (own.take_along_dim(leaders, 1) for own in (means, latest, pooled))
        rescored = torch.where((self.fresh > size)[..., None], pooled, moved_with(latest, now, after))
        return torch.where(candidates[..., None], rescored, moved_with(means, before, after))
