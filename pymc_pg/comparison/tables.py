"""The numbers in a comparison's tables."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr


def summarize_draws(draws: xr.DataArray, is_sampler: bool) -> pd.DataFrame:
    """Each parameter's mean and sd and, for a Markov chain, its convergence diagnostics."""
    import arviz as az

    values = np.concatenate(draws.to_numpy())
    is_constant = (values == values[0]).all(axis=0)
    summary = pd.DataFrame(
        {
            "mean": np.where(is_constant, values[0], values.mean(axis=0)),
            "sd": np.where(is_constant, 0, values.std(axis=0, ddof=1)),
            **dict.fromkeys(["ess_bulk", "ess_tail", "r_hat"], np.nan),
        },
        index=draws.get_index("parameter"),
    )
    if is_sampler:
        dataset = draws.to_dataset(name="draws")
        with np.errstate(divide="ignore", invalid="ignore"):
            summary["ess_bulk"] = az.ess(dataset, method="bulk")["draws"].to_numpy()
            summary["ess_tail"] = az.ess(dataset, method="tail", prob=(0.05, 0.95))["draws"].to_numpy()
            if draws.sizes["chain"] > 1:
                summary["r_hat"] = az.rhat(dataset)["draws"].to_numpy()
        # ArviZ counts every draw of a chain that never moves.
        summary.loc[is_constant, ["ess_bulk", "ess_tail"]] = 0
    return summary


def build_table_row(fit: xr.DataTree, summary: pd.DataFrame, seconds: float) -> dict[str, float]:
    """Return a method's run time and its worst statistics over the parameters. A NaN propagates."""
    statistics = fit.get("sample_stats", {})
    ess_bulk = summary["ess_bulk"].min(skipna=False)
    ratios = summary["sd_ratio"].to_numpy()
    return {
        "seconds": seconds,
        "ess_bulk": ess_bulk,
        "ess_tail": summary["ess_tail"].min(skipna=False),
        "ess_per_second": ess_bulk / seconds,
        "r_hat": summary["r_hat"].max(skipna=False),
        "divergences": float(statistics["diverging"].sum()) if "diverging" in statistics else np.nan,
        "pareto_k": float(fit.get("fit", {}).get("pareto_k", np.nan)),
        "mean_shift": summary["mean_shift"].abs().max(skipna=False),
        "sd_ratio": ratios[np.argmax(compute_log_distance(ratios))] if ratios.size else np.nan,
    }


def compute_log_distance(ratios: Any) -> Any:
    """How far ratios are from one, on the log scale."""
    with np.errstate(divide="ignore"):
        return np.abs(np.log(ratios))
