"""The rules that say where the next simulation goes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...core.arguments import brief
from ...core.errors import ArgumentError
from ...core.uct import DEFAULT_KAPPA, checked_kappa
from .counts import CountTree, HalvingTree
from .game import Game
from .nodes import SearchTree
from .prior import TreePrior, matched
from .selection import BayesUCTTree, VOCTree


class TreeRule(ABC):
    """A rule for `bayesmeta.search.tree`. Rules hold no state, so one serves any number of searches."""

    @abstractmethod
    def plant(self, game: Game, budget: float) -> SearchTree[Any]:
        """A new tree for `game`."""


@dataclass(frozen=True)
class CountRule(TreeRule):
    """A rule that scores moves by a Hoeffding bound at confidence N(s)^-kappa."""

    kappa: float = DEFAULT_KAPPA

    def __post_init__(self) -> None:
        object.__setattr__(self, "kappa", checked_kappa(self.kappa))


class UCT(CountRule):
    """At each node, follow the highest mean + √(kappa · ln N(s) / 2N(s, a)), and play the most visited move.

    Means are scaled so that the returns seen span 1. For returns of ±1, OpenSpiel's `uct_c` is √(2 kappa).

    Args:
        kappa: The weight of exploration.

    Example:
        >>> bm.search.tree(Nim(6), bm.Budget(100), rule=bm.search.UCT(kappa=2), seed=0).decision
        2
    """

    def plant(self, game: Game, budget: float) -> SearchTree[Any]:
        return CountTree(game, self.kappa)


class SequentialHalving(CountRule):
    """Share each round evenly among the root moves, then drop the worse half. UCT runs below the root.

    Args:
        kappa: That of `UCT`, below the root.

    Example:
        >>> bm.search.tree(Nim(6), bm.Budget(100), rule=bm.search.SequentialHalving(), seed=0).decision
        2
    """

    def plant(self, game: Game, budget: float) -> SearchTree[Any]:
        return HalvingTree(game, self.kappa, budget)


@dataclass(frozen=True)
class BeliefRule(TreeRule):
    """A rule with a prior: a `TreePrior`, or any Pyro model that returns the same four terms."""

    prior: Callable[[], Any] = TreePrior()

    def __post_init__(self) -> None:
        self.moments  # noqa: B018 (a bad model is refused when the rule is made)

    @cached_property
    def moments(self) -> TreePrior:
        """The Gaussian prior that the search uses."""
        return matched(self.prior)


class BayesUCT(BeliefRule):
    """At each node, follow the highest posterior mean + √(2 ln N(s)) posterior deviations.

    Args:
        prior: A `TreePrior`, or a Pyro model of the same form.

    Example:
        >>> bm.search.tree(Nim(6), bm.Budget(100), rule=bm.search.BayesUCT(), seed=0).decision
        2
    """

    def plant(self, game: Game, budget: float) -> SearchTree[Any]:
        return BayesUCTTree(game, self.moments)


class TreeVOC(BeliefRule):
    """Simulate the leaf whose uncertainty matters most to the root decision. This is the default rule.

    Args:
        prior: A `TreePrior`, or a Pyro model of the same form.

    Example:
        >>> bm.search.tree(Nim(6), bm.Budget(100), rule=bm.search.TreeVOC(), seed=0).decision
        2
    """

    def plant(self, game: Game, budget: float) -> SearchTree[Any]:
        return VOCTree(game, self.moments)


RULES: dict[str, Callable[[], TreeRule]] = {
    "voc": TreeVOC,
    "uct": UCT,
    "bayes_uct": BayesUCT,
    "sequential_halving": SequentialHalving,
}


def tree_rule(rule: Any) -> TreeRule:
    """The rule meant by a rule, a name or None."""
    if isinstance(rule, TreeRule):
        return rule
    name = "voc" if rule is None else rule
    if isinstance(name, str):
        letters = "".join(filter(str.isalpha, name.lower()))
        for known, make in RULES.items():
            if letters in (known.replace("_", ""), make.__name__.lower()):
                return make()
    raise ArgumentError(
        f"rule must be TreeVOC(), UCT(), BayesUCT(), SequentialHalving() or one of the names "
        f"{', '.join(map(repr, RULES))}, not {brief(rule)}."
    )
