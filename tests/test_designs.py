"""Long and short designs for linear-Gaussian targets, against algebra and enumeration."""

import itertools
import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import bayesmeta as bm
from benchmarks.continuous_cases import standard

LOSSES = [bm.SquaredError, bm.LogLoss]


def values(rows, costs, loss, objective, target=slice(None)):
    rows = torch.tensor(np.array(rows, float))
    observe = lambda x, c: pyro.sample("y", dist.Normal(rows[c] @ x, 1.0))
    options = {"loss": loss(lambda x: x[target]), "cost": lambda c: costs[c]}
    return bm.dynamic_voc(
        bm.infer(bm.Problem(standard(rows.shape[1]), observe, range(len(rows)), **options)), objective
    )


def gain(rows, counts, loss, target=slice(None)):
    """For `counts [..., M]`."""
    rows = np.array(rows, float)
    later = np.linalg.inv(np.eye(rows.shape[1]) + np.einsum("...m,mi,mj->...ij", counts, rows, rows))[
        ..., target, target
    ]
    if loss is bm.LogLoss:
        return -np.linalg.slogdet(later)[1] / 2
    return later.shape[-1] - later.trace(axis1=-2, axis2=-1)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("steps", [10**4, 10**9])
def test_many_weak_steps_are_valued_as_a_whole(loss, steps):
    rows = np.eye(10) * 3 / steps**0.5
    for value in values(rows, [1] * 10, loss, bm.Budget(steps)).values():
        assert value.value == pytest.approx(gain(rows, np.full(10, steps / 10), loss), rel=1e-4)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("objective", [bm.Price(1e-5), bm.Price(1e-5, budget=4000), bm.Budget(30_000)])
def test_a_nuisance_is_measured_at_its_own_cost(loss, objective):
    rows, costs, target = [[0.02, 0.05], [0.0, 0.1]], np.array([1, 3]), slice(1)
    counts = np.stack(np.meshgrid(np.arange(0, 30_001, 50), np.arange(0, 10_001, 50)), -1)
    counts = counts[counts @ costs <= objective.budget]
    best = (gain(rows, counts, loss, target) - objective.price * counts @ costs).max()
    for value in values(rows, costs, loss, objective, target).values():
        assert value.value == pytest.approx(best, rel=1e-3)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_dear_step_is_taken_whole_or_not_at_all(loss):
    rows, costs = [[0.01, 0], [0, 0.01], [3, 3]], [1, 1, 6000]
    found = values(rows, costs, loss, bm.Budget(10_000))
    best = max(gain(rows, np.array([n, 4000 - n, 1]), loss) for n in range(0, 4001, 100))
    assert found[2].value == pytest.approx(best, rel=1e-3)
    found = values([[0.01], [100]], [1, 10**6], loss, bm.Price(1e-5))
    counts = np.arange(10**5)[:, None]
    assert found[0].value == pytest.approx((gain([[0.01]], counts, loss) - 1e-5 * counts[:, 0]).max(), rel=1e-3)
    assert found.best == 0 and -10 < found[1].value < 0


@pytest.mark.parametrize("loss", LOSSES)
def test_short_horizons_are_exact(loss):
    rows, costs = np.random.default_rng(0).normal(size=(4, 3)), np.array([1, 2, 2, 3])
    counts = np.array([own for own in itertools.product(range(13), repeat=4) if costs @ own <= 12])
    for c, value in values(rows, costs, loss, bm.Budget(12)).items():
        assert value.exact and math.isclose(value.value, gain(rows, counts[counts[:, c] > 0], loss).max())
