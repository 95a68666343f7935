"""Guards Pyro's handler stack, and calls the user's functions that may not draw."""

import threading
from collections.abc import Callable
from typing import Any

from pyro.poutine.messenger import Messenger
from pyro.poutine.subsample_messenger import _Subsample

from .errors import ModelError

# Pyro's handler stack, the validation flags, the default dtype and the random streams all belong to the
# process, so one thread at a time may borrow them.
LOCK = threading.RLock()


def is_site(msg: Any) -> bool:
    """Whether a Pyro message is a sample site, and not a plate's indices or a `pyro.deterministic`."""
    return msg["type"] == "sample" and not isinstance(msg["fn"], _Subsample) and not msg["infer"].get("_deterministic")


def site_refused(who: str, name: str) -> ModelError:
    """The error for a sample site in a function that may have none."""
    return ModelError(
        f"{who} has the sample site {name!r}, but must be a plain function. Draw it in the "
        "prior and return it as part of Θ, or return the expected value."
    )


class _NoSites(Messenger):
    def __init__(self, who: str) -> None:
        self.who = who

    def _process_message(self, msg: Any) -> None:
        if is_site(msg):
            raise site_refused(self.who, msg["name"])


def without_sites(who: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`, refusing a sample site before it draws or reaches the caller's handlers."""
    with LOCK, _NoSites(who):
        return function(*args, **kwargs)
