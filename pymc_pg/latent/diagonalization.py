"""An equivalent model with a cheap surrogate, for a large field with a dense design and a learned scale.

Where a field's prior is isotropic, as that of z in s L z is, any orthogonal change of basis leaves Q and Λ as they
are. In the eigenvectors of the field's Gram matrix, G is almost diagonal. So G keeps all entries of the leading
directions, and only the diagonal of the others, and a new θ costs less than a pass over the rows. The density stays
exact. G is only a surrogate, so the rows of such a field get no auxiliary variables.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import accumulate, chain, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from pymc_pg.latent.mode import find_mode
from pymc_pg.latent.model import LatentGaussianModel, Position
from pymc_pg.latent.partition import partition_coefficients
from pymc_pg.linalg.coo import build_coo_entries
from pymc_pg.linalg.parametric import ParametricCsr
from pymc_pg.numerics.arrays import Bools, Floats, Ints, Matrix, as_unsigned
from pymc_pg.numerics.tape import ONE
from pymc_pg.rows.design import Design
from pymc_pg.rows.gram import GramBlock
from pymc_pg.rows.row_pass import Chunk, RowPass
from pymc_pg.rows.tile import TILE_SIZE
from pymc_pg.runtime import cost_model
from pymc_pg.runtime.resources import use_serial_blas

MIN_FIELD_SIZE, MAX_FIELD_SIZE = 256, 8000
MIN_COST_RATIO = 8.0  # of a dense factorization to a pass over the field's columns
MIN_DENSITY = 0.15  # of those columns. A triangular factor has 0.5
MAX_SPECTRUM_INPUT_COUNT = 8  # more may be local scales, which need the Gibbs scan
MAX_MEAN_INFORMATION = 5.0  # of the data relative to the prior, over the elements of a correlated field
MAX_COUPLING_COUNT = 8  # of the other columns of Q that reach a field
MAX_LOG_WEIGHT_SPREAD = 0.5  # between the weights at the start and at the mode, for the first basis to be kept


class Rotation(NamedTuple):
    """The original x[elements] is `basis` times the new one."""

    elements: Ints
    basis: Floats  # orthogonal


class Basis(Enum):
    """Why the off-diagonal entries of a field's Gram matrix matter little."""

    ROTATED = auto()  # its prior is isotropic, so it can take the eigenvectors as its basis
    ORTHOGONAL = auto()  # it has the eigenvectors of its covariance as its basis
    CORRELATED = auto()  # the data add little to the prior of its trailing elements, as in `HSGP`


class Field(NamedTuple):
    """Coefficients with a diagonal prior precision, each of which has a column of Z to itself."""

    elements: Ints
    columns: Ints
    precision_entries: np.ndarray  # the diagonal of Q
    basis: Basis


class TruncatedGramBlock(GramBlock):
    """The Gram matrix of a design, and the diagonal of that of further columns, given as a dense matrix."""

    def __init__(self, design: Design, trailing_columns: Ints, trailing_matrix: Floats) -> None:
        super().__init__(design, design, None)
        self._trailing = trailing_columns, trailing_matrix

    def plan_sums(self) -> tuple[Ints, Ints, Ints]:
        """Each trailing column is summed as a pair with itself."""
        indices, first, second = super().plan_sums()
        columns, matrix = vars(self).pop("_trailing")
        parts = []
        for tile, (start, stop) in enumerate(pairwise(self.tile_starts)):
            squares = np.square(matrix[tile * TILE_SIZE : (tile + 1) * TILE_SIZE])
            rows, pairs = np.indices(squares.shape, np.uint32).reshape(2, -1)
            entries = build_coo_entries(pairs + (self.size - self.pair_start), rows, squares.ravel())
            parts += [self.pair_entries[start:stop], entries]
        self.pair_entries = np.concatenate([self.pair_entries[:0], *parts])
        self.tile_starts = as_unsigned(np.cumsum([0, *map(len, parts)])[::2])
        self.cost_ns += cost_model.estimate_gram_ns(0, 0, matrix.size)
        indices, self.size = np.append(indices, self.size + np.arange(len(columns))), self.size + len(columns)
        return indices, np.append(first, columns), np.append(second, columns)


@dataclass(frozen=True, kw_only=True)
class TruncatedChunk(Chunk):
    """Rows whose Gram matrix omits the off-diagonal entries of `trailing_columns`, and so stays semidefinite."""

    leading_designs: Sequence[Design]  # without those columns
    trailing_columns: Ints
    trailing_matrices: Sequence[Floats]  # for each design

    def build_gram_blocks(self, wide_starts: Mapping[Design, int]) -> list[GramBlock]:
        return [
            TruncatedGramBlock(left, self.trailing_columns, self.trailing_matrices[k])
            if left is right
            else GramBlock(left, right, None)
            for k, left in enumerate(self.leading_designs)
            for right in self.leading_designs[: k + 1]
        ]


def diagonalize_fields(
    model: LatentGaussianModel, fields: Sequence[Field], position: Position
) -> tuple[LatentGaussianModel, list[Rotation]]:
    """Return the equivalent model, and how its x maps to that of `model`. The surrogate suits the θ of `position`.

    The model is `model` itself if the data are too informative for a diagonal to serve.
    """
    node_values = position.node_values
    with use_serial_blas(), np.errstate(all="ignore"):
        split = _SplitDesigns(model, fields)
        weights = _compute_row_weights(model, position)
        rotated, rotations = split.build_model(weights, node_values)
        start = Position(node_values, rotate_coefficients(rotations, position.x, is_inverse=True))
        mode = find_mode(rotated, partition_coefficients(rotated, np.arange(model.size)), start, 0.5, 20).position
        mode_weights = _compute_row_weights(rotated, mode)
        for field, roots in zip(fields, split.weigh_fields(mode_weights), strict=True):
            information = _compute_information(model, field, roots, node_values)
            if field.basis is Basis.CORRELATED and not information.mean() < MAX_MEAN_INFORMATION:
                return model, []
        log_ratios = np.concatenate([np.log(mode_weights[k] / weights[k]).ravel() for k in split.matrices])
        if rotations and np.std(log_ratios[np.isfinite(log_ratios)]) > MAX_LOG_WEIGHT_SPREAD:
            return split.build_model(mode_weights, node_values)
    return rotated, rotations


def rotate_coefficients(rotations: Sequence[Rotation], xs: Floats, is_inverse: bool = False) -> Floats:
    """Map one x, or a row for each draw, to the original basis, or from it if `is_inverse`."""
    if rotations:
        xs = xs.copy()
        with use_serial_blas():
            for elements, basis in rotations:
                xs[..., elements] = xs[..., elements] @ (basis if is_inverse else basis.T)
    return xs


def find_fields(model: LatentGaussianModel, elements: Ints, has_orthogonal_basis: bool) -> Iterator[Field]:
    """Yield the parts of one variable's `elements` that are worth diagonalizing."""
    if not (
        len(model.tape.inputs) and _is_expensive_field(model, np.arange(model.row_pass.column_count), len(elements))
    ):
        return
    transposed = model.loading_transposed
    elements = elements[np.diff(transposed.indptr)[elements] == 1]
    loadings, prior = transposed.entries[transposed.indptr[elements]], model.precision.take_rows(elements)
    is_inner = np.isin(prior.columns, elements)
    if not np.array_equal(prior.rows[is_inner], np.arange(len(elements))):
        return
    if len(np.unique(prior.entries[~is_inner][["column", "node"]])) > MAX_COUPLING_COUNT:
        return
    diagonal, columns = prior.entries[is_inner], loadings["column"].astype(np.int64)
    is_candidate = (diagonal["column"] == elements) & (np.diff(model.loading.indptr)[columns] == 1)
    is_candidate &= (loadings["node"] != ONE) | (diagonal["node"] != ONE)
    keys = np.column_stack([entries[name] for entries in (loadings, diagonal) for name in ("node", "weight")])
    labels = np.unique(keys, axis=0, return_inverse=True)[1]
    common_labels = np.flatnonzero(np.bincount(labels[is_candidate]) >= MIN_FIELD_SIZE)
    parts = [(is_candidate & (labels == label), Basis.ROTATED) for label in common_labels]
    if has_orthogonal_basis:
        parts = [(is_candidate, Basis.ORTHOGONAL)]
    elif not parts and _has_smooth_spectrum(model, np.append(loadings["node"], diagonal["node"])):
        parts = [(is_candidate, Basis.CORRELATED)]
    for is_member, basis in parts:
        if _is_expensive_field(model, columns[is_member], is_member.sum()):
            yield Field(elements[is_member], columns[is_member], diagonal[is_member], basis)


def _has_smooth_spectrum(model: LatentGaussianModel, nodes: Ints) -> bool:
    """Whether few elements of θ set the scales at `nodes`, and no learned noise scale sets the information."""
    has_residuals = any(chunk.likelihood.is_residual for chunk in model.row_pass.chunks)
    return not has_residuals and len(model.tape.list_inputs(nodes)) <= MAX_SPECTRUM_INPUT_COUNT


def _is_expensive_field(model: LatentGaussianModel, columns: Ints, size: int) -> bool:
    """Whether `columns` of Z are dense, and a factorization of order `size` costs many passes over as many."""
    if not MIN_FIELD_SIZE <= size <= MAX_FIELD_SIZE:
        return False
    row_count = sum(
        design.row_count
        for design in model.row_pass.designs
        if design.dense_count > MIN_DENSITY * size
        and np.isin(design.columns[: design.dense_count], columns).sum() > MIN_DENSITY * size
    )
    is_wide = bool(model.row_pass.wide_designs)
    factor_ns = cost_model.estimate_woodbury_ns(row_count, size) if is_wide else _estimate_factor_ns(size)
    return row_count > 0 and factor_ns > MIN_COST_RATIO * _estimate_pass_ns(row_count, size)


def _estimate_factor_ns(size: Any) -> Any:
    """A dense factorization, with its assembly and the products with G that follow it."""
    return cost_model.estimate_dense_factor_ns(0, size) + 3 * cost_model.estimate_assembly_ns(size**2)


def _estimate_pass_ns(row_count: int, column_count: int) -> float:
    return cost_model.estimate_product_ns(2 * row_count * column_count, 0)


def _compute_information(model: LatentGaussianModel, field: Field, roots: Floats, node_values: Floats) -> Floats:
    """For each element, the diagonal of ΛᵀGΛ over that of Q, where G = rootsᵀ roots."""
    loadings, precisions = (
        entries["weight"] * node_values[entries["node"]]
        for entries in (model.loading.entries[model.loading.indptr[field.columns]], field.precision_entries)
    )
    return np.square(roots).sum(axis=0) * loadings**2 / precisions


def _compute_row_weights(model: LatentGaussianModel, position: Position) -> list[Floats]:
    """For each chunk, the curvature in each predictor, or ones where `position` is infeasible."""
    etas = position.get_etas(model)
    curvatures = model.row_pass.compute_curvature(etas, position.node_values)
    diagonals = [rows[[k * (k + 3) // 2 for k in range(len(eta))]] for rows, eta in zip(curvatures, etas, strict=True)]
    return [rows if np.isfinite(rows).all() and rows.any() else np.ones(rows.shape) for rows in diagonals]


class _SplitDesigns:
    """For each chunk that reads a field, each design as a dense matrix of the fields' columns, and the others."""

    def __init__(self, model: LatentGaussianModel, fields: Sequence[Field]) -> None:
        self.model, self.fields, column_count = model, fields, model.row_pass.column_count
        self.field_columns = np.concatenate([field.columns for field in fields])
        self.spans = list(starmap(slice, pairwise(accumulate((len(field.columns) for field in fields), initial=0))))
        self.other_columns = np.setdiff1d(np.arange(column_count), self.field_columns)
        self.matrices: dict[int, list[tuple[Floats, Matrix]]] = {}
        for index, chunk in enumerate(model.row_pass.chunks):
            if any(np.isin(design.columns, self.field_columns).any() for design in chunk.designs):
                self.matrices[index] = [
                    (matrix[:, self.field_columns].toarray(), matrix[:, self.other_columns])
                    for matrix in (design.to_scipy(column_count) for design in chunk.designs)
                ]

    def weigh_fields(self, weights: Sequence[Floats]) -> list[Floats]:
        """Return √W Z for each field, given the `weights` of each chunk."""
        stacked = np.concatenate([dense for pairs in self.matrices.values() for dense, _ in pairs])
        stacked *= np.sqrt(np.concatenate([weights[index].ravel() for index in self.matrices]))[:, None]
        return [stacked[:, span] for span in self.spans]

    def build_model(self, weights: Sequence[Floats], node_values: Floats) -> tuple[LatentGaussianModel, list[Rotation]]:
        """Rotate the fields that can be, for the given `weights` of each chunk."""
        model, rotations, is_leading = self.model, [], np.zeros(len(self.field_columns), bool)
        rotated = {index: [dense.copy() for dense, _ in pairs] for index, pairs in self.matrices.items()}
        for field, span, roots in zip(self.fields, self.spans, self.weigh_fields(weights), strict=True):
            if field.basis is Basis.ROTATED:
                information, basis = np.linalg.eigh(roots.T @ roots)
                rotations.append(Rotation(field.elements, basis))
                for dense in chain.from_iterable(rotated.values()):
                    dense[:, span] = dense[:, span] @ basis
            else:
                information = _compute_information(model, field, roots, node_values)
            # The leading directions are as many as can be factorized in the time of a pass.
            count = _estimate_factor_ns(np.arange(len(information))).searchsorted(_estimate_pass_ns(*roots.shape))
            is_leading[span][np.argsort(-information)[:count]] = True
        chunks = [
            self._build_chunk(index, rotated[index], is_leading) if index in rotated else chunk
            for index, chunk in enumerate(model.row_pass.chunks)
        ]
        designs = [design for chunk in chunks for design in chunk.designs]
        wide = [design for design in model.row_pass.wide_designs if design in designs]
        precision = model.precision
        for rotation in rotations:
            precision = _rotate_precision(precision, rotation)
        row_pass = RowPass(chunks, model.row_pass.column_count, wide)
        return replace(model, precision=precision, row_pass=row_pass), rotations

    def _build_chunk(self, index: int, rotated: Sequence[Floats], is_leading: Bools) -> TruncatedChunk:
        chunk, columns, designs, leading_designs = self.model.row_pass.chunks[index], self.field_columns, [], []
        for design, dense, (_, other) in zip(chunk.designs, rotated, self.matrices[index], strict=True):
            piece = other, self.other_columns
            designs.append(Design([piece, (dense, columns)], design.offset))
            leading_designs.append(Design([piece, (dense[:, is_leading], columns[is_leading])], design.offset))
        return TruncatedChunk(
            chunk.name,
            chunk.likelihood,
            designs,
            can_augment=False,
            leading_designs=leading_designs,
            trailing_columns=columns[~is_leading],
            trailing_matrices=[dense[:, ~is_leading] for dense in rotated],
        )


def _rotate_precision(precision: ParametricCsr, rotation: Rotation) -> ParametricCsr:
    """Within the field, Q is a multiple of the identity. So only its entries with other columns change."""
    elements, basis = rotation
    rows, columns, nodes, weights = precision.rows, precision.columns, precision.nodes, precision.entries["weight"]
    is_field_row, is_field_column = np.isin(rows, elements), np.isin(columns, elements)
    is_kept, is_coupling = is_field_row == is_field_column, is_field_row & ~is_field_column
    parts = [(rows[is_kept], columns[is_kept], nodes[is_kept], weights[is_kept])]
    for column, node in np.unique(np.column_stack([columns, nodes])[is_coupling], axis=0):
        is_selected = is_coupling & (columns == column) & (nodes == node)
        rotated = weights[is_selected] @ basis[elements.searchsorted(rows[is_selected])]
        others, repeated = np.full(len(elements), column), np.full(len(elements), node)
        parts += [(elements, others, repeated, rotated), (others, elements, repeated, rotated)]
    return ParametricCsr.from_entries(len(precision.indptr) - 1, *map(np.concatenate, zip(*parts, strict=True)))
