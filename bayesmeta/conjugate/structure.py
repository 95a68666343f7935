"""Finds the closed-form structure of a problem's prior, kernels and utilities, or says why it has none."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..core.declined import Declined
from ..core.history import History, Label
from ..core.internals import tree_flatten, tree_unflatten
from ..core.outcomes import plain
from ..core.problem import Problem
from ..program.sandbox import sandbox
from ..program.structure.probing import CHECK_ROWS, CPU, Probed, probe, tensor_of
from ..program.structure.sites import GAUSSIAN, PriorSite, Sites, gaussian_value, parameters, probes_for, standardised
from ..program.structure.tracing import Unstructured
from .blocks import Group
from .family import FAMILIES, ConjugateFamily
from .kernels import MAX_OUTCOME_WIDTH, Call, Kernel, MoreNoise, Reader, recorded

MAX_UTILITY_TERMS = 30_000_000


class Structure:
    """A prior made of independent conjugate blocks. Make one with `of`.

    Attributes:
        sites: The latent sites.
        groups: Their blocks, by family.
        evidence: The prior's own `obs=` sites, as kernels with their outcomes.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.sites: list[PriorSite] = []
        self._kernels: dict[Any, Kernel | str] = {}
        self._families = sorted(FAMILIES.values(), key=lambda family: family.sites)[::-1]
        self._kinds = {kind for family in self._families for kind in family.priors + family.likelihoods}
        self._discover()
        self.features = self.sites[-1].stop
        self._probe_prior()

    @classmethod
    def of(cls, problem: Problem) -> "Structure | Declined":
        try:
            return cls(problem)
        except Unstructured as reason:
            return Declined(str(reason))

    def _discover(self) -> None:
        self._prior_noise = 0

        def note(name: str, law: Any, observed: Any) -> None:
            if observed is not None:
                self._prior_noise += tensor_of(observed).numel() * (type(law) in GAUSSIAN)
            elif any(type(law) in family.priors for family in self._families):
                self.sites.append(PriorSite(name, law, self.sites[-1].stop if self.sites else 0))
            else:
                raise Unstructured(f"prior site {name!r} is {type(law).__name__}, which has no conjugate form")

        try:
            with sandbox(0, CPU), Sites(note, self._kinds, prior=True):
                self.problem.prior()
        except Unstructured:
            raise
        except Exception as error:  # the general route runs it again, and reports the fault
            raise Unstructured(f"the prior raised {type(error).__name__}") from None
        if not self.sites or self._prior_noise > MAX_OUTCOME_WIDTH:
            raise Unstructured("the prior has no latent site, or too many observed ones")

    def _probe_prior(self) -> None:
        self._probes = probes_for(self.sites)
        probes = self._probes.with_noise(self._prior_noise)
        record: list[torch.Tensor] = []
        slots: dict[str, dict[Any, int]] = {}  # each site's parameters, and under None a standardised one's value
        observed: list[tuple[Call, Any]] = []
        leaves: list[Any] = []

        def run(noise: torch.Tensor, *values: torch.Tensor) -> list[torch.Tensor]:
            record[:], observed[:] = [], []
            supplied = {site.name: value for site, value in zip(self.sites, values, strict=True)}

            def supply(name: str, law: Any, outcome: Any) -> torch.Tensor | None:
                if outcome is not None:
                    call = Call(record, noise, observed[-1][0].used if observed else 0)
                    shape = torch.broadcast_shapes(tensor_of(outcome).shape, law.batch_shape + law.event_shape)
                    call.finish(call.supply(name, law.expand(shape[: len(shape) - len(law.event_shape)]), None))
                    observed.append((call, plain(tensor_of(outcome).expand(shape))))
                    return None
                value, slots[name] = supplied.pop(name), recorded(record, parameters(law))
                if standardised(law):
                    slots[name] |= recorded(record, {None: (value := gaussian_value(law, value))})
                return value

            with Sites(supply, self._kinds, prior=True):
                leaves[:], self._theta_form = tree_flatten(self.problem.prior())
            record.extend(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
            return record

        noise = Probed(probes.column(self.features, len(probes.steps)), probes)
        found = probe(run, [noise, *(site.probed(probes) for site in self.sites)], probes)
        self._theta = [found.pop() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves[::-1]][::-1]
        for site in self.sites:
            site.parameters = {name: found[slot] for name, slot in slots[site.name].items() if name}
            if None in slots[site.name]:
                site["scale"]  # an uncertain scale is the clearer reason
                site.affine = found[slots[site.name][None]].affine
        self.groups = self._recognised()
        self._reader = Reader(self.groups, self.features)
        self.evidence = [(call.kernel(found, self._reader), outcome) for call, outcome in observed]

    def _recognised(self) -> dict[ConjugateFamily, Group]:
        groups, left = {}, self.sites
        for family in self._families:
            if (group := family.recognise(left)) is not None:
                groups[family], taken = group, set(group.sites)
                left = [site for site in left if site not in taken]
        if left:
            raise Unstructured(f"prior site {left[-1].name!r} has no conjugate form with the parameters that it has")
        return dict(sorted(groups.items(), key=lambda item: item[1].columns[0, 0]))

    def _on_theta(self, function: Any, noise_count: int) -> list[Probed]:
        """Probe `function(theta, noise)`."""
        probes = self._probes.with_noise(noise_count)
        rows = [*range(1 + self.features), *[0] * noise_count, *range(-CHECK_ROWS, 0)]
        varying = [leaf for leaf in self._theta if isinstance(leaf, Probed) and len(leaf.values) > 1]
        inputs = [Probed(probes.column(self.features, len(probes.steps)), probes)]
        inputs += [replace(leaf, values=leaf.values[rows], probes=probes) for leaf in varying]

        def run(noise: torch.Tensor, *values: torch.Tensor) -> Any:
            traced = dict(zip(map(id, varying), values, strict=True))
            leaves = [
                traced.get(id(leaf), leaf.values[0]) if isinstance(leaf, Probed) else leaf for leaf in self._theta
            ]
            return function(lambda: tree_unflatten(leaves, self._theta_form), noise)

        return probe(run, inputs, probes)

    def kernels(self, computations: Sequence[Label], history: History) -> list[Kernel] | Declined:
        """The kernels of `computations` at `history`, if all are conjugate."""
        known = {} if self.problem.kernel_reads_history else self._kernels
        missing = [computation for computation in dict.fromkeys(computations) if computation not in known]
        size = 2  # most programs that aren't conjugate show it at once
        while missing:
            batch, missing, size = missing[:size], missing[size:], 128
            known.update(self._probe_kernels(batch, history, 4))
            for computation in batch:
                if isinstance(known[computation], str):
                    missing = []
        for computation in computations:
            if isinstance(reason := known.get(computation), str):
                return Declined(f"computation {computation!r}: {reason}")
        return [known[computation] for computation in computations]  # type: ignore[misc]

    def _probe_kernels(self, batch: Sequence[Label], history: History, noise_count: int) -> dict[Any, Any]:
        record: list[torch.Tensor] = []
        calls: list[Call] = []

        def run(theta: Any, noise: torch.Tensor) -> list[torch.Tensor]:
            record[:], calls[:] = [], []
            # The first runs twice, to catch randomness from a generator of the user's own.
            for computation in [*batch, batch[0]]:
                calls.append(Call(record, noise))
                with Sites(calls[-1].supply, self._reader.kinds):
                    outcome = self.problem.run_kernel(theta(), computation, history)
                calls[-1].finish(outcome)
            return record

        try:
            found = self._on_theta(run, noise_count)
            kernels = [call.kernel(found, self._reader) for call in calls]
            if kernels[0].key != kernels.pop().key:
                raise Unstructured("it draws random numbers outside pyro.sample")
            return dict(zip(batch, kernels, strict=True))
        except Unstructured as reason:
            if isinstance(reason, MoreNoise) and noise_count < MAX_OUTCOME_WIDTH:
                return self._probe_kernels(batch, history, 4 * noise_count)
            if len(batch) == 1:
                return {batch[0]: str(reason)}
        half = len(batch) // 2
        first = self._probe_kernels(batch[:half], history, noise_count)
        return first | self._probe_kernels(batch[half:], history, noise_count)

    @cached_property
    def utility(self) -> tuple[np.ndarray, np.ndarray] | Declined:
        """The offsets `[D]` and coefficients `[F, D]` of a linear utility."""
        problem: Any = self.problem
        if not isinstance(problem.decisions, tuple):
            return Declined("the decisions are not a fixed list")
        if len(problem.decisions) * self.features > MAX_UTILITY_TERMS:
            return Declined("it has too many terms")

        def refuse(name: str, *_: Any) -> None:
            raise Unstructured(f"it draws at site {name!r}")

        def run(theta: Any, _: torch.Tensor) -> list[torch.Tensor]:
            with Sites(refuse, self._kinds):
                if problem.utilities is not None:
                    return [tensor_of(problem.utilities(theta())) for _ in range(2)]
                function = problem.utility or problem.loss
                parts = [tensor_of(function(theta(), d)) for d in (*problem.decisions, problem.decisions[0])]
                return [torch.stack(parts[:-1]), parts[-1][None]]

        try:
            (offsets, moves), (again, _) = (found.affine for found in self._on_theta(run, 0))
        except Unstructured as reason:
            return Declined(str(reason))
        if offsets.shape != (len(problem.decisions),) or offsets[0] != again[0]:
            return Declined("it is not one fixed number for each decision")
        if any(moves[group.columns[:, -group.nuisance :]].any() for group in self.groups.values() if group.nuisance):
            return Declined("it depends on a nuisance parameter, such as the precision of the noise")
        return (-offsets, -moves) if problem.loss is not None else (offsets, moves)
