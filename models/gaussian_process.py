"""Find the highest point of a smooth function on [0, 1] from noisy evaluations.

The function is a Gaussian process that has already been seen at four places. On a fine grid its covariance is
numerically singular, and needs no jitter here.
"""

import pyro
import pyro.distributions as dist
import torch

import bayesmeta as bm

LENGTH_SCALE, NOISE_VARIANCE = 0.15, 0.25
SEEN_AT = torch.tensor([0.1, 0.35, 0.6, 0.9], dtype=torch.float64)
SEEN = torch.tensor([0.2, -0.3, 0.6, 0.4], dtype=torch.float64)


def similarity(a, b):
    return torch.exp(-((a[:, None] - b) ** 2) / (2 * LENGTH_SCALE**2))


def moments(points):
    """The mean and covariance on an even grid, given what has been seen."""
    grid = torch.linspace(0, 1, points, dtype=torch.float64)
    cross = similarity(SEEN_AT, grid)
    gain = torch.linalg.solve(similarity(SEEN_AT, SEEN_AT) + NOISE_VARIANCE * torch.eye(len(SEEN)), cross)
    return SEEN @ gain, similarity(grid, grid) - cross.T @ gain


def make_problem(points):
    """Evaluate, and finally choose, any of `points` evenly spaced points."""
    mean, covariance = moments(points)

    def prior():
        return pyro.sample("height", dist.MultivariateNormal(mean, covariance))

    def observe(height, point):
        return pyro.sample("reading", dist.Normal(height[point], NOISE_VARIANCE**0.5))

    return bm.Problem(
        prior, observe, computations=range(points), decisions=range(points), utilities=lambda height: height
    )


problem = make_problem(100)
