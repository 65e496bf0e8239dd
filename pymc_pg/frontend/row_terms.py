"""Read a term of the log density as rows, unless it has a better form with some coefficients moved to θ."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pymc_pg.graph.forms import LinearCombination
from pymc_pg.graph.rowwise.conversion import Converter
from pymc_pg.graph.rowwise.expansion import RowExpander
from pymc_pg.graph.rowwise.expression import Expression, Monomial
from pymc_pg.graph.rowwise.summation import iterate_row_groups
from pymc_pg.graph.values import NoRuleError
from pymc_pg.likelihoods.decomposition import decompose_rows
from pymc_pg.likelihoods.matching import LikelihoodTerm
from pymc_pg.likelihoods.row_sum import RowMatcher, iterate_predictors, split_affine, split_offset
from pymc_pg.numerics.arrays import Ints, group_equal_rows
from pymc_pg.numerics.row_operations import RowOperation

MAX_MOVED_SIZE = 16  # of variables that are better hyperparameters than predictors of general rows

_INVERSE_LINKS = {
    RowOperation.EXP,
    RowOperation.SIGMOID,
    RowOperation.LOG_SIGMOID,
    RowOperation.NORMAL_CDF,
    RowOperation.LOG_NORMAL_CDF,
}


class RowTerms(NamedTuple):
    """A term of the log density, as likelihoods and polynomials."""

    matches: list[LikelihoodTerm]
    other_terms: list[LinearCombination]


def read_row_terms(
    expander: RowExpander,
    term: Variable,
    matchers: Sequence[RowMatcher],
    complete_variables: Callable[[Ints], Ints],
    is_potential: bool,
    is_promoted: Callable[[Ints], bool] | None,
) -> RowTerms:
    """Raise `NoRuleError` if `term` has no such form, or if some variables should move to θ first.

    `complete_variables` maps elements of x to all the elements of the variables that own them. `is_promoted` is as
    for `decompose_rows`.
    """

    def check_general(converter: Converter, monomials: list[Monomial]) -> None:
        _check_classification(converter, monomials, complete_variables, is_potential)

    result = RowTerms([], [])
    with np.errstate(all="ignore"):
        for group in iterate_row_groups(expander, term):
            matches, other_terms = decompose_rows(expander.tape, group, matchers, check_general, is_promoted)
            result.matches.extend(matches)
            result.other_terms.extend(other_terms)
    return result


def _check_classification(
    converter: Converter, monomials: list[Monomial], complete: Callable[[Ints], Ints], is_potential: bool
) -> None:
    """Move a scale, such as s in `exp(s) * z[group]`, to θ: that removes a funnel, and often leaves a known likelihood.

    A predictor with covariates, as in distributional regression, stays: the θ tape would need a node for each row.
    """

    def build_forms(monomial: Monomial) -> list[LinearCombination]:
        return [
            converter.to_form(split_offset(predictor)[0]).simplify_terms() for predictor in iterate_predictors(monomial)
        ]

    def find_elements(forms: list[LinearCombination]) -> Ints:
        return complete(np.concatenate([np.zeros(0, np.int64), *(form.list_coefficients() for form in forms)]))

    element_count = None
    for candidates, is_inside_link in _iterate_scale_candidates(monomials, set(), False):
        if element_count is None:
            element_count = len(find_elements([form for monomial in monomials for form in build_forms(monomial)]))
        for forms in sorted(map(build_forms, candidates), key=lambda forms: len(find_elements(forms))):
            size = len(find_elements(forms))
            is_grouped = all(map(_is_grouped, forms))
            is_short = size <= MAX_MOVED_SIZE
            is_cheap = is_grouped or (is_short and converter.row_count <= MAX_MOVED_SIZE)
            if 0 < size < element_count and (is_cheap if is_inside_link else is_grouped and is_short):
                raise NoRuleError(forms, "a product or another nonlinear function")
    for monomial in filter(_is_constraint, monomials if is_potential else ()):
        forms = build_forms(monomial)
        if 0 < len(find_elements(forms)) <= MAX_MOVED_SIZE and converter.row_count <= MAX_MOVED_SIZE:
            raise NoRuleError(forms, "a constraint")


def _iterate_scale_candidates(
    monomials: list[Monomial], seen: set[object], is_inside_link: bool
) -> Iterator[tuple[list[Monomial], bool]]:
    """Yield, innermost first, the parts of which one must be free of coefficients to leave an affine predictor."""
    for monomial in monomials:
        for factor, _ in monomial:
            if factor not in seen:
                seen.add(factor)
                is_link = factor.operation in _INVERSE_LINKS
                for argument in factor.arguments:
                    inner = list(split_affine(argument)[1])
                    yield from _iterate_scale_candidates(inner, seen, is_inside_link or is_link)
                    if is_link or (factor.operation == RowOperation.IDENTITY and (factor, 2) in monomial):
                        calls: list[Monomial] = [term for term in inner if len(term) == 1]
                        yield from (([call], is_inside_link or is_link) for call in calls)
        if len(monomial) > 1:
            sides: list[Monomial] = [(pair,) for pair in monomial]
            yield [side for side in sides if not _is_affine_factor(side)] or sides, is_inside_link


def _is_affine_factor(side: Monomial) -> bool:
    ((factor, power),) = side
    is_sum = factor.operation == RowOperation.IDENTITY and factor.arguments[0].is_affine
    return power > 0 and (is_sum or factor.operation == RowOperation.PREDICTOR)


def _is_grouped(form: LinearCombination) -> bool:
    """Whether a predictor has one coefficient, or takes the same value in many rows."""
    if len(form.list_coefficients()) <= 1:
        return True
    return 2 * len(group_equal_rows([matrix for matrix, _ in form.terms])[0]) <= form.size


def _is_constraint(monomial: Monomial) -> bool:
    arguments = Expression({monomial: 1.0}).get_arguments(RowOperation.SWITCH)
    return bool(arguments) and arguments[2].is_equal_to(-np.inf)
