"""Sparse products as one flat loop. With a few entries in each row, that is twice as fast as compressed rows."""

from typing import Annotated

import numpy as np

from pymc_pg.numerics.arrays import Floats, Ints
from pymc_pg.runtime.jit import compile_cached

COO_ENTRY = np.dtype([("target", np.uint32), ("source", np.uint32), ("weight", np.float64)])
CooEntries = Annotated[np.ndarray, COO_ENTRY]


def build_coo_entries(targets: Ints, sources: Ints, weights: Floats | float) -> CooEntries:
    entries = np.empty(len(targets), COO_ENTRY)
    entries["target"], entries["source"], entries["weight"] = targets, sources, weights
    return entries


@compile_cached
def add_matvec(entries: CooEntries, vector: Floats, out: Floats) -> None:
    """out[target] += weight × vector[source].

    Four distant entries are interleaved: neighbors often share a target, and each addition would wait for the last.
    """
    stride = len(entries) >> 2
    for k in range(stride):
        for part in range(4):
            entry = entries[part * stride + k]
            out[entry["target"]] += entry["weight"] * vector[entry["source"]]
    for k in range(4 * stride, len(entries)):
        out[entries[k]["target"]] += entries[k]["weight"] * vector[entries[k]["source"]]


@compile_cached
def add_rmatvec(entries: CooEntries, vector: Floats, out: Floats) -> None:
    """out[source] += weight × vector[target]."""
    for k in range(len(entries)):
        entry = entries[k]
        out[entry["source"]] += entry["weight"] * vector[entry["target"]]
