"""The one batched loop of beliefs, policy and true worlds, which serves rollouts and evaluation alike."""

from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from torch import Tensor

from .core.errors import LimitError
from .core.estimates import TIE_TOLERANCE
from .core.objectives import Objective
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


def play(start: State, objective: Objective, choose: Chooser, environment: Environment, max_steps: float) -> None:
    """Run every episode of `start` to its end. One that would pass `max_steps` raises `LimitError`."""
    running = [(start, 0)]
    while running:
        state, step = running.pop()
        if objective.needs_proof:
            state, _ = _going_on(state, ~state.certified(), environment)
        if not len(state):
            continue
        slots = choose(state)
        state, rows = _going_on(state, slots != HALT, environment)
        if len(state) and step >= max_steps:
            raise LimitError(
                f"The policy had not stopped after the limit of {step:,} steps. Have it return bm.STOP, or "
                "give the objective a budget."
            )
        if len(state):
            running += [(batch, step + 1) for batch in environment.respond(state, slots[rows])]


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
