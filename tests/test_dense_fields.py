"""Large fields with a learned scale, which the sampler moves in a basis that makes the surrogate almost diagonal."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from densities import assert_same_density, build_model, name_cases
from reference import (
    assert_cdf,
    assert_matches_quadrature,
    assert_mean,
    assert_moments,
    sample_by_step,
    sample_on_threads,
)
from scipy import special, stats

import pymc_pg as pg
from pymc_pg.frontend.assignment import assign_variables

ORDER, OBSERVED_COUNT = 280, 90
_rng = np.random.default_rng(4)
LOCATIONS = _rng.uniform(0, 9, (ORDER, 1))
KERNEL = np.exp(-abs(LOCATIONS - LOCATIONS.T))
FACTOR = np.linalg.cholesky(KERNEL)
MEAN = np.linspace(-0.5, 0.8, ORDER)
COLUMN = _rng.normal(size=ORDER)
COUNTS = _rng.binomial(5, special.expit(np.sin(LOCATIONS[:, 0])))
OUTCOMES = (MEAN + 1.3 * FACTOR @ _rng.normal(size=ORDER) + _rng.normal(0, 0.7, ORDER))[:OBSERVED_COUNT]
JITTER = 0.02


def add_scale():
    return pm.LogNormal("s", 0.2, 0.6)


def add_process(**options):
    covariance = add_scale() ** 2 * pm.gp.cov.Exponential(1, 0.5)  # which is KERNEL
    return pm.gp.Latent(cov_func=covariance).prior("f", LOCATIONS, jitter=JITTER, **options)


def add_counts(field):
    pm.Binomial("y", 5, logit_p=pm.Normal("a", 0.2, 2) + pm.Normal("b") * COLUMN + field, observed=COUNTS)


def add_covariance_field(**options):
    return pm.MvNormal("f", MEAN, cov=add_scale() ** 2 * KERNEL, **options)


def add_basis_functions():
    covariance = add_scale() ** 2 * pm.gp.cov.Matern52(2, pm.InverseGamma("length", 5, 8, shape=2))
    return pm.gp.HSGP(m=[17, 17], c=1.5, cov_func=covariance).prior("f", np.c_[LOCATIONS, COLUMN])


def add_proportions():
    shapes = pt.exp(0.3 * add_process(n_outputs=2))
    pm.Beta("y", shapes[0], shapes[1], observed=(COUNTS + 1) / 7)


FIELDS = {
    "covariance": lambda: add_counts(add_covariance_field()),
    "factor with a learned mean": lambda: add_counts(
        pm.MvNormal("f", pm.Normal("m", 0.3) * MEAN, chol=add_scale() * FACTOR)
    ),
    "product with a learned mean": lambda: add_counts(
        add_scale() * (FACTOR @ pm.Normal("z", pm.Normal("m", 0.3) * MEAN, 1.5))
    ),
    "learned nugget": lambda: add_counts(
        pm.MvNormal("f", MEAN, cov=add_scale() ** 2 * KERNEL + pm.HalfNormal("nugget") * np.eye(ORDER))
    ),
    "process": lambda: add_counts(add_process()),
    "centered process": lambda: add_counts(add_process(reparameterize=False)),
    "basis functions": lambda: add_counts(add_basis_functions()),
    "two predictors": add_proportions,
    "large counts": lambda: pm.Poisson("y", pt.exp(add_covariance_field()), observed=4**COUNTS),
}


@pytest.mark.parametrize(**name_cases(FIELDS))
def test_the_density_is_exact_and_the_gram_matrix_is_sparse(case):
    assignment = assign_variables(build_model(case))
    latent = assignment.lowered.latent
    assert latent.pattern.nnz < latent.size**2 / 4
    assert not assignment.plan.is_augmented
    assert not assignment.lowered.external_variables
    assert_same_density(assignment.lowered, scales=[0.1])


def test_the_textbook_sampler_keeps_the_whole_gram_matrix():
    plan = pg.PolyaGammaGibbs(model=build_model(FIELDS["covariance"]), boost=False).assignment.plan
    assert plan.is_augmented
    assert plan.model.pattern.nnz == plan.model.size**2


def test_explain_reports_a_field():
    assert "left out of the Gibbs scan" in pg.explain(build_model(FIELDS["covariance"]))


def test_a_whitened_variable_that_has_another_use_keeps_its_basis():
    with pm.Model() as model:
        field = add_process()
        add_counts(field + 0.1 * model["f_rotated_"])
    assert_same_density(assign_variables(model).lowered.plain, scales=[0.1])


MARGINALS = {
    "covariance": (add_covariance_field, 0.0, sample_by_step),
    "product": (lambda: pm.Deterministic("f", MEAN + add_scale() * (FACTOR @ pm.Normal("z", shape=ORDER))), 0.0, None),
    "process": (lambda: pm.Deterministic("field", MEAN + add_process()), JITTER, None),
}


@pytest.mark.parametrize(**name_cases(MARGINALS))
def test_the_scale_and_the_field_have_their_closed_form_posterior(case):
    add_field, nugget, draw = case
    with pm.Model() as model:
        field = add_field()
        pm.Normal("y", field[:OBSERVED_COUNT], 0.7, observed=OUTCOMES)
    assert not assign_variables(model).plan.is_augmented
    posterior, residuals = (draw or sample_on_threads)(model, 400).posterior, OUTCOMES - MEAN[:OBSERVED_COUNT]
    log_scales, indices, log_densities, means, variances = np.linspace(-2, 2.5, 60), [0, ORDER - 1], [], [], []
    for log_scale in log_scales:
        prior = np.exp(2 * log_scale) * KERNEL + nugget * np.eye(ORDER)
        marginal = prior[:OBSERVED_COUNT, :OBSERVED_COUNT] + 0.49 * np.eye(OBSERVED_COUNT)
        gains = np.linalg.solve(marginal, cross := prior[:OBSERVED_COUNT, indices])
        log_likelihood = stats.multivariate_normal.logpdf(residuals, cov=marginal)
        log_densities.append(stats.norm.logpdf(log_scale, 0.2, 0.6) + log_likelihood)
        means.append(MEAN[indices] + residuals @ gains)
        variances.append(prior[indices, indices] - (cross * gains).sum(axis=0))
    assert_matches_quadrature([np.log(posterior["s"])], lambda _: np.array(log_densities), (-2, 2.5), point_count=60)
    weights = special.softmax(log_densities)
    mean = weights @ means
    for index, center, variance in zip(indices, mean, weights @ (variances + (means - mean) ** 2), strict=True):
        assert_moments(posterior[field.name][..., index], center, np.sqrt(variance))


def test_missing_outcomes_follow_the_field():
    with pm.Model() as model, pytest.warns(pm.exceptions.ImputationWarning):
        pm.Binomial("y", 5, logit_p=add_covariance_field(), observed=np.ma.masked_array(COUNTS, np.arange(ORDER) < 2))
    assert assign_variables(model).lowered.rotations
    posterior = sample_on_threads(model, 400).posterior
    logits = posterior["f"].to_numpy()[..., 0]
    residuals = posterior["y_unobserved"].to_numpy()[..., 0] - 5 * special.expit(logits)
    assert_mean(residuals, 0)
    assert_mean(residuals * (logits - logits.mean()), 0)


def test_a_fraction_near_one_has_the_upper_tail_of_its_logit():
    """The share of the structured effect in BYM2 has such a posterior."""
    outcomes = np.random.default_rng(0).normal(0, 1.02, 300)
    with pm.Model() as model:
        fraction = pm.Beta("fraction", 0.5, 0.5)
        pm.Normal("y", pt.sqrt(1 - fraction) * pm.Normal("z", shape=300), 1, observed=outcomes)
    draws = special.logit(sample_on_threads(model).posterior["fraction"].to_numpy())
    logits = np.linspace(-10, 40, 5001)
    log_likelihoods = stats.norm.logpdf(outcomes[:, None], 0, np.sqrt(1 + special.expit(-logits))).sum(axis=0)
    cumulative = special.softmax(log_likelihoods - np.log(np.cosh(logits / 2))).cumsum()
    for probability in (0.02, 0.5, 0.9, 0.98):
        assert_cdf(draws, np.interp(probability, cumulative, logits), probability, tolerance=0.002)
