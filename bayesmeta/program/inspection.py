"""A first look at a kernel, which learns its layout and whether it has a likelihood."""

from typing import Any

import torch

from ..core.internals import tree_map
from .batching import Guarded, UserCodeRaised
from .distributions import parameters
from .kernel import Kernel
from .plans import NoLikelihood
from .prior import Prior
from .promotion import Promotion
from .sites import check_repeatable
from .supports import example

PATHS_TRIED, PATHS_TRIED_AFTER_HISTORY = 32, 4


def inspect(kernel: Kernel, prior: Prior, repeats: int) -> None:
    """Run `kernel` in one world, and in more if its path may depend on the world.

    Each run is made `repeats` times, to see that it gives the same result.
    """
    failures: list[UserCodeRaised] = []
    for tried in range(len(prior.reference) + 1):
        theta = tree_map(lambda v, row=tried - 1: v[row], prior.reference.theta) if tried else prior.example
        world = Guarded(theta)
        try:
            steered = _look(kernel, world)
        except UserCodeRaised as error:
            if not kernel.history and not tried:
                raise
            failures.append(error)  # the history may rule this world out
            continue
        if repeats:
            check_repeatable(kernel.who, lambda w=world: _fingerprint(kernel, w), 2 if tried else repeats)  # type: ignore[misc]
        enough = PATHS_TRIED_AFTER_HISTORY if kernel.history else PATHS_TRIED
        if not (steered or tried) or tried - len(failures) >= enough:
            return
    if not hasattr(kernel, "layout"):
        raise failures[0]


def _look(kernel: Kernel, world: Guarded) -> bool:
    """Run a kernel once; say whether other worlds might take another path through it."""
    before = Promotion.escapes
    if kernel.shortcut(world) is not None:
        return Promotion.escapes != before
    steered = Promotion.escapes != before
    try:
        kernel.plan(world, {})
    except NoLikelihood as error:
        kernel.refusal = error
    return steered


def _fingerprint(kernel: Kernel, world: Guarded) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def supply(name: str, law: Any) -> torch.Tensor:
        found.extend(parameters(law))
        return example(law)

    return [kernel.outcome(world, supply), *found]
