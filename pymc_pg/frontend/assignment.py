"""Assign variables to the step, and plan its transition."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
from pymc.distributions.transforms import CholeskyCovPacked
from pymc.logprob.transforms import LogTransform
from pytensor.graph.basic import Variable

from pymc_pg.errors import UnsupportedModelError
from pymc_pg.frontend.analysis import lower_for_sampling
from pymc_pg.frontend.lowered_model import LoweredModel, Parameter
from pymc_pg.latent.dependencies import HyperparameterDependencies, find_dependencies
from pymc_pg.mcmc.plan import Plan, build_plan
from pymc_pg.numerics.arrays import Ints

MAX_GRADIENT_FREE_COUNT = 6  # dimensions of θ up to which independence proposals beat NUTS


@dataclass(frozen=True)
class VariableAssignment:
    """A lowered model, divided between the step and PyMC's other samplers."""

    lowered: LoweredModel
    plan: Plan
    hyperparameters: Sequence[Parameter]  # the parameters that are assigned to the step
    unassigned: Mapping[Variable, str]  # every other free variable, with the reason


def assign_variables(
    model: pm.Model, requested: Collection[Variable] | None = None, keep_centered: bool = False, boost: bool = True
) -> VariableAssignment:
    """Assign exactly the `requested` free variables to the step, or by default all that it can sample."""
    lowered = lower_for_sampling(model, requested, keep_centered)
    return assign_lowered_variables(lowered.diagonalize_fields() if boost else lowered, requested)


def assign_lowered_variables(lowered: LoweredModel, requested: Collection[Variable] | None) -> VariableAssignment:
    model, unassigned = lowered.graph.model, {}
    for rv, value, *_ in lowered.parameters:
        if requested is not None and rv not in requested:
            unassigned[rv] = "it is not in `vars`"
        elif not value.dtype.startswith("float"):
            unassigned[rv] = "it is discrete"
    assigned = [parameter for parameter in lowered.parameters if parameter.rv not in unassigned]
    dependencies = find_dependencies(lowered.latent) if assigned else None
    gradient_inputs = np.zeros(0, int)
    if dependencies is not None:
        # A likelihood gives no gradient in its row parameters.
        is_shape = {parameter.rv: dependencies.is_shape[parameter.inputs].any() for parameter in assigned}
        others = [parameter for parameter in assigned if not is_shape[parameter.rv]]
        excess = _find_excess_parameters(dependencies, others, MAX_GRADIENT_FREE_COUNT)
        gradient_inputs = np.concatenate([gradient_inputs, *(parameter.inputs for parameter in excess)])
    if rejections := [f"  - {rv.name!r}: {reason}\n" for rv, reason in unassigned.items() if rv in (requested or ())]:
        raise UnsupportedModelError(
            f"The step cannot take these variables:\n{''.join(rejections)}"
            "Leave them out of `vars`, and PyMC will give them its usual samplers."
        )
    if not (assigned or lowered.coefficients):
        reasons = "".join(f"  - {rv.name!r}: {reason}\n" for rv, reason in unassigned.items())
        raise UnsupportedModelError(
            f"The step can take no variable:\n{reasons}Use NUTS: call pm.sample() without `step`."
        )
    inputs = np.concatenate([np.zeros(0, int), *(parameter.inputs for parameter in assigned)])
    factor_rows = list_factor_rows(model, assigned)
    log_nodes = [row[-1:] for row in factor_rows] + [
        parameter.nodes.ravel()
        for parameter in assigned
        if isinstance(model.rvs_to_transforms[parameter.rv], LogTransform)
    ]
    plan = build_plan(
        lowered.latent, dependencies, inputs, gradient_inputs, factor_rows, np.concatenate([inputs[:0], *log_nodes])
    )
    return VariableAssignment(lowered, plan, assigned, unassigned)


def list_factor_rows(model: pm.Model, assigned: Sequence[Parameter]) -> list[Ints]:
    """The tape nodes of each row of each packed Cholesky factor."""
    rows = []
    for parameter in assigned:
        if isinstance(model.rvs_to_transforms[parameter.rv], CholeskyCovPacked):
            order = math.isqrt(2 * len(parameter.nodes))  # there are order (order + 1) / 2 nodes
            rows += np.split(parameter.nodes, np.cumsum(np.arange(1, order)))
    return rows


def _find_excess_parameters(
    dependencies: HyperparameterDependencies, parameters: Sequence[Parameter], max_count: int
) -> list[Parameter]:
    """Return the largest `parameters`, until the others have at most `max_count` dimensions besides local scales."""
    sizes = np.array([(~dependencies.is_local[parameter.inputs]).sum() for parameter in parameters], int)
    order = np.argsort(sizes, kind="stable")
    return [parameters[index] for index in order[sizes[order].cumsum() > max_count]]
