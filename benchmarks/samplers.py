"""Effective draws per second of both interfaces and of nutpie, with warm compile caches."""

import sys
import time
from functools import partial

import pymc as pm
from measure import QUIET, compute_min_ess, time_call
from models import BUILDERS
from threadpoolctl import threadpool_limits

import pymc_pg as pg

SETTINGS = {"chains": 2, "cores": 2, **QUIET}
MAX_LOW_RANK_SIZE = 100  # parameters; on larger models, low rank is the slower of nutpie's two adaptations
TOO_SLOW_FOR_NUTPIE = {"flights"}  # one run takes about an hour


def run_driver(model, **settings):
    return pg.sample(model=model, **settings)


def run_step(model, boost=True, **settings):
    return pm.sample(step=pg.PolyaGammaGibbs(model=model, boost=boost), model=model, **settings)


def run_nutpie(model, **settings):
    with threadpool_limits(1):
        return pm.sample(nuts_sampler="nutpie", model=model, **settings)


SAMPLERS = {
    "pg.sample": run_driver,
    "step": run_step,
    "boost=False": partial(run_step, boost=False),
    "nutpie": run_nutpie,
    "nutpie-low-rank": partial(run_nutpie, nuts={"adaptation": "low_rank"}),
}
DEFAULT_SAMPLERS = [name for name in SAMPLERS if name != "boost=False"]


def select_samplers(model_name, sampler_names, include_slow):
    """Return those of `sampler_names` that are worth running on a model."""
    if model_name in TOO_SLOW_FOR_NUTPIE and not include_slow:
        return [name for name in sampler_names if not name.startswith("nutpie")]
    size = sum(value.size for value in BUILDERS[model_name]().initial_point().values())
    return [name for name in sampler_names if name != "nutpie-low-rank" or size <= MAX_LOW_RANK_SIZE]


def measure_sampler(model_name, sampler_name, seed_count, timeout):
    """Yield a record for each seed that starts within `timeout` seconds of the first. Each run gets a new model."""
    build, sample = BUILDERS[model_name], SAMPLERS[sampler_name]
    sample(build(), draws=4, tune=10, **SETTINGS)  # fills the compile caches
    deadline = time.perf_counter() + timeout
    for seed in range(seed_count):
        model = build()
        seconds, result = time_call(sample, model, draws=1000, random_seed=seed, **SETTINGS)
        record = {
            "model": model_name,
            "sampler": sampler_name,
            "seed": seed,
            "ess": compute_min_ess(result, [rv.name for rv in model.free_RVs]),
            "call_seconds": seconds,
            "sampling_seconds": result["posterior"].attrs["sampling_time"],
        }
        print(*(f"{value:.4g}" if isinstance(value, float) else value for value in record.values()), file=sys.stderr)
        yield record
        if time.perf_counter() > deadline:
            return
