"""Random models with no closed form, and their myopic VOC, EVPI and EVPPI by quadrature in NumPy.

Each has two latent numbers, so that a fine grid gives the truth. The link, prior, outcome, stakes and amount
of data all vary with the seed.
"""

from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import special, stats

import bayesmeta as bm

# Each prior as Pyro writes it, and as SciPy does.
PRIORS = [
    (lambda: dist.Normal(0.0, 1.0), stats.norm()),
    (lambda: dist.Laplace(0.0, 0.6), stats.laplace(0, 0.6)),
    (lambda: dist.Gamma(3.0, 2.0), stats.gamma(3, scale=0.5)),
    (lambda: dist.Uniform(-2.0, 2.0), stats.uniform(-2, 4)),
    (lambda: dist.Beta(2.0, 3.0), stats.beta(2, 3)),
]
LINE = np.linspace(-12, 12, 481)
# Each outcome's law given a score in Pyro and in SciPy, and the points to sum over with their spacing.
OUTCOMES = [
    (
        lambda s: dist.Bernoulli(logits=2 * s),
        lambda s: stats.bernoulli(special.expit(2 * s)),
        np.arange(2),
        1,
    ),
    (lambda s: dist.Binomial(12, logits=s), lambda s: stats.binom(12, special.expit(s)), np.arange(13), 1),
    (
        lambda s: dist.Poisson(8 * s.sigmoid()),
        lambda s: stats.poisson(8 * special.expit(s)),
        np.arange(40),
        1,
    ),
    (lambda s: dist.Normal(3 * s.tanh(), 1.5), lambda s: stats.norm(3 * np.tanh(s), 1.5), LINE, 0.05),
    (lambda s: dist.Logistic(2 * s.tanh(), 0.7), lambda s: stats.logistic(2 * np.tanh(s), 0.7), LINE, 0.05),
]
GRID = 260


@dataclass(frozen=True)
class Case:
    problem: bm.Problem
    history: list
    truths: dict  # "evpi", each computation's myopic VOC, and the EVPPI of each of `targets`
    targets: dict

    def estimates(self, seed):
        belief = bm.infer(self.problem, self.history, seed=seed)
        partial = {name: bm.evppi(belief, target, seed=seed) for name, target in self.targets.items()}
        return {"evpi": bm.evpi(belief, seed=seed), **partial, **bm.myopic_voc(belief, seed=seed)}


def _nodes(law):
    """Gauss-Legendre nodes and weights on each side of the median, where a Laplace has its kink."""
    unit, weights = np.polynomial.legendre.leggauss(GRID // 2)
    ends = law.ppf([1e-9, 0.5, 1 - 1e-9])
    points = np.concatenate([a + (b - a) * (unit + 1) / 2 for a, b in zip(ends, ends[1:], strict=False)])
    return points, np.concatenate([width * weights for width in np.diff(ends)]) * law.pdf(points)


def make_case(seed):
    rng = np.random.default_rng(seed)
    (first, first_law), (second, second_law) = (PRIORS[k] for k in rng.integers(len(PRIORS), size=2))
    outcome, outcome_law, points, spacing = OUTCOMES[rng.integers(len(OUTCOMES))]
    count, choices = rng.integers(2, 6), rng.integers(2, 6)
    designs, slopes = rng.normal(size=(count, 2)), rng.normal(size=(choices, 2))
    centre = np.array([first_law.mean(), second_law.mean()])
    spread = np.array([first_law.std(), second_law.std()])
    scale, level = 10 ** rng.uniform(-2, 5), rng.choice([0.0, 1e7])

    truth = (np.array([first_law.rvs(random_state=rng), second_law.rvs(random_state=rng)]) - centre) / spread
    ran = rng.integers(count, size=rng.choice([0, 1, 3, 10, 30]))
    history = [(int(c), float(outcome_law(designs[c] @ truth).rvs(random_state=rng))) for c in ran]

    (xs, x_weights), (ys, y_weights) = _nodes(first_law), _nodes(second_law)
    grid = (np.stack(np.meshgrid(xs, ys, indexing="ij"), -1).reshape(-1, 2) - centre) / spread
    logs = np.log(np.outer(x_weights, y_weights).ravel())
    density = lambda law: law.logpmf if spacing == 1 else law.logpdf
    for c, y in history:
        logs += density(outcome_law(grid @ designs[c]))(y)
    weights = special.softmax(logs)
    # The decisions are close enough for the data to matter, and in a third of the cases exactly tied.
    means = weights @ np.tanh(grid @ slopes.T)
    deviation = np.sqrt(weights @ (np.tanh(grid @ slopes.T) - means) ** 2).mean()
    offsets = -means + deviation * rng.choice([0.0, 0.2, 0.6]) * rng.normal(size=choices)
    table = scale * (np.tanh(grid @ slopes.T) + offsets)
    now, voc = (weights @ table).max(), []
    for design in designs:
        # The likelihood depends on one score, so it is interpolated between 2,001 values of that.
        scores, knots = grid @ design, np.linspace((grid @ design).min(), (grid @ design).max(), 2001)
        place = np.clip((scores - knots[0]) / (knots[1] - knots[0]), 0, 1999.999999)
        mass = np.zeros((len(knots), choices))
        np.add.at(mass, place.astype(int), (weights * (1 - place % 1))[:, None] * table)
        np.add.at(mass, place.astype(int) + 1, (weights * (place % 1))[:, None] * table)
        likelihoods = spacing * np.exp(density(outcome_law(knots))(points[:, None]))
        voc.append(max(0.0, (likelihoods @ mass).max(1).sum() - now))

    shift, stretch, rows, leans, lifts = map(torch.tensor, (centre, spread, designs, slopes, offsets))

    def prior():
        return (torch.stack([pyro.sample("first", first()), pyro.sample("second", second())]) - shift) / stretch

    problem = bm.Problem(
        prior,
        lambda theta, c: pyro.sample("y", outcome(rows[c] @ theta)),
        range(count),
        decisions=range(choices),
        utilities=lambda theta: level + scale * ((leans @ theta).tanh() + lifts),
    )
    first_known = (weights[:, None] * table).reshape(GRID, GRID, -1).sum(1).max(1).sum() - now
    truths = {"evpi": weights @ table.max(1) - now, "first": first_known, **dict(enumerate(voc))}
    return Case(problem, history, truths, {"first": lambda theta: theta[0]})
