"""Bad arguments, models and data get an error that names the cause."""

import math
import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import coins, element, flip, unlock

import bayesmeta as bm


def prior():
    return pyro.sample("rates", dist.Beta(torch.ones(2), 1.0).to_event(1))


def problem(**changes):
    arguments = {"computations": range(2), "decisions": range(2), "utility": element} | changes
    return bm.Problem(arguments.pop("prior", prior), arguments.pop("observe", flip), **arguments)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: problem(cost=0), "above 0"),
        (lambda: problem(cost={0: 1}), "no entry for computation 1"),
        (lambda: problem(computations=lambda history: [0], cost={0: 1, 1: "free"}), "cost of computation 1"),
        (lambda: bm.myopic_voc(bm.infer(problem(cost=lambda c: -c))), "cost of computation 0"),
        (lambda: problem(loss=element), "exactly one"),
        (lambda: problem(computations=[0, 0]), "more than once"),
        (lambda: problem(computations=2), "range"),
        (lambda: problem(decisions=[]), "empty"),
        (lambda: problem(decisions=lambda history: [0]), "need loss"),
        (lambda: problem(observe=lambda theta: 0), "observe"),
        (lambda: problem(computations=range(10**12)), "limit"),
        (lambda: bm.myopic_voc(bm.infer(problem(utility=lambda rates, d: rates))), "one number"),
        (lambda: bm.Budget(-1), "at least 0"),
        (lambda: bm.Budget(math.inf), "finite"),
        (lambda: bm.Price(math.nan), "number"),
        (lambda: bm.Price(0), "above 0"),
        (lambda: bm.infer(problem(), method="magic"), "'auto'"),
        (lambda: bm.infer(problem(), particles=10**12), "limit"),
        (lambda: bm.infer(problem(), seed=-1), "seed"),
        (lambda: bm.infer(problem(), device="abacus"), "device"),
        (lambda: bm.infer(problem(), [0, 1]), "Step 0 must be a"),
        (lambda: bm.infer(problem(), [(0, 1), (5, 1)]), r"Step 1 \(computation 5\).*not available"),
        (lambda: bm.infer(problem(), [(0, [1, 0])]), "wrong form"),
        (lambda: bm.infer(problem(), [(0, "heads")]), "not a number"),
        (lambda: bm.infer(problem(repeat=False), [(0, 1), (0, 1)]), "already run"),
        (lambda: bm.infer(unlock(), [("look", 1)]), "not available"),
        (lambda: bm.infer(unlock()).predict("look", 1), "not available"),
        (lambda: bm.myopic_voc(problem()), "Belief"),
        (lambda: bm.dynamic_voc(bm.infer(problem()), 3), "Budget"),
        (lambda: bm.policies.Dynamic(rollouts=0), "rollouts"),
        (lambda: bm.evaluate(problem(), {"m": bm.policies.Myopic}, bm.Budget(1), episodes=1), r"Myopic\(\)"),
        (lambda: bm.evaluate(problem(), {"m": bm.policies.Myopic()}, bm.Budget(1), episodes=0), "episodes"),
    ],
)
def test_the_error_names_the_cause(call, cause):
    with pytest.raises(bm.BayesmetaError, match=cause):
        call()


@pytest.mark.parametrize("method", ["auto", "smc"])
@pytest.mark.parametrize("outcome", [0.7, 21, -1, math.nan])
def test_an_impossible_count_names_its_step_and_changes_nothing(method, outcome):
    binomial = coins(observe=lambda rates, c: pyro.sample("y", dist.Binomial(20, rates[c])))
    belief = bm.infer(binomial, [(0, 12)], method=method, seed=0)
    with pytest.raises(bm.HistoryError, match="Step 1"):
        belief.update(1, outcome)
    assert belief.history == [(0, 12)] and belief.decision == 0


def test_histories_and_beliefs_are_immutable_values():
    outcome = np.array([1.0, 2.0])
    history = bm.History([(np.int64(1), torch.tensor(2.0)), (["a", 1], outcome)])
    outcome[0] = 9
    assert history == [(1, 2.0), (("a", 1), [1, 2])] and type(history[0][1]) is float
    assert hash(history) == hash(pickle.loads(pickle.dumps(history)))
    with pytest.raises(AttributeError):
        bm.infer(problem()).risk = 0


def test_nothing_to_run_means_stop():
    for belief in (bm.infer(problem(computations=[])), bm.infer(problem(repeat=False), [(0, 1), (1, 0)])):
        objective = bm.Budget(3)
        assert bm.myopic_voc(belief).best is bm.dynamic_voc(belief, objective).best is bm.STOP
        assert bm.solve(belief.problem, objective, belief.history).gain == 0
        policies = {
            "m": bm.policies.Myopic(),
            "d": bm.policies.Dynamic(),
            "r": bm.policies.Dynamic(method="rollout"),
        }
        assert all(policy(belief, objective) is bm.STOP for policy in policies.values())
        result = bm.evaluate(belief.problem, policies, objective, episodes=2, history=belief.history)
        assert not result.episodes["steps"].any()


def late_draw(history):
    return int(pyro.sample("late", dist.Bernoulli(0.5))) if history else 0


@pytest.mark.parametrize(
    "changes",
    [
        {"cost": lambda c, history: 1 + late_draw(history)},
        {"computations": lambda history: [late_draw(history)]},
        {"decisions": lambda history: [late_draw(history)], "utility": None, "loss": element},
        {"certificate": lambda history: late_draw(history) or None},
    ],
)
def test_a_sample_site_is_refused_at_any_history(changes):
    stream = torch.get_rng_state()
    objective = bm.Certificate(3) if "certificate" in changes else bm.Budget(3)
    with pyro.poutine.trace() as caller, pytest.raises(bm.ModelError, match="sample site 'late'"):
        bm.dynamic_voc(bm.infer(problem(**changes), seed=0), objective, seed=0)
    assert not caller.trace.nodes and torch.equal(stream, torch.get_rng_state())
