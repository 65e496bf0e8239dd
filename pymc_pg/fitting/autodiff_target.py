"""Any differentiable model as a target, by PyTensor's exact derivatives and a dense Hessian."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import compile as compile_function
from pymc.pytensorf import join_nonshared_inputs, rewrite_pregrad
from pytensor.gradient import NullTypeGradError, grad
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pymc_pg.approximation.dense_hessian import compute_dense_step
from pymc_pg.approximation.gaussian import (
    CholeskyFactor,
    FactoredStep,
    GaussianApproximation,
    GaussianMixture,
    VectorObjective,
)
from pymc_pg.errors import UnsupportedModelError
from pymc_pg.fitting.hierarchy import find_hyperparameters
from pymc_pg.fitting.model_target import NUTS_HINT, ModelTarget, format_names, require_continuous
from pymc_pg.frontend.lowered_model import LoweredModel
from pymc_pg.frontend.model_graph import ModelGraph
from pymc_pg.latent.modes import DISPERSION_SCALES
from pymc_pg.numerics.arrays import Floats, require_memory
from pymc_pg.numerics.optimize import maximize_newton
from pymc_pg.runtime import cost_model

WIDENED_PRIOR_WEIGHT = 1e-8  # of the log prior, in the search for the mode that the data alone prefer
START_BUDGET_NS = 1e8  # for the searches from further starts, beyond the minimum number
MIN_START_COUNT = 4
MAX_CROSSOVER_COUNT = 256
INITIAL_DISPERSION = 2.0  # of a random start, in the units of the value variables


class AutodiffTarget(ModelTarget):
    """x is the value variables that are not hyperparameters, concatenated."""

    hint = NUTS_HINT

    def __init__(self, model: pm.Model, lowered: LoweredModel | None = None) -> None:
        require_continuous(model.free_RVs, self.hint)
        self.lowered, graph = lowered, ModelGraph(model) if lowered is None else lowered.graph
        super().__init__(graph, find_hyperparameters(graph))
        self._effects = [rv for rv in model.free_RVs if rv not in self.hyperparameters]
        self.initial_x = self.join_initial_values(self._effects)
        if not (size := self.effect_count):
            raise UnsupportedModelError("The model has no free variables to fit.")
        require_memory(5 * 8 * size**2, "the dense Hessian")
        self._resolution = max(float(np.finfo(value.dtype).eps) for value in model.value_vars)
        self._compile_functions()
        self._check_initial_point()
        evaluator = graph.build_evaluator(graph.initial_point)
        element_count = sum(np.size(evaluator(model.rvs_to_values[rv])) for rv in model.basic_RVs)
        self.density_cost_ns = cost_model.estimate_compiled_density_ns(element_count)
        hessian_cost_ns = cost_model.estimate_autodiff_hessian_ns(size, self.density_cost_ns)
        self.mode_cost_ns = cost_model.estimate_mode_search_ns(hessian_cost_ns, self.density_cost_ns)

    def _compile_functions(self) -> None:
        prior_weight, prior_count = pt.dscalar("prior_weight"), len(self.model.free_RVs)
        terms = [term.sum() for term in self.model.logp(sum=False)]  # those of the free variables come first
        log_density = prior_weight * sum(terms[:prior_count]) + sum(terms[prior_count:])
        log_density, theta = self._join_inputs(log_density, list(self.hyperparameters))
        log_density, x = self._join_inputs(log_density, self._effects)
        log_density, direction = rewrite_pregrad(log_density), x.type()
        if any(isinstance(variable.type, RandomType) for variable in ancestors([log_density])):
            raise UnsupportedModelError(
                "The model's log density is random, as it is with pm.Minibatch. A fit needs all the data: pass "
                "plain arrays or pm.Data."
            )
        try:
            gradient = grad(log_density, x, disconnected_inputs="ignore")
            product = grad(gradient @ direction, x, disconnected_inputs="ignore")
        except (NotImplementedError, NullTypeGradError) as error:
            raise UnsupportedModelError(f"The log density has no second derivative ({error}). {NUTS_HINT}") from error
        compile_graph = partial(compile_function, on_unused_input="ignore", allow_input_downcast=True)
        self._log_density = compile_graph([prior_weight, theta, x], log_density)
        self._derivatives = compile_graph([prior_weight, theta, x, direction], [gradient, product])

    def _join_inputs(self, output: Variable, rvs: list[Variable]) -> tuple[Variable, Variable]:
        """Return `output` as a function of one vector that holds the values of `rvs`, and that vector."""
        if not rvs:
            return output, pt.dvector()
        values = [self.model.rvs_to_values[rv] for rv in rvs]
        (output,), vector = join_nonshared_inputs(self.graph.initial_point, [output], values)
        return output, vector

    def _check_initial_point(self) -> None:
        if not np.isfinite(self._log_density(1.0, self.initial_theta, self.initial_x)):
            names = [repr(name) for name, value in self.model.point_logps().items() if not np.isfinite(value)]
            raise ValueError(
                f"The log density of {', '.join(names) or format_names(self.model.basic_RVs)} is NaN or infinite at "
                "the starting point. Check its data, its parameters and any initial values."
            )

    def _build_objective(self, theta: Floats, prior_weight: float = 1.0) -> _CompiledObjective:
        functions = (partial(function, prior_weight, theta) for function in (self._log_density, self._derivatives))
        return _CompiledObjective(next(functions), next(functions), self._resolution)

    def find_mode(
        self, theta: Floats, start: Floats, nearby_factor: CholeskyFactor | None = None
    ) -> GaussianApproximation | None:
        gaussian = self.maximize_objective(self._build_objective(theta), start)
        return gaussian if gaussian is not None and gaussian.is_exact else None

    def find_modes(self, theta: Floats, start: Floats, is_exhaustive: bool = True) -> GaussianMixture:
        first = self.maximize_objective(self._build_objective(theta), start)
        start_count = max(MIN_START_COUNT, int(is_exhaustive * START_BUDGET_NS / (3 * self.mode_cost_ns)))
        starts = islice(self._generate_starts(theta, start, first), start_count)
        modes = [mode for mode in (first, *(self.find_mode(theta, x) for x in starts)) if mode and mode.is_exact]
        if is_exhaustive:
            self._add_crossover_modes(theta, modes)
        return GaussianMixture.from_candidates(modes)

    def _generate_starts(self, theta: Floats, start: Floats, first: GaussianApproximation | None) -> Iterator[Floats]:
        """Yield the mode under widened priors, dispersed points and sign flips of `first`, the most useful first."""
        rng = np.random.default_rng(0)
        widened = self._build_objective(theta, WIDENED_PRIOR_WEIGHT)
        yield maximize_newton(widened, start, lambda step, _: step.predicted_increase < 0.05, 30).point
        offset = rng.uniform(-INITIAL_DISPERSION, INITIAL_DISPERSION, len(start))
        yield from (start + offset, start - offset)
        if first is None:
            return
        yield -first.mean
        for scale in DISPERSION_SCALES:
            offset = scale * first.factor.solve_upper(rng.standard_normal((1, len(start))))[0]
            yield from (first.mean + offset, first.mean - offset)
        for elements in self.locate_variables(self._effects) if len(self._effects) > 1 else []:
            flipped = first.mean.copy()
            flipped[elements] *= -1
            yield flipped

    def _add_crossover_modes(self, theta: Floats, modes: list[GaussianApproximation]) -> None:
        """Append the modes reached by moving one element of a mode to its value at another, largest mode first."""
        expanded: list[GaussianApproximation] = []
        search_count = 0
        while pending := [
            mode
            for mode in GaussianMixture.from_candidates(modes).components
            if not any(map(mode.is_same_mode, expanded))
        ]:
            expanded.append(mode := pending[0])
            if not (other_means := [other.mean for other in modes if not mode.is_same_mode(other)]):
                return
            changes = np.array(other_means) - mode.mean
            largest_changes = changes[np.abs(changes).argmax(axis=0), np.arange(self.effect_count)]
            starts = mode.mean + np.diag(largest_changes)
            for start in starts[mode.compute_squared_distances(starts) > 1] if len(starts) > 1 else []:
                if (search_count := search_count + 1) > MAX_CROSSOVER_COUNT:
                    return
                found = self.find_mode(theta, start)
                if found is not None and not any(map(found.is_same_mode, modes)):
                    modes.append(found)

    def compute_log_densities(self, thetas: Floats, xs: Floats) -> Floats:
        return np.array([self._log_density(1.0, *point) for point in zip(thetas, xs, strict=True)], np.float64)

    def compute_effects(self, thetas: Floats, xs: Floats) -> dict[str, np.ndarray]:
        return self.split_vectors(self._effects, xs)


@dataclass(frozen=True)
class _CompiledObjective(VectorObjective):
    compute_value: Callable[[Floats], Floats]
    compute_derivatives: Callable[[Floats, Floats], list[Floats]]  # the gradient, and the Hessian times a direction
    resolution: float

    def evaluate_log_density(self, point: Floats) -> float:
        value = float(self.compute_value(point))
        return value if math.isfinite(value) else -math.inf

    def compute_step(self, point: Floats) -> FactoredStep | None:
        gradients, products = zip(*(self.compute_derivatives(point, unit) for unit in np.eye(len(point))), strict=True)
        return compute_dense_step(gradients[0], -np.array(products, np.float64))
