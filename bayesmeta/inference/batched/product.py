"""Batches of exact beliefs made of independent conjugate parts, under a linear utility."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...conjugate.finite import NO_LATENT
from ...conjugate.gaussian import Gaussian
from ...conjugate.knowledge_gradient import ALIGNED, excess, expected_maximum
from ...conjugate.structure import MAX_UTILITY_TERMS, Structure
from ...core.declined import Declined
from ...core.estimates import Estimate
from ...core.history import History, Label
from ...core.internals import scrambled_sobol
from ...core.outcomes import Layout
from ...core.seeds import derive
from ...program.structure.probes import Affine
from ..conjugate import ConjugatePosterior
from ..regret import exact_regret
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
    Uniforms,
    Work,
    padded,
)
from .catalogue import Catalogue
from .coefficients import Coefficients, coefficients_of
from .correlated import Correlated
from .parts import Blocks, Factored, Readings
from .proofs import revealable
from .symmetry import ArmKeys, Symmetry

# Quasi-random outcomes averaged for an option whose several readings have no exact sum.
POLICY_POINTS = 64
STRETCH = 3.0
# A sum over this many counts adds little to the work of a step.
FEW_COUNTS = 64
MAX_SPAN = 512  # the most counts with no upper bound that are listed
BOUNDING_NUMBERS = 2**16
# From this many decisions on, it is worth a test to be spared the search for rare worlds.
MANY_DECISIONS = 128


def _coefficients(structure: Structure, utilities: Affine, device: torch.device) -> list[Coefficients]:
    groups = (*structure.groups.values(), NO_LATENT)
    return structure.kept((Coefficients, device), lambda: [coefficients_of(own, utilities, device) for own in groups])


@dataclass(frozen=True)
class ProductBeliefs(Factored, Listing, Keyed, Lookahead, Bounded, Possibilities):
    catalogue: Catalogue
    parts: tuple[Blocks | Correlated, ...]
    expected: Tensor
    exact = True

    @classmethod
    def of(cls, origin: Origin, correlated: bool = False) -> "ProductBeliefs | Declined":
        """A batch of one. With `correlated`, readings may tie together Gaussian coordinates that are now apart."""
        if not isinstance(posterior := origin.posterior, ConjugatePosterior):
            return Declined("the posterior is not conjugate")
        structure, device, joints = posterior.structure, posterior.program.device, posterior.joints
        if isinstance(structure.utility, Declined):
            return structure.utility
        if correlated and not any(isinstance(joint, Gaussian) and joint.independent for joint in joints.values()):
            return Declined("no Gaussian coordinates are apart")
        utilities, offsets = structure.utility, structure.utility.offset
        if structure.problem.loss is None:  # a level that all decisions share would swamp small differences
            offsets = offsets - min(max(0, offsets.min()), offsets.max())
        expected = utilities._replace(offset=offsets).at(posterior.features())
        tied = {f: j for f, j in joints.items() if isinstance(j, Gaussian) and (correlated or not j.independent)}
        if any(len(joint.mean) * len(offsets) > MAX_UTILITY_TERMS for joint in tied.values()):
            return Declined("the utility has too many terms for correlated beliefs")
        catalogue = Catalogue.of(structure, [Readings(family, device, tied.get(family)) for family in joints], device)
        parts: list[Blocks | Correlated] = []
        for (family, joint), stakes in zip(joints.items(), _coefficients(structure, utilities, device), strict=True):
            readings = catalogue.readings[family]
            if family in tied:
                parts.append(Correlated.of(readings, stakes.by_decision[..., 0].cpu(), expected.argmax(-1)))
            else:
                parts.append(Blocks(readings, stakes, joint.states.T[:, None].contiguous().to(device)))
        return cls(catalogue, tuple(parts), expected.to(device))

    @property
    def means(self) -> Tensor:
        return self.expected

    @property
    def decisions(self) -> Sequence[Label]:
        return self.catalogue.structure.problem.decisions_at(History())

    def options(self, computations: Sequence[Label], history: History) -> list[int] | Declined:
        return self.catalogue.options(computations, history)

    def layout(self, option: int) -> Layout:
        return self.catalogue.kernels[option].layout

    def take(self, rows: Tensor) -> "ProductBeliefs":
        parts = tuple(part.take(rows) for part in self.parts)
        return ProductBeliefs(self.catalogue, parts, self.expected.index_select(0, rows))

    def _blocks(self) -> dict[int, Blocks]:
        return {number: part for number, part in enumerate(self.parts) if isinstance(part, Blocks)}

    def single_readings(self, options: Tensor) -> Iterator[tuple[Blocks, Tensor, Tensor]]:
        places = self.catalogue.places[:, :, options]
        for number, part in self._blocks().items():
            if len(slots := ((places[0, 0] == number) & (places[1:, 0] < 0).all(0)).nonzero()[:, 0]):
                yield part, slots, places[0, 1, slots]

    def only_blocks(self) -> Blocks | None:
        return self._blocks().get(0) if (len(self.parts), self.catalogue.uniform) == (2, 0) else None  # with the noise

    def _users(self, options: Tensor, element: int | None) -> Iterator[tuple[int, Tensor | None, Tensor]]:
        """Each part that `options` read at that element, where they do (None: everywhere), and the readings.

        Without an element, these are the catalogue's `summaries`.
        """
        if self.catalogue.uniform is not None:
            yield self.catalogue.uniform, None, options
            return
        parts, readings = (self.catalogue.summaries if element is None else self.catalogue.places[element])[:, options]
        for part in parts.unique().tolist():
            if part >= 0:
                yield part, parts == part, readings * (parts == part)

    def _read(self, options: Tensor, element: int, outcomes: Tensor, uniform: Tensor | None) -> "ProductBeliefs":
        """Condition on one element of `outcomes`, first drawing it in place if `uniform` is given."""
        parts, expected = list(self.parts), self.expected
        for number, mask, readings in self._users(options, element):
            part, rows = parts[number], None if mask is None else mask.nonzero()[:, 0]
            where = slice(None) if rows is None else rows
            readings, mixes, earlier = readings[where], part.readings.mixes, 0.0
            if mixes is not None:
                earlier = torch.linalg.vecdot(mixes[readings], outcomes[where, : mixes.shape[1]])
            if uniform is not None:
                outcomes[where, element] = part.draw(rows, readings, uniform[where]) + earlier
            parts[number], change = part.updated(rows, readings, outcomes[where, element] - earlier)
            expected = expected + change if rows is None else expected.index_add(0, rows, change)
        return ProductBeliefs(self.catalogue, tuple(parts), expected)

    def updated(self, options: Tensor, outcomes: Tensor) -> "ProductBeliefs":
        beliefs, outcomes = self, padded(outcomes, len(self.catalogue.places))
        for element in range(outcomes.shape[1]):
            beliefs = beliefs._read(options, element, outcomes, None)
        return beliefs

    def admits(self, options: Tensor, outcomes: Tensor) -> Tensor:
        admitted, outcomes = torch.ones_like(options, dtype=torch.bool), padded(outcomes, len(self.catalogue.places))
        for element in range(outcomes.shape[1]):
            for number, mask, readings in self._users(options, element):
                if part := self._blocks().get(number):
                    allowed = part.admits(readings, outcomes[:, element])
                    admitted &= allowed if mask is None else allowed | ~mask
        return admitted

    def drawn(self, options: Tensor, uniforms: Uniforms) -> tuple["ProductBeliefs", Tensor]:
        beliefs, outcomes = self, self.expected.new_zeros(len(self.expected), len(self.catalogue.places))
        for element in range(outcomes.shape[1]):
            beliefs = beliefs._read(options, element, outcomes, uniforms(element))
        return beliefs, outcomes

    def listable(self, option: int) -> bool:
        return self.catalogue.listable(option)

    def nearly_listable(self, option: int) -> bool:
        if self.listable(option) or len(self.catalogue.kernels[option].readings) != 1:
            return self.listable(option)
        part = self._blocks().get(int(self.catalogue.places[0, 0, option]))
        summed = part is not None and part.family.overrides("outcomes") and part.counts <= MAX_SPAN
        return summed and self.exact_myopic(option)

    def branches(self, options: Tensor) -> Branches:
        width = len(self.catalogue.places)
        beliefs, parents = self, torch.arange(len(self.expected), device=options.device)
        outcomes, probs = self.expected.new_zeros(len(self.expected), width), self.expected.new_ones(len(self.expected))
        for element in range(width):
            values, chances = outcomes[:, :1] * 0, probs[:, None] * 0 + 1
            for number, mask, readings in beliefs._users(options, element):
                own_values, own_chances = beliefs._blocks()[number].outcomes(readings)
                values, chances = _merged(mask, own_values, values), _merged(mask, own_chances, chances)
            kept, which = chances.nonzero().unbind(-1)
            parents, options, outcomes = parents[kept], options[kept], outcomes[kept]
            outcomes[:, element], probs = values[kept, which], probs[kept] * chances[kept, which]
            if element + 1 < width:
                beliefs = beliefs.take(kept)._read(options, element, outcomes, None)
        return Branches(parents, outcomes, probs)

    def _by_part(self, options: Tensor, element: int | None, measure: Callable[[Any, Tensor], Tensor]) -> Tensor:
        """`measure(part, readings)` for that element of each option; zero where it has none."""
        result = self.expected.new_zeros(len(self.expected), options.shape[1])
        for number, mask, readings in self._users(options, element):
            own = measure(self.parts[number], readings)
            result = own if mask is None else torch.where(mask, own, result)
        return result

    def _compound(self, options: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each offered option that doesn't pool into one reading, with the rows and slots where it is offered."""
        if len(self.catalogue.places) > 1:
            for option in options.unique().tolist():
                if len(self.catalogue.kernels[option].pooled.readings) > 1:
                    yield option, *(options == option).expand(len(self.expected), -1).nonzero().unbind(-1)

    def myopic(self, options: Tensor, tails: bool = False) -> Tensor:
        """Counts are summed to about 1e-15 of the stakes, or with `tails` to a small share of the value itself."""
        values = self._by_part(options, None, lambda part, readings: part.myopic(self.expected, readings, tails))
        for option, rows, slots in self._compound(options):
            values[rows, slots] = self.take(rows).compound_myopic(option, POLICY_POINTS, 0)[0]
        return values

    def exact_myopic(self, option: int) -> bool:
        readings = self.catalogue.kernels[option].pooled.readings
        return (len(readings) == 1 and readings[0].family.overrides("myopic")) or self.catalogue.listable(option)

    def compound_myopic(self, option: int, points: int, seed: int, tails: bool = False) -> tuple[Tensor, bool]:
        """`[B]` myopic VOC of an option with several readings, and whether it is exact.

        With `tails`, as many points again look for rare outcomes.
        """
        options = torch.full((len(self.expected),), option, device=self.expected.device)
        readings = self.catalogue.kernels[option].readings
        if self.catalogue.listable(option):
            parents, outcomes, probs = self.branches(options)
            regrets = self._switching_gain(parents, self.take(parents).updated(options[parents], outcomes))
            return torch.zeros_like(self.expected[:, 0]).index_add_(0, parents, probs * regrets), True
        engine = scrambled_sobol(len(readings), derive(seed))
        normals = torch.special.ndtri(engine.draw(points, dtype=torch.float64).clamp_min(1e-12)).to(options.device)
        normals, weights = _with_tails(normals) if tails else (normals, normals.new_full((points,), 1 / points))
        if self.catalogue.kernels[option].gaussian:
            return self._vector_myopic(option, normals, weights)
        points, uniforms = len(normals), (torch.erfc(-normals / 2**0.5) / 2).clamp(1e-300, 1 - 1e-15)
        parents = torch.arange(len(self.expected), device=options.device).repeat_interleave(points)
        spread = padded(uniforms, len(self.catalogue.places)).repeat(len(self.expected), 1)
        after, _ = self.take(parents).drawn(options[parents], lambda element: spread[:, element])
        return self._switching_gain(parents, after).view(-1, points) @ weights, False

    def _switching_gain(self, parents: Tensor, after: "ProductBeliefs") -> Tensor:
        kept = after.expected.gather(-1, self.expected.argmax(-1, keepdim=True)[parents])
        return after.expected.amax(-1) - kept[:, 0]

    def _vector_myopic(self, option: int, normals: Tensor, weights: Tensor) -> tuple[Tensor, bool]:
        """Exact along the direction in which a Gaussian outcome moves the utilities most; `normals` do the rest."""
        places = self.catalogue.places[: normals.shape[1], :, option]
        part, pulls, leader = self.parts[int(places[0, 0])], [], self.expected.argmax(-1)[:, None, None]
        for reading in places[:, 1]:
            part, pull = part.previewed(reading.expand(len(self.expected)))
            pulls.append(pull)
        slopes = torch.stack(pulls, 1)
        slopes = slopes - slopes.take_along_dim(leader, -1)
        slopes = torch.linalg.svd(slopes - slopes.mean(-1, keepdim=True), full_matrices=False).U.mT @ slopes
        exact = bool((slopes[:, 1:].abs() <= ALIGNED * slopes[:, :1].abs()).all())
        moved = self.expected[:, None] + (0 if exact else normals[:, : slopes.shape[1] - 1] @ slopes[:, 1:])
        top = moved.amax(-1, keepdim=True)
        switch = top - moved.take_along_dim(leader, -1)
        gains = switch[..., 0] + expected_maximum(top - moved, slopes[:, :1].expand_as(moved))
        return gains[:, 0] if exact else gains @ weights, exact

    def normal_approximation(self, options: Tensor) -> NormalApproximation:
        """For an option with several readings, the kinks of all, at the worth of the most telling one."""
        if self.catalogue.uniform is not None:
            return self.parts[self.catalogue.uniform].normal_approximation(self.expected, options)
        nothing = self.expected.new_zeros(len(self.expected), options.shape[1], 1)
        gaps, sds, worth = [nothing], [nothing], nothing[..., 0] + torch.inf
        for element in range(len(self.catalogue.places)):
            for number, mask, readings in self._users(options, element):
                assert mask is not None
                own = self.parts[number].normal_approximation(self.expected, readings)
                gaps.append(own.gaps)
                sds.append(own.sds * mask[..., None])
                worth = torch.where(sds[-1].any(-1), 1 / (1 / worth + 1 / own.worth), worth)
        return NormalApproximation(torch.cat(gaps, -1), torch.cat(sds, -1), worth)

    def information(self, options: Tensor) -> Tensor:
        """By the chain rule, with median earlier elements: exact for one reading and for Gaussian vectors."""
        measure = lambda part, readings: part.information(readings)
        values = self._by_part(options, None, measure)
        for option, rows, slots in self._compound(options):
            beliefs, chosen = self.take(rows), torch.full_like(rows, option)
            outcomes = self.expected.new_zeros(len(rows), len(self.catalogue.places))
            for element in range(1, outcomes.shape[1]):
                beliefs = beliefs._read(chosen, element - 1, outcomes, outcomes[:, 0] * 0 + 0.5)
                values[rows, slots] += beliefs._by_part(chosen[:, None], element, measure)[:, 0]
        return values

    def _piecewise(self, measure: Callable[["ProductBeliefs"], Tensor]) -> Tensor:
        """`measure` in pieces, for one that holds every block's coefficients for each belief."""
        numbers = sum(part.stake_numbers for part in self.parts)
        size = max(1, 2**19 // numbers)
        if len(self.expected) <= size:
            return measure(self)
        pieces = torch.arange(len(self.expected), device=self.expected.device).split(size)
        return torch.cat([measure(self.take(rows)) for rows in pieces])

    def evpi_bound(self) -> Tensor:
        return self._piecewise(ProductBeliefs._scarf_bound)

    def exact_evpi(self) -> Estimate | None:
        """The value of perfect information for a batch of one, where sums or quadrature give it."""
        return exact_regret(self.parts[:-1], list(self._blocks().values())[:-1], self.expected[0])

    def exact_evppi(self, target: Affine) -> Estimate | None:
        """The same for learning a linear `target`: one Gaussian number, or whole blocks."""
        groups, apart, (features, elements, slopes) = self.catalogue.structure.groups, [], target.entries()
        for number, (part, group) in enumerate(zip(self.parts, groups.values(), strict=False)):
            touched, whole = group.shown(target)
            if number in self._blocks() and (touched == whole).all():
                own = self._blocks()[number]
                stakes = own.stakes.only(torch.from_numpy(whole).to(self.expected.device))
                apart += [replace(own, stakes=stakes)] * bool(whole.any())
            elif touched.any():
                blocks, gaussian = group.locate(features)[0], part.readings.gaussian
                if gaussian is None or blocks.min() < 0 or np.ptp(elements):
                    return None
                loading = gaussian.root.loadings(torch.from_numpy(np.bincount(blocks, slopes, len(touched)))[None])[0]
                top, leader = self.expected[0].max(0)
                pulls = part.normal_leads(int(leader)) @ (loading / loading.norm().clamp_min(1e-300)).to(top.device)
                return Estimate(float(expected_maximum(top - self.expected[0], pulls)), exact=True)
        return exact_regret(apart, apart, self.expected[0]) if apart else Estimate(0.0, exact=True)

    @property
    def plainly_sampled(self) -> bool:
        """For a batch of one, whether rare draws hold next to none of the regret: if it is Gaussian, or common."""
        if not all(part.readings.family.gaussian for part in self.parts[:-1]):
            if self.expected.shape[1] < MANY_DECISIONS:
                return False
            regrets, leader = self.regrets(32, 0), self.expected.argmax(-1)
            worst = torch.stack([part.shortfall(leader) for part in self.parts[:-1]]).sum(0).max()
            return bool(worst < 20 * regrets.median())
        top, leader = self.expected.max(-1)
        gaps, sds = top - self.expected, sum(part.spread(leader) for part in self.parts[:-1]) ** 0.5
        regrets = excess(gaps, sds)
        return bool(regrets[gaps > 3.5 * sds].sum() < 0.003 * regrets.max())

    def evpi_upper(self, seed: int) -> float:
        bound, size = float(self.evpi_bound()), self.expected.shape[1]
        if exact := self.exact_evpi():
            return min(bound, exact.upper)
        regrets = self.regrets(max(min(1024, 2**24 // size), BOUNDING_NUMBERS // size), seed)[0]
        error = regrets.std() / len(regrets) ** 0.5
        # Draws that seldom find regret may have missed the worlds that hold most of it.
        return min(bound, float(regrets.mean() + 4 * error)) if regrets.count_nonzero() > 100 else bound

    def _scarf_bound(self) -> Tensor:
        """The sum of each rival's greatest expected overtaking, given its mean and variance alone."""
        top, leader = self.expected.max(-1)
        gaps, variances = top[:, None] - self.expected, sum(part.spread(leader) for part in self.parts[:-1])
        return (variances / ((variances + gaps**2).sqrt() + gaps + 1e-300)).nan_to_num(torch.inf).sum(-1) / 2

    def _slack(self) -> Tensor:
        """`[B, 1]`, the rounding error that sums of utilities may carry."""
        return 1e-13 * (self.expected.abs().amax(-1, keepdim=True) + self.catalogue.scale)

    def _unbeatable(self, rival: Tensor | None = None) -> Tensor:
        """`[B]`, whether the leader is at least as good as every decision, or as `rival`, in all worlds."""
        top, leader = self.expected.max(-1)
        leads = top[:, None] - (self.expected if rival is None else self.expected.gather(1, rival[:, None]))
        return (leads - sum(part.shortfall(leader, rival) for part in self.parts[:-1]) >= -self._slack()).all(-1)

    def flawless(self) -> Tensor:
        slack = self._slack()
        if self.catalogue.structure.problem.loss is not None:
            spreads = self._piecewise(lambda own: sum(part.spread(None) for part in own.parts[:-1]))  # type: ignore[arg-type,return-value]
            return (self.expected.abs() <= slack) & (spreads <= slack**2)
        top, leader = self.expected.max(-1, keepdim=True)
        safe = self._unbeatable(self.expected.scatter(1, leader, -torch.inf).argmax(-1))
        if safe.any():  # the runner-up settles most beliefs, for a fraction of the work
            rows = safe.nonzero()[:, 0]
            safe[rows] = self.take(rows)._piecewise(ProductBeliefs._unbeatable)
        return safe[:, None] & (top - self.expected <= slack)

    def provable(self, options: Tensor) -> bool:
        return revealable(self, self.catalogue.kernels, options, list(self._blocks().values()))

    def sample_utilities(self, count: int, seed: int) -> Tensor:
        rng = np.random.default_rng(derive(seed, "utilities"))
        return self.expected[:, None] + sum(part.deviations(count, rng) for part in self.parts[:-1])

    def keyer(self, options: Tensor, costs: Tensor, symmetric: bool) -> Keyer:
        kernels = [self.catalogue.kernels[option] for option in options.tolist()]
        if symmetric and self.catalogue.uniform is not None and ArmKeys.applies(self):
            return ArmKeys(self, kernels, options, costs.tolist())
        return Symmetry(self.parts, list(self._blocks().values()), kernels, costs.tolist(), symmetric and bool(kernels))

    def work(self, offered: int) -> Work:
        decisions = self.expected.shape[1]
        size = decisions + sum(part.size for part in self.parts)
        each = max(part.option_work(decisions) for part in self.parts)
        # A step sums over counts to draw its outcome and to score it, and some base policies do so for all on offer.
        counts = max(part.counts for part in self._blocks().values())
        # An option of several readings is averaged over its points, about once in a rollout of a few steps.
        points = POLICY_POINTS / 16 if len(self.catalogue.places) > 1 else 1
        sums = (2 + offered / 3 * points) * max(0, counts - FEW_COUNTS) * (12 + decisions)
        return Work(size, 3 * size, size + (offered * each + sums) * len(self.catalogue.places))


def _with_tails(normals: Tensor) -> tuple[Tensor, Tensor]:
    """Standard Normal points `[N, W]`, then the same with one element of each stretched, and weights for all."""
    count, width = normals.shape
    elements = (torch.arange(count, device=normals.device) * width // count)[:, None]
    both = torch.cat([normals, normals.scatter(1, elements, STRETCH * normals.gather(1, elements))])
    ratios = (both.square() * (1 - STRETCH**-2) / 2).exp() / STRETCH
    return both, 1 / (count + ratios @ elements[:, 0].bincount(minlength=width).double())


def _merged(mask: Tensor | None, own: Tensor, others: Tensor) -> Tensor:
    """`own` rows where `mask` holds and `others` elsewhere, padded to one width."""
    if mask is None:
        return own
    width = max(own.shape[1], others.shape[1])
    return torch.where(mask[:, None], padded(own, width), padded(others, width))
