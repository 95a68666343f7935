"""Blinkered VOC (Hay and others, 2012): a computation's value if only that one may ever run again."""

from dataclasses import replace

import torch
from torch import Tensor

from ..core.hashing import mix
from ..core.objectives import COST_TOLERANCE
from ..episodes import net
from ..inference.batched.base import Lookahead, required
from ..inference.batched.parts import Factored
from ..inference.batched.state import State
from ..program.rows import firsts
from .repeats import MAX_TRIALS, Coins, later_signal_value

# The numbers that one row may touch in listing the outcomes of repeats. The slots share it,
# and a share under MIN_STATES is not worth starting on.
LISTING_WORK = 2e6
MIN_STATES, MAX_STATES = 32, 1_024
PIECE_NUMBERS = 2**24
# Free flips are summed and need no lattice. Beyond this many, a further flip changes next to nothing.
MAX_FREE_TRIALS = 10_000
FEW_FLIPS = 4


def blinkered(state: State, price: float, coins: Coins) -> Tensor:
    """`[B, M]`, the net value of running each slot and then repeating it for as long as is best.

    Beta coins have an exact lattice, remembered in `coins`. Other exact beliefs list their outcomes as far
    as `LISTING_WORK` allows. What lies beyond is valued as a Normal signal, as it truly is for Gaussians.
    """
    if not state.mdp.problem.repeat:
        return net(state, state.myopic(), price)
    values = _of_coins(state, price, coins)
    rest = values.isnan() & state.open
    if rest.any():
        values = torch.where(rest, _of_others(state, price, rest), values)
    return values.nan_to_num(0)


def on_short_lattices(root: State, price: float) -> bool:
    """Whether every computation is a few flips of a Beta coin whose values stay exact and quick from here on."""
    if not (isinstance(root.beliefs, Factored) and root.mdp.static and root.mdp.problem.repeat):
        return False
    for part, slots, readings in root.beliefs.single_readings(root.actions.options[0]):
        if part.family.coin and part.stakes.arms is not None and len(slots) == root.open.shape[1]:
            counts, (trials, *_), blocks = part.select(readings[None])
            scale = part.stakes.contest(root.beliefs.means, blocks)[1][..., 0, :].abs().amax(-1)
            a, b = counts.unbind(-1)
            useful = Coins.useful_runs(a, b, 0 * a + 0.5, trials, price * root.actions.costs / scale)
            return bool(trials.max() <= FEW_FLIPS and (trials * useful.minimum(_runs_left(root))).max() <= MAX_TRIALS)
    return False


def _runs_left(state: State) -> Tensor:
    return (state.budget.clamp_max(1e15)[:, None] / state.actions.costs + COST_TOLERANCE).floor()


def _of_coins(state: State, price: float, coins: Coins) -> Tensor:
    """The values of the slots that flip one Beta coin, on which two decisions turn; NaN elsewhere."""
    beliefs, values = state.beliefs, state.budget.new_full(state.open.shape, torch.nan)
    if not (isinstance(beliefs, Factored) and state.mdp.static):
        return values
    for part, slots, readings in beliefs.single_readings(state.actions.options[0]):
        if not part.family.coin:
            continue
        counts, terms, blocks = part.select(readings[None])
        gaps, scores = part.stakes.contest(beliefs.means, blocks)
        if gaps.shape[-1] > 1:
            continue
        # Seen from the side that is behind, and in units of the coin's rate.
        slopes, scale = scores[..., 0, 0], scores[..., 0, 0].abs().clamp_min(1e-300)
        a, b = torch.where(slopes[..., None] < 0, counts.flip(-1), counts).unbind(-1)
        rival = (a / (a + b) + gaps[..., 0] / scale).clamp_max(1).masked_fill(slopes == 0, 1)
        fees = (price * state.actions.costs[:, slots]).expand_as(a)
        trials, charges = terms[0].expand_as(a), fees / scale
        runs = _runs_left(state)[:, slots].minimum(Coins.useful_runs(a, b, rival, trials, charges))
        most = ((MAX_TRIALS if price else MAX_FREE_TRIALS) / trials).floor()
        # A series that is cut short must still dwarf what is known; if it doesn't, the coin is nearly Normal.
        fits = (runs <= most) | ((most >= 16) & (4 * (a + b) <= most * trials))
        own = torch.where((rival >= 1) | (trials == 0), -fees, torch.nan)
        if (asked := fits & own.isnan() & state.open[:, slots]).any():
            questions = (x[asked] for x in (a, b, rival, trials, charges, runs.minimum(most)))
            own[asked] = coins.values(*questions) * scale.expand_as(a)[asked]
        values[:, slots] = own
    return values


def _of_others(state: State, price: float, wanted: Tensor) -> Tensor:
    values = net(state, state.myopic(), price)
    numbers, _, each = state.beliefs.work(1) if state.mdp.static else state.mdp.work
    allowance = min(MAX_STATES, int(LISTING_WORK / (each * state.open.shape[1])))
    rows, slots = wanted.nonzero().unbind(-1)
    if state.beliefs.exact and allowance >= MIN_STATES:
        pieces = torch.arange(len(rows)).split(max(1, PIECE_NUMBERS // (numbers * allowance)))
        later = [own for p in pieces if (own := _listed(state.take(rows[p]), slots[p], price, allowance)) is not None]
        if len(later) == len(pieces):
            return values.index_put((rows, slots), torch.cat(later), accumulate=True)
    if state.has_signals:
        kinks = (x.expand(*wanted.shape, *x.shape[2:])[rows, slots] for x in state.normal_approximation())
        charges = price * state.actions.costs.expand_as(wanted)[rows, slots]
        values[rows, slots] += later_signal_value(*kinks, charges, _runs_left(state)[rows, slots])  # type: ignore[call-arg]
    return values


def _listed(state: State, slots: Tensor, price: float, allowance: int) -> Tensor | None:
    """`[B]`, what the option of repeating `slots` adds to running them once; None if outcomes can't be listed."""
    state = replace(state, ids=torch.arange(len(state), device=slots.device))
    labels, spent, layers = state.at(state.actions.labels, slots), torch.zeros_like(slots), []
    while len(state):
        if not state.listable(slots):
            return None
        parents, outcomes, probs = state.branches(slots)
        spent += state.ids[parents].bincount(minlength=len(spent))
        # Repeats multiply outcomes long before they merge, so the allowance is checked on the transitions.
        cut = spent[state.ids] > 2 * allowance
        later = torch.zeros_like(state.budget)
        if cut.any() and state.has_signals:
            later[cut] = _as_signal(state.take(cut.nonzero()[:, 0]), slots[cut], price)
        parents, outcomes, probs = (x[~cut[parents]] for x in (parents, outcomes, probs))
        if not len(parents):
            layers.append((later, parents, probs, parents, probs))
            break
        children = state.take(parents).updated(slots[parents], outcomes)
        offered = (children.actions.labels == labels[children.ids, None]) & children.open
        slots = offered.max(-1).indices
        going = offered.any(-1) & (children.evpi_bound() > price * children.at(children.actions.costs, slots))
        keys = children.keys()
        if state.mdp.static:  # a run that can't change the belief is worth nothing, however often
            going &= (keys != state.keys()[parents]) | (probs < 1 - 1e-12)
        kept = going.nonzero()[:, 0]
        _, targets = (keys[kept] + mix(children.ids[kept] + 1)).unique(return_inverse=True)
        examples = kept[firsts(targets)]
        state, slots, gains = children.take(examples), slots[examples], probs[:0]
        if len(state):
            gains = state.myopic(slots[:, None])[:, 0] - price * state.at(state.actions.costs, slots)
        layers.append((later, parents[kept], probs[kept], targets, gains))
    values = layers[-1][-1]  # there are none past the last layer
    for later, parents, probs, targets, gains in reversed(layers):
        values = later.index_add(0, parents, probs * (gains + values).clamp_min(0)[targets])
    return values


def _as_signal(state: State, slots: Tensor, price: float) -> Tensor:
    gaps, sds, worth = (
        x[:, 0]
        for x in required(state.beliefs, Lookahead).normal_approximation(
            state.at(state.actions.options, slots)[:, None]
        )
    )
    charges = price * state.at(state.actions.costs, slots)
    return later_signal_value(gaps, sds, worth, charges, _runs_left(state).gather(1, slots[:, None])[:, 0])
