"""Fits a policy's few positive parameters by simulation, with common random numbers.

This is no race among fixed candidates, since each round proposes new ones. Nor does SciPy have an optimiser for a
noisy score that can be given more episodes as the search narrows.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from ..core import arguments, seeds
from ..core.history import Step
from ..core.internals import scrambled_sobol
from ..core.objectives import Objective, check_objective
from ..core.problem import Problem
from ..episodes import HALT, MAX_STEPS, CommonRandomNumbers, play
from ..inference.batched.state import State
from ..inference.belief import infer

# Each round's candidates, and its episodes for each as a multiple of the first round's.
ROUNDS = ((32, 1), (16, 2), (12, 3), (6, 6))
ELITES = 4
# The default effort in numbers touched, and the range of first-round episodes that it may buy.
WORK, FEWEST_EPISODES, MOST_EPISODES = 5e9, 4, 256
MAX_EPISODES = 1_000_000
# Without a budget, a candidate that never stops is cut off here, having paid for every step.
ENDLESS_STEPS = 500
PIECE_NUMBERS = 2**24

Result = TypeVar("Result")
# From states, each row's parameters `[B, P]` and a seed, to each row's slot or HALT.
Rule = Callable[[State, Tensor, int], Tensor]


def on_root(
    problem: Problem,
    objective: Objective,
    history: Iterable[Step],
    episodes: int | None,
    seed: int | None,
    fit: Callable[[State, int], Result],
) -> Result:
    """Check the arguments of a training call, and return `fit(root, seed)`."""
    check_objective(objective)
    if episodes is not None:
        arguments.count("episodes", episodes, most=MAX_EPISODES)
    chosen = seeds.derive(seeds.resolve(seed), "training")
    return infer(problem, history, seed=chosen).plan(objective.budget, lambda root: fit(root, chosen))


class _Trial:
    """The `Environment` of a simulation. It sums net myopic VOCs, which have the mean of the gain and less noise."""

    def __init__(self, random: CommonRandomNumbers, price: float) -> None:
        self.random, self.price, self.gains = random, price, torch.zeros_like(random.streams, dtype=torch.float64)

    def respond(self, state: State, slots: Tensor) -> list[State]:
        self.gains[state.ids] += state.myopic(slots[:, None])[:, 0] - self.price * state.at(state.actions.costs, slots)
        return [state.drawn(slots, self.random.next(state, slots))]

    def settle(self, state: State) -> None:
        pass


@dataclass(frozen=True)
class Trainer:
    """Searches the parameters of `rule`, whose choice touches about `row_work` numbers for each distinct state."""

    root: State
    objective: Objective
    rule: Rule
    row_work: float

    def simulate(self, candidates: Tensor, episodes: int, seed: int) -> tuple[Tensor, float]:
        """Each candidate's mean gain over stopping at once, and the mean number of steps."""
        root, count = self.root, len(candidates)
        size = PIECE_NUMBERS // (count * (root.mdp.work.size + 8 * root.open.shape[1]))
        gains, steps = root.budget.new_zeros(count), 0.0
        for worlds in torch.arange(episodes, device=root.ids.device).split(max(1, size)):
            trial = self._played(candidates.repeat(len(worlds), 1), worlds.repeat_interleave(count), seed)
            gains += trial.gains.view(-1, count).sum(0)
            steps += float(trial.random.runs.sum())
        return gains / episodes, steps / (episodes * count)

    def _played(self, parameters: Tensor, worlds: Tensor, seed: int) -> _Trial:
        trial = _Trial(CommonRandomNumbers(worlds, seed), self.objective.price)
        limit = MAX_STEPS if math.isfinite(self.objective.budget) else ENDLESS_STEPS
        steps = iter(range(limit + 1))

        def choose(state: State) -> Tensor:
            if (step := next(steps)) == limit:
                return torch.full_like(state.ids, HALT)
            return self.rule(state, parameters[state.ids], seeds.derive(seed, step))

        play(self.root.repeated(0 * worlds), self.objective, choose, trial, limit)
        return trial

    def best(
        self, starts: list[list[float]], ranges: list[tuple[float, float]], episodes: int | None, seed: int
    ) -> list[float]:
        """The best of `starts` and of a search of `ranges` on a log scale. Ties go to the first start.

        `episodes` is the total over all candidates. Each round keeps an elite and scatters others around it.
        """
        start = self.root.budget.new_tensor(starts)
        low, high = start.new_tensor(ranges).log().unbind(-1)
        engine = scrambled_sobol(len(ranges), seeds.derive(seed))
        spread = lambda count: engine.draw(count, dtype=torch.float64).to(start.device)
        candidates = torch.cat([start, (low + (high - low) * spread(ROUNDS[0][0] - len(start))).exp()])
        shares = sum(count * share for count, share in ROUNDS)
        if episodes is None:
            steps = self.simulate(candidates, 1, seeds.derive(seed, "pilot"))[1]
            affordable = WORK / (shares * (1 + steps) * self.row_work)
            episodes = shares * int(min(MOST_EPISODES, max(FEWEST_EPISODES, affordable)))
        for number, (count, share) in enumerate(ROUNDS):
            if number:
                elite = candidates[:ELITES]
                reach = (high - low) / 2 / 2**number / (4 if len(ranges) == 1 else 1)
                centres = elite.log().clamp(low, high)[torch.arange(count - ELITES) % 2]
                candidates = torch.cat([elite, (centres + reach * (2 * spread(count - ELITES) - 1)).exp()])
            gains = self.simulate(candidates, max(1, episodes * share // shares), seeds.derive(seed, number))[0]
            candidates = candidates[gains.round(decimals=12).argsort(descending=True, stable=True)]
        return candidates[0].tolist()
