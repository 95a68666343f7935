"""One run of a user's function, with every sample site under the library's control.

Randomness outside the sites is refused in three ways, as none sees all of it. `only_site_randomness` is cheap enough
for every batch, and so sees a draw in a rare world, but only from a global stream. `check_repeatable` sees any source,
but in few worlds. `changes.generators` watches the user's own generators, once a walk has found them.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger

from ..core.arguments import brief
from ..core.errors import BayesmetaError, ModelError
from ..core.handlers import is_site, site_refused
from ..core.internals import is_wrapped, modes_disabled, tree_leaves, tree_map
from ..core.streams import draws_by_itself, global_states
from .batching import UserCodeRaised
from .distributions import core, dtype_of, shape_of
from .sandbox import streams
from .supports import is_discrete, is_finite

Supply: TypeAlias = Callable[[str, Any], torch.Tensor]  # (site name, distribution) -> its value


@dataclass(frozen=True)
class Site:
    """A latent sample site. A `finite` one is also `discrete`."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    finite: bool
    discrete: bool

    @classmethod
    def of(cls, name: str, law: Any) -> "Site":
        """The site that draws from the distribution `law`."""
        return cls(name, tuple(shape_of(law)), dtype_of(law), is_finite(law), is_discrete(law))


class _Sites(Messenger):
    def __init__(self, who: str, supply: Supply | None, observe: Callable[[Any], None] | None) -> None:
        super().__init__()
        self.who, self.supply, self.observe = who, supply, observe
        self.names: set[str] = set()

    def _process_message(self, msg: Any) -> None:
        if not is_site(msg):
            return
        name, law = msg["name"], msg["fn"]
        if self.supply is None:
            raise site_refused(self.who, name)
        if name in self.names:
            raise ModelError(f"{self.who} has two sample sites named {name!r}. Give each its own name.")
        self.names.add(name)
        if not isinstance(law, torch.distributions.Distribution):
            raise ModelError(f"In {self.who}, site {name!r} needs a distribution, not {brief(law)}.")
        if msg["is_observed"]:
            if self.observe is None:
                raise ModelError(
                    f"{self.who} conditions on site {name!r} with obs= or a factor. Return the draw instead, "
                    f"as in `return pyro.sample({name!r}, ...)`, and put data in the history."
                )
            self.observe(msg)
        elif msg["value"] is None and not isinstance(core(law), dist.Delta):
            repeats = msg["args"][0] if msg["args"] else msg["kwargs"].get("sample_shape")
            law = law.expand(torch.Size(repeats) + law.batch_shape) if repeats else law
            msg["value"], msg["done"] = self.supply(name, law), True


def run(
    who: str,
    function: Callable[[], Any],
    supply: Supply | None = None,
    observe: Callable[[Any], None] | None = None,
) -> Any:
    """Call `function`. Latent sites take values from `supply`, and observed ones are passed to `observe`.

    Either kind of site is refused when its callback is missing.
    """
    try:
        with _Sites(who, supply, observe):
            return function()
    except BayesmetaError:
        raise
    except Exception as error:
        raise UserCodeRaised(f"{who} raised {type(error).__name__}: {error}") from error


def as_tensors(who: str, result: Any) -> Any:
    """A function's result with every number and array as a tensor."""

    def convert(leaf: Any) -> torch.Tensor:
        if isinstance(leaf, torch.Tensor):
            return leaf.contiguous()  # any torch call widens and moves a constant
        if isinstance(leaf, int | float | np.ndarray | np.generic) and np.asarray(leaf).dtype.kind in "biuf":
            return torch.as_tensor(leaf).clone()
        raise ModelError(f"{who} must return a tensor, or a dict or tuple of tensors, not {brief(leaf)}.")

    return convert(result) if isinstance(result, torch.Tensor) else tree_map(convert, result)


def in_world(error: ModelError, theta: Any, history: Iterable[Any] = ()) -> ModelError:
    """`error`, naming the one world in which it arose, and any `history` that led to it."""
    with modes_disabled():
        if any(map(is_wrapped, tree_leaves(theta))):
            return error
        shown = lambda leaf: _Text(np.array2string(leaf.numpy(force=True), 10**6, 6, separator=", ", threshold=24))
        world, steps = str(tree_map(shown, theta))[:1000], [tuple(step) for step in history]
        after = f", after the {len(steps)}-step history {brief(steps)}" if steps else ""
        return type(error)(f"{str(error).rstrip('.')}, in the world theta = {world}{after}.")


class _Text(str):
    __repr__ = str.__str__


def untracked(who: str) -> ModelError:
    """The error for a function that is random outside Pyro."""
    return ModelError(
        f"{who} is random, or keeps state, outside its sample sites (numpy.random, random, torch.rand, "
        "`.sample()`, a plate's subsample_size or poutine.block), where inference can't see it. Draw with Pyro, as in "
        '`pyro.sample("noise", dist.Normal(0.0, 1.0))`, in the prior or the kernel; or give that function a '
        "parameter named `rng`, and draw from that alone."
    )


@contextmanager
def only_site_randomness(who: str, draws: bool) -> Iterator[None]:
    """Refuse code that uses NumPy's or Python's global stream, or torch's when no site `draws`.

    Where another thread could have moved a global stream, the verdict is left to `check_repeatable`.
    """
    alone = threading.active_count() == 1
    before = alone and global_states(), draws or streams().position()
    yield
    if (alone and global_states(), draws or streams().position()) != before:
        raise untracked(who)


def check_repeatable(who: str, compute: Callable[[], Any], times: int) -> None:
    """Refuse a function whose result changes between identical calls, as with a generator of its own."""
    before, position = global_states(), streams().position()
    first, *later = (tree_leaves(compute()) for _ in range(times))
    if streams().position() != position or draws_by_itself(compute, before):
        raise untracked(who)
    for leaves in later:
        if len(leaves) != len(first) or not all(map(_same, first, leaves)):
            raise untracked(who)


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape:
        return False
    return torch.equal(a, b) or torch.allclose(a.double(), b.double(), 1e-12, 0.0, equal_nan=True)
