"""Reject a model whose posterior has infinite mass."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from functools import cache

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_pg.diagnostics.directions import Elements, describe_direction, perturb_initial_point
from pymc_pg.diagnostics.heavy_tails import find_diverging_heavy_tails, find_diverging_hyperparameter
from pymc_pg.diagnostics.identifiability import is_positive_semidefinite
from pymc_pg.diagnostics.priors import CUSTOM, FLAT, UNNORMALIZED, list_distributions
from pymc_pg.diagnostics.recession import (
    evaluate_precision,
    find_flat_directions,
    find_recession_direction,
    has_outcomes,
)
from pymc_pg.diagnostics.tails import RATE_TOLERANCE, compute_growth_rate
from pymc_pg.diagnostics.vanishing_scales import check_exact_fit
from pymc_pg.errors import ImproperPosteriorError, UnsupportedModelError
from pymc_pg.frontend.analysis import analyze_model, find_cutpoints
from pymc_pg.frontend.coefficients import Coefficients
from pymc_pg.frontend.feasibility import compute_log_density
from pymc_pg.frontend.lowered_model import LoweredModel, Parameter
from pymc_pg.frontend.messages import format_names
from pymc_pg.frontend.model_graph import ModelGraph
from pymc_pg.latent.dependencies import find_linked_inputs
from pymc_pg.latent.model import Position
from pymc_pg.numerics.arrays import Floats, Matrix

MAX_FLAT_SCALES = 4  # every way of sending some of them to zero and some to infinity is examined
MAX_PROBED_ELEMENTS = 16  # of one variable
PROBE_DISTANCES = np.array([40.0, 80.0])  # on the log scale

_REMEDY = "a proper prior, such as pm.Normal with a scale that suits the predictor"


def check_proper(lowered: LoweredModel) -> None:
    """Raise ImproperPosteriorError unless the data bound whatever the priors and the Potentials do not."""
    if lowered.is_distributed:
        _check_distributed_potentials(lowered)
        return
    lowered = lowered.plain or lowered
    for fit in lowered.exact_fits:
        check_exact_fit(lowered, fit)
    graph, model = lowered.graph, lowered.graph.model
    named = set(model.basic_RVs)
    distributions = {rv: list_distributions(rv, named) for rv in model.free_RVs}
    improper = {rv for rv, names in distributions.items() if not UNNORMALIZED.isdisjoint(names)}
    if not improper and not model.potentials:
        return
    in_potentials = set(graph.list_free_ancestors(model.potentials))
    hyperparameters = [parameter.rv for parameter in lowered.parameters]
    flat = [rv for rv in hyperparameters if not FLAT.isdisjoint(distributions[rv])]
    _check_used(graph, flat)

    relaxed = _promote_to_coefficients(lowered, {rv: distributions[rv][0] for rv in flat})
    node_values = perturb_initial_point(relaxed).node_values
    custom = {rv for rv, names in distributions.items() if CUSTOM in names}
    modified = [variable for variable in relaxed.coefficients if variable.rv in in_potentials | custom]
    _check_concavity(relaxed, node_values, modified)
    flat_directions = _check_coefficients(relaxed, node_values, improper | in_potentials, improper)
    _check_linear_terms(relaxed, node_values, modified)
    _check_growing_rows(relaxed, node_values, modified)
    if scales := _select_linked(relaxed, flat):
        _check_flat_scales(relaxed, node_values, scales, distributions)
    prior_factors = [potential for potential in model.potentials if potential.name not in lowered.descriptions]
    unnormalized = improper.union(graph.list_free_ancestors(prior_factors))
    _check_conditionals(lowered, [rv for rv in hyperparameters if rv in unnormalized])
    _check_marginals(relaxed, node_values, unnormalized.difference(flat))
    if improper:
        _check_heavy_tails(relaxed, node_values, flat_directions, improper)


def _check_distributed_potentials(lowered: LoweredModel) -> None:
    """Some of the rows have proved the posterior proper. The others can undo that only through a growing Potential."""
    in_potentials = lowered.graph.list_free_ancestors(lowered.graph.model.potentials)
    if modified := [variable for variable in lowered.coefficients if variable.rv in in_potentials]:
        node_values = perturb_initial_point(lowered).node_values
        for check in (_check_concavity, _check_linear_terms, _check_growing_rows):
            check(lowered, node_values, modified)


def _check_used(graph: ModelGraph, flat: Sequence[Variable]) -> None:
    """A flat hyperparameter on which nothing depends keeps its prior."""
    for rv in flat:
        if rv not in graph.list_free_ancestors([term for variable, term in graph.terms.items() if variable is not rv]):
            raise ImproperPosteriorError(
                f"The posterior is improper, because {rv.name!r} has a flat prior and nothing depends on it. "
                "Remove it, or give it a proper prior."
            )


def _promote_to_coefficients(lowered: LoweredModel, flat: Mapping[Variable, str]) -> LoweredModel:
    """Return a model with the same unbounded directions, in which the linear variables of `flat` are coefficients.

    `flat` gives the name of each variable's distribution. The bound b > 0 of a HalfFlat becomes one success at the
    logit b, which excludes the same directions.
    """
    coefficients, slopes = {variable.rv for variable in lowered.coefficients}, list(flat)
    while slopes:
        positive = [rv for rv in slopes if flat[rv] == "HalfFlat"]
        graph = ModelGraph(
            lowered.graph.model, [*positive, *set(slopes).intersection(find_cutpoints(lowered.graph.model))]
        )
        graph.terms |= {rv: -pt.softplus(-getattr(graph.inputs[rv], "values", graph.inputs[rv])) for rv in positive}
        try:
            trial = analyze_model(graph, {*coefficients, *slopes, *(outcome.rv for outcome in lowered.missing)})
        except UnsupportedModelError:
            break
        if not coefficients.isdisjoint(trial.exclusion_reasons):
            break
        if trial.exclusion_reasons.keys().isdisjoint(slopes):
            return trial
        slopes = [rv for rv in slopes if rv not in trial.exclusion_reasons]
    return lowered


def _check_concavity(lowered: LoweredModel, node_values: Floats, modified: Sequence[Coefficients]) -> None:
    """Check the sum of the Gaussian terms, where Potentials or custom densities act on `modified` coefficients."""
    if modified and not is_positive_semidefinite(evaluate_precision(lowered.latent, node_values)):
        raise ImproperPosteriorError(
            "The posterior may be improper, because a Potential or a custom density of "
            f"{format_names([variable.rv for variable in modified])} grows faster than the priors fall. Check its sign."
        )


def _check_linear_terms(lowered: LoweredModel, node_values: Floats, modified: Sequence[Coefficients]) -> None:
    """Check that the rows outweigh any linear term in those `modified` coefficients that have no quadratic one."""
    if not modified:
        return
    latent = lowered.latent
    precision = latent.precision.evaluate_matrix(node_values, latent.size + 1)
    slopes = (-precision[[latent.size]].toarray().ravel() * (precision.diagonal() == 0))[: latent.size]
    for variable in modified:
        indices = variable.start + np.flatnonzero(slopes[variable.elements])
        for selected in [*indices[:MAX_PROBED_ELEMENTS, np.newaxis], *[indices] * (len(indices) > 1)]:
            step = np.zeros(latent.size)
            step[selected] = 1e6 * slopes[selected] / np.square(slopes[selected]).sum()  # the term rises by 1e6
            near, far = (Position(node_values, np.append(k * step, 1.0)).compute_log_density(latent) for k in (1, 2))
            if far > near - 1e-3:
                raise _build_tail_error(variable.rv)


def _check_growing_rows(lowered: LoweredModel, node_values: Floats, modified: Sequence[Coefficients]) -> None:
    """Check that the priors of the `modified` coefficients outweigh any rows whose density has no upper bound."""
    latent = lowered.latent
    chunks = filter(has_outcomes, latent.row_pass.chunks if modified else ())
    if all(chunk.likelihood.find_recession_constraints(node_values).is_bounded_above for chunk in chunks):
        return
    for variable, sign in itertools.product(modified, (-1, 1)):
        indices = np.r_[variable.elements]
        for selected in [*indices[:MAX_PROBED_ELEMENTS, np.newaxis], indices]:
            step = np.bincount(selected, minlength=latent.size) * sign
            positions = (Position(node_values, np.append(distance * step, 1.0)) for distance in (1e5, 1e6))
            near, far = (compute_log_density(lowered, position) for position in positions)
            if far > near or far == np.inf:
                raise _build_tail_error(variable.rv)


def _check_coefficients(
    lowered: LoweredModel, node_values: Floats, candidates: Collection[Variable], improper: Collection[Variable]
) -> Matrix:
    """Check that the data bound the flat directions of the prior that involve `candidates`, and return those."""
    is_candidate = np.zeros(lowered.latent.size, bool)
    for variable in lowered.coefficients:
        is_candidate[variable.elements] = variable.rv in candidates
    flat_directions = find_flat_directions(lowered.latent, node_values, np.flatnonzero(is_candidate))
    if (recession := find_recession_direction(lowered.latent, node_values, flat_directions)) is None:
        return flat_directions
    moved = [variable.rv for variable in lowered.coefficients if recession.direction[variable.elements].any()]
    names = format_names([rv for rv in moved if rv in improper] or moved)
    direction = describe_direction(Elements(lowered, node_values).compute_steps(recession.direction))
    if not recession.is_certain:
        raise ImproperPosteriorError(
            f"The posterior may be improper, because the likelihood cannot be shown to fall to zero along the "
            f"direction ({direction}), and the prior is flat along it. Give {names} {_REMEDY}."
        )
    if recession.separates:
        cause, alternative = "the data are separated: the likelihood never falls", "drop the separating predictor"
    else:
        cause, alternative = "the coefficients are unidentified: the likelihood is constant", "drop a redundant term"
    raise ImproperPosteriorError(
        f"The posterior is improper, because {cause} along the direction ({direction}), and the prior is flat "
        f"along it. Give {names} {_REMEDY}, or {alternative}."
    )


def _select_linked(lowered: LoweredModel, rvs: Collection[Variable]) -> list[Parameter]:
    """Return the hyperparameters in `rvs` on which the conditional density of the coefficients depends."""
    if not (parameters := [parameter for parameter in lowered.parameters if parameter.rv in rvs]):
        return []
    is_linked = find_linked_inputs(lowered.latent)
    external = lowered.graph.list_free_ancestors(lowered.external_inputs)
    return [parameter for parameter in parameters if is_linked[parameter.inputs].any() or parameter.rv in external]


def _check_flat_scales(
    lowered: LoweredModel,
    node_values: Floats,
    scales: Sequence[Parameter],
    distributions: Mapping[Variable, Sequence[str]],
) -> None:
    graph, inputs = lowered.graph, np.concatenate([scale.inputs for scale in scales])
    for scale in scales:
        # Other hyperparameters whose priors depend on it would move with it.
        parents = graph.list_free_ancestors(
            [graph.terms[other.rv] for other in lowered.parameters if other is not scale]
        )
        is_opaque = scale.rv in parents or scale.rv in lowered.external_variables or len(distributions[scale.rv]) > 1
        if is_opaque or len(inputs) > MAX_FLAT_SCALES:
            raise _build_flat_scale_error([scale.rv], is_certain=False)

    @cache
    def analyze_centered(keep_normal_rows: bool) -> LoweredModel:
        centered_graph = copy(graph)
        centered_graph.keep_centered = True
        rvs = {*graph.model.free_RVs}.difference(parameter.rv for parameter in lowered.parameters)
        return analyze_model(centered_graph, rvs, keep_normal_rows)

    for signs in sorted(itertools.product((0, 1, -1), repeat=len(inputs)), key=np.count_nonzero)[1:]:
        ray = np.zeros(len(lowered.latent.tape.inputs))
        ray[inputs] = signs
        rate = compute_growth_rate(lowered.latent, node_values, ray)
        # A Gaussian likelihood mixes powers of a non-centered scale in Q. Other forms of the model keep them apart.
        for keep_normal_rows in (False, True):
            if np.isnan(rate) and len((other := analyze_centered(keep_normal_rows)).latent.tape.inputs) == len(ray):
                rate = compute_growth_rate(other.latent, perturb_initial_point(other).node_values, ray)
        if not rate < -RATE_TOLERANCE:
            raise _build_flat_scale_error([scale.rv for scale in scales if ray[scale.inputs].any()], not np.isnan(rate))


def _build_flat_scale_error(rvs: Sequence[Variable], is_certain: bool) -> ImproperPosteriorError:
    conclusion, verb = ("is improper", "do not") if is_certain else ("may be improper", "cannot be shown to")
    return ImproperPosteriorError(
        f"The posterior {conclusion}, because the prior of {format_names(rvs)} is flat and the data {verb} bound "
        "its tails. Use a proper prior, such as pm.HalfNormal for a scale."
    )


def _check_conditionals(lowered: LoweredModel, rvs: Sequence[Variable]) -> None:
    """Check that the density is integrable in each element of `rvs`, with all else fixed at a generic point."""
    graph, rng = lowered.graph, np.random.default_rng(0)
    point = {
        name: value + rng.uniform(0.01, 0.02, value.shape) if value.dtype.kind == "f" else value
        for name, value in graph.initial_point.items()
    }
    for rv in rvs:
        if not rv.dtype.startswith("float"):
            continue
        name = graph.model.rvs_to_values[rv].name
        terms = [term for term in graph.terms.values() if rv in graph.list_free_ancestors([term])]
        is_transformed = graph.model.rvs_to_transforms[rv] is not None
        steps, log_jacobians = (PROBE_DISTANCES, 0) if is_transformed else (np.exp(PROBE_DISTANCES), PROBE_DISTANCES)
        for index, sign in itertools.product(range(min(point[name].size, MAX_PROBED_ELEMENTS)), (-1, 1)):
            log_densities = np.zeros(2) + log_jacobians
            for k, step in enumerate(steps):
                value = np.array(point[name], np.float64)
                value.flat[index] += sign * step
                with np.errstate(all="ignore"):
                    log_densities[k] += sum(map(np.sum, map(graph.build_evaluator(point | {name: value}), terms)))
            if np.isfinite(log_densities).all() and log_densities[1] > log_densities[0] - RATE_TOLERANCE:
                raise _build_tail_error(rv)


def _check_marginals(lowered: LoweredModel, node_values: Floats, rvs: Collection[Variable]) -> None:
    """Check the tails of each element of the hyperparameters in `rvs`, with the coefficients integrated out."""
    for parameter in _select_linked(lowered, rvs):
        if parameter.rv in lowered.external_variables or not parameter.rv.dtype.startswith("float"):
            continue
        for index, sign in itertools.product(parameter.inputs[:MAX_PROBED_ELEMENTS], (-1, 1)):
            ray = sign * (np.arange(len(lowered.latent.tape.inputs)) == index)
            if compute_growth_rate(lowered.latent, node_values, ray) >= -RATE_TOLERANCE:
                raise _build_tail_error(parameter.rv)


def _build_tail_error(rv: Variable) -> ImproperPosteriorError:
    return ImproperPosteriorError(
        f"The posterior is improper, because its density does not fall fast enough in a tail of {rv.name!r}. "
        "Give that variable a proper prior, and check any Potential that depends on it."
    )


def _check_heavy_tails(
    lowered: LoweredModel, node_values: Floats, flat_directions: Matrix, improper: Collection[Variable]
) -> None:
    """Check that the integral over the flat directions does not grow faster than the proper priors fall."""
    divergence = find_diverging_heavy_tails(lowered, node_values, flat_directions) or find_diverging_hyperparameter(
        lowered, node_values, flat_directions, improper
    )
    if divergence is not None:
        names = format_names([variable.rv for variable in lowered.coefficients if variable.rv in improper])
        conclusion = "is improper" if divergence.is_certain else "may be improper"
        raise ImproperPosteriorError(
            f"The posterior {conclusion}, because the prior of {names} is not normalized, and the range that the data "
            f"allow for it grows with {format_names(divergence.rvs)} faster than that prior falls. "
            f"Give {names} {_REMEDY}."
        )
