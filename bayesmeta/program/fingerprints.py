"""Recognises a kernel that reads the history as one already met, without tabulating it again.

Two runs that do the same tensor operations on the same constants are the same kernel in every world. And a run
that gets the same answers from the history as an earlier one need not be made at all.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import dropwhile
from typing import Any

import numpy as np
import torch
from torch import distributions as td

from ..core.declined import Declined
from ..core.history import History, Label
from ..core.internals import TRANSFORM_CACHES, VALIDATION, modes_disabled, tree_map_only
from ..core.outcomes import outcome_key
from ..core.outlines import Unread, from_outline
from .observers import Call, Observer, leaves, names
from .promotion import ALWAYS_COMPARED, widened, writes_in_place
from .runner import Program
from .sandbox import sandbox
from .sites import run
from .supports import example

# What may be asked of a tensor that depends on the world, without the answer depending on it.
_SHAPE_QUERIES = names("get len dim size numel is_floating_point is_complex")
_VARIABLE_SHAPES = names("nonzero argwhere masked_select unique bincount repeat_interleave")
_PLAIN = (int, float, complex, str, bytes, range, torch.dtype, torch.device, type(None), type(...))
_CACHES = (*TRANSFORM_CACHES, VALIDATION)


def _key(outcome: Any) -> Hashable:
    return "unread" if type(outcome) is Unread else outcome_key(outcome)


Question = tuple[Any, ...]
_ANSWERS: dict[str, Callable[..., Hashable]] = {
    "length": len,
    "step": lambda history, n: (history[n][0], _key(history[n][1])) if -len(history) <= n < len(history) else None,
    "computations": lambda history: history.computations,
    "outcomes": lambda history, computation: tuple(map(_key, history.outcomes(computation))),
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


class Recording(Observer):
    """Logs the operations on tensors that depend on the world. Others enter the log by their values.

    Attributes:
        theta: Θ in one world, to be handed to the functions that are run.
        steered: Whether other worlds may run differently, or the log may have missed something.
    """

    def __init__(self, program: Program, large: dict[int, Any] | None = None) -> None:
        """Recordings of one moment may share a dict, in which `large` constants are digested once."""
        super().__init__()
        self.steered, self._large = False, large
        self._log: list[Any] = []
        self._live: dict[int, tuple[int, torch.Tensor]] = {}
        self.theta = tree_map_only(torch.Tensor, lambda leaf: self._follow(leaf.clone()), program.prior.example)

    def run(self, function: Callable[[], Any]) -> None:
        """Log a run, in which each site takes a stand-in value."""
        observe = lambda site: self._note([site[key] for key in ("fn", "value", "scale", "mask")])
        try:
            with self:
                self._note(run("", function, self._supply, observe))
        except ValueError:  # this world may be ruled out, and a real fault is reported where the function is used
            self._note("raises")
            self.steered = True

    def digest(self) -> bytes:
        """Equal for equal logs, now and at any later time in this process."""
        return hashlib.blake2b(repr(self._log).encode(), digest_size=16).digest()

    def follows(self, value: Any) -> bool:
        return id(value) in self._live

    def saw(self, call: Call) -> None:
        func, name, args, kwargs, *_ = call
        if not call.outputs:
            self.steered |= name not in _SHAPE_QUERIES
            return
        self.steered |= (
            (name == "getitem" and any(getattr(part, "dtype", None) is torch.bool for part in leaves(args[1])))
            or (writes_in_place(func) and not self.follows(args[0]))
            or name in _VARIABLE_SHAPES
            or (name == "where" and len(args) == 1)
        )
        self._log.append((getattr(func, "__name__", ""), getattr(func, "__self__", None)))
        self._note((args, kwargs))
        for tensor in call.outputs:
            self._follow(tensor)

    def _follow(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._live.setdefault(id(tensor), (len(self._live), tensor))[1]

    def _supply(self, name: str, law: Any) -> torch.Tensor:
        self._note((name, law))
        steered, value = self.steered, example(law).clone()
        self.steered = steered  # by the stand-in's own making
        return self._follow(value)

    def _note(self, value: Any) -> None:
        with modes_disabled():
            self._log.append(self._described(value))

    def _described(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return ("live", self._live[id(value)][0]) if self.follows(value) else self._constant(value)
        if isinstance(value, np.ndarray | np.generic):
            return self._described(value.tolist())
        if isinstance(value, list | tuple):
            return [self._described(item) for item in value]
        if isinstance(value, dict):
            return {name: self._described(item) for name, item in value.items()}
        if isinstance(value, slice):
            self.steered |= any(map(self.follows, ends := list(leaves(value))))
            return slice, self._described(ends)
        if isinstance(value, td.Distribution | td.Transform):
            self.steered |= isinstance(value, td.Transform)  # an inverse keeps its forward form among the caches
            # What a distribution derives on demand comes after all that it was made with.
            lazy = lambda item: isinstance(getattr(type(value), item[0], None), td.utils.lazy_property)
            held = dropwhile(lazy, reversed(vars(value).items()))
            return type(value), self._described({name: part for name, part in held if name not in _CACHES})
        self.steered |= not isinstance(value, _PLAIN)
        return value if isinstance(value, _PLAIN) else type(value)

    def _constant(self, tensor: torch.Tensor) -> Any:
        known = {} if self._large is None or tensor.numel() <= ALWAYS_COMPARED else self._large
        if id(tensor) not in known:
            dense = tensor.detach().to_dense()
            dense = widened(dense) if dense.is_floating_point() else dense
            digest = hashlib.blake2b(dense.numpy(force=True).tobytes()).digest()
            known[id(tensor)] = tensor, (dense.shape, dense.dtype, digest)
        return known[id(tensor)][1]


class Fingerprints:
    """Keys that are equal only for equal kernels.

    Attributes:
        runs: The times that the kernel had to be run.
        unread: The step from which no kernel has so far read an outcome; None once one may have.
    """

    def __init__(self, program: Program, unread: int | None = None) -> None:
        self.program, self.runs, self.unread = program, 0, unread
        self._known: dict[Label, dict[tuple[Question, ...], dict[Hashable, Hashable]]] = defaultdict(dict)

    def of(self, computations: Sequence[Label], history: History) -> list[Hashable | None]:
        """A key for each computation's kernel at `history`, or None where none can be had."""
        if self.unread is not None and len(history) > self.unread:
            # A kernel's first run may set things up, so it must not be cut short.
            self._keys([c for c in computations if c not in self._known], history)
            keys = from_outline(lambda outline: self._keys(computations, outline), history, self.unread)
            if not isinstance(keys, Declined) and None not in keys:
                return keys
            self.unread = None
        return self._keys(computations, history)

    def _keys(self, computations: Sequence[Label], history: History) -> list[Hashable | None]:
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
        recording, watched = Recording(self.program), _Watched(history)
        recording.run(lambda: self.program.problem.run_kernel(recording.theta, computation, watched))
        if recording.steered:
            return None
        key = computation, recording.digest()
        if not watched.read_whole:
            questions = tuple(watched.questions)
            self._known[computation].setdefault(questions, {})[_answers(history, questions)] = key
        return key


def _answers(history: History, questions: tuple[Question, ...]) -> Hashable:
    return tuple(_ANSWERS[kind](history, *details) for kind, *details in questions)
