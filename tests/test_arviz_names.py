"""No name of a site, part of Θ, outcome or label loses anything on the way to ArviZ."""

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import coins

import bayesmeta as bm

NAMES = [
    *("x", "x_dim_0", "x_dim_1", "x_dim_0_", "draw", "draw_", "chain", "step", "computation", "computation_run"),
    *("source", "outcome", "posterior", "a/b", "a_b", "/", ".", "", "x[0]", "x_computation", "x_observed", "theta_x"),
]


def near(name, centre):
    """A pair of numbers that give away which variable they are."""
    return pyro.sample(name, dist.Normal(centre + torch.zeros(2), 0.01).to_event(1))


def exported(prior, observe=lambda theta, _: near("y", 0), computations=("look",), history=()):
    problem = bm.Problem(prior, observe, computations, decisions=[0], utility=lambda theta, _: 0.0)
    return bm.infer(problem, history, seed=0).to_arviz()


def centres(group):
    """Each variable's original name, by the whole number that it is near."""
    found = {round(float(v.mean())): v.attrs.get("long_name", name) for name, v in group.data_vars.items()}
    assert len(found) == len(group.data_vars)
    return found


def test_sites_of_any_name_are_kept_and_saved(tmp_path):
    data = exported(lambda: {name: near(name, n) for n, name in enumerate(NAMES)})
    assert centres(data.posterior) == dict(enumerate(NAMES))
    assert set(NAMES) - set(data.posterior.data_vars) == {"draw", "chain", "a/b", "/", ".", ""}
    assert all(v.dims[:2] == ("chain", "draw") and v.shape[2:] == (2,) for v in data.posterior.data_vars.values())
    assert len(az.summary(data, kind="stats")) == 2 * len(NAMES)
    data.to_netcdf(tmp_path / "belief.nc")
    assert centres(az.from_netcdf(tmp_path / "belief.nc").posterior) == dict(enumerate(NAMES))


def test_parts_of_theta_that_come_to_one_name_are_all_kept():
    def prior():
        x, _ = near("x", 0), near("theta_x", 1)
        return {"x": x + 2, "a": {"b": x + 3}, "a_b": x + 4, 1: x + 5, "1": x + 6, "draw": x + 7, "k[0]": x + 8}

    names = ["x", "theta_x", "theta_x", "a_b", "a_b", "1", "1", "draw", "k[0]"]
    assert centres(exported(prior).posterior) == dict(enumerate(names))


@pytest.mark.parametrize("ragged", [False, True])
def test_outcomes_of_any_name_are_kept_and_saved(tmp_path, ragged):
    def observe(theta, computation):
        return {name: near(f"y{n}", n) for n, name in enumerate(NAMES) if not ragged or n % 2 == computation}

    history = [(c, observe(None, c)) for c in (0, 1, 0)]
    data = exported(lambda: near("mean", 0), observe, [0, 1], history)
    assert centres(data.posterior_predictive) == dict(enumerate(NAMES))
    observed = centres(data.observed_data)
    assert all(observed[n].startswith(f"{name}_observed") for n, name in enumerate(NAMES))
    for group, axis, labels in [(data.posterior_predictive, 2, [[0], [1]]), (data.observed_data, 0, [[0, 2], [1]])]:
        for values in group.data_vars.values():
            expected = labels[round(float(values.mean())) % 2] if ragged else sorted(sum(labels, []))
            assert values[values.dims[axis]].values.tolist() == expected
    assert data.constant_data["computation_run"].values.tolist() == [0, 1, 0]
    assert data.sample_stats["source"].dims == ("chain", "draw")
    data.to_netcdf(tmp_path / "belief.nc")


def test_labels_that_print_alike_stay_apart():
    observe = lambda theta, c: near("y", 5 * (c == 1))
    data = exported(lambda: near("x", 0), observe, [1, "1"], [("1", [0.0, 0.0]), (1, [5.0, 5.0])])
    means = data.posterior_predictive["outcome"].sel(computation=data.constant_data["computation_run"].values)
    np.testing.assert_allclose(means.mean(["chain", "draw"]), data.observed_data["outcome_observed"], atol=0.01)
    result = bm.evaluate(coins(), {1: lambda *_: 0, "1": lambda *_: bm.STOP}, bm.Budget(1), episodes=2, seed=0)
    assert result.to_arviz().posterior["steps"].sel(policy=["1", "'1'"]).values.tolist() == [[[1, 0], [1, 0]]]
