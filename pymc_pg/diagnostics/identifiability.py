"""Null spaces and near-null spaces, invariant to the scale of each column.

A set of directions is a sparse matrix with one direction in each column.
"""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import qr, solve_triangular
from scipy.sparse.linalg import splu

from pymc_pg.numerics.arrays import Bools, Floats, Ints, Matrix, is_wide

RELATIVE_TOLERANCE = 1e-9  # a sum below this fraction of its terms' magnitudes counts as zero
DIAGONAL_SHIFT = 1e-13  # added to a unit diagonal, so that a singular matrix has a factor
MAX_CONDITION_INDEX = 30  # the condition index from which Belsley, Kuh and Welsch (1980) call a dependency strong


def build_axes(size: int, elements: Ints) -> Matrix:
    """Return the unit vectors of length `size` for the indices `elements`."""
    return sparse.eye_array(size, format="csc")[:, elements].tocsr()


def multiply_sparse(left: Matrix, right: Matrix) -> Matrix:
    """A sparse product, with exact zeros where the terms cancel. A change of units would magnify their residue."""
    result = sparse.csr_array(left @ right)
    if np.diff(right.tocsc().indptr).max(initial=0) > 1:
        result = sparse.csr_array(result * (abs(result) > RELATIVE_TOLERANCE * (abs(left) @ abs(right))))
    return result


def factorize_gram(gram: Matrix, shift: float = DIAGONAL_SHIFT) -> Any:
    """Factorize a positive semi-definite matrix after enlarging its diagonal by the fraction `shift`."""
    shifted = sparse.csc_array(gram + sparse.diags_array(shift * gram.diagonal()))
    return splu(shifted, permc_spec="COLAMD", diag_pivot_thresh=0, options={"SymmetricMode": True})


def is_positive_semidefinite(matrix: Matrix) -> bool:
    """Test a symmetric matrix, to within rounding error."""
    diagonal, row_sums = matrix.diagonal(), abs(matrix).sum(axis=1)
    if (2 * diagonal >= row_sums).all():  # diagonally dominant
        return True
    if (diagonal[nonzero := np.flatnonzero(row_sums)] <= 0).any():
        return False
    return bool((factorize_gram(matrix[nonzero][:, nonzero], RELATIVE_TOLERANCE).U.diagonal() > 0).all())


def find_column_maxima(rows: Matrix) -> Floats:
    """Return the largest magnitude in each column of a CSR matrix."""
    maxima = np.zeros(rows.shape[1])
    np.maximum.at(maxima, rows.indices, abs(rows.data))
    return maxima


def find_null_space(rows: Matrix) -> Matrix:
    """A basis of the directions d with `rows` d = 0.

    Candidates come from the Gram matrix, which has only half the digits, and are verified on the rows.
    """
    # The squares of extreme entries would overflow or underflow. Scaling by powers of 2 is exact.
    exponents = np.frexp(find_column_maxima(rows))[1]
    if abs(exponents).max(initial=0) > 200:
        scaling = sparse.diags_array(np.ldexp(1.0, -exponents.clip(-1000, 1000)))
        return sparse.csr_array(scaling @ find_null_space(sparse.csr_array(rows @ scaling)))
    if is_wide(*rows.shape) and is_dense(rows):
        return _find_wide_null_space(rows)
    candidates = find_gram_null_space(compute_gram(rows), rows)
    if not candidates.shape[1]:
        return candidates
    images = rows @ candidates
    is_null = _compute_column_norms(images) <= RELATIVE_TOLERANCE * (_compute_column_norms(rows) @ abs(candidates))
    bases = [candidates[:, np.flatnonzero(is_null)]]
    if len(near_null := np.flatnonzero(~is_null)) > 1:
        bases.append(multiply_sparse(candidates[:, near_null], find_null_space(images[:, near_null])))
    return sparse.hstack(bases, format="csr")


def _find_wide_null_space(rows: Matrix) -> Matrix:
    """By pivoted QR, which needs no Gram matrix. Each dependent column is written in terms of the independent ones."""
    norms = _compute_column_norms(rows)
    norms[norms == 0] = 1
    upper, order = qr(rows.toarray() / norms, mode="r", pivoting=True)
    rank = int((abs(upper.diagonal()) > RELATIVE_TOLERANCE).sum())
    weights = solve_triangular(upper[:rank, :rank], upper[:rank, rank:])
    basis = build_axes(len(order), order[rank:]) - build_axes(len(order), order[:rank]) @ _drop_rounding_noise(weights)
    return sparse.csr_array(sparse.diags_array(1 / norms) @ basis[:, np.argsort(order[rank:])])


def is_dense(rows: Matrix) -> bool:
    return rows.nnz > 0.2 * rows.shape[0] * rows.shape[1]


def compute_gram(rows: Matrix) -> Matrix:
    """`rows`ᵀ `rows`, by dense tiles of rows where that is faster."""
    if not is_dense(rows):
        return sparse.csr_array(rows.T @ rows)
    tiles = (rows[start : start + 8192].toarray() for start in range(0, rows.shape[0], 8192))
    return sparse.csr_array(sum(tile.T @ tile for tile in tiles))


def find_gram_null_space(gram: Matrix, rows: Matrix | None = None) -> Matrix:
    """A basis of the null space of a positive semi-definite matrix. Its factor `rows` refines the result."""
    diagonal = gram.diagonal()
    nonzero = np.flatnonzero(diagonal > 0)
    bases = [build_axes(len(diagonal), np.flatnonzero(diagonal <= 0))]
    scaling = build_axes(len(diagonal), nonzero) @ sparse.diags_array(diagonal[nonzero] ** -0.5)
    scaled = sparse.csr_array(scaling.T @ gram @ scaling)
    if len(nonzero) and (is_dependent := _find_dependent_columns(scaled)).any():
        independent, dependent = np.flatnonzero(~is_dependent), np.flatnonzero(is_dependent)
        factor = factorize_gram(scaled[independent][:, independent])
        for batch in np.array_split(dependent, 1 + len(dependent) // 16):
            basis = build_axes(len(nonzero), batch).toarray()
            for _ in range(4):
                residual = scaled @ basis if rows is None else scaling.T @ (rows.T @ (rows @ (scaling @ basis)))
                basis[independent] -= factor.solve(residual[independent])
            bases.append(scaling @ _drop_rounding_noise(basis))
    return sparse.hstack(bases, format="csr")


def find_weak_directions(gram: Floats, null_dimension: int) -> list[tuple[float, Floats]]:
    """The condition index and direction of each strong dependency, other than the `null_dimension` exact ones."""
    norms = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), 1))
    eigenvalues, vectors = np.linalg.eigh(gram / np.outer(norms, norms))
    return [
        (float(index), vector / norms)
        for eigenvalue, vector in zip(eigenvalues[null_dimension:], vectors.T[null_dimension:], strict=True)
        if (index := np.sqrt(eigenvalues[-1] / max(eigenvalue, np.finfo(float).eps))) > MAX_CONDITION_INDEX
    ]


def _find_dependent_columns(gram: Matrix) -> Bools:
    """A pivot that would be zero grows in proportion to the shift. Any other hardly changes."""
    small, large = (
        abs(factor.U.diagonal()[factor.perm_c])
        for factor in (factorize_gram(gram), factorize_gram(gram, 100 * DIAGONAL_SHIFT))
    )
    return large > 10 * small


def _compute_column_norms(matrix: Matrix) -> Floats:
    return np.sqrt(np.bincount(matrix.indices, matrix.data**2, matrix.shape[1]))


def _drop_rounding_noise(directions: Floats) -> Matrix:
    """Each direction has an element of 1, which need not be among the rows given."""
    return sparse.csr_array(
        directions * (abs(directions) > RELATIVE_TOLERANCE / 100 * abs(directions).max(axis=0, initial=1))
    )
