"""What a model makes at its first use stays the user's, and its parameters go with it to other processes."""

import copy
import functools
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from types import SimpleNamespace

import cloudpickle
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroParam
from pytest import approx
from scipy import stats
from torch.distributions import constraints

import bayesmeta as bm


@pytest.fixture(autouse=True)
def empty_store():
    pyro.clear_param_store()
    yield
    pyro.clear_param_store()


@pytest.fixture(scope="module")
def worker():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        yield pool


def go_or_not(prior, observe, gain=lambda x: x):
    return bm.Problem(prior, observe, range(3), decisions=[0, 1], utility=lambda x, go: go * gain(x))


def noisy(x, computation):
    return pyro.sample("y", dist.Normal(x, 1.0))


def param():
    made = lambda: pyro.param("w", lambda: torch.rand(2) + 0.5, constraints.positive)
    return lambda: made().sum(), lambda: [pyro.param("w").unconstrained()]


def pyro_module():
    class Shift(PyroModule):
        @PyroParam
        def w(self):
            return torch.randn(2)

        def forward(self):
            return self.w.sum()

    module = Shift()
    return module, lambda: list(module.parameters())


def registered_module():
    module = torch.nn.Linear(2, 1)
    return lambda: pyro.module("net", module)(torch.ones(2))[0], lambda: list(pyro.get_param_store().values())


def lazy_module():
    module = torch.nn.LazyLinear(1)
    return lambda: module(torch.ones(2))[0], lambda: list(module.parameters())


def cached_tensors():
    made = functools.cache(lambda: (torch.linspace(0, 1, 4) / 3, torch.tensor(0.1, dtype=torch.float64)))
    return lambda: made()[0].sum() + made()[1], made


@pytest.mark.parametrize("law", [dist.Normal, dist.Laplace])
@pytest.mark.parametrize("place", ["prior", "kernel", "utility"])
@pytest.mark.parametrize("state", [param, pyro_module, registered_module, lazy_module, cached_tensors])
def test_what_is_first_made_in_a_call_is_as_it_would_be_outside(state, place, law):
    def model():
        pyro.clear_param_store()
        torch.manual_seed(0)
        use, made = state()
        shift = lambda here: use() if here == place else 0.0
        prior = lambda: pyro.sample("x", law(shift("prior"), 1.0))
        return go_or_not(prior, lambda x, c: noisy(x + shift("kernel"), c), lambda x: x + shift("utility")), made

    problem, made = model()
    problem.utility(problem.prior(), 1) if place == "utility" else problem.observe(problem.prior(), 0)
    outside = [(tensor.dtype, tensor.requires_grad, tensor.tolist()) for tensor in made()]
    problem, made = model()
    stream = torch.get_rng_state()
    with torch.inference_mode():
        bm.myopic_voc(bm.infer(problem, particles=512, seed=0), seed=0)
    assert [(tensor.dtype, tensor.requires_grad, tensor.tolist()) for tensor in made()] == outside
    assert torch.equal(stream, torch.get_rng_state()) and not any(tensor.is_inference() for tensor in made())


@pytest.mark.parametrize("initial", [lambda: torch.tensor(0.3), lambda: lambda: torch.tensor(0.3)])
def test_a_parameter_on_a_rare_branch(initial):
    problem = go_or_not(
        lambda: pyro.sample("x", dist.Bernoulli(1e-9)), lambda x, c: noisy(pyro.param("w", initial()) if x else x, c)
    )
    bm.infer(problem, [(0, 1.0)])
    assert pyro.param("w").dtype == torch.float32 and pyro.param("w") == 0.3


@pytest.mark.parametrize("state", [param, pyro_module, registered_module])
@pytest.mark.parametrize("place", ["prior", "kernel"])
def test_training_other_parameters_does_not_outdate_a_belief(state, place):
    (use, _), other = state(), pyro.param("other", torch.ones(()))
    shift = lambda here: use() if here == place else 0.0
    belief = bm.infer(
        go_or_not(
            lambda: pyro.sample("x", dist.Normal(shift("prior"), 1.0)), lambda x, c: noisy(x + shift("kernel"), c)
        )
    )
    before = voc(belief)
    other.data += 1
    pyro.param("new", torch.ones(()))
    assert voc(belief) == before
    store = pyro.get_param_store()
    for name in set(store) - {"other", "new"}:
        store[name] = store[name].detach() + 1
    with pytest.raises(bm.ModelError, match="has changed"):
        voc(belief)


def fitted():
    spread = lambda: pyro.param("spread", torch.tensor(1.0), constraints.positive)
    noise = lambda: pyro.param("noise", torch.tensor(1.0))
    return go_or_not(
        lambda: pyro.sample("x", dist.Normal(0.0, spread())), lambda x, c: pyro.sample("y", dist.Normal(x, noise()))
    )


def voc(source):
    return bm.myopic_voc(source if isinstance(source, bm.Belief) else bm.infer(source))[0].value


def true_voc(spread):
    return approx(stats.norm.pdf(0) * spread**2 / (spread**2 + 1) ** 0.5, rel=1e-5)


def in_worker(pickled):
    return voc(pickle.loads(pickled))


def names_in_store():
    return list(pyro.get_param_store())


def test_pickled_problems_and_beliefs_bring_their_parameters_and_leave_none(worker):
    pyro.param("spread", torch.tensor(8.0), constraints.positive)
    for source in (fitted(), bm.infer(fitted())):
        assert worker.submit(in_worker, cloudpickle.dumps(source)).result() == true_voc(8)
    pyro.clear_param_store()
    assert worker.submit(in_worker, cloudpickle.dumps(fitted())).result() == true_voc(1)
    assert worker.submit(names_in_store).result() == []


def test_a_pickle_keeps_its_parameters_and_a_copy_follows_the_store():
    pyro.param("spread", torch.tensor(8.0))
    problem = fitted()
    pickled, copies = cloudpickle.dumps(problem), (copy.copy(problem), copy.deepcopy(problem))
    pyro.get_param_store()["spread"] = torch.tensor(2.0)
    assert voc(used := pickle.loads(pickled)) == true_voc(8)
    again = pickle.loads(cloudpickle.dumps(used))
    assert voc(again) == true_voc(8) and names_in_store() == ["spread"] and pyro.param("spread").item() == approx(2)
    assert [voc(twin) for twin in copies] == [true_voc(2)] * 2


def test_a_pickle_reads_from_the_store_what_it_lacks():
    pickled = cloudpickle.dumps(fitted())
    pyro.param("spread", torch.tensor(8.0), constraints.positive)
    assert voc(pickle.loads(pickled)) == true_voc(8)


@pytest.mark.filterwarnings("error")
def test_a_registered_module_still_pickles_after_use():
    shift, _ = registered_module()
    problem = go_or_not(lambda: pyro.sample("x", dist.Normal(shift(), 1.0)), noisy)
    assert voc(problem) == voc(pickle.loads(cloudpickle.dumps(problem)))


def test_the_store_itself_still_copies():
    pyro.param("w", torch.tensor(2.0))
    pyro.get_param_store().get_state()  # drops Pyro's weak references
    assert pickle.loads(pickle.dumps(pyro.get_param_store()))["w"] == 2 == copy.deepcopy(pyro.get_param_store())["w"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_workers_evaluate_the_callers_model_and_policy(worker, dtype):
    torch.set_default_dtype(dtype)
    try:
        pyro.param("spread", torch.tensor(8.0), constraints.positive)
        pyro.param("choice", torch.tensor(2.5), constraints.interval(2.0, 3.0))
        net, (shift, _), held, problem = torch.nn.Linear(1, 1), pyro_module(), pyro.param("choice"), fitted()
        problem = go_or_not(problem.prior, problem.observe, lambda x: x + shift() - held)

        def own(belief, objective):
            steps = int(pyro.param("choice", torch.tensor(0.0)) + 0 * net(torch.rand(1)))
            return 0 if len(belief.history) < steps else bm.STOP

        def episodes(executor):
            policies = {"myopic": bm.policies.Myopic(), "own": own}
            return bm.evaluate(problem, policies, bm.Budget(3), episodes=12, seed=0, executor=executor).episodes

        here = episodes(None)
        names = names_in_store()
        with ThreadPoolExecutor(2) as threads:
            assert here.equals(episodes(worker)) and here.equals(episodes(threads))
    finally:
        torch.set_default_dtype(torch.float32)
    assert worker.submit(names_in_store).result() == [] and names_in_store() == names


SETTINGS = SimpleNamespace(noise=1.0, bonus=0.0)


def set_noise(x, computation):
    return pyro.sample("y", dist.Normal(x, SETTINGS.noise))


def set_utility(x, go):
    return go * (x + SETTINGS.bonus)


@pytest.mark.parametrize(("setting", "aspect"), [("noise", "kernel for computation"), ("bonus", "utility")])
@pytest.mark.parametrize("role", ["problem", "world"])
def test_a_worker_that_misses_a_setting_refuses(worker, monkeypatch, role, setting, aspect):
    looks = [frozenset("abcdef"), frozenset("gh"), object()]  # their reprs differ between processes
    make = functools.partial(bm.Problem, lambda: pyro.sample("x", dist.Normal(0.0, 1.0)), decisions=[0, 1])
    models = {"problem": make(lambda x, c: noisy(x, c), looks, utility=lambda x, go: go * x)}
    models[role] = make(set_noise, looks, utility=set_utility)
    play = functools.partial(
        bm.evaluate, policies={"p": bm.policies.Myopic()}, objective=bm.Budget(1), episodes=8, seed=0
    )
    assert len(play(**models, executor=worker).episodes) == 8
    monkeypatch.setattr(SETTINGS, setting, 0.9)
    with pytest.raises(bm.ModelError, match=f"`{role}` differs from the caller's in its {aspect}"):
        play(**models, executor=worker)
