"""A group-sequential trial: after each look, adopt the treatment, drop it, or recruit another group?

A computation is a group of that many patients, and shows their mean net benefit. There are at most four looks.
Costs and benefits are both in money, so the objective is `bm.Price(1.0)`.
"""

import pyro
import pyro.distributions as dist

import bayesmeta as bm

SIZES, LOOKS, PEOPLE, NOISE = (25, 50, 100, 200), 4, 20_000, 4000.0


def prior():
    return pyro.sample("effect", dist.Normal(100.0, 500.0))


def observe(effect, size):
    return pyro.sample("mean", dist.Normal(effect, NOISE / size**0.5))


problem = bm.Problem(
    prior,
    observe,
    computations=lambda history: SIZES if len(history) < LOOKS else (),
    decisions=[0, 1],
    utility=lambda effect, adopt: adopt * PEOPLE * effect,
    cost=lambda size: 20_000.0 + 2000 * size,
)
