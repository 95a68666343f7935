"""The episodes of an evaluation, and paired comparisons of its policies."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.arguments import brief
from ..core.errors import ArgumentError
from ..core.estimates import Estimate
from ..core.objectives import Objective
from ..core.plotting import interval_plot
from ..inference.arviz_data import Variable, coordinates, inference_data

if TYPE_CHECKING:
    import pandas as pd


def _mean(values: Any) -> Estimate:
    values = np.asarray(values, dtype=np.float64)
    with np.errstate(invalid="ignore"):
        error = values.std(ddof=1) / math.sqrt(len(values)) if len(values) > 1 else math.inf
        return Estimate(
            float(values.mean()) if len(values) else math.nan, math.inf if math.isnan(error) else float(error)
        )


@dataclass(repr=False, eq=False)
class Evaluation:
    """What `evaluate` found.

    Attributes:
        episodes: A row for each policy and episode. `loss` is realised in the true world; `total` is what the
            objective minimises, and is infinite for a certificate that the budget cut short.
        objective: The objective that the policies were given.
        seconds: The CPU time that each policy's episodes took.
        complete: False if the run was interrupted, so that only its finished episodes are here.
        effort: The `effort` that each `Dynamic` policy played at. Pass it to `Dynamic` to run the same in a `Study`.

    Example:
        >>> result = bm.evaluate(bm.problems.stopping(), {"a": bm.policies.Myopic()}, bm.Budget(2), episodes=8)
        >>> len(result.episodes), result.complete
        (8, True)
    """

    episodes: "pd.DataFrame"
    objective: Objective
    seconds: Mapping[Any, float]
    complete: bool
    effort: Mapping[Any, str]

    def _of(self, policy: Any) -> "pd.DataFrame":
        if policy not in self.seconds:
            raise ArgumentError(f"No policy is named {policy!r}; the names are {brief(list(self.seconds))}.")
        return self.episodes[[name == policy for name in self.episodes["policy"]] or slice(0)].set_index("episode")

    def summary(self) -> "pd.DataFrame":
        """Means by policy. `stderr` is that of `total`; to compare two policies use `compare`, which pairs.

        Returns:
            A row for each policy: `total`, `stderr`, `loss`, `cost`, `steps`, `certified`, any `gap`, and `episodes`.

        Example:
            >>> result = bm.evaluate(bm.problems.stopping(), {"a": bm.policies.Myopic()}, bm.Budget(2), episodes=8)
            >>> result.summary()["cost"].to_dict()
            {'a': 2.0}
        """
        import pandas as pd

        rows = []
        for own in map(self._of, self.seconds):
            total = _mean(own["total"])
            row = {"total": total.value, "stderr": total.stderr}
            row |= {column: _mean(own[column]).value for column in ("loss", "cost", "steps", "certified")}
            if "gap" in own:
                row |= {"gap": _mean(own["gap"]).value, "gap_stderr": _mean(own["gap"]).stderr}
            rows.append(row | {"episodes": len(own)})
        return pd.DataFrame(rows, pd.Index(list(self.seconds), name="policy", tupleize_cols=False))

    def compare(self, a: Any, b: Any) -> Estimate:
        """Compare two policies over the same worlds.

        Args:
            a, b: The policies' names.

        Returns:
            The mean of `a`'s total minus `b`'s. Negative means that `a` is better.

        Example:
            >>> twins = {"a": bm.policies.Myopic(), "b": bm.policies.Myopic()}
            >>> bm.evaluate(bm.problems.stopping(), twins, bm.Budget(2), episodes=8, seed=0).compare("a", "b").value
            0.0
        """
        first, second = self._of(a)["total"].align(self._of(b)["total"], join="inner")
        return _mean((first - second).where(first != second, 0.0))

    def plot(self, ax: Any = None) -> Any:
        """Draw each policy's mean total.

        Args:
            ax: The Matplotlib axes to draw on; by default, new ones.

        Returns:
            The axes.

        Example:
            >>> result = bm.evaluate(bm.problems.stopping(), {"a": bm.policies.Myopic()}, bm.Budget(2), episodes=8)
            >>> axes = result.plot()
        """
        summary = self.summary()
        labels = (f"mean {self.objective.total_name}, lower is better", "policy")
        best = min(summary.index, key=summary["total"].to_dict().get)
        return interval_plot(list(summary.index), list(summary["total"]), list(summary["stderr"]), best, labels, ax)

    def to_arviz(self) -> Any:
        """The episodes as draws in a `posterior` group, with a `policy` dimension.

        Returns:
            `InferenceData` under ArviZ 0.23, and a `DataTree` under 1.x.

        Example:
            >>> result = bm.evaluate(bm.problems.stopping(), {"a": bm.policies.Myopic()}, bm.Budget(2), episodes=8)
            >>> result.to_arviz().posterior.sizes["policy"]
            1
        """
        frames = [self._of(policy).drop(columns="policy") for policy in self.seconds]
        shared = sorted(set.intersection(*(set(frame.index) for frame in frames)))
        draws = {c: np.stack([f.loc[shared, c].to_numpy(float) for f in frames], -1)[None] for c in frames[0]}
        names = list(coordinates(self.seconds).values())
        return inference_data({"posterior": [Variable(c, values, "policy", names) for c, values in draws.items()]})

    def __repr__(self) -> str:
        notes = (f"{name!r} played at effort={effort!r}." for name, effort in self.effort.items())
        return "\n".join([self.summary().to_string(), *notes])
