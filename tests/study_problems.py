"""The problems that the tests of studies use, in this process and in others."""

import os
import subprocess
import sys
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch

import bayesmeta as bm

TESTS = Path(__file__).parent


def trials(count=20, names=("A", "B"), alpha=1.0, **options):
    """Beta coins, where a computation shows one coin's heads in `count` flips."""

    def prior():
        return pyro.sample("rates", dist.Beta(torch.full((len(names),), alpha), 1.0).to_event(1))

    def observe(rates, name):
        return pyro.sample("heads", dist.Binomial(count, rates[names.index(name)]))

    options = {"utility": lambda rates, name: rates[names.index(name)]} | options
    return bm.Problem(prior, observe, names, decisions=names, **options)


def heavy_tailed():
    """Three arms with Student-t noise, which takes SMC."""
    return bm.Problem(
        lambda: pyro.sample("means", dist.Normal(torch.zeros(3), 1.0).to_event(1)),
        lambda means, arm: pyro.sample("reward", dist.StudentT(4.0, means[arm], 1.0)),
        range(3),
        decisions=range(3),
        utilities=lambda means: means,
    )


def assays():
    """Tuple labels, and outcomes with a number and a vector in them."""

    def observe(means, assay):
        mean = means[assay[1]]
        return {
            "yield": pyro.sample("yield", dist.Normal(mean, 1.0)),
            "wells": pyro.sample("wells", dist.Normal(mean.expand(2), 2.0).to_event(1)),
        }

    return bm.Problem(
        lambda: pyro.sample("means", dist.Normal(torch.zeros(2), 1.0).to_event(1)),
        observe,
        [("assay", 0), ("assay", 1)],
        decisions=range(2),
        utilities=lambda means: means,
        cost={("assay", 0): 1.0, ("assay", 1): 2.0},
    )


def first(belief, objective):
    return belief.available[0]


def at_random(belief, objective):
    """Draws on every source of chance that a user's policy has."""
    import random

    leader = int(belief.sample(1)[0].argmax())
    other = belief.available[(random.randrange(3) + int(torch.randint(3, ()))) % len(belief.available)]
    return {belief.available[leader]: 0.5, other: 0.5} if other != belief.available[leader] else other


def advance(study, steps):
    """Ask `steps` times with one result always outstanding, and return the choices."""
    choices = []
    for _ in range(steps):
        choices.append(study.ask())
        if len(study.pending) > 1:
            study.tell(study.pending[0], len(study.history) * 7 % 3 % 2)
    return choices


def python(code, *arguments):
    """Another process that runs `code` with this module's names, and whose output can be read."""
    return subprocess.Popen(
        [sys.executable, "-c", f"from study_problems import *\n{code}", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)]), "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
    )
