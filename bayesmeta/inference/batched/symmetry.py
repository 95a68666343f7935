"""Keys that are equal for conjugate beliefs which differ only by a relabelling or by a constant utility.

The best decision's utility is a nest of sums and maxima of independent blocks: for arms one maximum, for a tree
one at each node. Swapping like terms of a sum or a maximum changes no value of computation, and a term that is
known matters only through its value. So each level hashes its terms without regard to order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...conjugate.kernels import Kernel
from ...core.hashing import mix, salts
from ...core.seeds import derive
from .base import KeysAhead
from .parts import Blocks


@dataclass
class Branch:
    """Some `decisions`: the `shared` blocks that pay them all alike, plus the best of the `children`.

    `tangled` blocks pay them differently and yet can't be split among children.
    """

    decisions: np.ndarray
    shared: np.ndarray
    tangled: np.ndarray
    children: list["Branch"] = field(default_factory=list)


def nested(coefficients: Sequence[np.ndarray]) -> Branch:
    """The nest of sums and maxima for blocks with these coefficients, each `[K, D]`."""
    pays = np.array([block.any(0) for block in coefficients])

    def branch(decisions: np.ndarray, blocks: np.ndarray) -> Branch:
        blocks = blocks[pays[np.ix_(blocks, decisions)].any(1)]
        columns = (coefficients[block][:, decisions] for block in blocks)
        alike = np.array([(column == column[:, :1]).all() for column in columns], dtype=bool)
        shared, rest = blocks[alike], blocks[~alike]
        sides = np.arange(len(decisions))
        for paid in pays[np.ix_(rest, decisions)]:  # decisions that share a block are on one side
            sides[np.isin(sides, sides[paid])] = sides[paid].min()
        if not sides.any():
            return Branch(decisions, shared, rest)
        return Branch(decisions, shared, rest[:0], [branch(decisions[sides == s], rest) for s in np.unique(sides)])

    return branch(np.arange(pays.shape[1]), np.arange(len(pays)))


def _offer_keys(kernels: Sequence[Kernel], costs: Sequence[float]) -> list[int]:
    """A key for each computation, which leaves out the block that it reads."""
    return [derive(0, [r.signature for r in k.readings], cost) for k, cost in zip(kernels, costs, strict=True)]


class ArmKeys(KeysAhead):
    """Keys for arms of a `counted` family. They are sums over the arms, so a child's follows from its parent's."""

    @staticmethod
    def applies(beliefs: Any) -> bool:
        """Whether each block has a decision to itself, and every computation can be repeated and summed."""
        part, catalogue = beliefs.parts[0], beliefs.catalogue
        if (len(beliefs.parts), catalogue.uniform) != (2, 0) or not part.readings.family.counted:
            return False
        if (arms := part.stakes.own_arms) is None or not arms[1].any(1).all() or arms[0].bincount().max() > 1:
            return False
        small = all(catalogue.outcome_count(option) <= 32 for option in range(len(catalogue.kernels)))
        return small and catalogue.structure.problem.repeat

    def __init__(self, root: Any, kernels: Sequence[Kernel], options: Tensor, costs: Sequence[float]) -> None:
        part, self.options = root.parts[0], options[None]
        offsets, offered = root.catalogue.structure.utility.offset, [0] * part.state.shape[1]
        for kernel, key in zip(kernels, _offer_keys(kernels, costs), strict=True):
            offered[kernel.readings[0].block] += key
        self.fractions = part.state[0].frac()  # counts add whole numbers, so these never change
        arms = zip(*(own.tolist() for own in part.stakes.own_arms), self.fractions.tolist(), offered, strict=True)
        kinds = [derive(0, pays, offsets[decision], *rest) for decision, pays, *rest in arms]
        self.kinds = options.new_tensor(kinds)
        self.salts = salts(part.state.shape[2], options.device).tolist()

    def _counted(self, counts: Tensor) -> Tensor:
        return sum(column * salt for column, salt in zip(counts.round().long().unbind(-1), self.salts, strict=True))  # type: ignore[return-value]

    def __call__(self, beliefs: Any, done: Tensor | None) -> Tensor:
        return mix(self.kinds + self._counted(beliefs.parts[0].state - self.fractions)).sum(-1)

    def after(self, beliefs: Any) -> tuple[Tensor, Tensor, Tensor]:
        part = beliefs.parts[0]
        state, terms, blocks = part.select(self.options)
        outcomes, probs = part.family.outcomes(state, terms)
        arms = self.kinds + self._counted(part.state - self.fractions)
        own = mix(arms)
        others = own.sum(-1, keepdim=True) - own[:, blocks[0]]
        added = self._counted(part.family.evidence(state, [term[:, :, None] for term in terms], outcomes))
        return outcomes, probs, mix(arms[:, blocks[0], None] + added).add_(others[..., None])


class Symmetry:
    """Keys for the beliefs that descend from `parts`, some of them `apart`, when `kernels` are on offer at `costs`."""

    def __init__(
        self,
        parts: Sequence[Any],
        apart: Sequence[Blocks],
        kernels: Sequence[Kernel],
        costs: Sequence[float],
        symmetric: bool,
    ) -> None:
        self.device = parts[0].readings.device
        blocks = [(part.readings.family, b) for part in parts[:-1] for b in range(part.keys().shape[1])]
        number = {block: n for n, block in enumerate(blocks)}
        touched = [{(r.family, r.block) for r in kernel.readings} & number.keys() for kernel in kernels]
        stakes = [part.stakes for part in apart]
        self.levels: list[tuple[Tensor, ...]] = []
        if not symmetric or len(stakes) < len(parts) or any(len(homes) > 1 for homes in touched):
            return
        if not all(stake.tabulable for stake in stakes):
            return
        homes = [number[next(iter(homes))] if homes else len(blocks) for homes in touched]
        self.homes, self.offers = self._tensor(homes), self._tensor(_offer_keys(kernels, costs))[:, None]
        coefficients = [block for stake in stakes[:-1] for block in stake.values.cpu().numpy()]
        kinds = [0] * len(blocks)  # a block that pays nothing keeps kind 0, and so drops out of the key
        tangled = np.zeros(len(blocks), dtype=bool)
        branches = [nested(coefficients)]
        while branches:
            own = [(b, n) for n, branch in enumerate(branches) for b in (*branch.shared, *branch.tangled)]
            for branch in branches:
                tangled[branch.tangled] = True
                for block in (*branch.shared, *branch.tangled):
                    role = int(block) if tangled[block] else coefficients[block][:, branch.decisions[0]].tolist()
                    kinds[block] = derive(0, blocks[block][0].name, role) | 1
            children = [(child, n) for n, branch in enumerate(branches) for child in branch.children]
            widest = max(len(branch.decisions) for branch in branches)
            columns: list[Any] = [[np.resize(branch.decisions, widest) for branch in branches]]
            columns += [[b for b, _ in own], [n for _, n in own], [n for _, n in children]]
            self.levels.append(tuple(map(self._tensor, columns)))
            branches = [child for child, _ in children]
        self.kinds, self.tangled = self._tensor(kinds)[:, None], self._tensor(tangled).bool()[:, None]
        # By the least stake, or a huge one that is out of the running would hide all the differences that matter.
        self.unit = 1e-11 * min(
            (float(np.abs(block[block != 0]).min()) for block in coefficients if block.any()), default=1
        )

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(np.array(values, dtype=np.int64), device=self.device)

    def __call__(self, beliefs: Any, done: Tensor | None) -> Tensor:
        parts, means = beliefs.parts[:-1], beliefs.means  # the last part is pure noise
        states = torch.cat([part.keys() for part in parts], -1)
        if not self.levels:
            states = states if done is None else torch.cat([states, done.long()], -1)
            return mix(states * salts(states.shape[1], self.device, 1)).sum(-1)
        # From here on beliefs are the last dimension, so that every step works on whole rows.
        offers = self.offers if done is None else self.offers * ~done.T
        offered = offers.new_zeros(len(self.kinds) + 1, offers.shape[1]).index_add_(0, self.homes, offers)[:-1]
        live = offered != 0
        if any(part.family.tabular for part in parts):
            live = live & torch.cat([_uncertain(part) for part in parts], -1).T
        terms = mix((states.T.contiguous() + offered) * self.kinds) * (live | self.tangled)
        means = means.T.contiguous()
        below: Any = None
        for decisions, blocks, owners, parents in reversed(self.levels):
            values = means[decisions].amax(1)
            keys = terms.new_zeros(values.shape).index_add_(0, owners, terms[blocks])
            if below is not None:
                keys += self._maximum(below[0], below[1], parents, values)
            below = keys, values
        return below[0][0]

    def _maximum(self, keys: Tensor, values: Tensor, parents: Tensor, tops: Tensor) -> Tensor:
        """The key of the maximum under each parent, from its children's keys and values. Zero means known."""
        behind = (tops[parents] - values).div_(self.unit).round_().view(torch.int64)
        live = keys != 0
        total = keys.new_zeros(tops.shape).index_add_(0, parents, mix(keys + mix(behind)) * live)
        if live.all():
            return mix(total)
        never = torch.iinfo(torch.int64).max
        known = behind.masked_fill_(live, never)
        nearest = torch.full_like(total, never).scatter_reduce_(0, parents[:, None].expand_as(known), known, "amin")
        return mix(total + mix(nearest - never)) * (total != 0)


def _uncertain(part: Blocks) -> Tensor:
    if part.family.tabular:
        return part.state.isfinite().sum(-1) > 1
    return torch.ones_like(part.state[..., 0], dtype=torch.bool)
