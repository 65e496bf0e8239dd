"""Derivatives in the nodes of the tape. `numerics.adjoints.add_adjoints` carries them on to θ."""

from pymc_pg.linalg.parametric import ParametricCsr, multiply_row
from pymc_pg.runtime.abi import Floats
from pymc_pg.runtime.jit import compile_cached


@compile_cached
def add_form_adjoints(by_node: ParametricCsr, scale: float, left: Floats, right: Floats, adjoints: Floats) -> None:
    """Add the derivative of scale × leftᵀ A right, where `by_node` is from A's `group_by_node`."""
    for node in range(1, len(adjoints)):  # node 0 is constant
        adjoints[node] += scale * multiply_row(by_node, node, left, right)
