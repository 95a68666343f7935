"""Heuristic search as a `Problem`, and the best-first policies on it, against enumeration."""

import functools
import itertools
import math

import pytest

import bayesmeta as bm
from bayesmeta import policies, problems, search

INF, PENALTY = math.inf, 20.0
# It has a cycle, a zero-cost edge, a dead end, and worlds in which the goal can't be reached.
EDGES = {
    ("s", "a"): {1: 0.5, 3: 0.5},
    ("s", "b"): {2: 1.0},
    ("s", "x"): {0: 1.0},
    ("a", "b"): {0: 0.25, 4: 0.75},
    ("a", "g"): {2: 0.3, INF: 0.7},
    ("b", "a"): {0.5: 1.0},
    ("b", "c"): {1: 0.5, 6: 0.5},
    ("c", "g"): {1: 0.8, INF: 0.2},
}
WORLDS = [
    (dict(zip(EDGES, (cost for cost, _ in draw), strict=True)), math.prod(odds for _, odds in draw))
    for draw in itertools.product(*(law.items() for law in EDGES.values()))
]
RULES = {
    "astar": (policies.AStar(), search.AStar()),
    "weighted": (policies.WeightedAStar(3), search.WeightedAStar(3)),
    "greedy": (policies.GreedyBestFirst(), search.GreedyBestFirst()),
}


@pytest.fixture(scope="module")
def problem():
    return problems.uncertain_graph(EDGES, "s", "g", penalty=PENALTY)


def distances(costs, expanded="sabcx"):
    best = dict.fromkeys("abcxg", INF) | {"s": 0}
    for _, ((tail, head), cost) in itertools.product(range(6), costs.items()):
        best[head] = min(best[head], best[tail] + cost if tail in expanded else INF)
    return best


@functools.cache
def optimum(worlds, expanded, objective):
    """V by recursion over the worlds that are still possible."""
    mass = sum(WORLDS[n][1] for n in worlds)
    seen = distances(WORLDS[worlds[0]][0], expanded)
    gap = lambda costs: min(seen["g"], PENALTY) - min(distances(costs)["g"], PENALTY)
    risk = sum(WORLDS[n][1] * gap(WORLDS[n][0]) for n in worlds) / mass
    values = [(INF if risk else 0) if isinstance(objective, bm.Certificate) else risk]
    for node in "sabcx":
        if node not in expanded and seen[node] < INF and objective.budget >= 1:
            groups = {}
            for n in worlds:
                groups.setdefault(shown(WORLDS[n][0], node), []).append(n)
            after = lambda group, node=node: optimum(tuple(group), expanded | {node}, objective.after(1))
            total = sum(WORLDS[n][1] * after(group) for group in groups.values() for n in group)
            values.append(objective.price + total / mass)
    return min(values)


def shown(costs, node):
    return tuple(-1.0 if cost == INF else float(cost) for (tail, _), cost in costs.items() if tail == node)


def play(problem, policy, costs, objective):
    belief = bm.infer(problem)
    while (node := policy(belief, objective.after(len(belief.history)))) is not bm.STOP:
        belief = belief.update(node, list(shown(costs, node)) or None)
    return belief


@pytest.mark.parametrize("objective", [bm.Budget(2), bm.Budget(3), bm.Price(0.5), bm.Certificate()])
def test_the_solver_matches_enumeration(problem, objective):
    expected = optimum(tuple(range(len(WORLDS))), frozenset(), objective)
    assert bm.solve(problem, objective).loss == pytest.approx(expected)


@pytest.mark.parametrize("name", RULES)
def test_a_policy_certifies_the_best_decision_in_every_world(problem, name):
    for costs, _ in WORLDS:
        belief, best = play(problem, RULES[name][0], costs, bm.Certificate()), distances(costs)["g"]
        assert belief.certifies and belief.risk == 0
        if best == INF:
            assert belief.decision == "give up"
        else:
            assert sum(costs[edge] for edge in itertools.pairwise(belief.decision)) == best


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("objective", [bm.Budget(9), bm.Budget(2), bm.Price(0.6)])
def test_a_policy_expands_what_the_same_rule_of_search_does(name, objective):
    heuristic = {"s": 3.0, "a": 1.9, "b": 1.3, "c": 0.7, "x": 3.1}
    problem, (policy, rule) = problems.uncertain_graph(EDGES, "s", "g", heuristic=heuristic), RULES[name]
    for costs, _ in WORLDS[::3]:
        successors = lambda node, costs=costs: [(head, c) for (tail, head), c in costs.items() if tail == node]
        result = search.graph("s", successors, "g".__eq__, heuristic.get, objective, rule=rule)
        assert list(play(problem, policy, costs, objective).history.computations) == result.expanded


@pytest.mark.parametrize("objective", [bm.Budget(3), bm.Price(0.5), bm.Certificate()])
def test_the_policies_run_beside_dynamic_and_none_beats_the_optimum(problem, objective):
    solution = bm.solve(problem, objective)
    rivals = {name: pair[0] for name, pair in RULES.items()}
    rivals |= {"dynamic": policies.Dynamic(), "optimal": solution.policy}
    episodes = bm.evaluate(problem, rivals, objective, episodes=150, seed=0).episodes
    for name, totals in episodes.groupby("policy").total:
        assert totals.mean() >= solution.loss - 4 * totals.sem()
        assert name in RULES or totals.mean() <= solution.loss + 4 * totals.sem()
    if isinstance(objective, bm.Certificate):
        assert episodes.certified.all() and (episodes.loss == 0).all()


def test_a_first_expansion_has_only_dynamic_value():
    belief = bm.infer(problems.uncertain_lattice(2, 2, (1, 4), penalty=10))
    assert bm.myopic_voc(belief)[0, 0].value == pytest.approx(0)
    # The cheaper of two first edges averages 1.75 and the last 2.5, against a penalty of 10.
    assert bm.dynamic_voc(belief, bm.Budget(2))[0, 0].value == pytest.approx(10 - 1.75 - 2.5)


@pytest.mark.parametrize(
    ("edges", "options", "message"),
    [
        ({("s", "g"): -1}, {}, "at least 0"),
        ({("s", "g"): [1, math.nan]}, {}, "cost of edge"),
        ({("s", "g"): []}, {}, "sum to 1"),
        ({("s", "g"): {1: 0.5}}, {}, "sum to 1"),
        ({"sg": 1}, {}, "pairs"),
        ({("s", "t"): 1}, {}, "goal 'g'"),
        ({("s", "g"): 1}, {"heuristic": {}}, r"heuristic\['s'\]"),
        ({("s", "g"): 1}, {"penalty": INF}, "penalty"),
    ],
)
def test_a_bad_graph_is_refused(edges, options, message):
    with pytest.raises(bm.ArgumentError, match=message):
        problems.uncertain_graph(edges, "s", "g", **options)


def test_a_problem_without_g_and_h_is_refused():
    with pytest.raises(bm.ArgumentError, match="frontier"):
        policies.AStar()(bm.infer(problems.bernoulli_arms(2)), bm.Budget(3))


def test_too_many_worlds_are_refused():
    with pytest.raises(bm.LimitError, match="131,072"):
        problems.uncertain_lattice(4, 5)
