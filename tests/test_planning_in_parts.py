"""The agent that keeps a world's parts apart: what it finds, what it believes, and what its plans are worth."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import bayesmeta as bm
from bayesmeta.planning.simulator import Simulator


def vector(name, law, size):
    return pyro.sample(name, law.expand([size]).to_event(1))


def go(lead):
    return torch.stack([0 * lead, lead])


def noisy(mean, sd=0.2):
    return pyro.sample("y", dist.Normal(mean, sd))


def simulated(problem):
    """The root on particles, and its simulator."""
    root = bm.infer(problem, method="smc", seed=0).plan(10, lambda root: root)
    return root, Simulator(root.beliefs.tables)


def normals(size, observe, computations, utilities=lambda x: go(x.prod())):
    prior = lambda: vector("x", dist.Normal(0.0, 1.0), size)
    return bm.Problem(prior, observe, computations, decisions=range(2), utilities=utilities)


@pytest.mark.parametrize(
    ("size", "observe", "groups"),
    [
        (40, lambda x, c: noisy(x[10 * c + 7]), [([0], 1), ([1], 1), ([2], 1), ([3], 1)]),
        (4, lambda x, c: noisy(x[c // 2] + c % 2 * x[2 + c // 2]), [([0, 1], 2), ([2, 3], 2)]),
        (4, lambda x, c: x[c] > 0, [([0], 1), ([1], 1), ([2], 1), ([3], 1)]),
        (5, lambda x, c: noisy(x[c] + x[4]), None),
        (28, lambda x, c: noisy(x[7 * c : 7 * c + 7].sum()), None),
    ],
)
def test_computations_are_grouped_by_the_numbers_that_they_read(size, observe, groups):
    found = simulated(normals(size, observe, range(4)))[1].parts
    assert (found and [(part.options, part.points.shape[1]) for part in found.parts]) == groups


def test_a_kernel_that_refuses_a_changed_world_leaves_the_other_agents():
    def prior():
        low = vector("low", dist.Normal(0.0, 1.0), 2)
        return {"low": low, "high": low + 1}

    observe = lambda t, c: pyro.sample("y", dist.Gamma(t["high"][c] - t["low"][c], t["low"][c].exp()))
    problem = bm.Problem(prior, observe, range(2), decisions=range(2), utilities=lambda t: t["low"])
    values = bm.dynamic_voc(bm.infer(problem, seed=0), bm.Budget(3), rollouts=64, seed=0)
    assert values[values.best].value > 0.2


def test_expected_utilities_and_one_step_values_match_closed_forms():
    root, simulator = simulated(
        normals(5, lambda x, c: noisy(x[c], 0.5), range(5), lambda x: go((x > -0.6).all() * 1.0 - 0.5))
    )
    state, results = simulator.mean_field(root), [1.0, 0.2, 0.0, 1.5]
    for slot, result in enumerate(results):
        state = state.updated(torch.tensor([slot]), torch.tensor([[result]], dtype=torch.float64))
    passing = lambda y: stats.norm.sf(-0.6, 0.8 * np.asarray(y), 0.2**0.5)
    known, last = passing(results).prod(), stats.norm.ppf((np.arange(2000) + 0.5) / 2000, 0, 1.25**0.5)
    lead = known * stats.norm.sf(-0.6) - 0.5
    assert float(state.means.diff()) == pytest.approx(lead, abs=0.02)
    gain = np.maximum(known * passing(last) - 0.5, 0).mean() - max(lead, 0)
    assert float(state.myopic()[0, 4]) == pytest.approx(gain, abs=0.01)


def test_dependent_parts_are_noticed():
    prior = lambda: pyro.sample("shared", dist.Normal(0.0, 0.5)) + vector("x", dist.Normal(0.0, 1.0), 4)
    observe = lambda x, c: noisy(x[c])
    assert not simulated(bm.Problem(prior, observe, range(4), decisions=range(4), utilities=lambda x: x))[
        1
    ].parts.independent
    assert simulated(normals(4, observe, range(4)))[1].parts.independent


def test_inspecting_many_parts_pays_only_in_series():
    count, rate, caught, price = 24, 0.04, 0.8, 0.004
    problem = bm.Problem(
        lambda: vector("faulty", dist.Bernoulli(rate), count),
        lambda faulty, part: pyro.sample("found", dist.Bernoulli(caught * faulty[part])),
        range(count),
        decisions=range(2),
        utilities=lambda faulty: go(1 - 4 * faulty.max()),
    )
    # Go twice round, and give up at the first fault.
    once, twice = (1 - rate + rate * (1 - caught) ** times for times in (1, 2))
    clear = np.cumprod([1.0] + [once] * count + [twice / once] * count)
    floor = 4 * (1 - rate) ** count - 3 * clear[-1] - price * clear[:-1].sum()
    values = bm.dynamic_voc(bm.infer(problem, seed=0), bm.Price(price, budget=2 * count), seed=0)
    best = values[values.best]
    assert best.stderr < 0.04 * floor and best.value == pytest.approx(floor, abs=4 * best.stderr + 0.02 * floor)


def test_a_spread_is_learned_although_the_mean_is_unknown():
    problem = bm.Problem(
        lambda: {
            "mean": vector("mean", dist.Normal(0.0, 4.0), 4),
            "log_sd": vector("log_sd", dist.Normal(0.0, 0.5), 4),
        },
        lambda t, c: noisy(t["mean"][c], t["log_sd"][c].exp()),
        range(4),
        decisions=range(4),
        utilities=lambda t: -t["log_sd"],
    )
    rng = np.random.default_rng(0)
    logs = rng.normal(0, 0.5, (200_000, 4))
    floor = -np.take_along_axis(logs, (2 * logs + np.log(rng.chisquare(3, logs.shape))).argmin(1)[:, None], 1).mean()
    values = bm.dynamic_voc(bm.infer(problem, seed=0), bm.Price(0.002, budget=16), rollouts=4096, seed=0)
    best = values[values.best]
    assert floor - 16 * 0.002 - 4 * best.stderr < best.value < -logs.min(1).mean() and best.stderr < 0.03 * floor


@pytest.mark.parametrize("source", ["table", "rng"])
def test_a_product_that_the_prior_works_out_is_no_reason_to_stop(source):
    def prior(rng):
        x = rng.normal(size=4)
        return {"x": x, "lead": x.prod()}

    table = np.random.default_rng(0).normal(size=(20_000, 4))
    problem = bm.Problem(
        prior if source == "rng" else bm.Draws({"x": table, "lead": table.prod(1)}),
        lambda t, c: noisy(t["x"][c]),
        range(4),
        decisions=range(2),
        utilities=lambda t: go(t["lead"]),
    )
    values = bm.dynamic_voc(bm.infer(problem, seed=0), bm.Price(0.005, budget=4), rollouts=4096, seed=0)
    best, everything = values[values.best], (2 / np.pi / 1.04) ** 2 / 2 - 4 * 0.005
    assert best.value == pytest.approx(everything, abs=4 * best.stderr + 0.02 * everything)
