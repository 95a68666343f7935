"""Chooses while results are pending, on values averaged over what those results may be."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..core.actions import STOP, WAIT
from ..core.estimates import TIE_TOLERANCE, TIED_WITHIN, Values
from ..core.history import Label
from ..core.objectives import Objective
from ..episodes import pick
from ..inference.batched.base import Lookahead, required
from ..inference.batched.state import State
from ..inference.belief import Belief
from .base_policy import BasePolicy
from .effort import Effort
from .fantasies import Fantasies, deferred, fantasise, fantasy_histories
from .plan import Appraisal, Plan
from .race import margin
from .report import estimates
from .rollouts import on_particles

NO_INFORMATION = 1e-9  # nats
MAX_COSTS_TRIED = 3
HISTORIES = 16  # that are drawn to see what pending results may open or close

Replanner = Callable[[Fantasies, Effort], Plan]


def values_with_pending(
    root: State,
    belief: Belief,
    costs: dict[Label, float],
    objective: Objective,
    planned: Replanner,
    effort: Effort,
    seed: int,
) -> Values:
    """Dynamic VOC by the plans that `planned` makes. `best` is a computation or `WAIT`, short of a proof."""
    if objective.needs_proof and root.certified()[0]:
        return Values({}, "dynamic VOC", costs, objective, STOP)
    if on_particles(root):  # they would lose much of what real results show, so rollouts run those too
        fantasies, (offered, unlocks) = deferred(root, belief), _offered_later(belief, list(costs), seed)
    else:
        fantasies = replace(fantasise(root, belief.pending, seed), deferred=deferred(root, belief))
        states, offered = fantasies.states, _safe(fantasies, list(costs))
        unlocks = not states.mdp.static and bool((states.open.sum(-1) > (states.slots(list(costs)) >= 0).sum(-1)).any())
    if not offered:
        return Values({}, "dynamic VOC", costs, objective, WAIT)
    may_wait = objective.price or unlocks  # otherwise the budget has no other use
    appraisal = planned(fantasies, effort.share((0.85 if fantasies.pending else 0.7) if may_wait else 1)).appraisal()
    fantasies = appraisal.fantasies if appraisal.fantasies.pending else fantasies
    found = estimates(appraisal, {c: costs[c] for c in offered}, root, objective, seed)
    ranked = _ranked(appraisal, fantasies, offered, belief.pending, objective)
    # Each check tabulates a kernel, so they are made only as needed.
    useful = (c for c in ranked if not (fantasies.pending and _barren(fantasies.states, c, belief.pending)))
    if may_wait:
        choice = _not_worth_waiting(appraisal, ((c, costs[c]) for c in useful), objective, planned, effort)
    else:
        choice = next(useful, WAIT)
    return Values(found, "dynamic VOC", costs, objective, choice)


def _offered_later(belief: Belief, computations: list[Label], seed: int) -> tuple[list[Label], bool]:
    """Those that no pending result would close, and whether one may unlock another."""
    problem, now = belief.problem, set(belief.problem.available(belief.history))
    if not callable(problem.computations):
        return [c for c in computations if problem.repeat or c not in belief.pending], False
    offers = [set(problem.available(history)) for history in fantasy_histories(belief, HISTORIES, seed)]
    return [c for c in computations if all(c in own for own in offers)], any(own - now for own in offers)


def myopic_with_pending(
    root: State, pending: Sequence[Label], computations: list[Label], objective: Objective, price: float, seed: int
) -> Any:
    """The computation of highest average myopic VOC net of `price`, or `WAIT`."""
    fantasies = fantasise(root, pending, seed)
    states, offered = fantasies.states, _safe(fantasies, computations)
    values = states.myopic() - price * states.actions.costs.clamp_max(1e300)
    appraisal = Appraisal(fantasies, values[..., None], pick(states, values, must_pay=objective.stops_early))
    return next(iter(offered and _ranked(appraisal, fantasies, offered, pending, objective)), WAIT)


def _safe(fantasies: Fantasies, computations: list[Label]) -> list[Label]:
    """Those that no pending result would close."""
    return list(compress(computations, (fantasies.states.slots(computations) >= 0).all(0).tolist()))


def _groups(appraisal: Appraisal, computations: list[Label]) -> Tensor:
    """`[F, C, G]`, the estimates for computations that every fantasy offers."""
    return appraisal.groups.take_along_dim(appraisal.fantasies.states.slots(computations)[..., None], 1)


def _ranked(
    appraisal: Appraisal, fantasies: Fantasies, offered: list[Label], pending: Sequence[Label], objective: Objective
) -> list[Label]:
    """The computations that pay, the best first. Those that show nothing new in the `fantasies` are left out."""
    states, slots = fantasies.states, fantasies.states.slots(offered)
    values, running = _groups(appraisal, offered), Counter(pending)
    means = appraisal.mean(values).mean(-1)
    slack = TIE_TOLERANCE * float(means.nan_to_num(0, 0, 0).abs().max()) + 1e-14
    useful = means > (slack if objective.stops_early else -torch.inf)
    if fantasies.pending:  # the race has allowed for its noise already
        merits = torch.stack([(slots[0] == appraisal.slots).double(), means], -1).tolist()
        return [offered[n] for n in sorted(useful.nonzero()[:, 0].tolist(), key=merits.__getitem__, reverse=True)]
    barren = states.information().gather(1, slots).amax(0) < NO_INFORMATION
    useful &= ~barren | barren.new_tensor([_may_unlock(states, computation, pending) for computation in offered])
    if not useful.any():
        return []
    leader = int(means.masked_fill(~useful, -torch.inf).argmax())
    tied = means >= means[leader] - TIED_WITHIN * appraisal.stderr(values - values[:, leader, None]) - slack
    # The base policy's rates, which have no rollout noise, part the tied; after that, work is spread out.
    rates = fantasies.weights @ BasePolicy.default(objective).rates(states, objective).nan_to_num(0).gather(1, slots)
    rates = (rates / rates.max().clamp_min(1e-300)).round(decimals=6)
    merits = torch.stack([tied.double(), torch.where(tied, rates, means)], -1).tolist()
    places = sorted(useful.nonzero()[:, 0].tolist(), key=lambda n: (*merits[n], -running[offered[n]], -n))
    return [offered[place] for place in reversed(places)]


def _may_unlock(state: State, computation: Label, pending: Sequence[Label]) -> bool:
    """One that shows nothing may still unlock others, but a second run of it beside the first won't."""
    return not state.mdp.static and computation not in pending


def _barren(state: State, computation: Label, pending: Sequence[Label]) -> bool:
    """Whether it would show nothing new after the `pending` results, which aren't in the single `state`."""
    if state.mdp.problem.kernel_reads_history or _may_unlock(state, computation, pending):
        return False
    if computation in pending and not state.mdp.program.kernel(computation, state.mdp.root.history).draws:
        return True  # a result with no noise would only come again
    slots = state.slots([computation])
    if required(state.beliefs, Lookahead).information(state.actions.options.gather(1, slots)) >= NO_INFORMATION:
        return False
    # On particles, rounding hides the information in a weak step, but not its signal.
    return bool(state.normal_approximation().worth.gather(1, slots).isinf())


def _after_waiting(appraisal: Appraisal, objective: Objective) -> Tensor:
    """`[G]`, the value of choosing once the results are in. Half of the groups choose for the rest."""
    if appraisal.waiting is not None:
        return appraisal.waiting
    halves = appraisal.groups.chunk(2, -1)
    picks = (half.mean(-1).argmax(1)[:, None, None] for half in reversed(halves))
    best = torch.cat([half.take_along_dim(n, 1)[:, 0] for half, n in zip(halves, picks, strict=True)], -1)
    stops = appraisal.fantasies.states.stop_values(objective)[:, None]
    return appraisal.mean(torch.where(best.mean(-1, keepdim=True) < stops, stops, best))


def _not_worth_waiting(
    appraisal: Appraisal,
    ranked: Iterable[tuple[Label, float]],
    objective: Objective,
    planned: Replanner,
    effort: Effort,
) -> Any:
    """The first of the `ranked` costs that keeps over half its worth, next to choosing later; or `WAIT`.

    Waiting never loses value, and dynamic VOC alone would start anything, as it counts the good steps that
    follow a useless one. So starting now is compared both with waiting and with throwing the cost away.
    """
    states = appraisal.fantasies.states
    waiting, budget = _after_waiting(appraisal, objective), float(states.budget[0])

    @cache
    def wasting(cost: float) -> float:
        if appraisal.wasting:
            return float(appraisal.wasting()[(states.actions.costs[0] - cost).abs().argmin()])
        poorer, left = appraisal.fantasies.with_budget(max(0.0, budget - cost)), waiting
        if not poorer.states.open.any():
            left = appraisal.mean(poorer.states.stop_values(objective))
        elif math.isfinite(budget) and not effort.expired:
            left = _after_waiting(planned(poorer, effort).appraisal(), objective)
        return float(left.mean()) - objective.price * cost

    for computation, cost in ranked:
        starting = appraisal.mean(_groups(appraisal, [computation]))[0]
        regret = float(margin(waiting - starting, TIED_WITHIN)) - TIE_TOLERANCE * abs(float(waiting.mean()))
        if regret <= 0.499 * objective.price * cost:  # a cost is worth at least its price
            return computation
        if wasting.cache_info().currsize >= MAX_COSTS_TRIED:
            break
        if regret < (float(starting.mean()) - wasting(cost)) * (1 - 1e-6):
            return computation
    return WAIT
