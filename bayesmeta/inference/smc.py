"""Sequential Monte Carlo with adaptive tempering, on independent islands that run in one batch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from ..core.errors import HistoryError, InferenceError, LimitError, ModelError
from ..core.history import History
from ..core.seeds import derive
from ..program.laws import PENALTY
from ..program.runner import Program
from ..program.worlds import Worlds
from .moves import Mover, Tuning, whitening
from .observations import grouped, impossible
from .particles import ParticlePosterior, effective_size, equally_weighted, island_size
from .population import ISLANDS, Population, Posterior
from .tables import systematic
from .target import Cloud, Target

PARTICLES, PARTICLES_IN_A_LOOP, LEAST_PARTICLES = 4096, 1024, 512
MAX_ELEMENTS = 2**27
MAX_DIMENSIONS = 4096
KEPT = 0.5  # the share of the effective size that survives a stage
PLAIN_STAGES, MAX_STAGES = 6, 400
PATIENCE = 4
MAX_SEARCHED = 2**17
WANTED_SIZE, LEAST_SIZE = 400, 100
SUMMARY_BINS = (16, 128, None)
SUMMARY_TOLERANCE = 0.005


def fit_smc(program: Program, history: History, particles: int | None, seed: int) -> Posterior:
    """The posterior at `history`. It takes more moves, then more particles, until the islands agree."""
    if not history and not program.conditioned:
        return PriorDraws(program, particles, seed)
    return tempered(program, history, particles, seed)


def tempered(program: Program, history: History, particles: int | None, seed: int) -> ParticlePosterior:
    """`fit_smc`, with particles that can be moved even if there are no data."""
    for bins in SUMMARY_BINS:
        posterior = _fit(Target(program, history, bins=bins), particles, seed)
        if _summary_holds(posterior):
            break
    return posterior


def _summary_holds(posterior: ParticlePosterior) -> bool:
    """Whether a summary of a long history, if one was used, gave the posterior of the full data."""
    if not posterior.target.summarised:
        return True
    rows = torch.arange(
        0, len(posterior.cloud), len(posterior.cloud) // 64, device=posterior.cloud.base.device
    )
    return posterior.target.summary_error(posterior.worlds.take(rows)) < SUMMARY_TOLERANCE


def _size(program: Program, particles: int | None, loops: bool, dimensions: int = 0) -> int:
    size = island_size(max(LEAST_PARTICLES, particles or (PARTICLES_IN_A_LOOP if loops else PARTICLES)))
    if size * max(program.prior.breadth, 8 * dimensions) > 2 * MAX_ELEMENTS:
        raise LimitError(
            f"{size:,} particles of this model are past the limit of {2 * MAX_ELEMENTS:,} numbers."
        )
    return size


def _fit(target: Target, particles: int | None, seed: int) -> ParticlePosterior:
    dimensions = target.free + len(target.ranges)
    if dimensions > MAX_DIMENSIONS:
        raise LimitError(f"Sampling {dimensions:,} latent numbers is past the limit of {MAX_DIMENSIONS:,}.")
    target.evaluate(*target.draw(128, seed), False, strict=1)  # finds out whether it takes a loop
    size = _size(target.program, particles, target.loops, dimensions)
    for attempt in range(3):
        own = derive(seed, "attempt", attempt)
        posterior = _anneal(target, _initial(target, size, own), Tuning(), particles, own)
        found = posterior.diagnostics["ess"]
        costly = 4 * size * target.cost > 3e5 or 32 * size * dimensions > MAX_ELEMENTS
        if found >= _wanted(size) or (found >= LEAST_SIZE and (attempt or costly)):
            return posterior
        if attempt and costly:
            break
        size *= 4
    raise InferenceError(
        f"SMC did not converge: with {len(posterior.cloud):,} particles its islands still disagree (effective "
        f"size {found:.0f}, against {LEAST_SIZE} needed). The posterior may have many separate modes. Pass "
        "more `particles`, or remove symmetries from the model."
    )


def _wanted(size: int) -> float:
    return min(WANTED_SIZE, size / 8)


def _initial(target: Target, size: int, seed: int) -> Cloud:
    """Prior draws; where the data rule many out, more are tried in their place."""
    cloud = target.evaluate(*target.draw(size, seed), False, strict=1)
    if cloud.violating.double().mean() < 0.5:
        return cloud
    for attempt in range(min(MAX_SEARCHED, int(1e6 / target.cost)) // size):
        more = target.evaluate(*target.draw(size, derive(seed, attempt)), False, strict=1)
        cloud = cloud.joined(more)
        cloud = cloud.take(cloud.violating.byte().argsort(stable=True)[:size])
        if not cloud.violating.any():
            break
    return cloud.take(torch.arange(size, device=cloud.base.device).view(-1, ISLANDS).T.flatten())


def _weights(cloud: Cloud, rise: float) -> torch.Tensor:
    """`[islands, n]`, each row summing to 1."""
    gains = cloud.gain.view(ISLANDS, -1)
    scores = rise * (gains - gains.amax(1, True))
    return torch.where(cloud.base.view(ISLANDS, -1) > -math.inf, scores, -1e300).softmax(1)


def _kept(weights: torch.Tensor) -> float:
    return float((1 / weights.square().sum(1)).mean()) / weights.shape[1]


def _rise(cloud: Cloud, beta: float) -> float:
    """The greatest rise in β that keeps the set share of the effective size."""
    goal = KEPT * _kept(_weights(cloud, 0.0))
    if _kept(_weights(cloud, 1 - beta)) >= goal:
        return 1 - beta
    low, high = math.log(1e-60), math.log(1 - beta)
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if _kept(_weights(cloud, math.exp(middle))) >= goal else (low, middle)
    return math.exp(low)


def _resampled(cloud: Cloud, weights: torch.Tensor, seed: int) -> Cloud:
    each = weights.shape[1]
    starts = each * torch.arange(ISLANDS, device=weights.device)[:, None]
    return cloud.take((systematic(weights, each, seed) + starts).flatten())


def _transported(
    target: Target, cloud: Cloud, beta: float, further: float
) -> tuple[Cloud, torch.Tensor] | None:
    """The cloud moved by one affine map to about where it belongs at `further`, and its exact weights there.

    Reweighting alone moves a cloud by about one deviation a stage, too slow for data far in the tail. None if
    the density is too far from Normal for the weights to be even.
    """
    if not target.differentiable or target.loops or target.ranges or 8 * target.free > len(cloud):
        return None
    slopes = target.evaluate(cloud.free, cloud.whole, cloud.centred, further).slope
    if slopes is None:
        return None
    centre, factor = whitening(cloud.free)
    white, pulls = (
        torch.linalg.solve_triangular(factor, (cloud.free - centre).T, upper=False).T,
        slopes @ factor,
    )
    curvature = -white.T @ (pulls - pulls.mean(0)) / len(cloud)
    values, vectors = torch.linalg.eigh((curvature + curvature.T).nan_to_num(0.0, 0.0, 0.0) / 2)
    if not values[0] > 0:
        return None
    rotated = white @ vectors * values.rsqrt() + pulls.mean(0) @ vectors / values
    moved = target.evaluate(centre + rotated @ vectors.T @ factor.T, cloud.whole, cloud.centred)
    weights = (moved.density(further) - cloud.density(beta)).view(ISLANDS, -1).softmax(1)
    return (moved, weights) if _kept(weights) >= 0.8 * KEPT and not moved.violating.any() else None


def _anneal(
    target: Target, cloud: Cloud, tuning: Tuning, particles: int | None, seed: int
) -> ParticlePosterior:
    """Carry `cloud` from β = 0 to 1, and mix it there until the islands agree or effort runs out."""
    mover, moves = Mover(target, tuning, derive(seed, "moves")), target.free or target.ranges
    beta, stages, leap, misses = 0.0, 0, 4.0, [math.inf] * PATIENCE
    while beta < 1:
        stages += 1
        if stages > MAX_STAGES:
            raise InferenceError(
                f"SMC did not reach the posterior in {MAX_STAGES} stages. Check the data's scale."
            )
        rise, violating = _rise(cloud, beta), cloud.violating
        if violating.all():
            misses.append(float(cloud.gain.max() / PENALTY))
            if misses[-1 - PATIENCE] - misses[-1] <= 1e-3 * (misses[-1] % 1):  # no nearer to the data
                break
        following = 1.0 if rise == 1 - beta else beta + rise
        weights = _weights(cloud, rise)
        if stages > PLAIN_STAGES and following < 1 and not violating.any():
            further = min(1.0, max(beta + leap * rise, beta * min(leap, 16) / 2))
            carried = _transported(target, cloud, beta, further)
            leap = max(2.0, leap / 4) if carried is None else 4 * leap
            if carried is not None:
                (cloud, weights), following = carried, further
        cloud, beta = _resampled(cloud, weights, derive(seed, stages)), following
        if beta < 1 and moves:
            cloud = mover.mix(cloud, beta, 0.6, 4 if violating.any() else 20)
    cloud = _without_violations(target, cloud, seed)
    for extra in range(4 if moves else 0):
        cloud = mover.mix(cloud, 1.0, 0.1 if extra else 0.35, 30)
        if effective_size(cloud) >= _wanted(len(cloud)):
            break
        tuning.length = min(3.0, 1.5 * tuning.length)
    target.evaluate(cloud.free, cloud.whole, cloud.centred, strict=2)
    size = effective_size(cloud)
    diagnostics = {
        "particles": len(cloud),
        "islands": ISLANDS,
        "ess": size,
        "r_hat": math.sqrt(1 + ISLANDS / size - ISLANDS / len(cloud)),
        "stages": stages,
        "evaluations": target.evaluations,
        "gradients": target.differentiable and not target.loops,
        "vectorised": not target.loops,
    }
    return ParticlePosterior("smc", target, cloud, tuning, diagnostics, partial(_updated, particles))


def _without_violations(target: Target, cloud: Cloud, seed: int) -> Cloud:
    """Restart islands that never met the data from those that did."""
    bad = cloud.violating
    if bad.all():
        raise unexplained(target, cloud)
    if not bad.any():
        return cloud
    return cloud.replaced(bad, cloud.take(systematic((~bad).double(), len(cloud), seed).flip(0)))


def unexplained(target: Target, cloud: Cloud) -> HistoryError | ModelError:
    """The error for data that no particle explains, naming the first step at which none is left."""
    rows = torch.arange(0, len(cloud), max(1, len(cloud) // 256), device=cloud.base.device)
    worlds = target.worlds(cloud.free[rows], cloud.whole[rows], cloud.centred)
    fits = (target.step_scores(worlds) > PENALTY / 2).cumprod(0).any(1)
    if not fits.all():
        return impossible(target.history, int((~fits).nonzero()[0, 0]), ", or too improbable to sample,")
    if target.pins:
        step = max(step for group in target.groups if group.kernel.computed for step in group.steps)
        for shorter in range(step):  # the first reveal that the prior can't produce
            if any(group.kernel.computed and shorter in group.steps for group in target.groups):
                earlier = Target(target.program, target.history[: shorter + 1])
                if earlier.evaluate(*earlier.draw(LEAST_PARTICLES, 0), False).violating.all():
                    return impossible(target.history, shorter)
        return impossible(target.history, step)
    return ModelError("The prior's obs= sites and factors rule out every world that could be found.")


def _updated(particles: int | None, earlier: ParticlePosterior, history: History, seed: int) -> Posterior:
    return Reweighted(
        earlier, particles, earlier.target.history, torch.zeros_like(earlier.cloud.base), seed
    ).conditioned(history, seed)


def _bridged(earlier: ParticlePosterior, particles: int | None, history: History, seed: int) -> Posterior:
    """Anneal from an earlier posterior, or from the prior if the coordinates have changed or that fails."""
    old, cloud = earlier.target, earlier.cloud
    target = Target(old.program, history, len(old.history), old.bins)
    if old.history and target.pins == old.pins and not target.carries:
        cloud = target.evaluate(cloud.free, cloud.whole, cloud.centred, strict=1)
        # Surprising data may favour a region that the earlier particles had left.
        if _kept(_weights(cloud, 1.0)) > 0.01 and not cloud.violating.view(ISLANDS, -1).all(1).any():
            posterior = _anneal(target, cloud, earlier.tuning.copy(), particles, seed)
            if posterior.diagnostics["ess"] >= min(
                _wanted(len(cloud)), earlier.diagnostics["ess"]
            ) and _summary_holds(posterior):
                return posterior
    return fit_smc(old.program, history, particles, seed)


@dataclass(frozen=True, eq=False)
class Reweighted:
    """An earlier posterior's particles, weighted by later steps that did not move it far."""

    earlier: ParticlePosterior
    particles: int | None
    history: History
    log_weights: torch.Tensor
    seed: int
    method: str = "smc"

    @property
    def _weights(self) -> torch.Tensor:
        return self.log_weights.view(ISLANDS, -1).softmax(1)

    @property
    def diagnostics(self) -> Mapping[str, Any]:
        before = self.earlier.diagnostics
        later = len(self.history) - len(self.earlier.target.history)
        return {**before, "ess": before["ess"] * _kept(self._weights), "reweighted_steps": later}

    @property
    def affordable(self) -> int:
        return self.earlier.affordable

    @cached_property
    def _moved(self) -> Posterior:
        return _bridged(self.earlier, self.particles, self.history, self.seed)

    def conditioned(self, history: History, seed: int) -> Posterior:
        program, worlds, log_weights = self.earlier.target.program, self.earlier.worlds, self.log_weights
        for group in grouped(program, history, len(self.history)):
            kernel, (outcomes, counts) = group.kernel, group.tallied(program.device)
            if kernel.noisy or len(counts) > 256:
                return _bridged(self.earlier, self.particles, history, seed)
            scores = program.log_likelihood(worlds, kernel.computation, kernel.history, outcomes)
            log_weights = log_weights + (counts[:, None] * scores).sum(0)
        later = replace(self, history=history, log_weights=log_weights, seed=seed)
        return later if _kept(later._weights) > 0.75 else later._moved

    def population(self, size: int | None, seed: int) -> Population:
        if size is not None:
            return self._moved.population(size, seed)
        return Population(self.earlier.worlds, self._weights.flatten() / ISLANDS, ISLANDS)


@dataclass(frozen=True, eq=False)
class PriorDraws:
    """The posterior before any data: draws from the prior, spread evenly within each island."""

    program: Program
    particles: int | None
    seed: int
    method: str = "smc"

    @cached_property
    def _worlds(self) -> Worlds:
        return self.program.prior.sample(
            _size(self.program, self.particles, False), derive(self.seed, "prior"), ISLANDS
        )

    @property
    def diagnostics(self) -> Mapping[str, Any]:
        size = len(self._worlds)
        return {"particles": size, "islands": ISLANDS, "ess": float(size), "r_hat": 1.0, "stages": 0}

    def conditioned(self, history: History, seed: int) -> Posterior:
        return fit_smc(self.program, history, self.particles, seed) if history else self

    def population(self, size: int | None, seed: int) -> Population:
        worlds = self._worlds if size is None else self.program.prior.sample(island_size(size), seed, ISLANDS)
        return equally_weighted(worlds, self.program.device)
