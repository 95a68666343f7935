"""SMC against closed forms and quadrature, on the posteriors that break simple samplers."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import bayesmeta as bm
from bayesmeta.inference.enumeration import EnumeratedPosterior
from bayesmeta.inference.replicates import Replicated, Replicator
from bayesmeta.inference.smc import fit_smc
from bayesmeta.program.runner import Program


def program_of(prior, observe, computations=range(200)):
    return Program(bm.Problem(prior, observe, computations, decisions=[0], utility=lambda theta, d: 0.0))


def fit(prior, observe, history, particles=1024):
    return fit_smc(program_of(prior, observe), bm.History(history), particles, seed=0)


def assert_mean(posterior, statistic, truth, size=None):
    """Within five standard errors by the islands, which must themselves be a small part of the spread."""
    population = posterior.population(size, 1)
    values = statistic(population.worlds.theta).double()
    found = Replicated(Replicator(population).mean(values), signed=True).estimate
    assert abs(found.value - truth) <= 5 * found.stderr + 1e-9 * abs(truth)
    assert found.stderr <= 0.15 * values.std() + 1e-9 * abs(truth)


def grid_mean(grid, log_density, statistic=lambda x: x):
    return float(special.softmax(log_density) @ statistic(grid))


def normal(name, mean=0.0, sd=1.0):
    return pyro.sample(name, dist.Normal(mean, sd))


def standard():
    return normal("x")


@pytest.mark.parametrize("noise", [10.0, 0.1])
def test_a_funnel_with_weak_or_strong_data(noise):
    def prior():
        log_scale = normal("log_scale", 0.0, 2.0)
        with pyro.plate("groups", 6):
            return log_scale, normal("effect", 0.0, log_scale.exp())

    data = np.array([2.8, 0.8, -0.3, 0.7, -0.1, 1.8])
    posterior = fit(prior, lambda theta, c: normal("y", theta[1][c], noise), enumerate(data))
    grid = np.linspace(-12, 8, 2001)
    logs = stats.norm.logpdf(grid, 0, 2) + stats.norm.logpdf(data[:, None], 0, np.hypot(np.exp(grid), noise)).sum(0)
    assert_mean(posterior, lambda theta: theta[0], grid_mean(grid, logs), 4096)
    assert_mean(posterior, lambda theta: theta[0] ** 2, grid_mean(grid, logs, np.square), 4096)


def test_distant_modes_keep_their_unequal_weights():
    posterior = fit(lambda: normal("x", 0.2), lambda x, c: normal("y", x**2, 0.05), [(0, 4.0)] * 3)
    assert_mean(posterior, lambda x: x > 0, special.expit(0.8), 4096)


@pytest.mark.parametrize("value", [30.0, 1e4])
def test_data_far_in_the_tail(value):
    posterior = fit(standard, lambda x, c: normal("y", x, 0.5), [(0, value)], 512)
    assert_mean(posterior, lambda x: x, 0.8 * value)
    assert_mean(posterior, lambda x: (x - 0.8 * value) ** 2, 0.2)


def test_counts_in_the_millions():
    prior = lambda: pyro.sample("rate", dist.LogNormal(10.0, 3.0))
    posterior = fit(prior, lambda rate, c: pyro.sample("y", dist.Poisson(rate)), [(0, 5_000_000), (0, 5_002_000)])
    assert_mean(posterior, lambda rate: rate, 5_001_000)
    assert_mean(posterior, lambda rate: (rate - 5_001_000) ** 2, 5_001_000 / 2)


def test_a_hundred_dimensions():
    prior = lambda: pyro.sample("x", dist.Normal(normal("shared"), torch.ones(100)).to_event(1))
    data = torch.linspace(-1, 3, 100, dtype=torch.float64)
    posterior = fit(prior, lambda x, c: pyro.sample("y", dist.Normal(x, 0.5).to_event(1)), [(0, data)])
    covariance = torch.eye(100).double() + 1
    gain = covariance @ (covariance + 0.25 * torch.eye(100)).inverse()
    assert_mean(posterior, lambda x: x[:, 0], float(gain[0] @ data))
    assert_mean(posterior, lambda x: (x - gain @ data).square().mean(1), float(0.25 * gain[0, 0]))


@pytest.mark.parametrize("law", [stats.t(4), stats.laplace()])
def test_ten_thousand_steps(law):
    data = 1.5 + law.rvs(10_000, random_state=0)
    make = (lambda x: dist.StudentT(4.0, x)) if law.args else (lambda x: dist.Laplace(x, 1.0))
    posterior = fit(standard, lambda x, c: pyro.sample("y", make(x)), [(0, y) for y in data], 512)
    grid = np.linspace(1.4, 1.6, 201)
    assert_mean(posterior, lambda x: x, grid_mean(grid, law.logpdf(data[:, None] - grid).sum(0) - grid**2 / 2))


def test_a_long_history_that_the_kernel_reads():
    def observe(x, c, history):
        return pyro.sample("y", dist.Bernoulli(logits=x * (2 * history[-1][1] - 1) if history else 0.0 * x))

    flips = (np.arange(301) // 4) % 2
    posterior, grid = fit(standard, observe, [(0, int(y)) for y in flips]), np.linspace(-1, 3, 801)
    logs = 225 * special.log_expit(grid) + 75 * special.log_expit(-grid) - grid**2 / 2
    assert_mean(posterior, lambda x: x, grid_mean(grid, logs))


def test_constrained_sites():
    def prior():
        shares = pyro.sample("shares", dist.Dirichlet(torch.tensor([0.5, 1.0, 2.0])))
        scatter = pyro.sample("scatter", dist.Wishart(torch.tensor(5.0), torch.eye(2)))
        top = pyro.sample("top", dist.Uniform(0.0, 2.0))
        return (
            shares,
            scatter,
            pyro.sample("below", dist.Uniform(0.0, top)),
            pyro.sample("t", dist.Cauchy(0.0, top)),
        )

    posterior = fit(prior, lambda theta, c: pyro.sample("y", dist.Categorical(theta[0])), [(0, 0)] * 5, 512)
    assert_mean(posterior, lambda theta: theta[0][:, 0], 5.5 / 8.5, 2048)
    assert_mean(posterior, lambda theta: theta[1][:, 1, 1], 5.0, 2048)
    assert_mean(posterior, lambda theta: theta[2], 0.5, 2048)


def test_mixed_sites():
    def prior():
        on = pyro.sample("on", dist.Bernoulli(0.3))
        return on, on * normal("effect"), pyro.sample("count", dist.Poisson(40.0))

    def observe(theta, c):
        return normal("y", theta[1], 0.3) if c == 0 else pyro.sample("y", dist.Binomial(theta[2], 0.5))

    posterior = fit(prior, observe, [(0, 0.6), (1, 35)])
    odds = 0.3 * stats.norm.pdf(0.6, 0, 1.09**0.5) / (0.7 * stats.norm.pdf(0.6, 0, 0.3))
    assert_mean(posterior, lambda theta: theta[0], odds / (1 + odds), 4096)
    assert_mean(posterior, lambda theta: theta[2], 35 + 20, 4096)


def test_discrete_worlds_agree_with_enumeration():
    def prior():
        bits = pyro.sample("bits", dist.Bernoulli(0.3).expand([10]).to_event(1))
        return torch.cat([bits, pyro.sample("kind", dist.OneHotCategorical(torch.tensor([0.2, 0.0, 0.8])))])

    program = program_of(prior, lambda x, c: x[:10].sum() if c == 0 else normal("y", x[c : c + 4].sum(), 0.5))
    history = bm.History([(0, 7), (1, 1.2), (7, 3.1), (4, 2.0)])
    exact = EnumeratedPosterior.from_prior(program, 10_000).conditioned(history).population()
    posterior = fit_smc(program, history, 1024, 0)
    for column in (0, 4, 10):
        assert_mean(posterior, lambda x, k=column: x[:, k], float(exact.weights @ exact.worlds.theta[:, column]), 4096)


def test_bounded_noise_far_from_the_prior():
    observe = lambda x, c: pyro.sample("y", dist.Uniform(x - 1, x + 1))
    assert_mean(fit(standard, observe, [(0, 9.0), (0, 7.5)], 512), lambda x: x, stats.truncnorm.mean(8, 8.5))
    with pytest.raises(bm.HistoryError, match=r"Step [01] \(computation 0\)"):
        fit(standard, observe, [(0, 0.0), (0, 2.5)], 512)


def test_private_noise_is_carried():
    def observe(x, c):
        return normal("y", normal("a", x) + normal("b", 0.0), 0.1)

    assert_mean(fit(standard, observe, [(0, 1.0), (0, 2.0), (1, 3.0)]), lambda x: x, 6 / (3 + 2.01))


def test_the_priors_own_data_and_branches():
    def prior():
        x = standard()
        pyro.sample("seen", dist.Normal(x, 1.0), obs=torch.tensor(2.0))
        return x

    assert_mean(fit(prior, lambda x, c: None, []), lambda x: x, 1.0)
    grid = np.linspace(-6, 8, 2801)
    truth = grid_mean(grid, stats.norm.logpdf(grid, 1, 0.5**0.5) + stats.norm.logpdf(1.5, np.abs(grid)))
    branching = fit(prior, lambda x, c: normal("y", x if x > 0 else -x), [(0, 1.5)])
    assert branching.diagnostics["vectorised"]
    assert_mean(branching, lambda x: x, truth)
    looping = fit(prior, lambda x, c: normal("y", math.fabs(x)), [(0, 1.5)], 512)
    assert not looping.diagnostics["vectorised"]
    assert_mean(looping, lambda x: x, truth)


def test_reveals_of_a_singular_vector():
    loadings = torch.tensor([[1.0, 0.0], [0.6, 0.8], [1.0, 0.0], [0.0, 1.0]])
    prior = lambda: pyro.sample("x", dist.MultivariateNormal(torch.zeros(4), loadings @ loadings.T))
    reveal = lambda x, c: x[c]
    posterior = fit(prior, reveal, [(0, 0.7), (0, float(torch.tensor(0.7)))], 512)
    assert_mean(posterior, lambda x: x[:, 0], 0.7)
    assert_mean(posterior, lambda x: (x[:, 1] - 0.42) ** 2, 0.64)
    for clash in (0, 2):
        with pytest.raises(bm.HistoryError, match="Step 1"):
            fit(prior, reveal, [(0, 0.7), (clash, 0.8), (3, 0.0)], 512)
    with pytest.raises(bm.ModelError, match="not an element of a prior site"):
        fit(prior, lambda x, c: x.exp().sum(), [(0, 4.0)])


def test_reveals_inform_a_parent_and_the_other_shares():
    def prior():
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        waits = pyro.sample("waits", dist.Exponential(rate).expand([2]).to_event(1))
        return torch.cat([waits, pyro.sample("shares", dist.Dirichlet(torch.tensor([1.0, 2.0, 3.0]))), rate[None]])

    posterior = fit(prior, lambda x, c: x[c], [(0, 3.0), (2, 0.5)])
    assert_mean(posterior, lambda x: x[:, 5], 3 / 4)
    assert_mean(posterior, lambda x: x[:, 3], 0.5 * 2 / 5)
    with pytest.raises(bm.HistoryError, match="Step 1"):
        fit(prior, lambda x, c: x[c], [(2, 0.5), (0, -1.0)], 512)


def test_updates_one_step_at_a_time():
    prior = lambda: pyro.sample("p", dist.Beta(1.0, 1.0))
    posterior = fit(prior, lambda p, c: pyro.sample("y", dist.Binomial(20, p)), [])
    history = bm.History()
    for step, heads in enumerate([6, 8, 7, 7, 5, 20, 20, 9] * 2):
        history = history.then(0, heads)
        posterior = posterior.conditioned(history, step)
        for size in (None, 2048) if step % 5 == 4 else ():
            assert_mean(posterior, lambda p: p, (1 + sum(history.outcomes(0))) / (22 + 20 * step), size)
    for outcome in (21, 0.7, [1, 2]):
        with pytest.raises(bm.HistoryError, match="Step 16"):
            posterior.conditioned(history.then(0, outcome), 0)


def test_invalid_parameters_are_refused_and_not_sampled_around():
    with pytest.raises(bm.ModelError, match="probs"):
        fit(standard, lambda x, c: pyro.sample("y", dist.Bernoulli(x.abs() / 2)), [(0, 1)])
