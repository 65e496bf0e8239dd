"""Exact draws of PG(b, z) for b below 1, as an inverse Gaussian plus a few jumps.

PG(b, z) is infinitely divisible. Its Lévy density is b Σ exp(−λₖx) / x, with λₖ = 2π²(k − ½)² + z²/2.
That exceeds b exp(−λ₁x) / √(8πx³), which belongs to an inverse Gaussian, by

    b h(x) exp(−λ₁x) / √x,    h(x) = Σ exp(−(λₖ − λ₁)x) / √x − 1 / (√(8π) x).

h is positive, bounded and free of z. So the rest is a Poisson number of gamma jumps of shape ½, thinned by h.
"""

import math

from pymc_pg.numerics.random import (
    RngState,
    draw_normal,
    draw_relative_inverse_gaussian,
    draw_uniform,
)
from pymc_pg.runtime.jit import compile_inline

MAX_WEIGHT = 1.27  # h peaks at 1.26
SQUEEZE_WEIGHT = 0.98  # h exceeds this ...
SQUEEZE_END = 0.5  # ... up to here


@compile_inline
def draw_fractional_shape(rng: RngState, shape: float, tilt: float) -> float:
    """Draw PG(shape, tilt). About `shape` jumps are proposed, and fewer as the tilt grows."""
    root = math.sqrt(math.pi**2 + tilt * tilt)  # √(2λ₁)
    scale = 1.0 / root
    total = 0.5 * shape * scale * draw_relative_inverse_gaussian(rng, 0.5 * shape * root)
    # A running product of uniforms stays above exp(−rate) for a Poisson number of steps.
    rate = MAX_WEIGHT * math.sqrt(2 * math.pi) * shape * scale
    product = draw_uniform(rng)
    if product <= 1.0 - rate:
        return total
    limit = math.exp(-rate)
    while product > limit:
        root_jump = scale * draw_normal(rng)
        jump = root_jump * root_jump
        level = MAX_WEIGHT * draw_uniform(rng)
        if (level < SQUEEZE_WEIGHT and jump < SQUEEZE_END) or level < compute_jump_weight(jump):
            total += jump
        product *= draw_uniform(rng)
    return total


@compile_inline
def compute_jump_weight(x: float) -> float:
    """Return h(x). For small x the sum converges slowly, and Jacobi's transformation of it is used."""
    if x < 1 / (2 * math.pi):
        q = math.exp(-0.5 / x)
        cube = q * q * q
        alternating = 2.0 * q * (cube - 1.0 - cube * cube * q * q)  # 2 Σ (−1)ⁿ q^(n²)
        growth = math.expm1(0.5 * math.pi**2 * x)
        return (growth + (1.0 + growth) * alternating) / (math.sqrt(8 * math.pi) * x)
    q = math.exp(-4 * math.pi**2 * x)
    return (1.0 + q + q * q * q) / math.sqrt(x) - 1.0 / (math.sqrt(8 * math.pi) * x)
