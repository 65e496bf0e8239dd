"""Coordinate ascent on the evidence lower bound of the augmented model, with θ fixed.

With q(x, ω) = N(m, Σ) q(ω), the best q(ω) turns each row into the quadratic bound of Jaakkola and Jordan
(2000), as Durante and Rigon (2019) showed. The best Σ is then the shared Gaussian solve with the weights E[ω].
"""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple, cast

import numpy as np

from pymc_pg.approximation.gaussian import ConvergenceError, GaussianApproximation, GaussianMixture
from pymc_pg.approximation.solver import LatentFactor, Solver
from pymc_pg.latent.model import LatentGaussianModel, Position
from pymc_pg.numerics.arrays import Floats
from pymc_pg.numerics.optimize import backtrack_step
from pymc_pg.rows.likelihood import LowerBound

ELBO_TOLERANCE = 1e-10  # the increase in an iteration at which to stop
CONDITIONAL_TOLERANCE = 1e-5  # likewise, at each of many values of θ
MAX_ITERATIONS = 2000


class AscentResult(NamedTuple):
    """A local maximum of the ELBO."""

    gaussian: GaussianApproximation  # its `log_mass` is the ELBO
    elbo_history: Floats  # after each iteration


class _BoundedMean(NamedTuple):
    """A mean, and the bounds there for given variances of η."""

    position: Position
    bounds: list[LowerBound]
    value: float  # the terms of the ELBO that depend on the mean


def maximize_conditional_elbo(solver: Solver, model: LatentGaussianModel, modes: GaussianMixture) -> GaussianMixture:
    """Return the local maxima that coordinate ascent reaches from `modes`."""
    results = (maximize_elbo(solver, model, mode, CONDITIONAL_TOLERANCE) for mode in modes.components)
    return GaussianMixture.from_candidates(result.gaussian for result in results)


def maximize_elbo(
    solver: Solver, model: LatentGaussianModel, mode: GaussianApproximation, tolerance: float = ELBO_TOLERANCE
) -> AscentResult:
    """Run coordinate ascent from Laplace's Gaussian at `mode`, or raise `ConvergenceError`."""
    start = cast(LatentFactor, mode.factor)
    position, history = Position(start.node_values, np.append(mode.mean, 1.0)), [-math.inf]
    bounds = _compute_bounds(model, position, _compute_variances(start)).bounds
    for iteration in range(1, MAX_ITERATIONS + 1):
        weights, scores = [bound.weights for bound in bounds], [bound.score for bound in bounds]
        if (factor := solver.factorize_weights(position, weights, scores)) is None:
            raise ConvergenceError(f"met a precision matrix that is not positive definite in iteration {iteration}")
        variances = _compute_variances(factor)
        position, bounds, value = _update_mean(solver, model, _compute_bounds(model, position, variances), variances)
        # tr(QΣ) is the number of coefficients less tr(G Cov u), and the entropy cancels the first term.
        surrogate, adjoints = factor.surrogate, factor.adjoints
        trace = surrogate.gram @ adjoints.gram + surrogate.wide_weights @ adjoints.wide_weights
        gaussian = GaussianApproximation(position.x[:-1], factor, value + float(trace) / 2)
        increase = gaussian.log_mass - history[-1]
        history.append(gaussian.log_mass)
        if not increase > -1e-9 * (1e3 + abs(value)):
            raise ConvergenceError(f"lost precision: the ELBO changed by {increase:.2g} in iteration {iteration}")
        if increase <= tolerance:
            return AscentResult(gaussian, np.array(history[1:]))
    raise ConvergenceError(
        f"did not converge in {MAX_ITERATIONS} iterations: the last ELBO increase was {increase:.2g}, "
        f"and the tolerance is {tolerance:g}"
    )


def combine_results(results: Sequence[AscentResult]) -> tuple[GaussianMixture, Floats]:
    """Return the mixture of the distinct local maxima, and the history of a lower bound on its ELBO.

    The entropy of the mixture is bounded by the overlaps of its components (Kolchinsky and Tracey 2017).
    """
    histories = {id(result.gaussian): result.elbo_history for result in results}
    mixture = GaussianMixture.from_candidates(result.gaussian for result in results)
    components, weights = mixture.components, mixture.weights
    overlaps = np.eye(len(components))
    for i, j in combinations(range(len(components)), 2):
        overlaps[i, j] = overlaps[j, i] = _bound_overlap(components[i], components[j])
    selected = [histories[id(component)] for component in components]
    length = max(map(len, selected))
    padded = np.array([np.pad(history, (0, length - len(history)), mode="edge") for history in selected])
    history = weights @ padded - weights @ np.log(overlaps @ weights)
    return (mixture, history) if history[-1] > selected[0][-1] else (GaussianMixture(components[:1]), selected[0])


def _bound_overlap(first: GaussianApproximation, second: GaussianApproximation) -> float:
    """Return the Bhattacharyya coefficient of a projection, which is at least that of the Gaussians themselves."""
    difference = (second.mean - first.mean)[np.newaxis]
    direction = (first.factor.multiply_precision(difference) + second.factor.multiply_precision(difference))[0]
    sds = np.array([np.linalg.norm(gaussian.factor.solve_lower(direction)) for gaussian in (first, second)])
    return math.sqrt(2 * sds.prod() / (sds @ sds)) * math.exp(-((direction @ difference[0]) ** 2) / (4 * sds @ sds))


def _compute_bounds(model: LatentGaussianModel, position: Position, variances: Sequence[Floats]) -> _BoundedMean:
    rows = zip(model.row_pass.chunks, position.get_etas(model), variances, strict=True)
    bounds = [
        chunk.likelihood.compute_lower_bound(eta, variance, position.node_values) for chunk, eta, variance in rows
    ]
    return _BoundedMean(position, bounds, position.get_prior_terms(model)[0] + sum(bound.value for bound in bounds))


def _update_mean(
    solver: Solver, model: LatentGaussianModel, start: _BoundedMean, variances: Sequence[Floats]
) -> _BoundedMean:
    """Apply a Newton step to m and q(ω) together. Alternating them takes thousands of iterations on rare events."""
    position, bounds, value = start
    curvatures, scores = [bound.curvature for bound in bounds], [bound.score for bound in bounds]
    if (factor := solver.factorize_weights(position, curvatures, scores)) is None:
        return start
    prior_gradient = position.get_prior_terms(model)[1]
    step = factor.compute_step(position.node_values, prior_gradient, factor.surrogate.score)

    def evaluate_step(step_size: float) -> tuple[float, _BoundedMean]:
        x = position.x + step_size * np.append(step.direction, 0.0)
        trial = _compute_bounds(model, Position(position.node_values, x), variances)
        return trial.value - value, trial

    return backtrack_step(evaluate_step, step.predicted_increase, 50) or start


def _compute_variances(factor: LatentFactor) -> list[Floats]:
    return [factor.compute_row_covariances(index) for index in range(len(factor.model.row_pass.chunks))]
