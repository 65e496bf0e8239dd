"""Missing outcomes are drawn from their predictive distribution, for any mean."""

import numpy as np
import pymc as pm
import pytest
from densities import name_cases
from reference import assert_matches_quadrature, assert_moments, sample_on_threads
from scipy import stats

import pymc_pg as pg
from pymc_pg.frontend.analysis import lower_model
from pymc_pg.likelihoods.count_draws import MAX_COUNT

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")

COUNTS = np.array([3, 1, np.nan, np.nan])
LEVELS = np.array([0, 0, 1, 0])


def build_count_model():
    with pm.Model() as model:
        log_mean, alpha = pm.Normal("b", 0, 20, shape=2), pm.Gamma("alpha", 4, 2)
        pm.NegativeBinomial("y", mu=pm.math.exp(log_mean[LEVELS]), alpha=alpha, observed=COUNTS)
    return model


def test_missing_count_in_an_empty_level_follows_its_wide_prior():
    model = build_count_model()
    step, point, draws = pg.PolyaGammaGibbs(model=model, rng=0), model.initial_point(), []
    for _ in range(1000):
        point, _ = step.step(point)
        draws.append(point["y_unobserved"][0])
    assert min(draws) == 0
    assert max(draws) == MAX_COUNT
    assert np.mean(np.array(draws) > np.exp(25)) == pytest.approx(stats.norm.sf(25.3, 0, 20), abs=0.04)


def test_batch_uses_the_parameters_of_each_draw():
    lowered, draw_count = lower_model(build_count_model()), 20_000
    xs, alphas = np.tile([[1.0, 35.0], [3.0, -1.0]], (draw_count, 1)), np.tile([[0.5], [6.0]], (draw_count, 1))
    draws = lowered.impute_batch(xs, np.log(alphas), np.random.default_rng(0))["y_unobserved"]
    for k in range(2):
        alpha = alphas[k, 0]
        for outcomes, mean in zip(draws[k::2].T, np.exp(xs[k, ::-1]), strict=True):
            for threshold in np.floor([mean / 3, mean, 2 * mean]):
                expected = stats.nbinom.cdf(threshold, alpha, alpha / (alpha + mean))
                assert np.mean(outcomes <= threshold) == pytest.approx(expected, abs=2 / np.sqrt(draw_count))


def test_batch_of_categorical_outcomes_has_the_class_probabilities():
    with pm.Model() as model:
        pm.Categorical("y", logit_p=pm.Normal("b", shape=3), observed=np.array([0, np.nan, 2, np.nan]))
    probabilities = np.array([0.2, 0.1, 0.7])
    xs = np.tile(np.log(probabilities), (5000, 1))
    draws = lower_model(model).impute_batch(xs, np.zeros((5000, 0)), np.random.default_rng(0))["y_unobserved"]
    assert draws.shape == (5000, 2)
    assert np.bincount(draws.ravel()) / draws.size == pytest.approx(probabilities, abs=0.02)


IS_MISSING = np.array([0, 0, 1])
OUTCOMES = [1, 2, np.nan]
# In each, the parameter of the missing outcome is valid only for t > -0.5, and the other outcomes do not depend on t.
RESTRICTED_PARAMETERS = {
    "normal": lambda b, t: pm.Normal("y", b, 0.5 + t * IS_MISSING, observed=OUTCOMES),
    "gamma": lambda b, t: pm.Gamma("y", 0.5 + t * IS_MISSING, pm.math.exp(b), observed=OUTCOMES),
    "poisson": lambda b, t: pm.Poisson("y", 0.5 + t * IS_MISSING, observed=OUTCOMES),
    "negative binomial": lambda b, t: pm.NegativeBinomial("y", pm.math.exp(b), 0.5 + t * IS_MISSING, observed=OUTCOMES),
}


@pytest.mark.parametrize(**name_cases(RESTRICTED_PARAMETERS))
def test_a_missing_outcome_keeps_its_parameters_valid(case):
    with pm.Model() as model:
        case(pm.Normal("b"), pm.Normal("t", 0.2, 1.4))
    assert "Missing outcomes" in pg.explain(model)
    expected = stats.truncnorm(-0.5, np.inf, 0.2, 1.4)
    assert_moments(sample_on_threads(model).posterior["t"], expected.mean(), expected.std())


def test_a_transform_restricts_a_missing_outcome():
    with pm.Model() as model:
        mean = pm.Normal("mean", 0.2, 1.4)
        pm.Normal("y", mean, observed=[-1.0, np.nan], default_transform=pm.distributions.transforms.log)
    posterior = sample_on_threads(model).posterior
    assert (posterior["y_unobserved"] > 0).all()
    assert_matches_quadrature(
        [posterior["mean"]],
        lambda mean: stats.norm.logpdf(mean, 0.2, 1.4) + stats.norm.logpdf(-1, mean) + stats.norm.logcdf(mean),
        (-7, 7),
    )
