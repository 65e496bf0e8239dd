"""A factor for crossed effects whose Cholesky factor would fill in: one that is only ever applied to vectors.

The largest variable and the fixed effects are eliminated exactly. What remains is close to its diagonal, so Lanczos's
method converges in a few iterations (Pandolfi, Papaspiliopoulos and Zanella 2024). The determinant and the selected
inverse are estimated from fixed random probes (Kündig and Sigrist 2025), so they are smooth functions of θ.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from pymc_pg.latent.conditional import describe_block
from pymc_pg.latent.lower_pattern import assemble_precision, build_lower_pattern, sample_outer_product
from pymc_pg.latent.model import LatentGaussianModel
from pymc_pg.latent.schur import factorize_dense, find_diagonal_group
from pymc_pg.linalg.lanczos import multiply_power
from pymc_pg.linalg.multivector import CsrMatrix
from pymc_pg.numerics.arrays import Floats, Matrix, list_entry_rows
from pymc_pg.rows.gaussian import GaussianLikelihood
from pymc_pg.runtime.cost_model import estimate_iterative_factor_ns
from pymc_pg.runtime.resources import map_parallel

MIN_DENSE_FRACTION = 0.2  # of the non-zeros in a coefficient's row of the precision
MAX_SMALL_GROUP_SIZE = 32  # of a variable that is dense whatever its rows, since other factors may be nested in it
MAX_DENSE_COUNT = 500
PROBE_COUNT = 8
DEFLATION_RANGE = (0.1, 0.3)  # of what the dense coefficients take from an eigenvalue: from sampled to exact
TOLERANCE = 0.01  # of the change in the last iteration. The remaining error is several times smaller
LOG_DETERMINANT_TOLERANCE = 0.08  # likewise. It is the squared tolerance of the probes times their length
BATCH_SIZE = 16  # of the vectors that are solved together


class IterativePlan:
    """The coefficients in the order leading, dense, remaining."""

    def __init__(self, model: LatentGaussianModel) -> None:
        leading, self.cost_ns = find_diagonal_group(model), self.estimate_cost_ns(model)
        is_dense = np.diff(model.pattern.indptr) > MIN_DENSE_FRACTION * model.size
        for group in model.groups:
            is_dense[group] |= len(group) <= MAX_SMALL_GROUP_SIZE
        others = np.setdiff1d(np.arange(model.size), leading)
        start = len(leading) + min(int(is_dense[others].sum()), MAX_DENSE_COUNT, len(others) - 1)
        self.data = describe_block(model, np.concatenate([leading, others[np.argsort(~is_dense[others], stable=True)]]))
        self.pattern = build_lower_pattern(model, self.data)
        indptr, columns = self.pattern.indptr.astype(np.int32), self.pattern.indices.astype(np.int32)
        indices = sparse.csr_array((np.arange(1, len(columns) + 1, dtype=np.int32), columns, indptr))
        rows = indices[start:]
        # Each holds 1 + indices into `pattern`: the dense rows, and the remaining rows by each kind of column.
        # The leading columns are transposed.
        self.blocks = (
            indices[len(leading) : start, :start],
            rows[:, : len(leading)].T.tocsr(),
            rows[:, len(leading) : start],
            rows[:, start:].maximum(rows[:, start:].T),
        )
        self.probes = np.random.default_rng(0).choice(np.array([-1.0, 1.0]), (PROBE_COUNT, model.size - start))
        self.leading_rows, self.inverse_order = list_entry_rows(self.blocks[1].indptr), np.argsort(self.data.order)

    @staticmethod
    def estimate_cost_ns(model: LatentGaussianModel) -> float:
        return estimate_iterative_factor_ns(model.pattern.nnz)

    def build_factor(self, surrogate: GaussianLikelihood, node_values: Floats) -> IterativeFactor | None:
        """Return the factor, or None if a pivot is not positive."""
        values = np.append(0.0, assemble_precision(self.data, self.pattern, surrogate, node_values))
        dense, by_leading, by_dense, remaining = (
            sparse.csr_array((values[block.data], block.indices, block.indptr), block.shape) for block in self.blocks
        )
        leading_count, dense = by_leading.shape[0], dense.toarray()
        diagonal = np.sqrt(values[1 : leading_count + 1])
        dense_rows, dense_block = dense[:, :leading_count] / diagonal, dense[:, leading_count:]
        by_leading.data /= diagonal[self.leading_rows]
        lower = factorize_dense(dense_block - dense_rows @ dense_rows.T, dense_block.diagonal())
        if lower is None or not (diagonal > 0).all():
            return None
        by_dense = by_dense.toarray().T - dense_rows @ by_leading
        by_dense = solve_triangular(lower, by_dense, lower=True, check_finite=False)
        pivots = remaining.diagonal() - np.square(by_dense).sum(axis=0)
        pivots -= np.bincount(by_leading.indices, np.square(by_leading.data), len(pivots))
        if not (pivots > 0).all():
            return None
        return IterativeFactor(self, diagonal, dense_rows, lower, by_leading, by_dense, remaining, np.sqrt(pivots))


@dataclass(frozen=True)
class IterativeFactor:
    """L = [[diag(diagonal), 0, 0], [dense_rows, dense_block, 0], [by_leadingᵀ, by_denseᵀ, diag(scales) A^(1/2)]].

    A is the Schur complement of `remaining_block`, scaled to a unit diagonal.
    """

    plan: IterativePlan
    diagonal: Floats
    dense_rows: Floats
    dense_block: Floats
    by_leading: Matrix
    by_dense: Floats
    remaining_block: Matrix
    scales: Floats

    @cached_property
    def _compiled_blocks(self) -> tuple[CsrMatrix, CsrMatrix]:
        return CsrMatrix(self.by_leading), CsrMatrix(self.remaining_block)

    def _multiply_complement(self, rows: Floats) -> Floats:
        (by_leading, remaining_block), inverse_scales = self._compiled_blocks, 1 / self.scales
        rows = rows * inverse_scales
        product = remaining_block.multiply_vectors(rows)
        product -= by_leading.multiply_vectors(rows, is_gram=True)
        product -= rows @ self.by_dense.T @ self.by_dense
        product *= inverse_scales
        return product

    def _multiply_power(self, power: float, rows: Floats, tolerance: float = TOLERANCE) -> tuple[Floats, Floats]:
        """A fixed effect is confounded with the sum of a factor's levels, along which A has a small eigenvalue."""
        return multiply_power(self._multiply_complement, power, rows, tolerance, self.by_dense / self.scales)

    @cached_property
    def _probe_results(self) -> tuple[Floats, Floats]:
        """Return A^(−1/2) b and bᵀ log(A) b for rows b with E Σ b bᵀ = I. Only the first `PROBE_COUNT` are random.

        The others span the small eigenvalues that the dense coefficients cause, which would dominate the random error.
        Each takes over from the random rows gradually, so that the results stay smooth in θ.
        """
        coupling, probes = self.by_dense / self.scales, self.plan.probes / math.sqrt(PROBE_COUNT)
        eigenvalues, eigenvectors = np.linalg.eigh(coupling @ coupling.T)
        angles = np.interp(eigenvalues, DEFLATION_RANGE, (0, math.pi / 2))
        basis = (eigenvectors[:, angles > 0] / np.sqrt(eigenvalues[angles > 0])).T @ coupling
        angles = angles[angles > 0, np.newaxis]
        rows = np.vstack([probes - probes @ basis.T @ ((1 - np.cos(angles)) * basis), np.sin(angles) * basis])
        tolerance = min(TOLERANCE / 2, math.sqrt(LOG_DETERMINANT_TOLERANCE / len(self.scales)))
        batches = [(-0.5, batch, tolerance) for batch in np.split(rows, range(BATCH_SIZE, len(rows), BATCH_SIZE))]
        products, log_terms = zip(*map_parallel(self._multiply_power, batches), strict=True)
        return np.vstack(products), np.concatenate(log_terms)

    @cached_property
    def log_determinant(self) -> float:
        pivots = np.concatenate([self.diagonal, self.dense_block.diagonal(), self.scales])
        return float(np.log(pivots).sum() + self._probe_results[1].sum() / 2)

    @property
    def probe_terms(self) -> Floats:
        """Each probe's estimate of the part of `log_determinant` that is not exact."""
        return self._probe_results[1][:PROBE_COUNT] * PROBE_COUNT / 2

    def _split_blocks(self, rows: Floats) -> list[Floats]:
        return np.split(rows, [len(self.diagonal), len(self.diagonal) + len(self.dense_block)], axis=-1)

    def _substitute_forward(self, vector: Floats, power: float) -> tuple[Floats, Floats, Floats]:
        """Return the blocks of L⁻¹ times `vector`, with A^`power` in place of A^(−1/2)."""
        leading, dense, remaining = self._split_blocks(vector[self.plan.data.order])
        leading = leading / self.diagonal
        dense = solve_triangular(self.dense_block, dense - self.dense_rows @ leading, lower=True, check_finite=False)
        residual = (remaining - leading @ self.by_leading - dense @ self.by_dense) / self.scales
        return leading, dense, self._multiply_power(power, residual[np.newaxis])[0][0]

    def solve_lower(self, vector: Floats) -> Floats:
        """Return L⁻¹ times `vector`, which is in the order of x."""
        return np.concatenate(self._substitute_forward(vector, -0.5))

    def solve_precision(self, vector: Floats) -> tuple[Floats, float]:
        """Return (L Lᵀ)⁻¹ times `vector`, and its inner product with `vector`, from one Krylov space."""
        leading, dense, solved = self._substitute_forward(vector, -1.0)
        step = self._substitute_back(leading, dense, solved[np.newaxis] / self.scales)[0, self.plan.inverse_order]
        return step, abs(float(step @ vector))

    def _substitute_back(self, leading: Floats | float, dense: Floats, solved: Floats) -> Floats:
        """Complete L⁻ᵀ times some rows, given the `solved` part of the remaining coefficients."""
        dense = dense - solved @ self.by_dense.T
        dense = solve_triangular(self.dense_block, dense.T, lower=True, trans="T", check_finite=False).T
        leading = leading - self._compiled_blocks[0].multiply_vectors(solved) - dense @ self.dense_rows
        return np.hstack([leading / self.diagonal, dense, solved])

    def solve_upper(self, rows: Floats) -> Floats:
        """Return L⁻ᵀ times each of `rows`, in the order of x."""
        steps = np.empty(rows.shape)

        def solve_batch(batch: slice) -> None:
            leading, dense, remaining = self._split_blocks(rows[batch])
            solved = self._multiply_power(-0.5, remaining)[0] / self.scales
            self._substitute_back(leading, dense, solved).take(self.plan.inverse_order, 1, steps[batch], "clip")

        map_parallel(solve_batch, [(slice(start, start + BATCH_SIZE),) for start in range(0, len(rows), BATCH_SIZE)])
        return steps

    def compute_selected_inverse(self) -> Floats:
        """Return an estimate of the inverse of L Lᵀ on `plan.pattern`. Only the last columns of L⁻ᵀ are sampled."""
        dense_count, probed = len(self.dense_block), self._probe_results[0] / self.scales
        solved = np.vstack([np.zeros((dense_count, len(self.scales))), probed])
        root = self._substitute_back(0.0, np.eye(len(solved), dense_count), solved)
        inverse = sample_outer_product(self.plan.pattern, root.T)
        inverse[: len(self.diagonal)] += self.diagonal**-2
        return inverse
