"""Evaluation: common random numbers, users' policies, wrong models, executors and interrupts."""

import math
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import coins, normal_arms, unlock
from pandas.testing import assert_frame_equal
from pytest import approx

import bayesmeta as bm

Myopic, Dynamic = bm.policies.Myopic, bm.policies.Dynamic


def stop(belief, objective):
    return bm.STOP


def near(summary, policy, truth):
    return abs(summary.loc[policy, "total"] - truth) < 4.5 * summary.loc[policy, "stderr"]


@pytest.mark.parametrize("inference", [None, {"method": "smc"}])
def test_totals_match_closed_forms(inference):
    policies = {"stop": stop, "one": Myopic()}
    result = bm.evaluate(coins(), policies, bm.Price(0.01, 1), episodes=3_000, seed=0, inference=inference)
    assert near(result.summary(), "stop", 1 / 6) and near(result.summary(), "one", 1 / 12 + 0.01)
    difference = result.compare("one", "stop")
    assert abs(difference.value + 1 / 12 - 0.01) < 4.5 * difference.stderr
    assert list(result.episodes) == ["policy", "episode", "loss", "cost", "total", "steps", "certified"]
    assert result.plot().get_xlabel() and result.to_arviz().posterior["total"].shape == (1, 3_000, 2)


def test_worlds_come_from_the_posterior_at_the_history():
    history = [(0, 1), (0, 1), (1, 0)]
    summary = bm.evaluate(coins(), {"stop": stop}, bm.Budget(0), episodes=3_000, history=history, seed=0).summary()
    assert near(summary, "stop", bm.infer(coins(), history).risk)


@pytest.mark.parametrize("reads_history", [False, True])
def test_the_kth_run_of_a_computation_is_common_to_all_policies(reads_history):
    draw = lambda means, arm: pyro.sample("y", dist.Normal(means[arm], 1.0))
    problem = normal_arms(torch.eye(2), observe=(lambda m, c, history: draw(m, c)) if reads_history else draw)
    seen = {}

    def follow(order):
        def policy(belief, objective):
            if objective.budget:
                return order[len(belief.history)]
            seen.setdefault(order, []).append([belief.history.outcomes(arm) for arm in (0, 1)])
            return bm.STOP

        return policy

    result = bm.evaluate(problem, {o: follow(o) for o in [(0, 0, 1), (1, 0, 0)]}, bm.Budget(3), episodes=9, seed=0)
    assert seen[0, 0, 1] == seen[1, 0, 0] and len({str(episode) for episode in seen[0, 0, 1]}) == 9
    assert result.compare((0, 0, 1), (1, 0, 0)) == bm.Estimate(0, 0)


def test_a_batched_policy_plays_as_it_does_when_called():
    problem = normal_arms(0.5 * torch.eye(4) + 0.5)
    policies = {"batched": Myopic(), "called": lambda b, o: bm.myopic_voc(b, o).best}
    assert bm.evaluate(problem, policies, bm.Price(0.02, 5), episodes=30, seed=0).compare(*policies).value == 0


def test_randomised_policies_and_own_decisions():
    policies = {
        "mixed": lambda b, o: {0: 0.25, bm.Stop(1): 0.75},
        "own": lambda b, o: random.choice(b.available),
    }
    state = random.getstate(), torch.get_rng_state()
    first, second = (bm.evaluate(coins(), policies, bm.Budget(1), episodes=1_000, seed=1) for _ in range(2))
    assert_frame_equal(first.episodes, second.episodes)
    assert first.summary().loc["mixed", "steps"] == approx(0.25, abs=4.5 * math.sqrt(0.25 * 0.75 / 1_000))
    assert state[0] == random.getstate() and state[1].equal(torch.get_rng_state())


def test_unavailable_kernels_are_never_run():
    policies = {"dynamic": Dynamic(), "rollout": Dynamic(method="rollout"), "myopic": Myopic()}
    summary = bm.evaluate(unlock(2), policies, bm.Price(1), episodes=40, seed=0).summary()
    assert summary["total"].tolist()[:2] == approx([0.3, 0.3]) and summary.loc["myopic", "steps"] == 0


def test_a_wrong_model_is_scored_in_the_true_world():
    lying = coins(observe=lambda rates, c: pyro.sample("flip", dist.Bernoulli(1 - rates[c])))
    summary = bm.evaluate(coins(), {"one": Myopic()}, bm.Budget(1), episodes=3_000, seed=0, world=lying).summary()
    assert near(summary, "one", 1 / 6 + 1 / 12)
    wider = coins(observe=lambda rates, c: pyro.sample("flip", dist.Binomial(3, rates[c])))
    with pytest.raises(bm.HistoryError, match="impossible"):
        bm.evaluate(coins(), {"one": Myopic()}, bm.Budget(1), episodes=50, seed=0, world=wider)


def test_particles_are_renewed_when_they_run_out():
    problem = normal_arms(torch.eye(4), noise=0.01)
    policies = {"sweep": lambda belief, _: len(belief.history) % 4}
    episodes = bm.evaluate(problem, policies, bm.Budget(4), episodes=3, seed=0, inference={"method": "smc"}).episodes
    assert (episodes["loss"] < 6 * 0.01 * math.sqrt(2)).all()


def test_log_loss_is_scored_by_the_reported_probabilities():
    problem = bm.Problem(
        lambda: pyro.sample("bit", dist.Bernoulli(0.5)),
        lambda bit, _: pyro.sample("y", dist.Bernoulli(0.25 + bit / 2)),
        ["look"],
        loss=bm.LogLoss(lambda bit: bit),
    )
    summary = bm.evaluate(problem, {"d": Dynamic()}, bm.Budget(1), episodes=2_000, seed=0).summary()
    assert near(summary, "d", -0.25 * math.log(0.25) - 0.75 * math.log(0.75))


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (7, "not available"),
        (None, "not available"),
        (1, "costs more"),
        ({0: 0.5}, "sum to 1"),
        (bm.Stop(9), "decisions"),
    ],
)
def test_an_unplayable_answer_is_named(answer, cause):
    with pytest.raises(bm.PolicyError, match=cause):
        bm.evaluate(coins(cost={0: 1, 1: 5}), {"bad": lambda *_: answer}, bm.Budget(2), episodes=1)


def test_a_policy_that_never_stops_meets_the_limit():
    with pytest.raises(bm.LimitError, match="50 steps"):
        bm.evaluate(coins(), {"endless": lambda *_: 0}, bm.Price(0.1), episodes=5, max_steps=50)


def test_no_early_stop_under_a_certificate():
    with pytest.raises(bm.PolicyError, match="Certificate"):
        bm.evaluate(bm.problems.bernoulli_tree(1), {"stop": stop}, bm.Certificate(), episodes=1)


def test_an_interrupt_keeps_the_finished_episodes():
    calls = iter(range(60))

    def policy(belief, objective):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return 0

    with pytest.warns(UserWarning, match="Interrupted"):
        partial = bm.evaluate(coins(), {"p": policy}, bm.Budget(2), episodes=100, seed=0)
    whole = bm.evaluate(coins(), {"p": lambda *_: 0}, bm.Budget(2), episodes=100, seed=0)
    assert not partial.complete and 0 < len(partial.episodes) < 100
    assert_frame_equal(partial.episodes, whole.episodes[: len(partial.episodes)])


def spread_out(executor, extra=stop):
    noise = 0.7  # a closure, as in a notebook, which the standard pickler can't send
    prior = lambda: pyro.sample("means", dist.Normal(torch.zeros(3), 1.0).to_event(1))
    observe = lambda means, arm: pyro.sample("y", dist.Normal(means[arm], noise))
    problem = bm.Problem(prior, observe, range(3), decisions=range(3), utility=lambda means, arm: means[arm])
    policies = {"dynamic": Dynamic(rollouts=32), "coin": lambda b, o: {0: 0.5, 1: 0.5}, "extra": extra}
    return bm.evaluate(problem, policies, bm.Budget(3), episodes=70, seed=3, executor=executor).episodes


@pytest.fixture(scope="module")
def local_episodes():
    return spread_out(None, lambda *_: bm.STOP)


@pytest.mark.parametrize(
    "pool",
    [lambda: ThreadPoolExecutor(3), lambda: ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))],
)
def test_standard_executors_give_the_same_episodes(pool, local_episodes):
    with pool() as executor:
        assert_frame_equal(spread_out(executor, lambda *_: bm.STOP), local_episodes)


def test_a_dask_cluster_survives_a_killed_worker(local_episodes, tmp_path):
    distributed = pytest.importorskip("distributed")
    marker = tmp_path / "killed"

    def fatal_once(belief, objective):
        if not marker.exists():
            marker.touch()
            os._exit(1)
        return bm.STOP

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        assert_frame_equal(spread_out(client.get_executor(pure=False), fatal_once), local_episodes)
    assert marker.exists()


def test_a_world_must_score_the_same_kind_of_decision():
    choosing = coins()
    reporting = bm.Problem(choosing.prior, choosing.observe, range(2), loss=bm.LogLoss(lambda rates: rates.argmax()))
    for problem, world in ((choosing, reporting), (reporting, choosing)):
        with pytest.raises(bm.ArgumentError, match="LogLoss"):
            bm.evaluate(problem, {"myopic": Myopic()}, bm.Budget(1), episodes=2, world=world)
