"""What each decision is worth in each world."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from ..core.errors import LimitError
from ..core.history import History, Label
from ..core.losses import LogLoss, TargetLoss
from ..program.runner import Program
from ..program.worlds import Worlds

MAX_ENTRIES = 2**27


@dataclass(frozen=True)
class UtilityTable:
    """A table of utilities, where higher is better.

    Attributes:
        labels: The decisions, or the classes of the loss's target.
        table: `[N, D]`. The utility, or minus the loss; under `LogLoss`, 1 for the world's class and else 0.
        logarithmic: Whether the loss is `LogLoss`.
    """

    labels: tuple[Label, ...]
    table: torch.Tensor
    logarithmic: bool = False

    @classmethod
    def of(cls, program: Program, worlds: Worlds, history: History) -> "UtilityTable":
        """The stakes of stopping after `history`."""
        loss = program.problem.loss
        if not isinstance(loss, TargetLoss):
            decisions = program.problem.decisions_at(history)
            _check_size(len(worlds), len(decisions))
            return cls(decisions, program.utilities(worlds, decisions))
        labels, classes = program.target_classes(loss.target, worlds)
        table = one_hot(classes, len(labels))
        logarithmic = isinstance(loss, LogLoss)
        return cls(tuple(labels), table if logarithmic else table.sub_(1), logarithmic)

    @cached_property
    def columns(self) -> dict[Label, int]:
        return {label: column for column, label in enumerate(self.labels)}

    def including(self, program: Program, worlds: Worlds, decisions: Sequence[Label]) -> "UtilityTable":
        """This table, with a column for each of `decisions` that a history has newly opened."""
        if not (new := [decision for decision in decisions if decision not in self.columns]):
            return self
        return UtilityTable((*self.labels, *new), torch.cat([self.table, program.utilities(worlds, new)], 1))


def one_hot(classes: torch.Tensor, count: int) -> torch.Tensor:
    """`[N, count]` indicators of the integers `classes`, in float64."""
    _check_size(len(classes), count)
    table = torch.zeros(len(classes), count, dtype=torch.float64, device=classes.device)
    return table.scatter_(1, classes[:, None], 1.0)


def _check_size(worlds: int, decisions: int) -> None:
    if worlds * decisions > MAX_ENTRIES:
        raise LimitError(
            f"{worlds:,} worlds times {decisions:,} decisions or classes is past the limit of "
            f"{MAX_ENTRIES:,} utilities. Use fewer decisions, or method='smc' with fewer particles."
        )


def best_value(sums: torch.Tensor, logarithmic: bool) -> torch.Tensor:
    """The value of the Bayes decision, from a table's weighted sums `[..., D]`; it scales with them."""
    if not logarithmic:
        return sums.amax(-1)
    shares = sums / sums.sum(-1, keepdim=True).clamp_min(torch.finfo(sums.dtype).tiny)
    return torch.where(shares > 0, sums * shares.log(), 0.0).sum(-1)
