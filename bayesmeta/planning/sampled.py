"""The policy of sampled rollouts."""

import torch
from torch import Tensor

from ..core.objectives import Objective
from ..core.seeds import derive
from ..episodes import HALT, pick
from ..inference.batched.state import State
from ..policy import Policy
from .macro_actions import MacroAction, find_macros, may_have_macros
from .race import OVERRULE, Race
from .rollouts import GROUPS, error

# A choice compares this many of the base policy's favourites, besides stopping and any macros.
CONTENDERS = 4
# Over a long horizon one step matters too little to see, with fewer rollouts than this for each step ahead.
ROLLOUTS_PER_STEP = 24
# Nor is a race run for a prospect under this share of what perfect information was worth at the root.
TRIFLE = 0.02


class Sampled(Policy):
    """The base policy, overruled wherever rollouts show that another first step is better."""

    def __init__(self, race: Race, root: State) -> None:
        self._race, self._trifle = race, 0.0
        if root.fixed_decisions and not root.beliefs.logarithmic and not race.estimator.objective.needs_proof:
            utilities = root.beliefs.sample_utilities(256, 0)[0]
            self._trifle = TRIFLE * float((utilities.amax(-1) - utilities[:, root.leaders[0]]).mean())

    def choose(self, state: State, objective: Objective, seed: int) -> Tensor:
        race, base_policy = self._race, self._race.estimator.base_policy
        rates = base_policy.rates(state, objective)
        slots = base_policy.choose(state, objective, rates)
        length, racing = race.length(state), torch.ones_like(slots, dtype=torch.bool)
        if race.effort.rollouts is None:
            affordable = GROUPS * race.scaled(len(state)).size(state, CONTENDERS * len(state), 1)
            prospects = (rates * state.actions.costs).nan_to_num(0).amax(-1) * length
            racing = (prospects >= self._trifle) & (affordable >= ROLLOUTS_PER_STEP * length)
        doubtful = racing | (not state.mdp.static) | ((slots == HALT) & may_have_macros(state))
        if doubtful.any():
            rows = doubtful.nonzero()[:, 0]
            distinct, places = state.take(rows).distinct()
            firsts = torch.full_like(distinct.ids, len(state)).scatter_reduce_(0, places, rows, "amin")
            race = race.scaled(min(8, len(rows) / len(distinct)))
            slots[rows] = _improved(race, distinct, slots[firsts], rates[firsts], racing[firsts].tolist(), seed)[places]
        if not objective.stops_early:  # going on is free
            slots = torch.where(slots == HALT, pick(state, rates, must_pay=False), slots)
        return slots


def _entries(
    race: Race, state: State, base: Tensor, rates: Tensor, racing: list[bool], seed: int
) -> dict[int, list[MacroAction]]:
    """The macros to race in each row that has a choice to make. The base policy's own comes first."""
    objective = race.estimator.objective
    doubtful = state.open.any(-1)
    if not objective.needs_proof:
        settled = (state.last | ~state.open).all(-1)  # the base policy's last step is the best one
        doubtful &= ~settled & (state.headroom() > objective.price * state.mdp.cheapest)
    labels, is_open = state.actions.labels.expand(len(state), -1).tolist(), state.open.tolist()
    favourites = rates.masked_fill(~state.open, -1).argsort(dim=-1, descending=True, stable=True)
    choices = torch.cat([base[:, None], favourites[:, :CONTENDERS]], -1).tolist()
    entries = {}
    for row in doubtful.nonzero()[:, 0].tolist():
        macros = []
        if may_have_macros(state):
            macros = find_macros(state.take(base.new_tensor([row])), objective, race.effort.seconds, derive(seed, row))
        if racing[row] or macros:
            slots = choices[row] if racing[row] else choices[row][:2]
            singles = [(labels[row][slot],) for slot in slots if slot != HALT and is_open[row][slot]]
            entries[row] = list(dict.fromkeys([*singles, *macros]))
    return entries


def _improved(race: Race, state: State, base: Tensor, rates: Tensor, racing: list[bool], seed: int) -> Tensor:
    """Each row's `base` choice, unless another of its entries, or stopping, wins the race."""
    entries = _entries(race, state, base, rates, racing, seed)
    if not entries:
        return base
    rows = base.new_tensor([row for row, macros in entries.items() for _ in macros])
    everything = [macro for macros in entries.values() for macro in macros]
    means = race.scaled(len(entries)).started().run(state, rows, everything, (0.25, 0.25, 0.5), seed)[0]
    slots, labels = base.tolist(), state.actions.labels.expand(len(state), -1).tolist()
    can_stop = race.estimator.objective.stops_early
    for (row, macros), gains in zip(entries.items(), means.split([*map(len, entries.values())]), strict=True):
        gains = torch.cat([gains, torch.zeros_like(gains[:1])]) if can_stop else gains
        leads = gains - gains[-1 if can_stop and slots[row] == HALT else 0]
        margins = (leads.mean(-1) - OVERRULE * error(leads)).nan_to_num(0)
        if margins.max() > 1e-12 * gains.nan_to_num(0, 0, 0).abs().max():
            winner = int(margins.argmax())
            slots[row] = labels[row].index(macros[winner][0]) if winner < len(macros) else HALT
    return base.new_tensor(slots)
