"""The subspace of the coefficients that `diagnose` examines: the fixed effects."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_pg.diagnostics.identifiability import build_axes, factorize_gram, find_column_maxima
from pymc_pg.diagnostics.recession import evaluate_loading, has_outcomes
from pymc_pg.frontend.coefficients import Coefficients
from pymc_pg.frontend.lowered_model import LoweredModel
from pymc_pg.numerics.arrays import Floats, Matrix

MAX_FIXED_LEVEL_COUNT = 200  # a factor with more is a group effect even if the scale of its prior is fixed


class FixedEffectSubspace(NamedTuple):
    """The directions of x to examine, and the names of the variables that the report mentions."""

    basis: Matrix
    fixed_basis: Matrix  # the same directions, without the group effects that follow them
    group_effects: list[str]  # not examined
    informed_elsewhere: list[str]  # by a Potential or a likelihood of another kind


def find_fixed_effect_subspace(lowered: LoweredModel, node_values: Floats, prior: Matrix) -> FixedEffectSubspace:
    """Take every coefficient but the group effects. Those stay at their prior mean, given the rest.

    So the mean of centered effects acts as the intercept that it is in the non-centered model.
    """
    graph, size = lowered.graph, lowered.latent.size
    coverage, is_shrunk = _compute_coverage(lowered, node_values), prior.diagonal() > 0
    outcomes = {chunk.name for chunk in filter(has_outcomes, lowered.latent.row_pass.chunks)}
    other_terms = {variable: term for variable, term in graph.terms.items() if variable.name not in outcomes}
    informed = graph.list_free_ancestors([term for key, term in other_terms.items() if key not in graph.model.free_RVs])

    is_group, is_examined = np.zeros(size, bool), np.ones(size, bool)
    for coefficients in lowered.coefficients:
        if coefficients.center.size > 1 and 0 < coverage[coefficients.elements].mean() <= 0.5:
            is_large = coefficients.center.size > MAX_FIXED_LEVEL_COUNT and is_shrunk[coefficients.elements].all()
            is_group[coefficients.elements] = is_large or _is_pooled(lowered, coefficients)
    groups = np.flatnonzero(is_group)
    coupling = prior[groups].tocsc()
    for coefficients in lowered.coefficients:
        # A variable that enters only other terms, such as the mean of some slopes, does not affect the outcomes.
        if not (coverage[coefficients.elements].any() or coupling[:, coefficients.elements].nnz):
            children = [term for key, term in other_terms.items() if key is not coefficients.rv]
            is_examined[coefficients.elements] = coefficients.rv not in graph.list_free_ancestors(children)
    examined = np.flatnonzero(is_examined & ~is_group)
    basis = build_axes(size, examined)
    if len(means := np.flatnonzero(np.diff(coupling[:, examined].indptr))):
        factor = factorize_gram(coupling[:, groups])
        shifts = [sparse.csc_array(factor.solve(-coupling[:, [element]].toarray())) for element in examined[means]]
        basis = basis + build_axes(size, groups) @ sparse.hstack(shifts) @ build_axes(len(examined), means).T
    return FixedEffectSubspace(
        sparse.csr_array(basis),
        build_axes(size, examined),
        [coefficients.rv.name for coefficients in lowered.coefficients if is_group[coefficients.start]],
        [
            coefficients.rv.name
            for coefficients in lowered.coefficients
            if coefficients.rv in informed and coefficients.start in examined
        ],
    )


def _is_pooled(lowered: LoweredModel, variable: Coefficients) -> bool:
    """Whether its prior, or a factor that multiplies it, is learned."""
    graph, loading = lowered.graph, lowered.latent.loading
    nodes = loading.nodes[(loading.columns >= variable.start) & (loading.columns < variable.elements.stop)]
    tape, common_nodes = lowered.latent.tape, loading.nodes[loading.columns == lowered.latent.size]
    scales = np.setdiff1d(
        tape.list_inputs(nodes), tape.list_inputs(common_nodes)
    )  # the noise scale divides the offsets too
    return len(scales) > 0 or len(graph.list_free_ancestors([graph.terms[variable.rv]])) > 1


def _compute_coverage(lowered: LoweredModel, node_values: Floats) -> Floats:
    """For each element of x, the largest fraction of one predictor's rows that it enters."""
    row_pass = lowered.latent.row_pass
    counts: dict[tuple[str, int], Floats] = {}
    row_counts: dict[tuple[str, int], int] = {}
    for chunk in filter(has_outcomes, row_pass.chunks):
        for k, design in enumerate(chunk.designs):
            column_counts = np.bincount(design.sparse.indices, minlength=len(design.columns))
            column_counts[: design.dense_count] = [np.count_nonzero(column) for column in design.dense]
            counts.setdefault((chunk.name, k), np.zeros(row_pass.column_count))[design.columns] += column_counts
            row_counts[chunk.name, k] = row_counts.get((chunk.name, k), 0) + design.row_count
    fractions = np.zeros(row_pass.column_count)
    for key, count in counts.items():
        fractions = np.maximum(fractions, count / max(1, row_counts[key]))
    weighted_pattern = sparse.diags_array(fractions) @ (evaluate_loading(lowered.latent, node_values) != 0)
    return find_column_maxima(sparse.csr_array(weighted_pattern))
