"""How near a run of the user's code came to tipping each of its comparisons the other way."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .promotion import varies

MAX_MARGINS = 256
_AGAINST_OTHERS = frozenset(
    """gt ge lt le greater greater_equal less less_equal maximum minimum max min fmax fmin clamp clamp_min clamp_max
    clip threshold""".split()  # noqa: SIM905
)
_AGAINST_ZERO = frozenset({"relu", "sign", "heaviside", "sigmoid", "expit", "softplus", "tanh", "erf", "erfc", "ndtr"})


class Margins(TorchFunctionMode):
    """Inside `vmap`, records the difference of the two sides of each comparison, kink or soft step."""

    def __init__(self) -> None:
        super().__init__()
        self._found: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "").strip("_").removeprefix("special_")
        if (name in _AGAINST_ZERO or name in _AGAINST_OTHERS) and args and isinstance(result, torch.Tensor):
            others = [0.0] if name in _AGAINST_ZERO else [*args[1:], *(kwargs or {}).values()]
            margins = [args[0].double() - other for other in others if isinstance(other, torch.Tensor | float | int)]
            self._found += [margin.flatten() for margin in margins if varies(margin)]
        return result

    def found(self) -> torch.Tensor:
        """The first `MAX_MARGINS`, padded with zeros so that every path through the code gives one shape."""
        return torch.cat([*self._found, torch.zeros(MAX_MARGINS)])[:MAX_MARGINS]
