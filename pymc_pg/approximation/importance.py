"""Importance sampling from Gaussian mixtures, with a defensive fraction of heavy-tailed draws (Hesterberg 1995).

Gaussian draws alone rarely reach the mass that a narrow fit misses, so they would understate both the
evidence and their own error.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from pymc_pg.approximation.gaussian import GaussianMixture
from pymc_pg.approximation.target import Target
from pymc_pg.numerics.arrays import Floats, Ints, require_memory
from pymc_pg.runtime.resources import map_parallel, use_serial_blas

DEGREES_OF_FREEDOM = 2.0  # of the defensive draws
DEFENSIVE_FRACTION = 0.25  # of the number of draws from the approximation
MIN_DRAW_COUNT, MAX_DRAW_COUNT = 1000, 4000  # from the approximation, by default
DENSITY_BUDGET_NS = 2e7  # within which that number rises from the minimum to the maximum
RESAMPLING_RATIO = 10  # of importance draws to resampled draws
MAX_DEFENDED_DIMENSION = 500  # of x. Beyond it, a Student draw has no weight unless it looks like a Gaussian one
PILOT_COUNT = 24  # of draws, whose log ratios decide whether expensive weights are worth computing
MIN_PILOT_COST_NS = 1e8  # of all weights
MAX_PILOT_SD = 2.0
BATCH_ELEMENT_COUNT = 2**18  # of the draws that are transformed together
GENERATED_ELEMENT_COUNT = 2**20  # of the draws from one generator
BATCH_ROW_MULTIPLE = 16  # so that a batch fills the SIMD lanes of an iterative solve


class DrawRequest(NamedTuple):
    returned_count: int
    approximation_count: int  # of draws to make from the approximation itself
    is_resampled: bool


class ImportanceSample(NamedTuple):
    """The first `approximation_count` rows are draws from the approximation q. The rest are defensive.

    If the weights are expensive, and degenerate or of no use for the evidence, the ratios cover only the first draws.
    """

    thetas: Floats
    xs: Floats
    approximation_count: int
    approximation_log_ratios: Floats  # log p − log q, for the draws from q
    log_ratios: Floats  # for all draws, against the mixture of q and the defensive distribution
    normalizer_error: float = 0.0  # the standard error of the log normalizing constant of q, which all ratios share


class MixtureDraws:
    """Draws of x, filled in groups that share a Gaussian mixture. Defensive rows use Student components."""

    def __init__(self, target: Target, request: DrawRequest, rng: np.random.Generator) -> None:
        self.target, self.request, self.rng = target, request, rng
        approximation_count, effect_count = request.approximation_count, target.effect_count
        defensive_count = math.ceil(DEFENSIVE_FRACTION * approximation_count) * (effect_count <= MAX_DEFENDED_DIMENSION)
        self.xs = np.empty((approximation_count + defensive_count, effect_count))
        batches = np.array_split(self.xs, 1 + self.xs.size // GENERATED_ELEMENT_COUNT)
        generators = rng.spawn(len(batches)) if len(batches) > 1 else [rng]
        arguments = list(zip(generators, batches, strict=True))
        map_parallel(lambda generator, batch: generator.standard_normal(out=batch), arguments)
        variances = rng.chisquare(DEGREES_OF_FREEDOM, (defensive_count, 1)) / DEGREES_OF_FREEDOM
        self.xs[approximation_count:] /= np.sqrt(variances)
        self._log_densities = self._compute_log_kernels(np.einsum("ij,ij->i", self.xs, self.xs))

    def _compute_log_kernels(self, squared_distances: Floats) -> Floats:
        """Return the standard normal and Student log densities, both without the factor (2π)^(−dimension / 2)."""
        dimension, half_degrees = self.xs.shape[1], DEGREES_OF_FREEDOM / 2
        power = half_degrees + dimension / 2
        log_constant = gammaln(power) - gammaln(half_degrees) - dimension / 2 * math.log(half_degrees)
        return np.array(
            [-squared_distances / 2, log_constant - power * np.log1p(squared_distances / DEGREES_OF_FREEDOM)]
        )

    def split_rows(self, rows: Ints) -> list[Ints]:
        """Divide `rows` into batches that need little memory."""
        length = BATCH_ROW_MULTIPLE * (1 + BATCH_ELEMENT_COUNT // (BATCH_ROW_MULTIPLE * self.xs.shape[1]))
        return np.split(rows, range(length, len(rows), length))

    def fill_rows(self, rows: Ints, mixture: GaussianMixture, shifts: Floats | float = 0.0) -> None:
        """Transform the standardized draws in `rows` to draws from `mixture`, translated by `shifts`."""
        components = mixture.components
        if len(components) == 1:
            xs = components[0].factor.solve_upper(self.xs[rows])
            xs += components[0].mean
            xs += shifts
            self.set_rows(rows, xs, components[0].factor.log_determinant)
            return
        labels = self.rng.choice(len(components), len(rows), p=mixture.weights)
        for label in np.unique(labels):
            selected = rows[labels == label]
            self.xs[selected] = components[label].mean + components[label].factor.solve_upper(self.xs[selected])
        log_kernels = [
            self._compute_log_kernels(component.compute_squared_distances(self.xs[rows])) + component.log_density
            for component in components
        ]
        self._log_densities[:, rows] = np.logaddexp.reduce(log_kernels) - mixture.log_mass
        self.xs[rows] += shifts

    def set_rows(self, rows: Ints, xs: Floats, log_determinants: Floats | float) -> None:
        """Replace the standardized draws in `rows` by `xs`, their images under factors with `log_determinants`."""
        self.xs[rows] = xs
        self._log_densities[:, rows] += log_determinants - xs.shape[1] / 2 * math.log(2 * math.pi)

    @np.errstate(all="ignore")
    def build_sample(self, thetas: Floats, bounded_thetas: Floats, theta_log_densities: Floats) -> ImportanceSample:
        """Return the sample, given each row's θ and its log density under q. A non-finite ratio is a weight of zero."""
        count, (log_normal, log_student) = self.request.approximation_count, self._log_densities + theta_log_densities

        def compute_log_targets(stop: int | None) -> Floats:
            log_targets = self.target.compute_log_densities(bounded_thetas[:stop], self.xs[:stop])
            return np.where(np.isfinite(log_targets), log_targets, -math.inf)

        if not self.request.is_resampled and len(self.xs) * self.target.density_cost_ns > MIN_PILOT_COST_NS:
            log_ratios = compute_log_targets(PILOT_COUNT) - log_normal[:PILOT_COUNT]
            if log_ratios.std() > MAX_PILOT_SD or not self.target.has_exact_determinants:
                return ImportanceSample(thetas, self.xs, count, log_ratios, log_ratios)
        log_targets, fraction = compute_log_targets(None), count / len(self.xs)
        log_proposal = np.logaddexp(np.log(fraction) + log_normal, np.log1p(-fraction) + log_student)
        return ImportanceSample(thetas, self.xs, count, (log_targets - log_normal)[:count], log_targets - log_proposal)


def plan_draws(target: Target, draws: int, resample: bool, importance_draws: int | None) -> DrawRequest:
    if importance_draws is None:
        importance_draws = int(np.clip(DENSITY_BUDGET_NS / target.density_cost_ns, MIN_DRAW_COUNT, MAX_DRAW_COUNT))
        importance_draws = max(importance_draws, RESAMPLING_RATIO * draws * resample)
    count, dimension = max(draws, importance_draws), target.effect_count + len(target.initial_theta)
    require_memory(3 * 8 * (1 + DEFENSIVE_FRACTION) * count * dimension, "the draws")
    return DrawRequest(draws, count, resample)


def draw_mixture(
    target: Target, mixture: GaussianMixture, request: DrawRequest, rng: np.random.Generator
) -> ImportanceSample:
    """Return the importance sample of a model without hyperparameters."""
    draws = MixtureDraws(target, request, rng)
    thetas = np.zeros((len(draws.xs), 0))
    with use_serial_blas():
        for batch in draws.split_rows(np.arange(len(thetas))):
            draws.fill_rows(batch, mixture)
    return draws.build_sample(thetas, thetas, np.zeros(len(thetas)))


def estimate_log_mean(log_ratios: Floats) -> tuple[float, float]:
    """Return the log of the mean ratio, and its standard error by the delta method."""
    ratios = np.exp(log_ratios - log_ratios.max())
    error = ratios.std(ddof=1) / ratios.mean() / math.sqrt(len(ratios))
    return float(log_ratios.max() + np.log(ratios.mean())), float(error)


def compute_effective_size(weights: Floats) -> float:
    """Return Kish's effective sample size, for `weights` that sum to one."""
    return float(1 / (weights @ weights))


def resample_indices(weights: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Return `count` indices by systematic resampling, in random order."""
    quantiles = (np.arange(count) + rng.random()) / count
    cumulative = np.cumsum(weights)
    return rng.permutation(np.searchsorted(cumulative / cumulative[-1], quantiles, side="right"))
