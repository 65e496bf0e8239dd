"""Large fits that are confirmed by the size of their omitted terms, and the numerics on which that relies."""

import math

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import sparse, stats
from scipy.special import expit, logsumexp

import pymc_pg as pg
from pymc_pg.api.laplace import build_target
from pymc_pg.approximation import expansion_errors, quadrature, solver, target
from pymc_pg.latent.iterative import IterativePlan
from pymc_pg.likelihoods.logistic import Logistic
from pymc_pg.linalg.lanczos import multiply_power
from pymc_pg.linalg.multivector import CsrMatrix
from pymc_pg.rows.likelihood import NO_FLOATS, PerRow
from pymc_pg.runtime.resources import limit_threads


def find_conditional(model, theta):
    fit_target, theta = build_target(model), np.array(theta, float)
    return fit_target.refine_modes(theta, fit_target.find_modes(theta, fit_target.initial_x)).components[0]


def build_crossed_model(row_count, level_counts):
    """The last factor has a level for every few levels of the one before it."""
    rng = np.random.default_rng(0)
    factors = [rng.integers(count, size=row_count) for count in level_counts[:2]]
    factors.append(factors[1] % level_counts[2])
    with pm.Model() as model:
        logits, true_logits, scales = pm.Normal("a", 0.5, 3), 0, pm.HalfNormal("s", shape=3)
        for k, (levels, count) in enumerate(zip(factors, level_counts, strict=True)):
            logits += pm.Normal(f"u{k}", 0, scales[k], shape=count)[pt.constant(levels)]
            true_logits += rng.normal(0, 0.6, count)[levels]
        pm.Bernoulli("y", logit_p=logits, observed=rng.random(row_count) < expit(true_logits))
    return model


@pytest.mark.parametrize("count", [1, 3, 8, 9, 21])
def test_products_with_groups_of_vectors(count):
    rng = np.random.default_rng(0)
    matrix, vectors = sparse.random_array((30, 17), density=0.2, format="csr", rng=rng), rng.normal(size=(count, 17))
    np.testing.assert_allclose(CsrMatrix(matrix).multiply_vectors(vectors), vectors @ matrix.T, atol=1e-12)
    expected = vectors @ matrix.T @ matrix
    np.testing.assert_allclose(CsrMatrix(matrix).multiply_vectors(vectors, is_gram=True), expected, atol=1e-12)


def test_lanczos_finds_an_isolated_eigenvalue_along_a_functional():
    eigenvalues, rng = np.append(0.01, np.linspace(0.995, 1.005, 100_000)), np.random.default_rng(0)
    vectors, functionals = rng.normal(size=(2, len(eigenvalues))), np.eye(1, len(eigenvalues))
    products = multiply_power(lambda rows: rows * eigenvalues, -0.5, vectors, 0.01, functionals)[0]
    assert products[:, 0] == pytest.approx(10 * vectors[:, 0], rel=0.02)


def test_estimated_determinants_give_a_nested_factor_its_scale(monkeypatch):
    model, thetas = (
        build_crossed_model(8000, (400, 300, 10)),
        [[-0.5, -0.5, log_scale] for log_scale in (-3, -2, -1, 0)],
    )
    expected = [find_conditional(model, theta).log_mass for theta in thetas]
    monkeypatch.setattr(solver, "plan_factor", IterativePlan)
    errors = np.subtract([find_conditional(model, theta).log_mass for theta in thetas], expected)
    assert np.ptp(errors) < 0.15


def test_concurrent_solves_do_not_depend_on_the_thread_count(monkeypatch):
    monkeypatch.setattr(target, "MIN_EXPENSIVE_NS", 0)
    model, results = build_crossed_model(2000, (50, 40, 4)), []
    for thread_count in (1, 3):
        with limit_threads(thread_count):
            results.append(pg.fit_laplace(model, draws=100, random_seed=1)["posterior"].to_dataset())
    assert results[0].equals(results[1])


def test_tiles_have_the_moments_of_a_fine_grid():
    rng, count = np.random.default_rng(0), 700
    successes, means, sds = rng.integers(4, size=count) * 1.0, rng.normal(0, 2, count), rng.uniform(0.01, 1.2, count)
    scores, weights = successes - 3 * expit(means), 3 * expit(means) * expit(-means)
    likelihood, z = Logistic(PerRow(successes), PerRow(3 - successes)), np.linspace(-10, 10, 401)[:, None]
    changes = quadrature.match_moments(
        likelihood, NO_FLOATS, *np.array([means, sds**2, scores, weights])[:, None], False
    )
    etas, steps = means + sds * z, sds * z
    log_masses = successes * etas - 3 * np.logaddexp(0, etas) - scores * steps + weights * steps**2 / 2
    log_masses += stats.norm.logpdf(z) + math.log(0.05)
    masses = np.exp(log_masses - logsumexp(log_masses, axis=0))
    shifts = (masses * z).sum(axis=0)
    variances, is_proper = (masses * (z - shifts) ** 2).sum(axis=0), weights * sds**2 < 0.6
    assert (changes.scores[0] * sds)[is_proper] == pytest.approx((shifts / variances)[is_proper], abs=3e-3)
    assert (changes.weights[0] * sds**2)[is_proper] == pytest.approx((1 / variances - 1)[is_proper], abs=1e-2)
    assert changes.log_normalizer == pytest.approx(logsumexp(log_masses, axis=0).sum(), abs=0.1)


def test_equal_rows_of_a_general_likelihood_count_as_often_as_they_occur():
    outcomes = np.repeat([0.3, 1.1, 2.5], [30, 12, 5])
    with pm.Model():
        pm.Gumbel("y", pm.Normal("b", 0.5, 2) * np.ones(47), 0.8, observed=outcomes)
        fit = pg.fit_ep(random_seed=1)["fit"]
    grid = np.linspace(-1, 2, 601)
    log_joint = stats.norm.logpdf(grid, 0.5, 2) + stats.gumbel_r.logpdf(outcomes[:, None], grid, 0.8).sum(axis=0)
    assert float(fit["log_marginal_likelihood"]) == pytest.approx(logsumexp(log_joint, b=0.005), abs=0.02)
    assert float(fit["mean_vector"][0]) == pytest.approx(np.average(grid, weights=np.exp(log_joint)), abs=0.003)


def test_the_evidence_of_many_groups_with_rare_events():
    """An error of 1 in these would shift the scale by 0.2 sd."""
    rng, z = np.random.default_rng(0), np.linspace(-7, 7, 281)
    groups = np.repeat(np.arange(2000), 40)
    outcomes = rng.random(len(groups)) < expit(rng.normal(-4, 0.7, 2000)[groups])
    with pm.Model() as model:
        effects = pm.Normal("u", -4, pm.LogNormal("s", math.log(0.7), 1), shape=2000)
        pm.Bernoulli("y", logit_p=effects[pt.constant(groups)] + 1e-7 * rng.normal(size=len(groups)), observed=outcomes)
    etas, counts = -4 + 0.7 * z, np.bincount(groups, outcomes)[:, None]
    log_terms = logsumexp(counts * etas - 40 * np.logaddexp(0, etas) + stats.norm.logpdf(z), axis=1, b=0.05)
    expected = log_terms.sum() + stats.norm.logpdf(0)
    assert find_conditional(model, [math.log(0.7)]).log_mass == pytest.approx(expected, abs=0.3)


def test_many_rows_of_tiny_weight_count_toward_the_error():
    """A level without an event has a strongly skewed effect, however many rows share its exposure."""
    covariate = np.linspace(0.999, 1.001, 10_000)  # so that no rows are merged
    with pm.Model() as model:
        pm.Poisson("none", 1e-4 * pt.exp(pm.Normal("b", 0, 3) * covariate), observed=np.zeros(10_000))
        pm.Normal("w", pm.Normal("u", 0, pm.HalfNormal("s"), shape=3), observed=[0.5, -1, 2])
    errors = find_conditional(model, [0]).estimate_errors()
    assert errors.skewness**2 / 4 + errors.log_width > 0.25


def test_the_joint_skewness_of_two_effects_on_the_same_rows_is_reported(monkeypatch):
    monkeypatch.setattr(expansion_errors, "PAIR_COUNT", 8)
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(500), 20)
    outcomes, offsets = rng.random(10_000) < expit(rng.normal(-3, 0.6, 500)[groups]), rng.normal(-3, 1e-6, 10_000)
    gaussians = []
    for count in (1, 4):  # the same model, with the effect of each group split into `count` parts
        with pm.Model() as model:
            effects = pm.Normal("u", 0, pm.HalfNormal("s") / math.sqrt(count), shape=(500, count))
            pm.Bernoulli("y", logit_p=offsets + effects.sum(axis=1)[pt.constant(groups)], observed=outcomes)
        gaussians.append(find_conditional(model, [math.log(0.6)]))
    error = gaussians[0].log_mass - gaussians[1].log_mass
    assert error > 0.3
    assert gaussians[1].estimate_errors().log_mass == pytest.approx(error, rel=0.35)
