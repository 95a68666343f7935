"""What a policy or study can answer besides a computation."""

import enum
from dataclasses import dataclass
from typing import Any


class Signal(enum.Enum):
    """`STOP` takes the Bayes decision; `WAIT` means that only pending results can decide."""

    STOP = "STOP"
    WAIT = "WAIT"

    def __repr__(self) -> str:
        return self.value

    __str__ = __repr__


STOP = Signal.STOP
WAIT = Signal.WAIT


@dataclass(frozen=True)
class Stop:
    """Stop and take `decision`, whether or not it is the Bayes decision.

    Args:
        decision: One of the problem's decisions.

    Example:
        >>> study = bm.Study(bm.problems.bernoulli_arms(2), bm.Budget(1), lambda belief, objective: bm.Stop(1))
        >>> study.ask(), study.decision
        (STOP, 1)
    """

    decision: Any
