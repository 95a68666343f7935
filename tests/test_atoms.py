"""Laws with an atom beside a density, against sums and integrals."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats
from torch import tensor

import bayesmeta as bm

GATES = (np.arange(400) + 0.5) / 400
EDGES = np.concatenate([[-np.inf], np.linspace(-6, 7, 1301), [np.inf]])


def inflated(base, gate):
    return dist.ZeroInflatedDistribution(base, gate=torch.as_tensor(gate))


def uniform():
    return pyro.sample("g", dist.Uniform(0.0, 1.0))


def on_grid():
    return tensor(GATES[10::20])[pyro.sample("g", dist.Categorical(torch.ones(20)))]


def problem_of(prior, observe):
    return bm.Problem(prior, observe, ["look"], decisions=[0, 1], utility=lambda g, go: go * (g - 0.5))


def draws(make):
    return lambda g, c: pyro.sample("y", make(g))


def assert_mean(belief, values, weights):
    mean = np.average(values, weights=weights)
    deviation = np.average((values - mean) ** 2, weights=weights) ** 0.5
    assert abs(belief.sample(8000).mean() - mean) < 5 * deviation / min(1000, belief.diagnostics.get("ess", 1e9)) ** 0.5


def in_a_dict(g, c):
    return {"y": pyro.sample("y", inflated(dist.Normal(g, 0.1), g)), "k": pyro.sample("k", dist.Bernoulli(g))}


def privately(g, c):
    return pyro.sample("y", dist.Normal(pyro.sample("effect", inflated(dist.Normal(2.0, 0.4), g)), 0.3))


def mixed(g):
    each = inflated(dist.Normal(tensor([0.0, 1.0]), 0.01), tensor([0.0, 0.5]))
    return dist.MixtureSameFamily(dist.Categorical(torch.stack([1 - g, g])), each)


pdf = stats.norm.pdf
# Each with some outcomes and their likelihood.
KERNELS = {
    "Normal": (draws(lambda g: inflated(dist.Normal(0.0, 0.01), g)), [0.0] * 5, lambda g: g**5),
    "logits": (
        draws(lambda g: dist.ZeroInflatedDistribution(dist.LogNormal(g, 1.0), gate_logits=4 * g - 2)),
        [0.0, 0.0, 1.0],
        lambda g: special.expit(4 * g - 2) ** 2 * special.expit(2 - 4 * g) * pdf(0, g),
    ),
    "unbounded at 0": (draws(lambda g: inflated(dist.Gamma(0.5, 1.0), g)), [0.0, 0.0, 2.0], lambda g: g**2 * (1 - g)),
    "vector": (
        draws(lambda g: inflated(dist.Exponential(g.expand(3)), g).to_event(1)),
        [[0.0, 2.0, 0.0]],
        lambda g: g**3 * (1 - g) * np.exp(-2 * g),
    ),
    "dict": (in_a_dict, [{"y": 0.0, "k": 0}, {"y": 0.0, "k": 1}], lambda g: g**3 * (1 - g)),
    "mixture": (draws(mixed), [0.0, 0.0], lambda g: g**2),
    "private": (
        privately,
        [0.1, 0.9],
        lambda g: np.prod([g * pdf(y, 0, 0.3) + (1 - g) * pdf(y, 2, 0.5) for y in (0.1, 0.9)], 0),
    ),
    "long": (
        draws(lambda g: inflated(dist.Normal(0.0, 1.0), g)),
        [0.0] * 100 + np.linspace(-2, 2, 300).tolist(),
        lambda g: g**100 * (1 - g) ** 300,
    ),
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("prior", "values"), [(uniform, GATES), (on_grid, GATES[10::20])])
def test_updates(name, prior, values):
    observe, outcomes, likelihood = KERNELS[name]
    belief = bm.infer(problem_of(prior, observe), [("look", y) for y in outcomes], particles=1024, seed=0)
    assert belief.method == ("smc" if prior is uniform else "exact")
    assert_mean(belief, values, likelihood(values))


def test_observed_in_the_prior():
    def prior():
        g = uniform()
        with pyro.plate("rows", 4):
            pyro.sample("seen", inflated(dist.Gamma(2.0, 1.0), g), obs=tensor([0.0, 0.0, 0.0, 1.5]))
        return g

    assert_mean(bm.infer(problem_of(prior, lambda g, c: None), seed=0), GATES, GATES**3 * (1 - GATES))


def table(gate, loc):
    """P(outcome | world): the atom, and then fine intervals."""
    return np.column_stack([gate, (1 - gate[:, None]) * np.diff(stats.norm.cdf(EDGES, loc[:, None]))])


def value(probs, gains):
    return np.maximum(gains @ probs / len(gains), 0).sum() - max(gains.mean(), 0)


def information(probs):
    return special.entr(probs.mean(0)).sum() - special.entr(probs).sum(1).mean()


@pytest.mark.parametrize(("prior", "values"), [(uniform, GATES), (on_grid, GATES[10::20])])
@pytest.mark.parametrize("gate", [lambda g: g, lambda g: 0.995 + 0 * g], ids=["informative", "nearly always"])
def test_values_count_the_atom_as_a_mass(prior, values, gate):
    belief = bm.infer(problem_of(prior, draws(lambda g: inflated(dist.Normal(g, 1.0), gate(g)))), seed=0)
    probs = table(gate(values), values)
    for found, truth in [
        (bm.myopic_voc(belief, seed=0)["look"], value(probs, values - 0.5)),
        (bm.information_gain(belief, seed=0)["look"], information(probs)),
    ]:
        assert abs(found.value - truth) < 4 * found.stderr < 0.2 * truth


def test_values_of_vectors_and_of_two_looks():
    law = lambda g: inflated(dist.Normal(0.0, 0.01), g)  # only the number of zeros says anything
    probs = stats.binom.pmf(np.arange(3), 2, GATES[:, None])
    truth = value(probs, GATES - 0.5)
    belief = bm.infer(problem_of(uniform, draws(lambda g: law(g).expand([2]).to_event(1))), seed=0)
    found = bm.myopic_voc(belief, seed=0)["look"]
    assert abs(found.value - truth) < 4 * found.stderr < 0.2 * truth
    found = bm.information_gain(belief, seed=0)["look"]
    assert abs(found.value - information(probs)) < 4 * found.stderr < 0.2 * information(probs)
    found = bm.dynamic_voc(bm.infer(problem_of(uniform, draws(law)), seed=0), bm.Budget(2), seed=0)["look"]
    assert abs(found.value - truth) < 4 * found.stderr < 0.2 * truth


def test_information_of_a_sharp_vector():
    law = lambda g: inflated(dist.Normal(g * tensor([1.0, 0.0]), tensor([1e-4, 1.0])), 0.5).to_event(1)
    found = bm.information_gain(bm.infer(problem_of(uniform, draws(law)), seed=0), seed=0)["look"]
    truth = -stats.norm(0, 1e-4).entropy() / 2
    assert abs(found.value - truth) < 4 * found.stderr < 0.2 * truth


@pytest.mark.parametrize(
    "law",
    [
        inflated(dist.Normal(1.0, 1.0), 0.7),
        dist.MixtureSameFamily(
            dist.Categorical(tensor([0.7, 0.3])),
            dist.MaskedMixture(tensor([False, True]), dist.Delta(tensor(0.0)), dist.Normal(1.0, 1.0)),
        ),
    ],
)
def test_a_prior_keeps_its_atom(law):
    problem = problem_of(lambda: pyro.sample("x", law), draws(lambda x: dist.Normal(x, 1.0)))
    spike, slab = 0.7 * pdf(1.5), 0.3 * pdf(1.5, 1, 2**0.5)
    share = (bm.infer(problem, [("look", 1.5)], seed=0).sample(8000) == 0).double().mean()
    assert abs(share - spike / (spike + slab)) < 5 * 0.5 / 1000**0.5


def test_an_atom_that_moves_with_the_world_is_refused():
    either = lambda g: dist.MaskedMixture(g > 0.5, dist.Delta(g), dist.Normal(g, 1.0))
    with pytest.raises(bm.ModelError, match="Delta whose values move"):
        bm.infer(problem_of(uniform, draws(either)), [("look", 0.3)], seed=0)
