"""Partitions of space into boxes that hold equally many points."""

import math

import torch


class Cells:
    """A partition of space into about `count` boxes that hold equally many of `points [N, d]`."""

    def __init__(self, points: torch.Tensor, count: int) -> None:
        self.cuts: list[tuple[torch.Tensor, torch.Tensor]] = []
        cells = torch.zeros(len(points), dtype=torch.long, device=points.device)
        centred = points - points.mean(0)
        for level in range(max(0, round(math.log2(count)))):
            sizes = cells.bincount(minlength=2**level)
            total = lambda values, cells=cells, level=level: values.new_zeros(2**level, values.shape[1]).index_add_(
                0, cells, values
            )
            spread = total(centred**2) - total(centred) ** 2 / sizes.clamp_min(1)[:, None]
            axes = spread.argmax(1)
            along = points.gather(1, axes[cells, None])[:, 0]
            order = along.argsort()
            order = order[cells[order].argsort(stable=True)]
            middles = along[order[(sizes.cumsum(0) - 1 - sizes // 2).clamp(0, len(points) - 1)]]
            tops = along[order[(sizes.cumsum(0) - 1).clamp(0, len(points) - 1)]]
            # A median that is also the maximum would split nothing off.
            middles = torch.where(middles < tops, middles, middles.nextafter(middles - 1 - middles.abs()))
            self.cuts.append((axes, middles))
            cells = 2 * cells + (along > middles[cells])

    def __call__(self, points: torch.Tensor) -> torch.Tensor:
        """The box of each point. Halving the numbers merges neighbours."""
        cells = torch.zeros(len(points), dtype=torch.long, device=points.device)
        for axes, middles in self.cuts:
            cells = 2 * cells + (points.gather(1, axes[cells, None])[:, 0] > middles[cells])
        return cells


def standardised(points: torch.Tensor) -> torch.Tensor:
    """Columns with mean 0 and, unless constant, deviation 1."""
    deviation = points.std(0)
    return torch.where(deviation > 1e-13 * points.abs().amax(0), (points - points.mean(0)) / deviation, 0.0)


def middles_of(values: torch.Tensor, cells: torch.Tensor) -> torch.Tensor:
    """For each occupied cell, in order, its member whose first column is the median."""
    order = values[:, 0].argsort()
    order, sizes = order[cells[order].argsort(stable=True)], cells.unique(return_counts=True)[1]
    return values[order[sizes.cumsum(0) - 1 - sizes // 2]]
