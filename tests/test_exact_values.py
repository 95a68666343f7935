"""A value marked exact is right to six digits at any shape, count or scale. The truths share no code with it."""

import itertools

import mpmath as mp
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pytest import approx
from scipy import special, stats

import bayesmeta as bm
from bayesmeta.conjugate.beta import BetaBinomial
from bayesmeta.conjugate.gamma import NegativeBinomial


@pytest.fixture(autouse=True)
def many_digits():
    with mp.workdps(80):
        yield


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def spread(rng, low, high, size=None):
    """Log-uniform, with the ends themselves likely."""
    return 10 ** np.clip(rng.uniform(low - 1, high + 1, size), low, high)


def assert_exact(estimate, truth):
    assert estimate.exact and estimate.stderr == 0
    assert estimate.value == approx(float(truth), rel=1e-6, abs=1e-200)


def lines_problem(law, kernel, offsets, slopes):
    offsets, slopes = tensor(offsets), tensor(slopes)
    prior, observe = lambda: pyro.sample("x", law), lambda x, c: pyro.sample("y", kernel(x))
    return bm.Problem(prior, observe, [0], decisions=range(len(slopes)), utilities=lambda x: offsets + slopes * x)


def gain_over(probs, means, prior_mean, offsets, slopes):
    leader = np.argmax(offsets + slopes * prior_mean)
    leads = [
        offset + slope * means for offset, slope in zip(offsets - offsets[leader], slopes - slopes[leader], strict=True)
    ]
    return probs @ np.max(leads, 0)


def lines_near(rng, mean, sd, scale):
    """Two or three decisions, which cross within a few `sd` of `mean` or far out in a tail."""
    crossings = np.sort(mean + sd * rng.normal(size=rng.integers(1, 3)) * rng.choice([1, 1, 8]))
    rises = scale * rng.uniform(0.5, 2, len(crossings))
    return np.append(0, -np.cumsum(rises * crossings)), np.append(0, np.cumsum(rises))


def negative_binomial_excess(shape, odds, edge):
    """E max(0, count - edge), and E max(0, edge - count), from regularised incomplete Beta functions."""
    first, mean, p = np.floor(edge) + 1, shape * odds, 1 / (1 + odds)
    law, biased = stats.nbinom(shape, p), stats.nbinom(shape + 1, p)
    return mean * biased.sf(first - 2) - edge * law.sf(first - 1), edge * law.cdf(first - 1) - mean * biased.cdf(
        first - 2
    )


@pytest.mark.parametrize("shape, exposure", [(0.001, 1.0), (0.01, 100.0)])
def test_vague_gamma_prior(shape, exposure):
    problem = lines_problem(dist.Gamma(*tensor([shape, shape])), lambda x: dist.Poisson(exposure * x), [0, -1], [0, 1])
    truth = negative_binomial_excess(shape, exposure / shape, exposure)[0] / (shape + exposure)
    assert_exact(bm.myopic_voc(bm.infer(problem))[0], truth)


def test_rare_rate_with_many_trials():
    problem = lines_problem(dist.Beta(*tensor([0.1, 2])), lambda p: dist.Binomial(100_000, p), [0, -0.1], [0, 1])
    k = np.arange(100_001)
    truth = stats.betabinom.pmf(k, 100_000, 0.1, 2) @ np.maximum((0.1 + k) / 100_002.1 - 0.1, 0)
    assert_exact(bm.myopic_voc(bm.infer(problem))[0], truth)


@pytest.mark.parametrize("seed", range(40))
def test_poisson_counts(seed):
    rng = np.random.default_rng(seed)
    shape, rate, odds, scale = spread(rng, -3, 6), spread(rng, -8, 8), spread(rng, -4, 7), spread(rng, -8, 8)
    exposure, mean = odds * rate, shape / rate
    offsets, slopes = lines_near(rng, mean, (shape + 1) ** 0.5 / rate * (odds / (1 + odds)) ** 0.5, scale)
    problem = lines_problem(dist.Gamma(*tensor([shape, rate])), lambda x: dist.Poisson(exposure * x), offsets, slopes)
    truth = 0.0
    for crossing, rise in zip(-np.diff(offsets) / np.diff(slopes), np.diff(slopes), strict=True):
        tails = negative_binomial_excess(shape, odds, crossing * (rate + exposure) - shape)
        truth += rise * tails[int(crossing < mean)] / (rate + exposure)
    assert_exact(bm.myopic_voc(bm.infer(problem))[0], truth)


def beta_binomial(trials, a, b):
    k = np.arange(trials + 1.0)
    logs = np.log((trials - k[:-1]) * (a + k[:-1]) / ((k[:-1] + 1) * (b + (trials - 1 - k[:-1]))))
    logs = np.append(0, logs.astype(np.longdouble).cumsum())
    return k, special.softmax((logs - logs.max()).astype(float))


@pytest.mark.parametrize("seed", range(40))
def test_binomial_counts(seed):
    rng = np.random.default_rng(seed)
    (a, b), scale = spread(rng, -3, 6, 2), spread(rng, -8, 8)
    trials, flipped = int(spread(rng, 0, 5.5) if seed else 1e7), seed % 3 == 1
    k, probs = beta_binomial(trials, a, b)
    means, mean = (a + k) / (a + b + trials), a / (a + b)
    sd = max(np.sqrt(probs @ (means - mean) ** 2), 0.3 / (a + b + trials))
    offsets, slopes = lines_near(rng, mean, sd, scale)
    kernel = lambda p: dist.Binomial(trials, 1 - p if flipped else p)
    problem = lines_problem(dist.Beta(*tensor([a, b])), kernel, offsets, slopes)
    assert_exact(bm.myopic_voc(bm.infer(problem))[0], gain_over(probs, means, mean, offsets, slopes))


@pytest.mark.parametrize("a, b", [(1e6, 1e-3), (1e-3, 1e6), (1e6, 1), (1e6, 1e6), (1e-3, 1e-3)])
def test_twin_coins(a, b):
    prior = lambda: pyro.sample("p", dist.Beta(tensor([a, a]), tensor([b, b])).to_event(1))
    observe = lambda p, c: pyro.sample("y", dist.Bernoulli(p[c]))
    belief = bm.infer(bm.Problem(prior, observe, range(2), decisions=range(2), utilities=lambda p: 1e8 + 1e-8 * p))
    assert_exact(bm.myopic_voc(belief)[0], 1e-8 * a * b / ((a + b) ** 2 * (a + b + 1)))
    x, y = mp.mpf(a), mp.mpf(b)
    half_mean_difference = 2 * mp.beta(2 * x, 2 * y) / ((x + y) * mp.beta(x, y) ** 2)
    assert_exact(bm.evpi(belief), 1e-8 * half_mean_difference)


def test_a_gain_far_out_in_a_short_counts_tail():
    belief = bm.infer(lines_problem(dist.Gamma(4.0, 4.0), dist.Poisson, [0, -1e9], [0, 1e8]))
    assert_exact(bm.myopic_voc(belief)[0], 1e8 * negative_binomial_excess(4, 1 / 4, 46)[0] / 5)


def test_several_counts_of_one_rate():
    kernel = lambda x: dist.Poisson(x * tensor([0.25, 0.75])).to_event(1)
    belief = bm.infer(lines_problem(dist.Gamma(*tensor([1e-3, 1e-3])), kernel, [0, -1], [0, 1]))
    assert_exact(bm.myopic_voc(belief)[0], negative_binomial_excess(1e-3, 1e3, 1)[0] / 1.001)
    kernel = lambda p: dist.Binomial(tensor([120, 80]), torch.stack([p, 1 - p])).to_event(1)
    belief = bm.infer(lines_problem(dist.Beta(*tensor([1e-3, 1e6])), kernel, [0, -1e-7], [0, 1]))
    k, probs = beta_binomial(200, 1e-3, 1e6)
    assert_exact(bm.myopic_voc(belief)[0], probs @ np.maximum((1e-3 + k) / (1e-3 + 1e6 + 200) - 1e-7, 0))


def dirichlet_divergence(after, before):
    bend = lambda y, x: mp.loggamma(x) - mp.loggamma(y) - (x - y) * mp.digamma(y)
    return sum(map(bend, after, before)) - bend(sum(after), sum(before))


@pytest.mark.parametrize("seed", range(20))
def test_information_in_a_few_draws(seed):
    rng = np.random.default_rng(seed)
    shapes, trials = spread(rng, -3, 6, 3), [1, 7][seed % 2]
    a, b, c = map(mp.mpf, shapes)
    belief = bm.infer(lines_problem(dist.Beta(*tensor(shapes[:2])), lambda p: dist.Binomial(trials, p), [0], [1]))
    posteriors = [(a + k, b + trials - k) for k in range(trials + 1)]
    probs = [mp.binomial(trials, k) * mp.beta(*after) / mp.beta(a, b) for k, after in enumerate(posteriors)]
    assert_exact(bm.information_gain(belief)[0], mp.fdot(probs, [dirichlet_divergence(x, (a, b)) for x in posteriors]))
    belief = bm.infer(lines_problem(dist.Dirichlet(tensor(shapes)), dist.Categorical, [0] * 3, [1] * 3))
    gains = [dirichlet_divergence(x, (a, b, c)) for x in ((a + 1, b, c), (a, b + 1, c), (a, b, c + 1))]
    assert_exact(bm.information_gain(belief)[0], mp.fdot((a, b, c), gains) / (a + b + c))


@pytest.mark.parametrize("shape, odds", [(1e-3, 1e4), (1e6, 1e-8), (1e6, 1e-4), (0.5, 3e3), (30, 100), (1e-3, 1e-8)])
def test_information_in_a_count(shape, odds):
    belief = bm.infer(lines_problem(dist.Gamma(*tensor([shape, 1])), lambda x: dist.Poisson(odds * x), [0], [1]))
    gain, k = bm.information_gain(belief)[0], np.arange(int(3 * shape * odds + 40 * odds + 40))
    if len(k) < 1000:  # the terms cancel
        k, shape, odds = list(map(mp.mpf, k.tolist())), mp.mpf(shape), mp.mpf(odds)
        probs = [mp.rf(shape, n) / mp.factorial(n) * odds**n / (1 + odds) ** (shape + n) for n in k]
        bends = [n * mp.digamma(shape + n) - mp.log(mp.rf(shape, n)) for n in k]
    else:
        probs = stats.nbinom.pmf(k, shape, 1 / (1 + odds))
        bends = k * special.digamma(shape + k) - special.gammaln(shape + k) + special.gammaln(shape)
    assert_exact(gain, np.dot(probs, bends) + shape * (mp.log1p(odds) - odds))


def test_information_in_ten_million_trials():
    """Under a uniform prior the count is uniform, so only the entropy of the posteriors needs summing."""
    n, k = 10**7, np.arange(10**7 // 2)
    belief = bm.infer(lines_problem(dist.Beta(1.0, 1.0), lambda p: dist.Binomial(n, p), [0], [1]))
    gains = -special.betaln(k + 1, n - k + 1) - n * special.digamma(n + 2)
    gains += k * special.digamma(k + 1) + (n - k) * special.digamma(n - k + 1)
    assert_exact(bm.information_gain(belief)[0], gains.mean())


@pytest.mark.parametrize(
    "law, truth",
    [
        (NegativeBinomial(*tensor([[1e-3], [1e6], [1]])), stats.nbinom(1e-3, 1 / (1 + 1e6))),
        (NegativeBinomial(*tensor([[1e4], [1e3], [1]])), stats.nbinom(1e4, 1 / (1 + 1e3))),
        (NegativeBinomial(*tensor([[2], [3], [1]])), stats.nbinom(2, 1 / 4)),
        (BetaBinomial(*tensor([[1e5], [0.1], [0.3], [1]])), None),
    ],
)
def test_counts_are_drawn_at_their_quantiles(law, truth):
    levels = np.append(np.linspace(0.01, 0.99, 50), [0.995, 0.999, 0.9999])
    drawn = law.take(torch.zeros(len(levels), dtype=torch.long)).quantile(tensor(levels)[:, None])[:, 0].numpy()
    totals = np.append(0, beta_binomial(10**5, 0.1, 0.3)[1].cumsum())
    cdf = truth.cdf if truth else lambda k: totals[k.astype(int) + 1]
    assert (drawn % 1 == 0).all() and (cdf(drawn - 1) < levels + 2e-4).all() and (cdf(drawn) > levels - 2e-4).all()


# Gaussians


def normal_excess(gap, sd):
    return sd * mp.npdf(gap / sd) - abs(gap) * mp.ncdf(-abs(gap) / sd) if sd > 1e-30 else 0


def regression(sds, design, noises, utilities, computations=None):
    sds, design, noises, utilities = map(tensor, (sds, design, noises, np.array(utilities)))
    prior = lambda: pyro.sample("x", dist.Normal(0 * sds, sds).to_event(1))

    def observe(x, rows):
        rows = list(rows) if isinstance(rows, tuple) else rows
        signal = design[rows] @ x
        return pyro.sample("y", dist.Normal(signal, noises[rows]).to_event(signal.ndim)) if noises.any() else signal

    computations = computations or range(len(design))
    return bm.Problem(prior, observe, computations, decisions=range(len(utilities)), utilities=lambda x: utilities @ x)


def kalman(sds, design, noises, history):
    mean, covariance = mp.zeros(len(sds), 1), mp.diag([mp.mpf(sd) ** 2 for sd in sds])
    for row, outcome in history:
        weights = mp.matrix(design[row].tolist())
        gain = covariance * weights
        if (total := (weights.T * gain)[0] + mp.mpf(noises[row]) ** 2) > 1e-50:
            mean += gain * (outcome - (weights.T * mean)[0]) / total
            covariance -= gain * gain.T / total
    return mean, covariance


def test_nearly_flat_normal_prior():
    belief = bm.infer(regression([1e8, 1e8], [[1, 0], [1, 1]], [0.01] * 2, [[0, 0], [1, 0]]), [(0, 0.0)])
    assert_exact(bm.myopic_voc(belief)[0], 0.01 / np.sqrt(2) * stats.norm.pdf(0))


@pytest.mark.parametrize("seed", range(60))
def test_gaussians_of_any_scale(seed):
    """The lead of one decision is a combination of what was read, or has a part that is still vague."""
    rng = np.random.default_rng(seed)
    size, noise = rng.integers(2, 7), spread(rng, -8, 0)
    sds = np.where(rng.random(size) < 0.75, spread(rng, 0, 8), noise)
    design = rng.integers(-3, 4, (size + 1, size)).astype(float)
    noises = noise * rng.uniform(0.5, 2, size + 1) * (seed % 5 > 0)
    read = rng.permutation(size + 1)[: rng.integers(1, size + 1)]
    steps = np.append(read, rng.choice(read, 70 * (seed % 4 == 1)))
    world = noise * rng.normal(size=size)
    history = [(int(row), design[row] @ world + noises[row] * rng.normal()) for row in steps]
    lead = rng.integers(1, 3, len(read)) @ design[read] + (seed % 3 == 0) * rng.integers(-1, 2, size)
    level = rng.integers(-3, 4, size)
    pair = (int(read[0]), int(rng.integers(size + 1)))
    belief = bm.infer(regression(sds, design, noises, [level, level + lead], [*range(size + 1), pair]), history[:1])
    for step in history[1:]:
        belief = belief.update(*step)
    mean, covariance = kalman(sds, design, noises, history)
    variance = lambda row, matrix: abs((mp.matrix(row.tolist()).T * matrix * mp.matrix(row.tolist()))[0])
    gap, values, gains = mp.fdot(lead, mean), bm.myopic_voc(belief), bm.information_gain(belief)
    sd = mp.sqrt(variance(lead, covariance))
    assert_exact(bm.evpi(belief), normal_excess(gap, sd))
    for computation, value in values.items():
        information, seen = 0, list(history)
        for row in np.atleast_1d(computation) if noises.any() else ():
            information += mp.log1p(variance(design[row], kalman(sds, design, noises, seen)[1]) / noises[row] ** 2) / 2
            seen.append((row, 0))
        after = kalman(sds, design, noises, history + [(row, 0) for row in np.atleast_1d(computation)])[1]
        truth = normal_excess(gap, mp.sqrt(variance(lead, covariance - after)))
        assert value.exact and value.value == approx(float(truth), rel=1e-6, abs=1e-12 * float(sd))
        if noises.any():
            assert_exact(gains[computation], information)


def test_planning_under_a_nearly_flat_prior():
    """Once x0 + x1 is read at 1e-16 of its spread, later beliefs must still see the doubt that is left."""
    problem = regression([1e8, 1e8], [[1, 1], [1, -1]], [1e-8] * 2, [[0, 0], [1, 1]])
    beliefs = bm.infer(problem).plan(9, lambda root: root.beliefs)
    first, zero = torch.zeros(1, dtype=torch.long), tensor([[0.0]])
    for count in range(1, 25):
        beliefs = beliefs.updated(first, zero).updated(first + 1, zero)
        truth = 1e-8 / np.sqrt(count * (count + 1)) * stats.norm.pdf(0)
        assert beliefs.myopic(torch.tensor([[0, 1]]))[0].tolist() == approx([truth, 0], rel=1e-6, abs=1e-20)
        assert not beliefs.updated(first, zero + 1).flawless().any()


def test_a_precise_reading_still_bears_on_a_vague_coordinate():
    rng = np.random.default_rng(0)
    sds, design, noises, history = [1e8] * 5, rng.normal(size=(3, 5)), [0.1, 1, 10], [(0, 0.0), (1, 0.0), (2, 0.0)]
    values = bm.myopic_voc(bm.infer(regression(sds, design, noises, [[0] * 5, np.eye(5)[1]]), history))
    covariance = kalman(sds, design, noises, history)[1]
    for row, value in values.items():
        gain = covariance * mp.matrix(design[row].tolist())
        assert_exact(value, abs(gain[1]) / mp.sqrt(mp.fdot(design[row], gain) + noises[row] ** 2) * mp.npdf(0))


@pytest.mark.parametrize("roughness", [5, 20])
def test_reveals_that_nearly_repeat_each_other(roughness):
    points = torch.linspace(0, 1, 60, dtype=torch.float64)
    law = dist.MultivariateNormal
    prior = lambda: pyro.sample("f", law(0 * points, (-roughness * (points[:, None] - points) ** 2).exp()))
    problem = bm.Problem(prior, lambda f, c: f[c], range(60), decisions=range(60), utilities=lambda f: f)
    world = bm.infer(problem).sample(1, seed=0)[0]
    belief = bm.infer(problem, list(enumerate(world.tolist())) * 2)
    assert bm.evpi(belief).value < 1e-9 and belief.sample(1, seed=1)[0].tolist() == approx(world.tolist(), abs=1e-5)


def test_a_hopeless_vague_decision_hides_no_second_direction():
    stakes, offsets = tensor([[0, 0, 0], [1e8, 0, 0], [0, 1, 0], [0, 0, 1]]), tensor([0, -1e10, 0, 0])
    prior = lambda: pyro.sample("x", dist.MultivariateNormal(torch.zeros(3), torch.eye(3)))
    observe = lambda x, c: x + x.flip(0) / 2
    problem = bm.Problem(prior, observe, [0], decisions=range(4), utilities=lambda x: offsets + stakes @ x)
    value = bm.myopic_voc(bm.infer(problem), seed=0)[0]
    truth = mp.quad(lambda h: 1 - mp.ncdf(h) ** 2, [0, 10])
    assert not value.exact and value.value == approx(float(truth), abs=4 * value.stderr) and value.stderr < 0.01


# Perfect information


def arms_problem(laws, offsets, slopes):
    offsets, slopes = tensor(offsets), tensor(slopes)
    prior = lambda: torch.stack([pyro.sample(f"x{n}", law) for n, law in enumerate(laws)])
    return bm.Problem(
        prior, lambda x, c: None, [0], decisions=range(len(slopes)), utilities=lambda x: offsets + slopes @ x
    )


def upper_excess(family, a, b, edge):
    """E max(0, x - edge), from the tail of the size-biased law."""
    if family == "gamma":
        return a / b * special.gammaincc(a + 1, b * edge) - edge * special.gammaincc(a, b * edge)
    return a / (a + b) * special.betaincc(a + 1, b, edge) - edge * special.betaincc(a, b, edge)


@pytest.mark.parametrize("seed", range(40))
def test_perfect_information_against_a_fixed_decision(seed):
    """A hopeless arm of a far greater scale stands beside them. A sign of -1 makes the uncertain arm the leader."""
    rng = np.random.default_rng(seed)
    family, sign, (a, b), scale = (
        ["gamma", "beta"][seed % 2],
        rng.choice([-1, 1]),
        spread(rng, -3, 6, 2),
        spread(rng, -8, 8),
    )
    a, b = sorted([a, b]) if family == "beta" else (a, b)
    law = (dist.Gamma if family == "gamma" else dist.Beta)(*tensor([a, b]))
    edge = min(float(law.mean + law.stddev * rng.choice([0.1, 1, 9])), np.inf if family == "gamma" else 0.9)
    slopes = [[sign * scale, 0], [0, 0], [0, 1e8]]
    belief = bm.infer(
        arms_problem([law, dist.Normal(0.0, 1.0)], [0, sign * scale * edge, -1e10 - 2 * scale * edge], slopes)
    )
    assert_exact(bm.evpi(belief), scale * upper_excess(family, a, b, edge))
    belief = bm.infer(arms_problem([law], [0, scale * edge], [[2 * scale], [scale]]))
    assert_exact(bm.evpi(belief), scale * upper_excess(family, a, b, edge))


@pytest.mark.parametrize("shape", [1e-3, 1.0, 1e6])
def test_perfect_information_about_twin_rates(shape):
    belief = bm.infer(arms_problem([dist.Gamma(*tensor([shape, 1e8]))] * 2, [0, 0], np.eye(2)))
    assert_exact(bm.evpi(belief), mp.rf(shape, 0.5) / mp.sqrt(mp.pi) / 1e8)


def test_perfect_information_in_a_large_shapes_lower_tail():
    shape, edge = mp.mpf(10) ** 8, mp.mpf(10) ** 8 - 50_000
    density = lambda x: mp.exp((shape - 1) * mp.log(x) - x - mp.loggamma(shape))
    belief = bm.infer(arms_problem([dist.Gamma(*tensor([1e8, 1]))], [0, float(edge)], [[1], [0]]))
    assert_exact(bm.evpi(belief), mp.quad(lambda x: (edge - x) * density(x), [edge - 60_000, edge - 10_000, edge]))


@pytest.mark.parametrize("seed", range(10))
def test_perfect_information_about_arms_of_unlike_scales(seed):
    rng = np.random.default_rng(seed)
    sds = spread(rng, -8, 8, 2)
    gap = sds.max() * rng.choice([0, 1, 12])
    belief = bm.infer(arms_problem([dist.Normal(0.0, 1.0)] * 2, [0, -gap], np.diag(sds)))
    assert_exact(bm.evpi(belief), normal_excess(mp.mpf(gap), mp.hypot(*sds)))


def test_perfect_information_about_many_arms():
    prior = lambda: pyro.sample("p", dist.Beta(torch.full((500,), 1e-3), torch.ones(500)).to_event(1))
    belief = bm.infer(bm.Problem(prior, lambda p, c: None, [0], decisions=range(500), utilities=lambda p: p))
    a = float(torch.tensor(1e-3))
    assert_exact(bm.evpi(belief), 500 * a / (500 * a + 1) - a / (a + 1))  # the greatest is Beta(500 a, 1)


# Finite worlds


@pytest.mark.parametrize("tangled", [False, True])
@pytest.mark.parametrize("seed", range(16))
def test_finite_worlds_with_rare_values_and_large_stakes(seed, tangled):
    """Two sites of three values. A utility that multiplies them has no closed form, so the world is enumerated."""
    rng = np.random.default_rng(seed)
    priors = rng.permuted(np.stack([spread(rng, -14, -1, 2), *rng.uniform(0.2, 1, (2, 2))], 1), axis=1)
    priors /= priors.sum(1, keepdims=True)
    pays = spread(rng, -8, 8) * rng.normal(size=(2, 3)) * np.where(priors < 0.1, 1 / priors if seed % 2 else 1, 1)
    alarms = np.where(rng.random(3) < 0.5, spread(rng, -14, -1, 3), rng.random(3))
    table = tensor([[[pays[0, i], pays[1, j], 0] for j in range(3)] for i in range(3)])
    own, chances = tensor(pays), tensor(alarms)

    def utilities(x):
        return table[x[0], x[1]] if tangled else torch.stack([own[0][x[0]], own[1][x[1]], torch.zeros(())])

    prior = lambda: pyro.sample("x", dist.Categorical(tensor(priors)).to_event(1))
    observe = lambda x, c: pyro.sample("y", dist.Bernoulli(chances[x[0]]))
    belief = bm.infer(bm.Problem(prior, observe, [0], decisions=range(3), utilities=utilities))
    worlds = list(itertools.product(range(3), repeat=2))
    weights = [mp.mpf(priors[0, i]) * priors[1, j] / mp.fsum(priors[0]) / mp.fsum(priors[1]) for i, j in worlds]
    best = lambda weights: max(mp.fdot(weights, column) for column in table.flatten(0, 1).T.tolist())
    likelihoods = [[mp.mpf(alarms[i]) for i, _ in worlds], [1 - mp.mpf(alarms[i]) for i, _ in worlds]]
    joints = [[w * p for w, p in zip(weights, own, strict=True)] for own in likelihoods]
    assert_exact(bm.evpi(belief), mp.chop(mp.fdot(weights, table.amax(-1).flatten().tolist()) - best(weights), 1e-60))
    assert_exact(bm.myopic_voc(belief)[0], mp.chop(sum(map(best, joints)) - best(weights), 1e-60))
    logs = [[mp.log(p / sum(joint)) for p in own] for joint, own in zip(joints, likelihoods, strict=True)]
    assert_exact(bm.information_gain(belief)[0], sum(map(mp.fdot, joints, logs)))


def revealing(show):
    """Ten levels, each with two stakes. Their product has no closed form, so the world is enumerated."""
    prior = lambda: pyro.sample("x", dist.Categorical(torch.ones(2, 10)).to_event(1)).double()
    utility = lambda x, go: go * (x[0] - 4.5) * (1 + x[1] % 2)
    return bm.Problem(prior, lambda x, c: show(x[0]) + 0 * x[0] * x[1], [0], decisions=[0, 1], utility=utility)


@pytest.mark.parametrize("unit", [1e-27, 1e-16, 1e-8, 1e8])
def test_a_reveal_in_any_unit(unit):
    belief = bm.infer(revealing(lambda level: unit * level))
    assert_exact(bm.myopic_voc(belief)[0], 1.875)
    assert_exact(bm.evppi(belief, lambda x: unit * x[0]), 1.875)
    assert_exact(bm.information_gain(belief)[0], np.log(10))


def test_rounding_reveals_nothing():
    assert_exact(bm.myopic_voc(bm.infer(revealing(lambda level: 0.1 * level + 0.2 * level - 0.3 * level)))[0], 0)


def test_a_rounded_reveal_in_small_units():
    belief = bm.infer(revealing(lambda level: 1e-8 * (level + 700)), [(0, 704e-8 * (1 + 1e-7))])
    assert belief.diagnostics["possible_worlds"] == 10


def test_an_exact_gain_from_a_sampled_risk_is_no_exact_loss():
    prior = lambda: pyro.sample("p", dist.Beta(torch.ones(3), 1.0).to_event(1))
    observe = lambda p, c: pyro.sample("y", dist.Bernoulli(p[c]))
    problem = bm.Problem(prior, observe, range(3), decisions=[0, 1], utility=lambda p, go: go * (p.sum() - 1.5))
    loss = bm.solve(problem, bm.Budget(1)).q()[0]
    assert not loss.exact and loss.value == approx(13 / 64 - 1 / 12, abs=4 * loss.stderr)
