"""Priors, stakes and targets over many worlds, and the caller's global state."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.utils._pytree import tree_map

import bayesmeta as bm
from bayesmeta.program.runner import Program
from bayesmeta.program.sandbox import sandbox

EMPTY = bm.History()
CPU = torch.device("cpu")


def program_of(prior, observe=lambda theta, c: None, **stakes):
    stakes = stakes or {"utility": lambda theta, d: 0.0}
    return Program(bm.Problem(prior, observe, [0, 1, 2], decisions=[0, 1, 2], **stakes))


def three_normals():
    return pyro.sample("x", dist.Normal(torch.zeros(3), 1.0).to_event(1))


shares, correlated = torch.tensor([1.0, 2.0, 3.0]), 0.5 * torch.eye(3) + 0.5
LAWS = {
    "Normal": lambda s: dist.Normal(s, 2.0),
    "LogNormal": lambda s: dist.LogNormal(s, 0.3),
    "HalfNormal": dist.HalfNormal,
    "Exponential": dist.Exponential,
    "Uniform": lambda s: dist.Uniform(-1.0, s),
    "Laplace": lambda s: dist.Laplace(0.0, s),
    "Gamma": lambda s: dist.Gamma(s, 2.0),
    "InverseGamma": lambda s: dist.InverseGamma(12.0, s),
    "Beta": lambda s: dist.Beta(s, 0.5).expand([2]).to_event(1),
    "StudentT": lambda s: dist.StudentT(12.0, s),
    "Weibull": lambda s: dist.Weibull(s, 2.0),
    "Gumbel": lambda s: dist.Gumbel(0.0, s),
    "Dirichlet": lambda s: dist.Dirichlet(s * shares),
    "MultivariateNormal": lambda s: dist.MultivariateNormal(shares, s * correlated),
    "LowRank": lambda s: dist.LowRankMultivariateNormal(s * shares, shares[:, None], shares),
    "Bernoulli": lambda s: dist.Bernoulli(s / 4),
    "Binomial": lambda s: dist.Binomial(20, s / 4),
    "BetaBinomial": lambda s: dist.BetaBinomial(s, 2.0, 10),
    "Poisson": dist.Poisson,
    "Geometric": lambda s: dist.Geometric(s / 4),
    "NegativeBinomial": lambda s: dist.NegativeBinomial(5.0, s / 4),
    "OneHot": lambda s: dist.OneHotCategorical(logits=s * shares / 4),
    "Multinomial": lambda s: dist.Multinomial(7, logits=s * shares / 4),
    "Wishart": lambda s: dist.Wishart(torch.tensor(6.0), s * correlated),
}


@pytest.mark.parametrize("name", LAWS)
@pytest.mark.parametrize("constant", [True, False])
def test_draws_have_the_moments_of_their_distribution(name, constant):
    make = LAWS[name]

    def prior():
        one = pyro.sample("one", dist.Bernoulli(1.0))
        return pyro.sample("x", make(torch.tensor(1.5) if constant else 1.5 * one))

    program, size = program_of(prior), 4000
    draws, law = program.prior.sample(size, 0, groups=None if constant else 16).theta, make(torch.tensor(1.5))
    assert draws.dtype == torch.float64 and not program.prior.loops
    assert ((draws.mean(0) - law.mean).abs() < 4.5 * law.stddev / size**0.5).all()
    squares = (draws - law.mean) ** 2
    assert ((squares.mean(0) - law.variance).abs() <= 4.5 * squares.std(0) / size**0.5).all()


@pytest.mark.parametrize("size", [3, 4, 4000])
def test_nothing_broadcasts_when_sizes_coincide(size):
    def prior():
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        event = three_normals()
        with pyro.plate("three", 3):
            plated = pyro.sample("plated", dist.Normal(level, 1.0))
        return {"mix": (level + event).softmax(0) * plated.max(), "rest": (plated.sum(), event[1])}

    def observe(theta, c):
        return pyro.sample("y", dist.Normal(theta["mix"][c] + theta["mix"].sum(), 1.0))

    program = program_of(prior, observe)
    worlds = program.sample(size, seed=size)
    scores = program.log_likelihood(worlds, 2, EMPTY, torch.ones(1, 1))[0]
    for row in (0, 1, size - 1):
        alone = pyro.poutine.condition(prior, tree_map(lambda values, row=row: values[row], worlds.sites))()
        torch.testing.assert_close(tree_map(lambda values, row=row: values[row], worlds.theta), alone)
        mean = alone["mix"][2] + alone["mix"].sum()
        torch.testing.assert_close(scores[row], dist.Normal(mean, 1.0).log_prob(torch.ones(())))


def test_enumeration_lists_products_prunes_and_applies_factors():
    def prior():
        bits = pyro.sample("bits", dist.Bernoulli(torch.tensor([0.5, 0.2, 1.0])).to_event(1))
        count = pyro.sample("count", dist.Binomial(bits.sum(), 0.5))
        pyro.sample("seen", dist.Bernoulli(0.25 + 0.5 * bits[0]), obs=torch.tensor(1.0))
        pyro.factor("some", torch.where(count > 0, 0.0, -torch.inf))
        return bits, count

    program = program_of(prior)
    worlds, log_prior = program.enumerate(100)
    expected = {}
    for a, b in itertools.product((0, 1), repeat=2):
        for count in range(1, a + b + 2):
            chance = dist.Binomial(a + b + 1, 0.5).log_prob(torch.tensor(float(count))).exp().item()
            expected[a, b, 1, count] = (0.2 if b else 0.8) * (0.25 + 0.5 * a) * chance
    found = [(*bits, count) for bits, count in zip(*(part.tolist() for part in worlds.theta), strict=True)]
    assert program.conditioned and found == list(expected)
    np.testing.assert_allclose(log_prior.exp(), np.array([*expected.values()]) / sum(expected.values()), 1e-6)
    assert program.enumerate(3) is None
    assert program_of(three_normals).enumerate(100) is None
    assert program_of(lambda: pyro.sample("x", dist.Bernoulli(0.5).expand([60]))).enumerate(10**6) is None


def test_a_singular_float32_covariance_is_accepted_and_an_indefinite_one_is_not():
    points = torch.linspace(0, 1, 60)
    covariance = torch.exp(-((points[:, None] - points) ** 2) / 0.045)
    program = program_of(lambda: pyro.sample("f", dist.MultivariateNormal(torch.zeros(60), covariance)))
    assert (program.sample(4000, 0).theta.T.cov() - covariance).abs().max() < 5 * (2 / 4000) ** 0.5
    with pytest.raises(bm.ModelError, match="semi-definite"):
        program_of(lambda: pyro.sample("f", dist.MultivariateNormal(torch.zeros(3), 1 - 0.5 * torch.eye(3))))


def sometimes():
    return three_normals() if pyro.sample("flag", dist.Bernoulli(0.5)) else torch.zeros(3)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (sometimes, "every world"),
        (lambda: three_normals() + np.random.normal(), "outside its sample sites"),
        (lambda: dist.Normal(0.0, 1.0).sample(), "outside its sample sites"),
        (lambda: (three_normals(), three_normals()), "two sample sites"),
        (lambda: three_normals().log(), "NaN"),
        (lambda: None, "must return a tensor"),
        (lambda: pyro.sample("y", dist.Normal(0.0, three_normals() + 2)), "scale"),
    ],
)
def test_unusable_priors_are_refused(prior, message):
    with pytest.raises(bm.ModelError, match=message):
        program_of(prior).sample(500, 0)


def spoiling(theta, d):
    theta[d] = 0.0
    return theta.sum()


@pytest.mark.parametrize(
    ("stakes", "expected"),
    [
        ({"utility": spoiling}, lambda x: x.sum(1, True) - x),
        ({"utility": lambda x, d: 1 if x[d] > 0 else 0.5}, lambda x: 0.5 + 0.5 * (x > 0)),
        ({"utility": lambda x, d: x[x > 0].sum() * d}, lambda x: x.relu().sum(1, True) * torch.arange(3)),
        (
            {"loss": lambda x, d: [3.0, 4.0, 5.0][x.argmax()]},
            lambda x: -3.0 - x.argmax(1, True).expand(-1, 3),
        ),
        ({"utilities": lambda x: correlated @ x}, lambda x: x @ correlated.double()),
        ({"utilities": lambda x: torch.tensor([x[2], x[1], x[0]])}, lambda x: x.flip(1)),
    ],
)
def test_stakes_match_a_batched_formula(stakes, expected):
    program = program_of(three_normals, **stakes)
    worlds = program.sample(200, 0)
    truth = expected(worlds.theta).double()
    torch.testing.assert_close(program.utilities(worlds, [0, 1, 2]), truth)
    torch.testing.assert_close(program.utilities(worlds, [2, 0]), truth[:, [2, 0]])


@pytest.mark.parametrize(
    ("stakes", "message"),
    [
        ({"utility": lambda x, d: pyro.sample("u", dist.Normal(x[d], 1.0))}, "sample site 'u'"),
        ({"utility": lambda x, d: x[d] + random.random()}, "outside its sample sites"),
        ({"loss": lambda x, d: x}, r"one number, not shape \(3,\)"),
        ({"loss": lambda x, d: x[d].log()}, "nan"),
        ({"utilities": lambda x: x[:2]}, "each of the 3"),
        (
            {"utilities": lambda x: x, "cost": lambda c: pyro.sample("c", dist.Gamma(1.0, 1.0))},
            "sample site 'c'",
        ),
    ],
)
def test_unusable_stakes_are_refused(stakes, message):
    with pytest.raises(bm.ModelError, match=message):
        program = program_of(three_normals, **stakes)
        program.utilities(program.sample(50, 0), [0, 1, 2])


def test_targets_become_labels_unless_continuous():
    program = program_of(three_normals)
    worlds = program.sample(500, 0)
    labels, classes = program.target_classes(lambda x: x.argmax(), worlds)
    assert labels == [0, 1, 2] and torch.equal(classes, worlds.theta.argmax(1))
    labels, _ = program.target_classes(lambda x: (x[0] > 0, 0.1 * (x[1:2] > 0)), worlds)
    assert labels == [(False, (0.0,)), (False, (0.1,)), (True, (0.0,)), (True, (0.1,))]
    with pytest.raises(bm.ModelError, match="continuous"):
        program.target_classes(lambda x: x[0], worlds)


def global_state():
    streams = torch.get_rng_state().tolist(), repr(np.random.get_state()), random.getstate()
    return (
        *streams,
        torch.get_default_dtype(),
        dist.is_validation_enabled(),
        pyro.infer.is_validation_enabled(),
    )


def test_the_callers_state_and_trace_are_left_alone():
    np.random.normal()  # leaves a second draw cached
    before = global_state()
    with pyro.poutine.trace() as outer, pyro.plate("outer", 3):
        names = set(outer.trace.nodes)
        assert program_of(three_normals).sample(5, 0).theta.shape == (5, 3)
        with pytest.raises(ZeroDivisionError), sandbox(0, CPU), sandbox(1, CPU):
            raise ZeroDivisionError(torch.rand(()))
    assert set(outer.trace.nodes) == names and global_state() == before


def test_threads_and_distant_seeds_do_not_interfere():
    program = program_of(three_normals)
    sample = lambda seed: program.sample(20, seed).theta.tolist()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(sample, range(100))) == list(map(sample, range(100)))
    assert sample(1) != sample(1 + 2**32)


def test_samplers_that_resist_vmap_still_draw_in_one_batch():
    program = program_of(lambda: pyro.sample("angle", dist.VonMises(0.0, 2.0)))
    resultant = torch.special.i1(torch.tensor(2.0)) / torch.special.i0(torch.tensor(2.0))
    assert abs(program.sample(4000, 0).theta.cos().mean() - resultant) < 0.03 and not program.prior.loops


def test_a_seed_gives_the_same_draws_before_and_after_the_loop_is_found_necessary():
    program = program_of(lambda: pyro.sample("y", dist.Normal(three_normals()[0].item(), 1.0)))
    assert torch.equal(program.sample(100, 3).theta, program.sample(100, 3).theta)
