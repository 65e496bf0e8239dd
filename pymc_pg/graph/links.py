"""Follow a linear predictor through the many ways of writing the logit, log and softmax links."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.scalar as ps

from pymc_pg.graph.algebra import as_affine, as_form, as_nodes, compute_logarithm
from pymc_pg.graph.forms import LinearCombination, LogSigmoids
from pymc_pg.graph.scalars import TapeBuilder
from pymc_pg.graph.values import (
    Exponential,
    ExponentialSum,
    LogNormalizer,
    LogSimplex,
    NegatedProbability,
    Normalizer,
    NoRuleError,
    Probability,
    Simplex,
    is_constant,
)
from pymc_pg.numerics.arrays import list_entries


def _get_exponent(tape: TapeBuilder, value: Any) -> LinearCombination:
    """The logarithm of an exponential, or of a value that is free of the coefficients and proved positive."""
    if isinstance(value, Exponential):
        return value.parts[0]
    if not (np.all(np.asarray(value) > 0) if is_constant(value) else tape.are_positive(as_nodes(tape, value))):
        raise NoRuleError
    return as_form(compute_logarithm(tape, value))


def _equals_number(number: float, value: Any, other: Any) -> bool:
    """Whether `value` is `number` throughout, and leaves the shape of `other` alone."""
    fits = is_constant(value) and np.broadcast_shapes(np.shape(value), np.shape(other)) == np.shape(other)
    return fits and bool(np.all(value == number))


def _follow_sum(tape: TapeBuilder, a: Any, b: Any) -> Any:
    for first, second in ((a, b), (b, a)):
        if isinstance(second, NegatedProbability) and _equals_number(1, first, second):
            return Probability.from_forms(-second.parts[0])
    shape = np.broadcast_shapes(np.shape(a), np.shape(b))
    return ExponentialSum.from_forms(
        _get_exponent(tape, a).broadcast_to(shape), _get_exponent(tape, b).broadcast_to(shape)
    )


def _follow_difference(tape: TapeBuilder, a: Any, b: Any) -> Any:
    if isinstance(b, LogNormalizer):
        return _follow_log(tape, _build_simplex(as_affine(a), Normalizer(b.parts, b.index)))
    return _follow_sum(tape, a, _follow_negation(tape, b))


def _follow_negation(tape: TapeBuilder, value: Any) -> Any:
    if not isinstance(value, Probability):
        raise NoRuleError
    return NegatedProbability(value.parts)


def _follow_product(tape: TapeBuilder, a: Any, b: Any) -> Any:
    for first, second in ((a, b), (b, a)):
        if _equals_number(1, first, second):
            return second
        if isinstance(first, Exponential) and isinstance(second, Probability):
            return _follow_quotient(tape, first, _follow_sum(tape, 1.0, Exponential.from_forms(-second.parts[0])))
    return Exponential.from_forms(_get_exponent(tape, a) + _get_exponent(tape, b))


def _follow_quotient(tape: TapeBuilder, numerator: Any, denominator: Any) -> Any:
    if _equals_number(1, denominator, numerator):
        return numerator
    if isinstance(numerator, Probability) and isinstance(denominator, Probability):
        (logit,), (other,) = numerator.parts, denominator.parts
        if logit.shape == other.shape and logit.is_equal_to(-other):
            return Exponential.from_forms(logit)
    top = _get_exponent(tape, numerator)
    if isinstance(denominator, Normalizer):
        return _build_simplex(top, denominator)
    if not isinstance(denominator, ExponentialSum):
        return Exponential.from_forms(top - _get_exponent(tape, denominator))
    for first, second in (denominator.parts, denominator.parts[::-1]):
        if top.is_equal_to(first):
            return Probability.from_forms((first - second).broadcast_to(np.broadcast_shapes(top.shape, first.shape)))
    raise NoRuleError


def _build_simplex(top: LinearCombination, total: Normalizer) -> Simplex:
    """exp(top) / total, if the logits of `total` lie along some axis of `top`."""
    shape, class_count = np.broadcast_shapes(top.shape, total.shape), total.class_count
    for axis in np.flatnonzero(np.equal(shape, class_count)):
        index = total.index // class_count * class_count + np.indices(shape, sparse=True)[axis]
        index = np.broadcast_to(index, shape)
        if top.is_equal_to(total.parts[0].take(index)):
            return Simplex(total.parts, index)
    raise NoRuleError


def _follow_power(tape: TapeBuilder, base: Any, exponent: Any) -> Any:
    if is_constant(exponent) and _equals_number(-1, exponent, base):
        return _follow_quotient(tape, 1.0, base)
    if not (is_constant(exponent) and isinstance(base, Exponential)):
        raise NoRuleError
    return Exponential.from_forms(
        base.parts[0].broadcast_to(np.broadcast_shapes(base.shape, np.shape(exponent))).scale_elements(exponent)
    )


def _follow_exp(tape: TapeBuilder, value: Any) -> Any:
    if isinstance(value, LogSimplex):
        return Simplex(value.parts, value.index)
    (matrix, blocks), *others = as_form(value).terms
    if others or not isinstance(blocks, LogSigmoids):
        return Exponential.from_forms(as_affine(value))
    rows, columns, weights = list_entries(matrix)
    if not np.array_equal(rows, np.arange(value.size)) or (weights != 1).any():
        raise NoRuleError
    is_negated, indices = np.divmod(columns.reshape(value.shape), blocks.logit.size)
    return Probability.from_forms(blocks.logit.take(np.asarray(indices)).scale_elements(1 - 2 * is_negated))


def _log_sigmoid(logit: LinearCombination) -> LinearCombination:
    return LinearCombination.from_blocks(logit.shape, LogSigmoids(logit.reshape(logit.size)))


def _follow_log(tape: TapeBuilder, value: Any) -> Any:
    if isinstance(value, Probability):
        return _log_sigmoid(value.parts[0])
    if isinstance(value, Simplex | Normalizer):
        return (LogSimplex if isinstance(value, Simplex) else LogNormalizer)(value.parts, value.index)
    if isinstance(value, ExponentialSum):
        first, second = sorted(value.parts, key=lambda part: not part.is_constant)
        return first - _log_sigmoid(first - second)
    return _get_exponent(tape, value)


def _follow_clip(tape: TapeBuilder, value: Any, lower: Any, upper: Any) -> Any:
    reached = fold_comparison(np.less, value, lower) | fold_comparison(np.greater, value, upper)
    if reached.any() or reached.shape != value.shape:
        raise NoRuleError
    return value


RULES: dict[type, Callable[..., Any]] = {
    ps.Exp: _follow_exp,
    ps.Softplus: lambda tape, value: -_log_sigmoid(-as_affine(value)),
    ps.Clip: _follow_clip,
    ps.Sigmoid: lambda tape, value: Probability.from_forms(as_affine(value)),
    ps.Add: _follow_sum,
    ps.Sub: _follow_difference,
    ps.Neg: _follow_negation,
    ps.Mul: _follow_product,
    ps.TrueDiv: _follow_quotient,
    ps.Reciprocal: lambda tape, value: _follow_quotient(tape, 1.0, value),
    ps.Pow: _follow_power,
    ps.Log: _follow_log,
    ps.Log1p: lambda tape, value: _follow_log(tape, _follow_sum(tape, 1.0, value)),
}


def fold_comparison(relation: Callable[[Any, Any], Any], a: Any, b: Any) -> np.ndarray:
    """Compare with a constant that lies outside a value's range, as guards against rounding do.

    The guards never fire in exact arithmetic, where a probability lies strictly between 0 and 1.
    """
    value, bound = (b, a) if is_constant(a) else (a, b)
    if not is_constant(bound):
        raise NoRuleError
    if isinstance(value, Probability | Simplex):
        lower, upper, inside = 0.0, 1.0, 0.5
    elif isinstance(value, Exponential | ExponentialSum | Normalizer):
        lower, upper, inside = 0.0, np.inf, 1.0
    elif isinstance(value, LinearCombination):
        lower, upper, inside = -np.inf, np.inf, 0.0
    else:
        raise NoRuleError
    if not np.all((bound <= lower) | (bound >= upper)):
        raise NoRuleError
    typical = np.full(value.shape, inside)
    return np.asarray(relation(bound, typical) if value is b else relation(typical, bound))
