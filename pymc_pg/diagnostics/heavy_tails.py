"""Posteriors that are improper although the data bound the flat directions at each value of the other variables.

The integral over the flat directions can grow without limit in another variable, faster than that variable's proper
prior falls. A flat intercept and a Cauchy slope on a separating predictor are an example: the range of intercepts that
fit is proportional to the slope, whose mean is infinite. A flat slope times a half-normal scale is another.
"""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable
from scipy import sparse

from pymc_pg.diagnostics.identifiability import compute_gram, find_gram_null_space, find_null_space, multiply_sparse
from pymc_pg.diagnostics.recession import (
    build_constraints,
    evaluate_loading,
    evaluate_precision,
    find_recession_direction,
    has_outcomes,
    stack_rows,
    stack_scale_mixture_rows,
)
from pymc_pg.diagnostics.separation import RecessionCone
from pymc_pg.diagnostics.tails import DISTANCES, RATE_TOLERANCE, compute_degrees, compute_growth_rate, evaluate_ray
from pymc_pg.frontend.lowered_model import LoweredModel, Parameter
from pymc_pg.latent.model import LatentGaussianModel
from pymc_pg.numerics.arrays import Bools, Floats, Matrix

MAX_SUBSET_COUNT = 500  # of Student priors. Each subset takes a linear program
MIN_SCREENED_RAY_COUNT = 8  # with more rays, one linear program over all the coefficients is tried first
PROBE_OFFSETS = np.array([-22, -10, -5, -2, -1, -0.3, 0, 0.3, 1, 2, 5, 10, 22])  # from the initial value


class Divergence(NamedTuple):
    """The variables over which the integral is infinite or, unless `is_certain`, cannot be shown to be finite."""

    rvs: list[Variable]
    is_certain: bool


def find_diverging_heavy_tails(lowered: LoweredModel, node_values: Floats, flat: Matrix) -> Divergence | None:
    """Examine the coefficients with Student priors, given the `flat` directions of x.

    Where a set of those coefficients is large, the prior falls with the power Σ(ν + 1) of the distance. The mass is
    infinite if the data allow a cone of at least that dimension.
    """
    model = lowered.latent
    free_rvs = {rv.name: rv for rv in lowered.graph.model.free_RVs}
    priors = [
        (chunk, tail_index)
        for chunk in model.row_pass.chunks
        if chunk.name in free_rvs and (tail_index := chunk.likelihood.tail_index) is not None
    ]
    # A learned ν can be arbitrarily small.
    nu = np.concatenate([[], *(index.get_values(node_values) * (index.constant is not None) for _, index in priors)])
    if not flat.shape[1] or nu.min(initial=np.inf) > flat.shape[1]:
        return None

    loading = evaluate_loading(model, node_values)
    prior_chunks = [chunk for chunk, _ in priors]
    prior_names = {chunk.name for chunk in prior_chunks}
    other_chunks = [chunk for chunk in model.row_pass.chunks if not (has_outcomes(chunk) or chunk.name in prior_names)]
    prior_rows = stack_rows(model, prior_chunks) @ loading
    owners = [free_rvs[chunk.name] for chunk, _ in priors for _ in range(chunk.designs[0].row_count)]
    curvature = evaluate_precision(model, node_values) + compute_gram(stack_rows(model, other_chunks) @ loading)

    released = find_gram_null_space(curvature)
    both = multiply_sparse(loading, sparse.hstack([flat, released], format="csr"))
    flat_dimension = find_null_space(_find_equalities(model, node_values, both)[:, : flat.shape[1]]).shape[1]
    if not flat_dimension:
        return None
    for count, subset in enumerate(_list_subsets(nu, flat_dimension)):
        rvs = list(dict.fromkeys(owners[row] for row in subset))
        if count == MAX_SUBSET_COUNT:
            return Divergence(rvs, is_certain=False)
        basis = find_gram_null_space(curvature + compute_gram(prior_rows[np.delete(np.arange(len(nu)), subset)]))
        dimension = _count_cone_dimensions(model, node_values, multiply_sparse(loading, basis))
        if dimension >= (nu[subset] + 1).sum() and dimension > len(subset):
            return Divergence(rvs, is_certain=bool(nu[subset].all()))
    return None


def _list_subsets(weights: Floats, max_total: float) -> Iterator[list[int]]:
    """Yield the sets of indices whose `weights` sum to at most `max_total`, the smallest sets first."""
    subsets: list[list[int]] = [[]]
    for subset in subsets:
        for index in range(subset[-1] + 1 if subset else 0, len(weights)):
            if weights[subset].sum() + weights[index] <= max_total:
                subsets.append([*subset, index])
                yield subsets[-1]


def find_diverging_hyperparameter(
    lowered: LoweredModel, node_values: Floats, flat: Matrix, improper: Collection[Variable]
) -> Divergence | None:
    """Examine each element of the hyperparameters that have proper priors, given the `flat` directions of x."""
    model = lowered.latent
    if not any(variable.rv in improper for variable in lowered.coefficients):
        return None
    is_flat = np.append(np.diff(sparse.csr_array(flat).indptr) > 0, False)
    parameters = sorted(
        (p for p in lowered.parameters if p.rv not in improper and p.rv.dtype.startswith("float")),
        key=lambda parameter: len(parameter.inputs),
    )
    flat_sources = set(model.tape.list_inputs(model.loading.nodes[is_flat[model.loading.columns]]).tolist())
    for parameter in parameters:
        if any(
            _can_vanish(model, node_values, is_flat, index) for index in flat_sources.intersection(parameter.inputs)
        ):
            return Divergence([parameter.rv], is_certain=False)

    rays = [
        (parameter, index, sign, slope)
        for parameter, sign in itertools.product(parameters, (1, -1))
        for index, slope in zip(parameter.inputs, _compute_prior_slopes(lowered, parameter, sign), strict=True)
        if np.isfinite(slope)
    ]
    is_bounded_by_data = len(rays) > MIN_SCREENED_RAY_COUNT and not _count_cone_dimensions(
        model, node_values, evaluate_loading(model, node_values)
    )
    for parameter, index, sign, slope in rays:
        if is_bounded_by_data and index not in flat_sources:
            continue
        ray = np.zeros(len(model.tape.inputs))
        ray[index] = sign
        far_values = evaluate_ray(model, node_values, ray)
        degrees, loading, precision = compute_degrees(far_values), model.loading, model.precision
        loses_bound = (degrees[loading.nodes[is_flat[loading.columns]]] < 0).any() and (
            find_recession_direction(model, np.where(degrees < 0, 0, node_values), flat) is not None
        )
        widens_prior = (degrees[precision.nodes[precision.rows == precision.columns]] < 0).any()
        if offset_degree := np.nanmax(degrees[loading.nodes[loading.columns == model.size]], initial=0):
            rate = slope + offset_degree * _count_offset_slack(model, node_values, flat, far_values[0], degrees)
        elif loses_bound or widens_prior or (degrees[loading.nodes] > 0).any():
            rate = compute_growth_rate(model, node_values, ray)
            if parameter.rv in lowered.external_variables:  # its prior is not on the tape
                rate += slope
            if np.isnan(rate) and loses_bound and not widens_prior:
                # An upper bound: the terms in θ alone, plus the greatest growth of each flat direction's range.
                is_corner = (precision.rows == model.size) & (precision.columns == model.size)
                corner = far_values[1:, precision.nodes[is_corner]] @ precision.entries["weight"][is_corner]
                if (corner[0] - corner[1]) / 2 - flat.shape[1] * np.nanmin(degrees[loading.nodes]) < -RATE_TOLERANCE:
                    continue
        else:
            continue
        if rate >= -RATE_TOLERANCE or (np.isnan(rate) and loses_bound):
            return Divergence([parameter.rv], is_certain=not np.isnan(rate))
    return None


def _count_offset_slack(
    model: LatentGaussianModel, node_values: Floats, flat: Matrix, far_values: Floats, degrees: Floats
) -> int:
    """Return the number of `flat` directions whose range grows with the offsets, or −1 if the data bound those.

    `far_values` and `degrees` are the values and growth rates of the tape's nodes, far along a ray.
    """
    loading, precision = model.loading, model.precision
    is_leading = degrees == np.nanmax(degrees[loading.nodes[loading.columns == model.size]])
    offset = loading.evaluate_matrix(np.where(is_leading, far_values, 0), model.size + 1)[:, [model.size]]
    other_rows = stack_scale_mixture_rows(model)
    if multiply_sparse(other_rows, offset).count_nonzero() or (degrees[precision.nodes] > 0).any():
        return -1
    directions = sparse.hstack([multiply_sparse(evaluate_loading(model, node_values), flat), offset], format="csr")
    return _count_cone_dimensions(model, node_values, directions, last_is_nonnegative=True) - 1


def _can_vanish(model: LatentGaussianModel, node_values: Floats, is_flat: Bools, input_index: int) -> bool:
    """Return whether a flat coefficient may lose all its loadings at a finite value of one input of the tape."""
    inputs = np.tile(node_values[model.tape.inputs], (len(PROBE_OFFSETS), 1))
    inputs[:, input_index] += PROBE_OFFSETS
    columns = model.loading.columns
    loadings = np.array([model.tape.evaluate_nodes(row) for row in inputs])[:, model.loading.nodes]
    with np.errstate(all="ignore"):
        changes = np.diff(np.log(loadings / loadings[0]), axis=0)  # NaN after a change of sign
    is_monotone = np.isfinite(changes).all(axis=0) & ((changes > -1e-9).all(axis=0) | (changes < 1e-9).all(axis=0))
    return not np.isin(columns[is_flat[columns]], columns[is_monotone]).all()


def _compute_prior_slopes(lowered: LoweredModel, parameter: Parameter, sign: int) -> Floats:
    """Return the asymptotic slope of each element's log prior toward `sign` × ∞, or −∞ if it falls faster."""
    graph, name = lowered.graph, parameter.value.name
    points = [{**graph.initial_point, name: graph.initial_point[name] + sign * distance} for distance in DISTANCES]
    log_priors = np.array([np.ravel(graph.build_evaluator(point)(graph.terms[parameter.rv])) for point in points])
    if log_priors.shape[1] != len(parameter.inputs):
        log_priors = np.tile(log_priors.sum(axis=1, keepdims=True) / len(parameter.inputs), len(parameter.inputs))
    with np.errstate(invalid="ignore"):
        first, second = np.diff(log_priors, axis=0)
        return np.where(second > first - 1e-6, second, -np.inf)


def _find_equalities(model: LatentGaussianModel, node_values: Floats, directions: Matrix, *extra: Matrix) -> Matrix:
    """Return the constraints that hold with equality on the whole recession cone within `directions` of u."""
    constraints = sparse.vstack([build_constraints(model, node_values, directions), *extra], format="csr")
    return constraints[np.flatnonzero(~RecessionCone(constraints).separated)]


def _count_cone_dimensions(
    model: LatentGaussianModel, node_values: Floats, directions: Matrix, last_is_nonnegative: bool = False
) -> int:
    """Return the dimension of the cone of combinations of `directions` of u along which no outcome is less likely."""
    extra = sparse.eye_array(int(last_is_nonnegative), directions.shape[1], k=max(0, directions.shape[1] - 1))
    return find_null_space(_find_equalities(model, node_values, directions, extra)).shape[1]
