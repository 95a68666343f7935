"""Improving the incumbent where it stands, using its own costs in place of the heuristic."""

from collections.abc import Callable
from itertools import accumulate, groupby, pairwise

import numpy as np

from .explored import Explored

PROBE_REACH = 3  # the longest probe, in spacings
PROBE_SPACINGS = (64, 32, 16, 8, 4)
TRIAL_SPACING = 16  # coarser rounds are too few probes to judge probing by


def directness(graph: Explored) -> float:
    """The net fall of h along the incumbent, as a share of all its rises and falls."""
    heights = [graph.h[node] for node in graph.path()]
    variation = sum(abs(later - earlier) for earlier, later in pairwise(heights))
    return heights[0] / variation if variation else 1.0


def longest_detour(graph: Explored) -> int:
    """The most steps that the incumbent takes between one new low of h and the next."""
    heights = [graph.h[node] for node in graph.path()]
    return max(len(list(steps)) for _, steps in groupby(accumulate(heights, min)))


def probe(graph: Explored, until: int, worth: float) -> None:
    """Send thin lines off the incumbent, which cut a detour wherever they meet known states.

    Probes from nearby states find the same shortcut, so they start far apart and close in while each
    expansion saves more than `worth`.
    """
    for spacing in PROBE_SPACINGS:
        if not _round_pays(graph, _probe_round, until, spacing, worth) and spacing <= TRIAL_SPACING:
            return


def tighten(graph: Explored, until: int, worth: float, rounds: int) -> None:
    """Expand the states beside the best known paths, in rounds, while each saves more than `worth`.

    A frontier node's cost to go is estimated by its distance to the goal over the known edges.
    """
    for _ in range(rounds):
        if not _round_pays(graph, _tighten_round, until, 1, worth):
            return


def _round_pays(
    graph: Explored, run: Callable[[Explored, int, int], None], until: int, reach: int, worth: float
) -> bool:
    if graph.spent >= min(until, graph.allowance):
        return False
    graph.settle()
    cost, spent = graph.incumbent, graph.spent
    run(graph, until, reach)
    graph.settle()
    return graph.spent > spent and cost - graph.incumbent >= worth * (graph.spent - spent)


def _probe_round(graph: Explored, until: int, spacing: int) -> None:
    since, side = spacing // 2, 1
    for node, following in pairwise(graph.path()):
        since += 1
        if since >= spacing:
            # A probe that moved through h as the path does would only run beside it.
            spent, direction = graph.spent, -1 if graph.h[following] < graph.h[node] else 1
            _probe_from(graph, node, direction, side, min(until, spent + PROBE_REACH * spacing))
            if graph.spent > spent:
                since, side = 0, -side


def _probe_from(graph: Explored, node: int, direction: int, side: int, until: int) -> None:
    """Go steeply down h (`direction` 1) or up it (-1) through new states, until moves run short.

    Ties go to the first successor (`side` 1) or the last (-1), so that probes can leave on both sides.
    """
    g, h, spent = graph.g, graph.h, graph.spent
    heads = graph.out_of(node)[0]
    while graph.spent < min(until, graph.allowance):
        useful = [head for head in heads if graph.edges[head] is None and g[head] + h[head] < graph.incumbent]
        if not useful:
            return
        step, first_new = min(useful[::side], key=lambda head: direction * h[head]), len(g)
        if graph.spent == spent:  # beside a wall, only the other way may be open
            direction = 1 if h[step] < h[node] else -1
        graph.expand(step)
        if graph.spent > spent + 1 and len(graph.edges[step] or ()) < len(graph.edges[node] or ()):
            return
        node, heads = step, list(range(first_new, len(g)))


def _tighten_round(graph: Explored, until: int, steps: int) -> None:
    nodes = np.array(graph.frontier(), dtype=int)
    through = (np.array(graph.g) + graph.distances_to_goal())[nodes]
    near = through <= graph.incumbent * (1 + steps / len(graph.path()))
    for node in nodes[near][np.argsort(through[near], kind="stable")].tolist():
        if graph.spent >= min(until, graph.allowance):
            return
        graph.expand(node)
