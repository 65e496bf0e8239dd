"""All that depends on Bambi's internals. Bambi is optional, and is never imported here.

Bambi centers the predictors in the PyMC model that it builds, and shifts the intercept back only in the result of
`bambi.Model.fit`. `bambi.Model.predict` expects the shifted intercept, and cannot detect the other.
"""

import gc
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pymc as pm
import xarray as xr

if TYPE_CHECKING:
    import bambi

type ModelLike = pm.Model | bambi.Model

OBSERVATION_DIM = "__obs__"  # Bambi adds it to every model


def resolve_model(model: ModelLike | None) -> pm.Model:
    """Return the PyMC model for a `model` argument. A Bambi model is built if needed, and None is the context's."""
    if "bambi" in sys.modules and isinstance(model, sys.modules["bambi"].Model):
        if not model.built:
            model.build()
        return model.backend.model
    if not isinstance(pymc_model := pm.modelcontext(model), pm.model.BaseModel):
        raise TypeError(f"model must be a pymc.Model or a bambi.Model, but has the type {type(model).__name__}.")
    return pymc_model


def find_bambi_backend(model: ModelLike | None) -> BambiBackend | None:
    """Return the backend that built the PyMC model of `model`, or None if Bambi did not build it."""
    pymc_model = resolve_model(model)
    if model is not None and model is not pymc_model:
        return BambiBackend(model.backend)
    if "bambi" not in sys.modules or OBSERVATION_DIM not in pymc_model.coords:
        return None
    # The PyMC model has no reference to its backend, so only a search of the heap finds that.
    backend_class = sys.modules["bambi.backend"].PyMCModel
    for instance in gc.get_objects():
        if type(instance) is backend_class and instance.model is pymc_model:
            return BambiBackend(instance)
    warnings.warn(
        "Bambi seems to have built this PyMC model, but its bambi.Model was not found. Any intercept in the result is "
        "that of the centered predictors, which is wrong for bambi.Model.predict. Pass the bambi.Model instead.",
        stacklevel=2,
    )
    return None


@dataclass(frozen=True)
class BambiBackend:
    """Wraps the `backend` attribute of a built `bambi.Model`."""

    backend: Any

    def list_response_parameters(self) -> set[str]:
        """Return the names of the Deterministics that `fit` omits. They have one element for each row."""
        deterministics = {variable.name for variable in self.backend.model.deterministics}
        return deterministics.intersection(self.backend.spec.family.likelihood.params)

    def list_reported_variables(self) -> list[str]:
        """Return the names of the variables in the posterior that `fit` returns."""
        omitted = self.list_response_parameters()
        names = [variable.name for variable in self.backend.model.unobserved_RVs]
        return [name for name in names if name not in omitted and not name.endswith("_offset")]

    def convert_result(self, result: xr.DataTree, var_names: Sequence[str] | None = None) -> xr.DataTree:
        """Convert a result for the PyMC model, in place, to what `fit` returns. Keep only `var_names`, if given.

        The group `fit` describes the value variables, so its labels of centered intercepts get a suffix.
        """
        if "posterior" not in result:
            return result
        result = self.backend._clean_results(result, omit_offsets=var_names is None, include_response_params=False)
        if var_names is not None:
            result["posterior"] = result["posterior"].to_dataset()[list(var_names)]
        if "fit" in result:
            fit, centered = result["fit"].to_dataset(), self._list_centered_intercepts()

            def rename_label(label: str) -> str:
                name, bracket, index = label.partition("[")
                return f"{name}_centered{bracket}{index}" if name in centered else label

            labels = {dim: [*map(rename_label, fit[dim].to_numpy().tolist())] for dim in ("rows", "columns")}
            result["fit"] = fit.assign_coords(labels)
        return result

    def _list_centered_intercepts(self) -> set[str]:
        """Return the names of the value variables of the intercepts that `fit` shifts."""
        model = self.backend.model
        terms = [
            component.component.intercept_term
            for component in self.backend.distributional_components.values()
            if component.design_matrix_without_intercept is not None
        ]
        return {model.rvs_to_values[model[term.alias or term.name]].name for term in terms}
