"""Gives a thread its own Pyro handlers, plates and validation flag, while every other thread keeps the process's.

Pyro has one of each for the whole process. Importing this module puts a switch in front of them, which leads to
the originals except in a thread that is inside `own_handlers`.
"""

import functools
import threading
from collections import UserList
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import pyro
from pyro.poutine.messenger import Messenger
from torch.distributions import Distribution

from . import internals
from .errors import ModelError
from .internals import is_site

# Users' functions need not be thread-safe, so one thread at a time runs them.
LOCK = threading.RLock()


class _Thread(threading.local):
    handlers: list[Messenger] = internals.HANDLER_STACK

    def __init__(self) -> None:
        self.states: dict[int, dict[str, Any]] = {}  # by the id of a diverted object, its attributes here


_thread = _Thread()


def _shared() -> bool:
    """Whether this thread sees Pyro as the rest of the process does."""
    return _thread.handlers is internals.HANDLER_STACK


class _Handlers(UserList[Messenger]):
    """The calling thread's handler stack."""

    def __init__(self) -> None:
        pass

    @property
    def data(self) -> list[Messenger]:  # type: ignore[override]
        return _thread.handlers

    def __getitem__(self, index: Any) -> Any:
        return _thread.handlers[index]

    def __reversed__(self) -> Iterator[Messenger]:
        return reversed(_thread.handlers)

    def copy(self) -> Any:
        return _thread.handlers.copy()


class _Validation:
    """A distribution's default for `validate_args`. Checks on values can't run under `vmap`."""

    def __get__(self, law: Any, kind: Any = None) -> bool:
        return _shared() and getattr(Distribution, internals.VALIDATION)


def divert(shared: Any, **members: Any) -> None:
    """Let `own_state` replace the attributes of one of Pyro's shared objects, for one thread; and add `members`."""
    kind, key, common = type(shared), id(shared), vars(shared)

    def attribute(name: str) -> property:
        return property(
            lambda _: _thread.states.get(key, common)[name],
            lambda _, value: _thread.states.get(key, common).__setitem__(name, value),
        )

    members |= {name: attribute(name) for name in common}
    members["__reduce_ex__"] = lambda *_: (kind, (), _thread.states.get(key, common))
    shared.__class__ = type(kind.__name__, (kind,), members)


@contextmanager
def own_state(shared: Any, attributes: dict[str, Any]) -> Iterator[None]:
    """In this thread alone, the diverted object `shared` has these attributes."""
    before = _thread.states
    _thread.states = before | {id(shared): attributes}
    try:
        yield
    finally:
        _thread.states = before


@contextmanager
def own_handlers(*handlers: Messenger) -> Iterator[None]:
    """In this thread alone, Pyro has only these handlers, no open plates and no validation."""
    before = _thread.handlers, _thread.states
    allocator = internals.DIM_ALLOCATOR
    _thread.handlers, _thread.states = list(handlers), before[1] | {id(allocator): vars(_Allocator())}
    try:
        with LOCK:
            yield
    finally:
        _thread.handlers, _thread.states = before


def switch_validation() -> None:
    """Put the switch on each family of distributions, new ones included. Setters overwrite the base's own flag."""
    for kind in Distribution.__subclasses__():
        if internals.VALIDATION not in vars(kind):
            setattr(kind, internals.VALIDATION, _Validation())


_toggle, _flag = pyro.validation_enabled, pyro.poutine.is_validation_enabled


@functools.wraps(_toggle)
@contextmanager
def _validation_enabled(is_validate: bool = True) -> Iterator[None]:
    with _toggle(is_validate) if _shared() else nullcontext():  # NUTS calls it at every step of its warm-up
        yield


_Allocator = type(internals.DIM_ALLOCATOR)
internals.rebind(internals.HANDLER_STACK, _Handlers())
internals.rebind(_toggle, _validation_enabled)
internals.rebind(_flag, lambda: _shared() and _flag(), "pyro.poutine.scale_messenger")
divert(internals.DIM_ALLOCATOR)
switch_validation()


def site_refused(who: str, name: str) -> ModelError:
    """The error for a sample site in a function that may have none."""
    return ModelError(
        f"{who} has the sample site {name!r}, but must be a plain function. Draw it in the "
        "prior and return it as part of Θ, or return the expected value."
    )


class _NoSites(Messenger):
    def __init__(self, who: str) -> None:
        self.who = who

    def _process_message(self, msg: Any) -> None:
        if is_site(msg):
            raise site_refused(self.who, msg["name"])


def without_sites(who: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`, refusing a sample site before it draws or reaches the caller's handlers."""
    with own_handlers(_NoSites(who)):
        return function(*args, **kwargs)
