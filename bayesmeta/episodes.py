"""The one batched loop of beliefs, policy and true worlds, which serves rollouts and evaluation alike."""

from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from torch import Tensor

from .core.errors import LimitError
from .core.estimates import TIE_TOLERANCE
from .core.hashing import mix, uniforms
from .core.objectives import Objective
from .core.seeds import derive
from .inference.batched.base import Uniforms, padded
from .inference.batched.state import State

MAX_STEPS = 10_000
HALT = -1

Chooser = Callable[[State], Tensor]  # each row's slot `[B]`, or HALT


class Environment(Protocol):
    """Holds the true worlds, which no chooser sees, and keeps the score."""

    def respond(self, state: State, slots: Tensor) -> Iterable[State]:
        """Run `slots`, and return the next states, in one batch or several."""

    def settle(self, state: State) -> None:
        """These episodes have stopped."""


class CommonRandomNumbers:
    """Gives the k-th run of a computation the same random numbers in all episodes of a stream, whatever came first.

    Args:
        streams: `[episodes]`, each episode's stream.
        places: With `strata`, a power of two, they make a randomly shifted lattice: the episodes of a stream at
            places 0 to `strata` - 1 fall once in each of that many equal intervals.
    """

    def __init__(self, streams: Tensor, seed: int, places: Tensor | None = None, strata: int = 1) -> None:
        self.streams, self.seed, self.places, self.strata = streams, derive(seed), places, strata
        self.runs = streams.new_zeros(len(streams), 1, dtype=torch.int32)  # by episode and label number

    def count(self, ids: Tensor, numbers: Tensor) -> Tensor:
        """Note that episodes `ids` run the computations `numbers`, and return how often they did before."""
        self.runs = padded(self.runs, max(self.runs.shape[1], int(numbers.max()) + 1))
        runs = self.runs[ids, numbers]
        self.runs[ids, numbers] = runs + 1
        return runs.long()

    def next(self, state: State, slots: Tensor) -> Uniforms:
        """Count a run of `slots`, and return its random numbers."""
        numbers = state.at(state.actions.labels, slots)
        runs, keys = self.count(state.ids, numbers), numbers.new_tensor(state.mdp.label_keys)[numbers]
        return lambda element: self.uniforms(state.ids, keys + element, runs)

    def uniforms(self, ids: Tensor, keys: Tensor, runs: Tensor | int = 0) -> Tensor:
        """The number in (0, 1) that episodes `ids` get for those `runs` of whatever `keys` stand for."""
        keys = run_keys(keys + self.seed, self.streams[ids], runs)
        if self.places is None:
            return uniforms(keys)
        strata = self.places[ids] * (mix(keys) >> 32 | 1) & (self.strata - 1)
        return (uniforms(keys) + strata.double() / self.strata).frac_().clamp_min_(1e-16)


def run_keys(keys: Tensor, streams: Tensor, runs: Tensor | int) -> Tensor:
    """A scrambled key for each computation's key, stream and run."""
    return mix(keys + mix((streams << 32) + runs))


def play(start: State, objective: Objective, choose: Chooser, environment: Environment, max_steps: float) -> None:
    """Run every episode of `start` to its end. One that would pass `max_steps` raises `LimitError`."""
    running = [(start, 0)]
    while running:
        state, step = running.pop()
        if not len(state := unfinished(state, objective, environment)):
            continue
        slots = choose(state)
        if step >= max_steps and (slots != HALT).any():
            raise unstopped(step)
        running += [(batch, step + 1) for batch in advance(state, slots, environment)]


def unstopped(steps: int) -> LimitError:
    return LimitError(
        f"The policy had not stopped after the limit of {steps:,} steps. Have it return bm.STOP, or give the "
        "objective a budget."
    )


def unfinished(state: State, objective: Objective, environment: Environment) -> State:
    """The episodes that still have a choice to make. Those that have their proof are settled."""
    return _going_on(state, ~state.certified(), environment)[0] if objective.needs_proof else state


def advance(state: State, slots: Tensor, environment: Environment) -> Iterable[State]:
    """One step: the episodes that halt are settled, and the rest lead to these states."""
    state, rows = _going_on(state, slots != HALT, environment)
    return environment.respond(state, slots[rows]) if len(state) else ()


def _going_on(state: State, going: Tensor, environment: Environment) -> tuple[State, Tensor | slice]:
    if going.all():
        return state, slice(None)
    environment.settle(state.take((~going).nonzero()[:, 0]))
    rows = going.nonzero()[:, 0]
    return state.take(rows), rows


def pick(state: State, scores: Tensor, *, must_pay: bool) -> Tensor:
    """Each row's open slot of highest score `[B, M]`, by the same rules as `Values.best`.

    With `must_pay` a row stops unless a score is positive; without, it takes the cheapest when none is.
    """
    scores = scores.to(state.ids.device, torch.float64)
    if not state.open.all():
        scores = scores.masked_fill(~state.open, -torch.inf)
    top = scores.amax(-1, keepdim=True)
    tied = scores >= top - TIE_TOLERANCE * top.abs().clamp_max(1e300)
    slots, top = tied.max(-1).indices, top[:, 0]
    if must_pay:
        return slots.masked_fill_(top <= 0, HALT)
    if (top <= 0).any():
        cheapest = torch.where(tied & state.open, state.actions.costs, torch.inf).argmin(-1)
        slots = torch.where(top > 0, slots, cheapest).masked_fill_(~state.open.any(-1), HALT)
    return slots


def net(state: State, gross: Tensor, price: float) -> Tensor:
    """`gross [B, M]` less the price of each slot; a break-even is zero however it is rounded."""
    if not price:
        return gross
    charges = price * state.actions.costs
    return torch.where((gross - charges).abs() <= TIE_TOLERANCE * gross.abs(), 0.0, gross - charges)
