"""Pyro's own NUTS and SVI, run on the same coordinates and density as SMC."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import NUTS, Trace_ELBO
from pyro.ops.stats import effective_sample_size, split_gelman_rubin

from ..core.errors import InferenceError
from ..core.history import History
from ..core.optimiser import descent
from ..core.seeds import derive, generator
from ..program.runner import Program
from ..program.sandbox import sandbox
from .mixture import noise
from .moves import whitening
from .particles import ParticlePosterior, equally_weighted, island_size
from .population import ISLANDS, Density, Population, Posterior
from .smc import LEAST_PARTICLES, PARTICLES, tempered
from .target import Target

DRAWS, LEAST_DRAWS = 2048, 64
# Target acceptance, tree depth, warm-up steps and a factor on the length: quick first, then for harder shapes.
ATTEMPTS = ((0.7, 4, 40, 1), (0.8, 7, 80, 1), (0.9, 6, 80, 4))
MAX_R_HAT, MAX_DIVERGENT = 1.05, 0.1
SVI_DRAWS, SVI_ROUND, MAX_SVI_ROUNDS = 64, 60, 60


class _Density(torch.autograd.Function):
    """The target's log density `[N]` at free coordinates, with the gradient that it computes itself."""

    @staticmethod
    def forward(ctx: Any, free: torch.Tensor, target: Target, centred: bool) -> torch.Tensor:
        cloud = target.evaluate(free.detach(), free.new_zeros(len(free), 0), centred, 1.0)
        if cloud.slope is None:
            raise _no_gradient()
        ctx.slope = cloud.slope
        return cloud.density(1.0).clamp_min(-1e100)

    @staticmethod
    def backward(ctx: Any, *outputs: torch.Tensor) -> Any:
        return outputs[0][:, None] * ctx.slope, None, None


def _no_gradient() -> InferenceError:
    return InferenceError(
        "NUTS and SVI need gradients, which this model lacks: it has discrete sites, or leaves torch with "
        "`.item()`, `math` or NumPy. Use method='smc'."
    )


def _start(program: Program, history: History, seed: int) -> ParticlePosterior:
    """A small SMC run. It checks the data, and gives dispersed starting points and a scale."""
    posterior = tempered(program, history, LEAST_PARTICLES, derive(seed, "start"))
    if posterior.target.ranges or not posterior.diagnostics["gradients"]:
        raise _no_gradient()
    return posterior


def _chains(kernel: NUTS, first: torch.Tensor, warm_up: int, length: int) -> torch.Tensor:
    """The draws `[chains, length, D]`. Pyro's `MCMC` would switch validation off for the whole process."""
    kernel.initial_params = state = {"white": first}
    kernel.setup(warm_up)
    draws = [(state := kernel.sample(state))["white"] for _ in range(warm_up + length)]
    return torch.stack(draws[warm_up:], 1)


def fit_nuts(program: Program, history: History, particles: int | None, seed: int) -> Posterior:
    """Pyro's NUTS on 16 independent copies of the posterior, so that one gradient call serves 16 chains."""
    start = _start(program, history, seed)
    target, cloud = start.target, start.cloud
    centre, factor = whitening(cloud.free)
    first = torch.linalg.solve_triangular(factor, (cloud.free[:: len(cloud) // ISLANDS] - centre).T, upper=False).T
    length = max(LEAST_DRAWS, island_size(particles or DRAWS) // ISLANDS)

    def potential(state: dict[str, torch.Tensor]) -> torch.Tensor:
        return -_Density.apply(centre + state["white"] @ factor.T, target, cloud.centred).sum()

    for attempt, (acceptance, depth, warm_up, stretch) in enumerate(ATTEMPTS):
        with sandbox(derive(seed, attempt), program.device), torch.enable_grad():
            kernel = NUTS(
                potential_fn=potential,
                step_size=0.2,
                adapt_mass_matrix=False,
                target_accept_prob=acceptance,
                max_tree_depth=depth,
            )
            chains = _chains(kernel, first, warm_up, length * stretch)
            divergent = len(kernel.diagnostics()["divergences"]) / chains.shape[1]
            r_hat, size = float(split_gelman_rubin(chains).max()), float(effective_sample_size(chains).abs().min())
        if r_hat < MAX_R_HAT and divergent < MAX_DIVERGENT:
            free = centre + chains.flatten(0, 1) @ factor.T
            found = target.evaluate(free, free.new_zeros(len(free), 0), cloud.centred, strict=2)
            checks = {
                "particles": len(free),
                "chains": ISLANDS,
                "ess": size,
                "r_hat": r_hat,
                "divergent": divergent,
            }
            refit = lambda _, longer, seed: fit_nuts(program, longer, particles, seed)
            return ParticlePosterior("nuts", target, found, start.tuning, checks, refit)
    raise InferenceError(
        f"NUTS did not converge: R-hat is {r_hat:.3f}, and {divergent:.0%} of trajectories diverged. The "
        "posterior may have several modes, a funnel or hard edges. Use method='smc'."
    )


@dataclass(frozen=True, eq=False)
class VariationalPosterior:
    """A multivariate Normal over the free coordinates. Its bias is in no standard error."""

    target: Target
    centred: bool
    mean: torch.Tensor
    factor: torch.Tensor
    particles: int | None
    seed: int
    diagnostics: Mapping[str, Any]
    method: str = "svi"
    exact = False
    affordable: float = math.inf

    def conditioned(self, history: History, seed: int) -> Posterior:
        return fit_svi(self.target.program, history, self.particles, seed)

    @cached_property
    def _at_hand(self) -> Population:
        return self.population(max(self.particles or PARTICLES, 2 * ISLANDS), self.seed)

    def population(self, size: int | None, seed: int) -> Population:
        if size is None:
            return self._at_hand
        (density,) = self.densities()
        return equally_weighted(density.worlds(density.draw(island_size(size), seed)), self.mean.device)

    def densities(self) -> list[Density]:
        mean = self.mean
        draw = lambda size, seed: noise(mean, generator(seed, mean.device), size or PARTICLES, len(mean))
        worlds = lambda white: self.target.worlds(mean + white @ self.factor.T, white[:, :0], self.centred)
        return [Density(draw, lambda white: -white.square().sum(1) / 2, worlds)]


def fit_svi(program: Program, history: History, particles: int | None, seed: int) -> Posterior:
    """Pyro's SVI with a full-rank Normal guide, run until the ELBO stops rising."""
    start = _start(program, history, seed)
    target, centred = start.target, start.cloud.centred
    centre, factor = whitening(start.cloud.free)
    dims = len(centre)
    # Plain tensors, since the param store is the user's.
    loc, raw = centre.new_zeros(dims, requires_grad=True), centre.new_zeros(dims, dims, requires_grad=True)

    def shape() -> torch.Tensor:
        return raw.tril(-1) / math.sqrt(dims) + raw.diag().exp().diag()

    def model() -> None:
        with pyro.plate("draws", SVI_DRAWS):
            white = pyro.sample("white", dist.Normal(torch.zeros(dims), 1.0).to_event(1).mask(False))
            pyro.factor("density", _Density.apply(centre + white @ factor.T, target, centred))

    def guide() -> None:
        with pyro.plate("draws", SVI_DRAWS):
            pyro.sample("white", dist.MultivariateNormal(loc, scale_tril=shape()))

    def step(rate: float) -> float:
        descend(loss := Trace_ELBO().differentiable_loss(model, guide), rate)
        return -float(loss.detach()) / SVI_DRAWS

    with sandbox(seed, program.device), torch.enable_grad():
        descend, rate, best, rounds = descent([loc, raw]), 0.03, -math.inf, 0
        while rate > 1e-3:
            bounds = torch.tensor([step(rate) for _ in range(SVI_ROUND)])
            elbo, rounds = float(bounds.mean()), rounds + 1
            if rounds > MAX_SVI_ROUNDS or not elbo > -1e20:
                raise InferenceError(
                    "SVI did not converge: a Normal guide can't follow this posterior. Use method='smc'."
                )
            if elbo < best + 2 * float(bounds.std()) / math.sqrt(SVI_ROUND):
                descend, rate = descent([loc, raw]), rate / 4
            best = max(best, elbo)
        mean, spread = centre + factor @ loc.detach(), factor @ shape().detach()
    shift = float(((mean - centre).abs() / start.cloud.free.std(0)).max())
    checks = {"steps": rounds * SVI_ROUND, "elbo": elbo, "shift_from_smc": shift}
    return VariationalPosterior(target, centred, mean, spread, particles, seed, checks)
