"""Outcomes in the true worlds, for kernels that ignore the history.

The k-th run of a computation in a world always has the same random numbers, whichever policy asks for it.
"""

import threading
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..core.arrays import quantile_index
from ..core.hashing import mix, uniforms
from ..core.history import History, Label
from ..core.seeds import derive
from ..episodes import run_keys
from ..inference.batched.base import padded
from ..inference.belief import Belief
from ..inference.population import Parametric
from ..program.runner import Program
from ..program.worlds import Worlds

FIRST_RUNS = 8
FEW_OUTCOMES = 8


class NormalNoise:
    """For computations that each show one Normal number: its noise is hashed on demand, so none is wasted."""

    def __init__(self, labels: Sequence[Label], means: Tensor, sds: Tensor, seed: int) -> None:
        self.columns, self.means, self.sds = {label: n for n, label in enumerate(labels)}, means, sds
        self.keys = torch.tensor([derive(seed, label) for label in labels], device=means.device)

    @classmethod
    def of(cls, belief: Belief, size: int, seed: int) -> "NormalNoise | None":
        """The noise for the worlds `belief.worlds(size, seed)`, if the computations are all of that kind."""
        posterior, labels = belief.posterior, belief.available
        if not isinstance(posterior, Parametric) or belief.problem.reads_history or not labels:
            return None
        found = posterior.normal_outcomes(labels, size, seed)
        return cls(labels, found[0], found[1], seed) if found else None

    def outcomes(self, worlds: Tensor, labels: Sequence[Label], numbers: Tensor, runs: Tensor) -> Tensor:
        columns = numbers.new_tensor([self.columns[label] for label in labels])[numbers]
        noise = torch.special.ndtri(uniforms(run_keys(self.keys[columns], worlds, runs)))
        return (self.means[worlds, columns] + self.sds[columns] * noise)[:, None]


class SimulatedNoise:
    """For any kernel. It draws from torch's own stream, so it runs in all worlds at once and its outcomes are kept."""

    def __init__(self, program: Program, worlds: Worlds, seed: int) -> None:
        self.program, self.worlds, self.seed = program, replace(worlds, sites={}), seed  # kernels see only theta
        self._numbers: dict[Label, int] = {}
        self._tables: dict[Label, tuple[Tensor, Tensor] | None] = {}
        # Outcomes drawn so far `[pages, worlds, W]`, and the page of each computation's k-th run (0: none yet).
        self._bank = torch.zeros(1, len(worlds), 1, dtype=torch.float64, device=program.device)
        self._pages = torch.zeros(0, FIRST_RUNS, dtype=torch.long, device=program.device)
        self._filled, self._lock = 1, threading.Lock()

    def outcomes(self, worlds: Tensor, labels: Sequence[Label], numbers: Tensor, runs: Tensor) -> Tensor:
        """`[B, W]`: run `runs` of computations `labels[numbers]`."""
        with self._lock:
            own = numbers.new_tensor([self._numbers.setdefault(c, len(self._numbers)) for c in labels])[numbers]
            rows, columns = len(self._numbers), max(self._pages.shape[1], 2 ** int(runs.max()).bit_length())
            if (rows, columns) != self._pages.shape:
                self._pages = padded(padded(self._pages, columns).T, rows).T.contiguous()
            for place in (numbers * columns + runs)[self._pages[own, runs] == 0].unique().tolist():
                number, run = divmod(place, columns)
                if not self._pages[self._numbers[labels[number]], run]:
                    self._draw(labels[number], run)
            return self._bank[self._pages[own, runs], worlds]

    def _draw(self, computation: Label, run: int) -> None:
        """Simulate the runs around `run`, in stretches that double, so that few calls are made."""
        first = FIRST_RUNS if self.program.problem.repeat else 1
        start, count = (0, first) if run < first else (2 ** (run.bit_length() - 1),) * 2
        drawn = self._simulated(computation, count, derive(self.seed, computation, start))
        self._bank = padded(self._bank, max(self._bank.shape[2], drawn.shape[1]))
        if self._filled + count > len(self._bank):
            self._bank = torch.cat([self._bank, self._bank.new_zeros(self._filled // 2 + count, *self._bank.shape[1:])])
        pages = torch.arange(self._filled, self._filled + count, device=self._bank.device)
        self._bank[pages, :, : drawn.shape[1]] = drawn.view(count, len(self.worlds), drawn.shape[1])
        self._pages[self._numbers[computation], start : start + count] = pages
        self._filled += count

    def _simulated(self, computation: Label, count: int, seed: int) -> Tensor:
        """`count` outcomes in each world, `[count * worlds, width]`; from a table, if they are few."""
        if computation not in self._tables:
            self._tables[computation] = self.program.finite_kernel(self.worlds, computation, History(), FEW_OUTCOMES)
        draws = torch.arange(count * len(self.worlds), device=self._bank.device)
        if (table := self._tables[computation]) is None:
            return self.program.simulate(self.worlds.take(draws % len(self.worlds)), computation, History(), seed)
        return table[0][quantile_index(table[1], uniforms(mix(draws + seed)).view(count, -1))].flatten(0, 1)
