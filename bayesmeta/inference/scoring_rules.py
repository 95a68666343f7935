"""`LogLoss` and `SquaredError` as tables, whose weighted sums give the best report and its value."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.internals import tree_flatten, tree_unflatten
from ..program.rows import columns

LEAST_CHANCE = 1e-4  # that an agent's report gives a class, since its few worlds may miss a rare one


class Logarithmic:
    """The scoring rule of a target with classes. A world's row is 1 for its class, so the means are probabilities."""

    @staticmethod
    def best(sums: Tensor) -> Tensor:
        """Minus the entropy."""
        shares = sums / sums.sum(-1, keepdim=True).clamp_min(torch.finfo(sums.dtype).tiny)
        return torch.where(shares > 0, sums * shares.log(), 0.0).sum(-1)

    @staticmethod
    def score(means: Tensor, rows: Tensor) -> Tensor:
        """Minus the loss of the reports from `means [B, D]` in worlds with these `rows`, and linear in them."""
        chances = means.clamp_min(LEAST_CHANCE)
        return torch.linalg.vecdot(rows, (chances / chances.sum(-1, keepdim=True)).log())

    @staticmethod
    def curvature(means: Tensor) -> Tensor:
        """What a small move in each of the `means` gains, for each unit of its square."""
        return 0.5 / means.clamp_min(LEAST_CHANCE)


@dataclass(frozen=True, eq=False)
class Quadratic:
    """The scoring rule of a target near `centre`. A world's row is 1, its offset from that, and minus the square."""

    centre: Tensor
    shapes: tuple[torch.Size, ...]
    form: Any

    @classmethod
    def about(cls, values: Any, centre: Tensor) -> "Quadratic":
        """For a target that has these `values` in some worlds."""
        leaves, form = tree_flatten(values)
        return cls(centre, tuple(leaf.shape[1:] for leaf in leaves), form)

    def table(self, values: Any) -> Tensor:
        """`[N, 2 + numbers]`."""
        offsets = columns(values) - self.centre
        return torch.cat([torch.ones_like(offsets[:, :1]), offsets, -offsets.square().sum(1, keepdim=True)], 1)

    @staticmethod
    def explained(sums: Tensor) -> Tensor:
        """What reporting the mean saves over reporting the centre; it scales with the sums `[..., D]`."""
        return sums[..., 1:-1].square().sum(-1) / sums[..., 0].clamp_min(torch.finfo(sums.dtype).tiny)

    def best(self, sums: Tensor) -> Tensor:
        """Minus the variance."""
        return self.explained(sums) + sums[..., -1]

    @staticmethod
    def score(means: Tensor, rows: Tensor) -> Tensor:
        """Minus the loss of the reports from `means [B, D]` in worlds with these `rows`, and linear in them."""
        reports = means[:, 1:-1]
        return rows[:, -1] + (reports * (2 * rows[:, 1:-1] - reports * rows[:, :1])).sum(1)

    @staticmethod
    def curvature(means: Tensor) -> Tensor:
        """What a move in each of the `means` gains, for each unit of its square."""
        return torch.nn.functional.pad(torch.ones_like(means[..., 1:-1]), (1, 1))

    def report(self, means: Tensor) -> Any:
        """The decision, from the table's means `[D]`."""
        return self.shaped(self.centre + means[1:-1] / means[0])

    def shaped(self, flat: Tensor) -> Any:
        """Numbers in the form of the target, with a float for each scalar."""
        pieces = zip(flat.cpu().split([shape.numel() for shape in self.shapes]), self.shapes, strict=True)
        return tree_unflatten([own.reshape(shape) if shape else float(own) for own, shape in pieces], self.form)


ScoringRule = Logarithmic | Quadratic
LOGARITHMIC = Logarithmic()
