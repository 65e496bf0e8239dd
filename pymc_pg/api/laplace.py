"""Laplace's approximation to the posterior, and to the evidence."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_pg.api.data import bind_data
from pymc_pg.approximation.importance import plan_draws
from pymc_pg.approximation.sites import correct_laplace
from pymc_pg.diagnostics.propriety import check_proper
from pymc_pg.errors import DensityMismatchError, MemoryLimitError, UnsupportedModelError
from pymc_pg.fitting.autodiff_target import AutodiffTarget
from pymc_pg.fitting.hierarchy import find_hyperparameters
from pymc_pg.fitting.lowered_target import LoweredTarget, Refinement
from pymc_pg.fitting.methods import fit_target
from pymc_pg.fitting.model_target import ModelTarget
from pymc_pg.fitting.report import build_result, check_draw_counts
from pymc_pg.frontend.analysis import lower_model
from pymc_pg.frontend.bambi_adapter import ModelLike
from pymc_pg.results.inference_data import ResultBuilder

MAX_BOUNDED_COUNT = 200  # of bounded coefficients in θ, beyond which one dense Hessian is cheaper
LAPLACE_CORRECTION = Refinement("Laplace", correct_laplace, update_count=2)


def fit_laplace(
    model: ModelLike | None = None,
    *,
    data: Mapping[str, Any] | None = None,
    draws: int = 1000,
    random_seed: int | np.random.Generator | None = None,
    resample: bool = False,
    importance_draws: int | None = None,
) -> xr.DataTree:
    """Approximate the posterior by a Gaussian at its mode, and check the result.

    The Gaussian is N(mode, H⁻¹) on the unconstrained scale, Jacobian included, with the exact Hessian H.
    Where there are several modes, it is the mixture of their Gaussians, weighted by mass.
    With hyperparameters, the effects are integrated out by that Gaussian, after a correction of its mean and
    covariance toward the moments of each row. The hyperparameters are drawn from that marginal, with its skew, tails
    and modes, and the effects are drawn given each draw of them. Models whose likelihood is a sum over rows use the
    sampler's sparse solve. Other differentiable models use automatic differentiation.

    Parameters
    ----------
    model
        A PyMC or Bambi model. By default, the model of the enclosing `with` block.
    data
        All the rows, for each `pm.Data` that holds only a few, as in `sample`.
    draws
        The number of draws to return, as one chain.
    random_seed
        For the draws and the check.
    resample
        Return importance-resampled draws, which correct a moderately poor fit. Some will be repeated.
    importance_draws
        How many draws to weigh, if more than `draws`. By default 1,000 to 4,000, or ten times `draws` when
        resampling. A quarter as many again are drawn with heavier tails.

    Returns
    -------
    DataTree
        What `pm.sample` returns, with a `fit` group in place of the sampler's statistics. That holds
        `mean_vector`, `covariance_matrix`, `log_marginal_likelihood`, `log_marginal_likelihood_is`, its
        standard error `log_marginal_likelihood_is_se`, `pareto_k` and `effective_draws`.

    Raises
    ------
    UnsupportedModelError
        If the model has a discrete parameter, no mode with a negative definite Hessian is found, or
        the memory limit is exceeded.
    ImproperPosteriorError
        If flat priors leave the posterior without a finite mass.
    ValueError
        If the data or a parameter is invalid.

    Warns
    -----
    PoorFitWarning
        If a marginal differs from the posterior's, by importance sampling or by a short run of the exact sampler.

    Examples
    --------
    >>> with model:
    ...     idata = pg.fit_laplace(random_seed=1)
    """
    check_draw_counts(draws, importance_draws)
    builder, rng = ResultBuilder(model, data_names=data or ()), np.random.default_rng(random_seed)
    with bind_data(builder.model, data) as bound:
        # The correction needs single rows, which a cluster does not return.
        target = build_target(bound.model) if bound.lowered is None else LoweredTarget(bound.lowered)
        request = plan_draws(target, draws, resample, importance_draws)
        return build_result(fit_target(target, request, rng), builder, request, rng)


def build_target(model: pm.Model) -> ModelTarget:
    """Lower the model. Use automatic differentiation if its form is not supported, or it leaves too much in θ."""
    try:
        lowered = lower_model(model)
    except DensityMismatchError, MemoryLimitError:
        raise
    except UnsupportedModelError:
        lowered = None
    if lowered is None:
        return AutodiffTarget(model)

    def exceeds_limit(rvs: Iterable[Variable]) -> bool:
        return sum(lowered.graph.get_initial_value(rv).size for rv in rvs) > MAX_BOUNDED_COUNT

    # Bounded coefficients are part of θ in a lowered model, but effects to automatic differentiation.
    has_bounded_effects = exceeds_limit(parameter.rv for parameter in lowered.parameters) and not exceeds_limit(
        find_hyperparameters(lowered.graph)
    )
    if lowered.coefficients and not has_bounded_effects:
        return LoweredTarget(lowered, LAPLACE_CORRECTION if lowered.parameters else None)
    check_proper(lowered)
    return AutodiffTarget(model, lowered)
