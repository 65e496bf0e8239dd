"""The compiled loop that both interfaces run: transitions, adaptation and the recording of draws."""

import math
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from pymc_pg.latent.model import LatentGaussianModel
from pymc_pg.linalg.dense import copy_vector
from pymc_pg.mcmc.state import ChainContext, Kernel
from pymc_pg.rows.chunks import NO_AUXILIARY, RowSelection, expand_likelihood
from pymc_pg.rows.gaussian import GaussianLikelihood, add_gaussian
from pymc_pg.rows.tile import WeightKind
from pymc_pg.runtime.abi import Floats, Int64s, Struct
from pymc_pg.runtime.jit import compile_cached

MIN_STEP_SIZE = 1e-4
MAX_ILL_CONDITIONED_COUNT = 5  # about a tenth of the recent transitions
ILL_CONDITIONED_MESSAGE = (
    "The posterior cannot be computed in double precision: some direction of the coefficients is more "
    "than a million times wider than another that it is nearly parallel to. Center the columns and "
    "any Gaussian outcomes, drop collinear columns, or give them a narrower prior; "
    "pymc_pg.diagnose() names the directions."
)


class Status(IntEnum):
    """The result of `run_transitions`."""

    OK = 1
    ILL_CONDITIONED = 2  # proposals that rounding would corrupt are rejected, which is harmless only if they are rare


class ScheduleEntry(Struct):
    """A kernel, applied `repeat_count` times in each transition whose index modulo `period` is `phase`."""

    kernel: Kernel
    category: int  # under which its jumps are summed
    repeat_count: int = 1
    period: int = 1
    phase: int = 0


class Schedule(Struct):
    entries: Sequence[ScheduleEntry]


class WindowSums(Struct):
    """What a warmup window has seen of the monitored values: the coefficients, and then the tape's `nodes`."""

    nodes: Int64s
    center: Floats
    deviations: Floats  # of the current values from `center`
    version: int = 0  # of the point that `deviations` describes
    jumps: Floats  # categories × 2 × values: squared jumps of the deviation, and of its magnitude
    acceptances: Floats  # summed for each category
    moments: Floats  # 3 × values: the deviation, its magnitude and its square
    transition_count: int = 0
    expansion: GaussianLikelihood  # a buffer
    expansion_sums: GaussianLikelihood
    expansion_count: int = 0
    expansion_period: int


class Trace(Struct):
    """Arrays with a row for each transition."""

    coefficients: Floats
    inputs: Floats  # of the tape
    input_nodes: Int64s
    acceptances: Floats  # the mean of the transition's Hamiltonian trajectories; 1 if there are none
    step_counts: Int64s
    divergences: Int64s
    theta_jumps: Floats  # the squared jump of the slowest element of θ, over twice its variance
    length: int = 0  # the rows written
    is_stopped: bool = False  # set by another thread to end the loop

    @classmethod
    def allocate_arrays(cls, model: LatentGaussianModel, row_count: int, coefficients: Floats | None = None) -> Trace:
        return cls(
            coefficients=np.empty((row_count, model.size)) if coefficients is None else coefficients,
            inputs=np.empty((row_count, len(model.tape.inputs))),
            input_nodes=model.tape.inputs,
            acceptances=np.empty(row_count),
            step_counts=np.empty(row_count, np.int64),
            divergences=np.empty(row_count, np.int64),
            theta_jumps=np.zeros(row_count),
        )


@compile_cached
def record_jump(sums: WindowSums, chain: ChainContext, category: int) -> None:
    """Add the change since the last call to the jumps of `category`."""
    point, count = chain.state.point, len(sums.center)
    size, jumps = count - len(sums.nodes), sums.jumps[2 * category * count :]
    for j in range(count):
        deviation = (point.x[j] if j < size else point.node_values[sums.nodes[j - size]]) - sums.center[j]
        jump, magnitude_jump = deviation - sums.deviations[j], abs(deviation) - abs(sums.deviations[j])
        jumps[j] += jump * jump
        jumps[count + j] += magnitude_jump * magnitude_jump
        sums.deviations[j] = deviation
    sums.version = chain.state.version


@compile_cached
def update_adaptation(sums: WindowSums, chain: ChainContext, entry: ScheduleEntry) -> None:
    """Learn from one application of a kernel."""
    kernel = entry.kernel
    excess = chain.info.acceptance_probability - kernel.target_acceptance - kernel.target_slope * kernel.step_size
    step_size = kernel.step_size * math.exp(kernel.adaptation_rate * excess)
    kernel.step_size = min(max(step_size, MIN_STEP_SIZE), kernel.max_step_size)
    sums.acceptances[entry.category] += chain.info.acceptance_probability
    if sums.version != chain.state.version:
        record_jump(sums, chain, entry.category)


@compile_cached
def record_moments(sums: WindowSums, chain: ChainContext) -> None:
    """Add the result of a transition to the window's sums."""
    point, count = chain.state.point, len(sums.center)
    for j in range(count):
        sums.moments[j] += sums.deviations[j]
        sums.moments[count + j] += abs(sums.deviations[j])
        sums.moments[2 * count + j] += sums.deviations[j] * sums.deviations[j]
    if sums.transition_count % sums.expansion_period == 0:
        rows, out = chain.workspace.rows, sums.expansion
        expand_likelihood(rows, RowSelection.ALL, WeightKind.POSITIVE, NO_AUXILIARY, point.u, point.node_values, out)
        add_gaussian(out, sums.expansion_sums)
        sums.expansion_count += 1
    sums.transition_count += 1


@compile_cached
def run_transitions(
    schedule: Schedule, chain: ChainContext, sums: WindowSums, is_warmup: bool, trace: Trace, count: int
) -> int:
    """Append up to `count` transitions to `trace`, and return a `Status`."""
    state, info = chain.state, chain.info
    size, input_count = len(state.point.x) - 1, len(trace.input_nodes)
    for _ in range(count):
        if trace.is_stopped:
            break
        info.trajectory_count, info.trajectory_acceptance, info.integration_step_count = 0, 0.0, 0
        info.is_ill_conditioned = info.is_diverging = False
        for index in range(len(schedule.entries)):
            entry = schedule.entries[index]
            for _ in range(
                entry.repeat_count if entry.period == 1 or state.iteration % entry.period == entry.phase else 0
            ):
                info.acceptance_probability = 1.0
                entry.kernel.apply(entry.kernel, chain)
                if is_warmup:
                    update_adaptation(sums, chain, entry)
        if is_warmup:
            record_moments(sums, chain)
        row = trace.length
        copy_vector(state.point.x[:size], trace.coefficients[row * size :])
        for k in range(input_count):
            trace.inputs[row * input_count + k] = state.point.node_values[trace.input_nodes[k]]
        trace.acceptances[row] = info.trajectory_acceptance / info.trajectory_count if info.trajectory_count else 1.0
        trace.step_counts[row], trace.divergences[row] = info.integration_step_count, info.is_diverging
        trace.length, state.iteration = row + 1, state.iteration + 1
        state.ill_conditioned_count = 0.98 * state.ill_conditioned_count + info.is_ill_conditioned
        if state.ill_conditioned_count > MAX_ILL_CONDITIONED_COUNT:
            return Status.ILL_CONDITIONED.value
    return Status.OK.value
