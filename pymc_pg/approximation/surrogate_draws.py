"""Draws of the coefficients at many values of θ, each with its own factorization of one Gaussian surrogate.

The rows are not read, and the draws are exact if the likelihood is Gaussian.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_pg.latent.conditional import Block, BlockData, Factor, add_whitened_step, approach_mean, factorize_block
from pymc_pg.latent.model import EvaluatedPoint, PriorData
from pymc_pg.linalg.dense import add_scaled, compute_dot, copy_vector
from pymc_pg.rows.gaussian import GaussianLikelihood, evaluate_gaussian
from pymc_pg.runtime.abi import Floats
from pymc_pg.runtime.jit import compile_cached
from pymc_pg.runtime.resources import map_parallel

BATCH_COST_NS = 4e6  # of the draws that a thread takes at a time


class SurrogateDraws(NamedTuple):
    xs: Floats
    log_determinants: Floats  # of L. This and the next are NaN where the factorization fails
    log_integrals: Floats  # over x, of the prior times the surrogate, up to a constant


def draw_from_surrogate(
    block: Block, surrogate: GaussianLikelihood, start: Floats, node_values: Floats, noise: Floats
) -> SurrogateDraws:
    """Return μ + L⁻ᵀ `noise`, for each row of `node_values` and `noise`.

    `block` holds all coefficients, and `start` is a point near the means μ.
    """
    model, draws = block.model, SurrogateDraws(np.array(noise, order="C"), *np.full((2, len(noise)), math.nan))

    def transform_batch(rows: slice) -> None:
        point = model.allocate_point(np.empty(node_values.shape[1]), np.ones(model.size + 1))
        buffers = block.allocate_factor(), point, surrogate.allocate_work(), np.empty(model.size)
        outputs = (array[rows] for array in draws)
        _transform_rows(model.prior_data, block.data, surrogate, *buffers, start, node_values[rows], *outputs)

    length = math.ceil(BATCH_COST_NS / (block.factor_cost_ns + block.solve_cost_ns))
    map_parallel(transform_batch, [(slice(first, first + length),) for first in range(0, len(noise), length)])
    return draws


@compile_cached
def _transform_rows(
    prior: PriorData,
    block: BlockData,
    surrogate: GaussianLikelihood,
    factor: Factor,
    point: EvaluatedPoint,
    work: Floats,
    step: Floats,
    start: Floats,
    node_values: Floats,
    xs: Floats,
    log_determinants: Floats,
    log_integrals: Floats,
) -> None:
    size, node_count = len(start), len(point.node_values)
    for row in range(len(log_determinants)):
        x = xs[row * size : (row + 1) * size]
        copy_vector(node_values[row * node_count : (row + 1) * node_count], point.node_values)
        copy_vector(start, point.x)
        is_factorized = factorize_block(block, surrogate, point.node_values, factor)
        if is_factorized and approach_mean(prior, block, surrogate, factor, point, work, step):
            log_density = point.log_prior + evaluate_gaussian(surrogate, point.u, point.score, work)
            log_integrals[row] = log_density + compute_dot(step, step) / 2 - factor.log_determinant
            add_scaled(1.0, x, step)
            add_whitened_step(block, factor, step, point.x)
            copy_vector(point.x[:size], x)
            log_determinants[row] = factor.log_determinant
