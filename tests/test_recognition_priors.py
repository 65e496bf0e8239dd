"""Priors on coefficients, and on their scales."""

import numpy as np
import pymc as pm
import pytensor.sparse as pts
import pytensor.tensor as pt
import pytest
from densities import (
    COLUMN,
    FAR,
    GROUP,
    N,
    X,
    add_bernoulli,
    add_slopes,
    analyze_model,
    assert_read,
    build_model,
    build_predictor,
    name_cases,
)
from scipy import sparse
from scipy.interpolate import BSpline

MEAN = np.array([0.5, -1.0, 0.2])
COVARIANCE = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])
FIXED_PRIORS = {
    "tau": lambda: pm.Normal("b", MEAN, tau=[4.0, 0.3, 1.0]),
    "cov": lambda: pm.MvNormal("b", MEAN, cov=COVARIANCE),
    "chol": lambda: pm.MvNormal("b", MEAN, chol=np.linalg.cholesky(COVARIANCE)),
    "precision": lambda: pm.MvNormal("b", MEAN, tau=COVARIANCE),
    "cov as data": lambda: pm.MvNormal("b", pm.Data("mean", MEAN), cov=pm.Data("cov", COVARIANCE)),
    "matrix normal": lambda: pm.MatrixNormal("b", np.zeros((3, 2)), rowcov=COVARIANCE, colcov=COVARIANCE[:2, :2])[:, 0],
    "flat": lambda: pm.Flat("b", shape=3),
    "zero sum": lambda: pm.ZeroSumNormal("b", 1.5, shape=3),
    "student": lambda: pm.StudentT("b", 3, mu=MEAN, sigma=2.5),
    "student by lam": lambda: pm.StudentT("b", [3, 4.5, 7], lam=0.3),
    "cauchy": lambda: pm.Cauchy("b", MEAN, 2.5),
    "laplace": lambda: pm.Laplace("b", MEAN, 0.7),
    "logistic": lambda: pm.Logistic("b", MEAN, 2),
    "initval": lambda: pm.Normal("b", initval=MEAN, shape=3),
    "initval from the prior": lambda: pm.Normal("b", initval="prior", shape=3),
}


@pytest.mark.parametrize(**name_cases(FIXED_PRIORS))
def test_fixed_priors(case):
    assert_read(build_model(lambda: add_bernoulli(X @ case())), "b", scales=FAR)


SCALES = {
    "HalfNormal": lambda: pm.HalfNormal("s", 1.5),
    "HalfCauchy": lambda: pm.HalfCauchy("s", 2),
    "HalfStudentT": lambda: pm.HalfStudentT("s", nu=3, sigma=2),
    "Exponential": lambda: pm.Exponential("s", 2),
    "Gamma": lambda: pm.Gamma("s", 2, 3),
    "InverseGamma": lambda: pt.sqrt(pm.InverseGamma("s", 3, 2)),
    "LogNormal": lambda: pm.LogNormal("s", 0.2, 0.5),
    "Uniform": lambda: pm.Uniform("s", 0, 5),
    "Beta": lambda: pm.Beta("s", 2, 3),
    "Weibull": lambda: pm.Weibull("s", 2, 1.5),
    "ChiSquared": lambda: pm.ChiSquared("s", 3),
    "Wald": lambda: pm.Wald("s", 1, 2),
    "Pareto": lambda: pm.Pareto("s", 3, 0.5),
    "Triangular": lambda: pm.Triangular("s", lower=0, c=1, upper=3),
    "HalfFlat": lambda: pm.HalfFlat("s"),
    "TruncatedNormal": lambda: pm.TruncatedNormal("s", 0.5, 1, lower=0),
    "TruncatedNormal on both sides": lambda: pm.TruncatedNormal("s", 0.5, 1, lower=0.1, upper=3),
    "Truncated Cauchy": lambda: pm.Truncated("s", pm.Cauchy.dist(0, 1), lower=0),
    "Truncated StudentT": lambda: pm.Truncated("s", pm.StudentT.dist(3), lower=0),
    "Truncated Gamma": lambda: pm.Truncated("s", pm.Gamma.dist(2, 1), upper=4),
    "Truncated Exponential": lambda: pm.Truncated("s", pm.Exponential.dist(1), lower=0.1, upper=4),
    "exp of Normal": lambda: pt.exp(pm.Normal("s")),
    "softplus of Normal": lambda: pt.softplus(pm.Normal("s")),
    "abs of Normal": lambda: abs(pm.Normal("s", 1)),
    "Dirichlet": lambda: pt.sqrt(pm.Dirichlet("s", np.full(4, 2.0))),
}


@pytest.mark.parametrize(**name_cases(SCALES))
def test_the_step_takes_the_scale(case):
    assert_read(build_model(lambda: add_bernoulli(pm.Normal("u", 0.3, case(), shape=4)[GROUP])), "u")


def build_scale(name="s", **kwargs):
    return pm.HalfNormal(name, 1.5, **kwargs)


def build_standard_normal(shape=4):
    return pm.Normal("u", shape=shape)


def build_correlated(centered):
    chol, _, _ = pm.LKJCholeskyCov("chol", n=3, eta=2, sd_dist=pm.Exponential.dist(1, shape=3))
    effects = (
        pm.MvNormal("u", add_slopes(), chol=chol, shape=(4, 3))
        if centered
        else add_slopes() + (chol @ build_standard_normal((3, 4))).T
    )
    return (effects[GROUP] * X).sum(-1)


def build_ring(size):
    return np.roll(np.eye(size, dtype=int), 1, 0) + np.roll(np.eye(size, dtype=int), -1, 0)


def build_bym2():
    share = pm.Beta("share", 2, 2)
    return build_scale() * (
        pt.sqrt(1 - share) * build_standard_normal(N) + pt.sqrt(share / 0.7) * pm.ICAR("b", W=build_ring(N))
    )


def build_car(neighbors):
    return pm.CAR("u", np.full(N, 0.2), neighbors, pm.Beta("alpha", 2, 2), pm.Gamma("tau", 2, 2))


def build_spline():
    basis = BSpline.design_matrix(COLUMN, np.linspace(-8, 8, 12), 3).toarray()
    return basis @ pm.GaussianRandomWalk("u", sigma=build_scale(), init_dist=pm.Normal.dist(), shape=8)


def build_hsgp(kernel, parametrization):
    covariance = build_scale() ** 2 * kernel(1, ls=pm.InverseGamma("length", 5, 5))
    return pm.gp.HSGP(m=[8], c=1.5, cov_func=covariance, parametrization=parametrization).prior("f", X[:, :1])


def build_latent_gp():
    covariance = build_scale() ** 2 * pm.gp.cov.ExpQuad(1, ls=0.1) + pm.gp.cov.WhiteNoise(0.3)
    return pm.gp.Latent(cov_func=covariance).prior("f", X[:, :1])


def build_horseshoe(centered, regularized=False):
    overall, local = pm.HalfStudentT("overall", nu=2, sigma=0.5), pm.HalfCauchy("local", 1, shape=6)
    if regularized:
        slab = pm.InverseGamma("slab", 2, 2)
        local = local * pt.sqrt(slab / (slab + overall**2 * local**2))
    return np.c_[X, X**2] @ (
        pm.Normal("u", 0, overall * local) if centered else build_standard_normal(6) * overall * local
    )


INITIAL_DISTRIBUTION = {"init_dist": pm.Normal.dist(0, 2)}
HIERARCHIES = {
    "scaled before indexing": (lambda: (build_scale() * build_standard_normal())[GROUP], "u"),
    "scaled after indexing": (lambda: build_standard_normal()[GROUP] * build_scale(), "u"),
    "scaled column": (lambda: (build_scale() * COLUMN) * build_standard_normal()[GROUP], "u"),
    "precision": (lambda: pm.Normal("u", tau=pm.Gamma("tau", 2, 2), shape=4)[GROUP], "u"),
    "group mean": (lambda: pm.Normal("u", pm.Normal("b", 1, 2), build_scale(), shape=4)[GROUP], "u b"),
    "group predictors": (lambda: pm.Normal("u", X[:4] @ add_slopes(), build_scale())[GROUP], "u b"),
    "nested": (
        lambda: pm.Normal("b", (build_scale("t") * build_standard_normal(2))[[0, 0, 1, 1]], build_scale())[GROUP],
        "u b",
    ),
    "crossed": (
        lambda: (
            build_scale() * build_standard_normal()[GROUP]
            + pm.Normal("b", 0, build_scale("t"), shape=3)[np.arange(N) % 3]
        ),
        "u b",
    ),
    "empty groups": (lambda: pm.Normal("u", 0, build_scale(), shape=9)[GROUP], "u"),
    "one group": (lambda: pm.Normal("u", 0, build_scale(), shape=1)[0 * GROUP], "u"),
    "independent slopes": (lambda: ((build_scale(shape=3) * build_standard_normal((4, 3)))[GROUP] * X).sum(1), "u"),
    "LKJ, centered": (lambda: build_correlated(True), "u b"),
    "LKJ, non-centered": (lambda: build_correlated(False), "u b"),
    "scaled covariance": (lambda: X @ pm.MvNormal("u", MEAN, cov=build_scale() * COVARIANCE), "u"),
    "scaled precision": (lambda: X @ pm.MvNormal("u", MEAN, tau=build_scale() * COVARIANCE), "u"),
    "zero sum": (lambda: pm.ZeroSumNormal("u", build_scale(), shape=4)[GROUP], "u"),
    "zero sum by rows": (lambda: pm.ZeroSumNormal("u", build_scale(), shape=(3, 4)).ravel(), "u"),
    "zero sum, two axes": (lambda: pm.ZeroSumNormal("u", build_scale(), n_zerosum_axes=2, shape=(3, 4)).ravel(), "u"),
    "zero sum of one": (lambda: pm.ZeroSumNormal("u", shape=1)[0 * GROUP] + build_predictor(), "a b"),
    "random walk": (
        lambda: pm.GaussianRandomWalk("u", pm.Normal("b"), build_scale(), shape=N, **INITIAL_DISTRIBUTION),
        "u b",
    ),
    "cumsum": (lambda: pt.cumsum(build_scale() * build_standard_normal(N)), "u"),
    "long cumsum": (lambda: pt.cumsum(0.1 + build_scale() * build_standard_normal(5 * N))[::5], "u"),
    "long cumsum of columns": (
        lambda: (build_scale() * build_standard_normal((3, 20)).cumsum(axis=-1))[:, ::5].ravel(),
        "u",
    ),
    "long flat cumsum": (lambda: build_standard_normal((3, 20)).cumsum()[::5], "u"),
    "double cumsum": (lambda: 0.1 * build_scale() * build_standard_normal(3 * N).cumsum().cumsum()[::3], "u"),
    "AR(1)": (
        lambda: pm.AR("u", pm.Uniform("rho", -1, 1, shape=1), build_scale(), shape=N, **INITIAL_DISTRIBUTION),
        "u",
    ),
    "AR(2)": (
        lambda: pm.AR("u", pm.Normal("rho", 0, 0.3, shape=3), constant=True, shape=N, **INITIAL_DISTRIBUTION),
        "u",
    ),
    "ICAR": (lambda: pm.ICAR("u", W=build_ring(N), sigma=build_scale()), "u"),
    "long ICAR": (lambda: pm.ICAR("u", W=build_ring(5 * N), sigma=build_scale())[::5], "u"),
    "BYM2": (build_bym2, "u b"),
    "CAR": (lambda: build_car(build_ring(N)), "u"),
    "sparse CAR": (lambda: build_car(pts.as_sparse_variable(sparse.csr_matrix(build_ring(N), dtype=float))), "u"),
    "spline": (build_spline, "u"),
    "HSGP": (lambda: build_hsgp(pm.gp.cov.Matern52, "noncentered"), "f_hsgp_coeffs"),
    "centered HSGP": (lambda: build_hsgp(pm.gp.cov.Matern32, "centered"), "f_hsgp_coeffs"),
    "latent GP": (build_latent_gp, "f_rotated_"),
    "student effects": (lambda: pm.StudentT("u", pm.Gamma("nu", 2, 0.1), sigma=build_scale(), shape=4)[GROUP], "u"),
    "lasso": (lambda: X @ pm.Laplace("u", pm.Normal("b"), build_scale(), shape=3), "u b"),
    "centered horseshoe": (lambda: build_horseshoe(True), "u"),
    "horseshoe": (lambda: build_horseshoe(False), "u"),
    "regularized horseshoe": (lambda: build_horseshoe(False, True), "u"),
    "centered regularized horseshoe": (lambda: build_horseshoe(True, True), "u"),
}


@pytest.mark.parametrize(**name_cases(HIERARCHIES))
def test_hierarchies(case):
    logit, coefficients = case
    model = build_model(lambda: add_bernoulli(logit()))
    assert_read(model, coefficients, scales=FAR)


NOT_GAUSSIAN = {
    "LogNormal": lambda: pm.LogNormal("c"),
    "Gumbel": lambda: pm.Gumbel("c", 0, 1),
    "SkewNormal": lambda: pm.SkewNormal("c", alpha=2),
    "HalfNormal without its transform": lambda: pm.HalfNormal("c", 3, default_transform=None),
    "TruncatedNormal without its transform": lambda: pm.TruncatedNormal("c", lower=-50, default_transform=None),
    "ordered": lambda: pm.Normal("c", [-1, 1], transform=pm.distributions.transforms.ordered)[GROUP % 2],
    "mixture": lambda: pm.NormalMixture("c", [0.3, 0.7], [-1, 1], 1.0),
}


@pytest.mark.parametrize(**name_cases(NOT_GAUSSIAN))
def test_other_priors_make_a_hyperparameter(case):
    assert_read(build_model(lambda: add_bernoulli(build_predictor() + case() * COLUMN)), "a b")


LEVEL_COUNT = 3000
LONG_PRIORS = {
    "zero sum": lambda: pm.ZeroSumNormal("u", build_scale(), shape=LEVEL_COUNT),
    "zero sum, two axes": lambda: pm.ZeroSumNormal("u", build_scale(), n_zerosum_axes=2, shape=(50, 60)).ravel(),
    "cumsum": lambda: pt.cumsum(build_scale() * build_standard_normal(LEVEL_COUNT)),
    "random walk": lambda: pm.GaussianRandomWalk("u", sigma=build_scale(), shape=LEVEL_COUNT, **INITIAL_DISTRIBUTION),
    "ICAR": lambda: pm.ICAR("u", W=build_ring(LEVEL_COUNT // 4), sigma=build_scale()),
}


@pytest.mark.parametrize(**name_cases(LONG_PRIORS))
def test_structured_priors_stay_sparse(case):
    def define_model():
        effects = case()
        pm.Bernoulli("y", logit_p=effects, observed=np.arange(int(effects.shape[0].eval(mode="FAST_COMPILE"))) % 2)

    latent = analyze_model(build_model(define_model)).latent
    assert latent.pattern.nnz < 20 * latent.size
