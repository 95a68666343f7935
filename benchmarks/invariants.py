"""What `dynamic_voc` must satisfy on any model, checked on generated ones.

A model is a few independent arms and a safe option. Arms 0 and 1 are exchangeable. The floors are the values of
fixed plans, simulated in NumPy with each arm's posterior on a grid, so they owe nothing to the planner.
"""

import argparse
import math
from dataclasses import dataclass
from functools import cached_property
from unittest import mock

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import special, stats

import bayesmeta as bm
from bayesmeta.planning.contest import Contest
from bayesmeta.planning.rollout_batch import NO_STEP

from .invariant_cases import WRITTEN
from .invariant_utilities import UTILITIES
from .sequential_optima import nodes
from .timing import timed

NAMED = WRITTEN | UTILITIES
KINDS = ("vector", "count", "dict", "reveal", "heavy", "history", "late")
# Each is added to an arm's offset. The Pyro distribution comes first, and then the same in SciPy.
PRIORS = {
    "normal": (lambda: dist.Normal(0.0, 1.0), stats.norm()),
    "laplace": (lambda: dist.Laplace(0.0, 0.8), stats.laplace(0, 0.8)),
    "student": (lambda: dist.StudentT(4.0, 0.0, 0.8), stats.t(4, 0, 0.8)),
    "lognormal": (lambda: dist.LogNormal(0.0, 0.7), stats.lognorm(0.7)),
}
WORLDS, NODES, TRIALS = 16_000, 81, 4
ERRORS = 4  # how many standard errors a breach must pass, as a model has dozens of comparisons


@dataclass
class Model:
    kind: str
    prior: str
    offsets: np.ndarray
    safe: float
    noise: float
    budget: int
    dearness: float  # the price, as a share of what the best short plan gains for each step
    seed: int
    alike = (0, 1)

    @property
    def repeat(self):
        return self.kind != "reveal"

    @property
    def costs(self):
        """A panel reads every arm at once."""
        return dict.fromkeys(range(len(self.offsets)), 1) | ({"panel": 2} if self.kind == "vector" else {})

    def kin(self, computation):
        """Equal for computations that a symmetry exchanges."""
        return computation if computation == "panel" else self.offsets[computation]

    def noise_after(self, runs):
        return self.noise * (0.5 + 0.6**runs) if self.kind == "history" else self.noise

    def read(self, x, runs=0):
        if self.kind == "reveal":
            return x
        if self.kind == "heavy":
            return pyro.sample("y", dist.StudentT(2.0, x, self.noise))
        outcome = {}
        if self.kind in ("count", "dict"):
            outcome["hits"] = pyro.sample("hits", dist.Binomial(TRIALS, logits=x / self.noise))
        if self.kind != "count":
            outcome["y"] = pyro.sample("y", dist.Normal(x, self.noise_after(runs)).to_event(x.dim()))
        return outcome if self.kind == "dict" else outcome.popitem()[1]

    def log_likelihood(self, x, grid, runs, rng):
        """Draws what `read` would in the worlds `x [N, 1]`, and weighs each point of `grid` by it."""
        if self.kind == "heavy":
            return -1.5 * np.log1p(((x - grid) / self.noise + rng.standard_t(2, x.shape)) ** 2 / 2)
        logs = 0
        if self.kind in ("count", "dict"):
            hits = rng.binomial(TRIALS, special.expit(x / self.noise))
            logs += hits * grid / self.noise - TRIALS * np.logaddexp(0, grid / self.noise)
        if self.kind != "count":
            logs -= ((x - grid) / self.noise_after(runs) + rng.normal(size=x.shape)) ** 2 / 2
        return logs

    @cached_property
    def problem(self):
        def now(x, arm):
            return self.read(x if arm == "panel" else x[arm])

        def with_practice(x, arm, history):
            return self.read(x[arm], history.computations.count(arm))

        def a_step_late(x, arm, history):
            return self.read(x[history[-1][0]]) if history else None

        arms, offsets = len(self.offsets), torch.tensor(self.offsets)
        return bm.Problem(
            lambda: pyro.sample("x", PRIORS[self.prior][0]().expand([arms]).to_event(1)),
            {"history": with_practice, "late": a_step_late}.get(self.kind, now),
            list(self.costs),
            decisions=[*range(arms), "safe"],
            utility=lambda x, arm: self.safe if arm == "safe" else x[arm] + offsets[arm],
            cost=self.costs,
            repeat=self.repeat,
        )

    @cached_property
    def means(self):
        """`[arms, budget + 2, WORLDS]`: an arm's expected utility after so many readings, and last its true one."""
        rng, law = np.random.default_rng(self.seed), PRIORS[self.prior][1]
        grid, weights = nodes(law, NODES)
        x = law.ppf((np.arange(WORLDS)[:, None] + rng.random((WORLDS, 1))) / WORLDS)
        means, logs = [np.full(WORLDS, law.mean())], np.log(weights)
        for runs in range(self.budget if self.kind != "reveal" else 0):
            logs = logs + self.log_likelihood(x, grid, runs, rng)
            means.append(special.softmax(logs, 1) @ grid)
        means = np.array(means + [x[:, 0]] * (self.budget + 2 - len(means)))
        return np.array([offset + means[:, rng.permutation(WORLDS)] for offset in self.offsets])

    def gains(self, readings):
        """`[WORLDS]`, the gain over deciding now, given so many readings of each arm."""
        now, later = (
            np.vstack([self.means[range(len(self.offsets)), counts], np.full(WORLDS, self.safe)])
            for counts in (0, readings)
        )
        return later.max(0) - later[now[:, 0].argmax()]

    def returns(self, plan, price):
        shown = plan[:-1] if self.kind == "late" else plan
        readings = [shown.count(arm) + shown.count("panel") for arm in range(len(self.offsets))]
        return self.gains(readings) - price * sum(map(self.costs.get, plan))

    @property
    def perfect(self):
        return self.gains(-1)

    def objective(self, budget):
        price = self.dearness * best_fixed(self, 2, 0).value / 2
        return bm.Price(price, budget) if price else bm.Budget(budget)


def generate(seed):
    """Seeds go through the kinds of outcome in turn, and 28 in a row pair each with every prior."""
    rng, prior = np.random.default_rng(seed), list(PRIORS)[seed % len(PRIORS)]
    offsets = np.append([0.0, 0.0], rng.normal(-0.2, 0.4, rng.integers(1, 4))).round(2)
    safe = round(float(PRIORS[prior][1].mean() + rng.choice([-1.0, 0.3, 1.0])), 2)
    noise, budget, dearness = float(rng.choice([0.5, 1.0, 2.0])), int(rng.integers(3, 9)), rng.choice([0, 0.15, 0.85])
    return Model(KINDS[seed % len(KINDS)], prior, offsets, safe, noise, budget, float(dearness), seed)


def best_fixed(model, budget, price):
    """The best of repeats, round robin and greedy selection: picked in half the worlds, scored in the rest."""

    def playable(plan):
        return sum(map(model.costs.get, plan)) <= budget and (model.repeat or len(set(plan)) == len(plan))

    merit, greedy, late = lambda plan: model.returns(plan, price)[::2].mean(), [], getattr(model, "kind", "") == "late"
    while longer := [[*greedy, c] for c in model.costs if playable([*greedy, c])]:
        greedy = max(longer, key=lambda plan: merit(plan + plan[-1:] * late))
    series = [[c] * budget for c in model.costs] + [list(model.costs) * budget, greedy]
    plans = [plan[:length] for plan in series for length in range(1, budget + 1)]
    return mean(model.returns(max(filter(playable, plans), key=merit, default=[]), price)[1::2])


def mean(draws):
    return bm.Estimate(float(draws.mean()), float(draws.std() / len(draws) ** 0.5))


def exceeds(a, b):
    return a.value - b.value > ERRORS * math.hypot(a.stderr, b.stderr) + 1e-9


def tie_in_rollouts(level, belief, model, options):
    """Whether each had rollouts of its own that all scored the same, as when either first step leads to the other."""
    scores, score = {c: [] for c in level}, Contest._score

    def watched(contest, candidates, *rest):
        gains, complete = score(contest, candidates, *rest)
        found = {
            contest.state.mdp.labels[first]: own
            for (first, *later), own in zip(contest.macros[candidates].tolist(), gains, strict=True)
            if set(later) <= {NO_STEP}
        }
        for computation in level if level <= found.keys() else ():
            scores[computation].append(found[computation])
        return gains, complete

    with mock.patch.object(Contest, "_score", watched):
        bm.dynamic_voc(belief, model.objective(model.budget), seed=model.seed, **options)
    first, *others = scores.values()
    return bool(first) and all(torch.allclose(torch.cat(own), torch.cat(first), 1e-9, 0) for own in others)


def broken(model, **options):
    """Each invariant that `dynamic_voc(..., **options)` breaks on the model, with the numbers of one breach."""
    belief, objective, price = bm.infer(model.problem, seed=model.seed), model.objective, model.objective(1).price
    values, less = (bm.dynamic_voc(belief, objective(model.budget - n), seed=model.seed, **options) for n in (0, 1))
    highest, nothing = max(values.values(), key=float), bm.Estimate(0.0)
    floor, perfect = best_fixed(model, model.budget, price), mean(model.perfect)
    rest = {n: [nothing, best_fixed(model, model.budget - n, price)] for n in set(model.costs.values())}
    rest[1].append(max(less.values(), key=float))

    # Each is an invariant's name, what should be the higher, and what should be the lower.
    claims = [("fixed plans", highest, floor)]
    if alike := sorted(map(values.get, model.alike), key=float):
        claims.append(("exchangeable", alike[0], alike[-1]))
    claims += [("upper", bm.Estimate(max(estimate.upper for estimate in values.values())), floor)]
    for c, value in values.items():
        fee = price * model.costs[c]
        claims += [("myopic", value, mean(model.returns([c], price))), ("more budget", value, less[c])]
        claims += [("wasted step", value, later.shifted(-fee)) for later in rest[model.costs[c]]]
        claims += [("upper", bm.Estimate(value.upper), value), ("perfect information", perfect.shifted(-fee), value)]
    if values.best is bm.STOP:
        claims += [("false STOP", nothing, floor), ("false STOP", nothing, highest)]
    else:
        claims += [("choice", values[values.best], highest)]
    found = {name: f"{high.value:.4g} < {low.value:.4g}" for name, high, low in claims if exceeds(low, high)}

    # Sampled values of unlike computations coincide only at a floor that they share.
    chosen = values.get(values.best, nothing)
    if chosen.stderr and all(exceeds(chosen, later.shifted(-price)) for later in rest[1]):
        tied = [c for c, value in values.items() if value.value == chosen.value]
        level = set({model.kin(c): c for c in reversed(tied)}.values())  # like ones share the first's rollouts
        if len(level) > 1 and not tie_in_rollouts(level, belief, model, options):
            found["capped"] = f"{sorted(level, key=str)} are all {chosen.value:.4g}"
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*range(28), *NAMED], help=f"seeds, or of: {', '.join(NAMED)}")
    torch.set_num_threads(1)
    for name in parser.parse_args().models:
        model = NAMED[name]() if name in NAMED else generate(int(name))
        found, seconds = timed(lambda: broken(model))  # noqa: B023
        verdict = "; ".join(f"{invariant}: {numbers}" for invariant, numbers in found.items()) or "holds"
        title = name if name in NAMED else f"{name} {model.kind} {model.prior}"
        print(f"{title:22}{seconds:5.1f} s  {verdict}", flush=True)
