"""Refuses, before any planning, a problem that can never be certified."""

from ..core.errors import ModelError
from ..core.objectives import Objective
from ..inference.batched.base import Possibilities, required
from ..inference.batched.state import State

_REMEDY = "Give the Problem a certificate(history) function, or use Budget or Price."


def check_certifiable(root: State, objective: Objective) -> None:
    """Raise a `ModelError` under `Certificate` if, in some world, no amount of computation gives a proof."""
    if not objective.needs_proof or root.mdp.problem.certificate or root.certified()[0]:
        return
    beliefs = root.beliefs
    if not beliefs.exact:
        raise ModelError(f"Particles can miss a possible world, so they can't certify a decision. {_REMEDY}")
    offered = root.actions.options[root.actions.costs.isfinite()]
    if root.mdp.static and not required(beliefs, Possibilities).provable(offered):  # else only the search can tell
        raise ModelError(
            "This problem can't be certified: in some worlds, no outcomes can rule out all the worlds in which "
            f"the decision has a loss. {_REMEDY}"
        )
