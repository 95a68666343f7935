"""Races macros against each other, so that the rollouts go to the close calls."""

import math
import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core.seeds import derive
from ..inference.batched.state import State
from .macro_actions import MacroAction
from .rollouts import GROUPS, RolloutEstimator, error, group_size, macro_table

# A candidate this many errors behind the leader is dropped.
BEHIND = 2.5
# Rollouts overrule the base policy only by more than this many errors, or their noise would lose to it.
OVERRULE = 1.25
# Differences under this share of the leader's value are not worth more rollouts.
PRECISION = 0.004
# The first stage is only a look at the field, however much effort is allowed.
FIRST_GROUP_SIZE = 8


@dataclass(frozen=True)
class Effort:
    """Limits for one state: `seconds` of estimated work, `rollouts` for each computation, and `clock` time."""

    seconds: float
    rollouts: int | None = None
    clock: float | None = None


@dataclass(frozen=True)
class Race:
    """Rollouts by `estimator`, which last about `steps` steps, within `effort`."""

    estimator: RolloutEstimator
    steps: float
    effort: Effort

    def length(self, state: State) -> float:
        """About how many steps a rollout from these states takes."""
        cheapest = state.mdp.cheapest
        return max(1.0, min(self.steps + 1, float(state.budget.max()) / cheapest if cheapest else math.inf))

    def scaled(self, factor: float) -> "Race":
        """The same race with `factor` times the work, for that many states."""
        effort = self.effort
        return replace(
            self,
            effort=Effort(effort.seconds * factor, effort.rollouts, effort.clock and effort.clock * factor),
        )

    def started(self) -> "Race":
        """The race with its clock, if it has one, running from now."""
        clock = self.effort.clock
        return replace(self, estimator=replace(self.estimator, deadline=time.monotonic() + clock)) if clock else self

    def size(self, state: State, candidates: int, share: float) -> int:
        """The rollouts in each group that `share` of the effort buys each candidate; 0 if not even one."""
        effort = self.effort
        timed = group_size(effort.seconds * share, candidates, self.length(state), state)
        if effort.rollouts is None:
            return timed
        counted = 2 ** int(math.log2(max(1, effort.rollouts * share / GROUPS)))
        return min(counted, timed) if effort.clock else counted

    def score(self, state: State, rows: Tensor, macros: list[MacroAction], size: int, seed: int) -> Tensor:
        """Group means `[candidates, GROUPS]` of each macro, from its row of `state`."""
        return self.estimator.run(state.take(rows), macro_table(macros, rows), max(1, size), seed).gains[:, 0]

    def run(
        self, state: State, rows: Tensor, macros: list[MacroAction], shares: tuple[float, ...], seed: int
    ) -> tuple[Tensor, Tensor, int]:
        """Group means as in `score`, which candidates were never dropped, and those ones' group size."""
        means = state.budget.new_zeros(len(rows), GROUPS)
        alive = running = torch.ones_like(rows, dtype=torch.bool)
        first = FIRST_GROUP_SIZE // (2 if len(rows) > 32 * len(state) else 1)
        played, leaders = 0, torch.arange(len(rows), device=rows.device)
        for stage, share in enumerate(shares):
            own = running.nonzero()[:, 0]
            size = self.size(state, len(own), share)
            if played and (not size or time.monotonic() > self.estimator.deadline):
                continue
            size = max(1, min(size, 8 * played or first) if self.effort.rollouts is None else size)
            gains = self.score(state, rows[own], [macros[n] for n in own.tolist()], size, derive(seed, "race", stage))
            before = means[leaders]
            means[own] = (played * means[own] + size * gains) / (played + size) if played else gains
            means = torch.where(running[:, None], means, moved_with(means, before, means[leaders]))
            played += size
            leaders = _leaders(len(state), rows, means, alive)
            alive, running = self._judged(len(state), rows, means, means[leaders], alive)
            if not running.any():
                break
        return means, alive, played

    def _judged(self, count: int, rows: Tensor, means: Tensor, leading: Tensor, alive: Tensor) -> tuple[Tensor, Tensor]:
        """The candidates that could still be their row's best, and those of them that need more rollouts."""
        deficits = leading - means
        alive = alive & ~(deficits.mean(-1) > BEHIND * error(deficits))
        unsure = error(deficits) > PRECISION * leading.mean(-1).abs()
        if self.estimator.objective.price:  # stopping is a candidate too
            unsure |= means.mean(-1).abs() < BEHIND * error(means)
        open_rows = rows.new_zeros(count).index_add_(0, rows, (alive & unsure).long()) > 0
        return alive, alive & open_rows[rows]


def _leaders(count: int, rows: Tensor, means: Tensor, alive: Tensor) -> Tensor:
    """For each candidate, the best of those alive in its row."""
    scores = means.mean(-1).clamp_min(-1e300).masked_fill(~alive, -torch.inf)
    tops = scores.new_full((count,), -torch.inf).scatter_reduce(0, rows, scores, "amax")[rows]
    places = torch.arange(len(rows), device=rows.device) * (scores == tops)
    return rows.new_zeros(count).scatter_reduce(0, rows, places, "amax")[rows]


def moved_with(means: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """`means`, kept as far behind a leader whose estimate has improved, if they shared its noise."""
    shared = error(means - before) < error(means)
    return means + (after - before).nan_to_num(0, 0, 0) * shared[:, None]
