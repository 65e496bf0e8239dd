"""Draws of PG(b, z) for large b, at a cost that does not depend on b."""

import numpy as np

from pymc_pg.numerics.polya_gamma.cumulants import (
    GAMMA_MEAN,
    GAMMA_SHAPE,
    MEAN,
    PIECE_WIDTH,
    REST_MEAN,
    REST_SHAPE,
    TERMS,
    build_polynomials,
)
from pymc_pg.numerics.random import (
    RngState,
    draw_relative_gamma,
    draw_relative_inverse_gaussian,
)
from pymc_pg.runtime.jit import compile_inline, embed_constant

_polynomials = embed_constant(build_polynomials)


@compile_inline
def is_large(shape: float, tilt: float) -> bool:
    """Say whether the fit is within 1e-6 in Kolmogorov distance. It is hardest near a tilt of 11."""
    return shape >= 5.0 and (shape >= 16.0 or shape >= 2.0 * tilt - 3.0)


@compile_inline
def draw_large_shape(rng: RngState, shape: float, tilt: float) -> float:
    """Draw from the five-cumulant fit to PG(shape, tilt), for 0 ≤ tilt < MAX_FITTED_TILT.

    The mean has its own polynomial, because it needs more digits than the rest when the shape is huge.
    """
    position = tilt * (1 / PIECE_WIDTH)
    piece = int(position)
    offset = position - piece - 0.5
    table = _polynomials()
    gamma = draw_relative_gamma(rng, shape * _evaluate_piece(table, piece, GAMMA_SHAPE, offset))
    rest = draw_relative_inverse_gaussian(rng, shape * _evaluate_piece(table, piece, REST_SHAPE, offset))
    return shape * (
        _evaluate_piece(table, piece, MEAN, offset)
        + _evaluate_piece(table, piece, GAMMA_MEAN, offset) * (gamma - 1.0)
        + _evaluate_piece(table, piece, REST_MEAN, offset) * (rest - 1.0)
    )


@compile_inline
def _evaluate_piece(table: np.ndarray, piece: int, quantity: int, offset: float) -> float:
    value = 0.0
    for term in range(TERMS):
        value = value * offset + table[piece, quantity, term]
    return value
