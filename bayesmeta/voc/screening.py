"""Myopic VOC or information, of very many computations: an approximation rates all, and a few are valued properly."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from ..conjugate.knowledge_gradient import expected_maximum
from ..core.declined import Declined
from ..core.estimates import Estimate
from ..core.history import Label
from ..core.losses import LogLoss, SquaredError, TargetLoss
from ..core.objectives import fits
from ..inference.approximate.effects import Effects
from ..inference.approximate.stakes import payoffs, whitened
from ..inference.belief import Belief
from ..inference.continuous.targets import is_fine
from ..program.rows import columns, distinct_rows
from ..program.runner import Program
from ..program.worlds import Worlds
from .index import COLUMNS, Rated, Target, contest, knowledge_gradient
from .particle_effects import ParticleEffects

MANY = 128
LEADING, SPREAD = 8, 12  # computations that are valued for being the best, and to measure the approximation's error
ENTRIES = 2**22

_PRICES: WeakKeyDictionary[Program, tuple[dict[Label, int], Tensor]] = WeakKeyDictionary()


class Offer(NamedTuple):
    """Labels, their costs `[M]`, and which of them may run now."""

    labels: Sequence[Label]
    costs: Tensor
    open: Tensor

    @staticmethod
    def of(belief: Belief, budget: float, costs: Mapping[Label, float]) -> "Offer":
        """The affordable computations, which have these `costs`, among all of the problem's if those are a list."""
        problem, program = belief.problem, belief.program
        if (fixed := program.fixed_costs) is None:
            labels = list(costs) if callable(problem.computations) else problem.computations
            prices = torch.tensor([costs.get(c, math.inf) for c in labels], dtype=torch.float64, device=program.device)
            return Offer(labels, prices.nan_to_num(posinf=max(costs.values())), prices.isfinite())
        if program not in _PRICES:
            prices = torch.tensor(list(fixed.values()), dtype=torch.float64, device=program.device)
            _PRICES[program] = dict(zip(fixed, range(len(fixed)), strict=True)), prices
        places, prices = _PRICES[program]
        open_ = fits(prices, budget)
        if not problem.repeat:
            open_[torch.tensor([*map(places.__getitem__, belief.history.computations + belief.pending)]).long()] = False
        return Offer(problem.computations, prices, open_)


def effects_of(belief: Belief, labels: Sequence[Label], widen: bool, seed: int) -> Effects | Declined:
    """By the Gaussian approximation where that fits, and otherwise by particles."""
    found: Effects | Declined
    if isinstance(approximation := belief.analysis.approximation, Declined):
        found = approximation
    else:
        found = approximation.effects(belief.history, belief.pending, labels, widen)
    return ParticleEffects.of(belief, labels, seed) if isinstance(found, Declined) else found


def _target(belief: Belief, effects: Effects) -> Target | None:
    if not isinstance(loss := belief.problem.loss, LogLoss | SquaredError):
        return None
    classes = isinstance(loss, LogLoss) and not is_fine(belief.program)
    scales = effects.means.clamp_min(1e-300).rsqrt() if classes else torch.ones_like(effects.means)
    return Target(effects, scales, isinstance(loss, LogLoss))


def rated(belief: Belief, effects: Effects, offer: Offer, budget: float) -> Rated | None:
    """A shortlist and its rates, by the index that suits the loss; None if no decision is in doubt."""
    if target := _target(belief, effects):
        return target.rated(offer.costs, offer.open)
    runs = min(budget / float(offer.costs.min()), math.inf if belief.problem.repeat else int(offer.open.sum()))
    return knowledge_gradient(effects, offer.costs, offer.open, budget, max(1, runs))


def guessed_myopic(belief: Belief, effects: Effects, places: Tensor, seed: int) -> Tensor:
    """The approximation's myopic VOC."""
    if target := _target(belief, effects):
        return torch.cat([target.gains(some) for some in places.split(2**13)])
    if not isinstance(belief.problem.loss, TargetLoss):  # a value turns on the gaps, so they are the posterior's own
        population = belief.sampler.population(None, seed)
        effects.means = population.weights @ payoffs(belief.program, population.worlds)
    rivals, mixes = contest(effects, max(32, ENTRIES // len(places)), every=True)
    gaps = effects.means.max() - effects.means[rivals]
    gaps, found = pad(gaps, (0, 1)), []
    for some in places.split(2**13):
        slopes, chances = pad(effects.slopes(mixes, some), (0, 1)), effects.chances(some)[:, None]
        moves = slopes * (chances * (1 - chances)).sqrt()
        gains = (moves - chances * gaps).amax(1) + (-moves - (1 - chances) * gaps).amax(1)
        found.append(gains.where(gains.isfinite(), expected_maximum(gaps, slopes)) if gains.isnan().any() else gains)
    return torch.cat(found)


def guessed_information(
    target: Callable[[Any], Any] | None, belief: Belief, effects: Effects, places: Tensor, seed: int
) -> Tensor | Declined:
    """What results would tell of `target`, or else of Θ, if they were jointly Normal with it."""
    program = belief.program

    def white(worlds: Worlds) -> Tensor:
        assert target is not None
        values = columns(program.apply(target, worlds))
        distinct, classes = distinct_rows(values)
        return whitened(one_hot(classes).double() if len(distinct) <= COLUMNS else values)[:, :COLUMNS]

    shares = effects.shares(target and white)
    return shares if isinstance(shares, Declined) else -torch.log1p(-shares[places].clamp(0, 1 - 1e-9)) / 2


def screened(
    belief: Belief,
    costs: Mapping[Label, float],
    price: float,
    seed: int,
    value: Callable[..., Mapping[Label, Estimate]],
    guess: Callable[[Belief, Effects, Tensor, int], Tensor | Declined] = guessed_myopic,
) -> Mapping[Label, Estimate]:
    """`value(computations)` for all in `costs`; but if they are many, the rest are guessed from those of a few."""
    if len(costs) <= MANY or not belief.analysis.sampled:
        return value(list(costs))
    offer = Offer.of(belief, max(costs.values()), costs)
    if isinstance(effects := effects_of(belief.awaiting(()), offer.labels, False, seed), Declined):
        return value(list(costs))
    places = offer.open.nonzero()[:, 0]
    labels, prices = [offer.labels[place] for place in places.tolist()], offer.costs[places]
    if isinstance(guesses := guess(belief, effects, places, seed), Declined):
        return value(list(costs))
    guesses = guesses.nan_to_num(0.0)
    order = guesses.argsort(descending=True, stable=True)
    spread = order[torch.logspace(0, math.log10(len(order)), SPREAD + 1).round().long()[1:] - 1]
    paying = (guesses / prices).argsort(descending=True, stable=True)[: LEADING // 2]
    net = (guesses - price * prices).argsort(descending=True, stable=True)[:LEADING]
    few = torch.cat([net, paying, spread]).unique()
    known = value([labels[place] for place in few.tolist()])
    truths, errors = guesses.new_tensor([(known[labels[k]].value, known[labels[k]].stderr) for k in few.tolist()]).T
    if not truths.isfinite().all():  # as the information in a continuous reveal is not
        return value(list(costs))
    values, stderrs = _calibrated(guesses, guesses[few], truths, errors)
    # None that was only guessed may come out best.
    values = values.minimum(((truths - price * prices[few]).max() + price * prices).clamp_min(0) * (1 - 1e-6))
    return dict(zip(labels, map(Estimate, values.tolist(), stderrs.tolist()), strict=True)) | dict(known)


def _calibrated(guesses: Tensor, tried: Tensor, truths: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
    """Guesses scaled to fit the `truths` of those that were `tried`, and errors as large as the misses among those."""
    ratio = (truths.sum() / tried.sum()).nan_to_num(1.0, 1.0).clamp_max(4)
    misses = (truths - ratio * tried).square() + errors.square()
    # A guess is as wrong as those of about its size were, and by half of the worst miss and of the correction itself.
    closeness = (-8 * ((guesses[:, None] - tried) / tried.max().clamp_min(1e-300)).square()).softmax(1)
    return ratio * guesses, (
        closeness @ misses + (misses.max() + ((1 - ratio) * guesses).square()) / 4
    ).sqrt().clamp_min(1e-300)
