"""The compiled entry point, which picks a method for each shape and tilt."""

import math

from pymc_pg.numerics.polya_gamma.cumulants import MAX_FITTED_TILT
from pymc_pg.numerics.polya_gamma.envelope_table import MAX_TILT
from pymc_pg.numerics.polya_gamma.fraction import draw_fractional_shape
from pymc_pg.numerics.polya_gamma.large import draw_large_shape, is_large
from pymc_pg.numerics.polya_gamma.unit_shape import draw_integer_shape
from pymc_pg.numerics.random import (
    draw_bits,
    draw_relative_inverse_gaussian,
    reserve_rng,
    seed_rng,
)
from pymc_pg.runtime.abi import Floats
from pymc_pg.runtime.jit import compile_cached


@compile_cached
def fill_polya_gamma(out: Floats, b: Floats, z: Floats, seed: int) -> None:
    """Fill `out` with independent draws of PG(b, z).

    `z` has at least the length of `out`. So has `b`, unless it holds a single shape for all
    rows. Every seed in [0, 2⁶³) gives its own stream. A row gets NaN if its b is negative, or if its b or
    z is not finite; otherwise b = 0 gives 0.
    """
    # The exact sampler of integer shapes is inlined, and keeps its generator in registers. The others share one.
    inline_rng, rng = reserve_rng(), reserve_rng()
    seed_rng(inline_rng, seed)
    seed_rng(rng, draw_bits(inline_rng))
    stride = int(len(b) > 1)
    for row in range(len(out)):
        shape, tilt = b[row * stride], abs(z[row])
        large = is_large(shape, tilt)
        if not large and shape >= 0.0 and tilt < MAX_TILT:
            whole = int(shape)
            draw = draw_integer_shape(inline_rng, whole, tilt)
            if shape > whole:
                draw += draw_fractional_shape(rng, shape - whole, tilt)
        elif large and shape < math.inf and tilt < MAX_FITTED_TILT:
            draw = draw_large_shape(rng, shape, tilt)
        elif 0.0 < shape < math.inf and tilt < math.inf:
            # This inverse Gaussian is PG(b, z) plus jumps that occur with probability below b exp(−|z|).
            draw = 0.5 * shape / tilt * draw_relative_inverse_gaussian(rng, 0.5 * shape * tilt)
        else:
            draw = 0.0 if shape == 0.0 and tilt < math.inf else math.nan
        out[row] = draw
