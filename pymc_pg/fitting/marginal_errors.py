"""The errors of an approximation's marginals against reference draws, with their Monte Carlo uncertainty.

An error is the shift of a median, in posterior standard deviations, or the log ratio of the widths of 90% intervals.
The standard deviation is taken from the width, so that it exists under heavy tails.
"""

import math
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from pymc_pg.numerics.arrays import Floats

LEVELS = np.array([0.05, 0.5, 0.95])
NORMAL_WIDTH = 3.29  # of a 90% interval, in standard deviations
MAX_ERROR = 0.28
MAX_ACCURATE_ERROR = 0.15  # a poor fit must be significantly above this
MAX_UNDETECTED_ERROR = 0.36  # an accurate fit is significantly below this, or has errors that noise explains
MAX_UNEXPLAINED_ERROR = 0.05
MIN_EFFECTIVE_DRAWS = 100  # of the reference, for noise to be a sufficient explanation
MIN_LEVEL_MARGIN = 0.015  # in probability. Under a vague prior, less than that can move a quantile by any factor
BLOCK_SIZE = 512  # of the elements that are sorted together


class ErrorCategory(Enum):
    ACCURATE = auto()
    POOR = auto()
    PROBABLY_ACCURATE = auto()  # for this and the next, more reference draws could change it
    PROBABLY_POOR = auto()


class MarginalError(NamedTuple):
    """The category of a variable's error, and its worst element."""

    category: ErrorCategory
    name: str
    flat_index: int
    is_width: bool
    value: float  # with its sign: of the approximation relative to the reference

    @property
    def is_poor(self) -> bool:
        return self.category in (ErrorCategory.POOR, ErrorCategory.PROBABLY_POOR)

    def format_message(self, label: str) -> str:
        if self.is_width:
            return f"its 90% interval for {label} is {math.exp(self.value):.2f} times as wide as the posterior's"
        return f"its median of {label} is off by {self.value:+.2f} sd"


def compute_quantiles(draws: np.ndarray, levels: Floats) -> Floats:
    """Return an array with the axes of `levels`, and then one for the flattened elements of `draws`."""
    draws, parts = draws.reshape(len(draws), -1), [np.empty((*levels.shape, 0))]
    ranks = np.clip(levels * len(draws), 0, len(draws) - 1).astype(int)
    for start in range(0, draws.shape[1], BLOCK_SIZE):
        block = np.array(draws[:, start : start + BLOCK_SIZE].T, order="C")
        block.sort()
        parts.append(block.T[ranks])
    return np.concatenate(parts, axis=-1, dtype=float)


class MarginalCheck:
    """The quantiles of an approximation, to compare with those of any reference."""

    def __init__(self, draws: Mapping[str, np.ndarray], effective_count: float | None = None) -> None:
        """By default, the `draws` count as independent."""
        self.draw_count = effective_count or len(next(iter(draws.values())))
        self.quantiles = {name: compute_quantiles(array, LEVELS) for name, array in draws.items() if array.size}

    def compute_errors(
        self, reference: Mapping[str, np.ndarray], effective_counts: Mapping[str, float]
    ) -> list[MarginalError]:
        """Return the error of each variable, the largest first, given what its `reference` draws are worth."""
        errors = (self._compare_variable(name, reference[name], effective_counts[name]) for name in self.quantiles)
        return sorted(errors, key=lambda error: -abs(error.value))

    @np.errstate(all="ignore")
    def _compare_variable(self, name: str, reference: np.ndarray, effective_count: float) -> MarginalError:
        actual = self.quantiles[name]
        noise_z = math.sqrt(2 * math.log(actual.shape[1]))  # about the largest z-score that noise gives an element
        z_scores = np.array([0, 2, noise_z, noise_z + 1, noise_z + 3])[:, np.newaxis]
        margins = z_scores * np.sqrt(LEVELS * (1 - LEVELS) * (1 / effective_count + 1 / self.draw_count))
        margins[1:] = np.maximum(margins[1:], MIN_LEVEL_MARGIN)
        below, above = compute_quantiles(reference, np.array([LEVELS - margins, LEVELS + margins]))
        is_unbounded = margins[:, 0] >= LEVELS[0]  # so few draws say nothing about how far the tails reach
        below[is_unbounded, 0], above[is_unbounded, 2] = -math.inf, math.inf
        expected = below[0]
        width = expected[2] - expected[0]
        narrowest = np.maximum(width - np.hypot(*(np.abs([above[:, 0], below[:, 2]] - expected[::2, np.newaxis]))), 0)
        widest = width + np.hypot(*(np.abs([below[:, 0], above[:, 2]] - expected[::2, np.newaxis])))
        # The ends of the confidence intervals, by kind of error, z-score and element. Equal constants give 0 / 0.
        lower, upper = (
            np.nan_to_num([NORMAL_WIDTH * (actual[1] - median) / width, np.log((actual[2] - actual[0]) / bound)])
            for median, bound in ((above[:, 1], widest), (below[:, 1], narrowest))
        )
        least, most = np.maximum(lower, -upper), np.maximum(upper, -lower)
        is_large = least[:, 0] > MAX_ERROR
        is_explained = effective_count >= MIN_EFFECTIVE_DRAWS and (least[:, 2] < MAX_UNEXPLAINED_ERROR).all()
        if (is_large & (least[:, 4] > MAX_ACCURATE_ERROR)).any():
            category = ErrorCategory.POOR
        elif (is_large & (least[:, 3] > MAX_ACCURATE_ERROR)).any():
            category = ErrorCategory.PROBABLY_POOR
        elif is_explained or (most[:, 1] < MAX_UNDETECTED_ERROR).all():
            category = ErrorCategory.ACCURATE
        else:
            category = ErrorCategory.PROBABLY_ACCURATE
        kind, index = np.unravel_index(np.argmax(least[:, 3]), is_large.shape)
        return MarginalError(category, name, int(index), bool(kind), float(lower[kind, 0, index]))
