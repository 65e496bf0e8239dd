"""Hamiltonian updates of a block, with the surrogate's part of the motion solved exactly.

In whitened coordinates that part is a rotation, and the rest of the density updates the momentum between steps
(Shahbaba, Lan, Johnson and Neal 2014). With an exact surrogate, a quarter turn is an independent draw.
"""

import math

from pymc_pg.latent.conditional import add_whitened_step, whiten_gradient
from pymc_pg.linalg.dense import copy_vector
from pymc_pg.mcmc.kernels.gibbs import MIN_ACCURATE_PIVOT_RATIO
from pymc_pg.mcmc.metropolis import MAX_ENERGY_ERROR, accept_proposal
from pymc_pg.mcmc.state import ChainContext, Kernel
from pymc_pg.mcmc.target import begin_proposal, commit_proposal, evaluate_current, evaluate_target
from pymc_pg.mcmc.whitening import WhitenedBlock, update_whitening
from pymc_pg.numerics.random import draw_uniform, fill_normal
from pymc_pg.runtime.abi import Floats
from pymc_pg.runtime.jit import compile_cached

MAX_STEP_COUNT = 24  # in a quarter turn
MIN_LONG_SCALE = 2.0  # the root mean square of an element of z. It is 1 under an exact surrogate
DURATION_PER_SCALE = 2.0
MAX_DURATION = 12.0
MIN_DIVERGENT_REFINEMENT = 8  # longer steps fail routinely where curvature is high, and shorter ones then serve


class SplitHmc(Kernel):
    """`step_size` is the mean fraction of a quarter turn in one integration step."""

    whitened: WhitenedBlock
    refinement_probability: float  # of halving the step, again and again. It frees a chain where curvature is high
    reports_conditioning: bool  # set unless closed-form updates run in every transition
    reports_divergences: bool = True
    z: Floats
    momentum: Floats
    squared_z_sums: Floats  # over the `start_count` trajectories since warmup last read them
    start_count: int = 0
    max_duration: float = 1.0  # in quarter turns. Above 1 where the surrogate is too narrow in some direction
    step_size: float = 0.5
    adaptation_rate: float = 0.15
    # Where curvature changes abruptly, acceptance rises slowly with the step count, and more trajectories cost less.
    target_acceptance: float = 0.5
    target_slope: float = 0.35


def fit_duration(kernel: SplitHmc, can_grow: bool) -> float:
    """Set `max_duration` from the widest element of z, whose period grows with its scale. Return the relative cost."""
    scale = math.sqrt(kernel.squared_z_sums.max(initial=0) / max(kernel.start_count, 1))
    previous_duration = kernel.max_duration
    limit = MAX_DURATION if can_grow else previous_duration
    kernel.max_duration = min(DURATION_PER_SCALE * scale, limit) if scale > MIN_LONG_SCALE else 1.0
    kernel.squared_z_sums[:], kernel.start_count = 0, 0
    return (1 + kernel.max_duration) / (1 + previous_duration)


@compile_cached
def integrate_step(z: Floats, momentum: Floats, gradient: Floats, momentum_step_size: float, angle: float) -> float:
    """Update the momentum, then rotate. Leave the change of z in `gradient`, and return the loss of kinetic energy."""
    cosine, sine, loss = math.cos(angle), math.sin(angle), 0.0
    for i in range(len(z)):
        updated = momentum[i] + momentum_step_size * (gradient[i] + z[i])
        rotated = cosine * updated - sine * z[i]
        gradient[i] = (cosine - 1) * z[i] + sine * updated
        loss += (momentum[i] - rotated) * (momentum[i] + rotated)
        z[i] += gradient[i]
        momentum[i] = rotated
    return loss / 2


@compile_cached
def apply_split_hmc(kernel: SplitHmc, chain: ChainContext) -> None:
    whitened, rng, info, proposal = kernel.whitened, chain.state.rng, chain.info, chain.workspace.proposal
    log_ratio, info.acceptance_probability = -evaluate_current(chain, whitened.target), 0.0
    factor, step = whitened.factors[whitened.current_index], whitened.step
    is_factorized = update_whitening(chain, whitened)
    if kernel.reports_conditioning and factor.pivot_ratio < MIN_ACCURATE_PIVOT_RATIO:
        info.is_ill_conditioned = True
    if not is_factorized:
        return
    step_count, refinement = int(1 / kernel.step_size + draw_uniform(rng)), 1
    while draw_uniform(rng) < kernel.refinement_probability:
        step_count, refinement = 2 * step_count, 2 * refinement
    angle = math.pi / 2 * (0.85 + 0.3 * draw_uniform(rng)) / step_count
    momentum_step_size = math.tan(angle / 2)  # exact for a remainder that is linear
    step_count = int(min(step_count, MAX_STEP_COUNT) * (1 + (kernel.max_duration - 1) * draw_uniform(rng)))
    for i in range(len(whitened.z)):
        kernel.squared_z_sums[i] += whitened.z[i] * whitened.z[i]
    kernel.start_count += 1
    begin_proposal(chain)
    copy_vector(whitened.z, kernel.z)
    fill_normal(rng, kernel.momentum)
    point, log_density = chain.state.point, 0.0
    for index in range(step_count + 1):
        whiten_gradient(whitened.block, factor, point.node_values, point.prior_gradient, point.score, step)
        scale, is_last = 2 if 0 < index < step_count else 1, index == step_count
        log_ratio += integrate_step(
            kernel.z, kernel.momentum, step, scale * momentum_step_size, 0.0 if is_last else angle
        )
        if is_last:
            break
        add_whitened_step(whitened.block, factor, step, proposal.x)
        point, log_density = proposal, evaluate_target(chain, whitened.target, proposal)
        info.integration_step_count += 1
        if log_density == -math.inf:
            break
    if refinement >= MIN_DIVERGENT_REFINEMENT and not log_ratio + log_density > -MAX_ENERGY_ERROR:
        info.is_diverging |= kernel.reports_divergences
    if accept_proposal(chain, log_ratio + log_density):
        commit_proposal(chain, False)
        copy_vector(kernel.z, whitened.z)
        whitened.version = chain.state.version
    info.trajectory_count += 1
    info.trajectory_acceptance += info.acceptance_probability
