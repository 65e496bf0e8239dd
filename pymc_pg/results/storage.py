"""Destinations for a result that arrives in batches of draws: memory, or a Zarr store."""

import math
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Protocol

import numpy as np
import xarray as xr

MAX_CHUNK_ELEMENTS = 2**18
SAMPLED_GROUPS = ("posterior", "sample_stats", "log_likelihood", "log_prior")  # the first batch has all of the others


class DrawStore(Protocol):
    def write_batch(self, batch: xr.DataTree, start: int) -> None:
        """Copy `batch`, whose draws are those from index `start`. A write that was interrupted may be repeated."""

    def open_result(self) -> xr.DataTree:
        """Return all the batches as one result."""


class MemoryStore:
    def __init__(self) -> None:
        self._batches: dict[int, xr.DataTree] = {}

    def write_batch(self, batch: xr.DataTree, start: int) -> None:
        groups = {name: _shift_draws(batch[name], start) for name in SAMPLED_GROUPS if name in batch}
        self._batches[start] = (xr.DataTree.from_dict(groups) if start else batch).copy(deep=True)

    def open_result(self) -> xr.DataTree:
        batches = list(self._batches.values())
        result = batches[0].copy()
        for name in filter(result.__contains__, SAMPLED_GROUPS):
            result[name] = xr.concat([batch[name].to_dataset() for batch in batches], "draw")
            result[name].attrs = batches[-1][name].attrs
        return result


class ZarrStore:
    """Readers see the consolidated metadata, which is replaced last, so a killed writer leaves whole batches."""

    def __init__(self, path: str | PathLike[str]) -> None:
        try:
            self._zarr = import_module("zarr")
        except ImportError as error:
            raise ImportError("store needs the zarr package. Install pymc-pg with its zarr extra.") from error
        if "://" in str(path):
            raise ValueError(f"store must be a local directory, but is the URL {path!r}.")
        self.path = Path(path).expanduser().resolve()  # as xarray does, so the directory checked is the one written
        self.path.mkdir(parents=True, exist_ok=True)
        if any(self.path.iterdir()):
            raise FileExistsError(f"store must be a new or empty directory, but {str(path)!r} has files.")

    def write_batch(self, batch: xr.DataTree, start: int) -> None:
        if start:
            self._append_batch(batch, start)
        else:
            encoding = {
                f"/{name}": {key: _choose_encoding(array) for key, array in batch[name].data_vars.items()}
                for name in SAMPLED_GROUPS
                if name in batch
            }
            # Format 3 specifies neither consolidated metadata nor NumPy's strings.
            batch.to_zarr(self.path, mode="w", encoding=encoding, consolidated=False, zarr_format=2)
        self._zarr.consolidate_metadata(self.path)

    def open_result(self) -> xr.DataTree:
        return xr.open_datatree(self.path, engine="zarr", cache=False)

    def _append_batch(self, batch: xr.DataTree, start: int) -> None:
        root = self._zarr.open_group(self.path, mode="r+", use_consolidated=False)
        for name in filter(batch.__contains__, SAMPLED_GROUPS):
            dataset, group = _shift_draws(batch[name], start), root[name]
            for key, variable in dataset.variables.items():
                if "draw" in variable.dims:
                    array, axis = group[key], variable.get_axis_num("draw")
                    array.resize(np.add(variable.shape, start * (np.arange(variable.ndim) == axis)).tolist())
                    array[*[slice(None)] * axis, start:] = variable.to_numpy()
            group.update_attributes(dataset.attrs)


def _shift_draws(group: xr.DataTree, start: int) -> xr.Dataset:
    return group.to_dataset().assign_coords(draw=group["draw"].to_numpy() + start)


def _choose_encoding(array: xr.DataArray) -> dict[str, tuple[int, ...] | None]:
    """A chunk has one batch of a few elements, so that reading one element's draws reads little else."""
    chunks = [max(1, size) for size in array.shape]
    for axis in range(2, array.ndim):
        chunks[axis] = max(1, min(chunks[axis], chunks[axis] * MAX_CHUNK_ELEMENTS // math.prod(chunks)))
    return {"chunks": tuple(chunks), "compressors": None}  # random floats do not compress
