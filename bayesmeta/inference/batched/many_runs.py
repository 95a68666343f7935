"""What many runs of one computation tell, whatever the shape of the belief.

A number that is read from each outcome has a mean and a variance in each world. Its average over many runs is treated
by quasi-likelihood (Wedderburn, 1974), which is exact for an exponential family.
"""

from typing import NamedTuple

import torch
from torch import Tensor

KNOTS, CELLS, REACH = 32, 24, 3.3  # the last in Normal scores
LEVELS = 20  # of 1, 2, 4, ... runs


class QuasiLikelihood(NamedTuple):
    """In each of N worlds, k runs that average y have the log likelihood k (y `slopes` - `offsets`).

    On the scale of `places`, one run has a noise of 1.
    """

    slopes: Tensor
    offsets: Tensor
    places: Tensor

    @classmethod
    def of(cls, means: Tensor, variances: Tensor) -> "QuasiLikelihood":
        """By integrating along the `means [N]`, which also smooths the `variances [N]`."""
        means, order = means.double().sort()
        middles, variances = ((own + torch.cat([own[:1], own[:-1]])) / 2 for own in (means, variances.double()[order]))
        steps, variances = means.diff(prepend=means[:1]), variances.clamp_min(1e-9 * variances.mean() + 1e-14)
        sums = torch.stack([steps / variances, middles * steps / variances, steps * variances.rsqrt()]).cumsum(1)
        return cls(*(sums - sums[:, len(order) // 2, None])[:, order.argsort()])


class Averages(NamedTuple):
    """Where the average of 2^l runs falls: `hats [N, KNOTS] @ chances [KNOTS, LEVELS, CELLS]`."""

    hats: Tensor
    chances: Tensor

    @classmethod
    def of(cls, places: Tensor, weights: Tensor) -> "Averages":
        """For worlds at `places [N]`. Knots follow the `weights [N]`, so that they are dense where a belief may go."""
        ordered, order = places.sort()
        levels = torch.special.ndtr(torch.linspace(-REACH, REACH, KNOTS - 2).to(places))
        ranks = torch.searchsorted(weights[order].double().cumsum(0), levels).clamp_max(len(places) - 1)
        knots = torch.cat([ordered[:1], ordered[ranks], ordered[-1:] + 1e-9]).unique()
        hats = _hats(knots, places)
        middles = _hats(torch.linspace(0, 1, len(knots)).to(knots), torch.linspace(0, 1, CELLS - 1).to(knots)) @ knots
        sharpness = (2 ** (torch.arange(LEVELS).to(knots) / 2))[:, None]
        edges = (middles - knots[:, None, None]) * sharpness + torch.linspace(-REACH, REACH, CELLS - 1).to(knots)
        below = torch.special.ndtr(edges)
        chances = below.diff(prepend=0 * below[..., :1], append=1 + 0 * below[..., :1])
        spare, pad = KNOTS - len(knots), torch.nn.functional.pad
        chances = torch.threshold(pad(chances, (0, 0, 0, 0, 0, spare)), 1e-12, 0)  # subnormal products are slow
        return cls(pad(hats, (0, spare)).to(weights.dtype), chances.to(weights.dtype))

    @classmethod
    def of_readings(cls, probs: Tensor, readings: Tensor, weights: Tensor) -> "Averages":
        """For the `readings [Y]` of outcomes whose chances are `probs [N, Y]`."""
        readings = readings / (weights.double() @ probs @ readings.square()).sqrt().clamp_min(1e-300)
        means = probs @ readings
        return cls.of(QuasiLikelihood.of(means, probs @ readings.square() - means.square()).places, weights)

    def explained(self, weights: Tensor, stakes: Tensor, level: int) -> Tensor:
        """The variance that 2^level runs resolve in centred numbers, given as `stakes [N, D]` times the `weights`."""
        sums = torch.cat([weights[None], stakes.T]) @ self.hats.double() @ self.chances[:, level].double()
        return (sums[1:].square() / sums[0].clamp_min(1e-300)).sum()


def _hats(knots: Tensor, values: Tensor) -> Tensor:
    """`[len(values), len(knots)]`, the weights that interpolate linearly at `values`."""
    right = torch.searchsorted(knots, values.contiguous(), right=True).clamp_(1, len(knots) - 1)[:, None]
    shares = ((values[:, None] - knots[right - 1]) / (knots[right] - knots[right - 1])).clamp(0, 1)
    return values.new_zeros(len(values), len(knots)).scatter_(1, right, shares).scatter_(1, right - 1, 1 - shares)
