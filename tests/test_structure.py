"""Closed forms are found where they hold, agree with independent algebra, and are never claimed falsely."""

import itertools
import math
import random
import threading

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import coins, element, normal_arms, within_error
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import integrate, stats

import bayesmeta as bm
from bayesmeta.conjugate.knowledge_gradient import expected_maximum


def knowledge_gradient(means, slopes):
    """E max(means + slopes Z) - max(means), by brute quadrature."""
    z = np.linspace(-9, 9, 400_001)
    return integrate.simpson((means + np.outer(z, slopes)).max(1) * stats.norm.pdf(z), x=z) - means.max()


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(1, 40), st.sampled_from(["random", "tied", "smooth"]))
def test_the_envelope_formula(seed, count, kind):
    rng = np.random.default_rng(seed)
    means, slopes = rng.normal(size=(2, count))
    if kind == "tied":
        means, slopes = means.round(), slopes.round()
    elif kind == "smooth":
        means, slopes = (
            np.sin(np.linspace(0, 9, count) + means[0]),
            np.cos(np.linspace(0, 4, count) + slopes[0]),
        )
    found = expected_maximum(torch.tensor(means.max() - means).repeat(2, 1), torch.tensor(slopes).repeat(2, 1))
    assert found.tolist() == approx([knowledge_gradient(means, slopes)] * 2, abs=1e-8)


def against_known(prior, observe, level, score=lambda theta: theta):
    utility = lambda theta, d: score(theta) if d == "new" else torch.tensor(level, dtype=torch.float64)
    return bm.Problem(prior, observe, ["test"], decisions=["known", "new"], utility=utility)


def test_beta_binomial_counting_failures():
    problem = against_known(
        lambda: pyro.sample("p", dist.Beta(2.0, 3.0)),
        lambda p, _: pyro.sample("y", dist.Binomial(20, 1 - p)),
        0.5,
    )
    belief, k = bm.infer(problem, [("test", 8)]), np.arange(21)
    truth = stats.betabinom.pmf(k, 20, 14, 11) @ np.maximum((14 + k) / 45, 0.5) - 14 / 25
    estimate = bm.myopic_voc(belief)["test"]
    assert belief.method == "exact" and estimate.exact and estimate.value == approx(truth)
    assert belief.risk == approx(stats.beta.expect(lambda p: max(0.5 - p, 0), (14, 11)), rel=1e-6)


def test_gamma_poisson():
    problem = against_known(
        lambda: pyro.sample("rate", dist.Gamma(2.0, 0.5)),
        lambda r, _: pyro.sample("y", dist.Poisson(3 * r)),
        3.0,
    )
    belief, k = bm.infer(problem, [("test", 7), ("test", 11)]), np.arange(500)
    truth = stats.nbinom.pmf(k, 20, 6.5 / 9.5) @ np.maximum((20 + k) / 9.5, 3) - 20 / 6.5
    assert belief.method == "exact" and bm.myopic_voc(belief)["test"].value == approx(truth)


def test_dirichlet_categorical():
    scores = torch.tensor([1.0, 2.0, 4.0])
    problem = against_known(
        lambda: pyro.sample("p", dist.Dirichlet(torch.ones(3))),
        lambda p, _: pyro.sample("y", dist.Categorical(p)),
        2.5,
        lambda p: p @ scores,
    )
    belief, counts = bm.infer(problem, [("test", 2), ("test", 0)]), np.array([2.0, 1, 2])
    truth = counts / 5 @ np.maximum((counts + np.eye(3)) @ scores.numpy() / 6, 2.5) - 2.5
    assert belief.method == "exact" and bm.myopic_voc(belief)["test"].value == approx(truth)


def test_families_mix_and_outcomes_have_parts():
    def prior():
        with pyro.plate("coins", 2):
            rates = pyro.sample("rates", dist.Uniform(0.0, 1.0))
        return {"rates": rates, "level": pyro.sample("level", dist.Normal(0.5, 0.25))}

    def observe(theta, c):
        if c == "both":
            return {"flips": pyro.sample("flips", dist.Bernoulli(theta["rates"]).to_event(1)), "note": 3.0}
        return pyro.sample("y", dist.Normal(theta["level"], 0.25))

    utilities = lambda theta: torch.cat([theta["rates"], theta["level"][None]])
    problem = bm.Problem(prior, observe, ["both", "gauge"], decisions=range(3), utilities=utilities)
    values = bm.myopic_voc(bm.infer(problem))
    assert values["both"].value == approx(0.75 / 6) and values["both"].exact
    assert values["gauge"].value == approx(0.25 / math.sqrt(2) / math.sqrt(2 * math.pi))
    belief = bm.infer(problem, [("both", {"flips": [0, 1], "note": 3})])
    assert (belief.method, belief.decision) == ("exact", 1)


def conditioned(covariance, weights, noise, values):
    gain = covariance @ weights.T @ np.linalg.pinv(weights @ covariance @ weights.T + noise)
    return gain @ values, covariance - gain @ weights @ covariance


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.integers(2, 4))
def test_linear_gaussian_with_singular_prior_correlated_noise_and_reveals(seed, rank):
    rng = np.random.default_rng(seed)
    root, mixing = rng.normal(size=(4, rank)), rng.normal(size=(2, 4))
    covariance, noise = root @ root.T, np.array([[1.0, 0.6], [0.6, 2.0]])

    def observe(theta, c):
        if c == "pair":
            return pyro.sample("y", dist.MultivariateNormal(torch.tensor(mixing) @ theta, torch.tensor(noise)))
        return theta[0] - theta[1] if c == "gap" else theta[c] + 0.5 * pyro.sample("e", dist.Normal(0.0, 1.0))

    problem = normal_arms(torch.tensor(covariance), observe=observe, computations=["pair", "gap", 2])
    belief = bm.infer(problem, [("pair", [0.3, -1.0]), ("gap", 0.4), ("gap", 0.4)])
    weights = np.vstack([mixing, [1, -1, 0, 0]])
    mean, spread = conditioned(covariance, weights, np.pad(noise, (0, 1)), np.array([0.3, -1.0, 0.4]))
    values = bm.myopic_voc(belief, seed=seed)
    assert belief.method == "exact" and belief.decision == mean.argmax() and values["gap"].value == 0
    assert values[2].value == approx(knowledge_gradient(mean, spread[2] / math.sqrt(spread[2, 2] + 0.25)), abs=1e-7)
    shifts = rng.multivariate_normal(0 * mean, spread - conditioned(spread, mixing, noise, np.zeros(2))[1], 400_000)
    gains = (mean + shifts).max(1) - (mean + shifts)[:, mean.argmax()]
    assert abs(values["pair"].value - gains.mean()) <= 4.5 * math.hypot(values["pair"].stderr, gains.std() / 632) + 1e-5
    with pytest.raises(bm.HistoryError, match="Step 3.*gap"):
        belief.update("gap", 0.5)


def test_a_gaussian_hierarchy_and_observed_sites():
    def prior():
        shared = pyro.sample("shared", dist.Normal(1.0, 2.0))
        own = pyro.sample("own", dist.Normal(shared.expand(2), 1.0).to_event(1))
        pyro.sample("pilot", dist.Normal(own[0], 1.0), obs=torch.tensor([2.0, 4.0]))
        return own

    observe = lambda own, c: pyro.sample("y", dist.Normal(own[c], 1.0))
    belief = bm.infer(bm.Problem(prior, observe, [0, 1], decisions=[0, 1], utility=element))
    mean, spread = conditioned(4 + np.eye(2), np.array([[1.0, 0]]), np.array([[0.5]]), np.array([2.0]))
    assert bm.myopic_voc(belief)[1].value == approx(knowledge_gradient(mean, spread[1] / math.sqrt(spread[1, 1] + 1)))
    draws = belief.sample(40_000, seed=0).numpy()
    assert (np.abs(draws.mean(0) - 1 - mean) < 4.5 * np.sqrt(np.diag(spread) / 40_000)).all()


def test_a_vague_prior_and_a_long_history_keep_their_precision():
    problem = normal_arms(1e14 * (torch.eye(2, dtype=torch.float64) + 1))
    belief = bm.infer(problem, [(0, 0.0), (1, 0.01)] * 5_000)
    truth = knowledge_gradient(np.array([0, 1.0]), np.array([100 / math.sqrt(5000 * 5001), 0])) / 100
    assert belief.decision == 1 and bm.myopic_voc(belief)[0].value == approx(truth, abs=1e-12)
    sd = math.sqrt(2 / 5000)
    assert belief.risk == approx(sd * stats.norm.pdf(0.01 / sd) - 0.01 * stats.norm.sf(0.01 / sd), rel=1e-5)


def swallowed(theta):
    try:
        return torch.tensor(min(float(theta), 50.0))
    except RuntimeError:
        return theta


def written_in_place(theta):
    value = theta + 0
    view = value.view(1)
    view.clamp_(max=50)
    return value


@pytest.mark.parametrize(
    "mean",
    [
        lambda t: t.clamp(max=50),
        lambda t: torch.where(t > 50, 50.0, t),
        lambda t: t - torch.relu(t - 50),
        lambda t: torch.minimum(t, torch.tensor(50.0)),
        lambda t: t if t < 50 else 0 * t + 50,
        lambda t: t + 1e-12 * t * t,
        swallowed,
        written_in_place,
        lambda t: torch.nn.functional.relu(t + 50, inplace=True) - 50,
        lambda t: torch.nn.ReLU(inplace=True)(t + 50) - 50,
    ],
)
def test_a_model_that_only_looks_linear_is_not_taken_for_it(mean):
    observe = lambda theta, _: pyro.sample("y", dist.Normal(mean(theta), 1.0))
    problem = against_known(lambda: pyro.sample("theta", dist.Normal(0.0, 1.0)), observe, 0.0)
    with pytest.raises(bm.InferenceError, match="No exact method"):
        bm.infer(problem, [("test", 0.5)], method="exact")


def test_the_fallback_says_why():
    belief = bm.infer(coins(observe=lambda rates, c: pyro.sample("y", dist.Bernoulli(rates[c] ** 2))), [(0, 1)], seed=0)
    assert belief.method == "smc" and "pow" in belief.diagnostics["reason"]


def test_a_conjugate_posterior_under_a_nonlinear_utility():
    problem = against_known(
        lambda: pyro.sample("p", dist.Beta(1.0, 1.0)),
        lambda p, _: pyro.sample("y", dist.Bernoulli(p)),
        0.4,
        torch.square,
    )
    belief = bm.infer(problem, seed=0)
    assert belief.method == "exact" and within_error(bm.myopic_voc(belief, seed=0)["test"], 0.05)


def test_a_later_kernel_may_break_conjugacy():
    def observe(rates, c, history):
        return pyro.sample("y", dist.Bernoulli(rates[c] if not history else rates[c] / 2))

    belief = bm.infer(coins(observe=observe), seed=0)
    assert bm.myopic_voc(belief)[0].value == approx(1 / 12)
    assert belief.update(0, 1).update(0, 1).method == "smc"
    estimate = bm.dynamic_voc(belief, bm.Budget(2), seed=0)[0]
    assert 1 / 12 - 4.5 * estimate.stderr <= estimate.value <= 1 / 6


@pytest.mark.parametrize("tangled", [False, True])
def test_independent_finite_blocks_match_enumeration(tangled):
    values = torch.tensor([-3.0, 0.0, 5.0], dtype=torch.float64)
    paths = [(0, 1), (0, 2), (3,)] + [(1, 3)] * tangled

    def problem(utility):
        prior = lambda: values[pyro.sample("levels", dist.Categorical(torch.ones(4, 3)).to_event(1))]
        observe = lambda r, c: r[c] if c else pyro.sample("y", dist.Bernoulli(torch.sigmoid(r[c])))
        return bm.Problem(prior, observe, range(4), decisions=paths, utility=utility)

    linear = lambda rewards, path: rewards[list(path)].sum()
    blocks, table = problem(linear), problem(lambda rewards, path: linear(rewards, path).clamp(max=1e9))
    assert [bm.infer(p).diagnostics["engine"] for p in (blocks, table)] == ["conjugate", "enumeration"]
    assert bm.solve(blocks, bm.Price(0.1, 5)).loss == approx(bm.solve(table, bm.Price(0.1, 5)).loss)
    worlds = np.array(list(itertools.product(values.tolist(), repeat=4)))
    utilities = np.stack([worlds[:, list(path)].sum(1) for path in paths], 1)
    assert bm.infer(blocks).risk == approx(utilities.max(1).mean() - utilities.mean(0).max())


def test_closed_form_information():
    gains = bm.information_gain(bm.infer(normal_arms(torch.eye(2) * 3)))
    assert gains[0].value == approx(math.log(2)) and gains[0].exact
    assert bm.information_gain(bm.infer(coins()))[0].value == approx(math.log(2) - 0.5)


def test_another_thread_using_the_global_streams_is_not_blamed_on_the_model():
    done = threading.Event()

    def draw():
        while not done.wait(1e-4):
            random.random(), np.random.rand()

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        assert bm.infer(coins(), [(0, 1)]).predict(0, 5).shape == (5,)
        assert bm.infer(coins(), [(0, 1)]).method == "exact"
    finally:
        done.set()
        thread.join()


def test_hidden_randomness_is_refused():
    observe = lambda means, arm: pyro.sample("y", dist.Normal(means[arm] + (arm == 3) * random.random(), 1.0))
    with pytest.raises(bm.ModelError, match="outside its sample sites"):
        bm.myopic_voc(bm.infer(normal_arms(torch.eye(4), observe=observe)))


def test_batched_correlated_values_match_single_ones():
    problem = normal_arms(0.5 * torch.eye(5) + 0.5 * torch.outer(torch.linspace(-1, 1, 5), torch.linspace(-1, 1, 5)))
    belief = bm.infer(problem, [(0, 0.3)])
    batched = belief.plan(1, lambda root: root.take(torch.zeros(3, dtype=torch.long)).myopic())
    assert batched.flatten().tolist() == approx([estimate.value for estimate in bm.myopic_voc(belief).values()] * 3)


def test_linear_noise_written_apart_can_be_predicted_and_evaluated():
    observe = lambda means, arm: {"y": means[arm] + pyro.sample("e", dist.Normal(0.0, 1.0)), "sum": means.sum()}
    problem = normal_arms(torch.eye(2), observe=observe)
    assert bm.infer(problem).predict(0, 4)["y"].shape == (4,)
    summary = bm.evaluate(problem, {"m": bm.policies.Myopic()}, bm.Budget(1), episodes=4_000, seed=0).summary()
    truth = (math.sqrt(2) - math.sqrt(2 / 3)) / math.sqrt(2 * math.pi)
    assert abs(summary.loc["m", "total"] - truth) < 4.5 * summary.loc["m", "stderr"]


def test_sampled_private_noise_is_not_called_exact():
    def observe(bit, _):
        first, second = (pyro.sample(name, dist.Gamma(2.0, 2.0)) for name in "ab")
        return pyro.sample("y", dist.Bernoulli(torch.sigmoid(bit * first * second)))

    problem = against_known(lambda: pyro.sample("bit", dist.Bernoulli(0.5)), observe, 0.5)
    belief, draws = bm.infer(problem, seed=0), np.random.default_rng(0).gamma(2, 0.5, (2, 4_000_000))
    truth = ((1 / (1 + np.exp(-draws.prod(0)))).mean() - 0.5) / 4
    assert (
        belief.method == "smc"
        and abs((e := bm.myopic_voc(belief, seed=0)["test"]).value - truth) < 4.5 * e.stderr + 1e-4
    )
