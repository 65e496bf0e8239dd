"""Cholesky factors and linear solves, and the batched forms of matrix Ops."""

from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor.type import dmatrix

from pymc_pg.graph.algebra import as_nodes
from pymc_pg.graph.numeric import perform_node
from pymc_pg.graph.rules.convolution import convolve_values
from pymc_pg.graph.rules.linear import multiply_matrices, rearrange_elements
from pymc_pg.graph.rules.registry import find_rule, register_rule
from pymc_pg.graph.scalars import MAX_FACTORIZED_ORDER, ZERO, NodeArray, TapeBuilder, TapeFullError
from pymc_pg.graph.values import NoRuleError, is_coefficient_free, is_constant
from pymc_pg.numerics.arrays import Floats, Ints
from pymc_pg.numerics.tape import ONE, Operation

MAX_PRODUCTS = 100_000  # scalar products in a batch of factors or inverses


@register_rule("Blockwise")
def _apply_batched(tape: TapeBuilder, node: Apply, *inputs: Any) -> Any:
    core = node.op.core_op
    if find_rule(core) is None or type(core).__name__ not in _BATCHED_RULES:
        raise NoRuleError
    return _BATCHED_RULES[type(core).__name__](tape, core, *inputs)


@register_rule("Cholesky", "Solve", "SolveTriangular", "CholeskySolve")
def _apply_unbatched(tape: TapeBuilder, node: Apply, *inputs: Any) -> Any:
    return _BATCHED_RULES[type(node.op).__name__](tape, node.op, *inputs)


def _get_matrix_nodes(tape: TapeBuilder, matrix: Any) -> np.ndarray:
    if not is_coefficient_free(matrix):
        raise NoRuleError([matrix])
    check_order(matrix.shape)
    return as_nodes(tape, matrix)


def check_order(shape: tuple[int, ...]) -> None:
    """Raise if factorizing matrices of this shape would take too many instructions."""
    if shape[-1] > MAX_FACTORIZED_ORDER or np.prod(shape) * shape[-1] / 6 > MAX_PRODUCTS:
        raise TapeFullError


def _subtract_dot(tape: TapeBuilder, total: int, left: np.ndarray, right: np.ndarray) -> int:
    for a, b in zip(left.tolist(), right.tolist(), strict=True):
        total = tape.add_node(Operation.ADD_PRODUCT, total, tape.add_negation(a), b)
    return total


def _factorize_matrix(tape: TapeBuilder, op: Any, matrix: Any) -> NodeArray:
    ids = _get_matrix_nodes(tape, matrix)
    return NodeArray(factorize_nodes(tape, ids) if op.lower else factorize_nodes(tape, ids.mT).mT)


def factorize_nodes(tape: TapeBuilder, ids: Ints) -> Ints:
    """The nodes of the lower Cholesky factors of a batch of matrices, from their lower triangles."""
    check_order(ids.shape)
    factors = np.full(ids.shape, ZERO)
    for batch in np.ndindex(ids.shape[:-2]):
        lower = factors[batch]
        for i, j in zip(*np.tril_indices(len(lower)), strict=True):
            residual = _subtract_dot(tape, int(ids[batch][i, j]), lower[i, :j], lower[j, :j])
            if i == j:
                lower[i, j] = tape.add_node(Operation.SQRT, residual)
            elif residual != ZERO:
                lower[i, j] = tape.add_node(Operation.DIVIDE, residual, int(lower[j, j]))
    return factors


def invert_lower(tape: TapeBuilder, ids: Ints) -> Ints:
    """The nodes of the inverses of a batch of lower triangular matrices."""
    nodes = np.full(ids.shape, ZERO)
    for batch in np.ndindex(ids.shape[:-2]):
        lower, inverse = ids[batch], nodes[batch]
        for i, j in zip(*np.tril_indices(len(lower)), strict=True):
            residual = _subtract_dot(tape, ONE if i == j else ZERO, lower[i, j:i], inverse[j:i, j])
            inverse[i, j] = ZERO if residual == ZERO else tape.add_node(Operation.DIVIDE, residual, int(lower[i, i]))
    return nodes


def _solve_system(tape: TapeBuilder, op: Any, matrix: Any, right: Any) -> Any:
    """Any of the three solvers, as a product with the inverse that it applies."""
    is_positive_definite = getattr(op, "assume_a", None) == "pos"
    if is_constant(matrix):
        if is_positive_definite and not np.allclose(matrix, matrix.mT, equal_nan=True):
            raise ValueError("solve(assume_a='pos') was given a matrix that is not symmetric")
        return _multiply_inverse(tape, op, _invert_constant(op, matrix), right)
    # `lower` holds the triangle that the solver reads. PyTensor compiles assume_a="pos" to read the lower one.
    lower, name = _get_matrix_nodes(tape, matrix), type(op).__name__
    lower = lower if op.lower or is_positive_definite else lower.mT
    if name == "SolveTriangular":
        if op.unit_diagonal:
            lower = np.where(np.eye(lower.shape[-1], dtype=bool), ONE, lower)
        inverse = invert_lower(tape, lower)
        return _multiply_inverse(tape, op, NodeArray(inverse if op.lower else inverse.mT), right)
    if name == "Solve":
        if not is_positive_definite:
            raise NoRuleError
        lower = factorize_nodes(tape, lower)
    inverse = invert_lower(tape, lower)
    product = multiply_matrices(tape, NodeArray(inverse.mT), NodeArray(inverse))
    return _multiply_inverse(tape, op, NodeArray(as_nodes(tape, product)), right)


def _invert_constant(op: Any, matrix: Any) -> Floats:
    """Solve for the identity matrix with the Op itself, which reads only the entries that its options name."""
    matrix = np.asarray(matrix, np.float64)
    node = type(op)(**(op._props_dict() | {"b_ndim": 2})).make_node(dmatrix(), dmatrix())
    inverses = np.empty(matrix.shape)
    for batch in np.ndindex(matrix.shape[:-2]):
        inverses[batch] = perform_node(node, [matrix[batch], np.eye(matrix.shape[-1])])[0]
    if not np.isfinite(inverses).all():  # PyTensor's factorizations and solvers return NaN when they fail
        raise ValueError("a matrix is singular, or not finite and positive definite")
    return inverses


def _multiply_inverse(tape: TapeBuilder, op: Any, inverse: Any, right: Any) -> Any:
    if op.b_ndim == 2:
        return multiply_matrices(tape, inverse, right)
    solved = multiply_matrices(tape, inverse, rearrange_elements(tape, right, lambda array: array[..., None]))
    return solved.reshape(*solved.shape[:-1])


_BATCHED_RULES: dict[str, Any] = {
    "Dot": lambda tape, op, a, b: multiply_matrices(tape, a, b),
    "Cholesky": _factorize_matrix,
    "Solve": _solve_system,
    "SolveTriangular": _solve_system,
    "CholeskySolve": _solve_system,
    "Convolve1d": convolve_values,
    "Convolve2d": convolve_values,
}
