"""Learns from simulation which few features of a computation's outcome tell of the world, and how noisily."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.seeds import derive
from ..inference.batched.likelihoods import Tables
from ..program.worlds import Worlds
from .paired_runs import PairedRuns
from .shared_runs import SharedRuns, anchors_of, can_share, sufficient

# Without a table, a feature's mean in each world comes from this many outcomes there, within a number of draws.
MAX_REPLICATES, REPLICATED_NUMBERS = 32, 2**20
LOST = 1 / 3  # a signal whose variance is under this share of their error's needs another way to its means
WEAK = 0.05  # a step is weak if it resolves less than this share of the leads' variance
CAUGHT = 0.93  # curves serve if they catch this share of that
MAX_READINGS, MAX_CLASSES = 48, 64
MAX_CROSSED = 4  # elements whose products are features too, where no likelihood shows how they go together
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


class _Runs(NamedTuple):
    """An option's `outcomes [S, W]` with their `masses [S]`; and for the first few, their `stakes` for fitting curves.

    Attributes:
        means: Takes centred values `[S, F]` to their means `[N, F]` on the particles.
        variances: Takes values and those means to their variances there.
        blur: The variance of the error in a mean, as a share of the value's own.
        probs: `[N, S]`, if the outcomes are those of a table.
        statistics: Makes a function that gives sufficient statistics of outcomes, if the `stakes` are free of noise.
        paired: Whether so much noise cancels in the `stakes` that they can pick among more features.
    """

    outcomes: Tensor
    masses: Tensor
    stakes: Tensor
    means: Callable[[Tensor], Tensor]
    variances: Callable[[Tensor, Tensor], Tensor]
    blur: float = 0.0
    probs: Tensor | None = None
    statistics: Callable[[], Callable[[Tensor], Tensor]] | None = None
    paired: bool = False


def learned(tables: Tables, option: int, leads: Tensor, long: bool = False) -> Signal:
    """The readings of an option that tell most, given each particle's centred, scaled utilities `leads [N, D]`.

    If the horizon is `long`, so many runs are added up that even a small error in their means would show.
    """
    signal, program, recipe = partial(_signal, tables, option, leads, long), tables.program, tables.recipes[option]
    if tabulated_faithfully(tables, option):
        return signal(_tabulated(tables, option, leads))
    kernel, replicated = program.kernel(*recipe), None
    if not (kernel.draws and kernel.layout.width) or program.problem.kernel_reads_history:
        return signal(_replicated(tables, option, leads))
    if not long:
        found = signal(replicated := _replicated(tables, option, leads))
        if 1 - found.noise.min() > LOST * replicated.blur:
            return found
    if can_share(tables, option) and (shared := SharedRuns(tables, option)).overlap:
        statistics = partial(sufficient, tables, option, shared.anchors, shared.logs)
        masses = leads.new_full(shared.outcomes.shape[:1], 1 / len(shared.outcomes))
        stakes = shared.stakes(leads)
        runs = _Runs(shared.outcomes, masses, stakes, shared.means, shared.variances, statistics=statistics)
        return signal(runs, replicated)
    paired: PairedRuns | None = PairedRuns(tables, option, leads)
    while paired:
        runs = _Runs(paired.outcomes, paired.masses, paired.stakes(), paired.means, paired.variances, paired=True)
        found, paired = signal(runs, replicated), paired.refined() if long else None
    return found


def _signal(tables: Tables, option: int, leads: Tensor, long: bool, runs: _Runs, more: _Runs | None = None) -> Signal:
    """`more` runs, if there are any, place the readings' zero: an error in that adds up over real outcomes."""
    weights, masses, first = tables.population.weights, runs.masses, slice(len(runs.stakes))
    outcomes = runs.outcomes if runs.outcomes.shape[1] else masses.new_zeros(len(masses), 1)
    chances = masses[first] / masses[first].sum()
    features = _features(tables, option, outcomes[first], chances, runs, long)
    values = features(outcomes)
    centre = masses @ values
    means = runs.means(values := values - centre)
    means = means - (offset := weights @ means)
    total, signal = values.T @ (masses[:, None] * values), means.T @ (weights[:, None] * means)
    signal = signal - (total - signal) * runs.blur / (1 - runs.blur)
    mixing, shares = _readings(total, signal, means.T @ (weights[:, None] * leads), outcomes.shape[1] == 1, long)
    readings, means = (values - offset) @ mixing, means @ mixing
    centre = centre + offset if more is None else more.masses @ features(more.outcomes)
    variances = runs.variances(readings, means)
    noise = (1 - shares).maximum(0.5 * weights @ variances).clamp_min(1e-7)  # a regression's share may err past 1
    order = (outcomes if outcomes.shape[1] == 1 else readings)[first, 0].argsort()
    few = None if runs.probs is None or len(outcomes) > FEW_OUTCOMES else (runs.probs, readings)
    blur, levels = noise * runs.blur, chances[order].cumsum(0)
    return Signal(features, mixing, centre @ mixing, means, variances, noise, blur, outcomes[order], levels, few)


def _features(
    tables: Tables, option: int, outcomes: Tensor, masses: Tensor, runs: _Runs, long: bool
) -> Callable[[Tensor], Tensor]:
    """Curves of each element, unless a weak step tells much more than they do. A likelihood is slower to read."""
    (computation, history), program, width = tables.recipes[option], tables.program, tables.layout(option).width
    learns, middle = bool(program.kernel(computation, history).refusal), outcomes[:, :width].median(0).values

    def extended(shown: Tensor) -> Tensor:
        if not learns or width < 2:
            return shown
        # What was learned to stand for a likelihood also knows of a vector's spread and tails.
        own = [program.summaries(computation, history, shown[:, :width]), shown[:, : width * (width <= MAX_READINGS)]]
        if runs.paired and width <= MAX_CROSSED:
            own += [a * b for a, b in combinations((shown[:, :width] - middle).split(1, 1), 2)]
        return torch.cat(own, 1)

    fitted = _fitted(extended(outcomes), masses, runs.stakes, classes=learns and runs.paired)
    roots = masses.clamp_min(1e-300).sqrt()[:, None]
    shifts = runs.stakes / roots
    if runs.statistics and (long or shifts.square().sum() < WEAK):
        values = fitted(outcomes)
        values = (values - masses @ values) * roots
        axes, sizes, _ = torch.linalg.svd(values / values.norm(dim=0).clamp_min(1e-300), full_matrices=False)
        if (axes[:, sizes > 1e-3].T @ shifts).square().sum() < CAUGHT * shifts.square().sum() - 1e-12:
            return runs.statistics()
    return lambda shown: fitted(extended(shown))


def _tabulated(tables: Tables, option: int, leads: Tensor) -> _Runs:
    weights, likelihood = tables.population.weights, tables.likelihood(option)
    # A reading that moves no utility alone should still be shaped to tell of the world.
    probs, aims = likelihood.kernel.probs, torch.cat([leads, WORLD * likelihood.signal], 1)
    variances = lambda values, means: (probs @ values.square() - means.square()).clamp_min(0)
    stakes = probs.T @ (weights[:, None] * aims)

    def statistics() -> Callable[[Tensor], Tensor]:
        return sufficient(tables, option, anchors := anchors_of(tables, option), probs[anchors].T.log())

    runs = _Runs(likelihood.kernel.outcomes, weights @ probs, stakes, probs.matmul, variances, probs=probs)
    quick = not tables.program.problem.kernel_reads_history and can_share(tables, option)
    return runs._replace(statistics=statistics) if quick else runs


def _replicated(tables: Tables, option: int, leads: Tensor) -> _Runs:
    """Real outcomes, going through the particles several times. Once is enough to fit a curve."""
    (computation, history), program, worlds = tables.recipes[option], tables.program, tables.population.worlds
    kernel, weights = program.kernel(computation, history), tables.population.weights
    count = max(2, min(MAX_REPLICATES, REPLICATED_NUMBERS // (len(worlds) * max(1, kernel.layout.width))))
    count = 1 if not kernel.draws else 2 if program.loops_in(computation, history) else count
    thetas = Worlds({}, worlds.theta, 0).take(torch.arange(len(worlds), device=program.device).repeat(count))
    outcomes = program.simulate(thetas, computation, history, derive(tables.seed, option))
    average = lambda values: values.unflatten(0, (count, -1)).mean(0)
    variances = lambda values, means: (values.unflatten(0, (count, -1)) - means).square().sum(0) / max(1, count - 1)
    masses, blur = weights.repeat(count) / count, (count > 1) / count
    return _Runs(outcomes, masses, weights[:, None] * leads, average, variances, blur)


def _places(knots: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """For `values [F, S]`, the interval of `knots [F, Q]` that each is in or nearest, and how far along it."""
    left = (torch.searchsorted(knots, values.contiguous(), right=True) - 1).clamp_(0, knots.shape[1] - 2)
    shares = (values - knots.gather(1, left)) / knots.diff().clamp_min(1e-300).gather(1, left)
    return left, shares.clamp_(0, 1)


def _fitted(outcomes: Tensor, masses: Tensor, stakes: Tensor, classes: bool = False) -> Features:
    """Each element itself, and beside it the curve of it that best predicts the utilities, unless that is straight.

    With `classes`, a scalar that takes few values may be a label, so its curve is free at each of them.
    """
    columns, width = outcomes.T.contiguous(), outcomes.shape[1]
    ordered, order = columns.sort()
    scores = torch.linspace(-2.6, 2.6, 13 if width == 1 else 7, dtype=masses.dtype, device=masses.device)
    ranks = torch.searchsorted(masses[order].cumsum(1), torch.special.ndtr(scores).repeat(width, 1))
    knots = torch.cat([ordered[:, :1], ordered.gather(1, ranks.clamp_max(len(masses) - 1)), ordered[:, -1:]], 1)
    if classes and width == 1 and 1 < len(labels := ordered.unique()) <= MAX_CLASSES:
        knots = labels[None]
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


def _readings(total: Tensor, signal: Tensor, pulls: Tensor, scalar: bool, long: bool) -> tuple[Tensor, Tensor]:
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
    if long:  # many runs make a faint reading count
        kept &= (clarity >= 1e-3 * clarity.max()) | (uses > 0.003)
    elif scalar:  # a second reading doubles the work, and seldom adds to the clearest
        kept = torch.cat([(uses[:-1] > 0.03) & (uses[:-1] * pulls.square().sum() > 0.005), kept.new_ones(1)]) | (
            (shares > 0.999) | (clarity > 0.6 * clarity.max())
        )
    order = uses.masked_fill(~kept, -1).argsort(descending=True)[: min(MAX_READINGS, int(kept.sum()))]
    return white @ axes[:, order], shares[order].clamp(0, 1)
