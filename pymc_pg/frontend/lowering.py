"""Turn the linear predictors into the constant design Z and the small loading Λ."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_pg.graph.forms import CONSTANT, LinearCombination, get_atom_coefficients, get_atom_nodes
from pymc_pg.linalg.parametric import ParametricCsr
from pymc_pg.numerics.arrays import Floats, Ints, Matrix, group_equal_rows, list_entries
from pymc_pg.numerics.tape import ONE
from pymc_pg.rows.design import Design
from pymc_pg.rows.likelihood import Likelihood, PerRow
from pymc_pg.rows.row_pass import Chunk
from pymc_pg.runtime.resources import map_parallel

MIN_MERGED_ROW_COUNT = 200
MAX_KEPT_FRACTION = 0.7  # of the rows, for merging to be worth a copy of the design
MIN_SORTED_LEVEL_COUNT = 8192
CHUNK_BYTES = 2**23  # of dense design: a pass reads it twice, the second time from the cache


class RowBlock(NamedTuple):
    """The rows of one variable or Potential."""

    name: str
    likelihood: Likelihood
    predictors: Sequence[LinearCombination]


class Columns:
    """The columns of Z. Each atom has one, but atoms whose columns are equal share it, as in `chol @ z`."""

    def __init__(self, blocks: Sequence[RowBlock]) -> None:
        forms = [form for block in blocks for form in block.predictors]
        self.atoms = np.setdiff1d(np.concatenate([CONSTANT, *(form.list_atoms() for form in forms)]), CONSTANT)
        representative = np.arange(len(self.atoms))
        scaled = np.flatnonzero((get_atom_nodes(self.atoms) != ONE) & (get_atom_coefficients(self.atoms) >= 0))
        if len(np.unique(get_atom_coefficients(self.atoms[scaled]))) < len(scaled):
            transposed = [_transpose_columns(form, self.atoms[scaled]) for form in forms]
            representatives, group = group_equal_rows(transposed)
            used = sum(np.diff(matrix.indptr) for matrix in transposed) > 0
            representative[scaled[used]] = scaled[representatives[group[used]]]
        self._is_representative = representative == np.arange(len(representative))
        self._column = (np.cumsum(self._is_representative) - 1)[representative]
        self.count = int(self._is_representative.sum())

    def build_loading(self, coefficient_count: int) -> ParametricCsr:
        sources = get_atom_coefficients(self.atoms) % (coefficient_count + 1)
        return ParametricCsr.from_entries(
            self.count, self._column, sources, get_atom_nodes(self.atoms), np.ones(len(self.atoms))
        )

    def build_design(self, form: LinearCombination, offset: Floats, rows: slice | Ints) -> Design:
        pieces = []
        for matrix, atoms in form.terms:
            indices = np.searchsorted(self.atoms, atoms)
            columns = np.where((atoms != CONSTANT) & self._is_representative[indices], self._column[indices], -1)
            pieces.append(
                (matrix if isinstance(rows, slice) and rows == slice(0, form.size) else matrix[rows], columns)
            )
        return Design(pieces, offset[rows])

    def build_chunks(self, block: RowBlock, divide: bool = True) -> Iterator[Chunk]:
        """Divide the rows by a rule that looks at the model alone, so that threads cannot change the sums.

        Without `divide`, there is one chunk, with the rows in their own order.
        """
        row_count, chunk_count = block.predictors[0].size, 1
        if divide:
            byte_count = sum(8 * matrix.size for form in block.predictors for matrix, _ in form.terms)
            selected = max(byte_count // CHUNK_BYTES, min(8, row_count // 12_000), 2 * (byte_count > CHUNK_BYTES / 4))
            chunk_count = max(1, 2 * (min(selected, row_count // 2048, max(2, row_count // (4 * self.count))) // 2))
        offsets = [form.compute_offset() for form in block.predictors]
        length, order = max(1, math.ceil(row_count / chunk_count)), _order_rows(block) if divide else None

        def build_chunk(start: int) -> Chunk:
            rows = slice(start, min(start + length, row_count)) if order is None else order[start : start + length]
            designs = [self.build_design(*pair, rows) for pair in zip(block.predictors, offsets, strict=True)]
            return Chunk(block.name, block.likelihood[rows], designs)

        starts = [(start,) for start in range(0, max(row_count, 1), length)]
        yield from map_parallel(build_chunk, starts, None if chunk_count > 2 else 1)


def _order_rows(block: RowBlock) -> Ints | None:
    """Sort by the largest factor, if the sums of its levels would not fit the cache. Passes then read it in order."""
    matrices = [matrix for matrix, _ in block.predictors[0].terms if sparse.issparse(matrix)]
    largest = max(matrices, key=lambda matrix: matrix.shape[1], default=None)
    if largest is None or min(*largest.shape, largest.nnz) < MIN_SORTED_LEVEL_COUNT:
        return None
    largest = largest.tocsr()
    return np.argsort(largest.indices.take(largest.indptr[:-1], mode="clip"), stable=True)


def _transpose_columns(form: LinearCombination, atoms: Ints) -> Matrix:
    """The columns of a form that belong to the given atoms, as rows."""
    total = sparse.csr_array((len(atoms), form.size))
    for matrix, term_atoms in form.terms:
        selected = np.flatnonzero(np.isin(term_atoms, atoms))
        rows, columns, weights = list_entries(matrix[:, selected])
        total += sparse.csr_array((weights, (np.searchsorted(atoms, term_atoms[selected])[columns], rows)), total.shape)
    return total


def canonicalize_predictor(form: LinearCombination) -> LinearCombination:
    """Check that a predictor is finite, and let its offsets cancel."""
    if not all(np.isfinite(matrix.sum()) for matrix, _ in form.terms):
        raise ValueError("its linear predictor has NaN or infinite values; drop or impute those rows")
    is_coefficient_free = [not (get_atom_coefficients(atoms) >= 0).any() for _, atoms in form.terms]
    free = LinearCombination(
        form.shape, tuple(term for term, flag in zip(form.terms, is_coefficient_free, strict=True) if flag)
    )
    rest = tuple(term for term, flag in zip(form.terms, is_coefficient_free, strict=True) if not flag)
    return LinearCombination(form.shape, rest + (free.simplify_terms().terms if free.terms else ()))


def merge_equal_rows(block: RowBlock) -> RowBlock:
    """Sum the `additive_fields` of rows that are otherwise equal, and drop the rows in which those are all zero."""
    likelihood, predictors = block.likelihood, block.predictors
    additive = {name: getattr(likelihood, name) for name in likelihood.additive_fields}
    if not additive or any(parameter.constant is None for parameter in additive.values()):
        return block
    row_count, totals = predictors[0].size, {name: parameter.constant for name, parameter in additive.items()}
    representatives = np.arange(row_count)
    if row_count >= MIN_MERGED_ROW_COUNT:
        others = [
            parameter
            for parameter in likelihood.row_parameters
            if not any(parameter is term_atoms for term_atoms in additive.values())
        ]
        keys = [
            np.c_[parameter.constant if parameter.nodes is None else parameter.nodes].astype(float)
            for parameter in others
        ]
        matrices = [matrix for form in predictors for matrix, _ in form.terms]
        representatives, group = group_equal_rows([*matrices, *keys], MAX_KEPT_FRACTION)
        totals = {name: np.bincount(group, values) for name, values in totals.items()}
    is_used = np.any([values != 0 for values in totals.values()], axis=0)
    if len(representatives := representatives[is_used]) == row_count:
        return block
    merged = replace(likelihood[representatives], **{name: PerRow(values[is_used]) for name, values in totals.items()})
    return RowBlock(block.name, merged, [form.take(representatives) for form in predictors])
