"""Markdown tables and the plot of the samplers' speeds."""

import numpy as np
import pandas as pd
from models import GROUPS

MAX_RATIO = 100  # in a geometric mean, so that a model on which NUTS stalls cannot dominate it
INTERFACE_COLORS = {"pg.sample": "#0072B2", "step": "#E69F00"}


def format_cell(value):
    if isinstance(value, str):
        return value
    return "–" if np.isnan(value) else f"{value:,.0f}" if value >= 100 else f"{value:.{3 if value >= 10 else 2}g}"


def print_table(title, rows):
    table = pd.DataFrame(rows).map(format_cell)
    print(f"\n## {title}\n\n| {' | '.join(table.columns)} |\n|---|{'--:|' * (table.shape[1] - 1)}")
    print(*(f"| {' | '.join(row)} |" for row in table.to_numpy()), sep="\n", flush=True)


def tabulate_medians(runs, values):
    """Return the median of `values` over the seeds, with a row for each model and a column for each sampler."""
    return runs.assign(value=values).pivot_table("value", "model", "sampler", "median", sort=False, dropna=False)


def compute_speeds(runs, time_column):
    """Return effective draws per second. The column "nutpie" holds the faster of its two adaptations."""
    speeds = tabulate_medians(runs, runs["ess"] / runs[time_column])
    nutpie = speeds.filter(like="nutpie")
    return speeds.filter([*INTERFACE_COLORS, "boost=False"]).assign(nutpie=nutpie.max(axis=1))


def print_speeds(runs):
    """Print a table for each group of models in `runs`, and the geometric mean of each ratio to nutpie."""
    call_speeds, sampling_speeds = (compute_speeds(runs, column) for column in ("call_seconds", "sampling_seconds"))
    interfaces = [name for name in INTERFACE_COLORS if name in call_speeds]
    seconds = tabulate_medians(runs, runs["call_seconds"]).filter(interfaces[:1]).add_suffix(", s")
    ratios = pd.concat(
        speeds[interfaces].div(speeds["nutpie"], axis=0).add_suffix(suffix).T
        for speeds, suffix in ((call_speeds, " / nutpie"), (sampling_speeds, " / nutpie, sampling alone"))
    ).T
    for group, builders in GROUPS.items():
        if names := [name for name in builders if name in call_speeds.index]:
            table = pd.concat([seconds, call_speeds, ratios], axis=1).loc[names]
            table.loc["Geometric mean"] = np.exp(np.log(ratios.loc[names].clip(upper=MAX_RATIO)).mean())
            print_table(f"{group}: effective draws per second", table.rename_axis("Model").reset_index())


def plot_speeds(runs, path):
    """Save a plot of the effective draws per second of the whole call, for the models that nutpie ran."""
    from matplotlib.figure import Figure

    speeds = compute_speeds(runs, "call_seconds").dropna(subset="nutpie")
    colors = {name: color for name, color in INTERFACE_COLORS.items() if name in speeds}
    ratios = (speeds[next(iter(colors))] / speeds["nutpie"]).sort_values()
    colors["nutpie"] = "#333333"
    speeds = speeds.loc[ratios.index, list(colors)]

    figure = Figure(figsize=(7, 0.22 * len(speeds) + 1.2), layout="constrained")
    axes = figure.add_subplot()
    axes.hlines(speeds.index, speeds.min(axis=1), speeds.max(axis=1), color="#BBBBBB", zorder=0)
    for name, color in colors.items():
        axes.scatter(speeds[name], speeds.index, color=color, label="PolyaGammaGibbs" if name == "step" else name)
    for name, ratio in ratios.items():
        axes.annotate(f"{format_cell(ratio)}×", (speeds.loc[name].max(), name), (7, -3), textcoords="offset points")
    axes.margins(x=0.12)
    axes.set(xscale="log", xlabel="Effective draws per second, whole call", ylim=(-0.7, len(speeds) - 0.3))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(colors), frameon=False)
    figure.savefig(path, dpi=100)
