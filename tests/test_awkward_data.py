"""Valid data, as users really hold it, and at the edges."""

from unittest import mock

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from reference import assert_matches_quadrature, assert_mean, assert_moments, log_binomial, sample_by_step
from scipy import stats

import pymc_pg as pg

X = np.array([[1, -2], [1, -1], [1, 1], [1, 2], [1, 0]])
Y = np.array([0, 1, 1, 1, 0])


def build_regression(design, y, mean=0.3, sd=1.5):
    with pm.Model() as model:
        b = pm.Normal("b", mean, sd, shape=np.shape(design)[1])
        pm.Bernoulli("y", logit_p=pm.math.dot(design, b), observed=y)
    return model


def check_regression(design, y, units=1.0):
    """The columns are multiplied by `units`, and the priors are divided by them."""
    b = sample_by_step(build_regression(design * units, y, 0.3 / units, 1.5 / units)).posterior["b"].to_numpy() * units

    def log_density(*both):
        b = np.stack(both, axis=-1)
        return stats.norm.logpdf(b, 0.3, 1.5).sum(-1) + log_binomial(y, 1, b @ design.T).sum(-1)

    assert_matches_quadrature([b[..., 0], b[..., 1]], log_density, (-9, 9), (-9, 9))


@pytest.mark.parametrize(
    ("design", "y"),
    [
        (pd.DataFrame(X, index=[9, 7, 5, 3, 1]), pd.Series(Y, index=list("abcde"))),
        (X.tolist(), Y.tolist()),
        (X.astype(np.int8), Y.astype(bool)),
        (X.astype(np.float32), Y.astype(np.float32)),
        (np.asfortranarray(X, float), np.ma.masked_array(Y, False)),
    ],
    ids=["pandas", "lists", "int and bool", "float32", "column order and an empty mask"],
)
def test_containers_give_the_draws_of_a_clean_array(design, y):
    clean = sample_by_step(build_regression(X.astype(float), Y), 30).posterior["b"]
    np.testing.assert_allclose(sample_by_step(build_regression(design, y), 30).posterior["b"], clean, rtol=1e-6)


@pytest.mark.parametrize(
    ("design", "y"),
    [
        (X[:1], Y[:1]),
        (X[:0], Y[:0]),
        (X, 0 * Y),
        (X * [1, 0], Y),
        (X * [1, 0] + [0, 3], Y),
        (X[:, [1, 1]], Y),
    ],
    ids=["one row", "no rows", "outcomes alike", "a column of zeros", "a constant column", "a duplicated column"],
)
def test_degenerate_designs(design, y):
    check_regression(design, y)


def test_columns_in_extreme_units():
    check_regression(X, Y, units=np.array([1e8, 1e-8]))


@pytest.mark.parametrize("units", [1e8, 1e-8])
def test_a_column_in_extreme_units_under_an_ordinary_prior(units):
    b = sample_by_step(build_regression(X[:, 1:] * units, Y)).posterior["b"][..., 0]
    size = max(units, 1)

    def log_density(scaled):
        logit = scaled[:, None] * X[:, 1] * units / size
        return stats.norm.logpdf(scaled / size, 0.3, 1.5) + log_binomial(Y, 1, logit).sum(1)

    assert_matches_quadrature([b * size], log_density, (-20, 20))


@pytest.mark.parametrize(("sd", "trials", "span"), [(1e-6, 10, 1e-5), (1e6, 10, 15), (2, 10**9, 1e-3)])
def test_extreme_priors_and_counts(sd, trials, span):
    center = np.log(7 / 3)
    with pm.Model() as model:
        pm.Binomial("y", trials, logit_p=pm.Normal("b", center, sd), observed=7 * trials // 10)

    def log_density(b):
        return stats.norm.logpdf(b, center, sd) + log_binomial(0.7 * trials, trials, b)

    assert_matches_quadrature([sample_by_step(model).posterior["b"]], log_density, (center - span, center + span))


def test_separation_under_a_vast_prior():
    """The likelihood is a step function at zero, so the posterior is half of the prior."""
    with pm.Model() as model:
        pm.Binomial("y", 10, logit_p=pm.Normal("b", 0, 1e6), observed=10)
    assert_moments(sample_by_step(model).posterior["b"] / 1e6, stats.halfnorm.mean(), stats.halfnorm.std())


def test_one_group():
    with pm.Model() as model:
        u = pm.Normal("u", 0.5, pm.HalfNormal("s", 2), shape=1)
        pm.Bernoulli("y", logit_p=u[np.zeros(5, int)], observed=Y)
    draws = sample_by_step(model).posterior
    z = (draws["u"][..., 0] - 0.5) / draws["s"]

    def log_density(s, z):
        return stats.halfnorm.logpdf(s, scale=2) + stats.norm.logpdf(z) + log_binomial(3, 5, 0.5 + s * z)

    assert_matches_quadrature([draws["s"], z], log_density, (0.008, 10), (-6, 6))


def test_single_precision():
    with pytensor.config.change_flags(floatX="float32"):
        with pm.Model() as model:
            pm.Binomial("y", 10, logit_p=pm.Normal("u", 0, pm.HalfNormal("s"), shape=4), observed=[2, 4, 6, 9])
        draws = sample_by_step(model).posterior["s"]
    assert draws.dtype == np.float32
    assert_moments(draws, 0.9335, 0.4904)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_masked_outcomes_are_drawn_from_their_predictive_distribution():
    with pm.Model() as model:
        y = np.ma.masked_array(np.arange(11) < 7, np.arange(11) == 10)
        pm.Bernoulli("y", logit_p=pm.Normal("b"), observed=y)
    draws = sample_by_step(model).posterior
    assert_moments(draws["b"], 0.6123, 0.5643)
    assert_mean(draws["y_unobserved"][..., 0], (7 - 0.6123) / 10)  # the score has a posterior mean of zero


def test_a_model_too_large_for_memory_is_refused_with_its_size():
    design = np.random.default_rng(0).normal(size=(3000, 100))
    model = build_regression(design, np.arange(3000) % 2)
    small_machine = mock.patch("pymc_pg.numerics.arrays._get_total_memory", return_value=2**20)
    with small_machine, pytest.raises(pg.UnsupportedModelError, match=r"would need .*B, and the limit"):
        pg.PolyaGammaGibbs(model=model)
