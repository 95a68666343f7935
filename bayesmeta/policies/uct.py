"""UCT as a policy, for problems whose computations are labelled by paths in a tree."""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ..core import arguments, seeds
from ..core.actions import STOP, Stop
from ..core.errors import ArgumentError, PolicyError
from ..core.history import History, Label
from ..core.objectives import Objective, check_objective
from ..core.uct import DEFAULT_KAPPA, checked_kappa, uct_score
from ..inference.belief import Belief

Path = tuple[Label, ...]
# A move's rank, from its mean return, its number of returns, and its parent's number.
Rank = Callable[[float, int, int], Any]


@dataclass(frozen=True)
class UCT:
    """Descend from the root by the highest mean + √(kappa · ln N(s) / 2N(s, a)), and run what is reached.

    A tuple label is a path of moves; any other label is a path of one move, which makes this UCB1. A number
    as outcome is a return. A vector is an expansion: it lists the rewards of the node's moves, and its return
    is the best total that it shows. Means are scaled so that the returns seen span 1. Ties are broken at
    random. UCT has no stopping rule: it runs until nothing is affordable.

    Args:
        kappa: The Hoeffding bound holds with probability 1 - N(s)^-kappa.
        decide: "visits" or "mean" follows the most visited or highest mean moves down to a decision, and
            "bayes" takes the belief's decision.

    Example:
        >>> bm.policies.UCT()(bm.infer(bm.problems.bernoulli_arms(2), [(0, 1)]), bm.Budget(4), seed=0)
        1
    """

    kappa: float = DEFAULT_KAPPA
    decide: str = "visits"

    def __post_init__(self) -> None:
        object.__setattr__(self, "kappa", checked_kappa(self.kappa))
        arguments.one_of("decide", self.decide, ("visits", "mean", "bayes"))

    def __call__(self, belief: Belief, objective: Objective, *, seed: int | None = None) -> Any:
        arguments.instance("belief", belief, Belief)
        check_objective(objective)
        problem, history = belief.problem, belief.history
        proving = objective.needs_proof
        if problem.repeat and math.isinf(objective.budget) and not proving:
            raise ArgumentError("UCT never stops by itself. Give the objective a budget.")
        if proving and belief.certifies:
            return STOP
        rng, returns = random.Random(seeds.resolve(seed)), _returns(history)
        candidates = list(belief.available)
        while candidates:
            score = lambda mean, count, total: uct_score(mean, count, total, self.kappa)
            choice = _descend(candidates, returns, score, rng)
            if objective.affords(problem.cost_of(choice, history)):
                return choice
            candidates = [c for c in candidates if objective.affords(problem.cost_of(c, history))]
        decisions = problem.decisions_at(history)
        if self.decide == "bayes" or proving or not returns or not decisions:
            return STOP
        ranks: dict[str, Rank] = {
            "visits": lambda mean, count, _: (count, mean),
            "mean": lambda mean, count, _: (count > 0, mean),
        }
        if {_path(decision)[:1] for decision in decisions}.isdisjoint(path[:1] for path, _ in returns):
            return STOP  # the counts say nothing about these decisions
        return Stop(_descend(decisions, returns, ranks[self.decide], rng))


def _path(label: Label) -> Path:
    return label if type(label) is tuple else (label,)


def _returns(history: History) -> list[tuple[Path, float]]:
    """Each step's path and return, scaled to [0, 1]."""
    totals: dict[Path, float] = {}
    returns = []
    for computation, outcome in history:
        path = _path(computation)
        if isinstance(outcome, int | float):
            returns.append((path, float(outcome)))
        elif getattr(outcome, "ndim", None) == 1:
            reached = {(*path, move): totals.get(path, 0.0) + r for move, r in enumerate(outcome.tolist())}
            totals |= reached
            returns.append((path, max(reached.values())))
        elif outcome is not None:
            raise PolicyError(f"UCT needs a number or a vector, but {computation!r} gave {arguments.brief(outcome)}.")
    values = [value for _, value in returns] or [0.0]
    low, width = min(values), max(values) - min(values) or 1.0
    return [(path, (value - low) / width) for path, value in returns]


def _descend(labels: Iterable[Label], returns: list[tuple[Path, float]], rank: Rank, rng: random.Random) -> Any:
    """Follow the highest ranked moves until one of `labels` is reached."""
    targets, depth = {_path(label): label for label in labels}, 0
    paths = list(targets)
    while len(paths) > 1:
        below: dict[Path, list[Path]] = {}
        for path in paths:  # a label that ends here competes with the moves that go on
            below.setdefault(path[depth : depth + 1], []).append(path)
        seen: dict[Path, list[tuple[Path, float]]] = {move: [] for move in below}
        for step in returns:
            seen.get(step[0][depth : depth + 1], []).append(step)
        ranks = {
            move: rank(sum(value for _, value in steps) / max(1, len(steps)), len(steps), len(returns))
            for move, steps in seen.items()
        }
        top = max(ranks.values())
        move = rng.choice([move for move, value in ranks.items() if value == top])
        paths, returns, depth = below[move], seen[move], depth + 1
    return targets[paths[0]]
