"""The first steps that must have the same value, so that one estimate serves them all."""

import torch
from torch import Tensor

from ..inference.batched.base import Keyed
from ..inference.batched.likelihoods import Tabulated
from ..inference.batched.state import State
from ..inference.belief import Belief
from .effort import BATCH_OVERHEAD, Effort
from .symmetry import exchangeable

PROBES = (0.07, 0.43, 0.91)
PROOF = 8 * BATCH_OVERHEAD  # the effort must be this for each computation, as looking for a symmetry takes half of it


def twins(state: State, belief: Belief | None, effort: Effort, seed: int) -> Tensor:
    """`[M]`, for each slot the first that a symmetry turns it into. Only closed forms need no `belief` for that."""
    slots = torch.arange(state.open.shape[1], device=state.ids.device)
    if len(state) > 1 or not state.mdp.static or state.open.sum() < 2:
        return slots
    if isinstance(state.beliefs, Keyed) and not isinstance(state.beliefs, Tabulated):
        sds = state.normal_approximation().sds[0].sum(-1)
        signs = torch.stack([sds.float().double(), state.actions.costs[0], state.open[0].double()], -1)
        kinds, counts = signs.unique(dim=0, return_inverse=True, return_counts=True)[1:]
        if not len(tied := ((counts[kinds] > 1) & state.open[0]).nonzero()[:, 0]):
            return slots
        if not (found := _by_keys(state, tied, kinds)).equal(slots):
            return found
    if belief is None or effort.expired or PROOF * len(slots) > effort.sampled:
        return slots
    labels = [state.mdp.labels[number] for number in state.actions.labels[0].tolist()]
    firsts, places = exchangeable(belief, seed), {c: slot for slot, c in enumerate(labels)}
    return slots.new_tensor([places[firsts.get(label, label)] for label in labels])


def _by_keys(state: State, tied: Tensor, kinds: Tensor) -> Tensor:
    """`twins` among the `tied` slots, from the keys of conjugate blocks, which serve any number of arms and results."""
    slots = torch.arange(len(kinds), device=kinds.device)
    if len(tied) * state.mdp.work.size > 2**23:
        return slots
    copies, keys = state.take(0 * tied), [kinds[tied]]
    for level in PROBES:  # like outcomes must lead to states that are alike
        keys.append(copies.drawn(tied, lambda n, u=level: (0 * copies.budget + u * (1 + n)) % 1).keys(symmetric=True))  # type: ignore[misc]
    kinds = torch.stack(keys, -1).unique(dim=0, return_inverse=True)[1]
    return slots.index_put((tied,), torch.full_like(slots, len(slots)).scatter_reduce(0, kinds, tied, "amin")[kinds])
