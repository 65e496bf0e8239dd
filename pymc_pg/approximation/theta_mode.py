"""A local mode of the density of θ and the curvature there, by BFGS and differences of the gradient."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_pg.approximation.marginal import ThetaMarginal
from pymc_pg.numerics.arrays import Floats
from pymc_pg.numerics.optimize import backtrack_step

GRADIENT_STEP, HESSIAN_STEP = 0.1, 0.3  # of differences, in standard deviations
MAX_HESSIAN_STEP, NARROW_STEP = 3.0, 0.03  # likewise, and in the units of θ
MODE_TOLERANCE = 0.15  # in standard deviations, of the distance to the mode
COARSE_MODE_TOLERANCE = 0.7  # likewise, where values are expensive. The tables find the rest of the way
MAX_STALLED_DISTANCE = 10.0  # likewise, where no step helps: the gradient of an approximation is itself approximate
MIN_INCREASE = 0.002  # of the log density, for a step to count
INITIAL_MAX_STEP = 0.5  # of an element of θ. Solves for x are slow at extreme scales, so the limit grows gradually
MAX_CURVATURE_RATIO = 5.0  # of the measured curvature to the assumed one, or the reverse, for it to be trusted
MIN_CURVATURE_RATIO = 0.02  # likewise, for the next assumption
MAX_HESSIAN_COUNT = 12
MAX_ITERATIONS = 100  # and two more for each element of θ


class ThetaMode(NamedTuple):
    """A local mode of log p(θ, y)."""

    marginal: ThetaMarginal  # with its warm start at `theta`
    theta: Floats
    log_density: float
    covariance: Floats  # the inverse of the negative Hessian

    @property
    def log_mass(self) -> float:
        """Laplace's approximation to the log integral over θ."""
        return self.log_density + np.linalg.slogdet(2 * math.pi * self.covariance)[1] / 2

    @property
    def correction(self) -> float:
        """What the target adds to Laplace's estimate of the log density here."""
        return self.log_density - self.marginal.warm_start.modes.log_mass

    def contains_point(self, theta: Floats, log_density: float) -> bool:
        """Whether `theta` is within 1.5 standard deviations of this mode, with the `log_density` expected there."""
        squared_distance = float((theta - self.theta) @ np.linalg.solve(self.covariance, theta - self.theta))
        return squared_distance < 1.5**2 and abs(self.log_density - squared_distance / 2 - log_density) < 0.5


def find_theta_mode(marginal: ThetaMarginal, known_modes: Sequence[ThetaMode] = ()) -> ThetaMode | None:
    """Search from the warm start of `marginal`.

    Return None if there is no strict mode, or if the search reaches one of `known_modes`.
    """
    theta = marginal.warm_start.theta
    log_density, covariance, max_step = marginal.evaluate_log_density(theta), np.eye(len(theta)), INITIAL_MAX_STEP
    gradient, hessian_count, is_measured = _compute_gradient(marginal, theta, covariance), 0, False
    tolerance = COARSE_MODE_TOLERANCE if marginal.target.is_expensive else MODE_TOLERANCE
    for iteration in range(MAX_ITERATIONS + 2 * len(theta)):
        if log_density == -math.inf or any(mode.contains_point(theta, log_density) for mode in known_modes):
            return None
        if not np.isfinite(gradient).all():
            covariance = covariance / 64
            gradient = _compute_gradient(marginal, theta, covariance)
            continue
        direction = covariance @ gradient
        distance = math.sqrt(abs(gradient @ direction))
        step = _search_line(marginal, gradient, direction, max_step) if distance > tolerance else None
        if step is None and is_measured:
            return ThetaMode(marginal, theta, log_density, covariance) if distance < MAX_STALLED_DISTANCE else None
        if step is None:
            if (hessian_count := hessian_count + 1) > MAX_HESSIAN_COUNT:
                return None
            axes, curvatures = _measure_curvatures(marginal, gradient, covariance)
            is_measured = 1 / MAX_CURVATURE_RATIO < curvatures[0] <= curvatures[-1] < MAX_CURVATURE_RATIO
            # On a flat-topped density, the curvature grows with the length of the axis, so a full rescaling oscillates.
            power = 1 if is_measured or hessian_count < 3 else 0.5
            covariance = (axes / np.maximum(np.abs(curvatures), MIN_CURVATURE_RATIO) ** power) @ axes.T
            if curvatures[0] > -0.1:
                continue
            step = math.copysign(HESSIAN_STEP, gradient @ axes[:, 0]) * axes[:, 0]  # a saddle, as between two signs
        is_measured &= bool(step @ np.linalg.solve(covariance, step) < 1)
        theta, max_step = theta + step, max(max_step, 2 * np.abs(step).max())
        log_density, previous = marginal.set_warm_start(theta), gradient
        gradient = _compute_gradient(marginal, theta, covariance)
        if not is_measured:
            covariance = _update_covariance(covariance, step, previous - gradient, iteration == 0)
    return None


def _compute_gradient(marginal: ThetaMarginal, theta: Floats, covariance: Floats) -> Floats:
    return marginal.compute_gradient(theta, GRADIENT_STEP / np.sqrt(np.abs(np.linalg.inv(covariance).diagonal())))


def _update_covariance(covariance: Floats, step: Floats, gradient_decrease: Floats, is_first: bool) -> Floats:
    """Apply the BFGS update, or widen `covariance` along a `step` on which the density is not concave."""
    product, image = step @ gradient_decrease, covariance @ gradient_decrease
    squared_length = step @ np.linalg.solve(covariance, step)
    if not product > MIN_CURVATURE_RATIO * squared_length:
        return covariance + 3 * np.outer(step, step) / squared_length
    if is_first:
        # Each element is scaled by its own secant, but at least as widely as the step suggests for all of them.
        min_scale = float(product / (gradient_decrease @ image))
        scales = np.divide(step, image, out=np.full(len(step), 10 * min_scale), where=step * image > 0)
        roots = np.sqrt(np.clip(scales, min_scale, 1.0))
        covariance = covariance * np.outer(roots, roots)
    projection = np.eye(len(step)) - np.outer(step, gradient_decrease) / product
    return projection @ covariance @ projection.T + np.outer(step, step) / product


def _search_line(marginal: ThetaMarginal, gradient: Floats, direction: Floats, max_step: float) -> Floats | None:
    """Return a step from the warm start along `direction` that increases the density, if there is one."""
    theta, step = marginal.warm_start.theta, direction * min(1.0, max_step / np.abs(direction).max())
    log_density, predicted_increase = marginal.evaluate_log_density(theta), float(gradient @ step) / 2

    def evaluate_step(step_size: float) -> tuple[float, Floats]:
        return marginal.evaluate_log_density(theta + step_size * step) - log_density - MIN_INCREASE, step_size * step

    return backtrack_step(evaluate_step, predicted_increase, 3 + int(math.log2(1 + abs(predicted_increase))))


def _measure_curvatures(marginal: ThetaMarginal, gradient: Floats, covariance: Floats) -> tuple[Floats, Floats]:
    """Return the principal axes at the warm start, as a square root of `covariance`, and the curvatures along them."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(*[sds := np.sqrt(covariance.diagonal())] * 2))
    basis = sds[:, np.newaxis] * eigenvectors * np.sqrt(np.abs(eigenvalues))
    # Where θ is narrow the density is nearly Gaussian, and longer steps reduce the noise.
    max_step = MAX_HESSIAN_STEP if marginal.target.is_expensive else HESSIAN_STEP
    steps = np.clip(NARROW_STEP / np.abs(basis).max(axis=0), HESSIAN_STEP, max_step)[:, np.newaxis]
    ends = marginal.iterate_solved(marginal.warm_start.theta + steps * basis.T)
    precision = (gradient - [_compute_gradient(marginal, end, covariance) for end in ends]) @ basis / steps
    if not np.isfinite(precision).all():
        return basis, np.full(len(basis), 64.0)  # which shortens the next differences
    curvatures, rotation = np.linalg.eigh((precision + precision.T) / 2)
    return basis @ rotation, curvatures
