"""Describes a kernel's outcome as conjugate *readings*, one for each of its elements."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...core.outcomes import Layout
from .blocks import Group, binomial_table
from .probing import Probed
from .tracing import Unstructured

MAX_TABLE_OUTCOMES = 4_096


@dataclass(frozen=True, eq=False)
class Reading:
    """One number in an outcome, and how it depends on `block` of `family`.

    | Family | The number is | `terms` |
    |---|---|---|
    | beta | Binomial(trials, p), or of 1 - p if flipped | trials, flipped |
    | gamma | Poisson(exposure * rate) | exposure |
    | dirichlet | a draw from the simplex | `[Y]`: the coordinate behind each value |
    | finite, noise | one of `values`, by a table (noise has one row) | values `[Y]`, table `[Y, K]` |
    | normal | Normal(offset + weights . z + mix . earlier numbers, variance) | weights, offset, variance, mix |

    A normal reading of several coordinates has `block` -1.
    """

    family: str
    block: int
    terms: tuple[Any, ...]

    @cached_property
    def signature(self) -> bytes:
        """Equal for readings that treat their blocks alike, whichever blocks those are."""
        terms = list(self.terms)
        if self.family == "normal" and self.block >= 0:
            terms[0] = terms[0][self.block]
        arrays = [np.asarray(term, dtype=np.float64) for term in terms]
        text = repr((self.family, [array.shape for array in arrays])).encode()
        return hashlib.blake2b(text + b"".join(a.tobytes() for a in arrays), digest_size=8).digest()


@dataclass(frozen=True, eq=False)
class Kernel:
    """What a computation shows at some history."""

    layout: Layout
    readings: tuple[Reading, ...]

    @cached_property
    def key(self) -> Any:
        return self.layout, tuple((reading.block, reading.signature) for reading in self.readings)

    @cached_property
    def pooled(self) -> "Kernel":
        """A kernel that teaches the same, with one total for all the counts of each Beta or Gamma block."""
        totals: dict[tuple[str, int], float] = {}
        others = [reading for reading in self.readings if reading.family not in ("beta", "gamma")]
        for reading in (reading for reading in self.readings if reading.family in ("beta", "gamma")):
            totals[reading.family, reading.block] = totals.get((reading.family, reading.block), 0) + reading.terms[0]
        # Normal readings refer to earlier elements by their places.
        if len(totals) + len(others) == len(self.readings) or any(reading.family == "normal" for reading in others):
            return self
        pools = [Reading(*home, (total, 0.0) if home[0] == "beta" else (total,)) for home, total in totals.items()]
        return Kernel(self.layout, (*pools, *others))


class Reader:
    """Matches probed outcomes and parameters with the prior's blocks."""

    def __init__(self, groups: dict[str, Group], features: int) -> None:
        self.groups, self.features = groups, features
        self.normal = groups["normal"].columns[:, 0] if "normal" in groups else np.zeros(0, dtype=int)
        self.home = {
            column: (family, block)
            for family, group in groups.items()
            for block, columns in enumerate(group.columns.tolist())
            for column in columns
        }

    def _by_vertex(self, offset: np.ndarray, moves: np.ndarray) -> tuple[str, int, np.ndarray]:
        """The one block that a value depends on, and the value `[K, ...]` at each of its features."""
        moved = np.flatnonzero(moves.reshape(len(moves), -1).any(1)).tolist()
        homes = {self.home.get(feature, ("private noise", 0)) for feature in moved}
        if len(homes) > 1 or (moved and moved[-1] >= self.features):
            raise Unstructured("an outcome depends on several latents at once")
        if not homes:
            return "noise", 0, np.asarray(offset)[None]
        family, block = homes.pop()
        columns = self.groups[family].columns[block]
        return family, block, offset + moves[np.where(columns < 0, columns[0], columns)]

    def draws(self, kind: str, given: list[Probed]) -> list[Reading]:
        """The readings for the elements of a discrete site with parameters `given`."""
        offsets, moves = given[0].affine
        width = offsets.shape[-1] if kind == "Categorical" else 1
        offsets, moves = offsets.reshape(-1, width), moves.reshape(len(moves), -1, width)
        if kind == "Binomial" and not given[1].constant:
            raise Unstructured("a Binomial's total count is uncertain")
        trials = given[1].affine[0].ravel() if kind == "Binomial" else np.ones(len(offsets))
        probed = given[0].values.numpy().reshape(len(given[0].values), -1, width)
        return [self._draw(kind, trials[i], offset, moves[:, i], probed[:, i]) for i, offset in enumerate(offsets)]

    def _draw(self, kind: str, trials: float, offset: np.ndarray, moves: np.ndarray, probed: np.ndarray) -> Reading:
        family, block, rates = self._by_vertex(offset, moves)
        if family == "finite":  # as the program gave them: a tiny chance doesn't survive subtraction
            rates = probed[1 + self.groups[family].columns[block]].astype(np.float64)
        if kind == "Poisson":
            if family == "gamma" and offset[0] == 0 and rates[0, 0] > 0:
                return Reading(family, block, (rates[0, 0],))
        elif trials < 0 or trials % 1 or not ((rates >= 0) & (rates <= 1)).all():
            pass
        elif family == "beta" and kind != "Categorical":
            if {offset[0], rates[0, 0]} == {0, 1}:
                return Reading(family, block, (trials, offset[0]))
        elif family == "dirichlet" and kind == "Categorical":
            rates = rates[self.groups[family].columns[block] >= 0]
            if np.isin(rates, (0, 1)).all() and (rates.sum(0) == 1).all():
                return Reading(family, block, (rates.argmax(0),))
        elif family in ("finite", "noise") and trials < MAX_TABLE_OUTCOMES:
            table = rates if kind == "Categorical" else binomial_table(trials, rates[:, 0], int(trials) + 1)
            return Reading(family, block, (np.arange(table.shape[1]), table.T))
        raise Unstructured(f"its {kind} outcome is not conjugate to the prior")

    def values(self, offsets: np.ndarray, moves: np.ndarray, places: list[int]) -> list[Reading]:
        """The readings for outcome elements at `places` that are additive in latents and Normal noise."""
        weights, noise = moves[self.normal].T, moves[self.features :].T
        gaussian = weights.any(1) | noise.any(1)
        if gaussian.any() and not len(self.normal):
            raise Unstructured("it has Normal noise, and no latent is Gaussian")
        if np.count_nonzero(moves[:, gaussian]) > np.count_nonzero(weights) + np.count_nonzero(noise):
            raise Unstructured("a Normal outcome depends on a latent that is not Gaussian")
        readings = []
        earlier: list[tuple[np.ndarray, Reading]] = []
        for element, place in enumerate(places):
            if not gaussian[element]:
                readings.append(self._reveal(offsets[element], moves[:, element]))
                continue
            # Noise shared with earlier elements is known once they are, so take it out (Gram-Schmidt).
            own, weight, offset = noise[element].copy(), weights[element].copy(), offsets[element]
            mix = np.zeros(place)
            for direction, other in earlier:
                other_weight, other_offset, variance, other_mix = other.terms
                if variance > 0 and (share := own @ direction / variance):
                    own -= share * direction
                    weight -= share * other_weight
                    offset -= share * other_offset
                    mix[: len(other_mix)] -= share * other_mix
                    mix[len(other_mix)] += share
            variance = own @ own if own @ own > 1e-24 * (noise[element] @ noise[element]) else 0.0
            touched = np.flatnonzero(weight)
            block = -1 if len(touched) > 1 else int(touched[0]) if len(touched) else 0
            readings.append(Reading("normal", block, (weight, offset, variance, mix)))
            earlier.append((own, readings[-1]))
        return readings

    def _reveal(self, offset: np.ndarray, moves: np.ndarray) -> Reading:
        family, block, shown = self._by_vertex(offset, moves)
        if family not in ("finite", "noise"):
            raise Unstructured(f"it reveals a {family} latent exactly")
        values = np.unique(shown)
        return Reading(family, block, (values, values[:, None] == shown))
