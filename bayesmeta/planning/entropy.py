"""Dynamic VOC under `LogLoss` of a continuous target with no closed form: the best of some plans' values.

Information about all of Θ adds up step by step, so there the greedy rule is rolled out. Where its weights give out,
or the target is only a part of Θ, fixed designs are valued, and for a part also a plan that adapts.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ..core.actions import STOP, WAIT
from ..core.declined import Declined
from ..core.estimates import Estimate, Values
from ..core.history import Label
from ..core.objectives import Objective
from ..core.seeds import derive
from ..inference.belief import Belief
from ..inference.continuous.charges import Aim
from ..inference.continuous.search import Search
from ..inference.continuous.surrogate import CAREFUL, FINE
from ..inference.continuous.targets import PLANNED_CELLS, shows_everything
from ..program.rows import columns
from ..voc.myopic import myopic_voc
from .information_adaptive import adaptive_bounds
from .information_designs import design_bounds
from .information_rollouts import greedy_rollouts

MAX_COMPUTATIONS = 128  # that a plan draws on
# Plans that adapt to results add nothing to a design of more steps or more nats, or for more numbers.
BOXED_STEPS, BOXED_NATS, BOXED_NUMBERS = 64, 0.7 * math.log(PLANNED_CELLS), 2
# A first step isn't measured with care if it gains under this share of what follows, or a design has more steps.
SLIGHT, FEW_STEPS = 0.25, 8
FEW_OUTCOMES = 8


def entropy_values(
    belief: Belief,
    objective: Objective,
    costs: Mapping[Label, float],
    seed: int,
    hurried: bool,
    boxed: Callable[[], Values],
) -> Values | Declined:
    """For a belief with a list of computations. `boxed` plans for the box that the target is in."""
    problem = belief.problem
    if not belief.finely_scored:
        return Declined("The loss is not the entropy of a continuous target.")
    if problem.reads_history or objective.needs_proof or not costs:
        return Declined("The computations are not a fixed list.")
    program, single = belief.program, cache(lambda: myopic_voc(belief, objective, seed=seed))
    few, cut, steps, numbers = _few(costs, single), True, 0, 0
    plans: list[Mapping[Label, Estimate]] = []
    if whole := shows_everything(program, problem.loss.target):  # type: ignore[union-attr]
        greedy, cut = _greedy(belief, objective, costs, list(few), single, seed)
        plans.append(greedy)
    if cut and not isinstance(designed := design_bounds(belief, objective, few, seed, hurried), Declined):
        plans.append(designed[0])
        steps, numbers = designed[1]
    if not whole:
        coarse = max((own.value for plan in plans for own in plan.values()), default=0) < BOXED_NATS
        if not plans or coarse and steps <= BOXED_STEPS and numbers <= BOXED_NUMBERS:
            adaptive = adaptive_bounds(belief, objective, few, seed)
            plans += [] if isinstance(adaptive, Declined) else [adaptive]
            # The planners look further ahead, but on many outcomes they take ten times as long and find less.
            countable = lambda c: program.finite_kernel(program.prior.reference, c, belief.history, FEW_OUTCOMES)
            if isinstance(adaptive, Declined) or all(map(countable, few)):
                plans.append(boxed())

    def ahead() -> bool:
        """Whether each plan is so far above its first step that the step needs no measuring."""
        if not 1 < steps <= FEW_STEPS:
            return steps > FEW_STEPS
        gains = zip(few, Search(belief, seed).gains(Aim(), list(few)).tolist(), strict=True)
        gross = lambda c: max(plan[c].value for plan in plans) + objective.price * costs[c]
        return all(gross(c) > (1 + SLIGHT) * gain for c, gain in gains)

    endless = any(program.revealed(c, belief.history).any() for c in few)
    if not belief.pending and (endless or len(few) < len(costs) or not (whole or ahead())):
        plans.append(single())
    plans.append({c: Estimate(-objective.price * cost) for c, cost in costs.items()})
    best = {c: max((plan[c] for plan in plans if c in plan), key=lambda own: own.value - own.stderr) for c in costs}
    found = {c: replace(own, upper=math.inf, exact=False, lower_bound=True) for c, own in best.items()}
    values = Values(found, "dynamic VOC", costs, objective)
    return Values(found, values.quantity, costs, objective, WAIT) if belief.pending and values.best is STOP else values


def _few(costs: Mapping[Label, float], single: Callable[[], Values]) -> Mapping[Label, float]:
    """Of a long list, the best first steps, and some from all along it, since later steps may be anywhere."""
    if len(costs) <= MAX_COMPUTATIONS:
        return costs
    labels, best = list(costs), sorted(costs, key=lambda c: -single()[c].value / costs[c])[: MAX_COMPUTATIONS // 8]
    count = MAX_COMPUTATIONS - len(best)
    return {c: costs[c] for c in [*best, *(labels[n * (len(labels) - 1) // (count - 1)] for n in range(count))]}


def _greedy(
    belief: Belief,
    objective: Objective,
    costs: Mapping[Label, float],
    labels: list[Label],
    single: Callable[[], Values],
    seed: int,
) -> tuple[dict[Label, Estimate], bool]:
    """Each computation's value if the greedy rule among `labels` follows it, and whether that was cut short."""
    search = Search(belief.awaiting(()), seed)
    surrogate, tables = search.weighted(FINE), []
    for unit in search.units([*labels, *belief.pending]):
        chances, rows = surrogate.posteriors(search.sweep, unit, CAREFUL.nodes)
        tables.append((chances[:, None] * rows).T)
    probs = torch.nn.utils.rnn.pad_sequence([(own / own.sum(1, keepdim=True)).T for own in tables], batch_first=True)
    prices = surrogate.row.new_tensor([costs[c] for c in labels])
    numbers, repeat = columns(surrogate.worlds.sites or surrogate.worlds.theta), belief.problem.repeat
    played = greedy_rollouts(numbers, surrogate.row, probs, prices, objective, repeat, derive(seed, "entropy"))

    def after(start: Estimate, rest: Tensor) -> Estimate:
        # The worlds are a sample too, and the information in one varies by about the root of twice its mean.
        variance = rest.var() / len(rest) + 2 * abs(gain := float(rest.mean())) / probs.shape[2] + start.stderr**2
        return Estimate(start.value + gain - played.overlap * min(1, max(0, gain)), float(variance) ** 0.5)

    careful = not belief.pending and played.first.abs().max() > SLIGHT * played.later.mean()
    found = {}
    for lead, first, later in zip(played.leads.tolist(), played.first, played.later, strict=True):
        found[labels[lead]] = after(single()[labels[lead]], later) if careful else after(Estimate(0.0), first + later)
    for c in costs.keys() - found.keys():  # as if it showed nothing
        found[c] = after(Estimate(-objective.price * costs[c]), played.within(objective.budget - costs[c]))
        found[c] = max(found[c], single()[c], key=float) if careful else found[c]
    return found, played.cut
