"""The one place where users' Pyro code runs. It changes nothing that another thread can see."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..core.contexts import plain_torch
from ..core.handlers import own_handlers, switch_validation
from ..core.rehearsal import NewParams, Rehearsal
from ..core.streams import Drawing, Seeded
from .promotion import Promotion

_thread = threading.local()


def streams() -> Drawing:
    """Inside the sandbox, its random streams."""
    return _thread.streams


@contextmanager
def sandbox(seed: int, device: torch.device) -> Iterator[None]:
    """Run users' code seeded, in float64, on `device`, without validation or the caller's handlers and contexts.

    Re-entrant, and held by one thread at a time.
    """
    outer = getattr(_thread, "streams", None)
    if outer is None:
        switch_validation()
    _thread.streams = promotion = Promotion(seed, device)
    try:
        with own_handlers(NewParams()), plain_torch(promotion):
            yield
    finally:
        _thread.streams = outer


def repeated(model: Callable[[], Any], count: int) -> list[Any]:
    """`count` draws from a user's model, the same each time."""
    Rehearsal(model).once("prior", lambda _: None)
    return Seeded(lambda seed: sandbox(seed, torch.device("cpu")))(lambda: [model() for _ in range(count)], 0)
