"""Functions of a positive definite matrix A times vectors, from products with A alone (Lanczos 1950)."""

import math
from collections.abc import Callable

import numpy as np

from pymc_pg.numerics.arrays import Floats

MAX_ITERATIONS = 300
FUNCTIONAL_TOLERANCE_RATIO = 5.0  # an isolated eigenvalue converges quickly once it is found
MIN_RESIDUAL = 1e-10  # of a unit vector, below which its Krylov space is exhausted


def multiply_power(
    multiply: Callable[[Floats], Floats], power: float, vectors: Floats, tolerance: float, functionals: Floats
) -> tuple[Floats, Floats]:
    """Return A^`power` b and bᵀ log(A) b for each row b of `vectors`, given `multiply`, which applies A to rows.

    Iterate until the relative change of each product is below `tolerance`, and that of its inner products with the rows
    of `functionals` too. A long b has so little of its norm along one eigenvector that the first test alone can miss
    an isolated small eigenvalue. The results are NaN if that takes too long, or if A is not positive definite.
    """
    norms = np.sqrt(np.vecdot(vectors, vectors))
    basis, previous = [vectors / np.where(norms > 0, norms, 1)[:, np.newaxis]], np.zeros((len(vectors), 0))
    tridiagonal = np.zeros((len(vectors), 1, 1))  # the lower triangle
    projections, element_size, is_converged = [], 1 / math.sqrt(vectors.shape[1]), False
    for _ in range(MAX_ITERATIONS):
        projections.append(basis[-1] @ functionals.T)
        residual = multiply(basis[-1])
        diagonal = np.vecdot(basis[-1], residual)
        # A vector whose Krylov space is exhausted continues with zeros, and with ones on the diagonal.
        tridiagonal[:, -1, -1] = np.where(diagonal == 0, 1, diagonal)
        if not np.isfinite(tridiagonal).all():
            break
        eigenvalues, eigenvectors = np.linalg.eigh(tridiagonal)
        if eigenvalues.min() <= 0:
            break
        coefficients = np.matvec(eigenvectors, eigenvectors[:, 0] * eigenvalues**power)
        change = coefficients.copy()
        change[:, :-1] -= previous
        if np.vecdot(change, change).max() < tolerance**2:
            values, changes = np.linalg.norm(np.vecmat([coefficients, change], np.stack(projections, axis=1)), axis=2)
            is_converged = (changes < FUNCTIONAL_TOLERANCE_RATIO * tolerance * (values + element_size)).all()
        if is_converged:
            product = np.vecmat(norms[:, np.newaxis] * coefficients, np.stack(basis, axis=1))
            return product, norms**2 * np.vecdot(eigenvectors[:, 0] ** 2, np.log(eigenvalues))
        residual -= diagonal[:, np.newaxis] * basis[-1]
        if len(basis) > 1:
            residual -= tridiagonal[:, -1, -2, np.newaxis] * basis[-2]
        lengths = np.sqrt(np.vecdot(residual, residual))
        residual *= 1 / np.where(lengths > MIN_RESIDUAL, lengths, math.inf)[:, np.newaxis]
        known, tridiagonal = tridiagonal, np.zeros((len(vectors), len(basis) + 1, len(basis) + 1))
        tridiagonal[:, :-1, :-1], tridiagonal[:, -1, -2] = known, np.where(lengths > MIN_RESIDUAL, lengths, 0)
        basis, previous = [*basis, residual], coefficients
    return np.full(vectors.shape, math.nan), np.full(len(vectors), math.nan)
