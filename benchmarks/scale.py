"""Time and peak memory of `pg.sample` on simulated data."""

import resource
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pymc as pm
from measure import QUIET, compute_min_ess, time_call

import pymc_pg as pg

DRAW_COUNT = 500
WIDE_SHAPES = [(100, 1000), (100, 5000)]


def build_crossed(row_count, column_count):
    """Add two crossed factors, with `row_count` / 20 and `row_count` / 50 levels, to the predictors."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, column_count))
    true_logit = X @ rng.normal(0, 0.5, column_count) - 0.5
    with pm.Model() as model:
        logit = pm.Normal("a", 0, 5) + X @ pm.Normal("beta", 0, 2.5, shape=column_count)
        for name, level_count in {"first": row_count // 20, "second": row_count // 50}.items():
            index = rng.integers(level_count, size=row_count)
            true_logit += rng.normal(0, 0.7, level_count)[index]
            logit += (pm.HalfNormal(f"sigma_{name}") * pm.Normal(f"z_{name}", shape=level_count))[index]
        pm.Bernoulli("y", logit_p=logit, observed=rng.logistic(size=row_count) < true_logit)
    return model, ["a", "beta", "sigma_first", "sigma_second"]


def build_dense(row_count, column_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, column_count))
    y = rng.logistic(size=row_count) < X @ rng.normal(0, 0.2, column_count)
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=X @ pm.Normal("beta", 0, 2.5, shape=column_count), observed=y)
    return model, ["beta"]


def measure_size(build, row_count, column_count):
    """Run one chain on all the cores. The peak memory is that of the whole process, imports and data included."""
    model, names = build(row_count, column_count)
    seconds, result = time_call(pg.sample, DRAW_COUNT, model=model, chains=1, var_names=names, random_seed=1, **QUIET)
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10  # Linux reports KiB
    ess = compute_min_ess(result, names)
    return {
        "Model": build.__name__.removeprefix("build_"),
        "Design": f"{row_count:,} × {column_count:,}",
        "Whole call, s": seconds,
        "Sampling, s": result["posterior"].attrs["sampling_time"],
        "ESS": ess,
        "ms per effective draw": 1000 * seconds / ess,
        "Peak, MiB": peak_mib,
        "Design, MiB": 8 * row_count * column_count / 2**20,
    }


def measure_sizes(row_counts):
    cases = [
        *((build_crossed, row_count, 6) for row_count in row_counts),
        *((build_dense, row_count, 50) for row_count in row_counts),
        *((build_dense, *shape) for shape in WIDE_SHAPES),
    ]
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:  # a new process for each peak
        for case in cases:
            yield pool.submit(measure_size, *case).result()
