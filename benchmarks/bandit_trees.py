"""Simple regret on correlated bandit trees: the VOC policies beside UCT, tuned on other worlds.

python -m benchmarks.bandit_trees [--regret root] [--budgets 32 128] [--episodes 512] [--policies ...]
"""

import argparse
import itertools
import time

import bayesmeta as bm

KAPPAS = (0.3, 1.0, 3.0, 10.0)


def judged_at_root(problem):
    """The same tree, where a path loses only the simple regret of its first move."""
    root, paths = bm.problems.bandit_tree(commit=1), problem.decisions
    firsts = [path[0] for path in paths]
    utilities = lambda values: root.utilities(values)[firsts]
    return bm.Problem(root.prior, root.observe, root.computations, decisions=paths, utilities=utilities)


def tuned_uct(problem, world, objective, episodes):
    """The kappa and final choice with the least regret on worlds that the report doesn't use."""
    settings = itertools.product(KAPPAS, ("visits", "mean"))
    candidates = {repr(policy): policy for policy in itertools.starmap(bm.policies.UCT, settings)}
    results = bm.evaluate(problem, candidates, objective, episodes=episodes, world=world, seed=1).episodes
    return candidates[results.groupby("policy")["loss"].mean().idxmin()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--regret", choices=["root", "leaf"], default="root")
    parser.add_argument("--budgets", type=int, nargs="+", default=[32, 128])
    parser.add_argument("--episodes", type=int, default=512)
    parser.add_argument("--policies", nargs="+", default=["Myopic", "Dynamic"])
    arguments = parser.parse_args()
    problem = bm.problems.bandit_tree()
    world = judged_at_root(problem) if arguments.regret == "root" else None
    print("| Budget | Policy | Simple regret | Share of UCT's | CPU seconds an episode |")
    for budget in arguments.budgets:
        objective, baseline = bm.Budget(budget), None
        uct = tuned_uct(problem, world, objective, arguments.episodes // 2)
        for policy in [uct, *(getattr(bm.policies, name)() for name in arguments.policies)]:
            start = time.process_time()
            result = bm.evaluate(
                problem, {"policy": policy}, objective, episodes=arguments.episodes, world=world, seed=0
            )
            seconds, regret = (time.process_time() - start) / arguments.episodes, result.episodes["loss"]
            baseline = baseline or regret.mean()
            cells = f"{regret.mean():.3f} ± {regret.sem():.3f} | {regret.mean() / baseline:.2f} | {seconds:.3f}"
            print(f"| {budget} | {policy!r} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
