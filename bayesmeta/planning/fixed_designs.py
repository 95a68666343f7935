"""Long plans that don't adapt: the leading decisions share the budget, each on the computations that tell most of it.

A design is simulated in worlds from the posterior. Its decision comes from a regression that was fitted in other
worlds, and is scored by the true utilities. So its value is that of a plan that can be played, however crude it is.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..core.declined import Declined
from ..core.estimates import Estimate
from ..core.history import Label
from ..core.losses import TargetLoss
from ..core.objectives import Objective, fits
from ..core.seeds import derive
from ..inference.approximate.effects import Effects
from ..inference.approximate.stakes import payoffs
from ..inference.belief import Belief
from ..inference.particles import thinned
from ..program.rows import firsts
from ..voc.index import log_excess
from ..voc.particle_effects import simulated
from ..voc.screening import Offer

WIDTHS = (2, 4, 8, 16, 32, 64)
MAX_STEPS, ENTRIES = 4096, 2**21
NEAR = 0.8  # where computations may repeat, only those that tell this share of what the best does are used
ADAPTED = 0.85  # a design seldom gains under this share of what an adaptive plan for its computations does


@dataclass(frozen=True)
class Design:
    """Computations to run, and their value net of `price`. The budget has room for one more that costs `spare`.

    It is `narrow` if a few computations alone gain so much that, run adaptively, they might beat it.
    """

    labels: list[Label]
    net: Estimate
    price: float
    spare: float
    narrow: bool

    @cached_property
    def _members(self) -> set[Label]:
        return set(self.labels)

    def after(self, computation: Label, cost: float) -> Estimate:
        """The value of running `computation`, and then the design if that pays."""
        if computation in self._members:
            return self.net
        if cost > self.spare or self.net.value <= 0:
            return Estimate(-self.price * cost)
        return self.net.shifted(-self.price * cost) if self.price else self.net


def _sequence(sizes: Tensor, offer: Offer, budget: float, repeat: bool) -> Tensor:
    """The places of computations that the decisions take in turn, given the sizes `[M, R]` of their slopes."""
    merits = (sizes / offer.costs.sqrt()[:, None]).masked_fill_(~offer.open[:, None], -1)
    turns = 2 * int(min(MAX_STEPS, budget / float(offer.costs[offer.open].min()))) // sizes.shape[1] + 1
    merits, places = merits.topk(min(turns, int(offer.open.sum())), 0)
    if repeat:
        counts = (merits >= NEAR * merits[0]).sum(0).clamp_min(1)
        places = places.gather(0, torch.arange(turns, device=places.device)[:, None] % counts).flatten()
    else:
        places = places.flatten()[firsts(places.flatten().unique(return_inverse=True)[1]).sort().values]
    return places[fits(offer.costs[places].cumsum(0), budget)][:MAX_STEPS]


def _gains(table: Tensor, weights: Tensor, outcomes: Tensor, slopes: Tensor) -> Tensor:
    """In each world, what the decision gains on the first column of `table [N, R]`. Each half fits the other's rule."""
    gains = []
    halves = slice(len(table) // 2), slice(len(table) // 2, None)
    for own, other in (halves, halves[::-1]):
        shares = weights[other] / weights[other].sum()
        means, centre = shares @ table[other], torch.tensordot(shares, outcomes[other], 1)
        scores = ((outcomes - centre) / outcomes[other].std(0)).nan_to_num_(0.0, 0.0, 0.0).clamp_(-6, 6)
        weighted = (table[other] - means) * shares[:, None]
        # The slopes say how much each outcome tells of each decision, but not which of its numbers, or which way.
        lengths = slopes.norm(dim=1, keepdim=True).clamp_min(1e-300)
        signs = (scores[other] * (weighted @ (slopes / lengths).T)[..., None]).sum(0)
        features = (scores * (signs / signs.norm(dim=1, keepdim=True).clamp_min(1e-300))).sum(-1) @ slopes
        features = features / features[other].std().clamp_min(1e-300)
        gram = features[other].T @ (features[other] * shares[:, None])
        ridge = torch.eye(len(gram), dtype=gram.dtype, device=gram.device) / len(shares) * len(gram) / 4
        choices = (means + features[own] @ torch.linalg.solve(gram + ridge, features[other].T @ weighted)).argmax(1)
        gains.append(table[own].gather(1, choices[:, None])[:, 0] - table[own, 0])
    return torch.cat(gains)


def best_design(
    belief: Belief, effects: Effects, offer: Offer, objective: Objective, seed: int, few: int
) -> Design | None:
    """The best of a few widths and lengths, chosen on half of the islands and valued on the rest."""
    problem, price = belief.problem, objective.price
    if problem.reads_history or isinstance(problem.loss, TargetLoss) or len(effects.means) < 2:
        return None
    population, costs = belief.sampler.population(None, seed), offer.costs[offer.open]
    spare = float(costs[costs <= max(objective.budget / 8, float(costs.min()))].max())
    budget = min(objective.budget - spare, belief.regret(seed).upper / price if price else torch.inf)
    islands, steps = population.islands, max(1, min(MAX_STEPS, budget / float(costs.min())))
    rows = torch.arange(len(population.worlds), device=costs.device).view(islands, -1)
    rows = thinned(rows, min(rows.shape[1], max(64, int(ENTRIES / steps) // islands))).flatten()
    worlds, weights = population.worlds.take(rows), population.weights[rows]
    table = payoffs(belief.program, worlds)
    merits = log_excess(effects.means.max() - effects.means, effects.variances.sqrt().clamp_min(1e-300))
    merits[effects.means.argmax()] = merits[(weights @ table).argmax()] = torch.inf
    order, found = merits.argsort(descending=True, stable=True), []
    order[:2] = order[:2][(weights @ table[:, order[:2]]).argsort(descending=True)]
    for width in dict.fromkeys(min(width, len(order)) for width in WIDTHS):
        mixes = torch.nn.functional.one_hot(order[:width], len(order)).T.double()
        mixes[order[:width]] -= 1 / width
        if not len(places := _sequence(effects.rough(mixes), offer, budget, problem.repeat)):
            continue
        labels = [offer.labels[place] for place in places.tolist()]
        if isinstance(outcomes := simulated(belief.program, worlds, labels, derive(seed, width)), Declined):
            continue
        slopes = effects.slopes(mixes, places)
        lengths = {max(1, int(len(places) * 0.5 ** (shift / 2))) for shift in range(24 if price else 1)}
        for length in lengths | {min(few, len(places))}:
            gains = _gains(table[:, order[:width]], weights, outcomes[:, :length], slopes[:length])
            means = (gains * weights).view(islands, -1).sum(1) / weights.view(islands, -1).sum(1)
            found.append((means - price * offer.costs[places[:length]].sum(), labels[:length]))
    if not found:
        return None
    means, labels = max(found, key=lambda design: float(design[0][::2].mean()))
    error = float(means.std()) / len(means[1::2]) ** 0.5
    narrow = any(len(set(own)) <= few and gains.mean() > ADAPTED * means.mean() for gains, own in found)
    return Design(labels, Estimate(float(means[1::2].mean()), error), price, spare, narrow)
