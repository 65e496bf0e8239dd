"""Prove that a PyMC model is a latent Gaussian model with row-wise likelihoods, or say why it is not."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_pg.frontend.analysis_pass import AnalysisPass, Failure
from pymc_pg.frontend.coefficients import Coefficients
from pymc_pg.frontend.data_checks import check_finite_data, check_outcomes
from pymc_pg.frontend.dense_priors import find_cholesky_products
from pymc_pg.frontend.density_check import check_density
from pymc_pg.frontend.exact_fits import find_exact_fit
from pymc_pg.frontend.linking import link_external_call
from pymc_pg.frontend.lowered_model import LoweredModel, Missing
from pymc_pg.frontend.lowering import Columns, merge_equal_rows
from pymc_pg.frontend.messages import build_unsupported_error, describe_failure, format_count, get_distribution_name
from pymc_pg.frontend.missing_outcomes import find_childless_outcomes
from pymc_pg.frontend.model_graph import ModelGraph
from pymc_pg.frontend.recentering import find_origin_shift
from pymc_pg.graph.forms import LinearCombination
from pymc_pg.latent.model import LatentGaussianModel
from pymc_pg.numerics.arrays import is_wide
from pymc_pg.rows.row_pass import RowPass

MAX_ROW_PARAMETER_COUNT = 3  # dimensions of θ that a likelihood may depend on other than through predictors


def lower_model(
    model: pm.Model,
    requested: Collection[Variable] | None = None,
    keep_centered: bool = False,
    for_diagnostics: bool = False,
    can_call_out: bool = False,
) -> LoweredModel:
    """Read a model. Only the `requested` free variables, by default all, may become coefficients or be imputed.

    With `for_diagnostics`, normal outcomes stay rows and ordered cutpoints become coefficients. `can_call_out` is as
    for `analyze_model`.
    """
    # PyTensor would otherwise walk the Python stack for each variable that it creates.
    with pytensor.config.change_flags(traceback__limit=0):
        graph = ModelGraph(model, find_cutpoints(model) if for_diagnostics else (), keep_centered)
        check_outcomes(graph)
        requested = set(model.free_RVs if requested is None else requested)
        lowered = analyze_model(graph, requested, for_diagnostics, can_call_out)
        check_density(lowered)
    return lowered


def lower_for_sampling(model: pm.Model, requested: Collection[Variable] | None, keep_centered: bool) -> LoweredModel:
    """Read a model as `lower_model` does, but with the whole density and its gradient available to compiled code.

    Row parameters of many dimensions become predictors, and what has no rule is left to an external call.
    """
    requested = set(model.free_RVs if requested is None else requested)
    with pytensor.config.change_flags(traceback__limit=0):
        graph = ModelGraph(model, keep_centered=keep_centered)
        graph.cholesky_products = find_cholesky_products(graph)
        check_outcomes(graph)
        return adapt_to_sampler(analyze_model(graph, requested, can_call_out=True), requested)


def adapt_to_sampler(lowered: LoweredModel, requested: Collection[Variable], is_checked: bool = False) -> LoweredModel:
    """Complete `lower_for_sampling`. `is_checked` says that `lowered` has passed the density check."""
    promoted = _promote_row_parameters(lowered, requested)
    if promoted is not lowered or not is_checked:
        check_density(promoted)
    return link_external_call(promoted)


def _promote_row_parameters(lowered: LoweredModel, requested: Collection[Variable]) -> LoweredModel:
    """A likelihood gives gradients in its predictors alone. Without them, only a few dimensions of θ mix well."""
    movable = [
        parameter.inputs
        for parameter in lowered.parameters
        if parameter.rv in requested and parameter.rv.dtype.startswith("float")
    ]
    nodes = [chunk.likelihood.nodes for chunk in lowered.latent.row_pass.chunks]
    if not (movable and any(map(len, nodes))) or lowered.is_distributed:
        return lowered
    tape = lowered.latent.tape
    external = np.arange(sum(len(parameter.inputs) for parameter in lowered.parameters), len(tape.inputs))
    inputs = np.intersect1d(np.concatenate([*movable, external]), tape.list_inputs(np.concatenate(nodes)))
    if len(inputs) <= MAX_ROW_PARAMETER_COUNT:
        return lowered
    coefficients, imputed = ({item.rv for item in items} for items in (lowered.coefficients, lowered.missing))
    analysis = AnalysisPass(lowered.graph, coefficients, imputed, promoted_inputs=frozenset(inputs.tolist()))
    if analysis.failures:
        return lowered
    return replace(build_lowered_model(analysis, lowered.exclusion_reasons), plain=lowered)


def find_cutpoints(model: pm.Model) -> list[Variable]:
    """Return the ordered variables of categorical outcomes, whose check of the probabilities keeps them in order."""
    outcomes = [rv for rv in model.observed_RVs if get_distribution_name(rv) in ("Categorical", "Multinomial")]
    parents = set(ancestors(outcomes, blockers=model.free_RVs))
    return [
        rv for rv in model.free_RVs if rv in parents and getattr(model.rvs_to_transforms[rv], "name", "") == "ordered"
    ]


def analyze_model(
    graph: ModelGraph, requested: Collection[Variable], keep_normal_rows: bool = False, can_call_out: bool = False
) -> LoweredModel:
    """Read a model by exact rules alone.

    Every variable that could be a coefficient is first assumed to be one. Those that block the proof of a
    term become part of θ, and the model is read again. With `keep_normal_rows`, normal outcomes become
    rows that the diagnostics can examine, and not a part of Q. With `can_call_out`, a model is accepted even if
    only PyTensor can compute the density of its outcomes.
    """
    model = graph.model
    reasons = {rv: reason for rv in model.free_RVs if (reason := _find_exclusion_reason(graph, rv, requested))}
    imputed = find_childless_outcomes(graph, requested)
    failures: list[Failure] = []
    while (analysis := AnalysisPass(graph, set(model.free_RVs) - reasons.keys(), imputed, keep_normal_rows)).failures:
        moved_count = len(reasons)
        for failure in analysis.failures:
            reasons = dict.fromkeys(failure.blocking_variables, describe_failure(graph, failure)) | reasons
        failures += analysis.failures
        if len(reasons) == moved_count:
            break
    if not analysis.failures and _can_sample_outcomes(analysis, can_call_out):
        analysis = _recenter_analysis(analysis, imputed)
        return _add_exact_fits(build_lowered_model(analysis, reasons), analysis.residuals)
    check_finite_data(graph, [variable for variable in graph.terms if not graph.is_random(graph.terms[variable])])
    raise build_unsupported_error(graph, failures, analysis.list_external_causes())


def _add_exact_fits(lowered: LoweredModel, residuals: Sequence[LinearCombination]) -> LoweredModel:
    if not (residuals and lowered.parameters):
        return lowered
    node_values = lowered.evaluate_tape(lowered.graph.initial_point)
    center = np.concatenate([np.zeros(0), *(variable.center.ravel() for variable in lowered.coefficients)])
    fits = [fit for form in residuals if (fit := find_exact_fit(form, node_values, center))]
    return replace(lowered, exact_fits=fits)


def _recenter_analysis(analysis: AnalysisPass, imputed: Collection[Variable]) -> AnalysisPass:
    """Read the model again from another initial point, if the outcomes are far from the current one."""
    graph, variables = analysis.graph, analysis.coefficients
    if (shift := find_origin_shift(analysis.residuals, analysis.exponents, analysis.size)) is None:
        return analysis
    graph.initial_point = dict(graph.initial_point) | {
        variable.value.name: (variable.center + shift[variable.elements].reshape(variable.center.shape)).astype(
            variable.value.dtype
        )
        for variable in variables
        if type(variable) is Coefficients
    }
    return AnalysisPass(graph, {variable.rv for variable in variables}, imputed, analysis.keep_normal_rows)


def _can_sample_outcomes(analysis: AnalysisPass, can_call_out: bool) -> bool:
    """Whether some continuous variable that reaches the outcomes, if there are any, is not left to other samplers."""
    graph = analysis.graph
    terms = [term for variable, term in graph.terms.items() if graph.is_outcome(variable)] or graph.terms.values()
    external = {} if can_call_out else analysis.list_external_causes()
    return any(rv.dtype.startswith("float") and rv not in external for rv in graph.list_free_ancestors(terms))


def _find_exclusion_reason(graph: ModelGraph, rv: Variable, requested: Collection[Variable]) -> str | None:
    transform = graph.transforms[rv]
    if rv not in requested:
        return "it is not in `vars`"
    if not rv.dtype.startswith("float"):
        return "it is discrete"
    if graph.get_initial_value(rv).size == 0:
        return "it has no elements"
    if transform is not None:
        return f"its {get_distribution_name(rv)} prior is constrained (the {transform.name} transform)"
    return None


def build_lowered_model(analysis: AnalysisPass, reasons: Mapping[Variable, str]) -> LoweredModel:
    graph, size, external_inputs = analysis.graph, analysis.size, analysis.interpreter.external_inputs
    row_blocks = list(map(merge_equal_rows, analysis.row_blocks))
    columns = Columns([*row_blocks, *filter(None, analysis.missing.values())])
    chunks = [chunk for block in row_blocks for chunk in columns.build_chunks(block)]
    missing = [
        Missing(
            rv,
            graph.model.rvs_to_values[rv],
            block and next(columns.build_chunks(block, divide=False)),
            analysis.domain_terms[rv],
        )
        for rv, block in analysis.missing.items()
    ]
    # Keeping rows out of the Gram matrix needs a prior that is proper without them.
    wide = [
        chunk.designs[0]
        for chunk in chunks
        if len(chunk.designs) == 1 and is_wide(chunk.designs[0].row_count, chunk.designs[0].dense_count)
        if not any(get_distribution_name(variable.rv) == "Flat" for variable in analysis.coefficients)
    ]
    precision, loading = analysis.polynomial.build_precision(size), columns.build_loading(size)
    shapes = [
        chunk.likelihood.nodes for chunk in (*chunks, *(variable.chunk for variable in missing if variable.chunk))
    ]
    scales = [variable.nodes for variable in analysis.coefficients]
    latent = LatentGaussianModel(
        analysis.tape.build_tape(np.concatenate([precision.nodes, loading.nodes, *shapes, *scales])),
        precision,
        loading,
        RowPass(chunks, columns.count, wide),
        [np.arange(size)[variable.elements] for variable in analysis.coefficients],
    )
    return LoweredModel(
        graph,
        latent,
        analysis.coefficients,
        analysis.parameters,
        missing,
        {variable: external.nodes for variable, external in external_inputs.items()},
        list(analysis.residual_terms),
        analysis.list_external_causes(),
        reasons,
        _describe_rows(analysis),
    )


def _describe_rows(analysis: AnalysisPass) -> dict[str, str]:
    """Say, for each outcome that became rows, how many take each route."""
    graph, descriptions = analysis.graph, {}
    row_counts: dict[str, Counter[str]] = {}
    for block in analysis.row_blocks:
        row_counts.setdefault(block.name, Counter())[block.likelihood.route] += block.predictors[0].size
    for variable in graph.terms:
        if variable.name in row_counts and graph.is_outcome(variable):
            kind = get_distribution_name(variable) if variable in graph.inputs else "Potential"
            routes = (f"{format_count(count, 'row')} ({route})" for route, count in row_counts[variable.name].items())
            descriptions[variable.name] = f"{kind}, {', '.join(routes)}"
    return descriptions
