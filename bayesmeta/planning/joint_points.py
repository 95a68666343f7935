"""Points of a space that are worth most together, as two far ends are for a slope, though neither is best alone.

Outcomes and stakes are taken to be jointly Gaussian, with their true covariances. The best designs among some
scattered points are found, and all the points of each are then climbed at once. That only makes a shortlist: the
planners value it.
"""

import math

import torch
from torch import Tensor

from ..core.ascent import Ascent, scattered
from ..core.losses import LogLoss, SquaredError
from ..core.objectives import Objective, fits
from ..core.seeds import derive
from ..inference.continuous.charges import Aim
from ..inference.continuous.gaussian import span
from ..inference.continuous.search import Search
from ..inference.continuous.surrogate import CAREFUL, ROUGH, Surrogate
from .design_search import DesignSearch

POOL, SLOW_POOL, MAX_READINGS = 96, 24, 256  # points with and without a vectorised kernel, and the numbers they show
MAX_TARGETS, STARTS = 64, 4
LEAST_SHARE = 1e-12  # of a target's variance that is left, past which rounding rules


def joint_points(search: Search, objective: Objective, known: Tensor, most: int) -> Tensor:
    """The coordinates `[K, axes]` of at most `most` points of one good design, which may draw on the `known` ones."""
    aim, charges, sweep = Aim(objective.budget), search.charges, search.sweep
    belief = search.surrogate(aim, ROUGH)
    with torch.no_grad():
        target, squared = _target(search, belief)
    width, smooth = belief.signals(sweep, known[:1]).shape[1], belief.differentiable(sweep, known)
    if not len(target) or not 0 < width * len(known) <= MAX_READINGS:
        return known[:0]
    count = max(2, min(POOL if sweep.vectorised else SLOW_POOL, MAX_READINGS // width))
    pool = scattered(count, len(search.sizes), derive(search.seed, "pool")).to(known)
    pool = torch.cat([known, charges.repaired(pool, objective.budget)])
    pool = pool[charges.scores(aim, pool, 0 * pool[:, 0]).isfinite()]
    with torch.no_grad():
        readings = belief.signals(sweep, pool)
    if readings.shape[1] > 2 * width:
        return known[:0]
    repeat = search.belief.problem.repeat
    found = DesignSearch(readings, target, squared, charges.costs(pool), objective, repeat, share=1 / 8).best()
    designs = list(dict.fromkeys(map(tuple, found.counts[found.values.argsort(descending=True, stable=True)].tolist())))
    counts = pool.new_tensor(designs[:STARTS])
    counts, rows = counts.topk(max(1, min(most, int((counts > 0).sum(1).max()))))
    points, best = pool[rows], 0
    if smooth and repeat:  # which leaves no point barred

        def net(flat: Tensor, starts: Tensor) -> Tensor:
            units, runs = flat.unflatten(2, points.shape[1:]), counts[starts, None]
            shown = belief.signals(sweep, units.flatten(0, 2)).unflatten(0, units.shape[:3])
            gains = _gains((shown * runs.sqrt()[..., None, None]).flatten(2, 3), target, squared)
            spent = (charges.costs(units.detach()) * runs).sum(-1)
            return torch.where(fits(spent, objective.budget), gains - objective.price * spent, -math.inf)

        tolerance = CAREFUL.tolerance * abs(float(found.values.max()))
        ascent = Ascent(search.sizes * points.shape[1], CAREFUL.rounds, tolerance, eager=belief.exact)
        climbed, values = ascent(net, points.flatten(1), derive(search.seed, "joint"))
        points, best = climbed.view_as(points), int(values.argmax())
    return points[best, counts[best] > 0]


def _target(search: Search, belief: Surrogate) -> tuple[Tensor, bool]:
    """The loadings `[T, F]` of what is at stake, and whether their variance counts or else their entropy."""
    loss = search.belief.problem.loss
    if isinstance(loss, LogLoss):
        table = torch.nn.functional.pad(belief.loadings(belief.of_target(loss.target)), (1, 0))
        return span(table[: 4 * MAX_TARGETS])[:MAX_TARGETS], False
    if isinstance(loss, SquaredError):
        loadings = belief.loadings(belief.of_target(loss.target))
    else:  # each rival's lead counts by its density at zero, and all together for the most that one is worth
        table = search.stakes(belief)
        table = table - table[(table @ belief.row).argmax()]
        spreads = (loadings := belief.loadings(table)).norm(dim=1)
        if not (rivals := spreads > 1e-9 * spreads.max()).any():
            return loadings[:0], True
        logs = spreads[rivals].log() - ((table @ belief.row)[rivals] / spreads[rivals]).square() / 2
        shares = logs.softmax(0) * (logs.max().clamp_min(-200).exp() / math.sqrt(2 * math.pi))
        loadings = loadings[rivals] * (shares.sqrt() / spreads[rivals])[:, None]
    _, sizes, directions = torch.linalg.svd(loadings[loadings.norm(dim=1).argsort()[-4 * MAX_TARGETS :]], False)
    return (sizes[:, None] * directions)[sizes > 1e-6 * sizes[0]][:MAX_TARGETS], True


def _gains(readings: Tensor, target: Tensor, squared: bool) -> Tensor:
    """What `readings [..., R, F]` gain, as in `DesignSearch`. Unless `squared`, the target's rows are orthonormal."""
    root = torch.linalg.cholesky_ex(readings @ readings.mT + torch.eye(readings.shape[-2]).to(readings)).L
    seen = torch.linalg.solve_triangular(root, readings @ target.T, upper=False)
    if squared:
        return seen.square().sum((-1, -2))
    return torch.linalg.slogdet((1 + LEAST_SHARE) * torch.eye(len(target)).to(seen) - seen.mT @ seen).logabsdet / -2
