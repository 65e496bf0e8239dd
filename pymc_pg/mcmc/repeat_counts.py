"""Choose how often each kind of kernel runs, from its squared jump distances and its estimated cost."""

import math

import numpy as np

from pymc_pg.mcmc.kernels.directional_slice import EVALUATIONS_PER_LINE
from pymc_pg.mcmc.kernels.gibbs import MIN_ACCURATE_PIVOT_RATIO
from pymc_pg.mcmc.kernels.split_hmc import MAX_STEP_COUNT, SplitHmc
from pymc_pg.mcmc.metric import MAX_ROOT_SIZE
from pymc_pg.mcmc.mixing_rates import MixingRates
from pymc_pg.mcmc.schedule import COORDINATE_PERIOD, BlockKernels, Category, KernelSet, RepeatCounts
from pymc_pg.numerics.arrays import Floats
from pymc_pg.runtime import cost_model

MAX_SCAN_COUNT = 3  # with local scales; otherwise 1
MAX_SWEEP_COUNT = 4
MAX_ROUND_COUNT = 8
MAX_PROPOSAL_COUNT = 8
MAX_SCAN_PERIOD = 50
OCCASIONAL_SCAN_FRACTION = 0.05  # of the time, for scans that do not pay but are a safeguard against a poor surrogate
MAX_RATE = 0.95  # repeated kernels are not independent, and a chain is slower in its tails
DRAW_VALUE = 0.5  # the overhead imputed to each draw, in rounds, so that ties go to the schedule that mixes best
MAX_TRAJECTORY_COUNT = 4
MIN_UNDISCOUNTED_RATE = 0.2
MIXTURE_PENALTY = 1.15  # for each kind of trajectory that is used, since noise in the rates favors mixtures
MAX_THINNING = 6
THINNING_LAG = 4
TARGET_AUTOCORRELATION_TIME = 4.0
MAX_EFFICIENCY = 0.85  # beyond this, no estimate of the effective sample size can tell the difference


class KernelCosts:
    """Nanoseconds for one application of each kind of kernel."""

    def __init__(self, kernels: KernelSet) -> None:
        self.kernels, model = kernels, kernels.plan.model
        row_pass = model.row_pass
        self._prior_ns = cost_model.estimate_product_ns(
            0, 2 * (len(model.precision.entries) + len(model.loading.entries))
        )
        self._gaussian_ns = cost_model.estimate_product_ns(2 * row_pass.wide_rows.size, len(row_pass.indices))
        self._tape_ns = model.tape.cost_ns

    def estimate_proposal_ns(self, block: BlockKernels) -> float:
        """One proposal of θ."""
        if not len(block.nodes):
            return 0.0
        solve_ns = block.block.factor_cost_ns + block.block.solve_cost_ns + self._gaussian_ns + self._prior_ns
        return 5 * cost_model.CALL_NS + self._tape_ns + solve_ns + self._estimate_target_ns(block)

    def estimate_block_ns(self, block: BlockKernels) -> float:
        """One update of the coefficients."""
        kernel, whitening_ns = block.block_kernel, self._gaussian_ns + block.block.solve_cost_ns
        if not isinstance(kernel, SplitHmc):
            return whitening_ns + self._prior_ns
        step_count = min(1 / kernel.step_size, MAX_STEP_COUNT) * (1 + kernel.max_duration) / 2
        return whitening_ns + step_count * (self._estimate_target_ns(block) + block.block.solve_cost_ns)

    def estimate_leapfrog_ns(self, block: BlockKernels, follows_theta: bool) -> float:
        """One step of NUTS."""
        size = block.block.size + len(block.gradient_nodes)
        total = 5 * cost_model.CALL_NS + 2 * cost_model.estimate_product_ns(min(size, MAX_ROOT_SIZE) ** 2, size)
        total += (3 * self._tape_ns + 2 * self._prior_ns) * (len(block.gradient_nodes) > 0)
        if follows_theta:  # the transport halves the cost of assembly, and the reverse pass is two factorizations
            total += block.block.factor_cost_ns / 2 + 2.5 * block.block.ordering.cost_ns
        return (
            total + cost_model.LEAPFROG_ELEMENT_NS * size + block.block.solve_cost_ns + self._estimate_target_ns(block)
        )

    def _estimate_target_ns(self, block: BlockKernels) -> float:
        target = block.whitened.target
        pass_ns = self.kernels.plan.model.row_pass.pass_cost * bool(target.selection)
        return self._prior_ns + pass_ns + self._gaussian_ns * target.has_conditional

    def estimate_lines_ns(self) -> float:
        """The directional slices, if there are any."""
        if (kernel := self.kernels.directional_slice) is None:
            return 0.0
        return EVALUATIONS_PER_LINE * kernel.line_count * self._estimate_target_ns(self.kernels.blocks[0])

    def estimate_auxiliary_ns(self) -> float:
        """The draws of ω for all scans, and the pass that follows them."""
        plan, row_pass = self.kernels.plan, self.kernels.plan.model.row_pass
        row_count = sum(chunk.designs[0].row_count for chunk in row_pass.chunks)
        scan_ns = (
            row_pass.pass_cost
            + row_pass.gram_cost / len(plan.scans or [0]) ** 2
            + cost_model.AUXILIARY_DRAW_NS * row_count
        )
        return plan.is_augmented * (len(plan.scans) * scan_ns / self.kernels.scan_stride + row_pass.pass_cost)

    def estimate_sweep_ns(self) -> float:
        """One sweep of each scan through its local scales and its blocks."""
        total, gram_entry_count = 0.0, len(self.kernels.plan.model.row_pass.indices)
        for scan, kernels in zip(self.kernels.plan.scans, self.kernels.scans, strict=True):
            for block in kernels.blocks:
                total += block.block.factor_cost_ns + self.estimate_proposal_ns(block) + self.estimate_block_ns(block)
            if (scales := scan.local_scales) is not None:
                total += cost_model.estimate_local_sweep_ns(len(scales.nodes), len(scales.program), gram_entry_count)
                total += 3 * len(scan.rescalings) * (self._tape_ns + self._prior_ns + self._gaussian_ns)
        return total / self.kernels.scan_stride


def choose_sweep_count(kernels: KernelSet, draw_ns: float) -> int:
    """Local scales mix slowly, and need no pass over the rows. Spend as long on them as on everything else."""
    if not kernels.plan.has_local_scales:
        return 1
    costs = KernelCosts(kernels)
    other_ns = draw_ns + costs.estimate_auxiliary_ns() + sum(map(costs.estimate_block_ns, kernels.blocks))
    return min(max(round(other_ns / costs.estimate_sweep_ns()), 1), MAX_SWEEP_COUNT)


def choose_thinning(draws: Floats, thinning: int) -> int:
    """Return the transitions for each draw that keep the autocorrelation time of every column within its target.

    `draws` had `thinning` each. Jumps in one transition overlook a slow component, so this uses a longer lag.
    """
    if not draws.size:
        return thinning
    scores = draws.argsort(axis=0).argsort(axis=0) / len(draws) - 0.5  # ranks, which have the variance 1 / 12
    correlation = 1 - 6 * np.square(scores[THINNING_LAG:] - scores[:-THINNING_LAG]).mean(axis=0).min()
    correlation -= math.sqrt(2 * math.log(draws.shape[1]) / len(draws))  # the expected maximum of the noise
    rate = 1 - min(max(correlation, 0), 0.99) ** (1 / THINNING_LAG)
    return min(max(thinning, round(thinning * (2 - rate) / rate / TARGET_AUTOCORRELATION_TIME)), MAX_THINNING)


def choose_repeat_counts(
    kernels: KernelSet,
    mixing: MixingRates,
    current: RepeatCounts,
    nuts_costs_ns: Floats,
    requires_scan: bool,
    draw_ns: float,
) -> tuple[RepeatCounts, float, float]:
    """Return the counts with the most effective draws for their time, and one transition's effective draws and time.

    `nuts_costs_ns` is 0 for a NUTS category that cannot be used.
    `draw_ns` is the time that a draw costs outside the transition.
    """
    costs, blocks, plan = KernelCosts(kernels), kernels.blocks, kernels.plan
    scan_ns = costs.estimate_auxiliary_ns() + current.sweep_count * costs.estimate_sweep_ns()
    proposal_ns, block_ns = sum(map(costs.estimate_proposal_ns, blocks)), sum(map(costs.estimate_block_ns, blocks))
    nuts_ns, fixed_ns = nuts_costs_ns
    trajectory_ns = fixed_ns or nuts_ns
    if (len(blocks) > 1 and proposal_ns) or (trajectory_ns and len(plan.inputs)):
        block_ns += sum(block.block.factor_cost_ns for block in blocks)
    line_ns, is_tail = costs.estimate_lines_ns(), kernels.unbounded is not None and kernels.unbounded.is_tail
    other_ns = draw_ns + proposal_ns / COORDINATE_PERIOD + line_ns * (not is_tail)
    other_ns += DRAW_VALUE * (block_ns + proposal_ns + trajectory_ns * plan.requires_nuts)
    if kernels.sparse_sweep is not None:
        other_ns += kernels.sparse_sweep.sparse_directions.cost_ns

    factors = [block.whitened.factors[block.whitened.current_index] for block in blocks]
    requires_scan |= plan.has_local_scales or any(block.has_long_tail for block in blocks)
    requires_scan |= not all(factor.pivot_ratio > MIN_ACCURATE_PIVOT_RATIO for factor in factors)
    reflection_ns = kernels.reflection.estimate_cost_ns() if kernels.reflection else 0.0
    covers_round = reflection_ns or (trajectory_ns and len(plan.inputs))
    requires_round = not (covers_round and all(np.isin(block.nodes, block.gradient_nodes).all() for block in blocks))
    optional_ns = {Category.NUTS: nuts_ns, Category.FIXED_NUTS: fixed_ns, Category.REFLECTION: reflection_ns}
    scans, rounds, proposals, *trajectories = axes = np.ix_(
        range(requires_scan, 1 + (MAX_SCAN_COUNT if plan.has_local_scales else 1)),
        range(requires_round, MAX_ROUND_COUNT + 1),
        range(1, (MAX_PROPOSAL_COUNT if proposal_ns else 1) + 1),
        *(range(1 + MAX_TRAJECTORY_COUNT * (cost_ns > 0)) for cost_ns in optional_ns.values()),
    )
    # The part of a coefficient's variance that follows θ is renewed with θ, which has its own columns.
    rates, is_theta, conditional_rate = mixing.rates.copy(), mixing.is_theta, mixing.conditional_rate
    rates[Category.BLOCK] = ~is_theta * (rates[Category.BLOCK] + rates[Category.THETA])
    rates[Category.THETA] *= is_theta
    rates = np.minimum(rates, 1)[..., *[None] * len(axes)]
    logs = np.log1p(-_discount_rates(rates))
    # With z fixed, proposals renew only the variance of θ given z, however many there are.
    theta_rates = np.minimum(rates[Category.THETA] / conditional_rate, 1) * (1 - (1 - conditional_rate) ** proposals)
    total_logs = logs[Category.OTHER] + scans * logs[Category.GIBBS]
    total_logs = total_logs + rounds * (logs[Category.BLOCK] + np.log1p(-_discount_rates(theta_rates)))
    total_ns = other_ns + scans * scan_ns + rounds * (block_ns + proposals * proposal_ns)
    for (category, cost_ns), repeat_counts in zip(optional_ns.items(), trajectories, strict=True):
        total_logs, total_ns = total_logs + repeat_counts * logs[category], total_ns + repeat_counts * cost_ns
    correlation = np.exp(total_logs.max(axis=0))
    efficiency = np.minimum((1 - correlation) / (1 + correlation), MAX_EFFICIENCY)
    moving_counts = rounds * (not plan.requires_nuts) + sum(trajectories)  # of kernels that move every variable
    is_complete = np.broadcast_to(moving_counts > 0, total_ns.shape)
    penalties = MIXTURE_PENALTY ** sum(counts > 0 for counts in (rounds, *trajectories))
    best = np.unravel_index(np.argmax((efficiency + 1e-9) / (penalties * total_ns) * is_complete), total_ns.shape)
    scan_count, round_count, proposal_count, nuts_count, fixed_count, reflection_count = (
        int(axis.flat[k]) for axis, k in zip(axes, best, strict=True)
    )
    scan_period = int(min(max(scan_ns / (OCCASIONAL_SCAN_FRACTION * total_ns[best]), 2), MAX_SCAN_PERIOD))
    counts = current._replace(
        scan_count=max(scan_count, 1),
        scan_period=1 if scan_count else scan_period,
        round_count=round_count,
        proposal_count=proposal_count,
        line_period=max(1, round(line_ns / total_ns[best])) if is_tail else 1,
        nuts_counts=(nuts_count, fixed_count) if is_complete[best] else current.nuts_counts,
        reflection_count=reflection_count,
    )
    return counts, float(efficiency[best]), float(total_ns[best])


def _discount_rates(rates: Floats) -> Floats:
    """A kernel with short jumps usually has still slower components, which its jumps do not show."""
    return MAX_RATE * rates * np.minimum(np.sqrt(rates / MIN_UNDISCOUNTED_RATE), 1)
