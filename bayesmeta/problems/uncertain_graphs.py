"""Heuristic search as a `Problem`: expand the nodes of a graph whose edge costs are uncertain."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..core import arguments
from ..core.best_first import Frontier
from ..core.contexts import shielded
from ..core.errors import ArgumentError, LimitError
from ..core.history import History, Label, label
from ..core.problem import Problem

MAX_EDGES = 200
MAX_WORLDS = 2**17  # they are enumerated, since particles can't follow many exact reveals
GIVE_UP = "give up"
MISSING = -1.0  # how an expansion shows a missing edge, as outcomes must be finite

Edge = tuple[Label, Label]
Costs = float | Sequence[float] | Mapping[float, float]


class UncertainGraph(Problem):
    """The `Problem` that `uncertain_graph` makes. Its `frontier` serves the best-first policies."""

    def __init__(
        self,
        laws: dict[Edge, dict[float, float]],
        start: Label,
        goal: Label,
        heuristic: Mapping[Label, float] | None,
        penalty: float,
    ) -> None:
        self.start, self.goal, self.penalty = start, goal, penalty
        self._laws = {
            edge: [torch.tensor(list(part), dtype=torch.float64) for part in (law, law.values())]
            for edge, law in laws.items()
        }
        self._places = {edge: place for place, edge in enumerate(laws)}
        nodes = list(dict.fromkeys([start, *itertools.chain(*laws)]))
        self._out = {node: [edge for edge in laws if edge[0] == node] for node in nodes}
        # Between nodes with no edge, the index points one past the costs, where infinity will stand.
        self._between = torch.tensor([[self._places.get((a, b), len(laws)) for b in nodes] for a in nodes])
        cheapest = _shortest_paths({(head, tail): min(law) for (tail, head), law in laws.items()}, goal)
        self._least = {node: cheapest[node][0] if node in cheapest else math.inf for node in nodes}
        self.heuristic = self._least if heuristic is None else _estimates(heuristic, nodes, goal)
        super().__init__(
            self._world,
            self._expand,
            lambda history: list(self.frontier(history).nodes),
            decisions=self._choices,
            loss=self._excess,
            repeat=False,
            certificate=self._proved,
            order_matters=False,
        )

    def frontier(self, history: History) -> Frontier:
        """The `(g, h)` of each node that is reached but not expanded, and the incumbent's cost."""
        reached, closed = self._reached(history), {self.goal, *history.computations}
        waiting = [node for node in self._out if node in reached and node not in closed]
        nodes = {node: (reached[node][0], self.heuristic[node]) for node in waiting}
        return Frontier(nodes, reached[self.goal][0] if self.goal in reached else math.inf)

    def _reached(self, history: History) -> dict[Label, tuple[float, tuple[Label, ...]]]:
        seen = {
            edge: math.inf if cost == MISSING else cost
            for node, costs in history
            if costs is not None
            for edge, cost in zip(self._out[node], torch.as_tensor(costs).reshape(-1).tolist(), strict=False)
        }
        return _shortest_paths({edge: seen[edge] for edge in self._places if edge in seen}, self.start)

    def _world(self) -> dict[str, Tensor]:
        draws = enumerate(self._laws.values())
        costs = torch.stack([values[pyro.sample(f"edge_{n}", dist.Categorical(odds))] for n, (values, odds) in draws])
        steps = torch.cat([costs, torch.tensor([math.inf], dtype=costs.dtype)])[self._between]
        to_go = torch.tensor([0.0 if node == self.goal else math.inf for node in self._out], dtype=costs.dtype)
        for _ in self._out:
            to_go = torch.minimum(to_go, (steps + to_go).amin(-1))
        return {"costs": costs, "optimum": to_go[0].clamp(max=self.penalty)}

    def _expand(self, world: dict[str, Tensor], node: Label) -> Tensor | None:
        return self._costs(world, self._out[node]).nan_to_num(posinf=MISSING) if self._out[node] else None

    def _costs(self, world: dict[str, Tensor], edges: Iterable[Edge]) -> Tensor:
        return world["costs"][torch.tensor([self._places[edge] for edge in edges])]

    def _choices(self, history: History) -> list[Label]:
        reached = self._reached(history)
        return [reached[self.goal][1], GIVE_UP] if self.goal in reached else [GIVE_UP]

    def _excess(self, world: dict[str, Tensor], decision: Label) -> Tensor:
        if decision == GIVE_UP:
            return self.penalty - world["optimum"]
        # Adding from the goal backwards, as the optimum was, gives the best path a loss of exactly 0.
        cost = sum(self._costs(world, itertools.pairwise(decision)).flip(0).unbind(), torch.zeros(()))
        return cost.clamp(max=self.penalty) - world["optimum"]

    def _proved(self, history: History) -> Label | None:
        nodes, incumbent = self.frontier(history)
        if any(g + self._least[node] < min(incumbent, self.penalty) for node, (g, _) in nodes.items()):
            return None
        return self._choices(history)[0]


@shielded
def uncertain_graph(
    edges: Mapping[Edge, Costs],
    start: Label,
    goal: Label,
    *,
    heuristic: Mapping[Label, float] | None = None,
    penalty: float | None = None,
) -> UncertainGraph:
    """A directed graph with independent edge costs, to be crossed from `start` to `goal`.

    A computation expands a node that has been reached, once. It shows the costs of the edges out of it, as a
    vector in the order of `edges`. The decision is the incumbent, the cheapest path seen as a tuple of nodes,
    or "give up". The loss is its cost less the optimal cost. A certificate comes when no open node's g plus
    its least possible cost to go is below the incumbent's cost.

    Args:
        edges: For each `(tail, head)`, a cost, equally likely costs, or `{cost: probability}`. An infinite
            cost means that the edge is missing, which an expansion shows as -1.
        start, goal: Nodes, which are strings, integers or tuples of them.
        heuristic: Each node's h for the best-first policies; by default its least possible cost to go.
        penalty: The cost of giving up, at which every path's cost is capped too. The default is 1 plus the
            sum of all edges' highest finite costs, which is above any path's.

    Returns:
        The problem, with a `frontier(history)` for the best-first policies.

    Example:
        >>> problem = bm.problems.uncertain_graph({("s", "a"): (1, 5), ("a", "g"): 1, ("s", "g"): 4}, "s", "g")
        >>> bm.infer(problem, [("s", [1, 4]), ("a", [1])]).decision
        ('s', 'a', 'g')
    """
    if not isinstance(edges, Mapping) or not all(type(edge) is tuple and len(edge) == 2 for edge in edges):
        raise ArgumentError(f"edges must map (tail, head) pairs to costs, not {arguments.brief(edges)}.")
    if len(edges) > MAX_EDGES:
        raise LimitError(f"{len(edges):,} edges are past the limit of {MAX_EDGES}. Use search.graph.")
    laws = {label(edge): _law(edge, costs) for edge, costs in edges.items()}
    if math.prod(map(len, laws.values())) > MAX_WORLDS:
        raise LimitError(
            f"The edges' costs combine in more than the limit of {MAX_WORLDS:,} ways. Make fewer of them "
            "uncertain, or use search.graph."
        )
    start, goal = label(start), label(goal)
    for name, node in (("start", start), ("goal", goal)):
        if not any(node in edge for edge in laws):
            raise ArgumentError(f"{name} {node!r} is not an end of any edge.")
    if start == goal:
        raise ArgumentError(f"start and goal are both {start!r}, so there is nothing to search for.")
    if penalty is None:
        penalty = 1 + sum(max(filter(math.isfinite, law), default=0.0) for law in laws.values())
    return UncertainGraph(laws, start, goal, heuristic, arguments.positive("penalty", penalty))


@shielded
def uncertain_lattice(
    rows: int = 2, columns: int = 3, costs: Costs = (1, 4), *, penalty: float | None = None
) -> UncertainGraph:
    """An `uncertain_graph` of `(row, column)` nodes, crossed corner to corner by moves right and down.

    Args:
        rows, columns: Its size, in nodes.
        costs: What each edge may cost, as in `uncertain_graph`.
        penalty: The cost of giving up, as in `uncertain_graph`.

    Returns:
        The problem.

    Example:
        >>> bm.infer(bm.problems.uncertain_lattice(2, 2), [((0, 0), [1, 4])]).available
        ((0, 1), (1, 0))
    """
    rows, columns = (arguments.count(*size, most=MAX_EDGES) for size in (("rows", rows), ("columns", columns)))
    edges = {
        ((row, column), head): costs
        for row, column in itertools.product(range(rows), range(columns))
        for head in ((row, column + 1), (row + 1, column))
        if head[0] < rows and head[1] < columns
    }
    return uncertain_graph(edges, (0, 0), (rows - 1, columns - 1), penalty=penalty)


def _law(edge: Edge, costs: Any) -> dict[float, float]:
    """The probability of each cost that the edge can have."""
    if not isinstance(costs, Mapping):
        values = list(costs) if isinstance(costs, Iterable) and getattr(costs, "ndim", None) != 0 else [costs]
        values = [arguments.real(f"A cost of edge {edge!r}", value) for value in values]
        costs = {value: values.count(value) / len(values) for value in values}
    law = {
        arguments.real(f"A cost of edge {edge!r}", cost): arguments.real(f"A probability of edge {edge!r}", odds)
        for cost, odds in costs.items()
    }
    if not math.isclose(sum(law.values()), 1, abs_tol=1e-6) or min(*law, *law.values()) < 0:
        raise ArgumentError(
            f"Edge {edge!r} needs costs of at least 0, with probabilities that sum to 1, not {arguments.brief(law)}."
        )
    return {cost: odds for cost, odds in law.items() if odds > 0}


def _estimates(heuristic: Any, nodes: list[Label], goal: Label) -> dict[Label, float]:
    if not isinstance(heuristic, Mapping):
        raise ArgumentError(f"heuristic must map nodes to numbers, not {arguments.brief(heuristic)}.")
    return {node: arguments.real(f"heuristic[{node!r}]", heuristic.get(node)) for node in nodes if node != goal}


def _shortest_paths(costs: dict[Edge, float], source: Label) -> dict[Label, tuple[float, tuple[Label, ...]]]:
    """The cost and nodes of a cheapest path to each node that can be reached, by Bellman-Ford."""
    best: dict[Label, tuple[float, tuple[Label, ...]]] = {source: (0.0, (source,))}
    changed = True
    while changed:
        changed = False
        for (tail, head), cost in costs.items():
            if tail in best and best[tail][0] + cost < best.get(head, (math.inf,))[0]:
                best[head], changed = (best[tail][0] + cost, (*best[tail][1], head)), True
    return best
