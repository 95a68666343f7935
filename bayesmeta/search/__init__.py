"""Tree search and heuristic search on the user's own domain, as allocation of computation."""

from .graphs.domains import Grid, Task, sliding_tiles
from .graphs.movingai import Scenario, read_map, read_scenarios
from .graphs.picture import plot_effort
from .graphs.prior import HeuristicPrior
from .graphs.rules import AStar, GraphVOC, GreedyBestFirst, WeightedAStar
from .graphs.search import GraphResult, graph
from .trees.prior import TreePrior
from .trees.rules import UCT, BayesUCT, SequentialHalving, TreeVOC
from .trees.search import MoveSummary, TreeResult, tree

__all__ = [
    "AStar",
    "BayesUCT",
    "GraphResult",
    "GraphVOC",
    "GreedyBestFirst",
    "Grid",
    "HeuristicPrior",
    "MoveSummary",
    "Scenario",
    "SequentialHalving",
    "Task",
    "TreePrior",
    "TreeResult",
    "TreeVOC",
    "UCT",
    "WeightedAStar",
    "graph",
    "plot_effort",
    "read_map",
    "read_scenarios",
    "sliding_tiles",
    "tree",
]
