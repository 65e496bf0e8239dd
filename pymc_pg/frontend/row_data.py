"""Put other rows in the place of a model's `pm.Data`, and prove that the model treats each row on its own."""

import pickle
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pymc as pm
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable

from pymc_pg.errors import UnsupportedModelError
from pymc_pg.frontend.data_checks import evaluate_terms
from pymc_pg.frontend.model_graph import ModelGraph
from pymc_pg.graph.row_axes import Mixed, Reduced, RowAxisAnalysis, RowCount, Rows, State

SUM_TOLERANCE = 1e-6  # relative to the sum of a term's absolute values


def check_names(model: pm.Model, names: Collection[str]) -> None:
    known = [variable.name for variable in model.data_vars if isinstance(variable, SharedVariable)]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"data has {unknown}, which are not pm.Data of the model. Its pm.Data are {known}.")


def check_shapes(model: pm.Model, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Require one positive number of rows, and otherwise the shapes of the model's own data."""
    for name, shape in shapes.items():
        expected = model[name].get_value(borrow=True).shape
        if not shape or not expected or shape[1:] != expected[1:]:
            raise ValueError(
                f"data[{name!r}] has the shape {shape}, and the model's pm.Data has {expected}. "
                "Both need a first axis of rows, and their other axes must be equal."
            )
    lengths = {name: shape[0] for name, shape in shapes.items()}
    if len(set(lengths.values())) > 1 or 0 in lengths.values():
        raise ValueError(f"The arrays in data must have equal, positive lengths, but their lengths are {lengths}.")


def load_model(pickled_model: bytes, arrays: Mapping[str, Any]) -> pm.Model:
    """Return a new model whose `pm.Data` hold `arrays`, which are not copied unless their type must change."""
    model = pickle.loads(pickled_model)
    for name, array in arrays.items():
        model[name].set_value(_convert_array(name, array, np.dtype(model[name].dtype)), borrow=True)
        for length in _list_row_lengths(model, [name]):
            length.set_value(len(array))
    return model


def _convert_array(name: str, values: Any, dtype: np.dtype) -> np.ndarray:
    try:
        array = np.asarray(values)
        if np.ma.is_masked(values) or array.dtype.kind in "cmM":
            raise TypeError(f"they are masked, or their type {array.dtype} is not real")
        array = array if array.dtype.kind in "biuf" else array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"data[{name!r}] has values that are missing or not numbers: {error}") from error
    with np.errstate(invalid="ignore"):
        converted = np.require(array, dtype, ["ALIGNED"])
    if dtype.kind != "f" and array.dtype != dtype and not np.array_equal(converted, array):
        raise ValueError(
            f"data[{name!r}] has NaN or other values that the model's pm.Data, of type {dtype}, cannot hold. "
            "Drop or correct those rows, or build the model on rows of a floating-point type."
        )
    return converted


def _list_row_lengths(model: pm.Model, names: Collection[str]) -> list[Variable]:
    """Return the lengths that the model stores for the first dimensions of the named data."""
    lengths = (model.dim_lengths.get(dim) for name in names for dim in model.named_vars_to_dims.get(name, ())[:1])
    return [length for length in lengths if isinstance(length, SharedVariable)]


def _build_analysis(graph: ModelGraph, names: Collection[str]) -> RowAxisAnalysis:
    model = graph.model
    sources: dict[Variable, State] = dict.fromkeys(_list_row_lengths(model, names), RowCount(np.array(True)))
    sources |= {model[name]: Rows(0) for name in names}
    analysis = RowAxisAnalysis(sources, graph.build_evaluator(graph.initial_point))
    for rv in model.observed_RVs:
        analysis.observe_variable(rv, model.rvs_to_values[rv])
    return analysis


def list_row_variables(model: pm.Model, names: Collection[str]) -> set[str]:
    """Return the names of the data, and of the outcomes and Deterministics that change with its rows."""
    analysis = _build_analysis(ModelGraph(model), names)
    variables = [*model.observed_RVs, *model.deterministics]
    return {*names, *(variable.name for variable in variables if analysis.find_state(variable) is not None)}


def find_row_terms(model: pm.Model, names: Collection[str]) -> set[str]:
    """Return the names of the terms that are sums over the rows of the named data, or raise if others use them."""
    graph, term_names = ModelGraph(model), set()
    analysis = _build_analysis(graph, names)
    for rv in model.free_RVs:
        # A transform or a custom density can use data that are not among the inputs of the variable.
        if analysis.find_state(rv) is not None or analysis.find_state(graph.terms[rv]) is not None:
            raise _build_error(rv, "it is a free variable whose shape or prior depends on the rows")
    for variable in [*model.observed_RVs, *model.potentials]:
        state: State = Mixed("")
        if variable in model.observed_RVs:
            state = analysis.find_outcome_state(variable, model.rvs_to_values[variable])
        if isinstance(state, Mixed) and not isinstance(term_state := analysis.find_state(graph.terms[variable]), Mixed):
            state = term_state
        elif isinstance(state, Mixed):
            raise _build_error(variable, state.cause or term_state.cause)  # type: ignore[union-attr]
        if isinstance(state, Rows) or state is Reduced.SUM:
            term_names.add(variable.name)
        elif state is not None:
            raise _build_error(variable, "it is not a sum over the rows")
    if not term_names:
        raise ValueError(f"No observed variable or Potential depends on {list(names)}, which are given in data.")
    return term_names


def check_row_sums(graph: ModelGraph, pickled_model: bytes, rows: Mapping[str, Any], term_names: set[str]) -> None:
    """A last check behind the proof: the named terms of `graph` must be the sums of those on two parts of `rows`."""
    if not (split := len(next(iter(rows.values()))) // 3):
        return
    rng = np.random.default_rng(0)
    point = {
        name: value + rng.uniform(0, 0.02, value.shape).astype(value.dtype)
        for name, value in graph.initial_point.items()
    }

    def sum_terms(graph: ModelGraph) -> np.ndarray:
        densities = evaluate_terms(graph, graph.build_evaluator(point), graph.terms).values()
        return np.array([[density.sum(dtype=float), abs(density).sum(dtype=float)] for density in densities]).T

    totals, magnitudes = sum_terms(graph)
    first, second = (
        sum_terms(ModelGraph(load_model(pickled_model, {name: array[part] for name, array in rows.items()})))[0]
        for part in (slice(split), slice(split, None))
    )
    with np.errstate(invalid="ignore"):
        errors = totals - first - np.where([variable.name in term_names for variable in graph.terms], second, 0)
    for variable, error, magnitude in zip(graph.terms, errors, magnitudes, strict=True):
        if SUM_TOLERANCE * (1 + magnitude) < abs(error) < np.inf:
            raise _build_error(variable, f"its log density changes by {error:.3g} when the rows are divided in two")


def _build_error(variable: Variable, cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"With data=, each row's term must depend on that row alone. {variable.name!r} is refused, because {cause}. "
        "Compute any statistics of the columns beforehand, and put every array that has rows in `data`."
    )
