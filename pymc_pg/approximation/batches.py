"""A latent model at many points at once. The linear predictors of a batch are one matrix product.

`xs` has a row for each point. `node_values` has a row of the tape's values for each point, or one row for all.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from pymc_pg.latent.model import LatentGaussianModel
from pymc_pg.linalg.parametric import ParametricCsr
from pymc_pg.numerics.arrays import Floats, build_indicator
from pymc_pg.rows.row_pass import Chunk
from pymc_pg.rows.shards import Shard
from pymc_pg.rows.summed import find_cluster_shards
from pymc_pg.runtime.resources import map_parallel, use_serial_blas

BATCH_ELEMENT_COUNT = 2**19
TILE_ELEMENT_COUNT = 2**17


def split_batches(item_count: int, elements_per_item: int) -> Iterator[slice]:
    """Divide the items so that the arrays for one batch stay small."""
    return _split_range(item_count, max(8, BATCH_ELEMENT_COUNT // max(1, elements_per_item)))


def _split_range(count: int, length: int) -> Iterator[slice]:
    return (slice(start, min(start + length, count)) for start in range(0, count, length))


def multiply_batch(matrix: ParametricCsr, node_values: Floats, xs: Floats) -> Floats:
    """Return the product of `matrix` with each row of `xs`."""
    if len(node_values) == 1:
        return (matrix.evaluate_matrix(node_values[0], xs.shape[1]) @ xs.T).T
    terms = matrix.entries["weight"] * node_values[:, matrix.nodes] * xs[:, matrix.columns]
    entry_count = len(matrix.entries)
    return (build_indicator(matrix.rows, np.arange(entry_count), (len(matrix.indptr) - 1, entry_count)) @ terms.T).T


def compute_log_densities(model: LatentGaussianModel, node_values: Floats, xs: Floats) -> Floats:
    """Return the exact log joint density at each row of `xs`, which leaves out the final 1."""
    xs = np.column_stack([xs, np.ones(len(xs))])
    total = -0.5 * np.einsum("ij,ij->i", xs, multiply_batch(model.precision, node_values, xs))
    us = np.ascontiguousarray(multiply_batch(model.loading, node_values, xs))
    node_values = np.broadcast_to(node_values, (len(xs), node_values.shape[1]))
    shards = find_cluster_shards(model.row_pass)
    if shards is not None:
        total += np.sum(shards.map_all(_sum_shard, us, node_values), axis=0)
    return total + _sum_chunks(
        [chunk for chunk in model.row_pass.chunks if not (shards and chunk.is_summed)], us, node_values
    )


def _sum_shard(shard: Shard, us: Floats, node_values: Floats) -> Floats:
    return _sum_chunks(shard.chunks, us[:, shard.layout.columns[:-1]], node_values[:, shard.layout.nodes])


def _sum_chunks(chunks: Sequence[Chunk], us: Floats, node_values: Floats) -> Floats:
    """Return the log likelihood at each row of `us`."""
    total, tiles = np.zeros(len(us)), [(chunk, rows) for chunk in chunks for rows in _split_tiles(chunk, len(us))]
    with use_serial_blas():
        sums = map_parallel(_compute_log_likelihoods, [(chunk, us[rows], node_values[rows]) for chunk, rows in tiles])
    for (_, rows), tile_sum in zip(tiles, sums, strict=True):
        total[rows] += tile_sum
    return total


def compute_input_densities(model: LatentGaussianModel, inputs: Floats, xs: Floats) -> Floats:
    """Return `compute_log_densities`, given a row of the tape's `inputs` for each row of `xs`."""
    log_densities, nodes = np.empty(len(xs)), np.arange(len(model.tape.stored))
    for rows in split_batches(len(xs), len(model.precision.entries) + len(model.loading.entries) + len(nodes)):
        node_values = model.tape.evaluate_batch(inputs[rows] if inputs.size else inputs[:1], nodes)
        log_densities[rows] = compute_log_densities(model, node_values, xs[rows])
    return log_densities


def _split_tiles(chunk: Chunk, point_count: int) -> Iterator[slice]:
    """Group the points: enough to amortize reading the design, and few enough to stay in the cache."""
    design = chunk.designs[0]
    cached_count = TILE_ELEMENT_COUNT // max(1, len(chunk.designs) * design.row_count)
    return _split_range(point_count, max(8, min(design.dense_count, 128), cached_count))


@np.errstate(all="ignore")  # the caller's setting does not reach other threads
def _compute_log_likelihoods(chunk: Chunk, us: Floats, node_values: Floats) -> Floats:
    products = [design.multiply_batch(us) for design in chunk.designs]
    for design, product in zip(chunk.designs, products, strict=True):
        if design.has_offset:
            product += design.offset
    etas = products[0][:, np.newaxis] if len(products) == 1 else np.stack(products, axis=1)
    return chunk.likelihood.compute_log_densities(etas, node_values)
