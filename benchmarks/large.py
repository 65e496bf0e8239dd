"""Tall, crossed and distributed data. Each measurement has its own process, with the machine code already loaded."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pymc as pm
from measure import QUIET, compute_min_ess, time_call
from scale import DRAW_COUNT, build_crossed

import pymc_pg as pg

TALL_DRAW_COUNT = 500  # in each of four chains, which gives over 1,000 effective draws
PARTITION_ROW_COUNT = 250_000
RARE_FRACTION = 1e-4


def simulate_tall(row_count, column_count, seed=0):
    """Return columns with a correlation of 0.5, of which the last is a rare indicator, and outcomes with 5% events."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, column_count))
    X += rng.standard_normal((row_count, 1))
    X /= np.sqrt(2)
    X[:, -1] = rng.random(row_count) < RARE_FRACTION
    return X, rng.logistic(size=row_count) < X @ get_true_slopes(column_count) - 3.2


def get_true_slopes(column_count):
    return np.append(np.resize([1, -1], column_count - 1) / np.sqrt(column_count), 0.5)


def build_tall(X, y):
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 5) + X @ pm.Normal("beta", 0, 2.5, shape=X.shape[1]), observed=y)
    return model


@contextmanager
def track_memory():
    """Yield a list of the process's resident memory in MiB, which grows by an element every 5 ms."""
    process, is_finished = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss / 2**20]

    def record_sizes():
        while not is_finished.wait(0.005):
            sizes.append(process.memory_info().rss / 2**20)

    threading.Thread(target=record_sizes).start()
    try:
        yield sizes
    finally:
        is_finished.set()


def time_sampling(model, draw_count, names, **settings):
    cpu_start = time.process_time()
    seconds, result = time_call(pg.sample, draw_count, model=model, var_names=names, random_seed=1, **QUIET, **settings)
    cpu_seconds = time.process_time() - cpu_start
    return {"Whole call, s": seconds, "CPU, s": cpu_seconds, "ESS": compute_min_ess(result, names)}, result


def measure_tall(row_count, column_count):
    from sklearn.linear_model import LogisticRegression

    pg.sample(10, model=build_tall(*simulate_tall(200_000, 10)), **QUIET)
    X, y = simulate_tall(row_count, column_count)
    with track_memory() as sizes:
        timings, _ = time_sampling(build_tall(X, y), TALL_DRAW_COUNT, ["a", "beta"])
    peer_seconds, _ = time_call(LogisticRegression(solver="newton-cholesky").fit, X, y)
    return {
        "Design": f"{row_count:,} × {column_count}",
        **timings,
        "scikit-learn, s": peer_seconds,
        "Ratio": timings["Whole call, s"] / peer_seconds,
        "Added memory / design": (max(sizes) - sizes[0]) / (X.nbytes / 2**20),
    }


def measure_crossed(row_count):
    pg.sample(2, tune=2, chains=1, model=build_crossed(50_000, 6)[0], **QUIET)
    with track_memory() as sizes:
        model, names = build_crossed(row_count, 6)
        timings, _ = time_sampling(model, DRAW_COUNT, names, chains=1)
    return describe_crossed("pg.sample", row_count, timings) | {"Peak, MiB": max(sizes)}


def describe_crossed(sampler_name, row_count, timings):
    cost = 1000 * timings["Whole call, s"] / timings["ESS"]
    return {"Sampler": sampler_name, "Rows": f"{row_count:,}", **timings, "ms per effective draw": cost}


def measure_baseline(row_count, directory):
    """Run this file with another checkout of the package."""
    environment = os.environ | {"PYTHONPATH": str(Path(directory).resolve())}
    output = subprocess.check_output([sys.executable, __file__, str(row_count)], env=environment)
    return describe_crossed("0.1.0", row_count, json.loads(output.splitlines()[-1]))


def time_step(row_count):
    model, names = build_crossed(row_count, 6)
    start, cpu_start = time.perf_counter(), time.process_time()
    step = pg.PolyaGammaGibbs(model=model)
    result = pm.sample(DRAW_COUNT, step=step, model=model, chains=1, var_names=names, random_seed=1, **QUIET)
    timings = {"Whole call, s": time.perf_counter() - start, "CPU, s": time.process_time() - cpu_start}
    return timings | {"ESS": compute_min_ess(result, names)}


@contextmanager
def start_cluster():
    from distributed import Client, LocalCluster

    with (
        tempfile.TemporaryDirectory() as directory,
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit="1.2GB",
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            local_directory=directory,
            silence_logs="ERROR",
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def distribute_tall(partition_count, partition_row_count):
    """Return a model of a few rows, and Dask arrays that the workers simulate."""
    import dask
    import dask.array as da

    parts = [dask.delayed(simulate_tall, nout=2)(partition_row_count, 20, seed) for seed in range(partition_count)]
    data = {
        "X": da.concatenate([da.from_delayed(X, (partition_row_count, 20), float) for X, _ in parts]),
        "outcome": da.concatenate([da.from_delayed(y, (partition_row_count,), bool) for _, y in parts]),
    }
    with pm.Model() as model:
        X, y = (pm.Data(name, values) for name, values in zip(data, simulate_tall(10, 20), strict=True))
        pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 5) + X @ pm.Normal("beta", 0, 2.5, shape=20), observed=y)
    return model, data


def measure_cluster(row_count):
    model, data = distribute_tall(max(1, row_count // PARTITION_ROW_COUNT), PARTITION_ROW_COUNT)
    with start_cluster() as client, track_memory() as sizes:
        addresses = set(client.nthreads())
        peer_seconds, _ = time_call(data["outcome"].sum().compute)
        timings, result = time_sampling(model, TALL_DRAW_COUNT, ["a", "beta"], data=data)
        restart_count = len(addresses - set(client.nthreads()))
    slopes = result.posterior["beta"].to_numpy()
    return {
        "Design": f"{len(data['X']):,} × 20",
        **timings,
        "Simulating the rows, s": peer_seconds,
        "Client's peak, MiB": max(sizes),
        "Workers restarted": restart_count,
        "Largest error, sd": np.max(abs(slopes.mean(axis=(0, 1)) - get_true_slopes(20)) / slopes.std(axis=(0, 1))),
    }


def measure_round_trips():
    """Time the sums over partitions so small that their rows cost nothing."""
    from pymc_pg.api.data import bind_data

    rows = []
    with start_cluster():
        for partition_count in (2, 20, 100):
            with bind_data(*distribute_tall(partition_count, 100)) as bound:
                latent = bound.lowered.latent
                arguments = np.zeros(latent.row_pass.column_count), latent.tape.stored
                seconds = np.median([time_call(latent.row_pass.compute_sums, *arguments)[0] for _ in range(9)])
            rows.append({"Partitions": partition_count, "Round trip, ms": 1000 * seconds})
    return rows


def measure_gram(row_count, column_count):
    """On one thread, beside the symmetric product of BLAS, which has no weights to apply."""
    from pymc_pg.frontend.analysis import lower_model
    from pymc_pg.runtime.resources import limit_threads, use_serial_blas

    X, y = simulate_tall(row_count, column_count + 1)
    with pm.Model() as model:
        X = np.ascontiguousarray(X[:, :-1])
        pm.Bernoulli("y", logit_p=X @ pm.Normal("beta", shape=column_count), observed=y)
    row_pass, u = lower_model(model).latent.row_pass, np.zeros(column_count)
    with limit_threads(1), use_serial_blas():
        calls = lambda: row_pass.expand_at(u, u), lambda: row_pass.compute_sums(u, u), lambda: X.T @ X
        with_gram, without_gram, blas = (min(timeit.repeat(call, number=1, repeat=20)) for call in calls)
    own = with_gram - without_gram
    return {
        "Design": f"{row_count:,} × {column_count}",
        "Gram, ms": 1000 * own,
        "BLAS, ms": 1000 * blas,
        "Rate": blas / own,
    }


PARTS = {
    "tall": ("Tall data", [(measure_tall, 1_000_000, 50)]),
    "rows": ("Ten times the rows", [(measure_tall, 1_000_000, 20), (measure_tall, 10_000_000, 20)]),
    "gram": ("The Gram matrix", [(measure_gram, 20_000, 50), (measure_gram, 20_000, 200)]),
    "crossed": ("Crossed factors", [(measure_crossed, 100_000), (measure_crossed, 1_000_000)]),
    "cluster": ("Two workers of 1.2 GB", [(measure_cluster, 20_000_000)]),
    "round-trip": ("A round trip to two workers", []),
}


def measure_part(name, fraction, baseline):
    """Return the title and the rows of one table."""
    title, cases = PARTS[name]
    if name == "round-trip":
        return title, measure_round_trips()
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        rows = [pool.submit(measure, int(fraction * count), *others).result() for measure, count, *others in cases]
    if name == "crossed" and baseline:
        rows.append(measure_baseline(int(fraction * cases[-1][1]), baseline))
    return title, rows


if __name__ == "__main__":
    print(json.dumps(time_step(int(sys.argv[1]))))
