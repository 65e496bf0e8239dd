"""Lower a model whose rows are Dask collections, without gathering them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
import pymc as pm
from distributed import get_client

from pymc_pg.cluster.merging import merge_partitions
from pymc_pg.cluster.partition import Template, describe_coefficients, lower_partition
from pymc_pg.cluster.row_sample import draw_row_sample
from pymc_pg.cluster.shards import ClusterShards
from pymc_pg.diagnostics.propriety import check_proper
from pymc_pg.errors import ImproperPosteriorError, UnsupportedModelError
from pymc_pg.frontend.analysis import build_lowered_model, lower_model
from pymc_pg.frontend.analysis_pass import AnalysisPass
from pymc_pg.frontend.lowered_model import LoweredModel
from pymc_pg.frontend.row_data import check_row_sums, check_shapes, load_model
from pymc_pg.numerics.arrays import Ints
from pymc_pg.rows.row_pass import RowPass

MAX_TEMPLATE_ROW_COUNT = 20_000  # of the first rows, on which the client reads the model
MAX_TEMPLATE_BYTES = 2**24
MAX_TEMPLATE_PARTITION_COUNT = 8  # from which it takes further rows. Each of them is computed once more


@contextmanager
def lower_on_cluster(
    model: pm.Model, pickled_model: bytes, term_names: set[str], data: Mapping[str, Any]
) -> Iterator[LoweredModel]:
    """Yield the model with a `SummedChunk` for the rows. The workers keep their partitions until the block ends."""
    try:
        client = get_client()
    except ValueError:
        raise ValueError("data has Dask collections, so it needs a distributed.Client. Create one first.") from None
    arrays = _align_chunks(model, data)
    lowered = _lower_template(pickled_model, term_names, arrays)
    imputed_names = [missing.rv.name for missing in lowered.missing]
    template = Template(
        pickled_model, lowered.graph.initial_point, describe_coefficients(lowered), imputed_names, term_names
    )
    lower = dask.delayed(partial(lower_partition, template, list(arrays)), name=f"lower-partition-{uuid4().hex}")
    blocks = zip(*(array.to_delayed().ravel() for array in arrays.values()), strict=True)
    tasks = [lower(*own) for own, length in zip(blocks, next(iter(arrays.values())).chunks[0], strict=True) if length]
    futures = client.compute([*tasks, *map(dask.delayed(attrgetter("summary")), tasks)])
    try:
        summaries, base = client.gather(futures[len(tasks) :]), _remove_rows(lowered, term_names)
        merged = merge_partitions(base.latent, summaries, sum(len(parameter.inputs) for parameter in base.parameters))
        shards = ClusterShards(client, futures[: len(tasks)], summaries, merged)
        chunks = [*[shards.build_chunk()] * (shards.row_count > 0), *base.latent.row_pass.chunks]
        row_pass = RowPass(chunks, len(merged.model.loading.indptr) - 1)
        distributed = replace(base, latent=replace(merged.model, row_pass=row_pass), is_distributed=True)
        try:
            check_proper(distributed)
            if row_pass.column_count and not all(summary.is_log_concave for summary in summaries):
                byte_count = sum(summary.byte_count for summary in summaries)
                shards.sampled_chunks = draw_row_sample(shards, row_pass.column_count, byte_count)
            yield distributed
        finally:
            if shards.errors:  # any other error follows from the NaN that compiled code got in place of this one
                raise shards.errors[0]
    finally:
        client.cancel(futures)


def _align_chunks(model: pm.Model, data: Mapping[str, Any]) -> dict[str, da.Array]:
    """Return arrays of known length, all divided into whole rows as the widest is."""
    arrays = {name: _convert_to_array(values) for name, values in data.items()}
    check_shapes(model, {name: array.shape for name, array in arrays.items()})
    widest = max((name for name in data if dask.is_dask_collection(data[name])), key=lambda name: arrays[name].size)
    return {name: array.rechunk((arrays[widest].chunks[0], *array.shape[1:])) for name, array in arrays.items()}


def _convert_to_array(values: Any) -> da.Array:
    if not dask.is_dask_collection(values):
        return da.from_array(np.asanyarray(values), asarray=False)
    # `to_dask_array(lengths=True)` fails where Dask's optimizer fuses the partitions of a Parquet file.
    array = values.to_dask_array() if hasattr(values, "to_dask_array") else da.asarray(values)
    return array.copy().compute_chunk_sizes() if np.isnan(array.size) else array


def _select_template_rows(arrays: Mapping[str, da.Array]) -> Ints:
    """Return the indices of the first rows, and of as many again from partitions up to the last, for sorted files."""
    row_bytes = sum(8 * array.size / len(array) for array in arrays.values())
    count = int(min(MAX_TEMPLATE_ROW_COUNT, 1 + MAX_TEMPLATE_BYTES / row_bytes))
    bounds = np.unique(np.cumsum([0, *next(iter(arrays.values())).chunks[0]]))
    partitions = np.unique(np.linspace(0, len(bounds) - 2, MAX_TEMPLATE_PARTITION_COUNT).round().astype(int))
    spaced = np.linspace(bounds[partitions], bounds[partitions + 1] - 1, 2 + count // len(partitions))
    return np.union1d(np.arange(min(count, bounds[-1])), spaced.round().astype(int))


def _lower_template(pickled_model: bytes, term_names: set[str], arrays: Mapping[str, da.Array]) -> LoweredModel:
    """Read the model on some rows. If they make it proper, so do all, unless a Potential grows on the others."""
    indices = _select_template_rows(arrays)
    (rows,) = dask.compute({name: array[indices] for name, array in arrays.items()})
    lowered = lower_model(load_model(pickled_model, rows))
    check_row_sums(lowered.graph, pickled_model, rows, term_names)
    try:
        check_proper(lowered)
    except ImproperPosteriorError as error:
        if len(indices) == len(next(iter(arrays.values()))):
            raise
        raise UnsupportedModelError(
            f"On a cluster, the {len(indices):,} rows that the client reads must make the posterior proper, and they "
            f"do not. {error}"
        ) from None
    return lowered


def _remove_rows(lowered: LoweredModel, term_names: set[str]) -> LoweredModel:
    """Return the model without the named terms."""
    graph = lowered.graph
    analysis = AnalysisPass(graph, *({item.rv for item in items} for items in (lowered.coefficients, lowered.missing)))  # type: ignore[arg-type]
    other_names = {variable.name for variable in graph.terms} - term_names
    return build_lowered_model(analysis.select_terms(other_names), lowered.exclusion_reasons)
