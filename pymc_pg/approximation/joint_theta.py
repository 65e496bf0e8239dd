"""The joint density of θ, by which draws from the product of its tables are resampled.

The tables are exact along their paths, but omit how the paths interact. The Gaussian surrogate of the likelihood at the
mode gives the density at any θ for one factorization, with an error that is known along the paths. Their combination
has both.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.special import softmax

from pymc_pg.approximation.importance import compute_effective_size, estimate_log_mean, resample_indices
from pymc_pg.approximation.theta_approximation import ProfileApproximation, ThetaDraws, draw_theta
from pymc_pg.numerics.arrays import Floats
from pymc_pg.runtime.cost_model import DENSITY_OVERHEAD_NS

MIN_CORRECTION_SD = 0.05  # of a correction of the log density. With less, it is skipped
MAX_RESIDUAL = 8.0  # of a candidate's log density, above zero and above the median
MAX_WEIGHT = 0.005  # of a candidate, as a fraction of the sum
MIN_TRUNCATED_RATIO = 10  # of a candidate's weight to the mean, for that limit to apply
MAX_CANDIDATE_RATIO = 30  # of candidate draws to resampled ones
CANDIDATE_BUDGET_NS = 1.5e9  # for the candidates beyond the first


class _SurrogateMarginal:
    """log p(θ, y) around the mode of one approximation."""

    def __init__(self, approximation: ProfileApproximation) -> None:
        self.mode = mode = approximation.mode
        self.offset = mode.log_density - self._evaluate_surrogate(mode.theta[np.newaxis])[0]
        self.errors = []
        for path in approximation.paths:
            thetas = mode.theta + path.shifts
            thetas[:, path.element] += path.slope * path.knots
            errors = path.log_densities - self._evaluate_surrogate(thetas) - self.offset
            is_finite = np.isfinite(errors)
            self.errors.append((path.knots[is_finite], errors[is_finite]))

    def _evaluate_surrogate(self, thetas: Floats) -> Floats:
        marginal = self.mode.marginal
        thetas = np.where(marginal.target.is_row_parameter, self.mode.theta, thetas)
        gaussians = marginal.warm_start.conditional.components
        if len(gaussians) > 1:
            return np.full(len(thetas), math.nan)
        return marginal.target.estimate_log_marginals(gaussians[0], thetas)

    def evaluate_log_density(self, draws: ThetaDraws) -> Floats:
        """Return the estimate at each draw, or NaN."""
        total = self._evaluate_surrogate(draws.bounded_thetas) + self.offset
        for (knots, errors), z in zip(self.errors, draws.variables.T, strict=True):
            total += PchipInterpolator(knots, errors)(np.clip(z, knots[0], knots[-1])) if len(knots) > 1 else math.nan
        return total


@np.errstate(all="ignore")
def resample_theta(
    approximations: Sequence[ProfileApproximation],
    candidates: ThetaDraws,
    log_mass: float,
    points: ThetaDraws,
    point_log_densities: Floats,
    rng: np.random.Generator,
) -> tuple[ThetaDraws, float, float]:
    """Return as many draws from the joint density as there are `candidates`, the log evidence, and its error.

    `candidates` come from the tables, whose log integral is `log_mass`. The correction is shrunk by its regression on
    the true errors at the solved `points`.
    """
    known = _clip_residuals(point_log_densities - points.log_densities)
    if known.std() < MIN_CORRECTION_SD:
        return candidates, log_mass, 0.0
    marginals = list(map(_SurrogateMarginal, approximations))

    def estimate_residuals(draws: ThetaDraws) -> Floats:
        residuals = np.empty(len(draws.thetas))
        for index in np.unique(draws.approximation_indices):
            rows = draws.approximation_indices == index
            residuals[rows] = marginals[index].evaluate_log_density(draws.take(rows)) - draws.log_densities[rows]
        return np.nan_to_num(residuals)

    predicted = _clip_residuals(estimate_residuals(points))
    shrinkage = min(1.0, np.cov(predicted, known, bias=True)[0, 1] / predicted.var())
    if not shrinkage * predicted.std() > MIN_CORRECTION_SD:
        return candidates, log_mass, 0.0
    count, residuals = len(candidates.thetas), shrinkage * estimate_residuals(candidates)
    ratio = min(count / compute_effective_size(softmax(residuals)), MAX_CANDIDATE_RATIO)
    cost_ns = approximations[0].mode.marginal.target.refit_cost_ns + DENSITY_OVERHEAD_NS
    if (extra_count := int(min((ratio - 1) * count, CANDIDATE_BUDGET_NS / cost_ns))) > count / 4:
        extra = draw_theta(approximations, extra_count, rng)[0]
        candidates = ThetaDraws.concatenate([candidates, extra])
        residuals = np.concatenate([residuals, shrinkage * estimate_residuals(extra)])
    # The check cannot see the noise of a few heavy candidates, but it does see the bias of truncating their weights.
    residuals = np.minimum(residuals, max(0, np.median(residuals)) + MAX_RESIDUAL)
    max_weight = max(MAX_WEIGHT, MIN_TRUNCATED_RATIO / len(residuals))
    residuals = np.minimum(residuals, np.logaddexp.reduce(residuals) + math.log(max_weight))
    draws = candidates._replace(log_densities=candidates.log_densities + residuals)
    log_mean, error = estimate_log_mean(residuals)
    return draws.take(resample_indices(softmax(residuals), count, rng)), log_mass + log_mean, error


def _clip_residuals(residuals: Floats) -> Floats:
    return np.clip(residuals - np.median(residuals), -2 * MAX_RESIDUAL, 2 * MAX_RESIDUAL)
