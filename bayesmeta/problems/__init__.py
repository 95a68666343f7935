"""Ready problem families. They are ordinary Pyro programs, and get their speed as users' models do."""

from .arms import bernoulli_arms, gaussian_arms, stopping
from .information import information_counterexample
from .reward_graphs import bernoulli_tree, goal_graph, mouselab

__all__ = [
    "bernoulli_arms",
    "bernoulli_tree",
    "gaussian_arms",
    "goal_graph",
    "information_counterexample",
    "mouselab",
    "stopping",
]
