"""What perfect information is worth, and how much information a computation gives."""

from collections.abc import Callable
from typing import Any

import torch

from ..core import arguments, seeds
from ..core.errors import ArgumentError
from ..core.estimates import Estimate, Values
from ..inference.batched.product import ProductBeliefs
from ..inference.belief import Belief, checked
from .information import sampled_information
from .myopic import affordable, closed_forms
from .sampled import sampled_evpi, sampled_evppi

Target = Callable[[Any], Any]


def _check_target(target: Any) -> None:
    if not callable(target):
        raise ArgumentError(f"target must be a function of theta, not {arguments.brief(target)}.")


@checked
def evpi(belief: Belief, *, seed: int | None = None) -> Estimate:
    """The value of learning Θ exactly before deciding. No set of computations is worth more."""
    seed = seeds.resolve(seed)
    return belief.regret(seed) or sampled_evpi(belief.program, belief.posterior, belief.history, seed)


@checked
def evppi(belief: Belief, target: Target, *, seed: int | None = None) -> Estimate:
    """The value of learning `target(theta)` exactly before deciding."""
    _check_target(target)
    return sampled_evppi(belief.program, belief.posterior, belief.history, target, seeds.resolve(seed))


@checked
def information_gain(belief: Belief, target: Target | None = None, *, seed: int | None = None) -> Values:
    """I(Z; Y | H) in nats for each computation, where Z is `target(theta)`, or all of Θ without one."""
    costs, seed = affordable(belief, None), seeds.resolve(seed)
    if target is not None:
        _check_target(target)
    gains = dict(closed_forms(belief, list(costs), _conjugate)) if target is None else {}
    if rest := [computation for computation in costs if computation not in gains]:
        gains |= sampled_information(belief.program, belief.posterior, belief.history, rest, target, seed)
    return Values({computation: gains[computation] for computation in costs}, "information gain (nats)", costs)


def _conjugate(beliefs: ProductBeliefs, options: list[int]) -> list[Estimate | None]:
    gains = beliefs.information(torch.tensor([options], device=beliefs.means.device))[0].tolist()
    readings = [beliefs.catalogue.kernels[option].readings for option in options]
    exact = [len(own) <= 1 or all(reading.family == "normal" for reading in own) for own in readings]
    return [Estimate(gain, exact=True) if known else None for gain, known in zip(gains, exact, strict=True)]
