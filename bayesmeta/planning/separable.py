"""Fits utilities by sums and products of functions of one part each, whose expectations are then sums and products.

The fit is a regression on the particles, so it doesn't matter where or how the user's code works the utilities out.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..inference.cells import standardised
from .parts import Part

SWEEPS, PRODUCT_SWEEPS, STAGES, MAX_PRODUCTS = 3, 5, 3, 8
EXACT = 0.01  # a fit that leaves this share of the variance needs no product
CLEAR = 4.0  # the standard errors by which a product must improve the fit


class Separable(NamedTuple):
    """D utilities as `constants [D]`, plus each part's `effects [K, D]`, plus R products of its `factors [K, R]`.

    `owners [R]` are the decisions that the products belong to; `left [D]` is the variance that the fit leaves.
    """

    constants: Tensor
    effects: list[Tensor]
    factors: list[Tensor]
    owners: Tensor
    left: Tensor


class _Regressors:
    """A part's `basis [n, F]` and `cells [n]` in the worlds that are fitted; and the basis `by_cell [K, F + 1]`."""

    def __init__(self, part: Part) -> None:
        self.basis, self.cells = part.basis[part.rows], part.cells[part.rows]
        self.squares, self.slope = self.basis.square(), part.averaged(standardised(part.points)).mean(1, True)
        self.by_cell = torch.nn.functional.pad(part.averaged(part.basis), (0, 1), value=len(self.cells) ** -0.5)

    def slopes(self, targets: Tensor) -> Tensor:
        """`[F, T]` for centred `targets [n, T]`; zero where chance or a few outliers would explain them."""
        slopes = self.basis.T @ targets
        clarity = (slopes.square() / (self.squares.T @ targets.square()).clamp_min(1e-300)).sum(0)
        return slopes * (clarity > 2 * len(slopes) + 20)

    def factor(self, targets: Tensor, others: Tensor) -> Tensor:
        """`[K, T]`, the function whose product with `others [n, T]` is nearest to `targets [n, T]`."""
        both = torch.cat([others.square(), others * targets], 1)
        masses, pulls = both.new_zeros(len(self.by_cell), both.shape[1]).index_add_(0, self.cells, both).chunk(2, 1)
        gram = self.by_cell.T @ (masses.T[..., None] * self.by_cell)
        gram.diagonal(dim1=1, dim2=2).add_(1e-4 * masses.sum(0)[:, None] / len(targets) + 1e-200)
        return self.by_cell @ torch.linalg.solve_ex(gram, pulls.T @ self.by_cell).result.T


def separable(parts: list[Part], table: Tensor) -> Separable:
    """For the utilities `table [n, D]` in the parts' `rows`. Each stage adds a product where that beats sums alone."""
    regressors, rest, owners = [_Regressors(part) for part in parts], table.clone(), parts[0].rows[:0]
    factors, (slopes, errors) = [own.by_cell[:, :0] for own in regressors], _sums(regressors, table)
    chance = 1 + 2 * sum(own.basis.shape[1] for own in regressors) / len(table)  # what so many parameters would fit
    tried = errors.var(0).argsort(descending=True, stable=True)
    for _ in range(STAGES):
        tried = tried[(errors.var(0) > EXACT * table.var(0))[tried]][: MAX_PRODUCTS - len(owners)]
        if not len(tried):
            break
        found, fitted = _products(regressors, rest[:, tried])
        new, left = _sums(regressors, rest[:, tried] - fitted)
        gains = errors[:, tried].square() - chance * left.square()
        better = gains.mean(0) > CLEAR * gains.std(0) / len(table) ** 0.5
        owners = torch.cat([owners, tried := tried[better]])
        rest[:, tried] -= fitted[:, better]
        factors = [torch.cat([old, own[:, better]], 1) for old, own in zip(factors, found, strict=True)]
        for old, own in zip([errors, *slopes], [left, *new], strict=True):
            old[:, tried] = own[:, better]
    effects = [own.by_cell[:, :-1] @ slope for own, slope in zip(regressors, slopes, strict=True)]
    return Separable(rest.mean(0), effects, factors, owners, errors.var(0))


def _sums(regressors: list[_Regressors], table: Tensor) -> tuple[list[Tensor], Tensor]:
    """Each part's slopes `[F, T]` in a sum that is near `table [n, T]`, by backfitting; and what that leaves."""
    rest, slopes = table - table.mean(0), [table.new_zeros(own.basis.shape[1], table.shape[1]) for own in regressors]
    for _ in range(SWEEPS):
        for own, slope in zip(regressors, slopes, strict=True):
            rest.addmm_(own.basis, slope.copy_(own.slopes(rest.addmm_(own.basis, slope))), alpha=-1)
    return slopes, rest


def _products(regressors: list[_Regressors], table: Tensor) -> tuple[list[Tensor], Tensor]:
    """Each part's factors `[K, T]` of a product that is near `table [n, T]` but for a constant; and that product.

    Alternating least squares needs good starts. Flat factors start from the least and the greatest utility. Factors
    whose means are zero start as slopes: in every part, and in those that bear on the size of the utility.
    """
    targets, constants = table.repeat(1, 4), torch.cat([*table.aminmax(dim=0), table.mean(0).repeat(2)])
    sizes, factors = (table - table.mean(0)).abs(), []
    for own in regressors:
        flat, bears = torch.ones_like(own.slope).expand(-1, len(table.T)), own.slopes(sizes - sizes.mean(0)).any(0)
        factors.append(torch.cat([flat, flat, flat * own.slope, torch.where(bears, own.slope, flat)], 1))
    for _ in range(PRODUCT_SWEEPS):
        later, product = [torch.ones_like(targets)], torch.ones_like(targets)
        for own, factor in zip(regressors[:0:-1], factors[:0:-1], strict=True):
            later.append(later[-1] * factor[own.cells])
        for own, factor in zip(regressors, factors, strict=True):
            product = product * factor.copy_(own.factor(targets - constants, product * later.pop()))[own.cells]
        centred = product - product.mean(0)
        slopes = (centred * targets).sum(0) / centred.square().sum(0).clamp_min(1e-300)
        factors[0] *= slopes
        constants = (targets - (product := slopes * product)).mean(0)
    best = (targets - product).var(0).nan_to_num(torch.inf).view(4, -1).argmin(0)
    best = best * table.shape[1] + torch.arange(table.shape[1], device=table.device)
    return [factor[:, best] for factor in factors], product[:, best]
