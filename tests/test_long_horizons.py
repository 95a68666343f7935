"""Hundreds or thousands of weak steps, under beliefs that are far from Normal."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import bayesmeta as bm
from bayesmeta.inference.batched.many_runs import QuasiLikelihood
from bayesmeta.planning.companions import Lookup, lookup_of
from benchmarks.sequential_cases import drawn, go_or_not


def dynamic(problem, objective, **inference):
    return bm.dynamic_voc(bm.infer(problem, seed=0, **inference), objective, seed=0)


def between(estimate, low, high):
    return low - 4 * estimate.stderr <= estimate.value <= high + 4 * estimate.stderr and estimate.stderr < 0.05 * high


def walds_test(chance, observe):
    """The values and the optimum, if a step tells as much as a shift of 0.03 standard deviations.

    In continuous time, reaching a belief costs the rise in a potential, so the optimum is a convex envelope.
    """
    price, beliefs = 2e-5, np.linspace(0.001, 0.999, 999)
    potential = lambda p: price * 2 / 0.03**2 * (2 * p - 1) * special.logit(p)
    totals = np.minimum(beliefs, 2 * (1 - beliefs)) + potential(beliefs)
    low, high = beliefs < chance - 1e-9, beliefs > chance + 1e-9
    shares = (chance - beliefs[low, None]) / (beliefs[high] - beliefs[low, None])
    optimum = chance - ((1 - shares) * totals[low, None] + shares * totals[high]).min() + potential(chance)
    loss = lambda h, accept: 2 * (1 - h) if accept else h
    problem = bm.Problem(drawn(dist.Bernoulli(chance)), observe, ["test"], decisions=[0, 1], loss=loss)
    return dynamic(problem, bm.Price(price)), optimum


@pytest.mark.parametrize(
    ("chance", "law"),
    [
        (0.5, lambda h: dist.Normal(0.03 * h, 1.0)),
        (0.15, lambda h: dist.Bernoulli(0.4925 + 0.015 * h)),
        (0.5, lambda h: dist.Normal(h * torch.full((4,), 0.015), 1.0).to_event(1)),
    ],
)
def test_walds_test_of_thousands_of_steps(chance, law):
    values, optimum = walds_test(chance, lambda h, _: pyro.sample("y", law(h)))
    assert values.best == "test" and between(values["test"], 0.95 * optimum, optimum)


def test_a_weak_correlation_in_a_simulator_is_found():
    def observe(h, _, rng):
        a, b = rng.normal(size=2)
        return np.array([a, 0.03 * float(h) * a + b])

    values, optimum = walds_test(0.5, observe)
    assert values.best == "test" and abs(values["test"].value - optimum) < 4 * values["test"].stderr


def test_a_prior_with_two_modes_gains_more_than_any_fixed_sample():
    law = dist.MixtureSameFamily(
        dist.Categorical(torch.tensor([0.8, 0.2])), dist.Normal(torch.tensor([-0.04, 0.2]), 0.03)
    )
    worth, price = lambda x: torch.where(x < 0, 5 * x, x), 4e-5
    problem = go_or_not(drawn(law), lambda x, _: pyro.sample("y", dist.Normal(x, 1.0)), ["test"], worth)
    x, means = torch.linspace(-0.25, 0.4, 600), np.linspace(-0.7, 0.9, 801)
    stakes = (law.log_prob(x).softmax(0) * worth(x)).numpy()
    gain = lambda n: (stats.norm.pdf(means[:, None], x, n**-0.5) @ stakes).clip(0).sum() * 0.002 - price * n
    assert between(
        dynamic(problem, bm.Price(price, 800))["test"], max(map(gain, range(50, 800, 50))), stakes.clip(0).sum()
    )


def test_computations_that_pay_only_in_turn():
    """The lead is a sum of four parts. No number of readings of one part pays, even at a tenth of the price."""
    price, runs = 2e-6, np.arange(40, 4_001, 40)
    sds = lambda parts: np.sqrt(parts * (runs / parts) / (runs / parts + 100))
    gain = lambda sd: sd * stats.norm.pdf(4.4 / sd) - 4.4 * stats.norm.sf(4.4 / sd)
    assert (gain(sds(1)) < price / 10 * runs).all() and (fixed := (gain(sds(4)) - price * runs).max()) > 0
    observe = lambda x, part: pyro.sample("y", dist.Normal(x[part], 10.0))
    problem = go_or_not(drawn(dist.Normal(torch.zeros(4), 1.0)), observe, range(4), lambda x: x.sum() - 4.4)
    values = dynamic(problem, bm.Price(price, 4_000))
    assert values.best is not bm.STOP and values[values.best].value >= fixed - 4 * values[values.best].stderr


@pytest.mark.parametrize("law", [dist.Bernoulli, dist.Poisson, lambda mean: dist.Exponential(1 / mean)])
def test_quasi_likelihood_is_that_of_an_exponential_family(law):
    means = (0.2 + 0.6 * torch.rand(2_000, generator=torch.Generator().manual_seed(0))).double()
    outcomes, found = torch.tensor([[0.0], [1.0], [1.0]]).double(), QuasiLikelihood.of(means, law(means).variance)
    misses = law(means).log_prob(outcomes).sum(0) - 3 * (outcomes.mean() * found.slopes - found.offsets)
    assert misses.std() < 1e-4


def test_repeats_are_rated_for_the_shape_of_the_belief():
    """Two like losses at even odds: n readings get the sign right with a known chance."""
    problem = go_or_not(
        drawn(dist.Bernoulli(0.5)), lambda h, _: pyro.sample("y", dist.Normal(0.2 * h, 1.0)), [0], lambda h: 2 * h - 1
    )
    gains = bm.infer(problem).plan(1, lambda root: root.beliefs.repeated_gains(root.actions.options, 12))
    assert gains.flatten().tolist() == pytest.approx(stats.norm.cdf(0.1 * 2 ** (np.arange(12) / 2)) - 0.5, rel=0.02)


@pytest.mark.parametrize(
    ("noise", "lookup"),
    [
        (lambda x: dist.Normal(x, 1.0), Lookup.SMOOTH),
        (lambda x: dist.Exponential(x.exp()), Lookup.SMOOTH),
        (lambda x: dist.Binomial(5, logits=x), Lookup.LISTED),
        (lambda x: dist.Uniform(x - 3, x + 3), None),
    ],
)
def test_only_a_smooth_likelihood_is_interpolated(noise, lookup):
    problem = go_or_not(drawn(dist.Laplace(0.0, 0.5)), lambda x, _: pyro.sample("y", noise(x)), [0], lambda x: x)
    found = bm.infer(problem, seed=0).plan(1, lambda root: lookup_of(root.beliefs.tables, int(root.actions.options)))
    assert found is lookup


@pytest.mark.parametrize("steps", [5, 5_000])
def test_companions_and_controls_cut_the_error_of_continuous_outcomes_and_add_no_bias(steps, monkeypatch):
    observe = lambda x, _: pyro.sample("y", dist.Normal(x, steps**0.5 / 2))
    problem, sd = go_or_not(drawn(dist.Normal(0.0, 1.0)), observe, [0], lambda x: x - 0.5), 0.8**0.5
    truth, belief = (
        sd * stats.norm.pdf(0.5 / sd) - 0.5 * stats.norm.sf(0.5 / sd),
        bm.infer(problem, seed=0, method="smc"),
    )
    value = lambda: bm.dynamic_voc(belief, bm.Budget(steps), rollouts=1_024, seed=0)[0]
    helped = value()
    monkeypatch.setattr("bayesmeta.planning.simulator.lookup_of", lambda *_: None)
    assert between(helped, 0.995 * truth, truth) and helped.stderr < 0.6 * value().stderr
