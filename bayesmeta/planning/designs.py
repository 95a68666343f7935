"""Plans for a linear target of a linear-Gaussian model, under `SquaredError` or `LogLoss`.

No outcome changes what is left to learn there, so a plan is a *design*: how often each computation runs. Designs are
grown a step at a time. The values are exact if all of them could be kept, and otherwise those of the best that were.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..core.actions import STOP, WAIT
from ..core.declined import Declined
from ..core.estimates import Estimate, Values
from ..core.hashing import salts
from ..core.history import Label
from ..core.losses import LogLoss, SquaredError
from ..core.objectives import Objective, fits
from ..inference.belief import Belief
from ..inference.continuous.gaussian import span, whitened
from ..inference.continuous.reports import gaussian_target
from ..program.rows import firsts

# The covariances that are updated, in numbers: at one step, and in all.
STEP_WORK, WORK = 2**23, 2**28
MAX_STEPS = 1000
PATIENCE = 8  # under a price, the steps that may pass without a better design
LEAST_NOISE = 1e-9  # as a share of a reading's variance


def has_designs(belief: Belief) -> bool:
    problem = belief.problem
    if not isinstance(problem.loss, SquaredError | LogLoss) or problem.reads_history:
        return False
    return gaussian_target(belief.origin, problem.loss.target) is not None


def design_values(
    belief: Belief, objective: Objective, costs: Mapping[Label, float], only_exact: bool = False
) -> Values | Declined:
    """The dynamic VOC of each of the computations in `costs`."""
    if objective.needs_proof or not costs or not has_designs(belief):
        return Declined("The target is not linear in a Gaussian.")
    loss: Any = belief.problem.loss
    surrogate = gaussian_target(belief.origin, loss.target)[0]  # type: ignore[index]
    if surrogate.readings([*costs, *belief.pending]) is None:
        return Declined("A computation is not linear-Gaussian.")
    for computation in belief.pending:  # whatever it shows
        surrogate = surrogate.given(whitened(*surrogate.readings([computation]))[0], 0)  # type: ignore[misc]
    squared, table = isinstance(loss, SquaredError), surrogate.of_target(loss.target)
    readings: Any = surrogate.readings(list(costs))
    loadings = torch.cat([readings[0].flatten(0, 1), table[:, 1:] if squared else span(table)])
    if len(costs) * len(loadings) ** 2 > 2 * STEP_WORK:
        return Declined("There are too many computations.")
    least = LEAST_NOISE * readings[0].square().sum(-1).diag_embed()
    if not squared and (readings[1] < least).any():
        return Declined("An exact reveal tells infinitely much.")
    designs = _Designs(loadings @ loadings.T, readings[1].maximum(least), squared)
    values, exact = designs.best(loadings.new_tensor(list(costs.values())), objective, belief.problem.repeat)
    if only_exact and not exact:
        return Declined("There are too many designs.")
    bound = belief.regret().value
    found = {
        c: Estimate(value, exact=True) if exact else Estimate(value, 0.0, bound - objective.price * cost, False, True)
        for (c, cost), value in zip(costs.items(), values.tolist(), strict=True)
    }
    planned = Values(found, "dynamic VOC", costs, objective)
    return (
        Values(found, planned.quantity, costs, objective, WAIT) if belief.pending and planned.best is STOP else planned
    )


class _Designs:
    """`covariance` is that of M computations' R readings each, less their `noise [M, R, R]`, and then of the target."""

    def __init__(self, covariance: Tensor, noise: Tensor, squared: bool) -> None:
        self.start, self.noise, self.squared = covariance, noise, squared
        self.shown = noise.shape[0] * noise.shape[1]
        self.places = torch.arange(self.shown, device=noise.device).view(noise.shape[:2])

    def _gains(self, covariances: Tensor) -> Tensor:
        """`[B, M]`, what one more run of each computation gains."""
        own = covariances[:, self.places[:, :, None], self.places[:, None]] + self.noise
        shared = covariances[:, self.places, self.shown :]
        if self.squared:
            return (shared * torch.linalg.solve(own, shared)).sum((-1, -2))
        given = own - shared @ torch.linalg.inv(covariances[:, None, self.shown :, self.shown :]) @ shared.mT
        return (torch.linalg.slogdet(own).logabsdet - torch.linalg.slogdet(given).logabsdet) / 2

    def _after(self, covariances: Tensor, runs: Tensor) -> Tensor:
        rows = covariances.take_along_dim(self.places[runs][..., None], 1)
        own = rows.take_along_dim(self.places[runs][:, None], 2) + self.noise[runs]
        return covariances - rows.mT @ torch.linalg.solve(own, rows)

    def best(self, costs: Tensor, objective: Objective, repeat: bool) -> tuple[Tensor, bool]:
        """The net value `[M]` of the best design that runs each computation, and whether every design was tried."""
        steps = min(MAX_STEPS, objective.budget / float(costs.min()) + 1, math.inf if repeat else len(costs))
        width = max(2, int(min(STEP_WORK, WORK / steps) / self.start.numel()))
        covariances, counts, values = self.start[None], 0 * costs[None].long(), costs.new_zeros(1)
        best, exact, idle = torch.full_like(costs, -math.inf), True, 0
        for _ in range(MAX_STEPS):
            open_ = fits(costs, objective.budget - (counts * costs).sum(1, keepdim=True)) & (repeat | (counts == 0))
            parents, runs = open_.nonzero().unbind(1)
            if not len(parents):
                return best, exact
            keys = (counts * salts(len(costs), costs.device)).sum(1)[parents] + salts(len(costs), costs.device)[runs]
            distinct = firsts(keys.unique(return_inverse=True)[1])
            parents, runs = parents[distinct], runs[distinct]
            values = values[parents] + self._gains(covariances)[parents, runs]
            counts = counts[parents] + torch.nn.functional.one_hot(runs, len(costs))
            spent = (counts * costs).sum(1)
            net = values - objective.price * spent
            top, leaders = torch.where(counts > 0, net[:, None], -math.inf).max(0)
            idle, best = 0 if (top > best).any() else idle + 1, best.maximum(top)
            if idle > PATIENCE:
                break
            kept = torch.arange(len(net), device=net.device)
            if len(kept) > width:  # with uneven costs, the cheap may catch up
                ranked = [own.topk(min(width, 512) // 2).indices for own in (net, values / spent)]
                kept, exact = torch.cat([leaders, *ranked]).unique(), False
            covariances, counts, values = (
                self._after(covariances[parents[kept]], runs[kept]),
                counts[kept],
                values[kept],
            )
        return best, False
