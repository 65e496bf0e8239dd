"""All rows of a model: the one interface through which the sampler and the fits read the data."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pymc_pg.numerics.arrays import Floats, Matrix, build_indicator, list_entry_rows
from pymc_pg.numerics.random import create_rng
from pymc_pg.rows.chunks import (
    IS_STOPPED,
    NEXT_CHUNK,
    NO_AUXILIARY,
    ChunkWorkspace,
    RowSelection,
    RowWorkspace,
    collect_gram,
    evaluate_likelihood,
    expand_likelihood,
    process_chunk,
    serve_passes,
    sum_given_weights,
)
from pymc_pg.rows.design import Design
from pymc_pg.rows.gaussian import GaussianLikelihood
from pymc_pg.rows.gram import GramBlock, plan_gram
from pymc_pg.rows.likelihood import Likelihood
from pymc_pg.rows.tile import TILE_SIZE, WeightKind
from pymc_pg.runtime import cost_model
from pymc_pg.runtime.resources import count_available_threads, map_parallel, start_task


class RowSums(NamedTuple):
    """The exact likelihood at one u."""

    log_likelihood: float
    score: Floats  # the gradient in u


@dataclass(frozen=True)
class Chunk:
    """Some rows of one likelihood, with a design for each predictor."""

    name: str
    likelihood: Likelihood
    designs: Sequence[Design]
    can_augment: bool = True  # whether the sampler may draw the likelihood's auxiliary variables

    is_summed: ClassVar[bool] = False

    @property
    def selection(self) -> RowSelection:
        is_augmented = self.can_augment and self.likelihood.draw_auxiliary is not None
        return RowSelection.AUGMENTED if is_augmented else RowSelection.GENERAL

    @property
    def pass_cost_ns(self) -> float:
        return sum(
            cost_model.CALL_NS + 2 * design.product_cost_ns + self.likelihood.row_cost_ns * design.row_count
            for design in self.designs
        )

    def build_gram_blocks(self, wide_starts: Mapping[Design, int]) -> list[GramBlock]:
        """Return a block for each pair of predictors, in the order of a tile's weights."""
        return [
            GramBlock(left, right, wide_starts.get(left))
            for k, left in enumerate(self.designs)
            for right in self.designs[: k + 1]
        ]

    def allocate_workspace(
        self, blocks: Sequence[GramBlock], column_count: int, rng: np.random.Generator | None
    ) -> ChunkWorkspace:
        tile = self.likelihood.allocate_tile(len(self.designs))
        if rng is not None:
            tile.rng = create_rng(rng)
        return ChunkWorkspace(
            density=self.likelihood.density,
            draw_auxiliary=self.likelihood.draw_auxiliary if rng is not None and self.can_augment else None,
            selection=self.selection,
            designs=self.designs,
            gram_blocks=blocks,
            tile=tile,
            work=np.empty((max(4, *(design.dense_count for design in self.designs)), TILE_SIZE)),
            score=np.empty(column_count),
            gram_sums=np.empty(blocks[-1].start + blocks[-1].size),
        )

    def compute_predictor(self, u: Floats) -> Floats:
        eta = np.empty((len(self.designs), self.designs[0].row_count))
        for k, design in enumerate(self.designs):
            design.compute_predictor(u, eta[k])
        return eta

    def multiply_transposed(self, scores: Floats, column_count: int) -> Floats:
        """Turn a gradient in η into one in u."""
        total = np.zeros(column_count)
        for k, design in enumerate(self.designs):
            design.add_score(scores[k], total)
        return total


class RowPass:
    """The likelihood as a function of u, where η = Z u + offset. It is immutable, so threads can share it.

    The designs in `wide` keep their weighted rows in place of a Gram matrix. `pass_cost` and `gram_cost` are the
    nanoseconds for the value and the score, and for the Gram matrix on top of them.
    """

    def __init__(self, chunks: Sequence[Chunk], column_count: int, wide: Sequence[Design] = ()) -> None:
        self.chunks, self.column_count, self.wide_designs = chunks, column_count, list(wide)
        self.designs = [design for chunk in chunks for design in chunk.designs]
        wide_rows = [design.to_scipy(column_count).toarray() for design in wide]
        self.wide_rows = np.concatenate([np.zeros((0, column_count)), *wide_rows])
        wide_starts = dict(zip(wide, np.cumsum([0, *map(len, wide_rows)]).tolist(), strict=False))
        self.gram_blocks = [chunk.build_gram_blocks(wide_starts) for chunk in chunks]
        planned = [block for blocks in self.gram_blocks for block in blocks if not block.is_wide]
        self.indptr, self.indices = plan_gram(planned, column_count)
        for blocks in self.gram_blocks:
            for previous, block in pairwise(blocks):
                block.start = previous.start + previous.size
        self.gram_cost = sum(block.cost_ns for block in planned)
        self.pass_cost = sum(chunk.pass_cost_ns for chunk in chunks)
        self.has_summed_rows = any(chunk.is_summed for chunk in chunks)
        self._local = threading.local()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_local": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _local=threading.local())

    def build_pattern(self) -> Matrix:
        """Return a SciPy matrix that is positive wherever G can be non-zero."""
        return build_indicator(list_entry_rows(self.indptr), self.indices, (self.column_count, self.column_count))

    def allocate_gaussian(self) -> GaussianLikelihood:
        """Return a Gaussian likelihood of zeros, with this pattern."""
        return GaussianLikelihood(
            indptr=self.indptr,
            indices=self.indices,
            gram=np.zeros(len(self.indices)),
            wide_rows=self.wide_rows,
            wide_weights=np.zeros(len(self.wide_rows)),
            center=np.zeros(self.column_count),
            score=np.zeros(self.column_count),
        )

    def allocate_workspace(self, rng: np.random.Generator | None = None) -> RowWorkspace:
        """Return the buffers for one thread of control. With `rng` it can draw ω, from a stream for each chunk."""
        pairs = zip(self.chunks, self.gram_blocks, strict=True)
        chunks = [chunk.allocate_workspace(blocks, self.column_count, rng) for chunk, blocks in pairs]
        node_count = max((int(chunk.likelihood.nodes.max(initial=-1)) + 1 for chunk in self.chunks), default=0)
        counters = np.zeros(IS_STOPPED + 1, np.int64)
        counters[NEXT_CHUNK] = len(chunks)
        return RowWorkspace(
            chunks=chunks, u=np.empty(self.column_count), node_values=np.ones(node_count), counters=counters
        )

    @contextmanager
    def share_chunks(self, workspace: RowWorkspace, thread_count: int | None = None) -> Iterator[None]:
        """Let helper threads take chunks of the passes that the block makes, up to `thread_count` threads in all."""
        helpers = []
        try:
            if self.pass_cost > cost_model.MIN_THREADED_PASS_NS and len(self.chunks) > 1 and not self.has_summed_rows:
                workspace.counters[IS_STOPPED] = 0
                for _ in range(min(thread_count or count_available_threads(), len(self.chunks)) - 1):
                    helpers.append(start_task(serve_passes, workspace))
            yield
        finally:
            workspace.counters[IS_STOPPED] = 1
            for helper in helpers:
                if not helper.cancel():
                    helper.result()

    @property
    def _workspace(self) -> RowWorkspace:
        if not hasattr(self._local, "workspace"):
            self._local.workspace = self.allocate_workspace()
        return self._local.workspace

    def compute_predictor(self, u: Floats) -> list[Floats]:
        """Return the linear predictors of each chunk."""
        return [chunk.compute_predictor(u) for chunk in self.chunks]

    def compute_sums(self, u: Floats, node_values: Floats) -> RowSums:
        """Return the exact log likelihood, without its constants, and its gradient."""
        score = np.empty(self.column_count)
        with self.share_chunks(self._workspace):
            return RowSums(evaluate_likelihood(self._workspace, RowSelection.ALL, u, node_values, score), score)

    def expand_at(
        self,
        u: Floats,
        node_values: Floats,
        kind: WeightKind = WeightKind.POSITIVE,
        selection: RowSelection = RowSelection.ALL,
    ) -> GaussianLikelihood:
        """Return the Gaussian likelihood with the gradient of the selected rows at u, and their curvature."""
        return self.expand_with_value(u, node_values, kind, selection)[1]

    def expand_with_value(
        self,
        u: Floats,
        node_values: Floats,
        kind: WeightKind = WeightKind.POSITIVE,
        selection: RowSelection = RowSelection.ALL,
    ) -> tuple[float, GaussianLikelihood]:
        """Return the log likelihood and the result of `expand_at`, from one pass."""
        out = self.allocate_gaussian()
        with self.share_chunks(self._workspace):
            return expand_likelihood(self._workspace, selection, kind, NO_AUXILIARY, u, node_values, out), out

    def compute_curvature(self, etas: Sequence[Floats], node_values: Floats) -> list[Floats]:
        """Return each chunk's positive weights."""
        return [
            chunk.likelihood.compute_curvature(eta, node_values) for chunk, eta in zip(self.chunks, etas, strict=True)
        ]

    def expand_likelihood(self, center: Floats, score: Floats, weights: Sequence[Floats]) -> GaussianLikelihood:
        """Return the Gaussian likelihood with the given gradient at `center`, and the given weights of each chunk.

        A `SummedChunk` has no weights. It adds its own curvature at `center`, for the θ of this thread's last pass.
        """
        workspace, out = self._workspace, self.allocate_gaussian()
        out.center[:], out.score[:] = center, score
        workspace.u[:], workspace.weight_kind = center, WeightKind.POSITIVE
        arguments = [(chunk, np.ascontiguousarray(rows)) for chunk, rows in zip(workspace.chunks, weights, strict=True)]
        map_parallel(sum_given_weights, arguments, None if self.gram_cost > cost_model.MIN_THREADED_PASS_NS else 1)
        for chunk in workspace.chunks:
            if chunk.is_summed:
                process_chunk(workspace, chunk)
        workspace.selection, workspace.auxiliary_turn = RowSelection.ALL, NO_AUXILIARY
        collect_gram(workspace, out)
        return out
