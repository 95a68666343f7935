"""What a mean-field agent knows beforehand: likelihoods on each part's cells, and how parts move the utilities."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..core.seeds import derive
from ..inference.batched.base import padded
from ..inference.batched.likelihoods import NEGLIGIBLE, Tables
from ..inference.tables import systematic
from .part_likelihoods import Likelihoods, sensor
from .parts import Part, dependence, parts_of
from .separable import Separable, separable

FITTED = 4_096  # the particles that are regressed on
MAX_FEATURES, FAINT = 3, 1e-3  # of a part; one with this share of the variance of the first is dropped
NEARLY = 0.03  # a share of variance that may be ignored
# What steps tell only together is measured over so many rounds and worlds, and must be this many times more.
ROUNDS, WORLDS, TOGETHER = 6, 256, 1.5


class Moments(NamedTuple):
    """Of a part's J features: `means [..., J]`, `covariances [..., J, J]`, and what each of its C options `resolves`.

    That is `[..., C, J, J]`, the covariance of the means after one run.
    """

    means: Tensor
    covariances: Tensor
    resolves: Tensor


class PartTables:
    """G parts of at most K cells and C options, which bear on the utilities through J `features [G, K, J]` each.

    An option's *place* is its part's number times C, plus its own in the part. An expected utility is one of
    `constants [D]`, plus the features' means times `slopes [G, J, D]`, plus those of R products that `owners [R, D]`
    gives it. A product's factors are `levels [G, R]` plus the means times `loadings [G, J, R]`.

    Attributes:
        probs: `[G, K, C * Y]`, tables of a few outcomes, for ratings.
        hopes: `[G, C, ROUNDS]`, the share of its variance that a part loses to each step in the next few, after each
            number of runs; or 0 if the next step alone shows as much.
        lines: `[G, L]`, the decisions that each part moves; all of them if some are `shared` between parts.
        fits: Whether the fit leaves little of the utilities; and `independent`, whether the parts nearly are.
    """

    def __init__(self, tables: Tables, parts: list[Part], table: Tensor, fit: Separable) -> None:
        self.tables, self.parts = tables, parts
        self.width, leads = max(len(part.options) for part in parts), table - table[:, table.mean(0).argmax(), None]
        scales = (leads.std(0) - leads.mean(0)).maximum(table.std(0)).clamp_min(1e-100)  # large if hopeless
        if tables.scoring_rule:  # the errors in a target's numbers add up
            scales = table.std(0).norm().clamp_min(1e-100).expand_as(scales)
        self.fits = bool((fit.left / scales**2).sum() <= NEARLY * (leads.var(0) / scales**2).sum())
        self.independent = dependence(parts) < NEARLY
        self._compress(fit, scales)
        moved = self.slopes.any(1)
        self.shared = bool(len(fit.owners)) or bool((moved.sum(0) > 1).any())
        moved |= self.shared
        self.lines = moved.byte().argsort(dim=1, descending=True, stable=True)[:, : max(1, int(moved.sum(1).max()))]
        # An empty place repeats its part's first option.
        runs = [(part, (part.options + part.options[:1] * self.width)[: self.width]) for part in parts]
        sensors = {option: sensor(part, option) for part in parts for option in part.options}
        kernels = {option: own.kernel for option, own in sensors.items()}
        self.options = [option for _, options in runs for option in options]
        self.places = parts[0].rows.new_tensor([self.options.index(option) for option in range(len(kernels))])
        self.likelihoods = Likelihoods([sensors[option] for option in self.options], self.features.shape[1])
        most = max(len(kernel.outcomes) for kernel in kernels.values())
        probs = [torch.cat([padded(kernels[option].probs, most) for option in options], 1) for _, options in runs]
        self.probs = torch.threshold(pad_sequence(probs, True), NEGLIGIBLE, 0).float()
        telling = torch.stack([kernels[option].probs.std(0).max() > 1e-9 for option in self.options])
        hopes = torch.stack([self._hopes(number, telling) for number in range(len(parts))])
        self.hopes = hopes[:, None] * telling.view(len(parts), -1, 1)

    @classmethod
    def fitted(cls, tables: Tables) -> "PartTables | None":
        """For all the options that `tables` has met, if they read several small parts."""
        rows = systematic(tables.population.weights, FITTED, tables.seed)
        rows = rows[torch.arange(FITTED, device=rows.device) * 1_567 % FITTED]  # so that any few are well spread
        if len(tables.columns) < 2 or not (parts := parts_of(tables, rows)):
            return None
        table = tables.stakes.table[rows]
        if rule := tables.scoring_rule:  # only the columns that make up a report matter
            table = table * (rule.curvature(table[0]) > 0)
        fit = separable(parts, table)
        plain = not len(fit.owners) and all(part.points.shape[1] == 1 for part in parts)
        if plain and any(tables.program.kernel(*recipe).refusal for recipe in tables.recipes):
            return None  # learning likelihoods would take long, and add little to a linear fit
        return cls(tables, parts, table, fit)

    @property
    def together(self) -> bool:
        """Whether steps tell more together than apart."""
        return bool(len(self.owners) or self.hopes.any())

    @property
    def lookahead(self) -> float:
        """The numbers touched in looking one step ahead in a part."""
        (_, cells, features), outcomes = self.features.shape, self.probs.shape[2]
        return (1 + features) * (2 * cells + 3 * outcomes + cells * outcomes / 32)

    def _compress(self, fit: Separable, scales: Tensor) -> None:
        """Take each part's principal components of its effects and factors, weighted by how much they matter."""
        masses, count = [part.population.weights for part in self.parts], len(scales)
        sizes = torch.stack([mass @ own.square() for mass, own in zip(masses, fit.factors, strict=True)]).sqrt()
        features, loadings, means = [], [], []
        for mass, effects, factors, rest in zip(masses, fit.effects, fit.factors, others(sizes), strict=True):
            values, units = torch.cat([effects, factors], 1), torch.cat([1 / scales, rest / scales[fit.owners]])
            means.append(mass @ values)
            left, spreads, _ = torch.linalg.svd((values := values - means[-1]) * units * mass.sqrt()[:, None], False)
            kept = min(MAX_FEATURES, max(1, int((spreads.square() > FAINT * spreads[0].square()).sum())))
            features.append((left * spreads)[:, :kept] * mass.rsqrt().nan_to_num(0, 0)[:, None])
            loadings.append((features[-1].T * mass) @ values / spreads[:kept, None].square().clamp_min(1e-30))
        self.slopes, self.loadings = pad_sequence(loadings, True).split([count, len(fit.owners)], -1)
        self.features = pad_sequence([padded(own, self.slopes.shape[1]) for own in features], True).float()
        self.constants, self.levels = (
            fit.constants + torch.stack(means)[:, :count].sum(0),
            torch.stack(means)[:, count:],
        )
        self.owners = torch.nn.functional.one_hot(fit.owners, count).to(scales)

    def _hopes(self, number: int, telling: Tensor) -> Tensor:
        """By running a part's `telling` options in turn. A spread shows only from the second run, for example."""
        part, tables = self.parts[number], self.tables
        places = [number * self.width + n for n in range(len(part.options)) if telling[number * self.width + n]]
        if part.points.shape[1] < 2 or not places:
            return self.constants.new_zeros(ROUNDS)
        worlds, count = tables.population.worlds.take(part.rows[:WORLDS].repeat(ROUNDS)), len(places)
        shown = [
            tables.program.simulate(worlds, *tables.recipes[self.options[n]], derive(tables.seed, n)) for n in places
        ]
        parts = part.rows.new_full((WORLDS,), number)
        weights = padded(part.population.weights, self.features.shape[1]).float().expand(WORLDS, -1)
        found = [self.moments(parts, weights)]
        for outcomes in zip(*(own.chunk(ROUNDS) for own in shown), strict=True):
            for place, own in zip(places, outcomes, strict=True):
                weights = reweighted(weights, self.likelihoods(torch.full_like(parts, place), own))
            found.append(self.moments(parts, weights))
        means, covariances, resolves = map(torch.stack, zip(*found, strict=True))
        steps = count * (torch.arange(ROUNDS + 1).to(means) - torch.arange(ROUNDS).to(means)[:, None])
        gains = ((means - means[:-1, None]).square().sum(-1).mean(-1) / steps).where(steps > 0, 0).amax(1)
        alone, variances = trace(resolves).mean(1).amax(-1)[:-1], trace(covariances).mean(1)[:-1]
        return (gains / variances).where(gains > TOGETHER * alone, 0).clamp_max(1)

    def payoffs(self, number: int, weights: Tensor) -> tuple[Tensor, Tensor]:
        """For `weights [B, K]` on a part: the features' means, and `[B, 1 + J, C, Y]`.

        That is the outcomes' chances, and those times how far each moves the means.
        """
        means = weights @ (features := self.features[number])
        weighted = torch.cat([weights[:, None], weights[:, None] * (features.T - means[..., None])], 1)
        return means, (weighted @ self.probs[number]).unflatten(2, (self.width, -1))

    def moments(self, parts: Tensor, weights: Tensor) -> Moments:
        """Those of `parts [B]`, given their `weights [B, K]`."""
        (numbers, counts), order = parts.unique(return_counts=True), parts.argsort()
        features, weights = self.features[parts[order]].mT, weights[order][:, None]
        means = weights @ features.mT
        pulls = weights * (features := features - means.mT)
        pieces = zip(torch.cat([weights, pulls], 1).split(counts.tolist()), numbers.tolist(), strict=True)
        sums = torch.cat([own @ self.probs[number] for own, number in pieces]).unflatten(2, (self.width, -1))
        moves = (sums[:, 1:] * sums[:, :1].clamp_min(NEGLIGIBLE).rsqrt()).transpose(1, 2)
        found, back = (means[:, 0], _inner(pulls, features), _inner(moves, moves)), order.argsort()
        return Moments(*(own[back].double() for own in found))


def reweighted(weights: Tensor, likelihoods: Tensor) -> Tensor:
    """A row that is left with no weight stays as it was."""
    totals = (found := weights * likelihoods).sum(-1, True)
    return torch.threshold_(torch.where(totals > 0, found / totals, weights), NEGLIGIBLE, 0)


def others(values: Tensor, dim: int = 0) -> Tensor:
    """For each of `values`, the product of the others along `dim`."""
    values = values.where(values.abs() > 1e-12, 1e-12)
    return values.prod(dim, True) / values


def _inner(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT`, which is slow for a batch of small matrices."""
    return (left[..., None, :] * right[..., None, :, :]).sum(-1)


def trace(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1).sum(-1)
