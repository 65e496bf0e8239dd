"""The log density of a group of rows, taken apart into the terms that the row matchers look for."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pymc_pg.graph.forms import LinearCombination
from pymc_pg.graph.rowwise.conversion import Converter
from pymc_pg.graph.rowwise.expression import (
    ZERO,
    Expression,
    Factor,
    Monomial,
    collect_terms,
    is_affine_monomial,
    split_monomial,
)
from pymc_pg.likelihoods.matching import LikelihoodTerm, build_row_parameter
from pymc_pg.numerics.row_operations import RowOperation
from pymc_pg.rows.likelihood import Likelihood, PerRow


class RowSum:
    """Σ over rows of `affine` + Σ coefficient × monomial. Matchers move its terms to `matches` and `other_terms`.

    The monomials of `nonlinear` hold only factors that involve predictors, and their coefficients involve none.
    """

    def __init__(self, converter: Converter, nonlinear: dict[Monomial, Expression], affine: Expression) -> None:
        self.converter, self.nonlinear, self.affine = converter, dict(nonlinear), affine
        self.matches: list[LikelihoodTerm] = []
        self.other_terms: list[LinearCombination] = []  # polynomials of degree two at most

    def iterate_calls(self, operation: RowOperation) -> Iterator[tuple[Monomial, tuple[Expression, ...], Expression]]:
        """Yield the monomial, the arguments and the coefficient of each call of `operation` on affine sums."""
        for monomial in list(self.nonlinear):
            arguments = Expression({monomial: 1.0}).get_arguments(operation)
            if arguments and all(argument.is_affine for argument in arguments) and monomial in self.nonlinear:
                yield monomial, arguments, self.nonlinear[monomial]

    def absorb_multiple(self, predictor: Expression, is_allowed: Callable[[Expression], bool] = bool) -> Expression:
        """Remove from `affine` the multiple of `predictor` that it holds, and return the multiplier, which may be 0."""
        multiplier = find_multiplier(self.affine, predictor)
        if multiplier is None or not is_allowed(multiplier):
            return ZERO
        self.affine -= multiplier * predictor
        return multiplier

    def build_parameter(self, expression: Expression) -> PerRow:
        converter = self.converter
        return build_row_parameter(converter.tape, converter.to_value(expression), (converter.row_count,))

    def add_match(self, likelihood: Likelihood, *predictors: Expression) -> None:
        self.matches.append(LikelihoodTerm(likelihood, list(map(self.converter.to_form, predictors)), []))


def split_affine(expression: Expression) -> tuple[Expression, dict[Monomial, Expression]]:
    """Return the affine terms, and the coefficient of each nonlinear product of factors that involve predictors."""
    affine, nonlinear = {}, dict[Monomial, list[Any]]()
    for monomial, weight in expression.terms.items():
        if is_affine_monomial(monomial):
            affine[monomial] = weight
        else:
            free, varying = split_monomial(monomial)
            nonlinear.setdefault(varying, []).append((free, weight))
    return Expression(affine), {monomial: collect_terms(terms) for monomial, terms in nonlinear.items()}


def split_offset(affine: Expression) -> tuple[Expression, Expression]:
    """Return the terms that have a predictor, and the others."""
    offset = {monomial: weight for monomial, weight in affine.terms.items() if not split_monomial(monomial)[1]}
    return Expression({key: weight for key, weight in affine.terms.items() if key not in offset}), Expression(offset)


def find_multiplier(affine: Expression, predictor: Expression) -> Expression | None:
    """Return a predictor-free r such that `affine` − r × `predictor` lacks the leaves of `predictor`, or None."""
    leaves = list_leaves(predictor)
    terms = [(*split_monomial(monomial), weight) for monomial, weight in affine.terms.items()]
    multiplier = ZERO
    is_pending: Any = np.True_
    for monomial, pivot in predictor.terms.items():
        scale, leaf = split_monomial(monomial)
        if not leaf or sum(split_monomial(other)[1] == leaf for other in predictor.terms) > 1:
            continue
        if not Expression({scale: 1.0}).is_positive and not all(
            free == scale for free, other_leaf, _ in terms if other_leaf == leaf
        ):
            continue  # the pivot may be zero
        ratios = collect_terms(
            (free, weight / np.where(pivot != 0, pivot, np.inf))
            for free, other_leaf, weight in terms
            if other_leaf == leaf
        )
        multiplier += ratios * Expression({scale: 1.0}) ** -1 * (is_pending & (pivot != 0))
        if not np.any(is_pending := is_pending & (pivot == 0)):
            break
    if not multiplier.terms or not set(leaves).isdisjoint(list_leaves(affine - multiplier * predictor)):
        return None
    return multiplier


def list_leaves(expression: Expression) -> list[Factor]:
    return [factor for factor in expression.iterate_factors() if factor.operation == RowOperation.PREDICTOR]


def list_parameter_leaves(expression: Expression) -> set[Factor]:
    factors = {factor for monomial in expression.terms for factor, _ in monomial}
    nested = (list_parameter_leaves(argument) for factor in factors for argument in factor.arguments)
    return {factor for factor in factors if factor.operation == RowOperation.PARAMETER}.union(*nested)


def iterate_predictors(monomial: Monomial, seen: set[Factor] | None = None) -> Iterator[Expression]:
    """Yield the largest affine sums inside a product that involve predictors."""
    seen = set() if seen is None else seen
    for factor, _ in monomial:
        if factor.is_predictor_free or factor in seen:
            continue
        seen.add(factor)
        if factor.operation == RowOperation.PREDICTOR:
            yield Expression.from_factor(factor)
        for argument in factor.arguments:
            affine, nonlinear = split_affine(argument)
            if not affine.is_predictor_free:
                yield affine
            for inner in nonlinear:
                yield from iterate_predictors(inner, seen)


type RowMatcher = Callable[[RowSum], None]

ROW_MATCHERS: list[RowMatcher] = []


def register_row_matcher(matcher: RowMatcher) -> RowMatcher:
    """Register a function that takes from a `RowSum` the terms for which a likelihood has a faster form."""
    ROW_MATCHERS.append(matcher)
    return matcher
