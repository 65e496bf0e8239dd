"""Join the partitions' own tapes, columns and Gaussian terms to the part of the model that has no data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_pg.cluster.partition import PartitionSummary
from pymc_pg.graph.forms import encode_atoms
from pymc_pg.graph.scalars import TapeBuilder
from pymc_pg.latent.model import LatentGaussianModel
from pymc_pg.linalg.parametric import ParametricCsr
from pymc_pg.numerics.arrays import Ints, as_unsigned, group_equal_rows, list_entry_rows
from pymc_pg.numerics.tape import FIRST_INPUT, Operation, Tape
from pymc_pg.rows.shards import ShardLayout


class MergedPartitions(NamedTuple):
    model: LatentGaussianModel  # its `row_pass` is still that of the base model
    layouts: list[ShardLayout]
    pattern: tuple[Ints, Ints]  # of the partitions' Gram matrix
    gram_targets: list[Ints]  # for each partition, the index in `pattern` of each of its own entries


def merge_partitions(
    base: LatentGaussianModel, summaries: Sequence[PartitionSummary], theta_count: int
) -> MergedPartitions:
    """New nodes and columns follow those of `base`. Partitions share the ones that are equal."""
    tape, node_maps = _merge_tapes(base.tape, summaries, theta_count)
    loading, column_maps = _merge_loadings(base.loading, summaries, node_maps)
    parts = [_list_entries(summary.precision, nodes) for summary, nodes in zip(summaries, node_maps, strict=True)]
    precision = _build_matrix(base.size + 1, [_list_entries(base.precision, np.arange(len(tape.stored))), *parts])
    size = len(loading.indptr) - 1
    keys = [
        columns[list_entry_rows(summary.pattern[0])] * size + columns[summary.pattern[1]]
        for summary, columns in zip(summaries, column_maps, strict=True)
    ]
    distinct = np.unique(np.concatenate(keys))
    return MergedPartitions(
        replace(base, tape=tape, precision=precision, loading=loading),
        [ShardLayout(np.append(columns, size), nodes) for columns, nodes in zip(column_maps, node_maps, strict=True)],
        (as_unsigned(distinct.searchsorted(size * np.arange(size + 1))), as_unsigned(distinct % max(size, 1))),
        [distinct.searchsorted(own_keys) for own_keys in keys],
    )


def _merge_tapes(base: Tape, summaries: Sequence[PartitionSummary], theta_count: int) -> tuple[Tape, list[Ints]]:
    """Record all tapes on one builder, which gives equal expressions one node, and append its tape to `base`."""
    builder, shared_count, node_maps, outputs = TapeBuilder(), FIRST_INPUT + theta_count, [], []
    builder.add_inputs((theta_count,))
    for summary in summaries:
        tape, nodes = summary.tape, np.zeros(len(summary.tape.stored), np.int64)
        used = np.concatenate([summary.precision.nodes, summary.loading.nodes, summary.parameter_nodes])
        nodes[:shared_count] = np.arange(shared_count)
        for node in np.setdiff1d(
            np.append(used, tape.program[:, 2:]), np.append(tape.program[:, 0], range(shared_count))
        ):
            nodes[node] = builder.add_constant(float(tape.stored[node]))
        for node, operation, *arguments in tape.program.tolist():
            nodes[node] = builder.add_node(Operation(operation), *nodes[arguments].tolist())
        node_maps.append(nodes)
        outputs.append(nodes[used])
    added = builder.build_tape(np.concatenate(outputs))
    targets = np.append(np.arange(shared_count), len(base.stored) + np.arange(len(added.stored) - shared_count))
    program = added.program.copy()
    program[:, [0, 2, 3, 4]] = targets[program[:, [0, 2, 3, 4]]]
    dependence = added.dependence[shared_count:]
    dependence.resize((dependence.shape[0], len(base.inputs)))
    # The base tape has no dependence for an input that it does not use.
    inputs = sparse.eye_array(len(base.stored), len(base.inputs), k=-FIRST_INPUT, format="csr")
    inputs = inputs.multiply((np.arange(len(base.inputs)) < theta_count)[np.newaxis])
    merged = Tape(
        np.concatenate([base.program, program]),
        np.append(base.stored, added.stored[shared_count:]),
        base.inputs,
        sparse.vstack([base.dependence.maximum(inputs), dependence], "csr"),
    )
    return merged, [targets[nodes] for nodes in node_maps]


def _merge_loadings(
    base: ParametricCsr, summaries: Sequence[PartitionSummary], node_maps: Sequence[Ints]
) -> tuple[ParametricCsr, list[Ints]]:
    """Two columns of Z are the same if their rows of Λ are."""
    starts = np.cumsum([0, *(len(summary.loading.indptr) - 1 for summary in summaries)])
    parts = [
        _list_entries(summary.loading, nodes, start)
        for summary, nodes, start in zip(summaries, node_maps, starts, strict=False)
    ]
    stacked, base_count = _build_matrix(starts[-1], parts), len(base.indptr) - 1
    atoms, indices = np.unique(encode_atoms(stacked.nodes, stacked.columns), return_inverse=True)
    matrix = sparse.csr_array((stacked.entries["weight"], (stacked.rows, indices)), (starts[-1], len(atoms)))
    representatives, groups = group_equal_rows([matrix])
    distinct = stacked.take_rows(representatives)
    indptr = as_unsigned(np.append(base.indptr[:-1], len(base.entries) + distinct.indptr))
    loading = ParametricCsr(indptr=indptr, entries=np.concatenate([base.entries, distinct.entries]))
    return loading, np.split(base_count + groups, starts[1:-1])


def _list_entries(matrix: ParametricCsr, node_map: Ints, first_row: int = 0) -> tuple[np.ndarray, ...]:
    return first_row + matrix.rows, matrix.columns, node_map[matrix.nodes], matrix.entries["weight"]


def _build_matrix(row_count: int, parts: Sequence[tuple[np.ndarray, ...]]) -> ParametricCsr:
    return ParametricCsr.from_entries(row_count, *map(np.concatenate, zip(*parts, strict=True)))
