"""The base policy of rollouts: a cheap, non-myopic index for any belief.

A computation's *rate* is the value per unit cost of repeating it n times, for the best n, under a Normal
approximation. One sample may never change the decision where ten would, so this doesn't stall as myopic VOC does.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor

from ..conjugate.knowledge_gradient import excess
from ..core.objectives import Objective, fits
from ..episodes import HALT, net, pick
from ..inference.batched.base import required
from ..inference.batched.likelihoods import Tabulated
from ..inference.batched.many_runs import LEVELS
from ..inference.batched.mdp import ActionSet, MetaMDP
from ..inference.batched.state import State
from ..voc.blinkered import blinkered
from ..voc.repeats import Coins
from .outlook import Outlook
from .routes import Routes

# When one step is left, this many leaders by rate are compared by their exact myopic VOC.
FINALISTS = 4
MAX_DELAY = 8
PIECE = 512

Guide = Literal["repeats", "myopic", "shaped", "blinkered", "information"]


@dataclass(frozen=True)
class BasePolicy:
    """One member of the family of base policies.

    Attributes:
        guide: "repeats" ranks by the rate; "myopic" by exact myopic VOC per cost, wherever that is higher than
            the rate of two or more repeats; "shaped" by the rate without the Normal approximation, on weighted
            worlds; "blinkered" by the value of repeating with optimal stopping; "information" by information gain per
            cost.
        reach: Look at least this share of the remaining budget ahead.
        optimism: Scales the standard deviations, since the rivals' values will move too.
        cost_weight: Go on while a rate beats this share of the price. Under 1 it allows for the option of stopping
            early, which a fixed number of repeats lacks.
        delay: Also rate a computation by what would be shown this many steps later, for results that arrive late.
        routes: Also rate a computation by the better offer that it leads to.
    """

    guide: Guide = "repeats"
    reach: float = 0.0
    optimism: float = 1.0
    cost_weight: float = 0.6
    delay: int = 0
    routes: Routes | None = field(default=None, compare=False, repr=False)
    coins: Coins = field(default_factory=Coins, compare=False, repr=False)
    outlook: Outlook = field(default_factory=Outlook, compare=False, repr=False)
    following: Callable[[MetaMDP, int], Tensor] = field(
        default_factory=lambda: lru_cache(MAX_DELAY)(_following), compare=False, repr=False
    )

    @classmethod
    def default(cls, objective: Objective, guide: Guide = "repeats") -> "BasePolicy":
        """The policy with that guide, unless a proof is needed, which values say nothing about."""
        return cls("information" if objective.needs_proof else guide)

    def rates(self, state: State, objective: Objective) -> Tensor:
        """`[B, M]`, zero in closed slots."""
        costs = state.actions.costs
        if self.routes:
            direct, ahead = replace(self, routes=None).rates(state, objective), self.routes.rates(state)
            return direct if ahead is None else direct.maximum(ahead)
        if self.delay:
            prompt = replace(self, delay=0)
            now = prompt.rates(state, objective)
            later = prompt.rates(_later(state, self.following(state.mdp, self.delay)), objective)
            if state.nodes is not None:  # a result that is already on its way makes a second one worth less
                coming = state.ids.new_tensor([node.latest(self.delay) for node in state.nodes])
                later = later / (1 + (state.actions.labels[..., None] == coming[:, None]).sum(-1))
            later = later * fits(costs + self.delay * (state.mdp.cheapest or 1e-6 * costs), state.budget[:, None])
            return now.maximum(later) + 1e-3 * later
        if self.guide == "information":
            return state.information() / costs * state.open
        if self.guide == "blinkered":  # as a rate: over the weighted price exactly when the net value is positive
            price = self.cost_weight * objective.price
            return (price + blinkered(state, price, self.coins) / costs).clamp_min(0) * state.open
        if self.guide == "shaped" and isinstance(state.beliefs, Tabulated) and state.has_signals:
            return _shaped_rates(state) / costs * state.open
        if state.beliefs.scoring_rule:  # a report gains from any result, so no step needs repeats to pay
            return state.myopic() / costs * state.open
        rates = self._by_repeats(state)
        if self.guide == "myopic":
            hopeful = rates if state.mdp.problem.repeat else rates / 2
            rates = self.outlook.myopic(state).maximum(hopeful)
        return rates.div_(costs).mul_(state.open)

    def _by_repeats(self, state: State, tolls: Tensor | None = None) -> Tensor:
        """`[B, M]`, the value of each run among the best number of them, counting `tolls` as so many runs more."""
        (gaps, sds, worth), costs = state.normal_approximation(), state.actions.costs
        sds = sds * self.optimism if self.optimism != 1 else sds
        repeats: Tensor | float = 1.0
        idle = 0.0 if tolls is None else tolls / costs
        if state.mdp.problem.repeat:
            distance, known = (gaps / sds).nan_to_num_(1e6, 1e6).amin(-1).square_(), worth.clamp_max(1e15)
            # The number of repeats with the highest average value (Frazier and Powell, 2010), nearly.
            best = known * (distance * (distance + 8)).sqrt_().add_(distance).div_(4)
            if tolls is not None:
                best += ((known * (known + 8 * idle)).sqrt() - known) / 4
            most = (state.budget.clamp_max(1e15)[:, None] / costs - idle).clamp_min_(1)
            if self.reach:
                best = best.maximum(self.reach * most * state.budget.isfinite()[:, None])
            repeats = best.clamp_min_(2 if self.guide == "myopic" else 1).minimum(most)
        return excess(gaps, sds * (repeats / (repeats + worth)).sqrt()[..., None]).sum(-1) / (repeats + idle)

    def after_tolls(self, state: State, tolls: Tensor) -> Tensor:
        """The `Rater` of routes."""
        costs = state.actions.costs
        return self._by_repeats(state, tolls) / costs * fits(costs + tolls, state.budget.clamp_max(1e300)[:, None])

    def choose(self, state: State, objective: Objective, rates: Tensor) -> Tensor:
        """Each row's slot, or HALT when no rate is worth its price."""
        if objective.needs_proof:
            return pick(state, rates + _novelty(state, rates), must_pay=False)
        if not objective.price:
            rates = rates + _novelty(state, rates)
        slots = pick(state, rates, must_pay=True)
        if objective.price:
            slots = slots.masked_fill(rates.amax(-1) <= self.cost_weight * objective.price, HALT)
        final = (state.last | ~state.open).all(-1) & state.open.any(-1)
        if final.any():
            rows = final.nonzero()[:, 0]
            slots[rows] = _final_choice(state.take(rows), objective, rates[rows], self.outlook)
        return slots


def _shaped_rates(state: State) -> Tensor:
    """`[B, M]`, the highest value for each run of any number of repeats that the budget allows."""
    most = (state.budget[:, None] / state.actions.costs).nan_to_num(1).clamp(1, 2 ** (LEVELS - 1))
    levels = math.ceil(math.log2(most.max())) + 1
    gains = torch.cat(
        [required(own.beliefs, Tabulated).repeated_gains(own.actions.options, levels) for own in state.pieces(PIECE)]
    )
    runs, place = 2 ** torch.arange(levels).to(most), most.log2()[..., None]
    last = torch.lerp(
        gains.gather(2, place.long()), gains.gather(2, place.ceil().long().clamp_max(levels - 1)), place.frac()
    )[..., 0]
    return (gains / runs * (runs <= most[..., None])).amax(-1).maximum(last / most)


def delay_of(root: State, policy: BasePolicy, objective: Objective) -> int:
    """After how many steps it first matters which computation ran, or anything is shown at all; 0 if at once."""
    slots, idle = root.open[0].nonzero()[:MAX_DELAY, 0], 0
    moves = root.take(0 * slots).drawn(slots, lambda _: root.budget.new_full((len(slots),), 0.9)).beliefs.means
    moves = moves[:, : root.means.shape[1]] - root.beliefs.means[:, : root.means.shape[1]]
    if (moves - moves[0]).abs().max() > 0.5 * moves.abs().max() > 0:  # like arms are rated alike, but tell apart
        return 0
    for delay in range(MAX_DELAY + 1):
        state = _later(root, policy.following(root.mdp, delay)) if delay else root
        gains = (policy.rates(state, objective) * root.actions.costs)[root.open]
        if gains.max() > 1.1 * gains.min() or (len(gains) == 1 and gains.max() > 0):
            return delay
        idle += idle == delay and not gains.max() > 0
        if delay > idle + len(root.mdp.root.history):  # no earlier result can still be on its way
            break
    return idle % (MAX_DELAY + 1)


def _following(mdp: MetaMDP, delay: int) -> Tensor:
    """By label number, the option `delay` steps after each computation of the root, if the first on offer fill in."""
    labels, options, _ = (own[0] for own in mdp.root_actions)
    root = State(mdp, mdp.beliefs, mdp.beliefs.means.new_full((1,), torch.inf), 0 * labels[:1]).following_histories()
    state, slots = root.repeated(0 * labels), torch.arange(len(labels)).to(labels)
    for _ in range(delay):
        state = state.drawn(slots, lambda _: root.budget.new_full((len(state),), 0.5))  # noqa: B023
        state = state.take(state.open.any(-1).nonzero()[:, 0])
        if not len(state):
            return options[:0]
        slots = 0 * state.ids
    found = options.new_zeros(int(labels.max()) + 1).index_put((labels,), options)
    return found.index_put((labels[state.ids],), state.actions.options[:, 0])


def _later(state: State, following: Tensor) -> State:
    """`state`, with each computation showing what, at the root, a later step would."""
    if not len(following):
        return state
    later = replace(state)
    labels, options, costs = state.actions
    known = labels < len(following)
    vars(later)["actions"] = ActionSet(labels, torch.where(known, following[labels * known], options), costs)
    return later


def _final_choice(state: State, objective: Objective, rates: Tensor, outlook: Outlook) -> Tensor:
    scores = (rates * state.actions.costs).nan_to_num(0) - objective.price * state.actions.costs.clamp_max(1e300)
    finalists = scores.masked_fill(~state.open, -torch.inf).topk(min(FINALISTS, rates.shape[1])).indices
    gross = torch.zeros_like(rates).scatter(1, finalists, outlook.myopic(state, finalists))
    return pick(state, net(state, gross, objective.price), must_pay=True)


def _novelty(state: State, rates: Tensor) -> Tensor | float:
    """Where nothing looks useful but running things may unlock others, a preference for the least run."""
    if state.mdp.static or state.nodes is None:
        return 0.0
    novelty = torch.zeros_like(rates)
    offered = state.actions.labels.expand_as(rates)
    for row in (rates.amax(-1) <= 0).nonzero()[:, 0].tolist():
        runs = Counter(state.nodes[row].history.computations)
        labels = offered[row].tolist() if state.mdp.labels else []
        novelty[row, : len(labels)] = rates.new_tensor([1 / (1 + runs[state.mdp.labels[n]]) for n in labels])
    return novelty * state.open
