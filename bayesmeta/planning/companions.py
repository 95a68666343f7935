"""Scores a rollout in all the worlds that could have given its outcomes, and not only in the one that did.

A rollout's true world is one of K *companions*, each as likely to have been picked. So the mean of a score over
them, weighted by the likelihood of the outcomes so far, has the same expectation and less noise. Where the
likelihood of an outcome isn't at hand, all the weight goes to the true world, which keeps that so.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ..core.arrays import quantile_index
from ..core.hashing import row_keys
from ..inference.batched.likelihoods import NEGLIGIBLE, Tables
from ..inference.batched.weighted import by_option
from ..program.worlds import Worlds
from .signals import tabulated_faithfully

# The most companions, and the most utilities that they may have between them.
COMPANIONS, COMPANION_NUMBERS = 256, 4_096
MAX_OUTCOMES, MAX_TABLES = 64, 128
UNLISTED = 1e-4  # a table is complete if no world has more chance than this of an outcome that it lacks


def countable(tables: Tables, option: int) -> bool:
    """Whether a few outcomes, whose likelihoods are exact and quick, are nearly all that an option shows."""
    kernel = tables.program.kernel(*tables.recipes[option])
    if kernel.refusal or kernel.noisy or kernel.densities or tables.program.loops_in(*tables.recipes[option]):
        return False
    return tabulated_faithfully(tables, option) and len(tables.likelihood(option).kernel.outcomes) <= MAX_OUTCOMES


def weighed(chances: Tensor, likelihoods: Tensor, true: Tensor) -> Tensor:
    """`chances [B, K]` times `likelihoods`. If that leaves nothing, all goes to the `true [B]` companion."""
    chances = chances * likelihoods.to(chances.dtype)
    chances.scatter_add_(1, true[:, None], (chances.sum(1, keepdim=True) == 0).to(chances.dtype))
    return torch.threshold_(chances.div_(chances.sum(1, keepdim=True)), NEGLIGIBLE, 0)


class _Table(NamedTuple):
    """`outcomes [Y, W]`, their sorted `keys` and where each of those came from, and their `chances [Y, S, K]`."""

    outcomes: Tensor
    keys: Tensor
    order: Tensor
    chances: Tensor
    complete: bool


@dataclass(frozen=True)
class Companions:
    """S sets of K `worlds [S, K]`, which are rows of `thetas`, with their importance `weights [S, K]`.

    `wholes [S, D]` are the mean utilities in the island that each set stands for.
    """

    tables: Tables
    thetas: Worlds
    worlds: Tensor
    weights: Tensor
    wholes: Tensor
    _tables: dict[int, _Table | None] = field(default_factory=dict)
    _stakes: dict[int, Tensor] = field(default_factory=dict)

    def likelihoods(self, sets: Tensor, options: Tensor, outcomes: Tensor) -> Tensor:
        """`[B, K]` in those `sets [B]`, of the `outcomes` of `options`; all zero where they aren't at hand."""
        likelihoods = self.tables.weights.new_zeros(len(sets), self.worlds.shape[1])
        for option, rows in by_option(options) if self.worlds.shape[1] > 1 else ():
            if not (width := self.tables.layout(option).width):
                likelihoods[rows] = 1
            elif table := self._table(option):
                keys = row_keys(outcomes[rows, :width])
                places = torch.searchsorted(table.keys, keys).clamp_max(len(table.keys) - 1)
                found = table.chances.flatten(0, 1).index_select(0, table.order[places] * len(self.worlds) + sets[rows])
                likelihoods[rows] = found.mul_((table.keys[places] == keys)[:, None])
        return likelihoods

    def means(self, chances: Tensor, sets: Tensor, utilities: Tensor) -> Tensor:
        """`[B, D + 1]`, the weighted means of `utilities [N, D]`, up to a term for each world; and last that of 1."""
        if (width := utilities.shape[1] + 1) not in self._stakes:
            own = utilities[self.worlds.flatten()]
            own = torch.cat([own - own.amax(1, keepdim=True), torch.ones_like(own[:, :1])], 1)
            self._stakes[width] = (own * self.weights.view(-1, 1)).to(chances.dtype)
        members = sets[:, None].int() * chances.shape[1] + torch.arange(chances.shape[1]).to(sets.device, torch.int32)
        return embedding_bag(members, self._stakes[width], mode="sum", per_sample_weights=chances).double()

    def drawn(self, option: int, sets: Tensor, true: Tensor, uniforms: Tensor) -> Tensor | None:
        """`[B, W]` outcomes in the true worlds, with no call to the kernel, if its table has all that it shows."""
        if self.worlds.shape[1] == 1 or not (table := self._table(option)) or not table.complete:
            return None
        return table.outcomes[quantile_index(table.chances[:, sets, true].T.double(), uniforms)]

    def _table(self, option: int) -> _Table | None:
        if option not in self._tables and (len(self._tables) >= MAX_TABLES or not countable(self.tables, option)):
            self._tables[option] = None
        if option not in self._tables:
            outcomes, (worlds, places) = self.tables.likelihood(option).kernel.outcomes, self._distinct
            logs = self.tables.program.log_likelihood(worlds, *self.tables.recipes[option], outcomes)
            chances = logs.contiguous().exp_()
            complete = bool(((chances.sum(0) - 1).abs() < UNLISTED).all())
            chances = torch.threshold_(chances.to(self.tables.weights.dtype), NEGLIGIBLE, 0)[:, places]
            self._tables[option] = _Table(outcomes, *row_keys(outcomes).sort(), chances, complete)
        return self._tables[option]

    @cached_property
    def _distinct(self) -> tuple[Worlds, Tensor]:
        rows, places = self.worlds.unique(return_inverse=True)
        return self.thetas.take(rows), places
