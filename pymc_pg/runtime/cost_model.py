"""Run-time estimates in nanoseconds, as functions of counts. No decision reads the clock, so seeds reproduce."""

from typing import Any

DENSE_PRODUCT_NS = 0.05  # one multiply-add of a matrix-matrix product
STREAMED_PRODUCT_NS = 0.1  # of a dense matrix-vector product
SPARSE_PRODUCT_NS = 0.7
INSTRUCTION_NS = 5.0  # of the tape
AUXILIARY_DRAW_NS = 25.0
LEAPFROG_ELEMENT_NS = 10.0  # the vector operations of one step of NUTS
ROUND_TRIP_NS = 2e7  # to the workers of a cluster, without their work
CALL_NS = 100.0  # one application of a Markov kernel to a trivial model

# The time outside the transition for each draw of a default run, including its share of reading the model.
DRIVER_DRAW_NS = 25_000.0
STEP_DRAW_NS = 200_000.0
COMPILATION_DRAW_NS = 200_000.0  # added to those where PyTensor compiles a part of the model

MIN_THREADED_PASS_NS = 100_000.0  # cheaper passes over the rows stay on one thread
MIN_BLOCK_BUDGET_NS = 1e6  # a factorization that costs less is never split into blocks
SCHUR_OVERHEAD_NS = 3e6  # of a Schur factor; a sparse factor that costs less is not worth replacing

# The time that Python adds in a fit.
NEWTON_STEP_OVERHEAD_NS = 100_000.0
DENSITY_OVERHEAD_NS = 3_000.0  # for each draw of a batch


def estimate_product_ns(dense_entry_count: int, sparse_entry_count: int) -> float:
    """One product of a matrix with a vector."""
    return STREAMED_PRODUCT_NS * dense_entry_count + SPARSE_PRODUCT_NS * sparse_entry_count


def estimate_gram_ns(dense_product_count: float, mixed_product_count: float, pair_count: int) -> float:
    """One weighted Gram matrix, given its products of two dense, one dense and no dense column."""
    return DENSE_PRODUCT_NS * dense_product_count + 0.3 * mixed_product_count + 2 * SPARSE_PRODUCT_NS * pair_count


def estimate_dense_factor_ns(head_count: Any, tail_count: Any) -> Any:
    """The last `tail_count` dense rows of a Cholesky factor. The counts may be arrays."""
    products = (tail_count + 4.0) ** 2 / 2 * (head_count + tail_count / 3)
    return DENSE_PRODUCT_NS * products + 0.6 * tail_count * (head_count + tail_count)


def estimate_woodbury_ns(row_count: int, column_count: int) -> float:
    """The correction of a factor for `row_count` rows of a wide design."""
    return row_count * column_count * (DENSE_PRODUCT_NS * row_count / 2 + 3)


def estimate_solve_ns(size: int, dense_entry_count: int, sparse_entry_count: int) -> float:
    """A forward and a back substitution, with the vector operations around them."""
    return CALL_NS + 12.0 * size + 3 * estimate_product_ns(dense_entry_count, sparse_entry_count)


def estimate_local_sweep_ns(scale_count: int, instruction_count: int, gram_entry_count: int) -> float:
    """One slice update of each local scale. `instruction_count` sums the instructions that depend on each."""
    return 6 * INSTRUCTION_NS * instruction_count + 300.0 * scale_count + SPARSE_PRODUCT_NS * gram_entry_count


def estimate_assembly_ns(entry_count: int) -> float:
    """Forming a precision matrix before its factorization."""
    return 0.6 * entry_count


def estimate_indirect_assembly_ns(size: int, product_count: int) -> float:
    """Forming Q + ΛᵀGΛ of order `size`, row by row, from `product_count` products of entries."""
    return 20.0 * size + 1.5 * product_count


def estimate_schur_factor_ns(entry_count: int, trailing_count: int, update_count: float) -> float:
    """A Schur factor of a matrix with `entry_count` non-zeros. `update_count` sums the squared leading row lengths."""
    dense_ns = DENSE_PRODUCT_NS * trailing_count**3 / 6 + 10 * trailing_count**2
    return SCHUR_OVERHEAD_NS + 30 * entry_count + dense_ns + 3 * update_count


def estimate_iterative_factor_ns(entry_count: int) -> float:
    """An iterative factor of a matrix with `entry_count` non-zeros, and a solve with it."""
    return SCHUR_OVERHEAD_NS + 20 * entry_count


def compute_block_budget_ns(gram_ns: float, coefficient_count: int) -> float:
    """The most that one factorization of a block should cost."""
    return max(MIN_BLOCK_BUDGET_NS, 2 * gram_ns, 40.0 * coefficient_count)


def estimate_mode_search_ns(expansion_ns: float, density_ns: float) -> float:
    """Newton's method from a nearby start, given the costs of a factorized Hessian and of a log density."""
    return 3 * (NEWTON_STEP_OVERHEAD_NS + expansion_ns + density_ns)


def estimate_compiled_density_ns(element_count: int) -> float:
    """One call of a log density that PyTensor has compiled, for variables with `element_count` elements in all."""
    return 10_000.0 + 20 * element_count


def estimate_autodiff_hessian_ns(size: int, density_ns: float) -> float:
    """A dense Hessian from `size` Hessian-vector products, and its factorization."""
    return 3 * size * density_ns + DENSE_PRODUCT_NS * size**3


def estimate_sampled_row_ns(column_count: int) -> float:
    """Fetching one random row, and evaluating its remainder at two points."""
    return 300.0 + 10 * min(column_count, 100)
