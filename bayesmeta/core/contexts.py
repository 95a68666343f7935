"""Keeps the torch contexts around a call, such as `autocast` or `torch.device`, from reaching into it.

Torch holds all of them by thread, so setting them aside touches no other thread.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from torch.overrides import TorchFunctionMode

from . import internals

Call = TypeVar("Call", bound=Callable[..., Any])


@contextmanager
def plain_torch(mode: TorchFunctionMode | None = None) -> Iterator[None]:
    """Torch without autocast, inference mode, a default device, or any function mode but `mode`."""
    modes = [internals.pop_mode() for _ in range(internals.count_modes())]
    try:
        with (
            torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
            internals.autocast_disabled() if internals.autocast_enabled() else nullcontext(),
            mode or nullcontext(),
        ):
            yield
    finally:
        for outer in reversed(modes):
            internals.push_mode(outer)


def shielded(function: Call) -> Call:
    """A public call that runs under `plain_torch`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (internals.count_modes() or internals.autocast_enabled() or torch.is_inference_mode_enabled()):
            return function(*args, **kwargs)
        with plain_torch():
            return function(*args, **kwargs)

    return cast(Call, call)


def shield_methods(kind: type, but: tuple[str, ...] = ()) -> None:
    """Make the methods and properties of a public class `shielded`."""
    for name, member in list(vars(kind).items()):
        if name in but:
            continue
        if isinstance(member, functools.cached_property):
            member.func = shielded(member.func)
        elif isinstance(member, property) and member.fget:
            setattr(kind, name, member.getter(shielded(member.fget)))
        elif isinstance(member, classmethod):
            setattr(kind, name, classmethod(shielded(member.__func__)))
        elif isinstance(member, FunctionType):
            setattr(kind, name, shielded(member))
