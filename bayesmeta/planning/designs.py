"""Plans for a linear target of a linear-Gaussian model, under `SquaredError` or `LogLoss`.

No outcome changes what is left to learn there, so a plan is a *design*: how often each computation runs. The values are
exact if every design could be tried, and otherwise those of the best that were.
"""

from collections.abc import Mapping
from typing import Any

from ..core.actions import STOP, WAIT
from ..core.declined import Declined
from ..core.estimates import Estimate, Values
from ..core.history import Label
from ..core.losses import LogLoss, SquaredError
from ..core.objectives import Objective
from ..inference.belief import Belief
from ..inference.continuous.gaussian import span, whitened
from ..inference.continuous.reports import gaussian_target
from ..inference.continuous.surrogate import LEAST_NOISE
from .design_search import STEP_WORK, DesignSearch


def has_designs(belief: Belief) -> bool:
    problem = belief.problem
    if not isinstance(problem.loss, SquaredError | LogLoss) or problem.reads_history:
        return False
    return gaussian_target(belief.origin, problem.loss.target) is not None


def design_values(
    belief: Belief, objective: Objective, costs: Mapping[Label, float], only_exact: bool = False
) -> Values | Declined:
    """The dynamic VOC of each of the computations in `costs`."""
    if objective.needs_proof or not costs or not has_designs(belief):
        return Declined("The target is not linear in a Gaussian.")
    loss: Any = belief.problem.loss
    surrogate = gaussian_target(belief.origin, loss.target)[0]  # type: ignore[index]
    if surrogate.readings([*costs, *belief.pending]) is None:
        return Declined("A computation is not linear-Gaussian.")
    for computation in belief.pending:  # whatever it shows
        surrogate = surrogate.given(whitened(*surrogate.readings([computation]))[0], 0)  # type: ignore[misc]
    squared, table = isinstance(loss, SquaredError), surrogate.of_target(loss.target)
    readings, noise = surrogate.readings(list(costs))  # type: ignore[misc]
    target = table[:, 1:] if squared else span(table)
    if len(costs) * (len(costs) * readings.shape[1] + len(target)) ** 2 > 2 * STEP_WORK:
        return Declined("There are too many computations.")
    noise, least = noise.diagonal(dim1=1, dim2=2), LEAST_NOISE * readings.square().sum(-1)
    if not squared and (noise < least).any():
        return Declined("An exact reveal tells infinitely much.")
    readings = readings / noise.maximum(least).clamp_min(1e-300).sqrt()[..., None]
    search = DesignSearch(
        readings, target, squared, target.new_tensor(list(costs.values())), objective, belief.problem.repeat
    )
    values, _, exact = search.best(only_exact)
    if only_exact and not exact:
        return Declined("There are too many designs.")
    bound = belief.regret().value
    found = {
        c: Estimate(value, exact=True) if exact else Estimate(value, 0.0, bound - objective.price * cost, False, True)
        for (c, cost), value in zip(costs.items(), values.tolist(), strict=True)
    }
    planned = Values(found, "dynamic VOC", costs, objective)
    return (
        Values(found, planned.quantity, costs, objective, WAIT) if belief.pending and planned.best is STOP else planned
    )
