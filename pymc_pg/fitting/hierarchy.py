"""Find the hyperparameters of a model that cannot be lowered, from the structure of its graph.

The choice affects only the quality of a fit, which importance sampling then checks.
"""

import pymc as pm
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.math import Dot

from pymc_pg.frontend.model_graph import ModelGraph

LOCATION_FIRST_TYPES = (pm.Normal.rv_type, pm.MvNormal.rv_type)


def find_hyperparameters(graph: ModelGraph) -> list[Variable]:
    """Return the variables that parameterize another's prior, or that scale a larger variable, as in `sigma * z`."""
    model, free_rvs = graph.model, set(graph.model.free_RVs)

    def find_free_ancestors(variables: list[Variable]) -> set[Variable]:
        return free_rvs.intersection(ancestors(variables, blockers=model.basic_RVs))

    def compute_rank(rv: Variable) -> tuple[bool, int]:
        size = graph.get_initial_value(rv).size
        return size > 1 and (model.rvs_to_transforms[rv] is None or bool(graph.get_zero_sum_axes(rv))), size

    hyperparameters: set[Variable] = set()
    for rv in free_rvs:
        has_location = isinstance(rv.owner.op, LOCATION_FIRST_TYPES)
        hyperparameters |= find_free_ancestors(
            rv.owner.op.dist_params(rv.owner)[1:] if has_location else rv.owner.inputs
        )
    for variable in ancestors([*model.basic_RVs, *model.potentials]):
        if variable.owner is not None and _is_product(variable.owner):
            factors = [rvs for factor in variable.owner.inputs if (rvs := find_free_ancestors([factor]))]
            ranks = [max(map(compute_rank, rvs)) for rvs in factors]
            for rvs, rank in zip(factors, ranks, strict=True):
                if rank < max(ranks) and max(ranks)[0]:
                    hyperparameters |= rvs
    # With no effects left there would be nothing to integrate out.
    return [rv for rv in model.free_RVs if rv in hyperparameters] if hyperparameters != free_rvs else []


def _is_product(node: Apply) -> bool:
    op = getattr(node.op, "scalar_op", None) or getattr(node.op, "core_op", node.op)
    return isinstance(op, ps.Mul | ps.TrueDiv | Dot)
