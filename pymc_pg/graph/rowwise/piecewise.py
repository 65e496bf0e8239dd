"""Comparisons and switches of expressions. Those that the bounds decide are folded away."""

import operator
from functools import reduce

from pymc_pg.graph.rowwise.bounds import holds_everywhere
from pymc_pg.graph.rowwise.expression import ZERO, Expression, as_expression
from pymc_pg.graph.rowwise.functions import (
    NEGATIVE_INFINITY,
    build_call,
    factor_out_predictors,
    has_exponential_factor,
    list_terms,
    log,
    log1mexp,
    match_cdf_difference,
)
from pymc_pg.numerics.row_operations import RowOperation


def build_comparison(operation: RowOperation, left: Expression, right: Expression) -> Expression:
    """Return 1 where `left` is LESS than, LESS_EQUAL to or EQUAL to `right`, and otherwise 0."""
    if left.constant is not None and right.constant is not None:
        return build_call(operation, left, right)
    if not (left.bounds.is_finite or right.bounds.is_finite):
        return build_call(operation, left, right)
    difference = right - left
    if difference.bounds.is_finite and (factors := factor_out_predictors(difference)):
        return build_comparison(operation, ZERO, factors[1])
    if len(difference.terms) == 2 and left.bounds.is_finite and right.bounds.is_finite:
        first, second = list_terms(difference)
        if pair := match_cdf_difference(first, second) or match_cdf_difference(second, first):
            minuend, subtrahend = (next(iter(cdf.terms))[0][0].arguments[0] for cdf in pair)
            return build_comparison(operation, ZERO, minuend - subtrahend)
        for positive, negative in ((first, second), (second, first)):
            if (
                has_exponential_factor(positive)
                and has_exponential_factor(negative)
                and positive.is_positive
                and (-negative).is_positive
            ):
                return build_comparison(operation, log(-negative), log(positive))
    bounds = difference.bounds
    if difference.constant is not None and left.bounds.is_finite + right.bounds.is_finite == 1:
        varying = left if left.constant is None else right
        if not varying.bounds.is_finite:  # it may equal the infinite constant
            return build_call(operation, left, right)
    lower, upper, is_above, is_below = bounds.lower, bounds.upper, bounds.is_above_zero, bounds.is_below_zero
    if operation == RowOperation.LESS:
        is_true, is_false = is_above, upper <= 0
    elif operation == RowOperation.LESS_EQUAL:
        is_true, is_false = lower >= 0, is_below
    else:
        is_true, is_false = (lower == 0) & (upper == 0), is_above | is_below
    if holds_everywhere(is_true | is_false):
        sides = [side for side in (left, right) if side.constant is None]
        return reduce(operator.mul, (1 - build_nan_test(side) for side in sides), as_expression(is_true))
    return build_call(operation, ZERO, difference) if bounds.is_finite else build_call(operation, left, right)


def is_nan_check(condition: Expression) -> bool:
    """Whether `condition` fails only where some value is NaN."""
    match list(condition.terms.items()):
        case [(monomial, float(1.0))]:
            factors = [factor for factor, _ in monomial]
            return all(item.operation == RowOperation.EQUAL and len(set(item.arguments)) == 1 for item in factors)
    return False


def build_nan_test(value: Expression) -> Expression:
    return ZERO if value.bounds.is_finite else 1 - build_call(RowOperation.EQUAL, value, value)


def switch(condition: Expression, if_true: Expression, if_false: Expression) -> Expression:
    if if_true == if_false:
        return if_true
    if not if_true.terms and _vanishes_with(if_false, condition):
        return if_false
    if isinstance(mask := condition.constant, float):
        return if_true if mask else if_false
    if mask is not None and if_true.bounds.is_finite and if_false.bounds.is_finite:
        return if_true * (mask != 0) + if_false * (mask == 0)
    return build_call(RowOperation.SWITCH, condition, if_true, if_false)


def _vanishes_with(value: Expression, condition: Expression) -> bool:
    """Whether `condition` is d == 0 and `value` is a constant multiple of d."""
    arguments = condition.get_arguments(RowOperation.EQUAL)
    if not arguments or arguments[0].terms or arguments[1].terms.keys() != value.terms.keys():
        return False
    monomial, weight = next(iter(arguments[1].terms.items()))
    return (
        isinstance(weight, float)
        and value.bounds.is_finite
        and value == arguments[1] * (value.terms[monomial] / weight)
    )


def build_constraint(condition: Expression) -> Expression:
    """Return 0 where `condition` holds, and −∞ elsewhere."""
    return switch(condition, ZERO, NEGATIVE_INFINITY)


def absolute(value: Expression) -> Expression:
    return value if value.is_nonnegative else -value if (-value).is_nonnegative else build_call(RowOperation.ABS, value)


def maximum(left: Expression, right: Expression) -> Expression:
    for larger, smaller in ((left, right), (right, left)):
        if build_comparison(RowOperation.LESS_EQUAL, smaller, larger).is_equal_to(1):
            return larger
    return build_call(RowOperation.MAXIMUM, left, right)


def minimum(left: Expression, right: Expression) -> Expression:
    return -maximum(-left, -right)


def expand_normal_interval(upper: Expression, lower: Expression) -> Expression:
    """Return log(Φ(upper) − Φ(lower)), with the interval reflected into the lower tail, where nothing underflows."""
    near, far = (build_call(RowOperation.LOG_NORMAL_CDF, minimum(*ends)) for ends in ((upper, -lower), (lower, -upper)))
    return near + log1mexp(far - near)
