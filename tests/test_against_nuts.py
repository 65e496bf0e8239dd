"""Hierarchies and structured priors, which have too many dimensions for quadrature."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from reference import assert_same_posterior, sample_by_nuts, sample_by_step
from scipy.interpolate import BSpline

N = 8
TIME = np.linspace(0, 1, N)
SUCCESSES = np.array([9, 14, 22, 31, 27, 16, 12, 24])
RING = np.roll(np.eye(N, dtype=int), 1, axis=0) + np.roll(np.eye(N, dtype=int), -1, axis=0)
REGION, SEASON = np.arange(N) // 2, np.arange(N) % 2


def add_scale(name="s"):
    return pm.LogNormal(name, -0.3, 0.4)


def add_outcomes(logit):
    pm.Binomial("y", 40, logit_p=logit, observed=SUCCESSES)


def define_zero_sum():
    add_outcomes(pm.Normal("a", 0.4, 0.8) + pm.ZeroSumNormal("u", add_scale(), shape=N))


def define_random_walk():
    add_outcomes(pm.GaussianRandomWalk("u", mu=0.1, sigma=add_scale(), init_dist=pm.Normal.dist(-0.5, 2), steps=N - 1))


def define_cumulative_sum():
    add_outcomes(pm.Normal("a", -0.5, 2) + pt.cumsum(add_scale() * pm.Normal("z", 0.1, shape=N)))


def define_autoregression():
    rho = pm.Uniform("rho", -1, 1, shape=1)
    add_outcomes(pm.AR("u", rho, sigma=add_scale(), init_dist=pm.Normal.dist(-0.5, 2), steps=N - 1, ar_order=1))


def define_icar():
    add_outcomes(pm.Normal("a", 0.4, 0.8) + add_scale() * pm.ICAR("u", W=RING, zero_sum_stdev=0.05))


def define_car():
    add_outcomes(pm.CAR("u", mu=np.full(N, 0.3), W=RING.astype(float), alpha=pm.Beta("alpha", 2, 2), tau=add_scale()))


def define_spline():
    basis = BSpline.design_matrix(TIME, np.r_[0, 0, 0, 0, 0.5, 1, 1, 1, 1], 3).toarray()
    add_outcomes(basis @ pm.Normal("w", pm.Normal("m", 0.4, 0.8), 2 * add_scale(), shape=5))


def define_gaussian_process():
    covariance = add_scale() ** 2 * pm.gp.cov.ExpQuad(1, ls=pm.LogNormal("length", -1.5, 0.3))
    add_outcomes(pm.gp.HSGP(m=[7], c=1.5, cov_func=covariance).prior("f", X=TIME[:, None]))


def define_nested_and_crossed():
    """With a group-level predictor, and a region that has no rows."""
    mean = pm.Normal("m", 0.4, 0.8) + pm.Normal("g", -0.2, 0.5) * np.linspace(-1, 1, 5)
    region = pm.Normal("region", mean, add_scale("s_region"))
    site = pm.Normal("site", region[REGION], add_scale("s_site"))
    add_outcomes(site + pm.Normal("season", shape=2)[SEASON] * add_scale("s_season"))


def define_correlated_slopes():
    chol = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.LogNormal.dist(-0.3, 0.4))[0]
    u = (chol @ pm.Normal("z", shape=(2, 4))).T + np.array([0.3, -0.2])
    add_outcomes(u[REGION, 0] + u[REGION, 1] * (2 * SEASON - 1))


def define_grouped_classes():
    u = pm.Normal("u", 0.2, add_scale(), shape=(4, 2))[REGION]
    counts = np.column_stack([SUCCESSES // 2, SUCCESSES - SUCCESSES // 2, 40 - SUCCESSES])
    pm.Multinomial("y", 40, pm.math.softmax(pt.concatenate([u, np.zeros((N, 1))], axis=1), axis=1), observed=counts)


def define_grouped_counts():
    mean = pt.exp(pm.Normal("a", 2, 1) + (add_scale() * pm.Normal("z", shape=4))[REGION])
    pm.NegativeBinomial("y", mu=mean, alpha=pm.Gamma("alpha", 4, 0.5), observed=SUCCESSES)


def define_item_response():
    answers = np.random.default_rng(0).integers(0, 7, (5, 3))
    gap = pm.Normal("ability", shape=(5, 1)) - pm.Normal("difficulty", 0.3, 1.2, shape=3)
    pm.Binomial("y", 6, logit_p=pm.LogNormal("slope", 0, 0.4, shape=3) * gap, observed=answers)


def define_many_scales():
    u = pm.Normal("z", shape=(2, 20)) * pm.LogNormal("s", -1.5, 0.3, shape=20)
    add_outcomes(np.random.default_rng(0).normal(size=(N, 40)) @ u.ravel())


MODELS = [
    define_zero_sum,
    define_random_walk,
    define_cumulative_sum,
    define_autoregression,
    define_icar,
    define_car,
    define_spline,
    define_gaussian_process,
    define_nested_and_crossed,
    define_correlated_slopes,
    define_grouped_classes,
    define_grouped_counts,
    define_item_response,
    define_many_scales,
]


@pytest.mark.parametrize("define", MODELS)
def test_the_posterior_is_the_one_that_nuts_finds(define):
    with pm.Model() as model:
        define()
    actual = sample_by_step(model, tune=300)
    assert_same_posterior(actual, sample_by_nuts(model), [rv.name for rv in model.free_RVs])
