"""The local modes of the density of θ, from several starts.

From each mode, every element of θ is scanned toward small and large values, and signs are flipped. A point at which
the density rises again lies beyond a local minimum, so a search always starts there. Further searches start from
dispersed points, as far as a budget allows, to find modes that differ in several elements at once.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pymc_pg.approximation.gaussian import GaussianMixture
from pymc_pg.approximation.marginal import ThetaMarginal
from pymc_pg.approximation.target import Target
from pymc_pg.approximation.theta_mode import ThetaMode, find_theta_mode
from pymc_pg.latent.modes import MAX_MODE_COUNT, MIN_MASS_RATIO
from pymc_pg.numerics.arrays import Floats

SCAN_OFFSETS = (1.5, 3.0, 6.0, 12.0)  # of an element of θ, which for a scale is its logarithm
MIN_SCAN_INCREASE = 0.05  # of the log density; a smaller one may be rounding error
MAX_SCAN_DECREASE = 500.0  # likewise, at which a line ends if each of its points is expensive
MAX_SCAN_SEARCH_COUNT = 4 * MAX_MODE_COUNT
DISPERSION = 3.0  # of the elements of a dispersed start
RANDOM_START_PAIR_COUNT = 2
DISPERSED_SEARCH_BUDGET_NS = 3e8
MAX_START_COMPONENT_COUNT = 2  # of the modes of x at a start. The search for all of them waits for a mode of θ
TYPICAL_ITERATION_COUNT = 8


def find_theta_modes(target: Target) -> list[ThetaMode]:
    """Return the distinct modes by decreasing mass, without the negligible ones. The result is deterministic."""
    modes: list[ThetaMode] = []
    _add_mode(modes, target, target.initial_theta)
    origin = np.zeros(len(target.initial_theta))
    if np.abs(target.initial_theta).max() > DISPERSION:  # PyMC starts LogNormal(0, 10) at its mean, exp(50)
        _add_mode(modes, target, origin)
    search_cost_ns = TYPICAL_ITERATION_COUNT * (len(origin) + 1) * target.conditional_cost_ns
    deadline_ns = target.spent_ns + DISPERSED_SEARCH_BUDGET_NS
    for index, start in enumerate(_generate_dispersed_starts(modes[0].theta if modes else origin)):
        if (modes or index >= 2) and target.spent_ns + search_cost_ns > deadline_ns:
            break
        _add_mode(modes, target, start)

    scanned: list[ThetaMarginal] = []
    search_count = 0
    while pending := [mode for mode in _select_modes(modes) if mode.marginal not in scanned]:
        scanned.append(pending[0].marginal)
        for start in _scan_for_starts(pending[0]):
            if search_count == MAX_SCAN_SEARCH_COUNT:
                return _select_modes(modes)
            search_count += _add_mode(modes, target, start)
    return _select_modes(modes)


def _add_mode(modes: list[ThetaMode], target: Target, start: Floats) -> bool:
    """Search from `start`, and append the mode to `modes` if it is new. Return whether a search was needed."""
    with np.errstate(all="ignore"):
        predictions = modes[0].marginal.predict_modes(start).components if modes else []
        mixture = target.find_modes(
            start, predictions[0].mean if predictions else target.initial_x, is_exhaustive=False
        )
    mixture = GaussianMixture(mixture.components[:MAX_START_COMPONENT_COUNT])
    if not mixture.components or any(mode.contains_point(start, mixture.log_mass + mode.correction) for mode in modes):
        return False
    marginal = ThetaMarginal(target, start, mixture)
    mode = find_theta_mode(marginal, modes)
    if mode is not None and marginal.add_untracked_modes():
        mode = find_theta_mode(marginal, modes)
    if mode is not None:
        modes.append(mode)
    return True


def _select_modes(modes: Sequence[ThetaMode]) -> list[ThetaMode]:
    largest = sorted(modes, key=lambda mode: -mode.log_mass)[:MAX_MODE_COUNT]
    return [mode for mode in largest if mode.log_mass >= largest[0].log_mass + math.log(MIN_MASS_RATIO)]


def _generate_dispersed_starts(theta: Floats) -> Iterator[Floats]:
    """Yield starts with all elements large or small, then with one large and the rest small, then random ones."""
    offsets = [np.ones(len(theta))]
    if len(theta) > 1:
        offsets += list(2 * np.eye(len(theta))[: 1 if len(theta) == 2 else None] - 1)
        offsets += list(np.random.default_rng(0).uniform(-1, 1, (RANDOM_START_PAIR_COUNT, len(theta))))
    for offset in offsets:
        yield theta + DISPERSION * offset
        yield theta - DISPERSION * offset


def _scan_for_starts(mode: ThetaMode) -> list[Floats]:
    """Return the highest point beyond a local minimum on each line from `mode`."""
    highest, is_expensive = mode.marginal.warm_start.modes.log_mass, mode.marginal.target.is_expensive

    def scan_line(line: list[Floats]) -> Floats | None:
        lowest, best, best_density = highest, None, -math.inf
        for theta in line:
            if (log_density := mode.marginal.predict_modes(theta).log_mass) == -math.inf:
                continue
            if log_density > max(lowest + MIN_SCAN_INCREASE, best_density):
                best, best_density = theta, log_density
            lowest = min(lowest, log_density)
            if is_expensive and log_density < highest - MAX_SCAN_DECREASE:
                break
        return best

    starts = mode.marginal.target.map_solves(scan_line, _generate_scan_lines(mode))
    return [start for start in starts if start is not None]


def _generate_scan_lines(mode: ThetaMode) -> Iterator[list[Floats]]:
    theta, identity = mode.theta, np.eye(len(mode.theta))
    # Conditional standard deviations keep the offsets beyond the mode's own width, whatever the units of θ.
    units = np.maximum(1, np.linalg.inv(mode.covariance).diagonal() ** -0.5)
    for axis in (*(units * identity), *(-units * identity)):
        yield [theta + offset * axis for offset in SCAN_OFFSETS]
    variables = [identity[elements].sum(axis=0) for elements in mode.marginal.target.theta_slices]
    for is_flipped in np.unique([*identity, *variables, np.ones(len(theta))], axis=0):
        yield [theta * (1 - is_flipped), theta * (1 - 2 * is_flipped)]
