"""Choose among training configurations, spending runs where they can change the choice.

    python -m tutorials.choose_training_config [STUDY_FILE]

Each computation really trains a small network on two generated spirals. The study is compared with the usual
practice of training every configuration equally often. With a file, an interrupted study can go on.
"""

import itertools
import math
import statistics
import sys

import pyro
import pyro.distributions as dist
import torch

import bayesmeta as bm

CONFIGS = list(itertools.product(["0.003", "0.01", "0.03", "0.1", "0.3"], [8, 24, 72]))  # learning rate, width
BUDGET = 15  # training runs: one for each configuration, if they were shared equally
PRICE = 0.0005  # a run is worth doing if it adds this much expected accuracy


def spirals(count, stream):
    side = torch.arange(count) % 2
    angle = 3 * math.pi * torch.rand(count, generator=stream).sqrt()
    points = (angle * (2 * side - 1) / 5)[:, None] * torch.stack([angle.cos(), angle.sin()], 1)
    return points + 0.1 * torch.randn(count, 2, generator=stream), side


def train(config, seed):
    """The costly, noisy computation: validation accuracy after 80 steps of Adam, on fresh data."""
    rate, width = float(config[0]), config[1]
    stream = torch.manual_seed(seed)
    layers = [torch.nn.Linear(2, width), torch.nn.Tanh(), torch.nn.Linear(width, width), torch.nn.Tanh()]
    network = torch.nn.Sequential(*layers, torch.nn.Linear(width, 2))
    optimiser = torch.optim.Adam(network.parameters(), rate)
    for _ in range(80):
        points, sides = spirals(64, stream)
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(points), sides).backward()
        optimiser.step()
    points, sides = spirals(500, stream)
    return float((network(points).argmax(1) == sides).float().mean())


# What we believe beforehand: accuracies are around 0.75, give or take 0.12, and neighbours on the grid are
# alike. One run misses its configuration's mean by about 0.07.
grid = torch.tensor([[math.log(float(rate)), math.log(width)] for rate, width in CONFIGS]) / math.log(3)
covariance = 0.12**2 * torch.exp(-torch.cdist(grid, grid).square() / (2 * 1.2**2)) + 0.02**2 * torch.eye(15)


def prior():
    return pyro.sample("accuracy", dist.MultivariateNormal(torch.full((len(CONFIGS),), 0.75), covariance))


def observe(accuracy, config):
    return pyro.sample("run", dist.Normal(accuracy[CONFIGS.index(config)], 0.07))


problem = bm.Problem(prior, observe, CONFIGS, decisions=CONFIGS, utilities=lambda accuracy: accuracy)
policy = bm.policies.Dynamic(rollouts=256)


def best_of_equal_runs(compute, repeats):
    """The usual practice: run everything `repeats` times, and take the highest mean."""
    return max(CONFIGS, key=lambda config: statistics.mean(compute(config) for _ in range(repeats)))


def main(path=None):
    torch.set_num_threads(1)
    study = bm.Study(problem, bm.Price(PRICE, BUDGET), policy, path=path, seed=0)
    print(study.recommend(), end="\n\n")

    def compute(config):
        accuracy = train(config, seed=len(study.steps))
        print(f"trained {config}: {accuracy:.3f}")
        return accuracy

    choices = [("the study", study.run(compute), study.spent)]
    print(f"\n{study.recommend()}\n")

    seeds = itertools.count(1_000)
    fresh = lambda config: train(config, next(seeds))
    choices += [("equal runs", best_of_equal_runs(fresh, n), n * len(CONFIGS)) for n in (1, 3)]
    scores = {config: [fresh(config) for _ in range(25)] for config in dict.fromkeys(c for _, c, _ in choices)}
    print("method      runs  choice         its accuracy over 25 new runs")
    for method, config, runs in choices:
        mean, error = statistics.mean(scores[config]), statistics.stdev(scores[config]) / 5
        print(f"{method:<10}  {runs:>4.0f}  {config!s:<13}  {mean:.3f} ± {error:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
