"""Scales and masks. In Pyro's log joint, they raise each element's density to a power, which is 0 if masked."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import distributions as td

from ..core import internals
from .distributions import WRAPPERS, log_density, log_odds, log_probs, shape_of


def with_power(msg: Any) -> tuple[Any, torch.Tensor] | None:
    """If a site has a scale or a mask: its distribution without wrappers, and each batch element's power."""
    law, scale = msg["fn"], msg["scale"]
    factors = [] if isinstance(scale, float | int) and scale == 1 else [(scale, 0)]
    factors += [] if msg["mask"] is None else [(msg["mask"], 0)]
    depth = 0
    while isinstance(law, WRAPPERS):
        if isinstance(law, dist.MaskedDistribution):
            factors.append((internals.mask(law), depth))
        depth += law.reinterpreted_batch_ndims if isinstance(law, td.Independent) else 0
        law = law.base_dist
    if not factors:
        return None
    # Observations may be wider than their distribution, and the scale or mask as wide as they are.
    shape = torch.broadcast_shapes(shape_of(msg["fn"]), getattr(msg["value"], "shape", ()))
    batch = shape[: len(shape) - len(law.event_shape)]
    power = torch.ones(batch)
    for factor, outside in factors:
        power = power * torch.as_tensor(factor)[(..., *[None] * (depth - outside))]
    # A factor that is wider still counts the site that many times.
    return law if law.batch_shape == batch else law.expand(batch), power.sum_to_size(batch)


def raised(scores: torch.Tensor, power: torch.Tensor) -> torch.Tensor:
    """The sum of log densities, each raised to its power."""
    return (power * torch.where(power == 0, 0.0, scores)).sum()


def observed_score(msg: Any, soft: bool) -> torch.Tensor:
    """What an `obs=` site or a factor adds to the log joint."""
    value = torch.as_tensor(msg["value"]).double()
    if found := with_power(msg | {"value": value}):
        return raised(log_density(found[0], value, soft), found[1])
    return (log_density(msg["fn"], value, soft) + torch.zeros(msg["fn"].batch_shape)).sum()


def starting_law(law: Any, power: torch.Tensor) -> Any:
    """What to draw a scaled or masked latent from. It reaches every value that the log joint allows."""
    trials = {"total_count": law.total_count} if isinstance(law, td.Binomial | td.Multinomial) else {}
    scaled = lambda logits, power: power * torch.where(power == 0, 0.0, logits)
    if type(law) in (dist.Bernoulli, dist.Binomial):
        return type(law)(logits=scaled(torch.sub(*log_odds(law)), power), **trials)
    if isinstance(law, td.Categorical):
        return dist.Categorical(logits=scaled(log_probs(law), power[..., None]))
    if type(law) in (dist.OneHotCategorical, dist.Multinomial):
        return type(law)(logits=scaled(log_probs(internals.categorical_in(law)), power[..., None]), **trials)
    return law


def powered(law: Any, power: torch.Tensor) -> Any:
    """The conjugate law whose density is proportional to that of `law` raised to `power`, or None."""
    kind, shape = type(law), lambda counts, power: power * (counts - 1) + 1
    if kind in (dist.Bernoulli, dist.Categorical):
        return starting_law(law, power)
    if kind is dist.Uniform:
        return law
    if kind is dist.Beta:
        return dist.Beta(shape(law.concentration1, power), shape(law.concentration0, power))
    if kind is dist.Dirichlet:
        return dist.Dirichlet(shape(law.concentration, power[..., None]))
    if not (power > 0).all():
        return None
    if kind is dist.Gamma:
        return dist.Gamma(shape(law.concentration, power), law.rate * power)
    if kind is dist.Exponential:
        return dist.Exponential(law.rate * power)
    if kind is dist.Normal:
        return dist.Normal(law.loc, law.scale / power.sqrt())
    if kind is dist.MultivariateNormal:
        return dist.MultivariateNormal(law.loc, scale_tril=law.scale_tril / power.sqrt()[..., None, None])
    return None
