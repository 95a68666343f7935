"""The expected maximum of lines in a standard Normal Z: the knowledge gradient's formula.

Line d is `slopes[d] * Z - gaps[d]`, with `gaps >= 0` and at least one gap zero. The upper envelope is convex, so
its expectation is a sum over its kinks (Frazier, Powell and Dayanik, 2009).
"""

import math
from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor

# Beyond this z / √2 the Normal density would underflow, which is slow.
_FAR = 24.0
# A decision's lead moves along one direction if the others carry no more than this share of it.
ALIGNED = 1e-8


def excess(gaps: Tensor, sds: Tensor) -> Tensor:
    """E max(0, sds * Z - gaps)."""
    z = torch.addcdiv(gaps.new_zeros(()), gaps, sds, value=math.sqrt(0.5)).nan_to_num_(_FAR).clamp_max_(_FAR)
    density = torch.addcmul(z.new_tensor(-math.log(2 * math.pi) / 2), z, z, value=-1).exp_()
    return density.addcmul_(z.erfc(), z, value=-math.sqrt(0.5)).mul_(sds)


def expected_maximum(gaps: Tensor, slopes: Tensor, *shapes: Tensor, excess: Callable[..., Tensor] = excess) -> Tensor:
    """E max over the last dimension, exactly. Z may be any symmetric law, given its `excess` and rows' `shapes`."""
    rows, drops, rises = kinks(gaps, slopes)
    shape, gains = slopes.shape[:-1], excess(drops.abs(), rises, *(own.flatten()[rows] for own in shapes))
    return gaps.new_zeros(shape.numel()).index_add_(0, rows, gains).view(shape)


def expected_gain(
    gaps: Tensor, scores: Tensor, sds: Tensor, *shapes: Tensor, excess: Callable[..., Tensor] = excess
) -> Tensor:
    """The same for slopes of `scores [..., G]` times `sds [...]`. A lone rival comes without the leader's line."""
    if scores.shape[-1] == 1:
        return excess(gaps[..., 0], sds.mul_(scores[..., 0].abs()), *shapes)
    return expected_maximum(gaps, scores * sds[..., None], *shapes, excess=excess)


def kinks(gaps: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each kink of the envelopes: its row among the flattened ones, and the growth there in gap and in slope.

    The kink lies at the ratio of the two. Entries with no growth in slope are padding.
    """
    count = slopes.shape[-1]
    slopes, order = slopes.sort(-1)
    gaps = gaps.expand_as(slopes).gather(-1, order).view(-1, count)
    # A line matters only if it is higher at Z = 0 than all that are steeper, or all that are less steep.
    kept = torch.zeros_like(gaps, dtype=torch.bool)
    kept[:, 0] = kept[:, -1] = True
    kept[:, 1:] |= gaps[:, 1:] < gaps.cummin(-1).values[:, :-1]
    kept[:, :-1] |= gaps[:, :-1] < gaps.flip(-1).cummin(-1).values.flip(-1)[:, 1:]
    places = kept.flatten().nonzero()[:, 0]
    gaps, slopes = gaps.flatten()[places], slopes.flatten()[places]
    column = places % count
    inner = (column > 0) & (column < count - 1) & (gaps > 0)
    hull = _hull(gaps, slopes, inner, count)
    gaps, slopes, rows = gaps[hull], slopes[hull], places[hull] // count
    return rows[1:], gaps.diff(), slopes.diff().masked_fill_(rows.diff() != 0, 0)


def _hidden(gaps: Tensor, slopes: Tensor, left: Tensor | slice, own: Tensor | slice, right: Tensor | slice) -> Tensor:
    """Whether a line is nowhere above both its neighbours in slope."""
    gap, slope = gaps[own], slopes[own]  # measured from itself, so that a huge neighbour can't swamp a small one
    return (gap - gaps[left]) * (slopes[right] - slope) >= (gaps[right] - gap) * (slope - slopes[left])


def _hull(gaps: Tensor, slopes: Tensor, inner: Tensor, longest: int) -> Tensor:
    """The positions of the lines on the envelopes. Only `inner` lines may go, so rows never mix."""
    places = torch.arange(len(gaps), device=gaps.device)
    if longest > 128:  # the envelope of every 16th line hides long runs at once, which would else go one by one
        sample = (~inner | (places & 15 == 0)).nonzero()[:, 0]
        coarse = sample[_hull(gaps[sample], slopes[sample], inner[sample], longest // 16)]
        spans = coarse.diff()
        left, right = (ends.repeat_interleave(spans) for ends in (coarse[:-1], coarse[1:]))
        hidden = torch.zeros_like(inner)
        hidden[:-1] = _hidden(gaps, slopes, left, slice(0, -1), right)
        hidden[coarse] = False
        places = (~hidden).nonzero()[:, 0]
        gaps, slopes, inner = gaps[places], slopes[places], inner[places]
    while True:
        hidden = inner.clone()
        hidden[1:-1] &= _hidden(gaps, slopes, slice(0, -2), slice(1, -1), slice(2, None))
        suspects = hidden.nonzero()[:, 0]
        if 16 * len(suspects) <= len(gaps):
            break
        kept = (~hidden).nonzero()[:, 0]
        gaps, slopes, inner, places = gaps[kept], slopes[kept], inner[kept], places[kept]
    # Few lines go at a time now, so follow just the neighbours of those that went, along a linked list.
    before = torch.arange(-1, len(gaps) - 1, device=gaps.device)
    after, alive, hidden = before + 2, torch.ones_like(inner), torch.zeros_like(inner)
    while len(suspects):
        hidden[suspects] = True
        waits = hidden[before[suspects]]  # of two neighbours, only the first can be unlinked at once
        hidden[suspects] = False
        going = suspects[~waits]
        left, right = before[going], after[going]
        after[left], before[right], alive[going] = right, left, False
        suspects = torch.cat([left, right, suspects[waits]]).unique()
        suspects = suspects[inner[suspects]]
        suspects = suspects[_hidden(gaps, slopes, before[suspects], suspects, after[suspects])]
    return places[alive]


def main_kinks(gaps: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """Gaps and standard deviations `[..., J]` whose summed `excess` is close under `expected_maximum`.

    `slopes` are relative to the leading line's. On each side of zero this keeps the first line to overtake
    the leader and the highest at two further points, which is far cheaper than the whole envelope.
    """
    if (count := slopes.shape[-1]) <= 2:
        return gaps.expand_as(slopes), slopes.abs()
    unit = slopes.abs().amax().clamp_min(1e-300)
    # Torch is slow along a short last dimension, so a few lines go first in memory.
    layout = torch.contiguous_format if count < 32 else torch.preserve_format
    gaps, slopes = (own.movedim(-1, 0) for own in (gaps[(None,) * (slopes.dim() - gaps.dim())], slopes))
    behind, rough = ((own / unit).to(torch.float32, memory_format=layout) for own in (0 - gaps, slopes))
    ratios = rough / (1e-9 - behind)
    further = (torch.add(behind, rough, alpha=z) for z in (1.0, -1.0, 2.5, -2.5))
    lines = torch.stack([_highest(scores) for scores in chain((ratios, -ratios), further)]).long()
    drops, rises = (own.expand_as(slopes).gather(0, lines).unflatten(0, (-1, 2)) for own in (gaps, slopes))
    rises[:, 1].neg_()
    dropped = risen = gaps.new_zeros(())
    for drop, rise in zip(drops, rises, strict=True):
        drop.sub_(dropped).masked_fill_(rise.sub_(risen).clamp_min_(0) == 0, 0)
        dropped, risen = dropped + drop, risen + rise
    return drops.clamp_min_(0).flatten(0, 1).movedim(0, -1), rises.flatten(0, 1).movedim(0, -1)


def _highest(scores: Tensor) -> Tensor:
    """Nearly `argmax(0)`, if the highest float32 score isn't negative. It overwrites them.

    Such floats sort as their bits do. So with each one's place in its last bits, the far quicker `amax` serves.
    """
    places = torch.arange(len(scores), dtype=torch.int32, device=scores.device).view(-1, *[1] * (scores.dim() - 1))
    mask = 2 ** (len(scores) - 1).bit_length() - 1
    return scores.view(torch.int32).bitwise_and_(~mask).bitwise_or_(places).amax(0) & mask
