"""Pure-Python games with only the basic state protocol, and their values by brute force."""

import copy
import functools
import random

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


class Toy:
    """A state that is its tuple of moves."""

    moves = ()

    def clone(self):
        return copy.copy(self)

    def apply_action(self, action):
        assert not self.is_terminal()
        self.moves += (action,)

    def after(self, *actions):
        state = self.clone()
        for action in actions:
            state.apply_action(action)
        return state


class TicTacToe(Toy):
    def current_player(self):
        return len(self.moves) % 2

    def legal_actions(self):
        return [cell for cell in range(9) if cell not in self.moves]

    def is_terminal(self):
        return len(self.moves) == 9 or has_line(frozenset(self.moves[-1::-2]))

    def returns(self):
        first = has_line(frozenset(self.moves[::2])) - has_line(frozenset(self.moves[1::2]))
        return [first, -first]


@functools.cache
def has_line(cells):
    return any(cells.issuperset(line) for line in LINES)


class RandomTree(Toy):
    """Each move earns a Gaussian reward. `turns` has a letter a level: players 0 and 1, or c for chance."""

    def __init__(self, turns, width, seed, scale=1.0, offset=0.0, ending=0.0):
        self.turns, self.width, self.seed = turns, width, seed
        self.scale, self.offset, self.ending = scale, offset, ending

    def is_terminal(self):
        early = self.moves and draws(self.seed, self.moves)[1] < self.ending
        return len(self.moves) == len(self.turns) or bool(early)

    def is_chance_node(self):
        return not self.is_terminal() and self.turns[len(self.moves)] == "c"

    def current_player(self):
        return -1 if self.is_chance_node() else int(self.turns[len(self.moves)])

    def legal_actions(self):
        return list(range(self.width))

    def chance_outcomes(self):
        weights = [0.1 + draws(self.seed, (*self.moves, action))[2] for action in range(self.width)]
        return [(action, weight / sum(weights)) for action, weight in enumerate(weights)]

    def returns(self):
        earned = self.scale * sum(draws(self.seed, self.moves[: n + 1])[0] for n in range(len(self.moves)))
        return [self.offset + earned, self.offset - earned][: 1 + ("1" in self.turns)]


@functools.lru_cache(100_000)
def draws(seed, moves):
    rng = random.Random(hash((seed, moves)))
    return rng.gauss(0, 1), rng.random(), rng.random()


def exact_value(state, player):
    """Expectiminimax, as the return of `player`."""
    if state.is_terminal():
        return state.returns()[player]
    if state.current_player() == -1:
        return sum(chance * exact_value(state.after(move), player) for move, chance in state.chance_outcomes())
    values = [exact_value(state.after(action), player) for action in state.legal_actions()]
    return max(values) if state.current_player() == player else min(values)


def exact_moves(state):
    """Each legal action's value for the player to move."""
    return {move: exact_value(state.after(move), state.current_player()) for move in state.legal_actions()}
