"""Countable and heavy-tailed outcomes on particles, against backward induction by quadrature."""

from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import bayesmeta as bm

NODES, MASSES = np.polynomial.hermite_e.hermegauss(80)


def optimum(centres, spread, safe, price, budget):
    """The dynamic VOC of each logit-Normal arm, beside a `safe` option."""
    rates = special.expit(np.add.outer(centres, spread * NODES))

    @cache
    def mean(arm, wins, losses):
        return np.average(rates[arm], weights=MASSES * rates[arm] ** wins * (1 - rates[arm]) ** losses)

    def stop(tallies):
        return max(safe, *(mean(arm, *own) for arm, own in enumerate(tallies)))

    def run(tallies, arm):
        (wins, losses), chance = tallies[arm], mean(arm, *tallies[arm])
        won, lost = (
            best((*tallies[:arm], own, *tallies[arm + 1 :])) for own in [(wins + 1, losses), (wins, losses + 1)]
        )
        return chance * won + (1 - chance) * lost - price

    @cache
    def best(tallies):
        going = [run(tallies, arm) for arm in range(len(centres))] if sum(map(sum, tallies)) < budget else []
        return max([stop(tallies), *going])

    start = ((0, 0),) * len(centres)
    return [run(start, arm) - stop(start) for arm in range(len(centres))]


@pytest.mark.parametrize(
    ("centres", "spread", "safe", "price", "budget"),
    [
        ([0.0, 0.3, -0.4], 1.0, 0.0, 0.003, 10),
        ([-2.5, -2.2], 1.0, 0.15, 0.0005, 24),
        ([0.0, 0.2], 0.8, 0.62, 0.002, 16),
    ],
    ids=["three arms", "rare successes", "near a stop"],
)
def test_logit_normal_arms_reach_their_optimum(centres, spread, safe, price, budget):
    arms = range(len(centres))
    problem = bm.Problem(
        lambda: pyro.sample("x", dist.Normal(torch.tensor(centres), spread).to_event(1)).sigmoid(),
        lambda rates, arm: pyro.sample("y", dist.Bernoulli(rates[arm])),
        arms,
        decisions=["safe", *arms],
        utility=lambda rates, choice: safe + 0 * rates[0] if choice == "safe" else rates[choice],
    )
    values = bm.dynamic_voc(bm.infer(problem, seed=0), bm.Price(price, budget), seed=0)
    truths = optimum(np.array(centres), spread, safe, price, budget)
    found, best = values[values.best], max(truths)
    assert 0.98 * best - 4 * found.stderr < found.value < best + 4 * found.stderr and found.stderr < 0.03 * best


def test_two_cauchy_readings_are_not_summed_up_by_their_lead():
    """Readings far apart leave two modes, and readings that agree leave one, at the same mean."""
    problem = bm.Problem(
        lambda: pyro.sample("x", dist.Normal(0.2, 2.0)),
        lambda x, _: pyro.sample("y", dist.Cauchy(x, 0.5)),
        ["read"],
        decisions=[0, 1],
        utility=lambda x, go: go * x,
    )
    price, x = 0.01, np.linspace(-9, 9, 361)
    edges = np.concatenate([[-np.inf], np.sinh(np.linspace(-3.6, 3.6, 120)), [np.inf]])
    probs, prior = np.diff(stats.cauchy.cdf(edges[:, None], x, 0.5), axis=0), stats.norm.pdf(x, 0.2, 2)

    def going(masses, steps):
        """Unnormalised, so an outcome's chance is already in its `masses`."""
        if steps == 1:
            return ((masses * x) @ probs.T).clip(0).sum(-1) - price * masses.sum(-1)
        after = masses[..., None, :] * probs
        return np.maximum((after @ x).clip(0), going(after, steps - 1)).sum(-1) - price * masses.sum(-1)

    truth = going(prior / prior.sum(), 3) - 0.2
    found = bm.dynamic_voc(bm.infer(problem, seed=0), bm.Price(price, 3), seed=0)["read"]
    assert abs(found.value - truth) < 4 * found.stderr + 0.01 * truth and found.stderr < 0.01 * truth


@pytest.mark.parametrize("needed", [150, 230])
def test_wells_of_one_basin_are_drilled_in_the_best_order(needed):
    """There are seven unknowns, but few tallies."""
    yields, costs, price, budget = [30.0, 30, 30, 60, 60, 100], [2, 2, 2, 3, 3, 6], 0.8, 12
    logits = np.linspace(-9, 8, 401)
    rates, weights = special.expit(logits), stats.norm.pdf(logits, -0.7, 1.3)

    def chance(wet, dry):
        return np.average(rates, weights=weights * rates ** len(wet) * (1 - rates) ** len(dry))

    def stopping(wet, dry):
        return max(
            0, sum(y * (1 if n in wet else chance(wet, dry)) for n, y in enumerate(yields) if n not in dry) - needed
        )

    @cache
    def drilling(wet, dry):
        left, p = budget - sum(costs[n] for n in wet | dry), chance(wet, dry)
        best = lambda *state: max([stopping(*state), *drilling(*state).values()])
        offered = [n for n in range(6) if n not in wet | dry and costs[n] <= left]
        return {n: p * best(wet | {n}, dry) + (1 - p) * best(wet, dry | {n}) - price * costs[n] for n in offered}

    def prior():
        basin = pyro.sample("basin", dist.Normal(-0.7, 1.3))
        return pyro.sample("wet", dist.Bernoulli(logits=basin).expand([6]).to_event(1))

    utility = lambda wet, develop: develop * ((wet * torch.tensor(yields)).sum() - needed)
    options = {"decisions": [0, 1], "utility": utility, "cost": dict(enumerate(costs)), "repeat": False}
    belief = bm.infer(bm.Problem(prior, lambda wet, well: wet[well], range(6), **options), seed=0)
    values, none = bm.dynamic_voc(belief, bm.Price(price, budget), seed=0), frozenset()
    truth = {n: own - stopping(none, none) for n, own in drilling(none, none).items()}
    assert truth[values.best] == pytest.approx(max(truth.values()))
    for well, own in values.items():
        assert own.value == pytest.approx(truth[well], abs=4 * own.stderr + 0.01 * max(truth.values()))
