"""Small problems with a box of computations, and their best plans by backward induction on grids."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import stats
from scipy.special import entr

import bayesmeta as bm
from benchmarks.continuous_cases import standard


class Case(NamedTuple):
    """Θ is standard Normal and only its first number is at stake. With no `noise`, `mean` is a coin's logit."""

    numbers: int
    mean: Callable
    noise: float | None
    box: tuple[float, float]
    stakes: str
    steps: int

    def problem(self):
        def observe(x, at):
            mean = self.mean(x, at)
            return pyro.sample("y", dist.Normal(mean, self.noise) if self.noise else dist.Bernoulli(logits=mean))

        stakes = {
            "sign": {"decisions": [0, 1], "utility": lambda x, d: d * x[0]},
            "squared": {"loss": bm.SquaredError(lambda x: x[0])},
            "log": {"loss": bm.LogLoss(lambda x: x[0])},
        }
        return bm.Problem(standard(self.numbers), observe, bm.Box(*self.box), **stakes[self.stakes])

    def optima(self, points=21, nodes=40, bins=48):
        """The values of the best fixed plan and of the best adaptive one."""
        axis = np.linspace(-4.5, 4.5, nodes)
        prior = stats.norm.pdf(axis) / stats.norm.pdf(axis).sum()
        worlds = torch.tensor(np.stack(np.meshgrid(*[axis] * self.numbers, indexing="ij"))).flatten(1)
        weights = np.prod(np.meshgrid(*[prior] * self.numbers), 0).ravel()
        tables = []
        for at in np.linspace(*self.box, points):
            mean = self.mean(worlds, at).numpy()
            if self.noise:
                likely = mean[weights > 1e-3 * weights.max()]
                edges = np.linspace(likely.min() - 2 * self.noise, likely.max() + 2 * self.noise, bins - 1)
                tables.append(np.diff(stats.norm.cdf(np.r_[-np.inf, edges, np.inf][:, None], mean, self.noise), axis=0))
            else:
                tables.append(stats.logistic.cdf([-mean, mean]))
        shape, table = (points, len(tables[0])), np.concatenate(tables)

        def worth(joint):
            """Of outcomes with chances `[..., nodes]` together with the first number."""
            if self.stakes == "log":
                return entr(joint.sum(-1)) - entr(joint).sum(-1)
            return (joint @ axis).clip(0) if self.stakes == "sign" else (joint @ axis) ** 2 / (joint.sum(-1) + 1e-300)

        def ends(weights, steps):
            if steps > 2:
                return np.stack([ends(weights * row, steps - 1) for row in table])
            a, b = (own.reshape(len(table), nodes, -1).transpose(1, 0, 2) for own in (weights * table, table))
            return worth((a @ b.transpose(0, 2, 1)).transpose(1, 2, 0))

        adaptive = ends(weights, self.steps).reshape(shape * self.steps)
        fixed = adaptive.sum(tuple(range(1, 2 * self.steps, 2))).max()
        for _ in range(self.steps):
            adaptive = adaptive.sum(-1).max(-1)
        return fixed - worth(prior), adaptive - worth(prior)


def line(x, at):
    return x[0] * at + 3 * x[1]


def dose_response(x, dose):
    return (0.5 * x[1]).exp() * dose / (dose + x[0].exp())


def decay(x, time):
    return (2 + 0.7 * x[1]) * (-(0.5 * x[0]).exp() * time).exp()


CASES = {
    "slope_sign": Case(2, line, 0.5, (-1.0, 2.0), "sign", 2),
    "bent_slope": Case(2, lambda x, at: (0.4 * x[0]).exp() * at + 2 * x[1], 0.5, (-1.0, 2.0), "squared", 2),
    "dose_squared": Case(2, dose_response, 0.1, (0.0, 10.0), "squared", 2),
    "dose_sign": Case(2, dose_response, 0.1, (0.0, 10.0), "sign", 2),
    "decay_log": Case(2, decay, 0.2, (0.0, 4.0), "log", 2),
    "threshold_squared": Case(1, lambda x, at: 6 * (x[0] - at), None, (-3.0, 3.0), "squared", 3),
    "threshold_log": Case(1, lambda x, at: 6 * (x[0] - at), None, (-3.0, 3.0), "log", 3),
    "steepness_squared": Case(2, lambda x, at: 2 * x[0].exp() * (at - 0.5 * x[1]), None, (-3.0, 3.0), "squared", 3),
    "steepness_log": Case(2, lambda x, at: 2 * x[0].exp() * (at - 0.5 * x[1]), None, (-3.0, 3.0), "log", 3),
    "location_log": Case(2, lambda x, at: 5 * (0.5 * x[1]).exp() * (at - x[0]), None, (-3.0, 3.0), "log", 3),
}
