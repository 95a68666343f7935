"""Plans for two decisions where the order of steps matters, beside backward induction on a Normal mean."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
from scipy import ndimage

import bayesmeta as bm

SPACING = 0.004
MEANS = np.arange(-1_500, 1_501) * SPACING


def fouling(steps, step):
    """Each reading halves a probe's precision, until it is cleaned."""
    uses = next((n for n, own in enumerate(reversed(steps)) if own == "clean"), len(steps) + 3)
    return 0.0 if step == "clean" else 2.0**-uses / 6


def late(steps, _):
    """Each step returns the assay that the one before sent off."""
    return {"cheap": 0.25, "fine": 4.0}.get(steps[-1], 0.0) if steps else 0.0


def optimum(precision, costs, mean, price, budget):
    """The net value of each first step, if x ~ Normal(mean, 1) is worth having when it is positive."""

    def going_on(steps, known, left):
        found = {}
        for step, cost in costs.items():
            if cost <= left:
                after = known + precision(steps, step)
                values, sd = best((*steps, step), after, left - cost), np.sqrt(1 / known - 1 / after) / SPACING
                found[step] = (ndimage.gaussian_filter1d(values, sd, mode="nearest") if sd else values) - price * cost
        return found

    def best(steps, known, left):
        key = tuple(precision(steps, step) for step in costs), round(known, 9), left
        if key not in solved:
            solved[key] = np.max([MEANS.clip(0), *going_on(steps, known, left).values()], 0)
        return solved[key]

    solved = {}
    return {step: np.interp(mean, MEANS, own - MEANS.clip(0)) for step, own in going_on((), 1.0, budget).items()}


@pytest.mark.parametrize(
    ("precision", "costs", "mean", "price", "budget"),
    [
        (fouling, {"read": 1, "clean": 2}, -0.4, 0.008, 14),
        (late, {"cheap": 1, "fine": 4, "wait": 0.5}, -0.4, 0.038, 12),
    ],
)
def test_steps_that_change_what_later_ones_tell(precision, costs, mean, price, budget):
    def observe(x, step, history):
        own = precision(history.computations, step)
        return pyro.sample("y", dist.Normal(x, own**-0.5)) if own else None

    prior = lambda: pyro.sample("x", dist.Normal(mean, 1.0))
    problem = bm.Problem(prior, observe, list(costs), decisions=[0, 1], utility=lambda x, d: d * x, cost=costs)
    values = bm.dynamic_voc(bm.infer(problem, method="smc", seed=0), bm.Price(price, budget), seed=0)
    truth = optimum(precision, costs, mean, price, budget)
    assert values.best == max(truth, key=truth.get)
    for step, own in values.items():
        assert own.value == pytest.approx(truth[step], abs=4 * own.stderr + 0.02 * max(truth.values()))
