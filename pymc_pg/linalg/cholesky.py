"""A Cholesky factor L with a sparse leading block and dense trailing rows, updated in place."""

import math
from collections.abc import Callable

from pymc_pg.linalg.dense import factorize_trailing_block, solve_trailing_lower, solve_trailing_upper
from pymc_pg.linalg.woodbury import WoodburyFactor
from pymc_pg.runtime.abi import Floats, Indices, Struct
from pymc_pg.runtime.jit import compile_cached


class CholeskyFactor(Struct):
    """Holds the lower triangle of a matrix before `factorize_in_place`, and its factor afterwards.

    Solves include the correction `woodbury`, if `multiply_woodbury` is set.
    """

    indptr: Indices  # the rows of the leading block, without the diagonal
    indices: Indices
    leading_entries: Floats
    trailing_rows: Floats
    inverse_diagonal: Floats  # before factorization, its leading part is the matrix's diagonal
    work: Floats  # as long as the leading block, and zero between calls
    woodbury: WoodburyFactor | None = None
    multiply_woodbury: Callable[[WoodburyFactor, bool, Floats], None] | None = None
    has_woodbury: bool = False
    log_determinant: float = 0.0  # of L
    pivot_ratio: float = 0.0  # the minimum fraction of a diagonal element that survives elimination; 0 on failure


@compile_cached
def solve_leading_lower(factor: CholeskyFactor, vector: Floats) -> None:
    """Forward substitution in place through the leading block."""
    indptr, indices, entries = factor.indptr, factor.indices, factor.leading_entries
    if len(indices) == 0:
        for i in range(len(indptr) - 1):
            vector[i] *= factor.inverse_diagonal[i]
        return
    for i in range(len(indptr) - 1):
        value = vector[i]
        for k in range(indptr[i], indptr[i + 1]):
            value -= entries[k] * vector[indices[k]]
        vector[i] = value * factor.inverse_diagonal[i]


@compile_cached
def solve_leading_upper(factor: CholeskyFactor, vector: Floats) -> None:
    """Back substitution in place through the leading block."""
    indptr, indices, entries = factor.indptr, factor.indices, factor.leading_entries
    if len(indices) == 0:
        solve_leading_lower(factor, vector)
        return
    for i in range(len(indptr) - 2, -1, -1):
        value = vector[i] = vector[i] * factor.inverse_diagonal[i]
        for k in range(indptr[i], indptr[i + 1]):
            vector[indices[k]] -= value * entries[k]


@compile_cached
def factorize_in_place(factor: CholeskyFactor) -> None:
    """Replace the matrix by its factor, and set `pivot_ratio` and `log_determinant`."""
    indptr, indices, entries, work = factor.indptr, factor.indices, factor.leading_entries, factor.work
    inverse_diagonal, leading_count = factor.inverse_diagonal, len(indptr) - 1
    size, min_ratio = len(inverse_diagonal), 1.0
    factor.pivot_ratio, failure_count = 0.0, 0
    for i in range(0 if len(indices) else leading_count):  # a diagonal block, in vector instructions
        failure_count += not 0 < inverse_diagonal[i] < math.inf
        inverse_diagonal[i] = 1 / math.sqrt(inverse_diagonal[i])
    if failure_count:
        return
    for i in range(leading_count if len(indices) else 0):
        pivot = inverse_diagonal[i]
        for k in range(indptr[i], indptr[i + 1]):
            j, value = indices[k], entries[k]
            for m in range(indptr[j], indptr[j + 1]):
                value -= entries[m] * work[indices[m]]
            work[j] = entries[k] = value * inverse_diagonal[j]
            pivot -= entries[k] * entries[k]
        for k in range(indptr[i], indptr[i + 1]):
            work[indices[k]] = 0.0
        if not 0 < pivot < math.inf:
            return
        min_ratio = min(min_ratio, pivot / inverse_diagonal[i])
        inverse_diagonal[i] = 1 / math.sqrt(pivot)
    for row in range(size - leading_count):
        solve_leading_lower(factor, factor.trailing_rows[row * size :])
    ratio = factorize_trailing_block(factor.trailing_rows, size, inverse_diagonal[leading_count:])
    factor.pivot_ratio = min(min_ratio, ratio)
    total, product = 0.0, 1.0  # one logarithm serves many elements
    for i in range(size):
        product *= inverse_diagonal[i]
        if not 1e-100 < product < 1e100:
            total, product = total + math.log(product), 1.0
    factor.log_determinant = -total - math.log(product)


@compile_cached
def solve_lower(factor: CholeskyFactor, vector: Floats) -> None:
    """Replace `vector` by L⁻¹ vector."""
    solve_leading_lower(factor, vector)
    solve_trailing_lower(factor.trailing_rows, factor.inverse_diagonal[len(factor.indptr) - 1 :], vector)
    if factor.has_woodbury:
        factor.multiply_woodbury(factor.woodbury, True, vector)  # type: ignore[misc, arg-type]


@compile_cached
def solve_upper(factor: CholeskyFactor, vector: Floats) -> None:
    """Replace `vector` by L⁻ᵀ vector."""
    if factor.has_woodbury:
        factor.multiply_woodbury(factor.woodbury, False, vector)  # type: ignore[misc, arg-type]
    solve_trailing_upper(factor.trailing_rows, len(vector), factor.inverse_diagonal[len(factor.indptr) - 1 :], vector)
    solve_leading_upper(factor, vector)
