"""A kernel that reads the history is taken for an earlier one only if it is the same in every world."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import coins

import bayesmeta as bm
from bayesmeta.program.fingerprints import Fingerprints

HISTORIES = [[(0, 1)], [(1, 1)], [(0, 0)], [(0, 1), (0, 1)]]


def draw(probs):
    return pyro.sample("y", dist.Bernoulli(probs))


def groups(kernel):
    """For each history, the first one that has the same key; None where there is no key."""
    problem = coins(observe=lambda rates, c, history: kernel(rates, history))
    fingerprints = Fingerprints(bm.infer(problem, seed=0).program)
    keys = [fingerprints.of([0], bm.History(history))[0] for history in HISTORIES]
    return [key and keys.index(key) for key in keys], fingerprints.runs


@pytest.mark.parametrize(
    ("kernel", "expected", "runs"),
    [
        (lambda p, h: draw(p[0]), [0, 0, 0, 0], 1),
        (lambda p, h: draw(p[0] * 0.9 ** len(h)), [0, 0, 0, 3], 2),
        (lambda p, h: draw(p[h[-1][0] if h else 0]), [0, 1, 0, 0], 4),
        (lambda p, h: draw(p[0] / (1 + sum(h.outcomes(1)))), [0, 1, 0, 0], 2),
        (lambda p, h: draw(p[0] * torch.tensor(0.5) ** sum(y for _, y in h)), [0, 0, 2, 3], 4),
        (lambda p, h: draw(p[0].clamp(max=1 - 1e-9 * len(list(h)))), [0, 0, 0, 3], 4),
        (lambda p, h: draw(p[0]) * 0 if h == [(0, 0)] else draw(p[0]), [0, 0, 2, 0], 4),
        (lambda p, h: draw(p[0] / (1 + len(h)) if p[0] > 0.999 else p[0]), [None] * 4, 4),
        (lambda p, h: draw(torch.full((9,), 0.1)[: (p[0] > 0.999) * len(h) + 1].sum()), [None] * 4, 4),
        (lambda p, h: pyro.sample("y", dist.Geometric(0.9 ** (1 + len(h)))), [0, 0, 0, 3], 2),
    ],
)
def test_keys(kernel, expected, runs):
    assert groups(kernel) == (expected, runs)
