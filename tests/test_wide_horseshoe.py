"""A horseshoe on more columns than rows, whose best columns get sweeps of their own."""

import numpy as np
import pymc as pm
from reference import assert_cdf, sample_on_threads
from scipy.special import expit

import pymc_pg as pg

ROW_COUNT, COLUMN_COUNT, SIGNAL_COLUMN = 8, 210, 77


def test_the_posterior_matches_weighted_draws_of_the_prior():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(ROW_COUNT, COLUMN_COUNT)), np.arange(ROW_COUNT) % 2
    X[:, SIGNAL_COLUMN] = 6 * (2 * y - 1)
    with pm.Model() as model:
        scales = pm.HalfNormal("tau", 0.03) * pm.HalfCauchy("lambda", 1, shape=COLUMN_COUNT)
        pm.Bernoulli("y", logit_p=X @ (scales * pm.Normal("z", shape=COLUMN_COUNT)) + 0.3, observed=y)
    (scan,) = pg.PolyaGammaGibbs(model=model).assignment.plan.scans
    assert SIGNAL_COLUMN in scan.screened_scales.coefficients
    posterior = sample_on_threads(model, 800, tune=100).posterior

    taus = abs(rng.normal(0, 0.03, 100_000))
    lambdas, zs = abs(rng.standard_cauchy((len(taus), COLUMN_COUNT))), rng.normal(size=(len(taus), COLUMN_COUNT))
    weights = expit((2 * y - 1) * (taus[:, None] * (lambdas * zs) @ X.T + 0.3)).prod(axis=1)
    pairs = [(posterior["tau"], taus)]
    pairs += [
        (posterior[name][..., SIGNAL_COLUMN], draws[:, SIGNAL_COLUMN])
        for name, draws in (("lambda", lambdas), ("z", zs))
    ]
    for actual, expected in pairs:
        for level in (0.1, 0.5, 0.9):
            assert_cdf(actual, np.quantile(expected, level, weights=weights, method="inverted_cdf"), level)
