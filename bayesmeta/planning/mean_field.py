"""A cheap belief for the agent in a rollout: separate weights on the cells of each part, taken to be independent."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..conjugate.knowledge_gradient import main_kinks
from ..core.arrays import quantile_index
from ..core.history import History, Label
from ..core.outcomes import Layout
from ..inference.batched.base import Lookahead, NormalApproximation, Uniforms, Work
from ..inference.batched.weighted import by_each, by_option
from .part_tables import ROUNDS, Moments, PartTables, others, reweighted, trace

RIPE = 2.7  # a Normal series gains most for each step when its variance is this many times the squared gap
LIKELIHOOD = 15  # what the density of one element in one cell counts as, in numbers touched


@dataclass(frozen=True)
class MeanField(Lookahead):
    """B beliefs: `weights [B, G, K]`, their `moments [B, G, ...]`, and the `runs [B, G, C]` of each option."""

    model: PartTables
    weights: Tensor
    moments: Moments
    runs: Tensor

    @classmethod
    def like(cls, model: PartTables, weights: Tensor) -> "MeanField":
        """Beliefs with the marginals of `weights [B, N]` on the particles."""
        count, (parts, cells, _) = len(weights), model.features.shape
        own = [weights.new_zeros(count, cells).index_add_(1, part.cells, weights) for part in model.parts]
        weights, numbers = torch.stack(own, 1).float(), torch.arange(parts, device=weights.device).repeat(count)
        moments = Moments(*(own.unflatten(0, (count, -1)) for own in model.moments(numbers, weights.flatten(0, 1))))
        return cls(model, weights, moments, numbers.new_zeros(count, parts, model.width))

    def _factors(self) -> Tensor:
        """`[B, G, R]`, the means of the products' factors."""
        return self.model.levels + (self.moments.means[..., None] * self.model.loadings).sum(2)

    @property
    def means(self) -> Tensor:
        if "_means" not in vars(self):
            model = self.model
            means = model.constants + self.moments.means.flatten(1) @ model.slopes.flatten(0, 1)
            vars(self)["_means"] = means + self._factors().prod(1) @ model.owners if len(model.owners) else means
        return vars(self)["_means"]

    @property
    def decisions(self) -> Sequence[Label]:
        return list(self.model.tables.columns)

    def options(self, computations: Sequence[Label], history: History) -> list[int]:
        return [self.model.tables.number(computation, history) for computation in computations]

    def layout(self, option: int) -> Layout:
        return self.model.tables.layout(option)

    def take(self, rows: Tensor) -> "MeanField":
        weights, runs, *moments = (own.index_select(0, rows) for own in (self.weights, self.runs, *self.moments))
        return replace(self, weights=weights, moments=Moments(*moments), runs=runs)

    def updated(self, options: Tensor, outcomes: Tensor) -> "MeanField":
        model, places = self.model, self.model.places[options]
        at = torch.arange(len(options), device=options.device), places // model.width
        weights = reweighted(self.weights[at], model.likelihoods(places, outcomes))
        moments = (old.index_put(at, new) for old, new in zip(self.moments, model.moments(at[1], weights), strict=True))
        runs = self.runs.index_put((*at, places % model.width), torch.ones_like(places), accumulate=True)
        return replace(self, weights=self.weights.index_put(at, weights), moments=Moments(*moments), runs=runs)

    def drawn(self, options: Tensor, uniforms: Uniforms) -> tuple["MeanField", Tensor]:
        model, uniform = self.model, uniforms(0)

        def shown(place: int, rows: Tensor) -> Tensor:
            kernel = model.likelihoods.kernels[place]
            chances = self.weights[rows, place // model.width, : len(kernel.probs)].double() @ kernel.probs
            return kernel.outcomes[quantile_index(chances, uniform[rows])]

        outcomes = by_each(model.places[options], shown)
        return self.updated(options, outcomes), outcomes

    def _slopes(self) -> Tensor:
        """`[B, G, J, D]`, how the expected utilities follow the features' means."""
        model = self.model
        if not len(model.owners):
            return model.slopes.expand(len(self.weights), -1, -1, -1)
        return model.slopes + (others(self._factors(), 1)[:, :, None] * model.loadings) @ model.owners

    def _hopes(self) -> Tensor:
        """`[B, G, C]`, the share of a part's variance that each of an option's next few runs resolves."""
        known = self.runs.clamp_max(ROUNDS - 1)
        return self.model.hopes[None].take_along_dim(known[..., None], 3)[..., 0] * (1 + known) / (1 + self.runs)

    def _leads(self) -> tuple[Tensor, Tensor]:
        """The gaps `[B, G, L]` of the decisions that a part may bring to the top, and their slopes `[B, G, J, L]`."""
        model, means = self.model, self.means
        if model.shared:
            top, leader = means.max(-1, keepdim=True)
            slopes = self._slopes()
            return (top - means)[:, None], slopes - slopes.take_along_dim(leader[:, None, None], -1)
        (tops, firsts), by_decision = means.topk(2), model.slopes.permute(2, 0, 1)
        leading, second = by_decision[firsts[:, 0]][..., None], by_decision[firsts[:, 1]][..., None]
        second = (second - leading) * (model.lines != firsts[:, 1:, None]).all(-1)[..., None, None]
        gaps = tops[:, :1, None] - torch.cat(
            [means[:, model.lines], tops[:, 1:, None].expand(-1, len(model.lines), 1)], -1
        )
        return gaps, torch.cat([model.slopes.take_along_dim(model.lines[:, None], -1) - leading, second], -1)

    def _interactions(self) -> Tensor:
        """`[B, D]`, the variance in each decision's lead that no one part's features account for."""
        model, squares = self.model, self._factors().square()
        variances = quadratic_forms(self.moments.covariances, model.loadings)
        rest = (squares + variances).prod(1) - squares.prod(1) - (variances * others(squares, 1)).sum(1)
        rest, leader = rest.clamp_min(0) @ model.owners, self.means.argmax(1, True)
        return (rest + rest.gather(1, leader)).scatter_(1, leader, 0)

    def normal_approximation(self, options: Tensor) -> NormalApproximation:
        """Where several parts move a lead, a step counts as the first of a series through those that tell as much."""
        model, (_, covariances, resolves), (gaps, slopes) = self.model, self.moments, self._leads()
        wholes, steps = quadratic_forms(covariances, slopes), quadratic_forms(resolves, slopes[:, :, None])
        gaps, sizes, told = gaps[:, :, None], trace(covariances)[..., None], trace(resolves)
        if model.hopes.any():
            hopes = self._hopes()
            steps, told = steps.maximum(hopes[..., None] * wholes[:, :, None]), told.maximum(hopes * sizes)
        if len(model.owners):
            each = (self._interactions()[:, None] / sizes.sum(1, True).clamp_min(1e-300))[:, :, None]
            wholes, steps = wholes + sizes * each[:, 0], steps + told[..., None] * each
        if model.shared and not model.tables.program.problem.repeat:
            gaps, steps = _in_series(gaps, steps * (self.runs == 0)[..., None])
            wholes = 0 * wholes
        elif model.shared:
            # A fresh part has no diminishing returns, so one that a step nearly settles counts twice.
            pooled = (wholes + (best := steps.amax(2))) * best / best.amax(1, True).clamp_min(1e-300)
            wholes = wholes + pooled.sum(1, True) - pooled
        shares = (steps.sum(-1) / wholes.sum(-1, True).clamp_min(1e-300)).clamp(1e-15, 1)
        signs = (resolves[..., 0, :, None] * slopes[:, :, None]).sum(-2)
        sds = (steps / shares[..., None]).sqrt().copysign(signs)
        gaps, sds, shares = (self._at(own, options) for own in (gaps.expand_as(sds), sds, shares[..., None]))
        return NormalApproximation(*main_kinks(gaps, sds), 1 / shares[..., 0] - 1)

    def _at(self, values: Tensor, options: Tensor) -> Tensor:
        """`[B, M, W]`, the `values [B, G, C, W]` of `options`."""
        values, places = values.flatten(1, 2), self.model.places[options]
        return values.index_select(1, places[0]) if len(places) == 1 else values.take_along_dim(places[..., None], 1)

    def myopic(self, options: Tensor) -> Tensor:
        model, (gaps, slopes) = self.model, self._leads()
        places = model.places[options].expand(len(gaps), -1)
        gains, gaps = slopes.new_zeros(places.shape), gaps.expand(-1, len(model.parts), -1)
        for number, moves in by_option(places.flatten() // model.width):
            rows = moves // places.shape[1]
            sums = model.payoffs(number, self.weights[rows, number])[1].double()
            sums = sums.take_along_dim((places.flatten()[moves] % model.width)[:, None, None, None], 2)[:, :, 0]
            lines = torch.cat([-gaps[rows, number, None], slopes[rows, number]], 1)
            gains.view(-1)[moves] = (lines.mT @ sums).amax(1).clamp_min(0).sum(-1)
        return gains

    def exact_myopic(self, option: int) -> bool:
        return False

    def information(self, options: Tensor) -> Tensor:
        """That of Normal features."""
        shares = trace(self.moments.resolves) / trace(self.moments.covariances)[..., None].clamp_min(1e-300)
        return -self._at(shares[..., None], options)[..., 0].clamp_max(1 - 1e-6).neg().log1p() / 2

    def work(self, offered: int) -> Work:
        model = self.model
        (parts, cells, features), lines = model.features.shape, model.lines.shape[1] + (not model.shared)
        size = parts * (cells // 2 + features + model.width + features**2 * (1 + model.width))
        vectors = max(own.layout.width * (own.layout.width > 1) for own in model.likelihoods.kernels)
        update = 200 + size + model.lookahead + cells * LIKELIHOOD * vectors
        each = lines * (10 + 6 * features**2) * (1 + 2 * (lines > 2)) + 40 * len(model.owners) + 30
        return Work(size, update, update + size + parts * model.width * each)


def _in_series(gaps: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """For steps `[B, G, C, L]` that run once: a gap and a variance that are worth each one's share of a series."""
    pooled = steps.square().sum((1, 2), True) / steps.amax((1, 2), True).clamp_min(1e-300)
    lengths = ((RIPE * gaps.square()).minimum(pooled) / steps.clamp_min(1e-300)).clamp_min(1)
    return gaps / lengths, steps / lengths


def quadratic_forms(matrices: Tensor, vectors: Tensor) -> Tensor:
    """`[..., L]`, the quadratic forms of `matrices [..., J, J]` in `vectors [..., J, L]`."""
    if vectors.shape[-2] == 1:
        return matrices[..., 0] * vectors[..., 0, :].square()
    return ((matrices[..., None] * vectors[..., None, :, :]).sum(-2) * vectors).sum(-2).clamp_min(0)
