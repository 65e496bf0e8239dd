"""Build the labeled groups that `pm.sample` returns from arrays of draws."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from arviz_base import make_attrs, rcParams
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations
from pymc.util import get_default_varnames
from pytensor.graph.basic import Variable

from pymc_pg.frontend.bambi_adapter import ModelLike, find_bambi_backend, resolve_model
from pymc_pg.frontend.lowered_model import LoweredModel
from pymc_pg.frontend.row_data import check_names, list_row_variables
from pymc_pg.results.log_densities import compute_pointwise_densities
from pymc_pg.results.row_densities import RowDensities, build_row_densities
from pymc_pg.results.transforms import constrain_draws

SAMPLE_DIMS = ("chain", "draw")
IDATA_KEYWORDS = ("coords", "dims", "include_transformed", "log_likelihood", "log_prior", "save_warmup")


class ResultBuilder:
    """Converts draws of a model's value variables to a DataTree.

    The constructor validates `var_names` and `idata_kwargs`, which mean what they do in `pm.sample`, so call it
    before sampling. For a Bambi model, the result is that of `bambi.Model.fit`. The result leaves out whatever
    follows from the rows of the `pm.Data` in `data_names`, since the model does not hold the rows that were used.
    """

    def __init__(
        self,
        model: ModelLike | None,
        var_names: Sequence[str] | None = None,
        idata_kwargs: Mapping[str, Any] | None = None,
        data_names: Collection[str] = (),
    ) -> None:
        self.options = idata_kwargs or {}
        if unknown := [keyword for keyword in self.options if keyword not in IDATA_KEYWORDS]:
            raise TypeError(
                f"idata_kwargs has the unsupported keys {unknown}. The supported keys are {IDATA_KEYWORDS}."
            )
        self.model, self.bambi_backend = resolve_model(model), find_bambi_backend(model)
        self.var_names = [var_names] if isinstance(var_names, str) else var_names
        self._omitted_names = self._list_row_variables(data_names) if data_names else set()
        self.variables = [variable for variable in self._select_variables() if variable.name not in self._omitted_names]
        self._density_rvs = self._select_density_rvs()
        self._row_densities: dict[Variable, RowDensities] = {}
        coords, dims = coords_and_dims_for_inferencedata(self.model)
        self.coords = {**coords, **(self.options.get("coords") or {})}
        self.dims = {**dims, **(self.options.get("dims") or {})}

    def read_row_densities(self, lowered: LoweredModel) -> None:
        """Let the pointwise log likelihood come from compiled rows where it can. `lowered` must be of this model."""
        for rv in self._density_rvs.get("log_likelihood", ()):
            if (densities := build_row_densities(lowered, rv)) is not None:
                self._row_densities[rv] = densities

    def build_sampling_result(
        self,
        draws: Mapping[str, np.ndarray],
        statistics: Mapping[str, np.ndarray],
        *,
        warmup_count: int = 0,
        sampling_time: float,
        tuning_steps: int,
    ) -> xr.DataTree:
        """Return what `pm.sample` returns. The result may share memory with the arguments.

        Parameters
        ----------
        draws
            For the name of each value variable, an array with the axes (chain, draw, ...).
        statistics
            For the name of each sampler statistic, an array with the axes (chain, draw).
        warmup_count
            How many leading draws of each chain go to `warmup_posterior` and `warmup_sample_stats`.
        sampling_time, tuning_steps
            Attributes of the groups of draws. The time is in seconds.
        """
        chain_count, draw_count = next(iter(draws.values())).shape[:2]
        concatenated = {
            name: array.reshape(chain_count * draw_count, *array.shape[2:]) for name, array in draws.items()
        }
        posterior = {
            name: array.reshape(chain_count, draw_count, *array.shape[1:])
            for name, array in constrain_draws(self.model, concatenated, self.variables).items()
        }
        phases = {}
        if warmup_count and self.options.get("save_warmup", True):
            phases["warmup_"] = slice(warmup_count)
        if draw_count > warmup_count:
            phases[""] = slice(warmup_count, None)
        attrs = {"sampling_time": sampling_time, "tuning_steps": tuning_steps}
        groups = {
            prefix + group: self._label_arrays({name: array[:, phase] for name, array in arrays.items()}, attrs=attrs)
            for group, arrays in (("posterior", posterior), ("sample_stats", statistics))
            for prefix, phase in phases.items()
        }
        kept = {name: array[:, warmup_count:] for name, array in draws.items()}
        return self._assemble_tree(groups, self._build_density_groups(kept) if draw_count > warmup_count else {})

    def build_fit_result(self, draws: Mapping[str, np.ndarray], fit: xr.Dataset | None = None) -> xr.DataTree:
        """Return a result with one chain and the group `fit`. `draws` lie along the first axis."""
        arrays = constrain_draws(self.model, draws, self.variables)
        posterior = self._label_arrays({name: array[np.newaxis] for name, array in arrays.items()})
        return self._assemble_tree({"posterior": posterior} | ({} if fit is None else {"fit": fit}), {})

    def count_draw_elements(self, point: Mapping[str, np.ndarray]) -> int:
        """Return how many numbers the result has for each draw. `point` has a value for each value variable."""
        draws = {name: np.asarray(value)[np.newaxis] for name, value in point.items()}
        groups = self._build_density_groups({name: array[np.newaxis] for name, array in draws.items()})
        groups["posterior"] = constrain_draws(self.model, draws, self.variables)
        return sum(array.size for group in groups.values() for array in group.values())

    def _select_density_rvs(self) -> dict[str, list[Variable]]:
        """Return the random variables of each group of log densities that `idata_kwargs` requests."""
        selected = {}
        for group, rvs in (("log_likelihood", self.model.observed_RVs), ("log_prior", self.model.free_RVs)):
            if selection := self.options.get(group):
                by_name = {rv.name: rv for rv in rvs}
                names = [selection] if isinstance(selection, str) else selection if np.iterable(selection) else by_name
                if unknown := [name for name in names if name not in by_name]:
                    raise ValueError(f"idata_kwargs[{group!r}] has {unknown}. Choose from {list(by_name)}.")
                selected[group] = [by_name[name] for name in names]
        return selected

    def _build_density_groups(self, draws: Mapping[str, np.ndarray]) -> dict[str, xr.Dataset]:
        """`draws` are of the value variables, with the axes (chain, draw, ...)."""
        if not self._density_rvs:
            return {}
        shape = next(iter(draws.values())).shape[:2]
        concatenated = {name: array.reshape(math.prod(shape), *array.shape[2:]) for name, array in draws.items()}
        constrained = constrain_draws(self.model, concatenated, self.model.free_RVs)
        results = {rv: rows.compute_densities(concatenated, constrained) for rv, rows in self._row_densities.items()}
        groups, arrays = {}, {rv.name: array for rv, array in results.items() if array is not None}
        for group, rvs in self._density_rvs.items():
            if remaining := [rv for rv in rvs if rv.name not in arrays]:
                arrays |= compute_pointwise_densities(self.model, constrained, remaining)
            groups[group] = self._label_arrays(
                {rv.name: arrays[rv.name].reshape(*shape, *arrays[rv.name].shape[1:]) for rv in rvs}
            )
        return groups

    def _list_row_variables(self, data_names: Collection[str]) -> set[str]:
        """Return the names of the data, and of the outcomes and Deterministics that depend on them."""
        if self.bambi_backend is not None:
            raise ValueError("data needs a PyMC model with pm.Data. Give a Bambi model all its rows when it is built.")
        check_names(self.model, data_names)
        names = list_row_variables(self.model, data_names)
        requested = sorted(names.intersection(self.var_names or ()))
        if requested := requested + ["log_likelihood"] * bool(self.options.get("log_likelihood")):
            raise ValueError(
                f"With data, the result cannot hold {requested}, which would need every row. "
                "Compute them afterwards, for rows that pm.set_data has put in the model."
            )
        return names

    def _omit_row_arrays(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        return {name: array for name, array in arrays.items() if name not in self._omitted_names}

    def _select_variables(self) -> list[Variable]:
        """Return the variables to compute, in the order of `pm.sample`."""
        model, requested = self.model, set(self.var_names or ())
        if unknown := requested.difference(variable.name for variable in model.unobserved_RVs):
            raise ValueError(f"var_names has {sorted(unknown)}, which are neither free variables nor Deterministics.")
        if self.bambi_backend is not None:  # its conversion needs every coefficient
            omitted = self.bambi_backend.list_response_parameters() - requested
            return [variable for variable in model.unobserved_RVs if variable.name not in omitted]
        if self.var_names is None:
            transformed = [rv for rv in model.free_RVs if model.rvs_to_transforms[rv] is not None]
            variables = model.value_vars + transformed + model.deterministics
        else:
            variables = [variable for variable in model.unobserved_RVs if variable.name in requested]
        return get_default_varnames(variables, self.options.get("include_transformed", False))

    def _assemble_tree(self, groups: dict[str, xr.Dataset], densities: dict[str, xr.Dataset]) -> xr.DataTree:
        """Join `groups`, the model's data and `densities`, in PyMC's order."""
        if (observations := self._omit_row_arrays(find_observations(self.model))) or not self._omitted_names:
            groups["observed_data"] = self._label_arrays(observations, sample_dims=())
        if constants := self._omit_row_arrays(find_constants(self.model)):
            groups["constant_data"] = self._label_arrays(constants, sample_dims=())
        result = xr.DataTree(children={name: xr.DataTree(group) for name, group in (groups | densities).items()})
        return result if self.bambi_backend is None else self.bambi_backend.convert_result(result, self.var_names)

    def _label_arrays(
        self,
        arrays: Mapping[str, Any],
        sample_dims: Sequence[str] = SAMPLE_DIMS,
        attrs: Mapping[str, float] | None = None,
    ) -> xr.Dataset:
        """Return the result of ArviZ's `dict_to_dataset`, which takes a millisecond for each array."""
        variables, coords, origin = {}, {}, rcParams["data.index_origin"]
        for name, array in arrays.items():
            shape = np.shape(array)
            dims = [*sample_dims, *self.dims.get(name, ())][: len(shape)]  # a log density lacks the support's axes
            dims += [None] * (len(shape) - len(dims))
            default_dims = (f"{name}_dim_{index}" for index in range(len(shape)))
            variable = variables[name] = xr.Variable(
                [next(default_dims) if dim is None else dim for dim in dims], array
            )
            for dim, size in variable.sizes.items():
                coords[dim] = self.coords[dim] if dim in self.coords else np.arange(origin, origin + size)
        # Given the library itself, ArviZ would read its version from disk.
        library = {"inference_library": "pymc", "inference_library_version": pm.__version__}
        return xr.Dataset(variables, coords, make_attrs(library | dict(attrs or {}), sample_dims=sample_dims))


def split_chain(result: xr.DataTree, chain_count: int) -> xr.DataTree:
    """Reshape the independent draws of a one-chain result into `chain_count` chains of equal length."""

    def split_group(group: xr.Dataset) -> xr.Dataset:
        if "draw" not in group.dims:
            return group
        length = group.sizes["draw"] // chain_count
        single = group.squeeze("chain", drop=True).drop_vars("draw")
        index = xr.DataArray(np.arange(chain_count * length).reshape(chain_count, length), dims=("chain", "new_draw"))
        reshaped = single.isel(draw=index).rename(new_draw="draw")
        return reshaped.assign_coords(chain=np.arange(chain_count), draw=np.arange(length))

    return result.map_over_datasets(split_group)
