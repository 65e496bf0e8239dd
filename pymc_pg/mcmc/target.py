"""The densities that kernels leave invariant: the posterior, and the posterior given ω."""

import math

from pymc_pg.latent.model import EvaluatedPoint, evaluate_prior
from pymc_pg.linalg.dense import add_scaled, copy_vector, fill_zeros
from pymc_pg.mcmc.state import ChainContext
from pymc_pg.rows.chunks import evaluate_likelihood
from pymc_pg.rows.gaussian import GaussianLikelihood, evaluate_gaussian
from pymc_pg.runtime.abi import Struct
from pymc_pg.runtime.jit import compile_cached


class Target(Struct):
    """The prior, times the rows in `selection`, times `conditional` if `has_conditional`.

    `surrogate` approximates all but the prior. Without selected rows it is exact.
    """

    selection: int  # a `RowSelection`, or 0
    has_conditional: bool
    conditional: GaussianLikelihood  # the augmented rows, given ω
    surrogate: GaussianLikelihood
    version: int  # unique within a chain, and renewed when either Gaussian changes


@compile_cached
def evaluate_target(chain: ChainContext, target: Target, point: EvaluatedPoint) -> float:
    """Evaluate `point`, whose node values are current. Return its log density, or −∞ if that is not finite."""
    workspace = chain.workspace
    point.log_likelihood = -math.inf
    if not evaluate_prior(chain.prior, point):
        return -math.inf
    total = 0.0
    if target.selection:
        total = evaluate_likelihood(workspace.rows, target.selection, point.u, point.node_values, point.score)
    else:
        fill_zeros(point.score)
    if target.has_conditional:
        total += evaluate_gaussian(target.conditional, point.u, workspace.gradient, workspace.gaussian_work)
        add_scaled(1.0, workspace.gradient, point.score)
    point.log_likelihood = total if abs(total) < math.inf else -math.inf
    return point.log_prior + point.log_likelihood


@compile_cached
def evaluate_current(chain: ChainContext, target: Target) -> float:
    """Return the log density of the chain's point under `target`, evaluating it only if necessary."""
    state = chain.state
    if state.target_version != target.version:
        evaluate_target(chain, target, state.point)
        state.target_version = target.version
    return state.point.log_prior + state.point.log_likelihood


@compile_cached
def begin_proposal(chain: ChainContext) -> None:
    """Copy θ and x to the proposal."""
    copy_vector(chain.state.point.node_values, chain.workspace.proposal.node_values)
    copy_vector(chain.state.point.x, chain.workspace.proposal.x)


@compile_cached
def commit_proposal(chain: ChainContext, has_new_theta: bool) -> None:
    """Move the chain to the proposal, which was evaluated under the same target as its point."""
    state, source, out = chain.state, chain.workspace.proposal, chain.state.point
    state.version += 1
    if has_new_theta:
        state.theta_version = state.version
        copy_vector(source.node_values, out.node_values)
    copy_vector(source.x, out.x)
    copy_vector(source.u, out.u)
    copy_vector(source.prior_gradient, out.prior_gradient)
    copy_vector(source.score, out.score)
    out.log_prior, out.magnitude, out.log_likelihood = source.log_prior, source.magnitude, source.log_likelihood
