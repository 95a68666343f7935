"""Runs each of a user's functions once as plain Pyro would, before it is run in float64 or under `vmap`.

Whatever it makes at first use and keeps (a `pyro.param`, a lazy module's weights, a cached tensor) then has the
dtype and value that it would have had without us.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger

from . import internals
from .contexts import plain_torch
from .handlers import own_handlers
from .streams import Drawing


class Rehearsal:
    """Draws come from a copy of torch's global generator, which itself stays where it is."""

    def __init__(self, prior: Callable[[], Any] = lambda: None) -> None:
        self._prior, self._done = prior, set[Hashable]()
        self._theta: Any = None

    @cached_property
    def _drawing(self) -> Drawing:
        drawing = Drawing(0)
        drawing.generators[torch.device("cpu")] = torch.default_generator.clone_state()
        return drawing

    def call(self, function: Callable[[], Any]) -> Any:
        """`function()`, outside whatever this thread is in the middle of."""
        with internals.outside_vmap(), plain_torch(self._drawing), own_handlers(Messenger()):
            return function()

    def once(self, key: Hashable, function: Callable[[Any], Any]) -> None:
        """Call `function(theta)`, unless that has been done under `key`."""
        if key not in self._done:
            self._done.add(key)
            with suppress(Exception):  # the run that counts reports any real fault
                if self._theta is None:
                    self._theta = self.call(self._prior)
                copy = lambda leaf: leaf.detach().clone()
                self.call(lambda: function(internals.tree_map_only(torch.Tensor, copy, self._theta)))


class NewParams(Messenger):
    """Makes a `pyro.param` that the rehearsal missed, as on a rare branch, in the default dtype."""

    def _pyro_param(self, msg: Any) -> None:
        name, *initial = msg["args"]
        if not initial or name in pyro.get_param_store():
            return

        def value() -> torch.Tensor:
            if callable(initial[0]):
                return initial[0]()
            tensor = initial[0]
            while internals.is_batched(tensor):
                tensor = internals.unwrap(tensor).select(internals.batch_dim(tensor), 0)
            own = tensor.dtype != torch.float64 or isinstance(tensor, torch.nn.Parameter)
            return tensor if own else tensor.detach().to(torch.get_default_dtype(), copy=True)

        Rehearsal().call(lambda: pyro.param(name, value, msg["kwargs"]["constraint"]))
