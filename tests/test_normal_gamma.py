"""Normal outcomes of unknown mean and variance are exact however they are spelled, and near misses are not."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import within_error
from pytest import approx
from scipy import integrate, special, stats

import bayesmeta as bm

SHAPE, RATE, CENTRE, KAPPA = 2.5, 1.5, 0.4, 3.0
HISTORY = [(0, 1.3), (1, -0.2), (0, 0.1), (0, 2.0)]


def gamma(shape=SHAPE, rate=RATE):
    return pyro.sample("precision", dist.Gamma(shape, rate))


def observe(theta, arm):
    return pyro.sample("y", dist.Normal(theta["mean"][arm], theta["sd"][arm]))


def arms(sd=lambda: gamma() ** -0.5, scale=lambda sd: sd / math.sqrt(KAPPA), kernel=observe, count=2, **changes):
    def prior():
        with pyro.plate("arms", count):
            own = sd()
            return {"sd": own, "mean": pyro.sample("mean", dist.Normal(CENTRE, scale(own)))}

    options = {"decisions": range(count), "utilities": lambda theta: theta["mean"], **changes}
    return bm.Problem(options.pop("prior", prior), kernel, range(count), **options)


def textbook(outcomes, shape=SHAPE, rate=RATE):
    """The posterior's centre, κ, shape and rate."""
    n, total = len(outcomes), KAPPA + len(outcomes)
    centre = (KAPPA * CENTRE + sum(outcomes)) / total
    return centre, total, shape + n / 2, rate + (np.square(outcomes).sum() + KAPPA * CENTRE**2 - total * centre**2) / 2


def student(centre, kappa, shape, rate):
    return stats.t(2 * shape, centre, math.sqrt(rate / (shape * kappa)))


def gain(centre, kappa, shape, rate, rival, count=1):
    """Myopic VOC against a known rival, by quadrature over the mean of `count` outcomes."""
    scale = math.sqrt(rate / shape * (1 / kappa + 1 / count)) * count / (kappa + count)
    edge = abs(rival - centre) / scale
    return scale * integrate.quad(lambda z: stats.t.sf(z, 2 * shape), edge, np.inf, epsabs=0, epsrel=1e-10)[0]


FIRST, SECOND = textbook([1.3, 0.1, 2.0]), textbook([-0.2])


def test_the_textbook_posterior_is_that_of_quadrature():
    mean, log_precision = np.meshgrid(np.linspace(-25, 25, 2001), np.linspace(-9, 4, 301))
    sd = np.exp(-log_precision / 2)
    logs = stats.gamma.logpdf(sd**-2, SHAPE, scale=1 / RATE) + log_precision
    logs += stats.norm.logpdf(mean, CENTRE, sd / KAPPA**0.5) + sum(
        stats.norm.logpdf(y, mean, sd) for y in (1.3, 0.1, 2)
    )
    weights = special.softmax(logs)
    assert (weights * mean).sum() == approx(FIRST[0])
    assert (weights * (mean - FIRST[0]) ** 2).sum() == approx(student(*FIRST).var(), rel=1e-5)
    draws = bm.infer(arms(), HISTORY).sample(20_000, seed=0)
    assert stats.kstest(draws["mean"][:, 0], student(*FIRST).cdf).pvalue > 1e-4
    assert stats.kstest(draws["sd"][:, 0] ** -2, stats.gamma(FIRST[2], scale=1 / FIRST[3]).cdf).pvalue > 1e-4
    standard = (draws["mean"][:, 0] - FIRST[0]) / draws["sd"][:, 0] * FIRST[1] ** 0.5
    assert stats.kstest(standard, "norm").pvalue > 1e-4


def as_events():
    precision = pyro.sample("precision", dist.Gamma(torch.full((2,), SHAPE), RATE).to_event(1))
    return precision, pyro.sample("mean", dist.Normal(CENTRE, (KAPPA * precision).rsqrt()).to_event(1))


def as_scalars():
    sds = [pyro.sample(f"precision{arm}", dist.Gamma(SHAPE, RATE)) ** -0.5 for arm in range(2)]
    means = [pyro.sample(f"mean{arm}", dist.Normal(CENTRE, sds[arm] / KAPPA**0.5)) for arm in range(2)]
    return {"sd": torch.stack(sds), "mean": torch.stack(means)}


def reordered():
    sd = pyro.sample("precision", dist.Gamma(SHAPE, RATE).expand([2]).to_event(1)).pow(-0.5)[[1, 0]]
    return {"sd": sd, "mean": pyro.sample("mean", dist.Normal(CENTRE, sd / KAPPA**0.5).to_event(1))}


SPELLINGS = {
    "power": arms(),
    "rsqrt": arms(lambda: gamma().rsqrt()),
    "over sqrt": arms(lambda: 1 / torch.sqrt(gamma())),
    "sqrt of reciprocal": arms(lambda: (1.0 / gamma()).sqrt()),
    "rescaled": arms(lambda: 2 * torch.rsqrt(gamma(rate=RATE / 4))),
    "variance": arms(lambda: pyro.sample("variance", dist.InverseGamma(SHAPE, RATE)).sqrt()),
    "by the variance": arms(scale=lambda sd: (sd**2 / torch.tensor(KAPPA)) ** 0.5),
    "events": arms(
        prior=as_events,
        kernel=lambda theta, arm: pyro.sample("y", dist.Normal(theta[1][arm], 1 / theta[0][arm].sqrt())),
        utilities=lambda theta: theta[1],
    ),
    "scalars": arms(prior=as_scalars),
    "reordered": arms(prior=reordered),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_students_knowledge_gradient(name):
    stepwise = bm.infer(SPELLINGS[name])
    for step in HISTORY:
        stepwise = stepwise.update(*step)
    for belief in (bm.infer(SPELLINGS[name], HISTORY), stepwise):
        values = bm.myopic_voc(belief)
        assert belief.method == "exact" and values[0].exact
        assert [values[0].value, values[1].value] == approx([gain(*FIRST, SECOND[0]), gain(*SECOND, FIRST[0])])


def normal(theta, arm, name="y"):
    return pyro.sample(name, dist.Normal(theta["mean"][arm], theta["sd"][arm]))


def in_a_plate(theta, arm):
    with pyro.plate("runs", 3):
        return normal(theta, arm)


def information(kappa, shape, count):
    """The entropy of the outcomes, less their expected entropy given the world. It is the same at any rate."""
    outcomes = stats.multivariate_t(shape=(np.eye(count) + 1 / kappa) / shape, df=2 * shape).entropy()
    return outcomes - count * stats.gamma(shape).expect(lambda precision: stats.norm.entropy(0, precision**-0.5))


@pytest.mark.parametrize(
    "kernel",
    [
        in_a_plate,
        lambda theta, arm: pyro.sample("y", dist.Normal(theta["mean"][arm], theta["sd"][arm]).expand([3]).to_event(1)),
        lambda theta, arm: torch.stack([normal(theta, arm, name) for name in "abc"]),
    ],
)
def test_several_outcomes_a_step(kernel):
    belief = bm.infer(arms(kernel=kernel), [(0, torch.tensor([1.3, 0.1, 2.0], dtype=torch.float64))])
    value, nats = bm.myopic_voc(belief)[0], bm.information_gain(belief)[0]
    assert value.exact and value.value == approx(gain(*FIRST, CENTRE, count=3))
    assert nats.exact and nats.value == approx(information(*FIRST[1:3], 3))
    last_step = bm.dynamic_voc(belief, bm.Budget(1), seed=0)[0]
    assert last_step.value == approx(value.value)


def test_a_kernel_that_shows_a_rescaled_average():
    kernel = lambda theta, arm: pyro.sample("y", dist.Normal(5 - 2 * theta["mean"][arm], 2 * theta["sd"][arm] / 4**0.5))
    belief, centre = bm.infer(arms(kernel=kernel), [(0, 5 - 2 * 1.5)]), (KAPPA * CENTRE + 4 * 1.5) / (KAPPA + 4)
    after = centre, KAPPA + 4, SHAPE + 0.5, RATE + (1.5 - CENTRE) ** 2 / (2 * (1 / KAPPA + 1 / 4))
    assert bm.myopic_voc(belief)[0].value == approx(gain(*after, CENTRE, count=4))


def test_observed_sites_in_the_prior():
    def prior():
        theta = as_scalars()
        with pyro.plate("data", 3):
            pyro.sample("seen", dist.Normal(theta["mean"][0], theta["sd"][0]), obs=torch.tensor([1.3, 0.1, 2.0]))
        return theta

    assert bm.myopic_voc(bm.infer(arms(prior=prior)))[0].value == approx(gain(*FIRST, CENTRE))


def test_many_decisions_on_one_mean():
    offsets, slopes = torch.tensor([0.0, -0.5, -0.3, -2.0, -9.0]), torch.tensor([0.0, 1.0, -1.0, 2.0, 0.5])
    belief = bm.infer(arms(count=1, decisions=range(5), utilities=lambda theta: offsets + slopes * theta["mean"][0]))
    best = lambda mean: float((offsets.double() + slopes.double() * mean).max())
    spans = [(-np.inf, -0.3), (-0.3, 0.5), (0.5, 1.5), (1.5, np.inf)]
    over = lambda law: sum(law.expect(best, lb=low, ub=high) for low, high in spans) - best(CENTRE)
    assert bm.evpi(belief).value == approx(over(student(*textbook([]))), rel=1e-5)
    assert bm.myopic_voc(belief)[0].value == approx(over(student(CENTRE, KAPPA * (KAPPA + 1), SHAPE, RATE)), rel=1e-5)


@pytest.mark.parametrize("shape", [0.501, 0.6, 1.0, 2.0, 40.0, 1e6])
def test_values_at_any_shape(shape):
    belief = bm.infer(arms(lambda: gamma(shape, shape) ** -0.5, count=3), [(0, 2.0)])
    laws = [student(*textbook(seen, shape, shape)) for seen in ([2.0], [], [])]

    def overtaking(u):  # P(H <= h < R) on a scale where tails that fall as a power are short
        height, (held, *rivals) = math.sinh(u), laws
        return held.cdf(height) * -np.expm1(sum(np.log1p(-law.sf(height)) for law in rivals)) * math.cosh(u)

    with np.errstate(divide="ignore"):
        truth = integrate.quad(overtaking, -60, 60, points=[-10, -3, 0, 3, 10], epsrel=1e-9)[0]
    truth += 2 * laws[1].sf(math.sinh(60)) * math.sinh(60) / (2 * shape - 1)
    regret = bm.evpi(belief)
    assert regret.exact and regret.value == approx(truth, rel=1e-5)
    assert bm.information_gain(belief)[1].value == approx(
        information(KAPPA, shape, 1) if shape < 1e6 else math.log1p(1 / KAPPA) / 2, rel=1e-5
    )


@pytest.mark.parametrize("level", [-1e4, 30.0, 1e4])
@pytest.mark.parametrize("shape", [0.8, 30.0])
def test_a_far_rival(shape, level):
    utilities = lambda theta: torch.stack([theta["mean"][0], torch.tensor(level)])
    belief = bm.infer(arms(lambda: gamma(shape) ** -0.5, count=1, decisions=range(2), utilities=utilities))
    law, gap = student(0, KAPPA, shape, RATE), abs(level - CENTRE)
    truth = gap * integrate.quad(lambda u: law.sf(gap * math.exp(u)) * math.exp(u), 0, 60, epsabs=0, points=[0.1, 1])[0]
    assert bm.evpi(belief).value == approx(truth, rel=1e-5, abs=0)


@pytest.mark.parametrize("shape", [0.001, 0.5])
def test_a_mean_that_does_not_exist_is_worth_infinitely_much_until_it_does(shape, tmp_path):
    problem = arms(lambda: gamma(shape, shape) ** -0.5, count=3)
    belief = bm.infer(problem, [(0, 1.0)])
    values = bm.myopic_voc(belief)
    assert values[1].value == bm.evpi(belief).value == math.inf and 0 < values[0].value < math.inf
    assert belief.decision == 0 and math.isfinite(bm.information_gain(belief)[1].value)
    study = bm.Study(problem, bm.Budget(3), seed=0, path=tmp_path / "study")
    study.run(lambda arm: 0.3 * arm)
    assert sorted(study.history.computations) == [0, 1, 2] and math.isfinite(bm.evpi(study.belief).value)


def test_a_utility_of_the_noise_is_sampled():
    problem = arms(utilities=lambda theta: theta["sd"] ** -2)
    first, second = (stats.gamma(own[2], scale=1 / own[3]) for own in (FIRST, SECOND))
    truth = integrate.quad(lambda x: first.sf(x) * second.cdf(x), 0, np.inf)[0]
    belief = bm.infer(problem, HISTORY, seed=0)
    assert belief.method == "exact" and within_error(bm.evpi(belief), truth)
    linear = arms(prior=as_events, kernel=SPELLINGS["events"].observe, utilities=lambda theta: theta[0])
    assert within_error(bm.evpi(bm.infer(linear, HISTORY, seed=0)), truth)


def test_a_plan_gains_what_it_says_in_true_worlds():
    problem, objective = arms(count=3), bm.Budget(1)
    belief = bm.infer(problem)
    result = bm.evaluate(problem, {"myopic": bm.policies.Myopic()}, objective, episodes=20_000, seed=0)
    expected = bm.evpi(belief).value - bm.myopic_voc(belief)[0].value
    assert abs(result.summary().loc["myopic", "loss"] - expected) < 4 * result.summary().loc["myopic", "stderr"]
    planned = bm.dynamic_voc(belief, bm.Budget(4), seed=0)[0]
    assert gain(*textbook([]), CENTRE, count=4) < planned.value < bm.evpi(belief).value


def kernel_of(loc=lambda theta, arm: theta["mean"][arm], scale=lambda theta, arm: theta["sd"][arm], then=lambda y: y):
    return lambda theta, arm: then(pyro.sample("y", dist.Normal(loc(theta, arm), scale(theta, arm))))


def shared_noise():
    sd = (gamma() ** -0.5).expand(2)
    return {"sd": sd, "mean": pyro.sample("mean", dist.Normal(0.0, sd).to_event(1))}


def tempered():
    with pyro.plate("arms", 2):
        sd = gamma() ** -0.5
        with pyro.poutine.scale(scale=2.0):
            return {"sd": sd, "mean": pyro.sample("mean", dist.Normal(0.0, sd))}


def shifted_in_place():
    sd = gamma() ** -0.5
    sd += 1e-20
    return sd


def shifted_under_a_view():
    sd = gamma() ** -0.5
    view, _ = torch.broadcast_tensors(sd, torch.zeros(1, 2))
    sd += 1e-20
    return view[0]


def hierarchical():
    level = pyro.sample("level", dist.Normal(0.0, 1.0))
    with pyro.plate("arms", 2):
        sd = gamma() ** -0.5
        return {"sd": sd, "mean": pyro.sample("mean", dist.Normal(level, sd))}


NEAR_MISSES = {
    "independent mean": arms(scale=lambda sd: 1.0),
    "scale is the variance": arms(scale=lambda sd: sd**2),
    "Gamma on the sd": arms(gamma),
    "Gamma on the variance": arms(lambda: gamma().sqrt()),
    "InverseGamma on the precision": arms(lambda: pyro.sample("v", dist.InverseGamma(SHAPE, RATE)).rsqrt()),
    "nearly the power": arms(lambda: gamma() ** -0.500000001),
    "far clamp": arms(lambda: (gamma() ** -0.5).clamp(max=1e9)),
    "far clamp on the precision": arms(lambda: gamma().clamp(min=1e-30).rsqrt()),
    "jitter": arms(lambda: (gamma() + 1e-20).rsqrt()),
    "jitter in place": arms(shifted_in_place),
    "jitter under a view": arms(shifted_under_a_view),
    "prior from another arm": arms(scale=lambda sd: sd[[1, 0]]),
    "shared noise": arms(prior=shared_noise),
    "tempered": arms(prior=tempered),
    "hierarchical": arms(prior=hierarchical),
    "another arm's sd": arms(kernel=kernel_of(scale=lambda theta, arm: theta["sd"][1 - arm])),
    "both sds": arms(kernel=kernel_of(scale=lambda theta, arm: (theta["sd"][0] * theta["sd"][1]).sqrt())),
    "a trace of the other sd": arms(kernel=kernel_of(scale=lambda t, arm: t["sd"][arm] * t["sd"][1 - arm] ** 1e-9)),
    "known noise": arms(kernel=kernel_of(scale=lambda theta, arm: 1.0)),
    "variance for sd": arms(kernel=kernel_of(scale=lambda theta, arm: theta["sd"][arm] ** 2)),
    "added variance": arms(kernel=kernel_of(scale=lambda theta, arm: (theta["sd"][arm] ** 2 + 1e-20).sqrt())),
    "clamped mean": arms(kernel=kernel_of(lambda theta, arm: theta["mean"][arm].clamp(min=-1e9))),
    "two means": arms(kernel=kernel_of(lambda theta, arm: theta["mean"].sum())),
    "sd in the mean": arms(kernel=kernel_of(lambda theta, arm: theta["mean"][arm] + theta["sd"][arm])),
    "noisy mean": arms(kernel=kernel_of(lambda t, arm: pyro.sample("e", dist.Normal(t["mean"][arm], 1e-3)))),
    "noise after": arms(kernel=kernel_of(then=lambda y: y + pyro.sample("e", dist.Normal(0.0, 1e-3)))),
    "two stages": arms(kernel=kernel_of(lambda theta, arm: normal(theta, arm, "e"))),
    "truncated to whole": arms(kernel=kernel_of(then=lambda y: y.long().double())),
    "shown twice": arms(kernel=kernel_of(then=lambda y: torch.stack([y, y]))),
    "beside a constant": arms(
        kernel=lambda t, arm: torch.stack([[normal(t, arm, n) for n in "ab"][0], torch.tensor(1.0)])
    ),
    "Student": arms(kernel=lambda t, arm: pyro.sample("y", dist.StudentT(1e9, t["mean"][arm], t["sd"][arm]))),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_has_no_closed_form(name):
    with pytest.raises(bm.InferenceError, match="No exact method applies"):
        bm.infer(NEAR_MISSES[name], method="exact")
