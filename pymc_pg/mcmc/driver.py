"""Run several chains on threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import nullcontext, suppress

import numpy as np

from pymc_pg.latent.model import LatentGaussianModel
from pymc_pg.mcmc.adaptation import AUTOMATIC_WINDOW_ENDS, TERMINAL_LENGTH
from pymc_pg.mcmc.chain import Chain
from pymc_pg.mcmc.transition import Trace
from pymc_pg.numerics.arrays import require_memory
from pymc_pg.rows.summed import find_cluster_shards
from pymc_pg.runtime.resources import limit_threads, start_task

POLL_INTERVAL_SECONDS = 0.2
STOP_TIMEOUT_SECONDS = 0.5
MAX_BATCH_ELEMENTS = 2**16  # of a buffer for warmup draws that are discarded


def run_automatic_warmup(chain: Chain, trace: Trace, keeps_draws: bool) -> None:
    """Complete one window after another, until adaptation has settled."""
    for end in AUTOMATIC_WINDOW_ENDS:
        if not chain.is_settled:
            _run_warmup(chain, trace, end, keeps_draws)


def _run_warmup(chain: Chain, trace: Trace, end: int, keeps_draws: bool) -> None:
    """Make warmup transitions up to the iteration `end`. Without `keeps_draws`, `trace` is only a buffer."""
    while chain.iteration < end and not trace.is_stopped:
        if not keeps_draws:
            trace.length = 0
        chain.append_transitions(trace, min(end - chain.iteration, len(trace.acceptances)), is_warmup=True)


class ThreadedRun:
    """The chains of one call, and their draws. A chain's draws do not depend on the number of threads."""

    def __init__(
        self,
        model: LatentGaussianModel,
        chain_builders: Sequence[Callable[[], Chain]],
        draw_count: int,
        tune: int | None,
        keeps_warmup: bool,
        core_count: int,
        batch_length: int,
    ) -> None:
        """With `tune` None, warmup lasts until every chain's adaptation has settled.

        Each trace holds `batch_length` draws, which follow the `stored_count` that `run_chains` has handed over.
        """
        self.model, self._builders, self.draw_count, self.tune = model, chain_builders, draw_count, tune
        self.keeps_warmup, self.core_count = keeps_warmup, core_count
        self.batch_length, self.stored_count = batch_length, 0
        chain_count, width = len(chain_builders), model.size + len(model.tape.inputs)
        require_memory(16 * chain_count * (batch_length + keeps_warmup * (tune or 0)) * width, "the draws")
        self.chains: dict[int, Chain] = {}
        self.coefficients = np.empty((chain_count, batch_length, model.size))
        self.traces = [Trace.allocate_arrays(model, batch_length, coefficients) for coefficients in self.coefficients]
        max_tune = AUTOMATIC_WINDOW_ENDS[-1] + TERMINAL_LENGTH if tune is None else tune
        warmup_length = max_tune if keeps_warmup else max(1, min(max_tune, MAX_BATCH_ELEMENTS // max(width, 1)))
        self.warmup_traces = [Trace.allocate_arrays(model, warmup_length) for _ in chain_builders]

    def count_transitions(self) -> tuple[int, int]:
        """Return how many transitions are finished, and how many are expected."""
        iterations = [chain.iteration for chain in list(self.chains.values())]
        tune = max(iterations, default=0) if self.tune is None else self.tune
        return sum(iterations), len(self.traces) * (tune + self.draw_count)

    def run_chains(self, report_progress: Callable[[], None], store_batch: Callable[[ThreadedRun], None]) -> None:
        """Sample, calling `report_progress` at intervals, and `store_batch` before full traces are reused.

        A KeyboardInterrupt ends the run, and keeps its draws.
        """
        with suppress(KeyboardInterrupt):
            if self.tune is None:
                self._map_chains(self._run_automatic_warmup, report_progress)
                self.tune = max(chain.iteration for chain in self.chains.values()) + TERMINAL_LENGTH
            self._map_chains(self._finish_chain, report_progress)
            while self.stored_count + self.batch_length < self.draw_count:
                store_batch(self)
                for trace in self.traces:
                    trace.length = 0
                self.stored_count += self.batch_length
                report_progress()
                self._map_chains(self._finish_chain, report_progress)

    def _run_automatic_warmup(self, index: int) -> None:
        chain = self.chains[index] = self._builders[index]()
        run_automatic_warmup(chain, self.warmup_traces[index], self.keeps_warmup)

    def _finish_chain(self, index: int) -> None:
        if index not in self.chains:
            self.chains[index] = self._builders[index]()
        _run_warmup(self.chains[index], self.warmup_traces[index], self.tune or 0, self.keeps_warmup)
        count = min(self.batch_length, self.draw_count - self.stored_count)
        self.chains[index].append_transitions(self.traces[index], count, is_warmup=False)

    def _map_chains(self, task: Callable[[int], None], report_progress: Callable[[], None]) -> None:
        """Run `task` for each chain. The calling thread only waits, so that it can receive an interrupt."""
        pending, shards = iter(range(len(self.traces))), find_cluster_shards(self.model.row_pass)
        # On a cluster, chains mostly wait, and they share a round trip only if they run together.
        thread_count = len(self.traces) if shards else min(self.core_count, len(self.traces))

        def run_pending() -> None:
            with (
                limit_threads(max(1, self.core_count // thread_count)),
                shards.join_batches() if shards else nullcontext(),
            ):
                for index in pending:
                    if not self.traces[index].is_stopped:
                        task(index)

        futures = []
        try:
            for _ in range(thread_count):
                futures.append(start_task(run_pending))
            while True:
                finished, running = wait(futures, POLL_INTERVAL_SECONDS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                if shards and shards.errors:
                    raise shards.errors[0]
                if not running:
                    return
                report_progress()
        except BaseException:
            for trace in self.traces + self.warmup_traces:
                trace.is_stopped = True
            wait(futures, STOP_TIMEOUT_SECONDS)
            raise
