"""Ready policies. A policy is any callable `(belief, objective)`; most of these also choose in batches."""

from .bandits import OCBA, UCB1, SequentialHalving, Thompson, TopTwoThompson
from .best_first import AStar, GreedyBestFirst, WeightedAStar
from .blind import InformationGain, Uniform
from .bmps import BMPS
from .dynamic import Dynamic
from .myopic import Blinkered, Myopic, VOCPerCost
from .softmax import Softmax
from .uct import UCT

__all__ = [
    "AStar",
    "BMPS",
    "Blinkered",
    "Dynamic",
    "GreedyBestFirst",
    "InformationGain",
    "Myopic",
    "OCBA",
    "SequentialHalving",
    "Softmax",
    "Thompson",
    "TopTwoThompson",
    "UCB1",
    "UCT",
    "Uniform",
    "VOCPerCost",
    "WeightedAStar",
]
