"""Expected utilities under a Gaussian belief about the latents, from the user's own utility in a few worlds.

The worlds are particles, moved by regression until their latents have the belief's mean and covariance, as in an
ensemble Kalman filter. So the utility may have any form. It only guides an agent, and scores nothing.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.errors import ModelError
from ..core.internals import tree_flatten, tree_unflatten
from ..core.losses import TargetLoss
from ..core.seeds import generator
from ..inference.batched.likelihoods import Tables
from ..inference.batched.mdp import PYTHON_CALL
from ..inference.scoring_rules import Quadratic, ScoringRule
from ..inference.tables import systematic
from ..inference.utility_table import realised
from ..program.rows import columns, rounded
from ..program.worlds import Worlds

MEMBERS, BLURRED = 32, 0.08  # four times as many are taken if their noise loses this share of the gain
FITTED, TRIED, PROBED = 4_096, 512, 128  # the particles that are regressed on, decided in, and changed by each latent
PANELS, RIDGE = 8, 0.03  # the other sets of members that weights are fitted to, and the penalty on those weights
MAX_NUMBERS = 2_048  # in a world and its utilities
# An ensemble is used if a linear fit loses this share of its gain, or the second if the utility takes a Python loop.
MISSED, MISSED_IF_SLOW = 0.03, 0.3
IDLE = 0.01  # a latent with this share of the strongest one's effect on a utility is taken to have none
KNOTS, REACH = 64, 3.5  # of the quantile functions, in Normal scores


class Curvature(NamedTuple):
    """For B beliefs: utilities' `means [B, D]`, `slopes [B, K, D]` beyond the linear fit's, and the variance left."""

    means: Tensor
    slopes: Tensor
    rest: Tensor


class Anchor(NamedTuple):
    """For beliefs whose true means are known: by how much the members' `errors [B, D]` show, and their `spread`."""

    errors: Tensor
    spread: Tensor


class Coordinates:
    """The P numbers of a world, as `points [N, P]`: raw, or as Normal scores where those are nearer to linear.

    They are Θ's, or `replayed` they are the sites', so that what the prior derives from them stays consistent.
    """

    def __init__(self, tables: Tables, worlds: Worlds, fit: Tensor, latents: Tensor, replayed: bool) -> None:
        self.program, self.replayed = tables.program, replayed
        self.leaves, self.structure = tree_flatten(worlds.sites if replayed else worlds.theta)
        values = torch.cat([leaf.reshape(len(worlds), -1).double() for leaf in self.leaves], 1)
        (ordered, order), count = values.sort(0), len(values)
        levels = (torch.arange(count).to(values) + 0.5) / count
        scores = torch.empty_like(values).scatter_(0, order, torch.special.ndtri(levels)[:, None].expand_as(order))
        explained = lambda own: (latents @ (fit @ own)).var(0) / own.var(0)
        whole = (values % 1 == 0).all(0)
        self.scored = ((explained(scores) > explained(values) + 0.02) & ~whole).nonzero()[:, 0]
        self.whole, self.points = whole.nonzero()[:, 0], values.index_copy(1, self.scored, scores[:, self.scored])
        self.low, self.high = (own[:, None] for own in self.points.aminmax(dim=0))
        knots = torch.special.ndtr(torch.linspace(-REACH, REACH, KNOTS + 1).to(values))
        self.quantiles = ordered[(knots * count).long()][:, self.scored].T.contiguous()

    def worlds(self, points: Tensor) -> Worlds:
        """From `points [P, n]`, which it overwrites. Each number is one that some particle nearly has."""
        points.clamp_(self.low, self.high)
        if len(self.scored):
            places = points[self.scored].add_(REACH).mul_(KNOTS / (2 * REACH)).clamp_(0, KNOTS - 1e-6)
            left = places.long()
            points[self.scored] = self.quantiles.gather(1, left).addcmul_(
                self.quantiles.diff().gather(1, left), places.frac_()
            )
        if len(self.whole):
            points[self.whole] = points[self.whole].round_()
        parts, size = points.split([leaf[0].numel() for leaf in self.leaves]), points.shape[1]
        leaves = [
            part.T.reshape(size, *leaf.shape[1:]).to(leaf.dtype) for part, leaf in zip(parts, self.leaves, strict=True)
        ]
        tree: Any = tree_unflatten(leaves, self.structure)
        return self.program.replay(tree, size) if self.replayed else Worlds({}, tree, size)


@dataclass
class Ensemble:
    """S worlds, its *members*, for the K latents and D decisions that were known when it was made.

    Attributes:
        loadings: `[K, P]`, how the coordinates move with the latents.
        common: `[D]`, weights that give the part of the utilities which all decisions share, if there is much.
        stakes: `[K, D]`, the linear fit.
        effects: `[K, D]`, the share of what that leaves which changes with each latent.
        design: `[S, K]`, the members' latents at the start; `private [P, S]` is the rest of them.
        tilts: `[S, D]`, added to the members' equal weights so that they agree with many more.
        missed: The share of its gain that the linear fit loses, if the latents were known.
    """

    tables: Tables
    coordinates: Coordinates
    decisions: list[Any]
    loadings: Tensor
    common: Tensor
    stakes: Tensor
    effects: Tensor
    design: Tensor
    private: Tensor
    tilts: Tensor
    missed: float = 0.0

    @classmethod
    def fitted(cls, tables: Tables, latents: Tensor) -> "Ensemble | None":
        """For `latents [N, K]` on the particles; None unless it decides clearly better than a linear fit."""
        population, program = tables.population, tables.program
        if program.prior.breadth + len(tables.columns) > MAX_NUMBERS or len(tables.columns) < 2:
            return None
        rows = systematic(population.weights, FITTED, tables.seed)
        rows = rows[torch.arange(FITTED, device=rows.device) * 1_567 % FITTED]  # so that any few are well spread
        worlds, latents, table = population.worlds.take(rows), latents[rows], tables.stakes.table[rows]
        latents = latents - latents.mean(0)
        fit = torch.linalg.pinv(latents.T @ latents, hermitian=True) @ latents.T
        linear = table.mean(0) + latents @ (fit @ table)
        rule, first = tables.scoring_rule, table.mean(0).expand_as(table)
        lost = lambda means, truth: float(
            (realised(truth, truth, rule) - realised(means[: len(truth)], truth, rule)).mean()
        )
        if lost(linear, table) <= MISSED * lost(first, table):
            return None
        best, errors = None, _errors(linear[:TRIED], table[:TRIED], table, rule)
        for replayed in (False, True)[: 1 + _derives(worlds) * (not program.prior.loops)]:
            with suppress(ModelError):  # the functions may refuse a world that breaks a constraint of the prior
                found = cls._of(tables, Coordinates(tables, worlds, fit, latents, replayed), latents, fit, table)
                known = latents[: PROBED if found.slow else TRIED]
                means = found._utilities(known, known.diag_embed().zero_()).nanmean(1)
                if (own := _errors(means, table[: len(known)], table, rule)) < 0.9 * errors:
                    # Both are scored by the better forecast, which has none of the noise of what is never learned.
                    best, errors, found.missed = found, own, lost(linear, means) / max(lost(first, means), 1e-300)
        if best is None or not best.missed > (MISSED_IF_SLOW if best.slow else MISSED):
            return None
        with suppress(ModelError):
            best.effects = best._effects(latents, best.coordinates.points)
            best = best._panel(latents, 0, MEMBERS)
            if not best.slow:
                best = best._panel(latents, 0, 4 * MEMBERS) if best._blurred(latents) > BLURRED else best
                best.tilts = best._tilts(latents)
        return best

    @classmethod
    def _of(cls, tables: Tables, coordinates: Coordinates, latents: Tensor, fit: Tensor, table: Tensor) -> "Ensemble":
        loadings, rest = fit @ coordinates.points, table - latents @ (fit @ table)
        shared = (rest - rest.mean(1, keepdim=True)).var(0).sum() < 0.3 * rest.var(0).sum()
        common = torch.full_like(table[0], float(shared and not tables.scoring_rule) / table.shape[1])
        stakes = fit @ (table - (table @ common)[:, None])
        decisions, none = list(tables.columns), stakes[:0]
        found = cls(tables, coordinates, decisions, loadings, common, stakes, torch.ones_like(stakes), none, none, none)
        return found._panel(latents, 0, MEMBERS)

    def _panel(self, latents: Tensor, number: int, size: int) -> "Ensemble":
        """With that `number`'s `size` particles as its members.

        They get the means of all the particles, and their covariances with the latents of most effect. That takes
        most of the noise out of so few draws.
        """
        own, points = (values[number * size : (number + 1) * size] for values in (latents, self.coordinates.points))
        jitter = torch.rand(own.shape, generator=generator(number, own.device), dtype=own.dtype, device=own.device)
        scores = torch.special.ndtri(((own + 0.1 * jitter).argsort(0).argsort(0).to(own) + 0.5) / size)
        tied = (own.sort(0).values.diff(dim=0) < 0.3 / size).sum(0) > size / 2  # a few values would make chances jump
        design, private = torch.where(tied & own.any(0), scores, own - own.mean(0)), points - own @ self.loadings
        main = self.effects.amax(1).topk(min(3 * size // 4, int(self.effects.any(1).sum()))).indices
        left, sizes, right = torch.linalg.svd(design[:, main], full_matrices=False)
        design[:, main] = white = size**0.5 * left * (sizes > 1e-9) @ right
        private = private - private.mean(0)
        private = private - white @ (white.T @ private) / size + self.coordinates.points.mean(0)
        return replace(self, design=design, private=private.T, tilts=own.new_zeros(size, len(self.decisions)))

    @property
    def slow(self) -> bool:
        """Whether the utility takes a Python call for each world."""
        return self.tables.program.loops_in_stakes

    @property
    def work(self) -> float:
        """The numbers touched for one belief."""
        (latents, width), decisions = self.loadings.shape, len(self.decisions)
        each = width * (3 + 3 * self.coordinates.replayed + latents / 16) + decisions * (8 + latents / 16)
        each += 6 * len(self.coordinates.scored) + 4 * len(self.coordinates.whole) + 20 * PYTHON_CALL * self.slow
        return len(self.design) * (40 + 1.5 * each) + 2_000 + latents**2 * (width + decisions + latents) / 8

    def _at(self, points: Tensor) -> Tensor:
        """`[n, D]`, the utilities at `points [P, n]`, with NaN where one is undefined."""
        program, worlds = self.tables.program, self.coordinates.worlds(points)
        if not isinstance(loss := program.problem.loss, TargetLoss):
            table = program.tried(worlds, self.decisions)
        elif isinstance(rule := self.tables.scoring_rule, Quadratic):
            table = rule.table(program.apply(loss.target, worlds))
        else:
            examples = self.tables.population.worlds.take(self.tables.stakes.table.argmax(0))
            shown, classes = (rounded(columns(program.apply(loss.target, own))) for own in (worlds, examples))
            table = (shown[:, None] == classes).all(-1).double() - float(not rule)
        table = table if table.sum().isfinite() else table.nan_to_num(torch.nan, torch.nan, torch.nan)
        return table - (table @ self.common)[:, None] if self.common.any() else table

    def _utilities(self, centres: Tensor, roots: Tensor) -> Tensor:
        """`[B, S, D]`, for latents with `centres [B, K]` and the `roots [B, K, K]` of their covariances."""
        moves = self.loadings.T @ torch.cat([roots, centres[..., None]], 2).transpose(0, 1).flatten(1)
        design = torch.cat([self.design.T, torch.ones_like(self.design.T[:1])])
        points = (moves.view(-1, len(design)) @ design).view(len(moves), len(roots), -1).add_(self.private[:, None])
        return self._at(points.flatten(1)).unflatten(0, (len(roots), -1))

    def _effects(self, latents: Tensor, points: Tensor) -> Tensor:
        """Total effects, by redrawing one latent at a time. Absolute changes stand up to heavy tails."""
        count = PROBED if self.slow else 4 * PROBED
        steps = (latents[count : 2 * count] - latents[:count]).T
        moved = points[:count] + steps[..., None] * self.loadings[:, None]
        table = self._at(torch.cat([points[:count], moved.flatten(0, 1)]).T.contiguous()).unflatten(0, (-1, count))
        changes = (table[1:] - table[0] - steps[..., None] * self.stakes[:, None]).abs().nanmean(1).square()
        changes = changes.nan_to_num(0)
        return changes * (changes > IDLE * changes.amax(0)) / changes.sum(0).clamp_min(1e-300)

    def _blurred(self, latents: Tensor) -> float:
        """The share of the gain that is lost to the members' noise, once the latents are nine tenths known."""
        centres, covariance = 0.9**0.5 * latents[-TRIED // 2 :], 0.1 * torch.eye(latents.shape[1]).to(latents)[None]
        panels = (self._panel(latents, number, MEMBERS) for number in range(6))
        means = torch.stack([own._scatter(centres, covariance, centres[:, 0].long() * 0)[0] for own in panels])
        judged, rule = means[4:].mean(0), self.tables.scoring_rule
        worth = lambda forecasts: realised(forecasts, judged, rule).mean()
        alone, together = sum(map(worth, means[:4])) / 4, worth(means[:4].mean(0))
        return float((together - alone) / (together - worth(judged.mean(0).expand_as(judged))).clamp_min(1e-300))

    def _tilts(self, latents: Tensor) -> Tensor:
        """By ridge regression over beliefs that know some of the latents, each also put to other members."""
        count = min(TRIED, 2**21 // latents.shape[1] ** 2) // PANELS * PANELS
        levels = torch.linspace(-1.0, 1.0, count).to(latents)[:, None]
        variances = torch.where(latents[-count:] > levels, 1.0, 0.1).to(latents)
        beliefs = (
            latents[:count] * (1 - variances).sqrt(),
            variances.diag_embed(),
            torch.arange(count).to(latents.device),
        )
        (means, scatter, _), others = self._scatter(*beliefs), torch.zeros_like(latents[:count] @ self.stakes)
        for panel in range(2 * PANELS):
            rows = beliefs[2][panel % PANELS :: PANELS]
            own = self._panel(latents, 1 + panel, len(self.design))._scatter(beliefs[0][rows], beliefs[1], rows)
            others[rows] += own[0] / 2
        sizes = scatter.square().mean(1)
        scales = (sizes + sizes.mean(0) + 1e-300).rsqrt()
        scatter, misses = (scatter * scales[:, None]).permute(2, 1, 0), ((others - means) * scales).T[..., None]
        ridge = RIDGE * count * torch.eye(len(self.design)).to(latents)
        return torch.linalg.solve(scatter @ scatter.mT + ridge, scatter @ misses)[..., 0].T

    def _scatter(self, centres: Tensor, covariances: Tensor, shared: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The members' mean utilities `[B, D]`; their scatter about the linear fit; and the covariances' roots."""
        count = len(self.loadings)
        used, shared = shared.unique(return_inverse=True)
        own = covariances[used, :count, :count]
        own.diagonal(dim1=1, dim2=2).add_(1e-6)
        roots, centres = torch.linalg.cholesky_ex(own).L[shared], centres[:, :count]
        try:
            scatter = self._utilities(centres, roots) - self.design @ (roots.mT @ self.stakes)
        except ModelError:
            scatter = (centres @ self.stakes)[:, None].repeat(1, len(self.design), 1)
        if (means := scatter.mean(1)).isnan().any():
            means = (means := scatter.nanmean(1)).where(~means.isnan(), centres @ self.stakes)
            scatter = scatter.where(~scatter.isnan(), means[:, None])
        return means + (scatter.sub_(means[:, None]) * self.tilts).sum(1), scatter, roots

    def anchor(self, weights: Tensor, centres: Tensor, covariances: Tensor) -> Anchor:
        """For beliefs that are `weights [B, N]` on the particles, and whose latents have these moments."""
        means, scatter, _ = self._scatter(centres, covariances, torch.arange(len(centres), device=centres.device))
        true = weights @ self.tables.stakes.table[:, : len(self.decisions)]
        spread = scatter / scatter.square().sum(1, keepdim=True).clamp_min(1e-300)
        return Anchor(means - true + (true @ self.common)[:, None], spread)

    def curvature(self, centres: Tensor, covariances: Tensor, shared: Tensor, anchor: Anchor) -> Curvature:
        """For Normal latents with `centres [B, K]` and `covariances[shared]`.

        The members' error at the `anchor` is a control variate, for as far as they still scatter as they did there.
        """
        means, scatter, roots = self._scatter(centres, covariances, shared)
        pulls = self.design.T @ scatter / len(self.design)
        slopes = torch.linalg.solve_triangular(roots.mT, pulls, upper=True) * (self.effects > 0)
        rest = scatter.square().mean(1) - (pulls.square() * (self.effects > 0)).sum(1)
        return Curvature(
            means - anchor.errors * (scatter * anchor.spread).sum(1).clamp_(0, 1), slopes, rest.clamp_min(0)
        )


def _derives(worlds: Worlds) -> bool:
    """Whether Θ holds anything but the sites themselves."""
    sites = list(worlds.sites.values())
    return bool(sites) and not all(
        any(leaf.shape == site.shape and leaf.equal(site) for site in sites) for leaf in tree_flatten(worlds.theta)[0]
    )


def _errors(forecasts: Tensor, truths: Tensor, table: Tensor, rule: ScoringRule | None) -> float:
    """The mean squared error in the reports, or in the decisions' leads, where hopeless ones count for little."""
    if rule:
        return float(((forecasts - truths).square().nan_to_num(0) @ rule.curvature(table.mean(0))).mean())
    leader = int(table.mean(0).argmax())
    errors, leads = (own - own[:, leader, None] for own in (forecasts - truths, table))
    scales = (leads.std(0) - leads.mean(0)).clamp_min(1e-300)
    return float((errors / scales).square().nan_to_num(1).mean(0).sum())
