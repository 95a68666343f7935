"""Sampled rollouts: run a macro-action, then a base policy, and score what it gained."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.objectives import Objective
from ..episodes import HALT, MAX_STEPS, CommonRandomNumbers, play
from ..inference.batched.base import Uniforms
from ..inference.batched.likelihoods import LikelihoodTable, Tabulated
from ..inference.batched.state import State
from ..inference.batched.weighted import by_option
from ..inference.families import quantile_index
from .base_policy import BasePolicy
from .effort import BATCH_OVERHEAD, Effort
from .race import GROUPS

MAX_GROUP_SIZE = 1_024
NO_STEP = -1


def group_size(work: float, rows: int, steps: float, state: State) -> int:
    """The largest power of two that `rows` candidates can have in each group of rollouts; 0 if none fits."""
    each = (work / max(1.0, steps) - BATCH_OVERHEAD) / (rows * GROUPS * state.mdp.work.step)
    return 0 if each < 1 else min(MAX_GROUP_SIZE, 2 ** int(math.log2(each)))


class Scores(NamedTuple):
    """`gains [candidates, cost weights, GROUPS]`: mean net gains, whose mean over groups is the estimate."""

    gains: Tensor
    steps: float  # the mean length of a rollout
    work: float  # the numbers touched
    complete: bool  # False if the deadline stopped some early


@dataclass(frozen=True)
class RolloutEstimator:
    """Plays rollouts of `base_policy`, for at most `horizon` steps."""

    objective: Objective
    base_policy: BasePolicy
    horizon: int = MAX_STEPS

    def run(
        self, origins: State, macros: Tensor, size: int, seed: int, effort: Effort, cost_weights: Sequence[float] = ()
    ) -> Scores:
        """`GROUPS * size` rollouts from each row of `origins`; `size` is a power of two.

        Each starts with its row of `macros [B, L]`, label numbers padded with NO_STEP, for as long as those can
        run. All rows share random numbers. With `cost_weights`, one run scores each of those stopping rules.
        """
        policy = replace(self.base_policy, cost_weight=min(cost_weights, default=self.base_policy.cost_weight))
        particles = isinstance(origins.beliefs, Tabulated) and not origins.beliefs.exact
        estimator, kind = replace(self, base_policy=policy), _HeldOutBatch if particles else _Batch
        numbers = origins.mdp.work.size + 4 * origins.open.shape[1]
        at_once = max(1, (2**22 if origins.ids.device.type == "cpu" else 2**28) // numbers)
        rollouts = torch.arange(len(origins) * GROUPS * size, device=origins.ids.device)
        gains, controls, steps, batches, complete = [], [], 0, 0, True
        for piece in rollouts.split(at_once):
            draws, rows = piece // len(origins), piece % len(origins)  # so a deadline cuts all rows alike
            random = CommonRandomNumbers(draws // size, seed, draws % size, size)
            batch = kind(estimator, origins.repeated(rows), macros[rows], random, effort, cost_weights)
            play(batch.start, self.objective, batch.choose, batch, math.inf)
            gains.append(batch.gains * batch.weights)
            controls.append(batch.control_variate)
            steps, batches, complete = steps + int(random.runs.sum()), batches + batch.step, complete and batch.complete
        columns = (torch.cat(own).view(GROUPS, size, len(origins), -1).movedim(2, 0) for own in (gains, controls))
        work = steps * origins.mdp.work.step + batches * BATCH_OVERHEAD
        return Scores(_controlled(*columns).mean(2).mT, steps / len(rollouts), work, complete)


def _controlled(gains: Tensor, control_variate: Tensor) -> Tensor:
    """`gains [B, GROUPS, size, T]` less their regression on `control_variate`, whose mean is zero.

    Each group's coefficient comes from the other groups, so that it adds no bias. Stratified draws already
    cancel what is smooth in the first outcomes, so the regression is used only where it does reduce the error.
    """
    centred = (gains - gains.mean((1, 2), keepdim=True)).nan_to_num(0, 0, 0)
    products, squares = ((control_variate * other).sum(2, keepdim=True) for other in (centred, control_variate))
    slopes = (products.sum(1, keepdim=True) - products) / (squares.sum(1, keepdim=True) - squares + 1e-300)
    adjusted = gains - slopes.clamp(-1, 0) * control_variate
    return adjusted if adjusted.mean(2).var(1).sum() < 0.8 * gains.mean(2).var(1).sum() else gains


class _Batch:
    """Rollouts on exact beliefs, whose outcomes come from their own predictives.

    A step scores its myopic VOC and not its realised gain. The two have the same mean, since the difference is a
    martingale, and the first has far less noise.
    """

    def __init__(
        self,
        estimator: RolloutEstimator,
        start: State,
        macros: Tensor,
        random: CommonRandomNumbers,
        effort: Effort,
        cost_weights: Sequence[float],
    ) -> None:
        self.estimator, self.start, self.macros, self.random, self.effort = estimator, start, macros, random, effort
        self.certify = estimator.objective.needs_proof
        self.floors = start.budget.new_tensor(cost_weights or [0.0]) * estimator.objective.price
        self.counted = start.budget.new_ones(len(start), len(self.floors))
        self.gains, self.control_variate = torch.zeros_like(self.counted), torch.zeros_like(self.counted)
        self.weights: Tensor | float = 1.0
        self.lost = torch.zeros_like(start.open[:, 0])  # no particle explains what was seen, so they stop
        self.step, self.complete = 0, True

    def choose(self, state: State) -> Tensor:
        estimator, slots = self.estimator, torch.full_like(state.ids, HALT)
        if self.step < self.macros.shape[1]:
            found, places = ((state.actions.labels == self.macros[state.ids, self.step, None]) & state.open).max(-1)
            slots = places.masked_fill(~found, HALT)
        free = (slots == HALT) & state.open.any(-1) & ~self.lost[state.ids]
        going = self.step < estimator.horizon and free.any()
        if going and self.effort.expired:
            self.complete = False
        elif going:
            rows = free.nonzero()[:, 0]
            own = state if len(rows) == len(state) else state.take(rows)
            rates = estimator.base_policy.rates(own, estimator.objective)
            slots[rows] = estimator.base_policy.choose(own, estimator.objective, rates)
            if len(self.floors) > 1:
                self.counted[own.ids] *= rates.amax(-1, keepdim=True) > self.floors
        self.step += 1
        return slots

    def respond(self, state: State, slots: Tensor) -> list[State]:
        after, gross = self._stepped(state, slots, self.random.next(state, slots))
        gains = gross - self.estimator.objective.price * state.at(state.actions.costs, slots)
        self.gains.index_add_(0, state.ids, gains[:, None] * self.counted[state.ids])
        return [after]

    def _stepped(self, state: State, slots: Tensor, uniforms: Uniforms) -> tuple[State, Tensor | float]:
        after = state.drawn(slots, uniforms)
        if self.certify:
            return after, 0.0
        summed = isinstance(state.beliefs, Tabulated) or state.exact_myopic(state.at(state.actions.options, slots))
        if summed and state.fixed_decisions:
            expected = state.myopic(slots[:, None])
            surprise = (after.best() - state.best())[:, None] - expected
            self.control_variate.index_add_(0, state.ids, surprise * self.counted[state.ids])
            return after, expected[:, 0]
        if not state.fixed_decisions or state.beliefs.logarithmic:
            return after, after.best() - state.best()
        return after, after.best() - after.means.gather(1, state.leaders[:, None])[:, 0]

    def settle(self, state: State) -> None:
        if self.certify:
            self.gains[state.ids] += state.stop_values(self.estimator.objective)[:, None]


class _HeldOutBatch(_Batch):
    """Rollouts on particles, which would flatter themselves if they also supplied the truth.

    Group g acts on all particles but the g-th island. Its true world comes from that island, and the posterior on
    that island judges its decisions, which is the realised gain with the world averaged out.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        start, beliefs, self.groups = self.start, self.start.beliefs, self.random.streams
        assert isinstance(beliefs, Tabulated)
        self.tables, self.width = beliefs.tables, beliefs.weights.shape[1] // GROUPS
        self.island = self.groups[:, None] * self.width + torch.arange(self.width, device=start.ids.device)
        self.judges = beliefs.weights.gather(1, self.island).double()
        self.weights = GROUPS * self.judges.sum(-1, keepdim=True)
        self.truths = self.island[:, 0] + quantile_index(self.judges, self.random.uniforms(start.ids, 0 * start.ids))
        self.judges = _normalised(self.judges)
        outside = torch.ones_like(beliefs.weights).scatter_(1, self.island, 0)
        self.start = replace(start, beliefs=beliefs.reweighted(outside))

    def _judged(self, state: State) -> Tensor:
        """The value, in the judges' eyes, of what each row would now decide."""
        judges, island = self.judges[state.ids], self.island[state.ids]
        if self.tables.logarithmic:
            reports = state.means.clamp_min(1 / len(self.tables.weights)).log()
            return (judges * reports.gather(1, self.tables.utilities.argmax(-1)[island])).sum(-1)
        leaders = state.leaders[:, None]
        return (judges * self.tables.utilities[island, leaders]).sum(-1)

    def _foreseen(self, state: State, rows: Tensor, option: int) -> Tensor:
        """What the judges expect the rows' change of decision to gain, over all of an option's outcomes."""
        assert isinstance(state.beliefs, Tabulated)
        ids, table, likelihood = state.ids[rows], self.tables.by_decision, self.tables.likelihood(option)
        choices = state.beliefs.take(rows).payoffs(rows.new_tensor([[option]]))[:, 0].max(1, keepdim=True).indices
        judged = table.view(-1, GROUPS, self.width).transpose(0, 1)[self.groups[ids]] * self.judges[ids, None].float()
        sums = judged @ likelihood.probs.view(GROUPS, self.width, -1)[self.groups[ids]]
        kept = sums.take_along_dim(state.leaders[rows, None, None], 1)
        return (sums.gather(1, choices) - kept).sum((1, 2)).double()

    def _stepped(self, state: State, slots: Tensor, uniforms: Uniforms) -> tuple[State, Tensor | float]:
        assert isinstance(state.beliefs, Tabulated)
        uniform, ids, weights = uniforms(0), state.ids, state.beliefs.weights
        summed = state.fixed_decisions and not (self.certify or self.tables.logarithmic)
        expected = torch.zeros_like(state.budget)

        options = state.at(state.actions.options, slots)
        for option, rows in by_option(options) if summed else ():
            expected[rows] = self._foreseen(state, rows, option)

        def shown(likelihood: LikelihoodTable, rows: Tensor) -> Tensor:
            columns = quantile_index(likelihood.probs[self.truths[ids[rows]]], uniform[rows])
            likelihoods = likelihood.by_outcome.view(-1, GROUPS, self.width)[columns, self.groups[ids[rows]]]
            self.judges[ids[rows]] = _normalised(self.judges[ids[rows]] * likelihoods)
            if likelihood.has_zeros:
                self.lost[ids[rows]] |= torch.linalg.vecdot(weights[rows], likelihood.by_outcome[columns]) == 0
            return columns

        after = state.advanced(slots, *state.beliefs.observed(options, shown))
        if self.certify or summed:
            return after, expected
        # The old decision is judged afresh, so that a step which keeps it scores exactly zero.
        return after, self._judged(after) - self._judged(state)


def _normalised(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True).clamp_min(1e-300)
