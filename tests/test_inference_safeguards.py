"""Each test here fails if one safeguard of inference is taken out, where end-to-end tests would forgive that."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pytest import approx
from scipy import integrate, special, stats
from test_smc import assert_mean, fit, normal, program_of, standard

import bayesmeta as bm
from bayesmeta.inference import engines, tempering
from bayesmeta.inference.importance import bridged
from bayesmeta.inference.moves import Mover, Tuning
from bayesmeta.inference.population import ISLANDS, Population
from bayesmeta.inference.replicates import Replicated, Replicator
from bayesmeta.inference.target import Target
from bayesmeta.voc import nested
from bayesmeta.voc.local_means import by_half
from bayesmeta.voc.regression import fitted


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def even(size):
    return torch.full((size,), 1 / size, dtype=torch.float64)


def assert_centred(errors):
    """Independent errors have mean 0, within 4.5 standard errors."""
    errors = torch.as_tensor(errors)
    assert abs(errors.mean()) < 4.5 * errors.std() / len(errors) ** 0.5


@pytest.fixture
def no_moves(monkeypatch):
    monkeypatch.setattr(Mover, "mix", lambda self, cloud, *_: cloud)


def test_a_heavy_tailed_site_keeps_its_tails():
    posterior = fit(lambda: pyro.sample("x", dist.Cauchy(0.0, 1.0)), lambda x, c: normal("y", x, 10.0), [(0, 0.0)])
    mass = lambda end: integrate.quad(lambda x: stats.cauchy.pdf(x) * stats.norm.pdf(x, 0, 10), 0, end)[0]
    assert_mean(posterior, lambda x: x.abs() < 1, mass(1) / mass(80), 4096)


def test_islands_that_disagree_are_refused(no_moves):
    prior = lambda: pyro.sample("bits", dist.Bernoulli(0.5).expand([40]).to_event(1))
    observe = lambda bits, c: pyro.sample("y", dist.Normal(bits, 0.3).to_event(1))
    with pytest.raises(bm.InferenceError, match="islands still disagree"):
        fit(prior, observe, [(0, torch.ones(40))], 512)


def test_a_transported_cloud_is_weighted(no_moves, monkeypatch):
    """An affine map keeps the skew of the prior's logarithm, so only weights can bring the posterior's."""
    monkeypatch.setattr(tempering, "PLAIN_STAGES", 0)
    carried, transported = [], tempering._transported
    monkeypatch.setattr(tempering, "_transported", lambda *given: carried.append(transported(*given)) or carried[-1])
    prior = lambda: pyro.sample("rate", dist.Gamma(3.0, 1.0))
    program = program_of(prior, lambda rate, c: pyro.sample("y", dist.Poisson(100 * rate)))
    target = Target(program, bm.History([(0, 300)]))
    cloud = tempering.anneal(target, tempering.initial_cloud(target, 2**15, 0), Tuning(), 0)[0]
    assert any(carried)
    deviations = cloud.free.view(ISLANDS, -1) - (special.digamma(303) - math.log(101))
    for power in (1, 2, 3):
        assert_centred((deviations**power).mean(1) - float(special.polygamma(power - 1, 303)) * (power > 1))


def test_particles_are_reweighted_only_while_their_weights_stay_even():
    earlier = fit(standard, lambda x, c: normal("y", x, [1.0, 3.0, 0.01][c]), [(0, 0.0)])
    assert earlier.conditioned(bm.History([(0, 0.0), (1, 0.5)]), 0).diagnostics["reweighted_steps"] == 1
    sharp = earlier.conditioned(bm.History([(0, 0.0), (2, 2.0)]), 0)
    assert sharp.diagnostics["ess"] >= 100
    assert_mean(sharp, lambda x: (x - 2e4 / 10_002) ** 2, 1 / 10_002)


# A kernel and its outcome, and the other limit, which is lifted.
UNFIT_FOR_NUTS = {
    "two modes": (lambda x, c: normal("y", x**2, 0.05), 4.0, "MAX_DIVERGENT"),
    "hard edges": (lambda x, c: pyro.sample("y", dist.Uniform(x - 1, x + 1)), 0.0, "MAX_R_HAT"),
}


@pytest.mark.parametrize("name", UNFIT_FOR_NUTS)
def test_nuts_refuses_chains_that_disagree_or_diverge(name, monkeypatch):
    observe, outcome, other_limit = UNFIT_FOR_NUTS[name]
    monkeypatch.setattr(engines, "ATTEMPTS", ((0.7, 2, 10, 1),))
    monkeypatch.setattr(engines, other_limit, math.inf)
    with pytest.raises(bm.InferenceError, match="NUTS did not converge"):
        engines.fit_nuts(program_of(standard, observe), bm.History([(0, outcome)]), 512, 0)


def test_a_regression_on_noise_chooses_no_better_than_chance():
    inputs, utilities = randn(512, 30), randn(512, 8, seed=1)
    honest, own = by_half(fitted(inputs, utilities, even(512), 0, deep=False))
    assert_centred(utilities.gather(1, honest.argmax(1, True)))
    with pytest.raises(AssertionError):
        assert_centred(utilities.gather(1, own.argmax(1, True)))


@pytest.mark.parametrize("deep", [False, True])
def test_a_regression_keeps_only_what_holds_on_the_other_half(deep):
    """A linear fit of 4 coefficients to 4,096 rows errs by about 4 / 4,096 of the noise. Splines would by 22."""
    inputs, noise = randn(8192, 3), randn(8192, 12, seed=1)
    truth = inputs.sum(1, True)
    errors = by_half(fitted(inputs, truth + noise, even(8192), 0, deep))[0] - truth
    assert errors.square().mean() < 2 * 4 / 4096


def test_the_jackknife_removes_the_bias_of_few_inner_worlds(monkeypatch):
    monkeypatch.setattr(nested, "INNER", 16)
    monkeypatch.setattr(nested, "OUTCOMES", 16)
    program = program_of(standard, lambda x, c: normal("y", x))
    population = Population(program.prior.sample(2**13, 0), even(2**13), ISLANDS)
    found = nested.nested_information(program, population, 0, bm.History(), 1)[0]
    spread = found.values[1:].std()  # without the allowance for the bias, which is about 1 / (2 × 16)
    assert abs(found.values[0] - math.log(2) / 2) < 4.5 * spread < 1 / 32


def estimates(statistic, trials=1000):
    """For each of many samples of 64 standard Normals, the estimate of `statistic(mean)`, the mean scaled to sd 1."""
    means = 8 * Replicator(Population(None, even(64), ISLANDS)).mean(randn(64, trials))
    return [Replicated(statistic(column), signed=True).estimate for column in means.T]


def test_half_samples_give_the_error_of_a_mean():
    """Each estimate has 15 degrees of freedom, so its errors in units of itself are Student's, scaled to variance 1."""
    assert_centred([(each.value / each.stderr) ** 2 - 1 for each in estimates(lambda mean: mean)])


def test_half_samples_remove_bias():
    assert_centred([each.value for each in estimates(torch.square)])
    at_a_tie = [each.value for each in estimates(lambda mean: -mean.abs())]
    root = (2 / math.pi) ** 0.5  # the bias as it stands, which is √2 times that in a half-sample
    assert sum(at_a_tie) / len(at_a_tie) == approx(0, abs=root / 3)


def test_the_bridge_finds_a_constant_that_it_is_not_told():
    """Draws of a standard Normal, known up to e⁵⁰, beside a proposal that is mostly far out in its tail."""
    drawn, proposed = randn(64, 512), randn(64, 512, seed=1) + 4 * (randn(64, 512, seed=2) > -0.67)
    ratio = lambda x: torch.log(stats.norm.cdf(-0.67) + stats.norm.sf(-0.67) * torch.exp(4 * x - 8)) - 50
    weights, points = bridged(ratio(drawn), ratio(proposed)), torch.cat([drawn, proposed], 1)
    for edge in (0.0, 2.0, 4.0):
        assert_centred((weights * (points > edge)).sum(1) - stats.norm.sf(edge))
