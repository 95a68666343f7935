"""Computations share a value exactly when a symmetry of the model exchanges them."""

import itertools

import pyro
import pyro.distributions as dist
import pytest
import torch

import bayesmeta as bm
from bayesmeta.core.automorphisms import Graph, orbits
from bayesmeta.planning.symmetry import exchangeable

ALL = [[0, 1, 2, 3]]


def laplace():
    return pyro.sample("x", dist.Laplace(torch.zeros(4), 1.0).to_event(1))


def read(x, arm):
    return pyro.sample("y", dist.StudentT(4.0, x[arm], 1.0))


def arms(prior=laplace, observe=read, utilities=lambda x: x, **options):
    stakes = {} if "loss" in options else {"decisions": range(len(utilities(torch.ones(4)))), "utilities": utilities}
    return bm.Problem(prior, observe, options.pop("computations", range(4)), **stakes, **options)


def classes(problem, history=(), pending=()):
    found = {}
    for computation, first in exchangeable(bm.infer(problem, history, seed=0).awaiting(pending), 0).items():
        found.setdefault(first, [first]).append(computation)
    return sorted(found.values())


def hierarchy():
    mean, spread = pyro.sample("mean", dist.Normal(0.0, 1.0)), pyro.sample("spread", dist.Gamma(2.0, 2.0))
    return torch.stack([pyro.sample(f"x{arm}", dist.Normal(mean, spread)) for arm in range(4)])


def correlated(matrix):
    return lambda: pyro.sample("x", dist.MultivariateNormal(torch.zeros(4), matrix + torch.eye(4)))


def with_panel(x, computation):
    if computation == "panel":
        return pyro.sample("y", dist.Poisson(x.sigmoid()).to_event(1))
    return read(x, computation)


def weighed_by(factor):
    def prior():
        pyro.factor("weight", factor(x := laplace()))
        return x

    return prior


def capped(x, arm):
    return pyro.sample("y", dist.Poisson(1_000 + 100 * x[arm].tanh())).clamp_max(1_050.0 if arm else 1_060.0)


LAST, CHAIN = torch.tensor([0.0, 0, 0, 1]), 0.4 * (torch.arange(4)[:, None] - torch.arange(4)).abs().eq(1)
MODELS = {
    "arms": (arms(), ALL),
    "sites of their own": (arms(hierarchy), ALL),
    "equal correlations": (arms(correlated(torch.ones(4, 4))), ALL),
    "a mirror": (arms(correlated(CHAIN)), [[0, 3], [1, 2]]),
    "reveals": (arms(observe=lambda x, arm: x[arm], repeat=False), ALL),
    "bits": (arms(lambda: pyro.sample("x", dist.Bernoulli(torch.full((4,), 0.3)).to_event(1))), ALL),
    "a panel": (arms(observe=with_panel, computations=[0, 1, 2, 3, "panel"]), ALL),
    "decisions in another order": (arms(utilities=lambda x: x[[2, 0, 3, 1]]), ALL),
    "pairs in one utility": (arms(utilities=lambda x: torch.stack([x[0] * x[2] + x[1] * x[3], 0 * x[0]])), ALL),
    "roles": (arms(utilities=lambda x: x[:2] * x[2:].exp()), [[0, 1], [2, 3]]),
    "the best arm": (arms(loss=bm.LogLoss(lambda x: x.argmax())), ALL),
    "a sign": (arms(loss=bm.LogLoss(lambda x: x[0] > 0)), [[1, 2, 3]]),
    "two estimates": (arms(loss=bm.SquaredError(lambda x: x[:2])), [[0, 1], [2, 3]]),
    "a dearer arm": (arms(cost={0: 1, 1: 2, 2: 1, 3: 1}), [[0, 2, 3]]),
    "a tiny offset": (arms(utilities=lambda x: x + 1e-6 * LAST), [[0, 1, 2]]),
    "a noisier arm": (
        arms(observe=lambda x, arm: pyro.sample("y", dist.Normal(x[arm], 1 + 1e-5 * (arm == 0)))),
        [[1, 2, 3]],
    ),
    "a factor": (arms(weighed_by(lambda x: -x[1].square())), [[0, 2, 3]]),
}
# In each, the last arm or the first differs where the search for candidates doesn't look.
HIDDEN = {
    "a rare loss": (arms(utilities=lambda x: x - 1e6 * LAST * (x > 8)), 3),
    "a narrow window": (arms(utilities=lambda x: x + LAST * ((x - 0.6).abs() < 0.05)), 3),
    "a large offset": (arms(utilities=lambda x: 1e12 + x * (1 + 0.5 * LAST)), 3),
    "a cap far from small counts": (arms(observe=capped), 0),
}


@pytest.mark.parametrize("name", MODELS)
def test_classes(name):
    assert classes(MODELS[name][0]) == MODELS[name][1]


@pytest.mark.parametrize("name", HIDDEN)
def test_a_hidden_difference_keeps_an_arm_apart(name):
    problem, odd = HIDDEN[name]
    assert all(odd not in alike for alike in classes(problem))


def test_results_and_pending_steps_must_be_alike_too():
    assert classes(arms(), [(1, 0.5)]) == [[0, 2, 3]]
    assert classes(arms(), [(1, 0.5), (3, 2.0), (3, 0.5), (1, 2.0)]) == [[0, 2], [1, 3]]
    assert classes(arms(), pending=[2]) == [[0, 1, 3]]
    panel = arms(observe=with_panel, computations=[0, 1, 2, 3, "panel"])
    assert classes(panel, [("panel", torch.tensor([1.0, 0, 1, 2]))]) == [[0, 2]]


def test_a_result_for_one_part_sets_its_partner_apart():
    assert classes(arms(utilities=lambda x: x[:2] * x[2:]), [(0, 1.0)]) == [[1, 3]]


def test_nothing_is_claimed_of_functions_that_read_the_history():
    assert classes(arms(observe=lambda x, arm, history: read(x, arm) if len(history) < 9 else read(x, 0))) == []


@pytest.mark.parametrize("seed", range(20))
def test_orbits_of_small_graphs_are_those_of_every_permutation(seed):
    stream, nodes = torch.Generator().manual_seed(seed), torch.arange(6)
    matrix, shuffle = torch.rand(6, 6, generator=stream) < 0.15, torch.randperm(6, generator=stream)
    for _ in range(6):  # so that it has a symmetry
        matrix = matrix | matrix[shuffle][:, shuffle]
    images = map(torch.tensor, itertools.permutations(range(6)))
    truth = orbits((image for image in images if matrix[image][:, image].equal(matrix)), 6)
    ends = matrix.nonzero().T
    assert orbits(Graph(0 * nodes, ends, 0 * ends[0]).generators(nodes), 6) == truth


def test_steps_that_pay_only_together_share_one_value():
    problem = bm.Problem(
        lambda: pyro.sample("x", dist.Laplace(torch.zeros(3, 3), 1.0).to_event(2)),
        lambda x, cell: x[cell],
        list(itertools.product(range(3), repeat=2)),
        decisions=range(4),
        utilities=lambda x: torch.cat([x.amin(1), 0 * x[0, :1]]),
        repeat=False,
    )
    values = bm.dynamic_voc(bm.infer(problem, seed=0), bm.Price(0.01), rollouts=256, seed=0)
    assert values.best == (0, 0) and len({estimate.value for estimate in values.values()}) == 1
