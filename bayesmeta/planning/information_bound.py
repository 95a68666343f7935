"""A lower bound on the information between paired samples, however many nats it is (Barber and Agakov, 2003).

A report on the target is fitted to some of the pairs and scored on the others. Rows that are far apart must be
independent, as the islands of a population are.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.estimates import Estimate
from ..inference.cells import standardised

FOLDS, ROWS_PER_FEATURE = 8, 16
UNEVEN = 0.02  # the foreseen share of the variance of a guess's miss, from which a report's width should vary
ITERATIONS, MAX_COMPONENTS, MIXING_WORK = 12, 32, 2**23
PAIRED = 1024  # rows whose every pair checks that a report's density sums to one
NEARLY_NORMAL = 0.995  # the correlation with its Normal scores from which a column stays as it is


def gaussianised(values: Tensor, stream: torch.Generator | None = None) -> Tensor:
    """A rising function of each column of `values [N, D]` that is nearly standard Normal. `stream` breaks ties.

    Ranks are noisy enough to hide a very precise result, so a smooth function is taken if one serves.
    """
    columns = values.T.contiguous()
    ordered = columns.sort().values
    low, high = (torch.searchsorted(ordered, columns, right=right).to(values) for right in (False, True))
    within = 0.5 if stream is None else torch.empty_like(low).uniform_(0.001, 0.999, generator=stream)
    found = scores = standardised(torch.special.ndtri((low + (high - low) * within) / len(values)).T)
    best = torch.full_like(values[0], NEARLY_NORMAL)
    for smooth in (values, values.log(), values.logit()):
        smooth = standardised(smooth).nan_to_num(0.0, 0.0, 0.0)
        fit = (smooth * scores).mean(0)
        found, best = torch.where(fit > best, smooth, found), best.maximum(fit + (1 - fit) / 2)
    return found


def independent_columns(values: Tensor, tolerance: float) -> Tensor:
    """The places of the columns of `values [N, D]` that are no linear function of those before."""
    rest = torch.linalg.qr(values / values.norm(dim=0).clamp_min(1e-300)).R
    kept: list[int] = []
    for place in range(rest.shape[1]):
        if (length := rest[:, place].norm()) > tolerance:
            rest, kept = rest - rest[:, place, None] * (rest[:, place] @ rest) / length**2, [*kept, place]
    return torch.tensor(kept, dtype=torch.long, device=values.device)


def _predicted(features: Tensor, values: Tensor) -> Tensor:
    """`values [N, D]` by ridge regression on `features [N, F]`, each fold from the others."""
    x, y = features.unflatten(0, (FOLDS, -1)), values.unflatten(0, (FOLDS, -1))
    grams, pulls = (own.sum(0) - own for own in (x.mT @ x, x.mT @ y))
    sizes, axes = torch.linalg.eigh(grams)
    x, pulls = x @ axes, axes.mT @ pulls
    ridges = (len(values) * share for share in (1e-10, 1e-4, 1e-2, 1e-1, 1.0))
    found = torch.stack([(x @ (pulls / (sizes[..., None] + ridge))).flatten(0, 1) for ridge in ridges])
    return found.take_along_dim((found - values).square().sum(1).argmin(0)[None, None], 0)[0]


def _misses(features: Tensor, residuals: Tensor) -> tuple[Tensor, Tensor]:
    """The predicted sizes `[N, D]` of the `residuals`, standardised, and which of them the features foretell at all."""
    sizes = standardised(residuals.abs())
    found = _predicted(features, sizes)
    return found, (found * sizes).mean(0) > UNEVEN


@dataclass(frozen=True)
class _Mixture:
    """K Normals, with the inverses `[K, D, D]` of their Cholesky factors."""

    log_weights: Tensor
    means: Tensor
    whitening: Tensor

    @classmethod
    def fitted(cls, points: Tensor, count: int) -> "_Mixture":
        """By expectation-maximisation. Each covariance is drawn a little towards the mean of them all."""
        size, dims = points.shape
        shares = torch.cdist(points[torch.arange(count) * (size // count)], points).mul(-4).softmax(0)
        for _ in range(ITERATIONS if count > 1 else 1):
            masses = shares.sum(1) + 1e-9
            means = shares @ points / masses[:, None]
            centred = points - means[:, None]
            sums = (centred * shares[..., None]).mT @ centred
            pull = dims**2 / 8
            covariances = (sums + pull * sums.sum(0) / size) / (masses + pull)[:, None, None]
            factors = torch.linalg.cholesky(covariances + 1e-12 * torch.eye(dims).to(points))  # a result may be exact
            found = cls((masses / size).log(), means, torch.linalg.inv(factors))
            shares = found.parts(points).softmax(0) if count > 1 else shares
        return found

    def parts(self, points: Tensor) -> Tensor:
        """`[K, N]`, the joint log densities with each component of `points [N, d]`, which are the first d columns."""
        dims = points.shape[1]
        whitening = self.whitening[:, :dims, :dims]
        squares = ((points - self.means[:, None, :dims]) @ whitening.mT).square().sum(-1)
        return (self.log_weights + whitening.diagonal(dim1=1, dim2=2).log().sum(1))[:, None] - squares / 2

    def given(self, known: Tensor, rest: Tensor, every_pair: bool = False) -> Tensor:
        """The log density `[N]` of the `rest` of the columns given the first, or `[N, N]` for `every_pair`."""
        dims = known.shape[1]
        shares = self.parts(known).log_softmax(0)
        shares = shares + self.whitening.diagonal(dim1=1, dim2=2)[:, dims:].log().sum(1)[:, None]
        shifts = (known - self.means[:, None, :dims]) @ self.whitening[:, dims:, :dims].mT
        own = (rest - self.means[:, None, dims:]) @ self.whitening[:, dims:, dims:].mT
        if not every_pair:
            return (shares - (own + shifts).square().sum(-1) / 2).logsumexp(0)
        shares, likeliest = shares.topk(min(2, len(shares)), 0)
        found = shares.new_full((len(known), len(rest)), -math.inf)
        for number in likeliest.unique().tolist():
            rank, rows = (likeliest == number).nonzero().T
            logs = shares[rank, rows, None] - torch.cdist(-shifts[number, rows], own[number]).square() / 2
            found[rows] = found[rows].logaddexp(logs.clamp_min(-300))
        return found


def _best_mixture(points: Tensor, known: int) -> tuple[list[_Mixture], Tensor]:
    """For each half of the rows a mixture that was fitted to the other; and the log densities `[N]` that they give
    the columns after the `known` ones. Components are added while that helps."""
    halves, best = points.chunk(2), None
    most = min(MAX_COMPONENTS, len(points) // (48 * points.shape[1]), MIXING_WORK // points.numel() // points.shape[1])
    for count in dict.fromkeys(min(own, max(1, most)) for own in (1, 4, 12, MAX_COMPONENTS)):
        fits = [_Mixture.fitted(own, count) for own in halves[::-1]]
        logs = torch.cat([fit.given(own[:, :known], own[:, known:]) for fit, own in zip(fits, halves, strict=True)])
        gained = math.inf if best is None else float((logs - best[1]).mean())
        best = (fits, logs) if gained > 0 else best
        if gained < 0.01:
            break
    assert best is not None
    return best


class InformationBound:
    """About a target whose values `scores [N, D]` are `gaussianised`, with no column a function of the others."""

    def __init__(self, scores: Tensor) -> None:
        self.scores = torch.linalg.solve_triangular(torch.linalg.qr(scores).R, scores, upper=True, left=False)
        self.scores *= len(scores) ** 0.5
        self.before = _best_mixture(self.scores, 0)[1]

    def __call__(self, features: Tensor) -> Estimate:
        """What `features [N, F]` tell, in nats."""
        scores, features = self.scores, standardised(features)
        # Squares too, since a result may tell how far off the target is and not which way.
        guesses, spreads = _predicted(features, torch.cat([scores, scores.square() - 1], 1)).chunk(2, 1)
        telling = (spreads * (scores.square() - 1)).mean(0) > 0.1 + 4 * (guesses * scores).mean(0)
        views = [torch.cat([guesses, spreads[:, telling]], 1)]
        if features.shape[1] * (1 + 2 * scores.shape[1]) <= len(scores) // ROWS_PER_FEATURE:
            misses, uneven = _misses(features, scores - guesses)
            if uneven.any():  # a nuisance sets how much a result tells, and so how much it should count
                both = torch.cat([guesses, misses[:, uneven]], 1)
                crossed = (features[..., None] * both[:, None]).flatten(1)
                crossed = standardised(torch.cat([features, crossed, guesses.square()], 1))
                guesses = _predicted(crossed, scores)
                views.append(torch.cat([guesses, _misses(crossed, scores - guesses)[0][:, uneven]], 1))
        return max(map(self.of_summaries, views), key=float)

    def of_summaries(self, known: Tensor) -> Estimate:
        """What a few columns `[N, K]` tell, with no regression on them."""
        scores, known = self.scores, standardised(known[:, independent_columns(known, 1e-3)])
        fits, after = _best_mixture(torch.cat([known, scores], 1), known.shape[1])
        gains = after - self.before
        # Where the fit misses the target's own law, chance pairs score too well (Donsker and Varadhan).
        rows = torch.arange(0, len(gains) // 2, math.ceil(len(gains) / 2 / PAIRED), device=gains.device)
        pairs = fits[0].given(known[rows], scores[rows], every_pair=True) - self.before[rows]
        gains = gains.clamp_max(top := gains.quantile(0.99))
        pairs = pairs.clamp_(top - 200, top).exp_().fill_diagonal_(0).mean(0)
        excess = float((pairs.mean() - 2 * pairs.std() / len(rows) ** 0.5).clamp_min(1).log())
        error = max(gains.std() / len(gains) ** 0.5, gains.view(16, -1).mean(1).std() / 4)
        return Estimate(float(gains.mean()) - excess, float(error))
