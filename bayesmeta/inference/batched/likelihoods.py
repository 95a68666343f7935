"""What all the weighted beliefs on one population share: its utilities and kernels, as tables.

`UtilityTable` and `KernelTable` make the tables. This module only keeps them, in the forms that batches multiply by.
"""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, Self

import torch
from torch import Tensor

from ...core.hashing import row_keys
from ...core.history import History, Label
from ...core.losses import SquaredError, TargetLoss
from ...core.outcomes import Layout
from ...core.seeds import derive
from ...program.runner import Program
from ..population import Population
from ..tables import KernelTable, tabulate
from ..utility_table import UtilityTable
from .base import BeliefBatch
from .many_runs import Averages

FEW_DIMENSIONS = 6  # in more, a few particles soon all miss the truth
STAND_IN_OUTCOMES = 48
REVEAL_BINS = 8  # each reveal divides the particles by this
TABLE_CACHE_BYTES = 2**28
# Products of float32 numbers smaller than this would be subnormal, which is very slow.
NEGLIGIBLE = 1e-17
# A decision this many times worse than the best magnifies a low-rank table's error past the values at stake.
LOPSIDED = 1e3
# From this many classes of `LogLoss` on, listed worlds are summed by class, and have no table of utilities.
MANY_CLASSES = 32
# Functions of an outcome are mixed from so many modes, and judged by 2^RUNS runs. The plainest keeps this advantage.
MODES, RUNS, CLEARLY = 8, 3, 1.15


class LikelihoodTable:
    """One option's table `probs [N, Y]`, and the summaries of it that values are computed from.

    `leads` gives the utilities `[N, D]` less the best decision's, centred and scaled.
    """

    def __init__(self, kernel: KernelTable, weights: Tensor, leads: Callable[[], Tensor]) -> None:
        self.kernel, self.weights, self._leads = kernel, weights, leads
        self.rough = weights.dtype == torch.float32
        self.probs = (kernel.probs * (kernel.probs > NEGLIGIBLE)).float() if self.rough else kernel.probs

    @cached_property
    def by_outcome(self) -> Tensor:
        return self.probs.T.contiguous()

    @cached_property
    def _index(self) -> tuple[Tensor, Tensor]:
        return tuple(row_keys(self.kernel.outcomes).sort())  # type: ignore[return-value]

    def likelihoods(self, outcomes: Tensor) -> Tensor:
        """`[B, N]` for outcomes `[B, W]`, up to a factor for each row: from the table, if it lists them all."""
        outcomes = outcomes[:, : self.kernel.layout.width]
        if self.kernel.exact:
            (known, columns), keys = self._index, row_keys(outcomes)
            places = torch.searchsorted(known, keys).clamp_max(len(known) - 1)
            if known[places].equal(keys):
                return self.by_outcome[columns[places]]
        likelihoods = self.kernel.likelihood(outcomes)
        return torch.threshold(likelihoods, NEGLIGIBLE, 0).float() if self.rough else likelihoods

    @cached_property
    def has_zeros(self) -> bool:
        return not self.probs.all()

    @cached_property
    def noise_free(self) -> bool:
        return bool(((self.probs == 0) | (self.probs == 1)).all())

    @cached_property
    def _modes(self) -> tuple[Tensor, Tensor, Tensor]:
        """Squared correlations between world and outcome, strongest first; their outcome functions; its law."""
        weights, probs = self.weights.double(), self.kernel.probs
        roots = (weights @ probs).clamp_min(1e-12).sqrt()
        scaled = (probs - weights @ probs) * weights.sqrt()[:, None] / roots
        _, sizes, modes = torch.linalg.svd(scaled.T @ scaled if len(scaled) > len(roots) else scaled, False)
        return (sizes if len(scaled) > len(roots) else sizes**2), modes.T, roots

    @cached_property
    def signal(self) -> Tensor:
        """`[N, 1]`, the mean of the function of the outcome that says most about the world."""
        _, modes, roots = self._modes
        return (self.kernel.probs @ (modes[:, :1] / roots[:, None])).to(self.probs.dtype)

    @cached_property
    def moments(self) -> Tensor:
        """`[N, 3]`: the signal, its square, and the variance of the noise around it."""
        _, modes, roots = self._modes
        signal = self.signal.double()
        noise = (self.kernel.probs * (modes[:, 0] / roots - signal) ** 2).sum(-1, keepdim=True)
        return torch.cat([signal, signal**2, noise], -1).to(self.probs.dtype)

    @cached_property
    def averages(self) -> Averages:
        """Of a function of the outcome over many runs: the signal's, unless another tells clearly more of the leads.

        A sample says most of a mean, but the decision may turn on the spread.
        """
        (shares, modes, roots), probs, weights = self._modes, self.kernel.probs, self.weights.double()
        shares, functions = shares[:MODES].clamp(1e-300, 1), modes[:, :MODES] / roots[:, None]
        stakes = weights[:, None] * self._leads()
        pulls = (probs @ functions).T @ stakes
        slopes = pulls / (shares + (1 - shares) / 2**RUNS)[:, None]  # of the leads on the functions' averages
        aimed = functions @ slopes @ torch.linalg.eigh(pulls.T @ slopes).eigenvectors[:, -1]
        found = [Averages.of_readings(probs, own, self.weights) for own in (functions[:, 0], aimed)]
        plain, better = (own.explained(weights, stakes, RUNS) for own in found)
        return found[bool(better > CLEARLY * plain)]

    @property
    def hats(self) -> Tensor:
        return self.averages.hats

    @cached_property
    def mixing(self) -> Tensor:
        """`[r, Y]`, such that `basis @ mixing` is `probs` to well within the particles' own error."""
        return torch.linalg.pinv(self._kept).float()

    @cached_property
    def basis(self) -> Tensor:
        return (self.kernel.probs @ self._kept).float()

    @cached_property
    def _kept(self) -> Tensor:
        probs = self.kernel.probs
        sizes, modes = torch.linalg.eigh(probs.T @ probs)
        return modes[:, sizes > 1e-7 * sizes[-1]]

    @cached_property
    def entropy(self) -> Tensor:
        return torch.special.entr(self.probs).sum(-1, keepdim=True)


class Tables:
    """What all the beliefs on one population share: utilities and kernels, tabulated as they are met."""

    # Gives the source of the kernels' tables, if they are made all at once.
    listed: Callable[[], Callable[[Label], KernelTable] | None] = staticmethod(lambda: None)

    def __init__(self, program: Program, population: Population, stakes: UtilityTable, seed: int) -> None:
        self.program, self.population, self.seed = program, population, seed
        # Decisions that depend on the history have no regrets, and float32 would lose huge losses' differences.
        self.rough = not population.exact and not callable(program.problem.decisions)
        self.weights = population.weights.float() if self.rough else population.weights
        if population.exact:  # an unlikely world must not underflow into an impossible one
            self.weights = self.weights.clamp_min(1e-150)
        self._set_stakes(stakes)
        self.recipes: list[tuple[Label, History]] = []
        self._numbers: dict[Any, int] = {}
        self._likelihoods: dict[int, LikelihoodTable] = {}
        self.layout: Callable[[int], Layout] = cache(lambda option: program.layout(*self.recipes[option]))
        self._held = 0
        self._joins: dict[Any, tuple[Tensor, Tensor]] = {}

    def _set_stakes(self, stakes: UtilityTable) -> None:
        self.stakes, self.columns, self.scoring_rule = stakes, stakes.columns, stakes.scoring_rule
        self.classes = stakes.classes if self.population.exact and len(self.columns) >= MANY_CLASSES else None
        if self.classes is not None:
            return
        problem, table = self.program.problem, stakes.table
        regrets = table - table.amax(-1, keepdim=True)
        if isinstance(problem.loss, SquaredError):  # its columns are no decisions
            self.faults = torch.ones_like(table, dtype=torch.bool)
        elif problem.loss is None or isinstance(problem.loss, TargetLoss):
            self.faults = regrets < -1e-12 * table.abs().amax(-1, keepdim=True)
        else:
            self.faults = table.abs() > 1e-12 * table.abs().max().clamp_max(1)
        # Regrets keep their precision when utilities are huge, and change no comparison of fixed decisions.
        self.utilities = table if self.scoring_rule or callable(problem.decisions) else regrets
        self.by_decision = self.utilities.T.to(self.weights.dtype).contiguous()
        shortfalls = -(self.population.weights @ regrets)
        self.lopsided = bool(shortfalls.max() > LOPSIDED * shortfalls.min() > 0)

    @property
    def unknowns(self) -> int:
        """The numbers in the latent sites of a world."""
        return sum(site[0].numel() for site in self.population.worlds.sites.values())

    def decision_columns(self, decisions: Sequence[Label]) -> list[int]:
        """The columns of `decisions`, tabulating any that are new."""
        if (stakes := self.stakes.including(self.program, self.population.worlds, decisions)) is not self.stakes:
            self._set_stakes(stakes)
        return [self.columns[decision] for decision in decisions]

    def _tabulate(self, computation: Label, history: History) -> KernelTable:
        if listed := self.listed():
            return listed(computation)
        seed = derive(self.seed, computation)
        bins = REVEAL_BINS if self.program.revealed(computation, history).any() else STAND_IN_OUTCOMES
        return tabulate(self.program, self.population, computation, history, seed, bins)

    def number(self, computation: Label, history: History) -> int:
        key: Any = computation
        if self.program.problem.kernel_reads_history:  # histories that give the same table share an option
            table = self._tabulate(computation, history)
            content = b"".join(part.cpu().numpy().tobytes() for part in (table.outcomes, table.probs))
            key = (computation, table.layout, hashlib.blake2b(content, digest_size=16).digest())
        if key not in self._numbers:
            self._numbers[key] = len(self.recipes)
            self.recipes.append((computation, history))
            if self.program.problem.kernel_reads_history:
                self._keep(self._numbers[key], table)
        return self._numbers[key]

    def likelihood(self, option: int) -> LikelihoodTable:
        return self._likelihoods.get(option) or self._keep(option, self._tabulate(*self.recipes[option]))

    def _keep(self, option: int, table: KernelTable) -> LikelihoodTable:
        """Kernels that read the history have no end, so the oldest of their tables make room."""
        kept = self._likelihoods
        if self.program.problem.kernel_reads_history and len(kept) > max(
            16, TABLE_CACHE_BYTES // (2 * table.probs.nbytes)
        ):
            del kept[next(iter(kept))]
        return kept.setdefault(option, LikelihoodTable(table, self.weights, self._leads))

    def _leads(self) -> Tensor:
        table, weights = self.stakes.table, self.population.weights
        leads = table - table[:, (weights @ table).argmax(), None]
        means = weights @ leads
        sizes = (weights @ leads.square()).sqrt() - means  # so hopeless decisions count for little
        return (leads - means) / sizes.clamp_min(1e-300)

    def simulate(self, option: int, rows: Tensor, seed: int) -> Tensor:
        """`[B, W]`, what the user's kernel really shows in the worlds at `rows [B]`."""
        return self.program.simulate(self.population.worlds.take(rows), *self.recipes[option], seed)

    def joined(self, field: str, options: tuple[int, ...], staked: bool) -> tuple[Tensor, Tensor]:
        """A field of several options side by side, and each one's columns `[M, W]` in that.

        If `staked`, the table is repeated for each decision, times its utilities.
        """
        key = (field, options, staked and len(self.columns))
        if (found := self._joins.get(key)) is None:
            table, columns = self.joined(field, options, False) if staked else self._join(field, options)
            if staked:
                table = (self.by_decision.T[:, :, None] * table[:, None]).flatten(1)
            self._held += table.nbytes
            if self._held > TABLE_CACHE_BYTES:
                self._joins, self._held = {}, table.nbytes
            found = self._joins[key] = table, columns
        return found

    def _join(self, field: str, options: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        fields = [getattr(self.likelihood(option), field) for option in options]
        widths = torch.tensor([field.shape[1] for field in fields], device=self.weights.device)[:, None]
        steps = torch.arange(int(widths.max()), device=widths.device)
        columns = torch.where(steps < widths, widths.cumsum(0) - widths + steps, widths.sum())
        return torch.cat([*fields, fields[0].new_zeros(len(fields[0]), 1)], -1), columns


class Tabulated(BeliefBatch):
    """The protocol of batches that are `weights [B, N]` on shared worlds, which callers may pick from and reweigh."""

    tables: Tables
    weights: Tensor

    @abstractmethod
    def with_weights(self, weights: Tensor) -> Self:
        """Other beliefs on the same worlds."""

    @abstractmethod
    def reweighted(self, likelihoods: Tensor) -> Self:
        """The beliefs times `likelihoods [B, N]`."""

    @abstractmethod
    def observed(self, options: Tensor, index: Callable[[LikelihoodTable, Tensor], Tensor]) -> tuple[Self, Tensor]:
        """Like `drawn`, with the table columns that `index(likelihood, rows)` picks."""

    @abstractmethod
    def payoffs(self, options: Tensor) -> Tensor:
        """`[B, M, D, Y]`: each outcome's probability times each decision's expected utility after it."""

    @abstractmethod
    def repeated_gains(self, options: Tensor, levels: int) -> Tensor:
        """`[B, M, levels]`, about the gross values of 1, 2, 4, ... runs of each option and then a stop."""
