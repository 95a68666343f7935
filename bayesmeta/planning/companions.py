"""Scores a rollout in all the worlds that could have given its outcomes, and not only in the one that did.

A rollout's true world is one of K *companions*, each as likely to have been picked. So the mean of a score over
them, weighted by the likelihood of the outcomes so far, has the same expectation and less noise. Where the
likelihood of an outcome isn't at hand, all the weight goes to the true world, which keeps that so.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ..core.arrays import quantile_index
from ..core.hashing import row_keys
from ..inference.batched.likelihoods import FEW_DIMENSIONS, NEGLIGIBLE, Tables
from ..inference.batched.weighted import by_option
from ..inference.tables import systematic
from ..program.worlds import Worlds
from .signals import tabulated_faithfully

# The most companions, and the most utilities that they may have between them.
COMPANIONS, COMPANION_NUMBERS = 256, 4_096
MAX_OUTCOMES, MAX_TABLES = 64, 128
LEAST, IMPOSSIBLE = math.log(NEGLIGIBLE), -1e4
# A log likelihood is interpolated between so many nodes, if its error is at most this share of its spread.
STENCIL, INTERPOLATED = 4, 0.003
UNLISTED = 1e-4  # a table is complete if no world has more chance than this of an outcome that it lacks


class Lookup(Enum):
    """How the likelihood of an option's outcome is found in a table."""

    LISTED = "its few outcomes are nearly all that it shows"
    SMOOTH = "it is a number, whose log likelihood can be interpolated"


def lookup_of(tables: Tables, option: int) -> Lookup | None:
    """None unless the likelihoods are quick, and exact to well within the noise of rollouts."""
    program, recipe = tables.program, tables.recipes[option]
    kernel = program.kernel(*recipe)
    many = tables.unknowns > FEW_DIMENSIONS  # then a few numbers leave all the weight on the true world
    if kernel.refusal or kernel.noisy or (kernel.densities and many) or program.loops_in(*recipe):
        return None
    if not tabulated_faithfully(tables, option):
        return None
    if len((table := tables.likelihood(option).kernel).outcomes) > MAX_OUTCOMES:
        return None
    if not kernel.densities and (table.widths is None or table.widths.max() <= 1):
        return Lookup.LISTED
    if kernel.atoms or len(nodes := table.outcomes[:, 0]) < STENCIL or many:
        return None
    between = (nodes[1:] + nodes[:-1]) / 2
    between = nodes[0] + table.step * ((between - nodes[0]) / table.step).round() if table.step else between
    worlds = tables.population.worlds.take(systematic(tables.population.weights, COMPANIONS, 0))
    logs = program.log_likelihood(worlds, *recipe, torch.cat([nodes, between])[:, None]).clamp_min(IMPOSSIBLE)
    (known, truth), (places, shares) = logs.split([len(nodes), len(between)]), _stencil(nodes, between)
    masses = truth.exp() * nodes.diff()[:, None]
    errors = embedding_bag(places, known, mode="sum", per_sample_weights=shares) - truth
    centred = (own - (truth.softmax(1) * own).sum(1, keepdim=True) for own in (errors, truth))
    error, signal = ((masses * own.square()).sum() for own in centred)
    return Lookup.SMOOTH if error <= INTERPOLATED**2 * signal else None


def _stencil(nodes: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """For `values [B]`, the places `[B, STENCIL]` of the nearest `nodes`, and Lagrange's weights for them."""
    firsts = (torch.searchsorted(nodes, values.contiguous()) - STENCIL // 2).clamp_(0, len(nodes) - STENCIL)
    places = firsts[:, None] + torch.arange(STENCIL, device=nodes.device)
    near = nodes[places]
    ratios = (values[:, None] - near)[:, None] / (near[..., None] - near[:, None])
    ratios.diagonal(dim1=1, dim2=2).fill_(1)
    return places, ratios.prod(-1)


def at_stake(utilities: Tensor, tables: Tables) -> Tensor:
    """`utilities [N, D]`, less each world's best if they are those of decisions."""
    return utilities if tables.scoring_rule else utilities - utilities.amax(1, keepdim=True)


def relative(logs: Tensor) -> Tensor:
    """Likelihoods `[B, K]` from their logs, which it overwrites. The highest in a row is 1, unless all are 0."""
    return torch.threshold_(logs.sub_(logs.amax(1, keepdim=True).clamp_min_(-1e30)), LEAST, -torch.inf).exp_()


def weighed(chances: Tensor, likelihoods: Tensor, true: Tensor) -> Tensor:
    """`chances [B, K]`, which it overwrites, times `likelihoods`. If nothing is left, all goes to the `true [B]`."""
    totals = chances.mul_(likelihoods.to(chances.dtype)).sum(1, keepdim=True)
    chances.scatter_add_(1, true[:, None], lost := (totals == 0).to(chances.dtype))
    return torch.threshold_(chances.div_(totals + lost), NEGLIGIBLE, 0)


class _Table(NamedTuple):
    """`outcomes [Y, W]`, their sorted `keys` and where each of those came from, and their `logs [Y, S, K]`."""

    outcomes: Tensor
    keys: Tensor
    order: Tensor
    logs: Tensor
    complete: bool


@dataclass(frozen=True)
class Companions:
    """S sets of K `worlds [S, K]`, which are rows of `thetas`, with their importance `weights [S, K]`.

    `wholes [S, D + 1]` are the `means` of the whole island that each set stands for.
    """

    tables: Tables
    thetas: Worlds
    worlds: Tensor
    weights: Tensor
    wholes: Tensor
    lookup: Callable[[int], Lookup | None]
    _tables: dict[int, _Table | None] = field(default_factory=dict)
    _coefficients: dict[int, Tensor] = field(default_factory=dict)
    _stakes: dict[int, Tensor] = field(default_factory=dict)

    @property
    def tabulated(self) -> int:
        """How many options it has had to look up."""
        return len(self._tables)

    def likelihoods(self, sets: Tensor, options: Tensor, outcomes: Tensor) -> Tensor:
        """`[B, K]` in those `sets [B]`, of the `outcomes` of `options`; all zero where they aren't at hand."""
        logs = self.tables.weights.new_empty(len(sets), self.worlds.shape[1])
        for option, rows in by_option(options):
            logs.index_copy_(0, rows, self.logs(option, sets[rows], outcomes[rows]))
        return relative(logs)

    def logs(self, option: int, sets: Tensor, outcomes: Tensor) -> Tensor:
        """The logs of one option's `likelihoods`, up to a term for each row."""
        width, count = self.tables.layout(option).width, self.worlds.shape[1]
        if count == 1 or not width or not (table := self._table(option)):
            return self.tables.weights.new_full((len(sets), count), -torch.inf if width else 0.0)
        if self.lookup(option) is Lookup.SMOOTH:
            nodes, values = table.outcomes[:, 0], outcomes[:, 0]
            (places, shares), known = _stencil(nodes, values), (nodes[0] <= values) & (values <= nodes[-1])
            rows, shares = places * len(self.worlds) + sets[:, None], shares.to(table.logs.dtype)
            found = embedding_bag(rows, table.logs.flatten(0, 1), mode="sum", per_sample_weights=shares)
        else:
            keys = row_keys(outcomes[:, :width])
            places = torch.searchsorted(table.keys, keys).clamp_max(len(table.keys) - 1)
            found = table.logs.flatten(0, 1).index_select(0, table.order[places] * len(self.worlds) + sets)
            known = table.keys[places] == keys
        return found if known.all() else found.masked_fill_(~known[:, None], -torch.inf)

    def linear(self, option: int, coefficients: Callable[[Tensor], Tensor], sets: Tensor, statistics: Tensor) -> Tensor:
        """`logs` that are `statistics [B, J]` times an option's `coefficients(worlds) [S, K, J]`."""
        if option not in self._coefficients:
            found = coefficients(self.worlds)
            found = (found - found.median(1, keepdim=True).values).mT.flatten(0, 1)
            self._coefficients[option] = found.to(self.tables.weights.dtype)
        table, width = self._coefficients[option], statistics.shape[1]
        rows = sets[:, None] * width + torch.arange(width, device=sets.device)
        return embedding_bag(rows, table, mode="sum", per_sample_weights=statistics.to(table.dtype))

    def means(self, chances: Tensor, sets: Tensor, utilities: Tensor) -> Tensor:
        """`[B, D + 1]`, the weighted means of `utilities [N, D]`, up to a term for each world; and last that of 1."""
        if (width := utilities.shape[1] + 1) not in self._stakes:
            own = utilities[self.worlds.flatten()]
            own = torch.cat([at_stake(own, self.tables), torch.ones_like(own[:, :1])], 1)
            self._stakes[width] = (own * self.weights.view(-1, 1)).to(chances.dtype)
        members = sets[:, None].int() * chances.shape[1] + torch.arange(chances.shape[1]).to(sets.device, torch.int32)
        return embedding_bag(members, self._stakes[width], mode="sum", per_sample_weights=chances).double()

    def drawn(self, option: int, sets: Tensor, true: Tensor, uniforms: Tensor) -> Tensor | None:
        """`[B, W]` outcomes in the true worlds, with no call to the kernel, if its table has all that it shows."""
        if self.worlds.shape[1] == 1 or not (table := self._table(option)) or not table.complete:
            return None
        return table.outcomes[quantile_index(table.logs[:, sets, true].T.double().exp(), uniforms)]

    def _table(self, option: int) -> _Table | None:
        if option not in self._tables and (len(self._tables) >= MAX_TABLES or not self.lookup(option)):
            self._tables[option] = None
        if option not in self._tables:
            outcomes, (worlds, places) = self.tables.likelihood(option).kernel.outcomes, self._distinct
            logs = self.tables.program.log_likelihood(worlds, *self.tables.recipes[option], outcomes)
            if self.lookup(option) is Lookup.SMOOTH:  # float32 must keep a weak step's small differences
                logs, complete = (logs - logs.amax(1, keepdim=True)).clamp_min_(IMPOSSIBLE), False
            else:
                complete = bool(((logs.exp().sum(0) - 1).abs() < UNLISTED).all())
            logs = logs.to(self.tables.weights.dtype).contiguous()[:, places]
            self._tables[option] = _Table(outcomes, *row_keys(outcomes).sort(), logs, complete)
        return self._tables[option]

    @cached_property
    def _distinct(self) -> tuple[Worlds, Tensor]:
        rows, places = self.worlds.unique(return_inverse=True)
        return self.thetas.take(rows), places
