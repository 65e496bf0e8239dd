"""Every public call on simulated inputs of awkward shapes, through PyMC and through Bambi, at two sizes."""

import time

import numpy as np
import pandas as pd
import pymc as pm
from measure import QUIET

import pymc_pg as pg

DRAW_COUNT = 200


def simulate_frame(row_count, column_count, level_count=2):
    rng = np.random.default_rng(0)
    X, group = rng.normal(size=(row_count, column_count)), rng.integers(level_count, size=row_count)
    eta = X[:, :3].sum(axis=1) / 3 + rng.normal(0, 0.5, level_count)[group] - 0.5
    outcomes = {"y": (rng.logistic(size=row_count) < eta).astype(int), "count": rng.poisson(np.exp(eta))}
    return pd.concat([pd.DataFrame(X).add_prefix("x"), pd.DataFrame(outcomes | {"group": group})], axis=1)


def build_logistic(row_count, column_count):
    frame = simulate_frame(row_count, column_count)
    with pm.Model() as model:
        slopes = pm.Normal("b", 0, 2 / np.sqrt(column_count), shape=column_count)
        pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 2) + frame.filter(like="x").to_numpy() @ slopes, observed=frame.y)
    return model


def build_grouped(row_count, level_count):
    frame = simulate_frame(row_count, 3, level_count)
    with pm.Model() as model:
        effects = pm.Normal("effects", pm.Normal("a", 0, 2), pm.HalfNormal("scale"), shape=level_count)
        eta = effects[frame.group.to_numpy()] + frame.filter(like="x").to_numpy() @ pm.Normal("b", shape=3)
        pm.Poisson("count", pm.math.exp(eta), observed=frame["count"])
    return model


def build_scalar_loop(column_count):
    frame = simulate_frame(1000, column_count)
    with pm.Model() as model:
        logit = sum(pm.Normal(f"b{k}", 0, 0.3) * frame[f"x{k}"].to_numpy() for k in range(column_count))
        pm.Bernoulli("y", logit_p=logit, observed=frame.y)
    return model


def build_outcome_loop(level_count):
    with pm.Model() as model:
        mean, scale, slope = pm.Normal("a", 0, 2), pm.HalfNormal("scale"), pm.Normal("b")
        for level, rows in simulate_frame(20 * level_count, 1, level_count).groupby("group"):
            logit = pm.Normal(f"a{level}", mean, scale) + slope * rows.x0.to_numpy()
            pm.Bernoulli(f"y{level}", logit_p=logit, observed=rows.y)
    return model


def build_bambi(row_count, column_count, level_count=None):
    import bambi

    terms = [f"x{k}" for k in range(column_count)] + ["(1 | group)"] * bool(level_count)
    frame = simulate_frame(row_count, column_count, level_count or 2)
    model = bambi.Model(f"y ~ {' + '.join(terms)}", frame, family="bernoulli")
    model.build()
    return model


def run_step(model):
    step = pg.PolyaGammaGibbs(model=model)
    return pm.sample(DRAW_COUNT, tune=DRAW_COUNT, chains=1, step=step, model=step.model, random_seed=1, **QUIET)


INPUTS = {  # each with a function of the size, and its usual size
    "tiny": (lambda size: build_logistic(size, 1), 8),
    "tall": (lambda size: build_logistic(size, 12), 30_000),
    "wide": (lambda size: build_logistic(64, size), 683),
    "groups": (lambda size: build_grouped(10 * size, size), 500),
    "scalar-loop": (build_scalar_loop, 40),
    "outcome-loop": (build_outcome_loop, 15),
    "bambi-tiny": (lambda size: build_bambi(size, 1), 8),
    "bambi-tall": (lambda size: build_bambi(size, 5, 20), 10_000),
    "bambi-wide": (lambda size: build_bambi(1000, size), 20),
    "bambi-groups": (lambda size: build_bambi(10 * size, 2, size), 200),
}
CALLS = {
    "sample": lambda model: pg.sample(DRAW_COUNT, chains=1, model=model, random_seed=1, quiet=True),
    "step": run_step,
    "explain": pg.explain,
    "diagnose": pg.diagnose,
    "fit_laplace": lambda model: pg.fit_laplace(model, random_seed=1),
    "fit_ep": lambda model: pg.fit_ep(model, random_seed=1),
    "fit_variational": lambda model: pg.fit_variational(model, random_seed=1),
}


def measure_cpu_seconds(call, model):
    """Return NaN if the call refuses the model."""
    start = time.process_time()
    try:
        call(model)
    except pg.UnsupportedModelError:
        return np.nan
    return time.process_time() - start


def measure_inputs(names):
    """Yield a row for the usual size of each input and for ten times that, after untimed calls that load the code."""
    for name in names:
        build, usual_size = INPUTS[name]
        for call in CALLS.values():
            measure_cpu_seconds(call, build(usual_size))
        for size in (usual_size, 10 * usual_size):
            model = build(size)
            seconds = {f"`{key}`": measure_cpu_seconds(call, model) for key, call in CALLS.items()}
            yield {"Input": name, "Size": f"{size:,}"} | seconds
