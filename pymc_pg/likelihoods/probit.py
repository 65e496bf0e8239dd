"""Rows of a probit model, and the censored rows of a normal or log-normal one."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import erfcx

from pymc_pg.likelihoods.row_sum import RowSum, register_row_matcher
from pymc_pg.numerics.arrays import Floats
from pymc_pg.numerics.row_functions import INVERSE_SQRT_2PI, compute_log, compute_scaled_normal_tail
from pymc_pg.numerics.row_operations import RowOperation
from pymc_pg.numerics.special import exp_negative
from pymc_pg.rows.likelihood import NO_FLOATS, Likelihood, PerRow, RecessionConstraints, constrain_signs
from pymc_pg.rows.tile import TILE_SIZE, RowTile
from pymc_pg.runtime.jit import compile_cached, compile_inline

MAX_FACTOR_COUNT = 128  # in one product of probabilities
MIN_PRODUCT = 1e-290


@compile_cached
def evaluate_probit_rows(tile: RowTile, weight_kind: int) -> float:
    """Φ(η) is `factors`, times exp(−η² / 2) where η < 0. Short loops keep their coefficients in registers."""
    count, total, factors = tile.row_count, 0.0, tile.workspace
    for i in range(count):
        tile.score[i] = exp_negative(0.5 * tile.eta[i] * tile.eta[i])
    for i in range(count):
        factors[i] = compute_scaled_normal_tail(abs(tile.eta[i]))
    for i in range(count):
        eta, successes, kernel, scaled_tail = tile.eta[i], tile.parameters[i], tile.score[i], factors[i]
        factor = scaled_tail if eta < 0 else 1 - scaled_tail * kernel
        slope = INVERSE_SQRT_2PI * (1.0 if eta < 0 else kernel) / factor
        total -= 0.25 * successes * eta * (eta - abs(eta))
        factors[i], tile.score[i] = factor, successes * slope
        tile.weights[i] = successes * (slope * (eta + slope) if eta > -1e4 else 1.0)
    return total + sum_logarithms(factors[:count], tile.parameters)


@compile_cached
def sum_logarithms(values: Floats, weights: Floats) -> float:
    """Return Σ `weights` × log `values`, for values between 0 and 1."""
    total = 0.0
    for start in range(0, len(values), MAX_FACTOR_COUNT):
        total += _sum_block(values[start : min(start + MAX_FACTOR_COUNT, len(values))], weights[start:])
    return total


@compile_inline
def _sum_block(values: Floats, weights: Floats) -> float:
    """With unit weights, that is the logarithm of a product."""
    product, excess, total = 1.0, 0.0, 0.0
    for i in range(len(values)):
        product *= values[i]
        excess += abs(weights[i] - 1)
    if excess == 0 and product > MIN_PRODUCT:
        return math.log(product)
    for i in range(len(values)):
        total += weights[i] * compute_log(values[i])
    return total


@dataclass(frozen=True)
class Probit(Likelihood):
    """f = successes × log Φ(η). Failures are rows of their own, with the opposite predictor."""

    successes: PerRow

    evaluate_rows = evaluate_probit_rows
    workspace_size = TILE_SIZE
    has_remainder_bound = True
    row_cost_ns = 3.0
    additive_fields = ("successes",)
    route = "probit, Gaussian surrogate"

    def bound_third_derivative(self, eta: Floats, scales: Floats, radius: float) -> Floats:
        """(log Φ)‴ = λ (m (m + λ) − 1), where λ = φ / Φ falls with η, and m = η + λ is positive and rises.

        So the ends of the interval bound it on both sides. It is also the third cumulant of a truncated normal, whose
        variance is below 1 and whose skewness, as for any log-concave density, is at most 2.
        """
        ends = eta[0] + np.multiply.outer([-radius, radius], scales[0])
        ratios = 2 * INVERSE_SQRT_2PI / erfcx(-ends / math.sqrt(2))
        means = (ends + ratios)[::-1]
        bounds = ratios[0] * abs(means * (means + ratios) - 1).max(axis=0)
        return self.successes.get_values(NO_FLOATS) * np.fmin(bounds, 2) * scales[0] ** 3

    def find_recession_constraints(self, node_values: Floats) -> RecessionConstraints:
        return RecessionConstraints(constrain_signs(self.successes.get_values(node_values) > 0, False))


@register_row_matcher
def match_probit(rows: RowSum) -> None:
    for monomial, (predictor,), successes in rows.iterate_calls(RowOperation.LOG_NORMAL_CDF):
        if successes.is_nonnegative:
            del rows.nonlinear[monomial]
            rows.add_match(Probit(rows.build_parameter(successes)), predictor)
