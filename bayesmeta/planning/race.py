"""Races candidates against each other, so that the rollouts go to the close calls."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..inference.population import ISLANDS

# Rollouts come in this many independent groups, whose spread gives the error.
GROUPS = ISLANDS  # on particles, each group holds out one island
STAGES = 3
# A candidate this many errors behind the leader is dropped.
BEHIND = 2.5
# A default is overruled only by more than this many errors, or the noise of rollouts would lose to it.
OVERRULE = 1.25

# Given which candidates `[B, C]` still run, the stage, and each group's rollouts so far: those candidates' group
# means `[n, GROUPS]` on fresh draws, and the rollouts in each group. None skips the stage.
Scorer = Callable[[Tensor, int, int], tuple[Tensor, int] | None]


class Standings(NamedTuple):
    """Group `means [B, C, GROUPS]`; the candidates never dropped; and the rollouts in each of their groups."""

    means: Tensor
    alive: Tensor
    played: int

    @property
    def scores(self) -> Tensor:
        """`[B, C]` overall means, minus infinity exactly for the candidates that are out."""
        return self.means.mean(-1).clamp_min(-1e300).masked_fill(~self.alive, -torch.inf)


def error(groups: Tensor) -> Tensor:
    """The standard error of a mean over the last dimension, widened for having only `GROUPS` terms."""
    if groups.shape[-1] == 1:
        return torch.zeros_like(groups[..., 0])
    return (1.065 * groups.std(-1) / math.sqrt(GROUPS)).nan_to_num(0)


def margin(leads: Tensor, errors: float | Tensor = OVERRULE) -> Tensor:
    """By how much the mean of paired differences `[..., GROUPS]` passes that many of its errors."""
    return (leads.mean(-1) - errors * error(leads)).nan_to_num(0)


def race(entered: Tensor, score: Scorer, precision: float, signs_matter: bool = False, most: int = 0) -> Standings:
    """B separate races among the `entered [B, C]` candidates.

    One ends when its differences are known to `precision`, a share of the leader's value. With `signs_matter` it
    also goes on while a candidate may be on either side of zero. With `most`, just the first candidate and that
    many leaders go on after a stage.
    """
    means = torch.full((*entered.shape, GROUPS), -torch.inf, dtype=torch.float64, device=entered.device)
    alive, running, played = entered, entered, 0
    leaders = torch.zeros_like(entered[:, :1, None], dtype=torch.long)
    for stage in range(STAGES):
        if not running.any() or (scored := score(running, stage, played)) is None:
            continue
        (gains, size), before = scored, means.take_along_dim(leaders, 1)
        means[running] = (played * means[running] + size * gains) / (played + size) if played else gains
        means = torch.where(running[..., None], means, moved_with(means, before, means.take_along_dim(leaders, 1)))
        played += size
        leaders = Standings(means, alive, played).scores.argmax(-1)[:, None, None]
        leading = means.take_along_dim(leaders, 1)
        alive = alive & (margin(leading - means, BEHIND) <= 0)
        if 0 < most < alive.shape[1]:
            scores = Standings(means, alive, played).scores
            alive[:, 1:] &= scores[:, 1:] >= scores.topk(most).values[:, -1:]
        unsure = error(leading - means) > precision * leading.mean(-1).abs()
        if signs_matter:
            unsure |= means.mean(-1).abs() < BEHIND * error(means)
        running = alive & (alive & unsure).any(-1, keepdim=True)
    return Standings(means, alive, played)


def moved_with(means: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """`means`, kept as far behind a leader whose estimate has improved, if they shared its noise."""
    shared = error(means - before) < 1.2 * error(means)  # as they nearly always do, it gets the benefit of the doubt
    return means + (after - before).nan_to_num(0, 0, 0) * shared[..., None]
