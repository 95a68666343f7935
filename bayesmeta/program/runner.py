"""A problem's functions, each written for one world, run over many."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ..core.errors import LimitError, ModelError
from ..core.history import History, Label, label
from ..core.outcomes import Layout
from ..core.problem import Problem
from .batching import LOOP, Guarded, Mapper, Piece, UserCodeRaised, distinct_rows
from .kernel import LOOSE, Kernel, NeedsIntegral, NotFinite, Scoring
from .laws import site_log_density
from .noise import NODES
from .prior import Prior
from .promotion import Promotion
from .sandbox import sandbox
from .sites import Site, as_tensors, check_repeatable, only_site_randomness, run
from .supports import example
from .worlds import Worlds

RECENT_KERNELS = 256
PROBE_WORLDS = 32
MAX_TABLE_ENTRIES, MAX_SCORED = 2**25, 2**30
_EMPTY = History()


class Program:
    """A problem's prior, kernels and stakes over many worlds at once, in float64 on one device. Thread-safe."""

    def __init__(self, problem: Problem, device: torch.device | str = "cpu") -> None:
        self.problem, self.device = problem, torch.device(device)
        self.mapper = Mapper()
        self.prior = Prior(problem, self.device, self.mapper)
        self._kernels: OrderedDict[Hashable, Kernel] = OrderedDict()
        self._checked: set[Hashable] = set()
        if callable(problem.cost):
            with sandbox(0, self.device), only_site_randomness("cost", draws=False):
                for computation in problem.available(_EMPTY)[:RECENT_KERNELS]:
                    run("cost", lambda c=computation: problem.cost_of(c, _EMPTY))  # type: ignore[misc]

    @property
    def sites(self) -> dict[str, Site]:
        """The prior's latent sites, in order."""
        return self.prior.sites

    @property
    def conditioned(self) -> bool:
        """Whether the prior has `obs=` sites or factors."""
        return self.prior.conditioned

    @property
    def loops(self) -> bool:
        """Whether some function has been found to need a Python loop over worlds."""
        return LOOP in list(self.mapper.routes.values())

    def sample(self, size: int, seed: int) -> Worlds:
        """Independent worlds from the prior, before its `obs=` sites and factors."""
        return self.prior.sample(size, seed)

    def replay(self, sites: dict[str, torch.Tensor], size: int) -> Worlds:
        """The worlds with the given site values `[size, ...]`, which need not be possible."""
        return self.prior.replay(sites, size)

    def enumerate(self, limit: int) -> tuple[Worlds, torch.Tensor] | None:
        """All possible worlds and their normalised log prior; None unless there are at most `limit`."""
        return self.prior.enumerate(limit)

    def kernel(self, computation: Label, history: History) -> Kernel:
        """The kernel of `computation`, which must be available after `history`."""
        reads = self.problem.kernel_reads_history
        key = (computation, id(history) if reads else None)  # the kernel holds its history, so the id is safe
        kernel = self._kernels.get(key)
        if kernel is None:
            kernel = Kernel(self.problem, computation, history if reads else _EMPTY)
            with sandbox(0, self.device):
                self._probe(kernel)
                self._kernels[key] = kernel
                if reads and len(self._kernels) > RECENT_KERNELS:
                    self._kernels.popitem(last=False)
        return kernel

    def _probe(self, kernel: Kernel) -> None:
        """Learn a kernel's layout, and refuse it early if it has no likelihood."""
        world = Guarded(self.prior.example)
        try:
            steered = self._look(kernel, world)
        except UserCodeRaised:
            if not kernel.history:
                raise
            steered = True  # the history may rule this world out
        else:
            if kernel.who not in self._checked:
                check_repeatable(
                    kernel.who, lambda: _fingerprint(kernel, world), 6 if len(self._checked) < 8 else 2
                )
                self._checked.add(kernel.who)
        if not steered:
            return
        failures: list[UserCodeRaised] = []
        for row in range(len(self.prior.reference)):
            other = Guarded(tree_map(lambda values, row=row: values[row], self.prior.reference.theta))
            try:
                self._look(kernel, other)
            except UserCodeRaised as error:
                failures.append(error)
            if row + 1 - len(failures) >= (4 if kernel.history else PROBE_WORLDS):
                return
        if not hasattr(kernel, "layout"):
            raise failures[0]

    @staticmethod
    def _look(kernel: Kernel, world: Guarded) -> bool:
        """Run a kernel once; say whether other worlds might take another path through it."""
        steered = []

        def supply(name: str, law: Any) -> torch.Tensor:
            escapes = Promotion.escapes
            value = example(law)
            Promotion.escapes = escapes
            steered.append(name)
            return value

        before = Promotion.escapes
        kernel.outcome(world, supply)
        escaped = Promotion.escapes != before
        if kernel.shortcut(world) is None:
            kernel.plan(world, {})
        return escaped

    def layout(self, computation: Label, history: History) -> Layout:
        """The form of the computation's outcomes."""
        return self.kernel(computation, history).layout

    def _over(self, kernel: Kernel, task: str, body: Any, worlds: Worlds, breadth: int, seed: int = 0) -> Any:
        with (
            sandbox(seed, self.device),
            only_site_randomness(kernel.who, task == "simulate" or kernel.noisy or kernel.forks),
        ):
            key, guarded = (task, kernel.computation), lambda theta: body(Guarded(theta))
            if task == "table":
                return self.mapper.pieces(key, guarded, (worlds.theta,), len(worlds), breadth)
            return self.mapper.map(key, kernel.who, guarded, (worlds.theta,), len(worlds), breadth)

    def _on_possible(
        self, kernel: Kernel, worlds: Worlds, compute: Callable[[Worlds], Any]
    ) -> tuple[Any, torch.Tensor | None]:
        """`compute(worlds)`, and which of them were kept if some had to be replaced by a possible one.

        A kernel that reads the history need not make sense in worlds that the history rules out.
        """
        try:
            return compute(worlds), None
        except ModelError:
            rows = everything = torch.arange(len(worlds), device=self.device)
            for step, (computation, outcome) in enumerate(kernel.history):
                earlier = self.kernel(computation, kernel.history[:step])
                scores = self.scores(
                    earlier, worlds.take(rows), self.flatten(earlier, [outcome]), Scoring(rough=True)
                )
                rows = rows[scores[0] > -math.inf]
                if not len(rows):
                    raise
            if len(rows) == len(worlds):
                raise
        kept = torch.isin(everything, rows)
        return compute(worlds.take(torch.where(kept, everything, rows[0]))), kept

    def flatten(self, kernel: Kernel, outcomes: Sequence[Any]) -> torch.Tensor:
        """Stored outcomes as `[M, width]`; a `HistoryError` if one has the wrong form."""
        rows = [kernel.layout.flatten(outcome) for outcome in outcomes]
        return torch.tensor(rows, dtype=torch.float64, device=self.device)

    def simulate(self, worlds: Worlds, computation: Label, history: History, seed: int) -> torch.Tensor:
        """One outcome in each world, `[N, width]`."""
        kernel = self.kernel(computation, history)

        def compute(given: Worlds) -> torch.Tensor:
            outcomes = self._over(kernel, "simulate", kernel.simulate, given, kernel.layout.width, seed)
            if not outcomes.isfinite().all():
                raise ModelError(f"{kernel.who} returns NaN or an infinite value in some worlds.")
            return outcomes.contiguous()

        return self._on_possible(kernel, worlds, compute)[0]

    def log_likelihood(
        self,
        worlds: Worlds,
        computation: Label,
        history: History,
        outcomes: torch.Tensor,
        *,
        rough: bool = False,
    ) -> torch.Tensor:
        """log p(outcome | world) for outcomes `[M, width]`, as `[M, N]`. An exact reveal scores 0 or -inf.

        With `rough`, integrals over private noise may be noisy, which is harmless among many random worlds.
        """
        kernel, outcomes = self.kernel(computation, history), outcomes.to(self.device, torch.float64)
        compute = lambda given: self.scores(kernel, given, outcomes, Scoring(rough=rough))
        scores, kept = self._on_possible(kernel, worlds, compute)
        return scores if kept is None else torch.where(kept, scores, -math.inf)

    def scores(self, kernel: Kernel, worlds: Worlds, outcomes: torch.Tensor, how: Scoring) -> torch.Tensor:
        """`log_likelihood`, for a given kernel and way of scoring."""
        body = lambda world: kernel.log_likelihood(world, outcomes, how)
        breadth = len(outcomes) * kernel.breadth * max(kernel.layout.width, 1)
        if len(worlds) * len(outcomes) * kernel.breadth > MAX_SCORED and kernel.breadth > NODES:
            raise LimitError(
                f"Summing the {kernel.breadth:,} values of the private noise in {kernel.who} over {len(worlds):,} "
                f"worlds is past the limit of {MAX_SCORED:,} terms. Draw the outcome from one distribution, "
                "such as a Binomial for a sum of flips."
            )
        scores = self._over(kernel, "score", body, worlds, breadth).T
        if how.strict and not (scores < math.inf).all():
            raise ModelError(
                f"{kernel.who} gives an outcome a likelihood that is NaN or infinite in some worlds."
            )
        if kernel.computed and how.tolerance != LOOSE:
            unmatched = (scores == -math.inf).all(1)  # these may have been rounded to float32 on the way
            if unmatched.any():
                scores = scores.clone()
                scores[unmatched] = self.scores(
                    kernel, worlds, outcomes[unmatched], replace(how, tolerance=LOOSE)
                )
        return scores

    def revealed(self, computation: Label, history: History) -> torch.Tensor:
        """Which columns `[width]` of the outcome are noise-free, continuous functions of Θ."""
        kernel = self.kernel(computation, history)
        if kernel.continuous is None:
            moved = torch.zeros(kernel.layout.width, dtype=torch.bool, device=self.device)
            if kernel.computed and not self.prior.discrete:
                here, there = (
                    self.noiseless(kernel, w) for w in (self.prior.reference, self.prior.nudged_reference)
                )
                moved = (here != there).any(0)
                moved[sorted(kernel.densities or ())] = False
                moved &= (here % 1 != 0).any(0)
            kernel.continuous = moved
        return kernel.continuous

    def noiseless(self, kernel: Kernel, worlds: Worlds) -> torch.Tensor:
        """The outcomes `[N, width]` when every draw takes a stand-in value."""
        body = lambda world: kernel.outcome(world, lambda _, law: example(law))
        return self._over(kernel, "noiseless", body, worlds, kernel.layout.width)

    def finite_kernel(
        self, worlds: Worlds, computation: Label, history: History, limit: int = 4096
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """All outcomes `[Y, width]`, sorted, and their probabilities `[N, Y]`; None unless Y ≤ `limit`."""
        kernel = self.kernel(computation, history)
        if kernel.densities or self.revealed(computation, history).any():
            return None
        if not kernel.noisy and len(worlds) * kernel.breadth > MAX_TABLE_ENTRIES:
            return None

        def compute(given: Worlds) -> tuple[torch.Tensor, torch.Tensor] | None:
            try:
                pieces = self._over(
                    kernel, "table", lambda world: kernel.table(world, limit), given, 64 * kernel.breadth
                )
            except NotFinite:
                return None
            except NeedsIntegral as integral:
                outcomes = distinct_rows(integral.outcomes)[0]
                probs = self.scores(kernel, given, outcomes, Scoring()).T.exp()
                return (outcomes, probs / probs.sum(1, True)) if probs.sum(1).min() > 0.999 else None
            return _merged(kernel, pieces, len(given), limit)

        return self._on_possible(kernel, worlds, compute)[0]

    def _plain(
        self, key: Hashable, who: str, body: Callable[[Guarded], Any], worlds: Worlds, breadth: int
    ) -> Any:
        """Map a function that may not draw."""
        guarded = lambda theta: run(who, lambda: body(Guarded(theta)))
        with sandbox(0, self.device), only_site_randomness(who, draws=False):
            if key not in self._checked:
                first = tree_map(lambda values: values[0], worlds.theta)
                check_repeatable(who, lambda: guarded(first), 2 if breadth > 64 else 6)
                self._checked.add(key)
            return self.mapper.map(key, who, guarded, (worlds.theta,), len(worlds), breadth)

    def utilities(self, worlds: Worlds, decisions: Sequence[Label]) -> torch.Tensor:
        """The utility, or minus the loss, of each decision in each world, `[N, D]`."""
        problem: Any = self.problem
        name = "utilities" if problem.utilities else "utility" if problem.utility else "loss"
        function = getattr(problem, name)

        def body(world: Guarded) -> torch.Tensor:
            if name == "utilities":
                return _numbers("utilities(theta)", function(world.theta()), len(problem.decisions))
            values = [function(world.theta(), decision) for decision in decisions]
            return torch.stack(
                [_numbers((name, d), value) for d, value in zip(decisions, values, strict=True)]
            )

        table = self._plain(name, f"the {name}", body, worlds, len(decisions))
        if name == "utilities" and tuple(decisions) != problem.decisions:
            places = {decision: place for place, decision in enumerate(problem.decisions)}
            table = table[:, [places[decision] for decision in decisions]]
        if not table.isfinite().all():
            row, column = (~table.isfinite()).nonzero()[0].tolist()
            raise ModelError(
                f"The {name} of decision {decisions[column]!r} is {float(table[row, column])} in some worlds. "
                "It must be finite: use a large penalty in place of an infinite one."
            )
        return -table if name == "loss" else table.contiguous()

    def apply(self, function: Callable[[Any], Any], worlds: Worlds) -> Any:
        """`function(theta)` in each world: a pytree of tensors with a leading dimension N."""
        body = lambda world: as_tensors("the target", function(world.theta()))
        result = self._plain(
            ("target", getattr(function, "__code__", id(function))), "the target", body, worlds, 1
        )
        if any(leaf.isnan().any() for leaf in tree_leaves(result)):
            raise ModelError("The target is NaN in some worlds.")
        return result

    def continuous_columns(self, function: Callable[[Any], Any], worlds: Worlds) -> torch.Tensor:
        """Which numbers in `function(theta)`, flattened, vary continuously with the world."""
        few = worlds.take(
            torch.linspace(0, len(worlds) - 1, min(len(worlds), 256), device=self.device).long()
        )
        here = columns(self.apply(function, few))
        if self.prior.discrete or (here % 1 == 0).all():
            return torch.zeros_like(here[0], dtype=torch.bool)
        here, there = (
            columns(self.apply(function, w))
            for w in (self.replay(few.sites, len(few)), self.prior.nudged(few))
        )
        return (here != there).any(0) & (here % 1 != 0).any(0)

    def target_classes(
        self, function: Callable[[Any], Any], worlds: Worlds
    ) -> tuple[list[Label], torch.Tensor]:
        """The distinct values of a discrete `function(theta)`, sorted, and each world's position in them."""
        result = self.apply(function, worlds)
        values = columns(result)
        if (values % 1 != 0).any() and self.continuous_columns(function, worlds).any():
            raise ModelError(
                "The target is continuous, but this loss needs a discrete one. Bin it, as in `theta > 0` or "
                "`torch.bucketize(theta, edges)`."
            )
        distinct, classes = distinct_rows(rounded(values))
        first = classes.new_zeros(len(distinct)).scatter(
            0, classes, torch.arange(len(worlds), device=self.device)
        )
        chosen = tree_map(
            lambda leaf: (rounded(leaf[first]) if leaf.is_floating_point() else leaf[first]).cpu(), result
        )
        picks = (tree_map_only(torch.Tensor, lambda leaf, k=k: leaf[k], chosen) for k in range(len(distinct)))  # type: ignore[misc]
        return [_as_label(pick) for pick in picks], classes


def _as_label(value: Any) -> Label:
    if isinstance(value, dict):
        return tuple((name, _as_label(part)) for name, part in value.items())
    return tuple(map(_as_label, value)) if isinstance(value, tuple | list) else label(value)


def columns(values: Any) -> torch.Tensor:
    """A pytree of tensors with a leading dimension N, as one float64 matrix `[N, width]`."""
    return torch.cat([leaf.reshape(len(leaf), -1).double() for leaf in tree_leaves(values)], 1)


def rounded(values: torch.Tensor) -> torch.Tensor:
    """`values` to 13 significant digits and 13 decimals, so that 0.1 + 0.2 and 0.3 count as one."""
    scale = 10 ** (12 - values.abs().log10().floor()).clamp(0, 13)
    return (values * scale).round() / scale + 0.0


def _fingerprint(kernel: Kernel, world: Guarded) -> list[torch.Tensor]:
    scores = []

    def supply(name: str, law: Any) -> torch.Tensor:
        scores.append(site_log_density(law, example(law)))
        return example(law)

    return [kernel.outcome(world, supply), *scores]


def _numbers(who: Any, value: Any, count: int | None = None) -> torch.Tensor:
    """A stake as one float64 number, or a vector of `count`."""
    shape = () if count is None else (count,)
    if isinstance(value, torch.Tensor) and value.shape == shape:
        return value.double()
    who = who if isinstance(who, str) else f"{who[0]}(theta, {who[1]!r})"
    tensor = as_tensors(who, value)
    if isinstance(tensor, list | tuple) and tensor and all(getattr(t, "shape", None) == () for t in tensor):
        tensor = torch.stack([item.double() for item in tensor])
    if not isinstance(tensor, torch.Tensor) or (
        tensor.numel() != 1 if count is None else tensor.shape != shape
    ):
        wanted = "one number" if count is None else f"one number for each of the {count} decisions"
        raise ModelError(f"{who} must return {wanted}, not shape {tuple(getattr(tensor, 'shape', ()))}.")
    return tensor.double().reshape(shape)


def _merged(
    kernel: Kernel, pieces: list[Piece], size: int, limit: int
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """One table from groups of worlds that each list their outcomes `[n, G, width]` and log probabilities."""
    lists, probs = [], [scores.exp() for _, (_, scores) in pieces]
    if not all(part.isfinite().all() for part in probs):
        raise ModelError(f"{kernel.who} gives its outcomes probabilities that are NaN in some worlds.")
    for (_, (outcomes, _)), chances in zip(pieces, probs, strict=True):
        if outcomes.stride(0) == 0 and not kernel.computed:
            lists.append(outcomes[:1])
        else:  # an impossible combination of draws may compute anything
            likeliest = outcomes[torch.arange(len(outcomes), device=outcomes.device), chances.argmax(1)]
            lists.append(
                torch.where(chances[..., None] > 0, outcomes, likeliest[:, None])
                if kernel.computed
                else outcomes
            )
    listed = torch.cat([outcomes.flatten(0, 1) for outcomes in lists])
    if not listed.isfinite().all():
        raise ModelError(f"{kernel.who} returns NaN or an infinite value in some worlds.")
    distinct, places = distinct_rows(rounded(listed) if kernel.computed else listed)
    if len(distinct) > limit:
        return None
    if len(pieces) == 1 and len(lists[0]) == 1 and torch.equal(distinct, listed):
        return distinct, probs[0].contiguous()
    table = listed.new_zeros(size, len(distinct))
    groups = places.split([outcomes.shape[0] * outcomes.shape[1] for outcomes in lists])
    for (rows, _), outcomes, chances, group in zip(pieces, lists, probs, groups, strict=True):
        index = group.reshape(outcomes.shape[:2]).expand_as(chances)
        table[rows] = chances.new_zeros(len(chances), len(distinct)).scatter_add(1, index, chances)
    return distinct, table
