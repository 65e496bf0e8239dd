"""Replace most rows of a tall model by their second-order expansion, and bound what that leaves out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from scipy.optimize import minimize_scalar

from pymc_pg.latent.conditional import Block
from pymc_pg.latent.mode import find_mode
from pymc_pg.latent.model import LatentGaussianModel, Position
from pymc_pg.linalg.parametric import ParametricCsr
from pymc_pg.mcmc.plan import Plan
from pymc_pg.numerics.arrays import Floats, Ints, as_unsigned, list_entry_rows
from pymc_pg.numerics.optimize import NewtonStatus
from pymc_pg.rows.gaussian import GaussianLikelihood
from pymc_pg.rows.likelihood import NO_FLOATS
from pymc_pg.rows.remainder import Ball, expand_rows, select_exact_rows
from pymc_pg.rows.row_pass import Chunk, RowPass
from pymc_pg.rows.shards import RowShards, build_chunks, take_strided_rows
from pymc_pg.rows.summed import build_gaussian_chunk
from pymc_pg.rows.tile import WeightKind
from pymc_pg.runtime.resources import use_serial_blas

MIN_START_ROW_COUNT, START_ROWS_PER_COLUMN = 40_000, 400  # of the subsample on which Newton's method starts
MIN_START_STRIDE = 4
MODE_TOLERANCE = 2.0  # of the predicted increase. That last step is then taken without a pass to check it
MAX_NEWTON_STEP_COUNT = 30
MAX_PARAMETER_ROUND_COUNT = 4
MIN_EIGENVALUE = 1e-10  # of the Gram matrix, scaled to a unit diagonal
RADIUS_MARGIN = 3.5  # over √dimension. The length of a standard normal vector has a standard deviation below 0.71
MAX_EXACT_ROW_COUNT = 100_000  # in one selection
MAX_SELECTION_COUNT = 2
TAIL_DISTANCE, POWER_ITERATION_COUNT, MIN_SQUARED_GRADIENT = 3.5, 4, 1e-8


@dataclass(frozen=True)
class Reduction:
    """`plan` is for the reduced model, and the rest bounds the remainders of the rows that it has expanded."""

    plan: Plan
    center: Position
    shards: RowShards
    ball: Ball
    root: Floats  # whitens u − `ball.center`
    exact_rows: Sequence[Ints]  # for each shard, those that the reduced model keeps
    total_bounds: Floats  # of each shard's other rows
    promoted_node: int | None


def find_center(plan: Plan, shards: RowShards, own_chunks: Sequence[Chunk], start: Position) -> Position | None:
    """Return the mode of x at the θ of `start`, by Newton's method from the mode given a subsample."""
    model, column_count = plan.model, plan.model.row_pass.column_count
    stride = shards.row_count // max(MIN_START_ROW_COUNT, START_ROWS_PER_COLUMN * column_count)
    if stride >= MIN_START_STRIDE:
        chunks = build_chunks([*chain(*shards.map_all(take_strided_rows, stride, column_count))])
        subsample = _replace_model(plan, replace(model, row_pass=RowPass([*own_chunks, *chunks], column_count)))
        if (position := _find_mode(subsample, start)) is not None:
            start = position
    return _find_mode(plan, start)


def _find_mode(plan: Plan, start: Position) -> Position | None:
    start = Position(start.node_values, start.x)
    position, surrogate, status, _ = find_mode(plan.model, plan.blocks, start, MODE_TOLERANCE, MAX_NEWTON_STEP_COUNT)
    if (
        status is not NewtonStatus.CONVERGED
        or (conditional := plan.blocks[0].compute_conditional(surrogate, position)) is None
    ):
        return None
    return plan.blocks[0].add_whitened_step(conditional.factor, conditional.position, conditional.whitened_gradient)


def fit_promoted_parameter(plan: Plan, position: Position, node: int) -> tuple[Position, float] | None:
    """Return the joint mode of x and the one element of θ behind `node`, and the standard deviation of `node`."""
    model = plan.model
    inputs = model.tape.inputs[model.tape.list_inputs(np.array([node]))]

    def build_position(value: float) -> Position:
        return Position(model.tape.update_inputs(position.node_values, inputs, np.array([value])), position.x)

    def compute_energy(value: float) -> float:
        return -build_position(value).compute_log_density(model)

    for _ in range(MAX_PARAMETER_ROUND_COUNT if len(inputs) == 1 else 0):
        start, step = float(position.node_values[inputs[0]]), 0.01
        with np.errstate(all="ignore"):
            result = minimize_scalar(compute_energy, (start, start + 0.1), tol=1e-4)
        curvature = (compute_energy(result.x - step) + compute_energy(result.x + step) - 2 * result.fun) / step**2
        if not 0 < curvature < math.inf or (mode := _find_mode(plan, build_position(result.x))) is None:
            return None
        position = mode
        if curvature * (result.x - start) ** 2 < 1:
            slope = (build_position(result.x + step).node_values[node] - position.node_values[node]) / step
            return position, abs(slope) / math.sqrt(curvature)
    return None


def reduce_model(plan: Plan, shards: RowShards, own_chunks: Sequence[Chunk], center: Position) -> Reduction | None:
    """Expand the rows of `shards` about `center`, and keep `own_chunks`. Return None if no finite bound is found."""
    model, promoted_node = plan.model, next(iter(shards.promoted_nodes or ()), None)
    scales: list[float] = []
    if promoted_node is not None:
        if (fitted := fit_promoted_parameter(plan, center, promoted_node)) is None:
            return None
        center, *scales = fitted
    u = np.append(center.get_u(model), [] if promoted_node is None else center.node_values[promoted_node])
    score, gram = np.zeros(len(u)), np.zeros((len(u), len(u)))
    for shard_score, shard_gram in shards.map_all(expand_rows, u):
        score += shard_score
        np.add.at(gram, shard_gram.coords, shard_gram.data)
    if not np.isfinite(gram).all():
        return None
    diagonal, exact_rows, exact_sets = gram.diagonal().copy(), (np.zeros(0, int),) * shards.shard_count, []
    # Without the exact rows, the ball leaves a rare column's coefficient free, however long its tail is. But the
    # bounds of any other rows of that column grow, so the selection repeats.
    for max_count in (*[MAX_EXACT_ROW_COUNT // shards.shard_count] * MAX_SELECTION_COUNT, 0):
        with use_serial_blas():
            ball, root = _build_ball(u, gram, diagonal, scales)
            results = shards.map_shards(select_exact_rows, [(ball, rows, max_count) for rows in exact_rows])
        exact_rows, row_sets, total_bounds = zip(*results, strict=True)
        if not (new_sets := [*chain(*row_sets)]):
            break
        exact_sets += new_sets
        exact = RowPass(build_chunks(new_sets), len(u)).expand_at(u, NO_FLOATS, WeightKind.EXACT)
        score -= exact.score
        gram[list_entry_rows(exact.indptr), exact.indices] -= exact.gram
    if not np.isfinite(total_bounds).all():
        return None
    # The expansion in a promoted parameter need not be concave, so warmup must stay near the center.
    gaussian = _build_gaussian(model.row_pass, u, score, gram)
    expansion = build_gaussian_chunk(gaussian, 2 * ball.radius * scales[0] if scales else math.inf)
    loading = model.loading if promoted_node is None else _append_loading(model, promoted_node)
    reduced = replace(
        model, loading=loading, row_pass=RowPass([expansion, *build_chunks(exact_sets), *own_chunks], len(u))
    )
    center = Position(center.node_values, center.x)
    return Reduction(
        _replace_model(plan, reduced), center, shards, ball, root, exact_rows, np.array(total_bounds), promoted_node
    )


def estimate_tail_remainder(model: LatentGaussianModel, reduction: Reduction, start: Position) -> float:
    """Return how far the log likelihood exceeds its expansion at TAIL_DISTANCE, in the most skewed direction.

    That direction comes from power iteration on the cubic term, from that of `start`. Each step takes one pass.
    """
    count, reduced, node_values = model.row_pass.column_count, reduction.plan.model, reduction.center.node_values
    center, covariance, remainder = reduction.ball.center, reduction.ball.covariance[:count, :count], 0.0
    deviation = np.zeros(len(center))
    deviation[:count] = start.get_u(reduced)[:count] - center[:count]
    for _ in range(POWER_ITERATION_COUNT):
        gradient = model.row_pass.compute_sums((center + deviation)[:count], node_values).score
        gradient -= reduced.row_pass.compute_sums(center + deviation, node_values).score[:count]
        remainder, direction = float(gradient @ deviation[:count]) / 3, covariance @ gradient
        if not (squared_length := gradient @ direction) > MIN_SQUARED_GRADIENT:
            break
        deviation[:count] = TAIL_DISTANCE * direction / math.sqrt(squared_length)
    return remainder


def _build_ball(center: Floats, gram: Floats, diagonal: Floats, promoted_scales: list[float]) -> tuple[Ball, Floats]:
    """Return a ball that holds nearly all of the posterior, and its whitening matrix. `gram` may be singular."""
    count = len(center) - len(promoted_scales)
    norms = np.sqrt(np.where(diagonal > 0, diagonal, 1)[:count])
    eigenvalues, vectors = np.linalg.eigh(gram[:count, :count] / np.outer(norms, norms))
    lengths = np.sqrt(np.maximum(eigenvalues, MIN_EIGENVALUE))
    root, inverse = np.zeros((2, len(center), len(center)))
    root[:count, :count], inverse[:count, :count] = (vectors * lengths).T * norms, (vectors / lengths).T / norms
    for scale in promoted_scales:
        root[-1, -1], inverse[-1, -1] = 1 / scale, scale
    rank = int(np.sum(eigenvalues > MIN_EIGENVALUE)) + len(promoted_scales)
    return Ball(center, inverse.T @ inverse, math.sqrt(rank) + RADIUS_MARGIN), root


def _build_gaussian(row_pass: RowPass, center: Floats, score: Floats, gram: Floats) -> GaussianLikelihood:
    """Keep the pattern of `row_pass`, for which the blocks are ordered, and add any promoted row and column."""
    is_stored = np.ones(gram.shape, bool)
    is_stored[: row_pass.column_count, : row_pass.column_count] = row_pass.build_pattern().toarray() > 0
    return GaussianLikelihood(
        indptr=as_unsigned(np.append(0, is_stored.sum(axis=1).cumsum())),
        indices=as_unsigned(is_stored.nonzero()[1]),
        gram=gram[is_stored],
        wide_rows=NO_FLOATS,
        wide_weights=NO_FLOATS,
        center=center,
        score=score,
    )


def _append_loading(model: LatentGaussianModel, node: int) -> ParametricCsr:
    """Return Λ with one more row, which makes the value of `node` an element of u."""
    loading, count = model.loading, model.row_pass.column_count
    arrays = loading.rows, loading.columns, loading.nodes, loading.entries["weight"]
    return ParametricCsr.from_entries(count + 1, *map(np.append, arrays, (count, model.size, node, 1.0), strict=True))


def _replace_model(plan: Plan, model: LatentGaussianModel) -> Plan:
    """Return the plan for a `model` with the same prior and no auxiliary variables."""
    updates = [update._replace(block=Block(model, update.block.ordering)) for update in plan.updates]
    return replace(plan, model=model, scans=[], updates=updates)
