"""Reductions and matrix products."""

import math
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply
from scipy import sparse

from pymc_pg.graph.algebra import (
    MAX_DIRECT_NODE_COUNT,
    add,
    as_affine,
    as_form,
    as_nodes,
    compute_logarithm,
    gather_elements,
    list_positions,
    multiply,
    sum_over_axes,
)
from pymc_pg.graph.forms import MAX_SMALL_MATRIX_SIZE, LinearCombination, build_matrix
from pymc_pg.graph.rules.elementwise import apply_scalar
from pymc_pg.graph.rules.registry import register_rule
from pymc_pg.graph.scalars import MAX_NODES, NodeArray, TapeBuilder, TapeFullError
from pymc_pg.graph.values import Exponential, Normalizer, NoRuleError, Simplex, is_coefficient_free, is_constant
from pymc_pg.numerics.arrays import list_entries, require_memory
from pymc_pg.numerics.tape import Operation


def _normalize_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None or not ndim else tuple(int(index) % ndim for index in np.atleast_1d(axis))


def rearrange_elements(tape: TapeBuilder, value: Any, function: Any) -> Any:
    """Apply a NumPy function that only moves elements."""
    return (
        function(value) if is_constant(value) else gather_elements(tape, [value], function(list_positions([value])[0]))
    )


@register_rule("Sum")
def _sum_elements(tape: TapeBuilder, node: Apply, value: Any) -> Any:
    axes = _normalize_axes(node.op.axis, len(value.shape))
    if isinstance(value, Simplex) and len(axes) == 1:
        return np.ones(np.delete(value.get_logits(axes[0]).shape, axes))
    if isinstance(value, Exponential):
        total = Normalizer.from_logits(value.parts[0], axes)
        return Normalizer(total.parts, np.asarray(total.index.min(axes)))
    return sum_over_axes(value, axes)


@register_rule("LogSumExp")
def _apply_log_sum_exp(tape: TapeBuilder, node: Apply, value: Any) -> Any:
    if not is_coefficient_free(value):
        return apply_scalar(tape, ps.Log, _sum_elements(tape, node, apply_scalar(tape, ps.Exp, value)))
    maximum, _, total = _exponentiate_shifted(tape, value, _normalize_axes(node.op.axis, len(value.shape)))
    result = as_form(add(tape, maximum, compute_logarithm(tape, total)))
    return result.reshape(*np.delete(maximum.shape, _normalize_axes(node.op.axis, len(value.shape))).tolist())


@register_rule("All", "Any", "Max", "Min", "Prod")
def _reduce_axes(tape: TapeBuilder, node: Apply, value: Any) -> NodeArray:
    ids = as_nodes(tape, value)
    if node.outputs[0].dtype == "bool" and node.inputs[0].dtype != "bool":
        raise NoRuleError
    return _fold_pairs(tape, type(node.op.scalar_op), ids, _normalize_axes(node.op.axis, ids.ndim))


def _fold_pairs(tape: TapeBuilder, kind: type, ids: np.ndarray, axes: tuple[int, ...]) -> NodeArray:
    """Combine in pairs, which keeps the tape shallow."""
    ids = np.moveaxis(ids, axes, range(len(axes)))
    ids = ids.reshape(math.prod(ids.shape[: len(axes)]), *ids.shape[len(axes) :])
    if not len(ids):
        raise NoRuleError
    while (half := len(ids) // 2) > 0:
        combined = apply_scalar(tape, kind, NodeArray(ids[:half]), NodeArray(ids[half : 2 * half]))
        ids = np.concatenate([combined.ids, ids[2 * half :]])
    return NodeArray(np.asarray(ids[0]))


def _exponentiate_shifted(
    tape: TapeBuilder, value: Any, axes: tuple[int, ...]
) -> tuple[NodeArray, Any, LinearCombination]:
    """For a function of θ: its maximum, exp(value − maximum), and the sum of that."""
    maximum = NodeArray(np.expand_dims(_fold_pairs(tape, ps.Maximum, as_nodes(tape, value), axes).ids, axes))
    terms = apply_scalar(tape, ps.Exp, add(tape, value, maximum, -1))
    return maximum, terms, sum_over_axes(terms, axes).reshape(*maximum.shape)


@register_rule("Softmax")
def _apply_softmax(tape: TapeBuilder, node: Apply, value: Any) -> Any:
    axes = _normalize_axes(node.op.axis, len(value.shape))
    if not is_coefficient_free(value):
        return Simplex.from_logits(as_affine(value), axes)
    return apply_scalar(tape, ps.TrueDiv, *_exponentiate_shifted(tape, value, axes)[1:])


@register_rule("LogSoftmax")
def _apply_log_softmax(tape: TapeBuilder, node: Apply, value: Any) -> Any:
    return apply_scalar(tape, ps.Log, _apply_softmax(tape, node, value))


@register_rule("CumOp")
def _accumulate_elements(tape: TapeBuilder, node: Apply, value: Any) -> Any:
    """Add in doubling strides. When the terms are differences, they cancel at each stride and stay sparse."""
    length = math.prod(value.shape) if node.op.axis is None else value.shape[node.op.axis]
    if node.op.mode != "add" or (length > MAX_DIRECT_NODE_COUNT and is_coefficient_free(value)):
        return _accumulate_on_tape(tape, node.op, as_nodes(tape, value))
    form = as_affine(value)
    form = form.reshape(form.size) if node.op.axis is None else form
    indices = np.moveaxis(list_positions([form])[0], node.op.axis or 0, 0)
    for stride in 2 ** np.arange(max(len(indices) - 1, 0).bit_length()):
        form = (form + form.take(indices[:-stride]).scatter_add(indices[stride:], form.shape)).simplify_terms()
        require_memory(100 * sum(matrix.size for matrix, _ in form.terms), "a cumulative sum")
    return form


def _accumulate_on_tape(tape: TapeBuilder, op: Any, ids: np.ndarray) -> NodeArray:
    """One instruction for each element. The sets of inputs of those nodes take quadratic memory."""
    totals = ids.flatten() if op.axis is None else ids.copy()
    lines = np.moveaxis(totals, op.axis or 0, 0)
    if totals.size * len(lines) > 10 * MAX_NODES:
        raise TapeFullError
    for k in range(1, len(lines)):
        lines[k] = tape.add_nodes(
            Operation.ADD_PRODUCT if op.mode == "add" else Operation.MULTIPLY, lines[k - 1], lines[k]
        )
    return NodeArray(totals)


@register_rule("Dot", "StructuredDot")
def _apply_dot(tape: TapeBuilder, node: Apply, a: Any, b: Any) -> Any:
    left, right = np.shape(a), np.shape(b)
    if len(left) == 1:
        a = rearrange_elements(tape, a, lambda array: array[None, :])
    if len(right) == 1:
        b = rearrange_elements(tape, b, lambda array: array[:, None])
    return multiply_matrices(tape, a, b).reshape(*left[:-1], *right[1:])


def multiply_matrices(tape: TapeBuilder, a: Any, b: Any) -> LinearCombination:
    """a @ b, for values with at least two dimensions."""
    left, right = np.shape(a), np.shape(b)
    if left[-1] != right[-2]:
        raise ValueError(f"the shapes {left} and {right} do not align in a matrix product")
    shape = (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])
    if is_constant(a) and math.prod(left[:-2]) == 1:
        return _map_axis(a, as_form(b), math.prod(right[:-2]), right[-1], shape)
    if is_constant(b) and math.prod(right[:-2]) == 1:
        return _map_axis(b.reshape(right[-2:]).T, as_form(a), math.prod(left[:-1]), 1, shape)
    if is_coefficient_free(a) and is_coefficient_free(b) and math.prod(shape) * left[-1] > MAX_NODES:
        raise TapeFullError
    require_memory(200 * math.prod(shape) * left[-1], "a matrix product")
    a = rearrange_elements(tape, a, lambda array: array[..., :, :, None])
    b = rearrange_elements(tape, b, lambda array: array[..., None, :, :])
    return sum_over_axes(multiply(tape, a, b), (len(shape) - 1,))


def _map_axis(
    matrix: Any, form: LinearCombination, outer_size: int, inner_size: int, shape: tuple[int, ...]
) -> LinearCombination:
    """Multiply the middle axis of a form, reshaped to (outer_size, columns, inner_size), by a constant matrix."""
    if sparse.issparse(matrix):
        matrix = sparse.csr_array(matrix, dtype=np.float64)
    else:
        matrix = np.asarray(matrix, np.float64).reshape(matrix.shape[-2:])
        if (
            matrix.size > MAX_SMALL_MATRIX_SIZE
            and np.count_nonzero(matrix[:: 1 + len(matrix) // 100]) < 5 * matrix.shape[1]
        ):
            matrix = sparse.csr_array(matrix) if np.count_nonzero(matrix) < matrix.size / 10 else matrix
    if outer_size * inner_size != 1:
        # The Kronecker product of an identity, `matrix` and another identity.
        rows, columns, weights = (part[:, None] for part in list_entries(matrix))
        before, after = np.arange(outer_size)[:, None, None], np.arange(inner_size)
        rows = ((before * matrix.shape[0] + rows) * inner_size + after).ravel()
        columns = ((before * matrix.shape[1] + columns) * inner_size + after).ravel()
        weights = np.broadcast_to(weights, (outer_size, len(weights), inner_size)).ravel()
        matrix = build_matrix((math.prod(shape), form.size), rows, columns, weights, is_map=True)
    return form.apply_matrix(matrix, shape)
