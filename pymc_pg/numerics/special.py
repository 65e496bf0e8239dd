"""exp and log as polynomials, to double precision or nearly. LLVM vectorizes these; it cannot vectorize libm's."""

import math

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from pymc_pg.runtime.jit import compile_inline

_TERM_COUNT = 12
_LOG_2 = math.log(2)


def _economize_series(series: list[float], low: float, high: float) -> tuple[float, ...]:
    """Fold a power series' later terms into its first, by their Chebyshev interpolant between `low` and `high`."""
    later = Polynomial([0] * _TERM_COUNT + series[_TERM_COUNT:])
    correction = Chebyshev.interpolate(later, _TERM_COUNT - 1, [low, high]).convert(kind=Polynomial)
    return tuple(np.add(series[:_TERM_COUNT], correction.coef).tolist())


_EXP_SERIES = _economize_series([1 / math.factorial(power) for power in range(20)], -_LOG_2 / 2, _LOG_2 / 2)
_ARTANH_SERIES = _economize_series([2 / power for power in range(1, 40, 2)], 0, 1 / 9)


@compile_inline
def _evaluate_polynomial(c: tuple[float, ...], x: float) -> float:
    """Σ c[k] xᵏ for 12 terms, as two chains of products. A loop here would stop the caller's from vectorizing."""
    square = x * x
    even = c[0] + square * (c[2] + square * (c[4] + square * (c[6] + square * (c[8] + square * c[10]))))
    odd = c[1] + square * (c[3] + square * (c[5] + square * (c[7] + square * (c[9] + square * c[11]))))
    return even + x * odd


@compile_inline
def exp_negative(x: float) -> float:
    """exp(−x) for x ≥ 0. It stops falling at about 1e-300."""
    x = x if x < 690 else 690.0
    halvings = np.rint(x * (1 / _LOG_2))
    scale = np.int64(np.float64(2.0**52 + 1023 - halvings).view(np.int64) << 52).view(np.float64)
    return scale * _evaluate_polynomial(_EXP_SERIES, halvings * _LOG_2 - x)


@compile_inline
def log_one_plus(x: float) -> float:
    """log(1 + x) for 0 ≤ x ≤ 1, as 2 artanh(x / (2 + x))."""
    ratio = x / (2 + x)
    return ratio * _evaluate_polynomial(_ARTANH_SERIES, ratio * ratio)


@compile_inline
def log_positive(x: float) -> float:
    """log(x) for a finite x of at least 1e-300."""
    bits = np.float64(x).view(np.int64)
    mantissa = np.int64((bits & (2**52 - 1)) | (1023 << 52)).view(np.float64)
    return np.int32((bits >> 52) - 1023) * _LOG_2 + log_one_plus(mantissa - 1)
