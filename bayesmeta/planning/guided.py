"""Planning among very many computations where the posterior takes sampling.

An index chooses, without running that inference at every step. Values come from plans that can really be played:
fixed designs over all the computations, and the planners' own plans on a shortlist.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..core.actions import STOP
from ..core.declined import Declined
from ..core.estimates import TIE_TOLERANCE, Estimate, Values
from ..core.history import History, Label
from ..core.objectives import Objective
from ..core.seeds import derive
from ..inference.belief import Belief
from ..voc.myopic import myopic_voc
from ..voc.screening import Offer, effects_of, guessed_myopic, rated
from .base_policy import BasePolicy
from .fixed_designs import best_design
from .symmetry import exchangeable

FANTASIES = 4
# With more computations than the first, the planners get a shortlist. They also do for up to that many steps.
MANY, SHORTLIST = 128, 8
MISJUDGED = 1.5  # the approximation may underrate one step by this factor


def _kept_open(belief: Belief, labels: Sequence[Label], seed: int) -> list[bool]:
    """Which of `labels` are still available after the pending results, in a few worlds."""
    program, kept = belief.program, set(labels)
    for number in range(FANTASIES):
        world, history = program.sample(1, derive(seed, number)), belief.history
        for computation in belief.pending:
            outcome = program.simulate(world, computation, history, derive(seed, len(history)))[0]
            history = history.then(computation, program.layout(computation, history).restore(outcome))
        kept.intersection_update(belief.problem.available(history))
    return [label in kept for label in labels]


def _offer(belief: Belief, objective: Objective, costs: Mapping[Label, float], seed: int) -> Offer | Declined:
    if not belief.analysis.sampled or belief.problem.kernel_reads_history:
        return Declined("The posterior is exact, or the kernels depend on the history.")
    offer = Offer.of(belief, objective.budget, costs)
    if belief.pending and callable(belief.problem.computations):
        offer.open.logical_and_(offer.open.new_tensor(_kept_open(belief, offer.labels, seed)))
    return offer if offer.open.any() else Declined("The pending results may close every computation.")


def by_approximation(belief: Belief, objective: Objective, costs: Mapping[Label, float], seed: int) -> Label | Declined:
    """The highest rate, if that pays."""
    if isinstance(offer := _offer(belief, objective, costs, seed), Declined):
        return offer
    if isinstance(effects := effects_of(belief, offer.labels, not objective.price, seed), Declined):
        return effects
    found = rated(belief, effects, offer, objective.budget)
    least = math.log(BasePolicy.cost_weight * objective.price) if objective.price else -math.inf
    if found is None or not (top := float(found.logs.max())) > least:
        if objective.price or not effects.certain:
            return Declined("No computation pays by itself.")
        places = offer.open.nonzero()[:, 0]  # the planners would see no more, and any result may yet surprise
        return offer.labels[int(places[derive(len(belief.history), len(belief.pending)) % len(places)])]
    return offer.labels[int(found.places[found.logs >= top - TIE_TOLERANCE * (1 + abs(top))][0])]


def _narrowed(belief: Belief, shortlist: list[Label]) -> Belief:
    problem, kept = belief.problem, dict.fromkeys([*shortlist, *belief.pending])
    if not callable(problem.computations):
        return belief.narrowed(computations=kept)
    dropped = set(belief.available).difference(kept)

    def available(history: History) -> list[Label]:
        return [computation for computation in problem.available(history) if computation not in dropped]

    return belief.narrowed(computations=available)


def among_many(
    belief: Belief,
    objective: Objective,
    costs: Mapping[Label, float],
    choice: Any,
    plan: Callable[[Belief, Objective], Values],
    seed: int,
    choice_only: bool = False,
) -> Values | Declined:
    """Dynamic VOC, given what `plan` makes of a narrowed belief, and any `choice` that the index has made."""
    if len(costs) <= MANY or objective.needs_proof:
        return Declined("The planners can take all the computations.")
    if isinstance(offer := _offer(belief, objective, costs, seed), Declined):
        return offer
    if isinstance(effects := effects_of(belief, offer.labels, True, seed), Declined):
        return effects
    chosen, price = [] if isinstance(choice, Declined) else [choice], objective.price
    long = objective.budget > SHORTLIST * min(costs.values()) and not belief.pending
    design = best_design(belief, effects, offer, objective, seed, SHORTLIST) if long else None
    found = {c: Estimate(-price * cost) if design is None else design.after(c, cost) for c, cost in costs.items()}
    best = chosen[0] if chosen else design.labels[0] if design and design.net.value > design.net.stderr else None

    def raise_to(values: Mapping[Label, Estimate]) -> None:
        found.update({c: own for c, own in values.items() if c in found and own.value > found[c].value})

    if best is None or design is None or design.net.value <= 0 or (design.narrow and not choice_only):
        ranks = rated(belief, effects, offer, objective.budget)
        places = offer.open.nonzero()[:, 0] if ranks is None else ranks.places[ranks.logs.argsort(descending=True)]
        few = _narrowed(belief, [*chosen, *(offer.labels[k] for k in places[:SHORTLIST].tolist())])
        planned = plan(few, objective)
        best, unsure = planned.best if best is None else best, not (long or belief.pending)
        if not choice_only and any(own.value > min(map(float, found.values())) for own in planned.values()):
            raise_to(known := _with_twins(planned, belief, seed))
            rest = {c: cost for c, cost in costs.items() if c not in known}
            raise_to(wasting := _after_waste(rest, objective, lambda poorer: plan(few, poorer)))
            if (
                unsure and best is not STOP and wasting.keys() == rest.keys()
            ):  # then one step and a stop is seldom worth as much
                single = MISJUDGED * float(guessed_myopic(belief, effects, places[:SHORTLIST], seed).max())
                unsure = any(not own.value + price * rest[c] > single for c, own in wasting.items())
        if unsure and (best is STOP or not choice_only):
            raise_to(values := myopic_voc(belief, objective, seed=seed))
            best = values.best if best is STOP else best
    perfect = belief.regret(seed).upper
    bounds = {
        c: Estimate(own.value, own.stderr, max(own.value, perfect - price * costs[c]), lower_bound=True)
        for c, own in found.items()
    }
    return Values(bounds, "dynamic VOC", costs, objective, best)


def _with_twins(planned: Values, belief: Belief, seed: int) -> dict[Label, Estimate]:
    """The `planned` values, and the same for each computation that a symmetry turns into one of them."""
    firsts = exchangeable(belief, seed)
    kinds = {firsts.get(c, c): planned[c] for c in reversed(list(planned))}
    kinds |= {firsts.get(c, c): planned[c] for c in planned if c == planned.best}
    return {c: kinds[kind] for c in (*planned, *firsts, *firsts.values()) if (kind := firsts.get(c, c)) in kinds}


def _after_waste(
    costs: Mapping[Label, float], objective: Objective, plan: Callable[[Objective], Values]
) -> dict[Label, Estimate]:
    """The values of running a computation for nothing, and then the `plan`. That is made for two costs at most."""
    found: dict[Label, Estimate] = {}
    levels = sorted(cost for cost in set(costs.values()) if objective.after(cost).budget > 0)
    if math.isinf(objective.budget) or (levels and levels[-1] - levels[0] < objective.budget / 8):
        levels = levels[-1:]
    for spare in levels[:-1][:1] + levels[-1:]:
        if (later := plan(objective.after(spare))).best in later:
            wasting = (c for c, cost in costs.items() if cost <= spare and c not in found)
            found |= {c: later[later.best].shifted(-objective.price * costs[c]) for c in wasting}
    return found
