"""A normal form for the elementwise expression that a group of rows shares.

An expression is a sum of monomials, each with a constant weight for each row. A monomial is a product of integer
powers of factors, and a factor is a leaf or a function of expressions. Equal factors are the same object, so terms
cancel symbolically, and comparing two expressions can prove them equal.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from pymc_pg.graph.rowwise.bounds import (
    Bounds,
    Weight,
    add_bounds,
    compute_call_bounds,
    compute_power_bounds,
    holds_everywhere,
    multiply_bounds,
)
from pymc_pg.graph.values import NoRuleError
from pymc_pg.numerics.row_operations import RowOperation

CANCELLATION_TOLERANCE = 1e-15  # a sum of two weights that is below this fraction of each is rounding error
MAX_NODE_COUNT = 256  # distinct values of one function of θ and data
SCREENED_ROW_COUNT = 4096

type Monomial = tuple[tuple[Factor, int], ...]  # factors and their powers, in the order of creation

_serial_numbers = count()


class SplitRowsError(Exception):
    """The rows need different expressions. Those with equal `labels` must be expanded apart."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels


class Factor:
    """A function of expressions, or a leaf that holds a `payload`."""

    def __init__(
        self, operation: RowOperation, arguments: tuple[Expression, ...], bounds: Bounds, payload: Any = None
    ) -> None:
        self.operation, self.arguments, self.bounds, self.payload = operation, arguments, bounds, payload
        self.serial_number = next(_serial_numbers)
        is_call = bool(arguments) and operation != RowOperation.PREDICTOR
        self.is_predictor_free: bool = operation == RowOperation.PARAMETER or (
            is_call and all(argument.is_predictor_free for argument in arguments)
        )

    def __repr__(self) -> str:
        return f"{self.operation.name.lower()}{self.arguments or self.serial_number}"


class Expression:
    """Σ weight × monomial. It is immutable, and no weight is zero in every row."""

    def __init__(self, terms: dict[Monomial, Weight]) -> None:
        self.terms = terms

    @classmethod
    def from_factor(cls, factor: Factor) -> Expression:
        return cls({((factor, 1),): 1.0})

    def __hash__(self) -> int:
        return hash(frozenset(self.terms))

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Expression)
            and self.terms.keys() == other.terms.keys()
            and all(are_opposite(weight, -other.terms[monomial]) for monomial, weight in self.terms.items())
        )

    def __repr__(self) -> str:
        terms = (
            " ".join([f"{weight:g}" if isinstance(weight, float) else "w", *(f"{f}^{p}" for f, p in monomial)])
            for monomial, weight in self.terms.items()
        )
        return " + ".join(terms).replace("^1", "") or "0"

    @property
    def constant(self) -> Weight | None:
        """The value, if the expression is constant."""
        return None if any(self.terms) else self.terms.get((), 0.0)

    def is_equal_to(self, number: float) -> bool:
        return isinstance(self.constant, float) and self.constant == number

    @property
    def factor(self) -> Factor | None:
        """The factor, if the expression is nothing else."""
        match list(self.terms.items()):
            case [(((factor, 1),), float(1.0))]:
                return factor
        return None

    def get_arguments(self, operation: RowOperation) -> tuple[Expression, ...]:
        """Return the arguments if the expression is one call of `operation`, otherwise an empty tuple."""
        return self.factor.arguments if self.factor and self.factor.operation == operation else ()

    @cached_property
    def is_predictor_free(self) -> bool:
        return all(factor.is_predictor_free for monomial in self.terms for factor, _ in monomial)

    @cached_property
    def is_affine(self) -> bool:
        return all(map(is_affine_monomial, self.terms))

    @cached_property
    def bounds(self) -> Bounds:
        total = Bounds(0.0, 0.0, False, True)
        for monomial, weight in self.terms.items():
            term = Bounds(weight, weight, False, not isinstance(weight, float) or math.isfinite(weight))
            if monomial:
                powers = (compute_power_bounds(factor.bounds, power) for factor, power in monomial)
                term = multiply_bounds(term, reduce(multiply_bounds, powers))
            total = add_bounds(total, term)
        return total

    @property
    def is_positive(self) -> bool:
        return self.bounds.is_positive

    @property
    def is_nonnegative(self) -> bool:
        return holds_everywhere(self.bounds.lower >= 0)

    def iterate_factors(self, seen: set[Factor] | None = None) -> Iterator[Factor]:
        """Yield each factor that involves a predictor once, after those in its arguments."""
        seen = set() if seen is None else seen
        for monomial in self.terms:
            for factor, _ in monomial:
                if not factor.is_predictor_free and factor not in seen:
                    seen.add(factor)
                    for argument in factor.arguments:
                        yield from argument.iterate_factors(seen)
                    yield factor

    def __add__(self, other: Expression | Weight) -> Expression:
        other = as_expression(other)
        if not (self.terms and other.terms):
            return self if self.terms else other
        return collect_terms([*self.terms.items(), *other.terms.items()])

    def __neg__(self) -> Expression:
        return Expression({monomial: -weight for monomial, weight in self.terms.items()})

    def __sub__(self, other: Expression | Weight) -> Expression:
        return self + -as_expression(other)

    def __rsub__(self, other: float) -> Expression:
        return -self + other

    def __mul__(self, other: Expression | Weight) -> Expression:
        left, right = self, as_expression(other)
        if left.is_equal_to(1) or right.is_equal_to(1):
            return right if left.is_equal_to(1) else left
        if any(len(side.terms) > 1 and _is_infinite_number(factor) for side, factor in ((left, right), (right, left))):
            raise NoRuleError(cause="a product of a sum with infinity")  # which does not distribute
        if left.is_predictor_free and right.is_predictor_free and len(left.terms) * len(right.terms) > 4:
            left, right = sorted((left, right), key=lambda side: len(side.terms))
            right = right if len(left.terms) == 1 else group_terms(right)
        elif not (left.is_predictor_free or right.is_predictor_free):
            left, right = group_terms(left), group_terms(right)
        return collect_terms(
            term
            for first, first_weight in left.terms.items()
            for second, second_weight in right.terms.items()
            for term in _build_product((*first, *second), first_weight * second_weight)
        )

    def __pow__(self, power: int) -> Expression:
        if power in (0, 1):
            return self if power else as_expression(1.0)
        if self.constant is not None:
            return as_expression(np.power(self.constant, float(power)))
        ((monomial, weight),) = group_terms(self).terms.items()
        factors = tuple((factor, exponent * power) for factor, exponent in monomial)
        return collect_terms(_build_product(factors, np.power(weight, float(power))))


ZERO = Expression({})
_factors: WeakValueDictionary[tuple[RowOperation, tuple[Expression, ...]], Factor] = WeakValueDictionary()


def as_expression(value: Any) -> Expression:
    return value if isinstance(value, Expression) else collect_terms([((), value)])


def _is_infinite_number(expression: Expression) -> bool:
    weight = expression.terms.get(())
    return isinstance(weight, float) and math.isinf(weight)


def are_opposite(first: Any, second: Any) -> bool:
    if isinstance(first, float) and math.isinf(first):
        return isinstance(second, float) and first == -second
    return holds_everywhere(abs(first + second) <= CANCELLATION_TOLERANCE * abs(first))


def split_monomial(monomial: Monomial) -> tuple[Monomial, Monomial]:
    """Return the factors that are free of predictors, and the others."""
    return (
        tuple(pair for pair in monomial if pair[0].is_predictor_free),
        tuple(pair for pair in monomial if not pair[0].is_predictor_free),
    )


def is_affine_monomial(monomial: Monomial) -> bool:
    match split_monomial(monomial)[1]:
        case ():
            return True
        case ((factor, 1),):
            return factor.operation == RowOperation.PREDICTOR
    return False


def group_terms(expression: Expression) -> Expression:
    """Return the same value as one term."""
    return apply_operation(RowOperation.IDENTITY, expression) if len(expression.terms) > 1 else expression


def apply_operation(operation: RowOperation, *arguments: Expression) -> Expression:
    """Return a call of `operation`, without any simplification."""
    if operation != RowOperation.LOG_RISING and all(argument.is_predictor_free for argument in arguments):
        arguments = _promote_parameters(arguments)
    if (factor := _factors.get((operation, arguments))) is None:
        bounds = compute_call_bounds(operation, [argument.bounds for argument in arguments])
        factor = _factors[operation, arguments] = Factor(operation, arguments, bounds)
    return Expression.from_factor(factor)


def _promote_parameters(arguments: tuple[Expression, ...]) -> tuple[Expression, ...]:
    """Make predictors of functions of θ, if the data would otherwise give the θ tape a node for each row."""
    varying = [
        monomial
        for argument in arguments
        for monomial, weight in argument.terms.items()
        if isinstance(weight, np.ndarray)
        and len(np.unique(weight[:: 1 + len(weight) // SCREENED_ROW_COUNT])) > MAX_NODE_COUNT
    ]
    if not varying:
        return arguments

    def promote_monomial(monomial: Monomial) -> Monomial:
        if not monomial or (any(varying) and monomial not in varying):
            return monomial
        return next(iter(apply_operation(RowOperation.PREDICTOR, Expression({monomial: 1.0})).terms))

    return tuple(
        Expression({promote_monomial(key): weight for key, weight in side.terms.items()}) for side in arguments
    )


def collect_terms(pairs: Iterable[tuple[Monomial, Any]]) -> Expression:
    """Return the sum of (monomial, weight) pairs."""
    terms: dict[Monomial, Weight] = {}
    for monomial, weight in pairs:
        if monomial in terms:
            previous = terms[monomial]
            weight = 0.0 if are_opposite(previous, weight) and np.isfinite(weight).all() else previous + weight
        terms[monomial] = _normalize_weight(weight)
    terms = {monomial: weight for monomial, weight in terms.items() if not isinstance(weight, float) or weight}
    for monomial, weight in terms.items():
        if isinstance(weight, float) and not math.isfinite(weight) and Expression({monomial: 1.0}).is_positive:
            return Expression({(): weight})
    return _fold_complements(terms) if len(terms) > 1 else Expression(terms)


def _normalize_weight(weight: Any) -> Weight:
    if not (isinstance(weight, np.ndarray) and weight.ndim):
        return float(weight)
    if weight[0] == weight[-1] and (weight == weight[0]).all():
        return float(weight[0])
    if not (is_finite := np.isfinite(weight)).all():
        if np.isnan(weight).all():
            return math.nan
        raise SplitRowsError(np.where(is_finite, 0, 1 + (weight > 0) + 2 * (weight < 0)))
    return weight.astype(np.float64, copy=False)


def _fold_complements(terms: dict[Monomial, Weight]) -> Expression:
    """Apply 1 − F(a) = F(−a) and F(a) + F(−a) = 1, for the symmetric distribution functions F."""
    for monomial, weight in terms.items():
        for index, (factor, power) in enumerate(monomial):
            if power != 1 or factor.operation not in (RowOperation.SIGMOID, RowOperation.NORMAL_CDF):
                continue
            rest = monomial[:index] + monomial[index + 1 :]
            complement = apply_operation(factor.operation, -factor.arguments[0]).factor
            assert complement is not None
            mirrored = _sort_factors((*rest, (complement, 1)))
            for old, new, sign in ((mirrored, rest, 1.0), (rest, mirrored, -1.0)):
                if old in terms and are_opposite(terms[old], -sign * weight):
                    others = [pair for pair in terms.items() if pair[0] not in (monomial, old)]
                    return collect_terms([*others, (new, sign * weight)])
    return Expression(terms)


def _sort_factors(factors: Monomial) -> Monomial:
    powers: dict[Factor, int] = {}
    for factor, power in factors:
        powers[factor] = powers.get(factor, 0) + power
    return tuple(sorted((pair for pair in powers.items() if pair[1]), key=lambda pair: pair[0].serial_number))


def _build_product(factors: Monomial, weight: Any) -> Iterable[tuple[Monomial, Any]]:
    """Return the terms of a product. Exponentials of predictors merge, and exp(a) σ(−a) becomes σ(a)."""
    monomial = _sort_factors(factors)
    exponentials = [
        pair for pair in monomial if pair[0].operation == RowOperation.EXP and not pair[0].is_predictor_free
    ]
    if not exponentials or (len(monomial) == 1 and monomial[0][1] == 1):
        match split_monomial(monomial):
            case free, ((factor, 1),) if factor.operation == RowOperation.IDENTITY:
                return (factor.arguments[0] * collect_terms([(free, weight)])).terms.items()
        return [(monomial, weight)]
    rest = [pair for pair in monomial if pair not in exponentials]
    exponent = sum((factor.arguments[0] * float(power) for factor, power in exponentials), ZERO)
    for index, (factor, power) in enumerate(rest):
        is_sigmoid = factor.operation == RowOperation.SIGMOID and power == 1 and not factor.is_predictor_free
        if is_sigmoid and (total := exponent + factor.arguments[0]).is_predictor_free:
            ((rest[index],),) = apply_operation(RowOperation.SIGMOID, -factor.arguments[0]).terms
            exponent = total
            break
    if exponent.constant is not None:
        return _build_product(tuple(rest), weight * np.exp(exponent.constant))
    (merged,) = apply_operation(RowOperation.EXP, exponent).terms
    return [(_sort_factors((*rest, *merged)), weight)]
