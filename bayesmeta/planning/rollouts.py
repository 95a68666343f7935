"""Sampled rollouts: run a macro of computations, then a base policy, and score what it gained."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..core.objectives import Objective
from ..core.seeds import derive
from ..episodes import HALT, MAX_STEPS, play
from ..inference.batched.base import padded
from ..inference.batched.hashing import mix, uniforms
from ..inference.batched.likelihoods import LikelihoodTable
from ..inference.batched.state import State
from ..inference.batched.weighted import WeightedBeliefs, by_option
from ..inference.families import quantile_index
from ..inference.population import ISLANDS
from .base_policy import BasePolicy

# Rollouts come in this many independent groups, whose spread gives the error.
GROUPS = ISLANDS  # on particles, each group holds out one island
MAX_GROUP_SIZE = 1_024
NO_MACRO = -1
# Python's overhead for one step of a batch, in the units of `State.step_seconds`.
STEP_OVERHEAD = 7e-4


def group_size(seconds: float, rows: int, steps: float, state: State) -> int:
    """The largest power of two that `rows` candidates can have in each group of rollouts; 0 if none fits."""
    each = (seconds / max(1.0, steps) - STEP_OVERHEAD) / (rows * GROUPS * state.step_seconds)
    return 0 if each < 1 else min(MAX_GROUP_SIZE, 2 ** int(math.log2(each)))


def macro_table(macros: list[tuple[int, ...]], like: Tensor) -> Tensor:
    """Scripts as one padded tensor, on the device of `like`."""
    width = max(map(len, macros))
    return like.new_tensor([(*macro, *[NO_MACRO] * (width - len(macro))) for macro in macros])


def error(groups: Tensor) -> Tensor:
    """The standard error of a mean over the last dimension, widened for having only `GROUPS` terms."""
    return (1.065 * groups.std(-1) / math.sqrt(GROUPS)).nan_to_num(0)


@dataclass(frozen=True)
class Scores:
    """`gains [candidates, cost_weights, GROUPS]`: mean net gains, whose mean over groups is the estimate."""

    gains: Tensor
    steps: float  # the mean length of a rollout


@dataclass(frozen=True)
class RolloutEstimator:
    """Plays rollouts of `base_policy`, for at most `horizon` steps and until the clock reads `deadline`."""

    objective: Objective
    base_policy: BasePolicy
    horizon: int = MAX_STEPS
    deadline: float = math.inf

    def run(self, origins: State, macros: Tensor, size: int, seed: int, cost_weights: tuple[float, ...] = ()) -> Scores:
        """`GROUPS * size` rollouts from each row of `origins`; `size` is a power of two.

        Each starts with its row of `macros [B, L]`, label numbers padded with NO_MACRO, for as long as those
        can run. All rows share random numbers. With `cost_weights`, one run scores each of those stopping mdp.
        """
        base_policy = replace(self.base_policy, cost_weight=min(cost_weights)) if cost_weights else self.base_policy
        numbers = origins.mdp.beliefs.footprint(1)[0] + 4 * origins.open.shape[1]
        at_once = max(1, (2**22 if origins.ids.device.type == "cpu" else 2**28) // numbers)
        rollouts = torch.arange(len(origins) * GROUPS * size, device=origins.ids.device)
        gains, lucks, steps = [], [], 0
        for piece in rollouts.split(at_once):
            rows, draws = piece // (GROUPS * size), piece % (GROUPS * size)
            kind = _Batch if origins.beliefs.exact else _HeldOutBatch
            batch = kind(
                replace(self, base_policy=base_policy),
                origins.repeated(rows),
                macros[rows],
                draws,
                size,
                seed,
                cost_weights,
            )
            play(batch.start, self.objective, batch.choose, batch, math.inf)
            gains.append(batch.gains * batch.weights)
            lucks.append(batch.luck)
            steps += batch.steps
        shape = (len(origins), GROUPS, size, -1)
        means = _without_luck(torch.cat(gains).view(shape), torch.cat(lucks).view(shape)).mean(2)
        return Scores(means.mT, steps / len(rollouts))


def _without_luck(gains: Tensor, luck: Tensor) -> Tensor:
    """`gains [B, GROUPS, size, T]` less their regression on `luck`, whose mean is zero.

    Each group's coefficient comes from the other groups, so that it adds no bias. Stratified draws already
    cancel what is smooth in the first outcomes, so the regression is used only where it does reduce the error.
    """
    centred = (gains - gains.mean((1, 2), keepdim=True)).nan_to_num(0, 0, 0)
    products, squares = ((luck * other).sum(2, keepdim=True) for other in (centred, luck))
    slopes = (products.sum(1, keepdim=True) - products) / (squares.sum(1, keepdim=True) - squares + 1e-300)
    adjusted = gains - slopes.clamp(-1, 0) * luck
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
        draws: Tensor,
        size: int,
        seed: int,
        cost_weights: tuple[float, ...],
    ) -> None:
        self.estimator, self.start, self.macros, self.size = estimator, start, macros, size
        self.certify = estimator.objective.needs_proof
        self.groups, self.places = draws // size, draws % size
        self.group_keys = mix(self.groups + derive(seed))
        self.runs = torch.zeros(len(start), 1, dtype=torch.int32, device=draws.device)
        self.floors = start.budget.new_tensor(cost_weights or [0.0]) * estimator.objective.price
        self.counted = start.budget.new_ones(len(start), len(self.floors))
        self.gains, self.luck = torch.zeros_like(self.counted), torch.zeros_like(self.counted)
        self.weights: Tensor | float = 1.0
        self.lost = torch.zeros_like(draws, dtype=torch.bool)  # no particle explains what was seen, so they stop
        self.step = self.steps = 0

    def choose(self, state: State) -> Tensor:
        estimator, slots = self.estimator, torch.full_like(state.ids, HALT)
        if self.step < self.macros.shape[1]:
            found, places = ((state.actions.labels == self.macros[state.ids, self.step, None]) & state.open).max(-1)
            slots = places.masked_fill(~found, HALT)
        free = (slots == HALT) & state.open.any(-1) & ~self.lost[state.ids]
        if self.step < estimator.horizon and time.monotonic() < estimator.deadline and free.any():
            rows = free.nonzero()[:, 0]
            own = state if len(rows) == len(state) else state.take(rows)
            rates = estimator.base_policy.rates(own, estimator.objective)
            slots[rows] = estimator.base_policy.choose(own, estimator.objective, rates)
            if len(self.floors) > 1:
                self.counted[own.ids] *= rates.amax(-1, keepdim=True) > self.floors
        self.step += 1
        return slots

    def _uniforms(self, ids: Tensor, keys: Tensor) -> Tensor:
        """A randomly shifted lattice: within a group, each coordinate falls once in each of `size` strata."""
        keys = mix(self.group_keys[ids] + keys)
        strata = self.places[ids] * (mix(keys) >> 32 | 1) & (self.size - 1)
        return (uniforms(keys) + strata.double() / self.size).frac_().clamp_min_(1e-16)

    def respond(self, state: State, slots: Tensor) -> list[State]:
        # The k-th run of a computation gets the same random number whatever came before it.
        labels = state.at(state.actions.labels, slots)
        self.runs = padded(self.runs, len(state.mdp.labels))
        runs = self.runs[state.ids, labels]
        self.runs[state.ids, labels] = runs + 1
        keys = labels.new_tensor(state.mdp.label_keys)[labels] + (runs.long() << 12)
        after, gross = self._stepped(state, slots, keys)
        gains = gross - self.estimator.objective.price * state.at(state.actions.costs, slots)
        self.gains.index_add_(0, state.ids, gains[:, None] * self.counted[state.ids])
        self.steps += len(state)
        return [after]

    def _stepped(self, state: State, slots: Tensor, keys: Tensor) -> tuple[State, Tensor | float]:
        after = state.drawn(slots, lambda element: self._uniforms(state.ids, keys + element))
        if self.certify:
            return after, 0.0
        options = state.at(state.actions.options, slots).bincount().nonzero()[:, 0].tolist()
        summed = isinstance(state.beliefs, WeightedBeliefs) or all(map(state.beliefs.exact_myopic, options))
        if summed and state.fixed_decisions:
            expected = state.myopic(slots[:, None])
            surprise = (after.best() - state.best())[:, None] - expected
            self.luck.index_add_(0, state.ids, surprise * self.counted[state.ids])
            return after, expected[:, 0]
        if not state.fixed_decisions or state.beliefs.logarithmic:
            return after, after.best() - state.best()
        return after, after.best() - after.means.gather(1, state.leaders[:, None])[:, 0]

    def settle(self, state: State) -> None:
        if self.certify:
            self.gains[state.ids[~state.certified()]] = -torch.inf


class _HeldOutBatch(_Batch):
    """Rollouts on particles, which would flatter themselves if they also supplied the truth.

    Group g acts on all particles but the g-th island. Its true world comes from that island, and the posterior on
    that island judges its decisions, which is the realised gain with the world averaged out.
    """

    def __init__(self, estimator: RolloutEstimator, start: State, macros: Tensor, draws: Tensor, *others: Any) -> None:
        super().__init__(estimator, start, macros, draws, *others)
        beliefs = start.beliefs
        assert isinstance(beliefs, WeightedBeliefs)
        self.tables, self.width = beliefs.tables, beliefs.weights.shape[1] // GROUPS
        self.island = self.groups[:, None] * self.width + torch.arange(self.width, device=draws.device)
        self.judges = beliefs.weights.gather(1, self.island).double()
        self.weights = GROUPS * self.judges.sum(-1, keepdim=True)
        self.truths = self.island[:, 0] + quantile_index(self.judges, self._uniforms(start.ids, 0 * start.ids - 1))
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
        assert isinstance(state.beliefs, WeightedBeliefs)
        ids, table, likelihood = state.ids[rows], self.tables.by_decision, self.tables.likelihood(option)
        choices = state.beliefs.take(rows).payoffs(rows.new_tensor([[option]]))[:, 0].max(1, keepdim=True).indices
        judged = table.view(-1, GROUPS, self.width).transpose(0, 1)[self.groups[ids]] * self.judges[ids, None].float()
        sums = judged @ likelihood.probs.view(GROUPS, self.width, -1)[self.groups[ids]]
        kept = sums.take_along_dim(state.leaders[rows, None, None], 1)
        return (sums.gather(1, choices) - kept).sum((1, 2)).double()

    def _stepped(self, state: State, slots: Tensor, keys: Tensor) -> tuple[State, Tensor | float]:
        assert isinstance(state.beliefs, WeightedBeliefs)
        uniform, ids, weights = self._uniforms(state.ids, keys), state.ids, state.beliefs.weights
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
