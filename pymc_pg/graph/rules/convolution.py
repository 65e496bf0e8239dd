"""Convolutions, which are bilinear in their two inputs."""

import math
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply

from pymc_pg.graph.algebra import as_form, multiply
from pymc_pg.graph.forms import LinearCombination
from pymc_pg.graph.rules.linear import rearrange_elements
from pymc_pg.graph.rules.registry import register_rule
from pymc_pg.graph.scalars import TapeBuilder
from pymc_pg.graph.values import NoRuleError, is_constant
from pymc_pg.numerics.arrays import require_memory


@register_rule("Convolve1d", "Convolve2d")
def _convolve_unbatched(tape: TapeBuilder, node: Apply, *inputs: Any) -> LinearCombination:
    return convolve_values(tape, node.op, *inputs)


def convolve_values(tape: TapeBuilder, op: Any, first: Any, second: Any, is_full: Any) -> LinearCombination:
    """Convolve the last `op.ndim` axes, in "full" or "valid" mode, and broadcast the others."""
    if not is_constant(is_full) or np.size(is_full) != 1:
        raise NoRuleError
    ndim = op.ndim
    first_shape, second_shape = (np.array(np.shape(value)[-ndim:]) for value in (first, second))
    batch_shape = np.broadcast_shapes(np.shape(first)[:-ndim], np.shape(second)[:-ndim])
    batch_size = math.prod(batch_shape)
    require_memory(200 * batch_size * first_shape.prod() * second_shape.prod(), "a convolution")
    margin = np.zeros(ndim, int) if np.all(is_full) else np.minimum(first_shape, second_shape) - 1
    shape = first_shape + second_shape - 1 - 2 * margin

    # first[i] second[j] is added to element i + j of the full convolution.
    left, right = np.indices([*first_shape, *second_shape]).reshape(2, ndim, -1)
    targets = left + right - margin[:, None]
    is_inside = ((targets >= 0) & (targets < shape[:, None])).all(axis=0)
    products = multiply(
        tape,
        rearrange_elements(tape, first, lambda array: array[..., *left[:, is_inside]]),
        rearrange_elements(tape, second, lambda array: array[..., *right[:, is_inside]]),
    )
    flat_targets = np.ravel_multi_index(tuple(targets[:, is_inside]), shape)
    batch_starts = shape.prod() * np.arange(batch_size)[:, None]
    return as_form(products).scatter_add(batch_starts + flat_targets, (*batch_shape, *shape.tolist()))
