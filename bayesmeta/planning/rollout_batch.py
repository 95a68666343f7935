"""A batch of rollouts: it chooses their steps, draws their outcomes and keeps their scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.arrays import quantile_index
from ..core.objectives import Objective
from ..episodes import HALT, MAX_STEPS, CommonRandomNumbers, pick
from ..inference.batched.base import distinct, required
from ..inference.batched.likelihoods import Tables, Tabulated
from ..inference.batched.state import State
from ..inference.batched.weighted import by_each
from .agents import WEIGHTED, Agent
from .base_policy import BasePolicy
from .effort import Effort
from .induction import GridPolicy
from .signals import tabulated_faithfully
from .simulator import Simulator
from .tallies import TallyPolicy

# In a macro-action: go on by the base policy; stop; or run its favourite, whether or not that seems to pay.
NO_STEP, STOP_STEP, ANY_STEP = -1, -2, -3


class Stops(NamedTuple):
    """Stopping rules that one run scores all of: either cost weights of the base policy, or numbers of steps."""

    cost_weights: Sequence[float] = ()
    lengths: Sequence[int] = ()


OWN_STOP = Stops()


@dataclass(frozen=True)
class Continuation:
    """How a rollout goes on: by `base_policy`, for at most `horizon` steps.

    Attributes:
        grid: Chooses in place of the base policy, wherever it has foreseen the state.
        agent: On particles, the belief that the policy acts on.
        simulator: On particles, gives the true worlds.
        pending: On particles, slots whose results come first. They cost nothing, and what they gain isn't counted.
    """

    objective: Objective
    base_policy: BasePolicy
    horizon: int = MAX_STEPS
    grid: GridPolicy | TallyPolicy | None = None
    agent: Agent = WEIGHTED
    simulator: Callable[[Tables], Simulator] = field(default=Simulator, repr=False)
    pending: tuple[int, ...] = ()

    def simulator_of(self, state: State) -> Simulator:
        return self.simulator(required(state.beliefs, Tabulated).tables)


class RolloutBatch:
    """Rollouts on exact beliefs, whose outcomes come from their own predictives.

    A step scores its myopic VOC and not its realised gain. The two have the same mean, since the difference is a
    martingale, and the first has far less noise.
    """

    CONTROLS = 1

    def __init__(
        self, estimator: Continuation, macros: Tensor, random: CommonRandomNumbers, effort: Effort, stops: Stops
    ) -> None:
        self.estimator, self.macros, self.random, self.effort, self.stops = estimator, macros, random, effort, stops
        self.certify, self.price = estimator.objective.needs_proof, estimator.objective.price
        rules = len(stops.cost_weights or stops.lengths or [None])
        self.counted = macros.new_ones(len(macros), rules, dtype=torch.float64)  # whether each rule has gone on
        self.gains, self.lengths = torch.zeros_like(self.counted), torch.zeros_like(self.counted[0])
        self.controls = self.gains.new_zeros(*self.gains.shape, self.CONTROLS)  # variates, whose means are zero
        self.stages = torch.zeros_like(random.streams)
        self.shown = self.gains[:, :0]  # the last step's outcomes, if they were real
        self.step, self.steps, self.complete = 0, 0, True

    @property
    def rounds(self) -> float:
        """What Python has had to do whatever the batch's size, in steps of a simple batch."""
        return self.step

    def begin(self, origins: State, rows: Tensor) -> State:
        return origins.repeated(rows)

    def choose(self, state: State) -> Tensor:
        estimator, slots = self.estimator, torch.full_like(state.ids, HALT)
        if self.step and self.effort.expired:
            self.complete &= self.step >= max(estimator.horizon, self.macros.shape[1]) or not state.open.any()
            return slots
        if self.step < self.macros.shape[1]:
            found, places = ((state.actions.labels == self.macros[state.ids, self.step, None]) & state.open).max(-1)
            slots = places.masked_fill(~found, HALT)
        free = (slots == HALT) & state.open.any(-1) & (self.step < estimator.horizon)
        if self.step < self.macros.shape[1]:
            free &= self.macros[state.ids, self.step] != STOP_STEP
        if estimator.grid is not None and free.any():
            chosen, foreseen = estimator.grid.choose(state, self.stages[state.ids])
            slots, free = torch.where(free & foreseen, chosen, slots), free & ~foreseen
        if len(rows := free.nonzero()[:, 0]):
            own = state if len(rows) == len(state) else state.take(rows)
            rates = estimator.base_policy.rates(own, estimator.objective)
            slots[rows] = estimator.base_policy.choose(own, estimator.objective, rates)
            if self.step < self.macros.shape[1] and (bound := self.macros[own.ids, self.step] == ANY_STEP).any():
                slots[rows] = torch.where(bound, pick(own, rates, must_pay=False), slots[rows])
            if len(self.stops.cost_weights) > 1:
                floors = self.price * rates.new_tensor(self.stops.cost_weights)
                self.counted[own.ids] *= rates.amax(-1, keepdim=True) > floors
        if self.stops.lengths:
            self.counted *= slots.new_tensor(self.stops.lengths) > self.step
        self.step += 1
        return slots

    def respond(self, state: State, slots: Tensor) -> list[State]:
        after, gains = self._stepped(state, slots)
        self.gains.index_add_(0, state.ids, gains[:, None] * self.counted[state.ids])
        if grid := self.estimator.grid:
            labels = state.at(state.actions.labels, slots)
            self.stages[state.ids] = grid.after(self.stages[state.ids], labels, self.shown)
        self.steps, self.lengths = self.steps + len(state), self.lengths + self.counted[state.ids].sum(0)
        return [after]

    def _stepped(self, state: State, slots: Tensor) -> tuple[State, Tensor]:
        """The next states, and the net gains."""
        options, charges = state.at(state.actions.options, slots), self.price * state.at(state.actions.costs, slots)
        uniforms, beliefs = self.random.next(state, slots), state.beliefs
        if isinstance(beliefs, Tabulated) and not all(
            tabulated_faithfully(beliefs.tables, o) for o in distinct(options)
        ):
            worlds, seed = quantile_index(beliefs.weights, uniforms(0)), int(uniforms(1).sum() * 2**32)
            outcomes = self.estimator.simulator_of(state).outcomes(tuple(worlds.tolist()), seed)
            shown = by_each(options, lambda option, rows: outcomes.of(option, rows, 0 * rows))
            after, summed = state.updated(slots, shown), False
        else:
            # The outcomes of several counts together are too many to sum at every step.
            several = any(beliefs.layout(option).width > 1 for option in distinct(options)) and state.listable(slots)
            summed = isinstance(beliefs, Tabulated) or (not several and state.exact_myopic(options))
            after = state.drawn(slots, uniforms)
        if self.certify:
            return after, -charges
        if summed and state.fixed_decisions:
            expected = state.myopic(slots[:, None])
            surprise = (after.best() - state.best())[:, None] - expected
            self._control(state.ids, surprise)
            return after, expected[:, 0] - charges
        if not state.fixed_decisions or state.beliefs.scoring_rule:
            return after, after.best() - state.best() - charges
        return after, after.best() - after.means.gather(1, state.leaders[:, None])[:, 0] - charges

    def _control(self, ids: Tensor, news: Tensor) -> None:
        """Add `news [B, CONTROLS]` to the control variates of the rules that have gone on."""
        self.controls.index_add_(0, ids, news[:, None] * self.counted[ids, :, None])

    def settle(self, state: State) -> None:
        if self.certify:
            self.gains[state.ids] += state.stop_values(self.estimator.objective)[:, None]
