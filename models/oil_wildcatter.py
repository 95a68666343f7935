"""Raiffa's oil wildcatter: pay for a seismic test before deciding whether to drill?

The well is dry, wet or soaking. The test shows no structure (0), an open one (1) or a closed one (2).
"""

import pyro
import pyro.distributions as dist
import torch

import bayesmeta as bm

CHANCES = torch.tensor([0.5, 0.3, 0.2])
PAYOFFS = torch.tensor([-70.0, 50.0, 200.0])
READINGS = torch.tensor([[0.6, 0.3, 0.1], [0.3, 0.4, 0.3], [0.1, 0.4, 0.5]])


def prior():
    return pyro.sample("well", dist.Categorical(CHANCES))


def observe(well, computation):
    return pyro.sample("reading", dist.Categorical(READINGS[well]))


def utility(well, decision):
    return PAYOFFS[well] if decision == "drill" else 0.0


problem = bm.Problem(
    prior,
    observe,
    computations=["test"],
    decisions=["drill", "pass"],
    utility=utility,
    cost=10.0,
    repeat=False,
)
