"""Pyro's NUTS and SVI, kernel tables, and the export to ArviZ."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import bayesmeta as bm
from bayesmeta.inference.tables import tabulate
from models import oil_wildcatter


def prior():
    return {"rates": pyro.sample("rates", dist.Gamma(torch.tensor([2.0, 3.0]), 1.0).to_event(1))}


def observe(theta, computation):
    if computation == "both":
        return {"counts": pyro.sample("counts", dist.Poisson(theta["rates"]).to_event(1))}
    if computation == "wait":
        return pyro.sample("wait", dist.Exponential(theta["rates"][0]))
    if computation == "look":
        return theta["rates"][1]
    return pyro.sample("count", dist.Poisson(theta["rates"][computation]))


problem = bm.Problem(prior, observe, [0, 1, "both", "wait", "look"], decisions=[0, 1], utilities=lambda t: t["rates"])
HISTORY = [(0, 4), (0, 6), (1, 1), ("both", {"counts": [2, 0]})]
MEANS, DEVIATIONS = np.array([14 / 4, 4 / 3]), np.array([14**0.5 / 4, 2 / 3])


@pytest.mark.parametrize(("method", "tolerance"), [("smc", 0.15), ("nuts", 0.25), ("svi", 0.25)])
def test_each_engine_finds_the_conjugate_posterior_and_exports_it(method, tolerance):
    with pyro.get_param_store().scope():
        pyro.param("mean", torch.ones(()))
        belief = bm.infer(problem, HISTORY, method=method, particles=1024, seed=0)
        assert dict(pyro.get_param_store()) == {"mean": 1.0}
    data = belief.to_arviz()
    rates = data.posterior["rates"]
    assert rates.dims == ("chain", "draw", "rates_dim_0") and data.posterior.attrs["method"] == method
    assert (abs(rates.mean(["chain", "draw"]) - MEANS) < tolerance * DEVIATIONS).all()
    np.testing.assert_allclose(rates.std(["chain", "draw"]), DEVIATIONS, rtol=tolerance)
    predicted = data.posterior_predictive["outcome"].sel(outcome_computation="0")
    assert abs(predicted.mean() - MEANS[0]) < 2 * tolerance * DEVIATIONS[0] + 0.2
    assert data.observed_data["outcome_observed"].values.tolist() == [4, 6, 1]
    assert data.observed_data["counts_observed"].values.tolist() == [[2, 0]]


def test_weighted_worlds_are_exported_with_their_means():
    data = bm.infer(oil_wildcatter.problem, [("test", 2)]).to_arviz()
    assert float(data.posterior["well"].mean()) == pytest.approx((0.09 + 2 * 0.1) / 0.24, abs=1e-3)
    belief = bm.infer(problem, HISTORY, method="smc", particles=512, seed=0).update(1, 2)
    population = belief.posterior.population(None, 0)
    assert population.weights.std() > 0
    means = population.weights @ population.worlds.theta["rates"]
    np.testing.assert_allclose(belief.to_arviz().posterior["rates"].mean(["chain", "draw"]), means, rtol=2e-3)


@pytest.mark.parametrize("method", ["nuts", "svi"])
def test_gradient_engines_refuse_discrete_sites(method):
    with pytest.raises(bm.InferenceError, match="discrete sites"):
        bm.infer(oil_wildcatter.problem, [("test", 2)], method=method)


def test_sampling_works_inside_inference_mode():
    with torch.inference_mode():
        belief = bm.infer(problem, HISTORY, method="smc", particles=3, seed=0)
    assert belief.diagnostics["gradients"] and belief.diagnostics["vectorised"]


@pytest.mark.parametrize(("computation", "variance"), [(0, 2 / 2), ("both", 2 / 2 + 3 / 2), ("look", 3.0)])
def test_a_stand_in_table_explains_as_much_as_the_outcome(computation, variance):
    belief = bm.infer(problem, method="smc", seed=0)
    population = belief.posterior.population(None, 0)
    table = tabulate(belief.program, population, computation, belief.history, 0)
    np.testing.assert_allclose(table.probs.sum(1), 1)
    assert not table.exact and table.reveals == (computation == "look")
    joint, rates = population.weights[:, None] * table.probs, population.worlds.theta["rates"]
    explained = ((joint.T @ (rates - rates.mean(0))).square().sum(1) / joint.sum(0)).sum()
    assert explained == pytest.approx(variance, rel=0.12)
    assert table.likelihood(table.outcomes[:3]).amax(1).tolist() == [1, 1, 1]
