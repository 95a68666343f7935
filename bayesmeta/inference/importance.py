"""Importance sampling of the rare worlds that carry much of what is at stake."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.history import History
from ..core.losses import TargetLoss
from ..core.seeds import derive, generator
from ..program.runner import Program
from .mixture import Mixture, noise, uniform
from .normal_scores import NormalScores
from .particles import island_size
from .population import ISLANDS, Population, Posterior, Sampler
from .rare_events import PROBES, RARE, Scout

STEPS = (24, 12, 24, 24)  # of the chains before each fit of the proposal, until it is good
ENOUGH = 100  # effective draws of the rare worlds, in a trial of a good proposal
MAX_FITTED_DIMENSIONS, MAX_NUMBERS = 40, 2**23
ODD = 30  # the likelihood-ratio statistic at which a coordinate of the chains is taken to be unlike the bulk's
DEFENSIVE = 0.25  # the share of proposals that cover the bulk, by which the two samples are put on one scale
# Rare worlds are sampled on purpose if they carry this share of a mean stake; the rarest fifth of it is left out.
MATTERS = 1e-4


class Proposal:
    """A mixture fitted to rare Normal scores in the coordinates where they stand out, plus a standard Normal.

    If the other coordinates are independent of those, they are taken from the posterior's own draws, and so cost
    no accuracy however many they are.
    """

    def __init__(self, space: NormalScores, scores: Tensor, stream: torch.Generator) -> None:
        mean, variance = scores.mean(0), scores.var(0)
        oddness = (mean**2 + variance - 1 - variance.log()) * len(scores)
        # Among many coordinates most have no bearing, and show how far the chains are from independent draws.
        odd = oddness > max(ODD, ODD * float(oddness.median()) / 2 * (space.dims > MAX_FITTED_DIMENSIONS))
        odd = odd if odd.any() else oddness > ODD
        count = min(MAX_FITTED_DIMENSIONS, len(scores) // 12, int(odd.sum()))
        self.space, self.fitted = space, oddness.argsort(descending=True)[: max(1, count)]
        self.shift = (mean * odd).index_fill(0, self.fitted, 0.0)
        self.mixture = Mixture(scores[:, self.fitted], stream)
        usual = space.bulk[space.bulk_density.isfinite()]
        self._anchor, (a, b) = usual[0, self.fitted], usual[:128].chunk(2)
        joint = lambda own, rest: space.place(rest.index_copy(1, self.fitted, own[:, self.fitted]))[1]
        dependence = (joint(a, b) + joint(b, a) - joint(a, a) - joint(b, b)).abs().max()
        self.borrows = count < space.dims and not self.shift.any() and bool(dependence < 1e-6)

    def sample(self, donors: Tensor, stream: torch.Generator) -> Tensor:
        """As many scores as there are `donors`, which are the scores of the posterior's own draws."""
        size, rest = len(donors), donors if self.borrows else noise(donors, stream)
        usual = rest.index_copy(1, self.fitted, noise(donors, stream, size, len(self.fitted)))
        rare = (rest + self.shift).index_copy(1, self.fitted, self.mixture.sample(size, stream))
        return torch.where(uniform(usual, stream, size, 1) < DEFENSIVE, usual, rare)

    def log_density(self, scores: Tensor) -> Tensor:
        """Up to a constant."""
        normal, own = lambda scores: -(scores.square() + math.log(2 * math.pi)) / 2, scores[:, self.fitted]
        rare = torch.cat([self.mixture.log_density(some) for some in own.split(2**14)])
        rare += scores @ self.shift - self.shift @ self.shift / 2
        mixed = torch.logaddexp(math.log(DEFENSIVE) + normal(own).sum(1), math.log(1 - DEFENSIVE) + rare)
        if self.borrows:
            return mixed + self.space.place(scores.index_copy(1, self.fitted, self._anchor.expand_as(own)))[1]
        return mixed + normal(scores).index_fill(1, self.fitted, 0.0).sum(1)


def bridged(drawn: Tensor, proposed: Tensor) -> Tensor:
    """Weights for a density's own draws and a proposal's, side by side, from log(proposal / density) at each.

    Each row is a sample of its own, whose weights sum to 1. The density's unknown constant is found by bridge
    sampling (Meng and Wong, 1996), and the weights are then those of the two samples' mixture.
    """
    ratios = torch.cat([drawn.nan_to_num(-math.inf, -math.inf, -math.inf), proposed.nan_to_num(math.inf, math.inf)], 1)
    constant = -drawn.masked_fill(~drawn.isfinite(), math.nan).nanmedian(1, True).values
    for _ in range(16):  # Newton's method
        shares = (ratios + constant).sigmoid()
        surplus = shares.sum(1, True) - proposed.shape[1]
        constant = constant - (surplus / (shares * (1 - shares)).sum(1, True).clamp_min(1e-9)).clamp(-2, 2)
    weights = (-ratios - constant).sigmoid()
    return weights / weights.sum(1, True)


@dataclass(frozen=True)
class ImportanceSampler:
    """A posterior's own draws, joined on each island by weighted draws of its rare worlds."""

    posterior: Posterior
    scout: Scout
    proposal: Proposal

    @property
    def affordable(self) -> float:
        return min(2 * self.posterior.affordable, 64 * self.scout.size, MAX_NUMBERS / self.scout.space.dims)

    def population(self, size: int | None, seed: int) -> Population:
        scout, space = self.scout, self.scout.space
        stream = generator(derive(seed, "proposals"), space.bulk.device)
        drawn = space.density.draw(size and island_size(size // 2), seed)
        located, log_density = space.locate(drawn, seed)
        by_island = lambda values: values.unflatten(0, (ISLANDS, -1))
        own = len(drawn) // ISLANDS
        donors = torch.arange(island_size(size // 2) // ISLANDS if size else own // 2, device=drawn.device) % own
        scores = self.proposal.sample(by_island(located)[:, donors].flatten(0, 1), stream)
        rare = scout.at(scores)
        weights = bridged(
            by_island(self.proposal.log_density(located) - log_density),
            by_island(self.proposal.log_density(scores) - rare.log_density),
        )
        # The user's functions need not make sense in worlds so rare that all of them together don't matter.
        kept = by_island(_mattering(weights[:, own:].flatten() / ISLANDS, rare.stakes))
        weights[:, own:] *= kept
        proposed = torch.where(kept[..., None], by_island(rare.points), by_island(drawn)[:, donors])
        order = torch.randperm(weights.shape[1], generator=stream, device=weights.device)
        points, weights = torch.cat([by_island(drawn), proposed], 1)[:, order], weights[:, order]
        return Population(space.density.worlds(points.flatten(0, 1)), weights.flatten() / weights.sum(), ISLANDS)


def _shares(weights: Tensor, stakes: Tensor) -> Tensor:
    """`[N]`, the greatest share that each world carries of the mean of any column of its `stakes [N, C]`."""
    parts = weights[:, None] * stakes
    return (parts / parts.sum(0).clamp_min(1.0)).amax(1)


def _mattering(weights: Tensor, stakes: Tensor) -> Tensor:
    order = weights.argsort()
    rare = (weights * (stakes.amax(1) > RARE)).sum().clamp_min(1e-300)
    carried = (_shares(weights, stakes) + weights / rare)[order].cumsum(0)
    return torch.empty_like(order, dtype=torch.bool).scatter_(0, order, carried > MATTERS / 5)


def sampler_for(program: Program, posterior: Posterior, history: History, seed: int) -> tuple[Sampler, bool]:
    """What to draw worlds from when decisions are at stake, and whether the leader's expected regret is finite.

    That is the posterior itself, unless rare worlds matter.
    """
    densities = [] if isinstance(program.problem.loss, TargetLoss) else posterior.densities()
    spaces = [NormalScores(density, derive(seed, "bulk")) for density in densities]
    if not (spaces := [space for space in spaces if space.dims and space.misfit < math.inf]):
        return posterior, True
    space = min(spaces, key=lambda space: space.misfit)
    scout = Scout(program, space, history, derive(seed, "scout"))
    stream, chains = scout.stream, max(64, scout.size // 4)
    if not len(scores := scout.rare_scores()):
        return posterior, True
    scores = scores[torch.randperm(max(chains, len(scores)), generator=stream, device=scores.device) % len(scores)]
    scores = scores[:chains]
    for attempt, steps in enumerate(STEPS):
        earlier = scout.settled(scores, steps - steps // 3, eager=steps // 2 - 2)
        scores = scout.settled(earlier, steps // 3)
        proposal = Proposal(space, torch.cat([earlier, scores]), stream)
        trial = scout.at(proposal.sample(space.bulk[torch.arange(2 * scout.size) % len(space.bulk)], stream))
        drawn = proposal.log_density(space.bulk) - space.bulk_density
        weights = bridged(drawn[None], (proposal.log_density(trial.scores) - trial.log_density)[None])[0, len(drawn) :]
        shares = _shares(weights, trial.stakes) * (trial.stakes.amax(1) > RARE)
        good = not shares.any() or bool((shares / shares.sum()).square().sum() * ENOUGH * scout.size < PROBES)
        if good and (attempt or shares.sum() < MATTERS / 100):
            break
        # Chains don't cross between separate regions, so half start again where the weights say that mass is.
        scores[::2] = trial.scores[
            torch.multinomial((shares / shares.sum()).clamp_max(1 / 256), len(scores[::2]), True, generator=stream)
        ]
    if good and shares.sum() < MATTERS:
        return posterior, True
    leads = trial.table - trial.table[:, scout.leader, None]
    means = scout.usual_leads + weights * (trial.stakes.amax(1) > RARE) @ leads
    if scout.unbounded(scores, int(means.argmax())):
        return posterior, False
    return ImportanceSampler(posterior, scout, proposal), True
