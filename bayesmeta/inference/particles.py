"""Posteriors held as particles, in independent islands."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ..core.history import History
from ..core.seeds import derive
from ..program.worlds import Worlds
from .moves import Mover, Tuning
from .population import ISLANDS, Population
from .target import Cloud, Target

# What growing a sample may cost, in the units of `Target.cost`.
GROWTH_BUDGET = 1.6e6
WIDEST = 2**13


def equally_weighted(worlds: Worlds, device: torch.device) -> Population:
    """Worlds that are already in island order, as a population."""
    weights = torch.full((len(worlds),), 1 / len(worlds), dtype=torch.float64, device=device)
    return Population(worlds, weights, ISLANDS)


def island_size(particles: int) -> int:
    """The least number of particles that fills the islands evenly and is at least `particles`."""
    return ISLANDS * math.ceil(particles / ISLANDS)


def effective_size(cloud: Cloud) -> float:
    """The least effective sample size over all coordinates, from how much the islands' means disagree.

    Unlike one taken from weights, it sees duplicated particles and chains that are stuck.
    """
    columns = torch.cat([cloud.free, cloud.other, cloud.whole, cloud.gain[:, None]], 1)
    columns = columns[:, columns.std(0) > 1e-12 * columns.abs().amax(0)]
    if not columns.shape[1]:
        return float(len(cloud))
    between = columns.unflatten(0, (ISLANDS, -1)).mean(1).var(0)
    return min(float(len(cloud)), float((ISLANDS * columns.var(0) / between).min()))


@dataclass(frozen=True, eq=False)
class ParticlePosterior:
    """Equally weighted particles that follow `target`, and MCMC moves that can make more."""

    method: str
    target: Target
    cloud: Cloud
    tuning: Tuning
    diagnostics: Mapping[str, Any]
    refit: Callable[["ParticlePosterior", History, int], Any]

    @cached_property
    def worlds(self) -> Worlds:
        return self.target.worlds(self.cloud.free, self.cloud.whole, self.cloud.centred)

    @property
    def affordable(self) -> int:
        """About how many worlds can be had in a second or two."""
        leaps = self.tuning.length / self.tuning.steps.get(self.cloud.centred, 0.5)
        evaluations = 2.5 * min(leaps, 24) + 4 * bool(self.target.ranges) + 4 * (self.tuning.hard)
        return max(len(self.cloud), int(GROWTH_BUDGET / (self.target.cost * evaluations)))

    def conditioned(self, history: History, seed: int) -> Any:
        return self if len(history) == len(self.target.history) else self.refit(self, history, seed)

    def population(self, size: int | None, seed: int) -> Population:
        """More worlds than are at hand come from running each particle on as a Markov chain."""
        device, held = self.target.program.device, len(self.cloud)
        if size is None or size == held:
            return equally_weighted(self.worlds, device)
        positions = torch.arange(held, device=device).view(ISLANDS, -1)
        if size < held:
            thinned = torch.linspace(0, held // ISLANDS - 1, island_size(size) // ISLANDS, device=device).long()
            return equally_weighted(self.worlds.take(positions[:, thinned].flatten()), device)
        mover = Mover(self.target, self.tuning.copy(), derive(seed, "growth"), settled=True)
        hard, frees, wholes = self.tuning.hard, [], []
        # A call costs more than a few thousand particles do, so each may start several chains.
        copies = 1 if hard else max(1, min(WIDEST // held, size // (6 * held)))
        cloud = replace(self.cloud, slope=None).take(positions.repeat(1, copies).flatten())
        for sweep in range(round(size / len(cloud))):
            cloud = mover.sweep(mover.switched(cloud) if hard else cloud, thorough=hard and sweep % 2 == 1)
            frees.append((cloud.other if cloud.centred else cloud.free).unflatten(0, (ISLANDS, -1)))
            wholes.append(cloud.whole.unflatten(0, (ISLANDS, -1)))
        free, whole = (torch.cat(parts, 1).flatten(0, 1) for parts in (frees, wholes))
        return equally_weighted(self.target.worlds(free, whole, False), device)
