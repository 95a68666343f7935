"""Reads each sample site as Pyro does, and leaves only plain draws, observations and weights."""

from collections.abc import Callable, Container
from typing import Any, TypeAlias

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import distributions as td

from ..core.errors import ModelError
from ..core.internals import is_site
from .compounds import Compound, anywhere, has_atoms, parts_of, restated
from .distributions import Unusable, core, expanded_core, family_of, log_density, shape_of
from .powers import raised, starting_law, with_power
from .promotion import varies
from .sites import Supply
from .supports import bijection

# (site name, distribution, what it adds to the log joint beyond the density of a bare draw)
Tilt: TypeAlias = Callable[[str, Any, Callable[[], torch.Tensor]], None]

_REFUSED = {
    dist.SpanningTree: "does not say which sets of edges are trees. Draw the edges' weights, and compute the tree",
    dist.TruncatedPolyaGamma: "draws from only a rough likeness of its density. Write the logistic model directly",
    dist.SineBivariateVonMises: "has a sampler that strays from its density. Draw two VonMises angles in turn",
    dist.Unit: "is a weight, with nothing to draw. Use pyro.factor in the prior",
    dist.Rejector: "has no stated support. Draw from the proposal, and weigh it with pyro.factor in the prior",
}


def _check_drawable(law: Any) -> None:
    if type(law) in _REFUSED:
        raise Unusable(f"{type(law).__name__} {_REFUSED[type(law)]}.")
    for part in parts_of(law):
        _check_drawable(part)


class Meaning(Messenger):
    """Stands between a user's function and `sites.run`.

    In the prior, scales, masks and the log density of a `Delta` go to `tilt`. A kernel has none and refuses them,
    since its outcomes would be simulated by one law and weighed by another. A site with atoms is drawn part by
    part in the prior, and in a kernel if it is named in `split`.
    """

    def __init__(self, who: str, supply: Supply, tilt: Tilt | None = None, split: Container[str] = ()) -> None:
        super().__init__()
        self.who, self.supply, self.tilt, self.split = who, supply, tilt, split

    def around(self, function: Callable[[], Any]) -> Callable[[], Any]:
        def read() -> Any:
            with self:
                return function()

        return read

    def _process_message(self, msg: Any) -> None:
        if is_site(msg) and isinstance(msg["fn"], td.Distribution):
            try:
                self._read(msg)
            except Unusable as error:
                raise Unusable(f"In {self.who}, site {msg['name']!r}: {error}") from None

    def _read(self, msg: Any) -> None:
        name, law, given = msg["name"], msg["fn"], msg["value"]
        if isinstance(inner := core(law), dist.Delta):
            if given is None or given is inner.v or not anywhere(torch.as_tensor(given != inner.v)):
                return self._delta(msg)
        elif given is None:
            _check_drawable(inner)
            if repeats := msg["args"][0] if msg["args"] else msg["kwargs"].get("sample_shape"):
                law, msg["args"], msg["kwargs"] = law.expand(torch.Size(repeats) + law.batch_shape), (), {}
            msg["fn"] = restated(law)
            return self._latent(name, msg)
        # A replayed value counts in the log joint just as an observed one does.
        msg["fn"], msg["is_observed"] = restated(law), True
        return None

    def _delta(self, msg: Any) -> None:
        """A value that is computed, as `poutine.reparam` leaves them too."""
        law, power = with_power(msg) or (expanded_core(msg["fn"]), torch.ones(()))
        scores, msg["is_observed"] = law.log_density, False
        if (self.tilt and varies(scores)) or anywhere((scores != 0) & (power != 0)):
            self._tilt(msg["name"], "is a Delta with a log density")(msg["name"], law, lambda: raised(scores, power))

    def _latent(self, name: str, msg: Any) -> None:
        law, power = with_power(msg) or (msg["fn"], None)
        inner = core(law)
        if isinstance(inner, dist.ImproperUniform) and self.tilt:
            transform, shape = bijection(law), shape_of(law)
            free = dist.Normal(torch.zeros(transform.inverse_shape(shape)), 1.0)
            law = dist.TransformedDistribution(free.to_event(free.loc.dim()), [transform])
            power = torch.zeros(())
        if power is not None and ((self.tilt and varies(power)) or anywhere(power != 1)):
            tilt = self._tilt(name, "is scaled, masked or in a subsampled plate")
            if has_atoms(law):
                raise Unusable(f"{family_of(law)} has atoms, so no density to scale or mask.")
            start = starting_law(law, power)
            value = self.supply(name, start)
            kept = value.clone()
            tilt(name, law, lambda: raised(log_density(law, kept), power) - log_density(start, kept).sum())
        elif self.tilt and isinstance(inner, dist.ProjectedNormal):  # a sphere has no coordinates
            free = dist.Normal(inner.concentration.expand(shape_of(law)), 1.0)
            value = torch.nn.functional.normalize(self.supply(f"{name}.direction", free), dim=-1)
        elif has_atoms(law) and (self.tilt or name in self.split or isinstance(inner.source, dist.Empirical)):
            value = self._parted(name, law)
        else:
            return
        msg["value"], msg["done"] = value, True

    def _parted(self, name: str, law: Any) -> torch.Tensor:
        if not has_atoms(law):
            return self.supply(name, law)
        compound: Compound = expanded_core(law)
        return compound.compose(lambda part, its: self._parted(f"{name}.{part}", its))

    def _tilt(self, name: str, what: str) -> Tilt:
        if self.tilt is None:
            raise ModelError(
                f"In {self.who}, site {name!r} {what}, which changes its likelihood but not its draws. Remove "
                "that, and widen the distribution if a result should count for less. To draw for some members of "
                "a plate, make a plate of just that size."
            )
        return self.tilt
