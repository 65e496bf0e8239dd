"""The terms and the initial point of a model equal PyMC's, and are built without rewriting or compiling."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from densities import COLUMN, COUNTS, UNCOMPILED, X, add_bernoulli, build_model, name_cases

from pymc_pg.frontend.analysis import lower_model
from pymc_pg.frontend.model_graph import ModelGraph

POSITIVE = np.abs(COLUMN) * (COUNTS > 1)


def build_correlated_effects():
    factor = pm.LKJCholeskyCov("factor", n=3, eta=2, sd_dist=pm.Exponential.dist(1.0))[0]
    add_bernoulli(X @ pm.MvNormal("b", 0, chol=factor) + X @ (factor @ pm.Normal("z", shape=3)))


# Each takes a real and a positive variable.
DISTRIBUTIONS = {
    "zero-inflated": lambda a, s: pm.ZeroInflatedPoisson("y", pm.math.sigmoid(a), s, observed=COUNTS),
    "hurdle count": lambda a, s: pm.HurdleNegativeBinomial("y", pm.math.sigmoid(a), mu=s, alpha=2, observed=COUNTS),
    "hurdle": lambda a, s: pm.HurdleGamma("y", pm.math.sigmoid(a), alpha=s, beta=2, observed=POSITIVE),
    "mixture": lambda a, s: pm.NormalMixture("y", [0.3, 0.7], a * np.array([1, -1]), s, observed=COLUMN),
    "censored": lambda a, s: pm.Censored("y", pm.Normal.dist(a, s), -0.5, 0.5, observed=COLUMN.clip(-0.5, 0.5)),
    "right-censored": lambda a, s: pm.Censored("y", pm.Weibull.dist(s, a**2), None, 1 + COUNTS, observed=1 + GAPS),
    "censored count": lambda a, s: pm.Censored("y", pm.Poisson.dist(s), None, 3, observed=COUNTS.clip(0, 3)),
    "truncated": lambda a, s: pm.Truncated("y", pm.Poisson.dist(s), lower=1, observed=1 + COUNTS),
    "truncated prior": lambda a, s: pm.Truncated("y", pm.StudentT.dist(3, a, sigma=s), lower=0.5, shape=2),
    "custom": lambda a, s: pm.CustomDist("y", a, logp=lambda y, a: -abs(y - a), observed=COLUMN),
    "walk": lambda a, s: pm.GaussianRandomWalk("y", a, s, init_dist=pm.Normal.dist(a, 2), shape=(2, 5)),
    "multivariate walk": lambda a, s: pm.MvGaussianRandomWalk(
        "y", a * np.ones(3), cov=s * X.T @ X, init_dist=pm.MvNormal.dist(0, np.eye(3)), shape=(2, 4, 3)
    ),
    "autoregression": lambda a, s: pm.AR("y", [0.5, 0.1], s, init_dist=pm.Normal.dist(a), steps=pytensor.shared(4)),
    "interval": lambda a, s: pm.Uniform("y", a, a + s, shape=6),
    "initial value": lambda a, s: pm.Beta("y", s, 2, shape=2, initval=np.array([0.2, 0.9])),
    "correlated effects": lambda a, s: build_correlated_effects(),
}
GAPS = np.minimum(COUNTS, 2)


@pytest.mark.parametrize(**name_cases(DISTRIBUTIONS))
def test_terms_and_initial_point_equal_pymc_without_compiling(case, monkeypatch):
    model = build_model(lambda: case(pm.Normal("a", 0.4), pm.Gamma("s", 3, 2)))
    with monkeypatch.context() as patch:
        patch.delattr("pymc_pg.frontend.model_graph.transformed_conditional_logp")
        patch.delattr("pytensor.compile.maker.FunctionMaker.create")
        graph = ModelGraph(model)
    with pytensor.config.change_flags(cxx=""):
        expected_point, compute_logp = model.initial_point(), model.compile_logp(mode=UNCOMPILED)
    rng, point = np.random.default_rng(0), {}
    for name, expected in expected_point.items():
        np.testing.assert_allclose(graph.initial_point[name], expected, rtol=1e-6, strict=True)
        point[name] = np.asarray(expected + rng.normal(0, 0.3, expected.shape))
    evaluate = graph.build_evaluator(point)
    assert sum(evaluate(term).sum() for term in graph.terms.values()) == pytest.approx(compute_logp(point), rel=1e-7)


def test_lowering_correlated_effects_compiles_nothing(monkeypatch):
    model = build_model(build_correlated_effects)
    monkeypatch.delattr("pytensor.compile.maker.FunctionMaker.create")
    assert {variable.rv.name for variable in lower_model(model).coefficients} == {"b", "z"}
