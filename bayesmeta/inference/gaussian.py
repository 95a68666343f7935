"""A Gaussian posterior in square-root form, which stays accurate for vague priors and exact reveals."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.errors import HistoryError
from ..program.structure.readings import Reading
from .families import REVEAL_TOLERANCE, NormalFamily

# A quantity whose standard deviation has fallen to this share of its prior one is known exactly.
KNOWN = 1e-10


@dataclass(frozen=True)
class Gaussian:
    """The law of `mean + factor @ z` for standard Normal z. A 1-D `factor` stands for a diagonal one."""

    mean: Tensor
    factor: Tensor

    @property
    def independent(self) -> bool:
        return self.factor.ndim == 1

    def loadings(self, weights: Tensor) -> Tensor:
        """The coefficients on z of the linear functions `weights [..., n]`."""
        return weights * self.factor if self.independent else weights @ self.factor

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
            return Gaussian(mean, factor)
        factor = self.factor.diag() if self.independent else self.factor
        total, gain = signal + noise, factor @ loading
        shrink = 1 / (total + (total * noise) ** 0.5)  # Potter's update
        mean = self.mean + gain * ((value - expected) / total)
        return Gaussian(mean, factor.addr(gain, loading, alpha=-shrink))
