"""One pass over a model, on the assumption that certain variables are its coefficients."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pymc_pg.errors import UnsupportedModelError
from pymc_pg.frontend.coefficients import Coefficients, choose_coefficients, find_summed_axes
from pymc_pg.frontend.data_checks import add_error_context
from pymc_pg.frontend.dense_priors import rewrite_cholesky_product
from pymc_pg.frontend.lowered_model import Parameter
from pymc_pg.frontend.lowering import RowBlock, canonicalize_predictor
from pymc_pg.frontend.missing_outcomes import build_domain_term
from pymc_pg.frontend.model_graph import ModelGraph
from pymc_pg.frontend.noncentering import NonCentering
from pymc_pg.frontend.normal_priors import read_fixed_normal_prior
from pymc_pg.frontend.row_terms import MAX_MOVED_SIZE, read_row_terms
from pymc_pg.graph.algebra import as_form
from pymc_pg.graph.density import Polynomial
from pymc_pg.graph.forms import LinearCombination, Products, get_atom_coefficients, get_atom_nodes
from pymc_pg.graph.interpreter import NO_INDICES, Interpreter, find_blocking_coefficients
from pymc_pg.graph.rowwise.dependence import Dependence
from pymc_pg.graph.rowwise.expansion import RowExpander
from pymc_pg.graph.scalars import NodeArray, TapeBuilder, TapeFullError
from pymc_pg.graph.values import NoRuleError, UnknownValue, is_coefficient_free, is_constant
from pymc_pg.likelihoods.logistic import Logistic
from pymc_pg.likelihoods.matching import LikelihoodTerm, Matcher, find_matcher
from pymc_pg.likelihoods.normal import match_normal_rows
from pymc_pg.likelihoods.row_sum import ROW_MATCHERS
from pymc_pg.numerics.arrays import Ints
from pymc_pg.rows.likelihood import PerRow


class Failure(NamedTuple):
    """A term of the log density that has no supported form while `blocking_variables` are coefficients."""

    term: Variable
    blocking_variables: list[Variable]
    cause: str | None  # the operation that no rule covers, if it is one


class AnalysisPass:
    """Reads every term into `polynomial`, `row_blocks`, `missing` or `residual_terms`, or notes it in `failures`.

    Where it can, it makes predictors of the row parameters that depend on the tape's `promoted_inputs`.
    """

    def __init__(
        self,
        graph: ModelGraph,
        candidates: Collection[Variable],
        imputed: Collection[Variable],
        keep_normal_rows: bool = False,
        promoted_inputs: frozenset[int] = frozenset(),
    ) -> None:
        self.promoted_inputs = promoted_inputs
        self.graph, self.tape, self.keep_normal_rows = graph, TapeBuilder(), keep_normal_rows
        self.coefficients: list[Coefficients] = []
        self.parameters: list[Parameter] = []
        self.noncenterings: dict[Variable, NonCentering] = {}
        self.interpreter = Interpreter(self.tape, {}, graph.build_evaluator(graph.initial_point))
        self._seed_interpreter(candidates, imputed)
        self.expander = RowExpander(self.interpreter)
        self.polynomial = Polynomial(self.tape)
        self.row_blocks: list[RowBlock] = []
        self.missing: dict[Variable, RowBlock | None] = {}  # None where PyMC's own distribution draws them
        self.domain_terms = {rv: build_domain_term(graph, rv) for rv in imputed}
        self.residuals: list[LinearCombination] = []  # of outcomes with a location and a scale
        self.exponents: list[LinearCombination] = []  # arguments of exp, minus the values that suit the data
        self.residual_terms: dict[Variable, str] = {}
        self.failures: list[Failure] = []
        self._part_owners: list[str] = []  # the term from which each part of the polynomial comes
        for variable, term in graph.terms.items():
            with self._attribute_term(variable):
                if variable in self.noncenterings:
                    self._read_noncentered(variable, self.noncenterings[variable])
                elif (distribution := graph.distributions.get(variable)) is not None:
                    self._read_term(
                        variable, distribution.rv, distribution.align_value(variable), term, variable in imputed
                    )
                else:
                    self._read_term(variable, variable, variable, term, is_imputed=False)
        for rv in self.missing:
            if (term := self.domain_terms[rv]) is not None:
                with self._attribute_term(rv):
                    self._try_readers(
                        rv, [partial(self._read_polynomial, rv, term), partial(self._read_rows, rv, term)]
                    )

    @contextmanager
    def _attribute_term(self, variable: Variable) -> Iterator[None]:
        """Make `variable` the owner of any error, and of the parts that are added to the polynomial."""
        with add_error_context(self.graph, variable):
            yield
        self._part_owners += [variable.name] * (len(self.polynomial.parts) - len(self._part_owners))

    def select_terms(self, names: Collection[str]) -> AnalysisPass:
        """Return a copy whose polynomial and rows are those of the named terms alone."""
        selected, parts = copy(self), zip(self.polynomial.parts, self._part_owners, strict=True)
        selected.polynomial = Polynomial(self.tape, [part for part, owner in parts if owner in names])
        selected.row_blocks = [block for block in self.row_blocks if block.name in names]
        return selected

    @property
    def size(self) -> int:
        return self.coefficients[-1].elements.stop if self.coefficients else 0

    def list_external_causes(self) -> dict[Variable, str]:
        """Return the free variables that reach the density through an Op that only PyTensor computes, with that Op."""
        causes = {
            variable: cause for variable, (_, cause) in self.interpreter.external_inputs.items()
        } | self.residual_terms
        return {rv: cause for variable, cause in causes.items() for rv in self.graph.list_free_ancestors([variable])}

    def _seed_interpreter(self, candidates: Collection[Variable], imputed: Collection[Variable]) -> None:
        """Give each free variable its abstract value. Parameters come first: they are the tape's first inputs."""
        graph, known, input_count = self.graph, self.interpreter.known, 0
        for rv in graph.model.free_RVs:
            value, initial = graph.model.rvs_to_values[rv], graph.get_initial_value(rv)
            if rv in imputed:
                known[value] = initial
            elif rv not in candidates:
                known[value] = NodeArray(self.tape.add_inputs(initial.shape, is_discrete=initial.dtype.kind != "f"))
                self.parameters.append(Parameter(rv, value, input_count + np.arange(initial.size), known[value].ids))
                input_count += initial.size
        summed = find_summed_axes(graph)
        for rv in graph.model.free_RVs:
            if rv in candidates and rv not in imputed:
                variable = choose_coefficients(graph, rv, self.size, summed.get(rv))
                if rv in graph.cholesky_products:
                    variable = rewrite_cholesky_product(self.interpreter, variable, graph.cholesky_products[rv])
                if self.parameters and not graph.keep_centered:
                    variable = self._make_noncentered(variable)
                self.coefficients.append(variable)
                known[graph.inputs[rv]] = variable.build_form()

    def _make_noncentered(self, variable: Coefficients) -> Coefficients:
        noncentering = NonCentering(self.interpreter)
        with add_error_context(self.graph, variable.rv):
            if (rewritten := noncentering.rewrite_prior(self.graph.distributions[variable.rv], variable)) is None:
                return variable
        self.noncenterings[variable.rv] = noncentering
        return rewritten

    def _read_noncentered(self, variable: Variable, noncentering: NonCentering) -> None:
        """Read the prior of a non-centered variable's z, in place of the variable's own."""
        for density in noncentering.densities:
            self._try_readers(variable, [partial(self._add_density, variable, density)])
        for distribution, value, term in noncentering.priors:
            self._read_term(variable, distribution, value, term, is_imputed=False)

    def _read_term(
        self, variable: Variable, distribution: Variable, value: Variable, term: Variable, is_imputed: bool
    ) -> None:
        """Read `term`, which is the log density of `distribution` at `value`, and belongs to `variable`."""
        is_plain_prior = not self.graph.is_outcome(variable) and self.graph.transforms[variable] is None
        if is_plain_prior and (densities := read_fixed_normal_prior(self.interpreter, distribution, value)):
            for density in densities:
                self._add_density(variable, density)
            return
        graph, dependence = self.graph, self.expander.get_dependence(term)
        readers = [partial(self._read_polynomial, variable, term)]
        read_rows = partial(self._read_rows, variable, term)
        if is_imputed:
            readers = [partial(self.missing.__setitem__, variable, None)]
        elif self._prefers_rows(variable, distribution, dependence):
            readers.insert(0, read_rows)
        elif Dependence.COEFFICIENTS in dependence and self._may_have_rows(variable):
            readers.append(read_rows)
        is_plain = variable in graph.inputs and graph.transforms[variable] is None
        can_match = is_plain and not (is_imputed and variable.dtype.startswith("float"))
        if can_match and Dependence.COEFFICIENTS in dependence and (matcher := find_matcher(distribution)):
            readers.insert(0, partial(self._read_match, variable, matcher, distribution, value, is_imputed))
        self._try_readers(variable, readers)

    def _is_promoted(self, nodes: Ints) -> bool:
        return any(not self.promoted_inputs.isdisjoint(self.tape.sources[node]) for node in np.unique(nodes).tolist())

    def _prefers_rows(self, variable: Variable, distribution: Variable, dependence: Dependence) -> bool:
        """Whether to expand a term before the interpreter reads it, which would give each row its own θ nodes."""
        is_univariate = variable not in self.graph.inputs or not getattr(distribution.owner.op, "ndim_supp", 0)
        return self.graph.is_outcome(variable) and is_univariate and Dependence.NONLINEAR in dependence

    def _may_have_rows(self, variable: Variable) -> bool:
        """A prior that is not Gaussian gets rows only if its variable is too large for θ."""
        if self.graph.is_outcome(variable) or self.promoted_inputs:
            return True
        return any(other.rv is variable and other.center.size > MAX_MOVED_SIZE for other in self.coefficients)

    def _try_readers(self, variable: Variable, readers: Sequence[Callable[[], None]]) -> None:
        """Use the first reader that succeeds, or record the failure with the fewest blocking coefficients."""
        outputs: list[list[Any]] = [self.polynomial.parts, self.row_blocks, self.residuals, self.exponents]
        failures, lengths = [], list(map(len, outputs))
        for read in readers:
            try:
                return read()
            except NoRuleError as error:
                blocking = find_blocking_coefficients(error.blocking_values)
                failures.append((blocking, error.cause))
            except TapeFullError:
                failures.append((NO_INDICES, "too many distinct functions of the hyperparameters"))
            for output, length in zip(outputs, lengths, strict=True):  # discard what the reader added before it failed
                del output[length:]
        blocking, cause = min(failures, key=lambda failure: len(failure[0]) or np.inf)
        # Where no variable stands out, the term cannot be read with any of its coefficients.
        owners = self._find_owners(blocking) or self.graph.list_free_ancestors([self.graph.terms[variable]])
        return self.failures.append(Failure(variable, owners, cause))

    def _read_match(
        self, variable: Variable, matcher: Matcher, distribution: Variable, value: Variable, is_imputed: bool
    ) -> None:
        sources = [value, *distribution.owner.op.dist_params(distribution.owner)]
        arguments = [self.interpreter.as_input(source, self.interpreter(source)) for source in sources]
        if all(map(is_coefficient_free, arguments)):
            raise NoRuleError
        with _attribute_failure(arguments):
            term = matcher(self.tape, *arguments)
        if is_imputed:
            self._require_finite_offsets(term)
            self.missing[variable] = _build_block(variable, term)
        elif self.promoted_inputs and self._is_promoted(term.likelihood.nodes):
            raise NoRuleError
        else:
            self._add_terms(variable, [term], term.other_terms)

    def _read_rows(self, variable: Variable, term: Variable) -> None:
        if self.graph.is_random(term):
            _refuse_random(self.interpreter(term))
        has_normal_rows = self.keep_normal_rows and variable in self.graph.model.observed_RVs
        matchers = [match_normal_rows, *ROW_MATCHERS] if has_normal_rows else ROW_MATCHERS
        is_promoted = self._is_promoted if self.promoted_inputs else None
        terms = read_row_terms(self.expander, term, matchers, self._complete_variables, variable is term, is_promoted)
        self._add_terms(variable, *terms)

    def _read_polynomial(self, variable: Variable, term: Variable) -> None:
        density = self.interpreter(term)
        if isinstance(density, UnknownValue) and is_coefficient_free(density) and not density.is_random:
            self.residual_terms[term] = density.cause
        else:
            self._add_density(variable, density)

    def _complete_variables(self, elements: Ints) -> Ints:
        """Return all the elements of the variables that own `elements` of x."""
        owners = self._find_owners(elements)
        return np.concatenate(
            [NO_INDICES, *(np.r_[variable.elements] for variable in self.coefficients if variable.rv in owners)]
        )

    def _find_owners(self, elements: Ints) -> list[Variable]:
        starts = [variable.start for variable in self.coefficients]
        owners = [self.coefficients[k] for k in np.unique(np.searchsorted(starts, elements, side="right") - 1)]
        # The location of a non-centered variable may obstruct only through that variable.
        locations = {
            element
            for owner in owners
            if owner.rv in self.noncenterings
            for element in owner.build_form().list_coefficients().tolist()
            if element < owner.start
        }
        return [owner.rv for owner in owners if locations.isdisjoint(range(owner.start, owner.elements.stop))]

    def _add_terms(self, variable: Variable, matches: Sequence[LikelihoodTerm], other_terms: Sequence[Any]) -> None:
        for match in matches:
            self._require_finite_offsets(match)
        self.row_blocks += [_build_block(variable, match) for match in matches]
        forms = [as_form(np.sum(other) if is_constant(other) else other) for other in other_terms]
        for form in forms:
            self.polynomial.add_density(form)
        if self.graph.is_outcome(variable):
            self.residuals += [
                blocks.right for form in forms for _, blocks in form.terms if isinstance(blocks, Products)
            ]
            self.residuals += [match.predictors[0] for match in matches if match.likelihood.is_residual]
            self.exponents += [
                match.predictors[0] - LinearCombination.from_constant(typical)
                for match in matches
                if (typical := match.likelihood.typical_exponent) is not None
            ]

    def _require_finite_offsets(self, term: LikelihoodTerm) -> None:
        """Rows reject an infinite predictor. That is wrong where it makes an outcome certain, unlike a residual."""
        for predictor in () if term.likelihood.is_residual else term.predictors:
            atoms = predictor.list_atoms()
            if self.tape.can_be_infinite(get_atom_nodes(atoms[get_atom_coefficients(atoms) < 0])):
                raise NoRuleError(term.predictors, "an offset that can be infinite")

    def _add_density(self, variable: Variable, density: Any) -> None:
        with _attribute_failure([density]):
            weighted_rows = self.polynomial.add_density(as_form(density))
        for logit, successes, failures in weighted_rows:
            self._add_terms(variable, [LikelihoodTerm(Logistic(PerRow(successes), PerRow(failures)), [logit], [])], [])


def _build_block(variable: Variable, term: LikelihoodTerm) -> RowBlock:
    return RowBlock(variable.name, term.likelihood, list(map(canonicalize_predictor, term.predictors)))


def _refuse_random(value: Any) -> None:
    if isinstance(value, UnknownValue) and value.is_random:
        raise UnsupportedModelError(
            f"it depends on {value.cause}. Exact sampling needs all the data: pass plain arrays or pm.Data."
        )


@contextmanager
def _attribute_failure(values: list[Any]) -> Iterator[None]:
    """Require `values` to be known, and attribute to them a `NoRuleError` that names no others."""
    for value in values:
        _refuse_random(value)
    if unknown := [value for value in values if isinstance(value, UnknownValue)]:
        raise NoRuleError(values, unknown[0].cause)
    try:
        yield
    except NoRuleError as error:
        raise NoRuleError(error.blocking_values or values, error.cause) from None
