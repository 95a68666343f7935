"""Random finite problems in which everything depends on the history, and the plain recursion that solves them."""

import math
import random
from functools import cache

import pyro
import pyro.distributions as dist
import torch

import bayesmeta as bm


class RandomProblem:
    """With `static`, nothing depends on the history. With `provable`, outcomes rule worlds out."""

    def __init__(self, seed, *, static=False, provable=False, varying_decisions=False):
        self.seed, self.static, self.provable, self.varying = seed, static, provable, varying_decisions
        rng = random.Random(seed)
        self.worlds, self.count, self.repeat = rng.randint(2, 4), rng.randint(2, 3), rng.random() < 0.6
        self.prior = self._distribution(rng, self.worlds)
        low = 1 if provable else 0
        self.losses = [[rng.uniform(low, 3) * (not provable or w != d) for w in range(self.worlds)] for d in range(4)]

    @staticmethod
    def _distribution(rng, size):
        weights = [rng.uniform(0.1, 1) for _ in range(size)]
        return [weight / sum(weights) for weight in weights]

    def _rng(self, history, *names):
        steps = () if self.static else tuple((c, int(y)) for c, y in history)
        return random.Random(repr((self.seed, steps, names)))

    def offered(self, history):
        rng = self._rng(history, "offered")
        return [c for c in range(self.count) if self.static or not history or rng.random() < 0.8]

    def cost(self, computation, history=()):
        return self._rng(history, "cost", computation).choice([1.0, 1.0, 1.5])

    def kernel(self, computation, history):
        rng = self._rng(history, "kernel", computation)
        if not self.provable:
            return [self._distribution(rng, 2 + computation % 2) for _ in range(self.worlds)]
        return [rng.choice([[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0.5, 0.5]]) for _ in range(self.worlds)]

    def decisions(self, history):
        rng = self._rng(history, "decisions")
        return [d for d in range(4) if not self.varying or d == 0 or rng.random() < 0.6]

    def problem(self):
        table = lambda rows: torch.tensor(rows, dtype=torch.float64)
        prior = lambda: pyro.sample("world", dist.Categorical(table(self.prior)))
        observe = lambda w, c, history: pyro.sample("y", dist.Categorical(table(self.kernel(c, history))[w]))
        stakes = {"loss": lambda w, d: table(self.losses)[d][w], "repeat": self.repeat}
        if self.static:
            fixed = {"decisions": range(4), "cost": lambda c: self.cost(c), **stakes}
            return bm.Problem(prior, lambda w, c: observe(w, c, ()), range(self.count), **fixed)
        decisions = self.decisions if self.varying else range(4)
        return bm.Problem(prior, observe, self.offered, decisions=decisions, cost=self.cost, **stakes)

    def posterior(self, history):
        weights = list(self.prior)
        for step, (c, y) in enumerate(history):
            weights = [w * row[y] for w, row in zip(weights, self.kernel(c, history[:step]), strict=True)]
        return [weight / sum(weights) for weight in weights]

    def risk(self, history):
        weights = self.posterior(history)
        return min(sum(map(float.__mul__, weights, self.losses[d])) for d in self.decisions(history))

    def outcomes(self, c, history):
        columns = zip(*self.kernel(c, history), strict=True)
        chances = [sum(w * p for w, p in zip(self.posterior(history), column, strict=True)) for column in columns]
        return [(chance, (*history, (c, y))) for y, chance in enumerate(chances) if chance > 0]

    @cache  # noqa: B019
    def q(self, objective, history=()):
        ran = [] if self.repeat else [c for c, _ in history]
        costs = {c: self.cost(c, history) for c in self.offered(history) if c not in ran}
        return {
            c: objective.price * cost + sum(p * self.v(objective.after(cost), h) for p, h in self.outcomes(c, history))
            for c, cost in costs.items()
            if cost <= objective.budget
        }

    def v(self, objective, history=()):
        stop = self.risk(history)
        if isinstance(objective, bm.Certificate):
            stop = 0 if stop == 0 else math.inf
        return min([stop, *self.q(objective, history).values()])
