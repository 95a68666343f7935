"""64-bit hashes of tensors, for merging equal states and for counter-based random numbers."""

import torch
from torch import Tensor

_ODD = (-0x61C8864680B583EB, -0x2917014799A6026D)


def mix(keys: Tensor) -> Tensor:
    """Scramble int64 keys. Zero stays zero."""
    keys = keys * _ODD[0]
    keys ^= keys >> 32 & 0xFFFFFFFF
    keys *= _ODD[1]
    keys ^= keys >> 29 & 0x7FFFFFFFF
    return keys


def salts(count: int, device: torch.device, family: int = 0) -> Tensor:
    """`count` fixed, unrelated odd keys."""
    return mix(torch.arange(1, count + 1, device=device) + (family << 32)) | 1


def float_keys(values: Tensor) -> Tensor:
    """A key for each float64, equal for values that agree to about 12 digits."""
    return ((values + 0.0).view(torch.int64) + (1 << 11)) >> 12  # adding 0.0 turns -0.0 into 0.0


def row_keys(values: Tensor) -> Tensor:
    """One key for each vector `values [..., S]`. Trailing zeros don't change it."""
    return mix(float_keys(values) * salts(values.shape[-1], values.device)).sum(-1)


def uniforms(keys: Tensor) -> Tensor:
    """A number in (0, 1) for each scrambled key."""
    return ((keys >> 12).double() + 0.5) * 2.0**-52 + 0.5
