"""The No-U-Turn sampler (Hoffman and Gelman 2014; Betancourt 2017) on a block and its hyperparameters together.

It serves where θ has too many dimensions for gradient-free proposals, or the posterior is far from its surrogate.
Half of a tree's steps only find its length. So where trees are short, most trajectories have a random length about
the one that warmup measured, and end in a Metropolis test (Wu, Stoehr and Robert 2018).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pymc_pg.linalg.dense import copy_vector
from pymc_pg.mcmc.integrator import Integrator, PhasePoint, copy_point, integrate_step, start_trajectory
from pymc_pg.mcmc.joint_density import JointDensity, commit_position, evaluate_position
from pymc_pg.mcmc.metropolis import MAX_ENERGY_ERROR, accept_proposal
from pymc_pg.mcmc.state import ChainContext, Kernel
from pymc_pg.numerics.random import draw_uniform
from pymc_pg.runtime.abi import Floats, Struct
from pymc_pg.runtime.jit import compile_cached

MAX_DEPTH = 9
MIN_DIVERGENT_HALVING_COUNT = 3  # such steps are often not reversible, so that region may be visited too rarely
TREE_PROBABILITY = 0.15  # where trajectories of a given length are used
MAX_SHORT_TREE_SIZE = 40  # in steps
MIN_TREE_COUNT = 5
DURATION_FRACTION = 0.42  # of the mean duration of a tree


class Segment(Struct):
    """The momenta of consecutive points of a trajectory."""

    first: Floats
    last: Floats
    total: Floats

    @classmethod
    def allocate_arrays(cls, size: int) -> Segment:
        return cls(first=np.empty(size), last=np.empty(size), total=np.empty(size))


class Nuts(Kernel):
    """`step_size` is the mean angle of a step, in radians of a whitened Gaussian's motion."""

    integrator: Integrator
    reports_divergences: bool
    duration: float = 0.0  # the mean of a trajectory of a given length, or 0 to build only trees
    max_depth: int = MAX_DEPTH
    is_fitted: bool = False
    step_size: float = 0.25
    # Sums since warmup last read them:
    total_step_count: int = 0
    trajectory_count: int = 0
    divergence_count: int = 0
    tree_count: int = 0
    tree_duration: float = 0.0
    # Buffers:
    backward_end: PhasePoint
    forward_end: PhasePoint
    sample: Floats
    subtree_sample: Floats
    tree: Segment
    subtree: Segment
    pending: Sequence[Segment]  # for each level of a subtree, the first half while the second is being built
    subtree_log_weight: float = 0.0
    acceptance_sum: float = 0.0
    step_count: int = 0

    @classmethod
    def allocate_arrays(
        cls, density: JointDensity, apply: Callable[[Any, ChainContext], None], reports_divergences: bool
    ) -> Nuts:
        size = len(density.position)
        return cls(
            apply=apply,
            integrator=Integrator.allocate_arrays(density),
            reports_divergences=reports_divergences,
            backward_end=PhasePoint.allocate_arrays(size),
            forward_end=PhasePoint.allocate_arrays(size),
            sample=np.empty(size),
            subtree_sample=np.empty(size),
            tree=Segment.allocate_arrays(size),
            subtree=Segment.allocate_arrays(size),
            pending=[Segment.allocate_arrays(size) for _ in range(MAX_DEPTH)],
        )

    def fit_duration(self) -> None:
        """Set `duration` from the trees since it was last set."""
        if self.tree_count >= MIN_TREE_COUNT:
            mean = self.tree_duration / self.tree_count
            self.duration = DURATION_FRACTION * mean if mean < MAX_SHORT_TREE_SIZE * self.step_size else 0.0
            self.tree_count, self.tree_duration = 0, 0.0


@compile_cached
def extend_trajectory(kernel: Nuts, chain: ChainContext, angle: float, start_energy: float) -> float:
    """Make one step. Return the log weight of the new point, or −∞ if the step diverges or is not reversible."""
    is_reversible = integrate_step(kernel.integrator, chain, angle)
    log_weight = start_energy - kernel.integrator.point.energy
    has_diverged = not -MAX_ENERGY_ERROR < log_weight < math.inf
    is_reported = has_diverged or kernel.integrator.halving_count >= MIN_DIVERGENT_HALVING_COUNT
    chain.info.is_diverging |= is_reported and kernel.reports_divergences
    kernel.divergence_count += is_reported
    kernel.step_count += 1
    return log_weight if is_reversible and not has_diverged else -math.inf


@compile_cached
def set_segment(first: Floats, last: Floats, total: Floats, out: Segment) -> None:
    copy_vector(first, out.first)
    copy_vector(last, out.last)
    copy_vector(total, out.total)


@compile_cached
def prepend_segment(left: Segment, right: Segment) -> bool:
    """Extend `right` by `left`, and return whether the union makes a U-turn.

    As in Stan, each half is also tested with one point of the other, or a full period could pass unnoticed.
    """
    at_first = at_last = left_at_first = left_at_last = right_at_first = right_at_last = 0.0
    for i in range(len(left.total)):
        left_sum, right_sum = left.total[i] + right.first[i], right.total[i] + left.last[i]
        left_at_first += left_sum * left.first[i]
        left_at_last += left_sum * right.first[i]
        right_at_first += right_sum * left.last[i]
        right_at_last += right_sum * right.last[i]
        right.first[i] = left.first[i]
        right.total[i] += left.total[i]
        at_first += right.total[i] * right.first[i]
        at_last += right.total[i] * right.last[i]
    return min(at_first, at_last, left_at_first, left_at_last, right_at_first, right_at_last) <= 0


@compile_cached
def add_logarithms(first: float, second: float) -> float:
    return max(first, second) + math.log1p(math.exp(-abs(first - second)))


@compile_cached
def build_subtree(kernel: Nuts, chain: ChainContext, depth: int, angle: float, start_energy: float) -> bool:
    """Make 2^depth steps, and sample one by its weight. Return False if one fails, or any subtree turns back."""
    kernel.subtree_log_weight, subtree, point = -math.inf, kernel.subtree, kernel.integrator.point
    for index in range(1 << depth):
        log_weight = extend_trajectory(kernel, chain, angle, start_energy)
        if log_weight == -math.inf:
            return False
        kernel.acceptance_sum += math.exp(min(log_weight, 0.0))
        kernel.subtree_log_weight = add_logarithms(kernel.subtree_log_weight, log_weight)
        if draw_uniform(chain.state.rng) < math.exp(log_weight - kernel.subtree_log_weight):
            copy_vector(point.position, kernel.subtree_sample)
        set_segment(point.momentum, point.momentum, point.momentum, subtree)
        level = 0
        while index >> level & 1:
            if prepend_segment(kernel.pending[level], subtree):
                return False
            level += 1
        set_segment(subtree.first, subtree.last, subtree.total, kernel.pending[level])
    return True


@compile_cached
def sample_tree(kernel: Nuts, chain: ChainContext, angle: float, start_energy: float) -> None:
    """Double the trajectory until it turns back, and move the chain to one of its points."""
    point, density = kernel.integrator.point, kernel.integrator.density
    copy_point(point, kernel.backward_end)
    copy_point(point, kernel.forward_end)
    copy_vector(point.momentum, kernel.subtree.total)
    kernel.acceptance_sum, log_weight, has_moved = 0.0, 0.0, False
    for depth in range(kernel.max_depth):
        is_forward = draw_uniform(chain.state.rng) < 0.5
        end = kernel.forward_end if is_forward else kernel.backward_end
        opposite = kernel.backward_end if is_forward else kernel.forward_end
        set_segment(opposite.momentum, end.momentum, kernel.subtree.total, kernel.tree)
        copy_point(end, point)
        if not build_subtree(kernel, chain, depth, angle if is_forward else -angle, start_energy):
            break
        copy_point(point, end)
        if accept_proposal(chain, kernel.subtree_log_weight - log_weight):
            has_moved = True
            copy_vector(kernel.subtree_sample, kernel.sample)
        log_weight = add_logarithms(log_weight, kernel.subtree_log_weight)
        if prepend_segment(kernel.tree, kernel.subtree):
            break
    if has_moved:
        copy_vector(kernel.sample, point.position)
        if evaluate_position(density, chain, False) > -math.inf:
            commit_position(density, chain)
    chain.info.acceptance_probability = kernel.acceptance_sum / kernel.step_count
    kernel.tree_count += 1
    kernel.tree_duration += angle * kernel.step_count


@compile_cached
def sample_end_point(kernel: Nuts, chain: ChainContext, angle: float, start_energy: float) -> None:
    """Integrate for a random time about `duration`, and propose the last point."""
    rng, log_weight = chain.state.rng, 0.0
    step_count = int(kernel.duration * (0.7 + 0.6 * draw_uniform(rng)) / angle + draw_uniform(rng))
    for _ in range(min(max(step_count, 1), 1 << MAX_DEPTH)):
        log_weight = extend_trajectory(kernel, chain, angle, start_energy)
        if log_weight == -math.inf:
            break
    if accept_proposal(chain, log_weight):
        commit_position(kernel.integrator.density, chain)


@compile_cached
def apply_nuts(kernel: Nuts, chain: ChainContext) -> None:
    rng, info, start_energy = chain.state.rng, chain.info, start_trajectory(kernel.integrator, chain)
    if math.isnan(start_energy):
        info.is_ill_conditioned = True
        return
    kernel.step_count, angle = 0, kernel.step_size * (0.8 + 0.4 * draw_uniform(rng))
    if kernel.duration == 0 or draw_uniform(rng) < TREE_PROBABILITY:
        sample_tree(kernel, chain, angle, start_energy)
    else:
        sample_end_point(kernel, chain, angle, start_energy)
    gradient_count = kernel.integrator.gradient_count
    info.trajectory_count += 1
    info.trajectory_acceptance += info.acceptance_probability
    info.integration_step_count += gradient_count
    info.acceptance_probability *= kernel.step_count / gradient_count  # so that adaptation keeps halving rare
    kernel.trajectory_count += 1
    kernel.total_step_count += gradient_count + 1  # the start costs about as much as a step
