"""A plan that adapts to its results, under `LogLoss` of a part of Θ, valued by the same bound as fixed designs.

In each true world an agent keeps weights on other worlds, and runs what correlates most with the target. Its last mean
and spread are the summaries that are scored, so poor weights only loosen the bound.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.declined import Declined
from ..core.estimates import Estimate
from ..core.history import Label
from ..core.objectives import Objective, fits
from ..core.seeds import derive, generator
from ..inference.belief import Belief
from ..inference.particles import equally_weighted
from ..inference.tables import faithful_table
from ..program.worlds import Worlds
from .information_bound import InformationBound
from .information_designs import NODES, scored_worlds

PARTICLES, WORLDS = 1024, 4096  # that the agent weighs, and that it is played in
MAX_STEPS, MAX_COLUMNS = 64, 128 * NODES  # of an episode; of all the tables of outcomes together
FEWEST_TRIALS, TRIALS = 32, 2048  # the worlds in which one first step is tried, and all together
TINY = 1e-12  # the least weight or chance; less would be slow in single precision


class Played(NamedTuple):
    """For each episode, the target's last `means` and `spreads [B, D]` (in logs), and what was `spent [B]`."""

    means: Tensor
    spreads: Tensor
    spent: Tensor


class Agent:
    """For M computations with `probs [M, N, Y]` and the target's `scores [N, D]`. It weighs the first worlds."""

    def __init__(self, probs: Tensor, scores: Tensor, costs: Tensor, objective: Objective, repeat: bool) -> None:
        self.costs, self.objective, self.repeat = costs, objective, repeat
        known, self.below = probs[:, :PARTICLES], probs[:, PARTICLES:].cumsum(-1)[..., :-1]
        self.likelihoods, self.scores = known.mT.clamp_min(TINY).float().contiguous(), scores[:PARTICLES].float()
        # Outcomes may be of any kind, so each is read as the number that depends most on the world.
        chances = known.mean(1, keepdim=True).clamp_min(TINY)
        excess = (known - chances) / chances.sqrt()
        readings = torch.linalg.eigh(excess.mT @ excess).eigenvectors[..., -1:] / chances.mT.sqrt()
        means, squares = ((known @ own).transpose(0, 1).float() for own in (readings, readings.square()))
        self.moments = torch.cat([means, squares, means * self.scores[:, None]], 2)

    def _target(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Its means and variances `[B, D]`. Weights can't show a variance under that of the gaps between worlds."""
        means = weights @ self.scores
        return means, (weights @ self.scores.square() - means.square()).clamp_min(0) + 1 / PARTICLES

    def _gains(self, weights: Tensor) -> Tensor:
        """`[B, M]`, the nats that each step would tell if all were Normal."""
        means, variances = self._target(weights)
        found = torch.tensordot(weights, self.moments, 1)
        noise = (found[..., 1:2] - found[..., :1].square()).clamp_min(1e-6)
        shared = (found[..., 2:] - found[..., :1] * means[:, None]).square() / noise / variances[:, None]
        return shared.clamp_max(0.999).neg().log1p().sum(-1).double() / -2

    def play(self, first: Tensor, worlds: Tensor, seed: int) -> Played:
        """Episodes that start with the computations `first [B]`. Those in the same world share their luck."""
        weights, rows = self.scores.new_full((len(worlds), PARTICLES), 1 / PARTICLES), torch.arange(len(worlds))
        runs, going = self.costs.new_zeros(len(worlds), len(self.costs)), torch.ones_like(first, dtype=torch.bool)
        chosen, stream = first, generator(seed, first.device)
        for _ in range(MAX_STEPS):
            luck = self.below.new_empty(self.below.shape[1], 1).uniform_(generator=stream)
            seen = self.likelihoods[chosen, (self.below[chosen, worlds] < luck[worlds]).sum(1)]
            seen[~going] = 1
            weights.mul_(seen).div_(weights.sum(1, keepdim=True)).clamp_min_(TINY)
            runs[rows, chosen] += going
            allowed = fits(self.costs, self.objective.budget - runs @ self.costs[:, None]) & (self.repeat | (runs == 0))
            rates, chosen = (self._gains(weights) / self.costs).masked_fill(~allowed, -math.inf).max(1)
            if not (going := going & (rates > self.objective.price)).any():
                break
        means, variances = self._target(weights)
        return Played(means.double(), variances.double().log() / 2, runs @ self.costs)


def _tables(belief: Belief, worlds: Worlds, labels: list[Label], seed: int) -> Tensor | None:
    """`[M, N, Y]`, with more nodes where fewer would step over a world's outcomes."""
    program, population, found = belief.program, equally_weighted(worlds, belief.program.device), []
    sizes = [nodes for nodes in (NODES, 2 * NODES, 4 * NODES) if nodes * len(labels) <= MAX_COLUMNS]
    for c in labels:
        if (kernel := program.kernel(c, belief.history)).refusal or not kernel.layout.width:
            return None
        tables = (faithful_table(program, population, c, belief.history, seed, nodes) for nodes in sizes)
        if (table := next(filter(None, tables), None)) is None or len(table.outcomes) * len(labels) > 2 * MAX_COLUMNS:
            return None
        found.append(table.probs.T.double())
    return torch.nn.utils.rnn.pad_sequence(found, batch_first=True).mT


def adaptive_bounds(
    belief: Belief, objective: Objective, costs: Mapping[Label, float], seed: int
) -> dict[Label, Estimate] | Declined:
    """For each computation, the net value of running it and then leaving the rest to the `Agent`."""
    program, seed = belief.program, derive(seed, "adaptive")
    if belief.pending or program.prior.loops or any(program.loops_in(c, belief.history) for c in costs):
        return Declined("Results are pending, or the model runs in one world at a time.")
    if belief.posterior.population(None, seed).exact:
        return Declined("The worlds are listed in order, so the first would not stand for the rest.")
    if isinstance(found := scored_worlds(belief, PARTICLES + WORLDS, seed), Declined):
        return found
    if (probs := _tables(belief, found[0], list(costs), seed)) is None:
        return Declined("A computation has no table of outcomes.")
    scores, worlds = found[1], torch.arange(WORLDS, device=program.device)
    agent = Agent(probs, scores, scores.new_tensor(list(costs.values())), objective, belief.problem.repeat)
    # First steps are compared by the agent's own last spreads, and only the best of them is scored.
    some = worlds[:: max(1, WORLDS // max(FEWEST_TRIALS, TRIALS // len(costs)))]
    tried = agent.play(
        worlds[: len(costs)].repeat_interleave(len(some)), some.repeat(len(costs)), derive(seed, "first")
    )
    hopes = (-tried.spreads.sum(1) - objective.price * tried.spent).view(len(costs), -1)
    played = agent.play((leader := hopes.mean(1).argmax()).expand(WORLDS), worlds, seed)
    told = InformationBound(scores[PARTICLES:]).of_summaries(torch.cat([played.means, played.spreads], 1))
    net = told.value - objective.price * float(played.spent.mean())
    return {
        c: Estimate(net - float(own.mean()), math.hypot(told.stderr, float(own.std()) / len(own) ** 0.5))
        for c, own in zip(costs, hopes[leader] - hopes, strict=True)
    }
