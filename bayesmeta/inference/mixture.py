"""A mixture of Student distributions fitted to particles, as a proposal that jumps between modes."""

import math

import torch

FREEDOM = 8
COMPONENTS = 8
ITERATIONS = 8
MAX_FITTED = 2048


def noise(like: torch.Tensor, stream: torch.Generator, *shape: int) -> torch.Tensor:
    """Standard Normal draws of `shape`, or of the shape of `like`."""
    return torch.randn(shape or like.shape, generator=stream, dtype=like.dtype, device=like.device)


def uniform(like: torch.Tensor, stream: torch.Generator, *shape: int) -> torch.Tensor:
    """Uniform draws of `shape`, or of the shape of `like`."""
    return torch.rand(shape or like.shape, generator=stream, dtype=like.dtype, device=like.device)


class Mixture:
    """Fitted by expectation-maximisation to `points [N, D]`, which should be roughly standardised."""

    def __init__(self, points: torch.Tensor, stream: torch.Generator) -> None:
        points = points[torch.randperm(len(points), generator=stream, device=points.device)[:MAX_FITTED]]
        size, dims = points.shape
        centres = points[:1]
        for _ in range(min(COMPONENTS, size // (16 * dims)) - 1):  # k-means++
            distances = torch.cdist(points, centres).amin(1) ** 2 + 1e-300
            centres = torch.cat([centres, points[torch.multinomial(distances, 1, generator=stream)]])
        shares = torch.nn.functional.one_hot(torch.cdist(points, centres).argmin(1), len(centres)).T.double()
        for _ in range(ITERATIONS if len(centres) > 1 else 1):
            shares = shares[shares.sum(1) > min(dims + 2, size / 2 / len(shares))]
            masses = shares.sum(1)
            self.means = shares @ points / masses[:, None]
            centred = points - self.means[:, None]
            covariances = (centred * shares[..., None]).mT @ centred / masses[:, None, None]
            variances = covariances.diagonal(dim1=1, dim2=2)
            self.factors = torch.linalg.cholesky(covariances + torch.diag_embed(1e-6 * variances + 1e-12))
            self.log_weights = (masses / size + 0.02).log().log_softmax(0)
            shares = self._parts(points, gaussian=True).softmax(0)

    def _parts(self, points: torch.Tensor, gaussian: bool = False) -> torch.Tensor:
        white = torch.linalg.solve_triangular(self.factors, (points - self.means[:, None]).mT, upper=False)
        squares, freedom = white.square().sum(1), FREEDOM + points.shape[1]
        kernel = -squares / 2 if gaussian else -(freedom + points.shape[1]) / 2 * torch.log1p(squares / freedom)
        return kernel + (self.log_weights - self.factors.diagonal(dim1=1, dim2=2).log().sum(1))[:, None]

    def log_density(self, points: torch.Tensor) -> torch.Tensor:
        """Up to a constant."""
        return self._parts(points).logsumexp(0).nan_to_num(-math.inf)

    def sample(self, size: int, stream: torch.Generator) -> torch.Tensor:
        dims = self.means.shape[1]
        chosen = torch.multinomial(self.log_weights.exp(), size, True, generator=stream)
        spread = noise(self.means, stream, size, FREEDOM + dims).square().mean(1, True).rsqrt()
        white = noise(self.means, stream, size, dims) * spread
        return (self.means[:, None] + white @ self.factors.mT)[chosen, torch.arange(size, device=chosen.device)]
