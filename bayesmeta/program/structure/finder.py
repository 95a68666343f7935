"""Finds the closed-form structure of a problem's prior, kernels and utilities, or says why it has none."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ...core.declined import Declined
from ...core.history import History, Label
from ...core.internals import tree_flatten, tree_unflatten
from ...core.outcomes import Layout, plain
from ...core.problem import Problem
from ..sandbox import sandbox
from .blocks import Group, PriorSite, describe, grouped, probes_for
from .kinds import GAUSSIAN, Sites, gaussian_value, parameters
from .probing import CHECK_ROWS, CPU, Probed, probe, tensor_of
from .readings import Kernel, Reader, Reading
from .tracing import Tag, Unstructured, mark

MAX_OUTCOME_WIDTH = 1_024
MAX_UTILITY_TERMS = 30_000_000


class _MoreNoise(Unstructured):
    """A kernel has more Normal sites than the probes had room for."""


class Structure:
    """A prior made of independent conjugate blocks. Make one with `of`.

    Attributes:
        sites: The latent sites.
        groups: Their blocks, by family.
        gaussian_maps: For each Gaussian site, its offset and coefficients in the standardised coordinates.
        evidence: The prior's own `obs=` sites, as kernels with their outcomes.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.sites: list[PriorSite] = []
        self._kernels: dict[Any, Kernel | str] = {}
        self._discover()
        self.groups = grouped(self.sites)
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

        def note(name: str, kind: str, law: Any, observed: Any) -> None:
            if observed is None:
                self.sites.append(describe(name, kind, law, self.sites[-1].stop if self.sites else 0))
            elif kind in GAUSSIAN:
                self._prior_noise += tensor_of(observed).numel()

        try:
            with sandbox(0, CPU), Sites(note, prior=True):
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
        recorder = _Recorder()
        fixed: list[int] = []
        gaussians: dict[str, int] = {}
        observed: list[tuple[_Call, Any]] = []
        leaves: list[Any] = []

        def run(noise: torch.Tensor, *values: torch.Tensor) -> list[torch.Tensor]:
            for record in (recorder.tensors, fixed, observed, leaves):
                record.clear()
            supplied = {site.name: value for site, value in zip(self.sites, values, strict=True)}
            shared = _Call(recorder, noise)

            def supply(name: str, kind: str, law: Any, outcome: Any) -> torch.Tensor | None:
                if outcome is not None:
                    call = _Call(recorder, noise, shared.used)
                    shape = torch.broadcast_shapes(tensor_of(outcome).shape, law.batch_shape + law.event_shape)
                    law = law.expand(shape[: len(shape) - len(law.event_shape)])
                    call.finish(call.supply(name, kind, law, None))
                    shared.used = call.used
                    observed.append((call, plain(tensor_of(outcome).expand(shape))))
                    return None
                value = supplied.pop(name)
                fixed.extend(map(recorder.add, parameters(kind, law)))
                if kind in GAUSSIAN:
                    value = gaussian_value(kind, law, value)
                    gaussians[name] = recorder.add(value)
                return value

            with Sites(supply, prior=True):
                parts, self._theta_form = tree_flatten(self.problem.prior())
            leaves.extend(_Slot(recorder.add(p)) if isinstance(p, torch.Tensor) else p for p in parts)
            return recorder.tensors

        inputs = [probes.column(self.features, len(probes.steps))]
        inputs += [site.probe_values(probes) for site in self.sites]
        found = probe(run, [Probed(values, probes) for values in inputs], probes)
        if not all(found[slot].constant for slot in fixed):
            raise Unstructured("a prior site's scale or parameters depend on another site")
        if gaussians:  # a singular covariance leaves coordinates that nothing depends on
            group = self.groups["normal"]
            moved = [found[slot].affine[1].reshape(len(probes.steps), -1).any(1) for slot in gaussians.values()]
            used = np.any(moved, 0)[group.columns[:, 0]]
            used[0] = True
            self.groups["normal"] = Group(group.prior[used], group.columns[used])
        self._reader = Reader(self.groups, self.features)
        normal = self._reader.normal
        self.gaussian_maps = {}
        for name, slot in gaussians.items():
            offset, moves = found[slot].affine
            if np.count_nonzero(moves) > np.count_nonzero(moves[normal]):
                raise Unstructured(f"the mean of site {name!r} depends on a site that is not Gaussian")
            self.gaussian_maps[name] = (torch.tensor(offset), torch.tensor(moves[normal]))
        self.evidence = [(call.kernel(found, self._reader), outcome) for call, outcome in observed]
        self._theta = [found[leaf] if isinstance(leaf, _Slot) else leaf for leaf in leaves]

    def _on_theta(self, function: Any, noise_count: int) -> list[Probed]:
        """Probe `function(theta, noise)`."""
        probes = self._probes.with_noise(noise_count)
        rows = [*range(1 + self.features), *[0] * noise_count, *range(-CHECK_ROWS, 0)]
        varying = [leaf for leaf in self._theta if isinstance(leaf, Probed) and len(leaf.values) > 1]
        inputs = [Probed(probes.column(self.features, len(probes.steps)), probes)]
        inputs += [Probed(leaf.values[rows], probes, leaf.failure) for leaf in varying]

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
        recorder = _Recorder()
        calls: list[_Call] = []

        def run(theta: Any, noise: torch.Tensor) -> list[torch.Tensor]:
            recorder.tensors, calls[:] = [], []
            # The first runs twice, to catch randomness from a generator of the user's own.
            for computation in [*batch, batch[0]]:
                calls.append(_Call(recorder, noise))
                with Sites(calls[-1].supply):
                    outcome = self.problem.run_kernel(theta(), computation, history)
                calls[-1].finish(outcome)
            return recorder.tensors

        try:
            found = self._on_theta(run, noise_count)
            kernels = [call.kernel(found, self._reader) for call in calls]
            if kernels[0].key != kernels.pop().key:
                raise Unstructured("it draws random numbers outside pyro.sample")
            return dict(zip(batch, kernels, strict=True))
        except Unstructured as reason:
            if isinstance(reason, _MoreNoise) and noise_count < MAX_OUTCOME_WIDTH:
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
            with Sites(refuse):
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
        return (-offsets, -moves) if problem.loss is not None else (offsets, moves)


class _Slot(int):
    """The position of a tensor among those that a probe returns."""


class _Recorder:
    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []

    def add(self, tensor: torch.Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1


class _Call:
    """One probed run of a kernel: supplies its sites, then turns what it returned into readings."""

    def __init__(self, recorder: _Recorder, noise: torch.Tensor, used: int = 0) -> None:
        self.recorder, self.noise, self.used = recorder, noise, used
        self.draws: list[tuple[str, list[int]]] = []
        self.scales: list[int] = []

    def supply(self, name: str, kind: str, law: Any, observed: Any) -> torch.Tensor:
        shape = law.batch_shape + law.event_shape
        if observed is not None:
            raise Unstructured(f"site {name!r} is observed inside the kernel")
        slots = [self.recorder.add(value) for value in parameters(kind, law)]
        if kind in GAUSSIAN:
            start, self.used = self.used, self.used + math.prod(shape)
            if self.used > len(self.noise):
                raise _MoreNoise("its outcome is too long")
            self.scales += slots
            return gaussian_value(kind, law, self.noise[start : self.used])
        if kind not in ("Bernoulli", "Binomial", "Categorical", "Poisson"):
            raise Unstructured(f"its {kind} outcome is not conjugate to the prior")
        self.draws.append((kind, slots))
        stand_in = self.noise.new_zeros(shape, dtype=torch.long if kind == "Categorical" else torch.float64)
        return mark(stand_in, Tag(failure=f"the draw at {name!r} is transformed", draw=len(self.draws) - 1))

    def finish(self, outcome: Any) -> None:
        self.layout = Layout.of(outcome)
        self.parts = [self.recorder.add(part) for part in Layout.tensors(outcome).values()]

    def kernel(self, found: list[Probed], reader: Reader) -> Kernel:
        if self.layout.width > MAX_OUTCOME_WIDTH:
            raise Unstructured("its outcome is too long")
        if not all(found[slot].constant and (found[slot].affine[0] >= 0).all() for slot in self.scales):
            raise Unstructured("the scale of its noise is uncertain or negative")
        readings: dict[int, Reading] = {}
        unreturned = dict(enumerate(self.draws))
        places: list[int] = []
        additive = []
        for slot, part in zip(self.parts, self.layout.parts, strict=True):
            start, draw = len(readings) + len(places), found[slot].draw
            if draw in unreturned:
                kind, slots = unreturned.pop(draw)
                readings.update(enumerate(reader.draws(kind, [found[s] for s in slots]), start))
            else:
                offset, moves = found[slot].affine
                additive.append((offset.ravel(), moves.reshape(len(moves), -1)))
                places.extend(range(start, start + part.width))
        if places:
            offsets, columns = (np.hstack(arrays) for arrays in zip(*additive, strict=True))
            readings.update(zip(places, reader.values(offsets, columns, places), strict=True))
        return Kernel(self.layout, tuple(readings[place] for place in range(self.layout.width)))
