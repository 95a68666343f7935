"""Sampled rollouts: run a macro-action, then a base policy, and score what it gained."""

import math
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from ..episodes import HALT, CommonRandomNumbers, play
from ..inference.batched.base import Work
from ..inference.batched.likelihoods import Tabulated
from ..inference.batched.state import State
from .effort import BATCH_OVERHEAD, Effort
from .race import GROUPS
from .real_batch import RealBatch, still_offered
from .rollout_batch import OWN_STOP, Continuation, RolloutBatch, Stops

MAX_GROUP_SIZE = 4_096


def on_particles(state: State) -> bool:
    """Whether the beliefs can't be trusted to draw their own outcomes, so that rollouts need real worlds."""
    return isinstance(state.beliefs, Tabulated) and not state.beliefs.exact


def group_size(work: float, each: float, steps: float) -> int:
    """The largest power of two of rollouts that fit in each group, if a step of one touches `each`; or 0."""
    fitting = (work / max(1.0, steps) - BATCH_OVERHEAD) / (GROUPS * each)
    return 0 if fitting < 1 else min(MAX_GROUP_SIZE, 2 ** int(math.log2(fitting)))


class Scores(NamedTuple):
    """`gains [candidates, stopping rules, GROUPS]`: mean net gains, whose mean over groups is the estimate."""

    gains: Tensor
    steps: float  # the mean length of a rollout
    work: float  # the numbers touched
    complete: bool  # False if the deadline stopped some early


@dataclass(frozen=True)
class RolloutEstimator(Continuation):
    """Plays and scores rollouts."""

    def seen(self, state: State) -> State:
        """`state`, with the kind of belief that the base policy was tuned on."""
        return self.agent.seen(self.simulator_of(state), state) if on_particles(state) else state

    def missed(self, state: State) -> float:
        """The share of the gain that its agent would lose without an ensemble."""
        return self.agent.missed(self.simulator_of(state), state) if on_particles(state) else 0.0

    def foreseen(self, state: State, count: int, effort: Effort) -> State:
        """`count` copies of a single state as it is `seen`, after rough draws of the pending results."""
        after = self.seen(state).repeated(state.ids.new_zeros(count))
        for step, slot in enumerate(takewhile(lambda _: not effort.expired, self.pending)):
            levels = (after.ids * (1 + 2 * step) + step) % count + 0.5  # a lattice
            if (slots := still_offered(after, slot)) is not None:
                after = after.drawn(slots, lambda _, own=levels: own.double() / count)  # type: ignore[misc]
        return after.with_budget(float(state.budget))

    def work(self, state: State) -> Work:
        """The counts for one rollout from `state`."""
        if not on_particles(state):
            return state.mdp.work
        one, offered = state.take(state.ids[:1] * 0), state.mdp.root_actions.labels.shape[1]
        simulator = self.simulator_of(one)
        own = self.agent.work(simulator, one, offered, self.base_policy)
        counts = zip(state.mdp.work, state.beliefs.work(offered), own, strict=True)
        size, update, step = (total - root + own for total, root, own in counts)
        return Work(int(size + simulator.companions(one) / 4), update, step + simulator.outcome_work(one))

    def run(
        self, origins: State, macros: Tensor, size: int, seed: int, effort: Effort, stops: Stops = OWN_STOP
    ) -> Scores:
        """`GROUPS * size` rollouts from each row of `origins`; `size` is a power of two.

        Each starts with its row of `macros [B, L]`, label numbers padded with NO_STEP, for as long as those can
        run. All rows share random numbers.
        """
        weight = min(stops.cost_weights, default=self.base_policy.cost_weight)
        estimator = replace(self, base_policy=replace(self.base_policy, cost_weight=weight))
        kind, numbers = RealBatch if on_particles(origins) else RolloutBatch, self.work(origins).size
        at_once = max(
            1, (2**22 if origins.ids.device.type == "cpu" else 2**28) // (numbers + 4 * origins.open.shape[1])
        )
        rollouts = torch.arange(len(origins) * GROUPS * size, device=origins.ids.device)
        gains, controls, steps, batches, complete = [], [], 0, 0.0, True
        for piece in rollouts.split(at_once):
            draws, rows = piece // len(origins), piece % len(origins)  # so a deadline cuts all rows alike
            random = CommonRandomNumbers(draws // size, seed, draws % size, size)
            batch = kind(estimator, macros[rows], random, effort, stops)
            play(batch.begin(origins, rows), self.objective, batch.choose, batch, math.inf)
            gains.append(batch.gains)
            controls.append(batch.control_variate)
            steps, batches, complete = steps + batch.steps, batches + batch.rounds, complete and batch.complete
        plain, control = (
            torch.cat(own).view(GROUPS, size, len(origins), -1).movedim(2, 0) for own in (gains, controls)
        )
        work = steps * self.work(origins).step + batches * BATCH_OVERHEAD
        return Scores(_controlled(plain, control, kind is RealBatch).mean(2).mT, steps / len(rollouts), work, complete)

    def misses(self, origin: State, plan: Tensor, size: int, seed: int, effort: Effort) -> Tensor:
        """`[GROUPS]`, on particles, the agent's squared errors in the utilities after a fixed `plan [L]`."""
        draws = torch.arange(GROUPS * size, device=origin.ids.device)
        random = CommonRandomNumbers(draws // size, seed, draws % size, size)
        batch = RealBatch(replace(self, horizon=0), plan.expand(len(draws), -1), random, effort, OWN_STOP)
        start = batch.begin(origin, 0 * draws)
        forecasts = start.means.clone()

        def choose(state: State) -> Tensor:
            forecasts[state.ids] = state.means
            return batch.choose(state)

        play(start, self.objective, choose, batch, math.inf)
        truth, leader = batch.simulator.utilities[batch.worlds], origin.leaders
        errors, leads = (own - own[:, leader] for own in (forecasts - truth, truth))
        scales = leads.square().mean(0).sqrt() - leads.mean(0).clamp_max(0)  # so hopeless decisions count for little
        return (errors / scales.clamp_min(1e-300)).square().sum(-1).view(GROUPS, size).mean(-1)

    def greedy(self, origin: State, size: int, seed: int, effort: Effort) -> list[int]:
        """A fixed plan: at each step, the label number that gains most for its cost over all of some rollouts."""
        draws, plan = torch.arange(GROUPS * size, device=origin.ids.device), list[int]()
        random = CommonRandomNumbers(draws // size, seed, draws % size, size)
        kind, policy = RealBatch if on_particles(origin) else RolloutBatch, replace(self.base_policy, guide="myopic")
        batch = kind(replace(self, grid=None), draws.new_zeros(len(draws), 0), random, effort, OWN_STOP)

        def choose(state: State) -> Tensor:
            if len(plan) >= self.horizon or not state.open.any() or effort.expired:
                return torch.full_like(state.ids, HALT)
            rates = (policy.rates(state, self.objective).nan_to_num(0) + 1e-300)[state.open]
            plan.append(int(state.actions.labels.expand_as(state.open)[state.open].bincount(rates).argmax()))
            return state.slots_by_number()[:, plan[-1]]

        play(batch.begin(origin, 0 * draws), self.objective, choose, batch, math.inf)
        return plan


def _controlled(gains: Tensor, control_variate: Tensor, real: bool) -> Tensor:
    """`gains [B, GROUPS, size, T]` less their regression on `control_variate`, whose mean is zero.

    Each group's coefficient comes from the other groups, so that it adds no bias. Stratified draws already
    cancel what is smooth in the first outcomes, so expected gains use the regression only where it does reduce the
    error. The `real` gains in true worlds always do, and rise with their control variate.
    """
    centred = (gains - gains.mean((1, 2), keepdim=True)).nan_to_num(0, 0, 0)
    products, squares = ((control_variate * other).sum(2, keepdim=True) for other in (centred, control_variate))
    slopes = (products.sum(1, keepdim=True) - products) / (squares.sum(1, keepdim=True) - squares + 1e-300)
    adjusted = gains - slopes.clamp(-1, 2 * real) * control_variate
    return adjusted if real or adjusted.mean(2).var(1).sum() < 0.8 * gains.mean(2).var(1).sum() else gains
