"""A lowered model as a target. Nothing is compiled, and the solves stay sparse."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from pymc_pg.approximation.batches import compute_input_densities, split_batches
from pymc_pg.approximation.gaussian import CholeskyFactor, ConvergenceError, GaussianApproximation, GaussianMixture
from pymc_pg.approximation.latent_objective import LatentObjective
from pymc_pg.approximation.sites import estimate_update_ns
from pymc_pg.approximation.solver import LatentFactor, Solver
from pymc_pg.approximation.surrogate_draws import SurrogateDraws, draw_from_surrogate
from pymc_pg.diagnostics.propriety import check_proper
from pymc_pg.errors import UnsupportedModelError
from pymc_pg.fitting.model_target import SAMPLER_HINT, ModelTarget, require_continuous
from pymc_pg.frontend.analysis import adapt_to_sampler
from pymc_pg.frontend.assignment import VariableAssignment, assign_lowered_variables, list_factor_rows
from pymc_pg.frontend.lowered_model import LoweredModel
from pymc_pg.latent.conditional import Block
from pymc_pg.latent.dependencies import find_dependencies
from pymc_pg.latent.iterative import IterativeFactor, IterativePlan
from pymc_pg.latent.model import LatentGaussianModel, Position
from pymc_pg.latent.modes import find_conditional_modes, is_log_concave, smooth_model
from pymc_pg.latent.partition import partition_coefficients
from pymc_pg.mcmc.transforms import ThetaTransform, apply_transform, invert_draws, transform_gradient
from pymc_pg.numerics.adjoints import add_adjoints
from pymc_pg.numerics.arrays import Bools, Floats
from pymc_pg.runtime import cost_model

MAX_FAILURE_COUNT = 5  # of a refinement
MAX_FAILURE_DEPTH = 25.0  # of Laplace's log density below its highest value, beyond which a failure does not count
TYPICAL_START_COUNT = 50  # of a search for all modes of x, in units of a solve from nearby


class Refinement(NamedTuple):
    """What a method makes of Laplace's Gaussians at one θ."""

    method_name: str
    refine: Callable[[Solver, LatentGaussianModel, GaussianMixture], GaussianMixture]
    update_count: int  # typical, for the cost estimate


class LoweredTarget(ModelTarget):
    """x is the coefficients, and θ is every other variable but the missing outcomes.

    The rows of a covariance's Cholesky factor are in partial correlations, since in PyMC's form they may have no mode.
    """

    lowered: LoweredModel
    hint = SAMPLER_HINT
    _failure_count = 0
    _max_log_mass = -math.inf

    def __init__(self, lowered: LoweredModel, refinement: Refinement | None = None) -> None:
        hyperparameters, latent = [parameter.rv for parameter in lowered.parameters], lowered.latent
        require_continuous(hyperparameters, self.hint)
        check_proper(lowered)
        if not lowered.coefficients:
            raise UnsupportedModelError("The model has no unbounded coefficient. Use pg.fit_laplace() or pg.sample().")
        super().__init__(lowered.graph, hyperparameters)
        self.lowered, self.initial_position = lowered, lowered.build_position(lowered.graph.initial_point)
        self.initial_x, self._nodes = self.initial_position.x[:-1], latent.tape.inputs[: len(self.initial_theta)]
        self._uses_pytensor = bool(lowered.external_inputs or lowered.residual_terms)
        self._factor_rows = list_factor_rows(self.model, lowered.parameters)
        self._transform = ThetaTransform.from_nodes(self._nodes, self._factor_rows)
        if self._factor_rows:
            apply_transform(self._transform, self.initial_theta)
        self.solver, self._refinement = Solver(smooth_model(latent)), refinement
        self.has_exact_determinants = not isinstance(self.solver.plan, IterativePlan)
        self.has_single_mode = is_log_concave(self.solver.model)
        # PyTensor's evaluators, Woodbury factors and the connection to a cluster each have one set of buffers.
        row_pass = latent.row_pass
        self.is_thread_safe = not (self._uses_pytensor or row_pass.wide_designs or row_pass.has_summed_rows)
        self.density_cost_ns = cost_model.DENSITY_OVERHEAD_NS + latent.row_pass.pass_cost
        self.mode_cost_ns = cost_model.estimate_mode_search_ns(self.solver.cost_ns, self.density_cost_ns)
        if refinement is not None:
            self.method_name = refinement.method_name
            self.refinement_cost_ns = refinement.update_count * estimate_update_ns(self.solver)
        if isinstance(self.solver.plan, Block):
            self.refit_cost_ns = self.solver.plan.factor_cost_ns + 2 * self.solver.plan.solve_cost_ns
        self.is_factor_expensive = self.solver.cost_ns > 10 * (
            cost_model.NEWTON_STEP_OVERHEAD_NS + self.density_cost_ns
        )

    def assign_to_sampler(self) -> VariableAssignment:
        return assign_lowered_variables(adapt_to_sampler(self.lowered, set(self.model.free_RVs), is_checked=True), None)

    def transform_thetas(self, thetas: Floats) -> tuple[Floats, Floats]:
        values, log_jacobians = np.array(thetas, order="C"), np.zeros(len(thetas))
        if self._factor_rows:
            invert_draws(self._transform, values, log_jacobians)
        return values, log_jacobians

    def _compute_inputs(self, thetas: Floats) -> tuple[Floats, Floats]:
        """Return the tape's inputs for each row of `thetas`, and the sum of the terms that the latent model omits."""
        lowered, (values, log_residuals) = self.lowered, self.transform_thetas(thetas)
        if not self._uses_pytensor:
            return values, log_residuals + lowered.log_jacobian
        inputs = np.tile(self.initial_position.node_values[lowered.latent.tape.inputs], (len(thetas), 1))
        for index, point in enumerate(map(self.build_point, values)):
            try:
                inputs[index] = lowered.evaluate_tape(point)[lowered.latent.tape.inputs]
                log_residuals[index] += lowered.compute_log_residual(point)
            except ValueError:  # PyMC's checks of parameters, and failed factorizations
                log_residuals[index] = -math.inf
        return inputs, log_residuals + lowered.log_jacobian

    def evaluate_tape(self, theta: Floats) -> tuple[Floats, float]:
        """Return the node values, and the sum of the terms that the latent model leaves out."""
        inputs, log_residuals = self._compute_inputs(theta[np.newaxis])
        return self.lowered.latent.tape.evaluate_nodes(inputs[0]), float(log_residuals[0])

    def refine_modes(self, theta: Floats, modes: GaussianMixture) -> GaussianMixture:
        if self._refinement is None:
            return modes
        self.spent_ns += self.refinement_cost_ns * len(modes.components)
        log_mass = modes.log_mass
        self._max_log_mass = max(self._max_log_mass, log_mass)
        try:
            components = self._refinement.refine(self.solver, self.lowered.latent, modes).components
        except ConvergenceError as error:
            components, self.refinement_failure = [], str(error)
            self._failure_count += log_mass > self._max_log_mass - MAX_FAILURE_DEPTH
            if self._failure_count > MAX_FAILURE_COUNT:
                raise self.build_convergence_error(str(error)) from None
        log_residual = self._compute_inputs(theta[np.newaxis])[1][0]
        return GaussianMixture([part._replace(log_density=part.log_density + log_residual) for part in components])

    @cached_property
    def is_row_parameter(self) -> Bools:  # type: ignore[override]
        flags = find_dependencies(self.lowered.latent).is_shape
        return flags[: len(self.initial_theta)] | (flags[len(self.initial_theta) :].any() & self._is_external)

    @cached_property
    def _is_external(self) -> Bools:
        """For each element of θ, whether it acts through what only PyTensor computes."""
        flags = [parameter.rv in self.lowered.external_variables for parameter in self.lowered.parameters]
        return np.repeat(np.array(flags, bool), [len(parameter.inputs) for parameter in self.lowered.parameters])

    def compute_gradient(self, theta: Floats, gaussian: GaussianApproximation) -> Floats:
        """A refinement is stationary in its sites, or nearly so, which leaves the gradient with the sites fixed."""
        if self._refinement is None or not isinstance(factor := gaussian.factor, LatentFactor):
            return super().compute_gradient(theta, gaussian)
        adjoints = factor.differentiate_log_integral(gaussian.mean)
        add_adjoints(self.lowered.latent.tape.linked_program, factor.node_values, adjoints)
        gradient = np.where(self.is_row_parameter | self._is_external, math.nan, adjoints[self._nodes])
        if self._factor_rows:
            transform_gradient(self._transform, factor.node_values[self._nodes], np.array(theta), gradient)
        return gradient

    def find_mode(
        self, theta: Floats, start: Floats, nearby_factor: CholeskyFactor | None = None
    ) -> GaussianApproximation | None:
        node_values, log_residual = self.evaluate_tape(theta)
        if not math.isfinite(log_residual):
            return None
        objective = LatentObjective(self.solver, node_values)
        if self.is_factor_expensive and isinstance(nearby_factor, LatentFactor):
            start = objective.run_chord_steps(start, nearby_factor, self.mode_tolerance)
        if (gaussian := self.maximize_objective(objective, start)) is None:
            return None
        log_density = gaussian.log_density
        if self.solver.model is not self.lowered.latent:
            log_density = Position(node_values, np.append(gaussian.mean, 1.0)).compute_log_density(self.lowered.latent)
        return gaussian._replace(log_density=log_density + log_residual)

    def predict_mode(self, theta: Floats, known: GaussianApproximation) -> GaussianApproximation | None:
        node_values, log_residual = self.evaluate_tape(theta)
        if self.has_single_mode and math.isfinite(log_residual) and isinstance(known.factor, LatentFactor):
            gaussian = LatentObjective(self.solver, node_values).solve_surrogate(known.mean, known.factor.surrogate)
            if gaussian is not None:
                return gaussian._replace(log_density=gaussian.log_density + log_residual)
        return super().predict_mode(theta, known)

    def find_modes(self, theta: Floats, start: Floats, is_exhaustive: bool = True) -> GaussianMixture:
        starts = self._find_starts(theta, start, is_exhaustive)
        return GaussianMixture.from_candidates(self.find_mode(theta, x) for x in starts)

    def _find_starts(self, theta: Floats, start: Floats, is_exhaustive: bool) -> list[Floats]:
        """Return a point from which to reach each local mode of x. If there is only one, that is `start`."""
        if self.has_single_mode:
            return [start]
        self.spent_ns += TYPICAL_START_COUNT * self.mode_cost_ns
        position = Position(self.evaluate_tape(theta)[0], np.append(start, 1.0))
        modes = find_conditional_modes(self.solver.model, self._blocks, position, is_exhaustive=is_exhaustive)
        return [mode.position.x[:-1] for mode in modes]

    @cached_property
    def _blocks(self) -> list[Block]:
        return partition_coefficients(self.solver.model, np.arange(self.effect_count))

    def get_probe_terms(self, gaussian: GaussianApproximation) -> Floats:
        storage = cast(LatentFactor, gaussian.factor).storage
        return storage.probe_terms if isinstance(storage, IterativeFactor) else super().get_probe_terms(gaussian)

    def _draw_from_surrogate(self, known: GaussianApproximation, inputs: Floats, noise: Floats) -> SurrogateDraws:
        tape, surrogate = self.lowered.latent.tape, cast(LatentFactor, known.factor).surrogate
        node_values = tape.evaluate_batch(inputs, np.arange(len(tape.stored)))
        return draw_from_surrogate(cast(Block, self.solver.plan), surrogate, known.mean, node_values, noise)

    def refit_draws(self, known: GaussianApproximation, thetas: Floats, noise: Floats) -> tuple[Floats, Floats]:
        return self._draw_from_surrogate(known, self._compute_inputs(thetas)[0], noise)[:2]

    def estimate_log_marginals(self, known: GaussianApproximation, thetas: Floats) -> Floats:
        latent, (inputs, log_marginals) = self.lowered.latent, self._compute_inputs(thetas)
        for rows in split_batches(len(thetas), latent.size + len(latent.tape.stored)):
            noise = np.zeros((rows.stop - rows.start, latent.size))
            log_marginals[rows] += self._draw_from_surrogate(known, inputs[rows], noise).log_integrals
        return log_marginals

    def compute_log_densities(self, thetas: Floats, xs: Floats) -> Floats:
        inputs, log_residuals = self._compute_inputs(thetas)
        return compute_input_densities(self.lowered.latent, inputs, xs) + log_residuals

    def compute_effects(self, thetas: Floats, xs: Floats) -> dict[str, np.ndarray]:
        return self.lowered.compute_values(xs, self._compute_inputs(thetas)[0])

    def draw_missing_outcomes(self, thetas: Floats, xs: Floats, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return self.lowered.impute_batch(xs, self._compute_inputs(thetas)[0], rng) if self.lowered.missing else {}
