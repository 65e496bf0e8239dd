"""Updates of scales that each act on one coefficient, as in a horseshoe."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pymc_pg.latent.dependencies import HyperparameterDependencies
from pymc_pg.latent.model import LatentGaussianModel
from pymc_pg.linalg.parametric import ParametricCsr, multiply_row
from pymc_pg.mcmc.metropolis import accept_proposal
from pymc_pg.mcmc.slice import SliceKernel, sample_slice
from pymc_pg.mcmc.state import ChainContext, Kernel
from pymc_pg.mcmc.target import Target, begin_proposal, commit_proposal, evaluate_current, evaluate_target
from pymc_pg.numerics.arrays import Floats, Ints, as_unsigned
from pymc_pg.numerics.random import draw_normal, draw_uniform
from pymc_pg.numerics.tape import INSTRUCTION_LENGTH, execute_instructions, execute_program
from pymc_pg.rows.gaussian import GaussianLikelihood, evaluate_gaussian
from pymc_pg.runtime.abi import Indices, Struct
from pymc_pg.runtime.jit import compile_cached

RESCALING_STEP_SIZE = 3.4  # suits half-Cauchy local scales


class ScaleDependencies(Struct):
    """For each local scale, the part of the model that it changes."""

    nodes: Indices
    coefficients: Indices
    loading_transposed: ParametricCsr  # at most one entry for each of those coefficients
    program_indptr: Indices
    program: Indices  # the instructions that depend on it
    own_terms: ParametricCsr  # the entries of Q's corner that depend on it

    @classmethod
    def from_model(
        cls, model: LatentGaussianModel, dependencies: HyperparameterDependencies, inputs: Ints
    ) -> ScaleDependencies:
        tape, precision = model.tape, model.precision
        instructions = tape.dependence[tape.program[:, 0]][:, inputs].tocsc()
        instructions.sort_indices()
        corner = precision.entries[(precision.rows == model.size) & (precision.columns == model.size)]
        terms = tape.dependence[corner["node"]][:, inputs].tocsc()
        return cls(
            nodes=as_unsigned(tape.inputs[inputs]),
            coefficients=as_unsigned(dependencies.coefficients[inputs].indices),
            loading_transposed=model.loading_transposed,
            program_indptr=as_unsigned(INSTRUCTION_LENGTH * instructions.indptr),
            program=tape.program[instructions.indices],
            own_terms=ParametricCsr(indptr=as_unsigned(terms.indptr), entries=corner[terms.indices]),
        )


class LocalScaleSweep(SliceKernel):
    """Slice-samples each scale with its coefficient integrated out under the surrogate, and redraws the coefficient.

    Where the surrogate is not exact, a Metropolis test follows a fraction `step_size` of the scales.
    """

    target: Target
    scales: ScaleDependencies
    score: Floats  # the surrogate's gradient in u is score − Rᵀ projected
    projected: Floats
    slice_width: float = 8.0
    # The scale being updated, and the Gaussian factors of its coefficient:
    index: int = 0
    start: float = 0.0
    slope: float = 0.0  # of the likelihood in u, where the coefficient is 0
    curvature: float = 0.0
    weight: float = 0.0  # the coefficient's loading
    linear_term: float = 0.0
    precision: float = 0.0
    adaptation_rate: float = 0.2
    target_acceptance: float = 0.6


class JointRescaling(Kernel):
    """Raises a global scale and lowers its local ones, or the reverse. The data see only their products."""

    target: Target
    nodes: Indices
    direction: Floats


def find_rescalings(
    model: LatentGaussianModel,
    dependencies: HyperparameterDependencies,
    scales: ScaleDependencies,
    inputs: Sequence[int],
) -> Iterator[tuple[Ints, Floats]]:
    """Yield the nodes and directions in which local scales undo a change in one of the global `inputs`.

    The update is valid in any direction, so a numerical trial is enough. Either side may be a variance.
    """
    visible = np.concatenate([model.loading.nodes, model.precision.nodes[model.precision.rows < model.size]])
    before = model.tape.evaluate_nodes(np.full(len(model.tape.inputs), 0.3))
    for source in inputs:
        partners = scales.nodes[np.isin(scales.coefficients, dependencies.coefficients[[source]].indices)]
        nodes = np.append(partners, model.tape.inputs[source])
        for rate in (1.0, 2.0, 0.5) if len(partners) else ():
            direction = np.append(np.full(len(partners), -1.0), rate)
            after = model.tape.update_inputs(before, nodes, before[nodes] + direction)
            if np.allclose(after[visible], before[visible], rtol=1e-4, atol=0):
                yield as_unsigned(nodes), direction


@compile_cached
def rescale_jointly(kernel: JointRescaling, chain: ChainContext) -> None:
    proposal, log_ratio = chain.workspace.proposal, -evaluate_current(chain, kernel.target)
    step = RESCALING_STEP_SIZE / math.sqrt(len(kernel.nodes)) * draw_normal(chain.state.rng)
    begin_proposal(chain)
    for k in range(len(kernel.nodes)):
        proposal.node_values[kernel.nodes[k]] += step * kernel.direction[k]
    execute_program(chain.prior.program, proposal.node_values)
    if accept_proposal(chain, log_ratio + evaluate_target(chain, kernel.target, proposal)):
        commit_proposal(chain, True)


@compile_cached
def evaluate_scale_step(kernel: LocalScaleSweep, chain: ChainContext, step: float) -> float:
    """Move the current scale, and return its log density with its coefficient, which is 0, integrated out."""
    scales, precision, k = kernel.scales, chain.prior.precision, kernel.index
    node_values, x, j = chain.workspace.proposal.node_values, chain.workspace.proposal.x, scales.coefficients[k]
    node_values[scales.nodes[k]] = kernel.start + step
    execute_instructions(scales.program[scales.program_indptr[k] : scales.program_indptr[k + 1]], node_values)
    weight, loading = 0.0, scales.loading_transposed
    for m in range(loading.indptr[j], loading.indptr[j + 1]):
        weight = loading.entries[m]["weight"] * node_values[loading.entries[m]["node"]]
    linear_term, total = weight * kernel.slope, weight * weight * kernel.curvature
    for m in range(precision.indptr[j], precision.indptr[j + 1]):
        entry = precision.entries[m]
        value = entry["weight"] * node_values[entry["node"]]
        linear_term -= value * x[entry["column"]]
        total += value if entry["column"] == j else 0.0
    kernel.weight, kernel.linear_term, kernel.precision = weight, linear_term, total
    return 0.5 * (
        linear_term * linear_term / total - math.log(total) - multiply_row(scales.own_terms, k, node_values, x)
    )


@compile_cached
def update_local_scale(kernel: LocalScaleSweep, chain: ChainContext, surrogate: GaussianLikelihood) -> None:
    """Update the scale at `kernel.index` and its coefficient in the proposal, and the gradient with them."""
    scales, proposal, size = kernel.scales, chain.workspace.proposal, len(kernel.score)
    j, loading = scales.coefficients[kernel.index], scales.loading_transposed
    column, first, stop, wide_count, previous = 0, 0, 0, 0, 0.0
    slope = curvature = 0.0
    if loading.indptr[j] < loading.indptr[j + 1]:
        entry = loading.entries[loading.indptr[j]]
        column, previous = int(entry["column"]), entry["weight"] * proposal.node_values[entry["node"]] * proposal.x[j]
        first, stop, wide_count = surrogate.indptr[column], surrogate.indptr[column + 1], len(kernel.projected)
        slope = kernel.score[column]
    for m in range(first, stop):
        curvature += surrogate.gram[m] if surrogate.indices[m] == column else 0.0
    for row in range(wide_count):
        value = surrogate.wide_rows[row * size + column]
        slope -= value * kernel.projected[row]
        curvature += surrogate.wide_weights[row] * value * value
    kernel.slope, kernel.curvature = slope + curvature * previous, curvature
    kernel.start, proposal.x[j] = proposal.node_values[scales.nodes[kernel.index]], 0.0
    if sample_slice(kernel, chain, evaluate_scale_step(kernel, chain, 0.0), kernel.slice_width) == 0:
        evaluate_scale_step(kernel, chain, 0.0)
    proposal.x[j] = kernel.linear_term / kernel.precision + draw_normal(chain.state.rng) / math.sqrt(kernel.precision)
    change = kernel.weight * proposal.x[j] - previous
    for m in range(first, stop):
        kernel.score[surrogate.indices[m]] -= surrogate.gram[m] * change
    for row in range(wide_count):
        kernel.projected[row] += surrogate.wide_weights[row] * surrogate.wide_rows[row * size + column] * change


@compile_cached
def sweep_local_scales(kernel: LocalScaleSweep, chain: ChainContext) -> None:
    """Update all scales, in batches that are reversible because their direction is random."""
    target, rng, point, proposal = kernel.target, chain.state.rng, chain.state.point, chain.workspace.proposal
    scale_count, work = len(kernel.scales.nodes), chain.workspace.gaussian_work
    batch_size = max(1, int(kernel.step_size * scale_count)) if target.selection else scale_count
    for first in range(0, scale_count, batch_size):
        evaluate_current(chain, target)
        log_ratio = evaluate_gaussian(target.surrogate, point.u, kernel.score, work) - point.log_likelihood
        for row in range(len(kernel.projected)):
            kernel.projected[row] = 0.0
        begin_proposal(chain)
        count, is_reversed = min(batch_size, scale_count - first), draw_uniform(rng) < 0.5
        for k in range(count):
            kernel.index = first + (count - 1 - k if is_reversed else k)
            update_local_scale(kernel, chain, target.surrogate)
        evaluate_target(chain, target, proposal)
        log_ratio += proposal.log_likelihood - evaluate_gaussian(target.surrogate, proposal.u, kernel.score, work)
        if accept_proposal(chain, log_ratio):
            commit_proposal(chain, True)
