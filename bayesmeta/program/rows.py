"""Many worlds' values as rows of a matrix, and which rows are the same."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def distinct_rows(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The distinct rows of `[N, width]` in lexicographic order, and the position of each row among them."""
    groups = torch.zeros(len(rows), dtype=torch.long, device=rows.device)
    for number, column in enumerate(rows.unbind(1)):  # many times quicker than unique(dim=0)
        values, codes = column.unique(return_inverse=True)
        groups = (groups * len(values) + codes).unique(return_inverse=True)[1] if number else codes
    positions = torch.arange(len(rows), device=rows.device)
    first = groups.new_zeros(int(groups.max()) + 1).scatter_reduce(0, groups, positions, "amin", include_self=False)
    return rows[first], groups


def columns(values: Any) -> torch.Tensor:
    """A pytree of tensors with a leading dimension N, as one float64 matrix `[N, width]`."""
    return torch.cat([leaf.reshape(len(leaf), -1).double() for leaf in tree_leaves(values)], 1)


def rounded(values: torch.Tensor) -> torch.Tensor:
    """`values` to 13 significant digits and 13 decimals, so that 0.1 + 0.2 and 0.3 count as one."""
    scale = 10 ** (12 - values.abs().log10().floor()).clamp(0, 13)
    return (values * scale).round() / scale + 0.0
