"""Recognize PyMC's own numerical formulas in a graph, and replace each by the function that it computes.

They switch between branches to keep their digits, which would hide the function from the identities. Each
pattern is built by calling PyMC, so one that changes there stops matching, and is then expanded as written.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import dist_math
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from pymc_pg.graph.numeric import evaluate_outputs
from pymc_pg.graph.rowwise.expression import ZERO, Expression
from pymc_pg.graph.rowwise.functions import NEGATIVE_INFINITY, build_call, log
from pymc_pg.graph.rowwise.piecewise import absolute, build_comparison, switch
from pymc_pg.numerics.row_operations import RowOperation


class Idiom(NamedTuple):
    """A graph of scalars, and the same function of expressions."""

    pattern: Variable
    inputs: Sequence[Variable]
    build: Callable[..., Expression]


def match_idiom(variable: Variable) -> tuple[Callable[..., Expression], list[Variable]] | None:
    """Return the function that the output of an Elemwise computes and its inputs, which broadcast as in NumPy."""
    for pattern, inputs, build in _build_idioms().get(type(variable.owner.op.scalar_op), ()):
        bindings: dict[Variable, Variable] = {}
        if _unify_pattern(pattern, variable, bindings):
            return build, [bindings[source] for source in inputs]
    return None


def _unify_pattern(pattern: Variable, variable: Variable, bindings: dict[Variable, Variable]) -> bool:
    while variable.owner and isinstance(variable.owner.op, DimShuffle) and variable.owner.op.is_left_expand_dims:
        variable = variable.owner.inputs[0]
    if (expected := _fold_pattern(pattern)) is not None:
        return _fold_constant(variable) == expected
    if pattern.owner is None:
        return _are_equal(bindings.setdefault(pattern, variable), variable)
    node = variable.owner
    return (
        node is not None
        and isinstance(node.op, Elemwise)
        and type(node.op.scalar_op) is type(pattern.owner.op.scalar_op)
        and len(node.inputs) == len(pattern.owner.inputs)
        and all(_unify_pattern(*pair, bindings) for pair in zip(pattern.owner.inputs, node.inputs, strict=True))
    )


def _fold_constant(variable: Variable) -> float | None:
    """Return the value of an elementwise function of single constants, which a template may have folded already."""
    if isinstance(variable, Constant):
        return float(variable.data.item()) if variable.data.size == 1 else None
    node = variable.owner
    if node is None or not isinstance(node.op, Elemwise | DimShuffle):
        return None
    is_constant = all(_fold_constant(source) is not None for source in node.inputs)
    return float(evaluate_outputs([variable], {})[0].item()) if is_constant else None


_fold_pattern = cache(_fold_constant)


def _are_equal(left: Variable, right: Variable) -> bool:
    are_constants = isinstance(left, Constant) and isinstance(right, Constant)
    return left is right or (are_constants and np.array_equal(left.data, right.data))


def _build_normal_log_survival(z: Expression) -> Expression:
    return build_call(RowOperation.LOG_NORMAL_CDF, -z)


def _build_normal_log_interval(mu: Expression, sigma: Expression, upper: Expression, lower: Expression) -> Expression:
    upper_cdf, lower_cdf = (build_call(RowOperation.NORMAL_CDF, (end - mu) * sigma**-1) for end in (upper, lower))
    return log(upper_cdf - lower_cdf)


def _build_negative_binomial(count: Expression, alpha: Expression, p: Expression) -> Expression:
    """PyMC switches to the Poisson limit for a huge `alpha`, where LOG_RISING is still accurate."""
    log_choose = build_call(RowOperation.LOG_RISING, alpha, count) - build_call(RowOperation.LOG_GAMMA, count + 1.0)
    if (log_failure := log(1 - p)).is_equal_to(-np.inf):  # the mean is zero
        return switch(build_comparison(RowOperation.EQUAL, count, ZERO), ZERO, NEGATIVE_INFINITY)
    return log_choose + count * log_failure + alpha * log(p)


def _build_asymmetric_laplace(value: Expression, b: Expression, kappa: Expression, mu: Expression) -> Expression:
    half_sum, half_difference = ((kappa + kappa**-1 * sign) * 0.5 for sign in (1.0, -1.0))
    residual = (value - mu) * b
    return log(b) - log(half_sum * 2.0) - half_sum * absolute(residual) - half_difference * residual


@cache
def _build_idioms() -> dict[type, list[Idiom]]:
    """Return the idioms by the scalar Op of their output."""
    a, b, c, d = (pt.dscalar() for _ in range(4))
    negative_binomial = pm.NegativeBinomial.logp(a, b, c).owner.inputs[0].owner.inputs[2]
    idioms = [
        Idiom(dist_math._std_normal_lccdf(a), [a], _build_normal_log_survival),
        Idiom(dist_math.log_diff_normal_cdf(a, b, c, d), [a, b, c, d], _build_normal_log_interval),
        Idiom(negative_binomial, [a, b, c], _build_negative_binomial),
        Idiom(pm.AsymmetricLaplace.logp(a, b, c, d).owner.inputs[0], [a, b, c, d], _build_asymmetric_laplace),
    ]
    by_operation: dict[type, list[Idiom]] = {}
    for idiom in idioms:
        by_operation.setdefault(type(idiom.pattern.owner.op.scalar_op), []).append(idiom)
    return by_operation
