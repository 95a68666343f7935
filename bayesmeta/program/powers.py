"""Scales and masks. In Pyro's log joint, they raise each element's density to a power, which is 0 if masked."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import distributions as td

from .laws import WRAPPERS, expanded_core, log_density, log_odds, log_probs


def power_of(msg: Any) -> torch.Tensor | None:
    """The power of each batch element of `expanded_core(msg["fn"])`, or None if nothing sets one."""
    law, scale = msg["fn"], msg["scale"]
    factors = [] if isinstance(scale, float | int) and scale == 1 else [(scale, 0)]
    factors += [] if msg["mask"] is None else [(msg["mask"], 0)]
    depth = 0
    while isinstance(law, WRAPPERS):
        if isinstance(law, dist.MaskedDistribution):
            factors.append((law._mask, depth))
        depth += law.reinterpreted_batch_ndims if isinstance(law, td.Independent) else 0
        law = law.base_dist
    if not factors:
        return None
    power = torch.ones(expanded_core(msg["fn"]).batch_shape)
    shape = power.shape
    for factor, outside in factors:
        power = power * torch.as_tensor(factor)[(..., *[None] * (depth - outside))]
    return power.sum_to_size(shape)  # a factor that is wider than the site counts it that many times


def raised(scores: torch.Tensor, power: torch.Tensor) -> torch.Tensor:
    """The sum of log densities, each raised to its power."""
    return (power * torch.where(power == 0, 0.0, scores)).sum()


def observed_score(msg: Any, soft: bool) -> torch.Tensor:
    """What an `obs=` site or a factor adds to the log joint."""
    law, value, power = expanded_core(msg["fn"]), torch.as_tensor(msg["value"]).double(), power_of(msg)
    if power is None:
        return (log_density(law, value, soft) + torch.zeros(law.batch_shape)).sum()
    # The observations may be wider than the distribution, and the scale or mask as wide as they are.
    outer = msg["fn"]
    batch = torch.broadcast_shapes(outer.batch_shape, value.shape[: max(0, value.dim() - len(outer.event_shape))])
    power = power_of({**msg, "fn": outer if batch == outer.batch_shape else outer.expand(batch)})
    assert power is not None
    return raised(log_density(law, value, soft), power)


def starting_law(law: Any, power: torch.Tensor) -> Any:
    """What to draw a scaled or masked latent from. It reaches every value that the log joint allows."""
    inner = expanded_core(law)
    trials = {"total_count": inner.total_count} if isinstance(inner, td.Binomial | td.Multinomial) else {}
    scaled = lambda logits, power: power * torch.where(power == 0, 0.0, logits)
    if type(inner) in (dist.Bernoulli, dist.Binomial):
        return type(inner)(logits=scaled(torch.sub(*log_odds(inner)), power), **trials)
    if isinstance(inner, td.Categorical):
        return dist.Categorical(logits=scaled(log_probs(inner), power[..., None]))
    if type(inner) in (dist.OneHotCategorical, dist.Multinomial):
        return type(inner)(logits=scaled(log_probs(inner._categorical), power[..., None]), **trials)
    return inner


def powered(law: Any, power: torch.Tensor) -> Any:
    """The conjugate law whose density is proportional to that of `law` raised to `power`, or None."""
    law = expanded_core(law)
    kind, shape = type(law), lambda counts, power: power * (counts - 1) + 1
    if kind in (dist.Bernoulli, dist.Categorical):
        return starting_law(law, power)
    if kind is dist.Uniform:
        return law
    if kind is dist.Beta:
        return dist.Beta(shape(law.concentration1, power), shape(law.concentration0, power))
    if kind is dist.Dirichlet:
        return dist.Dirichlet(shape(law.concentration, power[..., None]))
    if not ((power > 0) & (power < math.inf)).all():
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
