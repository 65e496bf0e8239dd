"""Each method's run time, and each sampler's effective draws per second."""

import numpy as np
import pandas as pd
from matplotlib.figure import FigureBase

from pymc_pg.comparison.plots.style import COLORS

TITLES = {"seconds": "Seconds, with compilation", "ess_per_second": "Minimum bulk ESS per second"}


def compute_height(method_count: int) -> float:
    """The height that the plot needs, in inches."""
    return 0.6 + 0.3 * method_count


def draw_panels(figure: FigureBase, table: pd.DataFrame) -> None:
    """Draw bars from a comparison's table."""
    colors = [COLORS[method] for method in table.index]
    for position, (column, title) in enumerate(TITLES.items(), start=1):
        axes = figure.add_subplot(1, len(TITLES), position)
        values = table[column].to_numpy()
        bars = axes.barh(list(table.index), np.nan_to_num(values), color=colors, height=0.7)
        axes.bar_label(bars, [_format_label(value) for value in values], padding=4)
        axes.set_title(title, fontsize="medium", loc="left")
        axes.set_xlim(0, 1.2 * np.nan_to_num(values).max() or 1)
        axes.set_xticks([])
        axes.invert_yaxis()
        axes.spines[["bottom", "top", "right"]].set_visible(False)


def _format_label(value: float) -> str:
    if np.isnan(value):
        return "no ESS"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
