import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import coins, element, late_bloomer, normal_arms
from study_problems import at_random, first, trials

import bayesmeta as bm

QUICK = bm.policies.Dynamic(rollouts=64)


def words(advice):
    return " ".join(str(advice).split())


@pytest.mark.parametrize("policy", [QUICK, at_random])
def test_recommending_changes_nothing(policy):
    looked, plain = (
        bm.Study(normal_arms(torch.eye(3)), bm.Price(0.02, 3), policy, history=[(0, 0.4)], seed=3) for _ in "ab"
    )
    for _ in range(5):
        advice = looked.recommend()
        assert str(advice) and advice._repr_html_()
        plt.close(advice.plot().figure)
    assert (looked.pending, looked.spent, len(looked.log)) == ((), 0, 1)
    assert looked.ask() == plain.ask() == advice.choice


def test_advice_gives_the_value_the_ties_the_decision_and_perfect_information():
    advice = bm.Study(coins(), bm.Price(0.01, 1)).recommend()
    assert (advice.choice, advice.ties, advice.decision, advice.proved) == (0, (1,), 0, False)
    assert (advice.value.value, advice.evpi.value) == (pytest.approx(1 / 12 - 0.01), pytest.approx(1 / 6))
    for phrase in ("Run 0", "net value", "0.0733", "tied with 1", "would choose 0", "is worth 0.1667"):
        assert phrase in words(advice)


def test_risk_and_perfect_information_are_one_figure_under_a_utility():
    prior = lambda: pyro.sample("grades", dist.LogNormal(torch.zeros(2), 1.0).to_event(1))
    observe = lambda grades, hole: pyro.sample("assay", dist.LogNormal(grades[hole].log(), 0.5))
    problem = bm.Problem(prior, observe, range(2), decisions=range(2), utility=element)
    advice = bm.Study(problem, bm.Budget(0), history=[(0, 1.4)], seed=0, inference={"particles": 512}).recommend()
    assert advice.risk == advice.evpi.value and words(advice).count(f"{advice.risk:.4g}") == 2


def test_a_stop_is_called_proved_only_if_it_is():
    exact = bm.Study(coins(), bm.Price(0.1, 5)).recommend()
    assert exact.choice is bm.STOP and exact.proved and "is proved optimal" in words(exact)

    found = bm.Study(normal_arms(torch.eye(2) + 0.2), bm.Price(0.4, 5), QUICK, seed=0).recommend()
    assert found.choice is bm.STOP and not found.proved and "best plan found" in words(found)

    bounded = bm.Study(normal_arms(torch.eye(2)), bm.Price(0.7, 5), QUICK, seed=0).recommend()
    assert bounded.proved, "perfect information is worth 0.56"

    early = bm.Study(late_bloomer(), bm.Price(0.001, 8), bm.policies.Myopic()).recommend()
    assert early.choice is bm.STOP and not early.proved and "The policy stops" in words(early)


@pytest.mark.parametrize(
    ("problem", "history", "phrase"),
    [
        (normal_arms(torch.eye(2)), [(0, 0.1), (1, 0.3), (1, -0.2), (1, 9.0)], "9.0 of 1 (step 3)"),
        (normal_arms(torch.eye(2), noise=0.001), [(0, 7.0)], "7.0 of 0 (step 0)"),
        (trials(), [("A", 1), ("A", 19), ("A", 2), ("A", 18)], "of 'A'"),
        (coins(), [(0, 1)] * 20 + [(0, 0)] * 20, "drift"),
    ],
)
def test_results_that_contradict_the_model_are_pointed_out(problem, history, phrase):
    advice = bm.Study(problem, bm.Budget(0), history=history, seed=0).recommend()
    assert "contradict the model" in words(advice) and phrase in advice.surprises[0]


def accuracies(spread):
    """Four correlated accuracies near 0.7, each measured to 0.02."""
    covariance = spread**2 * (0.9 + 0.1 * torch.eye(4))
    prior = lambda: pyro.sample("accuracy", dist.MultivariateNormal(torch.full((4,), 0.7), covariance))
    observe = lambda accuracy, model: pyro.sample("score", dist.Normal(accuracy[model], 0.02))
    return bm.Problem(prior, observe, range(4), decisions=range(4), utility=element)


@pytest.mark.parametrize(
    ("spread", "typos"),
    [(0.1, {2: 67.0}), (0.1, {2: 6.7, 3: 71.0}), (0.03, {2: 0.97}), (100.0, {0: 67.0})],
)
def test_a_typo_incriminates_no_sound_result(spread, typos):
    history = [(0, 0.69), (1, 0.7), (0, 0.71), *typos.items()]
    found = bm.Study(accuracies(spread), bm.Budget(0), history=history, seed=0).recommend().surprises
    assert len(found) == len(typos)
    for step, (model, typo) in enumerate(typos.items(), 3):
        assert any(f"{typo} of {model} (step {step})" in sentence for sentence in found)


def test_a_result_that_only_the_others_contradict_is_blamed_alone():
    prior = lambda: pyro.sample("level", dist.Normal(0.0, 100.0))
    observe = lambda level, lab: pyro.sample("y", dist.Normal(level, 0.02))
    problem = bm.Problem(prior, observe, list("abcd"), decisions=[-1, 1], utility=lambda level, sign: sign * level)
    history = [("a", 0.66), ("b", 0.68), ("c", 67.0), ("d", 0.67)]
    (found,) = bm.Study(problem, bm.Budget(0), history=history, seed=0).recommend().surprises
    assert "67.0 of 'c' (step 2)" in found


def test_results_from_the_model_itself_seldom_raise_an_alarm():
    problem, stream, alarms = normal_arms(torch.eye(3)), torch.Generator().manual_seed(0), 0
    for seed in range(40):
        results = torch.randn(3, generator=stream) + torch.randn(4, 3, generator=stream)
        history = [(arm, row[arm]) for row in results for arm in range(3)]
        alarms += bool(bm.Study(problem, bm.Budget(0), history=history, seed=seed).recommend().surprises)
    assert alarms <= 2  # at a rate of 0.4%, three would come once in 1,800 runs


def test_a_reveal_rounded_to_float32_is_no_surprise():
    prior = lambda: 0.1 + pyro.sample("bits", dist.Bernoulli(torch.full((2,), 0.5)).to_event(1))
    problem = bm.Problem(prior, element, range(2), decisions=range(2), utility=element)
    assert not bm.Study(problem, bm.Budget(0), history=[(0, torch.tensor(0.1))]).recommend().surprises


def test_labels_stay_text_in_a_notebook_and_a_plot():
    study = bm.Study(trials(names=("<script>x</script>", r"$\nosuch$")), bm.Budget(2))
    page = study.recommend()._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page
    study.tell(study.ask(), 10)
    figure = study.plot().figure
    figure.canvas.draw()
    plt.close(figure)


def test_the_plot_shows_risk_and_voc_against_spend():
    problem = trials(cost=2.0)
    study = bm.Study(problem, bm.Budget(6), history=[("A", 9)])
    value = study.recommend().value.value
    study.tell(study.ask(), 12)
    study.fail("A", cost=1)
    ax = study.plot()
    risks, values = (line.get_xydata().tolist() for line in ax.lines[:2])
    plt.close(ax.figure)
    assert risks == [[0, pytest.approx(bm.infer(problem, [("A", 9)]).risk)], [3, study.belief.risk]]
    assert values == [[0, value]]


def test_advice_under_log_loss_and_while_waiting():
    coin = coins()
    problem = bm.Problem(coin.prior, coin.observe, range(2), loss=bm.LogLoss(lambda rates: rates.argmax()))
    study = bm.Study(problem, bm.Budget(1), first, seed=0)
    study.ask()
    assert "Wait for 0." in words(study.recommend()) and "the probabilities" in words(study.recommend())
