"""Turns any policy into a study's next move."""

import random
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ..core import seeds
from ..core.actions import STOP, WAIT, Stop
from ..core.arguments import brief
from ..core.errors import ArgumentError, BayesmetaError, LimitError, PolicyError
from ..core.estimates import Values
from ..core.history import Label
from ..core.objectives import Objective
from ..inference.belief import Belief
from ..planning.dynamic import Options, dynamic_voc
from ..planning.solver import Optimal
from ..policies import Dynamic, Myopic
from ..policy import Policy, checked_decision, resolved
from ..program.sandbox import seeded
from ..program.structure.tracing import Unstructured
from ..voc.myopic import affordable
from ..voc.perfect import evpi
from .advice import tied_with
from .fantasies import fantasy_beliefs
from .pending import base_rates, choose_with_pending

VOTERS = 9


@dataclass(frozen=True)
class Move:
    """A computation, `STOP` or `WAIT`; any dynamic VOC behind it; and any decision of the policy's own."""

    choice: Any
    values: Values | None = None
    stop: Stop | None = None


def settled(belief: Belief, objective: Objective) -> bool:
    """Whether the decision is proved beyond improving, so that no result can matter."""
    if not belief.certifies:
        return False
    # A loss of the user's own may go below zero.
    return objective.needs_proof or not belief.problem.loss or evpi(belief, seed=0).upper < 1e-12


class Chooser:
    """A move depends on the belief, objective and seed alone. What is kept between moves only saves time."""

    def __init__(self, policy: Callable[..., Any] | None) -> None:
        if isinstance(policy, type) or not (policy is None or callable(policy)):
            raise ArgumentError(
                f"policy must be a function of (belief, objective), such as policies.Myopic(), not {brief(policy)}."
            )
        self._policy = Dynamic() if policy is None else policy
        self._options = self._policy.options if isinstance(self._policy, Dynamic) else Options()
        self._solved: Optimal | None = None

    @property
    def follows_values(self) -> bool:
        return type(self._policy) is Dynamic

    def values(self, belief: Belief, objective: Objective, seed: int) -> Values:
        """Dynamic VOC, averaged over any pending results."""
        options = self._options
        if belief.pending:
            return choose_with_pending(belief, objective, seed, options=options)
        if not affordable(belief, objective):
            return Values({}, "dynamic VOC", {}, objective)
        if self._solved is not None and self._solved.serves(belief, objective):
            with suppress(LimitError, Unstructured):
                values = self._solved.values(belief, objective, options.exact_seconds)
                if all(estimate.exact for estimate in values.values()):  # where it was cut off would matter
                    return values
        if (solution := options.solution(belief, objective)) is not None:
            self._solved = solution.policy
            return solution.voc()
        values = dynamic_voc(belief, objective, **vars(replace(options, method="rollout")), seed=seed)
        return _with_ties_parted(values, belief, objective)

    def move(self, belief: Belief, objective: Objective, seed: int) -> Move:
        """What to do next, given the objective with what is left of its budget."""
        proving = objective.needs_proof
        if (proving or self.follows_values) and settled(belief, objective):
            return Move(STOP)
        if self.follows_values:
            values = self.values(belief, objective, seed)
            return Move(values.best, values)
        costs = affordable(belief, objective)
        answer = self._answer(belief, objective, seed, costs)
        if isinstance(answer, Stop):
            answer = Stop(checked_decision(belief, answer.decision))
        if answer is WAIT and not belief.pending:
            raise PolicyError("A policy returned WAIT, but nothing is pending.")
        if answer is STOP or answer is WAIT or isinstance(answer, Stop) or not costs:
            if belief.pending and not settled(belief, objective):
                return Move(WAIT)
            if proving and costs:
                raise PolicyError("A policy stopped before a decision was proved, which Certificate forbids.")
            return Move(STOP, stop=answer if isinstance(answer, Stop) else None)
        if answer in costs:
            return Move(answer)
        if belief.pending and answer in belief.problem.available(belief.history):
            return Move(WAIT)  # it is running already, or what is reserved leaves too little for it
        raise PolicyError(
            f"A policy chose {brief(answer)}, which is not available or costs more than the "
            f"{objective.budget:g} left. It can choose among {brief(list(costs))}, or return bm.STOP."
        )

    def _answer(self, belief: Belief, objective: Objective, seed: int, costs: dict[Label, float]) -> Any:
        policy, rng = self._policy, random.Random(seed)
        if not isinstance(policy, Policy):
            try:
                with seeded(seed), seeds.ambient(seed):
                    return resolved(policy(belief, objective), rng)
            except (LookupError, ValueError, ArithmeticError, StopIteration) as error:
                # With nothing left to run, a policy is asked only in case it wants its own decision.
                if costs or (isinstance(error, BayesmetaError) and not isinstance(error, PolicyError)):
                    raise
                return STOP
        if not belief.pending:
            return resolved(policy(belief, objective, seed=seed), rng)
        if not costs:
            return WAIT
        if type(policy) is Myopic:
            return choose_with_pending(belief, objective, seed, myopic_price=policy.cost_weight * objective.price).best
        return _elected(policy, belief, objective, seed, costs)


def _with_ties_parted(values: Values, belief: Belief, objective: Objective) -> Values:
    """The values with the base policy's favourite as `best`, among those that rollouts can't tell apart.

    Over a long horizon all first steps look alike, and the luckiest estimate is all but a random pick.
    """
    cheapest = min(values.costs.values())
    if values.best is STOP or not values[values.best].stderr or not objective.after(cheapest).affords(cheapest):
        return values
    rivals = [c for c in tied_with(values.best, values) if values[c].value > 0 or not objective.stops_early]
    if not rivals:
        return values
    tied = [values.best, *rivals]
    rates = belief.plan(objective.budget, lambda root: base_rates(root, root.budget.new_ones(1), tied, objective))
    return Values(values, values.quantity, values.costs, objective, tied[int(rates.argmax())])


def _elected(policy: Policy, belief: Belief, objective: Objective, seed: int, costs: dict[Label, float]) -> Any:
    """What the policy would run after most of the pending results; `WAIT` if it mostly can't start now."""
    votes: Counter[Any] = Counter()
    fantasies = list(fantasy_beliefs(belief, VOTERS, seed))
    safe = set(costs).intersection(*(fantasy.available for fantasy in fantasies))
    for number, fantasy in enumerate(fantasies):
        answer = resolved(policy(fantasy, objective, seed=seeds.derive(seed, number)), random.Random(seed))
        votes[answer if not isinstance(answer, Stop) and answer in safe else WAIT] += 1
    if 2 * votes.pop(WAIT, 0) > VOTERS:
        return WAIT
    return votes.most_common(1)[0][0]
