"""What a function's bytecode says it may read. Whatever isn't understood counts as a use of the whole variable."""

import dis
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any, Literal

# `config.noise["lab"]` takes an attribute and then an item. `pyro.param("w")` ends with a first argument.
Step = tuple[Literal["attribute", "item", "argument"], Any]
Path = tuple[Step, ...]
WHOLE: Path = ()
NO_ARGUMENT: Step = ("argument", None)

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOCAL_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_FILLERS = ("EXTENDED_ARG", "PUSH_NULL", "NOP")
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "DELETE_")
_MUTATORS = """append appendleft extend insert add update setdefault pop popleft popitem remove discard clear sort
    reverse fill put at copyto setattr next move_to_end __setitem__ __setattr__ setitem iadd heappush insort rotate"""


@dataclass
class Mentions:
    """The paths that code, and the code nested in it, follows from each variable.

    Attributes:
        names: Every attribute, global and module that it names.
        texts: Its string constants.
        writes: Whether it may change something that outlives the call.
    """

    globals: dict[str, dict[Path, None]] = field(default_factory=lambda: defaultdict(dict))
    locals: dict[str, dict[Path, None]] = field(default_factory=lambda: defaultdict(dict))
    imports: list[tuple[int, str]] = field(default_factory=list)
    names: dict[str, None] = field(default_factory=dict)
    texts: dict[str, None] = field(default_factory=dict)
    writes: bool = False


@lru_cache(4_096)
def mentions(code: CodeType) -> Mentions:
    """What `code` may read and write."""
    found = Mentions()
    _scan(code, found, code.co_freevars)
    found.writes |= any(name in _MUTATORS.split() or name.endswith("_") and name[0] != "_" for name in found.names)
    if "super" in found.names and code.co_argcount:
        found.locals[code.co_varnames[0]][WHOLE] = None
    return found


def _scan(code: CodeType, found: Mentions, outer: tuple[str, ...]) -> None:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _FILLERS]
    found.names |= dict.fromkeys(code.co_names)
    for place, step in enumerate(steps):
        name, value = step.opname, step.argval
        if name in _GLOBAL_LOADS:
            found.globals[value][_path(steps, place + 1)] = None
        elif name in _LOCAL_LOADS or "LOAD_FAST" in name:
            *earlier, last = value if isinstance(value, tuple) else (value,)
            for variable in earlier:
                found.locals[variable][WHOLE] = None
            found.locals[last][_path(steps, place + 1)] = None
        elif name == "IMPORT_NAME":
            level = steps[place - 2].argval
            found.imports.append((level if isinstance(level, int) else 0, value))
        found.writes |= name.startswith(_STORES) or (name == "STORE_DEREF" and value in outer)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _scan(constant, found, outer)
        elif isinstance(constant, tuple):
            found.writes |= "out" in constant  # the names of keyword arguments
        elif isinstance(constant, str):
            found.texts[constant] = None


def _path(steps: list[dis.Instruction], place: int) -> Path:
    """The attributes and constant items taken, from `place` on, of the value just loaded."""
    path: list[Step] = []
    while place + 1 < len(steps):
        step, following = steps[place : place + 2]
        constant = step.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(("attribute", step.argval))
        elif constant and (following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"):
            path.append(("item", step.argval))
            place += 1
        elif step.opname in ("PRECALL", "CALL") and step.arg == 0:
            return (*path, NO_ARGUMENT)
        else:
            return (*path, ("argument", step.argval)) if constant and isinstance(step.argval, str) else tuple(path)
        place += 1
    return tuple(path)


def meaning(code: CodeType) -> Any:
    """What code does, wherever it was written."""
    constants = [meaning(item) if isinstance(item, CodeType) else repr(item) for item in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, constants
