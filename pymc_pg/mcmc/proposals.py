"""Proposal distributions for θ, which warmup fits."""

import math
from collections.abc import Sequence

import numpy as np

from pymc_pg.linalg.dense import compute_dot, multiply_rows
from pymc_pg.mcmc.transforms import ThetaTransform, apply_transform, invert_transform, map_to_asinh
from pymc_pg.numerics.arrays import Floats, Ints
from pymc_pg.numerics.random import RngState, draw_gamma, draw_uniform, fill_normal
from pymc_pg.runtime.abi import Struct
from pymc_pg.runtime.jit import compile_cached

DEGREES_OF_FREEDOM = 7
WIDE_FRACTION = 0.05  # of independent proposals, so that a chain does not stick in a long tail
WIDE_SCALE = 4.0
MIN_REFLECTED_SKEWNESS = 0.7
MAX_REFLECTED_SCALE = 4.0  # the transform is exponential, and would collapse the tail of a wider density
NO_MASSES = np.zeros(0)
UNIFORM_CELL_FRACTION = 0.3  # of a histogram's mass, so that it covers modes that lie between its edges


class StudentProposal(Struct):
    """A multivariate t, in the coordinates of `transform`."""

    transform: ThetaTransform
    signs: Floats  # −1 for an axis that is reflected before `transform`, which shortens only a lower tail
    center: Floats
    root: Floats  # of the scale matrix
    inverse_root: Floats
    current: Floats  # buffers
    proposed: Floats

    @classmethod
    def allocate_arrays(cls, nodes: Ints, factor_rows: Sequence[Ints]) -> StudentProposal:
        size = len(nodes)
        return cls(
            transform=ThetaTransform.from_nodes(nodes, factor_rows),
            signs=np.ones(size),
            center=np.zeros(size),
            root=np.eye(size),
            inverse_root=np.eye(size),
            current=np.empty(size),
            proposed=np.empty(size),
        )

    def fit_draws(self, thetas: Floats, histograms: Sequence[HistogramProposal]) -> None:
        """Fit the distribution to `thetas`, which has a draw in each row and no constant column.

        A short window rarely visits a long tail, such as that of the logit of a fraction near 1. `histograms` show it.
        """
        self.signs[:] = [-1 if histogram.has_upper_tail else 1 for histogram in histograms]
        self.signs[self.transform.row_axes] = 1
        draws = self.transform.fit_draws(thetas * self.signs, is_forced=self.signs < 0)
        self.center[:], scales = draws.mean(axis=0), draws.std(axis=0)
        correlation = _estimate_correlation((draws - self.center) / scales)
        for axis in np.setdiff1d(np.arange(len(scales)), self.transform.row_axes).tolist():
            scales[axis] = max(scales[axis], self._estimate_min_scale(axis, histograms[axis]))
        self.root[:] = scales[:, None] * np.linalg.cholesky(correlation)
        self.inverse_root[:] = np.linalg.inv(self.root)

    def _estimate_min_scale(self, axis: int, histogram: HistogramProposal) -> float:
        """The draws of a short window can be too close together. The profile is conditional, and so not too wide."""
        location, sign = self.transform.locations[axis], self.signs[axis]
        if math.isnan(location):
            return histogram.peak_width
        if sign < 0:
            deviations = map_to_asinh(location, -_compute_midpoints(histogram.edges)) - self.center[axis]
            return math.sqrt(histogram.masses @ deviations**2)
        return histogram.peak_width * math.tanh(self.center[axis]) / 2  # the derivative of the transform


class HistogramProposal(Struct):
    """A density of one element of θ that is constant between `edges`."""

    edges: Floats
    cumulative: Floats  # the mass below each edge
    scale: float  # the element's standard deviation
    masses: Floats = NO_MASSES  # of the tabulated density in each cell
    peak_width: float = 0.0  # its standard deviation, if it were Gaussian with the steeper side of its peak

    @property
    def has_upper_tail(self) -> bool:
        """Whether the density is skewed like that of the logit of a fraction near 1."""
        deviations = (midpoints := _compute_midpoints(self.edges)) - self.masses @ midpoints
        scale = math.sqrt(self.masses @ deviations**2)
        return scale < MAX_REFLECTED_SCALE and float(self.masses @ deviations**3) > MIN_REFLECTED_SKEWNESS * scale**3

    def fit_profile(self, edges: Floats, log_densities: Floats) -> Floats:
        """Follow a log density that is tabulated at `edges`. Return its mass in each cell."""
        densities = np.exp(log_densities - log_densities.max())
        masses = (densities[1:] + densities[:-1]) * np.diff(edges)
        masses /= masses.sum()
        self.peak_width = _estimate_peak_width(edges, log_densities)
        cumulative = np.append(0.0, masses + UNIFORM_CELL_FRACTION / len(masses)).cumsum()
        self.edges, self.cumulative, self.masses = edges, cumulative / cumulative[-1], masses
        return masses


def _estimate_peak_width(edges: Floats, log_densities: Floats) -> float:
    """Judge each side by its first point at which the log density has fallen by 1."""
    peak = int(np.argmax(log_densities))
    decreases = log_densities[peak] - log_densities
    lower = np.flatnonzero(decreases > 1)
    nearest = np.append(lower[lower < peak][-1:], lower[lower > peak][:1])
    return float(min(abs(edges[nearest] - edges[peak]) / np.sqrt(2 * decreases[nearest]), default=0.0))


def _compute_midpoints(edges: Floats) -> Floats:
    return (edges[1:] + edges[:-1]) / 2


def compute_renewed_fraction(step_size: float) -> float:
    """Return 1 minus the autocorrelation of `propose_student`, if every proposal were accepted."""
    return 1 - (1 - step_size**2) ** 1.5


def _estimate_correlation(standardized: Floats) -> Floats:
    """Return the correlation matrix, shrunk by the fraction of it that is noise."""
    draw_count, size = standardized.shape
    identity, sample = np.eye(size), standardized.T @ standardized / draw_count
    noise = 2 * np.square(1 - sample**2).sum() / draw_count  # each draw counts as half an independent one
    return identity + (sample - identity) * min(max(1 - noise / (np.square(sample - identity).sum() + 1e-9), 0), 0.999)


@compile_cached
def compute_log_student(squared_length: float, size: int, wide_fraction: float) -> float:
    """Return the log density, up to a constant, of a mixture of a standard t and a wide one."""
    power = -(DEGREES_OF_FREEDOM + size) / 2
    narrow = power * math.log(1 + squared_length / DEGREES_OF_FREEDOM)
    if wide_fraction == 0:
        return narrow
    wide = power * math.log(1 + squared_length / (DEGREES_OF_FREEDOM * WIDE_SCALE**2)) - size * math.log(WIDE_SCALE)
    return wide + math.log(wide_fraction + (1 - wide_fraction) * math.exp(narrow - wide))


@compile_cached
def propose_student(proposal: StudentProposal, step_size: float, rng: RngState, theta: Floats) -> float:
    """Replace `theta` by a proposal, and return the logarithm of Hastings's correction.

    With probability `step_size`² it is independent. Otherwise it is a Crank–Nicolson step on the t's normal scale
    mixture, which leaves the t invariant.
    """
    size, current, proposed = len(theta), proposal.current, proposal.proposed
    for i in range(size):
        theta[i] *= proposal.signs[i]
    log_correction = -apply_transform(proposal.transform, theta)
    for i in range(size):
        theta[i] -= proposal.center[i]
    multiply_rows(proposal.inverse_root, size, theta, current)
    squared_length = compute_dot(current, current)
    if draw_uniform(rng) < step_size * step_size:
        wide_fraction, persistence = WIDE_FRACTION, 0.0
        scale = WIDE_SCALE if draw_uniform(rng) < WIDE_FRACTION else 1.0
        scale *= math.sqrt(DEGREES_OF_FREEDOM / (2 * draw_gamma(rng, DEGREES_OF_FREEDOM / 2)))
    else:
        wide_fraction, persistence = 0.0, math.sqrt(1 - step_size * step_size)
        chi_square = 2 * draw_gamma(rng, (DEGREES_OF_FREEDOM + size) / 2)
        scale = step_size * math.sqrt((DEGREES_OF_FREEDOM + squared_length) / chi_square)
    fill_normal(rng, proposed)
    for i in range(size):
        proposed[i] = persistence * current[i] + scale * proposed[i]
    log_correction += compute_log_student(squared_length, size, wide_fraction)
    log_correction -= compute_log_student(compute_dot(proposed, proposed), size, wide_fraction)
    multiply_rows(proposal.root, size, proposed, theta)
    for i in range(size):
        theta[i] += proposal.center[i]
    log_correction += invert_transform(proposal.transform, theta)
    for i in range(size):
        theta[i] *= proposal.signs[i]
    return log_correction


@compile_cached
def compute_log_histogram(histogram: HistogramProposal, value: float) -> float:
    edges, cumulative = histogram.edges, histogram.cumulative
    for cell in range(len(edges) - 1):
        if edges[cell] <= value <= edges[cell + 1]:
            return math.log((cumulative[cell + 1] - cumulative[cell]) / (edges[cell + 1] - edges[cell]))
    return -math.inf


@compile_cached
def draw_histogram(histogram: HistogramProposal, rng: RngState) -> float:
    level, cell = draw_uniform(rng), 0
    while cell < len(histogram.edges) - 2 and histogram.cumulative[cell + 1] < level:
        cell += 1
    return histogram.edges[cell] + draw_uniform(rng) * (histogram.edges[cell + 1] - histogram.edges[cell])
