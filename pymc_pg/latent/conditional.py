"""The Gaussian solve that every method shares: a block of coefficients, given a Gaussian likelihood.

The block's precision is P = Q + ΛᵀGΛ, restricted to its coefficients, and L Lᵀ = P.
"""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np

from pymc_pg.latent.dense_loading import (
    add_dense_loading,
    count_work_floats,
    estimate_dense_loading_ns,
    is_dense_loading,
)
from pymc_pg.latent.model import MAX_MAGNITUDE, EvaluatedPoint, LatentGaussianModel, Position, PriorData, evaluate_prior
from pymc_pg.latent.ordering import Ordering
from pymc_pg.linalg.cholesky import CholeskyFactor, factorize_in_place, solve_lower, solve_upper
from pymc_pg.linalg.dense import compute_dot, fill_zeros
from pymc_pg.linalg.parametric import ParametricCsr, multiply_row
from pymc_pg.linalg.woodbury import WoodburyFactor, factorize_woodbury, multiply_woodbury
from pymc_pg.numerics.arrays import Floats, as_unsigned, list_entry_rows, require_memory, select_entries
from pymc_pg.rows.gaussian import GaussianLikelihood, evaluate_gaussian
from pymc_pg.runtime import cost_model
from pymc_pg.runtime.abi import Indices, Struct
from pymc_pg.runtime.jit import compile_cached

MIN_PIVOT_RATIO = 1e-14  # below this, a pivot has fewer than two correct digits
MAX_SQUARED_DISTANCE = 1e8  # from the mean, in standard deviations; beyond it, a step to the mean loses digits
PRODUCT_ENTRY = np.dtype([("gram", np.uint32), ("loading", np.uint32), ("column", np.uint32)])


class BlockData(Struct):
    """The matrices of a block, with rows in its order of elimination."""

    order: Indices  # the element of x for each row
    precision: ParametricCsr  # the lower triangle of Q, with columns in the same order
    loading_transposed: ParametricCsr
    product_indptr: Indices  # GΛ, with a row for each column of Z, sorted by "column"
    product_entries: Annotated[np.ndarray, PRODUCT_ENTRY]  # an index into G's values, and one into `loading_transposed`
    has_dense_loading: bool  # then GΛ has no entries, and `add_dense_loading` forms ΛᵀGΛ


class Factor(CholeskyFactor):
    """L, and the buffers for computing it."""

    loading_values: Floats
    dense_work: Floats
    add_wide_rows: Callable[[BlockData, GaussianLikelihood, Floats, Factor], None] | None = None
    has_wide_rows: bool = False


class Conditional(NamedTuple):
    """The Gaussian distribution of a block, relative to a point: its mean μ is x + L⁻ᵀ whitened_gradient."""

    factor: Factor
    position: Position
    whitened_gradient: Floats  # the whitened gradient at x, which is −Lᵀ(x − μ)


class Block:
    """Some or all of the coefficients, which are solved for together while the others stay fixed."""

    def __init__(self, model: LatentGaussianModel, ordering: Ordering) -> None:
        self.model, self.ordering, self.elements, self.size = model, ordering, ordering.order, len(ordering.order)
        require_memory(3 * 8 * ordering.trailing_count * self.size, "the Cholesky factors of the coefficients")
        self.data = describe_block(model, ordering.order, is_dense=not ordering.leading_count)
        wide_count = len(model.row_pass.wide_rows)
        product_count = np.diff(self.data.product_indptr)[self.data.loading_transposed.columns].sum()
        self.factor_cost_ns = (
            ordering.cost_ns
            + cost_model.estimate_indirect_assembly_ns(self.size, product_count)
            + cost_model.estimate_woodbury_ns(wide_count, self.size)
        )
        if self.data.has_dense_loading:
            self.factor_cost_ns += estimate_dense_loading_ns(self.data.loading_transposed, model.row_pass.indptr)
        dense_count = (ordering.trailing_count + wide_count) * self.size
        self.solve_cost_ns = cost_model.estimate_solve_ns(self.size, dense_count, len(ordering.indices))

    def allocate_factor(self) -> Factor:
        ordering, wide_count = self.ordering, len(self.model.row_pass.wide_rows)
        factor = Factor(
            indptr=ordering.indptr,
            indices=ordering.indices,
            leading_entries=np.empty(len(ordering.indices)),
            trailing_rows=np.empty((ordering.trailing_count, self.size)),
            inverse_diagonal=np.empty(self.size),
            work=np.zeros(ordering.leading_count),
            loading_values=np.empty(len(self.data.loading_transposed.entries)),
            dense_work=np.empty(
                self.data.has_dense_loading * count_work_floats(self.size, self.model.row_pass.column_count)
            ),
        )
        if wide_count:
            factor.woodbury, factor.has_wide_rows = WoodburyFactor.allocate_arrays(wide_count, self.size), True
            factor.add_wide_rows, factor.multiply_woodbury = add_wide_rows, multiply_woodbury
        return factor

    def factorize_precision(self, likelihood: GaussianLikelihood, node_values: Floats) -> Factor | None:
        """Return the factor, or None if the precision is not positive definite to working accuracy."""
        factor = self.allocate_factor()
        return factor if factorize_block(self.data, likelihood, node_values, factor) else None

    def whiten_gradient(
        self, factor: Factor, node_values: Floats, gradient: Floats, score: Floats
    ) -> tuple[Floats, float]:
        """Return L⁻¹ times a gradient that has one part in x and one in u, and its squared length."""
        out = np.empty(self.size)
        return out, whiten_gradient(self.data, factor, node_values, gradient, score, out)

    def add_whitened_step(self, factor: Factor, position: Position, step: Floats) -> Position:
        """Return the position with x + L⁻ᵀ step in place of x."""
        x = position.x.copy()
        add_whitened_step(self.data, factor, np.array(step), x)
        return Position(position.node_values, x)

    def compute_conditional(
        self, likelihood: GaussianLikelihood, position: Position, factor: Factor | None = None
    ) -> Conditional | None:
        """Return the block's distribution given the rest of `position`, or None if rounding error dominates it.

        A `factor` must be for the same likelihood and θ. A position too far from the mean is replaced by a nearer one.
        """
        if (factor := factor or self.factorize_precision(likelihood, position.node_values)) is None:
            return None
        point, gradient = self.model.allocate_point(position.node_values, position.x.copy()), np.empty(self.size)
        if not approach_mean(
            self.model.prior_data, self.data, likelihood, factor, point, likelihood.allocate_work(), gradient
        ):
            return None
        if not (point.magnitude < MAX_MAGNITUDE and math.isfinite(point.log_prior)):
            return None
        is_moved = not np.array_equal(point.x, position.x)
        return Conditional(factor, Position(position.node_values, point.x) if is_moved else position, gradient)


def describe_block(model: LatentGaussianModel, order: Indices, is_dense: bool = False) -> BlockData:
    size, row_pass = len(order), model.row_pass
    indices = np.full(model.size + 1, size)  # each element's index in `order`, or beyond its end
    indices[order] = np.arange(size)
    precision = model.precision.take_rows(order)
    precision.entries["column"] = indices[precision.columns]
    is_lower = precision.columns <= precision.rows
    indptr = as_unsigned(np.searchsorted(np.flatnonzero(is_lower), precision.indptr))
    precision = ParametricCsr(indptr=indptr, entries=precision.entries[is_lower])

    transposed = model.loading_transposed.take_rows(order)
    rows, by_column = transposed.rows, np.argsort(transposed.columns, kind="stable")
    has_dense_loading = is_dense and is_dense_loading(transposed, row_pass.column_count)
    by_column = by_column[:0] if has_dense_loading else by_column
    column_indptr = np.searchsorted(transposed.columns[by_column], np.arange(row_pass.column_count + 1))
    last_rows = np.full(row_pass.column_count, -1)  # of P, among those that use each row of GΛ
    last_rows[transposed.columns] = rows
    used_rows = np.flatnonzero(last_rows >= 0)  # of G. One class of a softmax reads few of them
    used_indptr, used_grams = select_entries(row_pass.indptr, used_rows)
    gram_indptr, loadings = select_entries(column_indptr, row_pass.indices[used_grams])
    grams, loadings = list_entry_rows(gram_indptr), by_column[loadings]
    product_rows = used_rows[list_entry_rows(used_indptr)][grams]
    is_needed = rows[loadings] <= last_rows[product_rows]
    products, product_rows = np.empty(is_needed.sum(), PRODUCT_ENTRY), product_rows[is_needed]
    products["gram"], products["loading"] = used_grams[grams[is_needed]], loadings[is_needed]
    products["column"] = rows[products["loading"]]
    return BlockData(
        order=as_unsigned(order),
        precision=precision,
        loading_transposed=transposed,
        product_indptr=as_unsigned(np.searchsorted(products["gram"], row_pass.indptr)),
        product_entries=products[np.argsort(product_rows * size + products["column"], kind="stable")],
        has_dense_loading=has_dense_loading,
    )


@compile_cached
def evaluate_loading(block: BlockData, node_values: Floats, out: Floats) -> None:
    """Write the value of each entry of the block's Λᵀ."""
    entries = block.loading_transposed.entries
    for k in range(len(entries)):
        out[k] = entries[k]["weight"] * node_values[entries[k]["node"]]


@compile_cached
def add_precision_row(
    block: BlockData, gram: Floats, node_values: Floats, loading_values: Floats, row: int, out: Floats
) -> None:
    """Add a `row` of P, as far as its diagonal, to `out`."""
    precision, transposed = block.precision, block.loading_transposed
    for k in range(precision.indptr[row], precision.indptr[row + 1]):
        entry = precision.entries[k]
        out[entry["column"]] += entry["weight"] * node_values[entry["node"]]
    for k in range(transposed.indptr[row], transposed.indptr[row + 1]):
        scale, bounds = loading_values[k], block.product_indptr[transposed.entries[k]["column"] :]
        for m in range(bounds[0], bounds[1]):
            product = block.product_entries[m]
            if product["column"] > row:
                break
            out[product["column"]] += scale * gram[product["gram"]] * loading_values[product["loading"]]


@compile_cached
def factorize_block(block: BlockData, likelihood: GaussianLikelihood, node_values: Floats, factor: Factor) -> bool:
    """Form P and factorize it. Return whether it is positive definite to working accuracy."""
    size, leading_count, work = len(block.order), len(factor.work), factor.work
    evaluate_loading(block, node_values, factor.loading_values)
    fill_zeros(factor.trailing_rows)
    for i in range(size):
        out = work if i < leading_count else factor.trailing_rows[(i - leading_count) * size :]
        add_precision_row(block, likelihood.gram, node_values, factor.loading_values, i, out)
        if i < leading_count:
            factor.inverse_diagonal[i], work[i] = work[i], 0.0
            for k in range(factor.indptr[i], factor.indptr[i + 1]):
                factor.leading_entries[k], work[factor.indices[k]] = work[factor.indices[k]], 0.0
    if block.has_dense_loading:
        add_dense_loading(
            block.loading_transposed, factor.loading_values, likelihood, factor.dense_work, factor.trailing_rows
        )
    factor.has_woodbury = False
    factorize_in_place(factor)
    if factor.has_wide_rows and factor.pivot_ratio > MIN_PIVOT_RATIO:
        factor.add_wide_rows(block, likelihood, node_values, factor)  # type: ignore[misc]
    return factor.pivot_ratio > MIN_PIVOT_RATIO


@compile_cached
def add_wide_rows(block: BlockData, likelihood: GaussianLikelihood, node_values: Floats, factor: Factor) -> None:
    """Correct `factor` for the rows that are kept out of G."""
    size, woodbury = len(block.order), factor.woodbury
    for row in range(len(likelihood.wide_weights)):
        scale, source = math.sqrt(likelihood.wide_weights[row]), likelihood.wide_rows[row * len(likelihood.center) :]
        out = woodbury.rows[row * size : (row + 1) * size]  # type: ignore[union-attr]
        for i in range(size):
            out[i] = scale * multiply_row(block.loading_transposed, i, node_values, source)
        solve_lower(factor, out)
    factor.pivot_ratio = min(factor.pivot_ratio, factorize_woodbury(woodbury))  # type: ignore[arg-type]
    factor.log_determinant += woodbury.log_determinant  # type: ignore[union-attr]
    factor.has_woodbury = True


@compile_cached
def whiten_gradient(
    block: BlockData, factor: CholeskyFactor, node_values: Floats, gradient: Floats, score: Floats, out: Floats
) -> float:
    """out = L⁻¹ (gradient + Λᵀ score). Return its squared length."""
    for i in range(len(out)):
        out[i] = gradient[block.order[i]] + multiply_row(block.loading_transposed, i, node_values, score)
    solve_lower(factor, out)
    return compute_dot(out, out)


@compile_cached
def add_whitened_step(block: BlockData, factor: Factor, step: Floats, x: Floats) -> None:
    """x += L⁻ᵀ step, overwriting `step`."""
    solve_upper(factor, step)
    for i in range(len(step)):
        x[block.order[i]] += step[i]


@compile_cached
def approach_mean(
    prior: PriorData,
    block: BlockData,
    likelihood: GaussianLikelihood,
    factor: Factor,
    point: EvaluatedPoint,
    work: Floats,
    out: Floats,
) -> bool:
    """Write Lᵀ(μ − x) to `out`, after moving x near enough to the mean μ for that to be accurate. Return success.

    A distant x restarts from 0, so that success does not depend on where it was. This overwrites `point.score`.
    """
    for attempt in range(5):
        evaluate_prior(prior, point)
        evaluate_gaussian(likelihood, point.u, point.score, work)
        if (
            whiten_gradient(block, factor, point.node_values, point.prior_gradient, point.score, out)
            < MAX_SQUARED_DISTANCE
        ):
            return True
        if attempt == 0:
            for i in range(len(out)):
                point.x[block.order[i]] = 0.0
        else:
            add_whitened_step(block, factor, out, point.x)
    return False
