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
from .moves import Mover, Tuning, systems_differ
from .population import ISLANDS, Density, Population
from .target import Particles, Target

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


def thinned(rows: torch.Tensor, count: int) -> torch.Tensor:
    """`count` of `rows`, evenly spaced along the last dimension."""
    return rows[..., torch.arange(count, device=rows.device) * rows.shape[-1] // count]


def effective_size(cloud: Particles) -> float:
    """The least effective sample size over all coordinates, from how much the islands' means disagree.

    Unlike one taken from weights, it sees duplicated particles and chains that are stuck.
    """
    columns = torch.cat([cloud.free, cloud.other, cloud.whole, cloud.gain[:, None]], 1)
    columns = columns[:, columns.std(0) > 1e-12 * columns.abs().amax(0)]
    if not columns.shape[1]:
        return float(len(cloud))
    between = columns.unflatten(0, (ISLANDS, -1)).mean(1).var(0)
    return min(float(len(cloud)), float((ISLANDS * columns.var(0) / between).min()))


def densities_of(target: Target, draw: Callable[[int | None, int], Particles]) -> list[Density]:
    """The density of `target` in each system of coordinates that differs, given a source of its particles."""

    def density(centred: bool) -> Density:
        def points(size: int | None, seed: int) -> torch.Tensor:
            cloud = at_hand if size is None else draw(size, seed)
            return torch.cat([cloud.free if cloud.centred == centred else cloud.other, cloud.whole], 1)

        def log_density(points: torch.Tensor) -> torch.Tensor:
            cloud = target.evaluate(points[:, :free], points[:, free:], centred)
            return cloud.density(1.0).masked_fill(cloud.violating, -math.inf)

        worlds = lambda points: target.worlds(points[:, :free], points[:, free:], centred)
        return Density(points, log_density, worlds, target.ranges)

    at_hand, free = draw(None, 0), target.free
    return [density(False), density(True)] if target.history and systems_differ(at_hand) else [density(False)]


@dataclass(frozen=True, eq=False)
class ParticlePosterior:
    """Equally weighted particles that follow `target`, and MCMC moves that can make more."""

    method: str
    target: Target
    cloud: Particles
    tuning: Tuning
    diagnostics: Mapping[str, Any]
    refit: Callable[["ParticlePosterior", History, int], Any]
    exact = False

    @cached_property
    def worlds(self) -> Worlds:
        return self.target.worlds_of(self.cloud)

    @property
    def affordable(self) -> int:
        """About how many worlds can be had in a second or two."""
        leaps = self.tuning.length / self.tuning.steps.get(self.cloud.centred, 0.5)
        evaluations = 2.5 * min(leaps, 24) + 4 * bool(self.target.ranges) + 4 * (self.tuning.hard)
        return max(len(self.cloud), int(GROWTH_BUDGET / (self.target.cost * evaluations)))

    def conditioned(self, history: History, seed: int) -> Any:
        return self if len(history) == len(self.target.history) else self.refit(self, history, seed)

    def population(self, size: int | None, seed: int) -> Population:
        cloud = self.drawn(size, seed)
        worlds = self.worlds if cloud is self.cloud else self.target.worlds_of(cloud)
        return equally_weighted(worlds, self.target.program.device)

    def densities(self) -> list[Density]:
        return densities_of(self.target, self.drawn)

    def drawn(self, size: int | None, seed: int) -> Particles:
        """About `size` particles. More than are at hand come from running each one on as a Markov chain."""
        device, held = self.target.program.device, len(self.cloud)
        if size is None or size == held:
            return self.cloud
        positions = torch.arange(held, device=device).view(ISLANDS, -1)
        if size < held:
            return self.cloud.take(thinned(positions, island_size(size) // ISLANDS).flatten())
        mover = Mover(self.target, self.tuning.copy(), derive(seed, "growth"), settled=True)
        hard, states = self.tuning.hard, []
        # A call costs more than a few thousand particles do, so each may start several chains.
        copies = 1 if hard else max(1, min(WIDEST // held, size // (6 * held)))
        cloud = replace(self.cloud, slope=None).take(positions.repeat(1, copies).flatten())
        for sweep in range(round(size / len(cloud))):
            cloud = mover.sweep(mover.switched(cloud) if hard else cloud, thorough=hard and sweep % 2 == 1)
            free, other = (cloud.other, cloud.free) if cloud.centred else (cloud.free, cloud.other)
            states.append(replace(cloud, free=free, other=other, slope=None, centred=False))
        return states[0].merged(ISLANDS, *states[1:])
