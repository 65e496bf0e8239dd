"""A short run of the exact sampler from draws of an approximation, where importance weights cannot check it."""

import math
from collections.abc import Iterable

import numpy as np

from pymc_pg.frontend.assignment import VariableAssignment
from pymc_pg.frontend.model_graph import Point
from pymc_pg.latent.model import Position
from pymc_pg.mcmc.chain import Chain, Sampler
from pymc_pg.mcmc.transition import Trace
from pymc_pg.numerics.arrays import Floats
from pymc_pg.runtime import cost_model
from pymc_pg.runtime.resources import count_available_threads, map_parallel, thread_limit

CHAIN_COUNT = 2
MIN_TUNE, MAX_TUNE = 50, 250
WARMUP_BUDGET_NS = 1e8  # for each chain, within which the warmup grows from the minimum to the maximum
INITIAL_LENGTH, MAX_LENGTH = 100, 6400  # of each chain
SAMPLING_BUDGET_NS = 2e9  # for each chain
PASSES_PER_TRANSITION = 10  # besides the steps of its trajectories


class ReferenceRun:
    """Chains whose length doubles on request."""

    def __init__(self, assignment: VariableAssignment, points: Iterable[Point], rng: np.random.Generator) -> None:
        """Start from the first of `points` that have a finite density."""
        self.lowered = lowered = assignment.lowered
        self.model = model = lowered.latent
        initial = lowered.build_position(lowered.graph.initial_point)
        with np.errstate(all="ignore"):
            positions = map(lowered.build_position, points)
            starts = (start for start in positions if start.compute_log_density(model) > -math.inf)
            arguments = [(next(starts, initial), chain_rng) for chain_rng in rng.spawn(CHAIN_COUNT)]
        self._pass_ns = model.row_pass.pass_cost + sum(block.solve_cost_ns for block in assignment.plan.blocks)
        self._sampler = Sampler(assignment.plan, initial, True, False, cost_model.DRIVER_DRAW_NS)
        self._thread_count = max(1, count_available_threads() // CHAIN_COUNT)
        self._chains = map_parallel(self._run_warmup, arguments)
        self.coefficients = np.empty((CHAIN_COUNT, 0, model.size))
        self.inputs = np.empty((CHAIN_COUNT, 0, len(model.tape.inputs)))
        self._spent_ns = 0.0
        self.double_length()

    @property
    def length(self) -> int:
        return self.inputs.shape[1]

    @property
    def is_within_budget(self) -> bool:
        """Whether doubling the length would be."""
        return 2 * self.length <= MAX_LENGTH and 2 * self._spent_ns < SAMPLING_BUDGET_NS

    def _run_chain(self, chain: Chain, count: int, is_warmup: bool = False) -> Trace:
        trace, token = Trace.allocate_arrays(self.model, count), thread_limit.set(self._thread_count)
        try:
            chain.append_transitions(trace, count, is_warmup)
        finally:
            thread_limit.reset(token)
        return trace

    def _run_warmup(self, start: Position, rng: np.random.Generator) -> Chain:
        tune = int(np.clip(WARMUP_BUDGET_NS / (2 * PASSES_PER_TRANSITION * self._pass_ns + 1), MIN_TUNE, MAX_TUNE))
        chain = Chain(self._sampler, self._sampler.find_shape(start), start, tune, rng)
        self._run_chain(chain, tune, is_warmup=True)
        return chain

    def double_length(self) -> None:
        """Double the length."""
        count = self.length or INITIAL_LENGTH
        traces = map_parallel(self._run_chain, [(chain, count) for chain in self._chains])
        self.coefficients = np.concatenate([self.coefficients, [trace.coefficients for trace in traces]], axis=1)
        self.inputs = np.concatenate([self.inputs, [trace.inputs for trace in traces]], axis=1)
        self._spent_ns += self._pass_ns * (PASSES_PER_TRANSITION * count + traces[0].step_counts.sum())

    def compute_values(self) -> dict[str, Floats]:
        """Return the draws of each value variable, with the chains concatenated."""
        arrays = (
            array.reshape(CHAIN_COUNT * self.length, array.shape[2]) for array in (self.coefficients, self.inputs)
        )
        return self.lowered.compute_values(*arrays)
