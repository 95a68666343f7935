"""Answers are for the model as it is now, and an older belief is never a mixture of two models."""

import collections  # noqa: F401 - for the cells
import dataclasses
import functools
import itertools  # noqa: F401 - for the cells
import json
import math
import os
import pickle
import random  # noqa: F401 - for the cells
import sqlite3
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock  # noqa: F401 - for the cells

import numpy as np
import pandas as pd  # noqa: F401 - for the cells
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import bayesmeta as bm


def standard():
    return pyro.sample("x", dist.Normal(0.0, 1.0))


def reading(x, noise):
    return pyro.sample("y", dist.Normal(x, noise))


def go_or_not(observe, computations=(0,), prior=standard, gain=lambda x: x, **options):
    return bm.Problem(prior, observe, computations, decisions=[0, 1], utility=lambda x, go: go * gain(x), **options)


def looking(noise, computations=(0,), **options):
    return go_or_not(lambda x, c: reading(x, noise(c)), computations, **options)


def worth(noise, sd=1.0):
    return pytest.approx(stats.norm.pdf(0) * sd**2 / math.hypot(sd, noise), rel=1e-5)


def voc(problem, computation=0):
    return bm.myopic_voc(bm.infer(problem, seed=0), seed=0)[computation].value


@pytest.fixture(autouse=True)
def no_parameters():
    yield
    pyro.clear_param_store()


@dataclasses.dataclass(slots=True)
class Slotted:
    noise: float = 0.5


class Lab:
    shared = 1.0

    def __init__(self):
        self.noise, self.results = 0.5, []

    @property
    def total(self):
        return self.noise * self.shared

    def __call__(self, c):
        return self.total

    def observe(self, x, c):
        return reading(x, self.total)


def cell(setup, noise, change):
    """A notebook in which `noise`, an expression in the computation `c`, is 0.5 until `change` makes it 4."""
    space = dict(globals(), __name__="__main__")
    exec(f"{setup}\ndef observe(x, c): return reading(x, {noise})", space)
    return space["observe"], lambda: exec(change, space)


CHANGES = {
    "global": ("s = 0.5", "s", "s = 4.0"),
    "closure": (
        "def make(s):\n def put(v):\n  nonlocal s; s = v\n return lambda: s, put\nget, put = make(0.5)",
        "get()",
        "put(4.0)",
    ),
    "nested": ("s = {'a': [Slotted()]}", "s['a'][c].noise", "s['a'][0].noise = 4.0"),
    "new key": ("s = {}", "s.get(c, 0.5)", "s[0] = 4.0"),
    "new attribute": ("s = types.SimpleNamespace()", "getattr(s, 'noise', 0.5)", "s.noise = 4.0"),
    "callable object": ("s = Lab()", "s(c)", "s.noise = 4.0"),
    "class attribute": ("class Own(Lab): pass\ns = Own()", "s.total", "Own.shared = 8.0"),
    "class method": ("class A:\n s = 0.5\n @classmethod\n def get(cls): return cls.s", "A.get()", "A.s = 4.0"),
    "partial": ("s = [0.5]\nf = functools.partial(lambda t, c: t[c], s)", "f(c)", "s[0] = 4.0"),
    "default": ("s = [0.5]\ndef f(*, t=s): return t[0]", "f()", "s[0] = 4.0"),
    "function attribute": ("def f(): return f.s\nf.s = 0.5", "f()", "f.s = 4.0"),
    "helper": ("def f(): return 0.5", "f()", "def f(): return 4.0"),
    "reloaded helper": ("def f(): return 0.5", "f()", "f.__code__ = (lambda: 4.0).__code__"),
    "decorated": ("s = 0.5\n@torch.no_grad()\ndef f(): return s", "f()", "s = 4.0"),
    "cache cleared": ("s = [0.5]\nf = functools.cache(lambda: s[0])", "f()", "s[0] = 4.0; f.cache_clear()"),
    "module": ("s = types.ModuleType('config'); s.noise = 0.5", "s.noise", "s.noise = 4.0"),
    "optimiser": (
        "s = torch.tensor(0.5, requires_grad=True)",
        "s",
        "(-s).backward(); torch.optim.SGD([s], 3.5).step()",
    ),
    "data": ("s = torch.tensor(0.5)", "s", "s.data.fill_(4.0)"),
    "data replaced": ("s = torch.tensor(0.5).double()", "s", "s.data = torch.tensor(4.0).double()"),
    "numpy": ("a = np.full(9000, 0.5, 'f'); s = torch.from_numpy(a)", "s[77]", "a[77] = 4.0"),
    "view": ("a = torch.full((3, 3), 0.5); s = a.T[1]", "s[2]", "a.numpy()[2, 1] = 4.0"),
    "frame": ("s = pd.DataFrame({'n': [0.5, 1], 'k': ['a', 'b']})", "float(s.n[c])", "s.loc[0, 'n'] = 4.0"),
    "column": ("s = pd.DataFrame({'n': [0.5, 1]})", "float(s['n'][c])", "s['n'] = [4.0, 1]"),
    "row labels": ("s = pd.Series([0.5, 4.0])", "float(s[c])", "s.index = [1, 0]"),
    "weights": (
        "s = torch.nn.Linear(1, 1, False); s.weight.data[:] = 0.5",
        "s(torch.ones(1))[0]",
        "s.weight.data *= 8",
    ),
    "parameter": ("", "pyro.param('s', torch.tensor(0.5))", "pyro.get_param_store()['s'] = torch.tensor(4.0)"),
    "fitted parameter": ("pyro.param('s0', torch.tensor(0.5))", "pyro.param(f's{c}')", "pyro.param('s0').data *= 8"),
    "distribution": ("s = dist.Normal(0.0, 0.5)", "s.stddev", "s.scale = torch.tensor(4.0)"),
    "beside a counter": ("s = {'n': 0, 's': 0.5}\ndef f(): s['n'] += 1; return s['s']", "f()", "s['s'] = 4.0"),
    "method added": ("class Own(Lab): pass\ns = Own()", "s(c)", "Own.__call__ = lambda self, c: 4.0"),
    "class replaced": ("class Own(Lab): shared = 8.0\ns = Lab()", "s.total", "s.__class__ = Own"),
    "database": (
        "s = sqlite3.connect(':memory:'); s.execute('create table t as select 0.5 n')",
        "s.execute('select n from t').fetchone()[0]",
        "s.execute('update t set n = 4.0')",
    ),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_is_noticed(kind):
    observe, change = cell(*CHANGES[kind])
    problem = go_or_not(observe)
    old = bm.infer(problem, seed=0)
    assert voc(problem) == worth(0.5)
    assert bm.infer(problem).analysis is old.analysis
    change()
    with pytest.raises(bm.ModelError, match="model has changed"):
        old.predict(0, 10)
    assert voc(problem) == worth(4.0)
    assert voc(go_or_not(observe)) == worth(4.0)


def test_module_imported_inside_the_function(monkeypatch):
    config = types.ModuleType("own_config")
    config.noise = 0.5
    monkeypatch.setitem(sys.modules, "own_config", config)

    def noise(c):
        from own_config import noise

        return noise

    problem = looking(noise)
    assert voc(problem) == worth(0.5)
    config.noise = 4.0
    assert voc(problem) == worth(4.0)


@pytest.mark.parametrize("source", ["array", "file", "folder", "environment", "parameter"])
def test_one_computation_of_many(source, tmp_path, monkeypatch):
    noises, path = np.full(150, 4.0), tmp_path / "noises.json"
    noise = {
        "array": lambda c: noises[c],
        "parameter": lambda c: pyro.param("noises", torch.full((150,), 4.0))[c],
        "file": lambda c: json.loads(path.read_text())[c],
        "folder": lambda c: float((tmp_path / f"{c}.txt").read_text()),
        "environment": lambda c: json.loads(os.environ["NOISES"])[c],
    }[source]
    problem = looking(noise, range(150))
    for noises[77] in (4.0, 0.5):
        path.write_text(json.dumps(noises.tolist()))
        for c, value in enumerate(noises):
            (tmp_path / f"{c}.txt").write_text(str(value))
        monkeypatch.setenv("NOISES", path.read_text())
        if "noises" in pyro.get_param_store():
            pyro.get_param_store()["noises"] = torch.tensor(noises).float()
        assert voc(problem, 77) == worth(noises[77])


def test_chosen_computation_is_run_when_state_cannot_be_walked():
    table = sqlite3.connect(":memory:")
    table.execute("create table t as select 77 c, 0.5 noise")
    problem = looking(lambda c: [*table.execute("select noise from t where c = ?", [c]), [2.0]][0][0], range(150))
    study = bm.Study(problem, bm.Budget(1), bm.policies.Myopic())
    table.execute("update t set noise = 4.0")
    assert study.ask() == 0
    assert voc(problem, 77) == worth(4.0)
    table.execute("update t set c = 0, noise = 0.5")
    assert voc(problem, 0) == worth(0.5)
    table.execute("update t set c = 77")
    assert voc(problem, 77) == worth(0.5)
    table.execute("update t set noise = 1.0")
    assert voc(problem, 77) == worth(1.0)


def test_prior_stakes_cost_and_menu():
    now = {"sd": 1.0, "gain": 1.0, "cost": 1.0, "menu": [0]}
    problem = looking(
        lambda c: 1.0,
        lambda history: now["menu"],
        prior=lambda: pyro.sample("x", dist.Normal(0.0, now["sd"])),
        gain=lambda x: now["gain"] * x,
        cost=lambda c: now["cost"],
    )
    for change in ({}, {"sd": 2.0}, {"gain": 3.0}, {"cost": 5.0}, {"menu": [0, 1]}):
        now.update(change)
        values = bm.myopic_voc(bm.infer(problem), bm.Price(0.01))
        assert list(values) == now["menu"]
        assert (values[0].value + 0.01 * now["cost"]) / now["gain"] == worth(1.0, now["sd"])


def test_attributes_of_the_problem():
    problem = looking(lambda c: 0.5)
    old = bm.infer(problem)
    problem.observe = lambda x, c, history: reading(x, 4.0 + len(history))
    problem.computations = range(3)
    assert voc(problem, 2) == worth(4.0)
    assert len(bm.infer(problem).update(2, 0.0).history) == 1
    with pytest.raises(bm.ModelError, match="attribute of the Problem"):
        old.update(0, 0.0)
    problem.loss = lambda x, d: x
    with pytest.raises(bm.ArgumentError, match="exactly one"):
        bm.infer(problem)


def test_closed_form_stays_true_to_its_own_model():
    mean, noise, gains = torch.zeros(2).double(), torch.ones(2).double(), torch.tensor([[0.0, 0], [1, 0]]).double()
    prior = lambda: pyro.sample("x", dist.Normal(mean, 1.0).to_event(1))
    problem = bm.Problem(
        prior, lambda x, c: reading(x[c], noise[c]), [0, 1], decisions=[0, 1], utilities=lambda x: gains @ x
    )
    old = bm.infer(problem)
    expected = old.update(0, 1.0).risk
    for tensor in (mean, noise, gains):
        tensor.numpy()[:] += 3
    assert old.update(0, 1.0).risk == expected != bm.infer(problem, [(0, 1.0)]).risk


def coin(now):
    prior = lambda: pyro.sample("good", dist.Bernoulli(0.5))
    flip = lambda good, c: pyro.sample("y", dist.Bernoulli(0.5 + (2 * good - 1) * now["edge"][c]))
    return go_or_not(flip, [0, 1], prior, lambda good: 2 * good - 1)


def test_whatever_was_made_from_the_old_model_says_so():
    now = {"edge": [0.4, 0.1]}
    problem, budget = coin(now), bm.Budget(1)
    old, solution = bm.infer(problem, seed=0), bm.solve(problem, budget)
    uses = [
        lambda: old.risk,
        lambda: old.update(1, 1.0),
        lambda: old.sample(3),
        lambda: old.__reduce__(),
        lambda: bm.myopic_voc(old),
        lambda: bm.evpi(old),
        lambda: bm.evppi(old, lambda good: good),
        lambda: bm.information_gain(old),
        lambda: bm.dynamic_voc(old, budget),
        lambda: bm.policies.Myopic()(old, budget),
        lambda: solution.policy(old, budget),
        lambda: solution.q(),
        lambda: solution.voc([(1, 1.0)]),
        lambda: solution.loss,
    ]
    now["edge"].reverse()
    for use in uses:
        with pytest.raises(bm.ModelError, match="model has changed.*now.*is different"):
            use()
    assert "changed" in repr(old)
    now["edge"].reverse()
    assert solution.gain == pytest.approx(0.4)


def test_policies_that_remember():
    now = {"edge": [0.4, 0.1]}
    problem, budget = coin(now), bm.Budget(1)
    solution = bm.solve(problem, budget)
    policies = {"dynamic": bm.policies.Dynamic(), "optimal": solution.policy}
    assert [policy(bm.infer(problem), budget) for policy in policies.values()] == [0, 0]
    now["edge"].reverse()
    assert [policy(bm.infer(problem), budget) for policy in policies.values()] == [1, 1]
    episodes = bm.evaluate(problem, policies, budget, episodes=400, seed=0).episodes
    assert episodes["loss"].mean() == pytest.approx(0.1, abs=4 * 0.3 / 20)


BOOKKEEPING = {
    "counter": "n = 0\ndef f(c):\n global n; n += 1; return 0.5",
    "counts": "n = collections.Counter()\ndef f(c): n[c] += 1; return 0.5",
    "array of counts": "n = np.zeros(3)\ndef f(c): n[c] += 1; return 0.5",
    "iterator": "n = itertools.count()\ndef f(c): next(n); return 0.5",
    "log": "n = []\ndef f(c): n.append(c); return 0.5",
    "numbered log": "n = []\ndef f(c): n.append((len(n), c)); return 0.5",
    "memo": "n = {}\ndef f(c):\n if c not in n: n[c] = torch.tensor(0.5)\n return n[c]",
    "lru_cache": "f = functools.lru_cache(2)(lambda c: 0.5)",
    "cached_property": "class A:\n @functools.cached_property\n def s(self): return 0.5\na = A()\nf = lambda c: a.s",
    "mock": "f = mock.Mock(return_value=0.5)",
    "heap": "import heapq\nn = []\ndef f(c): heapq.heappush(n, c); return 0.5",
    "reseeded": "g = random.Random()\ndef f(c): g.seed(c); return 0.5 + 0 * g.random()",
}


@pytest.mark.parametrize("method", ["auto", "smc"])
@pytest.mark.parametrize("kind", BOOKKEEPING)
def test_a_model_may_keep_notes(kind, method):
    observe, call_by_hand = cell(BOOKKEEPING[kind], "f(c)", "f(1)")
    problem = go_or_not(observe, range(3))
    first = belief = bm.infer(problem, method=method, particles=256, seed=0)
    for computation in range(3):
        belief.predict(computation, 4, seed=0)
        call_by_hand()
        belief = belief.update(computation, 0.0)
        assert bm.infer(problem).analysis is first.analysis
    assert voc(problem) == worth(0.5)


@pytest.mark.parametrize(
    "kind, reset", [("counter", "n = 0"), ("numbered log", "n = []"), ("memo", "n = {}"), ("memo", "n.clear()")]
)
def test_notes_may_be_thrown_away(kind, reset):
    observe, throw_away = cell(BOOKKEEPING[kind], "f(c)", reset)
    belief = bm.infer(go_or_not(observe))
    throw_away()
    assert bm.myopic_voc(belief)[0].value == worth(0.5)
    assert bm.infer(belief.problem).analysis is belief.analysis


def test_what_is_not_a_change():
    lab = Lab()
    belief = bm.infer(go_or_not(lab.observe))
    lab.results.append(1.0)
    lab.name = "first"
    assert bm.myopic_voc(belief)[0].value == worth(0.5)
    setup = "s = torch.tensor([0.5])\ndef f(c): return s[c]"
    observe, run_again = cell(setup, "f(c)", setup)
    belief = bm.infer(go_or_not(observe))
    run_again()
    assert bm.myopic_voc(belief)[0].value == worth(0.5)


def test_problems_share_a_transformed_distribution():
    law = dist.Weibull(5.0, 2.0)
    prior, observe = lambda: pyro.sample("x", law), lambda x, _: reading(x, 1.0)
    first, second = (bm.infer(go_or_not(observe, prior=prior, gain=lambda x: x - 4), seed=0) for _ in range(2))
    assert bm.evpi(first, seed=0) == bm.evpi(second, seed=0)
    law.transforms[1].scale = torch.tensor(6.0)
    with pytest.raises(bm.ModelError, match="has changed"):
        bm.evpi(first)


def test_threads_share_a_model_that_counts():
    problem = go_or_not(cell(BOOKKEEPING["counter"], "f(c)", "")[0])
    belief = bm.infer(problem)
    with ThreadPoolExecutor(3) as pool:
        assert [len(draws) for draws in pool.map(lambda n: belief.predict(0, 8, seed=n), range(30))] == [8] * 30


def test_a_study_follows_its_model():
    now = {"edge": [0.4, 0.1]}
    study = bm.Study(coin(now), bm.Budget(1))
    assert study.recommend().choice == 0
    now["edge"].reverse()
    assert study.recommend().choice == study.ask() == 1
    study.tell(1, 1.0)
    assert study.belief.risk == pytest.approx(0.1)
    now["edge"][1] = 0.2
    assert study.belief.risk == pytest.approx(0.3)
    now["edge"] = None
    study.tell(0, 1.0)
    assert list(study.history) == [(1, 1.0), (0, 1.0)]


def test_a_stored_study_keeps_results_but_refuses_another_model(tmp_path):
    now = {"edge": [0.4, 0.1]}
    study = bm.Study(coin(now), bm.Budget(3), path=tmp_path / "study.db")
    assert study.ask() == 0
    now["edge"].reverse()
    study.tell(0, 1.0)
    with pytest.raises(bm.ModelError, match="model has changed in its kernel"):
        study.ask()
    now["edge"].reverse()
    assert study.belief.risk == pytest.approx(0.1)
    assert bm.Study(coin(now), bm.Budget(3), path=tmp_path / "study.db").history == study.history


def test_a_pickled_problem_is_watched_too():
    problem = pickle.loads(pickle.dumps(bm.Problem(standard, Lab().observe, [0], decisions=[0, 1], utility=torch.mul)))
    assert voc(problem) == worth(0.5)
    problem.observe = functools.partial(lambda noise, x, c: reading(x, noise), 4.0)
    assert voc(problem) == worth(4.0)


DRAWS = {
    "Generator": ("g = np.random.default_rng(0)", "g.random()"),
    "RandomState": ("g = np.random.RandomState(0)", "g.rand()"),
    "Random": ("g = random.Random(0)", "g.random()"),
    "torch": ("g = torch.Generator()", "float(torch.rand((), generator=g))"),
    "rvs": ("g = stats.uniform(); g.random_state = 0", "g.rvs()"),
    "global rvs": ("", "stats.uniform.rvs()"),
    "global torch": ("", "float(torch.rand(()))"),
    "unseeded": ("", "np.random.default_rng().random()"),
    "system": ("g = random.SystemRandom()", "g.random()"),
}


@pytest.mark.parametrize("where", ["kernel", "utility", "cost"])
@pytest.mark.parametrize("kind", DRAWS)
def test_rare_noise_from_a_generator_of_the_users(kind, where):
    space = dict(globals())
    exec("{}\ndef noise(label): return float(label == 37 and {} < 1e-6)".format(*DRAWS[kind]), space)
    noise = lambda here, label: space["noise"](label) if here == where else 0.0
    problem = bm.Problem(
        standard,
        lambda x, c: reading(x + noise("kernel", c), 1.0),
        range(40),
        decisions=range(40),
        utility=lambda x, d: d * x + noise("utility", d),
        cost=lambda c: 1 + noise("cost", c),
    )
    with pytest.raises(bm.ModelError, match="outside its sample sites"):
        voc(problem)


def test_noise_in_rare_worlds_and_in_targets():
    generator = np.random.default_rng(0)
    rarely = lambda x: x + generator.normal() if x > 2.5 else x
    with pytest.raises(bm.ModelError, match="outside its sample sites"):
        bm.evpi(bm.infer(looking(lambda c: 1.0, gain=rarely), seed=0), seed=0)
    with pytest.raises(bm.ModelError, match="outside its sample sites"):
        bm.evppi(bm.infer(looking(lambda c: 1.0)), lambda x: x + (generator.random() < 1e-6), seed=0)


def test_the_user_may_draw_from_that_generator_between_calls():
    lab = Lab()
    lab.generator = np.random.default_rng(0)
    study = bm.Study(go_or_not(lab.observe), bm.Budget(3), bm.policies.Myopic())
    study.run(lambda c: lab.generator.normal())
    assert len(study.history) == 3
