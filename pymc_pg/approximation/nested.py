"""Nested approximations: draw θ from its marginal, and the effects given each θ (Rue, Martino and Chopin 2009).

Only some draws of θ, the design points, get a solve for x. Each other draw factorizes the Gaussian surrogate of the
nearest design point at its own θ. If that is too expensive, it shares that point's Gaussian, moved as the mean moves
along the paths of θ. The importance ratios account for both.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from pymc_pg.approximation.gaussian import GaussianMixture
from pymc_pg.approximation.importance import DrawRequest, ImportanceSample, MixtureDraws
from pymc_pg.approximation.joint_theta import resample_theta
from pymc_pg.approximation.target import Target
from pymc_pg.approximation.theta_approximation import ProfileApproximation, ThetaDraws, draw_theta
from pymc_pg.numerics.arrays import Floats, Ints
from pymc_pg.runtime.resources import count_available_threads, limit_threads

REFIT_BUDGET_NS = 6e9  # for a factorization at every draw
NARROW_REFIT_BUDGET_NS = 5e8  # likewise, if θ varies too little to change the covariance of x by much
MAX_NARROW_SD = 0.1  # of each element of θ, for that
DESIGN_BUDGET_NS = 6e7  # for a round of design points, if every draw gets a factorization
SHARED_DESIGN_BUDGET_NS = 6e8  # and otherwise
CELL_WIDTH = 0.25  # in standard deviations of θ, or in its own units for expensive models
APPROXIMATION_SEPARATION = 1e9  # an extra coordinate, which keeps draws with the design points of their approximation
MIN_POINT_COUNT = 12  # of a round, unless they are expensive


class _Design:
    """The points θ at which x has been solved for. The first are the modes."""

    def __init__(self, target: Target, approximations: Sequence[ProfileApproximation], can_refit: bool) -> None:
        self.target, self.modes = target, [approximation.mode for approximation in approximations]
        thetas = np.array([mode.theta for mode in self.modes])
        log_densities = np.array(
            [approximation.evaluate_log_density(thetas) for approximation in approximations]
        ).diagonal()
        zeros = np.zeros(thetas.shape)
        self.points = ThetaDraws(thetas, thetas, zeros, zeros, log_densities, np.arange(len(thetas)))
        self.conditionals = [mode.marginal.warm_start.conditional for mode in self.modes]
        # With few points, none is spent on an element of θ so well determined that it hardly changes the covariance.
        slopes = np.array([[path.slope for path in approximation.paths] for approximation in approximations])
        self.units = np.minimum(slopes, 1) if target.is_expensive else np.ones(slopes.shape)
        cost_ns = target.conditional_cost_ns * max(len(mixture.components) for mixture in self.conditionals)
        budget_ns = DESIGN_BUDGET_NS if can_refit and not target.is_expensive else SHARED_DESIGN_BUDGET_NS
        self.round_size = max(2 if target.is_expensive else MIN_POINT_COUNT, int(budget_ns / cost_ns))

    def _compute_coordinates(self, draws: ThetaDraws) -> Floats:
        indices = draws.approximation_indices
        return np.column_stack([draws.coordinates * self.units[indices], APPROXIMATION_SEPARATION * indices])

    def add_points(self, draws: ThetaDraws) -> None:
        """Solve for x at one round's choice of `draws`, leaving out those where that fails."""
        chosen = draws.take(
            choose_design_points(self._compute_coordinates(self.points), self._compute_coordinates(draws))[
                : self.round_size
            ]
        )
        chosen = chosen.take(np.argsort(chosen.approximation_indices, stable=True))
        conditionals: list[GaussianMixture] = []
        for index, mode in enumerate(self.modes):
            thetas = mode.marginal.iterate_solved(chosen.bounded_thetas[chosen.approximation_indices == index])
            conditionals += map(mode.marginal.find_conditional, thetas)
        solved = np.flatnonzero([len(conditional.components) for conditional in conditionals])
        self.points = ThetaDraws.concatenate([self.points, chosen.take(solved)])
        self.conditionals += [conditionals[index] for index in solved]

    def find_nearest(self, draws: ThetaDraws) -> Ints:
        """Return the index of the nearest design point to each draw."""
        return KDTree(self._compute_coordinates(self.points)).query(self._compute_coordinates(draws))[1]


def draw_nested(
    target: Target, approximations: Sequence[ProfileApproximation], request: DrawRequest, rng: np.random.Generator
) -> tuple[ImportanceSample, float]:
    """Return the importance sample, and the approximation's own log evidence."""
    effects = MixtureDraws(target, request, rng)
    is_narrow = len(approximations) == 1 and approximations[0].mode.covariance.max() < MAX_NARROW_SD**2
    can_refit = len(effects.xs) * target.refit_cost_ns < (NARROW_REFIT_BUDGET_NS if is_narrow else REFIT_BUDGET_NS)
    design = _Design(target, approximations, can_refit)
    draws, log_evidence = draw_theta(approximations, len(effects.xs), rng)
    design.add_points(draws)
    error = (len(approximations) > 1) / math.sqrt(len(effects.xs))  # of the overlap of their tables, at most
    if can_refit:
        known = np.array([conditional.log_mass for conditional in design.conditionals])
        draws, log_evidence, resampling_error = resample_theta(
            approximations, draws, log_evidence, design.points, known, rng
        )
        error = math.hypot(error, resampling_error)
        design.add_points(draws)
    nearest, shared_batches = design.find_nearest(draws), []
    for index in np.unique(nearest).tolist():
        rows, conditional = np.flatnonzero(nearest == index), design.conditionals[index]
        if can_refit and len(conditional.components) == 1:
            xs, log_determinants = target.refit_draws(
                conditional.components[0], draws.bounded_thetas[rows], effects.xs[rows]
            )
            is_failure = np.isnan(log_determinants)
            effects.set_rows(rows[~is_failure], xs[~is_failure], log_determinants[~is_failure])
            if not len(rows := rows[is_failure]):
                continue
        shared_batches += [(index, batch) for batch in effects.split_rows(rows)]

    def fill_batch(batch: tuple[int, Ints]) -> None:
        index, rows = batch
        approximation = approximations[design.points.approximation_indices[index]]
        shifts = approximation.predict_mean_shifts(draws.variables[rows], design.points.variables[index])
        effects.fill_rows(rows, design.conditionals[index], shifts)

    # A mixture chooses its components by one generator, so its batches must stay in order.
    with limit_threads(count_available_threads() if target.has_single_mode else 1):
        target.map_solves(fill_batch, shared_batches)
    sample = effects.build_sample(draws.thetas, draws.bounded_thetas, draws.log_densities - log_evidence)
    return sample._replace(normalizer_error=error), log_evidence


def choose_design_points(known: Floats, coordinates: Floats) -> Ints:
    """Return the first row of `coordinates` in each cell of a grid that holds no row of `known`."""
    cells = np.round(np.vstack([known, coordinates]) / CELL_WIDTH) + 0.0  # without negative zeros
    indices = np.sort(np.unique(cells.view(f"V{cells[0].nbytes}"), return_index=True)[1])
    return indices[indices >= len(known)] - len(known)
