"""What an approximation needs of a posterior."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from pymc_pg.approximation.gaussian import CholeskyFactor, GaussianApproximation, GaussianMixture
from pymc_pg.numerics.arrays import Bools, Floats
from pymc_pg.runtime.resources import count_available_threads, limit_threads, map_parallel

MIN_EXPENSIVE_NS = 3e7


class Target(ABC):
    """A posterior over hyperparameters θ and effects x, which are approximately Gaussian given θ.

    `thetas` and `xs` have a row for each draw. Costs are estimated from counts, so that a seed gives one result.
    """

    initial_theta: Floats
    theta_slices: Sequence[slice]  # the elements of θ that belong to each variable
    initial_x: Floats
    mode_cost_ns: float  # of `find_mode` from a nearby start
    refinement_cost_ns = 0.0  # of `refine_modes`
    density_cost_ns: float  # of one draw in `compute_log_densities`
    spent_ns = 0.0  # on all calls of those two methods so far
    refit_cost_ns = math.inf  # of one draw in `refit_draws`
    is_row_parameter: Bools  # for each element of θ, whether it changes the likelihood in a way that a surrogate omits
    has_single_mode = False  # whether x is known to have one at every θ
    has_exact_determinants = True  # otherwise the importance weights are known only up to a constant
    is_thread_safe = False  # whether several threads may solve for x at once

    @property
    def effect_count(self) -> int:
        return len(self.initial_x)

    @property
    def conditional_cost_ns(self) -> float:
        """The cost of one value of the density of θ."""
        return self.mode_cost_ns + self.refinement_cost_ns

    @property
    def is_expensive(self) -> bool:
        return self.conditional_cost_ns > MIN_EXPENSIVE_NS

    def map_solves[Item, Result](self, solve: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Return `solve` of each of `items`, on several threads if solves are long enough to spend little in Python."""
        arguments = [(item,) for item in items]
        thread_count = min(count_available_threads(), len(arguments))
        if not (self.is_thread_safe and self.is_expensive and thread_count > 1):
            return [solve(*item) for item in arguments]
        inner_thread_count = count_available_threads() // thread_count

        def run_solve(item: Item) -> Result:
            with limit_threads(inner_thread_count), np.errstate(all="ignore"):
                return solve(item)

        return map_parallel(run_solve, arguments)

    @abstractmethod
    def find_mode(
        self, theta: Floats, start: Floats, nearby_factor: CholeskyFactor | None = None
    ) -> GaussianApproximation | None:
        """Return the Gaussian at the local mode of x that Newton's method reaches from `start`, if it converges.

        `nearby_factor`, from a similar θ, can save factorizations.
        """

    def predict_mode(self, theta: Floats, known: GaussianApproximation) -> GaussianApproximation | None:
        """Return an estimate of the mode at `theta` from the `known` one at another θ, as cheaply as possible."""
        return self.find_mode(theta, known.mean)

    @abstractmethod
    def find_modes(self, theta: Floats, start: Floats, is_exhaustive: bool = True) -> GaussianMixture:
        """Search for the local modes of x from `start` and from other points: only a few, unless `is_exhaustive`."""

    def refine_modes(self, theta: Floats, modes: GaussianMixture) -> GaussianMixture:
        """Return the approximation to p(x | θ, y) that starts from Laplace's at `modes`, scaled to p(θ, y)."""
        return modes

    def compute_gradient(self, theta: Floats, gaussian: GaussianApproximation) -> Floats:
        """Return the gradient in θ of the `log_mass` of a refined `gaussian`, with NaN for unavailable elements."""
        return np.full(len(theta), math.nan)

    def get_probe_terms(self, gaussian: GaussianApproximation) -> Floats:
        """Return each random probe's estimate of a term of the log determinant of `gaussian`: none, if it is exact."""
        return np.zeros(0)

    def refit_draws(self, known: GaussianApproximation, thetas: Floats, noise: Floats) -> tuple[Floats, Floats]:
        """Transform each row of `noise` by a Gaussian for that row's θ, derived from the `known` one nearby.

        Return the draws, and the log determinant of each factor, which is NaN where there is no such Gaussian.
        """
        return noise, np.full(len(noise), math.nan)

    def estimate_log_marginals(self, known: GaussianApproximation, thetas: Floats) -> Floats:
        """Return log p(θ, y) up to a constant, from the Gaussians of `refit_draws`, or NaN where there is none.

        It is tangent to the true value at the θ of `known`, and holds only for the row parameters there.
        """
        return np.full(len(thetas), math.nan)

    @abstractmethod
    def compute_log_densities(self, thetas: Floats, xs: Floats) -> Floats:
        """Return the exact log joint density, with every constant."""

    @abstractmethod
    def compute_log_hyperprior(self, theta: Floats) -> float:
        """Return the sum of the terms of the log density that do not involve x, or −∞ if it is undefined."""
