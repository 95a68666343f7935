"""The surrogate of a linear-Gaussian belief, which is exact.

A world is `mean + z @ root` for standard Normal z. A table's row holds a mean and its loadings on z, and a belief's
row is 1 and then the mean of z.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from ...core.declined import Declined
from ...core.history import Label
from ...core.internals import tree_flatten, tree_unflatten
from ...core.seeds import derive, generator
from ...program.kernel_batch import KernelBatch
from ...program.quantiles import even_uniforms
from ...program.rows import columns
from ...program.runner import Program
from ...program.sweeps import Sweep, UtilitySweep, in_order
from ...program.worlds import Worlds
from ..batched.base import padded
from ..population import Posterior
from .closed import gaussian_readings
from .surrogate import LEAST_NOISE, Gain, Surrogate, Target

NODES, DRAWS = 24, 256
REACH = 4.0
# Noise is at least this share of a reading's variance, and a direction with less of a target's is rounding.
ROUNDING = 1e-14


@dataclass(frozen=True, eq=False)
class GaussianSurrogate(Surrogate):
    """`corners` are the worlds at z = 0 and at each unit vector. `later` holds what imagined results did to z."""

    program: Program
    posterior: Posterior
    corners: Worlds
    later: tuple[tuple[Tensor, Tensor, Tensor], ...] = ()
    exact = True

    @classmethod
    def of(cls, program: Program, posterior: Posterior) -> "GaussianSurrogate | Declined":
        """It declines unless Θ is linear in a Gaussian."""
        if posterior.method != "gaussian":
            return Declined("the posterior is not Gaussian")
        density = posterior.densities()[0]
        trial = density.draw(1, 0)
        worlds = density.worlds(torch.cat([0 * trial, torch.eye(trial.shape[1]).to(trial), trial]))
        flat = columns(worlds.theta)
        missed = flat[-1] - flat[0] - trial[0] @ (flat[1:-1] - flat[0])
        if (missed.abs() > 1e-9 * flat.abs().amax(0)).any():
            return Declined("the world is not linear in its Gaussian sites")
        return cls(program, posterior, worlds.take(torch.arange(len(worlds) - 1, device=program.device)))

    @cached_property
    def row(self) -> Tensor:  # type: ignore[override]
        return torch.eye(1, len(self.corners), dtype=torch.float64, device=self.program.device)[0]

    def _conditioned(self, table: Tensor) -> Tensor:
        """A table `[..., 1 + F]` after the `later` results."""
        for gain, shrunk, outcome in self.later:
            along = table[..., 1:] @ gain.T
            table = table + torch.cat([along @ outcome[:, None], -along @ shrunk], -1)
        return table

    def tabulated(self, function: Callable[[Worlds], Tensor]) -> Tensor:
        values = function(self.corners).T
        return self._conditioned(torch.cat([values[:, :1], values[:, 1:] - values[:, :1]], 1))

    @cached_property
    def _theta(self) -> Tensor:
        """`[1 + F, numbers]`: Θ as a table, on its side."""
        return self.tabulated(lambda worlds: columns(worlds.theta)).T.contiguous()

    def _thetas(self, flat: Tensor) -> Any:
        leaves, form = tree_flatten(self.corners.theta)
        pieces = flat.split([leaf[0].numel() for leaf in leaves], 1)
        return tree_unflatten(
            [own.reshape(-1, *leaf.shape[1:]) for own, leaf in zip(pieces, leaves, strict=True)], form
        )

    def _linearised(self, function: Callable[[Any], Tensor], count: int, outputs: int) -> tuple[Tensor, Tensor]:
        """`function(thetas) [count, P]` at the mean, and the loadings `[count, outputs, F]` of its first columns."""
        further = torch.is_grad_enabled()
        with torch.enable_grad():
            flat = self._theta[0].repeat(count, 1).requires_grad_()
            values = function(self._thetas(flat)) + 0 * flat[:, :1]
            slopes = [
                torch.autograd.grad(values[:, k].sum(), flat, retain_graph=True, create_graph=further)[0]
                for k in range(outputs)
            ]
        return values if further else values.detach(), torch.stack(slopes, 1) @ self._theta[1:].T

    def table(self, utilities: UtilitySweep, units: Tensor) -> Tensor:
        means, loadings = self._linearised(lambda thetas: utilities.paired(units, thetas, True)[:, None], len(units), 1)
        return torch.cat([means, loadings[:, 0]], 1)

    def expected(self, utilities: UtilitySweep, rows: Tensor, units: Tensor) -> Tensor:
        thetas = self._thetas((rows @ self._theta).repeat_interleave(units.shape[1], 0))
        return utilities.paired(units.flatten(0, 1), thetas, True).view(units.shape[:2])

    def readings(self, labels: list[Label]) -> tuple[Tensor, Tensor] | None:
        """The loadings `[M, R, F]` of what computations show and its noise `[M, R, R]`, if all are Gaussian."""
        if (found := gaussian_readings(self.posterior, labels)) is None:
            return None
        return self._conditioned(torch.nn.functional.pad(found[0], (1, 0)))[..., 1:], found[1].diag_embed()

    def _swept(self, sweep: Sweep, batch: KernelBatch) -> tuple[Tensor, Tensor]:
        family, width = batch.groups[0].family, batch.width
        values, loadings = self._linearised(lambda thetas: sweep.paired(batch, thetas, True), len(batch), width)
        if family is None:
            return loadings, loadings.new_zeros(len(batch), width, width)
        if issubclass(family.kind, td.Normal):
            return loadings, values[:, width:].square().diag_embed()
        return loadings, family.law(values).covariance_matrix

    def differentiable(self, sweep: Sweep, units: Tensor) -> bool:
        return all(_sweepable(piece) for _, piece in sweep.pieces(units))

    def gains(self, sweep: Sweep, units: Tensor) -> Tensor:
        """`[M, R, F]`: an outcome moves the mean of z by this times R standard Normal numbers."""
        found, rest = [], []
        for rows, piece in sweep.pieces(units):
            if _sweepable(piece):
                found.append((rows, whitened(*self._swept(sweep, piece))))
            else:
                rest += rows.tolist()
        if rest:
            if (readings := self.readings(sweep.space.labels(units[rest].detach().cpu().numpy()))) is None:
                raise NotGaussian
            found.append((torch.tensor(rest, device=units.device), whitened(*readings)))
        width = max(gains.shape[1] for _, gains in found)
        return in_order([(rows, padded(gains.mT, width).mT) for rows, gains in found])

    def outlook(self, gains: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
        """`posteriors`, for `gains [..., R, F]`."""
        chances, outcomes = (values.to(gains) for values in _outcomes(nodes, gains.shape[-2]))
        return chances, torch.nn.functional.pad(outcomes @ gains, (1, 0), value=1.0)

    def posteriors(self, sweep: Sweep, unit: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
        return self.outlook(self.gains(sweep, unit[None])[0], nodes)

    def after(self, sweep: Sweep, unit: Tensor, seed: int, level: float | None = None) -> "GaussianSurrogate":
        return self.given(self.gains(sweep, unit[None])[0], seed, level)

    def loadings(self, table: Tensor) -> Tensor:
        return table[:, 1:]

    def signals(self, sweep: Sweep, units: Tensor) -> Tensor:
        gains = self.gains(sweep, units)
        noise = (1 + LEAST_NOISE) * torch.eye(gains.shape[1]).to(gains) - gains @ gains.mT
        return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(noise).L, gains, upper=False)

    def given(self, gain: Tensor, seed: int, level: float | None = None) -> "GaussianSurrogate":
        """`after`, for a computation's `gain [R, F]`."""
        sizes, axes = torch.linalg.eigh(gain @ gain.T)
        shrunk = axes / (1 + (1 - sizes).clamp_min(0).sqrt()) @ axes.T @ gain  # Potter's update
        outcome = torch.randn(len(gain), generator=generator(derive(seed, "outcome")), dtype=torch.float64).to(gain)
        if level is not None:
            outcome[:1] = NormalDist().inv_cdf(level)
        return replace(self, later=(*self.later, (gain, shrunk, outcome)))

    def deciding(self, sweep: Sweep, table: Tensor) -> Gain:
        leads = table - table[table[:, 0].argmax()]

        def gain(units: Tensor) -> Tensor:
            slopes = self.gains(sweep, units) @ leads[:, 1:].T
            nodes = NODES if len(units) * len(leads) > 2**12 else 8 * NODES
            chances, outcomes = (values.to(slopes) for values in _outcomes(nodes, slopes.shape[1]))
            pieces = slopes.split(max(1, 2**19 // (len(chances) * len(leads))))
            return torch.cat([(outcomes @ some + leads[:, 0]).amax(-1) @ chances for some in pieces])

        return gain

    def estimating(self, sweep: Sweep, table: Tensor) -> Gain:
        return lambda units: explained(self.gains(sweep, units), table)

    def informing(self, sweep: Sweep, target: Target | None) -> Gain:
        basis = None if target is None else span(self.of_target(target))
        return lambda units: information(self.gains(sweep, units), basis).clamp_max(1e3)


class NotGaussian(Exception):
    """A search has met a computation that is not linear-Gaussian, though those that were inspected are."""


def whitened(loadings: Tensor, noise: Tensor) -> Tensor:
    """The `gains` of readings."""
    signal = loadings @ loadings.mT
    floor = ROUNDING * signal.diagonal(dim1=-2, dim2=-1) + 1e-300
    if signal.shape[-1] == 1:
        return loadings * (signal + noise + floor[..., None]).rsqrt()
    factor = torch.linalg.cholesky_ex(signal + noise + floor.diag_embed()).L
    return torch.linalg.solve_triangular(factor, loadings, upper=False)


def explained(gains: Tensor, table: Tensor) -> Tensor:
    """The fall in the summed variance of a table's rows."""
    return (gains @ table[:, 1:].T).square().sum((-1, -2))


def span(table: Tensor) -> Tensor:
    """Orthonormal rows `[k, F]`: the directions of z that a table's rows show."""
    loadings = table[:, 1:] / table[:, 1:].norm(dim=1, keepdim=True).clamp_min(1e-300)
    _, sizes, directions = torch.linalg.svd(loadings, full_matrices=False)
    return directions[sizes**2 > ROUNDING * sizes[0] ** 2]


def information(gains: Tensor, basis: Tensor | None) -> Tensor:
    """About the directions in `basis`, or about all of z."""
    seen = gains if basis is None else gains @ basis.T
    left = torch.eye(seen.shape[-2]).to(seen) - seen @ seen.mT
    return torch.linalg.slogdet(left).logabsdet / -2


def _sweepable(piece: Any) -> bool:
    if not isinstance(piece, KernelBatch):
        return False
    family = piece.groups[0].family
    if family is None:
        return piece.groups[0].reveals and piece.width > 0
    return (
        issubclass(family.kind, td.Normal) or issubclass(family.kind, td.MultivariateNormal) and not family.batch_shape
    )


@lru_cache(16)
def _outcomes(nodes: int, width: int) -> tuple[Tensor, Tensor]:
    """The chances `[J]` and values `[J, width]` of a rule for standard Normal numbers."""
    if width == 1:
        reach = min(REACH, nodes**0.5)
        values = torch.linspace(-reach, reach, nodes, dtype=torch.float64)
        return (values**2 / -2).softmax(0), values[:, None]
    half = torch.special.ndtri(even_uniforms(1, min(DRAWS, 2 * nodes), width, 0))
    return torch.full((2 * len(half),), 0.5 / len(half), dtype=torch.float64), torch.cat([half, -half])
