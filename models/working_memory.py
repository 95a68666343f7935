"""How many digits can a person hold in mind? After Pyro's tutorial on designing adaptive experiments.

A computation shows a list of some length, and records whether it was recalled. The decision is an estimate
of the capacity, to the nearest half, under squared error.
"""

import pyro
import pyro.distributions as dist

import bayesmeta as bm


def prior():
    return pyro.sample("capacity", dist.Normal(7.0, 2.0))


def observe(capacity, length):
    return pyro.sample("recalled", dist.Bernoulli(logits=capacity - length))


problem = bm.Problem(
    prior,
    observe,
    computations=range(1, 15),
    decisions=range(29),
    loss=lambda capacity, halves: (capacity - halves / 2) ** 2,
)
