"""More columns than rows: correct a sparse factor for the rows, in time linear in the columns."""

import math

import numpy as np

from pymc_pg.linalg.dense import (
    add_combination,
    add_products,
    factorize_trailing_block,
    fill_zeros,
    multiply_rows,
    solve_trailing_lower,
    solve_trailing_upper,
)
from pymc_pg.runtime.abi import Floats, Struct
from pymc_pg.runtime.jit import compile_cached


class WoodburyFactor(Struct):
    """M with M Mᵀ = (I + BᵀB)⁻¹, for a wide B.

    With C Cᵀ = I + B Bᵀ, M = I − Bᵀ C⁻ᵀ (C + I)⁻¹ B (Andrews 1968). Only C, rows by rows, is factorized.
    """

    rows: Floats  # B
    lower: Floats  # C
    inverse_diagonal: Floats  # of C
    shifted_inverse_diagonal: Floats  # of C + I
    work: Floats
    log_determinant: float = 0.0  # of C, which is −log |M|

    @classmethod
    def allocate_arrays(cls, row_count: int, column_count: int) -> WoodburyFactor:
        return cls(
            rows=np.empty((row_count, column_count)),
            lower=np.empty((row_count, row_count)),
            inverse_diagonal=np.empty(row_count),
            shifted_inverse_diagonal=np.empty(row_count),
            work=np.empty(row_count),
        )


@compile_cached
def factorize_woodbury(factor: WoodburyFactor) -> float:
    """Factorize for the current `rows`. Return the minimum pivot ratio, or 0 on failure."""
    count = len(factor.work)
    size, max_diagonal = len(factor.rows) // count, 1.0
    fill_zeros(factor.lower)
    add_products(factor.rows, size, count, factor.rows, size, count, size, 1.0, True, factor.lower, count)
    for i in range(count):
        factor.lower[i * count + i] += 1
        max_diagonal = max(max_diagonal, factor.lower[i * count + i])
    ratio = factorize_trailing_block(factor.lower, count, factor.inverse_diagonal)
    factor.log_determinant = 0.0
    for i in range(count):
        factor.log_determinant += math.log(factor.lower[i * count + i])
        factor.shifted_inverse_diagonal[i] = 1 / (1 + factor.lower[i * count + i])
    return min(ratio, 1 / max_diagonal)  # `multiply_woodbury` subtracts numbers that much larger than its result


@compile_cached
def multiply_woodbury(factor: WoodburyFactor, is_transposed: bool, vector: Floats) -> None:
    """Multiply `vector` in place by M, or by Mᵀ."""
    plain, shifted, work = factor.inverse_diagonal, factor.shifted_inverse_diagonal, factor.work
    multiply_rows(factor.rows, len(vector), vector, work)
    solve_trailing_lower(factor.lower, plain if is_transposed else shifted, work)
    solve_trailing_upper(factor.lower, len(work), shifted if is_transposed else plain, work)
    for i in range(len(work)):
        work[i] = -work[i]
    add_combination(factor.rows, len(vector), work, vector)
