"""Sets two agents' forecasts side by side after the same results, which tells them apart sooner than gains do."""

from typing import NamedTuple

from torch import Tensor

from ..inference.batched.state import State
from .effort import Effort
from .race import GROUPS, margin
from .rollouts import RolloutEstimator, group_size

STEPS, CLEARER = 8, 0.98  # agents forecast after so many steps, and a rival must cut the errors to this
AGREED = 0.01  # forecasts agree if they differ by this share of the variance that the steps resolved


class Trial(NamedTuple):
    """Whether the rival forecast clearly better; and whether the two differ, with the holder not clearly better."""

    won: bool = False
    disputed: bool = False

    @classmethod
    def of(cls, root: State, rival: RolloutEstimator, holder: RolloutEstimator, effort: Effort, seed: int) -> "Trial":
        if effort.expired:
            return cls()
        rates = holder.base_policy.rates(holder.seen(root), holder.objective).masked_fill(~root.open, -1)[0]
        favourites = root.actions.labels[0, rates.topk(min(STEPS // 2, int(root.open.sum()))).indices]
        plan, size = favourites.repeat(STEPS)[:STEPS], group_size(effort.tuning / 4, rival.work(root).step, STEPS)
        if size < 4:
            return cls()
        (new, truth), (old, _) = (own.forecasts(root, plan, min(32, size), seed, effort) for own in (rival, holder))
        if rule := root.beliefs.scoring_rule:
            own, held = (-rule.score(forecasts, truth).view(GROUPS, -1).mean(-1) for forecasts in (new, old))
            return cls(bool(margin(CLEARER * held - own) > 0))
        new, old, truth = (own - own[:, root.leaders] for own in (new, old, truth))
        scales = truth.square().mean(0).sqrt() - truth.mean(0).clamp_max(0)  # so hopeless decisions count for little

        def sizes(errors: Tensor) -> Tensor:
            return (errors / scales.clamp_min(1e-300)).square().sum(-1).view(GROUPS, -1).mean(-1)

        own, held, apart = sizes(new - truth), sizes(old - truth), sizes(new - old).mean()
        differ = apart > AGREED * sizes(new - new.mean(0)).mean()
        return cls(bool(margin(CLEARER * held - own) > 0), bool(differ and margin(own - held) <= 0))
