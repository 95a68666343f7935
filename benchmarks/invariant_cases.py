"""Models with dependent unknowns and outcomes far from linear, for `benchmarks.invariants`.

Fixed plans are valued by forward simulation: outcomes come from true worlds, the decision from other draws of the
prior weighted by their likelihood, and the score from the true utility.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import pyro
import pyro.distributions as dist
import torch

import bayesmeta as bm

WORLDS, PARTICLES = 4_000, 600


@dataclass
class Written:
    """A model whose functions broadcast over leading dimensions of the world `x`.

    Attributes:
        shows: From `x`, a computation and the history, the law of each part of the outcome. A whole number in place
            of them reveals that element of `x`.
        alike: Computations that a symmetry exchanges.
    """

    prior: dist.Distribution
    shows: Callable
    utilities: Callable
    costs: dict
    budget: int
    price: float = 0.0
    reads_history: bool = False
    repeat: bool = True
    alike: tuple | range = ()
    seed: int = 0
    _gains: dict = field(default_factory=dict, repr=False)
    _path: list = field(default_factory=list, repr=False)

    @cached_property
    def problem(self):
        def observe(x, computation, history):
            if isinstance(laws := self.shows(x, computation, history), int):
                return x[laws]
            return {name: pyro.sample(name, law) for name, law in laws.items()} or None

        return bm.Problem(
            lambda: pyro.sample("x", self.prior.to_event(1)),
            observe if self.reads_history else lambda x, computation: observe(x, computation, ()),
            list(self.costs),
            decisions=range(self.utilities(self.prior.sample()).shape[-1]),
            utilities=self.utilities,
            cost=self.costs,
            repeat=self.repeat,
        )

    def kin(self, computation):
        return self.alike[0] if computation in self.alike else computation

    def objective(self, budget):
        return bm.Price(self.price, budget) if self.price else bm.Budget(budget)

    @cached_property
    def _draws(self):
        """The true worlds, the particles, and what each decision gains over the best at the start in the former."""
        with torch.random.fork_rng():
            torch.manual_seed(self.seed)
            worlds, particles, many = map(self.prior.sample, ((WORLDS, 1), (1, PARTICLES), (200_000,)))
        true = self.utilities(worlds)[:, 0]
        return worlds, particles, true - true[:, self.utilities(many).mean(0).argmax(), None]

    def _after(self, plan):
        """The history, the particles and their log weights. Only those along the last plan are kept."""
        worlds, particles, _ = self._draws
        history, logs = [], torch.zeros(WORLDS, PARTICLES)
        for step, computation in enumerate(plan):
            if step < len(self._path) and self._path[step][0][-1][0] == computation:
                history, particles, logs = self._path[step]
                continue
            laws, outcome = self.shows(worlds, computation, history), {}
            if isinstance(laws, int):
                particles = torch.where(torch.arange(worlds.shape[-1]) == laws, worlds, particles)
            else:
                with torch.random.fork_rng():
                    torch.manual_seed(self.seed + 1 + step)
                    outcome = {name: law.sample() for name, law in laws.items()}
                laws = self.shows(particles, computation, history)
                logs = logs + sum(laws[name].log_prob(shown) for name, shown in outcome.items())
            history = [*history, (computation, outcome)]
            self._path[step:] = [(history, particles, logs)]
        return particles, logs

    def returns(self, plan, price):
        if (plan := tuple(plan)) not in self._gains:
            particles, logs = self._after(plan)
            decisions = (logs.softmax(1)[:, None] @ self.utilities(particles))[:, 0].argmax(-1)
            self._gains[plan] = self._draws[2][range(WORLDS), decisions].numpy()
        return self._gains[plan] - price * sum(map(self.costs.get, plan))

    @property
    def perfect(self):
        return self._draws[2].amax(-1).numpy()


def normals(count, mean=0.0):
    return dist.Normal(torch.zeros(count) + mean, 1.0)


def or_safe(utilities, safe=0.0):
    return torch.cat([utilities, 0 * utilities[..., :1] + safe], -1)


def each(count, cost=1):
    return dict.fromkeys(range(count), cost)


def product():
    """Two effects multiply, so neither tells anything alone."""
    shows = lambda x, c, _: {"y": dist.Normal(x[..., c], 0.7)}
    return Written(normals(3), shows, lambda x: or_safe(x[..., :1] * x[..., 1:2]), each(3), 6, 0.01, alike=(0, 1))


def interactions():
    """Four options, each worth the product of two unknowns."""
    shows = lambda x, c, _: {"y": dist.Normal(x[..., c], 0.6)}
    return Written(normals(8, 0.3), shows, lambda x: x[..., :4] * x[..., 4:], each(8), 8, 0.01, alike=range(8))


def tolerances():
    """Eight parts, of which the one nearest to its target is wanted."""
    shows = lambda x, c, _: {"y": dist.Normal(x[..., c], 0.8)}
    return Written(normals(8), shows, lambda x: -x.square(), each(8), 10, alike=(0, 1))


def pooled_counts():
    """Rare, strong sources, counted in pools."""
    pools = [[0, 1, 2], [3, 4, 5], [0, 3], [1, 4], [2, 5]]
    shows = lambda x, c, _: {"count": dist.Poisson(0.3 + x[..., pools[c]].sum(-1))}
    return Written(dist.LogNormal(torch.zeros(6) - 1, 1.3), shows, lambda x: x, each(5), 6, 0.05, alike=(0, 1))


def vibration():
    """A record of 40 numbers, in which only the spread matters."""
    shows = lambda x, c, _: {"y": dist.Normal(torch.zeros(40), (x[..., c, None] / 8).exp()).to_event(1)}
    return Written(normals(2), shows, lambda x: or_safe(-x, 0.3), each(2), 4, 0.03, alike=(0, 1))


def wild_panel():
    """All four options are read at once, with Cauchy noise."""
    shows = lambda x, c, _: {"y": dist.Cauchy(x, [1.0, 0.4][c]).to_event(1)}
    return Written(normals(4), shows, lambda x: x, {0: 1, 1: 3}, 7, 0.02)


def claims():
    """A grade and an amount for each of two portfolios, whose spreads are unknown."""

    def shows(x, c, _):
        grades = dist.Categorical(logits=x[..., c, None] * torch.tensor([0.0, 1.0, -0.5]))
        return {"grade": grades, "amount": dist.LogNormal(x[..., c], (x[..., 2] / 2).exp())}

    return Written(normals(3), shows, lambda x: or_safe(x[..., :2].exp(), 3.0), each(2), 6, 0.02, alike=(0, 1))


def prospects():
    """Pareto prizes, each revealed at its own cost."""
    costs = {0: 1, 1: 1, 2: 2, 3: 3, 4: 4, 5: 6}
    prior = dist.Pareto(torch.ones(6), torch.tensor([3.5, 3.5, 3.2, 3.0, 3.0, 2.8]))
    return Written(prior, lambda x, c, _: c, lambda x: or_safe(x, 2.0), costs, 9, 0.01, repeat=False, alike=(0, 1))


def peak():
    """Pick the dose nearest to the top of a bump, from readings of it at a few doses."""
    doses = torch.linspace(-2, 2, 9)
    response = lambda x: (-2 * (doses - x[..., :1]).square() + x[..., 1:] / 3).exp()
    shows = lambda x, c, _: {"y": dist.Normal(response(x)[..., 2 * c], 0.25)}
    return Written(normals(2), shows, response, {0: 1, 1: 1, 2: 2, 3: 1, 4: 1}, 7, 0.01, alike=(1, 3))


def drifting():
    """Each reading keeps half of the last."""

    def shows(x, c, history):
        return {"y": dist.StudentT(5.0, x[..., c] + (history[-1][1]["y"] / 2 if history else 0), 1.0)}

    return Written(normals(3), shows, lambda x: x, each(3), 5, 0.02, reads_history=True, alike=(0, 1))


def staircase():
    """A question is harder after a right answer."""

    def shows(x, c, history):
        level = sum(outcome["right"] - 0.5 for done, outcome in history if done == c)
        return {"right": dist.Bernoulli(logits=2 * (x[..., c] - level))}

    return Written(normals(2), shows, lambda x: or_safe(x, 0.8), each(2), 6, 0.01, reads_history=True, alike=(0, 1))


def two_steps_late():
    """A result arrives two steps after it was asked for."""

    def shows(x, c, history):
        return {"y": dist.Laplace(x[..., history[-2][0]], 0.5)} if len(history) > 1 else {}

    return Written(normals(3), shows, lambda x: or_safe(x, 0.5), each(3), 7, 0.03, reads_history=True, alike=(0, 1))


WRITTEN = {
    build.__name__: build
    for build in (
        *(product, interactions, tolerances, pooled_counts, vibration, wild_panel, claims, prospects, peak),
        *(drifting, staircase, two_steps_late),
    )
}
