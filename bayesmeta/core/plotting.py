"""The look that every plot shares. Matplotlib is imported on use."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#F0E442", "#000000")


def axes(ax: Any = None, size: tuple[float, float] = (6.4, 4.0)) -> Any:
    """`ax`, or new axes of `size` inches."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=size, layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def interval_plot(
    names: Sequence[Any],
    values: Sequence[float],
    errors: Sequence[float],
    best: Any,
    labels: tuple[str, str],
    ax: Any = None,
    uppers: Mapping[int, float] | None = None,
) -> Any:
    """One row a name, with bars of two standard errors, the row of `best` marked, and any rows' `uppers`."""
    ax = axes(ax, (6.4, 1.6 + 0.28 * len(names)))
    for row, (name, value, error) in enumerate(zip(names, values, errors, strict=True)):
        colour, marker = (COLOURS[3], "D") if name == best else (COLOURS[0], "o")
        if math.isfinite(value):
            ax.errorbar(value, row, xerr=2 * error or None, fmt=marker, color=colour, capsize=3)
        else:  # such as the cost of a certificate that was never reached
            side = {"x": 0.98, "ha": "right"} if value > 0 else {"x": 0.02, "ha": "left"}
            ax.text(y=row, s=f"{value:g}", va="center", transform=ax.get_yaxis_transform(), **side)
    if bounds := {row: upper for row, upper in (uppers or {}).items() if math.isfinite(upper - values[row])}:
        ax.hlines(list(bounds), [values[row] for row in bounds], list(bounds.values()), "grey", "dotted", zorder=1)
        ax.scatter(list(bounds.values()), list(bounds), marker="<", color="grey")
    ax.set_yticks(range(len(names)), [str(name) for name in names], parse_math=False)
    ax.set_ylim(max(len(names), 1) - 0.5, -0.5)
    key = ["diamond: best"] * (best in names) + ["bars: two standard errors"] * any(errors)
    key += ["triangle: upper bound"] * bool(bounds)
    ax.set_xlabel(f"{labels[0]}\n({'; '.join(key)})" if key else labels[0])
    ax.set_ylabel(labels[1])
    ax.grid(axis="x", alpha=0.3)
    return ax
