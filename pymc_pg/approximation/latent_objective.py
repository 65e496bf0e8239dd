"""The log density of the coefficients of a latent model, with θ fixed, as an objective for Newton's method."""

import math

import numpy as np

from pymc_pg.approximation.gaussian import FactoredStep, GaussianApproximation, VectorObjective
from pymc_pg.approximation.solver import LatentFactor, Solver
from pymc_pg.latent.model import Position
from pymc_pg.numerics.arrays import Floats
from pymc_pg.numerics.optimize import maximize_newton
from pymc_pg.rows.gaussian import GaussianLikelihood
from pymc_pg.rows.tile import WeightKind

MAX_CHORD_RATIO = 0.1  # of successive squared decrements. With slower convergence, a new factor is cheaper
MAX_CHORD_ITERATIONS = 30


class LatentObjective(VectorObjective):
    """log p(x, θ, y) as a function of the coefficients, without the final 1 of x."""

    def __init__(self, solver: Solver, node_values: Floats) -> None:
        self.solver, self.model, self.node_values = solver, solver.model, node_values
        self._fixed_factor: LatentFactor | None = None
        self._cached: tuple[Floats, Position] | None = None

    def _get_position(self, x: Floats) -> Position:
        if self._cached is None or self._cached[0] is not x:
            self._cached = x, Position(self.node_values, np.append(x, 1.0))
        return self._cached[1]

    def evaluate_log_density(self, point: Floats) -> float:
        return self._get_position(point).compute_log_density(self.model)

    def compute_step(self, point: Floats) -> FactoredStep | None:
        """Use the exact Hessian where that is negative definite, and elsewhere the likelihoods' positive weights."""
        position, factor, is_exact = self._get_position(point), self._fixed_factor, False
        if factor is None:
            factor = self.solver.factorize_at(position, WeightKind.EXACT)
            is_exact = factor is not None
        if (factor := factor or self.solver.factorize_at(position, WeightKind.POSITIVE)) is None:
            return None
        gradient, score = position.get_prior_terms(self.model)[1], position.get_row_sums(self.model).score
        return factor.compute_step(self.node_values, gradient, score, is_exact)

    def solve_surrogate(self, x: Floats, surrogate: GaussianLikelihood) -> GaussianApproximation | None:
        """Return the Gaussian with `surrogate` in place of the likelihood, and the exact log density at its mean."""
        if (factor := self.solver.factorize_surrogate(surrogate, self.node_values)) is None:
            return None
        position = self._get_position(x)
        score = surrogate.compute_value_and_score(position.get_u(self.model))[1]
        mean = x + factor.compute_step(self.node_values, position.get_prior_terms(self.model)[1], score).direction
        log_density = self.evaluate_log_density(mean)
        return GaussianApproximation(mean, factor, log_density, False) if math.isfinite(log_density) else None

    def run_chord_steps(self, x: Floats, factor: LatentFactor, tolerance: float) -> Floats:
        """Apply Newton steps with the `factor` of a nearby θ, for as long as they converge quickly."""

        def has_stalled(step: FactoredStep, previous: FactoredStep | None) -> bool:
            is_slow = previous is not None and step.squared_decrement > MAX_CHORD_RATIO * previous.squared_decrement
            return is_slow or step.squared_decrement < tolerance / 4

        self._fixed_factor = factor
        x = maximize_newton(self, x, has_stalled, MAX_CHORD_ITERATIONS).point
        self._fixed_factor = None
        return x
