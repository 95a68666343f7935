"""Weights on particles that take in a block of repeats at once, from its mean readings."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..inference.batched.base import Repeating
from ..inference.batched.many_runs import QuasiLikelihood
from ..inference.batched.weighted import WeightedBeliefs, by_option
from .companions import relative
from .signals import Signal


def quasi_likelihood(signal: Signal, rows: Tensor) -> Tensor:
    """`[1 + R, N]` on the particles at `rows`: a run's log likelihood is the first row plus readings times the rest."""
    found = [QuasiLikelihood.of(*own) for own in zip(signal.means.T, signal.variances.T, strict=True)]
    slopes, offsets, _ = map(torch.stack, zip(*found, strict=True))
    return torch.cat([-offsets.sum(0, keepdim=True), slopes])[:, rows]


@dataclass(frozen=True)
class QuasiWeighted(WeightedBeliefs, Repeating):
    """`terms` gives each option's `quasi_likelihood`."""

    terms: Callable[[int], Tensor]

    def after(self, options: Tensor, readings: Tensor, repeats: Tensor) -> "QuasiWeighted":
        logs, sums = (
            torch.empty_like(self.weights),
            repeats[:, None] * torch.nn.functional.pad(readings, (1, 0), value=1),
        )
        for option, rows in by_option(options):
            terms = self.terms(option).to(logs.dtype)
            logs[rows] = sums[rows, : len(terms)].to(logs.dtype) @ terms
        return self.reweighted(relative(logs))

    def worth(self, options: Tensor) -> Tensor:
        mean, square, noise = self._sums("moments", options[:, None])[:, 0, 0].double().unbind(-1)
        return noise / (square - mean**2).clamp_min(1e-300)
