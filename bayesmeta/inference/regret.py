"""The expected simple regret, E max U - max E U, of a conjugate posterior with a linear utility."""

from typing import Any

import numpy as np
import torch

from ..core.estimates import Estimate
from ..core.seeds import derive
from .batched.lines import expected_maximum
from .batched.parts import Blocks, Correlated
from .batched.product import ProductBeliefs
from .batched.symmetry import Branch, nested

MAX_ATOMS = 200_000
SAMPLED_NUMBERS = 2**24
Atoms = tuple[np.ndarray, np.ndarray]  # sorted values, and their probabilities


def expected_regret(belief: ProductBeliefs, seed: int, effort: float = 1.0) -> Estimate:
    """Exact for arms, for trees of finite rewards and along one Gaussian direction; sampled otherwise."""
    gaps = belief.means[0].max() - belief.means[0]
    parts = belief.parts[:-1]
    for method in (_along_one_direction, _of_finite_tree, _of_arms):
        if (value := method(parts, gaps.cpu().numpy())) is not None:
            return Estimate(max(0.0, float(value)), exact=True)
    numbers = len(gaps) + sum(p.mean.shape[1] if isinstance(p, Correlated) else p.size for p in parts)
    count = max(32, int(effort * min(2**18, SAMPLED_NUMBERS / numbers) / 32))
    leader, means = int(gaps.argmin()), []
    for batch in range(32):
        deviations = belief.sample_utilities(count, derive(seed, batch))[0] - belief.means
        regrets, control = (deviations - gaps).amax(-1), deviations[:, leader]
        means.append([float(regrets.mean()), float((regrets - control).mean())])
    best = min(np.array(means).T, key=np.std)  # the leader's own draw is a control variate, which may not help
    return Estimate(max(0.0, float(best.mean())), float(best.std(ddof=1) / np.sqrt(len(best))))


def _along_one_direction(parts: Any, gaps: np.ndarray) -> float | None:
    if len(parts) > 1 or not isinstance(parts[0], Correlated):
        return None
    leads = (parts[0].loadings - parts[0].loadings[gaps.argmin()]).cpu()
    longest = leads[leads.norm(dim=-1).argmax()]
    slopes = leads @ longest / longest.norm().clamp_min(1e-300)
    if (leads.square().sum(-1) - slopes**2).max() > 1e-13 * longest.square().sum():
        return None
    return float(expected_maximum(torch.from_numpy(gaps), slopes))


def _blocks(parts: Any) -> list[tuple[Blocks, np.ndarray, np.ndarray, np.ndarray]] | None:
    """For each independent block: its part, state, expected features `[K]` and coefficients `[K, D]`."""
    if not all(isinstance(part, Blocks) for part in parts):
        return None
    return [
        (part, *arrays)
        for part in parts
        for arrays in zip(
            *(x.cpu().numpy() for x in (part.state[0], part.family.features(part.state[0]), part.stakes.values)),
            strict=True,
        )
    ]


def _of_finite_tree(parts: Any, gaps: np.ndarray) -> float | None:
    blocks = _blocks(parts)
    if blocks is None or any(part.family.name != "finite" for part in parts):
        return None

    terms = [(coefficients - probs @ coefficients, probs) for _, _, probs, coefficients in blocks]

    def law(branch: Branch) -> Atoms | None:
        children = [law(child) for child in branch.children]
        if any(child is None for child in children):
            return None
        if children:
            values = np.unique(np.concatenate([child[0] for child in children if child]))
            below = [np.append(0, p.cumsum())[v.searchsorted(values, "right")] for v, p in filter(None, children)]
            probs = np.diff(np.prod(below, 0), prepend=0)
        else:
            values, probs = -gaps[None, branch.decisions], np.ones(1)
            for block in branch.tangled:
                if values.size * len(terms[block][1]) > 16 * MAX_ATOMS:
                    return None
                values = (values[:, None] + terms[block][0][:, branch.decisions]).reshape(-1, values.shape[1])
                probs = np.outer(probs, terms[block][1]).ravel()
            values = values.max(-1)
        for moves, chances in [
            *(terms[block] for block in branch.shared),
            (np.zeros((1, len(gaps))), np.ones(1)),
        ]:
            if len(values) > MAX_ATOMS and len(chances) > 1:
                return None
            values, places = np.unique(values[:, None] + moves[:, branch.decisions[0]], return_inverse=True)
            probs = np.bincount(places.ravel(), np.outer(probs, chances).ravel())
        return values, probs

    atoms = law(nested([coefficients for *_, coefficients in blocks]))
    return None if atoms is None else float(atoms[0] @ atoms[1])


def _of_arms(parts: Any, gaps: np.ndarray) -> float | None:
    """By quadrature, when each decision depends on at most one continuous scalar block."""
    blocks = _blocks(parts)
    if blocks is None or any(part.family.name not in ("beta", "gamma", "normal") for part in parts):
        return None
    slopes = np.array([coefficients[0] for *_, coefficients in blocks])
    slopes *= np.array([part.family.name != "normal" or state[1] > 0 for part, state, *_ in blocks])[:, None]
    if (np.count_nonzero(slopes, 0) > 1).any() or len(gaps) > 2_000:
        return None
    from scipy import stats

    laws = {
        "beta": lambda a, b: (stats.beta, (a, b)),
        "gamma": lambda shape, rate: (stats.gamma, (shape, 0, 1 / rate)),
        "normal": lambda mean, variance: (stats.norm, (mean, variance**0.5)),
    }
    arms = [
        (*laws[part.family.name](*state), features[0], own[own != 0], gaps[own != 0])
        for (part, state, features, _), own in zip(blocks, slopes, strict=True)
        if own.any()
    ]
    if not arms:
        return 0.0
    tails = np.array([1e-15, 1e-9, 1e-6, 1e-4, 1e-3, 0.01, 0.05, 0.15, 0.3, 0.4])
    levels = np.concatenate([tails, [0.5], 1 - tails])
    cuts, floor = [], max(-gaps[~slopes.any(0)], default=-np.inf)
    for law, arguments, mean, own, behind in arms:
        points = law.ppf(levels, *arguments) - mean
        if len(own) > 1:  # the lowest point of the arm's envelope is a kink of its law
            crossings = (behind[:, None] - behind) / np.where(own[:, None] == own, np.inf, own[:, None] - own)
            points = np.append(points, np.unique(crossings)[:: 1 + len(own) ** 2 // 4_096])
        cuts.append((points[:, None] * own - behind).max(-1))
        floor = max(floor, cuts[-1].min())
    edges = np.unique(np.concatenate([*cuts, [floor]]).clip(floor))
    edges = np.unique(np.append(edges[:: 1 + len(edges) // 400], edges[-1]))
    nodes, weights = np.polynomial.legendre.leggauss(12)
    heights = (edges[:-1, None] + np.diff(edges)[:, None] * (nodes + 1) / 2).ravel()
    below = np.ones_like(heights)
    for law, arguments, mean, own, behind in arms:
        limits = mean + (heights[:, None] + behind) / own
        high, low = np.where(own > 0, limits, np.inf).min(-1), np.where(own < 0, limits, -np.inf).max(-1)
        below *= (law.cdf(high, *arguments) - (law.cdf(low, *arguments) if (own < 0).any() else 0)).clip(0)
    return floor + float((1 - below) @ np.outer(np.diff(edges) / 2, weights).ravel())
