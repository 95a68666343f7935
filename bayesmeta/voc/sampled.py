"""Myopic VOC, EVPI and EVPPI from any posterior's weighted worlds."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from ..core.estimates import Estimate
from ..core.history import History, Label
from ..core.seeds import derive
from ..inference.population import Population, Posterior
from ..inference.stakes import Stakes
from ..inference.tables import KernelTable, faithful_table, tabulate
from ..program.kernel import Kernel
from ..program.rows import columns
from ..program.runner import Program
from .nested import NESTED_WORLDS, nested_value
from .payoffs import Payoffs
from .replicates import Replicated, chosen_fairly, refined

NODES, MAX_NODES, EXACT_ENTRIES = 64, 2048, 2**23
FEW_NOISE_VALUES = 8
DEEP_FITS = 8  # with more computations than this, none gets a network of its own


def table_for_values(
    program: Program, population: Population, computation: Label, history: History, seed: int
) -> KernelTable | None:
    """The computation's table, if sums over it stand for expectations over its outcome."""
    nodes = max(NODES, min(MAX_NODES, EXACT_ENTRIES // len(population.worlds))) if population.exact else NODES
    return faithful_table(program, population, computation, history, seed, nodes)


def shows_nothing(program: Program, computation: Label, history: History) -> bool:
    """Whether the outcome is None, or repeats an exact reveal."""
    kernel = program.kernel(computation, history)
    fixed = not kernel.draws and not program.problem.kernel_reads_history
    return not kernel.layout.width or (fixed and any(ran == computation for ran, _ in history))


def costlier(found: Replicated, kernel: Kernel) -> Replicated:
    """Count the private noise that each of the result's likelihoods went through."""
    return replace(found, width=found.width * kernel.breadth * (2 if kernel.noisy else 1))


def value_of_outcome(payoffs: Payoffs, computation: Label, seed: int, deep: bool) -> Replicated:
    """The gain in expected payoff from seeing what `computation` shows."""
    program, population, history = payoffs.program, payoffs.population, payoffs.history
    kernel, continuous = (
        program.kernel(computation, history),
        bool(program.revealed(computation, history).any()),
    )
    simulated = lambda: program.simulate(population.worlds, computation, history, seed)
    if shows_nothing(program, computation, history) and not payoffs.changing:
        return Replicated(population.weights.new_zeros(1), exact=True)
    if not kernel.draws and not continuous and kernel.layout.width:
        shown = simulated()
        if not kernel.draws:  # simulating may have met a site on a path not seen before
            return payoffs.of_groups(shown, computation, seed)
    if kernel.breadth > FEW_NOISE_VALUES and not (population.exact or payoffs.changing):
        return payoffs.of_groups(simulated(), computation, seed)  # simulating the noise beats integrating it
    table = table_for_values(program, population, computation, history, seed)
    if table is not None:
        return costlier(payoffs.of_table(computation, table), kernel)
    if continuous and payoffs.changing:
        return _by_bins(payoffs, computation, seed)
    if not continuous:
        found, enough = nested_value(payoffs, computation, seed)
        if enough or payoffs.changing:
            return costlier(found, kernel)
    return replace(payoffs.of_continuous(simulated(), seed, deep), least=NESTED_WORLDS)


def _by_bins(payoffs: Payoffs, computation: Label, seed: int) -> Replicated:
    """A continuous reveal whose value decides what is open: each bin's middle value speaks for it."""
    program, population, found = payoffs.program, payoffs.population, []
    for bins in (NODES, 2 * NODES):
        table = tabulate(program, population, computation, payoffs.history, seed, bins)
        found.append(payoffs.of_table(computation, replace(table, exact=True)))
    return found[1].widened(found[1].estimate.value - found[0].estimate.value)


def costs_of(program: Program, computations: Sequence[Label], history: History) -> dict[Hashable, float]:
    return {computation: program.problem.cost_of(computation, history) for computation in computations}


def _decisions(program: Program, history: History) -> int:
    return len(program.problem.decisions_at(history)) or 8


def _payoffs(program: Program, population: Population, history: History) -> Payoffs:
    return Payoffs(program, population, history, Stakes.of(program, population.worlds, history))


def sampled_myopic(
    program: Program, posterior: Posterior, history: History, computations: Sequence[Label], seed: int
) -> dict[Label, Estimate]:
    """R(H) - E R(H') for each computation, before its price."""

    def measure(population: Population, some: Sequence[Label], seed: int) -> dict[Hashable, Replicated]:
        payoffs, deep = _payoffs(program, population, history), len(some) <= DEEP_FITS
        found = {c: value_of_outcome(payoffs, c, derive(seed, number), deep) for number, c in enumerate(some)}
        return {c: replace(result, width=max(result.width, payoffs.table.shape[1])) for c, result in found.items()}

    if not computations:
        return {}
    width = NODES * (1 + _decisions(program, history) / 100)
    found = refined(program, posterior, measure, computations, seed, width)
    return chosen_fairly(found, costs_of(program, computations, history))


def sampled_evpi(program: Program, posterior: Posterior, history: History, seed: int) -> Estimate:
    """The value of learning the world before taking one of the present decisions."""
    measure = lambda population, keys, seed: {None: _payoffs(program, population, history).of_everything()}
    return refined(program, posterior, measure, [None], seed, _decisions(program, history))[None].estimate  # type: ignore[arg-type]


def sampled_evppi(
    program: Program, posterior: Posterior, history: History, target: Callable[[Any], Any], seed: int
) -> Estimate:
    """The value of learning `target(theta)` before taking one of the present decisions."""

    def measure(population: Population, keys: Sequence[Hashable], seed: int) -> dict[Hashable, Replicated]:
        values = columns(program.apply(target, population.worlds))
        return {None: _payoffs(program, population, history).of_groups(values, seed=seed)}

    return refined(program, posterior, measure, [None], seed, 2 * _decisions(program, history))[None].estimate
