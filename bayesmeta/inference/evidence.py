"""A history as the terms of a likelihood that is cheap to evaluate many times."""

import math
from dataclasses import dataclass

import torch

from ..core.errors import ModelError
from ..core.history import History
from ..program.batching import Guarded
from ..program.distributions import shape_of
from ..program.kernel import LOOSE, Kernel, close
from ..program.plans import Plan
from ..program.runner import Program
from ..program.sandbox import sandbox
from .coordinates import Chart, Pins
from .observations import Observations, impossible

# Private noise is carried as latent variables up to this many numbers, and integrated out past it.
MAX_CARRIED, MAX_CARRIED_WITHOUT_QUADRATURE = 256, 2048
MERGE_FROM = 48


@dataclass(frozen=True)
class Term:
    """Outcomes `[M, width]` of one kernel, each counted `counts [M]` times.

    If the kernel's private noise is carried, each outcome has its own copy of the sites in `chart`.
    """

    kernel: Kernel
    outcomes: torch.Tensor
    counts: torch.Tensor
    plan: Plan | None = None
    chart: Chart | None = None


def terms_of(program: Program, groups: list[Observations], bins: int | None) -> tuple[list[Term], bool]:
    """The terms of `groups`, and whether they are a summary that has to be checked against the full data.

    With `bins`, many scalar outcomes are replaced by a few, and kernels that look alike are merged.
    """
    device, summarised = program.device, False
    plans = _carried(program, groups)
    if bins is not None and program.problem.kernel_reads_history and len(groups) > MERGE_FROM and not plans:
        merged = _merged(program, groups)
        groups, summarised = merged, len(merged) < len(groups)
    terms = []
    for group in groups:
        if id(group) in plans:
            outcomes = group.outcomes(device)
            terms.append(Term(group.kernel, outcomes, outcomes.new_ones(len(outcomes)), *plans[id(group)]))
            continue
        outcomes, counts = group.tallied(device)
        loose = (counts == 1) & (outcomes != 0).all(1) if group.kernel.atoms else counts > 0  # an atom can't be moved
        if bins is not None and group.kernel.densities == {0} and outcomes.shape[1] == 1 and loose.sum() > 4 * bins:
            points, masses = _condensed(outcomes[loose, 0], counts[loose], bins)
            outcomes, counts = torch.cat([points, outcomes[~loose]]), torch.cat([masses, counts[~loose]])
            summarised = True
        terms.append(Term(group.kernel, outcomes, counts))
    return terms, summarised


def _carried(program: Program, groups: list[Observations]) -> dict[int, tuple[Plan, Chart]]:
    carried, size = {}, 0
    for group in groups:
        if group.kernel.noisy and not group.kernel.forks:
            with sandbox(0, program.device):
                plan = group.kernel.plan(Guarded(program.prior.example), {})
                private = {name: law for name, law in plan.laws.items() if name not in plan.returned}
                needed = len(group.steps) * sum(shape_of(law).numel() for law in private.values())
                if size + needed <= (MAX_CARRIED if plan.one_dimensional else MAX_CARRIED_WITHOUT_QUADRATURE):
                    carried[id(group)], size = (plan, Chart(private)), size + needed
    return carried


def _condensed(values: torch.Tensor, counts: torch.Tensor, bins: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Two weighted points for each bin of sorted `values`, with the bin's first three moments.

    The sum of any cubic is kept, so the likelihood of a Normal is exact. The extremes stay, for bounded laws.
    """
    inner, weights = values[1:-1], counts[1:-1]
    levels = (weights.cumsum(0) - weights / 2) / weights.sum()
    scores = torch.special.ndtri(levels)
    cells = ((scores - scores[0]) / (scores[-1] - scores[0]) * (bins - 0.5)).long().unique(return_inverse=True)[1]
    total = lambda terms: terms.new_zeros(int(cells.max()) + 1).index_add_(0, cells, weights * terms)
    mass = total(torch.ones_like(inner))
    mean = total(inner) / mass
    deviation = (total((inner - mean[cells]) ** 2) / mass).sqrt()
    skew = (total((inner - mean[cells]) ** 3) / mass / deviation**3).nan_to_num(0.0, 0.0, 0.0)
    root = (1 + skew**2 / 4).sqrt()
    above, below = skew / 2 + root, skew / 2 - root
    points = [values[:1], mean + deviation * below, mean + deviation * above, values[-1:]]
    masses = [counts[:1], mass * above / (2 * root), -mass * below / (2 * root), counts[-1:]]
    return torch.cat(points).clamp(values[0], values[-1])[:, None], torch.cat(masses)


def _merged(program: Program, groups: list[Observations]) -> list[Observations]:
    """Steps of a kernel that reads the history, joined where it scores some test outcomes alike.

    `Fingerprints` would prove that, but has no key for a kernel that branches on the world. A guess is enough here,
    because the posterior is checked against the full data.
    """
    worlds = program.prior.reference.take(torch.arange(16, device=program.device))
    merged: dict[object, Observations] = {}
    tests: dict[object, list[list[float]]] = {}
    for group in groups:
        kind = group.kernel.computation, group.kernel.layout
        if len(tests.setdefault(kind, [])) < 3 and group.rows[0] not in tests[kind]:
            tests[kind].append(group.rows[0])
    for group in groups:
        kernel, kind = group.kernel, (group.kernel.computation, group.kernel.layout)
        outcomes = torch.tensor(tests[kind], dtype=torch.float64, device=program.device)
        scores = program.log_likelihood(worlds, kernel.computation, kernel.history, outcomes, rough=True)
        key = (kind, *scores.flatten().tolist()) if scores.max() > -math.inf and not kernel.computed else id(group)
        into = merged.setdefault(key, Observations(kernel))
        into.steps += group.steps
        into.rows += group.rows
    return list(merged.values())


def pins_of(program: Program, history: History, groups: list[Observations]) -> dict[str, Pins]:
    """The elements of prior sites that continuous reveals have fixed."""
    found = []
    for group in groups:
        kernel = group.kernel
        if kernel.computed and (revealed := program.revealed(kernel.computation, kernel.history)).any():
            shown = program.noiseless(kernel, program.prior.reference)
            for column in revealed.nonzero()[:, 0].tolist():
                place = _element(program, kernel, shown[:, column])
                found += [(step, place, row[column]) for step, row in zip(group.steps, group.rows, strict=True)]
    pins: dict[str, Pins] = {}
    for step, (site, element), value in sorted(found):
        pair = torch.tensor([pins.setdefault(site, {}).setdefault(element, value), value], dtype=torch.float64)
        if not close(pair[0], pair[1], LOOSE):
            raise impossible(history, step)
    return pins


def _element(program: Program, kernel: Kernel, shown: torch.Tensor) -> tuple[str, int]:
    for name, values in program.prior.reference.sites.items():
        same = (values.reshape(len(shown), -1) == shown[:, None]).all(0)
        if same.any() and not program.sites[name].discrete:
            return name, int(same.nonzero()[0, 0])
    raise ModelError(
        f"{kernel.who} reveals a continuous value that is not an element of a prior site, so sampling can't "
        "condition on it. Give that value a site of its own in the prior, or add noise, as in "
        '`pyro.sample("y", dist.Normal(value, 0.01))`.'
    )
