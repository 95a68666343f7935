"""The exact posterior of independent conjugate blocks and a linear-Gaussian part."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..conjugate.family import ConjugateFamily, Joint, standard_variates
from ..conjugate.finite import NO_LATENT, NOISE
from ..conjugate.kernels import Kernel
from ..conjugate.structure import Structure
from ..core.arguments import brief
from ..core.arrays import stacked
from ..core.declined import Declined
from ..core.errors import HistoryError, ModelError
from ..core.history import History, Label, naming_step
from ..core.seeds import derive
from ..program.runner import Program
from ..program.worlds import Worlds
from .particles import equally_weighted, island_size
from .population import Density, Parametric, Population

DEFAULT_DRAWS = 4_096


@dataclass(frozen=True)
class ConjugatePosterior(Parametric):
    """Held on the CPU, where single updates are quickest; worlds are drawn onto the program's device.

    Attributes:
        joints: The posterior of each family's blocks; last is that of the outcomes that depend on no latent.
    """

    program: Program
    structure: Structure
    joints: Mapping[ConjugateFamily, Joint]
    history: History = History()
    affordable: float = math.inf
    exact = True

    @classmethod
    def from_prior(cls, program: Program, structure: Structure) -> "ConjugatePosterior":
        groups = structure.groups | {NOISE: NO_LATENT}
        posterior = cls(program, structure, {family: family.start(group.prior) for family, group in groups.items()})
        try:
            for kernel, outcome in structure.evidence:
                posterior = posterior._absorbed(kernel, [outcome])
        except HistoryError as error:
            raise ModelError(f"An obs= site of the prior is impossible: {error}") from None
        return posterior

    @property
    def method(self) -> str:
        return "gaussian" if all(family.gaussian for family in self.structure.groups) else "conjugate"

    @property
    def diagnostics(self) -> Mapping[str, Any]:
        utility = self.structure.utility
        return {
            "blocks": {family.name: len(group.prior) for family, group in self.structure.groups.items()},
            "utility": f"sampled: {utility.reason}" if isinstance(utility, Declined) else "linear",
        }

    def _kernels(self, history: History) -> list[Kernel] | Declined:
        """The kernel of each step that `history` adds."""
        start, kernels = len(self.history), []
        if not self.structure.problem.kernel_reads_history:
            return self.structure.kernels(history[start:].computations, history)
        for step, (computation, _) in enumerate(history[start:], start):
            if isinstance(found := self.structure.kernels([computation], history[:step]), Declined):
                return found
            kernels += found
        return kernels

    def conditioned(self, history: History, seed: int = 0) -> "ConjugatePosterior | Declined":
        """It declines if a new step's kernel is not conjugate."""
        start, steps = len(self.history), history[len(self.history) :]
        if isinstance(kernels := self._kernels(history), Declined):
            return kernels
        outcomes = defaultdict(list)
        for kernel, (_, outcome) in zip(kernels, steps, strict=True):
            outcomes[kernel].append(outcome)
        posterior = self
        try:
            for kernel, repeats in outcomes.items():
                posterior = posterior._absorbed(kernel, repeats)
        except HistoryError:  # go again a step at a time, to name the first bad one
            posterior = self
            for step, (kernel, (computation, outcome)) in enumerate(zip(kernels, steps, strict=True), start):
                with naming_step(step, computation):
                    posterior = posterior._absorbed(kernel, [outcome])
        return replace(posterior, history=history)

    def _absorbed(self, kernel: Kernel, outcomes: list[Any]) -> "ConjugatePosterior":
        """The posterior after one kernel gave all of `outcomes`."""
        table = np.array([kernel.layout.flatten(outcome) for outcome in outcomes])
        joints = dict(self.joints)
        for place, reading in enumerate(kernel.readings):
            seen = table[:, place] if reading.mix is None else table[:, place] - table[:, :place] @ reading.mix
            if (after := joints[reading.family].absorbed(reading, seen)) is None:
                raise HistoryError(
                    f"the outcome {brief(outcomes[0])} is impossible under the model and the earlier steps."
                )
            joints[reading.family] = after
        return replace(self, joints=joints)

    def features(self, variates: Tensor | None = None) -> Tensor:
        """`[n, F]` features of the worlds that `variates` make; without any, their mean `[1, F]`."""
        groups, drawn = self.structure.groups, {}
        if variates is not None:
            pieces = variates.split([int(own.count_nonzero()) for own in self._shapes], 1)
            for family, own, piece in zip(groups, self._shapes, pieces, strict=True):
                padded = (
                    piece
                    if own.all()
                    else piece.new_full((len(piece), *own.shape), -torch.inf).masked_scatter(own > 0, piece)
                )
                drawn[family] = padded.reshape(len(piece), *own.shape)
        result = torch.zeros(1 if variates is None else len(variates), self.structure.features + 1, dtype=torch.float64)
        for family, group in groups.items():
            columns = group.linear if variates is None else group.columns
            result[:, torch.from_numpy(columns).flatten()] = self.joints[family].features(drawn.get(family)).flatten(1)
        return result[:, :-1]  # padding was written to the extra column

    @cached_property
    def _shapes(self) -> list[Tensor]:
        return [family.shapes(self.joints[family].states) for family in self.structure.groups]

    def _variates(self, count: int | None, seed: int) -> Tensor:
        """What worlds are functions of: independent standard Normals and logs of Gammas."""
        rng, count = np.random.default_rng(derive(seed, "features")), count or DEFAULT_DRAWS
        drawn = [standard_variates(own[own > 0].expand(count, -1), rng) for own in self._shapes]
        return torch.hstack(drawn) if len(drawn) > 1 else drawn[0]

    def densities(self) -> list[Density]:
        shapes = torch.cat([own[own > 0] for own in self._shapes]).to(self.program.device)

        def log_density(variates: Tensor) -> Tensor:
            normals, logs = variates[:, shapes.isinf()], variates[:, shapes.isfinite()]
            return (shapes[shapes.isfinite()] * logs - logs.exp()).sum(1) - normals.square().sum(1) / 2

        draw = lambda count, seed: self._variates(count, seed).to(self.program.device)
        return [Density(draw, log_density, lambda variates: self._worlds_from(variates.cpu()))]

    def worlds(self, count: int, seed: int) -> Worlds:
        return self._worlds_from(self._variates(count, seed))

    def normal_outcomes(self, labels: Sequence[Label], count: int, seed: int) -> tuple[Tensor, ...] | None:
        if isinstance(kernels := self.structure.kernels(labels, self.history), Declined):
            return None
        if not all(len(kernel.readings) == 1 and kernel.gaussian for kernel in kernels):
            return None
        readings = [kernel.readings[0] for kernel in kernels]
        family, weights = readings[0].family, stacked([reading.weights for reading in readings])
        _, offsets, variances = family.pack([reading.terms for reading in readings])
        coordinates = self.features(self._variates(count, seed))[:, self.structure.groups[family].columns[:, 0]]
        return (offsets + coordinates @ weights.T).to(self.program.device), variances.sqrt().to(self.program.device)

    def _worlds_from(self, variates: Tensor) -> Worlds:
        features = self.features(variates)
        sites = {site.name: site.values(features).to(self.program.device) for site in self.structure.sites}
        return self.program.replay(sites, len(features))

    def population(self, size: int | None, seed: int) -> Population:
        return equally_weighted(self.worlds(island_size(size or DEFAULT_DRAWS), seed), self.program.device)
