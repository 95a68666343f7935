"""Seeds: every random draw descends from one, and none touches the caller's random state."""

import hashlib
import itertools
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from .arguments import count

_ambient: ContextVar[Iterator[int] | None] = ContextVar("ambient_seeds", default=None)


def derive(seed: int, *names: object) -> int:
    """An independent 63-bit seed for the sub-task called `names`."""
    digest = hashlib.blake2b(repr((seed, *names)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def resolve(seed: int | None) -> int:
    """The user's seed, checked; without one, the next of the enclosing run, or fresh entropy."""
    if seed is not None:
        return count("seed", seed, least=0)
    stream = _ambient.get()
    return secrets.randbits(63) if stream is None else next(stream)


@contextmanager
def ambient(seed: int) -> Iterator[None]:
    """Make unseeded bayesmeta calls, such as those in a user's policy, follow `seed`."""
    token = _ambient.set(derive(seed, "ambient", n) for n in itertools.count())
    try:
        yield
    finally:
        _ambient.reset(token)


def generator(seed: int, device: torch.device | str = "cpu") -> torch.Generator:
    """A private torch stream. The seed is hashed because torch reads only its low 32 bits."""
    return torch.Generator(device).manual_seed(derive(seed))
