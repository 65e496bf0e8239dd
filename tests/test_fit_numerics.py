"""The fast paths of the fits, each against the direct calculation."""

from unittest import mock

import numba
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_expit
from threadpoolctl import threadpool_info

import pymc_pg as pg
from pymc_pg.approximation import nested
from pymc_pg.approximation.marginal import ThetaMarginal
from pymc_pg.fitting.lowered_target import LoweredTarget
from pymc_pg.frontend.analysis import lower_model
from pymc_pg.latent.model import Position
from pymc_pg.likelihoods.logistic import Logistic
from pymc_pg.numerics.special import exp_negative, log_one_plus
from pymc_pg.rows.likelihood import PerRow
from pymc_pg.runtime import resources as threads

pytestmark = pytest.mark.filterwarnings("ignore::pymc_pg.PoorFitWarning")


def build_crossed_model(row_count, likelihood="bernoulli", is_centered=False):
    rng, rows = np.random.default_rng(0), np.arange(row_count)
    with pm.Model() as model:
        scale = pm.HalfNormal("s")
        if is_centered:
            people = pm.Normal("people", pm.Normal("mean", 1, 2), scale, shape=30)
        else:
            people = scale * pm.Normal("people", shape=30)
        eta = people[rng.integers(30, size=row_count)] + pm.Normal("items", -0.5, 0.7, shape=8)[rows % 8]
        eta += rng.normal(size=(row_count, 3)) @ pm.StudentT("b", nu=4, sigma=2, shape=3) + rng.normal(size=row_count)
        if likelihood == "bernoulli":
            pm.Bernoulli("y", logit_p=eta, observed=rng.random(row_count) < 0.3)
        elif likelihood == "binomial":
            pm.Binomial("y", n=rows % 4, logit_p=eta, observed=rng.binomial(rows % 4, 0.3))
        elif likelihood == "counts":
            pm.NegativeBinomial("y", mu=pm.math.exp(eta), alpha=scale, observed=rng.poisson(2, row_count))
        else:
            pm.Categorical("y", logit_p=eta[:, None] * [0, 1, -0.5], observed=rng.integers(3, size=row_count))
    return model


def test_the_polynomials_have_double_precision():
    points = np.random.default_rng(0).random(3000) ** 4
    odds, logs = np.array([*map(numba.njit(lambda x: (exp_negative(2 * x), log_one_plus(x))), points)]).T
    np.testing.assert_allclose(odds, np.exp(-2 * points), rtol=1e-15)
    np.testing.assert_allclose(logs, np.log1p(points), rtol=1e-15)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    row_count=st.sampled_from([0, 1, 7, 992, 993, 5000]),
    scale=st.sampled_from([0, 1e-9, 1, 30, 1e3, 1e18]),
    trials=st.sampled_from([1, 0.5, 9]),
    is_separated=st.booleans(),
)
def test_many_draws_of_a_logistic_likelihood(row_count, scale, trials, is_separated):
    rng = np.random.default_rng(row_count)
    successes = rng.random(row_count) if trials == 1 and not is_separated else trials * (rng.random(row_count) < 0.4)
    logits = scale * rng.normal(size=(3, row_count))
    if is_separated:
        logits = np.where(successes > 0, abs(logits), -abs(logits))
    failures = trials - successes
    actual = Logistic(PerRow(successes), PerRow(failures)).compute_log_densities(logits[:, None], np.ones((3, 1)))
    expected = log_expit(logits) @ successes + log_expit(-logits) @ failures
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-14 * row_count)


@pytest.mark.parametrize("likelihood", ["bernoulli", "binomial", "counts", "categorical"])
def test_densities_in_tiles_are_those_of_single_positions(likelihood):
    target, rng = LoweredTarget(lower_model(build_crossed_model(30_000, likelihood))), np.random.default_rng(1)
    thetas, xs, latent = rng.normal(size=(45, 1)), rng.normal(size=(45, target.effect_count)), target.lowered.latent
    positions = [
        Position(latent.tape.evaluate_nodes(theta), np.append(x, 1)) for theta, x in zip(thetas, xs, strict=True)
    ]
    np.testing.assert_allclose(
        target.compute_log_densities(thetas, xs),
        [position.compute_log_density(latent) for position in positions],
        rtol=1e-12,
    )


def test_a_fit_does_not_depend_on_the_thread_count_and_restores_that_of_blas():
    model, results = build_crossed_model(3000), []
    pg.fit_laplace(model)
    before = threadpool_info()
    for thread_count in (1, 3):
        with mock.patch.object(threads, "count_cores", return_value=thread_count):
            results.append(pg.fit_laplace(model, random_seed=1)["fit"].to_dataset())
    xr.testing.assert_identical(*results)
    assert threadpool_info() == before


@pytest.mark.parametrize("failing_index", range(4))
def test_an_error_on_any_thread_reaches_the_caller(failing_index):
    with mock.patch.object(threads, "count_cores", return_value=3), pytest.raises(ZeroDivisionError):
        threads.map_parallel(divmod, [(1, k - failing_index) for k in range(4)])


@pytest.mark.parametrize("reuses_factors", [False, True])
def test_warm_starts_find_the_modes_that_cold_ones_do(reuses_factors):
    target = LoweredTarget(lower_model(build_crossed_model(600)))
    target.is_factor_expensive = reuses_factors
    marginal = ThetaMarginal(target, target.initial_theta, target.find_modes(target.initial_theta, target.initial_x))
    for theta in np.array([[0.01], [-0.2], [2.0], [-9.0], [4.0], [0.02]]):
        assert marginal.evaluate_log_density(theta) == pytest.approx(
            target.find_mode(theta, target.initial_x).log_mass, abs=1e-3
        )


def test_every_draw_of_one_hyperparameter_has_a_near_design_point():
    draws = np.random.default_rng(0).standard_t(3, (5000, 1))
    indices = nested.choose_design_points(draws[:0], draws)
    assert len(indices) < 150
    assert abs(draws - draws[indices].T).min(axis=1).max() < nested.CELL_WIDTH


@pytest.mark.parametrize("refit_budget_ns", [0, np.inf], ids=["shared Gaussians", "shared surrogates"])
@pytest.mark.parametrize("is_centered", [False, True])
def test_shared_solves_keep_the_spread_of_the_effects(is_centered, refit_budget_ns, monkeypatch):
    """Against ten times as many solves, with the same noise: overall, and in each tail of the scale."""
    model = build_crossed_model(120, is_centered=is_centered)
    monkeypatch.setattr(nested, "REFIT_BUDGET_NS", refit_budget_ns)
    shared = pg.fit_laplace(model, random_seed=1, importance_draws=1000)["posterior"].to_dataset()
    monkeypatch.setattr(nested, "REFIT_BUDGET_NS", 0)
    monkeypatch.setattr(nested, "SHARED_DESIGN_BUDGET_NS", 1e12)
    monkeypatch.setattr(nested, "CELL_WIDTH", nested.CELL_WIDTH / 10)
    separate = pg.fit_laplace(model, random_seed=1, importance_draws=1000)["posterior"].to_dataset()

    order = np.argsort(separate["s"].to_numpy()[0])
    for draws in (order, order[:50], order[-50:]):
        actual, expected = (
            np.hstack([posterior[name][0, draws] for name in ("people", "items")]) for posterior in (shared, separate)
        )
        np.testing.assert_allclose(actual.std(axis=0), expected.std(axis=0), rtol=0.03)
        np.testing.assert_allclose((actual - expected).mean(axis=0) / expected.std(axis=0), 0, atol=0.03)
        np.testing.assert_allclose(np.corrcoef(actual.T), np.corrcoef(expected.T), atol=0.03)
