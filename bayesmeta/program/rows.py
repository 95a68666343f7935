"""Many worlds' values as rows of a matrix, and which rows are the same."""

from typing import Any

import torch

from ..core.internals import tree_leaves


def distinct_rows(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The distinct rows of `[N, width]` in lexicographic order, and the position of each row among them."""
    groups = torch.zeros(len(rows), dtype=torch.long, device=rows.device)
    for number, column in enumerate(rows.unbind(1)):  # many times quicker than unique(dim=0)
        values, codes = column.unique(return_inverse=True)
        groups = (groups * len(values) + codes).unique(return_inverse=True)[1] if number else codes
    return rows[firsts(groups)], groups


def firsts(groups: torch.Tensor) -> torch.Tensor:
    """Where each of 0, 1, 2, ... first stands in `groups [N]`, such as the inverse that `unique` returns."""
    positions, count = torch.arange(len(groups), device=groups.device), int(groups.max()) + 1 if len(groups) else 0
    return groups.new_zeros(count).scatter_reduce(0, groups, positions, "amin", include_self=False)


def columns(values: Any) -> torch.Tensor:
    """A pytree of tensors with a leading dimension N, as one float64 matrix `[N, width]`."""
    return torch.cat([leaf.reshape(len(leaf), -1).double() for leaf in tree_leaves(values)], 1)


def rounded(values: torch.Tensor) -> torch.Tensor:
    """`values [N, ...]` to 13 significant digits and 13 decimals, so that 0.1 + 0.2 and 0.3 count as one.

    A column in tiny units keeps 9 digits of its largest value. One that holds only what cancellation left, such as
    0.1 + 0.2 - 0.3, shows it by having few bits, and is zero.
    """
    digits = 12 - values.abs().log10().floor()
    decimals = (digits.nan_to_num(0, 300).amin(0) - 4).clamp(13, 300)
    residue = (values.bfloat16() == values).all(0) & (decimals < 27)
    scale = 10 ** digits.clamp_min(0).minimum(decimals.masked_fill(residue, 13))
    return (values * scale).round() / scale + 0.0
