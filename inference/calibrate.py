"""Simulation-based calibration of each inference method on the case studies.

python -m inference.calibrate [MODEL ...] [--methods exact smc nuts svi] [--runs 50]

Draw a world from the prior, simulate data in it, and infer. If inference is right, the true value of any
number has a uniform rank among the posterior's draws (Talts et al. 2018). Ranks are tested for every element
of Θ, and for the distance from the posterior mean, which catches a posterior that is too wide or narrow.
"""

import argparse

import numpy as np
import torch
from scipy import stats
from torch.utils._pytree import tree_map

import bayesmeta as bm
from inference.cases import add_case_arguments, load, simulate
from inference.compare import flat

DRAWS = 500


def ranks(problem, infer, runs, steps, seed):
    """`[runs, elements + 1]` ranks in [0, 1], with ties broken at random."""
    rng, found = np.random.default_rng(seed), []
    for run in rng.integers(2**62, size=runs).tolist():
        theta, history = simulate(problem, steps, run)
        draws = flat(infer(history, run).sample(DRAWS, seed=run))
        both = torch.cat([flat(tree_map(lambda value: torch.as_tensor(value)[None], theta)), draws])
        distances = ((both - both.mean(0)) / both.std(0).clamp_min(1e-12)).square().sum(1, True)
        truth, *others = torch.cat([both, distances], 1).numpy()
        below, tied = (np.array(others) < truth).sum(0), (np.array(others) == truth).sum(0)
        found.append((below + rng.random(len(truth)) * (tied + 1)) / (DRAWS + 1))
    return np.array(found)


def p_value(found):
    """Of the least uniform column, times the number of columns."""
    return min(1.0, found.shape[1] * min(stats.kstest(column, "uniform").pvalue for column in found.T))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_case_arguments(parser, ["exact", "smc"])
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--particles", type=int, default=1024)
    options = parser.parse_args(arguments)
    print(f"{'model':18} {'method':6} {'in central 90%':>14} {'p':>6}")
    for name in options.models:
        problem = load(name)[0]
        for method in options.methods:

            def infer(history, seed, problem=problem, method=method):
                return bm.infer(problem, history, method=method, particles=options.particles, seed=seed)

            try:
                found = ranks(problem, infer, options.runs, options.steps, options.seed)
            except bm.InferenceError:
                print(f"{name:18} {method:6} does not apply")
                continue
            print(f"{name:18} {method:6} {np.mean(abs(found - 0.5) < 0.45):14.1%} {p_value(found):6.2f}")


if __name__ == "__main__":
    main()
