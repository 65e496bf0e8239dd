"""Logarithms of the regularized incomplete gamma and beta functions, by series and continued fractions.

Each is accurate relative to its size near 0 too, so that the upper tail can be recovered from it.
"""

import math

from pymc_pg.runtime.jit import compile_cached, compile_inline

MAX_TERM_COUNT = 100_000
TOLERANCE = 1e-15
_TINY = 1e-300


@compile_inline
def _advance_fraction(numerator: float, denominator: float, c: float, d: float) -> tuple[float, float]:
    """One step of Lentz's method. The value of the continued fraction changes by the factor c × d."""
    c, d = denominator + numerator / c, denominator + numerator * d
    return c if abs(c) > _TINY else _TINY, 1 / (d if abs(d) > _TINY else _TINY)


@compile_cached
def compute_log_gamma_cdf(shape: float, x: float) -> float:
    """Return log P(shape, x)."""
    if not (shape > 0 and 0 < x < math.inf):
        return math.nan if not (shape > 0 and x >= 0) else -math.inf if x == 0 else 0.0
    log_scale = shape * math.log(x) - x - math.lgamma(shape)
    if x < shape + 1:
        term = total = 1 / shape
        for k in range(1, MAX_TERM_COUNT):
            term *= x / (shape + k)
            total += term
            if term < TOLERANCE * total:
                return log_scale + math.log(total)
        return math.nan
    c, d = 1 / _TINY, 1 / (x + 1 - shape)
    fraction = d
    for k in range(1, MAX_TERM_COUNT):
        c, d = _advance_fraction(k * (shape - k), x + 1 - shape + 2 * k, c, d)
        fraction *= c * d
        if abs(c * d - 1) < TOLERANCE:
            return math.log1p(-math.exp(log_scale) * fraction)
    return math.nan


@compile_cached
def compute_log_beta_cdf(alpha: float, beta: float, x: float) -> float:
    """Return log I_x(alpha, beta)."""
    if not (alpha > 0 and beta > 0 and 0 < x < 1):
        return math.nan if not (alpha > 0 and beta > 0 and 0 <= x <= 1) else -math.inf if x == 0 else 0.0
    log_beta = math.lgamma(alpha) + math.lgamma(beta) - math.lgamma(alpha + beta)
    log_scale = alpha * math.log(x) + beta * math.log1p(-x) - log_beta
    is_upper = x > (alpha + 1) / (alpha + beta + 2)
    a, b, y = (beta, alpha, 1 - x) if is_upper else (alpha, beta, x)
    c, d = _advance_fraction(-(a + b) * y / (a + 1), 1.0, 1 / _TINY, 1.0)
    fraction = d
    for k in range(1, MAX_TERM_COUNT):
        c, d = _advance_fraction(k * (b - k) * y / ((a + 2 * k - 1) * (a + 2 * k)), 1.0, c, d)
        fraction *= c * d
        c, d = _advance_fraction(-(a + k) * (a + b + k) * y / ((a + 2 * k) * (a + 2 * k + 1)), 1.0, c, d)
        fraction *= c * d
        if abs(c * d - 1) < TOLERANCE:
            log_tail = log_scale + math.log(fraction / a)
            return math.log1p(-math.exp(log_tail)) if is_upper else log_tail
    return math.nan
