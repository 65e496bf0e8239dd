"""Chunks whose rows are known only through their sums: a Gaussian expansion of them, or rows held elsewhere."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pymc_pg.linalg.dense import copy_vector
from pymc_pg.numerics.arrays import Ints, list_entry_rows
from pymc_pg.rows.chunks import ChunkWorkspace
from pymc_pg.rows.design import Design
from pymc_pg.rows.gaussian import GaussianLikelihood, evaluate_gaussian
from pymc_pg.rows.gram import GramBlock
from pymc_pg.rows.likelihood import Likelihood, RecessionConstraints
from pymc_pg.rows.row_pass import Chunk, RowPass
from pymc_pg.rows.shards import RowShards, Shard
from pymc_pg.rows.tile import WeightKind
from pymc_pg.runtime import cost_model
from pymc_pg.runtime.abi import Floats
from pymc_pg.runtime.jit import compile_cached


@dataclass(frozen=True)
class SummedRows(Likelihood):
    """The likelihood of a `SummedChunk`."""

    parameter_nodes: tuple[int, ...] = ()  # of the tape, on which the sums depend other than through u
    is_bounded_above: bool = True

    evaluate_rows = None
    route = "summed"

    @property
    def nodes(self) -> Ints:
        return np.array(self.parameter_nodes, int)

    def find_recession_constraints(self, node_values: Floats) -> RecessionConstraints:
        return RecessionConstraints([], self.is_bounded_above)

    def compute_log_density(self, *arguments: Any) -> Any:
        raise NotImplementedError("The density of summed rows is available only through the sums of a RowPass.")

    compute_log_densities = compute_log_density  # type: ignore[assignment]


class SummedGramBlock(GramBlock):
    """Its sums are the values of a symmetric matrix in compressed rows."""

    def __init__(self, design: Design, pattern: tuple[Ints, Ints]) -> None:
        super().__init__(design, design, None)
        self.pattern = pattern

    def plan_sums(self) -> tuple[Ints, Ints, Ints]:
        indptr, columns = self.pattern
        rows, self.size, self.cost_ns = list_entry_rows(indptr), len(columns), float(len(columns))
        indices = np.flatnonzero(columns <= rows)
        return indices, rows[indices], columns[indices].astype(np.int64)


@dataclass(frozen=True, kw_only=True)
class SummedChunk(Chunk):
    """Its design has no rows. `attach` turns a plain workspace into one that has `write_sums`."""

    pattern: tuple[Ints, Ints]  # the `indptr` and `indices` of its Gram matrix
    cost_ns: float
    attach: Callable[[ChunkWorkspace], ChunkWorkspace]
    shards: RowShards | None = None  # that hold the rows, if they are on a cluster

    is_summed = True

    @classmethod
    def from_likelihood(cls, likelihood: SummedRows, **fields: Any) -> Self:
        return cls("summed rows", likelihood, [Design([], np.zeros(0))], **fields)

    @property
    def pass_cost_ns(self) -> float:
        return self.cost_ns

    def build_gram_blocks(self, wide_starts: Mapping[Design, int]) -> list[GramBlock]:
        return [SummedGramBlock(self.designs[0], self.pattern)]

    def allocate_workspace(self, *arguments: Any) -> ChunkWorkspace:
        return self.attach(super().allocate_workspace(*arguments).replace(is_summed=True))


def find_cluster_shards(row_pass: RowPass) -> RowShards | None:
    return next((chunk.shards for chunk in row_pass.chunks if isinstance(chunk, SummedChunk)), None)


def list_sampled_chunks(row_pass: RowPass) -> Sequence[Chunk]:
    """Return a sample of the rows on a cluster, if they can give the density several modes."""
    return () if (shards := find_cluster_shards(row_pass)) is None else shards.sampled_chunks


def compute_max_cluster_change(row_pass: RowPass, step: Floats) -> float:
    """Return the largest change of η that a `step` in u makes on a cluster, in rows that are not scale mixtures."""
    return 0.0 if (shards := find_cluster_shards(row_pass)) is None else max(shards.map_all(_compute_max_change, step))


def _compute_max_change(shard: Shard, step: Floats) -> float:
    designs = (design for chunk in shard.chunks if not chunk.likelihood.is_scale_mixture for design in chunk.designs)
    steps = np.asarray(step)[np.newaxis, shard.layout.columns[:-1]]
    return max((abs(design.multiply_batch(steps)).max(initial=0) for design in designs), default=0.0)


class GaussianWorkspace(ChunkWorkspace):
    gaussian: GaussianLikelihood
    max_last_deviation: float  # of the last element of u from the center. Beyond it, the density is zero


@compile_cached
def write_gaussian_sums(chunk: GaussianWorkspace, u: Floats, node_values: Floats, weight_kind: int) -> None:
    chunk.log_likelihood = evaluate_gaussian(chunk.gaussian, u, chunk.score, chunk.work)
    if abs(u[len(u) - 1] - chunk.gaussian.center[len(u) - 1]) > chunk.max_last_deviation:
        chunk.log_likelihood = -math.inf
    if weight_kind != WeightKind.NONE:
        copy_vector(chunk.gaussian.gram, chunk.gram_sums)


def build_gaussian_chunk(gaussian: GaussianLikelihood, max_last_deviation: float = math.inf) -> SummedChunk:
    """Return a chunk whose log likelihood is `gaussian`, which has no wide rows."""

    def build_workspace(workspace: ChunkWorkspace) -> ChunkWorkspace:
        fields = workspace.replace(write_sums=write_gaussian_sums, work=gaussian.allocate_work()).__getstate__()
        return GaussianWorkspace(gaussian=gaussian, max_last_deviation=max_last_deviation, **fields)

    cost_ns = cost_model.CALL_NS + cost_model.estimate_product_ns(0, len(gaussian.gram))
    return SummedChunk.from_likelihood(
        SummedRows(), pattern=(gaussian.indptr, gaussian.indices), cost_ns=cost_ns, attach=build_workspace
    )
