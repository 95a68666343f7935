"""Whether the readings of conjugate blocks can ever prove a decision."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...conjugate.kernels import Kernel
from .base import Possibilities
from .parts import Blocks


def revealable(beliefs: Possibilities, kernels: Sequence[Kernel], options: Tensor, parts: Sequence[Blocks]) -> bool:
    """Whether running everything once certifies, for outcomes spread over their whole range."""
    readings = [reading for kernel in kernels for reading in kernel.readings]
    partial = [
        r
        for r in readings
        if r.family.tabular and not r.terms[1].all() and r.terms[1].sum(0).max() > r.terms[1].max(0).min()
    ]
    if partial:  # repeats may do it
        mixed = any(reading.family is not partial[0].family for reading in readings)
        return mixed or _exhaustible(beliefs, kernels, options, parts)
    stream = torch.Generator().manual_seed(0)
    after = beliefs.take(options.new_zeros(64))
    for option in options:
        after, _ = after.drawn(
            option.expand(64),
            lambda _: torch.rand(64, generator=stream, dtype=torch.float32).to(beliefs.means) * 0.98 + 0.01,
        )
    return bool(after.flawless().any(-1).all())


def _exhaustible(beliefs: Possibilities, kernels: Sequence[Kernel], options: Tensor, parts: Sequence[Blocks]) -> bool:
    """Whether seeing every outcome that a world allows certifies, in a sample of worlds, for finite readings."""
    part = next(part for part in parts if part.family.tabular)
    possible = part.state[0].isfinite().double().cpu()
    truths = torch.multinomial(possible, 64, True, generator=torch.Generator().manual_seed(0))
    after = beliefs.take(options.new_zeros(64))
    for option in options:
        readings = kernels[int(option)].readings
        allowed = [[r.terms[0][r.terms[1][:, value] > 0] for value in truths[r.block].tolist()] for r in readings]
        for turn in range(max((len(values) for own in allowed for values in own), default=0)):
            outcomes = [[float(values[turn % len(values)]) for values in own] for own in allowed]
            after = after.updated(option.expand(64), beliefs.means.new_tensor(outcomes).T)
    return bool(after.flawless().any(-1).all())
