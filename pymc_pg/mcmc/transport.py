"""The map x = P⁻¹b + L⁻ᵀz from whitened coordinates to a block, and its derivative in θ.

N(P⁻¹b, P⁻¹) is the block's posterior under a surrogate, and L Lᵀ = P. While the surrogate is fixed, each entry of P and
of b is a constant combination of products of two tape nodes, so forming them takes one sparse product.

The map need not be accurate for the sampler to be exact. So coefficients outside the block count as constant, and a
diagonal map treats each coefficient as if all others were.
"""

from typing import Any

import numpy as np
from scipy import sparse

from pymc_pg.latent.conditional import MIN_PIVOT_RATIO, Block
from pymc_pg.latent.model import LatentGaussianModel, Position
from pymc_pg.latent.ordering import Ordering
from pymc_pg.linalg.cholesky import CholeskyFactor, factorize_in_place, solve_lower, solve_upper
from pymc_pg.linalg.cholesky_adjoint import reverse_factorization
from pymc_pg.linalg.dense import add_scaled, copy_vector, fill_zeros
from pymc_pg.numerics.arrays import Ints, as_unsigned, list_entry_rows
from pymc_pg.rows.gaussian import GaussianLikelihood
from pymc_pg.runtime.abi import Floats, Indices, Struct
from pymc_pg.runtime.jit import compile_cached

# Of the surrogate's diagonal, which overstates the curvature where coefficients are correlated or far from Gaussian.
DIAGONAL_FRACTION = 0.5
PART_NAMES = ("right_side", "inverse_diagonal", "leading_entries", "trailing_rows")


class LinearSystem(CholeskyFactor):
    """The lower triangle of P and the vector b, or their adjoints, as consecutive parts of `values`."""

    right_side: Floats
    values: Floats

    @classmethod
    def allocate_arrays(cls, ordering: Ordering) -> LinearSystem:
        size = len(ordering.order)
        lengths = size, size, len(ordering.indices), ordering.trailing_count * size
        parts: dict[str, Any] = dict(zip(PART_NAMES, map(np.empty, lengths), strict=True))
        return cls(
            indptr=ordering.indptr,
            indices=ordering.indices,
            work=np.zeros(ordering.leading_count),
            values=np.zeros(sum(lengths)),
            **parts,
        )

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Make the parts views of `values`, which pickling does not preserve."""
        parts = np.split(fields["values"], np.cumsum([len(fields[name]) for name in PART_NAMES[:-1]]))
        super().__setstate__(fields | dict(zip(PART_NAMES, parts, strict=True)))


class Transport(Struct):
    """A sparse matrix with a row for each pair of nodes, and a column for each of a `LinearSystem`'s values."""

    first_nodes: Indices
    second_nodes: Indices
    indptr: Indices
    indices: Indices
    weights: Floats
    system: LinearSystem  # after `factorize_transport`, L and L⁻¹b
    adjoint: LinearSystem

    @classmethod
    def from_block(cls, block: Block, surrogate: GaussianLikelihood, center: Position, is_diagonal: bool) -> Transport:
        """`center` gives what counts as constant. Wide rows and a dense loading require `is_diagonal`."""
        ordering, x, ranks = block.ordering, center.x, np.full(len(center.x), -1)
        if is_diagonal:
            ordering = Ordering(block.elements, as_unsigned(np.zeros(block.size + 1)), as_unsigned([]), 0.0)
        ranks[block.elements] = np.arange(block.size)
        rows, columns, first_nodes, second_nodes, weights = _list_terms(block.model, surrogate, center, is_diagonal)
        is_constant = rows != columns if is_diagonal else ranks[columns] < 0
        weights = np.where(is_constant, -x[columns] * weights, weights)
        rows, columns = ranks[rows], np.where(is_constant, -1, ranks[columns])
        is_used = (rows >= 0) & (rows >= columns)
        node_count, system = len(block.model.tape.stored), LinearSystem.allocate_arrays(ordering)
        keys = np.minimum(first_nodes, second_nodes) * node_count + np.maximum(first_nodes, second_nodes)
        pairs, pair_indices = np.unique(keys[is_used], return_inverse=True)
        indices = _locate_values(ordering, rows[is_used], columns[is_used])
        matrix = sparse.csr_array((weights[is_used], (pair_indices, indices)), (len(pairs), len(system.values)))
        return cls(
            first_nodes=as_unsigned(pairs // node_count),
            second_nodes=as_unsigned(pairs % node_count),
            indptr=as_unsigned(matrix.indptr),
            indices=as_unsigned(matrix.indices),
            weights=matrix.data,
            system=system,
            adjoint=LinearSystem.allocate_arrays(ordering),
        )


def _list_terms(
    model: LatentGaussianModel, surrogate: GaussianLikelihood, center: Position, is_diagonal: bool
) -> list[Ints]:
    """Return the row, the column, both nodes and the weight of each term of Q + ΛᵀGΛ.

    The last column, whose element of x is 1, includes the linear term of the surrogate.
    """
    precision, loading, node_count = model.precision, model.loading, len(model.tape.stored)
    keys, key_indices = np.unique(loading.columns * node_count + loading.nodes, return_inverse=True)
    elements, nodes = np.divmod(keys, node_count)
    shape = len(surrogate.center), len(keys)
    # u is this matrix times the products of those elements and nodes.
    expanded = sparse.csr_array((loading.entries["weight"], (loading.rows, key_indices)), shape)
    gram = sparse.csr_array((surrogate.gram, surrogate.indices, surrogate.indptr), (shape[0], shape[0]))
    if is_diagonal:
        diagonal = DIAGONAL_FRACTION * (gram.diagonal() + np.square(surrogate.root).sum(axis=0)) @ expanded.power(2)
        product = sparse.diags_array(diagonal, format="coo")
        linear = -(surrogate.score @ expanded + diagonal * center.x[elements] * center.node_values[nodes])
    else:
        product = (expanded.T @ (gram @ expanded)).tocoo()
        linear = -((surrogate.score + gram @ surrogate.center) @ expanded)
    parts = [
        (precision.rows, precision.columns, precision.nodes, 0 * precision.nodes, precision.entries["weight"]),
        (elements[product.row], elements[product.col], nodes[product.row], nodes[product.col], product.data),
        (elements, np.full(len(keys), model.size), nodes, 0 * nodes, linear),
    ]
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def _locate_values(ordering: Ordering, rows: Ints, columns: Ints) -> Ints:
    """Return the index in `LinearSystem.values` of each entry of P, or of b where the column is negative."""
    size, leading_count = len(ordering.order), ordering.leading_count
    leading_keys = list_entry_rows(ordering.indptr).astype(np.int64) * size + ordering.indices
    trailing = 2 * size + len(leading_keys) + (rows - leading_count) * size + columns
    leading = 2 * size + leading_keys.searchsorted(rows * size + columns)
    return np.select([columns < 0, rows >= leading_count, rows == columns], [rows, trailing, size + rows], leading)


@compile_cached
def factorize_transport(transport: Transport, node_values: Floats) -> bool:
    """Form L and L⁻¹b at θ. Return whether P is positive definite to working accuracy."""
    system, indptr, indices, weights = transport.system, transport.indptr, transport.indices, transport.weights
    values = system.values
    fill_zeros(values)
    for pair in range(len(indptr) - 1):
        product = node_values[transport.first_nodes[pair]] * node_values[transport.second_nodes[pair]]
        for k in range(indptr[pair], indptr[pair + 1]):
            values[indices[k]] += product * weights[k]
    factorize_in_place(system)
    solve_lower(system, system.right_side)
    return system.pivot_ratio > MIN_PIVOT_RATIO


@compile_cached
def map_from_whitened(transport: Transport, z: Floats, out: Floats) -> None:
    """Write the block's coefficients at `z`, in their order of elimination."""
    copy_vector(transport.system.right_side, out)
    add_scaled(1.0, z, out)
    solve_upper(transport.system, out)


@compile_cached
def map_to_whitened(transport: Transport, ordered: Floats, out: Floats) -> None:
    """The inverse of `map_from_whitened`."""
    system, size, leading_count = transport.system, len(ordered), len(transport.system.work)
    for i in range(size):
        out[i] = ordered[i] / system.inverse_diagonal[i] - system.right_side[i]
    for i in range(leading_count):
        for k in range(system.indptr[i], system.indptr[i + 1]):
            out[system.indices[k]] += system.leading_entries[k] * ordered[i]
    for i in range(leading_count, size):
        add_scaled(ordered[i], system.trailing_rows[(i - leading_count) * size :][:i], out)


@compile_cached
def add_transport_adjoints(
    transport: Transport, node_values: Floats, z: Floats, ordered: Floats, z_gradient: Floats, adjoints: Floats
) -> None:
    """Add the derivatives, at fixed `z`, of −log |L| and of a function of x whose gradient in z is `z_gradient`.

    x solves P x = b + L z, so dx = P⁻¹ (db − dP x + dL z). `ordered` is x, as `map_from_whitened` writes it.
    """
    system, adjoint, size, leading_count = transport.system, transport.adjoint, len(z), len(transport.system.work)
    direction = adjoint.right_side
    copy_vector(z_gradient, direction)
    solve_upper(system, direction)
    reverse_factorization(system, direction, z, -1.0, adjoint)
    for i in range(leading_count):
        adjoint.inverse_diagonal[i] -= direction[i] * ordered[i]
        for k in range(system.indptr[i], system.indptr[i + 1]):
            j = system.indices[k]
            adjoint.leading_entries[k] -= direction[i] * ordered[j] + direction[j] * ordered[i]
    for i in range(leading_count, size):
        row, left, right = adjoint.trailing_rows[(i - leading_count) * size :], direction[i], ordered[i]
        for j in range(i):
            row[j] -= left * ordered[j] + direction[j] * right
        row[i] -= left * right
    indptr, indices, weights, values = transport.indptr, transport.indices, transport.weights, adjoint.values
    for pair in range(len(indptr) - 1):
        total, first, second = 0.0, transport.first_nodes[pair], transport.second_nodes[pair]
        for k in range(indptr[pair], indptr[pair + 1]):
            total += weights[k] * values[indices[k]]
        adjoints[first] += total * node_values[second]
        adjoints[second] += total * node_values[first]
