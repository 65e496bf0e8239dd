"""The factor of the precision of all the coefficients at once, which the approximations need."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from pymc_pg.approximation.gaussian import FactoredStep
from pymc_pg.approximation.sparse_factor import SparsePlan
from pymc_pg.latent.adjoints import add_form_adjoints
from pymc_pg.latent.iterative import IterativeFactor, IterativePlan
from pymc_pg.latent.lower_pattern import assemble_precision, differentiate_trace
from pymc_pg.latent.model import LatentGaussianModel, Position
from pymc_pg.latent.ordering import compute_ordering
from pymc_pg.latent.schur import SchurPlan
from pymc_pg.linalg.parametric import ParametricCsr, multiply_row
from pymc_pg.numerics.arrays import list_entry_rows
from pymc_pg.rows.covariance import compute_row_covariances
from pymc_pg.rows.gaussian import GaussianLikelihood
from pymc_pg.rows.row_pass import RowPass
from pymc_pg.rows.tile import WeightKind
from pymc_pg.runtime import cost_model
from pymc_pg.runtime.abi import Floats
from pymc_pg.runtime.jit import compile_cached

MAX_DIRECT_COST_NS = 2.5e7  # of an exact factor, up to which it is preferred to any iterative one
MAX_DIRECT_COST_RATIO = 4  # likewise, to the cost of an iterative one

type FactorPlan = SparsePlan | SchurPlan | IterativePlan


class FactorStorage(Protocol):
    """L, in the order of elimination of its `plan`."""

    @property
    def plan(self) -> FactorPlan: ...

    @property
    def log_determinant(self) -> float: ...

    def solve_lower(self, vector: Floats) -> Floats:
        """Return L⁻¹ times `vector`, which is in the order of x."""

    def solve_upper(self, rows: Floats) -> Floats:
        """Return L⁻ᵀ times each of `rows`, in the order of x."""

    def compute_selected_inverse(self) -> Floats:
        """Return (L Lᵀ)⁻¹ on the `pattern` of `plan`."""


class DeterminantAdjoints(NamedTuple):
    """The derivatives of log det L Lᵀ. Those in the surrogate's curvature are covariances of u."""

    gram: Floats
    wide_weights: Floats
    nodes: Floats


@dataclass
class LatentFactor:
    """L, with L Lᵀ = Q + ΛᵀGΛ, where G is the curvature of `surrogate`."""

    model: LatentGaussianModel
    node_values: Floats
    surrogate: GaussianLikelihood
    storage: FactorStorage

    @property
    def log_determinant(self) -> float:
        return self.storage.log_determinant

    def compute_step(
        self, node_values: Floats, gradient: Floats, score: Floats, is_exact: bool = False
    ) -> FactoredStep:
        """Return the Newton step for the gradient `gradient` + Λᵀ `score`, with Λ evaluated at `node_values`."""
        add_product(self.model.loading_transposed, node_values, score, total := gradient[: self.model.size].copy())
        if isinstance(self.storage, IterativeFactor):
            return FactoredStep(self, *self.storage.solve_precision(total), is_exact)
        return FactoredStep.from_gradient(self, total, is_exact)

    def solve_lower(self, vector: Floats) -> Floats:
        return self.storage.solve_lower(vector)

    def solve_upper(self, rows: Floats) -> Floats:
        return self.storage.solve_upper(rows)

    def add_score(self, change: Floats) -> LatentFactor:
        """Return a copy with `change` added to the surrogate's score. It keeps the cached `adjoints`."""
        factor = copy(self)
        factor.surrogate = self.surrogate.replace(score=self.surrogate.score + change)
        return factor

    def multiply_precision(self, rows: Floats) -> Floats:
        model, surrogate = self.model, self.surrogate
        columns = np.vstack([rows.T, np.zeros(len(rows))])
        loading = model.loading.evaluate_matrix(self.node_values, len(columns))
        us = loading @ columns
        gram = sparse.csr_array((surrogate.gram, surrogate.indices, surrogate.indptr), shape=(len(us), len(us)))
        scores = gram @ us + (surrogate.wide_rows.T * surrogate.wide_weights) @ (surrogate.wide_rows @ us)
        return (model.precision.evaluate_matrix(self.node_values, len(columns)) @ columns + loading.T @ scores)[:-1].T

    @cached_property
    def adjoints(self) -> DeterminantAdjoints:
        plan, surrogate, node_values = self.storage.plan, self.surrogate, self.node_values
        inverse = self.storage.compute_selected_inverse()
        gram_adjoints, node_adjoints = differentiate_trace(plan.data, plan.pattern, inverse, surrogate, node_values)
        if plan.data.has_dense_loading:
            gram_adjoints = self._add_dense_adjoints(inverse, node_adjoints)
        variances, zeros = np.empty(len(surrogate.wide_rows)), np.zeros(self.model.size + 1)
        for index, (row, weight) in enumerate(zip(surrogate.wide_rows, surrogate.wide_weights, strict=True)):
            step = self.compute_step(node_values, zeros, row)
            variances[index], covariances = step.squared_decrement, np.append(step.direction, 0.0)
            add_form_adjoints(self.model.loading_by_node, 2 * weight, row, covariances, node_adjoints)
        return DeterminantAdjoints(gram_adjoints, variances, node_adjoints)

    def _add_dense_adjoints(self, inverse: Floats, node_adjoints: Floats) -> Floats:
        """Add the part of ΛᵀGΛ to `node_adjoints`, if Λ is too dense for `differentiate_trace`. Return that in G."""
        plan, surrogate, column_count = self.storage.plan, self.surrogate, len(self.surrogate.center)
        transposed, order = plan.data.loading_transposed, len(plan.data.order)
        lower = sparse.csr_array((inverse, plan.pattern.indices, plan.pattern.indptr), (order, order)).toarray()
        loading = transposed.evaluate_matrix(self.node_values, column_count).toarray().T
        covariances = loading @ (lower + np.tril(lower, -1).T)  # of u with x
        gram = sparse.csr_array((surrogate.gram, surrogate.indices, surrogate.indptr), (column_count, column_count))
        products = (gram @ covariances)[transposed.columns, transposed.rows]
        np.add.at(node_adjoints, transposed.nodes, 2 * transposed.entries["weight"] * products)
        return (covariances @ loading.T)[list_entry_rows(surrogate.indptr), surrogate.indices]

    def compute_row_covariances(self, chunk_index: int) -> Floats:
        """Return the covariance of each row's predictors in one chunk, in the layout of its weights."""
        blocks = self.model.row_pass.gram_blocks[chunk_index]
        return compute_row_covariances(blocks, self.adjoints.gram, self.adjoints.wide_weights)

    def compute_conditional_variances(self) -> Floats:
        """Return the variance of each element of u, if each coefficient had its variance given the others."""
        plan, loading, variances = self.storage.plan, self.model.loading, np.zeros(self.model.size + 1)
        precision = assemble_precision(plan.data, plan.pattern, self.surrogate, self.node_values)
        variances[plan.data.order] = 1 / precision[plan.pattern.indptr[1:] - 1]
        terms = np.square(loading.entries["weight"] * self.node_values[loading.nodes]) * variances[loading.columns]
        return np.bincount(loading.rows, terms, self.model.row_pass.column_count)

    def differentiate_log_integral(self, mean: Floats) -> Floats:
        """Return the derivative in the tape's nodes of the log integral of the prior times the surrogate."""
        position, adjoints = Position(self.node_values, np.append(mean, 1.0)), -0.5 * self.adjoints.nodes
        score = self.surrogate.compute_value_and_score(position.get_u(self.model))[1]
        add_form_adjoints(self.model.precision_by_node, -0.5, position.x, position.x, adjoints)
        add_form_adjoints(self.model.loading_by_node, 1.0, score, position.x, adjoints)
        return adjoints


class Solver:
    """Factorizes Q + ΛᵀZᵀWZΛ."""

    def __init__(self, model: LatentGaussianModel) -> None:
        self.model, self.plan = model, plan_factor(model)
        self.cost_ns = model.row_pass.gram_cost + self.plan.cost_ns

    def factorize_at(self, position: Position, kind: WeightKind) -> LatentFactor | None:
        """Return the factor for the expansion of the likelihood at `position`."""
        surrogate = self.model.row_pass.expand_at(position.get_u(self.model), position.node_values, kind)
        return self.factorize_surrogate(surrogate, position.node_values)

    def factorize_weights(
        self, position: Position, weights: Sequence[Floats], scores: Sequence[Floats]
    ) -> LatentFactor | None:
        """Return the factor for the given `weights` of each chunk's rows, and their `scores` at `position`."""
        row_pass = self.model.row_pass
        surrogate = row_pass.expand_likelihood(position.get_u(self.model), sum_scores(row_pass, scores), weights)
        return self.factorize_surrogate(surrogate, position.node_values)

    def factorize_surrogate(self, surrogate: GaussianLikelihood, node_values: Floats) -> LatentFactor | None:
        """Return the factor, or None if the precision is not positive definite to working accuracy."""
        storage = self.plan.build_factor(surrogate, node_values)
        return None if storage is None else LatentFactor(self.model, node_values, surrogate, storage)


def sum_scores(row_pass: RowPass, scores: Sequence[Floats]) -> Floats:
    """Turn the gradients in each chunk's η into one in u."""
    pairs = zip(row_pass.chunks, scores, strict=True)
    parts = (chunk.multiply_transposed(rows, row_pass.column_count) for chunk, rows in pairs)
    return sum(parts, np.zeros(row_pass.column_count))


def plan_factor(model: LatentGaussianModel) -> FactorPlan:
    """Choose the cheapest exact factor, or the iterative one if even that is expensive."""
    ordering = compute_ordering(model, np.arange(model.size))
    if ordering.cost_ns <= cost_model.SCHUR_OVERHEAD_NS or model.row_pass.wide_designs:
        return SparsePlan(model, ordering)
    schur_ns = SchurPlan.estimate_cost_ns(model)
    max_direct_ns = max(MAX_DIRECT_COST_NS, MAX_DIRECT_COST_RATIO * IterativePlan.estimate_cost_ns(model))
    if min(ordering.cost_ns, schur_ns) > max_direct_ns:
        return IterativePlan(model)
    return SchurPlan(model) if schur_ns < ordering.cost_ns else SparsePlan(model, ordering)


@compile_cached
def add_product(matrix: ParametricCsr, node_values: Floats, vector: Floats, out: Floats) -> None:
    """Add the first rows of `matrix` times `vector` to `out`."""
    for row in range(len(out)):
        out[row] += multiply_row(matrix, row, node_values, vector)
