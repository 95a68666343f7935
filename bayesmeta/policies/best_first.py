"""A*, weighted A* and greedy best-first search as policies."""

import math
from dataclasses import dataclass, field
from typing import Any

from ..core import arguments
from ..core.actions import STOP
from ..core.best_first import priority, repays
from ..core.errors import ArgumentError
from ..core.objectives import Objective, check_objective
from ..inference.belief import Belief


@dataclass(frozen=True)
class WeightedAStar:
    """Expand the lowest g + `weight`·h, ties going to the lower h, while some g + h is below the incumbent.

    The problem needs a method `frontier(history)`, as those of `problems.uncertain_graph` have. Under a
    `Price` it stops once it has an incumbent and no g + `weight`·h promises to save more than the price.

    Args:
        weight: How much h counts against g.

    Example:
        >>> belief = bm.infer(bm.problems.uncertain_lattice(2, 2), [((0, 0), [1, 4])])
        >>> bm.policies.WeightedAStar(3)(belief, bm.Certificate())
        (0, 1)
    """

    weight: float = 2.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight", arguments.positive("weight", self.weight))

    def __call__(self, belief: Belief, objective: Objective, *, seed: int | None = None) -> Any:
        arguments.instance("belief", belief, Belief)
        check_objective(objective)
        problem: Any = belief.problem
        if not callable(getattr(problem, "frontier", None)):
            raise ArgumentError(
                f"{self!r} needs each computation's g and h. Use a problem from problems.uncertain_graph, or "
                "give yours a method frontier(history) that returns ({computation: (g, h)}, incumbent cost)."
            )
        proving = objective.needs_proof
        if proving and belief.certifies:
            return STOP
        nodes, incumbent = problem.frontier(belief.history)
        ranks = {}
        for node in belief.available:
            (g, h), cost = nodes[node], problem.cost_of(node, belief.history)
            ruled_out, price = g + h >= incumbent, objective.price * cost
            wanted = not ruled_out and (not price or repays(incumbent, g, h, self.weight, price))
            # If h overestimates, a proof needs the nodes that it rules out too.
            if objective.affords(cost) and (wanted or proving):
                ranks[node] = (ruled_out, priority(g, h, self.weight), h)
        return min(ranks, key=ranks.__getitem__, default=STOP)


@dataclass(frozen=True)
class AStar(WeightedAStar):
    """Expand the lowest g + h: `WeightedAStar` at weight 1.

    Example:
        >>> belief = bm.infer(bm.problems.uncertain_lattice(2, 2), [((0, 0), [1, 4])])
        >>> bm.policies.AStar()(belief, bm.Certificate())
        (0, 1)
    """

    weight: float = field(default=1.0, init=False, repr=False)


@dataclass(frozen=True)
class GreedyBestFirst(WeightedAStar):
    """Expand the lowest h: the limit of `WeightedAStar` as its weight grows.

    Example:
        >>> belief = bm.infer(bm.problems.uncertain_lattice(2, 2), [((0, 0), [1, 4])])
        >>> bm.policies.GreedyBestFirst()(belief, bm.Certificate())
        (0, 1)
    """

    weight: float = field(default=math.inf, init=False, repr=False)

    def __post_init__(self) -> None:
        """This weight is infinite by design, so it isn't checked."""
