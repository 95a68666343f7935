"""Readers for the map and scenario files of the MovingAI pathfinding benchmarks."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...core.arguments import brief
from ...core.errors import ArgumentError
from .domains import Cell, Grid

# Ground and swamp are open. Walls, trees and water, which can't be entered from land, are blocked.
TERRAIN = {".": 1.0, "G": 1.0, "S": 1.0, "@": math.inf, "O": math.inf, "T": math.inf, "W": math.inf}
SCENARIO_ROW = re.compile(r"(\d+)\s+(\S.*?)" + 6 * r"\s+(\d+)" + r"\s+(\d+\.?\d*(?:[eE][-+]?\d+)?)")


@dataclass(frozen=True)
class Scenario:
    """One row of a scenario file.

    Attributes:
        bucket: The group of tasks of similar length that it belongs to.
        map, width, height: The map file's name, and its size.
        start, goal: Cells, as `(x, y)`.
        optimal_length: The cheapest path's cost, rounded as published.

    Example:
        >>> bm.search.Scenario(0, "tiny.map", 3, 1, (0, 0), (2, 0), 2.0).goal
        (2, 0)
    """

    bucket: int
    map: str
    width: int
    height: int
    start: Cell
    goal: Cell
    optimal_length: float


def read_map(path: str | os.PathLike[str], terrain: Mapping[str, float] | None = None) -> Grid:
    r"""Read a `.map` file.

    Args:
        path: A file in the MovingAI format.
        terrain: Costs by character, which add to or replace the usual ones; infinity blocks a cell.

    Returns:
        The grid.

    Example:
        >>> _ = Path("tiny.map").write_text("type octile\nheight 1\nwidth 3\nmap\n..@\n")
        >>> bm.search.read_map("tiny.map").costs.tolist()
        [[1.0, 1.0, inf]]
    """
    lines, costs = _lines(path), {**TERRAIN, **(terrain or {})}
    split = next((index for index, (_, text) in enumerate(lines) if text.lower() == "map"), 0)
    header = {text.split()[0].lower(): text.split()[-1].lower() for _, text in lines[:split]}
    if not all(header.get(name, "").isdecimal() for name in ("height", "width")):
        raise ArgumentError(f"{path} must start with the lines 'type octile', 'height H', 'width W' and 'map'.")
    if header.get("type", "octile") != "octile":
        raise ArgumentError(f"{path} has type {header['type']!r}; only 'octile' maps can be read.")
    height, width, rows = int(header["height"]), int(header["width"]), lines[split + 1 :]
    for number, text in rows:
        if unknown := sorted(set(text) - costs.keys()):
            raise ArgumentError(f"{path}, line {number}: unknown terrain {unknown[0]!r}. Give its cost in terrain=.")
        if len(text) != width:
            raise ArgumentError(f"{path}, line {number}: {len(text)} cells, but the width is {width}.")
    if len(rows) != height:
        raise ArgumentError(f"{path} has {len(rows)} rows, but its height is {height}.")
    return Grid([[costs[character] for character in text] for _, text in rows])


def read_scenarios(path: str | os.PathLike[str]) -> list[Scenario]:
    r"""Read a `.scen` file.

    Args:
        path: A file in the MovingAI format.

    Returns:
        Its rows, in order.

    Example:
        >>> _ = Path("tiny.scen").write_text("version 1\n0 tiny.map 3 1 0 0 1 0 1.0\n")
        >>> bm.search.read_scenarios("tiny.scen")[0].goal
        (1, 0)
    """
    lines, scenarios = _lines(path), []
    if not lines:
        raise ArgumentError(f"{path} is empty. A scenario file starts with 'version 1'.")
    for number, text in lines[lines[0][1].lower().startswith("version") :]:
        row = SCENARIO_ROW.fullmatch(" ".join(text.split()))
        # A map's name may hold spaces, but one that ends in a number has swallowed a column too many.
        if row is None or re.search(r" \d+$", row[2]):
            raise ArgumentError(
                f"{path}, line {number}: expected bucket, map, width, height, start x, start y, goal x, "
                f"goal y and optimal length, separated by tabs or spaces, but found {brief(text)}."
            )
        width, height, x, y, goal_x, goal_y = map(int, row.groups()[2:8])
        scenarios.append(Scenario(int(row[1]), row[2], width, height, (x, y), (goal_x, goal_y), float(row[9])))
    return scenarios


def _lines(path: str | os.PathLike[str]) -> list[tuple[int, str]]:
    """The lines that aren't blank, stripped, with their numbers."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    return [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
