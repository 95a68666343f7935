"""A cheap belief for the agent in a rollout: readings that are linear in one Gaussian vector of latents."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..conjugate.knowledge_gradient import main_kinks
from ..core.history import History, Label
from ..core.outcomes import Layout
from ..inference.batched.base import Lookahead, NormalApproximation, Repeating, Restricting, Uniforms, Work, padded
from ..inference.batched.likelihoods import Tables, Tabulated
from ..inference.batched.weighted import by_option
from .ensemble import Anchor, Curvature, Ensemble
from .signals import Signal, learned

MAX_LATENTS = 160
# What the latents can tell only together counts with this share of its variance, since learning it takes more steps.
HOPE = 0.7
# The Normal scores that part the intervals over which a myopic value is summed.
EDGES = (-2.5, -1.8, -1.2, -0.6, 0.0, 0.6, 1.2, 1.8, 2.5)


class Readings(NamedTuple):
    """Of each option: `loadings [R, K]` on the latents, `noise [R]`, and the first reading's mean in each interval."""

    loadings: Tensor
    noise: Tensor
    shape: Tensor


class LinearModel:
    """K standard Normal latents that span the readings of the options met so far, fitted on the particles."""

    def __init__(self, tables: Tables, long: bool = False) -> None:
        self.tables, self.weights, self.long = tables, tables.population.weights, long
        self.latents = self.weights.new_zeros(len(self.weights), 1)  # on each particle; the first is a placeholder
        self.signals: dict[int, Signal] = {}
        self._readings: dict[int, Readings] = {}
        self._stakes = self.weights.new_zeros(0, 0)
        self._stacked: tuple[object, Readings] | None = None
        self._ensemble: tuple[object, Ensemble | None] = None, None
        self.edges = torch.special.ndtr(self.weights.new_tensor([-torch.inf, *EDGES, torch.inf]))

    def _leads(self) -> tuple[Tensor, Tensor]:
        """Each decision's lead over the best on each particle, less its mean; and a scale for each."""
        leads = table = self.tables.stakes.table
        if rule := self.tables.scoring_rule:
            means = self.weights @ table
            worth = rule.curvature(means)
            return table - means, (self.weights @ (table - means).square() @ worth / worth).sqrt().clamp_min(1e-300)
        if not callable(self.tables.program.problem.decisions):  # or a new decision would change the yardstick
            leads = table - table[:, (self.weights @ table).argmax(), None]
        leads = leads - (means := self.weights @ leads)
        scales = (self.weights @ leads.square()).sqrt() + means.max() - means  # so hopeless decisions count for little
        return leads, scales.clamp_min(1e-300)

    @property
    def size(self) -> tuple[int, int]:
        """The latents and the decisions that have been met."""
        return self.latents.shape[1], len(self.tables.columns)

    @property
    def ensemble(self) -> Ensemble | None:
        """For the latents and decisions met so far, if the utilities are far from linear in them."""
        if self._ensemble[0] != self.size:
            self._ensemble = self.size, Ensemble.fitted(self.tables, self.latents)
        return self._ensemble[1]

    @property
    def stakes(self) -> Tensor:
        """`[K, D]`, how the utilities move with the latents."""
        if self._stakes.shape != self.size:
            self._stakes = self.latents.T @ (self.weights[:, None] * self._leads()[0])
        return self._stakes

    def signal(self, option: int) -> Signal:
        if option not in self.signals:
            self._meet(option)
        return self.signals[option]

    def readings(self, options: Sequence[int]) -> Readings:
        """Those of `options`, stacked and padded. Meeting a new one may add latents."""
        for option in options:
            if option not in self.signals:
                self._meet(option)
        if self._stacked is None or self._stacked[0] != (key := (options, self.latents.shape[1])):
            key, found = (options, self.latents.shape[1]), [self._readings[option] for option in options]
            most = max(len(own.noise) for own in found)
            loadings = torch.stack([padded(padded(own.loadings, key[1]).T, most).T for own in found])
            noise = torch.stack([padded(own.noise - 1, most) + 1 for own in found])
            self._stacked = key, Readings(loadings, noise, torch.stack([own.shape for own in found]))
        return self._stacked[1]

    def _meet(self, option: int) -> None:
        signal = self.signals[option] = learned(self.tables, option, torch.div(*self._leads()), self.long)
        rows, noise = [], signal.noise.clone()
        for number, (own, blur) in enumerate(zip(signal.means.T, signal.blur.tolist(), strict=True)):
            row, share = (self.weights * own) @ self.latents, 1 - float(noise[number])
            rest = share - float(row.square().sum())  # a step of a Cholesky factorisation
            if rest > 1e-4 * share + blur / 4 + 1e-12 and len(row) <= MAX_LATENTS:
                self.latents = torch.cat([self.latents, (own - self.latents @ row)[:, None] / rest**0.5], 1)
                row = torch.cat([row, row.new_tensor([rest**0.5])])
            elif share < 1e-12:
                row = 0 * row
            else:
                noise[number] += max(0.0, rest)
            rows.append(row)
        loadings = torch.stack([padded(row, self.latents.shape[1]) for row in rows])
        below = self.edges[:, None].minimum(signal.levels).diff(prepend=0 * self.edges[:, None])
        shape = (below @ signal.read(signal.outcomes)[:, 0]).diff() / self.edges.diff()
        self._readings[option] = Readings(loadings, noise, shape)


@dataclass(frozen=True)
class LinearGaussian(Lookahead, Repeating, Restricting):
    """B beliefs that began as the rows `origins [B]` of `first`, and have since been updated by Kalman's rule.

    Attributes:
        start: `[len(first), K]`, the latents' means at the beginning; `shift [B, K]` is how they have moved.
        covariances: `[U, K, K]`. They don't depend on outcomes, so rows share them, as `shared [B]` says.
        ensemble: Gives the `curvature` of utilities that are not linear, with an `anchor` for each row of `first`.
    """

    model: LinearModel
    first: Tabulated
    start: Tensor
    origins: Tensor
    shift: Tensor
    covariances: Tensor
    shared: Tensor
    ensemble: Ensemble | None = None
    anchor: Anchor | None = None
    curvature: Curvature | None = None

    @classmethod
    def like(cls, model: LinearModel, first: Tabulated) -> "LinearGaussian":
        """Beliefs with the moments of `first`."""
        latents = model.latents

        def moments(weights: Tensor) -> tuple[Tensor, Tensor]:
            mean = weights @ latents
            return mean, latents.T @ (weights[:, None] * latents) - mean[:, None] * mean

        start, covariances = map(torch.stack, zip(*map(moments, first.weights.double()), strict=True))
        # The latents are blurred on the particles, so only changes in their moments are to be trusted.
        sizes, axes = torch.linalg.eigh(covariances - moments(model.weights)[1] + _identity(start))
        rows = torch.arange(len(start), device=start.device)
        covariances = axes * sizes.clamp_min(1e-6)[:, None] @ axes.mT
        found = cls(model, first, start, rows, 0 * start, covariances, rows)
        if (ensemble := model.ensemble) is None:
            return found
        anchor = ensemble.anchor(first.weights.double(), start, covariances)
        return replace(found, ensemble=ensemble, anchor=anchor)._curved()

    def _curved(self) -> "LinearGaussian":
        if self.ensemble is None or self.anchor is None:
            return self
        anchor = Anchor(*(own[self.origins] for own in self.anchor)) if len(self.start) > 1 else self.anchor
        return replace(self, curvature=self.ensemble.curvature(self._centres(), self.covariances, self.shared, anchor))

    @property
    def means(self) -> Tensor:
        linear = self.first.means[self.origins] + self.shift @ self.model.stakes[: self.shift.shape[1]]
        if self.curvature is None:
            return linear
        means = self.curvature.means  # a decision that was met since has only its linear lead over these
        later = linear[:, means.shape[1] :] + (means - linear[:, : means.shape[1]]).median(1, keepdim=True).values
        return torch.cat([means, later], 1)

    def _centres(self) -> Tensor:
        count = self.model.latents.shape[1]
        return padded(self.start, count)[self.origins] + padded(self.shift, count)

    @property
    def decisions(self) -> Sequence[Label]:
        return self.first.decisions

    def options(self, computations: Sequence[Label], history: History) -> list[int]:
        return [self.model.tables.number(computation, history) for computation in computations]

    def layout(self, option: int) -> Layout:
        return self.first.layout(option)

    def take(self, rows: Tensor) -> "LinearGaussian":
        origins, shift, shared = self.origins[rows], self.shift[rows], self.shared[rows]
        curvature = self.curvature and Curvature(*(own[rows] for own in self.curvature))
        return replace(self, origins=origins, shift=shift, shared=shared, curvature=curvature)

    def _covariances(self, used: Tensor) -> Tensor:
        """Those numbered `used`, with any latents added since still at their prior."""
        own, count = self.covariances.index_select(0, used), self.model.latents.shape[1]
        if extra := count - own.shape[1]:
            own = torch.nn.functional.pad(own, (0, extra, 0, extra))
            own.diagonal(dim1=1, dim2=2)[:, -extra:] = 1
        return own

    def after(self, options: Tensor, readings: Tensor, repeats: Tensor) -> "LinearGaussian":
        return self._filtered(options, readings, repeats)._curved()

    def _filtered(self, options: Tensor, readings: Tensor, repeats: Tensor) -> "LinearGaussian":
        offered, places = options.unique(return_inverse=True)
        loadings, noise, _ = self.model.readings(offered.tolist())
        steps, shared = ((repeats * len(self.covariances) + self.shared) * len(offered) + places).unique(
            return_inverse=True
        )
        rows = torch.zeros_like(steps).scatter_(0, shared, torch.arange(len(shared), device=shared.device))
        before, own = self._covariances(self.shared[rows]), loadings[places[rows]]
        pulls, noise = own @ before, noise[places[rows]] / repeats[rows, None]
        spreads = pulls @ own.mT + noise.diag_embed()
        gains = pulls / spreads if own.shape[1] == 1 else torch.linalg.solve(spreads, pulls)
        surprises = padded(readings, own.shape[1]) - _times(self._centres(), loadings.mT, places)
        shift = padded(self.shift, own.shape[2]) + _times(surprises, gains, shared)
        return replace(self, shift=shift, covariances=before.baddbmm_(pulls.mT, gains, alpha=-1), shared=shared)

    def updated(self, options: Tensor, outcomes: Tensor) -> "LinearGaussian":
        return self._read(options, outcomes)._curved()

    def _read(self, options: Tensor, outcomes: Tensor) -> "LinearGaussian":
        readings = outcomes.new_zeros(len(options), self.model.readings(options.unique().tolist()).noise.shape[1])
        for option, rows in by_option(options):
            own = self.model.signals[option].read(outcomes[rows])
            readings[rows, : own.shape[1]] = own
        return self._filtered(options, readings, torch.ones_like(options))

    def drawn(self, options: Tensor, uniforms: Uniforms) -> tuple["LinearGaussian", Tensor]:
        """The outcomes are from the predictive at the root. They guide choices, and are never scored."""
        self.model.readings(options.unique().tolist())
        outcomes, uniform = self.shift.new_zeros(len(options), 1), uniforms(0)
        for option, rows in by_option(options):
            signal = self.model.signals[option]
            outcomes = padded(outcomes, max(outcomes.shape[1], signal.outcomes.shape[1]))
            places = torch.searchsorted(signal.levels, uniform[rows]).clamp_max(len(signal.levels) - 1)
            outcomes[rows, : signal.outcomes.shape[1]] = signal.outcomes[places]
        after = self._read(options, outcomes)
        if self.curvature and self.ensemble:  # a tangent saves running the utility
            means, slopes, rest = self.curvature
            moves = (after.shift - padded(self.shift, after.shift.shape[1]))[:, : slopes.shape[1], None]
            after = replace(
                after, curvature=Curvature(means + (moves * (slopes + self.ensemble.stakes)).sum(1), slopes, rest)
            )
        return after, outcomes

    def _forecast(self, options: Tensor) -> tuple[Tensor, Tensor | slice, Tensor, Tensor, Tensor]:
        """How readings move the latents `[U, M, R, K]`, and each row's place in that; signals, noises and shapes."""
        offered, places = options.unique(return_inverse=True)
        loadings, noise, shape = (own[places] for own in self.model.readings(offered.tolist()))
        used, shared = self.shared.unique(return_inverse=True) if len(options) == 1 else (self.shared, slice(None))
        flat, covariances = loadings.flatten(1, 2), self._covariances(used)
        pulls = flat @ covariances
        signal = torch.linalg.vecdot(pulls, flat).clamp_min(0).unflatten(1, noise.shape[1:])
        moves = pulls.unflatten(1, noise.shape[1:]) * (signal + noise).rsqrt()[..., None]
        return moves, shared, signal[shared], noise, shape

    def _slopes(self, moves: Tensor, shared: Tensor | slice) -> Tensor:
        """`[B, M, R, D]`, how the utilities follow those `moves` of the latents."""
        slopes = (moves @ self.model.stakes)[shared]
        if self.curvature:
            count, known = self.curvature.slopes.shape[1:]
            bends = moves[..., :count].flatten(1, 2)[shared] @ self.curvature.slopes
            slopes[..., :known] += bends.unflatten(1, moves.shape[1:3])
        return slopes

    def _one_run(self, options: Tensor, hopeful: bool = False) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Gaps and signed sds `[B, M, D]` of the leads after one run; the share that it resolves; and the shapes.

        If `hopeful`, a latent also counts for its share of what several tell only together, as a product's factors do.
        """
        (moves, shared, signal, noise, shape), (top, leader) = self._forecast(options), self.means.max(-1, keepdim=True)
        slopes = self._slopes(moves, shared)
        slopes = slopes - slopes.gather(-1, leader[:, None, None].expand(*signal.shape, 1))
        if self.curvature and self.ensemble and hopeful:
            moves = moves[..., : (count := self.curvature.slopes.shape[1])].flatten(1, 2)
            unknown = self.covariances.diagonal(dim1=1, dim2=2)[self.shared, :count] @ self.ensemble.effects
            later = (moves.square() @ self.ensemble.effects)[shared] * (self.curvature.rest / (unknown + 0.05))[:, None]
            later = HOPE * padded(later, slopes.shape[-1]).view_as(slopes)
            leading = leader[:, None, None].expand(*signal.shape, 1)
            later = (later + later.gather(-1, leading)).scatter_(-1, leading, 0)
            slopes = (slopes.square() + later).sqrt().copysign(slopes)
        shares, gaps = signal / (signal + noise), (top - self.means)[:, None]
        if slopes.shape[2] == 1:
            return gaps, slopes[:, :, 0], shares[..., 0], shape
        squares = slopes.square()
        uses = squares.sum(-1)
        shares = (uses * shares).sum(-1) / uses.sum(-1).clamp_min(1e-300)
        return gaps, squares.sum(2).sqrt().copysign(slopes[:, :, 0]), shares, shape

    def normal_approximation(self, options: Tensor) -> NormalApproximation:
        gaps, slopes, shares, _ = self._one_run(options, hopeful=True)
        shares = shares.clamp_min(1e-15)
        return NormalApproximation(*main_kinks(gaps, slopes * shares.rsqrt()[..., None]), 1 / shares - 1)

    def myopic(self, options: Tensor) -> Tensor:
        return self._gains(options)

    def best_after(self, options: Tensor, allowed: Tensor) -> Tensor:
        return self.means.amax(-1, keepdim=True) + self._gains(options, allowed)

    def _gains(self, options: Tensor, allowed: Tensor | None = None) -> Tensor:
        """The leads move in the shape of the first reading, so that a heavy tail counts."""
        gaps, slopes, _, shape = self._one_run(options)
        gaps = gaps if allowed is None else gaps.masked_fill(~allowed, torch.inf)
        unit = slopes.abs().amax().maximum(1e-9 * gaps.nan_to_num(0, 0).amax()).clamp_min(1e-300)
        behind, slopes = ((own / unit).float().movedim(-1, 0).contiguous() for own in (-gaps, slopes))
        gains = [torch.addcmul(behind, slopes, point).amax(0) for point in shape.float().unbind(-1)]
        return unit * torch.stack(gains, -1).double() @ self.model.edges.diff()

    def exact_myopic(self, option: int) -> bool:
        return False

    def information(self, options: Tensor) -> Tensor:
        _, _, signal, noise, _ = self._forecast(options)
        return (signal / noise).log1p().sum(-1) / 2

    def worth(self, options: Tensor) -> Tensor:
        _, _, signal, noise, _ = self._forecast(options[:, None])
        return (noise / signal).amin((1, 2))

    def work(self, offered: int) -> Work:
        latents, decisions = self.model.stakes.shape
        readings = max(len(signal.noise) for signal in self.model.signals.values())
        own = latents**2 if offered > 1 else 0  # with one computation, all rows share a covariance
        update = 300.0 + 4 * own + 40 * readings + 4 * readings * latents
        ratings = offered * (150 + readings * (6 * decisions + own / 4) + 12 * decisions)
        if self.ensemble:  # each row then has slopes of its own
            own, update = own + 4 * latents * (len(self.ensemble.design) + decisions), update + self.ensemble.work
            ratings += 4 * offered * readings * (latents + 3 * decisions)
        return Work(2 * latents + decisions + own // 2, update, update + ratings)


def _times(vectors: Tensor, matrices: Tensor, which: Tensor) -> Tensor:
    """Each of `vectors [B, I]` times the one of `matrices [U, I, J]` that `which [B]` says."""
    if len(matrices) == 1:
        return vectors @ matrices[0]
    return (matrices.index_select(0, which) * vectors[..., None]).sum(1)


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)
