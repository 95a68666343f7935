"""A problem in which the most informative computation is nearly worthless."""

import pyro
import pyro.distributions as dist
from torch import Tensor

from ..core import arguments
from ..core.errors import ArgumentError
from ..core.problem import Problem


def information_counterexample(epsilon: float = 0.01, q: float = 0.2) -> Problem:
    """Guess a fair bit X, at stake `epsilon`, and a bit W that is 1 with probability `q` < 1/2, at stake 1.

    Revealing "X" gives more information, ln 2, but is worth `epsilon` / 2. Revealing "W" is worth `q`.

    Args:
        epsilon: The loss from a wrong guess of X.
        q: The probability that W is 1.

    Returns:
        The problem.

    Example:
        >>> belief = bm.infer(bm.problems.information_counterexample())
        >>> bm.information_gain(belief).best, bm.myopic_voc(belief).best
        ('X', 'W')
    """
    epsilon, q = arguments.positive("epsilon", epsilon), arguments.positive("q", q)
    if q >= 0.5:
        raise ArgumentError(f"q must be under 1/2, not {q}.")

    def prior() -> dict[str, Tensor]:
        return {"X": pyro.sample("X", dist.Bernoulli(0.5)), "W": pyro.sample("W", dist.Bernoulli(q))}

    def loss(bits: dict[str, Tensor], guess: tuple[int, int]) -> Tensor:
        return epsilon * (bits["X"] - guess[0]).abs() + (bits["W"] - guess[1]).abs()

    guesses = [(0, 0), (0, 1), (1, 0), (1, 1)]
    return Problem(prior, lambda bits, name: bits[name], ["X", "W"], decisions=guesses, loss=loss, repeat=False)
