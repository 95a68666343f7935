"""Small problems that several test modules share."""

import pyro
import pyro.distributions as dist
import torch

import bayesmeta as bm


def element(theta, index):
    return theta[index]


def flip(rates, coin):
    return pyro.sample("flip", dist.Bernoulli(rates[coin]))


def coins(count=2, observe=flip, **options):
    def prior():
        return pyro.sample("rates", dist.Beta(torch.ones(count), 1.0).to_event(1))

    return bm.Problem(prior, observe, range(count), decisions=range(count), utility=element, **options)


def late_bloomer():
    def prior():
        return {"A": torch.tensor(0.7), "B": pyro.sample("B", dist.Beta(1.0, 1.0))}

    return bm.Problem(prior, flip, ["B"], decisions=["A", "B"], utility=element)


def unlock(steps=1, distractors=0):
    """A prize of ±1 can be looked at after `steps` unlocking steps, each of which opens the next."""

    def prior():
        return 2 * pyro.sample("prize", dist.Bernoulli(0.5)) - 1

    def available(history):
        opened = len({c for c in history.computations if c.startswith("unlock")})
        door = "look" if opened == steps else "unlock" + "'" * opened
        return [f"idle{n}" for n in range(distractors)] + [door]

    def observe(prize, computation, history):
        assert computation in available(history), "a kernel was run while it was unavailable"
        return prize if computation == "look" else None

    def utility(prize, decision):
        return prize if decision == "take" else torch.tensor(0.0)

    return bm.Problem(prior, observe, available, decisions=["decline", "take"], utility=utility, cost=0.1)


def normal_arms(covariance, noise=1.0, observe=None, **options):
    count = len(covariance)

    def prior():
        return pyro.sample("means", dist.MultivariateNormal(torch.zeros(count), covariance))

    def sample(means, arm):
        return pyro.sample("reward", dist.Normal(means[arm], noise))

    options = {"computations": range(count), "decisions": range(count), "utility": element} | options
    return bm.Problem(prior, observe or sample, **options)


def within_error(estimate, truth, errors=4.5):
    return abs(estimate.value - truth) <= errors * estimate.stderr + 1e-9 * max(1, abs(truth))
