"""The prior and some kernels as one function of a vector: every number that they draw, side by side."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.history import History, Label
from ..core.losses import TargetLoss
from ..core.seeds import derive
from .batching import Guarded, Mapper
from .distributions import core, draw, dtype_of, log_density, shape_of
from .kernel import Kernel
from .kernel_batch import KernelBatch
from .quantiles import quantile
from .rows import columns
from .runner import Program
from .sandbox import sandbox
from .sites import Supply, as_tensors, run
from .supports import bijection, bounds, example, is_discrete
from .worlds import Worlds

WILDNESS = 2.0  # how many times further into the tails a wild run goes than a draw does
COUNTS = 9  # the values that are tried of a count with no upper bound
MANY = 16  # computations, from which like kernels are run in one call

# From a site's law, one row of what a run is given, and how many numbers it has drawn so far: the site's value.
Picker = Callable[[Any, Tensor, int], Tensor]


class Runs(NamedTuple):
    """Of one function in N worlds: its `draws [N, S]`, their log densities, and its other `results [N, W]`."""

    draws: Tensor
    scores: Tensor
    results: Tensor


def drawn(law: Any, given: Tensor, start: int) -> Tensor:
    return draw(law)


def replayed(law: Any, given: Tensor, start: int) -> Tensor:
    return given[start : start + math.prod(shape_of(law))].reshape(shape_of(law)).to(dtype_of(law))


def at_level(law: Any, level: Tensor, start: int) -> Tensor:
    """Every element at the same `level` in (0, 1) of its range, or where that is NaN at a wild one of its own."""
    shape, vector = shape_of(law), bool(core(law).event_shape)
    levels = torch.where(level.isnan(), torch.special.ndtr(WILDNESS * torch.randn(shape)), level).clamp(
        1e-12, 1 - 1e-12
    )
    if is_discrete(law):
        if vector:
            return example(law)
        low, high = (torch.as_tensor(end).double() for end in bounds(law))
        low = low.nan_to_num(neginf=-(COUNTS // 2))
        return (low + ((high - low + 1).nan_to_num(posinf=COUNTS) * levels).floor()).to(dtype_of(law))
    if not vector and (value := quantile(law, levels)) is not None:
        return value
    transform = bijection(law)
    free = transform.inverse_shape(shape)
    return transform(torch.special.ndtri(levels).flatten()[: math.prod(free)].reshape(free))


class FlatModel:
    """A `program`'s prior, whose one result is the log weight of its factors, and the kernels of `computations`.

    A function that fails on what it is given, or can't be vectorised, raises `ModelError`.
    """

    def __init__(self, program: Program, computations: Sequence[Label]) -> None:
        self.program, self._mapper = program, Mapper(loops=False)
        self.computations, self.calls = computations, list[tuple[Kernel, KernelBatch | None, list[int]]]()
        if len(computations) >= MANY and isinstance(batch := KernelBatch.of(program, computations), KernelBatch):
            for number, group in enumerate(batch.groups):
                rows = (batch.membership == number).nonzero()[:, 0]
                self.calls.append((group.kernel, batch.take(rows), rows.tolist()))
        else:
            self.calls += [(program.kernel(c, History()), None, [row]) for row, c in enumerate(computations)]

    def prior(self, pick: Picker, given: Tensor) -> tuple[Worlds, Runs]:
        """One run for each row of `given`."""

        def function(supply: Supply) -> tuple[Any, Tensor]:
            theta, weight = self.program.prior.run(supply)
            return theta, weight.reshape(1)

        body = lambda row: _recorded(function, pick, row)
        theta, *parts = self._map("the prior", body, (given,), len(given), 3 * self.program.prior.breadth)
        return Worlds({}, theta, len(given)), Runs(*parts)

    def observed(self, worlds: Worlds, pick: Picker, given: Sequence[Tensor]) -> list[Runs]:
        """Each kernel's runs in `worlds`, with its own of the `given`."""
        found: dict[int, Runs] = {}
        for first, batch, places in self.calls:
            inputs = torch.stack([given[place] for place in places], 1), worlds.theta
            breadth = 3 * (first.layout.width if batch is None else batch.breadth)
            parts = self._map(first.who, partial(_shown, first, batch, pick), inputs, len(worlds), breadth)
            found.update(zip(places, map(Runs, *(part.unbind(1) for part in parts)), strict=True))
        return [found[place] for place in range(len(found))]

    def stakes(self, worlds: Worlds) -> Tensor:
        """`[N, D]`, the utilities or losses; or the numbers in the loss's target."""
        problem = self.program.problem
        if isinstance(loss := problem.loss, TargetLoss):
            name, body = "target", lambda world: as_tensors("the target", loss.target(world.theta()))
        else:
            name, body = self.program.stakes(problem.decisions_at(History()))
        guarded = lambda theta: run(f"the {name}", lambda: body(Guarded(theta)))
        return columns(self._map(name, guarded, (worlds.theta,), len(worlds), self.program.mapper.sizes.get(name, 1)))

    def _map(self, who: str, body: Callable[..., Any], inputs: tuple[Any, ...], size: int, breadth: int) -> Any:
        with sandbox(derive(0, who), self.program.device), torch.no_grad():
            return self._mapper.map(who, who, body, inputs, size, breadth)


def _shown(first: Kernel, batch: KernelBatch | None, pick: Picker, rows: Tensor, theta: Any) -> Any:
    """In one world, `Runs` with a row for each kernel of the `batch`, or else for the `first` alone."""

    def one(kernel: Kernel, row: Tensor) -> tuple[Tensor, ...]:
        return _recorded(lambda supply: ((), kernel.outcome(Guarded(theta), supply)), pick, row)[1:]

    return tuple(part[None] for part in one(first, rows[0])) if batch is None else batch.map(one, rows)


def _recorded(function: Callable[[Supply], Any], pick: Picker, row: Tensor) -> tuple[Any, ...]:
    """What `function(supply)` keeps, and then its row of `Runs`."""
    draws, scores = [torch.zeros(0)], [torch.zeros(0)]

    def supply(_: str, law: Any) -> Tensor:
        value, inner = pick(law, row, sum(map(len, draws))), core(law)
        score = log_density(inner, value)
        draws.append(value.double().flatten())
        scores.append(score.reshape(score.shape + (1,) * len(inner.event_shape)).expand(value.shape).flatten())
        return value.clone()

    kept, results = function(supply)
    return kept, torch.cat(draws), torch.cat(scores), results
