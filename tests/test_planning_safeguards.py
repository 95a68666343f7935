"""Each test here fails if one safeguard of sampled planning is taken out."""

import math
from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import coins, normal_arms
from scipy import stats

import bayesmeta as bm
from bayesmeta.episodes import CommonRandomNumbers
from bayesmeta.planning.base_policy import BasePolicy
from bayesmeta.planning.effort import Effort
from bayesmeta.planning.fantasies import Fantasies
from bayesmeta.planning.pending import _after_waiting
from bayesmeta.planning.plan import Appraisal
from bayesmeta.planning.race import GROUPS, error, race
from bayesmeta.planning.rollouts import RolloutEstimator
from bayesmeta.planning.tuning import tuned

SEEDS = 40
NEARLY_ALIKE = torch.tensor([0.5001, 0.5]).diag() + 0.5


def root_of(problem, objective):
    return bm.infer(problem).plan(objective.budget, lambda root: root)


@cache
def like_arms():
    """Values of 30 nearly like arms with two samples to spend, on few rollouts; and the truth, by quadrature."""
    belief = bm.infer(normal_arms(torch.diag(1 + 1e-5 * torch.arange(30))))
    runs = [bm.dynamic_voc(belief, bm.Budget(2), rollouts=32, seed=seed) for seed in range(SEEDS)]
    mean = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000) * math.sqrt(1 / 2)  # of the arm sampled first
    excess = lambda gap, sd: sd * stats.norm.pdf(gap / sd) - gap * stats.norm.sf(gap / sd)
    second = np.maximum(excess(abs(mean), math.sqrt(1 / 6)), excess(mean.clip(0), math.sqrt(1 / 2)))
    return runs, float(np.mean(mean.clip(0) + second))


def test_the_winner_of_a_race_is_scored_on_fresh_draws():
    runs, truth = like_arms()
    values = [run[run.best].value for run in runs]
    # What bias is left comes from choosing between two finalists, and is at most that of the greater of two.
    assert np.mean(values) - truth < np.std(values) * (1 / math.sqrt(math.pi) + 3 / math.sqrt(SEEDS))


def test_no_value_is_capped_to_match_the_choice():
    """These two arms are all but alike, so the one not chosen must sometimes come out higher."""
    belief = bm.infer(normal_arms(NEARLY_ALIKE))
    runs = [bm.dynamic_voc(belief, bm.Budget(3), rollouts=32, seed=seed) for seed in range(20)]
    assert any(run[1 - run.best].value > run[run.best].value for run in runs)


def test_noise_seldom_overrules_the_base_policy():
    """Either arm may come first, so any switch is noise. Without a margin, a quarter of the calls would switch."""
    belief, policy = bm.infer(normal_arms(NEARLY_ALIKE)), bm.policies.Dynamic(rollouts=32)
    switches = sum(policy(belief, bm.Budget(2), seed=seed) for seed in range(200))
    assert min(switches, 200 - switches) <= stats.binom.ppf(0.9999, 200, stats.t.sf(1.25, GROUPS - 1) / 2)


@pytest.mark.parametrize("inference", [{}, {"method": "smc", "particles": 512}])
def test_errors_are_as_large_as_the_scatter_over_seeds(inference):
    problem, count = normal_arms(torch.eye(2), computations=[0]), 24
    beliefs = (bm.infer(problem, seed=seed, **inference) for seed in range(count))
    runs = [bm.dynamic_voc(belief, bm.Budget(2), rollouts=64, seed=seed)[0] for seed, belief in enumerate(beliefs)]
    ratio = np.var([run.value for run in runs], ddof=1) / np.mean([run.stderr**2 for run in runs])
    assert stats.chi2.ppf(1e-4, count - 1) < (count - 1) * ratio < stats.chi2.isf(1e-4, count - 1)


def scores(problem, objective, macros, size, seed=0):
    root = root_of(problem, objective)
    origins = root.take(torch.zeros(len(macros), dtype=torch.long))
    return (
        RolloutEstimator(objective, BasePolicy()).run(origins, torch.tensor(macros), size, seed, Effort()).gains[:, 0]
    )


def test_a_step_scores_its_expected_gain():
    gains = scores(normal_arms(torch.eye(2)), bm.Budget(1), [[0]], 1)
    assert gains.flatten().tolist() == pytest.approx([math.sqrt(1 / 2) * stats.norm.pdf(0)] * GROUPS)


def test_the_control_variate_cuts_the_error(monkeypatch):
    def variance():
        runs = (scores(normal_arms(torch.eye(5), noise=2.0), bm.Budget(12), [[0]], 16, seed) for seed in range(8))
        return sum(float(error(gains)) ** 2 for gains in runs)

    controlled = variance()
    monkeypatch.setattr("bayesmeta.planning.rollouts._controlled", lambda gains, *_: gains)
    assert controlled < 0.8 * variance()


def test_candidates_share_their_random_numbers():
    """Two orders of the same first two steps see the same outcomes, so all that follows them is the same too."""
    first, second, again = scores(normal_arms(torch.eye(3)), bm.Budget(8), [[0, 1], [1, 0], [0, 1]], 1)
    assert first.equal(again) and error(first - second) < 0.75 * math.hypot(error(first), error(second))


def test_a_run_has_its_own_random_numbers_whatever_came_before_it():
    root = root_of(coins(), bm.Budget(9))
    state, random = root.repeated(torch.tensor([0, 0])), CommonRandomNumbers(torch.tensor([5, 5]), seed=0)
    drawn = torch.stack([random.next(state, torch.tensor(slots))(0) for slots in ([0, 1], [0, 0], [1, 0])])
    assert drawn[:, 0].equal(drawn[[1, 2, 0], 1]) and len(drawn.unique()) == 3


def test_a_group_of_rollouts_is_stratified():
    ids = torch.arange(32)
    drawn = CommonRandomNumbers(0 * ids, 0, ids, 32).uniforms(ids, 0 * ids + 7)
    assert (32 * drawn).long().sort().values.equal(ids)


def test_a_race_spends_nothing_more_on_clear_losers():
    truth, stream, scored = torch.tensor([[1.0, 1.0, 0.0], [1.0, 0.0, 0.0]]), torch.Generator().manual_seed(0), []

    def score(running, stage, played):
        scored.append(running.tolist())
        noise = 0.1 * torch.randn(int(running.sum()), GROUPS, generator=stream).double()
        return truth[running][:, None] + noise - noise.mean(-1, keepdim=True), 1

    race(torch.ones(2, 3, dtype=torch.bool), score, precision=1e-3)
    assert scored[1:] == [[[True, True, False], [False] * 3]] * 2


def test_tuning_beats_the_default_base_policy():
    problem, objective = normal_arms(torch.eye(5)), bm.Price(0.1, 20)
    root, none = root_of(problem, objective), torch.zeros(1, 0, dtype=torch.long)
    rivals = tuned(root, objective, Effort(), 0)[0], RolloutEstimator(objective, BasePolicy())
    best, default = (estimator.run(root, none, 256, 1, Effort()).gains.flatten() for estimator in rivals)
    assert (best - default).mean() > 3 * error(best - default)


def test_nothing_to_learn():
    """Six observable numbers are independent of the seventh, on which the decision turns."""
    prior = lambda: pyro.sample("x", dist.Normal(torch.zeros(7), 1.0).to_event(1))
    observe = lambda x, i: pyro.sample("y", dist.Normal(x[i], 0.3))
    problem = bm.Problem(prior, observe, range(6), decisions=[0, 1], utility=lambda x, go: go * x[6])
    belief = bm.infer(problem, method="smc", particles=1024, seed=0)
    values = bm.dynamic_voc(belief, bm.Budget(8), seed=0)
    assert all(estimate.value <= 4 * estimate.stderr <= 0.2 for estimate in values.values()), values


def test_the_upper_bound_allows_for_the_error_of_particles():
    problem, perfect = normal_arms(torch.eye(2), noise=5.0), 1 / math.sqrt(math.pi)
    for seed in range(12):
        belief = bm.infer(problem, method="smc", particles=512, seed=seed)
        assert bm.dynamic_voc(belief, bm.Budget(2), rollouts=32, seed=seed)[0].upper >= perfect


def test_the_value_of_waiting_is_not_the_greatest_noise():
    root = root_of(coins(), bm.Budget(1))
    noise = torch.randn(200, 50, GROUPS, generator=torch.Generator().manual_seed(0)).double()
    fantasies = Fantasies.of(root.repeated(torch.zeros(200, dtype=torch.long)))
    waiting = _after_waiting(Appraisal(fantasies, 5 + noise, fantasies.states.ids), bm.Budget(1))
    assert abs(waiting.mean() - 5) < 4.5 / math.sqrt(200 * GROUPS)


def test_a_long_horizon_is_not_stopped_by_rollouts_cut_short():
    prior = lambda: pyro.sample("x", dist.Normal(1.0, 1.0))
    observe = lambda x, _: pyro.sample("y", dist.Normal(x, 100.0))
    problem = bm.Problem(prior, observe, ["sample"], decisions=[0, 1], utility=lambda x, go: go * x)
    assert bm.policies.Dynamic(effort="quick")(bm.infer(problem), bm.Price(1e-7), seed=0) == "sample"
