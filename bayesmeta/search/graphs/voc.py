"""The VOC rule: which kind of expansion is worth most, given the incumbent and what is left to spend."""

import math

from .beam import DETOUR, beam
from .explored import Explored
from .polish import directness, longest_detour, probe, tighten
from .prior import WeightBelief
from .scout import scout
from .sweep import sweep

RIM_WEIGHT = 2.7  # times the prior's median: a first solution matters more than its cost
MISLEADING = 0.55  # with less `directness` than this, h is a worse guide than the incumbent
LONG_DETOUR = 100  # steps; a sweep would fill the depression that such a detour goes round
# The incumbent's cost over h overstates the weight, and a paced sweep can afford to doubt h, so the sweep's
# weight goes only this far from 1 towards that ratio.
WEIGHT_SHARE = 0.3
SWEEP_SHARE = 0.92  # the rest tightens what the sweep found
# Polishing goes on while its rate of saving, kept up over all the expansions allowed, is this share of U.
PROBE_RATE, TIGHTEN_RATE = 0.7, 0.02
TRIAL_RATIO = 16  # a beam is tried first with this much less, in case the instance is easy
LEAST_TRIAL = 2000
FIRST_BEAM_SHARE = 0.25  # of the expected path cost, the most that a priced search stakes on its first beam


def spend_budget(graph: Explored, belief: WeightBelief, admissible: bool) -> None:
    """Make the best of all the expansions allowed."""
    if _branches_before_solving(graph, belief):
        allotments = [graph.allowance]
        while allotments[-1] >= TRIAL_RATIO * LEAST_TRIAL:
            allotments.append(allotments[-1] // TRIAL_RATIO)
        for until in reversed(allotments):
            beam(graph, belief, until)
        scout(graph, RIM_WEIGHT * belief.median, yield_on_trees=False)
    if graph.goal >= 0:
        _improve(graph, graph.allowance)
        if not admissible:  # h may have ruled out the best path
            sweep(graph, 1.0, graph.allowance, trust=False)


def spend_while_it_pays(graph: Explored, belief: WeightBelief, price: float) -> None:
    """Find a solution, then improve it in passes of doubling size while one is expected to repay its price.

    A pass is expected to close a share of the gap between the incumbent and the optimum. The gap comes from
    the belief about the weight, and the share from the passes so far.
    """
    branching = _branches_before_solving(graph, belief)
    if branching:
        worth = FIRST_BEAM_SHARE * belief.median * graph.h[0] / price
        beam(graph, belief, graph.spent + int(min(LEAST_TRIAL, worth)))
        scout(graph, RIM_WEIGHT * belief.median, yield_on_trees=False)
    if graph.goal < 0:
        return
    size, share = graph.spent if branching else math.ceil(DETOUR * len(graph.path())), 0.5
    while graph.spent < graph.allowance and (low := graph.lower_bound()) < graph.incumbent:
        cost, spent, gap = graph.incumbent, graph.spent, belief.expected_gap(graph.h[0], low, graph.incumbent)
        until = min(spent + size, graph.allowance)
        if share * gap <= price * (until - spent):
            return
        if branching:
            beam(graph, belief, until)
        if graph.spent == spent:
            _improve(graph, until)
        graph.settle()
        size, share = 2 * size, (share + min(1.0, (cost - graph.incumbent) / gap)) / 2


def _branches_before_solving(graph: Explored, belief: WeightBelief) -> bool:
    scout(graph, RIM_WEIGHT * belief.median, yield_on_trees=True)
    return graph.goal < 0 and graph.spent < graph.allowance and bool(graph.frontier())


def _improve(graph: Explored, until: int) -> None:
    """Spend up to `until` on bettering the incumbent; less only if no node can."""
    if graph.spent >= until or not graph.frontier():
        return
    misleading = directness(graph) < MISLEADING
    if misleading or (graph.h[0] and longest_detour(graph) > LONG_DETOUR):
        probe(graph, until, PROBE_RATE * graph.incumbent / until)
    if misleading:
        tighten(graph, until, TIGHTEN_RATE * graph.incumbent / until, rounds=12)
    sweep(graph, _weight(graph), graph.spent + int(SWEEP_SHARE * (until - graph.spent)), paced=True)
    tighten(graph, until, TIGHTEN_RATE * graph.incumbent / until, rounds=3)
    sweep(graph, _weight(graph), until, paced=True)


def _weight(graph: Explored) -> float:
    return 1 + WEIGHT_SHARE * max(0.0, graph.incumbent / graph.h[0] - 1) if graph.h[0] else 1.0
