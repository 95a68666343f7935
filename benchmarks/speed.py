"""Times every public call for each kind of belief at three sizes, and then the throughput targets.

python -m benchmarks.speed                   all but `dask`, `gpu` and `gpu_calls`, which need idle cores or a GPU
python -m benchmarks.speed particles dask    just those parts
"""

import argparse

import numpy as np
import pandas as pd
import torch

import bayesmeta as bm

from . import speed_baselines as by_hand
from .speed_models import MODELS, Race
from .speed_targets import TARGETS
from .timing import measured, timed

SIZES = {"small": 3, "usual": 10, "tenfold": 100}
OBJECTIVE = bm.Price(0.002, budget=4)
BASELINE_WORLDS = 64
POLICIES = ("Dynamic", "Myopic", "Blinkered", "VOCPerCost", "InformationGain", "Uniform")
BANDIT_POLICIES = ("UCB1", "Thompson", "TopTwoThompson", "SequentialHalving", "OCBA")


def some_history(problem, steps=6):
    belief = bm.infer(problem, seed=0)
    for step in range(steps):
        computation = belief.available[step * 7 % len(belief.available)]
        belief = belief.update(computation, belief.predict(computation, 1, seed=step)[0])
    return belief.history


def study_step(problem, history):
    study = bm.Study(problem, OBJECTIVE, history=history[:-1], seed=0)
    study.ask()
    study.tell(*history[-1])


def calls(make, history):
    """Each call by name. The first is on a new problem, so it includes analysing the program."""
    problem = make()
    belief, objective = bm.infer(problem, history, seed=0), bm.Budget(OBJECTIVE.budget)
    first = lambda theta: theta[0] if isinstance(theta, tuple) else theta.flatten()[0]
    evaluate = lambda policy, count: bm.evaluate(
        problem, {"p": policy}, OBJECTIVE, episodes=count, history=history, seed=0
    )
    yield "infer", lambda: bm.infer(make(), history, seed=0)
    yield "update", lambda: belief.update(*history[0])
    yield "myopic_voc", lambda: bm.myopic_voc(belief, seed=0)
    yield "information_gain", lambda: bm.information_gain(belief, seed=0)
    yield "evpi", lambda: bm.evpi(belief, seed=0)
    yield "evppi", lambda: bm.evppi(belief, first, seed=0)
    yield "dynamic_voc", lambda: bm.dynamic_voc(belief, OBJECTIVE, seed=0)
    yield "solve", lambda: bm.solve(problem, OBJECTIVE, history)
    for name in POLICIES + BANDIT_POLICIES:
        yield name, lambda name=name: getattr(bm.policies, name)()(belief, objective, seed=0)
    yield "BMPS", lambda: bm.policies.BMPS(weights=(0.8, 0.1, 0.1, 1.0))(belief, OBJECTIVE, seed=0)
    yield "evaluate Myopic x100", lambda: evaluate(bm.policies.Myopic(), 100)
    yield "evaluate Dynamic x16", lambda: evaluate(bm.policies.Dynamic(), 16)
    yield "Study ask, tell", lambda: study_step(problem, history)


def plain_pyro(problem, history):
    """A loop over 4,096 worlds in plain Pyro, timed on a few of them."""
    scale = by_hand.WORLDS / BASELINE_WORLDS
    (thetas, _), weighing = timed(lambda: by_hand.plain_pyro(problem, history, BASELINE_WORLDS))
    tabulating = timed(lambda: by_hand.plain_pyro_tables(problem, history, thetas))[1]
    return {
        "plain Pyro: infer": f"{scale * weighing:.3g}",
        "plain Pyro: myopic_voc": f"{scale * tabulating:.3g}",
    }


def cell(function):
    def attempt():
        try:
            function()
        except bm.BayesmetaError:
            return "refused in "
        return ""

    note, seconds, peak = measured(attempt)
    return f"{note}{seconds:.3g}", peak


def belief_table(kind, sizes):
    columns = {}
    for name in sizes:
        make = lambda name=name: MODELS[kind](SIZES[name])
        history = some_history(make())
        cells = {call: cell(function) for call, function in calls(make, history)}
        torch.set_default_dtype(torch.float64)
        columns[name] = {call: text for call, (text, _) in cells.items()} | plain_pyro(make(), history)
        torch.set_default_dtype(torch.float32)
        columns[name]["peak GB"] = f"{max(peak for _, peak in cells.values()):.2f}"
    print(f"\n{kind}: CPU seconds\n{pd.DataFrame(columns).to_string()}", flush=True)


def searches(sizes):
    """The VOC rules, beside the classic rules. `tree_search` and `graph_search` compare those with the peers."""
    costs = np.random.default_rng(0).uniform(1, 4, (600, 600))
    task, columns = bm.search.Grid(costs).task((0, 0), (599, 599)), {}
    for name in sizes:
        budget = bm.Budget(100 * SIZES[name])
        runs = {
            "tree, VOC": lambda b=budget: bm.search.tree(Race(), b, seed=0),
            "tree, UCT": lambda b=budget: bm.search.tree(Race(), b, rule=bm.search.UCT(), seed=0),
            "graph, VOC": lambda b=budget: bm.search.graph(*task, b, seed=0),
            "graph, A*": lambda b=budget: bm.search.graph(*task, b, rule=bm.search.AStar(), seed=0),
        }
        cells = {call: cell(function) for call, function in runs.items()}
        columns[name] = {call: text for call, (text, _) in cells.items()}
        columns[name]["peak GB"] = f"{max(peak for _, peak in cells.values()):.2f}"
    print(f"\nsearch: CPU seconds\n{pd.DataFrame(columns).to_string()}\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = [*MODELS, "search", *TARGETS]
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"among {', '.join(parts)}")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    options = parser.parse_args()
    torch.set_num_threads(1)
    for part in options.parts or [part for part in parts if part not in ("dask", "gpu", "gpu_calls")]:
        if part in MODELS:
            belief_table(part, options.sizes)
        elif part == "search":
            searches(options.sizes)
        else:
            TARGETS.get(part, lambda part=part: parser.error(f"no part is named {part!r}"))()


if __name__ == "__main__":
    main()
