"""Take a log density apart into a quadratic in the coefficients, and weighted logistic rows."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_pg.graph.algebra import sum_over_axes
from pymc_pg.graph.forms import (
    LinearCombination,
    LogSigmoids,
    Products,
    get_atom_coefficients,
    get_atom_nodes,
    to_dense,
)
from pymc_pg.graph.scalars import TapeBuilder
from pymc_pg.graph.values import NoRuleError
from pymc_pg.linalg.parametric import ParametricCsr
from pymc_pg.numerics.arrays import Floats, Ints, list_entries, require_memory
from pymc_pg.numerics.tape import Operation

_NO_ENTRIES = (np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))


class WeightedRows(NamedTuple):
    """Σ successes · log σ(logit) + failures · log σ(−logit)."""

    logit: LinearCombination
    successes: Floats
    failures: Floats


@dataclass
class Polynomial:
    """Σ weight × node × x[i] × x[j], where x[-1] is 1."""

    tape: TapeBuilder
    parts: list[tuple[Ints, Ints, Ints, Floats]] = field(default_factory=list)

    def add_density(self, log_density: LinearCombination) -> list[WeightedRows]:
        """Add the sum of a tensor's elements, and return the part that is not polynomial."""
        logistic_rows = []
        for matrix, blocks in sum_over_axes(log_density, tuple(range(len(log_density.shape)))).terms:
            weights = to_dense(matrix)[0]
            if isinstance(blocks, LogSigmoids):
                successes, failures = weights.reshape(2, -1)
                if (weights < 0).any():
                    raise NoRuleError
                _require_finite(weights)
                used = np.flatnonzero(successes + failures)
                logistic_rows.append(WeightedRows(blocks.logit.take(used), successes[used], failures[used]))
            elif isinstance(blocks, Products):
                self._add_products(weights, blocks)
            else:
                self._append_entries(
                    get_atom_coefficients(blocks), np.full(len(blocks), -1), get_atom_nodes(blocks), weights
                )
        return logistic_rows

    def _add_products(self, weights: Floats, products: Products) -> None:
        left, left_atoms = right, right_atoms = products.left.merge_terms()
        if products.right.terms is not products.left.terms:
            right, right_atoms = products.right.merge_terms()
        if sparse.issparse(left):
            pair_count = np.diff(sparse.csr_array(left).indptr).astype(float) @ np.diff(sparse.csr_array(right).indptr)
            require_memory(200 * min(pair_count, len(left_atoms) * len(right_atoms)), "the prior's precision")
        weighted = weights[:, None] * right if isinstance(right, np.ndarray) else sparse.diags_array(weights) @ right
        rows, columns, totals = list_entries(left.T @ weighted)
        first, second = left_atoms[rows], right_atoms[columns]
        nodes = self.tape.add_nodes(Operation.MULTIPLY, get_atom_nodes(first), get_atom_nodes(second))
        self._append_entries(get_atom_coefficients(first), get_atom_coefficients(second), nodes, totals)

    def _append_entries(self, i: Ints, j: Ints, nodes: Ints, weights: Floats) -> None:
        _require_finite(weights)
        self.parts.append((i, j, nodes, weights))

    def build_precision(self, size: int) -> ParametricCsr:
        """Q such that the polynomial is −xᵀQx / 2, for `size` coefficients followed by a 1."""
        i, j, nodes, weights = (np.concatenate(column) for column in zip(_NO_ENTRIES, *self.parts, strict=True))
        i, j = i % (size + 1), j % (size + 1)
        return ParametricCsr.from_entries(
            size + 1, np.r_[i, j], np.r_[j, i], np.r_[nodes, nodes], -np.r_[weights, weights]
        )


def _require_finite(weights: Floats) -> None:
    if not np.isfinite(weights).all():
        raise ValueError("its log density is NaN or infinite; check its data and parameters")
