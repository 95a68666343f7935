"""Scores the outcomes of many kernels of one family in one call, which spares most of their overhead."""

from typing import Any

import pyro.distributions as dist
import torch

from ..program.distributions import log_density

# Families of one number whose parameters are all they hold.
_POOLED = frozenset(
    {dist.Bernoulli, dist.Binomial, dist.NegativeBinomial, dist.Poisson, dist.Exponential, dist.Gamma}
    | {dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic}
)
MAX_OUTCOMES = 8  # with more, copying the parameters for each costs more than a call


class Pool:
    """Collects distributions in one world, each with its outcomes and its place among the scores."""

    def __init__(self) -> None:
        self._families: dict[tuple[Any, tuple[str, ...]], list[tuple[int, Any, torch.Tensor]]] = {}

    def add(self, place: int, site: Any, outcomes: torch.Tensor) -> bool:
        """Take what `Kernel.shortcut` found, if it can be pooled."""
        if not isinstance(site, tuple) or type(site[1]) not in _POOLED or site[1].batch_shape:
            return False
        law = site[1]
        names = tuple(name for name in law.arg_constraints if name in vars(law))
        if len(outcomes) > MAX_OUTCOMES or {"probs", "logits"} <= set(names):
            return False
        self._families.setdefault((type(law), names), []).append((place, law, outcomes))
        return True

    def joined(self, scores: list[torch.Tensor | None]) -> torch.Tensor:
        """`scores` end to end, with those of the pool in place of each None."""
        found = [part for part in scores if part is not None]
        spans = [(place, len(part)) for place, part in enumerate(scores) if part is not None]
        for (family, names), members in self._families.items():
            laws = [law for _, law, outcomes in members for _ in range(len(outcomes))]
            pooled = family(**{name: torch.stack([vars(law)[name] for law in laws]) for name in names})
            found.append(log_density(pooled, torch.cat([outcomes for _, _, outcomes in members])[:, 0], soft=True))
            spans += [(place, len(outcomes)) for place, _, outcomes in members]
        places = [place for place, size in spans for _ in range(size)]
        joined = torch.cat(found)
        return joined if places == sorted(places) else joined[torch.tensor(places).argsort(stable=True)]
