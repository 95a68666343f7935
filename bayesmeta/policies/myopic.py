"""Policies that look one computation ahead."""

from torch import Tensor

from ..core import arguments
from ..core.errors import ArgumentError
from ..core.objectives import Certificate, Objective, Price
from ..episodes import net, pick
from ..inference.batched.state import State
from ..policy import Policy


class Myopic(Policy):
    """Run the computation of highest myopic VOC. Under a `Budget` it goes on at zero VOC.

    Args:
        cost_weight: Multiplies the price. Under 1 it offsets myopic VOC's habit of stopping too early.
    """

    def __init__(self, cost_weight: float = 1.0) -> None:
        self.cost_weight = arguments.positive("cost_weight", cost_weight)

    def prepared(self, root: State, objective: Objective, seed: int) -> Policy:
        if isinstance(objective, Certificate):
            raise ArgumentError(
                f"{self!r} can't serve Certificate, where myopic VOC has no meaning. Use Dynamic()."
            )
        return self

    def choose(self, state: State, objective: Objective, seed: int) -> Tensor:
        scores = net(state, state.myopic(), self.cost_weight * objective.price)
        return pick(state, scores, must_pay=isinstance(objective, Price))
