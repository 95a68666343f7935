"""A policy for two decisions, by backward induction on a grid of the expected lead of one over the other.

`induced` takes the lead to move by Normal steps whose sizes depend only on what has been run. That is so for Gaussian
models, and nearly so for many others. `chained` follows its real steps. Rollouts score the policy, so no value rests
on either.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor

from ..conjugate.knowledge_gradient import excess
from ..core.estimates import TIE_TOLERANCE
from ..core.objectives import Objective
from ..episodes import HALT
from ..inference.batched.base import required
from ..inference.batched.guesses import Guesses
from ..inference.batched.likelihoods import Tabulated
from ..inference.batched.state import State
from .effort import Effort
from .lead_chain import KNOTS, Layer, chain_work, going_on, steps_of

POINTS, REACH = 256, 3.5  # of the grid; and its half-width, in sds of all that can be learned
MAX_MOVES, MAX_DEPTH = 1_000, 64
DRAWS = 64

Note = Callable[[State, Tensor], Tensor]
Noted = tuple[list[Layer], list[Tensor]]


@dataclass(frozen=True)
class GridPolicy:
    """A *stage* is what has been run, in any order. The first is the root, and the last stands for all unforeseen.

    Attributes:
        choices: `[stages, POINTS]`, the label number to run, or HALT.
        following: `[stages, labels + 1]`, the stage after running each label number.
    """

    spacing: float
    choices: Tensor
    following: Tensor

    def choose(self, state: State, stages: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's slot or HALT, and whether the row is one that was foreseen."""
        points = (state.means.diff()[:, 0] / self.spacing + POINTS // 2).round().clamp(0, POINTS - 1).long()
        labels = self.choices[stages, points]
        found, slots = ((state.actions.labels == labels[:, None]) & state.open).max(-1)
        return slots.masked_fill(~found, HALT), (found | (labels == HALT)) & (stages < len(self.choices) - 1)

    def after(self, stages: Tensor, labels: Tensor, outcomes: Tensor) -> Tensor:
        return self.following[stages, labels.clamp_max(self.following.shape[1] - 1)]


def induced(root: State, objective: Objective, effort: Effort) -> GridPolicy | None:
    """The policy from a single state; None unless there are two decisions and few enough stages."""
    layers, found = _layers(root, objective, effort, _sds)
    if not layers:
        return None
    learned = root.budget.new_zeros(int(layers[-1].children.max()) + 2)
    for layer, sds in zip(layers, found, strict=True):
        learned.scatter_reduce_(0, layer.children, learned[layer.parents] + sds.square(), "amax")
    if not (spacing := 2 * REACH * float(learned.max()) ** 0.5 / POINTS) > 0:
        return None
    gaps = (torch.arange(POINTS).to(learned) - POINTS // 2).abs() * spacing
    frequencies = torch.arange(POINTS + 1).to(learned) * torch.pi / (POINTS * spacing)
    values, gains = learned.new_zeros(len(learned), POINTS), []
    for (parents, _, _, children, costs, _), sds in zip(reversed(layers), reversed(found), strict=True):
        smoothed = torch.fft.rfft(values[children], 2 * POINTS) * (-(sds[:, None] * frequencies).square() / 2).exp()
        own = excess(gaps, sds[:, None]) - objective.price * costs[:, None] + torch.fft.irfft(smoothed)[:, :POINTS]
        values.scatter_reduce_(0, parents[:, None].expand_as(own), own, "amax")
        gains.append(own)
    return _policy(root, layers, torch.cat(gains[::-1]), spacing)


def chained(root: State, objective: Objective, effort: Effort) -> GridPolicy | None:
    """The same for weights on worlds, by the lead's real steps; None also if that is too much work."""
    beliefs, (layers, _) = required(root.beliefs, Tabulated), _layers(root, objective, effort)
    if not layers or chain_work(beliefs, layers) > effort.tuning * min(4, effort.sharing):
        return None
    chain = list(takewhile(lambda _: not effort.expired, steps_of(beliefs, layers)))
    if len(chain) < len(layers):
        return None
    count = int(layers[-1].children.max()) + 1
    leads, best = root.budget.new_zeros(count, KNOTS), root.budget.new_full((count, 2, KNOTS), -1e300)
    reach = min(
        max(float(steps.leads.abs().max()) for steps in chain), REACH * float(beliefs.tables.stakes.table.diff().std())
    )
    spacing, gains = 2.1 * reach / POINTS + 1e-300, []
    grid = (torch.arange(POINTS).to(leads) - POINTS // 2) * spacing
    for (parents, _, _, children, costs, _), steps in zip(reversed(layers), reversed(chain), strict=True):
        values = steps.backed_up(leads[children], best[children]) - objective.price * costs[:, None, None]
        leads[parents] = steps.leads
        best.scatter_reduce_(0, parents[:, None, None].expand_as(values), values, "amax")
        gains.append(going_on(steps.leads, values, grid.expand(len(parents), -1))[0])
    return _policy(root, layers, torch.cat(gains[::-1]), spacing)


def _policy(root: State, layers: list[Layer], gains: Tensor, spacing: float) -> GridPolicy:
    """From each move's net `gains [moves, POINTS]` over stopping."""
    parents, labels, _, children, *_ = map(torch.cat, zip(*layers, strict=True))
    count, stop, owners = int(children.max()) + 2, len(root.mdp.labels), parents[:, None].expand_as(gains)
    values = gains.new_zeros(count, POINTS).scatter_reduce_(0, owners, gains, "amax")
    tied = gains >= values[parents] * (1 - TIE_TOLERANCE)  # the first declared wins
    choices = root.ids.new_full((count, POINTS), stop)
    choices.scatter_reduce_(0, owners, torch.where(tied, labels[:, None], stop), "amin")
    following = root.ids.new_full((count, stop + 1), count - 1).index_put_((parents, labels), children)
    if len(layers) == MAX_DEPTH:  # the base policy goes on from there
        following[following > layers[-2].children.max()] = count - 1
    return GridPolicy(spacing, choices.masked_fill(choices == stop, HALT), following)


def _layers(root: State, objective: Objective, effort: Effort, note: Note | None = None) -> Noted:
    """The layers, or none if there are too many; and a `note` on the states and slots of each one's moves."""
    if root.means.shape[1] != 2 or not root.fixed_decisions or root.beliefs.scoring_rule or objective.needs_proof:
        return [], []
    explore = lambda: _explored(root.summarised(), effort, note)
    return explore() if root.mdp.static else Guesses.of(root.mdp).audited(explore)


def _explored(root: State, effort: Effort, note: Note | None, fine: bool = True) -> Noted:
    """Each stage is stood for by the state that middling outcomes lead to.

    Where kernels read the history, `fine` stages also differ in the kernels that come next, and the path that told
    most stands for the others. Then no move is credited with learning what an earlier one has.
    """
    state, first, moves, layers, notes = root, 0, 0, list[Layer](), list[Tensor]()
    paths: list[tuple[int, ...]] = [()]
    told, split = root.budget.new_zeros(1), False
    unsorted = int(root.mdp.problem.kernel_reads_history)  # such a kernel is likeliest to read the last step
    # Ratings are a poor guide to what a step leads to, so there a grid is worth more work.
    most = MAX_MOVES * (4 if callable(root.mdp.problem.computations) or unsorted else 1)
    while len(layers) < MAX_DEPTH and state.open.any():
        rows, slots = state.open.nonzero().T
        if (moves := moves + len(rows)) > most or effort.expired:
            return _explored(root, effort, note, False) if split else ([], [])
        told = told[rows] + (state.information()[rows, slots] if unsorted else 0)
        state, stages = state.take(rows), dict[tuple[int, ...], int]()
        labels, options, costs = (state.at(own, slots) for own in state.actions)
        later = [(*paths[row], label) for row, label in zip(rows.tolist(), labels.tolist(), strict=True)]
        keys = [(*sorted(path), *path[len(path) - unsorted :]) for path in later]
        if note:
            notes.append(note(state, slots))
        if unsorted and fine:
            state, coarse = _middling(state, slots), len(set(keys))
            offers = state.actions.options.expand_as(state.open).masked_fill(~state.open, -1).tolist()
            keys = [(*key, *own) for key, own in zip(keys, offers, strict=True)]
            split |= len(set(keys)) > coarse
        children = rows.new_tensor([stages.setdefault(key, len(stages)) for key in keys])
        order = told.argsort(stable=True)
        kept = order[rows.new_zeros(len(stages)).scatter_reduce_(0, children, order.argsort(), "amax")]
        layers.append(Layer(first + rows, labels, options, first + len(paths) + children, costs, kept))
        first, paths, told = first + len(paths), [later[row] for row in kept.tolist()], told[kept]
        state = state.take(kept) if unsorted and fine else _middling(state.take(kept), slots[kept])
    return layers, notes


def _middling(state: State, slots: Tensor) -> State:
    return state.drawn(slots, lambda _: state.budget.new_full((len(slots),), 0.5))


def _sds(state: State, slots: Tensor) -> Tensor:
    """`[B]`, the sd of the step that the lead takes when each row runs its slot."""
    if not state.beliefs.exact:
        _, sds, worth = state.normal_approximation()
        return state.at((sds.square().sum(-1) / (1 + worth)).sqrt(), slots)
    rows = torch.arange(len(state), device=slots.device).repeat_interleave(DRAWS)
    points = torch.quasirandom.SobolEngine(16).draw(DRAWS, dtype=torch.float64).to(slots.device) + 0.5 / DRAWS
    options = state.at(state.actions.options, slots)[rows]
    after, _ = state.beliefs.take(rows).drawn(options, lambda element: points[:, element % 16].repeat(len(state)))
    return after.means.diff().view(-1, DRAWS).std(-1)
