"""The linear-Gaussian agent under a scoring rule, where the decision is a report about the target."""

from dataclasses import dataclass

from torch import Tensor

from ..inference.scoring_rules import Logarithmic, ScoringRule
from .linear_gaussian import LinearGaussian

SPARE_MEMBERS = 2  # a report of chances counts the first one as so many more members of the ensemble


@dataclass(frozen=True)
class LinearReports(LinearGaussian):
    """Its `means` are forecasts of the rule's table."""

    @property
    def scoring_rule(self) -> ScoringRule | None:  # type: ignore[override]
        return self.first.scoring_rule

    @property
    def means(self) -> Tensor:
        means = super().means
        if not isinstance(self.scoring_rule, Logarithmic):
            return means
        spare = SPARE_MEMBERS / len(self.ensemble.design) if self.ensemble else 0.0
        return means.clamp_min(0).lerp(self.first.means[self.origins], spare)

    def myopic(self, options: Tensor) -> Tensor:
        """To second order in the moves of the forecasts."""
        assert self.scoring_rule is not None
        squares = self._slopes(*self._forecast(options)[:2]).square().sum(2)
        return (squares @ self.scoring_rule.curvature(self.means)[..., None])[..., 0]
