"""Tempering towards a prior that is scaled or masked, which may be far wider than its bare draws, or improper."""

import torch

from ..core.errors import ModelError
from ..program.distributions import PENALTY
from .target import Particles, Target

FARTHEST = -1e13  # below this log density in the bare prior, taking it out again leaves only rounding
PATIENCE = 3


class Widening:
    """Weights can't show that a law is wider than its sample. So the bare prior's hold, 1 - β, is at most halved at
    each stage, until the particles no longer feel it and have stopped spreading."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._spreads = [0.0] * PATIENCE

    def ceiling(self, cloud: Particles, beta: float) -> float:
        """The greatest β for the next stage. Raises a `ModelError` if the particles are running off."""
        if not self.target.widens:
            return 1.0
        low, median, high = cloud.base.clamp_min(PENALTY).quantile(cloud.base.new_tensor([0.02, 0.5, 0.98])).tolist()
        if 1 - beta < 1e-15 or PENALTY / 2 < median < FARTHEST or self._at_an_end(cloud):
            names = ", ".join(map(repr, sorted(self.target.program.prior.tilted)))
            raise ModelError(
                f"With the prior's scale or mask on {names}, the posterior is improper, or lies far beyond the "
                "distribution as written. A masked site is flat until data pin it down. Remove the scale or mask, "
                "and write a distribution as wide as you mean."
            )
        self._spreads.append(spread := high - low)
        settled = (1 - beta) * spread < 0.2 and spread <= 1.2 * self._spreads[-1 - PATIENCE] + 1e-9
        return 1.0 if settled else (1 + beta) / 2

    def _at_an_end(self, cloud: Particles) -> bool:
        """Whether many particles have reached the limits of floating point, where few bare draws do."""
        now, bare = self.target.worlds_of(cloud, 128).sites, self.target.program.prior.reference.sites
        return any((_extreme(now[name]) > _extreme(bare[name]) + 0.25).any() for name in now)


def _extreme(values: torch.Tensor) -> torch.Tensor:
    return ((values.abs() > 1e100) | ((values != 0) & (values.abs() < 1e-100))).double().mean(0)
