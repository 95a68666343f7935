"""The formulas behind best-first search, shared by the policies and by `search.graph`."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Frontier(NamedTuple):
    """Each open node's `(g, h)`, and the incumbent's cost, which is infinite if there is none."""

    nodes: dict[Hashable, tuple[float, float]]
    incumbent: float


def priority(g: float, h: float, weight: float) -> float:
    """g + w·h, lowest first: A* at weight 1, weighted A* above it, and greedy best-first at infinity."""
    return h if weight == math.inf else g + weight * h


def resolving_value(incumbent: float, estimate: float, residuals: Sequence[float] = (0.0,)) -> float:
    """E[(U − F)₊]: the myopic VOC of a computation that finds the best solution through a node.

    That solution costs F = `estimate` plus one of the equally likely `residuals`, and the incumbent costs U.
    If all nodes share the residuals and `estimate` is their `priority`, the value falls as it rises.
    """
    return sum(max(0.0, incumbent - estimate - residual) for residual in residuals) / len(residuals)


def repays(incumbent: float, g: float, h: float, weight: float, price: float) -> bool:
    """Whether a node promises to save more than `price`, taking g + w·h for its solution's exact cost."""
    if incumbent == math.inf:
        return True
    return weight < math.inf and resolving_value(incumbent, priority(g, h, weight)) > price
