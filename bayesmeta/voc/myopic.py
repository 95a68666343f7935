"""The value of one more computation, if a stop follows it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..core import arguments, seeds
from ..core.errors import ArgumentError
from ..core.estimates import Estimate, Values
from ..core.history import Label
from ..core.objectives import Objective, check_objective
from ..inference.batched.product import ProductBeliefs
from ..inference.belief import Belief, checked
from ..program.structure.tracing import Unstructured
from .sampled import sampled_myopic

REPLICATES = 16
POINTS = 512


def affordable(belief: Belief, objective: Objective | None) -> dict[Label, float]:
    """The cost of each computation that is available and fits the budget."""
    arguments.instance("belief", belief, Belief)
    costs = {c: belief.problem.cost_of(c, belief.history) for c in belief.available}
    return {c: cost for c, cost in costs.items() if objective is None or objective.affords(cost)}


def closed_forms(
    belief: Belief, computations: list[Label], measure: Callable[[ProductBeliefs, list[int]], list[Any]]
) -> Mapping[Label, Estimate]:
    """`measure(beliefs, options)` for `computations`, if all are conjugate; it gives None where it can't."""
    for beliefs in belief.closed_forms() if computations else ():
        try:
            found = measure(beliefs, beliefs.options(computations, belief.history))
        except Unstructured:
            continue
        return {c: estimate for c, estimate in zip(computations, found, strict=True) if estimate is not None}
    return {}


@checked
def myopic_voc(belief: Belief, objective: Objective | None = None, *, seed: int | None = None) -> Values:
    """R(H) - E R(H') for each computation, less its price under a `Price`.

    It assumes a stop straight afterwards, so it can be zero for a computation that is well worth running: see
    `dynamic_voc`.
    """
    if objective is not None:
        check_objective(objective)
    if objective is not None and objective.needs_proof:
        raise ArgumentError("Myopic VOC has no meaning under Certificate, which can't stop early. Use dynamic_voc.")
    costs, seed = affordable(belief, objective), seeds.resolve(seed)
    gross = closed_forms(belief, list(costs), lambda beliefs, options: _conjugate(beliefs, options, seed))
    if costs and not gross:
        gross = sampled_myopic(belief.program, belief.posterior, belief.history, list(costs), seed)
    if objective is not None and objective.price:
        gross = {c: gross[c].shifted(-objective.price * cost) for c, cost in costs.items()}
    return Values(gross, "myopic VOC", costs, objective)


def _conjugate(beliefs: ProductBeliefs, options: list[int], seed: int) -> list[Estimate]:
    summed = torch.tensor([o for o in options if beliefs.exact_myopic(o)], device=beliefs.means.device).long()
    size = max(1, 2**18 // beliefs.means.shape[1])  # pieces that stay in the cache
    values = (value for piece in summed.split(size) if len(piece) for value in beliefs.myopic(piece[None])[0].tolist())
    return [
        Estimate(next(values), exact=True) if beliefs.exact_myopic(o) else _compound(beliefs, o, seed) for o in options
    ]


def _compound(beliefs: ProductBeliefs, option: int, seed: int) -> Estimate:
    values = []
    for replicate in range(REPLICATES):
        points = max(32, min(POINTS, POINTS * 16 // beliefs.means.shape[1]))
        value, exact = beliefs.compound_myopic(option, points, seeds.derive(seed, replicate))
        if exact:
            return Estimate(float(value), exact=True)
        values.append(float(value))
    return Estimate(float(np.mean(values)), float(np.std(values, ddof=1) / REPLICATES**0.5))
