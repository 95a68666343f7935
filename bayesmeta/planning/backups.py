"""Bellman backups over every state that can be reached, a layer at a time, with equal states merged.

With all computations open at every state this is the exact solution. With only a base policy's few best open,
it is that policy's rollout summed over all outcomes, stopping wherever that is best.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.declined import Declined
from ..core.objectives import Objective
from ..inference.batched.state import State
from .allowance import TOO_LARGE, Allowance
from .effort import Effort
from .transitions import Transitions, merged, state_keys, transitions

# Bounds closer than this share of the values count as equal.
PRECISION = 1e-10
# Without a budget, a certificate that is cut off is charged this many times what has been spent. The bounds
# then meet only once the chance of running on is negligible.
_UNFINISHED = 1e3
# A shortlist applies only to layers with more moves than this, so the first steps are expanded in full.
_CROWD = 512

Shortlist = Callable[[State], Tensor]  # the slots `[B, M]` to consider


class _Piece(NamedTuple):
    """Some of a layer's states: the values of stopping, and `Transitions` with targets into `known`."""

    stops: Tensor
    gains: Tensor
    moves: Tensor
    probs: Tensor
    targets: Tensor


class _Layer(NamedTuple):
    keys: np.ndarray
    pieces: list[_Piece]
    known: Tensor  # each distinct child's remembered value, or NaN if it is in the next layer


@dataclass(frozen=True)
class _Memo:
    keys: np.ndarray
    values: np.ndarray

    @cached_property
    def ordered(self) -> tuple[np.ndarray, np.ndarray]:
        order = self.keys.argsort(kind="stable")
        return self.keys[order], self.values[order]


class Backups:
    """Remembers the gain from optimal continuation (R - V) of each state that it has backed up.

    Under `Certificate` the gain is minus the expected remaining cost.
    """

    def __init__(self, objective: Objective, shortlist: Shortlist | None = None) -> None:
        self.objective, self.shortlist = objective, shortlist
        self.certify = objective.needs_proof
        self._memos: tuple[_Memo, ...] = ()  # only ever replaced, so copies can share it

    def values(
        self, state: State, work: float, effort: Effort, optional: bool = False
    ) -> tuple[Tensor, Tensor] | Declined:
        """Lower and upper bounds `[B, M]` on each slot's dynamic VOC; minus infinity where it is closed.

        It declines if it would touch more than `work` numbers or pass the `effort`'s other limits, or if some
        outcomes can't be summed. An endless problem is cut off instead, and then the bounds differ. If another planner
        can take over, the answer is `optional`: any problem is then cut off, as soon as its bounds look slow to meet.
        """
        layers: list[_Layer] = []
        frontier, keys = [state], state_keys(state, self.objective).cpu().numpy()
        allowance = Allowance(state, self.objective, self.shortlist is not None, work, effort)
        checked, bounds = 0.0, None
        while frontier:
            if isinstance(expanded := self._expand(frontier, keys, allowance, len(layers)), Declined):
                if bounds is None or (math.isfinite(self.objective.budget) and not optional):
                    return expanded
                break
            layer, frontier, keys = expanded
            layers.append(layer)
            if not frontier or (allowance.may_end_early(len(layers)) and allowance.spent > 1.5 * checked):
                checked, bounds = allowance.spent, self._backward(layers, frontier)
                if _close(bounds[0]).all():
                    break
                if optional:
                    allowance.narrowed(len(layers), float((bounds[0][-1] - bounds[0][0]).nan_to_num(0, math.inf).max()))
        assert bounds is not None
        self._remember(np.concatenate([layer.keys for layer in layers[: len(bounds) - 1]]), torch.cat(bounds[1:], 1))
        lower, upper = bounds[0][[0, -1]]
        return torch.where(_close(bounds[0]), upper, lower).to(state.ids.device), upper.to(state.ids.device)

    def _stops(self, state: State) -> Tensor:
        # With fixed decisions each move carries its own gain, so that states equal up to a constant can merge.
        return state.stop_values(self.objective) if self.certify or state.fixed_decisions else state.best()

    def _room(self, state: State) -> Tensor:
        """An upper bound on the gain from going on."""
        return state.evpi_bound() - self.objective.price * state.mdp.cheapest

    def _considered(self, state: State, stops: Tensor, crowd: int) -> Tensor:
        considered = state.open
        if self.certify:
            considered = considered & stops.isinf()[:, None]
        elif state.fixed_decisions:
            sample = state.take(torch.arange(0, len(state), 32, device=stops.device)) if len(state) > 1_024 else None
            if sample is None or (self._room(sample) <= 0).double().mean() > 0.05:  # else it isn't worth its time
                considered = considered & (self._room(state) > 0)[:, None]
        if self.shortlist is not None and crowd * considered.shape[1] > _CROWD:
            considered = considered & (self.shortlist(state) | state.last)
        return considered

    def _moves(self, state: State) -> Transitions | Declined:
        considered = self._considered(state, self._stops(state), _CROWD)
        return transitions(state, considered, self.objective, True, self.shortlist is not None)

    def _expand(
        self, frontier: list[State], keys: np.ndarray, allowance: Allowance, depth: int
    ) -> tuple[_Layer, list[State], np.ndarray] | Declined:
        """The layer of the `frontier`, which is emptied, and the next frontier with its keys."""
        scouting = math.isfinite(self.objective.budget) and not self._memos  # else far fewer states may be needed
        if not allowance.allows(len(keys), depth) or (scouting and allowance.outgrown(frontier, depth, self._moves)):
            return TOO_LARGE
        found: list[tuple[State, Tensor, Transitions]] = []
        while frontier:
            for state in frontier.pop(0).pieces(allowance.piece_size):
                if allowance.effort.expired:
                    return Declined("The exact solution takes longer than `seconds` allows.")
                stops = self._stops(state)
                considered = self._considered(state, stops, len(keys)) if depth else state.open
                steps = transitions(state, considered, self.objective, depth > 0, self.shortlist is not None)
                if isinstance(steps, Declined):
                    return steps
                if not allowance.charge(len(state), len(steps.moves)):
                    return TOO_LARGE
                found.append((state, stops, steps))
        child_keys = torch.cat([steps.keys for *_, steps in found]).cpu().numpy()
        firsts, targets = merged(child_keys)
        known = self._recall(child_keys[firsts])
        firsts = firsts[np.isnan(known)]
        if not allowance.holds(len(firsts)):
            return TOO_LARGE
        pieces, children, start = [], [], 0
        while found:
            state, stops, steps = found.pop(0)
            stop, width = start + len(steps.moves), steps.gains.shape[1]
            own = torch.from_numpy(firsts[slice(*firsts.searchsorted([start, stop]))] - start).to(stops.device)
            if len(own):
                moves = steps.moves[own]
                children.append(state.take(moves // width).updated(moves % width, steps.outcomes[own]))
            tensors = stops, steps.gains, steps.moves.int(), steps.probs, torch.from_numpy(targets[start:stop])
            pieces.append(_Piece(*(tensor.cpu() for tensor in tensors)))
            start = stop
        return _Layer(keys, pieces, torch.from_numpy(known)), children, child_keys[firsts]

    def _cut_off(self, state: State, depth: int) -> Tensor:
        """Bounds `[2, B]` on the values of states that are not expanded."""
        stops, stuck = self._stops(state), ~state.open.any(-1)
        if not self.certify:
            return torch.stack([stops, stops + self._room(state).clamp_min(0).masked_fill(stuck, 0)])
        upper = -state.actions.costs.amin(-1).expand(len(state))
        lower = upper * (_UNFINISHED * depth if math.isinf(self.objective.budget) else math.inf)
        return torch.where(stuck | (stops == 0), stops, torch.stack([lower, upper]))

    def _backward(self, layers: list[_Layer], frontier: list[State]) -> list[Tensor]:
        """Bounds on the root's moves, then on each layer's states. Each is `[2, ...]`, or `[1, ...]` if exact."""
        cut = [self._cut_off(state, len(layers)).cpu() for state in frontier]
        found = [torch.cat(cut, 1) if cut else torch.zeros(1, 0, dtype=torch.float64)]
        for layer in reversed(layers):
            children = layer.known.repeat(len(found[-1]), 1).masked_scatter_(layer.known.isnan(), found[-1])
            moves = [torch.stack([_backed_up(piece, bound) for bound in children]) for piece in layer.pieces]
            values = (own.amax(-1).maximum(piece.stops) for own, piece in zip(moves, layer.pieces, strict=True))
            found.append(torch.cat(list(values), 1))
        width = max(own.shape[-1] for own in moves)
        firsts = zip(moves, layers[0].pieces, strict=True)
        gains = (own if self.certify else own - piece.stops[:, None] for own, piece in firsts)
        root = [torch.nn.functional.pad(own, (0, width - own.shape[-1]), value=-torch.inf) for own in gains]
        return [torch.cat(root, 1), *found[:0:-1]]

    def _remember(self, keys: np.ndarray, bounds: Tensor) -> None:
        settled = _close(bounds).numpy()
        memos = [*self._memos, _Memo(keys[settled], bounds[-1].numpy()[settled])]
        while len(memos) > 1 and len(memos[-2].keys) <= 2 * len(memos[-1].keys):  # so there are few to search
            older, newer = memos[-2:]
            memos[-2:] = [_Memo(np.append(older.keys, newer.keys), np.append(older.values, newer.values))]
        self._memos = tuple(memo for memo in memos if len(memo.keys))

    def _recall(self, keys: np.ndarray) -> np.ndarray:
        values = np.full(len(keys), np.nan)
        for known, remembered in (memo.ordered for memo in self._memos):
            places = known.searchsorted(keys).clip(max=len(known) - 1)
            values = np.where(known[places] == keys, remembered[places], values)
        return values


def _backed_up(piece: _Piece, children: Tensor) -> Tensor:
    later = np.bincount(piece.moves, piece.probs * children.index_select(0, piece.targets), piece.gains.numel())
    return piece.gains + torch.from_numpy(later).view(piece.gains.shape)


def _close(bounds: Tensor) -> Tensor:
    if len(bounds) == 1 or not bounds.numel():
        return torch.ones_like(bounds[0], dtype=torch.bool)
    return bounds[0] >= bounds[1] - PRECISION * bounds[1].nan_to_num(0, 0, 0).abs().max()
