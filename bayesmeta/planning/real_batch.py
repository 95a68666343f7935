"""A batch of rollouts in true worlds, for beliefs that can't be trusted to draw their own outcomes."""

from dataclasses import replace

import torch
from torch import Tensor

from ..core.objectives import COST_TOLERANCE
from ..inference.batched.base import BeliefBatch, Repeating, distinct, padded, required
from ..inference.batched.likelihoods import LikelihoodTable, Tabulated
from ..inference.batched.state import State
from ..inference.batched.weighted import by_each
from .companions import weighed
from .outcomes import MAX_REPEATS_DRAWN
from .rollout_batch import RolloutBatch

# A block of repeats is at most this share of what is known of it, of the steps so far, and of those left.
GRAIN = 0.2
# Nor does one cost over this share of the value of perfect information, until the steps have been very many.
LATE = 0.015
# A decision that is behind by such a share of the value of perfect information is taken to win 1/e times as often.
HEDGES = (0.15, 0.6)


class RealBatch(RolloutBatch):
    """Rollouts on particles: only the agent approximates.

    Each has a true world, in which the user's own kernels give its outcomes and the true utility scores its
    decision. So however crude the agent's belief, the score is that of a plan which can be played.
    """

    CONTROLS = len(HEDGES) + 2

    @property
    def rounds(self) -> float:
        steps = (self.step + len(self.estimator.pending)) * self.estimator.agent.overhead(self.simulator)
        return steps + 2 * (self.outcomes.calls + self.companions.tabulated - self._calls) + self._blocks

    def begin(self, origins: State, rows: Tensor) -> State:
        origins = replace(origins, nodes=None, paths=None) if origins.mdp.static else origins
        self.simulator = simulator = self.estimator.simulator_of(origins)
        ids, groups = torch.arange(len(rows), device=rows.device), self.random.streams
        self.companions, self.sets, self.true = simulator.truths(
            origins, rows, groups, self.random.uniforms(ids, 0 * ids)
        )
        self.worlds, companions = self.companions.worlds[self.sets, self.true], self.companions.worlds.shape[1]
        self.chances = torch.full(
            (len(rows), companions), 1 / companions, dtype=simulator.tables.weights.dtype, device=rows.device
        )
        assert self.random.places is not None
        count = len(simulator.population.worlds)
        draws, self.places = (self.random.places * count + self.worlds).unique(return_inverse=True)
        self.outcomes = simulator.outcomes(tuple((draws % count).tolist()), self.random.seed + int(draws[-1]))
        self._calls, self._blocks = self.outcomes.calls + self.companions.tabulated, 0.0
        self.taken, self.held = torch.zeros_like(self.gains[:, 0]), _decisions(origins)[rows]
        self.means = self.companions.means(self.chances, self.sets, simulator.utilities)
        self._hedge(ids, origins.means[rows], self.means - self.companions.wholes[self.sets], origins)
        state = self.estimator.agent.begun(simulator, origins, rows, groups)
        for slot in self.estimator.pending:
            if self.effort.expired:
                self.complete = False
                break
            if (slots := still_offered(state, slot)) is not None:
                state = replace(self._stepped(state, slots)[0], budget=state.budget)
            self.controls.zero_()
        self.steps += len(state) * len(self.estimator.pending) // 2  # with nothing to choose, they are quicker
        return state

    def _stepped(self, state: State, slots: Tensor) -> tuple[State, Tensor]:
        ids, beliefs = state.ids, state.beliefs
        options, labels, costs = (state.at(getattr(state.actions, f), slots) for f in ("options", "labels", "costs"))
        runs, repeats = self.random.count(ids, labels), self._repeats(state, options, costs)
        if isinstance(beliefs, Repeating) and repeats.max() > 1:
            places, sets = self.places[ids], self.sets[ids]
            readings, likelihoods = self.outcomes.blocks(options, places, runs, repeats, self.companions, sets)
            self.random.runs[ids, labels] += ((repeats - 1) * (repeats <= MAX_REPEATS_DRAWN)).int()
            costs, self._blocks = costs * repeats, self._blocks + len(options.unique()) / 2
            after = replace(
                state, beliefs=beliefs.after(options, readings, repeats), budget=(state.budget - costs).clamp_min(0)
            )
        elif state.mdp.one_offs:
            after, likelihoods = self._one_off(state, slots)
        else:
            uniforms = self.random.uniforms(ids, labels.new_tensor(state.mdp.label_keys)[labels], runs)
            shown = by_each(options, lambda option, rows: self._shown(option, ids[rows], runs[rows], uniforms[rows]))
            after, self.shown = state.advanced(slots, _updated(state, options, shown), shown), shown
            likelihoods = self.companions.likelihoods(self.sets[ids], options, shown)
        self.taken[ids] += repeats
        return after, self._gains(state, after, likelihoods, costs)

    def _one_off(self, state: State, slots: Tensor) -> tuple[State, Tensor]:
        """The next states, and the likelihoods on the companions."""
        ids, beliefs, seed = state.ids, required(state.beliefs, Tabulated), self.outcomes.seed + self.step
        runner, calls = self.simulator.one_offs, self.simulator.one_offs.calls
        options, shown, seen, likelihoods = runner.stepped(
            state, slots, self.companions, self.sets[ids], self.true[ids], seed
        )
        self.outcomes.calls += runner.calls - calls
        shaped = replace(state)
        vars(shaped)["actions"] = state.actions._replace(options=options[:, None].expand_as(state.open))
        return shaped.advanced(slots, beliefs.reweighted(seen.to(beliefs.weights.dtype)), shown), likelihoods

    def _hedge(self, ids: Tensor, forecasts: Tensor, news: Tensor, state: State) -> None:
        """The `news [B, D + 1]` of `Companions.means` has mean zero, and foretells much of what later steps gain.

        They may end in a decision that is now close behind, or in the best one; and all is scaled by the weight.
        """
        scale = self.simulator.regret + 1e-100
        if rule := state.beliefs.scoring_rule:  # most of a gain is how far off the last report was
            scores = rule.score(self.held[ids], news[:, :-1])[:, None]
            self._control(ids, padded(torch.cat([scores, scale * news[:, -1:]], 1), self.CONTROLS))
        elif state.fixed_decisions and self.chances.shape[1] > 1:
            held = news.gather(1, self.held[ids])
            wins = (forecasts.T.contiguous() / (scale * news.new_tensor(HEDGES)[:, None, None])).softmax(1)
            foretold = (wins * (news[:, :-1] - held).T).sum(1).T
            self._control(ids, torch.cat([foretold, -held, scale * news[:, -1:]], 1))

    def _shown(self, option: int, ids: Tensor, runs: Tensor, uniforms: Tensor) -> Tensor:
        drawn = self.companions.drawn(option, self.sets[ids], self.true[ids], uniforms)
        return self.outcomes.of(option, self.places[ids], runs) if drawn is None else drawn

    def _gains(self, state: State, after: State, likelihoods: Tensor, costs: Tensor) -> Tensor:
        """`[B]`, what a step truly gained by any change of decision, less its price."""
        ids, sets, before = state.ids, self.sets[state.ids], self.means[state.ids]
        charges, held, decisions = (
            self.price * costs * (before[:, -1] if self.step > 1 else 1),
            self.held[ids],
            _decisions(after),
        )
        if state.fixed_decisions:  # until it learns something, an agent keeps the decision that all the particles chose
            moved = (after.means - state.means).abs().amax(-1) > 1e-5 * state.means.abs().amin(-1)
            decisions = torch.where(moved[:, None], decisions, held)
        if self.certify:
            return -charges
        chances = weighed(self.chances.index_select(0, ids), likelihoods, self.true[ids])
        self.chances.index_copy_(0, ids, chances)
        means = self.companions.means(chances, sets, self.simulator.utilities)
        if means.shape != before.shape:  # there are new decisions
            self.means = self.companions.means(self.chances, self.sets, self.simulator.utilities)
        else:
            self._hedge(ids, state.means, means - before, state)
        self.means[ids], self.held[ids] = means, decisions
        if rule := state.beliefs.scoring_rule:
            return rule.score(decisions, means[:, :-1]) - rule.score(held, means[:, :-1]) - charges
        return (means.gather(1, decisions) - means.gather(1, held))[:, 0] - charges

    def _repeats(self, state: State, options: Tensor, costs: Tensor) -> Tensor:
        """`[B]`, how often to run each row's option before looking again."""
        left = state.budget / costs + COST_TOLERANCE
        # Then no choice is left.
        settled = len(state.mdp.labels) == 1 and not self.price and self.step > self.macros.shape[1]
        most = left if settled else GRAIN * self.taken[state.ids].minimum(left)
        repeatable = state.mdp.static and state.done is None and self.estimator.grid is None
        if not (isinstance(state.beliefs, Repeating) and repeatable and self.step and most.max() >= 2):
            return torch.ones_like(options)
        longest = MAX_REPEATS_DRAWN if self.simulator.fresh else 2**40 // len(self.taken) // len(state.mdp.labels)
        if not settled or isinstance(state.beliefs, Tabulated):  # a quasi-likelihood suits only weak steps
            most = most.minimum(GRAIN * state.beliefs.worth(options))
        if self.price:  # a stop comes half a block late
            most = most.minimum(
                (LATE * self.simulator.regret / (self.price * costs)).maximum(self.taken[state.ids] / 16)
            )
        return most.clamp(1, longest).long()


def still_offered(state: State, slot: int) -> Tensor | None:
    """`[B]`, where each row has the computation of that `slot` at the root; None if some row has lost it."""
    if state.mdp.static:
        return 0 * state.ids + slot
    slots = state.slots_by_number(affordable=False)[:, state.mdp.root_actions.labels[0, slot]]
    return slots if (slots >= 0).all() else None


def _decisions(state: State) -> Tensor:
    """What stopping takes in each row: a column `[B, 1]`, or under a scoring rule the forecast `[B, D]`."""
    return state.means if state.beliefs.scoring_rule else state.leaders[:, None]


def _updated(state: State, options: Tensor, outcomes: Tensor) -> BeliefBatch:
    """An agent's beliefs after real outcomes. Particles read a number as the nearest one that they have a table for."""
    beliefs = state.beliefs
    if not isinstance(beliefs, Tabulated) or any(
        beliefs.tables.likelihood(option).kernel.widths is None for option in distinct(options)
    ):
        return beliefs.updated(options, outcomes)

    def nearest(likelihood: LikelihoodTable, rows: Tensor) -> Tensor:
        nodes = likelihood.kernel.outcomes[:, 0]
        return torch.searchsorted((nodes[1:] + nodes[:-1]) / 2, outcomes[rows, 0])

    return beliefs.observed(options, nearest)[0]
