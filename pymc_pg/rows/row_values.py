"""The log density of each row at many draws, by the forward pass of a row program."""

from collections.abc import Sequence

from pymc_pg.linalg.parametric import ParametricCsr, multiply_row
from pymc_pg.rows.design import Design, predict_tile
from pymc_pg.rows.program import BLOCK_SIZE, INSTRUCTION_SIZE, REGISTER_SIZE, run_forward
from pymc_pg.rows.tile import TILE_SIZE, RowDensity, RowTile, load_parameters
from pymc_pg.runtime.abi import Floats, Indices, Struct
from pymc_pg.runtime.jit import compile_cached


class ProgramRows(Struct):
    """Rows that share a program."""

    density: RowDensity
    designs: Sequence[Design]
    targets: Indices  # the index of each row in the result of one draw


class DrawBatch(Struct):
    """Each array has a row for each draw."""

    draw_count: int
    node_values: Floats
    xs: Floats
    us: Floats
    out: Floats


@compile_cached
def compute_batch_us(loading: ParametricCsr, batch: DrawBatch) -> None:
    node_count, size = len(batch.node_values) // batch.draw_count, len(batch.xs) // batch.draw_count
    column_count = len(batch.us) // batch.draw_count
    for draw in range(batch.draw_count):
        node_values, x = batch.node_values[draw * node_count :], batch.xs[draw * size :]
        for column in range(column_count):
            batch.us[draw * column_count + column] = multiply_row(loading, column, node_values, x)


@compile_cached
def write_row_values(rows: ProgramRows, batch: DrawBatch, tile: RowTile, work: Floats) -> None:
    """Take all draws for one tile in turn, so that its design stays in the cache. `work` is as long as u."""
    node_count, column_count = len(batch.node_values) // batch.draw_count, len(batch.us) // batch.draw_count
    result = tile.workspace[(len(tile.program) // INSTRUCTION_SIZE - 1) * REGISTER_SIZE :]
    for start in range(0, len(rows.targets), TILE_SIZE):
        count = tile.row_count = min(TILE_SIZE, len(rows.targets) - start)
        for draw in range(batch.draw_count):
            u, out = batch.us[draw * column_count :], batch.out[draw * (len(batch.out) // batch.draw_count) :]
            for k in range(len(rows.designs)):
                predict_tile(rows.designs[k], start, u, work, tile.eta[k * TILE_SIZE :][:count])
            load_parameters(rows.density, batch.node_values[draw * node_count :], start, tile)
            for first in range(0, count, BLOCK_SIZE):
                targets = rows.targets[start + first :][: min(BLOCK_SIZE, count - first)]
                run_forward(tile, first, len(targets))
                for i in range(len(targets)):
                    out[targets[i]] = result[i]
