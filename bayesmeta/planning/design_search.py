"""Finds the best *designs*, which say how often each computation runs, where all is linear in a Gaussian.

A beam search grows them, and is exact if it could keep them all. A long one starts from the rounded optimum of the
relaxation in which a computation may run any fraction of a time.
"""

import math
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.hashing import salts
from ..core.objectives import COST_TOLERANCE, Objective, fits
from ..program.rows import firsts

# The covariances that are updated, in numbers: at one step, and in all.
STEP_WORK, WORK = 2**23, 2**28
MAX_STEPS = 1000
SHORT = 32  # steps, up to which designs are also grown from nothing
PATIENCE = 8  # under a price, the steps that may pass without a better design
GRAIN = 1 / 8  # a block is at most this share of its computation's runs in the search, and of those that still fit
SPARE = 8  # the cheapest steps that rounding leaves to the search
ROUNDS, RELAXING_WORK, SETTLED = 400, 2**32, 1e-5
SHARPEST = 1e12  # the most that a design may multiply a precision by, before rounding hides the prior


class Found(NamedTuple):
    """For each computation, the net `values [M]` and `counts [M, M]` of the best design that runs it."""

    values: Tensor
    counts: Tensor
    exact: bool

    def joined(self, other: "Found") -> "Found":
        counts = torch.where((other.values > self.values)[:, None], other.counts, self.counts)
        return Found(self.values.maximum(other.values), counts, False)


class DesignSearch:
    """The `readings [M, R, F]` have unit noise. They and the `target [T, F]` load on F standard Normal numbers.

    A design gains the fall in the target's variance if `squared`, and otherwise the information about it. The search
    does that `share` of its usual work.
    """

    def __init__(
        self,
        readings: Tensor,
        target: Tensor,
        squared: bool,
        costs: Tensor,
        objective: Objective,
        repeat: bool,
        share: float = 1.0,
    ) -> None:
        self.squared, self.costs, self.objective, self.repeat = squared, costs, objective, repeat
        loadings, self.shown = torch.cat([readings.flatten(0, 1), target]), readings.shape[0] * readings.shape[1]
        self.loadings = torch.linalg.qr(loadings.T).R.T if loadings.shape[1] > len(loadings) else loadings
        self.places = torch.arange(self.shown, device=costs.device).view(readings.shape[:2])
        self.share = share
        self.noise = torch.eye(readings.shape[1]).to(readings)
        self.most = (SHARPEST / readings.square().sum((1, 2))).clamp(1, 2.0**50)

    def best(self, only_exact: bool = False) -> Found:
        nothing, steps = 0 * self.costs.long(), self.objective.budget / float(self.costs.min()) + 1
        steps = min(steps, math.inf if self.repeat else len(self.costs))
        few = steps <= MAX_STEPS and math.comb(int(steps) + len(nothing) - 2, len(nothing) - 1) <= self._width(steps)
        if only_exact or few or not self.repeat:
            return self._grown(nothing, steps, self.objective.price, blocks=False)
        costs, spare = self.costs, SPARE * float(self.costs.min())
        runs, price = self._relaxed(nothing == 0)
        if runs.sum() <= SHORT and (found := self._grown(nothing, steps, price, blocks=steps > SHORT + 1)).exact:
            return found
        starts = [(self.rounded(runs, spare), price)]
        if costs.max() > spare:  # room for a dear step
            starts.append((self.rounded(runs, spare + float(costs.max())), price))
        if (runs * costs) @ (lumps := (costs > spare) & (runs < 1)).to(runs) > GRAIN**2 * runs @ costs:
            without, lower = self._relaxed(~lumps)  # since part of a dear step can't be had
            starts.append((self.rounded(without, spare), lower))
        tried = [found] if runs.sum() <= SHORT else []
        tried += [self._grown(start, MAX_STEPS, own, True) for start, own in starts if start.any() or not tried]
        return reduce(Found.joined, tried)._replace(exact=False)

    def after(self, runs: Tensor) -> tuple[Tensor, Tensor]:
        """What `runs [M]` gain, and the loadings after them."""
        readings, target = self.loadings[: self.shown], self.loadings[self.shown :]
        precision = readings.T @ (runs.repeat_interleave(len(self.noise))[:, None] * readings)
        root = torch.linalg.cholesky(precision + torch.eye(len(precision)).to(precision))
        later = torch.linalg.solve_triangular(root, self.loadings.T, upper=False).T
        risk = lambda own: own.square().sum() if self.squared else torch.linalg.slogdet(own @ own.T).logabsdet / 2
        return risk(target) - risk(later[self.shown :]), later

    def _relaxed(self, allowed: Tensor) -> tuple[Tensor, float]:
        """The best fractions of runs `[M]`, and what a last unit of cost gains. The gain is concave in them.

        Each round scales what is spent on a computation by its marginal gain (Titterington's algorithm).
        """
        price, budget, costs = self.objective.price, self.objective.budget, self.costs
        runs, last = (min(budget, len(costs) * float(costs.max())) / len(costs) / costs).minimum(self.most), -math.inf
        runs = runs * allowed
        for _ in range(max(12, min(ROUNDS, RELAXING_WORK // (self.loadings.numel() * self.loadings.shape[1])))):
            gain, later = self.after(runs)
            target = later[self.shown :].T if self.squared else torch.linalg.qr(later[self.shown :].T).Q / 2**0.5
            rates = (later[: self.shown] @ target).square().view(len(costs), -1).sum(1) / costs
            pull = rates.sqrt() if self.squared else rates  # what makes one independent reading settle fastest
            level = max(price**0.5 if self.squared else price, float((runs * pull) @ costs) / budget, 1e-300)
            runs, net = (runs * pull / level).minimum(self.most), float(gain - price * runs @ costs)
            # By concavity, moving all that is spent to the best computation bounds what is left to gain.
            room = float((runs * costs) @ (rates[allowed].max() - rates))
            if max(room / 10, abs(net - last) * 10) <= SETTLED * abs(net):
                break
            last = net
        return runs, level**2 if self.squared else level

    def rounded(self, runs: Tensor, spare: float) -> Tensor:
        """Whole runs in the same proportions, that cost at least `spare` less."""
        runs = runs * max(0.0, 1 - spare / max(float(runs @ self.costs), 1e-300))
        order = runs.frac().argsort(descending=True, stable=True)
        raised = order[self.costs[order].cumsum(0) <= runs.frac() @ self.costs]
        return runs.long().index_add(0, raised, torch.ones_like(raised))

    def _width(self, steps: float) -> int:
        return max(2, int(self.share * min(STEP_WORK, WORK / min(steps, MAX_STEPS)) / len(self.loadings) ** 2))

    def _gains(self, covariances: Tensor, blocks: Tensor) -> Tensor:
        """`[B, M]`, what `blocks [B, M]` more runs of each computation gain."""
        own = covariances[:, self.places[:, :, None], self.places[:, None]] + self.noise / blocks[..., None, None]
        shared = covariances[:, self.places, self.shown :]
        if self.squared:
            return (shared * torch.linalg.solve(own, shared)).sum((-1, -2))
        given = own - shared @ torch.linalg.inv(covariances[:, None, self.shown :, self.shown :]) @ shared.mT
        return (torch.linalg.slogdet(own).logabsdet - torch.linalg.slogdet(given).logabsdet) / 2

    def _updated(self, covariances: Tensor, runs: Tensor, blocks: Tensor) -> Tensor:
        rows = covariances.take_along_dim(self.places[runs][..., None], 1)
        own = rows.take_along_dim(self.places[runs][:, None], 2) + self.noise / blocks[:, None, None]
        return covariances - rows.mT @ torch.linalg.solve(own, rows)

    def _grown(self, start: Tensor, steps: float, shadow: float, blocks: bool) -> Found:
        """The best designs that hold `start [M]`. Those on the way are ranked as if cost had the `shadow` price."""
        costs, objective, salt = self.costs, self.objective, salts(len(start), start.device)
        gain, later = self.after(start.to(costs))
        covariances, counts, values = (later @ later.T)[None], start[None], gain[None]
        best = torch.where(start > 0, gain - objective.price * (start * costs).sum(), -math.inf)
        designs, width, exact, idle = start.repeat(len(start), 1), self._width(steps), True, 0
        for _ in range(MAX_STEPS):
            left = objective.budget - (counts * costs).sum(1, keepdim=True)
            parents, runs = (fits(costs, left) & (self.repeat | (counts == 0))).nonzero().unbind(1)
            if not len(parents):
                return Found(best, designs, exact)
            sizes = (GRAIN * blocks * (left / costs + COST_TOLERANCE).minimum(counts - start)).floor().clamp_min(1)
            added, exact = sizes[parents, runs].long(), exact and bool(sizes.max() == 1)
            distinct = firsts(((counts * salt).sum(1)[parents] + added * salt[runs]).unique(return_inverse=True)[1])
            parents, runs, added = parents[distinct], runs[distinct], added[distinct]
            values = values[parents] + self._gains(covariances, sizes)[parents, runs]
            counts = counts[parents].scatter_add(1, runs[:, None], added[:, None])
            spent = (counts * costs).sum(1)
            net, surplus = values - objective.price * spent, values - shadow * spent
            top, leaders = torch.where(counts > 0, net[:, None], -math.inf).max(0)
            designs = torch.where((top > best)[:, None], counts[leaders], designs)
            idle, best = 0 if (top > best).any() else idle + 1, best.maximum(top)
            if idle > PATIENCE:
                break
            kept = torch.arange(len(net), device=net.device)
            if len(kept) > width:  # with uneven costs, the cheap may catch up
                thrifty = torch.where(counts > 0, surplus[:, None], -math.inf).argmax(0)
                ranked = [own.topk(min(width, 512) // 3).indices for own in (net, surplus, values / spent)]
                kept, exact = torch.cat([leaders, thrifty, *ranked]).unique(), False
            covariances = self._updated(covariances[parents[kept]], runs[kept], added[kept])
            counts, values = counts[kept], values[kept]
        return Found(best, designs, False)
