"""Bounds the effort of a Bellman recursion."""

import math

from ..core.objectives import Certificate, Objective
from ..inference.batched.state import State

MAX_TRANSITIONS = 40_000_000
MAX_LAYER_NUMBERS = 150_000_000
MAX_DEPTH = 100_000


class TooLarge(Exception):
    """The states would take more effort than was allowed."""


class Allowance:
    """Counts work by a formula, and gives up as soon as the layers' growth shows that it will be too much."""

    def __init__(self, root: State, objective: Objective, shortlisted: bool, seconds: float) -> None:
        offered, price = root.open.shape[1], objective.price
        self.limit, self.spent, self.transitions = seconds, 0.0, 0
        self.numbers = root.rules.beliefs.footprint(offered)[0] + (0 if root.rules.static else 100)
        self.per_transition = 1.2e-7 + self.numbers * 3e-9 + (0 if root.rules.static else 5e-6)
        self.root, self.weighing = root, 1 if shortlisted or not root.rules.static else 0.2
        self.branching = 2.0 * offered
        self.sizes: list[int] = []
        costs = root.menu.costs[root.menu.costs.isfinite()]
        cost = float(costs.max()) if len(costs) else 1.0
        self.steps_affordable = float(root.budget.max()) / cost if price else 0.0
        # The depth that the growth can be trusted to last to.
        self.horizon = (
            0.0 if isinstance(objective, Certificate) or not root.rules.static else float(root.budget.max()) / cost
        )
        if price and self.horizon:
            self.horizon = min(self.horizon, float(root.headroom().max()) / (16 * price * cost))
        if root.done is not None:
            self.horizon = min(self.horizon, offered / 3)

    @property
    def per_state(self) -> float:
        return self.weighing * self.root.step_seconds

    @property
    def piece_size(self) -> int:
        return max(1, int(min(min(2**16, 2**21 / self.numbers) / self.branching, 0.1 / self.per_state)))

    def may_end_early(self, depth: int) -> bool:
        return self.steps_affordable > 3 * depth

    def charge(self, states: int, transitions: int) -> None:
        self.branching = max(1.0, transitions / states)
        self.transitions += transitions
        self.spent += 1.5e-3 + states * self.per_state + transitions * self.per_transition
        if self.spent > 1.5 * self.limit or self.transitions > 1.5 * MAX_TRANSITIONS:
            raise TooLarge

    def hold(self, states: int) -> None:
        if states * self.numbers > MAX_LAYER_NUMBERS:
            raise TooLarge

    def allow(self, states: int, depth: int) -> None:
        self.sizes.append(states)
        ahead = float(states)
        if depth >= 3 and self.horizon > depth and self.spent > 0.02 * self.limit:
            # Counts of merged histories grow like a power of the depth, whose exponent only rises.
            power = max(0.0, math.log(states / self.sizes[-2]) / math.log(depth / (depth - 1)))
            ahead = max(
                ahead,
                states * depth / (power + 1) * math.expm1(min(99, (power + 1) * math.log(self.horizon / depth))) / 4,
            )
        seconds = self.spent + ahead * (self.per_state + self.branching * self.per_transition)
        transitions = self.transitions + ahead * self.branching
        if seconds > self.limit or transitions > MAX_TRANSITIONS or depth > MAX_DEPTH:
            raise TooLarge
