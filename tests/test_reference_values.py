"""Published and hand-derived values of the small reference problems."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import coins, late_bloomer, unlock, within_error
from pytest import approx

import bayesmeta as bm
from models import gaussian_process, oil_wildcatter


def test_two_coins():
    belief = bm.infer(coins())
    values = bm.myopic_voc(belief)
    assert [values[coin].value for coin in (0, 1)] == approx([1 / 12, 1 / 12])
    assert values.best == 0 and values[1].exact and belief.method == "exact"
    assert bm.evpi(belief).value == approx(1 / 6) and belief.risk == approx(1 / 6)
    assert within_error(bm.evppi(belief, lambda rates: rates[0], seed=0), 1 / 8)


def test_the_table_labels_gross_and_net():
    frame = bm.myopic_voc(bm.infer(coins()), bm.Price(0.01)).to_frame()
    assert frame.loc[1, ["gross", "net"]].tolist() == approx([1 / 12, 1 / 12 - 0.01])


@pytest.mark.parametrize("method", ["auto", "exact", "rollout"])
def test_late_bloomer(method):
    belief = bm.infer(late_bloomer())
    assert bm.myopic_voc(belief)["B"].value == 0
    assert bm.dynamic_voc(belief, bm.Budget(2), method=method)["B"].value == approx(1 / 60, abs=1e-7)


@pytest.mark.parametrize("method", ["auto", "rollout"])
def test_unlock(method):
    belief, objective = bm.infer(unlock()), bm.Price(1)
    assert bm.policies.Myopic()(belief, objective) is bm.STOP
    assert bm.dynamic_voc(belief, objective, method=method)["unlock"].value == approx(0.3)
    assert bm.policies.Dynamic(method=method)(belief, objective) == "unlock"


def test_oil_wildcatter():
    belief = bm.infer(oil_wildcatter.problem)
    (gross,) = bm.myopic_voc(belief).values()
    assert (gross.value, bm.evpi(belief).value) == approx((12.5, 35), abs=1e-5)
    assert bm.solve(oil_wildcatter.problem, bm.Price(1, budget=10)).gain == approx(2.5, abs=1e-5)


@pytest.mark.parametrize(("price", "optimum"), [(0.001, 0.470308), (0.01, 0.404947), (0.1, 0.233333)])
def test_stopping(price, optimum):
    assert bm.solve(bm.problems.stopping(), bm.Price(price, budget=30)).gain == approx(optimum, abs=1e-6)


@pytest.mark.parametrize(("height", "optimum"), [(2, 0.828125), (3, 1.319763)])
def test_bernoulli_tree(height, optimum):
    assert bm.solve(bm.problems.bernoulli_tree(height), bm.Price(1 / 8)).gain == approx(optimum, abs=1e-6)


@pytest.mark.parametrize(("arms", "price", "optimum"), [(2, 1e-4, 0.653357), (3, 1e-3, 0.712354), (5, 0.1, 0.5)])
def test_bernoulli_arms(arms, price, optimum):
    solution = bm.solve(bm.problems.bernoulli_arms(arms), bm.Price(price, budget=25))
    assert 0.5 + solution.gain == approx(optimum, abs=1e-6)
    assert arms / (arms + 1) - solution.loss == approx(optimum, abs=1e-6)


def test_gaussian_process():
    problem = gaussian_process.make_problem(10)
    values = bm.myopic_voc(bm.infer(problem, getattr(gaussian_process, "history", ())))
    truth = [
        0.092376,
        0.012288,
        0.014712,
        0.001021,
        0.068089,
        0.061380,
        0.087873,
        0.133885,
        0.039724,
        0.137698,
    ]
    assert [estimate.value for estimate in values.values()] == approx(truth, abs=2e-6)
    assert all(estimate.exact for estimate in values.values())


@pytest.mark.parametrize("form", ["loss", "utility", "shifted"])
def test_evpi_is_the_same_for_losses_utilities_and_offsets(form):
    losses = torch.tensor([[0.0, 10.0], [3.0, 0.0], [5.0, 5.0]])
    stakes = {
        "loss": {"loss": lambda state, d: losses[d, state]},
        "utility": {"utility": lambda state, d: -losses[d, state]},
        "shifted": {"utility": lambda state, d: 1000 - losses[d, state]},
    }[form]
    prior = lambda: pyro.sample("state", dist.Categorical(torch.tensor([0.8, 0.2], dtype=torch.float64)))
    problem = bm.Problem(prior, lambda state, _: state, ["look"], decisions=range(3), **stakes)
    assert bm.evpi(bm.infer(problem)).value == approx(2)


def test_information_can_mislead():
    belief = bm.infer(bm.problems.information_counterexample(epsilon=0.01, q=0.2))
    gains, values = bm.information_gain(belief), bm.myopic_voc(belief)
    assert (gains.best, gains["X"].value) == ("X", approx(math.log(2)))
    assert (values["X"].value, values["W"].value) == approx((0.005, 0.2))


def test_ten_steps_of_a_tenth_fit_a_budget_of_one():
    for cost in (0.1, lambda _: torch.tensor(0.1)):
        result = bm.evaluate(coins(cost=cost), {"on": bm.policies.Myopic()}, bm.Budget(1), episodes=3, seed=0)
        assert (result.episodes["steps"] == 10).all()


def test_the_last_result_counts():
    belief = bm.infer(coins(observe=lambda rates, c: pyro.sample("heads", dist.Binomial(10, rates[c]))), [(0, 6)])
    assert belief.decision == 0 and belief.update(1, 10).decision == 1
