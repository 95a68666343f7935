"""Refuses, before any planning, a problem that can never be certified."""

import torch

from ..core.errors import ModelError
from ..core.objectives import Objective
from ..inference.batched.parts import Blocks
from ..inference.batched.product import ProductBeliefs
from ..inference.batched.state import State
from ..inference.batched.weighted import WeightedBeliefs

_REMEDY = "Give the Problem a certificate(history) function, or use Budget or Price."
MAX_CHECKED_PAIRS = 2**31


def check_certifiable(root: State, objective: Objective) -> None:
    """Raise a `ModelError` under `Certificate` if, in some world, no amount of computation gives a proof."""
    if not objective.needs_proof or root.mdp.problem.certificate or root.certified()[0]:
        return
    beliefs = root.beliefs
    if not beliefs.exact:
        raise ModelError(f"Particles can miss a possible world, so they can't certify a decision. {_REMEDY}")
    if isinstance(beliefs, WeightedBeliefs):
        provable = not root.mdp.static or _separable(beliefs, root.actions.options[root.actions.costs.isfinite()])
    else:
        provable = isinstance(beliefs, ProductBeliefs) and _revealable(root, beliefs)
    if not provable:
        raise ModelError(
            "This problem can't be certified: in some worlds, no outcomes can rule out all the worlds in which "
            f"the decision has a loss. {_REMEDY}"
        )


def _separable(beliefs: WeightedBeliefs, options: torch.Tensor) -> bool:
    """Whether, for each true world, the worlds that could give all of its outcomes share a flawless decision."""
    tables = [beliefs.tables.likelihood(option).probs > 0 for option in options.tolist()]
    supports, kinds = torch.cat([beliefs.weights.T > 0, *tables], -1).float().unique(dim=0, return_inverse=True)
    if len(supports) ** 2 * supports.shape[1] > MAX_CHECKED_PAIRS:
        return True  # too many to check, so leave it to the search
    faults = beliefs.tables.faults.float()
    faults = faults.new_zeros(len(supports), faults.shape[1]).index_add_(0, kinds, faults)
    return all(((piece @ (1 - supports).T == 0).float() @ faults == 0).any(-1).all() for piece in supports.split(512))


def _revealable(root: State, beliefs: ProductBeliefs) -> bool:
    """Whether running everything once certifies, for outcomes spread over their whole range."""
    readings = [reading for kernel in beliefs.catalogue.kernels for reading in kernel.readings]
    partial = [
        r
        for r in readings
        if r.family == "finite" and not r.terms[1].all() and r.terms[1].sum(0).max() > r.terms[1].max(0).min()
    ]
    if not root.mdp.static:  # unlocking may do it, which only the search can tell
        return True
    if partial:  # repeats may do it
        return any(reading.family != "finite" for reading in readings) or _exhaustible(root, beliefs)
    stream = torch.Generator().manual_seed(0)
    after = beliefs.take(root.ids.expand(64))
    for option in root.actions.options[root.actions.costs.isfinite()]:
        after, _ = after.drawn(
            option.expand(64),
            lambda _: torch.rand(64, generator=stream, dtype=torch.float32).to(root.budget) * 0.98 + 0.01,
        )
    return bool(after.flawless().any(-1).all())


def _exhaustible(root: State, beliefs: ProductBeliefs) -> bool:
    """Whether seeing every outcome that a world allows certifies, in a sample of worlds, for finite readings."""
    part = next(part for part in beliefs.parts if isinstance(part, Blocks) and part.family.name == "finite")
    possible = part.state[0].isfinite().double().cpu()
    truths = torch.multinomial(possible, 64, True, generator=torch.Generator().manual_seed(0))
    after = beliefs.take(root.ids.expand(64))
    for option in root.actions.options[root.actions.costs.isfinite()]:
        readings = beliefs.catalogue.kernels[int(option)].readings
        allowed = [[r.terms[0][r.terms[1][:, value] > 0] for value in truths[r.block].tolist()] for r in readings]
        for turn in range(max((len(values) for own in allowed for values in own), default=0)):
            outcomes = [[float(values[turn % len(values)]) for values in own] for own in allowed]
            after = after.updated(option.expand(64), root.budget.new_tensor(outcomes).T)
    return bool(after.flawless().any(-1).all())
