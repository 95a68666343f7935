"""Accuracy and speed of sampled values, beside Pyro's own tools.

python -m benchmarks.inference [eight] [twenty] [memory] [coverage]
"""

import argparse
import copy
import time

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.contrib.oed import eig
from pyro.infer import MCMC, NUTS
from scipy import special, stats
from tqdm import trange

import bayesmeta as bm
from bayesmeta.inference import sampling
from benchmarks import hard_cases
from benchmarks.inference_cases import make_case
from models import eight_models, suppliers, working_memory

# From a long run of an independent sampler, good to 0.015.
EIGHT_MODELS_VOC = {6: 4.49, 4: 2.48, 14: 1.61, 0: 1.01, 12: 0.72}
REFERENCE_DRAWS, REFERENCE_BATCHES = 500_000, 16


def timed(work):
    start = time.process_time()
    return work(), time.process_time() - start


def fresh(problem):
    """A copy on which nothing has been analysed."""
    return copy.copy(problem)


def rmse(errors):
    return float(np.sqrt(np.mean(np.square(errors))))


def nuts_then_reweighting(seed):
    tests, correct = torch.tensor(eight_models.history).unbind(1)

    def model():
        theta = eight_models.prior()
        logits = pyro.deterministic("logits", torch.cat([theta["logit"], theta["proxy_logit"]]))
        pyro.sample("correct", dist.Binomial(20, logits=logits[tests]).to_event(1), obs=correct.float())

    pyro.set_rng_seed(seed)
    run = MCMC(NUTS(model), num_samples=1000, warmup_steps=300, disable_progbar=True)
    run.run()
    logits = pyro.infer.Predictive(model, run.get_samples())()["logits"].reshape(1000, 16).double()
    utilities = eight_models.STAKE * logits[:, :8].sigmoid()
    likelihoods = dist.Binomial(20, logits=logits.T[:, None]).log_prob(torch.arange(21.0)[:, None]).exp()
    return ((likelihoods @ utilities).amax(2).sum(1) / 1000 - utilities.mean(0).max()).tolist()


def eight(options):
    def ours(seed):
        belief = bm.infer(fresh(eight_models.problem), eight_models.history, seed=seed)
        return [estimate.value for estimate in bm.myopic_voc(belief, seed=seed).values()]

    print("Eight models, from history to myopic VOC")
    for name, solve, runs in (
        ("bayesmeta", ours, options.seeds),
        ("Pyro NUTS", nuts_then_reweighting, options.nuts),
    ):
        found = [timed(lambda solve=solve, seed=seed: solve(seed)) for seed in range(runs)]
        errors = np.array([[values[c] - truth for c, truth in EIGHT_MODELS_VOC.items()] for values, _ in found])
        if found:
            seconds = np.median([taken for _, taken in found])
            print(
                f"  {name:10} {seconds:6.2f} s  RMSE {rmse(errors):.3f}, "
                f"of the best {rmse(errors[:, 0]):.3f}  ({runs} runs)"
            )


def eight_models_draws(rng, n):
    """Utilities, and what each computation and target would show, written in NumPy."""
    half_normal = lambda sd: np.abs(rng.normal(0, sd, (n, 1)))
    families = half_normal(0.5) * rng.normal(size=(n, 3))[:, eight_models.FAMILY]
    logits = rng.normal(0.8, 0.5, (n, 1)) + families + half_normal(0.4) * rng.normal(size=(n, 8))
    proxies = logits + rng.normal(0, 0.5, (n, 1)) + rng.normal(0, 0.3, (n, 8))
    shown = dict(enumerate(rng.binomial(20, special.expit(np.hstack([logits, proxies]))).T))
    utilities = 2000 * special.expit(logits)
    return utilities, shown | {"one logit": logits[:, 0], "one gap": logits[:, 0] - logits[:, 7]}, {}


def suppliers_draws(rng, n):
    """The same, and the expected utilities given targets of many numbers, which are known here."""
    defects = np.exp(rng.normal(1, 0.4, (n, 1)) + rng.beta(4, 4, (n, 1)) * rng.normal(size=(n, 6)))
    delay, kept = rng.lognormal(1.5, 0.5, (n, 6)), 1 - rng.beta(4, 4, (n, 6))
    utility = lambda kept, delay: -suppliers.UNITS * (suppliers.PRICES.numpy() + 3 * defects * kept + delay)
    shown = {("audit", k): column for k, column in enumerate(rng.poisson(3 * defects).T)}
    shown |= {("order", k): column for k, column in enumerate(rng.gamma(5, delay / 5).T)}
    given = {
        "6 defect rates": utility(0.5, np.exp(1.625)),
        "12 defect parameters": utility(kept, np.exp(1.625)),
    }
    return utility(kept, delay), shown | {"one delay": delay[:, 3]}, given


TWENTY = {
    "Eight models (23 parameters)": (
        eight_models.problem,
        eight_models_draws,
        {"one logit": lambda t: t["logit"][0], "one gap": lambda t: t["logit"][0] - t["logit"][7]},
    ),
    "Suppliers (20 parameters)": (
        suppliers.problem,
        suppliers_draws,
        {
            "one delay": lambda t: t["delay"][3],
            "6 defect rates": lambda t: t["defects"],
            "12 defect parameters": lambda t: (t["defects"], t["recovered"]),
        },
    ),
}


def reference(draws):
    """Values from eight million simulated worlds, grouped by what they show."""
    rng, sums, edges, perfect, mean = np.random.default_rng(0), {}, {}, {}, 0.0
    for _ in range(REFERENCE_BATCHES):
        utilities, shown, given = draws(rng, REFERENCE_DRAWS)
        centre = utilities.mean(1, keepdims=True)
        utilities = np.asfortranarray(utilities - centre)
        mean += utilities.mean(0)
        perfect["EVPI"] = perfect.get("EVPI", 0) + utilities.max(1).mean()
        for name, table in given.items():
            perfect[name] = perfect.get(name, 0) + (table - table.mean(1, keepdims=True)).max(1).mean()
        for name, values in shown.items():
            if values.dtype.kind == "f":
                if name not in edges:
                    edges[name] = np.quantile(values, special.ndtr(np.linspace(-3.5, 3.5, 150)))
                values = np.searchsorted(edges[name], values)
            cells = np.minimum(values, 199)
            sums[name] = sums.get(name, 0) + np.stack([np.bincount(cells, u, 200) for u in utilities.T])
    values = {name: table.max(0).sum() / REFERENCE_DRAWS for name, table in sums.items()} | perfect
    return {name: (value - mean.max()) / REFERENCE_BATCHES for name, value in values.items()}


def twenty(options):
    for title, (problem, draws, targets) in TWENTY.items():
        truth, rows = reference(draws), {}
        top = max(truth[c] for c in problem.computations)
        leading = [c for c in problem.computations if truth[c] > top / 2]
        for seed in range(options.seeds // 3):
            belief = bm.infer(fresh(problem), seed=seed)
            values, seconds = timed(lambda b=belief, s=seed: bm.myopic_voc(b, seed=s))
            rows.setdefault("myopic VOC", []).append(
                (max(abs(values[c].value / truth[c] - 1) for c in leading), seconds)
            )
            for name, target in {"EVPI": None, **targets}.items():
                call = bm.evpi if target is None else lambda b, seed, t=target: bm.evppi(b, t, seed=seed)
                found, seconds = timed(lambda call=call, b=belief, s=seed: call(b, seed=s))
                rows.setdefault(name, []).append((abs(found.value / truth[name] - 1), seconds))
        print(f"{title}, from the prior; {len(leading)} computations are worth over half the best")
        for name, found in rows.items():
            errors, seconds = np.transpose(found)
            print(f"  {name:22} worst error {errors.max():.2%}  {np.median(seconds):5.2f} s")


def memory(options):
    lengths = torch.arange(1.0, 15.0)[:, None]
    grid = np.linspace(-9, 23, 4001)
    chances, weights = special.expit(grid - lengths.numpy()), special.softmax(-((grid - 7) ** 2) / 8)
    truth = stats.bernoulli.entropy(chances @ weights) - stats.bernoulli.entropy(chances) @ weights

    def model(design):
        with pyro.plate_stack("designs", design.shape[:-1]):
            capacity = pyro.sample("capacity", dist.Normal(7.0, 2.0))
            return pyro.sample("recalled", dist.Bernoulli(logits=capacity[..., None] - design).to_event(1))

    def marginal_guide(design, observed, targets):
        pyro.sample("recalled", dist.Bernoulli(logits=pyro.param("logit", torch.zeros(14, 1))).to_event(1))

    def posterior_guide(outcomes, design, observed, targets):
        mean, log_sd = pyro.param("moments", torch.tensor([7.0, 0.5])[:, None, None].repeat(1, 2, 14))
        pick = lambda both: torch.where(outcomes["recalled"][..., 0] > 0, both[1], both[0])
        pyro.sample("capacity", dist.Normal(pick(mean), pick(log_sd).exp()))

    def trained(estimator, guide):
        rates = {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.1}, "gamma": 0.01 ** (1 / 1000)}
        optimiser = pyro.optim.ExponentialLR(rates)
        return estimator(model, lengths, "recalled", "capacity", 100, 1000, guide, optimiser, final_num_samples=10_000)

    def ours(seed):
        gains = bm.information_gain(bm.infer(fresh(working_memory.problem), seed=seed), seed=seed)
        return torch.tensor([gain.value for gain in gains.values()])

    estimators = {
        "bayesmeta": ours,
        "marginal_eig": lambda seed: trained(eig.marginal_eig, marginal_guide),
        "posterior_eig": lambda seed: trained(eig.posterior_eig, posterior_guide),
        "nmc_eig": lambda seed: eig.nmc_eig(model, lengths, "recalled", "capacity", N=10_000, M=100),
    }
    print("Working memory, information gain of 14 designs")
    for name, estimator in estimators.items():
        errors, times = [], []
        for seed in range(options.seeds if name == "bayesmeta" else 3):
            pyro.clear_param_store()
            pyro.set_rng_seed(seed)
            gains, seconds = timed(lambda estimator=estimator, seed=seed: estimator(seed))
            errors.append(gains.detach().numpy() - truth)
            times.append(seconds)
        print(f"  {name:14} {1000 * np.median(times):7.1f} ms  RMSE {rmse(errors):.5f}")


def coverage(options):
    """A third of the models are hard ones, equally many of each kind."""
    rows = []
    for seed in trange(options.first, options.first + options.cases, leave=False, mininterval=10):
        kind = "ordinary" if seed % 3 else hard_cases.KINDS[seed // 3 % 3]
        case = make_case(seed) if seed % 3 else hard_cases.make_case(kind, seed)
        for name, found in case.estimates(seed).items():
            truth = case.truths[name]
            rows.append(
                (
                    kind,
                    (found.value - truth) / found.stderr,
                    found.stderr / max(truth, 1e-300),
                    truth / case.truths["evpi"],
                )
            )
    print(f"Truth within two stated errors, over {options.cases} random models")
    for kind in ("ordinary", *hard_cases.KINDS):
        scores, errors, shares = np.array([row[1:] for row in rows if row[0] == kind]).T
        covered, sizeable = np.abs(scores) <= 2, shares > 0.02
        print(
            f"  {kind:13} {covered.mean():.1%} of {len(covered)}; of those worth over 2% of the EVPI, "
            f"{covered[sizeable].mean():.1%} of {sizeable.sum()}; median error {np.median(errors[sizeable]):.1%}"
        )


def main():
    parts = {part.__name__: part for part in (eight, twenty, memory, coverage)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--nuts", type=int, default=2, help="runs of Pyro's NUTS")
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--first", type=int, default=1000, help="the seed of the first case")
    parser.add_argument("--worlds", type=int, default=sampling.MAX_WORLDS, help="cap on each value's sample")
    options = parser.parse_args()
    sampling.MAX_WORLDS = options.worlds
    torch.set_num_threads(1)
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
