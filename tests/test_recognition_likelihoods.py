"""Likelihoods, Potentials, and the ways of handing data to a model."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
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
    analyze_model,
    assert_read,
    assert_same_density,
    assert_steps,
    build_model,
    build_predictor,
    name_cases,
)

from pymc_pg.frontend.analysis import lower_model

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")

WEIGHTS = np.linspace(0, 2.5, N)


def mask_outcomes(outcomes):
    return np.where(GROUP == 1, np.nan, outcomes)


def add_weighted(distribution, outcomes):
    return pm.Potential("y", WEIGHTS * pm.logp(distribution, outcomes))


def add_counts(mu=None, **parameters):
    return pm.NegativeBinomial("y", mu=mu, observed=COUNTS, **parameters)


LIKELIHOODS = {
    "binomial": lambda x: pm.Binomial("y", 7, logit_p=x, observed=COUNTS),
    "zero trials": lambda x: pm.Binomial("y", COUNTS * Y, logit_p=x, observed=COUNTS * Y // 2),
    "trials as data": lambda x: pm.Binomial("y", pm.Data("n", COUNTS + 1), logit_p=x, observed=pm.Data("k", COUNTS)),
    "broadcast": lambda x: pm.Bernoulli("y", logit_p=x, observed=np.stack([Y, 1 - Y, Y])),
    "column against a vector": lambda x: pm.Bernoulli(
        "y", logit_p=x[:, None], shape=(N, N), observed=np.tile(Y, (N, 1))
    ),
    "scalar": lambda x: pm.Binomial("y", 10, logit_p=x[0], observed=7),
    "several": lambda x: (add_bernoulli(x), pm.Binomial("z", 9, logit_p=1 - 2 * x, observed=COUNTS)),
    "missing": lambda x: pm.Bernoulli("y", logit_p=x, observed=mask_outcomes(Y)),
    "masked": lambda x: pm.Binomial("y", COUNTS + 1, logit_p=x, observed=np.ma.masked_array(COUNTS, GROUP == 2)),
    "missing counts": lambda x: pm.NegativeBinomial("y", mu=pt.exp(x), alpha=2, observed=mask_outcomes(COUNTS)),
    "prediction": lambda x: (add_bernoulli(x), pm.Bernoulli("new", logit_p=2 * x)),
    "gaussian": lambda x: (add_bernoulli(x), pm.Normal("z", 2 * x, 0.5, observed=COLUMN)),
    "gaussian with a scale": lambda x: (
        add_bernoulli(x),
        pm.Normal("z", x, pm.HalfNormal("s"), observed=np.sin(3 * COLUMN)),
    ),
    "gaussian by group": lambda x: (
        add_bernoulli(x),
        pm.Normal("z", x, pm.HalfNormal("s", shape=4)[GROUP], observed=np.sin(3 * COLUMN)),
    ),
    "log-normal": lambda x: (add_bernoulli(x), pm.LogNormal("z", x, 0.5, observed=1.0 + COUNTS)),
    "student": lambda x: (
        add_bernoulli(x),
        pm.StudentT("z", 4, mu=x, sigma=pm.HalfNormal("s"), observed=np.sin(3 * COLUMN)),
    ),
    "penalty": lambda x: (add_bernoulli(x), pm.Potential("z", -0.3 * pt.sum(pt.diff(x) ** 2) + x[0])),
    "weighted bernoulli": lambda x: add_weighted(pm.Bernoulli.dist(logit_p=x), Y),
    "weighted binomial": lambda x: add_weighted(pm.Binomial.dist(COUNTS + GROUP, logit_p=x), COUNTS),
    "cross-entropy": lambda x: pm.Potential("y", Y * pt.log(p := pt.sigmoid(x)) + (1 - Y) * pt.log(1 - p)),
    "softplus": lambda x: pm.Potential("y", -pt.softplus((1 - 2 * Y) * x).sum()),
    "total size": lambda x: pm.Bernoulli("y", logit_p=x, observed=Y, total_size=30),
    "binomial total size": lambda x: pm.Binomial("y", 7, logit_p=x, observed=COUNTS, total_size=30),
    "negative binomial": lambda x: add_counts(pt.exp(x), alpha=0.7),
    "exposure": lambda x: add_counts((1.0 + GROUP) * pt.exp(x), alpha=pm.Gamma("alpha", 2, 1)),
    "exposure as data": lambda x: add_counts(pt.exp(x) / pm.Data("t", 1.0 + GROUP), alpha=pm.Uniform("alpha", 0, 9)),
    "alpha by group": lambda x: add_counts(pt.exp(x), alpha=pm.HalfNormal("phi", shape=4)[GROUP] ** -2),
    "alpha on the log scale": lambda x: add_counts(pt.exp(x), alpha=pt.exp(pm.Normal("c") * COLUMN)),
    "bounded alpha": lambda x: add_counts(pt.exp(x), alpha=pm.TruncatedNormal("alpha", 2, 1, lower=0.1, upper=9)),
    "baseline rate": lambda x: add_counts(pm.Gamma("rate", 2, 1) * pt.exp(x), alpha=2),
    "negative binomial by p": lambda x: add_counts(p=pt.sigmoid(x), n=pm.Exponential("n", 0.5)),
}


@pytest.mark.parametrize(**name_cases(LIKELIHOODS))
def test_likelihoods(case):
    lowered = analyze_model(model := build_model(lambda: case(build_predictor())))
    assert {"a", "b"} <= {each.rv.name for each in lowered.coefficients}
    assert_same_density(lowered)
    assert_steps(model)


def zero_first_column(x):
    return pt.concatenate([pt.zeros((N, 1)), x[:, 1:]], axis=1)


SOFTMAXES = {
    "softmax": lambda x: pm.math.softmax(x, axis=-1),
    "reference class": lambda x: pm.math.softmax(zero_first_column(x), axis=1),
    "first axis": lambda x: pm.math.softmax(x.T, axis=0).T,
    "by hand": lambda x: pt.exp(x) / pt.exp(x).sum(axis=1, keepdims=True),
    "by hand, transposed": lambda x: (pt.exp(x).T / pt.exp(x).sum(axis=1)).T,
    "log-softmax": lambda x: pt.exp(pt.special.log_softmax(x, axis=-1)),
    "log-sum-exp": lambda x: pt.exp(x - pm.math.logsumexp(x, axis=1, keepdims=True)),
    "rows picked": lambda x: pm.math.softmax(x, axis=-1)[GROUP],
    "classes reversed": lambda x: pm.math.softmax(x, axis=-1)[:, ::-1],
    "rows joined": lambda x: pt.concatenate([pm.math.softmax(x[:5], axis=-1), pm.math.softmax(-x[5:], axis=-1)]),
    "one row for all": lambda x: pm.math.softmax(x[0], axis=-1),
    "normalized again": lambda x: (p := pm.math.softmax(x, axis=-1)) / p.sum(axis=-1, keepdims=True),
}


def build_logits():
    return X @ pm.Normal("b", 0.1, 1.5, shape=(3, 3))


@pytest.mark.parametrize(**name_cases(SOFTMAXES))
def test_softmax(case):
    assert_read(build_model(lambda: pm.Categorical("y", case(build_logits()), observed=LABELS)), "b")


TABLE = np.c_[COUNTS, GROUP, Y]
CLASSES = {
    "logit_p": lambda x: pm.Categorical("y", logit_p=x, observed=LABELS),
    "missing": lambda x: pm.Categorical("y", logit_p=x, observed=mask_outcomes(LABELS)),
    "multinomial": lambda x: pm.Multinomial("y", TABLE.sum(1), pm.math.softmax(x, axis=-1), observed=TABLE),
}


@pytest.mark.parametrize(**name_cases(CLASSES))
def test_classes(case):
    assert_read(build_model(lambda: case(build_logits())), "b")


LATENT = {
    "spike and slab": lambda: add_bernoulli(X @ (add_slopes() * pm.Bernoulli("z", 0.5, shape=3))),
    "latent outcome": lambda: pm.Normal("y", pm.Bernoulli("z", logit_p=X @ add_slopes()), 1, observed=COLUMN),
    "occupancy": lambda: pm.Binomial(
        "y", 5, 0.6 * pm.Bernoulli("z", logit_p=X @ add_slopes(), initval=Y | 1), observed=0 * Y
    ),
    "latent trials": lambda: pm.Binomial("y", 5 + pm.Poisson("z", 3), logit_p=X @ add_slopes(), observed=COUNTS),
    "latent class": lambda: add_bernoulli(
        X @ add_slopes() + pt.as_tensor([-1.0, 2.0])[pm.Bernoulli("z", 0.4, shape=N)]
    ),
    "change point": lambda: add_bernoulli(
        pt.switch(pm.DiscreteUniform("z", 0, N) > np.arange(N), X @ add_slopes(), 0.5)
    ),
}


@pytest.mark.parametrize(**name_cases(LATENT))
def test_latent_discrete_variables_are_left_to_other_steps(case):
    assert_read(build_model(case), "b", left="z")


def test_missing_predictors_are_coefficients_or_hyperparameters():
    model = build_model(lambda: add_bernoulli(pm.Normal("b") * pm.Normal("x", observed=mask_outcomes(COLUMN))))
    assert_read(model, "x_unobserved")


FRAME = pd.DataFrame(X, index=np.arange(N)[::-1])
DATA = {
    "pandas": lambda: pm.Bernoulli("y", logit_p=pm.math.dot(FRAME, add_slopes()), observed=pd.Series(Y)),
    "pandas as data": lambda: add_bernoulli(pm.Data("X", FRAME) @ add_slopes()),
    "lists": lambda: pm.Bernoulli("y", logit_p=pm.math.dot(X.tolist(), add_slopes()), observed=Y.tolist()),
    "bool": lambda: pm.Bernoulli("y", logit_p=(X > 0) @ add_slopes(), observed=Y.astype(bool)),
    "small integers": lambda: add_bernoulli(0.01 * add_slopes()[0] * np.full(N, 100, np.int8) * np.full(N, 2, np.int8)),
    "functions of integers": lambda: add_bernoulli(X @ add_slopes() * pt.reciprocal(1 + GROUP) + pt.log(np.int8(3))),
    "whole floats as data": lambda: pm.Bernoulli("y", logit_p=X @ add_slopes(), observed=pm.Data("k", Y.astype(float))),
    "one row": lambda: pm.Bernoulli("y", logit_p=X[:1] @ add_slopes(), observed=Y[:1]),
    "no rows": lambda: pm.Bernoulli("y", logit_p=X[:0] @ add_slopes(), observed=Y[:0]),
    "no rows in groups": lambda: pm.Bernoulli("y", logit_p=(pm.HalfNormal("s") * add_slopes())[Y[:0]], observed=Y[:0]),
    "zero column": lambda: add_bernoulli((X * [1, 0, 1]) @ add_slopes()),
    "equal rows": lambda: pm.Bernoulli("y", logit_p=np.tile(X, (70, 1)) @ add_slopes(), observed=np.repeat(Y, 70)),
}


@pytest.mark.parametrize(**name_cases(DATA))
def test_data(case):
    assert_read(build_model(case), "b")


@pytest.mark.parametrize("as_data", [lambda name, array: array, pm.Data], ids=["arrays", "pm.Data"])
@pytest.mark.parametrize("outcomes", [(N,), (N, 1), (1, N)], ids=str)
@pytest.mark.parametrize("column", [(N,), (N, 1)], ids=str)
def test_mismatched_shapes_give_an_error_or_what_pymc_says(as_data, outcomes, column):
    try:
        with pm.Model() as model:
            logit = pm.Normal("b") * as_data("x", COLUMN.reshape(column))
            pm.Bernoulli("y", logit_p=logit, observed=as_data("k", Y.reshape(outcomes)))
        lowered = lower_model(model)
    except ValueError, pm.exceptions.ShapeError:
        assert outcomes != column
    else:
        assert_same_density(lowered)


def define_hierarchy():
    add_bernoulli(build_predictor() + pm.Normal("u", 0, pm.HalfNormal("s"), shape=4)[GROUP])


def test_do():
    assert_read(pm.do(build_model(define_hierarchy), {"s": 0.4, "a": 1.0}), "b u")


def test_observe():
    model = build_model(lambda: pm.Bernoulli("y", logit_p=build_predictor()))
    assert_read(pm.observe(model, {"y": Y, "a": 0.5}), "b")


def test_nested_models():
    with pm.Model("outer") as model:
        with pm.Model("inner"):
            x = build_predictor()
        add_bernoulli(x)
    assert_read(model, "outer::inner::a outer::inner::b")


def test_odd_names():
    model = build_model(lambda: add_bernoulli(X @ add_slopes("β (âge)") * pm.HalfNormal("1|g sd"), "a été vu"))
    assert_same_density(analyze_model(model))
    assert_steps(model)


def test_float32():
    with pytensor.config.change_flags(floatX="float32"):
        assert_read(build_model(define_hierarchy), "a b u", rtol=1e-4)


def test_set_data():
    model = build_model(lambda: pm.Bernoulli("y", logit_p=pm.Data("X", X) @ add_slopes(), observed=pm.Data("k", Y)))
    pm.set_data({"X": 2 * X[:5], "k": Y[:5]}, model=model)
    assert_read(model, "b")
