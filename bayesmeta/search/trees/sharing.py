"""What a move is worth wherever it is played, learned from every simulation that played it."""

from collections.abc import Iterable
from typing import Any

from .game import Move


class MoveEffects:
    """The posterior mean of each move's effect on the return of the player who makes it.

    A move is an action together with the number of times it has been played since the root. That tells
    apart the uses of an action that repeats, such as dropping a piece in a column, in any game.

    Args:
        prior_weight: How many simulations the prior mean of 0 is worth: noise variance over effect variance.
    """

    def __init__(self, prior_weight: float) -> None:
        self._prior_weight = prior_weight
        self._count, self._mean = 0, 0.0
        self._tallies: dict[Any, list[list[float]]] = {}  # action -> [sum, weight] for each repeat

    def learn(self, moves: Iterable[Move], value: float) -> None:
        """Credit `moves` with the amount by which `value` beat the average."""
        self._count += 1
        self._mean += (value - self._mean) / self._count
        surprise = value - self._mean
        played: dict[Any, int] = {}
        known = self._tallies
        for action, turn in moves:
            repeat = played.get(action, 0)
            played[action] = repeat + 1
            try:
                tally = known[action][repeat]
            except LookupError:
                tally = [0.0, self._prior_weight]
                known.setdefault(action, []).append(tally)
            tally[0] += turn * surprise
            tally[1] += 1

    def effect(self, action: Any, repeat: int) -> float:
        """The effect of playing `action` when it has been played `repeat` times already."""
        tallies = self._tallies.get(action, ())
        return tallies[repeat][0] / tallies[repeat][1] if repeat < len(tallies) else 0.0
