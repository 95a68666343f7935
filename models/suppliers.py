"""Which of six suppliers has the lowest cost once defects and delays are counted?

Twenty parameters, none conjugate. An audit counts defects in a batch; a test order times one delivery.
"""

import pyro
import pyro.distributions as dist
import torch

import bayesmeta as bm

PRICES = torch.tensor([100.0, 99.0, 101.5, 98.5, 100.5, 99.5])
SUPPLIERS, UNITS = len(PRICES), 50_000


def prior():
    typical = pyro.sample("typical_log_defects", dist.Normal(1.0, 0.4))
    spread = pyro.sample("spread", dist.Beta(4.0, 4.0))
    with pyro.plate("supplier", SUPPLIERS):
        log_defects = pyro.sample("log_defects", dist.Normal(typical, spread))
        delay = pyro.sample("delay", dist.LogNormal(1.5, 0.5))
        recovered = pyro.sample("recovered", dist.Beta(4.0, 4.0))
    return {"defects": log_defects.exp(), "delay": delay, "recovered": recovered}


def observe(theta, computation):
    kind, supplier = computation
    if kind == "audit":
        return pyro.sample("defects", dist.Poisson(3 * theta["defects"][supplier]))
    return pyro.sample("days", dist.Gamma(5.0, 5.0 / theta["delay"][supplier]))


def savings(theta):
    return -UNITS * (PRICES + 3 * theta["defects"] * (1 - theta["recovered"]) + theta["delay"])


problem = bm.Problem(
    prior,
    observe,
    computations=[(kind, supplier) for kind in ("audit", "order") for supplier in range(SUPPLIERS)],
    decisions=range(SUPPLIERS),
    utilities=savings,
    cost=lambda computation: 4_000.0 if computation[0] == "audit" else 1_500.0,
)
