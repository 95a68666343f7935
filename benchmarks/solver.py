"""`solve` on every problem with a known optimum, and beside a memoised recursion."""

from functools import cache

import numpy as np
import torch

import bayesmeta as bm
from bayesmeta import problems

from .timing import measured, timed

PRICES = np.logspace(-4, -1, 7)
ARMS = {
    2: (0.653357, 0.650125, 0.641490, 0.622782, 0.591457, 0.551711, 0.5),
    3: (0.727206, 0.723271, 0.712354, 0.686714, 0.642023, 0.577566, 0.5),
    4: (0.769926, 0.765695, 0.753678, 0.724724, 0.671341, 0.590493, 0.5),
    5: (0.797293, 0.792912, 0.780264, 0.749039, 0.689455, 0.597305, 0.5),
}
GROWING = [(-4, -2, 2, 4), (-8, -4, 4, 8), (-48, -24, 24, 48)]


def families():
    """Each family's cases: a problem, an objective, and the optimal gain over stopping at once."""
    for arms, returns in ARMS.items():
        pairs = zip(PRICES, returns, strict=True)
        yield f"{arms} arms", [(problems.bernoulli_arms(arms), bm.Price(p, 25), r - 0.5) for p, r in pairs]
    stopping = {0.001: 0.470308, 0.01: 0.404947, 0.1: 0.233333}
    yield "stopping", [(problems.stopping(), bm.Price(p, 30), r) for p, r in stopping.items()]
    yield (
        "Bernoulli trees",
        [(problems.bernoulli_tree(h), bm.Price(1 / 8), r) for h, r in ((2, 0.828125), (3, 1.319763))],
    )
    mouselab = ((GROWING, 39.965302), (GROWING[::-1], 30.139557), ([(-10, -5, 5, 10)] * 3, 8.879118))
    yield "Mouselab 3-1-2", [(problems.mouselab(rewards=rewards), bm.Price(1), r) for rewards, r in mouselab]


def memoised(arms, price, budget):
    """The usual solver: a cached recursion over sorted counts, which tries like arms only once."""

    @cache
    def value(state, left):
        best = max(a / (a + b) for a, b in state)
        for arm, (a, b) in enumerate(state if left else ()):
            if not arm or state[arm - 1] != (a, b):
                rest = state[:arm] + state[arm + 1 :]
                won, lost = (value(tuple(sorted((*rest, after))), left - 1) for after in ((a + 1, b), (a, b + 1)))
                best = max(best, (a * won + b * lost) / (a + b) - price)
        return best

    return value(((1, 1),) * arms, budget)


def main():
    torch.set_num_threads(1)
    for name, cases in families():
        runs = [measured(lambda case=case: abs(bm.solve(*case[:2]).gain - case[2])) for case in cases]
        error, seconds, peak = np.max(runs, 0)
        print(f"{name}: largest error {error:.1e}, time {seconds:.2f} s, peak memory {peak:.2f} GB", flush=True)
    for price in (1e-4, 1e-3, 1e-2):
        ours = timed(lambda price=price: bm.solve(problems.bernoulli_arms(4), bm.Price(price, 25)), 3)[1]
        peer = timed(lambda price=price: memoised(4, price, 25))[1]
        print(
            f"4 arms, price {price}: recursion {peer:.2f} s, solve {ours:.2f} s ({peer / ours:.1f}x)",
            flush=True,
        )


if __name__ == "__main__":
    main()
