"""Bayesian metalevel policy search (Callaway, Gul, Krueger, Griffiths and Lieder, 2018)."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..core import arguments
from ..core.errors import ArgumentError
from ..core.history import Step
from ..core.objectives import Objective
from ..core.problem import Problem
from ..episodes import pick
from ..inference.batched.state import State
from ..policy import Policy
from ..program.runner import Program
from ..voc.features import feature_work, features
from .myopic import StoppingPolicy
from .training import Trainer, on_root

# Training searches the weights of VOI1, VPI and VPI_sub over the cost's. It takes in cost weights under the
# paper's least of 1, which help where myopic VOC is a good guide but stops too early.
RANGES = [(0.03, 8.0), (3e-4, 0.5), (1e-3, 1.5)]
MYOPIC_STARTS = [[ratio, 0.0, 0.0] for ratio in (1.0, 2.0, 10.0, 100.0)]


class BMPS(StoppingPolicy):
    """Run the computation with the highest `w1 VOI1 + w2 VPI + w3 VPI_sub - w4 price cost`.

    VOI1 is myopic VOC, VPI the value of perfect information, and VPI_sub the value of knowing all that the
    computation is relevant to. Under a `Price` it stops when no score is positive. Under a `Budget` it
    divides the score by the cost.

    Args:
        weights: `(w1, w2, w3, w4)`. Without them it trains on the first problem and objective that it is
            given, and again if the model or price changes or the budget grows.

    Example:
        >>> bm.policies.BMPS((0.5, 0.2, 0.3, 1.0))(bm.infer(bm.problems.bernoulli_arms(2)), bm.Price(0.01, 4))
        0
    """

    def __init__(self, weights: Sequence[float] | None = None) -> None:
        self.weights = None if weights is None else _checked(weights)
        self._trained: tuple[Program, Objective, Policy] | None = None

    @classmethod
    def train(
        cls,
        problem: Problem,
        objective: Objective,
        *,
        history: Iterable[Step] = (),
        episodes: int | None = None,
        seed: int | None = None,
    ) -> "BMPS":
        """Search for the weights that do best in simulation.

        Args:
            problem, objective, history: What to simulate, as in `evaluate`.
            episodes: The total over all candidates. By default, as many as take a few seconds.
            seed: Makes the search repeatable.

        Returns:
            The policy, with its `weights`.

        Example:
            >>> policy = bm.policies.BMPS.train(bm.problems.stopping(), bm.Price(0.01, 2), episodes=256, seed=0)
            >>> len(policy.weights)
            4
        """
        fit = lambda root, seed: cls()._fitted(root, objective, episodes, seed)
        return on_root(problem, objective, history, episodes, seed, fit)

    def _fitted(self, root: State, objective: Objective, episodes: int | None, seed: int) -> "BMPS":
        super().prepared(root, objective, seed)
        rule = lambda state, ratios, seed: _choice(state, objective, ratios, seed)
        trainer = Trainer(root, objective, rule, feature_work(root))
        ratios = trainer.best(MYOPIC_STARTS, RANGES, episodes, seed)
        return BMPS([float(f"{weight / sum(ratios):.4g}") for weight in (*ratios, 1.0)])

    def prepared(self, root: State, objective: Objective, seed: int) -> Policy:
        if self.weights is None:
            return self._fitted(root, objective, None, seed)
        return super().prepared(root, objective, seed)

    def _alone(self, root: State, objective: Objective, seed: int) -> Policy:
        if self._trained is not None:
            program, known, policy = self._trained
            if (
                program is root.mdp.program
                and known.same_but_for_budget(objective)
                and objective.budget <= known.budget
            ):
                return policy
        policy = self.prepared(root, objective, seed)
        if self.weights is None:
            self._trained = (root.mdp.program, objective, policy)
        return policy

    def choose(self, state: State, objective: Objective, seed: int) -> Tensor:
        assert self.weights is not None, "prepared() gives the trained policy"
        weights = state.budget.new_tensor(self.weights)
        return _choice(state, objective, (weights[:3] / weights[3])[None], seed)


def _checked(weights: Sequence[float]) -> tuple[float, ...]:
    own = [arguments.real("weights", weight) for weight in weights] if isinstance(weights, Iterable) else []
    if len(own) != 4 or not all(0 <= weight < torch.inf for weight in own) or not own[3] or not any(own[:3]):
        raise ArgumentError(
            "weights must be those of VOI1, VPI, VPI_sub and cost: four finite numbers of at least 0, with "
            f"the last and one other above 0, not {arguments.brief(weights)}."
        )
    return tuple(own)


def _choice(state: State, objective: Objective, ratios: Tensor, seed: int) -> Tensor:
    """Each row's slot, given the features' weights over the cost's, `ratios [1 or B, 3]`."""
    distinct, places = state.distinct()
    *values, useful = (feature[places] for feature in features(distinct, seed))
    gross = sum(ratios[:, n, None] * value for n, value in enumerate(values)) * useful
    costs = state.actions.costs
    scores = gross - objective.price * costs if objective.price else gross / costs
    return pick(state, scores, must_pay=objective.stops_early)
