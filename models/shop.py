"""Which of four shop pages earns the most per visitor, and how many days should the test run?

A computation is one more day. It shows twelve numbers at once: for each page, how many of 250 visitors bought,
and the mean and scatter of 25 log amounts. Revenue is log-normal, so no closed form applies.
"""

import pyro
import pyro.distributions as dist
import torch

import bayesmeta as bm

PAGES, FUTURE_VISITORS = 4, 100_000


def prior():
    with pyro.plate("pages", PAGES):
        return {
            "buy": pyro.sample("buy", dist.Beta(20.0, 180.0)),
            "mu": pyro.sample("mu", dist.Normal(3.0, 0.2)),
            "sd": pyro.sample("sd", dist.Uniform(0.8, 1.6)),
        }


def observe(page, day):
    with pyro.plate("pages_today", PAGES):
        return {
            "buyers": pyro.sample("buyers", dist.Binomial(250, page["buy"])),
            "mean": pyro.sample("mean", dist.Normal(page["mu"], page["sd"] / 5)),
            "scatter": pyro.sample("scatter", dist.Gamma(12.0, 0.5 / page["sd"] ** 2)),
        }


def revenues(page):
    return FUTURE_VISITORS * page["buy"] * torch.exp(page["mu"] + page["sd"] ** 2 / 2)


problem = bm.Problem(prior, observe, ["day"], decisions=range(PAGES), utilities=revenues)
