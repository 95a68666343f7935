"""Dynamic VOC where there are too many computations or decisions to list, or the target is continuous.

The planners get a finite problem: the points that a search proposes, for this step and for a few that could follow.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core.actions import STOP
from ..core.declined import Declined
from ..core.errors import ArgumentError
from ..core.estimates import Values
from ..core.history import Label
from ..core.losses import LogLoss, SquaredError
from ..core.objectives import COST_TOLERANCE, Objective, fits
from ..core.spaces import Space
from ..inference.belief import Belief
from ..inference.continuous.charges import Aim, Charges
from ..inference.continuous.gaussian import NotGaussian
from ..inference.continuous.search import Search, search_of
from ..inference.continuous.targets import shows_everything
from ..voc.myopic import affordable, myopic_voc
from ..voc.searched import as_bounds, favouring
from .designs import design_values, has_designs
from .entropy import entropy_values
from .joint_points import joint_points

# With no more steps than this to go, planning may beat the best single step.
ENDGAME = 3
PLANNED, JOINT = 7, 6  # the fewest computations in all, and the most that are proposed together
PATHS, FOLLOWING, NEAR = 4, 2, 0.005  # guesses at the outcomes, the steps of each, and the gap at which points are one
DESIGNED = 32  # the most that are proposed together where a long list is cheap to value
# Where costs differ, the cost of the best single step is also spent in this many parts.
PARTS = (2, 4)
# Information adds up, so after this many results the last step is too small a part to search for with care.
LONG_RUN = 8


def check_listed(belief: Belief, what: str) -> None:
    if belief.open_ended:
        raise unlisted(what)


def unlisted(what: str) -> ArgumentError:
    return ArgumentError(
        f"{what} needs lists of computations and decisions, and under LogLoss a target of few values. "
        "For a Box, a large Product or a continuous target, use dynamic_voc with its default method."
    )


def cheapest_cost(belief: Belief, costs: dict[Label, float]) -> float:
    """Of all computations, given the `costs` of some that are affordable."""
    problem = belief.problem
    if not (isinstance(problem.computations, Space) and callable(problem.cost)):
        return min(costs.values())
    charges = Charges(problem, belief.history, problem.computations)
    return float(charges.costs(charges.cheapest()))


def greedy_choice(belief: Belief, objective: Objective, seed: int, hurried: bool) -> Label | Declined:
    """The highest myopic VOC per cost, where every step that shows something is worth something at once.

    That holds when the decision can move a little: it is an estimate, a report, or a point of a space.
    """
    problem = belief.problem
    if not isinstance(problem.loss, LogLoss | SquaredError) and not isinstance(problem.decisions, Space):
        return Declined("A step may pay only with those that follow it.")
    if objective.needs_proof or not belief.available:
        return Declined("There is no myopic VOC.")
    coarse = belief.finely_scored and belief.posterior.method != "gaussian"
    search, hurried = search_of(belief, seed), hurried or (coarse and len(belief.history) >= LONG_RUN)
    if (found := search.greedy(Aim(objective.budget, per_cost=True), hurried or not search.charges.even)) is None:
        return Declined("Nothing is affordable.")
    (choice, gain), cost = found, problem.cost_of(found[0], belief.history)
    if gain <= objective.price * cost + 1e-300:
        return Declined("No computation pays by itself.")
    if not search.charges.even and _dearest(search, objective) > PARTS[0] * cost:
        return Declined("Many cheap steps tell less than their gains add up to, and one dear step may beat them.")
    # About all of Θ, no step tells more for following another, so a plan would gain little.
    whole = coarse and shows_everything(belief.program, problem.loss.target)  # type: ignore[union-attr]
    settled = search.charges.even and (hurried or whole or not fits(2 * cost, objective.budget))
    return choice if settled or fits((ENDGAME + 1) * cost, objective.budget) else Declined("The end is near.")


def _dearest(search: Search, objective: Objective) -> float:
    """The cost of the best single step."""
    return float(search.charges.costs(search.peaks(Aim.of(objective), False).units[:1]).sum())


def _fits_twice(search: Search, units: Tensor, objective: Objective) -> bool:
    return bool(fits(2 * search.charges.costs(units), objective.budget).any())


def _proposed(search: Search, objective: Objective, careful: bool) -> list[Label]:
    """Computations worth planning with, the best single step first."""
    aims = [Aim.of(objective)]
    if not search.charges.even:  # a few dear steps, or many cheap ones
        aims += [replace(aims[0], budget=_dearest(search, objective) / parts) for parts in PARTS]
        aims.append(Aim(objective.budget, per_cost=True))
    found = [search.peaks(aim, careful and not number) for number, aim in enumerate(aims)]
    if not len(found[0].units):
        return []
    labels = search.labels(found[0].units[:2], objective.budget)
    labels += [
        search.labels(own.units[:1], aim.budget)[0] for aim, own in zip(aims, found, strict=True) if len(own.units)
    ]
    if search.listed:
        return labels
    # Steps that change no decision alone may do so together, and then the most telling ones are the likeliest.
    telling = search.peaks(Aim(objective.budget, per_cost=True, information=True), False).units[:1]
    # What follows must fit the budget together with the first step.
    first = next((n for n, own in enumerate(found) if _fits_twice(search, own.units[:1], objective)), 0)
    later = _following(search, objective, aims[first], found[first].units[0], careful)
    ordered = [search.labels(units, objective.budget) for units in (telling, later)]
    return labels + ordered[0] + ordered[1] if found[0].gains[0] > 0 else ordered[0] + labels + ordered[1]


def _together(search: Search, objective: Objective, found: list[Label]) -> list[Label]:
    """The points of a good fixed design, given some that are good alone."""
    if search.listed or objective.needs_proof or not found:
        return []
    most = DESIGNED if has_designs(search.belief) or search.belief.finely_scored else JOINT
    try:
        return search.labels(joint_points(search, objective, search.units(found), most), objective.budget)
    except NotGaussian:
        return []


def _following(search: Search, objective: Objective, aim: Aim, first: Tensor, careful: bool) -> Tensor:
    """Points `[K, axes]` that the greedy rule could choose after `first`."""
    if has_designs(search.belief):  # whatever the outcomes are
        return search.sequel(Aim(objective.budget, per_cost=True), first, DESIGNED // 4, 0.5)
    steps = int(min(FOLLOWING, max(1, objective.budget / float(search.charges.costs(first)) - 1 + COST_TOLERANCE)))
    quick = careful and search.sweep.vectorised and not isinstance(search.belief.problem.decisions, Space)
    paths = PATHS if quick else 2
    found = [search.sequel(aim, first, steps if quick else 1, (n + 0.5) / paths) for n in range(paths)]
    units = torch.cat([first[None], *found])
    near = ((units[:, None] - units).abs() < NEAR / units.new_tensor(search.sizes).nan_to_num(posinf=1.0)).all(-1)
    return units[~near.tril(-1).any(1)][1:]


def over_shortlist(
    belief: Belief, objective: Objective, seed: int, chosen: Any, plan: Callable[[Belief], Values], hurried: bool
) -> Values:
    """What `plan` makes of a finite view of the belief, which holds any computation that is already `chosen`."""
    if objective.needs_proof and isinstance(belief.problem.decisions, Space) and not belief.problem.certificate:
        raise ArgumentError("No search can prove a point of a space best. Give the problem a certificate, or a list.")
    search = search_of(belief, seed)
    found = _proposed(search, objective, not hurried) if belief.available else []
    if not found and not belief.pending:
        return Values({}, "dynamic VOC", {}, objective)
    found = found if isinstance(chosen, Declined) else [chosen, *found]
    narrowed = search.narrowed(found + _together(search, objective, found), PLANNED)
    costs, boxed = affordable(narrowed, objective), lambda: plan(narrowed.finite)
    if found and not isinstance(values := design_values(narrowed, objective, costs), Declined):
        return values if search.listed else as_bounds(favouring(values, found[0]))
    if not isinstance(values := entropy_values(narrowed, objective, costs, seed, hurried, boxed), Declined):
        return values if search.listed or not found else favouring(values, found[0])
    if isinstance(belief.problem.decisions, Space):  # for what many outcomes could lead to
        decisions = dict.fromkeys([*narrowed.problem.decisions, *belief.finite.problem.decisions])
        narrowed = narrowed.narrowed(decisions=decisions)
    values = plan(narrowed.finite)
    if belief.finely_scored and not (belief.pending or objective.needs_proof):  # boxes hide what a step tells
        single = myopic_voc(narrowed, objective, seed=seed)
        raised = {c: max(own, single[c], key=float) for c, own in values.items()}
        values = Values(raised, values.quantity, values.costs, objective, None if values.best is STOP else values.best)
    return as_bounds(values if search.listed or not found else favouring(values, found[0]))
