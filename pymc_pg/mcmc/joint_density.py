"""The log density and its gradient in the coordinates of NUTS: a block's whitened z, and then the transformed θ.

x = μ(θ) + L(θ)⁻ᵀz makes z almost independent of θ, so there is no funnel (Osmundsen, Kleppe and Liesenfeld 2021). The
gradient then takes a reverse pass through the factorization. The cheaper alternative lets only a diagonal L follow θ.
Its z are correlated, so the position is their displacement from the chain's point, whitened by a fixed factor.
"""

import math

import numpy as np

from pymc_pg.latent.adjoints import add_form_adjoints
from pymc_pg.latent.conditional import Block, BlockData, Factor, whiten_gradient
from pymc_pg.latent.model import EvaluatedPoint, Position
from pymc_pg.linalg.cholesky import solve_lower, solve_upper
from pymc_pg.linalg.dense import copy_vector, fill_zeros
from pymc_pg.linalg.parametric import ParametricCsr
from pymc_pg.mcmc.state import STALE, ChainContext
from pymc_pg.mcmc.target import Target, begin_proposal, commit_proposal, evaluate_current, evaluate_target
from pymc_pg.mcmc.transforms import ThetaTransform, apply_transform, invert_transform, transform_gradient
from pymc_pg.mcmc.transport import (
    Transport,
    add_transport_adjoints,
    factorize_transport,
    map_from_whitened,
    map_to_whitened,
)
from pymc_pg.numerics.adjoints import add_adjoints
from pymc_pg.numerics.arrays import Ints
from pymc_pg.numerics.tape import execute_program
from pymc_pg.runtime.abi import Floats, Indices, Struct
from pymc_pg.runtime.jit import compile_cached


class JointDensity(Struct):
    """The density of a block and the elements of θ at `nodes`. The workspace's proposal mirrors `position`."""

    block: BlockData
    target: Target
    nodes: Indices
    transform: ThetaTransform
    has_fixed_factor: bool
    transport: Transport  # diagonal if `has_fixed_factor`
    theta_version: int = STALE  # of the chain's point, if the transport is factorized at its θ
    factor: Factor | None = None  # the fixed one
    scales: Floats  # the transport's diagonal at the θ of the fixed factor
    loading_by_node: ParametricCsr
    precision_by_node: ParametricCsr
    position: Floats
    gradient: Floats
    # Buffers:
    theta: Floats
    adjoints: Floats
    start: Floats  # z at the chain's point
    z: Floats
    ordered: Floats  # the block's coefficients, in their order of elimination

    @classmethod
    def allocate_arrays(
        cls, block: Block, target: Target, nodes: Ints, transform: ThetaTransform, has_fixed_factor: bool
    ) -> JointDensity:
        model = block.model
        if len(nodes):
            model.tape.link_reverse_call()
        return cls(
            block=block.data,
            target=target,
            nodes=nodes,
            transform=transform,
            has_fixed_factor=has_fixed_factor,
            transport=None,  # type: ignore[arg-type]  # until `fit_whitening`
            scales=np.ones(block.size),
            loading_by_node=model.loading_by_node,
            precision_by_node=model.precision_by_node,
            position=np.zeros(block.size + len(nodes)),
            gradient=np.empty(block.size + len(nodes)),
            theta=np.empty(len(nodes)),
            adjoints=np.empty(len(model.tape.stored)),
            start=np.empty(block.size),
            z=np.empty(block.size),
            ordered=np.empty(block.size),
        )

    def fit_whitening(self, block: Block, center: Position) -> bool:
        """Fit the map from z to x to the target's surrogate, for points near `center`. Return whether L exists."""
        transport = Transport.from_block(block, self.target.surrogate, center, self.has_fixed_factor)
        if self.has_fixed_factor:
            factor = block.factorize_precision(self.target.surrogate, center.node_values)
            if factor is None or not factorize_transport(transport, center.node_values):
                return False
            self.factor, self.scales = factor, 1 / transport.system.inverse_diagonal
        self.transport, self.theta_version = transport, STALE
        return True


@compile_cached
def evaluate_start(density: JointDensity, chain: ChainContext) -> float:
    """Set the position and the gradient to those of the chain's point. Return its log density, or NaN without an L."""
    point, order, transport = chain.state.point, density.block.order, density.transport
    log_density = evaluate_current(chain, density.target)
    if density.theta_version != chain.state.theta_version and not factorize_transport(transport, point.node_values):
        density.theta_version = STALE
        return math.nan
    for i in range(len(order)):
        density.ordered[i] = point.x[order[i]]
    map_to_whitened(transport, density.ordered, density.z)
    fill_zeros(density.position)
    copy_vector(density.z, density.start if density.has_fixed_factor else density.position)
    log_density -= transport.system.log_determinant
    for k in range(len(density.nodes)):
        density.position[len(order) + k] = density.theta[k] = point.node_values[density.nodes[k]]
    log_density += apply_transform(density.transform, density.position[len(order) :])
    compute_gradient(density, chain, point)
    begin_proposal(chain)
    density.theta_version = STALE
    return log_density


@compile_cached
def evaluate_position(density: JointDensity, chain: ChainContext, needs_gradient: bool) -> float:
    """Move the proposal to the position, and return its log density."""
    proposal, order, size = chain.workspace.proposal, density.block.order, len(density.ordered)
    copy_vector(density.position[size:], density.theta)
    log_density = invert_transform(density.transform, density.theta)
    for k in range(len(density.nodes)):
        proposal.node_values[density.nodes[k]] = density.theta[k]
    if len(density.nodes):
        execute_program(chain.prior.program, proposal.node_values)
    if not factorize_transport(density.transport, proposal.node_values):
        return -math.inf
    z, scales, start, ordered = density.z, density.scales, density.start, density.ordered
    copy_vector(density.position[:size], z)
    if density.has_fixed_factor:
        solve_upper(density.factor, z)  # type: ignore[arg-type]
        for i in range(size):
            z[i] = start[i] + scales[i] * z[i]
    map_from_whitened(density.transport, z, ordered)
    for i in range(size):
        proposal.x[order[i]] = ordered[i]
    log_density += evaluate_target(chain, density.target, proposal) - density.transport.system.log_determinant
    if needs_gradient:
        compute_gradient(density, chain, proposal)
    return log_density


@compile_cached
def commit_position(density: JointDensity, chain: ChainContext) -> None:
    """Move the chain to the position, which is evaluated."""
    commit_proposal(chain, len(density.nodes) > 0)
    density.theta_version = chain.state.theta_version


@compile_cached
def compute_gradient(density: JointDensity, chain: ChainContext, point: EvaluatedPoint) -> None:
    """Write the gradient at the position, which `point` mirrors. Row parameters count as constant."""
    node_values, adjoints, size = point.node_values, density.adjoints, len(density.z)
    transport, gradient, theta_gradient = density.transport, density.gradient[:size], density.gradient[size:]
    whiten_gradient(density.block, transport.system, node_values, point.prior_gradient, point.score, gradient)
    if len(density.nodes):
        fill_zeros(adjoints)
        add_transport_adjoints(transport, node_values, density.z, density.ordered, gradient, adjoints)
        add_form_adjoints(density.loading_by_node, 1.0, point.score, point.x, adjoints)
        add_form_adjoints(density.precision_by_node, -0.5, point.x, point.x, adjoints)
        add_adjoints(chain.prior.program, node_values, adjoints)
        for k in range(len(density.nodes)):
            theta_gradient[k] = adjoints[density.nodes[k]]
        transform_gradient(density.transform, density.theta, density.position[size:], theta_gradient)
    if density.has_fixed_factor:
        scales = density.scales
        for i in range(size):
            gradient[i] *= scales[i]
        solve_lower(density.factor, gradient)  # type: ignore[arg-type]
