"""A member of each of Pyro's families, as a function of a number `s` between 1 and 2."""

import pyro.distributions as dist
import torch
from torch import tensor
from torch.distributions import constraints, transforms

SHARES, TRIL = tensor([1.0, 2.0, 3.0]), tensor([[1.0, 0.0], [0.5, 0.8]])
PAIR, ONE = tensor([1.0, -0.5]), torch.ones(1, 1)


def standard(size):
    return dist.MultivariateNormal(torch.zeros(size), torch.eye(size))


def pick(s):
    return dist.Categorical(torch.stack([s - 0.9, 2.1 - s]))


def chain(s, shown):
    return dist.DiscreteHMM(PAIR, torch.eye(2) * 3 * (s - 1), shown, duration=3)


def inflated(base, s):
    return dist.ZeroInflatedDistribution(base, gate=0.6 * s - 0.4)


def hmm(kind, s, *first):
    noise = dist.Normal(torch.zeros(1), 1.0).to_event(1) if kind is dist.LinearHMM else standard(1)
    return kind(*first, standard(1), ONE * s / 2, noise, ONE, noise, duration=2)


# A name's part before any "/" is the class that it stands for.
CHECKED = {
    "AVFMultivariateNormal": lambda s: dist.AVFMultivariateNormal(s * PAIR, TRIL, torch.ones(2, 1, 2)),
    "AffineBeta": lambda s: dist.AffineBeta(2 * s, 2.0, -1.0, 3.0),
    "AsymmetricLaplace": lambda s: dist.AsymmetricLaplace(s, 1.0, s),
    "Bernoulli": lambda s: dist.Bernoulli(s - 1),
    "Beta": lambda s: dist.Beta(s * s, 2.0),
    "BetaBinomial": lambda s: dist.BetaBinomial(s * s, 2.0, 6),
    "Binomial": lambda s: dist.Binomial(6, s / 3),
    "Categorical": lambda s: dist.Categorical(logits=(s - 1.5) * SHARES),
    "Cauchy": lambda s: dist.Cauchy(s, 0.5),
    "Chi2": lambda s: dist.Chi2(s * s),
    "ContinuousBernoulli": lambda s: dist.ContinuousBernoulli(0.8 * s - 0.7),
    "Delta": lambda s: dist.Delta(s.round()),
    "Dirichlet": lambda s: dist.Dirichlet(SHARES**s),
    "DirichletMultinomial": lambda s: dist.DirichletMultinomial(SHARES**s, 4),
    "DiscreteHMM": lambda s: chain(s, dist.Normal(PAIR, 0.5)),
    "DiscreteHMM/finite": lambda s: chain(s, dist.Categorical(tensor([[0.8, 0.2, 0.0], [0.1, 0.2, 0.7]]))),
    "DiscreteHMM/atoms": lambda s: chain(s, inflated(dist.LogNormal(PAIR, 0.5), s)),
    "Empirical": lambda s: dist.Empirical(tensor([0.25, 1.5, 4.0]), (s - 1.5) * SHARES),
    "Empirical/vectors": lambda s: dist.Empirical(TRIL, PAIR * (s - 1)),
    "ExpandedDistribution": lambda s: dist.ExpandedDistribution(dist.Poisson(s), (2,)).to_event(1),
    "Exponential": lambda s: dist.Exponential(s * s),
    "ExtendedBetaBinomial": lambda s: dist.ExtendedBetaBinomial(s * s, 2.0, 6),
    "ExtendedBinomial": lambda s: dist.ExtendedBinomial(6, s / 3),
    "FisherSnedecor": lambda s: dist.FisherSnedecor(s**3, 5.0),
    "FoldedDistribution": lambda s: dist.FoldedDistribution(dist.Normal(s, 1.0)),
    "FoldedDistribution/bounded": lambda s: dist.FoldedDistribution(dist.Gamma(s * s, 1.0)),
    "Gamma": lambda s: dist.Gamma(s * s, 2.0),
    "GammaPoisson": lambda s: dist.GammaPoisson(s * s, 1.0),
    "GaussianHMM": lambda s: hmm(dist.GaussianHMM, s),
    "GaussianScaleMixture": lambda s: dist.GaussianScaleMixture(s * PAIR.abs(), PAIR, tensor([0.5, 2.0])),
    "GeneralizedPareto": lambda s: dist.GeneralizedPareto(1.0, s, 0.2),
    "GeneralizedPareto/bounded": lambda s: dist.GeneralizedPareto(1.0, s, -0.4),
    "Geometric": lambda s: dist.Geometric(s * s / 5),
    "Gumbel": lambda s: dist.Gumbel(s, 0.5),
    "HalfCauchy": lambda s: dist.HalfCauchy(s * s),
    "HalfNormal": lambda s: dist.HalfNormal(s * s),
    "Independent": lambda s: dist.Independent(dist.Laplace(s * PAIR, 1.0), 1),
    "IndependentHMM": lambda s: dist.IndependentHMM(hmm(dist.GaussianHMM, s).expand([2])),
    "InverseGamma": lambda s: dist.InverseGamma(3.0, s * s),
    "Kumaraswamy": lambda s: dist.Kumaraswamy(s * s, 2.0),
    "LKJ": lambda s: dist.LKJ(3, s**3),
    "LKJCholesky": lambda s: dist.LKJCholesky(3, s**3),
    "LKJCorrCholesky": lambda s: dist.LKJCorrCholesky(2, s**3),
    "Laplace": lambda s: dist.Laplace(s, 0.5),
    "LogNormal": lambda s: dist.LogNormal(s, 0.5),
    "Logistic": lambda s: dist.Logistic(s, 0.5),
    "LogisticNormal": lambda s: dist.LogisticNormal(s * PAIR, torch.ones(2)),
    "LowRankMultivariateNormal": lambda s: dist.LowRankMultivariateNormal(s * PAIR, PAIR[:, None], PAIR.abs()),
    "MaskedDistribution": lambda s: dist.Normal(s, 0.5).mask(tensor(True)),
    "MaskedMixture": lambda s: dist.MaskedMixture(s > 1.4, dist.Normal(s, 1.0), dist.Gamma(2.0, s)),
    "MaskedMixture/atoms": lambda s: dist.MaskedMixture(s > 1.4, dist.Delta(tensor(0.5)), dist.Normal(s, 1.0)),
    "MaskedMixture/counts": lambda s: dist.MaskedMixture(s > 1.4, dist.Bernoulli(0.5), dist.Poisson(s)),
    "MaskedMixture/unlike": lambda s: dist.MaskedMixture(s > 1.4, dist.Poisson(s), dist.Normal(s, 1.0)),
    "MixtureOfDiagNormals": lambda s: dist.MixtureOfDiagNormals(2 * s * TRIL, TRIL + 0.5, PAIR),
    "MixtureOfDiagNormalsSharedCovariance": lambda s: dist.MixtureOfDiagNormalsSharedCovariance(
        2 * s * TRIL, PAIR.abs(), PAIR
    ),
    "MixtureSameFamily": lambda s: dist.MixtureSameFamily(pick(s), dist.Normal(PAIR, 0.5)),
    "MixtureSameFamily/bounded": lambda s: dist.MixtureSameFamily(pick(s), dist.Uniform(PAIR, PAIR + 2)),
    "MixtureSameFamily/counts": lambda s: dist.MixtureSameFamily(pick(s), dist.Binomial(tensor([2.0, 6.0]), 0.5)),
    "MixtureSameFamily/atoms": lambda s: dist.MixtureSameFamily(
        pick(s), dist.ZeroInflatedDistribution(dist.Normal(PAIR, 0.1), gate=tensor([0.1, 0.7]))
    ),
    "Multinomial": lambda s: dist.Multinomial(4, SHARES ** (3 * s - 4)),
    "MultivariateNormal": lambda s: dist.MultivariateNormal(s * PAIR, scale_tril=TRIL),
    "MultivariateStudentT": lambda s: dist.MultivariateStudentT(5.0, s * PAIR, TRIL),
    "NanMaskedMultivariateNormal": lambda s: dist.NanMaskedMultivariateNormal(s * PAIR, scale_tril=TRIL),
    "NanMaskedNormal": lambda s: dist.NanMaskedNormal(s, 0.5),
    "NegativeBinomial": lambda s: dist.NegativeBinomial(3.0, s / 3),
    "Normal": lambda s: dist.Normal(s, 0.5),
    "OMTMultivariateNormal": lambda s: dist.OMTMultivariateNormal(s * PAIR, TRIL),
    "OneHotCategorical": lambda s: dist.OneHotCategorical(logits=(s - 1.5) * SHARES),
    "OneHotCategoricalStraightThrough": lambda s: dist.OneHotCategoricalStraightThrough(logits=(s - 1.5) * SHARES),
    "OrderedLogistic": lambda s: dist.OrderedLogistic(2 * s, SHARES),
    "Pareto": lambda s: dist.Pareto(s, 3.0),
    "Poisson": lambda s: dist.Poisson(s * s),
    "ProjectedNormal": lambda s: dist.ProjectedNormal(s * s * PAIR),
    "RelaxedBernoulli": lambda s: dist.RelaxedBernoulli(tensor(0.8), s / 2.5),
    "RelaxedBernoulliStraightThrough": lambda s: dist.RelaxedBernoulliStraightThrough(tensor(0.8), s / 2.5),
    "RelaxedOneHotCategorical": lambda s: dist.RelaxedOneHotCategorical(tensor(1.5), logits=(s - 1) * SHARES),
    "RelaxedOneHotCategoricalStraightThrough": lambda s: dist.RelaxedOneHotCategoricalStraightThrough(
        tensor(0.8), logits=(s - 1.5) * SHARES
    ),
    "SineSkewed": lambda s: dist.SineSkewed(dist.VonMises(s, 2.0).expand([1]).to_event(1), tensor([0.5])),
    "SkewLogistic": lambda s: dist.SkewLogistic(s, 0.5, 2.0),
    "SoftAsymmetricLaplace": lambda s: dist.SoftAsymmetricLaplace(s, 0.5, 2.0),
    "SoftLaplace": lambda s: dist.SoftLaplace(s, 0.5),
    "Stable": lambda s: dist.Stable(1.5, 0.3, 0.5, s),
    "StableWithLogProb": lambda s: dist.StableWithLogProb(1.5, 0.3, 0.5, s),
    "StudentT": lambda s: dist.StudentT(3.0, s, 0.5),
    "TransformedDistribution": lambda s: dist.TransformedDistribution(
        dist.Gamma(s * s, 1.0), [transforms.AffineTransform(1.0, -2.0)]
    ),
    "Uniform": lambda s: dist.Uniform(-s, s * s),
    "VonMises": lambda s: dist.VonMises(2 * s, 3.0),
    "Weibull": lambda s: dist.Weibull(s, 2.0),
    "Wishart": lambda s: dist.Wishart(tensor(4.0), s * s * TRIL @ TRIL.T),
    "ZeroInflatedDistribution": lambda s: inflated(dist.Normal(s - 1, 0.2), s),
    "ZeroInflatedDistribution/positive": lambda s: dist.ZeroInflatedDistribution(
        dist.Gamma(s / 2, 1.0), gate_logits=4 - 3 * s
    ),
    "ZeroInflatedDistribution/vector": lambda s: inflated(dist.LogNormal(s * PAIR, 1.0), s).to_event(1),
    "ZeroInflatedDistribution/finite": lambda s: inflated(dist.Binomial(5, s / 3), s),
    "ZeroInflatedNegativeBinomial": lambda s: dist.ZeroInflatedNegativeBinomial(3.0, probs=s / 3, gate=s / 4),
    "ZeroInflatedPoisson": lambda s: dist.ZeroInflatedPoisson(s * s, gate_logits=1 - s),
}

LEAVES = torch.zeros(3)
# What each error says.
REFUSED = {
    "CoalescentTimes": ("support", lambda s: dist.CoalescentTimes(LEAVES, s)),
    "CoalescentTimesWithRate": ("no sampler|support", lambda s: dist.CoalescentTimesWithRate(LEAVES, s * SHARES)),
    "GammaGaussianHMM": ("no sampler", lambda s: hmm(dist.GammaGaussianHMM, s, dist.Gamma(2.0, 2.0))),
    "GaussianMRF": ("no sampler", lambda s: dist.GaussianMRF(standard(1), standard(2).expand([2]), standard(2))),
    "GroupedNormalNormal": ("no sampler", lambda s: dist.GroupedNormalNormal(s * PAIR, s, SHARES, tensor([0, 0, 1]))),
    "ImproperUniform": ("no sampler|improper", lambda s: dist.ImproperUniform(constraints.real, (), ())),
    "LinearHMM": ("no density", lambda s: hmm(dist.LinearHMM, s)),
    "LogNormalNegativeBinomial": ("no sampler", lambda s: dist.LogNormalNegativeBinomial(3.0, s, 0.5)),
    "OneOneMatching": ("support", lambda s: dist.OneOneMatching(s * TRIL)),
    "OneTwoMatching": ("support", lambda s: dist.OneTwoMatching(s * torch.cat([TRIL, TRIL]))),
    "Rejector": ("support", lambda s: dist.Rejector(dist.Exponential(s), lambda x: -x, torch.zeros(()))),
    "SineBivariateVonMises": ("strays", lambda s: dist.SineBivariateVonMises(s, 0.0, 2.0, 1.0, correlation=0.5)),
    "SpanningTree": ("trees", lambda s: dist.SpanningTree(s * SHARES)),
    "TransformedDistribution/atoms": (
        "atoms",
        lambda s: dist.TransformedDistribution(inflated(dist.Normal(s, 1.0), s), [transforms.ExpTransform()]),
    ),
    "TruncatedPolyaGamma": ("likeness", lambda s: dist.TruncatedPolyaGamma(s)),
    "Unit": ("weight", lambda s: dist.Unit(s)),
    "VonMises3D": ("no sampler", lambda s: dist.VonMises3D(s * SHARES)),
}
BASE_CLASSES = {"Distribution", "TorchDistribution", "ExponentialFamily"}
