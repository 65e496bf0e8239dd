"""Separation, by linear programming (Albert and Anderson 1984; Konis 2007).

Each row a of a sparse matrix is an inequality, a·d ≥ 0. A direction d separates if it meets them all, and at
least one strictly. The programs use an active set: only the rows that some solution has violated.
"""

from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from pymc_pg.diagnostics.identifiability import is_dense
from pymc_pg.diagnostics.overlap import prove_overlap
from pymc_pg.errors import UnsupportedModelError
from pymc_pg.numerics.arrays import Bools, Floats, Matrix

# Margins, with rows and directions scaled to at most 1. The gap keeps rounding error from counting as separation.
VIOLATION_TOLERANCE = 1e-9
MIN_STRICT_MARGIN = 1e-7
MIN_OVERLAP_COLUMN_COUNT = 50  # with fewer, the program is faster than `prove_overlap`
MAX_DENSE_PROGRAM_COST = 5e9  # entries times the rank, at about 20 ns each


class RecessionCone:
    """The directions that meet every inequality."""

    def __init__(self, rows: Matrix) -> None:
        self._column_scales = _compute_column_scales(rows)
        self._rows = rows = sparse.csr_array(rows, copy=True)
        rows.data /= self._column_scales[rows.indices]
        if rows.nnz:
            rows.data /= np.repeat(abs(rows).max(axis=1).toarray().ravel(), np.diff(rows.indptr))
        self._is_active = np.zeros(rows.shape[0], bool)
        self._first_direction = np.zeros(rows.shape[1])

    @cached_property
    def separated(self) -> Bools:
        """The inequalities that some direction meets strictly. One direction does so for all of them.

        Those found drop out of the next round: enough of the earlier direction compensates for violating them.
        """
        is_separated = np.zeros(self._rows.shape[0], bool)
        if is_dense(self._rows):
            if MIN_OVERLAP_COLUMN_COUNT <= self._rows.shape[1] < len(is_separated) and prove_overlap(
                self._rows.toarray()
            ):
                return is_separated
            self._check_dense_size()
        while self._rows.nnz and not is_separated.all():
            direction = self._maximize_gradient(~is_separated @ self._rows, ~is_separated)
            is_new = ~is_separated & (self._rows @ direction > MIN_STRICT_MARGIN)
            if not is_new.any():
                break
            if not is_separated.any():
                self._first_direction = direction
            is_separated |= is_new
        return is_separated

    @property
    def _batch_size(self) -> int:
        """How many violated rows to activate at a time."""
        return 100 + 4 * self._rows.shape[1]

    def _check_dense_size(self) -> None:
        row_count, column_count = self._rows.shape
        active_count = min(row_count, self._batch_size)
        if active_count * column_count * min(active_count, column_count) > MAX_DENSE_PROGRAM_COST:
            raise UnsupportedModelError(
                f"The data may be separated, but with {row_count:,} inequalities in {column_count:,} dense columns, "
                "each linear program that decides it would take minutes. Use proper priors, which sampling "
                "accepts without this test, or fewer predictors."
            )

    def find_direction(self) -> Floats:
        """A direction that meets all the `separated` inequalities strictly, and has the least L1 norm.

        That excludes the coefficients that need not move. If the margins are too small, it meets only some strictly.
        """
        if not self.separated.any():
            return self._first_direction
        lower_bounds, is_enforced = self.separated.astype(float), np.ones(len(self.separated), bool)
        direction = self._minimize_cost(None, lower_bounds, is_enforced)
        direction = self._first_direction if direction is None else direction
        return direction * (abs(direction) > VIOLATION_TOLERANCE * abs(direction).max()) / self._column_scales

    def mark_ascending_gradients(self, gradients: Floats) -> Bools:
        """For each row g of `gradients`, whether some d in the cone has g·d > 0. One d often serves many rows."""
        gradients, is_ascending = gradients / self._column_scales, np.zeros(len(gradients), bool)
        for index, gradient in enumerate(gradients):
            if not is_ascending[index]:
                direction = self._maximize_gradient(gradient, np.ones(len(self._is_active), bool))
                is_ascending |= gradients @ direction > MIN_STRICT_MARGIN * abs(gradients).max(axis=1)
        return is_ascending

    def _maximize_gradient(self, gradient: Floats, is_enforced: Bools) -> Floats:
        """The direction in the unit box that goes furthest along `gradient`."""
        if not gradient.any():
            return gradient
        direction = self._minimize_cost(-gradient / abs(gradient).max(), np.zeros(len(is_enforced)), is_enforced)
        if direction is None:
            raise ArithmeticError("The linear program for separation failed. Center and scale the predictors.")
        return direction

    def _minimize_cost(self, cost: Floats | None, lower_bounds: Floats, is_enforced: Bools) -> Floats | None:
        """Solve, activate the most violated rows, and repeat until none is violated."""
        batch_size = self._batch_size
        while True:
            active = np.flatnonzero(self._is_active & is_enforced)
            direction = _solve_program(cost, self._rows[active], lower_bounds[active])
            if direction is None:
                return None
            slack = self._rows @ direction - lower_bounds
            violated = np.flatnonzero((slack < -VIOLATION_TOLERANCE) & is_enforced & ~self._is_active)
            if not len(violated):
                return direction
            # The most violated rows may be nearly parallel, so evenly spaced others are activated too.
            self._is_active[violated[np.argsort(slack[violated])[:batch_size]]] = True
            self._is_active[violated[:: 1 + len(violated) // batch_size]] = True


def _solve_program(cost: Floats | None, rows: Matrix, lower_bounds: Floats) -> Floats | None:
    """Subject to `rows` d ≥ `lower_bounds`, minimize `cost`·d in the unit box, or without a cost the L1 norm."""
    if cost is not None:
        return _run_highs(cost, rows, lower_bounds, (-1, 1))
    solution = _run_highs(np.ones(2 * rows.shape[1]), sparse.hstack([rows, -rows]), lower_bounds, (0, None))
    return None if solution is None else np.subtract(*np.split(solution, 2))


def _run_highs(cost: Floats, rows: Matrix, lower_bounds: Floats, bounds: Any) -> Floats | None:
    from scipy.optimize import linprog  # slow to import, and most models never get here

    options = {"primal_feasibility_tolerance": VIOLATION_TOLERANCE, "dual_feasibility_tolerance": VIOLATION_TOLERANCE}
    for method in ("highs-ds", "highs-ipm"):
        result = linprog(cost, A_ub=-rows, b_ub=-lower_bounds, bounds=bounds, method=method, options=options)
        if result.success:
            return result.x
    return None


def _compute_column_scales(rows: Matrix) -> Floats:
    """The upper quartile of each column's non-zero sizes, which neither outliers nor rounding residues move."""
    columns = rows.tocsc()
    scales = np.ones(rows.shape[1])
    for column, (start, stop) in enumerate(pairwise(columns.indptr)):
        if stop > start:
            rank = 3 * (stop - start) // 4
            scales[column] = np.partition(abs(columns.data[start:stop]), rank)[rank]
    return scales
