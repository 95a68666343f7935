"""Reads the exact coefficients of traced values, by running a function on one probe world a feature."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ...core.internals import is_batched
from ...core.streams import draws_by_itself, global_states
from ..sandbox import sandbox
from .tracing import Condition, Tag, Tracer, Unstructured, mark, tag_of

CPU = torch.device("cpu")
# Scalar features are probed far out, so that no offset can swamp a small coefficient. Tracing shows that the program
# is linear, so it can be followed past the feature's own range.
LONG_STEP = 2.0**128
CHECK_ROWS = 3
_NOWHERE = np.iinfo(np.int32).max


@dataclass(frozen=True)
class Probes:
    """Row 0 is a base world, row 1 + f moves feature f alone, and the last `CHECK_ROWS` are random worlds.

    Attributes:
        steps: `[F]`, how far each feature is moved.
        owners: `[F]`, the finite latent that each feature belongs to, or -1 for a continuous one.
        checks: `[CHECK_ROWS, F]`, the features of the random worlds.
    """

    steps: np.ndarray
    owners: np.ndarray
    checks: np.ndarray

    def with_noise(self, count: int) -> "Probes":
        """The same probes with `count` more standard Normal features, last."""
        checks = np.random.default_rng(1).normal(size=(CHECK_ROWS, count))
        return Probes(
            np.append(self.steps, [LONG_STEP] * count),
            np.append(self.owners, [-1] * count).astype(int),
            np.hstack([self.checks, checks]),
        )

    def column(self, start: int, stop: int) -> torch.Tensor:
        """The values `[rows, stop - start]` that those features take, if their base is zero."""
        values = np.zeros((1 + len(self.steps) + CHECK_ROWS, stop - start))
        np.fill_diagonal(values[1 + start :], self.steps[start:stop])
        values[-CHECK_ROWS:] = self.checks[:, start:stop]
        return torch.from_numpy(values)


@dataclass(frozen=True)
class Probed:
    """A value in every probe world, `[rows, ...]`, or in one row if it is constant."""

    values: torch.Tensor
    probes: Probes
    failure: str | None = None
    power: bool = False
    drawn: bool = False

    @property
    def constant(self) -> bool:
        return self.failure is None and (len(self.values) == 1 or not self.affine[1].any())

    @cached_property
    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        """The offset `[...]` and coefficients `[F, ...]`; raises `Unstructured` if it is not additive."""
        if self.failure:
            raise Unstructured(self.failure)
        values = self.values.numpy().astype(np.float64, copy=False)
        if not np.isfinite(values).all():
            raise Unstructured("a value is not finite in some world")
        offset = values[0]
        if len(values) == 1:
            return offset, np.zeros(self.probes.steps.shape + offset.shape)
        moves = (values[1:-CHECK_ROWS] - offset).reshape(len(self.probes.steps), -1)
        moves[np.abs(moves) <= 1e-15 * np.abs(offset).ravel()] = 0
        moves /= self.probes.steps[:, None]
        misfit = (values[-CHECK_ROWS:] - offset).reshape(CHECK_ROWS, -1) - self.probes.checks @ moves
        if (np.abs(misfit) > 1e-6 * (np.abs(offset).ravel() + np.abs(moves).sum(0))).any():
            raise Unstructured("a value is not linear in the latents")
        return offset, moves.reshape(self.probes.steps.shape + offset.shape)

    @cached_property
    def monomial(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each element in order: the feature x, factor c and exponent p that make it c * x**p.

        Tracing has shown that it is a product of powers, so the random worlds are enough to tell which.
        """
        if self.power:
            values, checks = self.values[-CHECK_ROWS:].reshape(CHECK_ROWS, -1).double().numpy(), self.probes.checks
            with np.errstate(all="ignore"):
                own, logs = np.log(values[1:] / values[0]), np.log(checks[1:] / checks[0])
                angles = np.abs(own[0, :, None] * logs[1] - own[1, :, None] * logs[0]) / np.hypot(*logs)
                features = np.nan_to_num(angles, nan=np.inf).argmin(1)
                exponents = ((own * logs[:, features]).sum(0) / np.square(logs[:, features]).sum(0)).round(6)
                factors = values / checks[:, features] ** exponents
                if exponents.all() and (np.abs(factors / factors[0] - 1) < 1e-13).all():
                    return features, factors[0], exponents
        raise Unstructured(self.failure or "a value is not a power of one latent")

    def owners(self) -> tuple[np.ndarray, np.ndarray]:
        """For each element, the first and last finite latent it depends on. They differ if it has others."""
        moved = self.affine[1] != 0
        owners = self.probes.owners.reshape((-1,) + (1,) * (moved.ndim - 1))
        first = np.where(moved, owners, _NOWHERE).min(0)
        return first, np.where(moved, np.where(owners < 0, _NOWHERE, owners), -1).max(0)


def _holds(rule: str, inputs: list[Probed]) -> bool:
    if any(value.failure for value in inputs):
        return False
    if rule in ("product", "contraction") and any(value.constant for value in inputs):
        return True
    if rule == "quotient" and inputs[-1].constant:
        return True
    firsts, lasts = zip(*(value.owners() for value in inputs), strict=True)
    if rule in ("whole", "contraction"):
        return min(first.min() for first in firsts) >= max(last.max() for last in lasts)
    return bool((np.min(np.broadcast_arrays(*firsts), 0) >= np.max(np.broadcast_arrays(*lasts), 0)).all())


def probe(function: Callable[..., Sequence[torch.Tensor]], inputs: Sequence[Probed], probes: Probes) -> list[Probed]:
    """Run `function(*inputs)`, written for one world, on all probe worlds, and judge what it returns.

    It may be run more than once.
    """
    tracer = Tracer()
    tags: list[Tag] = []
    places: dict[int, int] = {}
    tensors: list[torch.Tensor] = []
    results: list[torch.Tensor] = []
    batches: list[torch.Tensor] = []

    def traced(*values: torch.Tensor) -> list[torch.Tensor]:
        with tracer:
            marked = [
                mark(v, Tag((), given.failure, power=given.power)) for v, given in zip(values, inputs, strict=True)
            ]
            results.extend(function(*marked))
        tags.extend(map(tag_of, results))
        checked = [t for tag in tags for condition in tag.conditions for t in condition.inputs]
        for tensor in results + checked:
            if is_batched(tensor) and places.setdefault(id(tensor), len(tensors)) == len(tensors):
                tensors.append(tensor)
        return [values[0], *tensors]

    def run() -> None:
        for record in (tags, places, tensors, results):
            record.clear()
        batches[:] = torch.func.vmap(traced)(*(given.values for given in inputs))[1:]

    try:
        with sandbox(0, CPU), torch.no_grad():
            before = global_states()
            run()
            if draws_by_itself(run, before):
                raise Unstructured("it draws random numbers outside pyro.sample")
    except Unstructured:
        raise
    except Exception as error:  # the general route runs the program again, and reports any real fault
        raise Unstructured(tracer.failure or f"it can't be vectorised ({type(error).__name__})") from None
    if tracer.failure:
        raise Unstructured(tracer.failure)

    verdicts: dict[Condition, bool] = {}

    def holds(condition: Condition) -> bool:
        if condition not in verdicts:
            try:
                operands = [Probed(batches[places[id(t)]], probes) for t in condition.inputs]
                verdicts[condition] = _holds(condition.rule, operands)
            except Unstructured:
                verdicts[condition] = False
        return verdicts[condition]

    def judged(result: torch.Tensor, tag: Tag) -> Probed:
        if id(result) not in places:
            return Probed(result.detach().cpu()[None], probes)
        broken = None if tag.failure else next((c for c in tag.conditions if not holds(c)), None)
        failure = tag.failure or (broken and f"`{broken.operation}` makes it non-linear in the latents")
        return Probed(batches[places[id(result)]], probes, failure or None, tag.power, tag.drawn is not None)

    return [judged(result, tag) for result, tag in zip(results, tags, strict=True)]


def tensor_of(value: Any) -> torch.Tensor:
    """`value` as a tensor, without an operation on one that already is."""
    return value if isinstance(value, torch.Tensor) else torch.as_tensor(value)
