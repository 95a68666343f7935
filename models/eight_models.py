"""Which of eight machine-learning models is the most accurate?

Models of one family have similar accuracy. A full test (computations 0-7) scores a model on 20 cases. A cheap
proxy test (8-15) does too, but has a lasting bias: one part shared, and one part the model's own.
"""

import pyro
import pyro.distributions as dist
import torch

import bayesmeta as bm

FAMILY = torch.tensor([0, 0, 0, 1, 1, 1, 2, 2])
MODELS, CASES, STAKE = 8, 20, 2000.0


def prior():
    mean = pyro.sample("mean", dist.Normal(0.8, 0.5))
    family_scale = pyro.sample("family_scale", dist.HalfNormal(0.5))
    model_scale = pyro.sample("model_scale", dist.HalfNormal(0.4))
    shared_bias = pyro.sample("shared_bias", dist.Normal(0.0, 0.5))
    with pyro.plate("family", 3):
        family_effect = pyro.sample("family_effect", dist.Normal(0.0, 1.0))
    with pyro.plate("model", MODELS):
        model_effect = pyro.sample("model_effect", dist.Normal(0.0, 1.0))
        own_bias = pyro.sample("own_bias", dist.Normal(0.0, 0.3))
    logit = mean + family_scale * family_effect[FAMILY] + model_scale * model_effect
    return {"logit": logit, "proxy_logit": logit + shared_bias + own_bias}


def observe(theta, test):
    logit = theta["logit"][test] if test < MODELS else theta["proxy_logit"][test - MODELS]
    return pyro.sample("correct", dist.Binomial(CASES, logits=logit))


problem = bm.Problem(
    prior,
    observe,
    computations=range(2 * MODELS),
    decisions=range(MODELS),
    utilities=lambda theta: STAKE * theta["logit"].sigmoid(),
    cost=lambda test: 2.0 if test < MODELS else 0.3,
)

history = [
    (0, 18), (1, 10), (2, 9), (3, 14), (4, 14), (5, 13), (6, 14), (7, 8), (8, 10), (9, 9),
    (10, 7), (11, 10), (12, 9), (13, 8), (14, 10), (15, 8), (10, 11), (8, 10), (9, 8), (3, 12),
    (8, 15), (8, 6), (0, 10), (5, 9), (13, 7), (3, 9), (10, 11), (11, 8), (9, 9), (9, 8),
]  # fmt: skip
