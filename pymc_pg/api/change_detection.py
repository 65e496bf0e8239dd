"""Detect changes to a model, or to its data, after it was read."""

import zlib
from operator import is_
from typing import Any

import numpy as np
import pymc as pm
from pytensor.compile.sharedvalue import SharedVariable

from pymc_pg.frontend.model_graph import ModelGraph


class ModelSnapshot:
    """The terms of a model's log density, and the data that they use."""

    def __init__(self, graph: ModelGraph) -> None:
        ancestors = graph.list_ancestors(graph.terms.values())
        self._data = [
            variable for variable in ancestors if isinstance(variable, SharedVariable) and hasattr(variable, "dtype")
        ]
        self._structure, self._arrays = _list_structure(graph.model), self._list_arrays()
        self._checksums = self._compute_checksums()

    def is_current(self, model: pm.Model, is_thorough: bool) -> bool:
        """Return whether nothing has changed. Only a thorough check sees an array that was modified in place."""
        structure, arrays = _list_structure(model), self._list_arrays()
        if len(structure) != len(self._structure) or not all(map(is_, structure, self._structure, strict=True)):
            return False
        if not is_thorough and all(map(is_, arrays, self._arrays, strict=True)):
            return True
        if is_equal := self._compute_checksums() == self._checksums:
            self._arrays = arrays
        return is_equal

    def _list_arrays(self) -> list[Any]:
        return [variable.container.storage[0] for variable in self._data]

    def _compute_checksums(self) -> list[tuple]:
        checksums = []
        for value in self._list_arrays():
            parts = [value.data, value.indices, value.indptr] if hasattr(value, "indptr") else [value]
            checksums.append((np.shape(value), *(zlib.crc32(np.ascontiguousarray(part)) for part in parts)))
        return checksums


def _list_structure(model: pm.Model) -> list[Any]:
    return [*model.rvs_to_values.values(), *model.rvs_to_transforms.values(), *model.potentials]
