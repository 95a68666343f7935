"""The places that a model can read, each with what it held when it was recorded."""

import ctypes
import functools
import operator
import os
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...), torch.dtype, torch.device})
MISSING = object()
# A larger array is remembered by a checksum, which is slower to compare than a copy.
MAX_COPIED_BYTES = 2**26
MAX_NAMES, MAX_FOLDERS = 4_096, 16


class Place:
    """Holds one object, which `read` gets. `owner` and `key` say where it is, and `name` says so to the user."""

    def __init__(self, owner: Any, key: Hashable, name: str, read: Callable[[], Any]) -> None:
        self.owner, self.key, self.name, self.read = owner, key, name, read
        self.value = read()

    @property
    def address(self) -> tuple[int, Hashable]:
        return id(self.owner), self.key

    def holds(self) -> bool:
        """Whether it holds what it did."""
        now = self.read()
        return now is self.value or (type(now) in ATOMS and type(now) is type(self.value) and now == self.value)


class Folder(Place):
    """Holds the times of a folder's files, any or none of which the model may read."""


class Members(Place):
    """Holds a list of objects."""

    def __init__(self, owner: Any, key: Hashable, name: str, read: Callable[[], list[Any]]) -> None:
        super().__init__(owner, key, name, read)
        self.atomic = ATOMS.issuperset(map(type, self.value))

    def holds(self) -> bool:
        now = self.read()
        if not self.atomic:
            return len(now) == len(self.value) and all(map(operator.is_, now, self.value))
        try:
            return now == self.value
        except (RuntimeError, ValueError):  # an array has taken a number's place
            return False


class Numbers(Place):
    """Holds the bytes of an array."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.key, self.name = owner, "numbers", name
        form, memory = self._memory()
        self._copied = len(memory) <= MAX_COPIED_BYTES
        self.value = form, bytearray(memory) if self._copied else zlib.crc32(memory)

    def _memory(self) -> tuple[Any, Any]:
        array = self.owner
        return (array.shape, array.dtype), np.ascontiguousarray(array).reshape(-1).view(np.uint8).data

    def holds(self) -> bool:
        form, memory = self._memory()
        return self.value == (form, memory if self._copied else zlib.crc32(memory))


class TensorNumbers(Numbers):
    """Holds the bytes of a tensor. They are read in place, since `numpy()` would stop the user from resizing it."""

    _viewed: tuple[Any, Any] = None, None

    def _memory(self) -> tuple[Any, Any]:
        tensor = self.owner
        if not (tensor.is_cpu and tensor.is_contiguous()):
            gathered = tensor.detach().cpu().contiguous()
            return (tensor.shape, tensor.dtype), ctypes.string_at(gathered.data_ptr(), gathered.nbytes)
        known, view = self._viewed
        if (span := (tensor.data_ptr(), tensor.nbytes)) != known:
            self._viewed = span, (view := (ctypes.c_char * span[1]).from_address(span[0]))
        return (tensor.shape, tensor.dtype), view


def named_by(strings: Iterable[str]) -> Iterator[Place]:
    """The environment variables and files that some strings could name."""
    texts = [text for text in strings if 0 < len(text) < 1_000 and "\0" not in text][:MAX_NAMES]
    for text in texts:
        if text in os.environ or (text.isupper() and text.isidentifier()):
            yield Place(os.environ, text, text, functools.partial(os.getenv, text))
    candidates = dict.fromkeys(part for text in texts for part in (text, os.path.dirname(text)))
    folders = [part for part in candidates if part.strip("./") and os.path.isdir(part)][:MAX_FOLDERS]
    yield from (Folder(os, folder, folder, functools.partial(_listing, folder)) for folder in folders)
    for path in dict.fromkeys(os.path.join(folder, text) for folder in ("", *folders) for text in texts):
        if os.path.isfile(path):
            yield Place(os, path, path, functools.partial(_stamp, path))


def _listing(folder: str) -> int | None:
    with suppress(OSError), os.scandir(folder) as entries:
        return hash(frozenset((e.name, e.stat().st_size, e.stat().st_mtime_ns) for e in islice(entries, MAX_NAMES)))
    return None


def _stamp(path: str) -> str | None:
    with suppress(OSError):
        status = os.stat(path)
        if status.st_size > 2**20:
            return f"{status.st_size} {status.st_mtime_ns}"
        with open(path, "rb") as file:  # two quick writes can get the same time
            return str(hash(file.read()))
    return None
