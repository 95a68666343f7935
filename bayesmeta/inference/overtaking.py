"""The expected regret among independent Beta, Gamma and Normal arms, by adaptive quadrature.

Let H be the best utility on the leader's arm and R the best on any other. The regret is E(H - leader), a sum over
the kinks of H, plus E max(0, R - H), the integral of P(H <= h) P(R > h). No term is negative, so none cancels.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from ..core.estimates import Estimate
from .batched.knowledge_gradient import excess, kinks
from .stirling import deviance, remainder

# The relative error that the quadrature aims for, and the most that still counts as exact.
TOLERANCE, EXACT = 1e-7, 1e-6
MAX_EVALUATIONS = 10_000_000
ORDER = 16
_LADDER = np.array([-40, -12, -6, -3, -1, 0, 1, 3, 6, 12, 40])  # first panels' edges, in standard deviations


@dataclass(frozen=True)
class Arm:
    """Decisions worth `slopes * (x - mean) - gaps`, where x is Beta(a, b), Gamma(a, 1) or Normal(0, 1)."""

    family: str
    a: float
    b: float
    slopes: np.ndarray
    gaps: np.ndarray

    @classmethod
    def of(cls, family: str, state: np.ndarray, slopes: np.ndarray, gaps: np.ndarray) -> "Arm":
        a, b = state
        if family == "beta":  # floats are finer near 0 than near 1
            return cls(family, min(a, b), max(a, b), slopes if a <= b else -slopes, gaps)
        return cls(family, a, 1, slopes / b, gaps) if family == "gamma" else cls(family, 0, 1, slopes * b**0.5, gaps)

    @property
    def mean(self) -> float:
        return self.a / (self.a + self.b) if self.family == "beta" else self.a

    def landmarks(self) -> np.ndarray:
        """The arm's best utility at points that span x, from first to last, to where its tails underflow."""
        mean, a, b = self.mean, self.a, self.b
        if self.family == "beta":
            points = np.append(mean + _LADDER * math.sqrt(mean * b / ((a + b) * (a + b + 1))), [0, 1]).clip(0, 1)
        else:
            points = _LADDER if self.family == "normal" else np.append(a + _LADDER * a**0.5, [0, 2 * a + 1500]).clip(0)
        return ((points - mean)[:, None] * self.slopes - self.gaps).max(-1)

    def own_regret(self) -> float:
        """E max over its own decisions, for the arm of the leader."""
        if len(self.gaps) == 1:
            return 0.0
        _, drops, rises = kinks(torch.from_numpy(self.gaps), torch.from_numpy(self.slopes))
        if self.family == "normal":
            return float(excess(drops.abs(), rises).sum())
        places, rises = (drops / rises)[rises > 0], rises[rises > 0]
        # Stein's identity gives E(x - mean) over a tail from the density at its edge.
        x, (a, b) = self.mean + places, places.new_tensor([self.a, self.b])
        if self.family == "gamma":
            inside, logs = x > 0, (a / (2 * math.pi)).log() / 2 - remainder(a) - deviance(a, x)
        else:
            inside, logs = (x > 0) & (x < 1), (a * b / (2 * math.pi * (a + b) ** 3)).log() / 2 + remainder(a + b)
            logs = logs - remainder(a) - remainder(b) - deviance(a, x * (a + b)) - deviance(b, (1 - x) * (a + b))
        below, above = _tails(self.family, self.a, self.b, x.numpy())
        tails = torch.from_numpy(np.where(places < 0, below, above))
        return float(rises @ (inside * logs.exp() - places.abs() * tails).clamp_min(0))


def _tails(family: str, a: np.ndarray | float, b: np.ndarray | float, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities below and above `x`. The one on the far side from the mean keeps its relative accuracy."""
    from scipy import special

    a, b, x = np.broadcast_arrays(a, b, x)
    high = x > (a / (a + b) if family == "beta" else a)
    if family == "normal":
        far = special.ndtr(-np.abs(x))
    elif family == "beta":
        far = special.betainc(np.where(high, b, a), np.where(high, a, b), np.where(high, 1 - x, x).clip(0))
    else:
        far, deep = np.empty_like(x), (a > 1e5) & (x > 0) & (x < a - 4 * a**0.5)
        far[high], far[~high] = special.gammaincc(a[high], x[high]), special.gammainc(a[~high], x[~high].clip(0))
        # There SciPy's series stops too soon, and the first term of Temme's expansion is enough.
        shape, short = a[deep], x[deep] / a[deep] - 1
        z = -np.sqrt(2 * shape * (short - np.log(x[deep] / shape)))
        far[deep] = special.ndtr(z) + np.exp(-z * z / 2) / math.sqrt(2 * math.pi) * (1 / z - 1 / (short * shape**0.5))
    return np.where(high, 1 - far, far), np.where(high, far, 1 - far)


def _chances(arms: Sequence[Arm]) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """For arms of one family: the chances `[arms, heights]` that each one's best is at most a height, and over it."""
    family, starts = arms[0].family, np.cumsum([0, *(len(arm.gaps) for arm in arms[:-1])])
    a, b, means = np.array([(arm.a, arm.b, arm.mean) for arm in arms], dtype=float).T[..., None]
    slopes, gaps = np.concatenate([[arm.slopes, arm.gaps] for arm in arms], 1)[..., None]

    def side(sign: int, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chances that x is short of the lines that rise on that side, and that it is past one."""
        rows = np.logical_or.reduceat(sign * slopes[:, 0] > 0, starts)
        nearest = np.minimum.reduceat(np.where(sign * slopes > 0, sign * limits, np.inf), starts)
        short, past = np.ones_like(nearest), np.zeros_like(nearest)
        short[rows], past[rows] = _tails(family, a[rows], b[rows], means[rows] + sign * nearest[rows])[::sign]
        return short, past

    def chances(heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        limits = (heights + gaps) / slopes
        (under, high), (over, low) = side(1, limits), side(-1, limits)
        return np.where(under < over, under - low, over - high).clip(0), (low + high).clip(max=1)

    return chances


@cache
def _clenshaw_curtis() -> tuple[np.ndarray, np.ndarray]:
    """Nodes on [0, 1], ends included; weights `[3, nodes]` of the integral and of two top Chebyshev terms."""
    nodes = -np.cos(np.pi * np.arange(ORDER + 1) / ORDER)
    terms = np.linalg.inv(np.polynomial.chebyshev.chebvander(nodes, ORDER))
    return (nodes + 1) / 2, np.stack([1 / (1 - np.arange(0, ORDER + 1, 2.0) ** 2) @ terms[::2], *terms[-2:]])


def arms_regret(arms: Sequence[Arm], fixed_gap: float) -> Estimate:
    """The regret, if the best decision that rests on no arm is `fixed_gap` behind the leader."""
    holder = next((arm for arm in arms if fixed_gap > 0 and not arm.gaps.all()), None)
    rivals = [arm for arm in arms if arm is not holder]
    known = holder.own_regret() if holder else 0.0
    families = [_chances([arm for arm in rivals if arm.family == name]) for name in {r.family: 0 for r in rivals}]
    held = _chances([holder]) if holder else None
    # The envelope is convex and 0 at the mean, so its least value lies at a landmark or on a kink between them.
    own = holder.landmarks() if holder else np.zeros(1)
    lowest = -np.abs(own).max() if holder and holder.slopes.min() < 0 < holder.slopes.max() else own.min()
    marks = np.sort([np.sort(arm.landmarks()[: len(_LADDER)]) for arm in rivals] or [own[:0]], 0)[-1]
    highest = max([-fixed_gap, lowest, *(arm.landmarks().max() for arm in rivals)])
    edges = np.unique(np.concatenate([own, marks, [lowest, highest, -fixed_gap]]).clip(lowest, highest))
    nodes, weights = _clenshaw_curtis()
    lines = 1 + sum(len(arm.gaps) for arm in arms)

    def measure(panels: np.ndarray) -> np.ndarray:
        """Rows of start and end, extended by the integral and its error."""
        starts, widths = panels[:, :1], np.diff(panels)
        heights = (starts + widths * nodes).ravel()
        below = (held(heights)[0] if held else np.ones_like(heights)).reshape(len(panels), -1)
        with np.errstate(divide="ignore"):
            logs = sum((np.log1p(-chances(heights)[1]).sum(0) for chances in families), np.zeros_like(heights))
        above = np.where(starts < -fixed_gap, 1.0, -np.expm1(logs).reshape(below.shape))
        sums = (below * above) @ weights.T * widths
        # One factor rises and the other falls, which bounds what a narrow bump between two nodes could hide.
        bound = (below[:, 1:] * above[:, :-1]) @ np.diff(nodes) * widths[:, 0]
        errors = np.where(bound > 10 * sums[:, 0], bound, np.abs(sums[:, 1:]).sum(-1))
        return np.column_stack([panels, sums[:, 0], errors])

    done, fresh, work = np.zeros((0, 4)), np.column_stack([edges[:-1], edges[1:]]), 0
    while len(fresh):
        work += len(fresh) * len(nodes) * (lines + 50)
        done = np.vstack([done, *map(measure, np.array_split(fresh, min(len(fresh), 1 + len(fresh) * lines // 2**16)))])
        allowed = TOLERANCE * (known + done[:, 2].sum()) + 1e-290
        if done[:, 3].sum() <= allowed or work > MAX_EVALUATIONS:
            break
        rough = done[:, 3] >= max(allowed / len(done), done[:, 3].max() / 1e4)
        cuts = np.linspace(done[rough, 0], done[rough, 1], 5, axis=1)
        done, fresh = done[~rough], np.column_stack([cuts[:, :-1].ravel(), cuts[:, 1:].ravel()])
    value, error = known + float(done[:, 2].sum()), float(done[:, 3].sum())
    return Estimate(value, exact=True) if error <= EXACT * value + 1e-290 else Estimate(value, error)
