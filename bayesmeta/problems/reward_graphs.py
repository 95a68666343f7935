"""Choose a path through nodes with hidden rewards, by inspecting nodes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..core import arguments
from ..core.contexts import shielded
from ..core.errors import ArgumentError, LimitError
from ..core.problem import Problem

MAX_NODES = 2_000


def _choose_path(
    prior: Callable[[], Tensor], observe: Any, nodes: list[Any], paths: dict[Any, list[Any]], repeat: bool
) -> Problem:
    """The utility of a path is the sum of its nodes' rewards. `observe(reward)` is what inspecting a node shows."""
    places = {node: place for place, node in enumerate(nodes)}
    passes = torch.zeros(len(paths), len(nodes), dtype=torch.float64)
    for row, path in enumerate(paths.values()):
        passes[row, [places[node] for node in path]] = 1
    return Problem(
        prior,
        lambda rewards, node: observe(rewards[places[node]]),
        nodes,
        decisions=list(paths),
        utilities=lambda rewards: passes @ rewards,
        repeat=repeat,
    )


@shielded
def mouselab(
    branching: Sequence[int] = (3, 1, 2),
    rewards: Sequence[Sequence[float]] = ((-4, -2, 2, 4), (-8, -4, 4, 8), (-48, -24, 24, 48)),
) -> Problem:
    """A tree with `branching[d]` children at depth d, whose rewards are uniform on `rewards[d]`.

    A node is the tuple of choices that leads to it. A computation reveals one; a decision is a leaf.

    Args:
        branching: For each depth, the number of children of a node.
        rewards: For each depth, the equally likely rewards of those children.

    Returns:
        The problem.

    Example:
        >>> bm.infer(bm.problems.mouselab(), [((2, 0, 1), 48)]).decision
        (2, 0, 1)
    """
    widths = [arguments.count("branching", width) for width in branching]
    if not widths or len(rewards) != len(widths) or not all(map(len, rewards)):
        raise ArgumentError("branching and rewards need one entry for each depth, and no rewards may be empty.")
    if sum(itertools.accumulate(widths, lambda a, b: a * b)) > MAX_NODES:
        raise LimitError(f"The tree has more than the limit of {MAX_NODES:,} nodes.")
    levels = [list(itertools.product(*map(range, widths[: depth + 1]))) for depth in range(len(widths))]
    values = [torch.tensor(level, dtype=torch.float64) for level in rewards]

    def prior() -> Tensor:
        laws = [dist.Categorical(torch.ones(len(n), len(v))).to_event(1) for n, v in zip(levels, values, strict=True)]
        return torch.cat([values[depth][pyro.sample(f"depth_{depth}", law)] for depth, law in enumerate(laws)])

    paths = {leaf: [leaf[: depth + 1] for depth in range(len(leaf))] for leaf in levels[-1]}
    return _choose_path(prior, lambda reward: reward, sum(levels, []), paths, repeat=False)


@shielded
def bernoulli_tree(height: int) -> Problem:
    """A binary tree with a fair reward of +1 or -1 on each node below the root, labelled as in `mouselab`.

    Args:
        height: The number of levels below the root.

    Returns:
        The problem.

    Example:
        >>> bm.infer(bm.problems.bernoulli_tree(1)).available
        ((0,), (1,))
    """
    height = arguments.count("height", height, most=9)
    return mouselab([2] * height, [(-1, 1)] * height)


@shielded
def goal_graph(goals: int = 2, noise_variance: float = 200.0) -> Problem:
    """Heindrich and others' planning task: 18 nodes with Normal rewards for each goal, inspected with noise.

    A goal is reached by a bypass, or through an entry, one of its 3 branches, and then either a direct node or a
    detour followed by one of 2 sides. Nodes are tuples such as `(goal, "branch", 2)`; a decision is a path.

    Args:
        goals: How many.
        noise_variance: The variance of one inspection.

    Returns:
        The problem.

    Example:
        >>> len(bm.infer(bm.problems.goal_graph(2)).available)
        36
    """
    noise = arguments.positive("noise_variance", noise_variance) ** 0.5
    sds: dict[Any, float] = {}
    routes: list[list[Any]] = []
    for goal in range(arguments.count("goals", goals, most=MAX_NODES // 18)):
        end, bypass, entry = (goal, "goal"), (goal, "bypass"), (goal, "entry")
        sds |= {end: 100 + 20 * goal, bypass: 5, entry: 5}
        routes.append([bypass, end])
        for n in range(3):
            branch, direct, detour = ((goal, name, n) for name in ("branch", "direct", "detour"))
            sides = [(goal, "side", n, side) for side in range(2)]
            sds |= {branch: 10, direct: 20, detour: 20} | dict.fromkeys(sides, 40)
            routes += [[entry, branch, direct, end], *([entry, branch, detour, side, end] for side in sides)]
    law = dist.Normal(0.0, torch.tensor(list(sds.values()), dtype=torch.float64)).to_event(1)
    return _choose_path(
        lambda: pyro.sample("rewards", law),
        lambda reward: pyro.sample("glimpse", dist.Normal(reward, noise)),
        list(sds),
        {tuple(route): route for route in routes},
        repeat=True,
    )
