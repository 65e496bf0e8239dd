"""Matchers of distributions, which are tried before a log density is expanded into rows, and their helpers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Variable
from scipy.special import gammaln

from pymc_pg.graph.algebra import add, as_affine, as_form, as_nodes, compute_logarithm, compute_reciprocal, multiply
from pymc_pg.graph.forms import LinearCombination, Term, get_atom_coefficients
from pymc_pg.graph.scalars import NodeArray, TapeBuilder
from pymc_pg.graph.values import InverseLinkValue, NoRuleError, Simplex, is_coefficient_free, is_constant
from pymc_pg.numerics.tape import Operation
from pymc_pg.rows.likelihood import Likelihood, PerRow


class LikelihoodTerm(NamedTuple):
    """A log density, as a likelihood of linear predictors plus terms that are free of the coefficients."""

    likelihood: Likelihood
    predictors: list[LinearCombination]  # a vector for each class
    other_terms: list[Any]  # every element of each is added


# matcher(tape, value, *parameters) gets symbolic values, of which at least one involves the coefficients.
Matcher = Callable[..., LikelihoodTerm]

_MATCHERS: dict[type, Matcher] = {}


def register_matcher(distribution: Any) -> Callable[[Matcher], Matcher]:
    """Register the matcher of a PyMC distribution."""

    def add_matcher(function: Matcher) -> Matcher:
        _MATCHERS[distribution.rv_type] = function
        return function

    return add_matcher


def find_matcher(rv: Variable) -> Matcher | None:
    """Return the matcher for exactly this distribution. A subclass may have another density."""
    return _MATCHERS.get(type(rv.owner.op))


def get_linear_predictor(parameter: Any, link: type[InverseLinkValue], *others: Any) -> LinearCombination:
    """The affine form inside a parameter, which must have the given link while `others` have no coefficients."""
    if varying := [other for other in others if not is_coefficient_free(other)]:
        raise NoRuleError(varying)
    if not isinstance(parameter, link):
        raise NoRuleError([parameter])
    return parameter.get_logits() if isinstance(parameter, Simplex) else parameter.parts[0]


def flatten_form(form: LinearCombination, shape: tuple[int, ...]) -> LinearCombination:
    form = form.broadcast_to(shape)
    return form.reshape(form.size)


def build_row_parameter(tape: TapeBuilder, value: Any, shape: tuple[int, ...]) -> PerRow:
    if is_constant(value):
        return PerRow(constant=np.broadcast_to(value, shape).astype(np.float64).ravel())
    return PerRow(nodes=np.broadcast_to(as_nodes(tape, value), shape).ravel())


def require_valid_data(holds: Any, problem: str) -> None:
    """Raise for invalid data. The caller adds the variable's name."""
    if not np.all(holds):
        raise ValueError(problem)


def compute_log_rising(tape: TapeBuilder, start: Any, length: Any) -> NodeArray:
    """log Γ(start + length) − log Γ(start)."""
    return NodeArray(tape.add_nodes(Operation.LOG_RISING, as_nodes(tape, start), as_nodes(tape, length)))


def check_nonnegative(tape: TapeBuilder, value: Any, problem: str) -> Any:
    """A term of the log density that is 0 where `value` is not negative, and −∞ elsewhere."""
    if is_constant(value):
        require_valid_data(value >= 0, problem)
        return np.zeros(())
    holds = tape.add_nodes(Operation.LESS_EQUAL, tape.add_constant(0.0), as_nodes(tape, value))
    return NodeArray(tape.add_nodes(Operation.LOG, holds))


def compute_log_factorial(tape: TapeBuilder, count: Any) -> Any:
    if is_constant(count):
        return gammaln(count + 1.0) if np.max(count, initial=0) > 1 else np.zeros(np.shape(count))
    return NodeArray(tape.add_nodes(Operation.LOG_GAMMA, as_nodes(tape, add(tape, count, np.ones(())))))


def require_positive(*parameters: Any) -> None:
    if varying := [parameter for parameter in parameters if not is_coefficient_free(parameter)]:
        raise NoRuleError(varying)
    for parameter in filter(is_constant, parameters):
        require_valid_data((parameter > 0) & np.isfinite(parameter), "a scale or nu is not positive and finite")


def center_offsets(tape: TapeBuilder, residual: LinearCombination) -> LinearCombination:
    """Subtract an intercept that depends on θ from the mean of the outcomes on the tape, before either is squared."""
    offsets = tuple(term for term in residual.terms if (get_atom_coefficients(term.blocks) < 0).all())
    if len(LinearCombination(residual.shape, offsets).list_atoms()) < 2 or not residual.size:
        return residual
    matrix, atoms = LinearCombination(residual.shape, offsets).merge_terms()
    if (
        not isinstance(matrix, np.ndarray)
        or len(atoms) < 2
        or not (is_intercept := (matrix == matrix[0]).all(axis=0)).any()
    ):
        return residual
    means = np.where(is_intercept, matrix[0], matrix.mean(axis=0))
    total = as_nodes(tape, LinearCombination((), (Term(means[np.newaxis], atoms),)))
    centered = Term((matrix - means)[:, ~is_intercept], atoms[~is_intercept])
    others = tuple(term for term in residual.terms if (get_atom_coefficients(term.blocks) >= 0).any())
    return LinearCombination(residual.shape, (*others, centered)) + as_form(NodeArray(total))


def build_residual_term(
    tape: TapeBuilder, likelihood: Likelihood, value: Any, mu: Any, scale: Any, log_constant: Any
) -> LikelihoodTerm:
    """Return rows with η = (`value` − `mu`) / `scale`, and the other terms `log_constant` − log `scale`."""
    residual = multiply(tape, as_affine(add(tape, value, mu, -1)), compute_reciprocal(tape, scale))
    log_constant = add(tape, log_constant, compute_logarithm(tape, scale), -1)
    return LikelihoodTerm(
        likelihood, [center_offsets(tape, flatten_form(residual, np.shape(log_constant)))], [log_constant]
    )
