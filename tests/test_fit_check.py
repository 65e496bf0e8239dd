"""Expectation propagation, the warning and the evidence, where importance weights degenerate."""

import math

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from scipy.special import expit, logsumexp

import pymc_pg as pg
from pymc_pg.approximation import sites, target
from pymc_pg.fitting import check
from pymc_pg.fitting.marginal_errors import ErrorCategory, MarginalCheck

GRID = np.linspace(-40, 60, 20_001)


def build_independent(successes, trials, sd):
    """Return a model whose posterior is a product, and each factor's log evidence, mean and sd."""
    with pm.Model() as model:
        pm.Binomial("y", n=trials, logit_p=pm.Normal("b", 0.5, sd, shape=len(successes)), observed=successes)
    distinct, inverse = np.unique(successes, return_inverse=True)
    log_joint = stats.binom.logpmf(distinct[:, None], trials, expit(GRID)) + stats.norm.logpdf(GRID, 0.5, sd)
    log_evidences = logsumexp(log_joint, axis=1, b=0.005)
    weights = 0.005 * np.exp(log_joint - log_evidences[:, None])
    means = weights @ GRID
    return model, *np.array([log_evidences, means, np.sqrt(weights @ GRID**2 - means**2)])[:, inverse]


@pytest.mark.filterwarnings("ignore::pymc_pg.PoorFitWarning")
def test_ep_has_the_exact_moments_of_a_single_row():
    model, log_evidences, means, sds = build_independent([0, 3, 10], 10, 5)
    fit = pg.fit_ep(model, random_seed=1)["fit"]
    assert fit["mean_vector"].to_numpy() == pytest.approx(means, abs=0.03)
    assert np.sqrt(np.diag(fit["covariance_matrix"])) == pytest.approx(sds, rel=0.01)
    assert float(fit["log_marginal_likelihood"]) == pytest.approx(log_evidences.sum(), abs=0.005)


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_ep_is_accurate_on_separated_data_where_laplace_warns(link):
    x = np.linspace(-1, 2, 16)
    inverse_link = {"logit": expit, "probit": stats.norm.cdf}[link]
    with pm.Model():
        eta = pm.Normal("a", 0.5, 4) + pm.Normal("b", 1, 8) * x
        pm.Bernoulli("y", p=(pm.math.invlogit if link == "logit" else pm.math.invprobit)(eta), observed=x > 0.3)
        fit = pg.fit_ep(random_seed=1)["fit"]
        with pytest.warns(pg.PoorFitWarning, match=r"median of [ab] is off.*pg\.sample"):
            pg.fit_laplace(random_seed=1)
    a, b = np.meshgrid(np.linspace(-20, 10, 301), np.linspace(-5, 45, 251))
    likelihoods = inverse_link(np.where(x > 0.3, 1, -1) * (a[..., None] + b[..., None] * x)).prod(axis=-1)
    weights = likelihoods * stats.norm.pdf(a, 0.5, 4) * stats.norm.pdf(b, 1, 8) * 0.02
    covariance = np.cov([a.ravel(), b.ravel()], aweights=weights.ravel(), ddof=0)
    sds, means = np.sqrt(covariance.diagonal()), [np.average(grid, weights=weights) for grid in (a, b)]
    assert (fit["mean_vector"].to_numpy() - means) / sds == pytest.approx(0, abs=0.06)
    assert np.sqrt(np.diag(fit["covariance_matrix"])) == pytest.approx(sds, rel=0.2)
    assert float(fit["log_marginal_likelihood"]) == pytest.approx(math.log(weights.sum()), abs=0.15)
    assert not fit.attrs.get("warning")


@pytest.mark.parametrize("has_scale", [False, True])
def test_ep_that_does_not_converge_raises(has_scale, monkeypatch):
    monkeypatch.setattr(sites, "MAX_EP_ITERATIONS", 1)
    with pm.Model():
        b = pm.Normal("b", 0, pm.LogNormal("s", 2, 0.1) if has_scale else 8)
        pm.Bernoulli("y", logit_p=b * np.linspace(1, 2, 9), observed=np.ones(9))
        with pytest.raises(pg.UnsupportedModelError, match=r"EP fit did not converge in 1 it.*last change was \d"):
            pg.fit_ep()


def test_many_accurate_marginals_are_silent_and_one_poor_one_is_named():
    successes = np.tile([3, 4, 16, 17], 100)
    fit = pg.fit_ep(build_independent(successes, 20, 4)[0], random_seed=1)["fit"]
    assert (fit.attrs["check"], fit.attrs.get("warning")) == ("sampler", None)
    successes = np.where(np.arange(400) == 123, 40, np.tile([17, 23], 200))
    with pytest.warns(pg.PoorFitWarning, match=r"b\[123\]"):
        pg.fit_laplace(build_independent(successes, 40, 8)[0], random_seed=1)


@pytest.mark.filterwarnings("ignore::pymc_pg.PoorFitWarning")
def test_bridge_sampling_gives_the_evidence_where_weights_degenerate():
    model, log_evidences, _, _ = build_independent([0, 10] * 8, 10, 5)
    estimate = pg.fit_laplace(model, random_seed=1)["fit"]["log_marginal_likelihood_is"]
    assert estimate.attrs["method"] == "bridge sampling"
    assert float(estimate) == pytest.approx(log_evidences.sum(), abs=0.1)


@pytest.mark.parametrize(
    ("shift", "scale", "is_poor"), [(0.1, 1.1, False), (0.45, 1, True), (0, 0.6, True), (0, 1.6, True)]
)
def test_the_category_follows_the_worst_of_many_marginals(shift, scale, is_poor):
    draws, reference = np.random.default_rng(0).normal(5, 3, (2, 4000, 300))
    draws[:, 7] = 5 + 3 * shift + scale * (draws[:, 7] - 5)
    (error,) = MarginalCheck({"b": draws}).compute_errors({"b": reference}, {"b": 4000})
    assert error.is_poor == is_poor
    assert error.flat_index == 7 if is_poor else error.category is ErrorCategory.ACCURATE


@pytest.mark.parametrize(("group_size", "scale", "expected"), [(30, 0.6, "expansion"), (2, 3, "sampler")])
@pytest.mark.filterwarnings("ignore::pymc_pg.PoorFitWarning")
def test_a_large_fit_skips_the_exact_run_only_where_its_series_converges(group_size, scale, expected, monkeypatch):
    monkeypatch.setattr(target, "MIN_EXPENSIVE_NS", 0)
    monkeypatch.setattr(check.PsisDiagnostics, "is_reliable", False)
    rng = np.random.default_rng(0)
    successes = rng.binomial(group_size, expit(-0.5 + scale * rng.normal(size=900)))
    with pm.Model():
        logits = pm.Normal("u", pm.Normal("mu", -1, 2), pm.LogNormal("s", 0.3, 1), shape=900)
        pm.Binomial("y", n=group_size, logit_p=logits, observed=successes)
        result = pg.fit_laplace(random_seed=1)
    assert result["fit"].attrs["check"] == expected
    mu, s = np.meshgrid(np.linspace(-1.2, 0.2, 141), scale * np.linspace(0.65, 1.4, 76))
    z, weights = np.polynomial.hermite_e.hermegauss(40)
    probabilities, log_joint = expit(mu[..., None] + s[..., None] * z), stats.norm.logpdf(mu, -1, 2)
    for y, count in zip(*np.unique(successes, return_counts=True), strict=True):
        log_joint += count * np.log(probabilities**y * (1 - probabilities) ** (group_size - y) @ weights)
    weights = np.exp(log_joint - log_joint.max()) * stats.lognorm.pdf(s, 1, scale=math.exp(0.3))
    for name, grid in (("mu", mu), ("s", s)):
        mean, draws = np.average(grid, weights=weights), result["posterior"][name]
        sd = math.sqrt(np.average((grid - mean) ** 2, weights=weights))
        assert [draws.mean(), draws.std()] == pytest.approx([mean, sd], abs=0.13 * sd)


def test_more_than_200_hyperparameters():
    observed = np.linspace(-3, 3, 210)
    with pm.Model():
        pm.Normal("y", pm.Normal("b", 0.5, pm.LogNormal("s", 0.2, 0.3, shape=210)), 0.7, observed=observed)
        result = pg.fit_laplace(random_seed=1)
    log_scales = np.linspace(-2, 2.5, 451)[:, None]
    weights = stats.norm.pdf(observed, 0.5, np.hypot(np.exp(log_scales), 0.7)) * stats.norm.pdf(log_scales, 0.2, 0.3)
    means = (weights * log_scales).sum(axis=0) / weights.sum(axis=0)
    sds = np.sqrt((weights * (log_scales - means) ** 2).sum(axis=0) / weights.sum(axis=0))
    draws = np.log(result["posterior"]["s"].to_numpy()[0])
    assert np.abs((draws.mean(axis=0) - means) / sds).max() < 0.2
    assert draws.std(axis=0) == pytest.approx(sds, rel=0.2)
