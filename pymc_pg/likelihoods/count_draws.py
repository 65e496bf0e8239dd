"""Draws of counts for any mean. NumPy's own samplers raise an error when a mean nears the largest integer."""

import numpy as np

from pymc_pg.numerics.arrays import Floats, Ints

MAX_COUNT = 2**62  # larger counts are stored as this
MAX_EXACT_MEAN = 1e12  # above it, a Poisson distribution is normal to within 1e-6 in total variation


def draw_poisson(log_mean: Floats, rng: np.random.Generator) -> Ints:
    """Poisson draws, which saturate at `MAX_COUNT`."""
    mean = np.exp(np.minimum(log_mean, np.log(2.0 * MAX_COUNT)))
    is_large = mean > MAX_EXACT_MEAN
    counts = rng.poisson(np.where(is_large, 0.0, mean))
    counts[is_large] = np.minimum(np.rint(rng.normal(mean[is_large], np.sqrt(mean[is_large]))), MAX_COUNT)
    return counts


def draw_negative_binomial(alpha: Floats, log_odds: Floats, rng: np.random.Generator) -> Ints:
    """Draws with shape `alpha` and mean `alpha` * exp(`log_odds`), as a gamma mixture of Poisson distributions."""
    # Gamma(α) = Gamma(α + 1) U^(1/α), in logarithms because it underflows for a small α.
    log_gamma = np.log(rng.standard_gamma(alpha + 1)) - rng.standard_exponential(len(alpha)) / alpha
    return draw_poisson(log_gamma + log_odds, rng)
