"""`pg.sample`: chains on threads, with the result of `pm.sample`."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.initial_point import make_initial_point_fns_per_chain
from pymc.progress_bar import create_simple_progress
from pymc.util import get_random_generator

from pymc_pg.api.chains import (
    build_sampler,
    initialize_chain,
    list_initialized_names,
    read_model,
)
from pymc_pg.api.collection import DrawCollector
from pymc_pg.api.data import BoundData, bind_data
from pymc_pg.api.step import PolyaGammaGibbs
from pymc_pg.errors import UnsupportedModelError
from pymc_pg.frontend.assignment import VariableAssignment, assign_lowered_variables
from pymc_pg.frontend.bambi_adapter import ModelLike
from pymc_pg.frontend.linking import link_external_call
from pymc_pg.mcmc.chain import Chain
from pymc_pg.mcmc.crossed_chain import choose_crossed_scan
from pymc_pg.mcmc.driver import ThreadedRun
from pymc_pg.mcmc.plan import DEFAULT_TARGET_ACCEPTANCE
from pymc_pg.mcmc.subsampled_chain import choose_subsampling
from pymc_pg.results.convergence import check_convergence
from pymc_pg.results.inference_data import ResultBuilder
from pymc_pg.runtime import cost_model
from pymc_pg.runtime.resources import count_cores, limit_threads

DEFAULT_CHAIN_COUNT = 4
PROGRESS_DELAY_SECONDS = 0.5
NUTS_KEYWORDS = {"target_accept", "max_treedepth", "nuts"}
IGNORED_KEYWORDS = {"nuts_sampler", "nuts_sampler_kwargs", "init", "n_init", "jitter_max_retries"}
PROCESS_KEYWORDS = {"mp_ctx", "blas_cores", "backend", "compile_kwargs", "keep_warning_stat", "progressbar_theme"}
TRACE_DEFAULTS = {"trace": None, "callback": None, "return_inferencedata": True}  # others need `pm.sample`'s loop

_log = logging.getLogger("pymc.pg")


def sample(
    draws: int = 1000,
    *,
    tune: int | None = None,
    chains: int | None = None,
    cores: int | None = None,
    model: ModelLike | None = None,
    data: Mapping[str, Any] | None = None,
    store: str | PathLike[str] | None = None,
    random_seed: Any = None,
    step: PolyaGammaGibbs | None = None,
    initvals: Mapping[Any, Any] | Sequence[Mapping[Any, Any] | None] | None = None,
    var_names: Sequence[str] | None = None,
    idata_kwargs: Mapping[str, Any] | None = None,
    progressbar: bool | str = True,
    quiet: bool = False,
    compute_convergence_checks: bool = True,
    discard_tuned_samples: bool = True,
    **keywords: Any,
) -> xr.DataTree:
    """Draw from the posterior, with the chains on threads. Use it in place of `pm.sample`.

    Warmup chooses how often each Markov kernel runs. On tall data, an exact test on a random few rows replaces the
    pass over all of them. A model with variables that the engine does not take, such as discrete ones, goes through
    `pm.sample` with `PolyaGammaGibbs`. After Ctrl-C, the finished draws are returned.

    Parameters
    ----------
    draws : int, default 1000
        The number of draws in each chain, after warmup.
    tune : int, optional
        The number of warmup transitions. By default warmup lasts until adaptation has settled, for 62 to 812.
    chains : int, default 4
    cores : int, optional
        The number of threads; by default, all the cores. Those that the chains leave idle share the rows.
    model : pymc.Model or bambi.Model, optional
        By default, the model of the enclosing `with` block.
    data : mapping, optional
        All the rows, for each `pm.Data` that holds only a few: NumPy or Dask arrays, or dataframes or their columns.
        Dask collections stay on the workers of the current `distributed.Client`. The model's own data do not change,
        and the result leaves out whatever has an element for each row.
    store : str or path, optional
        A new directory. The draws are written to a Zarr store there as they are made, and the result reads them lazily.
    random_seed : int, sequence of int or numpy.random.Generator, optional
        A seed gives the same draws for any `cores`.
    step : PolyaGammaGibbs, optional
        Run this step's transition, which draws ω and then the coefficients in closed form every time.
    initvals, var_names, idata_kwargs, progressbar, quiet, compute_convergence_checks, discard_tuned_samples
        As in `pm.sample`.
    **keywords
        Other keywords of `pm.sample`. `target_accept` is as for `PolyaGammaGibbs`. The others for NUTS, and those for
        worker processes, have an effect only where `pm.sample` runs.
        `trace`, `callback` and `return_inferencedata=False` make it run.

    Returns
    -------
    xarray.DataTree
        What `pm.sample` returns or, for a Bambi model, what its `fit` returns.

    Raises
    ------
    UnsupportedModelError
        If the model does not have a form that can be sampled exactly.
    ImproperPosteriorError
        If flat priors leave the posterior without a finite mass.
    ValueError
        If the data, a parameter or an argument is invalid.

    Examples
    --------
    >>> with model:
    ...     idata = pg.sample(random_seed=1)
    """
    chains = DEFAULT_CHAIN_COUNT if chains is None else chains
    cores = count_cores() if cores is None else cores
    _check_arguments(
        keywords, step, draws=(draws, 1), tune=(0 if tune is None else tune, 0), chains=(chains, 1), cores=(cores, 1)
    )
    builder = ResultBuilder(
        step.model if model is None and step is not None else model, var_names, idata_kwargs, data or ()
    )
    if step is not None and step.model is not builder.model:
        raise ValueError("step was built for another model than the one to sample.")
    if step is not None and data:
        raise ValueError("step has read the model's own rows, so it cannot be combined with data.")
    default_target = DEFAULT_TARGET_ACCEPTANCE if step is None else step.target_accept
    target_accept = (keywords | (keywords.get("nuts") or {})).get("target_accept", default_target)
    with limit_threads(cores), bind_data(builder.model, data) as bound:
        assignment = step.assignment if step is not None else _assign_bound_variables(bound)
        if not (reasons := _list_reasons_for_pymc(assignment, keywords)):
            rngs = get_random_generator(random_seed).spawn(chains + 1)
            collector = DrawCollector(builder, assignment, store, (chains, draws), rngs[-1])
            builders = _prepare_chains(assignment, builder.model, step, initvals, tune, target_accept, rngs[:-1])
            run = ThreadedRun(
                assignment.plan.model, builders, draws, tune, not discard_tuned_samples, cores, collector.batch_length
            )
            _run_with_progress(run, collector, bool(progressbar) and not quiet)
    if reasons and data:
        raise UnsupportedModelError(
            f"data cannot be used where pm.sample must run, which it must because {'; '.join(reasons)}. "
            "Put all the rows in the model with pm.set_data."
        )
    if reasons and store is not None:
        raise UnsupportedModelError(
            f"store cannot be used where pm.sample must run, which it must because {'; '.join(reasons)}. "
            "Pass PyMC's ZarrTrace as trace instead."
        )
    if reasons:
        if not quiet:
            _log.info("Sampling by pm.sample with PolyaGammaGibbs, because %s.", "; ".join(reasons))
        has_nuts = any(rv.dtype.startswith("float") for rv in assignment.unassigned)
        omitted = IGNORED_KEYWORDS | (set() if has_nuts else NUTS_KEYWORDS)
        result = pm.sample(
            draws,
            tune=tune,
            chains=chains,
            cores=cores if "mp_ctx" in keywords else 1,  # worker processes would need a main guard
            model=builder.model,
            random_seed=random_seed,
            step=step or PolyaGammaGibbs(model=builder.model, target_accept=target_accept),
            initvals=initvals,
            var_names=[variable.name for variable in builder.variables] if builder.bambi_backend else var_names,
            idata_kwargs=None if idata_kwargs is None else dict(idata_kwargs),
            progressbar=progressbar,
            quiet=quiet,
            compute_convergence_checks=compute_convergence_checks,
            discard_tuned_samples=discard_tuned_samples,
            **{name: value for name, value in keywords.items() if name not in omitted},
        )
        return result if builder.bambi_backend is None else builder.bambi_backend.convert_result(result, var_names)

    with limit_threads(cores):
        result = collector.build_result(run)
    if not quiet:
        sizes, attrs = result["posterior"].sizes, result["posterior"].attrs
        message = "Sampling %d chains for %d tune and %d draw iterations took %.2f seconds."
        _log.info(message, sizes["chain"], run.tune, sizes["draw"], attrs.get("sampling_time", np.nan))
        if compute_convergence_checks:
            check_convergence(result, builder.model, thread_count=cores)
    return result


def _assign_bound_variables(bound: BoundData) -> VariableAssignment:
    if bound.lowered is None:
        return read_model(bound.model, None, boost=True)
    return assign_lowered_variables(link_external_call(bound.lowered), None)


def _prepare_chains(
    assignment: VariableAssignment,
    model: pm.Model,
    step: PolyaGammaGibbs | None,
    initvals: Any,
    tune: int | None,
    target_accept: float,
    rngs: Sequence[np.random.Generator],
) -> list[Callable[[], Chain]]:
    """Do the work that all chains share, and return a function that starts each."""
    sampler = build_sampler(
        assignment, step is None or step.boost, step is not None, cost_model.DRIVER_DRAW_NS, target_accept
    )
    sampler = choose_crossed_scan(choose_subsampling(sampler))
    sampler.share_search()
    names, points = list_initialized_names(model, initvals), [assignment.lowered.graph.initial_point] * len(rngs)
    if names or initvals:
        functions = make_initial_point_fns_per_chain(
            model=model, overrides=initvals, jitter_rvs=set(), chains=len(rngs)
        )
        points = [function(rng.integers(2**30)) for function, rng in zip(functions, rngs, strict=True)]
    return [
        partial(initialize_chain, assignment, sampler, dict(point), names, tune, rng)
        for point, rng in zip(points, rngs, strict=True)
    ]


def _check_arguments(keywords: Mapping[str, Any], step: Any, **counts: tuple[Any, int]) -> None:
    """`counts` has the value and the minimum of each integer argument."""
    if unknown := keywords.keys() - NUTS_KEYWORDS - IGNORED_KEYWORDS - PROCESS_KEYWORDS - TRACE_DEFAULTS.keys():
        raise TypeError(f"sample() got the unexpected keyword arguments {sorted(unknown)}.")
    if step is not None and not isinstance(step, PolyaGammaGibbs):
        raise TypeError(f"step must be a PolyaGammaGibbs, but is {step!r}. For other steps, call pm.sample.")
    for name, (value, minimum) in counts.items():
        if not isinstance(value, int | np.integer) or value < minimum:
            raise ValueError(f"{name} must be an integer of at least {minimum}, but is {value!r}.")


def _list_reasons_for_pymc(assignment: VariableAssignment, keywords: Mapping[str, Any]) -> list[str]:
    reasons = [f"{rv.name!r} needs another sampler ({reason})" for rv, reason in assignment.unassigned.items()]
    return reasons + [
        f"{name} is given" for name, default in TRACE_DEFAULTS.items() if keywords.get(name, default) is not default
    ]


def _run_with_progress(run: ThreadedRun, collector: DrawCollector, has_progress_bar: bool) -> None:
    """Show a progress bar once the run has proved to be long."""
    with ExitStack() as stack:
        deadline = time.monotonic() + PROGRESS_DELAY_SECONDS
        bars: list[tuple[Any, Any]] = []

        def update_bar() -> None:
            finished_count, total = run.count_transitions()
            if has_progress_bar and not bars and time.monotonic() > deadline:
                progress = stack.enter_context(create_simple_progress())
                bars.append((progress, progress.add_task("Sampling", total=total, completed=0)))
            for progress, task in bars:
                progress.update(task, total=total, completed=finished_count, refresh=True)

        run.run_chains(update_bar, collector.store_batch)
        if bars:
            update_bar()
