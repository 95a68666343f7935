"""The same code on a GPU gives the CPU's answers, wherever a model's constants were made."""

import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import cloudpickle
import pyro
import pyro.distributions as dist
import pytest
import torch
from brute_force import RandomProblem
from examples import normal_arms, unlock, within_error
from large_problems import GAUSSIAN, OTHERS, normals
from pytest import approx

import bayesmeta as bm
from bayesmeta.episodes import pick
from bayesmeta.policy import Policy
from benchmarks import continuous_cases, hierarchy_cases, sequential_cases, simulator_cases
from benchmarks.sequential_cases import best_of, drawn, go_or_not
from models import eight_models, gaussian_process, oil_wildcatter, suppliers, trial_size, working_memory

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICES = ("cpu", "cuda")


def agree(first, second, slack=0.0):
    """`slack` is a share of the value, for two searches that may end at different plans."""
    error = 4.5 * math.hypot(first.stderr, second.stderr)
    return abs(first.value - second.value) <= error + slack * abs(first.value) + 1e-9


def all_agree(first, second):
    return list(first) == list(second) and all(agree(first[label], second[label]) for label in first)


def on_both(problem, history=(), **options):
    return [bm.infer(problem, history, seed=0, device=device, **options) for device in DEVICES]


def leaves(value):
    return list(value.values()) if isinstance(value, dict) else list(value) if isinstance(value, tuple) else [value]


def first_number(theta):
    return leaves(theta)[0].flatten()[0]


def noisy(x, _):
    return pyro.sample("y", dist.Normal(x, 1.0))


def one_normal(observe=noisy, prior=drawn(dist.Normal(0.0, 1.0))):
    return go_or_not(prior, observe, ["look"])


def table_of_draws():
    draws = bm.Draws({"x": torch.randn(20_000, generator=torch.Generator().manual_seed(0))})
    return go_or_not(draws, lambda theta, c: noisy(theta["x"], c), ["look"], lambda theta: theta["x"])


def unknown_spread():
    def prior():
        precision = pyro.sample("precision", dist.Gamma(3.0, 2.0))
        return pyro.sample("mean", dist.Normal(0.0, precision**-0.5)), precision

    observe = lambda x, _: pyro.sample("y", dist.Normal(x[0], x[1] ** -0.5))
    return go_or_not(prior, observe, ["look"], lambda x: x[0])


def counts():
    prior = drawn(dist.Gamma(torch.tensor([2.0, 3.0]), 1.0))
    return best_of(2, prior, lambda x, arm: pyro.sample("y", dist.Poisson(x[arm])), range(2))


def ratings():
    observe = lambda x, arm: pyro.sample("y", dist.Categorical(x[arm]))
    return go_or_not(drawn(dist.Dirichlet(torch.ones(2, 3))), observe, range(2), lambda x: x[0, 2] - x[1, 2])


def slips(x, _):
    return pyro.sample("y", dist.Normal(x * pyro.sample("awake", dist.Bernoulli(0.8)), 1.0))


def summed(x, _):
    return pyro.sample("y", dist.Normal(x, 1.0).expand([4]).to_event(1)).clamp(min=0).sum()


LOOKED = [("look", 0.5)]
# The engine, the problem, its history and the options of `infer`.
BELIEFS = {
    "Beta": ("exact", lambda: bm.problems.bernoulli_arms(3), [(0, 1)], {}),
    "Dirichlet": ("exact", ratings, [(0, 2)], {}),
    "Gamma": ("exact", counts, [(0, 3)], {}),
    "Normal-Gamma": ("exact", unknown_spread, LOOKED, {}),
    "Gaussian process": ("exact", lambda: gaussian_process.make_problem(8), [], {}),
    "enumerated": ("exact", lambda: oil_wildcatter.problem, [], {}),
    "log loss": ("smc", lambda: working_memory.problem, [], {}),
    "trial": (None, lambda: trial_size.problem, [], {}),
    "suppliers": (None, lambda: suppliers.problem, [], {}),
    "private noise": ("smc", lambda: one_normal(slips), LOOKED, {}),
    "censored": ("smc", lambda: one_normal(lambda x, c: noisy(x, c).clamp(max=0.5)), LOOKED, {}),
    "HMC": ("hmc", one_normal, LOOKED, {"method": "hmc"}),
    "NUTS": ("nuts", one_normal, LOOKED, {"method": "nuts", "particles": 512}),
    "draws": ("draws", table_of_draws, LOOKED, {}),
    "Pyro simulator": ("simulation", lambda: one_normal(summed), [("look", 2.0)], {}),
    "NumPy simulator": ("simulation", lambda: one_normal(lambda x, _, rng: rng.normal(x)), LOOKED, {}),
    "NumPy prior": (None, lambda: one_normal(prior=lambda rng: rng.normal()), LOOKED, {}),
    "time series": (None, lambda: simulator_cases.CASES["autoregression"].problem(), [], {}),
}


@pytest.mark.parametrize("name", BELIEFS)
def test_every_kind_of_belief(name):
    engine, make, history, options = BELIEFS[name]
    cpu, cuda = on_both(make(), history, **options)
    assert cuda.method == cpu.method == (engine or cpu.method)
    for measure in (bm.myopic_voc, bm.information_gain):
        assert all_agree(measure(cpu, seed=0), measure(cuda, seed=0))
    assert agree(bm.evpi(cpu, seed=0), bm.evpi(cuda, seed=0))
    assert agree(bm.evppi(cpu, first_number, seed=0), bm.evppi(cuda, first_number, seed=0))
    computation = cuda.available[0]
    shown = cuda.predict(computation, 1, seed=0)
    assert all(leaf.is_cuda for leaf in leaves(cuda.sample(3, seed=0)) + leaves(shown))
    outcome = {key: value[0] for key, value in shown.items()} if isinstance(shown, dict) else shown[0]
    assert agree(*(bm.evpi(belief.update(computation, outcome), seed=0) for belief in (cpu, cuda)))


def test_variational_inference():
    draws = bm.infer(one_normal(), LOOKED, method="svi", seed=0, device="cuda").sample(20_000, seed=0)
    assert draws.is_cuda and [float(draws.mean()), float(draws.var())] == approx([0.25, 0.5], abs=0.08)


def test_particle_inference_and_values():
    belief = bm.infer(eight_models.problem, eight_models.history, seed=0, device="cuda")
    assert belief.sample(3)["logit"].is_cuda and belief.predict(6, 3).is_cuda
    assert within_error(bm.myopic_voc(belief, seed=0)[6], 4.49) and within_error(bm.evpi(belief, seed=0), 60.4)
    assert belief.update(6, 20).update(6, 20).decision == 6


def test_partial_information():
    target = lambda theta: theta["logit"][6]
    assert agree(*(bm.evppi(belief, target, seed=0) for belief in on_both(eight_models.problem, eight_models.history)))


def test_a_large_hierarchy():
    case = hierarchy_cases.CASES["schools"]()
    cpu, cuda = on_both(case.problem(), case.history())
    assert cuda.method == "hmc" and agree(bm.evpi(cpu, seed=0), bm.evpi(cuda, seed=0))


def test_a_seed_repeats_and_the_callers_stream_stays():
    before = torch.cuda.get_rng_state()
    beliefs = [bm.infer(eight_models.problem, eight_models.history, seed=0, device="cuda") for _ in range(2)]
    assert torch.allclose(*(belief.sample(100, seed=0)["logit"] for belief in beliefs))
    assert bm.evpi(beliefs[0], seed=0).value == approx(bm.evpi(beliefs[1], seed=0).value)
    assert torch.cuda.get_rng_state().equal(before)


def test_a_pickled_belief_stays_on_its_device():
    belief = bm.infer(bm.problems.bernoulli_arms(2), [(0, 1)], device="cuda")
    assert cloudpickle.loads(cloudpickle.dumps(belief)).sample(1).is_cuda


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_model_whose_constants_are_on_the_gpu(dtype):
    def problems(device):
        means, order = torch.tensor([0.0, 0.1, 0.2], dtype=dtype, device=device), torch.tensor([2, 0, 1], device=device)
        layer = torch.nn.Linear(3, 3, bias=False).to(device, dtype)
        layer.weight.data.copy_(torch.eye(3) + 0.25)
        prior = lambda: pyro.sample("x", dist.Normal(means, 1.0).to_event(1))
        rates = lambda: pyro.sample("x", dist.Beta(torch.ones(3, dtype=dtype, device=device), 1.0).to_event(1))
        yield best_of(3, prior, lambda x, c: noisy(x[order[c]] + means[c], c), range(3))
        yield best_of(3, prior, lambda x, c: pyro.sample("y", dist.Bernoulli(logits=layer(x)[c])), range(3))
        yield best_of(3, rates, lambda x, c: pyro.sample("y", dist.Bernoulli(x[c])), range(3))

    for plain, placed in zip(*map(problems, DEVICES), strict=True):
        expected = bm.infer(plain, [(0, 1.0)], seed=0)
        for belief in on_both(placed, [(0, 1.0)]):
            assert belief.method == expected.method
            assert all_agree(bm.myopic_voc(expected, seed=0), bm.myopic_voc(belief, seed=0))


def test_particle_rollouts():
    beliefs = on_both(eight_models.problem, eight_models.history)
    assert agree(*(bm.dynamic_voc(belief, bm.Budget(4), seed=0)[6] for belief in beliefs))


@pytest.mark.parametrize(
    "problem",
    [
        gaussian_process.make_problem(20),
        bm.problems.bernoulli_arms(3),
        bm.problems.bernoulli_tree(2),
        unlock(),
        RandomProblem(3).problem(),
    ],
)
@pytest.mark.parametrize("method", ["auto", "rollout"])
def test_exact_beliefs(problem, method):
    objective = bm.Price(0.01, budget=2)
    assert all_agree(*(bm.dynamic_voc(belief, objective, method=method, seed=0) for belief in on_both(problem)))
    assert [belief.risk for belief in on_both(problem)] == approx([bm.infer(problem, seed=0).risk] * 2)


@pytest.mark.parametrize("name", sequential_cases.CASES)
def test_sequential_problems(name):
    case = sequential_cases.CASES[name]()
    beliefs = on_both(case.problem, case.history, **case.inference)
    cpu, cuda = (bm.dynamic_voc(belief, case.objective, seed=0) for belief in beliefs)
    assert agree(cpu[cpu.best], cuda[cuda.best], slack=0.03)


def test_a_utility_that_needs_an_ensemble():
    problem = go_or_not(lambda: normals("x", 3), lambda x, c: noisy(3 * x[c], c), range(3), torch.prod)
    cpu, cuda = (bm.dynamic_voc(belief, bm.Price(0.01, 4), seed=0) for belief in on_both(problem))
    assert agree(cpu[cpu.best], cuda[cuda.best], slack=0.03)


def test_a_kernel_that_reads_earlier_outcomes():
    observe = lambda x, c, history: noisy(x + 0.5 * (history[-1][1] if history else 0), c)
    beliefs = on_both(one_normal(observe, drawn(dist.Laplace(0.0, 1.0))))
    assert agree(*(bm.dynamic_voc(belief, bm.Price(0.01, 3), seed=0)["look"] for belief in beliefs), slack=0.03)


@pytest.mark.parametrize("method", ["auto", "smc"])
def test_pending_computations(method):
    beliefs = [belief.awaiting([0, 0]) for belief in on_both(bm.problems.bernoulli_arms(3), method=method)]
    cpu, cuda = (bm.dynamic_voc(belief, bm.Price(0.002, 5), seed=0) for belief in beliefs)
    assert agree(cpu[1], cuda[1], slack=0.03)
    assert bm.policies.Dynamic()(beliefs[1], bm.Budget(3), seed=0) in (1, 2)


@pytest.mark.parametrize("name", continuous_cases.CASES)
def test_spaces(name):
    case = continuous_cases.CASES[name]()
    beliefs = on_both(case.problem, case.history, method=case.method)
    cpu, cuda = (case.value(bm.myopic_voc(belief, case.objective, seed=0).best) for belief in beliefs)
    assert cuda == approx(cpu, rel=0.05)


@pytest.mark.parametrize("name", ["duels", "curves", "hierarchy", "threshold", "which is best", "frequency"])
def test_large_studies(name):
    problem = (GAUSSIAN | OTHERS)[name]()
    study = bm.Study(problem, bm.Budget(100), seed=0, inference={"device": "cuda"})
    world = pyro.poutine.seed(problem.prior, 0)()
    for step in range(4):
        computation = study.ask()
        study.tell(computation, pyro.poutine.seed(problem.observe, step)(world, computation))
    assert leaves(study.belief.sample(1))[0].is_cuda
    assert agree(bm.evpi(bm.infer(problem, study.history, seed=0), seed=0), bm.evpi(study.belief, seed=0))


def same_totals(problem, policies, objective, **options):
    cpu, cuda = (bm.evaluate(problem, policies, objective, device=d, seed=0, **options).summary() for d in DEVICES)
    errors = (cpu["stderr"] ** 2 + cuda["stderr"] ** 2) ** 0.5
    return ((cpu["total"] - cuda["total"]).abs() <= 4.5 * errors).all()


@pytest.mark.parametrize(
    ("problem", "history"),
    [
        (normal_arms(0.5 * torch.eye(4) + 0.5), ()),
        (bm.problems.bernoulli_arms(4), ()),
        (eight_models.problem, eight_models.history),
    ],
)
def test_evaluation(problem, history):
    policies = {
        "myopic": bm.policies.Myopic(),
        "dynamic": bm.policies.Dynamic(rollouts=32),
        "own": lambda *_: 0,
    }
    policies |= {"blinkered": bm.policies.Blinkered(), "information": bm.policies.InformationGain()}
    assert same_totals(problem, policies, bm.Budget(2), episodes=64, history=history)


class Last(Policy):
    """A batched policy whose tensors are made on the CPU."""

    def choose(self, state, objective, seed):
        return pick(state, torch.arange(4).expand_as(state.open), must_pay=False).cpu()


@pytest.mark.parametrize("method", ["auto", "smc"])
def test_baseline_policies(method):
    names = ("VOCPerCost", "Uniform", "UCB1", "Thompson", "TopTwoThompson", "SequentialHalving", "OCBA")
    policies = {name: getattr(bm.policies, name)() for name in names}
    policies |= {"BMPS": bm.policies.BMPS(weights=(0.8, 0.1, 0.1, 1.0)), "own": Last()}
    options = {"episodes": 256, "inference": {"method": method}, "record": True}
    assert same_totals(bm.problems.bernoulli_arms(4), policies, bm.Budget(8), **options)


def test_workers_that_are_spawned():
    job = bm.problems.bernoulli_arms(3), {"myopic": bm.policies.Myopic()}, bm.Budget(3)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        here, there = (bm.evaluate(*job, episodes=64, seed=0, device="cuda", executor=e) for e in (None, pool))
    assert here.episodes["total"].tolist() == approx(there.episodes["total"].tolist())
