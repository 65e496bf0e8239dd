"""Report how the step would sample a model."""

import numpy as np

from pymc_pg.errors import UnsupportedModelError
from pymc_pg.frontend.assignment import VariableAssignment, assign_variables
from pymc_pg.frontend.bambi_adapter import ModelLike, resolve_model
from pymc_pg.frontend.lowered_model import LoweredModel
from pymc_pg.frontend.messages import format_count, get_distribution_name
from pymc_pg.mcmc.plan import Plan
from pymc_pg.numerics.arrays import Ints
from pymc_pg.rows.chunks import RowSelection


class Explanation(str):
    """Text that a terminal or a notebook shows as it is, without quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def explain(model: ModelLike | None = None) -> Explanation:
    """Report the likelihoods found, the kernel that samples each variable, and why any is left to PyMC.

    Parameters
    ----------
    model : pymc.Model or bambi.Model, optional
        By default, the model of the enclosing `with` block.

    Returns
    -------
    str
        The report. For a model that the step refuses, it gives the reasons.
    """
    try:
        assignment = assign_variables(resolve_model(model))
    except UnsupportedModelError as error:
        return Explanation(error)
    sections = [
        "\n".join([title, *(f"  {name}: {text}" for name, text in lines.items())])
        for title, lines in _build_sections(assignment).items()
        if lines
    ]
    return Explanation("\n".join(sections))


def _build_sections(assignment: VariableAssignment) -> dict[str, dict[str, str]]:
    """Return, for the title of each section, the text about each of its variables."""
    lowered, reasons = assignment.lowered, assignment.lowered.exclusion_reasons
    is_conjugate = all(chunk.selection == RowSelection.AUGMENTED for chunk in lowered.latent.row_pass.chunks)
    update = "drawn in closed form" if is_conjugate else "proposed from the surrogate, with a Metropolis test"
    return {
        "Likelihoods": {**lowered.descriptions, **_describe_rowless_likelihoods(lowered)},
        f"Coefficients, {update}": {
            variable.rv.name: format_count(variable.center.size, "element") for variable in lowered.coefficients
        },
        "Hyperparameters, moved by the step": {
            parameter.rv.name: f"{format_count(len(parameter.inputs), 'element')}, "
            f"by {_describe_kernels(assignment.plan, parameter.nodes)}; {reasons[parameter.rv]}"
            for parameter in assignment.hyperparameters
        },
        "Missing outcomes, drawn by the step": {
            outcome.rv.name: format_count(lowered.graph.get_initial_value(outcome.rv).size, "element")
            for outcome in lowered.missing
        },
        "Left to PyMC's other samplers": {rv.name: reason for rv, reason in assignment.unassigned.items()},
    }


def _describe_kernels(plan: Plan, nodes: Ints) -> str:
    """Name the kernels that move the elements of θ at `nodes`. Warmup may add NUTS to Metropolis updates."""
    kernels = {
        "slice sampling": [scan.local_scales.nodes for scan in plan.scans if scan.local_scales is not None],
        "Metropolis updates": [update.nodes for update in plan.updates],
        "NUTS": [update.gradient_nodes for update in plan.updates if plan.requires_nuts],
    }
    return " and ".join(name for name, parts in kernels.items() if any(np.isin(nodes, part).any() for part in parts))


def _describe_rowless_likelihoods(lowered: LoweredModel) -> dict[str, str]:
    """Describe the observed variables and Potentials that were not lowered to rows."""
    graph, coefficients, descriptions = lowered.graph, {variable.rv for variable in lowered.coefficients}, {}
    for variable in (*graph.model.observed_RVs, *graph.model.potentials):
        if variable.name not in lowered.descriptions:
            kind = get_distribution_name(variable) if variable in graph.inputs else "Potential"
            is_independent = coefficients.isdisjoint(graph.list_free_ancestors([graph.terms[variable]]))
            descriptions[variable.name] = f"{kind}, {'free of' if is_independent else 'Gaussian in'} the coefficients"
    return descriptions
