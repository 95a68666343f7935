"""A picture of where searches of a grid spent their expansions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core.arguments import brief, instance
from ...core.errors import ArgumentError
from ...core.plotting import COLOURS
from .domains import Grid
from .search import GraphResult

PANEL_INCHES = 4.2


def plot_effort(grid: Grid, results: GraphResult | Mapping[str, GraphResult]) -> Any:
    """Draw a panel for each result: the map, the expanded cells coloured by when, and the path.

    Args:
        grid: The grid that was searched.
        results: A result of `graph`, or a dict of them by title.

    Returns:
        The Matplotlib figure.

    Example:
        >>> grid = bm.search.Grid([[1, 1], [1, 1]])
        >>> figure = bm.search.plot_effort(grid, bm.search.graph(*grid.task((0, 0), (1, 1)), bm.Budget(9)))
    """
    import matplotlib.pyplot as plt

    instance("grid", grid, Grid)
    named = {type(results.rule).__name__: results} if isinstance(results, GraphResult) else results
    if not isinstance(named, Mapping) or not named:
        raise ArgumentError(f"results must be a result, or a dict of them by name, not {brief(results)}.")
    timings = [_timing(grid, name, result) for name, result in named.items()]
    columns = math.ceil(math.sqrt(len(named))) if len(named) > 3 else len(named)
    rows, shape = math.ceil(len(named) / columns), min(max(grid.height / grid.width, 0.4), 2)
    size = (columns * PANEL_INCHES + 1, rows * (PANEL_INCHES * shape + 0.6))
    figure, panels = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)
    for ax in panels.flat[len(named) :]:
        ax.set_axis_off()
    for ax, (name, result), timing in zip(panels.flat, named.items(), timings, strict=False):
        effort = _panel(ax, grid, str(name), result, timing)
    figure.colorbar(effort, ax=panels, shrink=0.6, label="when expanded, as a share of the search")
    return figure


def _timing(grid: Grid, name: str, result: GraphResult) -> np.ndarray:
    instance(f"results[{name!r}]", result, GraphResult)
    timing = np.full(grid.costs.shape, math.nan)
    try:
        for step, (x, y) in enumerate(result.expanded, 1):
            timing[y, x] = step / result.cost
    except (TypeError, ValueError, IndexError):
        raise ArgumentError(f"The states of {name!r} are not (x, y) cells of {grid}.") from None
    return timing


def _panel(ax: Any, grid: Grid, name: str, result: GraphResult, timing: np.ndarray) -> Any:
    blocked = np.isinf(grid.costs)
    costs = np.where(blocked, grid.costs.min(), grid.costs)
    shade = 0.5 * (costs - costs.min()) / (np.ptp(costs) or 1.0)
    ax.imshow(np.where(blocked, 0.85, shade), cmap="Greys", vmin=0, vmax=1)
    effort = ax.imshow(timing, cmap="winter", vmin=0, vmax=1, alpha=0.8, interpolation_stage="rgba")
    if result.path:
        ax.plot(*zip(*result.path, strict=True), color=COLOURS[3], linewidth=1.5)
        ax.plot(*result.path[-1], "*", color=COLOURS[6], markeredgecolor="black", markersize=14)
    for start in (result.path or result.expanded)[:1]:
        ax.plot(*start, "o", color=COLOURS[6], markeredgecolor="black", markersize=8)
    found = f"path cost {result.path_cost:,.6g}" if result.path else "no path"
    proof = ", certified" if result.certified else ""
    ax.set_title(f"{name}\n{result.cost:,} expansions, {found}{proof}", fontsize=10, parse_math=False)
    ax.set(xticks=[], yticks=[])
    return effort
