"""One model for each kind of belief, at any size. None of them was used to tune a policy."""

import math

import pyro
import pyro.distributions as dist
import torch

import bayesmeta as bm


def _fixed(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def faults(size):
    """Enumerated: one of 8 * size parts is broken, and each of `size` probes covers about half of them."""
    covers = (_fixed(size, 8 * size) < 0.5).double()
    prior = lambda: pyro.sample("broken", dist.Categorical(torch.ones(8 * size)))
    observe = lambda broken, probe: pyro.sample("alarm", dist.Bernoulli(0.1 + 0.8 * covers[probe][broken]))
    return bm.Problem(prior, observe, range(size), loss=bm.ZeroOne(lambda broken: broken % 8))


def shops(size):
    """Conjugate: Poisson footfall at `size` sites."""
    rates = 1 + _fixed(size)
    prior = lambda: pyro.sample("footfall", dist.Gamma(4.0, rates).to_event(1))
    observe = lambda footfall, site: pyro.sample("count", dist.Poisson(2 * footfall[site]))
    return bm.Problem(prior, observe, range(size), decisions=range(size), utility=lambda f, site: f[site] / 4)


def recipes(size):
    """Gaussian: `size` recipes whose quality is linear in 8 ingredients."""
    mixes = _fixed(size, 8)
    prior = lambda: pyro.sample("effects", dist.Normal(torch.zeros(8), 0.5).to_event(1))
    observe = lambda effects, recipe: pyro.sample("score", dist.Normal(mixes[recipe] @ effects, 0.5))
    return bm.Problem(prior, observe, range(size), decisions=range(size), utilities=lambda effects: mixes @ effects)


def doses(size, response=torch.sigmoid):
    """Particles: a logistic response to `size` doses, less their toxicity."""
    levels = torch.linspace(-2, 2, size, dtype=torch.float64)

    def prior():
        return pyro.sample("middle", dist.Normal(0.0, 1.0)), pyro.sample("slope", dist.LogNormal(0.0, 0.5))

    def observe(theta, dose):
        return pyro.sample("responders", dist.Binomial(6, response(theta[1] * (levels[dose] - theta[0]))))

    utilities = lambda theta: 4 * torch.sigmoid(theta[1] * (levels - theta[0])) - 0.7 * levels
    return bm.Problem(prior, observe, range(size), decisions=range(size), utilities=utilities)


def looped_doses(size):
    """The same through `math.exp`, which can't be vectorised."""
    return doses(size, lambda logit: torch.tensor(1 / (1 + math.exp(-logit))))


def tiring_judge(size):
    """A kernel that reads the history: a judge of `size` wines gets worse with each tasting."""
    odds = 1 + _fixed(size)
    prior = lambda: pyro.sample("best", dist.Categorical(odds))

    def observe(best, wine, history):
        skill = 0.4 * 0.8 ** len(history)
        return pyro.sample("liked", dist.Bernoulli(0.5 - skill + 2 * skill * (best == wine)))

    return bm.Problem(prior, observe, range(size), loss=bm.ZeroOne(lambda best: best))


MODELS = {
    "enumerated": faults,
    "conjugate": shops,
    "gaussian": recipes,
    "particles": doses,
    "history": tiring_judge,
    "loop": looped_doses,
}


class Race:
    """A game for tree search: players add 1 to 5 in turn, and whoever reaches 100 wins."""

    def __init__(self, total=0, player=0):
        self.total, self.player = total, player

    def clone(self):
        return Race(self.total, self.player)

    def current_player(self):
        return self.player

    def legal_actions(self):
        return [1, 2, 3, 4, 5]

    def apply_action(self, action):
        self.total, self.player = self.total + action, 1 - self.player

    def is_chance_node(self):
        return False

    def is_terminal(self):
        return self.total >= 100

    def returns(self):
        return [-1.0, 1.0] if self.player == 0 else [1.0, -1.0]
