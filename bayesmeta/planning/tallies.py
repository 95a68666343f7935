"""A policy for countable outcomes, by backward induction over the tallies of results on an agent's particles.

A yes or a no moves a belief by one of two fixed steps, which every smooth rating misjudges. Rollouts score the policy,
so no value rests on the particles that it was found on.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..conjugate.knowledge_gradient import excess
from ..core.estimates import TIE_TOLERANCE
from ..core.hashing import row_keys
from ..core.objectives import Objective, fits
from ..core.seeds import generator
from ..episodes import HALT
from ..inference.batched.base import padded, required
from ..inference.batched.likelihoods import NEGLIGIBLE, Tabulated
from ..inference.batched.state import State
from .effort import Effort

MAX_DEPTH, MAX_OUTCOMES, PIECE = 128, 512, 512
AHEAD, LEANING = 8, 3  # the search leans to a computation by what so many runs would gain, to this power
SHARERS = 24  # a step's tallies share the work that is left with at most this many later steps'
PROBES, GRAIN = 4, 1e-3  # tallies are one if so many projections of their log likelihoods agree this closely
NEGLECT = 0.25  # it gives up once the states left out held this share of what is at stake


@dataclass(frozen=True)
class TallyPolicy:
    """A *stage* is a tally. The first is the root, and the last two stand for all the hopeless and all the unforeseen.

    Attributes:
        choices: `[stages]`, the label number to run, or HALT.
        following: `[stages, labels, Y]`, the stage after each of the `outcomes [labels, Y, W]`.
        neglect: The share of what is at stake in the states that the search left out.
    """

    choices: Tensor
    following: Tensor
    outcomes: Tensor
    neglect: float

    def choose(self, state: State, stages: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's slot or HALT, and whether the row is one that was foreseen."""
        labels = self.choices[stages]
        found, slots = ((state.actions.labels == labels[:, None]) & state.open).max(-1)
        return slots.masked_fill(~found, HALT), (found | (labels == HALT)) & (stages < len(self.choices) - 1)

    def after(self, stages: Tensor, labels: Tensor, outcomes: Tensor) -> Tensor:
        width = min(outcomes.shape[1], self.outcomes.shape[2])
        nearest = (self.outcomes[labels, :, :width] - outcomes[:, None, :width]).abs().sum(-1).argmin(-1)
        return self.following[stages, labels, nearest].long()


class _Layer(NamedTuple):
    """Net `gains [S, M]` of one step; and its outcomes' `chances [S, M, Y]` of the stages that are `following`."""

    gains: Tensor
    chances: Tensor
    following: Tensor


def tallied(root: State, objective: Objective, effort: Effort) -> TallyPolicy | None:
    """The policy from a single state of weights on a few worlds; None if the tallies that matter are too many."""
    beliefs, (labels, options, costs) = required(root.beliefs, Tabulated), (own[0] for own in root.actions)
    kernels = [beliefs.tables.likelihood(option).kernel for option in options.tolist()]
    height, width = (max(sizes) for sizes in zip(*(own.outcomes.shape for own in kernels), strict=True))
    if len(kernels) * height > MAX_OUTCOMES or not all(own.exact or own.step for own in kernels):
        return None
    probs = torch.stack([padded(own.probs, height) for own in kernels], 1)
    if not root.evpi_bound() > 0 or not (found := _Search(root, objective, probs).layers(effort)):
        return None
    layers, neglect = found
    values, choices = costs.new_zeros(sum(len(layer.gains) for layer in layers) + 2), [labels.new_full((2,), HALT)]
    end = len(values) - 2
    for gains, chances, following in reversed(layers):
        gains = gains + (chances * values[following]).sum(-1)
        best = values[end - len(gains) : end] = gains.amax(-1).clamp_min(0)
        first = (gains >= best[:, None] * (1 - TIE_TOLERANCE)).max(-1).indices
        choices, end = [labels[first].masked_fill(best <= 0, HALT), *choices], end - len(gains)
    following = torch.cat([layer.following for layer in layers])
    following = torch.cat([following, torch.full_like(following[:1], -1).expand(2, -1, -1)]) % len(values)
    outcomes = torch.stack([padded(padded(own.outcomes, width).T, height).T for own in kernels])
    outcomes = outcomes.masked_fill(~probs.any(0)[..., None], torch.inf)
    return TallyPolicy(torch.cat(choices), following, outcomes, neglect)


class _Search:
    """Finds the tallies, a step at a time, for `probs [N, M, Y]`. Where they are too many it keeps the weightiest."""

    def __init__(self, root: State, objective: Objective, probs: Tensor) -> None:
        beliefs = required(root.beliefs, Tabulated)
        self.root, self.price, self.costs, self.shape = root, objective.price, root.actions.costs[0], probs.shape[1:]
        logs, regrets = probs.clamp_min(1e-300).log().flatten(1).T, beliefs.tables.by_decision.T
        self.logs, self.start = logs.to(beliefs.weights), beliefs.weights.log()
        stakes = torch.cat([torch.ones_like(regrets[:, :1]), regrets], 1)
        table = torch.threshold(probs.flatten(1), NEGLIGIBLE, 0).to(stakes)
        self.table = (stakes[:, :, None] * table[:, None]).flatten(1)
        # Tallies with the same runs and likelihood ratios are one state, as two counts with the same sum are.
        stream, logs = generator(0, probs.device), logs.clamp_min(-200)
        probes = torch.randn(len(probs), PROBES, generator=stream, dtype=logs.dtype, device=logs.device)
        projections = logs @ (probes - probes.mean(0)) / (len(probs) ** 0.5 * GRAIN)
        salts = logs.new_empty(len(self.costs), 1).random_(2**40, generator=stream)
        self.marks = torch.cat([projections, salts.repeat_interleave(probs.shape[2], 0)], 1)
        self.work = len(probs) * (4 + self.table.shape[1] / 32) + 50 * self.table.shape[1]

    def layers(self, effort: Effort) -> tuple[list[_Layer], float] | None:
        """With the neglect. The stages -2 and -1 stand for the hopeless and the unforeseen."""
        root, (count, height) = self.root, self.shape
        depth = int(min(MAX_DEPTH, float(root.budget) / root.mdp.cheapest + 1e-9))
        depth = depth if root.done is None else min(depth, int(root.open.sum()))
        room, layers, neglect = effort.tuning * min(4, effort.sharing) / self.work, list[_Layer](), 0.0
        tallies, masses, first = self.logs.new_zeros(1, count * height), self.logs.new_ones(1), 0
        while len(tallies):
            runs = tallies.view(-1, count, height).sum(-1).double()
            left = root.budget - runs @ self.costs
            offered = fits(self.costs, left[:, None]) & root.open & ((runs == 0) | (root.done is None))
            gains, chances, regrets, shares = self._moves(tallies, offered, left)
            hopeful = (regrets > self.price * root.mdp.cheapest) & (chances > 0) & offered[..., None]
            hopeful &= fits(self.costs + root.mdp.cheapest, left[:, None])[..., None]
            rows, columns = hopeful.flatten(1).nonzero().T
            marks = (tallies.double() @ self.marks)[rows] + self.marks[columns]
            keys, places = row_keys(marks.round_() + 0.0).unique(return_inverse=True)
            flows = ((masses[:, None] * shares)[..., None] * chances).flatten(1)[rows, columns]
            examples = torch.zeros_like(keys).scatter_(0, places, torch.arange(len(places), device=places.device))
            rows, columns = rows[examples], columns[examples]
            masses = flows.new_zeros(len(keys)).index_add_(0, places, flows)
            stakes = masses * (regrets.flatten(1)[rows, columns] - self.price * root.mdp.cheapest)
            first, room, later = first + len(tallies), room - len(tallies), depth - len(layers) - 1
            kept = stakes.topk(
                min(len(stakes), int(room / min(later, SHARERS)) if later > 0 else 0), sorted=False
            ).indices
            neglect += float((stakes.sum() - stakes[kept].sum()) / root.evpi_bound())
            if neglect > NEGLECT or effort.expired:
                return None
            stages = torch.full_like(keys, -1).index_put_((kept,), first + torch.arange(len(kept), device=kept.device))
            following = torch.full_like(hopeful, -2, dtype=torch.int32).masked_scatter_(hopeful, stages[places].int())
            layers.append(_Layer(gains, chances, following.masked_fill_(~offered[..., None], -1)))
            tallies, masses = tallies[rows[kept]], masses[kept]
            tallies[torch.arange(len(kept), device=kept.device), columns[kept]] += 1
        return layers, neglect

    def _moves(self, tallies: Tensor, offered: Tensor, left: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Net gains `[S, M]`; outcomes' chances and regrets `[S, M, Y]`; and how much each move looks like the best."""
        weights = (torch.addmm(self.start, own, self.logs).softmax(1) for own in tallies.split(PIECE))
        sums = torch.cat([torch.threshold_(own, NEGLIGIBLE, 0) @ self.table for own in weights])
        chances, payoffs = (sums := sums.view(len(tallies), -1, *self.shape))[:, 0], sums[:, 1:]
        means, best = payoffs[:, :, 0].sum(-1), payoffs.amax(1)
        top, leader = means.max(-1, keepdim=True)
        leads = payoffs - payoffs.take_along_dim(leader[..., None, None], 1)
        gains = (leads.amax(1).sum(-1) - self.price * self.costs).masked_fill(~offered, -torch.inf)
        gaps, known = (top - means)[..., None], chances.clamp_min(NEGLIGIBLE)
        variances = ((leads + gaps[..., None] * chances[:, None]).square() / known[:, None]).sum(-1)
        sds = (variances * (left[:, None] / self.costs).clamp(1, AHEAD)[:, None]).sqrt()
        rates = ((excess(gaps.double(), sds).sum(1) / self.costs) ** LEANING + 1e-300) * offered
        shares = (rates / rates.sum(-1, keepdim=True)).nan_to_num(0) if tallies.any() else offered / offered.sum()
        return gains, chances, -best / known, shares.to(chances)
