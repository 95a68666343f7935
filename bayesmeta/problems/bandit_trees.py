"""Tree search as a `Problem`: sample leaves or expand nodes, then choose a move or a path.

A node's label is the tuple of moves that leads to it.
"""

import itertools
from collections.abc import Sequence

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..core import arguments
from ..core.contexts import shielded
from ..core.errors import ArgumentError, LimitError
from ..core.history import History
from ..core.problem import Problem
from .arms import gaussian_arms

MAX_LEAVES = 2_048
NUGGET = 1e-9  # keeps a smooth kernel positive definite

Path = tuple[int, ...]


def _levels(depth: int, branching: int) -> list[list[Path]]:
    """The nodes at each depth, from the root down."""
    depth = arguments.count("depth", depth, most=MAX_LEAVES.bit_length())
    if arguments.count("branching", branching, least=2) ** depth > MAX_LEAVES:
        raise LimitError(f"The tree has {branching**depth:,} leaves, past the limit of {MAX_LEAVES:,}.")
    return [list(itertools.product(range(branching), repeat=level)) for level in range(depth + 1)]


@shielded
def bandit_tree(
    depth: int = 7,
    branching: int = 2,
    *,
    length_scale: float = 4.0,
    noise: float = 0.5,
    commit: int | None = None,
) -> Problem:
    """A tree whose leaves have correlated standard Normal values. A computation samples a leaf with noise.

    Args:
        depth: The number of moves from the root to a leaf.
        branching: The number of moves at each node.
        length_scale: Leaves d places apart have correlation exp(-d² / (2 length_scale²)).
        noise: The standard deviation of a sample.
        commit: How many moves are decided now; a decision is worth the best leaf below it. The default, all
            of them, picks a leaf, and keeps the whole problem linear-Gaussian. 1 picks the root move only.

    Returns:
        The problem, whose labels are paths of moves.

    Example:
        >>> bm.infer(bm.problems.bandit_tree(depth=2)).available
        ((0, 0), (0, 1), (1, 0), (1, 1))
    """
    levels = _levels(depth, branching)
    decisions = levels[depth if commit is None else arguments.count("commit", commit, most=depth)]
    places = {leaf: place for place, leaf in enumerate(levels[-1])}
    line = torch.arange(len(places), dtype=torch.float64) / arguments.positive("length_scale", length_scale)
    correlation = ((1 - NUGGET) * torch.exp(-0.5 * (line[:, None] - line) ** 2)).fill_diagonal_(1)
    leaves = gaussian_arms(len(places), noise=arguments.positive("noise", noise), correlation=correlation)

    def best_below(values: Tensor) -> Tensor:
        return values if decisions is levels[-1] else values.reshape(len(decisions), -1).amax(-1)

    return Problem(
        leaves.prior,
        lambda values, leaf: leaves.observe(values, places[leaf]),
        list(places),
        decisions=decisions,
        utilities=best_below,
    )


@shielded
def expansion_tree(rewards: Sequence[Sequence[float]] = ((-1, 1), (-2, 2), (-4, 4)), branching: int = 2) -> Problem:
    """A tree that is known only as far as it has been expanded. A move at depth d earns one of `rewards[d]`.

    A computation expands a node, once: it shows the rewards of the node's moves, as a vector, and makes its
    children available. The root, `()`, comes first. A decision is a root move, such as `(0,)`, and is worth
    the best total reward of a path that starts with it.

    Args:
        rewards: For each depth, the equally likely rewards of a move.
        branching: The number of moves at each node.

    Returns:
        The problem.

    Example:
        >>> bm.infer(bm.problems.expansion_tree([(-1, 1), (-2, 2)]), [((), [1, -1])]).available
        ((0,), (1,))
    """
    try:
        values = [torch.tensor([float(reward) for reward in level], dtype=torch.float64) for level in rewards]
    except (TypeError, ValueError):
        values = []
    if not values or not all(len(level) and level.isfinite().all() for level in values):
        raise ArgumentError(f"rewards must list finite numbers for each depth, not {arguments.brief(rewards)}.")
    levels = _levels(len(values), branching)
    inner = [node for level in levels[:-1] for node in level]
    places = {node: place for place, node in enumerate(inner)}
    laws = [
        dist.Categorical(torch.ones(len(nodes), branching, len(level))).to_event(2)
        for nodes, level in zip(levels, values, strict=False)
    ]

    def prior() -> Tensor:
        return torch.cat([values[depth][pyro.sample(f"depth_{depth}", law)] for depth, law in enumerate(laws)])

    def frontier(history: History) -> list[Path]:
        expanded = set(history.computations)
        return [node for node in inner if not node or node[:-1] in expanded]

    def best_totals(earned: Tensor) -> Tensor:
        by_depth = earned.split([len(level) for level in levels[:-1]])
        totals = by_depth[-1]
        for above in reversed(by_depth[:-1]):
            totals = above + totals.amax(-1).reshape(above.shape)
        return totals[0]

    return Problem(
        prior,
        lambda earned, node: earned[places[node]],
        frontier,
        decisions=levels[1],
        utilities=best_totals,
        repeat=False,
        order_matters=False,
    )
