"""Compiled products and solves with the map from x to the values of a non-centered variable."""

from pymc_pg.linalg.parametric import ParametricCsr, multiply_row
from pymc_pg.numerics.arrays import Floats
from pymc_pg.runtime.jit import compile_cached


@compile_cached
def multiply_batch(matrix: ParametricCsr, draw_count: int, node_values: Floats, vectors: Floats, out: Floats) -> None:
    """Write `matrix` times each vector to `out`. The three arrays are flat, with `draw_count` equal parts."""
    row_count = len(matrix.indptr) - 1
    for draw in range(draw_count):
        draw_values, vector = (
            node_values[draw * (len(node_values) // draw_count) :],
            vectors[draw * (len(vectors) // draw_count) :],
        )
        for row in range(row_count):
            out[draw * row_count + row] = multiply_row(matrix, row, draw_values, vector)


@compile_cached
def solve_lower(
    matrix: ParametricCsr, node_values: Floats, target: Floats, start: int, tolerance: float, x: Floats
) -> None:
    """Forward substitution for x[start:]. A row whose relative residual is within `tolerance` changes nothing."""
    for row in range(len(target)):
        total = magnitude = diagonal = off_diagonal = 0.0
        for k in range(matrix.indptr[row], matrix.indptr[row + 1]):
            entry = matrix.entries[k]
            weight = entry["weight"] * node_values[entry["node"]]
            term = weight * x[entry["column"]]
            total += term
            magnitude += abs(term)
            if entry["column"] == start + row:
                diagonal += weight
            else:
                off_diagonal += term
        if diagonal != 0 and abs(target[row] - total) > tolerance * magnitude:
            x[start + row] = (target[row] - off_diagonal) / diagonal
