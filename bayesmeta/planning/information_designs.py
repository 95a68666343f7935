"""Fixed designs under `LogLoss` of any continuous target, valued on real outcomes in true worlds.

A Gaussian that is fitted to some trial runs proposes the designs. What each tells is then bounded from below, so a
poor proposal only loosens the bound.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..core.declined import Declined
from ..core.estimates import Estimate
from ..core.history import Label
from ..core.objectives import COST_TOLERANCE, Objective
from ..core.seeds import derive, generator
from ..inference.belief import Belief
from ..inference.cells import standardised
from ..inference.particles import equally_weighted
from ..inference.tables import KernelTable, faithful_table, systematic, tabulate
from ..program.rows import columns
from ..program.runner import Program
from ..program.worlds import Worlds
from .design_search import DesignSearch
from .information_bound import ROWS_PER_FEATURE, InformationBound, gaussianised, independent_columns

WORLDS, HURRIED_WORLDS, WORLDS_IN_A_LOOP = 8192, 2048, 1024
CROWD = 32  # more computations than this get half of the worlds
DRAWS, DRAWS_IN_A_LOOP = 2**23, 2**14  # the numbers that are simulated, for all computations together
# Past the first number of runs, outcomes come from a table if there is one; past the second, only their counts do.
FEW, MANY = 16, 96
NODES, BINS = 48, 6
STAND_INS, MAX_WIDTH = 512, 32  # the outcomes that stand for those of a weak step, and the most numbers in one
MAX_NUMBERS, MAX_FEATURES, MAX_READINGS = 128, 384, 256
MAX_DOUBLINGS = 5


class Runs:
    """What many runs of one computation show in each of the `worlds`, with at most `draws` numbers simulated."""

    def __init__(self, belief: Belief, worlds: Worlds, computation: Label, draws: int, seed: int) -> None:
        self.program, self.worlds, self.seed = belief.program, worlds, seed
        self.recipe = computation, belief.history
        self.width = self.program.layout(*self.recipe).width
        self.drawn = max(2, draws // (len(worlds) * max(1, self.width)))
        self.outcomes = torch.zeros(len(worlds), self.width, 0, dtype=torch.float64, device=self.program.device)
        self.table, self.statistics = cache(self.table), cache(self.statistics)  # type: ignore[method-assign]

    def table(self, rough: bool) -> KernelTable | None:
        """One that is faithful; or if `rough`, drawn outcomes, provided that each world could show many of them."""
        if not self.width or self.program.kernel(*self.recipe).refusal:
            return None
        arguments = self.program, equally_weighted(self.worlds, self.program.device), *self.recipe, self.seed
        if not rough:
            return faithful_table(*arguments, NODES)
        if (found := self.table(False)) is not None or self.width > MAX_WIDTH or self.program.loops_in(*self.recipe):
            return found
        found = tabulate(*arguments, STAND_INS)
        return found if not found.reveals and found.probs.square().sum(1).mean() * len(found.outcomes) < 2 else None

    def possible(self, count: int) -> int:
        """As many of `count` runs as can be simulated."""
        return count if count <= self.drawn or self.table(True) is not None else self.drawn

    def _first(self, count: int) -> Tensor:
        """`[N, width, count]`"""
        if (more := count - self.outcomes.shape[2]) > 0 and self.width:
            rows = torch.arange(len(self.worlds), device=self.program.device).repeat_interleave(more)
            thetas = Worlds({}, self.worlds.theta, 0).take(rows)
            shown = self.program.simulate(thetas, *self.recipe, derive(self.seed, count))
            self.outcomes = torch.cat([self.outcomes, shown.view(len(self.worlds), more, -1).mT], 2)
        return self.outcomes[..., :count]

    def statistics(self, count: int, skipped: int = 0) -> Tensor:
        """`[N, width, 3 + BINS]` for each number shown: its mean, median and spread, and its share in some bins."""
        if not self.width:
            return self.outcomes.new_zeros(len(self.worlds), 0, 3 + BINS)
        first = self._first(1)[..., 0].T.sort().values
        edges = first[:, (torch.arange(1, BINS + 1) * first.shape[1]) // (BINS + 1)]
        rough = count + skipped > self.drawn
        if (rough or count > FEW) and (table := self.table(rough)) is not None:
            stream, (values, order) = generator(derive(self.seed, skipped), first.device), table.outcomes.T.sort()
            tally = torch.poisson(count * table.probs, stream) if count > MANY else _tally(table.probs, count, stream)
            shares = tally / tally.sum(1, keepdim=True).clamp_min(1)
            means = middles = shares @ table.outcomes
            spreads = torch.zeros_like(means)
            if self.width == 1:  # the mean of the middle quarter, which falls between the nodes
                below = torch.nn.functional.pad(shares[:, order[0]].cumsum(1), (1, 0))
                middles = below.clamp_(0.375, 0.625).diff() @ values.T * 4
                spreads = (shares * (table.outcomes.T - means).abs()).sum(1, keepdim=True)
            bins = torch.tensordot(shares, (table.outcomes[..., None] > edges).to(shares), 1)
        else:
            shown = self._first(count + skipped)[..., skipped:]
            means, middles = shown.mean(-1), (shown.median(-1).values - (-shown).median(-1).values) / 2
            spreads = (shown - means[..., None]).abs().mean(-1)
            bins = torch.stack([(shown > edge[:, None]).sum(-1) for edge in edges.T], -1).to(shown) / count
        centres = gaussianised(torch.cat([means, middles, spreads], 1)).unflatten(1, (3, -1)).mT
        return torch.cat([centres, bins], -1)


def _tally(probs: Tensor, count: int, stream: torch.Generator) -> Tensor:
    drawn = torch.multinomial(probs + 1e-300, count, True, generator=stream)
    return torch.zeros_like(probs).scatter_add_(1, drawn, torch.ones_like(drawn, dtype=probs.dtype))


def _features(statistics: list[Tensor]) -> Tensor:
    """As many of each number's statistics as a regression can bear."""
    found = torch.cat(statistics, 1)
    return found[..., : max(1, min(MAX_FEATURES, len(found) // ROWS_PER_FEATURE) // max(1, found.shape[1]))].flatten(1)


def _free_numbers(program: Program, target: Callable[[Any], Any], worlds: Worlds) -> Tensor:
    """The target's numbers `[N, D]`, less any that are constant or follow from the others, as a last share does."""
    values = columns(program.apply(target, worlds))
    values = values[:, kept := independent_columns(standardised(values), 1e-7)]
    if len(kept) > 1 and worlds.sites.keys() == program.sites.keys() and not program.prior.discrete:
        rows = torch.linspace(0, len(worlds) - 1, 2 * len(kept) + 8, device=values.device).long()
        nearby = {
            name: own[:1].expand_as(own) if program.sites[name].discrete else own[:1].lerp(own, 1e-6)
            for name, own in worlds.take(rows).sites.items()
        }
        moved = columns(program.apply(target, program.replay(nearby, len(rows))))[:, kept]
        free = (moved == moved[0]).all(0).index_fill(0, independent_columns(moved - moved[0], 1e-4), True)
        values = values[:, free]
    return values


def _gaussian(runs: list[Runs], scores: Tensor, each: int) -> tuple[Tensor, Tensor]:
    """Readings `[M, R, F]` and a target `[D, F]` as in `DesignSearch`, from two sets of about `each` runs.

    The readings are the mixtures of statistics on which the two sets agree most.
    """
    most = max(1, min(max(own.width for own in runs), MAX_READINGS // len(runs)))
    sets, counts = scores.new_zeros(2, len(scores), len(runs), most), scores.new_ones(len(runs), 1)
    for number, own in enumerate(runs):
        counts[number] = count = own.possible(2 * each) // 2
        a, b = (standardised(_features([own.statistics(count, skipped)])) for skipped in (0, count))
        sizes, axes = torch.linalg.eigh((a.T @ a + b.T @ b) / 2 / len(a))
        white = axes[:, sizes > 1e-3] * sizes[sizes > 1e-3].rsqrt()
        mixes = white @ torch.linalg.eigh(white.T @ (a.T @ b + b.T @ a) @ white).eigenvectors.flip(1)
        mixes = mixes[:, : min(most, own.width)]
        sets[:, :, number, : mixes.shape[1]] = torch.stack([a, b]) @ mixes
    noise = ((sets[0] - sets[1]).square().mean(0) / 2).clamp_min(1e-9)
    a, b = (torch.cat([(own / (noise * counts).sqrt()).flatten(1), scores], 1) for own in sets)
    means, halves = (a + b) / 2, (a - b) / 2
    covariance = (means.T @ means - halves.square().sum(0).diag()) / len(a)
    scales = means.square().mean(0).sqrt().clamp_min(1e-100)
    sizes, axes = torch.linalg.eigh(covariance / scales / scales[:, None])
    loadings = scales[:, None] * axes * sizes.clamp_min(1e-12).sqrt()
    return loadings[: -scores.shape[1]].unflatten(0, (len(runs), most)), loadings[-scores.shape[1] :]


def _true_worlds(belief: Belief, size: int, seed: int) -> Worlds:
    """Equally weighted, in the order of their islands."""
    population = belief.posterior.population(size if 4 * size <= belief.posterior.affordable else None, seed)
    return population.worlds.take(systematic(population.weights, size, seed))


def scored_worlds(belief: Belief, size: int, seed: int) -> tuple[Worlds, Tensor] | Declined:
    """True worlds, and their targets `[N, D]` as `InformationBound` takes them."""
    program, worlds = belief.program, _true_worlds(belief, size, seed)
    values = _free_numbers(program, belief.problem.loss.target, worlds)  # type: ignore[union-attr]
    if not 0 < values.shape[1] <= min(MAX_NUMBERS, len(worlds) // 32):
        return Declined("The target has too many numbers.")
    scores = gaussianised(values, generator(seed, program.device))
    return worlds, scores[:, independent_columns(scores, 1e-5)]


def design_bounds(
    belief: Belief, objective: Objective, costs: Mapping[Label, float], seed: int, hurried: bool
) -> tuple[dict[Label, Estimate], tuple[int, int]] | Declined:
    """For each computation, the net value of a design that runs it. Also the best's steps, and the target's width."""
    program, labels, due = belief.program, list(dict.fromkeys([*costs, *belief.pending])), Counter(belief.pending)
    slow = program.prior.loops or any(program.loops_in(c, belief.history) for c in labels)
    size = WORLDS_IN_A_LOOP if slow else HURRIED_WORLDS if hurried else WORLDS // (1 + (len(labels) > CROWD))
    if isinstance(scored := scored_worlds(belief, size, seed), Declined):
        return scored
    worlds, scores = scored
    bound, draws = InformationBound(scores), (DRAWS_IN_A_LOOP if slow else DRAWS) // len(labels)
    runs = [Runs(belief, worlds, c, draws, derive(seed, "runs", number)) for number, c in enumerate(labels)]
    prices, pending = scores.new_tensor(list(costs.values())), scores.new_tensor([due[c] for c in labels])
    repeat, price = belief.problem.repeat, objective.price

    # Each number of the target gains about half a nat as the spending grows e-fold.
    spend = min(objective.budget, scores.shape[1] / 2 / price if price else math.inf)
    each = max(1, int(min(spend / float(prices.sum()), 2**40))) if repeat else 1
    readings, target = _gaussian(runs, bound.scores, each)
    loadings = DesignSearch(readings, target, False, pending + 1, objective, repeat).after(pending)[1]
    readings = loadings[: -len(target)].unflatten(0, readings.shape[:2])[: len(costs)]
    search = DesignSearch(readings, loadings[-len(target) :], False, prices, objective, repeat, share=1 / 16)
    proposed = search.best()

    @cache
    def told(counts: tuple[int, ...]) -> Estimate:
        totals = [int(own) + (counts[n] if n < len(counts) else 0) for n, own in enumerate(pending.tolist())]
        shown = [own.statistics(own.possible(count)) for own, count in zip(runs, totals, strict=True) if count]
        return bound(features) if shown and (features := _features(shown)).shape[1] else Estimate(0.0)

    def scaled(shares: Tensor, spent: float) -> tuple[int, ...]:
        """Whole runs in those proportions, and at least one of each that has a share."""
        least = (shares > 0).to(prices)
        extra = (shares * min(spent, objective.budget) / (shares @ prices) - least).clamp_min(0) * repeat
        extra = extra * min(1, max(0.0, objective.budget - float(least @ prices)) / float(extra @ prices + 1e-300))
        counts = search.rounded(least + extra + COST_TOLERANCE / len(prices) * least, 0.0).tolist()
        return tuple(own.possible(count) for own, count in zip(runs, counts, strict=False))

    def net(counts: tuple[int, ...]) -> float:
        return told(counts).value - told(()).value - price * float(prices.new_tensor(counts) @ prices)

    shares = proposed.counts[proposed.values.argmax()].to(prices)
    spent = float(shares @ prices)
    designs = [scaled(shares, spent)]
    if objective.affords(float(prices.sum())):  # round robin
        designs.append(scaled(torch.ones_like(prices), spent))
    shares = prices.new_tensor(best := max(designs, key=net))
    for factor in (2, 1 / 2) if price and repeat else ():
        for _ in range(MAX_DOUBLINGS):
            designs.append(scaled(shares, factor * float(prices.new_tensor(best) @ prices)))
            if net(designs[-1]) <= net(best):
                break
            best = designs[-1]
        if best != tuple(shares.tolist()):
            break
    error = math.hypot(told(best).stderr, told(()).stderr)
    found = {}
    for number, (c, cost) in enumerate(costs.items()):
        # A computation that the best design leaves out is behind by what the Gaussian says, or by its wasted cost.
        behind = 0.0 if best[number] else float(proposed.values.max() - proposed.values[number])
        own = Estimate(net(best) - behind, math.hypot(error, behind / 4))
        tried = [Estimate(net(design), error) for design in designs if design[number]]
        found[c] = max([own, *tried, Estimate(-price * cost)], key=float)
    return found, (sum(best), scores.shape[1])
