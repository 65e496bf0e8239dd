"""Gaussian priors with a dense covariance, and long vectors of constrained coefficients."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from densities import analyze_model, assert_same_density, assert_same_gradient, build_model, name_cases
from reference import assert_matches_quadrature, sample_on_threads
from scipy import stats

import pymc_pg as pg

ORDER = 90  # too large for a Cholesky factorization on the tape
_rng = np.random.default_rng(3)
LOCATIONS = _rng.uniform(0, 9, (ORDER, 1))
DISTANCES = abs(LOCATIONS - LOCATIONS.T)
KERNEL = np.exp(-DISTANCES)
FACTOR = np.linalg.cholesky(KERNEL)
MEAN = np.linspace(-0.5, 0.8, ORDER)
COUNTS = _rng.poisson(2, ORDER)


def add_scale():
    return pm.HalfNormal("s", 1.5)


def add_process(**options):
    covariance = add_scale() ** 2 * pm.gp.cov.Matern32(1, pm.InverseGamma("length", 6, 5))
    return pm.gp.Latent(cov_func=covariance).prior("f", LOCATIONS, **options)


def add_kronecker(second):
    return pm.KroneckerNormal("f", MEAN, covs=[add_scale() ** 2 * KERNEL[:30, :30], second])


FIXED_FACTORS = {
    "covariance": lambda: pm.MvNormal("f", MEAN, cov=add_scale() ** 2 * KERNEL),
    "factor with an upper triangle": lambda: pm.MvNormal("f", MEAN, chol=add_scale() * (FACTOR + np.triu(KERNEL, 1))),
    "product": lambda: add_scale() * (FACTOR @ pm.Normal("f", shape=ORDER)),
    "Kronecker": lambda: add_kronecker(KERNEL[:3, :3]),
}
VARYING_FACTORS = {
    "process": add_process,
    "centered process": lambda: add_process(reparameterize=False),
    "given factor": lambda: pm.MvNormal("f", MEAN, chol=pt.linalg.cholesky(pt.exp(-DISTANCES / add_scale()))),
    "Kronecker": lambda: add_kronecker(pt.exp(-DISTANCES[:3, :3] * pm.Gamma("rate", 3, 2))),
}


@pytest.mark.parametrize(**name_cases(FIXED_FACTORS))
def test_a_scale_is_taken_out_of_a_constant_matrix(case):
    lowered = analyze_model(build_model(lambda: pm.Poisson("y", pt.exp(case()), observed=COUNTS)))
    assert not lowered.external_variables
    assert len(lowered.latent.loading.entries) <= ORDER + 1
    assert_same_density(lowered)


@pytest.mark.parametrize(**name_cases(VARYING_FACTORS))
def test_a_field_with_a_learned_covariance_is_a_coefficient(case):
    lowered = analyze_model(build_model(lambda: pm.Poisson("y", pt.exp(0.3 * case()), observed=COUNTS)))
    assert lowered.latent.size == ORDER
    assert_same_density(lowered)


def test_a_learned_length_scale_has_its_marginal_posterior():
    outcomes = MEAN + 1.3 * FACTOR @ _rng.normal(size=ORDER) + _rng.normal(0, 0.7, ORDER)
    with pm.Model() as model:
        length = pm.LogNormal("length", 0.2, 0.8)
        field = pm.MvNormal("f", MEAN, cov=1.69 * pt.exp(-DISTANCES / length))
        pm.Normal("y", field, 0.7, observed=outcomes)

    @np.vectorize
    def compute_log_density(log_length):
        covariance = 1.69 * np.exp(-DISTANCES / np.exp(log_length)) + 0.49 * np.eye(ORDER)
        return stats.norm.logpdf(log_length, 0.2, 0.8) + stats.multivariate_normal.logpdf(outcomes, MEAN, covariance)

    draws = np.log(sample_on_threads(model, 500).posterior["length"])
    assert_matches_quadrature([draws], compute_log_density, (-3, 4), point_count=100)


LONG_VECTORS = {
    "simplex": lambda: pm.Dirichlet("b", np.linspace(1, 2, 300)),
    "ordered": lambda: pm.Normal("b", np.linspace(-1, 1, 300), transform=pm.distributions.transforms.ordered) / 300,
    "running product": lambda: pt.cumprod(pm.Beta("b", 30, 1, shape=(3, 100)), axis=1).ravel(),
}


@pytest.mark.parametrize(**name_cases(LONG_VECTORS))
def test_long_constrained_vectors_stay_on_the_tape(case):
    design = np.random.default_rng(0).normal(0, 0.05, (ORDER, 300))
    model = build_model(lambda: pm.Binomial("y", 20, logit_p=pm.Normal("a") + design @ case(), observed=COUNTS))
    lowered = pg.PolyaGammaGibbs(model=model).assignment.lowered
    assert not lowered.external_variables
    assert len(lowered.latent.tape.program) < 30 * 300
    assert_same_gradient(lowered)
