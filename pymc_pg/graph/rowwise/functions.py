"""Smooth elementwise functions of expressions, with the identities that keep their digits and expose densities."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from scipy import special

from pymc_pg.graph.rowwise.bounds import holds_everywhere
from pymc_pg.graph.rowwise.expression import (
    ZERO,
    Expression,
    Factor,
    SplitRowsError,
    apply_operation,
    are_opposite,
    as_expression,
    collect_terms,
    split_monomial,
)
from pymc_pg.numerics.row_operations import RowOperation

MAX_INTEGER_POWER = 16
NEGATIVE_INFINITY = as_expression(-math.inf)

_NUMPY_FUNCTIONS: dict[RowOperation, Callable[..., Any]] = {
    RowOperation.EXP: np.exp,
    RowOperation.LOG: np.log,
    RowOperation.SIGMOID: special.expit,
    RowOperation.LOG_SIGMOID: special.log_expit,
    RowOperation.NORMAL_CDF: special.ndtr,
    RowOperation.LOG_NORMAL_CDF: special.log_ndtr,
    RowOperation.LOG1MEXP: lambda a: np.where(a > -1, np.log(-np.expm1(a)), np.log1p(-np.exp(a))),
    RowOperation.LOG_ADD_EXP: np.logaddexp,
    RowOperation.LOG_GAMMA: special.gammaln,
    RowOperation.LOG_RISING: lambda a, b: np.where(b == 0, 0, special.gammaln(b) - special.betaln(a, b)),
    RowOperation.LOG_GAMMA_CDF: lambda a, b: np.log(special.gammainc(a, b)),
    RowOperation.LOG_BETA_CDF: lambda a, b, c: np.log(special.betainc(a, b, c)),
    RowOperation.POWER: np.power,
    RowOperation.ABS: np.abs,
    RowOperation.MAXIMUM: np.maximum,
    RowOperation.LESS: np.less,
    RowOperation.LESS_EQUAL: np.less_equal,
    RowOperation.EQUAL: np.equal,
    RowOperation.SWITCH: np.where,
    RowOperation.SIN: np.sin,
    RowOperation.COS: np.cos,
    RowOperation.ARCTAN: np.arctan,
    RowOperation.FLOOR: np.floor,
}
_LOGARITHMS = {RowOperation.SIGMOID: RowOperation.LOG_SIGMOID, RowOperation.NORMAL_CDF: RowOperation.LOG_NORMAL_CDF}


def build_call(operation: RowOperation, *arguments: Expression) -> Expression:
    """Return a call of `operation`, or its value if the arguments are constant."""
    constants = [argument.constant for argument in arguments]
    if any(constant is None for constant in constants):
        return apply_operation(operation, *arguments)
    return as_expression(_NUMPY_FUNCTIONS[operation](*constants))


def exp(value: Expression) -> Expression:
    for operation, logarithm in _LOGARITHMS.items():
        if arguments := value.get_arguments(logarithm):
            return build_call(operation, *arguments)
    if (arguments := value.get_arguments(RowOperation.LOG1MEXP)) and value.bounds.is_finite:
        return 1 - exp(*arguments)
    if (arguments := value.get_arguments(RowOperation.LOG)) and arguments[0].is_nonnegative:
        return arguments[0]
    if arguments := value.get_arguments(RowOperation.LOG_NORMAL_INTERVAL):
        return build_call(RowOperation.NORMAL_CDF, arguments[0]) - build_call(RowOperation.NORMAL_CDF, arguments[1])
    return build_call(RowOperation.EXP, value)


def list_terms(value: Expression) -> list[Expression]:
    return [Expression({monomial: weight}) for monomial, weight in value.terms.items()]


def log(value: Expression) -> Expression:
    if value.constant is not None:
        return build_call(RowOperation.LOG, value)
    summands = list_terms(value)
    if len(summands) == 1:
        return _log_product(value)
    if factors := factor_out_predictors(value):
        return log(factors[0]) + log(factors[1])
    has_exponential = has_exponential_factor(value)
    if has_exponential and all(summand.is_nonnegative for summand in summands):
        return log_add_exp(*map(log, summands))
    for first, second in (summands, summands[::-1]) if len(summands) == 2 else ():
        if first.is_positive and (-second).is_positive:
            if pair := match_cdf_difference(first, second):
                return log(first * pair[0] ** -1) + _log_cdf_difference(*pair)
            if has_exponential:
                return log(first) + log1mexp(log(-second) - log(first))
    return build_call(RowOperation.LOG, value)


def has_exponential_factor(value: Expression) -> bool:
    factors = (factor for monomial in value.terms for factor, _ in monomial)
    return any(factor.operation == RowOperation.EXP and not factor.is_predictor_free for factor in factors)


def factor_out_predictors(value: Expression) -> tuple[Expression, Expression] | None:
    """Write a sum as a positive product of the predictors times a predictor-free sum, if it is one."""
    free_parts, varying_parts = zip(*map(split_monomial, value.terms), strict=True) if value.terms else ((), ())
    if (
        len(set(varying_parts)) != 1
        or not varying_parts[0]
        or not (common := Expression({varying_parts[0]: 1.0})).is_positive
    ):
        return None
    return common, collect_terms(zip(free_parts, value.terms.values(), strict=True))


def _log_product(value: Expression) -> Expression:
    """The logarithm of one term. Factors whose sign is unknown stay under one logarithm."""
    ((monomial, weight),) = value.terms.items()
    if isinstance(weight, np.ndarray) and len(np.unique(signs := np.sign(weight))) > 1:
        raise SplitRowsError(signs)
    total, unsigned = build_call(RowOperation.LOG, as_expression(abs(weight))), as_expression(np.sign(weight))
    for factor, power in monomial:
        if Expression.from_factor(factor).is_nonnegative or factor.operation == RowOperation.EXP:
            total += _log_factor(factor) * float(power)
        else:
            unsigned *= Expression({((factor, power),): 1.0})
    return total + build_call(RowOperation.LOG, unsigned)


def _log_factor(factor: Factor) -> Expression:
    if factor.operation == RowOperation.EXP:
        return factor.arguments[0]
    if factor.operation == RowOperation.IDENTITY:
        return log(*factor.arguments)
    if factor.operation in _LOGARITHMS:
        return build_call(_LOGARITHMS[factor.operation], *factor.arguments)
    return build_call(RowOperation.LOG, Expression.from_factor(factor))


def match_cdf_difference(first: Expression, second: Expression) -> tuple[Expression, Expression] | None:
    """Return F(a) and F(b), if `first` + `second` is w (F(a) − F(b)) for one distribution function F and w > 0."""
    match [*first.terms.items(), *second.terms.items()]:
        case [(((upper, 1),), weight), (((lower, 1),), opposite)] if upper.operation == lower.operation:
            if upper.operation in _LOGARITHMS and are_opposite(weight, opposite) and holds_everywhere(weight > 0):
                return Expression.from_factor(upper), Expression.from_factor(lower)
    return None


def _log_cdf_difference(upper: Expression, lower: Expression) -> Expression:
    """σ(a) − σ(b) = σ(a) σ(−b) (1 − exp(b − a)), so a cumulative logit row is two logistic rows."""
    if arguments := upper.get_arguments(RowOperation.SIGMOID) + lower.get_arguments(RowOperation.SIGMOID):
        return log(upper) + log(1 - lower) + log1mexp(arguments[1] - arguments[0])
    ends = upper.get_arguments(RowOperation.NORMAL_CDF) + lower.get_arguments(RowOperation.NORMAL_CDF)
    return apply_operation(RowOperation.LOG_NORMAL_INTERVAL, *ends)


def log1mexp(value: Expression) -> Expression:
    """log(1 − exp(value))."""
    if (arguments := value.get_arguments(RowOperation.LOG1MEXP)) and (-arguments[0]).is_nonnegative:
        return arguments[0]
    for logarithm in _LOGARITHMS.values():
        if arguments := value.get_arguments(logarithm):
            return build_call(logarithm, -arguments[0])
    return build_call(RowOperation.LOG1MEXP, value)


def log_add_exp(*values: Expression) -> Expression:
    def add_pair(left: Expression, right: Expression) -> Expression:
        if not (left.is_affine and right.is_affine and left.bounds.is_finite and right.bounds.is_finite):
            return build_call(RowOperation.LOG_ADD_EXP, left, right)
        base, other = (right, left) if right.is_predictor_free else (left, right)
        return base - build_call(RowOperation.LOG_SIGMOID, base - other)

    possible = [value for value in values if not value.is_equal_to(-math.inf)]
    return reduce(add_pair, possible) if possible else NEGATIVE_INFINITY


def log_softmax(chosen: Expression, *others: Expression) -> Expression:
    """The log probability of the class whose logit is `chosen`."""
    others = tuple(other for other in others if not other.is_equal_to(-math.inf))
    logits = (chosen, *others)
    if chosen.is_equal_to(-math.inf) or not others:
        return chosen if others else ZERO
    if len(others) == 1:
        return build_call(RowOperation.LOG_SIGMOID, chosen - others[0])
    if all(logit.is_affine for logit in logits) and not all(logit.is_predictor_free for logit in logits):
        return apply_operation(RowOperation.LOG_SOFTMAX, *logits)
    return chosen - log_add_exp(*logits)


def reciprocal(value: Expression) -> Expression:
    """1 / (A + B) = σ(log A − log B) / A, for positive A and B with affine logarithms."""
    summands = list_terms(value)
    if len(summands) == 2 and not value.is_predictor_free and all(summand.is_nonnegative for summand in summands):
        first, second = sorted(summands, key=lambda summand: not summand.is_predictor_free)
        if (logit := log(first) - log(second)).is_affine and logit.bounds.is_finite:
            return build_call(RowOperation.SIGMOID, logit) * first**-1
    return value**-1


def power(base: Expression, exponent: Expression) -> Expression:
    number = exponent.constant
    if isinstance(number, float) and number.is_integer() and abs(number) <= MAX_INTEGER_POWER:
        return base ** int(number) if number >= 0 else reciprocal(base) ** int(-number)
    if number is not None and base.constant is not None:
        return build_call(RowOperation.POWER, base, exponent)
    if base.is_nonnegative and not base.is_positive:
        lower, upper, *_ = base.bounds
        if np.ptp(is_zero := np.asarray((lower == 0) & (upper == 0), int)):
            raise SplitRowsError(is_zero)
    if base.is_positive or (exponent.is_positive and base.is_nonnegative):
        return exp(exponent * log(base))
    return build_call(RowOperation.POWER, base, exponent)


def log_gamma_cdf(shape: Expression, value: Expression) -> Expression:
    return log1mexp(-value) if shape.is_equal_to(1) else build_call(RowOperation.LOG_GAMMA_CDF, shape, value)


def log_beta_cdf(alpha: Expression, beta: Expression, value: Expression) -> Expression:
    if beta.is_equal_to(1):
        return alpha * log(value)
    return build_call(RowOperation.LOG_BETA_CDF, alpha, beta, value)
