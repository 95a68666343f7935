"""Random models with heavy tails, rare losses or rough utilities, and their values by quadrature in NumPy.

In each, going ahead pays a function of one *score* plus Normal noise. The score combines up to 20 latent numbers
and has a known law, and every outcome depends on it alone, so a fine grid of scores gives the truth.
"""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import special, stats

import bayesmeta as bm
from benchmarks.inference_cases import Case

KINDS = ("heavy-tailed", "rare-event", "non-smooth")
LEVELS = np.linspace(-13, 13, 52_001)  # the grid, as Normal scores
FINE_LEVELS = np.linspace(-5.5, 5.5, 1_100_001)  # for utilities with steps anywhere


def _heavy_score(rng):
    """Pyro's law of the latents, the score as a function of them, and SciPy's law of the score."""
    index, sigma = rng.uniform(1.3, 2.5), rng.uniform(1.5, 3)
    return [
        (dist.Pareto(1.0, index), lambda x: x, stats.pareto(index)),
        (dist.LogNormal(0.0, sigma), lambda x: x, stats.lognorm(sigma)),
        (dist.StudentT(index), lambda x: x, stats.t(index)),
        (dist.InverseGamma(index, 1.0), lambda x: x, stats.invgamma(index)),
        (dist.Normal(torch.zeros(6), sigma / 6**0.5).to_event(1), lambda x: x.sum().exp(), stats.lognorm(sigma)),
    ][rng.integers(5)]


def _light_score(rng):
    size = int(rng.choice([2, 5, 20]))
    ones, slopes = torch.ones(size), torch.tensor(rng.normal(size=size))
    return [
        (dist.Normal(0.0, 1.0), lambda x: x, stats.norm()),
        (dist.Gamma(3.0, 1.0), lambda x: x, stats.gamma(3)),
        (dist.Laplace(0.0, 1.0), lambda x: x, stats.laplace()),
        (dist.Normal(0 * ones, 1.0).to_event(1), lambda x: x @ slopes, stats.norm(0, float(slopes.norm()))),
        (dist.Exponential(ones).to_event(1), lambda x: x.sum(), stats.gamma(size)),
        (dist.Normal(0 * ones, 1.0).to_event(1), lambda x: (x - 0.5).square().sum(), stats.ncx2(size, size / 4)),
        (dist.Beta(ones, 1.0).to_event(1), lambda x: -x.log().sum(), stats.gamma(size)),
    ][rng.integers(7)]


def _gain(kind, rng, law):
    """What going ahead pays, as a function of a tensor of scores."""
    centre, spread = law.median(), law.ppf(0.84) - law.median()
    if kind == "heavy-tailed":
        bar, side = law.mean() + spread * rng.uniform(-0.5, 3), rng.choice([-1, 1])
        return lambda s: side * (s - bar) / spread
    if kind == "rare-event":
        level = round(stats.norm.isf(10 ** rng.uniform(-6, -3)), 2) + 0.00025  # midway between two of the grid
        chance, slope, side = stats.norm.sf(level), rng.choice([0.0, 0.3]), rng.choice([-1, 1])
        edge, loss = law.isf(chance) if side > 0 else law.ppf(chance), rng.choice([0.3, 0.6, 2, 10]) / chance
        return lambda s: 1 + slope * ((s - centre) / spread).tanh() - loss * (side * s > side * edge)
    pace, place, width = rng.uniform(5, 60), rng.normal() / 2, 10 ** rng.uniform(-2, -1)
    rough = [
        lambda z: torch.sin(pace * z),
        lambda z: ((z - place).abs() < width) / width - 0.5,
        lambda z: (pace / 4 * z).floor() % 2 - 0.6,
        lambda z: z.tanh() + 2 * torch.sin(pace * z).sign(),
    ][rng.integers(4)]
    return lambda s: rough((s - centre) / spread)


def make_case(kind, seed):
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    latents, score, law = (_heavy_score if kind == "heavy-tailed" else _light_score)(rng)
    gain, noise = _gain(kind, rng, law), rng.choice([0.1, 0.5, 2.0])
    centre, spread, blur = law.median(), law.ppf(0.84) - law.median(), rng.choice([0.3, 1.0])
    signal = lambda s: ((s - centre) / spread).asinh()

    def prior():
        return {"score": score(pyro.sample("x", latents)), "noise": pyro.sample("noise", dist.Normal(0.0, 1.0))}

    def observe(t, computation):
        if computation == "measure":
            return pyro.sample("y", dist.Normal(signal(t["score"]), blur))
        if computation == "measure twice":
            return pyro.sample("y", dist.Normal(signal(t["score"]).expand(2), blur * 2**0.5).to_event(1))
        return t["score"] if computation == "reveal" else pyro.sample("y", dist.Binomial(5, poll(t["score"])))

    poll = lambda s: 0.1 + 0.8 * signal(s).sigmoid()
    history = [("poll", int(k)) for k in rng.integers(6, size=rng.choice([0, 0, 2]))]
    scores = np.where(LEVELS < 0, law.ppf(special.ndtr(LEVELS)), law.isf(special.ndtr(-LEVELS)))
    levels = FINE_LEVELS if kind == "non-smooth" else LEVELS
    scores = torch.tensor(np.interp(levels, LEVELS, scores))
    polls = dist.Binomial(5, poll(scores)).log_prob(torch.arange(6.0)[:, None]).exp().numpy()
    weights = stats.norm.pdf(levels) * polls[[k for _, k in history]].prod(0)
    weights, gains = weights / weights.sum(), gain(scores).double().numpy()
    mean = weights @ gains
    side = -1 if mean > 0 else 1  # the sign of the gain where the present decision is wrong
    blurred = lambda m: noise * stats.norm.pdf(m / noise) + side * m * special.ndtr(side * m / noise)
    signals = signal(scores).numpy()
    binned = np.histogram(signals, np.arange(signals.min(), signals.max() + 0.01, 0.005), weights=weights * gains)[0]
    measured = np.convolve(binned, 0.005 * stats.norm.pdf(np.arange(-8 * blur, 8 * blur, 0.005), 0, blur))
    truths = {"evpi": weights @ blurred(gains), "score": weights @ (side * gains).clip(0), "noise": blurred(mean)}
    truths |= dict.fromkeys(["measure", "measure twice"], (side * measured).clip(0).sum())
    truths |= {"poll": (side * polls @ (weights * gains)).clip(0).sum(), "reveal": truths["score"]}
    problem = bm.Problem(
        prior,
        observe,
        ["measure", "measure twice", "poll", "reveal"],
        decisions=[0, 1],
        utility=lambda t, go: go * (gain(t["score"]) + noise * t["noise"]),
    )
    return Case(problem, history, truths, {"score": lambda t: t["score"], "noise": lambda t: t["noise"]})
