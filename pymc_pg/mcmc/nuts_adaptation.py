"""The part of warmup that creates the NUTS kernels and fits them."""

from itertools import compress

import numpy as np

from pymc_pg.errors import UnsupportedModelError
from pymc_pg.mcmc.kernels.nuts import MAX_DEPTH, Nuts
from pymc_pg.mcmc.metric import fit_metric
from pymc_pg.mcmc.repeat_counts import KernelCosts
from pymc_pg.mcmc.schedule import NUTS_CATEGORIES, Category, KernelSet
from pymc_pg.mcmc.state import ChainContext
from pymc_pg.mcmc.transition import ILL_CONDITIONED_MESSAGE
from pymc_pg.numerics.arrays import Floats

MAX_DRAW_COUNT = 256
MAX_STORED_SIZE = 2**21  # of the draws of x
MIN_DRAW_COUNT = 16
MAX_TRIAL_SIZE = 20_000  # coefficients
MIN_COST_RATIO = 1.3  # of a step whose factor follows θ to one whose factor is fixed, for the latter to be used
MAX_FIRST_COST_RATIO = 3.5  # beyond this, the first trial has only the fixed factor
MIN_STEPS_PER_EFFECTIVE_DRAW = 25
TRIAL_OVERHEAD_NS = 150_000.0  # for each effective draw of a default run
EARLY_MAX_DEPTHS = (4, 5, 7)  # by window. Until the metric fits, long trees gain little
CONSERVATIVE_TARGET_ACCEPTANCE = 0.9  # after a divergence


class NutsAdaptation:
    """Keeps the latest draws, and fits the kernels of each of the `NUTS_CATEGORIES` to them."""

    def __init__(self, kernels: KernelSet, chain: ChainContext, target_acceptance: float) -> None:
        plan, point = kernels.plan, chain.state.point
        self.kernels, self.chain, self.target_acceptance = kernels, chain, target_acceptance
        self.is_available = plan.requires_nuts or (
            kernels.boost and len(plan.blocks) == 1 and plan.model.size <= MAX_TRIAL_SIZE and not plan.has_local_scales
        )
        self._capacity = max(MIN_DRAW_COUNT, min(MAX_DRAW_COUNT, MAX_STORED_SIZE // (plan.model.size + 1)))
        self._draws = [(point.x[None, :-1].copy(), point.node_values[None, plan.model.tape.inputs])]
        # The estimated cost of one trajectory in each block. It is 0 until measured, and after a fixed factor fails.
        self.costs_ns = np.zeros(len(NUTS_CATEGORIES))
        self._is_tried = np.zeros(len(NUTS_CATEGORIES), bool)

    def record_draws(self, xs: Floats, inputs: Floats) -> None:
        if self.is_available:
            self._draws.append((xs[-self._capacity :].copy(), inputs[-self._capacity :].copy()))
            while sum(len(xs) for xs, _ in self._draws[1:]) >= self._capacity:
                del self._draws[0]

    def create_trial_kernels(self, is_needed: bool, effective_draw_ns: float) -> tuple[int, int]:
        """Create the kernels that deserve a trial and have not had one. Return a count of 1 for their categories.

        The first trial has the cheaper ones, if it `is_needed`. Any other kernel must have a chance to beat
        `effective_draw_ns`, which is the estimated time for an effective draw so far.
        """
        plan, costs, blocks = self.kernels.plan, KernelCosts(self.kernels), self.kernels.blocks
        following_ns, fixed_ns = (
            sum(costs.estimate_leapfrog_ns(block, follows and block.can_follow_theta) for block in blocks)
            for follows in (True, False)
        )
        has_fixed = len(blocks) == 1 and following_ns > MIN_COST_RATIO * fixed_ns
        steps_ns = np.array([following_ns, fixed_ns if has_fixed else np.inf])
        is_selected = MIN_STEPS_PER_EFFECTIVE_DRAW * steps_ns + TRIAL_OVERHEAD_NS < effective_draw_ns
        if is_needed and not self._is_tried.any():
            is_selected |= steps_ns < MAX_FIRST_COST_RATIO * steps_ns.min()
        is_selected &= ~self._is_tried
        self._is_tried |= is_selected
        for category in compress(NUTS_CATEGORIES, is_selected):
            for block in blocks:
                block.nuts_kernels[category] = block.allocate_nuts(
                    plan.factor_rows, category == Category.NUTS, self.kernels.has_tail_kernels
                )
        return int(is_selected[0]), int(is_selected[1])

    def measure_kernels(self, window_index: int) -> None:
        """Update `costs_ns` and the target acceptance rates from the window that has just ended."""
        costs, blocks = KernelCosts(self.kernels), self.kernels.blocks
        is_conservative = window_index >= len(EARLY_MAX_DEPTHS)
        for index, category in enumerate(NUTS_CATEGORIES):
            pairs = [
                (block, kernel)
                for block in blocks
                if (kernel := block.nuts_kernels.get(category)) and kernel.trajectory_count
            ]
            if not pairs:
                continue
            self.costs_ns[index] = sum(
                costs.estimate_leapfrog_ns(block, not kernel.integrator.density.has_fixed_factor)
                * kernel.total_step_count
                / kernel.trajectory_count
                for block, kernel in pairs
            )
            diverged = [
                kernel
                for _, kernel in pairs
                if kernel.divergence_count and kernel.reports_divergences and is_conservative
            ]
            for kernel in diverged:
                kernel.target_acceptance = max(kernel.target_acceptance, CONSERVATIVE_TARGET_ACCEPTANCE)
            if (
                diverged
                and category == Category.FIXED_NUTS
                and (self.costs_ns[0] or not self.kernels.plan.requires_nuts)
            ):
                self.costs_ns[index] = 0.0

    def fit_kernels(self, counts: tuple[int, int], draw_count: int, window_index: int | None) -> None:
        """Fit the kernels with non-zero `counts` to the last draws, for a window or, if that is None, for sampling."""
        xs, inputs = (
            np.concatenate(parts)[-min(draw_count, self._capacity) :] for parts in zip(*self._draws, strict=True)
        )
        for block in self.kernels.blocks:
            for category, kernel in list(block.nuts_kernels.items()):
                if counts[NUTS_CATEGORIES.index(category)]:
                    is_fitted = fit_metric(
                        kernel.integrator, block.block, self.chain, xs, inputs, self.kernels.plan.log_nodes
                    )
                    if not (is_fitted or kernel.is_fitted):
                        if self.kernels.plan.requires_nuts:
                            raise UnsupportedModelError(ILL_CONDITIONED_MESSAGE)
                        del block.nuts_kernels[category]
                    self._start_window(kernel, window_index)

    def _start_window(self, kernel: Nuts, window_index: int | None) -> None:
        is_early = window_index is not None and window_index < len(EARLY_MAX_DEPTHS)
        if is_early:  # the trees so far had a poor metric
            kernel.tree_count, kernel.tree_duration = 0, 0.0
        kernel.fit_duration()
        kernel.max_depth = EARLY_MAX_DEPTHS[window_index or 0] if is_early else MAX_DEPTH
        kernel.adaptation_rate = max(0.1, 0.7 * kernel.adaptation_rate) if kernel.is_fitted else 0.5
        kernel.target_acceptance = max(kernel.target_acceptance, self.target_acceptance)
        kernel.is_fitted, kernel.total_step_count, kernel.trajectory_count, kernel.divergence_count = True, 0, 0, 0
