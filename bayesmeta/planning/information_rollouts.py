"""Rollouts of the greedy rule for information about the whole world, on weights over a few thousand worlds.

Each step is paid its expected information, which is far less noisy than a log score. Weights can show only some five
nats, so computations that read independent *parts* of the world get weights of their own, and their steps are merged.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import entr

from ..core.arrays import quantile_index
from ..core.objectives import COST_TOLERANCE, Objective, fits
from ..core.seeds import derive, generator
from ..inference.cells import standardised
from ..program.quantiles import even_uniforms
from ..program.rows import distinct_rows, firsts

MAX_ROUNDS = 128
WORK = 2**27  # multiplications in one round of all the rollouts
FEWEST_ROLLOUTS, MOST_ROLLOUTS = 8, 128
MANY, FAVOURITES = 16, 6  # in a part with more computations, only the favourites are tried as first steps
FEWEST_WORLDS = 8  # a rollout ends when its weights are on fewer, as they can then show little more
# A block of repeats tells at most this many nats, and is at most this share of its computation's runs so far.
BLOCK, GRAIN = 0.1, 1 / 3
CLEAR = 4.5  # standard errors, past which a correlation joins two parts
MAX_NUMBERS = 256  # of a world, among which those that each computation reads are looked for
SHARP = 1.5  # nats: a step that tells more may show detail that its table lacks


class Steps(NamedTuple):
    """Blocks `[..., rounds]`: what a step of each costs, how many it has, and their mean information.

    `rates` is the least net gain per cost that has been foreseen so far, and is 0 after the last block.
    """

    rates: Tensor
    costs: Tensor
    counts: Tensor
    gains: Tensor


class Rollouts(NamedTuple):
    """For each of the `leads [L]`, the net gains `[L, rollouts]` of that `first` step and of the `later` ones.

    `within` gives the net gains `[rollouts]` of the rule alone under any budget. They are `cut` if the weights or the
    tables gave out while steps still paid. Parts may share up to `overlap` nats.
    """

    leads: Tensor
    first: Tensor
    later: Tensor
    within: Callable[[float], Tensor]
    cut: bool
    overlap: float


def greedy_rollouts(
    numbers: Tensor, weights: Tensor, probs: Tensor, costs: Tensor, objective: Objective, repeat: bool, seed: int
) -> Rollouts:
    """`probs [M + pending, outcomes, N]` holds the computations' tables, and then those of what is pending.

    The worlds have `numbers [N, D]` and `weights [N]`.
    """
    count, (groups, overlap) = len(costs), _parts(numbers, weights, probs)
    rates = (entr(probs @ weights).sum(1) - entr(probs).sum(1) @ weights)[:count] / costs
    parts = [(own[own < count], own[own >= count]) for own in groups if own[0] < count]
    parts = [(own[rates[own].argsort(descending=True, stable=True)], due) for own, due in parts]
    leads = [own if len(own) <= MANY else own[:FAVOURITES] for own, _ in parts]
    work = sum((len(lead) + 1) * (len(own) * probs.shape[1] + 64) for lead, (own, _) in zip(leads, parts, strict=True))
    size = max(FEWEST_ROLLOUTS, min(MOST_ROLLOUTS, WORK // (work * len(weights))))
    played = [
        _played(weights, probs[own], probs[due], costs[own], objective, repeat, len(leads[n]), size, derive(seed, n))
        for n, (own, due) in enumerate(parts)
    ]
    free, found = [steps[:, -1:] for steps in played], []
    for number, (lead, steps) in enumerate(zip(leads, played, strict=True)):
        rest = [other.expand(-1, len(lead), -1, -1) for n, other in enumerate(free) if n != number]
        later = _merged([steps[:, :-1, :, 1:], *rest], objective.budget - costs[lead, None, None], objective.price)
        found.append((steps[3, :-1, :, 0] - objective.price * costs[lead, None], *later))
    first, gains, short = (torch.cat(own) for own in zip(*found, strict=True))
    cut = bool(short.double().mean() > 0.05) or any(steps[3].max() > SHARP for steps in played)
    within = cache(lambda budget: _merged(free, budget, objective.price)[0][0])
    return Rollouts(torch.cat(leads), first, gains, within, cut, overlap)


def _merged(parts: list[Tensor], budget: Tensor | float, price: float) -> tuple[Tensor, Tensor]:
    """The net gains when the parts' `Steps` run best first, and whether some part's ran out too soon."""
    merged = Steps(*torch.cat(parts, -1))
    order = merged.rates.argsort(dim=-1, descending=True, stable=True)
    rates, each, counts, gains = (values.gather(-1, order) for values in merged)
    left = budget - (each * counts).cumsum(-1) + each * counts
    room = (left / each.clamp_min(1e-300) + COST_TOLERANCE).floor().clamp_min(0)
    return (counts.minimum(room) * (gains - price * each)).sum(-1), ((rates > 0) & (counts == 0) & (room > 0)).any(-1)


def _parts(numbers: Tensor, weights: Tensor, probs: Tensor) -> tuple[list[Tensor], float]:
    """Groups of tables that vary independently over the worlds, and the information that they still seem to share."""
    centred = probs - (probs @ weights)[..., None]
    scaled = (centred / (probs @ weights).clamp_min(1e-300).sqrt()[..., None]).float()
    aims = scaled[..., torch.linspace(0, len(weights) - 1, 16).long()]
    for _ in range(2):  # the functions of the world that each outcome tells most of
        aims = torch.linalg.qr(scaled @ (weights.float()[:, None] * (scaled.mT @ aims))).Q
    signals = (aims[..., :3].mT @ scaled).double()
    ranks = torch.searchsorted(signals.sort().values, signals.contiguous()).double()
    sizes = signals.square() @ weights
    ranks = (ranks - (ranks @ weights)[..., None]) * (sizes > 1e-6 * sizes.amax(1, keepdim=True))[..., None]
    ranks = ranks * weights.sqrt()
    ranks = ranks / ranks.norm(dim=-1, keepdim=True).clamp_min(1e-300)
    copies = distinct_rows(numbers)[1]  # of a particle count once
    chance = float(torch.zeros_like(weights).index_add(0, copies, weights).square().sum())
    squares = torch.einsum("ain,bjn->abij", ranks, ranks).square()
    joined = (squares.amax((2, 3)) > min(CLEAR**2 * chance, 0.02)) | torch.eye(len(probs), device=probs.device).bool()
    reads = _reads(numbers[once := firsts(copies).sort().values], ranks[:, 0, once]).double()
    joined |= reads @ reads.T > 0
    for _ in range(len(probs).bit_length()):
        joined = joined.double() @ joined.double() > 0
    overlap = float((squares[..., 0, 0] - chance)[~joined].sum()) / 4
    parts = [own.nonzero()[:, 0] for own in joined.unique(dim=0)]
    if sum(bool(sizes[own].max() > 1e-12) for own in parts) > numbers.shape[1]:  # independent only in pairs
        return [torch.cat(parts).sort().values], 0.0
    return parts, max(0.0, overlap)


def _reads(numbers: Tensor, signals: Tensor) -> Tensor:
    """`[M, D]`: whether `signals [M, N]` are alike in worlds where a number is, as even a fast wave is (Chatterjee)."""
    signals = standardised(signals.T).float()
    orders = numbers.T[:MAX_NUMBERS].argsort(stable=True)
    alike = [((own := signals[order])[1:] * own[:-1]).sum(0) for order in orders]
    return torch.stack(alike, 1) > CLEAR * len(signals) ** 0.5


def _played(
    weights: Tensor,
    probs: Tensor,
    pending: Tensor,
    costs: Tensor,
    objective: Objective,
    repeat: bool,
    leads: int,
    size: int,
    seed: int,
) -> Tensor:
    """One part's `Steps`, `[4, leads + 1, size, rounds]`: from each of the first `leads` steps, and from any.

    Where the weights give out, a last block has a rate and no steps.
    """
    count, stream = len(costs), generator(seed, weights.device)
    levels = even_uniforms(1, size, len(pending) + MAX_ROUNDS, seed).to(weights).repeat(leads + 1, 1)
    weights, noise = weights.expand(len(levels), -1), entr(probs).sum(1)
    logs, rows = probs.clamp_min(1e-100).log(), torch.arange(len(levels), device=levels.device)

    def normalised(weights: Tensor) -> Tensor:
        return weights.clamp_min_(1e-100).div_(weights.sum(1, keepdim=True))

    def told(weights: Tensor) -> tuple[Tensor, Tensor]:
        chances = (weights @ probs.flatten(0, 1).T).unflatten(1, (count, -1))
        return chances, (entr(chances).sum(-1) - weights @ noise.T).clamp_min(0)

    for table, own in zip(pending, levels.T[MAX_ROUNDS:], strict=True):
        weights = normalised(weights * table[quantile_index(weights @ table.T, own)])
    left, taken = torch.full_like(levels[:, 0], objective.budget), levels.new_zeros(len(levels), count)
    least, (chances, gains), found = torch.full_like(left, math.inf), told(weights), []
    for number in range(MAX_ROUNDS):
        open_ = fits(costs, left[rows, None]) & (repeat | (taken[rows] == 0))
        rates, runs = (gains / costs - objective.price).masked_fill(~open_, 0).max(1)
        if not number:
            rates[:-size], runs[:-size] = math.inf, rows[:-size] // size
        least[rows] = rates = rates.minimum(least[rows]).clamp_min(0)
        found.append(levels.new_zeros(4, len(levels)))
        found[-1][0, rows], found[-1][1, rows] = rates, costs[runs]
        spread = weights.square().sum(1) * FEWEST_WORLDS < 1
        if not (going := (rates > 0) & (spread | (not number))).any() or number == MAX_ROUNDS - 1:
            break
        rows, runs, weights, at = rows[going], runs[going], weights[going], going.nonzero()[:, 0]
        gain, level = gains[at, runs], levels[rows, number]
        repeats = (BLOCK / gain).minimum(GRAIN * taken[rows, runs]).minimum(left[rows] / costs[runs] + COST_TOLERANCE)
        repeats = repeats.floor().clamp_min(1)
        likelihoods = probs[runs, quantile_index(chances[at, runs], level)]
        for run in runs[repeats > 1].unique().tolist():  # Poisson counts of each outcome, in a world that is drawn
            some = (runs == run) & (repeats > 1)
            means = repeats[some, None] * probs[run].T[quantile_index(weights[some], level[some])]
            sums = torch.poisson(means, stream) @ logs[run]
            likelihoods[some] = sums.sub_(sums.amax(1, keepdim=True)).clamp_min_(-200).exp_()
        chances, gains = told(weights := normalised(likelihoods.mul_(weights)))
        # Through a block, what a step tells falls from what was foreseen to what the next one would tell.
        mean = gain.lerp(gains.gather(1, runs[:, None])[:, 0], (repeats - 1) / repeats / 2)
        found[-1][2, rows], found[-1][3, rows] = repeats, mean
        left[rows], taken[rows, runs] = left[rows] - repeats * costs[runs], taken[rows, runs] + repeats
    return torch.stack(found, -1).unflatten(1, (-1, size))
