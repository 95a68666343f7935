"""What a study recommends and why, for a terminal, a notebook or a plot."""

import html
import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..core.actions import STOP, WAIT
from ..core.arguments import brief
from ..core.estimates import TIE_TOLERANCE, TIED_WITHIN, Estimate, Values
from ..core.history import Label
from ..core.objectives import Objective
from ..core.plotting import COLOURS, axes

ROWS_SHOWN = 10

Point = tuple[float, float]  # what had been spent, and a value then


def tied_with(computation: Label, values: Values) -> tuple[Label, ...]:
    """The other computations whose values can't be told from this one's."""
    own = values[computation]
    rounding = TIE_TOLERANCE * abs(own.value) + 1e-14
    return tuple(
        c
        for c, other in values.items()
        if c != computation
        and abs(other.value - own.value) <= TIED_WITHIN * math.hypot(own.stderr, other.stderr) + rounding
    )


@dataclass(frozen=True, repr=False)
class Advice:
    """What to do next and why. Made by `Study.recommend`.

    Attributes:
        choice: What `ask()` would return: a computation, `STOP` or `WAIT`.
        values: The dynamic VOC of each computation that could start now, averaged over any pending results.
        decision: What stopping now would take.
        risk: The expected loss of the Bayes decision. Under a utility it is `evpi.value`.
        evpi: What perfect information is worth.
        certified: Whether the decision is proved to have zero loss.
        exact_belief: Whether the posterior is exact, without which no stop is proved.
        surprises: A sentence for each computation whose results contradict the model.
        objective: The objective, with the budget that is neither spent nor reserved.

    Example:
        >>> study = bm.Study(bm.problems.bernoulli_arms(2), bm.Budget(1), history=[(0, 1)])
        >>> study.recommend().decision
        0
    """

    choice: Any
    values: Values
    decision: Any
    risk: float
    evpi: Estimate
    certified: bool
    exact_belief: bool
    surprises: tuple[str, ...]
    pending: tuple[Label, ...]
    spent: float
    objective: Objective
    _course: Callable[[], tuple[list[Point], list[Point]]] = field(compare=False)

    @property
    def value(self) -> Estimate | None:
        """The dynamic VOC of `choice`, net of cost under a `Price`. None for `STOP` and `WAIT`."""
        return self.values.get(self.choice)

    @property
    def ties(self) -> tuple[Label, ...]:
        """The other computations whose values equal that of `choice`, to within two standard errors."""
        return () if self.value is None else tied_with(self.choice, self.values)

    @property
    def proved(self) -> bool:
        """Whether `choice` is a `STOP` that no affordable plan can beat, not merely the best plan found."""
        if self.choice is not STOP or self.certified:
            return self.choice is STOP
        if self.objective.needs_proof:
            return False
        price = self.objective.price
        slack = TIE_TOLERANCE * price * min(self.values.costs.values(), default=0) + 1e-14
        # A sampled estimate may be bounded only by its error, so then perfect information must not pay.
        return all(
            self.exact_belief
            and estimate.upper <= slack
            and (estimate.lower_bound or not estimate.stderr or self.evpi.upper <= price * self.values.costs[c])
            for c, estimate in self.values.items()
        )

    @property
    def headline(self) -> str:
        """The advice in one sentence."""
        if self.choice is STOP:
            return f"Stop, and choose {self._decision}."
        if self.choice is WAIT:
            return f"Wait for {_listed(self.pending)}."
        return f"Run {self.choice!r} next."

    @property
    def reasons(self) -> tuple[str, ...]:
        """The sentences that explain the advice."""
        if self.choice is STOP:
            reasons = [self._why_stop()]
        elif self.choice is WAIT:
            reasons = [self._why_wait()]
        else:
            reasons = self._why_run()
        stopping = "The decision has" if self.choice is STOP else f"Stopping now would choose {self._decision}, with"
        reasons.append(f"{stopping} an expected loss of {self.risk:.4g}.")
        # If perfect information leaves no loss, the two are one quantity, and two figures would only confuse.
        same = math.isclose(self.evpi.value, self.risk, rel_tol=1e-6, abs_tol=4 * self.evpi.stderr)
        worth = f"{self.risk:.4g}, all of that loss" if same else str(self.evpi)
        reasons.append(f"Perfect information is worth {worth}. No computations can gain more.")
        left = f", and {self.objective.budget:.6g} is left" if math.isfinite(self.objective.budget) else ""
        waiting = f" Pending: {_listed(self.pending)}." if self.pending and self.choice is not WAIT else ""
        reasons.append(f"So far {self.spent:.6g} is spent{left}.{waiting}")
        if self.surprises:
            remedy = "Check those results, or widen the prior or the noise, before you rely on this advice."
            reasons.insert(0, " ".join(["The results contradict the model.", *self.surprises[:3], remedy]))
        return tuple(reasons)

    @property
    def _decision(self) -> str:
        if isinstance(self.decision, dict):
            likeliest = sorted(self.decision.items(), key=lambda item: -item[1])[:ROWS_SHOWN]
            return "the probabilities " + ", ".join(f"{name!r}: {chance:.3g}" for name, chance in likeliest)
        return repr(self.decision)

    def _why_run(self) -> list[str]:
        value = self.value
        if value is None:
            return ["The policy chose it, though a pending result may close it."]
        cost = f"It costs {self.values.costs[self.choice]:.6g}"
        how = " (exact)" if value.exact else "" if value.lower_bound else " (an estimate)"
        top = max(self.values, key=lambda computation: self.values[computation].value)
        if self.objective.needs_proof:
            extra = f"a proof expected to cost {-value.value:.4g} more than the" if value.value < -1e-9 else "the"
            reasons = [f"{cost}, and starts {extra} cheapest proof{'' if value.exact else ' found'}."]
        else:
            net = "net value" if self.objective.stops_early else "value"
            after = "the pending results and " * bool(self.pending)
            reasons = [f"{cost}. Its {net}, allowing for {after}the steps that may follow, is {value}{how}."]
        if self.ties:
            exactly = all(self.values[c].exact for c in (self.choice, *self.ties))
            reasons.append(f"It is tied{'' if exactly else ', within error,'} with {_listed(self.ties)}.")
        if top != self.choice and top not in self.ties:
            reasons.append(f"{top!r} has a higher value, {self.values[top]}, but was passed over.")
        return reasons

    def _why_wait(self) -> str:
        if not self.values:
            return "Nothing else is both available and affordable, so only the pending results can decide."
        return "Whether anything more is worth running turns on the pending results."

    def _why_stop(self) -> str:
        if self.certified:
            return "The decision is proved to have zero loss."
        if not self.values:
            unproved = " No decision is certified." if self.objective.needs_proof else ""
            return f"No computation is both available and affordable.{unproved}"
        top = max(self.values, key=lambda computation: self.values[computation].value)
        best = f"the best computation, {top!r}, has a net value of {self.values[top]}"
        if self.proved:
            return f"Stopping is proved optimal under the model: {best}."
        if self.values[top].value > 0:
            return f"The policy stops here, which is not proved optimal: {best}."
        bound = max(estimate.upper for estimate in self.values.values())
        room = f" A plan that was not tried could gain up to {bound:.3g}." if 0 < bound < math.inf else ""
        return f"Stopping is the best plan found, and is not proved optimal: {best}.{room}"

    def _rows(self) -> list[tuple[str, ...]]:
        """A heading, then the choice and the highest values."""
        ranked = sorted(self.values, key=lambda c: (c != self.choice, -self.values[c].value))
        rows = [(str(c), f"{self.values[c]}", f"{self.values.costs[c]:.6g}") for c in ranked[:ROWS_SHOWN]]
        more = [(f"and {len(ranked) - ROWS_SHOWN} more", "", "")] if len(ranked) > ROWS_SHOWN else []
        return [("computation", self.values.title, "cost"), *rows, *more] if rows else []

    def __repr__(self) -> str:
        rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        reasons = [textwrap.fill(text, 100, initial_indent="- ", subsequent_indent="  ") for text in self.reasons]
        return "\n".join([self.headline, *reasons, *([""] if table else []), *table])

    def _repr_html_(self) -> str:
        tagged = lambda tag, texts: "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)
        rows = "".join(f"<tr>{tagged('td' if n else 'th', row)}</tr>" for n, row in enumerate(self._rows()))
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{tagged("strong", [self.headline])}</p>'
            f"<ul>{tagged('li', self.reasons)}</ul>{f'<table>{rows}</table>' if rows else ''}</div>"
        )

    def plot(self, ax: Any = None) -> Any:
        """Draw the risk and the VOC of each choice against spend.

        `values.plot()` draws the present VOC of every computation.

        Args:
            ax: The Matplotlib axes to draw on; by default, new ones.

        Returns:
            The axes.

        Example:
            >>> axes = bm.Study(bm.problems.bernoulli_arms(2), bm.Budget(1)).recommend().plot()
        """
        ax, (risks, values) = axes(ax), self._course()
        ax.plot(*zip(*risks, strict=True), "o-", color=COLOURS[0], markersize=4, label="risk (expected loss)")
        if not self.objective.needs_proof:
            if values:
                name = f"{self.values.title} of each choice"
                ax.plot(*zip(*values, strict=True), "s-", color=COLOURS[1], markersize=4, label=name)
            if self.values:
                now = self.value or max(self.values.values(), key=float)
                name = f"{'next choice' if self.value else 'best computation'}{', a lower bound' * now.lower_bound}"
                name += " (bars: two standard errors)"
                ax.errorbar(self.spent, now.value, 2 * now.stderr, fmt="D", color=COLOURS[3], capsize=3, label=name)
                if now.lower_bound and math.isfinite(now.upper):
                    ax.plot(self.spent, now.upper, "v", color="grey", label="its upper bound")
        ax.axhline(0, color="grey", linewidth=0.8)
        ax.set_title(textwrap.shorten(self.headline, 70), parse_math=False)
        ax.set(xlabel="cost spent", ylabel="loss, in the problem's units")
        ax.legend(frameon=False)
        return ax


def _listed(labels: tuple[Label, ...]) -> str:
    names = [brief(label) for label in labels[:6]]
    names = names if len(labels) <= 6 else [*names[:5], f"{len(labels) - 5} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
