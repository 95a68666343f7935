"""Optimal stopping for one experiment that may be repeated: a Beta coin exactly, a Normal signal on a grid.

Each function takes Q separate questions, and gives the value of running the experiment once and then for as
long as is best, less its `charges` and less the value of stopping now.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from ..conjugate.knowledge_gradient import excess
from ..core.hashing import row_keys
from ..program.rows import firsts

# The lattice of a coin is quadratic in its trials, so it ends here.
MAX_TRIALS = 400
MAX_REMEMBERED = 2_000_000
PIECE_NUMBERS = 2**17
# A Normal signal's grid, its reach in standard deviations, and the most points at which it may stop.
GRID, REACH, STAGES = 96, 5.0, 64


class Coins:
    """Hay and others' one-armed problem: a Beta(a, b) rate against a known `rival`, at or over its mean."""

    def __init__(self) -> None:
        self._memo: tuple[Tensor, Tensor] | None = None  # sorted keys and values; replaced whole, for threads

    @staticmethod
    def useful_runs(a: Tensor, b: Tensor, rival: Tensor, trials: Tensor, charges: Tensor) -> Tensor:
        """No later run can pay, since a trial after t others gains at most rival * (1 - rival) / (t + 1)."""
        enough = trials * (rival * (1 - rival)).clamp_min(0) / charges.clamp_min(1e-300) - 1
        return ((enough - a - b) / trials).ceil().clamp_min(1)

    def values(self, a: Tensor, b: Tensor, rival: Tensor, trials: Tensor, charges: Tensor, runs: Tensor) -> Tensor:
        """`[Q]`, with at most `runs` runs of `trials` flips each."""
        questions = torch.stack([a, b, rival, trials, charges, runs * trials], -1)
        keys, places = row_keys(questions).unique(return_inverse=True)
        examples = firsts(places)
        if not charges.any():  # free runs all happen; the budget left is rarely the same twice
            return _in_pieces(_all_flips, questions[examples])[places]
        known, remembered = self._memo or (keys[:1], a[:1] * torch.nan)
        nearest = torch.searchsorted(known, keys).clamp_max(len(known) - 1)
        values = remembered[nearest].masked_fill(known[nearest] != keys, torch.nan)
        if (new := values.isnan()).any():
            values[new] = _in_pieces(_best_stopping, questions[examples[new]])
            kept = slice(None) if self._memo and len(known) < MAX_REMEMBERED else slice(0)
            known, order = torch.cat([known[kept], keys[new]]).sort()
            self._memo = known, torch.cat([remembered[kept], values[new]])[order]
        return values[places]


def _in_pieces(solve: Callable[..., Tensor], questions: Tensor) -> Tensor:
    """Solve the questions longest first, in pieces that stay in the cache."""
    flips, order = questions[:, -1].sort(descending=True)
    values, start = torch.empty_like(flips), 0
    while start < len(order):
        rows = order[start : start + max(1, PIECE_NUMBERS // int(flips[start] + 1))]
        values[rows] = solve(*questions[rows].T[..., None])
        start += len(rows)
    return values


def _all_flips(a: Tensor, b: Tensor, rival: Tensor, trials: Tensor, charges: Tensor, flips: Tensor) -> Tensor:
    """The sum over the Beta-Binomial law, from all heads downward while the coin would still win."""
    lead = a + flips - rival * (a + b + flips)
    tails = torch.arange(max(1, int(lead.minimum(flips + 1).max().ceil())), device=a.device)
    heads = (flips - tails).clamp_min(0)
    ratios = (heads * (b + tails) / ((tails + 1) * (a + heads - 1).clamp_min(1e-300))).clamp_min(1e-300).log()
    first = (a + flips).lgamma() - a.lgamma() + (a + b).lgamma() - (a + b + flips).lgamma()
    logs = torch.cat([first, ratios[:, :-1]], -1).cumsum(-1).clamp_min(-600)
    gains = (lead - tails) * ((lead - tails > 1e-9) & (tails <= flips))
    return (logs.exp() * gains).sum(-1) / (a + b + flips)[:, 0]


def _best_stopping(a: Tensor, b: Tensor, rival: Tensor, trials: Tensor, charges: Tensor, flips: Tensor) -> Tensor:
    """Backward induction one flip at a time, with a choice to stop wherever a run ends. Longest first."""
    longest, single = int(flips[0]), bool((trials == 1).all())
    reaching = torch.searchsorted(-flips[:, 0], -torch.arange(longest + 2, device=a.device).double(), right=True)
    counts, heads = reaching.tolist(), a + torch.arange(longest + 1, device=a.device)
    values, totals = torch.empty_like(heads), a + b
    for level in range(longest, -1, -1):
        going, here = counts[level + 1], counts[level]
        means = heads[:here, : level + 1] / (totals[:here] + level)
        stops = (means - rival[:here]).clamp_min_(0)
        if going:
            onward = values[:going, : level + 1].lerp(values[:going, 1 : level + 2], means[:going])
            if not level:
                gross = onward[:, 0]
                break
            chosen = (onward - charges[:going]).maximum(stops[:going])
            stops[:going] = chosen if single else torch.where(level % trials[:going] == 0, chosen, onward)
        values[:here, : level + 1] = stops
    return torch.where((gross - charges[:, 0]).abs() < 1e-14, 0.0, gross - charges[:, 0])


def later_signal_value(gaps: Tensor, sds: Tensor, worth: Tensor, charges: Tensor, runs: Tensor) -> Tensor:
    """`[Q]`, what the option of further runs adds to the first, for an `NormalApproximation` with kinks `[Q, J]`."""
    worth = worth.clamp(1e-12, 1e15)
    after = lambda count: excess(gaps, sds * (count / (count + worth)).sqrt()[:, None]).sum(-1)
    # Past this many runs, not even a tie is worth one more.
    useful = sds.sum(-1) * (worth / (2 * math.pi)).sqrt() / charges.clamp_min(1e-300) - worth
    runs = runs.minimum(useful.ceil().clamp(1, 1e12))
    values = after(runs) - after(torch.ones_like(runs))
    if not charges.any():
        return values
    # Where all the runs together can't pay for one, no further run is ever likely to.
    rows = ((runs > 1) & (after(runs) > charges)).nonzero()[:, 0]
    values = torch.zeros_like(values)
    rows = rows[runs[rows].argsort()]
    for piece in rows.split(PIECE_NUMBERS // GRID // 4) if len(rows) else ():
        values[piece] = _on_grid(gaps[piece], sds[piece], worth[piece], charges[piece], runs[piece])
    return values


@lru_cache(4)
def _cosines(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The grid, an orthonormal cosine basis on it, and how fast Normal smoothing damps each cosine."""
    steps = torch.arange(GRID, dtype=torch.float64, device=device)
    basis = torch.cos(math.pi / GRID * (steps[:, None] + 0.5) * steps)
    points = (steps + 0.5 - GRID / 2) * (2 * REACH / GRID)
    return points, basis / basis.norm(dim=0), (math.pi * steps / (2 * REACH)) ** 2 / 2


def _on_grid(gaps: Tensor, sds: Tensor, worth: Tensor, charges: Tensor, runs: Tensor) -> Tensor:
    """Backward induction on the signal's posterior mean, in units of its spread after all `runs`."""
    points, basis, damping = _cosines(gaps.device)
    stages = torch.arange(1, min(STAGES, int(runs.max())) + 1, device=gaps.device)
    # Every count up to STAGES is a chance to stop; longer series are thinned geometrically.
    counts = (runs[:, None] ** ((stages - 1).float() / (STAGES - 1))).round().maximum(stages).minimum(runs[:, None])
    whole = (runs / (runs + worth))[:, None]
    variances = (counts / (counts + worth[:, None]) / whole).diff(prepend=whole * 0)
    # A Normal approximation lists the kinks on one side of the present mean, and then those on the other.
    sides = torch.where(torch.arange(gaps.shape[1], device=gaps.device) < gaps.shape[1] / 2, 1.0, -1.0)
    stops = ((sds * sides * whole.sqrt())[..., None] * points - gaps[..., None]).clamp_min_(0).sum(1)
    smoothed = lambda values, stage: (
        (values @ basis).mul_((variances[:, stage, None] * -damping).clamp_min_(-40).exp_()) @ basis.T
    )
    values, fees = stops, counts.diff() * charges[:, None]
    for stage in range(len(stages) - 1, 0, -1):
        values = smoothed(values, stage).sub_(fees[:, stage - 1, None]).maximum(stops)
    weights = (points**2 / (-2 * variances[:, :1])).softmax(-1)
    return (weights * (values - stops)).sum(-1)
