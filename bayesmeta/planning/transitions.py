"""The moves out of a batch of states, and the merging of the states that they lead to."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.declined import Declined
from ..core.hashing import float_keys, mix
from ..core.objectives import Objective
from ..inference.batched.base import KeysAhead, Listing, distinct
from ..inference.batched.state import State

RARE = 1e-3  # an outcome is rare under this share of the chance of all but the likeliest
ENDLESS = Declined("An exact solution needs finitely many outcomes to sum over.")


class Transitions(NamedTuple):
    """`gains [B, M]` is each move's immediate net gain, or minus infinity if it is not considered.

    The rest have an entry for each outcome of a move that something can follow: the move's flat position in
    `gains`, the outcome and its probability, and the key of the state that it leads to.
    """

    gains: Tensor
    moves: Tensor
    outcomes: Tensor
    probs: Tensor
    keys: Tensor


def _symmetric(state: State, objective: Objective) -> bool:
    # A proof turns on what is still possible, which keys that are equal up to relabelling leave out.
    return not (objective.needs_proof and state.mdp.static)


def _budget_keys(budget: Tensor) -> Tensor:
    return mix(float_keys(budget.clamp_min(0)))


def state_keys(state: State, objective: Objective) -> Tensor:
    """`[B]`, equal for states with the same gain from optimal continuation."""
    return state.keys(_symmetric(state, objective)) + _budget_keys(state.budget)


def transitions(
    state: State, considered: Tensor, objective: Objective, drop_idle: bool, drop_tails: bool = False
) -> Transitions | Declined:
    """The transitions of the `considered [B, M]` moves. `drop_idle` leaves out those that change no belief.

    With `drop_tails`, counts with no upper bound are summed too, for a plan that stops after a rare one.
    """
    actions, symmetric = state.actions, _symmetric(state, objective)
    gains = (-objective.price * actions.costs).expand_as(considered).masked_fill(~considered, -torch.inf)
    carries_gain = state.fixed_decisions and not objective.needs_proof
    keyer = state.mdp.keyer(symmetric)
    if carries_gain and considered.any():
        last = state.last & considered
        if isinstance(keyer, KeysAhead):
            return _of_arms(state, keyer, considered & ~last, gains + state.myopic())
        if last.any() and state.exact_myopic(actions.options.expand_as(last)[last]):
            gains, considered = gains + state.myopic() * last, considered & ~last
    moves = considered.flatten().nonzero()[:, 0]
    if not len(moves):
        return Transitions(gains, moves, gains[:0, :1], gains[:0, 0], moves)
    width = considered.shape[1]
    options = actions.options.expand_as(considered).flatten()[moves]
    if not isinstance(beliefs := state.beliefs, Listing):
        return ENDLESS
    tailed = not all(map(beliefs.listable, distinct(options)))
    if tailed and not (drop_tails and carries_gain and all(map(beliefs.nearly_listable, distinct(options)))):
        return ENDLESS
    parents, outcomes, probs = beliefs.take(moves // width).branches(options)
    if tailed:
        gains += state.myopic() * considered
        surprises = 1 - probs.new_zeros(len(moves)).scatter_reduce_(0, parents, probs, "amax")
        kept = (probs > RARE * surprises[parents]).nonzero()[:, 0]
        parents, outcomes, probs = parents[kept], outcomes[kept], probs[kept]
    moves = moves[parents]
    rows = moves // width
    children = state.take(rows).updated(moves % width, outcomes)
    if carries_gain and not tailed:
        gains.view(-1).index_add_(0, moves, probs * (children.best() - state.best()[rows]))
    keys = children.keys(symmetric)
    found = Transitions(gains, moves, outcomes, probs, keys + _budget_keys(children.budget))
    if not drop_idle or keyer is None or (changed := keys != state.keys(symmetric)[rows]).all():
        return found
    useful = torch.zeros_like(gains).view(-1).index_add_(0, moves, changed.double())[moves] > 0
    gains.view(-1)[moves[~useful]] = -torch.inf
    return Transitions(gains, *(column[useful] for column in found[1:]))


def _of_arms(state: State, keyer: KeysAhead, going: Tensor, gains: Tensor) -> Transitions:
    """Children's keys without building the children, most of which turn out to be duplicates."""
    if not going.any():
        return Transitions(gains, state.ids[:0], gains[:0, :1], gains[:0, 0], state.ids[:0])
    outcomes, probs, keys = keyer.after(state.beliefs)
    keys += _budget_keys(state.budget[:, None] - state.actions.costs)[..., None]
    count, columns = probs.shape[-1], [outcomes.expand_as(probs).flatten(), probs.flatten(), keys.flatten()]
    if going.all() and probs.all():
        moves = torch.arange(going.numel(), device=going.device).repeat_interleave(count)
    else:
        places = (going[..., None] & (probs > 0)).flatten().nonzero()[:, 0]
        moves, columns = places // count, [column[places] for column in columns]
    return Transitions(gains, moves, columns[0][:, None], *columns[1:])


def merged(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct key first appears, in order, and each key's number among those.

    Sorting plain integers is several times quicker than `np.unique` or a hash table, so each key's position
    rides in its low bits. Keys that then interleave are only left unmerged.
    """
    low = (1 << len(keys).bit_length()) - 1
    order = (keys & ~low) | np.arange(len(keys))
    order.sort()
    order &= low
    ordered, starts = keys[order], np.ones(len(keys), dtype=bool)
    np.not_equal(ordered[1:], ordered[:-1], out=starts[1:])
    starts = np.flatnonzero(starts)
    heads = order[starts]
    firsts, numbers = np.sort(heads), np.empty(len(keys), dtype=np.int32)
    numbers[firsts] = np.arange(len(firsts))
    numbers[order] = numbers[heads].repeat(np.diff(starts, append=len(keys)))
    return firsts, numbers
