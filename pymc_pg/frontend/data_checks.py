"""Find bad data, and name the variable that holds it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from scipy import sparse

from pymc_pg.errors import UnsupportedModelError
from pymc_pg.frontend.model_graph import ModelGraph


@contextmanager
def add_error_context(graph: ModelGraph, variable: Variable) -> Iterator[None]:
    """Name a variable or a Potential in any error that its term of the log density raises."""
    try:
        yield
    except UnsupportedModelError as error:
        raise type(error)(f"{variable.name!r}: {error}") from None
    except (ValueError, IndexError, AssertionError) as error:
        problem = str(error).rstrip(".")
        raise ValueError(
            f"{variable.name!r} is not valid: {problem}{_describe_non_finite_data(graph, variable)}."
        ) from error


def _describe_non_finite_data(graph: ModelGraph, variable: Variable) -> str:
    """Name any `pm.Data` that holds NaN or infinity."""
    used, evaluator = set(graph.list_ancestors([graph.terms[variable]])), graph.build_evaluator(graph.initial_point)
    arrays = {data.name: evaluator(data) for data in graph.model.data_vars if data in used}
    names = [repr(name) for name, array in arrays.items() if not np.isfinite(array.sum())]
    return f" (see {', '.join(names)})" if names else ""


def check_outcomes(graph: ModelGraph) -> None:
    """PyMC casts the outcomes of a discrete likelihood to integers, which would turn 0.5 into 0 silently."""
    evaluator = graph.build_evaluator(graph.initial_point)
    for rv in graph.model.observed_RVs:
        node = graph.model.rvs_to_values[rv].owner
        is_cast = node is not None and isinstance(getattr(node.op, "scalar_op", None), ps.Cast)
        if is_cast and not rv.dtype.startswith("float") and not graph.is_random(node.inputs[0]):
            with add_error_context(graph, rv):
                outcomes = evaluator(node.inputs[0])
                if not np.isfinite(outcomes).all():
                    raise ValueError("an outcome is NaN or infinite, and PyMC imputes only outcomes in plain arrays")
                if (outcomes % 1).any():
                    raise ValueError("an outcome is not a whole number")


def evaluate_terms(
    graph: ModelGraph, evaluate: Callable[[Variable], Any], terms: Mapping[Variable, Variable]
) -> dict[Variable, np.ndarray]:
    """The `terms` of some variables and Potentials, element by element, as PyMC computes them."""
    densities = {}
    for variable, term in terms.items():
        with add_error_context(graph, variable):
            densities[variable] = np.asarray(evaluate(term))
    return densities


def check_finite_data(graph: ModelGraph, variables: Iterable[Variable], non_finite_names: Collection[str] = ()) -> None:
    """Raise if a term has NaN or infinite data, and is in `non_finite_names` or not finite at the initial point.

    Where the term is finite they are harmless: a bound may be infinite, and `where` may hide a NaN.
    """
    evaluator = graph.build_evaluator(graph.initial_point)
    for variable in variables:
        with add_error_context(graph, variable):
            term = graph.terms[variable]
            used = (evaluator(leaf) for leaf in graph.list_ancestors([term]) if leaf.owner is None)
            if any(map(_is_non_finite_array, used)) and (
                variable.name in non_finite_names or not np.isfinite(evaluator(term)).all()
            ):
                raise ValueError("its data or parameters have NaN or infinite values; drop or impute those rows")


def _is_non_finite_array(data: Any) -> bool:
    """A scalar infinity does not count, because PyMC's log densities contain such constants."""
    array = data.data if sparse.issparse(data) else data
    return isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size > 1 and not np.isfinite(array).all()
