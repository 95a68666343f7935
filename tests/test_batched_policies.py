"""A user's own subclass of `Policy`."""

import pytest
import torch

import bayesmeta as bm
from bayesmeta.episodes import pick
from bayesmeta.policy import Policy

ARMS = bm.problems.bernoulli_arms(3)


class Own(Policy):
    def __init__(self, rule):
        self.rule = rule

    def choose(self, state, objective, seed):
        return self.rule(state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_scores_may_have_any_dtype(dtype):
    policy = Own(lambda state: pick(state, torch.tensor([0, 0, 1]).to(dtype).expand_as(state.open), must_pay=True))
    assert policy(bm.infer(ARMS), bm.Budget(2)) == 2
    assert (bm.evaluate(ARMS, {"own": policy}, bm.Budget(2), episodes=4, seed=0).episodes["steps"] == 2).all()


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda state: bm.STOP, "not STOP"),
        (lambda state: state.budget, "torch.float64"),
        (lambda state: 0 * state.ids[:, None], r"shape \[\d+, 1\]"),
        (lambda state: 0 * state.ids + 3, r"slot 3 .* \[0, 1, 2\]"),
        (lambda state: 0 * state.ids - 2, "slot -2"),
    ],
)
def test_an_unplayable_choice_is_named(rule, cause):
    with pytest.raises(bm.PolicyError, match=cause):
        Own(rule)(bm.infer(ARMS), bm.Budget(2))
    with pytest.raises(bm.PolicyError, match=cause):
        bm.evaluate(ARMS, {"own": Own(rule)}, bm.Budget(2), episodes=4, seed=0)


def test_it_cannot_spend_past_the_budget():
    policy = Own(lambda state: torch.where(state.budget > -1, 0, -1))
    with pytest.raises(bm.PolicyError, match=r"slot 0 .* \[\]"):
        bm.evaluate(ARMS, {"own": policy}, bm.Budget(2), episodes=4, seed=0)
