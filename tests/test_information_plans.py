"""Dynamic VOC under `LogLoss` of a continuous target on particles, against log-determinants and exact sums."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from scipy.special import entr, expit, ndtr, softmax

import bayesmeta as bm
from benchmarks.continuous_cases import standard


def whole(theta):
    return theta


def on_particles(prior, observe, computations, target=whole):
    return bm.infer(bm.Problem(prior, observe, computations, loss=bm.LogLoss(target)), method="smc", seed=0)


def linear(rows, target=whole):
    rows = torch.tensor(np.array(rows, float))
    observe = lambda x, c: pyro.sample("y", dist.Normal(rows[c] @ x, 1.0))
    return on_particles(standard(rows.shape[1]), observe, range(len(rows)), target)


def check(belief, objective, truth, loose=0.0):
    """A bound may be `loose` by that share, and is never too high."""
    values = bm.dynamic_voc(belief, objective, seed=0)
    top = max(values.values(), key=float)
    assert -4 * top.stderr - loose * truth <= top.value - truth <= 4 * top.stderr < 0.2 * truth
    return values


@pytest.mark.parametrize("scale, steps", [(0.03, 10_000), (1.0, 30)])
def test_independent_arms_add_up(scale, steps):
    check(linear(scale * np.eye(10)), bm.Budget(steps), 5 * math.log(1 + scale**2 * steps / 10))


def test_pending_results_count_as_known():
    check(linear(np.eye(2)).awaiting([0, 0]), bm.Budget(6), math.log(5) - math.log(3) / 2)


def test_a_price_sets_the_length():
    prior = lambda: pyro.sample("p", dist.Beta(1.0, 1.0))
    belief = on_particles(prior, lambda p, _: pyro.sample("y", dist.Bernoulli(p)), ["flip"])
    told = lambda n: -stats.beta(1 + np.arange(n + 1), 1 + n - np.arange(n + 1)).entropy().mean()
    check(belief, bm.Price(0.002), max(told(n) - 0.002 * n for n in range(200, 300, 10)))
    assert bm.dynamic_voc(belief, bm.Price(0.25), seed=0).best is bm.STOP


@pytest.mark.parametrize("scale, steps", [(100.0, 6), (1.0, 2000)])
def test_more_nats_than_weights_can_show(scale, steps):
    rows = scale * np.array([[1.0, 0.5], [0.5, 1.0]])
    check(linear(rows), bm.Budget(steps), np.linalg.slogdet(np.eye(2) + steps / 2 * rows.T @ rows)[1] / 2, 0.02)


def test_a_nuisance_is_measured_too():
    rows, counts = np.array([[0.02, 0.05], [0.0, 0.1]]), np.arange(0, 10_001, 50)
    precisions = np.eye(2) + np.einsum("mn,mi,mj->nij", [counts, 10_000 - counts], rows, rows)
    truth = -np.log(np.linalg.inv(precisions)[:, 0, 0].min()) / 2
    check(linear(rows, lambda x: x[0]), bm.Budget(10_000), truth, 0.02)


def test_a_spread_is_learned_beside_an_unknown_mean():
    observe = lambda x, _: pyro.sample("y", dist.Normal(x[0], x[1].exp()))
    check(on_particles(standard(2), observe, [0], lambda x: x[1]), bm.Budget(100), math.log(199) / 2, 0.1)


def test_a_nuisance_that_scales_the_signal_widens_the_report():
    mean = lambda x, c: np.e ** (x[1] + c * x[0])
    observe = lambda x, c: pyro.sample("y", dist.Normal(mean(x, c), 2.0))
    axis, stream = np.linspace(-4.5, 4.5, 120), np.random.default_rng(0)
    grid, worlds = np.meshgrid(axis, axis, indexing="ij"), stream.normal(size=(2, 1500, 1, 1))
    logs = -(grid[0] ** 2 + grid[1] ** 2) / 2
    for c in (-1, 1):  # fifty runs of each
        shown = mean(worlds, c) + stream.normal(size=worlds[0].shape) * 2 / 50**0.5
        logs = logs - (shown - mean(grid, c)) ** 2 * 50 / 8
    truth = entr(softmax(-(axis**2) / 2)).sum() - entr(softmax(logs, (1, 2)).sum(2)).sum(1).mean()
    check(on_particles(standard(2), observe, [-1, 1], lambda x: x[0]), bm.Budget(100), truth, 0.04)


def test_the_highest_of_four_means_is_learned_by_adapting():
    """Against a rule that is played on the exact posterior. A fixed design tells little over half as much."""
    stream, grid, rows = np.random.default_rng(0), np.linspace(-4, 5, 200), np.arange(2000)
    worlds, means, variances = stream.normal(size=(2000, 4)), np.zeros((2000, 4)), np.ones((2000, 4))

    def highest():
        """`[world, arm, grid]`, the chance that the arm is the highest and has that mean."""
        scores = (grid - means[..., None]) / variances[..., None] ** 0.5
        below = ndtr(scores).clip(1e-300)
        found = np.exp(-(scores**2) / 2) / variances[..., None] ** 0.5 / below * below.prod(1, keepdims=True)
        return found / found.sum((1, 2), keepdims=True)

    before = entr(highest().sum(1)).sum(1).mean()
    for _ in range(8):
        own = rows, ((highest().sum(2) * variances) ** 2 / (variances + 0.49)).argmax(1)
        share = variances[own] / (variances[own] + 0.49)
        means[own] += share * (worlds[own] + 0.7 * stream.normal(size=2000) - means[own])
        variances[own] *= 1 - share
    observe = lambda x, c: pyro.sample("y", dist.Normal(x[c], 0.7))
    belief = on_particles(standard(4), observe, range(4), lambda x: x.max())
    check(belief, bm.Budget(8), before - entr(highest().sum(1)).sum(1).mean(), 0.08)


def test_adapting_to_a_nuisance_alone_tells_nothing():
    observe = lambda x, c: pyro.sample("y", dist.Normal((x[1] + c).tanh(), 0.3))
    values = bm.dynamic_voc(on_particles(standard(2), observe, range(2), lambda x: x[0]), bm.Budget(6), seed=0)
    assert all(own.value <= 4 * own.stderr < 0.02 for own in values.values())


def test_uncorrelated_readings_of_one_number_are_not_counted_twice():
    observe = lambda x, c: pyro.sample("y", dist.Normal([x[0], (24 * x[0]).sin() / 24][c], 10.0))
    belief = on_particles(standard(2), observe, range(2))
    check(belief, bm.Budget(10_000), math.log(101) / 2)  # the wave is nowhere steeper than the line


def test_exact_reveals():
    bits = lambda: pyro.sample("bits", dist.Bernoulli(torch.full((30,), 0.5)).to_event(1))
    check(on_particles(bits, lambda bits, c: bits[c], range(30)), bm.Budget(40), 30 * math.log(2))
    values = bm.dynamic_voc(on_particles(standard(2), lambda x, c: x[c], range(2)), bm.Budget(2), seed=0)
    assert min(map(float, values.values())) > 10  # the truth is infinite


def test_a_long_list_is_searched_adaptively():
    levels, grid = np.arange(200) / 40 - 2.5, np.linspace(-4, 4, 400)
    chances, weights = expit(8 * (grid - levels[:, None])), np.tile(stats.norm.pdf(grid), (400, 1))
    entropy, stream, truth = lambda p: entr(p) + entr(1 - p), np.random.default_rng(0), 0.0
    for _ in range(20):
        weights /= weights.sum(1, keepdims=True)
        gains = entropy(weights @ chances.T) - weights @ entropy(chances).T
        truth, own = truth + gains.max(1).mean(), chances[gains.argmax(1)]
        weights *= np.where(stream.random((400, 1)) < (weights * own).sum(1, keepdims=True), own, 1 - own)
    observe = lambda x, level: pyro.sample("seen", dist.Bernoulli(logits=8 * (x - level)))
    values = check(on_particles(standard(), observe, levels.tolist()), bm.Budget(20), truth)
    assert min(map(float, values.values())) > 0.85 * truth  # even a wasted step leaves nineteen
