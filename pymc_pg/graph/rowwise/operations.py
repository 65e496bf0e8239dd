"""The function of expressions that each of PyTensor's scalar Ops and reductions computes."""

import math
import operator
from collections.abc import Callable
from functools import reduce

import pytensor.scalar as ps
from pytensor.tensor import math as tensor_math
from pytensor.tensor.special import LogSumExp

from pymc_pg.graph.rowwise.expression import ZERO, Expression, as_expression
from pymc_pg.graph.rowwise.functions import (
    build_call,
    exp,
    log,
    log1mexp,
    log_add_exp,
    log_beta_cdf,
    log_gamma_cdf,
    power,
    reciprocal,
)
from pymc_pg.graph.rowwise.piecewise import absolute, build_comparison, build_nan_test, maximum, minimum, switch
from pymc_pg.numerics.row_operations import RowOperation


def _clip_value(value: Expression, lower: Expression, upper: Expression) -> Expression:
    """PyTensor tests the lower bound first, which matters if the bounds cross."""
    if build_comparison(RowOperation.LESS_EQUAL, lower, upper).is_equal_to(1):
        return maximum(minimum(value, upper), lower)
    capped = switch(build_comparison(RowOperation.LESS, upper, value), upper, value)
    return switch(build_comparison(RowOperation.LESS, value, lower), lower, capped)


def _compute_gamma(value: Expression) -> Expression:
    """Γ(x) is negative where x is negative and its floor is odd."""
    magnitude = exp(build_call(RowOperation.LOG_GAMMA, value))
    if value.is_nonnegative:
        return magnitude
    return magnitude * build_call(RowOperation.COS, minimum(build_call(RowOperation.FLOOR, value), ZERO) * math.pi)


def _compute_sign(value: Expression) -> Expression:
    sign = build_comparison(RowOperation.LESS, ZERO, value) - build_comparison(RowOperation.LESS, value, ZERO)
    return switch(build_nan_test(value), value, sign)


def _build_infinity_test(value: Expression) -> Expression:
    return build_comparison(RowOperation.EQUAL, absolute(value), as_expression(math.inf))


def _compute_erfc(value: Expression) -> Expression:
    return build_call(RowOperation.NORMAL_CDF, value * -math.sqrt(2)) * 2.0


def _bind_operation(function: Callable[..., Expression], operation: RowOperation) -> Callable[..., Expression]:
    return lambda *arguments: function(operation, *arguments)


# The operands of AND, OR, XOR and Invert must be Boolean.
SCALAR_FUNCTIONS: dict[type, Callable[..., Expression]] = {
    ps.Add: lambda *terms: reduce(operator.add, terms),
    ps.Sub: operator.sub,
    ps.Neg: operator.neg,
    ps.Mul: lambda *factors: reduce(operator.mul, factors),
    ps.TrueDiv: lambda a, b: a * reciprocal(b),
    ps.Reciprocal: reciprocal,
    ps.Sqr: lambda a: a**2,
    ps.Sqrt: lambda a: power(a, as_expression(0.5)),
    ps.Pow: power,
    ps.Exp: exp,
    ps.Exp2: lambda a: exp(a * math.log(2)),
    ps.Expm1: lambda a: exp(a) - 1.0,
    ps.Log: log,
    ps.Log2: lambda a: log(a) * (1 / math.log(2)),
    ps.Log10: lambda a: log(a) * (1 / math.log(10)),
    ps.Log1p: lambda a: log(a + 1.0),
    ps.Log1mexp: log1mexp,
    ps.Sigmoid: _bind_operation(build_call, RowOperation.SIGMOID),
    ps.Softplus: lambda a: -build_call(RowOperation.LOG_SIGMOID, -a),
    ps.Tanh: lambda a: build_call(RowOperation.SIGMOID, a * 2.0) * 2.0 - 1.0,
    ps.Cosh: lambda a: (exp(a) + exp(-a)) * 0.5,
    ps.Sinh: lambda a: (exp(a) - exp(-a)) * 0.5,
    ps.Erf: lambda a: _compute_erfc(-a) - 1.0,
    ps.Erfc: _compute_erfc,
    ps.Erfcx: lambda a: exp(a**2 + log(_compute_erfc(a))),
    ps.Gamma: _compute_gamma,
    ps.GammaLn: _bind_operation(build_call, RowOperation.LOG_GAMMA),
    ps.GammaInc: lambda a, b: exp(log_gamma_cdf(a, b)),
    ps.GammaIncC: lambda a, b: exp(log1mexp(log_gamma_cdf(a, b))),
    ps.BetaInc: lambda a, b, c: exp(log_beta_cdf(a, b, c)),
    ps.Sin: _bind_operation(build_call, RowOperation.SIN),
    ps.Cos: _bind_operation(build_call, RowOperation.COS),
    ps.ArcTan: _bind_operation(build_call, RowOperation.ARCTAN),
    ps.Floor: _bind_operation(build_call, RowOperation.FLOOR),
    ps.Abs: absolute,
    ps.Sign: _compute_sign,
    ps.Maximum: maximum,
    ps.Minimum: minimum,
    ps.Clip: _clip_value,
    ps.LT: _bind_operation(build_comparison, RowOperation.LESS),
    ps.LE: _bind_operation(build_comparison, RowOperation.LESS_EQUAL),
    ps.GT: lambda a, b: build_comparison(RowOperation.LESS, b, a),
    ps.GE: lambda a, b: build_comparison(RowOperation.LESS_EQUAL, b, a),
    ps.EQ: _bind_operation(build_comparison, RowOperation.EQUAL),
    ps.NEQ: lambda a, b: 1 - build_comparison(RowOperation.EQUAL, a, b),
    ps.IsNan: build_nan_test,
    ps.IsInf: _build_infinity_test,
    ps.AND: operator.mul,
    ps.OR: lambda a, b: 1 - (1 - a) * (1 - b),
    ps.XOR: lambda a, b: (a - b) ** 2,
    ps.Invert: lambda a: 1 - a,
}
REDUCTIONS: dict[type, Callable[..., Expression]] = {
    tensor_math.Sum: SCALAR_FUNCTIONS[ps.Add],
    tensor_math.Prod: SCALAR_FUNCTIONS[ps.Mul],
    tensor_math.All: SCALAR_FUNCTIONS[ps.Mul],
    tensor_math.Any: lambda *values: reduce(SCALAR_FUNCTIONS[ps.OR], values),
    tensor_math.Max: lambda *values: reduce(maximum, values),
    tensor_math.Min: lambda *values: reduce(minimum, values),
    LogSumExp: log_add_exp,
}
