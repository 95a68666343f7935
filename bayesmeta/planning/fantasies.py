"""What pending computations may show: *fantasies*, drawn from their joint predictive or listed in full."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core import seeds
from ..core.arrays import quantile_index
from ..core.history import History, Label
from ..inference.batched.likelihoods import Tabulated
from ..inference.batched.state import State
from ..inference.batched.weighted import by_each
from ..inference.belief import Belief

# The most fantasies that are listed, and how many are drawn when there would be more.
MAX_LISTED = 256
DRAWN = 64
# How many of them get rollouts.
ROLLED = 8


@dataclass(frozen=True)
class Fantasies:
    """F states after the pending results, with `weights [F]`. `listed` means that there are no others.

    If the one state is that of a `belief`, a planner may draw fresh worlds from it. On particles there is only
    that state, and each rollout runs the `pending` slots for itself, in its own world. Otherwise
    `deferred` holds them in that form too, for a planner that moves to particles.
    """

    states: State
    weights: Tensor
    listed: bool
    belief: Belief | None = None
    pending: tuple[int, ...] = ()
    deferred: "Fantasies | None" = None

    @classmethod
    def of(cls, states: State, belief: Belief | None = None) -> "Fantasies":
        """Just these states, with nothing pending."""
        return cls(states, torch.full_like(states.budget, 1 / len(states)), True, belief)

    def with_budget(self, budget: float) -> "Fantasies":
        deferred = self.deferred and self.deferred.with_budget(budget)
        return replace(self, states=self.states.with_budget(budget), deferred=deferred)

    def thinned(self, seed: int) -> "Fantasies":
        """Few enough of them for rollouts, by systematic resampling."""
        if len(self.states) <= ROLLED:
            return self
        rows, times = _resampled(self.weights, ROLLED, seed).unique(return_counts=True)
        return Fantasies(self.states.repeated(rows), times.double() / ROLLED, False)


def _strata(count: int, seed: int, like: Tensor) -> Tensor:
    """One uniform number in each of `count` equal intervals, in order."""
    shift = torch.rand((), generator=seeds.generator(seed), dtype=torch.float64).clamp(1e-9, 1 - 1e-9)
    return ((torch.arange(count) + shift.reshape(1)) / count).to(like.device)


def _resampled(weights: Tensor, count: int, seed: int) -> Tensor:
    return torch.searchsorted(weights.cumsum(0), _strata(count, seed, weights)).clamp_max(len(weights) - 1)


def fantasise(root: State, pending: Sequence[Label], seed: int) -> Fantasies:
    """The states that the `pending` computations may lead to. Their costs are reserved already, so the budget stays."""
    found = Fantasies.of(root)
    for step, computation in enumerate(pending):
        found = _after(found, computation, seeds.derive(seed, "fantasy", step))
    states = found.states.with_budget(float(root.budget))
    return Fantasies(states.repeated(torch.arange(len(states)).to(root.ids)), found.weights, found.listed)


def deferred(root: State, belief: Belief) -> Fantasies:
    """The `root` of a `belief`, with its pending computations left to rollouts."""
    labels = root.actions.labels[0].tolist()
    places = {root.mdp.labels[number]: slot for slot, number in enumerate(labels[: len(root.mdp.labels)])}
    slots = [places[computation] for computation in belief.pending if computation in places]  # some may have closed
    state = root if root.done is None else replace(root, done=root.done.index_fill(1, root.ids.new_tensor(slots), True))
    return replace(Fantasies.of(state, belief), pending=tuple(slots))


def _after(found: Fantasies, computation: Label, seed: int) -> Fantasies:
    slots = found.states.slots([computation], affordable=False)[:, 0]
    if not len(rows := (slots >= 0).nonzero()[:, 0]):  # a result that was told since has closed it
        return found
    states, slots, weights = found.states.take(rows), slots[rows], found.weights[rows] / found.weights[rows].sum()
    if found.listed and states.listable(slots):
        parents, outcomes, probs = states.branches(slots)
        if len(parents) <= MAX_LISTED:
            merged, places = states.take(parents).updated(slots[parents], outcomes).distinct()
            weights = torch.zeros_like(merged.budget).index_add_(0, places, weights[parents] * probs)
            return Fantasies(merged, weights, True)
    rows = _resampled(weights, DRAWN, seed)

    def uniforms(element: int) -> Tensor:  # a Latin hypercube
        order = torch.randperm(DRAWN, generator=seeds.generator(seeds.derive(seed, "order", element)))
        return _strata(DRAWN, seeds.derive(seed, element), weights)[order]

    states, slots = states.take(rows), slots[rows]
    if isinstance(beliefs := states.beliefs, Tabulated):  # its own draws would be stand-ins from a table
        worlds = quantile_index(beliefs.weights, uniforms(0))
        simulate = lambda option, own: beliefs.tables.simulate(option, worlds[own], seeds.derive(seed, option))
        states = states.updated(slots, by_each(states.at(states.actions.options, slots), simulate))
    else:
        states = states.drawn(slots, uniforms)
    return Fantasies(states, weights.new_full((DRAWN,), 1 / DRAWN), False)


def fantasy_histories(belief: Belief, count: int, seed: int) -> Iterator[History]:
    """`count` histories after real outcomes of `belief.pending`, each in a world of its own."""
    program, worlds = belief.program, belief.worlds(count, seed)
    for row in range(count):
        world, history = worlds.take(torch.tensor([row], device=program.device)), belief.history
        for step, computation in enumerate(belief.pending):
            if computation in belief.problem.available(history):
                shown = program.simulate(world, computation, history, seeds.derive(seed, row, step))[0]
                history = history.then(computation, program.layout(computation, history).restore(shown))
        yield history


def fantasy_beliefs(belief: Belief, count: int, seed: int) -> Iterator[Belief]:
    """The beliefs at those histories, for policies that take one at a time."""
    return map(belief.at, fantasy_histories(belief, count, seed))
