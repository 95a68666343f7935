"""The formulas behind best-first search, shared by the policies and by `search.graph`."""

import math
from collections.abc import Sequence


def priority(g: float, h: float, weight: float) -> float:
    """g + w·h, lowest first: A* at weight 1, weighted A* above it, and greedy best-first at infinity."""
    return h if weight == math.inf else g + weight * h


def resolving_value(incumbent: float, estimate: float, residuals: Sequence[float] = (0.0,)) -> float:
    """E[(U − F)₊]: the myopic VOC of a computation that finds the best solution through a node.

    That solution costs F = `estimate` plus one of the equally likely `residuals`, and the incumbent costs U.
    If all nodes share the residuals and `estimate` is their `priority`, the value falls as it rises.
    """
    return sum(max(0.0, incumbent - estimate - residual) for residual in residuals) / len(residuals)
