"""Chooses while results are pending, on values averaged over what those results may be."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from ..core import seeds
from ..core.actions import WAIT
from ..core.errors import LimitError
from ..core.estimates import TIE_TOLERANCE, Estimate, Values
from ..core.history import Label
from ..core.objectives import Objective
from ..inference.batched.base import Unlistable
from ..inference.batched.state import State
from ..inference.belief import Belief
from ..planning.allowance import TooLarge
from ..planning.backups import Backups
from ..planning.base_policy import BasePolicy
from ..planning.dynamic import VALUES_SECONDS, Options
from ..planning.macro_actions import MacroAction, find_macros
from ..planning.rollouts import GROUPS, error, group_size, macro_table
from ..planning.solver import bounds
from ..planning.tuning import tuned
from ..voc.myopic import affordable
from ..voc.perfect import evpi
from .advice import TIED_WITHIN
from .fantasies import Fantasies, fantasise

ROLLED_FANTASIES = 8
# How many computations get rollouts, as the effort allows.
MIN_ROLLED, MAX_ROLLED = 6, 32
NO_INFORMATION = 1e-9  # nats
MAX_COSTS_TRIED = 3


@dataclass(frozen=True)
class Table:
    """Net values in each fantasy, `groups [F, M, G]`: G independent estimates for each slot of its action set.

    Under `Certificate` they are minus the expected cost of finishing the proof.
    """

    fantasies: Fantasies
    groups: Tensor
    exact: bool = False

    def mean(self, values: Tensor) -> Tensor:
        """`values [F, ...]` averaged over the fantasies."""
        return torch.tensordot(self.fantasies.weights, values, 1)

    def of(self, computations: list[Label]) -> Tensor:
        """`[F, C, G]` for computations that every fantasy offers."""
        return self.groups.take_along_dim(_slots(self.fantasies.states, computations)[..., None], 1)

    def best(self, objective: Objective) -> Tensor:
        """`[G]`, the value of choosing once the results are in. Half of the groups choose for the rest."""
        halves = self.groups.chunk(2, -1)
        picks = (half.mean(-1).argmax(1)[:, None, None] for half in reversed(halves))
        best = torch.cat([half.take_along_dim(n, 1)[:, 0] for half, n in zip(halves, picks, strict=True)], -1)
        if objective.needs_proof:
            return self.mean(best.masked_fill(self.fantasies.states.certified()[:, None], 0))
        return self.mean(best.masked_fill(best.mean(-1, keepdim=True) < 0, 0))

    def stderr(self, values: Tensor) -> Tensor:
        """The error `[C]` of the mean of `values [F, C, G]`, from the rollouts and the fantasies."""
        variance = error(self.mean(values)).square() if values.shape[-1] > 1 else 0 * values[0, :, 0]
        if not self.fantasies.listed:
            spread = self.mean((values.mean(-1) - self.mean(values).mean(-1)).square())
            variance = variance + spread / max(1, len(values) - 1)
        return variance.nan_to_num(0, 0).sqrt()


def _slots(states: State, computations: list[Label]) -> Tensor:
    """`[F, C]`, each computation's open slot in each state, or -1."""
    labels, known = states.actions.labels.expand(len(states), -1), len(states.mdp.labels)
    numbers = labels.new_tensor([states.mdp.number(computation) for computation in computations])
    table = labels.new_full((len(states), known + 1), -1)
    table.scatter_(
        1, labels.masked_fill(~states.open, known), torch.arange(labels.shape[1]).to(labels).expand_as(labels)
    )
    return table[:, numbers]


Valuation = Callable[[Fantasies], Table]


def myopic_table(fantasies: Fantasies, price: float) -> Table:
    """Net myopic VOC."""
    states = fantasies.states
    values = states.myopic() - price * states.actions.costs.clamp_max(1e300)
    return Table(fantasies, values.masked_fill(~states.open, -torch.inf)[..., None])


def dynamic_table(fantasies: Fantasies, objective: Objective, options: Options, seed: int) -> Table:
    """Dynamic VOC, by the methods of `dynamic_voc`."""
    if not fantasies.states.open.any():
        return myopic_table(fantasies.thinned(ROLLED_FANTASIES, seed), 0.0)
    if options.method != "rollout":
        with suppress(*([LimitError] if options.method == "auto" else [])):
            lower, upper = bounds(Backups(objective), fantasies.states, options.exact_seconds)
            return Table(fantasies, lower[..., None], fantasies.listed and lower.equal(upper))
    favourites, fantasies = _favourites(fantasies, objective), fantasies.thinned(ROLLED_FANTASIES, seed)
    if (summed := options.summed(fantasies.states, objective)) is not None:
        with suppress(TooLarge, Unlistable):
            return Table(fantasies, summed.values(fantasies.states, seed)[..., None])
    return Table(fantasies, _rolled(fantasies, favourites, objective, options, seed))


def _rates(states: State, objective: Objective) -> Tensor:
    """`[F, M]`, how the default base policy rates each slot."""
    guide = BasePolicy("information" if objective.needs_proof else "repeats")
    return guide.rates(states, objective).nan_to_num(0)


def _favourites(fantasies: Fantasies, objective: Objective) -> list[int]:
    """The label numbers of the few computations that are rated highest on average."""
    states = fantasies.states
    labels = states.actions.labels.expand(len(states), -1)[states.open]
    rates = (fantasies.weights[:, None] * (_rates(states, objective) + 1e-200))[states.open]
    merits = rates.new_zeros(len(states.mdp.labels)).index_add_(0, labels, rates)
    return merits.argsort(descending=True, stable=True)[:MAX_ROLLED].tolist()


def _rolled(fantasies: Fantasies, favourites: list[int], objective: Objective, options: Options, seed: int) -> Tensor:
    """Rollouts of the `favourites` in every fantasy. The others are valued as if a stop followed."""
    states, seconds = fantasies.states, options.effort(VALUES_SECONDS).seconds
    origin = states.take(fantasies.weights.argmax()[None])
    estimator, steps = tuned(origin.repeated(0 * origin.ids), objective, seconds / 3, seed)
    labels = states.actions.labels.expand(len(states), -1)
    length = min(steps + 1, float(states.budget[0]) / (states.mdp.cheapest or 1e-300))
    affordable_count = int(seconds / (length * GROUPS * len(states) * states.step_seconds))
    favourites, entries = favourites[: max(MIN_ROLLED, affordable_count)], []
    for row, single in enumerate(states.pieces(1)):
        slots = {int(labels[row, slot]): slot for slot in single.open[0].nonzero()[:, 0].tolist()}
        macros: list[MacroAction] = [(number,) for number in favourites if number in slots]
        macros += find_macros(single, objective, seconds / 4 / len(states), seed) if slots else []
        entries += [(row, slots[macro[0]], macro) for macro in macros]
    size = group_size(seconds, len(entries), length, states)
    if options.rollouts is not None:
        size = 2 ** int(math.log2(max(1, options.rollouts / GROUPS / len(states))))
    elif not size and not objective.needs_proof:
        horizon = max(2, int(2 * seconds / (len(entries) * GROUPS * states.step_seconds)))
        estimator = replace(estimator, horizon=min(estimator.horizon, horizon))
    rows, table = (
        states.ids.new_tensor([e[0] for e in entries]),
        macro_table([e[2] for e in entries], states.ids),
    )
    gains = estimator.run(states.take(rows), table, max(1, size), seeds.derive(seed, "rollouts")).gains[:, 0]
    if objective.needs_proof:
        groups = gains.new_full((*states.open.shape, GROUPS), -torch.inf)
    else:
        groups = myopic_table(fantasies, objective.price).groups.repeat(1, 1, GROUPS)
    for entry in gains.mean(-1).argsort(stable=True).tolist():  # the best macro for a first step comes last
        groups[entries[entry][:2]] = gains[entry]
    return groups


def choose_with_pending(
    belief: Belief,
    objective: Objective,
    seed: int,
    *,
    options: Options | None = None,
    myopic_price: float = 0.0,
) -> Values:
    """Values averaged over the pending results, whose `best` is a computation or `WAIT`.

    They are dynamic VOC under `options`; without them, myopic VOC net of `myopic_price`.
    """
    costs = affordable(belief, objective)
    quantity = "myopic VOC" if options is None else "dynamic VOC"

    def valuation(fantasies: Fantasies) -> Table:
        if options is None:
            return myopic_table(fantasies, myopic_price)
        return dynamic_table(fantasies, objective, options, seed)

    def work(root: State) -> Values:
        fantasies = fantasise(root, belief, seed)
        # A computation that some pending result would close can't start yet.
        safe = (_slots(fantasies.states, list(costs)) >= 0).all(0).tolist()
        offered = [computation for computation, always in zip(costs, safe, strict=True) if always]
        if not offered:
            return Values({}, quantity, costs, objective, WAIT)
        table = valuation(fantasies)
        ranked = _ranked(table, fantasies, offered, belief, objective)
        if options is not None:
            ranked = _not_worth_waiting(table, valuation, ranked, costs, objective)
        estimates = _estimates(table, offered, costs, belief, objective, seed, options is not None)
        return Values(estimates, quantity, costs, objective, ranked[0] if ranked else WAIT)

    return belief.plan(objective.budget, work) if costs else Values({}, quantity, costs, objective, WAIT)


def base_rates(states: State, weights: Tensor, offered: list[Label], objective: Objective) -> Tensor:
    """`[C]`, how the base policy rates each computation on average, as a share of the highest."""
    rates = weights @ _rates(states, objective).gather(1, _slots(states, offered))
    return (rates / rates.max().clamp_min(1e-300)).round(decimals=6)


def _ranked(
    table: Table, fantasies: Fantasies, offered: list[Label], belief: Belief, objective: Objective
) -> list[Label]:
    """The computations that pay and can show something new, the best first."""
    states, slots = fantasies.states, _slots(fantasies.states, offered)
    values, running = table.of(offered), Counter(belief.pending)
    means = table.mean(values).mean(-1)
    slack = TIE_TOLERANCE * float(means.nan_to_num(0, 0, 0).abs().max()) + 1e-14
    # One that shows nothing may still unlock others, but a second run of it beside the first won't.
    barren = states.information().gather(1, slots).amax(0) < NO_INFORMATION
    barren &= barren.new_tensor([states.mdp.static or computation in running for computation in offered])
    useful = ~barren & (means > (slack if objective.stops_early else -torch.inf))
    if not useful.any():
        return []
    leader = int(means.masked_fill(~useful, -torch.inf).argmax())
    tied = means >= means[leader] - TIED_WITHIN * table.stderr(values - values[:, leader, None]) - slack
    # The base policy's rates, which have no rollout noise, part the tied; after that, work is spread out.
    rates = base_rates(states, fantasies.weights, offered, objective)
    merits = torch.stack([tied.double(), torch.where(tied, rates, means)], -1).tolist()
    places = sorted(useful.nonzero()[:, 0].tolist(), key=lambda n: (*merits[n], -running[offered[n]], -n))
    return [offered[place] for place in reversed(places)]


def _not_worth_waiting(
    table: Table, valuation: Valuation, ranked: list[Label], costs: dict[Label, float], objective: Objective
) -> list[Label]:
    """The first of `ranked` that keeps over half the worth of its cost, next to choosing later; or none.

    Waiting never loses value, and dynamic VOC alone would start anything, as it counts the good steps that
    follow a useless one. So starting now is compared both with waiting and with throwing the cost away.
    """
    states = table.fantasies.states
    unlocks = not states.mdp.static and (states.open.sum(-1) > (_slots(states, list(costs)) >= 0).sum(-1)).any()
    if not objective.price and not unlocks:  # the budget has no other use
        return ranked[:1]
    waiting, budget = table.best(objective), float(states.budget[0])

    @cache
    def wasting(cost: float) -> float:
        poorer = replace(table.fantasies, states=states.with_budget(max(0.0, budget - cost)))
        left = waiting if math.isinf(budget) else valuation(poorer).best(objective)
        return float(left.mean()) - objective.price * cost

    for computation in ranked:
        starting = table.mean(table.of([computation]))[0]
        regrets = waiting - starting
        noise = float(error(regrets)) if len(regrets) > 1 else 0.0
        regret = float(regrets.mean()) - TIED_WITHIN * noise - TIE_TOLERANCE * abs(float(waiting.mean()))
        if regret <= 0.499 * objective.price * costs[computation]:  # a cost is worth at least its price
            return [computation]
        if wasting.cache_info().currsize >= MAX_COSTS_TRIED:
            break
        if regret < (float(starting.mean()) - wasting(costs[computation])) * (1 - 1e-6):
            return [computation]
    return []


def _estimates(
    table: Table,
    offered: list[Label],
    costs: dict[Label, float],
    belief: Belief,
    objective: Objective,
    seed: int,
    dynamic: bool,
) -> dict[Label, Estimate]:
    values = table.of(offered)
    means, errors = table.mean(values).mean(-1), table.stderr(values)
    uppers = means if table.exact else means + 3 * errors
    if objective.needs_proof:
        means = means - means.max().nan_to_num(neginf=0)
        uppers = means if table.exact else torch.zeros_like(means)
    elif dynamic and not table.exact:
        ceiling = math.inf if callable(belief.problem.decisions) else evpi(belief, seed=seed).upper
        uppers = means.maximum(ceiling - objective.price * means.new_tensor([costs[c] for c in offered]))
    rows = torch.stack([means, errors, uppers], -1).tolist()
    return {c: Estimate(*row, exact=table.exact) for c, row in zip(offered, rows, strict=True)}  # type: ignore[misc]
