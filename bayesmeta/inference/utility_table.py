"""What each decision is worth in each world."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from ..core.errors import LimitError
from ..core.history import History, Label
from ..core.losses import LogLoss, SquaredError, TargetLoss
from ..program.rows import columns
from ..program.runner import Program
from ..program.worlds import Worlds
from .scoring_rules import LOGARITHMIC, Quadratic, ScoringRule

MAX_ENTRIES = 2**27


@dataclass(frozen=True)
class UtilityTable:
    """A table of utilities, where higher is better.

    Attributes:
        labels: The decisions, or the classes of the loss's target.
        table: `[N, D]`. The utility, or minus the loss; under `LogLoss`, 1 for the world's class and else 0.
        scoring_rule: How the table is read if the decision is a report about the target.
    """

    labels: tuple[Label, ...]
    table: torch.Tensor
    scoring_rule: ScoringRule | None = None

    @classmethod
    def of(cls, program: Program, worlds: Worlds, history: History) -> "UtilityTable":
        """The stakes of stopping after `history`."""
        loss = program.problem.loss
        if not isinstance(loss, TargetLoss):
            decisions = program.problem.decisions_at(history)
            _check_size(len(worlds), len(decisions))
            return cls(decisions, program.utilities(worlds, decisions))
        if isinstance(loss, SquaredError):
            values = program.apply(loss.target, worlds)
            table = (rule := Quadratic.about(values, columns(values).mean(0))).table(values)
            return cls(tuple(range(table.shape[1])), table, rule)
        labels, classes = program.target_classes(loss.target, worlds)
        if isinstance(loss, LogLoss):
            return ClassTable(tuple(labels), classes)
        return cls(tuple(labels), one_hot(classes, len(labels)).sub_(1))

    @property
    def classes(self) -> torch.Tensor | None:
        """Under `LogLoss`, each world's column `[N]`."""
        return None

    def take(self, rows: torch.Tensor) -> "UtilityTable":
        """The table for some of the worlds."""
        return UtilityTable(self.labels, self.table[rows], self.scoring_rule)

    @cached_property
    def columns(self) -> dict[Label, int]:
        return {label: column for column, label in enumerate(self.labels)}

    def including(self, program: Program, worlds: Worlds, decisions: Sequence[Label]) -> "UtilityTable":
        """This table, with a column for each of `decisions` that a history has newly opened."""
        if not (new := [decision for decision in decisions if decision not in self.columns]):
            return self
        return UtilityTable((*self.labels, *new), torch.cat([self.table, program.utilities(worlds, new)], 1))


class ClassTable(UtilityTable):
    """The stakes of `LogLoss`. A grid may have a class for each world, so `table` is made only if it is asked for."""

    def __init__(self, labels: tuple[Label, ...], classes: torch.Tensor) -> None:
        vars(self).update(labels=labels, scoring_rule=LOGARITHMIC, _classes=classes)

    @property
    def classes(self) -> torch.Tensor:
        return vars(self)["_classes"]

    @cached_property
    def table(self) -> torch.Tensor:
        return one_hot(self.classes, len(self.labels))

    def take(self, rows: torch.Tensor) -> "UtilityTable":
        present, classes = self.classes[rows].unique(return_inverse=True)
        return ClassTable(tuple(map(self.labels.__getitem__, present.tolist())), classes)


def class_sums(weights: torch.Tensor, classes: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """`[B, classes, W]`: the rows of `table [N, W]`, times each row of `weights [B, N]`, summed within classes."""
    order, sizes = classes.argsort(stable=True), classes.bincount().repeat(len(weights))
    rows, starts, shares = order.repeat(len(weights)), sizes.cumsum(0) - sizes, weights[:, order].flatten()
    sums = torch.nn.functional.embedding_bag(rows, table, starts, mode="sum", per_sample_weights=shares)
    return sums.unflatten(0, (len(weights), -1))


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


def best_value(sums: torch.Tensor, scoring_rule: ScoringRule | None) -> torch.Tensor:
    """The value of the Bayes decision, from a table's weighted sums `[..., D]`; it scales with them."""
    return scoring_rule.best(sums) if scoring_rule else sums.amax(-1)


def realised(means: torch.Tensor, rows: torch.Tensor, scoring_rule: ScoringRule | None) -> torch.Tensor:
    """`[B]`, what the Bayes decisions for a table's `means [B, D]` are worth in worlds with these `rows` of it."""
    if scoring_rule:
        return scoring_rule.score(means, rows)
    return rows.gather(1, means.argmax(1, keepdim=True))[:, 0]
