"""The posterior density over a sampler's coordinates, for many particles at once."""

import copy
import math
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from ..core.history import History
from ..program.batching import LOOP, Guarded, UserCodeRaised, over_rows
from ..program.distributions import PENALTY
from ..program.kernel import LOOSE, Kernel, Scoring
from ..program.kernel_batch import Batcher
from ..program.promotion import varies
from ..program.runner import Program
from ..program.sandbox import sandbox
from ..program.worlds import Worlds
from .centring import Frames, Guess
from .coordinates import Chart, Position, Reader
from .evidence import Term, pins_of, terms_of
from .observations import gathered
from .pooling import Pool

GRAPH_ELEMENTS = 2**20  # a chunk's working size; its gradient keeps some tens of tensors this large
WHO = "the model"
FEW_LATENTS = 8  # under a learned likelihood, which has steps and walls, so few move faster without gradients


@dataclass(frozen=True)
class Particles:
    """N particles. Their log density at inverse temperature β is `base + β * gain`.

    Attributes:
        free: `[N, D]` continuous coordinates, in the system that `centred` names.
        other: The same points in the other system.
        whole: `[N, K]` values of discrete sites.
        slope: The gradient of the log density at the β it was asked for, or None.
    """

    free: torch.Tensor
    other: torch.Tensor
    whole: torch.Tensor
    base: torch.Tensor
    gain: torch.Tensor
    slope: torch.Tensor | None
    centred: bool

    @staticmethod
    def at(free: torch.Tensor, whole: torch.Tensor) -> "Particles":
        """Non-centred points whose density has not been evaluated."""
        return Particles(free, free, whole, free.new_zeros(len(free)), free.new_zeros(len(free)), None, False)

    def __len__(self) -> int:
        return len(self.base)

    def density(self, beta: float) -> torch.Tensor:
        return self.base + beta * self.gain

    def _combined(self, combine: Any, *others: "Particles") -> "Particles":
        changed: dict[str, Any] = {}
        for name in (field.name for field in fields(self) if field.name != "centred"):
            values = [getattr(cloud, name) for cloud in (self, *others)]
            changed[name] = None if any(value is None for value in values) else combine(*values)
        return replace(self, **changed)

    def take(self, rows: torch.Tensor) -> "Particles":
        return self._combined(lambda values: values[rows])

    def replaced(self, where: torch.Tensor, by: "Particles") -> "Particles":
        return self._combined(lambda old, new: torch.where(where[:, None] if old.dim() > 1 else where, new, old), by)

    def joined(self, *others: "Particles") -> "Particles":
        return self._combined(lambda *values: torch.cat(values), *others)

    def merged(self, islands: int, *others: "Particles") -> "Particles":
        """Like `joined`, with each island's particles kept together."""
        merge = lambda *values: torch.cat([own.unflatten(0, (islands, -1)) for own in values], 1).flatten(0, 1)
        return self._combined(merge, *others)

    @property
    def violating(self) -> torch.Tensor:
        """Which particles contradict the data."""
        return (self.gain < PENALTY / 2) | (self.base < PENALTY / 2)


class Target:
    """The bridge from the posterior at `history[:start]` (the bare prior if 0) to that at `history`.

    Attributes:
        widens: Whether the bridge takes a scale or mask into account, and so may lead to far wider a law.
    """

    @torch.inference_mode(False)  # what is made here goes into gradients
    def __init__(
        self,
        program: Program,
        history: History,
        start: int = 0,
        bins: int | None = None,
        batcher: Batcher | None = None,
    ) -> None:
        self.program, self.history, self.bins = program, history, bins
        early, before = gathered(program, history, 0, start, batcher)
        late, after = gathered(program, history, start, None, batcher)
        self.batches, self.groups = early + late, before + after
        self.pins = pins_of(program, history, self.groups)
        (old, rough), (new, rougher) = terms_of(program, before, bins), terms_of(program, after, bins)
        self.terms, self.summarised = old + new, rough or rougher
        # Row 0 weighs the prior's own factors; column 0 sums to `base` and column 1 to `gain`.
        sides = torch.eye(2, dtype=torch.float64, device=program.device)
        parts = ((old, 0), (new, 1), (early, 0), (late, 1))
        counts = [part.counts[:, None] * sides[side] for some, side in parts for part in some]
        self._counts = torch.cat([sides[None, 0 if start else 1], *counts])
        laws: dict[str, Any] = {}
        first = {name: values[0] for name, values in program.prior.reference.sites.items()}
        with sandbox(0, program.device):
            program.prior.run(lambda name, law: laws.update({name: law}) or first[name], weigh=False)
            self.chart = Chart(laws)
        self.free, self.ranges = self.chart.free, list(self.chart.ranges)
        self.breadth = program.prior.breadth + sum(batch.kernels.breadth for batch in self.batches)
        for term in self.terms:
            size = len(term.counts)
            self.breadth += (size if term.kernel.refusal else term.outcomes.numel()) * (
                term.kernel.breadth if term.chart is None else 1
            )
            if term.chart is not None:
                self.free, self.ranges = (
                    self.free + size * term.chart.free,
                    self.ranges + size * term.chart.ranges,
                )
        self.widens = bool(program.conditioned and program.prior.tilted) and not start
        self.carries = any(term.chart is not None for term in self.terms)
        self._key = ("density", frozenset(program.problem.kind_of(kernel.computation) for kernel in self._kernels))
        self.differentiable = self.free > FEW_LATENTS * any(term.kernel.refusal for term in self.terms)
        self.evaluations = 0

    @property
    def _kernels(self) -> list[Kernel]:
        """One for each call that a world takes."""
        return [term.kernel for term in self.terms] + [g.kernel for batch in self.batches for g in batch.kernels.groups]

    def guided(self, guess: Guess) -> "Target":
        """The same density, with the non-centred coordinates of the prior's sites centred as far as `guess` says."""
        target = copy.copy(self)
        target.chart = copy.copy(self.chart)
        target.chart.guess = guess
        return target

    def _guessing(self, precision: torch.Tensor, shift: torch.Tensor) -> "Target":
        return self.guided(Guess(precision, shift, self.chart.guess.ties if self.chart.guess else ()))

    @property
    def loops(self) -> bool:
        """Whether each particle takes a Python call of its own."""
        return self.program.mapper.routes.get(self._key) == LOOP

    @property
    def _chunk(self) -> int:
        return max(16, GRAPH_ELEMENTS // (self.breadth + self.free))

    @property
    def cost(self) -> float:
        """Roughly the time to evaluate one particle, in microseconds. A count, so that seeds reproduce."""
        calls = len(self.chart.slots) + len(self._kernels)
        return 150.0 * calls if self.loops else 0.8 + 0.03 * calls + 0.01 * (self.breadth + self.free)

    def _one(self, position: Position | None, centred: bool, strict: int) -> tuple[torch.Tensor, ...]:
        """In one world: the log prior, every term's score, the coordinates as `Reader.found` gives them, and frames.

        `strict` is 1 to check the parameters that don't depend on the history, and 2 to check all.
        """
        reader = Reader(self.chart, position, centred, self.pins)
        theta, weight = self.program.prior.run(reader.supply, strict=strict > bool(self.pins), soft=True)
        world, log_prior, found = Guarded(theta), reader.log_prior, [reader.found()]
        scores: list[Any] = [sum(reader.log_pinned, weight)[None]]
        pool = Pool()
        starts = [self.chart.free, self.chart.whole]
        for term in self.terms:
            how = Scoring(strict > bool(term.kernel.history or self.pins), soft=True, rough=True, tolerance=LOOSE)
            if term.chart is None:
                if position is not None:
                    quick = term.kernel.shortcut(world)
                    if how.strict or not pool.add(len(scores), quick, term.outcomes):
                        scores.append(term.kernel.scored(world, quick, term.outcomes, how))
                    else:
                        scores.append(None)
                continue
            own, size = [], len(term.counts)
            for kind, width in enumerate((term.chart.free, term.chart.whole) if position else ()):
                own.append(position[kind][starts[kind] : starts[kind] + size * width].reshape(size, width))  # type: ignore[index]
                starts[kind] += size * width
            body = lambda *row, term=term, how=how: _carrying(term, world, how, centred, *row)
            score, prior, free, whole = over_rows(body, (term.outcomes, *own), size, WHO)
            scores.append(score)
            log_prior.append(prior.sum())
            found.append((free.flatten(), whole.flatten()))
        other, whole = (torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*found, strict=True))
        how = Scoring(strict > bool(self.pins), soft=True, rough=True, tolerance=LOOSE)
        scores += [batch.kernels.scored(world, batch.outcomes, how) for batch in self.batches if position]
        return sum(log_prior, torch.zeros(())), pool.joined(scores), other, whole, *reader.frames()

    def _map(self, key: Any, body: Any, inputs: tuple[Any, ...], size: int, seed: int = 0) -> Any:
        with sandbox(seed, self.program.device):
            return self.program.mapper.map(key, WHO, body, inputs, size, self.breadth)

    def draw(self, size: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Non-centred coordinates drawn from the bare prior."""
        return self._map(("draw", self._key), lambda: self._one(None, False, 1)[2:4], (), size, seed)

    def evaluate(
        self,
        free: torch.Tensor,
        whole: torch.Tensor,
        centred: bool,
        beta: float | None = None,
        strict: int = 0,
    ) -> Particles:
        """The particles at these coordinates, with the gradient at `beta` if that is given."""
        self.evaluations += 1

        def body(*position: torch.Tensor) -> tuple[torch.Tensor, ...]:
            try:
                return self._one(position, centred, strict)[:3]
            except UserCodeRaised:
                if strict or varies(position[0]):
                    raise  # otherwise a wild proposal overflowed Python's arithmetic
                return torch.tensor(-math.inf), torch.zeros(len(self._counts)), position[0]

        pieces, size = [], self._chunk
        for some, their_whole in zip(free.split(size), whole.split(size), strict=True):
            wanted = beta is not None and self.differentiable and not self.loops
            with torch.inference_mode(False), torch.set_grad_enabled(wanted):
                # With each coordinate contiguous over particles, the model's small tensors vectorise well.
                leaf = some.T.clone(memory_format=torch.contiguous_format).T.requires_grad_(wanted)
                log_prior, scores, other = self._map(
                    self._key, body, (leaf, their_whole.clone()), len(some), self.evaluations
                )
                sums = scores.nan_to_num(1e6 * PENALTY, 1e6 * PENALTY, PENALTY) @ self._counts
                base, gain = log_prior + sums[:, 0], sums[:, 1]
                slope = self._slope(base + beta * gain, leaf) if wanted and beta is not None else None
            base = base.detach().nan_to_num(-math.inf, -math.inf, -math.inf)
            pieces.append(Particles(some, other.detach(), their_whole, base, gain.detach(), slope, centred))
        return pieces[0].joined(*pieces[1:]) if len(pieces) > 1 else pieces[0]

    def levels(self, free: torch.Tensor, precision: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
        """The posterior's log density under a `Guess`, and its part from the data, as `[2, N]`."""
        self.evaluations += 1  # which seeds any noise that has to be sampled
        cloud = self._guessing(precision, shift).evaluate(free, free.new_zeros(len(free), 0), False)
        return torch.stack([cloud.density(1.0), cloud.gain])

    def slopes(self, free: torch.Tensor, precision: torch.Tensor, shift: torch.Tensor) -> torch.Tensor | None:
        """The gradient of the posterior's log density under a `Guess`, in the form that a `Tape` records."""
        target = self._guessing(precision, shift)
        body = lambda *position: target._one(position, False, 0)[:2]
        with torch.enable_grad():
            leaf = free.detach().requires_grad_()
            log_prior, scores = self._map(self._key, body, (leaf, free.new_zeros(len(free), 0)), len(free))
            return self._slope(log_prior + scores @ self._counts.sum(1), leaf)

    def framed(self, free: torch.Tensor) -> Frames:
        """How the prior and the data bear on each coordinate of the prior's sites, at non-centred points."""

        def body(*position: torch.Tensor) -> tuple[torch.Tensor, ...]:
            log_prior, scores, _, _, *frames = self._one(position, False, 0)
            return log_prior + scores @ self._counts.sum(1), *frames

        pieces = []
        for some in free.split(self._chunk):
            with torch.enable_grad():
                nudges = some.new_zeros(self.chart.free, len(some)).T.requires_grad_()
                density, *frames = self._map(self._key, body, (some.T.contiguous().T, some[:, :0], nudges), len(some))
                pulls = self._slope(density, nudges)
            pieces.append([part.detach() for part in (*frames, 0 * nudges if pulls is None else pulls)])
        return Frames(*map(torch.cat, zip(*pieces, strict=True)))

    def _slope(self, density: torch.Tensor, free: torch.Tensor) -> torch.Tensor | None:
        try:
            return torch.autograd.grad(density.sum(), free)[0].nan_to_num_(0.0, 0.0, 0.0)
        except RuntimeError:  # an operation has no derivative, or wrote over what it needs
            self.differentiable = False
            return None

    def worlds(self, free: torch.Tensor, whole: torch.Tensor, centred: bool) -> Worlds:
        """The worlds at these coordinates."""

        def body(*position: torch.Tensor) -> Any:
            reader = Reader(self.chart, position, centred, self.pins)
            return reader.values, self.program.prior.run(reader.supply, weigh=False)[0]

        sites, theta = self._map("worlds", body, (free, whole), len(free))
        return Worlds(sites, theta, len(free))

    def worlds_of(self, cloud: Particles, about: int | None = None) -> Worlds:
        """The worlds of all the particles, or of `about` so many, evenly spaced."""
        rows = slice(None, None, max(1, len(cloud) // about) if about else 1)
        return self.worlds(cloud.free[rows], cloud.whole[rows], cloud.centred)

    def step_scores(self, worlds: Worlds) -> torch.Tensor:
        """The log likelihood of each step in each world, `[steps, N]`, from the full data."""
        scores = torch.zeros(len(self.history), len(worlds), dtype=torch.float64, device=self.program.device)
        how = Scoring(False, True, True, LOOSE)
        for batch in self.batches:
            scores[batch.steps] = batch.kernels.log_likelihood(worlds, batch.outcomes, how)[batch.rows]
        for group in self.groups:
            scores[group.steps] = self.program.scores(group.kernel, worlds, group.outcomes(self.program.device), how)
        return scores

    def summary_error(self, worlds: Worlds) -> float:
        """The spread over `worlds` of the difference between the summarised and the full log likelihood."""
        steps = [step for group in self.groups for step in group.steps]
        how, difference = Scoring(False, True, True, LOOSE), self.step_scores(worlds)[steps].sum(0)
        for term in self.terms:
            difference = difference - term.counts @ self.program.scores(term.kernel, worlds, term.outcomes, how)
        return float(difference.std().nan_to_num(math.inf)) if difference.min() > PENALTY / 2 else math.inf


def _carrying(
    term: Term, world: Guarded, how: Scoring, centred: bool, outcome: torch.Tensor, *position: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    assert term.chart is not None and term.plan is not None
    reader, zero = Reader(term.chart, position or None, centred), torch.zeros(())
    score = term.kernel.joint(world, term.plan, outcome, how, lambda name, law: (reader.supply(name, law), zero))
    return score, sum(reader.log_prior, zero), *reader.found()
