"""Rollouts through kernels that read continuous outcomes, so that no two histories have the same one.

Tabulating each would take far too long. So the agent rates a computation by one kernel that it has had, and only
what is really run is called at the rollout's own history: once for its outcome, and once for its likelihood. Rollouts
whose kernels have the same `Formula` share those calls.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.history import History, Label
from ..core.internals import tree_leaves, tree_map
from ..core.seeds import derive
from ..inference.batched.base import padded
from ..inference.batched.guesses import Guesses
from ..inference.batched.likelihoods import NEGLIGIBLE
from ..inference.batched.mdp import Node
from ..inference.batched.state import State
from ..inference.batched.summaries import Memo
from ..inference.batched.weighted import by_option
from ..inference.belief import Belief
from ..program.fingerprints import Fingerprints
from ..program.kernel import Kernel
from ..program.pasts import Pasts, one_by_one
from ..program.runner import Program
from ..program.worlds import Worlds
from .companions import COMPANIONS, Companions

TRIALS, DEPTH, ASKED = 12, 3, 3  # the histories tried, their length, and the computations looked at after each
# In numbers touched: a kernel that is looked over, run and scored; one that is like another; and each likelihood.
CALL, LIKE_CALL, PAIR = 4e6, 8e5, 25
FEW, SHARED, MAX_PAIRS = 2, 8, 2**18  # so many rows with the same history are worth a call of their own


def never_recur(belief: Belief, seed: int) -> bool:
    """Whether the same few steps, run in different worlds, nearly always lead to different kernels."""
    program, problem, root = belief.program, belief.problem, belief.history
    if not problem.kernel_reads_history:
        return False
    fingerprints, worlds = Fingerprints(program, len(root)), belief.worlds(TRIALS, seed)
    found: list[set[object]] = [set() for _ in range(DEPTH)]
    for trial in range(TRIALS):
        history, world = root, worlds.take(torch.tensor([trial], device=program.device))
        for step, seen in enumerate(found):
            if not (offered := problem.available(history)):
                break
            computation = offered[min(step // 2, len(offered) - 1)]
            shown = program.simulate(world, computation, history, derive(seed, trial, step))[0]
            history = history.then(computation, program.layout(computation, history).restore(shown))
            keys = fingerprints.of(problem.available(history)[:ASKED], history)
            seen.add(history[len(root) :] if None in keys else tuple(keys))
        if max(map(len, found)) < trial:
            return False
    return True


class Reading(NamedTuple):
    """A `Formula` whose steps are counted back from the end: among the computation's `own` runs, or among all."""

    digest: bytes
    own: bool
    lags: tuple[int, ...]

    def outcomes(self, node: Node, number: int) -> list[list[float]]:
        """The flat outcomes that it reads at `node`, where it is the kernel of that label number."""
        shown, needed = list[list[float]](), max(self.lags, default=-1)
        while len(shown) <= needed and node.step:
            node, ran, _, outcome = node.step
            if ran == number or not self.own:
                shown.append(outcome)
        return [shown[lag] for lag in self.lags]


class OneOffs:
    """Runs such kernels in true worlds, and scores what they show on the agent's `particles` and on companions.

    Attributes:
        calls: The batched calls so far, whose work hardly depends on the number of rollouts.
    """

    def __init__(self, program: Program, particles: Worlds) -> None:
        self.program, self.particles, self.calls = program, particles, 0
        self._readings = Memo(self._reading)
        self._kernels: dict[tuple[int, bytes], tuple[Kernel, tuple[int, ...]]] = {}  # one for each formula
        self._checked: dict[tuple[int, bytes], bool] = {}  # whether it gives with tensors what it does with numbers
        self._rows, self._work = 1, 0.0

    @property
    def work(self) -> float:
        """What a step of one rollout has counted as."""
        return PAIR * (len(self.particles) + COMPANIONS) + self._work / self._rows

    def _reading(self, node: Node, number: int) -> Reading | None:
        computation, history = node.mdp.labels[number], node.history
        if (formula := node.mdp.formula(computation, history)) is None:
            return None
        if (number, formula.digest) not in self._kernels:
            self._kernels[number, formula.digest] = self.program.kernel(computation, history), formula.steps
        steps = range(len(history) - 1, len(node.mdp.root.history) - 1, -1)
        runs = [step for step in steps if history[step][0] == computation]
        own = set(formula.steps) <= set(runs)
        return Reading(formula.digest, own, tuple(map((runs if own else steps).index, formula.steps)))

    def stepped(
        self, state: State, slots: Tensor, companions: Companions, sets: Tensor, true: Tensor, seed: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Run `slots` in the `true` companions of `sets`.

        Returns:
            Options `[B]` of the outcomes' forms; the outcomes `[B, W]`; and their likelihoods on the particles
            `[B, N]` and on the companions `[B, K]`, which are all zero where there is no exact one.
        """
        mdp, nodes, labels = state.mdp, state.nodes, state.at(state.actions.labels, slots)
        assert nodes is not None and state.summary is not None
        if self._readings not in (memos := Guesses.of(mdp).memos):
            memos.append(self._readings)
        readings, worlds = self._readings(nodes, state.summary, labels[:, None])[:, 0], companions.worlds[sets]
        truths, size = worlds.gather(1, true[:, None])[:, 0], max(FEW + 1, MAX_PAIRS // len(self.particles))
        options, outcomes = torch.zeros_like(slots), state.budget.new_zeros(len(state), 1)
        agent, others = (
            torch.zeros(len(state), n, device=slots.device) for n in (len(self.particles), worlds.shape[1])
        )
        for key, members in by_option(readings * len(mdp.labels) + labels):
            reading, number = self._readings.answers[key // len(mdp.labels)], key % len(mdp.labels)
            for piece in members.tensor_split(-(len(members) // -size)):
                own, stream = nodes[piece.cpu().numpy()], derive(seed, int(piece[0]))
                for places, kernel, shown, logs in self._run(
                    number, reading, own, companions.thetas, truths[piece], worlds[piece], stream
                ):
                    rows, outcomes = piece[places], padded(outcomes, max(outcomes.shape[1], shown.shape[1]))
                    options[rows] = mdp.of_form(kernel.computation, kernel.history, kernel.layout)
                    outcomes[rows, : shown.shape[1]] = shown
                    if logs is not None:
                        agent[rows] = _relative(logs[:, : len(self.particles)])
                        others[rows] = 0 if kernel.sampled else _relative(logs[:, len(self.particles) :])
        self._rows += len(state)
        return options, outcomes, agent, others

    def _run(
        self,
        number: int,
        reading: Reading | None,
        nodes: np.ndarray,
        thetas: Worlds,
        truths: Tensor,
        worlds: Tensor,
        seed: int,
    ) -> Iterator[tuple[list[int], Kernel, Tensor, Tensor | None]]:
        """For some of the `nodes` at a time: their positions, a kernel like theirs, outcomes and log likelihoods."""
        computation, everyone = nodes[0].mdp.labels[number], list(range(len(nodes)))
        true, both = thetas.take(truths).theta, self._with_particles(thetas, worlds)
        if reading and self._checked.get(key := (number, reading.digest), True):
            kernel, steps = self._kernels[key]
            columns = zip(*(reading.outcomes(node, number) for node in nodes), strict=True)
            found = self._together(
                Pasts(self.program, kernel, steps, list(map(self._stacked, columns))), true, both, seed
            )
            if found and key not in self._checked:
                scores = self._scores(computation, nodes[0].history, found[0][:1], both, [0])
                found = found if torch.allclose(found[1][:1], scores) else None
            self._checked[key] = found is not None
            if found:
                yield everyone, kernel, *found
                return
        same: dict[Node, list[int]] = defaultdict(list)
        for row, node in enumerate(nodes):
            same[node].append(row)
        if len(same) * SHARED > len(nodes) > FEW:
            kernel, histories = self.program.kernel(computation, nodes[0].history), [node.history for node in nodes]
            if _plain(kernel) and (found := one_by_one(self.program, kernel, histories, true, both, seed)):
                self._work += LIKE_CALL * len(nodes)
                yield everyone, kernel, *found
                return
        for node, own in same.items():
            kernel, self._work = self.program.kernel(computation, node.history), self._work + CALL * (len(same) > 1)
            shown = self.program.simulate(thetas.take(truths[own]), computation, node.history, derive(seed, own[0]))
            yield (
                own,
                kernel,
                shown,
                None if kernel.refusal else self._scores(computation, node.history, shown, both, own),
            )

    def _with_particles(self, thetas: Worlds, worlds: Tensor) -> Any:
        """Θ `[B, N + K]`: the particles, and then each row's `worlds [B, K]`."""
        joined = lambda shared, own: torch.cat([shared.expand(len(own), *shared.shape), own], 1)
        return tree_map(joined, self.particles.theta, tree_map(lambda leaf: leaf[worlds], thetas.theta))

    def _stacked(self, outcomes: Sequence[list[float]]) -> Tensor:
        width = max(map(len, outcomes))
        rows = [own + [0.0] * (width - len(own)) for own in outcomes]
        return torch.tensor(rows, dtype=torch.float64, device=self.program.device)

    def _together(self, pasts: Pasts, true: Any, both: Any, seed: int) -> tuple[Tensor, Tensor] | None:
        self.calls += 2
        if not _plain(pasts.kernel) or (shown := pasts.simulate(true, seed)) is None or not shown.isfinite().all():
            return None
        size = max(1, MAX_PAIRS // (len(self.particles) * max(1, shown.shape[1]) * pasts.kernel.breadth))
        pieces = []
        for rows in (slice(first, first + size) for first in range(0, len(shown), size)):
            own = replace(pasts, shown=[column[rows] for column in pasts.shown])
            if (logs := own.log_likelihood(shown[rows], tree_map(itemgetter(rows), both))) is None:
                return None
            pieces.append(logs)
        return shown, torch.cat(pieces)

    def _scores(self, computation: Label, history: History, shown: Tensor, both: Any, rows: list[int]) -> Tensor:
        """`[len(rows), N + K]` after one history, for outcomes `shown` in those rows of `both`."""
        count, found = len(self.particles), []
        for first in range(0, len(rows), SHARED):
            own = rows[first : first + SHARED]
            theta = tree_map(lambda leaf: torch.cat([leaf[0, :count], leaf[own, count:].flatten(0, 1)]), both)  # noqa: B023
            worlds = Worlds({}, theta, len(tree_leaves(theta)[0]))
            logs = self.program.log_likelihood(worlds, computation, history, shown[first : first + SHARED])
            found.append(torch.cat([logs[:, :count], logs[:, count:].unflatten(1, (len(own), -1)).diagonal().T], 1))
        return torch.cat(found)


def _plain(kernel: Kernel) -> bool:
    return not (kernel.sampled or kernel.refusal)


def _relative(logs: Tensor) -> Tensor:
    return torch.threshold_((logs - logs.amax(1, keepdim=True).clamp_min(-1e300)).float().exp_(), NEGLIGIBLE, 0)
