"""A local mode of the coefficients given θ, by Newton's method on one or more blocks."""

from collections.abc import Sequence
from typing import NamedTuple

from pymc_pg.latent.conditional import Block
from pymc_pg.latent.model import LatentGaussianModel, Position
from pymc_pg.numerics.optimize import NewtonStatus, maximize_newton
from pymc_pg.rows.gaussian import GaussianLikelihood


class ModeResult(NamedTuple):
    """Where Newton's method stopped, and why."""

    position: Position
    surrogate: GaussianLikelihood  # the expansion of the likelihood at `position`, with positive weights
    status: NewtonStatus
    iteration_count: int


def find_mode(
    model: LatentGaussianModel, blocks: Sequence[Block], position: Position, tolerance: float, max_iterations: int
) -> ModeResult:
    """Iterate until a full step is predicted to add less than `tolerance` to the log density.

    With several `blocks`, a step is one sweep through them.
    """
    objective = _BlockObjective(model, blocks)
    result = maximize_newton(objective, position, lambda step, _: step.predicted_increase < tolerance, max_iterations)
    return ModeResult(result.point, objective.surrogate, result.status, result.iteration_count)


class _BlockStep(NamedTuple):
    end: Position
    predicted_increase: float


class _BlockObjective:
    """The log density of x, as an objective for `maximize_newton`."""

    resolution = 0.0
    surrogate: GaussianLikelihood  # of the last step computed

    def __init__(self, model: LatentGaussianModel, blocks: Sequence[Block]) -> None:
        self.model, self.blocks = model, blocks
        self._expanded_point: Position | None = None
        self._is_first_trial = True

    def _expand_at(self, point: Position) -> GaussianLikelihood:
        if point is not self._expanded_point:
            self._expanded_point, self._expansion = point, point.expand_likelihood(self.model)
        return self._expansion

    def evaluate_log_density(self, point: Position) -> float:
        """A full step is nearly always accepted, so its value comes from the pass that the next step needs."""
        if self._is_first_trial:
            self._expand_at(point)
        self._is_first_trial = False
        return point.compute_log_density(self.model)

    def compute_step(self, point: Position) -> _BlockStep | None:
        model, end = self.model, point
        self.surrogate, self._is_first_trial = self._expand_at(point), True
        for block in self.blocks:
            if (conditional := block.compute_conditional(self.surrogate, end)) is None:
                return None
            end = block.add_whitened_step(conditional.factor, conditional.position, conditional.whitened_gradient)
        return _BlockStep(
            end,
            end.get_prior_terms(model)[0]
            - point.get_prior_terms(model)[0]
            + self.surrogate.compute_value_and_score(end.get_u(model))[0],
        )

    def apply_step(self, point: Position, step: _BlockStep, step_size: float) -> Position:
        return step.end if step_size == 1 else Position(point.node_values, point.x + step_size * (step.end.x - point.x))
