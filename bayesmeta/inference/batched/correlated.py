"""The Gaussian part of a batch of beliefs, where readings or the prior tie its coordinates together."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ...conjugate.gaussian import KNOWN, SquareRoot, gaussian_information
from ...conjugate.knowledge_gradient import expected_maximum, main_kinks
from ...core.hashing import row_keys
from .base import NormalApproximation
from .parts import Readings

# Updates kept apart beyond one for each coordinate, before they are folded together.
SPARE = 16


@dataclass(frozen=True)
class Correlated:
    """A Gaussian in the root's standard coordinates: `mean [B, n]` and covariance I - QᵀQ, `lessons` Q `[B, t, n]`.

    All beliefs share the root's covariance through the loadings, and keep only these low-rank updates, which take
    half the work of a `SquareRoot`. The utilities' loadings are `common [n]`,
    those of the root's leader, plus `loadings [D, n]`.
    """

    readings: Readings
    common: Tensor
    loadings: Tensor
    mean: Tensor
    lessons: Tensor

    @classmethod
    def of(cls, readings: Readings, weights: Tensor, leader: Tensor) -> "Correlated":
        """A batch of one, for utilities with `weights [D, n]` on the coordinates of the readings' Gaussian."""
        assert readings.gaussian is not None
        # The leader is subtracted first, as a lead can be far surer than its sides.
        parts = (weights[leader], weights - weights[leader])
        common, leads = (readings.gaussian.root.loadings(own).to(readings.device) for own in parts)
        return cls(readings, common[0], leads, mean := torch.zeros_like(common), mean[:, None][:, :0])

    @property
    def size(self) -> int:
        return self.mean.shape[1] * min(self.mean.shape[1] + SPARE, self.lessons.shape[1] + 64)

    @property
    def stake_numbers(self) -> int:
        return self.loadings.numel()

    def option_work(self, decisions: int) -> float:
        return decisions * (8 + self.mean.shape[1] / 10)

    def normal_leads(self, leader: int) -> Tensor:
        return self.loadings - self.loadings[leader]

    def take(self, rows: Tensor) -> "Correlated":
        return replace(self, mean=self.mean.index_select(0, rows), lessons=self.lessons.index_select(0, rows))

    def _gains(self, readings: Tensor, rows: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """For `readings [1 or B, M]`: their covariances with the coordinates `[B, M, n]`, signals and noises."""
        loadings, noises = self.readings.terms[0][readings], self.readings.terms[2][readings]
        lessons = self.lessons if rows is None else self.lessons[rows]
        gains = loadings.expand(len(lessons), -1, -1)
        if lessons.shape[1]:
            gains = torch.baddbmm(gains, gains @ lessons.mT, lessons, alpha=-1)
        signals = torch.linalg.vecdot(gains, loadings)
        # What rounding leaves of a revealed quantity's variance must not pass for signal.
        known = signals <= 1e-14 * torch.linalg.vecdot(loadings, loadings)
        if known.any():
            gains, signals = gains * ~known[..., None], signals * ~known
        return gains, signals, noises

    def _covariances(self, gains: Tensor) -> Tensor:
        """`[B, M, D]`, between readings with those `gains` and the utilities less their common part."""
        return gains @ self.loadings.T

    def _variances(self, loadings: Tensor) -> Tensor:
        before = loadings.square().sum(-1)
        left = before - (loadings @ self.lessons.mT).square().sum(-1)
        return left * (left > 1e-14 * before)

    def _deviations(self, noise: Tensor) -> Tensor:
        if not self.lessons.shape[1]:
            return noise
        explained, basis = torch.linalg.eigh(self.lessons @ self.lessons.mT)  # the symmetric square root of I - QᵀQ
        directions = basis.mT @ self.lessons
        shrink = 1 / (1 + (1 - explained).clamp_min(0).sqrt())
        return noise - (noise @ directions.mT * shrink[:, None]) @ directions

    def _taught(self, lesson: Tensor, noise: Tensor) -> tuple["Correlated", Tensor]:
        """The covariance after a reading, and how its standardised surprise moves the mean `[B, 1, n]`.

        `lesson` is the reading's gain and `noise` its noise's variance, with its outcome scaled to unit variance.
        """
        lessons = torch.cat([self.lessons, lesson], 1)
        if lessons.shape[1] > lessons.shape[2] + SPARE:
            lessons = torch.linalg.qr(lessons, mode="r").R
        return replace(self, lessons=lessons), lesson

    def _learn(self, rows: Tensor | None, readings: Tensor) -> tuple["Correlated", Tensor, Tensor, Tensor]:
        """`_taught` for all rows, the `_covariances` of the standardised surprises, and the factor that scales them."""
        own = self
        if type(self) is Correlated and not self.lessons.shape[1] and self.readings.sharp:
            own = Sharp(**vars(self), root=SquareRoot.diagonal(torch.ones_like(self.mean[:, None])))
        gains, signals, noises = own._gains(readings[:, None], rows)
        scale = torch.where(signals > 0, (signals + noises).rsqrt(), 0.0)
        lesson, noise = gains * scale[..., None], (noises * scale**2)[..., None]
        if rows is not None:
            lesson, noise = (x.new_zeros(len(self.mean), *x.shape[1:]).index_copy_(0, rows, x) for x in (lesson, noise))
        after, direction = own._taught(lesson, noise)
        return after, direction[:, 0], own._covariances(lesson)[:, 0], scale

    def _expected(self, rows: Tensor | None, readings: Tensor) -> Tensor:
        mean = self.mean if rows is None else self.mean[rows]
        return self.readings.terms[1][readings] + torch.linalg.vecdot(self.readings.terms[0][readings], mean)

    def draw(self, rows: Tensor | None, readings: Tensor, uniform: Tensor) -> Tensor:
        _, signals, noises = self._gains(readings[:, None], rows)
        return self._expected(rows, readings) + (signals + noises)[:, 0].sqrt() * torch.special.ndtri(uniform)

    def updated(self, rows: Tensor | None, readings: Tensor, outcomes: Tensor) -> tuple["Correlated", Tensor]:
        after, direction, slopes, scale = self._learn(rows, readings)
        surprise = (outcomes - self._expected(rows, readings))[:, None] * scale
        if rows is None:
            shift = direction * surprise
            mean = self.mean + shift
        else:
            shift, slopes = direction[rows] * surprise, slopes[rows]
            mean = self.mean.index_add(0, rows, shift)
        return replace(after, mean=mean), torch.addcmul((shift @ self.common)[:, None], slopes, surprise)

    def previewed(self, readings: Tensor) -> tuple["Correlated", Tensor]:
        """The part after readings that show what is expected, and the utilities' slopes `[B, D]` in their surprise."""
        after, _, slopes, _ = self._learn(None, readings)
        return after, slopes

    def _lines(self, means: Tensor, readings: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        gains, signals, noises = self._gains(readings)
        top, leader = means.max(-1, keepdim=True)
        covariances = self._covariances(gains)
        covariances -= covariances.take_along_dim(leader[:, None], -1)
        return (top - means)[:, None], covariances, signals, noises

    def myopic(self, means: Tensor, readings: Tensor, tails: bool = False) -> Tensor:
        gaps, covariances, signals, noises = self._lines(means, readings)
        return expected_maximum(gaps, covariances.mul_((signals + noises + 1e-300).rsqrt()[..., None]))

    def normal_approximation(self, means: Tensor, readings: Tensor) -> NormalApproximation:
        gaps, covariances, signals, noises = self._lines(means, readings)
        kinks = main_kinks(gaps, covariances.mul_((signals + 1e-300).rsqrt()[..., None]))
        return NormalApproximation(*kinks, torch.where(signals > 0, noises / signals, torch.inf))

    def information(self, readings: Tensor) -> Tensor:
        return gaussian_information(*self._gains(readings)[1:])

    def spread(self, leader: Tensor | None, rival: Tensor | None = None) -> Tensor:
        others = self.loadings[None] if rival is None else self.loadings[rival][:, None]
        own = -self.common if leader is None else self.loadings[leader][:, None]
        leads = own - others
        return self._variances(leads) * (leads.norm(dim=-1) > KNOWN * own.norm(dim=-1))

    def shortfall(self, leader: Tensor, rival: Tensor | None = None) -> Tensor:
        return torch.where(self.spread(leader, rival) > 0, torch.inf, 0.0)

    def deviations(self, count: int, rng: np.random.Generator) -> Tensor:
        noise = self.mean.new_tensor(rng.normal(size=(len(self.mean), count, self.mean.shape[1])))
        return self._deviations(noise) @ (self.loadings + self.common).T

    def keys(self) -> Tensor:
        return row_keys(torch.cat([self.mean, self.lessons.square().sum(1)], -1))[:, None]


@dataclass(frozen=True)
class Sharp(Correlated):
    """For readings so precise that I - QᵀQ would cancel: each belief keeps a square root, at twice the work.

    Its gains are covariances with each belief's own standard coordinates.
    """

    root: SquareRoot

    def take(self, rows: Tensor) -> "Sharp":
        return replace(self, mean=self.mean[rows], lessons=self.lessons[rows], root=self.root.take(rows))

    def _gains(self, readings: Tensor, rows: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        gains = (self.root if rows is None else self.root.take(rows)).loadings(self.readings.terms[0][readings])
        return gains, gains.square().sum(-1), self.readings.terms[2][readings]

    def _covariances(self, gains: Tensor) -> Tensor:
        return gains @ self.root.loadings(self.loadings).mT

    def _variances(self, loadings: Tensor) -> Tensor:
        return self.root.loadings(loadings).square().sum(-1)

    def _deviations(self, noise: Tensor) -> Tensor:
        return self.root.deviations(noise)

    def _taught(self, lesson: Tensor, noise: Tensor) -> tuple["Sharp", Tensor]:
        root = self.root.reflected(lesson, noise, lesson.shape[-1] + SPARE)
        return replace(self, root=root), self.root.deviations(lesson)

    def keys(self) -> Tensor:
        return row_keys(torch.cat([self.mean, self._variances(self.readings.terms[0])], -1))[:, None]
