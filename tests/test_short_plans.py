"""Dynamic VOC over a space is worth as much as the best short plan, which is found independently."""

from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.optimize import differential_evolution
from short_plans import CASES

import bayesmeta as bm
from benchmarks.continuous_cases import standard


def highest(problem, steps):
    return max(bm.dynamic_voc(bm.infer(problem, seed=0), bm.Budget(steps), seed=0).values(), key=float)


@pytest.mark.parametrize("name", ["dose_sign", "decay_log", "threshold_squared", "threshold_log", "location_log"])
def test_the_best_adaptive_plan_is_nearly_reached(name):
    case = CASES[name]
    value, (fixed, adaptive) = highest(case.problem(), case.steps), case.optima(points=25)
    # The truth's grid and the shortlist each miss the best points by a little.
    assert abs(value.value - adaptive) < 3 * value.stderr + 0.015 * adaptive
    assert value.value > 0.99 * fixed - 3 * value.stderr and value.stderr < 0.05 * adaptive


def interaction(at):
    """No point tells much about the first weight, but the four corners together do."""
    return [at[0] * at[1], 4.0, 4 * at[0], 4 * at[1]]


def confounded(at):
    return [at[0] - at[1] * at[2], 4 + 2 * at[1], 3 * at[2]]


@cache
def least_variance(row, dims, steps):
    def left(points):
        rows = np.array([row(at) for at in points.reshape(steps, dims)])
        return np.linalg.inv(np.eye(rows.shape[1]) + rows.T @ rows)[0, 0]

    return min(differential_evolution(left, [(-1, 1)] * dims * steps, seed=n, maxiter=40).fun for n in range(3))


GAINS = {
    "log": ({"loss": bm.LogLoss(lambda w: w[0])}, lambda left: -np.log(left) / 2),
    "squared": ({"loss": bm.SquaredError(lambda w: w[0])}, lambda left: 1 - left),
    "sign": ({"decisions": [0, 1], "utility": lambda w, d: d * w[0]}, lambda left: np.sqrt((1 - left) / 2 / np.pi)),
}


@pytest.mark.parametrize("stakes", GAINS)
@pytest.mark.parametrize("row, dims, steps", [(interaction, 2, 4), (confounded, 3, 2)])
def test_points_that_tell_only_together_are_found(row, dims, steps, stakes):
    (options, gain), width = GAINS[stakes], len(row(np.zeros(dims)))

    def observe(w, at):
        return pyro.sample("y", dist.Normal(sum(w[n] * own for n, own in enumerate(row(torch.as_tensor(at)))), 1.0))

    value = highest(bm.Problem(standard(width), observe, bm.Box([-1.0] * dims, [1.0] * dims), **options), steps)
    assert abs(value.value - gain(least_variance(row, dims, steps))) < 4 * value.stderr + 1e-3
