"""Finds the computations of highest value in a space, and the decisions that their outcomes would lead to.

Points all over the space are valued on a surrogate, and the peaks among them are climbed. The values that users see
are then worked out afresh, on a belief that is narrowed to the points found.
"""

import math
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.ascent import Ascent, around, peaks, scattered
from ...core.declined import Declined
from ...core.history import Label
from ...core.losses import LogLoss, SquaredError
from ...core.objectives import fits
from ...core.seeds import derive
from ...core.spaces import Choice, Space
from ...program.sweeps import Sweep
from ..belief import Belief
from ..utility_table import UtilityTable
from .charges import Aim, Charges
from .closed import conjugate_at, linear_stakes, linear_target
from .decisions import Decider, labelled, rounded_points, visited
from .gaussian import GaussianSurrogate, NotGaussian
from .surrogate import CAREFUL, FINE, ROUGH, Gain, Surrogate, Thoroughness
from .targets import shows_everything
from .weighted import WeightedSurrogate

SCREENED, MAX_SCREENED, MAX_LISTED = 32, 768, 4096  # for each coordinate; in all; and of a space tried in full
LATEST, AROUND_EACH = 6, 12  # computations about which more points are tried
JOINT_NODES = 8  # outcomes whose decisions are climbed together with the computation
MAX_ROWS = 256  # beliefs whose decisions are climbed at once
SMALLEST = 1e-4  # the share of its range down to which an amount is tried
DISTINCT = 1e-2  # peaks that are nearer than this are one


class Peaks(NamedTuple):
    """Computations by their coordinates `[K, axes]`, the best first, with their myopic VOC or information."""

    units: Tensor
    gains: Tensor


class Search:
    """One belief's computations, which may be a list if it is the decisions or the target that need a search."""

    def __init__(self, belief: Belief, seed: int) -> None:
        self.belief, self.seed, self.program, problem = belief, seed, belief.program, belief.problem
        self.listed = not isinstance(problem.computations, Space)
        labels: Any = problem.available(belief.history) if callable(problem.computations) else problem.computations
        self.space: Space = Choice(labels) if self.listed else labels
        barred = () if problem.repeat else (*belief.history.computations, *belief.pending)
        self.charges = Charges(problem, belief.history, self.space, barred)
        self.sizes = self.charges.sizes
        self._surrogate, self._decider, self.peaks = cache(self._surrogate), cache(self._decider), cache(self.peaks)  # type: ignore[method-assign]
        self._conjugate = True  # until a point shows otherwise

    @cached_property
    def sweep(self) -> Sweep:
        return Sweep.of(self.program, self.space, self.belief.history)

    def _linear(self, aim: Aim) -> bool:
        program, posterior = self.program, self.belief.posterior
        if posterior.method != "gaussian" or not self._conjugate:
            return False
        if not conjugate_at(posterior, self.space.spread):
            return False
        if not aim.information:
            return linear_stakes(program, posterior)
        return aim.target is None or linear_target(program, posterior, aim.target)

    def _surrogate(self, linear: bool, effort: Thoroughness | None) -> Surrogate:
        """The belief, after one guess at the result of each pending computation."""
        belief, seed = self.belief, derive(self.seed, "surrogate", effort)
        found: Any = GaussianSurrogate.of(self.program, belief.posterior) if linear else Declined("")
        if isinstance(found, Declined):
            sampler = belief.posterior if effort is ROUGH else belief.sampler
            found = WeightedSurrogate.of(self.program, sampler.population(None, seed), effort or FINE, seed)
        pending = [computation for computation in belief.pending if computation in self.space]
        for number, unit in enumerate(self.units(pending)):
            found = found.after(self.sweep, unit, derive(self.seed, "pending", number))
        return found

    def surrogate(self, aim: Aim, effort: Thoroughness) -> Surrogate:
        linear = self._linear(aim)
        return self._surrogate(linear, None if linear else effort)

    def weighted(self, effort: Thoroughness) -> WeightedSurrogate:
        """The surrogate on worlds, even if there is a closed form."""
        return self._surrogate(False, effort)  # type: ignore[return-value]

    def _decider(self, belief: Surrogate, effort: Thoroughness) -> Decider:
        return Decider(self.program, self.belief.history, belief, effort, derive(self.seed, "decider"))

    def units(self, labels: Iterable[Label]) -> Tensor:
        return torch.from_numpy(self.space.units(labels)).to(self.program.device)

    def labels(self, units: Tensor, budget: float = math.inf) -> list[Label]:
        """With few digits, unless rounding would break the budget."""
        tidy = labelled(self.space, units, tidy=True)
        over = self.charges.scores(Aim(budget), self.units(tidy), 0 * units[:, 0]).isinf().tolist()
        return [exact if bad else own for own, exact, bad in zip(tidy, labelled(self.space, units), over, strict=True)]

    def peaks(self, aim: Aim, careful: bool) -> Peaks:
        """The best computations for `aim`. There are none if none is affordable."""
        try:
            belief = self.surrogate(aim, effort := CAREFUL if careful else ROUGH)
            found = self._climbed(belief, aim, effort, self._screened(aim, effort))
            if careful and not belief.exact and len(found.units):
                found = self._climbed(self.surrogate(aim, FINE), aim, FINE, found.units)
            return found
        except NotGaussian:
            self._conjugate = False
            return self.peaks(aim, careful)

    def gains(self, aim: Aim, labels: list[Label]) -> Tensor:
        """The gross myopic VOC `[M]` of some computations on the finest worlds, for stakes that need no search."""
        with torch.no_grad():
            return self._gain(self.weighted(FINE), aim)(self.units(labels))

    def sequel(self, aim: Aim, first: Tensor, steps: int, level: float) -> Tensor:
        """The computations `[K, axes]` that would follow `first`, if its outcome is at that quantile `level`."""
        belief, found = self.surrogate(aim, ROUGH), first[None]
        for step in range(steps):
            belief = belief.after(self.sweep, found[-1], derive(self.seed, "sequel", step), level)
            level = min(0.9, max(0.1, 2 * level % 1))  # its next binary digits, so that paths part again
            found = torch.cat([found, self._climbed(belief, aim, ROUGH, self._screened(aim, ROUGH)).units[:1]])
        return found[1:]

    def _whole(self, effort: Thoroughness) -> bool:
        """Whether every point is tried."""
        return self.space.size <= MAX_LISTED // (1 if self.sweep.vectorised and effort is not ROUGH else 8)

    def _screened(self, aim: Aim, effort: Thoroughness) -> Tensor:
        dims, seed = len(self.sizes), derive(self.seed, "screened")
        if self._whole(effort):
            axes = [(torch.arange(size, dtype=torch.float64) + 0.5) / size for size in self.sizes]
            return torch.cartesian_prod(*axes).view(-1, dims).to(self.program.device)
        more = 1 if effort is ROUGH else 4 if self.sweep.vectorised else 2
        units = scattered(min(MAX_SCREENED, SCREENED * dims * more), dims, seed).to(self.program.device)
        latest = visited(self.space, self.belief.history, units)[-LATEST:]
        amounts = units.new_tensor([axis.is_amount for axis in self.space.axes]).bool()
        if amounts.any() and (effort is not ROUGH or not len(latest)):  # a dose or a time may matter at any scale
            units = torch.cat([units, torch.where(amounts, SMALLEST ** units[1::4], units[1::4])])
        units = torch.cat([units, latest, around(latest, AROUND_EACH, seed).flatten(0, 1)])
        units = self.charges.repaired(units, aim.budget)
        if not self.charges.even and (self.charges.costs(units) > aim.budget).all():
            return self.charges.cheapest().to(units)
        return units

    def _gain(self, belief: Surrogate, aim: Aim) -> Gain:
        """For stakes that need no search."""
        program, loss = self.program, self.belief.problem.loss
        if aim.information or isinstance(loss, LogLoss):
            target: Any = aim.target if aim.information else loss.target  # type: ignore[union-attr]
            return belief.informing(self.sweep, None if target is None or shows_everything(program, target) else target)
        if isinstance(loss, SquaredError):
            return belief.estimating(self.sweep, belief.of_target(loss.target))
        return belief.deciding(self.sweep, self.stakes(belief))

    def stakes(self, belief: Surrogate) -> Tensor:
        """The table of the decisions' utilities; of a space, for some points of which one is always fairly good."""
        if isinstance(self.belief.problem.decisions, Space):
            return (decider := self._decider(belief, ROUGH)).table(decider.pool)
        return belief.tabulated(lambda worlds: UtilityTable.of(self.program, worlds, self.belief.history).table)

    def _climbed(self, belief: Surrogate, aim: Aim, effort: Thoroughness, units: Tensor) -> Peaks:
        deciding = isinstance(self.belief.problem.decisions, Space) and not aim.information
        if deciding:
            decider = self._decider(belief, effort)
            pool = decider.pool
            if decider.space == self.space:  # a decision is likeliest to change where a computation looks
                units = torch.cat([units, pool[: 2 * effort.starts]])
                pool = torch.cat([pool, units])
            table = decider.table(pool)
        gain = belief.deciding(self.sweep, table) if deciding else self._gain(belief, aim)
        starts = effort.starts if belief.differentiable(self.sweep, units) else min(effort.starts, 2 + len(self.sizes))
        units, gains = self._best(aim, gain, units, starts, among_many=effort is not FINE)
        if not len(units) or self._whole(effort):
            return Peaks(units, gains)
        gradients, tolerance = belief.differentiable(self.sweep, units), effort.tolerance * float(gains.max())
        tolerance /= float(self.charges.costs(units)[0]) if aim.per_cost else 1.0
        rounded = lambda points: points if effort is ROUGH and deciding else rounded_points(self.space, points)
        repair = lambda points: rounded(self.charges.repaired(points, aim.budget))
        ascent = Ascent(
            self.sizes, effort.rounds, tolerance, 1 if effort is FINE else 3, gradients, repair, belief.exact
        )
        if deciding and gradients and decider.gradients and isinstance(belief, GaussianSurrogate):
            return self._jointly(belief, decider, aim, ascent, units, pool, table)
        for turn in range(2 if deciding else 1):
            if deciding:
                rows = self._outlooks(belief, units, effort.nodes // 2)[1]
                pool = torch.cat([pool, added := decider.responses(rows, pool, rows @ table.T, tolerance)[0]])
                gain = belief.deciding(self.sweep, table := torch.cat([table, decider.table(added)]))
            score = lambda points, _, gain=gain: self._scores(aim, gain, points.flatten(0, 1)).view(points.shape[:2])
            units = ascent(score, units, derive(self.seed, "ascent", turn))[0]
        return self._best(aim, gain, units, len(units))

    def _scores(self, aim: Aim, gain: Gain, units: Tensor) -> Tensor:
        return self.charges.scores(aim, units, gain(units))

    def _best(self, aim: Aim, gain: Gain, units: Tensor, count: int, among_many: bool = False) -> Peaks:
        """The best of `units` that can run, or its best peaks."""
        units = units[self.charges.scores(aim, units, 0 * units[:, 0]) > -math.inf]
        if not len(units):
            return Peaks(units, units[:, 0])
        with torch.no_grad():
            gains = gain(units)
        if gains.isnan().any():  # single calls name the fault
            self.belief.predict(labelled(self.space, units[gains.isnan()])[0], 1024, seed=0)
        scores = self.charges.scores(aim, units, gains := gains.nan_to_num(0.0))
        whole = not among_many or math.isfinite(self.space.size) and len(units) > MAX_SCREENED
        rows = scores.argsort(descending=True, stable=True)[:count] if whole else peaks(units, scores, count)
        rows = rows[scores[rows].argsort(descending=True, stable=True)]
        near = DISTINCT * units.new_tensor(self.sizes).isinf() + 0.5 / units.new_tensor(self.sizes)
        rows = rows[among_many | ~((units[rows, None] - units[rows]).abs() < near).all(-1).tril(-1).any(1)]
        return Peaks(units[rows], gains[rows])

    def _jointly(
        self,
        belief: GaussianSurrogate,
        decider: Decider,
        aim: Aim,
        ascent: Ascent,
        units: Tensor,
        pool: Tensor,
        table: Tensor,
    ) -> Peaks:
        """Climbs each computation together with a decision for each of its outcomes (Balandat and others, 2020)."""
        dims, now = len(self.sizes), table[0, 0]
        nodes = JOINT_NODES * (1 if decider.effort is ROUGH else 2)

        def gains(points: Tensor) -> Tensor:
            chances, rows = belief.outlook(belief.gains(self.sweep, points[:, :dims]), nodes)
            decisions = points[:, dims:].reshape(-1, 1, len(decider.sizes))
            return (
                belief.expected(decider.utilities, rows.flatten(0, 1), decisions).view(len(points), -1) @ chances - now
            )

        def score(points: Tensor, _: Tensor) -> Tensor:
            flat = points.flatten(0, 1)
            return self.charges.scores(aim, flat[:, :dims], gains(flat)).view(points.shape[:2])

        with torch.no_grad():
            chances, rows = belief.outlook(belief.gains(self.sweep, units), nodes)
        starts = torch.cat([units, pool[(rows @ table.T).argmax(-1)].flatten(1)], 1)
        repair = lambda points: torch.cat([ascent.repair(points[..., :dims]), points[..., dims:]], -1)
        sizes = self.sizes + decider.sizes * len(chances)
        joint = Ascent(sizes, ascent.rounds, ascent.tolerance, 3 * (min(sizes) < math.inf), True, repair, eager=True)
        points, scores = joint(score, starts, derive(self.seed, "jointly"))
        if decider.effort is ROUGH and self.charges.even and not (aim.price or aim.scale):
            order = scores.argsort(descending=True, stable=True)
            return Peaks(points[order, :dims], scores[order] * (self.charges.costs(units[0]) if aim.per_cost else 1))
        table = torch.cat([table, decider.table(points[:, dims:].reshape(-1, len(decider.sizes)))])
        return self._best(aim, belief.deciding(self.sweep, table), points[:, :dims], len(points))

    def _outlooks(self, belief: Surrogate, units: Tensor, nodes: int, most: int = MAX_ROWS) -> tuple[Tensor, Tensor]:
        """The chances of some outcomes of each computation, and the beliefs after them."""
        with torch.no_grad():
            found = [belief.posteriors(self.sweep, unit, nodes) for unit in units]
        chances, rows = (torch.cat(parts) for parts in zip(*found, strict=True))
        kept = (chances > 1e-6).nonzero()[:, 0]
        kept = kept[:: math.ceil(len(kept) / most)]
        return chances[kept], rows[kept]

    def decisions(self, labels: list[Label]) -> list[Label]:
        """Decisions that serve fairly well after any outcome of these computations, above all of the first."""
        belief = self.surrogate(Aim(), ROUGH)
        decider, units = self._decider(belief, ROUGH), self.units(labels)
        pool = torch.cat([decider.pool, units]) if decider.space == self.space else decider.pool
        table = decider.table(pool)
        with torch.no_grad():
            gain = max(float(belief.deciding(self.sweep, table)(units[:1])), 1e-300)
        groups = [(units[:1], ROUGH.nodes, MAX_ROWS // 2), (units[1:], JOINT_NODES + 4, MAX_ROWS // 2)]
        rows = torch.cat([self._outlooks(belief, *group)[1] for group in groups if len(group[0])])
        found = decider.responses(rows, pool, rows @ table.T, ROUGH.tolerance * gain)[0]
        return list(dict.fromkeys(labelled(decider.space, torch.cat([decider.summits[0], found]), tidy=True)))

    def shortlist(self, found: list[Label], count: int) -> dict[str, Any]:
        """What narrows a space of computations to those `found`, any that are pending, and others up to `count`."""
        if self.listed:
            return {}
        labels = list(dict.fromkeys([*found, *self.belief.available]))[: max(count, len(set(found)))]
        order = lambda label: self.space.units([label]).tolist()
        return {"computations": sorted(dict.fromkeys([*labels, *self.belief.pending]), key=order)}

    def narrowed(self, found: list[Label], count: int) -> Belief:
        """The belief with its `shortlist`, and a quickly made list in place of any space of decisions."""
        belief, changes = self.belief, self.shortlist(found, count)
        if isinstance(belief.problem.decisions, Space):
            labels = list(dict.fromkeys([*found, *changes.get("computations", belief.available)]))
            if not labels:
                return belief.finite.narrowed(**changes)
            changes["decisions"] = self.decisions(labels[: 2 * count])
        return belief.narrowed(**changes)

    def greedy(self, aim: Aim, hurried: bool = False) -> tuple[Label, float] | None:
        """The best computation and its gain, if any is affordable. It takes care if this may be the only step."""
        if not self.belief.available:
            return None
        last = lambda cost: not hurried and not fits(2 * cost, aim.budget)
        careful = last(self.belief.problem.cost) if self.charges.even else bool(aim.price) and not hurried
        found = self.peaks(aim, careful)
        if len(found.units) and not careful and last(float(self.charges.costs(found.units[0]))):
            found = self.peaks(aim, True)
        return (self.labels(found.units[:1], aim.budget)[0], float(found.gains[0])) if len(found.units) else None


def search_of(belief: Belief, seed: int) -> Search:
    """A belief keeps its latest search, as a choice and the values that explain it come from the same one."""
    known = vars(belief).get("_search")
    if known is None or known.seed != seed:
        known = vars(belief)["_search"] = Search(belief, seed)
    return known
