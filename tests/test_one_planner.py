"""Every way of asking gives the same policy, through one list of planners, and keeps to a deadline."""

import itertools

import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import coins, normal_arms, unlock
from study_problems import heavy_tailed

import bayesmeta as bm
from bayesmeta.core import seeds
from bayesmeta.core.declined import Declined
from bayesmeta.episodes import HALT
from bayesmeta.inference.batched.state import State
from bayesmeta.planning import dynamic, effort
from bayesmeta.planning.plan import Appraisal, Plan
from bayesmeta.planning.rollouts import RolloutEstimator
from bayesmeta.policies import Dynamic

PARTICLES = {"method": "smc", "particles": 512}
CASES = {
    "exact": (coins(3), bm.Price(0.004, 6), [(0, 1)], {}, {}),
    "summed": (coins(3), bm.Price(0.004, 6), [(0, 1)], {}, {"method": "rollout"}),
    "macro-actions": (unlock(2, 2), bm.Price(0.5, 1), [], {}, {"method": "rollout"}),
    "sampled": (normal_arms(torch.eye(5)), bm.Budget(4), [], {}, {"rollouts": 32}),
    "nearly stopping": (normal_arms(torch.eye(3)), bm.Price(0.3, 4), [], {}, {"rollouts": 32}),
    "quick": (normal_arms(torch.eye(6)), bm.Budget(2), [], {}, {"effort": "quick"}),
    "particles": (heavy_tailed(), bm.Price(0.05, 3), [], PARTICLES, {"rollouts": 32}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("pending", [0, 1])
def test_values_policy_and_study_agree_seed_for_seed(case, pending):
    problem, objective, history, inference, options = CASES[case]
    for seed in range(3):  # like arms are parted by noise alone, so only the very same procedure agrees
        study = bm.Study(problem, objective, Dynamic(**options), history=history, seed=seed, inference=inference)
        started = [study.ask() for _ in range(pending)]
        belief, left = study.belief, objective.with_budget(study.remaining)
        own = seeds.derive(seed, "choice", len(history) + len(started) - started.count(bm.STOP))
        values = bm.dynamic_voc(belief, left, **options, seed=own)
        assert Dynamic(**options)(belief, left, seed=own) == values.best == study.ask()


def test_a_proof_ends_the_wait_for_every_caller():
    prior = lambda: pyro.sample("bits", dist.Bernoulli(torch.full((2,), 0.5)).to_event(1))
    problem = bm.Problem(prior, lambda bits, n: bits[n], range(2), loss=bm.ZeroOne(lambda bits: bits[0]))
    assert Dynamic()(bm.infer(problem, [(0, 1)]).awaiting([1]), bm.Certificate()) is bm.STOP


@pytest.mark.parametrize("level", ["quick", "full"])
def test_a_step_that_unlocks_a_decision_is_run(level):
    arms = heavy_tailed()
    decisions = lambda history: ["none", *sorted(set(history.computations))]
    loss = lambda means, decision: 0.0 if decision == "none" else -means[decision]
    problem = bm.Problem(arms.prior, arms.observe, [0], decisions=decisions, loss=loss)
    for seed in range(6):
        belief = bm.infer(problem, seed=seed, **PARTICLES)
        assert (
            Dynamic(effort=level, rollouts=32 if level == "full" else None)(belief, bm.Price(0.01, 1), seed=seed) == 0
        )


def telling():
    """Only arm 2 is worth a sample, and its result shows whether a second one is."""
    return normal_arms(torch.diag(torch.tensor([0.01, 0.01, 4.0])), cost={0: 1.0, 1: 1.0, 2: 1.25})


@pytest.mark.parametrize("level", ["quick", "full"])
@pytest.mark.parametrize(("price", "best"), [(0.3, 2), (0.9, bm.STOP)])
def test_episodes_begin_as_a_study_does(level, price, best):
    problem, objective, policy = telling(), bm.Price(price, 2), Dynamic(effort=level)
    assert bm.Study(problem, objective, policy, seed=0).ask() == best
    episodes = bm.evaluate(problem, {"d": policy}, objective, episodes=2, seed=0).episodes
    assert (episodes["cost"] == (0 if best is bm.STOP else 1.25)).all()


@pytest.mark.parametrize("problem", [coins(3), normal_arms(torch.eye(3))])
def test_full_effort_plays_the_very_episodes_of_dynamic_voc(problem):
    policies = {
        "policy": Dynamic(effort="full", rollouts=32),
        "values": lambda belief, objective: bm.dynamic_voc(belief, objective, rollouts=32).best,
    }
    episodes = bm.evaluate(problem, policies, bm.Price(0.02, 4), episodes=4, seed=0).episodes
    first, second = (own[["loss", "cost"]].to_numpy() for _, own in episodes.groupby("policy"))
    assert (first == second).all() and first[:, 1].all()


def test_an_evaluation_reports_its_effort():
    policies = {"plain": Dynamic(), "full": Dynamic(effort="full"), "myopic": bm.policies.Myopic()}
    result = bm.evaluate(coins(), policies, bm.Budget(2), episodes=2, seed=0)
    assert result.effort == {"plain": "quick", "full": "full"} and "'plain' played at effort='quick'" in repr(result)
    assert policies["plain"].effort is None
    with pytest.raises(bm.ArgumentError, match="effort must be one of 'full', 'quick'"):
        Dynamic(effort=0.1)


class Idle(Plan):
    def __init__(self, fantasies):
        self.fantasies = fantasies

    def appraisal(self):
        states = self.fantasies.states
        return Appraisal(self.fantasies, torch.full((*states.open.shape, 1), -7.0).double(), 0 * states.ids + HALT)

    def choose(self, state, objective, seed):
        return 0 * state.ids + HALT


def test_a_new_planner_is_one_line_in_the_list(monkeypatch):
    planners = [(lambda *_: Declined("No."), ("auto",)), (lambda fantasies, *_: Idle(fantasies), ("auto",))]
    problem, objective = coins(), bm.Price(0.001, 6)
    study = bm.Study(problem, objective)
    study.ask()
    monkeypatch.setattr(dynamic, "PLANNERS", planners + dynamic.PLANNERS)
    assert bm.dynamic_voc(bm.infer(problem), objective)[0].value == -7
    assert Dynamic()(bm.infer(problem), objective) is bm.Study(problem, objective).ask() is bm.STOP
    assert study.recommend().values[0].value == pytest.approx(-7) and study.ask() is bm.WAIT
    assert not bm.evaluate(problem, {"d": Dynamic()}, objective, episodes=3).episodes["steps"].any()


@pytest.fixture
def clock(monkeypatch):
    """A very slow machine, on which each update of a batch of states takes 10 ms and nothing else takes time."""
    now, advanced = [0.0], State.advanced

    def slowly(*arguments):
        now[0] += 0.01
        return advanced(*arguments)

    monkeypatch.setattr(State, "advanced", slowly)
    monkeypatch.setattr(effort, "monotonic", lambda: now[0])
    return lambda: now[0]


SLOW = {
    "exact": (coins(3), {}),
    "gaussian": (normal_arms(torch.eye(4), noise=3.0), {}),
    "particles": (heavy_tailed(), PARTICLES),
    "histories": (coins(3, cost=lambda arm, history: 1.0), {}),
}


@pytest.mark.parametrize("objective", [bm.Budget(40), bm.Price(1e-3, 40)])
@pytest.mark.parametrize(("case", "pending"), list(itertools.product(SLOW, [0, 1, 8])))
def test_seconds_is_a_deadline(clock, case, pending, objective):
    problem, inference = SLOW[case]
    belief = bm.infer(problem, seed=0, **inference).awaiting([0, 1] * (pending // 2) + [2] * (pending % 2))
    values = bm.dynamic_voc(belief, objective, seconds=0.3, seed=0)
    assert clock() <= 0.3 + 0.05, "after the deadline, only a first step of each batch may still be scored"
    assert len(values) == len(belief.available) and values.best is not bm.STOP


@pytest.mark.parametrize("seconds", [2, 5])
def test_a_slow_machine_spends_a_deadline_on_batches_that_end(monkeypatch, seconds):
    now, spent, advanced, run = [0.0], {True: 0.0, False: 0.0}, State.advanced, RolloutEstimator.run

    def slowly(state, *arguments):
        now[0] += 0.002 + 3e-5 * len(state)
        return advanced(state, *arguments)

    def timed(*arguments):
        started, scores = now[0], run(*arguments)
        spent[scores.complete] += now[0] - started
        return scores

    monkeypatch.setattr(State, "advanced", slowly)
    monkeypatch.setattr(RolloutEstimator, "run", timed)
    monkeypatch.setattr(effort, "monotonic", lambda: now[0])
    belief = bm.infer(normal_arms(torch.eye(8), noise=3.0), seed=0, **PARTICLES)
    bm.dynamic_voc(belief, bm.Budget(12), seconds=seconds, seed=0)
    assert spent[True] > seconds / 2 and spent[False] < seconds / 5


def test_studies_and_episodes_keep_the_deadline(clock):
    problem, policy = normal_arms(torch.eye(3), noise=3.0), Dynamic(seconds=0.1)
    study = bm.Study(problem, bm.Budget(30), policy, seed=0)
    for asks in range(1, 4):
        assert study.ask() in range(3) and clock() <= asks * (0.1 + 0.05)
    started = clock()
    bm.evaluate(problem, {"d": Dynamic(seconds=0.1, rollouts=4096)}, bm.Budget(30), episodes=1, seed=0)
    assert clock() - started <= (20 + 30) * (0.1 + 0.05)  # preparing counts as 20 choices


def test_an_exact_solution_past_the_deadline_is_refused(clock):
    with pytest.raises(bm.LimitError, match="seconds"):
        bm.dynamic_voc(bm.infer(coins(3)), bm.Budget(30), method="exact", seconds=0.05)


def test_without_a_deadline_the_clock_changes_nothing(clock, monkeypatch):
    prior = lambda: pyro.sample("x", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    observe = lambda x, arm: pyro.sample("y", dist.Normal(x[arm], 1.0))
    belief = bm.infer(bm.Problem(prior, observe, range(2), decisions=range(2), utilities=lambda x: x))
    slow = bm.dynamic_voc(belief, bm.Budget(4), rollouts=64, seed=0)
    monkeypatch.undo()
    assert dict(slow) == dict(bm.dynamic_voc(belief, bm.Budget(4), rollouts=64, seed=0))
