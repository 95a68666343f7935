"""An agent's myopic values where the decisions depend on what has run, with no call to the user's code for each."""

import torch
from torch import Tensor

from ..core.declined import Declined
from ..core.history import History
from ..core.outlines import from_outline
from ..inference.batched.base import Restricting, padded, required
from ..inference.batched.likelihoods import Tabulated
from ..inference.batched.mdp import MENU_CALLS, MetaMDP, Node
from ..inference.batched.state import State
from ..inference.batched.summaries import Memo


class Outlook:
    """Remembers which decisions each step opens and closes. It only guides choices."""

    def __init__(self) -> None:
        self._mdp: MetaMDP | None = None
        self._changes, self._turn = Memo(_changes), 0

    def myopic(self, state: State, slots: Tensor | None = None) -> Tensor:
        """`State.myopic`, which this falls back on if the beliefs are exact or some menu reads an outcome."""
        beliefs = state.beliefs
        if state.fixed_decisions or beliefs.exact or not isinstance(beliefs, Restricting) or not state.open.any():
            return state.myopic(slots)
        best = state.best()  # first, as that is when a menu may read an outcome
        if state.mdp.outlined is None or (allowed := self._allowed(state)) is None:
            return state.myopic(slots)
        gains = (beliefs.best_after(state.actions.options, allowed) - best[:, None]).masked_fill(~state.open, 0)
        return gains if slots is None else gains.gather(1, slots)

    def _allowed(self, state: State) -> Tensor | None:
        """`[B, M, D]`, the decisions that are open after each slot; None if that depends on its outcome."""
        if state.mdp is not self._mdp:
            self._mdp, self._changes = state.mdp, Memo(_changes)
        nodes, summary, memo = state.nodes, state.summarised().summary, self._changes
        assert nodes is not None and summary is not None
        labels, (rows, slots), self._turn = (
            state.actions.labels.expand_as(state.open),
            state.open.nonzero().T,
            self._turn + 1,
        )
        some = (self._turn + 7_919 * torch.arange(min(len(rows), 15)).to(rows)) % len(rows)
        memo.audit(
            nodes[rows[some].cpu().numpy()], summary.take(rows[some]), labels[rows[some], slots[some]], self._turn
        )
        used, places = memo(nodes, summary, labels, state.open).unique(return_inverse=True)
        changed = state.open.new_zeros(len(used), len(state.beliefs.decisions))
        for row, number in enumerate(used.tolist()):
            if (columns := memo.answers[number]) is None:
                return None
            changed[row, list(columns)] = True
        allowed = padded(state.means.isfinite(), changed.shape[1])[:, None] ^ changed[places]
        return allowed | ~allowed.any(-1, keepdim=True)


def _changes(node: Node, number: int) -> frozenset[int] | None:
    """The columns of the decisions that a run of that label number opens or closes; None if its outcome is read."""
    mdp = node.mdp
    mdp.calls += 2 * MENU_CALLS
    later = History._of([*node.history, (mdp.labels[number], 0.0)])
    if isinstance(decisions := from_outline(mdp.problem.decisions_at, later, len(mdp.root.history)), Declined):
        return None
    return frozenset(required(mdp.beliefs, Tabulated).tables.decision_columns(decisions)) ^ frozenset(node.decisions)
