"""Agents' beliefs under a scoring rule, where the decision is a report about the target."""

from dataclasses import dataclass

from torch import Tensor

from ..inference.scoring_rules import Logarithmic, Quadratic, ScoringRule
from .linear_gaussian import LinearGaussian
from .mean_field import MeanField, quadratic_forms

SPARE_MEMBERS = 2  # a report of chances counts the first one as so many more members of the ensemble


@dataclass(frozen=True)
class LinearReporter(LinearGaussian):
    """A Normal belief, whose `means` forecast the rule's table."""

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


@dataclass(frozen=True)
class PartReporter(MeanField):
    """Separate weights on each part, under `SquaredError`."""

    @property
    def scoring_rule(self) -> ScoringRule | None:  # type: ignore[override]
        return self.model.tables.scoring_rule

    def myopic(self, options: Tensor) -> Tensor:
        """Or what each of a few runs gains, where they tell only together."""
        slopes, (_, covariances, resolves) = self._slopes(), self.moments
        worth = Quadratic.curvature(self.means[0])[:, None]
        wholes, steps = (
            quadratic_forms(covariances, slopes) @ worth,
            quadratic_forms(resolves, slopes[:, :, None]) @ worth,
        )
        return self._at(steps.maximum((self._hopes() * wholes)[..., None]), options)[..., 0]
