"""PyMC's initial point, from PyMC's own formulas but without compiling a function."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import applys_between
from pytensor.scan.op import Scan
from pytensor.tensor.basic import infer_shape_db
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.rewriting.shape import ShapeFeature
from pytensor.xtensor import as_xtensor

from pymc_pg.frontend.closed_forms import apply_transform, has_template
from pymc_pg.frontend.distributions import Distribution
from pymc_pg.graph.numeric import Evaluator
from pymc_pg.graph.templates import build_from_template


def compute_initial_point(
    model: pm.Model, distributions: Mapping[Variable, Distribution], constrained: Mapping[Variable, Variable]
) -> dict[str, np.ndarray]:
    """The initial value of each value variable, or 0 where that is not finite.

    PyMC starts a distribution that is truncated at its center on the bound, which is infinite once transformed.
    """
    point = None
    with suppress(NotImplementedError):
        point = _evaluate_initial_point(model, distributions, constrained)
    if point is None:
        point = model.initial_point(random_seed=0)
    return {name: np.where(np.isfinite(start), start, start.dtype.type(0)) for name, start in point.items()}


def _evaluate_initial_point(
    model: pm.Model, distributions: Mapping[Variable, Distribution], constrained: Mapping[Variable, Variable]
) -> dict[str, np.ndarray]:
    """Raise NotImplementedError if an initial value is a draw from the prior."""
    evaluator, point = Evaluator({}), {}
    for rv in model.free_RVs:
        value, transform, distribution = model.rvs_to_values[rv], model.rvs_to_transforms[rv], distributions[rv]
        strategy = model.rvs_to_initial_values[rv]
        if strategy is None or (isinstance(strategy, str) and strategy == "support_point"):
            start = _build_support_point(distribution.rv)
            _set_placeholder(evaluator, distribution.rv)
            if distribution.is_wrapped:
                start = as_xtensor(start.transpose(np.argsort(distribution.axes).tolist()), dims=rv.type.dims)
        elif isinstance(strategy, str | Variable) or distribution.is_wrapped:
            raise NotImplementedError
        else:
            start = pt.constant(np.asarray(strategy, rv.dtype))
        if transform is not None:
            start = apply_transform(transform, "forward", start, rv)
        point[value.name] = evaluator.known[value] = np.array(evaluator(start), value.dtype)
        evaluator.known[rv] = evaluator(constrained[rv])
    return point


def _build_support_point(rv: Variable) -> Variable:
    op = rv.owner.op
    if isinstance(op, RandomVariable) and has_template(op):
        return build_from_template(_build_support_point_of_op, op, rv.owner.inputs)
    return support_point(rv)


def _build_support_point_of_op(op: RandomVariable, *inputs: Variable) -> Variable:
    return support_point(op.make_node(*inputs).default_output())


def _set_placeholder(evaluator: Evaluator, rv: Variable) -> None:
    """A support point may read the shape of its variable. Drawing it for that would compile any loop in it."""
    shape = getattr(rv.type, "shape", ())
    if None in shape and _contains_loop(rv.owner.op):
        graph = FunctionGraph(outputs=[rv.shape], features=[ShapeFeature()], copy_inputs=False)
        infer_shape_db.default_query.rewrite(graph)
        shape = evaluator(graph.outputs[0]).tolist()
    if None not in shape:
        evaluator.known[rv] = np.zeros(shape, rv.dtype)


def _contains_loop(op: Any) -> bool:
    if isinstance(op, OpFromGraph):
        return any(_contains_loop(node.op) for node in applys_between(op.inner_inputs, op.inner_outputs))
    return isinstance(op, Scan)
