"""Walks from a model's functions to all the state that they can read."""

import builtins
import functools
import inspect
import os
import random
import re
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import pyro
import torch
from torch import distributions as td

from ...core import internals
from ...core.problem import LEARNED
from .libraries import DRAWING, OUTSIDE, is_pure, module_of, ownership
from .mentions import NO_ARGUMENT, WHOLE, Path, meaning, mentions
from .places import ATOMS, MISSING, Folder, Members, Numbers, Place, TensorNumbers, named_by

MAX_VISITS = 200_000
MAX_ARRAY_BYTES = 2**30
# A larger dict is one place, and not one for each key.
MAX_KEYED = 64

_MAKERS = (np.random.default_rng, np.random.RandomState, np.random.PCG64, random.Random, random.SystemRandom)
_UNWALKED = ("Belief", "Study", "Solution", "History", "Draws")
_PARAMETERS = ("param", "module", "get_param_store")
_CONSTRUCTION = ("__init__", "__post_init__", "__new__", "__repr__", "__annotations__", "_abc_impl")
_LAZY = (td.Distribution, td.constraints.Constraint, td.Transform)
_GENERATORS: dict[type, Callable[[Any], Any]] = {
    np.random.Generator: lambda generator: str(generator.bit_generator.state),
    np.random.RandomState: lambda generator: (lambda kind, key, *rest: (key.tobytes(), rest))(*generator.get_state()),
    random.Random: lambda generator: None if isinstance(generator, random.SystemRandom) else generator.getstate(),
    torch.Generator: lambda generator: generator.get_state().tolist(),
}


class Reach:
    """Everything that some functions can read, as it is now.

    Attributes:
        places: Where it is.
        content: The same by value, so that two walks are equal if a notebook cell was only run again.
        generators: The user's own random generators, each with a function that gives its state.
        opaque: Whether they may read something that can't be walked, such as a file.
        writes: Whether running them may change some place.
        draws: Whether they may draw outside Pyro.
        reseeds: Whether they may set a generator's state.
        unseeded: Whether they may draw from a generator that the operating system seeds, which leaves no trace.
    """

    def __init__(self, functions: Mapping[str, Any], numbers: bool = True, params: Container[str] = ()) -> None:
        self.places: dict[tuple[int, Hashable], Place] = {}
        self.content: list[Any] = []
        self.generators: dict[str, Callable[[], Any]] = {}
        self.opaque = self.writes = self.draws = self.reseeds = self.unseeded = False
        self._numbers, self._params = numbers, params
        self._seen: dict[Hashable, tuple[int, Any]] = {}
        self._texts: dict[str, None] = {}
        self._is_own = ownership(functions.values())
        self._queue: deque[tuple[Any, Path, str]] = deque()
        for name, function in functions.items():
            called = not isinstance(function, type) and self._is_own(inspect.getattr_static(function, "__call__", 0))
            self._add(function, name, (("attribute", "__call__"),) if called else WHOLE)
        with internals.modes_disabled():
            while self._queue and len(self._seen) < MAX_VISITS:
                try:
                    self._follow(*self._queue.popleft())
                except Exception:  # a proxy or the like, which won't be looked into
                    self.opaque = True
        self.opaque |= bool(self._queue)
        if self.opaque:
            named = [(place, self._place(place)) for place in named_by(self._texts)]
            self.content += [value for place, value in named if not isinstance(place, Folder)]

    def _add(self, value: Any, name: str, path: Path = WHOLE) -> None:
        if type(value) in ATOMS or value is MISSING:
            self.content.append(value)
            if type(value) is str:
                self._texts[value] = None
        elif (key := (id(value), repr(path))) in self._seen:
            self.content.append(("seen", self._seen[key][0]))
        else:
            self._seen[key] = len(self._seen), value
            self.content.append(type(value).__qualname__)
            self._queue.append((value, path, name))

    def _place(self, place: Place) -> Any:
        return self.places.setdefault(place.address, place).value

    def _entry(self, owner: Any, entries: Any, key: Hashable, name: str) -> Any:
        """`entries[key]`, or `MISSING`, now watched."""
        get = dict.get.__get__(entries) if isinstance(entries, dict) else entries.get
        return self._place(Place(owner, key, name, functools.partial(get, key, MISSING)))

    def _members(self, owner: Any, key: Hashable, name: str, read: Callable[[], list[Any]]) -> None:
        self._each(self._place(Members(owner, (Members, key), name, read)), name)

    def _entries(self, entries: dict[Any, Any], name: str, form: str = "{}[{!r}]") -> None:
        self._members(entries, "keys", name, functools.partial(list, dict.keys(entries)))
        if len(entries) > MAX_KEYED:
            return self._members(entries, "values", name, functools.partial(list, dict.values(entries)))
        for key in list(entries):
            if key not in LEARNED:
                self._add(self._entry(entries, entries, key, part := form.format(name, key)), part)
        return None

    def _follow(self, value: Any, path: Path, name: str) -> None:
        (kind, key), rest = path[0] if path else ("whole", ""), path[1:]
        if kind == "attribute" and self._attribute(value, key, rest, f"{name}.{key}"):
            return
        if kind == "item" and type(value) is dict and isinstance(key, str | int):
            self._add(self._entry(value, value, key, part := f"{name}[{key!r}]"), part, rest)
        elif kind == "argument" and key and value is pyro.param:
            self._parameters(re.split("[%{]", key)[0])
        elif path:
            self.unseeded |= path[0] == NO_ARGUMENT and any(value is maker for maker in _MAKERS)
            self._add(value, name)
        else:
            self._whole(value, name)

    def _attribute(self, owner: Any, key: str, rest: Path, name: str) -> bool:
        """Follow one attribute, if the rest of `owner` can then be left out."""
        if isinstance(owner, list | deque) and key in ("append", "extend"):  # a log that is never read
            return True
        if isinstance(owner, ModuleType | type) and not self._is_own(owner):
            self._named(key)
            self._add(self._of_library(owner, key, name), name, rest)
            return True
        if isinstance(owner, torch.nn.Module) and not isinstance(owner, pyro.nn.PyroModule):
            for entries in internals.module_entries(owner):
                if key in entries:
                    self._add(self._entry(entries, entries, key, name), name, rest)
                    return True
        kind = owner if isinstance(owner, type) else type(owner)
        if "__getattribute__" in vars(kind) and self._is_own(kind):
            return False
        own = self._attributes(owner, name) if kind is not owner else None
        value = self._entry(own, own, key, name) if isinstance(own, dict) else MISSING
        for base in kind.__mro__ if value is MISSING else ():
            if not self._is_own(base):
                if key in vars(base):
                    return False
            elif (value := self._entry(base, vars(base), key, name)) is not MISSING:
                return self._bound(value, owner, rest, name)
        self._add(value, name, rest)
        return value is not MISSING

    def _attributes(self, owner: Any, name: str) -> Any:
        """An object's `__dict__`, if it has one. Reloading a module may give the object another class."""
        for key in ("__class__", "__dict__") if self._is_own(type(owner)) else ():
            self._place(Place(owner, key, name, functools.partial(getattr, owner, key, None)))
        return getattr(owner, "__dict__", None)

    def _bound(self, member: Any, owner: Any, rest: Path, name: str) -> bool:
        """Follow a class's member as `owner` sees it."""
        if isinstance(member, MemberDescriptorType) and not isinstance(owner, type):
            read = functools.partial(getattr, owner, member.__name__, MISSING)
            self._add(self._place(Place(owner, member.__name__, name, read)), name, rest)
        elif isinstance(member, FunctionType | property) and not isinstance(owner, type):
            self._method(member.fget if isinstance(member, property) else member, owner, name)
        else:
            self._add(member, name, rest)
            return not hasattr(member, "__get__") or isinstance(member, staticmethod)
        return True

    def _method(self, function: Any, owner: Any, name: str) -> None:
        if (key := (id(function), id(owner))) in self._seen:
            return
        self._seen[key] = len(self._seen), (function, owner)
        self._add(function, name)
        code = function.__code__ if isinstance(function, FunctionType) and self._is_own(function) else None
        paths = mentions(code).locals.get(code.co_varnames[0], ()) if code and code.co_argcount else [WHOLE]
        for path in paths:
            self._add(owner, name.rpartition(".")[0] or name, path)

    def _function(self, function: FunctionType, name: str) -> None:
        for key in ("__code__", "__defaults__", "__kwdefaults__"):
            self._place(Place(function, key, name, functools.partial(getattr, function, key)))
        code, space = function.__code__, function.__globals__
        found = mentions(code)
        self.content.append(meaning(code))
        self.writes |= found.writes
        self.reseeds |= any("seed" in word or "state" in word for word in found.names)
        self.draws |= "rvs" in found.names
        self._texts |= found.texts
        values = dict(
            zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        )
        for variable in function.__kwdefaults__ or ():
            values[variable] = self._entry(function.__kwdefaults__, function.__kwdefaults__, variable, variable)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            values[variable] = self._place(Place(cell, "cell", variable, functools.partial(_contents, cell)))
        for variable, value in values.items():
            for path in found.locals.get(variable, ()):
                self._add(value, variable, path)
        for variable, paths in found.globals.items():
            if (value := self._entry(space, space, variable, variable)) is MISSING:
                self._named(variable)
                value = self._of_library(builtins, variable, variable)
            for path in paths:
                self._add(value, variable, path)
        for level, source in found.imports:
            with suppress(ImportError):
                source = resolve_name("." * level + source, space.get("__package__"))
            self.writes |= source not in sys.modules
            for module in dict.fromkeys((source, source.partition(".")[0])):
                imported = self._entry(sys.modules, sys.modules, module, module)
                for word in found.names:
                    if word in getattr(imported, "__dict__", ()):
                        self._add(imported, module, (("attribute", word),))

    def _of_library(self, owner: Any, key: str, name: str) -> Any:
        """A library's attribute. Its functions are taken to stay, and its settings are watched."""
        value = getattr(owner, key, MISSING)
        if self._is_own(value) or not (callable(value) or isinstance(value, ModuleType)):
            self._entry(owner, vars(owner), key, name)
        return value

    def _named(self, name: str) -> None:
        """Note what a library's function of this name may do."""
        self.opaque |= bool(OUTSIDE.fullmatch(name))
        self.draws |= bool(DRAWING.fullmatch(name))

    def _parameters(self, prefix: str = "", *, whole: bool = False) -> None:
        """Watch those whose names start with `prefix`; without one, those that have been read, or the `whole` store."""
        store = pyro.get_param_store()
        values = lambda: internals.param_values(store)
        wanted = self._params.__contains__ if not (prefix or whole) else lambda key: key.startswith(prefix)
        names = lambda: list(filter(wanted, list(values())))
        self.writes = True  # the first use makes it
        for key in self._place(Members(store, (Members, "names", prefix, whole), "pyro.param", names)):
            name, read = f"pyro.param({key!r})", functools.partial(lambda key: values().get(key), key)
            self._add(self._place(Place(store, key, name, read)), name)

    def _whole(self, value: Any, name: str) -> None:
        if isinstance(value, torch.Tensor | np.ndarray):
            self._array(value, name)
        elif isinstance(value, FunctionType | type | ModuleType):
            self._definition(value, name)
        elif isinstance(value, MethodType):
            self._method(value.__func__, value.__self__, name)
        elif isinstance(value, BuiltinFunctionType | MethodWrapperType):
            if isinstance(value.__self__, ModuleType | None):
                self._library(value)
            else:
                self._add(value.__name__, name)
                self._add(value.__self__, name)
                self.writes = True
        elif state := next((read for kind, read in _GENERATORS.items() if isinstance(value, kind)), None):
            self.draws |= not name.endswith("_random_state")  # which each of SciPy's distributions has
            self.unseeded |= isinstance(value, random.SystemRandom)
            if not any(value is shared for shared in (np.random.mtrand._rand, random._inst, torch.default_generator)):
                self.generators[f"{name} ({id(value):#x})"] = functools.partial(state, value)
        elif value is pyro.get_param_store():
            self._parameters(whole=True)
        elif isinstance(value, np.generic | PurePath):
            self.opaque |= isinstance(value, PurePath)
            self._add(os.fspath(value) if isinstance(value, PurePath) else value.tobytes(), name)
        else:
            self._instance(value, name)

    def _array(self, array: Any, name: str) -> None:
        if isinstance(array, np.ndarray) and array.dtype.hasobject:
            self._members(array, "items", name, lambda: array.ravel().tolist())
        elif isinstance(array, np.ma.MaskedArray):
            self._add(array.data, name)
            self._add(self._place(Place(array, "mask", name, functools.partial(np.ma.getmask, array))), name)
        elif isinstance(array, torch.Tensor) and not _is_dense(array) or array.nbytes > MAX_ARRAY_BYTES:
            self.opaque = True
            if isinstance(array, torch.Tensor):
                self._place(Place(array, "version", name, functools.partial(internals.version, array)))
        elif isinstance(array, torch.Tensor) and internals.view_base(array) is not None and 0 in array.stride():
            self.content.append((array.shape, array.stride(), array.storage_offset()))
            self._add(internals.view_base(array), name)  # an expanded view's source is smaller, and read in place
        elif self._numbers:
            self.content.append(self._place((Numbers if isinstance(array, np.ndarray) else TensorNumbers)(array, name)))

    def _definition(self, thing: Any, name: str) -> None:
        if not self._is_own(thing):
            self._library(thing)
            if isinstance(thing, FunctionType) and "<locals>" in thing.__code__.co_qualname:  # a decorator's wrapper
                for cell in thing.__closure__ or ():
                    self._add(_contents(cell), name)
        elif isinstance(thing, FunctionType):
            self._function(thing, name)
        else:
            self._namespace(thing, name)
            for base in getattr(thing, "__bases__", ()):
                self._add(base, name)

    def _namespace(self, owner: Any, name: str, but: Container[str] = ()) -> None:
        """The members of a class or module, without those that Python itself keeps there."""
        for key, member in list(vars(owner).items()):
            if key not in but and (not key.startswith("__") or isinstance(member, FunctionType)):
                self._add(self._entry(owner, vars(owner), key, f"{name}.{key}"), f"{name}.{key}")

    def _library(self, thing: Any) -> None:
        module = module_of(thing)
        self.content.append((module, getattr(thing, "__qualname__", "")))
        self.opaque |= not is_pure(module)
        self._named(getattr(thing, "__name__", ""))
        if module.startswith("pyro") and thing.__name__ in _PARAMETERS:
            self._parameters(whole=thing is pyro.get_param_store)

    def _instance(self, value: Any, name: str) -> None:
        kind = type(value)
        module, own = module_of(kind), [base for base in kind.__mro__ if self._is_own(base)]
        if module.startswith(("logging", "_thread", "threading")) and kind.__name__ != "_local":
            return
        if module.startswith("bayesmeta") and not own and kind.__name__ in _UNWALKED:
            self.content.append(id(value))
            return
        if module.startswith("pandas") and hasattr(value, "to_numpy"):
            self._table(value, name)
            return
        if isinstance(value, torch.jit.ScriptModule):
            self._each([*value.parameters(), *value.buffers()], name)
        if isinstance(value, pyro.nn.PyroModule):
            self._parameters()
        if hasattr(kind, "cache_info"):
            self._place(Place(value, "cache", name, lambda: value.cache_info().currsize))
        known = True
        if isinstance(value, dict):
            self._entries(value, name)
            self.writes |= isinstance(value, defaultdict)
            self._add(value.default_factory if isinstance(value, defaultdict) else None, name)
        elif isinstance(value, MappingProxyType):
            self._members(value, "items", name, lambda: [*value, *value.values()])
        elif isinstance(value, list | set | deque | bytearray):
            self._members(value, "items", name, functools.partial(list, value))
        elif isinstance(value, tuple | frozenset):
            self._each(value, name)
        elif parts := [part for part in ("func", "args", "keywords", "fget", "__func__") if part in _slots(kind)]:
            self._each([getattr(value, part) for part in parts], name)
        else:
            known = isinstance(value, np.ufunc | np.dtype | slice | re.Pattern | MemberDescriptorType) or kind is object
            self.content.append(repr(value) if known else None if hasattr(value, "__dict__") else id(value))
        entries = self._attributes(value, name)
        if isinstance(value, _LAZY) and not isinstance(value, torch.nn.Module):
            # Those added later are derived from these.
            for key in [key for key in entries or () if key not in internals.TRANSFORM_CACHES]:
                self._add(self._entry(entries, entries, key, name), f"{name}.{key}")
        elif isinstance(entries, dict) and (entries or not known):
            self._entries(entries, name, "{}.{}")
            self.writes |= len(own) + 1 < len(kind.__mro__)  # a library's object may keep notes of its own
        slots = [slot for base in kind.__mro__ if "__slots__" in vars(base) for slot in vars(base).values()]
        for slot in slots:
            if isinstance(slot, MemberDescriptorType):
                self._bound(slot, value, WHOLE, name)
        for base in own:
            self._place(Place(base, "size", name, functools.partial(len, vars(base))))
            self._namespace(base, name, _CONSTRUCTION)
        for base in kind.__mro__[:-1]:
            if base not in own:
                self._library(base)
        self.opaque |= type(kind).__name__ == "pybind11_type"  # its state is in C++
        if not own and kind.__name__ != "_tuplegetter":
            self.opaque |= not (known or slots or entries is not None)

    def _each(self, items: Iterable[Any], name: str) -> None:
        self.content.append(len(items := list(items)))
        for item in items:
            self._add(item, name)

    def _table(self, table: Any, name: str) -> None:
        """A pandas object, by the arrays behind it, which are replaced or written to when it changes."""
        self.writes = True
        if not hasattr(table, "_mgr"):  # an index, which is immutable, or a column of one of pandas' own types
            return self._members(table, "items", name, lambda: [repr(table.to_numpy().tolist())])
        self._place(Members(table, "axes", name, lambda: list(table._mgr.axes)))
        self.content.append([repr(axis.tolist()) for axis in table.axes] if self._numbers else None)
        return self._members(table, "arrays", name, lambda: [block.values for block in table._mgr.blocks])


def _slots(kind: type) -> Mapping[str, Any]:
    return vars(kind) if kind in (functools.partial, property, staticmethod, classmethod) else {}


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _is_dense(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and not tensor.is_meta and internals.has_storage(tensor)
