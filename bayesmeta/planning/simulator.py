"""Real worlds for rollouts on particles: true worlds, their real outcomes, and agents that know neither."""

import math
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial

import torch
from torch import Tensor

from ..core.losses import TargetLoss
from ..inference.batched.base import required
from ..inference.batched.likelihoods import Tables, Tabulated
from ..inference.batched.mdp import PYRO_RUN
from ..inference.batched.state import State
from ..inference.batched.weighted import WeightedBeliefs
from ..inference.population import Population
from ..inference.scoring_rules import Quadratic
from ..inference.tables import systematic
from ..inference.utility_table import UtilityTable, best_value
from ..program.worlds import Worlds
from .companions import COMPANION_NUMBERS, COMPANIONS, MAX_TABLES, Companions, Lookup, at_stake, lookup_of
from .linear_gaussian import LinearGaussian, LinearModel
from .mean_field import MeanField
from .one_offs import OneOffs
from .outcomes import Outcomes
from .part_tables import PartTables
from .quasi import QuasiWeighted, quasi_likelihood
from .race import GROUPS
from .reporters import LinearReporter, PartReporter
from .signals import tabulated_faithfully

AGENT_PARTICLES, FOR_EACH_UNKNOWN = 1_024, 256
FEW = 64  # computations or decisions
BLIND = 0.2  # a linear fit that has `missed` this share of the gain is no guide
# What one element of an outcome counts as, in numbers touched; and how many kernels are looked at for that.
DRAW, KERNELS_TRIED = 150, 16
LIKELIHOOD = 15  # the same for its density in one world
MAX_SMOOTH = 16  # computations, each of which needs a table of its likelihood in every true world


class Simulator:
    """For the beliefs on `tables`. True worlds come from the `fresh` population, or else from the particles."""

    def __init__(self, tables: Tables, fresh: Population | None = None, long: bool = False) -> None:
        self.tables, self.fresh, self.population = tables, fresh is not None, fresh or tables.population
        self.model = LinearModel(tables, long)
        self.outcomes = lru_cache(4)(self._outcomes)  # kept, so that rival policies see the same ones
        self.thetas, self._lookup = Worlds({}, self.population.worlds.theta, 0), cache(partial(lookup_of, tables))
        self._quasi = cache(lambda option: quasi_likelihood(self.model.signal(option), self._thinned[1]))
        self._last: Companions | None = None
        self._agent: tuple[object, LinearGaussian | None] = None, None  # the last, as most rollouts start alike
        self._marginals: tuple[Tensor, MeanField] | None = None
        self._outcome_work: float | None = None
        self._ranking = lru_cache(4)(lambda leader, columns: _ranked(self.utilities[:, :columns], leader))
        self._utilities = self.population.weights.new_zeros(len(self.population.worlds), 0)

    @property
    def utilities(self) -> Tensor:
        """`[N, D]` in the true worlds, with the columns of `tables`."""
        tables, worlds = self.tables, self.population.worlds
        if not self.fresh:
            return tables.stakes.table
        if new := list(tables.columns)[self._utilities.shape[1] :]:
            if isinstance(rule := tables.scoring_rule, Quadratic):
                added = rule.table(tables.program.apply(tables.program.problem.loss.target, worlds))  # type: ignore[union-attr]
            elif isinstance(tables.program.problem.loss, TargetLoss):  # other worlds may show other classes
                found = UtilityTable.of(tables.program, worlds, tables.recipes[0][1])
                wrong = torch.full_like(found.table[:, :1], 0 if found.scoring_rule else -1)
                columns = {label: column for column, label in enumerate(found.labels)}
                added = torch.cat([found.table, wrong], 1)[:, [columns.get(label, -1) for label in new]]
            else:
                added = tables.program.utilities(worlds, new)
            self._utilities = torch.cat([self._utilities, added], 1)
        return self._utilities

    def outcome_work(self, state: State) -> float:
        """The most numbers that one real outcome at the root counts as, with its scoring."""
        if self._outcome_work is None:
            program, recipes = self.tables.program, self.tables.recipes
            kernels = (
                [recipes[option] for option in state.mdp.root_actions.options[0, :KERNELS_TRIED].tolist()]
                if recipes
                else []
            )
            each = (2 * PYRO_RUN * program.loops_in(*own) + DRAW * program.layout(*own).width for own in kernels)
            self._outcome_work = max(each, default=0) + self.companions(state) * (4 + len(self.tables.columns) / 4)
        return self._outcome_work + (self.one_offs.work if state.mdp.one_offs else 0)

    @cached_property
    def one_offs(self) -> OneOffs:
        return OneOffs(self.tables.program, self._thinned[0].population.worlds)

    def likelihood_work(self, state: State) -> float:
        """What the weighted agent's update counts as, where it can't look its likelihoods up."""
        options = state.mdp.root_actions.options[0, :KERNELS_TRIED].tolist() if self.tables.recipes else []
        widths = [self.tables.layout(own).width for own in options if not tabulated_faithfully(self.tables, own)]
        return LIKELIHOOD * len(self._thinned[0].weights) * max(widths, default=0)

    def gaussian(self, state: State) -> State:
        """The states of an agent that keeps a linear-Gaussian belief."""
        beliefs = required(state.beliefs, Tabulated)
        firsts, places = _distinct(beliefs.weights)
        self.model.readings(state.actions.options.unique().tolist())
        first, (size, agent) = beliefs.take(firsts), self._agent
        if agent is None or size != self.model.size or not agent.first.weights.equal(first.weights):
            kind = LinearReporter if self.tables.scoring_rule else LinearGaussian
            size, agent = self.model.size, kind.like(self.model, first)
            self._agent = size, agent
        return replace(state, beliefs=agent.take(places))

    @cached_property
    def parts(self) -> PartTables | None:
        return PartTables.fitted(self.tables)

    def mean_field(self, state: State) -> State:
        """The states of an agent that keeps separate weights on the `parts`."""
        assert self.parts is not None
        firsts, places = _distinct(weights := required(state.beliefs, Tabulated).weights)
        if self._marginals is None or not self._marginals[0].equal(weights[firsts]):
            kind = PartReporter if self.tables.scoring_rule else MeanField
            self._marginals = weights[firsts], kind.like(self.parts, weights[firsts])
        return replace(state, beliefs=self._marginals[1].take(places))

    def missed(self, state: State) -> float:
        """The share of the gain from the computations of `state` that utilities taken to be linear would lose."""
        self.model.readings(state.actions.options.unique().tolist())
        return self.model.ensemble.missed if self.model.ensemble else 0.0

    @cached_property
    def _thinned(self) -> tuple[Tables, Tensor, Tensor]:
        """The agent's tables, their particles' rows, and what to multiply those rows' weights by.

        Each island's are spread evenly by how far the leader is beaten, with more where it is.
        """
        tables, problem, particles = self.tables, self.tables.program.problem, self.tables.population
        count, size = len(particles.worlds), min(AGENT_PARTICLES, FOR_EACH_UNKNOWN * max(1, tables.unknowns))
        if count < 2 * size or callable(problem.decisions):  # whose columns are added as they are met
            return tables, torch.arange(count, device=tables.weights.device), torch.ones_like(tables.weights)
        table = tables.stakes.table
        leads, order = _ranked(table, int((particles.weights @ table).argmax()))
        attention = _attention(leads * (not tables.scoring_rule), particles.weights)
        masses = (particles.weights * attention).view(GROUPS, -1).gather(1, order)
        picks = order.gather(1, systematic(masses, size // GROUPS, tables.seed))
        rows = (picks + torch.arange(GROUPS, device=picks.device)[:, None] * order.shape[1]).flatten()
        weights = masses.sum(1).repeat_interleave(picks.shape[1]) / attention[rows]
        fewer = Population(particles.worlds.take(rows), weights / weights.sum(), GROUPS)
        stakes = UtilityTable(tables.stakes.labels, table[rows], tables.scoring_rule)
        thinned = Tables(tables.program, fewer, stakes, tables.seed)
        thinned.recipes = tables.recipes
        return thinned, rows, (fewer.weights / particles.weights[rows].clamp_min(1e-30)).to(tables.weights.dtype)

    def weighted(self, state: State, picks: Tensor | None = None, groups: Tensor | None = None) -> State:
        """The states of an agent that keeps weights on a few particles.

        Each of the rows at `picks [B]` goes without its island of `groups [B]`, where its true world comes from.
        """
        tables, rows, factors = self._thinned
        weights = (required(state.beliefs, Tabulated).weights[:, rows] * factors).clamp_min(1e-15)
        state = replace(state, beliefs=WeightedBeliefs(tables, weights, 0 * state.ids))
        if picks is not None:
            state, weights = state.repeated(picks), weights[picks]
            weights.view(len(state), GROUPS, -1)[state.ids, groups] = 0
        own = tables, weights / weights.sum(-1, keepdim=True), 0 * state.ids
        blind = state.mdp.problem.certificate or not state.fixed_decisions
        return replace(state, beliefs=WeightedBeliefs(*own) if blind else QuasiWeighted(*own, self._quasi))

    def truths(
        self, origins: State, rows: Tensor, groups: Tensor, uniforms: Tensor
    ) -> tuple[Companions, Tensor, Tensor]:
        """Worlds from the island `groups [B]` for each of the origins' `rows [B]`: sets, each row's, and its own in it.

        Even `uniforms` give worlds that are spread evenly by how far the leader is beaten, with more where it is.
        """
        weights, places = self.population.weights[None], torch.zeros_like(rows)
        if not self.fresh:
            weights = required(origins.beliefs, Tabulated).weights
            firsts, places = _distinct(weights)
            weights, places = weights[firsts].double(), places[rows]
        leads, order = self._ranking(int(origins.leaders[0]), self.utilities.shape[1])
        attention = _attention(leads * (not self.tables.scoring_rule), weights[0])
        masses = (weights * attention).unflatten(1, (GROUPS, -1)).take_along_dim(order[None], 2).flatten(0, 1).cumsum(1)
        totals, islands = masses[:, -1:], places * GROUPS + groups
        levels = masses / totals.clamp_min(1e-300) + torch.arange(len(masses), device=rows.device)[:, None]
        room = max(GROUPS * COMPANIONS, len(rows)) // len(masses)  # each distinct origin needs sets of its own
        count = min(self.companions(origins), 2 ** int(math.log2(max(1, room))))
        offsets = ((count * uniforms).frac() * 2**24).long()
        keys, sets = (islands * 2**24 + offsets).unique(return_inverse=True)
        islands, offsets = keys[:, None] // 2**24, (keys[:, None] % 2**24 + 0.5).double() / 2**24
        spread = islands + (offsets + torch.arange(count, device=rows.device)) / count
        ranks = (torch.searchsorted(levels.flatten(), spread) - islands * order.shape[1]).clamp(0, order.shape[1] - 1)
        worlds = islands % GROUPS * order.shape[1] + order[islands % GROUPS, ranks]
        stakes = at_stake(self.utilities, self.tables)
        islanded = weights.unflatten(1, (GROUPS, -1)), stakes.unflatten(0, (GROUPS, -1))
        wholes = GROUPS * torch.einsum("ogn,gnd->ogd", *islanded).flatten(0, 1)
        masses = GROUPS * islanded[0].sum(-1).flatten()
        importance = GROUPS * totals[islands, 0] / attention[worlds]
        found = Companions(
            self.tables,
            self.thetas,
            worlds,
            importance,
            torch.cat([wholes, masses[:, None]], 1)[islands[:, 0]],
            self._lookup,
        )
        if self._last is None or not (self._last.worlds.equal(worlds) and self._last.weights.equal(found.weights)):
            self._last = found  # rival policies meet the same ones, and share their likelihoods
        return self._last, sets, (count * uniforms).long().clamp_max(count - 1)

    def companions(self, state: State) -> int:
        """How many worlds score each rollout."""
        options = state.mdp.root_actions.options[0, :KERNELS_TRIED].tolist() if self.tables.recipes else []
        wanted = (Lookup.LISTED, *[Lookup.SMOOTH] * (state.open.shape[1] <= MAX_SMOOTH))
        helpful = state.mdp.one_offs or any(self._lookup(option) in wanted for option in options)
        helpful &= state.open.shape[1] <= MAX_TABLES
        most = min(COMPANIONS, COMPANION_NUMBERS // len(self.tables.columns))
        return 2 ** int(math.log2(max(1, most))) if helpful else 1

    @cached_property
    def regret(self) -> float:
        """The value of perfect information, roughly."""
        means = self.tables.population.weights @ at_stake(self.tables.stakes.table, self.tables)
        return -float(best_value(means, self.tables.scoring_rule))

    def _outcomes(self, worlds: tuple[int, ...], seed: int) -> Outcomes:
        return Outcomes(self.model, self.thetas, self.tables.weights.new_tensor(worlds, dtype=torch.long), seed)


def tell_together(root: State) -> bool:
    """Whether, on weighted worlds, single steps gain little and a linear fit misses what several tell."""
    beliefs = root.beliefs
    if not isinstance(beliefs, Tabulated) or beliefs.scoring_rule or max(root.open.shape[1], root.means.shape[1]) > FEW:
        return False
    weak = root.open.any() and float(root.myopic().sum()) <= BLIND * float(root.evpi(256, 0))
    return bool(weak) and Simulator(beliefs.tables).missed(root) > BLIND


def _ranked(utilities: Tensor, leader: int) -> tuple[Tensor, Tensor]:
    """`[N]`, the best rival's lead over `leader` in each world; and each island's worlds by rival and lead."""
    rivals = utilities.clone()
    rivals[:, leader] = -torch.inf
    tops, rival = rivals.max(1)
    leads = tops - utilities[:, leader]
    order = leads.view(GROUPS, -1).argsort(stable=True)
    return leads, order.gather(1, rival.view(GROUPS, -1).gather(1, order).argsort(stable=True))


def _attention(leads: Tensor, weights: Tensor) -> Tensor:
    """`[N]`, factors that give half of the `weights` to the worlds where a rival leads, by how far it does."""
    regrets = leads.clamp_min(0)
    return regrets + (weights @ regrets if regrets.any() else 1) + 1e-300


def _distinct(weights: Tensor) -> tuple[Tensor, Tensor]:
    """One row for each distinct row of `weights`, and the position among them of each."""
    probe = torch.arange(weights.shape[1], dtype=torch.float64, device=weights.device).sin()
    keys, places = (weights * probe).sum(-1).unique(return_inverse=True)
    return places.new_zeros(len(keys)).scatter_(0, places, torch.arange(len(places), device=places.device)), places
