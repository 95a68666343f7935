"""The kinds of belief that the agent of a rollout on particles may keep. A poor one only loosens the bound."""

from abc import ABC, abstractmethod

from torch import Tensor

from ..inference.batched.base import Work
from ..inference.batched.state import State
from .base_policy import BasePolicy
from .simulator import Simulator


class Agent(ABC):
    """Makes its own states from those on the particles. It keeps nothing: what it learns belongs to the simulator."""

    sees_bundles = False  # whether its ratings show what steps tell only together

    @abstractmethod
    def seen(self, simulator: Simulator, state: State) -> State:
        """`state`, with the beliefs that the agent would rate its steps by."""

    def begun(self, simulator: Simulator, origins: State, rows: Tensor, groups: Tensor) -> State:
        """Its states in rollouts from the origins' `rows [B]`, whose true worlds are of the islands `groups [B]`."""
        return self.seen(simulator, origins).repeated(rows)

    def work(self, simulator: Simulator, state: State, offered: int, policy: BasePolicy) -> Work:
        """The counts for one of its beliefs."""
        return self.seen(simulator, state).beliefs.work(offered)

    def overhead(self, simulator: Simulator) -> float:
        """Python's work for a step of a batch, as a multiple of a simple batch's."""
        return 1.0

    def missed(self, simulator: Simulator, state: State) -> float:
        """The share of the gain that it would lose if it took the utilities to be linear."""
        return 0.0


class Weighted(Agent):
    """Weights on a few of the particles."""

    def seen(self, simulator: Simulator, state: State) -> State:
        return state

    def begun(self, simulator: Simulator, origins: State, rows: Tensor, groups: Tensor) -> State:
        return simulator.weighted(origins, rows, groups)

    def work(self, simulator: Simulator, state: State, offered: int, policy: BasePolicy) -> Work:
        size, update, step = simulator.weighted(state).beliefs.work(offered)
        sums = 2.2 if policy.guide == "myopic" else 1  # myopic values take one for each outcome
        return Work(size, update, step * sums + simulator.likelihood_work(state))


class Gaussian(Agent):
    """A Normal belief about the readings of outcomes, with an ensemble where utilities are far from linear."""

    sees_bundles = True

    def seen(self, simulator: Simulator, state: State) -> State:
        return simulator.gaussian(state)

    def overhead(self, simulator: Simulator) -> float:
        return 1.0 if simulator.model.ensemble is None else 4.0

    def missed(self, simulator: Simulator, state: State) -> float:
        return simulator.missed(state)


class InParts(Agent):
    """Separate weights on each part of the world. On later particles that show no parts, it is Gaussian."""

    sees_bundles = True

    def seen(self, simulator: Simulator, state: State) -> State:
        return simulator.mean_field(state) if simulator.parts else simulator.gaussian(state)

    def work(self, simulator: Simulator, state: State, offered: int, policy: BasePolicy) -> Work:
        size, update, step = super().work(simulator, state, offered, policy)
        ahead = offered * simulator.parts.lookahead if simulator.parts and policy.guide == "myopic" else 0
        return Work(size, update, step + ahead)

    def overhead(self, simulator: Simulator) -> float:
        return 2.0 + (2 * int(simulator.parts.likelihoods.vectors.sum()) if simulator.parts else 0)

    def missed(self, simulator: Simulator, state: State) -> float:
        return float(bool(simulator.parts and simulator.parts.together))


WEIGHTED, GAUSSIAN, IN_PARTS = Weighted(), Gaussian(), InParts()
