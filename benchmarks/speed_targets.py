"""The throughput of evaluation and rollouts, their growth with size, and the cost of importing."""

import os
import subprocess
import sys
import time
from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import bayesmeta as bm
from bayesmeta.planning.agents import GAUSSIAN
from bayesmeta.planning.base_policy import BasePolicy
from bayesmeta.planning.effort import Effort
from bayesmeta.planning.race import GROUPS
from bayesmeta.planning.rollouts import RolloutEstimator
from bayesmeta.planning.simulator import Simulator
from models import eight_models

from . import hierarchy_cases
from . import speed_baselines as by_hand
from .speed_models import doses, recipes
from .timing import measured, timed

MYOPIC = {"myopic": bm.policies.Myopic()}


def users_arms():
    prior = lambda: pyro.sample("means", dist.Normal(torch.zeros(30), 1.0).to_event(1))
    observe = lambda means, arm: pyro.sample("reward", dist.Normal(means[arm], 1.0))
    return bm.Problem(prior, observe, range(30), decisions=range(30), utility=lambda means, arm: means[arm])


def episodes():
    """Each run builds its problem afresh, so the time includes analysing it."""
    tree, graph = bm.problems.mouselab(), bm.problems.goal_graph(2)
    tree_paths, graph_paths = (p.utilities(torch.eye(len(p.computations)).double()).numpy() for p in (tree, graph))
    scales = np.array([(2.0, 4.0, 24.0)[len(node) - 1] for node in tree.computations])
    sds = pyro.poutine.trace(graph.prior).get_trace().nodes["rewards"]["fn"].stddev.numpy()
    cases = [
        ("30 Gaussian arms", users_arms, bm.Budget(40), by_hand.gaussian_arms_episode, None),
        (
            "Mouselab 3-1-2",
            bm.problems.mouselab,
            bm.Price(1),
            lambda r: by_hand.mouselab_episode(r, tree_paths, scales),
            4.8e-3,
        ),
        (
            "goal graph, 36 nodes",
            bm.problems.goal_graph,
            bm.Price(0.05, 200),
            lambda r: by_hand.goal_graph_episode(r, graph_paths, sds, 0.05),
            0.152,
        ),
    ]
    for name, make, objective, episode, published in cases:
        rng, count = np.random.default_rng(0), 8_192
        result, ours = timed(lambda m=make, o=objective, n=count: bm.evaluate(m(), MYOPIC, o, episodes=n, seed=0), 3)
        totals, peer = timed(lambda e=episode, r=rng: [e(r) for _ in range(1_000)], 3)
        ours, peer = ours / count, peer / 1_000
        print(
            f"{name}: {1e6 * ours:.0f} µs an episode; NumPy loop {1e6 * peer:.0f} µs ({peer / ours:.1f}x)",
            end="",
        )
        print(f"; published code {published / ours:.0f}x" if published else "", end="")
        print(f"; mean totals {result.summary()['total'].iloc[0]:.3f} and {np.mean(totals):.3f}")


def step_seconds(guide, device="cpu", size=32, clock=time.process_time):
    """The time of one rollout step on Eight models, with 4,096 particles; by hand if `guide` is None."""
    belief = bm.infer(eight_models.problem, eight_models.history, particles=4_096, seed=0, device=device)

    def work(root):
        tables = root.beliefs.tables
        assert len(tables.weights) == 4_096
        likelihoods = torch.stack([tables.likelihood(option).by_outcome for option in root.actions.options[0].tolist()])
        times, simulator = [], cache(Simulator)
        for _ in range(3):
            started, steps = clock(), 8
            if guide is None:
                float(by_hand.full_table_rollouts(likelihoods, tables.by_decision.T, GROUPS * size, steps).sum())
            else:
                estimator = RolloutEstimator(bm.Budget(100), BasePolicy(guide), steps, None, GAUSSIAN, simulator)
                scores = estimator.run(root, root.ids.new_zeros(1, 0), size, len(times), Effort())
                float(scores.gains.sum())  # which waits for a GPU
                steps = scores.steps
            times.append((clock() - started) / (steps * GROUPS * size))
        return min(times)

    return belief.plan(100, work)


def particle_steps():
    peer = step_seconds(None)
    print(f"Particle rollout step: full table by hand, float32, {1e6 * peer:.0f} µs")
    for guide, name in (
        ("repeats", "linear-Gaussian agent, real outcomes"),
        ("myopic", "the same, rating by myopic VOC too"),
    ):
        ours = step_seconds(guide)
        print(f"  {name}: {1e6 * ours:.0f} µs ({peer / ours:.1f}x)")


def growth():
    linear, curved, rng = recipes(20), doses(10), np.random.default_rng(0)
    readings = [(int(rng.integers(20)), rng.normal()) for _ in range(10_000)]
    counts = [(int(dose), int(rng.binomial(6, 0.1 + 0.08 * dose))) for dose in rng.integers(10, size=10_000)]
    values = lambda *args, **options: bm.myopic_voc(bm.infer(*args, seed=0, **options), seed=0)
    calls = {
        "2,000 episodes, Gaussian": lambda k: bm.evaluate(linear, MYOPIC, bm.Budget(10), episodes=2_000 * k, seed=0),
        "200 episodes, particles": lambda k: bm.evaluate(curved, MYOPIC, bm.Budget(3), episodes=200 * k, seed=0),
        "1,000 steps of history, Gaussian": lambda k: values(linear, readings[: 1_000 * k]),
        "1,000 steps of history, particles": lambda k: bm.infer(curved, counts[: 1_000 * k], seed=0),
        "8,192 particles": lambda k: values(curved, counts[:20], particles=8_192 * k),
    }
    for name, call in calls.items():
        call(1)
        (_, usual, _), (_, tenfold, peak) = measured(lambda c=call: c(1)), measured(lambda c=call: c(10))
        print(f"{name}: {usual:.2f} s; tenfold {tenfold:.2f} s ({tenfold / usual:.1f}x), peak {peak:.2f} GB")


def importing():
    macro = "import time, pyro; t = time.process_time(); import bayesmeta; print(time.process_time() - t)"
    extra = min(float(subprocess.check_output([sys.executable, "-c", macro])) for _ in range(3))
    print(f"import bayesmeta after pyro: {extra:.2f} s")


def dask():
    """Wall time, so it needs two idle cores."""
    from distributed import Client, LocalCluster

    times, frames = [], []
    for workers in (1, 2):
        options = {
            "n_workers": workers,
            "threads_per_worker": 1,
            "host": "127.0.0.1",
            "dashboard_address": None,
        }
        with LocalCluster(**options) as cluster, Client(cluster) as client:
            executor, policies = client.get_executor(pure=False), {"dynamic": bm.policies.Dynamic()}
            started = time.perf_counter()
            result = bm.evaluate(recipes(6), policies, bm.Budget(6), episodes=384, seed=0, executor=executor)
            times.append(time.perf_counter() - started)
            frames.append(result.episodes)
    print(f"Dask: one worker {times[0]:.0f} s, two {times[1]:.0f} s ({times[0] / times[1]:.2f}x)", end="")
    print(f"; same episodes: {frames[0].equals(frames[1])}")


def gpu():
    """Wall time, on the GPU and on every core of its machine."""
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} CPU threads")
    for guide in ("repeats", "myopic"):
        cpu, cuda = (step_seconds(guide, d, size, time.perf_counter) for d, size in (("cpu", 256), ("cuda", 4_096)))
        print(f"  particle rollout step, {guide}: CPU {1e6 * cpu:.2f} µs, GPU {1e6 * cuda:.3f} µs ({cpu / cuda:.0f}x)")


def gpu_calls():
    """Wall time of whole calls, each with its inference: on one core, on every core and on the GPU."""
    eight, arms = (eight_models.problem, eight_models.history), bm.problems.gaussian_arms(30, correlation=0.5)
    schools = hierarchy_cases.CASES["schools"]()
    hierarchy, budget = (schools.problem(), schools.history()), bm.Budget(20)
    infer = lambda case, device, **options: bm.infer(*case, seed=0, device=device, **options)
    evaluate = lambda problem, **options: bm.evaluate(problem, MYOPIC, budget, seed=0, **options)
    calls = {
        "infer, Eight models": lambda d: infer(eight, d),
        "  32,768 particles": lambda d: infer(eight, d, particles=2**15),
        "infer, 1,000 latents": lambda d: infer(hierarchy, d),
        "myopic_voc, Eight models": lambda d: bm.myopic_voc(infer(eight, d), seed=0),
        "dynamic_voc, Eight models": lambda d: bm.dynamic_voc(infer(eight, d), budget, seed=0),
        "  8,192 rollouts": lambda d: bm.dynamic_voc(infer(eight, d), budget, rollouts=2**13, seed=0),
        "dynamic_voc, exact": lambda d: bm.dynamic_voc(infer([bm.problems.bernoulli_arms(3)], d), budget),
        "evaluate, 30 correlated arms, 256 episodes": lambda d: evaluate(arms, episodes=256, device=d),
        "  8,192 episodes": lambda d: evaluate(arms, episodes=2**13, device=d),
        "evaluate, Eight models, 256 episodes": lambda d: evaluate(eight[0], history=eight[1], episodes=256, device=d),
    }
    cores = len(os.sched_getaffinity(0))
    print(f"{torch.cuda.get_device_name()}; seconds on one core, on {cores} and on the GPU")
    for name, call in calls.items():
        seconds = []
        for device, threads in (("cuda", 1), ("cuda", 1), ("cpu", 1), ("cpu", cores)):  # the first loads the kernels
            torch.set_num_threads(threads)
            started = time.perf_counter()
            call(device)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
        print(f"  {name}: {seconds[2]:.2f}, {seconds[3]:.2f}, {seconds[1]:.2f}", flush=True)


TARGETS = {target.__name__: target for target in (episodes, particle_steps, growth, importing, dask, gpu, gpu_calls)}
