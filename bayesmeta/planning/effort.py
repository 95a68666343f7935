"""How much work planning may do: counts, so that a seed repeats on any machine, and a deadline on the clock."""

import math
from dataclasses import dataclass, field, replace
from time import monotonic

# What a deadline is expected to buy. A slower machine is stopped by the clock.
NUMBERS_PER_SECOND = 1e9
# The numbers that could be touched while Python steps one batch, however small.
BATCH_OVERHEAD = 7e5


@dataclass
class Pace:
    """The `work` in a second of the latest large batch of rollouts, and the `overhead` of the last of any size."""

    work: float = 0.0
    overhead: float = 0.0
    largest: float = 0.0

    def note(self, work: float, overhead: float, seconds: float) -> None:
        self.overhead, self.largest = overhead, max(self.largest, work)
        if work >= self.largest / 2:  # a small batch's time is mostly Python's
            self.work = work / seconds


@dataclass(frozen=True)
class Effort:
    """The limits on one choice. Work is counted in numbers touched, as `MetaMDP.work` gives them.

    Attributes:
        exact: Work on the exact solution.
        summed: Work on each attempt at summed rollouts.
        tuning: Work on picking a base policy.
        sampled: Work on sampled rollouts.
        first_look: The most that the smallest batch of rollouts may take. Past it, fewer computations get
            rollouts, and then the rollouts are shortened.
        particles: Multiplies the tuning on particles, where it also picks the agent.
        rollouts: The rollouts for each computation, in place of `sampled` unless there is a deadline.
        transitions: The most that one Bellman recursion may follow.
        thorough: False leaves more choices to the base policy, and follows no solution that had to be cut off.
        sharing: Multiplies the tuning, and the time to prepare, when many episodes share the result.
        seconds: The time allowed. It runs out when the clock reads `deadline`.
        pace: Measured since the clock was started, and shared by every `share`.
    """

    exact: float = 5e9
    summed: float = 1.5e9
    tuning: float = 3e8
    sampled: float = 1e9
    first_look: float = 2e9
    particles: float = 2.0
    rollouts: int | None = None
    transitions: int = 40_000_000
    thorough: bool = True
    sharing: float = 1.0
    seconds: float = math.inf
    deadline: float = math.inf
    pace: Pace = field(default_factory=Pace, compare=False, repr=False)

    def within(self, seconds: float) -> "Effort":
        """The effort whose counts should fit in `seconds`."""
        work = seconds * NUMBERS_PER_SECOND
        capped = replace(self, summed=min(self.summed, work / 4), tuning=min(self.tuning, work / 5), particles=1.0)
        return replace(capped, exact=work / 2, sampled=0.6 * work, first_look=work / 5, seconds=seconds)

    def started(self, choices: float = 1.0) -> "Effort":
        """The effort with the clock running from now, for that many choices."""
        return replace(self, deadline=monotonic() + choices * self.seconds, pace=Pace())

    def share(self, part: float) -> "Effort":
        """The effort with only `part` of the time that is left."""
        return replace(self, deadline=part * self.deadline + (1 - part) * monotonic())

    @property
    def left(self) -> float:
        """The seconds until the deadline."""
        return self.deadline - monotonic()

    @property
    def room(self) -> float:
        """The work that would end by the deadline, at the pace so far."""
        return self.left * self.pace.work if self.pace.work else math.inf

    @property
    def expired(self) -> bool:
        return monotonic() >= self.deadline


EFFORTS = {"full": Effort(), "quick": Effort(tuning=2e8, sampled=2e7, particles=1.0, thorough=False)}
SOLVING = Effort(exact=4e10)
