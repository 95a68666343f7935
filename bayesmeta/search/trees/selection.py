"""Where the rules that keep beliefs send the next simulation."""

from math import inf, log, sqrt

from .beliefs import BeliefTree
from .evidence import BeliefNode
from .gaussians import LEAST_VARIANCE

# The share of a root gap's variance that further search is taken to resolve. Any share above 0 keeps the
# rule from stalling; results are flat from a half to 1.
RESOLVABLE = 0.6


class VOCTree(BeliefTree):
    """Sends each simulation to the leaf that does most for the root decision."""

    def redirect(self, node: BeliefNode, means: list[float]) -> None:
        if node is self.root and len(means) > 1:
            node.next = self._most_valuable(means)

    def _most_valuable(self, means: list[float]) -> BeliefNode:
        """The move whose next simulation adds most to the value of the search still to come.

        News of variance s² about a gap is worth s·E[(Z - gap/s)₊], whose derivative in s² is φ(gap/s) / 2s. A
        simulation adds `reach`² to s². Taking the derivative at what the whole search can resolve, and not at
        0 as myopic VOC does, is what keeps the rule moving. Scores are logarithms, as the tail underflows.
        """
        moves = self.root.open
        second, first = sorted(range(len(means)), key=means.__getitem__)[-2:]
        best, top = moves[0], -inf
        for index, move in enumerate(moves):
            rival = second if index == first else first
            variance = move.variance + (moves[rival].variance if rival < len(moves) else 0.0)
            variance = RESOLVABLE * variance + LEAST_VARIANCE
            gap = means[index] - means[rival]
            score = 4 * log(move.reach + 1e-300) - log(variance) - gap * gap / variance
            if score > top or (score == top and index == first):
                best, top = move, score
        return best


class BayesUCTTree(BeliefTree):
    """Picks, at each node, the child with the highest posterior mean plus √(2 ln N) deviations."""

    def redirect(self, node: BeliefNode, means: list[float]) -> None:
        optimism = 2 * log(node.visits + 1)
        scores = [mean + sqrt(optimism * child.variance) for mean, child in zip(means, node.open, strict=False)]
        node.next = node.open[scores.index(max(scores))]
