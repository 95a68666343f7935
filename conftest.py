"""What the docstrings' examples may use without importing it."""

from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import pytest
import torch
from toy_games import Toy

import bayesmeta as bm


class Nim(Toy):
    """The game in docs/tree-search.md: take 1 to 3 stones, and whoever takes the last one wins."""

    def __init__(self, stones):
        self.stones = stones

    def current_player(self):
        return len(self.moves) % 2

    def legal_actions(self):
        return list(range(1, min(3, self.stones - sum(self.moves)) + 1))

    def is_terminal(self):
        return sum(self.moves) == self.stones

    def returns(self):
        return [1, -1] if self.current_player() else [-1, 1]


@pytest.fixture(autouse=True)
def example_setting(request, doctest_namespace):
    """Each example runs in an empty folder, and leaves no figure open."""
    if not isinstance(request.node, pytest.DoctestItem):
        yield
        return
    doctest_namespace.update(bm=bm, pyro=pyro, dist=dist, torch=torch, Path=Path, Nim=Nim)
    request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    plt.switch_backend("Agg")
    yield
    plt.close("all")
