"""The two things every kind of posterior shares: its interface, and weighted worlds drawn from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ..core.history import History
from ..program.worlds import Worlds

ISLANDS = 16


@dataclass(frozen=True)
class Population:
    """Weighted worlds that stand for a posterior.

    Attributes:
        worlds: N worlds.
        weights: `[N]`, float64, summing to 1.
        islands: The worlds form this many contiguous, equally long, statistically independent groups, whose
            spread measures Monte Carlo error. 1 when `exact`.
        exact: The worlds are every possible one, with their exact probabilities.
    """

    worlds: Worlds
    weights: torch.Tensor
    islands: int
    exact: bool = False


class Posterior(Protocol):
    """The law of the world given a history. Immutable."""

    @property
    def method(self) -> str:
        """ "enumeration", "conjugate", "gaussian", "smc", "nuts" or "svi"."""

    @property
    def diagnostics(self) -> Mapping[str, Any]: ...

    def conditioned(self, history: History, seed: int) -> "Posterior":
        """The posterior at `history`, which extends this one's. Raises `HistoryError` naming a bad step."""

    def population(self, size: int | None, seed: int) -> Population:
        """Worlds for computing values: those at hand if `size` is None, otherwise about `size` of them."""
