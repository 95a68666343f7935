"""Fits a policy's few positive parameters by simulation, with common random numbers."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from ..core import arguments, seeds
from ..core.history import Step
from ..core.objectives import Objective, check_objective
from ..core.problem import Problem
from ..episodes import HALT, MAX_STEPS, play
from ..inference.batched.base import padded
from ..inference.batched.hashing import mix, uniforms
from ..inference.batched.state import State
from ..inference.belief import infer

# Each round's candidates, and its episodes for each as a multiple of the first round's.
ROUNDS = ((32, 1), (16, 2), (12, 3), (6, 6))
ELITES = 4
# The default effort, in seconds estimated by formula, and the range of first-round episodes that it may buy.
SECONDS, FEWEST_EPISODES, MOST_EPISODES = 5.0, 4, 256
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
    """The `Environment` of a simulation, where a computation's k-th run has the same luck for every candidate.

    It sums the net myopic VOCs along the way, which have the mean of the final gain and far less noise.
    """

    def __init__(self, luck: Tensor, price: float) -> None:
        self.luck, self.price = luck, price
        self.gains, self.runs = torch.zeros_like(luck, dtype=torch.float64), luck.new_zeros(len(luck), 1)

    def respond(self, state: State, slots: Tensor) -> list[State]:
        labels, ids = state.at(state.actions.labels, slots), state.ids
        self.gains[ids] += state.myopic(slots[:, None])[:, 0] - self.price * state.at(state.actions.costs, slots)
        self.runs = padded(self.runs, len(state.mdp.labels))
        self.runs[ids, labels] += 1
        keys = mix(mix(self.luck[ids] + labels) + self.runs[ids, labels])
        return [state.drawn(slots, lambda element: uniforms(mix(keys + element)))]

    def settle(self, state: State) -> None:
        pass


@dataclass(frozen=True)
class Trainer:
    """Searches the parameters of `rule`, whose choice takes about `row_seconds` for each distinct state."""

    root: State
    objective: Objective
    rule: Rule
    row_seconds: float

    def simulate(self, candidates: Tensor, episodes: int, seed: int) -> tuple[Tensor, float]:
        """Each candidate's mean gain over stopping at once, and the mean number of steps."""
        root, count = self.root, len(candidates)
        size = PIECE_NUMBERS // (count * (root.beliefs.footprint(1)[0] + 8 * root.open.shape[1]))
        gains, steps = root.budget.new_zeros(count), 0.0
        for worlds in torch.arange(episodes, device=root.ids.device).split(max(1, size)):
            trial = self._played(candidates.repeat(len(worlds), 1), worlds.repeat_interleave(count), seed)
            gains += trial.gains.view(-1, count).sum(0)
            steps += float(trial.runs.sum())
        return gains / episodes, steps / (episodes * count)

    def _played(self, parameters: Tensor, worlds: Tensor, seed: int) -> _Trial:
        trial = _Trial(mix(mix(worlds + 1) + seed), self.objective.price)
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
        engine = torch.quasirandom.SobolEngine(len(ranges), scramble=True, seed=seeds.derive(seed))
        spread = lambda count: engine.draw(count, dtype=torch.float64).to(start.device)
        candidates = torch.cat([start, (low + (high - low) * spread(ROUNDS[0][0] - len(start))).exp()])
        shares = sum(count * share for count, share in ROUNDS)
        if episodes is None:
            steps = self.simulate(candidates, 1, seeds.derive(seed, "pilot"))[1]
            affordable = SECONDS / (shares * (1 + steps) * self.row_seconds)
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
