"""Looking for a first solution, when an expansion is worth its chance of leading to any solution at all."""

import math
from collections import Counter
from heapq import heapify, heappop, heappush

from ...core.best_first import priority
from .explored import Explored

STALL_REVIEW = 24  # expansions without progress between looks at the graph's shape


def scout(graph: Explored, weight: float, *, yield_on_trees: bool) -> None:
    """Expand until there is a solution, or nothing is left to expand or to spend.

    While h keeps reaching new lows, the lowest h is the best bet. A stall shows that h is wrong here, and
    its error is shared by neighbours, so filling in the depression teaches little. The error changes where
    the graph lacks moves that h counts on, so the search then follows the states with missing successors,
    in order of g + `weight`·h. The lowest h keeps √n of a stall's n expansions.

    Args:
        yield_on_trees: Return early if a stall shows that the graph branches like a tree. No neighbours
            are shared there, and a beam does better.
    """
    g, h, edges = graph.g, graph.h, graph.edges
    nearest = [(h[node], node) for node in graph.frontier()]
    heapify(nearest)
    rim: list[tuple[float, int]] = []
    contacts: Counter[int] = Counter()
    record, widest, stalled, greedy = math.inf, 0, 0, 0
    known = (len(g), len(graph.heads))
    while graph.goal < 0 and len(graph.order) < graph.allowance:
        for queue in (nearest, rim):
            while queue and edges[queue[0][1]] is not None:
                heappop(queue)
        if not nearest:
            return
        lowest, node = nearest[0]
        if lowest < record:
            record, stalled, greedy, known = lowest, 0, 0, (len(g), len(graph.heads))
        else:
            stalled += 1
            if yield_on_trees and stalled % STALL_REVIEW == 0 and _branches(graph, stalled, *known):
                return
            if rim and (greedy + 1) ** 2 > stalled:
                node = rim[0][1]
            else:
                greedy += 1
        first_new = len(g)
        graph.expand(node)
        for head in range(first_new, len(g)):
            if h[head] < math.inf:
                heappush(nearest, (h[head], head))
        degree = len(edges[node] or ())
        widest = max(widest, degree)
        if 1 < degree < widest:
            for head in _along_rim(graph, node, contacts):
                heappush(rim, (priority(g[head], h[head], weight), head))


def _along_rim(graph: Explored, node: int, contacts: Counter[int]) -> list[int]:
    """The successors likeliest to lack moves too: the closest that other such states have touched least."""
    heads, costs = graph.out_of(node)
    shortest = min(costs)
    if costs.count(shortest) == 1:  # where moves aren't regular, a low degree doesn't mean a missing move
        return []
    closest = []
    for head, cost in zip(heads, costs, strict=True):
        if graph.edges[head] is None and graph.h[head] < math.inf:
            contacts[head] += 1
            if cost == shortest:
                closest.append(head)
    fewest = min((contacts[head] for head in closest), default=0)
    return [head for head in closest if contacts[head] == fewest]


def _branches(graph: Explored, expansions: int, states_before: int, edges_before: int) -> bool:
    """Whether the last expansions multiplied the frontier and, steps back aside, seldom met a state twice."""
    new = len(graph.g) - states_before
    repeats = len(graph.heads) - edges_before - new - expansions
    return new > 1.3 * expansions and repeats < 0.2 * new
