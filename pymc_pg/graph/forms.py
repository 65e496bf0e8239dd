"""Tensors whose elements are constant linear combinations of a few kinds of building block.

The basic building block is an atom: one tape node times one coefficient, or times 1. A form made of atoms alone
is affine in the coefficients. Log densities also use products of two affine forms, and log-sigmoids of one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pymc_pg.numerics.arrays import Floats, Ints, Matrix, list_entries, require_memory
from pymc_pg.numerics.tape import ONE

MAX_SMALL_MATRIX_SIZE = 4096  # entries; NumPy handles a matrix of this size whole faster than SciPy starts up
CONSTANT = np.zeros(1, np.int64)  # the atom 1 × 1


def encode_atoms(nodes: Any, coefficients: Any = -1) -> Ints:
    """Encode atoms as integers. The coefficient -1 stands for none."""
    return (np.asarray(nodes, np.int64) << 32) + (np.asarray(coefficients, np.int64) + 1)


def get_atom_nodes(atoms: Ints) -> Ints:
    return atoms >> 32


def get_atom_coefficients(atoms: Ints) -> Ints:
    return (atoms & 0xFFFFFFFF) - 1


class Products(NamedTuple):
    """left[k] × right[k], for two affine vectors."""

    left: LinearCombination
    right: LinearCombination


class LogSigmoids(NamedTuple):
    """log σ(logit[k]) for each k, followed by log σ(−logit[k]) for each k."""

    logit: LinearCombination


class Term(NamedTuple):
    """A matrix with a row for each element of the tensor, and a column for each building block."""

    matrix: Matrix
    blocks: Any  # atoms, Products or LogSigmoids


@dataclass(frozen=True)
class LinearCombination:
    """A sum of terms. They stay apart, so that a large dense design is never copied or made sparse."""

    shape: tuple[int, ...]
    terms: tuple[Term, ...]

    @classmethod
    def from_constant(cls, values: Any) -> LinearCombination:
        values = np.asarray(values, np.float64)
        return cls(values.shape, (Term(values.reshape(-1, 1), CONSTANT),) if values.any() else ())

    @classmethod
    def from_atoms(cls, atoms: Ints) -> LinearCombination:
        """One atom in each element."""
        return cls(
            atoms.shape, (collect_entries(atoms.size, np.arange(atoms.size), atoms.ravel(), np.ones(atoms.size)),)
        )

    @classmethod
    def from_blocks(cls, shape: tuple[int, ...], blocks: Products | LogSigmoids) -> LinearCombination:
        """The k-th building block in the k-th element."""
        rows = np.arange(math.prod(shape))
        width = len(rows) * (2 if isinstance(blocks, LogSigmoids) else 1)
        return cls(shape, (Term(build_matrix((len(rows), width), rows, rows, np.ones(len(rows))), blocks),))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def is_affine(self) -> bool:
        return all(isinstance(term.blocks, np.ndarray) for term in self.terms)

    @property
    def is_coefficient_free(self) -> bool:
        """Whether it is free of the coefficients."""
        return self.is_affine and not any((term.blocks & 0xFFFFFFFF).any() for term in self.terms)

    @property
    def is_constant(self) -> bool:
        return self.is_affine and not any(term.blocks.any() for term in self.terms)

    def list_coefficients(self) -> Ints:
        """The coefficients that may take part."""
        indices = [np.zeros(0, np.int64)]
        for _, blocks in self.terms:
            indices += (
                [get_atom_coefficients(blocks)]
                if isinstance(blocks, np.ndarray)
                else map(LinearCombination.list_coefficients, blocks)
            )
        return np.setdiff1d(np.concatenate(indices), [-1])

    def compute_offset(self) -> Floats:
        """The part that is constant, as a vector."""
        total = np.zeros(self.size)
        for matrix, atoms in self.terms:
            for column in np.flatnonzero(atoms == encode_atoms(ONE)):
                total += to_dense(matrix[:, [column]])[:, 0]
        return total

    def reshape(self, *shape: int) -> LinearCombination:
        return LinearCombination(shape, self.terms)

    def take(self, index: Ints) -> LinearCombination:
        """The elements at the given flat positions, in the shape of `index`."""
        rows = index.ravel()
        if len(rows) == self.size and (rows == np.arange(len(rows))).all():
            return self.reshape(*index.shape)
        return LinearCombination(
            index.shape, tuple(Term(_take_rows(matrix, rows), blocks) for matrix, blocks in self.terms)
        )

    def broadcast_to(self, shape: tuple[int, ...]) -> LinearCombination:
        if math.prod(shape) == self.size:
            return self.reshape(*shape)
        return self.take(np.broadcast_to(np.arange(self.size).reshape(self.shape), shape))

    def apply_matrix(self, linear_map: Matrix, shape: tuple[int, ...]) -> LinearCombination:
        """A constant matrix times the flattened tensor."""
        return LinearCombination(
            shape, tuple(Term(_multiply_matrices(linear_map, matrix), blocks) for matrix, blocks in self.terms)
        )

    def scatter_add(self, targets: Ints, shape: tuple[int, ...]) -> LinearCombination:
        """Add each element to the given flat position of a tensor of zeros."""
        size = math.prod(shape)
        if size == 1:
            return self.apply_matrix(np.ones((1, self.size)), shape)
        return self.apply_matrix(
            build_matrix((size, self.size), targets.ravel(), np.arange(self.size), 1.0, True), shape
        )

    def scale_elements(self, factors: Any) -> LinearCombination:
        """Multiply by constants, which must broadcast to this shape."""
        factors = np.asarray(factors, np.float64)
        if factors.size != 1:
            factors = np.broadcast_to(factors, self.shape)
        return LinearCombination(
            self.shape, tuple(Term(_scale_rows(m, factors.ravel()), blocks) for m, blocks in self.terms)
        )

    def __add__(self, other: LinearCombination) -> LinearCombination:
        shape = np.broadcast_shapes(self.shape, other.shape)
        total = LinearCombination(shape, self.broadcast_to(shape).terms + other.broadcast_to(shape).terms)
        # A recurrence would otherwise double the number of terms at each step. Look for that at powers of two.
        is_due = len(total.terms).bit_length() > max(8, len(self.terms), len(other.terms)).bit_length()
        if is_due and total.is_affine and len(total.terms) > 2 * len(total.list_atoms()):
            return LinearCombination(shape, (total.merge_terms(),))
        return total

    def __neg__(self) -> LinearCombination:
        return self.scale_elements(-1)

    def __sub__(self, other: LinearCombination) -> LinearCombination:
        return self + -other

    def list_atoms(self) -> Ints:
        """The distinct atoms of an affine form."""
        return np.unique(np.concatenate([CONSTANT[:0], *(atoms for _, atoms in self.terms)]))

    def merge_terms(self) -> Term:
        """An affine form as one term, in which equal atoms have been added and may have canceled."""
        if len(self.terms) == 1:
            return self.terms[0]
        if all(isinstance(matrix, np.ndarray) for matrix, _ in self.terms):
            atoms = self.list_atoms()
            total = np.zeros((self.size, len(atoms)))
            for matrix, term_atoms in self.terms:
                total[:, np.searchsorted(atoms, term_atoms)] += matrix
            used = total.any(axis=0)
            return Term(total, atoms) if used.all() else Term(total[:, used], atoms[used])
        atoms, parts = self.list_atoms(), []
        for matrix, term_atoms in self.terms:
            rows, columns, weights = list_entries(matrix)
            parts.append((rows, np.searchsorted(atoms, term_atoms)[columns], weights))
        rows, columns, weights = map(np.concatenate, zip(*parts, strict=True))
        used = np.bincount(columns, minlength=len(atoms)) > 0
        shape = (self.size, int(used.sum()))
        return Term(build_matrix(shape, rows, (np.cumsum(used) - 1)[columns], weights), atoms[used])

    def simplify_terms(self) -> LinearCombination:
        """The same affine form, without the atoms that cancel."""
        matrix, atoms = self.merge_terms()
        used = np.asarray((matrix != 0).sum(axis=0)) > 0
        return LinearCombination(self.shape, (Term(matrix[:, used], atoms[used]),) if used.any() else ())

    def is_equal_to(self, other: LinearCombination) -> bool:
        if self.terms is other.terms and self.shape == other.shape:
            return True
        return not (self.simplify_terms() - other.simplify_terms()).simplify_terms().terms


def stack_forms(forms: Sequence[LinearCombination]) -> LinearCombination:
    """The flattened forms, one after another."""
    if len(forms) == 1:
        return forms[0]
    ends = np.cumsum([form.size for form in forms])
    shape = (int(ends[-1]),)
    parts = [form.scatter_add(np.arange(end - form.size, end), shape) for form, end in zip(forms, ends, strict=True)]
    stacked = LinearCombination(shape, tuple(term for part in parts for term in part.terms))
    return (
        LinearCombination(shape, (stacked.merge_terms(),)) if len(stacked.terms) > 8 and stacked.is_affine else stacked
    )


def collect_entries(size: int, rows: Ints, atoms: Ints, weights: Floats) -> Term:
    """A term with the given entries."""
    distinct, columns = np.unique(atoms, return_inverse=True)
    return Term(build_matrix((size, len(distinct)), rows, columns, weights), distinct)


def build_matrix(shape: tuple[int, int], rows: Ints, columns: Ints, weights: Any, is_map: bool = False) -> Matrix:
    """A matrix in which entries with equal indices add. A map is always sparse: 0 × NaN must not spread."""
    if is_map or shape[0] * shape[1] > max(MAX_SMALL_MATRIX_SIZE, 2 * len(rows)):
        return sparse.csr_array((np.broadcast_to(weights, len(rows)).copy(), (rows, columns)), shape=shape)
    return np.bincount(rows * shape[1] + columns, weights, shape[0] * shape[1]).astype(float).reshape(shape)


def to_dense(matrix: Matrix) -> Floats:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def _prefers_sparse(matrix: Matrix, row_count: int) -> bool:
    """Whether to make a dense matrix sparse before spreading it over `row_count` rows."""
    if (
        not isinstance(matrix, np.ndarray)
        or row_count <= len(matrix)
        or row_count * matrix.shape[1] <= MAX_SMALL_MATRIX_SIZE
    ):
        return False
    return int(np.count_nonzero(matrix)) < matrix.size / 4


def _take_rows(matrix: Matrix, rows: Ints) -> Matrix:
    if _prefers_sparse(matrix, len(rows)):
        matrix = sparse.csr_array(matrix)
    if len(rows) > max(MAX_SMALL_MATRIX_SIZE, matrix.shape[0]):
        require_memory(8 * matrix.size / matrix.shape[0] * len(rows), "the design matrix")
    return matrix[rows]


def _scale_rows(matrix: Matrix, factors: Floats) -> Matrix:
    if len(factors) == 1:
        return matrix if factors[0] == 1 else matrix * factors[0]
    if isinstance(matrix, np.ndarray):
        return matrix * factors[:, None]
    data = matrix.data * np.repeat(factors, np.diff(matrix.indptr))
    # SciPy sorts indices in place, which would permute the columns of another matrix that shared them.
    return sparse.csr_array((data, matrix.indices.copy(), matrix.indptr.copy()), shape=matrix.shape)


def _multiply_matrices(linear_map: Matrix, matrix: Matrix) -> Matrix:
    if isinstance(linear_map, np.ndarray):
        if matrix.shape[0] == matrix.shape[1] == (matrix != 0).sum() and (matrix.diagonal() == 1).all():
            return linear_map
    elif isinstance(matrix, np.ndarray):
        is_mostly_padding = linear_map.shape[0] > max(4 * linear_map.nnz, MAX_SMALL_MATRIX_SIZE / (1 + matrix.shape[1]))
        if is_mostly_padding or _prefers_sparse(matrix, linear_map.shape[0]):
            matrix = sparse.csr_array(matrix)
    return linear_map @ matrix
