"""Evaluate a graph without the cancellation and underflow of expressions such as log(1 − sigmoid(x)).

PyMC's formulas rely on PyTensor's rewrites for that. Here a number is instead held as base + sign · exp(log_size),
so that a probability keeps its distance from both 0 and 1, however small that is.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.elemwise import Elemwise
from scipy import special

from pymc_pg.graph.algebra import list_positions
from pymc_pg.graph.numeric import Evaluator, get_inner_graph, perform_node
from pymc_pg.graph.rules.indexing import IDENTITY_OPS, MOVING_OPS
from pymc_pg.numerics.arrays import Floats


@dataclass(frozen=True)
class WideFloats:
    """An array of the numbers `base` + `sign` · exp(`log_size`). The three fields have one shape."""

    base: Floats
    sign: Floats
    log_size: Floats

    @classmethod
    def from_fields(cls, base: Any, sign: Any, log_size: Any) -> Self:
        return cls(*np.broadcast_arrays(*(np.asarray(field, np.float64) for field in (base, sign, log_size))))

    @property
    def fields(self) -> tuple[Floats, Floats, Floats]:
        return self.base, self.sign, self.log_size

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def get_remainder(self) -> WideFloats:
        """The number minus its base."""
        return WideFloats.from_fields(0, self.sign, self.log_size)

    def absorb_base(self) -> WideFloats:
        """The same number, with a base of 0."""
        return _add_wide(WideFloats.from_fields(0, np.sign(self.base), np.log(np.abs(self.base))), self.get_remainder())


def _to_wide(value: Any) -> WideFloats:
    return value if isinstance(value, WideFloats) else WideFloats.from_fields(value, 0, -np.inf)


def _to_array(value: Any) -> Any:
    return np.asarray(value.base + value.sign * np.exp(value.log_size)) if isinstance(value, WideFloats) else value


def _select_wide(condition: Any, a: WideFloats, b: WideFloats) -> WideFloats:
    return WideFloats.from_fields(*(np.where(condition, *pair) for pair in zip(a.fields, b.fields, strict=True)))


def _add_wide(a: WideFloats, b: WideFloats) -> WideFloats:
    larger, smaller = np.maximum(a.log_size, b.log_size), np.minimum(a.log_size, b.log_size)
    gap = np.where(smaller == -np.inf, -np.inf, smaller - larger)
    growth = np.where(a.sign * b.sign < 0, np.log(-np.expm1(gap)), np.log1p(np.exp(gap)))
    return WideFloats.from_fields(a.base + b.base, np.where(a.log_size >= b.log_size, a.sign, b.sign), larger + growth)


def _negate_wide(a: WideFloats) -> WideFloats:
    return WideFloats(-a.base, -a.sign, a.log_size)


def _subtract_wide(a: WideFloats, b: WideFloats) -> WideFloats:
    return _add_wide(a, _negate_wide(b))


def _multiply_wide(a: WideFloats, b: WideFloats) -> WideFloats:
    total = b.absorb_base()
    first = WideFloats.from_fields(a.base * b.base, np.sign(a.base) * b.sign, np.log(np.abs(a.base)) + b.log_size)
    product = _add_wide(first, WideFloats.from_fields(0, a.sign * total.sign, a.log_size + total.log_size))
    return _select_wide(np.isfinite(a.base) & np.isfinite(b.base), product, _to_wide(_to_array(a) * _to_array(b)))


def _divide_wide(a: WideFloats, b: WideFloats) -> WideFloats:
    numerator, denominator, difference = a.absorb_base(), b.absorb_base(), _subtract_wide(a, b).absorb_base()
    near_one = WideFloats.from_fields(1, difference.sign * denominator.sign, difference.log_size - denominator.log_size)
    ratio = WideFloats.from_fields(0, numerator.sign * denominator.sign, numerator.log_size - denominator.log_size)
    ratio = _select_wide(np.isfinite(denominator.log_size), ratio, _to_wide(_to_array(a) / _to_array(b)))
    return _select_wide(near_one.log_size < -1, near_one, ratio)


def _compute_log(a: WideFloats) -> Floats:
    total, distance = a.absorb_base(), _to_array(_subtract_wide(a, _to_wide(1.0)))
    return np.where(np.abs(distance) < 0.5, np.log1p(distance), total.log_size + np.log(total.sign))


def _compute_exp(a: WideFloats) -> WideFloats:
    exponent, total = _to_array(a), a.absorb_base()
    near_one = WideFloats.from_fields(1, total.sign, total.log_size + np.log(special.exprel(exponent)))
    return _select_wide(np.abs(exponent) < 0.5, near_one, WideFloats.from_fields(0, 1, exponent))


def _compute_power(a: WideFloats, b: WideFloats) -> WideFloats:
    log_power = _compute_log(a) * _to_array(b)
    return _select_wide(
        np.isfinite(log_power), _compute_exp(_to_wide(log_power)), _to_wide(_to_array(a) ** _to_array(b))
    )


def _build_cdf(log_cdf: Callable[[Floats], Floats], argument: Floats) -> WideFloats:
    """The CDF of a distribution that is symmetric about 0."""
    return WideFloats.from_fields(argument > 0, np.where(argument > 0, -1, 1), log_cdf(-np.abs(argument)))


def _compute_erfc(a: WideFloats) -> WideFloats:
    return _multiply_wide(_to_wide(2.0), _build_cdf(special.log_ndtr, -math.sqrt(2) * _to_array(a)))


def _build_comparison(relation: np.ufunc) -> Callable[[WideFloats, WideFloats], Any]:
    def compare_wide(a: WideFloats, b: WideFloats) -> Any:
        difference = _subtract_wide(a, b).absorb_base()
        sign = np.where(difference.log_size == -np.inf, 0, difference.sign)
        return np.where(difference.log_size < np.inf, relation(sign, 0), relation(_to_array(a), _to_array(b)))

    return compare_wide


def _clip_wide(a: WideFloats, lower: WideFloats, upper: WideFloats) -> WideFloats:
    return _select_wide(
        _build_comparison(np.less)(a, lower), lower, _select_wide(_build_comparison(np.greater)(a, upper), upper, a)
    )


# These produce wide numbers, and the others only keep them wide.
_WIDENING_FUNCTIONS: dict[type, Callable[..., Any]] = {
    ps.Exp: _compute_exp,
    ps.Sigmoid: lambda a: _build_cdf(special.log_expit, _to_array(a)),
    ps.Erfc: _compute_erfc,
    ps.Erf: lambda a: _subtract_wide(_to_wide(1.0), _compute_erfc(a)),
    ps.Tanh: lambda a: _subtract_wide(
        _multiply_wide(_to_wide(2.0), _build_cdf(special.log_expit, 2 * _to_array(a))), _to_wide(1.0)
    ),
    ps.Expm1: lambda a: _subtract_wide(_compute_exp(a), _to_wide(1.0)),
    ps.Pow: _compute_power,
}
_FUNCTIONS: dict[type, Callable[..., Any]] = {
    **_WIDENING_FUNCTIONS,
    ps.Add: lambda *terms: reduce(_add_wide, terms),
    ps.Sub: _subtract_wide,
    ps.Neg: _negate_wide,
    ps.Mul: lambda *factors: reduce(_multiply_wide, factors),
    ps.TrueDiv: _divide_wide,
    ps.Reciprocal: lambda a: _divide_wide(_to_wide(1.0), a),
    ps.Log: _compute_log,
    ps.Log1p: lambda a: _compute_log(_add_wide(_to_wide(1.0), a)),
    ps.Switch: lambda condition, a, b: _select_wide(_to_array(condition), a, b),
    ps.Second: lambda like, a: _select_wide(np.ones(like.shape, bool), a, a),
    ps.Clip: _clip_wide,
    ps.Identity: lambda a: a,
    ps.Cast: lambda a: a,
    ps.LT: _build_comparison(np.less),
    ps.LE: _build_comparison(np.less_equal),
    ps.GT: _build_comparison(np.greater),
    ps.GE: _build_comparison(np.greater_equal),
    ps.EQ: _build_comparison(np.equal),
    ps.NEQ: _build_comparison(np.not_equal),
}


class StableEvaluator(Evaluator):
    """An `Evaluator` that is some 20 times slower. `log_gamma_total` sums |log Γ| over all that it computes."""

    def __init__(self, known: Mapping[Variable, Any], aliases: Mapping[Variable, Variable] | None = None) -> None:
        super().__init__(known, aliases)
        self.log_gamma_total = 0.0

    def evaluate_array(self, output: Variable) -> Any:
        """The value of `output` as a plain array."""
        with np.errstate(all="ignore"):
            return _to_array(self(output))

    def apply_node(self, node: Apply, inputs: list[Any]) -> list[Any]:
        kind = type(node.op.scalar_op) if isinstance(node.op, Elemwise) else None
        is_wide = any(isinstance(value, WideFloats) for value in inputs)
        is_float = getattr(node.outputs[0].type, "dtype", "").startswith("float")
        if kind in (_FUNCTIONS if is_wide else _WIDENING_FUNCTIONS) and (
            is_float or issubclass(kind, ps.LogicalComparison)
        ):
            return [_FUNCTIONS[kind](*map(_to_wide, inputs))]
        if type(node.op).__name__ == "Softmax":
            return [_compute_exp(_to_wide(special.log_softmax(_to_array(inputs[0]), node.op.axis)))]
        if (graph := get_inner_graph(node)) is not None:
            inner = StableEvaluator(dict(zip(graph.inputs, inputs, strict=True)))
            return list(map(inner, graph.outputs))
        if is_wide and is_float and (results := _rearrange_or_sum(node, inputs)) is not None:
            return results
        results = super().apply_node(node, list(map(_to_array, inputs)))
        if kind is ps.GammaLn:
            self.log_gamma_total += float(np.abs(results[0]).sum(where=np.isfinite(results[0])))
        return results


def _rearrange_or_sum(node: Apply, inputs: list[Any]) -> list[Any] | None:
    """The outputs of a node that moves elements or sums them, or None for any other."""
    name, first = type(node.op).__name__, inputs[0]
    if name == "Sum" and first.shape:
        log_size, sign = special.logsumexp(first.log_size, node.op.axis, first.sign, return_sign=True)
        return [WideFloats.from_fields(first.base.sum(node.op.axis), sign, log_size)]
    if name in IDENTITY_OPS or (name == "CheckParameterValue" and all(map(np.all, inputs[1:]))):
        return [first]
    if name in MOVING_OPS:
        operand_count = 1
    elif getattr(node.op, "set_instead_of_inc", False):
        operand_count = 2
    elif name in ("Join", "MakeVector"):
        operand_count = len(inputs)
    else:
        return None
    operands = list(map(_to_wide, inputs[:operand_count]))
    fields = [np.concatenate([np.ravel(operand.fields[k]) for operand in operands]) for k in range(3)]
    indices = perform_node(node, [*list_positions(operands), *inputs[operand_count:]])
    return [WideFloats.from_fields(*(field[np.asarray(index, np.int64)] for field in fields)) for index in indices]
