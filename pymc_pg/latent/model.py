"""The one model class that every method works on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_pg.linalg.parametric import ParametricCsr, multiply_row
from pymc_pg.numerics.arrays import Floats, Ints, Matrix
from pymc_pg.numerics.tape import Program, Tape
from pymc_pg.rows.gaussian import GaussianLikelihood
from pymc_pg.rows.row_pass import RowPass, RowSums
from pymc_pg.runtime.abi import Struct
from pymc_pg.runtime.jit import compile_cached

# The prior is a sum of terms that may cancel. Beyond this total size, its rounding error passes 0.01.
MAX_MAGNITUDE = 1e14


class PriorData(Struct):
    """The model without its rows, as compiled code sees it."""

    program: Program
    precision: ParametricCsr
    loading: ParametricCsr


class EvaluatedPoint(Struct):
    """A point (θ, x), with what `evaluate_prior` and a likelihood compute there."""

    node_values: Floats
    x: Floats
    u: Floats
    log_prior: float = 0.0
    prior_gradient: Floats
    magnitude: float = 0.0  # the total size of the terms that cancel in `log_prior`
    log_likelihood: float = 0.0
    score: Floats  # the gradient of `log_likelihood` in u


@dataclass(frozen=True)
class LatentGaussianModel:
    """log p(x, θ, y) = −xᵀQ(θ)x / 2 + Σ f(η), with η = Z Λ(θ) x + offset.

    x has one more element than there are coefficients, and it is always 1. So Q's last row holds the prior's
    linear term, its corner holds every term in θ alone, and Λ's last column holds offsets that depend on θ.
    θ is the tape's inputs: every variable other than the coefficients.
    """

    tape: Tape
    precision: ParametricCsr  # Q, with both triangles
    loading: ParametricCsr  # Λ
    row_pass: RowPass  # Z, the offset and f
    groups: Sequence[Ints]  # the elements of x that belong to each variable

    @property
    def size(self) -> int:
        """The number of coefficients."""
        return len(self.precision.indptr) - 2

    @cached_property
    def loading_transposed(self) -> ParametricCsr:
        return self.loading.transpose(self.size + 1)

    @cached_property
    def loading_by_node(self) -> ParametricCsr:
        return self.loading.group_by_node(len(self.tape.stored))

    @cached_property
    def precision_by_node(self) -> ParametricCsr:
        return self.precision.group_by_node(len(self.tape.stored))

    @cached_property
    def pattern(self) -> Matrix:
        """Positive wherever the precision of the coefficients, Q + ΛᵀGΛ, can be non-zero."""
        loading = self.loading.build_pattern(self.size + 1)
        whole = self.precision.build_pattern(self.size + 1) + loading.T @ (self.row_pass.build_pattern() @ loading)
        return whole.tocsr()[: self.size, : self.size]

    @cached_property
    def prior_data(self) -> PriorData:
        return PriorData(program=self.tape.linked_program, precision=self.precision, loading=self.loading)

    def allocate_point(self, node_values: Floats, x: Floats) -> EvaluatedPoint:
        """Return a point that shares the given arrays, and is not yet evaluated."""
        column_count = self.row_pass.column_count
        return EvaluatedPoint(
            node_values=node_values,
            x=x,
            u=np.empty(column_count),
            prior_gradient=np.empty(len(x)),
            score=np.empty(column_count),
        )


class Position:
    """A point (θ, x) for Python code. Whatever follows from it is computed when first needed."""

    __slots__ = ("_etas", "_point", "_row_sums", "node_values", "x")

    def __init__(self, node_values: Floats, x: Floats) -> None:
        self.node_values = np.ascontiguousarray(node_values)  # of every node of the tape, θ among them
        self.x = np.ascontiguousarray(x)
        self._point: EvaluatedPoint | None = None
        self._etas: list[Floats] | None = None
        self._row_sums: RowSums | None = None

    def _evaluate_prior(self, model: LatentGaussianModel) -> EvaluatedPoint:
        if self._point is None:
            point = model.allocate_point(self.node_values, self.x)
            evaluate_prior(model.prior_data, point)
            self._point = point
        return self._point

    def get_u(self, model: LatentGaussianModel) -> Floats:
        """Return Λx."""
        return self._evaluate_prior(model).u

    def get_etas(self, model: LatentGaussianModel) -> list[Floats]:
        if self._etas is None:
            self._etas = model.row_pass.compute_predictor(self.get_u(model))
        return self._etas

    def get_row_sums(self, model: LatentGaussianModel) -> RowSums:
        if self._row_sums is None:
            self._row_sums = model.row_pass.compute_sums(self.get_u(model), self.node_values)
        return self._row_sums

    def expand_likelihood(self, model: LatentGaussianModel) -> GaussianLikelihood:
        """Return the expansion of the likelihood here, and keep the row sums from the same pass."""
        log_likelihood, expansion = model.row_pass.expand_with_value(self.get_u(model), self.node_values)
        self._row_sums = RowSums(log_likelihood, expansion.score.copy())
        return expansion

    def get_prior_terms(self, model: LatentGaussianModel) -> tuple[float, Floats, float]:
        """Return −xᵀQx / 2, its gradient in x, and the total size of the terms that cancel in it."""
        point = self._evaluate_prior(model)
        return point.log_prior, point.prior_gradient, point.magnitude

    def compute_log_density(self, model: LatentGaussianModel) -> float:
        """Return the exact log joint density, or −∞ where it is zero or lost in rounding."""
        point = self._evaluate_prior(model)
        if not (point.magnitude < MAX_MAGNITUDE and point.log_prior > -math.inf):
            return -math.inf
        total = point.log_prior + self.get_row_sums(model).log_likelihood
        return total if math.isfinite(total) else -math.inf


@compile_cached
def evaluate_prior(prior: PriorData, point: EvaluatedPoint) -> bool:
    """Set u and the prior's fields of `point`. Return whether the log prior is finite and accurate."""
    precision, node_values, x = prior.precision, point.node_values, point.x
    for row in range(len(point.u)):
        point.u[row] = multiply_row(prior.loading, row, node_values, x)
    total = magnitude = 0.0
    for row in range(len(x)):
        product = size = 0.0
        for k in range(precision.indptr[row], precision.indptr[row + 1]):
            entry = precision.entries[k]
            term = entry["weight"] * node_values[entry["node"]] * x[entry["column"]]
            product += term
            size += abs(term)
        point.prior_gradient[row] = -product
        total += x[row] * product
        magnitude += abs(x[row]) * size
    point.log_prior, point.magnitude = -0.5 * total, 0.5 * (magnitude - abs(total))
    return point.magnitude < MAX_MAGNITUDE and abs(total) < math.inf
