"""What both sampling interfaces share: reading a model, starting chains, and naming their draws."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from pymc_pg.diagnostics.propriety import check_proper
from pymc_pg.errors import UnsupportedModelError
from pymc_pg.frontend.assignment import VariableAssignment, assign_variables
from pymc_pg.frontend.density_check import check_start
from pymc_pg.frontend.lowered_model import LoweredModel
from pymc_pg.mcmc.chain import Chain, Sampler
from pymc_pg.numerics.arrays import Floats
from pymc_pg.progress import log_progress
from pymc_pg.runtime import cost_model

type Point = dict[str, np.ndarray]


def read_model(model: pm.Model, requested: Collection[Variable] | None, boost: bool) -> VariableAssignment:
    """Return the model's variables divided between this package and PyMC, or raise if it cannot be sampled."""
    with log_progress("Reading the model, which on the first run also compiles functions"):
        assignment = assign_variables(model, requested, boost=boost)
        if not boost and len(assignment.plan.fixed_coefficients):  # a non-centered mean can feed several classes
            assignment = assign_variables(model, requested, keep_centered=True, boost=False)
        check_proper(assignment.lowered)
    if not boost and len(fixed := assignment.plan.fixed_coefficients):
        variables = assignment.lowered.coefficients
        names = [repr(variable.rv.name) for variable in variables if np.isin(fixed, np.r_[variable.elements]).any()]
        raise UnsupportedModelError(
            f"{', '.join(names)} feeds several classes of one softmax row, so it has no closed form given "
            "the Pólya-Gamma weights. Use boost=True."
        )
    return assignment


def build_sampler(
    assignment: VariableAssignment, boost: bool, requires_scan: bool, draw_ns: float, target_accept: float
) -> Sampler:
    if not 0 < target_accept < 1:
        raise ValueError(f"target_accept must be between 0 and 1, but is {target_accept!r}.")
    lowered, plan = assignment.lowered, replace(assignment.plan, target_acceptance=target_accept)
    draw_ns += cost_model.COMPILATION_DRAW_NS * (plan.model.tape.call is not None)
    return Sampler(plan, lowered.build_position(lowered.graph.initial_point), boost, requires_scan, draw_ns)


def list_statistics(assignment: VariableAssignment) -> dict[str, tuple[str, type]]:
    """Return, for the name of each sampler statistic, its field of `Trace` and its type."""
    has_other_nuts = any(rv.dtype.startswith("float") for rv in assignment.unassigned)
    return {
        "pg_acceptance": ("acceptances", np.float64),
        "pg_n_stages": ("step_counts", np.int64),
        "pg_diverging" if has_other_nuts else "diverging": ("divergences", np.bool_),
    } | ({"pg_hyperparameter_jump": ("theta_jumps", np.float64)} if assignment.hyperparameters else {})


def list_initialized_names(model: pm.Model, initvals: Any) -> set[str]:
    """Return the names of the value variables that `initvals`, as `pm.sample` takes it, or the model initializes."""
    mappings = [initvals] if isinstance(initvals, Mapping) else initvals or []
    keys = {
        getattr(key, "name", key) for mapping in mappings for key, value in (mapping or {}).items() if value is not None
    }
    return {
        value.name
        for rv in model.free_RVs
        if keys & {rv.name, (value := model.rvs_to_values[rv]).name} or model.rvs_to_initial_values[rv] is not None
    }


def initialize_chain(
    assignment: VariableAssignment,
    sampler: Sampler,
    point: Point,
    initialized_names: Collection[str],
    tune: int | None,
    rng: np.random.Generator,
) -> Chain:
    """Start a chain with the `initialized_names` at their values in `point`, and the other variables overdispersed.

    PyMC starts every chain of a step at one point, which would blind R-hat.
    """
    lowered, model = assignment.lowered, sampler.plan.model
    default_names = {variable.value.name for variable in lowered.coefficients}.difference(initialized_names)
    start_point = point | {name: lowered.graph.initial_point[name] for name in default_names}
    # A reduced model exists only if the density is finite, and checking it again would read every row.
    is_checked = model is not lowered.latent and lowered.graph.is_verified and not initialized_names
    start = lowered.build_position(start_point) if is_checked else check_start(lowered, start_point)
    free = [
        parameter.nodes.ravel()
        for parameter in assignment.hyperparameters
        if parameter.value.name not in initialized_names
    ]
    jittered = sampler.jitter_theta(start, np.concatenate([np.zeros(0, int), *free]), rng)
    shape = sampler.find_shape(jittered)
    position = sampler.draw_dispersed_start(shape, rng)
    if names := [variable.value.name for variable in lowered.coefficients if variable.value.name in initialized_names]:
        position = lowered.build_position(
            point | lowered.build_point(position) | {name: point[name] for name in names}, position
        )
    return sampler.build_chain(
        shape, position if position.compute_log_density(model) > -np.inf else jittered, tune, rng
    )


def compute_draws(lowered: LoweredModel, coefficients: Floats, inputs: Floats, rng: np.random.Generator) -> Point:
    """Return the draws of every value variable, missing outcomes included, given the rows of a trace."""
    draws = lowered.compute_values(coefficients, inputs)
    return draws | lowered.impute_batch(coefficients, inputs, rng) if lowered.missing else draws
