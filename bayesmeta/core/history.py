"""The transcript: which computations ran, in order, and what they showed."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, overload

import numpy as np
import torch

from .arguments import brief
from .errors import ArgumentError, HistoryError
from .outcomes import outcome_key, plain

Label: TypeAlias = Any  # a string, an integer, or a tuple of labels
Step: TypeAlias = tuple[Label, Any]


def label(value: Any) -> Label:
    """A label's stored form: NumPy and torch scalars become Python values, and lists become tuples."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        value = value.tolist()
    if type(value) in (tuple, list):
        return tuple(label(item) for item in value)
    if not isinstance(value, Hashable):
        raise ArgumentError(f"A label must be a string, an integer or a tuple of them, not {brief(value)}.")
    return value


@contextmanager
def naming_step(step: int, computation: Label) -> Iterator[None]:
    """Put the step's number and computation in front of any `HistoryError` raised inside."""
    try:
        yield
    except HistoryError as error:
        raise HistoryError(f"Step {step} (computation {computation!r}): {error}") from None


class History(Sequence[Step]):
    """An immutable sequence of `(computation, outcome)` pairs. Scalar outcomes are Python numbers."""

    __slots__ = ("_steps",)
    _steps: tuple[Step, ...]

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        if isinstance(steps, History):
            self._steps = steps._steps
        elif isinstance(steps, str | Mapping) or not isinstance(steps, Iterable):
            raise ArgumentError(f"A history is a list of (computation, outcome) pairs, not {brief(steps)}.")
        else:
            self._steps = tuple(_stored(number, step) for number, step in enumerate(steps))

    @staticmethod
    def _of(steps: tuple[Step, ...]) -> "History":
        history = History.__new__(History)
        history._steps = steps
        return history

    def then(self, computation: Label, outcome: Any) -> "History":
        """A new history with one more step."""
        return self._of((*self._steps, _stored(len(self), (computation, outcome))))

    @property
    def computations(self) -> tuple[Label, ...]:
        """The computations that ran, in order."""
        return tuple(computation for computation, _ in self)

    def outcomes(self, computation: Label) -> list[Any]:
        """What `computation` showed each time it ran."""
        return [outcome for ran, outcome in self if ran == computation]

    @overload
    def __getitem__(self, index: int) -> Step: ...
    @overload
    def __getitem__(self, index: slice) -> "History": ...
    def __getitem__(self, index: int | slice) -> "Step | History":
        return self._of(self._steps[index]) if isinstance(index, slice) else self._steps[index]

    def __iter__(self) -> Iterator[Step]:
        return iter(self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    def __add__(self, steps: Iterable[Step]) -> "History":
        more = (_stored(number, step) for number, step in enumerate(steps, len(self)))
        return self._of((*self._steps, *more))

    def _key(self) -> tuple[Hashable, ...]:
        return tuple((computation, outcome_key(outcome)) for computation, outcome in self)

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, History | list | tuple) and self._key() == History(other)._key()
        except (ArgumentError, HistoryError):
            return False

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"History({list(self)!r})"


def _stored(number: int, step: Any) -> Step:
    if not isinstance(step, tuple | list | np.ndarray) or len(step) != 2:
        raise HistoryError(f"Step {number} must be a (computation, outcome) pair, not {brief(step)}.")
    computation = label(step[0])
    with naming_step(number, computation):
        return computation, plain(step[1])
