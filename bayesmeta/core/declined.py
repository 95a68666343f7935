"""The answer of a method that doesn't apply, so that its caller can try the next."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Declined:
    """A method doesn't apply, or would take more than its effort. `reason` says why, for the user."""

    reason: str
