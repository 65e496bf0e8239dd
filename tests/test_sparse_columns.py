"""Two centered columns that differ from their usual value in the same five rows, spread over two likelihoods."""

import numpy as np
import pymc as pm
import pytest
from reference import assert_matches_quadrature, log_binomial, sample_by_step

import pymc_pg as pg
from pymc_pg.mcmc import plan
from pymc_pg.mcmc.kernels import sparse_columns

RARE_ROWS = [3, 17, 18, 41, 55]
RAW = np.zeros((60, 2))
RAW[RARE_ROWS] = [[1, 2], [1, 2], [1, 5], [2, 4], [1, 1]]
X = np.column_stack([np.ones(60), (RAW - RAW.mean(axis=0)) / [0.8, 1.7]])
Y = np.where(np.isin(np.arange(60), RARE_ROWS), np.arange(60) == 17, np.arange(60) % 3)
MEAN = np.array([-0.4, 0.5, -0.3])
COVARIANCE = np.array([[0.5, 0.3, -0.1], [0.3, 2.0, 0.6], [-0.1, 0.6, 1.2]])


@pytest.fixture(autouse=True)
def however_small(monkeypatch):
    monkeypatch.setattr(sparse_columns, "MIN_PASS_COST_NS", 0)


def build_sparse_model():
    with pm.Model() as model:
        logit = X @ pm.MvNormal("b", MEAN, COVARIANCE) + 0.2
        pm.Binomial("first", 3, logit_p=logit[:40], observed=Y[:40])
        pm.NegativeBinomial("second", mu=pm.math.exp(logit[40:]), alpha=2.5, observed=Y[40:])
    return model


def log_density(*coefficients):
    b = np.stack(coefficients, axis=-1)
    total = -0.5 * ((b - MEAN) @ np.linalg.inv(COVARIANCE) * (b - MEAN)).sum(axis=-1)
    for row, (x, y) in enumerate(zip(X, Y, strict=True)):
        total += log_binomial(y, 3, b @ x + 0.2) if row < 40 else log_binomial(y, y + 2.5, b @ x + 0.2 - np.log(2.5))
    return total


def assert_right():
    draws = sample_by_step(build_sparse_model(), 3000).posterior["b"].to_numpy()
    assert_matches_quadrature(np.moveaxis(draws, 2, 0), log_density, (-2.5, 1), (-6, 6), (-7, 4))


def test_the_moves_keep_the_posterior():
    found = pg.PolyaGammaGibbs(model=build_sparse_model()).assignment.plan.sparse_directions
    assert len(found.offset) == len(RARE_ROWS)
    assert len(found.widths) == 2 + 3
    assert_right()


def test_a_wrong_prior_in_the_moves_is_seen(monkeypatch):
    def drop_correlations(model):
        found = sparse_columns.find_sparse_directions(model)
        return found.replace(curvature=np.diag(found.curvature.diagonal()))

    monkeypatch.setattr(plan, "find_sparse_directions", drop_correlations)
    with pytest.raises(AssertionError, match="±"):
        assert_right()


@pytest.mark.parametrize(
    "slopes",
    [lambda: pm.Normal("b", 0, pm.HalfNormal("s"), shape=2), lambda: pm.Normal("b", shape=2) * pm.HalfNormal("s")],
    ids=["in the prior", "in the predictor"],
)
def test_coefficients_with_a_learned_scale_are_left_out(slopes):
    with pm.Model():
        pm.Binomial("y", 3, logit_p=pm.Normal("a") + RAW @ slopes(), observed=Y)
        assert pg.PolyaGammaGibbs().assignment.plan.sparse_directions is None
