"""Makes users' torch code run in float64 on one device, whatever their constants were made as."""

import builtins
import math
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch

from ..core import internals
from ..core.errors import ModelError
from ..core.streams import RANDOM, Drawing

# An eigenvalue of a correlation matrix this far below zero, relative to the largest, is float32 rounding.
INDEFINITE = 1e-5
JITTERS = (1e-11, 1e-9, 1e-7, 1e-5)
# A constant with more entries is compared with its copy once in a public call, and not at every use.
ALWAYS_COMPARED = 1024

_NARROW = frozenset({torch.float32, torch.float16, torch.bfloat16})
_Tensor: Any = torch.Tensor
_METADATA = frozenset(
    {
        _Tensor.shape.__get__,
        _Tensor.ndim.__get__,
        _Tensor.requires_grad.__get__,
        _Tensor.size,
        _Tensor.dim,
        _Tensor.numel,
    }
)
_NARROWING = frozenset({_Tensor.float, _Tensor.half, _Tensor.bfloat16})
_EXPORTS = frozenset({_Tensor.numpy, _Tensor.__array__})
_CHOLESKY = frozenset({torch.linalg.cholesky, torch.cholesky, _Tensor.cholesky})
_WIDER = {**dict.fromkeys(_NARROW, torch.float64), torch.complex64: torch.complex128}
_CHOSEN = ("float16", "float32", "complex64")  # of a tensor or an array
# These make floats of the default dtype whatever they are given, and the next if they are given a Python float.
_FLOATS = frozenset({torch.empty, torch.zeros, torch.ones, torch.eye, torch.rand, torch.randn})
_FILLED = frozenset({torch.tensor, torch.as_tensor, torch.full})
_WHERE = frozenset({torch.where, _Tensor.where})
_AUGMENTED = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"})

ESCAPES = frozenset(
    {_Tensor.__bool__, _Tensor.__int__, _Tensor.__index__, _Tensor.__float__, _Tensor.item, _Tensor.tolist}
    | {_Tensor.__contains__, _Tensor.equal, torch.equal, _Tensor.allclose, torch.allclose}
    | _EXPORTS
)
_SPECIAL = _NARROWING | _CHOLESKY | _WHERE | ESCAPES | RANDOM | internals.CONSTRUCTORS
_SPECIAL |= {torch.special.log_ndtr, _Tensor.clamp_}  # which `vmap` would run one world at a time

# Calls a torch function without the warning that `vmap` lacks a rule for it. Warning filters belong to the process,
# but Python drops any warning that is raised from a frame whose module has no name.
_NAMELESS = {"__name__": None, "__builtins__": builtins}
_quietly = FunctionType((lambda func, args, options: func(*args, **options)).__code__, _NAMELESS)

_derived: dict[tuple[int, Hashable], "_Derived"] = {}
_compared: set[tuple[int, Hashable]] = set()


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The values of all worlds behind a tensor inside `vmap`, in no particular layout."""
    while internals.is_wrapped(tensor):
        tensor = internals.unwrap(tensor)
    return tensor


def across_worlds(tensor: torch.Tensor, reduce: Callable[..., torch.Tensor]) -> torch.Tensor:
    """A tensor inside `vmap`, reduced over all worlds to a plain one of the same shape."""
    while internals.is_batched(tensor):
        tensor = reduce(internals.unwrap(tensor), internals.batch_dim(tensor))
    return tensor


def varies(value: Any) -> bool:
    """Whether, inside `vmap`, `value` may differ between worlds."""
    return isinstance(value, torch.Tensor) and internals.is_batched(value)


def writes_in_place(func: Any) -> bool:
    """Whether the torch function `func` changes its first argument."""
    name = getattr(func, "__name__", "")
    return name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))


@dataclass
class _Derived:
    """A tensor made from a user's constant, with a copy of what the constant then held."""

    result: torch.Tensor
    original: torch.Tensor
    versions: tuple[int, int]
    alive: Any


def distrust_constants() -> None:
    """Have each large constant read again at its next use. Writes through NumPy or `.data` leave no other trace."""
    _compared.clear()


def _remembered(source: torch.Tensor, what: Hashable, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
    """`compute()`, kept for as long as the constant `source` lives and neither tensor is written to."""
    if internals.is_wrapped(source) or source.is_inference():
        return compute()
    key = (id(source), what)
    entry = _derived.get(key)
    if (
        entry is not None
        and entry.versions == (internals.version(source), internals.version(entry.result))
        and ((key in _compared and source.numel() > ALWAYS_COMPARED) or torch.equal(source, entry.original))
    ):
        _compared.add(key)
        return entry.result
    result = compute()
    if not result.is_inference() and not result.requires_grad:
        alive = weakref.ref(source, lambda _, forget=_derived.pop: forget(key, None))  # type: ignore[misc]
        versions = internals.version(source), internals.version(result)
        _derived[key] = _Derived(result, source.detach().clone(), versions, alive)
        _compared.add(key)
    return result


def widened(narrow: torch.Tensor) -> torch.Tensor:
    """`narrow` in float64, where a float32 0.1 becomes 0.1, so that `table[k] == 0.1` stays true."""
    wide = narrow.double()
    if narrow.dtype != torch.float32:
        return wide
    scale = 10 ** (5 - wide.abs().log10().floor()).clamp(0, 22)
    typed = (wide * scale).round() / scale
    return torch.where(typed.float() == narrow, typed, wide)


def semidefinite_cholesky(matrix: torch.Tensor) -> torch.Tensor:
    """A lower-triangular L with L Lᵀ = `matrix`, which may be singular.

    An indefinite constant is refused. An indefinite matrix that varies with the world gives NaN there.
    """
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if not unwrapped(failed).any():
        return factor
    variances = matrix.diagonal(dim1=-2, dim2=-1)
    if varies(matrix) or matrix.requires_grad:
        # Eigenvectors have no gradient at repeated eigenvalues, so add the least jitter that works.
        ridge = torch.diag_embed(variances.detach().abs() + 1e-100)
        jitter = torch.zeros_like(variances[..., 0].detach())
        for amount in JITTERS:
            jitter = torch.where(failed > 0, amount, jitter)
            factor, failed = torch.linalg.cholesky_ex(matrix + jitter[..., None, None] * ridge)
            if not unwrapped(failed).any():
                break
        return torch.where(failed[..., None, None] > 0, math.nan, factor)
    if not matrix.isfinite().all():
        raise ModelError("A covariance matrix has an entry that is not finite.")
    scale = torch.where(variances > 0, variances, variances.abs().amax(-1, True).clamp(min=1e-100)).sqrt()
    values, vectors = torch.linalg.eigh(matrix / scale[..., None] / scale[..., None, :])
    if (values[..., 0] < -INDEFINITE * values[..., -1].abs()).any():
        lowest = float(torch.linalg.eigvalsh(matrix).min())
        raise ModelError(f"A covariance matrix is not positive semi-definite: it has eigenvalue {lowest:.3g}.")
    values = torch.where(values > 1e-14 * values[..., -1:], values, 0.0)
    root = (scale[..., None] * vectors * values.sqrt()[..., None, :]).flip(-1)
    upper = torch.linalg.qr(root.mT, mode="r").R
    return (upper * torch.where(upper.diagonal(dim1=-2, dim2=-1) < 0, -1.0, 1.0)[..., None]).mT


def _log_ndtr(scores: torch.Tensor) -> torch.Tensor:
    """`torch.special.log_ndtr`, which `vmap` runs one world at a time, with a gradient that is quadratic in them."""
    far = torch.where(scores < 0, -scores, scores).clamp_max(1e150)
    tail = (torch.special.erfcx(far / 2**0.5) / 2).log() - far.square() / 2
    return torch.where(scores < 0, tail.masked_fill(scores == -math.inf, -math.inf), (-tail.exp()).log1p())


def _in_float64(func: Any, args: list[Any], options: dict[str, Any], narrow: torch.Tensor) -> torch.Tensor:
    """`narrow`, the result of a call, as it is where the default dtype is float64.

    Torch falls back on the default when it has only integers and Python numbers to go by, as in `k / 3`.
    """
    given = (*args, *options.values())
    if any(isinstance(v, torch.dtype) or str(getattr(v, "dtype", "")).endswith(_CHOSEN) for v in given):
        return narrow
    if func in internals.CONSTRUCTORS:
        return _quietly(func, args, options | {"dtype": _WIDER[narrow.dtype], "device": narrow.device})
    if not any(isinstance(value, torch.Tensor) for value in given):
        return _quietly(func, [_wide(value, numbers=True) for value in args], options) if args else narrow
    return _quietly(func, [_wide(value) for value in args], {name: _wide(value) for name, value in options.items()})


def _wide(value: Any, numbers: bool = False) -> Any:
    if isinstance(value, torch.Tensor):
        return value if value.is_complex() else value.double()
    return torch.tensor(value, dtype=torch.float64) if numbers and isinstance(value, int | float) else value


class Promotion(Drawing):
    """Makes every torch call work in float64 on one device, and lets Cholesky take singular matrices."""

    # Torch calls that raised. If this grows during a `vmap` that succeeds, the program caught an error
    # that it would not have met in one world alone.
    failures = 0
    # Tensors that were turned into Python values, on which control flow may then depend.
    escapes = 0

    def __init__(self, seed: int, device: torch.device) -> None:
        super().__init__(seed)
        self.device = device
        self.moves = device.type != "cpu"

    def _promoted(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.dtype in _NARROW:
                return _remembered(value, self.device, lambda: widened(value.detach()).to(self.device))
            if value.is_cpu == self.moves:  # a GPU's constants come to the CPU too, where structure is found
                return _remembered(value, self.device, lambda: value.to(self.device))
            return value
        kind = type(value)
        if kind is tuple or kind is list:
            return kind([self._promoted(item) for item in value])
        if kind is torch.dtype and value in _NARROW:
            return torch.float64
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            return func(*args, **kwargs) if kwargs else func(*args)
        promoted = [self._promoted(value) for value in args]
        if args and promoted[0] is not args[0] and writes_in_place(func):
            promoted[0] = args[0]
        options = {name: self._promoted(value) for name, value in kwargs.items()} if kwargs else {}
        try:
            result = self._special(func, promoted, options) if func in _SPECIAL else _quietly(func, promoted, options)
            if type(result) is _Tensor and result.dtype in _WIDER and func not in RANDOM:
                return _in_float64(func, promoted, options, result)
            return result
        except ModelError:
            raise
        except Exception:
            Promotion.failures += 1
            raise

    def _special(self, func: Any, args: list[Any], options: dict[str, Any]) -> Any:
        Promotion.escapes += func in ESCAPES
        if func in _CHOLESKY:
            matrix = args[0] if args else options["input"]
            factor = _remembered(matrix, "cholesky", lambda: semidefinite_cholesky(matrix))
            return factor.mT if options.get("upper") or any(args[1:]) else factor
        if func is torch.special.log_ndtr and not options:
            return _log_ndtr(_wide(*args))
        if func is _Tensor.clamp_ and varies(args[0]) and not args[0].requires_grad:  # every Gamma draw has one
            return args[0].copy_(_Tensor.clamp(*args, **options))
        if func in _NARROWING:
            func = _Tensor.double
        elif func in _WHERE and not any(getattr(value, "dtype", None) is torch.float64 for value in args):
            args = [_wide(value, numbers=True) if isinstance(value, float) else value for value in args]
            options = {name: _wide(v, numbers=True) if isinstance(v, float) else v for name, v in options.items()}
        elif self.moves and func in _EXPORTS:
            args[0] = args[0].cpu()
        sized = func is torch.normal and (len(args) > 2 or "size" in options)
        filled = func in _FILLED and isinstance(options.get("fill_value", args[-1] if args else None), float)
        if (func in _FLOATS or filled or sized) and options.get("dtype") is None:
            options["dtype"] = torch.float64
        if self.moves and (sized or func in internals.CONSTRUCTORS) and options.get("device") is None:
            options["device"] = (options.get("generator") or self).device
        return self.drawn(func, args, options) if func in RANDOM else _quietly(func, args, options)
