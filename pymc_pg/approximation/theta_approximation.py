"""The distribution of θ around its modes: independent tabulated variables, under a triangular map.

Each variable moves θ along a path from the mode. It changes one element linearly, and the later elements follow their
conditional mode. A straight path would leave a curved posterior, and the long tail of a scale most of all.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from pymc_pg.approximation.batches import BATCH_ELEMENT_COUNT
from pymc_pg.approximation.profile import Profile, tabulate_parabola, tabulate_profile
from pymc_pg.approximation.theta_mode import ThetaMode
from pymc_pg.numerics.arrays import Floats, Ints

MAX_LINEAR_DISTANCE = 4.0  # in standard deviations, over which the later elements follow their linear regression
CURVED_PATH_BUDGET_NS = 2e8
VAGUE_PATH_BUDGET_NS = 3e9  # likewise, if a prior is vague: resampling cannot correct a straight path along its tail
PATH_POINT_COUNT = 12  # typical, for the cost estimate
DIFFERENCE_STEP = 0.7  # in conditional standard deviations
MAX_CORRECTION_STEP = 3.0  # likewise
MAX_CORRECTION_COUNT = 3
MAX_LOG_SCALE = 1.0  # of the change in a conditional standard deviation along a path
# A prior is vague if its log density falls by less than the second value over the first, in the units of θ.
VAGUE_PRIOR_DISTANCE, MAX_VAGUE_PRIOR_DECREASE = 10.0, 3.0
MAX_PROFILE_INCREASE = 0.5  # of the log density over its value at the mode, unless that mode is the highest
CONSTANT_VOLUME_TOLERANCE = 0.05  # of the log volume of the Gaussian of x
MAX_COORDINATE_SCALE = 5.0
MIN_CORRECTED_DENSITY = -1000.0  # relative to the mode
MAX_NARROW_SD = 0.05  # of the elements of θ along a path. If values are expensive, such a path is taken to be Gaussian
NARROW_KNOT = 3.0


class Path(NamedTuple):
    """What one variable z adds to θ, and the variable's distribution."""

    element: int  # the element of θ that is linear in z
    slope: float  # of that element
    knots: Floats  # values of z
    shifts: Floats  # knots by elements: added to the later elements of θ
    log_scales: Floats  # knots by variables: added to the log scales of the later variables
    log_densities: Floats  # at the knots: log p(θ, y)
    mean_shifts: Floats  # knots by effects: the change in the mean of x, or zeros if it has several modes
    profile: Profile
    varying_range: tuple[float, float]  # of z. Outside it, the distribution of x no longer changes
    probe_error: float  # the standard error of the location of z, from any estimated determinants

    def compute_weights(self, z: Floats) -> Floats:
        """Return the weights of linear interpolation, with a row for each of `z`."""
        return _compute_hat_weights(self.knots, z)

    def compute_coordinates(self, z: Floats) -> Floats:
        """Return coordinates in which equal distances change the distribution of x about equally.

        They are in standard deviations, or in the units of θ if those are smaller, and logarithmic in constant tails.
        """
        scale, inside = np.clip(self.slope, 1, MAX_COORDINATE_SCALE), np.clip(z, *self.varying_range)
        return scale * inside + np.arcsinh(scale * (z - inside))


def _compute_hat_weights(knots: Floats, z: Floats) -> Floats:
    """Return the weight of each of `knots` in linear interpolation, with a row for each of `z`."""
    positions = np.interp(z, knots, np.arange(len(knots)))
    weights = np.abs(np.subtract.outer(np.arange(len(knots)), positions))
    return np.maximum(1 - weights, 0, out=weights).T


@dataclass
class _PathDensity:
    """The log density of θ along one path, with the later elements integrated out by Laplace's approximation."""

    mode: ThetaMode
    axes: Floats  # a row for each variable: a triangular square root of the covariance
    index: int  # of this path's variable
    element: int
    differences: Floats | None  # the slope and the curvature along each axis at the mode, if the path can curve
    max_value: float

    def __post_init__(self) -> None:
        self.slope = float(self.axes[self.index, self.element])
        self.points = {0.0: np.zeros((2, len(self.axes)))}  # the shifts and the log scales, by z
        self.log_volumes: dict[float, float] = {}  # of the Gaussian of x, by z
        self.log_densities: dict[float, float] = {}  # log p(θ, y), by z
        self.means: dict[float, Floats] = {}  # likewise, where it has a single mode
        self.probe_terms: dict[float, Floats] = {}  # of the log determinant, by z
        self._record_conditional(0.0, self.mode.theta)

    def _record_conditional(self, z: float, theta: Floats) -> None:
        conditional = self.mode.marginal.find_conditional(theta)
        components = conditional.components
        self.log_volumes[z], self.log_densities[z] = components[0].log_volume, conditional.log_mass
        if len(components) == 1:
            self.means[z] = components[0].mean
        self.probe_terms[z] = self.mode.marginal.target.get_probe_terms(components[0])

    def _estimate_probe_error(self) -> float:
        """Return the standard error of the slope of the log density in z, out to the nearest knot on each side."""
        ends = [side * min((side * z for z in self.probe_terms if side * z > 0), default=0.0) for side in (-1, 1)]
        changes = self.probe_terms[ends[1]] - self.probe_terms[ends[0]]
        return float(changes.std(ddof=1)) / math.sqrt(len(changes)) / (ends[1] - ends[0]) if changes.any() else 0.0

    def get_theta(self, z: float) -> float:
        return self.mode.theta[self.element] + self.slope * z

    def predict_theta(self, z: float) -> Floats:
        """Interpolate between the known points, and extrapolate by the linear regression at the mode."""
        knots = np.array(sorted(self.points))
        shift = _compute_hat_weights(knots, np.array([z]))[0] @ [self.points[knot][0] for knot in knots]
        ends = np.clip([np.clip(z, knots[0], knots[-1]), z], -MAX_LINEAR_DISTANCE, MAX_LINEAR_DISTANCE)
        theta = self.mode.theta + shift + (ends[1] - ends[0]) * self.axes[self.index]
        theta[self.element] = self.get_theta(z)
        return theta

    def evaluate_prior(self, z: float) -> float:
        return self.mode.marginal.target.compute_log_hyperprior(self.predict_theta(z))

    def evaluate_log_density(self, z: float) -> float:
        theta, log_scales = self.predict_theta(z), np.zeros(len(self.axes))
        log_density = self.mode.marginal.evaluate_log_density(theta)
        if log_density == -math.inf:
            return log_density
        self._record_conditional(z, theta)
        later = slice(self.index + 1, None)
        is_corrected = len(self.axes[later]) and log_density > self.mode.log_density + MIN_CORRECTED_DENSITY
        for _ in range(MAX_CORRECTION_COUNT if is_corrected else 0):
            if self.differences is None:
                break
            slopes, curvatures = _compute_differences(self.mode, theta, log_density, self.axes[later])
            if not np.isfinite(curvatures).all():
                break
            mode_slopes, mode_curvatures = self.differences[:, later]
            ratios = np.clip(curvatures / mode_curvatures, math.exp(-2 * MAX_LOG_SCALE), None)
            log_scales[later] = np.maximum(-np.log(ratios) / 2, -MAX_LOG_SCALE)
            # A skewed density has a non-zero central difference at its mode, which must not move the path.
            step = (slopes - mode_slopes * np.sqrt(ratios)) / (ratios * mode_curvatures)
            trial = theta + np.clip(step, -MAX_CORRECTION_STEP, MAX_CORRECTION_STEP) @ self.axes[later]
            if not (trial_density := self.mode.marginal.evaluate_log_density(trial)) > log_density - 0.1:
                break
            theta, log_density, increase = trial, trial_density, trial_density - log_density
            self._record_conditional(z, theta)
            if increase < 0.5:
                break
        self.points[z] = np.array([theta - self.mode.theta, log_scales])
        return min(log_density - self.mode.log_density, self.max_value) + log_scales.sum()

    @property
    def narrow_knots(self) -> tuple[float, ...]:
        """The z at which to fit a parabola: none, unless the path is narrow and values are expensive."""
        is_narrow = self.mode.marginal.target.is_expensive and np.abs(self.axes[self.index]).max() <= MAX_NARROW_SD
        return (-NARROW_KNOT, NARROW_KNOT) if is_narrow else ()

    def _fit_parabola(self, backward: float, forward: float) -> Profile | None:
        """Return the normal density through the mode and the values at `narrow_knots`, if it is near the standard."""
        slope, curvature = (forward - backward) / (2 * NARROW_KNOT), -(forward + backward) / NARROW_KNOT**2
        if not (0.5 < curvature < 2 and abs(slope) < curvature * NARROW_KNOT):
            return None
        scale = 4.0  # extends the knots by extrapolation, so that they span the table
        for z in (-NARROW_KNOT, NARROW_KNOT):
            self.points[scale * z], self.log_volumes[scale * z] = scale * self.points[z], self.log_volumes[z]
            self.log_densities[scale * z] = self.mode.log_density + slope * scale * z - curvature * (scale * z) ** 2 / 2
            if {0.0, z} <= self.means.keys():
                self.means[scale * z] = self.means[0.0] + scale * (self.means[z] - self.means[0.0])
        return tabulate_parabola(slope, curvature)

    def tabulate_path(self, narrow_values: Sequence[float]) -> Path | None:
        """Return the path, given the values at `narrow_knots`, or None if its density does not decay."""
        profile = self._fit_parabola(*narrow_values) if narrow_values else None
        if (profile := profile or tabulate_profile(self, self.mode.marginal.target.is_expensive)) is None:
            return None
        knots = np.array(sorted(self.points))
        mean_shifts = np.zeros((len(knots), self.mode.marginal.target.effect_count))
        if len(self.means) == len(knots):
            mean_shifts[:] = [self.means[knot] - self.means[0.0] for knot in knots]
        shifts, log_scales = np.stack([self.points[knot] for knot in knots], axis=1)
        shifts[:, self.element] = 0
        log_volumes = np.array([self.log_volumes[knot] for knot in knots])
        lower, upper = (knots[np.abs(log_volumes - log_volumes[end]) < CONSTANT_VOLUME_TOLERANCE] for end in (0, -1))
        varying_range = min(lower.max(), -MAX_LINEAR_DISTANCE), max(upper.min(), MAX_LINEAR_DISTANCE)
        values = shifts, log_scales, np.array([self.log_densities[knot] for knot in knots]), mean_shifts
        return Path(self.element, self.slope, knots, *values, profile, varying_range, self._estimate_probe_error())


def _compute_differences(mode: ThetaMode, theta: Floats, log_density: float, axes: Floats) -> Floats:
    """Return the slope and the negative second derivative of the log density along each of `axes`."""
    forward, backward = (
        np.array([mode.marginal.evaluate_log_density(theta + sign * DIFFERENCE_STEP * axis) for axis in axes])
        for sign in (1, -1)
    )
    with np.errstate(invalid="ignore"):
        slopes = (forward - backward) / (2 * DIFFERENCE_STEP)
    return np.array([slopes, (2 * log_density - forward - backward) / DIFFERENCE_STEP**2])


class ThetaDraws(NamedTuple):
    """Draws of θ. Each array has a row for each draw."""

    thetas: Floats
    bounded_thetas: Floats  # moved into the range where the density can be computed
    variables: Floats  # the z of each path, for `bounded_thetas`
    coordinates: Floats  # of those, by `Path.compute_coordinates`
    log_densities: Floats  # of the approximation to p(θ, y), at `bounded_thetas`
    approximation_indices: Ints

    @classmethod
    def concatenate(cls, batches: Sequence[ThetaDraws]) -> ThetaDraws:
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    def take(self, rows: np.ndarray) -> ThetaDraws:
        return ThetaDraws(*(array[rows] for array in self))


@dataclass(frozen=True)
class ProfileApproximation:
    """The approximation to p(θ, y) around one mode."""

    mode: ThetaMode
    paths: Sequence[Path]

    @property
    def log_mass(self) -> float:
        return self.mode.log_density + math.fsum(math.log(p.slope) + p.profile.log_integral for p in self.paths)

    def draw_samples(self, count: int, approximation_index: int, rng: np.random.Generator) -> ThetaDraws:
        """Return independent draws, labeled with `approximation_index`."""
        log_densities = np.full(count, self.log_mass)
        unbounded, variables, coordinates, log_scales = np.zeros((4, len(self.paths), count))
        for index, path in enumerate(self.paths):
            scale = np.exp(log_scales[index])
            unbounded[index] = scale * path.profile.draw_samples(count, rng)
            z = variables[index] = np.clip(unbounded[index], *path.profile.bounds)
            coordinates[index] = path.compute_coordinates(z)
            log_densities += path.profile.evaluate_log_density(z / scale) - np.log(scale * path.slope)
            if path.log_scales.any():
                log_scales += (path.compute_weights(z) @ path.log_scales).T
        shifts = np.vstack([path.shifts for path in self.paths])
        batches = np.array_split(variables.T, 1 + count * len(shifts) // BATCH_ELEMENT_COUNT)
        origins = self.mode.theta + np.vstack([self._compute_weights(batch) @ shifts for batch in batches])
        slopes = np.array([[path.slope] for path in self.paths])
        order = np.argsort([path.element for path in self.paths])
        thetas, bounded_thetas = (origins + (slopes * z)[order].T for z in (unbounded, variables))
        indices = np.full(count, approximation_index)
        return ThetaDraws(thetas, bounded_thetas, variables.T, coordinates.T, log_densities, indices)

    def _compute_weights(self, variables: Floats) -> Floats:
        """Return the weights of the knots of all paths, for each row of `variables`."""
        return np.hstack([path.compute_weights(z) for path, z in zip(self.paths, variables.T, strict=True)])

    def predict_mean_shifts(self, variables: Floats, origin: Floats) -> Floats:
        """Return the change in the mean of x from the `origin` of the paths' variables to each row of `variables`."""
        changes = self._compute_weights(variables) - self._compute_weights(origin[np.newaxis])
        return changes @ np.vstack([path.mean_shifts for path in self.paths])

    def evaluate_log_density(self, thetas: Floats) -> Floats:
        """Return the approximation to log p(θ, y) at each row of `thetas`."""
        residuals, log_scales = thetas - self.mode.theta, np.zeros(thetas.shape)
        log_densities = np.full(len(thetas), self.log_mass)
        for index, path in enumerate(self.paths):
            scale, z = np.exp(log_scales[:, index]), residuals[:, path.element] / path.slope
            log_densities += path.profile.evaluate_log_density(z / scale) - np.log(scale * path.slope)
            weights = path.compute_weights(np.clip(z, *path.profile.bounds))
            residuals -= weights @ path.shifts
            log_scales += weights @ path.log_scales
        return log_densities


def tabulate_approximations(modes: Sequence[ThetaMode]) -> list[ProfileApproximation] | None:
    """Return approximations around all `modes`, or None if the density does not decay along some path."""
    approximations, max_log_density = [], max(mode.log_density for mode in modes)
    for mode in modes:
        cost_ns = PATH_POINT_COUNT * len(mode.theta) ** 2 * mode.marginal.target.conditional_cost_ns
        has_vague_prior = cost_ns < VAGUE_PATH_BUDGET_NS and any(
            _is_prior_vague(mode, k) for k in range(len(mode.theta))
        )
        is_curved = len(mode.theta) > 1 and (has_vague_prior or cost_ns < CURVED_PATH_BUDGET_NS)
        # If several paths reach a higher mode, the product of their profiles would count its height several times.
        max_value = math.inf if mode.log_density == max_log_density else MAX_PROFILE_INCREASE
        for order in _list_orders(mode, is_curved):
            if (approximation := _tabulate_paths(mode, order, is_curved, max_value)) is None:
                return None
            approximations.append(approximation)
    return approximations


def _list_orders(mode: ThetaMode, is_curved: bool) -> list[Ints]:
    """Return orders of the elements of θ, the widest first. Only the first has all the others follow it.

    Each element with a vague prior also gets an order in which it is first: two such scales can give the posterior
    the shape of an L.
    """
    order = np.argsort(-mode.covariance.diagonal(), kind="stable")
    first_elements = [element for element in order[1:] if is_curved and _is_prior_vague(mode, element)]
    return [order, *(np.append(element, order[order != element]) for element in first_elements)]


def _is_prior_vague(mode: ThetaMode, element: int) -> bool:
    step = VAGUE_PRIOR_DISTANCE * np.eye(len(mode.theta))[element]
    center, *ends = (mode.marginal.target.compute_log_hyperprior(mode.theta + sign * step) for sign in (0, 1, -1))
    return max(ends) > center - MAX_VAGUE_PRIOR_DECREASE


def _tabulate_paths(mode: ThetaMode, order: Ints, is_curved: bool, max_value: float) -> ProfileApproximation | None:
    axes = np.linalg.cholesky(mode.covariance[np.ix_(order, order)]).T[:, np.argsort(order)]
    differences = _compute_differences(mode, mode.theta, mode.log_density, axes) if is_curved else None
    if differences is not None and not (np.isfinite(differences).all() and (differences[1] > 0).all()):
        differences = None
    densities = [
        _PathDensity(mode, axes, index, element, differences, max_value) for index, element in enumerate(order)
    ]
    knots = [(density, z) for density in densities for z in density.narrow_knots]
    solved = mode.marginal.iterate_solved([density.predict_theta(z) for density, z in knots])
    values = (density.evaluate_log_density(z) for _, (density, z) in zip(solved, knots, strict=True))
    narrow_values = [list(islice(values, len(density.narrow_knots))) for density in densities]
    paths = list(filter(None, map(_PathDensity.tabulate_path, densities, narrow_values, strict=True)))
    return ProfileApproximation(mode, paths) if len(paths) == len(order) else None


def draw_theta(
    approximations: Sequence[ProfileApproximation], count: int, rng: np.random.Generator
) -> tuple[ThetaDraws, float]:
    """Draw from the pointwise maximum of `approximations`. Return the draws, and the log integral of that maximum.

    Each approximates the whole density as far as its paths reach, so their sum would count an overlap twice.
    """
    log_masses = np.array([approximation.log_mass for approximation in approximations])
    log_total = float(np.logaddexp.reduce(log_masses))
    if len(approximations) == 1:
        return approximations[0].draw_samples(count, 0, rng), log_total
    batches: list[ThetaDraws] = []
    proposal_count = 0
    while sum(len(batch.thetas) for batch in batches) < count:
        proposal_count += count
        for index, size in enumerate(rng.multinomial(count, np.exp(log_masses - log_total))):
            draws = approximations[index].draw_samples(size, index, rng)
            largest = np.argmax(
                [approximation.evaluate_log_density(draws.thetas) for approximation in approximations], axis=0
            )
            batches.append(draws.take(largest == index))
    accepted = ThetaDraws.concatenate(batches)
    log_acceptance = math.log(len(accepted.thetas) / proposal_count)
    return accepted.take(rng.permutation(len(accepted.thetas))[:count]), log_total + log_acceptance
