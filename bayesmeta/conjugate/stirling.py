"""Log-gamma expressions with their large terms cancelled by hand, so that they hold at any shape or count."""

import math

import torch
from torch import Tensor

_SERIES = 30.0  # from here on, four terms of Stirling's series are good to rounding
TINY = 1e-100  # stands for zero where only a limit is defined


def log_gap(ratio: Tensor) -> Tensor:
    """ratio - 1 - log(ratio), which is zero at 1 and positive elsewhere."""
    return (ratio - 1).sub_(ratio.log())


def deviance(x: Tensor, mean: Tensor) -> Tensor:
    """x log(x / mean) + mean - x: the divergence of Poisson(x) from Poisson(mean)."""
    x = x.clamp_min(TINY)
    return log_gap(mean.clamp_min(TINY) / x).mul_(x)


def remainder(x: Tensor) -> Tensor:
    """What Stirling's formula leaves out of log Γ(x)."""
    s = x**-2
    series = (1 / 12 - s * (1 / 360 - s * (1 / 1260 - s / 1680))) / x
    return torch.where(x < _SERIES, x.lgamma() - (x - 0.5) * x.log() + x - math.log(2 * math.pi) / 2, series)


def remainder_slope(x: Tensor) -> Tensor:
    """The derivative of `remainder`: ψ(x + 1) - log(x) - 1 / 2x."""
    s = x**-2
    series = -s * (1 / 12 - s * (1 / 120 - s * (1 / 252 - s / 240)))
    return torch.where(x < _SERIES, (x + 1).digamma() - x.log() - 0.5 / x, series)


def shape_divergence(after: Tensor, before: Tensor) -> Tensor:
    """The divergence of Gamma(after, 1) from Gamma(before, 1), less `deviance(before, after)`."""
    bend = remainder(before) - remainder(after) - (before - after) * remainder_slope(after)
    return bend.add_(log_gap(before / after), alpha=0.5)
