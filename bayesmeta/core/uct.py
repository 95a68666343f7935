"""UCT's score, shared by the policy and by tree search."""

import math

from .arguments import positive, real

DEFAULT_KAPPA = 1.0


def checked_kappa(kappa: object) -> float:
    """`kappa` as a finite float; 0 is greedy."""
    return 0.0 if real("kappa", kappa) == 0 else positive("kappa", kappa)


def uct_score(mean: float, count: float, total: float, kappa: float) -> float:
    """Hoeffding's upper bound on a mean in [0, 1], which fails with probability at most `total ** -kappa`.

    `mean` averages `count` returns, out of the `total` that passed through the parent. An untried move scores
    infinity.
    """
    return mean + math.sqrt(kappa * math.log(total) / (2 * count)) if count else math.inf
