"""Products of a sparse matrix with many vectors, which share each pass over the matrix in groups of `LANE_COUNT`.

A group is interleaved, so that each entry of the matrix meets one cache line and one SIMD operation.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pymc_pg.numerics.arrays import Matrix, as_unsigned
from pymc_pg.runtime.abi import Floats, Indices, Struct, reserve_floats
from pymc_pg.runtime.jit import compile_cached, compile_inline

LANE_COUNT = 8


class CsrMatrix(Struct):
    indptr: Indices
    indices: Indices
    values: Floats
    column_count: int

    def __init__(self, matrix: Matrix) -> None:
        self.indptr, self.indices = as_unsigned(matrix.indptr), as_unsigned(matrix.indices)
        self.values, self.column_count = matrix.data, matrix.shape[1]

    def multiply_vectors(self, vectors: Floats, is_gram: bool = False) -> Floats:
        """Return M times each row of `vectors`, or MᵀM times it if `is_gram`."""
        out = np.empty((len(vectors), self.column_count if is_gram else len(self.indptr) - 1))
        work = np.empty(LANE_COUNT * (2 * self.column_count + 1))
        aligned = work[-work.ctypes.data // work.itemsize % LANE_COUNT :]
        multiply_vectors(self, np.ascontiguousarray(vectors), len(vectors), is_gram, aligned, out)
        return out


@intrinsic
def _add_scaled_simd(typing_context: Any, scale: Any, source: Any, out: Any) -> Any:
    """out += scale × source, over `LANE_COUNT` elements. LLVM would unroll so short a loop into scalar operations."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.DoubleType(), LANE_COUNT)
        source, out = (builder.bitcast(builder.extract_value(span, 0), vector.as_pointer()) for span in arguments[1:])
        scales = ir.Constant(vector, ir.Undefined)
        for lane in range(LANE_COUNT):
            scales = builder.insert_element(scales, arguments[0], cgutils.int32_t(lane))
        product = builder.fmul(scales, builder.load(source, align=8), flags=["contract"])
        builder.store(builder.fadd(builder.load(out, align=8), product, flags=["contract"]), out, align=8)
        return context.get_dummy_value()

    return types.void(types.float64, source, out), generate_code


@compile_inline
def _add_scaled_lanes(scale: float, source: Floats, out: Floats, lane_count: int) -> None:
    if lane_count == LANE_COUNT:
        _add_scaled_simd(scale, source, out)
    else:
        out[0] += scale * source[0]


@compile_inline
def _multiply_group(
    matrix: CsrMatrix, vectors: Floats, count: int, lane_count: int, is_gram: bool, work: Floats, out: Floats
) -> None:
    """Multiply the first `count` of `vectors`, padded to a constant `lane_count` of 1 or `LANE_COUNT`."""
    row_count, size, sums = len(matrix.indptr) - 1, matrix.column_count, reserve_floats(LANE_COUNT)
    products = work[lane_count * size :]
    for j in range(size):
        for lane in range(lane_count):
            work[j * lane_count + lane] = vectors[min(lane, count - 1) * size + j]
            products[j * lane_count + lane] = 0.0
    for i in range(row_count):
        for lane in range(lane_count):
            sums[lane] = 0.0
        start, stop = matrix.indptr[i], matrix.indptr[i + 1]
        for k in range(start, stop):
            _add_scaled_lanes(matrix.values[k], work[matrix.indices[k] * lane_count :], sums, lane_count)
        if is_gram:
            for k in range(start, stop):
                _add_scaled_lanes(matrix.values[k], sums, products[matrix.indices[k] * lane_count :], lane_count)
        else:
            for lane in range(lane_count):
                out[min(lane, count - 1) * row_count + i] = sums[lane]
    for lane in range(count if is_gram else 0):
        for j in range(size):
            out[lane * size + j] = products[j * lane_count + lane]


@compile_cached
def multiply_vectors(matrix: CsrMatrix, vectors: Floats, count: int, is_gram: bool, work: Floats, out: Floats) -> None:
    for first in range(0, count, LANE_COUNT):
        group, group_out = vectors[first * matrix.column_count :], out[first * (len(out) // count) :]
        if count - first == 1:
            _multiply_group(matrix, group, 1, 1, is_gram, work, group_out)
        else:
            _multiply_group(matrix, group, min(LANE_COUNT, count - first), LANE_COUNT, is_gram, work, group_out)
