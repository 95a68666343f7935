"""Finds macro-actions: fixed sequences of computations whose value no index can see.

Two kinds hide value: steps that show nothing but unlock something that does, and computations that tell nothing
apart and much together, such as the bits of a parity. Rollouts then judge the macros found here.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..core.arrays import quantile_index
from ..core.objectives import Objective
from ..core.seeds import derive, generator
from ..inference.batched.base import required
from ..inference.batched.likelihoods import Tabulated
from ..inference.batched.state import State
from ..inference.utility_table import best_value
from .base_policy import BasePolicy
from .effort import BATCH_OVERHEAD, Effort
from .routes import BETTER

MacroAction = tuple[int, ...]  # label numbers

MAX_MACROS = 12
MAX_UNLOCK_DEPTH, MAX_IDLE = 64, 12
MIN_UNLOCK_WORK = 5e7
MAX_BUNDLE = 48
BUNDLE_DRAWS = 24


def may_have_macros(state: State) -> bool:
    """False for independent blocks on a fixed action set, where an index misses nothing that a macro would find."""
    return not state.mdp.static or isinstance(state.beliefs, Tabulated)


def find_macros(
    state: State, objective: Objective, work: float, effort: Effort, seed: int, bundles: bool = True
) -> list[MacroAction]:
    """Promising macros from a single state, touching about `work` numbers before the deadline.

    `bundles` are for a base policy that can't rate what computations tell together.
    """
    if effort.expired:
        return []
    stream = generator(seed)

    def uniforms(count: int) -> Tensor:
        return torch.rand(count, generator=stream, dtype=torch.float64).clamp_min(1e-16).to(state.ids.device)

    macros = [] if state.mdp.static else _unlocking(state, objective, work, effort, uniforms)
    if bundles and isinstance(state.beliefs, Tabulated) and not objective.needs_proof:
        macros += _bundles(state, work, effort, uniforms, seed)
    return macros


def _unlocking(
    root: State, objective: Objective, work: float, effort: Effort, uniforms: Callable[[int], Tensor]
) -> list[MacroAction]:
    """A beam search over histories that favours novelty: new offers first, then new counts of runs."""
    menus = callable(root.mdp.problem.computations) or not root.fixed_decisions
    state, work = root, max(work if menus else work / 2, MIN_UNLOCK_WORK)
    overdraft = -max(work, 20 * MIN_UNLOCK_WORK)  # for as long as each step unlocks something
    paths: list[MacroAction] = [()]
    offers_seen, counts_seen = set(_offers(root)[0]), set[Any]()
    found: list[tuple[float, MacroAction]] = []
    at_first = dict(zip(root.actions.labels[0].tolist(), _prospects(root, objective)[0], strict=True))
    idle = 0  # steps since a computation or decision was last unlocked
    for _ in range(MAX_UNLOCK_DEPTH):
        rows, slots = state.open.nonzero().unbind(-1)
        work -= len(rows) * root.mdp.belief_work.step + BATCH_OVERHEAD
        if not len(rows) or effort.expired or work < overdraft or idle > (MAX_IDLE if work > 0 else 0):
            break
        labels, uniform = state.actions.labels[rows, slots].tolist(), uniforms(len(rows))
        paths = [(*paths[row], label) for row, label in zip(rows.tolist(), labels, strict=True)]
        state = state.take(rows).drawn(slots, partial(torch.roll, uniform))
        names_seen, calls = {offer[:2] for offer in offers_seen}, root.mdp.python_work
        spent = _spent(state, root, paths).tolist()
        prospects = _prospects(state, objective)
        windfalls, proved = (state.best() - root.best()).tolist(), state.certified().tolist()
        novelty = []
        for row, (path, offers) in enumerate(zip(paths, _offers(state), strict=True)):
            new = [(slot, offer) for slot, offer in enumerate(offers) if offer not in offers_seen]
            offers_seen.update(offers)
            for slot, (kind, number, *_) in new:
                decision = kind == "decision" or proved[row]
                promise = windfalls[row] if decision else prospects[row][slot]
                if promise > (0 if decision else BETTER * at_first.get(number, 0.0)) or proved[row]:
                    found.append((promise / spent[row], path if decision else (*path, number)))
            counts = {(path[-1], path.count(path[-1])), len(set(path))} - counts_seen
            counts_seen |= counts
            novelty.append((bool(new), bool(counts), len(set(path))))
        work -= root.mdp.python_work - calls
        idle = 0 if {offer[:2] for offer in offers_seen} > names_seen else idle + 1
        beam = int(min(64, max(2, work / (8 * root.mdp.work.step * root.open.shape[1]))))
        kept = _most_novel(paths, novelty, beam)
        state, paths = state.take(root.ids.new_tensor(kept)), [paths[row] for row in kept]
    return list(dict.fromkeys(macro for _, macro in sorted(found, reverse=True)))[:MAX_MACROS]


def _prospects(state: State, objective: Objective) -> list[list[float]]:
    """What a run of each slot is worth."""
    return (BasePolicy().rates(state, objective) * state.actions.costs).nan_to_num(0).tolist()


def _most_novel(paths: list[MacroAction], novelty: list[tuple[bool, bool, int]], beam: int) -> list[int]:
    """The rows to go on from: one for each multiset of runs, and more than `beam` only if they are novel."""
    ranked = sorted(range(len(paths)), key=novelty.__getitem__, reverse=True)
    firsts = {tuple(sorted(paths[row])): row for row in reversed(ranked)}
    novel = sum(offer or count for offer, count, _ in novelty)
    return sorted(firsts.values(), key=ranked.index)[: min(4 * beam, max(beam, novel))]


def _spent(state: State, root: State, paths: list[Any]) -> Tensor:
    spent = root.budget - state.budget
    return spent if spent.isfinite().all() else root.budget.new_tensor([len(path) for path in paths])


def _offers(state: State) -> list[list[tuple[Any, ...]]]:
    """What each row is offered: its slots first, then any decisions that depend on the history."""
    assert state.nodes is not None
    return [
        [("computation", int(label), option, cost) for label, option, cost in node.offers.tolist()]
        + [("decision", column) for column in ([] if state.fixed_decisions else node.decisions)]
        for node in state.nodes
    ]


def _bundles(
    state: State, work: float, effort: Effort, uniforms: Callable[[int], Tensor], seed: int
) -> list[MacroAction]:
    """Starts from every computation, and keeps dropping those whose absence costs the least."""
    slots = state.open[0].nonzero()[:, 0]
    if not 1 < len(slots) <= MAX_BUNDLE or len(slots) ** 2 * BUNDLE_DRAWS * state.mdp.work.update > work:
        return []
    singly, costs, options = state.myopic()[0], state.actions.costs[0], state.actions.options[0]
    best: tuple[float, Tensor] = (0.0, slots[:0])
    beliefs = required(state.beliefs, Tabulated)
    tables, truths = beliefs.tables, quantile_index(beliefs.weights, uniforms(BUNDLE_DRAWS))

    @cache
    def likelihoods(option: int) -> Tensor:
        if (table := tables.likelihood(option)).kernel.exact:
            return table.by_outcome[quantile_index(table.probs[truths], uniforms(BUNDLE_DRAWS))]
        return table.likelihoods(tables.simulate(option, truths, derive(seed, option)))

    while len(slots) > 1 and not effort.expired:
        whole, without = _leave_one_out(state, list(map(likelihoods, options[slots].tolist())))
        if whole <= 1.5 * float(singly[slots].sum()) and not len(best[1]):
            break  # together they are worth no more than apart, so an index sees their value
        cost = float(costs[slots].sum())
        if cost <= float(state.budget) * (1 + 1e-9) and (worth := whole / cost) > best[0]:
            best = (worth, slots)
        order = ((whole - without) / costs[slots]).argsort(descending=True, stable=True)
        needless = int((without >= 0.9 * whole).sum())
        slots = slots[order[: len(slots) - max(1, needless // 2)]]
    bundle = state.actions.labels[0, best[1]].tolist()
    return [tuple(bundle[first:] + bundle[:first]) for first in range(min(len(bundle), MAX_MACROS))]


def _leave_one_out(state: State, outcomes: list[Tensor]) -> tuple[float, Tensor]:
    """The gross value of seeing all of some `outcomes`, given as likelihoods, and of seeing all but each one."""
    root, count = required(state.beliefs, Tabulated), len(outcomes)
    variants = root.take(state.ids.new_zeros(BUNDLE_DRAWS * (count + 1)))
    for place, own in enumerate(outcomes):
        likelihoods = own.repeat(count + 1, 1, 1)
        likelihoods[place] = 1
        variants = variants.reweighted(likelihoods.flatten(0, 1))
    kept = state.best() if root.scoring_rule else variants.means[:, state.leaders[0]]
    gains = (best_value(variants.means, root.scoring_rule) - kept).view(count + 1, -1).mean(-1)
    return float(gains[-1]), gains[:-1]
