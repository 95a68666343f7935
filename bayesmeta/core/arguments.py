"""Checks on users' arguments, with messages that name the cause."""

import math
import numbers
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from .errors import ArgumentError, LimitError

_brief = reprlib.Repr()
_brief.maxlist = _brief.maxtuple = 12
_brief.maxstring = _brief.maxother = 80


def brief(value: Any) -> str:
    """A repr short enough for an error message."""
    return _brief.repr(value)


def real(name: str, value: Any) -> float:
    """`value` as a float; text, booleans and NaN are refused."""
    try:
        number = math.nan if isinstance(value, str | bytes | bool) else float(value)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if math.isnan(number):
        raise ArgumentError(f"{name} must be a number, not {brief(value)}.")
    return number


def positive(name: str, value: Any) -> float:
    """`value` as a finite float above zero."""
    number = real(name, value)
    if not 0 < number < math.inf:
        raise ArgumentError(f"{name} must be a finite number above 0, not {brief(value)}.")
    return number


def count(name: str, value: Any, *, least: int = 1, most: float = math.inf) -> int:
    """`value` as a whole number from `least` to the limit `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number of at least {least}, not {brief(value)}.")
    if int(value) > most:
        raise LimitError(f"{name}={int(value):,} is past the limit of {int(most):,}.")
    return int(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """`value`, which must be among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, not {brief(value)}.")
    return value


def instance(name: str, value: Any, kind: type) -> None:
    """Refuse a `value` that is not a `kind`."""
    if not isinstance(value, kind):
        raise ArgumentError(f"{name} must be a bayesmeta {kind.__name__}, not {brief(value)}.")


def inference_options(options: Any) -> dict[str, Any]:
    """The options of `infer` that an `inference=` argument sets."""
    known = ("method", "particles", "seed", "device")
    if not isinstance(options, Mapping | None) or set(options or ()) - set(known):
        raise ArgumentError(f"inference must be a dict with keys among {known}, not {brief(options)}.")
    return {name: value for name, value in (options or {}).items() if value is not None}
