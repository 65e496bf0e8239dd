"""Each kind of factor, its selected inverse and the gradient in θ, against dense linear algebra and differences."""

import numpy as np
import pymc as pm
import pytest
from scipy.special import expit
from test_fit_numerics import build_crossed_model

import pymc_pg as pg
from pymc_pg.api.ep import EXPECTATION_PROPAGATION
from pymc_pg.approximation import sites, solver
from pymc_pg.approximation.marginal import ThetaMarginal
from pymc_pg.fitting.lowered_target import LoweredTarget
from pymc_pg.frontend.analysis import lower_model
from pymc_pg.latent.iterative import IterativePlan
from pymc_pg.latent.schur import SchurPlan


def build_wide_model():
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        logits = rng.normal(size=(12, 250)) @ pm.Normal("b", 0.02, pm.HalfNormal("s", 0.2), shape=250)
        pm.Bernoulli("y", logit_p=logits, observed=np.arange(12) % 2)
    return model


def build_correlated_slopes():
    rng, groups = np.random.default_rng(0), np.arange(200) % 40
    with pm.Model() as model:
        chol, _, _ = pm.LKJCholeskyCov("chol", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
        effects = pm.Normal("mean", 0.3, 2, shape=3) + pm.Normal("z", shape=(40, 3)) @ chol.T
        pm.Binomial("y", n=9, logit_p=(effects[groups] * rng.normal(size=(200, 3))).sum(axis=1), observed=groups % 9)
    return model


def build_random_walk():
    with pm.Model() as model:
        logits = pm.GaussianRandomWalk("u", 0.01, pm.HalfNormal("s"), init_dist=pm.Normal.dist(), shape=90)
        pm.Binomial("y", n=9, logit_p=logits + pm.Normal("b"), observed=np.arange(90) // 10)
    return model


def build_gaussian_process():
    points = np.linspace(0, 1, 60)
    root = np.linalg.cholesky(np.exp(-abs(points - points[:, None]) / 0.3))
    with pm.Model() as model:
        logits = pm.MvNormal("f", np.full(60, 0.2), chol=pm.HalfNormal("s") * root)
        pm.Binomial("y", n=5, logit_p=logits, observed=np.arange(60) // 12)
    return model


MODELS = {
    "process": build_gaussian_process,
    "crossed": lambda: build_crossed_model(120),
    "centered": lambda: build_crossed_model(120, is_centered=True),
    "softmax": lambda: build_crossed_model(120, "categorical"),
    "wide": build_wide_model,
    "slopes": build_correlated_slopes,
    "walk": build_random_walk,
}


@pytest.mark.parametrize(
    ("name", "plan"), [(name, None) for name in MODELS] + [(name, SchurPlan) for name in ("centered", "softmax")]
)
def test_row_covariances_are_those_of_the_dense_inverse(name, plan, monkeypatch):
    if plan:
        monkeypatch.setattr(solver, "plan_factor", plan)
    target = LoweredTarget(lower_model(MODELS[name]()))
    factor, latent = target.find_mode(target.initial_theta + 0.3, target.initial_x).factor, target.lowered.latent
    covariance = np.linalg.inv(factor.multiply_precision(np.eye(latent.size)))
    root = factor.solve_upper(np.eye(latent.size))
    np.testing.assert_allclose(root.T @ root, covariance, atol=1e-9)
    assert -2 * factor.log_determinant == pytest.approx(np.linalg.slogdet(covariance)[1])
    loading = latent.loading.evaluate_matrix(factor.node_values, latent.size + 1).toarray()[:, :-1]
    for index, chunk in enumerate(latent.row_pass.chunks):
        designs = [design.to_scipy(len(loading)) @ loading for design in chunk.designs]
        expected = [
            (left @ covariance * right).sum(axis=1) for k, left in enumerate(designs) for right in designs[: k + 1]
        ]
        np.testing.assert_allclose(factor.compute_row_covariances(index), expected, atol=1e-9)


@pytest.mark.parametrize("name", ["centered", "wide", "slopes", "walk", "process"])
def test_the_gradient_is_that_of_the_evidence(name, monkeypatch):
    monkeypatch.setattr(sites, "EP_TOLERANCE", 2e-3)
    monkeypatch.setattr(sites, "MAX_SKEWNESS_TERM", 0)
    target = LoweredTarget(lower_model(MODELS[name]()), EXPECTATION_PROPAGATION)
    theta = target.initial_theta + np.linspace(-0.4, 0.3, len(target.initial_theta))
    marginal = ThetaMarginal(target, theta, target.find_modes(theta, target.initial_x))
    steps = 0.01 * np.eye(len(theta))
    expected = [
        (marginal.evaluate_log_density(theta + step) - marginal.evaluate_log_density(theta - step)) / 0.02
        for step in steps
    ]
    actual = target.compute_gradient(theta, marginal.find_conditional(theta).components[0])
    assert actual == pytest.approx(expected, abs=0.03)


def test_iterative_solves_give_the_posterior_of_exact_ones(monkeypatch):
    rng = np.random.default_rng(0)
    people, items, x = rng.integers(250, size=5000), rng.integers(100, size=5000), rng.normal(size=5000)
    outcomes = rng.random(5000) < expit(-1 + x + rng.normal(size=250)[people] + rng.normal(0, 0.6, 100)[items])
    with pm.Model():
        logits = pm.Normal("a", 0.5, 3) + pm.Normal("b", 0, 2) * x
        logits += pm.Normal("people", 0, pm.HalfNormal("s"), shape=250)[people]
        logits += pm.Normal("items", 0, pm.HalfNormal("t"), shape=100)[items]
        pm.Bernoulli("y", logit_p=logits, observed=outcomes)
        expected = pg.fit_laplace(random_seed=1)["fit"]
        monkeypatch.setattr(solver, "plan_factor", IterativePlan)
        actual = pg.fit_laplace(random_seed=1)["fit"]
    sds = [np.sqrt(np.diag(fit["covariance_matrix"])) for fit in (actual, expected)]
    shifts = (actual["mean_vector"] - expected["mean_vector"]).to_numpy() / sds[1]
    assert np.abs(shifts).max() < 4.5 * np.sqrt(2 / 1000)
    assert np.abs(np.log(sds[0] / sds[1])).max() < 4.5 * np.sqrt(1 / 1000)
    assert float(actual["log_marginal_likelihood"]) == pytest.approx(
        float(expected["log_marginal_likelihood"]), abs=0.3
    )
    assert not actual.attrs.get("warning")
    assert "determinant" in actual["log_marginal_likelihood_is"].attrs["reason"]
