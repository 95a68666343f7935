"""The policy of sampled rollouts."""

import torch
from torch import Tensor

from ..core.objectives import Certificate, Objective, Price
from ..core.seeds import derive
from ..episodes import HALT, pick
from ..inference.batched.state import State
from ..policy import Policy
from .race import OVERRULE, Race
from .rollouts import GROUPS, error
from .scripts import Script, find_scripts, may_have_scripts

# A choice compares this many of the base policy's favourites, besides stopping and any scripts.
CONTENDERS = 4
# Over a long horizon one step matters too little to see, with fewer rollouts than this for each step ahead.
ROLLOUTS_PER_STEP = 24
# Nor is a race run for a prospect under this share of what perfect information was worth at the root.
TRIFLE = 0.02


class Sampled(Policy):
    """The base policy, overruled wherever rollouts show that another first step is better."""

    def __init__(self, race: Race, root: State) -> None:
        self._race, self._trifle = race, 0.0
        if root.fixed_decisions and not root.beliefs.logarithmic and not isinstance(race.roller.objective, Certificate):
            utilities = root.beliefs.sample_utilities(256, 0)[0]
            self._trifle = TRIFLE * float((utilities.amax(-1) - utilities[:, root.leaders[0]]).mean())

    def choose(self, state: State, objective: Objective, seed: int) -> Tensor:
        race, strategy = self._race, self._race.roller.strategy
        rates = strategy.rates(state, objective)
        slots = strategy.choose(state, objective, rates)
        length, racing = race.length(state), torch.ones_like(slots, dtype=torch.bool)
        if race.effort.rollouts is None:
            affordable = GROUPS * race.scaled(len(state)).size(state, CONTENDERS * len(state), 1)
            prospects = (rates * state.menu.costs).nan_to_num(0).amax(-1) * length
            racing = (prospects >= self._trifle) & (affordable >= ROLLOUTS_PER_STEP * length)
        doubtful = racing | (not state.rules.static) | ((slots == HALT) & may_have_scripts(state))
        if doubtful.any():
            rows = doubtful.nonzero()[:, 0]
            distinct, places = state.take(rows).distinct()
            firsts = torch.full_like(distinct.ids, len(state)).scatter_reduce_(0, places, rows, "amin")
            race = race.scaled(min(8, len(rows) / len(distinct)))
            slots[rows] = _improved(race, distinct, slots[firsts], rates[firsts], racing[firsts].tolist(), seed)[places]
        if not isinstance(objective, Price):  # going on is free
            slots = torch.where(slots == HALT, pick(state, rates, must_pay=False), slots)
        return slots


def _entries(
    race: Race, state: State, base: Tensor, rates: Tensor, racing: list[bool], seed: int
) -> dict[int, list[Script]]:
    """The scripts to race in each row that has a choice to make. The base policy's own comes first."""
    objective = race.roller.objective
    doubtful = state.open.any(-1)
    if not isinstance(objective, Certificate):
        settled = (state.last | ~state.open).all(-1)  # the base policy's last step is the best one
        doubtful &= ~settled & (state.headroom() > objective.price * state.rules.cheapest)
    labels, is_open = state.menu.labels.expand(len(state), -1).tolist(), state.open.tolist()
    favourites = rates.masked_fill(~state.open, -1).argsort(dim=-1, descending=True, stable=True)
    choices = torch.cat([base[:, None], favourites[:, :CONTENDERS]], -1).tolist()
    entries = {}
    for row in doubtful.nonzero()[:, 0].tolist():
        scripts = []
        if may_have_scripts(state):
            scripts = find_scripts(
                state.take(base.new_tensor([row])), objective, race.effort.seconds, derive(seed, row)
            )
        if racing[row] or scripts:
            slots = choices[row] if racing[row] else choices[row][:2]
            singles = [(labels[row][slot],) for slot in slots if slot != HALT and is_open[row][slot]]
            entries[row] = list(dict.fromkeys([*singles, *scripts]))
    return entries


def _improved(race: Race, state: State, base: Tensor, rates: Tensor, racing: list[bool], seed: int) -> Tensor:
    """Each row's `base` choice, unless another of its entries, or stopping, wins the race."""
    entries = _entries(race, state, base, rates, racing, seed)
    if not entries:
        return base
    rows = base.new_tensor([row for row, scripts in entries.items() for _ in scripts])
    everything = [script for scripts in entries.values() for script in scripts]
    means = race.scaled(len(entries)).started().run(state, rows, everything, (0.25, 0.25, 0.5), seed)[0]
    slots, labels = base.tolist(), state.menu.labels.expand(len(state), -1).tolist()
    can_stop = isinstance(race.roller.objective, Price)
    for (row, scripts), gains in zip(entries.items(), means.split([*map(len, entries.values())]), strict=True):
        gains = torch.cat([gains, torch.zeros_like(gains[:1])]) if can_stop else gains
        leads = gains - gains[-1 if can_stop and slots[row] == HALT else 0]
        margins = (leads.mean(-1) - OVERRULE * error(leads)).nan_to_num(0)
        if margins.max() > 1e-12 * gains.nan_to_num(0, 0, 0).abs().max():
            winner = int(margins.argmax())
            slots[row] = labels[row].index(scripts[winner][0]) if winner < len(scripts) else HALT
    return base.new_tensor(slots)
