"""Among more computations than the planners take, like ones agree and none is under the value of a wasted step."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import bayesmeta as bm
from bayesmeta.planning.symmetry import exchangeable

ARMS = 140


def arms(means, noises):
    return bm.Problem(
        lambda: pyro.sample("x", dist.Laplace(means, 1.0).to_event(1)),
        lambda x, arm: pyro.sample("y", dist.StudentT(4.0, x[arm], noises[arm])),
        range(ARMS),
        decisions=range(ARMS),
        utilities=lambda x: x,
    )


def test_an_odd_arm_among_many_has_no_twin():
    means, noises = torch.zeros(ARMS), torch.ones(ARMS)
    means[17], noises[101] = 1e-3, 1.001
    firsts = exchangeable(bm.infer(arms(means, noises), seed=0), 0)
    assert firsts == dict.fromkeys(set(range(1, ARMS)) - {17, 101}, 0)


def test_twins_agree_and_a_hopeless_arm_only_wastes_its_step():
    means = torch.zeros(ARMS).index_fill(0, torch.tensor([5]), -30.0)
    belief, price = bm.infer(arms(means, torch.ones(ARMS)), seed=0), 0.02
    values = bm.dynamic_voc(belief, bm.Price(price, budget=3), seed=0)
    assert len({values[arm].value for arm in range(ARMS) if arm != 5}) == 1
    # Read two arms, and take the higher, or an unread one if both look bad.
    x = dist.Laplace(0.0, 1.0).sample((400_000, 2))
    readings, read = (x + dist.StudentT(4.0).sample(x.shape)).max(1)
    floor = float((x.gather(1, read[:, None])[:, 0] * (readings > 0)).mean()) - 3 * price
    assert values[5].value == pytest.approx(floor, abs=4 * values[5].stderr + 0.01)
    assert values[5].value < values[0].value
