"""Rewrite a prior whose scale depends on θ as location + scale(θ) z, where z has a prior without that scale.

The centered density has terms of order 1 / scale² that cancel, so it loses all its digits as the scale tends to 0.
The non-centered one has no such terms, and stays exact when the scale underflows.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.random.type import random_generator_type

from pymc_pg.frontend.closed_forms import build_density, find_cholesky_factor, find_precision, strip_batch_axes
from pymc_pg.frontend.coefficients import MAX_DENSE_LENGTH, Coefficients, Increments, NonCentered, ZeroSum
from pymc_pg.frontend.dense_priors import MIN_DENSE_ORDER, DenseNonCentered, DenseRoot, decompose_covariance
from pymc_pg.frontend.distributions import Distribution
from pymc_pg.frontend.normal_priors import build_normal_densities
from pymc_pg.graph.algebra import (
    add,
    as_affine,
    as_form,
    as_nodes,
    compute_logarithm,
    gather_elements,
    list_positions,
    multiply,
)
from pymc_pg.graph.forms import LinearCombination, get_atom_nodes, to_dense
from pymc_pg.graph.interpreter import Interpreter
from pymc_pg.graph.monomials import equilibrate_matrix
from pymc_pg.graph.rules.linalg import check_order, factorize_nodes, invert_lower
from pymc_pg.graph.rules.linear import multiply_matrices, rearrange_elements
from pymc_pg.graph.scalars import ZERO, NodeArray, TapeBuilder, TapeFullError
from pymc_pg.graph.values import NoRuleError, UnknownValue, is_coefficient_free, is_constant
from pymc_pg.numerics.arrays import Floats, Ints
from pymc_pg.numerics.tape import ONE, Operation

MAX_INVERTED_ORDER = 12  # a larger precision matrix is kept as the precision of z, so that it stays sparse

# The location and the scale are the last two parameters of each.
_LOCATION_SCALE_TYPES = {family.rv_type for family in (pm.Normal, pm.StudentT, pm.Cauchy, pm.Laplace, pm.Logistic)}

type Transform = Callable[[LinearCombination], LinearCombination]


class StandardPrior(NamedTuple):
    """The prior of z, or of a part of z, as PyTensor graphs. The interpreter has the form of `value`."""

    distribution: Variable
    value: Variable
    term: Variable


class ScaledFactor(NamedTuple):
    """A lower triangular matrix, or a batch of them, times the tape node `scale`."""

    lower: Any  # an abstract value
    scale: int = ONE


class LocationScale(NamedTuple):
    """A distribution as `location` + `apply_scale`(z). `add_prior`(z) records the prior of z."""

    location: LinearCombination
    apply_scale: Transform
    add_prior: Callable[[LinearCombination], None]
    scale_nodes: Ints


@dataclass
class NonCentering:
    """Rewrites one variable. The log density of its z is the sum of `priors` and `densities`."""

    interpreter: Interpreter
    priors: list[StandardPrior] = field(default_factory=list)
    densities: list[Any] = field(default_factory=list)  # abstract values; every element is added

    def rewrite_prior(self, prior: Distribution, base: Coefficients) -> Coefficients | None:
        """The non-centered form of `base`, or None if `prior` has no scale that depends on θ and factors out."""
        distribution, kind = prior.rv, type(prior.rv.owner.op)
        try:
            if kind is pm.ZeroSumNormal.rv_type and isinstance(base, ZeroSum):
                return self._rewrite_zero_sum(prior, base)
            if isinstance(base, ZeroSum) or (isinstance(base, Increments) and kind not in _LOCATION_SCALE_TYPES):
                return None
            if kind is pm.MvNormal.rv_type and (dense := self._rewrite_dense_normal(prior, base)) is not None:
                return dense
            standard = self._transpose_form(base.build_uncentered_form(), prior.axes)
            if kind is pm.RandomWalk.rv_type:
                form = self._rewrite_random_walk(distribution, standard)
            elif kind is pm.AR.rv_type:
                form = self._rewrite_autoregression(distribution, standard)
            else:
                split = self._split_varying(distribution)
                if isinstance(base, Increments):
                    _require_sparse_sum(split, standard.shape, prior.axes.index(base.axis % len(prior.axes)))
                form = self._standardize_variable(split, standard)
        except NoRuleError, TapeFullError:
            return None
        form = self._transpose_form(form, np.argsort(prior.axes))
        return NonCentered.from_base(base, form, form)

    def _transpose_form(self, form: LinearCombination, axes: Any) -> LinearCombination:
        return rearrange_elements(self._tape, form, lambda array: np.transpose(array, axes))

    @property
    def _tape(self) -> TapeBuilder:
        return self.interpreter.tape

    def _read_parameter(self, parameter: Variable) -> Any:
        value = self.interpreter.as_input(parameter, self.interpreter(parameter))
        if isinstance(value, UnknownValue):
            raise NoRuleError
        return value

    def _read_location(self, parameter: Variable) -> LinearCombination:
        return as_affine(self._read_parameter(parameter))

    def _check_positive(self, nodes: Ints) -> None:
        """As in PyMC, a scale that is not positive gives a log density of −∞."""
        if not self._tape.are_positive(nodes):
            self.densities.append(
                compute_logarithm(self._tape, NodeArray(self._tape.add_nodes(Operation.LESS, ZERO, nodes)))
            )

    def _read_scale(self, parameter: Variable) -> Ints:
        nodes = as_nodes(self._tape, self._read_parameter(parameter))
        self._check_positive(nodes)
        return nodes

    def _multiply_nodes(self, nodes: Ints, form: LinearCombination) -> LinearCombination:
        return multiply(self._tape, form, NodeArray(nodes))

    def _standardize_variable(self, split: LocationScale, standard: LinearCombination) -> LinearCombination:
        split.add_prior(standard)
        return split.apply_scale(standard) + split.location

    def _split_varying(self, distribution: Variable) -> LocationScale:
        """Split a distribution whose scale depends on θ."""
        node, scale = distribution.owner, distribution.owner.inputs[-1]
        if type(node.op) is pm.MvNormal.rv_type:
            matrices = (find_cholesky_factor(scale), find_precision(scale), scale)
            _require_varying(self.interpreter(next(matrix for matrix in matrices if matrix is not None)))
        elif type(node.op) is pm.KroneckerNormal.rv_type:
            return self._split_kronecker_normal(*node.inputs[2:])
        elif type(node.op) in _LOCATION_SCALE_TYPES:
            _require_varying(self._read_parameter(scale))
        elif type(node.op) is pm.MatrixNormal.rv_type:
            mu, *factors = node.op.dist_params(node)
            return self._split_product(mu, list(map(self._read_lower_factor, factors)), is_flattened=False)
        elif type(node.op) is pm.CAR.rv_type:
            return self._split_car(distribution)
        else:
            raise NoRuleError
        return self._split_distribution(distribution)

    def _split_distribution(self, distribution: Variable) -> LocationScale:
        node = distribution.owner
        if type(node.op) is pm.MvNormal.rv_type:
            return self._split_multivariate_normal(*node.op.dist_params(node))
        if type(node.op) is pm.Flat.rv_type:
            return LocationScale(LinearCombination((), ()), lambda form: form, lambda form: None, np.array(ONE))
        if type(node.op) not in _LOCATION_SCALE_TYPES:
            raise NoRuleError
        *shapes, location, scale = node.op.dist_params(node)
        location, nodes = self._read_location(location), self._read_scale(scale)
        add_prior: Callable[[LinearCombination], None] = self._add_normal_prior
        if type(node.op) is not pm.Normal.rv_type:
            add_prior = partial(self._add_prior, node.op, [*shapes, pt.constant(0.0), pt.constant(1.0)])
        return LocationScale(location, partial(self._multiply_nodes, nodes), add_prior, nodes)

    def _add_prior(self, op: Any, parameters: list[Variable], standard: LinearCombination) -> None:
        value = pt.tensor(shape=standard.shape, dtype="float64")
        self.interpreter.known[value], self.interpreter.evaluator.known[value] = standard, np.zeros(standard.shape)
        rv = op.make_node(random_generator_type(), None, *parameters).default_output()
        self.priors.append(StandardPrior(rv, value, build_density(rv, value)))

    def _add_normal_prior(self, standard: LinearCombination, dimension: int | None = None) -> None:
        """Independent standard normals. If they are constrained, `dimension` is the number that are free."""
        log_constant = -0.5 * math.log(2 * math.pi) * (standard.size if dimension is None else dimension)
        self.densities += build_normal_densities(self._tape, standard, log_constant)

    def _rewrite_zero_sum(self, prior: Distribution, base: ZeroSum) -> NonCentered:
        sigma = prior.rv.owner.op.dist_params(prior.rv.owner)[0]
        _require_varying(self._read_parameter(sigma))
        nodes, standard = self._read_scale(sigma), base.build_form()
        nodes = np.array(nodes, ndmin=len(prior.axes)).transpose(np.argsort(prior.axes))
        if any(nodes.shape[axis] != 1 for axis in base.axes):
            raise NoRuleError
        self._add_normal_prior(standard, base.center.size)
        scaled = self._multiply_nodes(nodes, base.build_identity_form())
        return NonCentered.from_base(base, self._multiply_nodes(nodes, standard), scaled)

    def _split_car(self, distribution: Variable) -> LocationScale:
        op = distribution.owner.op
        mu, adjacency, alpha, tau, is_valid = op.dist_params(distribution.owner)
        _require_varying(self._read_parameter(tau))
        if (precision := self._read_scale(tau)).size != 1:
            raise NoRuleError
        nodes = self._tape.add_nodes(Operation.POWER, precision.reshape(()), self._tape.add_constant(-0.5))
        mean = pt.constant(np.zeros(np.shape(self.interpreter.evaluator(mu))))
        add_prior = partial(self._add_prior, op, [mean, adjacency, alpha, pt.constant(1.0), is_valid])
        return LocationScale(self._read_location(mu), partial(self._multiply_nodes, nodes), add_prior, nodes)

    def _rewrite_dense_normal(self, prior: Distribution, base: Coefficients) -> DenseNonCentered | None:
        """Keep the one factorization of a large constant matrix as a dense array."""
        mu, covariance = prior.rv.owner.op.dist_params(prior.rv.owner)
        if base.center.shape[-1] < MIN_DENSE_ORDER or list(prior.axes) != sorted(prior.axes):
            return None
        factor = find_cholesky_factor(covariance)
        if factor is None and find_precision(covariance) is not None:
            return None
        _require_varying(matrix := self.interpreter(covariance if factor is None else factor))
        if isinstance(matrix, UnknownValue) or math.prod(matrix.shape[:-2]) != 1:
            return None
        if factor is None and (spectrum := decompose_covariance(self.interpreter, covariance)) is not None:
            self._check_positive(spectrum.extreme_variances)
            root = spectrum.root
        elif _split_scalar_factor(matrix) is None:
            return None
        else:
            lower, scale = self._factorize_covariance(covariance) if factor is None else self._read_lower_factor(factor)
            if not is_constant(lower):
                return None
            root = DenseRoot(lower.reshape(lower.shape[-2:]), False, np.array([scale]))
        variable = DenseNonCentered.from_base(self._tape, base, self._read_mean_vector(mu), root)
        self._add_normal_prior(base.build_identity_form())
        return variable

    def _read_mean_vector(self, mu: Variable) -> LinearCombination:
        """PyMC broadcasts `mu` against the covariance, whose elements need not be computed for that."""
        mu = strip_batch_axes(mu)
        if mu.owner is not None and isinstance(getattr(mu.owner.op, "scalar_op", None), ps.Second):
            mu = mu.owner.inputs[1]
        return self._read_location(mu)

    def _split_multivariate_normal(self, mu: Variable, covariance: Variable) -> LocationScale:
        tape, location = self._tape, self._read_mean_vector(mu)
        if (factor := find_cholesky_factor(covariance)) is not None:
            lower = self._read_lower_factor(factor)
        elif (precision := find_precision(covariance)) is None:
            lower = self._factorize_covariance(covariance)
        elif np.shape(matrix := self._read_parameter(precision))[-1] <= MAX_INVERTED_ORDER:
            # With the axes reversed, the Cholesky factor gives precision = MᵀM for a lower triangular M.
            scales, correlation = equilibrate_matrix(tape, as_nodes(tape, matrix))
            reversed_factor = factorize_nodes(tape, correlation[..., ::-1, ::-1])
            self._check_positive(np.diagonal(reversed_factor, axis1=-2, axis2=-1))
            inverse = invert_lower(tape, reversed_factor)
            inverse_scales = tape.add_nodes(Operation.DIVIDE, ONE, scales[..., None])
            lower = ScaledFactor(
                NodeArray(tape.add_nodes(Operation.MULTIPLY, inverse_scales, inverse.mT[..., ::-1, ::-1]))
            )
        else:
            return self._split_scaled_precision(location, matrix)
        return LocationScale(location, partial(self._apply_factor, lower, -1), self._add_normal_prior, np.array(ONE))

    def _apply_factor(self, factor: ScaledFactor, axis: int, form: LinearCombination) -> LinearCombination:
        """Multiply each line of `form` along `axis` by `factor`."""
        columns = rearrange_elements(self._tape, form, lambda array: np.moveaxis(array, axis, -1)[..., None])
        product = multiply_matrices(self._tape, factor.lower, columns)
        product = rearrange_elements(self._tape, product, lambda array: np.moveaxis(array[..., 0], -1, axis))
        return self._multiply_nodes(np.array(factor.scale), product)

    def _split_product(self, mu: Variable, factors: list[ScaledFactor], is_flattened: bool) -> LocationScale:
        """Each of `factors` acts on one of the last axes, which are stored as one if `is_flattened`."""
        if all(is_constant(lower) and scale == ONE for lower, scale in factors):
            raise NoRuleError
        if any(len(lower.shape) != 2 for lower, _ in factors):
            raise NoRuleError

        def apply_scale(standard: LinearCombination) -> LinearCombination:
            form = standard
            if is_flattened:
                form = standard.reshape(*standard.shape[:-1], *(lower.shape[-1] for lower, _ in factors))
            for axis, factor in enumerate(factors, -len(factors)):
                form = self._apply_factor(factor, axis, form)
            return form.reshape(*standard.shape)

        return LocationScale(self._read_location(mu), apply_scale, self._add_normal_prior, np.array(ONE))

    def _split_kronecker_normal(self, mu: Variable, sigma: Variable, *covariances: Variable) -> LocationScale:
        """With noise on the diagonal, the factor is not a Kronecker product."""
        if not is_constant(noise := self.interpreter(sigma)) or np.any(noise):
            raise NoRuleError
        return self._split_product(mu, list(map(self._factorize_covariance, covariances)), is_flattened=True)

    def _read_lower_factor(self, variable: Variable) -> ScaledFactor:
        """PyMC reads only the lower triangle of `chol`, and requires a positive diagonal."""
        tape, factor, zero = self._tape, self._read_parameter(variable), np.zeros(())
        if (scaled := _split_scalar_factor(factor)) and (np.diagonal(scaled[1], axis1=-2, axis2=-1) > 0).all():
            self._check_positive(scaled[0])
            return ScaledFactor(np.tril(scaled[1]), int(scaled[0]))
        if is_constant(factor):
            raise NoRuleError
        indices, zero_index = list_positions([factor, zero])
        self._check_positive(as_nodes(tape, gather_elements(tape, [factor], np.diagonal(indices, axis1=-2, axis2=-1))))
        is_lower = np.tri(indices.shape[-1], dtype=bool)
        return ScaledFactor(gather_elements(tape, [factor, zero], np.where(is_lower, indices, zero_index)))

    def _factorize_covariance(self, variable: Variable) -> ScaledFactor:
        """A scalar times a constant matrix is factorized once, a small matrix on the tape, and others by PyTensor."""
        tape, covariance = self._tape, self.interpreter(variable)
        if not isinstance(covariance, UnknownValue):
            if (scaled := _split_scalar_factor(covariance)) is not None:
                node, matrix = scaled
                self._check_positive(node)
                return ScaledFactor(_factorize_constant(matrix), tape.add_node(Operation.SQRT, int(node)))
            with suppress(TapeFullError):
                check_order(covariance.shape)
                scales, correlation = equilibrate_matrix(tape, as_nodes(tape, covariance))
                lower = factorize_nodes(tape, correlation)
                self._check_positive(np.diagonal(lower, axis1=-2, axis2=-1))
                return ScaledFactor(NodeArray(tape.add_nodes(Operation.MULTIPLY, scales[..., None], lower)))
        return self._read_lower_factor(pt.linalg.cholesky(variable))

    def _split_scaled_precision(self, location: LinearCombination, precision: Any) -> LocationScale:
        if (scaled := _split_scalar_factor(precision)) is None:
            raise NoRuleError
        tape, (node, matrix) = self._tape, scaled
        self._check_positive(node)
        nodes = tape.add_nodes(Operation.POWER, node, tape.add_constant(-0.5))
        log_constants = np.log(np.diagonal(_factorize_constant(matrix), axis1=-2, axis2=-1) / math.sqrt(2 * math.pi))

        def add_prior(standard: LinearCombination) -> None:
            row = standard.reshape(*standard.shape[:-1], 1, standard.shape[-1])
            quadratic = multiply(tape, row, multiply_matrices(tape, row, matrix)).scale_elements(-0.5)
            self.densities += [quadratic, np.broadcast_to(log_constants, standard.shape).sum()]

        return LocationScale(location, partial(self._multiply_nodes, nodes), add_prior, nodes)

    def _rewrite_random_walk(self, distribution: Variable, standard: LinearCombination) -> LinearCombination:
        """value[t] = value[0] + t drift + scale z[t] for t > 0, where z is a standard walk from 0."""
        initial, innovation = distribution.owner.inputs[:2]
        axis = -distribution.owner.op.ndim_supp
        steps = self._split_varying(innovation)
        for parameter, core_ndim in zip(innovation.owner.inputs[2:], innovation.owner.op.ndims_params, strict=True):
            if parameter.ndim - core_ndim == len(standard.shape) + axis + 1 and not parameter.broadcastable[0]:
                raise NoRuleError  # it changes with time
        standard = rearrange_elements(self._tape, standard, lambda array: np.moveaxis(array, axis, 0))
        first = self._standardize_variable(self._split_distribution(initial), self._slice_form(standard, np.s_[:1]))
        walk = self._pad_with_zeros(self._slice_form(standard, np.s_[1:]), 1, axis=0)
        steps.add_prior((self._slice_form(walk, np.s_[1:]) - self._slice_form(walk, np.s_[:-1])).simplify_terms())
        times = np.indices(walk.shape, sparse=True)[0]
        form = steps.apply_scale(walk) + first + steps.location.broadcast_to(walk.shape).scale_elements(times)
        return rearrange_elements(self._tape, form, lambda array: np.moveaxis(array, 0, axis))

    def _rewrite_autoregression(self, distribution: Variable, standard: LinearCombination) -> LinearCombination:
        """value = its mean given the initial values + sigma z, where z is the unit process with initial values 0."""
        tape, op = self._tape, distribution.owner.op
        rho, sigma, initial = distribution.owner.inputs[:3]
        _require_varying(self._read_parameter(sigma))
        order, length, rho = op.ar_order, standard.shape[-1], self._read_location(rho)
        lags = as_nodes(tape, self._slice_form(rho, np.s_[..., int(op.constant_term) :]).simplify_terms())
        first = self._standardize_variable(
            self._split_distribution(initial), self._slice_form(standard, np.s_[..., :order])
        )
        innovations = self._slice_form(standard, np.s_[..., order:])
        process = self._pad_with_zeros(innovations, order, axis=-1)
        for lag in range(order):
            lagged = self._slice_form(process, np.s_[..., order - lag - 1 : length - lag - 1])
            innovations -= self._multiply_nodes(lags[..., lag, None], lagged)
        self._add_normal_prior(innovations)
        form = self._multiply_nodes(self._read_scale(sigma)[..., None], process)
        sources = [self._slice_form(first, np.s_[..., k : k + 1]) for k in range(order)]
        sources += [self._slice_form(rho, np.s_[..., :1])] * op.constant_term
        for source, response in zip(sources, self._compute_responses(lags, length, len(sources)), strict=True):
            form = add(tape, form, self._multiply_nodes(response, source.simplify_terms().broadcast_to(form.shape)))
        return form

    def _compute_responses(self, lags: Ints, length: int, source_count: int) -> Ints:
        """The nodes of d value[..., t] / d source, for each initial value and then for the constant term."""
        order = lags.shape[-1]
        responses = np.empty((source_count, *lags.shape[:-1], length), np.int64)
        for source, *batch in np.ndindex(responses.shape[:-1]):
            weights = lags[*batch].tolist()
            series = [ONE if time == source else ZERO for time in range(order)]
            for _ in range(order, length):
                total = ONE if source == order else ZERO
                for lag, weight in enumerate(weights):
                    total = self._tape.add_node(Operation.ADD_PRODUCT, total, weight, series[-lag - 1])
                series.append(total)
            responses[source, *batch] = series
        return responses

    def _slice_form(self, form: LinearCombination, index: Any) -> LinearCombination:
        return form.take(list_positions([form])[0][index])

    def _pad_with_zeros(self, form: LinearCombination, count: int, axis: int) -> LinearCombination:
        """Insert `count` zeros at the start of `axis`."""
        shape = list(form.shape)
        shape[axis] += count
        targets = np.arange(math.prod(shape)).reshape(shape).take(range(count, shape[axis]), axis)
        return form.scatter_add(targets, tuple(shape))


def _require_varying(scale: Any) -> None:
    if not (isinstance(scale, NodeArray | LinearCombination | UnknownValue) and is_coefficient_free(scale)):
        raise NoRuleError
    if isinstance(scale, LinearCombination) and scale.is_constant:
        raise NoRuleError


def _require_sparse_sum(split: LocationScale, shape: tuple[int, ...], axis: int) -> None:
    """The cumulative sum of the variable must have few atoms in each element, as that of z has."""
    nodes = np.broadcast_to(split.scale_nodes, shape)
    if (nodes != nodes.take([0], axis)).any() or len(split.location.list_atoms()) > MAX_DENSE_LENGTH:
        raise NoRuleError


def _split_scalar_factor(matrix: Any) -> tuple[Ints, Floats] | None:
    """A node and a constant matrix whose product is `matrix`, if it has that form."""
    if is_constant(matrix):
        return np.array(ONE), np.asarray(matrix, np.float64)
    if not is_coefficient_free(matrix):
        raise NoRuleError
    if isinstance(matrix, NodeArray) and len(np.setdiff1d(matrix.ids, ZERO)) != 1:
        return None
    weights, atoms = as_form(matrix).merge_terms()
    return (get_atom_nodes(atoms).reshape(()), to_dense(weights).reshape(matrix.shape)) if len(atoms) == 1 else None


def _factorize_constant(matrix: Floats) -> Floats:
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        raise NoRuleError from None
