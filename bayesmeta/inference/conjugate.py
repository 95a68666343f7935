"""The exact posterior of independent conjugate blocks and a linear-Gaussian part."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.arguments import brief
from ..core.errors import HistoryError, ModelError
from ..core.history import History, naming_step
from ..core.seeds import derive
from ..program.runner import Program
from ..program.structure.finder import Structure
from ..program.structure.readings import Kernel
from ..program.worlds import Worlds
from .families import Family, family_named
from .gaussian import Gaussian
from .particles import equally_weighted, island_size
from .population import Population

DEFAULT_DRAWS = 4_096


@dataclass(frozen=True)
class ConjugatePosterior:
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
        return {"blocks": {name: len(group.prior) for name, group in self.structure.groups.items()}}

    def conditioned(self, history: History, seed: int = 0) -> "ConjugatePosterior":
        """Raises `Unstructured` if a new step's kernel is not conjugate."""
        start, steps = len(self.history), history[len(self.history) :]
        if self.structure.problem.kernel_reads_history:
            kernels = [self.structure.kernels([c], history[:n])[0] for n, (c, _) in enumerate(steps, start)]
        else:
            ran = list(dict.fromkeys(steps.computations))
            kernel_of = dict(zip(ran, self.structure.kernels(ran, history), strict=True))
            kernels = [kernel_of[computation] for computation, _ in steps]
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
        rng = np.random.default_rng(derive(seed, "features"))
        result = torch.zeros(count or 1, self.structure.features + 1, dtype=torch.float64)
        for name, group in self.structure.groups.items():
            if name == "normal":
                values = self.gaussian.mean[None]
                if count:
                    noise = torch.from_numpy(rng.normal(size=(count, values.shape[1])))
                    values = values + self.gaussian.root.deviations(noise)
            elif count:
                states = self.states[name].expand(count, -1, -1).numpy()
                values = torch.from_numpy(self.families[name].sample(states, rng))
            else:
                values = self.families[name].features(self.states[name])[None]
            result[:, torch.from_numpy(group.columns).flatten()] = values.flatten(1)
        return result[:, :-1]  # padding was written to the extra column

    def worlds(self, count: int, seed: int) -> Worlds:
        """Independent draws of the world."""
        features, sites = self.features(count, seed), {}
        for site in self.structure.sites:
            if site.family == "normal":
                offset, moves = self.structure.gaussian_maps[site.name]
                standard = features[:, self.structure.groups["normal"].columns[:, 0]]
                values = offset + torch.tensordot(standard, moves, 1)
            else:
                values = site.values(features[:, site.start : site.stop])
            sites[site.name] = values.to(self.program.device)
        return self.program.replay(sites, count)

    def population(self, size: int | None, seed: int) -> Population:
        return equally_weighted(self.worlds(island_size(size or DEFAULT_DRAWS), seed), self.program.device)
