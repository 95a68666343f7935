"""Dynamic VOC where the decision is a report, over long horizons and many unknowns."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import bayesmeta as bm
from benchmarks.sequential_cases import drawn

SCORES = stats.norm.ppf((np.arange(4_000) + 0.5) / 4_000)
GRID = np.linspace(-5, 5, 101)


def leading(law, noise, computations, loss, objective):
    problem = bm.Problem(drawn(law), lambda x, c: pyro.sample("y", noise(x, c)), computations, loss=loss)
    values = bm.dynamic_voc(bm.infer(problem, seed=0), objective, seed=0)
    assert values.best is not bm.STOP
    return values[values.best]


def near(estimate, truth, slack):
    """Whether a lower bound is at most `slack` under the truth, and precise."""
    margin = 4 * estimate.stderr
    return (1 - slack) * truth - margin <= estimate.value <= truth + margin and estimate.stderr < 0.03 * truth


def chances_of_a_sign(runs, sd):
    return stats.norm.cdf(SCORES * runs**0.5 / sd)


@pytest.mark.parametrize(
    ("loss", "truth"),
    [
        (bm.SquaredError(lambda x: (x / 2).exp()), math.exp(0.25) * math.expm1(0.2)),
        (bm.ZeroOne(lambda x: x > 0), math.atan(2) / math.pi),
        (bm.LogLoss(lambda x: x > 0), math.log(2) - 2 * special.entr(chances_of_a_sign(10_000, 50)).mean()),
    ],
)
def test_ten_thousand_weak_steps_are_valued_as_a_whole(loss, truth):
    found = leading(dist.Normal(0.0, 1.0), lambda x, _: dist.Normal(x, 50.0), [0], loss, bm.Budget(10_000))
    assert near(found, truth, 0.01)


def test_a_rate_is_estimated_from_the_right_number_of_flips():
    """Stopping by the results adds next to nothing, as the variance hardly depends on them."""
    flips, price = np.arange(1, 20_000), 2e-8
    fixed = (0.24 / 501 * flips / (flips + 500) - price * flips).max()
    loss = bm.SquaredError(lambda rate: rate)
    found = leading(dist.Beta(200.0, 300.0), lambda rate, _: dist.Bernoulli(rate), [0], loss, bm.Price(price))
    assert near(found, 1.001 * fixed, 0.01)


def test_two_hypotheses_under_log_loss():
    truth = math.log(2) - np.log1p(np.exp(-4.5 - 3 * SCORES)).mean()
    noise = lambda h, _: dist.Normal(0.03 * h, 1.0)
    assert near(leading(dist.Bernoulli(0.5), noise, [0], bm.LogLoss(lambda h: h), bm.Budget(10_000)), truth, 0.01)


def round_robin(worlds=4_000):
    """`[worlds, 10, GRID]`, the posteriors of ten means after three results each."""
    rng = np.random.default_rng(0)
    shown = rng.normal(size=(worlds, 10, 1)) + rng.standard_t(3, size=(3, worlds, 10, 1))
    return special.softmax(-(GRID**2) / 2 - 2 * sum(np.log1p((own - GRID) ** 2 / 3) for own in shown), -1)


def information_about_the_best(posteriors):
    logs = np.log(posteriors.cumsum(-1) - posteriors / 2)
    chances = (posteriors * np.exp(logs.sum(1, keepdims=True) - logs)).sum(-1)
    return math.log(10) - special.entr(chances / chances.sum(1, keepdims=True)).sum(1)


@pytest.mark.parametrize(
    ("loss", "gains"),
    [
        (bm.SquaredError(lambda x: x), lambda posteriors: ((posteriors @ GRID) ** 2).sum(1)),
        (bm.LogLoss(lambda x: x.argmax()), information_about_the_best),
    ],
)
def test_ten_heavy_tailed_arms_gain_what_round_robin_does(loss, gains):
    noise, gains = lambda x, arm: dist.StudentT(3.0, x[arm], 1.0), gains(round_robin())
    found = leading(dist.Normal(torch.zeros(10), 1.0), noise, range(10), loss, bm.Budget(30))
    assert found.value >= gains.mean() - 3 * math.hypot(found.stderr, stats.sem(gains))
    assert found.stderr < 0.05 * found.value


def test_an_infinite_regret_leaves_no_finite_error_or_bound():
    prior, observe = lambda: pyro.sample("x", dist.Cauchy(0.0, 1.0)), lambda x, _: pyro.sample("y", dist.Normal(x, 1.0))
    belief = bm.infer(bm.Problem(prior, observe, [0], decisions=[0, 1], utility=lambda x, d: d * (x - 0.5)), seed=0)
    with pytest.warns(RuntimeWarning, match="regret seems to be infinite"):
        values = bm.dynamic_voc(belief, bm.Price(0.01, budget=3), rollouts=64, seed=0)
    assert values.best == 0 and values[0].stderr == values[0].upper == float("inf")


def test_a_kernel_that_fails_in_a_rollout_names_the_history():
    prior = lambda: pyro.sample("x", dist.Laplace(0.0, 1.0))
    observe = lambda x, _, history: pyro.sample("y", dist.Normal(x, [1.0, 2.0][len(history)]))
    belief = bm.infer(bm.Problem(prior, observe, [0], decisions=[0, 1], utility=lambda x, d: d * x), seed=0)
    with pytest.raises(bm.ModelError, match=r"IndexError.*after the 2-step history \[\(0, "):
        bm.dynamic_voc(belief, bm.Budget(4), seed=0)
