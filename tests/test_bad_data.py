"""Bad data get a ValueError that names the variable, from the step and from every fit."""

import numpy as np
import pymc as pm
import pytensor.sparse as pts
import pytensor.tensor as pt
import pytest
from densities import (
    COLUMN,
    COUNTS,
    GROUP,
    LABELS,
    N,
    X,
    Y,
    add_bernoulli,
    add_slopes,
    build_model,
    build_predictor,
    name_cases,
)
from scipy import sparse

import pymc_pg as pg

METHODS = [lambda model: pg.PolyaGammaGibbs(model=model), pg.fit_laplace, pg.fit_variational]


def corrupt_array(array, value):
    array = np.array(array, np.result_type(array, value))
    array.flat[1] = value
    return array


def add_counts(observed=COUNTS, exposure=1.0, alpha=2.0):
    pm.NegativeBinomial("y", mu=exposure * pt.exp(build_predictor()), alpha=alpha, observed=observed)


def build_probabilities(design=X):
    return pm.math.softmax(design @ pm.Normal("b", shape=(3, 3)), axis=-1)


def add_weighted(weights=1.0, outcomes=Y):
    pm.Potential("y", weights * pm.logp(pm.Bernoulli.dist(logit_p=build_predictor()), outcomes))


PREDICTORS = {
    "design": lambda bad: add_bernoulli(corrupt_array(X, bad) @ add_slopes()),
    "column": lambda bad: add_bernoulli(build_predictor() + pm.Normal("c") * corrupt_array(COLUMN, bad)),
    "offset": lambda bad: add_bernoulli(build_predictor() + corrupt_array(COLUMN, bad)),
    "sparse design": lambda bad: add_bernoulli(
        pts.dot(pts.as_sparse_variable(sparse.csr_matrix(corrupt_array(X, bad))), add_slopes())
    ),
    "random slope": lambda bad: add_bernoulli((pm.HalfNormal("s") * add_slopes())[LABELS] * corrupt_array(COLUMN, bad)),
    "positive slope": lambda bad: add_bernoulli(build_predictor() + pm.HalfNormal("c") * corrupt_array(COLUMN, bad)),
    "non-linear term": lambda bad: add_bernoulli(
        build_predictor() + pt.exp(pm.HalfNormal("c") * corrupt_array(COLUMN**2, abs(bad)))
    ),
    "textbook link": lambda bad: pm.Bernoulli(
        "y", (e := pt.exp(corrupt_array(X, bad) @ add_slopes())) / (1 + e), observed=Y
    ),
    "softmax": lambda bad: pm.Categorical("y", build_probabilities(corrupt_array(X, bad)), observed=LABELS),
    "exposure": lambda bad: add_counts(exposure=corrupt_array(np.ones(N), bad)),
    "Poisson design": lambda bad: pm.Poisson("y", pt.exp(corrupt_array(X, bad) @ add_slopes()), observed=COUNTS),
    "Poisson column": lambda bad: pm.Poisson("y", pt.exp(pm.Normal("c") * corrupt_array(COLUMN, bad)), observed=COUNTS),
    "Normal design": lambda bad: pm.Normal("y", corrupt_array(X, bad) @ add_slopes(), observed=COLUMN),
    "general column": lambda bad: pm.Beta(
        "y", mu=pt.sigmoid(pm.Normal("c") * corrupt_array(COLUMN, bad)), nu=3, observed=0.2 + Y / 2
    ),
    "weight": lambda bad: add_weighted(corrupt_array(np.ones(N), bad)),
}

OUTCOMES = {
    "Bernoulli of 2": (
        lambda: pm.Bernoulli("y", logit_p=build_predictor(), observed=corrupt_array(Y, 2)),
        "neither 0 nor 1",
    ),
    "coded as ±1": (lambda: pm.Bernoulli("y", logit_p=build_predictor(), observed=2 * Y - 1), "neither 0 nor 1"),
    "fraction as data": (lambda: pm.Bernoulli("y", logit_p=build_predictor(), observed=pm.Data("k", Y / 2)), "whole"),
    "infinity as data": (
        lambda: pm.Bernoulli("y", logit_p=build_predictor(), observed=pm.Data("k", corrupt_array(Y, np.inf))),
        "infinite",
    ),
    "too many successes": (
        lambda: pm.Binomial("y", 2, logit_p=build_predictor(), observed=COUNTS),
        "more successes than",
    ),
    "negative successes": (lambda: pm.Binomial("y", 9, logit_p=build_predictor(), observed=-COUNTS), "negative"),
    "negative trials": (lambda: pm.Binomial("y", -1, logit_p=build_predictor(), observed=0 * Y), "more successes than"),
    "negative count": (lambda: add_counts(corrupt_array(COUNTS, -1)), "negative"),
    "classes from 1": (lambda: pm.Categorical("y", build_probabilities(), observed=LABELS + 1), "outside 0 to 2"),
    "wrong total": (lambda: pm.Multinomial("y", 9, build_probabilities(), observed=np.c_[Y, Y, Y]), "add up"),
    "weighted 2": (lambda: add_weighted(outcomes=corrupt_array(Y, 2)), ""),
    "index out of range": (lambda: add_bernoulli(add_slopes()[pm.Data("index", GROUP)]), "out of bounds"),
    "rows that differ": (
        lambda: pm.Bernoulli("y", logit_p=pm.Data("X", X[:5]) @ add_slopes(), observed=pm.Data("k", Y)),
        "",
    ),
    "infinite measurement": (
        lambda: pm.Normal("y", add_bernoulli(x := build_predictor(), "z") + x, observed=corrupt_array(COLUMN, np.inf)),
        "infinite",
    ),
    "Poisson beside it": (
        lambda: (add_bernoulli(build_predictor(), "z"), pm.Poisson("y", pm.Gamma("r", 2, 1), observed=-Y)),
        "",
    ),
    "probit of 2": (
        lambda: pm.Bernoulli("y", pm.math.invprobit(build_predictor()), observed=corrupt_array(Y, 2)),
        "element 1 .*support",
    ),
    "negative Poisson count": (
        lambda: pm.Poisson("y", pt.exp(build_predictor()), observed=corrupt_array(COUNTS, -1)),
        "element 1 .*support",
    ),
    "count without exposure": (
        lambda: pm.Poisson("y", Y * pt.exp(build_predictor()), observed=COUNTS + 1),
        "element 0 .*zero",
    ),
    "negative Gamma outcome": (
        lambda: pm.Gamma("y", 2, pt.exp(build_predictor()), observed=corrupt_array(COUNTS + 1.0, -1)),
        "element 1",
    ),
    "zero log-normal outcome": (
        lambda: pm.LogNormal("y", build_predictor(), observed=corrupt_array(COUNTS + 1.0, 0)),
        "element 1",
    ),
    "fraction above 1": (
        lambda: pm.Beta("y", mu=pt.sigmoid(build_predictor()), nu=3, observed=corrupt_array(Y / 2 + 0.2, 1.5)),
        "element 1",
    ),
    "ordinal levels from 1": (
        lambda: pm.OrderedLogistic("y", build_predictor(), [-1, 1], observed=LABELS + 1),
        "element 2 .*support",
    ),
    "decreasing cutpoints": (lambda: pm.OrderedLogistic("y", build_predictor(), [1, -1], observed=LABELS), "check"),
    "beyond the censoring limit": (
        lambda: pm.Censored(
            "y", pm.Normal.dist(build_predictor()), lower=None, upper=9, observed=corrupt_array(COLUMN, 10)
        ),
        "element 1 .*support",
    ),
    "unavailable choice": (
        lambda: pm.Categorical(
            "y", logit_p=pt.where([True, True, False], X @ pm.Normal("b", shape=(3, 3)), -np.inf), observed=LABELS
        ),
        "-inf is observed",
    ),
    "negative exposure": (lambda: add_counts(exposure=corrupt_array(np.ones(N), -1.0)), ""),
    "negative Poisson exposure": (
        lambda: pm.Poisson("y", corrupt_array(np.ones(N), -1) * pt.exp(build_predictor()), observed=Y),
        "mu >= 0",
    ),
    "negative alpha": (lambda: add_counts(alpha=pm.Data("alpha", -1.0)), ""),
    "negative noise": (lambda: pm.Normal("y", build_predictor(), pm.Data("sigma", -1.0), observed=COLUMN), "sigma > 0"),
    "probit of NaN": (
        lambda: pm.Bernoulli("y", pm.math.invprobit(corrupt_array(X, np.nan) @ add_slopes()), observed=Y),
        "NaN",
    ),
}

PRIORS = {
    "negative sigma": lambda: pm.Normal("c", 0, pm.Data("sigma", -1.0)),
    "one negative sigma": lambda: pm.Normal("c", 0, pm.Data("sigma", corrupt_array(np.ones(N), -1.0))),
    "zero sigma": lambda: pm.Normal("c", 0, pm.Data("sigma", 0.0)),
    "infinite sigma": lambda: pm.Normal("c", 0, np.inf),
    "negative tau": lambda: pm.Normal("c", tau=pm.Data("tau", -1.0)),
    "NaN mean": lambda: pm.Normal("c", np.nan),
    "negative Student scale": lambda: pm.StudentT("c", 3, sigma=pm.Data("sigma", -1.0)),
    "negative nu": lambda: pm.StudentT("c", -3),
    "negative Cauchy scale": lambda: pm.Cauchy("c", 0, -1),
    "negative Laplace scale": lambda: pm.Laplace("c", 0, -1),
    "negative zero-sum scale": lambda: pm.ZeroSumNormal("c", pm.Data("sigma", -1.0), shape=N),
    "negative hyperprior scale": lambda: pm.Normal("u", 0, pm.HalfNormal("c", pm.Data("sigma", -1.0)), shape=N),
    "negative rate": lambda: pm.Exponential("c", pm.Data("rate", -1.0)) * pm.Normal("u", shape=N),
    "indefinite covariance": lambda: pm.MvNormal("c", cov=np.array([[1.0, 2], [2, 1]]))[Y],
    "indefinite precision": lambda: pm.MvNormal("c", tau=np.array([[1.0, 2], [2, 1]]))[Y],
}


def assert_invalid(model, message):
    for method in METHODS:
        with pytest.raises(ValueError, match=message) as raised:
            method(model)
        assert type(raised.value) is ValueError, "the data are at fault, not the form of the model"


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize(**name_cases(PREDICTORS))
def test_predictors_must_be_finite(case, bad):
    assert_invalid(build_model(lambda: case(bad)), "'y'")


@pytest.mark.parametrize(**name_cases(OUTCOMES))
def test_outcomes_must_be_possible(case):
    define, problem = case
    assert_invalid(build_model(define), f"'y'.*{problem}")


@pytest.mark.parametrize(**name_cases(PRIORS))
def test_priors_must_be_valid(case):
    assert_invalid(build_model(lambda: add_bernoulli(build_predictor() + case())), "'c'")


def test_initvals_can_mend_an_impossible_start():
    with pm.Model():
        limit = pm.HalfNormal("limit")
        pm.Uniform("z", 0, limit, observed=3.0)
        add_bernoulli(limit * build_predictor())
        step = pg.PolyaGammaGibbs(rng=0)
    point = {"limit_log__": np.array(0.0), "a": np.array(0.0), "b": np.zeros(3)}
    with pytest.raises(ValueError, match=r"'z'.*starting point"):
        step.step(point)
    assert np.exp(step.step(point | {"limit_log__": np.array(2.0)})[0]["limit_log__"]) > 3


def test_the_data_at_fault_are_named():
    model = build_model(lambda: add_bernoulli(pm.Data("design", X) @ add_slopes() + pm.Data("offset", COLUMN)))
    step = pg.PolyaGammaGibbs(model=model)
    pm.set_data({"design": corrupt_array(X, np.inf)}, model=model)
    assert_invalid(model, r"'y'.*\(see 'design'\)")
    with pytest.raises(ValueError, match="'design'"):
        step.setup_chain(0, 10, 10)
