"""Notices draws from a random generator of the user's own, by its state."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..sites import untracked
from .reach import Reach

_ENTROPY = {function.__code__ for function in (random.SystemRandom.random, random.SystemRandom.getrandbits)}
_ENTROPY.add(random.Random.seed.__code__)  # when its argument `a` is None


def states(reach: Reach) -> dict[str, Any]:
    """The state of each generator within reach."""
    return {name: state() for name, state in reach.generators.items()}


@contextmanager
def no_fresh_entropy(who: str, reach: Reach) -> Iterator[None]:
    """Refuse code that asks the operating system for randomness meanwhile, and doesn't go on to set a seed."""
    if not reach.unseeded or reach.reseeds or sys.getprofile() is not None:
        yield
        return
    asked = []

    def note(frame: Any, event: str, _: Any) -> None:
        if event == "call" and frame.f_code in _ENTROPY and frame.f_locals.get("a") is None:
            asked.append(True)

    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)
    if asked:
        raise untracked(who)


@contextmanager
def no_own_draws(who: str, function: Callable[..., Any]) -> Iterator[None]:
    """Refuse a function that draws from a generator of its own meanwhile, however rarely."""
    reach = Reach({who: function}, numbers=False)
    before = states(reach)
    with no_fresh_entropy(who, reach):
        yield
    if states(reach) != before and not (reach.reseeds or reach.writes):
        raise untracked(who)
