"""Bounds the effort of a Bellman recursion."""

import math
from collections.abc import Callable

import numpy as np

from ..core.declined import Declined
from ..core.objectives import Objective
from ..inference.batched.state import State
from .effort import BATCH_OVERHEAD, Effort
from .transitions import Transitions

MAX_LAYER_NUMBERS = 150_000_000
MAX_DEPTH = 100_000
DIVES, MAX_DIVE = 16, 64
# Where another planner can take over, a recursion whose end is not in sight gets the first share of its limit. It gets
# the second if its bounds promise to meet by then, and the third once they are close enough to be of use.
ON_TRUST, ON_PROMISE, ON_MERIT = 0.05, 0.5, 0.7
# A shortlist cuts the growth of the first layers and may end it at any depth, so it gets to spend this share.
ON_TRIAL = 0.2
# A cut-off solution is kept only if it pins the gain down to this share of what is at stake.
MAX_SLACK = 0.01

TOO_LARGE = Declined(
    f"The problem is too large to solve exactly: the limit is {Effort.transitions:,} transitions, and fewer for "
    "large beliefs or functions of the history. A smaller budget may fit."
)


class Allowance:
    """Counts the work of a recursion, and foresees from the layers' growth whether it will pass `limit`."""

    def __init__(self, root: State, objective: Objective, shortlisted: bool, limit: float, effort: Effort) -> None:
        offered, price = root.open.shape[1], objective.price
        self.limit, self.effort, self.spent, self.transitions = limit, effort, 0.0, 0
        self.numbers, self.per_transition, _ = root.mdp.work
        # Most of a step's work is in rating the computations, which only a shortlist needs.
        self.root, self.weighing = root, 1 if shortlisted or not root.mdp.static else 0.2
        self.branching, self._trial = 2.0 * offered, ON_TRIAL * limit if shortlisted else 0.0
        self.sizes: list[int] = []
        self._layer = np.zeros(2)  # the states and transitions so far in this layer
        costs = root.actions.costs[root.actions.costs.isfinite()]
        cost = float(costs.max()) if len(costs) else 1.0
        self.steps_affordable = float(root.budget.max()) / cost if price else 0.0
        # From this depth every move is the last, and is valued without its transitions.
        summed = root.mdp.static and not objective.needs_proof
        self.last_layer = float(root.budget.max()) / root.mdp.cheapest - 1.999 if summed else math.inf
        # The depth that the growth can be trusted to last to: if the bounds never meet, and in any case.
        self.end = 0.0 if objective.needs_proof else float(root.budget.max()) / cost
        self.end = self.horizon = self.end if root.done is None else min(self.end, offered / 3)
        self._fee, self._stake, self._meeting = price * cost, math.inf, 0.0
        if price and self.end:
            self._stake = float(root.evpi_bound().max())
            self.horizon = min(self.end, self._stake / (16 * self._fee))
        self._gap = 0, self._stake
        # Functions of the history may end the growth at any depth, so only a look ahead can tell.
        self.unscouted = not root.mdp.static and root.mdp.problem.order_matters

    @property
    def per_state(self) -> float:
        return self.weighing * self.root.mdp.work.step

    @property
    def piece_size(self) -> int:
        return max(1, int(min(min(2**16, 2**21 / self.numbers) / self.branching, 1e8 / self.per_state)))

    def may_end_early(self, depth: int) -> bool:
        return self.steps_affordable > 3 * depth

    def narrowed(self, depth: int, gap: float) -> None:
        """Note the `gap` between the root's bounds at that depth, and foresee the first at which they might meet.

        That is if it goes on shrinking geometrically, and by each step's price besides. Both err on the early side.
        """
        (earlier, before), self._gap = self._gap, (depth, gap)
        if self._fee and 0 < gap < math.inf and 0 < before < math.inf:
            rate, steps = max(1e-12, math.log(before / gap) / (depth - earlier)), gap / self._fee
            size = math.log1p(rate * steps)  # for Winitzki's approximation of Lambert's W
            self._meeting = min(self.end, depth + size * (1 - math.log1p(size) / (2 + size)) / rate)

    def charge(self, states: int, transitions: int) -> bool:
        """Count some work, and return whether the total is still tolerable."""
        self._layer += states, transitions
        self.branching = max(1.0, self._layer[1] / self._layer[0])
        self.transitions += transitions
        self.spent += 2 * BATCH_OVERHEAD + states * self.per_state + transitions * self.per_transition
        return self.spent <= 1.5 * self.limit and self.transitions <= 1.5 * self.effort.transitions

    def holds(self, states: int) -> bool:
        return states * self.numbers <= MAX_LAYER_NUMBERS

    def _worth_foreseeing(self, depth: int) -> bool:
        return 3 <= depth < max(self.horizon, self._meeting) and self.spent > 0.02 * self.limit

    def outgrown(self, frontier: list[State], depth: int, moves: Callable[[State], Transitions | Declined]) -> bool:
        """Whether random dives from an unmerged `frontier` show far too many states below it. It looks only once.

        Each dive's product of branchings is an unbiased count (Knuth, 1975), so by Markov's inequality most dives
        are very unlikely to pass four times the limit when the truth is within it.
        """
        if not self.unscouted or not self._worth_foreseeing(depth):
            return False
        self.unscouted, rng = False, np.random.default_rng(0)
        sizes, most = np.array([len(state) for state in frontier]), 4 * self.limit / self.per_state
        passed = 0
        for state, dives in zip(frontier, rng.multinomial(DIVES, sizes / sizes.sum()), strict=True):
            state = state.take(state.ids.new_tensor(rng.integers(len(state), size=dives)))
            counts = np.full(dives, float(sizes.sum()))
            for _ in range(depth, int(min(max(self.horizon, self._meeting), depth + MAX_DIVE)) if dives else 0):
                if self.effort.expired or isinstance(steps := moves(state), Declined):
                    break
                width = steps.gains.shape[1]
                rows = (steps.moves // width).cpu().numpy()
                own = np.array([rng.choice(np.flatnonzero(rows == row)) for row in np.unique(rows)], dtype=int)
                counts = (counts * np.bincount(rows, minlength=len(counts)))[rows[own]]
                passed += int((counts > most).sum())
                own, counts = own[counts <= most], counts[counts <= most]
                if not len(own):
                    break
                state = state.take(steps.moves[own] // width).updated(steps.moves[own] % width, steps.outcomes[own])
        return passed > 0.75 * DIVES

    def allows(self, states: int, depth: int) -> bool:
        """Whether to expand a layer of that many states."""
        self.sizes.append(states)
        self._layer[:] = 0
        if 2 <= depth < self.horizon - 1 and not self.holds(states * states // self.sizes[-2] // 4):
            return False  # growth seldom falls by three quarters in one step
        needs = self._needs(depth, self.horizon if self._worth_foreseeing(depth) else depth)
        if needs > 1 or depth > MAX_DEPTH:
            return False
        if needs <= ON_TRUST or self.spent < self._trial or not self._meeting:
            return True
        share = ON_MERIT if self._gap[1] <= MAX_SLACK * self._stake else ON_PROMISE
        return self._needs(depth, self._meeting) <= share or self._needs(depth, self.end, 1.0) <= 1

    def _needs(self, depth: int, until: float, trust: float = 0.25) -> float:
        """The share of the limits needed to go on `until` that depth, counting `trust` of the states foreseen."""
        states, layers = float(self.sizes[-1]), 1.0
        if self.root.mdp.static and until > depth:
            # Counts of merged histories grow like a power of the depth, whose exponent only rises.
            earlier, until = depth - max(1, depth // 8), min(until, 1e15)
            power = max(0.0, math.log(states / self.sizes[earlier]) / math.log(depth / earlier)) if earlier else 0.0
            rise = math.expm1(min(99, (power + 1) * math.log(until / depth)))
            states, layers = max(states, trust * states * depth / (power + 1) * rise), until - depth
        branching = self.branching if depth < self.last_layer else 0
        work = self.spent + 2 * BATCH_OVERHEAD * layers + states * (self.per_state + branching * self.per_transition)
        return max(work / self.limit, (self.transitions + states * branching) / self.effort.transitions)
