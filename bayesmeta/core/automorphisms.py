"""Permutations of a coloured graph's nodes that leave it as it is, by individualisation and refinement."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .hashing import mix


@dataclass(frozen=True)
class Graph:
    """Nodes with integer `colours [n]`, and directed edges between `ends [2, E]` with integer `labels [E]`."""

    colours: Tensor
    ends: Tensor
    labels: Tensor

    def generators(self, nodes: Tensor) -> Iterator[Tensor]:
        """A few automorphisms `[n]` that between them move `nodes` onto each other. The search may miss some."""
        colours, found = self._refined(self.colours[None])[0], list[Tensor]()
        left, failures = nodes.tolist(), 0
        while left and failures < len(nodes):
            first, classes = left[0], orbits(found, len(colours))
            # Moving the first to the last tends to shift all the others along, so that one cycle is enough.
            for other in reversed(left):
                if colours[other] == colours[first] and classes[other] != classes[first]:
                    if (image := self._moving(colours, first, other)) is None:
                        failures += 1
                        continue
                    found.append(image)
                    classes = orbits(found, len(colours))
                    yield image
            left = [node for node in left if classes[node] != classes[first]]

    def _refined(self, colours: Tensor) -> Tensor:
        """`colours [B, n]`, split by their neighbours' until that tells no more nodes apart."""
        (tails, heads), count = self.ends, 0
        while count < (count := len(colours[0].unique())):
            seen = mix(colours).index_add_(1, heads, mix(colours[:, tails] + mix(2 * self.labels + 1)))
            colours = mix(seen.index_add_(1, tails, mix(colours[:, heads] + mix(2 * self.labels + 2))))
        return colours

    def _moving(self, colours: Tensor, source: int, target: int) -> Tensor | None:
        """An automorphism that takes one node to the other. Like nodes are paired in order for as long as that fits."""
        sides, edges = colours.repeat(2, 1), self._keys(self.ends)
        while True:
            sides[0, source] = sides[1, target] = mix(sides[0, source] + 1)
            sides = self._refined(sides)
            keys, order = sides.sort(stable=True)
            if not keys[0].equal(keys[1]):
                return None
            image = order[1][order[0].argsort()]
            if not len(broken := self.ends[:, ~torch.isin(self._keys(image[self.ends]), edges)].T.flatten()):
                return image
            _, cells, sizes = sides[0].unique(return_inverse=True, return_counts=True)
            if not len(free := broken[sizes[cells[broken]] > 1]):
                return None
            source, target = int(free[0]), int(image[free[0]])

    def _keys(self, ends: Tensor) -> Tensor:
        return mix(mix(ends[0] * len(self.colours) + ends[1] + 1) + self.labels)


def orbits(images: Iterable[Tensor], count: int) -> list[int]:
    """For each of `count` nodes, the first that the permutations `images` can take it to."""
    firsts = list(range(count))

    def root(node: int) -> int:
        while firsts[node] != node:
            firsts[node] = node = firsts[firsts[node]]
        return node

    for image in images:
        for pair in enumerate(image.tolist()):
            low, high = sorted(map(root, pair))
            firsts[high] = low
    return list(map(root, range(count)))
