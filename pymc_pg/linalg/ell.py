"""Sparse matrices with one entry in each row, as a group effect has. A sum of them is the ELLPACK format."""

from pymc_pg.runtime.abi import Floats, Indices, Struct
from pymc_pg.runtime.jit import compile_cached


class EllLayer(Struct):
    columns: Indices
    weights: Floats  # empty if they are all 1


@compile_cached
def add_layer_product(layer: EllLayer, start: int, vector: Floats, out: Floats) -> None:
    """out += the rows from `start`, times `vector`."""
    columns = layer.columns[start:]
    if len(layer.weights) == 0:
        for i in range(len(out)):
            out[i] += vector[columns[i]]
    else:
        for i in range(len(out)):
            out[i] += layer.weights[start + i] * vector[columns[i]]


@compile_cached
def add_transposed_product(layer: EllLayer, start: int, vector: Floats, work: Floats, out: Floats) -> None:
    """out += the transpose of the rows from `start`, times `vector`. `work` is at least as long as `vector`.

    Four rows in one column are added first, because each update of an element waits for the one before.
    """
    columns, count = layer.columns[start:], len(vector)
    if len(layer.weights):
        for i in range(count):
            work[i] = layer.weights[start + i] * vector[i]
        vector = work
    for i in range(0, count - 3, 4):
        c0, c1, c2, c3 = columns[i], columns[i + 1], columns[i + 2], columns[i + 3]
        v0, v1, v2, v3 = vector[i], vector[i + 1], vector[i + 2], vector[i + 3]
        if (c0 ^ c1) | (c0 ^ c2) | (c0 ^ c3) == 0:
            out[c0] += (v0 + v1) + (v2 + v3)
        else:
            out[c0] += v0
            out[c1] += v1
            out[c2] += v2
            out[c3] += v3
    for i in range(count & ~3, count):
        out[columns[i]] += vector[i]
