"""Sampled rollouts: run a macro-action, then a base policy, and score what it gained."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from ..episodes import HALT, MAX_STEPS, CommonRandomNumbers, play
from ..inference.batched.base import Work
from ..inference.batched.guesses import Guesses
from ..inference.batched.likelihoods import Tabulated
from ..inference.batched.state import State
from .effort import BATCH_OVERHEAD, Effort
from .race import GROUPS
from .real_batch import RealBatch, still_offered
from .rollout_batch import OWN_STOP, Continuation, RolloutBatch, Stops

MAX_GROUP_SIZE = 4_096

Method = TypeVar("Method", bound=Callable[..., Any])


def on_particles(state: State) -> bool:
    """Whether the beliefs can't be trusted to draw their own outcomes, so that rollouts need real worlds."""
    return isinstance(state.beliefs, Tabulated) and not state.beliefs.exact


def group_size(work: float, each: float, steps: float) -> int:
    """The largest power of two of rollouts that fit in each group, if a step of one touches `each`; or 0."""
    fitting = (work / max(1.0, steps) - BATCH_OVERHEAD) / (GROUPS * each)
    return 0 if fitting < 1 else min(MAX_GROUP_SIZE, 2 ** int(math.log2(fitting)))


def in_time(size: int, each: float, steps: float, clock: Effort) -> int:
    """`size`, or as many of those rollouts as should end by the deadline, since a batch that is cut short is lost."""
    if math.isinf(room := clock.room):
        return size * (not clock.expired)
    return min(size, group_size(0.9 * room - max(0.0, clock.pace.overhead - steps * BATCH_OVERHEAD), each, steps))


class Scores(NamedTuple):
    """`gains [candidates, stopping rules, GROUPS]`: mean net gains, whose mean over groups is the estimate."""

    gains: Tensor
    steps: float  # the mean length of a rollout
    lengths: list[float]  # the same under each stopping rule
    work: float  # the numbers touched
    complete: bool  # False if the deadline stopped some early


def _audited(method: Method) -> Method:
    """Where functions read the history, its rollouts use `Guesses`, and begin again if one proves wrong."""

    @wraps(method)
    def audited(self: Any, origins: State, *args: Any, **kwargs: Any) -> Any:
        call = lambda: method(self, origins.summarised(), *args, **kwargs)
        return call() if origins.mdp.static else Guesses.of(origins.mdp).audited(call)

    return cast(Method, audited)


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
        whole = state.mdp.work if state.mdp.static else Guesses.of(state.mdp).work
        if not on_particles(state):
            return whole
        one, offered = state.take(state.ids[:1] * 0), state.mdp.root_actions.labels.shape[1]
        simulator = self.simulator_of(one)
        own = self.agent.work(simulator, one, offered, self.base_policy)
        counts = zip(whole, state.beliefs.work(offered), own, strict=True)
        size, update, step = (total - root + own for total, root, own in counts)
        return Work(int(size + simulator.companions(one) / 4), update, step + simulator.outcome_work(one))

    @_audited
    def run(
        self, origins: State, macros: Tensor, size: int, seed: int, effort: Effort, stops: Stops = OWN_STOP
    ) -> Scores:
        """`GROUPS * size` rollouts from each row of `origins`; `size` is a power of two.

        Each starts with its row of `macros [B, L]`, label numbers padded with NO_STEP, for as long as those can
        run. All rows share random numbers.
        """
        weight, left = min(stops.cost_weights, default=self.base_policy.cost_weight), effort.left
        estimator = replace(self, base_policy=replace(self.base_policy, cost_weight=weight))
        kind, numbers = RealBatch if on_particles(origins) else RolloutBatch, self.work(origins).size
        at_once = max(
            1, (2**22 if origins.ids.device.type == "cpu" else 2**28) // (numbers + 4 * origins.open.shape[1])
        )
        rollouts = torch.arange(len(origins) * GROUPS * size, device=origins.ids.device)
        gains, controls, steps, batches, complete = [], [], 0, 0.0, True
        lengths = origins.budget.new_zeros(1)
        for piece in rollouts.split(at_once):
            draws, rows = piece // len(origins), piece % len(origins)  # so a deadline cuts all rows alike
            random = CommonRandomNumbers(draws // size, seed, draws % size, size)
            batch = kind(estimator, macros[rows], random, effort, stops)
            play(batch.begin(origins, rows), self.objective, batch.choose, batch, math.inf)
            gains.append(batch.gains)
            controls.append(batch.controls)
            lengths = lengths + batch.lengths / len(rollouts)
            steps, batches, complete = steps + batch.steps, batches + batch.rounds, complete and batch.complete
        plain, control = (torch.cat(own).unflatten(0, (GROUPS, size, -1)).movedim(2, 0) for own in (gains, controls))
        work, means = steps * self.work(origins).step + batches * BATCH_OVERHEAD, _controlled(plain, control).mean(2).mT
        if (seconds := left - effort.left) > 0:  # it is NaN with no deadline
            effort.pace.note(work, batches * BATCH_OVERHEAD, seconds)
        return Scores(means, steps / len(rollouts), lengths.tolist(), work, complete)

    @_audited
    def forecasts(self, origin: State, plan: Tensor, size: int, seed: int, effort: Effort) -> tuple[Tensor, Tensor]:
        """On particles, the utilities `[GROUPS * size, D]` that the agent expects after a `plan [L]`, and the true."""
        draws = torch.arange(GROUPS * size, device=origin.ids.device)
        random = CommonRandomNumbers(draws // size, seed, draws % size, size)
        batch = RealBatch(replace(self, horizon=0), plan.expand(len(draws), -1), random, effort, OWN_STOP)
        start = batch.begin(origin, 0 * draws)
        forecasts = start.means.clone()
        batch.taken, batch.price = batch.taken + MAX_STEPS, 0.0  # so that weak steps come in blocks from the first

        def choose(state: State) -> Tensor:
            forecasts[state.ids] = state.means
            return batch.choose(state)

        play(start, self.objective, choose, batch, math.inf)
        return forecasts, batch.simulator.utilities[batch.worlds]

    @_audited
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


def _controlled(gains: Tensor, controls: Tensor) -> Tensor:
    """`gains [B, GROUPS, size, T]` less their regression on the `controls [..., J]`, whose means are zero.

    Each group's coefficients come from the other groups, so that they add no bias. Stratified draws already cancel
    what is smooth in the first outcomes, so a single control is used only where it does reduce the error.
    """
    centred, count = (gains - gains.mean((1, 2), keepdim=True)).nan_to_num(0, 0, 0), controls.shape[-1]
    own = torch.einsum("bgstj,bgstk->bgtjk", controls, torch.cat([controls, centred[..., None]], -1))
    squares, products = (own.sum(1, keepdim=True) - own).split([count, 1], -1)
    if count == 1:
        adjusted = gains - (products / (squares + 1e-300))[:, :, None, :, 0, 0].clamp(-1, 0) * controls[..., 0]
        return adjusted if adjusted.mean(2).var(1).sum() < 0.8 * gains.mean(2).var(1).sum() else gains
    sizes = squares.diagonal(dim1=-2, dim2=-1)
    ridge = count / (GROUPS * gains.shape[2]) * sizes + 1e-6 * sizes.amax(-1, keepdim=True) + 1e-300
    slopes = torch.linalg.solve(squares + ridge.diag_embed(), products)[..., 0]
    return gains - torch.linalg.vecdot(slopes[:, :, None], controls)
