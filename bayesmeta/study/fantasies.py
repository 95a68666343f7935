"""What pending computations may show: *fantasies*, drawn from their joint predictive or listed in full."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import seeds
from ..inference.batched.base import Unlistable
from ..inference.batched.state import State
from ..inference.belief import Belief

# The most fantasies that are listed, and how many are drawn when there would be more.
MAX_LISTED = 256
DRAWN = 64


@dataclass(frozen=True)
class Fantasies:
    """F states after the pending results, with `weights [F]`. `listed` means that there are no others."""

    states: State
    weights: Tensor
    listed: bool

    def thinned(self, count: int, seed: int) -> "Fantasies":
        """At most `count` of them, by systematic resampling."""
        if len(self.states) <= count:
            return self
        rows, times = _resampled(self.weights, count, seed).unique(return_counts=True)
        return Fantasies(self.states.repeated(rows), times.double() / count, False)


def _strata(count: int, seed: int, like: Tensor) -> Tensor:
    """One uniform number in each of `count` equal intervals, in order."""
    shift = torch.rand((), generator=seeds.generator(seed), dtype=torch.float64).clamp(1e-9, 1 - 1e-9)
    return ((torch.arange(count) + shift.reshape(1)) / count).to(like.device)


def _resampled(weights: Tensor, count: int, seed: int) -> Tensor:
    return torch.searchsorted(weights.cumsum(0), _strata(count, seed, weights)).clamp_max(len(weights) - 1)


def fantasise(root: State, belief: Belief, seed: int) -> Fantasies:
    """The states that `belief.pending` may lead to. Their costs are reserved already, so the budget stays."""
    found = Fantasies(root, torch.ones_like(root.budget), True)
    for step, computation in enumerate(belief.pending):
        found = _after(found, computation, seeds.derive(seed, "fantasy", step))
    states = found.states.with_budget(float(root.budget))
    return Fantasies(states.repeated(torch.arange(len(states)).to(root.ids)), found.weights, found.listed)


def _after(found: Fantasies, computation: object, seed: int) -> Fantasies:
    states, actions = found.states, found.states.actions
    if computation not in states.mdp.labels:
        return found
    offered = (actions.labels == states.mdp.number(computation)) & actions.costs.isfinite()
    offered = offered.expand(len(states), -1) if states.done is None else offered & ~states.done
    possible, slots = offered.max(-1)
    if not possible.any():  # a result that was told since has closed it
        return found
    rows = possible.nonzero()[:, 0]
    states, slots, weights = states.take(rows), slots[rows], found.weights[rows] / found.weights[rows].sum()
    with suppress(Unlistable):
        if found.listed:
            parents, outcomes, probs = states.beliefs.branches(states.at(states.actions.options, slots))
            if len(parents) <= MAX_LISTED:
                merged, places = states.take(parents).updated(slots[parents], outcomes).distinct()
                weights = torch.zeros_like(merged.budget).index_add_(0, places, weights[parents] * probs)
                return Fantasies(merged, weights, True)
    rows = _resampled(weights, DRAWN, seed)

    def uniforms(element: int) -> Tensor:  # a Latin hypercube
        order = torch.randperm(DRAWN, generator=seeds.generator(seeds.derive(seed, "order", element)))
        return _strata(DRAWN, seeds.derive(seed, element), weights)[order]

    return Fantasies(states.take(rows).drawn(slots[rows], uniforms), weights.new_full((DRAWN,), 1 / DRAWN), False)


def fantasy_beliefs(belief: Belief, count: int, seed: int) -> Iterator[Belief]:
    """`count` beliefs after drawn results of `belief.pending`, for policies that take one at a time."""
    program, worlds = belief.program, belief.worlds(count, seed)
    for row in range(count):
        world, history = worlds.take(torch.tensor([row], device=program.device)), belief.history
        for step, computation in enumerate(belief.pending):
            if computation in belief.problem.available(history):
                shown = program.simulate(world, computation, history, seeds.derive(seed, row, step))[0]
                history = history.then(computation, program.layout(computation, history).restore(shown))
        yield belief.at(history)
