"""Outcomes that were not observed and on which nothing depends. They are summed out, and drawn afterwards."""

from collections.abc import Collection

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import PartialObservedRV
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from pymc_pg.frontend.closed_forms import apply_transform
from pymc_pg.frontend.distributions import is_default_transform
from pymc_pg.frontend.model_graph import ModelGraph, Point
from pymc_pg.graph.batch_evaluation import evaluate_draws
from pymc_pg.graph.checks import iterate_checked_conditions
from pymc_pg.graph.numeric import perform_node
from pymc_pg.likelihoods.count_draws import draw_poisson


def find_childless_outcomes(graph: ModelGraph, requested: Collection[Variable]) -> set[Variable]:
    """Return the discrete variables and the missing outcomes that no other term depends on."""
    observed_names = {rv.name for rv in graph.model.observed_RVs}
    outcomes = [
        rv
        for rv in requested
        if not rv.dtype.startswith("float") or rv.name.removesuffix("unobserved") + "observed" in observed_names
    ]
    return {rv for rv in outcomes if _can_draw(graph, rv) and _is_childless(graph, rv)}


def build_domain_term(graph: ModelGraph, rv: Variable) -> Variable | None:
    """Return what remains of the term of `rv` once it is summed out: 0 for valid parameters, otherwise −∞.

    Return None if no condition on its parameters depends on a free variable.
    """
    conditions = [
        condition
        for condition in iterate_checked_conditions(graph.terms[rv])
        if (parents := graph.list_free_ancestors([condition])) and rv not in parents
    ]
    return check_parameters(pt.zeros((), "float64"), *conditions) if conditions else None


def _list_parts(graph: ModelGraph, rv: Variable) -> list[Variable]:
    """Return `rv`, and the variables between it and the model's other random variables."""
    return list(ancestors([rv], blockers=[other for other in graph.model.basic_RVs if other.owner is not rv.owner]))


def _can_draw(graph: ModelGraph, rv: Variable) -> bool:
    """A custom distribution's draws need not follow its density, and a transform can restrict a variable."""
    transform, named = graph.transforms[rv], set(graph.model.basic_RVs) - {rv}
    ops = [part.owner.op for part in _list_parts(graph, rv) if part.owner and part not in named]
    is_default = transform is None or (transform.name in ("log", "logodds") and is_default_transform(rv, transform))
    return is_default and not any(isinstance(op, CustomDistRV | CustomSymbolicDistRV) for op in ops)


def _is_childless(graph: ModelGraph, rv: Variable) -> bool:
    """PyMC computes the density of a compound distribution's observed elements from the joined outcomes."""
    node = rv.owner
    is_elementwise = isinstance(node.op, PartialObservedRV) and node.inputs[0].owner.op.ndim_supp == 0
    siblings = node.outputs if is_elementwise else [rv]
    return rv not in graph.list_free_ancestors(
        [term for variable, term in graph.terms.items() if variable not in siblings]
    )


def draw_outcomes(
    graph: ModelGraph, rv: Variable, values: Point, draw_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw the value variable of `rv` from its distribution, for each draw of the other variables' `values`."""
    initial, transform = graph.get_initial_value(rv), graph.transforms[rv]
    try:
        draws = _draw_batch(graph, rv, values, (draw_count, *initial.shape), rng)
    except NotImplementedError:
        points = ({name: array[index, ...] for name, array in values.items()} for index in range(draw_count))
        draws = np.array([_draw_once(graph, rv, point, rng) for point in points]).reshape(draw_count, *initial.shape)
    if transform is not None:
        placeholder = rv.type()
        (draws,) = evaluate_draws([apply_transform(transform, "forward", placeholder, rv)], {placeholder: draws}, {})
    return draws.astype(initial.dtype)


def _draw_batch(
    graph: ModelGraph, rv: Variable, values: Point, shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Raise NotImplementedError for a compound distribution, or for parameters that cannot be computed in batches."""
    op = rv.owner.op
    if not isinstance(op, RandomVariable):
        raise NotImplementedError
    initial_values = {
        name: np.broadcast_to(value, (shape[0], *value.shape)) for name, value in graph.initial_point.items()
    }
    inputs = {value: values.get(value.name, initial_values[value.name]) for value in graph.model.value_vars}
    parameters = evaluate_draws(op.dist_params(rv.owner), inputs, graph.aliases)
    if type(op) is pm.Poisson.rv_type:
        with np.errstate(divide="ignore"):
            return draw_poisson(np.log(np.broadcast_to(parameters[0], shape)), rng)
    return op.rng_fn(rng, *parameters, shape[: len(shape) - op.ndim_supp])


def _draw_once(graph: ModelGraph, rv: Variable, point: Point, rng: np.random.Generator) -> np.ndarray:
    evaluator = graph.build_evaluator({**graph.initial_point, **point})
    generators = [part for part in _list_parts(graph, rv) if isinstance(part.type, RandomType) and not part.owner]
    evaluator.known |= dict(zip(generators, rng.spawn(len(generators)), strict=True))
    return perform_node(rv.owner, list(map(evaluator, rv.owner.inputs)))[rv.index]
