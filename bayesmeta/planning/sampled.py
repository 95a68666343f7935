"""Dynamic VOC and choices from sampled rollouts, with the effort going to the close calls."""

import math
import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core.estimates import Estimate
from ..core.objectives import Certificate, Objective, Price
from ..core.seeds import derive
from ..episodes import HALT, pick
from ..inference.batched.state import State
from ..policy import Policy
from .rollouts import GROUPS, Roller
from .scripts import Script, find_scripts
from .tuning import MAX_GROUP_SIZE, STEP_OVERHEAD, error, group_size, script_table

# A choice in an episode compares this many of the base policy's favourites, besides stopping and any scripts.
CONTENDERS = 4
# A candidate this many errors behind the leader is dropped.
BEHIND = 2.5
# Rollouts overrule the base policy only by more than this many errors, or their noise would lose to it.
OVERRULE = 1.25


@dataclass(frozen=True)
class Effort:
    """Limits on one call: `seconds` of estimated work, `rollouts` for each computation, and a clock time."""

    seconds: float
    rollouts: int | None = None
    clock: float | None = None

    def share(self, fraction: float) -> "Effort":
        return replace(self, seconds=self.seconds * fraction)


class Sampled(Policy):
    """The base policy, overruled wherever rollouts show that another first step is better."""

    def __init__(self, roller: Roller, steps: float, effort: Effort) -> None:
        self._roller, self._steps, self._effort = roller, steps, effort

    def _length(self, state: State) -> float:
        cheapest = state.rules.cheapest
        return max(1.0, min(self._steps + 1, float(state.budget.max()) / cheapest if cheapest else math.inf))

    def _size(self, seconds: float, candidates: int, state: State, share: float) -> int:
        """The rollouts in each group for one stage of a race, which may use `share` of any stated count."""
        if self._effort.rollouts is None:
            return group_size(seconds, candidates, self._length(state), state)
        allowed = 2 ** int(math.log2(max(1, self._effort.rollouts * share / GROUPS)))
        timed = group_size(seconds, candidates, self._length(state), state) if self._effort.clock else allowed
        return min(allowed, timed)

    def _timed(self, roller: Roller) -> Roller:
        clock = self._effort.clock
        return roller if clock is None else replace(roller, deadline=time.monotonic() + clock)

    def choose(self, state: State, objective: Objective, seed: int) -> Tensor:
        rates = self._roller.strategy.rates(state, objective)
        slots = self._roller.strategy.choose(state, objective, rates)
        seconds, length = self._effort.seconds, self._length(state)
        # Over a long horizon one step matters too little for few rollouts to see.
        racing = self._effort.rollouts or GROUPS * self._size(seconds, CONTENDERS, state, 1) >= 24 * length
        if racing or not state.rules.static or (slots == HALT).any():
            distinct, places = state.distinct()
            firsts = torch.zeros_like(distinct.ids).index_copy_(
                0, places, torch.arange(len(state)).to(places)
            )
            seconds *= min(8, len(state) / len(distinct))
            slots = self._improved(distinct, slots[firsts], rates[firsts], bool(racing), seconds, seed)[
                places
            ]
        if not isinstance(objective, Price):  # going on is free
            slots = torch.where(slots == HALT, pick(state, rates, must_pay=False), slots)
        return slots

    def _improved(
        self, state: State, base: Tensor, rates: Tensor, racing: bool, seconds: float, seed: int
    ) -> Tensor:
        """Race each row's base choice against the other favourites, any scripts and (last) stopping."""
        objective = self._roller.objective
        labels = state.menu.labels.expand(len(state), -1).tolist()
        favourites = rates.masked_fill(~state.open, -1).argsort(dim=-1, descending=True, stable=True)
        hopeful = state.open.any(-1) & (
            isinstance(objective, Certificate) or state.headroom() > objective.price * state.rules.cheapest
        )
        settled = (state.last | ~state.open).all(
            -1
        ) & state.beliefs.exact  # the base policy's last step is exact
        entries: list[tuple[int, Script]] = []
        for row in (hopeful & ~settled).nonzero()[:, 0].tolist():
            scripts = find_scripts(
                state.take(base.new_tensor([row])), objective, seconds / 2, derive(seed, row)
            )
            if racing or scripts:
                slots = [int(base[row]), *favourites[row, : CONTENDERS if racing else 1].tolist()]
                singles = [(labels[row][slot],) for slot in slots if slot != HALT and state.open[row, slot]]
                entries += [(row, script) for script in dict.fromkeys(singles + scripts)]
        if not entries:
            return base
        rows, scripts_ = (
            base.new_tensor([row for row, _ in entries]),
            script_table([s for _, s in entries], base),
        )
        gains = self._race(state, rows, scripts_, seconds * len(rows.unique()), seed, (0.25, 0.25, 0.5))[0]
        base = base.clone()
        for row in rows.unique().tolist():
            own = (rows == row).nonzero()[:, 0]
            options = (
                gains[own] if not isinstance(objective, Price) else torch.cat([gains[own], 0 * gains[:1]])
            )
            leads = options - options[-1 if base[row] == HALT and len(options) > len(own) else 0]
            margins = (leads.mean(-1) - OVERRULE * error(leads)).nan_to_num(0)
            if margins.max() > 1e-12 * options.nan_to_num(0, 0, 0).abs().max():
                winner = int(margins.argmax())
                base[row] = labels[row].index(int(scripts_[own[winner], 0])) if winner < len(own) else HALT
        return base

    def _race(
        self,
        state: State,
        rows: Tensor,
        scripts: Tensor,
        seconds: float,
        seed: int,
        shares: tuple[float, ...],
        roller: Roller | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Group means `[candidates, GROUPS]` of each script from its row, and which were never dropped."""
        roller = self._timed(roller or self._roller)
        means = state.budget.new_zeros(len(rows), GROUPS)
        alive, played = torch.ones_like(rows, dtype=torch.bool), 0
        for stage, share in enumerate(shares):
            own = alive.nonzero()[:, 0]
            size = self._size(seconds * share, len(own), state, share)
            if stage and (not size or time.monotonic() > roller.deadline):
                continue
            size = max(
                1,
                size if stage else min(size, MAX_GROUP_SIZE // 16) if self._effort.rollouts is None else size,
            )
            gains = roller.run(state.take(rows[own]), scripts[own], size, derive(seed, "race", stage)).gains[
                :, 0
            ]
            means[own] = (played * means[own] + size * gains) / (played + size) if played else gains
            played += size
            scores = means.mean(-1).masked_fill(~alive, -torch.inf).clamp_min(-1e300)
            tops = scores.new_zeros(len(state)).scatter_reduce(0, rows, scores, "amax", include_self=False)
            leaders = torch.zeros_like(state.ids).index_copy_(
                0, rows[scores == tops[rows]], (scores == tops[rows]).nonzero()[:, 0]
            )
            deficits = means[leaders[rows]] - means
            alive &= ~(deficits.mean(-1) > BEHIND * error(deficits))
            # A race is over once it has a winner that is clearly better, or clearly worse, than stopping.
            unclear = (scores.abs() < BEHIND * error(means)) & (roller.objective.price > 0)
            rivals = torch.zeros_like(state.ids).index_add_(0, rows, (alive & (error(deficits) > 0)).long())
            if not (alive & ((rivals[rows] > 0) | unclear)).any():
                break
        return means, alive

    def estimates(self, root: State, seed: int) -> dict[int, Estimate]:
        """The value of each open slot of a single state, without upper bounds."""
        objective, seconds = self._roller.objective, self._effort.seconds
        labels, slots = root.menu.labels[0].tolist(), root.open[0].nonzero()[:, 0].tolist()
        rates = self._roller.strategy.rates(root, objective)[0].tolist()
        slots.sort(key=lambda slot: -rates[slot])
        # Past the effort allowed, first the outsiders go without a continuation, then the rest get a short one.
        roller, found = self._roller, {}
        if self._effort.rollouts is None and not isinstance(objective, Certificate):
            each = GROUPS * root.step_seconds
            count = max(CONTENDERS, int(seconds / (self._length(root) * each)))
            horizon = max(2, int(2 * seconds / (min(count, len(slots)) * each + 2 * STEP_OVERHEAD)))
            roller = replace(roller, horizon=min(roller.horizon, horizon))
            if outsiders := slots[count:]:
                alone = script_table([(labels[slot],) for slot in outsiders], root.ids)
                gains = (
                    replace(roller, horizon=1)
                    .run(root.take(0 * alone[:, 0]), alone, 1, derive(seed, "alone"))
                    .gains
                )
                found = dict(zip(outsiders, gains[:, 0], strict=True))
                slots = slots[:count]
        scripts = [(labels[slot],) for slot in slots] + find_scripts(root, objective, seconds / 4, seed)
        table = script_table(scripts, root.ids)
        means, alive = self._race(root, 0 * table[:, 0], table, seconds, seed, (0.35, 0.15, 0.1), roller)
        ranked = sorted(
            range(len(scripts)), key=lambda n: (bool(alive[n]), float(means[n].mean())), reverse=True
        )
        entries = {scripts[n][0]: n for n in reversed(ranked)}
        finalists = sorted(entries.values(), key=ranked.index)[:2]
        # The leaders were picked for their luck as well as their merit, so they are scored on fresh draws.
        size = max(1, self._size(0.4 * seconds, len(finalists), root, 0.5))
        final = self._timed(roller).run(
            root.take(0 * table[finalists, 0]), table[finalists], size, derive(seed, "final")
        )
        means[finalists] = final.gains[:, 0]
        found |= {labels.index(label): means[n] for label, n in entries.items()}
        top = float(final.gains.mean(-1).max())
        winners = {labels.index(scripts[n][0]) for n in finalists}
        ceiling = lambda slot: (
            math.inf if slot in winners else top - 1e-8 * abs(top) if math.isfinite(top) else math.inf
        )
        return {
            slot: Estimate(min(float(groups.mean()), ceiling(slot)), float(error(groups)))
            for slot, groups in found.items()
        }
