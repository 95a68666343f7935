"""Which draws a kernel's outcome is made of, read off the torch calls of one run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..core.internals import modes_disabled, tree_map, view_base
from .distributions import shape_of
from .observers import CASTS, Call, Observer, leaves, names
from .promotion import ESCAPES, varies, writes_in_place
from .sites import Supply
from .supports import bounds, example, is_discrete, is_finite

COMPUTED = -1  # in place of an element's number: this value is not simply a copy of a draw

_Tensor: Any = torch.Tensor
_MOVES = names(
    """stack cat concat hstack reshape view flatten squeeze unsqueeze expand t transpose permute flip unbind select
    getitem atleast_1d"""
)
_CASTS = CASTS | names("bool tensor")
_SHAPE_ONLY = names("zeros_like ones_like empty_like full_like new_zeros new_ones")
_TO_NUMBER = frozenset({_Tensor.item, _Tensor.__float__, _Tensor.__int__})


@dataclass(frozen=True)
class Origin:
    """The sites that a value depends on and, for each element, which drawn element it is a copy of."""

    value: Any  # held so that its id is not reused
    sites: frozenset[str]
    elements: torch.Tensor | None = None


class Lineage(Observer):
    """Follows draws through a run.

    Attributes:
        laws: Each site's distribution.
        offsets: The number of each site's first element; elements are numbered through all sites.
        escaped: Sites that Python looked at, as in `if` or `float()`, which may steer everything after.
        bounded_by: For each finite site, the sites that its bounds depend on.
    """

    def __init__(self, fixed: dict[str, torch.Tensor], position: float) -> None:
        super().__init__()
        self.laws: dict[str, Any] = {}
        self.offsets: dict[str, int] = {}
        self.escaped: set[str] = set()
        self.bounded_by: dict[str, frozenset[str]] = {}
        self._fixed, self._position, self._count = fixed, position, 0
        self._origins: dict[int, Origin] = {}
        self._paused = False

    def trace(self, kernel: Callable[[Supply], list[torch.Tensor]]) -> list[Origin]:
        """Run `kernel` with stand-in draws, and return the origin of each tensor in its outcome."""
        with self:
            parts = kernel(self._supply)
        return [Origin(part, self._sites(part), self._elements(part).flatten()) for part in parts]

    def _supply(self, name: str, law: Any) -> torch.Tensor:
        self.laws[name] = law
        if name in self._fixed:
            return self._fixed[name].clone()
        self.bounded_by[name] = self._sites(bounds(law)) if is_finite(law) else frozenset()
        self._paused = True
        value, size = example(law, self._position), shape_of(law).numel()
        self.offsets[name], self._count = self._count, self._count + size
        elements = torch.arange(self.offsets[name], self._count).reshape(value.shape)
        self._origins[id(value)] = Origin(value, frozenset({name}), elements)
        self._paused = False
        return value

    def follows(self, value: Any) -> bool:
        return not self._paused and bool(self._sites(value))

    def _sites(self, values: Any) -> frozenset[str]:
        found = list(leaves(values))
        with modes_disabled():
            found += [view_base(leaf) for leaf in found if isinstance(leaf, torch.Tensor)]
        return frozenset().union(*(self._origins[id(v)].sites for v in found if id(v) in self._origins))

    def _elements(self, value: Any) -> torch.Tensor:
        origin = self._origins.get(id(value))
        if origin is not None and origin.elements is not None:
            return origin.elements
        return torch.full(getattr(value, "shape", ()), COMPUTED)

    def _lossless(self, result: Any, sites: frozenset[str]) -> bool:
        """Whether a cast kept the values of the draws."""
        if isinstance(result, float) or (isinstance(result, torch.Tensor) and result.is_floating_point()):
            return True
        laws = [self.laws[site] for site in sites]
        if getattr(result, "dtype", None) is torch.bool:
            return all(is_discrete(law) and isinstance(bounds(law)[1], int) and bounds(law)[1] == 1 for law in laws)
        return all(map(is_discrete, laws))

    def _moved(self, call: Call, sites: frozenset[str]) -> Any:
        """The element numbers of the result, if the call only copied or rearranged its first argument."""
        args, rest = call.args, list(leaves((call.args[1:], *call.kwargs.values())))
        if not args or self._sites(rest) or any(map(varies, rest)):
            return None
        if call.name in _MOVES:
            return call.func(tree_map(self._elements, args[0]), *args[1:], **call.kwargs)
        if call.name in _CASTS and self._lossless(call.result, sites):
            return torch.cat([self._elements(leaf).flatten() for leaf in leaves(args[0])]).reshape(call.result.shape)
        return None

    def _written(self, func: Any, args: Any, sites: frozenset[str]) -> None:
        target, elements = args[0], None
        base = target if view_base(target) is None else view_base(target)
        if func is _Tensor.__setitem__ and base is target and not self._sites(args[1]):
            movable = not any(map(varies, leaves(args[1]))) and self._lossless(target, sites)
            if movable and isinstance(args[2], torch.Tensor | float | int):
                elements = self._elements(target).clone()
                elements[args[1]] = self._elements(args[2])
        for key, origin in self._origins.items():
            if origin.value is base or (isinstance(origin.value, torch.Tensor) and view_base(origin.value) is base):
                self._origins[key] = Origin(origin.value, origin.sites | sites)
        self._origins[id(base)] = Origin(base, sites, elements)

    def saw(self, call: Call) -> None:
        if call.name in _SHAPE_ONLY:
            return
        sites, result = self._sites(call.inputs), call.result
        if call.func in ESCAPES:
            self.escaped |= sites
            # Small ints are shared objects, so only a fresh number can be known again by its id.
            fresh = isinstance(result, float) or (type(result) is int and not -5 <= result <= 256)
            if call.func in _TO_NUMBER and fresh and self._lossless(result, sites):
                self._origins[id(result)] = Origin(result, sites, self._elements(call.args[0]).reshape(()))
        elif writes_in_place(call.func):
            self._written(call.func, call.args, sites)
        elif outputs := call.outputs:
            moved = self._moved(call, sites)
            copies = [None] * len(outputs) if moved is None else leaves(moved)
            for output, elements in zip(outputs, copies, strict=True):
                if not any(output is given for given in leaves(call.args)):
                    self._origins[id(output)] = Origin(output, sites, elements)

    def columns(self, outcome: list[Origin]) -> dict[str, torch.Tensor]:
        """For each site that is returned whole, where in the flat outcome its elements stand."""
        numbers = [number for part in outcome for number in part.elements.tolist()]  # type: ignore[union-attr]
        places = {number: column for column, number in enumerate(numbers)}
        returned = {}
        for name, offset in self.offsets.items():
            shape = shape_of(self.laws[name])
            found = [places.get(number) for number in range(offset, offset + math.prod(shape))]
            if None not in found:
                returned[name] = torch.tensor(found, dtype=torch.long).reshape(shape)
        return returned
