"""Recession directions of a latent model's log density in the coefficients, at one θ."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pymc_pg.diagnostics.identifiability import (
    build_axes,
    compute_gram,
    find_gram_null_space,
    find_null_space,
    multiply_sparse,
)
from pymc_pg.diagnostics.separation import RecessionCone
from pymc_pg.latent.model import LatentGaussianModel
from pymc_pg.numerics.arrays import Floats, Ints, Matrix
from pymc_pg.rows.design import Design
from pymc_pg.rows.row_pass import Chunk


class RecessionDirection(NamedTuple):
    """A direction of x along which the posterior density never falls."""

    direction: Floats
    separates: bool  # otherwise the density is constant along it
    is_certain: bool = True  # otherwise it involves rows whose tails are not known


def has_outcomes(chunk: Chunk) -> bool:
    """Whether the rows have recession constraints. The others are heavy-tailed densities, which bound both tails."""
    return not chunk.likelihood.is_scale_mixture


def evaluate_loading(model: LatentGaussianModel, node_values: Floats) -> Matrix:
    """Λ, without the column of offsets."""
    return model.loading.evaluate_matrix(node_values, model.size + 1)[:, : model.size]


def evaluate_precision(model: LatentGaussianModel, node_values: Floats) -> Matrix:
    """Q, without the row and the column of the linear terms."""
    return model.precision.evaluate_matrix(node_values, model.size + 1)[: model.size, : model.size]


def compute_prior_curvature(model: LatentGaussianModel, node_values: Floats) -> Matrix:
    """The curvature of all but the outcomes: Q, and each heavy-tailed row as a Gaussian of the same scale."""
    return evaluate_precision(model, node_values) + compute_row_curvature(model, node_values)


def compute_row_curvature(model: LatentGaussianModel, node_values: Floats) -> Matrix:
    """Return the Gram matrix, in x, of the rows that are not outcomes."""
    return compute_gram(stack_scale_mixture_rows(model) @ evaluate_loading(model, node_values))


def stack_scale_mixture_rows(model: LatentGaussianModel) -> Matrix:
    """Return the rows of Z that are not outcomes."""
    return stack_rows(model, [chunk for chunk in model.row_pass.chunks if not has_outcomes(chunk)])


def stack_rows(model: LatentGaussianModel, chunks: Sequence[Chunk]) -> Matrix:
    """Return the rows of Z that belong to `chunks`."""
    column_count = model.row_pass.column_count
    designs = [design.to_scipy(column_count) for chunk in chunks for design in chunk.designs]
    return sparse.vstack([sparse.csr_array((0, column_count)), *designs], format="csr")


def build_constraints(
    model: LatentGaussianModel,
    node_values: Floats,
    directions: Matrix,
    stride: int = 1,
    chunks: Sequence[Chunk] | None = None,
    include_weak: bool = False,
) -> Matrix:
    """Return rows A such that no outcome becomes less likely along `directions` d of u exactly if A d ≥ 0.

    Only every `stride`th outcome of `chunks`, by default all chunks, is used. A row whose density falls to a
    positive limit, as with a guessing floor, counts only with `include_weak`.
    """
    blocks = [
        multiply_sparse(contrast, directions)
        for chunk in filter(has_outcomes, model.row_pass.chunks if chunks is None else chunks)
        for contrast in _list_contrasts(chunk, node_values, np.diff(directions.indptr) > 0, stride, include_weak)
    ]
    rows = sparse.vstack([sparse.csr_array((0, directions.shape[1])), *blocks], format="csr")
    rows.eliminate_zeros()
    return rows


def find_flat_directions(model: LatentGaussianModel, node_values: Floats, improper_indices: Ints) -> Matrix:
    """Return a basis of the directions of x that only outcomes bound. Each involves one of `improper_indices`."""
    if not len(improper_indices):
        return sparse.csr_array((model.size, 0))
    curvature = compute_prior_curvature(model, node_values)
    _, component = connected_components(curvature != 0, directed=False)
    linked = np.flatnonzero(np.isin(component, component[improper_indices]))
    return build_axes(len(component), linked) @ find_gram_null_space(curvature[linked][:, linked])


def find_recession_direction(
    model: LatentGaussianModel, node_values: Floats, flat: Matrix
) -> RecessionDirection | None:
    """Return a combination of the `flat` directions of x that the outcomes do not bound, if there is one."""
    if not flat.shape[1]:
        return None
    directions = multiply_sparse(evaluate_loading(model, node_values), flat)
    # A term of the log density that is linear in x bounds the directions in which it falls.
    slope = multiply_sparse(
        -model.precision.evaluate_matrix(node_values, model.size + 1)[[model.size], : model.size], flat
    )
    chunks, is_certain = [], True
    for chunk in filter(has_outcomes, model.row_pass.chunks):
        if not len(moved := _list_moved_predictors(chunk, directions)):
            continue
        constraints = chunk.likelihood.find_recession_constraints(node_values)
        if not constraints.is_bounded_above:
            return RecessionDirection(flat[:, [moved[0]]].toarray().ravel(), separates=True, is_certain=False)
        if is_known := constraints.holds_jointly or len(moved) == 1:
            chunks.append(chunk)
        is_certain &= is_known and not constraints.weak_inequalities
    row_count = sum(chunk.designs[0].row_count for chunk in chunks)
    # More rows only shrink the cone, so a subsample can decide the usual case.
    for stride in sorted({1 + row_count // (4000 + 40 * flat.shape[1]), 1}, reverse=True):
        rows = sparse.vstack([build_constraints(model, node_values, directions, stride, chunks), slope], format="csr")
        if (unidentified := find_null_space(rows)).shape[1]:
            direction, separates = unidentified[:, [0]], False
        elif (cone := RecessionCone(rows)).separated.any():
            direction, separates = sparse.csr_array(cone.find_direction()[:, None]), True
        else:
            return None
    return RecessionDirection(multiply_sparse(flat, direction).toarray().ravel(), separates, is_certain)


def _list_moved_predictors(chunk: Chunk, directions: Matrix) -> list[int]:
    """Return, for each predictor that changes along some of the `directions` of u, the index of one of those."""
    moved = (sparse.csr_array(directions[design.columns]).indices for design in chunk.designs)
    return [int(indices[0]) for indices in moved if len(indices)]


def _list_contrasts(
    chunk: Chunk, node_values: Floats, is_needed: np.ndarray, stride: int, include_weak: bool
) -> Iterator[Matrix]:
    """Yield the combinations of the rows of Z that must not fall."""
    designs = [_subsample_design(design, is_needed, stride) for design in chunk.designs]
    row_count, stacked = designs[0].shape[0], sparse.vstack(designs, format="csr")
    constraints = chunk.likelihood[::stride].find_recession_constraints(node_values)
    for inequality in (*constraints.inequalities, *(constraints.weak_inequalities if include_weak else ())):
        rows, predictors = np.nonzero(inequality.T)
        used, targets = np.unique(rows, return_inverse=True)
        entries = inequality[predictors, rows].astype(float), (targets, predictors * row_count + rows)
        yield sparse.csr_array(entries, (len(used), stacked.shape[0])) @ stacked


def _subsample_design(design: Design, is_needed: np.ndarray, stride: int) -> Matrix:
    """Every `stride`th row of Z. Dense columns that are not needed are left empty, to avoid copying them."""
    needed, size = np.flatnonzero(is_needed[design.columns[: design.dense_count]]), len(is_needed)
    dense_columns = sparse.csr_array(design.dense[needed, ::stride].T) @ build_axes(size, design.columns[needed]).T
    return sparse.csr_array(dense_columns + design.sparse[::stride] @ build_axes(size, design.columns).T)
