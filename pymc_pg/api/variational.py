"""The variational fit of the Pólya-Gamma augmented model."""

import math

import numpy as np
import xarray as xr

from pymc_pg.approximation.gaussian import ConvergenceError, GaussianMixture
from pymc_pg.approximation.importance import plan_draws
from pymc_pg.approximation.variational import combine_results, maximize_conditional_elbo, maximize_elbo
from pymc_pg.errors import UnsupportedModelError
from pymc_pg.fitting.lowered_target import LoweredTarget, Refinement
from pymc_pg.fitting.methods import find_effect_modes, fit_mixture, fit_target
from pymc_pg.fitting.report import build_result, check_draw_counts
from pymc_pg.frontend.analysis import lower_model
from pymc_pg.frontend.bambi_adapter import ModelLike
from pymc_pg.frontend.lowered_model import LoweredModel
from pymc_pg.numerics.arrays import Floats
from pymc_pg.results.inference_data import ResultBuilder

COORDINATE_ASCENT = Refinement("variational", maximize_conditional_elbo, update_count=8)
ELBO_MARGIN = 4.0  # in standard errors of an average over draws, which keeps it below the expectation


def fit_variational(
    model: ModelLike | None = None,
    *,
    draws: int = 1000,
    random_seed: int | np.random.Generator | None = None,
    resample: bool = False,
    importance_draws: int | None = None,
) -> xr.DataTree:
    """Approximate the posterior by the Gaussian that maximizes the Jaakkola–Jordan bound on the evidence.

    This is coordinate ascent in the Pólya-Gamma augmented model. Its means are often better than Laplace's,
    and its standard deviations are too small, badly so when events are rare. The parameters, and the
    warning, are those of `fit_laplace`. Hyperparameters are integrated as there, with the bound as their density.

    Returns
    -------
    DataTree
        As from `fit_laplace`, but the `fit` group holds `elbo` in place of `log_marginal_likelihood`. It never
        exceeds the exact log evidence. `elbo_history` has its value after each iteration, and decreases only by
        rounding error. With hyperparameters, it follows the iterations at their mode.

    Raises
    ------
    UnsupportedModelError
        If the model has a discrete parameter, no unbounded coefficient, or a likelihood that has neither Pólya-Gamma
        nor scale-mixture weights.
    ImproperPosteriorError
        If flat priors leave the posterior without a finite mass.
    ValueError
        If the data or a parameter is invalid.
    """
    check_draw_counts(draws, importance_draws)
    builder = ResultBuilder(model)
    lowered, rng = lower_model(builder.model), np.random.default_rng(random_seed)
    _check_supported(lowered)
    target = LoweredTarget(lowered, COORDINATE_ASCENT)
    request = plan_draws(target, draws, resample, importance_draws)
    if lowered.parameters:
        fit = fit_target(target, request, rng)
        history = _record_elbo_history(target, fit.theta, fit.mixture.components[0].mean)[1]
        log_ratios = fit.sample.approximation_log_ratios
        error = math.hypot(log_ratios.std() / math.sqrt(len(log_ratios)), fit.sample.normalizer_error)
        history += log_ratios.mean() - ELBO_MARGIN * error - history[-1]
    else:
        mixture, history = _record_elbo_history(target, target.initial_theta, target.initial_x)
        fit = fit_mixture(target, mixture, request, rng)
    return build_result(fit, builder, request, rng, history)


def _record_elbo_history(target: LoweredTarget, theta: Floats, start: Floats) -> tuple[GaussianMixture, Floats]:
    """Return the approximation for x at `theta`, and its ELBO after each iteration."""
    modes = find_effect_modes(target, theta, start).components
    try:
        mixture, history = combine_results(
            [maximize_elbo(target.solver, target.lowered.latent, mode) for mode in modes]
        )
    except ConvergenceError as error:
        raise target.build_convergence_error(str(error)) from None
    return mixture, history + target.evaluate_tape(theta)[1]


def _check_supported(lowered: LoweredModel) -> None:
    for chunk in lowered.latent.row_pass.chunks:
        if chunk.likelihood.draw_auxiliary is None:
            kind = chunk.likelihood.route.partition(",")[0]
            raise UnsupportedModelError(
                f"The variational fit does not handle the {kind} likelihood of {chunk.name!r}. "
                "Use pg.fit_laplace(), pg.fit_ep() or pg.sample()."
            )
