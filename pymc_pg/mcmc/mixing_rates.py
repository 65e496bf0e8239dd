"""Estimate how much of each variable's variance one application of each kind of kernel renews."""

import numpy as np

from pymc_pg.mcmc.plan import Plan
from pymc_pg.mcmc.proposals import compute_renewed_fraction
from pymc_pg.mcmc.schedule import Category, KernelSet, RepeatCounts
from pymc_pg.mcmc.transition import WindowSums
from pymc_pg.numerics.arrays import Floats

MIN_MEASURED_COUNT = 8  # applications of a category in a window


class MixingRates:
    """`rates` is 1 minus the autocorrelation, with a row for each `Category` and a column for each group of values.

    The groups are each variable of coefficients, each element of θ with a gradient-free update, and the rest of θ.
    """

    def __init__(self, plan: Plan) -> None:
        global_nodes = np.concatenate([update.nodes for update in plan.updates])
        has_others = len(plan.nodes) > len(global_nodes)
        other_nodes = plan.nodes[~np.isin(plan.nodes, global_nodes)] if has_others else global_nodes[:0]
        self.nodes = np.concatenate([global_nodes, other_nodes]).astype(np.int64)  # of θ, in the order of the groups
        coefficient_sizes = [len(group) for group in plan.model.groups]
        self._group_sizes = np.array(coefficient_sizes + [1] * len(global_nodes) + [len(other_nodes)] * has_others)
        self.is_theta = np.arange(len(self._group_sizes)) >= len(coefficient_sizes)
        self.rates = np.zeros((len(Category), len(self._group_sizes)))
        self.conditional_rate = 1.0  # the fraction of the variance of θ given z that one joint proposal renews

    @property
    def round_rate(self) -> float:
        """The rate of the slowest group under one round."""
        return self.rates[[Category.BLOCK, Category.THETA, Category.REFLECTION]].sum(axis=0).min()

    def measure_window(self, kernels: KernelSet, counts: RepeatCounts, sums: WindowSums) -> None:
        """Replace the rates of the categories that the window applied often enough."""
        applications = [
            counts.scan_count / counts.scan_period,
            counts.round_count * counts.proposal_count,
            counts.round_count,
            *counts.nuts_counts,
            counts.reflection_count,
            1,
        ]
        application_counts = sums.transition_count * counts.thinning * np.array(applications)
        rates = self._estimate_slowest_rates(sums, application_counts)
        fitted = [block for block in kernels.blocks if block.is_fitted]
        # No value is renewed more often than its kernel accepts.
        acceptances = {
            category: sums.acceptances[category] / max(application_counts[category] * len(blocks), 1)
            for category, blocks in ((Category.THETA, fitted), (Category.BLOCK, kernels.blocks))
        }
        for category, acceptance in acceptances.items():
            rates[category] = np.minimum(rates[category], acceptance)
        is_measured = application_counts >= MIN_MEASURED_COUNT
        self.rates[is_measured] = rates[is_measured]
        if fitted and is_measured[Category.THETA]:
            fraction = np.mean([compute_renewed_fraction(block.joint_kernel.step_size) for block in fitted])
            self.conditional_rate = max(float(acceptances[Category.THETA] * fraction), 1e-4)

    def _estimate_slowest_rates(self, sums: WindowSums, application_counts: Floats) -> Floats:
        """Within a group, the slowest value is estimated from the spread that noise does not explain."""
        sizes, means = self._group_sizes, sums.moments / sums.transition_count
        variances = np.maximum(means[2] - means[:2] ** 2, 1e-300)
        with np.errstate(all="ignore"):
            rates = np.nan_to_num(sums.jumps / (2 * variances * application_counts[:, None, None]))
        log_rates, starts = np.log(np.clip(rates, 1e-4, 1.5)), sizes.cumsum() - sizes
        group_means = np.add.reduceat(log_rates, starts, axis=2) / sizes
        group_variances = np.add.reduceat(log_rates**2, starts, axis=2) / sizes - group_means**2
        spreads = np.sqrt(np.maximum(group_variances - 4 / sums.transition_count, 0))
        noise_margins = np.sqrt(3 / (sums.transition_count * sizes))  # or the noisiest group would decide
        return np.exp(group_means + noise_margins - np.minimum(np.sqrt(np.log(sizes)), 2) * spreads).min(axis=1)
