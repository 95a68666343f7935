"""True worlds for a block of episodes: what their computations show, and what decisions lose in them."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..core.arrays import quantile_index
from ..core.errors import ModelError
from ..core.hashing import mix, uniforms
from ..core.history import History, Label
from ..core.losses import LogLoss, SquaredError, TargetLoss
from ..core.seeds import derive
from ..core.spaces import Space
from ..inference.belief import Belief
from ..inference.continuous.decisions import best_in_each
from ..inference.continuous.targets import in_order_of
from ..program.rows import columns
from ..program.sweeps import UtilitySweep
from ..program.worlds import Worlds
from .noise import NormalNoise, SimulatedNoise


class Truth:
    """`size` worlds drawn from `belief`. With `own_actions`, only that problem's computations will be asked for."""

    def __init__(self, belief: Belief, size: int, seed: int, own_actions: bool) -> None:
        self.program, self.problem, self.seed = belief.program, belief.problem, seed
        self.worlds = belief.worlds(size, seed)
        normal = NormalNoise.of(belief, size, seed) if own_actions and not belief.open_ended else None
        self.noise = normal or SimulatedNoise(self.program, self.worlds, seed)

    def outcomes_after(self, worlds: Tensor, computation: Label, run: int, history: History) -> Tensor:
        """`[B, width]`: run `run` of a computation whose kernel reads `history`."""
        seed, own = derive(self.seed, computation, run), self.worlds.take(worlds)
        if (finite := self.program.finite_kernel(own, computation, history)) is not None:
            return finite[0][quantile_index(finite[1], uniforms(mix(worlds + seed)))]
        singles = ((self.worlds.take(world), derive(seed, int(world))) for world in worlds[:, None])
        return torch.cat([self.program.simulate(world, computation, history, s) for world, s in singles])

    @cached_property
    def _regrets(self) -> tuple[dict[Label, int], Tensor]:
        decisions = self.problem.decisions_at(History())
        utilities = self.program.utilities(self.worlds, decisions)
        return {d: n for n, d in enumerate(decisions)}, utilities.amax(-1, keepdim=True) - utilities

    def _log_loss(self, report: Any, value: Tensor, world: Tensor) -> float:
        if not hasattr(report, "log_prob"):
            return self.losses(world, [report])[0]
        value = value.reshape(report.event_shape)
        return -float(report.log_prob(value)) if report.support.check(value).all() else math.inf

    def _searched_losses(self, space: Space, worlds: Worlds, decisions: list[Label]) -> list[float]:
        if outside := [decision for decision in decisions if decision not in space]:
            raise ModelError(f"The decision {outside[0]!r} is not among those of the true world.")
        units = torch.from_numpy(space.units(decisions)).to(self.program.device)
        with torch.no_grad():
            taken = UtilitySweep.of(self.program).paired(units, worlds.theta)
        if self.problem.loss is not None:
            return (-taken).tolist()
        return (best_in_each(self.program, History(), worlds, self.seed)[1] - taken).clamp_min(0).tolist()

    def losses(self, worlds: Tensor, decisions: list[Label]) -> list[float]:
        """The realised loss of each world's decision."""
        loss, own = self.problem.loss, self.worlds.take(worlds)
        if isinstance(loss, SquaredError):
            values = self.program.apply(loss.target, own)
            reported = torch.stack([in_order_of(values, decision) for decision in decisions])
            return (columns(values).cpu() - reported).square().sum(1).tolist()
        if isinstance(loss, LogLoss) and any(hasattr(report, "log_prob") for report in decisions):
            pairs = zip(columns(self.program.apply(loss.target, own)), decisions, strict=True)
            return [self._log_loss(report, value, worlds[n, None]) for n, (value, report) in enumerate(pairs)]
        if isinstance(space := self.problem.decisions, Space):
            return self._searched_losses(space, own, decisions)
        if isinstance(loss, TargetLoss):
            classes, found = self.program.target_classes(loss.target, own)
            pairs = zip((classes[n] for n in found.tolist()), decisions, strict=True)
            if isinstance(loss, LogLoss):
                return [-math.log(report[z]) if report.get(z, 0) > 0 else math.inf for z, report in pairs]
            return [float(guess != z) for z, guess in pairs]
        if loss is None:
            places, table = self._regrets[0], self._regrets[1][worlds]
        else:
            places = {decision: n for n, decision in enumerate(dict.fromkeys(decisions))}
            table = 0.0 - self.program.utilities(own, list(places))
        if unknown := [decision for decision in decisions if decision not in places]:
            raise ModelError(f"The decision {unknown[0]!r} is not among those of the true world.")
        return table.gather(1, worlds.new_tensor([places[d] for d in decisions])[:, None])[:, 0].tolist()
