"""The independent parts of a batch of conjugate beliefs: their readings, and blocks of one family.

A part addresses its readings by number. `rows` picks the beliefs that a step applies to, or is None for all.
"""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...conjugate.family import ConjugateFamily, Reading, Terms
from ...conjugate.gaussian import MILD, Gaussian, standard_shift, weights_of
from ...conjugate.knowledge_gradient import main_kinks
from ...core.arrays import stacked
from ...core.hashing import row_keys
from .base import BeliefBatch, NormalApproximation
from .coefficients import Coefficients, in_order


class Readings:
    """One family's readings so far, packed into tensors on use."""

    def __init__(self, family: ConjugateFamily, device: torch.device, gaussian: Gaussian | None = None) -> None:
        self.family, self.device, self.gaussian = family, device, gaussian
        self.items: list[Reading] = []
        self.counts: int | None = 0

    def add(self, reading: Reading) -> int:
        self.items.append(reading)
        self.counts = None
        for cached in ("blocks", "_packed", "terms", "mixes", "sharp"):
            vars(self).pop(cached, None)
        return len(self.items) - 1

    @cached_property
    def blocks(self) -> Tensor:
        return torch.tensor([reading.block for reading in self.items], device=self.device)

    @cached_property
    def _packed(self) -> Terms:
        packed = self.family.pack([reading.terms for reading in self.items])
        return packed if self.gaussian is None else [weights_of(self.items, len(self.gaussian.mean)), *packed[1:]]

    @cached_property
    def terms(self) -> Terms:
        packed = self._packed
        if self.gaussian is not None:  # re-expressed in the root posterior's own standard coordinates
            packed = [self.gaussian.root.loadings(packed[0]), packed[1] + packed[0] @ self.gaussian.mean, packed[2]]
        return [term.to(self.device) for term in packed]

    def renewed(self, gaussian: Gaussian | None) -> "Readings":
        """The same readings, packed once for all, for another root. None may be added afterwards."""
        twin = copy.copy(self)
        vars(twin).update(gaussian=gaussian, mixes=self.mixes)
        if self.items:
            vars(twin).update(blocks=self.blocks, _packed=self._packed)
        return twin

    @cached_property
    def sharp(self) -> bool:
        """Whether a Gaussian reading can leave so little of a variance that subtraction would lose it."""
        loadings, _, noises = self.terms
        sizes = loadings.square().amax(0)
        finest = sizes.masked_fill(sizes == 0, torch.inf).min()  # what a reveal may leave in doubt
        return bool((torch.where(noises > 0, noises, finest) < MILD * loadings.square().sum(-1)).any())

    @cached_property
    def mixes(self) -> Tensor | None:
        """The readings' coefficients on the earlier elements of the outcome, if any has them."""
        if all(reading.mix is None for reading in self.items):
            return None
        return stacked([np.zeros(0) if r.mix is None else r.mix for r in self.items]).to(self.device)


@dataclass(frozen=True)
class Blocks:
    """Independent blocks of one family. Their states are `planes [S, B, blocks]`, which vectorise best."""

    readings: Readings
    stakes: Coefficients
    planes: Tensor

    @property
    def family(self) -> ConjugateFamily:
        return self.readings.family

    @property
    def state(self) -> Tensor:
        """`[B, blocks, S]`."""
        return self.planes.permute(1, 2, 0)

    @property
    def size(self) -> int:
        return self.planes.shape[0] * self.planes.shape[2]

    @property
    def counts(self) -> int:
        """The most counts that one reading's outcomes span, in the first belief to ask since a reading was added."""
        readings = self.readings
        if readings.counts is None:
            readings.counts = self.family.summands(self.state[0, readings.blocks], readings.terms)
        return readings.counts

    @property
    def stake_numbers(self) -> int:
        """How many coefficients tie the utilities to it."""
        return self.stakes.numbers

    def option_work(self, decisions: int) -> float:
        """The numbers touched in valuing one option."""
        return self.stakes.work * (1 if self.stakes.work <= 2 * decisions else 8) + 30 * len(self.planes)

    def normal_leads(self, leader: int) -> Tensor:
        """`[D, n]`: in a root's Normal part, the loadings of each decision's lead on standard Normals."""
        weights = self.stakes.by_decision[..., 0]
        return (weights - weights[leader]) * self.state[0, :, 1].sqrt()

    def take(self, rows: Tensor) -> "Blocks":
        return Blocks(self.readings, self.stakes, self.planes.index_select(1, rows))

    def _places(self, rows: Tensor | None, blocks: Tensor) -> Tensor:
        """Where `blocks [B, M]` are in a flattened plane, repeated for each plane."""
        rows = torch.arange(self.planes.shape[1], device=blocks.device) if rows is None else rows
        return (rows[:, None] * self.planes.shape[2] + blocks).view(1, -1).expand(len(self.planes), -1)

    def select(self, readings: Tensor, rows: Tensor | None = None) -> tuple[Tensor, Terms, Tensor]:
        """The states `[B, M, S]`, terms and blocks that `readings [1 or B, M]` refer to."""
        blocks, planes = self.readings.blocks[readings], self.planes
        if len(blocks) > 1 or rows is not None:
            planes = planes.flatten(1).gather(1, self._places(rows, blocks)).unflatten(1, blocks.shape)
        elif not in_order(blocks[0], planes.shape[2]):
            planes = planes.gather(2, blocks.expand(*planes.shape[:2], -1))
        return planes.permute(1, 2, 0), [term[readings] for term in self.readings.terms], blocks

    def draw(self, rows: Tensor | None, readings: Tensor, uniform: Tensor) -> Tensor:
        state, terms, _ = self.select(readings[:, None], rows)
        return self.family.draw(state, terms, uniform[:, None])[:, 0]

    def outcomes(self, readings: Tensor) -> tuple[Tensor, Tensor]:
        values, probs = self.family.outcomes(*self.select(readings[:, None])[:2])
        return values.expand_as(probs)[:, 0], probs[:, 0]

    def updated(self, rows: Tensor | None, readings: Tensor, outcomes: Tensor) -> tuple["Blocks", Tensor]:
        """The part after the readings, and the change in those rows' expected utilities."""
        before, terms, blocks = self.select(readings[:, None], rows)
        after = self.family.updated(before, terms, outcomes[:, None])
        planes = self.planes.flatten(1).scatter(1, self._places(rows, blocks), after[:, 0].T)
        shift = (self.family.features(after) - self.family.features(before))[:, 0]
        return Blocks(self.readings, self.stakes, planes.view_as(self.planes)), self.stakes.moves(blocks[:, 0], shift)

    def previewed(self, readings: Tensor) -> tuple["Blocks", Tensor]:
        """The part after Normal readings, as to variance, and the utilities' slopes `[B, D]` in their surprise."""
        state, terms, blocks = self.select(readings[:, None])
        pull = standard_shift(state, terms) * terms[0].sign()
        return self.updated(None, readings, torch.zeros_like(pull[:, 0]))[0], self.stakes.moves(blocks[:, 0], pull)

    def admits(self, readings: Tensor, outcomes: Tensor) -> Tensor:
        state, terms, _ = self.select(readings[:, None])
        after = self.family.updated(state, terms, outcomes[:, None])
        return (self.family.allows(terms, outcomes[:, None]) & after.isfinite().any(-1))[:, 0]

    def myopic(self, means: Tensor, readings: Tensor, tails: bool = False) -> Tensor:
        state, terms, blocks = self.select(readings)
        gaps, scores = self.stakes.contest(means, blocks, signed=not self.family.symmetric)
        return self.family.myopic(state, terms, gaps, scores, tails)

    def normal_approximation(self, means: Tensor, readings: Tensor) -> NormalApproximation:
        state, terms, blocks = self.select(readings)
        gaps, scores = self.stakes.contest(means, blocks)
        gaps, sds = self.family.normal_approximation(state, gaps, scores)
        if scores.shape[-2] == 1 and gaps.shape[-1] > 2:
            sds = sds * scores[:, :, 0].sign()
        return NormalApproximation(*main_kinks(gaps, sds), self.family.worth(state, terms))

    def information(self, readings: Tensor) -> Tensor:
        return self.family.information(*self.select(readings)[:2])

    def spread(self, leader: Tensor | None) -> Tensor:
        """`[B, D]` variances of the leader's lead over each decision."""
        return self.stakes.of_leads(lambda leads: self.family.spread(self.state, leads), leader)

    def shortfall(self, leader: Tensor, rival: Tensor | None = None) -> Tensor:
        """`[B, D]`, how far that lead can fall under its mean; `[B, 1]` for one `rival` each."""
        features = self.family.features(self.state)[..., None]
        fall = lambda leads: (features * leads).sum(-2) - self.family.lowest(self.state, leads)
        return self.stakes.of_leads(fall, leader, rival)

    def deviations(self, count: int, rng: np.random.Generator) -> Tensor:
        """`[B, count, D]` draws of this part's share of the utilities, less its mean."""
        states = self.state[:, None].expand(-1, count, -1, -1).cpu()
        draws = self.family.sample(states, rng).to(self.state.device)
        return self.stakes.paid(draws - self.family.features(self.state)[:, None])

    def keys(self) -> Tensor:
        """`[B, blocks]`."""
        return row_keys(self.family.canonical(self.state))


class Factored(BeliefBatch):
    """The protocol of batches with independent conjugate blocks, for methods that value one block at a time."""

    @abstractmethod
    def single_readings(self, options: Tensor) -> Iterator[tuple[Blocks, Tensor, Tensor]]:
        """Each family's blocks, the positions among `options [M]` that are one reading of them, and those readings."""

    @abstractmethod
    def only_blocks(self) -> Blocks | None:
        """The blocks that every option is one reading of, numbered alike, if nothing else is uncertain."""
