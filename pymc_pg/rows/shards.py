"""Rows divided into shards, here or on a cluster, and copies of a few rows taken from them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pymc_pg.numerics.arrays import Floats, Ints, Matrix
from pymc_pg.rows.design import Design
from pymc_pg.rows.likelihood import Likelihood, PerRow
from pymc_pg.rows.row_pass import Chunk, RowPass
from pymc_pg.runtime.resources import map_parallel


class RowSet(NamedTuple):
    """Some rows of one likelihood, with the model's numbering of columns and nodes."""

    name: str
    likelihood: Likelihood
    matrices: Sequence[Matrix]  # for each predictor
    offsets: Floats  # predictors × rows

    def build_chunk(self) -> Chunk:
        designs = []
        for matrix, offset in zip(self.matrices, self.offsets, strict=True):
            piece = matrix.toarray() if 2 * matrix.nnz > math.prod(matrix.shape) else matrix
            designs.append(Design([(piece, np.arange(matrix.shape[1]))], offset))
        return Chunk(self.name, self.likelihood, designs, can_augment=False)


class ShardLayout(NamedTuple):
    """The model's index for each of a shard's own columns and nodes."""

    columns: Ints  # it ends with the model's column count, the index for a promoted parameter
    nodes: Ints


@dataclass
class Shard:
    """Chunks with their own numbering of columns and nodes. Whatever it caches is left out of a pickle."""

    chunks: Sequence[Chunk]
    column_count: int
    layout: ShardLayout

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def cache(self) -> dict[str, Any]:
        return {}

    @cached_property
    def row_pass(self) -> RowPass:
        return RowPass(self.chunks, self.column_count)

    @cached_property
    def bounded_chunks(self) -> list[Chunk]:
        """The chunks in a form that has a remainder bound: a promoted parameter is one more column."""
        chunks = []
        for chunk in self.chunks:
            if (promoted := chunk.likelihood.promote_parameter()) is not None:
                row_count = chunk.designs[0].row_count
                design = Design([(np.ones((row_count, 1)), np.array([self.column_count]))], np.zeros(row_count))
                chunk = Chunk(chunk.name, promoted[0], [*chunk.designs, design])
            chunks.append(chunk)
        return chunks

    def take_rows(self, chunk: Chunk, rows: Ints, column_count: int) -> RowSet:
        """Return some `rows` of one of its chunks, in matrices with `column_count` columns."""
        likelihood = chunk.likelihood[rows]
        parameters = {
            name: _renumber_field(value, self.layout.nodes) for name, value in _get_fields(likelihood).items()
        }
        matrices = [design.take_rows(rows, self.layout.columns, column_count) for design in chunk.designs]
        offsets = np.array([design.offset[rows] for design in chunk.designs])
        return RowSet(chunk.name, replace(likelihood, **parameters), matrices, offsets)


class RowShards(ABC):
    """The shards of a model."""

    row_count: int
    shard_count: int
    has_several_predictors: bool  # in some row, once parameters are promoted
    promoted_nodes: set[int] | None  # see `find_promoted_nodes`
    batch_bytes: int  # of sampled rows that one chain should fetch at a time
    errors: list[BaseException]  # that occurred in calls from compiled code, and are yet to be raised
    sampled_chunks: Sequence[Chunk] = ()  # a sample of the rows on a cluster, unless they are all log-concave

    def join_batches(self) -> AbstractContextManager[None]:
        """Within the block, this thread's calls may wait for those of other threads, to share a round trip."""
        return nullcontext()

    @abstractmethod
    def map_shards[Result](self, function: Callable[..., Result], arguments: Sequence[tuple | None]) -> list[Result]:
        """Call `function(shard, *arguments[k])` for each shard k whose arguments are not None, and keep the order."""

    def map_all[Result](self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        return self.map_shards(function, [arguments] * self.shard_count)


class LocalShards(RowShards):
    """Each chunk is a shard."""

    batch_bytes = 8 * 2**20

    def __init__(self, chunks: Sequence[Chunk], column_count: int, node_count: int) -> None:
        layout = ShardLayout(np.arange(column_count + 1), np.arange(node_count))
        self._shards = [Shard([chunk], column_count, layout) for chunk in chunks]
        self.row_count, self.shard_count = sum(chunk.designs[0].row_count for chunk in chunks), len(chunks)
        self.promoted_nodes, self.errors = find_promoted_nodes(chunks), []
        self.has_several_predictors = bool(self.promoted_nodes) or any(len(chunk.designs) > 1 for chunk in chunks)

    def map_shards[Result](self, function: Callable[..., Result], arguments: Sequence[tuple | None]) -> list[Result]:
        pairs = zip(self._shards, arguments, strict=True)
        return map_parallel(function, [(shard, *values) for shard, values in pairs if values is not None])


def find_promoted_nodes(chunks: Iterable[Chunk]) -> set[int] | None:
    """Return the nodes that must become predictors for all `chunks` to have remainder bounds, or None if none do."""
    nodes = set()
    for chunk in chunks:
        if (promoted := chunk.likelihood.promote_parameter()) is not None:
            nodes.add(promoted[1])
        elif not chunk.likelihood.has_remainder_bound or len(chunk.likelihood.nodes):
            return None
    return nodes


def take_strided_rows(shard: Shard, stride: int, column_count: int) -> list[RowSet]:
    return [
        shard.take_rows(chunk, np.arange(0, chunk.designs[0].row_count, stride), column_count) for chunk in shard.chunks
    ]


def group_row_sets(row_sets: Sequence[RowSet]) -> list[list[int]]:
    """Return the indices of the sets that have rows, in groups that `concatenate_rows` can join."""
    groups: dict[tuple, list[int]] = {}
    for index, (name, likelihood, _, offsets) in enumerate(row_sets):
        if offsets.size:
            kinds = tuple(map(_describe_field, _get_fields(likelihood).values()))
            groups.setdefault((name, type(likelihood), len(offsets), kinds), []).append(index)
    return list(groups.values())


def concatenate_rows(row_sets: Sequence[RowSet]) -> RowSet:
    names, likelihoods, matrices, offsets = zip(*row_sets, strict=True)
    values = {
        name: _concatenate_field([getattr(likelihood, name) for likelihood in likelihoods])
        for name in _get_fields(likelihoods[0])
    }
    stacked = [sparse.vstack(parts, format="csr") for parts in zip(*matrices, strict=True)]
    return RowSet(names[0], replace(likelihoods[0], **values), stacked, np.concatenate(offsets, axis=1))


def build_chunks(row_sets: Sequence[RowSet]) -> list[Chunk]:
    """Return the rows in as few chunks as possible."""
    return [concatenate_rows([row_sets[k] for k in group]).build_chunk() for group in group_row_sets(row_sets)]


def _get_fields(likelihood: Likelihood) -> dict[str, Any]:
    return {field.name: getattr(likelihood, field.name) for field in fields(likelihood)}


def _renumber_field(value: Any, node_map: Ints) -> Any:
    if isinstance(value, tuple):
        return tuple(_renumber_field(item, node_map) for item in value)
    return PerRow(nodes=node_map[value.nodes]) if isinstance(value, PerRow) and value.nodes is not None else value


def _concatenate_field(parts: Sequence[Any]) -> Any:
    if isinstance(first := parts[0], tuple):
        return tuple(map(_concatenate_field, zip(*parts, strict=True)))
    if isinstance(first, PerRow):
        return PerRow(*map(_concatenate_field, zip(*((part.constant, part.nodes) for part in parts), strict=True)))
    return np.concatenate(parts) if isinstance(first, np.ndarray) else first


def _describe_field(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_describe_field, value))
    if isinstance(value, PerRow):
        return PerRow, value.nodes is None
    return np.ndarray if isinstance(value, np.ndarray) else value
