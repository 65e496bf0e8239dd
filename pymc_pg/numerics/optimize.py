"""Newton's method and its line search, for any representation of the point and of the Hessian."""

import math
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple, Protocol

ARMIJO_FRACTION = 0.1


class NewtonStatus(Enum):
    """Why Newton's method stopped. Each value completes the sentence "Newton's method stopped because"."""

    CONVERGED = "it converged"
    NO_STEP = "the Hessian is singular or not finite"
    LINE_SEARCH_FAILED = "no step size increases the log density"
    ITERATION_LIMIT = "it reached the iteration limit"


class NewtonStep(Protocol):
    """A step to the maximum of a quadratic model of the objective."""

    @property
    def predicted_increase(self) -> float:
        """The increase of the quadratic model over the full step."""


class Objective[Point, Step: NewtonStep](Protocol):
    """A function to maximize."""

    @property
    def resolution(self) -> float:
        """The relative rounding error of `evaluate_log_density`. The line search accepts a decrease of that order."""

    def evaluate_log_density(self, point: Point) -> float:
        """Return the value at `point`, or −∞ where it is undefined."""

    def compute_step(self, point: Point) -> Step | None:
        """Return the Newton step from `point`, or None if there is no usable curvature."""

    def apply_step(self, point: Point, step: Step, step_size: float) -> Point:
        """Return `point` plus `step_size` times `step`."""


class NewtonResult[Point, Step](NamedTuple):
    """The point at which Newton's method stopped."""

    point: Point
    value: float
    step: Step | None  # computed at `point`, and not applied
    status: NewtonStatus
    iteration_count: int  # of steps applied


def maximize_newton[Point, Step: NewtonStep](
    objective: Objective[Point, Step],
    point: Point,
    has_converged: Callable[[Step, Step | None], bool],
    max_iterations: int,
) -> NewtonResult[Point, Step]:
    """Apply damped Newton steps from `point` until `has_converged(step, previous_step)`.

    The value at `point` may be −∞, if a step can still be computed there.
    """

    def evaluate_step(step_size: float) -> tuple[float, tuple[Point, float]]:
        trial = objective.apply_step(point, step, step_size)
        trial_value = objective.evaluate_log_density(trial)
        slack = 1000 * objective.resolution * (1 + abs(value)) if math.isfinite(value) else 0.0
        return trial_value - value + slack, (trial, trial_value)

    value, previous_step, iteration = objective.evaluate_log_density(point), None, 0
    while (next_step := objective.compute_step(point)) is not None:
        step = next_step
        if math.isfinite(value) and has_converged(step, previous_step):
            return NewtonResult(point, value, step, NewtonStatus.CONVERGED, iteration)
        if iteration == max_iterations:
            return NewtonResult(point, value, step, NewtonStatus.ITERATION_LIMIT, iteration)
        if (accepted := backtrack_step(evaluate_step, step.predicted_increase)) is None:
            return NewtonResult(point, value, step, NewtonStatus.LINE_SEARCH_FAILED, iteration)
        (point, value), previous_step, iteration = accepted, step, iteration + 1
    return NewtonResult(point, value, None, NewtonStatus.NO_STEP, iteration)


def backtrack_step[Trial](
    evaluate_step: Callable[[float], tuple[float, Trial]], predicted_increase: float, max_iterations: int = 100
) -> Trial | None:
    """Run a backtracking line search over the step sizes t = 1, 1/2, 1/4, ...

    `evaluate_step(t)` returns (increase of the objective, trial point). Return the first trial point that meets the
    Armijo condition, or None after `max_iterations` trials. Where the curvature vanishes, that takes many halvings.
    """
    for iteration in range(max_iterations):
        step_size = 0.5**iteration
        increase, trial = evaluate_step(step_size)
        if increase > ARMIJO_FRACTION * step_size * predicted_increase:
            return trial
    return None
