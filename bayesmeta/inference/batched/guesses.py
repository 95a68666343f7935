"""The action sets of rollouts, whose kernels and costs are recalled by `Memo`s. What is on offer is always asked."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...core.hashing import row_keys
from .base import Work
from .mdp import MENU_CALLS, ActionSet, MetaMDP, Node, Uncovered
from .summaries import Memo, Summary

NODE = 7_000  # what a row's node and summary count as, in numbers touched

Result = TypeVar("Result")


class Refuted(Exception):
    """An audit found a wrong answer, so the rollouts must begin again."""


class Guesses:
    """What has been learned of the kernels and costs of one `MetaMDP`."""

    def __init__(self, mdp: MetaMDP) -> None:
        self.mdp, problem = mdp, mdp.problem
        self.options = Memo(self._option, problem.kernel_reads_history)
        self.costs = Memo(self._cost, problem.cost_reads_history)
        self.memos: list[Memo[Any]] = [self.options, self.costs]
        self._rows, self._work, self._counted = [0], [0.0], 0.0  # running totals, without the audits

    @classmethod
    def of(cls, mdp: MetaMDP) -> "Guesses":
        mdp.memory = mdp.memory or cls(mdp)
        return mdp.memory

    def _option(self, node: Node, number: int) -> int:
        self.mdp.calls += MENU_CALLS
        return self.mdp.options([self.mdp.labels[number]], node.history)[0]

    def _cost(self, node: Node, number: int) -> float:
        self.mdp.calls += MENU_CALLS // 2
        return self.mdp.problem.cost_of(self.mdp.labels[number], node.history)

    def summary(self, nodes: np.ndarray) -> Summary:
        """That of nodes which are equally far from the root."""
        places = {node: place for place, node in enumerate(dict.fromkeys(nodes))}
        like, self._counted = self.mdp.root_actions.labels, self.mdp.python_work
        summary = Summary.empty(like).take(like.new_zeros(len(places)))
        for steps in zip(*(node.steps()[::-1] for node in places), strict=True):
            width = max(len(step[3]) for step in steps)
            shown = self.mdp.root_actions.costs.new_tensor([own + [0.0] * (width - len(own)) for *_, own in steps])
            summary = summary.after(like.new_tensor([step[1] for step in steps]), row_keys(shown))
        return summary.take(like.new_tensor([places[node] for node in nodes]))

    def actions(self, nodes: np.ndarray, summary: Summary) -> ActionSet:
        labels, offered = self._offered(nodes, summary)
        options, costs = torch.zeros_like(labels), torch.full_like(labels, torch.inf, dtype=torch.float64)
        if offered.any():
            kernels, prices = (memo(nodes, summary, labels, offered) for memo in (self.options, self.costs))
            options = options.new_tensor(self.options.answers)[kernels]
            costs = torch.where(offered, costs.new_tensor(self.costs.answers)[prices], costs)
        found = ActionSet(labels, options, costs)
        return ActionSet(*(own[:1] for own in found)) if all((own == own[:1]).all() for own in found) else found

    def audit(self, nodes: np.ndarray, summary: Summary, labels: Tensor, everyone: bool = False) -> bool:
        """Whether the rows that are checked, of those that run `labels [B]`, had the right answers."""
        self._rows.append(self._rows[-1] + len(nodes))
        self._work.append(self._work[-1] + self.mdp.python_work - self._counted)
        right = [memo.audit(nodes, summary, labels, len(self._rows), everyone) for memo in self.memos]
        self._counted = self.mdp.python_work
        return all(right)

    def _offered(self, nodes: np.ndarray, summary: Summary) -> tuple[Tensor, Tensor]:
        """Label numbers `[B, M]`, and which of them are on offer."""
        mdp, (labels, _, costs) = self.mdp, self.mdp.root_actions
        if not callable(mdp.problem.computations):
            labels, offered = labels.expand(len(nodes), -1), costs.isfinite().expand(len(nodes), -1)
            return labels, offered if mdp.problem.repeat else offered & (summary.runs(labels) == 0)
        menus: dict[tuple[object, ...], int] = {}
        places = labels.new_tensor([menus.setdefault(node.available, len(menus)) for node in nodes])
        width = max(1, *map(len, menus))
        labels = labels.new_tensor([[*mdp.numbers(menu), *[-1] * (width - len(menu))] for menu in menus])[places]
        return labels.where(labels >= 0, labels.max().clamp_min(0)), labels >= 0

    @property
    def calls(self) -> float:
        """The work of a step's calls to the user's functions, over the later half of the steps, as they dwindle."""
        half = bisect_right(self._rows, self._rows[-1] // 2) - 1
        return (self._work[-1] - self._work[half]) / max(1, self._rows[-1] - self._rows[half])

    @property
    def work(self) -> Work:
        """`MetaMDP.work` for a rollout."""
        (size, update, step), extra = self.mdp.belief_work, NODE + self.calls
        return Work(size + 200, update + extra, step + extra)

    def audited(self, rollouts: Callable[[], Result]) -> Result:
        """`rollouts()`, begun again for as long as they turn out to have had a wrong answer."""
        while True:
            try:
                return rollouts()
            except Refuted:
                continue
            except Exception as error:  # after a wrong answer, the user's function may have met an impossible history
                if isinstance(error, Uncovered) or not any(memo.guesses for memo in self.memos):
                    raise
                for memo in self.memos:
                    memo.stop_guessing()
