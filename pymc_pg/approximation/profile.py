"""A density of one variable z, tabulated from a few values of a log density that is about −z²/2 near zero.

A table replaces the split normal of INLA (Martins, Simpson, Lindgren and Rue 2013), because the logarithm of a scale
has an exponential tail, which under a vague prior is hundreds of standard deviations long.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Protocol

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.special import logsumexp

from pymc_pg.numerics.arrays import Floats

TABLE_DEPTH = 14.0  # of the log density, below its maximum, at which the table ends
MAX_DECREASE = 40.0  # of the log density between neighboring points
FIRST_STEP = 1.6
MAX_STEP_COUNT = 60  # on each side
MAX_REFINEMENT_COUNT = 24
MAX_INTERPOLATION_ERROR = 0.004  # as a fraction of the mass, in one interval
COARSE_DEPTH, MAX_COARSE_ERROR = 10.0, 0.02  # the same two, where values are expensive
CELL_COUNT = 32  # in each interval
# The log likelihood is constant if it changes by less than this, over a unit step in θ.
CONSTANT_LIKELIHOOD_TOLERANCE = 0.02
MIN_OVERFLOW_THETA = 300.0  # beyond this, exp(2θ) is about to overflow or underflow


class ProfileDensity(Protocol):
    """A log density along a path through θ, relative to its value at z = 0."""

    def evaluate_log_density(self, z: float) -> float:
        """Return the log density, or −∞ where it is zero or cannot be computed."""

    def evaluate_prior(self, z: float) -> float:
        """Return the part of the log density that is the prior of θ, up to a constant."""

    def get_theta(self, z: float) -> float:
        """Return the element of θ that z parameterizes."""


@dataclass(frozen=True)
class Profile:
    """A density that is constant between `edges`. Outside `bounds`, it extrapolates the prior of θ."""

    edges: Floats
    log_densities: Floats
    bounds: tuple[float, float]
    is_gaussian: bool = False
    is_truncated: bool = False  # whether it ends, while still large, where the density is zero or cannot be computed

    @cached_property
    def log_integral(self) -> float:
        return float(logsumexp(self.log_densities, b=np.diff(self.edges)))

    def evaluate_log_density(self, z: Floats) -> Floats:
        """Return the normalized log density."""
        padded = np.concatenate([[-math.inf], self.log_densities, [-math.inf]])
        return padded[np.searchsorted(self.edges, z, side="right")] - self.log_integral

    def draw_samples(self, count: int, rng: np.random.Generator) -> Floats:
        widths = np.diff(self.edges)
        cells = rng.choice(len(widths), count, p=widths * np.exp(self.log_densities - self.log_integral))
        return self.edges[cells] + widths[cells] * rng.random(count)


def tabulate_profile(density: ProfileDensity, is_coarse: bool) -> Profile | None:
    """Return the table of `density`, or None if it does not decay on both sides."""
    table = _Table(density, COARSE_DEPTH if is_coarse else TABLE_DEPTH)
    if not (table.step_outward(-1) and table.step_outward(1)):
        return None
    for _ in range(MAX_REFINEMENT_COUNT):
        edges, log_densities, errors = table.interpolate_values()
        if errors.max() < (MAX_COARSE_ERROR if is_coarse else MAX_INTERPOLATION_ERROR):
            break
        midpoint = float(edges[errors.argmax() * CELL_COUNT + CELL_COUNT // 2])
        table.points[midpoint] = max(table.evaluate_log_density(midpoint), min(table.points.values()))
    return Profile(edges, log_densities, (table.bounds[-1], table.bounds[1]), is_truncated=table.is_truncated)


def tabulate_parabola(slope: float, curvature: float) -> Profile:
    """Return the table of the log density `slope` z − `curvature` z² / 2."""
    edges = slope / curvature + math.sqrt(2 * TABLE_DEPTH / curvature) * np.linspace(-1, 1, 8 * CELL_COUNT + 1)
    centers = (edges[1:] + edges[:-1]) / 2
    return Profile(edges, slope * centers - curvature * centers**2 / 2, (-math.inf, math.inf), is_gaussian=True)


class _Table:
    """Values of a log density, by z.

    As a scale approaches zero, rounding error makes the density impossible to compute, but the likelihood has long
    been constant by then. Beyond that bound, the table follows the prior.
    """

    def __init__(self, density: ProfileDensity, depth: float) -> None:
        self.density, self.depth, self.points = density, depth, {0.0: 0.0}
        self.bounds = {-1: -math.inf, 1: math.inf}
        self.is_truncated = False
        self._log_likelihoods: dict[int, float] = {}  # at the bound on each side

    def evaluate_log_density(self, z: float) -> float:
        side = 1 if z > 0 else -1
        if side * z <= side * self.bounds[side]:
            return self.density.evaluate_log_density(z)
        if (log_prior := self.density.evaluate_prior(z)) > -math.inf:
            return log_prior + self._log_likelihoods[side]
        points = self._list_points(side)
        if len(points) < 2 or abs(self.density.get_theta(z)) < MIN_OVERFLOW_THETA:
            return -math.inf
        (inner, inner_value), (outer, outer_value) = [point for point in points if side * point[0] < side * z][-2:]
        return outer_value + (z - outer) * (outer_value - inner_value) / (outer - inner)

    def _list_points(self, side: int) -> list[tuple[float, float]]:
        """Return the points on one side, from zero outward."""
        return sorted((point for point in self.points.items() if side * point[0] >= 0), key=lambda p: abs(p[0]))

    def step_outward(self, side: int) -> bool:
        """Add points on `side` until the density is negligible. Return whether it became so."""
        step = FIRST_STEP
        for _ in range(MAX_STEP_COUNT):
            z, previous = self._list_points(side)[-1]
            value = self.evaluate_log_density(z + side * step)
            if value == -math.inf and side not in self._log_likelihoods and self._set_bound(side):
                continue
            is_negligible = previous < max(self.points.values()) - self.depth / 2
            if not value > previous - MAX_DECREASE and step > 0.1 and not is_negligible:
                step /= 2
                continue
            self.is_truncated |= value == -math.inf and not is_negligible
            self.points[z + side * step] = max(value, previous - MAX_DECREASE)
            if not value > max(self.points.values()) - self.depth:
                return True
            step *= 1.3 if previous - value > 1 else 2
        return False

    def _set_bound(self, side: int) -> bool:
        """End the computed range on `side` where the likelihood is constant, if it is so at the outermost points."""
        points = [(z, value - self.density.evaluate_prior(z)) for z, value in reversed(self._list_points(side))]
        for (outer, outer_likelihood), (inner, inner_likelihood) in pairwise(points):
            if not abs(outer_likelihood - points[0][1]) < 1:
                break
            distance = abs(self.density.get_theta(outer) - self.density.get_theta(inner))
            if distance >= 1 and abs(outer_likelihood - inner_likelihood) < CONSTANT_LIKELIHOOD_TOLERANCE:
                self.bounds[side], self._log_likelihoods[side] = inner, inner_likelihood
                self.points |= {z: self.evaluate_log_density(z) for z, _ in points if side * z > side * inner}
                return True
        return False

    def interpolate_values(self) -> tuple[Floats, Floats, Floats]:
        """Return the edges of the cells, the log density in each cell, and an error estimate for each interval."""
        z, values = np.array(sorted(self.points.items())).T
        # The signed root of the decrease is linear for a Gaussian, and nearly so for many other densities.
        roots = np.sign(z - z[values.argmax()]) * np.sqrt(values.max() - values)
        edges = np.interp(np.arange((len(z) - 1) * CELL_COUNT + 1) / CELL_COUNT, np.arange(len(z)), z)
        centers, widths = (edges[1:] + edges[:-1]) / 2, np.diff(edges)
        cubic, linear = PchipInterpolator(z, roots)(centers) ** 2, np.interp(centers, z, roots) ** 2
        errors = (widths * np.abs(np.exp(-cubic) - np.exp(-linear))).reshape(-1, CELL_COUNT).sum(axis=1)
        return edges, values.max() - cubic, errors / (widths @ np.exp(-cubic))
