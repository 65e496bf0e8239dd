"""Fits of posteriors with several modes, against quadrature."""

import math

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from scipy.special import expit, logsumexp

import pymc_pg as pg
from pymc_pg.api import laplace
from pymc_pg.approximation import theta_search
from pymc_pg.fitting.autodiff_target import AutodiffTarget

pytestmark = pytest.mark.filterwarnings("ignore::pymc_pg.PoorFitWarning")

GRID = np.linspace(-3, 25, 280_001)
GROUP_SUCCESSES = np.random.default_rng(0).binomial(50, expit(np.random.default_rng(1).normal(size=(2, 20))))


@pytest.fixture(params=["lowered", "autodiff"])
def fit_laplace(request, monkeypatch):
    if request.param == "autodiff":
        monkeypatch.setattr(laplace, "build_target", AutodiffTarget)
    return lambda model: pg.fit_laplace(model, draws=4000, random_seed=1)


def get_draws(result, name):
    return result["posterior"][name].to_numpy()[0]


def get_evidence(result):
    """Return Laplace's estimate and the importance sampling one."""
    return [float(result["fit"][name]) for name in ("log_marginal_likelihood", "log_marginal_likelihood_is")]


def build_conflict(successes, trials, is_scaled=False):
    with pm.Model() as model:
        shape = np.shape(successes)
        scale = 0.004 if is_scaled else 1.0
        b = pm.StudentT("b", nu=7, sigma=0.01 / scale, shape=shape)
        pm.Binomial("y", n=trials, logit_p=scale * b, observed=successes)
    return model


def integrate_conflict(successes, trials):
    """Return the log evidence, and the posterior weights on `GRID`."""
    log_joint = stats.t.logpdf(GRID, 7, 0, 0.01) + stats.binom.logpmf(successes, trials, expit(GRID))
    return logsumexp(log_joint, b=GRID[1] - GRID[0]), np.exp(log_joint - logsumexp(log_joint))


@pytest.mark.parametrize("is_scaled", [False, True])
def test_fit_describes_the_dominant_mode(fit_laplace, is_scaled):
    result, (log_evidence, weights) = fit_laplace(build_conflict(75, 75, is_scaled)), integrate_conflict(75, 75)
    assert result["fit"]["mean_vector"].item() * (0.004 if is_scaled else 1) == pytest.approx(
        GRID[weights.argmax()], abs=1e-3
    )
    assert get_evidence(result) == pytest.approx([log_evidence] * 2, abs=0.1)


def test_modes_are_weighted_by_mass(fit_laplace):
    successes = [160, 161]
    result, references = fit_laplace(build_conflict(successes, 218)), [integrate_conflict(y, 218) for y in successes]
    draws, group = get_draws(result, "b"), result["fit"]
    assert (draws > 0.2).mean(axis=0) == pytest.approx(
        [weights[GRID > 0.2].sum() for _, weights in references], abs=0.07
    )
    log_evidence = sum(reference[0] for reference in references)
    assert get_evidence(result)[0] == pytest.approx(log_evidence, abs=0.25)
    assert get_evidence(result)[1] == pytest.approx(log_evidence, abs=4 * float(group["log_marginal_likelihood_is_se"]))
    assert group["mean_vector"].to_numpy() == pytest.approx(draws.mean(axis=0), abs=0.03)
    assert group["covariance_matrix"].to_numpy() == pytest.approx(np.cov(draws.T), abs=0.012)


@pytest.mark.parametrize(("successes", "trials"), [(75, 75), (160, 218)])
def test_variational_fit_covers_the_modes(successes, trials):
    result = pg.fit_variational(build_conflict(successes, trials), draws=4000, random_seed=1)
    log_evidence, weights = integrate_conflict(successes, trials)
    assert (get_draws(result, "b") > 0.2).mean() == pytest.approx(weights[GRID > 0.2].sum(), abs=0.08)
    assert log_evidence - (1.5 if successes == trials else 0.3) < result["fit"]["elbo"] < log_evidence
    assert result["fit"]["elbo_history"][-1] == result["fit"]["elbo"]


def test_more_modes_than_the_fit_holds_give_a_warning():
    with pytest.warns(pg.PoorFitWarning, match="at least 16 modes"):
        pg.fit_laplace(build_conflict([160] * 6, 218), random_seed=1)


def test_both_roots_of_a_square_are_found(fit_laplace):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b", 0.1, 1.5) ** 2, 0.1, observed=4)
    result = fit_laplace(model)
    log_joint = stats.norm.logpdf(GRID, 0.1, 1.5) + stats.norm.logpdf(4, GRID**2, 0.1)
    assert (get_draws(result, "b") > 0).mean() == pytest.approx(expit(0.4 / 1.5**2), abs=0.035)
    assert get_evidence(result) == pytest.approx([logsumexp(log_joint, b=GRID[1] - GRID[0])] * 2, abs=0.02)


def test_modes_of_a_coefficient_are_summed_at_every_hyperparameter():
    with pm.Model():
        b = pm.StudentT("b", nu=7, sigma=pm.LogNormal("s", math.log(0.01), 0.1))
        pm.Binomial("y", n=218, logit_p=b, observed=160)
        result = pg.fit_laplace(draws=4000, random_seed=1)
    z, grid = np.linspace(-5, 5, 41)[:, None], GRID[25_000:55_000]
    log_joint = stats.t.logpdf(grid, 7, 0, 0.01 * np.exp(0.1 * z)) + stats.binom.logpmf(160, 218, expit(grid))
    log_joint += stats.norm.logpdf(z) + math.log(0.25 * (grid[1] - grid[0]))
    tail_mass = math.exp(logsumexp(log_joint[:, grid > 0.2]) - logsumexp(log_joint))
    assert (get_draws(result, "b") > 0.2).mean() == pytest.approx(tail_mass, abs=0.07)
    assert get_evidence(result) == pytest.approx([logsumexp(log_joint)] * 2, abs=0.15)


@pytest.mark.parametrize("is_centered", [True, False])
def test_large_scale_explains_a_conflict_with_the_mean(is_centered, monkeypatch):
    if is_centered:  # as on a large model, where only the scan is affordable
        monkeypatch.setattr(theta_search, "DISPERSED_SEARCH_BUDGET_NS", 0)
    rng = np.random.default_rng(0)
    successes = rng.binomial(10**6, expit(-9 + 0.45 * rng.normal(size=50)))
    with pm.Model():
        mu, sigma = pm.Normal("mu", 0, 0.5), pm.Exponential("sigma", 1)
        logits = pm.Normal("u", mu, sigma, shape=50) if is_centered else mu + sigma * pm.Normal("z", shape=50)
        pm.Binomial("y", n=10**6, logit_p=logits, observed=successes)
        result = pg.fit_laplace(draws=4000, random_seed=1)
    # With about 100 successes in each group, the empirical logits are normal.
    mu, sigma = np.meshgrid(np.linspace(-10, 2, 400), np.linspace(0.1, 15, 400))
    sds = np.sqrt(sigma[..., None] ** 2 + 1 / successes)
    log_joint = stats.norm.logpdf(np.log(successes / 1e6), mu[..., None], sds).sum(axis=2) - 2 * mu**2 - sigma
    weights = np.exp(log_joint - logsumexp(log_joint))
    for name, grid in (("mu", mu), ("sigma", sigma)):
        mean = (weights * grid).sum()
        expected = [mean, math.sqrt((weights * (grid - mean) ** 2).sum())]
        assert [get_draws(result, name).mean(), get_draws(result, name).std()] == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize(
    "successes",
    [GROUP_SUCCESSES[:1], GROUP_SUCCESSES, np.array([[19, 25, 32, 28]])],
    ids=["one scale", "two scales", "overlapping modes"],
)
def test_scales_with_a_free_sign_have_the_evidence_of_positive_ones(successes):
    def fit_with_prior(prior):
        with pm.Model():
            logits = prior("s", sigma=1, shape=(len(successes), 1)) * pm.Normal("z", shape=successes.shape)
            pm.Binomial("y", n=50, logit_p=logits, observed=successes)
            return pg.fit_laplace(draws=4000, random_seed=1)

    signed, positive = fit_with_prior(pm.Normal), fit_with_prior(pm.HalfNormal)
    assert get_evidence(signed) == pytest.approx(get_evidence(positive), abs=0.06)
    assert (get_draws(signed, "s") > 0).mean(axis=0) == pytest.approx(0.5, abs=0.035)
    assert abs(get_draws(signed, "s")).mean(axis=0) == pytest.approx(get_draws(positive, "s").mean(axis=0), abs=0.02)
