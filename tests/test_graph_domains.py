"""Grids, sliding tiles, the MovingAI readers and the picture, and what the VOC rule gains on them."""

import itertools
import math
import random

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.sparse.csgraph import dijkstra

import bayesmeta as bm
from bayesmeta import search

MAP = "type octile\nheight 3\nwidth 4\nmap\n.@..\n.T.G\n....\n"
SCENARIOS = "version 1\n0\tmy maps/a.map\t4\t3\t0\t0\t3\t0\t6.41421356\n"


def saved(tmp_path, text):
    (tmp_path / "file").write_bytes(text.encode())
    return tmp_path / "file"


def certify(task):
    return search.graph(*task, bm.Certificate(), admissible=True)


@pytest.mark.parametrize("dress", [str, lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n"), str.expandtabs])
def test_a_scenario_has_its_stated_length(tmp_path, dress):
    grid = search.read_map(saved(tmp_path, dress(MAP)))
    (scenario,) = search.read_scenarios(saved(tmp_path, dress(SCENARIOS)))
    assert scenario == search.Scenario(0, "my maps/a.map", 4, 3, (0, 0), (3, 0), 6.41421356)
    assert certify(grid.task(scenario.start, scenario.goal)).path_cost == pytest.approx(5 + math.sqrt(2))


def test_terrain_costs_can_be_given(tmp_path):
    grid = search.read_map(saved(tmp_path, MAP.replace("G", "x")), terrain={"T": 3, "x": 2})
    assert grid.costs[1].tolist() == [1, 3, 1, 2]


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        (search.read_map, MAP.replace("G", "?"), r"line 6: unknown terrain '\?'"),
        (search.read_map, MAP.replace("G", ""), "line 6: 3 cells"),
        (search.read_map, MAP[:-5], "2 rows"),
        (search.read_map, MAP.replace("octile", "hex"), "octile"),
        (search.read_map, SCENARIOS, "must start with"),
        (search.read_scenarios, SCENARIOS.replace("6.4", "6,4"), "line 2"),
        (search.read_scenarios, SCENARIOS.replace("\t4\t", "\t"), "line 2"),
        (search.read_scenarios, SCENARIOS.replace("6.41421356", "6\t7"), "line 2"),
        (search.read_scenarios, "", "empty"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, reader, text, message):
    with pytest.raises(bm.ArgumentError, match=message):
        reader(saved(tmp_path, text))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: search.Grid([[1, 0]]), r"Cell \(1, 0\)"),
        (lambda: search.Grid([[1, 1], [1]]), "equal length"),
        (lambda: search.Grid([[True]]), "mask"),
        (lambda: search.Grid([[1, math.inf]]).task((0, 0), (1, 0)), "blocked"),
        (lambda: search.Grid([[1, 1]]).task((0, 1), (0, 0)), "off the map"),
        (lambda: search.sliding_tiles([0, 1, 2]), "once"),
        (lambda: search.sliding_tiles([[0, 1], [2, 3]]), "flat"),
    ],
)
def test_a_bad_domain_is_refused(make, message):
    with pytest.raises(bm.ArgumentError, match=message):
        make()


@pytest.mark.parametrize("seed", range(5))
def test_weighted_terrain_matches_dijkstra(seed):
    rng = np.random.default_rng(seed)
    costs = np.where(rng.random((9, 12)) < 0.2, math.inf, rng.uniform(0.5, 5, (9, 12)))
    costs[0, 0] = 1
    cells, matrix = list(np.ndindex(costs.shape)), np.zeros((costs.size, costs.size))
    for (a, (y, x)), (b, (v, u)) in itertools.permutations(enumerate(cells), 2):
        if max(abs(y - v), abs(x - u)) == 1 and np.isfinite(costs[[y, y, v, v], [x, u, x, u]]).all():
            matrix[a, b] = math.hypot(y - v, x - u) * (costs[y, x] + costs[v, u]) / 2
    for (y, x), distance in zip(cells, dijkstra(matrix, indices=0), strict=True):
        if costs[y, x] < math.inf:
            assert certify(search.Grid(costs).task((0, 0), (x, y))).path_cost == pytest.approx(distance)


def test_the_hardest_eight_puzzle_takes_31_moves():
    task = search.sliding_tiles([8, 6, 7, 2, 5, 4, 3, 0, 1], goal=[1, 2, 3, 4, 5, 6, 7, 8, 0])
    assert certify(task).path_cost == 31
    roomy = search.graph(*task, bm.Budget(100_000), admissible=True)
    assert (roomy.path_cost, roomy.certified) == (31, True)


def test_exactly_the_unreachable_arrangements_are_refused():
    successors, reached = search.sliding_tiles(range(4)).successors, {(0, 1, 2, 3)}
    for _ in range(6):
        reached |= {after for state in reached for after, _ in successors(state)}
    assert len(reached) == 12
    for tiles in itertools.permutations(range(4)):
        if tiles in reached:
            assert certify(search.sliding_tiles(tiles)).path[-1] == (0, 1, 2, 3)
        else:
            with pytest.raises(bm.ArgumentError, match="No moves"):
                search.sliding_tiles(tiles)


def trap():
    """A cup between the start and the goal, open towards the start."""
    costs = np.ones((120, 120))
    costs[15, 20:100] = costs[105, 20:100] = costs[15:106, 100] = math.inf
    return search.Grid(costs)


BASELINES = [search.WeightedAStar(2), search.WeightedAStar(5), search.GreedyBestFirst()]


def test_voc_leaves_a_trap_without_filling_it_and_then_cuts_the_detour():
    task = trap().task((5, 60), (115, 60))
    best = certify(task)
    budget = bm.Budget(best.cost // 3)
    assert all(search.graph(*task, budget, rule=rule).path is None for rule in BASELINES)
    first, improved = search.graph(*task, bm.Price(1e9)), search.graph(*task, budget)
    assert first.cost < best.cost / 10
    assert improved.path_cost - best.path_cost < (first.path_cost - best.path_cost) / 2


def test_voc_finds_shorter_fifteen_puzzle_solutions_than_any_one_weight():
    rng, tasks = random.Random(0), []
    successors = search.sliding_tiles(range(16)).successors
    for _ in range(12):
        state = tuple(range(16))
        for _ in range(1000):
            state = rng.choice(successors(state))[0]
        tasks.append(search.sliding_tiles(state))
    total = lambda rule: sum(min(search.graph(*t, bm.Budget(8000), rule=rule).path_cost, 120) for t in tasks)
    assert total("voc") < min(total(search.WeightedAStar(weight)) for weight in (2, 3, 5))


def test_a_lower_price_buys_a_cheaper_path():
    task = search.Grid(np.random.default_rng(0).uniform(1, 9, (80, 80))).task((0, 10), (79, 50))
    dear, fair, cheap = (search.graph(*task, bm.Price(p), admissible=True) for p in (100, 0.02, 1e-12))
    assert dear.cost < fair.cost < cheap.cost
    assert dear.path_cost > fair.path_cost >= cheap.path_cost == pytest.approx(certify(task).path_cost)
    assert (dear.reason, fair.reason, cheap.reason) == ("price", "price", "certified")


def test_the_picture_marks_the_expanded_cells():
    grid = trap()
    results = {rule: search.graph(*grid.task((5, 60), (115, 60)), bm.Budget(900), rule=rule) for rule in ("voc", "A*")}
    figure = search.plot_effort(grid, results)
    for ax, result in zip(figure.axes, results.values(), strict=False):
        ys, xs = np.nonzero(~ax.images[1].get_array().mask)
        assert set(zip(xs, ys, strict=True)) == set(result.expanded)
    assert "no path" in figure.axes[1].get_title()
    plt.close(figure)
    with pytest.raises(bm.ArgumentError, match="not .x, y. cells"):
        search.plot_effort(grid, certify(search.sliding_tiles([1, 0, 2, 3])))
