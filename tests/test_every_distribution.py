"""Each distribution that Pyro exports, as a prior and as a kernel, against Pyro's own sampler."""

import functools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from catalogue import BASE_CLASSES, CHECKED, REFUSED
from scipy import stats
from torch.utils._pytree import tree_map

import bayesmeta as bm
from bayesmeta.program.runner import Program

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Singular sample", "ignore:.*vectorised")
LEVELS, DRAWS, EMPTY = torch.tensor([1.125, 1.875]), 4000, bm.History()

# Their samplers loop over worlds when a parameter differs between them.
LOOPS = {
    "GaussianHMM",
    "IndependentHMM",
    "ProjectedNormal",
    "SineSkewed",
    "Stable",
    "StableWithLogProb",
    "VonMises",
}


def problem_of(prior, observe):
    return bm.Problem(prior, observe, ["look"], decisions=[0], utility=lambda theta, d: 0.0)


def level():
    return LEVELS[pyro.sample("high", dist.Bernoulli(0.5)).long()]


@functools.cache
def simulated(name):
    """Pyro's own draws at each level, `[2, DRAWS, width]`."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        laws = [CHECKED[name](s) for s in LEVELS]
        draws = [correlations(law) if name.startswith("LKJ") else law(torch.Size([DRAWS])) for law in laws]
        return torch.stack(draws).reshape(2, DRAWS, -1).double()


def correlations(law):
    """LKJ draws as the correlations of a Wishart, since torch's sampler disagrees with its density past 2 × 2."""
    size, seed = law.dim, int(100 * law.concentration)
    matrices = torch.tensor(stats.wishart(2 * float(law.concentration) + size - 1, np.eye(size)).rvs(DRAWS, seed))
    scales = matrices.diagonal(dim1=-2, dim2=-1).sqrt()
    matrices = matrices / scales[..., None] / scales[..., None, :]
    return matrices if isinstance(law, dist.LKJ) else torch.linalg.cholesky(matrices)


def features(draws, name):
    """Bounded functions of draws `[..., width]`, which tell where they lie, how they spread and if they are 0."""
    pool = simulated(name).flatten(0, 1)
    standard = (draws - pool.median(0).values) / (pool.quantile(0.9, 0) - pool.quantile(0.1, 0)).clamp(min=0.01)
    waves = [(3 * standard).tanh(), (4 * standard).cos(), (3 * standard.prod(-1, True)).tanh()]
    return torch.cat([*waves, (draws == 0).double()], -1)


def assert_same_means(ours, theirs, size=None):
    error = (ours.var(0) / (size or len(ours)) + theirs.var(0) / len(theirs)).sqrt()
    assert ((ours.mean(0) - theirs.mean(0)).abs() <= 5 * error + 1e-4).all()


def test_no_distribution_is_left_out():
    classes = {name: getattr(dist, name) for name in dist.__all__}
    exported = {
        n for n, c in classes.items() if isinstance(c, type) and issubclass(c, torch.distributions.Distribution)
    }
    assert exported - BASE_CLASSES == {name.partition("/")[0] for name in CHECKED | REFUSED}


@pytest.mark.parametrize("name", CHECKED)
def test_as_a_kernel(name):
    """If posteriors are right, the true level less its posterior mean is uncorrelated with the outcome."""
    problem = problem_of(level, lambda s, c: pyro.sample("y", CHECKED[name](s)))
    program, theirs = Program(problem), simulated(name)
    size = 100 if name in LOOPS else DRAWS
    worlds = program.replay({"high": torch.tensor([0.0, 1.0]).repeat_interleave(size)}, 2 * size)
    ours = program.simulate(worlds, "look", EMPTY, 0).view(2, size, -1)
    for high in (0, 1):
        assert_same_means(features(ours[high], name), features(theirs[high], name))

    outcomes = theirs[:, : 200 if "Stable" in name else None].flatten(0, 1)
    both = program.replay({"high": torch.tensor([0.0, 1.0, 1.0])}, 3)
    chances = program.log_likelihood(both, "look", EMPTY, outcomes)[:, :2].softmax(1)[:, 1]
    misses = torch.tensor([0.0, 1.0]).repeat_interleave(len(outcomes) // 2) - chances
    products = misses[:, None] * torch.cat([features(outcomes, name), chances[:, None] - 0.5, misses[:, None] ** 0], 1)
    assert (products.mean(0).abs() <= 5 * products.std(0) / len(outcomes) ** 0.5 + 1e-9).all()

    outcome = program.layout("look", EMPTY).restore(outcomes[0])
    draws = bm.infer(problem, [("look", outcome)], seed=0).sample(DRAWS)
    assert abs((draws > 1.5).double().mean() - chances[0]) < 5 * 0.5 / DRAWS**0.5
    assert not program.loops or name in LOOPS


@pytest.mark.parametrize("name", CHECKED)
def test_as_a_prior(name):
    """SMC, whose moves follow the density, against rejection from Pyro's draws."""

    def prior():
        s = LEVELS[1] if name in LOOPS else level()
        return s, pyro.sample("x", CHECKED[name](s))

    centre = simulated(name).mean(-1).median()
    chance = lambda x: 0.1 + 0.8 * (2 * (x.mean(-1) - centre)).sigmoid()
    problem = problem_of(prior, lambda theta, c: pyro.sample("y", dist.Bernoulli(chance(theta[1].double().flatten()))))
    belief = bm.infer(problem, [("look", 1.0)], method="smc", particles=512 if name in LOOPS else 1024, seed=0)
    s, x = tree_map(lambda draws: draws.reshape(DRAWS, -1).double(), belief.sample(DRAWS))
    theirs = simulated(name)
    kept = torch.rand(2, DRAWS, generator=torch.Generator().manual_seed(1)) < chance(theirs)
    kept[0] &= name not in LOOPS
    truth = torch.cat([features(theirs, name), LEVELS[:, None, None].expand(2, DRAWS, 1)], -1)[kept]
    assert_same_means(
        torch.cat([features(x, name), s], -1), truth, min(len(belief.posterior.cloud) * 0.8, belief.diagnostics["ess"])
    )


@pytest.mark.parametrize("name", REFUSED)
def test_the_rest_are_refused_by_name(name):
    reason, make = REFUSED[name]
    refusal = pytest.raises(bm.ModelError, match=f"(?s)(?=.*({name.partition('/')[0]}|'x'))(?=.*({reason}))")
    with refusal:
        problem = problem_of(lambda: pyro.sample("x", make(level())), lambda x, c: level())
        bm.infer(problem, [("look", 1.125)], method="smc", particles=512, seed=0)
    with refusal:
        problem = problem_of(level, lambda s, c: pyro.sample("x", make(s)))
        program = Program(problem)
        outcome = program.simulate(program.sample(4, 0), "look", EMPTY, 0)[0]
        bm.infer(problem, [("look", program.layout("look", EMPTY).restore(outcome))], seed=0)
