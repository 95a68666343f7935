"""An upper bound on dynamic VOC among independent arms, by Lagrangian relaxation.

Choose one arm only on average, at a `level` that each chosen arm must pay, and keep the budget only on average, at
a `rate` for each unit of cost. The arms then part into optimal-stopping problems, one each, against that level.
Any level and any rate over the price give a bound, so a rough search for the lowest loses only tightness.

Each shortcut errs upward too. A *stage* shows the results of several runs, and is paid for up to the first of them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..conjugate.family import ConjugateFamily
from ..conjugate.knowledge_gradient import excess
from ..core.objectives import COST_TOLERANCE, Objective
from ..inference.batched.parts import Factored
from ..inference.batched.state import State

# The distinct arms share this many stages, each having between the other two numbers; more arms get no bound.
ALL_STAGES, FEWEST_STAGES, MOST_STAGES = 768, 4, 64
MOST_COEFFICIENTS = 2**21
# A Beta arm's lattice ends at this many trials. A Normal arm's grid has this many points and standard deviations.
TRIALS, GRID, REACH = 256, 512, 6.0
# Each round of the search tries this many levels and as many rates, half as far apart as the last and about its best.
ROUNDS, POINTS = 8, 5

Gains = Callable[[Tensor, Tensor], Tensor]  # levels [L] and rates [R] to each arm's net gain [A, R, L], if it starts


class Arms(NamedTuple):
    """Columns `[A, 1]`. An arm's utility has that `mean` and `variance`, and its belief is `worth` so many runs."""

    mean: Tensor
    variance: Tensor
    worth: Tensor
    runs: Tensor  # the most that can be afforded
    cost: Tensor
    slope: Tensor  # of the utility, in the block's feature
    a: Tensor  # with `b`, the block's state
    b: Tensor

    def resolved(self, runs: Tensor) -> Tensor:
        """The variance of the expected utility after that many runs."""
        return self.variance * (runs / (runs + self.worth)).nan_to_num(0)


def relaxed_bounds(state: State, objective: Objective) -> Tensor:
    """`[M]`, a bound on each slot's net dynamic VOC at a single state; infinite unless the decisions are arms."""
    bounds = torch.full_like(state.actions.costs[0], torch.inf)
    if (found := _arms(state)) is None:
        return bounds
    families, slots, owners, safe = found
    table = torch.cat(list(families.values()))
    arms, top, budget = Arms(*table.T[..., None]), state.means.max(), float(state.budget[0]) / (1 - COST_TOLERANCE)
    distinct = {family: own.unique(dim=0, return_inverse=True) for family, own in families.items()}
    stages = min(MOST_STAGES, ALL_STAGES // sum(len(own) for own, _ in distinct.values()))
    if stages < FEWEST_STAGES:
        return bounds
    solvers = [
        (_solver(family)(Arms(*own.T[..., None]), objective.price, stages), places)
        for family, (own, places) in distinct.items()
    ]
    reach = 3.5 * arms.resolved(arms.runs).sqrt()
    lows = torch.cat([(arms.mean - reach)[:, 0], safe.expand(2)]).topk(2).values
    # The rate is searched by its square root, as a share of the most that could leave the bound of any use.
    stake = float(reach.max()) if math.isfinite(budget) else 0.0
    low, high, centre = float(lows[1].maximum(safe)), float((arms.mean + reach).max().maximum(safe)), (0.5, 0.5)
    surcharge = state.actions.costs[0, slots] - torch.cat([arms.cost[:, 0], arms.cost.new_zeros(1)])[owners]
    for halvings in range(ROUNDS):
        heights, roots = (_about(middle, 0.5**halvings).to(top) for middle in centre)
        levels, roots = low + (high - low) * heights, roots if stake else roots[:1]
        rates = objective.price + stake / budget * roots**2
        started = torch.cat([solve(levels, rates)[places] for solve, places in solvers])
        total = started.clamp_min(0).sum(0) + (arms.mean - levels).clamp_min(0).sum(0) + levels - top
        total += stake * roots[:, None] ** 2
        forced = torch.cat([started.clamp_max(0), 0 * total[None]])[owners] - surcharge[:, None, None] * rates[:, None]
        bounds[slots] = bounds[slots].minimum((total + forced).amin((1, 2)))
        rate, level = divmod(int(total.argmin()), POINTS)
        centre = float(heights[level]), float(roots[rate])
    return bounds.nan_to_num(torch.inf, torch.inf)


def _about(middle: float, width: float) -> Tensor:
    """Evenly spaced points, moved if need be to lie between 0 and 1."""
    return min(max(middle - width / 2, 0), 1 - width) + torch.linspace(0, width, POINTS, dtype=torch.float64)


def _arms(state: State) -> tuple[dict[ConjugateFamily, Tensor], Tensor, Tensor, Tensor] | None:
    """Each family's rows of `Arms`, the open slots, each one's arm or -1, and the best utility that none can move."""
    beliefs, (_, options, costs) = state.beliefs, state.actions
    if (
        not (isinstance(beliefs, Factored) and state.mdp.static)
        or costs.numel() * state.means.numel() > MOST_COEFFICIENTS
    ):
        return None
    offered, means = state.open[0].nonzero()[:, 0], state.means[0]
    owners, families, decisions = torch.full_like(offered, -2), {}, offered[:0]
    for part, places, readings in beliefs.single_readings(options[0, offered]):
        states, terms, blocks = part.select(readings[None])
        slopes = part.stakes.values[blocks[0]]
        slopes = slopes - slopes.median(-1, keepdim=True).values  # what all decisions share changes no choice
        matters, owners[places] = slopes.flatten(1).any(1), -1
        if not matters.any():
            continue
        if not part.family.linear or slopes.count_nonzero((1, 2)).max() > 1:
            return None
        worth, places = part.family.worth(states, terms)[0, matters], places[matters]
        blocks, arm = blocks[0, matters].unique(return_inverse=True)
        # No computation on an arm beats one that is as telling as its best and as cheap as its cheapest.
        worth, cost = _least(worth, arm), _least(costs[0, offered[places]], arm)
        own, slopes = part.state[0, blocks], slopes[matters][_least(torch.arange(len(arm)).to(arm), arm), 0]
        runs = (state.budget.clamp_max(1e15) / cost + COST_TOLERANCE).floor()
        runs = runs if state.mdp.problem.repeat else runs.minimum(arm.bincount())
        slope, moved = slopes.sum(-1), slopes.abs().argmax(-1)
        if not (variance := part.family.spread(own, slope[:, None, None])[:, 0]).isfinite().all():
            return None
        columns = (means[moved], variance, worth, runs, cost, slope, *own.T[:2])
        families[part.family], owners[places] = torch.stack(columns, -1), len(decisions) + arm
        decisions = torch.cat([decisions, moved])
    if not families or (owners == -2).any() or len(decisions.unique()) < len(decisions):
        return None
    return families, offered, owners, means.index_fill(0, decisions, -torch.inf).max()


def _least(values: Tensor, groups: Tensor) -> Tensor:
    return values.new_zeros(int(groups.max()) + 1).scatter_reduce(0, groups, values, "amin", include_self=False)


def _schedule(last: Tensor, worth: Tensor, stages: int) -> Tensor:
    """`[A, stages]` counts that rise from 1 to `last`, in steps that grow with the count and with `worth`."""
    steps = torch.arange(1, min(stages, int(last.max())) + 1, dtype=last.dtype, device=last.device)
    known = 1 + (worth / 8).minimum(last)
    return (known * ((1 + last / known) ** (steps / len(steps)) - 1)).round().maximum(steps).minimum(last)


def _scarf(gaps: Tensor, variances: Tensor) -> Tensor:
    """The most that news of that variance can gain, whatever its law."""
    return variances / (2 * ((variances + gaps**2).sqrt() + gaps.abs()) + 1e-300)


def _solver(family: ConjugateFamily) -> Callable[[Arms, float, int], Gains]:
    return _normal if family.gaussian else _beta if family.coin else _by_moments


def _by_moments(arms: Arms, price: float, stages: int) -> Gains:
    """One stage, known only by its variance."""
    news = arms.resolved(arms.runs)
    return lambda levels, rates: _scarf(arms.mean - levels, news)[:, None] - (arms.cost * rates)[..., None]


def _normal(arms: Arms, price: float, stages: int) -> Gains:
    """On a grid of gaps to the level. Values are convex, so lines between its points lie above them."""
    sd = arms.resolved(arms.runs).sqrt().clamp_min(1e-150)
    useful = (arms.variance * arms.worth / (2 * math.pi)).sqrt() / (price * arms.cost)
    counts = _schedule(useful.nan_to_num(1).ceil().clamp_min(1).minimum(arms.runs), arms.worth, stages)
    counts[:, -1:] = arms.runs
    moves = (arms.resolved(counts).diff(prepend=0 * sd).clamp_min(0).sqrt() / sd).T[..., None, None]
    fees = (torch.cat([0 * sd, counts[:, :-1]], 1) + 1).diff(prepend=0 * sd) * arms.cost / sd
    # The grid is a ring, for the FFT: what wraps round it only adds.
    step, points = 2 * REACH / GRID, torch.arange(GRID).to(sd)
    distances = points.minimum(GRID - points)
    myopic = excess(step * distances, moves)
    hats = (myopic.roll(1, -1) - 2 * myopic + myopic.roll(-1, -1)) / step + (distances == 0)
    smoothing = torch.fft.rfft(hats).real

    def gains(levels: Tensor, rates: Tensor) -> Tensor:
        values = myopic[-1] - fees[:, -1, None, None] * rates[:, None]
        for stage in reversed(range(len(myopic) - 1)):
            values = torch.fft.irfft(torch.fft.rfft(values.clamp_min_(0)).mul_(smoothing[stage]))
            values.add_(myopic[stage]).sub_(fees[:, stage, None, None] * rates[:, None])
        places = ((arms.mean - levels).abs() / (sd * step)).clamp_max(GRID / 2)[:, None]
        below, above = (values.take_along_dim(places.long() + side, -1) for side in (0, 1))
        return (below.lerp(above, places.frac()) + 1e-8) * sd[..., None]  # with what lies beyond the grid

    return gains


def _beta(arms: Arms, price: float, stages: int) -> Gains:
    """On the lattice of trials and successes. Values are weighted by a sequence's chance, so arms share each sum."""
    trials = ((arms.a + arms.b) / arms.worth).round().clamp_min(1)
    unit, most = math.gcd(*trials.long().flatten().tolist()), trials * arms.runs
    if unit > TRIALS:
        return _by_moments(arms, price, stages)
    units = _schedule((most.max().clamp_max(TRIALS) / unit).floor(), (arms.a + arms.b).min() / unit, stages)
    counts = [0, *(unit * int(n) for n in units)]
    steps = torch.arange(counts[-1] + 1).to(most)
    heads, tails, both = ((x + steps).log().cumsum(1) - (x + steps).log() for x in (arms.a, arms.b, arms.a + arms.b))
    chances = [(heads[:, : n + 1] + tails[:, : n + 1].flip(1) - both[:, n, None]).exp() for n in counts]
    rises = [(arms.a + steps[: n + 1]) / (arms.a + arms.b + n) - arms.a / (arms.a + arms.b) for n in counts]
    ways = [_ways(n, later, steps) for n, later in zip(counts, counts[1:], strict=False)]
    # The runs that must have been paid for to go on from each stage.
    paid = (steps[counts] / trials).floor() + 1
    fees, allowed = paid.diff(prepend=0 * most) * arms.cost, paid <= arms.runs
    rate, left = rises[-1] + arms.a / (arms.a + arms.b), (most - counts[-1]).clamp_min(0)
    total = arms.a + arms.b + counts[-1]
    news = arms.slope**2 * (rate * (1 - rate)).clamp_min(0) / (total + 1) * left / (left + total)

    def gains(levels: Tensor, rates: Tensor) -> Tensor:
        for stage in reversed(range(len(counts))):
            gaps = (arms.mean + arms.slope * rises[stage])[:, None, None] - levels[:, None]
            chance = chances[stage][:, None, None]
            stops = chance * gaps.clamp_min(0)
            if stage == len(ways):
                onward = stops + chance * _scarf(gaps, news[:, None, None])
            onward = onward - (fees[:, stage, None] * rates)[..., None, None] * chance
            if stage:
                onward = (
                    torch.where(allowed[:, stage, None, None, None], onward.maximum(stops), stops) @ ways[stage - 1]
                )
        return (onward - stops)[..., 0]

    return gains


def _ways(trials: int, later: int, steps: Tensor) -> Tensor:
    """`[later + 1, trials + 1]`, the number of sequences that lead from each count of successes to each later one."""
    logs = (steps[: later - trials + 1] + 1).lgamma()
    binomials = torch.nn.functional.pad((logs[-1] - logs - logs.flip(0)).exp(), (trials, trials))
    return binomials.unfold(0, trials + 1, 1).flip(1)
