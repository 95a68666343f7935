"""Tells the user's own code, which is walked, from a library's, which is judged by its name."""

import functools
import inspect
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

# Libraries whose functions depend on their arguments alone, but for the two kinds of name that follow.
_PURE = """abc argparse bayesmeta bisect builtins cmath collections contextlib copy dataclasses decimal enum fractions
    functools heapq itertools logging math numbers numpy operator pandas pyro random re scipy statistics string thread
    threading time torch types typing warnings"""
_PURE_PACKAGES = frozenset(_PURE.split())
OUTSIDE = re.compile(r"open|eval|exec|globals|input|__import__|load|loadtxt|loadmat|genfromtxt|fromfile|read_.*|time.*")
DRAWING = re.compile(r"rand.*|rvs|default_rng|Random.*|Generator|normal|bernoulli|poisson|multinomial|dropout")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")} | {"<frozen"})


def is_pure(module: str) -> bool:
    """Whether a library's module is known not to read files or other state outside its arguments."""
    return module.partition(".")[0].lstrip("_") in _PURE_PACKAGES


def ownership(functions: Iterable[Any]) -> Callable[[Any], bool]:
    """A test of whether a function, class or module is the user's: not installed, or in a package of `functions`."""
    packages = {module_of(inspect.unwrap(function)).partition(".")[0] for function in functions}

    def is_own(thing: Any) -> bool:
        if not isinstance(thing, FunctionType | type | ModuleType):
            return False
        package = (module := module_of(thing)).partition(".")[0]
        if is_pure(module) and _installed(package):
            return module.startswith("bayesmeta.problems")
        return package in packages or not _installed(module)

    return is_own


@functools.cache
def _installed(module: str) -> bool:
    if module not in sys.modules or module == "__main__":
        return False
    file = getattr(sys.modules[module], "__file__", None)
    if file is None:
        return module.partition(".")[0] in sys.stdlib_module_names or (
            "." in module and _installed(module.split(".")[0])
        )
    return module.partition(".")[0] == "bayesmeta" or file.startswith(_INSTALLED) or "site-packages" in file


def module_of(thing: Any) -> str:
    """The name of the module that defines a thing. A wrapper's `__module__` is that of what it wraps."""
    if isinstance(thing, FunctionType):
        return thing.__globals__.get("__name__") or "__main__"
    if isinstance(thing, MethodType | functools.partial):
        return module_of(thing.__func__ if isinstance(thing, MethodType) else thing.func)
    return thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None) or "builtins"
