"""The one place where users' Pyro code runs, cut off from the process's global state."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import pyro
import torch
from pyro.poutine import runtime

from ..core.handlers import LOCK
from ..core.seeds import derive
from .promotion import Promotion

_VALIDATED = (pyro.distributions, pyro.infer, pyro.poutine)
_CPU = torch.device("cpu")
# NumPy's own generator takes long to save and restore, so this one, with two words of state, stands in.
_stand_in = np.random.PCG64(0)
_numpy: Any = np.random  # its type stubs leave out the calls that swap generators
_devices: list[torch.device] = []


def _generators(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


@contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seed the global streams of torch, NumPy and `random`, and put them back afterwards."""
    with LOCK:
        seed = derive(seed, "streams")
        generators = _generators(device)
        torch_states = [generator.get_state() for generator in generators]
        python_state = random.getstate()
        numpy_state: Any = np.random.get_state(legacy=False)
        numpy_bits = _numpy.get_bit_generator()
        try:
            for generator in generators:
                generator.manual_seed(seed)
            random.seed(seed)
            words = {"state": derive(seed, "numpy") << 64 | seed, "inc": 2 * seed + 1}
            fresh: Any = {"bit_generator": "PCG64", "state": words, "has_uint32": 0, "uinteger": 0}
            _stand_in.state = fresh
            _numpy.set_bit_generator(_stand_in)
            yield
        finally:
            for generator, state in zip(generators, torch_states, strict=True):
                generator.set_state(state)
            random.setstate(python_state)
            _numpy.set_bit_generator(numpy_bits)
            if numpy_state["has_gauss"] or numpy_bits is _stand_in:  # swapping drops a cached Normal draw
                np.random.set_state(numpy_state)


def foreign_streams() -> Any:
    """Inside `seeded`, a value that changes whenever NumPy's or `random`'s global stream is drawn from."""
    return _stand_in.state, random.getstate()


def draws_by_itself(function: Callable[[], Any]) -> bool:
    """Whether `function` draws from a global stream: they move alike when it runs, and not otherwise."""

    def streams_after(call: Callable[[], Any]) -> Any:
        with seeded(0):
            call()
            return foreign_streams(), torch.get_rng_state().tolist()

    started = time.monotonic()
    first, second, untouched = (streams_after(call) for call in (function, function, lambda: None))
    pause = time.monotonic() - started + 0.005  # long enough for a thread that drew just then to do so again
    return untouched != first == second and streams_after(lambda: time.sleep(pause)) == untouched


@contextmanager
def sandbox(seed: int, device: torch.device) -> Iterator[None]:
    """Run users' code seeded, in float64, on `device`, without validation or the caller's handlers.

    Re-entrant, and held by one thread at a time.
    """
    with seeded(seed, device):
        dtype = torch.get_default_dtype()
        flags = [module.is_validation_enabled() for module in _VALIDATED]
        torch_flag = torch.distributions.Distribution._validate_args
        handlers, plates = runtime._PYRO_STACK[:], runtime._DIM_ALLOCATOR._stack
        promotion = nullcontext() if _devices[-1:] == [device] else Promotion(device)
        _devices.append(device)
        try:
            torch.set_default_dtype(torch.float64)
            for module in _VALIDATED:
                module.enable_validation(False)
            runtime._PYRO_STACK.clear()
            runtime._DIM_ALLOCATOR._stack = []
            with (
                torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
                promotion,
            ):
                yield
        finally:
            _devices.pop()
            runtime._PYRO_STACK[:], runtime._DIM_ALLOCATOR._stack = handlers, plates
            for module, flag in zip(_VALIDATED, flags, strict=True):
                module.enable_validation(flag)
            torch.distributions.Distribution.set_default_validate_args(torch_flag)
            torch.set_default_dtype(dtype)
