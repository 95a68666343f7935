"""Scales, masks, weighted Deltas and users' handlers, against Pyro's log joint."""

import itertools
import math
import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.contrib.autoname import scope
from pyro.infer import reparam
from pyro.nn import PyroModule, PyroSample
from torch import tensor

import bayesmeta as bm

GRID = torch.linspace(-12, 12, 1201)
DRAWS = 8000


def noisy(x, c):
    return pyro.sample("y", dist.Normal(x, 1.0))


def problem_of(prior, observe=noisy):
    return bm.Problem(prior, observe, ["look"], decisions=[0, 1], utility=lambda x, go: go * x)


def standard():
    return pyro.sample("x", dist.Normal(0.0, 1.0))


def weighed(prior, settings, seen):
    """Θ and its posterior probability at each setting of the latent sites, from Pyro's own trace."""
    traces = [poutine.trace(poutine.condition(prior, setting)).get_trace() for setting in settings]
    thetas = torch.stack([trace.nodes["_RETURN"]["value"] for trace in traces]).double()
    logs = torch.stack([trace.log_prob_sum() for trace in traces]).double()
    return thetas, (logs + sum(dist.Normal(thetas, 1.0).log_prob(tensor(y)) for y in seen)).softmax(0)


def assert_moments(belief, mean, variance):
    draws, error = belief.sample(DRAWS), 5 / min(1000, belief.diagnostics.get("ess", math.inf)) ** 0.5
    assert abs(draws.mean() - mean) < error * variance**0.5
    assert abs(draws.var() / variance - 1) < 2 * error


def tilted(handler, law):
    return handler(lambda: pyro.sample("x", law))


def weighted_delta():
    x = standard()
    return pyro.sample("z", dist.Delta(x, log_density=-((x - 2) ** 2)))


def subsampled():
    with pyro.plate("rows", 5, subsample=tensor([3])):
        return pyro.sample("x", dist.Normal(-1.0, 2.0)).sum()


def replayed():
    x, trace = standard(), poutine.Trace()
    trace.add_node("z", type="sample", is_observed=False, value=tensor(3.0), infer={})
    poutine.replay(lambda: pyro.sample("z", dist.Normal(x, 1.0)), trace=trace)()
    return x


def wide_plate():
    x = standard()
    with pyro.plate("copies", 4), poutine.mask(mask=tensor([True, True, False, True])):
        pyro.sample("seen", dist.ExpandedDistribution(dist.Normal(x, 2.0), (4,)), obs=tensor(-3.0))
    return x


def weighted_data():
    x = standard()
    with poutine.scale(scale=tensor([0.1, 1.0, 3.0])):
        pyro.sample("seen", dist.Normal(x, 2.0), obs=tensor([5.0, 0.0, -4.0]))
    return x


def weighted_factor():
    x = standard()
    with poutine.scale(scale=3.0):
        pyro.factor("pull", -x.abs())
    return x


scaled, masked = (lambda s: poutine.scale(scale=s)), poutine.mask(mask=False)
UNIT, POSITIVE = torch.linspace(0.0005, 0.9995, 1000), GRID[601:] - 0.01
CONTINUOUS = {
    "Normal, narrowed": (tilted(scaled(4.0), dist.Normal(-1.0, 1.0)), GRID, "exact"),
    "Normal, widened": (tilted(scaled(0.05), dist.Normal(-1.0, 0.5)), GRID, "exact"),
    "Normal, masked": (tilted(masked, dist.Normal(-1.0, 0.01)), GRID, "smc"),
    "Laplace, by .mask": (lambda: pyro.sample("x", dist.Laplace(0.0, 0.1).mask(False)), GRID, "smc"),
    "Cauchy": (tilted(scaled(0.3), dist.Cauchy(-1.0, 0.1)), GRID, "smc"),
    "LogNormal, masked": (tilted(masked, dist.LogNormal(-1.0, 0.5)), POSITIVE, "smc"),
    "Gamma": (tilted(scaled(0.2), dist.Gamma(6.0, 12.0)), POSITIVE, "smc"),
    "Beta, masked": (tilted(masked, dist.Beta(2.0, 30.0)), UNIT, "smc"),
    "ImproperUniform": (
        lambda: pyro.sample("x", dist.ImproperUniform(dist.constraints.positive, (), ())),
        POSITIVE,
        "smc",
    ),
    "Delta": (weighted_delta, GRID, "smc"),
    "subsample": (subsampled, GRID[:, None], "exact"),
    "replay": (replayed, GRID, "exact"),
    "data": (weighted_data, GRID, "exact"),
    "factor": (weighted_factor, GRID, "smc"),
    "plate": (wide_plate, GRID, "smc"),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_priors_follow_the_log_joint(name):
    prior, grid, method = CONTINUOUS[name]
    thetas, chances = weighed(prior, [{"x": x} for x in grid[::2]], [2.5])
    mean = chances @ thetas
    for asked in {"auto", "smc"} if method == "exact" else {"auto"}:
        belief = bm.infer(problem_of(prior), [("look", 2.5)], method=asked, particles=1024, seed=0)
        assert belief.method == (method if asked == "auto" else asked)
        assert_moments(belief, mean, chances @ (thetas - mean) ** 2)


def test_nuts_follows_the_log_joint():
    belief = bm.infer(
        problem_of(CONTINUOUS["Normal, masked"][0]), [("look", 2.5)], method="nuts", particles=1024, seed=0
    )
    assert_moments(belief, 2.5, 1.0)


@pytest.mark.parametrize(("noise", "seen"), [(1000.0, 0.0), (1.0, 1e6)])
def test_a_masked_latent_reaches_a_wide_or_distant_likelihood(noise, seen):
    problem = problem_of(masked(standard), lambda x, c: pyro.sample("y", dist.Normal(x, noise)))
    assert_moments(bm.infer(problem, [("look", seen)], particles=512, seed=0), seen, noise**2)


def test_a_masked_latent_widens_without_gradients():
    without = lambda x: x + 0 * torch.igamma(x.abs() + 1, tensor(1.0))
    problem = problem_of(masked(standard), lambda x, c: pyro.sample("y", dist.Normal(without(x), 30.0)))
    belief = bm.infer(problem, [("look", 5.0)], particles=512, seed=0)
    assert not belief.diagnostics["gradients"]
    assert_moments(belief, 5.0, 900.0)


def test_a_study_advises_from_a_flat_prior_once_it_has_data():
    study = bm.Study(
        problem_of(masked(standard)), bm.Budget(0), history=[("look", 4.0)], inference={"particles": 512}, seed=0
    )
    assert study.recommend().decision == 1


def test_a_widened_prior_is_wide_before_any_data():
    belief = bm.infer(problem_of(tilted(scaled(1e-4), dist.Logistic(0.0, 1.0))), particles=1024, seed=0)
    assert abs(belief.sample(DRAWS).abs().mean() / 1e4 - 1) < 5 / 500**0.5  # it tends to a Laplace


@pytest.mark.parametrize(
    ("law", "observe", "mean"),
    [
        (dist.Beta(9.0, 3.0), dist.Bernoulli, 6 / 8),
        (dist.Gamma(5.0, 4.0), dist.Poisson, 4 / 3),
        (dist.Exponential(4.0), dist.Poisson, 2 / 3),
    ],
)
def test_scaled_conjugate_priors_keep_their_closed_forms(law, observe, mean):
    problem = problem_of(tilted(scaled(0.5), law), lambda x, c: pyro.sample("y", observe(x)))
    belief = bm.infer(problem, [("look", 1)], method="exact", seed=0)
    draws = belief.sample(DRAWS)
    assert abs(draws.mean() - mean) < 5 * draws.std() / DRAWS**0.5


def finite():
    with poutine.scale(scale=0.3):
        a = pyro.sample("a", dist.Bernoulli(0.02))
    with poutine.mask(mask=a == 1):
        b = pyro.sample("b", dist.Categorical(tensor([0.7, 0.2, 0.1])))
    c = pyro.sample("c", dist.Binomial(2, tensor([0.1, 0.2])).mask(tensor([True, False])).to_event(1))
    with poutine.scale(scale=2.0):
        return pyro.sample("d", dist.Delta(a - b + c.sum(), log_density=0.5 * a))


@pytest.mark.parametrize("method", ["exact", "smc"])
def test_finite_worlds_follow_the_log_joint(method):
    values = itertools.product((0.0, 1.0), range(3), (0.0, 1.0, 2.0), (0.0, 1.0, 2.0))
    thetas, chances = weighed(finite, [{"a": tensor(a), "b": tensor(b), "c": tensor(c)} for a, b, *c in values], [0.5])
    belief, mean = bm.infer(problem_of(finite), [("look", 0.5)], method=method, seed=0), chances @ thetas
    assert_moments(belief, mean, chances @ (thetas - mean) ** 2)
    if method == "exact":
        assert bm.evpi(belief).value == pytest.approx(float(chances @ thetas.relu() - mean.relu()), rel=1e-5)


def test_a_mask_brings_back_a_value_of_probability_zero():
    problem = problem_of(lambda: pyro.sample("x", dist.Bernoulli(0.0).mask(False)) - 0.5)
    assert bm.evpi(bm.infer(problem)).value == pytest.approx(0.25)


def ridge():
    pair = pyro.sample("x", dist.Normal(torch.zeros(2), 1.0).mask(False).to_event(1))
    return pair.sum()


def switched_off():
    with poutine.mask(mask=pyro.sample("on", dist.Bernoulli(0.9)) == 1):
        return standard()


def funnel():
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    with pyro.plate("rows", 6, subsample=tensor([0, 1])):
        return pyro.sample("x", dist.Normal(0.0, spread)).sum()


@pytest.mark.parametrize(
    ("prior", "history"),
    [
        (masked(standard), []),
        (ridge, [("look", 1.0)]),
        (funnel, []),
        (switched_off, []),
        (tilted(scaled(0.3), dist.Cauchy(0.0, 1.0)), []),
        (tilted(masked, dist.LogNormal(0.0, 1.0)), []),
        (tilted(masked, dist.Poisson(3.0)), []),
        (tilted(scaled(3.0), dist.Gamma(0.5, 1.0)), []),
    ],
)
def test_an_improper_posterior_is_refused(prior, history):
    with pytest.raises(bm.ModelError, match="'x'.*improper"):
        bm.infer(problem_of(prior), history, particles=512, seed=0)


def in_a_subsample(x, c):
    with pyro.plate("rows", 5, subsample=tensor([3])):
        return noisy(x, c)


@pytest.mark.parametrize(
    "observe",
    [
        scaled(0.5)(noisy),
        masked(noisy),
        in_a_subsample,
        lambda x, c: pyro.sample("y", dist.Normal(x, 1.0).mask(x > -1)),
        lambda x, c: pyro.sample("y", dist.Delta(x, log_density=x)),
    ],
)
def test_a_kernel_whose_draws_and_likelihood_disagree_is_refused(observe):
    with pytest.raises(bm.ModelError, match="site 'y'.*likelihood but not its draws"):
        bm.myopic_voc(bm.infer(problem_of(standard, observe), seed=0), seed=0)


def pair():
    first = pyro.sample("first", dist.Normal(0.0, 1.0))
    return first + pyro.sample("second", dist.Normal(first, 1.0))


class Module(PyroModule):
    def __init__(self):
        super().__init__()
        self.first = PyroSample(dist.Normal(0.0, 1.0))
        self.second = PyroSample(lambda self: dist.Normal(self.first, 1.0))

    def forward(self):
        return self.first + self.second


def parameter():
    return pyro.param("lifted", tensor(5.0)) + standard()


def vector():
    return pyro.sample("x", dist.Normal(tensor([1.0, 2.0]), 1.0).to_event(1)).sum()


# Each with the mean and variance of its Θ.
HANDLED = {
    "condition": (poutine.condition(pair, {"second": tensor(2.0)}), 3.0, 0.5),
    "do": (poutine.do(pair, {"second": tensor(2.0)}), 2.0, 1.0),
    "uncondition": (poutine.uncondition(poutine.condition(pair, {"second": tensor(2.0)})), 0.0, 5.0),
    "substitute": (poutine.substitute(parameter, {"lifted": tensor(2.0)}), 2.0, 1.0),
    "lift": (poutine.lift(parameter, dist.Normal(1.0, 2.0)), 1.0, 5.0),
    "block": (poutine.block(poutine.condition(pair, {"second": tensor(2.0)}), hide=["second"]), 2.0, 1.0),
    "scope": (scope(pair, prefix="inner"), 0.0, 5.0),
    "LocScaleReparam": (poutine.reparam(pair, {"second": reparam.LocScaleReparam(0.0)}), 0.0, 5.0),
    "SplitReparam": (poutine.reparam(vector, {"x": reparam.SplitReparam([1, 1], -1)}), 3.0, 2.0),
    "HaarReparam": (poutine.reparam(vector, {"x": reparam.HaarReparam()}), 3.0, 2.0),
    "PyroModule": (Module(), 0.0, 5.0),
}


@pytest.mark.parametrize("name", HANDLED)
def test_handlers_around_a_prior(name):
    prior, mean, variance = HANDLED[name]
    belief = bm.infer(problem_of(prior), [("look", 1.0)], particles=1024, seed=0)
    assert_moments(belief, (mean + variance) / (1 + variance), variance / (1 + variance))


def two_stage(x, c):
    return pyro.sample("y", dist.Normal(pyro.sample("hidden", dist.Normal(x, 1.0)), 1.0))


@pytest.mark.parametrize(
    ("observe", "mean", "variance"),
    [
        (poutine.reparam(two_stage, {"hidden": reparam.LocScaleReparam(0.0)}), 1.0, 2 / 3),
        (poutine.do(two_stage, {"hidden": tensor(0.0)}), 0.0, 1.0),
        (scaled(1.0)(poutine.mask(noisy, mask=True)), 1.5, 0.5),
    ],
)
def test_handlers_around_a_kernel(observe, mean, variance):
    assert_moments(bm.infer(problem_of(standard, observe), [("look", 3.0)], particles=1024, seed=0), mean, variance)


def test_a_latent_hidden_by_block_is_refused():
    prior = poutine.block(pair, hide=["second"])
    with pytest.raises(bm.ModelError, match="outside its sample sites"):
        bm.infer(problem_of(prior), [("look", 1.0)], method="smc", seed=0)


def test_missing_data_in_the_prior_count_for_nothing():
    def prior():
        x = standard()
        pyro.sample("a", dist.NanMaskedMultivariateNormal(x.expand(2), torch.eye(2)), obs=tensor([3.0, math.nan]))
        pyro.sample("b", dist.Normal(x, 1.0).mask(tensor([False, True])), obs=tensor([math.nan, 3.0]))
        pyro.sample("c", dist.NanMaskedNormal(x, 1.0), obs=tensor([math.nan, 2.0]))
        return x

    assert_moments(bm.infer(problem_of(prior), particles=512, seed=0), 2.0, 1 / 4)


def test_the_line_that_forces_a_loop_is_named_once():
    def link(x):
        return math.tanh(x)

    problem = problem_of(standard, lambda x, c: pyro.sample("y", dist.Bernoulli(0.5 + 0.4 * link(x))))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        program = bm.infer(problem, seed=0).program
        worlds = program.sample(100, 0)
        program.log_likelihood(worlds, "look", bm.History(), program.simulate(worlds, "look", bm.History(), 0)[:1])
    line = link.__code__.co_firstlineno + 1
    assert [(w.category, w.filename, w.lineno) for w in seen] == [(bm.SlowModelWarning, __file__, line)]
    assert f"line {line}" in str(seen[0].message)


@pytest.mark.filterwarnings("error")
def test_a_blank_tensor_filled_in_place_needs_no_loop():
    def observe(x, c):
        logits = torch.zeros(2)
        logits[1] = x
        return pyro.sample("y", dist.Categorical(logits=logits))

    belief = bm.infer(problem_of(standard, observe), [("look", 1)], particles=1024, seed=0)
    chances = (dist.Normal(0.0, 1.0).log_prob(GRID) + GRID.sigmoid().log()).softmax(0)
    assert_moments(belief, chances @ GRID, chances @ GRID**2 - (chances @ GRID) ** 2)
