"""How the coefficients x relate to the values of the user's variables.

x need not be those values themselves. Any invertible affine map is valid, so each variable gets the one that
keeps its matrices sparse and its arithmetic exact.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.tensor.extra_ops import CumOp
from scipy import sparse
from scipy.sparse import csgraph

from pymc_pg.frontend.model_graph import ModelGraph
from pymc_pg.frontend.value_maps import multiply_batch, solve_lower
from pymc_pg.graph.algebra import list_positions
from pymc_pg.graph.forms import LinearCombination, encode_atoms, get_atom_coefficients, get_atom_nodes
from pymc_pg.latent.ordering import order_minimum_degree
from pymc_pg.linalg.parametric import ParametricCsr
from pymc_pg.numerics.arrays import Floats, Ints, Matrix, build_indicator, list_entries, list_entry_rows
from pymc_pg.numerics.tape import ONE

MAX_DENSE_LENGTH = 32  # a cumulative sum of at most this length is stored as a dense matrix
ROUNDING_ULPS = 4


@dataclass(frozen=True)
class Coefficients:
    """value = center + x. With the center at the prior mean, a narrow prior far from zero loses no digits."""

    rv: Variable
    value: Variable
    start: int
    center: Floats

    @property
    def elements(self) -> slice:
        return slice(self.start, self.start + self.center.size)

    @property
    def log_jacobian(self) -> float:
        """The constant part of log |d value / d x|."""
        return 0.0

    @property
    def has_orthogonal_basis(self) -> bool:
        """Whether x holds the scaled coordinates of a dense field in the eigenvectors of its covariance."""
        return False

    @property
    def nodes(self) -> Ints:
        """The tape nodes on which the map depends. `compute_values` and `write_x` take their values, in this order."""
        return np.zeros(0, np.int64)

    def compute_log_scale(self, node_values: Floats) -> float:
        """The part of log |d value / d x| that depends on θ."""
        return 0.0

    def build_identity_form(self) -> LinearCombination:
        """This variable's part of x."""
        return LinearCombination.from_atoms(encode_atoms(ONE, self.start + list_positions([self.center])[0]))

    def build_uncentered_form(self) -> LinearCombination:
        """The random variable minus `center`."""
        return self.build_identity_form()

    def build_form(self) -> LinearCombination:
        """The random variable, as the other terms of the model read it."""
        return self.build_uncentered_form() + LinearCombination.from_constant(self.center)

    def _select_elements(self, x: Floats) -> Floats:
        return x[..., self.elements].reshape(*x.shape[:-1], *self.center.shape)

    def compute_values(self, x: Floats, node_values: Floats) -> Floats:
        """The value variable, from the whole of x and the values of `nodes`. Both have a leading axis for draws."""
        return self._select_elements(x) + self.center

    def write_x(self, value: np.ndarray, node_values: Floats, x: Floats) -> None:
        """Set this variable's part of one x, whose earlier parts are set, so that it maps to `value`."""
        x[self.elements] = np.ravel(value - self.center)


@dataclass(frozen=True)
class Increments(Coefficients):
    """A variable that is summed, as by `cumsum`: x is its cumulative sum, along `axis`."""

    axis: int  # negative

    def build_uncentered_form(self) -> LinearCombination:
        return _take_differences(self.build_identity_form(), self.axis, 0)

    def compute_values(self, x: Floats, node_values: Floats) -> Floats:
        return np.diff(self._select_elements(x), axis=self.axis, prepend=0) + self.center

    def write_x(self, value: np.ndarray, node_values: Floats, x: Floats) -> None:
        x[self.elements] = np.cumsum(value - self.center, axis=self.axis).ravel()


@dataclass(frozen=True)
class SubtreeSums(Coefficients):
    """An ICAR field: x sums it over each subtree of a tree of the areas, so its total is the root's element.

    An element of x changes an area and its parent. In the map's elimination tree, those are linked in the Cholesky
    factor anyway, so the factor stays about as sparse as without the constraint on the total.
    """

    order: Ints  # of the areas, each before its parent
    parents: Ints  # of `order[:-1]`

    @classmethod
    def from_base(cls, base: Coefficients, adjacency: Floats) -> Self:
        """The components of the map are joined in a path, so that the tree has one root."""
        graph = sparse.csr_array((adjacency != 0) | (adjacency.T != 0))
        roots = np.unique(csgraph.connected_components(graph, directed=False)[1], return_index=True)[1]
        links = build_indicator(roots[:-1], roots[1:], graph.shape)
        order = order_minimum_degree(joined := graph + links + links.T)
        lower = sparse.tril(joined[order][:, order], -1, format="csr")
        return cls(base.rv, base.value, base.start, base.center, order, order[_find_parents(lower)])

    @property
    def _differences(self) -> Matrix:
        """The matrix that maps x to the value."""
        return sparse.eye_array(size := len(self.order)) - build_indicator(self.parents, self.order[:-1], (size, size))

    def build_uncentered_form(self) -> LinearCombination:
        return self.build_identity_form().apply_matrix(sparse.csr_array(self._differences), self.center.shape)

    def compute_values(self, x: Floats, node_values: Floats) -> Floats:
        return self._select_elements(x) @ self._differences.T + self.center

    def write_x(self, value: np.ndarray, node_values: Floats, x: Floats) -> None:
        sums = (value - self.center).tolist()
        for child, parent in zip(self.order[:-1].tolist(), self.parents.tolist(), strict=True):
            sums[parent] += sums[child]
        x[self.elements] = sums


@dataclass(frozen=True)
class ZeroSum(Coefficients):
    """A variable that sums to zero along `axes`: x is its cumulative sum, without the final zero.

    PyMC's own basis is dense. It is a reflection that swaps the last axis with the diagonal.
    """

    axes: tuple[int, ...]

    @property
    def log_jacobian(self) -> float:
        lengths = [self.center.shape[axis] for axis in self.axes]
        return sum(self.center.size / length * math.log(length + 1) / 2 for length in lengths if length)

    def build_uncentered_form(self) -> LinearCombination:
        form = self.build_identity_form()
        for axis in self.axes:
            form = _take_differences(form, axis, 1)
        return form

    def build_form(self) -> LinearCombination:
        return self.build_uncentered_form()

    def compute_values(self, x: Floats, node_values: Floats) -> Floats:
        value = self._select_elements(x)
        for axis in self.axes:
            last = -value.take([-1], axis)
            value = np.diff(value, axis=axis, prepend=0) - last / (math.sqrt(value.shape[axis] + 1) + 1)
        return value

    def write_x(self, value: np.ndarray, node_values: Floats, x: Floats) -> None:
        value = np.asarray(value, np.float64)
        for axis in self.axes:
            length = value.shape[axis] + 1
            value = np.cumsum(value - value.sum(axis, keepdims=True) / (length + math.sqrt(length)), axis=axis)
        x[self.elements] = value.ravel()


@dataclass(frozen=True)
class NonCentered(Coefficients):
    """value = location + scale(θ) z, where the location is affine in earlier coefficients.

    z is this variable's part of x, or its image under `zero_sum`. The scale is lower triangular.
    """

    form: LinearCombination  # of the random variable
    value_map: ParametricCsr  # columns index (x with z in place, 1); nodes index `map_nodes`
    map_nodes: Ints
    zero_sum: ZeroSum | None

    @classmethod
    def from_base(cls, base: Coefficients, form: LinearCombination, value_form: LinearCombination) -> Self:
        """Replace `base`, given the forms of the random variable and of the value variable."""
        matrix, atoms = value_form.merge_terms()
        rows, columns, weights = list_entries(matrix)
        nodes, node_indices = np.unique(get_atom_nodes(atoms), return_inverse=True)
        sources = get_atom_coefficients(atoms) % (base.elements.stop + 1)
        value_map = ParametricCsr.from_entries(value_form.size, rows, sources[columns], node_indices[columns], weights)
        zero_sum = base if isinstance(base, ZeroSum) else None
        return cls(base.rv, base.value, base.start, np.zeros(base.center.shape), form, value_map, nodes, zero_sum)

    @property
    def log_jacobian(self) -> float:
        return 0.0 if self.zero_sum is None else self.zero_sum.log_jacobian

    @property
    def nodes(self) -> Ints:
        return self.map_nodes

    def compute_log_scale(self, node_values: Floats) -> float:
        rows, weights = self.value_map.rows, self.value_map.entries["weight"] * node_values[self.value_map.nodes]
        is_diagonal = self.value_map.columns == self.start + rows
        with np.errstate(divide="ignore"):
            return float(np.log(np.abs(np.bincount(rows[is_diagonal], weights[is_diagonal]))).sum())

    def build_form(self) -> LinearCombination:
        return self.form

    def _build_sources(self, x: Floats) -> Floats:
        """The vectors that `value_map` multiplies, one for each row of `x`."""
        sources = np.ones((len(x), self.elements.stop + 1))
        sources[:, :-1] = x[:, : self.elements.stop]
        if self.zero_sum is not None:
            sources[:, self.elements] = self.zero_sum.compute_values(x, x[:, :0]).reshape(len(x), self.center.size)
        return sources

    def compute_values(self, x: Floats, node_values: Floats) -> Floats:
        values = np.empty((len(x), self.center.size))
        multiply_batch(self.value_map, len(x), np.ascontiguousarray(node_values), self._build_sources(x), values)
        return values.reshape(len(x), *self.center.shape)

    def write_x(self, value: np.ndarray, node_values: Floats, x: Floats) -> None:
        """An element of x keeps its value if that already maps to `value` up to rounding, or if its scale is 0."""
        sources, target = self._build_sources(x[None])[0], np.array(value, np.float64).ravel()
        tolerance = ROUNDING_ULPS * float(np.finfo(self.value.dtype).eps)
        solve_lower(self.value_map, np.ascontiguousarray(node_values), target, self.start, tolerance, sources)
        if self.zero_sum is None:
            x[self.elements] = sources[self.elements]
        else:
            self.zero_sum.write_x(sources[self.elements].reshape(self.center.shape), node_values[:0], x)


def choose_coefficients(graph: ModelGraph, rv: Variable, start: int, summed_axis: int | None) -> Coefficients:
    """The map for one variable, whose part of x begins at `start`."""
    value, initial = graph.model.rvs_to_values[rv], graph.get_initial_value(rv)
    if axes := graph.get_zero_sum_axes(rv):
        return ZeroSum(rv, value, start, np.zeros(initial.shape), axes)
    center = initial.astype(np.float64)
    if summed_axis is not None:
        return Increments(rv, value, start, center, summed_axis % center.ndim - center.ndim)
    plain, node = Coefficients(rv, value, start, center), graph.distributions[rv].rv.owner
    if not isinstance(node.op, pm.ICAR.rv_type) or center.size <= MAX_DENSE_LENGTH:
        return plain
    adjacency = graph.build_evaluator(graph.initial_point)(node.op.dist_params(node)[0])
    if np.shape(adjacency) != center.shape * 2:
        return Increments(rv, value, start, center, -1)
    return SubtreeSums.from_base(plain, adjacency)


def find_summed_axes(graph: ModelGraph) -> dict[Variable, int]:
    """The long variables whose sums would make the matrices dense, and the axis of each sum."""
    long_rvs = {rv for rv in graph.model.free_RVs if graph.get_initial_value(rv).size > MAX_DENSE_LENGTH}
    axes, evaluator = {}, graph.build_evaluator(graph.initial_point)
    for variable in graph.list_ancestors(graph.terms.values()) if long_rvs else ():
        if variable.owner is not None and isinstance(variable.owner.op, CumOp):
            summand = variable.owner.inputs[0]
            for rv in long_rvs.intersection(graph.list_free_ancestors([summand])):
                if graph.get_initial_value(rv).shape == np.shape(evaluator(summand)):
                    axes[rv] = variable.owner.op.axis or 0
    return axes


def _find_parents(lower: Matrix) -> Ints:
    """The elimination tree of a connected graph, from the `lower` triangle of its adjacency, without the root."""
    parents = list(range(lower.shape[0]))
    ancestors = parents.copy()  # shortcuts toward the root of each subtree so far
    for row, node in zip(list_entry_rows(lower.indptr).tolist(), lower.indices.tolist(), strict=True):
        while node != row:
            ancestor, ancestors[node] = ancestors[node], row
            if ancestor == node:
                parents[node] = ancestor = row
            node = ancestor
    return np.array(parents[:-1])


def _take_differences(form: LinearCombination, axis: int, end_padding: int) -> LinearCombination:
    """Differences along an axis, with a zero before it and, if `end_padding` is 1, a zero after it."""
    shape = list(form.shape)
    shape[axis] += end_padding
    source_indices = np.moveaxis(list_positions([form])[0], axis, 0)
    target_indices = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), axis, 0)
    unshifted = form.take(source_indices).scatter_add(target_indices[: len(source_indices)], tuple(shape))
    return (
        unshifted - form.take(source_indices[: len(target_indices) - 1]).scatter_add(target_indices[1:], tuple(shape))
    ).simplify_terms()
