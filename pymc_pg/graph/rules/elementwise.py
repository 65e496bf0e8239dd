"""Elementwise Ops: arithmetic on forms, the links, and any common function of θ."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply

from pymc_pg.graph import links
from pymc_pg.graph.algebra import add, as_nodes, compute_reciprocal, gather_elements, list_positions, multiply
from pymc_pg.graph.rules.registry import register_rule
from pymc_pg.graph.scalars import ZERO, NodeArray, TapeBuilder
from pymc_pg.graph.tape_functions import (
    record_clip,
    record_directly,
    record_log1mexp,
    record_log_in_base,
    record_not,
    record_sign,
)
from pymc_pg.graph.values import InverseLinkValue, NoRuleError, is_coefficient_free, is_constant
from pymc_pg.numerics.tape import ONE, Operation

_RELATIONS = {
    ps.LT: operator.lt,
    ps.LE: operator.le,
    ps.GT: operator.gt,
    ps.GE: operator.ge,
    ps.EQ: operator.eq,
    ps.NEQ: operator.ne,
}


@register_rule("Elemwise")
def _apply_elementwise(tape: TapeBuilder, node: Apply, *inputs: Any) -> Any:
    kind = type(node.op.scalar_op)
    if kind in (ps.Cast, ps.Identity):
        source, target = (np.dtype(variable.dtype) for variable in (node.inputs[0], node.outputs[0]))
        if target.kind != "f" and not np.can_cast(source, target):
            raise NoRuleError
        return inputs[0]
    if kind in (ps.AND, ps.OR, ps.Invert) and node.outputs[0].dtype != "bool":
        raise NoRuleError
    if kind is ps.Add and node.outputs[0].dtype == "bool":
        kind = ps.OR
    if kind in (ps.Add, ps.Mul, ps.AND, ps.OR):
        return reduce(lambda a, b: apply_scalar(tape, kind, a, b), inputs)
    return apply_scalar(tape, kind, *inputs)


def apply_scalar(tape: TapeBuilder, kind: type, *inputs: Any) -> Any:
    """Apply a scalar Op, given by its class, to values that broadcast."""
    if kind in _SELECTIONS:
        return _SELECTIONS[kind](tape, *inputs)
    if kind in _ARITHMETIC and not any(isinstance(value, InverseLinkValue) for value in inputs):
        return _ARITHMETIC[kind](tape, *inputs)
    if all(map(is_coefficient_free, inputs)):
        if kind not in _ON_TAPE:
            raise NoRuleError
        return NodeArray(tape.map_distinct(partial(_ON_TAPE[kind], tape), *(as_nodes(tape, value) for value in inputs)))
    if kind in _RELATIONS:
        return links.fold_comparison(_RELATIONS[kind], *inputs)
    if kind not in links.RULES:
        raise NoRuleError
    return links.RULES[kind](tape, *inputs)


def _broadcast_value(tape: TapeBuilder, like: Any, value: Any) -> Any:
    shape = np.broadcast_shapes(np.shape(like), np.shape(value))
    if is_constant(value):
        return np.broadcast_to(value, shape)
    return gather_elements(tape, [value], np.broadcast_to(list_positions([value])[0], shape))


def _apply_switch(tape: TapeBuilder, condition: Any, a: Any, b: Any) -> Any:
    if is_constant(condition):
        if np.all(condition) or not np.any(condition):
            like = np.broadcast_to(0, np.broadcast_shapes(*map(np.shape, (condition, a, b))))
            return _broadcast_value(tape, like, a if np.all(condition) else b)
        return gather_elements(tape, [a, b], np.where(condition, *list_positions([a, b])))
    if not is_coefficient_free(condition):
        raise NoRuleError([condition])
    # A branch with coefficients is multiplied by 0 or 1. The others may be infinite, so they are not.
    choose = partial(tape.add_nodes, Operation.SWITCH, as_nodes(tape, condition))
    total = NodeArray(choose(*(as_nodes(tape, branch) if is_coefficient_free(branch) else ZERO for branch in (a, b))))
    for branch, chosen in ((a, (ONE, ZERO)), (b, (ZERO, ONE))):
        if not is_coefficient_free(branch):
            total = add(tape, total, multiply(tape, branch, NodeArray(choose(*chosen))))
    return total


def _apply_power(tape: TapeBuilder, base: Any, exponent: Any) -> Any:
    if is_constant(exponent) and np.size(exponent) == 1 and exponent.item() in (1, 2):
        return base if exponent.item() == 1 else multiply(tape, base, base)
    return NodeArray(tape.add_nodes(Operation.POWER, as_nodes(tape, base), as_nodes(tape, exponent)))


_SELECTIONS: dict[type, Callable[..., Any]] = {ps.Second: _broadcast_value, ps.Switch: _apply_switch}

_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ps.Add: add,
    ps.Sub: partial(add, sign=-1.0),
    ps.Neg: lambda tape, value: multiply(tape, value, np.array(-1.0)),
    ps.Mul: multiply,
    ps.TrueDiv: lambda tape, a, b: multiply(tape, a, compute_reciprocal(tape, b)),
    ps.Reciprocal: compute_reciprocal,
    ps.Sqr: lambda tape, value: multiply(tape, value, value),
    ps.Pow: _apply_power,
}


_ON_TAPE: dict[type, Callable[..., int]] = {
    ps.Exp: record_directly(Operation.EXP),
    ps.Expm1: record_directly(Operation.EXPM1),
    ps.Log: record_directly(Operation.LOG),
    ps.Log1p: record_directly(Operation.LOG1P),
    ps.Log2: record_log_in_base(2),
    ps.Log10: record_log_in_base(10),
    ps.Log1mexp: record_log1mexp,
    ps.Sqrt: record_directly(Operation.SQRT),
    ps.Abs: record_directly(Operation.ABS),
    ps.Sigmoid: record_directly(Operation.SIGMOID),
    ps.Softplus: record_directly(Operation.SOFTPLUS),
    ps.Tanh: record_directly(Operation.TANH),
    ps.GammaLn: record_directly(Operation.LOG_GAMMA),
    ps.Erf: record_directly(Operation.ERF),
    ps.Erfc: record_directly(Operation.ERFC),
    ps.Erfcx: record_directly(Operation.ERFCX),
    ps.Sin: record_directly(Operation.SIN),
    ps.Cos: record_directly(Operation.COS),
    ps.ArcTan: record_directly(Operation.ARCTAN),
    ps.Floor: record_directly(Operation.FLOOR),
    ps.Sign: record_sign,
    ps.Maximum: TapeBuilder.add_extremum,
    ps.Minimum: partial(TapeBuilder.add_extremum, is_maximum=False),
    ps.Clip: record_clip,
    ps.LT: record_directly(Operation.LESS),
    ps.LE: record_directly(Operation.LESS_EQUAL),
    ps.GT: lambda tape, a, b: tape.add_node(Operation.LESS, b, a),
    ps.GE: lambda tape, a, b: tape.add_node(Operation.LESS_EQUAL, b, a),
    ps.EQ: record_directly(Operation.EQUAL),
    ps.NEQ: lambda tape, a, b: record_not(tape, tape.add_node(Operation.EQUAL, a, b)),
    ps.IsNan: lambda tape, a: record_not(tape, tape.add_node(Operation.EQUAL, a, a)),
    ps.IsInf: lambda tape, a: tape.add_node(
        Operation.EQUAL, tape.add_node(Operation.ABS, a), tape.add_constant(math.inf)
    ),
    ps.AND: record_directly(Operation.MULTIPLY),
    ps.OR: lambda tape, a, b: tape.add_node(Operation.SWITCH, a, ONE, b),
    ps.Invert: record_not,
}
