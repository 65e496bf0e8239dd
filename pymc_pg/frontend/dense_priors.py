"""Gaussian priors whose large covariance is a K + b I for a constant K, which is factorized once.

With a nugget b, as `gp.Latent` adds, K = U diag(d) Uᵀ gives the square root U diag(√(a d + b)).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.math import Dot
from scipy import linalg

from pymc_pg.frontend.coefficients import ROUNDING_ULPS, Coefficients, NonCentered
from pymc_pg.frontend.model_graph import ModelGraph
from pymc_pg.graph.algebra import as_nodes, multiply
from pymc_pg.graph.forms import LinearCombination, Term, get_atom_nodes, to_dense
from pymc_pg.graph.interpreter import Interpreter
from pymc_pg.graph.numeric import Evaluator
from pymc_pg.graph.rules.linear import multiply_matrices, rearrange_elements
from pymc_pg.graph.scalars import MAX_FACTORIZED_ORDER, NodeArray, TapeBuilder
from pymc_pg.graph.values import is_constant
from pymc_pg.numerics.arrays import Floats, Ints
from pymc_pg.numerics.tape import Operation
from pymc_pg.runtime.resources import use_serial_blas

MIN_DENSE_ORDER = MAX_FACTORIZED_ORDER + 1
MAX_SUMMAND_COUNT = 4  # of a covariance
MAX_CONDITION_NUMBER = 3e10  # at the initial point. Beyond it, the result depends on the method of factorization


class DenseRoot(NamedTuple):
    """A square root of a covariance: `basis` times the diagonal matrix of the tape's `scale_nodes`."""

    basis: Floats  # orthogonal, or else lower triangular
    is_orthogonal: bool
    scale_nodes: Ints  # for each column, or one for all

    def multiply_form(self, tape: TapeBuilder, form: LinearCombination) -> LinearCombination:
        """Multiply each line of `form` along its last axis."""
        scaled = multiply(tape, form, NodeArray(self.scale_nodes))
        scaled = scaled.reshape(form.size // len(self.basis), len(self.basis))
        return multiply_matrices(tape, scaled, self.basis.T).reshape(*form.shape)

    def multiply_lines(self, lines: Floats, scales: Floats) -> Floats:
        """`lines` has the axes (draw, line, element), and `scales` the values of `scale_nodes` for each draw."""
        with use_serial_blas():
            return ((lines * scales[:, None]).reshape(-1, len(self.basis)) @ self.basis.T).reshape(lines.shape)

    def solve_lines(self, lines: Floats, scales: Floats, default: Floats) -> Floats:
        """Invert `multiply_lines` for one draw. Where a scale is 0, the result is `default`."""
        with use_serial_blas():
            if self.is_orthogonal:
                scaled = lines @ self.basis
            else:
                scaled = linalg.solve_triangular(self.basis, lines.T, lower=True, check_finite=False).T
        return np.divide(scaled, scales, out=default.copy(), where=scales != 0)


class Spectrum(NamedTuple):
    """A covariance as the sum of `kernel` and of multiples of the identity, each times a tape node."""

    root: DenseRoot
    kernel: Floats
    nodes: Ints  # of the factor of `kernel`, and of the nugget
    extreme_variances: Ints  # the nodes of the first and last eigenvalues, between which the others lie


def decompose_covariance(interpreter: Interpreter, variable: Variable) -> Spectrum | None:
    """Return the spectrum of a large matrix that depends on θ and has a nugget, if it has that form."""
    covariance, tape = interpreter(variable), interpreter.tape
    if not (isinstance(covariance, LinearCombination) and covariance.is_coefficient_free):
        return None
    order = covariance.shape[-1]
    if order < MIN_DENSE_ORDER or covariance.size != order**2:
        return None
    if not 2 <= len(covariance.list_atoms()) <= MAX_SUMMAND_COUNT:
        return None
    weights, atoms = covariance.merge_terms()
    summands = to_dense(weights).T.reshape(-1, order, order)
    is_nugget = np.array([_is_scaled_identity(summand) for summand in summands])
    if (~is_nugget).sum() != 1 or not is_nugget.any() or not np.isfinite(summands).all():
        return None
    kernel = np.ascontiguousarray(summands[~is_nugget][0])
    with use_serial_blas():
        eigenvalues, basis = np.linalg.eigh(kernel)  # from the lower triangle, as in PyMC's Cholesky factor
    ends, initial = basis[:, [0, -1]], np.reshape(interpreter.evaluator(variable), kernel.shape)
    extremes = (ends * (initial @ ends)).sum(axis=0)
    if not extremes.max() < MAX_CONDITION_NUMBER * extremes.min():
        return None
    nugget = LinearCombination((), (Term(summands[None, is_nugget, 0, 0], atoms[is_nugget]),))
    nodes = np.array([get_atom_nodes(atoms[~is_nugget])[0], as_nodes(tape, nugget)])
    variances = tape.add_nodes(Operation.ADD_PRODUCT, nodes[1], nodes[0], tape.add_constants(eigenvalues))
    return Spectrum(
        DenseRoot(basis, True, tape.add_nodes(Operation.SQRT, variances)), kernel, nodes, variances[[0, -1]]
    )


def _is_scaled_identity(matrix: Floats) -> bool:
    return bool((matrix.diagonal() == matrix[0, 0]).all()) and np.count_nonzero(matrix) == len(matrix)


@dataclass(frozen=True)
class DenseNonCentered(Coefficients):
    """value = location + root(θ) z, along the last axis. z is this variable's part of x."""

    location: NonCentered  # with the form of the random variable, and the map to its location
    root: DenseRoot

    @classmethod
    def from_base(cls, tape: TapeBuilder, base: Coefficients, location: LinearCombination, root: DenseRoot) -> Self:
        form = root.multiply_form(tape, base.build_identity_form()) + location
        shifted = NonCentered.from_base(base, form, location.broadcast_to(form.shape))
        return cls(base.rv, base.value, base.start, shifted.center, shifted, root)

    @property
    def has_orthogonal_basis(self) -> bool:
        return self.root.is_orthogonal

    @property
    def nodes(self) -> Ints:
        return np.append(self.location.nodes, self.root.scale_nodes)

    def _split_node_values(self, node_values: Floats) -> list[Floats]:
        return np.split(node_values, [len(self.location.nodes)], axis=-1)

    def compute_log_scale(self, node_values: Floats) -> float:
        diagonal = 1.0 if self.root.is_orthogonal else self.root.basis.diagonal()
        with np.errstate(divide="ignore"):
            return float(self.center.size * np.log(abs(self._split_node_values(node_values)[1] * diagonal)).mean())

    def build_form(self) -> LinearCombination:
        return self.location.form

    def compute_values(self, x: Floats, node_values: Floats) -> Floats:
        location_values, scales = self._split_node_values(node_values)
        locations = self.location.compute_values(x, location_values)
        return locations + self.root.multiply_lines(_select_lines(self, x), scales).reshape(locations.shape)

    def write_x(self, value: np.ndarray, node_values: Floats, x: Floats) -> None:
        """x is unchanged if it already maps to `value` up to rounding, which can hide all of a small z."""
        tolerance = ROUNDING_ULPS * float(np.finfo(self.value.dtype).eps)
        if np.allclose(self.compute_values(x[None], node_values[None])[0], value, tolerance, 0):
            return
        location_values, scales = self._split_node_values(node_values)
        lines = _select_lines(self, x[None])[0]
        deviations = (value - self.location.compute_values(x[None], location_values[None])[0]).reshape(lines.shape)
        x[self.elements] = self.root.solve_lines(deviations, scales, lines).ravel()


@dataclass(frozen=True)
class CholeskyWhitened(Coefficients):
    """A standard normal v that the model reads only in cholesky(C) v, which is root(θ) x.

    The map from x to v is orthogonal, so `build_form` can give x itself to the prior of v. Only the draws of v need
    the Cholesky factor.
    """

    spectrum: Spectrum

    @property
    def has_orthogonal_basis(self) -> bool:
        return True

    @property
    def nodes(self) -> Ints:
        return np.append(self.spectrum.nodes, self.spectrum.root.scale_nodes)

    def _factorize_covariance(self, node_values: Floats) -> Floats:
        """Return the lower Cholesky factor, or NaN if there is none, as PyTensor does."""
        covariance = node_values[0] * self.spectrum.kernel
        covariance.flat[:: len(covariance) + 1] += node_values[1]
        upper, status = linalg.lapack.dpotrf(covariance.T, overwrite_a=True)
        return upper.T * np.nan if status else upper.T

    def compute_values(self, x: Floats, node_values: Floats) -> Floats:
        lines = self.spectrum.root.multiply_lines(_select_lines(self, x), node_values[:, 2:])
        with use_serial_blas():
            for draw, values in enumerate(node_values):
                lower = self._factorize_covariance(values)
                lines[draw] = linalg.solve_triangular(lower, lines[draw].T, lower=True, check_finite=False).T
        return lines.reshape(len(x), *self.center.shape)

    def write_x(self, value: np.ndarray, node_values: Floats, x: Floats) -> None:
        current = _select_lines(self, x[None])[0]
        with use_serial_blas():
            lines = np.reshape(value, current.shape) @ self._factorize_covariance(node_values).T
        x[self.elements] = self.spectrum.root.solve_lines(lines, node_values[2:], current).ravel()


def _select_lines(variable: Coefficients, x: Floats) -> Floats:
    *batch_shape, order = variable.center.shape
    return x[:, variable.elements].reshape(len(x), int(np.prod(batch_shape)), order)


def find_cholesky_products(graph: ModelGraph) -> dict[Variable, Variable]:
    """For each long normal variable that the other terms read only in cholesky(C) v, return that product."""
    model, products = graph.model, {}
    for index, rv in enumerate(model.free_RVs):
        shape = graph.get_initial_value(rv).shape
        if type(rv.owner.op) is not pm.Normal.rv_type or not shape or shape[-1] < MIN_DENSE_ORDER:
            continue
        variables = graph.list_ancestors(term for owner, term in graph.terms.items() if owner is not rv)
        if not any(variable.owner and type(_get_core_op(variable)) is Cholesky for variable in variables):
            break
        if (product := _find_only_product(graph, rv, variables)) is not None:
            factor, right = product.owner.inputs
            indices = np.arange(np.prod(shape), dtype=rv.dtype).reshape(shape)
            if (
                factor.owner
                and type(op := _get_core_op(factor)) is Cholesky
                and op.lower
                and factor not in graph.aliases
                and set(graph.list_free_ancestors([factor])) <= set(model.free_RVs[:index])
                and np.array_equal(Evaluator({rv: indices}, {})(right), indices.reshape(-1, shape[-1]).T)
            ):
                products[rv] = product
    return products


def _get_core_op(variable: Variable) -> Any:
    return getattr(variable.owner.op, "core_op", variable.owner.op)


def _find_only_product(graph: ModelGraph, rv: Variable, variables: list[Variable]) -> Variable | None:
    """Follow `rv` through transpositions to a matrix product, if `variables` read it in no other way."""
    readers: dict[Variable, list[Variable]] = {}
    for variable in variables:
        parents = variable.owner.inputs if variable.owner else []
        for parent in [graph.aliases[variable]] if variable in graph.aliases else parents:
            readers.setdefault(parent, []).append(variable)
    if readers.get(graph.inputs[rv]) != [rv]:
        return None
    current, terms = rv, set(graph.terms.values())
    while current not in terms and len(readers.get(current, ())) == 1:
        source, current = current, readers[current][0]
        if current in graph.aliases:
            return None
        if not isinstance(current.owner.op, DimShuffle):
            is_product = type(current.owner.op) is Dot and current.owner.inputs[1] is source
            return current if is_product else None
    return None


def rewrite_cholesky_product(interpreter: Interpreter, base: Coefficients, product: Variable) -> Coefficients:
    """Give the interpreter the form of `product`, and return the map for `base`, which is `base` if it has none."""
    mu, sigma = map(interpreter, base.rv.owner.op.dist_params(base.rv.owner))
    if not (type(base) is Coefficients and is_constant(mu) and is_constant(sigma)) or mu.any() or np.ptp(sigma):
        return base
    if (spectrum := decompose_covariance(interpreter, product.owner.inputs[0].owner.inputs[0])) is None:
        return base
    order, tape = base.center.shape[-1], interpreter.tape
    form = spectrum.root.multiply_form(tape, base.build_identity_form().reshape(base.center.size // order, order))
    interpreter.known[product] = rearrange_elements(tape, form, np.transpose)
    return CholeskyWhitened(base.rv, base.value, base.start, np.zeros(base.center.shape), spectrum)
