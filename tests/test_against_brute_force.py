"""The solver, myopic VOC and rollouts on random finite problems, against a plain recursion."""

import math

from brute_force import RandomProblem
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import bayesmeta as bm

seeds = st.integers(0, 10**6)
objectives = st.sampled_from([bm.Budget(3), bm.Price(0.02, budget=3), bm.Price(0.002, budget=2.5)])
few = settings(max_examples=20)


def numbers(values):
    return {computation: estimate.value for computation, estimate in values.items()}


@few
@given(seeds, objectives, st.booleans(), st.booleans())
def test_solve(seed, objective, static, varying):
    truth = RandomProblem(seed, static=static, varying_decisions=varying and not static)
    solution = bm.solve(truth.problem(), objective)
    assert solution.loss == approx(truth.v(objective))
    assert solution.gain == approx(truth.risk(()) - truth.v(objective), abs=1e-12)
    assert numbers(solution.q()) == approx(truth.q(objective))
    _, history = truth.outcomes(1, ())[-1]
    assert numbers(solution.q(history)) == approx(truth.q(objective.after(truth.cost(1)), history))


@few
@given(seeds, st.booleans())
def test_solve_for_a_certificate(seed, static):
    truth, objective = RandomProblem(seed, static=static, provable=True), bm.Certificate(4)
    try:
        solution = bm.solve(truth.problem(), objective)
    except bm.ModelError:
        assert truth.v(objective) == math.inf
    else:
        assert solution.loss == approx(truth.v(objective)) and solution.gain is None
        assert numbers(solution.q()) == approx(truth.q(objective))


@few
@given(seeds, st.booleans())
def test_myopic_voc(seed, varying):
    truth = RandomProblem(seed, varying_decisions=varying)
    expected = {c: truth.risk(()) - sum(p * truth.risk(h) for p, h in truth.outcomes(c, ())) for c in truth.offered(())}
    belief = bm.infer(truth.problem())
    assert numbers(bm.myopic_voc(belief)) == approx(expected, abs=1e-12)
    assert expected[bm.policies.Myopic()(belief, bm.Budget(2))] == approx(max(expected.values()), abs=1e-12)


@few
@given(seeds, st.sampled_from([2, 4]), st.booleans())
def test_rollouts_bracket_the_optimum_and_match_it_at_budget_two(seed, budget, static):
    truth, objective = RandomProblem(seed, static=static), bm.Price(0.005, budget)
    values = bm.dynamic_voc(bm.infer(truth.problem()), objective, method="rollout", seed=seed)
    for computation, q in truth.q(objective).items():
        estimate, optimum = values[computation], truth.risk(()) - q
        slack = 4.5 * estimate.stderr + 1e-9
        assert estimate.value - slack <= optimum <= estimate.upper + 1e-9
        assert budget > 2 or estimate.value + slack >= optimum


@settings(max_examples=6)
@given(seeds, st.booleans())
def test_the_optimal_policy_earns_its_value(seed, varying):
    truth, objective = RandomProblem(seed, varying_decisions=varying), bm.Price(0.02, budget=3)
    problem = truth.problem()
    solution = bm.solve(problem, objective)
    policies = {"optimal": solution.policy, "dynamic": bm.policies.Dynamic(), "stop": lambda *_: bm.STOP}
    summary = bm.evaluate(problem, policies, objective, episodes=400, seed=seed, solution=solution).summary()
    assert abs(summary.loc["optimal", "total"] - truth.v(objective)) < 4.5 * summary.loc["optimal", "stderr"] + 1e-9
    assert summary["gap"].tolist() == approx([0, 0, solution.gain], abs=1e-9)
