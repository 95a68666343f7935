"""Planners that can't finish give up early, and sums over counts with no upper bound lose next to nothing."""

from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import bayesmeta as bm
from bayesmeta.core.declined import Declined
from bayesmeta.planning.allowance import Allowance
from bayesmeta.planning.effort import Effort
from bayesmeta.planning.exact import plan_exactly
from bayesmeta.planning.fantasies import Fantasies
from bayesmeta.voc.blinkered import on_short_lattices


def two_hypotheses(edge):
    return bm.Problem(
        lambda: pyro.sample("high", dist.Bernoulli(0.5)),
        lambda high, _: pyro.sample("y", dist.Bernoulli(0.5 - edge + 2 * edge * high)),
        ["test"],
        decisions=[0, 1],
        utilities=lambda high: torch.stack([1 - high, high]),
    )


def sequential_test(edge, price, budget):
    """The value of one test and then Wald's, by induction on the excess of heads."""
    high = special.expit(np.arange(-200, 201) * np.log((0.5 + edge) / (0.5 - edge)))
    heads, stops = 0.5 - edge + 2 * edge * high, np.maximum(high, 1 - high)
    values = stops
    for _ in range(budget):
        onward = heads * np.roll(values, -1) + (1 - heads) * np.roll(values, 1) - price
        values = np.maximum(onward, stops)
    return onward[200] - 0.5


def faults(count):
    return bm.Problem(
        lambda: pyro.sample("faults", dist.Bernoulli(0.1).expand([count]).to_event(1)),
        lambda faults, part: pyro.sample("y", dist.Bernoulli(0.02 + 0.8 * faults[part])),
        range(count),
        decisions=[0, 1],
        utilities=lambda faults: torch.stack([0 * faults[0], 1 - 3 * faults.max()]),
    )


@pytest.mark.parametrize(
    ("problem", "objective"),
    [
        (two_hypotheses(0.008), bm.Price(2e-5, budget=20_000)),
        (faults(11), bm.Price(0.008, budget=30)),
        (bm.problems.bernoulli_arms(8), bm.Price(0.01)),
    ],
)
def test_a_doomed_recursion_spends_little(problem, objective, monkeypatch):
    charge, spent = Allowance.charge, [0.0]
    monkeypatch.setattr(Allowance, "charge", lambda own, *work: (charge(own, *work), spent.append(own.spent))[0])
    attempt = lambda root: [plan_exactly(Fantasies.of(root), objective, Effort(), 0)]
    assert isinstance(bm.infer(problem).plan(objective.budget, attempt)[0], Declined)
    assert max(spent) < 0.1 * Effort.exact


def test_bounds_that_meet_long_before_the_budget_ends_are_exact():
    found = bm.dynamic_voc(bm.infer(two_hypotheses(0.15)), bm.Price(0.004, budget=5_000))["test"]
    assert found.exact and found.value == pytest.approx(sequential_test(0.15, 0.004, 5_000), abs=1e-9)


def test_bounds_that_nearly_meet_are_kept_under_a_budget():
    found = bm.dynamic_voc(bm.infer(two_hypotheses(0.06)), bm.Price(0.0005, budget=9_000))["test"]
    truth = sequential_test(0.06, 0.0005, 9_000)
    assert not found.stderr and 0.99 * truth < found.value <= truth + 1e-9 <= found.upper + 2e-9


@pytest.mark.parametrize(("price", "budget", "short"), [(1e-3, 5_000, True), (1e-5, 300, True), (1e-4, 1_000, False)])
def test_long_series_of_flips_are_not_rated_on_a_lattice(price, budget, short):
    belief = bm.infer(bm.problems.bernoulli_arms(3))
    assert belief.plan(budget, lambda root: [on_short_lattices(root, price)]) == [short]


@pytest.mark.parametrize(
    ("shapes", "exposure", "sign", "price", "budget"),
    [((1.0, 4.0), 1.0, 1, 0.004, 6), ((2.0, 3.0), 0.7, -1, 0.002, 6), ((0.9, 4.0), 0.002, 1, 1e-5, 6)],
)
def test_poisson_arms_are_summed_nearly_to_the_optimum(shapes, exposure, sign, price, budget):
    rates, counts = np.array([2.0, 6.0]), np.arange(12)

    @cache
    def onward(arm, totals, runs):
        a, b = shapes[arm] + totals[arm], rates[arm] + exposure * runs[arm]
        add = lambda pair, more: (pair[0] + more, pair[1]) if arm == 0 else (pair[0], pair[1] + more)
        chances = stats.nbinom.pmf(counts, a, b / (b + exposure))
        return chances @ [value(add(totals, int(y)), add(runs, 1)) for y in counts] / chances.sum() - price

    @cache
    def value(totals, runs):
        stop = (sign * np.add(shapes, totals) / (rates + exposure * np.array(runs))).max()
        return stop if sum(runs) == budget else max(stop, *(onward(arm, totals, runs) for arm in (0, 1)))

    problem = bm.Problem(
        lambda: pyro.sample("rates", dist.Gamma(torch.tensor(shapes), torch.tensor(rates)).to_event(1)),
        lambda rates, arm: pyro.sample("y", dist.Poisson(exposure * rates[arm])),
        [0, 1],
        decisions=[0, 1],
        utilities=lambda rates: sign * rates,
    )
    values = bm.dynamic_voc(bm.infer(problem), bm.Price(price, budget=budget), seed=0)
    truth = max(onward(arm, (0, 0), (0, 0)) for arm in (0, 1)) - (sign * np.divide(shapes, rates)).max()
    assert values[values.best].value == pytest.approx(truth, rel=0.005) and not values[values.best].stderr


def test_a_pending_result_leaves_a_long_horizon_its_value():
    problem = bm.Problem(
        lambda: pyro.sample("effect", dist.Normal(0.0, 0.03)),
        lambda effect, _: pyro.sample("y", dist.Normal(effect, 1.0)),
        ["test"],
        decisions=[0, 1],
        utility=lambda effect, go: go * effect,
    )
    price, runs = 4e-7, np.arange(1, 8_001)
    gains = 0.03 * np.sqrt(runs / (runs + 0.03**-2)) * stats.norm.pdf(0)
    fixed = (gains - gains[0] - price * (runs - 1)).max()  # a trial of the best size, of which one run is under way
    found = bm.dynamic_voc(bm.infer(problem).awaiting(["test"]), bm.Price(price, budget=8_000), seed=0)
    assert found.best == "test" and found["test"].value > fixed - 4 * found["test"].stderr > 0.9 * fixed
