"""Parameters of a likelihood that have many dimensions become predictors, and so have gradients."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from densities import (
    COLUMN,
    COUNTS,
    GROUP,
    Y,
    assert_same_density,
    assert_same_gradient,
    build_model,
    build_predictor,
    name_cases,
)
from reference import assert_cdf, assert_moments, both_interfaces
from scipy import stats

import pymc_pg as pg


def add_positive():
    return pm.Gamma("s", 3, 1.2, shape=4)[GROUP]


def define_guessing():
    floor = pm.Beta("c", 5, 17, shape=4)[GROUP]
    pm.Bernoulli("y", floor + (1 - floor) * pt.sigmoid(build_predictor()), observed=Y)


LIKELIHOODS = {
    "guessing": define_guessing,
    "dispersion": lambda: pm.NegativeBinomial("y", mu=pt.exp(build_predictor()), alpha=add_positive(), observed=COUNTS),
    "degrees of freedom": lambda: pm.StudentT("y", nu=add_positive(), mu=build_predictor(), sigma=1.4, observed=COLUMN),
    "shape": lambda: pm.Gamma("y", alpha=add_positive(), beta=pt.exp(build_predictor()), observed=COUNTS + 0.5),
    "exposure": lambda: pm.Poisson("y", add_positive() * pt.exp(build_predictor()), observed=COUNTS),
    "concentration": lambda: pm.Beta(
        "y", mu=pt.sigmoid(build_predictor()), nu=add_positive(), observed=(COUNTS + 1) / 8
    ),
}


@pytest.mark.parametrize(**name_cases(LIKELIHOODS))
def test_density_and_gradient(case):
    lowered = pg.PolyaGammaGibbs(model=build_model(case)).assignment.lowered
    assert_same_density(lowered)
    assert_same_gradient(lowered)


def test_a_mixture_component_of_zero_density_in_some_rows():
    with pm.Model() as model:
        components = [
            pm.Uniform.dist(-3, pm.Normal("upper", 0.3, 0.2) * np.ones(12)),
            pm.Normal.dist(build_predictor()),
        ]
        pm.Mixture("y", pm.Dirichlet("w", [2, 3], shape=(4, 2))[GROUP], components, observed=COLUMN)
    assert_same_density(pg.PolyaGammaGibbs(model=model).assignment.lowered)


@both_interfaces
def test_twenty_guessing_parameters(sample):
    successes, offsets = 3 + np.arange(20) % 9, np.linspace(-2, 1, 20)
    with pm.Model() as model:
        floor = pm.Beta("c", 2, 6, shape=20)
        p = floor + (1 - floor) * pt.sigmoid(offsets + pm.Normal("b", -0.3, 0.6, shape=20))
        pm.Binomial("y", 12, p, observed=successes)
    draws = sample(model, 1000).posterior["c"]
    grid, b = np.linspace(0, 1, 2001)[1:-1], np.linspace(-4, 4, 201)[:, None]
    for item in (0, 8, 18):
        p = grid + (1 - grid) / (1 + np.exp(-offsets[item] - b))
        likelihood = (stats.binom.pmf(successes[item], 12, p) * stats.norm.pdf(b, -0.3, 0.6)).sum(axis=0)
        weights = likelihood * stats.beta.pdf(grid, 2, 6)
        mean = np.average(grid, weights=weights)
        assert_moments(draws[..., item], mean, np.sqrt(np.average((grid - mean) ** 2, weights=weights)))
        assert_cdf(draws[..., item], np.interp(0.05, weights.cumsum() / weights.sum(), grid), 0.05, 0.002)


def test_a_flat_prior_is_checked_without_the_added_predictors():
    def define_model(counts):
        pm.NegativeBinomial("y", mu=pt.exp(pm.Flat("a")), alpha=add_positive(), observed=counts)

    assert len(pg.PolyaGammaGibbs(model=build_model(lambda: define_model(COUNTS))).vars) == 2
    with pytest.raises(pg.ImproperPosteriorError, match="is improper"):
        pg.PolyaGammaGibbs(model=build_model(lambda: define_model(0 * COUNTS)))
