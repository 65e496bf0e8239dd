"""Newton's step from a dense Hessian, which away from the mode may be indefinite."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from pymc_pg.approximation.gaussian import FactoredStep
from pymc_pg.latent.schur import factorize_dense
from pymc_pg.numerics.arrays import Floats


@dataclass(frozen=True)
class DenseFactor:
    """A lower Cholesky factor."""

    lower: Floats

    @property
    def log_determinant(self) -> float:
        return float(np.log(self.lower.diagonal()).sum())

    def solve_lower(self, vector: Floats) -> Floats:
        return solve_triangular(self.lower, vector, lower=True, check_finite=False)

    def solve_upper(self, rows: Floats) -> Floats:
        return solve_triangular(self.lower, rows.T, lower=True, trans="T", check_finite=False).T

    def multiply_precision(self, rows: Floats) -> Floats:
        return rows @ self.lower @ self.lower.T


def compute_dense_step(gradient: Floats, precision: Floats) -> FactoredStep | None:
    """Return Newton's step. If `precision` is not positive definite, use its absolute value and mark the step."""
    if not (np.isfinite(gradient).all() and np.isfinite(precision).all()):
        return None
    lower = factorize_dense(precision)
    is_exact = lower is not None
    if lower is None:
        scale = np.sqrt(np.abs(precision.diagonal()))
        scale[scale == 0] = 1
        eigenvalues, eigenvectors = np.linalg.eigh(precision / np.outer(scale, scale))
        magnitudes = np.maximum(np.abs(eigenvalues), 1e-6 * (1 + np.abs(eigenvalues).max()))
        square_root = scale[:, None] * eigenvectors * np.sqrt(magnitudes)
        if (lower := factorize_dense(square_root @ square_root.T)) is None:
            return None
    return FactoredStep.from_gradient(DenseFactor(lower), gradient, is_exact)
