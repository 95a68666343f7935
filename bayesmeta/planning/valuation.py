"""Values every first step of a contest, and changes its choice if another proves better."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..core.seeds import derive
from ..episodes import HALT
from ..inference.batched.state import State
from .contest import FINAL_SHARE, PRECISION, Contest
from .macro_actions import may_have_macros
from .race import BEHIND, error, margin, moved_with
from .rollout_batch import ANY_STEP, NO_STEP
from .simulator import BLIND

FIELD_PRECISION = 0.01  # as a share of the leader's value, for those behind it
# A wasted step is valued at this many costs at the most, with this share of the work.
WASTED_COSTS, WASTE_SHARE = 3, 0.15
# Rivals that show above the leader are scored again up to this many times, each with this share of the work.
RUN_OFFS, RUN_OFF_SHARE = 2, 0.06


class Valuation(Contest):
    """A contest that goes on to give `values`."""

    _losses: Tensor | None = None

    @property
    def _decides(self) -> bool:
        """Whether the values may change the choice. Those of a quick race are too rough for that."""
        return self.effort.thorough and len(self.state) == 1 and not self.objective.needs_proof

    @property
    def unsettled(self) -> bool:
        """Before `values`: whether they may still change the choice."""
        if not self._decides or not self.complete or not self.state.open.any():
            return False
        if may_have_macros(self.state) or not self.contested:
            return may_have_macros(self.state)
        held = self.groups[0, self._leaders()[0]]
        unclear = self.objective.stops_early and margin(-held if self.slots == HALT else held, 4.0) <= 0
        return bool(unclear or self.groups.mean(-1).max() > held.mean())

    def values(self) -> Tensor:
        """`[B, M, GROUPS]`, lower bounds on dynamic VOC up to their errors: each that of the best plan found."""
        unsettled = self.unsettled
        self._sharpen()
        if unsettled:
            self._run_off()
        if self._noisy:
            self._polish(self._leaders(), 1.0)
        values = self._above_floors()[:, self.twins]
        if self._decides and self.objective.stops_early:
            means, leader = values.mean(-1).masked_fill(~self.state.open, -torch.inf), self._leaders()
            (top, first), rounding = means.max(-1), 1e-12 * means.nan_to_num(0, 0, 0).abs().max()
            # Rollouts that the deadline cut short can still show that going on pays.
            if unsettled or (self.slots == HALT and not self.complete and margin(values[0, first]) > rounding):
                self.slots = torch.where(means[0, leader] > rounding, leader, first).masked_fill(top <= rounding, HALT)
        return values

    def _leaders(self) -> Tensor:
        return self.twins[torch.where(self.slots == HALT, self.groups.mean(-1).argmax(-1), self.slots)]

    def _only(self, slots: Tensor) -> Tensor:
        return self.raced & (torch.arange(self.raced.shape[1]).to(slots) == slots[:, None])

    def _sharpen(self) -> None:
        """Spend what is left on the values: first those that the race dropped early, and then the leader's."""
        leaders, clock = self._leaders(), self.effort.share(1 - WASTE_SHARE - RUN_OFF_SHARE)
        leading = self._only(leaders)
        if self._noisy and leading.any() and (field := self.raced & ~leading).any():
            size = self._size(self.raced, max(FINAL_SHARE, self._share_left) / 2)
            size = self._in_time(
                self.raced, min(size, self._needed(field, self.groups, FIELD_PRECISION)), clock.share(0.4)
            )
            if (field := field & (2 * self.played <= size)).any():
                self.groups = self._rescored(self.groups, field | leading, leaders, size, clock, "field")
        self._polish(leaders, 0.5 if self._noisy and self._decides and self.raced.sum() > 1 else 1.0)

    def _polish(self, leaders: Tensor, part: float) -> None:
        """Score `leaders` on fresh draws, with that `part` of what is left. The others move with them."""
        leading, clock = self._only(leaders), self.effort.share(part * (1 - WASTE_SHARE))
        for _ in range((2 if self._noisy and part == 1 else 1) * bool(leading.any())):
            played, fresh = int(self.played[leading].min()), int(self.fresh[leading].min())
            share = max(part * self._share_left * self._noisy, FINAL_SHARE * part * (not fresh))
            size = min(self._size(leading, share) or not fresh, self._needed(leading, self.groups, PRECISION))
            picked = not fresh and int(self.raced.sum()) > len(self.raced)  # partly for its luck
            if not picked and (
                self._needed(leading, self.groups, 1.2 * PRECISION) <= played or fresh + size < 1.2 * played
            ):
                return
            self.groups = self._rescored(self.groups, leading, leaders, size, clock, ("leader", self.spent))

    def _run_off(self) -> None:
        """Look again at the rivals that show above the leader, mostly by chance, and take one that is clearly ahead.

        Where one step matters less than the noise, following the highest value would be choosing at random.
        """
        leader, leading = int(self._leaders()), self._only(self._leaders())
        held, clock = self.groups[:, leader, None], self.effort.share(0.5)
        higher = lambda: self.raced & (self.groups.mean(-1) > held.mean(-1) + 1e-12 * held.mean(-1).abs())
        for turn in range(RUN_OFFS):
            finalists = leading | (above := higher())
            size = above.any() and self._in_time(finalists, self._size(finalists, RUN_OFF_SHARE) or 1, clock)
            if size and 4 * size <= self.played[above].min():  # a much rougher look would only spoil their values
                break
            if not size or not (scored := self._score(finalists, size, ("run-off", turn)))[1]:
                return
            latest = self.groups.index_put((finalists,), scored[0])
            self.groups = torch.where(above[..., None], moved_with(latest, latest[:, leader, None], held), self.groups)
        if (above := higher()).any():
            top, before = self.groups.mean(-1).argmax(-1), self.groups
            self.fresh[0, top] = 0  # it is there partly by luck
            self._polish(top, 0.7)
            self.groups = torch.where(above[..., None], self.groups, before)
            if self.fresh[0, top] and margin(self.groups[0, top] - held[0]) > 0:
                self.slots = top

    def _above_floors(self) -> Tensor:
        state, groups, unraced = self.state, self.groups, self.distinct & ~self.raced
        if not self.objective.needs_proof:
            groups, copied = _higher(groups, self._after_waste()), self._as_the_leader()
            groups = torch.where(copied.mean(-1, keepdim=True) > groups.mean(-1, keepdim=True), copied, groups)
            if state.exact_myopic(state.actions.options.flatten()):
                myopic = (state.myopic() - self.objective.price * state.actions.costs).masked_fill(
                    ~state.open, -torch.inf
                )
                return _higher(groups, myopic[..., None].expand_as(groups))
        if unraced.any():
            estimator = self.estimator if self.objective.needs_proof else replace(self.estimator, horizon=1)
            origins, seed = state.take(unraced.nonzero()[:, 0]), derive(self.seed, "others")
            alone = estimator.run(origins, self.macros[unraced][:, :1], 1, seed, self.effort).gains[:, 0]
            groups = _higher(groups, groups.index_put((unraced,), alone))
        return groups

    def waiting(self, values: Tensor) -> Tensor:
        """`[GROUPS]`, for a single state: the value of leaving the first step to the base policy, or the leader's."""
        leader, both = self._leaders(), self.slots.new_zeros(2)
        held, size = values[0, leader[0]], self._in_time(both == 0, self._size(both == 0, WASTE_SHARE), self.effort)
        if (self.state.mdp.static and not self.objective.price) or self.effort.expired:
            return held
        macros = torch.cat([self.macros[0, leader], torch.full_like(self.macros[0, leader], NO_STEP)])
        starting, later = self._run(self.state.take(both), macros, size)
        stopping = self.state.stop_values(self.objective).expand_as(held)
        return max(held, held + later - starting, stopping, key=torch.mean)

    @property
    def losses(self) -> Tensor:
        """`[B, M, GROUPS]`, what the leader's plan loses if each slot's cost is thrown away first."""
        state, costs = self.state, self.state.actions.costs.expand_as(self.state.open)
        if self._losses is None:
            self._losses = (self.objective.price * costs.clamp_max(1e300))[..., None].expand_as(self.groups)
            if (self._slight | ~state.open).all():  # too small for rollouts to see, so taken to be in proportion
                best = self.groups.take_along_dim(self._leaders()[:, None, None], 1).mean(-1).abs()
                self._losses = self._losses + (best * costs / state.budget[:, None]).nan_to_num(0)[..., None]
            elif math.isfinite(self.objective.budget) and not self.effort.expired:
                levels = costs[state.open].unique()
                levels = levels[torch.linspace(len(levels) - 1, 0, min(len(levels), WASTED_COSTS)).long().flip(0)]
                levels = torch.cat([0 * levels[:1], levels])
                rows = torch.arange(len(state), device=costs.device).repeat_interleave(len(levels))
                poorer = replace(state.take(rows), budget=(state.budget[:, None] - levels).flatten().clamp_min(0))
                size = self._in_time(rows >= 0, self._size(rows >= 0, WASTE_SHARE), self.effort)
                found = self._run(poorer, self.macros[rows, self._leaders()[rows]], size).unflatten(0, (len(state), -1))
                # Less budget can't gain, so where it seems to, that much is noise.
                lost = (lost := found[:, :1] - found) - 2 * lost.mean(-1, keepdim=True).clamp_max(0)
                places = torch.searchsorted(levels, costs.clamp_max(levels[-1]))
                self._losses = self._losses + lost.take_along_dim(places[..., None], 1)
        return self._losses

    def _after_waste(self) -> Tensor:
        """`[B, M, GROUPS]`, the value of running each slot for nothing, and then the best plan with what is left."""
        state, floors = self.state, torch.full_like(self.groups, -torch.inf)
        if (self.distinct.sum(-1) < 2).all() or self.effort.expired:
            return floors
        leaders = self._leaders()[:, None, None]
        plans, best = self.macros.take_along_dim(leaders, 1), self.groups.take_along_dim(leaders, 1)
        if not state.mdp.static:  # a step may change what is on offer, so it must really be run
            wanted = self.distinct & (~self.raced | (plans[..., 1:] != NO_STEP).any(-1))
            if wanted.any() and (size := self._size(wanted, WASTE_SHARE)):
                macros = torch.cat([self.macros[..., :1], plans.expand(-1, wanted.shape[1], -1)], -1)[wanted]
                floors[wanted] = self._run(state.take(wanted.nonzero()[:, 0]), macros, size)
            return floors
        if math.isfinite(self.objective.budget) and not may_have_macros(state) and self.raced.equal(self.distinct):
            return floors  # each was followed by the same policy, which lost nothing by knowing more
        return (best - self.losses).nan_to_num(-torch.inf, neginf=-torch.inf).where(state.open[..., None], floors)

    def _as_the_leader(self) -> Tensor:
        """`[B, M, GROUPS]`. Where steps tell only together, one may lag just because the base policy gave up after it.

        So it takes its own place in the leader's macro-action or the best fixed plan, or else is followed by as many
        of the base policy's favourites.
        """
        state, floors, leader = self.state, torch.full_like(self.groups, -torch.inf), int(self._leaders()[0])
        plan = own = self.macros[0, leader]
        held = self.groups[0, leader]
        if (own >= 0).sum() < 2 and self.fixed and self.estimator.missed(state) > BLIND:
            plan = own.new_tensor(self.fixed + (NO_STEP,) * (len(own) - len(self.fixed)))
        if len(state) > 1 or not state.mdp.static or (plan >= 0).sum() < 2 or self.effort.expired:
            return floors
        if not len(slots := (self.distinct[0] & (margin(held - self.groups[0], 2.0) > 0)).nonzero()[:, 0]):
            return floors
        firsts = state.actions.labels[0, slots, None]
        within, places = (plan == firsts).max(1, keepdim=True)
        swapped = (
            plan.repeat(len(slots), 1).scatter_(1, places, plan[0].expand_as(places)).scatter_(1, 0 * places, firsts)
        )
        persisting = torch.cat([firsts, plan[1:].masked_fill(plan[1:] >= 0, ANY_STEP).expand(len(slots), -1)], 1)
        macros = torch.cat([own[None], torch.where(within, swapped, persisting)])
        everyone = torch.ones_like(macros[:, 0], dtype=torch.bool)
        size = self._in_time(everyone, self._size(everyone, 2 * WASTE_SHARE), self.effort)
        found = self._run(state.take(0 * macros[:, 0]), macros, size)
        floors[0, slots] = held + found[1:] - found[0]
        return floors

    def _run(self, origins: State, macros: Tensor, size: int) -> Tensor:
        return self.estimator.run(origins, macros, max(1, size), derive(self.seed, "waste"), self.effort).gains[:, 0]


def _higher(groups: Tensor, floors: Tensor) -> Tensor:
    """The higher of two estimates `[..., GROUPS]`. Noisier `floors` count only where they are clearly higher.

    Chance may have put an estimate under a surer floor. Its error then becomes the root mean square of what it could
    truly exceed the floor by, as a truncated Normal gives it, or the floor's own if that is more.
    """
    means, errors = groups.mean(-1), error(groups).clamp_min(1e-300)
    short = (floors.mean(-1) - means).clamp_min(0).nan_to_num(0, 0)
    z = (short / errors).clamp_max(30)
    kept = (1 + z * z - z * math.sqrt(2 / math.pi) / torch.special.erfcx(z / math.sqrt(2))).sqrt()
    kept = kept.maximum((error(floors) / errors).nan_to_num(0).clamp_max(1))
    raised = groups + short[..., None] - (1 - kept[..., None]) * (groups - means[..., None])
    clear = (margin(floors - groups, BEHIND) > 0) | ~groups.isfinite().all(-1)
    surer = (error(floors) <= error(groups)) & groups.isfinite().all(-1)
    return torch.where(surer[..., None], raised, torch.where(clear[..., None], floors, groups))
