"""Each row-wise likelihood is read exactly, takes the expected route, and has the right derivatives."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from densities import analyze_model, assert_same_density, name_cases
from row_models import BINARY, COUNTS, COVARIATES, GROUP, LIKELIHOODS, REALS, ROW_COUNT, TIMES, build_model
from scipy import special, stats

from pymc_pg.rows.tile import WeightKind


def list_classes(lowered):
    return " ".join(sorted({type(chunk.likelihood).__name__ for chunk in lowered.latent.row_pass.chunks}))


def to_matrices(weights, size):
    matrices, (rows, columns) = np.zeros((weights.shape[1], size, size)), np.tril_indices(size)
    matrices[:, rows, columns] = matrices[:, columns, rows] = weights.T
    return matrices


def assert_derivatives(likelihood, eta, node_values):
    def evaluate_likelihood(point):
        score = np.empty_like(point)
        return likelihood.compute_log_density(point, node_values, score), score

    direction, step = np.random.default_rng(0).normal(size=eta.shape), 1e-6
    (lower, lower_score), (upper, upper_score) = (
        evaluate_likelihood(eta + sign * step * direction) for sign in (-1, 1)
    )
    np.testing.assert_allclose(
        (upper - lower) / (2 * step), np.sum(evaluate_likelihood(eta)[1] * direction), 1e-5, 1e-5
    )
    positive = to_matrices(likelihood.compute_curvature(eta, node_values, WeightKind.POSITIVE), len(eta))
    assert np.linalg.eigvalsh(positive).min() > -1e-9 * (1 + np.abs(positive).max())
    if likelihood.smooth_density() is likelihood:
        exact = to_matrices(likelihood.compute_exact_curvature(eta, node_values), len(eta))
        expected = (lower_score - upper_score) / (2 * step)
        np.testing.assert_allclose(np.einsum("ikl,li->ki", exact, direction), expected, 1e-4, 1e-4)


@pytest.mark.parametrize(**name_cases(LIKELIHOODS))
def test_density_route_and_derivatives(case):
    define, expected_classes = case
    lowered = analyze_model(build_model(define))
    assert {"a", "b"} <= {variable.rv.name for variable in lowered.coefficients}
    assert not lowered.external_variables
    assert list_classes(lowered) == expected_classes
    assert_same_density(lowered, scales=(0.3,))
    rng = np.random.default_rng(0)
    position = lowered.build_position(
        {name: value + 0.2 * rng.normal(size=value.shape) for name, value in lowered.graph.initial_point.items()}
    )
    for chunk, eta in zip(lowered.latent.row_pass.chunks, position.get_etas(lowered.latent), strict=True):
        assert_derivatives(chunk.likelihood, eta, position.node_values)


def build_random_predictor(rng):
    terms = [
        lambda: COVARIATES @ pm.StudentT("slopes", 5, mu=0.1, sigma=0.3, shape=3),
        lambda: pm.Normal("centered", 0.1, pm.HalfNormal("tau", 0.3), shape=5)[GROUP],
        lambda: (pt.exp(pm.Normal("log_scale", -1, 0.3)) * pm.Normal("z", shape=5))[GROUP] * COVARIATES[:, 2],
        lambda: pm.HalfNormal("positive", 0.3) * COVARIATES[:, 2],
        lambda: 0.2 * pt.cumsum(pm.Normal("steps", shape=5))[GROUP[::-1]],
        lambda: pt.where(BINARY, pm.Normal("treated", 0, 0.3), 0.1),
        lambda: pm.Data("offset", 0.2 * COVARIATES[:, 0]),
    ]
    return sum(terms[k]() for k in rng.choice(len(terms), 3, replace=False))


@pytest.mark.parametrize("seed", range(0, len(LIKELIHOODS), 2))
def test_random_predictors_keep_the_route(seed):
    rng = np.random.default_rng(seed)
    define, expected_classes = list(LIKELIHOODS.values())[seed + rng.integers(2) * (seed + 1 < len(LIKELIHOODS))]
    lowered = analyze_model(build_model(lambda eta, other: define(eta + build_random_predictor(rng), other)))
    outcome_classes = {type(chunk.likelihood).__name__ for chunk in lowered.latent.row_pass.chunks if chunk.name == "y"}
    assert outcome_classes == set(expected_classes.split())
    assert {rv.name for rv in lowered.exclusion_reasons}.isdisjoint(["a", "b", "slopes", "centered", "z", "steps"])
    assert_same_density(lowered, scales=(0.15,))


TAILS = {
    "probit": (lambda b: pm.Bernoulli("y", pm.math.invprobit(b), observed=1), special.log_ndtr),
    "cloglog": (
        lambda b: pm.Bernoulli("y", 1 - pt.exp(-pt.exp(b)), observed=1),
        lambda b: np.log(-np.expm1(-np.exp(b))),
    ),
    "censored normal": (
        lambda b: pm.Censored("y", pm.Normal.dist(b), lower=None, upper=2.0, observed=2.0),
        lambda b: stats.norm.logsf(2.0, b),
    ),
    "censored Weibull": (
        lambda b: pm.Censored("y", pm.Weibull.dist(0.5, pt.exp(b)), lower=None, upper=2.0, observed=2.0),
        lambda b: -np.sqrt(2 * np.exp(-b)),
    ),
    "ordinal": (
        lambda b: pm.OrderedLogistic("y", b, [-1.0, 1.0], observed=1),
        lambda b: np.log(np.sinh(1)) - np.log(np.cosh(b) + np.cosh(1)),
    ),
    "ordinal probit": (
        lambda b: pm.OrderedProbit("y", b, [-1.0, 1.0], observed=1),
        lambda b: special.log_ndtr(1 - abs(b)),
    ),
    "zero-inflated": (
        lambda b: pm.ZeroInflatedPoisson("y", pt.sigmoid(-b), pt.exp(-b), observed=0),
        lambda b: np.logaddexp(special.log_expit(b), special.log_expit(-b) - np.exp(-b)),
    ),
    "untaken branch": (
        lambda b: pm.Potential("y", pt.switch(b > 0, -pt.sqrt(b), b)),
        lambda b: -np.sqrt(b) if b > 0 else b,
    ),
}


@pytest.mark.parametrize(**name_cases(TAILS))
def test_far_tails_keep_their_digits(case):
    define, compute_expected = case
    with pm.Model() as model:
        define(pm.Flat("b"))
    lowered = analyze_model(model)
    for b in (-300.0, -45.0, 45.0, 300.0):
        position = lowered.build_position({"b": np.array(b)})
        np.testing.assert_allclose(position.compute_log_density(lowered.latent), compute_expected(b), 1e-7, 1e-12)
        assert np.isfinite(position.get_row_sums(lowered.latent).score).all()


def test_overflow_has_no_density():
    lowered = analyze_model(build_model(LIKELIHOODS["poisson"][0]))
    assert (
        lowered.build_position({"a": np.array(800.0), "b": np.zeros(2)}).compute_log_density(lowered.latent) == -np.inf
    )


def add_scaled_effects():
    return pt.exp(pm.Normal("log_scale")) * pm.Normal("z", shape=5)[GROUP]


# Each has the model, the variables that must move to θ, and the likelihoods.
CLASSIFICATIONS = {
    "log scale of effects": (
        lambda eta, _: pm.Poisson("y", pt.exp(eta + add_scaled_effects()), observed=COUNTS),
        "log_scale",
        "LogLinear",
    ),
    "log scale of noise": (lambda eta, _: pm.Normal("y", eta, pt.exp(pm.Normal("c")), observed=REALS), "c", ""),
    "log shape": (
        lambda eta, _: pm.Weibull("y", pt.exp(pm.Normal("c")), pt.exp(eta), observed=TIMES),
        "c",
        "LogLinear",
    ),
    "positive slopes": (
        lambda eta, _: pm.Bernoulli("y", logit_p=eta + COVARIATES @ pt.exp(pm.Normal("c", shape=3)), observed=BINARY),
        "c",
        "Logistic",
    ),
    "short Gumbel prior": (
        lambda eta, _: pm.Bernoulli("y", logit_p=eta + pm.Gumbel("c", 0, 1), observed=BINARY),
        "c",
        "Logistic",
    ),
    "long Gumbel prior": (
        lambda eta, _: pm.Bernoulli("y", logit_p=eta + pm.Gumbel("c", 0, 1, shape=ROW_COUNT), observed=BINARY),
        "",
        "LogLinear Logistic",
    ),
    "constraint": (
        lambda eta, _: (
            pm.Normal("y", eta + (c := pm.Normal("c", 1)), observed=REALS),
            pm.Potential("bound", pt.switch(c > 0, 0, -np.inf)),
        ),
        "c",
        "",
    ),
}


@pytest.mark.parametrize(**name_cases(CLASSIFICATIONS))
def test_scales_and_short_non_gaussian_priors_are_hyperparameters(case):
    define, expected_names, expected_classes = case
    lowered = analyze_model(build_model(define))
    assert {parameter.rv.name for parameter in lowered.parameters} == set(expected_names.split())
    assert list_classes(lowered) == expected_classes
    assert_same_density(lowered, scales=(0.3,))


def test_equal_rows_are_merged():
    group, counts = np.tile(GROUP, 4), np.tile(COUNTS, 4)
    with pm.Model() as model:
        eta = pm.Normal("b", 0.2, 0.7, shape=5)[group]
        pm.Poisson("y", np.tile(TIMES, 4) * pt.exp(eta), observed=counts)
        pm.Bernoulli("z", 0.5 + pt.arctan(eta) / np.pi, observed=counts > 0)
    lowered = analyze_model(model)
    assert [chunk.designs[0].row_count for chunk in lowered.latent.row_pass.chunks] == [5, 5, 5]
    assert_same_density(lowered)


def test_bounded_slopes_need_no_node_for_each_row():
    with pm.Model() as model:
        pm.Bernoulli(
            "y",
            logit_p=pm.TruncatedNormal("a", 0, 2, lower=-1) + COVARIATES @ pm.Uniform("b", -3, 3, shape=3),
            observed=BINARY,
        )
    lowered = analyze_model(model)
    assert list_classes(lowered) == "Logistic"
    assert len(lowered.latent.tape.stored) < ROW_COUNT
    assert_same_density(lowered)


LONG_COLUMN = np.random.default_rng(0).uniform(0.5, 2, 1500)
LONG_OUTCOMES = np.random.default_rng(1).gamma(2, size=1500)
# Functions of θ and of data that differ in every row, with the likelihoods that they must become.
THETA_ROWS = {
    "known weights": (lambda a, s: pm.Normal("y", a, s * LONG_COLUMN, observed=LONG_OUTCOMES), ""),
    "known variances": (
        lambda a, s: pm.Normal("y", a, pt.sqrt(s**2 + LONG_COLUMN), observed=LONG_OUTCOMES),
        "GeneralLikelihood",
    ),
    "decay": (lambda a, s: pm.Normal("y", a * pt.exp(-s * LONG_COLUMN), observed=LONG_OUTCOMES), "GeneralLikelihood"),
    "positive slope": (lambda a, s: pm.Exponential("y", pt.exp(-s * LONG_COLUMN), observed=LONG_OUTCOMES), "LogLinear"),
    "no predictor": (lambda a, s: pm.Gamma("y", s, 2 * s, observed=LONG_OUTCOMES), ""),
    "ordinal": (
        lambda a, s: pm.OrderedLogistic("y", s * LONG_COLUMN, [1, 2], observed=LONG_OUTCOMES.astype(int) % 3),
        "Logistic",
    ),
}


@pytest.mark.parametrize(**name_cases(THETA_ROWS))
def test_the_tape_does_not_grow_with_the_rows(case):
    define, expected_classes = case
    with pm.Model() as model:
        define(pm.Normal("a", 0.4, 2), pm.HalfNormal("s"))
    lowered = analyze_model(model)
    assert list_classes(lowered) == expected_classes
    assert len(lowered.latent.tape.program) < len(LONG_COLUMN)
    assert_same_density(lowered)
