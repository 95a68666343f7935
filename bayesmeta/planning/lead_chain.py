"""How the lead of one decision over another really moves, when it says nearly all that a belief does.

That is so with one unknown. Each stage keeps a few beliefs with different leads, and each move sums over their
outcomes. So steps may be skewed, and their sizes may depend on the lead, as they do in Wald's test.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.seeds import derive
from ..inference.batched.base import padded
from ..inference.batched.likelihoods import NEGLIGIBLE, Tables, Tabulated
from ..inference.batched.weighted import by_option
from ..inference.tables import systematic
from .signals import tabulated_faithfully

KNOTS, REACH = 48, 3.3  # the beliefs of a stage, which are evenly spaced in Normal scores as far as this
OUTCOMES = 256  # that are simulated where no table is faithful


class Layer(NamedTuple):
    """The moves from the stages of one depth: from which, with what label and option, to which; and their costs.

    One move is `leading` to each next stage: its beliefs stand for those of all that end there.
    """

    parents: Tensor
    labels: Tensor
    options: Tensor
    children: Tensor
    costs: Tensor
    leading: Tensor


class Steps(NamedTuple):
    """A layer's `leads [moves, KNOTS]`, in order, and the `chances [moves, KNOTS, Y]` of those `after` them."""

    leads: Tensor
    after: Tensor
    chances: Tensor

    def backed_up(self, leads: Tensor, values: Tensor) -> Tensor:
        """Gross `values [moves, 2, KNOTS]`, as `going_on` takes them, given the next stages' `leads` and `values`."""
        moves, blur = self.after - self.leads[..., None], going_on(leads, values, self.after.flatten(1))[1]
        # Interpolation spreads the steps, so they are first narrowed by as much.
        added, own = ((self.chances * part.view_as(moves)).sum(-1, keepdim=True) for part in (blur, moves.square()))
        narrowed = self.leads[..., None] + moves * (1 - (added / own.clamp_min(1e-300)).clamp_max(0.75)).sqrt()
        onward = going_on(leads, values, narrowed.flatten(1))[0].view_as(moves)
        now = torch.stack([self.after.clamp_min(0), moves.clamp_min(0)], 1)
        return torch.linalg.vecdot(self.chances[:, None], now + onward.clamp_min(0)[:, None])


def chain_work(beliefs: Tabulated, layers: Sequence[Layer]) -> float:
    """The numbers that `steps_of` touches."""
    return sum(len(layer.labels) for layer in layers) * KNOTS * (12 * beliefs.weights.shape[1] + 3_000)


def steps_of(beliefs: Tabulated, layers: Sequence[Layer]) -> Iterator[Steps]:
    """Those of each layer in turn, from a single belief."""
    tables, first = beliefs.tables, 0
    gains = tables.stakes.table.diff()[:, 0].to(beliefs.weights.dtype)
    stakes = torch.stack([torch.ones_like(gains), gains, gains.abs()])
    scores = torch.linspace(-REACH, REACH, KNOTS).to(tables.stakes.table)
    levels, widths = torch.special.ndtr(scores), (-scores.square() / 2).softmax(0)
    weights, masses, table = beliefs.weights.expand(1, KNOTS, -1), widths[None], cache(lambda n: _table(tables, n))
    for parents, _, options, children, _, leading in layers:
        width = max(table(n).shape[1] for n in options.tolist())
        rows, sums = parents - first, scores.new_zeros(3, len(parents), KNOTS, width)
        for option, moves in by_option(options):
            sums[:, moves] = padded((weights[rows[moves]] * stakes[:, None, None]) @ table(option), width).double()
        chances, (after, sizes) = sums[0] / sums[0].sum(-1, keepdim=True), sums[1:] / sums[0].clamp_min(1e-300)
        yield Steps((chances * after).sum(-1), after, chances)
        # A stage's beliefs are drawn by how much is still at stake in them.
        doubts = (sizes - after.abs())[leading].flatten(1).clamp_min(0) + 1e-4 * float(gains.abs().mean()) + 1e-300
        order, rows = after[leading].flatten(1).argsort(), rows[leading]
        totals = ((masses[rows, :, None] * chances[leading]).flatten(1) * doubts).gather(1, order).cumsum(1)
        picks = order.gather(1, torch.searchsorted(totals, levels * totals[:, -1:]).clamp_max(order.shape[1] - 1))
        weights, masses = weights[rows[:, None], picks // width], widths / doubts.gather(1, picks)
        for option, own in by_option(options[leading]):
            weights[own] *= table(option).T[picks[own] % width]
        weights = torch.threshold_(weights.div_(weights.sum(-1, keepdim=True)), NEGLIGIBLE, 0)
        first = int(children.min())


def _table(tables: Tables, option: int) -> Tensor:
    """`[N, Y]`, each world's chances of some outcomes that stand for all."""
    likelihood = tables.likelihood(option)
    if tabulated_faithfully(tables, option) or likelihood.kernel.reveals:
        return likelihood.probs
    seed = derive(tables.seed, "chain", option)
    found = likelihood.likelihoods(tables.simulate(option, systematic(tables.population.weights, OUTCOMES, seed), seed))
    found = found.T / (found @ tables.weights)
    return found / found.sum(1, keepdim=True).clamp_min(NEGLIGIBLE)


def going_on(leads: Tensor, values: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """The gain over stopping at `points [B, n]`, and the variance by which interpolating has blurred them.

    `values [B, 2, KNOTS]` holds the value of going on at `leads`, and the gain if the next step were to break a tie.
    The first is smooth after a strong step. After a weak one it has a kink, where the second caps it.
    """
    leads = leads.cummax(1).values
    points = points.clamp(leads[:, :1], leads[:, -1:])
    right = torch.searchsorted(leads, points).clamp_(1, KNOTS - 1)
    low, high = leads.gather(1, right - 1), leads.gather(1, right)
    shares = (points - low) / (high - low).clamp_min(1e-300)
    between, most = (torch.lerp(own.gather(1, right - 1), own.gather(1, right), shares) for own in values.unbind(1))
    return most.minimum(between - points.clamp_min(0)), (points - low) * (high - points)
