"""Finds the computations that a symmetry of the whole model exchanges, and which therefore have the same value.

Moving one draw at a time gives a graph of what depends on what, whose automorphisms are candidates. One counts only if
permuting the draws by it just permutes their densities, the outcomes and the utilities, in the posterior's worlds and
far out in the prior's tails.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ..core.automorphisms import Graph, orbits
from ..core.errors import ModelError
from ..core.hashing import mix
from ..core.history import History, Label
from ..core.losses import SquaredError, TargetLoss
from ..inference.belief import Belief
from ..inference.utility_table import one_hot
from ..program.flat import FlatModel, at_level, drawn, replayed
from ..program.rows import columns, distinct_rows, rounded
from ..program.worlds import Worlds

# Every draw is put at the first level of its range, and then one at a time at the second.
LEVELS = ((0.12, 0.93), (0.93, 0.12), (0.55, 0.004))
WORLDS = 256  # of each kind, in which a candidate is checked
MAX_DRAWS, MAX_PAIRED, MAX_CLASSES = 1_024, 48, 32
MAX_NODES, MAX_CALLS = 8_192, 256
MAX_CHECKED = 2**23  # numbers
ROUNDING = 1e-9

Stakes = Callable[[Worlds], Tensor]


def exchangeable(belief: Belief, seed: int) -> dict[Label, Label]:
    """For each computation that is proved to be like an earlier one, the first of its kind."""
    problem, program = belief.problem, belief.program
    if problem.reads_history or problem.certificate or problem.prior_takes_rng or problem.kernel_takes_rng:
        return {}
    labels, results = problem.available(History()), _results(belief)
    costs, pending = problem.costs_of(labels, History()), Counter(belief.pending)
    kinds = [(costs[c], pending[c], *sorted(tuple(sorted(row)) for row in results.get(c, ()))) for c in labels]
    if len(set(kinds)) == len(labels) or program.prior.breadth > 4 * MAX_DRAWS:
        return {}
    firsts: Sequence[int] = range(len(labels))
    with suppress(ModelError):  # a function may refuse a world that the prior would never draw
        if len((model := FlatModel(program, labels)).calls) <= MAX_CALLS:
            firsts = _Probed(belief, model).firsts(kinds, [results.get(c, []) for c in labels], seed)
    return {label: labels[first] for label, first in zip(labels, firsts, strict=True) if labels[first] != label}


def _results(belief: Belief) -> dict[Label, list[list[float]]]:
    """Each computation's outcomes so far, flat and sorted."""
    found: dict[Label, list[list[float]]] = {}
    for computation, outcome in belief.history:
        found.setdefault(computation, []).append(belief.program.layout(computation, History()).flatten(outcome))
    return {computation: sorted(rows) for computation, rows in found.items()}


class _Probed:
    """A model as numbers. Its *nodes* are the draws, the results of each function, and the utilities, in that order."""

    def __init__(self, belief: Belief, model: FlatModel) -> None:
        self.belief, self.model = belief, model
        levels = torch.tensor([*sum(LEVELS, ()), *[torch.nan] * WORLDS], dtype=torch.float64)
        levels = levels.to(belief.program.device)
        worlds, prior = self.model.prior(at_level, levels)
        runs = [prior, *self.model.observed(worlds, at_level, [levels] * len(model.computations))]
        self.drawing, self.showing = [own.draws.shape[1] for own in runs], [own.results.shape[1] for own in runs]
        points = torch.cat([own.draws for own in runs], 1)
        self.even, self.wild = points[: 2 * len(LEVELS)].unflatten(0, (-1, 2)), points[2 * len(LEVELS) :]

    def firsts(self, kinds: Sequence[Hashable], results: Sequence[list[list[float]]], seed: int) -> Sequence[int]:
        """For each computation, the first that it can be exchanged with, given their `kinds` and `results`."""
        count, draws = len(kinds), sum(self.drawing)
        if not self.drawing[0] or max(self.drawing) > MAX_DRAWS or draws + sum(self.showing) > MAX_NODES:
            return range(count)
        marks = list[Hashable]([()] * (draws + 1))
        for width, rows in zip(self.showing[1:], results, strict=True):
            marks += [tuple(row[element] for row in rows) for element in range(width)]
        images = self._candidates(self._stakes, marks, kinds)
        if self._classifies:  # ties, as of an argmax, make the target look lopsided in the graph
            images += self._candidates(lambda worlds: self.even.new_zeros(len(worlds), 0), marks, kinds)
        held = self._symmetries(images[: MAX_CHECKED // (2 * WORLDS * len(marks)) + 1], seed) if images else []
        return orbits((image[-count:] - (len(image) - count) for image in held), count)

    @property
    def _classifies(self) -> bool:
        loss = self.belief.problem.loss
        return isinstance(loss, TargetLoss) and not isinstance(loss, SquaredError)

    def _candidates(self, stakes: Stakes, marks: list[Hashable], kinds: Sequence[Hashable]) -> list[Tensor]:
        """Automorphisms that keep the `marks` of the first nodes, and the `kinds` of the computations."""
        graph = self._graph(stakes)
        marks = [*marks, *[()] * (len(graph.colours) - len(marks) - len(kinds)), *kinds]
        numbers = {mark: number for number, mark in enumerate(marks)}
        graph = replace(graph, colours=mix(graph.colours) + torch.tensor([numbers[mark] for mark in marks]))
        return list(graph.generators(torch.arange(len(marks) - len(kinds), len(marks))))

    def _outputs(self, points: Tensor, stakes: Stakes) -> Tensor:
        """`[N, nodes]` at `points [N, draws]`. A draw's output is its log density."""
        latents, *noises = points.split(self.drawing, 1)
        worlds, prior = self.model.prior(replayed, latents)
        runs = [prior, *self.model.observed(worlds, replayed, noises)]
        return torch.cat([*(own.scores for own in runs), *(own.results for own in runs), stakes(worlds)], 1)

    def _stakes(self, worlds: Worlds) -> Tensor:
        """A column for each decision, each number of a target that is estimated, or each class of another."""
        stakes = self.model.stakes(worlds)
        if not self._classifies:
            return stakes
        distinct, classes = distinct_rows(rounded(stakes.nan_to_num()))
        if len(distinct) > MAX_CLASSES:
            raise ModelError("With so many classes, too few worlds share one to tell two targets apart.")
        return one_hot(classes, len(distinct))

    def _graph(self, stakes: Stakes) -> Graph:
        """The nodes and then the computations, with an edge from each draw to whatever moves with it."""
        draws, latents, counts = sum(self.drawing), self.drawing[0], torch.tensor(self.drawing + self.showing)
        owners = torch.arange(len(self.drawing)).repeat(2).repeat_interleave(counts)
        # A kernel's draws reach only its own nodes, so the k-th draws of all the kernels are moved at once.
        shifts = counts.cumsum(0) - counts - latents * (torch.arange(len(counts)) > 0)
        turns = torch.arange(draws) - shifts[owners[:draws]]
        moved = (torch.arange(int(turns.max()) + 2)[:, None] == turns).to(self.even.device)
        points = torch.where(moved, self.even[:, 1:], self.even[:, :1])
        outputs = self._outputs(points.flatten(0, 1), stakes).unflatten(0, (len(LEVELS), -1))
        before = outputs[:, -1:]
        changed = (outputs[:, :-1] != before).any(0).nonzero()
        values = outputs[:, changed[:, 0], changed[:, 1]]
        real = ~_close(values, before[:, 0, changed[:, 1]], 0).all(0)
        tails, heads = changed[real].T.cpu()
        tails = tails + (tails >= latents) * shifts[owners[heads.clamp_max(len(owners) - 1)]]
        ends, labels = [torch.stack([tails, heads])], [_colours(values[:, real])]
        if self.drawing[0] <= MAX_PAIRED:
            pairs = (~moved[: self.drawing[0], : self.drawing[0]]).nonzero()
            ends, labels = [*ends, pairs.T], [*labels, self._interactions(pairs, stakes)]
        members = torch.stack([torch.arange(len(owners)), owners - 1 + outputs.shape[2]])[:, owners > 0]
        sizes = [self.drawing[0], draws - self.drawing[0], 1, sum(self.showing[1:]), outputs.shape[2] - len(owners)]
        roles = torch.arange(6).repeat_interleave(torch.tensor([*sizes, len(self.model.computations)]))
        values = torch.nn.functional.pad(_colours(before[:, 0]), (0, len(self.model.computations))).cpu()
        ends, labels = [*(own.cpu() for own in ends), members], [*(own.cpu() for own in labels), 0 * members[0]]
        return Graph(mix(values) + roles, torch.cat(ends, 1), torch.cat(labels))

    def _interactions(self, pairs: Tensor, stakes: Stakes) -> Tensor:
        """A label for each of the `pairs [E, 2]` of latents, from the prior and the utilities when both are moved."""
        even = self.even[..., : self.drawing[0]]
        moved = torch.nn.functional.one_hot(pairs, self.drawing[0]).any(1)
        if not len(pairs):
            return pairs[:, 0]
        worlds, prior = self.model.prior(replayed, torch.where(moved, even[:, 1:], even[:, :1]).flatten(0, 1))
        outputs = torch.cat([prior.scores, prior.results, stakes(worlds)], 1).unflatten(0, (len(LEVELS), -1))
        return _colours(outputs.flatten(1)).view(len(pairs), -1).sum(1)

    def _symmetries(self, images: list[Tensor], seed: int) -> list[Tensor]:
        """Those of the permutations of the nodes that hold."""
        worlds, draws = self.belief.worlds(WORLDS, seed), sum(self.drawing)
        latents = columns([worlds.sites[name] for name in self.belief.program.sites])
        noises = self.model.observed(worlds, drawn, [latents[:, 0]] * len(self.model.computations))
        points = torch.cat([torch.cat([latents, *(own.draws for own in noises)], 1), self.wild])
        moves = [image[: draws + sum(self.showing)].to(points.device) for image in images]
        permuted = (points[:, move[:draws].argsort()] for move in moves)
        outputs = self._outputs(torch.cat([points, *permuted]), self._stakes)
        sizes = [len(moves[0]), outputs.shape[1] - len(moves[0])]
        before, *afters = (own.split(sizes, 1) for own in outputs.split(len(points)))
        return [
            image
            for image, move, (numbers, stakes) in zip(images, moves, afters, strict=True)
            if _alike(before[0], numbers[:, move]) and _alike(*map(self._in_any_order, (before[1], stakes)))
        ]

    def _in_any_order(self, stakes: Tensor) -> Tensor:
        """The columns of `stakes`, sorted by their contents."""
        if not isinstance(self.belief.problem.loss, TargetLoss):  # a term that all share changes no value
            stakes = stakes - stakes.amax(1, keepdim=True)
        scores = (stakes / stakes[:WORLDS].abs().mean().clamp_min(1e-300)).atan().nan_to_num(2)
        return stakes[:, (torch.arange(1, len(stakes) + 1).to(stakes).sin() @ scores).argsort()]


def _close(first: Tensor, second: Tensor, slack: Tensor | float) -> Tensor:
    return torch.isclose(first, second, 1e-13, 0, True) | ((first - second).abs() <= slack)


def _alike(first: Tensor, second: Tensor) -> bool:
    """Whether two tables agree, but for rounding beside the spread of each column, which a large offset can't hide."""
    distances = (first - first[:WORLDS].nanmedian(0).values).abs().nan_to_num(0, 0)
    return bool(_close(first, second, ROUNDING * (distances + distances[:WORLDS].mean(0))).all())


def _colours(values: Tensor) -> Tensor:
    """`[n]`, equal for the columns of `values [L, n]` that are equal but for rounding."""
    ordered, order = values.nan_to_num(-1e299, 1e300, -1e300).sort()
    sizes = ordered.abs()
    steps = ordered.diff(prepend=ordered[:, :1]) > ROUNDING * (sizes + 1e-3 * sizes.median(1, keepdim=True).values)
    ranks = steps.cumsum(1).gather(1, order.argsort()) + 1
    return mix(mix(ranks) + torch.arange(len(values), device=values.device)[:, None]).sum(0)
