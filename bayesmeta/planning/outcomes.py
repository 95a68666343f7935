"""The real outcomes of rollouts: single runs of the user's kernels, and blocks of many."""

from collections import Counter
from functools import partial

import torch
from torch import Tensor

from ..core.seeds import derive, generator
from ..inference.batched.weighted import by_option
from ..program.worlds import Worlds
from .companions import IMPOSSIBLE, Companions, relative
from .linear_gaussian import LinearModel
from .signals import Signal

# A call to a kernel costs about as much as this many of its draws.
DRAWS_PER_CALL = 8_192
# A longer block of repeats is drawn as a whole.
MAX_REPEATS_DRAWN = 8


class Outcomes:
    """What the user's kernels show in some true `worlds`. A run is simulated once, whichever rollouts ask for it."""

    def __init__(self, model: LinearModel, thetas: Worlds, worlds: Tensor, seed: int) -> None:
        self.model, self.worlds, self.seed, self.calls = model, worlds, seed, 0
        self._thetas = thetas.take(worlds)
        self._shown: dict[int, Tensor] = {}  # by option: `[runs, worlds, W]`, NaN until simulated
        self._piecemeal: Counter[int] = Counter()
        self._stream = generator(derive(seed, "blocks"), worlds.device)

    def of(self, option: int, places: Tensor, runs: Tensor) -> Tensor:
        """`[B, W]`, the outcomes of those `runs` of an option in the worlds at `places`."""
        tables, count = self.model.tables, len(self.worlds)
        (computation, history), program = tables.recipes[option], tables.program
        if option not in self._shown:
            width = program.layout(computation, history).width
            self._shown[option] = self.worlds.new_zeros(0, count, width, dtype=torch.float64)
        shown = self._shown[option]
        if not shown.shape[2]:
            return shown.new_zeros(len(places), 1)
        if (needed := int(runs.max()) + 1) > len(shown):
            more = max(needed - len(shown), len(shown), min(32, 16 * DRAWS_PER_CALL // (count * shown.shape[2]) + 1))
            shown = self._shown[option] = torch.cat([shown, shown.new_full((more, *shown.shape[1:]), torch.nan)])
        flat, wanted = shown.flatten(0, 1), runs * count + places
        if len(missing := wanted[flat[wanted, 0].isnan()].unique()):
            if not program.loops_in(computation, history):  # the runs that come next are nearly free
                missing = self._with_later(option, missing, needed)
            self.calls += 1
            worlds = self._thetas.take(missing % count)
            flat[missing] = program.simulate(worlds, computation, history, derive(self.seed, self.calls))
        return flat[wanted]

    def _with_later(self, option: int, missing: Tensor, needed: int) -> Tensor:
        """More places to fill: every world's, once that costs no more than the calls since it was last done."""
        shown, count = self._shown[option], len(self.worlds)
        empty, free = shown[..., 0].flatten().isnan(), DRAWS_PER_CALL // shown.shape[2]
        self._piecemeal[option] += 1
        if (
            len(holes := empty[: max(free, count * (needed + needed // 2))].nonzero()[:, 0])
            <= free * self._piecemeal[option]
        ):
            self._piecemeal[option] = 0
            return holes
        ahead = torch.arange(max(1, free // 2 // len(missing)), device=missing.device)[: len(shown)]
        missing = (missing + count * ahead[:, None]).flatten().unique()
        missing = missing[missing < len(empty)]
        return missing[empty[missing]]

    def blocks(
        self, options: Tensor, places: Tensor, runs: Tensor, repeats: Tensor, companions: Companions, sets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For blocks of `repeats` runs from `runs` on: mean readings `[B, R]`, and likelihoods on the `companions`."""
        signals = {option: self.model.signal(option) for option in options.unique().tolist()}
        means = options.new_zeros(len(options), max(len(own.noise) for own in signals.values()), dtype=torch.float64)
        logs = self.model.tables.weights.new_zeros(len(options), companions.worlds.shape[1])
        for option, rows in by_option(options):
            signal, long = signals[option], repeats[rows] > MAX_REPEATS_DRAWN
            own = means[:, : len(signal.noise)]
            if len(whole := rows[long]):
                draw = self._by_counts if signal.listed else self._by_the_limit
                own[whole], statistics = draw(signal, self.worlds[places[whole]], repeats[whole, None].double())
                logs[whole] = companions.linear(option, partial(_coefficients, signal), sets[whole], statistics)
            if len(rows := rows[~long]):
                owners, later = (torch.arange(int(repeats[rows].max())).to(rows) < repeats[rows, None]).nonzero().T
                rows = rows[owners]
                shown = self.of(option, places[rows], runs[rows] + later)
                own.index_add_(0, rows, signal.read(shown) / repeats[rows, None])
                logs.index_add_(0, rows, companions.logs(option, sets[rows], shown))
        return means, relative(logs)

    def _by_the_limit(self, signal: Signal, particles: Tensor, repeats: Tensor) -> tuple[Tensor, Tensor]:
        """A long block's mean readings by the central limit theorem, and the statistics that its likelihood needs."""
        means = signal.means[particles]
        normals = torch.empty_like(means).normal_(generator=self._stream)
        readings = means + normals * (signal.variances[particles] / repeats).sqrt()
        powers = torch.cat([readings.square(), readings, torch.ones_like(readings)], 1)
        return readings, torch.cat([powers * repeats, torch.ones_like(repeats)], 1)

    def _by_counts(self, signal: Signal, particles: Tensor, repeats: Tensor) -> tuple[Tensor, Tensor]:
        """The same from multinomial counts of its few outcomes."""
        assert signal.listed is not None
        (probs, readings), left, counts = signal.listed, repeats, []
        chances = probs[particles] / probs[particles].flip(1).cumsum(1).flip(1).clamp_min(1e-300)
        for chance in chances.clamp(0, 1).split(1, 1):
            counts.append(torch.binomial(left, chance, generator=self._stream))
            left = left - counts[-1]
        return (tally := torch.cat(counts, 1)) @ readings / repeats, tally


def _coefficients(signal: Signal, particles: Tensor) -> Tensor:
    """`[..., J]`, what a long block's statistics are multiplied by in its log likelihood on `particles [...]`."""
    if signal.listed:
        return signal.listed[0][particles].log().clamp_min(IMPOSSIBLE)
    means, variances = signal.means[particles], signal.variances[particles].clamp_min(1e-14)
    terms = [1 / variances, -2 * means / variances, means.square() / variances, variances.log().sum(-1, keepdim=True)]
    return torch.cat(terms, -1) / -2
