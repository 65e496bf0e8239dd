"""Measurements that several benchmarks share."""

import time

import numpy as np

QUIET = {"quiet": True, "compute_convergence_checks": False}


def time_call(function, *arguments, **keywords):
    """Return the wall time of a call in seconds, and its result."""
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    return time.perf_counter() - start, result


def compute_min_ess(result, names):
    """Return the minimum bulk or tail effective sample size over every element of the named variables."""
    import arviz_stats  # at the top, every worker of `pm.sample` would import it too

    bulk = arviz_stats.ess(result, var_names=names, method="bulk")
    tail = arviz_stats.ess(result, var_names=names, method="tail", prob=(0.05, 0.95))
    return float(np.min([ess[name].min(skipna=False) for ess in (bulk, tail) for name in names]))
