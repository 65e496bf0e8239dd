"""The density check accepts correct lowerings and rejects wrong ones, wherever the posterior lies."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from densities import (
    COLUMN,
    GROUP,
    LABELS,
    N,
    Y,
    add_bernoulli,
    analyze_model,
    build_model,
    build_predictor,
    name_cases,
)
from scipy import special

from pymc_pg import DensityMismatchError
from pymc_pg.frontend.analysis import lower_model
from pymc_pg.frontend.density_check import check_density, check_start
from pymc_pg.graph.stable_evaluation import StableEvaluator

OUTLIER = np.eye(N)[0]  # Y[0] is 0


def build_needs_initial_values():
    slope = pm.Normal("a")
    count = pm.DiscreteUniform("count", 0, 40)
    pm.Potential("window", pt.switch(count > 30, 0, -np.inf))
    add_bernoulli(count * slope)


MODELS = {
    "ordinary": lambda: add_bernoulli(build_predictor()),
    "offset of 20": lambda: add_bernoulli(build_predictor() + 20 * OUTLIER),
    "offset of 50": lambda: add_bernoulli(build_predictor() + 50 * OUTLIER),
    "offset of 2000": lambda: add_bernoulli(build_predictor() + 2000 * OUTLIER),
    "written as a ratio": lambda: pm.Binomial("y", 3, 1 / (1 + pt.exp(-build_predictor() - 900 * OUTLIER)), observed=Y),
    "start far from the posterior": lambda: add_bernoulli(pm.Normal("a", 1, 10) * (1e7 + COLUMN)),
    "rare counts": lambda: pm.NegativeBinomial("y", mu=pt.exp(build_predictor() - 60), alpha=2, observed=Y),
    "softmax": lambda: pm.Categorical(
        "y", logit_p=(build_predictor() + 900 * OUTLIER)[:, None] * np.arange(3), observed=LABELS
    ),
    "many trials": lambda: pm.Binomial("y", 10**9, logit_p=build_predictor(), observed=10**8 * (1 + Y)),
    "tiny scale": lambda: add_bernoulli(pm.Normal("b", pm.Normal("mu", 1), pm.HalfNormal("s", 1e-12), shape=4)[GROUP]),
}


def add_error(lowered, error):
    """Make the model's own density differ from the lowered one by `error` times its first variable's mean square."""
    graph = lowered.graph
    rv = graph.model.free_RVs[0]
    graph.terms[rv] = graph.terms[rv].sum() + error * (1 + (rv**2).mean())
    graph.is_verified = False
    return lowered


@pytest.mark.parametrize(**name_cases(MODELS))
def test_correct_lowering_is_verified(case):
    assert lower_model(build_model(case)).graph.is_verified


@pytest.mark.parametrize(**name_cases({name: case for name, case in MODELS.items() if name != "many trials"}))
def test_small_error_is_detected(case):
    with pytest.raises(DensityMismatchError, match="at a test point"):
        check_density(add_error(analyze_model(build_model(case)), 0.1))


def test_missed_constraint_is_detected():
    with pytest.raises(DensityMismatchError, match="-inf"):
        check_density(add_error(analyze_model(build_model(MODELS["ordinary"])), -np.inf))


def test_model_that_needs_initial_values_is_checked_at_them():
    lowered = add_error(lower_model(build_model(build_needs_initial_values)), 5.0)
    with pytest.raises(DensityMismatchError):
        check_start(lowered, {"count": np.array(35), "a": np.array(0.0)})


def test_ordinary_model_needs_no_mode(monkeypatch):
    monkeypatch.delattr("pymc_pg.frontend.density_check.find_mode")
    assert lower_model(build_model(MODELS["ordinary"])).graph.is_verified


def compute_log_cloglog(x):
    return np.where(x < -30, x, np.log(-np.expm1(-np.exp(np.clip(x, -30, 30)))))


FORMULAS = {
    "logit": (lambda x: pt.log1p(-pt.sigmoid(x)), lambda x: special.log_expit(-x)),
    "odds": (lambda x: pt.log(1 - pt.exp(x) / (1 + pt.exp(x))), lambda x: special.log_expit(-x)),
    "probit": (lambda x: pt.log(1 - pm.math.invprobit(x)), lambda x: special.log_ndtr(-x)),
    "erf": (lambda x: pt.log(0.5 + 0.5 * pt.erf(x / np.sqrt(2))), special.log_ndtr),
    "cloglog": (lambda x: pt.log(1 - pt.exp(-pt.exp(x))), compute_log_cloglog),
    "ordinal": (
        lambda x: pt.log(pt.diff(pt.sigmoid(pt.stack([x, x + 1])), axis=0)[0]),
        lambda x: special.log_expit(x + 1) + special.log_expit(-x) + np.log(-np.expm1(-1)),
    ),
    "guard": (lambda x: pt.log(pt.switch(pt.eq(pt.sigmoid(x), 0), 0.1, pt.sigmoid(x))), special.log_expit),
    "normalized": (
        lambda x: pt.log(pt.exp(x) / pt.exp(pt.stack([x, 2 * x])).sum(axis=0)),
        lambda x: special.log_expit(-x),
    ),
}


@pytest.mark.parametrize(**name_cases(FORMULAS))
def test_stable_evaluation_keeps_the_tails(case):
    build_graph, compute_expected = case
    x, values = pt.dvector(), np.array([-3000, -800, -50, -20, -1, 0, 0.3, 20, 50, 800, 3000])
    np.testing.assert_allclose(
        StableEvaluator({x: values}).evaluate_array(build_graph(x)), compute_expected(values), rtol=1e-9, atol=1e-12
    )
