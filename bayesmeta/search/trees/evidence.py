"""A node's evidence and belief, and what a tree's evidence says about the prior's own scales."""

from collections.abc import Sequence

from .nodes import Node

# How firmly the prior's scales are held: the error in the step's variance, and the noise's worth in pairs.
STEP_DOUBT = 0.1
NOISE_PAIRS = 8


class BeliefNode(Node):
    """A node with its evidence and the belief about its value.

    Attributes:
        evaluation: Its own evaluation, if it had one.
        shift: The expected difference between its level and its parent's.
        precision, pull: The Gaussian message from its subtree about (its parent's level + `shift`).
        level: The posterior mean of its level, as of its last visit.
        base, slope: Its value's mean is `base + slope * (parent's level + shift)`.
        handicap: What its mover loses, on average, by having had some moves refuted.
        variance: Its value's variance, given its parent's level.
        reach: The deviation of the leaf that the next simulation would open, times its influence here.
        next: The child that the next simulation would go to.
    """

    __slots__ = (
        *("base", "evaluation", "handicap", "level", "next"),
        *("precision", "pull", "reach", "shift", "slope", "variance"),
    )
    evaluation: float | None
    next: "BeliefNode"
    base: float
    handicap: float
    level: float
    precision: float
    pull: float
    reach: float
    shift: float
    slope: float
    variance: float


def learned_step(nodes: Sequence[BeliefNode], step: float, prior_step: float) -> float:
    """The variance of a step, after one round of Fisher scoring on how far siblings' levels differ.

    It never falls below the prior's, because a search favours siblings that look alike.
    """
    information = STEP_DOUBT**-2
    score = information * (prior_step - step)
    for node in nodes:
        siblings = [child for child in node.children if child.precision]
        total = sum(child.precision for child in siblings)
        if len(siblings) > 1:
            level = sum(child.pull - child.precision * child.shift for child in siblings) / total
            for child in siblings:
                expected = child.precision * (1 - child.precision / total)
                score += 0.5 * ((child.pull - child.precision * (child.shift + level)) ** 2 - expected)
                information += 0.5 * expected**2
    return max(prior_step, step + score / information)


def learned_noise(nodes: Sequence[BeliefNode], unit: float, prior_noise: float) -> float:
    """The variance of an evaluation, from how far children's evaluations fall from their parents'."""
    halves = [
        0.5 * ((child.evaluation - node.evaluation) / unit) ** 2
        for node in nodes
        if node.evaluation is not None
        for child in node.children
        if child.evaluation is not None
    ]
    return (sum(halves) + NOISE_PAIRS * prior_noise) / (len(halves) + NOISE_PAIRS)
