"""Posteriors under each row-wise likelihood, against quadrature of SciPy's densities."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from densities import name_cases
from reference import assert_matches_quadrature, assert_mean, assert_moments, sample_by_step
from scipy import stats
from scipy.special import expit, log_expit, ndtr

import pymc_pg as pg

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")

X = np.linspace(-1.2, 1.5, 10)
Z = np.array([0.3, -1.0, 0.8, 1.2, -0.4, 0.1, -1.3, 0.9, -0.7, 0.5])
BINARY = np.array([0, 0, 1, 0, 0, 1, 1, 0, 1, 1])
COUNTS = np.array([0, 1, 0, 0, 3, 2, 0, 5, 1, 7])
LEVELS = np.array([0, 1, 0, 2, 1, 1, 0, 2, 1, 2])
TIMES = np.array([0.3, 1.1, 0.2, 0.9, 2.4, 0.6, 1.7, 4.1, 1.2, 2.9])
REALS = np.log(TIMES) * 1.7
FRACTIONS = TIMES / (1 + TIMES)
LIMITS = np.where(BINARY, np.inf, TIMES)
PRIORS = {"a": (0.3, 1.1), "b": (-0.2, 0.8), "c": (0.4, 0.5)}


def draw_posterior(model, draws=2500):
    result = pg.sample(
        draws, chains=2, cores=1, model=model, random_seed=1, quiet=True, compute_convergence_checks=False
    )
    assert "Left to" not in pg.explain(model)
    return result["posterior"]


def compute_censored_logpdf(distribution):
    return np.where(BINARY, distribution.logpdf(TIMES), distribution.logsf(TIMES))


def add_censored(distribution):
    return pm.Censored("y", distribution, lower=None, upper=LIMITS, observed=TIMES)


def compute_binary_logpmf(p):
    return np.log(np.where(BINARY, p, 1 - p))


def compute_ordinal_logpmf(cdf, eta, gap):
    lower, upper = cdf(-eta), cdf(gap - eta)
    return np.log(np.where(LEVELS == 0, lower, np.where(LEVELS == 1, upper - lower, 1 - upper)))


def build_negative_binomial(mean, alpha):
    return stats.nbinom(alpha, alpha / (alpha + mean))


# Each has the model and its log likelihood, as functions of the predictor and of a positive parameter.
WITH_SHAPE = {
    "normal": (lambda eta, s: pm.Normal("y", eta, s, observed=REALS), lambda eta, s: stats.norm.logpdf(REALS, eta, s)),
    "log-normal": (
        lambda eta, s: pm.LogNormal("y", eta, s, observed=TIMES),
        lambda eta, s: stats.norm.logpdf(np.log(TIMES), eta, s),
    ),
    "student": (
        lambda eta, s: pm.StudentT("y", 2 * s, mu=eta, sigma=0.7, observed=REALS),
        lambda eta, s: stats.t.logpdf(REALS, 2 * s, eta, 0.7),
    ),
    "laplace": (
        lambda eta, s: pm.Laplace("y", eta, s, observed=REALS),
        lambda eta, s: stats.laplace.logpdf(REALS, eta, s),
    ),
    "asymmetric laplace": (
        lambda eta, s: pm.AsymmetricLaplace("y", mu=eta, b=s, kappa=1.6, observed=REALS),
        lambda eta, s: stats.laplace_asymmetric.logpdf(REALS, 1.6, eta, 1 / s),
    ),
    "gamma": (
        lambda eta, s: pm.Gamma("y", s, s / pt.exp(eta), observed=TIMES),
        lambda eta, s: stats.gamma.logpdf(TIMES, s, scale=np.exp(eta) / s),
    ),
    "censored weibull": (
        lambda eta, s: add_censored(pm.Weibull.dist(s, pt.exp(eta))),
        lambda eta, s: compute_censored_logpdf(stats.weibull_min(s, scale=np.exp(eta))),
    ),
    "censored log-normal": (
        lambda eta, s: add_censored(pm.LogNormal.dist(eta, s)),
        lambda eta, s: compute_censored_logpdf(stats.lognorm(s, scale=np.exp(eta))),
    ),
    "truncated normal": (
        lambda eta, s: pm.TruncatedNormal("y", eta, s, lower=0, observed=TIMES),
        lambda eta, s: stats.norm.logpdf(TIMES, eta, s) - stats.norm.logsf(0, eta, s),
    ),
    "beta": (
        lambda eta, s: pm.Beta("y", mu=pt.sigmoid(eta), nu=4 * s, observed=FRACTIONS),
        lambda eta, s: stats.beta.logpdf(FRACTIONS, 4 * s * expit(eta), 4 * s * expit(-eta)),
    ),
    "beta-binomial": (
        lambda eta, s: pm.BetaBinomial(
            "y", n=8, alpha=3 * s * pt.sigmoid(eta), beta=3 * s * pt.sigmoid(-eta), observed=COUNTS
        ),
        lambda eta, s: stats.betabinom.logpmf(COUNTS, 8, 3 * s * expit(eta), 3 * s * expit(-eta)),
    ),
    "ordered logistic": (
        lambda eta, s: pm.OrderedLogistic("y", eta, pt.stack([0, s]), observed=LEVELS, compute_p=False),
        lambda eta, s: compute_ordinal_logpmf(expit, eta, s),
    ),
    "ordered probit": (
        lambda eta, s: pm.OrderedProbit("y", eta, pt.stack([0, s]), observed=LEVELS, compute_p=False),
        lambda eta, s: compute_ordinal_logpmf(ndtr, eta, s),
    ),
    "linear variance negative binomial": (
        lambda eta, s: pm.NegativeBinomial("y", pt.exp(eta), s * pt.exp(eta), observed=COUNTS),
        lambda eta, s: build_negative_binomial(np.exp(eta), s * np.exp(eta)).logpmf(COUNTS),
    ),
}
# Likewise, as functions of two predictors.
WITH_TWO_PREDICTORS = {
    "log-scale normal": (
        lambda eta, other: pm.Normal("y", eta, pt.exp(other), observed=REALS),
        lambda eta, other: stats.norm.logpdf(REALS, eta, np.exp(other)),
    ),
    "zero-inflated": (
        lambda eta, other: pm.ZeroInflatedNegativeBinomial("y", pt.sigmoid(other), pt.exp(eta), 3.0, observed=COUNTS),
        lambda eta, other: np.log(
            expit(-other) * (COUNTS == 0) + expit(other) * build_negative_binomial(np.exp(eta), 3.0).pmf(COUNTS)
        ),
    ),
    "hurdle": (
        lambda eta, other: pm.HurdlePoisson("y", pt.sigmoid(other), pt.exp(eta), observed=COUNTS),
        lambda eta, other: np.where(
            COUNTS == 0,
            log_expit(-other),
            log_expit(other) + stats.poisson.logpmf(COUNTS, np.exp(eta)) - stats.poisson.logsf(0, np.exp(eta)),
        ),
    ),
}
WITH_ONE_PREDICTOR = {
    "poisson": (
        lambda eta: pm.Poisson("y", TIMES * pt.exp(eta), observed=COUNTS),
        lambda eta: stats.poisson.logpmf(COUNTS, TIMES * np.exp(eta)),
    ),
    "exponential": (
        lambda eta: pm.Exponential("y", pt.exp(eta), observed=TIMES),
        lambda eta: stats.expon.logpdf(TIMES, scale=np.exp(-eta)),
    ),
    "probit": (
        lambda eta: pm.Bernoulli("y", pm.math.invprobit(eta), observed=BINARY),
        lambda eta: compute_binary_logpmf(ndtr(eta)),
    ),
    "cloglog": (
        lambda eta: pm.Bernoulli("y", 1 - pt.exp(-pt.exp(eta)), observed=BINARY),
        lambda eta: compute_binary_logpmf(-np.expm1(-np.exp(eta))),
    ),
    "narrow and wide intervals": (
        lambda eta: pm.Potential(
            "y", pt.log(pm.math.invprobit(REALS + TIMES**3 - eta) - pm.math.invprobit(REALS - eta))
        ),
        lambda eta: np.log(ndtr(eta - REALS) - ndtr(eta - REALS - TIMES**3)),
    ),
    "guessing floor": (
        lambda eta: pm.Bernoulli("y", 0.25 + 0.75 * pt.sigmoid(eta), observed=BINARY),
        lambda eta: compute_binary_logpmf(0.25 + 0.75 * expit(eta)),
    ),
    "identity link": (
        lambda eta: pm.Poisson("y", 1 + eta, observed=COUNTS),
        lambda eta: np.where(eta > -1, stats.poisson.logpmf(COUNTS, np.abs(1 + eta)), -np.inf),
    ),
}


def assert_posterior(draws, compute_log_likelihood, point_count):
    def compute_log_density(*grids):
        priors = sum(stats.norm.logpdf(grid, *prior) for grid, prior in zip(grids, PRIORS.values(), strict=False))
        a, b, *others = (grid[..., np.newaxis] for grid in grids)
        with np.errstate(divide="ignore"):
            return priors + compute_log_likelihood(a + b * X, *others).sum(axis=-1)

    ranges = [np.mean(values) + np.array([-6.5, 6.5]) * np.std(values) for values in draws]
    assert_matches_quadrature(draws, compute_log_density, *ranges, point_count=point_count)


def add_predictor():
    return pm.Normal("a", *PRIORS["a"]) + pm.Normal("b", *PRIORS["b"]) * X


@pytest.mark.parametrize(**name_cases(WITH_SHAPE))
def test_posterior_with_a_shape(case):
    define, compute_log_likelihood = case
    with pm.Model() as model:
        define(add_predictor(), pm.LogNormal("s", *PRIORS["c"]))
    posterior = draw_posterior(model)
    draws = [posterior["a"].values, posterior["b"].values, np.log(posterior["s"].values)]
    assert_posterior(draws, lambda eta, c: compute_log_likelihood(eta, np.exp(c)), 36)


@pytest.mark.parametrize(**name_cases(WITH_TWO_PREDICTORS))
def test_posterior_with_two_predictors(case):
    """The second predictor shares the slope, so that it is not a scale of the first."""
    define, compute_log_likelihood = case
    with pm.Model() as model:
        define(add_predictor(), pm.Normal("c", *PRIORS["c"]) + model["b"] * Z)
    posterior = draw_posterior(model)

    def compute_from_slope(eta, c):
        return compute_log_likelihood(eta, c + (eta[..., 1:2] - eta[..., :1]) / (X[1] - X[0]) * Z)

    assert "Hyperparameters" not in pg.explain(model)
    assert_posterior([posterior[name].values for name in "abc"], compute_from_slope, 36)


@pytest.mark.parametrize("use_step", [False, True], ids=["driver", "step"])
@pytest.mark.parametrize(**name_cases(WITH_ONE_PREDICTOR))
def test_posterior_with_one_predictor(case, use_step):
    define, compute_log_likelihood = case
    with pm.Model() as model:
        define(add_predictor())
    posterior = sample_by_step(model)["posterior"] if use_step else draw_posterior(model)
    assert_posterior([posterior[name].values for name in "ab"], compute_log_likelihood, 250)


def test_zero_exposures():
    with pm.Model() as model:
        mean = np.array([0, 1, 2, 0, 3, 1]) * pt.exp(pm.Normal("b", 0, 2))
        pm.NegativeBinomial("y", mu=mean, alpha=2, observed=[0, 1, 3, 0, 7, 0])
    assert_moments(draw_posterior(model)["b"], 0.3177, 0.4734)


def test_weighted_counts():
    with pm.Model() as model:
        counts = pm.NegativeBinomial.dist(mu=pt.exp(pm.Normal("b", 0, 2)), alpha=pm.Exponential("alpha", 1))
        pm.Potential("y", np.array([1, 2, 0.5, 1, 3, 1.5]) * pm.logp(counts, np.array([0, 0, 1, 3, 7, 2])))
    assert_moments(draw_posterior(model)["b"], 1.1198, 0.4503)


def test_odds_as_a_ratio():
    with pm.Model() as model:
        s = pm.LogNormal("s", 0, 1)
        pm.Binomial("y", 5, s / (s + np.array([1, 0.5, 3])), observed=[3, 4, 1])
    assert_moments(np.log(draw_posterior(model)["s"]), 0.2167, 0.4898)


@pytest.mark.parametrize("repeat_count", [1, 12])
def test_only_bounded_priors(repeat_count):
    x, y = np.linspace(-1.2, 1.5, 10 * repeat_count), np.tile(BINARY, repeat_count)
    with pm.Model() as model:
        logit = pm.Uniform("a", -2, 1) + pm.TruncatedNormal("b", 0.5, 1, lower=0) * x
        pm.Bernoulli("y", logit_p=logit, observed=y)
    posterior = draw_posterior(model)

    def compute_log_density(a, b):
        return log_expit((2 * y - 1) * (a[..., np.newaxis] + b[..., np.newaxis] * x)).sum(axis=-1) - (b - 0.5) ** 2 / 2

    ranges = (-1.995, 0.995), (0.0075 / repeat_count**0.5, 4.5 / repeat_count**0.5)
    assert_matches_quadrature([posterior["a"], posterior["b"]], compute_log_density, *ranges, point_count=300)


def test_unavailable_classes():
    is_available = np.c_[np.ones(10, bool), LEVELS > 0, (LEVELS == 2) | (BINARY == 1)]
    with pm.Model() as model:
        utility = add_predictor()[:, None] * np.arange(3)
        pm.Categorical("y", logit_p=pt.where(is_available, utility, -np.inf), observed=LEVELS)
    posterior = draw_posterior(model)

    def compute_log_likelihood(eta):
        return eta * LEVELS - np.log((np.exp(eta[..., np.newaxis] * np.arange(3)) * is_available).sum(axis=-1))

    assert_posterior([posterior[name].values for name in "ab"], compute_log_likelihood, 200)


@pytest.mark.parametrize("nu", [None, 4], ids=["normal", "student"])
def test_outcomes_far_from_zero(nu):
    location = 3e8
    with pm.Model() as model:
        mean, s = pm.Normal("a", 0, 1e9) + pm.Normal("b", *PRIORS["b"]) * X, pm.LogNormal("s", *PRIORS["c"])
        observed = location + REALS
        pm.StudentT("y", nu, mu=mean, sigma=s, observed=observed) if nu else pm.Normal("y", mean, s, observed=observed)
    posterior = draw_posterior(model)

    def compute_log_likelihood(eta, c):
        flattening = -stats.norm.logpdf(
            eta[..., :1] - (eta[..., 1:2] - eta[..., :1]) / (X[1] - X[0]) * X[0], *PRIORS["a"]
        )
        return stats.t.logpdf(REALS, nu or 1e12, eta, np.exp(c)) + flattening / len(X)

    draws = [posterior["a"].values - location, posterior["b"].values, np.log(posterior["s"].values)]
    assert_posterior(draws, compute_log_likelihood, 36)


def test_a_start_far_from_the_mode():
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.Normal("b", 0, 100) * np.array([100.0, 200.0])), observed=[1000, 1_000_000])
    draws = draw_posterior(model)["b"]
    assert_matches_quadrature([draws], lambda b: 2.001e8 * b - np.exp(100 * b) - np.exp(200 * b), (0.0690, 0.06915))


def test_lifetimes_in_small_units():
    times = 1e6 * TIMES**0.1
    with pm.Model() as model:
        pm.Weibull("y", pm.LogNormal("s", 2.5, 0.5), pt.exp(pm.Normal("a", 0, 20)), observed=times)
    posterior = draw_posterior(model)

    def compute_log_density(a, c):
        rows = stats.weibull_min.logpdf(times, np.exp(c[..., np.newaxis]), scale=np.exp(a[..., np.newaxis]))
        return rows.sum(axis=-1) - a**2 / 800 - 2 * (c - 2.5) ** 2

    draws = [posterior["a"], np.log(posterior["s"])]
    assert_matches_quadrature(draws, compute_log_density, (13.5, 14.2), (1, 4), point_count=200)


# Each has the likelihood, the outcomes, and the mean of the last outcome given the predictor.
MISSING = {
    "poisson": (lambda eta, y: pm.Poisson("y", pt.exp(eta), observed=y), COUNTS, np.exp),
    "probit": (lambda eta, y: pm.Bernoulli("y", pm.math.invprobit(eta), observed=y), BINARY, ndtr),
    "gamma": (lambda eta, y: pm.Gamma("y", 3, 3 / pt.exp(eta), observed=y), TIMES, np.exp),
    "weibull": (
        lambda eta, y: pm.Weibull("y", 2, pt.exp(eta), observed=y),
        TIMES,
        lambda eta: np.sqrt(np.pi) / 2 * np.exp(eta),
    ),
    "beta": (lambda eta, y: pm.Beta("y", mu=pt.sigmoid(eta), nu=2, observed=y), FRACTIONS, expit),
    "hurdle": (
        lambda eta, y: pm.HurdleGamma("y", 0.6, 3, 3 / pt.exp(eta), observed=y),
        TIMES * BINARY,
        lambda eta: 0.6 * np.exp(eta),
    ),
    "normal": (lambda eta, y: pm.Normal("y", eta, 0.7, observed=y), REALS, lambda eta: eta),
    "zero-inflated": (
        lambda eta, y: pm.ZeroInflatedPoisson("y", 0.6, pt.exp(eta), observed=y),
        COUNTS,
        lambda eta: 0.6 * np.exp(eta),
    ),
    "ordinal": (
        lambda eta, y: pm.OrderedLogistic("y", eta, [0, 1], observed=y, compute_p=False),
        LEVELS,
        lambda eta: expit(eta) + expit(eta - 1),
    ),
}


@pytest.mark.parametrize(**name_cases(MISSING))
def test_missing_outcomes_are_drawn_from_the_predictive(case):
    define, outcomes, compute_mean = case
    with pm.Model() as model:
        define(add_predictor(), np.r_[outcomes[:-1], np.nan])
    assert "Missing outcomes" in pg.explain(model)
    posterior = draw_posterior(model, 500)
    eta = posterior["a"].values + posterior["b"].values * X[-1]
    residuals = posterior["y_unobserved"].values[..., 0] - compute_mean(eta)
    assert 0.2 < residuals.std() < 8
    assert_mean(residuals, 0)
    assert_mean(residuals * np.tanh(eta - eta.mean()), 0)


def test_a_missing_count_with_a_huge_mean():
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.Normal("b", 0, 30, shape=2)), observed=[3, np.nan])
    posterior = draw_posterior(model, 500)
    log_means, counts = posterior["b"].values[..., 1], posterior["y_unobserved"].values[..., 0]
    is_large = (log_means > 20) & (log_means < 40)
    assert log_means.max() > 50
    np.testing.assert_allclose(np.log(counts[is_large]), log_means[is_large], rtol=1e-4)


def test_several_likelihoods_follow_new_data():
    with pm.Model():
        eta = add_predictor()
        pm.Poisson("y", pt.exp(eta), observed=pm.Data("counts", 3 * COUNTS[::-1]))
        pm.Bernoulli("z", logit_p=eta, observed=BINARY)
        pm.Normal("w", eta, 1.5, observed=REALS)
        step = pg.PolyaGammaGibbs()
        pm.set_data({"counts": COUNTS})
        posterior = pg.sample(2500, chains=2, cores=1, step=step, random_seed=1, quiet=True)["posterior"]

    def compute_log_likelihood(eta):
        return COUNTS * eta - np.exp(eta) + compute_binary_logpmf(expit(eta)) + stats.norm.logpdf(REALS, eta, 1.5)

    assert_posterior([posterior[name].values for name in "ab"], compute_log_likelihood, 100)


def test_a_squared_mean_with_modes_of_both_signs_in_each_row():
    x, y = np.array([0.68, -0.59, -0.91, -1.99, 0.97, 0.02, 0.21, -0.78]), np.array([5.0, 4, 6, 1, 7, 3, 5, 2])
    with pm.Model() as model:
        pm.Normal("y", (pm.Normal("a", 1.4, 5) + pm.Normal("b", 0.18, 30) * x) ** 2, 0.5, observed=y)
    posterior = draw_posterior(model)

    def compute_log_density(a, b):
        residuals = y - (a[..., np.newaxis] + b[..., np.newaxis] * x) ** 2
        return -2 * (residuals**2).sum(axis=-1) - (a - 1.4) ** 2 / 50 - (b - 0.18) ** 2 / 1800

    assert_matches_quadrature([posterior["a"], posterior["b"]], compute_log_density, (-4, 4), (-4, 4))


def test_a_mixture_whose_modes_fit_different_rows():
    x, y = np.array([-0.99, -0.25, 0.49]), np.array([9.0, 9, 0])
    with pm.Model() as model:
        means = pt.stack([pm.Normal("a", -1.29, 5) + pm.Normal("b", 0.43, 1) * x, np.zeros(3)], axis=1)
        pm.NormalMixture("y", [0.7, 0.3], means, sigma=[0.5, 5], observed=y)
    posterior = draw_posterior(model, 5000)

    def compute_log_density(a, b):
        rows = 0.7 * stats.norm.pdf(y, a[..., np.newaxis] + b[..., np.newaxis] * x, 0.5) + 0.3 * stats.norm.pdf(y, 0, 5)
        return np.log(rows).sum(axis=-1) - (a + 1.29) ** 2 / 50 - (b - 0.43) ** 2 / 2

    assert_matches_quadrature([posterior["a"], posterior["b"]], compute_log_density, (-25, 25), (-6, 6))


@pytest.mark.parametrize("nu", [None, 4], ids=["normal", "student"])
def test_a_bounded_location_far_from_zero(nu):
    location, noise = 3e7, np.random.default_rng(0).normal(0, 0.8, 300)
    with pm.Model() as model:
        mean, s = pm.Uniform("a", location - 2, location + 1), pm.LogNormal("s", *PRIORS["c"])
        mean += pm.Normal("b", *PRIORS["b"]) * np.tile(X, 30)
        observed = location + noise
        pm.StudentT("y", nu, mu=mean, sigma=s, observed=observed) if nu else pm.Normal("y", mean, s, observed=observed)
    posterior = draw_posterior(model)

    def compute_log_density(a, b, c):
        residuals = (noise - a[..., np.newaxis] - b[..., np.newaxis] * np.tile(X, 30)) / np.exp(c[..., np.newaxis])
        rows = -(nu + 1) / 2 * np.log1p(residuals**2 / nu) if nu else -(residuals**2) / 2
        return rows.sum(axis=-1) - 300 * c + stats.norm.logpdf(b, *PRIORS["b"]) + stats.norm.logpdf(c, *PRIORS["c"])

    draws = [posterior["a"] - location, posterior["b"], np.log(posterior["s"])]
    assert_matches_quadrature(draws, compute_log_density, (-0.35, 0.3), (-0.4, 0.4), (-0.7, 0.1), point_count=24)
