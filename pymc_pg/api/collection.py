"""Collect the traces of a threaded run into a result, at once or in batches."""

import time
from os import PathLike

import numpy as np
import xarray as xr

from pymc_pg.api.chains import compute_draws, list_statistics
from pymc_pg.frontend.assignment import VariableAssignment
from pymc_pg.mcmc.driver import ThreadedRun
from pymc_pg.results.inference_data import ResultBuilder
from pymc_pg.results.storage import DrawStore, MemoryStore, ZarrStore

MAX_BATCH_ELEMENTS = 2**23  # over all chains
MAX_STORED_BATCH_LENGTH = 100  # the most draws of a chain that a killed run can lose


class DrawCollector:
    """Draws go through a store in batches if there is a `path`, or if `var_names` omits part of a large trace."""

    def __init__(
        self,
        builder: ResultBuilder,
        assignment: VariableAssignment,
        path: str | PathLike[str] | None,
        shape: tuple[int, int],
        rng: np.random.Generator,
    ) -> None:
        """`shape` has the numbers of chains and draws."""
        self._builder, self._assignment, self._rng = builder, assignment, rng
        builder.read_row_densities(assignment.lowered)
        self._start_time = time.perf_counter()
        chain_count, self.batch_length = shape
        model = assignment.plan.model
        width = model.size + len(model.tape.inputs)
        self._store: DrawStore | None = None
        if path is not None:
            self._store, self.batch_length = ZarrStore(path), min(self.batch_length, MAX_STORED_BATCH_LENGTH)
        elif builder.var_names is not None and chain_count * self.batch_length * width > MAX_BATCH_ELEMENTS:
            self._store = MemoryStore()
        if self._store is not None:
            width += builder.count_draw_elements(assignment.lowered.graph.initial_point)
            self.batch_length = min(self.batch_length, max(1, MAX_BATCH_ELEMENTS // (chain_count * width)))

    def store_batch(self, run: ThreadedRun) -> None:
        """Store the draws that every trace of `run` has."""
        if self._store is not None and (length := min(trace.length for trace in run.traces)):
            batch = self._convert_traces(run, np.arange(len(run.traces)), length)
            self._store.write_batch(batch, run.stored_count)

    def build_result(self, run: ThreadedRun) -> xr.DataTree:
        """After an interrupt, keep the chains and the length that give the most draws, as `pm.sample` does."""
        if self._store is not None and run.stored_count:
            self.store_batch(run)
            return self._store.open_result()
        lengths = np.array([trace.length for trace in run.traces])
        length = int(max(lengths, key=lambda length: length * (lengths >= length).sum()))
        if not length:
            raise KeyboardInterrupt("Sampling was interrupted before any chain had finished its warmup.")
        result = self._convert_traces(run, np.flatnonzero(lengths >= length), length)
        if self._store is None:
            return result
        self._store.write_batch(result, 0)
        return self._store.open_result()

    def _convert_traces(self, run: ThreadedRun, indices: np.ndarray, length: int) -> xr.DataTree:
        """Without a store this is the only conversion, so it releases the traces as soon as it can."""
        sampling_time = time.perf_counter() - self._start_time
        warmup_count = (run.tune or 0) if run.keeps_warmup and not run.stored_count else 0

        def stack_chains(name: str) -> np.ndarray:
            parts = (
                (getattr(run.warmup_traces[k], name)[:warmup_count], getattr(run.traces[k], name)[:length])
                for k in indices
            )
            return np.concatenate([part for pair in parts for part in pair])

        is_complete = run.coefficients.shape[:2] == (len(indices), length) and not warmup_count
        coefficients = (
            run.coefficients.reshape(len(indices) * length, run.model.size)
            if is_complete
            else stack_chains("coefficients")
        )
        arrays = compute_draws(self._assignment.lowered, coefficients, stack_chains("inputs"), self._rng)
        statistics: dict[str, np.ndarray] = {
            name: stack_chains(field).astype(dtype)
            for name, (field, dtype) in list_statistics(self._assignment).items()
        }
        if self._store is None:
            del coefficients, run.coefficients
            run.traces.clear()
        draws, statistics = (
            {
                name: array.reshape(len(indices), warmup_count + length, *array.shape[1:])
                for name, array in group.items()
            }
            for group in (arrays, statistics)
        )
        return self._builder.build_sampling_result(
            draws, statistics, warmup_count=warmup_count, sampling_time=sampling_time, tuning_steps=run.tune or 0
        )
