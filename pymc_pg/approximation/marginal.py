"""The density of θ, with x integrated out by a Gaussian approximation (Tierney and Kadane 1986)."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import batched

import numpy as np

from pymc_pg.approximation.gaussian import GaussianMixture
from pymc_pg.approximation.target import Target
from pymc_pg.numerics.arrays import Floats

MAX_EXTRAPOLATION = 0.5  # of an element of θ, for a linear prediction of the mode of x
BATCH_SIZE = 4  # of expensive solves that share a start. It is fixed, so results do not depend on the thread count


class _Solution:
    """The local modes of x at one θ, and the approximation that the target derives from them."""

    def __init__(self, target: Target, theta: Floats, modes: GaussianMixture) -> None:
        self.target, self.theta, self.modes = target, theta, modes

    @cached_property
    def conditional(self) -> GaussianMixture:
        with np.errstate(all="ignore"):
            return self.target.refine_modes(self.theta, self.modes) if self.modes.components else self.modes


class ThetaMarginal:
    """log p(θ, y), summed over the local modes of x that continue those at the warm start.

    Each search for x starts from one of the modes at the warm start, moved along the slopes that earlier searches have
    estimated.
    """

    def __init__(self, target: Target, theta: Floats, modes: GaussianMixture) -> None:
        self.target = target
        self.warm_start = self._last = _Solution(target, theta, modes)
        self._slopes = np.zeros((len(theta), target.effect_count))

    @np.errstate(all="ignore")
    def _solve_at_theta(self, theta: Floats) -> _Solution:
        if np.array_equal(theta, self.warm_start.theta):
            return self.warm_start
        if not np.array_equal(theta, self._last.theta):
            self._record_solution(_Solution(self.target, theta, self._track_modes(theta)))
        return self._last

    def iterate_solved(self, thetas: Iterable[Floats]) -> Iterator[Floats]:
        """Yield each of `thetas`, at a time when the other methods need no further solve for it."""

        def solve_at_theta(theta: Floats) -> _Solution:
            solution = _Solution(self.target, theta, self._track_modes(theta))
            _ = solution.conditional
            return solution

        for batch in batched(thetas, BATCH_SIZE if self.target.is_expensive else 1, strict=False):
            for solution in self.target.map_solves(solve_at_theta, batch):
                self._record_solution(solution)
                yield solution.theta

    def _predict_linearly(self, theta: Floats) -> Floats | None:
        """Return the expected mode of x, if there is only one and `theta` is near the warm start."""
        step, components = theta - self.warm_start.theta, self.warm_start.modes.components
        is_near = len(components) == 1 and np.abs(step).max() < MAX_EXTRAPOLATION
        return components[0].mean + step @ self._slopes if is_near else None

    def _record_solution(self, solution: _Solution) -> None:
        """Cache `solution`, and apply Broyden's update to the slopes."""
        self._last, step, modes = solution, solution.theta - self.warm_start.theta, solution.modes.components
        if modes and step @ step > 0 and (prediction := self._predict_linearly(solution.theta)) is not None:
            self._slopes += np.outer(step / (step @ step), modes[0].mean - prediction)

    @np.errstate(all="ignore")
    def _track_modes(self, theta: Floats) -> GaussianMixture:
        components = self.warm_start.modes.components
        if not np.isfinite(theta).all():
            return GaussianMixture([])
        start = self._predict_linearly(theta)
        if start is not None and (gaussian := self.target.find_mode(theta, start, components[0].factor)) is not None:
            return GaussianMixture([gaussian])
        predictions = [self.target.predict_mode(theta, component) for component in components]
        return GaussianMixture.from_candidates(
            prediction if prediction.is_exact else self.target.find_mode(theta, prediction.mean, prediction.factor)
            for prediction in filter(None, predictions)
        )

    def find_conditional(self, theta: Floats) -> GaussianMixture:
        """Return the approximation to p(x | θ, y). It has no components if it cannot be computed."""
        return self._solve_at_theta(theta).conditional

    @np.errstate(all="ignore")
    def predict_modes(self, theta: Floats) -> GaussianMixture:
        """Return a cheap estimate of Laplace's Gaussians at `theta`, which is exact if the likelihood is Gaussian."""
        modes = self.warm_start.modes.components
        return GaussianMixture.from_candidates(self.target.predict_mode(theta, mode) for mode in modes)

    def evaluate_log_density(self, theta: Floats) -> float:
        """Return log p(θ, y), or −∞ where it cannot be computed."""
        return self.find_conditional(theta).log_mass

    @np.errstate(all="ignore")
    def compute_gradient(self, theta: Floats, difference_steps: Floats) -> Floats:
        """Return the gradient of log p(θ, y). Elements that the target cannot give come from central differences."""
        if not (conditional := self.find_conditional(theta)).components:
            return np.full(len(theta), math.nan)
        gradient = conditional.weights @ [self.target.compute_gradient(theta, part) for part in conditional.components]
        for element in np.flatnonzero(np.isnan(gradient)):
            step = difference_steps * (np.arange(len(theta)) == element)
            gradient[element] = (self.evaluate_log_density(theta + step) - self.evaluate_log_density(theta - step)) / (
                2 * step[element]
            )
        return gradient

    def set_warm_start(self, theta: Floats) -> float:
        """Start later searches from the modes at `theta`, if it has any. Return log p(θ, y)."""
        if (solution := self._solve_at_theta(theta)).conditional.components:
            self.warm_start = solution
        return solution.conditional.log_mass

    @np.errstate(all="ignore")
    def add_untracked_modes(self) -> bool:
        """Search for further modes of x at the warm start. Return whether they change the density."""
        theta, previous = self.warm_start.theta, self.warm_start.modes
        if self.target.has_single_mode:
            return False
        found = self.target.find_modes(theta, previous.components[0].mean)
        modes = GaussianMixture.from_candidates([*previous.components, *found.components])
        if (solution := _Solution(self.target, theta, modes)).conditional.components:
            self.warm_start = self._last = solution
        return self.warm_start.modes.log_mass > previous.log_mass + 0.01
