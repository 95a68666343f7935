import itertools
import math

import pytest
import torch
from scipy import stats

from bayesmeta import (
    STOP,
    ArgumentError,
    BayesmetaError,
    Budget,
    Certificate,
    Price,
    Stop,
    dynamic_voc,
    evaluate,
    infer,
    myopic_voc,
    solve,
)
from bayesmeta.core.uct import uct_score
from bayesmeta.policies import UCT, Dynamic, Myopic
from bayesmeta.problems import bandit_tree, bernoulli_arms, expansion_tree


@pytest.mark.parametrize(("count", "total", "kappa"), [(5, 10, 0.5), (40, 100, 1.0), (300, 1000, 4.0)])
def test_ucts_score_is_the_hoeffding_bound(count, total, kappa):
    bonus = uct_score(0.3, count, total, kappa) - 0.3
    assert math.exp(-2 * count * bonus**2) == pytest.approx(total**-kappa)
    for truth in (0.3, 0.5, 0.9):  # the exact chance that the score falls below a coin's true mean
        below = [heads for heads in range(count + 1) if uct_score(heads / count, count, total, kappa) < truth]
        assert stats.binom.pmf(below, count, truth).sum() <= total**-kappa
    assert uct_score(0.0, 0, total, kappa) == math.inf


def test_root_myopic_voc_is_zero_where_dynamic_voc_is_not():
    # The root's moves earn nothing, so expanding it only exposes them. Each is worth the better of two fair
    # ±1 rewards: -1 with chance 1/4, else 1. On seeing -1 we switch to the other's mean of 1/2.
    belief = infer(expansion_tree([(0,), (-1, 1)]))
    assert belief.available == ((),)
    assert myopic_voc(belief)[()].value == pytest.approx(0, abs=1e-12)
    assert dynamic_voc(belief, Budget(2))[()].value == pytest.approx((0.5 - -1) / 4)
    assert Myopic()(belief, Price(0.05)) is STOP and Dynamic()(belief, Price(0.05)) == ()


def test_an_expansion_shows_rewards_and_exposes_children():
    problem = expansion_tree()
    belief = infer(problem, [((), torch.tensor([1.0, -1.0])), ((1,), torch.tensor([2.0, 2.0]))])
    assert belief.available == ((0,), (1, 0), (1, 1))
    earned = problem.prior()
    inner = [(), (0,), (1,), (0, 0), (0, 1), (1, 0), (1, 1)]
    total = lambda leaf: sum(earned[inner.index(leaf[:depth])][leaf[depth]] for depth in range(3))
    best = [max(total((move, *rest)) for rest in itertools.product((0, 1), repeat=2)) for move in (0, 1)]
    assert problem.utilities(earned).tolist() == best


def test_bandit_trees_have_the_rbf_posterior():
    problem = bandit_tree(3, length_scale=2.0, noise=0.5)
    belief = infer(problem, [((0, 1, 0), 1.0)], method="exact")
    draws = belief.sample(40_000, seed=0)
    expected = [math.exp(-((leaf - 2) ** 2) / 8) / 1.25 for leaf in range(8)]
    assert draws.mean(0).tolist() == pytest.approx(expected, abs=4 / 200)
    assert belief.decision == (0, 1, 0)
    assert bandit_tree(2, commit=1).utilities(torch.tensor([1.0, 3.0, 2.0, 0.0])).tolist() == [3.0, 2.0]


def test_uct_descends_by_its_score_and_decides_by_visits():
    history = [((0, 0), 1.0), ((0, 1), 0.8), ((0, 0), 0.9), ((1, 0), 0.0)]
    belief = infer(bandit_tree(2), history)
    # Move 1 overtakes move 0 when √(kappa ln 4 / 2) (1 - 1/√3) passes their gap of 0.9: at kappa = 6.54.
    assert UCT(0.0)(belief, Budget(5)) == (0, 0)
    assert UCT(6.4)(belief, Budget(5)) == (0, 1)
    assert UCT(6.7)(belief, Budget(5)) == (1, 1)
    assert UCT()(belief, Budget(0)) == Stop((0, 0))
    assert UCT()(infer(bandit_tree(2, commit=1), history), Budget(0)) == Stop((0,))
    assert UCT(decide="bayes")(belief, Budget(0)) is STOP


def test_uct_on_flat_arms_is_ucb():
    belief = infer(bernoulli_arms(3, cost={0: 1, 1: 1, 2: 5}), [(0, 1), (1, 0)])
    assert UCT()(belief, Budget(5)) == 2
    assert UCT()(belief, Budget(4)) == 0
    with pytest.raises(ArgumentError, match="budget"):
        UCT()(belief, Price(0.1))


@pytest.mark.parametrize("objective", [Budget(2), Price(0.1), Certificate()])
def test_uct_runs_beside_dynamic_and_the_optimum(objective):
    problem = expansion_tree([(-1, 1), (0, 3)])
    result = evaluate(problem, {"uct": UCT(), "dynamic": Dynamic()}, objective, episodes=300, seed=0)
    totals = result.episodes.groupby("policy")["total"]
    mean, error, optimum = totals.mean(), totals.sem(), solve(problem, objective).loss
    assert abs(mean["dynamic"] - optimum) <= 4 * error["dynamic"] + 1e-9
    assert mean["uct"] >= optimum - 4 * error["uct"] - 1e-9
    if isinstance(objective, Certificate):
        assert result.episodes["certified"].all()


def test_voc_beats_uct_on_a_correlated_tree():
    policies = {"myopic": Myopic(), "uct": UCT(decide="mean")}
    result = evaluate(bandit_tree(4, length_scale=2.0), policies, Budget(12), episodes=600, seed=0)
    gap = result.compare("uct", "myopic")
    assert gap.value > 2 * gap.stderr


@pytest.mark.parametrize(
    "make",
    [
        lambda: bandit_tree(30),
        lambda: bandit_tree(3, commit=4),
        lambda: bandit_tree(noise=0),
        lambda: expansion_tree([1, 2]),
        lambda: expansion_tree([(math.nan,)]),
        lambda: UCT(decide="vote"),
    ],
)
def test_bad_arguments_are_refused(make):
    with pytest.raises(BayesmetaError):
        make()
