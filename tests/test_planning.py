"""Dynamic VOC finds the value that myopic VOC misses, and its bounds and errors hold."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import coins, element, normal_arms, unlock, within_error
from pytest import approx

import bayesmeta as bm
from bayesmeta.conjugate.counts import Counts
from models import gaussian_process


def bits(count, relevant, noise=None):
    """Guess the parity of the `relevant` bits. With `noise`, a reading is Normal around its bit."""
    prior = lambda: pyro.sample("bits", dist.Bernoulli(torch.full((count,), 0.5)).to_event(1))
    observe = lambda b, c: b[c] if noise is None else pyro.sample("y", dist.Normal(b[c], noise))
    return bm.Problem(prior, observe, range(count), loss=bm.ZeroOne(lambda b: b[relevant].sum() % 2))


@pytest.mark.parametrize("noise", [None, 0.05])
def test_a_parity_needs_three_computations_together(noise):
    belief, objective = bm.infer(bits(9, [2, 5, 7], noise)), bm.Price(0.05, budget=4)
    values = bm.dynamic_voc(belief, objective, method="rollout", seed=0)
    assert values.best in (2, 5, 7) and values[values.best].value == approx(0.35, abs=0.01)
    policies = {"dynamic": bm.policies.Dynamic(method="rollout")}
    episodes = bm.evaluate(belief.problem, policies, objective, episodes=6, seed=0).episodes
    assert (episodes["loss"] == 0).all() and (episodes["steps"] == 3).all()


def test_value_behind_several_unlocking_steps():
    belief = bm.infer(unlock(steps=5, distractors=4))
    values = bm.dynamic_voc(belief, bm.Price(0.5, budget=1), method="rollout", seed=0)
    assert values.best == "unlock" and within_error(values["unlock"], 0.5 - 6 * 0.05)


def test_value_behind_persistence_with_a_continuous_prize():
    offered = lambda history: ["wait", "rest", "dig"] + ["look"] * (history.computations.count("dig") >= 4)
    observe = lambda prize, c: pyro.sample("y", dist.Normal(prize, 1.0)) if c == "look" else None
    prior = lambda: pyro.sample("prize", dist.Normal(0.0, 1.0))
    problem = bm.Problem(prior, observe, offered, decisions=[0, 1], utility=lambda prize, take: take * prize)
    objective = bm.Price(0.01, budget=5)
    values = bm.dynamic_voc(bm.infer(problem), objective, seed=0)
    assert values.best == "dig" and within_error(values["dig"], 1 / math.sqrt(4 * math.pi) - 0.05)
    assert (
        bm.evaluate(problem, {"d": bm.policies.Dynamic()}, objective, episodes=4, seed=0).episodes["steps"] == 5
    ).all()


def test_value_that_needs_many_repeats():
    prior = lambda: pyro.sample("effect", dist.Normal(-1.0, 1.0))
    observe = lambda effect, _: pyro.sample("y", dist.Normal(effect, 5.0))
    problem = bm.Problem(prior, observe, ["trial"], decisions=[0, 1], utility=lambda effect, adopt: adopt * effect)
    belief, objective = bm.infer(problem), bm.Price(2e-4)
    assert bm.myopic_voc(belief, objective).best is bm.STOP
    estimate = bm.dynamic_voc(belief, objective, seed=0)["trial"]
    sd = math.sqrt(80 / 105)  # of the posterior mean after a fixed 80 trials
    fixed = sd * math.exp(-0.5 / sd**2) / math.sqrt(2 * math.pi) - math.erfc(1 / sd / math.sqrt(2)) / 2 - 80 * 2e-4
    assert fixed - 4.5 * estimate.stderr < estimate.value <= estimate.upper < belief.risk - 2e-4


def test_two_steps_of_the_gaussian_process():
    values = bm.dynamic_voc(bm.infer(gaussian_process.make_problem(41)), bm.Budget(2), seed=0)
    assert abs(values[values.best].value - 0.2659) < 4.5 * values[values.best].stderr + 0.001


def test_particle_rollouts_do_not_flatter():
    problem, objective = bm.problems.bernoulli_arms(3), bm.Price(0.005, budget=8)
    optimum = bm.solve(problem, objective).gain
    estimates = [
        bm.dynamic_voc(bm.infer(problem, method="smc", seed=seed), objective, rollouts=256, seed=seed)
        for seed in range(6)
    ]
    best = [values[values.best] for values in estimates]
    pooled = math.hypot(*(estimate.stderr for estimate in best)) / len(best)
    assert 0.85 * optimum - 4.5 * pooled < np.mean([estimate.value for estimate in best]) < optimum + 4.5 * pooled
    assert all(estimate.upper >= optimum for estimate in best)


def test_summed_rollouts_are_near_optimal_on_arms():
    problem, objective = bm.problems.bernoulli_arms(3), bm.Price(0.001, budget=15)
    policies = {"rollout": bm.policies.Dynamic(method="rollout"), "myopic": bm.policies.Myopic()}
    solution = bm.solve(problem, objective)
    gaps = bm.evaluate(problem, policies, objective, episodes=64, seed=0, solution=solution).summary()["gap"]
    assert 0 <= gaps["rollout"] < 0.001 and gaps["myopic"] > 0.05


def test_merging_arms_changes_no_value():
    def problem(observe):
        prior = lambda: pyro.sample("p", dist.Beta(torch.tensor([1.0, 2, 1.5]), torch.tensor([1.0, 1, 1])).to_event(1))
        utility = lambda p, d: p[d] + (0.0, 0.0, 0.05)[d]
        return bm.Problem(prior, observe, range(3), decisions=range(3), utility=utility, cost={0: 1, 1: 1, 2: 2})

    draw = lambda p, c: pyro.sample("y", dist.Binomial(1 + c, p[c]))
    merged, unmerged = problem(draw), problem(lambda p, c, history: draw(p, c))
    first, second = (bm.solve(p, bm.Price(0.003, 4)).voc([(1, 0)]) for p in (merged, unmerged))
    assert [e.value for e in first.values()] == approx([e.value for e in second.values()])


def test_without_a_budget_the_horizon_is_proved():
    endless, capped = (bm.solve(coins(), bm.Price(0.02, budget)) for budget in (math.inf, 60))
    assert endless.gain == approx(capped.gain) and endless.slack == 0 and endless.voc()[0].exact


def test_too_large_a_problem_points_to_rollouts():
    for problem, objective in ((coins(25), bm.Budget(200)), (normal_arms(torch.eye(2)), bm.Budget(3))):
        with pytest.raises(bm.LimitError, match="rollout"):
            bm.solve(problem, objective)


def test_a_solution_checks_the_transcript():
    solution = bm.solve(coins(), bm.Budget(3), [(0, 1)])
    with pytest.raises(bm.ArgumentError, match="whole transcript"):
        solution.q([(1, 1)])
    with pytest.raises(bm.HistoryError, match="Step 1"):
        solution.q([(0, 1), (1, 2)])
    assert solution.voc([(0, 1)] * 4).best is bm.STOP


def guess_a_number(count, observe=lambda number, c: number <= c):
    prior = lambda: pyro.sample("number", dist.Categorical(torch.ones(count)))
    return bm.Problem(prior, observe, range(count - 1), loss=bm.ZeroOne(lambda number: number))


@pytest.mark.parametrize("method", ["exact", "rollout"])
def test_a_certificate_is_binary_search(method):
    problem = guess_a_number(16)
    values = bm.dynamic_voc(bm.infer(problem), bm.Certificate(), method=method, seed=0)
    assert values.best == 7 and values[7].value == 0 and values[0].value < 0
    result = bm.evaluate(problem, {"d": bm.policies.Dynamic(method=method)}, bm.Certificate(), episodes=20, seed=0)
    assert (result.episodes["total"] == 4).all() and result.episodes["certified"].all()


def test_a_certificate_may_wait_on_an_erasure():
    erasing = lambda number, _: pyro.sample("y", dist.Categorical(torch.tensor([[0.5, 0, 0.5], [0, 0.5, 0.5]])[number]))
    assert bm.solve(guess_a_number(2, erasing), bm.Certificate()).loss == approx(2)


def test_what_cannot_be_certified_is_refused():
    noisy = guess_a_number(2, lambda number, _: pyro.sample("y", dist.Bernoulli(0.2 + 0.6 * number)))
    for problem, inference in ((noisy, {}), (coins(), {}), (guess_a_number(3), {"method": "smc"})):
        with pytest.raises(bm.ModelError, match="certif"):
            bm.evaluate(problem, {"d": bm.policies.Dynamic()}, bm.Certificate(), episodes=2, inference=inference)
    with pytest.raises(bm.ArgumentError, match="Certificate"):
        bm.myopic_voc(bm.infer(noisy), bm.Certificate())


def test_independent_rewards_certify_by_their_bounds():
    solution = bm.solve(bm.problems.mouselab([2], [(-1, 1)]), bm.Certificate())
    assert solution.loss == approx(1)  # +1 can't be beaten, and -1 can't beat the other


@pytest.mark.parametrize("method", ["auto", "smc"])
def test_pure_noise_is_never_bought(method):
    prior = lambda: pyro.sample("means", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    observe = lambda *_: pyro.sample("y", dist.Normal(0.0, 1.0))
    costs = {"dear": 100, "cheap": 1}
    problem = bm.Problem(prior, observe, costs, decisions=range(2), utility=element, cost=costs)
    policies = (bm.policies.Myopic(), bm.policies.Dynamic(rollouts=32))
    for seed in range(50 if method == "auto" else 4):
        belief = bm.infer(problem, method=method, seed=seed)
        for policy in policies[: 1 + (seed < 3)]:
            assert policy(belief, bm.Price(1e-6), seed=seed) is bm.STOP
            assert policy(belief, bm.Budget(101), seed=seed) == "cheap"
        assert bm.myopic_voc(belief, bm.Budget(101), seed=seed).best == "cheap"


def test_a_seed_repeats_and_errors_are_calibrated():
    belief, objective = bm.infer(normal_arms(0.5 * torch.eye(3) + 0.5), [(0, 0.8)]), bm.Budget(2)
    runs = [bm.dynamic_voc(belief, objective, rollouts=128, seed=seed)[1] for seed in range(40)]
    assert runs[0] == bm.dynamic_voc(belief, objective, rollouts=128, seed=0)[1]
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    mean, variance, cross = 0.2, 1 - 0.125, np.array([0.25, 0.875, 0.375])
    after = [(belief.update(1, mean + z * math.sqrt(variance + 1)), z) for z in nodes]
    means = [(np.array([0.4, 0.2, 0.2]) + cross * z / math.sqrt(variance + 1)).max() for _, z in after]
    best = [max(e.value for e in bm.myopic_voc(b).values()) + m for (b, _), m in zip(after, means, strict=True)]
    truth = weights @ best / weights.sum() - 0.4
    assert sum(abs(run.value - truth) < 2 * run.stderr + 5e-4 for run in runs) >= 32


def test_continuous_reveals_on_particles():
    problem = coins(3, observe=element)
    values = bm.dynamic_voc(bm.infer(problem, seed=0), bm.Price(0.001), rollouts=256, seed=0)
    best, perfect = values[values.best], 3 / 4 - 1 / 2
    assert 0.9 * perfect - 4.5 * best.stderr < best.value < perfect + 4.5 * best.stderr
    episodes = bm.evaluate(problem, {"m": bm.policies.Myopic()}, bm.Budget(3), episodes=3, seed=0).episodes
    assert (episodes["loss"] < 0.15).all()


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_effort_allows_for_sums_over_wide_counts(family, monkeypatch):
    if family == "poisson":
        law, kernel = dist.Gamma(torch.tensor([6.0, 4.0, 3.0]), 0.2), lambda rate: dist.Poisson(7 * rate)
    else:
        law, kernel = dist.Beta(torch.full((3,), 2.0), 40.0), lambda rate: dist.Binomial(5000, rate)
    prior = lambda: pyro.sample("rates", law.to_event(1))
    observe = lambda rates, arm: pyro.sample("sales", kernel(rates[arm]))
    belief = bm.infer(bm.Problem(prior, observe, range(3), decisions=range(3), utility=element))
    rule, summed = Counts.rule, []

    def counted(*arguments):
        counts, probs = rule(*arguments)
        summed.append(counts.numel())
        assert sum(summed) < 2e8, "several seconds of work, where one was allowed"
        return counts, probs

    monkeypatch.setattr(Counts, "rule", counted)
    values = bm.dynamic_voc(belief, bm.Budget(8), method="rollout", seed=0)
    best, myopic = values[values.best], max(map(float, bm.myopic_voc(belief).values()))
    assert summed and myopic < best.value < bm.evpi(belief).value + 4.5 * best.stderr


def heavy_tailed(**stakes):
    prior = lambda: pyro.sample("means", dist.Laplace(torch.zeros(2), 1.0).to_event(1))
    return bm.Problem(prior, lambda means, c: pyro.sample("y", dist.Normal(means[c], 1.0)), range(2), **stakes)


def test_a_decision_with_a_huge_penalty_changes_no_value_on_particles():
    def value(decisions):
        problem = heavy_tailed(decisions=decisions, loss=lambda means, d: 1e9 if d == "reckless" else -means[d])
        return bm.dynamic_voc(bm.infer(problem, seed=0), bm.Budget(2), rollouts=2048, seed=0)[0]

    plain, penalised = value([0, 1]), value([0, 1, "reckless"])
    assert penalised.stderr < 0.05
    assert penalised.value == approx(plain.value, abs=4 * math.hypot(plain.stderr, penalised.stderr))


def test_huge_losses_keep_their_differences_when_decisions_depend_on_the_history():
    def found(offset):
        problem = heavy_tailed(decisions=lambda history: [0, 1], loss=lambda means, d: offset - means[d])
        belief = bm.infer(problem, [(1, 1.0)], seed=0)
        return belief.decision, bm.dynamic_voc(belief, bm.Budget(2), rollouts=32, seed=0)[0].value

    assert found(1e9) == approx(found(0.0), abs=1e-3)


def test_effort_counts_the_histories_that_changing_decisions_need():
    asked = []

    def decisions(history):
        asked.append(history)
        return ["none", *sorted(set(history.computations))]

    problem = heavy_tailed(decisions=decisions, loss=lambda means, d: 0.0 if d == "none" else -means[d])
    bm.dynamic_voc(bm.infer(problem, seed=0), bm.Price(0.01, budget=3), seconds=0.4, seed=0)
    assert len(asked) < 4_000  # each history takes about 0.1 ms


def test_a_tree_of_histories_is_refused_long_before_the_limit():
    asked = set()

    def cost(arm, history):
        asked.add(history)
        return 1

    with pytest.raises(bm.LimitError, match="too large"):
        bm.solve(coins(cost=cost), bm.Budget(40))
    assert len(asked) < 100_000


def test_a_tree_of_histories_that_ends_early_is_solved():
    menu = lambda history: [0, 1] if len(history) < 7 else []
    free = coins()
    limited = bm.Problem(free.prior, free.observe, menu, decisions=range(2), utility=element)
    found = bm.dynamic_voc(bm.infer(limited), bm.Budget(40))[0]
    assert found.exact and found.value == approx(bm.solve(free, bm.Budget(7)).gain)


@pytest.mark.parametrize("method", ["auto", "rollout"])
def test_a_budget_too_small_for_a_sure_proof_is_still_spent_well(method):
    prior = lambda: pyro.sample("box", dist.Categorical(torch.tensor([0.05, 0.05, 0.9])))
    problem = bm.Problem(prior, lambda box, c: box == c, range(3), loss=bm.ZeroOne(lambda box: box))
    objective, policy = bm.Certificate(budget=1), bm.policies.Dynamic(method=method)
    assert bm.dynamic_voc(bm.infer(problem), objective, method=method, seed=0).best == 2
    certified = bm.evaluate(problem, {"dynamic": policy}, objective, episodes=100, seed=0).episodes.certified
    assert certified.mean() == approx(0.9, abs=4 * math.sqrt(0.9 * 0.1 / 100))


def test_one_sided_tests_of_independent_bits_certify_only_if_both_values_can_show():
    def problem(observe):
        prior = lambda: pyro.sample("bits", dist.Bernoulli(torch.full((2,), 0.4)).to_event(1))
        return bm.Problem(prior, observe, range(2), decisions=range(2), utility=element)

    with pytest.raises(bm.ModelError, match="can't be certified"):
        bm.solve(problem(lambda bits, c: pyro.sample("y", dist.Bernoulli(bits[c] / 2))), bm.Certificate())
    erasing = torch.tensor([[0.5, 0.0, 0.5], [0.0, 0.5, 0.5]])
    erased = problem(lambda bits, c: pyro.sample("y", dist.Categorical(erasing[bits[c].long()])))
    assert bm.solve(erased, bm.Certificate()).loss == approx(2.0, abs=1e-6)  # either bit settles it, in two tries


def test_a_reused_solution_meets_a_kernel_that_is_not_conjugate():
    def tiring(rates, arm, history):
        return pyro.sample("y", dist.Bernoulli(rates[arm] ** 2 if len(history) > 1 else rates[arm]))

    problem, policy = coins(observe=tiring), bm.policies.Dynamic(rollouts=32)
    assert policy(bm.infer(problem), bm.Budget(1)) == 0
    assert policy(bm.infer(problem, [(0, 1)]), bm.Budget(3), seed=0) in (0, 1)
    with pytest.raises(bm.LimitError, match="rollout"):
        bm.solve(problem, bm.Budget(1)).q([(0, 1), (0, 1)])


def test_a_pending_computation_that_runs_once_is_not_chosen():
    belief = bm.infer(coins(repeat=False)).awaiting([0])
    policies = (bm.policies.Myopic(), bm.policies.Dynamic(), bm.solve(belief.problem, bm.Budget(2)).policy)
    assert [policy(belief, bm.Budget(1)) for policy in policies] == [1, 1, 1]
