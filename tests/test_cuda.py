"""The same code on a GPU gives the CPU's answers, for models whose constants were made on the CPU."""

import math

import pytest
import torch
from brute_force import RandomProblem
from examples import normal_arms, unlock, within_error
from pytest import approx

import bayesmeta as bm
from models import eight_models, gaussian_process, trial_size, working_memory

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def agree(first, second):
    return abs(first.value - second.value) <= 4.5 * math.hypot(first.stderr, second.stderr) + 1e-9


def on_both(problem, history=(), **options):
    return [bm.infer(problem, history, seed=0, device=device, **options) for device in ("cpu", "cuda")]


def test_particle_inference_and_values():
    belief = bm.infer(eight_models.problem, eight_models.history, seed=0, device="cuda")
    assert belief.sample(3)["logit"].is_cuda and belief.predict(6, 3).is_cuda
    assert within_error(bm.myopic_voc(belief, seed=0)[6], 4.49) and within_error(bm.evpi(belief, seed=0), 60.4)
    assert belief.update(6, 20).update(6, 20).decision == 6


@pytest.mark.parametrize("problem", [trial_size.problem, working_memory.problem])
def test_sampled_values(problem):
    for measure in (bm.myopic_voc, bm.information_gain):
        cpu, cuda = (measure(belief, seed=0) for belief in on_both(problem))
        assert all(agree(cpu[computation], cuda[computation]) for computation in cpu)


def test_partial_information():
    target = lambda theta: theta["logit"][6]
    assert agree(*(bm.evppi(belief, target, seed=0) for belief in on_both(eight_models.problem, eight_models.history)))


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
    cpu, cuda = (bm.dynamic_voc(belief, objective, method=method, seed=0) for belief in on_both(problem))
    assert all(agree(cpu[computation], cuda[computation]) for computation in cpu)
    assert [belief.risk for belief in on_both(problem)] == approx([bm.infer(problem, seed=0).risk] * 2)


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
    options = {"episodes": 64, "history": history, "seed": 0}
    cpu, cuda = (bm.evaluate(problem, policies, bm.Budget(2), device=d, **options).summary() for d in ("cpu", "cuda"))
    assert ((cpu["total"] - cuda["total"]).abs() <= 4.5 * (cpu["stderr"] ** 2 + cuda["stderr"] ** 2) ** 0.5).all()
