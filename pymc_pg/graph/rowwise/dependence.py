"""What each variable of a graph depends on, found from the Ops alone."""

import math
from collections.abc import Mapping
from enum import Flag, auto
from functools import cache, lru_cache, reduce
from operator import or_
from typing import Any

import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax, XLog1PY, XLogY

from pymc_pg.graph.algebra import MAX_DIRECT_NODE_COUNT
from pymc_pg.graph.forms import LinearCombination
from pymc_pg.graph.numeric import Evaluator
from pymc_pg.graph.scalars import NodeArray
from pymc_pg.graph.shapes import can_change_shape

_ARITHMETIC = (ps.Add, ps.Sub, ps.Neg, ps.Mul, ps.TrueDiv, ps.Cast, ps.Identity, ps.Second)
_NONLINEAR_OPS = (LogAddExp, LogSoftmax, LogSumExp, Softmax, XLog1PY, XLogY)


class Dependence(Flag):
    """A property of a variable that all its descendants inherit, except as noted."""

    NONE = 0
    THETA = auto()
    COEFFICIENTS = auto()
    ROW_DATA = auto()  # a long constant array
    NONLINEAR = auto()  # a nonlinear function of the coefficients, or of θ and row data
    VARYING_SHAPE = auto()  # a length that may not be constant
    SOFTMAX = auto()
    PARAMETERS = THETA | COEFFICIENTS


class DependenceAnalysis(Evaluator):
    """Maps each variable to its `Dependence`. `seeds` are the abstract values of the model's free variables."""

    def __init__(self, seeds: Mapping[Variable, Any], aliases: Mapping[Variable, Variable]) -> None:
        kinds = {NodeArray: Dependence.THETA, LinearCombination: Dependence.COEFFICIENTS}
        super().__init__({variable: kinds.get(type(value), value) for variable, value in seeds.items()}, aliases)

    def get_dependence(self, variable: Variable) -> Dependence:
        return _as_dependence(self(variable))

    def apply_node(self, node: Apply, inputs: list[Any]) -> list[Any]:
        op, dependences = node.op, tuple(map(_as_dependence, inputs))
        if type(op) is Elemwise:
            return [_combine_dependences(op.scalar_op.__class__, dependences)] * len(node.outputs)
        result = _combine_dependences(op.__class__, dependences)
        if can_change_shape(node, list(map(_is_varying, dependences))):
            result |= Dependence.VARYING_SHAPE
        return [result] * len(node.outputs)


@lru_cache(maxsize=4096)
def _combine_dependences(kind: type, inputs: tuple[Dependence, ...]) -> Dependence:
    """The dependence of the result of an Op, or scalar Op, of class `kind`. Operations on flags are slow."""
    if issubclass(kind, Shape | Shape_i | ps.Second) and Dependence.VARYING_SHAPE not in inputs[0]:
        inputs = (inputs[0] & Dependence.ROW_DATA, *inputs[1:])
    result = reduce(or_, inputs, Dependence.NONE)
    is_linear = issubclass(kind, _ARITHMETIC) if issubclass(kind, ps.ScalarOp) else not issubclass(kind, _NONLINEAR_OPS)
    if not is_linear and (Dependence.COEFFICIENTS in result or Dependence.THETA | Dependence.ROW_DATA in result):
        result |= Dependence.NONLINEAR
    if issubclass(kind, Softmax | LogSoftmax) and Dependence.COEFFICIENTS in result:
        result |= Dependence.SOFTMAX
    return result


def _as_dependence(value: Any) -> Dependence:
    if isinstance(value, Dependence):
        return value
    return Dependence.ROW_DATA if math.prod(getattr(value, "shape", ())) > MAX_DIRECT_NODE_COUNT else Dependence.NONE


@cache
def _is_varying(dependence: Dependence) -> bool:
    return bool(dependence & Dependence.PARAMETERS)
