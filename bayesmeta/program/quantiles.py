"""Quasi-random draws, which cover a distribution more evenly than independent ones."""

from typing import Any

import torch
from torch import distributions as td

from ..core.seeds import derive, generator
from .distributions import coloured, core, dtype_of, expanded_core, is_plain_transform

SPARE_DIMENSIONS = 8


def even_uniforms(groups: int, size: int, width: int, seed: int) -> torch.Tensor:
    """`[groups * size, width]`: for each group, Sobol points under an independent shift, in random order.

    Within a group each coordinate is a function of the others. Groups use different dimensions of the sequence, so
    that what a flexible fit learns of that function in some groups is no use in the rest.
    """
    stream, bits = generator(derive(seed, "sobol")), max(size - 1, 1).bit_length()
    points = torch.quasirandom.SobolEngine(width + SPARE_DIMENSIONS).draw(size, dtype=torch.float64)
    cells = (points * 2**bits).long()[torch.randperm(size, generator=stream)]
    dimensions = torch.stack([torch.randperm(cells.shape[1], generator=stream)[:width] for _ in range(groups)])
    shifted = cells[:, dimensions].transpose(0, 1) ^ torch.randint(2**bits, (groups, 1, width), generator=stream)
    within = torch.rand(shifted.shape, generator=stream, dtype=torch.float64)
    return ((shifted + within) / 2**bits).flatten(0, 1).clamp_(1e-15, 1 - 1e-15)


def quantile(law: Any, levels: torch.Tensor) -> torch.Tensor | None:
    """The draw that uniform `levels` stand for, or None if the distribution has no quantile function."""
    inner = core(law)
    if isinstance(inner, td.MultivariateNormal):
        return coloured(inner, torch.special.ndtri(levels))
    if isinstance(inner, td.Bernoulli):
        return (levels < inner.probs).double()
    if isinstance(inner, td.Categorical):
        cumulative = inner.probs.cumsum(-1)
        return (cumulative[..., :-1] <= levels[..., None] * cumulative[..., -1:]).sum(-1).to(dtype_of(law))
    if inner.event_shape:
        return None
    try:
        return (expanded_core(law) if is_plain_transform(inner) else inner).icdf(levels)
    except NotImplementedError:
        return None
