"""Draws of two parameters against the contours of the Laplace approximation."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import FigureBase

from pymc_pg.comparison.plots.style import COLORS, escape_mathtext

CONTOURS = {0.5: "-", 0.95: "--"}
MAX_POINTS = 4000


def draw_panels(
    figure: FigureBase, draws: Mapping[str, pd.DataFrame], mean: np.ndarray, covariance: np.ndarray
) -> None:
    """Draw a panel for each method, from the two columns of its draws."""
    panels = figure.subplots(1, len(draws), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (method, frame) in zip(panels, draws.items(), strict=True):
        points = frame.to_numpy()[:: 1 + (len(frame) - 1) // MAX_POINTS]
        axes.scatter(*points.T, s=6, color=COLORS[method], alpha=0.3, linewidths=0, rasterized=True)
        for mass, style in CONTOURS.items():
            outline = compute_ellipse(mean, covariance, mass)
            axes.plot(*outline.T, color=COLORS["laplace"], linestyle=style, label=f"Laplace {mass:.0%}")
        axes.plot(mean[0], mean[1], "+", color=COLORS["laplace"], markersize=10)
        axes.set_title(f"{method} draws", fontsize="medium")
        axes.set_xlabel(escape_mathtext(frame.columns[0]))
        axes.set_ylabel(escape_mathtext(frame.columns[1]))
        axes.label_outer()
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(handles=panels[0].lines[: len(CONTOURS)], loc="outside upper center", ncols=2, frameon=False)


def compute_ellipse(mean: np.ndarray, covariance: np.ndarray, mass: float) -> np.ndarray:
    """The contour that holds `mass` of a bivariate normal: its squared radius is −2 log(1 − mass)."""
    angles = np.linspace(0, 2 * np.pi, 200)
    circle = np.sqrt(-2 * np.log1p(-mass)) * np.column_stack([np.cos(angles), np.sin(angles)])
    return mean + circle @ np.linalg.cholesky(covariance).T
