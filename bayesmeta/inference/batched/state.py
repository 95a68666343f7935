"""States of the metalevel decision process: beliefs, with what may run next and the budget left."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.hashing import float_keys, mix, row_keys
from ...core.history import History, Label
from ...core.objectives import Objective, fits
from ...program.rows import firsts
from ...program.runner import Program
from ..scoring_rules import Quadratic
from ..utility_table import best_value
from .base import (
    BeliefBatch,
    Bounded,
    Branches,
    Keyed,
    Listing,
    Lookahead,
    NormalApproximation,
    Possibilities,
    Uniforms,
    distinct,
    padded,
    required,
)
from .guesses import Guesses, Refuted
from .mdp import SAMPLED_OUTCOMES, ActionSet, MetaMDP
from .summaries import Summary

# The numbers in the beliefs that such values build at once.
MAX_CHILD_NUMBERS = 2**23


@dataclass(frozen=True)
class State:
    """B states that descend from one root.

    Attributes:
        budget: `[B]`, what is left to spend.
        ids: `[B]`, the episode that each row belongs to.
        done: `[B, M]`, the slots used up, when computations run once and the action set is otherwise fixed.
        nodes: Each row's `Node`, when histories are followed; `paths [B, 2]` hash them with and without order.
        summary: Only in rollouts, whose kernels and costs then come from `Guesses`.
    """

    mdp: MetaMDP
    beliefs: BeliefBatch
    budget: Tensor
    ids: Tensor
    done: Tensor | None = None
    nodes: np.ndarray | None = None
    paths: Tensor | None = None
    summary: Summary | None = None

    @classmethod
    def stopped(cls, program: Program, beliefs: BeliefBatch, history: History) -> "State":
        """A batch of one that is only asked about decisions, so no kernel is looked at."""
        mdp, budget = MetaMDP(program, beliefs, history), beliefs.means.new_zeros(1)
        state = cls(mdp, beliefs, budget, budget.long())
        if not mdp.static:
            return state.following_histories()
        return state if isinstance(beliefs, Keyed) else replace(state, paths=state.ids.new_zeros(1, 2))

    @classmethod
    def root(cls, program: Program, beliefs: BeliefBatch, history: History, budget: float) -> "State":
        """A batch of one."""
        state = cls.stopped(program, beliefs, history)
        unused = torch.zeros_like(state.mdp.root_actions.costs, dtype=torch.bool)
        done = unused if state.mdp.static and not program.problem.repeat else None
        return replace(state, budget=state.budget + budget, done=done)

    def following_histories(self) -> "State":
        """This root, keeping the history of each row from here on."""
        return replace(self, nodes=np.array([self.mdp.root]), paths=self.ids.new_zeros(1, 2))

    def summarised(self) -> "State":
        """This state for rollouts, which must be run through `Guesses.audited`."""
        if self.mdp.static or self.nodes is None or self.summary is not None:
            return self
        return replace(self, summary=Guesses.of(self.mdp).summary(self.nodes))

    def __len__(self) -> int:
        return len(self.budget)

    @property
    def histories(self) -> list[History]:
        assert self.nodes is not None, "only a state that is following_histories() has them"
        return [node.history for node in self.nodes]

    def take(self, rows: Tensor) -> "State":
        nodes = None if self.nodes is None else self.nodes[rows.cpu().numpy()]
        done, paths = (None if x is None else x.index_select(0, rows) for x in (self.done, self.paths))
        summary = self.summary and self.summary.take(rows)
        own = State(self.mdp, self.beliefs.take(rows), self.budget[rows], self.ids[rows], done, nodes, paths, summary)
        # Fewer rows may need fewer slots, unless the computations are a fixed list.
        if summary and (actions := vars(self).get("actions")) and not callable(self.mdp.problem.computations):
            vars(own)["actions"] = actions if len(actions.labels) == 1 else ActionSet(*(x[rows] for x in actions))
        return own

    def repeated(self, rows: Tensor) -> "State":
        """Copies of `rows`, as new episodes numbered from 0."""
        return replace(self.take(rows), ids=torch.arange(len(rows), device=rows.device))

    def with_budget(self, budget: float) -> "State":
        return replace(self, budget=torch.full_like(self.budget, budget))

    def distinct(self) -> tuple["State", Tensor]:
        """One row for each distinct state, and the position among them of each original row."""
        places = (self.keys() + mix(float_keys(self.budget))).unique(return_inverse=True)[1]
        return self.take(firsts(places)), places

    def pieces(self, size: int) -> Iterator["State"]:
        """The rows in order, at most `size` at a time."""
        if len(self) <= size:
            yield self
        else:
            yield from map(self.take, torch.arange(len(self), device=self.ids.device).split(size))

    @cached_property
    def actions(self) -> ActionSet:
        if self.mdp.static or self.nodes is None:
            return self.mdp.root_actions
        return Guesses.of(self.mdp).actions(self.nodes, self.summary) if self.summary else self.mdp.actions(self.nodes)

    @cached_property
    def open(self) -> Tensor:
        """`[B, M]`, the slots that are available and affordable."""
        affordable = fits(self.actions.costs, self.budget.clamp_max(1e300)[:, None])
        return affordable if self.done is None else affordable & ~self.done

    @property
    def last(self) -> Tensor:
        """`[B, M]`, the slots after which nothing is affordable."""
        return ~fits(self.mdp.cheapest, self.budget[:, None] - self.actions.costs) & (self.mdp.cheapest > 0)

    def slots_by_number(self, affordable: bool = True) -> Tensor:
        """`[B, labels]`, the slot where each label number is on offer, or -1."""
        offered = self.open if affordable else self.with_budget(torch.inf).open
        labels, known = self.actions.labels.expand_as(offered), len(self.mdp.labels)
        places = torch.arange(labels.shape[1], device=labels.device).expand_as(labels)
        return labels.new_full((len(self), known + 1), -1).scatter_(1, labels.masked_fill(~offered, known), places)

    def slots(self, computations: Sequence[Label], affordable: bool = True) -> Tensor:
        """`[B, C]`, the slot where each computation is on offer, or -1."""
        numbers = self.ids.new_tensor([self.mdp.number(computation) for computation in computations])
        return self.slots_by_number(affordable)[:, numbers]

    def at(self, table: Tensor, slots: Tensor) -> Tensor:
        """`[B]`, the entry of an action set's `table` at each row's slot."""
        return table[0][slots] if len(table) == 1 else table.gather(1, slots[:, None])[:, 0]

    def advanced(self, slots: Tensor, beliefs: BeliefBatch, outcomes: Tensor) -> "State":
        """The states after running `slots`, given the beliefs that `outcomes` led to."""
        actions, nodes, paths, summary = self.actions, self.nodes, self.paths, self.summary
        done = None if self.done is None else self.done.scatter(1, slots[:, None], True)
        if paths is not None:
            labels, shown = self.at(actions.labels, slots), row_keys(outcomes)
            if summary and nodes is not None and not Guesses.of(self.mdp).audit(nodes, summary, labels):
                raise Refuted
            summary = summary and summary.after(labels, shown)
            step = mix(shown + labels.new_tensor(self.mdp.label_keys)[labels])
            paths = torch.stack([mix(paths[:, 0] + step), paths[:, 1] + step], -1)
            if nodes is not None:
                nodes = self.mdp.children(nodes, paths[:, 0], labels, self.at(actions.options, slots), outcomes)
        budget = (self.budget - self.at(actions.costs, slots)).clamp_min(0)
        return State(self.mdp, beliefs, budget, self.ids, done, nodes, paths, summary)

    def updated(self, slots: Tensor, outcomes: Tensor) -> "State":
        return self.advanced(slots, self.beliefs.updated(self.at(self.actions.options, slots), outcomes), outcomes)

    def drawn(self, slots: Tensor, uniforms: Uniforms) -> "State":
        return self.advanced(slots, *self.beliefs.drawn(self.at(self.actions.options, slots), uniforms))

    def listable(self, slots: Tensor) -> bool:
        """Whether the outcomes of each row's slot are few enough to sum."""
        beliefs, options = self.beliefs, self.at(self.actions.options, slots)
        return isinstance(beliefs, Listing) and all(map(beliefs.listable, distinct(options)))

    def branches(self, slots: Tensor) -> Branches:
        """The outcomes of slots that are `listable`."""
        return required(self.beliefs, Listing).branches(self.at(self.actions.options, slots))

    def exact_myopic(self, options: Tensor) -> bool:
        """Whether `myopic` involves no sampling for any of `options`."""
        return isinstance(self.beliefs, Lookahead) and all(map(self.beliefs.exact_myopic, distinct(options)))

    def admits(self, slots: Tensor, outcomes: Tensor) -> Tensor:
        """`[B]`, whether `updated` can be trusted with outcomes from outside the model."""
        if not isinstance(self.beliefs, Possibilities):
            return torch.ones_like(slots, dtype=torch.bool)
        return self.beliefs.admits(self.at(self.actions.options, slots), outcomes)

    def children(self, slots: Tensor) -> tuple["State", Tensor, Tensor]:
        """The states after every outcome of `slots`, the row that each comes from, and its probability."""
        parents, outcomes, probs = self.branches(slots)
        return self.take(parents).updated(slots[parents], outcomes), parents, probs

    @property
    def fixed_decisions(self) -> bool:
        return not callable(self.mdp.problem.decisions)

    @cached_property
    def _ranks(self) -> Tensor | None:
        """`[B, D]` each decision's place in its row's list (D if absent), when decisions depend on history."""
        if self.fixed_decisions or self.nodes is None:
            return None
        menus: dict[tuple[int, ...], int] = {}
        places = [menus.setdefault(node.decisions, len(menus)) for node in self.nodes]
        ranks = np.full((len(menus), len(self.beliefs.decisions)), np.inf)
        for row, own in enumerate(menus):
            ranks[row, list(own)] = range(len(own))
        return torch.from_numpy(ranks[places]).to(self.ids.device)

    def _open_only(self, measure: Callable[[], Tensor], closed: Any) -> Tensor:
        ranks = self._ranks  # first, as it may add decisions
        return measure() if ranks is None else measure()[:, : ranks.shape[1]].masked_fill(ranks.isinf(), closed)

    @cached_property
    def means(self) -> Tensor:
        """`BeliefBatch.means`, with minus infinity for the decisions that are not open."""
        return self._open_only(lambda: self.beliefs.means, -torch.inf)

    def best(self) -> Tensor:
        """`[B]`, the value of stopping now, up to a term whose expectation no computation changes."""
        return best_value(self.means, self.beliefs.scoring_rule)

    @cached_property
    def leaders(self) -> Tensor:
        """`[B]`, the column of the Bayes decision; ties go to declaration order."""
        top = self.means.amax(-1, keepdim=True)
        tied = self.means >= top - 1e-12 * top.abs()
        return tied.byte().argmax(-1) if self._ranks is None else self._ranks.masked_fill(~tied, torch.inf).argmin(-1)

    def certified(self) -> Tensor:
        """`[B]`, whether some decision is proved to have zero loss."""
        proved = torch.zeros_like(self.ids, dtype=torch.bool)
        if isinstance(self.beliefs, Possibilities):
            proved = self._open_only(self.beliefs.flawless, False).any(-1)
        if self.mdp.problem.certificate and self.nodes is not None:
            proved |= proved.new_tensor([node.proof is not None for node in self.nodes])
        return proved

    def stop_values(self, objective: Objective) -> Tensor:
        """`[B]`, the net value of stopping: 0, or minus infinity where a proof is still needed."""
        zeros = torch.zeros_like(self.budget)
        return zeros.masked_fill(~self.certified(), -torch.inf) if objective.needs_proof else zeros

    def decisions(self) -> list[Label]:
        """What stopping takes in each row: a certified decision, or else the Bayes decision."""
        columns, labels = self.leaders.tolist(), self.beliefs.decisions
        if isinstance(rule := self.beliefs.scoring_rule, Quadratic):
            return list(map(rule.report, self.means))
        if self.beliefs.scoring_rule:
            return [dict(zip(labels, row, strict=True)) for row in self.means.tolist()]
        if not self.mdp.problem.certificate or self.nodes is None:
            return [labels[column] for column in columns]
        return [labels[c] if node.proof is None else node.proof for node, c in zip(self.nodes, columns, strict=True)]

    def keys(self, symmetric: bool = False) -> Tensor:
        """`[B]`, equal for rows with the same future, budget aside; with `symmetric`, up to a relabelling."""
        if keyer := self.mdp.keyer(symmetric):
            return keyer(self.beliefs, self.done)
        assert self.paths is not None
        return self.paths[:, 1 if symmetric and not self.mdp.problem.order_matters else 0]

    @cached_property
    def _rows(self) -> int:
        """How many rows to weigh at once: enough to hide Python's overhead, few enough to stay in the cache."""
        step = 1_000 + self.beliefs.work(self.mdp.root_actions.labels.shape[1]).step
        return max(1, int((4e6 if self.ids.device.type == "cpu" else 5e8) / step))

    def _pieces(self, options: Tensor) -> Iterator[tuple[Lookahead, Tensor]]:
        """The beliefs and their `options`, a few rows at a time."""
        beliefs = required(self.beliefs, Lookahead)
        size = self._rows * max(1, self.actions.options.shape[1] // (4 * options.shape[1]))
        if len(self) <= size:
            yield beliefs, options
        else:
            for rows in torch.arange(len(self), device=options.device).split(size):
                yield beliefs.take(rows), options if len(options) == 1 else options[rows]

    @property
    def _looks_ahead(self) -> bool:
        # With no labels, no computation has ever been available, and slot 0 is only a filler.
        return isinstance(self.beliefs, Lookahead) and bool(self.mdp.labels)

    @property
    def has_signals(self) -> bool:
        """Whether `normal_approximation` says more than `myopic` does."""
        return self._looks_ahead and self.fixed_decisions and not self.beliefs.scoring_rule

    def normal_approximation(self) -> NormalApproximation:
        """That of the action set. Without `Lookahead`, repeats are taken to be worth what one run is."""
        options = self.actions.options
        if not self._looks_ahead:
            sds = self.myopic().clamp_min(0)[..., None] * (2 * torch.pi) ** 0.5
            return NormalApproximation(torch.zeros_like(sds), sds, torch.zeros_like(sds[..., 0]))
        found = [beliefs.normal_approximation(own) for beliefs, own in self._pieces(options)]
        if len(found) == 1:
            return found[0]
        width = max(own.gaps.shape[-1] for own in found)
        gaps, sds = (torch.cat([padded(own[field], width) for own in found]) for field in (0, 1))
        return NormalApproximation(gaps, sds, torch.cat([own.worth for own in found]))

    def information(self) -> Tensor:
        """`[B, M]` information gain of the action set."""
        options = self.actions.options
        if not self.mdp.labels:
            return self.budget.new_zeros(self.open.shape)
        return torch.cat([beliefs.information(own) for beliefs, own in self._pieces(options)])

    def evpi_bound(self) -> Tensor:
        """`[B]`, an upper bound on what all further computation could gain."""
        beliefs = self.beliefs
        return beliefs.evpi_bound() if isinstance(beliefs, Bounded) else torch.full_like(self.budget, torch.inf)

    def evpi(self, draws: int, seed: int) -> Tensor:
        """`[B]`, a rough value of perfect information; unless `Bounded`, that of the best single computation."""
        if not isinstance(self.beliefs, Bounded):
            return (self.myopic() * self.open).amax(-1)
        best = self.best()  # first, as it may add decisions
        locked = best_value(self.beliefs.means, self.beliefs.scoring_rule) - best
        return self.beliefs.regrets(draws, seed).mean(-1) + locked

    def myopic(self, slots: Tensor | None = None) -> Tensor:
        """Gross myopic VOC of the action set `[B, M]`, or of `slots [B, J]`."""
        options = self.actions.options if slots is None else self.actions.options.take_along_dim(slots, 1)
        if self.fixed_decisions and self._looks_ahead:
            return torch.cat([beliefs.myopic(own) for beliefs, own in self._pieces(options)])
        moves = (self.open if slots is None else self.open.gather(1, slots)).nonzero()
        values = self.budget.new_zeros(self.open.shape if slots is None else slots.shape)
        size = max(1, MAX_CHILD_NUMBERS // ((2 if self.beliefs.exact else SAMPLED_OUTCOMES) * self.mdp.work.size))
        for rows, places in (piece.T for piece in moves.split(size) if len(piece)):
            after = self.take(rows)._expected_best(places if slots is None else slots[rows, places])
            gains = after - self.best()[rows]
            values[rows, places] = gains * (gains.abs() > 1e-13 * after.abs())
        return values

    def _expected_best(self, slots: Tensor) -> Tensor:
        if self.listable(slots):
            children, parents, probs = self.children(slots)
        else:
            steps = torch.arange(len(self) * SAMPLED_OUTCOMES, device=slots.device)
            parents, probs = steps // SAMPLED_OUTCOMES, self.budget.new_tensor(1 / SAMPLED_OUTCOMES)
            lattice = lambda element: (steps * (1 + 6 * element) % SAMPLED_OUTCOMES + 0.5).double() / SAMPLED_OUTCOMES
            children = self.take(parents).drawn(slots[parents], lattice)
        return torch.zeros_like(self.budget).index_add_(0, parents, probs * children.best())
