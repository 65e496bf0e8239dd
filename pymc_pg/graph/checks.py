"""The checks of parameters in a log density, which make it −∞ where they fail."""

from collections.abc import Iterator, Sequence

import pytensor.scalar as ps
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Variable
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.math import All

from pymc_pg.graph.rules.indexing import IDENTITY_OPS, MOVING_OPS


def iterate_conditions(conditions: Sequence[Variable]) -> Iterator[Variable]:
    """Yield tensors whose elements are all true exactly if those of `conditions` are."""
    for condition in conditions:
        node = condition.owner
        if node is not None and type(node.op) in (All, MakeVector, ScalarFromTensor):
            yield from iterate_conditions(node.inputs)
        else:
            yield condition


def iterate_checked_conditions(log_density: Variable) -> Iterator[Variable]:
    """Yield the conditions of the checks that enclose `log_density`, or one of its summands."""
    if (node := log_density.owner) is None:
        return
    if type(node.op) is CheckParameterValue:
        yield from iterate_conditions(node.inputs[1:])
        yield from iterate_checked_conditions(node.inputs[0])
    elif type(node.op).__name__ in ("Sum", *IDENTITY_OPS, *MOVING_OPS):
        yield from iterate_checked_conditions(node.inputs[0])
    elif type(getattr(node.op, "scalar_op", None)) is ps.Add:
        for source in node.inputs:
            yield from iterate_checked_conditions(source)
