"""Bellman backups over every state that can be reached, a layer at a time, with equal states merged.

With all computations open at every state this is the exact solution. With only a base policy's few best open,
it is that policy's rollout summed over all outcomes, stopping wherever that is best.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.objectives import Certificate, Objective
from ..inference.batched.hashing import float_keys, mix
from ..inference.batched.state import State

MAX_TRANSITIONS = 40_000_000
MAX_LAYER_NUMBERS = 150_000_000
MAX_DEPTH = 100_000
# Bounds closer than this share of the values count as equal.
PRECISION = 1e-10
# Without a budget, a certificate that is cut off is charged this many times what has been spent. The bounds
# then meet only once the chance of running on is negligible.
_UNFINISHED = 1e3

Shortlist = Callable[[State], Tensor]  # the slots `[B, M]` to consider


class TooLarge(Exception):
    """The states would take more effort than was allowed."""


@dataclass
class _Layer:
    """One depth's states, their *moves* (a state and a slot), and the moves' transitions."""

    keys: np.ndarray
    stops: np.ndarray
    movers: np.ndarray
    slots: np.ndarray
    gains: np.ndarray
    moves: np.ndarray
    probs: np.ndarray
    targets: np.ndarray = field(init=False)  # into `known`
    known: np.ndarray = field(init=False)  # each distinct child's value, or NaN if it is in the next layer


class Backups:
    """Remembers the gain from optimal continuation (R - V) of each state that it has backed up.

    Under `Certificate` the gain is minus the expected remaining cost.
    """

    def __init__(self, objective: Objective, shortlist: Shortlist | None = None) -> None:
        self.objective, self.shortlist = objective, shortlist
        self.certify = isinstance(objective, Certificate)
        self._memo: tuple[tuple[Any, np.ndarray], ...] = ()  # only ever replaced, so copies can share it

    def values(self, state: State, seconds: float) -> tuple[Tensor, Tensor]:
        """Lower and upper bounds `[B, M]` on each slot's dynamic VOC; minus infinity where it is closed.

        The bounds differ only if an endless problem had to be cut off. Raises `TooLarge` if the work would
        pass `seconds`, as estimated by a formula, and `Unlistable` if some outcomes can't be summed.
        """
        layers: list[_Layer] = []
        frontier, keys = [state], self._keys(state, state.keys(self._symmetric(state)))
        effort, checked, bounds = _Effort(state, self, seconds), 0.0, None
        while frontier:
            try:
                effort.allow(len(keys), len(layers))
            except TooLarge:
                if bounds is None or math.isfinite(self.objective.budget):
                    raise
                break
            layer, frontier, keys = self._expand(frontier, keys, effort, len(layers))
            layers.append(layer)
            if not frontier or (effort.may_end_early(len(layers)) and effort.spent > 1.5 * checked):
                checked, bounds = effort.spent, self._backward(layers, frontier)
                if _close(*bounds[0]).all():
                    break
        assert bounds is not None
        self._remember(layers, bounds[1:])
        table = np.full((2, *state.open.shape), -np.inf)
        root = layers[0]
        table[:, root.movers, root.slots] = bounds[0] - (0 if self.certify else root.stops[root.movers])
        lower, upper = torch.from_numpy(table).to(state.ids.device)
        return torch.where(torch.from_numpy(_close(*table)).to(lower.device), upper, lower), upper

    def _symmetric(self, state: State) -> bool:
        # A proof turns on what is still possible, which keys that are equal up to relabelling leave out.
        return not (self.certify and state.rules.static)

    @staticmethod
    def _keys(state: State, belief_keys: Tensor) -> np.ndarray:
        return (belief_keys + mix(float_keys(state.budget))).cpu().numpy()

    def _stops(self, state: State) -> Tensor:
        if self.certify:
            return torch.zeros_like(state.budget).masked_fill(~state.certified(), -torch.inf)
        # With fixed decisions each move carries its own gain, so that states equal up to a constant can merge.
        return torch.zeros_like(state.budget) if state.fixed_decisions else state.best()

    def _room(self, state: State) -> Tensor:
        """An upper bound on the gain from going on."""
        return state.headroom() - self.objective.price * state.rules.cheapest

    def _considered(self, state: State, stops: Tensor, depth: int, crowd: int) -> Tensor:
        considered = state.open
        if depth and self.certify:
            considered = considered & stops.isinf()[:, None]
        elif depth and state.fixed_decisions:
            considered = considered & (self._room(state) > 0)[:, None]
        if depth and self.shortlist is not None and crowd * considered.shape[1] > 512:
            considered = considered & (self.shortlist(state) | state.last)
        return considered

    def _expand(
        self, frontier: list[State], keys: np.ndarray, effort: "_Effort", depth: int
    ) -> tuple[_Layer, list[State], np.ndarray]:
        import pandas as pd

        columns: list[list[Any]] = []
        recipes = []
        states = moves = 0
        for piece in (piece for batch in frontier for piece in batch.pieces(effort.piece_size)):
            stops = self._stops(piece)
            rows, slots = self._considered(piece, stops, depth, len(keys)).nonzero().unbind(-1)
            gains, parents, probs, outcomes, child_keys = self._moves(piece, rows, slots, depth)
            effort.charge(len(piece), len(rows) + len(parents))
            tensors = (stops, (rows + states).int(), slots.int(), gains, (parents + moves).int(), probs)
            columns.append([*(tensor.cpu().numpy() for tensor in tensors), child_keys])
            recipes.append((piece, rows.int(), slots.int(), parents.int(), outcomes))
            states, moves = states + len(piece), moves + len(rows)
        *arrays, child_keys = (np.concatenate(column) for column in zip(*columns, strict=True))
        del columns[:], frontier[:]
        layer = _Layer(keys, *arrays)
        targets, child_keys = pd.factorize(child_keys)
        layer.targets, layer.known = targets.astype(np.int32), self._recall(child_keys)
        # Targets are numbered in order of first appearance, so each rise of the running maximum is a first.
        firsts = np.flatnonzero(np.diff(np.maximum.accumulate(layer.targets), prepend=-1))[
            np.isnan(layer.known)
        ]
        effort.hold(len(firsts))
        children, start = [], 0
        while recipes:
            piece, rows, slots, parents, outcomes = recipes.pop(0)
            low, high = firsts.searchsorted([start, start + len(parents)])
            if high > low:
                own = torch.from_numpy(firsts[low:high] - start).to(rows.device)
                children.append(
                    piece.take(rows[parents[own]].long()).updated(slots[parents[own]].long(), outcomes[own])
                )
            start += len(parents)
        return layer, children, child_keys[np.isnan(layer.known)]

    def _moves(self, state: State, rows: Tensor, slots: Tensor, depth: int) -> tuple[Any, ...]:
        """The moves' immediate net gains, and their transitions: move, probability, outcome and child's key."""
        costs = state.menu.costs.expand(len(state), -1)[rows, slots]
        options = state.menu.options.expand(len(state), -1)[rows, slots]
        gains = -self.objective.price * costs
        carries_gain = state.fixed_decisions and not self.certify
        going = torch.arange(len(rows), device=rows.device)
        if carries_gain and (last := state.last[rows, slots]).any():
            if all(map(state.beliefs.exact_myopic, options[last].bincount().nonzero()[:, 0].tolist())):
                gains[last] += state.myopic()[rows[last], slots[last]]
                going = going[~last]
        if not len(going):
            return gains, going, gains[:0], gains[:0, None], np.zeros(0, dtype=np.int64)
        parents, outcomes, probs = state.beliefs.take(rows[going]).branches(options[going])
        parents = going[parents]
        children = state.take(rows[parents]).updated(slots[parents], outcomes)
        if carries_gain:
            gains.index_add_(0, parents, probs * (children.best() - state.best()[rows[parents]]))
        belief_keys = children.keys(self._symmetric(state))
        keys = self._keys(children, belief_keys)
        if depth and state.rules.static:
            changed = belief_keys != state.keys(self._symmetric(state))[rows[parents]]
            if not changed.all():  # a move that can't change the belief only wastes its cost
                useful = torch.zeros_like(gains).index_add_(0, parents, changed.double()) > 0
                gains[going[~useful[going]]] = -torch.inf
                kept = useful[parents]
                return gains, parents[kept], probs[kept], outcomes[kept], keys[kept.cpu().numpy()]
        return gains, parents, probs, outcomes, keys

    def _cut_off(self, state: State, depth: int) -> np.ndarray:
        """Bounds `[2, B]` on the values of states that are not expanded."""
        stops, stuck = self._stops(state), ~state.open.any(-1)
        if not self.certify:
            return (
                torch.stack([stops, stops + self._room(state).clamp_min(0).masked_fill(stuck, 0)])
                .cpu()
                .numpy()
            )
        upper = -state.menu.costs.amin(-1).expand(len(state))
        lower = upper * (_UNFINISHED * depth if math.isinf(self.objective.budget) else math.inf)
        return torch.where(stuck | (stops == 0), stops, torch.stack([lower, upper])).cpu().numpy()

    def _backward(self, layers: list[_Layer], frontier: list[State]) -> list[np.ndarray]:
        """Bounds on the root's moves, then on each layer's states: `[2, ...]`, lower and upper."""
        values = (
            np.hstack([self._cut_off(s, len(layers)) for s in frontier]) if frontier else np.zeros((1, 0))
        )
        found = []
        for layer in reversed(layers):
            children = np.tile(layer.known, (len(values), 1))
            children[:, np.isnan(layer.known)] = values
            size = len(layer.gains)
            moves = np.array(
                [
                    layer.gains + np.bincount(layer.moves, layer.probs * c[layer.targets], size)
                    for c in children
                ]
            )
            values = np.tile(layer.stops, (len(moves), 1))
            for own, options in zip(values, moves, strict=True):
                np.maximum.at(own, layer.movers, options)
            found.append(values)
        return [bounds[[0, -1]] for bounds in (moves, *reversed(found))]

    def _remember(self, layers: list[_Layer], bounds: list[np.ndarray]) -> None:
        import pandas as pd

        keys, (lower, upper) = np.concatenate([layer.keys for layer in layers]), np.hstack(bounds)
        settled = _close(lower, upper)
        keys, values, memo = keys[settled], upper[settled], list(self._memo)
        while memo and len(memo[-1][1]) <= 2 * len(
            keys
        ):  # like sizes merge, so there are few tables to search
            index, older = memo.pop()
            keys, values = np.append(index.to_numpy(), keys), np.append(older, values)
        fresh = ~pd.Index(keys).duplicated()
        self._memo = (*memo, (pd.Index(keys[fresh]), values[fresh]))

    def _recall(self, keys: np.ndarray) -> np.ndarray:
        values = np.full(len(keys), np.nan)
        for index, remembered in self._memo:
            places = index.get_indexer(keys)
            values[places >= 0] = remembered[places[places >= 0]]
        return values


def _close(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    scale = np.abs(upper[np.isfinite(upper)]).max(initial=0)
    return lower >= upper - PRECISION * scale


class _Effort:
    """Counts work by a formula, and gives up as soon as the layers' growth shows that it will be too much."""

    def __init__(self, root: State, backups: Backups, seconds: float) -> None:
        offered, price = root.open.shape[1], backups.objective.price
        self.limit, self.spent, self.transitions = seconds, 0.0, 0
        self.numbers = root.rules.beliefs.footprint(offered)[0] + (0 if root.rules.static else 100)
        self.per_transition = 1.2e-7 + self.numbers * 3e-9 + (0 if root.rules.static else 5e-6)
        self.per_state = root.step_seconds * (1 if backups.shortlist or not root.rules.static else 0.2)
        self.branching = 2.0 * offered
        self.sizes: list[int] = []
        costs = root.menu.costs[root.menu.costs.isfinite()]
        cost = float(costs.max()) if len(costs) else 1.0
        self.steps_affordable = float(root.budget.max()) / cost if price else 0.0
        # The depth that the growth can be trusted to last to.
        self.horizon = 0.0 if backups.certify or not root.rules.static else float(root.budget.max()) / cost
        if price and self.horizon:
            self.horizon = min(self.horizon, float(root.headroom().max()) / (16 * price * cost))
        if root.done is not None:
            self.horizon = min(self.horizon, offered / 3)

    @property
    def piece_size(self) -> int:
        return max(1, int(min(2**15, 2**21 / self.numbers) / self.branching))

    def may_end_early(self, depth: int) -> bool:
        return self.steps_affordable > 3 * depth

    def charge(self, states: int, transitions: int) -> None:
        self.branching = max(1.0, transitions / states)
        self.transitions += transitions
        self.spent += 5e-4 + states * self.per_state + transitions * self.per_transition
        if self.spent > 1.5 * self.limit or self.transitions > 3 * MAX_TRANSITIONS:
            raise TooLarge

    def hold(self, states: int) -> None:
        if states * self.numbers > MAX_LAYER_NUMBERS:
            raise TooLarge

    def allow(self, states: int, depth: int) -> None:
        self.sizes.append(states)
        ahead = float(states)
        if depth >= 3 and self.horizon > depth and self.spent > 0.02 * self.limit:
            # Counts of merged histories grow like a power of the depth, whose exponent only rises.
            power = max(0.0, math.log(states / self.sizes[-2]) / math.log(depth / (depth - 1)))
            ahead = max(
                ahead,
                states
                * depth
                / (power + 1)
                * math.expm1(min(99, (power + 1) * math.log(self.horizon / depth)))
                / 4,
            )
        seconds = self.spent + ahead * (self.per_state + self.branching * self.per_transition)
        transitions = self.transitions + ahead * self.branching
        if seconds > self.limit or transitions > 2 * MAX_TRANSITIONS or depth > MAX_DEPTH:
            raise TooLarge
