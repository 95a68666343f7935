"""What a planner is: a function that returns a `Plan`, or says why it can't."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.declined import Declined
from ..core.estimates import Values
from ..core.history import Label
from ..core.objectives import Objective
from ..inference.belief import Belief
from ..policy import Policy
from .effort import Effort
from .fantasies import Fantasies
from .race import error


@dataclass(frozen=True)
class Appraisal:
    """Net values in each of F fantasies. Where a proof is needed, they are minus its expected cost.

    Attributes:
        groups: `[F, M, G]`, G independent estimates for each of the M slots; minus infinity where one is closed.
        slots: `[F]`, what the plan runs in each fantasy, or HALT.
        upper: `[F, M]` upper bounds, if the planner has its own.
        waiting: `[G]`, the value of choosing once pending results are in, if the fantasies don't show it.
        wasting: Then also gives that `[M]` if each slot's cost were thrown away.
    """

    fantasies: Fantasies
    groups: Tensor
    slots: Tensor
    upper: Tensor | None = None
    waiting: Tensor | None = None
    wasting: Callable[[], Tensor] | None = None

    def mean(self, values: Tensor) -> Tensor:
        """`values [F, ...]` averaged over the fantasies."""
        return torch.tensordot(self.fantasies.weights, values, 1)

    def stderr(self, values: Tensor) -> Tensor:
        """The error `[C]` of the mean of `values [F, C, G]`, from the rollouts and the fantasies."""
        variance = error(self.mean(values)).square()
        if not self.fantasies.listed:
            spread = self.mean((values.mean(-1) - self.mean(values).mean(-1)).square())
            variance = variance + spread / max(1, len(values) - 1)
        return variance.nan_to_num(0, 0).sqrt()


class Plan(Policy):
    """Values at the states that it was made for. As a policy, it plays on from them in `evaluate`."""

    fantasies: Fantasies
    resumable = False  # whether it is worth keeping for `resumed`
    approximates = False  # whether it may have `doubts`

    @abstractmethod
    def appraisal(self) -> Appraisal:
        """The values, and the choices that they lead to."""

    def choices(self) -> Tensor:
        """The appraisal's `slots`, which some plans can find with less work."""
        return self.appraisal().slots

    def doubts(self, values: Values) -> list[list[Label]]:
        """Sets of like computations in whose single step `myopic_voc` may find more than their `values`."""
        return []

    def resumed(self, belief: Belief, objective: Objective, effort: Effort) -> "Plan | None":
        """The plan at a later belief, if this one gives exactly what planning afresh would."""
        return None


Planner = Callable[[Fantasies, Objective, Effort, int], Plan | Declined]  # the last is a seed
