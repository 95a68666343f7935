"""How large a trial should be run before adopting a new treatment, if any?

A computation is a two-arm trial with that many patients an arm, and shows the recoveries in each. Benefits
are in the hundreds of millions, and the choice turns on a small difference between them.
"""

import pyro
import pyro.distributions as dist
import torch

import bayesmeta as bm

PATIENTS = 20_000
WORTH_OF_RECOVERY, EXTRA_PRICE = 30_000.0, 1_200.0


def prior():
    standard = pyro.sample("standard", dist.Beta(60.0, 40.0))
    log_odds_ratio = pyro.sample("log_odds_ratio", dist.Normal(0.2, 0.2))
    return {"standard": standard, "new": torch.sigmoid(standard.logit() + log_odds_ratio)}


def observe(recovery, size):
    return {arm: pyro.sample(arm, dist.Binomial(size, recovery[arm])) for arm in ("standard", "new")}


def net_benefit(recovery, treatment):
    return PATIENTS * (WORTH_OF_RECOVERY * recovery[treatment] - (EXTRA_PRICE if treatment == "new" else 0.0))


problem = bm.Problem(
    prior,
    observe,
    computations=[25, 50, 100, 200, 400, 800, 1600],
    decisions=["standard", "new"],
    utility=net_benefit,
    cost=lambda size: 500_000.0 + 2 * 2_000.0 * size,
    repeat=False,
)
