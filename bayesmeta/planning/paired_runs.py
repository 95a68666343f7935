"""How a weak outcome depends on the world, from runs in pairs of worlds that share their random numbers.

It needs no likelihood. A few runs on each particle would show only noise. In a pair's difference most of that
cancels, and a regression on the worlds' numbers pools what is left.
"""

import math

import torch
from torch import Tensor

from ..core.seeds import derive, generator
from ..core.simulators import Style
from ..inference.batched.likelihoods import Tables
from ..inference.cells import standardised
from ..inference.tables import systematic
from ..program.rows import columns
from ..program.worlds import Worlds
from .parts import ramps

KNOTS = (0.1, 0.3, 0.5, 0.7, 0.9)
MAX_LINEAR, MAX_CURVED = 96, 4  # the numbers of a world that are regressed on, and those that may bend or interact
CLEAR = 3.5  # the z-score at which an effect is kept
REACH = 3.0  # worlds are spread evenly over the Normal scores of their lead, up to this one
# A loop whose sampler rejects draws falls out of step for good. It takes a new seed after so many runs, or the second
# if that is seen to happen; and starting anew costs about as much as the third.
IN_STEP, BRIEFLY, RESTART = 32, 4, 12
# A first look is at so many pairs. More follow until an effect is so many standard errors, or is known to be under
# the last, as a share of the outcome's variance.
FEW_PAIRS, SURE, NEGLIGIBLE = 1_024, 20.0, 1e-7
LOOPED_PAIRS, PAIRED_NUMBERS = 2**15, 2**18  # the most for all options: in a Python loop, and else in elements


class PairedRuns:
    """`outcomes [4 * pairs, W]` of an option: by repeat, then side, then pair. With `masses` they are the predictive.

    The worlds of a pair are far apart in the main direction of `leads [N, D]`, where an effect matters most.
    A loop shares a seed for `in_step` runs, or not at all if that is 0.
    """

    def __init__(self, tables: Tables, option: int, leads: Tensor, pairs: int = 0, in_step: int = IN_STEP) -> None:
        self._tables, self._option, self._leads, self.population = tables, option, leads, tables.population
        program, recipe = tables.program, tables.recipes[option]
        self._loops, self._in_step = program.loops_in(*recipe), in_step
        pairs = pairs or min(FEW_PAIRS, max(self._affordable(in_step), FEW_PAIRS // 4)) // IN_STEP * IN_STEP
        self.seed, self._clarity, self._gaps = derive(tables.seed, option, pairs), math.inf, leads.new_zeros(pairs)
        self._sides, masses = self._design(pairs)
        self.masses, thetas = masses.repeat(2) / (2 * masses.sum()), Worlds({}, self.population.worlds.theta, 0)
        runs = (
            program.simulate(thetas.take(piece), *recipe, derive(self.seed, repeat, number, 0 if in_step else side))
            for repeat in range(2)
            for side, rows in enumerate(self._sides)
            for number, piece in enumerate(rows.split(self._loops * in_step or pairs))
        )
        self.outcomes = torch.cat(list(runs))

    def refined(self) -> "PairedRuns | None":
        """More runs, if what `means` found is unsure and the work allows."""
        pairs, in_step = len(self._gaps), self._in_step
        if self._gaps.mean() > 2.5:  # as when a sampler mirrors its draws: unrelated runs would have gaps of 2
            in_step = 0
        elif self._loops and in_step == IN_STEP:
            early, late = self._gaps.view(-1, IN_STEP).split([BRIEFLY, IN_STEP - BRIEFLY], 1)
            in_step = BRIEFLY if late.mean() > max(0.3, 2.5 * float(early.mean())) else in_step
        if self._clarity > SURE or 2 * pairs > (most := self._affordable(in_step)):
            return None
        pairs = int(min(most, 2 * pairs * (SURE / max(self._clarity, 1)) ** 2))
        return PairedRuns(self._tables, self._option, self._leads, pairs // IN_STEP * IN_STEP, in_step)

    def _affordable(self, in_step: int) -> int:
        kernel, count = self._tables.program.kernel(*self._tables.recipes[self._option]), len(self._tables.recipes)
        if not self._loops:
            return PAIRED_NUMBERS // kernel.layout.width // count
        if kernel.style is Style.PYRO:  # which is far slower in a loop than NumPy is
            return FEW_PAIRS // count
        return int(LOOPED_PAIRS / (1 + RESTART / (in_step or math.inf)) / count)

    def _design(self, pairs: int) -> tuple[Tensor, Tensor]:
        """The particles `[2, pairs]` on each side, and their importance weights `[2 * pairs]`."""
        weights = self.population.weights
        some = self._leads[systematic(weights, 256, self.seed)]
        self._lead = self._leads @ torch.linalg.svd(some, full_matrices=False).Vh[0]
        order = self._lead.argsort(stable=True)
        scores = torch.special.ndtri((weights[order].cumsum(0) - weights[order] / 2).clamp(1e-9, 1 - 1e-9))
        attention = (scores.abs().clamp_max(REACH).square() / 2).exp()
        places = systematic(weights[order] * attention, 2 * pairs, self.seed).view(2, -1)
        stream = generator(self.seed, order.device)
        places = torch.stack([own[torch.randperm(pairs, generator=stream, device=order.device)] for own in places])
        return order[places], 1 / attention[places.flatten()]

    def stakes(self) -> Tensor:
        """`[2 * pairs, D]`, the leads in each run of the first repeat, less their mean over its pair."""
        own = self._leads[self._sides]
        return (own - own.mean(0)).flatten(0, 1) / own.shape[1]

    def means(self, values: Tensor) -> Tensor:
        """`[N, F]`, the means on each particle of the runs' centred `values [4 * pairs, F]`.

        Effects are kept or dropped on uncorrelated mixtures of the values. Otherwise, dropping one of two that go
        together would invent a contrast with little noise.
        """
        roots, lead = self.masses.sqrt()[:, None], self._lead[self._sides]
        contrasts = (lead - lead.mean(0)).flatten().repeat(2)[:, None]
        scaled = values / (values * roots).norm(dim=0).clamp_min(1e-300)
        white = scaled @ _stepwise(scaled * roots, contrasts / roots)
        differences = self._differences(white)
        means, error = self._regressed(differences.mean(0))
        found = float(self.population.weights @ means.square().sum(1))
        self._clarity = math.sqrt((found + NEGLIGIBLE) / max(error, 1e-300))
        self._gaps = differences[..., 0].square().mean(0)
        means = means + self._missed(differences - means[self._sides].diff(dim=0))
        return means @ (white.T @ (self.masses[:, None] * values))

    def variances(self, values: Tensor, means: Tensor) -> Tensor:
        """`[N, F]`, the variances of `values` about their `means`."""
        squares = (values - means[self._sides.flatten().repeat(2)]).square()
        usual = self.masses @ squares
        return (usual + self._regressed(self._differences(squares).mean(0))[0]).maximum(0.25 * usual)

    def _differences(self, values: Tensor) -> Tensor:
        return values.view(2, 2, -1, values.shape[1]).diff(dim=1)[:, 0]

    def _missed(self, residuals: Tensor) -> Tensor:
        """What both repeats' `residuals [2, pairs, F]` share, as an error `[N, F]` that no number of runs removes."""
        products, weights = residuals.prod(0), self.population.weights
        first, second = residuals * (products.sum(0) > CLEAR * products.norm(dim=0))
        shared = first.T @ (self.masses[: len(first), None] * second) / self.masses[: len(first)].sum()
        sizes, axes = torch.linalg.eigh((shared + shared.T) / 4)
        noise = weights.new_empty(len(weights), int((sizes > 0).sum()))
        noise.normal_(generator=generator(derive(self.seed, "missed"), weights.device))
        return noise @ (axes[:, sizes > 0] * sizes[sizes > 0].sqrt()).T

    def _regressed(self, differences: Tensor) -> tuple[Tensor, float]:
        """The centred function `[N, F]` of the world with about these `differences`, and its mean squared error."""
        basis, weights = self._basis(differences), self.population.weights
        design = basis[self._sides].diff(dim=0)[0]
        turn = _stepwise(design, differences)
        slopes = (design := design @ turn).T @ differences
        errors = design.square().T @ (differences - design @ slopes).square()
        errors = errors.maximum(errors.median(0).values).clamp_min(1e-300)  # a rare column's own error is unreliable
        squares, count = slopes.square() / errors, differences.shape[1]
        # A column counts if it is clear for one of the values, or for all together.
        kept = (squares.amax(1) > CLEAR**2 + 2 * math.log(count)) | (
            squares.sum(1) > count + CLEAR * math.sqrt(2 * count) + CLEAR**2
        )
        slopes, doubts = slopes * (1 - 1 / squares).clamp_min(0) * kept[:, None], errors * (squares > 4)
        kept[0], doubts[0, 0] = True, errors[0, 0]  # where nothing is clear, this is the most that may be hidden
        basis = basis @ turn[:, kept]
        basis -= weights @ basis
        return basis @ slopes[kept], float(weights @ basis.square() @ doubts[kept].sum(1))

    def _basis(self, differences: Tensor) -> Tensor:
        """`[N, J]`, functions of the numbers that bear on `differences`. The lead is one, for a kernel may read it."""
        points = standardised(torch.cat([columns(self.population.worlds.theta), self._lead[:, None]], 1))
        bearings = []
        for power in (1, 2):
            design = points[self._sides].pow(power).diff(dim=0)[0]
            spreads = (design.square().T @ differences.square()).clamp_min(1e-300)
            bearings.append(((design.T @ differences).square() / spreads).amax(1))
        points = points[:, torch.maximum(*bearings).argsort(descending=True, stable=True)[:MAX_LINEAR]]
        return torch.cat([points, ramps(points[:, :MAX_CURVED], self._sides.flatten(), KNOTS)], 1)


def _stepwise(design: Tensor, targets: Tensor) -> Tensor:
    """`[J, K]`, which makes the columns of `design` orthonormal, each time taking the one that explains most."""
    gram, pulls = design.T @ design, design.T @ (targets / targets.norm(dim=0).clamp_min(1e-300))
    least, left, found = 1e-6 * gram.diagonal() + 1e-18, torch.eye(len(gram)).to(gram), []
    while (usable := gram.diagonal() > least).any():
        place = int(torch.where(usable, pulls.square().sum(1) / gram.diagonal(), -1).argmax())
        shares = gram[place] / gram[place, place]
        found.append(left[:, place] / gram[place, place].sqrt())
        left, pulls = left - left[:, place, None] * shares, pulls - shares[:, None] * pulls[place]
        gram = gram - shares[:, None] * gram[place]
    return torch.stack(found, 1) if found else gram.new_zeros(len(gram), 1)
