"""Values from weighted worlds against closed forms and quadrature, and how information relates to value."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, special, stats

import bayesmeta as bm
from bayesmeta.inference import sampling
from models import eight_models, oil_wildcatter, working_memory


@pytest.fixture(autouse=True)
def less_effort(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_WORLDS", 2**15)


def assert_close(found, truth, precision=0.03):
    assert abs(found.value - truth) <= 4.5 * found.stderr
    assert 0 < found.stderr <= precision * abs(truth) and not found.exact


def normal(name, mean=0.0, sd=1.0):
    return pyro.sample(name, dist.Normal(mean, sd))


def vector(name, mean, sd=1.0):
    return pyro.sample(name, dist.Normal(mean, sd).to_event(1))


def gain(mean, sd):
    """E max(0, X) - max(0, E X) for a Normal X."""
    return sd * stats.norm.pdf(mean / sd) - abs(mean) * stats.norm.cdf(-abs(mean) / sd)


def gamble(observe, **stakes):
    """Take a payoff of 0.3 plus the sum of four standard Normals, on top of a hundred million, or don't."""
    stakes = stakes or {
        "decisions": [0, 1],
        "utility": lambda x, take: 1e8 * (1 + x[3]) + take * (0.3 + x.sum()),
    }
    return bm.infer(bm.Problem(lambda: vector("x", torch.zeros(4)), observe, [0], **stakes), method="smc", seed=0)


# A kernel, the variance of the posterior mean payoff, and the information about Θ.
KERNELS = {
    "scalar": (lambda x, c: normal("y", x[0]), 0.5, math.log(2) / 2),
    "sharp": (lambda x, c: normal("y", x[0], 1e-3), 1 / (1 + 1e-6), math.log(1 + 1e6) / 2),
    "vector": (lambda x, c: vector("y", x[:2]), 1.0, math.log(2)),
    "sharp vector": (lambda x, c: vector("y", x[:3], 0.02), 3 / 1.0004, 1.5 * math.log(2501)),
    "dict": (lambda x, c: {"a": normal("a", x[0]), "b": normal("b", x[0])}, 2 / 3, math.log(3) / 2),
    "reveal": (lambda x, c: x[0], 1.0, math.inf),
    "mixed": (lambda x, c: {"shown": x[0], "noisy": normal("y", x[1])}, 1.5, math.inf),
}


@pytest.mark.parametrize("name", KERNELS)
def test_continuous_outcomes(name):
    observe, variance, information = KERNELS[name]
    belief = gamble(observe)
    assert_close(bm.myopic_voc(belief, seed=0)[0], gain(0.3, variance**0.5))
    found = bm.information_gain(belief, seed=0)[0]
    if information == math.inf:
        assert found.value == math.inf
    else:
        assert_close(found, information)


def test_private_noise_and_counts():
    belief = gamble(lambda x, c: pyro.sample("y", dist.Bernoulli(logits=normal("z", 2 * x[0]))))
    lift = integrate.quad(lambda z: stats.norm.pdf(z, 0, 5**0.5) * special.expit(z) * 0.4 * z, -25, 25)[0]
    assert_close(bm.myopic_voc(belief, seed=0)[0], lift - 0.15, 0.06)  # simulated outcomes are noisier
    belief = gamble(lambda x, c: pyro.sample("y", dist.Poisson(30 * x[0].exp())))
    grid = np.linspace(-7, 5, 1500)
    joint = stats.poisson.pmf(np.arange(200)[:, None], 30 * np.exp(grid)) * stats.norm.pdf(grid) * (grid[1] - grid[0])
    assert_close(bm.myopic_voc(belief, seed=0)[0], np.maximum(0, -joint @ (0.3 + grid)).sum())


def test_information_through_noise_that_has_to_be_sampled():
    belief = gamble(lambda x, c: normal("y", normal("a", x[0]) + normal("b"), 0.5))
    belief = bm.infer(belief.problem, method="smc", particles=1536, seed=0)
    assert_close(bm.information_gain(belief, seed=0)[0], math.log(1 + 1 / 2.25) / 2)


def test_perfect_information():
    belief = gamble(lambda x, c: None)
    assert_close(bm.evpi(belief, seed=0), gain(0.3, 2.0))
    assert_close(bm.evppi(belief, lambda x: x[0].exp(), seed=0), gain(0.3, 1.0))
    assert_close(bm.evppi(belief, lambda x: {"a": x[0], "b": x[1:3] ** 3}, seed=0), gain(0.3, 3**0.5))
    assert_close(bm.evppi(belief, lambda x: x[0] > 0, seed=0), stats.norm.pdf(0) - 0.15)
    useless = bm.evppi(belief, lambda x: x[0] - x[1], seed=0)
    assert useless.value <= 4 * useless.stderr < 0.01
    assert bm.myopic_voc(belief)[0] == bm.Estimate(0.0, exact=True)


def test_a_target_whose_parts_interact():
    belief = gamble(lambda x, c: None, decisions=[0, 1], utility=lambda x, take: take * (x[:3].prod() + x[3]))
    assert_close(bm.evppi(belief, lambda x: x[:3], seed=0), (2 / math.pi) ** 1.5 / 2, precision=0.05)


def test_information_about_continuous_targets():
    belief = gamble(lambda x, c: normal("y", x[0] + x[1]))
    assert_close(bm.information_gain(belief, lambda x: x[0], seed=0)[0], math.log(1.5) / 2, 0.05)
    assert_close(bm.information_gain(belief, lambda x: x[:3], seed=0)[0], math.log(3) / 2, 0.05)
    belief = gamble(lambda x, c: x[:2] + x[2:])
    assert_close(bm.information_gain(belief, lambda x: x[:2], seed=0)[0], math.log(2), 0.1)


def test_a_repeated_reveal_is_worthless_and_a_sampled_zero_is_not_exact():
    belief = gamble(lambda x, c: x[0]).update(0, 0.4)
    assert bm.myopic_voc(belief)[0].value == bm.information_gain(belief)[0].value == 0
    found = bm.myopic_voc(gamble(lambda x, c: pyro.sample("y", dist.Bernoulli(0.5))), seed=0)[0]
    assert found.value == 0 < found.stderr


def test_decisions_that_an_outcome_opens():
    def decisions(history):
        return ["pass", "take"] if history and history[-1][1] else ["pass"]

    loss = lambda x, decision: -x[0] if decision == "take" else 0.0
    belief = gamble(lambda x, c: x[0] > 1, decisions=decisions, loss=loss)
    assert_close(bm.myopic_voc(belief, seed=0)[0], stats.norm.pdf(1))


def test_finite_worlds_are_exact_or_nearly():
    belief = bm.infer(oil_wildcatter.problem)
    found = bm.myopic_voc(belief)["test"]
    assert found.exact and found.value == pytest.approx(12.5)
    assert bm.evpi(belief).value == pytest.approx(35) == bm.evppi(belief, lambda well: well > 0).value
    sign = lambda: 2 * pyro.sample("up", dist.Bernoulli(0.5)) - 1
    observe = lambda s, size: normal("y", s) if size == 1 else vector("y", s * torch.ones(size))
    problem = bm.Problem(sign, observe, [1, 3], loss=bm.ZeroOne(lambda s: s))
    values = bm.myopic_voc(bm.infer(problem), seed=0)
    assert_close(values[1], stats.norm.cdf(1) - 0.5, 1e-3)
    assert_close(values[3], stats.norm.cdf(3**0.5) - 0.5, 1e-2)


@pytest.mark.parametrize(("keyword", "sign", "shift"), [("loss", 1, 0), ("utility", -1, 0), ("loss", 1, 1000)])
def test_evpi_is_the_same_for_losses_utilities_and_shifts(keyword, sign, shift):
    table = sign * torch.tensor([[0.0, 10.0], [3.0, 0.0], [5.0, 5.0]]) + shift
    state = lambda: pyro.sample("state", dist.Categorical(torch.tensor([0.8, 0.2])))
    problem = bm.Problem(state, lambda s, c: s, [0], decisions=range(3), **{keyword: lambda s, d: table[d, s]})
    assert bm.evpi(bm.infer(problem)).value == pytest.approx(2)


def test_the_case_studies():
    gains = bm.information_gain(bm.infer(working_memory.problem, seed=0), seed=0)
    for length, truth in {1: 0.022195, 4: 0.126455, 7: 0.231138, 14: 0.010080}.items():
        assert_close(gains[length], truth, 0.1)
    belief = bm.infer(eight_models.problem, eight_models.history, seed=0)
    values = bm.myopic_voc(belief, seed=0)
    for computation, truth in {6: 4.49, 4: 2.48, 14: 1.61}.items():
        assert_close(values[computation], truth, 0.2)


def two_bits(epsilon, q):
    def prior():
        return pyro.sample("bits", dist.Bernoulli(torch.tensor([0.5, q])).to_event(1))

    loss = lambda bits, guess: epsilon * (bits[0] != guess[0]) + (bits[1] != guess[1])
    return bm.Problem(prior, lambda bits, c: bits[c], [0, 1], decisions=[(0, 0), (0, 1), (1, 0), (1, 1)], loss=loss)


def random_problem(seed, **stakes):
    rng = np.random.default_rng(seed)
    chances, kernels = (
        torch.tensor(rng.dirichlet(np.ones(6))),
        torch.tensor(rng.dirichlet(np.ones(3) / 2, (2, 6))),
    )
    prior = lambda: pyro.sample("world", dist.Categorical(chances))
    return bm.Problem(prior, lambda w, c: pyro.sample("y", dist.Categorical(kernels[c, w])), [0, 1], **stakes)


@pytest.mark.parametrize("seed", range(5))
def test_under_log_loss_myopic_voc_is_information_gain(seed):
    belief = bm.infer(random_problem(seed, loss=bm.LogLoss(lambda w: w % 3)), [(0, 1)])
    values, gains = bm.myopic_voc(belief), bm.information_gain(belief, lambda w: w % 3)
    assert [v.value for v in values.values()] == pytest.approx([g.value for g in gains.values()])
    assert all(value.exact and value.value > 0 for value in values.values())


@pytest.mark.parametrize("epsilon", [0.1, 1e-6])
def test_information_can_mislead_without_limit(epsilon):
    belief = bm.infer(two_bits(epsilon, 0.25))
    values, gains = bm.myopic_voc(belief), bm.information_gain(belief)
    assert gains[0].value == pytest.approx(math.log(2)) and gains.best == 0
    assert (values[0].value, values[1].value, values.best) == (
        pytest.approx(epsilon / 2),
        pytest.approx(0.25),
        1,
    )


@pytest.mark.parametrize("seed", range(10))
def test_information_bounds_value(seed):
    losses = torch.tensor(7.0 * np.random.default_rng(seed).integers(2, size=(3, 4)))
    belief = bm.infer(random_problem(seed, decisions=range(4), loss=lambda w, d: losses[w % 3, d]))
    values, gains = bm.myopic_voc(belief), bm.information_gain(belief, lambda w: w % 3)
    assert all(values[c].value <= 7 * math.sqrt(gains[c].value / 2) + 1e-12 for c in values)
