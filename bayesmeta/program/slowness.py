"""Finds the line of a user's code that `vmap` can't get past."""

import sys
import warnings
from types import CodeType, FrameType
from typing import Any

from torch.overrides import TorchFunctionMode

from ..core.errors import SlowModelWarning

_LIBRARIES = frozenset({"bayesmeta", "torch", "pyro", "numpy", "scipy"}) | sys.stdlib_module_names


def package_of(frame: FrameType) -> str:
    """The top-level package whose code a frame runs."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


class Witness(TorchFunctionMode):
    """Notes where the user's code stood at the last torch call that failed, or else at the last of all."""

    def __init__(self) -> None:
        super().__init__()
        self._root = sys._getframe(1)
        self._last: list[tuple[CodeType, int]] = []
        self._failed: list[tuple[CodeType, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame: FrameType | None = sys._getframe(1)
        lines = []
        while frame is not None and frame is not self._root:
            if package_of(frame) not in _LIBRARIES:
                lines.append((frame.f_code, frame.f_lineno))
            frame = frame.f_back
        self._last = lines or self._last
        try:
            return func(*args, **(kwargs or {}))
        except BaseException:
            self._failed = self._last
            raise

    def warn(self, told: set[CodeType]) -> None:
        """Name the line, unless the function that led to it is among those already `told` of."""
        lines = self._failed or self._last
        if not lines or (function := lines[-1][0]) in told:
            return
        told.add(function)
        file, line = lines[0][0].co_filename, lines[0][1]
        warnings.warn_explicit(
            f"`{function.co_name}` can't be vectorised because of {file}, line {line}, so it runs once for each "
            "world. That is hundreds of times slower, and gives wider error bars. Keep to torch operations there, "
            "such as torch.exp, torch.stack and torch.where in place of math, torch.tensor([a, b]) and if.",
            SlowModelWarning,
            file,
            line,
        )
