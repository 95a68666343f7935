"""How many steps a problem may take, which decides whether rollouts take them in blocks."""

import torch

from ..conjugate.knowledge_gradient import excess
from ..core.objectives import Objective
from ..inference.batched.likelihoods import Tabulated
from ..inference.batched.state import State

# A horizon is long from this many steps, or the second if they are weak; and this many for each computation.
LONG, LONG_IF_WEAK, LONG_FOR_EACH = 500, 128, 30
PATIENCE = 4  # a plan that can stop early goes about as far as a fixed one at a price this many times lower


def is_long(root: State, objective: Objective) -> bool:
    """Whether the best plan may repeat computations too often for rollouts to take single steps."""
    if not root.mdp.static or root.done is not None or objective.needs_proof:
        return False
    many, weak = (max(own, LONG_FOR_EACH * root.open.shape[1]) for own in (LONG, LONG_IF_WEAK))
    if objective.budget < weak * root.mdp.cheapest or not root.open.any():
        return False
    costs, price = root.actions.costs[0], objective.price / PATIENCE
    if not price:  # no rollout runs far past the mean length, so exact beliefs last longer
        return objective.budget >= (1 + root.beliefs.exact) * many * root.mdp.cheapest
    if root.beliefs.scoring_rule:  # n runs gain about n / (n + worth) of the whole
        whole = root.evpi_bound()
        worth = whole / root.myopic()[0]
        runs = (whole * worth / (price * costs)).sqrt() - worth
        return bool((runs.minimum(objective.budget / costs) >= weak).any())
    gaps, sds, worth = (own[0] for own in root.normal_approximation())
    # A belief far from Normal, or several computations together, may gain what no rating shows.
    spend, quickest = (PATIENCE * worth * costs).nan_to_num(torch.inf, torch.inf).min(0)
    spend = spend.minimum(root.evpi_bound()[0] / (PATIENCE * objective.price)).clamp_max(objective.budget)
    if spend >= weak * costs[quickest]:
        return True
    repeats = (2.0 ** torch.arange(40).to(costs)[:, None]).minimum(objective.budget / costs).clamp_min(1)
    gains = excess(gaps, sds * (repeats / (repeats + worth)).sqrt()[..., None]).sum(-1)
    best = (gains - price * costs * repeats).nan_to_num(-torch.inf).flatten().max(0)
    listed = isinstance(root.beliefs, Tabulated)
    return bool(best.values > 0 and repeats.flatten()[best.indices] >= (weak if listed else many))
