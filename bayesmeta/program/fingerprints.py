"""Recognises a kernel that reads the history as one already met, without tabulating it again.

Two runs that do the same tensor operations on the same constants are the same kernel in every world. And a run
that gets the same answers from the history as an earlier one need not be made at all.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..core.errors import BayesmetaError
from ..core.history import History, Label
from ..core.internals import modes_disabled, tree_map_only
from ..core.outcomes import outcome_key
from .promotion import writes_in_place
from .runner import Program
from .sandbox import sandbox
from .sites import run
from .supports import example

# What may be asked of a tensor that depends on the world, without the answer depending on it.
_SHAPE_QUERIES = frozenset({"__get__", "__len__", "dim", "size", "numel", "is_floating_point", "is_complex"})
_VARIABLE_SHAPES = frozenset({"nonzero", "argwhere", "masked_select", "unique", "bincount", "repeat_interleave"})
_PLAIN = (bool, int, float, str, slice, torch.dtype, torch.device, type(None), type(...))

Question = tuple[Any, ...]
_ANSWERS: dict[str, Callable[..., Hashable]] = {
    "length": len,
    "step": lambda history, n: (
        (history[n][0], outcome_key(history[n][1])) if -len(history) <= n < len(history) else None
    ),
    "computations": lambda history: history.computations,
    "outcomes": lambda history, computation: tuple(map(outcome_key, history.outcomes(computation))),
}


class _Watched(History):
    """A history that notes what it is asked. Any other use of it counts as reading everything."""

    def __init__(self, history: History) -> None:
        self.history, self.read_whole = history, False  # the inherited slots stay empty
        self.questions: dict[Question, None] = {}

    def __getattr__(self, name: str) -> Any:
        self.read_whole = True
        return getattr(self.history, name)

    def __len__(self) -> int:
        self.questions["length",] = None
        return len(self.history)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int):
            self.questions["step", index] = None
        else:
            self.read_whole = True
        return self.history[index]

    @property
    def computations(self) -> tuple[Label, ...]:
        self.questions["computations",] = None
        return self.history.computations

    def outcomes(self, computation: Label) -> list[Any]:
        self.questions["outcomes", computation] = None
        return self.history.outcomes(computation)


class Recording(TorchFunctionMode):
    """Logs the operations on tensors that depend on the world. Others enter the log by their values."""

    def __init__(self) -> None:
        super().__init__()
        self.log: list[Any] = []
        self.steered = False  # the world's values reached Python, so other worlds may run differently
        self._live: dict[int, tuple[int, torch.Tensor]] = {}

    def follow(self, tensor: torch.Tensor) -> torch.Tensor:
        self._live[id(tensor)] = len(self._live), tensor
        return tensor

    def _touches(self, value: Any) -> bool:
        return any(map(self._touches, value)) if isinstance(value, list | tuple) else id(value) in self._live

    def described(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) in self._live:
                return "live", self._live[id(value)][0]
            with modes_disabled():
                return value.shape, value.dtype, hashlib.blake2b(value.numpy(force=True).tobytes()).digest()
        if isinstance(value, list | tuple):
            return [self.described(item) for item in value]
        if isinstance(value, dict):
            return {name: self.described(item) for name, item in value.items()}
        if isinstance(value, torch.distributions.Distribution):
            return type(value), self.described(vars(value))
        self.steered |= not isinstance(value, _PLAIN) or "tensor" in repr(value)
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._touches((args, tuple((kwargs or {}).values()))):
            return result
        name = getattr(func, "__name__", "")
        outputs = [t for t in (result if isinstance(result, list | tuple) else [result]) if isinstance(t, torch.Tensor)]
        if outputs:
            masked = name == "__getitem__" and "torch.bool" in repr(
                tree_map_only(torch.Tensor, lambda t: t.dtype, args[1])
            )
            self.steered |= (
                masked
                or (writes_in_place(func) and id(args[0]) not in self._live)
                or name in _VARIABLE_SHAPES
                or (name == "where" and len(args) == 1)
            )
            self.log.append((name, getattr(func, "__self__", None), self.described(args), self.described(kwargs)))
            for tensor in outputs:
                if id(tensor) not in self._live:
                    self.follow(tensor)
        else:
            self.steered |= name not in _SHAPE_QUERIES
        return result


class Fingerprints:
    """Keys that are equal only for equal kernels. `runs` counts the times that the kernel had to be run."""

    def __init__(self, program: Program) -> None:
        self.program, self.runs = program, 0
        self._known: dict[Label, dict[tuple[Question, ...], dict[Hashable, Hashable]]] = defaultdict(dict)

    def of(self, computations: Sequence[Label], history: History) -> list[Hashable | None]:
        """A key for each computation's kernel at `history`, or None where none can be had."""
        keys = [self._recalled(computation, history) for computation in computations]
        if None in keys:
            with sandbox(0, self.program.device):
                keys = [key or self._traced(c, history) for c, key in zip(computations, keys, strict=True)]
        return keys

    def holds_everywhere(self, computation: Label, history: History) -> bool:
        """Whether what was tabulated for this kernel also covers the worlds that `history` rules out."""
        return not self.program.kernel(computation, history).partial

    def _recalled(self, computation: Label, history: History) -> Hashable | None:
        for questions, keys in self._known[computation].items():
            if key := keys.get(_answers(history, questions)):
                return key
        return None

    def _traced(self, computation: Label, history: History) -> Hashable | None:
        self.runs += 1
        recording, watched = Recording(), _Watched(history)
        theta = tree_map_only(torch.Tensor, lambda leaf: recording.follow(leaf.clone()), self.program.prior.example)

        def supply(name: str, law: Any) -> torch.Tensor:
            recording.log.append(recording.described(law))
            steered, value = recording.steered, example(law).clone()
            recording.steered = steered
            return recording.follow(value)

        try:
            with recording:
                outcome = run("", lambda: self.program.problem.run_kernel(theta, computation, watched), supply)
        except BayesmetaError:  # this world may be ruled out; a real fault shows when the kernel is tabulated
            return None
        text = repr((computation, recording.log, recording.described(outcome)))
        if recording.steered:
            return None
        key = hashlib.blake2b(text.encode(), digest_size=16).digest()
        if not watched.read_whole:
            questions = tuple(watched.questions)
            self._known[computation].setdefault(questions, {})[_answers(history, questions)] = key
        return key


def _answers(history: History, questions: tuple[Question, ...]) -> Hashable:
    return tuple(_ANSWERS[kind](history, *details) for kind, *details in questions)
