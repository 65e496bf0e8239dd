"""Each parameter's median and central intervals under every method, side by side."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import FigureBase

from pymc_pg.comparison.plots.style import COLORS, add_legend, escape_mathtext


def compute_height(parameter_count: int, method_count: int) -> float:
    """The height that the plot needs, in inches."""
    return 1.3 + 0.11 * parameter_count * (method_count + 1)


def draw_panels(figure: FigureBase, draws: Mapping[str, pd.DataFrame], title: str) -> None:
    """Draw a row for each column of the methods' draws."""
    labels = next(iter(draws.values())).columns
    rows = np.arange(len(labels))
    axes = figure.add_subplot()
    for index, (method, frame) in enumerate(draws.items()):
        y = rows + (index + 1) / (len(draws) + 1) - 0.5
        outer_lower, inner_lower, median, inner_upper, outer_upper = np.quantile(
            frame, [0.025, 0.25, 0.5, 0.75, 0.975], axis=0
        )
        axes.hlines(y, outer_lower, outer_upper, color=COLORS[method], linewidth=1)
        axes.hlines(y, inner_lower, inner_upper, color=COLORS[method], linewidth=3)
        axes.plot(median, y, "o", color=COLORS[method], markerfacecolor="white", markersize=4)
    for row in rows[::2]:
        axes.axhspan(row - 0.5, row + 0.5, color="0.5", alpha=0.08, linewidth=0)
    axes.set_yticks(rows, [escape_mathtext(label) for label in labels])
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(left=False)
    axes.spines[["left", "top", "right"]].set_visible(False)
    add_legend(figure, draws, f"Medians with 50% and 95% intervals{title}", dashed=False)
