"""A family from outside the package works with only the required methods, and draws may be rearranged."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import within_error
from pytest import approx
from scipy import stats

import bayesmeta as bm
from bayesmeta.conjugate import FAMILIES, ConjugateFamily


class Coin(ConjugateFamily):
    """Beta and Bernoulli again, so that the built-in family is the truth."""

    name, priors, likelihoods = "coin", (dist.Beta,), (dist.Bernoulli,)
    prior = lambda self, site: np.hstack([site["concentration1"], site["concentration0"]])
    read = lambda self, draw: (1.0,) if draw.linear("probs") == (0, 1) else None
    allows = lambda self, terms, outcome: (outcome == 0) | (outcome == 1)
    updated = lambda self, state, terms, outcome: state + torch.stack([outcome, 1 - outcome], -1)
    draw = lambda self, state, terms, uniform: (uniform > 1 - self.features(state)[..., 0]).double()
    features = lambda self, state: state[..., :1] / state.sum(-1, keepdim=True)
    shapes = lambda self, state: state
    world = lambda self, state, variates: variates.softmax(-1)[..., :1]

    def spread(self, state, scores):
        return self.features(state) * (1 - self.features(state)) / (state.sum(-1, True) + 1) * scores[..., 0, :] ** 2


class ListedCoin(Coin):
    outcome_count = lambda self, terms: 2

    def outcomes(self, state, terms):
        probs = (state / state.sum(-1, keepdim=True)).flip(-1)
        return state.new_tensor([0, 1]).expand_as(probs), probs


def coins(observe=lambda rates, arm: pyro.sample("y", dist.Bernoulli(rates[arm]))):
    prior = lambda: pyro.sample("rates", dist.Beta(torch.tensor([1.0, 2.3, 1.5]), 2.0).to_event(1))
    return bm.Problem(prior, observe, range(3), decisions=range(3), utilities=lambda rates: rates)


@pytest.mark.parametrize("family", [Coin(), ListedCoin()], ids=["bare", "listed"])
def test_the_required_methods_are_enough(family, monkeypatch):
    history, listed = [(0, 1), (0, 1), (1, 0)], isinstance(family, ListedCoin)
    truth = bm.infer(coins(), history)
    monkeypatch.setitem(FAMILIES, family.name, family)
    belief = bm.infer(coins(), history, seed=0)
    assert belief.diagnostics["blocks"] == {"coin": 3}
    value, nats = bm.myopic_voc(belief, seed=0)[2], bm.information_gain(belief, seed=0)[2]
    assert value.exact == listed and not nats.exact
    assert value.value == approx(bm.myopic_voc(truth)[2].value, abs=5 * value.stderr + 1e-12)
    assert within_error(nats, bm.information_gain(truth)[2].value) and within_error(bm.evpi(belief), truth.risk)
    planned, best = (bm.dynamic_voc(own, bm.Budget(3), seed=0)[2] for own in (belief, truth))
    assert planned.exact == listed
    assert planned.value == approx(best.value, abs=1e-12 if listed else 0.1 * best.value)
    with pytest.raises(bm.HistoryError):
        belief.update(0, 2)


def flips(rates, arm):
    return [pyro.sample(f"y{n}", dist.Bernoulli(rates[(arm + n) % 3])) for n in range(3)]


def test_rearranged_draws_keep_their_own_blocks():
    belief = bm.infer(coins(lambda rates, arm: torch.stack(flips(rates, arm))[[2, 0]].long()), [(0, [1, 0])])
    draws = belief.sample(5_000, seed=0)
    assert belief.method == "exact"
    for column, shapes in zip(draws.T, [(1, 3), (2.3, 2), (2.5, 2)], strict=True):
        assert stats.kstest(column, stats.beta(*shapes).cdf).pvalue > 1e-4


@pytest.mark.parametrize("change", [lambda y: y[[0, 0]], lambda y: 1 - y, lambda y: y.sort().values, torch.sum])
def test_draws_that_are_changed_have_no_closed_form(change):
    with pytest.raises(bm.InferenceError, match="No exact method applies"):
        bm.infer(coins(lambda rates, arm: change(torch.stack(flips(rates, arm)))), method="exact")
