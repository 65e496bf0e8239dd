"""A PyMC model as the target of an approximation: how θ and x map to its value variables."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise, starmap

import numpy as np
from pytensor.graph.basic import Variable

from pymc_pg.approximation.gaussian import (
    COARSE_TOLERANCE,
    FINE_TOLERANCE,
    START_TOLERANCE,
    START_TOLERANCE_PER_EFFECT,
    GaussianApproximation,
    VectorObjective,
)
from pymc_pg.approximation.target import Target
from pymc_pg.errors import UnsupportedModelError
from pymc_pg.frontend.assignment import VariableAssignment, assign_variables
from pymc_pg.frontend.lowered_model import LoweredModel
from pymc_pg.frontend.model_graph import ModelGraph
from pymc_pg.numerics.arrays import Floats
from pymc_pg.numerics.optimize import NewtonStatus

WARM_NEWTON_STEP_COUNT = 3  # that `mode_cost_ns` assumes
SAMPLER_HINT = "Sample instead, with pg.sample() or pm.sample(step=pg.PolyaGammaGibbs())."
NUTS_HINT = "Sample instead, with pm.sample()."


class ModelTarget(Target):
    """θ is the value variables of `hyperparameters`, concatenated, or coordinates for them."""

    lowered: LoweredModel | None = None
    hint: str  # the advice that ends an error or a warning
    method_name = "Laplace"
    refinement_failure = ""  # why `refine_modes` last failed to converge
    failure_reason = "it reached a stationary point that is not a maximum"  # why a search for x last failed

    def __init__(self, graph: ModelGraph, hyperparameters: Sequence[Variable]) -> None:
        self.graph, self.model, self.hyperparameters = graph, graph.model, hyperparameters
        self.initial_theta = self.join_initial_values(hyperparameters)
        self.theta_slices = self.locate_variables(hyperparameters)

    @abstractmethod
    def compute_effects(self, thetas: Floats, xs: Floats) -> dict[str, np.ndarray]:
        """Return the value variables that x stands for. Given θ, they are affine in it."""

    def build_convergence_error(self, failure: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"The {self.method_name} fit {failure}. Run pg.diagnose(model) to check for separation. {self.hint}"
        )

    def assign_to_sampler(self) -> VariableAssignment:
        """Return the model as the exact sampler reads it, or raise `UnsupportedModelError`."""
        return assign_variables(self.model)

    def transform_thetas(self, thetas: Floats) -> tuple[Floats, Floats]:
        """Return the concatenated value variables for each row of `thetas`, and the log Jacobians of that map."""
        return thetas, np.zeros(len(thetas))

    def draw_missing_outcomes(self, thetas: Floats, xs: Floats, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {}

    def compute_values(self, thetas: Floats, xs: Floats) -> dict[str, np.ndarray]:
        """Return every continuous value variable, in the model's order."""
        values = self.split_vectors(self.hyperparameters, self.transform_thetas(thetas)[0])
        values |= self.compute_effects(thetas, xs)
        return {value.name: values[value.name] for value in self.model.value_vars if value.name in values}

    @property
    def mode_tolerance(self) -> float:
        if not len(self.initial_theta):
            return FINE_TOLERANCE
        if not self.refinement_cost_ns:
            return COARSE_TOLERANCE
        return max(START_TOLERANCE, START_TOLERANCE_PER_EFFECT * self.effect_count)

    def maximize_objective(self, objective: VectorObjective, start: Floats) -> GaussianApproximation | None:
        """Return the Gaussian at the mode, or record the `failure_reason`."""
        result = objective.find_maximum(start, self.mode_tolerance)
        self.spent_ns += self.mode_cost_ns * (result.iteration_count + 1) / WARM_NEWTON_STEP_COUNT
        if result.status is NewtonStatus.CONVERGED and result.step is not None:
            return GaussianApproximation(result.point, result.step.factor, result.value, result.step.is_exact)
        self.failure_reason = f"{result.status.value}, after {result.iteration_count} iterations"
        return None

    @cached_property
    def _hyperprior_terms(self) -> list[Variable]:
        hyperparameters = set(self.hyperparameters)
        return [
            term for term in self.graph.terms.values() if hyperparameters >= {*self.graph.list_free_ancestors([term])}
        ]

    @np.errstate(all="ignore")
    def compute_log_hyperprior(self, theta: Floats) -> float:
        (values,), (log_jacobian,) = self.transform_thetas(theta[np.newaxis])
        try:
            evaluator = self.graph.build_evaluator(self.build_point(values))
            total = sum(float(np.sum(evaluator(term), dtype=np.float64)) for term in self._hyperprior_terms)
        except ValueError:  # PyMC's checks of parameters
            return -math.inf
        return total + log_jacobian if math.isfinite(total + log_jacobian) else -math.inf

    def build_point(self, vector: Floats) -> dict[str, np.ndarray]:
        """Return the initial point, with the value variables of the hyperparameters taken from `vector`."""
        point, values = dict(self.graph.initial_point), self.split_vectors(self.hyperparameters, vector)
        return point | {name: value.astype(point[name].dtype) for name, value in values.items()}

    def join_initial_values(self, rvs: Iterable[Variable]) -> Floats:
        return np.concatenate([np.zeros(0), *(self.graph.get_initial_value(rv).ravel() for rv in rvs)])

    def locate_variables(self, rvs: Iterable[Variable]) -> list[slice]:
        """Return the elements of each of `rvs` in their concatenation."""
        return list(
            starmap(slice, pairwise(accumulate((self.graph.get_initial_value(rv).size for rv in rvs), initial=0)))
        )

    def split_vectors(self, rvs: Sequence[Variable], vectors: Floats) -> dict[str, np.ndarray]:
        """Divide the last axis of `vectors` among the value variables of `rvs`."""
        return {
            self.model.rvs_to_values[rv].name: vectors[..., elements].reshape(
                vectors.shape[:-1] + self.graph.get_initial_value(rv).shape
            )
            for rv, elements in zip(rvs, self.locate_variables(rvs), strict=True)
        }


def format_names(rvs: Iterable[Variable]) -> str:
    return ", ".join(repr(rv.name) for rv in rvs)


def require_continuous(rvs: Iterable[Variable], hint: str) -> None:
    """Raise for discrete variables, which have no curvature."""
    if discrete := [rv for rv in rvs if not rv.dtype.startswith("float")]:
        raise UnsupportedModelError(
            f"A Gaussian cannot approximate the discrete {format_names(discrete)}. Sum it out of the model. Or: {hint}"
        )
