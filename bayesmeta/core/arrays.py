"""Small array helpers that several layers share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def stacked(arrays: Sequence[Any], fill: float = 0.0) -> Tensor:
    """Arrays stacked as float64, padded at their ends with `fill`."""
    shapes = {getattr(array, "shape", ()) for array in arrays}
    if len(shapes) == 1:
        return torch.from_numpy(np.array(arrays, dtype=np.float64))
    result = np.full((len(arrays), *np.max(list(shapes), 0)), fill, dtype=np.float64)
    for row, array in enumerate(arrays):
        result[row][tuple(map(slice, array.shape))] = array
    return torch.from_numpy(result)


def quantile_index(probs: Tensor, uniform: Tensor) -> Tensor:
    """The index at quantile `uniform` in (0, 1) of each row of weights; never one of weight zero."""
    totals = probs.cumsum(-1)
    return (totals < (uniform[..., None] * totals[..., -1:]).to(totals.dtype)).sum(-1)
