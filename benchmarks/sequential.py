"""`dynamic_voc` at default settings, beside the optimum of each problem in `sequential_cases`.

`error` is that of the leading value, `worst` the largest among the first computations, and `choice` what the
chosen one gives up. All are shares of the optimal gain. Times are CPU seconds after inference.
`--precision` measures instead how precise a deadline's values are, and how long a study takes to choose.
"""

import argparse
import time
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import bayesmeta as bm
from models import eight_models

from .sequential_cases import CASES
from .timing import timed

JUDGED = 4_096  # the most choices of a case that are set beside the optimum
PENDING = (0, 1, 8)


def realised(case, episodes, seed):
    """The share of the optimal gain that the default policy keeps: what each of its choices gives up, summed.

    That has the same mean as the episodes' own returns, if the final decision is right, and far less noise.
    """
    options = {"episodes": episodes, "history": case.history, "inference": case.inference, "seed": seed}
    steps = bm.evaluate(case.problem, {"dynamic": bm.policies.Dynamic()}, case.objective, record=True, **options).steps
    after, losses = case.solved(1), np.zeros(episodes)
    stride = 1 + len(steps) // JUDGED
    for episode in range(episodes):
        own = steps[steps["episode"] == episode]
        path = tuple(zip(own["computation"], own["outcome"], strict=True))
        for step in [*range(episode % stride, len(path), stride), len(path)]:
            values, stopped = after(path[:step]) | {bm.STOP: 0.0}, step == len(path)
            chosen = 0.0 if stopped else values.get(path[step][0], -case.objective.price)  # unlisted once all is known
            losses[episode] += (max(values.values()) - chosen) * (1 if stopped else stride)
    shares = losses / max(after(()).values())
    return f"{1 - shares.mean():.2%} ± {shares.std() / episodes**0.5:.2%}"


def compare(names, seed):
    print(f"{'problem':22}{'optimum':>11}{'value':>11}{'stderr':>8}{'error':>9}{'worst':>8}{'choice':>8}{'time':>6}")
    errors, times, stops = {}, [], []
    for name in names:
        case = CASES[name]()
        optimum = case.optimum(1)
        belief = bm.infer(case.problem, case.history, seed=seed, **case.inference)
        values, seconds = timed(lambda: bm.dynamic_voc(belief, case.objective, seed=seed))  # noqa: B023
        gain, leading = max(optimum.values()), max(values.values(), key=float)
        errors[name] = leading.value / gain - 1
        worst = max(abs(values[c].value - optimum[c]) for c in optimum) / gain
        times.append(seconds)
        stops += [name] * (values.best is bm.STOP)
        print(
            f"{name:22}{gain:11.5g}{leading.value:11.5g}{leading.stderr / gain:8.1%}{errors[name]:+9.1%}{worst:8.1%}"
            f"{1 - optimum.get(values.best, 0) / gain:8.1%}{seconds:6.1f}",
            *["false STOP"] * (values.best is bm.STOP),
            *["upper is too low"] * any(values[c].upper < optimum[c] - 0.003 * gain for c in optimum),
            flush=True,
        )
    sizes = np.abs(list(errors.values()))
    print(f"error: median {np.median(sizes):.1%}, worst {sizes.max():.1%} ({names[sizes.argmax()]})")
    print(f"time: median {np.median(times):.1f} s, worst {max(times):.1f} s; false STOPs: {len(stops)}", *stops)


def convergence(names):
    print(f"{'problem':22}{'optimum':>11}{'change':>9}{'time':>6}")
    for name in names:
        optimum = CASES[name]().optimum
        (usual, seconds), finer = timed(lambda: optimum(1)), optimum(2)  # noqa: B023
        gain = max(finer.values())
        print(f"{name:22}{gain:11.5g}{max(abs(usual[c] - finer[c]) for c in finer) / gain:9.3%}{seconds:6.1f}")


def clocked(function):
    """The result, and its CPU and wall seconds. A deadline reads the wall clock, so they should agree."""
    started = time.perf_counter()
    return *timed(function), time.perf_counter() - started


def precision(seed):
    print(f"Eight models after {len(eight_models.history)} results, price 1, budget 20")
    print(f"{'seconds':10}{'seed':>5}{'value':>8}{'stderr':>8}{'CPU':>6}{'wall':>6}")
    for seconds, own in [(None, seed), *((5, seed + n) for n in range(8))]:
        belief = bm.infer(eight_models.problem, eight_models.history, seed=own)
        call = partial(bm.dynamic_voc, belief, bm.Price(1, budget=20), seconds=seconds, seed=own)
        values, cpu, wall = clocked(call)
        leading = max(values.values(), key=float) if values.best is bm.STOP else values[values.best]
        error = leading.stderr / abs(leading.value)
        print(f"{seconds or 'default':<10}{own:5}{leading.value:8.3g}{error:8.1%}{cpu:6.1f}{wall:6.1f}", flush=True)


def asks(seed):
    problem = bm.Problem(
        lambda: pyro.sample("x", dist.Laplace(torch.zeros(12), 1.0).to_event(1)),
        lambda x, arm: pyro.sample("y", dist.StudentT(4.0, x[arm], 1.0)),
        range(12),
        decisions=range(12),
        utilities=lambda x: x,
    )
    print("ask on 12 Laplace arms with Student-t noise, after one result, budget 60")
    print(f"{'seconds':10}{'pending':>8}{'CPU':>6}{'wall':>6}")
    for seconds in (None, 1):
        study = bm.Study(problem, bm.Budget(60), bm.policies.Dynamic(seconds=seconds), seed=seed)
        study.tell(study.ask(), 0.5)
        study.belief.decision  # noqa: B018 - so that inference isn't timed
        for pending in range(PENDING[-1] + 1):
            _, cpu, wall = clocked(study.ask)
            if pending in PENDING:
                print(f"{seconds or 'default':<10}{pending:8}{cpu:6.2f}{wall:6.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of: {', '.join(CASES)}")
    parser.add_argument("--episodes", type=int, default=0, help="only play the default policy, this many times")
    parser.add_argument("--convergence", action="store_true", help="only compare each optimum with a finer one")
    parser.add_argument("--precision", action="store_true", help="only measure deadlines, and a study's asks")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"no problem is named {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    if arguments.precision:
        precision(arguments.seed)
        asks(arguments.seed)
    elif arguments.convergence:
        convergence(arguments.names or list(CASES))
    elif arguments.episodes:
        for name in arguments.names or CASES:
            share, seconds = timed(lambda: realised(CASES[name](), arguments.episodes, arguments.seed))  # noqa: B023
            print(f"{name:22}{share:18}{seconds:6.1f} s", flush=True)
    else:
        compare(arguments.names or list(CASES), arguments.seed)
