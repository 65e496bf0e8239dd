"""The Gaussian that matches a log density at a mode, and the mixture of those at several modes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from pymc_pg.latent.modes import MAX_MODE_COUNT, MAX_SQUARED_DISTANCE, MIN_MASS_RATIO
from pymc_pg.numerics.arrays import Floats
from pymc_pg.numerics.optimize import NewtonResult, maximize_newton

MAX_ITERATIONS = 300
# Squared Newton decrements, which are squared distances from the mode in standard deviations.
FINE_TOLERANCE = 1e-16
COARSE_TOLERANCE = 1e-8
START_TOLERANCE = 1e-4  # for a mode that is only the start of a refinement
START_TOLERANCE_PER_EFFECT = 1e-5  # likewise, if that is larger
MAX_ROUNDING_DECREMENT = 1e-6  # below this, a decrement that stops falling has reached rounding error


class ConvergenceError(ArithmeticError):
    """An iteration did not converge. The message completes a sentence whose subject is the method."""


class CholeskyFactor(Protocol):
    """L, with L Lᵀ a precision matrix of x."""

    @property
    def log_determinant(self) -> float:
        """log |L|."""

    def solve_lower(self, vector: Floats) -> Floats:
        """Return L⁻¹ times `vector`."""

    def solve_upper(self, rows: Floats) -> Floats:
        """Return L⁻ᵀ times each of `rows`."""

    def multiply_precision(self, rows: Floats) -> Floats:
        """Return L Lᵀ times each of `rows`."""


class FactoredStep(NamedTuple):
    """A Newton step, with the factor that gave it."""

    factor: CholeskyFactor
    direction: Floats
    squared_decrement: float
    is_exact: bool  # whether L Lᵀ is the negative Hessian, and not a positive definite substitute

    @classmethod
    def from_gradient(cls, factor: CholeskyFactor, gradient: Floats, is_exact: bool) -> FactoredStep:
        whitened = factor.solve_lower(gradient)
        return cls(factor, factor.solve_upper(whitened[np.newaxis])[0], float(whitened @ whitened), is_exact)

    @property
    def predicted_increase(self) -> float:
        return self.squared_decrement / 2


class VectorObjective(ABC):
    """A log density of the vector x, as an objective for `maximize_newton`."""

    resolution = float(np.finfo(np.float64).eps)

    @abstractmethod
    def evaluate_log_density(self, point: Floats) -> float:
        """Return the log density, or −∞ where it is undefined."""

    @abstractmethod
    def compute_step(self, point: Floats) -> FactoredStep | None:
        """Return the Newton step, or None if there is no usable curvature."""

    def apply_step(self, point: Floats, step: FactoredStep, step_size: float) -> Floats:
        return point + step_size * step.direction

    def find_maximum(self, start: Floats, tolerance: float) -> NewtonResult[Floats, FactoredStep]:
        """Run Newton's method from `start`.

        At `FINE_TOLERANCE`, the curvature must converge too: a density that approaches a constant has a vanishing
        gradient, but its curvature keeps falling.
        """

        def has_converged(step: FactoredStep, previous: FactoredStep | None) -> bool:
            decrement = step.squared_decrement
            has_stalled = previous is not None and previous.squared_decrement <= decrement < MAX_ROUNDING_DECREMENT
            if tolerance > FINE_TOLERANCE:
                return has_stalled or decrement < tolerance
            if previous is None or abs(step.factor.log_determinant - previous.factor.log_determinant) >= 1e-3:
                return False
            return has_stalled or decrement < FINE_TOLERANCE

        return maximize_newton(self, start, has_converged, MAX_ITERATIONS)


class ExpansionErrors(NamedTuple):
    """Estimates of the terms that a Gaussian with matched moments omits."""

    skewness: float  # a first-order bound for every marginal
    mean: float  # in standard deviations
    log_width: float
    log_mass: float


class GaussianApproximation(NamedTuple):
    """N(mean, (L Lᵀ)⁻¹), and the log density that it approximates, at the mean."""

    mean: Floats
    factor: CholeskyFactor
    log_density: float
    is_exact: bool = True  # whether L Lᵀ is the negative Hessian
    estimate_errors: Callable[[], ExpansionErrors] | None = None

    @property
    def log_volume(self) -> float:
        """The log integral of the Gaussian, scaled to a maximum of one."""
        return len(self.mean) / 2 * math.log(2 * math.pi) - self.factor.log_determinant

    @property
    def log_mass(self) -> float:
        """Laplace's approximation to the log integral of the density."""
        return self.log_density + self.log_volume

    def compute_squared_distances(self, xs: Floats) -> Floats:
        """Return the squared Mahalanobis distance of each row of `xs`."""
        steps = xs - self.mean
        return np.einsum("ij,ij->i", steps, self.factor.multiply_precision(steps))

    def is_same_mode(self, other: GaussianApproximation) -> bool:
        """Whether the means are close in the metrics of both, since a narrow mode can lie within a wide one."""
        return all(
            first.compute_squared_distances(second.mean[np.newaxis])[0] < MAX_SQUARED_DISTANCE
            for first, second in ((self, other), (other, self))
        )


class GaussianMixture(NamedTuple):
    """Gaussians at distinct modes, by decreasing mass. With none, it stands for a density of zero."""

    components: Sequence[GaussianApproximation]

    @classmethod
    def from_candidates(cls, candidates: Iterable[GaussianApproximation | None]) -> GaussianMixture:
        """Keep the largest `candidates` that are distinct and not negligible."""
        components: list[GaussianApproximation] = []
        for candidate in cls.from_distinct(filter(None, candidates)).components:
            if components and candidate.log_mass < components[0].log_mass + math.log(MIN_MASS_RATIO):
                break
            if not any(map(candidate.is_same_mode, components)):
                components.append(candidate)
        return cls(components[:MAX_MODE_COUNT])

    @classmethod
    def from_distinct(cls, gaussians: Iterable[GaussianApproximation]) -> GaussianMixture:
        """Keep the `gaussians` that have a finite mass."""
        return cls(
            sorted((part for part in gaussians if math.isfinite(part.log_mass)), key=lambda part: -part.log_mass)
        )

    @property
    def log_masses(self) -> Floats:
        return np.array([component.log_mass for component in self.components])

    @property
    def log_mass(self) -> float:
        return float(np.logaddexp.reduce(self.log_masses))

    @property
    def weights(self) -> Floats:
        return np.exp(self.log_masses - self.log_mass)
