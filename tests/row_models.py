"""Small models with every row-wise likelihood, in several spellings. Each takes two linear predictors."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

_rng = np.random.default_rng(5)
ROW_COUNT = 150
COVARIATES = _rng.normal(size=(ROW_COUNT, 3))
GROUP = np.arange(ROW_COUNT) % 5
BINARY = _rng.integers(0, 2, ROW_COUNT)
COUNTS = _rng.poisson(2.0, ROW_COUNT) * (_rng.random(ROW_COUNT) < 0.7)
TRIALS = COUNTS + _rng.integers(0, 4, ROW_COUNT)
LEVELS = _rng.integers(0, 4, ROW_COUNT)
REALS = _rng.normal(0.5, 1.5, ROW_COUNT)
TIMES = _rng.gamma(2.0, 0.7, ROW_COUNT)
FRACTIONS = _rng.beta(2, 3, ROW_COUNT)
EXPOSURES = _rng.uniform(0.5, 3, ROW_COUNT)
WEIGHTS = np.where(GROUP == 0, 0, _rng.uniform(0.2, 2, ROW_COUNT))
VISITS = (_rng.random((ROW_COUNT, 7)) < 0.4) * BINARY[:, None]
VISIT_COVARIATES = _rng.normal(size=VISITS.shape)
LIMITS = np.where(BINARY, np.inf, TIMES)
AVAILABLE = (_rng.random((ROW_COUNT, 4)) < 0.7) | (LEVELS[:, None] == np.arange(4))


def build_model(define):
    """Return the model in which `define` gets the two predictors. The second is built only if it is called."""
    with pm.Model() as model:
        eta = pm.Normal("a", 0.2, 1.3) + COVARIATES[:, :2] @ pm.Normal("b", -0.1, 0.7, shape=2)
        define(eta, lambda: pm.Normal("c", 0.3, 0.8) + COVARIATES[:, 1:] @ pm.Normal("d", 0.1, 0.4, shape=2))
    return model


def add_shape(name="s"):
    return pm.Gamma(name, 4, 2)


def add_cutpoints():
    return pm.Normal("cutpoints", [-1, 0, 1.5], 2, transform=pm.distributions.transforms.ordered)


def add_gaps():
    return pt.cumsum(pt.concatenate([pm.Normal("first", -1, 1, shape=1), pm.HalfNormal("gaps", shape=2)]))


def add_weighted(distribution, outcomes):
    return pm.Potential("y", WEIGHTS * pm.logp(distribution, outcomes))


def add_censored(distribution):
    return pm.Censored("y", distribution, lower=None, upper=LIMITS, observed=TIMES)


def add_binary(p):
    return pm.Bernoulli("y", p, observed=BINARY)


def add_binned(mu, sigma):
    upper, lower = (pm.math.invprobit((np.floor(REALS) + shift - mu) / sigma) for shift in (1, 0))
    return pm.Potential("y", WEIGHTS * pt.log(upper - lower))


def add_sequential(eta, _):
    stop = pt.sigmoid(pm.Normal("thresholds", 0, 1, shape=3) - eta[:, None])
    ones = pt.ones((ROW_COUNT, 1))
    p = pt.concatenate([stop, ones], axis=1) * pt.concatenate([ones, pt.cumprod(1 - stop, axis=1)], axis=1)
    pm.Categorical("y", p, observed=LEVELS)


def add_occupancy(eta, other):
    detection = other()[:, None] + pm.Normal("e") * VISIT_COVARIATES
    present = pt.log(psi := pt.sigmoid(eta)) + pm.logp(pm.Bernoulli.dist(logit_p=detection), VISITS).sum(axis=1)
    pm.Potential("y", pt.where(VISITS.any(axis=1), present, pt.logaddexp(present, pt.log1p(-psi))))


def build_logits(eta, other):
    return pt.stack([pt.zeros(ROW_COUNT), eta, second := other(), eta - 2 * second], axis=1)


def compute_gumbel_logp(value, mu, scale):
    return -pt.log(scale) - (z := (value - mu) / scale) - pt.exp(-z)


def compute_sech_logp(value, mu):
    return -pt.log(2 * pt.cosh(np.pi / 2 * (value - mu)))


# Each has the model, and the classes of the likelihoods that it must become.
LIKELIHOODS = {
    "normal": (lambda eta, _: pm.Normal("y", eta, add_shape(), observed=REALS), ""),
    "log-normal": (lambda eta, _: pm.LogNormal("y", eta, add_shape(), observed=TIMES), ""),
    "weighted normal": (lambda eta, _: add_weighted(pm.Normal.dist(eta, add_shape()), REALS), ""),
    "student": (lambda eta, _: pm.StudentT("y", add_shape("nu"), mu=eta, sigma=add_shape(), observed=REALS), "Student"),
    "laplace": (lambda eta, _: pm.Laplace("y", eta, add_shape(), observed=REALS), "Laplace"),
    "asymmetric laplace": (
        lambda eta, _: pm.AsymmetricLaplace("y", mu=eta, b=add_shape(), q=0.8, observed=REALS),
        "Laplace",
    ),
    "check loss": (
        lambda eta, _: pm.Potential("y", -pt.maximum(0.8 * (REALS - eta), 0.2 * (eta - REALS))),
        "Laplace",
    ),
    "poisson": (lambda eta, _: pm.Poisson("y", pt.exp(eta), observed=COUNTS), "LogLinear"),
    "poisson with zero exposures": (lambda eta, _: pm.Poisson("y", TRIALS * pt.exp(eta), observed=COUNTS), "LogLinear"),
    "poisson with a baseline rate": (
        lambda eta, _: pm.Poisson("y", add_shape() * pt.exp(eta) / EXPOSURES, observed=COUNTS),
        "LogLinear",
    ),
    "poisson by hand": (lambda eta, _: pm.Potential("y", pt.dot(COUNTS, eta) - pt.exp(eta).sum()), "LogLinear"),
    "weighted poisson": (lambda eta, _: add_weighted(pm.Poisson.dist(pt.exp(eta)), COUNTS), "LogLinear"),
    "poisson with a softplus link": (
        lambda eta, _: pm.Poisson("y", pt.softplus(eta), observed=COUNTS),
        "GeneralLikelihood",
    ),
    "poisson with an identity link": (lambda eta, _: pm.Poisson("y", 20 + eta, observed=COUNTS), "GeneralLikelihood"),
    "gamma": (lambda eta, _: pm.Gamma("y", shape := add_shape(), shape / pt.exp(eta), observed=TIMES), "LogLinear"),
    "gamma by mean and sd": (
        lambda eta, _: pm.Gamma("y", mu=pt.exp(eta), sigma=add_shape(), observed=TIMES),
        "GeneralLikelihood",
    ),
    "exponential": (lambda eta, _: pm.Exponential("y", pt.exp(eta), observed=TIMES), "LogLinear"),
    "weibull": (lambda eta, _: pm.Weibull("y", add_shape(), pt.exp(eta), observed=TIMES), "LogLinear"),
    "beta": (lambda eta, _: pm.Beta("y", mu=pt.sigmoid(eta), nu=add_shape(), observed=FRACTIONS), "GeneralLikelihood"),
    "beta-binomial": (
        lambda eta, _: pm.BetaBinomial(
            "y", n=TRIALS, alpha=(s := add_shape()) * (p := pt.sigmoid(eta)), beta=s * (1 - p), observed=COUNTS
        ),
        "GeneralLikelihood",
    ),
    "probit": (lambda eta, _: add_binary(pm.math.invprobit(eta)), "Probit"),
    "binomial probit": (
        lambda eta, _: pm.Binomial("y", TRIALS, 0.5 + 0.5 * pt.erf(eta / np.sqrt(2)), observed=COUNTS),
        "Probit",
    ),
    "cloglog": (lambda eta, _: add_binary(1 - pt.exp(-pt.exp(eta))), "Cloglog LogLinear"),
    "binomial cloglog": (
        lambda eta, _: pm.Binomial("y", TRIALS, -pt.expm1(-EXPOSURES * pt.exp(eta - 1)), observed=COUNTS),
        "Cloglog LogLinear",
    ),
    "cauchit": (lambda eta, _: add_binary(0.5 + pt.arctan(eta) / np.pi), "GeneralLikelihood"),
    "base ten": (lambda eta, _: add_binary(1 / (1 + 10**-eta)), "Logistic"),
    "guard against rounding": (lambda eta, _: add_binary(0.01 + (1 - 2 * 0.01) * pt.sigmoid(eta)), "GeneralLikelihood"),
    "clip": (lambda eta, _: add_binary(pt.clip(pt.sigmoid(eta), 0.2, 0.8)), "GeneralLikelihood"),
    "guessing floor": (
        lambda eta, _: add_binary((g := pm.Beta("g", 2, 6)) + (1 - g) * pt.sigmoid(eta)),
        "GeneralLikelihood Logistic",
    ),
    "bernoulli by powers": (
        lambda eta, _: pm.Potential("y", pt.log((p := pt.sigmoid(eta)) ** BINARY * (1 - p) ** (1 - BINARY))),
        "Logistic",
    ),
    "ordered logistic": (lambda eta, _: pm.OrderedLogistic("y", eta, add_cutpoints(), observed=LEVELS), "Logistic"),
    "ordered logistic by gaps": (lambda eta, _: pm.OrderedLogistic("y", eta, add_gaps(), observed=LEVELS), "Logistic"),
    "ordered probit": (
        lambda eta, _: pm.OrderedProbit("y", eta, add_cutpoints(), observed=LEVELS),
        "NormalInterval Probit",
    ),
    "ordered probit with a scale": (
        lambda eta, _: pm.OrderedProbit("y", eta, add_gaps(), sigma=add_shape(), observed=LEVELS),
        "NormalInterval Probit",
    ),
    "binned normal": (lambda eta, _: add_binned(eta, add_shape()), "NormalInterval"),
    "bins of a fixed width": (lambda eta, _: add_binned(eta, 1.3), "NormalInterval"),
    "sequential": (add_sequential, "Logistic"),
    "negative binomial with zero exposures": (
        lambda eta, _: pm.NegativeBinomial("y", TRIALS * pt.exp(eta), add_shape(), observed=COUNTS),
        "Logistic",
    ),
    "weighted negative binomial": (
        lambda eta, _: add_weighted(pm.NegativeBinomial.dist(pt.exp(eta), add_shape()), COUNTS),
        "Logistic",
    ),
    "linear variance negative binomial": (
        lambda eta, _: pm.NegativeBinomial("y", mu := pt.exp(eta), mu * add_shape(), observed=COUNTS),
        "GeneralLikelihood",
    ),
    "weighted student": (
        lambda eta, _: add_weighted(pm.StudentT.dist(4, mu=eta, sigma=add_shape()), REALS),
        "GeneralLikelihood",
    ),
    "weighted categorical": (
        lambda eta, other: add_weighted(pm.Categorical.dist(logit_p=build_logits(eta, other)), LEVELS),
        "Softmax",
    ),
    "unavailable classes": (
        lambda eta, other: pm.Categorical(
            "y", logit_p=pt.where(AVAILABLE, build_logits(eta, other), -np.inf), observed=LEVELS
        ),
        "Softmax",
    ),
    "two classes": (
        lambda eta, other: pm.Categorical("y", logit_p=pt.stack([eta, other()], axis=1), observed=BINARY),
        "Logistic",
    ),
    "zero-inflated poisson": (
        lambda eta, other: pm.ZeroInflatedPoisson("y", pt.sigmoid(other()), pt.exp(eta), observed=COUNTS),
        "GeneralLikelihood LogLinear Logistic",
    ),
    "constant zero inflation": (
        lambda eta, _: pm.ZeroInflatedBinomial("y", pm.Beta("psi", 3, 2), TRIALS, pt.sigmoid(eta), observed=COUNTS),
        "GeneralLikelihood Logistic",
    ),
    "zero-inflated negative binomial": (
        lambda eta, other: pm.ZeroInflatedNegativeBinomial(
            "y", pt.sigmoid(other()), pt.exp(eta), add_shape(), observed=COUNTS
        ),
        "GeneralLikelihood Logistic",
    ),
    "hurdle poisson": (
        lambda eta, other: pm.HurdlePoisson("y", pt.sigmoid(other()), pt.exp(eta), observed=COUNTS),
        "GeneralLikelihood Logistic",
    ),
    "hurdle negative binomial": (
        lambda eta, other: pm.HurdleNegativeBinomial(
            "y", pt.sigmoid(other()), pt.exp(eta), add_shape(), observed=COUNTS
        ),
        "GeneralLikelihood Logistic",
    ),
    "hurdle gamma": (
        lambda eta, other: pm.HurdleGamma("y", pt.sigmoid(other()), add_shape(), pt.exp(-eta), observed=TIMES * BINARY),
        "LogLinear Logistic",
    ),
    "hurdle log-normal": (
        lambda eta, other: pm.HurdleLogNormal("y", pt.sigmoid(other()), eta, add_shape(), observed=TIMES * BINARY),
        "Logistic",
    ),
    "censored weibull": (lambda eta, _: add_censored(pm.Weibull.dist(add_shape(), pt.exp(eta + 1))), "LogLinear"),
    "censored log-normal": (lambda eta, _: add_censored(pm.LogNormal.dist(eta, add_shape())), "Probit"),
    "censored gamma": (
        lambda eta, _: add_censored(pm.Gamma.dist(add_shape(), pt.exp(-eta - 1))),
        "GeneralLikelihood LogLinear",
    ),
    "left-censored exponential": (
        lambda eta, _: pm.Censored(
            "y", pm.Exponential.dist(pt.exp(eta)), lower=0.7, upper=None, observed=np.maximum(TIMES, 0.7)
        ),
        "Cloglog LogLinear",
    ),
    "tobit": (
        lambda eta, _: pm.Censored(
            "y", pm.Normal.dist(eta, add_shape()), lower=-1, upper=2, observed=REALS.clip(-1, 2)
        ),
        "Probit",
    ),
    "censored student": (
        lambda eta, _: add_censored(pm.StudentT.dist(5, mu=eta, sigma=add_shape())),
        "GeneralLikelihood",
    ),
    "censored poisson": (
        lambda eta, _: pm.Censored("y", pm.Poisson.dist(pt.exp(eta)), lower=None, upper=3, observed=COUNTS.clip(0, 3)),
        "GeneralLikelihood LogLinear",
    ),
    "truncated normal": (
        lambda eta, _: pm.TruncatedNormal("y", eta, add_shape(), lower=0, upper=9, observed=TIMES),
        "GeneralLikelihood",
    ),
    "truncated negative binomial": (
        lambda eta, _: pm.Truncated(
            "y", pm.NegativeBinomial.dist(pt.exp(eta), add_shape()), lower=2, observed=COUNTS + 2
        ),
        "GeneralLikelihood",
    ),
    "log-scale normal": (lambda eta, other: pm.Normal("y", eta, pt.exp(other()), observed=REALS), "LogScaleNormal"),
    "log-scale student": (
        lambda eta, other: pm.StudentT("y", 4, mu=eta, sigma=pt.exp(other()), observed=REALS),
        "GeneralLikelihood",
    ),
    "predictor for the dispersion": (
        lambda eta, other: pm.NegativeBinomial("y", pt.exp(eta), pt.exp(other()), observed=COUNTS),
        "GeneralLikelihood",
    ),
    "mixture of regressions": (
        lambda eta, other: pm.NormalMixture(
            "y", pm.Dirichlet("w", [2, 3]), pt.stack([eta, other()], axis=1), sigma=[1, 2], observed=REALS
        ),
        "GeneralLikelihood",
    ),
    "custom gumbel": (
        lambda eta, _: pm.CustomDist("y", eta, add_shape(), logp=compute_gumbel_logp, observed=REALS),
        "LogLinear",
    ),
    "custom hyperbolic secant": (
        lambda eta, _: pm.CustomDist("y", eta, logp=compute_sech_logp, observed=REALS),
        "Logistic",
    ),
    "skew normal": (lambda eta, _: pm.SkewNormal("y", mu=eta, sigma=3, alpha=1.5, observed=REALS), "Probit"),
    "nonlinear mean": (
        lambda eta, other: pm.Normal("y", other() * pt.tanh(eta), add_shape(), observed=REALS),
        "GeneralLikelihood",
    ),
    "occupancy": (add_occupancy, "GeneralLikelihood Logistic"),
}
