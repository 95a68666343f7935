"""Shows a base policy what a computation leads to: its own better or cheaper later runs, or an offer that it unlocks.

A *survey* repeats each computation, and follows whatever each newly offers. The best offer met on the way is that
*route's* target, and a step on the route is rated as the target is, after the cost of getting there. It only guides
choices. Random walks go along with the survey, so that `Guesses` see what the kernels and costs depend on.
"""

import math
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.errors import ModelError
from ..inference.batched.guesses import Guesses
from ..inference.batched.mdp import ActionSet, MetaMDP
from ..inference.batched.state import State
from .effort import BATCH_OVERHEAD, Effort

MAX_DEPTH, MAX_ROUTES, WALKS = 32, 64, 12
MAX_WORK = 2.5e8
BETTER = 1.05  # a target must beat by this factor what its computation offers at the start of the route

Offer = tuple[int, int, float]  # a label number, an option and a cost
# The rates `[B, M]` of a state's slots, if each can only be run after paying its toll `[B, M]`.
Rater = Callable[[State, Tensor], Tensor]


class Leg(NamedTuple):
    """One step of a survey: the `offers` there, the one `taken`, and how often and how lately that has run."""

    offers: list[Offer]
    taken: Offer
    runs: int
    streak: int


class Routes:
    """The routes from the root of whichever `MetaMDP` it was last asked about."""

    def __init__(self, rate: Rater) -> None:
        self.rate = rate
        self._mdp: MetaMDP | None = None
        # `[2, L, MAX_DEPTH + 1, 6]`, by label number and by its runs or streak: the toll, the target, and the option
        # and cost that the step itself had.
        self._table: Tensor | None = None

    def found(self, state: State, effort: Effort, walks: int = WALKS) -> bool:
        """Whether there are any from the root of `state`."""
        if (mdp := state.mdp) is not self._mdp:
            root = State(mdp, mdp.beliefs, state.budget.amax(0, True), 0 * state.ids[:1]).following_histories()
            self._mdp, self._table = mdp, None
            with suppress(ModelError):  # a real fault comes up again after real outcomes
                self._table = self._tabled(root, Guesses.of(mdp).audited(partial(_survey, root, effort, walks)))
        return self._table is not None

    def rates(self, state: State) -> Tensor | None:
        """`[B, M]`, the rate of each slot's target; zero off the routes."""
        if not self.found(state, Effort(), 0):
            return None
        (labels, options, costs), summary = state.actions, state.summarised().summary
        assert summary is not None and self._table is not None
        known, places = labels.clamp_max(self._table.shape[1] - 1), (summary.runs(labels), summary.streaks(labels))
        counted, resumed = (
            table[known, own.clamp_max(MAX_DEPTH)] for table, own in zip(self._table, places, strict=True)
        )
        lapsed = resumed[..., 0].isfinite() & (resumed[..., 4] == options) & (resumed[..., 5] == costs)
        lapsed &= counted[..., 0].isinf()
        tolls, targets, later, prices, *_ = torch.where(lapsed[..., None], resumed, counted).unbind(-1)
        on = state.open & tolls.isfinite()
        if not state.mdp.problem.repeat:
            on &= summary.runs(targets.long()) == 0
        if not on.any():
            return None
        ahead = _offering(state, ActionSet(labels, torch.where(on, later.long(), options), prices.where(on, torch.inf)))
        return self.rate(ahead, tolls.where(on, 0)).where(on, 0)

    def _tabled(self, root: State, routes: list[list[Leg]]) -> Tensor | None:
        rivals = [(*offer, 0.0) for route in routes for offer in route[0].offers]
        ends: list[tuple[list[Leg], Offer, float]] = []
        for route in routes:
            met = set(route[0].offers)
            for length, leg in enumerate(route[1:], 1):
                ends += [(route[:length], own, _toll(route[:length], own)) for own in leg.offers if own not in met]
                met.update(leg.offers)
        if not ends:
            return None
        wanted = list(dict.fromkeys(rivals + [(*offer, toll) for _, offer, toll in ends]))
        labels, options, costs, tolls = root.budget.new_tensor(wanted).T[:, None]
        found = self.rate(_offering(root, ActionSet(labels.long(), options.long(), costs)), tolls)
        rates, table = dict(zip(wanted, found[0].tolist(), strict=True)), None
        for route, target, toll in sorted(ends, key=lambda end: rates[*end[1], end[2]]):  # so the best are written last
            held = max((rates[*offer, 0.0] for offer in route[0].offers if offer[0] == target[0]), default=0.0)
            if rates[*target, toll] > BETTER * held:
                table = _blank(root) if table is None else table
                for place, leg in enumerate(route):
                    entry = table.new_tensor([_toll(route[place:], target), *target, *leg.taken[1:]])
                    table[0, leg.taken[0], leg.runs] = entry
                    if leg.taken[0] == target[0]:  # then it may have to be travelled again after a break
                        table[1, leg.taken[0], leg.streak] = entry
        return table


def _toll(legs: list[Leg], target: Offer) -> float:
    """What they cost, less the worth of any that are runs of the target at another price."""
    return sum(max(0.0, leg.taken[2] - target[2] * (leg.taken[:2] == target[:2])) for leg in legs)


def _blank(root: State) -> Tensor:
    table = root.budget.new_zeros(2, len(root.mdp.labels) + 1, MAX_DEPTH + 1, 6)
    return table.index_fill_(3, root.ids.new_zeros(1), torch.inf)


def _offering(state: State, actions: ActionSet) -> State:
    other = replace(state, done=None)
    vars(other)["actions"] = actions
    return other


def _survey(root: State, effort: Effort, walks: int) -> list[list[Leg]]:
    """The legs of each route, up to one from which nothing more is known."""
    mdp, guesses, stream = root.mdp, Guesses.of(root.mdp), random.Random(0)
    firsts = root.actions.labels[root.open][:MAX_ROUTES].tolist()
    # Each row's first steps, and whether it goes on with what is newly offered.
    plans = [([first], new) for new in (False, True)[: 1 + callable(mdp.problem.computations)] for first in firsts]
    if len(firsts) > 1 and len(past := mdp.root.history) and (last := mdp.number(past[-1][0])) in firsts:
        plans.append(([next(other for other in firsts if other != last), last], False))  # the way back to it
    walks *= any(memo.guesses for memo in guesses.memos) and len(firsts) > 1
    state = root.summarised().repeated(root.ids.new_zeros(len(plans) + walks))
    paths, met = [list[int]() for _ in range(len(state))], [set(firsts) for _ in plans]
    visited, limit = list[State](), mdp.python_work + MAX_WORK

    def following(row: int, offered: list[int]) -> int:
        path = paths[row]
        if row >= len(plans):
            stays = path and path[-1] in offered and stream.random() < 0.4 * (row % 3)
            return path[-1] if stays else stream.choice(offered) if offered else -1
        (start, explores), new = plans[row], [label for label in offered if label not in met[row]]
        met[row].update(offered)
        wanted = start[len(path)] if len(path) < len(start) else new[0] if explores and new else path[-1]
        return wanted if wanted in offered else -1

    for depth in range(MAX_DEPTH + 1):
        visited.append(replace(state, beliefs=root.beliefs))
        state.means  # noqa: B018  # so that the decisions which open later are rated too
        offers = state.actions.labels.expand_as(state.open).masked_fill(~state.open, -1).tolist()
        labels = [
            following(row, [n for n in own if n >= 0]) for row, own in zip(state.ids.tolist(), offers, strict=True)
        ]
        for row, label in zip(state.ids.tolist(), labels, strict=True):
            paths[row].append(label)
        going = (chosen := root.ids.new_tensor(labels)) >= 0
        if not going.any() or depth == MAX_DEPTH or effort.expired or mdp.python_work + depth * BATCH_OVERHEAD > limit:
            break
        state, chosen = state.take(going.nonzero()[:, 0]), chosen[going]
        assert state.nodes is not None and state.summary is not None
        if not guesses.audit(state.nodes, state.summary, chosen, everyone=True):
            state = replace(state)  # without the offers that were guessed
        slots = state.slots_by_number(affordable=False).gather(1, chosen[:, None])[:, 0]
        uniforms = root.budget.new_tensor([stream.uniform(0.02, 0.98) for _ in range(len(state))])
        state = state.drawn(slots, partial(torch.roll, uniforms))
    routes: list[list[Leg]] = [[] for _ in plans]
    for depth, state in enumerate(visited):
        if not (count := int((state.ids < len(plans)).sum())):
            break
        assert state.nodes is not None and state.summary is not None
        actions = guesses.actions(state.nodes[:count], state.summary.take(torch.arange(count).to(state.ids)))
        for row, *own in zip(state.ids[:count].tolist(), *(x.expand(count, -1).tolist() for x in actions), strict=True):
            offers, path = [offer for offer in zip(*own, strict=True) if offer[2] < math.inf], paths[row]
            taken = next((offer for offer in offers if offer[0] == path[depth]), (-1, 0, 0.0))
            streak = next((n for n in range(depth) if path[depth - 1 - n] != taken[0]), depth)
            if depth >= len(plans[row][0]) - 1:
                routes[row].append(Leg(offers, taken, path[:depth].count(taken[0]), streak))
    return [route for route in routes if route]
