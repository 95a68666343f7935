"""A history's steps, grouped so that each kernel runs once."""

from dataclasses import dataclass, field

import torch

from ..core.arguments import brief
from ..core.errors import HistoryError
from ..core.history import History, naming_step
from ..program.kernel import Kernel
from ..program.rows import distinct_rows
from ..program.runner import Program


@dataclass
class Observations:
    """The steps that share a kernel: their numbers in the history, and their flat outcomes."""

    kernel: Kernel
    steps: list[int] = field(default_factory=list)
    rows: list[list[float]] = field(default_factory=list)

    def outcomes(self, device: torch.device) -> torch.Tensor:
        """`[steps, width]`."""
        return torch.tensor(self.rows, dtype=torch.float64, device=device)

    def tallied(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """The distinct outcomes `[M, width]`, and how often each was seen."""
        distinct, places = distinct_rows(self.outcomes(device))
        return distinct, places.bincount().double()


def grouped(program: Program, history: History, start: int = 0, stop: int | None = None) -> list[Observations]:
    """The steps from `start` to `stop` by kernel. An outcome of the wrong form raises a `HistoryError`."""
    reads, groups = program.problem.kernel_reads_history, {}
    for step, (computation, outcome) in enumerate(history[start:stop], start):
        key = step if reads else computation
        if key not in groups:
            groups[key] = Observations(program.kernel(computation, history[:step] if reads else history))
        group = groups[key]
        with naming_step(step, computation):
            group.rows.append(group.kernel.layout.flatten(outcome))
        group.steps.append(step)
    return list(groups.values())


def impossible(history: History, step: int, qualification: str = "") -> HistoryError:
    """The error for a step whose outcome no world explains."""
    computation, outcome = history[step]
    given = "the model and the other steps" if len(history) > 1 else "the model"
    why = f"the outcome {brief(outcome)} is impossible{qualification} given {given}."
    return HistoryError.at(step, computation, f"{why} Correct the outcome, or let the kernel allow it.")
