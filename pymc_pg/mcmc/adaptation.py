"""Warmup: its windows, and what is fitted at the end of each. It learns from counts, never from the clock."""

import math

import numpy as np

from pymc_pg.latent.model import Position
from pymc_pg.latent.modes import find_conditional_modes, is_log_concave
from pymc_pg.mcmc.kernels.hyperparameter_metropolis import tabulate_profile
from pymc_pg.mcmc.kernels.mode_jump import MAX_SEARCHED_MODE_COUNT
from pymc_pg.mcmc.kernels.split_hmc import SplitHmc, fit_duration
from pymc_pg.mcmc.mixing_rates import MixingRates
from pymc_pg.mcmc.nuts_adaptation import NutsAdaptation
from pymc_pg.mcmc.repeat_counts import MAX_THINNING, choose_repeat_counts, choose_sweep_count, choose_thinning
from pymc_pg.mcmc.schedule import BlockKernels, Category, KernelSet, RepeatCounts
from pymc_pg.mcmc.slowest_input import SlowestInput
from pymc_pg.mcmc.state import ChainContext
from pymc_pg.mcmc.transition import Trace, WindowSums, record_jump
from pymc_pg.numerics.arrays import Floats

BURN_IN_LENGTH = 8
MIN_WINDOW_END = 20
TERMINAL_LENGTH = 12  # after the last window, only step sizes adapt
AUTOMATIC_WINDOW_ENDS = (25, 50, 100, 200, 400, 800)
MIN_EFFECTIVE_DRAW_COUNT = 12  # in a window, for its estimates to count as settled
EFFECTIVE_DRAWS_PER_HYPERPARAMETER = 6
MAX_COUNTED_HYPERPARAMETERS = 6
MAX_COUNTED_WITH_NUTS = 4  # its metric learns from gradients, and so needs fewer draws
MIN_ROUND_RATE = 0.18  # below this, NUTS gets a trial
MIN_FIRST_ROUND_RATE = 0.11  # likewise, in the first window that is measured, whose proposals are still poor
MAX_LONG_TRAJECTORY_RATE = 0.25  # of a round. Above this, trajectories are not lengthened
MIN_DURATION_RATIO = 1.5  # of the new cost of a trajectory to the old, above which measured rates are out of date
FIRST_TRIAL_END = 3
MIN_THINNING_WINDOW = 90  # draws, for an autocorrelation to be worth estimating
MAX_MONITORED_COUNT = 100
LONG_TAIL_DISTANCE, LONG_TAIL_MASS = 6.0, 0.03  # in standard deviations, and the mass beyond them


def build_window_ends(tune: int | None) -> list[int]:
    """Return the iterations at which windows end. Each is twice as long as the one before; the first is a burn-in."""
    if tune is None:
        return [BURN_IN_LENGTH, *AUTOMATIC_WINDOW_ENDS]
    ends = [tune - min(TERMINAL_LENGTH, tune // 5)]
    while ends[0] >= 2 * MIN_WINDOW_END:
        ends.insert(0, ends[0] // 2)
    return [min(BURN_IN_LENGTH, ends[0] // 3), *ends] if ends[0] >= 12 else []


class Adaptation:
    """The only writer of a chain's kernel parameters, apart from the step sizes that `update_adaptation` sets."""

    def __init__(
        self,
        kernels: KernelSet,
        chain: ChainContext,
        tune: int | None,
        requires_scan: bool,
        draw_ns: float,
        target_acceptance: float,
    ) -> None:
        plan, row_pass = kernels.plan, kernels.plan.model.row_pass
        self.kernels, self.chain, self.draw_ns = kernels, chain, draw_ns
        self.requires_scan = requires_scan or any(chunk.likelihood.is_scale_mixture for chunk in row_pass.chunks)
        self.window_ends, self.window_index, self.is_settled = build_window_ends(tune), 0, False
        self.counts = RepeatCounts(sweep_count=choose_sweep_count(kernels, draw_ns))
        self.nuts = NutsAdaptation(kernels, chain, target_acceptance)
        self._trial_end = FIRST_TRIAL_END * plan.requires_nuts  # the window that decides between the NUTS kernels
        if plan.requires_nuts:
            self.counts = self.counts._replace(nuts_counts=self.nuts.create_trial_kernels(True, 0.0))
            self.nuts.fit_kernels(self.counts.nuts_counts, 1, 0 if self.window_ends else None)
        self.schedule = kernels.build_schedule(self.counts)
        self._inputs: list[Floats] = []
        spaced = np.linspace(0, plan.model.size - 1, min(plan.model.size, MAX_MONITORED_COUNT)).astype(int)
        unbounded = spaced[:0] if kernels.unbounded is None else kernels.unbounded.elements[:MAX_MONITORED_COUNT]
        self._monitored_elements = np.union1d(spaced, unbounded)
        self._coefficients: list[Floats] = []  # the draws of those
        self.slowest_input = (
            SlowestInput(chain.state.point.node_values[None, plan.model.tape.inputs], plan.inputs)
            if len(plan.inputs)
            else None
        )
        self._profile_centers: dict[int, float] = {}
        self.mixing = MixingRates(plan)
        center = np.concatenate([chain.state.point.x[:-1], chain.state.point.node_values[self.mixing.nodes]])
        self.sums = WindowSums(
            nodes=self.mixing.nodes,
            center=center,
            deviations=np.zeros(len(center)),
            jumps=np.zeros((len(Category), 2, len(center))),
            acceptances=np.zeros(len(Category)),
            moments=np.zeros((3, len(center))),
            expansion=row_pass.allocate_gaussian(),
            expansion_sums=row_pass.allocate_gaussian(),
            expansion_period=BURN_IN_LENGTH,
        )

    @property
    def next_window_end(self) -> float:
        return self.window_ends[self.window_index] if self.window_index < len(self.window_ends) else math.inf

    def record_draws(self, trace: Trace, start: int) -> None:
        """Keep what later fits need of the rows of `trace` from `start`."""
        self._inputs.append(trace.inputs[start : trace.length].copy())
        self._coefficients.append(trace.coefficients[start : trace.length, self._monitored_elements])
        self.nuts.record_draws(trace.coefficients[start : trace.length], self._inputs[-1])
        if (kernel := self.kernels.directional_slice) is not None and self.window_index:
            draws = trace.coefficients[start : trace.length, kernel.elements]
            kernel.history[:] = np.concatenate([kernel.history, draws])[-len(kernel.history) :]

    def finish_window(self) -> None:
        """Fit the surrogate, the proposals and the repeat counts to the window that has just ended."""
        kernels, sums, point = self.kernels, self.sums, self.chain.state.point
        if self.window_index:
            if self.window_index > 1 and kernels.boost:
                self._choose_counts()
            # Averaged over the posterior, the curvature fits a skewed one far better than at its mode.
            if np.isfinite(sums.expansion_sums.gram.sum() + sums.expansion_sums.score.sum()):
                kernels.set_surrogate(sums.expansion_sums.scale_sums(1 / sums.expansion_count), point.node_values)
            if len(kernels.histograms):
                self._fit_proposals()
            if self.window_index == 2 and len(kernels.plan.inputs) and not is_log_concave(kernels.plan.model):
                position = Position(point.node_values.copy(), point.x.copy())
                kernels.set_modes(
                    find_conditional_modes(kernels.plan.model, kernels.plan.blocks, position, MAX_SEARCHED_MODE_COUNT)
                )
        self.window_index += 1
        if any(self.counts.nuts_counts):
            draw_count = sums.transition_count + self.chain.state.iteration // 4
            window_index = self.window_index if self.window_index < len(self.window_ends) else None
            self.nuts.fit_kernels(self.counts.nuts_counts, draw_count, window_index)
        if self.slowest_input is not None and sums.transition_count > 1:
            self.slowest_input = SlowestInput(
                np.concatenate(self._inputs)[-sums.transition_count :], kernels.plan.inputs
            )
        self.schedule = kernels.build_schedule(self.counts)
        self._reset_sums()

    def _reset_sums(self) -> None:
        sums, row_pass = self.sums, self.kernels.plan.model.row_pass
        sums.center[:] += sums.moments[0] / sums.transition_count if self.window_index > 1 else sums.deviations
        record_jump(sums, self.chain, 0)
        sums.jumps[:], sums.acceptances[:], sums.moments[:], sums.transition_count = 0, 0, 0, 0
        sums.expansion_sums, sums.expansion_count = row_pass.allocate_gaussian(), 0
        length = self.next_window_end - self.chain.state.iteration
        cost_ratio = (row_pass.pass_cost + row_pass.gram_cost) / (row_pass.pass_cost + self.draw_ns / 4)
        class_period = min(self.kernels.scan_stride, length) / 3  # an expansion reads every pair of a softmax's classes
        period = max(1, min(cost_ratio, length / 12), length / 64, class_period)
        sums.expansion_period = 2**30 if length == math.inf else int(period)

    def _fit_proposals(self) -> None:
        kernels, inputs = self.kernels, np.concatenate(self._inputs)
        inputs, input_nodes = inputs[max(self.window_ends[0], len(inputs) // 5) :], kernels.plan.model.tape.inputs
        scan_blocks = [block for scan in kernels.scans for block in scan.blocks]
        for block in kernels.blocks + scan_blocks:
            thetas = inputs[:, input_nodes.searchsorted(block.nodes)]
            if not len(block.nodes) or not np.ptp(thetas, axis=0).all():
                continue
            is_marginal = block in kernels.blocks
            if is_marginal:
                self._fit_histograms(block, thetas)
            if is_marginal or not kernels.boost:
                block.joint_kernel.student.fit_draws(thetas, block.joint_kernel.histograms)
            block.is_fitted = all(node in self._profile_centers for node in block.nodes.tolist())
            block.has_long_tail |= not kernels.boost and any(other.has_long_tail for other in kernels.blocks)

    def _fit_histograms(self, block: BlockKernels, thetas: Floats) -> None:
        lower, centers, upper = np.sort(thetas, axis=0)[[len(thetas) // 4, len(thetas) // 2, 3 * len(thetas) // 4]]
        scales = np.where(upper > lower, (upper - lower) / 1.35, thetas.std(axis=0))
        for axis, (node, center, scale) in enumerate(
            zip(block.nodes.tolist(), centers.tolist(), scales.tolist(), strict=True)
        ):
            histogram = self.kernels.histograms[node]
            if abs(center - self._profile_centers.get(node, math.inf)) < scale < 2 * histogram.scale < 4 * scale:
                continue
            edges, log_densities = tabulate_profile(block.coordinate_kernel, self.chain, axis, center, scale)
            masses = histogram.fit_profile(edges, log_densities)
            histogram.scale, self._profile_centers[node] = scale, center
            distances = np.minimum(abs(edges[1:] - center), abs(edges[:-1] - center))
            is_far = distances > LONG_TAIL_DISTANCE * max(scale, histogram.peak_width)
            block.has_long_tail |= masses[is_far].sum() > LONG_TAIL_MASS

    def _fit_durations(self, round_rate: float) -> float:
        """Return the largest factor by which the cost of a trajectory changes."""
        if self.kernels.has_tail_kernels:
            return 1.0  # these kernels cross the wide directions at a lower cost
        kernels = [block.block_kernel for block in self.kernels.blocks]
        can_grow = round_rate < MAX_LONG_TRAJECTORY_RATE
        return max((fit_duration(kernel, can_grow) for kernel in kernels if isinstance(kernel, SplitHmc)), default=1.0)

    def _choose_counts(self) -> None:
        counts, blocks, transition_count = self.counts, self.kernels.blocks, self.sums.transition_count
        self.mixing.measure_window(self.kernels, counts, self.sums)
        self.nuts.measure_kernels(self.window_index)
        self.counts, efficiency, transition_ns = choose_repeat_counts(
            self.kernels, self.mixing, counts, self.nuts.costs_ns, self.requires_scan, self.draw_ns
        )
        max_count = MAX_COUNTED_WITH_NUTS if any(self.counts.nuts_counts) else MAX_COUNTED_HYPERPARAMETERS
        theta_count = min(max(max(len(block.nodes), len(block.gradient_nodes)) for block in blocks), max_count)
        required_count = MIN_EFFECTIVE_DRAW_COUNT + EFFECTIVE_DRAWS_PER_HYPERPARAMETER * theta_count
        has_next_window = self.window_index + 1 < len(self.window_ends)
        # Once adaptation has settled, warmup may end before a trial does.
        can_try_nuts = self.nuts.is_available and has_next_window and not self.is_settled
        self.is_settled = efficiency * counts.thinning * transition_count >= required_count
        round_rate, is_first = self.mixing.round_rate, self.window_index == 2
        is_slow = round_rate < (MIN_FIRST_ROUND_RATE if is_first else MIN_ROUND_RATE)
        effective_draw_ns = 0.0 if is_first else (transition_ns - self.draw_ns) / max(efficiency, 1e-9)
        if self.window_index < self._trial_end and has_next_window:
            self.counts, self.is_settled = counts, False
        elif (cost_ratio := self._fit_durations(round_rate)) > MIN_DURATION_RATIO:
            round_count = math.ceil(self.counts.round_count / cost_ratio)
            self.counts, self.is_settled = self.counts._replace(round_count=round_count), False
        elif can_try_nuts and any(trial_counts := self.nuts.create_trial_kernels(is_slow, effective_draw_ns)):
            nuts_count, fixed_count = (
                min(sum(pair), 1) for pair in zip(trial_counts, self.counts.nuts_counts, strict=True)
            )
            self.counts = self.counts._replace(nuts_counts=(nuts_count, fixed_count), round_count=1, proposal_count=1)
            self._trial_end, self.is_settled = self.window_index + 1, False
        elif transition_count >= MIN_THINNING_WINDOW:
            self._fit_thinning(counts)

    def _fit_thinning(self, previous: RepeatCounts) -> None:
        """Repeat the transition within each draw if the window's draws show that it mixes slowly."""
        blocks, count = self.kernels.blocks, self.sums.transition_count
        nodes = np.unique(np.concatenate([nodes for block in blocks for nodes in (block.nodes, block.gradient_nodes)]))
        axes = self.kernels.plan.model.tape.inputs.searchsorted(nodes[:MAX_MONITORED_COUNT])
        parts = np.concatenate(self._inputs)[-count:, axes], np.concatenate(self._coefficients)[-count:]
        thinning = max(choose_thinning(draws, previous.thinning) for draws in parts)
        self.counts = self.counts._replace(thinning=thinning)
        self.is_settled &= thinning == previous.thinning or thinning == MAX_THINNING
