"""Updates for separated data under a vague or heavy-tailed prior.

The likelihood is then almost the indicator of a cone, and the posterior is the prior within it. No Gaussian
approximates that, and a gradient gives no sign of the boundary, so these updates slice-sample along lines.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_pg.latent.conditional import Block
from pymc_pg.latent.mode import find_mode
from pymc_pg.latent.model import LatentGaussianModel, Position
from pymc_pg.latent.modes import ConditionalMode, replace_likelihoods
from pymc_pg.mcmc.slice import SliceKernel, sample_slice
from pymc_pg.mcmc.state import ChainContext
from pymc_pg.mcmc.target import Target, begin_proposal, commit_proposal, evaluate_current, evaluate_target
from pymc_pg.numerics.arrays import Floats, Ints
from pymc_pg.numerics.random import draw_uniform
from pymc_pg.rows.gaussian import GaussianLikelihood
from pymc_pg.rows.summed import compute_max_cluster_change
from pymc_pg.runtime.abi import Indices
from pymc_pg.runtime.jit import compile_cached

MIN_DIVERGING_STEP_COUNT = 3  # Newton steps; each widens the posterior by a factor of about √e
MAX_DIVERGING_STEP_COUNT = 60
MIN_PREDICTOR_CHANGE = 0.8  # in a diverging step
MIN_WIDENING = 3.0
HISTORY_LENGTH = 64
MAX_LINE_COUNT = 40
WIDENED_WEIGHT = 1e-8  # of heavy-tailed rows
EVALUATIONS_PER_LINE = 5
SLICE_WIDTH = 6.0


class UnboundedElements(NamedTuple):
    """Elements of x that only the prior bounds."""

    elements: Ints
    history: Floats  # draws with about their spread
    is_tail: bool  # whether the prior is narrow at the mode, so that the updates matter only in its heavy tail


class DirectionalSlice(SliceKernel):
    """The `elements` of x that only the prior bounds. Differences between rows of `history` give directions."""

    target: Target
    elements: Indices
    history: Floats
    line_count: int
    direction: Floats  # a buffer
    is_scaling: bool = False  # whether `direction` applies to the logarithms of the elements


@compile_cached
def evaluate_line_step(kernel: DirectionalSlice, chain: ChainContext, step: float) -> float:
    begin_proposal(chain)
    proposal, log_jacobian = chain.workspace.proposal, 0.0
    for k in range(len(kernel.elements)):
        if kernel.is_scaling:
            proposal.x[kernel.elements[k]] *= math.exp(step * kernel.direction[k])
            log_jacobian += step * kernel.direction[k]
        else:
            proposal.x[kernel.elements[k]] += step * kernel.direction[k]
    return evaluate_target(chain, kernel.target, proposal) + log_jacobian


@compile_cached
def slice_along_lines(kernel: DirectionalSlice, chain: ChainContext) -> None:
    """Along each line, at random: scale one element, shift one, or shift all by a difference of the history.

    One line scales all the elements. Its index is random, so that the kernel is reversible.
    """
    rng, size = chain.state.rng, len(kernel.elements)
    joint_line = int(kernel.line_count * draw_uniform(rng))
    for line in range(kernel.line_count):
        first = int(HISTORY_LENGTH * draw_uniform(rng))
        second = (first + 1 + int((HISTORY_LENGTH - 1) * draw_uniform(rng))) % HISTORY_LENGTH
        kind, axis = draw_uniform(rng), int(size * draw_uniform(rng))
        kernel.is_scaling = line == joint_line or kind < 0.3
        for k in range(size):
            length = 1.0 if kernel.is_scaling else kernel.history[first * size + k] - kernel.history[second * size + k]
            kernel.direction[k] = length if line == joint_line or kind > 0.55 or k == axis else 0.0
        if sample_slice(kernel, chain, evaluate_current(chain, kernel.target), SLICE_WIDTH) != 0:
            commit_proposal(chain, False)


def find_unbounded_elements(
    model: LatentGaussianModel, blocks: Sequence[Block], mode: ConditionalMode
) -> UnboundedElements | None:
    """Look for elements that the data do not bound: under the prior, and then with its heavy-tailed rows widened."""
    if unbounded := _find_diverging_elements(model, blocks, mode, is_tail=False):
        return unbounded
    chunks = model.row_pass.chunks
    likelihoods = [
        chunk.likelihood.fix_weights(np.full(chunk.designs[0].row_count, WIDENED_WEIGHT)) for chunk in chunks
    ]
    widened = replace_likelihoods(model, likelihoods)
    return None if widened is model else _find_diverging_elements(widened, blocks, mode, is_tail=True)


def _find_diverging_elements(
    model: LatentGaussianModel, blocks: Sequence[Block], mode: ConditionalMode, is_tail: bool
) -> UnboundedElements | None:
    """Continue Newton's method from where it had little left to gain.

    Usually it then stands still. Along a separating direction it moves η by 1 or more at each step, and the
    curvature vanishes.
    """
    position, surrogate, step_count = Position(mode.position.node_values, mode.position.x), mode.surrogate, 0
    while step_count < MAX_DIVERGING_STEP_COUNT:
        previous, result = position, find_mode(model, blocks, position, 0.0, 1)
        position, surrogate = result.position, result.surrogate
        etas = zip(model.row_pass.chunks, position.get_etas(model), previous.get_etas(model), strict=True)
        changes = (abs(new - old).max(initial=0) for chunk, new, old in etas if not chunk.likelihood.is_scale_mixture)
        cluster_change = compute_max_cluster_change(model.row_pass, position.get_u(model) - previous.get_u(model))
        if not max([cluster_change, *changes]) > MIN_PREDICTOR_CHANGE:
            break
        step_count += 1
    if step_count < MIN_DIVERGING_STEP_COUNT:
        return None
    rng = np.random.default_rng(0)
    narrow = _draw_coefficients(blocks, mode.surrogate, mode.position, rng)
    wide = _draw_coefficients(blocks, surrogate, position, rng)
    elements = np.flatnonzero(wide.std(axis=0) > MIN_WIDENING * narrow.std(axis=0))
    history = np.ascontiguousarray((narrow if is_tail else wide)[:, elements])
    return UnboundedElements(elements, history, is_tail) if len(elements) else None


def _draw_coefficients(
    blocks: Sequence[Block], surrogate: GaussianLikelihood, center: Position, rng: np.random.Generator
) -> Floats:
    """Return draws of x with the spread that `surrogate` gives it."""
    positions = [center] * HISTORY_LENGTH
    for block in blocks:
        if (factor := block.factorize_precision(surrogate, center.node_values)) is not None:
            positions = [
                block.add_whitened_step(factor, position, rng.standard_normal(block.size)) for position in positions
            ]
    return np.array([position.x for position in positions])
