"""Arithmetic on forms and nodes. Each function is exact, or raises `NoRuleError`."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from pymc_pg.graph.forms import (
    LinearCombination,
    LogSigmoids,
    Products,
    Term,
    build_matrix,
    collect_entries,
    encode_atoms,
    get_atom_coefficients,
    get_atom_nodes,
    stack_forms,
)
from pymc_pg.graph.scalars import ZERO, NodeArray, TapeBuilder
from pymc_pg.graph.values import InverseLinkValue, NoRuleError, is_coefficient_free, is_constant
from pymc_pg.numerics.arrays import Ints, group_equal_rows, list_entries
from pymc_pg.numerics.tape import ONE, Operation

MAX_DIRECT_NODE_COUNT = 64  # up to this size, arithmetic on θ goes straight to the tape
MAX_DISTRIBUTED_SUMMAND_COUNT = 4


def as_form(value: Any) -> LinearCombination:
    if isinstance(value, InverseLinkValue):
        raise NoRuleError
    if isinstance(value, NodeArray):
        rows = np.flatnonzero(value.ids != ZERO)
        term = collect_entries(value.ids.size, rows, encode_atoms(value.ids.ravel()[rows]), np.ones(len(rows)))
        return LinearCombination(value.shape, (term,))
    return value if isinstance(value, LinearCombination) else LinearCombination.from_constant(value)


def as_affine(value: Any) -> LinearCombination:
    if not (form := as_form(value)).is_affine:
        raise NoRuleError
    return form


def as_nodes(tape: TapeBuilder, value: Any) -> Ints:
    """The tape node of each element of a value that is free of the coefficients."""
    if not is_coefficient_free(value):
        raise NoRuleError
    if isinstance(value, NodeArray):
        return value.ids
    if not isinstance(value, LinearCombination):
        return tape.add_constants(value)
    (matrix, atoms), group = value.merge_terms(), np.arange(value.size)
    if value.size > MAX_DIRECT_NODE_COUNT:
        representatives, group = group_equal_rows([matrix])
        matrix = matrix[representatives]
    rows, columns, weights = list_entries(matrix)
    tape.require_capacity(len(rows), value.shape)
    summands = list(zip(get_atom_nodes(atoms)[columns].tolist(), map(tape.add_constant, weights.tolist()), strict=True))
    ends = np.searchsorted(rows, np.arange(matrix.shape[0] + 1)).tolist()
    totals = [tape.sum_of_products(summands[start:end]) for start, end in pairwise(ends)]
    return np.array(totals, np.int64)[group].reshape(value.shape)


def _prefers_tape(a: Any, b: Any) -> bool:
    """Row-level arithmetic on θ, such as a coefficient times a column, is better kept as a form."""
    if any(isinstance(value, LinearCombination | InverseLinkValue) for value in (a, b)):
        return False
    return all(isinstance(value, NodeArray) or np.size(value) <= MAX_DIRECT_NODE_COUNT for value in (a, b)) and (
        math.prod(np.broadcast_shapes(np.shape(a), np.shape(b))) <= MAX_DIRECT_NODE_COUNT
    )


def add(tape: TapeBuilder, a: Any, b: Any, sign: float = 1.0) -> Any:
    """a + sign × b."""
    if is_constant(a) and is_constant(b):
        return np.add(a, np.multiply(sign, b, dtype=float), dtype=float)
    if _prefers_tape(a, b):
        return NodeArray(
            tape.add_nodes(Operation.ADD_PRODUCT, as_nodes(tape, a), as_nodes(tape, b), tape.add_constant(sign))
        )
    if is_coefficient_free(a) and is_coefficient_free(b):
        a, b = _shorten_repeated_sum(tape, a, b), _shorten_repeated_sum(tape, b, a)
    return as_form(a) + as_form(b).scale_elements(sign)


def _shorten_repeated_sum(tape: TapeBuilder, value: Any, other: Any) -> Any:
    """Put a long sum of nodes on the tape before it is broadcast, which would repeat all of its summands."""
    is_repeated = isinstance(value, LinearCombination) and value.size * MAX_DIRECT_NODE_COUNT < math.prod(
        np.shape(other)
    )
    if is_repeated and len(value.list_atoms()) > MAX_DIRECT_NODE_COUNT * value.size:
        return NodeArray(as_nodes(tape, value))
    return value


def multiply(tape: TapeBuilder, a: Any, b: Any) -> Any:
    """a × b, of degree two at most in the coefficients."""
    if is_constant(a) and is_constant(b):
        return np.multiply(a, b, dtype=float)
    if _prefers_tape(a, b) or (isinstance(a, NodeArray) and isinstance(b, NodeArray)):
        return NodeArray(tape.add_nodes(Operation.MULTIPLY, as_nodes(tape, a), as_nodes(tape, b)))
    shape, is_square = np.broadcast_shapes(np.shape(a), np.shape(b)), a is b
    if is_constant(a) or (is_coefficient_free(a) and not is_constant(b)):
        a, b = b, a
    if is_constant(b) and is_coefficient_free(a) and np.isinf(b).any():  # ∞ does not distribute over a sum
        return NodeArray(tape.add_nodes(Operation.MULTIPLY, as_nodes(tape, a), as_nodes(tape, b)))
    if is_constant(b):
        form = as_form(a)
        if form.size == 1 and form.is_affine:  # a slope times its column, which need not be copied
            return form.simplify_terms().apply_matrix(np.asarray(b, np.float64).reshape(-1, 1), shape)
        return form.broadcast_to(shape).scale_elements(b)
    if is_square and is_coefficient_free(a):
        nodes = as_nodes(tape, a)
        return NodeArray(tape.add_nodes(Operation.MULTIPLY, nodes, nodes))
    if is_coefficient_free(b):
        return _multiply_by_theta(tape, as_form(a).broadcast_to(shape), b)
    left, right = (as_affine(value).broadcast_to(shape) for value in (a, b))
    return LinearCombination.from_blocks(shape, Products(left.reshape(left.size), right.reshape(left.size)))


def _multiply_by_theta(tape: TapeBuilder, form: LinearCombination, factor: Any) -> LinearCombination:
    """Distribute over a short sum, so that `(sigma * column) * z[group]` needs no node for each row."""
    if isinstance(factor, LinearCombination):
        matrix, atoms = factor.merge_terms()
        rows, columns, weights = list_entries(matrix)
        rank = np.arange(len(rows)) - np.searchsorted(rows, rows)
        if rank.max(initial=0) < (MAX_DISTRIBUTED_SUMMAND_COUNT if factor.size > MAX_DIRECT_NODE_COUNT else 1):
            total = LinearCombination(form.shape, ())
            for summand in (rank == k for k in range(rank.max(initial=-1) + 1)):
                nodes, scales = np.full(factor.size, get_atom_nodes(atoms)[columns[0]]), np.zeros(factor.size)
                nodes[rows[summand]] = get_atom_nodes(atoms)[columns[summand]]
                scales[rows[summand]] = weights[summand]
                total += _multiply_by_nodes(
                    tape, form.scale_elements(scales.reshape(factor.shape)), nodes.reshape(factor.shape)
                )
            return total
    return _multiply_by_nodes(tape, form, as_nodes(tape, factor))


def _multiply_by_nodes(tape: TapeBuilder, form: LinearCombination, nodes: Ints) -> LinearCombination:
    nodes = np.broadcast_to(nodes, form.shape).ravel()
    if (nodes == ONE).all():
        return form
    if (nodes == ZERO).all():
        return LinearCombination(form.shape, ())
    return LinearCombination(form.shape, tuple(_multiply_term_by_nodes(tape, term, nodes) for term in form.terms))


def _multiply_term_by_nodes(tape: TapeBuilder, term: Term, nodes: Ints) -> Term:
    matrix, blocks = term
    is_uniform = (nodes == nodes[0]).all()
    if isinstance(blocks, LogSigmoids):
        raise NoRuleError
    if isinstance(blocks, Products):
        if is_uniform:
            return Term(matrix, Products(_multiply_by_nodes(tape, blocks.left, nodes[0]), blocks.right))
        rows, columns, weights = list_entries(matrix)
        expanded = Products(
            _multiply_by_nodes(tape, blocks.left.take(columns), nodes[rows]), blocks.right.take(columns)
        )
        return Term(build_matrix((len(nodes), len(rows)), rows, np.arange(len(rows)), weights), expanded)
    if is_uniform:
        atoms = encode_atoms(
            tape.add_nodes(Operation.MULTIPLY, get_atom_nodes(blocks), nodes[0]), get_atom_coefficients(blocks)
        )
        if len(np.unique(atoms)) == len(atoms):
            return Term(matrix, atoms)
    rows, columns, weights = list_entries(matrix)
    products = tape.add_nodes(Operation.MULTIPLY, get_atom_nodes(blocks)[columns], nodes[rows])
    atoms, is_nonzero = encode_atoms(products, get_atom_coefficients(blocks)[columns]), products != ZERO
    return collect_entries(len(nodes), rows[is_nonzero], atoms[is_nonzero], weights[is_nonzero])


def compute_reciprocal(tape: TapeBuilder, value: Any) -> Any:
    if is_constant(value):
        return 1 / np.asarray(value, np.float64)
    if not is_coefficient_free(value):
        raise NoRuleError([value])
    return NodeArray(tape.add_nodes(Operation.DIVIDE, ONE, as_nodes(tape, value)))


def compute_logarithm(tape: TapeBuilder, value: Any) -> Any:
    """Of a value that is free of the coefficients. Where that is negative, the density becomes zero."""
    if is_constant(value):
        return np.log(value, dtype=float)
    return NodeArray(tape.add_nodes(Operation.LOG, as_nodes(tape, value)))


def sum_over_axes(value: Any, axes: tuple[int, ...]) -> LinearCombination:
    form = as_form(value)
    reduced_shape = tuple(1 if axis in axes else length for axis, length in enumerate(form.shape))
    targets = np.broadcast_to(np.arange(np.prod(reduced_shape, dtype=int)).reshape(reduced_shape), form.shape)
    return form.scatter_add(targets, tuple(length for axis, length in enumerate(form.shape) if axis not in axes))


def gather_elements(tape: TapeBuilder, values: list[Any], index: Ints) -> Any:
    """Pick elements, by position, from the values flattened and laid end to end."""
    if link_values := [value for value in values if isinstance(value, InverseLinkValue)]:
        return link_values[0].gather_elements(values, index)
    if all(isinstance(value, NodeArray) or is_constant(value) for value in values):
        return NodeArray(np.asarray(np.concatenate([as_nodes(tape, value).ravel() for value in values])[index]))
    return stack_forms([as_form(value) for value in values]).take(index)


def list_positions(values: list[Any]) -> list[Ints]:
    """For each value, the positions of its elements in the numbering of `gather_elements`."""
    positions, start = [], 0
    for value in values:
        size = int(np.prod(np.shape(value), dtype=int))
        positions.append(np.arange(start, start + size).reshape(np.shape(value)))
        start += size
    return positions
