import math
import random

import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import coins, element, normal_arms, unlock
from study_problems import assays, first, heavy_tailed, trials

import bayesmeta as bm


def mean_of(study, coin):
    return float(study.belief.sample(40_000, seed=0)[:, coin].mean())


def state(study):
    return study.history, study.pending, study.spent, len(study.log), study.belief.risk


@pytest.mark.parametrize("outcome", [0.7, 21, math.nan, "seven", None, [1, 2]])
@pytest.mark.parametrize("method", ["auto", "smc"])
def test_an_impossible_result_names_its_step_and_changes_nothing(outcome, method):
    study = bm.Study(trials(), bm.Budget(5), first, inference={"method": method, "particles": 256}, seed=0)
    study.fail("A")
    study.tell("B", 3)
    study.ask()
    before = state(study)
    with pytest.raises(bm.HistoryError, match=r"Step 2 \(computation 'A'\)"):
        study.tell("A", outcome)
    with pytest.raises(bm.HistoryError, match=r"Step 1 \(computation 'B'\)"):
        study.correct(1, outcome)
    assert state(study) == before


def test_the_last_result_counts():
    study = bm.Study(trials(10), bm.Budget(2))
    study.tell("A", 6)
    study.tell("B", 10)
    assert study.ask() is bm.STOP
    assert study.decision == "B"
    assert mean_of(study, 1) == pytest.approx(11 / 12, abs=0.002)


def test_a_correction_is_charged_once_and_stays_on_record():
    study = bm.Study(trials(), bm.Budget(5))
    study.tell("A", 2)
    study.correct(0, 12)
    assert study.history == [("A", 12)]
    assert study.belief.risk == pytest.approx(bm.infer(trials(), [("A", 12)]).risk)
    assert mean_of(study, 0) == pytest.approx(13 / 22, abs=0.003)
    assert study.spent == 1
    assert [(event.kind, event.outcome) for event in study.log] == [("tell", 2), ("correct", 12)]
    assert study.to_frame().loc[0, "replaced"] == (2,)


def test_a_once_only_computation_is_offered_again_after_it_fails():
    study = bm.Study(trials(repeat=False), bm.Budget(5))
    risk = study.belief.risk
    assert study.ask() == "A"
    assert study.belief.available == ("B",)
    assert "A" not in study.recommend().values
    study.fail("A")
    assert (study.history, study.pending, study.spent) == ([], (), 1)
    assert study.belief.risk == risk
    assert [study.ask() for _ in range(3)] == ["A", "B", bm.WAIT]
    study.tell("A", 4)
    with pytest.raises(bm.HistoryError, match="already run"):
        study.tell("A", 5, step=len(study.steps))


def test_results_may_come_unasked_late_and_out_of_order():
    study = bm.Study(trials(), bm.Budget(10), first, history=[("B", 1)])
    assert [study.ask() for _ in range(3)] == ["A"] * 3
    study.tell("A", 3, step=3)
    study.fail("A", cost=0.25)
    study.tell("B", 9, cost=2)
    study.tell("A", 2)
    assert (study.spent, study.pending) == (4.25, ())
    study.tell("A", 1)
    assert study.spent == 4.25, "a late result replaces the failure, and is not charged again"
    assert [(s.computation, s.outcome) for s in study.steps] == [
        ("B", 1),
        ("A", 1),
        ("A", 2),
        ("A", 3),
        ("B", 9),
    ]
    study.correct(3, 13)
    study.correct(0, 0)
    assert sorted(study.history) == [("A", 1), ("A", 2), ("A", 13), ("B", 0), ("B", 9)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.tell("C", 1), "not available"),
        (lambda s: s.fail("C"), "not available"),
        (lambda s: s.tell("A", 1, step=0), "correct"),
        (lambda s: s.fail("A", step=0), "has a result"),
        (lambda s: s.tell("B", 1, step=1), "is computation 'A'"),
        (lambda s: s.tell("A", 1, step=9), "no step 9"),
        (lambda s: s.correct(1, 1), "pending"),
        (lambda s: s.correct(-1, 1), "step"),
        (lambda s: s.tell("A", 1, cost=-1), "cost"),
        (lambda s: s.fail("A", cost=math.inf), "cost"),
        (lambda s: s.run(3), "compute"),
        (lambda s: bm.Study(s.problem, 5), "objective"),
        (lambda s: bm.Study(s.problem, s.objective, bm.policies.Myopic), "policy"),
        (lambda s: bm.Study(s.problem, s.objective, inference={"draws": 3}), "inference"),
        (lambda s: bm.Study(s.problem, bm.Certificate()), "certif"),
        (lambda s: bm.Study(s.problem, s.objective, lambda b, o: "C").ask(), "'C'"),
    ],
)
def test_misuse_is_named(call, message):
    study = bm.Study(trials(), bm.Budget(5), first)
    study.tell("A", 1)
    study.ask()
    before = state(study)
    with pytest.raises(bm.BayesmetaError, match=message):
        call(study)
    assert state(study) == before


def test_asks_never_exceed_the_budget():
    study = bm.Study(coins(cost=0.1), bm.Budget(1), first)
    assert [study.ask() for _ in range(11)] == [0] * 10 + [bm.WAIT]
    assert (study.spent, study.remaining) == (0, pytest.approx(0, abs=1e-12))
    study.fail(0, cost=0)
    assert study.ask() == 0
    study.tell(0, 1, cost=5)
    assert study.ask() is bm.WAIT
    for coin in study.pending:
        study.tell(coin, 1)
    assert study.ask() is bm.STOP


@pytest.mark.parametrize(
    "policy", [None, bm.policies.Myopic(), bm.policies.Uniform(), bm.policies.Dynamic(method="rollout")]
)
@pytest.mark.parametrize("problem", [coins(), trials(names=(0, 1))])
def test_two_asks_go_to_different_coins(problem, policy):
    study = bm.Study(problem, bm.Budget(2), policy, seed=0)
    assert {study.ask(), study.ask()} == {0, 1}
    assert study.ask() is bm.WAIT


@pytest.mark.parametrize("objective", [bm.Budget(4), bm.Price(0.005, 5)])
def test_values_average_over_the_pending_results(objective):
    problem = coins(3)
    study = bm.Study(problem, objective, first, history=[(1, 1)])
    study.ask(), study.ask()
    left, values = objective.after(2), study.recommend().values
    after = [bm.dynamic_voc(bm.infer(problem, [(1, 1), (0, a), (0, b)]), left) for a, b in [(0, 0), (0, 1), (1, 1)]]
    for coin in range(3):  # a uniform coin shows 0, 1 or 2 heads with equal chances
        assert values[coin].exact
        assert values[coin].value == pytest.approx(sum(own[coin].value for own in after) / 3)


def test_sampled_values_average_over_the_pending_result():
    problem = normal_arms(torch.eye(2))
    study = bm.Study(problem, bm.Budget(2), seed=1)
    running = study.ask()
    # Both results together give the difference of the means a spread of 1, and the first alone √½.
    truth = (1 - math.sqrt(0.5)) / math.sqrt(2 * math.pi)
    advice = study.recommend()
    assert advice.choice == 1 - running
    assert 0 < advice.value.stderr < 0.02
    assert advice.value.value == pytest.approx(truth, abs=4 * advice.value.stderr)


@pytest.mark.parametrize("inference", [None, {"method": "smc", "particles": 512}])
def test_rollouts_spread_pending_work_over_like_arms(inference):
    policy = bm.policies.Dynamic(rollouts=128)
    study = bm.Study(normal_arms(torch.eye(3)), bm.Budget(5), policy, seed=0, inference=inference)
    assert {study.ask() for _ in range(3)} == {0, 1, 2}


@pytest.mark.parametrize("objective", [bm.Price(1), bm.Price(0.01, 0.4), bm.Budget(0.2)])
def test_it_waits_for_a_result_that_unlocks_another(objective):
    study = bm.Study(unlock(), objective)
    assert [study.ask(), study.ask()] == ["unlock", bm.WAIT]
    study.tell("unlock", None)
    assert [study.ask(), study.ask()] == ["look", bm.WAIT]
    study.tell("look", 1)
    assert (study.ask(), study.decision) == (bm.STOP, "take")


def screened():
    """A cheap screen says whether a costly test is needed; "noise" is cheaper still, and useless."""

    def prior():
        return pyro.sample("bits", dist.Bernoulli(torch.tensor([0.3, 0.5, 0.5])).to_event(1))

    def utility(bits, decision):
        return bits[0] * (2 * bits[1] - 1) * (decision == "act")

    names = ["screen", "test", "noise"]
    costs = {"screen": 0.01, "test": 0.1, "noise": 0.001}
    observe = lambda bits, name: bits[names.index(name)]
    return bm.Problem(prior, observe, names, decisions=["pass", "act"], utility=utility, cost=costs)


def test_it_waits_when_the_next_step_turns_on_a_pending_result():
    study = bm.Study(screened(), bm.Price(1))
    assert [study.ask(), study.ask()] == ["screen", bm.WAIT]
    study.tell("screen", 1)
    assert study.ask() == "test"


def test_a_proof_runs_its_needed_steps_side_by_side_and_ends_the_study():
    problem = bm.Problem(
        lambda: pyro.sample("bits", dist.Bernoulli(torch.full((3,), 0.5)).to_event(1)),
        element,
        range(3),
        loss=bm.ZeroOne(lambda bits: (bits[0] + bits[1]) % 2),
    )
    study = bm.Study(problem, bm.Certificate())
    assert [study.ask() for _ in range(3)] == [0, 1, bm.WAIT]
    assert study.run(lambda bit: bit) == 1
    assert study.recommend().proved

    study = bm.Study(problem, bm.Certificate(), lambda belief, objective: 2)
    study.ask(), study.tell(0, 1), study.tell(1, 1)
    assert (study.pending, study.ask()) == ((2,), bm.STOP)


def test_a_result_stands_where_its_step_began_if_the_kernel_reads_the_history():
    problem = bm.Problem(
        lambda: pyro.sample("cards", dist.Bernoulli(torch.full((3,), 0.5)).to_event(1)),
        lambda cards, _, history: cards[min(len(history), 2)],
        ["draw"],
        decisions=range(3),
        utility=element,
    )
    study = bm.Study(problem, bm.Budget(2), first)
    study.ask(), study.ask()
    study.tell("draw", 1, step=1)
    study.tell("draw", 0, step=0)
    assert (study.history, study.decision) == ([("draw", 0), ("draw", 1)], 1)


def test_a_result_is_kept_though_another_has_closed_its_computation():
    coin = coins()
    open_ = lambda history: [1] if 1 in history.computations else [0, 1]
    problem = bm.Problem(coin.prior, coin.observe, open_, decisions=range(2), utility=element)
    study = bm.Study(problem, bm.Budget(4), lambda belief, objective: 0 if belief.pending else 1)
    assert [study.ask(), study.ask()] == [1, 0]
    study.tell(1, 1)
    study.tell(0, 0)
    assert study.history == [(0, 0), (1, 1)]
    with pytest.raises(bm.HistoryError, match="not available"):
        study.tell(0, 0)


def test_a_correction_that_later_steps_rule_out_is_refused():
    study = bm.Study(screened(), bm.Budget(1), history=[("test", 1), ("test", 1)])
    with pytest.raises(bm.HistoryError, match="step 0 conflicts.*Step 1"):
        study.correct(0, 0)


def test_a_users_policy_sees_pending_work_and_may_take_its_own_decision():
    seen = []

    def policy(belief, objective):
        seen.append((belief.pending, objective.budget))
        return "A" if len(belief.history) + len(belief.pending) < 2 else bm.Stop("B")

    study = bm.Study(trials(), bm.Budget(5), policy)
    assert [study.ask() for _ in range(3)] == ["A", "A", bm.WAIT]
    assert seen == [((), 5), (("A",), 4), (("A", "A"), 3)]
    assert study.run(lambda _: 20) == "B" != study.belief.decision


def test_run_follows_the_exact_solution():
    problem, objective, rng = coins(3), bm.Price(0.005, 8), random.Random(0)
    study, solution = bm.Study(problem, objective), bm.solve(problem, objective)
    assert study.run(lambda coin: int(rng.random() < 0.3 + 0.2 * coin)) == study.belief.decision
    best = [solution.voc(study.history[:n]).best for n in range(len(study.history) + 1)]
    assert best == [*study.history.computations, bm.STOP]


@pytest.mark.parametrize(("error", "status"), [(RuntimeError, "failed"), (KeyboardInterrupt, "pending")])
def test_run_keeps_everything_when_compute_raises(error, status):
    study = bm.Study(trials(), bm.Budget(5), first)

    def compute(_):
        if len(study.history) == 2:
            raise error("the job died")
        return 7

    with pytest.raises(error):
        study.run(compute)
    assert [step.status for step in study.steps] == ["done", "done", status]
    study.run(lambda _: 8)
    assert (len(study.history), study.spent, study.pending) == (4 + (status == "pending"), 5, ())


def test_run_keeps_a_refused_outcome_in_the_log():
    study = bm.Study(trials(), bm.Budget(5), first)
    with pytest.raises(bm.HistoryError, match="Step 0"):
        study.run(lambda _: 21)
    assert "Returned 21" in study.log[-1].note
    study.tell("A", 12)
    assert (study.history, study.spent) == ([("A", 12)], 1)


def test_run_saves_a_result_if_the_interrupt_comes_during_inference(monkeypatch):
    study, fitted = bm.Study(trials(), bm.Budget(5), first), bm.Belief.fitted

    def interrupted(belief):
        monkeypatch.setattr(bm.Belief, "fitted", fitted)
        raise KeyboardInterrupt

    def compute(_):
        monkeypatch.setattr(bm.Belief, "fitted", interrupted)
        return 7

    with pytest.raises(KeyboardInterrupt):
        study.run(compute)
    assert study.history == [("A", 7)]


def test_outcomes_with_parts_and_tuple_labels():
    study = bm.Study(assays(), bm.Budget(3), bm.policies.Myopic(), seed=0)
    assert study.run(lambda assay: {"yield": 2.0 * assay[1] - 1, "wells": [assay[1] - 1, 0.0]}) == 1
    assert study.spent == 3


def test_a_study_leaves_the_callers_random_streams_alone():
    before = torch.get_rng_state(), random.getstate()
    study = bm.Study(heavy_tailed(), bm.Budget(2), lambda b, o: random.choice(b.available), seed=0)
    study.tell(study.ask(), 0.5)
    study.recommend()
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
