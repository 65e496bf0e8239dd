"""Gaussians of the coefficients whose sites match the moments of the rows, with θ fixed.

One or two parallel updates of the sites correct Laplace's Gaussian. Repeating them until nothing changes is expectation
propagation (Minka 2001). Both take the evidence from the integrals of the tilted distributions, in which the error of
the sites enters only at second order.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import numpy as np

from pymc_pg.approximation.expansion_errors import RowTerms, estimate_expansion_errors
from pymc_pg.approximation.gaussian import (
    ConvergenceError,
    FactoredStep,
    GaussianApproximation,
    GaussianMixture,
)
from pymc_pg.approximation.quadrature import SiteChanges, estimate_quadrature_ns, is_smooth_scalar, match_moments
from pymc_pg.approximation.solver import LatentFactor, Solver, sum_scores
from pymc_pg.latent.model import LatentGaussianModel, Position
from pymc_pg.numerics.arrays import Floats
from pymc_pg.rows.covariance import add_entry_powers
from pymc_pg.rows.row_pass import Chunk
from pymc_pg.rows.tile import WeightKind
from pymc_pg.runtime import cost_model
from pymc_pg.runtime.resources import map_parallel

CORRECTION_STEP_SIZES = (1.0, 0.5, 0.25)
MAX_SKEWNESS_TERM = 0.3  # for one effect, beyond which the series diverges
MIN_MISMATCH = 1e-12  # below this, the rows are Gaussian
MAX_CORRECTION_COUNT = 2
MAX_REMAINING_MISMATCH = 2e-4  # for each coefficient, after one correction
MAX_SITE_ERROR = 0.004  # likewise, for the square root of their number, by which the density of θ narrows
MAX_CONTRACTION_RATIO = 0.25  # of successive mismatches, for a last step of the mean to be safe
EP_TOLERANCE = 0.01  # of the change that an undamped update would make, in standard deviations
MAX_EP_ITERATIONS = 200
MIN_PROGRESS_RATIO, MAX_STALLED_ITERATIONS = 0.8, 30  # the change must fall to the first within the second
MIN_STEP_SIZE = 0.05
STEP_SIZE_GROWTH = 1.2


class _GroupTerms(NamedTuple):
    """Terms of the log evidence from the rows that share a group effect, summed over those effects."""

    skewness_term: float
    next_terms: float  # an estimate of the magnitude of the omitted ones
    site_error: float  # likewise, of the effect of the changes that the weights still lack


@dataclass(frozen=True)
class _Sites:
    """A site for each row of `model`, and the Gaussian that they give with the prior."""

    solver: Solver
    model: LatentGaussianModel  # with the true likelihoods, where those of `solver` are smoothed
    is_local: bool  # whether other Gaussians cover the other modes
    factor: LatentFactor
    position: Position  # the mean
    scores: Sequence[Floats]  # of each chunk, at the mean
    weights: Sequence[Floats]

    @classmethod
    def expand_at_mode(
        cls, solver: Solver, model: LatentGaussianModel, mode: GaussianApproximation, is_local: bool
    ) -> _Sites:
        factor = cast(LatentFactor, mode.factor)
        position = Position(factor.node_values, np.append(mode.mean, 1.0))
        kind, scores, weights = WeightKind.EXACT if mode.is_exact else WeightKind.POSITIVE, [], []
        for chunk, eta in zip(solver.model.row_pass.chunks, position.get_etas(model), strict=True):
            scores.append(np.empty(eta.shape))
            chunk.likelihood.compute_log_density(eta, factor.node_values, scores[-1])
            weights.append(chunk.likelihood.compute_curvature(eta, factor.node_values, kind))
        return cls(solver, model, is_local, factor, position, scores, weights)._move_to_mean(factor, scores, weights)

    def _run_tasks(self, *tasks: Callable[[], Any]) -> list[Any]:
        """Return the result of each task. They share the threads if the rows are many, and not wide."""
        row_pass = self.model.row_pass
        is_threaded = row_pass.pass_cost > cost_model.MIN_THREADED_PASS_NS and not row_pass.wide_designs
        arguments = [(np.errstate(all="ignore")(task),) for task in tasks]
        return map_parallel(operator.call, arguments, None if is_threaded else 1)

    def _move_to_mean(self, factor: LatentFactor, scores: Sequence[Floats], weights: Sequence[Floats]) -> _Sites:
        """Return the sites with `scores` at the current mean and `weights`, whose sums are in `factor`."""
        model, start = self.model, self.position
        solve = partial(factor.compute_step, start.node_values, start.get_prior_terms(model)[1], factor.surrogate.score)
        step, _ = self._run_tasks(solve, lambda: factor.adjoints)  # which `changes` reads from several threads
        mean = Position(start.node_values, start.x + np.append(step.direction, 0.0))
        rows = zip(scores, weights, mean.get_etas(model), start.get_etas(model), strict=True)
        scores = [score - _multiply_weights(weight, new - old) for score, weight, new, old in rows]
        return _Sites(self.solver, model, self.is_local, factor, mean, scores, weights)

    @cached_property
    def changes(self) -> list[SiteChanges]:
        row_pass, etas = self.model.row_pass, self.position.get_etas(self.model)

        def match_chunk(index: int) -> SiteChanges:
            moments = etas[index], self.factor.compute_row_covariances(index)
            sites = self.scores[index], self.weights[index]
            return match_moments(
                row_pass.chunks[index].likelihood, self.factor.node_values, *moments, *sites, self.is_local
            )

        return self._run_tasks(*(partial(match_chunk, index) for index in range(len(etas))))

    @property
    def mismatch(self) -> float:
        return sum(change.mismatch for change in self.changes)

    @cached_property
    def _score_change(self) -> tuple[Floats, FactoredStep]:
        """The sum of the changes of the scores in u, and the change of the mean that it would cause."""
        score = sum_scores(self.model.row_pass, [change.scores for change in self.changes])
        return score, self.factor.compute_step(self.factor.node_values, np.zeros(self.model.size + 1), score)

    def measure_change(self) -> float:
        """Return the size of an undamped update in standard deviations, with the rows' joint effect on the mean."""
        return math.sqrt(max(self.mismatch, self._score_change[1].squared_decrement))

    @cached_property
    def _weight_changes(self) -> list[Floats]:
        """The changes of the weights, each with the effect of the shift in its row's η that the other rows cause.

        Without that, the first update of a group of many rows leaves its variance as wrong as it was.
        """
        chunks, results = self.model.row_pass.chunks, [change.weights for change in self.changes]
        if not any(map(_has_smooth_rows, chunks)):
            return results
        moved = Position(self.position.node_values, self.position.x + np.append(self._score_change[1].direction, 0.0))
        etas = zip(moved.get_etas(self.model), self.position.get_etas(self.model), strict=True)
        for index, (new, old) in enumerate(etas):
            if _has_smooth_rows(chunks[index]):
                change = self.changes[index]
                shifts, limits = (
                    new - old - change.variances * change.scores,
                    np.abs(self.weights[index] + change.weights),
                )
                results[index] = change.weights - np.clip(change.higher_derivatives[0] * shifts, -limits, limits / 2)
        return results

    def update_sites(self, step_size: float) -> _Sites | None:
        """Apply the fraction `step_size` of all changes. Return None unless the result is a proper Gaussian."""
        scores = [old + step_size * change.scores for old, change in zip(self.scores, self.changes, strict=True)]
        weights = [old + step_size * change for old, change in zip(self.weights, self._weight_changes, strict=True)]
        for chunk, rows in zip(self.model.row_pass.chunks, weights, strict=True):
            if chunk.designs[0] in self.model.row_pass.wide_designs:  # Woodbury's factor takes their square roots
                np.maximum(rows, 0, out=rows)
        if (factor := self.solver.factorize_weights(self.position, weights, scores)) is None:
            return None
        sites = self._move_to_mean(factor, scores, weights)
        return sites if math.isfinite(sites.mismatch) else None

    @cached_property
    def _group_terms(self) -> _GroupTerms:
        row_pass = self.model.row_pass
        sums, squares = np.zeros((2, 3, row_pass.column_count))  # of the second, third and fourth derivatives
        for chunk, change in zip(row_pass.chunks, self.changes, strict=True):
            derivatives = (change.weights[0], *change.higher_derivatives) if len(chunk.designs) == 1 else ()
            for k, rows in enumerate(derivatives):
                add_entry_powers(chunk.designs[0], 2 + k, rows, sums[k], squares[k])
        if not sums.any() or self.solver.plan.data.has_dense_loading:  # where no effect belongs to a group of rows
            return _GroupTerms(0.0, 0.0, 0.0)
        variances = self.factor.compute_conditional_variances()
        scales = np.array([variances, variances * np.sqrt(variances), variances * variances])
        precision_changes, skewnesses, kurtoses = sums * scales
        terms = np.clip((skewnesses**2 - squares[1] * scales[1] ** 2) / 12, -MAX_SKEWNESS_TERM, MAX_SKEWNESS_TERM)
        next_terms = np.square(np.abs(kurtoses) + 2 * skewnesses**2).sum() / 48
        site_error = precision_changes @ precision_changes / 4 + 3 * abs(precision_changes @ terms)
        return _GroupTerms(float(terms.sum()), float(next_terms), float(site_error))

    @property
    def needs_update(self) -> bool:
        """Whether the rows, singly or as groups, are far enough from their sites to bias the density of θ."""
        size = self.model.size
        is_far = self.mismatch > MAX_REMAINING_MISMATCH * size
        return is_far or self._group_terms.site_error > MAX_SITE_ERROR * math.sqrt(size)

    def build_gaussian(self, contraction_ratio: float = 1.0) -> GaussianApproximation:
        """Return the Gaussian, scaled so that its `log_mass` is the estimate of log p(θ, y).

        The tilted integrals omit the joint skewness of rows that share a group effect. That grows with the number of
        groups, and would bias their scale, so its leading term is added (Opper, Paquet and Winther 2013).
        If the last update multiplied the mismatch by a small `contraction_ratio`, the mean gets one more step.
        """
        terms, (score, step) = self._run_tasks(lambda: self._group_terms, lambda: self._score_change)
        log_density = self.position.get_prior_terms(self.model)[0] + sum(part.log_normalizer for part in self.changes)
        log_density += terms.skewness_term
        mean, factor = self.position.x[:-1], self.factor
        mean_error = math.sqrt(step.squared_decrement)
        if contraction_ratio < MAX_CONTRACTION_RATIO:
            mean, factor = mean + step.direction, factor.add_score(score)
            # Each row's own part of the increase is already in its integral.
            log_density += (mean_error**2 - sum(change.squared_shift for change in self.changes)) / 2
            mean_error *= math.sqrt(contraction_ratio)
        gaussian = GaussianApproximation(mean, factor, log_density)
        if self.solver.plan.data.has_dense_loading or not all(map(_has_smooth_rows, self.model.row_pass.chunks)):
            return gaussian
        pairs = zip(self.changes, self.weights, strict=True)
        rows = [
            RowTerms(change.variances, weights[0], change.weights[0], change.higher_derivatives[0])
            for change, weights in pairs
        ]
        errors = terms.skewness_term, mean_error, terms.next_terms + 2 * terms.site_error
        return gaussian._replace(estimate_errors=partial(estimate_expansion_errors, factor, rows, *errors))


def _has_smooth_rows(chunk: Chunk) -> bool:
    return is_smooth_scalar(chunk.likelihood, len(chunk.designs))


def _multiply_weights(weights: Floats, steps: Floats) -> Floats:
    """Return each row's curvature matrix times its column of `steps`."""
    if len(steps) == 1:
        return weights * steps
    indices = np.arange(len(steps))
    larger, smaller = np.maximum.outer(indices, indices), np.minimum.outer(indices, indices)
    return np.array([(weights[row] * steps).sum(axis=0) for row in larger * (larger + 1) // 2 + smaller])


def correct_laplace(solver: Solver, model: LatentGaussianModel, modes: GaussianMixture) -> GaussianMixture:
    """Update the sites of each of `modes` once or twice."""
    is_local = len(modes.components) > 1
    starts = (_Sites.expand_at_mode(solver, model, mode, is_local) for mode in modes.components)
    return GaussianMixture.from_distinct(map(_correct_sites, starts))


def _correct_sites(sites: _Sites) -> GaussianApproximation:
    """Take the largest step that reduces the mismatch, and a second one if much remains."""
    contraction_ratio = 1.0
    for _ in range(MAX_CORRECTION_COUNT if sites.mismatch > MIN_MISMATCH else 0):
        trials = map(sites.update_sites, CORRECTION_STEP_SIZES)
        if (updated := next((trial for trial in trials if trial and trial.mismatch < sites.mismatch), None)) is None:
            break
        sites, contraction_ratio = updated, updated.mismatch / sites.mismatch
        if not sites.needs_update:
            break
    return sites.build_gaussian(contraction_ratio)


def propagate_expectations(solver: Solver, model: LatentGaussianModel, modes: GaussianMixture) -> GaussianMixture:
    """Run expectation propagation from each of `modes`, or raise `ConvergenceError`."""
    is_local = len(modes.components) > 1
    starts = (_Sites.expand_at_mode(solver, model, mode, is_local) for mode in modes.components)
    return GaussianMixture.from_distinct(_find_fixed_point(sites).build_gaussian() for sites in starts)


def _find_fixed_point(sites: _Sites) -> _Sites:
    """Apply parallel updates, with a step size that halves whenever the change grows."""
    step_size, change = 1.0, sites.measure_change()
    best_change, best_iteration = change, 0
    for iteration in range(MAX_EP_ITERATIONS + 1):
        if change < EP_TOLERANCE:
            return sites
        if change < MIN_PROGRESS_RATIO * best_change:
            best_change, best_iteration = change, iteration
        if iteration in (MAX_EP_ITERATIONS, best_iteration + MAX_STALLED_ITERATIONS):
            break
        updated = sites.update_sites(step_size)
        new_change = math.inf if updated is None else updated.measure_change()
        if updated is not None and (new_change < 2 * change or step_size == MIN_STEP_SIZE):
            sites, change, is_smaller = updated, new_change, new_change < change
        elif step_size == MIN_STEP_SIZE:
            break
        else:
            is_smaller = False
        step_size = min(1.0, STEP_SIZE_GROWTH * step_size) if is_smaller else max(MIN_STEP_SIZE, step_size / 2)
    raise ConvergenceError(
        f"did not converge in {iteration} iterations: the last change was {change:.2g} standard deviations, "
        f"and the tolerance is {EP_TOLERANCE:g}"
    )


def estimate_update_ns(solver: Solver) -> float:
    """Return the cost of one update of all sites."""
    quadrature_ns = sum(
        chunk.designs[0].row_count * estimate_quadrature_ns(chunk.likelihood, len(chunk.designs))
        for chunk in solver.model.row_pass.chunks
    )
    return 3 * (cost_model.NEWTON_STEP_OVERHEAD_NS + solver.cost_ns) + quadrature_ns
