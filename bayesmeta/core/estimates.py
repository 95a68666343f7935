"""Numbers with their Monte Carlo error, and tables of them by computation."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from .actions import STOP
from .history import Label
from .objectives import Objective
from .plotting import interval_plot

if TYPE_CHECKING:
    import pandas as pd

# Values this close, relative to the largest in their table, differ only by rounding.
TIE_TOLERANCE = 1e-9
# Values within this many standard errors of each other count as tied.
TIED_WITHIN = 2.0
MAX_ROWS_SHOWN = 30


@dataclass(frozen=True)
class Estimate:
    """A value with its standard error.

    Attributes:
        value: The estimate.
        stderr: Its standard error, from all Monte Carlo sources.
        upper: A bound on the true value from above. It defaults to three standard errors over `value`.
        exact: Whether nothing was sampled or cut off.
        lower_bound: Whether `value` is that of the best plan found, so that the true value lies between it and
            `upper`. Printing then says so.

    Example:
        >>> bm.Estimate(1.0, stderr=0.5).upper
        2.5
        >>> print(bm.Estimate(1.0, stderr=0.01, upper=1.2, lower_bound=True))
        1 ± 0.01 (lower bound; upper 1.2)
    """

    value: float
    stderr: float = 0.0
    upper: float = math.nan
    exact: bool = False
    lower_bound: bool = False

    def __post_init__(self) -> None:
        if math.isnan(self.upper):
            object.__setattr__(self, "upper", self.value + 3 * self.stderr)

    def shifted(self, amount: float) -> "Estimate":
        """The estimate of this quantity plus a known `amount`."""
        return replace(self, value=self.value + amount, upper=self.upper + amount)

    def __float__(self) -> float:
        return self.value

    def __format__(self, spec: str) -> str:
        value = format(self.value, spec or ".6g" if self.exact else spec or ".4g")
        error = f" ± {format(self.stderr, spec or '.2g')}" if self.stderr else ""
        upper = f"; upper {format(self.upper, spec or '.4g')}" if math.isfinite(self.upper) else ""
        return value + error + f" (lower bound{upper})" * self.lower_bound

    def __str__(self) -> str:
        return format(self)


class Values(Mapping[Label, Estimate]):
    """An `Estimate` for each available, affordable computation, in declaration order.

    Attributes:
        quantity: What was estimated, such as "myopic VOC".
        costs: The cost of each computation.
        objective: The objective that the values are for, if any. Under a `Price` they are net of cost.
        best: The computation to run, or `STOP` when nothing is affordable or, under a `Price`, nothing pays.

    Example:
        >>> values = bm.myopic_voc(bm.infer(bm.problems.bernoulli_arms(2)))
        >>> list(values), values.best, round(values[0].value, 4)
        ([0, 1], 0, 0.0833)
    """

    def __init__(
        self,
        estimates: Mapping[Label, Estimate],
        quantity: str,
        costs: Mapping[Label, float],
        objective: Objective | None = None,
        best: Label | None = None,
    ) -> None:
        self._estimates = dict(estimates)
        self.quantity, self.objective = quantity, objective
        self._net, self._proving = (objective.stops_early, objective.needs_proof) if objective else (False, False)
        self.costs = {computation: costs[computation] for computation in estimates}
        self.best = self._highest() if best is None else best

    def _highest(self) -> Label:
        if not self:
            return STOP
        values = [estimate.value for estimate in self.values()]
        price = self.objective.price if self.objective else 0.0
        finite = [abs(value) for value in values if math.isfinite(value)]
        slack = TIE_TOLERANCE * (max(finite, default=0.0) + price * min(self.costs.values()))
        top = max(values)
        if self._net and top <= slack:
            return STOP
        tied = [computation for computation, value in zip(self, values, strict=True) if value >= top - slack]
        worthless = top <= slack and not self._proving
        return min(tied, key=self.costs.__getitem__) if worthless else tied[0]

    def __getitem__(self, computation: Label) -> Estimate:
        return self._estimates[computation]

    def __iter__(self) -> Iterator[Label]:
        return iter(self._estimates)

    def __len__(self) -> int:
        return len(self._estimates)

    @property
    def title(self) -> str:
        """The quantity, saying whether cost has been taken off."""
        if "VOC" not in self.quantity or self._proving:
            return self.quantity
        return f"{'net' if self._net else 'gross'} {self.quantity}"

    def to_frame(self) -> "pd.DataFrame":
        """The values as a table.

        Returns:
            One row a computation. For a VOC, `gross` leaves out the price of its own cost; `net` counts it.

        Example:
            >>> frame = bm.myopic_voc(bm.infer(bm.problems.bernoulli_arms(2)), bm.Price(0.01)).to_frame()
            >>> frame[["gross", "net"]].round(4).values.tolist()
            [[0.0833, 0.0733], [0.0833, 0.0733]]
        """
        import pandas as pd

        fields = ["value", "stderr", "upper", "exact", "lower_bound"]
        frame = pd.DataFrame(
            [[getattr(estimate, field) for field in fields] for estimate in self.values()],
            index=pd.Index(list(self), name="computation", tupleize_cols=False),
            columns=fields,
        )
        frame["cost"] = list(self.costs.values())
        if self.title != self.quantity:
            frame["gross"] = frame["value"] + frame["cost"] * (self.objective.price if self.objective else 0)
            frame["net"] = frame["value"]
        return frame

    def _shown(self) -> list[Label]:
        leading = set(sorted(self, key=lambda computation: -self[computation].value)[:MAX_ROWS_SHOWN])
        return [computation for computation in self if computation in leading or computation == self.best]

    def plot(self, ax: Any = None) -> Any:
        """Draw the values, the highest 30 if there are more.

        Args:
            ax: The Matplotlib axes to draw on; by default, new ones.

        Returns:
            The axes.

        Example:
            >>> axes = bm.myopic_voc(bm.infer(bm.problems.bernoulli_arms(2))).plot()
        """
        shown = self._shown()
        values, errors = [self[c].value for c in shown], [self[c].stderr for c in shown]
        uppers = {row: self[c].upper for row, c in enumerate(shown) if self[c].lower_bound}
        title = self.title + ", lower bounds" * bool(uppers)
        ax = interval_plot(shown, values, errors, self.best, (title, "computation"), ax, uppers)
        ax.axvline(0, color="grey", linewidth=0.8)
        return ax

    def __repr__(self) -> str:
        shown = self._shown()
        width = max((len(str(computation)) for computation in shown), default=0)
        lines = [f"  {computation!s:<{width}}  {self[computation]}" for computation in shown]
        if len(shown) < len(self):
            lines.append(f"  and {len(self) - len(shown)} lower; see to_frame()")
        return "\n".join([f"{self.title} (best: {self.best!r})", *lines])
