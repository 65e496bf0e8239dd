"""Random small models with vague, heavy-tailed or conflicting priors, against quadrature.

Set PYMC_PG_POSTERIORS for a longer run, and PYMC_PG_SEED for other models.
"""

import os

import numpy as np
import pymc as pm
import pytest
from reference import assert_cdf, log_binomial, sample_by_step, sample_on_threads
from scipy import special, stats

FIRST_SEED = 10_000 * int(os.environ.get("PYMC_PG_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("PYMC_PG_POSTERIORS", 8)))
LEVELS = (0.05, 0.3, 0.7, 0.95)


def draw_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_counts(rng, size):
    """Return successes and trials, of which some are all successes or all failures."""
    trials = np.exp(rng.uniform(0, np.log(3000), size)).astype(int) + 1
    return rng.binomial(trials, special.expit(rng.normal(0, 3, size))), trials


def build_grid(center, scale, point_count, extent=16):
    """Return points whose spacing grows with the distance from `center`."""
    return center + scale * np.sinh(np.linspace(-extent, extent, point_count))


def build_logit_grid(successes, trials, point_count):
    failures = trials - successes
    center, scale = np.log((successes + 0.5) / (failures + 0.5)), np.sqrt(1 / (successes + 0.5) + 1 / (failures + 0.5))
    return build_grid(center, scale, point_count, extent=9)


def compute_widths(grid):
    """Return the weights of the trapezoid rule along the last axis."""
    return np.diff(grid, prepend=grid[..., :1]) / 2 + np.diff(grid, append=grid[..., -1:]) / 2


def assert_quantiles(samples, points, weights):
    """Compare each of `samples` with the distribution that puts `weights` on the cells around `points`."""
    order = np.argsort(points, axis=None)
    points, weights = points.ravel()[order], weights.ravel()[order] / weights.sum()
    for level in LEVELS:
        for draws in samples:
            assert_cdf(draws, np.interp(level, weights.cumsum() - weights / 2, points), level, tolerance=0.004)


def draw_coefficient_prior(rng, name):
    location, scale = rng.normal(0, 2) * rng.integers(2), draw_log_uniform(rng, 0.003, 100)
    match rng.integers(5):
        case 0:
            return pm.Normal(name, location, 10 * scale), stats.norm(location, 10 * scale)
        case 1:
            return pm.Cauchy(name, location, scale), stats.cauchy(location, scale)
        case 2:
            return pm.Laplace(name, location, 10 * scale), stats.laplace(location, 10 * scale)
    nu = draw_log_uniform(rng, 1.5, 15)
    return pm.StudentT(name, nu, mu=location, sigma=scale), stats.t(nu, location, scale)


@pytest.mark.parametrize("seed", SEEDS)
def test_two_coefficients(seed):
    rng = np.random.default_rng(seed)
    successes, trials = draw_counts(rng, 2)
    with pm.Model() as model:
        (a, a_prior), (b, b_prior) = (draw_coefficient_prior(rng, name) for name in "ab")
        pm.Binomial("y", trials, logit_p=a + b * np.array([0, 1]), observed=successes)
    posteriors = [run(model, random_seed=seed).posterior for run in (sample_by_step, sample_on_threads)]

    first, second = (build_logit_grid(*counts, 200) for counts in zip(successes, trials, strict=True))
    a_grid, b_grid = (build_grid(prior.median(), prior.ppf(0.75) - prior.median(), 400) for prior in (a_prior, b_prior))
    a_grid = np.unique([*a_grid, *first, *(second - b_prior.median()), *np.linspace(-12, 12, 600)])[:, None]
    offsets = rng.uniform(0, 24 / 700, a_grid.shape)  # so that the cells of different rows do not align
    b_grid = np.sort(np.hstack([b_grid + 0 * a_grid, np.linspace(-12, 12, 700) + offsets, second - a_grid]))
    log_density = a_prior.logpdf(a_grid) + b_prior.logpdf(b_grid) + log_binomial(successes[0], trials[0], a_grid)
    log_density += log_binomial(successes[1], trials[1], a_grid + b_grid)
    weights = np.exp(log_density - log_density.max()) * compute_widths(b_grid) * compute_widths(a_grid.T).T
    assert_quantiles([posterior["a"] for posterior in posteriors], a_grid, weights.sum(axis=1))
    assert_quantiles([posterior["b"] for posterior in posteriors], b_grid, weights)


def draw_scale_prior(rng):
    """Return a scale, and the log density of its logarithm up to a constant."""
    shape, scale = draw_log_uniform(rng, 0.005, 2), draw_log_uniform(rng, 0.01, 30)
    match rng.integers(6):
        case 0:
            return pm.Gamma("scale", shape, shape), lambda t: shape * (t - np.exp(t))
        case 1:
            return pm.Gamma("scale", shape, shape) ** -0.5, lambda t: shape * (-2 * t - np.exp(-2 * t))
        case 2:
            return pm.LogNormal("scale", np.log(scale), 1 / shape**0.5), lambda t: -shape * (t - np.log(scale)) ** 2 / 2
        case 3:
            return pm.HalfCauchy("scale", scale), lambda t: t - np.logaddexp(0, 2 * (t - np.log(scale)))
        case 4:
            return pm.InverseGamma("scale", shape, shape) ** 0.5, lambda t: shape * (-2 * t - np.exp(-2 * t))
    return pm.Exponential("scale", 1 / scale), lambda t: t - np.exp(t) / scale


@pytest.mark.parametrize("seed", SEEDS)
def test_a_hierarchy(seed):
    rng = np.random.default_rng(seed)
    group_count, location, width = int(rng.integers(3, 6)), rng.normal(0, 2), draw_log_uniform(rng, 0.2, 5)
    trials = np.full(group_count, int(draw_log_uniform(rng, 5, 300)))
    logits = rng.normal(rng.normal(0, 1.5), draw_log_uniform(rng, 0.05, 2), group_count)
    successes = rng.binomial(trials, special.expit(logits))
    successes[:2] = successes[:2].clip(1, trials[0] - 1)  # so that the upper tail of the scale is within the grid
    with pm.Model() as model:
        mu, (sigma, log_prior) = pm.Normal("mu", location, width), draw_scale_prior(rng)
        pm.Deterministic("sigma", sigma)
        eta = (
            pm.Normal("u", mu, sigma, shape=group_count)
            if rng.integers(2)
            else mu + sigma * pm.Normal("z", shape=group_count)
        )
        pm.Binomial("y", trials, logit_p=eta, observed=successes)
    posteriors = [run(model, random_seed=seed).posterior for run in (sample_by_step, sample_on_threads)]

    pooled = build_logit_grid(successes.sum(), trials.sum(), 140)
    mu_grid = np.unique([*pooled[abs(pooled - location) < 8 * width], *(location + width * np.linspace(-8, 8, 90))])
    log_sigmas = np.concatenate([-np.geomspace(3000, 8.3, 80), np.linspace(-8, 10, 120)])
    with np.errstate(over="ignore"):
        log_density = stats.norm.logpdf(mu_grid, location, width) + log_prior(log_sigmas)[:, None]
    sigmas, indices = np.unique(np.exp(log_sigmas.clip(-9)), return_inverse=True)  # below that, the groups are alike
    log_likelihoods = np.zeros((len(sigmas), len(mu_grid)))
    for row, sigma in zip(log_likelihoods, sigmas, strict=True):
        for counts in zip(successes, trials, strict=True):
            z = (build_logit_grid(*counts, 60) - mu_grid[:, None]) / sigma
            z = np.sort(np.hstack([z.clip(-30, 30), np.linspace(-8, 8, 40) + 0 * mu_grid[:, None]]))
            terms = log_binomial(*counts, mu_grid[:, None] + sigma * z) - z**2 / 2
            peaks = terms.max(axis=1)
            row += peaks + np.log((np.exp(terms - peaks[:, None]) * compute_widths(z)).sum(axis=1) + 1e-300)
    log_density += log_likelihoods[indices]
    weights = np.exp(log_density - log_density.max()) * compute_widths(mu_grid) * compute_widths(log_sigmas)[:, None]
    assert_quantiles([posterior["mu"] for posterior in posteriors], mu_grid, weights.sum(axis=0))
    assert_quantiles(
        [np.log(posterior["sigma"] + 1e-320) for posterior in posteriors], log_sigmas.clip(-730), weights.sum(axis=1)
    )
