"""The two closed-form updates: ω given x, and a block of x given ω."""

import math

from pymc_pg.latent.conditional import add_whitened_step
from pymc_pg.latent.model import MAX_MAGNITUDE, evaluate_prior
from pymc_pg.linalg.dense import add_scaled, compute_dot, copy_vector
from pymc_pg.mcmc.state import STALE, ChainContext, Kernel
from pymc_pg.mcmc.target import Target
from pymc_pg.mcmc.whitening import WhitenedBlock, update_whitening
from pymc_pg.numerics.random import fill_normal
from pymc_pg.rows.chunks import RowSelection, expand_likelihood
from pymc_pg.rows.gaussian import GaussianLikelihood, evaluate_gaussian
from pymc_pg.rows.tile import WeightKind
from pymc_pg.runtime.jit import compile_cached

MIN_ACCURATE_PIVOT_RATIO = 1e-13
MAX_RELAXED_SQUARED_LENGTH = 1e4  # of z, for each element. A chain that is further out has not yet converged


class AuxiliaryDraw(Kernel):
    """Draws ω, and so renews the conditional `target`."""

    target: Target
    turn: int  # which predictor of a row with several becomes Gaussian
    general_surrogate: GaussianLikelihood  # of the rows that have no ω, if the target selects any


class BlockDraw(Kernel):
    """Draws z ← αz + √(1 − α²) ε under a target whose surrogate is exact, with α the `relaxation` (Adler 1981)."""

    whitened: WhitenedBlock
    relaxation: float


@compile_cached
def draw_auxiliary_variables(kernel: AuxiliaryDraw, chain: ChainContext) -> None:
    state, point, target = chain.state, chain.state.point, kernel.target
    rows, conditional, surrogate = chain.workspace.rows, target.conditional, target.surrogate
    expand_likelihood(
        rows, RowSelection.AUGMENTED, WeightKind.POSITIVE, kernel.turn, point.u, point.node_values, conditional
    )
    state.version += 1
    target.version = state.version
    if target.selection:
        evaluate_gaussian(kernel.general_surrogate, point.u, surrogate.score, chain.workspace.gaussian_work)
        add_scaled(1.0, conditional.score, surrogate.score)
        copy_vector(point.u, surrogate.center)
        copy_vector(conditional.gram, surrogate.gram)
        add_scaled(1.0, kernel.general_surrogate.gram, surrogate.gram)
        copy_vector(conditional.wide_weights, surrogate.wide_weights)
        add_scaled(1.0, kernel.general_surrogate.wide_weights, surrogate.wide_weights)


@compile_cached
def draw_block(kernel: BlockDraw, chain: ChainContext) -> None:
    state, whitened = chain.state, kernel.whitened
    if not update_whitening(chain, whitened):
        chain.info.is_ill_conditioned = True
        return
    factor, z, step = whitened.factors[whitened.current_index], whitened.z, whitened.step
    relaxation = kernel.relaxation if compute_dot(z, z) < MAX_RELAXED_SQUARED_LENGTH * len(z) else 0.0
    noise_scale = math.sqrt(1 - relaxation * relaxation)
    fill_normal(state.rng, step)
    for i in range(len(z)):
        step[i] = (relaxation - 1) * z[i] + noise_scale * step[i]
    add_whitened_step(whitened.block, factor, step, state.point.x)
    evaluate_prior(chain.prior, state.point)
    state.version += 1
    state.target_version = STALE
    if factor.pivot_ratio < MIN_ACCURATE_PIVOT_RATIO or not state.point.magnitude < MAX_MAGNITUDE / 10:
        chain.info.is_ill_conditioned = True
