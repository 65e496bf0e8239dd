"""A last check behind the proof: the lowered log density must equal the model's own at random points.

It compares totals, so it needs no knowledge of any likelihood.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Variable

from pymc_pg.errors import DensityMismatchError
from pymc_pg.frontend.data_checks import evaluate_terms
from pymc_pg.frontend.feasibility import (
    build_infeasible_start_error,
    check_feasibility,
    compute_log_density,
    find_infeasible_terms,
    generate_shifted_points,
    is_feasible,
    shift_parameters,
)
from pymc_pg.frontend.lowered_model import LoweredModel
from pymc_pg.frontend.model_graph import Point
from pymc_pg.graph.stable_evaluation import StableEvaluator
from pymc_pg.latent.mode import find_mode
from pymc_pg.latent.model import Position
from pymc_pg.latent.partition import partition_coefficients

POINT_COUNT = 2
X_SPREAD, THETA_SPREAD = 0.5, 0.2  # of a test point about its center, before any shrinking
MAX_SHRINK_STEPS = 30
MAX_ETA_CHANGE = 3  # of a linear predictor; PyMC's formulas usually keep their digits this far
# Tolerances relative to the sum of 1 + |log density| over the elements of a term.
DOUBLE_TOLERANCE, SINGLE_TOLERANCE = 1e-7, 1e-3
CANCELLATION_TOLERANCE = 1e-13  # relative to the magnitude of the summands that cancel in a density
MAX_MEAN_MAGNITUDE = 1e3  # of an element's log density at a point that is not far from the posterior
MAX_COMPARABLE_MAGNITUDE = 1e15

_EXACT_OPS = (ps.Cast, ps.Identity, ps.Neg, ps.Abs, ps.Sign, ps.Second, ps.Switch)


class DensityPair(NamedTuple):
    """The two log densities at one point."""

    actual: float
    expected: float
    tolerance: float
    mean_magnitude: float  # the largest, over the terms, of the mean |log density| of their elements

    @property
    def is_match(self) -> bool:
        return math.isfinite(self.expected) and abs(self.actual - self.expected) <= self.tolerance


def check_density(lowered: LoweredModel) -> None:
    """Raise DensityMismatchError unless the two densities agree, or ValueError if no start is feasible.

    If the initial point needs `initvals` to be feasible, the comparison may be left to `check_start`.
    """
    graph = lowered.graph
    start = check_feasibility(lowered, lowered.build_position(graph.initial_point))
    check = DensityCheck(lowered)
    if math.isfinite(compute_log_density(lowered, start)):
        check.compare_near(graph.initial_point, start)
        return
    for point in (graph.initial_point, *generate_shifted_points(lowered)):
        if math.isfinite(compute_log_density(lowered, position := lowered.build_position(point))):
            check.compare_near(point, position)
            return
        check.compare_at(point)


def check_start(lowered: LoweredModel, point: dict[str, np.ndarray]) -> Position:
    """The position at `point`, or a ValueError that names the terms that are infeasible there."""
    position = lowered.build_position(point)
    if not is_feasible(lowered, point, position):
        raise build_infeasible_start_error(find_infeasible_terms(lowered, point))
    if not lowered.graph.is_verified:
        DensityCheck(lowered).compare_near(point, position)
    return position


@dataclass
class DensityCheck:
    """Compares the densities of one model."""

    lowered: LoweredModel
    step_size: float = 1.0  # of the next random point; it carries over from one to the next about the same center

    def compare_near(self, point: Point, center: Position) -> None:
        """Compare around a feasible point. If that is far from the posterior, also compare around the mode of x."""
        rng, latent = np.random.default_rng(0), self.lowered.latent
        comparisons = [self._compare_at_random_point(point, center, rng) for _ in range(POINT_COUNT)]
        if not all(result.is_match and result.mean_magnitude < MAX_MEAN_MAGNITUDE for result in comparisons):
            if latent.size:
                center = find_mode(
                    latent, partition_coefficients(latent, np.arange(latent.size)), center, 0.05, 30
                ).position
            self.step_size = 1.0
            comparisons += [self._compare_at_random_point(point, center, rng) for _ in range(POINT_COUNT)]
        if not any(comparison.is_match for comparison in comparisons):
            raise self._build_error(comparisons[-1])
        self.lowered.graph.is_verified = True

    def _compare_at_random_point(self, point: Point, center: Position, rng: np.random.Generator) -> DensityPair:
        """Shrink a random step until the log density has the order of magnitude that it has at `center`."""
        lowered, x_step = self.lowered, np.append(rng.normal(0, X_SPREAD, self.lowered.latent.size), 0.0)
        theta_steps = [
            rng.uniform(-THETA_SPREAD, THETA_SPREAD, parameter.nodes.shape) for parameter in lowered.parameters
        ]
        reference = compute_log_density(lowered, center)
        max_change = 10 + len(x_step) + 3 * abs(reference)
        for attempt in range(MAX_SHRINK_STEPS):
            trial = shift_parameters(lowered, point, [self.step_size * step for step in theta_steps])
            trial |= lowered.build_point(Position(lowered.evaluate_tape(trial), center.x + self.step_size * x_step), ())
            position = lowered.build_position(trial)
            excess = abs(compute_log_density(lowered, position) - reference) / max_change
            eta_changes = zip(position.get_etas(lowered.latent), center.get_etas(lowered.latent), strict=True)
            with np.errstate(invalid="ignore"):
                eta_change = max((np.abs(new - old).max(initial=0) for new, old in eta_changes), default=0)
            if excess <= 1 and not eta_change > MAX_ETA_CHANGE:
                return self.compare_at(trial, position)
            if attempt == 0 and not math.isfinite(excess):
                self.compare_at(trial, position)
            self.step_size /= (
                max(2, math.sqrt(excess), 1.2 * eta_change / MAX_ETA_CHANGE) if excess + eta_change < math.inf else 16
            )
        return self.compare_at({**point, **lowered.build_point(center, ())})

    def compare_at(self, point: Point, position: Position | None = None) -> DensityPair:
        """Raise if the model's own density is finite at `point`, and the lowered one differs from it."""
        lowered = self.lowered
        position = position or lowered.build_position(point)
        actual = compute_log_density(lowered, position) - lowered.compute_log_scale(position.node_values)
        densities = evaluate_terms(lowered.graph, lowered.graph.build_evaluator(point), self._terms)
        comparison = self._summarize_densities(actual, densities, dict.fromkeys(densities, DOUBLE_TOLERANCE))
        if not comparison.is_match:
            comparison = self._summarize_densities(actual, densities, self._tolerances)
        if comparison.is_match:
            return comparison
        # PyMC's formula may have lost digits: evaluate it stably, and allow for the rounding error that remains.
        densities, log_gamma_total = self._evaluate_stably(point)
        comparison = self._summarize_densities(actual, densities, self._tolerances)
        if comparison.is_match or not abs(comparison.expected) < MAX_COMPARABLE_MAGNITUDE:
            return comparison
        log_prior, _, magnitude = position.get_prior_terms(lowered.latent)
        error = CANCELLATION_TOLERANCE * (magnitude + abs(log_prior) + log_gamma_total)
        error += self._estimate_rounding_error(point, comparison.expected)
        comparison = comparison._replace(tolerance=comparison.tolerance + (error if math.isfinite(error) else 0))
        if not comparison.is_match:
            raise self._build_error(comparison)
        return comparison

    @cached_property
    def _terms(self) -> dict[Variable, Variable]:
        """The terms that the latent model holds, by variable or Potential."""
        terms = self.lowered.graph.terms | {missing.rv: missing.domain_term for missing in self.lowered.missing}
        excluded = {None, *self.lowered.residual_terms}
        return {variable: term for variable, term in terms.items() if term not in excluded}

    @cached_property
    def _tolerances(self) -> dict[Variable, float]:
        """The relative tolerance of each term, which is wider if PyMC computes part of it in single precision."""
        graph = self.lowered.graph
        return {
            variable: SINGLE_TOLERANCE
            if any(map(_is_rounded_to_single, graph.list_ancestors([term])))
            else DOUBLE_TOLERANCE
            for variable, term in self._terms.items()
        }

    def _summarize_densities(
        self, actual: float, densities: dict[Variable, np.ndarray], tolerances: dict[Variable, float]
    ) -> DensityPair:
        expected, tolerance, mean_magnitude = 0.0, DOUBLE_TOLERANCE, 0.0
        with np.errstate(invalid="ignore", over="ignore"):
            for variable, density in densities.items():
                magnitude = float(np.abs(density).sum(dtype=np.float64))
                expected += float(density.sum(dtype=np.float64))
                tolerance += tolerances[variable] * (density.size + magnitude)
                element_count = max(1, density.size, self.lowered.latent.size)
                mean_magnitude = max(mean_magnitude, magnitude / element_count)
        return DensityPair(actual, expected, tolerance, mean_magnitude)

    def _evaluate_stably(self, point: Point) -> tuple[dict[Variable, np.ndarray], float]:
        """The model's terms, and the total magnitude of the log Γ values in them."""
        graph = self.lowered.graph
        evaluator = StableEvaluator(graph.build_evaluator(point).known, graph.aliases)
        return evaluate_terms(graph, evaluator.evaluate_array, self._terms), evaluator.log_gamma_total

    def _estimate_rounding_error(self, point: Point, expected: float) -> float:
        """How much the model's log density changes when the coefficients change in their last digits."""
        rng, perturbed = np.random.default_rng(0), dict(point)
        for variable in self.lowered.coefficients:
            value = point[variable.value.name]
            ulps = rng.uniform(8, 16, value.shape) * rng.choice([-1, 1], value.shape)
            perturbed[variable.value.name] = np.asarray(value + ulps * np.spacing(value), value.dtype)
        return abs(sum(float(density.sum()) for density in self._evaluate_stably(perturbed)[0].values()) - expected)

    def _build_error(self, comparison: DensityPair) -> DensityMismatchError:
        names = ", ".join(repr(variable.name) for variable in self._terms)
        return DensityMismatchError(
            f"The log density derived from {names} is {comparison.actual:.10g} at a test point, but the model's own "
            f"is {comparison.expected:.10g}. Check that the shapes of the predictor and the outcomes match, or use "
            "NUTS: call pm.sample() without `step`."
        )


def _is_rounded_to_single(variable: Variable) -> bool:
    if variable.owner is None or getattr(variable.type, "dtype", None) not in ("float32", "float16"):
        return False
    op = variable.owner.op
    if isinstance(getattr(op, "scalar_op", None), ps.Cast):
        return variable.owner.inputs[0].type.dtype == "float64"
    return not (isinstance(getattr(op, "scalar_op", None), _EXACT_OPS) or type(op).__name__ == "DimShuffle")
