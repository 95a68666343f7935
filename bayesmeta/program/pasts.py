"""Runs a kernel after many histories at once, by handing it the outcomes that it reads as batched tensors."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.errors import BayesmetaError
from ..core.history import History, Label
from ..core.internals import tree_leaves, tree_map
from ..core.outcomes import Layout, named_parts
from .batching import Guarded, vectorised
from .fingerprints import Recording
from .kernel import Kernel, Scoring
from .runner import Program
from .sandbox import sandbox


class Formula(NamedTuple):
    """Kernels with one `digest` do the same arithmetic, each on the outcomes of its own `steps`, in that order."""

    digest: bytes
    steps: tuple[int, ...]


class _Symbolic(Recording):
    """A recording in which the outcomes from step `start` on enter the log by the order in which they are used."""

    def __init__(self, program: Program, history: History, start: int) -> None:
        self.steps: list[int] = []
        self._unused: dict[int, tuple[int, Any]] = {}
        super().__init__(program)
        steps = list(history)
        for step, (computation, outcome) in enumerate(steps[start:], start):
            parts = {name: _as_tensor(part, program.device) for name, part in named_parts(outcome).items()}
            self._unused |= {id(part): (step, name) for name, part in parts.items()}
            steps[step] = computation, parts.get(None, parts or None)
        self.history = History._of(steps)

    def follows(self, value: Any) -> bool:
        if used := self._unused.pop(id(value), None):
            self.steps += [used[0]] * (used[0] not in self.steps)
            self._log.append((self.steps.index(used[0]), used[1], value.shape, value.dtype))
            self._follow(value)
        return super().follows(value)


def _as_tensor(part: Any, device: torch.device) -> Tensor:
    return torch.as_tensor(part, dtype=torch.float64 if type(part) is float else None, device=device).clone()


def formula_of(program: Program, computation: Label, history: History, start: int) -> Formula | None:
    """In the outcomes from step `start` on; None for a kernel that needs those, or Θ, as Python numbers."""
    with sandbox(0, program.device):
        recording = _Symbolic(program, history, start)
        try:
            recording.run(lambda: program.problem.run_kernel(recording.theta, computation, recording.history))
        except BayesmetaError:  # a real fault comes up again with the history itself
            return None
    return None if recording.steered else Formula(recording.digest(), tuple(recording.steps))


@dataclass(frozen=True)
class Pasts:
    """Histories that `kernel` can tell from its own only by their outcomes `shown [B, W]` in place of its `steps`.

    Its methods return None for a kernel that can't take those as batched tensors.
    """

    program: Program
    kernel: Kernel
    steps: tuple[int, ...]
    shown: list[Tensor]

    def simulate(self, thetas: Any, seed: int) -> Tensor | None:
        """`[B, W]`, an outcome after each history, in that row of `thetas`."""
        return self._over(lambda kernel, theta: kernel.simulate(Guarded(theta)), thetas, seed)

    def log_likelihood(self, outcomes: Tensor, thetas: Any) -> Tensor | None:
        """`[B, N]` for each history's outcome, in its own `thetas [B, N]`."""

        def scored(kernel: Kernel, own: tuple[Tensor, Any]) -> Tensor:
            return torch.func.vmap(lambda theta: _score(kernel, theta, own[0]))(own[1])

        return self._over(scored, (outcomes, thetas), 0)

    def _over(self, body: Callable[[Kernel, Any], Tensor], inputs: Any, seed: int) -> Tensor | None:
        def after(shown: list[Tensor], own: Any) -> Tensor:
            steps = list(self.kernel.history)
            for step, flat in zip(self.steps, shown, strict=True):
                steps[step] = steps[step][0], _wide(Layout.of(steps[step][1])).unflatten(flat.clone())
            return body(_after(self.kernel, History._of(steps)), own)

        try:
            with sandbox(seed, self.program.device), torch.no_grad():
                return vectorised(after, (self.shown, inputs), len(tree_leaves(inputs)[0]))
        except BayesmetaError:  # a real fault comes up again with the history itself
            return None


def one_by_one(
    program: Program, kernel: Kernel, histories: Sequence[History], truths: Any, thetas: Any, seed: int
) -> tuple[Tensor, Tensor] | None:
    """An outcome `[B, W]` after each history in its row of `truths`, and log likelihoods in its `thetas [B, N]`.

    It saves looking each kernel over, and is None unless all are of the same kind as `kernel`.
    """
    shown, scores, count = [], [], tree_leaves(thetas)[0].shape[1]
    try:
        with sandbox(seed, program.device), torch.no_grad():
            for row, history in enumerate(histories):
                own, (truth, worlds) = _after(kernel, history), tree_map(itemgetter(row), (truths, thetas))
                shown.append(own.simulate(Guarded(truth)))
                scores.append(vectorised(partial(_score, own, outcome=shown[-1]), (worlds,), count))
                if scores[-1] is None:
                    return None
    except BayesmetaError:
        return None
    return torch.stack(shown), torch.stack(scores)


def _score(kernel: Kernel, theta: Any, outcome: Tensor) -> Tensor:
    return kernel.log_likelihood(Guarded(theta), outcome[None], Scoring())[0]


def _after(kernel: Kernel, history: History) -> Kernel:
    kernel = copy.copy(kernel)
    kernel.history = history
    return kernel


def _wide(layout: Layout) -> Layout:
    return Layout(tuple(replace(p, dtype=torch.float64) if p.dtype.is_floating_point else p for p in layout.parts))
