"""Myopic and two-step VOC of the Gaussian process, beside BoTorch and a compiled envelope formula."""

import math
import warnings

import numba
import numpy as np
import torch
from botorch.acquisition import qKnowledgeGradient, qMultiStepLookahead
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from gpytorch.kernels import RBFKernel
from gpytorch.means import ZeroMean
from gpytorch.settings import skip_posterior_variances

import bayesmeta as bm
from models import gaussian_process as gp

from .timing import measured, timed

HISTORY = [(0.2, 0.1), (0.5, 0.4), (0.7, 0.9), (0.8, 0.2)]  # further readings: place in [0, 1], and value
TWO_STEP_OPTIMUM = 0.2659


def history(points):
    return [(round(place * (points - 1)), value) for place, value in HISTORY]


def botorch_model(points, steps):
    grid = torch.linspace(0, 1, points, dtype=torch.float64)
    places = torch.cat([gp.SEEN_AT, grid[[point for point, _ in steps]]])[:, None]
    values = torch.cat([gp.SEEN, torch.tensor([value for _, value in steps], dtype=torch.float64)])[:, None]
    kernel = RBFKernel().double()
    kernel.lengthscale = gp.LENGTH_SCALE
    noise = torch.full_like(values, gp.NOISE_VARIANCE)
    model = SingleTaskGP(places, values, noise, covar_module=kernel, mean_module=ZeroMean(), outcome_transform=None)
    return model.eval(), grid[:, None]


@torch.no_grad()
def botorch_myopic(points):
    """The knowledge gradient of every point, from 256 fantasies, maximised over the grid."""
    model, grid = botorch_model(points, history(points))
    sampler, best = qKnowledgeGradient(model, num_fantasies=256).sampler, []
    for point in grid[:, None].split(1):  # larger batches are slower
        fantasies = model.fantasize(point, sampler)
        with skip_posterior_variances():
            best.append(fantasies.posterior(grid).mean[..., 0].amax(-1).mean(0))
    return (torch.cat(best) - model.posterior(grid).mean.max()).numpy()


def botorch_two_steps():
    model, grid = botorch_model(41, [])
    lookahead = qMultiStepLookahead(model, batch_sizes=[1, 1], num_fantasies=[10, 5])
    bounds = torch.tensor([[0.0], [1.0]], dtype=torch.float64)
    q = lookahead.get_augmented_q_batch_size(1)
    _, value = optimize_acqf(lookahead, bounds, q=q, num_restarts=10, raw_samples=256)
    return float(value - model.posterior(grid).mean.max())


@numba.njit
def envelopes(means, covariance, noise):
    """Frazier, Powell and Dayanik's algorithm, for each point in turn."""
    count = len(means)
    values, hull, starts = np.zeros(count), np.empty(count, np.int64), np.empty(count)
    for point in range(count):
        slopes, size = covariance[point] / math.sqrt(covariance[point, point] + noise), 0
        for line in np.argsort(slopes):
            start = -np.inf
            while size:
                last = hull[size - 1]
                if slopes[line] > slopes[last]:
                    start = (means[last] - means[line]) / (slopes[line] - slopes[last])
                else:
                    start = np.inf if means[line] <= means[last] else -np.inf
                if start > starts[size - 1]:
                    break
                size, start = size - 1, -np.inf
            if start < np.inf:
                hull[size], starts[size], size = line, start, size + 1
        for k in range(1, size):
            z = abs(starts[k])
            tail = math.exp(-z * z / 2) / math.sqrt(2 * math.pi) - z * math.erfc(z / math.sqrt(2)) / 2
            values[point] += (slopes[hull[k]] - slopes[hull[k - 1]]) * tail
    return values


def compiled_myopic(means, covariance):
    seen, values = map(list, zip(*history(len(means)), strict=True))
    gain = np.linalg.solve(covariance[np.ix_(seen, seen)] + gp.NOISE_VARIANCE * np.eye(len(seen)), covariance[seen])
    return envelopes(means + (values - means[seen]) @ gain, covariance - covariance[:, seen] @ gain, gp.NOISE_VARIANCE)


def our_myopic(problem):
    values = bm.myopic_voc(bm.infer(problem, history(len(problem.computations))))
    return np.array([estimate.value for estimate in values.values()])


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    problem, moments = gp.make_problem(1_000), [moment.numpy() for moment in gp.moments(1_000)]
    _, new, peak = measured(lambda: our_myopic(problem))
    (ours, known), (theirs, peer) = (
        timed(lambda: our_myopic(problem), 5),
        timed(lambda: compiled_myopic(*moments), 5),
    )
    print(f"K = 1,000: compiled {1e3 * peer:.0f} ms; ours {1e3 * known:.0f} ms ({known / peer:.1f} times as long)")
    print(f"  largest difference {np.abs(ours - theirs).max():.1e}; new problem {new:.2f} s, peak {peak:.2f} GB")

    problem = gp.make_problem(100)
    ours, known = timed(lambda: our_myopic(problem), 20)
    new = timed(lambda: our_myopic(gp.make_problem(100)), 5)[1]
    theirs, peer = timed(lambda: botorch_myopic(100), 3)
    print(f"K = 100: BoTorch {peer:.3f} s (off by up to {np.abs(theirs - ours).max() / ours.max():.1%})")
    print(f"  ours {1e3 * known:.2f} ms ({peer / known:.0f}x); new problem {1e3 * new:.1f} ms ({peer / new:.1f}x)")

    runs = [
        timed(lambda s=seed: bm.dynamic_voc(bm.infer(gp.make_problem(41)), bm.Budget(2), seed=s)) for seed in range(5)
    ]
    peers = [timed(botorch_two_steps) for _ in range(3)]
    worst = max(abs(values[values.best].value / TWO_STEP_OPTIMUM - 1) for values, _ in runs)
    ours, peer = np.median([seconds for _, seconds in runs]), np.median([seconds for _, seconds in peers])
    print(f"Two steps, K = 41: BoTorch {peer:.2f} s, values {[round(value, 3) for value, _ in peers]}")
    print(f"  ours {ours:.3f} s ({peer / ours:.1f}x), at most {worst:.2%} from {TWO_STEP_OPTIMUM} over 5 seeds")


if __name__ == "__main__":
    main()
