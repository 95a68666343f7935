"""Random streams for users' code: torch's are private, and NumPy's and `random`'s are only watched."""

import random
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from . import internals
from .handlers import LOCK
from .seeds import ambient, derive

TRIALS = 5
# How long to listen for another thread's draws: between trials, and before a policy is first called again.
PAUSE, FIRST_PAUSE = 0.002, 0.2

Result = TypeVar("Result")


def _named(names: str) -> frozenset[Any]:
    homes = (torch, torch.Tensor, torch.nn.init, torch.nn.functional)
    return frozenset(getattr(home, name) for home in homes for name in names.split() if hasattr(home, name))


# `vmap` has no rule for these with a generator, and would give all worlds the same draw.
_LIKE = {torch.rand_like: torch.rand, torch.randn_like: torch.randn, torch.randint_like: torch.randint}
_WITHOUT_GENERATOR = _named(
    """dropout dropout_ dropout1d dropout2d dropout3d alpha_dropout alpha_dropout_ feature_dropout feature_dropout_
    feature_alpha_dropout feature_alpha_dropout_ gumbel_softmax"""
)
_WITH_GENERATOR = {internals.standard_gamma, internals.sample_dirichlet} | _named(
    """rand randn randint randperm bernoulli binomial multinomial poisson bernoulli_ cauchy_ exponential_
    geometric_ log_normal_ normal_ random_ uniform_ kaiming_uniform_"""
)
RANDOM = frozenset({*_LIKE, *_WITHOUT_GENERATOR, *_WITH_GENERATOR, torch.normal})


class Drawing(TorchFunctionMode):
    """Hands a private generator, one for each device, to every torch call that would use the global one."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = derive(seed, "streams")
        self.generators: dict[torch.device, torch.Generator] = {}

    def generator(self, device: torch.device) -> torch.Generator:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(self.seed)
        return self.generators[device]

    def position(self) -> dict[torch.device, bytes]:
        """A value that changes with every draw."""
        if not self.generators:
            return {}
        with internals.modes_disabled(), internals.outside_vmap():
            return {device: stream.get_state().numpy().tobytes() for device, stream in self.generators.items()}

    def rewind(self, position: dict[torch.device, bytes]) -> None:
        """Take back the draws made since `position`."""
        with internals.modes_disabled(), internals.outside_vmap():
            self.generators = {
                device: torch.Generator(device).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
                for device, state in position.items()
            }

    def drawn(self, func: Any, args: Any, options: dict[str, Any]) -> Any:
        """The result of `func`, which is in `RANDOM`."""
        given = (*args, *options.values())
        if any(isinstance(value, torch.Generator) for value in given):
            return func(*args, **options)
        source = next((value for value in given if isinstance(value, torch.Tensor)), None)
        device = torch.device(options.get("device") or ("cpu" if source is None else source.device))
        if func in _WITHOUT_GENERATOR:
            with _Operators(lambda: self.generator(device)):
                return func(*args, **options)
        if func in _LIKE and source is not None:
            func, args = _LIKE[func], args[1:]
            options = {name: value for name, value in options.items() if name not in ("input", "memory_format")}
            options |= {"size": source.shape, "dtype": options.get("dtype") or source.dtype, "device": device}
        return func(*args, **options | {"generator": self.generator(device)})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.drawn(func, args, kwargs or {}) if func in RANDOM else func(*args, **(kwargs or {}))


class _Operators(internals.DispatchMode):
    """Reaches the draws inside a function that takes no generator."""

    def __init__(self, generator: Callable[[], torch.Generator]) -> None:
        super().__init__()
        self.generator = generator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        extra = {"generator": self.generator()} if internals.takes_generator(func) else {}
        return func(*args, **(kwargs or {}) | extra)


class _Global(NamedTuple):
    """A stream of the whole process, which no thread can have a private version of."""

    state: Callable[[], Any]
    restore: Callable[[Any], None]
    seed: Callable[[int], None]


def _numpy_state() -> dict[str, Any]:
    state: Any = np.random.get_state(legacy=False)
    inner = state["state"].items()
    return state | {"state": {name: np.asarray(value).tolist() for name, value in inner}}


_GLOBAL = (
    _Global(random.getstate, random.setstate, random.seed),
    _Global(_numpy_state, np.random.set_state, lambda seed: np.random.seed(seed % 2**32)),
)


def global_states() -> dict[_Global, Any]:
    """Where NumPy's and `random`'s global streams stand."""
    return {stream: stream.state() for stream in _GLOBAL}


def _moved(states: dict[_Global, Any]) -> set[_Global]:
    return {stream for stream, state in states.items() if stream.state() != state}


def _attributed(function: Callable[[], Any], suspects: set[_Global], pause: float) -> tuple[set[_Global], set[_Global]]:
    """Of some streams that moved while `function` ran: those it draws from, and those another thread does.

    Its own move every time that it runs, and never in a longer pause.
    """
    shared: set[_Global] = set()
    for _ in range(TRIALS * (threading.active_count() > 1)):
        states, end = {stream: stream.state() for stream in suspects}, time.monotonic() + pause
        while suspects and time.monotonic() < end:
            time.sleep(0.001)
            shared |= _moved(states)
            suspects = suspects - shared
        if not suspects:
            break
        started = time.monotonic()
        function()
        suspects, pause = suspects & _moved(states), PAUSE + 2 * (time.monotonic() - started)
    return suspects, shared


def draws_by_itself(function: Callable[[], Any], before: dict[_Global, Any]) -> bool:
    """Whether `function`, which has run since the `global_states` were `before`, draws from one of them."""
    moved = _moved(before)
    return bool(moved and _attributed(function, moved, PAUSE)[0])


class Seeded:
    """Makes calls of one function of the user's repeatable, where it may draw as it likes.

    A global stream is seeded, and put back, only once the function is known to draw from it while no other
    thread does. Finding that out takes some extra calls. `mode(seed)` is the context that seeds torch.
    """

    def __init__(self, mode: Callable[[int], Any] = Drawing) -> None:
        self._mode = mode
        self._own: set[_Global] = set()
        self._shared: set[_Global] = set()

    def __call__(self, function: Callable[[], Result], seed: int) -> Result:
        def call() -> Result:
            with self._mode(seed), ambient(seed):
                return function()

        with LOCK:
            before = {stream: stream.state() for stream in _GLOBAL if stream not in self._shared}
            try:
                while True:
                    for stream in self._own:
                        stream.seed(derive(seed, "streams", _GLOBAL.index(stream)))
                    started, result = time.monotonic(), call()
                    pause = FIRST_PAUSE + 2 * (time.monotonic() - started)
                    own, shared = _attributed(call, _moved(before) - self._own - self._shared, pause)
                    self._own |= own
                    self._shared |= shared
                    if not own:
                        return result
            finally:
                for stream in self._own:
                    stream.restore(before[stream])
