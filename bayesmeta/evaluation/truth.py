"""True worlds for a block of episodes: what their computations show, and what decisions lose in them."""

import math
import threading
from collections.abc import Sequence
from functools import cached_property
from itertools import repeat

import torch
from torch import Tensor

from ..core.errors import ModelError
from ..core.history import History, Label
from ..core.losses import LogLoss, TargetLoss
from ..core.seeds import derive
from ..inference.batched.base import padded
from ..inference.batched.hashing import mix, uniforms
from ..inference.belief import Belief
from ..inference.families import quantile_index

FIRST_RUNS = 8


class Truth:
    """`size` worlds drawn from `belief`.

    The k-th run of a computation in a world always has the same random numbers, whichever policy asks for it.
    """

    def __init__(self, belief: Belief, size: int, seed: int) -> None:
        self.program, self.problem, self.seed = belief.program, belief.problem, seed
        self.worlds = belief.worlds(size, seed)
        self._numbers: dict[Label, int] = {}
        # Outcomes drawn so far `[pages, worlds, W]`, and the page of each computation's k-th run (0: none yet).
        self._bank = torch.zeros(1, size, 1, dtype=torch.float64, device=self.program.device)
        self._pages = torch.zeros(0, FIRST_RUNS, dtype=torch.long, device=self.program.device)
        self._filled, self._lock = 1, threading.Lock()

    def outcomes(self, worlds: Tensor, labels: Sequence[Label], numbers: Tensor, runs: Tensor) -> Tensor:
        """`[B, W]`: run `runs` of computations `labels[numbers]`, for kernels that ignore the history."""
        with self._lock:
            own = numbers.new_tensor([self._numbers.setdefault(c, len(self._numbers)) for c in labels])[
                numbers
            ]
            rows, columns = len(self._numbers), max(self._pages.shape[1], 2 ** int(runs.max()).bit_length())
            if (rows, columns) != self._pages.shape:
                self._pages = padded(padded(self._pages, columns).T, rows).T.contiguous()
            missing = self._pages[own, runs] == 0
            for number, run in (
                map(divmod, (numbers * columns + runs)[missing].unique().tolist(), repeat(columns))
                if missing.any()
                else ()
            ):
                if not self._pages[self._numbers[labels[number]], run]:
                    self._draw(labels[number], run)
            return self._bank[self._pages[own, runs], worlds]

    def _draw(self, computation: Label, run: int) -> None:
        """Simulate the runs around `run`, in stretches that double, so that few calls are made."""
        first = FIRST_RUNS if self.problem.repeat else 1
        start, count = (0, first) if run < first else (2 ** (run.bit_length() - 1),) * 2
        worlds = self.worlds.take(
            torch.arange(count * len(self.worlds), device=self._bank.device) % len(self.worlds)
        )
        drawn = self.program.simulate(worlds, computation, History(), derive(self.seed, computation, start))
        self._bank = padded(self._bank, max(self._bank.shape[2], drawn.shape[1]))
        if self._filled + count > len(self._bank):
            self._bank = torch.cat(
                [self._bank, self._bank.new_zeros(self._filled // 2 + count, *self._bank.shape[1:])]
            )
        pages = torch.arange(self._filled, self._filled + count, device=self._bank.device)
        self._bank[pages, :, : drawn.shape[1]] = drawn.view(count, len(self.worlds), drawn.shape[1])
        self._pages[self._numbers[computation], start : start + count] = pages
        self._filled += count

    def outcomes_after(self, worlds: Tensor, computation: Label, run: int, history: History) -> Tensor:
        """`[B, width]`: run `run` of a computation whose kernel reads `history`."""
        seed, own = derive(self.seed, computation, run), self.worlds.take(worlds)
        if (finite := self.program.finite_kernel(own, computation, history)) is not None:
            return finite[0][quantile_index(finite[1], uniforms(mix(worlds + seed)))]
        singles = ((self.worlds.take(world), derive(seed, int(world))) for world in worlds[:, None])
        return torch.cat([self.program.simulate(world, computation, history, s) for world, s in singles])

    @cached_property
    def _regrets(self) -> tuple[dict[Label, int], Tensor]:
        decisions = self.problem.decisions_at(History())
        utilities = self.program.utilities(self.worlds, decisions)
        return {d: n for n, d in enumerate(decisions)}, utilities.amax(-1, keepdim=True) - utilities

    def losses(self, worlds: Tensor, decisions: list[Label]) -> list[float]:
        """The realised loss of each world's decision."""
        loss, own = self.problem.loss, self.worlds.take(worlds)
        if isinstance(loss, TargetLoss):
            classes, found = self.program.target_classes(loss.target, own)
            pairs = zip((classes[n] for n in found.tolist()), decisions, strict=True)
            if isinstance(loss, LogLoss):
                return [-math.log(report[z]) if report.get(z, 0) > 0 else math.inf for z, report in pairs]
            return [float(guess != z) for z, guess in pairs]
        if loss is None:
            columns, table = self._regrets[0], self._regrets[1][worlds]
        else:
            columns = {decision: n for n, decision in enumerate(dict.fromkeys(decisions))}
            table = 0.0 - self.program.utilities(own, list(columns))
        if unknown := [decision for decision in decisions if decision not in columns]:
            raise ModelError(f"The decision {unknown[0]!r} is not among those of the true world.")
        return table.gather(1, worlds.new_tensor([columns[d] for d in decisions])[:, None])[:, 0].tolist()
