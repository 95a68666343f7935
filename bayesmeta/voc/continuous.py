"""The value of learning something continuous: choose by a regression on it, and test that against its rivals.

Each half of the worlds chooses by the other half's fit and is paid its true utilities, so a poor fit can only
understate the value. What remains is to estimate how much it does.
"""

import math

import torch
from torch import Tensor

from ..core.seeds import derive
from ..inference.cells import standardised
from ..inference.particles import thinned
from ..inference.population import Population
from ..inference.replicates import Replicated, Replicator
from ..inference.risk import Leads
from ..inference.utility_table import UtilityTable
from ..program.worlds import Worlds
from .local_means import SIGNIFICANT, at_neighbours, by_half, corrected, in_cells, misfit_in_cells
from .regression import fitted
from .resimulation import BLOCK, Resimulator

REGRESSION_WORLDS = 2**15
TESTED_ROWS, TESTING_DONORS, MAX_DONORS = 2**12, 4, 64
TESTED_ENTRIES = 2**17
NEGLIGIBLE = 1e-3  # of the value of perfect information


def by_regression(leads: Leads, values: Tensor, seed: int, deep: bool, resimulator: Resimulator | None) -> Replicated:
    """The value of learning `values [N, width]`. Only a `deep` estimate fits a network and tests many rows."""
    table, weights = leads.table, leads.population.weights
    smooth = fitted(values, table, weights, derive(seed, "regression"), deep)
    honest, own = by_half(smooth)
    realised, passed_over = leads.sums.mean(_paid(table, honest)), 0.0
    residuals, rivals = table - own, []
    if misfit_in_cells(values, residuals, weights) > 10 * NEGLIGIBLE * float(realised[0] - leads.before[0]):
        # Local means of the table itself serve where a huge step sets a smooth fit swinging everywhere.
        rivals = [corrected(values, table, weights, smooth), in_cells(standardised(values), table, weights, 2.5)]
    for held_out, in_sample in map(by_half, rivals):
        gain = leads.sums.mean(_paid(table, held_out)) - realised
        passed_over = max(passed_over, float(gain[0]))
        if gain[0] > 2.5 * Replicated(gain, signed=True).estimate.stderr:
            honest, own, residuals = held_out, in_sample, table - in_sample
            realised, passed_over = realised + gain, 0.0
    # What noise costs shows in the two fits' disagreement, which has twice the variance of either.
    lost = max(passed_over, _shortfall(weights, own, honest) / 2)
    rows = _spread_rows(leads.population, min(TESTED_ROWS * (8 if deep else 1), TESTED_ENTRIES // table.shape[1]))
    guesses, nearby = at_neighbours(values, (residuals, table), weights, rows)
    misfit = _Misfit(leads, honest, rows, guesses)
    # A misfit in few rows, such as those at a sharp edge, is never significant, but neighbours may still gain by it.
    lost = max(lost, float(misfit.weights @ (_paid(misfit.table, nearby) - _paid(misfit.table, misfit.fits))))
    resimulated = resimulator and _resimulated(leads, honest, resimulator, seed)
    gain, unresolved = (resimulated or misfit).valued()
    # Neighbours blur edges too: where they gain, about half as much again lies at finer scales.
    lost = 0.0 if resimulated else max(float(gain[0]) / 2, lost - float(gain[0]) - unresolved, 0.0)
    total = realised + gain - leads.before + unresolved + lost
    return Replicated(total, math.hypot(leads.floor, unresolved / 2 + lost))


def _paid(table: Tensor, guide: Tensor) -> Tensor:
    return table.gather(1, guide.argmax(1, True))[:, 0]


def _shortfall(weights: Tensor, truth: Tensor, guide: Tensor) -> float:
    return float(weights @ (truth.amax(1) - _paid(truth, guide)))


def _spread_rows(population: Population, most: int) -> Tensor:
    """At most about `most` rows, in whole blocks and equally many from each island."""
    islands = torch.arange(len(population.worlds), device=population.weights.device).view(population.islands, -1)
    each = max(1, min(most // population.islands, islands.shape[1]) // BLOCK) * BLOCK
    return thinned(islands, each).flatten()


class _Misfit:
    """What `fits` miss at `rows`, judged by a rival's noisy but independent `guesses` at their residuals.

    The covariance of a residual and its guess is the variance of the misfit.

    Attributes:
        trust: `[D]`, the share of each decision's guesses that is signal; 0 unless that is significant.
    """

    def __init__(self, leads: Leads, fits: Tensor, rows: Tensor, guesses: Tensor) -> None:
        population = leads.population
        self.weights = population.weights[rows] / population.weights[rows].sum()
        self.sums = Replicator(Population(population.worlds, self.weights, population.islands))
        self.table, self.fits, self.guesses = leads.table[rows], fits[rows], guesses.nan_to_num()
        residuals, best = self.table - self.fits, self.fits.topk(min(2, fits.shape[1])).values
        # A misfit matters less where the fit's choice is clear.
        clarity = ((best[:, :1] - best[:, -1:]) ** 2 / (self.weights @ residuals**2)).nan_to_num(0.0, 0.0)
        self.heed = self.weights[:, None] / (1 + clarity)
        products = self.heed * residuals * self.guesses
        self.variance = products.sum(0) * (products.sum(0) > SIGNIFICANT * products.norm(dim=0))
        self.trust = self._share(self.variance, self.guesses)

    def _share(self, variance: Tensor, values: Tensor) -> Tensor:
        return (variance / (self.heed * values**2).sum(0)).nan_to_num().clamp_max(1)

    def valued(self) -> tuple[Tensor, float]:
        """Replicates of what heeding the rival gains, and what the misfit that it leaves is likely to cost."""
        better = self.fits + self.trust * self.guesses
        residuals = self.table - better
        share = self._share(self.variance * (1 - self.trust), residuals).sqrt()
        gain = self.sums.mean(_paid(self.table, better) - _paid(self.table, self.fits))
        return gain, _shortfall(self.weights, better + share * residuals, better)


def _resimulated(leads: Leads, fits: Tensor, resimulator: Resimulator, seed: int) -> _Misfit | None:
    """The misfit as re-simulation sees it, or None if a first test with a few donors finds none that matters."""

    def table(worlds: Worlds) -> Tensor:
        utilities = UtilityTable.of(resimulator.program, worlds, resimulator.history).table
        return utilities - utilities[:, leads.leader, None]

    def judged(most: int, donors: int) -> _Misfit:
        rows = _spread_rows(leads.population, min(most, resimulator.affordable // donors))
        return _Misfit(leads, fits, rows, resimulator.means(table, rows, donors, derive(seed, most)) - fits[rows])

    first = judged(TESTED_ROWS, TESTING_DONORS)
    (gain, unresolved), trust = first.valued(), first.trust
    if float(gain[0]) + unresolved <= NEGLIGIBLE * float(first.weights @ first.table.amax(1)):
        return None
    noise = TESTING_DONORS * (1 / float(trust[trust > 0].min()) - 1)  # of one donor, in units of the misfit
    return judged(len(fits), min(MAX_DONORS, round(TESTING_DONORS + 8 * noise)))
