"""Batches of beliefs that are weights on one set of worlds: all of a finite Θ, or particles.

The user's program runs once for each kernel, to fill a table. After that, values are matrix products.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
from torch import Tensor

from ...conjugate.knowledge_gradient import main_kinks
from ...core.arrays import quantile_index
from ...core.hashing import mix, row_keys, salts
from ...core.history import History, Label
from ...core.outcomes import Layout
from ...core.seeds import derive, generator
from ..grid import Gridded
from ..scoring_rules import Quadratic, ScoringRule
from ..utility_table import UtilityTable, best_value, class_sums
from .base import (
    Bounded,
    Branches,
    Keyed,
    Keyer,
    Listing,
    Lookahead,
    NormalApproximation,
    Origin,
    Possibilities,
    Restricting,
    Uniforms,
    Work,
    padded,
)
from .likelihoods import NEGLIGIBLE, LikelihoodTable, Tables, Tabulated

# With fewer effective particles than this, a belief must be inferred afresh.
MIN_EFFECTIVE = 100
MAX_STAKED = 2**24
MAX_CHECKED_PAIRS = 2**31


def by_option(options: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each distinct option in the vector `options`, with its positions."""
    distinct, counts = options.unique(return_counts=True)
    return zip(distinct.tolist(), options.argsort(stable=True).split(counts.tolist()), strict=True)


def by_each(options: Tensor, shown: Callable[[int, Tensor], Tensor]) -> Tensor:
    """`[B, W]`, the outcomes that each option has `shown` in its rows, padded."""
    outcomes = options.new_zeros(len(options), 1, dtype=torch.float64)
    for option, rows in by_option(options):
        own = shown(option, rows)
        outcomes = padded(outcomes, max(outcomes.shape[1], own.shape[1]))
        outcomes[rows, : own.shape[1]] = own
    return outcomes


@dataclass(frozen=True)
class WeightedBeliefs(Tabulated, Listing, Keyed, Lookahead, Restricting, Bounded, Possibilities):
    """`weights [B, N]`, each row summing to 1. `tally [B]` hashes the noisy results, in any order."""

    tables: Tables
    weights: Tensor
    tally: Tensor

    @classmethod
    def of(cls, origin: Origin) -> "WeightedBeliefs":
        """A batch of one, for any posterior."""
        program, population = origin.program, origin.population()
        tables = Tables(program, population, UtilityTable.of(program, population.worlds, origin.history), origin.seed)
        if isinstance(origin.posterior, Gridded):
            tables.listed = cache(origin.posterior.kernel_tables)
        return cls(tables, tables.weights[None], torch.zeros(1, dtype=torch.long, device=origin.program.device))

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return self.tables.population.exact

    @property
    def scoring_rule(self) -> ScoringRule | None:  # type: ignore[override]
        return self.tables.scoring_rule

    @property
    def means(self) -> Tensor:
        known = vars(self).get("_means")
        if known is None or known.shape[1] < len(self.tables.columns):
            if (classes := self.tables.classes) is None:
                known = (self.weights @ self.tables.by_decision.T).double()
            else:
                known = self.weights.new_zeros(len(self.weights), len(self.tables.columns))
                known.index_add_(1, classes, self.weights)
            vars(self)["_means"] = known
        return known

    @property
    def decisions(self) -> Sequence[Label]:
        return list(self.tables.columns)

    def options(self, computations: Sequence[Label], history: History) -> list[int]:
        return [self.tables.number(computation, history) for computation in computations]

    def layout(self, option: int) -> Layout:
        return self.tables.layout(option)

    def take(self, rows: Tensor) -> "WeightedBeliefs":
        return replace(self, weights=self.weights.index_select(0, rows), tally=self.tally[rows])

    def with_weights(self, weights: Tensor) -> "WeightedBeliefs":
        return WeightedBeliefs(self.tables, weights, self.tally.new_zeros(len(weights)))

    def reweighted(self, likelihoods: Tensor) -> Self:
        """A particle belief left with no weight stays as it was."""
        weights = self.weights * likelihoods
        totals = weights.sum(-1, keepdim=True)
        if self.exact:  # an unlikely world must not underflow into an impossible one
            weights = (weights / totals).clamp_min_(1e-150).mul_((self.weights > 0) & (likelihoods > 0))
        elif totals.all():
            weights = torch.threshold_(weights.div_(totals), NEGLIGIBLE, 0)
        else:
            weights = torch.where(totals > 0, weights / totals, self.weights)
        return replace(self, weights=weights)

    def _after(
        self, options: Tensor, read: Callable[[LikelihoodTable, Tensor], tuple[Tensor, Tensor]]
    ) -> tuple["WeightedBeliefs", Tensor]:
        """Update with the likelihoods and outcomes that `read(likelihood, rows)` gives for each option."""
        likelihoods, tally = torch.empty_like(self.weights), self.tally.clone()
        outcomes = torch.zeros(len(self.weights), 1, dtype=torch.float64, device=options.device)
        for option, rows in by_option(options):
            likelihood = self.tables.likelihood(option)
            likelihoods[rows], shown = read(likelihood, rows)
            outcomes = padded(outcomes, max(outcomes.shape[1], shown.shape[1]))
            outcomes[rows, : shown.shape[1]] = shown
            if not (self.exact and likelihood.noise_free):
                tally[rows] += mix(row_keys(shown) + derive(option))
        return replace(self, tally=tally).reweighted(likelihoods), outcomes

    def updated(self, options: Tensor, outcomes: Tensor) -> "WeightedBeliefs":
        def read(likelihood: LikelihoodTable, rows: Tensor) -> tuple[Tensor, Tensor]:
            shown = outcomes[rows, : likelihood.kernel.layout.width]
            return likelihood.likelihoods(shown), shown

        return self._after(options, read)[0]

    def admits(self, options: Tensor, outcomes: Tensor) -> Tensor:
        admitted = torch.ones_like(options, dtype=torch.bool)
        for option, rows in by_option(options):
            likelihood = self.tables.likelihood(option)
            weights = likelihood.likelihoods(outcomes[rows]) * self.weights[rows]
            weights = weights / weights.amax(-1, keepdim=True)  # NaN if no world allows the outcome
            effective = weights.sum(-1) ** 2 / weights.square().sum(-1)
            admitted[rows] = (
                effective > 0 if self.exact else (effective >= MIN_EFFECTIVE) & (not likelihood.kernel.reveals)
            )
        return admitted

    def observed(
        self, options: Tensor, index: Callable[[LikelihoodTable, Tensor], Tensor]
    ) -> tuple["WeightedBeliefs", Tensor]:
        def read(likelihood: LikelihoodTable, rows: Tensor) -> tuple[Tensor, Tensor]:
            columns = index(likelihood, rows)
            return likelihood.by_outcome[columns], likelihood.kernel.outcomes[columns]

        return self._after(options, read)

    def drawn(self, options: Tensor, uniforms: Uniforms) -> tuple["WeightedBeliefs", Tensor]:
        uniform = uniforms(0)
        return self.observed(options, lambda s, rows: quantile_index(self.weights[rows] @ s.probs, uniform[rows]))

    def listable(self, option: int) -> bool:
        return self.tables.likelihood(option).kernel.exact

    def branches(self, options: Tensor) -> Branches:
        found = []
        for option, rows in by_option(options):
            likelihood = self.tables.likelihood(option)
            probs = (self.weights[rows] @ likelihood.probs).double()
            own, columns = probs.nonzero().unbind(-1)
            found.append((rows[own], likelihood.kernel.outcomes[columns], probs[own, columns]))
        parents, shown, chances = zip(*found, strict=True)
        width = max(1, *(own.shape[1] for own in shown))
        return Branches(torch.cat(parents), torch.cat([padded(own, width) for own in shown]), torch.cat(chances))

    def _sums(self, field: str, options: Tensor, staked: bool = False) -> Tensor:
        """Each option's `field [N, W]` summed over the weights: `[B, M, J, W]`, padded with zeros.

        J is 1, or if `staked` the decisions, whose utilities then weigh the worlds too.
        """
        tables, weights = self.tables, self.weights
        if len(options) == 1:
            offered = tuple(options[0].tolist())
            joined, columns = tables.joined(field, offered, False)
            if staked and tables.classes is not None:
                sums = class_sums(weights, tables.classes, joined)
            # One wide product is several times quicker than many thin ones, if its table is worth making.
            elif staked and len(self.weights) > 8 and joined.numel() * len(tables.columns) <= MAX_STAKED:
                sums = (weights @ tables.joined(field, offered, True)[0]).unflatten(1, (-1, joined.shape[1]))
            else:
                sums = (weights[:, None] * tables.by_decision if staked else weights[:, None]) @ joined
            return sums[:, :, columns].transpose(1, 2)
        found = []
        for option, places in by_option(options.flatten()):
            own = replace(self, weights=weights[places // options.shape[1]])
            found.append((places, own._sums(field, options.new_tensor([[option]]), staked)[:, 0]))
        sums = weights.new_zeros(options.numel(), found[0][1].shape[1], max(own.shape[2] for _, own in found))
        for places, part in found:
            sums[places, :, : part.shape[2]] = part
        return sums.unflatten(0, options.shape)

    def payoffs(self, options: Tensor) -> Tensor:
        if not self.tables.rough or self.tables.lopsided or len(self.weights) <= 8 or len(options) > 1:
            return self._sums("probs", options, staked=True)
        # Particles' tables are smooth, so a few columns carry them.
        offered = [self.tables.likelihood(option).mixing for option in options[0].tolist()]
        height, width = (max(sizes) for sizes in zip(*(mixing.shape for mixing in offered), strict=True))
        mixings = torch.stack([padded(padded(mixing, width).T, height).T for mixing in offered])
        return self._sums("basis", options, staked=True) @ mixings

    def myopic(self, options: Tensor) -> Tensor:
        if self.scoring_rule:
            sums = self._sums("probs", options, staked=True).double()
            gains = best_value(sums.mT, self.scoring_rule).sum(-1) - best_value(sums.sum(-1), self.scoring_rule)
            unit = self.evpi_bound()[:, None] if isinstance(self.scoring_rule, Quadratic) else 1.0
            return gains * (gains > (1e-13 if self.exact else 1e-6) * unit)
        sums, (top, leader) = self.payoffs(options), self.means.max(-1, keepdim=True)
        gains = (sums.amax(-2) - sums.take_along_dim(leader[:, None, None], -2)[:, :, 0]).sum(-1).double()
        return gains * (gains > (1e-13 if self.exact else 1e-5) * top.abs())

    def repeated_gains(self, options: Tensor, levels: int) -> Tensor:
        offered, places = options.unique(return_inverse=True)
        chances = torch.stack([self.tables.likelihood(n).averages.chances[:, :levels] for n in offered.tolist()])
        sums, (top, leader) = self._sums("hats", options, staked=True), self.means.max(-1, keepdim=True)
        leads = sums - sums.take_along_dim(leader[:, None, None], 2)
        if len(options) == 1:
            leads = (leads.transpose(0, 1).flatten(1, 2) @ chances.flatten(2)[places[0]]).unflatten(1, (len(sums), -1))
        else:
            leads = (leads @ chances.flatten(2)[places]).transpose(0, 1)
        gains = leads.amax(2).unflatten(2, (levels, -1)).sum(-1).transpose(0, 1).double()
        return gains * (gains > (1e-13 if self.exact else 1e-5) * top.abs()[..., None])

    def best_after(self, options: Tensor, allowed: Tensor) -> Tensor:
        return self.payoffs(options).masked_fill(~allowed[..., None], -torch.inf).amax(-2).sum(-1).double()

    def exact_myopic(self, option: int) -> bool:
        return self.exact and self.tables.likelihood(option).kernel.exact

    def normal_approximation(self, options: Tensor) -> NormalApproximation:
        mean, square, noise = self._sums("moments", options)[:, :, 0].double().unbind(-1)
        signal = square - mean**2
        signal = signal * (signal > (1e-12 if self.exact else 1e-5) * (square + noise))
        top, leader = self.means.max(-1, keepdim=True)
        gaps = (top - self.means)[:, None]
        products = self._sums("signal", options, staked=True)[..., 0].double()
        covariances = products - products.take_along_dim(leader[:, None], -1) + gaps * mean[..., None]
        slopes = covariances * torch.where(signal > 0, signal.rsqrt(), 0.0)[..., None]
        return NormalApproximation(*main_kinks(gaps, slopes), torch.where(signal > 0, noise / signal, torch.inf))

    def information(self, options: Tensor) -> Tensor:
        probs, noise = (self._sums(f, options)[:, :, 0] for f in ("probs", "entropy"))
        gains = (torch.special.entr(probs).sum(-1) - noise[..., 0]).double()
        return gains * (gains > (1e-13 if self.exact else 1e-5))

    def evpi_bound(self) -> Tensor:
        if callable(self.tables.program.problem.decisions):  # one not yet met could be better without limit
            return torch.full_like(self.means[:, 0], torch.inf)
        return -best_value(self.means, self.scoring_rule)

    def evpi_upper(self, seed: int) -> float:
        bound, islands = float(self.evpi_bound()), self.tables.population.islands
        if self.exact or math.isinf(bound):
            return bound
        utilities, means = self.tables.utilities, self.means[0]
        if isinstance(self.scoring_rule, Quadratic):
            regrets = (utilities - means)[:, 1:-1].square().sum(1)
        else:
            regrets = -(utilities @ means).log() if self.scoring_rule else -utilities[:, means.argmax()]
        surpluses = (self.weights[0] * (regrets - bound)).nan_to_num(0).view(islands, -1).sum(-1)
        return bound + 4.26 * islands**0.5 * float(surpluses.std().nan_to_num(0))  # four errors, by Student's t

    def regrets(self, count: int, seed: int) -> Tensor:
        best = 0 if self.scoring_rule else self.weights.double() @ self.tables.utilities.amax(-1)
        return (best - best_value(self.means, self.scoring_rule))[:, None]

    def provable(self, options: Tensor) -> bool:
        """Whether, for each true world, the worlds that could give all of its outcomes share a flawless decision."""
        if self.tables.classes is not None and len(self.tables.columns) * self.weights.shape[1] > MAX_STAKED:
            return True  # too many to check, so leave it to the search
        tables = [self.tables.likelihood(option).probs > 0 for option in options.tolist()]
        supports, kinds = torch.cat([self.weights.T > 0, *tables], -1).float().unique(dim=0, return_inverse=True)
        if len(supports) ** 2 * supports.shape[1] > MAX_CHECKED_PAIRS:
            return True  # too many to check, so leave it to the search
        faults = self.tables.faults.float() if self.tables.classes is None else 1 - self.tables.stakes.table.float()
        faults = faults.new_zeros(len(supports), faults.shape[1]).index_add_(0, kinds, faults)
        pieces = supports.split(512)
        return all(((piece @ (1 - supports).T == 0).float() @ faults == 0).any(-1).all() for piece in pieces)

    def flawless(self) -> Tensor:
        if self.tables.classes is not None:
            return (self.means > 0) & (self.means.count_nonzero(-1)[:, None] == 1)
        return ((self.weights > 0).float() @ self.tables.faults.float() == 0) & self.exact

    def sample_utilities(self, count: int, seed: int) -> Tensor:
        stream = generator(seed, self.weights.device)
        utilities = self.tables.utilities if self.tables.classes is None else self.tables.stakes.table
        return utilities[torch.multinomial(self.weights, count, True, generator=stream)]

    def keyer(self, options: Tensor, costs: Tensor, symmetric: bool) -> Keyer:
        if not self.exact:  # every result is in the tally
            return lambda beliefs, done: beliefs.tally
        # A noise-free result only rules worlds out, after which its computation is worthless, used up or not.
        worlds = salts(self.weights.shape[1], self.weights.device)
        return lambda beliefs, done: beliefs.tally + ((beliefs.weights > 0) * worlds).sum(-1)

    def work(self, offered: int) -> Work:
        worlds, decisions = self.weights.shape[1], len(self.tables.columns)
        if self.tables.classes is not None:
            return Work(worlds, 12 * worlds, worlds * (12 + 2 * offered) + offered * (200 + 40 * decisions))
        # A matrix product does about 32 multiplications for each number that it touches; float64 counts twice.
        each = worlds * (6 + decisions * (16 + offered) / 32) * (2 if self.exact else 1)
        return Work(worlds, 12 * worlds, each + offered * (200 + 10 * decisions))
