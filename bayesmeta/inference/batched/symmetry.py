"""Keys that are equal for conjugate beliefs which differ only by a relabelling or by a constant utility.

The best decision's utility is a nest of sums and maxima of independent blocks: for arms one maximum, for a tree
one at each node. Swapping like terms of a sum or a maximum changes no value of computation, and a term that is
known matters only through its value. So each level hashes its terms without regard to order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.seeds import derive
from ...program.structure.readings import Kernel
from ..families import FiniteFamily
from .hashing import mix, salts
from .parts import Blocks, Correlated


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
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    pays = np.array([block.any(0) for block in coefficients])

    def branch(decisions: np.ndarray, blocks: np.ndarray) -> Branch:
        blocks = blocks[pays[np.ix_(blocks, decisions)].any(1)]
        columns = (coefficients[block][:, decisions] for block in blocks)
        alike = np.array([(column == column[:, :1]).all() for column in columns], dtype=bool)
        shared, rest = blocks[alike], blocks[~alike]
        links = csr_array(pays[np.ix_(rest, decisions)].astype(int))
        count, sides = connected_components(links.T @ links) if len(decisions) > 1 else (1, None)
        if count == 1:
            return Branch(decisions, shared, rest)
        return Branch(
            decisions, shared, rest[:0], [branch(decisions[sides == s], rest) for s in range(count)]
        )

    return branch(np.arange(pays.shape[1]), np.arange(len(pays)))


class Symmetry:
    """Keys for the beliefs that descend from `parts`, when `kernels` are on offer at `costs`."""

    def __init__(
        self,
        parts: Mapping[str, Blocks | Correlated],
        kernels: Sequence[Kernel],
        costs: Sequence[float],
        symmetric: bool,
    ) -> None:
        self.device = next(iter(parts.values())).readings.device
        blocks = [(name, b) for name, p in parts.items() if name != "noise" for b in range(p.keys().shape[1])]
        touched = [
            {(r.family, r.block) for r in kernel.readings if r.family != "noise"} for kernel in kernels
        ]
        stakes = [part.stakes for part in parts.values() if isinstance(part, Blocks)]
        self.levels: list[tuple[Tensor, ...]] = []
        if not symmetric or len(stakes) < len(parts) or any(len(homes) > 1 for homes in touched):
            return
        number = {block: n for n, block in enumerate(blocks)}
        homes = [number[next(iter(homes))] if homes else len(blocks) for homes in touched]
        offers = [
            derive(0, [r.signature for r in k.readings], cost) for k, cost in zip(kernels, costs, strict=True)
        ]
        self.homes, self.offers = self._tensor(homes), self._tensor(offers)[:, None]
        coefficients = [block for stake in stakes[:-1] for block in stake.values.cpu().numpy()]
        kinds = [0] * len(blocks)  # a block that pays nothing keeps kind 0, and so drops out of the key
        tangled = np.zeros(len(blocks), dtype=bool)
        branches = [nested(coefficients)]
        while branches:
            own = [(b, n) for n, branch in enumerate(branches) for b in (*branch.shared, *branch.tangled)]
            for branch in branches:
                tangled[branch.tangled] = True
                for block in (*branch.shared, *branch.tangled):
                    role = (
                        int(block) if tangled[block] else coefficients[block][:, branch.decisions[0]].tolist()
                    )
                    kinds[block] = derive(0, blocks[block][0], role) | 1
            children = [(child, n) for n, branch in enumerate(branches) for child in branch.children]
            widest = max(len(branch.decisions) for branch in branches)
            columns: list[Any] = [[np.resize(branch.decisions, widest) for branch in branches]]
            columns += [[b for b, _ in own], [n for _, n in own], [n for _, n in children]]
            self.levels.append(tuple(map(self._tensor, columns)))
            branches = [child for child, _ in children]
        self.kinds, self.tangled = self._tensor(kinds)[:, None], self._tensor(tangled).bool()[:, None]
        self.unit = 1e-11 * (max(float(np.abs(block).max()) for block in coefficients) or 1.0)

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(np.array(values, dtype=np.int64), device=self.device)

    def keys(self, parts: Sequence[Any], means: Tensor, done: Tensor | None) -> Tensor:
        parts = parts[:-1]  # the last is pure noise
        states = torch.cat([part.keys() for part in parts], -1)
        if not self.levels:
            states = states if done is None else torch.cat([states, done.long()], -1)
            return mix(states * salts(states.shape[1], self.device, 1)).sum(-1)
        # From here on beliefs are the last dimension, so that every step works on whole rows.
        offers = self.offers if done is None else self.offers * ~done.T
        offered = offers.new_zeros(len(self.kinds) + 1, offers.shape[1]).index_add_(0, self.homes, offers)[
            :-1
        ]
        live = offered != 0
        if any(isinstance(part.family, FiniteFamily) for part in parts):
            live = live & torch.cat([_uncertain(part) for part in parts], -1).T
        terms = mix((states.T.contiguous() + offered) * self.kinds) * (live | self.tangled)
        means = means.T.contiguous()
        below: Any = None
        for decisions, blocks, owners, parents in reversed(self.levels):
            values = means[decisions].amax(1)
            keys = terms.new_zeros(values.shape).index_add_(0, owners, terms[blocks])
            if below is not None:
                keys += self._maximum(*below, parents, values)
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
        nearest = torch.full_like(total, never).scatter_reduce_(
            0, parents[:, None].expand_as(known), known, "amin"
        )
        return mix(total + mix(nearest - never)) * (total != 0)


def _uncertain(part: Blocks) -> Tensor:
    if isinstance(part.family, FiniteFamily):
        return part.family.possible(part.state).sum(-1) > 1
    return torch.ones_like(part.state[..., 0], dtype=torch.bool)
