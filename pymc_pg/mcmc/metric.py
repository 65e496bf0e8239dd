"""Fit the coordinates of the NUTS kernel, and its map from momentum to velocity."""

import math

import numpy as np

from pymc_pg.latent.conditional import Block, approach_mean
from pymc_pg.latent.model import EvaluatedPoint, Position, evaluate_prior
from pymc_pg.mcmc.integrator import Integrator
from pymc_pg.mcmc.joint_density import JointDensity, evaluate_position, evaluate_start
from pymc_pg.mcmc.state import STALE, ChainContext, ChainState
from pymc_pg.mcmc.transforms import map_to_softplus
from pymc_pg.numerics.arrays import Bools, Floats, Ints

MAX_ROOT_SIZE = 150
MAX_DIFFERENCED_COUNT = 400  # elements of θ; each takes a gradient
DIFFERENCE_STEP = 1e-5
MIN_DRAW_COUNT = 10
RIDGE = 3.0  # in draws: the weight of the identity in each covariance
SOFTPLUS_LOCATIONS = (0.7, 3.0)  # in standard deviations of the scale
MIN_SOFTPLUS_GAIN = 1.05
TAIL_DISTANCE, MIN_TAIL_DECREASE = 30.0, 15.0  # in standard deviations, and of the log density


def fit_metric(
    integrator: Integrator, block: Block, chain: ChainContext, xs: Floats, inputs: Floats, log_nodes: Ints
) -> bool:
    """Fit `integrator` to draws of x and of the tape's inputs, or to a single point. Return whether L exists.

    The elements of θ at `log_nodes` are logarithms of positive variables.
    """
    density, tape, size = integrator.density, block.model.tape, block.size
    center = Position(tape.evaluate_nodes(inputs.mean(axis=0)), np.append(xs.mean(axis=0), 1.0))
    if not density.fit_whitening(block, center):
        return False
    density.transform.locations[:], integrator.shear = math.nan, np.zeros(0)
    point = block.model.allocate_point(tape.stored.copy(), np.ones(block.model.size + 1))
    scratch = chain.replace(state=ChainState(point=point, rng=chain.state.rng))
    positions, gradients, equivalent = [], [], block.model.allocate_point(center.node_values, center.x.copy())
    for index in range(len(xs) - 1 if len(xs) < MIN_DRAW_COUNT else 0, len(xs)):
        point.x[:-1], point.node_values[:] = xs[index], tape.evaluate_nodes(inputs[index])
        evaluate_prior(chain.prior, point)
        scratch.state.target_version = STALE
        if math.isfinite(evaluate_start(density, scratch) + density.gradient.sum()):
            positions.append(density.position.copy())
            gradients.append(density.gradient.copy())
            if density.has_fixed_factor:
                positions[-1][:size] = _whiten_start(density, chain, center, equivalent)
    if len(positions) >= MIN_DRAW_COUNT:
        draws = np.array(positions), np.array(gradients)
        _fit_softplus(density, scratch, np.isin(density.nodes, log_nodes), *(array[:, size:] for array in draws))
        if density.has_fixed_factor and len(density.position) > MAX_ROOT_SIZE >= len(density.nodes):
            point.x[:], point.node_values[:], scratch.state.target_version = center.x, center.node_values, STALE
            _fit_shear(integrator, scratch, *draws)
        _fit_draws(integrator, *(array - array.mean(axis=0) for array in draws))
    elif positions:
        _fit_curvature(integrator, scratch)
    return bool(positions)


def _whiten_start(density: JointDensity, chain: ChainContext, center: Position, buffer: EvaluatedPoint) -> Floats:
    """Return the start's z in the fixed factor's coordinates, up to a constant. `buffer` has the θ of `center`."""
    buffer.x[:], out, surrogate = center.x, np.empty(len(density.z)), density.target.surrogate
    buffer.x[density.block.order] += density.start / density.scales
    approach_mean(chain.prior, density.block, surrogate, density.factor, buffer, chain.workspace.gaussian_work, out)  # type: ignore[arg-type]
    return -out


def _fit_curvature(integrator: Integrator, chain: ChainContext) -> None:
    """Fit the part for θ to its Hessian at the density's position."""
    density, size = integrator.density, len(integrator.density.ordered)
    position, gradient, count = density.position.copy(), density.gradient[size:].copy(), len(density.nodes)
    integrator.scales[:], integrator.root_size, hessian = (
        1.0,
        0,
        np.empty((count * (count <= MAX_DIFFERENCED_COUNT), count)),
    )
    for axis, row in enumerate(hessian):
        density.position[:] = position
        density.position[size + axis] += DIFFERENCE_STEP
        evaluate_position(density, chain, True)
        row[:] = (density.gradient[size:] - gradient) / DIFFERENCE_STEP
    if not (hessian.size and np.isfinite(hessian).all()):
        integrator.scales[size:] = (1 + abs(gradient)) ** -0.5
        return
    eigenvalues, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
    integrator.root, integrator.root_size = np.ascontiguousarray(vectors / np.sqrt(1 + abs(eigenvalues))), count


def _fit_shear(integrator: Integrator, chain: ChainContext, positions: Floats, gradients: Floats) -> None:
    """Let z follow the conditional mean to first order in θ, and transform `positions` and `gradients` in place.

    The whitened Hessian in z is near the identity, so the slope is that of the gradient, about the chain's point.
    """
    density, size = integrator.density, len(integrator.density.ordered)
    evaluate_start(density, chain)
    center, shear = density.position.copy(), np.zeros((len(density.nodes), size))
    for axis, deviation in enumerate(positions[:, size:].std(axis=0), size):
        for step in (deviation, -deviation) if deviation else ():
            density.position[:] = center
            density.position[axis] += step
            is_finite = evaluate_position(density, chain, True) > -math.inf
            shear[axis - size] += density.gradient[:size] / (2 * step) if is_finite else math.nan
    integrator.shear = shear = np.where(np.isfinite(shear), shear, 0.0)
    positions[:, :size] -= positions[:, size:] @ shear
    gradients[:, size:] += gradients[:, :size] @ shear.T


def _fit_softplus(density: JointDensity, chain: ChainContext, is_log: Bools, thetas: Floats, gradients: Floats) -> None:
    """Use the softplus for each scale that it makes more Gaussian, and transform `thetas` and `gradients` in place.

    The product of the deviations of a variable and of its gradient is 1 for a Gaussian, and otherwise greater.
    """
    size, locations = len(density.ordered), density.transform.locations
    best = thetas.std(axis=0) * gradients.std(axis=0) / MIN_SOFTPLUS_GAIN
    with np.errstate(all="ignore"):
        log_deviations = thetas.max(axis=0) + np.log(np.exp(thetas - thetas.max(axis=0)).std(axis=0))
    selected = np.full(len(locations), math.nan)
    for ratio in SOFTPLUS_LOCATIONS:
        candidates = np.where(is_log & np.isfinite(log_deviations), log_deviations + math.log(ratio), math.nan)
        products = np.prod([array.std(axis=0) for array in map_to_softplus(candidates, thetas, gradients)], axis=0)
        selected, best = np.where(products < best, candidates, selected), np.fmin(products, best)
    # The softplus would leave a heavy upper tail heavy, and NUTS does not explore such a tail.
    position, log_density = density.position.copy(), evaluate_position(density, chain, False)
    for axis in np.flatnonzero(~np.isnan(selected)):
        density.position[:], chain.workspace.proposal.x[:] = position, chain.state.point.x
        density.position[size + axis] = np.logaddexp(
            thetas[:, axis].max(), log_deviations[axis] + math.log(TAIL_DISTANCE)
        )
        if not evaluate_position(density, chain, False) < log_density - MIN_TAIL_DECREASE:
            selected[axis] = math.nan
    thetas[:], gradients[:] = map_to_softplus(selected, thetas, gradients)
    locations[:] = selected


def _fit_draws(integrator: Integrator, positions: Floats, gradients: Floats) -> None:
    """Fit a dense map to the centered draws of all coordinates if they are few, or else to those of θ if they are."""
    with np.errstate(all="ignore"):
        scales = np.sqrt(positions.std(axis=0) / gradients.std(axis=0))
    integrator.scales[:] = scales = np.where(np.isfinite(scales) & (scales > 0), scales, integrator.scales)
    integrator.root_size = max(
        count for count in (0, len(integrator.density.nodes), len(scales)) if count <= MAX_ROOT_SIZE
    )
    last = slice(len(scales) - integrator.root_size, None)
    root = scales[last, None] * _fit_root(positions[:, last] / scales[last], gradients[:, last] * scales[last])
    integrator.root = np.ascontiguousarray(root)


def _fit_root(positions: Floats, gradients: Floats) -> Floats:
    """Return a root of the geometric mean of the draws' covariance and the inverse of the gradients' covariance.

    For a Gaussian both are its covariance, and their sampling errors cancel, as in nutpie's low-rank adaptation.
    """
    ridge = RIDGE * np.eye(positions.shape[1])
    lower = np.linalg.cholesky(gradients.T @ gradients + ridge)
    eigenvalues, vectors = np.linalg.eigh(lower.T @ (positions.T @ positions + ridge) @ lower)
    return np.linalg.solve(lower.T, vectors * np.maximum(eigenvalues, RIDGE**2) ** 0.25)
