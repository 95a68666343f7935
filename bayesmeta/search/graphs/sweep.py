"""The best-first loop that all the classical rules are, and that the VOC rule paces to its budget."""

from heapq import heapify, heappop, heappush

from ...core.best_first import priority, repays
from .explored import SHRINK, Explored

# Equal priorities differ by rounding. This lean on h outweighs it, so ties go to the node nearer a goal.
TIE_BREAK = 1 + 1e-10
# A sweep may reopen one node an expansion, and this many more. The rest wait for one pass of Dijkstra's
# algorithm, because reopening in order of priority can take exponential time.
SPARE_REOPENINGS = 50
SETTLE_GROWTH = 1.25


def sweep(
    graph: Explored, weight: float, until: int, *, paced: bool = False, price: float = 0.0, trust: bool = True
) -> None:
    """Expand in order of g + `weight`·h until `until` expansions are spent or no node can improve.

    Args:
        paced: Pass over nodes whose g is behind a line, which moves from 0 to the incumbent's cost as the
            expansions are spent. Every stretch of the path then gets its share of them.
        price: Pass over nodes at which that estimate promises to save no more than this.
        trust: Whether g + h above the incumbent's cost rules a node out, or only g does.
    """
    line = _Line(graph, until) if paced else None
    while graph.spent < min(until, graph.allowance):
        before = graph.spent
        _drain(graph, weight * TIE_BREAK, until, line, price, trust)
        if graph.spent == before or not (paced or graph.stale):
            return


class _Line:
    """The g below which a paced sweep has moved on."""

    def __init__(self, graph: Explored, until: int) -> None:
        self.graph, self.until, self.position, self.speed = graph, until, 0.0, 1.0

    def advance(self) -> float:
        left = self.until - len(self.graph.order) + 1
        self.position += self.speed * max(0.0, self.graph.incumbent - self.position) / left
        return self.position

    def restart(self) -> None:
        # A sweep that ran out of nodes went too fast. Slowing also bounds the number of restarts.
        self.position, self.speed = 0.0, self.speed * 0.8


def _drain(graph: Explored, weight: float, until: int, line: _Line | None, price: float, trust: bool) -> None:
    """Work through one queue of the frontier, until it is empty or too many reopenings are waiting."""
    g, h, edges, stale, order = graph.g, graph.h, graph.edges, graph.stale, graph.order
    queue = [(priority(g[node], h[node], weight), node) for node in graph.frontier(trust)]
    heapify(queue)
    behind, credit = line.position if line else 0.0, SPARE_REOPENINGS
    if line and all(g[node] < behind for _, node in queue):
        line.restart()
        behind = 0.0
    settle_at = len(order) * SETTLE_GROWTH + SPARE_REOPENINGS
    expand, bound = graph.expand, graph.incumbent * SHRINK
    while queue:
        node = heappop(queue)[1]
        fresh = edges[node] is None
        if not (fresh or node in stale) or g[node] < behind or g[node] + (h[node] if trust else 0.0) >= bound:
            continue
        if fresh:
            if len(order) >= until or len(order) >= graph.allowance:
                return
            if price and not repays(graph.incumbent, g[node], h[node], weight, price):
                continue
            improved = expand(node)
            credit += 1
            if line:
                behind = line.advance()
        elif credit:
            improved = graph.reopen(node)
            credit -= 1
        elif len(order) >= settle_at:
            return
        else:
            continue
        bound = graph.incumbent * SHRINK
        for head in improved:
            heappush(queue, (priority(g[head], h[head], weight), head))
