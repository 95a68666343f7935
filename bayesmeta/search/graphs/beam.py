"""A beam whose width follows the remaining budget, for graphs that branch like trees."""

import math

from ...core.best_first import priority
from .explored import SHRINK, Explored
from .prior import WeightBelief

# The heuristic's error near a node is forecast from how h moved over its siblings and its ancestors.
PERSISTENCE = 0.45  # the share of a parent's forecast that its children inherit
HORIZON = 2.7  # the number of steps for which a drift in h is expected to last
PRIOR_MOVES = 3  # a drift is shrunk towards 0 as if this many level moves had been seen too
OWN_MOVE = 0.4  # how much more a node's own move counts than a sibling's
# A beam's path is longer than the best one, and its last steps, where h is least reliable, come slowly.
DETOUR = 1.5
ENDGAME = 0.2
NARROWEST = 4  # below this, backtracking greedily is likelier to reach a goal


def beam(graph: Explored, belief: WeightBelief, until: int) -> None:
    """Descend from the start one depth at a time, aiming to reach a goal as `until` expansions are spent.

    Nodes at one depth are equally far from spending the budget, so their values rank as their expected
    solution costs do. The remaining expansions are shared evenly among the depths expected to remain.
    """
    h, edges, before = graph.h, graph.edges, graph.incumbent
    reached = {0: 0.0}
    layer = [(0.0, 0, 0.0, 0.0)]  # expected solution cost, node, g, forecast error
    depth, weight = 0, belief.median
    while graph.incumbent >= before * SHRINK:
        depth += 1
        candidates = []
        for _, node, g, inherited in layer:
            if edges[node] is None:
                if len(graph.order) >= min(until, graph.allowance):
                    return
                graph.expand(node)
            moves = []
            for head, cost in zip(*graph.out_of(node), strict=True):
                if g + cost < reached.get(head, math.inf) * SHRINK and g + cost + h[head] < before * SHRINK:
                    reached[head] = g + cost
                    moves.append((head, g + cost, h[head] - h[node]))
            drift = sum([move[2] for move in moves])
            for head, head_g, change in moves:
                error = HORIZON * (drift + OWN_MOVE * change) / (len(moves) + PRIOR_MOVES)
                error += PERSISTENCE * inherited
                candidates.append((priority(head_g, h[head] + error, weight), head, head_g, error))
        candidates = sorted(entry for entry in candidates if entry[2] == reached[entry[1]])
        if not candidates or any(entry[1] in graph.goals for entry in candidates):
            return
        _, leader, g, _ = candidates[0]
        pace = belief.after_progress(g / DETOUR, h[0] - h[leader], h[0])
        cost_left = min(DETOUR * pace * (h[leader] + ENDGAME * h[0]), before - g)
        depths_left = max(1.0, depth * cost_left / g) if g else 1.0
        width = int((until - len(graph.order)) / depths_left)
        if width < NARROWEST:
            return
        layer = candidates[:width]
