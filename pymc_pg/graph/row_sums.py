"""`(X * b).sum(-1)` is `X @ b`. Read as written, it would have an element for every entry of X."""

from collections.abc import Iterable

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.math import Sum


def as_dots(variables: Iterable[Variable]) -> dict[Variable, Variable]:
    """For each row sum of a matrix times a broadcast vector, the same value as a matrix product."""
    return {variable: dot for variable in variables if (dot := _as_dot(variable)) is not None}


def _as_dot(variable: Variable) -> Variable | None:
    node = variable.owner
    if node is None or type(node.op) is not Sum or node.op.axis != (1,) or variable.ndim != 1:
        return None
    product = node.inputs[0].owner
    if product is None or type(getattr(product.op, "scalar_op", None)) is not ps.Mul or len(product.inputs) != 2:
        return None
    for matrix, row in (product.inputs, product.inputs[::-1]):
        if (matrix.broadcastable, row.broadcastable) == ((False, False), (True, False)):
            dot = pt.dot(matrix, row[0])
            return dot if dot.dtype == variable.dtype and dot.dtype.startswith("float") else None
    return None
