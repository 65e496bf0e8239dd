"""Each parameter's density under every method, overlaid."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from pymc_pg.comparison.plots.style import COLORS, LINE_STYLES, add_legend, escape_mathtext

COLUMN_COUNT = 4


def compute_height(parameter_count: int, method_count: int) -> float:
    """The height that the plot needs, in inches."""
    return 0.7 + 1.7 * math.ceil(parameter_count / COLUMN_COUNT)


def draw_panels(figure: FigureBase, draws: Mapping[str, pd.DataFrame], title: str) -> None:
    """Draw a panel for each column of the methods' draws."""
    labels = next(iter(draws.values())).columns
    grid = figure.add_gridspec(math.ceil(len(labels) / COLUMN_COUNT), min(len(labels), COLUMN_COUNT))
    for index, label in enumerate(labels):
        axes = figure.add_subplot(grid[index])
        for method, frame in draws.items():
            _plot_density(axes, frame[label].to_numpy(), method)
        axes.set_title(escape_mathtext(label), fontsize="medium")
        axes.set_ylim(bottom=0)
        axes.set_yticks([])
        axes.locator_params(axis="x", nbins=4)
        axes.spines[["left", "top", "right"]].set_visible(False)
    add_legend(figure, draws, f"Marginal densities{title}", dashed=True)


def _plot_density(axes: Axes, values: np.ndarray, method: str) -> None:
    color, style = COLORS[method], LINE_STYLES[method]
    if np.ptp(values) == 0:
        axes.axvline(values[0], color=color, linestyle=style)
    else:
        axes.plot(*array_stats.kde(values)[:2], color=color, linestyle=style)
