"""A new representation or inference method is one class and one line in a list, since callers ask only protocols."""

import ast
import math
import pickle
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

import bayesmeta as bm
from bayesmeta.core.declined import Declined
from bayesmeta.inference import analysis, belief
from bayesmeta.inference.batched.base import BeliefBatch
from bayesmeta.inference.population import ISLANDS, Population

ROOT = Path(bm.__file__).parent
ARMS = bm.problems.bernoulli_arms(2)


@dataclass(frozen=True)
class Tallies(BeliefBatch):
    """Beta arms as `counts [B, arms, 2]`, with nothing but the required members."""

    program: object
    counts: torch.Tensor
    decisions = (0, 1)

    @classmethod
    def of(cls, origin):
        counts = torch.ones(1, 2, 2, dtype=torch.float64)
        for arm, outcome in origin.history:
            counts[0, arm, int(outcome)] += 1
        return cls(origin.program, counts)

    @property
    def means(self):
        return self.counts[..., 1] / self.counts.sum(-1)

    def take(self, rows):
        return replace(self, counts=self.counts[rows])

    def updated(self, options, outcomes):
        counts = self.counts.clone()
        counts[torch.arange(len(counts)), options, outcomes[:, 0].long()] += 1
        return replace(self, counts=counts)

    def drawn(self, options, uniforms):
        outcomes = (uniforms(0)[:, None] < self.means.gather(1, options[:, None])).double()
        return self.updated(options, outcomes), outcomes

    def options(self, computations, history):
        return list(computations)

    def layout(self, option):
        return self.program.layout(option, bm.History())


@pytest.fixture
def tallies(monkeypatch):
    monkeypatch.setattr(belief, "REPRESENTATIONS", [Tallies.of])


def test_the_required_members_are_enough_for_rollouts(request):
    objective, history = bm.Price(0.01, budget=3), [(0, 1), (1, 1)]
    truth = bm.solve(ARMS, objective, history).voc()
    request.getfixturevalue("tallies")
    for arm, found in bm.dynamic_voc(bm.infer(ARMS, history), objective, rollouts=1024, seed=0).items():
        assert 0 < found.stderr < 0.01
        assert found.value == pytest.approx(truth[arm].value, abs=5 * found.stderr + 0.1 * truth[arm].value)


@pytest.mark.parametrize("policy", [bm.policies.Myopic, bm.policies.Blinkered, bm.policies.Dynamic])
def test_the_required_members_are_enough_for_policies(tallies, policy):
    episodes = bm.evaluate(ARMS, {"one": policy()}, bm.Budget(1), episodes=1000, seed=0).episodes
    assert episodes.loss.mean() == pytest.approx(2 / 3 - 7 / 12, abs=5 * episodes.loss.sem())


def test_a_missing_protocol_is_named(tallies):
    with pytest.raises(bm.InferenceError, match="needs Bounded beliefs, which Tallies are not"):
        bm.policies.Thompson()(bm.infer(ARMS), bm.Budget(2))


class LikelihoodWeighting:
    exact, method, affordable, diagnostics = False, "weighting", math.inf, {}

    def __init__(self, program, history, particles, seed):
        self.program, self.history = program, history

    def conditioned(self, history, seed):
        return LikelihoodWeighting(self.program, history, None, seed)

    def population(self, size, seed):
        worlds = self.program.sample((size or 2**14) // ISLANDS * ISLANDS, seed)
        scores = torch.zeros(len(worlds), dtype=torch.float64)
        for step, (computation, outcome) in enumerate(self.history):
            scores += self.program.log_likelihood(
                worlds, computation, self.history[:step], scores.new_full((1, 1), outcome)
            )[0]
        return Population(worlds, scores.softmax(0), ISLANDS)

    def densities(self):
        return []


def test_an_inference_method_is_one_entry(monkeypatch):
    monkeypatch.setitem(analysis.SAMPLERS, "weighting", LikelihoodWeighting)
    found, truth = (bm.infer(ARMS, [(0, 1)], method=method, seed=0).update(1, 1) for method in ("weighting", "exact"))
    value = bm.myopic_voc(found, seed=0)[0]
    assert found.method == "weighting" and not value.exact
    assert value.value == pytest.approx(bm.myopic_voc(truth)[0].value, abs=5 * value.stderr)
    assert bm.policies.Myopic()(found, bm.Price(1.0)) is bm.STOP


def kinds_asked_for():
    """Each (file, class) where a class that holds beliefs, in a batch, a part or a posterior, is tested for."""
    trees = {
        path: ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.rglob("*.py") if "search" not in path.parts
    }
    concrete = set()
    for node in (node for tree in trees.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        methods = {own.name for own in node.body if isinstance(own, ast.FunctionDef)}
        abstract = "abstractmethod" in ast.dump(node) or "Protocol" in map(ast.unparse, node.bases)
        if not abstract and (methods >= {"take", "updated"} or methods >= {"conditioned", "population"}):
            concrete.add(node.name)
    assert concrete >= {"ProductBeliefs", "WeightedBeliefs", "Blocks", "Correlated", "EnumeratedPosterior"}
    for path, tree in trees.items():
        for node in ast.walk(tree):
            asks = isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "required", "cast")
            if asks or isinstance(node, ast.MatchClass):
                yield from ((path.name, own.id) for own in ast.walk(node) if getattr(own, "id", None) in concrete)


def test_no_caller_asks_for_a_concrete_kind():
    # The closed form alone asks: whether it applies to a posterior, and which of its own parts are blocks.
    assert {found for found in kinds_asked_for() if found[0] != "product.py"} == set()


def test_an_error_carries_the_step_that_it_blames():
    with pytest.raises(bm.HistoryError) as caught:
        bm.infer(ARMS, [(0, 1), (1, 0), (0, 7)])
    error = pickle.loads(pickle.dumps(caught.value))  # as from a worker
    assert error.step == 2 and str(error) == f"Step 2{error.detail}"


@pytest.mark.parametrize(
    "target, tracked", [(lambda p: p[0] > 0.5, True), (lambda p: p[0], False), (lambda p: (p[0] - 0.99).relu(), False)]
)
def test_information_gain_asks_whether_its_target_is_discrete(target, tracked):
    prepare = lambda root: bm.policies.InformationGain(target).prepared(root, bm.Budget(1), 0)
    assert (bm.infer(ARMS).plan(1, prepare)._guessing is not None) == tracked


def test_planning_moves_on_from_a_representation_that_declines_late(monkeypatch):
    class Shallow(Tallies):
        def options(self, computations, history):
            return Declined("it looks one step ahead") if len(history) > 1 else list(computations)

    problem = bm.Problem(ARMS.prior, ARMS.observe, lambda history: [0, 1], utilities=lambda p: p, decisions=(0, 1))
    play = lambda: bm.evaluate(problem, {"one": bm.policies.Myopic()}, bm.Budget(3), episodes=32, seed=0).episodes
    expected = play()
    monkeypatch.setattr(belief, "REPRESENTATIONS", [Shallow.of, *belief.REPRESENTATIONS])
    assert play().equals(expected)
    monkeypatch.setattr(belief, "REPRESENTATIONS", [Shallow.of])
    with pytest.raises(bm.InferenceError, match="it looks one step ahead"):
        play()
