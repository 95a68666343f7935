"""Learns from simulation which few features of a computation's outcome tell of the world, and how noisily."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..core.seeds import derive
from ..inference.batched.likelihoods import Tables
from ..program.worlds import Worlds

# Without a table, a feature's mean in each world comes from this many outcomes there, within a number of draws.
MAX_REPLICATES, REPLICATED_NUMBERS = 32, 2**20
MAX_READINGS = 48
MAX_CURVED = 32  # in a wider outcome, no curve is fitted to each element
COLLINEAR = 0.995
WORLD = 0.15  # the weight of what an outcome tells most of, beside each utility
FEW_OUTCOMES = 16


@dataclass(frozen=True)
class Features:
    """F functions of an outcome: each is piecewise linear in one element, and flat beyond its `knots [F, Q]`."""

    elements: Tensor
    knots: Tensor
    heights: Tensor

    def __call__(self, outcomes: Tensor) -> Tensor:
        """`[S, F]` for outcomes `[S, W]`."""
        left, share = _places(self.knots, outcomes.T[self.elements])
        return torch.lerp(self.heights.gather(1, left), self.heights.gather(1, left + 1), share).T


@dataclass(frozen=True)
class Signal:
    """R *readings* of one option's outcome: uncorrelated mixtures of its features, each of variance 1.

    Attributes:
        means: `[N, R]`, the readings' means on each particle, and `variances` their variances there.
        noise: `[R]`, the mean of those variances.
        blur: `[R]`, the variance of the error in `means`.
        outcomes: `[S, W]`, some outcomes, with their cumulative chances in `levels`. Vectors are ordered by reading.
        listed: If the outcomes are few, their chances `[N, Y]` and readings `[Y, R]`.
    """

    features: Callable[[Tensor], Tensor]
    mixing: Tensor
    centre: Tensor
    means: Tensor
    variances: Tensor
    noise: Tensor
    blur: Tensor
    outcomes: Tensor
    levels: Tensor
    listed: tuple[Tensor, Tensor] | None

    def read(self, outcomes: Tensor) -> Tensor:
        """`[S, R]` for outcomes `[S, W]`."""
        return self.features(outcomes) @ self.mixing - self.centre


def tabulated_faithfully(tables: Tables, option: int) -> bool:
    """Whether sums over the option's table are close to expectations over its real outcome."""
    if not tables.program.problem.kernel_reads_history:  # this much is known without making the table
        kernel = tables.program.kernel(*tables.recipes[option])
        if kernel.refusal or (kernel.densities and kernel.layout.width > 1):
            return False
    return tables.likelihood(option).kernel.defect < torch.inf


def learned(tables: Tables, option: int, leads: Tensor, long: bool = False) -> Signal:
    """The readings of an option that tell most, given each particle's centred, scaled utilities `leads [N, D]`."""
    weights, probs, replicates = tables.population.weights, None, 1
    if tabulated_faithfully(tables, option):
        outcomes, probs = tables.likelihood(option).kernel.outcomes, tables.likelihood(option).kernel.probs
        # A reading that moves no utility alone should still be shaped to tell of the world.
        aims = torch.cat([leads, WORLD * tables.likelihood(option).signal], 1)
        masses, stakes = weights @ probs, probs.T @ (weights[:, None] * aims)
    else:
        outcomes = _replicated(tables, option)
        replicates = len(outcomes) // len(weights)
        masses, stakes = weights.repeat(replicates) / replicates, weights[:, None] * leads
    average = lambda values: values.unflatten(0, (replicates, -1)).mean(0) if probs is None else probs @ values
    outcomes = outcomes if outcomes.shape[1] else outcomes.new_zeros(len(outcomes), 1)
    first = slice(len(stakes))  # one outcome a particle is enough to fit a curve
    # With no likelihood, what was learned to stand for one also knows of a vector's spread and tails.
    (computation, history), program = tables.recipes[option], tables.program
    summaries = program.kernel(computation, history).refusal and partial(program.summaries, computation, history)
    width = tables.layout(option).width

    def extended(shown: Tensor) -> Tensor:
        if not summaries or width < 2:
            return shown
        return torch.cat([summaries(shown[:, :width]), shown[:, : width * (width <= MAX_READINGS)]], 1)

    fitted = _fitted(extended(outcomes[first]), masses[first] * replicates, stakes)
    features = lambda shown: fitted(extended(shown))
    values = features(outcomes)
    centre = masses @ values
    values = values - centre
    means = average(values)
    total, signal = values.T @ (masses[:, None] * values), means.T @ (weights[:, None] * means)
    if replicates > 1:
        signal = signal - (total - signal) / (replicates - 1)
    mixing, shares = _readings(total, signal, means.T @ (weights[:, None] * leads), outcomes.shape[1] == 1)
    readings, means, noise = values @ mixing, means @ mixing, (1 - shares).clamp_min(1e-7)
    variances = (average(readings.square()) - means.square()).clamp_min(0) * replicates / max(1, replicates - 1)
    order = (outcomes if outcomes.shape[1] == 1 else readings)[first, 0].argsort()
    few = None if probs is None or len(outcomes) > FEW_OUTCOMES else (probs, readings)
    blur, levels = noise / replicates * (probs is None), masses[order].cumsum(0) * replicates
    return Signal(features, mixing, centre @ mixing, means, variances, noise, blur, outcomes[order], levels, few)


def _replicated(tables: Tables, option: int) -> Tensor:
    """`[replicates * N, W]` real outcomes, going through the particles several times."""
    (computation, history), program, worlds = tables.recipes[option], tables.program, tables.population.worlds
    kernel = program.kernel(computation, history)
    count = max(2, min(MAX_REPLICATES, REPLICATED_NUMBERS // (len(worlds) * max(1, kernel.layout.width))))
    count = 2 if program.loops_in(computation, history) else count
    rows = torch.arange(len(worlds), device=program.device).repeat(count if kernel.draws else 1)
    return program.simulate(Worlds({}, worlds.theta, 0).take(rows), computation, history, derive(tables.seed, option))


def _places(knots: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """For `values [F, S]`, the interval of `knots [F, Q]` that each is in or nearest, and how far along it."""
    left = (torch.searchsorted(knots, values.contiguous(), right=True) - 1).clamp_(0, knots.shape[1] - 2)
    shares = (values - knots.gather(1, left)) / knots.diff().clamp_min(1e-300).gather(1, left)
    return left, shares.clamp_(0, 1)


def _fitted(outcomes: Tensor, masses: Tensor, stakes: Tensor) -> Features:
    """Each element itself, and beside it the curve of it that best predicts the utilities, unless that is straight."""
    columns, width = outcomes.T.contiguous(), outcomes.shape[1]
    ordered, order = columns.sort()
    scores = torch.linspace(-2.6, 2.6, 13 if width == 1 else 7, dtype=masses.dtype, device=masses.device)
    ranks = torch.searchsorted(masses[order].cumsum(1), torch.special.ndtr(scores).repeat(width, 1))
    knots = torch.cat([ordered[:, :1], ordered.gather(1, ranks.clamp_max(len(masses) - 1)), ordered[:, -1:]], 1)
    elements, straight = torch.arange(width, device=masses.device), knots - knots[:, knots.shape[1] // 2, None]
    if width > MAX_CURVED:
        return _with_spreads(Features(elements, knots, straight), outcomes, masses, stakes)
    left, share = (part[..., None] for part in _places(knots, columns))
    hats = share.new_zeros(*columns.shape, knots.shape[1]).scatter_(2, left, 1 - share).scatter_(2, left + 1, share)
    hats -= (masses @ hats)[:, None]
    gram, pulls = hats.mT @ (masses[:, None] * hats), hats.mT @ stakes
    sizes, axes = torch.linalg.eigh(gram)
    white = axes * (sizes.clamp_min(1e-10).rsqrt() * (sizes > 1e-10))[:, None]
    curves = (white @ torch.linalg.svd(white.mT @ pulls, full_matrices=False).U[..., :1])[..., 0]
    product = lambda a, b: (a[:, None] @ gram @ b[..., None])[:, 0, 0]
    bent = product(curves, straight).square() < COLLINEAR * product(curves, curves) * product(straight, straight)
    return Features(
        torch.cat([elements, elements[bent]]), torch.cat([knots, knots[bent]]), torch.cat([straight, curves[bent]])
    )


def _with_spreads(linear: Features, outcomes: Tensor, masses: Tensor, stakes: Tensor) -> Features:
    """Adds each element's squared Normal score, if together those tell more of the utilities than chance would."""
    squares = torch.linspace(-1, 1, linear.knots.shape[1]).to(masses).square().expand_as(linear.knots)
    values = Features(linear.elements, linear.knots, squares)(outcomes)
    values = values - masses @ values
    clarity = (values.T @ stakes).square() / (values.square().T @ stakes.square()).clamp_min(1e-300)
    if clarity.mean() < 2 and clarity.max() < 25:
        return linear
    return Features(linear.elements.repeat(2), linear.knots.repeat(2, 1), torch.cat([linear.heights, squares]))


def _readings(total: Tensor, signal: Tensor, pulls: Tensor, scalar: bool) -> tuple[Tensor, Tensor]:
    """Canonical variates `[F, R]` of the features, the most useful first, and the share of each that is signal."""
    scales = total.diagonal().clamp_min(1e-200).rsqrt() * (total.diagonal() > 1e-200)
    sizes, axes = torch.linalg.eigh(total * scales * scales[:, None])
    if not (sizes > 1e-6).any():
        return total.new_zeros(len(total), 1), total.new_zeros(1)
    white = scales[:, None] * axes[:, sizes > 1e-6] * sizes[sizes > 1e-6].rsqrt()
    signal, pulls = white.T @ signal @ white, white.T @ pulls
    useful = pulls @ pulls.T / pulls.square().sum().clamp_min(1e-300)
    # Among equally clear directions, such as those of a reveal, this picks out the ones that move the utilities.
    axes = torch.linalg.eigh(signal + 0.01 * signal.diagonal().amax().clamp_min(0) * useful).eigenvectors
    shares, uses = ((axes * (matrix @ axes)).sum(0) for matrix in (signal, useful))
    clarity = shares.clamp(0, 1) / (1 - shares).clamp_min(1e-7)
    kept = clarity >= 1e-6 * clarity.max()
    if scalar:  # a second reading doubles the work, and seldom adds to the clearest
        kept = torch.cat([(uses[:-1] > 0.03) & (uses[:-1] * pulls.square().sum() > 0.005), kept.new_ones(1)]) | (
            (shares > 0.999) | (clarity > 0.6 * clarity.max())
        )
    order = uses.masked_fill(~kept, -1).argsort(descending=True)[: min(MAX_READINGS, int(kept.sum()))]
    return white @ axes[:, order], shares[order].clamp(0, 1)
