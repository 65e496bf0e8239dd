"""The Laplace distribution as a scale mixture of normals (Park and Casella 2008)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm

from pymc_pg.graph.scalars import TapeBuilder
from pymc_pg.likelihoods.matching import (
    LikelihoodTerm,
    build_residual_term,
    register_matcher,
    require_positive,
)
from pymc_pg.likelihoods.normal import NormalRows
from pymc_pg.likelihoods.row_sum import RowSum, register_row_matcher
from pymc_pg.numerics.arrays import Floats
from pymc_pg.numerics.random import draw_relative_inverse_gaussian
from pymc_pg.numerics.row_operations import RowOperation
from pymc_pg.rows.likelihood import Likelihood, LowerBound, PerRow
from pymc_pg.rows.tile import RowTile, WeightKind
from pymc_pg.runtime.jit import compile_cached

MIN_MAGNITUDE = 1e-100  # of η, which keeps the mean of ω finite


@compile_cached
def evaluate_hyperbolic_rows(tile: RowTile, weight_kind: int) -> float:
    total = 0.0
    for i in range(tile.row_count):
        root = math.sqrt(1 + tile.eta[i] * tile.eta[i])
        total -= root
        tile.score[i], tile.weights[i] = -tile.eta[i] / root, 1 / (root * root * root)
    return total


@compile_cached
def evaluate_laplace_rows(tile: RowTile, weight_kind: int) -> float:
    """All the curvature lies at η = 0. The weights spread it out, and keep its integral, which is 2."""
    if weight_kind != WeightKind.NONE:
        evaluate_hyperbolic_rows(tile, weight_kind)
    total = 0.0
    for i in range(tile.row_count):
        total -= abs(tile.eta[i])
        tile.score[i] = (tile.eta[i] < 0) - (tile.eta[i] > 0)
    return total


@compile_cached
def draw_laplace_auxiliary(tile: RowTile, predictor: int) -> None:
    for i in range(tile.row_count):
        magnitude = max(abs(tile.eta[i]), MIN_MAGNITUDE)
        tile.weights[i] = draw_relative_inverse_gaussian(tile.rng, magnitude) / magnitude
        tile.score[i] = -tile.weights[i] * tile.eta[i]


@dataclass(frozen=True)
class Laplace(Likelihood):
    """f = −|η|. Given ω ~ inverse Gaussian with mean 1/|η| and shape 1, f is −ωη²/2."""

    is_scale_mixture = is_residual = True
    route = "Laplace, scale mixture of normals"

    evaluate_rows = evaluate_laplace_rows
    draw_auxiliary = draw_laplace_auxiliary

    def smooth_density(self) -> Likelihood:
        return Hyperbolic()

    def fix_weights(self, weights: Floats) -> Likelihood:
        return NormalRows(PerRow(weights))

    def compute_lower_bound(self, eta: Floats, variance: Floats, values: Floats) -> LowerBound:
        size = np.maximum(np.sqrt(eta * eta + variance), 1e-100)
        return LowerBound(float(-size.sum()), -eta / size, 1 / size, 1 / size)


@dataclass(frozen=True)
class Hyperbolic(Laplace):
    """f = −√(1 + η²): −|η| smoothed at 0, so that it has an exact curvature. It serves only to find modes."""

    evaluate_rows = evaluate_hyperbolic_rows


@register_matcher(pm.Laplace)
def match_laplace(tape: TapeBuilder, value: Any, mu: Any, b: Any) -> LikelihoodTerm:
    require_positive(b)
    shape = np.broadcast_shapes(*map(np.shape, (value, mu, b)))
    return build_residual_term(tape, Laplace(), value, mu, b, np.full(shape, -math.log(2)))


@register_row_matcher
def match_absolute_value(rows: RowSum) -> None:
    """Take −w |a|, and −w max(a, b) as in the check loss of quantile regression."""
    for monomial, (left, right), coefficient in rows.iterate_calls(RowOperation.MAXIMUM):
        if (-coefficient).is_nonnegative:
            del rows.nonlinear[monomial]
            rows.affine += coefficient * (left + right) * 0.5
            rows.add_match(Laplace(), coefficient * (left - right) * 0.5)
    for monomial, (residual,), coefficient in rows.iterate_calls(RowOperation.ABS):
        if (-coefficient).is_nonnegative:
            del rows.nonlinear[monomial]
            rows.add_match(Laplace(), coefficient * residual)
