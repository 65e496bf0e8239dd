"""Rules compute in real numbers. This makes their results those of the output's dtype, or rejects the node."""

from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply
from pytensor.tensor.elemwise import Elemwise

from pymc_pg.graph.algebra import add, as_nodes, multiply
from pymc_pg.graph.scalars import ZERO, NodeArray, TapeBuilder
from pymc_pg.graph.values import NoRuleError, is_constant
from pymc_pg.numerics.tape import ONE, Operation

# Sums and products of two 64-bit integers below this magnitude cannot overflow. Discrete variables are assumed to be.
MAX_FACTOR = 2**31

# The Ops that have rules and can give a value outside the range of their inputs. All others select or compare.
_SCALAR_ARITHMETIC = (ps.Add, ps.Sub, ps.Mul, ps.Neg, ps.Abs, ps.Sqr, ps.Pow)
_PRODUCTS = {"Dot", "StructuredDot", "Convolve1d", "Convolve2d"}
_INCREMENTS = {"IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1"}
_ACCUMULATIONS = {"Sum", "Prod", "CumOp", *_PRODUCTS, *_INCREMENTS}


def convert_to_output_dtype(tape: TapeBuilder, node: Apply, inputs: list[Any], value: Any) -> Any:
    """What `node` returns, given `value`, its result in exact arithmetic.

    Rounding to float32 is ignored, as rounding to float64 is.
    """
    op, dtype = node.op, node.outputs[0].type.dtype
    accumulator = getattr(op, "acc_dtype", None) or dtype
    if dtype in ("float64", "float32") and accumulator in ("float64", "float32"):
        return value
    if np.dtype(dtype).kind not in "biu" or np.dtype(accumulator).kind not in "biu":
        raise NoRuleError
    name = type(getattr(op, "core_op", op)).__name__
    if isinstance(op, Elemwise):
        if dtype == "bool" or not isinstance(op.scalar_op, _SCALAR_ARITHMETIC):
            return value
    elif name not in _ACCUMULATIONS:
        return value
    operand_count = len(inputs) if isinstance(op, Elemwise) else 1 + (name in _PRODUCTS | _INCREMENTS)
    for source in node.inputs[:operand_count]:
        kinds = "b" if "bool" in (dtype, accumulator) else "biu"
        if np.dtype(source.type.dtype).kind not in kinds:  # each element would be truncated first
            raise NoRuleError
    if np.dtype(accumulator).itemsize < np.dtype(dtype).itemsize:
        raise NoRuleError
    if name == "CumOp" and dtype != "int64":  # PyTensor's back ends do not keep it in its declared dtype
        raise NoRuleError
    if dtype == "bool":
        return NodeArray(tape.add_nodes(Operation.SWITCH, as_nodes(tape, value), ONE, ZERO))
    _check_magnitude(node, name, inputs[:operand_count])
    return value if dtype == "int64" else _wrap_around(tape, value, np.iinfo(dtype))


def _check_magnitude(node: Apply, name: str, operands: list[Any]) -> None:
    """Reject arithmetic whose exact result may not fit in 64 bits."""
    if isinstance(getattr(node.op, "scalar_op", None), ps.Pow):
        exponent = operands[1]
        if not (is_constant(exponent) and np.isin(exponent, (0, 1, 2)).all()):
            raise NoRuleError
    if name == "Prod" and node.inputs[0].type.dtype != "bool":
        raise NoRuleError
    for operand in filter(is_constant, operands):
        if np.size(operand) and not -MAX_FACTOR < operand.min() <= operand.max() < MAX_FACTOR:
            raise NoRuleError


def _wrap_around(tape: TapeBuilder, value: Any, limits: np.iinfo) -> Any:
    """Reduce integers modulo 2 ** bits, into the range of `limits`."""
    if limits.bits == 64:  # 2 ** 64 − 1 is not a float64
        raise NoRuleError
    period = 2.0**limits.bits
    periods = multiply(tape, add(tape, value, np.array(float(limits.min)), -1), np.array(1 / period))
    return add(tape, value, NodeArray(tape.add_nodes(Operation.FLOOR, as_nodes(tape, periods))), -period)
