"""Sparse matrices whose entries depend on θ: the loading Λ and the prior precision Q."""

from typing import Annotated

import numpy as np
from scipy import sparse

from pymc_pg.numerics.arrays import Floats, Ints, Matrix, as_unsigned, build_indicator, list_entry_rows, select_entries
from pymc_pg.runtime.abi import Indices, Struct
from pymc_pg.runtime.jit import compile_inline

ENTRY = np.dtype([("column", np.uint32), ("node", np.uint32), ("weight", np.float64)])


class ParametricCsr(Struct):
    """Compressed rows. Each entry is a weight times the value of a tape node; duplicates are summed."""

    indptr: Indices
    entries: Annotated[np.ndarray, ENTRY]

    @classmethod
    def from_entries(cls, row_count: int, rows: Ints, columns: Ints, nodes: Ints, weights: Floats) -> ParametricCsr:
        """Collect entries, merging those with the same row, column and node."""
        order = np.lexsort((nodes, columns, rows))
        keys = np.stack([rows, columns, nodes])[:, order]
        starts = np.flatnonzero(np.diff(keys, prepend=-1).any(axis=0))
        totals = np.add.reduceat(weights[order], starts)
        keys = keys[:, starts[totals != 0]]
        entries = np.empty(keys.shape[1], ENTRY)
        entries["column"], entries["node"], entries["weight"] = keys[1], keys[2], totals[totals != 0]
        return cls(indptr=as_unsigned(np.searchsorted(keys[0], np.arange(row_count + 1))), entries=entries)

    @property
    def rows(self) -> Ints:
        return list_entry_rows(self.indptr)

    @property
    def columns(self) -> Ints:
        return self.entries["column"].astype(np.int64)

    @property
    def nodes(self) -> Ints:
        return self.entries["node"].astype(np.int64)

    def take_rows(self, rows: Ints) -> ParametricCsr:
        indptr, selected = select_entries(self.indptr, rows)
        return ParametricCsr(indptr=indptr, entries=self.entries[selected])

    def transpose(self, column_count: int) -> ParametricCsr:
        return ParametricCsr.from_entries(column_count, self.columns, self.rows, self.nodes, self.entries["weight"])

    def group_by_node(self, node_count: int) -> ParametricCsr:
        """Exchange the roles of rows and nodes. Row n then gives the derivative of a bilinear form in node n."""
        return ParametricCsr.from_entries(node_count, self.nodes, self.columns, self.rows, self.entries["weight"])

    def build_pattern(self, column_count: int) -> Matrix:
        """A SciPy matrix that is positive wherever this one can be non-zero."""
        return build_indicator(self.rows, self.columns, (len(self.indptr) - 1, column_count))

    def evaluate_matrix(self, values: Floats, column_count: int) -> Matrix:
        """The SciPy matrix for the given values of the tape."""
        data = self.entries["weight"] * values[self.nodes]
        return sparse.csr_array((data, (self.rows, self.columns)), shape=(len(self.indptr) - 1, column_count))


@compile_inline
def multiply_row(matrix: ParametricCsr, row: int, node_values: Floats, vector: Floats) -> float:
    """Return one element of a matrix-vector product."""
    total = 0.0
    for k in range(matrix.indptr[row], matrix.indptr[row + 1]):
        entry = matrix.entries[k]
        total += entry["weight"] * node_values[entry["node"]] * vector[entry["column"]]
    return total
