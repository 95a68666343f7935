"""What is on offer at each history of a batch: computations, their costs, and decisions."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...core.declined import Declined
from ...core.errors import ModelError
from ...core.handlers import without_sites
from ...core.history import History, Label, label
from ...core.outcomes import Layout
from ...core.outlines import from_outline
from ...core.seeds import derive
from ...program.fingerprints import Fingerprints
from ...program.pasts import Formula, formula_of
from ...program.runner import Program
from .base import BeliefBatch, Keyed, Keyer, Work, required
from .likelihoods import Tabulated
from .parts import Factored

MAX_CACHED_NODES, MAX_FORMULAS = 100_000, 48
# Outcomes averaged for a myopic value that has to be sampled because the decisions depend on them.
SAMPLED_OUTCOMES = 16
# What one call in Python counts as, in numbers touched; and what one run of a Pyro program does.
PYTHON_CALL, PYRO_RUN = 3_000, 200_000
MENU_CALLS = 12  # to build a history and ask about it

Result = TypeVar("Result")


class Uncovered(Exception):
    """Abandons the work in `attempt`."""


def attempt(work: Callable[[], Result]) -> Result | Declined:
    """`work()`, unless it meets a kernel that its beliefs decline.

    That can't be asked first: a kernel that reads the history shows itself only when some rollout gets there.
    """
    try:
        return work()
    except Uncovered as error:
        return Declined(str(error))


class ActionSet(NamedTuple):
    """M *slots* for each belief, in declaration order. `[B, M]`, or `[1, M]` if every row has the same."""

    labels: Tensor  # positions in `MetaMDP.labels`
    options: Tensor
    costs: Tensor  # infinite in an empty slot


class MetaMDP:
    """Asks the user's functions about histories, once each, and numbers the computations that they name."""

    def __init__(self, program: Program, root: BeliefBatch, history: History) -> None:
        problem = program.problem
        self.program, self.problem, self.beliefs, self.device = program, problem, root, program.device
        self._fingerprints = Fingerprints(program, len(history))
        self._options: dict[Hashable, int] = {}
        self._histories = 0.0  # whose kernels were asked for; one kernel is its share of a history
        self._analysed = self.asked = self.recalled = self.calls = 0
        self.costs_read_outcomes = False
        self.memory: Any = None  # where rollouts keep their `Guesses`
        self.outlines: dict[tuple[int, int, int], int] = {}  # from an outline, label and option to the next outline
        self.outlined: dict[int, Node] | None = {}  # a node for each outline, until a menu reads an outcome
        self.labels: list[Label] = []
        self._label_keys: list[int] = []
        self._nodes: dict[int, Node] = {}
        self._keyers: dict[bool, Keyer] = {}
        self.one_offs = False  # whether kernels never recur, so that an option only stands for a like one
        self._forms: dict[Label, dict[Layout, int]] = defaultdict(dict)
        self._formulas: dict[tuple[Label, int], tuple[History, Formula | None]] = {}  # a held history keeps its id
        self.root = Node(self, None)
        self.root.history = history
        self.static = not problem.reads_history

    @cached_property
    def _numbers(self) -> dict[Label, int]:
        return dict(zip(self.labels, range(len(self.labels)), strict=True))

    def numbers(self, computations: Sequence[Label]) -> Iterable[int]:
        """The `number` of each of some distinct computations."""
        if self.labels or "_numbers" in vars(self):
            return map(self.number, computations)
        self.labels += computations
        return range(len(computations))

    def number(self, computation: Label) -> int:
        if computation not in self._numbers:
            self._numbers[computation] = len(self.labels)
            self.labels.append(computation)
        return self._numbers[computation]

    def _covered(self, computations: Sequence[Label], history: History) -> list[int]:
        if isinstance(options := self.beliefs.options(computations, history), Declined):
            raise Uncovered(f"The closed form ends at a later history ({options.reason}).")
        return options

    def options(self, computations: Sequence[Label], history: History) -> list[int]:
        """The options that `computations` are at `history`, analysing only the kernels that are new."""
        if not self.problem.kernel_reads_history:
            return self._covered(computations, history)
        self._histories += len(computations) / max(1, len(self.labels) if len(computations) == 1 else len(computations))
        if self.one_offs:
            return [self._standing_for(computation, history) for computation in computations]
        keys = dict(zip(computations, self._fingerprints.of(computations, history), strict=True))
        new = [computation for computation, key in keys.items() if key not in self._options]
        found = dict(zip(new, self._covered(new, history), strict=True))
        proved = isinstance(self.beliefs, Factored)  # to be of one form in every world
        for computation, option in found.items():
            if keys[computation] and (proved or self._fingerprints.holds_everywhere(computation, history)):
                self._options[keys[computation]] = option
            else:
                self._fingerprints.unread = None
        self._analysed += len(new)
        return [found[c] if c in found else self._options[key] for c, key in keys.items()]

    def of_form(self, computation: Label, history: History, layout: Layout) -> int:
        """An option of `computation` whose outcomes have the `layout` that they do at `history`."""
        if layout not in (forms := self._forms[computation]):
            forms[layout] = self._covered([computation], history)[0]
        return forms[layout]

    def formula(self, computation: Label, history: History) -> Formula | None:
        """How a kernel reads the outcomes since the root."""
        if (key := (computation, id(history))) not in self._formulas:
            self._fingerprints.runs += 1
            self._formulas = self._formulas if len(self._formulas) < MAX_CACHED_NODES else {}
            self._formulas[key] = history, formula_of(self.program, computation, history, len(self.root.history))
        return self._formulas[key][1]

    def _standing_for(self, computation: Label, history: History) -> int:
        """The first option of `computation` with the same formula, or else the first that showed anything."""
        formula = self.formula(computation, history)
        if (key := formula and (computation, formula.digest)) in self._options:
            return self._options[key]
        if key and len(self._options) < MAX_FORMULAS:
            option = self._options[key] = self._covered([computation], history)[0]
            self._forms[computation].setdefault(self.beliefs.layout(option), option)
            return option
        showing = next((option for layout, option in self._forms[computation].items() if layout.width), None)
        if showing is None:
            return self.of_form(computation, history, self.program.layout(computation, history))
        return showing

    @property
    def kernels_read_outcomes(self) -> bool:
        """Whether one may have so far, of the outcomes since the root."""
        return self.one_offs or self._fingerprints.unread is None

    @property
    def python_work(self) -> float:
        """What all the calls to the user's functions have counted as."""
        return PYTHON_CALL * self.calls + self._kernel_work

    @property
    def _kernel_work(self) -> float:
        size = self.beliefs.work(1).size if self._analysed else 0
        return PYRO_RUN * (2 * self._fingerprints.runs + 8 * self._analysed) + 1_000 * size * self._analysed

    @property
    def belief_work(self) -> Work:
        """The numbers touched for one state, with its keys, budget and other bookkeeping."""
        offered = self.root_actions.labels.shape[1]
        size, update, step = self.beliefs.work(offered)
        if callable(self.problem.decisions) and not self.beliefs.exact and self.outlined is None:
            step += offered * (10 * PYTHON_CALL + update) / 3 * SAMPLED_OUTCOMES  # every third step builds all children
        return Work(size, update + 120, step + 1_000)

    @property
    def work(self) -> Work:
        """The same, with its calls to the user's functions. Planning counts effort in them."""
        size, update, step = self.belief_work
        if not self.static:
            offered, asked = self.root_actions.labels.shape[1], 1 - self.recalled / (self.recalled + self.asked + 1)
            step += (2 + asked * (8 + offered)) * PYTHON_CALL + asked * self._kernel_work / max(1, self._histories)
            size, update = size + 100, update + 2 * PYTHON_CALL
        return Work(size, update, step)

    def children(
        self, nodes: np.ndarray, paths: Tensor, labels: Tensor, options: Tensor, outcomes: Tensor
    ) -> np.ndarray:
        """The node after each step. `paths` hash the new histories, so that equal ones share a node."""
        if len(self._nodes) > MAX_CACHED_NODES:
            self._nodes.clear()
        if len(self.outlines) > MAX_CACHED_NODES:
            self.outlined = None
        children, outlines, outlined = np.empty(len(nodes), dtype=object), self.outlines, self.outlined is not None
        steps = zip(nodes, labels.tolist(), options.tolist(), outcomes.tolist(), strict=True)
        for row, (path, step) in enumerate(zip(paths.tolist(), steps, strict=True)):
            if (child := self._nodes.get(path)) is None or child.step[2] != step[2]:  # type: ignore[index]
                key = step[0].outline, step[1], step[2]
                outline = outlines.setdefault(key, len(outlines) + 1) if outlined else 0
                child = self._nodes[path] = Node(self, step, outline)
            else:
                self.recalled += 1
            children[row] = child
        return children

    def actions(self, nodes: Collection["Node"]) -> ActionSet:
        table = np.zeros((len(nodes), max(1, *(len(node.offers) for node in nodes)), 3))
        filler = next((node.offers[0, :2] for node in nodes if len(node.offers)), (0, 0))
        table[:] = (*filler, np.inf)
        for row, node in enumerate(nodes):
            table[row, : len(node.offers)] = node.offers
        labels, options, costs = torch.from_numpy(table).to(self.device).unbind(-1)
        return ActionSet(labels.long(), options.long(), costs.contiguous())

    @cached_property
    def root_actions(self) -> ActionSet:
        return self.actions([self.root])

    def keyer(self, symmetric: bool) -> Keyer | None:
        """What keys the beliefs, if they can be keyed and nothing else depends on the history."""
        if symmetric not in self._keyers and self.static and isinstance(self.beliefs, Keyed):
            _, options, costs = self.root_actions
            self._keyers[symmetric] = self.beliefs.keyer(options[costs.isfinite()], costs[costs.isfinite()], symmetric)
        return self._keyers.get(symmetric)

    @cached_property
    def cheapest(self) -> float:
        """A lower bound on every later cost."""
        problem = self.problem
        if self.static:
            return float(self.root_actions.costs.min())
        if callable(problem.cost):
            return 0.0
        costs: Any = problem.cost.values() if isinstance(problem.cost, dict) else [problem.cost]
        return max(0.0, min(map(float, costs), default=0.0))

    @property
    def label_keys(self) -> list[int]:
        """A hash of each label, which unlike its number doesn't depend on the order of discovery."""
        self._label_keys += [derive(0, computation) for computation in self.labels[len(self._label_keys) :]]
        return self._label_keys


class Node:
    """One history, and what the user's functions say of it. Everything is worked out on first use.

    Its `step` is its parent, label number, option and flat outcome. Its *menu* is its computations and decisions.
    """

    def __init__(self, mdp: MetaMDP, step: tuple["Node", int, int, list[float]] | None, outline: int = 0) -> None:
        self.mdp, self.step, self.outline = mdp, step, outline

    def steps(self) -> list[tuple["Node", int, int, list[float]]]:
        """Those since the root, the latest first."""
        steps, node = [], self
        while node.step:
            steps.append(node.step)
            node = node.step[0]
        return steps

    @cached_property
    def history(self) -> History:
        unbuilt, node, layout, labels = [], self, self.mdp.beliefs.layout, self.mdp.labels
        while node.step and "history" not in vars(node):
            node, number, option, shown = node.step
            unbuilt.append((labels[number], layout(option).restore(shown)))
        return History._of([*node.history, *reversed(unbuilt)])

    def latest(self, count: int) -> list[int]:
        """The label numbers of the last `count` steps, the latest first, padded with -1."""
        numbers, node = list[int](), self
        while len(numbers) < count and node.step:
            node, number = node.step[:2]
            numbers.append(number)
        if len(numbers) < count:
            numbers += [self.mdp.number(c) for c, _ in node.history[len(numbers) - count :]][::-1]
        return numbers + [-1] * (count - len(numbers))

    @property
    def _like(self) -> "Node":
        """The first node with this outline, if no menu has been seen to read an outcome."""
        mdp = self.mdp
        if mdp.outlined is None or self is mdp.root:
            return self
        if (like := mdp.outlined.get(self.outline)) is not None:
            return like
        if callable(mdp.problem.computations) or callable(mdp.problem.decisions):
            if isinstance(menu := from_outline(self._ask, self.history, len(mdp.root.history)), Declined):
                mdp.outlined, mdp.recalled = None, 0
                return self
            self._menu = menu
        return mdp.outlined.setdefault(self.outline, self)

    def _ask(self, history: History) -> tuple[tuple[Label, ...], tuple[Label, ...]]:
        problem = self.mdp.problem
        menu = problem.available(history), problem.decisions_at(history) if callable(problem.decisions) else ()
        self.mdp.calls += MENU_CALLS + sum(map(len, menu)) // 2
        return menu

    @cached_property
    def _menu(self) -> tuple[tuple[Label, ...], tuple[Label, ...]]:
        return self._ask(self.history)

    @property
    def available(self) -> tuple[Label, ...]:
        return self._like._menu[0]

    @cached_property
    def offers(self) -> np.ndarray:
        """A row of label number, option and cost for each available computation."""
        mdp, like = self.mdp, self._like
        if like is self or mdp.kernels_read_outcomes or mdp.costs_read_outcomes:
            return self._offers
        mdp.recalled += 1
        offers = like._offers  # first, as that is when the kernels and costs are asked
        return self._offers if mdp.kernels_read_outcomes or mdp.costs_read_outcomes else offers

    @cached_property
    def _offers(self) -> np.ndarray:
        mdp, history, available = self.mdp, self.history, self.available
        mdp.asked += 1
        costs = mdp.program.fixed_costs or self._costs(available)
        prices = costs.values() if len(costs) == len(available) else map(costs.__getitem__, available)
        columns = mdp.numbers(available), mdp.options(available, history), prices
        return np.stack([np.fromiter(column, float, len(available)) for column in columns], 1)

    def _costs(self, available: Sequence[Label]) -> dict[Label, float]:
        mdp, ask = self.mdp, partial(self.mdp.problem.costs_of, available)
        if self.step and mdp.problem.cost_reads_history and not mdp.costs_read_outcomes:
            if not isinstance(costs := from_outline(ask, self.history, len(mdp.root.history)), Declined):
                return costs
            mdp.costs_read_outcomes, mdp.recalled = True, 0
        return ask(self.history)

    @cached_property
    def decisions(self) -> tuple[int, ...]:
        """The columns of the decisions open here, when those depend on the history."""
        if (like := self._like) is not self:
            return like.decisions
        return tuple(required(self.mdp.beliefs, Tabulated).tables.decision_columns(self._menu[1]))

    @cached_property
    def proof(self) -> Label | None:
        """The decision that the user's `certificate` proves here, if any."""
        problem = self.mdp.problem
        proved = problem.certificate and without_sites("certificate(history)", problem.certificate, self.history)
        if proved is None:
            return None
        if problem.decisions is not None and label(proved) not in problem.decisions_at(self.history):
            raise ModelError(f"certificate(history) returned {proved!r}, which is not a decision or None.")
        return label(proved)
