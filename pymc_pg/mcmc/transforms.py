"""The coordinates in which kernels move θ: θ itself, except where PyMC's transforms give it an awkward shape."""

import math
from collections.abc import Sequence

import numpy as np

from pymc_pg.numerics.arrays import Bools, Floats, Ints, as_unsigned
from pymc_pg.runtime.abi import Indices, Struct
from pymc_pg.runtime.jit import compile_cached, compile_inline

MIN_SOFTPLUS_ARGUMENT = -30.0  # below this, the softplus is the exponential function
MAX_ASINH_LOSS = 0.03  # in Gaussian log likelihood for each draw


class ThetaTransform(Struct):
    """A bijection of some elements of θ.

    PyMC stores a row of a covariance's Cholesky factor as its entries l and the logarithm of its diagonal d. That is
    a funnel, because all of them shrink with the row's length. Here the row is Fisher's z of its partial
    correlations, which are independent under an LKJ prior, and the logarithm of its length.

    The logarithm of a scale σ that may be near zero has a long lower tail. It can become asinh √(σ / location),
    which suits independent proposals, or the inverse softplus of σ / location, which suits Hamiltonian motion.
    """

    row_indptr: Indices
    row_axes: Indices  # of each row of a Cholesky factor, the diagonal last
    locations: Floats  # for each axis, the logarithm of its location, or NaN to keep the axis as it is
    is_softplus: bool

    @classmethod
    def from_nodes(cls, nodes: Ints, factor_rows: Sequence[Ints], is_softplus: bool = False) -> ThetaTransform:
        axes = {node: axis for axis, node in enumerate(nodes.tolist())}
        rows = [[axes[node] for node in row.tolist()] for row in factor_rows if axes.keys() >= set(row.tolist())]
        return cls(
            row_indptr=as_unsigned(np.cumsum([0, *map(len, rows)])),
            row_axes=as_unsigned([axis for row in rows for axis in row]),
            locations=np.full(len(nodes), math.nan),
            is_softplus=is_softplus,
        )

    def fit_draws(self, thetas: Floats, is_forced: Bools | bool = False) -> Floats:
        """Use asinh where `is_forced`, and unless it makes `thetas` clearly less Gaussian. Return their coordinates."""
        self.locations[:], draws = math.nan, np.array(thetas, order="C")
        transform_draws(self, draws)
        locations = np.sort(draws, axis=0)[len(draws) // 2] + math.log(4)
        with np.errstate(all="ignore"):
            transformed = map_to_asinh(locations, draws)
            gains = np.log(draws.std(axis=0) / transformed.std(axis=0)) - np.log(2 / np.tanh(transformed)).mean(axis=0)
        is_used = is_forced | (gains > -MAX_ASINH_LOSS)
        self.locations[:] = np.where(is_used, locations, math.nan)
        return np.where(is_used, transformed, draws)


def map_to_asinh(locations: Floats, thetas: Floats) -> Floats:
    """Return the asinh coordinates of `thetas`, without overflow."""
    return np.logaddexp((thetas - locations) / 2, np.logaddexp(0, thetas - locations) / 2)


def map_to_softplus(locations: Floats, thetas: Floats, gradients: Floats) -> tuple[Floats, Floats]:
    """Return the softplus coordinates of `thetas`, which has a draw in each row, and the gradients in them."""
    transform = ThetaTransform.from_nodes(np.zeros(0, int), [], is_softplus=True)
    transform.locations = np.tile(locations, len(thetas))
    thetas, coordinates, gradients = (np.array(array, order="C") for array in (thetas, thetas, gradients))
    apply_transform(transform, coordinates)
    transform_gradient(transform, thetas, coordinates, gradients)
    return coordinates, gradients


@compile_inline
def compute_log_softplus(t: float) -> tuple[float, float]:
    """Return log softplus(t), and the logarithm of its derivative."""
    if t < MIN_SOFTPLUS_ARGUMENT:
        return t, 0.0
    softplus = max(t, 0.0) + math.log1p(math.exp(-abs(t)))
    return math.log(softplus), t - softplus - math.log(softplus)


@compile_cached
def apply_transform(transform: ThetaTransform, values: Floats) -> float:
    """Replace θ by its coordinates. Return the log Jacobian of θ with respect to them, up to a constant."""
    log_jacobian = 0.0
    for row in range(len(transform.row_indptr) - 1):
        axes = transform.row_axes[transform.row_indptr[row] : transform.row_indptr[row + 1]]
        log_length = values[axes[len(axes) - 1]]  # of the row from entry k on
        for k in range(len(axes) - 2, -1, -1):
            ratio = values[axes[k]] * math.exp(-log_length)
            values[axes[k]] = math.asinh(ratio)
            log_length += 0.5 * math.log(1 + ratio * ratio)
            log_jacobian += log_length
        values[axes[len(axes) - 1]] = log_length
    for axis in range(len(values)):
        location = transform.locations[axis]
        if math.isnan(location):
            continue
        if not transform.is_softplus:
            values[axis] = math.asinh(math.exp((values[axis] - location) / 2))
            log_jacobian -= math.log(math.tanh(values[axis]))
            continue
        values[axis] -= location
        if values[axis] >= MIN_SOFTPLUS_ARGUMENT:
            softplus = math.exp(values[axis])
            values[axis] = softplus + math.log(-math.expm1(-softplus))
        log_jacobian += compute_log_softplus(values[axis])[1]
    return log_jacobian


@compile_cached
def invert_transform(transform: ThetaTransform, values: Floats) -> float:
    """Replace coordinates by θ, and return the same log Jacobian. It is NaN outside the range of the transform."""
    log_jacobian = 0.0
    for axis in range(len(values)):
        if math.isnan(transform.locations[axis]):
            continue
        if transform.is_softplus:
            value, log_derivative = compute_log_softplus(values[axis])
        else:
            value, log_derivative = 2 * math.log(math.sinh(values[axis])), -math.log(math.tanh(values[axis]))
        values[axis] = transform.locations[axis] + value
        log_jacobian += log_derivative
    for row in range(len(transform.row_indptr) - 1):
        axes = transform.row_axes[transform.row_indptr[row] : transform.row_indptr[row + 1]]
        log_length = values[axes[len(axes) - 1]]
        for k in range(len(axes) - 1):
            log_jacobian += log_length
            value = values[axes[k]]
            values[axes[k]] = math.exp(log_length) * math.tanh(value)
            log_length -= math.log(math.cosh(value))
        values[axes[len(axes) - 1]] = log_length
    return log_jacobian


@compile_cached
def transform_gradient(transform: ThetaTransform, theta: Floats, coordinates: Floats, gradient: Floats) -> None:
    """Replace the gradient of a log density of θ by that of the density of its `coordinates`, given `is_softplus`."""
    for row in range(len(transform.row_indptr) - 1):
        axes = transform.row_axes[transform.row_indptr[row] : transform.row_indptr[row + 1]]
        length, length_adjoint = math.exp(theta[axes[len(axes) - 1]]), gradient[axes[len(axes) - 1]]
        for k in range(len(axes) - 2, -1, -1):
            entry, adjoint, inner_length = theta[axes[k]], gradient[axes[k]], length
            length = math.sqrt(entry * entry + length * length)
            gradient[axes[k]] = (adjoint * inner_length * inner_length - length_adjoint * entry) / length
            length_adjoint += adjoint * entry + 1
        gradient[axes[len(axes) - 1]] = length_adjoint
    for axis in range(len(gradient)):
        if not math.isnan(transform.locations[axis]):
            derivative = math.exp(compute_log_softplus(coordinates[axis])[1])
            gradient[axis] = (gradient[axis] - 1) * derivative + 1 / (1 + math.exp(coordinates[axis]))


@compile_cached
def transform_draws(transform: ThetaTransform, draws: Floats) -> None:
    size = len(transform.locations)
    for draw in range(len(draws) // size):
        apply_transform(transform, draws[draw * size : (draw + 1) * size])


@compile_cached
def invert_draws(transform: ThetaTransform, draws: Floats, log_jacobians: Floats) -> None:
    size = len(transform.locations)
    for draw in range(len(log_jacobians)):
        log_jacobians[draw] = invert_transform(transform, draws[draw * size : (draw + 1) * size])
