"""Every inference method on the case studies, side by side.

python -m inference.compare [MODEL ...] [--methods exact smc nuts svi]

Each model is given its own history, or else one simulated from it. The posterior means of Θ are compared with
those of the first method that applies, in posterior standard deviations.
"""

import argparse
import time

import torch
from torch.utils._pytree import tree_leaves

import bayesmeta as bm
from inference.cases import add_case_arguments, load, simulate


def flat(theta):
    """Draws of Θ as one matrix."""
    return torch.cat([leaf.reshape(len(leaf), -1).double() for leaf in tree_leaves(theta)], 1)


def compare(name, methods, seed):
    problem, history = load(name)
    history = history or simulate(problem, 8, seed)[1]
    print(f"{name}, after {len(history)} steps")
    print(f"  {'method':6} {'seconds':>7} {'shift':>6} {'spread':>6} {'EVPI':>22}  best computation")
    first = None
    for method in methods:
        start = time.process_time()
        try:
            belief = bm.infer(problem, history, method=method, seed=seed)
        except bm.InferenceError:
            print(f"  {method:6} does not apply")
            continue
        seconds, draws = time.process_time() - start, flat(belief.sample(20_000, seed=seed))
        first = draws if first is None else first
        shift = ((draws.mean(0) - first.mean(0)).abs() / first.std(0)).max()
        spread = (draws.std(0) / first.std(0)).mean()
        values = bm.myopic_voc(belief, seed=seed)
        best = f"{values.best!r}: {values[values.best]}" if values else "none is left"
        print(f"  {method:6} {seconds:7.2f} {shift:6.2f} {spread:6.2f} {bm.evpi(belief, seed=seed)!s:>22}  {best}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_case_arguments(parser, ["exact", "smc", "nuts", "svi"])
    options = parser.parse_args(arguments)
    for name in options.models:
        compare(name, options.methods, options.seed)


if __name__ == "__main__":
    main()
