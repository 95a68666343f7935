"""Carries `pyro.param` values to another process, where they are seen without entering its param store."""

import io
import threading
import weakref
from collections import ChainMap
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import cloudpickle
import pyro
import torch
from pyro.params.param_store import ParamStoreDict

from . import internals
from .handlers import divert, own_state


class _Readers(threading.local):
    def __init__(self) -> None:
        self.open: list[set[str]] = []  # each gets the name of every parameter that this thread reads


def _read(store: ParamStoreDict, name: str) -> torch.Tensor:
    for names in readers.open:
        names.add(name)
    return ParamStoreDict.__getitem__(store, name)


readers = _Readers()
divert(pyro.get_param_store(), __getitem__=_read)


class _Dropped(weakref.ref[torch.Tensor]):
    """Stands for the weak reference that Pyro hangs on a parameter at each use, which can't be pickled."""

    def __reduce__(self) -> Any:
        return type(None), ()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        dropped = isinstance(value, weakref.ref) and isinstance(value(), torch.Tensor)
        return (type(None), ()) if dropped else super().reducer_override(value)


def pickled(value: Any) -> bytes:
    """`value` by cloudpickle, which carries closures and notebook functions, and here the parameters they hold."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class Params:
    """A param store of its own, which starts with the parameters that this thread sees now."""

    def __init__(self) -> None:
        found = internals.stored_params(pyro.get_param_store())
        for value, _ in found.values():
            if hasattr(value, "unconstrained"):  # a module that is pickled along may hold this very tensor
                vars(value)["unconstrained"] = _Dropped(value)
        self.__setstate__((found,))

    def __getstate__(self) -> tuple[dict[str, tuple[torch.Tensor, Any]]]:
        found = internals.stored_params(self._store).items()
        return ({name: (value.detach().requires_grad_(value.requires_grad), rule) for name, (value, rule) in found},)

    def __setstate__(self, state: tuple[dict[str, tuple[torch.Tensor, Any]]]) -> None:
        self._store = ParamStoreDict()
        values, constraints = ({name: pair[part] for name, pair in state[0].items()} for part in range(2))
        self._store.set_state({"params": values, "constraints": constraints})
        self._tables = internals.tables_of(self._store)

    def alone(self) -> AbstractContextManager[None]:
        """In this thread, the param store holds just these, and takes new ones in among them."""
        return own_state(pyro.get_param_store(), self._tables)

    def first(self) -> AbstractContextManager[None]:
        """As `alone`, but other names are looked up in the store that was there."""
        store = pyro.get_param_store()
        tables = {name: ChainMap(self._tables[name], rest) for name, rest in internals.tables_of(store).items()}
        return own_state(store, tables)


class WithParams:
    """A user's function that was pickled, and the parameters that it saw then."""

    def __init__(self, function: Callable[..., Any], params: Params) -> None:
        self.__wrapped__, self.params = function, params

    @staticmethod
    def of(function: Callable[..., Any], params: Params) -> "WithParams":
        """`function` with `params`, unless it has brought its own."""
        return function if isinstance(function, WithParams) else WithParams(function, params)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.params.first():
            return self.__wrapped__(*args, **kwargs)
