"""What a user would write by hand, without the library."""

import numpy as np
import torch
from pyro import poutine
from scipy.special import ndtr

WORLDS = 4_096


def gaussian_arms_episode(rng, arms=30, budget=40):
    """One myopic episode on standard Normal arms with unit noise; returns the regret."""
    truth, noise = rng.standard_normal(arms), rng.standard_normal(budget)
    means, variances = np.zeros(arms), np.ones(arms)
    for step in range(budget):
        leader = means.argmax()
        gaps = means[leader] - means
        gaps[leader] = np.partition(gaps, 1)[1]
        sds = variances / np.sqrt(variances + 1)
        z = -gaps / sds
        arm = (sds * (z * ndtr(z) + np.exp(-z * z / 2) * 0.3989422804014327)).argmax()
        variances[arm] /= variances[arm] + 1
        means[arm] += variances[arm] * (truth[arm] + noise[step] - means[arm])
    return truth.max() - truth[means.argmax()]


def path_episode(rng, passes, draw, worth, update, price, budget):
    """One myopic episode of choosing a path. `passes [paths, nodes]` says which nodes each one visits."""
    truth, means, spreads = draw(rng)
    through, around = np.where(passes.T, 0, -np.inf), np.where(passes.T, -np.inf, 0)
    steps = 0
    while steps < budget:
        values = passes @ means
        gains = worth(np.abs((values + through).max(1) - (values + around).max(1)), spreads)
        if gains.max() <= price:
            break
        update(rng, gains.argmax(), truth, means, spreads)
        steps += 1
    return (passes @ truth).max() - passes[(passes @ means).argmax()] @ truth + price * steps


def mouselab_episode(rng, passes, scales):
    def reveal(rng, node, truth, means, spreads):
        means[node], spreads[node] = truth[node], 0

    draw = lambda rng: (
        scales * rng.choice([-2, -1, 1, 2], len(scales)),
        np.zeros(len(scales)),
        scales.copy(),
    )
    worth = lambda gaps, spreads: (np.maximum(spreads - gaps, 0) + np.maximum(2 * spreads - gaps, 0)) / 4
    return path_episode(rng, passes, draw, worth, reveal, 1.0, np.inf)


def goal_graph_episode(rng, passes, sds, price):
    def worth(gaps, variances):
        moves = variances / np.sqrt(variances + 200)
        z = -gaps / moves
        return moves * (z * ndtr(z) + np.exp(-z * z / 2) * 0.3989422804014327)

    def glimpse(rng, node, truth, means, variances):
        share = variances[node] / (variances[node] + 200)
        means[node] += share * (truth[node] + 200**0.5 * rng.standard_normal() - means[node])
        variances[node] *= 1 - share

    draw = lambda rng: (sds * rng.standard_normal(len(sds)), np.zeros(len(sds)), sds**2)
    return path_episode(rng, passes, draw, worth, glimpse, price, 200)


def full_table_rollouts(likelihoods, utilities, rollouts, steps):
    """Myopic rollouts on particles, all at once: `likelihoods [C, Y, N]` and `utilities [N, D]`."""
    table = (likelihoods.permute(2, 0, 1)[..., None] * utilities[:, None, None]).flatten(1)
    weights = utilities.new_full((rollouts, len(utilities)), 1 / len(utilities))
    truths = torch.randint(len(utilities), (rollouts,), device=utilities.device)
    for _ in range(steps):
        chosen = (weights @ table).view(rollouts, *likelihoods.shape[:2], -1).amax(-1).sum(-1).argmax(-1)
        weights *= likelihoods[chosen, torch.multinomial(likelihoods[chosen, :, truths], 1)[:, 0]]
        weights /= weights.sum(-1, keepdim=True)
        torch.threshold_(weights, 1e-17, 0)  # subnormal numbers would slow it unfairly
    return weights


def _law(problem, theta, computation, history):
    trace = poutine.trace(problem.run_kernel).get_trace(theta, computation, history)
    return trace.nodes[trace.stochastic_nodes[-1]]


def plain_pyro(problem, history, worlds=WORLDS):
    """Importance weights from the prior, one world at a time."""
    thetas = [problem.prior() for _ in range(worlds)]
    logs = [
        sum(_law(problem, t, c, history[:n])["fn"].log_prob(torch.tensor(float(y))) for n, (c, y) in enumerate(history))
        for t in thetas
    ]
    return thetas, torch.stack(logs).softmax(0)


def plain_pyro_tables(problem, history, thetas):
    """The likelihoods of 32 outcomes of each computation, one world at a time: the bulk of a nested estimate."""
    tables = []
    for computation in problem.available(history):
        sites = [_law(problem, theta, computation, history) for theta in thetas]
        outcomes = torch.stack([site["value"] for site in sites[:32]])
        tables.append(torch.stack([site["fn"].log_prob(outcomes) for site in sites]))
    return tables
