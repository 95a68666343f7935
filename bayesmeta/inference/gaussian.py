"""A Gaussian posterior in square-root form, which stays accurate for vague priors and exact reveals."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core.errors import HistoryError
from ..program.structure.readings import Reading
from .families import REVEAL_TOLERANCE, NormalFamily

# A quantity whose standard deviation has fallen to this share of its prior one is known exactly.
KNOWN = 1e-10
MAX_RECENT = 64


@dataclass(frozen=True)
class Gaussian:
    """The law of `mean + T @ z` for standard Normal z, with T = `factor` - `left`ᵀ `right`.

    A 1-D `factor` stands for a diagonal one. The low-rank term holds recent updates, so that a short history
    of a large model needs no dense matrix.
    """

    mean: Tensor
    factor: Tensor
    left: Tensor
    right: Tensor

    @classmethod
    def standard(cls, size: int) -> "Gaussian":
        ones = torch.ones(size, dtype=torch.float64)
        return cls(0 * ones, ones, ones.new_zeros(0, size), ones.new_zeros(0, size))

    @property
    def independent(self) -> bool:
        return self.factor.ndim == 1 and not len(self.left)

    def loadings(self, weights: Tensor) -> Tensor:
        """The coefficients on z of the linear functions `weights [..., n]`."""
        loadings = weights * self.factor if self.factor.ndim == 1 else weights @ self.factor
        return loadings.sub_(weights @ self.left.T @ self.right) if len(self.left) else loadings

    def deviations(self, noise: Tensor) -> Tensor:
        """T @ z for each z in `noise [..., n]`."""
        return Gaussian(self.mean, self.factor.t(), self.right, self.left).loadings(noise)

    def conditioned(self, reading: Reading, value: float, repeats: int = 1) -> "Gaussian":
        """The posterior after `repeats` readings whose mean, less the earlier elements' part, is `value`."""
        weights, offset, noise = self.mean.new_tensor(reading.terms[0]), reading.terms[1], reading.terms[2]
        noise /= repeats
        loading = self.loadings(weights)
        signal, expected = float(loading @ loading), offset + float(weights @ self.mean)
        scale = float(weights.norm())
        if noise == 0 and signal <= (KNOWN * scale) ** 2:
            size = abs(offset) + float(weights.abs() @ self.mean.abs())
            if abs(value - expected) > REVEAL_TOLERANCE * size + 10 * KNOWN * scale:
                raise HistoryError(f"the outcome {value:.9g} is impossible: it must be {expected:.9g}.")
            return self
        if self.independent and reading.block >= 0:
            block, mean, factor = reading.block, self.mean.clone(), self.factor.clone()
            state = torch.stack([mean[block], factor[block] ** 2])
            terms = mean.new_tensor([reading.terms[0][block], offset, noise])
            mean[block], variance = NormalFamily().updated(state, terms.unbind(), mean.new_tensor(value))
            factor[block] = variance.sqrt()
            return replace(self, mean=mean, factor=factor)
        total, gain = signal + noise, self.deviations(loading)
        mean = self.mean + gain * ((value - expected) / total)
        left = torch.cat([self.left, gain[None] / (total + (total * noise) ** 0.5)])  # Potter's update
        right = torch.cat([self.right, loading[None]])
        if len(left) < MAX_RECENT:
            return Gaussian(mean, self.factor, left, right)
        factor = self.factor.diag() if self.factor.ndim == 1 else self.factor
        return Gaussian(mean, factor.addmm(left.T, right, alpha=-1), left[:0], right[:0])
