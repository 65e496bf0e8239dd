"""Exact draws of PG(1, z), by rejection from tabulated strips.

The density is cosh(z/2) exp(−z²x/2) f(x), where f is that of PG(1, 0). Without the cosh, an envelope for one
tilt is therefore an envelope for every larger tilt, and a grid of envelopes serves all z.
"""

import math

from pymc_pg.numerics.polya_gamma.envelope_table import (
    SQUEEZE_LEVELS,
    STRIP_BITS,
    STRIP_COUNT,
    TILTS_PER_UNIT,
    build_areas,
    build_edges,
    build_squeezes,
)
from pymc_pg.numerics.random import (
    RngState,
    draw_bits,
    draw_uniform,
)
from pymc_pg.runtime.jit import compile_inline, embed_constant

# One random word gives the strip, the leading bits of the height, and the position within the strip.
_HEIGHT_BITS = 11
_HEIGHTS = 2**_HEIGHT_BITS
_POSITION_SHIFT = STRIP_BITS + _HEIGHT_BITS
_POSITIONS = 2 ** (64 - _POSITION_SHIFT)

_edges = embed_constant(build_edges)
_squeezes = embed_constant(build_squeezes)
_areas = embed_constant(build_areas)


@compile_inline
def draw_integer_shape(rng: RngState, count: int, tilt: float) -> float:
    """Draw PG(count, tilt), for 0 ≤ tilt < MAX_TILT, as a sum of draws of PG(1, tilt)."""
    edges, squeezes, areas = _edges(), _squeezes(), _areas()
    cell = int(tilt * TILTS_PER_UNIT)
    grid_tilt = cell * (1 / TILTS_PER_UNIT)
    extra_rate = 0.5 * (tilt - grid_tilt) * (tilt + grid_tilt)
    total = 0.0
    while count > 0:
        bits = draw_bits(rng)
        strip = bits & (STRIP_COUNT - 1)
        height = (bits >> STRIP_BITS) & (_HEIGHTS - 1)
        position = ((bits >> _POSITION_SHIFT) & (_POSITIONS - 1)) * (1 / _POSITIONS)
        left = edges[cell, strip] * 1.0
        width = edges[cell, strip + 1] - left
        x = left + position * width
        if height + 1 > _HEIGHTS / SQUEEZE_LEVELS * squeezes[cell, strip] * (1.0 - extra_rate * x):
            if strip == STRIP_COUNT - 1:
                rate = 0.5 * (math.pi**2 + grid_tilt * grid_tilt)
                survival = draw_uniform(rng)
                x = left - math.log(survival) / rate
                envelope = areas[cell] * rate * survival
            else:
                envelope = areas[cell] / width
            level = (height + draw_uniform(rng)) * (1 / _HEIGHTS) * envelope
            if not level < compute_unscaled_density(x, tilt):
                continue
        total += x
        count -= 1
    return total


@compile_inline
def compute_unscaled_density(x: float, tilt: float) -> float:
    """Return exp(−tilt² x/2) f(x).

    f has two series, of the form Σ (−1)ⁿ (2n + 1) q^(n(n+1)/2) (Devroye 2009). With the one whose q is
    smaller, the fourth term is below 3e-16.
    """
    if x < 1 / (2 * math.pi):
        log_q, factor = -1.0 / x, 1.0 / math.sqrt(2 * math.pi * x * x * x)
    else:
        log_q, factor = -4 * math.pi**2 * x, 2 * math.pi
    q = math.exp(log_q)
    leading = factor * math.exp(0.125 * log_q - 0.5 * tilt * tilt * x)
    return leading * (1.0 - 3.0 * q + 5.0 * q * q * q)
