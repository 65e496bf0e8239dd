"""The compiled interface of a likelihood, which evaluates a tile of rows at a time."""

from collections.abc import Callable, Sequence
from enum import IntEnum

from pymc_pg.linalg.dense import copy_vector
from pymc_pg.numerics.random import RngState
from pymc_pg.runtime.abi import Floats, Indices, Struct
from pymc_pg.runtime.jit import compile_cached

TILE_SIZE = 512


class WeightKind(IntEnum):
    """Which curvature `evaluate_rows` writes to a tile's weights."""

    NONE = 0
    POSITIVE = 1  # positive semi-definite, for a Gaussian surrogate: the negative Hessian wherever that qualifies
    EXACT = 2  # the negative Hessian


class RowTile(Struct):
    """Up to TILE_SIZE rows. In each buffer, quantity k of row i is at index k × TILE_SIZE + i."""

    row_count: int = 0
    predictor_count: int
    eta: Floats  # input: one quantity for each predictor
    parameters: Floats  # input: one for each of the likelihood's row parameters
    score: Floats  # output: the gradient of the log density in eta
    weights: Floats  # output: the curvature of predictors k ≥ l is quantity k (k + 1) / 2 + l
    workspace: Floats  # of the likelihood's `workspace_size`
    program: Indices  # the likelihood's constant `program`
    rng: RngState


class RowParameter(Struct):
    """A number for each row. One of the arrays is empty."""

    constants: Floats
    nodes: Indices  # of the tape
    is_uniform: bool = False  # whether all rows have the same node


class RowDensity(Struct):
    """A likelihood, as compiled code sees it."""

    evaluate_rows: Callable[[RowTile, int], float]
    parameters: Sequence[RowParameter]


@compile_cached
def load_parameters(density: RowDensity, node_values: Floats, start: int, tile: RowTile) -> None:
    """Fill the tile's parameters for its `row_count` rows from row `start`."""
    for k in range(len(density.parameters)):
        parameter, out = density.parameters[k], tile.parameters[k * TILE_SIZE :]
        if len(parameter.nodes) == 0:
            copy_vector(parameter.constants[start : start + tile.row_count], out)
            continue
        nodes = parameter.nodes[start : start + tile.row_count]
        if parameter.is_uniform:
            value = node_values[nodes[0]]
            for i in range(len(nodes)):
                out[i] = value
            continue
        for i in range(len(nodes)):
            out[i] = node_values[nodes[i]]


@compile_cached
def evaluate_arrays(
    density: RowDensity,
    tile: RowTile,
    weight_kind: int,
    etas: Floats,
    node_values: Floats,
    totals: Floats,
    score: Floats,
    weights: Floats,
) -> None:
    """Evaluate `etas`, which is draws × predictors × rows. `node_values` has a row for each draw, or is empty.

    Write each draw's log density to `totals`. `score` and `weights` get the last draw's, unless they are empty.
    """
    draw_size = len(etas) // len(totals)
    row_count, node_stride = draw_size // tile.predictor_count, len(node_values) // len(totals)
    for start in range(0, row_count, TILE_SIZE):
        count = tile.row_count = min(TILE_SIZE, row_count - start)
        for draw in range(len(totals)):
            if draw == 0 or node_stride > 0:
                load_parameters(density, node_values[draw * node_stride :], start, tile)
            for k in range(tile.predictor_count):
                copy_vector(etas[draw * draw_size + k * row_count + start :][:count], tile.eta[k * TILE_SIZE :])
            totals[draw] += density.evaluate_rows(tile, weight_kind)
        for k in range(len(score) // row_count):
            copy_vector(tile.score[k * TILE_SIZE :][:count], score[k * row_count + start :])
        for k in range(len(weights) // row_count):
            copy_vector(tile.weights[k * TILE_SIZE :][:count], weights[k * row_count + start :])
