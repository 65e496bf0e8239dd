"""A scale that is computed in an integer or Boolean dtype, sampled through the public interface."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from reference import assert_moments, log_binomial, sample_by_step
from scipy import stats

# Each has the graph of the scale, and the same function of an array of draws.
SCALES = {
    "truncating sum": (lambda s: (s + 0.5).sum(dtype="int64"), lambda s: np.floor((s + 0.5).sum(axis=1))),
    "boolean dot": (lambda s: pt.dot(s > 0.5, s > 0.2), lambda s: (s > 0.5).any(axis=1)),
}


@pytest.mark.parametrize("name", SCALES)
def test_the_posterior_follows_the_dtype(name):
    """The second row has an offset of 20, where PyMC's own formula has lost most of its digits."""
    build_scale, compute_scale = SCALES[name]
    with pm.Model() as model:
        logit = build_scale(pm.HalfNormal("s", shape=2)) * pm.Normal("a", 0.4, 1.3) * np.array([1, 0]) + np.array(
            [0, 20]
        )
        pm.Binomial("y", 20, logit_p=logit, observed=[18, 20])
    scales, counts = np.unique(compute_scale(abs(np.random.default_rng(0).normal(size=(10**6, 2)))), return_counts=True)
    grid = np.linspace(-7, 8, 3001)
    weights = counts @ np.exp(log_binomial(18, 20, np.outer(scales, grid))) * stats.norm.pdf(grid, 0.4, 1.3)
    mean = np.average(grid, weights=weights)
    draws = sample_by_step(model, 4000, is_complete=False).posterior["a"]
    assert_moments(draws, mean, np.sqrt(np.average((grid - mean) ** 2, weights=weights)))
