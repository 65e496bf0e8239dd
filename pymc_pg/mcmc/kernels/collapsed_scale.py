"""The density of a crossed factor's scale given ω, with the factor's levels integrated out."""

import math

from pymc_pg.mcmc.slice import SliceKernel
from pymc_pg.mcmc.state import ChainContext
from pymc_pg.numerics.row_functions import compute_log
from pymc_pg.numerics.tape import execute_program
from pymc_pg.runtime.abi import Floats
from pymc_pg.runtime.jit import compile_cached


class CollapsedScale(SliceKernel):
    """The line is one element of θ, at `node`. Each array has an element for each level."""

    node: int = 0
    origin: float = 0.0  # the element's value at step 0
    scale_node: int
    precisions: Floats  # of the prior
    weights: Floats
    scores: Floats  # at levels of zero


@compile_cached
def evaluate_collapsed_scale(kernel: CollapsedScale, chain: ChainContext, step: float) -> float:
    """Move the chain's node values to `step`, and return the log density there."""
    node_values, prior = chain.state.point.node_values, chain.prior.precision
    node_values[kernel.node] = kernel.origin + step
    execute_program(chain.prior.program, node_values)
    variance, total, size = node_values[kernel.scale_node] ** 2, 0.0, len(prior.indptr) - 2
    precisions, weights, scores = kernel.precisions, kernel.weights, kernel.scores
    for i in range(len(weights)):
        precision = precisions[i] + variance * weights[i]
        total += variance * scores[i] * scores[i] / precision - compute_log(precision)
    for k in range(prior.indptr[size], prior.indptr[size + 1]):
        if prior.entries[k]["column"] == size:
            total -= prior.entries[k]["weight"] * node_values[prior.entries[k]["node"]]
    return total / 2 if abs(total) < math.inf else -math.inf
