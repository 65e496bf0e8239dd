"""Normal outcomes. With a scale that is free of the coefficients they usually join Q, and leave no rows."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from pymc_pg.graph.algebra import multiply
from pymc_pg.graph.forms import LinearCombination, Products, get_atom_coefficients, get_atom_nodes
from pymc_pg.graph.rowwise.expression import Expression, Factor
from pymc_pg.likelihoods.matching import LikelihoodTerm, center_offsets
from pymc_pg.likelihoods.row_sum import RowSum, register_row_matcher
from pymc_pg.numerics.arrays import Floats, is_wide
from pymc_pg.numerics.row_functions import compute_exp
from pymc_pg.numerics.row_operations import RowOperation
from pymc_pg.rows.likelihood import Likelihood, LowerBound, PerRow, RecessionConstraints, constrain_signs
from pymc_pg.rows.tile import TILE_SIZE, RowTile, WeightKind
from pymc_pg.runtime.jit import compile_cached

MAX_POLYNOMIAL_SCALE_COUNT = 12


@compile_cached
def evaluate_normal_rows(tile: RowTile, weight_kind: int) -> float:
    total = 0.0
    for i in range(tile.row_count):
        residual, precision = tile.eta[i], tile.parameters[i]
        total -= 0.5 * precision * residual * residual
        tile.score[i], tile.weights[i] = -precision * residual, precision
    return total


@compile_cached
def write_normal_weights(tile: RowTile, predictor: int) -> None:
    evaluate_normal_rows(tile, WeightKind.EXACT)


@dataclass(frozen=True)
class NormalRows(Likelihood):
    """f = −precision × η² / 2. It is Gaussian as it stands, so its auxiliary variable is a constant."""

    precision: PerRow

    evaluate_rows = evaluate_normal_rows
    additive_fields = ("precision",)
    draw_auxiliary = write_normal_weights
    is_residual = True
    row_cost_ns = 0.5
    route = "normal, conjugate"

    def compute_lower_bound(self, eta: Floats, variance: Floats, values: Floats) -> LowerBound:
        precision = self.precision.get_values(values)[np.newaxis]
        return LowerBound(
            float(-0.5 * np.sum(precision * (eta * eta + variance))), -precision * eta, precision, precision
        )

    def find_recession_constraints(self, node_values: Floats) -> RecessionConstraints:
        is_used = self.precision.get_values(node_values) > 0
        return RecessionConstraints(constrain_signs(is_used, is_used))


@compile_cached
def evaluate_log_scale_normal_rows(tile: RowTile, weight_kind: int) -> float:
    """The positive weights are the expected curvature, because the Hessian of every row is indefinite."""
    total, is_exact = 0.0, weight_kind == WeightKind.EXACT
    for i in range(tile.row_count):
        residual, log_precision = tile.eta[i], tile.eta[TILE_SIZE + i]
        precision, half_count = tile.parameters[i] * compute_exp(log_precision), tile.parameters[TILE_SIZE + i]
        half_square = 0.5 * precision * residual * residual
        total += half_count * log_precision - half_square
        tile.score[i], tile.score[TILE_SIZE + i] = -precision * residual, half_count - half_square
        tile.weights[i] = precision
    for i in range(tile.row_count if weight_kind != WeightKind.NONE else 0):
        half_count = tile.parameters[TILE_SIZE + i]
        tile.weights[TILE_SIZE + i] = -tile.score[i] if is_exact else 0.0
        tile.weights[2 * TILE_SIZE + i] = half_count - tile.score[TILE_SIZE + i] if is_exact else half_count
    return total


@dataclass(frozen=True)
class LogScaleNormal(Likelihood):
    """f = half_count × λ − precision × exp(λ) r² / 2, for the predictors r, the residual, and λ = −2 log σ."""

    precision: PerRow
    half_count: PerRow

    evaluate_rows = evaluate_log_scale_normal_rows
    is_log_concave = False
    is_residual = True
    row_cost_ns = 1.0
    additive_fields = ("precision", "half_count")
    route = "normal with a log-scale predictor, Gaussian surrogate"

    def find_recession_constraints(self, node_values: Floats) -> RecessionConstraints:
        is_used, has_count = (
            self.precision.get_values(node_values) > 0,
            self.half_count.get_values(node_values) > 0,
        )
        return RecessionConstraints(constrain_signs([is_used, has_count], [is_used, is_used]), holds_jointly=False)


def _get_affine(factor: Factor) -> Expression | None:
    if factor.operation == RowOperation.PREDICTOR:
        return Expression.from_factor(factor)
    return factor.arguments[0] if factor.operation == RowOperation.IDENTITY and factor.arguments[0].is_affine else None


def _prefers_rows(residual: LinearCombination) -> bool:
    """Q would have a node for each pair of scales, as in a horseshoe, and an entry for each pair of dense columns."""
    atoms = residual.list_atoms()
    dense_count = sum(matrix.shape[1] for matrix, _ in residual.terms if isinstance(matrix, np.ndarray))
    scale_count = len(np.unique(get_atom_nodes(atoms[get_atom_coefficients(atoms) >= 0])))
    return scale_count > MAX_POLYNOMIAL_SCALE_COUNT or is_wide(residual.size, dense_count)


def match_normal_rows(rows: RowSum) -> None:
    """Keep squares as rows, which the diagnostics can tell from the prior."""
    for monomial, coefficient in list(rows.nonlinear.items()):
        match monomial:
            case ((factor, 2),) if (residual := _get_affine(factor)) and (-coefficient).is_nonnegative:
                del rows.nonlinear[monomial]
                rows.add_match(NormalRows(rows.build_parameter(coefficient * -2.0)), residual)


@register_row_matcher
def match_quadratic(rows: RowSum) -> None:
    for monomial, coefficient in list(rows.nonlinear.items()):
        sides = [[_get_affine(factor) if power > 0 else None] * abs(power) for factor, power in monomial]
        match list(chain.from_iterable(sides)):
            case [Expression() as left, Expression() as right]:
                form = center_offsets(rows.converter.tape, rows.converter.to_form(left))
                if right is left and (-coefficient).is_nonnegative and _prefers_rows(form):
                    del rows.nonlinear[monomial]
                    rows.matches.append(
                        LikelihoodTerm(NormalRows(rows.build_parameter(coefficient * -2.0)), [form], [])
                    )
                    continue
                products = Products(form, form if right is left else rows.converter.to_form(right))
                term = LinearCombination.from_blocks(form.shape, products)
                for factors, weight in coefficient.terms.items():
                    scale = rows.converter.to_value(Expression({factors: 1.0}))
                    rows.other_terms.append(multiply(rows.converter.tape, term.scale_elements(weight), scale))
                del rows.nonlinear[monomial]


@register_row_matcher
def match_log_scale_normal(rows: RowSum) -> None:
    for monomial, coefficient in list(rows.nonlinear.items()):
        match sorted(monomial, key=lambda pair: pair[1]):
            case [(scale, 1), (base, 2)] if scale.operation == RowOperation.EXP and scale.arguments[0].is_affine:
                residual, log_precision, precision = _get_affine(base), scale.arguments[0], coefficient * -2.0
                if residual is None or not precision.is_nonnegative:
                    continue
                if (half_count := rows.absorb_multiple(log_precision, lambda count: count.is_nonnegative)).terms:
                    del rows.nonlinear[monomial]
                    likelihood = LogScaleNormal(rows.build_parameter(precision), rows.build_parameter(half_count))
                    rows.add_match(likelihood, residual, log_precision)
