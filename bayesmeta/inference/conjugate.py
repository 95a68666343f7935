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

from ..core.arguments import brief
from ..core.declined import Declined
from ..core.errors import HistoryError, ModelError
from ..core.history import History, Label, naming_step
from ..core.seeds import derive
from ..program.runner import Program
from ..program.structure.finder import Structure
from ..program.structure.readings import Kernel
from ..program.worlds import Worlds
from .families import Family, family_named, log_gammas
from .gaussian import Gaussian
from .particles import equally_weighted, island_size
from .population import Density, Parametric, Population

DEFAULT_DRAWS = 4_096


@dataclass(frozen=True)
class ConjugatePosterior(Parametric):
    """Held on the CPU, where single updates are quickest; worlds are drawn onto the program's device.

    Attributes:
        families: The algebra of each family in the prior, and of "noise", which depends on no latent.
        states: `[blocks, S]` for each family but the Normal one.
        gaussian: The law of the standardised Gaussian coordinates.
    """

    program: Program
    structure: Structure
    families: Mapping[str, Family]
    states: Mapping[str, Tensor]
    gaussian: Gaussian
    history: History = History()
    affordable: float = math.inf
    exact = True

    @classmethod
    def from_prior(cls, program: Program, structure: Structure) -> "ConjugatePosterior":
        groups = structure.groups
        families = {name: family_named(name, group.columns.shape[1]) for name, group in groups.items()}
        states = {name: families[name].start(groups[name].prior) for name in groups if name != "normal"}
        families["noise"], states["noise"] = family_named("noise", 1), torch.zeros(1, 1, dtype=torch.float64)
        gaussian = Gaussian.standard(len(groups["normal"].prior) if "normal" in groups else 0)
        posterior = cls(program, structure, families, states, gaussian)
        try:
            for kernel, outcome in structure.evidence:
                posterior = posterior._absorbed(kernel, [outcome])
        except HistoryError as error:
            raise ModelError(f"An obs= site of the prior is impossible: {error}") from None
        return posterior

    @property
    def method(self) -> str:
        return "gaussian" if list(self.structure.groups) == ["normal"] else "conjugate"

    @property
    def diagnostics(self) -> Mapping[str, Any]:
        blocks, utility = {name: len(own.prior) for name, own in self.structure.groups.items()}, self.structure.utility
        return {
            "blocks": blocks,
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
        states, gaussian = dict(self.states), self.gaussian
        for place, reading in enumerate(kernel.readings):
            name = reading.family
            if name == "normal":
                values = table[:, place] - table[:, :place] @ reading.terms[3]
                if reading.terms[2] > 0:
                    gaussian = gaussian.conditioned(reading, values.mean(), len(values))
                else:
                    for value in dict.fromkeys(values.tolist()):
                        gaussian = gaussian.conditioned(reading, value)
                continue
            family, seen = self.families[name], torch.from_numpy(table[:, place])
            terms = family.pack([reading.terms])
            states[name] = states[name].clone()
            states[name][reading.block] += family.evidence(terms, seen).sum(0)
            if not family.allows(terms, seen).all() or states[name][reading.block].isneginf().all():
                raise HistoryError(
                    f"the outcome {brief(outcomes[0])} is impossible under the model and the earlier steps."
                )
        return replace(self, states=states, gaussian=gaussian)

    def features(self, count: int | None = None, seed: int = 0) -> Tensor:
        """`[count, F]` features of worlds drawn from the posterior; without a count, their mean `[1, F]`."""
        if count:
            return self._features_given(self._variates(count, seed))
        means = {name: self.families[name].features(state)[None] for name, state in self.states.items()}
        return self._laid_out(means | {"normal": self.gaussian.mean[None]})

    def _laid_out(self, features: Mapping[str, Tensor]) -> Tensor:
        result = torch.zeros(len(features["normal"]), self.structure.features + 1, dtype=torch.float64)
        for name, group in self.structure.groups.items():
            result[:, torch.from_numpy(group.columns).flatten()] = features[name].flatten(1)
        return result[:, :-1]  # padding was written to the extra column

    @cached_property
    def _shapes(self) -> dict[str, Tensor]:
        names = (name for name in self.structure.groups if name != "normal")
        return {name: self.families[name].gamma_shapes(self.states[name]) for name in names}

    @cached_property
    def _every_shape(self) -> Tensor:
        return torch.cat([self.gaussian.mean[:0], *(own[own > 0] for own in self._shapes.values())])

    def _variates(self, count: int | None, seed: int) -> Tensor:
        """What worlds are functions of: independent standard Normals, and then the logs of independent Gammas."""
        rng, count = np.random.default_rng(derive(seed, "features")), count or DEFAULT_DRAWS
        logs = log_gammas(self._every_shape.expand(count, -1).numpy(), rng)
        return torch.from_numpy(np.hstack([rng.normal(size=(count, len(self.gaussian.mean))), logs]))

    def _features_given(self, variates: Tensor) -> Tensor:
        gaussian = self.gaussian
        normals, *logs = variates.split(
            [len(gaussian.mean), *(int((own > 0).sum()) for own in self._shapes.values())], 1
        )
        features = {"normal": gaussian.mean + gaussian.root.deviations(normals) if len(gaussian.mean) else normals}
        for (name, own), drawn in zip(self._shapes.items(), logs, strict=True):
            padded = drawn.new_full((len(drawn), *own.shape), -torch.inf).masked_scatter(own > 0, drawn)
            features[name] = self.families[name].features_given(self.states[name], padded)
        return self._laid_out(features)

    def densities(self) -> list[Density]:
        def log_density(variates: Tensor) -> Tensor:
            normals, logs = variates.tensor_split([len(self.gaussian.mean)], 1)
            return (self._every_shape.to(logs) * logs - logs.exp()).sum(1) - normals.square().sum(1) / 2

        draw = lambda count, seed: self._variates(count, seed).to(self.program.device)
        return [Density(draw, log_density, lambda variates: self._worlds_with(self._features_given(variates.cpu())))]

    def worlds(self, count: int, seed: int) -> Worlds:
        return self._worlds_with(self.features(count, seed))

    def normal_outcomes(self, labels: Sequence[Label], count: int, seed: int) -> tuple[Tensor, ...] | None:
        if isinstance(kernels := self.structure.kernels(labels, self.history), Declined):
            return None
        if any([reading.family for reading in kernel.readings] != ["normal"] for kernel in kernels):
            return None
        terms = zip(*(kernel.readings[0].terms[:3] for kernel in kernels), strict=True)
        weights, offsets, variances = (torch.from_numpy(np.array(column)) for column in terms)
        coordinates = self.features(count, seed)[:, self.structure.groups["normal"].columns[:, 0]]
        return (offsets + coordinates @ weights.T).to(self.program.device), variances.sqrt().to(self.program.device)

    def _worlds_with(self, features: Tensor) -> Worlds:
        sites = {}
        for site in self.structure.sites:
            if site.family == "normal":
                offset, moves = self.structure.gaussian_maps[site.name]
                standard = features[:, self.structure.groups["normal"].columns[:, 0]]
                values = offset + torch.tensordot(standard, moves, 1)
            else:
                values = site.values(features[:, site.start : site.stop])
            sites[site.name] = values.to(self.program.device)
        return self.program.replay(sites, len(features))

    def population(self, size: int | None, seed: int) -> Population:
        return equally_weighted(self.worlds(island_size(size or DEFAULT_DRAWS), seed), self.program.device)
