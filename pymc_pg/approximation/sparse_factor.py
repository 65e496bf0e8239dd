"""The sampler's own factor, for a block that holds all coefficients."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular

from pymc_pg.latent.conditional import Block, Factor
from pymc_pg.latent.lower_pattern import LowerPattern, build_lower_pattern, sample_outer_product
from pymc_pg.linalg.cholesky import solve_lower, solve_upper
from pymc_pg.linalg.cholesky_adjoint import reverse_factorization
from pymc_pg.numerics.arrays import Ints, list_entry_rows
from pymc_pg.rows.gaussian import GaussianLikelihood
from pymc_pg.runtime.abi import Floats
from pymc_pg.runtime.jit import compile_cached


class SparsePlan(Block):
    """A block of all coefficients, and where its factors store each entry of the precision."""

    @property
    def cost_ns(self) -> float:
        return self.factor_cost_ns

    @cached_property
    def pattern(self) -> LowerPattern:
        return build_lower_pattern(self.model, self.data)

    @cached_property
    def storage_indices(self) -> Ints:
        """For each entry of `pattern`, its index in the leading entries, the diagonal and the trailing rows, joined."""
        ordering, size = self.ordering, self.size
        rows, columns = list_entry_rows(self.pattern.indptr), self.pattern.indices.astype(np.int64)
        keys = list_entry_rows(ordering.indptr) * size + ordering.indices
        leading = np.where(rows == columns, len(keys) + rows, keys.searchsorted(rows * size + columns))
        trailing = len(keys) + (1 + rows - ordering.leading_count) * size + columns
        return np.where(rows < ordering.leading_count, leading, trailing)

    def build_factor(self, surrogate: GaussianLikelihood, node_values: Floats) -> SparseFactor | None:
        factor = self.factorize_precision(surrogate, node_values)
        return None if factor is None else SparseFactor(self, factor)


@dataclass(frozen=True)
class SparseFactor:
    plan: SparsePlan
    factor: Factor

    @property
    def log_determinant(self) -> float:
        return self.factor.log_determinant

    def solve_lower(self, vector: Floats) -> Floats:
        solve_lower(self.factor, whitened := vector[self.plan.elements])
        return whitened

    def solve_upper(self, rows: Floats) -> Floats:
        if len(rows) > self.plan.size:
            return rows @ self.solve_upper(np.eye(self.plan.size))
        solve_rows(self.factor, solved := np.array(rows, order="C"))
        steps = np.empty(rows.shape)
        steps[:, self.plan.elements] = solved
        return steps

    def compute_selected_inverse(self) -> Floats:
        plan, zeros, out = self.plan, np.zeros(self.plan.size), self.plan.allocate_factor()
        reverse_factorization(self.factor, zeros, zeros, 1.0, out)
        stored = np.concatenate([out.leading_entries, out.inverse_diagonal, out.trailing_rows.ravel()])
        inverse = stored[plan.storage_indices]
        inverse[plan.pattern.indptr[1:] - 1] *= 2
        if (woodbury := self.factor.woodbury) is not None:  # (I + BᵀB)⁻¹ = I − Bᵀ (C Cᵀ)⁻¹ B
            root = np.ascontiguousarray(solve_triangular(woodbury.lower, woodbury.rows, lower=True, check_finite=False))
            solve_rows(self.factor.replace(has_woodbury=False), root)
            inverse -= sample_outer_product(plan.pattern, root.T)
        return inverse


@compile_cached
def solve_rows(factor: Factor, rows: Floats) -> None:
    """Replace each of `rows` by L⁻ᵀ times it."""
    size = len(factor.inverse_diagonal)
    for start in range(0, len(rows), size):
        solve_upper(factor, rows[start : start + size])
