"""Two ready domains: grids with terrain costs, and sliding-tile puzzles."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ...core.arguments import brief
from ...core.errors import ArgumentError, LimitError
from .explored import Successors

Cell = tuple[int, int]
Tiles = tuple[int, ...]

DIAGONAL = math.sqrt(2)
MAX_TILES = 1024


class Task(NamedTuple):
    """The first four arguments of `graph`: call `graph(*task, objective, admissible=True)`.

    Attributes:
        start, successors, is_goal, heuristic: As in `graph`.

    Example:
        >>> task = bm.search.Task(0, lambda n: [(n + 1, 1)], lambda n: n == 2, lambda n: 2 - n)
        >>> bm.search.graph(*task, bm.Budget(9)).path
        [0, 1, 2]
    """

    start: Any
    successors: Successors
    is_goal: Callable[[Any], bool]
    heuristic: Callable[[Any], float]


class Grid:
    """An 8-connected grid whose states are `(x, y)`, with x the column and (0, 0) at the top left.

    A move costs its length, 1 or √2, times the mean cost of its two cells. It may not cut a corner.

    Args:
        costs: Rows of positive cell costs, with infinity where a cell is blocked.

    Example:
        >>> grid = bm.search.Grid([[1, 1], [torch.inf, 1]])
        >>> bm.search.graph(*grid.task((0, 0), (1, 1)), bm.Budget(9)).path
        [(0, 0), (1, 0), (1, 1)]
    """

    def __init__(self, costs: Any) -> None:
        try:
            table = np.array(costs)
        except ValueError:
            table = np.array(None)
        if table.ndim != 2 or table.size == 0 or table.dtype.kind not in "iuf":
            raise ArgumentError(
                f"costs must be rows of numbers of equal length, not {brief(costs)}. For a mask of blocked "
                "cells, pass numpy.where(blocked, numpy.inf, 1)."
            )
        self.costs = table.astype(float)
        if not (self.costs > 0).all():
            y, x = np.argwhere(~(self.costs > 0))[0]
            raise ArgumentError(f"Cell ({x}, {y}) costs {table[y, x]}. Use a cost above 0, or inf to block it.")
        self.costs.flags.writeable = False
        self.height, self.width = table.shape
        # A blocked border saves checking the bounds; halves add up to a move's mean cost.
        self._halves = np.pad(self.costs / 2, 1, constant_values=math.inf).tolist()

    def successors(self, cell: Cell) -> list[tuple[Cell, float]]:
        """The cells one move away, each with the move's cost."""
        x, y = cell
        rows, inf = self._halves, math.inf
        row = rows[y + 1]
        here = row[x + 1]
        sideways = [step for step in (x - 1, x + 1) if row[step + 1] < inf]
        moves = [((step, y), here + row[step + 1]) for step in sideways]
        for to_y in (y - 1, y + 1):
            other = rows[to_y + 1]
            if other[x + 1] < inf:
                moves.append(((x, to_y), here + other[x + 1]))
                for to_x in sideways:
                    if other[to_x + 1] < inf:
                        moves.append(((to_x, to_y), DIAGONAL * (here + other[to_x + 1])))
        return moves

    def task(self, start: Cell, goal: Cell) -> Task:
        """Getting from `start` to `goal`, guided by the octile distance at the cheapest cell's cost.

        Args:
            start, goal: Open cells, as `(x, y)`.

        Returns:
            The first four arguments of `graph`.

        Example:
            >>> bm.search.Grid([[1, 1, 1]]).task((0, 0), (2, 0)).heuristic((0, 0))
            2.0
        """
        start, goal = self._open_cell("start", start), self._open_cell("goal", goal)
        (goal_x, goal_y), straight = goal, float(self.costs.min())
        extra = straight * (DIAGONAL - 1)

        def octile(cell: Cell) -> float:
            across, down = abs(cell[0] - goal_x), abs(cell[1] - goal_y)
            return straight * across + extra * down if across > down else straight * down + extra * across

        return Task(start, self.successors, lambda cell: cell == goal, octile)

    def _open_cell(self, name: str, cell: Any) -> Cell:
        try:
            x, y = map(operator.index, cell)
        except (TypeError, ValueError):
            raise ArgumentError(f"{name} must be a pair of whole numbers (x, y), not {brief(cell)}.") from None
        if not (0 <= x < self.width and 0 <= y < self.height):
            raise ArgumentError(f"{name} ({x}, {y}) is off the map, {self.width} wide and {self.height} high.")
        if self.costs[y, x] == math.inf:
            raise ArgumentError(f"{name} ({x}, {y}) is a blocked cell. x is the column and y the row.")
        return x, y

    def __repr__(self) -> str:
        return f"Grid(width={self.width}, height={self.height})"


def sliding_tiles(tiles: Iterable[int], goal: Iterable[int] | None = None) -> Task:
    """A square sliding-tile puzzle, in which each move costs 1, guided by the Manhattan distance.

    Args:
        tiles: The tiles row by row, with 0 for the blank. States are tuples of this form.
        goal: The arrangement to reach; 0, 1, 2, … by default.

    Returns:
        The first four arguments of `graph`.

    Example:
        >>> bm.search.graph(*bm.search.sliding_tiles([1, 0, 2, 3]), bm.Budget(9)).path
        [(1, 0, 2, 3), (0, 1, 2, 3)]
    """
    start = _arrangement("tiles", tiles)
    end = tuple(range(len(start))) if goal is None else _arrangement("goal", goal)
    if len(end) != len(start):
        raise ArgumentError(f"tiles has {len(start)} squares but goal has {len(end)}.")
    side, home = math.isqrt(len(start)), {tile: square for square, tile in enumerate(end)}
    apart = lambda a, b: abs(a // side - b // side) + abs(a % side - b % side)
    squares = range(len(start))
    # A move swaps two squares and takes the blank one step, so those two parities stay equal.
    inversions = sum(home[start[a]] > home[start[b]] for b in squares for a in range(b))
    if (inversions + apart(start.index(0), home[0])) % 2:
        raise ArgumentError(f"No moves lead from {brief(start)} to {brief(end)}: two tiles are swapped.")
    beside = [[other for other in squares if apart(square, other) == 1] for square in squares]
    distances = [[apart(square, home[tile]) if tile else 0 for tile in squares] for square in squares]

    def successors(state: Tiles) -> list[tuple[Tiles, float]]:
        blank, moves = state.index(0), []
        for square in beside[blank]:
            board = list(state)
            board[blank], board[square] = board[square], 0
            moves.append((tuple(board), 1.0))
        return moves

    return Task(start, successors, lambda s: s == end, lambda s: sum(map(operator.getitem, distances, s)))


def _arrangement(name: str, tiles: Any) -> Tiles:
    try:
        board = tuple(map(operator.index, tiles))
    except TypeError:
        raise ArgumentError(f"{name} must be a flat list of whole numbers, not {brief(tiles)}.") from None
    if len(board) > MAX_TILES:
        raise LimitError(f"{name} has {len(board):,} squares, past the limit of {MAX_TILES:,}.")
    if len(board) < 4 or math.isqrt(len(board)) ** 2 != len(board) or sorted(board) != [*range(len(board))]:
        raise ArgumentError(f"{name} must hold each of 0 … n² − 1 once, for a side n ≥ 2, not {brief(board)}.")
    return board
