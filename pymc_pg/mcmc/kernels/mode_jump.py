"""Jumps between local modes of the coefficients.

`ModeJump` maps between the Gaussians of the largest modes. Independent conflicts between priors and data multiply
the modes beyond any list, so `LineJump` also resolves each conflict alone.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pymc_pg.latent.model import LatentGaussianModel, Position
from pymc_pg.latent.modes import ConditionalMode
from pymc_pg.linalg.dense import add_scaled, compute_dot
from pymc_pg.mcmc.metropolis import accept_proposal
from pymc_pg.mcmc.state import ChainContext, Kernel
from pymc_pg.mcmc.target import Target, begin_proposal, commit_proposal, evaluate_current, evaluate_target
from pymc_pg.mcmc.whitening import WhitenedBlock, propose_whitened, update_whitening, whiten_point
from pymc_pg.numerics.random import draw_uniform
from pymc_pg.runtime.abi import Floats
from pymc_pg.runtime.jit import compile_cached

MAX_SEARCHED_MODE_COUNT = 256
MAX_MAPPED_MODE_COUNT = 8
MIN_CHANGE_FRACTION = 0.1  # of the largest standardized change between two modes, for an element to count as changed


class ModeJump(Kernel):
    """Each of `modes` has the density of `target`, and the surrogate at one mode."""

    target: Target
    modes: Sequence[WhitenedBlock]


@compile_cached
def jump_between_modes(kernel: ModeJump, chain: ChainContext) -> None:
    """Jump from the nearest mode to a random other one. The reverse jump exists only if that one is then nearest."""
    modes, source, min_distance = kernel.modes, 0, math.inf
    log_ratio = -evaluate_current(chain, kernel.target)
    for k in range(len(modes)):
        if not update_whitening(chain, modes[k]):
            return
        distance = compute_dot(modes[k].z, modes[k].z) / 2 - modes[k].factors[0].log_determinant
        if distance < min_distance:
            source, min_distance = k, distance
    destination = (source + 1 + int((len(modes) - 1) * draw_uniform(chain.state.rng))) % len(modes)
    z, factor = modes[source].z, modes[destination].factors[0]
    begin_proposal(chain)
    log_ratio += modes[source].factors[0].log_determinant + propose_whitened(chain, modes[destination], factor, z)
    min_distance = compute_dot(z, z) / 2 - factor.log_determinant
    for k in range(len(modes)):
        if k != destination:
            squared_length = whiten_point(chain, modes[k], chain.workspace.proposal, modes[k].step)
            if squared_length / 2 - modes[k].factors[0].log_determinant < min_distance:
                return
    if accept_proposal(chain, log_ratio):
        commit_proposal(chain, False)


class LineJump(Kernel):
    """Moves x along `direction`, so that x[element] is an independent draw from a mixture of two Cauchy densities."""

    target: Target
    direction: Floats  # 1 at `element`
    element: int
    centers: Floats
    scales: Floats


@compile_cached
def compute_log_mixture(kernel: LineJump, value: float) -> float:
    total = 0.0
    for k in range(2):
        total += kernel.scales[k] / (kernel.scales[k] ** 2 + (value - kernel.centers[k]) ** 2)
    return math.log(total)


@compile_cached
def jump_along_line(kernel: LineJump, chain: ChainContext) -> None:
    rng, proposal, value = chain.state.rng, chain.workspace.proposal, chain.state.point.x[kernel.element]
    component = int(2 * draw_uniform(rng))
    proposed = kernel.centers[component] + kernel.scales[component] * math.tan(math.pi * (draw_uniform(rng) - 0.5))
    log_ratio = compute_log_mixture(kernel, value) - compute_log_mixture(kernel, proposed)
    log_ratio -= evaluate_current(chain, kernel.target)
    begin_proposal(chain)
    add_scaled(proposed - value, kernel.direction, proposal.x)
    if accept_proposal(chain, log_ratio + evaluate_target(chain, kernel.target, proposal)):
        commit_proposal(chain, False)


def build_line_jumps(
    model: LatentGaussianModel, modes: Sequence[ConditionalMode], target: Target
) -> Iterator[LineJump]:
    """Yield jumps from the first mode to others: the simplest ones that together change every element that differs."""
    first, candidates = modes[0], []
    for mode in modes[1:]:
        direction = mode.position.x - first.position.x
        products = [direction * _multiply_precision(model, end, direction) for end in (first, mode)]
        changes = np.sqrt(abs(products[0] + products[1]))
        candidates.append((changes > MIN_CHANGE_FRACTION * changes.max(), int(changes.argmax()), mode, products))
    is_covered = np.zeros(model.size + 1, bool)
    for is_changed, element, mode, products in sorted(candidates, key=lambda candidate: candidate[0].sum()):
        precisions = np.sum(products, axis=1)
        if (is_changed & ~is_covered).any() and (precisions > 0).all():
            is_covered |= is_changed
            direction = mode.position.x - first.position.x
            yield LineJump(
                apply=jump_along_line,
                target=target,
                direction=direction / direction[element],
                element=element,
                centers=np.array([first.position.x[element], mode.position.x[element]]),
                scales=abs(direction[element]) / np.sqrt(precisions),
            )


def _multiply_precision(model: LatentGaussianModel, mode: ConditionalMode, direction: Floats) -> Floats:
    """Return the product of `direction` with the posterior precision under a mode's surrogate."""
    start, surrogate = mode.position, mode.surrogate
    end = Position(start.node_values, start.x + direction)
    score_change = (
        surrogate.compute_value_and_score(start.get_u(model))[1]
        - surrogate.compute_value_and_score(end.get_u(model))[1]
    )
    loading = model.loading_transposed.evaluate_matrix(start.node_values, len(score_change))
    return start.get_prior_terms(model)[1] - end.get_prior_terms(model)[1] + loading @ score_change
