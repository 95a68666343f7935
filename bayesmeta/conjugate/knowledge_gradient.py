"""The expected maximum of lines in a standard Normal Z: the knowledge gradient's formula.

Line d is `slopes[d] * Z - gaps[d]`, with `gaps >= 0` and at least one gap zero. The upper envelope is convex, so
its expectation is a sum over its kinks (Frazier, Powell and Dayanik, 2009).
"""

import math
from collections.abc import Callable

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
    if slopes.shape[-1] <= 2:
        return gaps.expand_as(slopes), slopes.abs()
    unit = slopes.abs().amax().clamp_min(1e-300)
    rough_gaps, rough_slopes = (gaps / unit).float(), (slopes / unit).float()
    ratios = rough_slopes / (rough_gaps + 1e-9)
    sides = []
    for sign, first in ((1.0, ratios.max(-1).indices), (-1.0, ratios.min(-1).indices)):
        further = [torch.sub(rough_gaps, rough_slopes, alpha=sign * z).min(-1).indices for z in (1.0, 2.5)]
        lines = torch.stack([first, *further], -1)
        rises, steepest = (sign * slopes.gather(-1, lines)).clamp_min(0).cummax(-1)
        drops = gaps.expand_as(slopes).gather(-1, lines.gather(-1, steepest)) * (rises > 0)
        zero = torch.zeros_like(rises[..., :1])
        sides.append((drops.diff(prepend=zero).clamp_min(0), rises.diff(prepend=zero)))
    return torch.cat([sides[0][0], sides[1][0]], -1), torch.cat([sides[0][1], sides[1][1]], -1)
