"""Rows whose outcome is an interval of a normal variable: the inner levels of an ordered probit, and binned data."""

import math
from dataclasses import dataclass

import numpy as np

from pymc_pg.likelihoods.probit import sum_logarithms
from pymc_pg.likelihoods.row_sum import RowSum, register_row_matcher
from pymc_pg.numerics.arrays import Floats
from pymc_pg.numerics.row_functions import INVERSE_SQRT_2PI, compute_scaled_normal_tail
from pymc_pg.numerics.row_operations import RowOperation
from pymc_pg.numerics.special import exp_negative
from pymc_pg.rows.likelihood import Likelihood, PerRow, RecessionConstraints
from pymc_pg.rows.tile import TILE_SIZE, RowTile, WeightKind
from pymc_pg.runtime.jit import compile_cached

MAX_DISTANCE = 1e4  # of an interval from 0. Further out, the formula for the curvature has no digits left


@compile_cached
def evaluate_normal_interval_rows(tile: RowTile, weight_kind: int) -> float:
    """By symmetry the interval is (near, far), with far ≥ |near|. Short loops keep their coefficients in registers.

    Its probability is `factors`, times exp(−near² / 2) where near > 0, so that nothing underflows.
    """
    row_count, total, centers, radii = tile.row_count, 0.0, tile.eta, tile.eta[TILE_SIZE:]
    kernels, ratios, factors, far_tails = tile.score, tile.score[TILE_SIZE:], tile.workspace, tile.workspace[TILE_SIZE:]
    for i in range(row_count):
        kernels[i] = exp_negative(0.5 * (abs(centers[i]) - radii[i]) ** 2)
    for i in range(row_count):
        ratios[i] = exp_negative(2 * abs(centers[i] * radii[i]))  # φ(far) / φ(near)
    for i in range(row_count):
        factors[i] = compute_scaled_normal_tail(abs(abs(centers[i]) - radii[i]))
    for i in range(row_count):
        far_tails[i] = ratios[i] * compute_scaled_normal_tail(abs(centers[i]) + abs(radii[i]))
    for i in range(row_count):
        near, count, kernel, ratio = abs(centers[i]) - radii[i], tile.parameters[i], kernels[i], ratios[i]
        factor = factors[i] - far_tails[i] if near > 0 else 1 - kernel * (factors[i] + far_tails[i])
        factors[i] = factor if (radii[i] > 0) & (factor > 0) else 0.0
        total -= 0.25 * count * near * (near + abs(near))
        near_slope = count * INVERSE_SQRT_2PI * (1.0 if near > 0 else kernel) / factor
        tile.score[i] = near_slope * (ratio - 1 if centers[i] > 0 else 1 - ratio)
        tile.score[TILE_SIZE + i] = near_slope * (1 + ratio)
    if weight_kind != WeightKind.NONE:
        write_normal_interval_weights(tile)
    return total + sum_logarithms(factors[:row_count], tile.parameters)


@compile_cached
def write_normal_interval_weights(tile: RowTile) -> None:
    """Write the negative Hessian, given the score. It is clipped to be positive semi-definite despite rounding.

    An empty interval gets the weights of a unit normal in each predictor, which `diagnose` reads at η = 0.
    """
    for i in range(tile.row_count):
        center, radius, count = tile.eta[i], tile.eta[TILE_SIZE + i], tile.parameters[i]
        by_center, by_radius = tile.score[i], tile.score[TILE_SIZE + i]
        if radius > 0 and abs(center) - radius < MAX_DISTANCE:
            scale, shared = 1 / count if count else 0.0, center * by_center + radius * by_radius
            first, second = max(shared + scale * by_center**2, 0.0), max(shared + scale * by_radius**2, 0.0)
            limit = math.sqrt(first * second)
            mixed = min(max(center * by_radius + (radius + scale * by_radius) * by_center, -limit), limit)
        else:
            first, mixed, second = count, -math.copysign(count, center) if radius > 0 else 0.0, count
        tile.weights[i], tile.weights[TILE_SIZE + i], tile.weights[2 * TILE_SIZE + i] = first, mixed, second


@dataclass(frozen=True)
class NormalInterval(Likelihood):
    """f = count × log(Φ(c + r) − Φ(c − r)), for the predictors c, the center, and r, the radius.

    The radius is usually free of the coefficients, so that a pass reads their design only once.
    """

    count: PerRow

    evaluate_rows = evaluate_normal_interval_rows
    workspace_size = 2 * TILE_SIZE
    row_cost_ns = 3.0
    additive_fields = ("count",)
    route = "normal interval, Gaussian surrogate"

    def find_recession_constraints(self, node_values: Floats) -> RecessionConstraints:
        """The upper end must not fall, and the lower end must not rise."""
        is_used = self.count.get_values(node_values) > 0
        return RecessionConstraints([np.outer([sign, 1.0], is_used) for sign in (1.0, -1.0)])


@register_row_matcher
def match_normal_interval(rows: RowSum) -> None:
    for monomial, (upper, lower), count in rows.iterate_calls(RowOperation.LOG_NORMAL_INTERVAL):
        if count.is_nonnegative and upper.bounds.is_finite and lower.bounds.is_finite:
            del rows.nonlinear[monomial]
            rows.add_match(NormalInterval(rows.build_parameter(count)), (upper + lower) * 0.5, (upper - lower) * 0.5)
