"""Record the scalar functions that take several operations of the tape."""

import math
from collections.abc import Callable

from pymc_pg.graph.scalars import ZERO, TapeBuilder
from pymc_pg.numerics.tape import ONE, Operation


def record_directly(operation: Operation) -> Callable[..., int]:
    return lambda tape, *nodes: tape.add_node(operation, *nodes)


def _record_scaled(tape: TapeBuilder, node: int, factor: float) -> int:
    return tape.add_node(Operation.MULTIPLY, node, tape.add_constant(factor))


def record_normal_cdf(tape: TapeBuilder, node: int) -> int:
    return _record_scaled(tape, tape.add_node(Operation.ERFC, _record_scaled(tape, node, -math.sqrt(0.5))), 0.5)


def record_log_normal_cdf(tape: TapeBuilder, node: int) -> int:
    scaled = _record_scaled(tape, node, -math.sqrt(0.5))
    log_factor = tape.add_node(Operation.LOG, _record_scaled(tape, tape.add_node(Operation.ERFCX, scaled), 0.5))
    lower_tail = tape.add_node(Operation.ADD_PRODUCT, log_factor, tape.add_negation(scaled), scaled)
    upper_tail = tape.add_node(Operation.LOG1P, tape.add_negation(record_normal_cdf(tape, tape.add_negation(node))))
    return tape.add_node(Operation.SWITCH, tape.add_node(Operation.LESS, node, ZERO), lower_tail, upper_tail)


def record_log1mexp(tape: TapeBuilder, node: int) -> int:
    near = tape.add_node(Operation.LOG, tape.add_negation(tape.add_node(Operation.EXPM1, node)))
    far = tape.add_node(Operation.LOG1P, tape.add_negation(tape.add_node(Operation.EXP, node)))
    return tape.add_node(Operation.SWITCH, tape.add_node(Operation.LESS, node, tape.add_constant(-1.0)), far, near)


def record_log_add_exp(tape: TapeBuilder, left: int, right: int) -> int:
    distance = tape.add_node(Operation.ABS, tape.add_node(Operation.ADD_PRODUCT, left, tape.add_negation(right)))
    excess = tape.add_node(Operation.SOFTPLUS, tape.add_negation(distance))
    return tape.add_node(Operation.ADD_PRODUCT, tape.add_extremum(left, right), excess)


def record_not(tape: TapeBuilder, a: int) -> int:
    return tape.add_node(Operation.SWITCH, a, ZERO, ONE)


def record_clip(tape: TapeBuilder, a: int, lower: int, upper: int) -> int:
    """As in PyTensor, the lower bound is tested first, and a NaN bound has no effect."""
    capped = tape.add_node(Operation.SWITCH, tape.add_node(Operation.LESS, upper, a), upper, a)
    return tape.add_node(Operation.SWITCH, tape.add_node(Operation.LESS, a, lower), lower, capped)


def record_sign(tape: TapeBuilder, a: int) -> int:
    otherwise = tape.add_node(Operation.SWITCH, tape.add_node(Operation.LESS, a, ZERO), tape.add_constant(-1.0), a)
    return tape.add_node(Operation.SWITCH, tape.add_node(Operation.LESS, ZERO, a), ONE, otherwise)


def record_log_in_base(base: float) -> Callable[..., int]:
    return lambda tape, a: tape.add_node(
        Operation.DIVIDE, tape.add_node(Operation.LOG, a), tape.add_constant(math.log(base))
    )
