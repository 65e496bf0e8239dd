"""What `compare` returns: its tables, notes and plots."""

import html
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from arviz_base import dataset_to_dataarray

from pymc_pg.comparison.names import SAMPLERS, check_names, describe_value_label
from pymc_pg.comparison.tables import build_table_row, compute_log_distance, summarize_draws
from pymc_pg.fitting.marginal_errors import MarginalCheck
from pymc_pg.frontend.labels import build_value_labels
from pymc_pg.results.transforms import unconstrain_draws

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = {
    "seconds": "{:,.2f}",
    "ess_bulk": "{:,.0f}",
    "ess_tail": "{:,.0f}",
    "ess_per_second": "{:,.1f}",
    "r_hat": "{:.3f}",
    "divergences": "{:.0f}",
    "pareto_k": "{:.2f}",
    "mean_shift": "{:.2f}",
    "sd_ratio": "{:.2f}",
}


class Comparison:
    """The result of `compare`.

    Attributes
    ----------
    fits : dict
        What each method returned. ArviZ's plots accept it as it is.
    skipped : dict
        For each method that does not support the model, the reason.
    reference : str
        The method that the others are measured against.
    parameters : DataFrame
        A row for each method and parameter: `mean`, `sd`, `mean_shift` (the mean minus the reference's,
        in reference sds), `sd_ratio` (the sd over the reference's), `ess_bulk`, `ess_tail` and `r_hat`.
    table : DataFrame
        A row for each method: `seconds` (compilation included), `ess_per_second` (bulk), `divergences`,
        `pareto_k`, and the worst over the parameters of `ess_bulk`, `ess_tail`, `r_hat`, the size of
        `mean_shift`, and `sd_ratio`. NaN marks a statistic that does not apply: an approximation has no ESS,
        because its draws, though independent, are not from the posterior.
    """

    def __init__(
        self,
        model: pm.Model,
        fits: dict[str, xr.DataTree],
        seconds: Mapping[str, float],
        reference: str,
        var_names: Sequence[str],
        skipped: Mapping[str, str] | None = None,
    ) -> None:
        self.fits = fits
        self.skipped = dict(skipped or {})
        self.reference = reference
        self._model = model
        self._var_names = var_names
        summaries = {method: summarize_draws(self._stack_draws(method), method in SAMPLERS) for method in fits}
        baseline = summaries[reference]
        for frame in summaries.values():
            frame.insert(2, "mean_shift", (frame["mean"] - baseline["mean"]) / baseline["sd"])
            frame.insert(3, "sd_ratio", frame["sd"] / baseline["sd"])
        self.parameters = pd.concat(summaries, names=["method", "parameter"])

        # What is constant under every method, such as a correlation matrix's diagonal, is not a stuck chain.
        is_varying = np.any([frame["sd"] != 0 for frame in summaries.values()], axis=0)
        rows = {
            method: build_table_row(fits[method], frame[is_varying], seconds[method])
            for method, frame in summaries.items()
        }
        self.table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")

    def plot(
        self,
        kind: Literal["marginals", "intervals"] = "marginals",
        *,
        parameters: Sequence[str] | None = None,
        max_parameters: int = 12,
    ) -> Figure:
        """Plot every method's marginal densities or intervals, above their times and efficiencies.

        `parameters` are labels, such as "beta[glu]", or the names of whole variables. By default they are up to
        `max_parameters` of them: the scalars, and from each array in turn the element on which the methods differ most.
        """
        from matplotlib import pyplot

        from pymc_pg.comparison.plots import efficiency, intervals, marginals

        kinds = {"marginals": marginals, "intervals": intervals}
        check_names([kind], list(kinds), "kind")
        labels, title_suffix = self._select_labels(parameters, max_parameters)
        draws = {
            method: pd.DataFrame(np.concatenate(self._stack_draws(method).sel(parameter=labels)), columns=labels)
            for method in self.fits
        }
        heights = [kinds[kind].compute_height(len(labels), len(draws)), efficiency.compute_height(len(draws))]
        figure = pyplot.figure(figsize=(9, sum(heights)), layout="constrained")
        upper_figure, lower_figure = figure.subfigures(2, 1, height_ratios=heights, squeeze=False)[:, 0]
        kinds[kind].draw_panels(upper_figure, draws, title_suffix)
        efficiency.draw_panels(lower_figure, self.table)
        return figure

    def plot_pair(self, x: str | None = None, y: str | None = None) -> Figure:
        """Plot the other methods' draws of two parameters against the Laplace fit's ellipses.

        `x` and `y` are labels of free variables, such as `"beta[glu]"` or `"sigma"`; by default, the first two.
        The ellipses lie on the unconstrained scale, so the axis of a positive `sigma` shows `log(sigma)`.
        """
        from matplotlib import pyplot

        from pymc_pg.comparison.plots import pair

        if "laplace" not in self.fits:
            raise ValueError('There is no ellipse to draw: add "laplace" to the methods.')
        fit = self.fits["laplace"]["fit"].to_dataset()
        covariance = fit["covariance_matrix"]
        methods = [method for method in self.fits if method != "laplace"] or ["laplace"]
        draws = {method: self._stack_unconstrained_draws(method) for method in methods}
        # Bambi's results lack the offsets and the centered intercepts.
        available = [label for label in covariance["columns"].to_numpy().tolist() if label in draws[methods[0]]]
        if len(available) < 2:
            raise ValueError(f"An ellipse needs two parameters, but the covariance has only {available}.")
        names, titles = zip(*(describe_value_label(self._model, label) for label in available), strict=True)
        x, y = (names[available.index(name)] if name in available else name for name in (x, y))
        unused_names = (name for name in names if name not in (x, y))
        chosen = check_names([x or next(unused_names), y or next(unused_names)], names, "parameters")
        labels, axis_titles = ([column[names.index(name)] for name in chosen] for column in (available, titles))

        draws = {method: frame[labels].set_axis(axis_titles, axis=1) for method, frame in draws.items()}
        figure = pyplot.figure(figsize=(0.8 + 3.6 * len(methods), 4.2), layout="constrained")
        mean = fit["mean_vector"].sel(rows=labels).to_numpy()
        pair.draw_panels(figure, draws, mean, covariance.sel(rows=labels, columns=labels).to_numpy())
        return figure

    def __repr__(self) -> str:
        return "\n".join([self._format_table().to_string(), "", *self._list_notes()])

    def _repr_html_(self) -> str:
        notes = "".join(f"<li>{html.escape(note)}</li>" for note in self._list_notes())
        # The classes keep MathJax off dollar signs in names.
        return f'<div class="tex2jax_ignore mathjax_ignore">{self._format_table().to_html()}<ul>{notes}</ul></div>'

    def _stack_draws(self, method: str) -> xr.DataArray:
        """One method's draws of the compared variables, by chain, draw and parameter."""
        posterior = self.fits[method]["posterior"].to_dataset()[list(self._var_names)]
        # Without its coordinates an axis is numbered, which keeps the labels distinct.
        repeated = [dim for dim, index in posterior.indexes.items() if index.has_duplicates]
        return dataset_to_dataarray(posterior.drop_vars(repeated), add_coords=False, new_dim="parameter").astype(float)

    def _stack_unconstrained_draws(self, method: str) -> pd.DataFrame:
        draws = unconstrain_draws(self._model, self.fits[method]["posterior"].to_dataset())
        labels = build_value_labels(self._model, {name: array.shape[1:] for name, array in draws.items()})
        values = np.hstack([array.reshape(len(array), -1) for array in draws.values()])
        return pd.DataFrame(values, columns=labels)

    def _select_labels(self, parameters: Sequence[str] | None, limit: int) -> tuple[list[str], str]:
        """The labels to plot, and a suffix for the title if `limit` omits some."""
        labels = list(self.parameters.loc[self.reference].index)
        if parameters is not None:
            names = check_names(parameters, list(dict.fromkeys([*self._var_names, *labels])), "parameters")
            selected = [label for name in names for label in labels if f"{label}[".startswith(f"{name}[")]
            return list(dict.fromkeys(selected)), ""
        if limit < 1:
            raise ValueError(f"max_parameters must be at least 1, but is {limit}.")
        if len(labels) <= limit:
            return labels, ""
        distances = self.parameters["mean_shift"].abs() + compute_log_distance(self.parameters["sd_ratio"])
        posterior = self.fits[self.reference]["posterior"]
        sizes = [math.prod(posterior[name].shape[2:]) for name in self._var_names]
        elements = pd.DataFrame(
            {
                "distance": distances.groupby("parameter", sort=False).max()[labels],
                "variable": np.repeat(self._var_names, sizes),
                "is_array": np.repeat(np.greater(sizes, 1), sizes),
            }
        ).sort_values("distance", ascending=False, kind="stable")
        # The rank of a constant is NaN, which sorts last.
        ranks = elements.groupby("variable")["distance"].rank(method="first", ascending=False)
        selected = elements[elements.index.isin(ranks.sort_values(kind="stable").index[:limit])]
        title_suffix = f": {limit} of {len(labels):,} parameters. Scalars first, then the largest disagreements"
        return list(selected.sort_values("is_array", kind="stable").index), title_suffix

    def _format_table(self) -> pd.DataFrame:
        columns = {
            name: self.table[name].map(template.format, na_action="ignore") for name, template in FORMATS.items()
        }
        return pd.DataFrame(columns, dtype=object).fillna("-").rename_axis(None)

    def _describe_errors(self, method: str) -> list[str]:
        """Describe the worst marginal of `method`, if it differs from the reference's by the rule of the fits."""
        draws, reference = (np.concatenate(self._stack_draws(name).to_numpy()) for name in (method, self.reference))
        count, reference_count = (
            float(
                np.clip(
                    np.nan_to_num(self.table.loc[name, ["ess_bulk", "ess_tail"]].min(), nan=len(array)), 1, len(array)
                )
            )
            for name, array in ((method, draws), (self.reference, reference))
        )
        errors = MarginalCheck({"all": draws}, count).compute_errors({"all": reference}, {"all": reference_count})
        return [
            error.format_message(self.parameters.loc[method].index[error.flat_index])
            for error in errors
            if error.is_poor
        ]

    def _list_notes(self) -> list[str]:
        """Where each method departs most from the reference, and any warnings."""
        notes = [f"Reference: {self.reference}. Shifts are in its sds, and include Monte Carlo error."]
        for method, row in self.table.iterrows():
            summary = self.parameters.loc[method]
            if method != self.reference and row[["mean_shift", "sd_ratio"]].notna().all():
                shifted = summary["mean_shift"].abs().idxmax()
                scaled = compute_log_distance(summary["sd_ratio"]).idxmax()
                notes.append(f"{method}: the mean differs most at {shifted}, and the sd at {scaled}.")
            conditions = {
                "R-hat is above 1.01": row["r_hat"] > 1.01,
                "an ESS is below 400": row[["ess_bulk", "ess_tail"]].min() < 400,
                "some transitions diverged": row["divergences"] > 0,
                **dict.fromkeys(self._describe_errors(method), True),
                "some draws are not finite": not np.isfinite(summary["mean"]).all(),
                "the reference is itself an approximation": method == self.reference and method not in SAMPLERS,
            }
            if any(conditions.values()):
                notes.append(f"Warning, {method}: {'; '.join(text for text in conditions if conditions[text])}.")
            if "fit" in self.fits[method] and (warning := self.fits[method]["fit"].attrs.get("warning")):
                notes.append(f"Warning, {method}: {warning}")
        notes += [f"Skipped {method}: {reason}" for method, reason in self.skipped.items()]
        return notes
