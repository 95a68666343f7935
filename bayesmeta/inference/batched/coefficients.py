"""How each conjugate block enters a linear utility."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

# With more distinct roles than this, grouping the decisions saves nothing.
MAX_ROLES = 8


@dataclass(frozen=True)
class Coefficients:
    """`values [blocks, K, D]`: what each feature of each block adds to each decision's utility.

    Most blocks play few *roles*: an arm pays one decision and not the others, and a tree's node pays the paths
    through it. Only the best decision of each role can matter to a computation on that block.
    """

    values: Tensor

    @cached_property
    def _roles(self) -> tuple[Tensor, Tensor] | None:
        """Each role's coefficients `[blocks, K, G]` and members `[blocks, G, D]`; the most numerous is first."""
        values = self.values.cpu().numpy()
        marks = np.einsum("bkd,k->bd", values, np.random.default_rng(0).random(values.shape[1]) + 1)
        found = []
        for block in marks:
            _, firsts, roles, sizes = np.unique(block, True, True, True)
            if len(firsts) > MAX_ROLES:
                return None
            order = np.argsort(-sizes, kind="stable")
            found.append((firsts[order], roles == order[:, None]))
        width = max(2, *(len(firsts) for firsts, _ in found))
        scores = [values[b][:, np.resize(firsts, width)] for b, (firsts, _) in enumerate(found)]
        members = [np.resize(members, (width, values.shape[2])) for _, members in found]
        device = self.values.device
        return torch.tensor(np.array(scores), device=device), torch.tensor(np.array(members), device=device)

    @cached_property
    def arms(self) -> Tensor | None:
        """If each block sets just one decision apart, those decisions `[blocks]`."""
        if self._roles is None or self._roles[0].shape[-1] > 2 or self.values.shape[-1] < 2:
            return None
        scores, members = self._roles
        alone = (members[:, 1].sum(-1) == 1) | (scores[..., 0] == scores[..., 1]).all(-1)
        return members[:, 1].int().argmax(-1) if alone.all() else None

    @cached_property
    def _barred(self) -> Tensor:
        assert self._roles is not None
        return self.values.new_zeros(self._roles[1].shape).masked_fill(~self._roles[1], -torch.inf)

    @property
    def work(self) -> int:
        """The numbers that `contest` handles for one block."""
        roles = 1 if self._roles is None else self._roles[0].shape[-1]
        return 2 if self.arms is not None else roles * self.values.shape[-1]

    @cached_property
    def by_decision(self) -> Tensor:
        return self.values.permute(2, 0, 1).contiguous()

    def _bests(self, means: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """The best expected utility in each role `[B, M, G]`, and the roles' coefficients."""
        if self._roles is None:
            return means[:, None], self.values[blocks]
        return (means[:, None, None] + self._barred[blocks]).amax(-1), self._roles[0][blocks]

    def _duel(self, means: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor] | None:
        """If there are just two roles: the second's lead `[B, M]`, and its coefficients less the first's."""
        if self._roles is None or self._roles[0].shape[-1] > 2:
            return None
        if self.arms is None:
            bests, scores = self._bests(means, blocks)
            return bests[..., 1] - bests[..., 0], scores.diff()[..., 0]
        top, leader = means.max(-1, keepdim=True)
        leads = (means - top).scatter_(1, leader, -torch.inf)
        leads.scatter_(1, leader, -leads.amax(-1, keepdim=True))
        arms = self.arms[blocks]
        if len(arms) > 1 or not in_order(arms[0], means.shape[1]):
            leads = leads.gather(1, arms.expand(len(means), -1))
        return leads, self._roles[0][blocks].diff()[..., 0]

    def contest(self, means: Tensor, blocks: Tensor, signed: bool = True) -> tuple[Tensor, Tensor]:
        """The rivals of the leading decision, as seen from `blocks [1 or B, M]`.

        Returns their gaps behind it `[B, M, G]`, and their coefficients less the leader's `[B, M, K, G]`. Unless
        `signed`, a lone rival's may have the wrong sign.
        """
        if (duel := self._duel(means, blocks)) is not None:
            lead, scores = duel
            if signed:
                scores = scores * (lead > 0).double().mul_(-2).add_(1)[..., None]
            return lead.abs_()[..., None], scores[..., None]
        bests, scores = self._bests(means, blocks)
        top, leader = bests.max(-1, keepdim=True)
        return top - bests, scores - scores.take_along_dim(leader[:, :, None], -1)


def in_order(positions: Tensor, count: int) -> bool:
    """Whether gathering `positions` from `count` items would change nothing."""
    return len(positions) == count and positions.tolist() == list(range(count))
