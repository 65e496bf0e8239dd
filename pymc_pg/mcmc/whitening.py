"""A block in whitened coordinates z = Lᵀ(x − μ), where N(μ, (L Lᵀ)⁻¹) is its posterior under a target's surrogate."""

import math
from collections.abc import Sequence

import numpy as np

from pymc_pg.latent.conditional import (
    Block,
    BlockData,
    Factor,
    add_whitened_step,
    approach_mean,
    factorize_block,
    whiten_gradient,
)
from pymc_pg.latent.model import EvaluatedPoint
from pymc_pg.linalg.dense import add_scaled
from pymc_pg.mcmc.state import STALE, ChainContext
from pymc_pg.mcmc.target import Target, commit_proposal, evaluate_target
from pymc_pg.rows.gaussian import evaluate_gaussian
from pymc_pg.runtime.abi import Floats, Struct
from pymc_pg.runtime.jit import compile_cached


class WhitenedBlock(Struct):
    """A cache of L and z at the chain's point, which the kernels of one block and target share."""

    block: BlockData
    target: Target
    factors: Sequence[Factor]  # the current one, and a spare one for a proposed θ
    current_index: int = 0
    is_factorized: bool = False
    z: Floats
    step: Floats  # a buffer of the same length
    version: int = STALE  # of the point to which `z` belongs
    theta_version: int = STALE
    target_version: int = STALE

    @classmethod
    def allocate_arrays(cls, block: Block, target: Target, has_spare_factor: bool) -> WhitenedBlock:
        factors = [block.allocate_factor() for _ in range(1 + has_spare_factor)]
        return cls(block=block.data, target=target, factors=factors, z=np.zeros(block.size), step=np.empty(block.size))


@compile_cached
def whiten_point(chain: ChainContext, whitened: WhitenedBlock, point: EvaluatedPoint, out: Floats) -> float:
    """Write z at `point`, whose prior is evaluated and whose θ is the current one. Return its squared length."""
    factor, gradient = whitened.factors[whitened.current_index], chain.workspace.gradient
    evaluate_gaussian(whitened.target.surrogate, point.u, gradient, chain.workspace.gaussian_work)
    squared_length = whiten_gradient(whitened.block, factor, point.node_values, point.prior_gradient, gradient, out)
    for i in range(len(out)):
        out[i] = -out[i]
    return squared_length


@compile_cached
def update_whitening(chain: ChainContext, whitened: WhitenedBlock) -> bool:
    """Bring L and z up to date with the chain's point. Return whether L exists."""
    state, target = chain.state, whitened.target
    if whitened.theta_version != state.theta_version or whitened.target_version != target.version:
        factor = whitened.factors[whitened.current_index]
        whitened.is_factorized = factorize_block(whitened.block, target.surrogate, state.point.node_values, factor)
        whitened.theta_version, whitened.target_version, whitened.version = state.theta_version, target.version, STALE
    if whitened.is_factorized and whitened.version != state.version:
        whiten_point(chain, whitened, state.point, whitened.z)
        whitened.version = state.version
    return whitened.is_factorized


@compile_cached
def propose_whitened(chain: ChainContext, whitened: WhitenedBlock, factor: Factor, z: Floats) -> float:
    """Move the proposal's block to `z`, given the `factor` at its θ, and evaluate it.

    Return the log density of (θ, z), which includes the Jacobian 1 / |L|.
    """
    proposal, target, step = chain.workspace.proposal, whitened.target, whitened.step
    work = chain.workspace.gaussian_work
    if not approach_mean(chain.prior, whitened.block, target.surrogate, factor, proposal, work, step):
        return -math.inf
    add_scaled(1.0, z, step)
    add_whitened_step(whitened.block, factor, step, proposal.x)
    return evaluate_target(chain, target, proposal) - factor.log_determinant


@compile_cached
def commit_whitened(chain: ChainContext, whitened: WhitenedBlock) -> None:
    """Move the chain to a proposal with a new θ, whose factor is the spare one and whose z is `whitened.z`."""
    commit_proposal(chain, True)
    whitened.current_index = 1 - whitened.current_index
    whitened.version, whitened.theta_version = chain.state.version, chain.state.theta_version
