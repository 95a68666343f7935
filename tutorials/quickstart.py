"""Which of eight models is the most accurate, and which test is worth running next?"""

import sys
from pathlib import Path

import bayesmeta as bm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import eight_models  # noqa: E402 - a plain Pyro model, in models/eight_models.py


def describe(test):
    return f"a {'full' if test < 8 else 'proxy'} test of model {test % 8} (computation {test})"


belief = bm.infer(eight_models.problem, eight_models.history, seed=0)
print(f"After {len(belief.history)} tests, model {belief.decision} looks best.")
print(f"Knowing every accuracy exactly would be worth {bm.evpi(belief, seed=0):.1f}.\n")

objective = bm.Price(1.0, budget=6)
print(f"One more test, then decide:\n{bm.myopic_voc(belief, objective, seed=0)}\n")
values = bm.dynamic_voc(belief, objective, seed=0)
print(f"Counting the tests that could follow it, within a budget of {objective.budget:g}:\n{values}\n")
print("Stop and decide." if values.best is bm.STOP else f"Run next: {describe(values.best)}.")

print("\nPolicies on a smaller problem: three coins, at 0.002 a flip. Total is regret plus cost.")
policies = {"dynamic": bm.policies.Dynamic(), "myopic": bm.policies.Myopic()}
result = bm.evaluate(bm.problems.bernoulli_arms(3), policies, bm.Price(0.002, budget=20), episodes=2000, seed=0)
print(result.summary()[["total", "stderr", "loss", "steps"]].round(4))
print(f"dynamic minus myopic: {result.compare('dynamic', 'myopic'):.4f}")
