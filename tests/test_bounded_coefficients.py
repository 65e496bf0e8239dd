"""Coefficients whose priors have bounds, which the sampler moves as hyperparameters."""

import numpy as np
import pymc as pm
import pytest
from densities import name_cases
from reference import assert_cdf, assert_moments, log_binomial, sample_on_threads
from scipy import special, stats

SUCCESSES, TRIALS = np.array([0, 3, 9, 12]), 12

# Each has the variable, given its shape, and the same distribution in SciPy.
PRIORS = {
    "HalfNormal": (lambda shape: pm.HalfNormal("b", 1.7, shape=shape), stats.halfnorm(0, 1.7)),
    "TruncatedNormal": (
        lambda shape: pm.TruncatedNormal("b", 0.4, 1.3, lower=-0.9, upper=3.0, shape=shape),
        stats.truncnorm(-1, 2, 0.4, 1.3),
    ),
    "TruncatedNormal with an upper bound": (
        lambda shape: pm.TruncatedNormal("b", 0.4, 1.3, upper=1.7, shape=shape),
        stats.truncnorm(-np.inf, 1, 0.4, 1.3),
    ),
    "Exponential": (lambda shape: pm.Exponential("b", 0.6, shape=shape), stats.expon(0, 1 / 0.6)),
    "Uniform": (lambda shape: pm.Uniform("b", -1.5, 2.5, shape=shape), stats.uniform(-1.5, 4)),
}


@pytest.mark.parametrize("count", [4, 20], ids=["Metropolis", "NUTS"])
@pytest.mark.parametrize(**name_cases(PRIORS))
def test_slopes_beside_a_shared_intercept_match_quadrature(case, count):
    """The slopes are independent given the intercept, so each marginal is a double integral."""
    add_slopes, prior = case
    with pm.Model() as model:
        logit = pm.Normal("a", -0.4, 0.3) + 0.8 * add_slopes(count)
        pm.Binomial("y", TRIALS, logit_p=logit, observed=np.resize(SUCCESSES, count))
    posterior = sample_on_threads(model, 1500).posterior
    edges = np.linspace(*prior.ppf([1e-12, 1 - 1e-12]), 4001)
    slopes, intercepts = (edges[1:] + edges[:-1]) / 2, np.linspace(-2.5, 1.5, 100)
    log_joints = prior.logpdf(slopes) + log_binomial(
        SUCCESSES[:, None, None], TRIALS, intercepts[:, None] + 0.8 * slopes
    )
    log_marginals = special.logsumexp(log_joints, axis=2).sum(axis=0) * count / len(SUCCESSES)
    weights = special.softmax(stats.norm.logpdf(intercepts, -0.4, 0.3) + log_marginals)
    assert_moments(posterior["a"], mean := weights @ intercepts, np.sqrt(weights @ (intercepts - mean) ** 2))
    for index, masses in enumerate(weights @ special.softmax(log_joints, axis=2)):
        draws = posterior["b"][..., index]
        assert_moments(draws, mean := masses @ slopes, np.sqrt(masses @ (slopes - mean) ** 2))
        for probability in (0.03, 0.97):
            assert_cdf(
                draws, np.interp(probability, np.append(0, masses.cumsum()), edges), probability, tolerance=0.002
            )
