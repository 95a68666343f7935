"""A distribution fitted to rare worlds, in Normal scores, for importance sampling."""

import math

import torch
from torch import Tensor

from .mixture import noise
from .normal_scores import NormalScores

# Few components fit one region closely, and many are needed for regions that lie apart, so there is one fit of each.
COMPONENTS, ITERATIONS = (2, 8, 32, 96), 6
DEFENSIVE = 0.25  # the share of draws that cover the bulk, by which they and the posterior's are put on one scale
WIDENED = 0.2  # the share of a component's draws that reach twice as far where it stands out


class Proposal:
    """A mixture of Normals with diagonal covariances, in the coordinates where the rare `scores` stand out.

    If the other coordinates are independent of those, they are taken from the posterior's own draws, and so cost
    no accuracy however many they are. Otherwise they are standard Normal.
    """

    def __init__(self, space: NormalScores, scores: Tensor, stream: torch.Generator) -> None:
        mean, variance, error = scores.mean(0), scores.var(0), len(scores) ** -0.5
        oddness = (mean**2 + variance - 1 - variance.log()) / (0.04 + 30 * error**2)
        oddness = oddness.maximum((scores.pow(4).mean(0) - 3) / (60 * error))  # a few chains far out
        self.space, self.fitted = space, (oddness >= oddness.max().clamp_max(1)).nonzero()[:, 0]
        fits = [_clustered(scores[:, self.fitted], count, stream) for count in COMPONENTS]
        shares, means, sds = (torch.cat(parts) for parts in zip(*fits, strict=True))
        shares *= (1 - DEFENSIVE) / len(fits)
        wide = torch.where((means.abs() > 2) | (sds < 0.5), 2 * sds, sds)
        self.shares = torch.cat([shares * (1 - WIDENED), shares * WIDENED, shares.new_tensor([DEFENSIVE])])
        self.means, self.sds = torch.cat([means, means, 0 * means[:1]]), torch.cat([sds, wide, 0 * sds[:1] + 1])
        usual = space.bulk[space.bulk_density.isfinite()]
        self._anchor, (a, b) = usual[0, self.fitted], usual[:128].chunk(2)
        joint = lambda own, rest: space.place(rest.index_copy(1, self.fitted, own[:, self.fitted]))[1]
        dependence = (joint(a, b) + joint(b, a) - joint(a, a) - joint(b, b)).abs().max()
        self.borrows = len(self.fitted) < space.dims and bool(dependence < 1e-6)

    def sample(self, donors: Tensor, stream: torch.Generator) -> Tensor:
        """As many scores as there are `donors`, which are the scores of the posterior's own draws."""
        chosen = torch.multinomial(self.shares, len(donors), True, generator=stream)
        own = self.means[chosen] + self.sds[chosen] * noise(donors, stream, len(donors), len(self.fitted))
        return (donors if self.borrows else noise(donors, stream)).index_copy(1, self.fitted, own)

    def log_density(self, scores: Tensor) -> Tensor:
        """Up to a constant."""
        own = scores[:, self.fitted]
        mixed = torch.cat([_logs(some, self.shares, self.means, self.sds).logsumexp(1) for some in own.split(2048)])
        if self.borrows:
            return mixed + self.space.place(scores.index_copy(1, self.fitted, self._anchor.expand_as(own)))[1]
        return mixed - scores.square().index_fill(1, self.fitted, 0.0).sum(1) / 2


def _logs(points: Tensor, shares: Tensor, means: Tensor, sds: Tensor) -> Tensor:
    """`[N, K]`, each component's share times its density, in logs. None is so low that `exp` would underflow."""
    constants = shares.log() - (sds.log() + (means / sds) ** 2 / 2).sum(1)
    logs = points @ (means / sds**2).T - points.square() @ (0.5 / sds**2).T + constants
    return logs.maximum(logs.amax(1, True) - 50)


def _clustered(points: Tensor, count: int, stream: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """The shares `[K]`, means and deviations `[K, d]` of up to `count` components, by expectation-maximisation.

    A component keeps the points' typical mean and deviation in each coordinate where it doesn't clearly differ.
    """
    centre = points.median(0).values
    spread = (1.5 * (points - centre).abs().median(0).values).clamp_min(0.02)
    # The seeds are far from each other (k-means++), where only coordinates that are far from typical count.
    marked = (points - centre) * ((points - centre).abs() > 2 * spread) + 0.3 * points
    distances = [(marked - marked[0]).square().sum(1)]
    nearest = distances[0]
    for _ in range(min(count, len(points) // 8) - 1):
        distances.append((marked - marked[torch.multinomial(nearest + 1e-300, 1, generator=stream)]).square().sum(1))
        nearest = nearest.minimum(distances[-1])
    members = torch.nn.functional.one_hot(torch.stack(distances).argmin(0)).double()
    clear = 2 * math.log(points.shape[1]) + 8
    for _ in range(ITERATIONS):
        members = members[:, members.sum(0) > 1]
        sizes = members.sum(0)[:, None]
        means = members.T @ points / sizes
        means = torch.where((means - centre) ** 2 * sizes > clear * spread**2, means, centre)
        squares = (members.T @ points**2 - 2 * means * (members.T @ points)) / sizes + means**2
        ratios = (squares * sizes / spread**2 + 2) / (sizes + 2)
        sds = spread * torch.where((ratios - 1 - ratios.log()) * sizes / 2 > clear / 2, ratios, 1.0).sqrt()
        shares = sizes[:, 0] / sizes.sum()
        members = _logs(points, shares, means, sds).softmax(1)
    return shares, means, sds
