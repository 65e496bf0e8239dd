"""The client's view of the partitions. Sums are added in the order of the partitions, whichever worker made them."""

import pickle
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
from distributed import Client, Future

from pymc_pg.cluster.batching import RequestBatcher
from pymc_pg.cluster.merging import MergedPartitions
from pymc_pg.cluster.partition import PartitionSummary, run_calls, sum_rows
from pymc_pg.rows.chunks import ChunkWorkspace
from pymc_pg.rows.shards import RowShards
from pymc_pg.rows.summed import SummedChunk, SummedRows
from pymc_pg.rows.tile import WeightKind
from pymc_pg.runtime.callback import Callback, copy_floats
from pymc_pg.runtime.cost_model import ROUND_TRIP_NS

type Request = tuple[Callable[..., Any], Sequence[tuple | None]]  # a function, and its arguments for each partition


class ClusterShards(RowShards):
    """Every task is a pure function of a partition, so Dask can repeat it after the loss of a worker."""

    batch_bytes = 48 * 2**20

    def __init__(
        self,
        client: Client,
        partitions: Sequence[Future],
        summaries: Sequence[PartitionSummary],
        merged: MergedPartitions,
    ) -> None:
        self._client, self._partitions, self._summaries, self._merged = client, partitions, summaries, merged
        self._batcher = RequestBatcher(self._send_requests)
        self.errors, self.round_trip_count = [], 0
        self.row_count, self.shard_count = sum(summary.row_count for summary in summaries), len(summaries)
        promoted = self._map_nodes([summary.promoted_nodes or () for summary in summaries])
        self.promoted_nodes = None if any(summary.promoted_nodes is None for summary in summaries) else promoted
        self.has_several_predictors = bool(promoted) or any(summary.has_several_predictors for summary in summaries)

    def _map_nodes(self, nodes: Sequence[Any]) -> set[int]:
        return {
            int(layout.nodes[node]) for layout, own in zip(self._merged.layouts, nodes, strict=True) for node in own
        }

    def join_batches(self) -> AbstractContextManager[None]:
        return self._batcher.register_thread()

    def map_shards[Result](self, function: Callable[..., Result], arguments: Sequence[tuple | None]) -> list[Result]:
        return self._batcher.submit_request((function, arguments))

    def _send_requests(self, requests: Sequence[Request]) -> list[list[Any]]:
        """Run one task on each partition that any request needs."""
        needed = {}
        for index in range(self.shard_count):
            if owners := [k for k, (_, arguments) in enumerate(requests) if arguments[index] is not None]:
                needed[index] = owners
        payloads = [
            pickle.dumps(
                (
                    self._summaries[index].digest,
                    self._merged.layouts[index],
                    [(requests[k][0], requests[k][1][index]) for k in owners],
                )
            )
            for index, owners in needed.items()
        ]
        futures = self._client.map(run_calls, [self._partitions[index] for index in needed], payloads, pure=False)
        responses: list[list[Any]] = [[] for _ in requests]
        for owners, results in zip(needed.values(), self._client.gather(futures), strict=True):
            for k, result in zip(owners, results, strict=True):
                responses[k].append(result)
        self.round_trip_count += 1
        return responses

    def build_chunk(self) -> SummedChunk:
        """Return the chunk that stands for all partitions in the client's model."""
        nodes = self._map_nodes([summary.parameter_nodes for summary in self._summaries])
        return SummedChunk.from_likelihood(
            SummedRows(tuple(sorted(nodes)), all(summary.is_bounded_above for summary in self._summaries)),
            pattern=self._merged.pattern,
            cost_ns=ROUND_TRIP_NS + sum(summary.pass_cost_ns for summary in self._summaries),
            attach=self._attach_callback,
            shards=self,
        )

    def _attach_callback(self, workspace: ChunkWorkspace) -> ChunkWorkspace:
        workspace.write_sums = Callback(partial(self._write_sums, workspace), 6, self.errors)
        return workspace

    def _write_sums(self, workspace: ChunkWorkspace, _: int, *words: int) -> None:
        u, node_values, kind = copy_floats(*words[:2]), copy_floats(*words[2:4]), WeightKind(words[4])
        results, total = self.map_all(sum_rows, u, np.append(node_values, 0.0), kind), 0.0
        workspace.score[:] = workspace.gram_sums[:] = 0
        for (value, score, gram), layout, targets in zip(
            results, self._merged.layouts, self._merged.gram_targets, strict=True
        ):
            total += value
            np.add.at(workspace.score, layout.columns[:-1], score)
            np.add.at(workspace.gram_sums, targets[: len(gram)], gram)
        workspace.log_likelihood = total
