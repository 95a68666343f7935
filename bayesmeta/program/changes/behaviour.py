"""What a model's functions do, as digests of the tensor operations that they apply to one world."""

import hashlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import distributions as td

from ...core import internals
from ...core.history import History, Label
from ...core.losses import TargetLoss
from ..fingerprints import Recording
from ..promotion import ALWAYS_COMPARED, widened
from ..runner import Program
from ..sandbox import sandbox
from ..sites import check_repeatable, run
from ..supports import example
from .places import ATOMS

# The prior and whatever else takes no label, one computation's kernel and cost, or one decision's stake.
Part = tuple[str, Label]
COMMON: Part = ("model", None)
_START = History()


class _Lasting(Recording):
    """Describes constants so that the same model gives the same log at any later time."""

    def __init__(self, large: dict[int, Any]) -> None:
        super().__init__()
        self._large = large

    def described(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and id(value) not in self._live:
            with internals.modes_disabled():
                if id(value) in self._large:
                    return self._large[id(value)][1]
                dense = value.detach().to_dense()
                text = super().described(widened(dense) if dense.is_floating_point() else dense)
                if dense.numel() > ALWAYS_COMPARED:
                    self._large[id(value)] = value, text
                return text
        if isinstance(value, td.Distribution | td.Transform):
            lazy = lambda name: isinstance(getattr(type(value), name, None), td.utils.lazy_property)
            kept = {name: part for name, part in vars(value).items() if not lazy(name) and name not in _NOTES}
            return type(value).__name__, self.described(kept)
        if isinstance(value, np.ndarray | np.generic):
            return self.described(value.tolist())
        if isinstance(value, torch.Tensor | list | tuple | dict):
            return super().described(value)
        return value if type(value) in ATOMS or isinstance(value, slice) else type(value).__name__


_NOTES = (*internals.TRANSFORM_CACHES, internals.VALIDATION)


def parts(program: Program) -> tuple[list[Part], list[Part]]:
    """The computations and the decisions that are open at the start."""
    problem = program.problem
    decisions = () if problem.utilities else problem.decisions_at(_START)
    return [("computation", c) for c in problem.available(_START)], [("decision", d) for d in decisions]


def behaviour(program: Program, wanted: Collection[Part], *, strict: bool = False) -> dict[Part, bytes]:
    """A digest for each part. If `strict`, a draw from a global stream is refused."""
    large: dict[int, Any] = {}
    digests: dict[Part, bytes] = {}

    def compute() -> list[Any]:
        digests.update({part: _digest(program, part, large) for part in wanted})
        return []

    with sandbox(0, program.device), torch.no_grad():
        if strict:
            check_repeatable("The model", compute, 1)
        else:
            compute()
    return digests


def _digest(program: Program, part: Part, large: dict[int, Any]) -> bytes:
    recording = _Lasting(large)
    theta = internals.tree_map_only(torch.Tensor, lambda leaf: recording.follow(leaf.clone()), program.prior.example)

    def supply(name: str, law: Any) -> torch.Tensor:
        recording.log.append((name, recording.described(law)))
        with internals.modes_disabled():
            return recording.follow(example(law).clone())

    def observe(site: Any) -> None:
        recording.log.append(recording.described([site[key] for key in ("fn", "value", "scale", "mask")]))

    for function in _functions(program.problem, part, theta):
        try:
            with recording:
                result = run("", function, supply, observe)
        except ValueError:  # the function's own error is its behaviour here, and is reported where it is used
            result = "raises"
        recording.log.append(recording.described(result))
    return hashlib.blake2b(repr(recording.log).encode(), digest_size=16).digest()


def _functions(problem: Any, part: Part, theta: Any) -> list[Callable[[], Any]]:
    kind, name = part
    if kind == "computation":
        return [lambda: problem.run_kernel(theta, name, _START), lambda: problem.cost_of(name, _START)]
    if kind == "decision":
        return [lambda: (problem.utility or problem.loss)(theta, name)]
    stakes = problem.loss.target if isinstance(problem.loss, TargetLoss) else problem.utilities
    return [
        problem.prior,
        lambda: (problem.available(_START), problem.decisions_at(_START)),
        lambda: stakes and stakes(theta),
        lambda: problem.certificate and problem.certificate(_START),
    ]
