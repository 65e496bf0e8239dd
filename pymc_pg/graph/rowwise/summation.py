"""Split a term of the log density into the groups of rows whose sum it is."""

import math
from collections.abc import Iterator

import numpy as np
from pytensor.graph.basic import Variable

from pymc_pg.graph.rowwise.bounds import Weight, holds_everywhere
from pymc_pg.graph.rowwise.expansion import RowExpander, RowGroup, Summands
from pymc_pg.graph.rowwise.expression import ZERO, Expression, SplitRowsError
from pymc_pg.graph.rowwise.piecewise import build_comparison, build_constraint
from pymc_pg.graph.values import NoRuleError
from pymc_pg.numerics.arrays import Floats, Ints
from pymc_pg.numerics.row_operations import RowOperation


def iterate_row_groups(expander: RowExpander, term: Variable) -> Iterator[RowGroup]:
    """Yield groups whose expressions, summed over all their rows, equal the sum of the elements of `term`.

    No expression has a TOTAL or a CONSTRAINT. A condition outside of which the density is zero becomes a group of
    its own, with the expression `build_constraint(condition)`.
    """
    pending: list[tuple[Variable, Floats | None]] = [(term, None)]
    constraints: dict[int, list[RowGroup]] = {}
    while pending:
        variable, weights = pending.pop()
        for rows, expression in expander.expand_groups(variable, None if weights is None else np.flatnonzero(weights)):
            try:
                expression, conditions = _split_conditions(
                    expression if weights is None else expression * weights[rows]
                )
            except SplitRowsError:
                raise ValueError("its weights have NaN or infinite values") from None
            _check_possible(rows, expression, conditions)
            terms = dict(expression.terms)
            for monomial, weight in expression.terms.items():
                match monomial:
                    case ((factor, 1),) if factor.operation == RowOperation.TOTAL:
                        pending.append(_distribute_weight(expander, factor.payload, weight, len(rows)))
                        del terms[monomial]
            yield _check_row_wise(RowGroup(rows, Expression(terms)))
            for condition in conditions:
                if condition.factor and condition.factor.operation == RowOperation.CONSTRAINT:
                    constraints[id(condition.factor.payload)] = condition.factor.payload
                else:
                    yield _check_row_wise(RowGroup(rows, build_constraint(condition)))
    for groups in constraints.values():
        yield from (_check_row_wise(RowGroup(rows, build_constraint(condition))) for rows, condition in groups)


def iterate_element_groups(expander: RowExpander, term: Variable) -> Iterator[RowGroup]:
    """Yield groups whose expressions equal the elements of `term`, wherever all of those are finite."""
    for rows, expression in expander.expand_groups(term):
        yield _check_row_wise(RowGroup(rows, _split_conditions(expression)[0]))


def _split_conditions(expression: Expression) -> tuple[Expression, list[Expression]]:
    """Write w × switch(c, a, −∞), for w ≥ 0, as w × a, and return the conditions c too."""
    total, conditions = ZERO, list[Expression]()
    for monomial, weight in expression.terms.items():
        arguments = Expression({monomial: 1.0}).get_arguments(RowOperation.SWITCH)
        if arguments and holds_everywhere(weight >= 0) and any(value.is_equal_to(-math.inf) for value in arguments[1:]):
            condition, branch, other = arguments
            if branch.is_equal_to(-math.inf):
                condition, branch = build_comparison(RowOperation.EQUAL, condition, ZERO), other
            branch, nested = _split_conditions(branch)
            total, conditions = total + branch * weight, [*conditions, condition, *nested]
        else:
            total += Expression({monomial: weight})
    return total, conditions


def _distribute_weight(
    expander: RowExpander, summands: Summands, weight: Weight, row_count: int
) -> tuple[Variable, Floats]:
    variable, members, index = summands
    totals = np.bincount(np.broadcast_to(index, row_count), np.broadcast_to(weight, row_count), len(members))
    weights = np.zeros(expander.get_size(variable))
    weights[members] = totals[:, None]
    return variable, weights


def _check_row_wise(group: RowGroup) -> RowGroup:
    for factor in group.expression.iterate_factors():
        if factor.operation == RowOperation.TOTAL:
            raise NoRuleError(cause="a nonlinear function of a long sum")
        if factor.operation == RowOperation.CONSTRAINT:
            raise NoRuleError(cause="a mixture component whose parameters can be invalid")
    return group


def _check_possible(rows: Ints, expression: Expression, conditions: list[Expression]) -> None:
    """Raise for elements whose density is zero or NaN, whatever the parameters are."""
    weights = [weight for weight in expression.terms.values() if isinstance(weight, float)]
    if any(map(math.isnan, weights)) or math.inf in weights:
        raise ValueError(f"the log density of element {rows[0]} is NaN or infinite; check its data and parameters")
    is_possible = np.full(len(rows), not expression.is_equal_to(-math.inf))
    for condition in conditions:
        if condition.constant is not None:
            is_possible &= condition.constant != 0
    if not is_possible.all():
        raise ValueError(
            f"element {rows[~is_possible][0]} lies outside the support, is infinite, or has a probability of zero"
        )
