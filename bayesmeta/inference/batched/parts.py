"""The independent parts of a batch of conjugate beliefs: their readings, and blocks of one family.

A part addresses its readings by number. `rows` picks the beliefs that a step applies to, or is None for all.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...program.structure.readings import Reading
from ..counts import DRAW_NODES, NODE_COST, NODES, Counts, beyond
from ..families import Family, NormalFamily, Terms, stacked
from ..gaussian import MILD, Gaussian
from .base import BeliefBatch, NormalApproximation, padded
from .coefficients import Coefficients, in_order
from .hashing import row_keys
from .knowledge_gradient import excess, expected_maximum, kinks, main_kinks


class Readings:
    """One family's readings so far, packed into tensors on use."""

    def __init__(self, family: Family, device: torch.device, gaussian: Gaussian | None = None) -> None:
        self.family, self.device, self.gaussian = family, device, gaussian
        self.items: list[Reading] = []
        self.counts: int | None = 0

    def add(self, reading: Reading) -> int:
        self.items.append(reading)
        self.counts = None
        for cached in ("blocks", "terms", "mixes", "sharp"):
            vars(self).pop(cached, None)
        return len(self.items) - 1

    @cached_property
    def blocks(self) -> Tensor:
        return torch.tensor([reading.block for reading in self.items], device=self.device)

    @cached_property
    def terms(self) -> Terms:
        terms: Sequence[Any] = [reading.terms for reading in self.items]
        if self.gaussian is not None:  # re-expressed in the root posterior's own standard coordinates
            weights, offsets, noises = self.family.pack([term[:3] for term in terms])
            loadings = self.gaussian.root.loadings(weights)
            packed: Terms = [loadings, offsets + weights @ self.gaussian.mean, noises]
        else:
            if isinstance(self.family, NormalFamily):
                terms = [(r.terms[0][r.block], *r.terms[1:3]) for r in self.items]
            packed = self.family.pack(terms)
        return [term.to(self.device) for term in packed]

    @cached_property
    def sharp(self) -> bool:
        """Whether a Gaussian reading can leave so little of a variance that subtraction would lose it."""
        loadings, _, noises = self.terms
        sizes = loadings.square().amax(0)
        finest = sizes.masked_fill(sizes == 0, torch.inf).min()  # what a reveal may leave in doubt
        return bool((torch.where(noises > 0, noises, finest) < MILD * loadings.square().sum(-1)).any())

    @cached_property
    def mixes(self) -> Tensor | None:
        """For Normal readings, their coefficients on the earlier elements of the outcome, if any has them."""
        if not isinstance(self.family, NormalFamily) or not any(r.terms[3].any() for r in self.items):
            return None
        return stacked([reading.terms[3] for reading in self.items]).to(self.device)


def _allowing_for_bounds(gaps: Tensor, sds: Tensor, below: Tensor, above: Tensor) -> tuple[Tensor, Tensor]:
    """Gaps and standard deviations of a Normal with the same expected excess as a bounded, skewed quantity.

    The quantity can move `below` down and `above` up. It is close to Normal on the arcsine scale.
    """
    width = below + above + 1e-300
    start, target = below / width, ((below + gaps) / width).clamp_max_(1)
    stretch = (target * (1 - target)).sqrt_()
    angles = target.sqrt_().asin_() - start.sqrt().asin_()
    return angles.mul_(stretch).mul_(2 * width), sds * stretch / (start * (1 - start)).sqrt_().add_(1e-300)


def _by_kinks(counts: Counts, gaps: Tensor, slopes: Tensor) -> Tensor:
    """`[Q]`, the expected maximum of lines `[Q, G]` in a count less its mean: a tail sum for each kink."""
    rows, drops, rises = kinks(*(padded(x, x.shape[1] + 1) for x in (gaps, slopes)))  # with the leader's own line
    values = gaps.new_zeros(len(gaps))
    for some in rises.nonzero()[:, 0].split(2**17 // NODES) if rises.any() else ():
        places = (drops[some] / rises[some])[:, None]
        tails = counts.take(rows[some]).excess(1 - 2.0 * (places < 0), places.abs())
        values.index_add_(0, rows[some], rises[some] * tails)
    return values


@dataclass(frozen=True)
class Blocks:
    """Independent blocks of one family. Their states are `planes [S, B, blocks]`, which vectorise best."""

    readings: Readings
    stakes: Coefficients
    planes: Tensor

    @property
    def family(self) -> Family:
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
            counts = self.family.counts(self.state[0, readings.blocks], readings.terms)
            readings.counts = (
                1
                if counts is None
                else min(int(2 * counts.reach.minimum(counts.most / 2).max()) + 1, NODE_COST * DRAW_NODES)
            )
        return readings.counts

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

    def outcomes(self, rows: Tensor | None, readings: Tensor) -> tuple[Tensor, Tensor]:
        values, probs = self.family.outcomes(*self.select(readings[:, None], rows)[:2])
        return values.expand_as(probs)[:, 0], probs[:, 0]

    def updated(self, rows: Tensor | None, readings: Tensor, outcomes: Tensor) -> tuple["Blocks", Tensor]:
        """The part after the readings, and the change in those rows' expected utilities."""
        before, terms, blocks = self.select(readings[:, None], rows)
        after = self.family.updated(before, terms, outcomes[:, None])
        planes = self.planes.flatten(1).scatter(1, self._places(rows, blocks), after[:, 0].T)
        shift = (self.family.features(after) - self.family.features(before))[:, 0]
        moves = self.stakes.values.index_select(0, blocks[:, 0]).mul_(shift[..., None])
        part = Blocks(self.readings, self.stakes, planes.view_as(self.planes))
        return part, moves[:, 0] if moves.shape[1] == 1 else moves.sum(1)

    def previewed(self, readings: Tensor) -> tuple["Blocks", Tensor]:
        """The part after Normal readings, as to variance, and the utilities' slopes `[B, D]` in their surprise."""
        state, (weight, _, noise), blocks = self.select(readings[:, None])
        pull = weight * state[..., 1] * (weight**2 * state[..., 1] + noise + 1e-300).rsqrt()
        return self.updated(None, readings, torch.zeros_like(pull[:, 0]))[0], self.stakes.values[blocks[:, 0], 0] * pull

    def admits(self, readings: Tensor, outcomes: Tensor) -> Tensor:
        state, terms, _ = self.select(readings[:, None])
        after = self.family.updated(state, terms, outcomes[:, None])
        return (self.family.allows(terms, outcomes[:, None]) & after.isfinite().any(-1))[:, 0]

    def myopic(self, means: Tensor, readings: Tensor, tails: bool = False) -> Tensor:
        state, terms, blocks = self.select(readings)
        if isinstance(self.family, NormalFamily):
            variance, noise = state[..., 1], (terms[2] / terms[0] ** 2).nan_to_num(torch.inf, torch.inf)
            sds = (variance + (noise + 1e-300)).rsqrt_().mul_(variance)
            if (duel := self.stakes.duel(means, blocks)) is not None:  # a Normal is symmetric, so sides don't matter
                return excess(duel[0].abs_(), sds.mul_(duel[1][..., 0].abs()))
            gaps, scores = self.stakes.contest(means, blocks)
            return expected_maximum(gaps, scores[:, :, 0] * sds[..., None])
        gaps, scores = self.stakes.contest(means, blocks)
        if (counts := self.family.counts(state, terms)) is not None:
            slopes = scores[:, :, 0] * counts.step
            return self._over_counts(counts, gaps.expand_as(slopes), slopes, tails)
        shift, probs = self.family.shifts(state, terms)
        moves = shift @ scores if scores.shape[-1] > 1 else (shift * scores.mT).sum(-1, keepdim=True)
        return (probs * beyond(moves, gaps[:, :, None]).amax(-1)).sum(-1)

    @staticmethod
    def _over_counts(counts: Counts, gaps: Tensor, slopes: Tensor, tails: bool) -> Tensor:
        if (listed := counts.listed(NODE_COST * NODES)) is None:
            return _by_kinks(counts, gaps.flatten(0, 1), slopes.flatten(0, 1)).view(gaps.shape[:2])
        moves = counts.surplus(listed[0])[..., None] * slopes[:, :, None]
        values = (listed[1] * beyond(moves, gaps[:, :, None]).amax(-1)).sum(-1)
        if tails:  # redo those to which the counts left out could add a visible share
            reach = counts.reach[..., 0]
            faint = (values < 1e-7 * reach * slopes.abs().amax(-1)) & (reach < counts.most[..., 0])
            if len(rows := faint.flatten().nonzero()[:, 0]):
                values[faint] = _by_kinks(counts.take(rows), gaps[faint], slopes[faint])
        return values

    def normal_approximation(self, means: Tensor, readings: Tensor) -> NormalApproximation:
        state, terms, blocks = self.select(readings)
        gaps, scores = self.stakes.contest(means, blocks)
        sds = self.family.spread(state, scores).sqrt()
        if self.family.name in ("beta", "dirichlet"):
            mean = (self.family.features(state)[..., None] * scores).sum(-2)
            below, above = (
                mean - self.family.lowest(state, scores),
                -self.family.lowest(state, -scores) - mean,
            )
            gaps, sds = _allowing_for_bounds(gaps, sds, below, above)
        if scores.shape[-2] == 1 and gaps.shape[-1] > 2:
            sds = sds * scores[:, :, 0].sign()
        return NormalApproximation(*main_kinks(gaps, sds), self.family.worth(state, terms))

    def information(self, readings: Tensor) -> Tensor:
        return self.family.information(*self.select(readings)[:2])

    def _leads(self, leader: Tensor | None, rival: Tensor | None = None) -> Tensor:
        """Coefficients `[B, blocks, K, D]` of the leader's utility, or of zero, less each decision's or one's."""
        values, columns = self.stakes.values, self.stakes.by_decision
        if leader is None:
            return -values[None]
        return columns[leader][..., None] - (values if rival is None else columns[rival][..., None])

    def spread(self, leader: Tensor | None) -> Tensor:
        """`[B, D]` variances of the leader's lead over each decision."""
        return self.family.spread(self.state, self._leads(leader)).sum(1)

    def shortfall(self, leader: Tensor, rival: Tensor | None = None) -> Tensor:
        """`[B, D]`, how far that lead can fall under its mean; `[B, 1]` for one `rival` each."""
        leads = self._leads(leader, rival)
        expected = (self.family.features(self.state)[..., None] * leads).sum(-2)
        return (expected - self.family.lowest(self.state, leads)).sum(1)

    def deviations(self, count: int, rng: np.random.Generator) -> Tensor:
        """`[B, count, D]` draws of this part's share of the utilities, less its mean."""
        states = self.state[:, None].expand(-1, count, -1, -1).cpu().numpy()
        draws = torch.from_numpy(self.family.sample(states, rng)).to(self.state.device)
        return (draws - self.family.features(self.state)[:, None]).flatten(2) @ self.stakes.values.flatten(0, 1)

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
