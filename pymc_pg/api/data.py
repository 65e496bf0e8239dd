"""The argument `data`: all the rows of a model that was built on a few."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import pymc as pm

from pymc_pg.frontend.lowered_model import LoweredModel
from pymc_pg.frontend.row_data import check_shapes, find_row_terms, load_model


class BoundData(NamedTuple):
    model: pm.Model  # to read in place of the user's, whose variables have the same names
    lowered: LoweredModel | None = None  # if the rows are on a cluster. It has been checked for propriety


@contextmanager
def bind_data(model: pm.Model, data: Mapping[str, Any] | None) -> Iterator[BoundData]:
    """Yield a model that has the rows in `data`. `model` does not change. `ResultBuilder` checks the names."""
    if not data:
        yield BoundData(model)
        return
    term_names, pickled_model = find_row_terms(model, data), cloudpickle.dumps(model)
    if any(hasattr(values, "__dask_graph__") and values.__dask_graph__() is not None for values in data.values()):
        from pymc_pg.cluster.lowering import lower_on_cluster  # Dask is optional

        with lower_on_cluster(model, pickled_model, term_names, data) as lowered:
            yield BoundData(lowered.graph.model, lowered)
    else:
        check_shapes(model, {name: np.shape(values) for name, values in data.items()})
        yield BoundData(load_model(pickled_model, data))
