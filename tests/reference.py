"""Sample through PyMC, and compare the draws with an independent answer in units of Monte Carlo error."""

import arviz as az
import numpy as np
import pymc as pm
import pytest

import pymc_pg as pg

MAX_Z_SCORE = 4.5
QUIET = {"progressbar": False, "compute_convergence_checks": False}

both_samplers = pytest.mark.parametrize("boost", [True, False], ids=["boosted", "textbook"])


def sample_by_step(model, draws=2000, *, boost=True, is_complete=True, **settings):
    """Draws by the step. If `is_complete`, it must leave no variable to another sampler."""
    step = pg.PolyaGammaGibbs(model=model, boost=boost)
    assert not is_complete or set(step.vars) == set(model.value_vars)
    settings = {"chains": 2, "cores": 1, "tune": 120, "random_seed": 1} | QUIET | settings
    return pm.sample(draws, step=step, model=model, **settings)


def sample_on_threads(model, draws=2000, **settings):
    """Draws by `pg.sample`, with its own choice of warmup length."""
    return pg.sample(draws, model=model, **{"chains": 2, "cores": 1, "random_seed": 1, "quiet": True} | settings)


both_interfaces = pytest.mark.parametrize("sample", [sample_by_step, sample_on_threads], ids=["step", "driver"])


def sample_by_nuts(model, draws=2000):
    return pm.sample(
        draws, tune=600, chains=2, cores=1, nuts_sampler="pymc", target_accept=0.95, model=model, random_seed=2, **QUIET
    )


def estimate_mean(values, min_ess=200):
    """For draws shaped (chain, draw). A chain that barely moves must not pass by having a wide error."""
    ess = float(az.ess(values, method="mean"))
    assert ess > min_ess
    return values.mean(), values.std() / np.sqrt(ess)


def assert_mean(values, expected):
    actual, error = estimate_mean(np.asarray(values, float))
    assert abs(actual - expected) < MAX_Z_SCORE * error, f"{actual} ± {error}, not {expected}"


def assert_cdf(draws, value, expected, tolerance=0.0):
    """The fraction of a scalar's draws below `value`. `tolerance` is the error of `expected`."""
    is_below = np.asarray(draws) < value
    ess = float(az.ess(is_below.astype(float), method="mean"))
    assert ess > 100
    error = np.sqrt(expected * (1 - expected) / ess)
    assert abs(is_below.mean() - expected) < MAX_Z_SCORE * error + tolerance, (
        f"{is_below.mean()} ± {error}, not {expected}"
    )


def assert_moments(draws, mean, sd):
    """The mean and the variance of a scalar."""
    draws = np.asarray(draws, float)
    draws = draws.reshape(draws.shape[:2])
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, sd**2)


def assert_matches_quadrature(draws, log_density, *ranges, point_count=None):
    """The means, variances and covariances of scalars, whose `log_density` takes one array for each."""
    point_count = point_count or round(4e5 ** (1 / len(ranges)))
    grids = np.meshgrid(*(np.linspace(*ends, point_count) for ends in ranges), indexing="ij")
    log_weights = log_density(*grids)
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    means = [(weights * grid).sum() for grid in grids]
    centered = [np.asarray(values, float) - mean for values, mean in zip(draws, means, strict=True)]
    for i, deviations in enumerate(centered):
        assert_mean(deviations, 0)
        for j in range(i + 1):
            assert_mean(deviations * centered[j], (weights * (grids[i] - means[i]) * (grids[j] - means[j])).sum())


def flatten_draws(result, names):
    arrays = [result.posterior[name].to_numpy().astype(float) for name in names]
    return np.concatenate([array.reshape(*array.shape[:2], -1) for array in arrays], axis=2)


def assert_same_posterior(actual, expected, names):
    """The location and spread of every element, and its dependence on its neighbor and on the first element.

    The elements are mapped by tanh first, so that heavy tails cannot distort the error estimates.
    """
    actual, expected = flatten_draws(actual, names), flatten_draws(expected, names)
    lower, center, upper = np.quantile(expected, [0.16, 0.5, 0.84], axis=(0, 1))
    statistics = []
    for draws in (actual, expected):
        bounded = np.tanh((draws - center) / (upper - lower))
        partners = [1, bounded, np.roll(bounded, 1, axis=2), bounded[..., :1]]
        features = np.concatenate([bounded * partner for partner in partners], axis=2)
        statistics.append(np.array([estimate_mean(values, 100) for values in np.moveaxis(features, 2, 0)]).T)
    (first, first_error), (second, second_error) = statistics
    assert np.max(np.abs(first - second) / np.hypot(first_error, second_error)) < MAX_Z_SCORE


def log_binomial(successes, trials, logit):
    return successes * logit - trials * np.logaddexp(0, logit)
