"""What a family is shown while it recognises a program: its blocks of the prior, and the draws that read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core.arrays import stacked
from ..program.structure.probing import Probed
from ..program.structure.sites import MAX_FEATURES, PriorSite
from ..program.structure.tracing import Unstructured


@dataclass(frozen=True)
class Group:
    """All the independent blocks of one family.

    Attributes:
        sites: The prior's sites that they are made from.
        prior: `[blocks, S]`, their states.
        columns: `[blocks, K + nuisance]`, the numbers of their features, padded with -1.
        nuisance: How many features, last, are such that a linear utility may not use them.
    """

    sites: Sequence[PriorSite]
    prior: np.ndarray
    columns: np.ndarray
    nuisance: int = 0

    @classmethod
    def of(cls, sites: Sequence[PriorSite], priors: Sequence[np.ndarray]) -> "Group":
        """A block for each element of `sites`."""
        if max(site.width for site in sites) * sum(site.count for site in sites) > MAX_FEATURES:
            raise Unstructured(f"the prior has more than {MAX_FEATURES:,} features")
        prior = stacked([row for own in priors for row in own])
        return cls(sites, prior.numpy(), stacked([row for site in sites for row in site.columns], -1).long().numpy())

    @property
    def linear(self) -> np.ndarray:
        """`[blocks, K]`, the features that a linear utility may use."""
        return self.columns[:, : self.columns.shape[1] - self.nuisance]


class Additive(NamedTuple):
    """A number that is `offset + moves @ features + noise @ z`, for the kernel's own standard Normal z."""

    offset: float
    moves: np.ndarray
    noise: np.ndarray


def positive(site: PriorSite, *values: np.ndarray) -> np.ndarray:
    """The columns `values` side by side, if they are all above zero."""
    if not ((prior := np.hstack(values)) > 0).all():
        raise Unstructured(f"prior site {site.name!r} has an improper parameter")
    return prior


@dataclass
class Draw:
    """One element of a kernel's site of distribution `kind`, which depends only on the features `columns`.

    Asking for a parameter in a form that it doesn't have means that the kernel is not conjugate.
    """

    kind: type
    parameters: dict[str, Probed]
    element: int
    count: int
    columns: np.ndarray

    def _own(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(len(array), self.count, -1)[:, self.element]

    def moved(self) -> list[int]:
        """The features that it depends on."""
        features = []
        for given in self.parameters.values():
            if given.power and given.failure:
                features.append(int(given.monomial[0][self.element]))
            elif len(given.values) > 1:
                features += np.flatnonzero(self._own(given.affine[1]).any(1)).tolist()
        return features

    def constant(self, name: str) -> float:
        """A parameter that is the same in every world."""
        offset, moves = self.parameters[name].affine
        if self._own(moves).any():
            raise Unstructured(f"the {name} of its {self.kind.__name__} outcome is uncertain")
        return offset.flat[self.element]

    def linear(self, name: str) -> tuple[float, np.ndarray]:
        """The offset and the slopes `[K]` of a parameter that is linear in the block's features."""
        offset, moves = self.parameters[name].affine
        return offset.flat[self.element], self._own(moves)[self.columns, 0]

    def power(self, name: str) -> tuple[float, float]:
        """The factor c and exponent p of a parameter that is c * x**p, for the block's positive feature x."""
        _, factors, exponents = self.parameters[name].monomial
        return factors[self.element], exponents[self.element]

    def vertices(self, name: str) -> np.ndarray:
        """`[K, W]`, a parameter of W numbers when each feature of a simplex is 1 in turn.

        They are as the program gave them, since a tiny chance doesn't survive subtraction.
        """
        values, rows = (
            self.parameters[name].values.numpy(),
            1 + np.where(self.columns < 0, self.columns[0], self.columns),
        )
        return self._own(values)[rows * (len(values) > 1)].astype(np.float64)

    def trials(self) -> float:
        """A Binomial's total count, and 1 for any other draw."""
        trials = self.constant("total_count") if "total_count" in self.parameters else 1.0
        if trials < 0 or trials % 1:
            raise Unstructured("a total count is not a whole number")
        return trials
