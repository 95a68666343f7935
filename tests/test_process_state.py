"""Calls change nothing that the rest of the process can see, and nothing around them changes their results."""

import contextlib
import csv
import itertools
import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.poutine import runtime
from toy_games import TicTacToe

import bayesmeta as bm
from bayesmeta.program.sandbox import sandbox

CPU, HISTORY = torch.device("cpu"), [(0, 0.3), (1, -0.4)]
BUDGET = bm.Budget(2)


def arms(law=dist.Laplace, hook=lambda: None):
    def prior():
        with pyro.plate("arms", 2):
            hook()
            return pyro.sample("means", law(torch.arange(2) / 7, 1.0))

    def observe(means, arm):
        hook()
        return pyro.sample("y", dist.Normal(means[arm], 0.7))

    return bm.Problem(prior, observe, [0, 1], decisions=[0, 1], utility=lambda means, arm: means[arm])


def numbers(values):
    return [(estimate.value, estimate.stderr) for estimate in values.values()]


def belief_of(problem, **options):
    return bm.infer(problem, HISTORY, seed=0, **options)


def sampled(hook):
    belief = belief_of(arms(hook=hook), particles=512).update(0, 0.1)
    draws = belief.sample(3, seed=0).tolist(), belief.predict(1, 3, seed=0).tolist()
    return numbers(bm.myopic_voc(belief, seed=0)), belief.risk, belief.decision, draws


def closed_form(hook):
    belief = belief_of(arms(dist.Normal, hook))
    return (
        numbers(bm.myopic_voc(belief)),
        bm.evpi(belief, seed=0).value,
        numbers(bm.dynamic_voc(belief, BUDGET, seed=0)),
    )


def targets(hook):
    belief = belief_of(arms(dist.Normal, hook))
    gains = bm.information_gain(belief, lambda means: means.argmax(), seed=0)
    return bm.evppi(belief, lambda means: means[0] ** 3, seed=0).value, numbers(gains)


def solved(hook):
    solution = bm.solve(bm.problems.bernoulli_arms(2), bm.Price(0.01, budget=4))
    return solution.loss, numbers(solution.voc([(0, 1)])), solution.policy(solution.belief, solution.objective)


def evaluated(hook):
    policies = {"myopic": bm.policies.Myopic(), "own": lambda belief, objective: hook() or int(torch.randint(2, ()))}
    return bm.evaluate(arms(dist.Normal, hook), policies, BUDGET, episodes=8, seed=0).episodes["loss"].tolist()


def studied(hook):
    study = bm.Study(arms(dist.Normal, hook), BUDGET, lambda belief, objective: hook() or 0, seed=0)
    study.tell(study.ask(), 0.2)
    return study.decision, numbers(study.recommend().values)


def searched(hook):
    def terms():
        hook()
        return {name: pyro.sample(name, dist.Normal(0.0, 0.3)) for name in vars(bm.search.TreePrior())}

    def weight():
        hook()
        return pyro.sample("weight", dist.LogNormal(0.2, 0.3))

    tree = bm.search.tree(TicTacToe(), bm.Budget(30), rule=bm.search.TreeVOC(terms), bounds=(-1, 1), seed=0)
    steps = lambda n: [(n + 1, 1.0), (n + 2, 2.5)]
    rule = bm.search.GraphVOC(weight)
    return repr(tree), bm.search.graph(0, steps, lambda n: n == 9, lambda n: abs(9 - n), bm.Price(0.1), rule=rule).cost


def engine(method):
    return lambda hook: belief_of(arms(dist.Normal, hook), method=method).sample(3, seed=0).tolist()


QUICK = [sampled, closed_form, targets, solved, evaluated, studied, searched]
ENGINES = [pytest.param(engine(method), id=method) for method in ("nuts", "svi")]


def nothing():
    pass


def process_state():
    law = dist.Normal(0.0, 1.0)
    return {
        "dtype": torch.ones(1).dtype,
        "streams": (torch.get_rng_state().numpy().tobytes(), random.getstate(), np.random.get_state()[1].tobytes()),
        "validation": (law._validate_args, dist.is_validation_enabled(), pyro.poutine.is_validation_enabled()),
        "filters": id(warnings.filters),
        "limits": (csv.field_size_limit(), torch.get_num_threads()),
        "params": list(pyro.get_param_store()),
        "handlers": (list(runtime._PYRO_STACK), list(runtime._DIM_ALLOCATOR._stack)),
    }


@pytest.mark.parametrize("call", QUICK + ENGINES)
def test_another_thread_sees_no_change_in_the_middle_of_a_call(call):
    pyro.param("mine", torch.ones(()))
    try:
        with ThreadPoolExecutor(1) as other:
            before, changed = other.submit(process_state).result(), set()

            calls = itertools.count()

            def look():
                if (n := next(calls)) > 40 and n % 17:
                    return
                changed.update(
                    name for name, now in other.submit(process_state).result().items() if now != before[name]
                )

            call(look)
            assert other.submit(process_state).result() == before
    finally:
        pyro.clear_param_store()
    assert not changed


@contextlib.contextmanager
def beside(step):
    """Runs `step` over and over in another thread, and gives what it returned."""
    stop, results = threading.Event(), []

    def loop():
        while not stop.is_set():
            results.append(step())
            time.sleep(0.002)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(loop)
        try:
            yield results
        finally:
            stop.set()
            running.result()


def training():
    """A seeded step of SVI, with a plate that is open while other threads run."""
    pyro.set_rng_seed(1)
    pyro.clear_param_store()

    def model():
        with pyro.plate("arms", 3):
            time.sleep(0.001)
            pyro.sample("y", dist.Normal(pyro.sample("means", dist.Normal(0.0, 1.0)), 1.0), obs=torch.ones(3))

    svi = pyro.infer.SVI(
        model, pyro.infer.autoguide.AutoNormal(model), pyro.optim.SGD({"lr": 0.01}), pyro.infer.Trace_ELBO()
    )
    return lambda: (svi.step(), random.random(), np.random.normal())


@pytest.mark.parametrize("call", [sampled, closed_form, evaluated, studied])
def test_pyro_training_and_a_call_do_not_disturb_each_other(call):
    alone = call(nothing)
    try:
        with beside(training()) as steps:
            together = call(lambda: time.sleep(1e-5))
        step = training()
        assert together == alone and steps and steps == [step() for _ in steps]
    finally:
        pyro.clear_param_store()


@contextlib.contextmanager
def float64_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


CONTEXTS = {
    "autocast": lambda: torch.autocast("cpu"),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "device": lambda: torch.device("meta"),
    "float64": float64_default,
    "handlers": lambda: pyro.poutine.condition(data={"means": torch.ones(2)}),
}


@pytest.mark.parametrize("call", QUICK[:-1])
def test_contexts_around_a_call_do_not_change_it(call):
    plain = call(nothing)
    for name, context in CONTEXTS.items():
        with context():
            assert call(nothing) == plain, name


def test_contexts_come_back_and_reach_what_a_study_computes():
    seen = []
    with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
        state = lambda: (torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled(), torch.ones(1).is_meta)
        bm.Study(arms(dist.Normal), bm.Budget(1), seed=0).run(lambda arm: seen.append(state()) or 0.5)
        assert seen == [state()] == [(True, True, True)]


K = torch.arange(1, 4)
DEFAULTED = {
    "times": lambda: K * 0.1,
    "ratio": lambda: K / 7,
    "reciprocal": lambda: 1 / (K + 2),
    "power": lambda: 1.1**K,
    "exp": lambda: torch.exp(K),
    "keyword": lambda: torch.sqrt(input=K),
    "flag": lambda: (K > 1) * 0.1 + 1e-100,
    "clamp": lambda: K.clamp(min=1.1),
    "where": lambda: torch.where(K > 1, 0.1, -1e300),
    "where_int": lambda: K.where(K > 1, other=0.1),
    "numbers": lambda: torch.div(1, 3),
    "list": lambda: torch.tensor([[1 / 3, 2]]),
    "full": lambda: torch.full((2,), 1e300),
    "whole": lambda: torch.full((2,), 3) + torch.tensor([1, 2]) + torch.arange(2),
    "grids": lambda: torch.arange(0, 1, 0.3) + torch.linspace(0, 1, 4) + torch.logspace(0, 1, 4),
    "window": lambda: torch.hann_window(5),
    "complex": lambda: torch.tensor([0.1j]) * torch.fft.fft(K),
    "law": lambda: dist.Poisson(2.1).log_prob(K) + dist.Binomial(5, 0.3).log_prob(K),
    "one_hot": lambda: torch.nn.functional.one_hot(K) / 3,
}


@pytest.mark.parametrize("name", DEFAULTED)
def test_models_compute_as_if_the_default_dtype_were_float64(name):
    with float64_default():
        truth = DEFAULTED[name]()
    with sandbox(0, CPU):
        found = DEFAULTED[name]()
    assert found.dtype == truth.dtype and torch.equal(found, truth)


DRAWS = {
    "randn": lambda: torch.randn(9),
    "like": lambda: torch.rand_like(torch.ones(9)) + torch.randint_like(torch.ones(9), 5),
    "normal": lambda: torch.normal(0.0, 1.0, (9,)),
    "gamma": lambda: dist.Gamma(2.0, 1.0).sample((9,)),
    "permutation": lambda: torch.randperm(30),
    "dropout": lambda: torch.nn.functional.dropout(torch.ones(60)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_private_and_differ_between_worlds(name):
    def draw(seed):
        with sandbox(seed, CPU):
            return torch.func.vmap(lambda _: DRAWS[name](), randomness="different")(torch.ones(2)).tolist()

    before = torch.get_rng_state()
    assert draw(0) == draw(0) != draw(1) and draw(0)[0] != draw(0)[1]
    assert torch.equal(before, torch.get_rng_state())


def test_a_missing_batching_rule_is_silent():
    def observe(means, arm):
        return pyro.sample("y", dist.Normal(torch.histc(means, 2, -9, 9)[arm], 1.0))

    problem = bm.Problem(arms().prior, observe, [0, 1], decisions=[0, 1], utility=lambda means, arm: means[arm])
    with warnings.catch_warnings(action="error"):
        assert belief_of(problem, particles=512).diagnostics["vectorised"]


COINS = {"random": random.random, "numpy": np.random.rand, "torch": lambda: float(torch.rand(()))}


@pytest.mark.parametrize("stream", COINS)
def test_a_policy_on_a_global_stream_follows_the_seed_beside_a_thread_on_the_others(stream):
    def losses(seed, executor=None):
        policies = {"own": lambda belief, objective: int(COINS[stream]() < 0.5)}
        result = bm.evaluate(arms(dist.Normal), policies, BUDGET, episodes=20, seed=seed, executor=executor)
        return result.episodes["loss"].tolist()

    before = process_state()
    alone = losses(0)
    with ThreadPoolExecutor(2) as pool:
        assert losses(0, pool) == alone and process_state() == before
    step = lambda: [coin() for name, coin in COINS.items() if name != stream or name == "torch"]
    pyro.set_rng_seed(3)
    with beside(step) as steps:
        assert losses(0) == alone
    pyro.set_rng_seed(3)
    assert steps == [step() for _ in steps]


@pytest.mark.parametrize("stream", COINS)
def test_a_rare_stray_draw_is_refused_while_other_threads_idle(stream):
    observe = lambda means, arm: pyro.sample("y", dist.Normal(means[arm] + (COINS[stream]() < 1e-9), 1.0))
    problem = bm.Problem(arms(dist.Normal).prior, observe, [0], decisions=[0], utility=lambda means, arm: means[arm])
    with beside(nothing), pytest.raises(bm.ModelError, match="outside its sample sites"):
        bm.myopic_voc(bm.infer(problem))
