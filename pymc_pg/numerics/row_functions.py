"""Special functions over their whole domains, with their derivatives, free of branches so that LLVM vectorizes them.

Overflow gives infinity and an invalid argument gives NaN, either of which rejects a proposal.
"""

import math
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev
from scipy import special

from pymc_pg.numerics.special import log_one_plus
from pymc_pg.runtime.jit import compile_inline

_LOG_2 = math.log(2)
_LOG_SQRT_2PI = math.log(2 * math.pi) / 2
INVERSE_SQRT_2PI = 1 / math.sqrt(2 * math.pi)
_TAIL_SCALE = 5.0
_STIRLING_SHIFT = 8.0


def _fit_normal_tail() -> tuple[float, ...]:
    """Return a polynomial in (z − c) / (z + c) for (z + c) Φ(−z) exp(z² / 2), with c = _TAIL_SCALE.

    That is smooth for all z ≥ 0 (Shepherd and Laframboise 1981).
    """

    def compute_smooth_tail(t: Any) -> Any:
        z = _TAIL_SCALE * (1 + t) / (1 - t)
        return (z + _TAIL_SCALE) * special.erfcx(z / math.sqrt(2)) / 2

    return tuple(chebyshev.cheb2poly(chebyshev.chebinterpolate(compute_smooth_tail, 19)).tolist())


_TAIL_SERIES = _fit_normal_tail()
_EXPM1_SERIES = tuple(1 / math.factorial(power + 1) for power in range(12))


@compile_inline
def _evaluate_cubic(c: tuple[float, ...], start: int, x: float) -> float:
    return c[start] + x * (c[start + 1] + x * (c[start + 2] + x * c[start + 3]))


@compile_inline
def compute_exp_and_expm1(x: float) -> tuple[float, float]:
    """Return exp(x) and exp(x) − 1."""
    doublings = np.rint((min(x, 709.0) if x > -708 else -708.0) * (1 / _LOG_2))
    scale = np.int64(np.float64(2.0**52 + 1023 + doublings).view(np.int64) << 52).view(np.float64)
    r, c = x - doublings * _LOG_2, _EXPM1_SERIES
    r4 = (r * r) * (r * r)
    excess = r * (_evaluate_cubic(c, 0, r) + r4 * (_evaluate_cubic(c, 4, r) + r4 * _evaluate_cubic(c, 8, r)))
    value = math.inf if x > 709 else 0.0 if x < -708 else scale + scale * excess
    return value, excess if doublings == 0 else value - 1


@compile_inline
def compute_exp(x: float) -> float:
    return compute_exp_and_expm1(x)[0]


@compile_inline
def compute_log_near_one(x: float, excess: float) -> float:
    """Return log(x), given `excess` = x − 1 to full precision. A subnormal x counts as 1e-308."""
    bits = np.float64(x).view(np.int64)
    mantissa = np.int64((bits & (2**52 - 1)) | (1023 << 52)).view(np.float64)
    is_near = abs(excess) < 0.25
    value = log_one_plus(excess if is_near else mantissa - 1)
    value += 0.0 if is_near else np.int32((bits >> 52) - 1023) * _LOG_2
    return (value if x < math.inf else x) if x > 0 else -math.inf if x == 0 else math.nan


@compile_inline
def compute_log(x: float) -> float:
    return compute_log_near_one(x, x - 1)


@compile_inline
def compute_log1mexp(x: float) -> tuple[float, float]:
    """Return log(1 − exp(x)) and its derivative."""
    value, excess = compute_exp_and_expm1(x)
    return compute_log_near_one(-excess, -value), value / excess


@compile_inline
def compute_log_sigmoid(x: float) -> tuple[float, float]:
    """Return log σ(x) and its derivative."""
    odds = compute_exp(-abs(x))
    return (x if x < 0 else 0.0) - log_one_plus(odds), (1.0 if x < 0 else odds) / (1 + odds)


@compile_inline
def compute_scaled_normal_tail(z: float) -> float:
    """Return Φ(−z) exp(z² / 2), for z ≥ 0."""
    reciprocal, c = 1 / (z + _TAIL_SCALE), _TAIL_SERIES
    t = 1 - 2 * _TAIL_SCALE * reciprocal
    t4 = (t * t) * (t * t)
    high = _evaluate_cubic(c, 8, t) + t4 * (_evaluate_cubic(c, 12, t) + t4 * _evaluate_cubic(c, 16, t))
    return reciprocal * (_evaluate_cubic(c, 0, t) + t4 * (_evaluate_cubic(c, 4, t) + t4 * high))


@compile_inline
def compute_normal_cdf(z: float) -> tuple[float, float]:
    """Return Φ(z) and its derivative."""
    kernel = compute_exp(-0.5 * z * z)
    tail = compute_scaled_normal_tail(abs(z)) * kernel
    return tail if z < 0 else 1 - tail, INVERSE_SQRT_2PI * kernel


@compile_inline
def compute_log_normal_cdf(z: float) -> tuple[float, float]:
    """Return log Φ(z) and its derivative."""
    half_square = 0.5 * z * z
    kernel, scaled_tail = compute_exp(-half_square), compute_scaled_normal_tail(abs(z))
    tail = scaled_tail * kernel
    argument = scaled_tail if z < 0 else 1 - tail
    value = compute_log_near_one(argument, 1.0 if z < 0 else -tail) - (half_square if z < 0 else 0.0)
    return value, INVERSE_SQRT_2PI * (1.0 if z < 0 else kernel) / argument


@compile_inline
def compute_log_gamma(x: float) -> tuple[float, float]:
    """Return log Γ(x) and its derivative for x > 0, by Stirling's series. A small x is first shifted upward."""
    is_small = x < _STIRLING_SHIFT
    pair = x * (x + 7)  # the product of x + k and x + 7 − k is this plus 0, 6, 10 or 12
    first, second = pair * (pair + 6), (pair + 10) * (pair + 12)
    product = first * second if is_small else 1.0
    slope = (2 * x + 7) * ((2 * pair + 6) * second + (2 * pair + 22) * first) if is_small else 0.0
    z = x + _STIRLING_SHIFT if is_small else x
    log_z, r = compute_log(z), 1 / z
    s = r * r
    series = 1 / 12 + s * (-1 / 360 + s * (1 / 1260 + s * (-1 / 1680 + s * (1 / 1188 - s * (691 / 360360)))))
    derivative_series = 1 / 12 + s * (-1 / 120 + s * (1 / 252 + s * (-1 / 240 + s * (1 / 132))))
    value = (z - 0.5) * log_z - z + _LOG_SQRT_2PI + r * series - compute_log(product)
    return value, log_z - 0.5 * r - s * derivative_series - slope / product
