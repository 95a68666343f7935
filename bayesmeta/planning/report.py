"""Turns an appraisal of slots into the `Values` that users see."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core.actions import STOP
from ..core.estimates import Estimate, Values
from ..core.history import Label
from ..core.objectives import Objective
from ..inference.batched.base import Bounded
from ..inference.batched.state import State
from ..policy import action
from .plan import Appraisal
from .relaxation import relaxed_bounds


def best(state: State, objective: Objective, slots: Tensor) -> Any:
    """The computation that a plan chose for a single state, or STOP."""
    return STOP if objective.needs_proof and state.certified()[0] else action(state, int(slots))


def reported(appraisal: Appraisal, objective: Objective, seed: int = 0) -> Values:
    """The dynamic VOC of a single state's open computations."""
    state = appraisal.fantasies.states
    rows = zip(state.actions.labels[state.open].tolist(), state.actions.costs[state.open].tolist(), strict=True)
    costs = {state.mdp.labels[number]: cost for number, cost in rows}
    found = estimates(appraisal, costs, state, objective, seed)
    return Values(found, "dynamic VOC", costs, objective, best(state, objective, appraisal.slots))


def unbounded(values: Values) -> Values:
    """`values`, with no bound on their errors or on the truth."""
    found = {c: replace(own, stderr=math.inf, upper=math.inf) for c, own in values.items()}
    return Values(found, values.quantity, values.costs, values.objective, values.best)


def estimates(
    appraisal: Appraisal, costs: dict[Label, float], root: State, objective: Objective, seed: int
) -> dict[Label, Estimate]:
    """The values of the computations in `costs`, averaged over the fantasies that `root` leads to."""
    if not costs:
        return {}
    slots = appraisal.fantasies.states.slots(list(costs))
    groups = appraisal.groups.take_along_dim(slots[..., None], 1)
    values, exact = appraisal.mean(groups).mean(-1), torch.zeros_like(slots[0], dtype=torch.bool)
    if appraisal.upper is not None and appraisal.fantasies.listed:
        uppers = appraisal.mean(appraisal.upper.gather(1, slots))
        exact = (appraisal.upper.gather(1, slots) == groups[..., 0]).all(0)
    elif objective.needs_proof:
        uppers = values.max().expand_as(values)
    else:  # nothing beats perfect information for the price of this step alone
        prices = objective.price * values.new_tensor(list(costs.values()))
        evpi = root.beliefs.evpi_upper(seed) if isinstance(root.beliefs, Bounded) else math.inf
        uppers = evpi - prices
        if appraisal.fantasies.states is root and not appraisal.fantasies.pending:
            uppers = uppers.minimum(relaxed_bounds(root, objective)[slots[0]])
        uppers = uppers.maximum(values)
    least = values.max().nan_to_num(neginf=0) if objective.needs_proof else 0  # so that a value is min Q - Q
    lower_bounds = ~exact & (not objective.needs_proof)  # a difference of two bounds is no bound
    columns = (values - least, appraisal.stderr(groups), uppers - least, exact, lower_bounds)
    return dict(zip(costs, map(Estimate, *(column.tolist() for column in columns)), strict=True))
