"""The independent parts of a batch of conjugate beliefs: blocks of one family, or one correlated Gaussian.

A part addresses its readings by number. `rows` picks the beliefs that a step applies to, or is None for all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import kl_divergence

from ...program.structure.readings import Reading
from ..families import MAX_WINDOW, Family, NormalFamily, Terms, stacked
from ..gaussian import KNOWN, Gaussian
from .base import Outlook
from .coefficients import Coefficients, in_order
from .hashing import row_keys
from .lines import excess, expected_maximum, main_kinks


class Readings:
    """One family's readings so far, packed into tensors on use."""

    def __init__(self, family: Family, device: torch.device, gaussian: Gaussian | None = None) -> None:
        self.family, self.device, self.gaussian = family, device, gaussian
        self.items: list[Reading] = []
        self.counts: int | None = 0

    def add(self, reading: Reading) -> int:
        self.items.append(reading)
        self.counts = None
        for cached in ("blocks", "terms", "mixes"):
            vars(self).pop(cached, None)
        return len(self.items) - 1

    @cached_property
    def blocks(self) -> Tensor:
        return torch.tensor([reading.block for reading in self.items], device=self.device)

    @cached_property
    def terms(self) -> Terms:
        terms: Sequence[Any] = [reading.terms for reading in self.items]
        if self.gaussian is not None:  # re-expressed in the root posterior's own standard coordinates
            weights, offsets, noises = self.family.pack([term[:3] for term in terms])
            loadings = self.gaussian.loadings(weights)
            loadings *= (loadings.norm(dim=-1) > KNOWN * weights.norm(dim=-1))[:, None]
            packed: Terms = [loadings, offsets + weights @ self.gaussian.mean, noises]
        else:
            if isinstance(self.family, NormalFamily):
                terms = [(r.terms[0][r.block], *r.terms[1:3]) for r in self.items]
            packed = self.family.pack(terms)
        return [term.to(self.device) for term in packed]

    @cached_property
    def mixes(self) -> Tensor | None:
        """For Normal readings, their coefficients on the earlier elements of the outcome, if any has them."""
        if not isinstance(self.family, NormalFamily) or not any(r.terms[3].any() for r in self.items):
            return None
        return stacked([reading.terms[3] for reading in self.items]).to(self.device)


def _allowing_for_bounds(gaps: Tensor, sds: Tensor, below: Tensor, above: Tensor) -> tuple[Tensor, Tensor]:
    """Gaps and standard deviations of a Normal with the same expected excess as a bounded, skewed quantity.

    The quantity can move `below` down and `above` up. It is close to Normal on the arcsine scale.
    """
    width = below + above + 1e-300
    start, target = below / width, ((below + gaps) / width).clamp_max_(1)
    stretch = (target * (1 - target)).sqrt_()
    angles = target.sqrt_().asin_() - start.sqrt().asin_()
    return angles.mul_(stretch).mul_(2 * width), sds * stretch / (start * (1 - start)).sqrt_().add_(1e-300)


def _gaussian_information(signal: Tensor, noise: Tensor) -> Tensor:
    return (signal / noise).nan_to_num(0, torch.inf).log1p() / 2


@dataclass(frozen=True)
class Blocks:
    """Independent blocks of one family. Their states are `planes [S, B, blocks]`, which vectorise best."""

    readings: Readings
    stakes: Coefficients
    planes: Tensor

    @property
    def family(self) -> Family:
        return self.readings.family

    @property
    def state(self) -> Tensor:
        """`[B, blocks, S]`."""
        return self.planes.permute(1, 2, 0)

    @property
    def size(self) -> int:
        return self.planes.shape[0] * self.planes.shape[2]

    @property
    def counts(self) -> int:
        """The most counts that one reading's outcomes span, in the first belief to ask since a reading was added."""
        readings = self.readings
        if readings.counts is None:
            low, high = self.family.span(self.state[0, readings.blocks], readings.terms)
            readings.counts = min(int((high - low).max()) + 1, MAX_WINDOW)
        return readings.counts

    def take(self, rows: Tensor) -> "Blocks":
        return Blocks(self.readings, self.stakes, self.planes.index_select(1, rows))

    def _places(self, rows: Tensor | None, blocks: Tensor) -> Tensor:
        """Where `blocks [B, M]` are in a flattened plane, repeated for each plane."""
        rows = torch.arange(self.planes.shape[1], device=blocks.device) if rows is None else rows
        return (rows[:, None] * self.planes.shape[2] + blocks).view(1, -1).expand(len(self.planes), -1)

    def select(self, readings: Tensor, rows: Tensor | None = None) -> tuple[Tensor, Terms, Tensor]:
        """The states `[B, M, S]`, terms and blocks that `readings [1 or B, M]` refer to."""
        blocks, planes = self.readings.blocks[readings], self.planes
        if len(blocks) > 1 or rows is not None:
            planes = planes.flatten(1).gather(1, self._places(rows, blocks)).unflatten(1, blocks.shape)
        elif not in_order(blocks[0], planes.shape[2]):
            planes = planes.gather(2, blocks.expand(*planes.shape[:2], -1))
        return planes.permute(1, 2, 0), [term[readings] for term in self.readings.terms], blocks

    def draw(self, rows: Tensor | None, readings: Tensor, uniform: Tensor) -> Tensor:
        state, terms, _ = self.select(readings[:, None], rows)
        return self.family.draw(state, terms, uniform[:, None])[:, 0]

    def outcomes(self, rows: Tensor | None, readings: Tensor) -> tuple[Tensor, Tensor]:
        values, probs = self.family.outcomes(*self.select(readings[:, None], rows)[:2])
        return values.expand_as(probs)[:, 0], probs[:, 0]

    def updated(self, rows: Tensor | None, readings: Tensor, outcomes: Tensor) -> tuple["Blocks", Tensor]:
        """The part after the readings, and the change in those rows' expected utilities."""
        before, terms, blocks = self.select(readings[:, None], rows)
        after = self.family.updated(before, terms, outcomes[:, None])
        planes = self.planes.flatten(1).scatter(1, self._places(rows, blocks), after[:, 0].T)
        shift = (self.family.features(after) - self.family.features(before))[:, 0]
        moves = self.stakes.values.index_select(0, blocks[:, 0]).mul_(shift[..., None])
        part = Blocks(self.readings, self.stakes, planes.view_as(self.planes))
        return part, moves[:, 0] if moves.shape[1] == 1 else moves.sum(1)

    def admits(self, readings: Tensor, outcomes: Tensor) -> Tensor:
        state, terms, _ = self.select(readings[:, None])
        after = self.family.updated(state, terms, outcomes[:, None])
        return (self.family.allows(terms, outcomes[:, None]) & after.isfinite().any(-1))[:, 0]

    def next_states(self, state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        """The states `[B, M, Y, S]` after each outcome, and their probabilities."""
        values, probs = self.family.outcomes(state, terms)
        return self.family.updated(state[:, :, None], [term[:, :, None] for term in terms], values), probs

    def myopic(self, means: Tensor, readings: Tensor) -> Tensor:
        state, terms, blocks = self.select(readings)
        if isinstance(self.family, NormalFamily):
            variance, noise = state[..., 1], (terms[2] / terms[0] ** 2).nan_to_num(torch.inf, torch.inf)
            sds = (variance + (noise + 1e-300)).rsqrt_().mul_(variance)
            if (duel := self.stakes.duel(means, blocks)) is not None:  # a Normal is symmetric, so sides don't matter
                return excess(duel[0].abs_(), sds.mul_(duel[1][..., 0].abs()))
            gaps, scores = self.stakes.contest(means, blocks)
            return expected_maximum(gaps, scores[:, :, 0] * sds[..., None])
        gaps, scores = self.stakes.contest(means, blocks)
        after, probs = self.next_states(state, terms)
        shift = self.family.features(after) - self.family.features(state)[:, :, None]
        moves = shift @ scores if scores.shape[-1] > 1 else (shift * scores.mT).sum(-1, keepdim=True)
        gains = (moves - gaps[:, :, None]).amax(-1)
        # A move that only closes the gap gains nothing, however it is rounded.
        return (probs * gains * (gains > 1e-13 * scores.abs().amax((-2, -1))[..., None])).sum(-1)

    def outlook(self, means: Tensor, readings: Tensor) -> Outlook:
        state, terms, blocks = self.select(readings)
        gaps, scores = self.stakes.contest(means, blocks)
        sds = self.family.spread(state, scores).sqrt()
        if self.family.name in ("beta", "dirichlet"):
            mean = (self.family.features(state)[..., None] * scores).sum(-2)
            below, above = (
                mean - self.family.lowest(state, scores),
                -self.family.lowest(state, -scores) - mean,
            )
            gaps, sds = _allowing_for_bounds(gaps, sds, below, above)
        if scores.shape[-2] == 1 and gaps.shape[-1] > 2:
            sds = sds * scores[:, :, 0].sign()
        return Outlook(*main_kinks(gaps, sds), self.family.worth(state, terms))

    def information(self, readings: Tensor) -> Tensor:
        state, terms, _ = self.select(readings)
        if isinstance(self.family, NormalFamily):
            return _gaussian_information(terms[0] ** 2 * state[..., 1], terms[2])
        after, probs = self.next_states(state, terms)
        gains = kl_divergence(self.family.law(after), self.family.law(state[:, :, None].expand_as(after)))
        return torch.where(probs > 0, probs * gains, 0.0).sum(-1).clamp_min(0)

    def _leads(self, leader: Tensor | None, rival: Tensor | None = None) -> Tensor:
        """Coefficients `[B, blocks, K, D]` of the leader's utility, or of zero, less each decision's or one's."""
        values, columns = self.stakes.values, self.stakes.by_decision
        if leader is None:
            return -values[None]
        return columns[leader][..., None] - (values if rival is None else columns[rival][..., None])

    def spread(self, leader: Tensor | None) -> Tensor:
        """`[B, D]` variances of the leader's lead over each decision."""
        return self.family.spread(self.state, self._leads(leader)).sum(1)

    def shortfall(self, leader: Tensor, rival: Tensor | None = None) -> Tensor:
        """`[B, D]`, how far that lead can fall under its mean; `[B, 1]` for one `rival` each."""
        leads = self._leads(leader, rival)
        expected = (self.family.features(self.state)[..., None] * leads).sum(-2)
        return (expected - self.family.lowest(self.state, leads)).sum(1)

    def deviations(self, count: int, rng: np.random.Generator) -> Tensor:
        """`[B, count, D]` draws of this part's share of the utilities, less its mean."""
        states = self.state[:, None].expand(-1, count, -1, -1).cpu().numpy()
        draws = torch.from_numpy(self.family.sample(states, rng)).to(self.state.device)
        return (draws - self.family.features(self.state)[:, None]).flatten(2) @ self.stakes.values.flatten(0, 1)

    def keys(self) -> Tensor:
        """`[B, blocks]`."""
        return row_keys(self.family.canonical(self.state))


@dataclass(frozen=True)
class Correlated:
    """A Gaussian in the root's standard coordinates: `mean [B, n]` and covariance I - QᵀQ, `lessons` Q `[B, t, n]`.

    All beliefs share the root's covariance through the loadings, and keep only these low-rank updates.
    """

    readings: Readings
    loadings: Tensor  # `[D, n]`, of the utilities
    mean: Tensor
    lessons: Tensor

    @property
    def size(self) -> int:
        return self.mean.shape[1] * min(self.mean.shape[1] + 16, self.lessons.shape[1] + 64)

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

    def _expected(self, rows: Tensor | None, readings: Tensor) -> Tensor:
        mean = self.mean if rows is None else self.mean[rows]
        return self.readings.terms[1][readings] + torch.linalg.vecdot(self.readings.terms[0][readings], mean)

    def draw(self, rows: Tensor | None, readings: Tensor, uniform: Tensor) -> Tensor:
        _, signals, noises = self._gains(readings[:, None], rows)
        return self._expected(rows, readings) + (signals + noises)[:, 0].sqrt() * torch.special.ndtri(uniform)

    def updated(self, rows: Tensor | None, readings: Tensor, outcomes: Tensor) -> tuple["Correlated", Tensor]:
        gains, signals, noises = self._gains(readings[:, None], rows)
        scale = torch.where(signals > 0, (signals + noises).rsqrt(), 0.0)
        lesson = gains[:, 0] * scale
        shift = lesson * ((outcomes - self._expected(rows, readings))[:, None] * scale)
        change = shift @ self.loadings.T
        if rows is not None:
            lesson, shift = (torch.zeros_like(self.mean).index_copy_(0, rows, x) for x in (lesson, shift))
        lessons = torch.cat([self.lessons, lesson[:, None]], 1)
        if lessons.shape[1] > lessons.shape[2] + 16:
            lessons = torch.linalg.qr(lessons, mode="r").R
        return replace(self, mean=self.mean + shift, lessons=lessons), change

    def _lines(self, means: Tensor, readings: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        gains, signals, noises = self._gains(readings)
        top, leader = means.max(-1, keepdim=True)
        covariances = gains @ self.loadings.T
        covariances -= covariances.take_along_dim(leader[:, None], -1)
        return (top - means)[:, None], covariances, signals, noises

    def myopic(self, means: Tensor, readings: Tensor) -> Tensor:
        gaps, covariances, signals, noises = self._lines(means, readings)
        return expected_maximum(gaps, covariances.mul_((signals + noises + 1e-300).rsqrt()[..., None]))

    def outlook(self, means: Tensor, readings: Tensor) -> Outlook:
        gaps, covariances, signals, noises = self._lines(means, readings)
        kinks = main_kinks(gaps, covariances.mul_((signals + 1e-300).rsqrt()[..., None]))
        return Outlook(*kinks, torch.where(signals > 0, noises / signals, torch.inf))

    def information(self, readings: Tensor) -> Tensor:
        return _gaussian_information(*self._gains(readings)[1:])

    def spread(self, leader: Tensor | None, rival: Tensor | None = None) -> Tensor:
        others = self.loadings[None] if rival is None else self.loadings[rival][:, None]
        leads = others if leader is None else self.loadings[leader][:, None] - others
        before = leads.square().sum(-1)
        left = before - (leads @ self.lessons.mT).square().sum(-1)
        return left * (left > 1e-14 * before + (KNOWN * self.loadings.abs().max()) ** 2)

    def shortfall(self, leader: Tensor, rival: Tensor | None = None) -> Tensor:
        return torch.where(self.spread(leader, rival) > 0, torch.inf, 0.0)

    def deviations(self, count: int, rng: np.random.Generator) -> Tensor:
        noise = self.mean.new_tensor(rng.normal(size=(len(self.mean), count, self.mean.shape[1])))
        if self.lessons.shape[1]:  # multiply by the symmetric square root of I - QᵀQ
            explained, basis = torch.linalg.eigh(self.lessons @ self.lessons.mT)
            directions = basis.mT @ self.lessons
            shrink = 1 / (1 + (1 - explained).clamp_min(0).sqrt())
            noise = noise - (noise @ directions.mT * shrink[:, None]) @ directions
        return noise @ self.loadings.T

    def keys(self) -> Tensor:
        return row_keys(torch.cat([self.mean, self.lessons.square().sum(1)], -1))[:, None]
