"""Conditional means with no assumption of smoothness: the rivals that a regression is tested against."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.seeds import generator
from ..inference.cells import Cells, standardised

POINTS_PER_CELL, MAX_CELLS = 16, 4096
SIGNIFICANT = 4.5  # standard errors
NEIGHBOURS, MAX_SEARCHED = 4, 2**16


def in_cells(inputs: Tensor, outputs: Tensor, weights: Tensor, errors: float = SIGNIFICANT) -> Tensor:
    """`[2, N, D]`: the mean of each half's `outputs` in nested boxes of `inputs`, at every row.

    A box keeps the mean of the box around it unless its own differs by so many `errors`, so the resolution is fine at
    a step or a spike and coarse where there is only noise. Each half cuts its own boxes, so that the two
    disagree where a cut matters.
    """
    half = len(inputs) // 2
    return torch.stack([_in_cells(inputs, outputs, weights, errors, rows) for rows in (slice(half), slice(half, None))])


def _nested_sums(inputs: Tensor, terms: Sequence[Tensor], rows: slice) -> tuple[Tensor, list[list[Tensor]]]:
    """Each row's box among those cut on `rows`, and the sums of those rows' `terms` in them, the finest first."""
    own, stream = inputs[rows], generator(rows.start or 0, inputs.device)
    # Drawn with replacement, since halves that are spread evenly would otherwise cut at the same places.
    some = torch.randint(len(own), (min(len(own), 4 * MAX_CELLS),), generator=stream, device=own.device)
    partition = Cells(own[some], min(MAX_CELLS, max(2, len(own) // POINTS_PER_CELL)))
    cells, count = partition(inputs), 2 ** len(partition.cuts)
    levels = [[term.new_zeros(count, term.shape[1]).index_add_(0, cells[rows], term) for term in terms]]
    while len(levels[-1][0]) > 1:
        levels.append([sums.unflatten(0, (-1, 2)).sum(1) for sums in levels[-1]])
    return cells, levels


def _views(inputs: Tensor) -> list[Tensor]:
    """Each input alone, and then all at once."""
    inputs = standardised(inputs)
    return [*inputs.split(1, 1), inputs] if inputs.shape[1] > 1 else [inputs]


def misfit_in_cells(inputs: Tensor, residuals: Tensor, weights: Tensor) -> float:
    """The largest significant root mean square that a column of `residuals` has in boxes of any size."""
    weighted, largest = weights[:, None] * residuals, 0.0
    for some in _views(inputs):
        for mass, total, squares in _nested_sums(some, (weights[:, None], weighted, weighted**2), slice(None))[1]:
            products = total**2 - squares  # of different rows, so noise adds nothing on average
            significant = products.sum(0) > SIGNIFICANT * (2 * (squares**2).sum(0)).sqrt()
            largest = max(largest, float(((products / mass).nan_to_num().sum(0) * significant).max()))
    return largest**0.5


def _in_cells(inputs: Tensor, outputs: Tensor, weights: Tensor, errors: float, rows: slice) -> Tensor:
    mass, weighted = weights[rows, None], weights[rows, None] * outputs[rows]
    cells, levels = _nested_sums(inputs, (mass, mass**2, weighted, mass * weighted, weighted**2), rows)
    fits = (levels[-1][2] / levels[-1][0]).nan_to_num()
    for mass, squared, total, cross, squares in reversed(levels[:-1]):
        fits, means = fits.repeat_interleave(2, 0), total / mass
        variances = (squares - 2 * means * cross + means**2 * squared).clamp_min(0) / mass**2
        clear = ((means - fits) ** 2 > errors**2 * variances) & (mass**2 > POINTS_PER_CELL / 2 * squared)
        fits = torch.where(clear, means, fits)
    return fits[cells]


def corrected(inputs: Tensor, outputs: Tensor, weights: Tensor, fits: Tensor) -> Tensor:
    """Each half's `fits [2, N, D]` plus the means of what they miss, along each input and then in all at once."""
    for some in _views(inputs):
        fits = fits + in_cells(some, outputs - by_half(fits)[1], weights)
    return fits


def by_half(fits: Tensor) -> tuple[Tensor, Tensor]:
    """From the two halves' `fits [2, N, D]`: each row's prediction by the other half's, and by its own."""
    half = fits.shape[1] // 2
    return torch.cat([fits[1, :half], fits[0, half:]]), torch.cat([fits[0, :half], fits[1, half:]])


def at_neighbours(inputs: Tensor, tables: Sequence[Tensor], weights: Tensor, rows: Tensor) -> list[Tensor]:
    """For each of `rows`, the mean of each table over the nearest rows of the other half."""
    from scipy.spatial import KDTree

    points, half = standardised(inputs).asinh().cpu().numpy(), len(inputs) // 2
    nearest = rows.new_empty(len(rows), NEIGHBOURS)
    for asking, start in ((rows < half, half), (rows >= half, 0)):
        others = torch.arange(start, start + half, 1 + half // MAX_SEARCHED)
        # An approximate search stays quick in many dimensions.
        found = KDTree(points[others]).query(points[rows[asking].cpu()], NEIGHBOURS, eps=points.shape[1] / 3)[1]
        nearest[asking] = others[torch.from_numpy(found)].to(rows.device)
    shares = (weights[nearest] / weights[nearest].sum(1, True)).nan_to_num()[:, None]
    return [(shares @ table[nearest])[:, 0] for table in tables]
