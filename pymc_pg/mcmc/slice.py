"""Slice sampling in one dimension, by Neal's (2003) shrinkage procedure."""

import math
from collections.abc import Callable
from typing import Any

from pymc_pg.mcmc.state import ChainContext, Kernel
from pymc_pg.numerics.random import draw_uniform
from pymc_pg.runtime.jit import compile_cached

MAX_SHRINK_COUNT = 60


class SliceKernel(Kernel):
    """A kernel with a log density along a line, as a function of the step from the current point."""

    evaluate_step: Callable[[Any, ChainContext, float], float]


@compile_cached
def sample_slice(kernel: SliceKernel, chain: ChainContext, log_density: float, width: float) -> float:
    """Return a step, given the `log_density` at step 0. Unless the step is 0, it was the last one evaluated."""
    rng = chain.state.rng
    level, lower = log_density + math.log(draw_uniform(rng)), -width * draw_uniform(rng)
    upper = lower + width
    for _ in range(MAX_SHRINK_COUNT):
        step = lower + (upper - lower) * draw_uniform(rng)
        if level < kernel.evaluate_step(kernel, chain, step) < math.inf:
            return step
        if step < 0:
            lower = step
        else:
            upper = step
    return 0.0
