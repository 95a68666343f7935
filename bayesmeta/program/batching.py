"""Runs a function written for one world over many: by `vmap` if it can, branch by branch, or in a loop."""

import functools
import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from types import CodeType
from typing import Any, TypeAlias

import torch
from torch.overrides import TorchFunctionMode

from ..core import internals
from ..core.errors import BayesmetaError, ModelError
from ..core.internals import tree_flatten, tree_map, tree_unflatten
from .observers import Witness, package_of
from .promotion import ESCAPES, Promotion, unwrapped, varies
from .rows import distinct_rows
from .sandbox import streams

CHUNK_ELEMENTS = 2**21
MAX_CHUNK = 16_384
MAX_BRANCHES = 64
FEW = 2  # a loop over this many worlds beats the overhead of vmap

VECTORISED, BRANCHING, LOOP = range(3)
_SCRATCH = frozenset({torch.zeros, torch.ones, torch.empty})

Piece: TypeAlias = tuple[torch.Tensor | slice, Any]  # some rows, and the results for them


class UserCodeRaised(ModelError):
    """A user's function raised an exception of its own."""


class _Fork(BaseException):
    """Python asked for a value on which worlds disagree. Not an `Exception`, so models don't catch it."""

    def __init__(self, groups: torch.Tensor) -> None:
        self.groups = groups


class _Branching(TorchFunctionMode):
    """Lets `if`, `int()` and `list[k]` through where all worlds agree, and forks the batch elsewhere.

    It also gives each world its own copy of a blank tensor, which can then be filled in place.
    """

    def __init__(self) -> None:
        super().__init__()
        self.level = (internals.current_level() or 0) + 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in ESCAPES and varies(args[0]) and internals.level_of(args[0]) == self.level:
            values = unwrapped(args[0]).detach().movedim(internals.batch_dim(args[0]), 0)
            seen = values != 0 if func is torch.Tensor.__bool__ else values
            if (seen == seen[0]).all():
                return func(values[0].clone(), *args[1:], **(kwargs or {}))
            groups = distinct_rows(seen.reshape(len(seen), -1).double())[1]
            if groups.max() < MAX_BRANCHES:
                Promotion.failures += 1
                raise _Fork(groups)
        return unshared(func, func(*args, **(kwargs or {})))


def unshared(func: Any, result: Any) -> Any:
    """The result of a torch call, where a blank tensor has a copy for each row of each `vmap`."""
    if func in _SCRATCH and result.is_floating_point() and not _called_by_library():
        for level, size in internals.batch_sizes().items():
            result = result + internals.batched(torch.zeros(size), level)
    return result


def _called_by_library() -> bool:
    frame: Any = sys._getframe(3)
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return package_of(frame) == "bayesmeta"


def vectorised(body: Callable[..., Any], inputs: tuple[Any, ...], size: int) -> Any:
    """The results of one `vmap` call, or None where it can't be trusted to match a loop."""
    failures = Promotion.failures
    try:
        batched = torch.func.vmap(lambda _, *args: body(*args), randomness="different")
        result = batched(torch.empty(size), *inputs)
        return result if Promotion.failures == failures else None
    except Exception as error:
        refusal = isinstance(error, BayesmetaError) and not isinstance(error, UserCodeRaised)
        if refusal and Promotion.failures == failures:
            raise
        return None
    finally:
        Promotion.failures = failures


def _looped(body: Callable[..., Any], inputs: tuple[Any, ...], size: int) -> list[Any]:
    leaves, structure = tree_flatten(inputs)
    columns = [leaf.unbind() for leaf in leaves]
    return [body(*tree_unflatten([column[row] for column in columns], structure)) for row in range(size)]


def _joined(join: Callable[..., torch.Tensor], results: list[Any], who: str) -> Any:
    flat = [tree_flatten(result) for result in results]
    leaves, structure = flat[0]
    start = 1 if join is torch.cat else 0
    shapes = [leaf.shape[start:] for leaf in leaves]
    for number, (others, their_structure) in enumerate(flat):
        try:
            if their_structure != structure:  # dicts may list the same keys in another order
                flat[number] = tree_flatten(tree_map(lambda _, leaf: leaf, results[0], results[number]))
                others = flat[number][0]
            alike = [leaf.shape[start:] for leaf in others] == shapes
        except ValueError:
            alike = False
        if not alike:
            raise ModelError(f"{who} gives results of different shapes in different worlds. Pad them to one.")
    joined = []
    for column in zip(*(others for others, _ in flat), strict=True):
        dtype = functools.reduce(torch.promote_types, {leaf.dtype for leaf in column})
        joined.append(join(column).to(dtype))
    return tree_unflatten(joined, structure)


def over_rows(body: Callable[..., Any], inputs: tuple[Any, ...], size: int, who: str) -> Any:
    """`body` over the leading dimension of `inputs`, from inside a function that a `Mapper` is running."""
    result = vectorised(body, inputs, size) if size > 1 else None
    return _joined(torch.stack, _looped(body, inputs, size), who) if result is None else result


class Mapper:
    """Maps functions over worlds in chunks, remembering which of them need a slower route.

    Call it inside the sandbox. A body takes one world's inputs and returns a pytree of tensors. Unless it
    `loops`, a body that would need a long Python loop raises `ModelError`.
    """

    def __init__(self, loops: bool = True) -> None:
        self.loops = loops
        self.routes: dict[Hashable, int] = {}
        self.sizes: dict[Hashable, int] = {}  # the largest tensor in one world, for bodies that have been measured
        self._thread = threading.local()
        self._told: set[CodeType] = set()

    def looped(self) -> int:
        """How many large batches this thread has had to loop over."""
        return getattr(self._thread, "looped", 0)

    def map(
        self,
        key: Hashable,
        who: str,
        body: Callable[..., Any],
        inputs: tuple[Any, ...],
        size: int,
        breadth: int = 1,
    ) -> Any:
        """The results with a leading dimension `size`. `breadth` is the body's working size in elements."""
        pieces = self.pieces(key, body, inputs, size, breadth, who)
        if len(pieces) == 1:
            return pieces[0][1]
        result = _joined(torch.cat, [piece for _, piece in pieces], who)
        if all(isinstance(rows, slice) for rows, _ in pieces):
            return result
        positions = torch.arange(size)
        order = torch.cat([positions[rows] for rows, _ in pieces]).argsort()
        return tree_map(lambda values: values[order], result)

    def pieces(
        self,
        key: Hashable,
        body: Callable[..., Any],
        inputs: tuple[Any, ...],
        size: int,
        breadth: int = 1,
        who: str | None = None,
    ) -> list[Piece]:
        """The results in groups of rows. Without `who`, their shapes may differ between groups."""
        breadth += sum(leaf.numel() for leaf in tree_flatten(inputs)[0]) // max(size, 1)
        chunk = max(1, min(MAX_CHUNK, CHUNK_ELEMENTS // breadth))
        if size <= chunk:
            return self._run(key, body, inputs, slice(0, size), who, whole=True)
        starts = range(0, size, chunk)
        chunks = (slice(start, min(start + chunk, size)) for start in starts)
        return [piece for rows in chunks for piece in self._run(key, body, inputs, rows, who)]

    def _warn(self, body: Callable[..., Any], inputs: tuple[Any, ...], size: int) -> None:
        """Fail once more, this time watching where."""
        position = streams().position()
        with _Branching(), Witness() as witness, suppress(_Fork):
            vectorised(body, inputs, size)
        streams().rewind(position)
        witness.warn(self._told)

    def _run(
        self,
        key: Hashable,
        body: Callable[..., Any],
        everything: tuple[Any, ...],
        rows: torch.Tensor | slice,
        who: str | None,
        whole: bool = False,
    ) -> list[Piece]:
        inputs = everything if whole else tree_map(lambda values: values[rows], everything)
        size = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        route = self.routes.get(key, VECTORISED)
        # A failed attempt puts the random streams back, so that a seed's draws don't depend on the attempts.
        start = streams().position()
        if route == VECTORISED and size > FEW:
            result = vectorised(body, inputs, size)
            if result is not None:
                return [(rows, result)]
            streams().rewind(start)
        positions = torch.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        if route != LOOP and size > FEW:
            try:
                with _Branching():
                    result = vectorised(body, inputs, size)
                if result is not None:
                    self.routes[key] = BRANCHING
                    return [(rows, result)]
            except _Fork as fork:
                # Drawing again within groups that the first draws chose would bias them.
                if streams().position() == start:
                    self.routes[key] = BRANCHING
                    groups = (positions[fork.groups == group] for group in range(int(fork.groups.max()) + 1))
                    return [piece for part in groups for piece in self._run(key, body, everything, part, who)]
            streams().rewind(start)
        if size > MAX_BRANCHES and not self.loops:
            raise ModelError(f"{who} can't be vectorised.")
        results = _looped(body, inputs, size)
        if size > MAX_BRANCHES:
            if route != LOOP:
                self._warn(body, inputs, size)
            self.routes[key], self._thread.looped = LOOP, self.looped() + 1
        if who is not None:
            return [(rows, _joined(torch.stack, results, who))]
        lifted = (tree_map(lambda value: value[None], result) for result in results)
        return list(zip(positions[:, None], lifted, strict=True))


class Guarded:
    """One world's Θ, handed to users' functions as a copy that is renewed whenever they write to it."""

    def __init__(self, theta: Any) -> None:
        self._leaves, self._structure = tree_flatten(theta)
        self._copies: list[torch.Tensor] = []
        self._values: list[torch.Tensor] = []

    def theta(self) -> Any:
        """Θ as the prior returned it."""
        with internals.modes_disabled():
            if not self._copies or any(internals.version(value) for value in self._values):
                self._copies = [leaf.clone() for leaf in self._leaves]
                self._values = [unwrapped(copy) for copy in self._copies]
        return tree_unflatten(self._copies, self._structure)
