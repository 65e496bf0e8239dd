"""Updates along directions of x that change few rows, as the coefficients of rare categories do.

Their posteriors are far from Gaussian, so they are the last to mix. But hundreds of evaluations of their own rows
cost less than one pass over the data.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from pymc_pg.latent.model import LatentGaussianModel, evaluate_prior
from pymc_pg.linalg.coo import CooEntries, add_matvec, add_rmatvec, build_coo_entries
from pymc_pg.linalg.dense import add_scaled, copy_vector, fill_zeros
from pymc_pg.mcmc.slice import SliceKernel, sample_slice
from pymc_pg.mcmc.state import STALE, ChainContext
from pymc_pg.numerics.arrays import Floats, Matrix, as_unsigned, list_entries
from pymc_pg.numerics.tape import ONE
from pymc_pg.rows.row_pass import Chunk
from pymc_pg.rows.tile import RowDensity, RowTile, WeightKind, load_parameters
from pymc_pg.runtime import cost_model
from pymc_pg.runtime.abi import Indices, Struct
from pymc_pg.runtime.jit import compile_cached

MIN_PASS_COST_NS = 30_000  # where a pass is cheaper, more Hamiltonian updates do as well
MAX_ROW_COUNT = 64
MAX_ROW_FRACTION = 0.1
MAX_COEFFICIENT_COUNT = 64
MAX_PAIRED_DIRECTION_COUNT = 3
SWEEP_COUNT = 3
MAX_WIDTH_RATIO = 100.0  # of a slice's width to the smallest possible standard deviation


class RowSegment(Struct):
    """The rows of one chunk that a direction changes."""

    density: RowDensity
    chunk_index: int
    rows: Indices  # among all the rows that any direction changes
    changes: Floats  # of η


class SparseDirections(Struct):
    """Directions along which neither the rows' changes nor the prior's curvature depend on θ."""

    directions: CooEntries  # the target is a direction, and the source an element of x
    curvature: Floats  # the prior's, between directions
    widths: Floats
    segment_indptr: Indices
    segments: Sequence[RowSegment]
    design: CooEntries  # the changed rows of Z
    offset: Floats

    @property
    def cost_ns(self) -> float:
        return SWEEP_COUNT * 6 * sum(cost_model.CALL_NS + 4.0 * len(segment.rows) for segment in self.segments)


class SparseColumnSweep(SliceKernel):
    sparse_directions: SparseDirections
    tiles: Sequence[RowTile]  # for each chunk
    eta: Floats
    gradient: Floats  # the prior's, along each direction
    distances: Floats
    index: int = 0  # of the direction along which `evaluate_step` moves


@compile_cached
def evaluate_direction_step(kernel: SparseColumnSweep, chain: ChainContext, step: float) -> float:
    data, j = kernel.sparse_directions, kernel.index
    total = step * (kernel.gradient[j] - 0.5 * step * data.curvature[j * len(data.widths) + j])
    for k in range(data.segment_indptr[j], data.segment_indptr[j + 1]):
        segment = data.segments[k]
        tile = kernel.tiles[segment.chunk_index]
        tile.row_count = len(segment.rows)
        for i in range(len(segment.rows)):
            tile.eta[i] = kernel.eta[segment.rows[i]] + step * segment.changes[i]
        load_parameters(segment.density, chain.state.point.node_values, 0, tile)
        total += segment.density.evaluate_rows(tile, WeightKind.NONE)
    return total


@compile_cached
def sweep_sparse_columns(kernel: SparseColumnSweep, chain: ChainContext) -> None:
    """Slice-sample along each direction in turn."""
    data, state, count = kernel.sparse_directions, chain.state, len(kernel.gradient)
    copy_vector(data.offset, kernel.eta)
    add_matvec(data.design, state.point.u, kernel.eta)
    fill_zeros(kernel.gradient)
    add_matvec(data.directions, state.point.prior_gradient, kernel.gradient)
    fill_zeros(kernel.distances)
    for update in range(SWEEP_COUNT * count):
        j = kernel.index = update % count
        step = sample_slice(kernel, chain, evaluate_direction_step(kernel, chain, 0.0), data.widths[j])
        kernel.distances[j] += step
        add_scaled(-step, data.curvature[j * count : (j + 1) * count], kernel.gradient)
        for k in range(data.segment_indptr[j], data.segment_indptr[j + 1]):
            segment = data.segments[k]
            for i in range(len(segment.rows)):
                kernel.eta[segment.rows[i]] += step * segment.changes[i]
    add_rmatvec(data.directions, kernel.distances, state.point.x)
    evaluate_prior(chain.prior, state.point)
    state.version += 1
    state.target_version = STALE


def allocate_sparse_sweep(model: LatentGaussianModel, directions: SparseDirections | None) -> SparseColumnSweep | None:
    if directions is None:
        return None
    return SparseColumnSweep(
        apply=sweep_sparse_columns,
        evaluate_step=evaluate_direction_step,
        sparse_directions=directions,
        tiles=[chunk.likelihood.allocate_tile(1) for chunk in model.row_pass.chunks],
        eta=np.empty(len(directions.offset)),
        gradient=np.empty(len(directions.widths)),
        distances=np.empty(len(directions.widths)),
    )


def find_sparse_directions(model: LatentGaussianModel) -> SparseDirections | None:
    """Return the directions, if a model has any and updates along them are worth making."""
    chunks = model.row_pass.chunks
    if model.row_pass.has_summed_rows:
        return None
    if model.row_pass.pass_cost < MIN_PASS_COST_NS or any(len(chunk.designs) > 1 for chunk in chunks):
        return None
    max_row_count = min(MAX_ROW_COUNT, MAX_ROW_FRACTION * sum(chunk.designs[0].row_count for chunk in chunks))
    if not len(candidates := _propose_directions(model, max_row_count)):
        return None
    ones = np.ones(len(model.tape.stored))
    loading, selected, changes = model.loading.evaluate_matrix(ones, model.size + 1), [], []
    for direction in candidates:
        change = np.concatenate([chunk.designs[0].multiply_batch((loading @ direction)[None])[0] for chunk in chunks])
        if 0 < np.count_nonzero(change) <= max_row_count:
            selected.append(direction)
            changes.append(sparse.csr_array(change[None]))
    if not selected:
        return None
    combinations = _add_paired_directions(changes)
    directions = combinations @ sparse.csr_array(np.array(selected))
    curvature = (directions @ model.precision.evaluate_matrix(ones, model.size + 1) @ directions.T).toarray()
    return _build_directions(model, directions, curvature, combinations @ sparse.vstack(changes, format="csr"))


def _build_directions(
    model: LatentGaussianModel, directions: Matrix, curvature: Floats, changes: Matrix
) -> SparseDirections:
    chunks, used_rows = model.row_pass.chunks, np.unique(changes.indices)
    starts = np.cumsum([0, *(chunk.designs[0].row_count for chunk in chunks)])
    segments, indptr = [], [0]
    for first, stop in zip(changes.indptr, changes.indptr[1:], strict=False):
        rows, values = changes.indices[first:stop], changes.data[first:stop]
        chunk_indices = starts.searchsorted(rows, "right") - 1
        for index in np.unique(chunk_indices).tolist():
            is_own = chunk_indices == index
            density = chunks[index].likelihood[rows[is_own] - starts[index]].density
            indices = as_unsigned(used_rows.searchsorted(rows[is_own]))
            segments.append(RowSegment(density=density, chunk_index=index, rows=indices, changes=values[is_own]))
        indptr.append(len(segments))
    parts = np.split(used_rows, used_rows.searchsorted(starts[1:-1]))
    designs, offsets = zip(
        *(
            _take_rows(chunk, rows - start, model.row_pass.column_count)
            for chunk, rows, start in zip(chunks, parts, starts, strict=False)
        ),
        strict=True,
    )
    min_scales = (curvature.diagonal() + changes.power(2).sum(axis=1) / 4) ** -0.5
    with np.errstate(divide="ignore"):
        widths = np.minimum(4 / np.sqrt(curvature.diagonal()), MAX_WIDTH_RATIO * min_scales)
    return SparseDirections(
        directions=build_coo_entries(*list_entries(directions)),
        curvature=np.ascontiguousarray(curvature),
        widths=widths,
        segment_indptr=as_unsigned(indptr),
        segments=segments,
        design=build_coo_entries(*list_entries(sparse.vstack(designs))),
        offset=np.concatenate(offsets),
    )


def _take_rows(chunk: Chunk, rows: np.ndarray, column_count: int) -> tuple[Matrix, Floats]:
    return chunk.designs[0].to_scipy(column_count, rows), chunk.designs[0].offset[rows]


def _add_paired_directions(changes: list[Matrix]) -> Matrix:
    """Return each direction alone and, for two that change the same rows, the combinations that fix some of those."""
    identity = np.eye(len(changes))
    combinations = list(identity)
    last_index: dict[bytes, int] = {}
    for j, change in enumerate(changes):
        if (k := last_index.get(key := change.indices.tobytes())) is not None:
            ratios, counts = np.unique((change.data / changes[k].data).astype(np.float32), return_counts=True)
            if len(ratios) > 1:
                common = ratios[np.argsort(-counts)[:MAX_PAIRED_DIRECTION_COUNT]]
                combinations += [identity[j] - ratio * identity[k] for ratio in common]
        last_index[key] = j
    return sparse.csr_array(np.array(combinations))


def _propose_directions(model: LatentGaussianModel, max_row_count: float) -> Floats:
    """Judge by the first chunk. Where a column is usually not 0, as when it is centered, the intercept offsets it."""
    design, transposed = model.row_pass.designs[0], model.loading_transposed
    medians, counts = np.zeros((2, model.row_pass.column_count))
    dense = design.columns[: design.dense_count]
    if design.row_count:
        sample = np.sort(design.dense[:, :: 1 + design.row_count // 100])
        medians[dense] = sample[:, (sample.shape[1] - 1) // 2]
    counts[design.columns] = np.bincount(design.local_columns, minlength=len(design.columns))
    counts[dense] = np.count_nonzero(design.dense != medians[dense, None], axis=1)

    is_constant = np.diff(transposed.indptr) == 1
    is_constant[model.size] = False
    for matrix in (transposed, model.precision):
        is_constant[matrix.rows[matrix.nodes != ONE]] = False
    elements = np.flatnonzero(is_constant)
    columns = transposed.columns[transposed.indptr[elements]]
    medians, counts = medians[columns], counts[columns]
    is_intercept = (medians == 1) & (counts == 0)
    counts[is_intercept] = np.inf
    selected = np.argsort(counts, kind="stable")[: min(MAX_COEFFICIENT_COUNT, np.sum(counts <= max_row_count))]
    directions = np.zeros((len(selected), model.size + 1))
    directions[np.arange(len(selected)), elements[selected]] = 1
    directions[:, elements[is_intercept][:1]] -= medians[selected, None]
    return directions
