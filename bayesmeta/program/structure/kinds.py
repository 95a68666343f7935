"""Recognises the distributions at sample sites, and supplies their values while a program is probed."""

from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger

from ...core.handlers import is_site
from ..powers import powered, with_power
from ..promotion import varies
from .tracing import Unstructured

GAUSSIAN = ("Normal", "MultivariateNormal", "LowRankMultivariateNormal")
_PARAMETERS = {
    "Beta": ("concentration1", "concentration0"),
    "Uniform": ("low", "high"),
    "Gamma": ("concentration", "rate"),
    "Exponential": ("rate",),
    "Dirichlet": ("concentration",),
    "Bernoulli": ("probs",),
    "Binomial": ("probs", "total_count"),
    "Categorical": ("probs",),
    "Poisson": ("rate",),
}
# Exact types: a subclass could have another density.
_KINDS = {getattr(dist, name): name for name in (*GAUSSIAN, *_PARAMETERS, "Delta")}


def law_of(name: str, fn: Any) -> tuple[str, Any]:
    """The kind of distribution at a site, and the distribution without any `to_event`."""
    while isinstance(fn, torch.distributions.Independent):
        fn = fn.base_dist
    if type(fn) not in _KINDS:
        raise Unstructured(f"site {name!r} is {type(fn).__name__}, which has no conjugate form")
    return _KINDS[type(fn)], fn


def gaussian_value(kind: str, law: Any, noise: torch.Tensor) -> torch.Tensor:
    """A Gaussian site's value, as an affine function of standard Normal `noise`."""
    noise = noise.reshape(law.batch_shape + law.event_shape)
    if kind == "Normal":
        return law.loc + law.scale * noise
    return law.loc + (law.scale_tril @ noise.unsqueeze(-1)).squeeze(-1)


def parameters(kind: str, law: Any) -> list[torch.Tensor]:
    """The tensors that fix a site's distribution. Gaussians give only their scale."""
    if kind in GAUSSIAN:
        return [law.scale if kind == "Normal" else law.scale_tril.diagonal(dim1=-2, dim2=-1)]
    return [getattr(law, name) for name in _PARAMETERS[kind]]


class Sites(Messenger):
    """Sets each random site to `supply(name, kind, law, observed)`, or lets it be drawn if that is None.

    In a `prior`, a scaled or masked site is replaced by the law of its density raised to that power.
    """

    def __init__(self, supply: Callable[[str, str, Any, Any], torch.Tensor | None], prior: bool = False) -> None:
        super().__init__()
        self.supply, self.prior = supply, prior
        self.names: set[str] = set()

    def _pyro_sample(self, msg: Any) -> None:
        name, fn = msg["name"], msg["fn"]
        if not is_site(msg):
            return
        if name in self.names:
            raise Unstructured(f"site {name!r} is drawn twice")
        self.names.add(name)
        if found := with_power(msg):
            fn = powered(*found) if self.prior and not varies(found[1]) else None
            if fn is None or (msg["value"] is not None and law_of(name, fn)[0] not in GAUSSIAN):
                raise Unstructured(f"site {name!r} is masked, scaled or subsampled")
        if msg["args"] or msg["kwargs"]:
            raise Unstructured(f"site {name!r} has a sample shape")
        kind, law = law_of(name, fn)
        if kind == "Delta":
            if msg["value"] is not None or torch.as_tensor(law.log_density).any():
                raise Unstructured(f"site {name!r} is a Delta that conditions the model")
            msg["value"] = law.v
        elif (value := self.supply(name, kind, law, msg["value"])) is not None:
            msg["value"] = value
