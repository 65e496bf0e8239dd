"""Interval arithmetic, by which the signs and the finiteness of expressions are proved."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from pymc_pg.numerics.arrays import Bools, Floats
from pymc_pg.numerics.row_operations import RowOperation

type Weight = float | Floats  # an array has a finite element for each row, and they are not all equal


class Bounds(NamedTuple):
    """The range of an expression, for all rows or for each."""

    lower: Weight
    upper: Weight
    is_open: bool | Bools  # whether finite ends are never attained
    is_finite: bool  # whether the value is never infinite or NaN

    @property
    def is_above_zero(self) -> bool | Bools:
        return (self.lower > 0) | ((self.lower == 0) & self.is_open)

    @property
    def is_below_zero(self) -> bool | Bools:
        return (self.upper < 0) | ((self.upper == 0) & self.is_open)

    @property
    def is_positive(self) -> bool:
        """Whether all rows are above zero."""
        return holds_everywhere(self.is_above_zero)


UNBOUNDED = Bounds(-math.inf, math.inf, False, True)


def add_bounds(left: Bounds, right: Bounds) -> Bounds:
    return Bounds(
        left.lower + right.lower,
        left.upper + right.upper,
        left.is_open | right.is_open,
        left.is_finite and right.is_finite,
    )


def holds_everywhere(condition: Any) -> bool:
    return bool(condition.all() if isinstance(condition, np.ndarray) else condition)


def multiply_bounds(left: Bounds, right: Bounds) -> Bounds:
    is_finite = left.is_finite and right.is_finite
    if all(isinstance(end, float) for end in (*left[:2], *right[:2])):
        products: list[Any] = [a * b if a and b else 0.0 for a in left[:2] for b in right[:2]]
        lower, upper = min(products), max(products)
    else:
        products = [np.where((a == 0) | (b == 0), 0.0, a * b) for a in left[:2] for b in right[:2]]
        lower, upper = reduce(np.minimum, products), reduce(np.maximum, products)
    is_open = (left.is_open & (right.is_open | (right.lower > 0) | (right.upper < 0))) | (
        right.is_open & ((left.lower > 0) | (left.upper < 0))
    )
    return Bounds(lower, upper, is_open, is_finite)


def compute_power_bounds(base: Bounds, power: int) -> Bounds:
    lower, upper, is_open, is_finite = base
    if power == 1:
        return base
    if base.is_positive:
        ends = np.power(lower, float(power)), np.power(upper, float(power))
        return Bounds(*(ends if power > 0 else ends[::-1]), is_open, is_finite)
    is_nonnegative = power % 2 == 0 or holds_everywhere(lower >= 0)
    return Bounds(0.0 if is_nonnegative else -math.inf, math.inf, False, is_finite and power > 0)


_OPEN_RANGES = {
    RowOperation.SIGMOID: (0.0, 1.0),
    RowOperation.NORMAL_CDF: (0.0, 1.0),
    RowOperation.LOG_SIGMOID: (-math.inf, 0.0),
    RowOperation.LOG_NORMAL_CDF: (-math.inf, 0.0),
    RowOperation.LOG_SOFTMAX: (-math.inf, 0.0),
    RowOperation.LOG_ADD_EXP: (-math.inf, math.inf),
    RowOperation.ARCTAN: (-math.pi / 2, math.pi / 2),
    RowOperation.FLOOR: (-math.inf, math.inf),
}


def compute_call_bounds(operation: RowOperation, arguments: Sequence[Bounds]) -> Bounds:
    """Return the range in exact arithmetic. Guards against rounding, such as p == 0, therefore never hold."""
    if operation in (RowOperation.LESS, RowOperation.LESS_EQUAL, RowOperation.EQUAL):
        return Bounds(0.0, 1.0, False, True)
    first, is_finite = arguments[0], all(argument.is_finite for argument in arguments)
    match operation:
        case RowOperation.IDENTITY | RowOperation.PREDICTOR:
            return first
        case RowOperation.EXP:
            margin = np.where(first.is_open, 0.0, 1e-9)[()]  # so that the ends are open, and the result is positive
            return Bounds(np.exp(first.lower - margin), np.exp(first.upper + margin), is_finite, is_finite)
        case RowOperation.LOG if first.is_positive:
            return Bounds(np.log(first.lower), np.log(first.upper), first.is_open, is_finite)
        case RowOperation.LOG1MEXP:
            return Bounds(-math.inf, 0.0, is_finite, is_finite and holds_everywhere(first.is_below_zero))
        case RowOperation.LOG_NORMAL_INTERVAL:
            return Bounds(-math.inf, 0.0, is_finite, False)
        case RowOperation.LOG_GAMMA_CDF | RowOperation.LOG_BETA_CDF:
            is_inside = is_finite and all(argument.is_positive for argument in arguments)
            return Bounds(-math.inf, 0.0, is_inside, is_inside)
        case RowOperation.LOG_GAMMA | RowOperation.LOG_RISING:
            return Bounds(-math.inf, math.inf, False, is_finite and first.is_positive)
        case RowOperation.ABS:
            return Bounds(0.0, math.inf, False, is_finite)
        case RowOperation.SIN | RowOperation.COS:
            return Bounds(-1.0, 1.0, False, is_finite)
        case RowOperation.MAXIMUM:
            second = arguments[1]
            lower, upper = np.maximum(first.lower, second.lower), np.maximum(first.upper, second.upper)
            return Bounds(lower, upper, first.is_open & second.is_open, is_finite)
        case RowOperation.SWITCH:
            left, right = arguments[1], arguments[2]
            lower, upper = np.minimum(left.lower, right.lower), np.maximum(left.upper, right.upper)
            return Bounds(lower, upper, left.is_open & right.is_open, left.is_finite and right.is_finite)
        case _ if operation in _OPEN_RANGES:
            return Bounds(*_OPEN_RANGES[operation], is_finite, is_finite)
    return Bounds(-math.inf, math.inf, False, False)
