"""Trees that keep average returns: UCT, and sequential halving over it."""

import math
from collections.abc import Iterator

from ...core.uct import uct_score
from .game import NOBODY, Game
from .nodes import Node, SearchTree, Standing, clip

# Without a budget, the first run of halving gives each move about this many simulations a round.
FIRST_RUN_PER_MOVE = 4


class CountNode(Node):
    """A node with the sum of the returns that passed through it."""

    __slots__ = ("total",)
    total: float


class CountTree(SearchTree[CountNode]):
    """UCT with a solver: one new node and at most one evaluation a simulation."""

    node_type = CountNode

    def __init__(self, game: Game, kappa: float) -> None:
        super().__init__(game)
        self.kappa = kappa
        self.root.total = 0.0

    def simulate(self) -> None:
        self.simulate_from(self._select(self.root))

    def simulate_from(self, node: CountNode) -> None:
        """Run one simulation through the open root move `node`."""
        state, path = self.game.start.clone(), [self.root, node]
        state.apply_action(node.action)
        while node.visits:
            if not node.children:
                self.branch(node, state)
            node = self._select(node)
            state.apply_action(node.action)
            path.append(node)
        self.arrive(node, state)
        proving = node.low == node.high
        value = node.low if proving else self.game.evaluate(state)
        node.visits, node.total = 1, value
        for parent in path[-2::-1]:
            if parent.turn == NOBODY and len(parent.open) < len(parent.children):
                value = _with_solved_outcomes(parent, value)
            proving = proving and parent.tighten()
            # Solved moves are never sampled again, so the guarantee they give enters here.
            value = clip(value, parent.low, parent.high)
            parent.visits += 1
            parent.total += value

    def _select(self, node: CountNode) -> CountNode:
        if node.turn == NOBODY:
            return self.game.rng.choices(node.open, [child.chance for child in node.open])[0]
        # Scores are compared within a node, so returns need only be scaled to a width of 1, not shifted.
        width = self.game.highest - self.game.lowest
        scale, total, kappa = node.turn / (width if width > 0 else 1.0), node.visits, self.kappa
        best, top = node.open[0], -math.inf
        for child in node.open:
            visits = child.visits
            if not visits:
                return child
            score = uct_score(scale * child.total / visits, visits, total, kappa)
            if score > top:
                best, top = child, score
        return best

    def standing(self, move: CountNode) -> Standing:
        mean = move.total / move.visits if move.visits else self.game.mean
        weight = max(move.visits, 1)
        return Standing(clip(mean, move.low, move.high), self.game.unit / math.sqrt(weight), weight)

    def leader(self) -> CountNode:
        return max(self.root.open, key=lambda move: (move.visits, self.standing(move).mean))


def _with_solved_outcomes(node: CountNode, value: float) -> float:
    """An unbiased value for a chance node, from a sample among its open outcomes and the exact rest."""
    sampled = set(node.open)
    return sum(child.chance * (value if child in sampled else child.low) for child in node.children)


class HalvingTree(CountTree):
    """Splits the budget evenly over rounds that each drop the worse half of the root moves."""

    def __init__(self, game: Game, kappa: float, budget: float) -> None:
        super().__init__(game, kappa)
        self._budget = budget
        self._survivors = list(self.root.open)
        self._schedule = self._runs()

    def simulate(self) -> None:
        self.simulate_from(next(self._schedule))

    def _runs(self) -> Iterator[CountNode]:
        """One run, and more if proofs end it early. Without a budget, runs of doubling size."""
        size = FIRST_RUN_PER_MOVE * len(self.root.open)
        while True:
            size *= 2
            end = self._budget if math.isfinite(self._budget) else self.root.visits + size
            self._survivors = list(self.root.open)
            for rounds in range(max(1, math.ceil(math.log2(len(self._survivors)))), 0, -1):
                if not self._survivors:
                    break
                for _ in range(max(1, math.ceil((end - self.root.visits) // rounds / len(self._survivors)))):
                    yield from (move for move in self._survivors if move in self.root.open)
                self._survivors = self._ranked()[: math.ceil(len(self._survivors) / 2)]

    def _ranked(self) -> list[CountNode]:
        alive = [move for move in self._survivors if move in self.root.open]
        return sorted(alive, key=lambda move: (move.visits > 0, self.standing(move).mean), reverse=True)

    def leader(self) -> CountNode:
        ranked = self._ranked()
        return ranked[0] if ranked else super().leader()
