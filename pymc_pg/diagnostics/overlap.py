"""A proof that no direction separates dense rows, which takes a few Gram matrices in place of a linear program.

Let λ ≥ 0, r = Aᵀλ and H = Aᵀ diag(λ)² A. If Ad ≥ 0, then √(dᵀHd) ≤ λᵀAd = rᵀd ≤ √(rᵀH⁻¹r) √(dᵀHd). So rᵀH⁻¹r < 1
leaves only d = 0. At the maximum of a logistic likelihood, the residuals are such a λ, with r = 0.
"""

import numpy as np
from scipy.linalg import cho_solve
from scipy.linalg.lapack import dpstrf
from scipy.special import expit

from pymc_pg.numerics.arrays import Floats, Ints

MAX_ITERATION_COUNT = 12  # of Newton's method
MAX_SQUARED_DECREMENT = 0.01
MAX_QUADRATIC_FORM = 0.01  # rᵀH⁻¹r, with a margin for rounding
MIN_PIVOT = 1e-10  # of a Gram matrix with a unit diagonal
MAX_DEPENDENT_RESIDUAL = 1e-11  # of a column that counts as a combination of others


def prove_overlap(rows: Floats) -> bool:
    """Whether `rows` d ≥ 0 is proved to imply `rows` d = 0. The entries must be at most 1 in magnitude."""
    independent, solution = _solve_normal_equations(rows, rows.T @ rows)
    dependent = np.setdiff1d(np.arange(rows.shape[1]), independent)
    residuals = rows[:, independent] @ solution[:, dependent] - rows[:, dependent]
    if abs(residuals).max(initial=0) > MAX_DEPENDENT_RESIDUAL:
        return False
    rows, margins = rows[:, independent], np.zeros(len(rows))
    for _ in range(MAX_ITERATION_COUNT):
        multipliers = expit(-margins)
        gradient = multipliers @ rows
        columns, step = _solve_normal_equations(np.sqrt(multipliers * (1 - multipliers))[:, None] * rows, gradient)
        if len(columns) < len(gradient):
            return False
        if gradient[columns] @ step < MAX_SQUARED_DECREMENT:
            used, solution = _solve_normal_equations(multipliers[:, None] * rows, gradient)
            if len(used) == len(gradient) and gradient[used] @ solution < MAX_QUADRATIC_FORM:
                return True
        margins += rows @ np.bincount(columns, step)
    return False


def _solve_normal_equations(rows: Floats, right_side: Floats) -> tuple[Ints, Floats]:
    """Return independent columns of `rows`, and the solution of the equations of their Gram matrix."""
    gram = rows.T @ rows
    norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    factor, pivots, rank, _ = dpstrf(gram / np.outer(norms, norms), tol=MIN_PIVOT)
    columns = pivots[:rank] - 1
    return columns, cho_solve((factor[:rank, :rank] * norms[columns], False), right_side[columns])
