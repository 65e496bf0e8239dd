"""The steps that all fits share: find the modes, integrate any hyperparameters, and draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymc_pg.approximation.gaussian import GaussianMixture
from pymc_pg.approximation.importance import DrawRequest, ImportanceSample, draw_mixture
from pymc_pg.approximation.nested import draw_nested
from pymc_pg.approximation.theta_approximation import ProfileApproximation, tabulate_approximations
from pymc_pg.approximation.theta_search import find_theta_modes
from pymc_pg.errors import UnsupportedModelError
from pymc_pg.fitting.model_target import ModelTarget, format_names
from pymc_pg.latent.modes import MAX_MODE_COUNT
from pymc_pg.numerics.arrays import Floats
from pymc_pg.runtime.resources import use_serial_blas

MAX_WIDE_SD = 0.6  # of an element of θ, for the series at its mode to hold over its range
LOG_MASS_SENSITIVITY = 3.0  # the typical relative change of an omitted term of the evidence, for a unit of θ
PROBE_Z_SCORE = 2.0  # of the error from estimated determinants
MAX_TRUNCATED_MASS_RATIO = 0.01  # of the last mode in a full list to the first. More suggests that others matter


@dataclass(frozen=True)
class Fit:
    """An approximation to the posterior of `target`, and draws from it."""

    target: ModelTarget
    sample: ImportanceSample
    log_evidence: float  # the method's own estimate
    theta: Floats  # the highest mode
    mixture: GaussianMixture  # of x at `theta`, which without hyperparameters is the whole approximation
    warning_reasons: Sequence[str]
    is_truncated: bool = False  # whether θ may have mass where it has no draws, which no weight would show
    estimated_error: float = math.inf  # of the worst marginal, from the terms that the fit omits


def fit_target(target: ModelTarget, request: DrawRequest, rng: np.random.Generator) -> Fit:
    if len(target.initial_theta):
        with use_serial_blas():
            return _fit_nested(target, request, rng)
    return fit_mixture(target, _approximate_effects(target), request, rng)


def fit_mixture(target: ModelTarget, mixture: GaussianMixture, request: DrawRequest, rng: np.random.Generator) -> Fit:
    """Return the fit of a model without hyperparameters by `mixture`."""
    sample = draw_mixture(target, mixture, request, rng)
    return Fit(target, sample, mixture.log_mass, target.initial_theta, mixture, _list_mixture_warnings(mixture))


def _fit_nested(target: ModelTarget, request: DrawRequest, rng: np.random.Generator) -> Fit:
    if not (modes := find_theta_modes(target)):
        _approximate_effects(target)  # raises if the effects are the cause
    if not modes or (approximations := tabulate_approximations(modes)) is None:
        problem = (
            "does not decay on every side of its mode" if modes else "has no mode with a negative definite Hessian"
        )
        raise UnsupportedModelError(
            f"With the effects integrated out, the density of {format_names(target.hyperparameters)} {problem}. "
            f"Check that the priors are proper and the model is identified. If so: {target.hint}"
        )
    is_truncated = any(path.profile.is_truncated for approximation in approximations for path in approximation.paths)
    if is_truncated and target.refinement_failure:
        raise target.build_convergence_error(target.refinement_failure)
    sample, log_evidence = draw_nested(target, approximations, request, rng)
    mixture = modes[0].marginal.warm_start.conditional
    reasons = _list_truncation_warnings([mode.log_mass for mode in modes]) + _list_mixture_warnings(mixture)
    return Fit(
        target,
        sample,
        log_evidence,
        modes[0].theta,
        mixture,
        reasons,
        is_truncated,
        _estimate_error(approximations, mixture),
    )


def _estimate_error(approximations: Sequence[ProfileApproximation], mixture: GaussianMixture) -> float:
    """Return the error in standard deviations, for an expensive model with one mode and a well determined θ."""
    is_simple = len(approximations) == len(mixture.components) == 1
    estimate_errors, paths = mixture.components[0].estimate_errors, approximations[0].paths
    wide = [path for path in paths if not path.profile.is_gaussian]  # two of those could interact
    if estimate_errors is None or not is_simple or not approximations[0].mode.marginal.target.is_expensive:
        return math.inf
    if len(wide) > 1 or any(path.slope > MAX_WIDE_SD or path.profile.is_truncated for path in wide):
        return math.inf
    errors = estimate_errors()
    theta_error = LOG_MASS_SENSITIVITY * errors.log_mass * max(path.slope for path in paths)
    theta_error += PROBE_Z_SCORE * max(path.probe_error for path in paths)
    # A median is skewness / 6 from its mean. A log-gamma density is about skewness² / 5 wider than its Gaussian.
    return max(errors.skewness / 6 + errors.mean, errors.skewness**2 / 4 + errors.log_width, theta_error)


@np.errstate(all="ignore")
def find_effect_modes(target: ModelTarget, theta: Floats, start: Floats) -> GaussianMixture:
    """Return the modes of x at `theta`, or raise if there is none."""
    modes = target.find_modes(theta, start)
    if not modes.components:
        raise UnsupportedModelError(
            f"Newton's method found no mode with a negative definite Hessian: it stopped because "
            f"{target.failure_reason}. A flat or very wide prior may leave some direction unbounded, or the mode may "
            f"lie on a boundary or where the density is not differentiable. If the priors are sound: {target.hint}"
        )
    return modes


@np.errstate(all="ignore")
def _approximate_effects(target: ModelTarget) -> GaussianMixture:
    """Return the approximation for x at the initial θ, or raise if there is none."""
    theta = target.initial_theta
    if not (mixture := target.refine_modes(theta, find_effect_modes(target, theta, target.initial_x))).components:
        raise target.build_convergence_error(target.refinement_failure or "has no finite evidence")
    return mixture


def _list_truncation_warnings(log_masses: Sequence[float] | Floats) -> list[str]:
    """Return a reason for a warning if the modes with these decreasing `log_masses` may leave out much of the mass."""
    if len(log_masses) == MAX_MODE_COUNT and log_masses[-1] > log_masses[0] + math.log(MAX_TRUNCATED_MASS_RATIO):
        return [f"the posterior has at least {MAX_MODE_COUNT} modes of similar mass, and the fit includes no more"]
    return []


def _list_mixture_warnings(mixture: GaussianMixture) -> list[str]:
    reasons = _list_truncation_warnings(mixture.log_masses)
    if not mixture.components[0].is_exact:
        reasons.append("the exact Hessian could not be factorized, so the rows were given their expected weights")
    return reasons
