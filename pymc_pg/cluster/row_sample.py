"""A random sample of the rows of all partitions, on which the client can search for modes.

Some rows are drawn uniformly, and others in proportion to their leverage. So the sample has all the rows of a rare
level or column, and about ROWS_PER_COLUMN rows for every other direction of u.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import cg

from pymc_pg.errors import UnsupportedModelError
from pymc_pg.numerics.arrays import Floats, Matrix, list_entry_rows
from pymc_pg.rows.row_pass import Chunk
from pymc_pg.rows.shards import RowSet, RowShards, Shard, build_chunks

UNIFORM_ROW_COUNT, ROWS_PER_COLUMN = 20_000, 100
PROBE_COUNT = 16  # random vectors g. The variance of an element of Z (ZᵀZ)⁺ Zᵀ g is that row's leverage
MAX_SOLVER_ITERATION_COUNT = 500
MAX_SAMPLE_BYTES = 2**29


def draw_row_sample(shards: RowShards, column_count: int, byte_count: int) -> list[Chunk]:
    """Return the sample, or raise if it would not fit. `byte_count` is the size of all the rows."""
    row_count = min(shards.row_count, UNIFORM_ROW_COUNT + ROWS_PER_COLUMN * column_count)
    if (sample_bytes := byte_count * row_count / shards.row_count) > MAX_SAMPLE_BYTES:
        raise UnsupportedModelError(
            f"The likelihood is not known to be log-concave, so it may have several modes. With {column_count:,} "
            f"columns, the search for them needs {sample_bytes / 2**20:,.0f} MiB of rows on the client, and the limit "
            f"is {MAX_SAMPLE_BYTES // 2**20} MiB. Pass NumPy arrays."
        )
    seeds = range(shards.shard_count)
    grams, products = zip(*shards.map_shards(_sum_products, [(column_count, seed) for seed in seeds]), strict=True)
    gram = sum(grams[1:], grams[0])
    preconditioner = sparse.diags_array(1 / np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    probes = np.sum(products, axis=0)
    solutions = [cg(gram, probe, maxiter=MAX_SOLVER_ITERATION_COUNT, M=preconditioner)[0] for probe in probes]
    arguments = [(np.array(solutions), UNIFORM_ROW_COUNT / shards.row_count, seed) for seed in seeds]
    return build_chunks([*chain(*shards.map_shards(_select_rows, arguments))])


def _sum_products(shard: Shard, column_count: int, seed: int) -> tuple[Matrix, Floats]:
    """Return ZᵀZ, and Zᵀg for each probe, in the model's columns. Each predictor of a row is a row of Z."""
    rng, columns, zeros = np.random.default_rng([0, seed]), shard.layout.columns[:-1], np.zeros(shard.column_count)
    products, weights = np.zeros((PROBE_COUNT, column_count)), []
    for chunk in shard.chunks:
        shape = predictor_count, row_count = len(chunk.designs), chunk.designs[0].row_count
        weights.append(np.outer(np.eye(predictor_count)[np.tril_indices(predictor_count)], np.ones(row_count)))
        for product in products:
            np.add.at(product, columns, chunk.multiply_transposed(rng.standard_normal(shape), shard.column_count))
    expansion = shard.row_pass.expand_likelihood(zeros, zeros, weights)
    coordinates = columns[list_entry_rows(expansion.indptr)], columns[expansion.indices]
    return sparse.csr_array((expansion.gram, coordinates), (column_count, column_count)), products


def _select_rows(shard: Shard, solutions: Floats, uniform_probability: float, seed: int) -> Sequence[RowSet]:
    rng, us, row_sets = np.random.default_rng([1, seed]), solutions[:, shard.layout.columns[:-1]], []
    for chunk in shard.chunks:
        leverages = sum(np.square(design.multiply_batch(us)).mean(axis=0) for design in chunk.designs)
        is_selected = rng.random(chunk.designs[0].row_count) < uniform_probability + ROWS_PER_COLUMN * leverages
        row_sets.append(shard.take_rows(chunk, np.flatnonzero(is_selected), solutions.shape[1]))
    return row_sets
