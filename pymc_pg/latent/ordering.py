"""Choose the order of elimination, and how much of a Cholesky factor to keep sparse."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spilu

from pymc_pg.latent.model import LatentGaussianModel
from pymc_pg.numerics.arrays import Ints, Matrix, as_unsigned
from pymc_pg.runtime.abi import Indices, Int64s
from pymc_pg.runtime.cost_model import estimate_assembly_ns, estimate_dense_factor_ns
from pymc_pg.runtime.jit import compile_cached

MAX_ALWAYS_DENSE_SIZE = 32


@dataclass(frozen=True)
class Ordering:
    """The structure of a factor: a sparse leading block, such as the largest group effect, and then dense rows."""

    order: Ints  # the elements, in order of elimination
    indptr: Ints  # the rows of the leading block, without the diagonal
    indices: Ints
    cost_ns: float  # of one factorization

    @property
    def leading_count(self) -> int:
        return len(self.indptr) - 1

    @property
    def trailing_count(self) -> int:
        return len(self.order) - self.leading_count


def compute_ordering(model: LatentGaussianModel, elements: Ints) -> Ordering:
    """Return the cheapest ordering found for the precision of the coefficients `elements`."""
    size = len(elements)
    if size <= MAX_ALWAYS_DENSE_SIZE or (pattern := model.pattern[elements][:, elements]).nnz > size**2 / 2:
        cost_ns = estimate_dense_factor_ns(0, size) + estimate_assembly_ns(size**2)
        return Ordering(elements, as_unsigned([0]), as_unsigned([]), cost_ns)
    degree = np.diff(pattern.indptr)
    order = np.argsort(degree, kind="stable")
    best = _choose_leading_block(pattern, order, elements)
    # Increasing degree suits nested and crossed factors. Maps and lattices need a minimum-degree order.
    sparse_count = int((degree < max(size / 10, 4 * np.median(degree))).sum())
    sparse_pattern = pattern[order[:sparse_count]][:, order[:sparse_count]]
    if best.cost_ns > 20 * pattern.nnz and 0 < sparse_count < 200_000 and sparse_pattern.nnz < 16 * sparse_count:
        order[:sparse_count] = order[order_minimum_degree(sparse_pattern)]
        best = min(best, _choose_leading_block(pattern, order, elements), key=lambda ordering: ordering.cost_ns)
    return best


def order_minimum_degree(pattern: Matrix) -> Ints:
    """Return SuperLU's order. An incomplete factorization of a diagonally dominant matrix costs little beyond that."""
    dominant = sparse.csc_array((pattern != 0) * 1e-6 + sparse.eye_array(pattern.shape[0]))
    method = "MMD_AT_PLUS_A" if pattern.shape[0] < 20_000 else "COLAMD"
    return np.argsort(spilu(dominant, drop_tol=0.5, permc_spec=method, diag_pivot_thresh=0).perm_c)


def _choose_leading_block(pattern: Matrix, order: Ints, elements: Ints) -> Ordering:
    """Return the ordering with the cheapest number of sparse rows, for the given `order` of `pattern`."""
    size = len(order)
    lower = sparse.tril(pattern[order][:, order], -1, format="csr")
    indptr, indices = np.zeros(size + 1, np.int64), np.empty(8 * lower.nnz + 40 * size, np.int64)
    work = np.full((2, size), -1)
    row_count = _factorize_symbolic(as_unsigned(lower.indptr), as_unsigned(lower.indices), work, indptr, indices)
    indptr = indptr[: row_count + 1]
    factor = sparse.csr_array((np.ones(indptr[-1]), indices[: indptr[-1]], indptr), shape=(row_count, row_count))
    factor.sort_indices()
    leading_counts = np.arange(row_count + 1)
    trailing_counts = size - leading_counts
    leading_costs = np.concatenate([[0], np.cumsum(factor @ (np.diff(indptr) + 3.0))])
    costs = leading_costs + trailing_counts * indptr + estimate_dense_factor_ns(leading_counts, trailing_counts)
    best = int(np.argmin(costs))
    leading_block = as_unsigned(indptr[: best + 1]), as_unsigned(factor.indices[: indptr[best]])
    return Ordering(elements[order], *leading_block, costs[best] + estimate_assembly_ns(pattern.nnz))


@compile_cached
def _factorize_symbolic(
    lower_indptr: Indices, lower_indices: Indices, work: Int64s, indptr: Int64s, indices: Int64s
) -> int:
    """Write the factor's rows, by traversing the elimination tree, until `indices` is full. Return the row count."""
    parent, last_visit = work[: len(work) // 2], work[len(work) // 2 :]
    entry_count = 0
    for row in range(len(parent)):
        last_visit[row] = row
        for k in range(lower_indptr[row], lower_indptr[row + 1]):
            column = lower_indices[k]
            while last_visit[column] != row:
                if entry_count == len(indices):
                    return row
                last_visit[column], indices[entry_count] = row, column
                entry_count += 1
                if parent[column] < 0:
                    parent[column] = row
                column = parent[column]
        indptr[row + 1] = entry_count
    return len(parent)
